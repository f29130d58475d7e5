"""Convert tensors, arrays and lists to plain dense tensors of a dtype that the kernels read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_KERNEL_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_KERNEL_DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}


def convert_argument(name: str, value: Any, device: torch.device) -> Tensor:
    """Return the argument `name` as a dense tensor on `device`.

    A dense tensor whose dtype is in `_KERNEL_DTYPES` is not copied. Any other dtype is converted to
    float32 or int64. A tensor on another device raises `ValueError` instead of being moved.
    """
    if not isinstance(value, Tensor):
        value = _convert_array_like(name, value).to(device)
    if value.device != device:
        raise ValueError(
            f"`{name}` is on {value.device}, but the metric is on {device}. Move one of them with "
            "`.to(device)`. A metric that is an attribute of a module moves with the module."
        )
    # A subclass that overrides `__torch_dispatch__` may have no memory that a kernel can read.
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ or value.is_nested:
        type_name = "nested tensor" if value.is_nested else type(value).__name__
        raise TypeError(
            f"`{name}` must be a plain strided tensor, but got a {type_name}. Pad ragged data and "
            "use `ignore_index`. A DTensor is accepted only together with DTensor `preds`."
        )
    if value.is_complex() or value.is_quantized:
        raise TypeError(
            f"`{name}` must hold floats, integers or bools, but has dtype {value.dtype}."
        )
    # `resolve_neg` applies a pending lazy negation, since kernels read the memory directly.
    tensor: Tensor = value.detach().to_dense().as_subclass(Tensor).resolve_neg()
    if tensor.dtype in _KERNEL_DTYPES:
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _convert_array_like(name: str, value: Any) -> Tensor:
    if np.ma.is_masked(value):
        raise TypeError(
            f"`{name}` is a masked array, but must be an unmasked array. Pass its mask as "
            "`sample_weight=~mask`."
        )
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(tuple(value))
        array = np.asarray(value)
        if array.dtype == object:  # This is common for a column of a data frame.
            array = np.array(array.tolist())
        # torch shares only writable memory in native byte order, with no negative strides. The
        # flags require a C-contiguous, writable and aligned array.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))
    except (TypeError, ValueError, RuntimeError) as error:
        received = " ".join(f"{value!r:.60}".split())  # An array's repr can span several lines.
        raise TypeError(
            f"`{name}` must be a tensor, an array or an evenly nested list of numbers, but got "
            f"{type(value).__name__}: {received}. Encode class names as integers, take the logits "
            "out of a model's output, and pass one batch at a time."
        ) from error

"""The types of a metric's value, and conversions of such values."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import CPU, Array

_CONTAINER_TYPES = (list, tuple)
_NUMPY_TYPES = (np.ndarray, np.generic)


class OutputType(Enum):
    """The category of the value that `compute` returns, which determines how it is logged."""

    SCALAR = auto()
    VECTOR = auto()
    """A tensor with one axis, or a named tuple of scalars. It is logged entry by entry."""
    TABLE = auto()
    """Any other value that is cheap to evaluate on every batch, such as a confusion matrix.

    It is logged only if it has named fields, with one key per field and class.
    """
    CURVE = auto()
    """The points of a curve, such as a ROC curve.

    It is neither logged, nor evaluated by the `forward` of a metric collection.
    """


class Interval(NamedTuple):
    """The lower and upper bounds of a confidence interval."""

    low: Tensor
    high: Tensor


class Comparison(NamedTuple):
    """A paired test and interval of `difference`, the first model's value minus the second's."""

    difference: Tensor
    statistic: Tensor
    """The test statistic."""
    p_value: Tensor
    low: Tensor
    """The lower bound of the confidence interval of `difference`."""
    high: Tensor
    """The upper bound of that interval."""


def map_tensors(function: Callable[[Array], Array], value: Any) -> Any:
    """Apply `function` to every array in `value`, which may nest named tuples and lists."""
    if not isinstance(value, _CONTAINER_TYPES):
        return function(value)
    parts = [map_tensors(function, part) for part in value]
    return parts if isinstance(value, list) else type(value)(*parts)


def stack_values(values: Sequence[Any]) -> Any:
    """Stack arrays along a new first axis. Named tuples of arrays are stacked field by field."""
    if not isinstance(values[0], tuple):
        return xp.stack(values)
    return type(values[0])(*map(stack_values, zip(*values, strict=True)))


def cast_to_float32(value: Any) -> Any:
    """Cast the floating-point tensors in `value` to float32."""
    return map_tensors(_cast_tensor_to_float32, value)


def _cast_tensor_to_float32(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    return tensor.float() if dtype.is_floating_point and dtype is not torch.float32 else tensor


def convert_to_tensors(
    value: Any, device: torch.device, copy: bool = True, to_float32: bool = False
) -> Any:
    """Convert the value of a formula to tensors on `device`.

    Args:
        value: An array, or nested named tuples and lists of arrays.
        device: The device of the result.
        copy: Whether to copy tensors, which may alias the state. NumPy arrays are always copied.
        to_float32: Whether to cast floating-point NumPy arrays to float32 while copying them.

    Returns:
        The same structure, with a tensor in place of each array.
    """
    if isinstance(value, _CONTAINER_TYPES):
        convert = partial(convert_to_tensors, device=device, copy=copy, to_float32=to_float32)
        return map_tensors(convert, value)
    # `isinstance(value, Tensor)` is slow, so NumPy values are ruled out first.
    if not isinstance(value, _NUMPY_TYPES) and isinstance(value, Tensor):
        return value.to(device, copy=copy)
    dtype = np.float32 if to_float32 and np.result_type(value).kind == "f" else None
    tensor = torch.from_numpy(np.array(value, dtype, order="C"))
    return tensor if device is CPU else tensor.to(device)

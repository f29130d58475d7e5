"""Array operations that accept both NumPy arrays and torch tensors.

On the CPU, formulas read state through NumPy, where an operation on a small array costs a third of
torch's. On other devices they get tensors, so the host need not synchronize. Operators, indexing
and the methods `sum`, `any`, `cumsum`, `clip`, `argmax`, `reshape` and `tolist` behave alike on
both. This module, imported as `xp`, provides the other operations, under NumPy's or torch's names.
Axes default to the last.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

type Array = Any
"""A NumPy array or scalar, or a tensor."""
Function = Callable[..., Array]
CPU = torch.device("cpu")
# Maps a constant tensor to a dict of its copies by device.
_DEVICE_COPIES = WeakTensorKeyDictionary()

ignore_floating_point_errors = np.errstate(all="ignore")
"""Decorator for code that evaluates formulas, which rely on 0/0 and inf without NumPy warnings."""


def to_backend_array(tensor: Tensor) -> Array:
    """Return a NumPy view of a CPU tensor, or the tensor itself on any other device."""
    return tensor.numpy() if tensor.is_cpu else tensor


def convert_like(values: Any, like: Array) -> Array:
    """Convert numbers, an array or a tensor to the array library and device of `like`."""
    values = values if isinstance(values, Tensor) else np.asarray(values)
    return (
        torch.as_tensor(values, device=like.device)
        if isinstance(like, Tensor)
        else to_numpy(values)
    )


def convert_constant_like(tensor: Tensor, like: Array) -> Array:
    """Like `convert_like`, for a `tensor` that is never modified.

    Its copy on each device is cached, because copying synchronizes the host with the device.
    """
    if not isinstance(like, Tensor) or like.device == tensor.device:
        return convert_like(tensor, like)
    copies = _DEVICE_COPIES.setdefault(tensor, {})
    if like.device not in copies:
        copies[like.device] = tensor.to(like.device)
    return copies[like.device]


def to_numpy(values: Array) -> Array:
    """Convert `values` to a NumPy array. For a GPU tensor this synchronizes with the device."""
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def accept_numpy_arrays(function: Function) -> Function:
    """Wrap a function of tensors so that it also maps NumPy arrays to a NumPy array."""

    @wraps(function)
    def wrapper(first_argument: Array, *other_arguments: Any) -> Array:
        if isinstance(first_argument, Tensor):
            return function(first_argument, *other_arguments)
        converted_arguments = (
            torch.as_tensor(argument, device=CPU) if hasattr(argument, "ndim") else argument
            for argument in other_arguments
        )
        return function(torch.from_numpy(np.asarray(first_argument)), *converted_arguments).numpy()

    return wrapper


def _dispatch_by_type(numpy_function: Function, torch_function: Function) -> Function:
    """Return a function that calls `torch_function` if its first argument is a tensor.

    For any other first argument, it calls `numpy_function`.
    """
    return lambda x, *other_arguments: (
        torch_function if isinstance(x, Tensor) else numpy_function
    )(x, *other_arguments)


def _dispatch_reduction(numpy_function: Function, torch_function: Function) -> Function:
    """Like `_dispatch_by_type`, for a reduction along `axis`, which defaults to the last."""
    return lambda x, axis=-1: (torch_function if isinstance(x, Tensor) else numpy_function)(x, axis)


where = _dispatch_by_type(np.where, torch.where)
sign = _dispatch_by_type(np.sign, torch.sign)
sqrt = _dispatch_by_type(np.sqrt, torch.sqrt)
exp = _dispatch_by_type(np.exp, torch.exp)
log = _dispatch_by_type(np.log, torch.log)
log1p = _dispatch_by_type(np.log1p, torch.log1p)
isfinite = _dispatch_by_type(np.isfinite, torch.isfinite)
minimum = _dispatch_by_type(np.minimum, torch.clamp_max)
maximum = _dispatch_by_type(np.maximum, torch.clamp_min)
broadcast_to = _dispatch_by_type(np.broadcast_to, torch.broadcast_to)
double = _dispatch_by_type(lambda x: x.astype(np.float64, copy=False), Tensor.double)
long = _dispatch_by_type(lambda x: x.astype(np.int64), Tensor.long)
amax = _dispatch_reduction(np.maximum.reduce, torch.amax)
amin = _dispatch_reduction(np.minimum.reduce, torch.amin)
# `x == x` is false exactly where `x` is NaN.
nansum = _dispatch_reduction(lambda x, axis: np.where(x == x, x, 0.0).sum(axis), torch.nansum)
nanmean = _dispatch_reduction(lambda x, axis: nansum(x, axis) / (x == x).sum(axis), torch.nanmean)
flip = _dispatch_by_type(lambda x: x[..., ::-1], lambda x: x.flip(-1))
sort = _dispatch_by_type(np.sort, lambda x: x.sort().values)
unstack = _dispatch_by_type(lambda x: x.swapaxes(0, -2), lambda x: x.unbind(-2))
"""Split an array of at most three dimensions along its second-to-last axis."""
gather = _dispatch_by_type(
    lambda x, indices: x[np.arange(len(x))[:, None], indices],
    lambda x, indices: x.gather(1, indices),
)
"""Return `x[i, indices[i, j]]` for a 2-D array `x`, as `torch.gather` does along axis 1."""
count_nonzero = _dispatch_by_type(np.count_nonzero, torch.count_nonzero)
flatnonzero = _dispatch_by_type(np.flatnonzero, lambda x: x.flatten().nonzero()[:, 0])
"""Return the flat indices at which a mask is true."""
fill_nan = _dispatch_by_type(
    lambda x, value: np.where(x == x, x, value),
    lambda x, value: x.nan_to_num(value, torch.inf, -torch.inf),
)
"""`fill_nan(x, value)` replaces each NaN in `x` with `value`, and keeps infinities."""
erfc = accept_numpy_arrays(torch.erfc)
digamma = accept_numpy_arrays(torch.digamma)


def divide_to_float32(counts: Array, totals: Array) -> Array:
    """Return `counts / totals` in float32."""
    if isinstance(counts, Tensor):
        return (counts.double() / totals).float()
    if counts.dtype.kind == "f":  # Weighted counts may be outside the range of float32.
        return np.divide(counts, totals, out=np.empty(counts.shape, np.float32))
    # NumPy is several times slower if it converts the operands during the division.
    quotients = counts.astype(np.float32)
    quotients /= totals.astype(np.float32)
    return quotients


def argmax_rows(scores: Tensor) -> Tensor:
    """Return the index of the first maximum on the last axis, which is kept with size 1.

    On the CPU, NumPy's vectorized search is several times faster than torch's.
    """
    # NumPy has no bfloat16, so 16-bit scores use torch.
    if scores.is_cpu and scores.itemsize >= 4 and scores.stride(-1) == 1:
        return torch.from_numpy(scores.numpy(force=True).argmax(-1, keepdims=True))
    return scores.max(-1, keepdim=True).indices


def zeros(length: int, device: torch.device) -> Array:
    """Return a float64 vector of zeros: a NumPy array on the CPU, and a tensor elsewhere."""
    if device is CPU or device == CPU:  # The identity test is a fast path.
        return np.zeros(length)
    return torch.zeros(length, dtype=torch.float64, device=device)


def is_integer(values: Array) -> bool:
    if isinstance(values, Tensor):
        return not values.is_floating_point()
    return bool(np.issubdtype(values.dtype, np.integer))


def as_tensor(values: Array) -> Tensor:
    """Return a tensor that shares memory with `values`."""
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def empty(shape: Sequence[int], like: Array) -> Array:
    """Return an uninitialized float64 array in the array library and on the device of `like`."""
    return (
        like.new_empty(shape, dtype=torch.float64) if isinstance(like, Tensor) else np.empty(shape)
    )


def arange(length: int, like: Array) -> Array:
    """Return the integers in [0, length), in the array library and on the device of `like`."""
    return (
        torch.arange(length, device=like.device) if isinstance(like, Tensor) else np.arange(length)
    )


def concatenate(arrays: Sequence[Array], axis: int = -1) -> Array:
    return (
        torch.cat(list(arrays), axis) if isinstance(arrays[0], Tensor) else np.concat(arrays, axis)
    )


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Stack arrays of equal shape along a new `axis`, which must be 0 or negative."""
    if isinstance(arrays[0], Tensor):
        return torch.stack(list(arrays), axis)
    new_axis_index = None if axis == 0 else (..., None, *[slice(None)] * (-1 - axis))
    return np.concat([array[new_axis_index] for array in arrays], axis)


def compress(mask: Array, *arrays: Array) -> list[Array]:
    """Return the flattened elements of each array where `mask` is true, scanning `mask` once."""
    indices = flatnonzero(mask)
    return [array.take(indices) for array in arrays]


def diff(values: Array) -> Array:
    """Return the differences between consecutive elements on the last axis."""
    return values[..., 1:] - values[..., :-1]

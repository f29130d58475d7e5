"""A proxy for NumPy arrays that records a formula's operations in a trace."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.tracing.trace import Operation, Trace

_OPERATIONS = {getattr(np, operation.name.lower()): operation for operation in Operation}
# The ufuncs that have no `Operation`, expressed in those that have one. Booleans are 0 and 1.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    np.negative: lambda x: x * -1,
    np.power: lambda x, exponent: reduce(np.multiply, [x] * exponent),
    # This product would be wrong for a 1-D `matrix`, so `matrix[:, :]` raises for one.
    np.matmul: lambda x, matrix: (x[..., None] * matrix[:, :]).sum(-2),
    np.greater: lambda x, y: np.less(y, x),
    np.greater_equal: lambda x, y: np.less_equal(y, x),
    np.less_equal: lambda x, y: np.less(x, y) | np.equal(x, y),
    np.not_equal: lambda x, y: ~np.equal(x, y),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.bitwise_and: np.minimum,
    np.bitwise_or: np.maximum,
    np.invert: lambda x: x == 0,
}


class TracedArray(NDArrayOperatorsMixin):
    """An array whose elements are slots, the numbered float64 variables of a `Trace`.

    Indexing and concatenation rearrange slots and record nothing. All arithmetic is in float64.
    `dtype` is the type that a result is cast to when it is returned.
    """

    def __init__(self, trace: Trace, slots: Array, dtype: Any = np.float64) -> None:
        self.trace, self.slots, self.dtype = trace, slots, np.dtype(dtype)
        self.shape, self.ndim = slots.shape, slots.ndim

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, axis: int = 0) -> Any:
        if method == "reduce":
            return self._reduce_axis(ufunc, axis)
        if method != "__call__":
            return NotImplemented
        if ufunc in _DECOMPOSITIONS:
            return _DECOMPOSITIONS[ufunc](*operands)
        return self._record_instruction(ufunc, operands) if ufunc in _OPERATIONS else NotImplemented

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if kwargs:
            return NotImplemented
        if function is np.where:
            return self._record_instruction(function, args).astype(_get_result_dtype(args[1:]))
        if function is np.concat:
            slots = np.concat(list(map(self._get_slots, args[0])), *args[1:])
            return TracedArray(self.trace, slots, _get_result_dtype(args[0]))
        return (
            self._rearrange_slots(function, *args[1:])
            if function is np.broadcast_to
            else NotImplemented
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "A TracedArray has no values, so it cannot be converted to an array or a bool."
        )

    __bool__ = __array__

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> "TracedArray":
        return self._rearrange_slots(lambda slots: slots[index])

    @property
    def T(self) -> "TracedArray":  # noqa: N802
        return self._rearrange_slots(np.transpose)

    def reshape(self, *shape: Any) -> "TracedArray":
        return self._rearrange_slots(lambda slots: slots.reshape(*shape))

    def swapaxes(self, axis1: int, axis2: int) -> "TracedArray":
        return self._rearrange_slots(np.swapaxes, axis1, axis2)

    def astype(self, dtype: Any, copy: bool = True) -> "TracedArray":
        return TracedArray(self.trace, self.slots, dtype)

    def clip(self, lower_bound: float, upper_bound: float) -> Any:
        return np.minimum(np.maximum(self, lower_bound), upper_bound)

    def any(self, axis: int) -> Any:
        return ~(self == 0)._reduce_axis(np.minimum, axis)

    def argmax(self, axis: int) -> Any:
        """Return the first index of the maximum. As in NumPy, a NaN counts as the maximum."""
        values: Any = self._rearrange_slots(np.moveaxis, axis, -1)
        is_max = (values == values._reduce_axis(np.maximum, -1)[..., None]) | (values != values)
        indices: Any = np.where(is_max, np.arange(values.shape[-1]), math.inf)
        return indices._reduce_axis(np.minimum, -1).astype(np.int64)

    def sum(self, axis: int | tuple[int, ...], keepdims: bool = False) -> "TracedArray":
        total = self
        for reduced_axis in sorted(np.atleast_1d(axis) % self.ndim, reverse=True):
            total = total._reduce_axis(np.add, reduced_axis)
        return total._rearrange_slots(np.expand_dims, axis) if keepdims else total

    def _reduce_axis(self, operation: Any, axis: int) -> "TracedArray":
        """Reduce pairwise, so that the rounding error grows with the logarithm of the length.

        Adjacent elements are combined first, so each GPU thread block can reduce a contiguous range
        independently.
        """
        partial_results: Any = self._rearrange_slots(np.moveaxis, axis, 0)
        while paired_count := len(partial_results) // 2 * 2:
            partial_results = np.concat(
                [
                    operation(partial_results[:paired_count:2], partial_results[1:paired_count:2]),
                    partial_results[paired_count:],
                ]
            )
        return partial_results[0]  # type: ignore[no-any-return]

    def _rearrange_slots(self, function: Callable[..., Array], *arguments: Any) -> "TracedArray":
        """Apply an indexing or reshaping `function` to the slots, which records no instruction."""
        return TracedArray(self.trace, function(self.slots, *arguments), self.dtype)

    def _record_instruction(self, function: Any, operands: Any) -> "TracedArray":
        slots = list(map(self._get_slots, operands))
        return TracedArray(self.trace, self.trace.add_instruction(_OPERATIONS[function], slots))

    def _get_slots(self, values: Any) -> Array:
        """Return the slots of a `TracedArray`, or add other `values` to the trace as constants."""
        if isinstance(values, TracedArray):
            return values.slots
        return self.trace.add_constant(np.asarray(values, np.float64))


def _get_result_dtype(operands: Any) -> Any:
    """Return int64 if NumPy's type promotion gives that, and float64 otherwise."""
    dtypes = [
        operand.dtype if isinstance(operand, TracedArray) else operand for operand in operands
    ]
    return np.int64 if np.result_type(*dtypes) == np.int64 else np.float64

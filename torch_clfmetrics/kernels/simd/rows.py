"""Vectorized loops over a contiguous row, which LLVM does not auto-vectorize well."""

import math

from torch_clfmetrics.kernels.simd.elementary import exp
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    VECTOR_WIDTH,
    Value,
    Variable,
    for_range,
    get_lane_indices,
    maximum,
    splat,
    where,
)


def apply_exp(terms: Array, count: Value, rounding_constant: Value) -> Value:
    """Replace the first `count` elements of `terms` by their exponentials.

    Args:
        terms: An array of float64 values that are at most 0. It must extend to the next multiple of
            `VECTOR_WIDTH` after `count`, and those further elements are overwritten too.
        count: The number of elements.
        rounding_constant: A value to add to each result and subtract again, which rounds the result
            to the constant's precision. With 0, nothing is rounded.

    Returns:
        `count`, because an intrinsic must return a value.
    """
    for start in for_range(0, count, VECTOR_WIDTH):
        vector = terms.advance(start)
        vector.store_vector(exp(vector.load_vector()) + rounding_constant - rounding_constant)
    return count


def find_maximum(scores: Array, start: Value, width: Value, skipped_column: Value) -> Value:
    """Return, as a float64, the highest of the `width` scores from index `start`.

    NaNs and the score at `skipped_column` are ignored. `skipped_column=width` skips no column.
    """
    maxima = Variable(splat(-math.inf, FLOAT64 if scores.dtype == "float64" else FLOAT32))
    for first_column in for_range(0, width.to(INT64), VECTOR_WIDTH):
        columns = get_lane_indices() + first_column.to(INT32)
        is_included = (columns < width.to(INT32)) & (columns != skipped_column.to(INT32))
        vector = scores.advance(start + first_column).load_vector_clamped()
        maxima.set(maximum(where(is_included, vector, -math.inf), maxima))
    return maxima.reduce(maximum).to(FLOAT64)

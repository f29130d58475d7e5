"""The CPU implementation of `reference.logistic`, which reads each row once."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.kernels.cpu.calling import call_compiled
from torch_clfmetrics.kernels.reference.logistic import RegressionData
from torch_clfmetrics.kernels.simd.elementary import exp, log1p
from torch_clfmetrics.kernels.simd.intrinsics import create_intrinsic
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Value,
    Variable,
    for_range,
    get_lane_indices,
    maximum,
    minimum,
    splat,
    where,
)

# The loss, two elements of its negative gradient, and three of its Hessian.
_SUM_COUNT = 6


def compute_loss_and_derivatives(regression_data: RegressionData, coefficients: Tensor) -> Tensor:
    """See `reference.logistic.compute_loss_and_derivatives`."""
    sums = np.empty((_SUM_COUNT, coefficients.shape[1]))
    arrays = (np.ascontiguousarray(tensor.numpy()) for tensor in (*regression_data, coefficients))
    call_compiled(_sum_terms, *arrays, sums, *regression_data.signs.shape)
    return torch.from_numpy(sums)


def _emit_sums(
    log_odds: Array, signs: Array, weights: Array, coefficients: Array, sums: Array,
    class_count: Value, row_count: Value,
) -> Value:  # fmt: skip
    """Emit the loops that fill `sums`. All arrays are indexed as flat memory.

    Args:
        log_odds: (classes, rows): the predictor of each class's regression.
        signs: (classes, rows): 1 for a positive, and -1 for a negative.
        weights: (classes, rows): the weight of each row.
        coefficients: (2, classes): the slopes, then the intercepts.
        sums: The (`_SUM_COUNT`, classes) output.
        class_count: The number of classes.
        row_count: The number of rows of each class.

    Returns:
        An unused value, because `create_intrinsic` requires one.
    """
    for class_index in for_range(0, class_count):
        slope, intercept = coefficients[class_index], coefficients[class_count + class_index]
        totals = [Variable(splat(0, FLOAT64)) for _ in range(_SUM_COUNT)]
        for row in for_range(0, row_count, VECTOR_WIDTH):
            is_active = get_lane_indices() < minimum(row_count - row, VECTOR_WIDTH).to(INT32)
            predictor, sign, weight = (
                where(
                    is_active, array.advance(class_index * row_count + row).load_vector_clamped(), 0
                )
                for array in (log_odds, signs, weights)
            )
            margin = (predictor * slope + intercept) * sign
            # `exp` returns 0 for NaN, so add 0 * `margin` to propagate a NaN margin.
            less_likely_odds = exp(-abs(margin)) + 0 * margin
            more_likely_probability = 1 / (1 + less_likely_odds)
            residual = (
                where(margin < 0, 1, less_likely_odds) * more_likely_probability * weight * sign
            )
            curvature = (
                less_likely_odds * more_likely_probability * more_likely_probability * weight
            )
            cross_term = curvature * predictor
            loss = (maximum(-margin, 0) + log1p(less_likely_odds)) * weight
            # The loss, its negative gradient for the slope and the intercept, and the Hessian's
            # elements (slope, slope), (slope, intercept) and (intercept, intercept).
            terms = (
                loss,
                residual * predictor,
                residual,
                cross_term * predictor,
                cross_term,
                curvature,
            )
            for total, term in zip(totals, terms, strict=True):
                total.add(term)
        for index, total in enumerate(totals):
            sums[index * class_count + class_index] = total.sum()
    return row_count


_sum_terms_intrinsic = create_intrinsic(_emit_sums, numba.int64)


def _sum_terms(
    log_odds: Any,
    signs: Any,
    weights: Any,
    coefficients: Any,
    sums: Any,
    class_count: int,
    row_count: int,
) -> None:
    """Run the code that `_emit_sums` emits. Only compiled code can call an intrinsic."""
    _sum_terms_intrinsic(log_odds, signs, weights, coefficients, sums, class_count, row_count)


# Compile during the import. If that fails, `import_kernel_module` selects the reference instead.
_EMPTY_COEFFICIENTS = torch.empty(2, 0, dtype=torch.float64, device=CPU)
_EMPTY_ROWS = _EMPTY_COEFFICIENTS.T
compute_loss_and_derivatives(
    RegressionData(_EMPTY_ROWS, _EMPTY_ROWS.to(torch.int8), _EMPTY_ROWS), _EMPTY_COEFFICIENTS
)

# mypy: ignore-errors
"""Elementwise functions. Some keep the float32 precision that the GPU's approximations lose."""

import math

import triton
import triton.language as tl

INFINITY = tl.constexpr(math.inf)
_LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(math.log2(math.e))
# log2(e) minus its nearest float32 value.
_LOG2_E_RESIDUAL = tl.constexpr(1.92596298909109e-8)
# exp(-_UNDERFLOW_EXPONENT) underflows to 0 in float32.
_UNDERFLOW_EXPONENT = tl.constexpr(200.0)
# Multiplying by this scale makes every subnormal number a normal one.
_SUBNORMAL_SCALE = tl.constexpr(2.0**64)
_LOG_SUBNORMAL_SCALE = tl.constexpr(math.log(2.0**64))
# The number of terms of the series in `log1p_of_fraction`. It is enough for float32's precision.
_ATANH_TERM_COUNT = tl.constexpr(7)


@triton.jit
def fast_exp(exponent):
    """Return an approximate exp(`exponent`), for a nonpositive `exponent`.

    The relative error grows as `exponent` decreases. That is negligible in a sum that includes
    exp(0).
    """
    if exponent.dtype == tl.float64:
        return tl.exp(exponent)
    else:
        return tl.exp2(exponent * _LOG2_E)


@triton.jit
def precise_exp(exponent, residual=0.0):
    """Return exp(`exponent` + `residual`), for a nonpositive `exponent`.

    `residual` is the rounding error with which `exponent` was computed. It is ignored in float64.
    """
    if exponent.dtype == tl.float64:
        return tl.exp(exponent)
    else:
        exponent = tl.maximum(exponent, -_UNDERFLOW_EXPONENT)
        # A fused multiply-add recovers the rounding error of the change of base.
        base2_exponent = exponent * _LOG2_E
        base2_residual = tl.fma(exponent, _LOG2_E, -base2_exponent) + exponent * _LOG2_E_RESIDUAL
        power = tl.exp2(base2_exponent)
        return power + power * (base2_residual * _LN_2 + residual)


@triton.jit
def exp_of_difference(lower, upper):
    """Return exp(`lower` - `upper`), corrected for the subtraction's rounding by Knuth's TwoSum."""
    difference = lower - upper
    rounded_upper = lower - difference
    residual = (lower - (difference + rounded_upper)) + (rounded_upper - upper)
    return precise_exp(difference, tl.where(difference > -_UNDERFLOW_EXPONENT, residual, 0))


@triton.jit
def log(value):
    """Return the natural logarithm, also of subnormal numbers, which the GPU flushes to 0."""
    needs_scaling = value < 1 / _SUBNORMAL_SCALE
    logarithm = tl.log(tl.where(needs_scaling, value * _SUBNORMAL_SCALE, value))
    return tl.where(needs_scaling, logarithm - _LOG_SUBNORMAL_SCALE, logarithm)


@triton.jit
def log1p(value):
    """Return log(1 + `value`), corrected for the rounding error of the addition."""
    rounded_sum = 1 + value
    residual = value - (rounded_sum - 1)
    return tl.log(rounded_sum) + tl.where(residual == 0, 0, residual / rounded_sum)


@triton.jit
def log1p_of_fraction(value):
    """Return log(1 + `value`) for `value` in [0, 1], faster than `log1p`.

    In float32 it evaluates the Taylor series of 2 * atanh(`value` / (2 + `value`)).
    """
    if value.dtype == tl.float64:
        return log1p(value)
    else:
        ratio = value / (2 + value)
        series = tl.zeros_like(ratio) + 2 / (2 * _ATANH_TERM_COUNT - 1)
        for degree in tl.static_range(2 * _ATANH_TERM_COUNT - 3, 0, -2):
            series = series * (ratio * ratio) + 2 / degree
        return series * ratio


@triton.jit
def maximum_with_nan(left, right):
    """Return the elementwise maximum, which is NaN where either operand is NaN."""
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def validate_index(values, count):
    """Convert `values` to int32 indices in [0, `count`).

    Returns:
        The indices, with 0 for each invalid value, and the mask of the valid values.
    """
    if values.dtype.is_floating():
        is_valid = (values >= 0) & (values.to(tl.float64) < count) & (tl.floor(values) == values)
    else:
        is_valid = (values >= 0) & (values.to(tl.int64) < count)
    return tl.where(is_valid, values, 0).to(tl.int32), is_valid


@triton.jit
def weight_loss(weight, loss):
    """Return `weight` * `loss`, where a weight of 0 also cancels an infinite loss."""
    return tl.where(weight > 0, weight * loss, 0)


@triton.jit
def compute_hinge_loss(margin, squared):
    """Return max(1 - `margin`, 0), or its square if `squared`.

    A NaN margin is the difference of two equal infinite scores, so it counts as a margin of 0.
    """
    loss = tl.maximum(1 - tl.where(margin == margin, margin, 0), 0)
    return loss * loss if squared else loss


@triton.jit
def reduce_any(mask):
    """Return a scalar: whether any element of the block `mask` is true."""
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def get_loop_bound(condition, bound):
    """Return `bound` if `condition` is true, and otherwise 0, which skips the loop.

    It replaces an `if` around the loop, which can crash Triton 3.6.
    """
    return tl.where(condition, bound, 0)


@triton.jit
def is_ignore_index(config, values):
    """Return where `values` equal the `task.ignore_index` of the `KernelConfig` `config`.

    The comparison is in 64 bits, because in uint8, -100 equals 156.
    """
    if config.task.ignore_index is None:
        return tl.full(values.shape, 0, tl.int1)
    else:
        wide_dtype: tl.constexpr = tl.float64 if values.dtype.is_floating() else tl.int64
        return values.to(wide_dtype) == tl.full((), config.task.ignore_index, wide_dtype)

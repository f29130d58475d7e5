"""Vectorized exp and log, because those of the C math library are scalar.

The rounding error of a result affects at most its last two significant decimal digits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_clfmetrics.kernels.simd.values import FLOAT32, INT32, INT64, Value, maximum, where


class _FloatFormat(NamedTuple):
    """The bit layout of an IEEE 754 type, and the approximations that reach its precision."""

    integer_type: Any
    """The integer type of the same width."""
    mantissa_bits: int
    exponent_bias: int
    exp_coefficients: Sequence[float]
    """The polynomial for e^r with |r| <= ln(2) / 2, starting with the constant term."""
    log_term_count: int
    """The number of terms of the atanh series in `_compute_log_of_normal`."""


_FLOAT32_FORMAT = _FloatFormat(
    integer_type=INT32,
    mantissa_bits=23,
    exponent_bias=127,
    # The minimax polynomial of degree 5 that equals 1 at 0. Its relative error is 1e-7.
    exp_coefficients=(1, 0.999999706, 0.499991473, 0.166676387, 0.0418982302, 0.00829025901),
    log_term_count=5,
)
_FLOAT64_FORMAT = _FloatFormat(
    integer_type=INT64,
    mantissa_bits=52,
    exponent_bias=1023,
    exp_coefficients=[1 / math.factorial(n) for n in range(13)],  # The Taylor series.
    log_term_count=10,
)


def _get_float_format(x: Value) -> _FloatFormat:
    return _FLOAT32_FORMAT if x.type == FLOAT32 else _FLOAT64_FORMAT


def exp(x: Value) -> Value:
    """Compute e^x for x <= 0, as 2^k e^r with an integer k and |r| <= ln(2) / 2.

    The result is 0 if x is NaN, or if 2^k is subnormal.
    """
    float_format = _get_float_format(x)
    # At this lower bound the biased exponent of 2^k is 0, so the bits of 2^k are those of 0.0.
    x = maximum(x, -float_format.exponent_bias * math.log(2))
    # Adding this constant rounds x / ln(2) to the integer k, and leaves the biased exponent of 2^k
    # in the low bits of the sum.
    rounding_constant = 1.5 * 2.0**float_format.mantissa_bits + float_format.exponent_bias
    rounded = x * math.log2(math.e) + rounding_constant
    reduced_argument = x - (rounded - rounding_constant) * math.log(2)
    power_of_two = (rounded.view(float_format.integer_type) << float_format.mantissa_bits).view(
        x.type
    )
    return _evaluate_polynomial(reduced_argument, float_format.exp_coefficients) * power_of_two


def log1p(x: Value) -> Value:
    """Compute log(1 + x) for finite x >= 0."""
    return _compute_log_of_normal(1 + x, x)


def log1p_of_fraction(x: Value) -> Value:
    """Compute log(1 + x) for 0 <= x <= 1, as 2 atanh(x / (x + 2)).

    In this range, a longer series is faster than splitting off the exponent as `log1p` does.
    """
    # The atanh argument is at most 1/3, for which these term counts reach the type's precision.
    term_count = 7 if x.type == FLOAT32 else 16
    return _compute_twice_atanh(x / (x + 2), term_count)


def log(x: Value, x_minus_one: Value | None = None) -> Value:
    """Compute log(x) for finite x >= 0. Pass `x_minus_one` if it is more accurate than x - 1."""
    float_format = _get_float_format(x)
    is_subnormal = x < 2.0 ** (1 - float_format.exponent_bias)
    normalized = where(is_subnormal, x * 2.0**float_format.mantissa_bits, x)
    result = _compute_log_of_normal(normalized, x - 1 if x_minus_one is None else x_minus_one)
    result = where(is_subnormal, result - float_format.mantissa_bits * math.log(2), result)
    return where(x > 0, result, -math.inf)


def log_ratio(x: Value, y: Value) -> Value:
    """Compute log(x / y) for normal floats x, y > 0, with one division and no overflow.

    Subtracting their bits as integers gives a k for which s = 2^k y is within a factor of 1.51 of
    x. The result is k ln 2 + 2 atanh((x - s) / (x + s)).
    """
    integer_type, mantissa_bits, _, _, term_count = _get_float_format(x)
    # Adding half of the exponent's lowest bit rounds k to the nearest integer.
    bits_difference = x.view(integer_type) - y.view(integer_type) + 2 ** (mantissa_bits - 1)
    scaled_y = (y.view(integer_type) + (bits_difference & -(2**mantissa_bits))).view(x.type)
    exponent: Value = (bits_difference >> mantissa_bits).to(INT32).to(x.type)
    # The atanh argument has a wider range than in `_compute_log_of_normal`, so use one more term.
    log_mantissa = _compute_twice_atanh((x - scaled_y) / (x + scaled_y), term_count + 1)
    return log_mantissa + exponent * math.log(2)


def _compute_log_of_normal(x: Value, x_minus_one: Value) -> Value:
    """Compute log(x) for a normal (not subnormal) float.

    With x = 2^k m and m within a factor of sqrt(2) of 1, it is k ln 2 + 2 atanh((m - 1) / (m + 1)).
    If k is 0, `x_minus_one` is used as m - 1, because it may be more accurate.
    """
    float_format = _get_float_format(x)
    exponent = (
        (x * math.sqrt(2)).view(float_format.integer_type) >> float_format.mantissa_bits
    ) - float_format.exponent_bias
    mantissa = (x.view(float_format.integer_type) - (exponent << float_format.mantissa_bits)).view(
        x.type
    )
    x_minus_one = where(exponent == 0, x_minus_one, mantissa - 1)
    log_mantissa = _compute_twice_atanh(
        x_minus_one / (x_minus_one + 2), float_format.log_term_count
    )
    return log_mantissa + exponent.to(INT32).to(x.type) * math.log(2)


def _compute_twice_atanh(x: Value, term_count: int) -> Value:
    """Compute 2 atanh(x) = log((1 + x) / (1 - x)) from `term_count` terms of its Taylor series."""
    return x * _evaluate_polynomial(x * x, [2 / (2 * n + 1) for n in range(term_count)])


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Apply Horner's method to `coefficients`, which start with the constant term."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Fixed-point sums for deterministic mode, which do not depend on the order of the atomics.

Deterministic mode is the one that `torch.use_deterministic_algorithms` enables.

Every float64 is an integer multiple of 2^-1088, which is (2^32)^-34, and has at most three nonzero
digits in base 2^32.

An accumulator element has one int64 word per digit that its terms can reach, and integer addition
is associative. The upper 31 bits of a word hold the carries. All terms are nonnegative.
"""

import math

import torch
import triton
import triton.language as tl

_BITS_PER_DIGIT = 32
# The digit whose lowest bit has the value 1. Digit 0 then starts below the smallest float64.
_UNITS_DIGIT = 34
# The partial sum of a program (a thread block) has fewer than 2 ** _PARTIAL_SUM_BITS terms.
_PARTIAL_SUM_BITS = 31

COUNT_DIGITS = range(_UNITS_DIGIT, _UNITS_DIGIT + 1)
"""The single digit of an unweighted count, whose word holds the count itself."""
FLOAT64_DIGITS = range(_UNITS_DIGIT + 1024 // _BITS_PER_DIGIT + 1)
"""The digits for any float64, including infinity, whose bits are read as 2^1024."""

# A `triton.jit` function can read a global only if it is a `tl.constexpr`.
_DIGIT_BITS, _UNITS_INDEX = tl.constexpr(_BITS_PER_DIGIT), tl.constexpr(_UNITS_DIGIT)
_DIGIT_MASK = tl.constexpr(2**_BITS_PER_DIGIT - 1)
# The IEEE 754 format of a float64.
_FRACTION_BITS, _EXPONENT_MASK, _EXPONENT_BIAS = map(tl.constexpr, (52, 2**11 - 1, 1023))


def get_sum_digits(dtype: torch.dtype) -> range:
    """Return the digits that a program's sum of finite `dtype` values can reach."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        min_value, max_value = limits.smallest_normal * limits.eps, limits.max
    else:
        min_value, max_value = 1, torch.iinfo(dtype).max
    lowest_bit = math.floor(math.log2(min_value))
    highest_bit = math.ceil(math.log2(max_value)) + _PARTIAL_SUM_BITS
    stop = min(_UNITS_DIGIT + highest_bit // _BITS_PER_DIGIT + 1, FLOAT64_DIGITS.stop)
    return range(_UNITS_DIGIT + lowest_bit // _BITS_PER_DIGIT, stop)


@triton.jit
def atomic_add_fixed_point(accumulator, words_ptr, digit_stride, value):
    """Atomically add a block of float64 values to fixed-point elements.

    Args:
        accumulator: The `AccumulatorConfig`, whose `digits` are those that each element stores.
        words_ptr: For each value, a pointer to the int64 word of its element's first digit.
        digit_stride: The distance in words between consecutive digits of one element.
        value: The nonnegative values.
    """
    if accumulator.words_per_element == 1:  # The digits are `COUNT_DIGITS`.
        tl.atomic_add(words_ptr, value.to(tl.int64), value != 0, sem="relaxed")
    else:
        bits = value.to(tl.int64, bitcast=True)
        exponent = (bits >> _FRACTION_BITS).to(tl.int32) & _EXPONENT_MASK
        significand = bits & ((1 << _FRACTION_BITS) - 1)
        # A normal number has an implicit leading 1.
        significand += (exponent > 0).to(tl.int64) << _FRACTION_BITS
        lowest_bit = tl.maximum(exponent, 1) - _EXPONENT_BIAS - _FRACTION_BITS
        lowest_bit += _UNITS_INDEX * _DIGIT_BITS
        shift = (lowest_bit % _DIGIT_BITS).to(tl.int64)
        words_ptr += (lowest_bit // _DIGIT_BITS - accumulator.first_digit) * digit_stride
        digit = (significand << shift) & _DIGIT_MASK
        higher_bits = significand >> (_DIGIT_BITS - shift)
        # Only a digit whose value is 0 can lie outside `accumulator.digits`. Such digits are masked
        # out, so no atomic is out of bounds.
        for digit_offset in range(3):  # A significand of 53 bits spans at most three digits.
            tl.atomic_add(words_ptr + digit_offset * digit_stride, digit, digit != 0, sem="relaxed")
            digit, higher_bits = higher_bits & _DIGIT_MASK, higher_bits >> _DIGIT_BITS


@triton.jit
def convert_to_float(words, digit_index):
    """Return the float64 value of `words` at `digit_index`.

    `words` is multiplied twice by the square root of the digit's scale. Unlike the scale itself,
    that root is a normal float64 even for the lowest and the highest digit.
    """
    exponent = (digit_index - _UNITS_INDEX) * (_DIGIT_BITS // 2) + _EXPONENT_BIAS
    sqrt_scale = (exponent.to(tl.int64) << _FRACTION_BITS).to(tl.float64, bitcast=True)
    return words.to(tl.float64) * sqrt_scale * sqrt_scale

"""Decode a vector of targets of any dtype into labels and validity masks.

An int64 is processed as two int32 *words*: its low 32 bits and its high 32 bits.
"""

from typing import NamedTuple

from torch_clfmetrics.kernels.cpu.partition import Partition
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    INT64,
    Operand,
    Value,
    constant,
    where,
)


class DecodedTargets(NamedTuple):
    """The labels and masks of one vector of targets."""

    labels: Value
    """The int32 class indices. They are in range, except in invalid lanes under `fast_path`."""
    is_valid: Value
    """The lanes with a valid target."""
    is_soft: Value | None = None
    """The lanes with a target strictly between 0 and 1, or None if there can be none."""
    is_ignored: Value | None = None
    """For targets with one value per class, the lanes to ignore."""
    binary_target: Value | None = None
    """For binary and multilabel float targets: a boolean or, if it may be soft, the float."""
    target_sum: Value | None = None
    """For targets with one value per class, the sum over each row."""


def decode_targets(partition: Partition, target: Value, fast_path: bool) -> DecodedTargets:
    """Decode a vector that has one value per target.

    Args:
        partition: Supplies the task and its class count.
        target: Class indices, or binary targets that may be soft.
        fast_path: Whether to assume hard binary targets, and mark any other value as invalid.
    """
    if fast_path:
        return _decode_hard_binary(target)
    if target.is_float and not partition.specialization.is_multiclass:
        return _decode_soft_binary(target)
    return DecodedTargets(
        *to_indices(target, partition.class_count if partition.specialization.is_multiclass else 2)
    )


def _decode_hard_binary(target: Value) -> DecodedTargets:
    if target.is_float:
        is_positive = target == 1
        return DecodedTargets(
            is_positive.to(INT32), is_positive | (target == 0), binary_target=is_positive
        )
    low_word, high_word = target.split_words() if target.type == INT64 else (target, 0)
    # The target is 0 or 1 if no bit other than the lowest is set.
    return DecodedTargets(low_word, ((low_word & -2) | high_word) == 0)


def _decode_soft_binary(target: Value) -> DecodedTargets:
    is_valid, is_soft = (target >= 0) & (target <= 1), (target > 0) & (target < 1)
    return DecodedTargets(
        (target == 1).to(INT32), is_valid, is_soft=is_soft, binary_target=where(is_valid, target, 0)
    )


def to_indices(values: Value, index_count: Operand) -> tuple[Value, Value]:
    """Return `values` as int32 indices, with 0 if invalid, and the mask of the valid lanes.

    A value is valid if it is an integer in [0, `index_count`).
    """
    if values.is_float:
        values = values.to(FLOAT64)
        is_valid = (values >= 0) & (values < index_count) & (values.floor() == values)
        return where(is_valid, values, 0).to(INT32), is_valid
    low_word, high_word = values.split_words() if values.type == INT64 else (values, 0)
    # The value is a nonnegative int32 if `high_word` and the sign bit of `low_word` are 0.
    # Adding `index_count` to the constant 0 converts a Python integer to a `Value`.
    is_valid = (((low_word >> 31) | high_word) == 0) & (
        low_word < (constant(0, INT32) + index_count).to(INT32)
    )
    return where(is_valid, low_word, 0), is_valid


def compare_with_label(values: Value, label: Value) -> Value:
    """Return the lanes of `values` that equal the int64 scalar `label`."""
    if values.type != INT64:
        return values == label.to(values.type)
    low_word, high_word = values.split_words()
    return (low_word == label.to(INT32)) & (high_word == (label >> 32).to(INT32))

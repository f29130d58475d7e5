"""Dense multiclass targets, which have one value per class and are one-hot or soft.

Here y is a class's target, and p is its predicted probability. The *scan* is `scan.scan_rows`,
which has already reduced each row's scores to their maximum and a few sums. A row's *remainder* is
all classes but its top (highest-scoring) class.
"""

import math
from functools import partial, reduce
from operator import or_
from typing import Any

from torch_clfmetrics.kernels.cpu.labels import DecodedTargets, compare_with_label, to_indices
from torch_clfmetrics.kernels.cpu.partition import BlockedSum, Partition, VectorIndex
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.elementary import exp, log, log1p
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Value,
    Variable,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE

# Bit flags for a row's values: outside [0, 1], strictly between 0 and 1, or `ignore_index`.
_OUT_OF_RANGE_FLAG, _FRACTIONAL_FLAG, _IGNORED_FLAG = 1, 2, 4
# A squared error is accurate to six digits if the float32 terms that cancel in it are at most this
# many times larger than it.
_MAX_CANCELLATION_RATIO = 4
# A squared error below this value is recomputed in float64. It depends on logits far below the
# maximum, for which logit - maximum has too much rounding error in float32.
_MIN_FLOAT32_SQUARED_ERROR = 1e-3


def decode_dense_targets(partition: Partition, vector_index: VectorIndex) -> DecodedTargets:
    """Decode the dense targets of the rows at `vector_index`."""
    float_type = partition.get_compute_type("target")

    def read_row(row: VectorIndex) -> list[Value]:
        """Return the class whose target is 1 (or else 0), the bit flags, and the sum of y."""
        label, has_ignore_index = Variable(splat(0, INT32)), Variable(splat(0, INT32))
        min_product, max_product = Variable(splat(0, float_type)), Variable(splat(0, float_type))
        target_sum = BlockedSum(float_type, row)
        for location in partition.iterate_columns_blocked(row, target_sum):
            raw_target = y = partition.load("target", location)
            if not partition.has_float_targets:
                binary_label, is_valid = to_indices(raw_target, 2)
                y = where(is_valid, binary_label, -1).to(float_type)
            y = where(location.active_mask, y, 0) if row.along_columns else y
            # y (1 - y) is positive in (0, 1) and negative outside [0, 1]. A NaN is detected because
            # it propagates to `target_sum`.
            product = y - y * y
            min_product.set(minimum(product, min_product))
            max_product.set(maximum(product, max_product))
            if partition.specialization.has_ignore_index:
                has_ignore_index.flag_lanes(
                    (product < 0)
                    & compare_with_label(raw_target, partition.arguments["ignore_index"])
                )
            label.set(maximum(where(y == 1, location.class_indices, 0), label))
            target_sum.add(y)
        flag_masks = {
            _OUT_OF_RANGE_FLAG: min_product < 0,
            _FRACTIONAL_FLAG: max_product > 0,
            _IGNORED_FLAG: has_ignore_index != 0,
        }
        flags = reduce(or_, (where(mask, splat(bit, INT32), 0) for bit, mask in flag_masks.items()))
        return [row.reduce_row(label, maximum), row.reduce_row(flags, or_), target_sum.total]

    labels, row_flags, target_sum = partition.map_rows(
        vector_index, vector_index.active_mask, read_row, [INT32, INT32, FLOAT64]
    )
    # A sum that is NaN or not 1 also sets `_OUT_OF_RANGE_FLAG`, whose value is 1.
    row_flags |= (~(abs(target_sum - 1) <= SUM_TOLERANCE)).to(INT32)
    # Clamp `ignore_index`, so that truncating it to int32 cannot produce a valid class.
    ignored_class = minimum(
        maximum(partition.arguments["ignore_index"], -1), partition.class_count
    ).to(INT32)
    is_ignored = ((row_flags & _IGNORED_FLAG) != 0) | ((row_flags == 0) & (labels == ignored_class))
    is_soft = (row_flags & _FRACTIONAL_FLAG) != 0 if partition.has_float_targets else None
    return DecodedTargets(
        labels, (row_flags & _OUT_OF_RANGE_FLAG) == 0, is_soft, is_ignored, target_sum=target_sum
    )


def compute_soft_losses(targets: TargetVector, scanned_rows: Any) -> list[Value]:
    """Compute the losses of the rows that have soft targets.

    Args:
        targets: The targets of one vector of rows.
        scanned_rows: The scan's results for the same rows, as a `multiclass._ScannedRows`.

    Returns:
        The log loss and the squared error. Lanes without a usable soft target are arbitrary.
    """
    partition, mask = targets.partition, targets.is_soft & targets.usable
    if not scanned_rows.soft_sums:  # The scan sums soft targets only for logits.
        return _compute_losses_in_float64(partition, targets.vector_index, mask, scanned_rows)
    assert targets.target_sum is not None
    # The sums of y * (maximum - score), y * exp(score - maximum) and y^2, without the top class.
    unnormalized_loss, cross_sum, target_square_sum = scanned_rows.soft_sums
    remainder_sum = scanned_rows.remainder_sum.to(FLOAT64)
    top_class_target = partition.gather("target", targets.vector_index, scanned_rows.top_class)
    softmax_scale = 1 / (1 + remainder_sum)
    # The squared error is the top class's (p - y)^2, plus sum(p^2 + y^2 - 2 p y) over the others.
    square_sum = (
        scanned_rows.remainder_square_sum * softmax_scale * softmax_scale + target_square_sum
    )
    remainder_probability = remainder_sum * softmax_scale
    top_residual = 1 - top_class_target.to(FLOAT64) - remainder_probability
    squared_error = (
        maximum(square_sum - 2 * cross_sum * softmax_scale, 0) + top_residual * top_residual
    )
    log_loss = unnormalized_loss + targets.target_sum * log1p(remainder_sum)
    is_inaccurate = ~(log_loss < math.inf)
    if partition.specialization.recomputes_squared_error:
        # Cancellation amplifies the terms' rounding error relative to the result. If all lanes add
        # to one sum, the rounding error only has to be small relative to their mean squared error.
        reference_error = squared_error
        if targets.lanes_share_sum:
            reference_error = maximum(
                where(mask & (scanned_rows.max_score < math.inf), squared_error, 0).sum()
                / VECTOR_WIDTH,
                squared_error,
            )
        term_magnitude = square_sum + remainder_probability * remainder_probability
        is_inaccurate |= term_magnitude > _MAX_CANCELLATION_RATIO * reference_error
        is_inaccurate |= reference_error < _MIN_FLOAT32_SQUARED_ERROR
    is_inaccurate &= mask
    recomputed_losses = _compute_losses_in_float64(
        partition, targets.vector_index, is_inaccurate, scanned_rows
    )
    return list(map(partial(where, is_inaccurate), recomputed_losses, (log_loss, squared_error)))


def _compute_losses_in_float64(
    partition: Partition, vector_index: VectorIndex, mask: Value, scanned_rows: Any
) -> list[Value]:
    """Recompute the log loss and squared error of the rows in `mask` in float64.

    For logits, the residuals p - y use the less precise `scanned_rows.softmax_scale`, and
    `_renormalize_losses` corrects their sum afterwards. That saves a pass over the classes.
    """

    def compute_row_losses(
        row: VectorIndex,
        max_score: Value,
        top_class: Value,
        softmax_scale: Value,
        remainder_square_sum: Value,
    ) -> list[Value]:
        log_loss, squared_error, target_sum, remainder_sum, cross_sum, top_class_target = (
            Variable(splat(0, FLOAT64)) for _ in range(6)
        )
        for location in partition.iterate_columns(row):
            scores = partition.load("preds", location)
            y = where(location.active_mask, partition.load("target", location), 0)
            is_remainder = location.active_mask & (location.class_indices != top_class)
            if partition.specialization.from_logits:
                negative_log_p = max_score.to(FLOAT64) - scores
                exponentials = where(is_remainder, exp(-negative_log_p), 0)
                residual = exponentials * softmax_scale - where(is_remainder, y, 0)
                for total, term in (
                    (target_sum, y),
                    (remainder_sum, exponentials),
                    (cross_sum, residual * exponentials),
                ):
                    total.add(term)
                top_class_target.add(where(is_remainder, 0, y))
            else:
                negative_log_p = -log(scores).to(FLOAT64)
                residual = where(location.active_mask, scores.to(FLOAT64) - y, 0)
            log_loss.add(where(y > 0, negative_log_p * y, 0))
            squared_error.add(residual * residual)
        sums = [
            row.reduce_row(lane_sums)
            for lane_sums in (
                log_loss,
                squared_error,
                target_sum,
                remainder_sum,
                cross_sum,
                top_class_target,
            )
        ]
        return (
            _renormalize_losses(softmax_scale, remainder_square_sum, *sums)
            if partition.specialization.from_logits
            else sums[:2]  # The log loss and the squared error.
        )

    row_values = (
        scanned_rows.max_score,
        scanned_rows.top_class,
        scanned_rows.softmax_scale,
        scanned_rows.remainder_square_sum,
    )
    return partition.map_rows(
        vector_index, mask, compute_row_losses, [FLOAT64, FLOAT64], *row_values
    )


def _renormalize_losses(
    softmax_scale: Value, remainder_square_sum: Value, *sums: Value
) -> list[Value]:
    """Return the log loss and squared error under the float64 softmax normalization.

    Let e = exp(score - maximum) and r = e * `softmax_scale` - y, with e = r = 0 for the top class.

    Args:
        softmax_scale: The scan's less precise 1 / (1 + sum(e)).
        remainder_square_sum: The scan's sum of e^2.
        *sums: The float64 sums of y * (maximum - score), r^2, y, e and r * e, followed by the top
            class's y.
    """
    log_loss, squared_error, target_sum, remainder_sum, cross_sum, top_class_target = sums
    scale_correction = 1 / (1 + remainder_sum) - softmax_scale
    top_residual = 1 - top_class_target - remainder_sum / (1 + remainder_sum)
    # Expand sum((r + scale_correction * e)^2).
    squared_error = maximum(
        squared_error
        + scale_correction * (2 * cross_sum + scale_correction * remainder_square_sum),
        0,
    )
    return [
        log_loss + target_sum * log1p(remainder_sum),
        squared_error + top_residual * top_residual,
    ]

"""Multiclass targets that are another model's scores."""

import math

from torch_clfmetrics.kernels.cpu.labels import DecodedTargets
from torch_clfmetrics.kernels.cpu.partition import BlockedSum, Partition, VectorIndex
from torch_clfmetrics.kernels.cpu.scan import find_max_score
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.elementary import exp, log, log_ratio
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    Value,
    Variable,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE

# Multiplying by this makes every subnormal float64 normal.
_SUBNORMAL_SCALE = 2.0**64


def decode_model_targets(partition: Partition, vector_index: VectorIndex) -> DecodedTargets:
    """Decode each row's label as the argmax of its target scores. Ties go to the lowest class."""
    float_type = partition.get_compute_type("target")

    def is_distribution(row: VectorIndex) -> Value:
        """Return whether the row's target scores are nonnegative and sum to 1."""
        score_sum, min_score = BlockedSum(float_type, row), Variable(splat(0, float_type))
        for location in partition.iterate_columns_blocked(row, score_sum):
            scores = where(location.active_mask, partition.load("target", location), 0)
            score_sum.add(scores)
            min_score.set(minimum(scores, min_score))
        return (abs(score_sum.total - 1) <= SUM_TOLERANCE) & (
            row.reduce_row(min_score, minimum) >= 0
        )

    def decode_row(row: VectorIndex) -> list[Value]:
        """Return the row's label (0 if the row is invalid), and 1 if the row is valid or else 0."""
        max_score, label = find_max_score(partition, "target", row, float_type)
        is_valid = (
            abs(max_score) < math.inf
            if partition.specialization.from_logits
            else is_distribution(row)
        )
        return [where(is_valid, label, 0), is_valid.to(INT32)]

    labels, is_valid = partition.map_rows(
        vector_index, vector_index.active_mask, decode_row, [INT32, INT32]
    )
    return DecodedTargets(labels, is_valid != 0)


def compute_divergence(targets: TargetVector, max_score: Value) -> Value:
    """Return each row's KL(target || preds), given the row's `max_score` in `preds`.

    The divergence is computed in float64, because it is a small difference of large terms.
    """
    partition, vector_index = targets.partition, targets.vector_index

    def compute_row_sums(row: VectorIndex, *max_scores: Value) -> list[Value]:
        """Return the sums of y log(y / p), p and y, for unnormalized `preds` p and `target` y."""
        max_preds_score, max_target_score = max_scores
        log_ratio_sum, preds_sum, target_sum = (Variable(splat(0, FLOAT64)) for _ in range(3))
        for location in partition.iterate_columns(row):
            p, y = (partition.load(name, location).to(FLOAT64) for name in ("preds", "target"))
            if partition.specialization.from_logits:
                p, y = p - max_preds_score, y - max_target_score
                p, y, log_difference = exp(p), exp(y), y - p
            else:
                # `log_ratio` needs normal floats. The factor cancels in the result.
                p, y = p * _SUBNORMAL_SCALE, y * _SUBNORMAL_SCALE
                log_difference = where(p > 0, log_ratio(y, p), math.inf)
            p, y = where(location.active_mask, p, 0), where(location.active_mask, y, 0)
            log_ratio_sum.add(where(y > 0, y * log_difference, 0))
            preds_sum.add(p)
            target_sum.add(y)
        return [row.reduce_row(lane_sums) for lane_sums in (log_ratio_sum, preds_sum, target_sum)]

    # A row's label is the argmax of `target`, so the gathered value is the maximum target score.
    max_scores = (max_score, partition.gather("target", vector_index, targets.labels))
    log_ratio_sum, preds_sum, target_sum = partition.map_rows(
        vector_index, targets.usable, compute_row_sums, [FLOAT64] * 3, *max_scores
    )
    # Normalize p and y to sum to 1. Rounding could make the result negative, so clamp it at 0.
    return maximum(log_ratio_sum / target_sum + log(preds_sum / target_sum), 0)

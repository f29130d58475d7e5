"""Hinge, coverage and label-ranking losses, which use raw scores and hard targets.

Scores and labels have the shapes of `ValidatedTargets`, and an excluded target has the label -1.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.reference.summaries import LogitSummary, holds_summaries
from torch_clfmetrics.kernels.reference.validated_targets import (
    ValidatedTargets,
    average_nonzero_weights,
)
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType, get_compute_dtype

# A batch with more scores is split, which bounds the memory of the temporary tensors.
_SCORES_PER_CHUNK = 2**21


def add_score_losses(
    task: Task, spec: AccumulatorSpec, validated: ValidatedTargets, accumulator: Tensor
) -> None:
    """Add the sums of weight, weight * loss and weight * loss^2 to the flat `accumulator`."""
    scores, labels, weights, groups = validated
    # Halve a large batch recursively: along its samples or, if it has only one, its positions.
    axis = int(scores.shape[0] == 1)
    if scores.numel() > _SCORES_PER_CHUNK and scores.shape[axis] > 1:
        for half_index in range(2):
            half_tensors = (
                None if tensor is None else tensor.chunk(2, axis)[half_index]
                for tensor in validated
            )
            add_score_losses(task, spec, ValidatedTargets._make(half_tensors), accumulator)
        return
    if spec.statistic_type in _MULTILABEL_ROW_LOSSES:
        losses = _MULTILABEL_ROW_LOSSES[spec.statistic_type](scores, labels)
        weights = average_nonzero_weights(weights, -1)[..., None]
    else:
        losses = _compute_hinge_losses(task, spec, scores, labels)
    # An excluded row may hold NaN, and NaN times a weight of 0 is still NaN.
    losses = losses.where(weights.bool(), 0)
    weighted_losses = losses if weights.dtype == torch.bool else weights * losses
    terms = torch.stack(
        [weights.double().expand_as(losses), weighted_losses, weighted_losses * losses]
    )
    if groups is None:
        accumulator += terms.sum((1, 2)).view(-1)
    else:
        terms_by_row = terms.flatten(1, 2).transpose(0, 1)
        accumulator.view(-1, *spec.shape).index_add_(0, groups.flatten(), terms_by_row)


def _compute_hinge_losses(
    task: Task, spec: AccumulatorSpec, scores: Tensor, labels: Tensor
) -> Tensor:
    """Return max(0, 1 - margin), squared if `spec.squared`.

    A binary or one-vs-rest margin is the score of a positive, and the negated score of a negative.
    A multiclass margin is the true class's score minus the highest score of any other class.
    """
    if not task.is_multiclass:
        negative_margins = scores.double() * (1 - 2 * labels)
    elif holds_summaries(task, scores.dtype, scores.shape[-1]):
        summary = LogitSummary.unpack(scores)
        negative_margins = _compute_negative_margin(summary.max_other_score, summary.true_score)
    else:
        labels = labels.long().clamp(min=0)
        true_score = scores.gather(-1, labels)
        if spec.statistic_type is StatisticType.CLASS_HINGES:
            negative_margins = scores.scatter(-1, labels, -true_score).double()
        else:
            max_other_score = scores.scatter(-1, labels, -math.inf).amax(-1, keepdim=True)
            negative_margins = _compute_negative_margin(max_other_score, true_score)
    hinges = negative_margins.add_(1).relu_()
    return hinges.square_() if spec.squared else hinges


def _compute_negative_margin(max_other_score: Tensor, true_score: Tensor) -> Tensor:
    """Return `max_other_score` - `true_score`. Two equal infinite scores give 0."""
    return (max_other_score.double() - true_score).nan_to_num_(0, math.inf, -math.inf)


def _compute_coverage_error(scores: Tensor, labels: Tensor) -> Tensor:
    """Count the labels that score at least as high as each row's lowest positive label."""
    scores = _copy_without_nan(scores)
    min_positive_score = _select_by_label(1, labels, scores).amin(-1, keepdim=True)
    # `labels.clamp(max=0) + 1` is 0 for an excluded label, and 1 otherwise.
    covered_count = (
        scores.ge_(min_positive_score).mul_(labels.clamp(max=0).add_(1)).sum(-1, keepdim=True)
    )
    # A row without a positive label has an error of 0, because its maximum label is 0. If all its
    # labels are excluded, `covered_count` is 0.
    return covered_count.double() * labels.amax(-1, keepdim=True)


def _compute_label_ranking_losses(scores: Tensor, labels: Tensor) -> Tensor:
    """Return (..., 2): each row's fraction of misordered label pairs, and 1 - average precision."""
    keys = _copy_without_nan(scores).neg_()  # Ascending keys are descending scores.
    positive_count = _count_per_row(labels.clamp(min=0))
    negative_count = _count_per_row(1 - labels.abs())
    positive_keys, negative_keys = (
        _sort_last_axis(_select_by_label(label, labels, keys)) for label in (1, 0)
    )
    # Drop the columns that are padding in every row. On a GPU, reading the maximum count would
    # synchronize with the device.
    if scores.is_cpu and len(scores):
        positive_keys = positive_keys[..., : int(positive_count.max())].contiguous()
    # For each positive, count the negatives and the positives that score at least as high. A score
    # of -inf ties with the inf that `_select_by_label` pads with, so clamp to the label counts.
    false_positives = torch.searchsorted(negative_keys, positive_keys, right=True)
    false_positives = false_positives.minimum(negative_count)
    true_positives = torch.searchsorted(positive_keys, positive_keys, right=True)
    true_positives = true_positives.minimum(positive_count)
    columns = torch.arange(false_positives.shape[-1], device=scores.device)
    false_positives *= columns < positive_count  # The padding adds no loss.
    precision_losses = (false_positives / (false_positives + true_positives)).sum(-1, keepdim=True)
    ranking_losses = false_positives.sum(-1, keepdim=True) / negative_count
    loss_sums = torch.cat([ranking_losses, precision_losses], -1)
    # A row with only positive or only negative labels has a loss of 0.
    return (loss_sums / positive_count).nan_to_num_(0)


_MULTILABEL_ROW_LOSSES: dict[StatisticType, Callable[[Tensor, Tensor], Tensor]] = {
    StatisticType.COVERAGE: _compute_coverage_error,
    StatisticType.LABEL_RANKS: _compute_label_ranking_losses,
}


def _copy_without_nan(scores: Tensor) -> Tensor:
    """Copy `scores` to at least float32, zeroing the NaNs that excluded labels may hold."""
    return scores.to(get_compute_dtype(scores.dtype)).nan_to_num(0, math.inf, -math.inf)


def _select_by_label(label: int, labels: Tensor, values: Tensor) -> Tensor:
    """Return `values` where `labels` equals `label`, and inf elsewhere.

    It clamps `values` to a lower bound of -inf or inf, which is faster than `torch.where`.
    """
    # inf is multiplied by -0.5 where `labels` equals `label`, and by at least 0.5 elsewhere.
    lower_bounds = (labels - label).abs_().to(values.dtype).sub_(0.5).mul_(math.inf)
    return lower_bounds.clamp_(min=values)


def _count_per_row(mask: Tensor) -> Tensor:
    return mask.sum(-1, keepdim=True, dtype=torch.int32).double()


def _sort_last_axis(values: Tensor) -> Tensor:
    """Sort along the last axis. On the CPU, NumPy is several times faster than torch."""
    values = values.contiguous()
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values

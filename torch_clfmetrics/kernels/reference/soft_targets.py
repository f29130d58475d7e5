"""Counts for soft targets, computed in torch from validated rows, without a fused kernel.

A *soft target* holds probabilities instead of a label. C is the number of classes or labels, and
tp, fp, tn and fn are the true and false positives and negatives.
"""

import math

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.reference.rows import find_top_class
from torch_clfmetrics.kernels.reference.validated_targets import ValidatedTargets
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType


def convert_soft_targets_to_labels(task: Task, target: Tensor, validated_labels: Tensor) -> Tensor:
    """Replace each validated label by its soft target's argmax.

    A multiclass tie gives the lowest class, and a binary target of 0.5 gives 1. The result is -1
    if the label was excluded, or if the argmax equals `ignore_index`.
    """
    labels = target.argmax(2) if task.is_multiclass else (target >= 0.5).long()
    labels, is_included = labels.reshape(validated_labels.shape), validated_labels >= 0
    if task.ignore_index is not None:
        is_included &= labels != task.ignore_index
    return labels.where(is_included, -1).to(validated_labels.dtype).contiguous()


def add_fractional_counts(
    task: Task,
    spec: AccumulatorSpec,
    validated: ValidatedTargets,
    target: Tensor,
    accumulator: Tensor,
) -> None:
    """Count each row once per class, weighted by the target's probability of that class.

    Args:
        task: The task of the batch.
        spec: An accumulator of type `HITS`, `COUNTS` or `CONFUSION`.
        validated: The validated batch.
        target: The (samples, positions, C) soft targets.
        accumulator: The flat accumulator of all groups, which is updated in place.
    """
    # An excluded row may hold NaN, and NaN times a weight of 0 is still NaN.
    target_probabilities = target.where(validated.labels >= 0, 0).double()
    if task.is_multiclass:
        _add_multiclass_counts(task, spec, validated, target_probabilities, accumulator)
        return
    _, is_predicted_positive = validated.get_true_and_predicted_labels(task, spec)
    # The weights with which each target counts as the label 0, and as the label 1.
    label_weights = [
        (1 - target_probabilities) * validated.weights,
        target_probabilities * validated.weights,
    ]
    if task.ignore_index in (0, 1):
        label_weights[task.ignore_index].zero_()
    counts = [  # tn, fp, fn and tp
        label_weight * prediction_mask
        for label_weight in label_weights
        for prediction_mask in (~is_predicted_positive, is_predicted_positive)
    ]
    validated.add_by_group(accumulator, torch.cat(counts, 2))


def _add_multiclass_counts(
    task: Task,
    spec: AccumulatorSpec,
    validated: ValidatedTargets,
    target_probabilities: Tensor,
    accumulator: Tensor,
) -> None:
    """Add multiclass counts for soft targets.

    A row's target probability on its `top_k` classes counts as correct. The remaining probability
    counts as misclassified as its top class. `target_probabilities` is overwritten.
    """
    class_count, preds = task.width, validated.preds
    if validated.weights.is_floating_point():
        target_probabilities *= validated.weights
    if task.ignore_index is not None and 0 <= task.ignore_index < class_count:
        target_probabilities[..., task.ignore_index].zero_()
    top_class = find_top_class(task, preds, validated.labels)
    top_k_classes = top_class if spec.top_k == 1 else _find_top_k_classes(preds, spec.top_k)
    # A class with a score of -inf is never in the top k.
    hits = target_probabilities.gather(2, top_k_classes).where(
        preds.gather(2, top_k_classes) > -math.inf, 0
    )
    misses = target_probabilities.scatter_add_(2, top_k_classes, -hits)

    def add_at_offsets(offsets: Tensor, terms: Tensor) -> None:
        """Add `terms` at `offsets` in the accumulator of each row's group."""
        if validated.groups is not None:
            offsets = offsets + validated.groups * spec.element_count
        accumulator.index_add_(0, offsets.flatten(), terms.flatten())

    if spec.statistic_type is StatisticType.HITS:
        validated.add_by_group(accumulator, torch.stack([hits.sum(2), misses.sum(2)], 2))
    elif spec.statistic_type is StatisticType.COUNTS:
        add_at_offsets(top_k_classes, hits)  # tp
        add_at_offsets(class_count + top_class, misses.sum(2))  # fp
        validated.add_by_group(accumulator.view(-1, 3, class_count)[:, 2], misses)  # fn
    else:  # A confusion matrix: add to its diagonal, and then to the column of the top class.
        add_at_offsets(top_k_classes * (class_count + 1), hits)
        add_at_offsets(
            torch.arange(class_count, device=top_class.device) * class_count + top_class, misses
        )


def _find_top_k_classes(preds: Tensor, top_k: int) -> Tensor:
    """Return the `top_k` classes. Ties go to lower indices, which `topk` does not guarantee."""
    class_count, kth_score = preds.shape[2], preds.topk(top_k).values[..., -1:]
    # Classes above the k-th score get the highest priority, tied classes a priority that decreases
    # with their index, and all others 0.
    tie_priority = torch.arange(class_count, 0, -1, dtype=torch.int32, device=preds.device)
    return (
        (tie_priority * (preds == kth_score))
        .where(preds <= kth_score, class_count + 1)
        .topk(top_k)
        .indices
    )

"""Exact-match counts of multilabel rows and of whole samples."""

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.reference.validated_targets import (
    ValidatedTargets,
    average_nonzero_weights,
)
from torch_clfmetrics.kernels.spec import AccumulatorSpec


def add_row_matches(
    task: Task, spec: AccumulatorSpec, validated: ValidatedTargets, accumulator: Tensor
) -> None:
    """Add the weights of the multilabel rows with every label correct, and of all other rows."""
    validated.add_by_group(accumulator, _compute_match_weights(task, spec, validated, axis=2))


def add_sample_matches(
    task: Task, spec: AccumulatorSpec, validated: ValidatedTargets, accumulator: Tensor
) -> None:
    """Add the weights of the samples with every position correct, and of all other samples."""
    accumulator += compute_sample_matches(task, spec, validated).sum(0).flatten()


def compute_sample_matches(
    task: Task, spec: AccumulatorSpec, validated: ValidatedTargets
) -> Tensor:
    """Return each sample's terms of `StatisticType.SAMPLE_MATCHES`, as (samples, groups, 2).

    If a sample's positions are in several groups, each group evaluates only its own positions.
    """
    if validated.groups is not None:
        # The width axis has size 1. Broadcast it to one column per group, in which the positions
        # of all other groups have weight 0.
        group_indices = torch.arange(task.num_groups or 1, device=validated.groups.device)
        validated = validated._replace(
            weights=validated.weights * (validated.groups == group_indices)
        )
    return _compute_match_weights(task, spec, validated, axis=1)


def _compute_match_weights(
    task: Task, spec: AccumulatorSpec, validated: ValidatedTargets, axis: int
) -> Tensor:
    """Reduce `axis` of the (samples, positions, width) targets to an exact match or a mismatch.

    Returns:
        A tensor with a new last axis of size 2. It holds (weight, 0) if all included targets along
        `axis` are predicted correctly, and (0, weight) otherwise. The weight is the mean of
        those targets' weights.
    """
    true_labels, predicted_labels = validated.get_true_and_predicted_labels(task, spec)
    has_error = ((true_labels != predicted_labels) & validated.weights.bool()).any(axis)
    weight = average_nonzero_weights(validated.weights, axis)
    return torch.stack([weight * ~has_error, weight * has_error], -1)

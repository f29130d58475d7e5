"""A batch's predictions together with its validated targets, weights and groups."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch
from torch_clfmetrics.kernels.reference.rows import predict_labels
from torch_clfmetrics.kernels.spec import AccumulatorSpec


class ValidatedTargets(NamedTuple):
    """A batch after validation. Each tensor has the shape (samples, positions, columns).

    A target is *excluded* if it is ignored, is invalid or has weight 0.
    """

    preds: Tensor
    labels: Tensor
    """The hard targets, with -1 for excluded targets."""
    weights: Tensor
    """The weights, with 0 for excluded targets. A boolean mask if the batch has no weights."""
    groups: Tensor | None
    """One group per row, clamped to the valid range."""

    @classmethod
    def from_batch(cls, task: Task, batch: Batch, validated_labels: Tensor) -> "ValidatedTargets":
        """Combine `batch` with the labels that a kernel has decoded from its targets."""
        labels = validated_labels.view(*batch.preds.shape[:2], task.targets_per_row)
        weights, groups = labels >= 0, batch.groups
        if batch.weights is not None:
            weights = batch.weights.double().where(weights, 0)
        if groups is not None:
            groups = groups.long().clamp(0, (task.num_groups or 1) - 1)
        return cls(batch.preds, labels, weights, groups)

    def get_true_and_predicted_labels(
        self, task: Task, spec: AccumulatorSpec
    ) -> tuple[Tensor, Tensor]:
        """Return the true labels, with 0 for excluded targets, and the predicted labels.

        `spec` holds the thresholds or the `top_k` of the prediction.
        """
        true_labels = self.labels.clamp(min=0)
        return true_labels, predict_labels(task, spec, self.preds, true_labels)

    def add_by_group(self, accumulator: Tensor, terms: Tensor) -> None:
        """Add (samples, positions, elements) `terms` to each row's group in a flat accumulator."""
        if self.groups is None:
            accumulator += terms.sum((0, 1))
        else:
            terms_by_row = terms.flatten(0, 1).double()
            accumulator.view(-1, terms_by_row.shape[1]).index_add_(
                0, self.groups.flatten(), terms_by_row
            )


def average_nonzero_weights(weights: Tensor, axis: int) -> Tensor:
    """Return the mean of the nonzero `weights` along `axis`, or 0 if there are none.

    That mean is the weight of a whole multilabel row or sample. Boolean weights give a boolean.
    """
    if weights.dtype == torch.bool:
        return weights.any(axis)
    return weights.sum(axis) / weights.count_nonzero(axis).clamp_(min=1)

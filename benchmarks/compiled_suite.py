"""The six-metric suite in plain torch under `torch.compile`, optimized by hand.

The suite is accuracy, macro precision, recall and F1, cross-entropy and Brier score. Unlike the
metric libraries, this code validates nothing, and supports neither weights nor `ignore_index`.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.workloads import Workload

# Up to this many classes, comparing each label with every class is faster than `index_add_`, whose
# atomic additions would contend for few addresses.
MAX_COMPARED_CLASSES = 32


class CompiledSuite:
    """Accumulates per-class counts and loss sums in one compiled function per batch."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.is_binary = workload.task == "binary"
        self.counts = torch.zeros((3, workload.width), dtype=torch.int64, device=device)
        """For each class: true positives, predicted positives and actual positives."""
        self.loss_sums = torch.zeros(2, dtype=torch.float64, device=device)
        """Cross-entropy and Brier score, summed over rows."""
        self.row_count = 0

    def reset(self) -> None:
        self.counts.zero_()
        self.loss_sums.zero_()
        self.row_count = 0

    def update(self, logits: Tensor, target: Tensor) -> None:
        accumulate = _accumulate_binary if self.is_binary else _accumulate_multiclass
        accumulate(logits, target, self.counts, self.loss_sums)
        self.row_count += target.numel()

    def compute(self) -> dict[str, Tensor]:
        true_positives, predicted_positives, actual_positives = self.counts.double()
        is_present = predicted_positives + actual_positives > 0
        correct_count = true_positives.sum()
        if self.is_binary:  # Add the true negatives.
            correct_count = (
                correct_count
                + self.row_count
                - (predicted_positives + actual_positives - true_positives).sum()
            )
        ratios = {
            "precision": true_positives / predicted_positives,
            "recall": true_positives / actual_positives,
            "f1": 2 * true_positives / (predicted_positives + actual_positives),
        }
        cross_entropy, brier = self.loss_sums / self.row_count
        return {
            "accuracy": correct_count / self.row_count,
            **{name: ratio[is_present].nan_to_num().mean() for name, ratio in ratios.items()},
            "cross_entropy": cross_entropy,
            "brier": brier,
        }


@torch.compile(dynamic=False, fullgraph=True)
def _accumulate_binary(logits: Tensor, target: Tensor, counts: Tensor, loss_sums: Tensor) -> None:
    """Add a batch of equally shaped `logits` and `target` to `CompiledSuite`'s sums, in place."""
    is_predicted_positive, is_positive = logits >= 0, target == 1
    masks = (is_predicted_positive & is_positive, is_predicted_positive, is_positive)
    counts += torch.stack([mask.sum() for mask in masks])[:, None]
    logits, target = logits.float(), target.float()
    cross_entropy = binary_cross_entropy_with_logits(logits, target, reduction="sum")
    # The Brier score sums the squared errors of both classes, which are equal.
    brier = 2 * (logits.sigmoid() - target).square().sum()
    loss_sums += torch.stack([cross_entropy, brier])


@torch.compile(dynamic=False, fullgraph=True)
def _accumulate_multiclass(
    logits: Tensor, target: Tensor, counts: Tensor, loss_sums: Tensor
) -> None:
    """Add a batch to `counts` and `loss_sums`, the attributes of `CompiledSuite`, in place.

    `logits` has shape (samples, classes, ...), and `target` has shape (samples, ...).
    """
    logits = logits.float()
    max_logit, predicted = logits.max(1, keepdim=True)
    exponentials = (logits - max_logit).exp()
    normalizer = exponentials.sum(1, keepdim=True)
    cross_entropy = normalizer.log() + max_logit - logits.gather(1, target[:, None])
    # For probabilities p, the Brier score is sum(p^2) - 2 p[target] + 1.
    squared_norm = exponentials.square().sum(1, keepdim=True) / normalizer.square()
    brier = squared_norm - 2 * (-cross_entropy).exp() + 1
    loss_sums += torch.stack([cross_entropy.sum(), brier.sum()])

    predicted, target = predicted.flatten(), target.flatten()
    ones = torch.ones_like(target)
    # The rows of `counts` are the true positives, predicted positives and actual positives.
    _add_histogram(counts[0], target, (predicted == target).long())
    _add_histogram(counts[1], predicted, ones)
    _add_histogram(counts[2], target, ones)


def _add_histogram(histogram: Tensor, labels: Tensor, increments: Tensor) -> None:
    """Add `increments[i]` to `histogram[labels[i]]` for every row `i`."""
    if len(histogram) <= MAX_COMPARED_CLASSES:
        classes = torch.arange(len(histogram), device=labels.device)
        histogram += ((labels == classes[:, None]) * increments).sum(1)
    else:
        histogram.index_add_(0, labels, increments)

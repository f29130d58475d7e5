"""The reference implementation of counting the positives among each row's top k labels."""

import math

import torch
from torch import Tensor


def count_top_labels(scores: Tensor, labels: Tensor, k: int) -> Tensor:
    """Count the positives among each row's top `k` labels. Ties at rank `k` count fractionally.

    Args:
        scores: The (rows, labels) scores. A label with a score of -inf is never in the top k.
        labels: The validated labels in the same shape, with -1 for those to exclude.
        k: The number of top labels.

    Returns:
        (rows, 3) in float64: the positives in the top k, all positives, and all included labels.
    """
    is_included, is_positive = labels >= 0, labels == 1
    scores = scores.where(is_included, -math.inf)
    kth_score = scores.topk(min(k, scores.shape[1]), sorted=False).values.amin(1, keepdim=True)
    is_higher, is_tied = scores > kth_score, (scores == kth_score) & (kth_score > -math.inf)
    higher_count, tied_count = _count_per_row(is_higher), _count_per_row(is_tied)
    higher_positive_count = _count_per_row(is_higher & is_positive)
    tied_positive_count = _count_per_row(is_tied & is_positive)
    positive_count, included_count = _count_per_row(is_positive), _count_per_row(is_included)
    # The tied labels share the remaining k - `higher_count` ranks equally.
    tied_fraction = ((k - higher_count) / tied_count).clamp_(max=1)
    top_positive_count = higher_positive_count + tied_positive_count * tied_fraction
    return torch.stack([top_positive_count, positive_count, included_count], 1)


def _count_per_row(mask: Tensor) -> Tensor:
    return mask.sum(1, dtype=torch.int32).double()

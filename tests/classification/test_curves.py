"""Exact curves have a point for every distinct score, on each ranking backend and across ranks."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve

from tests.classification.cases import assert_equal_results
from torch_clfmetrics import classification

LABEL_COUNT = 3


def draw_batch(weighted):
    """Return multilabel logits with ties and infinities, and targets of which 10% are ignored.

    If `weighted` is true, a third tensor holds one weight per sample.
    """
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=(90, LABEL_COUNT))
    preds = (rng.normal(size=target.shape) + target).round(1).astype(np.float32)
    preds[:4, 0], preds[4:8, :2] = np.inf, -np.inf
    target[rng.random(target.shape) < 0.1] = -1
    arrays = (preds, target, rng.random(len(target))) if weighted else (preds, target)
    return [torch.from_numpy(array) for array in arrays]


def compute_expected_curves(preds, target, weights=None):
    """Return scikit-learn's (FPRs, TPRs, thresholds), each a list with one tensor per label."""
    curves = []
    for scores, labels in zip(preds.T, target.T, strict=True):
        is_included = labels >= 0
        fpr, tpr, thresholds = roc_curve(
            labels[is_included],
            scores[is_included].double().sigmoid(),
            sample_weight=None if weights is None else weights[is_included],
            drop_intermediate=False,
        )
        # The origin's threshold is inf in scikit-learn, and 1 in torchmetrics.
        curves.append([torch.tensor(field).float() for field in (fpr, tpr, thresholds.clip(0, 1))])
    return tuple(map(list, zip(*curves, strict=True)))


def compute_curves(batch, device="cpu"):
    metric = classification.MultilabelROC(LABEL_COUNT, ignore_index=-1).to(device)
    metric.update(*(tensor.to(device) for tensor in batch))
    return tuple(metric.compute())


@pytest.mark.parametrize("weighted", [False, True])
def test_curves_with_ties_and_infinite_logits_match_scikit_learn(weighted, device):
    batch = draw_batch(weighted)
    assert_equal_results(compute_curves(batch, device), compute_expected_curves(*batch))


def compute_curves_on_rank(rank, batch):
    """Evaluate alternate rows of `batch`, with float32 scores on rank 0 and float64 on rank 1."""
    preds, *target_and_weights = (tensor[rank::2] for tensor in batch)
    return compute_curves([preds.double() if rank else preds, *target_and_weights])


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_curves_of_ranks_with_different_dtypes_match_scikit_learn(weighted, two_ranks):
    batch = draw_batch(weighted)
    for curves in two_ranks.run(compute_curves_on_rank, batch):
        assert_equal_results(curves, compute_expected_curves(*batch))

"""Small CPU batches are collected as bytes, and become stored tensors when they are read."""

from itertools import cycle

import pytest
import torch
from sklearn.metrics import roc_auc_score

import torch_clfmetrics as cm
from torch_clfmetrics.statistics import store

BATCH_SIZE, BATCH_COUNT = 16, 30
# The AUROC of stored scores is exact up to float64 rounding.
ABSOLUTE_TOLERANCE = 1e-12


def generate_batches():
    """Return (scores, target, weights) batches whose scores are exact in every float dtype."""
    generator, shape = torch.Generator().manual_seed(0), (BATCH_COUNT, BATCH_SIZE)
    scores = torch.randint(64, shape, generator=generator) / 64
    target = torch.randint(2, shape, generator=generator)
    weights = torch.randint(4, shape, generator=generator).float()
    return list(zip(scores, target, weights, strict=True))


def compute_expected_auroc(batches):
    """Return scikit-learn's weighted AUROC of `batches`, wrapped in `pytest.approx`."""
    scores, target, weights = (
        torch.cat(tensors).double() for tensors in zip(*batches, strict=True)
    )
    return pytest.approx(
        roc_auc_score(target, scores, sample_weight=weights), abs=ABSOLUTE_TOLERANCE
    )


def test_small_batches_are_stored_as_one_record():
    metric, batches = cm.AUROC("binary"), generate_batches()
    for batch in batches:
        metric.update(*batch)
    _labels, _weights, _groups, scores = metric.rows
    assert torch.equal(scores[:, 0], torch.cat([batch[0] for batch in batches]))
    assert metric.compute().item() == compute_expected_auroc(batches)


@pytest.mark.parametrize(
    "max_pending_bytes",
    [0, 500, 2**20],
    ids=["no_batch_fits", "some_batches_fit", "all_batches_fit"],
)
def test_rows_are_copied_from_reused_input_tensors(max_pending_bytes, monkeypatch):
    monkeypatch.setattr(store, "_MAX_PENDING_BYTES", max_pending_bytes)
    metric, batches = cm.AUROC("binary"), generate_batches()
    reused_tensors = list(map(torch.empty_like, batches[0]))
    for batch in batches:
        metric.update(*map(torch.Tensor.copy_, reused_tensors, batch))
    assert metric.compute().item() == compute_expected_auroc(batches)


def test_batches_of_changing_dtype_and_layout_are_all_counted():
    conversions = [
        lambda scores: scores,
        lambda scores: scores,  # Two consecutive batches have the same format.
        lambda scores: scores.double(),
        lambda scores: scores.bfloat16(),
        lambda scores: scores.repeat_interleave(2)[::2],  # The stride is 2.
        lambda scores: scores.clone().requires_grad_(),
        lambda scores: scores.tolist(),
    ]
    metric, batches = cm.AUROC("binary"), generate_batches()
    for (scores, target, weights), convert in zip(batches, cycle(conversions)):
        metric.update(convert(scores), target, weights)
    assert metric.compute().item() == compute_expected_auroc(batches)


def test_later_updates_do_not_change_rows_that_were_read():
    metric, batches = cm.AUROC("binary"), generate_batches()
    metric.update(*batches[0])
    copy_after_first_batch = metric.clone()
    # The periods 3 and 5 are coprime, so `compute` follows both `forward` and `update`.
    for batch_count, batch in enumerate(batches[1:], start=2):
        add_batch = metric.forward if batch_count % 3 == 0 else metric.update
        add_batch(*batch)
        if batch_count % 5 == 0:
            assert metric.compute().item() == compute_expected_auroc(batches[:batch_count])
    assert copy_after_first_batch.compute().item() == compute_expected_auroc(batches[:1])

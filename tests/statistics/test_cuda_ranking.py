"""Exact ranking with the CUDA kernels, which sort only the positives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import ranking as oracles
from tests.conformance.data import make_data
from tests.kernels.selection import use_kernel
from torch_clfmetrics.statistics import exact, scores

counting = pytest.importorskip("torch_clfmetrics.kernels.cuda.ranking.counting")
verification = pytest.importorskip("torch_clfmetrics.kernels.cuda.ranking.verification")
compute_expected_auroc = oracles.make_averaged_oracle(
    lambda binary_data: oracles.call_sklearn(sk.roc_auc_score, binary_data)
)
slow = pytest.mark.slow
BATCH_SIZE = 71  # It divides no test's row count, so the last batch is shorter.


def update_in_batches(metric, data, batch_size, device):
    """Update with the reference kernel, so that only the ranking kernels are compiled."""
    with use_kernel("reference"):
        for start in range(0, len(data), batch_size):
            batch = data[start : start + batch_size]
            metric.update(*map(batch.get_tensor, ("preds", "target", "weights")))
    return metric.to(device)


@pytest.fixture
def small_size_limits(monkeypatch):
    """Lower the size limits, so that a few hundred rows take the code paths of large inputs.

    Large inputs use several chunks of rows and blocks of classes, a lookup table that narrows the
    binary search over the levels, and several copies of each histogram.
    """
    monkeypatch.setattr(scores, "_SMALL_RECORD_SCORES", 2)
    monkeypatch.setattr(exact, "BLOCK_ELEMENTS", 200)
    monkeypatch.setattr(counting, "_MIN_BUCKET_BITS", 2)
    monkeypatch.setattr(counting, "_MAX_REPLICATED_LEVELS", 8)
    monkeypatch.setattr(counting, "_SCORES_PER_COPIED_ELEMENT", 1)


@pytest.mark.usefixtures("small_size_limits")
@pytest.mark.parametrize(
    ("task", "weight_type", "from_logits"),
    [
        ("binary", None, False),
        pytest.param("binary", "fractional", True, marks=slow),
        pytest.param("multiclass", None, True, marks=slow),
        pytest.param("multiclass", "integer", False, marks=slow),
        pytest.param("multilabel", "per_target", True, marks=slow),
    ],
)
@pytest.mark.parametrize("has_ties", [False, True])
def test_auroc_and_roc_curve_match_scikit_learn(cuda, task, weight_type, from_logits, has_ties):
    options = {
        "weight_type": weight_type,
        "from_logits": from_logits,
        "has_ties": has_ties,
        "dtype": np.float32,
    }
    data = make_data(task, row_count=300, width=5, ignore_index=-1, **options)
    for average in (None, "micro"):
        metric = update_in_batches(
            cm.AUROC(**data.settings, average=average), data, BATCH_SIZE, cuda
        )
        assert_values_close(metric.compute(), compute_expected_auroc(data, average))
    roc_case_fields = oracles.make_curve_case_fields(oracles.check_roc)
    curve = update_in_batches(cm.ROC(**data.settings), data, BATCH_SIZE, cuda).compute()
    expected = roc_case_fields["oracle"](data, None, convex_hull=False)
    roc_case_fields["assert_matches"](
        cm.base.results.map_tensors(torch.Tensor.cpu, curve), expected
    )


@pytest.mark.usefixtures("small_size_limits")
def test_infinite_and_signed_zero_scores_are_ranked_exactly(cuda):
    data = make_data("binary", row_count=200, from_logits=True, dtype=np.float32)
    finite_scores = data.preds.round().clip(-2, 2)  # Rounding gives both 0.0 and -0.0.
    # Replacing -2 and 2 by infinities keeps the order. scikit-learn rejects infinite scores.
    preds = np.where(abs(finite_scores) == 2, np.copysign(np.inf, finite_scores), finite_scores)
    metric = update_in_batches(
        cm.AUROC(**data.settings), replace(data, preds=preds), BATCH_SIZE, cuda
    )
    assert_values_close(
        metric.compute(), sk.roc_auc_score(data.target, finite_scores.astype(float))
    )


@slow
def test_batches_may_differ_in_dtype_and_weights(cuda):
    data, metric = make_data("binary", row_count=60), cm.AveragePrecision("binary")
    dtypes = (torch.bfloat16, torch.float64, torch.float32)
    preds = list(map(torch.Tensor.to, data.get_tensor("preds").split(20), dtypes))
    weights = [None, torch.full((20,), 3), torch.full((20,), 0.5).half()]
    with use_kernel("reference"):
        for batch in zip(preds, data.get_tensor("target").split(20), weights, strict=True):
            metric.update(*batch)
    all_preds = torch.cat([batch_preds.double() for batch_preds in preds])
    all_weights = np.repeat([1, 3, 0.5], 20)
    expected = sk.average_precision_score(data.target, all_preds, sample_weight=all_weights)
    assert_values_close(metric.to(cuda).compute(), expected)


@pytest.mark.parametrize(
    ("task", "row_count", "max_synchronizations"),
    [("binary", 2**17, 5), pytest.param("multiclass", 2**12, 3, marks=slow)],
)
def test_compute_stays_within_launch_synchronization_and_allocation_limits(
    emulated, task, row_count, max_synchronizations
):
    data = make_data(task, row_count=row_count, width=64, dtype=np.float32)
    if task == "binary":
        data.target[np.arange(row_count) % 12 > 0] = 0  # Make the positives rare.
    for _ in range(2):  # The first `compute` also checks the kernels against the reference.
        metric = update_in_batches(cm.AUROC(**data.settings), data, row_count // 4, "cuda")
        emulated.log.clear()
        value = metric.compute()
    log = emulated.log
    assert log.launches.count("histogram_kernel") == 1
    assert len(log.launches) <= 50
    assert len(log.synchronizations) <= max_synchronizations
    assert sum(log.allocations) <= 2 * data.preds.nbytes
    assert_values_close(value, compute_expected_auroc(data, "macro"))


def test_kernel_that_fails_verification_is_replaced_by_reference(cuda, monkeypatch):
    data = make_data("binary", dtype=np.float32)
    metric = update_in_batches(cm.AUROC("binary"), data, len(data), cuda)
    # Break the kernels by skipping their prefix sums.
    monkeypatch.setattr(counting, "_compute_prefix_sums", lambda values: values)
    # Bypass the cache, so that the broken kernels are compared with the reference again.
    monkeypatch.setattr(verification, "_run_check", verification._run_check.__wrapped__)
    with pytest.warns(RuntimeWarning, match="ranking kernels .* differ from the reference"):
        assert_values_close(metric.compute(), compute_expected_auroc(data, "macro"))

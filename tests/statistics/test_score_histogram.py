"""Exact ranking of 16-bit scores, whose rows are folded into a histogram.

*Folding* replaces the stored rows by counts per bit pattern of the score. It happens in an update
or in `compute`, once the stored rows take more memory than the histogram would.
"""

import io
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT32_TOLERANCE, assert_values_close
from tests.conformance.catalogue import assert_matches_oracle, iterate_metrics
from tests.conformance.data import TASKS, make_data
from tests.kernels.selection import use_kernel
from tests.support.collectives import get_collective_count
from torch_clfmetrics import classification
from torch_clfmetrics.metrics import ranking_family
from torch_clfmetrics.statistics import score_histogram
from torch_clfmetrics.statistics.scores import Scores

# A class has one float64 bin per 16-bit pattern for its negatives, and one for its positives.
BIN_COUNT = 2 * 2**16
HISTOGRAM_BYTES = torch.float64.itemsize * BIN_COUNT


def lower_fold_threshold():
    """Return a context manager that lowers the size at which rows fold to 1 byte per class."""
    return mock.patch.object(score_histogram, "BYTES_PER_CLASS", 1)


@pytest.fixture
def early_folding(monkeypatch):
    """Fold the rows as soon as there are any, also for averages over classes."""
    monkeypatch.setattr(ranking_family, "_MIN_AVERAGE_FOLD_BYTES", 0)
    with lower_fold_threshold():
        yield


def make_binary_batch(seed, row_count=200, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(row_count, generator=generator) < 0.3).long()
    return (torch.randn(row_count, generator=generator) + target).to(dtype), target


def compute_expected_average_precision(batches):
    preds = np.concat([preds.double().numpy() for preds, _ in batches])
    return sk.average_precision_score(np.concat([target for _, target in batches]), preds)


def update_in_batches(metric, data, device="cpu"):
    for start in range(0, len(data), 25):
        batch = data[start : start + 25].to(device)
        metric.update(*map(batch.get_tensor, ("preds", "target", "weights")))
    return metric


def is_folded(metric):
    return any(tensor.shape[1] == BIN_COUNT for tensor in metric.rows)


def test_state_stops_growing_and_value_matches_scikit_learn():
    metric = cm.AveragePrecision("binary")
    batches = [make_binary_batch(seed, 100_000) for seed in range(12)]
    for index, batch in enumerate(batches):
        metric.update(*batch)
        # A batch stores 300,000 bytes. Four batches exceed `HISTOGRAM_BYTES`, so the fifth update
        # folds them.
        assert is_folded(metric) == (index >= 4)
        assert sum(tensor.nbytes for tensor in metric.rows) < 2 * HISTOGRAM_BYTES + 300_000
    assert_values_close(metric.compute(), compute_expected_average_precision(batches))
    assert sum(tensor.nbytes for tensor in metric.rows) == HISTOGRAM_BYTES


@pytest.mark.usefixtures("early_folding", "reference")
@pytest.mark.parametrize("task", TASKS)
def test_every_metric_that_stores_scores_matches_its_oracle(task):
    data = make_data(task, width=3, ignore_index=-1, weight_type="fractional", dtype=np.float16)
    oracle_data, folded_count = replace(data, preds=data.preds.astype(np.float64)), 0
    for name, case, metric in iterate_metrics(data):
        if (
            type(metric._statistics[0]) is Scores
            and "second_preds" not in case.update_argument_names
        ):
            assert_matches_oracle(name, update_in_batches(metric, data).compute(), oracle_data)
            folded_count += is_folded(metric)
    # Guard against passing because hardly any metric folded its rows.
    assert folded_count > 10


@pytest.mark.usefixtures("early_folding")
@pytest.mark.parametrize(
    ("task", "weight_type"),
    [("multiclass", None), pytest.param("multilabel", "per_target", marks=pytest.mark.slow)],
)
def test_each_class_matches_scikit_learn_on_every_device(device, task, weight_type):
    data = make_data(task, width=3, ignore_index=-1, weight_type=weight_type, dtype=np.float16)
    metric = cm.AUROC(**data.settings, average=None).to(device)
    expected = [
        sk.roc_auc_score(
            class_data.target, class_data.preds.astype(float), sample_weight=class_data.weights
        )
        for class_data in map(data.select_one_vs_rest, range(3))
    ]
    assert_values_close(update_in_batches(metric, data, device).compute(), expected)
    assert is_folded(metric)


@pytest.mark.usefixtures("early_folding")
@pytest.mark.parametrize("dtype", score_histogram.FOLDABLE_DTYPES)
def test_every_bit_pattern_keeps_its_rank(dtype):
    preds = torch.arange(2**16).to(torch.int16).view(dtype)
    preds = preds[~preds.isnan()]
    target = make_binary_batch(0, len(preds))[1]
    metric = cm.AUROC("binary")
    metric.update(preds, target)
    # scikit-learn rejects infinite scores.
    finite_preds = preds.double().clamp(-1e300, 1e300)
    assert_values_close(metric.compute(), sk.roc_auc_score(target, finite_preds))
    assert is_folded(metric)


@pytest.mark.usefixtures("early_folding", "reference")
def test_dtypes_may_change_through_save_load_and_merge():
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16] * 2
    batches = [make_binary_batch(seed, dtype=dtype) for seed, dtype in enumerate(dtypes)]
    saved_metric, merged_metric, loaded_metric = (cm.AveragePrecision("binary") for _ in range(3))
    for index, batch in enumerate(batches[:-1]):
        metric = saved_metric if index < 4 else merged_metric
        assert_values_close(metric(*batch), compute_expected_average_precision([batch]))
    saved_metric.persistent(True)
    torch.save(saved_metric.state_dict(), file := io.BytesIO())
    loaded_metric.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    loaded_metric.merge_state(merged_metric)
    loaded_metric.update(*batches[-1])
    assert_values_close(loaded_metric.compute(), compute_expected_average_precision(batches))
    assert_values_close(merged_metric.compute(), compute_expected_average_precision(batches[4:-1]))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.AveragePrecision, cm.BestThreshold, cm.ROC])
def test_folding_does_not_change_binary_interval(metric_class):
    data = make_data("binary", dtype=np.float16)
    expected = update_in_batches(metric_class("binary"), data).interval()
    with lower_fold_threshold():
        metric = update_in_batches(metric_class("binary"), data)
        assert_values_close(metric.interval(), expected)
    assert is_folded(metric)


@pytest.mark.usefixtures("early_folding", "reference")
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("multilabel", {"average": "samples"}),
        ("multiclass", {"multi_class": "ovo"}),
        ("binary", {"clustered": True}),
    ],
)
def test_member_that_needs_rows_prevents_folding(task, options):
    data = make_data(task, dtype=np.float16)
    member = cm.AUROC(**data.settings | options)
    update_in_batches(cm.MetricCollection([member, cm.EER(**data.settings)]), data).compute()
    assert not is_folded(member)


@pytest.mark.usefixtures("early_folding", "reference")
def test_assigned_setting_that_needs_rows_prevents_folding():
    data = make_data("multilabel", dtype=np.float16)
    metric = cm.AveragePrecision(**data.settings, average=None)
    metric.average = "samples"
    update_in_batches(metric, data).compute()
    assert not is_folded(metric)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.AveragePrecision])
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_class_average_has_interval_until_its_rows_are_folded(monkeypatch, metric_class, average):
    """An average's interval needs the rows, so they are kept up to `_MIN_AVERAGE_FOLD_BYTES`."""
    data = make_data("multiclass", dtype=np.float16)
    with lower_fold_threshold():
        metric = update_in_batches(metric_class(**data.settings, average=average), data)
        metric.interval()
        monkeypatch.setattr(ranking_family, "_MIN_AVERAGE_FOLD_BYTES", 0)
        folded_metric = update_in_batches(metric_class(**data.settings, average=average), data)
        assert_values_close(folded_metric.compute(), metric.compute())
        with pytest.raises(ValueError, match="folded into a histogram"):
            folded_metric.interval()


@pytest.mark.usefixtures("early_folding", "reference")
def test_torchmetrics_compatible_curve_has_a_point_per_distinct_score():
    (preds, target), metric = make_binary_batch(0), classification.BinaryROC()
    metric.update(preds.sigmoid(), target)
    expected = sk.roc_curve(target, preds.sigmoid().double(), drop_intermediate=False)
    assert_values_close(metric.compute()[:2], expected[:2], **FLOAT32_TOLERANCE)
    assert is_folded(metric)


@pytest.mark.usefixtures("early_folding", "reference")
@pytest.mark.parametrize("infers_logits", [False, True])
def test_multiclass_logits_are_not_folded(infers_logits):
    """Multiclass logits are ranked by their softmax probabilities, which are not 16-bit values."""
    data = make_data("multiclass", from_logits=True, dtype=np.float16)
    metric = classification.MulticlassAUROC(4) if infers_logits else cm.AUROC(**data.settings)
    metric.update(data.get_tensor("preds"), data.get_tensor("target"))
    expected = sk.roc_auc_score(data.target, data.probabilities, multi_class="ovr")
    assert_values_close(metric.compute(), expected, **FLOAT32_TOLERANCE)
    assert not is_folded(metric)


def compute_average_precision_on_rank(rank, batches_by_rank):
    """Compute three times: twice directly, and once within `sync_context`.

    Returns:
        The three values, the collective count of the second call, and whether this rank folded.
    """
    metric = cm.AveragePrecision("binary")
    with use_kernel("reference"):
        for batch in batches_by_rank[rank]:
            metric.update(*batch)
        values, initial_collective_count = [metric.compute()], get_collective_count()
        values.append(metric.compute())
        collective_count = get_collective_count() - initial_collective_count
        with metric.sync_context():
            values.append(metric.compute())
    return values, collective_count, is_folded(metric)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, None])
def test_ranks_may_differ_in_dtype_and_in_whether_they_folded(two_ranks, dtype):
    # At 3 bytes per row, 350,000 rows exceed `HISTOGRAM_BYTES`, so rank 0's second update folds.
    rank_0_batches = [make_binary_batch(0, 350_000), make_binary_batch(1)]
    rank_1_batches = [make_binary_batch(2, dtype=dtype)] if dtype else []
    expected = compute_expected_average_precision(rank_0_batches + rank_1_batches)
    results = two_ranks.run(compute_average_precision_on_rank, [rank_0_batches, rank_1_batches])
    for rank, (values, collective_count, has_folded) in enumerate(results):
        assert_values_close(values, [expected] * 3)
        assert has_folded == (rank == 0)
        # One all_reduce sums the buffers, and one the histograms. float32 scores cannot be folded,
        # so they take more collectives.
        assert collective_count == 2 or dtype == torch.float32


def compute_recall_at_1(rank, batches_by_rank):
    metric = cm.RecallAtK("binary", k=1)
    for batch in batches_by_rank[rank]:
        metric.update(*batch)
    return metric.compute(), is_folded(metric)


def test_replicas_count_once_if_only_one_has_folded(two_ranks):
    """Both ranks have the same rows. Only rank 0 folds, which takes a second large batch."""
    preds, target = make_binary_batch(0, 420_000)
    # Give a positive the highest score, so that the recall at k=1 is 1 / positives.
    preds[0], target[0] = 100, 1
    batches = list(zip(preds.split(350_000), target.split(350_000), strict=True))
    results = two_ranks.run(compute_recall_at_1, [batches, [(preds, target)]])
    assert_values_close(
        results, [(1 / int(target.sum()), has_folded) for has_folded in (True, False)]
    )

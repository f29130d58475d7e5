"""Time and memory scale linearly with the input, and oversized settings raise early."""

import io
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from statsmodels.stats.inter_rater import cohens_kappa

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from torch_clfmetrics.state import planner


def get_stored_bytes(metric):
    return sum(tensor.nbytes for tensor in metric.metric_state["rows"])


@pytest.mark.parametrize("method_name", ["update", "forward"])
def test_small_batches_are_concatenated_incrementally(method_name):
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand((3000, 8), generator=generator)
    target = torch.arange(24_000).view(-1, 8) % 2
    metric = cm.AUROC("binary")
    for batch in zip(scores, target, strict=True):
        getattr(metric, method_name)(*batch)
    # Without concatenation, each of the 3,000 batches would store four tensors.
    assert len(metric.metric_state["rows"]) < 3000
    metric.persistent(True)
    stream, loaded_metric = io.BytesIO(), cm.AUROC("binary")
    torch.save(metric.state_dict(), stream)
    loaded_metric.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert_values_close(
        loaded_metric.compute(), sk.roc_auc_score(target.flatten(), scores.flatten())
    )


def test_concatenation_of_single_sample_batches_preserves_order():
    preds, target = torch.randint(2, (2, 2500, 1, 4), generator=torch.Generator().manual_seed(0))
    metric = cm.Accuracy("binary", multidim_average="samplewise")
    for batch in zip(preds, target, strict=True):
        metric.update(*batch)
    # Without concatenation, each of the 2,500 batches would store at least one tensor.
    assert len(metric.metric_state["rows"]) < 1000
    assert_values_close(metric.compute(), (preds == target).double().mean((1, 2)))


@pytest.mark.parametrize("multidim_average", ["samplewise", "mean"])
def test_per_sample_state_is_sparse_for_large_vocabulary(device, multidim_average):
    generator = torch.Generator().manual_seed(0)
    # The factor 50 spreads 1,000 distinct labels over the 50,000 classes.
    target, random_labels = 50 * torch.randint(1000, (2, 20, 16), generator=generator)
    preds = target.where(torch.rand(target.shape, generator=generator) < 0.6, random_labels)
    metric = cm.F1Score("multiclass", num_classes=50_000, multidim_average=multidim_average)
    metric.to(device).update(preds.to(device), target.to(device))
    assert get_stored_bytes(metric) <= 2 * (preds.nbytes + target.nbytes)
    sample_values = np.array(
        [sk.f1_score(*sample, average="macro") for sample in zip(target, preds, strict=True)]
    )
    assert_values_close(
        metric.compute(),
        sample_values if multidim_average == "samplewise" else sample_values.mean(),
    )


@pytest.mark.parametrize("kappa_weighting", ["linear", "quadratic"])
def test_weighted_kappa_interval_matches_statsmodels_for_many_classes(kappa_weighting):
    rng = np.random.default_rng(0)
    target = rng.integers(300, size=20_000)
    preds = np.where(rng.random(20_000) < 0.6, target, rng.integers(300, size=20_000))
    metric = cm.CohenKappa("multiclass", num_classes=300, weights=kappa_weighting)
    with torch.inference_mode():
        metric.update(preds, target)
        low, high = metric.interval()
    expected = cohens_kappa(sk.confusion_matrix(target, preds), wt=kappa_weighting)
    # Unlike statsmodels, `interval` adds two pseudo-counts to the confusion matrix. With 20,000
    # rows, they change the bounds only slightly.
    assert_values_close([low, high], [expected.kappa_low, expected.kappa_upp], rtol=1e-5)


def test_expected_cost_interval_matches_normal_interval_for_many_classes():
    rng = np.random.default_rng(0)
    costs, (target, preds) = rng.random((200, 200)), rng.integers(200, size=(2, 20_000))
    with torch.inference_mode():
        metric = cm.ExpectedCost("multiclass", num_classes=200, costs=costs)
        metric.update(preds, target)
        bounds = metric.interval()
    row_costs = costs[target, preds]
    z_critical_value = 1.959964  # For a 95% interval.
    margin = z_critical_value * row_costs.std() / np.sqrt(len(row_costs))
    assert_values_close(bounds, [row_costs.mean() - margin, row_costs.mean() + margin], rtol=1e-5)


@pytest.mark.parametrize(
    ("build_metric", "argument_name"),
    [
        (lambda: cm.ByGroup(cm.AUROC("binary"), 10**9), "num_groups"),
        (lambda: cm.ByGroup(cm.F1Score("multiclass", num_classes=1000), 10**6), "num_groups"),
        (lambda: cm.AUROC("binary", thresholds=range(10**9)), "thresholds"),
        (lambda: cm.AUROC("multiclass", num_classes=2**30), "num_classes"),
        (lambda: cm.F1Score("multilabel", num_labels=2**30), "num_labels"),
        (lambda: cm.F1Score("multiclass", num_classes=3, classes=range(10**9)), "classes"),
        (lambda: cm.F1Score("binary", threshold=range(10**9)), "threshold"),
        (lambda: cm.MetricCollection([], class_names=range(10**9)), "class_names"),
    ],
)
def test_oversized_argument_raises_before_allocation(build_metric, argument_name):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"`{argument_name}"):
            build_metric()
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 2**24  # 16 MiB
    finally:
        tracemalloc.stop()


# If the cache holds only 500 of the 600 plans, evicting the oldest would make every lookup miss.
@pytest.mark.parametrize(("max_plans", "max_cache_misses"), [(600, 0), (500, 300)])
def test_plan_cache_retains_cyclically_repeated_shapes(max_plans, max_cache_misses, monkeypatch):
    monkeypatch.setattr(planner, "_MAX_PLANS", max_plans)
    metric, ones = cm.Accuracy("binary"), torch.ones(600)
    for _ in range(3):
        with mock.patch.object(
            planner, "arrange_batch", wraps=planner.arrange_batch
        ) as arrange_spy:
            for row_count in range(1, 601):
                metric.update(ones[:row_count], ones[:row_count])
    # Each cache miss calls `arrange_batch`. The spy covers the last pass over the 600 shapes.
    assert arrange_spy.call_count <= max_cache_misses

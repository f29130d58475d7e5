"""Intervals and `Compare` on few rows, few discordant rows and rare classes.

A row is discordant if exactly one of the two models predicts it correctly.
"""

import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import torch_clfmetrics as cm
from benchmarks import small_samples
from tests.conformance.case import assert_values_close
from tests.intervals.test_clusters import BUCKET_TABLE
from torch_clfmetrics.intervals.randomization import run_sign_flip_test

pytestmark = pytest.mark.usefixtures("reference")
# One cluster id for each bucket.
IDS_OF_DISTINCT_BUCKETS = np.unique(BUCKET_TABLE, return_index=True)[1]


@pytest.mark.parametrize("seed", range(4))
def test_sign_flip_test_matches_enumeration(seed):
    differences = np.random.default_rng(seed).normal(0.6, 1, 12)
    expected = stats.permutation_test([differences], np.sum, permutation_type="samples").pvalue
    # `run_sign_flip_test` rounds the differences, which may add a few of the 2^12 sign patterns to
    # the p-value.
    assert expected <= run_sign_flip_test(differences) <= expected + 8 / 2**12


@pytest.mark.parametrize("metric_class", [cm.Accuracy, cm.Recall, cm.BrierScore])
@pytest.mark.parametrize(
    ("first_only_correct", "second_only_correct", "row_count"),
    [(4, 0, 2000), (5, 0, 2000), (6, 0, 6), (7, 1, 2000), (1, 9, 100), (20, 9, 64)],
)
def test_few_discordant_rows_give_exact_binomial_p_value(
    metric_class, first_only_correct, second_only_correct, row_count
):
    discordant_count = first_only_correct + second_only_correct
    first_preds, second_preds, target = np.ones((3, row_count))
    second_preds[:first_only_correct] = first_preds[first_only_correct:discordant_count] = 0
    # Each discordant row gets its own bucket, so that no two of them cancel.
    clusters = np.resize(IDS_OF_DISTINCT_BUCKETS, row_count)
    result = cm.Compare(metric_class("binary"))(
        first_preds, second_preds, target, clusters=clusters
    )
    expected = stats.binomtest(first_only_correct, discordant_count).pvalue
    assert_values_close(result.p_value, expected)
    assert (result.low <= 0 <= result.high) == (expected >= 0.05)
    assert result.low < result.high


@pytest.mark.parametrize("task", [{"task": "binary"}, {"task": "multiclass", "num_classes": 3}])
def test_accuracy_p_value_is_at_least_mcnemars_for_any_discordant_row_indices(task):
    """Two discordant rows that favor different models cancel if they share a bucket.

    That happens in about one in ten of the random choices of `discordant_rows`.
    """
    rng, comparison = np.random.default_rng(0), cm.Compare(cm.Accuracy(**task))
    expected = stats.binomtest(7, 8).pvalue
    for _ in range(40):
        first_preds, second_preds, target = np.ones((3, 2000), int)
        discordant_rows = rng.choice(2000, 8, replace=False)
        second_preds[discordant_rows[:7]] = first_preds[discordant_rows[7:]] = 0
        comparison.reset()
        assert comparison(first_preds, second_preds, target).p_value >= expected - 1e-12
        assert comparison.compute().p_value >= expected - 1e-12


@pytest.mark.parametrize(
    "metric",
    [
        cm.AUROC("binary"),
        cm.AUROC("binary", thresholds=10),
        cm.AveragePrecision("binary"),
        cm.FPRAtTPR("binary", min_tpr=0.95),
        cm.KolmogorovSmirnov("binary"),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_five_discordant_rows_are_not_significant_in_any_ranking_metric(metric):
    target = np.random.default_rng(0).integers(2, size=2000)
    first_preds, second_preds = np.tile(target * 1.0, (2, 1))
    second_preds[np.flatnonzero(target == 0)[:5]] = 1
    # The exact two-sided p-value of five discordant rows that favor one model is 2 / 2^5.
    assert cm.Compare(metric)(first_preds, second_preds, target).p_value >= 2**-4


@pytest.mark.parametrize(
    "metric",
    [cm.F1Score("binary"), cm.CrossEntropy("binary"), cm.AUROC("binary"), cm.EER("binary")],
    ids=lambda metric: type(metric).__name__,
)
def test_p_value_is_never_zero(metric):
    target = np.arange(2000) % 2
    preds = 0.1 + 0.8 * target
    assert 0 < cm.Compare(metric)(preds, 1 - preds, target).p_value < 1e-9


@pytest.mark.parametrize("metric_class", [cm.F1Score, cm.MatthewsCorrCoef, cm.Precision])
def test_five_discordant_rows_are_not_significant_in_any_count_metric(metric_class):
    rng = np.random.default_rng(0)
    first_preds, target = rng.integers(2, size=(2, 2000))
    second_preds = first_preds.copy()
    second_preds[np.flatnonzero((first_preds == 0) & (target == 0))[:5]] = 1
    # The exact two-sided p-value of five discordant rows that favor one model is 2 / 2^5.
    assert cm.Compare(metric_class("binary"))(first_preds, second_preds, target).p_value >= 2**-4


@pytest.mark.parametrize("error_count", [1, 2, 3])
def test_proportion_with_few_errors_has_poisson_bound(error_count):
    metric = cm.Accuracy("binary")
    metric.update(np.arange(200) >= error_count, np.ones(200))
    # Half of this quantile is the one-sided 95% lower bound on the mean of a Poisson count.
    assert_values_close(
        metric.interval().high, 1 - stats.chi2.ppf(0.05, 2 * error_count) / (2 * 200)
    )


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize(
    ("metric_class", "loss_per_error"), [(cm.CrossEntropy, 8), (cm.BrierScore, 2)]
)
def test_loss_upper_bound_allows_for_unobserved_errors(metric_class, loss_per_error, clustered):
    """The upper bound must cover a 2% error rate, although all 100 rows are correct.

    A model with that error rate has no error in 100 rows with probability 13%. `loss_per_error` is
    the approximate loss of an incorrect row with a logit of 8.
    """
    metric = metric_class("binary", from_logits=True, clustered=clustered)
    metric.update(np.random.default_rng(0).normal(8, 0.5, 100), np.ones(100))
    assert 0.02 * loss_per_error < metric.interval().high < 0.1 * loss_per_error


@pytest.mark.parametrize("clustered", [False, True])
def test_roc_band_lower_bound_is_nearly_monotonic(clustered):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        target = rng.random(3000) < 0.05
        roc_metric = cm.ROC("binary", from_logits=True, clustered=clustered)
        roc_metric.update(rng.normal(2 * target), target)
        low = roc_metric.interval().low
        # The true ROC curve is nondecreasing, so the lower bound may decrease only slightly. One of
        # the 150 positives changes the TPR by 0.007.
        assert (low.cummax(0).values - low).max() < 0.06


@pytest.mark.parametrize("metric_class", [cm.F1Score, cm.CrossEntropy, cm.AveragePrecision])
@pytest.mark.parametrize("in_collection", [False, True])
def test_resumed_clustered_interval_equals_uninterrupted_interval(metric_class, in_collection):
    def build_metric():
        metric = metric_class("binary", clustered=True)
        return (
            cm.MetricCollection(metric, cm.Recall("binary", clustered=True))
            if in_collection
            else metric
        )

    rng = np.random.default_rng(0)
    preds, target = rng.random(200), rng.integers(2, size=200)
    uninterrupted, interrupted, loaded = (build_metric() for _ in range(3))
    # These are the default cluster ids, whose sequence a resumed metric must continue.
    uninterrupted.update(preds, target, clusters=np.arange(1, 201))
    interrupted.update(preds[:70], target[:70])
    interrupted.persistent(True)
    loaded.load_state_dict(interrupted.state_dict())
    for resumed in (loaded, pickle.loads(pickle.dumps(interrupted))):
        resumed.update(preds[70:], target[70:])
        assert_values_close(resumed.interval(), uninterrupted.interval())


def test_macro_auroc_has_interval_if_class_has_one_row():
    target = torch.tensor([0, 1] * 30 + [2])
    logits = torch.randn(61, 3, generator=torch.Generator().manual_seed(0)) + torch.eye(3)[target]
    metric = cm.AUROC("multiclass", num_classes=3, from_logits=True)
    value = metric(logits, target)
    assert 0 < metric.interval().low < value < metric.interval().high < 1


@pytest.mark.slow
def test_macro_averages_of_long_tailed_classes_have_nominal_coverage():
    names = ("Precision", "Recall", "F1Score")
    population = small_samples.POPULATIONS["30 classes at 100:1"]
    for coverage in small_samples.estimate_coverage(
        names, population, row_count=3000, trial_count=600
    ).values():
        assert 0.92 <= coverage.covered <= 0.98
        # No trial's interval is the metric's whole range, which would always contain the value.
        assert coverage.full_range == 0

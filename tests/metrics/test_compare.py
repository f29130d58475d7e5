"""`Compare`: its difference, its agreement with classical tests, and its errors."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

import torch_clfmetrics as cm
from benchmarks.coverage import TASK as BINARY_LOGITS_TASK
from benchmarks.coverage import simulate_patients
from tests.conformance.case import assert_values_close
from tests.conformance.catalogue import LOSS_DIFFERENCE_TOLERANCE, iterate_metrics
from tests.conformance.data import TASKS, make_data
from tests.intervals.test_clusters import BUCKET_TABLE
from torch_clfmetrics.base.results import Comparison, OutputType

PATIENT_DATA = simulate_patients(np.random.default_rng(0), cluster_count=150, weighted=True)
TARGET_WEIGHTS_AND_CLUSTERS = PATIENT_DATA.target, PATIENT_DATA.weights, PATIENT_DATA.clusters


def test_one_row_per_bucket_matches_paired_t_test():
    data = make_data("binary", row_count=64)
    # `cluster_ids` has one cluster id for each of the 64 buckets.
    cluster_ids = np.unique(BUCKET_TABLE, return_index=True)[1]
    result = cm.Compare(cm.BrierScore("binary", scale_by_half=True), level=0.9)(
        data.preds, data.second_preds, data.target, clusters=cluster_ids
    )
    losses = [(scores - data.target) ** 2 for scores in (data.preds, data.second_preds)]
    t_test = stats.ttest_rel(*losses)
    expected = (
        np.subtract(*losses).mean(),
        t_test.statistic,
        *t_test.confidence_interval(0.9),
    )
    assert_values_close(
        (result.difference, result.statistic, result.low, result.high), expected, rtol=1e-10
    )
    # `Compare` reports the larger p-value of the t-test and a randomization test.
    assert result.p_value >= t_test.pvalue


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_difference_equals_difference_of_metric_values(task, reference):
    data, rejected_class_names = (
        make_data(task, row_count=90, width=3, weight_type="fractional"),
        set(),
    )
    for _, case, metric in iterate_metrics(data):
        if case.update_argument_names != ("preds", "target") or metric._output is OutputType.CURVE:
            continue
        first_value, second_value = (
            metric(preds, data.target, data.weights) for preds in (data.preds, data.second_preds)
        )
        # `Compare` uses only the `value` of an operating point, and stacks other tuples' fields.
        first_value, second_value = (
            getattr(value, "value", value) for value in (first_value, second_value)
        )
        first_value, second_value = (
            torch.stack(value) if isinstance(value, tuple) else value
            for value in (first_value, second_value)
        )
        try:
            compare_metric = cm.Compare(metric)
        except ValueError:
            # Record only scalar and per-class values. Matrices and per-sample values are always
            # rejected.
            rejected_class_names |= (
                {type(metric).__name__}
                if first_value.ndim < 2 and not case.is_per_sample
                else set()
            )
            continue
        result = compare_metric(data.preds, data.second_preds, data.target, data.weights)
        assert_values_close(result.difference, first_value - second_value, rtol=1e-9, atol=1e-12)
        # Entry labels name the logged values. A per-class difference has one per class, and a
        # scalar difference has one for each of the five fields of `Comparison`.
        assert len(compare_metric._get_entry_labels()) == (
            result.difference.numel() if first_value.ndim else 5
        )
    assert rejected_class_names == {"BrierDecomposition", "CalibrationError", "Likelihood"} | (
        set() if task == "binary" else {"BaselineAccuracy"}
    )


def compute_on_shard(rank, compare_metric, shards):
    """Update `compare_metric` with each batch of `shards[rank]`, and return its value."""
    for batch in shards[rank]:
        compare_metric.update(*batch)
    return compare_metric.compute()


@pytest.mark.parametrize("metric_class", [cm.F1Score, cm.AveragePrecision])
def test_clustered_result_is_invariant_to_ranks_batches_and_device(metric_class, three_ranks, cuda):
    compare_metric = cm.Compare(metric_class(**BINARY_LOGITS_TASK))
    expected = compute_on_shard(0, compare_metric.clone(), [[PATIENT_DATA]])
    batches = list(zip(*(column.split(301) for column in PATIENT_DATA), strict=True))
    gpu_result = compute_on_shard(
        0, compare_metric.clone().to(cuda), [[[column.to(cuda) for column in PATIENT_DATA]]]
    )
    assert_values_close(gpu_result, expected, **LOSS_DIFFERENCE_TOLERANCE)
    for rank_result in three_ranks.run(
        compute_on_shard, compare_metric, [batches[::2], batches[1::2], []]
    ):
        assert_values_close(rank_result, expected, rtol=1e-9)


def test_detects_better_model_and_no_difference_between_equal_models():
    compare_metric = cm.Compare(cm.AUROC(**BINARY_LOGITS_TASK))
    worse_preds = PATIENT_DATA.preds + torch.randn(
        len(PATIENT_DATA.preds), generator=torch.Generator().manual_seed(0)
    )
    result = compare_metric(PATIENT_DATA.preds, worse_preds, *TARGET_WEIGHTS_AND_CLUSTERS)
    aurocs = [
        sk.roc_auc_score(PATIENT_DATA.target, preds, sample_weight=PATIENT_DATA.weights)
        for preds in (PATIENT_DATA.preds, worse_preds)
    ]
    assert 0 < result.low < result.difference < result.high
    assert_values_close(result.difference, aurocs[0] - aurocs[1])
    assert result.p_value < 0.01
    assert compare_metric.interval(0.99).low < compare_metric.interval().low == result.low
    assert compare_metric(
        PATIENT_DATA.preds, PATIENT_DATA.preds, *TARGET_WEIGHTS_AND_CLUSTERS
    ) == Comparison(difference=0, statistic=0, p_value=1, low=0, high=0)


def test_too_few_clusters_give_no_p_value():
    compare_metric = cm.Compare(cm.Accuracy("binary"))
    # Each of the four samples is one cluster of 500 rows.
    compare_metric.update(torch.ones(4, 500), torch.zeros(4, 500), torch.ones(4, 500))
    with pytest.warns(UserWarning, match="too few clusters"):
        # The fields are difference, statistic, p_value, low and high.
        assert_values_close(compare_metric.compute(), (1, math.nan, math.nan, -1, 1))


def test_invalid_preds_of_either_model_raise():
    compare_metric = cm.Compare(cm.AUROC("binary"))
    with pytest.raises(ValueError, match="shape"):
        compare_metric.update([0.9, 0.1], [0.9], [1, 0])
    assert not compare_metric.rows
    compare_metric.update([0.9, 0.1], [0.9, math.nan], [1, 0])
    with pytest.raises(ValueError, match=r"NaN.* in 1 row:"):
        compare_metric.compute()


@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (cm.ROC("binary"), ValueError, "must have a scalar or per-class value"),
        (cm.ConfusionMatrix("binary"), ValueError, "must have a scalar or per-class value"),
        (
            cm.CalibrationError("binary"),
            ValueError,
            "CalibrationError: its bias from sampling noise",
        ),
        (cm.F1Score("binary", multidim_average="samplewise"), ValueError, "belongs to one sample"),
        (cm.McNemarTest("binary"), TypeError, "update\\(preds, target\\)"),
        (cm.ByGroup(cm.AUROC("binary"), reduce="mean"), TypeError, "ttest_rel"),
        (cm.F1Score, TypeError, "takes one torch_clfmetrics metric"),
    ],
)
def test_constructor_rejects_unsupported_metrics(metric, error, message):
    with pytest.raises(error, match=message):
        cm.Compare(metric)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("metric_class", [cm.CrossEntropy, cm.F1Score, cm.AUROC])
def test_row_skipped_for_one_model_is_skipped_for_both(metric_class, task):
    data, cluster_ids = make_data(task, row_count=90), torch.arange(90) // 2
    first_preds, second_preds, target = (
        data.get_tensor(name).clone() for name in ("preds", "second_preds", "target")
    )
    weights = None if task == "binary" else torch.linspace(1, 2, 90)
    # Each of the first 20 rows is invalid for one model or for both.
    first_preds[:4], second_preds[2:20] = math.nan, math.nan
    batch = (first_preds, second_preds, target, weights, cluster_ids)
    skipping_test = cm.Compare(metric_class(**data.settings, on_invalid="skip"))
    skipping_test.update(*batch)
    expected = cm.Compare(metric_class(**data.settings))(
        *(tensor if tensor is None else tensor[20:] for tensor in batch)
    )
    with pytest.warns(UserWarning, match="skipped invalid values"):
        assert_values_close(skipping_test.compute(), expected, rtol=1e-9)


@pytest.mark.usefixtures("reference")
def test_gpu_forward_matches_cpu_for_exact_auroc(cuda):
    data = make_data("binary", row_count=60)
    batch = [data.get_tensor(name) for name in ("preds", "second_preds", "target")]
    compare_metric = cm.Compare(cm.AUROC("binary"))
    result = compare_metric.clone().to(cuda)(*(tensor.to(cuda) for tensor in batch))
    assert_values_close([tensor.cpu() for tensor in result], compare_metric(*batch), rtol=1e-9)


@pytest.mark.parametrize(
    "two_model_test", [cm.Compare(cm.F1Score("binary")), cm.McNemarTest("binary")]
)
def test_collection_update_rejects_two_model_tests(two_model_test):
    with pytest.raises(TypeError, match="two models' outputs"):
        cm.MetricCollection({"test": two_model_test}).update([1, 0], [1, 1], [1, 0])

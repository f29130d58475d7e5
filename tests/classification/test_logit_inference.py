"""Scores are logits if any score of the epoch, on any rank, is outside [0, 1]."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from sklearn.metrics import roc_curve

import torch_clfmetrics as cm
from tests.classification.cases import assert_equal_results, compute_expected_value, draw_case
from tests.kernels.selection import use_kernel
from torch_clfmetrics import classification

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ARGUMENTS_BY_CLASS_NAME = {
    "BinaryF1Score": {"threshold": 0.6},
    "BinaryAccuracy": {"multidim_average": "samplewise"},
    "MultilabelExactMatch": {"num_labels": 4},
    "BinaryROC": {},
    "BinaryAUROC": {"thresholds": 21},
    "MulticlassAUROC": {"num_classes": 4},
    "MulticlassAveragePrecision": {"num_classes": 4, "thresholds": 21},
    "MulticlassCalibrationError": {"num_classes": 4},
    "BinaryHingeLoss": {},
}
parametrize_class_names = pytest.mark.parametrize("name", ARGUMENTS_BY_CLASS_NAME)


def draw_halves(name):
    """Return two batches of logits, and torchmetrics' value for their concatenation.

    All logits of the first batch lie in [0, 1], so a metric reads them as probabilities until it
    receives the second batch.
    """
    preds, target = draw_case(name, seed=0, input_kind="logits").batch
    if "multidim_average" in ARGUMENTS_BY_CLASS_NAME[name]:
        # A samplewise metric needs a position axis, so merge each pair of samples into one.
        preds, target = (tensor.reshape(len(tensor) // 2, -1) for tensor in (preds, target))
    target = target.clamp(min=0)  # Replace the `ignore_index` of -1 that `draw_case` may insert.
    middle = len(preds) // 2
    preds[:middle] = preds[:middle].sigmoid()
    expected = compute_expected_value(name, ARGUMENTS_BY_CLASS_NAME[name], (preds, target))
    return [(preds[rows], target[rows]) for rows in (slice(middle), slice(middle, None))], expected


def draw_binary_logits():
    """Return binary logits, and targets without an `ignore_index`."""
    preds, target = draw_case("BinaryHingeLoss", seed=0, input_kind="logits").batch
    return preds, target.clamp(min=0)


def build_metric(name):
    return getattr(classification, name)(**ARGUMENTS_BY_CLASS_NAME[name])


@parametrize_class_names
@pytest.mark.usefixtures("reference")
def test_earlier_batch_is_reread_as_logits_in_original_loaded_and_copied_metric(name):
    (first_batch, second_batch), expected = draw_halves(name)
    metric = build_metric(name)
    assert_equal_results(
        metric(*first_batch),
        compute_expected_value(name, ARGUMENTS_BY_CLASS_NAME[name], first_batch),
    )
    metric.persistent(True)
    loaded_metric = build_metric(name)
    loaded_metric.load_state_dict(metric.state_dict())
    for resumed_metric in (
        metric,
        loaded_metric,
        pickle.loads(pickle.dumps(metric)),
        copy.deepcopy(metric),
    ):
        resumed_metric.update(*second_batch)
        assert_equal_results(resumed_metric.compute(), expected)
    metric.reset()
    metric.update(*first_batch)
    assert_equal_results(
        metric.compute(), compute_expected_value(name, ARGUMENTS_BY_CLASS_NAME[name], first_batch)
    )


def compute_values_on_rank(rank, halves_by_name):
    """Update each metric with the half at index `rank`, and return the values by class name."""
    values = {}
    with use_kernel("reference"):
        for name, halves in halves_by_name.items():
            metric = build_metric(name)
            metric.update(*halves[rank])
            values[name] = metric.compute()
    return values


@pytest.mark.slow
def test_out_of_range_score_on_one_rank_selects_logits_on_all_ranks(two_ranks):
    halves_and_expected_by_name = {name: draw_halves(name) for name in ARGUMENTS_BY_CLASS_NAME}
    halves_by_name = {name: halves for name, (halves, _) in halves_and_expected_by_name.items()}
    for values in two_ranks.run(compute_values_on_rank, halves_by_name):
        assert_equal_results(
            values, {name: expected for name, (_, expected) in halves_and_expected_by_name.items()}
        )


def test_collection_update_is_one_launch_without_synchronization(emulated):
    metrics = cm.MetricCollection(
        classification.BinaryF1Score(),
        classification.BinaryPrecision(),
        classification.BinaryAUROC(thresholds=21),
    ).cuda()
    batch = [tensor.cuda() for tensor in draw_binary_logits()]
    metrics.update(*batch)
    emulated.log.clear()
    metrics.update(*batch)
    assert (len(emulated.log.launches), len(emulated.log.synchronizations)) == (1, 0)


@pytest.mark.usefixtures("reference")
def test_binned_curve_at_thresholds_of_exact_curve_equals_exact_curve():
    preds, target = draw_binary_logits()
    exact = classification.BinaryPrecisionRecallCurve()(preds, target)
    binned = classification.BinaryPrecisionRecallCurve(exact.thresholds)(preds, target)
    assert_equal_results(binned, exact)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("last_target", [0, 1])
def test_weighted_curve_with_infinite_logit_matches_scikit_learn(last_target):
    preds, target, weights = (
        [2.0, 1.0, 1.0, -1.0, -torch.inf],
        [1, 0, 1, 0, last_target],
        [1, 2, 3, 4, 5],
    )
    fpr, tpr, _ = classification.BinaryROC()(preds, target, weights)
    # scikit-learn rejects infinite scores, so -9 replaces -inf.
    expected = roc_curve(target, [2, 1, 1, -1, -9], sample_weight=weights, drop_intermediate=False)
    assert_equal_results((fpr, tpr), [torch.tensor(rates).float() for rates in expected[:2]])


@pytest.mark.parametrize("clustered", [False, True])
def test_logit_variant_fills_calibration_bins_and_reports_infinite_logit(device, clustered):
    """The logit variant of the calibration bins has its own kernel launch and counters.

    A statistic's logit variant accumulates the same scores, interpreted as logits.
    """
    preds, target = (
        torch.randn(50, 4, generator=torch.Generator().manual_seed(0)),
        torch.arange(50) % 4,
    )
    metric = classification.MulticlassCalibrationError(4, clustered=clustered).to(device)
    metric.update(preds.to(device), target.to(device))
    expected = compute_expected_value(
        "MulticlassCalibrationError", {"num_classes": 4}, (preds, target)
    )
    assert_equal_results(metric.compute(), expected)
    preds[0, 0] = torch.inf
    metric.update(preds.to(device), target.to(device))
    with pytest.raises(ValueError, match=r"\+inf"):
        metric.compute()


def test_from_logits_is_rejected():
    with pytest.raises(TypeError, match="takes no `from_logits`"):
        classification.BinaryAUROC(from_logits=True)


def test_compare_rejects_metric_that_infers_logits():
    with pytest.raises(TypeError, match="declares `from_logits`"):
        cm.Compare(classification.BinaryF1Score())


def test_plans_of_earlier_batch_sizes_do_not_retain_buffers():
    metric, buffer_references = classification.BinaryCalibrationError(), []
    for row_count in range(1, 20):
        metric.update(torch.full((row_count,), 0.3), torch.ones(row_count, dtype=torch.int64))
        buffer_references.append(weakref.ref(metric._accumulator.buffer))
        metric.reset()
    gc.collect()
    # Only the buffer of the latest update may still be cached.
    assert all(reference() is None for reference in buffer_references[:-1])

"""Calibration errors, reliability curves and the Brier decomposition."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss
from torchmetrics.functional.classification import calibration_error

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT32_TOLERANCE, assert_values_close
from tests.conformance.data import TASKS, make_data
from tests.support import published


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_last_bin_includes_probability_one(dtype):
    # All four rows are in the last bin, with a mean probability of 0.96 and a frequency of 0.75.
    preds = torch.tensor([0.92, 0.92, 1, 1], dtype=dtype)
    # The calibration error is 0.96 - 0.75.
    assert_values_close(
        cm.CalibrationError("binary", n_bins=10)(preds, [1, 1, 1, 0]), 0.21, rtol=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bins_are_closed_on_the_left(dtype):
    edges = torch.tensor([step / 10 for step in range(11)], dtype=dtype)
    curve = cm.ReliabilityCurve("binary", n_bins=10)(edges, torch.zeros(11))
    # Each bin holds its left edge, and the last bin also holds 1.
    assert curve.weight.tolist() == [1] * 9 + [2]


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_calibration_error_matches_torchmetrics(task, norm):
    data = make_data(task, row_count=400)
    preds, target = data.get_tensor("preds"), data.get_tensor("target")
    expected = calibration_error(preds, target, task, norm=norm, num_classes=data.width)
    # torchmetrics sums multiclass confidences in float32.
    assert_values_close(
        cm.CalibrationError(**data.settings, norm=norm)(preds, target), expected, atol=1e-6
    )


def test_uniform_curve_matches_scikit_learn():
    data = make_data("binary", row_count=30)
    curve = cm.ReliabilityCurve("binary", n_bins=25)(data.preds, data.target)
    # The first two fields are each bin's frequency of positives and its mean probability.
    assert_values_close(curve[:2], calibration_curve(data.target, data.preds, n_bins=25))
    bin_counts = np.histogram(data.preds, 25, (0, 1))[0]
    assert_values_close(curve.weight, bin_counts[bin_counts > 0])


def test_quantile_curve_matches_scikit_learn_on_distinct_scores():
    rng = np.random.default_rng(0)
    # Cubing skews the scores, so that quantile bins differ from uniform bins.
    preds = rng.permutation(np.linspace(0.01, 0.99, 100) ** 3)
    target = rng.random(100) < preds
    curve = cm.ReliabilityCurve("binary", n_bins=10, strategy="quantile")(preds, target)
    assert_values_close(curve[:2], calibration_curve(target, preds, n_bins=10, strategy="quantile"))


@pytest.mark.parametrize(
    ("logit_mean", "logit_std", "from_logits"),
    [
        (0, 2, False),
        (0, 0.2, False),
        (-12, 1, False),
        (12, 1, False),
        (-12, 1, True),
        (30, 3, True),
    ],
    ids=["wide range", "near one half", "near zero", "near one", "low logits", "saturated logits"],
)
def test_quantile_bins_have_nearly_equal_weights(logit_mean, logit_std, from_logits):
    rng = np.random.default_rng(0)
    logits = rng.normal(logit_mean, logit_std, 20_000)
    metric = cm.ReliabilityCurve("binary", n_bins=10, strategy="quantile", from_logits=from_logits)
    initial_buffer_size = metric.totals.numel()
    metric.update(logits if from_logits else expit(logits), rng.random(20_000) < expit(logits))
    # The quantiles come from a fixed-size histogram, so the bins' row counts are approximate.
    assert_values_close(metric.compute().weight, np.full(10, 2000), rtol=0.2)
    assert metric.totals.numel() == initial_buffer_size


def test_tied_probabilities_stay_in_one_quantile_bin():
    curve = cm.ReliabilityCurve("binary", strategy="quantile")([0.3] * 9 + [0.8], [0, 1] * 5)
    # The fields are each bin's frequency of positives, mean probability and weight.
    assert_values_close(curve, (np.array([4 / 9, 1]), np.array([0.3, 0.8]), np.array([9, 1])))


@pytest.mark.compiled_sample(cpu=(1, 5))
@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
@pytest.mark.parametrize("scale_by_half", [False, True])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_decomposition_sums_to_brier_score(task, scale_by_half, strategy):
    data = make_data(task, from_logits=True, ignore_index=-1, weight_type="per_target")
    settings = data.settings | {"scale_by_half": scale_by_half}
    batch = (data.preds, data.target, data.weights)
    terms = cm.BrierDecomposition(**settings, strategy=strategy)(*batch)
    reconstructed_score = (
        terms.reliability - terms.resolution + terms.uncertainty + terms.within_bin
    )
    assert_values_close(reconstructed_score, cm.BrierScore(**settings)(*batch))


def test_decomposition_sums_to_published_brier_score():
    data = published.load_dataset("two_class_example")
    terms = cm.BrierDecomposition("binary")(data.scores, data.target, data.weights)
    # "w.brier_full" is the weighted Brier score, summed over both classes. It equals
    # reliability - resolution + uncertainty + within_bin.
    data.assert_matches_published("w.brier_full", np.dot(terms, [1, -1, 1, 1]))


def test_within_bin_term_is_zero_with_one_distinct_probability_per_bin():
    preds, target = np.repeat([0.1, 0.7], 5), np.array([0, 0, 0, 0, 1, 1, 1, 1, 1, 0])
    terms = cm.BrierDecomposition("binary", scale_by_half=True)(preds, target)
    # The terms are reliability, resolution, uncertainty and within_bin. The bins' frequencies, 0.2
    # and 0.8, differ by 0.1 from their probabilities, and by 0.3 from the overall frequency of 0.5.
    assert_values_close(terms, (0.01, 0.09, brier_score_loss(target, [0.5] * 10), 0), atol=1e-15)


@pytest.mark.slow
def test_metrics_with_equal_bins_share_accumulator():
    settings = {"task": "multiclass", "num_classes": 4}
    members = {
        "l1": cm.CalibrationError(**settings),
        "max": cm.CalibrationError(**settings, norm="max"),
        "curve": cm.ReliabilityCurve(**settings),
        "classwise": cm.CalibrationError(**settings, classwise=True),
        "decomposition": cm.BrierDecomposition(**settings),
        "deciles": cm.CalibrationError(**settings, strategy="quantile", n_bins=10),
        "quartiles": cm.ReliabilityCurve(**settings, strategy="quantile", n_bins=4),
    }
    # The three statistics are the uniform bins of the top class, the uniform bins of each class,
    # and the bins from which the quantiles are computed.
    assert len({metric._statistics for metric in members.values()}) == 3
    data = make_data("multiclass", dtype=np.float32)
    expected = {name: metric.clone()(data.preds, data.target) for name, metric in members.items()}
    collection = cm.MetricCollection(members)
    collection.update(data.preds, data.target)
    assert_values_close(dict(collection.compute()), expected, **FLOAT32_TOLERANCE)


def test_classwise_errors_of_selected_classes_match_binary_errors():
    data = make_data("multiclass")
    metric = cm.CalibrationError(**data.settings, classwise=True, average=None, classes=[3, 1])
    preds, target = data.get_tensor("preds"), data.get_tensor("target")
    expected = [
        calibration_error(preds[:, class_index].contiguous(), target == class_index, "binary")
        for class_index in (3, 1)
    ]
    assert_values_close(metric(preds, target), torch.stack(expected))
    assert metric._get_entry_labels() == ["3", "1"]


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_average_excludes_label_without_rows(strategy):
    data = make_data("multilabel", width=2, ignore_index=-1)
    data.target[:, 1] = -1
    for metric_class, options in [
        (cm.CalibrationError, {"norm": "max"}),
        (cm.BrierDecomposition, {}),
    ]:
        binary_metric = metric_class("binary", ignore_index=-1, strategy=strategy, **options)
        value = metric_class(**data.settings, strategy=strategy, **options)(data.preds, data.target)
        assert_values_close(value, binary_metric(data.preds[:, 0], data.target[:, 0]))


def test_empty_state_gives_nan_terms_and_empty_curve():
    assert all(term.isnan() for term in cm.BrierDecomposition("binary").compute())
    assert all(len(field) == 0 for field in cm.ReliabilityCurve("binary").compute())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_bins": 0}, "`n_bins` must be an integer from 1"),
        ({"n_bins": 10**9}, "`n_bins` must be an integer from 1"),
        ({"norm": "l3"}, "`norm` must be one of"),
        ({"strategy": "kmeans"}, "`strategy` must be one of"),
        ({"average": None}, "require `classwise=True`"),
        ({"classes": [1]}, "require `classwise=True`"),
        ({"classwise": True, "average": "samples"}, "`average` must be one of"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        cm.CalibrationError("multiclass", num_classes=3, **options)

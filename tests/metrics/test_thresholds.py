"""The units of thresholds, in arguments and in results.

The argument `thresholds` holds probabilities, and `score_thresholds` holds values in the units of
`preds`, such as logits. A result gives its thresholds in both units. A *grid* is a fixed sequence
of thresholds.
"""

import pickle

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import NUM_GROUPS, TASKS, make_data
from torch_clfmetrics.metrics.operating_points import PointMetric
from torch_clfmetrics.metrics.ranking_curves import RankingCurve
from torch_clfmetrics.metrics.ranking_family import RankingScore

pytestmark = pytest.mark.usefixtures("reference")
PROBABILITY_GRID = np.linspace(0, 1, 21)[1:-1]  # Without 0 and 1, whose logits are infinite.
REQUIRED_OPTIONS = {
    cm.RecallAtFixedPrecision: {"min_precision": 0.6},
    cm.PrecisionAtFixedRecall: {"min_recall": 0.6},
    cm.SensitivityAtSpecificity: {"min_specificity": 0.6},
    cm.SpecificityAtSensitivity: {"min_sensitivity": 0.6},
    cm.PrecisionAtK: {"k": 9},
    cm.RecallAtK: {"k": 9},
}


def get_exported_subclasses(*bases):
    exported_objects = (getattr(cm, name) for name in cm.__all__)
    return [
        metric_class
        for metric_class in exported_objects
        if isinstance(metric_class, type) and issubclass(metric_class, bases)
    ]


def build_metric(metric_class, data, **options):
    return metric_class(**data.settings | REQUIRED_OPTIONS.get(metric_class, {}) | options)


@pytest.mark.parametrize("task", TASKS)
def test_probability_grid_on_logits_matches_scikit_learn(task):
    data, grid = make_data(task, from_logits=True, row_count=300), torch.linspace(0, 1, 101)
    one_vs_rest_data = [data.select_one_vs_rest(index) for index in range(data.width)]
    expected = np.mean(
        [
            sk.roc_auc_score(class_data.target, np.digitize(class_data.probabilities, grid))
            for class_data in one_vs_rest_data
        ]
    )
    assert_values_close(
        cm.AUROC(**data.settings, thresholds=grid)(data.preds, data.target), expected
    )
    report = cm.ClassificationReport(**data.settings, score_thresholds=grid.double().logit())
    assert_values_close(report(data.preds, data.target)["auroc"], expected)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "metric_class", get_exported_subclasses(RankingScore, PointMetric, RankingCurve)
)
def test_grid_gives_same_result_for_logits_and_probabilities(metric_class, task):
    data = make_data(task, from_logits=True)
    metric = build_metric(metric_class, data, thresholds=PROBABILITY_GRID, from_logits=False)
    expected = metric(data.probabilities, data.target)
    for options in {"thresholds": PROBABILITY_GRID}, {"score_thresholds": logit(PROBABILITY_GRID)}:
        actual = build_metric(metric_class, data, **options)(data.preds, data.target)
        if issubclass(metric_class, RankingScore):
            assert_values_close(actual, expected)
        elif issubclass(metric_class, PointMetric):
            assert_values_close(actual.value, expected.value)
            # A threshold of inf has probability 1 for logits, but remains inf for probabilities.
            assert_values_close(actual.probability, expected.probability.clamp(max=1))
        else:
            # The last field holds the thresholds, which are in the units of the scores.
            assert_values_close(actual[:-1], expected[:-1])


def test_score_thresholds_accept_scores_outside_unit_interval():
    scores, target = np.array([-3.0, 0.4, 0.6, 7.0, 0.1]), [0, 1, 0, 1, 1]
    expected = sk.roc_auc_score(target, np.digitize(scores, [0.25, 0.5]))
    for from_logits in False, True:
        metric = cm.AUROC("binary", score_thresholds=[0.25, 0.5], from_logits=from_logits)
        assert_values_close(metric(scores, target), expected)


def test_logit_thresholds_in_unit_interval_keep_their_statistic_key():
    """The statistic's key identifies saved state, so it must not change between releases."""
    metric = cm.AUROC("binary", score_thresholds=[0.25, 0.5], from_logits=True)
    signature = bytes(metric.signature.tolist()).decode()
    assert "ScoreBins(thresholds=(0.25, 0.5), probabilities=True)" in signature
    with pytest.raises(ValueError, match="other settings"):
        cm.AUROC("binary", thresholds=[0.25, 0.5], from_logits=True).merge_state(metric)


@pytest.mark.parametrize(
    "options", [{"score_thresholds": 10}, {"score_thresholds": [0.5], "thresholds": 10}]
)
def test_invalid_score_thresholds_raise(options):
    with pytest.raises(ValueError, match="`score_thresholds`"):
        cm.AUROC("binary", **options)


def test_result_probability_for_two_class_logits_is_best_softmax_threshold():
    data = make_data("multiclass", width=2, from_logits=True)
    precision, recall, thresholds = sk.precision_recall_curve(data.target, data.probabilities[:, 1])
    f1_scores = 2 * precision * recall / (precision + recall)
    metric = cm.BestThreshold("binary", from_logits=True)
    # The result unpacks to two fields. Its attribute `probability` must also survive pickling.
    result = pickle.loads(pickle.dumps(metric(data.preds, data.target)))
    value, threshold = result
    assert_values_close(
        (value, result.probability), (f1_scores.max(), thresholds[f1_scores.argmax()])
    )
    assert cm.as_numbers(metric) == {
        "BestThreshold/value": value,
        "BestThreshold/threshold": threshold,
        "BestThreshold/probability": result.probability,
    }
    tick_labels = [label.get_text() for label in metric.plot(metric.compute())[1].get_yticklabels()]
    assert tick_labels == ["value", "threshold", "probability"]


@pytest.mark.parametrize("metric_class", get_exported_subclasses(PointMetric))
def test_grouped_operating_point_logs_probability_per_group_and_class(metric_class):
    data = make_data("multilabel", from_logits=True, row_count=120)
    metric = cm.ByGroup(build_metric(metric_class, data), NUM_GROUPS)
    result = metric(data.preds, data.target, data.groups)
    assert_values_close(result.probability, expit(result.threshold.numpy()))
    # The key names group 2 and label 1.
    assert_values_close(cm.as_numbers(metric)["ByGroup/2/1/probability"], result.probability[2, 1])


@pytest.mark.parametrize("metric_class", get_exported_subclasses(RankingCurve))
def test_curve_probabilities_are_sigmoid_of_logit_thresholds(metric_class):
    data = make_data("multilabel", from_logits=True, width=2)
    metric = build_metric(metric_class, data)
    curve = metric(data.preds, data.target)
    assert_values_close(curve.probabilities, [expit(values.numpy()) for values in curve.thresholds])
    assert metric.plot(metric.compute())[1].lines


def test_threshold_outside_unit_interval_has_no_probability():
    assert cm.BestThreshold("binary")([9.0, 5.0, -1.0], [1, 1, 0]).probability.isnan()

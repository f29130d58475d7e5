"""Count, loss and calibration metrics on very few rows and with extreme weights."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import calibration, counts, losses
from tests.conformance.data import make_data_strategy
from tests.kernels.selection import use_kernel

pytestmark = pytest.mark.filterwarnings("ignore")
THREE_CLASS_SETTINGS = {"task": "multiclass", "num_classes": 3}
LOOSE_TOLERANCE = {"rtol": 1e-9, "atol": 1e-9}
# These metrics depend on the scale of the weights, because they sum over rows instead of averaging.
SUM_METRICS = (
    cm.StatScores,
    cm.ConfusionMatrix,
    cm.LogLikelihood,
    cm.Likelihood,
    cm.ReliabilityCurve,
)
# The oracles of these metrics divide by a constant prediction's loss, which can be 0 on few rows.
SKILL_SCORES = (cm.BrierSkillScore, cm.CrossEntropySkillScore, cm.NormalizedEntropy)


@pytest.mark.parametrize(
    ("case", "task"),
    [
        (case, task)
        for case in counts.CASES + losses.CASES + calibration.CASES
        for task in case.tasks
        if case.metric_class not in SKILL_SCORES
    ],
    ids=str,
)
@settings(max_examples=max(2, settings().max_examples // 3))
@given(draws=st.data())
def test_few_rows_match_oracle_at_any_weight_scale(case, task, draws):
    small_data_strategies = {
        "row_count": st.sampled_from([3, 1, 2, 5]),
        "width": st.just(3),
        "dtype": st.just(np.float64),
    }
    data = draws.draw(make_data_strategy(task, **small_data_strategies))
    assume(data.entry_weights.any(0).all())  # There is a valid row, for every label if multilabel.
    options = draws.draw(case.options(data))
    expected = case.oracle(data, **options)
    with use_kernel("reference"):
        scaled = (replace(data, weights=data.entry_weights * scale) for scale in (1e-100, 1e100))
        for rows in [data] if case.metric_class in SUM_METRICS else [data, *scaled]:
            assert_values_close(
                case.build(rows, options)(*case.get_arguments(rows)), expected, **LOOSE_TOLERANCE
            )


@pytest.mark.parametrize(
    ("task", "small_weight", "tolerance"),
    [
        ({"task": "binary"}, 1e-20, 1e-14),
        # In float64, 1 + 1e-13 keeps only three digits of 1e-13, whereas 1 + 2**-45 is exact.
        (THREE_CLASS_SETTINGS, 1e-13, 1e-2),
        (THREE_CLASS_SETTINGS, 2.0**-45, 1e-14),
    ],
)
def test_small_weights_are_not_absorbed_by_large_weight(task, small_weight, tolerance):
    preds, target = [0, 1, 1, 0], [0, 1, 0, 1]
    weights = [1, 2 * small_weight, small_weight, small_weight]  # TN, TP, FP and FN.
    tn, tp, error_weight = 1, 2 * Fraction(small_weight), Fraction(small_weight)
    # The false positives and the false negatives each have `error_weight`, so Cohen's kappa equals
    # the Matthews correlation.
    expected = float((tp * tn - error_weight**2) / ((tp + error_weight) * (tn + error_weight)))
    for metric_class in cm.MatthewsCorrCoef, cm.CohenKappa:
        assert_values_close(metric_class(**task)(preds, target, weights), expected, rtol=tolerance)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_weight_rounding_creates_no_true_negatives(scale):
    """Class 0 is always predicted, so its negative predictive value is 0/0.

    The Matthews correlation of a constant prediction is 0.
    """
    rng = np.random.default_rng(0)
    negative_predictive_value = cm.NegativePredictiveValue(
        **THREE_CLASS_SETTINGS, average=None, zero_division=math.nan
    )
    correlation = cm.MatthewsCorrCoef(**THREE_CLASS_SETTINGS)
    for _ in range(10):
        batch = np.zeros(99, int), rng.integers(3, size=99), rng.random(99) * scale
        assert negative_predictive_value(*batch)[0].isnan()
        assert correlation(*batch) == 0


def test_huge_integer_weights_give_zero_width_interval():
    metric = cm.F1Score(**THREE_CLASS_SETTINGS)
    value = metric([0, 1, 2, 1], [0, 1, 2, 2], [1e20] * 4)
    # The classes' F1 scores are 1, 2/3 and 2/3, whose mean is 7/9.
    assert_values_close([value, *metric.interval(independent=True)], [7 / 9] * 3, **LOOSE_TOLERANCE)


@pytest.mark.parametrize(("preds", "expected_cost"), [([1, 0], 2), ([0, 1], 3)])
def test_expected_cost_interval_stays_within_cost_range(preds, expected_cost):
    """A correct prediction costs 2, and an incorrect one costs 3."""
    metric = cm.ExpectedCost(**THREE_CLASS_SETTINGS, costs=3 - np.eye(3))
    assert metric(preds, [1, 0]) == expected_cost
    low, high = metric.interval()
    assert 2 <= low < high <= 3


@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
def test_baseline_accuracy_of_class_subset_equals_best_constant_prediction(average):
    target = [0, 0, 0, 0, 1, 2, 2]
    options = THREE_CLASS_SETTINGS | {"classes": [1, 2], "average": average}
    constant_accuracies = [
        cm.Accuracy(**options)([prediction] * 7, target) for prediction in range(3)
    ]
    assert_values_close(cm.BaselineAccuracy(**options)(target, target), max(constant_accuracies))


@pytest.mark.parametrize("metric_class", [cm.F1Score, cm.StatScores, cm.AUROC])
def test_average_over_only_ignored_class_raises(metric_class):
    with pytest.raises(ValueError, match="only the `ignore_index`"):
        metric_class(**THREE_CLASS_SETTINGS, ignore_index=0, classes=[0])


def test_zero_division_accepts_numpy_nan():
    assert cm.Recall("binary", zero_division=np.float32("nan"))([0], [0]).isnan()

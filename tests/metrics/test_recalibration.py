"""`CalibrationSlope` and `CalibrationRatio` on ill-conditioned and degenerate data."""

import math

import numpy as np
import pytest
from scipy.special import expit
from statsmodels.discrete.discrete_model import Logit

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close


def fit_with_statsmodels(logits, target):
    """Return the slope and the intercept of the logistic regression of `target` on `logits`."""
    design_matrix = np.column_stack([logits, np.ones_like(logits)])
    return tuple(Logit(target, design_matrix).fit(disp=False, tol=1e-12, maxiter=100).params)


@pytest.mark.parametrize(
    ("slope", "intercept", "logit_std"), [(1, 0, 1), (0.05, 1, 40), (3, -12, 1.2), (-1, 0.5, 2)]
)
def test_slope_matches_statsmodels_for_miscalibrated_scores(slope, intercept, logit_std):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=40_000) * logit_std
    target = (rng.random(len(logits)) < expit(intercept + slope * logits)).astype(int)
    actual = cm.CalibrationSlope("binary", from_logits=True)(logits, target)
    assert_values_close(actual, fit_with_statsmodels(logits, target), rtol=1e-9)


def test_correct_probabilities_of_0_and_1_do_not_affect_fit():
    preds, target = [0.2, 0.4, 0.6, 0.7, 0.9], [0, 1, 0, 1, 1]
    expected = fit_with_statsmodels(np.log(preds) - np.log1p(-np.array(preds)), target)
    assert_values_close(
        cm.CalibrationSlope("binary")([*preds, 0, 1], [*target, 0, 1]), expected, rtol=1e-9
    )


@pytest.mark.parametrize(
    ("preds", "target"),
    [
        ([0.2, 0.4, 0.6], [1, 1, 1]),
        ([0.3, 0.3, 0.3], [0, 1, 0]),
        ([0.2, 0.4, 0.6], [0, 0, 1]),
        ([0.2, 0.4, 0.4, 0.6], [0, 0, 1, 1]),
        ([0.2, 0.4, 0.6, 0.7, 1.0], [0, 1, 0, 1, 0]),
    ],
    ids=["one class", "constant", "separated", "quasi-separated", "probability 1 on a negative"],
)
def test_slope_is_nan_with_warning_if_maximum_likelihood_fit_does_not_exist(preds, target):
    metric = cm.CalibrationSlope("binary")
    metric.update(preds, target)
    with pytest.warns(UserWarning, match="maximum-likelihood fit does not exist"):
        assert_values_close(metric.compute(), (math.nan, math.nan))


def test_skipped_out_of_range_scores_are_excluded_from_fit():
    preds, target = [0.2, 0.4, 0.6, 0.7, 0.9], [0, 1, 0, 1, 1]
    skipping_metric = cm.CalibrationSlope("binary", on_invalid="skip")
    assert_values_close(
        skipping_metric([*preds, 3.0], [*target, 0]), cm.CalibrationSlope("binary")(preds, target)
    )


def test_ratio_excludes_class_without_positives():
    metric = cm.CalibrationRatio("multilabel", num_labels=2)
    metric.update([[0.5, 0.5], [0.25, 0.5]], [[1, 0], [0, 0]])
    with pytest.warns(UserWarning, match="NaN for some classes"):
        # For label 0, the probabilities sum to 0.75, and there is 1 positive.
        assert metric.compute() == 0.75

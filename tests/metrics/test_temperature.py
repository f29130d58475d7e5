"""`CalibrationTemperature` on badly scaled, masked and degenerate scores."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, softmax

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases.temperature import assert_same_minimizer, fit_temperature
from tests.conformance.data import make_data
from torch_clfmetrics.functional import calibration_temperature

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("class_count", [3, 50])
def test_temperature_is_root_of_gradient_at_any_logit_scale(class_count, scale):
    data = make_data("multiclass", row_count=1000, width=class_count, from_logits=True)
    one_hot = np.eye(class_count)[data.target]

    def compute_gradient(temperature):
        """Return the derivative of the summed log loss with respect to 1 / `temperature`."""
        return ((softmax(data.preds / temperature, 1) - one_hot) * data.preds).sum()

    actual = calibration_temperature(data.preds * scale, data.target, **data.settings)
    # The root for the unscaled logits is between 0.1 and 10.
    assert_values_close(actual, scale * brentq(compute_gradient, 0.1, 10, xtol=1e-15))


def test_masked_class_does_not_affect_temperature():
    """A masked class has a logit of -inf in every row."""
    data = make_data("multiclass", from_logits=True)
    masked_data = replace(
        data, width=data.width + 1, preds=np.c_[data.preds, np.full(len(data), -np.inf)]
    )
    actual = calibration_temperature(masked_data.preds, masked_data.target, **masked_data.settings)
    assert_same_minimizer(actual, fit_temperature(data))


def test_temperature_of_one_error_in_many_rows_matches_closed_form():
    """With one logit for all rows, the calibrated probability is the fraction of positives."""
    actual = calibration_temperature(
        [1.0, 1.0], [1, 0], "binary", from_logits=True, sample_weight=[1e9, 1]
    )
    # The temperature T solves sigmoid(1 / T) = 1e9 / (1e9 + 1).
    assert_values_close(actual, 1 / math.log(1e9))


@pytest.mark.parametrize(
    ("preds", "target"),
    [([0.9, 0.2], [1, 0]), ([0.9, 0.2], [0, 1]), ([0.5, 0.5], [0, 1]), ([1.0, 0.8], [0, 1])],
    ids=["no errors", "only errors", "constant scores", "probability 0 for the true class"],
)
def test_temperature_without_minimum_is_nan_and_warns(preds, target):
    metric = cm.CalibrationTemperature("binary")
    metric.update(preds, target)
    with pytest.warns(UserWarning, match="has no minimum"):
        assert metric.compute().isnan()


def test_temperature_interval_width_matches_fisher_information():
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=2000)
    true_temperature = 2
    probabilities = expit(logits / true_temperature)
    metric = cm.CalibrationTemperature("binary", from_logits=True)
    metric.update(logits, (rng.random(2000) < probabilities).astype(int))
    low, high = metric.interval()
    # For a temperature T, this is the Fisher information of 1 / T. By the delta method, the
    # standard error of T is T^2 times that of 1 / T.
    fisher_information = probabilities * (1 - probabilities) @ logits**2
    standard_error = true_temperature**2 / np.sqrt(fisher_information)
    assert low < true_temperature < high
    # A 95% interval spans 1.96 standard errors on each side. `interval` estimates the standard
    # error from the sample, so the widths agree only approximately.
    assert (high - low).item() == pytest.approx(2 * 1.96 * standard_error, rel=0.3)

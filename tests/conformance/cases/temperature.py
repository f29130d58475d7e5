"""The case for `CalibrationTemperature`, with SciPy's minimizer as its oracle."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logit

import torch_clfmetrics as cm
from tests.conformance.case import Case, assert_values_close


def fit_temperature(data):
    """Return the temperature that minimizes the cross-entropy, according to SciPy.

    Return NaN if the loss is lowest at a bound of the search, since no finite minimizer exists.
    """
    if data.task == "multiclass":
        rows = data.select_valid_rows()
        logits = rows.preds.astype(float) if data.from_logits else np.log(rows.probabilities)
        target, weights = rows.target, rows.weights
    else:
        is_valid, scores = data.entry_weights > 0, data.preds.astype(float)
        log_odds = (scores if data.from_logits else logit(scores))[is_valid]
        logits = np.column_stack([np.zeros_like(log_odds), log_odds])
        target, weights = data.target[is_valid], data.entry_weights[is_valid]
    if (logits.argmax(1) == target).all():  # The loss then decreases as the temperature nears 0.
        return np.nan

    def compute_loss(log_temperature):
        log_probabilities = log_softmax(logits / np.exp(log_temperature), 1)
        return -np.average(log_probabilities[np.arange(len(target)), target], weights=weights)

    log_temperature_bounds = (-12, 12)
    result = minimize_scalar(compute_loss, bounds=log_temperature_bounds, options={"xatol": 1e-12})
    return (
        np.exp(result.x) if result.fun < min(map(compute_loss, log_temperature_bounds)) else np.nan
    )


def assert_same_minimizer(actual, expected, **_):
    """Compare two temperatures with a tolerance that allows for the oracle's error.

    SciPy's derivative-free search is accurate only to about sqrt(machine epsilon / the loss's
    second derivative at its minimum).
    """
    assert_values_close(actual, expected, rtol=1e-5)


CASES = [Case(cm.CalibrationTemperature, fit_temperature, assert_matches=assert_same_minimizer)]

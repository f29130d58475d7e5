"""Cases for selective classification, as defined by Geifman, Uziel and El-Yaniv (2019).

A row is accepted if its confidence reaches a threshold. Coverage is the fraction of rows that are
accepted, and risk is the error rate among them.
"""

from itertools import pairwise

import numpy as np
from hypothesis import strategies as st
from scipy import integrate, special
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import Case, assert_values_close


def get_predictions(data):
    """Return the valid rows' confidences, predicted classes, targets and weights."""
    rows = data.select_valid_rows()
    if data.task == "multiclass":
        return rows.probabilities.max(1), rows.preds.argmax(1), rows.target, rows.weights
    scores = rows.preds.astype(float)
    confidences = special.expit(abs(scores)) if data.from_logits else np.maximum(scores, 1 - scores)
    return confidences, rows.probabilities >= 0.5, rows.target, rows.weights


def compute_aurc(data):
    """Compute the area under the risk-coverage curve.

    For integer weights, it is the mean over k of the risk of the k most confident rows, with ties
    interpolated. For fractional weights, it is the corresponding integral.
    """
    confidences, predicted, target, weights = get_predictions(data)
    accepted_masks = [confidences >= threshold for threshold in np.unique(confidences)[::-1]]
    accepted_weights = np.array([0, *(weights @ mask for mask in accepted_masks)])
    error_weights = [0, *(weights @ (mask & (predicted != target)) for mask in accepted_masks)]

    def compute_risk(accepted_weight):
        return np.interp(accepted_weight, accepted_weights, error_weights) / accepted_weight

    if not (weights % 1).any():
        return compute_risk(np.arange(1, accepted_weights[-1] + 1)).mean()
    segments = pairwise(accepted_weights)
    areas = (
        integrate.quad(compute_risk, *bounds, epsabs=1e-13, epsrel=1e-13)[0] for bounds in segments
    )
    return sum(areas) / accepted_weights[-1]


def assert_risk_coverage_matches(curve, expected, **tolerance):
    """Check each point of `curve` with scikit-learn. `expected` is from `get_predictions`.

    The curve must have a point at the confidence of every misclassified row, and at the lowest
    confidence.
    """
    confidences, predicted, target, weights = expected
    thresholds = curve.probabilities.numpy()
    nearest_confidences = confidences[abs(confidences - thresholds[:, None]).argmin(1)]
    assert_values_close(thresholds, nearest_confidences, **tolerance)
    assert (np.diff(nearest_confidences) < 0).all()
    assert set(nearest_confidences) >= {*confidences[predicted != target], confidences.min()}
    accepted_masks = confidences >= nearest_confidences[:, None]
    risks = [
        sk.zero_one_loss(target, predicted, sample_weight=weights * mask) for mask in accepted_masks
    ]
    coverages = accepted_masks @ weights / weights.sum()
    assert_values_close(curve[:2], (coverages, np.array(risks)), **tolerance)


SHARED_CASE_FIELDS = {
    "tasks": ("binary", "multiclass"),
    "data_strategies": {"weight_type": st.sampled_from([None, "integer", "fractional"])},
}
CASES = [
    Case(cm.AURC, compute_aurc, **SHARED_CASE_FIELDS),
    Case(
        cm.RiskCoverageCurve,
        get_predictions,
        assert_matches=assert_risk_coverage_matches,
        **SHARED_CASE_FIELDS,
    ),
]

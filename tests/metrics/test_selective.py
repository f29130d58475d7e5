"""Selective classification and out-of-distribution detection."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases.selective import compute_aurc
from tests.conformance.data import make_data
from torch_clfmetrics import functional

pytestmark = pytest.mark.usefixtures("reference")


def compute_mean_risk(errors):
    """Return the area under the risk-coverage curve (AURC): the mean error rate of all prefixes.

    `errors` is 1 for each incorrect row and 0 otherwise, in order of decreasing confidence.
    """
    return np.mean(np.cumsum(errors) / np.arange(1, len(errors) + 1))


def test_aurc_of_tied_confidences_is_mean_over_their_orders():
    preds, target = np.array([0.9, 0.9, 0.9, 0.7, 0.7, 0.6]), np.array([1, 0, 1, 0, 1, 1])
    orders = [list(order) for order in permutations(range(6))]
    aurc_by_order = [
        compute_mean_risk(1 - target[order]) for order in orders if (preds[order] == preds).all()
    ]
    assert_values_close(functional.aurc(preds, target, "binary"), np.mean(aurc_by_order))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_aurc_orders_logits_whose_softmax_rounds_to_one(dtype):
    logits = torch.tensor([[[100.0, 0, 0], [0, 200, 0], [0, 0, 50], [60, 60, 0]]], dtype=dtype)
    metric = cm.AURC("multiclass", num_classes=3, from_logits=True)
    assert_values_close(metric(logits, [[0, 1, 0, 1]]), compute_mean_risk([0, 0, 1, 1]))


def test_aurc_of_many_rows_matches_sorted_cumulative_sum():
    data = make_data("multiclass", row_count=100_000, from_logits=True)
    # Sort by -log(top probability), which is the order of decreasing confidence.
    order = np.argsort(logsumexp(data.preds, 1) - data.preds.max(1))
    expected = compute_mean_risk((data.preds.argmax(1) != data.target)[order])
    assert_values_close(functional.aurc(data.preds, data.target, **data.settings), expected)


@pytest.mark.parametrize("weight_scale", [1e-100, 1 / 90])
def test_aurc_is_invariant_to_scale_of_fractional_weights(weight_scale):
    data = make_data("binary", weight_type="fractional", has_ties=True)
    assert_values_close(
        cm.AURC("binary")(data.preds, data.target, data.weights * weight_scale), compute_aurc(data)
    )


def test_aurc_state_does_not_grow_with_class_count():
    data = make_data("multiclass", width=500, from_logits=True)
    metric = cm.AURC(**data.settings)
    metric.update(data.preds, data.target)
    # Each row stores a float64 confidence and an int8 label.
    assert sum(tensor.nbytes for tensor in metric.rows) == 9 * len(data)


@pytest.mark.parametrize("clustered", [False, True])
def test_aurc_interval_width_matches_variation_between_data_sets(clustered):
    data_sets = [make_data("binary", seed, row_count=1000) for seed in range(100)]
    values = [functional.aurc(data.preds, data.target, "binary").item() for data in data_sets]
    metric = cm.AURC("binary", clustered=clustered)
    value = metric(data_sets[0].preds, data_sets[0].target)
    low, high = metric.interval()
    assert low < value < high
    # A 95% normal interval extends 1.96 standard errors to each side.
    assert (high - low).item() == pytest.approx(2 * 1.96 * np.std(values), rel=0.3)


def test_aurc_rejects_multilabel_task_and_undeclared_logits():
    with pytest.raises(ValueError, match=r'AURC applies to .* not to "multilabel"'):
        cm.AURC("multilabel", num_labels=3)
    with pytest.raises(ValueError, match="from_logits"):
        functional.aurc([2.0, -1.0], [1, 0], "binary")


@pytest.mark.parametrize(("min_tpr", "expected"), [(0, 0), (0.5, 0), (0.75, 0.5), (1, 1)])
def test_fpr_at_tpr_accepts_point_exactly_at_min_tpr(min_tpr, expected):
    scores, target = [9.0, 8, 7, 6, 5, 4], [1, 1, 0, 1, 0, 1]
    assert functional.fpr_at_tpr(scores, target, "binary", min_tpr=min_tpr) == expected


def test_fpr_at_tpr_rejects_percentage():
    with pytest.raises(ValueError, match="`min_tpr` must be a number from 0 to 1, but got 95"):
        cm.FPRAtTPR("binary", min_tpr=95)


@pytest.mark.filterwarnings("ignore:.*skipped invalid values")
# A step of -1 reverses the order of the collection's members.
@pytest.mark.parametrize("member_slice_step", [1, -1])
def test_rows_that_aurc_skips_still_count_for_auroc(member_slice_step):
    scores, target = [0.2, 1.5, 0.7, -0.5, 0.6], [0, 0, 1, 1, 0]
    members = [cm.AUROC("binary"), cm.AURC("binary", on_invalid="skip")]
    metrics = cm.MetricCollection(members[::member_slice_step])
    metrics.update(scores, target)
    assert metrics.compute()["AUROC"] == pytest.approx(roc_auc_score(target, scores))
    # By decreasing confidence, the three valid rows are correct, correct and incorrect.
    assert metrics.compute()["AURC"] == pytest.approx((0 + 0 + 1 / 3) / 3)

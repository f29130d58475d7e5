"""Multiclass ranking metrics accept per-class sigmoid scores, but reject undeclared logits."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import parametrize_kernels
from torch_clfmetrics.kernels.spec import ValidationCounter

NUM_CLASSES = 4
TASK_SETTINGS = {"task": "multiclass", "num_classes": NUM_CLASSES}
SCORE_GRID = [step / 16 for step in range(17)]
RANKING_METRIC_OPTIONS = {
    cm.AUROC: {},
    cm.AveragePrecision: {},
    cm.EER: {},
    cm.LogAUC: {},
    cm.KolmogorovSmirnov: {},
    cm.PrecisionAtK: {"k": 5},
    cm.RecallAtK: {"k": 5},
    cm.RecallAtFixedPrecision: {"min_precision": 0.4},
    cm.PrecisionAtFixedRecall: {"min_recall": 0.5},
    cm.SensitivityAtSpecificity: {"min_specificity": 0.5},
    cm.SpecificityAtSensitivity: {"min_sensitivity": 0.5},
    cm.BestThreshold: {},
    cm.ROC: {},
    cm.PrecisionRecallCurve: {},
    cm.DETCurve: {},
    cm.GainCurve: {},
    cm.NetBenefit: {},
}


def make_sigmoid_scores(seed=0, row_count=60):
    """Return scores and targets.

    The scores are on `SCORE_GRID`, so binning is lossless. No row sums to 1.
    """
    rng = np.random.default_rng(seed)
    target = np.arange(row_count) % NUM_CLASSES
    scores = (rng.integers(5, 13, (row_count, NUM_CLASSES)) + 4 * np.eye(NUM_CLASSES)[target]) / 16
    return torch.from_numpy(scores).float(), torch.from_numpy(target)


def compute_expected_areas(scores, target):
    """Return the macro AUROC and the macro average precision."""
    one_hot, scores = np.eye(NUM_CLASSES)[target], np.asarray(scores, np.float64)
    return sk.roc_auc_score(one_hot, scores), sk.average_precision_score(one_hot, scores)


@parametrize_kernels
def test_ranking_accepts_sigmoid_scores_that_other_members_reject(device):
    scores, target = make_sigmoid_scores()
    expected = compute_expected_areas(scores[3:], target[3:])
    # Make the first three rows invalid. `expected` excludes them.
    scores[0, 0], scores[1, 2], scores[2, 3] = -0.5, 1.5, -0.5
    members = {
        "loss": cm.CrossEntropy(**TASK_SETTINGS),
        "calibration": cm.CalibrationError(**TASK_SETTINGS),
    }
    for name, thresholds in {"exact": None, "binned": SCORE_GRID}.items():
        skip_options = TASK_SETTINGS | {"thresholds": thresholds, "on_invalid": "skip"}
        members[f"{name} auroc"] = cm.AUROC(**skip_options)
        members[f"{name} average_precision"] = cm.AveragePrecision(**skip_options)
        members[name] = cm.AUROC(**TASK_SETTINGS, thresholds=thresholds)
    metrics = cm.MetricCollection(members).to(device)
    metrics.update(scores.to(device), target.to(device))

    for name in "exact", "binned":
        with pytest.warns(UserWarning, match=r"skipped .* outside \[0, 1\] in 3 rows"):
            values = [
                metrics[f"{name} {metric_name}"].compute()
                for metric_name in ("auroc", "average_precision")
            ]
        assert_values_close(values, expected)
        with pytest.raises(ValueError, match="in 3 rows: for logits, use `from_logits=True`"):
            metrics[name].compute()
    for name in "loss", "calibration":
        with pytest.raises(ValueError, match=r"does not sum to 1 within 0\.01 in 60 rows"):
            metrics[name].compute()


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "thresholds", [None, SCORE_GRID, 64], ids=["exact", "threshold list", "threshold count"]
)
def test_multiclass_ranking_of_sigmoid_scores_matches_multilabel(thresholds):
    scores, target = make_sigmoid_scores()
    for metric_class, metric_options in RANKING_METRIC_OPTIONS.items():
        options = metric_options | {"thresholds": thresholds}
        expected = metric_class("multilabel", num_labels=NUM_CLASSES, **options)(
            scores, np.eye(NUM_CLASSES)[target]
        )
        metric = metric_class(**TASK_SETTINGS, **options)
        assert_values_close(metric(scores, target), expected)
        assert_values_close(metric.compute(), expected)
        metric.update(scores.logit(), target)
        with pytest.raises(ValueError, match="`from_logits=True`"):
            metric.compute()


@pytest.mark.usefixtures("reference")
def test_one_vs_one_by_group_and_delong_accept_sigmoid_scores():
    (scores, target), (second_preds, _) = make_sigmoid_scores(), make_sigmoid_scores(seed=1)
    pair_aurocs = [
        sk.roc_auc_score(target[is_in_pair] == positive_class, scores[is_in_pair, positive_class])
        for positive_class in range(NUM_CLASSES)
        for negative_class in set(range(NUM_CLASSES)) - {positive_class}
        for is_in_pair in [(target == positive_class) | (target == negative_class)]
    ]
    assert_values_close(
        cm.AUROC(**TASK_SETTINGS, multi_class="ovo")(scores, target), np.mean(pair_aurocs)
    )
    groups = torch.arange(60) // 30
    expected = np.array(
        [
            compute_expected_areas(scores[groups == group], target[groups == group])[0]
            for group in (0, 1)
        ]
    )
    assert_values_close(cm.ByGroup(cm.AUROC(**TASK_SETTINGS), 2)(scores, target, groups), expected)

    delong_test = cm.DeLongTest(**TASK_SETTINGS)
    delong_test.update(scores, second_preds, target)
    assert_values_close(
        delong_test.compute().difference,
        compute_expected_areas(scores, target)[0] - compute_expected_areas(second_preds, target)[0],
    )
    delong_test.update(scores, second_preds.logit(), target)
    with pytest.raises(ValueError, match="`from_logits=True`"):
        delong_test.compute()


@pytest.mark.usefixtures("reference")
def test_rows_excluded_in_format_1_state_still_raise():
    """State saved with `FORMAT_VERSION` 1 lacks the rows whose scores do not sum to 1.

    `compute` must raise for those rows rather than return a value without them.
    """
    saved_metric = cm.AUROC(**TASK_SETTINGS)
    saved_metric.update(*make_sigmoid_scores())
    saved_metric.persistent(True)
    state = saved_metric.state_dict()
    signature = json.dumps(json.loads(bytes(state["signature"].tolist())) | {"format": 1})
    state["signature"] = torch.tensor(list(signature.encode()), dtype=torch.uint8)
    state["totals"] = state["totals"][: ValidationCounter.CHECKSUM]  # Format 1 has no checksum.
    assert state["totals"][ValidationCounter.OUT_OF_RANGE] == 0

    loaded_metric = cm.AUROC(**TASK_SETTINGS)
    loaded_metric.load_state_dict(state)
    with pytest.raises(ValueError, match="in 60 rows"):
        loaded_metric.compute()

"""Exact and binned ranking metrics, on inputs that the conformance tests do not generate."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics.functional import classification as torchmetrics_functional

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from tests.support import published

INF = math.inf


def update_and_compute(metric, *batches):
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def make_binormal_data(row_count, prevalence=0.5, offset=0.0, scale=1.0, seed=0):
    """Return float32 logits and binary targets, of which about `prevalence` are positive.

    The logits are normal with standard deviation `scale`. Their mean is `offset` for negatives, and
    `offset + scale` for positives.
    """
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(row_count, generator=generator) < prevalence).long()
    return offset + scale * (torch.randn(row_count, generator=generator) + target), target


# In the keys of the published values, the prefix "w." marks a weighted value.
@pytest.mark.parametrize("key_prefix", ["", "w."])
def test_matches_published_values(key_prefix):
    data = published.load_dataset("two_class_example")
    batch = (data.scores, data.target, data.weights if key_prefix else None)
    data.assert_matches_published(key_prefix + "auroc", cm.AUROC("binary")(*batch))
    data.assert_matches_published(
        key_prefix + "average_precision", cm.AveragePrecision("binary")(*batch)
    )
    fpr, tpr, _ = cm.ROC("binary")(*batch)
    data.assert_matches_published(key_prefix + "auroc", torch.trapezoid(tpr, fpr))


def test_scores_are_not_transformed_per_batch():
    batches = zip([[-2.0], [0.9], [1.5], [3.0]], [[0], [0], [1], [1]], strict=True)
    assert update_and_compute(cm.AUROC("binary"), *batches) == 1


@pytest.mark.parametrize("thresholds", [None, 4096])
def test_large_binary_logits_do_not_saturate(thresholds):
    metric = cm.AUROC("binary", from_logits=True, thresholds=thresholds)
    assert metric(torch.tensor([18.0, 19, 20, 21]), [0, 0, 1, 1]) == 1


def test_large_multiclass_logits_do_not_saturate():
    logits, task = torch.tensor([[1000.0, 0], [2000, 0]]), {"num_classes": 2, "from_logits": True}
    assert cm.AUROC("multiclass", average=None, **task)(logits, [1, 0]).tolist() == [1, 1]
    # A class's thresholds are its log-odds, which are here the differences of the two logits.
    thresholds = cm.ROC("multiclass", **task)(logits, [1, 0]).thresholds
    assert [class_thresholds.tolist() for class_thresholds in thresholds] == [
        [INF, 2000, 1000],
        [INF, -1000, -2000],
    ]


def test_masked_classes_rank_last():
    logits = torch.tensor([[0, -INF, -INF], [1, 0, -INF], [0, 1, 2], [-INF, 3, 0]])
    metric = cm.AUROC("multiclass", num_classes=3, from_logits=True, average=None)
    expected = [
        sk.roc_auc_score(np.array([0, 1, 2, 0]) == class_index, logits.softmax(1)[:, class_index])
        for class_index in range(3)
    ]
    assert_values_close(metric(logits, [0, 1, 2, 0]), expected)


@pytest.mark.parametrize("num_classes", [3, 37, 1001])
def test_equal_rows_tie_across_batch_sizes_and_dtypes(num_classes):
    row = torch.randn(num_classes, generator=torch.Generator().manual_seed(num_classes)) * 3
    batches = [
        (row.expand(row_count, -1), torch.arange(row_count) % 2) for row_count in (1, 7, 64, 333)
    ]
    batches.append((row.double().expand(5, -1), [0, 1, 1, 0, 0]))
    metric = cm.AUROC("multiclass", num_classes=num_classes, from_logits=True, classes=[0, 1])
    assert update_and_compute(metric, *batches) == 0.5


@pytest.mark.parametrize("thresholds", [None, 200])
def test_absent_class_is_excluded_from_average_with_warning(thresholds):
    metric = cm.AUROC("multiclass", num_classes=3, thresholds=thresholds)
    with pytest.warns(UserWarning, match=r"1 of the classes, \[2\].*excluded from the average"):
        assert update_and_compute(metric, ([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]], [0, 1])) == 1


@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.AveragePrecision, cm.EER, cm.LogAUC])
def test_target_without_positives_gives_nan(metric_class):
    with pytest.warns(UserWarning, match="no positives"):
        assert update_and_compute(metric_class("binary"), ([0.2, 0.7], [0, 0])).isnan()


def test_average_precision_needs_no_negatives(recwarn):
    assert update_and_compute(cm.AveragePrecision("binary"), ([0.2, 0.7], [1, 1])) == 1
    assert not recwarn


@pytest.mark.parametrize("thresholds", [None, 200])
def test_nan_scores_raise_unless_ignored(thresholds):
    scores = [math.nan, math.nan]
    with pytest.raises(ValueError, match="NaN"):
        update_and_compute(cm.AUROC("binary", thresholds=thresholds), (scores, [0, 1]))
    metric = cm.AUROC("binary", thresholds=thresholds, ignore_index=-1)
    assert update_and_compute(metric, (scores, [-1, -1])).isnan()


def test_infinite_scores_are_ranked():
    scores, target = torch.tensor([INF, INF, 1, -INF, -INF, -INF]), [1, 0, 1, 0, 1, 0]
    # scikit-learn rejects infinite scores. Clamping keeps their order and their ties.
    fpr, tpr, _ = sk.roc_curve(target, scores.clamp(-9, 9), drop_intermediate=False)
    assert_values_close(cm.ROC("binary")(scores, target), (fpr, tpr, [math.nan, INF, 1, -INF]))


def test_roc_origin_has_nan_threshold_if_negative_row_has_infinite_score():
    """A row with the score +inf reaches every threshold, so none gives the point (0, 0)."""
    curve = cm.ROC("binary")([INF, 2.0, 1.0, 0.0], [0, 0, 1, 0])
    assert_values_close(curve, ([0, 2 / 3, 2 / 3, 1], [0, 0, 1, 1], [math.nan, 2, 1, 0]))


def test_threshold_is_compared_exactly_across_dtypes():
    batches = [(torch.tensor([0.7], dtype=dtype), [1]) for dtype in (torch.float32, torch.float64)]
    recall = cm.Recall("binary", score_threshold=0.7)
    for batch in batches:
        recall.update(*batch)
    assert recall.compute() == 0.5  # float32(0.7) is below the threshold 0.7.
    # The score 0 is below the threshold 1e-50, which would round to 0 in float32.
    assert cm.Recall("binary", threshold=1e-50)(torch.zeros(1), [1]) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("thresholds", [None, 16])
def test_roc_thresholds_reproduce_their_points(dtype, thresholds):
    scores, target = make_binormal_data(40, scale=12)
    scores, task = scores.to(dtype), {"task": "binary", "from_logits": True}
    curve = cm.ROC(thresholds=thresholds, **task)(scores, target)
    assert len(curve.thresholds) > 16
    for fpr, tpr, threshold in zip(*curve, strict=True):
        counts = cm.StatScores(score_threshold=threshold, **task)(scores, target).double()
        tp, fp, tn, _, support = counts
        assert (fp / (fp + tn), tp / support) == (fpr, tpr)


@pytest.mark.parametrize(
    ("operating_point_class", "operating_point_options", "count_metric_class", "count_options"),
    [
        (cm.RecallAtFixedPrecision, {"min_precision": 0.75}, cm.Recall, {}),
        (cm.PrecisionAtFixedRecall, {"min_recall": 0.5}, cm.Precision, {}),
        (cm.SensitivityAtSpecificity, {"min_specificity": 0.9}, cm.Recall, {}),
        (cm.SpecificityAtSensitivity, {"min_sensitivity": 0.9}, cm.Specificity, {}),
        (cm.BestThreshold, {"beta": 2}, cm.FBetaScore, {"beta": 2}),
        (cm.BestThreshold, {"objective": "youden"}, cm.YoudenJ, {}),
        (
            cm.BestThreshold,
            {"objective": "cost", "costs": [[0, 1], [3, 0]]},
            cm.ExpectedCost,
            {"costs": [[0, 1], [3, 0]]},
        ),
    ],
)
@pytest.mark.parametrize("thresholds", [None, 64])
def test_operating_point_threshold_reproduces_its_value(
    operating_point_class, operating_point_options, count_metric_class, count_options, thresholds
):
    data = make_data("multilabel", row_count=200, from_logits=True, dtype=np.float32)
    batch = (data.preds, data.target)
    value, threshold = operating_point_class(
        **data.settings, **operating_point_options, thresholds=thresholds
    )(*batch)
    value_at_threshold = count_metric_class(
        **data.settings, **count_options, average=None, score_threshold=threshold
    )(*batch)
    assert torch.equal(value_at_threshold, value)


def test_unreachable_precision_gives_zero_recall():
    point = cm.RecallAtFixedPrecision("binary", min_precision=0.9)([0.9, 0.1], [0, 1])
    assert (point.value, point.threshold) == (0, INF)


def test_best_threshold_minimizes_only_cost_objective():
    assert cm.BestThreshold("binary").higher_is_better
    assert not cm.BestThreshold("binary", objective="cost").clone().higher_is_better


def test_log_auc_eer_and_recall_at_precision_match_torchmetrics(monkeypatch):
    # torchmetrics sorts the curve to interpolate, and an unstable sort reorders vertical segments.
    monkeypatch.setattr(torch, "argsort", partial(torch.argsort, stable=True))
    logits, target = make_binormal_data(3001)
    batch = (logits.double().sigmoid(), target)
    assert_values_close(
        cm.LogAUC("binary")(*batch), torchmetrics_functional.binary_logauc(*batch), rtol=1e-5
    )
    # torchmetrics takes the nearest point, whereas `cm.EER` interpolates.
    assert_values_close(
        cm.EER("binary")(*batch), torchmetrics_functional.binary_eer(*batch), atol=1 / 3001
    )
    # No precision of 3,001 rows equals 0.7503, so no point lies exactly on the constraint.
    actual = cm.RecallAtFixedPrecision("binary", min_precision=0.7503)(*batch)
    assert_values_close(
        actual, torchmetrics_functional.binary_recall_at_fixed_precision(*batch, 0.7503), rtol=1e-6
    )


@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_one_vs_one_equals_scikit_learn(average):
    data = make_data("multiclass", width=5, has_ties=True)
    metric = cm.AUROC(**data.settings, multi_class="ovo", average=average)
    expected = sk.roc_auc_score(data.target, data.preds, multi_class="ovo", average=average)
    assert_values_close(metric(data.preds, data.target), expected)


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize(
    ("prevalence", "offset", "scale"), [(0.5, 0, 1), (0.5, -1.5, 3), (0.003, -9.2, 1), (0.9, 6, 1)]
)
def test_auroc_with_4096_bins_is_close_to_exact(from_logits, prevalence, offset, scale):
    logits, target = make_binormal_data(50_000, prevalence, offset, scale)
    scores = logits if from_logits else logits.sigmoid()
    metric = cm.AUROC("binary", thresholds=4096, from_logits=from_logits)
    error = abs(update_and_compute(metric, (scores, target)) - sk.roc_auc_score(target, scores))
    assert error < 1e-4
    assert error <= metric.error_bound() < 0.005


@pytest.mark.parametrize("scale", [10, 100])
def test_bins_resolve_very_large_logits(scale):
    logits, target = make_binormal_data(50_000, scale=scale)
    value = cm.AUROC("binary", thresholds=4096, from_logits=True)(logits, target)
    assert abs(value - sk.roc_auc_score(target, logits)) < 1e-4


def test_binned_auroc_is_accurate_for_rare_events():
    logits, target = make_binormal_data(20_000, prevalence=0.02, offset=-12)
    assert logits.sigmoid().max() < 1e-3
    value = cm.AUROC("binary", thresholds=200)(logits.sigmoid(), target)
    assert abs(value - sk.roc_auc_score(target, logits)) < 0.005


def test_binned_auroc_is_accurate_for_many_classes():
    generator = torch.Generator().manual_seed(0)
    target = torch.arange(3000) % 300
    logits = torch.randn(3000, 300, generator=generator) + 3 * torch.eye(300)[target]
    metric = cm.AUROC("multiclass", num_classes=300, thresholds=4096, from_logits=True)
    exact_auroc = sk.roc_auc_score(target, logits.double().softmax(1), multi_class="ovr")
    assert abs(update_and_compute(metric, (logits, target)) - exact_auroc) <= min(
        1e-4, metric.error_bound()
    )


@pytest.mark.parametrize("max_fpr", [None, 0.3, 0.01])
@pytest.mark.parametrize("positive_shift_sign", [1, -1])
def test_error_bound_holds_for_worst_order_within_bins(max_fpr, positive_shift_sign):
    data = make_data("binary", row_count=200, weight_type="fractional")
    # Within each of the four bins, rank all positives above the negatives (sign 1) or below them
    # (sign -1).
    scores = (np.floor(data.preds * 4) + 0.5 + 0.25 * positive_shift_sign * data.target) / 4
    metric = cm.AUROC("binary", thresholds=[0.25, 0.5, 0.75], max_fpr=max_fpr)
    value = update_and_compute(metric, (scores, data.target, data.weights))
    exact_auroc = sk.roc_auc_score(data.target, scores, sample_weight=data.weights, max_fpr=max_fpr)
    assert abs(value - exact_auroc) <= metric.error_bound() + 1e-12
    if max_fpr is None:
        assert_values_close(metric.error_bound(), abs(value - exact_auroc))


def test_exact_mode_has_zero_error_bound():
    metric = cm.AUROC("binary")
    metric.update([0.5, 0.5, 0.25], [0, 1, 0])
    assert metric.error_bound() == 0


@pytest.mark.parametrize("thresholds", [200, [0.25, 0.5]])
def test_binned_mode_rejects_undeclared_logits(thresholds):
    with pytest.raises(ValueError, match="from_logits=True"):
        update_and_compute(cm.AUROC("binary", thresholds=thresholds), ([2.0, 3.0], [0, 1]))


def test_explicit_thresholds_may_be_outside_unit_interval():
    assert (
        update_and_compute(cm.AUROC("binary", thresholds=[250, 100]), ([200.0, 300.0], [0, 1])) == 1
    )


@pytest.mark.parametrize(
    ("metric_class", "arguments", "message"),
    [
        (cm.AUROC, {"thresholds": 0.5}, "thresholds"),
        (cm.AUROC, {"thresholds": "many"}, "thresholds"),
        (cm.AUROC, {"thresholds": []}, "thresholds"),
        (cm.AUROC, {"thresholds": [0.5, math.nan]}, "thresholds"),
        (cm.AUROC, {"thresholds": [0.5, 2]}, "thresholds"),
        (cm.AUROC, {"max_fpr": 0}, "max_fpr"),
        (cm.AUROC, {"multi_class": "ovo", "thresholds": 10}, "thresholds"),
        (cm.AUROC, {"multi_class": "ovo", "average": "micro"}, "micro"),
        (cm.AUROC, {"average": "samples"}, "multilabel"),
        (cm.ROC, {"average": "macro"}, "average"),
        (cm.LogAUC, {"fpr_range": (0, 0.1)}, "fpr_range"),
        (cm.PrecisionAtK, {"k": 0}, "`k`"),
        (cm.PrecisionAtFixedRecall, {"min_recall": 1.5}, "min_recall"),
        (cm.BestThreshold, {"objective": "youden", "beta": 2}, "beta"),
        (cm.BestThreshold, {"objective": "cost", "costs": [1, 2]}, "2 x 2"),
        (cm.DeLongTest, {"level": 1}, "level"),
    ],
)
def test_constructor_rejects_invalid_arguments(metric_class, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric_class("multiclass", num_classes=3, **arguments)

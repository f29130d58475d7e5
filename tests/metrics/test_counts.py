"""Count metrics on published data, on error-prone inputs, and on very large counts."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.support import published

# Maps the key of each value that yardstick publishes to the metric class and its options.
PUBLISHED_METRICS = {
    "accuracy": (cm.Accuracy, {}),
    "balanced_accuracy": (cm.BalancedAccuracy, {}),
    "precision": (cm.Precision, {}),
    "ppv": (cm.Precision, {}),
    "ppv.prevalence_0_5": (cm.Precision, {"prevalence": 0.5}),
    "npv": (cm.NegativePredictiveValue, {}),
    "npv.prevalence_0_5": (cm.NegativePredictiveValue, {"prevalence": 0.5}),
    "recall": (cm.Recall, {}),
    "specificity": (cm.Specificity, {}),
    "f1": (cm.F1Score, {}),
    "f2": (cm.FBetaScore, {"beta": 2}),
    "f0_5": (cm.FBetaScore, {"beta": 0.5}),
    "youden_j": (cm.YoudenJ, {}),
    "mcc": (cm.MatthewsCorrCoef, {}),
    "kappa": (cm.CohenKappa, {}),
    "kappa_linear": (cm.CohenKappa, {"weights": "linear"}),
    "kappa_quadratic": (cm.CohenKappa, {"weights": "quadratic"}),
    "confusion_matrix": (cm.ConfusionMatrix, {}),
}
# The published values that need scores instead of predicted labels.
SCORE_BASED_KEYS = {"cross_entropy", "log_likelihood", "brier_full", "ranked_probability_score"}
SCORE_BASED_KEYS |= {"auroc", "average_precision"}
# The metrics that divide counts per class, and take `average` and `zero_division`.
RATIO_METRICS = [cm.Accuracy, cm.BaselineAccuracy, cm.HammingDistance, cm.Precision, cm.Recall]
RATIO_METRICS += [
    cm.Specificity,
    cm.NegativePredictiveValue,
    cm.FalsePositiveRate,
    cm.FalseNegativeRate,
]
RATIO_METRICS += [cm.F1Score, cm.JaccardIndex, cm.YoudenJ, cm.SelectionRate]
NON_RATIO_METRICS = [cm.BalancedAccuracy, cm.MatthewsCorrCoef, cm.CohenKappa, cm.ExactMatch]
TASK_SETTINGS = [
    {"task": "binary"},
    {"task": "multiclass", "num_classes": 3},
    {"task": "multilabel", "num_labels": 3},
]


@pytest.mark.parametrize("dataset_name", ["pathology", "two_class_example"])
def test_matches_published_values(dataset_name):
    data = published.load_dataset(dataset_name)
    # The prefix "w." marks a weighted value.
    for key in data.published_names:
        if key.removeprefix("w.") in SCORE_BASED_KEYS:
            continue
        metric_class, options = PUBLISHED_METRICS[key.removeprefix("w.")]
        weights = data.weights if key.startswith("w.") else None
        value = metric_class("binary", **options)(data.predicted, data.target, weights)
        # The published tables list the positive class first.
        data.assert_matches_published(key, value.flip(0, 1) if value.ndim else value)


def test_from_logits_applies_to_every_batch():
    """The logit 0.3 is positive, although its batch alone looks like a probability below 0.5."""
    metric = cm.Accuracy("binary", from_logits=True)
    for logit, target in zip([-2, 0.3, 1.5, 3], [0, 1, 1, 1], strict=True):
        metric.update([float(logit)], [target])
    assert metric.compute() == 1


@pytest.mark.parametrize("metric_class", [cm.Accuracy, cm.ExactMatch])
def test_uint8_label_does_not_alias_negative_ignore_index(metric_class):
    target = torch.tensor([156, 3], dtype=torch.uint8)  # -100 wraps around to 156 in uint8.
    assert metric_class("multiclass", num_classes=200, ignore_index=-100)([0, 3], target) == 0.5


def test_average_excludes_ignored_class():
    recall = cm.Recall("multiclass", num_classes=3, ignore_index=0)
    assert recall([0, 0, 1, 2], [0, 1, 1, 2]) == (0.5 + 1) / 2


@pytest.mark.parametrize("task", TASK_SETTINGS, ids=lambda task: task["task"])
def test_every_metric_is_nan_without_usable_rows(task):
    class_count = 3 if task["task"] == "multiclass" else 2
    task = task | {"ignore_index": -1}
    members = [metric_class(**task) for metric_class in NON_RATIO_METRICS]
    members += [
        metric_class(**task, average=average, zero_division=zero_division)
        for metric_class in RATIO_METRICS
        for average in ("macro", "micro", "weighted", None)
        for zero_division in (0, 1)
    ]
    members += [
        cm.Precision(**task, prevalence=0.1),
        cm.BalancedAccuracy(**task, adjusted=True),
        cm.CohenKappa(**task, weights="linear"),
        cm.ExpectedCost(**task, costs=np.ones((class_count, class_count))),
        cm.LikelihoodRatios(**task),
    ]
    metrics = cm.MetricCollection({str(index): member for index, member in enumerate(members)})
    shape = (2, 3) if task["task"] == "multilabel" else (2,)
    ignored_batch_values = metrics(np.ones(shape, int), np.full(shape, -1))
    metrics.reset()
    for value in [*ignored_batch_values.values(), *metrics.compute().values()]:
        assert np.isnan(np.array(value if isinstance(value, tuple) else value.numpy())).all()


def test_roc_threshold_reproduces_its_point():
    rng = np.random.default_rng(0)
    logits, target = rng.normal(size=30).astype(np.float32) * 20, rng.integers(2, size=30)
    for fpr, tpr, threshold in zip(*sk.roc_curve(target, logits), strict=True):
        task = {"task": "binary", "from_logits": True, "score_threshold": threshold}
        assert_values_close(cm.Recall(**task)(logits, target), tpr)
        assert_values_close(cm.FalsePositiveRate(**task)(logits, target), fpr)


@pytest.mark.parametrize("metric_class", [cm.Accuracy, cm.MatthewsCorrCoef, cm.ExactMatch])
def test_predicted_label_out_of_range_raises(metric_class):
    metric = metric_class("multiclass", num_classes=3)
    assert metric([3, 1], [2, 1]).isnan()
    with pytest.raises(ValueError, match="predicted label that is not a class from 0 to 2"):
        metric.compute()


def test_different_thresholds_stay_independent_after_equal_first_batch():
    metrics = cm.MetricCollection(
        {
            f"{metric_class.__name__}{index}": metric_class("binary", threshold=threshold)
            for metric_class in (cm.Recall, cm.ExactMatch)
            for index, threshold in enumerate([0.3, 0.7])
        }
    )
    metrics.update([0.9], [1])
    metrics.update([0.5], [1])
    assert [value.item() for value in metrics.compute().values()] == [1, 0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("metric_class", "oracle"),
    [
        (cm.F1Score, lambda target, preds: sk.f1_score(target, preds, average="macro")),
        (cm.MatthewsCorrCoef, sk.matthews_corrcoef),
        (cm.CohenKappa, sk.cohen_kappa_score),
    ],
)
def test_state_size_is_linear_in_class_count(metric_class, oracle):
    preds, target = np.random.default_rng(0).choice([0, 7, 50_256], (2, 50))
    metric = metric_class("multiclass", num_classes=50_257)
    assert_values_close(metric(preds, target), oracle(target, preds))
    # A confusion matrix would have 50,257^2 elements.
    assert metric.totals.numel() < 4 * 50_257


@pytest.mark.parametrize(
    ("task", "small_counts"),
    [
        (TASK_SETTINGS[0], [[0, 3], [2, 5]]),
        (TASK_SETTINGS[1], [[0, 3, 1], [2, 5, 0], [1, 1, 2]]),
    ],
)
def test_small_counts_stay_accurate_next_to_count_of_2_to_the_50(task, small_counts):
    # `dtype=object` stores Python integers, which do not overflow in the products below.
    matrix = np.array(small_counts, dtype=object)
    target, preds = np.indices(matrix.shape).reshape(2, -1)
    metrics = cm.MetricCollection([cm.MatthewsCorrCoef(**task), cm.CohenKappa(**task)])
    metrics.update([0], [0])
    for _ in range(50):
        # Each merge doubles the count.
        metrics.merge_state(metrics.clone())
    metrics.update(preds, target, np.ravel(small_counts))
    matrix[0, 0] += 2**50

    row_count, target_totals, predicted_totals = matrix.sum(), matrix.sum(1), matrix.sum(0)
    covariance = matrix.trace() * row_count - target_totals @ predicted_totals
    variance_product = (row_count**2 - target_totals @ target_totals) * (
        row_count**2 - predicted_totals @ predicted_totals
    )
    expected = [
        # The Matthews correlation coefficient, then Cohen's kappa.
        math.sqrt(Fraction(covariance**2, variance_product)),
        covariance / (row_count**2 - target_totals @ predicted_totals),
    ]
    assert_values_close(list(metrics.compute().values()), expected, rtol=1e-14)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", TASK_SETTINGS[:2], ids=lambda task: task["task"])
@pytest.mark.parametrize(
    ("preds", "target"), [([1, 1, 1], [1, 1, 1]), ([1, 1, 1], [0, 1, 1]), ([0, 1, 1], [0, 0, 0])]
)
def test_constant_target_or_prediction_matches_scikit_learn(task, preds, target):
    for metric_class, oracle in [
        (cm.MatthewsCorrCoef, sk.matthews_corrcoef),
        (cm.CohenKappa, sk.cohen_kappa_score),
        (cm.BalancedAccuracy, sk.balanced_accuracy_score),
    ]:
        # The oracle gets the metric's weights times 10: integers, which sum without rounding error.
        expected = oracle(target, preds, sample_weight=[1, 7, 3])
        assert_values_close(metric_class(**task)(preds, target, [0.1, 0.7, 0.3]), expected)


def test_undefined_likelihood_ratio_warns():
    metric = cm.LikelihoodRatios("binary")
    metric.update([1, 0, 0, 0], [1, 1, 0, 0])
    with pytest.warns(UserWarning, match="no false positives"):
        # The fields are the positive and the negative likelihood ratio.
        assert_values_close(metric.compute(), (math.nan, 0.5))


def test_prevalences_and_costs_can_differ_between_labels():
    preds, target = np.random.default_rng(0).integers(2, size=(2, 40, 2))
    task = {"task": "multilabel", "num_labels": 2, "average": None}
    # The axes are (label, target, prediction). A false positive of label 0 costs 1, and a false
    # negative of label 1 costs 5.
    costs = np.array([[[0, 1], [0, 0]], [[0, 0], [5, 0]]])
    expected = [np.mean(preds > target, 0)[0], 5 * np.mean(preds < target, 0)[1]]
    assert_values_close(cm.ExpectedCost(**task, costs=costs)(preds, target), np.array(expected))
    precision_at_observed_prevalence = cm.Precision(**task, prevalence=target.mean(0))(
        preds, target
    )
    assert_values_close(
        precision_at_observed_prevalence, sk.precision_score(target, preds, average=None)
    )


# `task_index` is an index into `TASK_SETTINGS`: 0 is binary, 1 is multiclass and 2 is multilabel.
@pytest.mark.parametrize(
    ("metric_class", "task_index", "options", "message"),
    [
        (cm.Precision, 0, {"prevalence": 1.5}, "`prevalence` must be a number from 0 to 1"),
        (cm.Precision, 1, {"prevalence": [0.5, 0.5]}, "one per class or label"),
        (
            cm.Precision,
            2,
            {"prevalence": 0.5, "average": "samples"},
            'not be "samples" when `prevalence`',
        ),
        (cm.ExpectedCost, 1, {"costs": [[0, 1], [1, 0]]}, r"of shape \(3, 3\)"),
        (cm.ExpectedCost, 0, {"costs": [[0, math.nan], [1, 0]]}, "finite"),
        (cm.CohenKappa, 1, {"weights": "cubic"}, "`weights` must be one of"),
        (cm.MatthewsCorrCoef, 1, {"average": None}, "scores all classes together"),
        (cm.BalancedAccuracy, 0, {"adjusted": "yes"}, "`adjusted` must be one of"),
        (cm.StatScores, 2, {"average": "samples"}, "`average` must be one of"),
        (cm.BaselineAccuracy, 2, {"average": "samples"}, "`average` must be one of"),
        (cm.F1Score, 1, {"average": "samples"}, '"multilabel" tasks only'),
        (cm.F1Score, 2, {"average": "samples", "multidim_average": "samplewise"}, '"global"'),
        (cm.F1Score, 1, {"multidim_average": "each"}, "`multidim_average` must be one of"),
        (cm.McNemarTest, 0, {"level": 1}, "strictly between"),
    ],
)
def test_constructor_rejects_invalid_arguments(metric_class, task_index, options, message):
    with pytest.raises(ValueError, match=message):
        metric_class(**TASK_SETTINGS[task_index], **options)

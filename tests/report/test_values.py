"""The values, intervals and verdict of `ClassificationReport`.

The verdict is the report's summary in words. The column "constant" holds each metric's baseline:
its value for a model that always predicts the class frequencies.
"""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.dummy import DummyClassifier
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.data import TASKS, make_data
from torch_clfmetrics.report import ClassificationReport


def build_report(data, **options):
    report = ClassificationReport(**data.settings, **options)
    report.update(data.preds, data.target, data.weights)
    return report


def compute_expected_scores(data, probabilities):
    """Return the report's expected scores, except the calibration error.

    `probabilities` has the shape of `data.preds`.
    """
    target, weight_option = data.target, {"sample_weight": data.weights}
    is_multiclass = data.task == "multiclass"
    predicted = probabilities.argmax(1) if is_multiclass else (probabilities >= 0.5).astype(int)
    average = "binary" if data.task == "binary" else "macro"
    precision_recall_f1 = sk.precision_recall_fscore_support(
        target, predicted, average=average, zero_division=0, **weight_option
    )
    one_hot = np.eye(data.width)[target] if is_multiclass else target

    def average_over_labels(score_function, preds, **options):
        pairs = zip(target.T, preds.T, strict=True) if target.ndim > 1 else [(target, preds)]
        return np.mean([score_function(*pair, **weight_option, **options) for pair in pairs])

    target_weights = data.weights.repeat(target[0].size)
    # `strict=False` drops scikit-learn's fourth value, the support.
    return dict(zip(("precision", "recall", "f1"), precision_recall_f1, strict=False)) | {
        "accuracy": average_over_labels(sk.accuracy_score, predicted),
        "balanced_accuracy": average_over_labels(sk.balanced_accuracy_score, predicted),
        "matthews": sk.matthews_corrcoef(
            target.ravel(), predicted.ravel(), sample_weight=target_weights
        ),
        "auroc": sk.roc_auc_score(one_hot, probabilities, **weight_option),
        "average_precision": sk.average_precision_score(one_hot, probabilities, **weight_option),
        "cross_entropy": average_over_labels(sk.log_loss, probabilities),
        "brier_score": average_over_labels(sk.brier_score_loss, probabilities, scale_by_half=False),
    }


@pytest.mark.parametrize("task", TASKS)
def test_values_match_scikit_learn_and_baselines_match_dummy_classifier(task):
    data = make_data(task, row_count=200, weight_type="fractional")
    if task == "multilabel":
        data.target[:, 0] = 1 - data.target[:, 0]  # Give label 0 a majority of positives.
    overall_table = build_report(data).to_dict()["overall"]
    dummy = DummyClassifier(strategy="prior").fit(data.preds, data.target, data.weights)
    priors = np.array(dummy.predict_proba(data.preds))
    # Select the probability of the positive class, in the shape of `data.preds`.
    priors = priors if task == "multiclass" else priors[..., 1].T
    assert overall_table.pop("calibration_error")["constant"] == 0
    for column, probabilities in {"value": data.preds, "constant": priors}.items():
        actual = {name: row[column] for name, row in overall_table.items()}
        assert actual == pytest.approx(compute_expected_scores(data, probabilities))


@pytest.mark.parametrize("task", TASKS)
def test_per_class_values_match_scikit_learn_report(task):
    data = make_data(task)
    names = list("ab" if task == "binary" else "abcd")
    predicted = data.preds.argmax(1) if task == "multiclass" else data.preds >= 0.5
    expected = sk.classification_report(
        data.target, predicted, target_names=names, output_dict=True, zero_division=0
    )
    actual = build_report(data, class_names=names).to_dict()["classes"]
    assert list(actual) == names
    for name, row in actual.items():
        # The first four columns are precision, recall, F1 and support.
        assert list(row.values())[:4] == pytest.approx(list(expected[name].values()))
        assert row["f1_low"] < row["f1"] < row["f1_high"]


def test_confused_pairs_are_the_largest_errors():
    data = make_data("multiclass", row_count=300)
    matrix = sk.confusion_matrix(data.target, data.preds.argmax(1))
    errors = [
        (row_count, true_class, predicted_class)
        for (true_class, predicted_class), row_count in np.ndenumerate(matrix)
        if true_class != predicted_class
    ]
    # By default, the report lists five pairs of a true and a predicted class.
    largest_errors = sorted(errors, key=lambda error: -error[0])[:5]
    assert build_report(data).to_dict()["confusions"] == [
        {
            "true": str(true_class),
            "predicted": str(predicted_class),
            "rows": row_count,
            "share": row_count / matrix[true_class].sum(),
        }
        for row_count, true_class, predicted_class in largest_errors
    ]


def test_accuracy_has_wilson_interval_at_requested_level():
    data = make_data("binary", row_count=200)
    row = build_report(data, level=0.8).to_dict()["overall"]["accuracy"]
    correct_count = ((data.preds >= 0.5) == data.target).sum()
    assert (row["low"], row["high"]) == pytest.approx(
        proportion_confint(correct_count, 200, alpha=0.2, method="wilson")
    )


@pytest.mark.parametrize(
    ("detected_count", "verdict"),
    [
        (0, "99.00% is no better than"),
        (2, "99.20% is not clearly better than"),
        (10, "100.00% is better than"),
    ],
)
def test_verdict_compares_accuracy_with_majority_baseline(detected_count, verdict):
    report = ClassificationReport("binary", class_names=["healthy", "ill"], scores=False)
    # Ten of the 1,000 rows are positive, and the model detects the first `detected_count` of them.
    row_indices = torch.arange(1000)
    report.update(row_indices < detected_count, row_indices < 10)
    assert f'{verdict} always predicting "healthy", which gets 99.00%.' in str(report)


def test_verdict_mentions_good_ranking_despite_poor_threshold():
    data = make_data("binary", row_count=300)
    # At a threshold of 1, every row is predicted negative.
    verdict = build_report(data, threshold=1.0).to_dict()["verdict"]
    assert "no better" in verdict
    assert "rank better than chance" in verdict


@pytest.mark.parametrize("independent", [False, True])
def test_pixel_input_has_intervals_only_if_pixels_are_declared_independent(independent):
    data = make_data("binary", row_count=200)
    report = ClassificationReport("binary", independent=independent)
    report.update(data.preds.reshape(2, 10, 10), data.target.reshape(2, 10, 10))
    text = str(report)
    assert ("95% interval" in text) == independent
    assert ("There are no intervals" in text) != independent


@pytest.mark.filterwarnings("ignore:.* is NaN")
def test_nonfinite_values_become_none_with_note():
    report = ClassificationReport("multiclass", num_classes=4, ignore_index=3)
    # The true class 1 has probability 0, which gives an infinite loss. Class 2 has no rows, which
    # gives a recall of NaN.
    report.update([[1.0, 0, 0, 0]] * 3, [0, 1, 3])
    actual = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert actual["overall"]["cross_entropy"]["value"] is None
    assert any("Cross-entropy is infinite" in note for note in actual["notes"])
    assert {name: row["recall"] for name, row in actual["classes"].items()} == {
        "0": 1,
        "1": 0,
        "2": None,
    }


def test_added_metric_appears_in_overall_table():
    data = make_data("multiclass")
    report = ClassificationReport(**data.settings)
    report.add_metrics({"top_2": cm.Accuracy(**data.settings, top_k=2)})
    report.update(data.preds, data.target)
    row = report.to_dict()["overall"]["top_2"]
    assert row["value"] == pytest.approx(sk.top_k_accuracy_score(data.target, data.preds, k=2))
    # The constant model's top 2 are the two most frequent classes.
    assert row["constant"] == pytest.approx(
        np.sort(np.bincount(data.target))[-2:].sum() / len(data)
    )
    assert "top_2" in str(report)


@pytest.mark.slow
def test_state_and_text_stay_small_with_50000_classes():
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.randn(64, 50_000, generator=generator), torch.arange(64)
    logits[torch.arange(60), target[:60]] = 20  # Make the first 60 rows correct.
    report = ClassificationReport("multiclass", num_classes=50_000, from_logits=True)
    report.update(logits, target)
    states = [state for member in report.values() for state in (member.totals, *member.rows)]
    # The state must grow only linearly with the number of classes, unlike a confusion matrix.
    assert max(state.numel() for state in states) < 4 * 50_000
    lines = str(report).splitlines()
    assert len(lines) < 45
    # The table's rows start three lines below its title. Only classes 60 to 63 are mispredicted.
    first_row_index = lines.index("The 10 lowest in F1 of the 64 classes that have rows") + 3
    assert [line.split()[0] for line in lines[first_row_index : first_row_index + 4]] == [
        "60",
        "61",
        "62",
        "63",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 1}, "`level` must"),
        ({"scores": False, "thresholds": 10}, "`thresholds` must be None with `scores=False`"),
        ({"class_names": ["only"]}, "`class_names` must hold 2"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ClassificationReport("binary", **options)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_clustered_report_shows_interval_of_each_metric(task):
    data = make_data(task, row_count=300, width=3, weight_type="fractional")
    cluster_ids = np.arange(300) // 3
    report = cm.ClassificationReport(**data.settings, clustered=True)
    report.update(data.preds, data.target, data.weights, clusters=cluster_ids)
    actual, bounds = report.to_dict(), report.interval()
    overall_metric_count = 11
    assert len(actual["overall"]) == overall_metric_count
    for name, row in actual["overall"].items():
        assert (row["low"], row["high"]) == pytest.approx([bound.item() for bound in bounds[name]])
    class_bounds = [(row["f1_low"], row["f1_high"]) for row in actual["classes"].values()]
    # Check the last class. For the binary task it is the positive class, whose F1 is "f1".
    expected = bounds["f1"] if task == "binary" else [bound[-1] for bound in bounds["class_f1"]]
    assert class_bounds[-1] == pytest.approx([bound.item() for bound in expected])
    # Each interval is formatted as "low to high".
    assert str(report).count(" to ") == overall_metric_count + len(class_bounds)


def test_weighted_report_omits_intervals():
    data = make_data("binary", weight_type="integer")
    report = cm.ClassificationReport("binary")
    report.update(data.preds, data.target, data.weights)
    assert "95% interval" not in str(report)
    assert "because the rows have weights" in str(report)

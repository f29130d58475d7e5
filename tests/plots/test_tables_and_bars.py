"""Plots of matrices, bar charts and values over steps."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn import metrics as sk
from torchmetrics import MetricTracker

import torch_clfmetrics as cm
from tests.conformance.data import make_data

MAX_TICK_LABELS = 20  # By default, a plot shows at most this many classes or labels.


def get_cell_texts(axes):
    """Return the text of each annotated cell, keyed by the labels of its row and its column."""
    row_labels, column_labels = axes.get_yticklabels(), axes.get_xticklabels()
    annotations = ((text.get_position(), text.get_text()) for text in axes.texts)
    return {
        (row_labels[y].get_text(), column_labels[x].get_text()): text
        for (x, y), text in annotations
    }


def get_bar_widths(axes):
    names = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(names, (bar.get_width() for bar in axes.patches), strict=True))


def plot_metric(metric_class, data, **options):
    """Plot a metric's value on `data`, and return the axes. `options` go to its constructor."""
    metric = metric_class(**data.settings, **options)
    metric.update(data.preds, data.target)
    return metric.plot()[1]


@pytest.mark.parametrize(("normalize", "format_spec"), [(None, "d"), ("true", ".3f")])
def test_confusion_cells_match_scikit_learn(normalize, format_spec):
    data = make_data("multiclass")
    matrix = sk.confusion_matrix(data.target, data.preds.argmax(1), normalize=normalize)
    expected = {
        (str(row), str(column)): format(value, format_spec)
        for (row, column), value in np.ndenumerate(matrix)
    }
    assert get_cell_texts(plot_metric(cm.ConfusionMatrix, data, normalize=normalize)) == expected


def test_large_confusion_matrix_shows_classes_with_lowest_recall():
    matrix = 50 * torch.eye(1000, dtype=torch.long)
    matrix[900, 7], matrix[512, 513] = 30, 20
    matrix[300, 300], matrix[300, 600:606] = 1, 1  # Few errors, but the lowest recall.
    matrix[400, 400] = 0  # No rows, and so no recall.
    _, axes = cm.ConfusionMatrix("multiclass", num_classes=1000).plot(matrix, max_classes=2)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["300", "900"]
    assert "of 1,000 classes" in axes.get_title("left")
    cells = {pair: text for pair, text in get_cell_texts(axes).items() if text != "0"}
    # Four more columns (`_EXTRA_COLUMN_COUNT`) show predicted classes: 7, and three of the six
    # errors of class 300. The column "Others" sums the remaining three.
    assert cells == {("900", "900"): "50", ("900", "7"): "30", ("300", "Others"): "3"} | {
        ("300", predicted): "1" for predicted in ("300", "600", "601", "602")
    }


def test_confusion_matrix_shows_all_classes_on_request():
    metric, matrix = cm.ConfusionMatrix("multiclass", num_classes=200), torch.eye(200)
    assert len(metric.plot(matrix)[1].get_yticklabels()) == MAX_TICK_LABELS
    np.testing.assert_array_equal(
        metric.plot(matrix, max_classes=None)[1].images[0].get_array(), matrix
    )
    with pytest.raises(
        ValueError, match="`max_classes` must be an integer of 1 or more, but got 0"
    ):
        metric.plot(matrix, max_classes=0)


def test_multilabel_confusion_plot_shows_worst_labels():
    data = make_data("multilabel", width=40)
    label_counts = sk.multilabel_confusion_matrix(data.target, data.preds >= 0.5).reshape(-1, 4)
    recalls = sk.recall_score(data.target, data.preds >= 0.5, average=None)
    # Sort by ascending recall, and break ties by descending number of positives.
    worst_labels = np.lexsort((-data.target.sum(0), recalls))[:MAX_TICK_LABELS]
    assert get_cell_texts(plot_metric(cm.ConfusionMatrix, data)) == {
        (str(label), column): str(count)
        for label in worst_labels
        for column, count in zip(("TN", "FP", "FN", "TP"), label_counts[label], strict=True)
    }


def test_stat_scores_plot_labels_selected_classes():
    data = make_data("multiclass")
    actual = get_cell_texts(plot_metric(cm.StatScores, data, average=None, classes=[3, 1]))
    assert {row for row, _ in actual} == {"3", "1"}
    assert actual["3", "support"] == str((data.target == 3).sum())


def test_multiple_matrices_get_one_panel_each():
    metric, values = cm.ConfusionMatrix("binary"), torch.arange(8).view(2, 2, 2)
    _, panels = metric.plot(values)
    assert [get_cell_texts(axes)["1", "0"] for axes in panels] == ["2", "6"]
    with pytest.raises(ValueError, match=r"`ax` must .* for each of the 2 matrices"):
        metric.plot(values, Figure().subplots())


def test_bar_widths_match_scikit_learn():
    data = make_data("multiclass")
    f1_scores = sk.f1_score(data.target, data.preds.argmax(1), average=None, labels=[2, 0])
    actual = get_bar_widths(plot_metric(cm.F1Score, data, average=None, classes=[2, 0]))
    assert actual == pytest.approx(dict(zip(["2", "0"], f1_scores, strict=True)))


@pytest.mark.parametrize(
    ("metric_class", "sort_direction"), [(cm.Recall, 1), (cm.FalsePositiveRate, -1)]
)
def test_many_bars_are_truncated_and_sorted_worst_first(metric_class, sort_direction):
    values = torch.linspace(0, 1, 1000)
    values[500] = torch.nan  # An undefined value must not be sorted as the worst or the best.
    _, axes = metric_class("multiclass", num_classes=1000, average=None).plot(values)
    names = list(get_bar_widths(axes))
    worst_first_names = list(map(str, range(1000)))[::sort_direction]
    # The bars start with the worst classes, and end with the best class.
    assert (len(names), names[:10], names[-1]) == (
        MAX_TICK_LABELS,
        worst_first_names[:10],
        worst_first_names[-1],
    )


def test_dict_of_values_is_plotted_by_key():
    scalar_metric = cm.Recall("binary")
    per_class_metric = cm.Recall("multiclass", num_classes=2, average=None)
    assert get_bar_widths(scalar_metric.plot({"old": 0.25, "new": 0.5})[1]) == {
        "old": 0.25,
        "new": 0.5,
    }
    _, axes = per_class_metric.plot(
        {"old": torch.tensor([0.25, 0.5]), "new": torch.tensor([0.75, 1])}
    )
    assert get_cell_texts(axes)["1", "old"] == "0.500"


def test_tracker_values_are_plotted_as_lines_over_steps():
    metric = cm.Recall("multiclass", num_classes=4, average=None)
    tracker, expected = MetricTracker(metric, maximize=True), []
    for seed in range(3):
        data = make_data("multiclass", seed)
        tracker.increment()
        tracker.update(data.get_tensor("preds"), data.get_tensor("target"))
        expected.append(sk.recall_score(data.target, data.preds.argmax(1), average=None))
    for values in (tracker.compute_all(), list(tracker.compute_all())):
        lines = metric.plot(values)[1].lines
        np.testing.assert_allclose([line.get_ydata() for line in lines], np.transpose(expected))


def test_samplewise_values_are_labeled_by_sample():
    preds, target = [[0, 1, 2, 2], [0, 0, 0, 0]], [[0, 1, 2, 1], [1, 1, 1, 0]]
    samplewise_settings = {"task": "multiclass", "num_classes": 3, "multidim_average": "samplewise"}
    accuracy = cm.Accuracy(**samplewise_settings)
    stat_scores = cm.StatScores(**samplewise_settings, average=None)
    assert get_bar_widths(accuracy.plot(accuracy(preds, target))[1]) == {
        "Sample 0": 0.75,
        "Sample 1": 0.25,
    }
    # The row is class 0 of sample 1.
    assert (
        get_cell_texts(stat_scores.plot(stat_scores(preds, target))[1])["Sample 1, 0", "fp"] == "3"
    )


def test_group_plots_show_names_and_limit_panel_count():
    recall = cm.ByGroup(cm.Recall("binary"), 2, group_names=["north", "south"])
    _, axes = recall.plot(recall([1, 1, 1, 0], [1, 1, 1, 1], [0, 0, 1, 1]))
    assert (axes.get_title("left"), get_bar_widths(axes)) == (
        "Recall by group",
        {"north": 1, "south": 0.5},
    )
    figure, panels = cm.ByGroup(cm.ConfusionMatrix("binary"), 50).plot()
    assert (len(panels), figure.get_suptitle()) == (12, "The first 12 of 50")

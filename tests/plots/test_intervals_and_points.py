"""Error bars, differences between models, operating points and the macro ROC curve."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data

pytestmark = pytest.mark.usefixtures("reference")


def find_artists(axes, gid):
    """Return the artists that the plot has tagged with the matplotlib group id `gid`."""
    return [artist for artist in axes.get_children() if artist.get_gid() == gid]


def get_drawn_bounds(axes):
    """Return the lower and upper bounds of the horizontal error bars, with shape (2, bars)."""
    (lines,) = find_artists(axes, "interval")
    return np.array(lines.get_segments())[:, :, 0].T


def build_updated_metric(metric_class, data, **options):
    metric = metric_class(**data.settings, **options)
    metric.update(data.preds, data.target)
    return metric


def test_error_bars_are_wilson_intervals_of_the_shown_classes():
    data = make_data("multiclass", row_count=6000, width=25)
    _, axes = build_updated_metric(cm.Recall, data, average=None).plot()
    matrix = sk.confusion_matrix(data.target, data.preds.argmax(1))
    shown_classes = [int(label.get_text()) for label in axes.get_yticklabels()]
    expected = proportion_confint(matrix.diagonal(), matrix.sum(1), method="wilson")
    assert_values_close(get_drawn_bounds(axes), np.array(expected)[:, shown_classes], rtol=1e-9)
    assert "95% intervals" in axes.get_title("left")


def test_error_bars_are_omitted_unless_interval_is_valid_or_passed():
    metric = cm.Accuracy("binary")
    # Each of the 4 samples has 5 positions, which may be correlated, so there is no valid interval.
    value = metric(torch.ones(4, 5).long(), torch.eye(4, 5).long())
    assert not find_artists(metric.plot()[1], "interval")
    with pytest.raises(ValueError, match="correlated"):
        metric.plot(band=True)
    assert_values_close(
        get_drawn_bounds(metric.plot(value, band=(0.1, 0.4))[1]), np.array([[0.1], [0.4]])
    )
    with pytest.raises(ValueError, match=r"`band` must be \(low, high\) with 1 numbers"):
        metric.plot(value, band=([0.1, 0.1], [0.4, 0.4]))


@pytest.mark.parametrize("average", ["macro", None])
def test_compare_plot_shows_difference_with_interval(average):
    data = make_data("multiclass", row_count=200)
    comparison = cm.Compare(cm.F1Score(**data.settings, average=average), level=0.9)
    result = comparison(data.preds, data.second_preds, data.target)
    _, axes = comparison.plot()
    first_f1, second_f1 = (
        sk.f1_score(data.target, preds.argmax(1), average=average)
        for preds in (data.preds, data.second_preds)
    )
    assert_values_close(
        find_artists(axes, "difference")[0].get_xdata(), np.atleast_1d(first_f1 - second_f1)
    )
    assert_values_close(get_drawn_bounds(axes), torch.stack([result.low, result.high]).view(2, -1))
    assert "90% interval" in axes.get_xlabel()


@pytest.mark.parametrize("task", ["binary", "multilabel"])
@pytest.mark.parametrize("objective", ["fbeta", "youden"])
def test_operating_point_is_marked_at_rates_of_its_threshold(objective, task):
    data = make_data(task, from_logits=True, has_ties=True)
    metric = build_updated_metric(cm.BestThreshold, data, objective=objective)
    predicted_labels = (data.preds >= metric.compute().threshold.numpy()).reshape(len(data), -1)
    expected = []
    for target, predicted in zip(
        data.target.reshape(len(data), -1).T, predicted_labels.T, strict=True
    ):
        precision, recall, _, _ = sk.precision_recall_fscore_support(
            target, predicted, average=None, zero_division=0
        )
        # Index 1 is the positive class. "fbeta" is marked on the precision-recall curve, and
        # "youden" on the ROC curve, whose x is 1 minus the recall of the negative class.
        expected.append(
            (recall[1], precision[1]) if objective == "fbeta" else (1 - recall[0], recall[1])
        )
    markers = find_artists(metric.plot()[1], "point")
    assert_values_close(
        np.array([marker.get_xydata()[0] for marker in markers]), np.array(expected)
    )


def test_curve_rejects_operating_point_with_different_class_count():
    data = make_data("multiclass")
    point = cm.BestThreshold("binary")([0.9, 0.1], [1, 0])
    with pytest.raises(ValueError, match="`point` must be an operating point with the curve's 4"):
        build_updated_metric(cm.ROC, data).plot(point=point)


def test_area_under_macro_roc_curve_is_macro_auroc():
    data = make_data("multiclass", width=12, row_count=300)
    (line,) = find_artists(build_updated_metric(cm.ROC, data).plot()[1], "macro")
    expected = sk.roc_auc_score(data.target, data.preds, multi_class="ovr")
    assert line.get_label() == f"Macro average {expected:.3f}"
    # The curve is sampled at steps of 0.001.
    assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(expected, abs=1e-3)

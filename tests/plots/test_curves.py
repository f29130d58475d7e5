"""Plots of ROC, precision-recall, DET, gain, net benefit and reliability curves."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial import ConvexHull, KDTree
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import torch_clfmetrics as cm
from tests.conformance.data import make_data
from torch_clfmetrics.plots import draw_value

DATA = make_data("binary", row_count=300)


def plot_lines(metric_class, data=DATA, metric_options=None, **plot_options):
    """Plot a metric's value on `data`.

    Returns:
        A dict from each line's label to its points, of shape (points, 2), and the axes.
    """
    metric = metric_class(**data.settings, **metric_options or {})
    _, axes = draw_value(metric._describe_value(), metric(data.preds, data.target), **plot_options)
    return {line.get_label(): line.get_xydata() for line in axes.lines}, axes


def test_roc_plot_shows_auroc_and_chance_line():
    lines, _ = plot_lines(cm.ROC)
    area = sk.roc_auc_score(DATA.target, DATA.preds)
    assert sk.auc(*lines[f"AUROC {area:.3f}"].T) == pytest.approx(area)
    assert lines["Chance"].tolist() == [[0, 0], [1, 1]]


def test_roc_plot_shows_convex_hull_and_iso_cost_line():
    slope = 0.25
    lines, _ = plot_lines(cm.ROC, hull=True, iso_cost=slope)
    fpr, tpr, thresholds = sk.roc_curve(DATA.target, DATA.preds)
    # Add the corner (1, 0), so that the hull encloses the whole area under the curve.
    hull = ConvexHull([*zip(fpr, tpr, strict=True), (1, 0)])
    # In two dimensions, `volume` is the area.
    assert sk.auc(*lines["Convex hull"].T) == pytest.approx(hull.volume)
    # The points on an iso-cost line have equal cost, and the highest line has the lowest cost.
    intercepts = tpr - slope * fpr
    line = lines[f"Iso-cost line, minimum at threshold {thresholds[intercepts.argmax()]:.3g}"]
    np.testing.assert_allclose(line, [[0, intercepts.max()], [1, intercepts.max() + slope]])


def test_invalid_plot_options_raise():
    with pytest.raises(ValueError, match="apply only to ROC, but the metric is GainCurve"):
        plot_lines(cm.GainCurve, hull=True)
    with pytest.raises(ValueError, match="`iso_cost` must be a number"):
        plot_lines(cm.ROC, iso_cost=-1)


@pytest.mark.parametrize("has_ties", [False, True])
def test_precision_recall_plot_shows_average_precision_and_prevalence(has_ties):
    data = make_data("binary", row_count=300, has_ties=has_ties)
    lines, _ = plot_lines(cm.PrecisionRecallCurve, data)
    area = sk.average_precision_score(data.target, data.preds)
    assert sk.auc(*lines[f"AP {area:.3f}"].T) == pytest.approx(area)
    assert lines[f"Prevalence {data.target.mean():.3f}"][:, 1] == pytest.approx(data.target.mean())


def test_det_plot_shows_equal_error_rate():
    fpr, tpr, _ = sk.roc_curve(DATA.target, DATA.preds)
    equal_error_rate = brentq(lambda x: 1 - x - np.interp(x, fpr, tpr), 0, 1)
    assert f"EER {equal_error_rate:.3f}" in plot_lines(cm.DETCurve)[0]


def test_gain_plot_area_is_consistent_with_auroc():
    prevalence = DATA.target.mean()
    area = prevalence / 2 + (1 - prevalence) * sk.roc_auc_score(DATA.target, DATA.preds)
    assert f"Area {area:.3f}" in plot_lines(cm.GainCurve)[0]


def test_net_benefit_plot_shows_treat_all_baseline():
    lines, axes = plot_lines(cm.NetBenefit)
    (threshold, benefit), prevalence = lines["Treat all"].T, DATA.target.mean()
    np.testing.assert_allclose(
        benefit, prevalence - (1 - prevalence) * threshold / (1 - threshold), atol=1e-9
    )
    # The y-axis does not follow the "Treat all" line, which falls far below 0.
    assert -prevalence < axes.get_ylim()[0] < 0 < prevalence < axes.get_ylim()[1]


def test_reliability_plot_shows_points_and_bin_counts():
    lines, axes = plot_lines(cm.ReliabilityCurve, metric_options={"n_bins": 5})
    frequency, confidence = calibration_curve(DATA.target, DATA.preds, n_bins=5)
    row_counts = np.histogram(DATA.preds, 5, (0, 1))[0]
    calibration_error = np.average(abs(frequency - confidence), weights=row_counts)
    np.testing.assert_allclose(lines[f"ECE {calibration_error:.3f}"].T, [confidence, frequency])
    assert [text.get_text() for text in axes.texts] == [*map(str, row_counts), "Rows"]


def test_long_curve_is_downsampled_to_within_one_grid_cell():
    data = make_data("binary", row_count=1_000_000)
    lines, _ = plot_lines(cm.ROC, data)
    points = lines[f"AUROC {sk.roc_auc_score(data.target, data.preds):.3f}"]
    assert len(points) < 5000
    all_points = np.stack(sk.roc_curve(data.target, data.preds)[:2], 1)
    # Downsampling uses a grid of 1000 x 1000 cells, so each cell is 1e-3 wide.
    assert KDTree(points).query(all_points, p=np.inf)[0].max() <= 1e-3


@pytest.mark.slow
def test_plot_of_many_classes_labels_only_five_worst_classes():
    data = make_data("multiclass", row_count=6000, width=300)
    lines, axes = plot_lines(cm.ROC, data)
    areas = sk.roc_auc_score(data.target, data.preds, multi_class="ovr", average=None)
    worst_labels = [f"AUROC {areas[index]:.3f} ({index})" for index in areas.argsort()[:5]]
    assert [label for label in lines if label.startswith("AUROC")] == worst_labels
    # At most 200 unlabeled curves are drawn.
    assert len(axes.collections[0].get_segments()) == 200


def test_lines_have_distinct_colors_and_styles_across_calls():
    metric = cm.ROC("binary")
    first_curve = metric(DATA.preds, DATA.target)
    second_curve = metric(DATA.second_preds, DATA.target)
    _, axes = metric.plot({"first": first_curve, "second": second_curve})
    metric.plot(first_curve, axes)
    curve_lines = [line for line in axes.lines if line.get_label().startswith("AUROC")]
    assert len({line.get_color() for line in curve_lines}) == 3
    assert curve_lines[0].get_linestyle() != curve_lines[1].get_linestyle()
    area = sk.roc_auc_score(DATA.target, DATA.second_preds)
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    # The legend lists the first curve, the second curve, the first again, and the chance line.
    assert labels[1::2] == [f"AUROC {area:.3f} (second)", "Chance"]


@pytest.mark.parametrize("metric_class", [cm.ROC, cm.PrecisionRecallCurve, cm.NetBenefit])
def test_confidence_band_spans_interval_of_each_class(metric_class):
    data = make_data("multiclass", row_count=200, width=3)
    metric = metric_class(**data.settings)
    metric.update(data.preds, data.target)
    assert not metric.plot()[1].collections
    default_interval, narrow_interval = metric.interval(), metric.interval(level=0.5)
    for band, bounds in ((True, default_interval), (narrow_interval, narrow_interval)):
        polygons = metric.plot(band=band)[1].collections
        for polygon, low, high in zip(polygons, *bounds, strict=True):
            assert set(polygon.get_paths()[0].vertices[:, 1]) == {*low.tolist(), *high.tolist()}


def test_confidence_band_rejects_explicit_values_and_groups():
    roc = cm.ROC("binary")
    value = roc([0.9, 0.1] * 5, [1, 0] * 5)
    with pytest.raises(ValueError, match="pass the `interval"):
        roc.plot(value, band=True)
    with pytest.raises(ValueError, match="`band` must not be True for a plot of groups"):
        cm.ByGroup(roc, 2).plot(band=True)
    with pytest.raises(ValueError, match="one value of a scalar or vector metric, ROC"):
        roc.plot({"a": value, "b": value}, band=roc.interval())

"""Plot each type of curve with its reference lines, from the curve's points alone.

Legends abbreviate average precision as AP, equal error rate as EER, and expected calibration error
as ECE. DET is the detection error trade-off. The arguments of every `draw_...` function have the
meanings that `draw_roc` documents.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter

from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import format_count, format_score
from torch_clfmetrics.formulas import curves, points
from torch_clfmetrics.formulas.calibration import ReliabilityPoints
from torch_clfmetrics.plots.canvas import COLORS, GRAY, Array, style_axes
from torch_clfmetrics.plots.lines import Line, add_legend, draw_lines, draw_reference_line

Curves = Mapping[str, list[Array]]
"""For each curve's name, the fields of its named tuple, such as `ROCPoints`, in their order."""
Band = Sequence[Array] | None
"""The lower and upper bounds, with one row per curve."""
# The limits of an axis for values in [0, 1], with a margin.
_UNIT_LIMITS = (-0.02, 1.02)
# The number of evenly spaced x values in [0, 1] at which a curve is interpolated.
_GRID_POINT_COUNT = 1001
# A reliability diagram's histogram draws at most this many bars.
_MAX_DRAWN_BINS = 500
# The bars are labeled with their counts only if there are at most this many bins.
_MAX_LABELED_BINS = 20
# The histogram's baseline and the height of its tallest bar, in the units of the diagram's y-axis.
_HISTOGRAM_BOTTOM = -0.25
_HISTOGRAM_HEIGHT = 0.14
# The width of a quantile bin's bar, in the units of the diagram's x-axis.
_QUANTILE_BAR_WIDTH = 0.006
# A bin's marker area, in square points, grows linearly with its weight between these limits.
_MIN_MARKER_AREA = 10
_MAX_MARKER_AREA = 80
# Rates are clamped to this distance from 0 and 1, whose probits are infinite.
_PROBIT_EPSILON = 1e-12


def draw_roc(
    ax: Axes,
    description: Description,
    curves_by_name: Curves,
    hull: bool = False,
    iso_cost: float | None = None,
    band: Band = None,
    point: Any = None,
    add_macro_average: bool = False,
) -> None:
    """Draw ROC curves.

    Args:
        ax: The axes to draw on.
        description: The metric's description of its values.
        curves_by_name: The false-positive rates, true-positive rates and thresholds of each curve.
        hull: Whether to add each curve's convex hull.
        iso_cost: The slope of the optimal iso-cost line to add, or None.
        band: The confidence band to shade, or None.
        point: An `OperatingPoint` with one element per curve to mark, or None.
        add_macro_average: Whether to add the macro average of the curves.
    """
    lines = [Line(name, x, y, _compute_area(x, y)) for name, (x, y, _) in curves_by_name.items()]
    labeled_lines = draw_lines(ax, lines, "Hull area" if description.hull else "AUROC")
    curve_fields = list(curves_by_name.values())
    if add_macro_average:
        _draw_macro_roc(ax, lines)
    for index, color in labeled_lines:
        fpr, tpr, thresholds = curve_fields[index]
        if point is not None:
            # Find the last threshold at or above the point's. The thresholds decrease, and the
            # first may be NaN, which the negated `<` counts but `>=` would not.
            point_index = np.count_nonzero(~(thresholds < point.threshold[index])) - 1
            _draw_point(ax, (fpr[point_index], tpr[point_index]), point, index, color)
        _draw_band(ax, curves.BAND_GRID, band, index, color)
        if hull:
            vertices = curves.compute_convex_hull(curves.CurveCounts(tpr, fpr, thresholds))
            draw_reference_line(ax, vertices.fp, vertices.tp, "Convex hull", "-.", color)
        if iso_cost is not None:
            best_index = np.argmax(tpr - iso_cost * fpr)
            threshold_label = ""
            if len(labeled_lines) == 1:
                threshold_label = f", minimum at threshold {thresholds[best_index]:.3g}"
                if description.from_logits:
                    logit_curve = points.LogitROCPoints._make(curve_fields[index])
                    probability = logit_curve.probabilities[best_index]
                    threshold_label += f" (probability {probability:.3g})"
            line_y = tpr[best_index] + iso_cost * (np.array([0, 1]) - fpr[best_index])
            draw_reference_line(ax, [0, 1], line_y, f"Iso-cost line{threshold_label}", ":", color)
            ax.plot(fpr[best_index], tpr[best_index], "o", color=color)
    draw_reference_line(ax, [0, 1], [0, 1], "Chance")
    ax.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    add_legend(ax, "lower right")
    style_axes(
        ax, _format_title("ROC curve", description), "False-positive rate", "True-positive rate"
    )


def draw_precision_recall(
    ax: Axes, description: Description, curves_by_name: Curves, band: Band = None, point: Any = None
) -> None:
    lines = []
    for name, (precision, recall, _) in curves_by_name.items():
        # Draw steps, since precision is not linear between points. The area under them is the AP.
        # Each value is repeated, x and y are offset by one, and the order is by ascending recall.
        x, y = recall.repeat(2)[:0:-1], precision.repeat(2)[-2::-1]
        lines.append(Line(name, x, y, _compute_area(x, y)))
    labeled_lines, curve_fields = draw_lines(ax, lines, "AP"), list(curves_by_name.values())
    for index, color in labeled_lines:
        _draw_band(ax, curves.BAND_GRID, band, index, color)
        precision, recall, thresholds = curve_fields[index]
        if point is not None:
            point_index = np.count_nonzero(thresholds < point.threshold[index])
            _draw_point(ax, (recall[point_index], precision[point_index]), point, index, color)
        # The first threshold accepts every row, so its precision is the prevalence.
        prevalence = precision[0] if len(precision) > 1 else np.nan
        label = (
            f"Prevalence {format_score(prevalence)}" if len(labeled_lines) == 1 else "Prevalence"
        )
        draw_reference_line(
            ax, [0, 1], [prevalence] * 2, label, color=GRAY if len(labeled_lines) == 1 else color
        )
    ax.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    add_legend(ax, "best")
    style_axes(ax, _format_title("Precision-recall curve", description), "Recall", "Precision")


def draw_det(ax: Axes, description: Description, curves_by_name: Curves) -> None:
    """Draw DET curves on probit axes, on which normally distributed scores give a straight line."""
    # Each line's summary is its EER: the FPR at which FNR - FPR is 0.
    lines = [
        Line(name, fpr, fnr, float(np.interp(0, fnr - fpr, fpr)))
        for name, (fpr, fnr, _) in curves_by_name.items()
    ]
    # The axes start at a power of ten below the smallest positive rate, between 1e-6 and 0.01.
    all_rates = (rates for line in lines for rates in (line.x, line.y))
    min_rate = min(rates[rates > 0].min(initial=0.01) for rates in all_rates)
    powers_of_ten = 10.0 ** np.arange(max(-6, np.floor(np.log10(min_rate))), -1)
    # At most three powers of ten get a tick, counting down from 0.01.
    low_rate_ticks = powers_of_ten[::-1][:: 1 + len(powers_of_ten) // 3]
    for axis, set_scale in ((ax.xaxis, ax.set_xscale), (ax.yaxis, ax.set_yscale)):
        set_scale("function", functions=(_convert_to_probits, _convert_from_probits))
        axis.set_ticks([*low_rate_ticks, 0.05, 0.2, 0.5, 0.8, 0.95])
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate * 100:g}%"))
    limits = (powers_of_ten[0] * 0.7, 0.97)  # The range of the rates, with a margin.
    ax.set(xlim=limits, ylim=limits)
    draw_lines(ax, lines, "EER", higher_is_better=False)
    draw_reference_line(ax, [limits[0], 1 - limits[0]], [1 - limits[0], limits[0]], "Chance")
    add_legend(ax, "upper right")
    style_axes(ax, "Detection error trade-off", "False-positive rate", "False-negative rate")


def draw_gain(ax: Axes, description: Description, curves_by_name: Curves) -> None:
    draw_lines(
        ax,
        [Line(name, x, y, _compute_area(x, y)) for name, (x, y, *_) in curves_by_name.items()],
        "Area",
    )
    draw_reference_line(ax, [0, 1], [0, 1], "Chance")
    ax.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    add_legend(ax, "lower right")
    style_axes(ax, "Cumulative gain", "Fraction of rows, by descending score", "Recall")


def draw_risk_coverage(ax: Axes, description: Description, curves_by_name: Curves) -> None:
    """Draw the risk against the coverage.

    Between two points, coverage * risk is linear and the risk is not, so the product is
    interpolated.
    """
    lines = []
    for name, (coverage, risk, _) in curves_by_name.items():
        x = np.union1d(coverage, np.linspace(0, 1, _GRID_POINT_COUNT)[1:] if len(coverage) else [])
        y = np.interp(x, np.r_[0, coverage], np.r_[0, coverage * risk]) / x
        lines.append(Line(name, x, y, _compute_area(x, y)))
    labeled_lines = draw_lines(ax, lines, "Area", higher_is_better=False)
    for index, color in labeled_lines:
        error_rate = lines[index].y[-1] if len(lines[index].y) else np.nan
        color = GRAY if len(labeled_lines) == 1 else color
        draw_reference_line(ax, [0, 1], [error_rate] * 2, "Random abstention", color=color)
    ax.set_xlim(_UNIT_LIMITS)
    add_legend(ax, "best")
    style_axes(
        ax, "Risk-coverage curve", "Coverage: fraction of rows accepted", "Risk: their error rate"
    )


def draw_net_benefit(
    ax: Axes, description: Description, curves_by_name: Curves, band: Band = None
) -> None:
    lines = [Line(name, x, y, _compute_area(x, y)) for name, (x, y, *_) in curves_by_name.items()]
    labeled_lines, curve_fields = draw_lines(ax, lines, "Area"), list(curves_by_name.values())
    for index, color in labeled_lines:
        probability, _, treat_all, _ = curve_fields[index]
        _draw_band(ax, probability, band, index, color)
        draw_reference_line(
            ax,
            probability,
            treat_all,
            "Treat all",
            color=GRAY if len(labeled_lines) == 1 else color,
        )
    draw_reference_line(ax, [0, 1], [0, 0], "Treat none", "-")
    # The treat-all line has no lower bound, so the positive values set the scale. Fields 1 and 2 of
    # a curve are `net_benefit` and `treat_all`.
    max_benefit = max(np.nan_to_num(curve[1:3]).max(initial=0) for curve in curve_fields) or 1
    ax.set(xlim=_UNIT_LIMITS, ylim=(-0.25 * max_benefit, 1.1 * max_benefit))
    add_legend(ax, "best")
    style_axes(ax, "Decision curve", "Threshold probability", "Net benefit")


def draw_reliability(ax: Axes, description: Description, curves_by_name: Curves) -> None:
    """Draw reliability diagrams, with markers that are sized by bin weight.

    A single curve also gets a histogram of the weights.
    """
    # Each line's summary is its ECE, which is NaN (0/0) if there are no rows.
    with np.errstate(invalid="ignore"):
        lines = [
            Line(name, x, y, (weights @ abs(y - x)) / weights.sum())
            for name, (y, x, weights) in curves_by_name.items()
        ]
    curve_fields = list(curves_by_name.values())
    for index, color in draw_lines(ax, lines, "ECE", higher_is_better=False):
        y, x, weights = curve_fields[index]
        area_range = _MAX_MARKER_AREA - _MIN_MARKER_AREA
        marker_areas = _MIN_MARKER_AREA + area_range * weights / weights.max(initial=0)
        ax.scatter(x, y, marker_areas, color, zorder=3, linewidths=0)
    draw_reference_line(ax, [0, 1], [0, 1], "Perfect calibration")
    ax.set(xlim=_UNIT_LIMITS, ylim=(-0.04, 1.04), yticks=np.linspace(0, 1, 6))
    if len(curve_fields) == 1:
        _, confidence, weights = curve_fields[0]
        _draw_bin_counts(ax, description, confidence, weights)
    add_legend(ax, "best")
    labels = (
        ("Confidence", "Accuracy")
        if description.top_label
        else ("Predicted probability", "Observed frequency")
    )
    style_axes(ax, "Reliability diagram", *labels)


def _draw_bin_counts(ax: Axes, description: Description, confidence: Array, weights: Array) -> None:
    """Draw a histogram of the bins' `weights` below the reliability diagram.

    Quantile bins have no fixed edges, so each is a thin bar at its mean `confidence`.
    """
    bin_count, centers, width = description.uniform_bins, confidence, _QUANTILE_BAR_WIDTH
    if bin_count:
        # A mean on a bin's left edge can round to just below it, which the 1e-6 corrects.
        bin_indices = np.minimum(np.floor(confidence * bin_count + 1e-6), bin_count - 1)
        centers, width = (bin_indices + 0.5) / bin_count, 0.9 / bin_count
    subsample = slice(None, None, 1 + len(weights) // _MAX_DRAWN_BINS)
    heights = _HISTOGRAM_HEIGHT * weights[subsample] / weights.max(initial=0)
    bars = ax.bar(centers[subsample], heights, width, bottom=_HISTOGRAM_BOTTOM, color=COLORS[5])
    label = "Rows"
    if bin_count and bin_count <= _MAX_LABELED_BINS:
        # From 1,000 on, a count has two significant digits and an SI prefix, as in "1.2k".
        count_labels = [
            format_count(count) if count < 1e3 else EngFormatter(sep="")(float(f"{count:.2g}"))
            for count in weights
        ]
        ax.bar_label(bars, count_labels, fontsize=7, padding=1)
    elif len(weights):
        label += f"\n≤ {format_count(weights.max())}"
    ax.text(-0.03, -0.18, label, ha="right", va="center", fontsize=9)
    ax.set_ylim(bottom=_HISTOGRAM_BOTTOM)


def _draw_macro_roc(ax: Axes, lines: Sequence[Line]) -> None:
    """Draw the mean TPR at each FPR over the classes whose AUROC is not NaN."""
    if defined_lines := [line for line in lines if np.isfinite(line.summary)]:
        fpr = np.linspace(0, 1, _GRID_POINT_COUNT)
        tpr = np.mean([np.interp(fpr, line.x, line.y) for line in defined_lines], 0)
        mean_area = float(np.mean([line.summary for line in defined_lines]))
        label = f"Macro average {format_score(mean_area)}"
        ax.plot(
            np.r_[0, fpr], np.r_[0, tpr], color="black", linewidth=2.5, label=label, gid="macro"
        )


def _draw_point(ax: Axes, xy: tuple[float, float], point: Any, index: int, color: str) -> None:
    """Mark one class's operating point. With one class, the legend shows value and threshold."""
    label = "Operating point"
    if np.isnan(point.value[index]):
        return
    if len(point.value) == 1:
        label = f"{format_score(point.value[0])} at threshold {point.threshold[0]:.3g}"
        if isinstance(point, points.LogitOperatingPoint):
            label += f" (probability {point.probability[0]:.3g})"
    _, legend_labels = ax.get_legend_handles_labels()
    ax.plot(
        *xy,
        "o",
        color=color,
        markeredgecolor="black",
        markersize=8,
        label="" if label in legend_labels else label,
        gid="point",
    )


def _format_title(title: str, description: Description) -> str:
    """Return `title`, followed by `description.point_metric_name` if that is not empty."""
    return f"{title}: {description.point_metric_name}" if description.point_metric_name else title


def _draw_band(ax: Axes, x: Array, band: Band, index: int, color: str) -> None:
    """Shade the confidence band of the curve at `index`, unless `band` is None."""
    if band is not None:
        low, high = (bound[index] for bound in band)
        ax.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0, gid="band")


def _compute_area(x: Array, y: Array) -> float:
    return float(np.trapezoid(y, x)) if len(x) > 1 else np.nan


def _convert_to_probits(rates: Array) -> Any:
    clamped_rates = torch.tensor(np.array(rates)).clamp(_PROBIT_EPSILON, 1 - _PROBIT_EPSILON)
    return torch.special.ndtri(clamped_rates).numpy()


def _convert_from_probits(probits: Array) -> Any:
    return torch.special.ndtr(torch.tensor(np.array(probits))).numpy()


TYPES_WITH_BANDS = (points.ROCPoints, points.PrecisionRecallPoints, points.NetBenefitPoints)
DRAW_FUNCTIONS: dict[type, Callable[..., None]] = {
    points.ROCPoints: draw_roc,
    points.PrecisionRecallPoints: draw_precision_recall,
    points.DETPoints: draw_det,
    points.GainPoints: draw_gain,
    points.NetBenefitPoints: draw_net_benefit,
    points.RiskCoveragePoints: draw_risk_coverage,
    ReliabilityPoints: draw_reliability,
}

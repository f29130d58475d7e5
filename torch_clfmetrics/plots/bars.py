"""Horizontal charts of named values: bars, and differences with their intervals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MultipleLocator

from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import format_count, format_score
from torch_clfmetrics.plots.canvas import (
    COLORS,
    GRAY,
    MAX_TICK_LABELS,
    Array,
    select_worst,
    set_tick_labels,
    style_axes,
)

_ERROR_BAR_COLOR = "#222222"
# The gap between a bar's end and its label, in typographic points.
_LABEL_OFFSET = 4


def draw_bars(
    ax: Axes,
    description: Description,
    values: Array,
    names: Sequence[str],
    title: str,
    bounds: Array | None = None,
) -> None:
    """Draw one horizontal bar per name.

    Args:
        ax: The axes to draw on.
        description: The metric's description of its values.
        values: The length of each bar. A value that is not finite gets only a label.
        names: The name of each value.
        title: The plot's title.
        bounds: The (2, values) lower and upper bounds to draw as error bars, or None.
    """
    if bounds is not None and description.level is not None and np.isfinite(bounds).any():
        title += f", with {description.level * 100:g}% interval{'s' * (len(values) > 1)}"
    selected_indices, colors, subtitle = _select_rows(values, description.higher_is_better)
    values = values[selected_indices]
    lengths = np.where(np.isfinite(values), values, 0)
    ax.barh(
        range(len(selected_indices)),
        lengths,
        height=0.7,
        color=colors,
        alpha=1 if bounds is None else 0.6,
    )
    ends = lengths[None]  # Per bar, the x coordinates that its label must lie beyond.
    if bounds is not None:
        ends = np.stack(
            [lengths, *_draw_intervals(ax, lengths, bounds[:, selected_indices], _ERROR_BAR_COLOR)]
        )
    format_value = format_count if values.dtype.kind == "i" else format_score
    for row, (value, row_ends) in enumerate(zip(values, ends.T, strict=True)):
        is_negative = lengths[row] < 0
        ax.annotate(
            format_value(value),
            (row_ends.min() if is_negative else row_ends.max(), row),
            (-_LABEL_OFFSET if is_negative else _LABEL_OFFSET, 0),
            textcoords="offset points",
            ha="right" if is_negative else "left",
            va="center",
            fontsize=9,
        )
    ax.margins(x=0.18)  # Reserve space for the labels.
    if description.upper_bound == 1 and 0 <= ends.min() <= ends.max() <= 1:
        ax.set_xlim(0, 1.12)  # The margin reserves space for the label of a bar of length 1.
        ax.xaxis.set_major_locator(MultipleLocator(0.2))
    _style_rows(ax, [names[index] for index in selected_indices], title + subtitle)


def draw_differences(
    ax: Axes, description: Description, comparisons: Array, names: Sequence[str], title: str
) -> None:
    """Draw each difference with its interval.

    `comparisons` has one row per name, and one column per field of `Comparison`: the difference,
    the test statistic, the p-value, and the lower and upper bounds.
    """
    selected_indices, _, subtitle = _select_rows(comparisons[:, 0], None)
    difference, _, p_value, *bounds = comparisons[selected_indices].T
    ax.axvline(0, color=GRAY, linewidth=1, linestyle="--")
    _draw_intervals(ax, difference, np.array(bounds), COLORS[0])
    ax.plot(difference, range(len(selected_indices)), "o", color=COLORS[0], gid="difference")
    for row in range(len(selected_indices)):
        label = f"  {format_score(difference[row])}, p = {p_value[row]:.2g}"
        ax.text(1, row, label, transform=ax.get_yaxis_transform(), va="center", fontsize=9)
    ax.margins(x=0.1)
    ax.locator_params(axis="x", nbins=6)
    level_prefix = "" if description.level is None else f"{description.level * 100:g}% "
    x_label = f"First model minus second, with its {level_prefix}interval"
    _style_rows(ax, [names[index] for index in selected_indices], title + subtitle, x_label)


def _select_rows(values: Array, higher_is_better: bool | None) -> tuple[list[int], list[str], str]:
    """Select all values or, if there are too many, the worst and a sample of the rest.

    Returns:
        The indices of the selected values, their colors, and a line to append to the title.
    """
    if len(values) <= MAX_TICK_LABELS:
        return list(range(len(values))), [COLORS[0]], ""
    half_count = MAX_TICK_LABELS // 2
    worst_indices, sampled_indices = select_worst(values, higher_is_better, half_count, half_count)
    worst_label = "highest" if higher_is_better is False else "lowest"
    subtitle = (
        f"\nThe {len(worst_indices)} {worst_label} of {len(values):,}, and a sample of the rest"
    )
    return (
        [*worst_indices, *sampled_indices],
        [COLORS[1]] * len(worst_indices) + [COLORS[0]] * len(sampled_indices),
        subtitle,
    )


def _draw_intervals(ax: Axes, values: Array, bounds: Array, color: str) -> Array:
    """Draw one line per row, with caps at its finite bounds. An interval may exclude its value.

    Returns:
        The ends of the lines: `bounds`, with the value in place of a bound that is not finite.
    """
    rows, ends = np.arange(len(values)), np.where(np.isfinite(bounds), bounds, values)
    ax.hlines(rows, ends[0], ends[1], color=color, linewidth=1.2, gid="interval")
    ax.plot(bounds.ravel(), np.tile(rows, 2), "|", color=color, markersize=6)
    return ends


def _style_rows(ax: Axes, names: Sequence[str], title: str, x_label: str = "") -> None:
    set_tick_labels(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.4, -0.6)  # The first row is at the top, with margins of 0.6 rows.
    ax.grid(axis="x", alpha=0.25)
    style_axes(ax, title, x_label)

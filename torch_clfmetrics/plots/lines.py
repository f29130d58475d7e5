"""Draw any number of lines, of any length, on one `Axes`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from torch_clfmetrics.base.messages import format_score, sanitize_name
from torch_clfmetrics.plots.canvas import (
    COLORS,
    GRAY,
    MAX_LABEL_LENGTH,
    Array,
    get_literal_text_properties,
    select_worst,
)

# matplotlib's line styles: solid, dashed, dotted and dash-dotted.
_LINE_STYLES: tuple[Any, ...] = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
# With more than `MAX_LABELED_LINES` lines, only the `_WORST_LINE_COUNT` worst are labeled, and up
# to `_BACKGROUND_LINE_COUNT` others are drawn in gray.
MAX_LABELED_LINES = 10
_WORST_LINE_COUNT = 5
_BACKGROUND_LINE_COUNT = 200
# The matplotlib group id of a labeled line of data. Reference lines have no group id.
_DATA_LINE_GID = "trace"
# A legend with more entries than this is placed beside the axes.
_MAX_INSIDE_LEGEND_ENTRIES = 5


class Line(NamedTuple):
    """A line, with the summary value that its legend entry shows and that it is ranked by."""

    name: str
    x: Array
    y: Array
    summary: float


def draw_lines(
    ax: Axes,
    lines: Sequence[Line],
    summary_name: str,
    higher_is_better: bool | None = True,
    marker: str = "",
) -> list[tuple[int, str]]:
    """Draw `lines`. If there are too many, label only the worst, over a gray sample of the rest.

    Args:
        ax: The axes to draw on.
        lines: The lines to draw.
        summary_name: The name that precedes each `Line.summary` in the legend.
        higher_is_better: If False, the worst lines have the highest summaries, and else the lowest.
        marker: The matplotlib marker of each point, or "" for none.

    Returns:
        The index and the color of each labeled line.
    """
    labeled_indices = list(range(len(lines)))
    if len(lines) > MAX_LABELED_LINES:
        summaries = np.array([line.summary for line in lines])
        worst_indices, background_indices = select_worst(
            summaries, higher_is_better, _WORST_LINE_COUNT, _BACKGROUND_LINE_COUNT
        )
        labeled_indices = worst_indices.tolist()
        background_lines = [
            _downsample_line(ax, lines[index].x, lines[index].y, grid_size=100)
            for index in background_indices
        ]
        alpha = max(0.1, len(background_lines) ** -0.4)  # More lines are more transparent.
        ax.add_collection(
            LineCollection(background_lines, colors=GRAY, linewidths=0.6, alpha=alpha)
        )
        draw_reference_line(
            ax, [], [], f"{len(background_indices)} more of {len(lines):,}, none worse", "-"
        )
    # Continue the style cycle after the lines that earlier calls drew on these axes.
    existing_line_count = sum(artist.get_gid() == _DATA_LINE_GID for artist in ax.lines)
    indices_and_colors = []
    for style_index, index in enumerate(labeled_indices, existing_line_count):
        name, x, y, summary = lines[index]
        color = COLORS[style_index % len(COLORS)]
        # The name comes last: matplotlib hides a label that starts with an underscore.
        label = f"{summary_name} {format_score(summary)}" + (
            name and f" ({sanitize_name(name, MAX_LABEL_LENGTH)})"
        )
        points = _downsample_line(ax, x, y, grid_size=1000)
        (artist,) = ax.plot(*points.T, label=label, gid=_DATA_LINE_GID, color=color)
        artist.set(
            linestyle=_LINE_STYLES[style_index % len(_LINE_STYLES)],
            linewidth=1.5,
            marker=marker,
            markersize=4,
        )
        indices_and_colors.append((index, color))
    return indices_and_colors


def draw_reference_line(
    ax: Axes, x: Any, y: Any, label: str, line_style: str = "--", color: str = GRAY
) -> None:
    """Draw a thin reference line behind the others. Its label appears once in the legend."""
    legend_label = None if label in ax.get_legend_handles_labels()[1] else label
    ax.plot(x, y, line_style, color=color, linewidth=1, zorder=1.5, label=legend_label)


def add_legend(ax: Axes, location: str) -> None:
    """Place a short legend at `location`, and a long one beside the axes."""
    handles, labels = ax.get_legend_handles_labels()
    # List the data first. Reference lines have no group id.
    entries = sorted(zip(handles, labels, strict=True), key=lambda entry: not entry[0].get_gid())
    outside_placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    placement = (
        outside_placement
        if len(labels) > _MAX_INSIDE_LEGEND_ENTRIES
        else {"loc": location, "edgecolor": "none"}
    )
    ax.legend(*zip(*entries, strict=True), fontsize=8.5, **placement)
    render_legend_literally(ax)
    ax.grid(alpha=0.25)


def render_legend_literally(ax: Axes) -> None:
    """Disable mathtext in the legend of `ax`, if it has one, so that "$" is drawn literally."""
    legend = ax.get_legend()
    for text in legend.get_texts() if legend else ():
        text.set(**get_literal_text_properties([text.get_text()]))


def _downsample_line(ax: Axes, x: Array, y: Array, grid_size: int) -> Array:
    """Return the (points, 2) finite points at which a line enters or leaves a grid cell.

    The grid divides the line's extent, in the scales of `ax`, into `grid_size` cells per axis. A
    line with at most `grid_size` finite points keeps all of them.
    """
    points: Array = np.stack([x, y], 1)
    points = points[np.isfinite(points).all(1)]
    if len(points) <= grid_size:
        return points
    scaled_points = ax.transScale.transform(points)
    extent = np.ptp(scaled_points, axis=0)
    changes_cell = np.diff(
        np.floor(scaled_points * grid_size / np.where(extent > 0, extent, 1)), axis=0
    ).any(1)
    return points[np.flatnonzero(np.r_[True, changes_cell] | np.r_[changes_cell, True])]

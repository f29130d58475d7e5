"""Matrices as annotated heat maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torch_clfmetrics.base.messages import format_count, format_score
from torch_clfmetrics.plots.canvas import (
    MAX_LABEL_LENGTH,
    MAX_TICK_LABELS,
    Array,
    set_tick_labels,
    style_axes,
)

# With more than `_MAX_ANNOTATED_ROWS` rows, cells have no text. With more than
# `MAX_LABELED_CLASSES`, only some rows have tick labels.
_MAX_ANNOTATED_ROWS, MAX_LABELED_CLASSES = 40, 60
# The number of predicted classes that a truncated confusion matrix shows beyond its true classes.
_EXTRA_COLUMN_COUNT = 4
# Shades are at most 1, so this upper limit leaves the darkest colors of the colormap unused.
_COLORMAP_MAX = 1.1
# Above this shade, a cell is dark, and its text is white.
_DARK_SHADE = 0.66
# A matrix with more cells than this leaves its zeros blank.
_MAX_CELLS_WITH_ZERO_TEXT = 100


def draw_confusion(
    ax: Axes, matrix: Array, names: Sequence[str], title: str, max_classes: int
) -> None:
    """Draw a (true classes, predicted classes) confusion matrix with at most `max_classes` rows.

    Each cell is shaded by its fraction of its row, so that rare classes remain visible.
    """
    row_totals, column_names = matrix.sum(1, keepdims=True), names
    if len(names) > max_classes:
        title += f"\nThe {max_classes} of {len(names):,} classes with the lowest recall"
        row_indices = _find_lowest_recalls(matrix.diagonal(), row_totals[:, 0], max_classes)
        matrix, row_totals = matrix[row_indices], row_totals[row_indices]
        # Add the classes that these rows are most often predicted as, and pool the others.
        error_counts = matrix.sum(0)
        error_counts[row_indices] = 0
        extra_columns = np.argsort(-error_counts, kind="stable")[
            : min(_EXTRA_COLUMN_COUNT, np.count_nonzero(error_counts))
        ]
        column_indices = [*row_indices, *extra_columns]
        matrix = np.c_[matrix[:, column_indices], np.delete(matrix, column_indices, 1).sum(1)]
        column_names = [*(names[index] for index in column_indices), "Others"]
        names = [names[index] for index in row_indices]
    _draw_cells(ax, matrix, _compute_fractions(matrix, row_totals), names, column_names)
    style_axes(ax, title, "Predicted class", "True class")


def draw_label_confusion(
    ax: Axes, matrices: Array, names: Sequence[str], title: str, max_classes: int
) -> None:
    """Draw a multilabel task's 2 x 2 confusion matrices, one label per row."""
    cells = matrices.reshape(-1, 4)
    fractions = _compute_fractions(matrices, matrices.sum(2, keepdims=True))
    label_indices: Any = np.arange(len(names))
    if len(names) > max_classes:
        title += f"\nThe {max_classes} of {len(names):,} labels with the lowest recall"
        # The columns of `cells` are TN, FP, FN and TP, so the last two sum to the support.
        label_indices = _find_lowest_recalls(cells[:, 3], cells[:, 2:].sum(1), max_classes)
    row_names, column_names = [names[index] for index in label_indices], ["TN", "FP", "FN", "TP"]
    _draw_cells(
        ax, cells[label_indices], fractions.reshape(-1, 4)[label_indices], row_names, column_names
    )
    style_axes(ax, title)


def draw_table(
    ax: Axes, table: Array, row_names: Sequence[str], column_names: Sequence[str], title: str
) -> None:
    """Draw a matrix whose columns may have different units, with one color scale per column."""
    if max(table.shape) > MAX_TICK_LABELS:
        title += f"\nThe first {MAX_TICK_LABELS} of {max(table.shape):,}"
    table = table[:MAX_TICK_LABELS, :MAX_TICK_LABELS]
    magnitudes = np.abs(np.where(np.isfinite(table), table, 0))
    # `_draw_cells` takes the square root, so the shade is linear, up to 0.5 at a column's maximum.
    shades = _compute_fractions(magnitudes, 2 * magnitudes.max(0)) ** 2
    _draw_cells(ax, table, shades, row_names[:MAX_TICK_LABELS], column_names[:MAX_TICK_LABELS])
    style_axes(ax, title)


def _draw_cells(
    ax: Axes, cells: Array, fractions: Array, row_names: Sequence[str], column_names: Sequence[str]
) -> None:
    """Draw a heat map, with each cell's number as text if there is room.

    Args:
        ax: The axes to draw on.
        cells: The (rows, columns) numbers.
        fractions: Values in [0, 1] with the same shape, which determine the shades.
        row_names: The label of each row.
        column_names: The label of each column.
    """
    # The square root keeps the few errors of a good model visible.
    shades = np.sqrt(fractions)
    cell_edges = (np.arange(count + 1) - 0.5 for count in reversed(cells.shape))
    ax.set(ylim=(len(row_names) - 0.5, -0.5), frame_on=False)
    if len(row_names) > _MAX_ANNOTATED_ROWS:
        ax.imshow(shades, cmap="Blues", vmin=0, vmax=_COLORMAP_MAX, aspect="auto")
        for axis, names, angle in (ax.xaxis, column_names, 90), (ax.yaxis, row_names, 0):
            set_tick_labels(
                axis, names, math.ceil(len(names) / MAX_LABELED_CLASSES), rotation=angle
            )
        return
    ax.pcolormesh(
        *cell_edges,
        shades,
        cmap="Blues",
        vmin=0,
        vmax=_COLORMAP_MAX,
        edgecolors="white",
        linewidth=0.5,
    )
    has_only_integers = np.array_equal(cells, cells.round())
    digit_count = 3 if len(column_names) <= 6 else 2
    texts = {
        index: format_count(value) if has_only_integers else format_score(value, digit_count)
        for index, value in np.ndenumerate(cells)
    }
    # Sizes are in points, of which an inch has 72. Each character of the longest row label reduces
    # the width that is available to the cells by about 4 points.
    available_width = ax.bbox.width * 72 / ax.figure.dpi - 4 * min(
        MAX_LABEL_LENGTH, max(map(len, row_names))
    )
    cell_width = available_width / len(column_names)
    # The font shrinks from 10 to 7 points as rows are added, and further if a text would not fit.
    # Each character is allotted 1 / 1.3 of the font size as its width.
    font_size = min(
        10, max(7, 180 / len(row_names)), 1.3 * cell_width / max(map(len, texts.values()))
    )
    for (row, column), text in texts.items():
        if cells[row, column] != 0 or cells.size <= _MAX_CELLS_WITH_ZERO_TEXT:
            color = "white" if shades[row, column] > _DARK_SHADE else "#222222"
            color = color if cells[row, column] else "#AAAAAA"
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)
    # A character of a tick label is about 6 points wide.
    labels_overlap = 6 * max(map(len, column_names)) > cell_width
    rotation: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
    )
    set_tick_labels(ax.xaxis, column_names, **rotation)
    set_tick_labels(ax.yaxis, row_names)


def _find_lowest_recalls(true_positives: Array, support: Array, class_count: int) -> Array:
    """Return `class_count` class indices, by increasing recall and then by decreasing support."""
    recalls = np.where(support > 0, _compute_fractions(true_positives, support), np.inf)
    return np.lexsort((-support, recalls))[:class_count]


def _compute_fractions(counts: Array, totals: Array) -> Array:
    """Return `counts / totals`, with a total of 0 replaced by 1."""
    fractions: Array = counts / np.where(totals > 0, totals, 1)
    return fractions

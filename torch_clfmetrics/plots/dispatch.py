"""Choose the type of plot from the type of value."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torch_clfmetrics.base.arguments import validate_float, validate_integer
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import sanitize_name
from torch_clfmetrics.base.results import Comparison, OutputType, map_tensors
from torch_clfmetrics.base.task import MAX_CLASSES
from torch_clfmetrics.formulas.points import (
    OperatingPoint,
    PrecisionRecallPoints,
    ROCPoints,
    expand_fields,
    get_base_type,
)
from torch_clfmetrics.plots import tables
from torch_clfmetrics.plots.bars import draw_bars, draw_differences
from torch_clfmetrics.plots.canvas import (
    MAX_LABEL_LENGTH,
    MAX_TICK_LABELS,
    Array,
    create_figure,
    style_axes,
)
from torch_clfmetrics.plots.curves import DRAW_FUNCTIONS, TYPES_WITH_BANDS
from torch_clfmetrics.plots.lines import Line, add_legend, draw_lines

# The number of axes of one value. A tensor with more axes is a time series. A curve is a named
# tuple instead of a tensor, so its count is infinite, which no tensor matches or exceeds.
_DIMENSION_COUNTS = {OutputType.SCALAR: 0, OutputType.VECTOR: 1, OutputType.CURVE: math.inf}
# The maximum number of matrices in one figure. Each is drawn on a *panel*, which is one `Axes`.
_MAX_PANELS = 12
# A time series with this many steps or more is drawn without markers.
_MIN_UNMARKED_STEPS = 40
# An arbitrary finite limit, which rejects an infinite `iso_cost`.
_MAX_ISO_COST_SLOPE = 1e12
_MAX_PANELS_PER_ROW = 3
# Sizes in inches. A wide panel has space for a longer legend.
_PANEL_WIDTH = 5.6
_WIDE_PANEL_WIDTH = 7
_PANEL_HEIGHT = 4.4
_BAR_ROW_HEIGHT = 0.24
# A plot with more curves than this gets a wide panel.
_MAX_NARROW_PANEL_CURVES = 3


def draw_value(
    description: Description,
    value: Any,
    ax: Any = None,
    *,
    hull: bool = False,
    iso_cost: float | None = None,
    band: Any = None,
    point: Any = None,
    max_classes: int | None = MAX_TICK_LABELS,
    **unknown_options: Any,
) -> tuple[Any, Any]:
    """Draw a value, and return (figure, axes).

    It implements a metric's `plot`, so error messages call `value` by its name there, `val`.

    Args:
        description: The metric's description of its values.
        value: One value; a list or stack of them, one per step; or a dict of them by name.
        ax: The `Axes` to draw on, one per matrix. By default a new figure is created.
        hull: ROC: add the convex hull.
        iso_cost: ROC: add the optimal iso-cost line with this slope, which is (the cost of
            a false positive * negatives) / (the cost of a false negative * positives).
        band: The (low, high) that the metric's `interval` returned for a curve, scalar or vector.
        point: ROC and precision-recall curves: an operating point of the same rows, to mark.
        max_classes: Confusion matrices: the number of classes to show, or None for all.
        **unknown_options: Any other keyword argument of `plot`, which raises a `TypeError`.
    """
    if unknown_options:
        raise TypeError(
            f"`plot` takes no `{'`, `'.join(unknown_options)}`. Pass a value as `val`, name the "
            "classes in `metric.class_names`, and style the axes that it returns."
        )
    if isinstance(value, Axes):
        raise TypeError("`val` must be a metric value, but got an `Axes`. Pass the axes as `ax=`.")
    options: dict[str, Any] = {"hull": hull} if hull else {}
    if iso_cost is not None:
        options["iso_cost"] = validate_float("iso_cost", iso_cost, 0, _MAX_ISO_COST_SLOPE)
    values_by_name, is_time_series = _get_named_values(description, value)
    title, value_type = description.title, get_base_type(next(iter(values_by_name.values())))
    if options and value_type is not ROCPoints:
        raise ValueError(f"`hull` and `iso_cost` apply only to ROC, but the metric is {title}.")
    if point is not None:
        if value_type not in (ROCPoints, PrecisionRecallPoints) or len(values_by_name) > 1:
            raise ValueError(
                "`point` applies to one value of ROC or PrecisionRecallCurve, but got "
                f"{len(values_by_name)} values of {title}."
            )
        options["point"] = _convert_point(point, *values_by_name.values())
    if max_classes != MAX_TICK_LABELS and not description.confusion:
        raise ValueError(
            f"`max_classes` applies only to ConfusionMatrix, but the metric is {title}."
        )
    bounds = None
    if band is not None and band is not False:
        is_bar_chart = description.output in (OutputType.SCALAR, OutputType.VECTOR) and not hasattr(
            value, "_fields"
        )
        if (
            not (value_type in TYPES_WITH_BANDS or is_bar_chart)
            or len(values_by_name) > 1
            or is_time_series
        ):
            raise ValueError(
                "`band` applies to one value of a scalar or vector metric, ROC, "
                f"PrecisionRecallCurve or NetBenefit, but got {len(values_by_name)} values of "
                f"{title}. To show several models' curves, draw each on the same `ax`."
            )
        options["band"] = [np.atleast_2d(_convert_to_array(bound)) for bound in band]
        bounds = np.reshape(options["band"], (len(band), -1)) if is_bar_chart else None
    if value_type is Comparison and not is_time_series:
        return _draw_comparisons(description, values_by_name, ax)
    if description.output is OutputType.TABLE:
        class_limit = validate_integer(
            "max_classes", MAX_CLASSES if max_classes is None else max_classes, 1
        )
        return _draw_tables(description, values_by_name, ax, title, class_limit)
    if value_type in DRAW_FUNCTIONS:
        curves = _split_curves(description, values_by_name)
        if value_type is ROCPoints and len(values_by_name) == 1 < len(curves):
            options["add_macro_average"] = True
        width = _WIDE_PANEL_WIDTH if len(curves) > _MAX_NARROW_PANEL_CURVES else _PANEL_WIDTH
        ax = ax or _create_axes(width, _PANEL_HEIGHT)[0]
        DRAW_FUNCTIONS[value_type](ax, description, curves, **options)
        return ax.figure, ax
    table = np.stack(
        [_convert_to_array(element).reshape(-1) for element in values_by_name.values()]
    )
    entries = description.entries if description.output is OutputType.VECTOR else [""]
    if is_time_series:
        ax = ax or _create_axes(_WIDE_PANEL_WIDTH, _PANEL_HEIGHT)[0]
        _draw_time_series(ax, description, table, entries, title)
    elif 1 in table.shape:  # One value, or several values with one number each.
        if bounds is not None and bounds.shape != (2, table.size):
            raise ValueError(
                f"`band` must be (low, high) with {table.size} numbers each, but got {band!r:.100}."
            )
        # 1.1 inches are for the title and the x-axis.
        height = 1.1 + _BAR_ROW_HEIGHT * min(table.size, MAX_TICK_LABELS)
        ax = ax or _create_axes(_PANEL_WIDTH, height)[0]
        draw_bars(
            ax,
            description,
            table.ravel(),
            entries if len(entries) > 1 else list(values_by_name),
            title,
            bounds,
        )
    else:
        ax = ax or _create_axes(_PANEL_WIDTH, _PANEL_HEIGHT)[0]
        tables.draw_table(ax, table.T, entries, list(values_by_name), title)
    return ax.figure, ax


def _get_named_values(description: Description, value: Any) -> tuple[dict[str, Any], bool]:
    """Return the values to draw by name, and whether they form a time series."""
    dimension_count = (
        len(description.axes)
        if description.output is OutputType.TABLE
        else _DIMENSION_COUNTS[description.output]
    )
    is_time_series = type(value) in (list, tuple) or getattr(value, "ndim", 0) > dimension_count
    values_by_name = (
        {f"Step {step}": element for step, element in enumerate(value)}
        if is_time_series
        else {"": value}
    )
    if isinstance(value, Mapping):
        values_by_name = {str(name): element for name, element in value.items()}
    # An empty list or dict is checked as None, so that it raises too.
    for element in values_by_name.values() or [None]:
        is_valid = hasattr(element, "_fields") or (
            element is not None and _convert_to_array(element).ndim == dimension_count
        )
        if not is_valid or (get_base_type(element) in DRAW_FUNCTIONS) != (
            description.output is OutputType.CURVE
        ):
            raise ValueError(
                f"`val` must be what {description.title} computes, or a list or dict of such "
                f"values, but got {value!r:.100}."
            )
    return values_by_name, is_time_series


def _convert_to_array(value: Any) -> Array:
    """Convert a value to an array. The fields of a named tuple become its last axis."""
    if hasattr(value, "_fields"):
        return np.stack([_convert_to_array(field) for field in expand_fields(value)], -1)
    return np.asarray(value.numpy(force=True) if hasattr(value, "numpy") else value)


def _split_curves(
    description: Description, values_by_name: Mapping[str, Any]
) -> dict[str, list[Array]]:
    """Return the fields of each curve, by a name that joins its value's name and its class."""
    curves = {}
    for name, value in values_by_name.items():
        is_per_class = isinstance(value[0], list)
        labels = description.entries if is_per_class else [""]
        class_curves = zip(*value, strict=True) if is_per_class else [value]
        for label, curve in zip(labels, class_curves, strict=True):
            curves[", ".join(filter(None, (name, label)))] = list(map(_convert_to_array, curve))
    return curves


def _convert_point(point: Any, curve: Any) -> OperatingPoint:
    """Validate `point`, and return it with one element per class of `curve`."""
    class_count = len(curve[0]) if isinstance(curve[0], list) else 1
    if not isinstance(point, OperatingPoint) or _convert_to_array(point.value).size != class_count:
        raise ValueError(
            f"`point` must be an operating point with the curve's {class_count} classes, such as "
            f"the value of BestThreshold, but got {point!r:.100}."
        )
    return cast(
        OperatingPoint, map_tensors(lambda field: _convert_to_array(field).reshape(-1), point)
    )


def _draw_comparisons(
    description: Description, values_by_name: Mapping[str, Any], ax: Any
) -> tuple[Any, Any]:
    """Draw each `Comparison` as differences with their intervals, and return (figure, axes)."""
    comparisons = np.concat(
        [np.atleast_2d(_convert_to_array(value)) for value in values_by_name.values()]
    )
    entries = description.entries if description.output is OutputType.TABLE else [""]
    names = [", ".join(filter(None, pair)) for pair in product(values_by_name, entries)]
    # The panel is larger than for bars, to fit the p-values and the label of the x-axis.
    ax = ax or _create_axes(6.4, 1.3 + _BAR_ROW_HEIGHT * min(len(comparisons), MAX_TICK_LABELS))[0]
    draw_differences(ax, description, comparisons, names, description.title)
    return ax.figure, ax


def _draw_time_series(
    ax: Axes, description: Description, table: Array, entries: Sequence[str], title: str
) -> None:
    """Draw a time series, with one line per column of the (steps, entries) `table`."""
    steps = np.arange(len(table))
    lines = [Line(name, steps, y, y[-1]) for name, y in zip(entries, table.T, strict=True)]
    draw_lines(
        ax,
        lines,
        "Last",
        description.higher_is_better,
        marker="o" if len(table) < _MIN_UNMARKED_STEPS else "",
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(ax, "best")
    style_axes(ax, title, "Step")


def _draw_tables(
    description: Description,
    values_by_name: Mapping[str, Any],
    ax: Any,
    title: str,
    max_classes: int,
) -> tuple[Any, Any]:
    """Draw each matrix on its own `Axes`, and return (figure, axes)."""
    # The figure grows with the number of classes, so that the labels remain legible.
    matrix_count, scale = len(values_by_name), 1.3 if description.num_classes > 12 else 1.0
    if (class_count := min(description.num_classes, max_classes)) > MAX_TICK_LABELS:
        scale += min(class_count, tables.MAX_LABELED_CLASSES) / 60
    if ax is None:
        ax = _create_axes(
            _PANEL_WIDTH * scale, _PANEL_HEIGHT * scale, min(matrix_count, _MAX_PANELS)
        )
    elif np.size(ax) != matrix_count:
        raise ValueError(
            f"`ax` must be None or hold one `Axes` for each of the {matrix_count} matrices, but "
            f"got {np.size(ax)}."
        )
    panels = np.ravel(ax)
    if len(panels) < matrix_count:
        panels[0].figure.suptitle(f"The first {len(panels)} of {matrix_count:,}")
    for panel, (name, value) in zip(panels, values_by_name.items(), strict=False):
        table = _convert_to_array(value)
        suffix = name and f", {sanitize_name(name, MAX_LABEL_LENGTH)}"
        # An axis without labels holds the fields of a named tuple, or else the samples.
        default_names = getattr(value, "_fields", None) or [
            f"Sample {row}" for row in range(len(table))
        ]
        *row_axes, column_names = (names or default_names for names in description.axes)
        if description.confusion:
            draw_matrix = tables.draw_confusion if table.ndim == 2 else tables.draw_label_confusion
            draw_matrix(panel, table, column_names, f"Confusion matrix{suffix}", max_classes)
        elif not table.size:
            style_axes(panel, title + suffix)
        elif row_axes:
            row_names = list(map(", ".join, islice(product(*row_axes), MAX_TICK_LABELS)))
            tables.draw_table(
                panel, table.reshape(-1, len(column_names)), row_names, column_names, title + suffix
            )
        else:
            draw_bars(panel, description, table, column_names, title + suffix)
    return panels[0].figure, panels[0] if matrix_count == 1 else panels


def _create_axes(width: float, height: float, panel_count: int = 1) -> Array:
    """Return `panel_count` axes of a new figure, each `width` by `height` inches."""
    column_count = min(panel_count, _MAX_PANELS_PER_ROW)
    row_count = math.ceil(panel_count / column_count)
    figure = create_figure(width * column_count, height * row_count)
    return np.array(
        [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    )

"""Base classes for curves, average precision, EER and operating points, in torchmetrics' format.

A curve has three fields: (fpr, tpr, thresholds) or (precision, recall, thresholds). The names
`first_rates` and `second_rates` refer to its first two fields. An *exact* curve has a point for
every distinct score, and a *binned* curve has one for each of the metric's `thresholds`.
"""

import importlib
import math
from abc import abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.curve_family import ClassCurve, DropInRanking
from torch_clfmetrics.formulas.points import OperatingPoint, PrecisionRecallPoints, ROCPoints
from torch_clfmetrics.metrics.operating_points import PointMetric
from torch_clfmetrics.metrics.ranking_curves import ROC, PrecisionRecallCurve
from torch_clfmetrics.metrics.ranking_scores import EER, AveragePrecision
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.score_bins import ScoreBins
from torch_clfmetrics.statistics.steps import RankingSteps

# The threshold that torchmetrics reports if no point of the ROC curve meets the constraint.
_INFEASIBLE_ROC_THRESHOLD = 1e6
# The threshold that torchmetrics reports for the origin of the ROC curve.
_ORIGIN_THRESHOLD = 1


class DropInCurve(DropInRanking):
    """A curve with a point for every distinct score, or for each of `thresholds`."""

    _axis_labels: tuple[str, str]
    """The labels of a plot's x-axis and y-axis."""
    _x_field_index: int
    """Which of the curve's first two fields is plotted on the x-axis."""

    def __init__(self, task: TaskName, *, average: str | None = None, **options: Any) -> None:
        self._is_macro = validate_choice("average", average, (None, "micro", "macro")) == "macro"
        super().__init__(task, average=None if self._is_macro else average, **options)

    def evaluate(self, view: StateView) -> Any:
        """Return one curve if the task is binary or `average` is set, and otherwise one per class.

        The per-class fields of an exact curve are lists, since their lengths differ. A binned curve
        has (classes, points) rates, and one array of thresholds for all classes.
        """
        curves = list(
            map(self._create_points, self._iterate_curves(view, includes_all_scores=True))
        )
        if self._ranked_classes.is_pooled:  # The task is binary, or `average` is "micro".
            return curves[0]
        first_rates, second_rates, thresholds = zip(*curves, strict=True)
        if self._is_macro:
            return self._average_curves(first_rates, second_rates, thresholds)
        curve_type = type(curves[0])
        if self._bin_thresholds is None:
            return curve_type(list(first_rates), list(second_rates), list(thresholds))
        return curve_type(xp.stack(first_rates), xp.stack(second_rates), thresholds[0])

    def plot(  # type: ignore[override]
        self,
        curve: Any = None,
        score: Tensor | bool | None = None,
        ax: Any = None,
        labels: list[str] | None = None,
    ) -> Any:
        """Plot a curve of this metric.

        Args:
            curve: The curve, by default that of `compute`.
            score: The area to show in the legend, or True for the area under the curve.
            ax: The matplotlib axes to draw on, by default those of a new figure.
            labels: The name of each class or label.

        Returns:
            The figure and the axes.
        """
        *fields, thresholds = curve or self.compute()
        x, y = fields[self._x_field_index], fields[1 - self._x_field_index]
        if score is True:
            score = _compute_area(x, y)
        plot_module = importlib.import_module("torchmetrics.utilities.plot")
        return plot_module.plot_curve(
            (x, y, thresholds),
            None if score is False else score,
            ax,
            self._axis_labels,
            name=type(self).__name__,
            labels=labels,
        )

    @abstractmethod
    def _create_points(self, curve: ClassCurve) -> Any:
        """Return the three fields of one class's curve."""

    @abstractmethod
    def _average_curves(self, first_rates: Any, second_rates: Any, thresholds: Any, /) -> Any:
        """Return the macro-averaged curve. Each argument is a field, with one array per class."""

    def _check_value(self, view: StateView, value: Any) -> None:
        """Never warn: as in torchmetrics, a class may lack positives or negatives."""


class DropInROC(DropInCurve, ROC):
    """torchmetrics' ROC curve, which starts at the origin only if it is exact."""

    _axis_labels, _x_field_index = ("False positive rate", "True positive rate"), 0

    def _create_points(self, curve: ClassCurve) -> ROCPoints:
        fpr, tpr = curve.compute_roc_rates()
        thresholds = curve.convert_keys(curve.keys)
        thresholds[0] = _ORIGIN_THRESHOLD
        point_slice = self._roc_point_slice
        return ROCPoints(fpr[point_slice], tpr[point_slice], thresholds[point_slice])

    def _average_curves(self, fprs: Any, tprs: Any, thresholds: Any, /) -> ROCPoints:
        fpr, tpr = _average_interpolated_curves(fprs, tprs)
        return ROCPoints(fpr, tpr, xp.flip(xp.sort(xp.concatenate(thresholds))))


class DropInPrecisionRecallCurve(DropInCurve, PrecisionRecallCurve):
    """torchmetrics' precision-recall curve, whose last point has precision 1 and recall 0."""

    _axis_labels, _x_field_index = ("Recall", "Precision"), 1

    def _create_points(self, curve: ClassCurve) -> PrecisionRecallPoints:
        precision, recall = curve.compute_precision_recall()
        if self._bin_thresholds is None and not self.task.is_multiclass and not curve.positives:
            recall[:] = 1  # Without positives, scikit-learn also defines the recall as 1.
        # Point 0 becomes the last point after the flip, and has no threshold.
        precision[0], recall[0] = 1, 0
        thresholds = curve.convert_keys(curve.keys[1:])
        return PrecisionRecallPoints(*map(xp.flip, (precision, recall, thresholds)))

    def _average_curves(
        self, precisions: Any, recalls: Any, thresholds: Any, /
    ) -> PrecisionRecallPoints:
        precision, recall = _average_interpolated_curves(precisions, recalls)
        return PrecisionRecallPoints(precision, recall, xp.sort(xp.concatenate(thresholds)))


class DropInAveragePrecision(DropInRanking, AveragePrecision):
    """Average precision, with torchmetrics' value for a class without positives."""

    def formula(self, steps: RankingSteps) -> Array:
        values = super().formula(steps)
        return values if self._skips_undefined_classes else xp.fill_nan(values, 0)

    @property
    def _skips_undefined_classes(self) -> bool:
        """Whether a class without positives has the value NaN, which an average skips.

        Otherwise its value is 0, as in scikit-learn.
        """
        return self.task.is_multiclass and not isinstance(self._ranked_classes.scores, ScoreBins)

    def _check_value(self, view: StateView, value: Any) -> None:
        if self._skips_undefined_classes:
            super()._check_value(view, value)
            return
        positive_weights = self._ranked_classes.get_ranking(view).get_class_sizes()[0]
        if not positive_weights.all():
            warn(f"{type(self).__name__} is 0 for a class or label that has no positives.")


class DropInEER(DropInRanking, EER):
    """The equal error rate at the ROC point whose FPR and FNR are closest, not interpolated."""

    def __init__(self, task: TaskName, *, average: str | None = None, **options: Any) -> None:
        validate_choice("average", average, (None, "micro", "macro"))
        super().__init__(task, average=average, **options)

    def evaluate(self, view: StateView) -> Array:
        curves = [
            [rates[self._roc_point_slice] for rates in curve.compute_roc_rates()]
            for curve in self._iterate_curves(view, includes_all_scores=True)
        ]
        if self._averaging.average == "macro":
            curves = [list(_average_interpolated_curves(*zip(*curves, strict=True)))]
        error_rates = [_find_equal_error_rate(fpr, tpr) for fpr, tpr in curves]
        return xp.stack(error_rates) if self._averaging.average == "none" else error_rates[0]

    def _compute_interval_values(self, view: StateView) -> Array:
        # The interval is that of the interpolated rate, which `EER` computes.
        return EER.evaluate(self, view)

    def _check_value(self, view: StateView, value: Any) -> None:
        """Never warn, since the rates of a class without positives or negatives are 0, not NaN."""


class DropInOperatingPoint(DropInRanking, PointMetric):
    """The best point of a curve that meets a constraint, with torchmetrics' tie-breaking."""

    # Omit the extra field "probability" that `PointMetric` logs.
    _field_names = OperatingPoint._fields  # type: ignore[assignment]
    _is_on_roc: bool
    """Whether the point is on the ROC curve, instead of the precision-recall curve."""

    def evaluate(self, view: StateView) -> OperatingPoint:
        # A score that only negatives have adds false positives and no true positives. Its point
        # improves no rate, so it is omitted.
        curves = self._iterate_curves(view, includes_all_scores=False)
        points = [self._select_point(curve) for curve in curves]
        return OperatingPoint(
            *(points[0] if self._ranked_classes.is_pooled else xp.stack(points, -1))
        )

    def plot(self, val: Any = None, ax: Any = None) -> Any:  # type: ignore[override]
        """Plot a value, by default that of `compute` without its threshold.

        Args:
            val: One value, or a list with one per epoch.
            ax: The matplotlib axes to draw on, by default those of a new figure.

        Returns:
            The figure and the axes.
        """
        plot_module = importlib.import_module("torchmetrics.utilities.plot")
        return plot_module.plot_single_or_multi_val(
            self.compute()[0] if val is None else val,
            ax,
            lower_bound=self.plot_lower_bound,
            upper_bound=self.plot_upper_bound,
            legend_name=self.plot_legend_name,
            name=type(self).__name__,
        )

    def _compute_interval_values(self, view: StateView) -> Array:
        # The interval is that of the rate that `PointMetric` computes, without the threshold.
        return PointMetric.evaluate(self, view).value

    def _check_value(self, view: StateView, value: Any) -> None:
        """Never warn, since a class without positives or negatives has the value 0 or 1."""

    @abstractmethod
    def _evaluate_points(self, first_rates: Array, second_rates: Array, /) -> tuple[Array, Array]:
        """Evaluate the objective and the constraint at each point of a curve.

        Args:
            first_rates: The (points,) FPRs if `_is_on_roc`, and otherwise the precisions.
            second_rates: The (points,) TPRs, which are also the recalls.

        Returns:
            The values to maximize, and a mask of the points that meet the constraint.
        """

    def _select_point(self, curve: ClassCurve) -> Array:
        """Find the best point of one class, comparing the rates in float32 as torchmetrics does.

        Returns:
            The array [value, threshold]. The value is 0 if no point meets the constraint. On the
            precision-recall curve, the threshold of a value of 0 is NaN.
        """
        rates = curve.compute_roc_rates() if self._is_on_roc else curve.compute_precision_recall()
        first_rates, second_rates = map(xp.to_numpy, rates)
        keys = xp.to_numpy(curve.keys)
        values, is_feasible = self._evaluate_points(first_rates, second_rates)
        is_feasible &= values == values  # False for NaN.
        # Point 0 is the origin, which is a candidate only on the exact ROC curve.
        is_feasible[0] &= self._is_on_roc and self._bin_thresholds is None
        if not is_feasible.any():
            return np.array([0, _INFEASIBLE_ROC_THRESHOLD if self._is_on_roc else math.nan])
        best_value = values.max(where=is_feasible, initial=0)
        candidate_indices = np.flatnonzero(is_feasible & (values == best_value))
        if self._is_on_roc:
            # Among equal values, prefer the first point in the curve's order.
            index = candidate_indices[0]
        elif best_value:
            # Among equal values, prefer the highest precision + recall, then the highest threshold.
            rate_sums = xp.double(first_rates[candidate_indices]) + second_rates[candidate_indices]
            candidate_indices = candidate_indices[rate_sums == rate_sums.max()]
            index = candidate_indices[keys[candidate_indices].argmin()]
        else:
            return np.array([0, math.nan])
        threshold = curve.convert_keys(keys[index : index + 1])[0] if index else _ORIGIN_THRESHOLD
        return np.array([best_value, threshold], np.float64)


def _average_interpolated_curves(x_per_curve: Any, y_per_curve: Any) -> tuple[Array, Array]:
    """Interpolate each curve linearly at the x values of all curves, and average the results.

    Args:
        x_per_curve: One array of x values per curve.
        y_per_curve: The matching arrays of y values.

    Returns:
        The sorted x values of all curves, and the mean y value at each.
    """
    merged_x = np.sort(np.concat([xp.to_numpy(x) for x in x_per_curve]))
    y_sum = np.zeros(len(merged_x))
    for curve in zip(x_per_curve, y_per_curve, strict=True):
        x, y = (xp.double(xp.to_numpy(values)) for values in curve)
        # As in torchmetrics, each value of `merged_x` is interpolated on the line segment whose
        # index is the number of elements of `x` at or below that value, minus 1. That also applies
        # if `x` is unsorted, as precisions can be.
        start = (np.sort(x).searchsorted(merged_x, "right") - 1).clip(0, max(0, len(x) - 2))
        end = np.minimum(start + 1, len(x) - 1)
        delta_x = x[end] - x[start]
        slope = np.where(delta_x != 0, (y[end] - y[start]) / delta_x, 0)
        y_sum += y[start] + slope * (merged_x - x[start])
    return merged_x, y_sum / len(x_per_curve)


def _find_equal_error_rate(fpr: Array, tpr: Array) -> Array:
    """Return the mean of the FPR and the FNR (1 - TPR) at the point where they are closest."""
    fpr, tpr = (xp.to_numpy(rates).astype(np.float32, copy=False) for rates in (fpr, tpr))
    index = abs(fpr - (1 - tpr)).argmin()
    return (fpr[index] + (1 - tpr[index])) / 2


def _compute_area(x: Any, y: Any) -> Any:
    """Return the trapezoidal area under one curve, or under each class's curve."""
    if isinstance(x, Tensor):
        return abs(((y[..., 1:] + y[..., :-1]) * x.diff()).nansum(-1) / 2)
    return xp.stack(list(map(_compute_area, x, y)))

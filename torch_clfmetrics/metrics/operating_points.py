"""Operating points: the best point on a curve, and the threshold that produces it."""

import importlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from operator import truediv
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import convert_to_list, validate_choice, validate_float
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas import curves
from torch_clfmetrics.formulas.agreement import compute_expected_cost
from torch_clfmetrics.formulas.averaging import Average, Ratio
from torch_clfmetrics.formulas.points import OperatingPoint, mark_as_logits
from torch_clfmetrics.intervals.estimates import Estimate, PointSelection
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.ranking_family import (
    Bins,
    RankedClasses,
    RankingOptions,
    ScoreThresholds,
    is_class_defined,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts
from torch_clfmetrics.statistics.steps import RankingSteps


class PointMetric(ClassificationMetric):
    """The (value, threshold) of the best point on each class's curve.

    Among equally good points, it selects the one with the highest recall.

    The threshold is in the units of `preds`, and the result's attribute `probability` is the same
    threshold as a probability. `interval()` covers the value at the population's optimal threshold.
    The threshold's bounds are NaN. `RankedClasses` describes the arguments.
    """

    higher_is_better: bool | None = True
    _field_names = (*OperatingPoint._fields, "probability")
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _needs_negatives = True
    """Whether a class's value is undefined without negatives. It always needs positives."""
    _plots_roc = True
    """Whether `plot` shows the point on the ROC curve, instead of the precision-recall curve."""
    _stackable = True
    _point_selection: PointSelection = "condition"

    def __init__(
        self,
        task: TaskName,
        *,
        thresholds: Bins = None,
        score_thresholds: ScoreThresholds = None,
        average: Average | None = None,
        classes: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self._ranked_classes = RankedClasses(
            self.task, thresholds, score_thresholds, average, classes
        )
        self._averaging = self._ranked_classes.averaging
        self._output = OutputType.VECTOR if self._ranked_classes.is_pooled else OutputType.TABLE
        self.track(self._ranked_classes.scores)

    def plot(self, val: Any = None, ax: Any = None, **options: Any) -> tuple[Any, Any]:
        """Plot the point on its ROC or precision-recall curve, or only `val` if that is given."""
        if val is not None or self._forward_calls_overrides:
            return super().plot(val, ax, **options)
        if options.get("band") is True:
            raise ValueError(
                "`band` must be the `interval()` of a `ROC` or `PrecisionRecallCurve` that was "
                "updated with the same batches, but got True."
            )
        plots = importlib.import_module("torch_clfmetrics.plots")  # matplotlib is optional.
        point = self.compute()
        formula = curves.compute_roc if self._plots_roc else curves.compute_precision_recall
        with self._state.lock:
            view = self._get_validated_view(self._handle)
            curve = xp.ignore_floating_point_errors(self._ranked_classes.compute_curves)(
                view, formula
            )
        description = replace(
            self._describe_value(),
            output=OutputType.CURVE,
            from_logits=self.task.from_logits,
            point_metric_name=type(self).__name__,
        )
        figure_and_axes: tuple[Any, Any] = plots.draw_value(
            description, curve, ax, point=point, **options
        )
        return figure_and_axes

    def _check_value(self, view: StateView, value: Any) -> None:
        self._ranked_classes.warn_if_undefined(type(self).__name__, view, self._needs_negatives)

    @abstractmethod
    def formula(self, points: Counts) -> Array:
        """Return the value at each point, or -inf where the point violates the constraint."""

    def evaluate(self, view: StateView) -> OperatingPoint:
        ranking = self._ranked_classes.get_ranking(view)
        point = OperatingPoint(
            *self._ranked_classes.average_classes(
                ranking, ranking.map_classes(self._find_best_point)
            )
        )
        return mark_as_logits(point) if self.task.from_logits else point

    def estimate(self, view: StateView) -> Estimate:
        return self._ranked_classes.estimate(view, self._needs_negatives, self._point_selection)

    def _compute_interval_values(self, view: StateView) -> Array:
        return self.evaluate(view).value

    def _format_bound(self, bound: Array) -> OperatingPoint:
        return OperatingPoint(bound, bound * math.nan)

    def _find_best_point(self, steps: RankingSteps) -> Array:
        """Return the value and the threshold of each class's best point, in shape (2, classes).

        To keep temporary arrays small, the curve is searched one range of levels at a time. Each
        range gives one candidate point per class, and the best candidate is then selected.
        """
        candidates = []
        for level_range in steps.split_levels():
            points = steps.compute_points(level_range)
            index, *best_point = self._select_best_point(self.formula(points), points.tp, points.fp)
            # Make the index relative to the whole curve, which has two points per level.
            index += 2 * level_range.start
            candidates.append([index, *best_point])
        index, value, tp, fp = candidates[0]
        if len(candidates) > 1:
            index, value, tp, fp = map(xp.concatenate, zip(*candidates, strict=True))
            _, value, tp, fp, index = self._select_best_point(value, tp, fp, index)
        result = xp.concatenate([value, steps.compute_thresholds(tp + fp, index)]).T
        return xp.where(is_class_defined(steps, self._needs_negatives), result, math.nan)

    def _select_best_point(self, values: Array, tp: Array, *extra_arrays: Array) -> list[Array]:
        """Select each class's best point.

        Args:
            values: The (classes, points) values of `formula`.
            tp: The true positives at each point. Among equal `values`, the highest `tp` is best.
            *extra_arrays: More arrays of the same shape to select from.

        Returns:
            The index of the best point, followed by each argument's element at that index. All have
            shape (classes, 1).
        """
        best_value = (xp.amax if self.higher_is_better else xp.amin)(values)[:, None]
        index = xp.where(values == best_value, tp, -1).argmax(1)[:, None]
        return [index, *(xp.gather(array, index) for array in (values, tp, *extra_arrays))]


class RecallAtFixedPrecision(PointMetric):
    """The highest recall with a precision of `min_precision` or more.

    If no point has that precision, the value is 0 and the threshold is inf.

    Args:
        min_precision: The lowest precision that a point may have.

    >>> RecallAtFixedPrecision("binary", min_precision=0.9)([0.75, 0.5, 0.25], [1, 0, 1]).value
    tensor(0.5000, dtype=torch.float64)
    """

    _needs_negatives = _plots_roc = False

    def __init__(
        self, task: TaskName, *, min_precision: float, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.min_precision = validate_float("min_precision", min_precision, 0, 1)

    def formula(self, points: Counts) -> Array:
        # A point that predicts no positives has precision 1, so one point is always feasible.
        precision = xp.fill_nan(truediv(*formulas.compute_precision(points)), 1)
        return _apply_constraint(formulas.compute_recall(points), precision >= self.min_precision)


class PrecisionAtFixedRecall(PointMetric):
    """The highest precision with a recall of `min_recall` or more.

    Args:
        min_recall: The lowest recall that a point may have.

    >>> PrecisionAtFixedRecall("binary", min_recall=0.9)([0.75, 0.5, 0.25], [1, 0, 1]).value
    tensor(0.6667, dtype=torch.float64)
    """

    _needs_negatives = _plots_roc = False

    def __init__(
        self, task: TaskName, *, min_recall: float, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.min_recall = validate_float("min_recall", min_recall, 0, 1)

    def formula(self, points: Counts) -> Array:
        recall = truediv(*formulas.compute_recall(points))
        return _apply_constraint(formulas.compute_precision(points), recall >= self.min_recall)


class SensitivityAtSpecificity(PointMetric):
    """The highest recall with a specificity of `min_specificity` or more.

    Args:
        min_specificity: The lowest specificity that a point may have.

    >>> metric = SensitivityAtSpecificity("binary", min_specificity=0.9)
    >>> metric([0.75, 0.5, 0.25], [1, 0, 1]).threshold
    tensor(0.7500, dtype=torch.float64)
    """

    def __init__(
        self, task: TaskName, *, min_specificity: float, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.min_specificity = validate_float("min_specificity", min_specificity, 0, 1)

    def formula(self, points: Counts) -> Array:
        specificity = truediv(*formulas.compute_specificity(points))
        return _apply_constraint(
            formulas.compute_recall(points), specificity >= self.min_specificity
        )


class SpecificityAtSensitivity(PointMetric):
    """The highest specificity with a recall of `min_sensitivity` or more.

    Args:
        min_sensitivity: The lowest recall that a point may have.

    >>> metric = SpecificityAtSensitivity("binary", min_sensitivity=0.9)
    >>> metric([0.75, 0.5, 0.25], [1, 0, 1]).threshold
    tensor(0.2500, dtype=torch.float64)
    """

    def __init__(
        self, task: TaskName, *, min_sensitivity: float, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.min_sensitivity = validate_float("min_sensitivity", min_sensitivity, 0, 1)

    def formula(self, points: Counts) -> Array:
        recall = truediv(*formulas.compute_recall(points))
        return _apply_constraint(
            formulas.compute_specificity(points), recall >= self.min_sensitivity
        )


class BestThreshold(PointMetric):
    """The point with the highest F-beta, the highest Youden's J, or the lowest expected cost.

    Args:
        objective: "fbeta", "youden" or "cost".
        beta: For "fbeta": the weight of recall relative to precision.
        costs: For "cost": a 2 x 2 matrix, indexed by true and then predicted label. By default each
            error costs 1.
        prevalence: The fraction of positives to optimize for, if it differs from the observed one.

    >>> BestThreshold("binary")([0.75, 0.5, 0.25], [1, 0, 1]).value
    tensor(0.8000, dtype=torch.float64)
    """

    _point_selection = "optimum"

    def __init__(
        self,
        task: TaskName,
        *,
        objective: Literal["fbeta", "youden", "cost"] = "fbeta",
        beta: float = 1.0,
        costs: Sequence[Sequence[float]] | Tensor | None = None,
        prevalence: float | None = None,
        **options: Unpack[RankingOptions],
    ) -> None:
        self._beta = validate_float("beta", beta, 0)
        self.objective = validate_choice("objective", objective, ("fbeta", "youden", "cost"))
        if (beta != 1 and objective != "fbeta") or (costs is not None and objective != "cost"):
            raise ValueError(
                '`beta` requires objective="fbeta" and `costs` requires objective="cost", but '
                f"got objective={objective!r}, beta={beta!r} and costs={costs!r:.100}."
            )
        cost_rows = convert_to_list("costs", [[0, 1], [1, 0]] if costs is None else costs)
        cost_matrix = [
            [validate_float("costs", cost) for cost in convert_to_list("costs", row)]
            for row in cost_rows
        ]
        if [*map(len, cost_matrix)] != [2, 2] or not math.isfinite(sum(map(sum, cost_matrix))):
            raise ValueError(f"`costs` must be a finite 2 x 2 matrix, but got {costs!r:.100}.")
        self._costs = torch.tensor(cost_matrix, dtype=torch.float64, device="cpu")
        self._prevalence = (
            None if prevalence is None else validate_float("prevalence", prevalence, 0, 1)
        )
        super().__init__(task, **options)
        # Bypass `Metric.__setattr__`, which rejects assignments to `higher_is_better`.
        self.__dict__["higher_is_better"] = objective != "cost"
        self._needs_negatives = objective == "youden" or prevalence is not None
        self._plots_roc = objective != "fbeta" or prevalence is not None

    def _get_value_range(self) -> tuple[float, float]:
        if self.objective == "cost":
            return float(self._costs.min()), float(self._costs.max())
        return 0, 1

    def formula(self, points: Counts) -> Array:
        if self._prevalence is not None:
            points = formulas.reweight_to_prevalence(points, self._prevalence)
        if self.objective == "cost":
            return compute_expected_cost(
                formulas.to_binary_confusion_matrices(points),
                xp.convert_constant_like(self._costs, points.tp),
            )
        if self.objective == "youden":
            return truediv(*formulas.compute_youden_j(points))
        return xp.fill_nan(truediv(*formulas.compute_f_beta(points, self._beta)), 0)


def _apply_constraint(ratio: Ratio, is_feasible: Array) -> Array:
    """Return the value of `ratio` at the feasible points, with 0/0 as 0, and -inf elsewhere."""
    return xp.where(is_feasible, xp.fill_nan(truediv(*ratio), 0), -math.inf)

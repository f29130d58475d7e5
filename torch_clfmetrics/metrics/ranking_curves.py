"""Curves over all thresholds. With several classes, each field lists one tensor per class."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Unpack

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import curves, points
from torch_clfmetrics.formulas.averaging import Average
from torch_clfmetrics.intervals.estimates import Estimate, UnsupportedReason
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.ranking_family import (
    Bins,
    RankedClasses,
    RankingOptions,
    ScoreThresholds,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.score_bins import ScoreBins


class RankingCurve(ClassificationMetric):
    """A curve's exact points and their thresholds. Collinear points may be omitted.

    `RankedClasses` describes the arguments.
    """

    _output = OutputType.CURVE
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _needs_negatives = True
    """Whether a class's curve is undefined without negatives. It always needs positives."""
    _get_band_values: Callable[[Any], Array] | None = None
    """Maps one class's curve to the y-values of its confidence band, if it has one."""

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
        self._ranked_classes = self._create_ranked_classes(
            thresholds, score_thresholds, average, classes
        )
        self._averaging = self._ranked_classes.averaging
        self.track(self._ranked_classes.scores)

    def _check_value(self, view: StateView, value: Any) -> None:
        self._ranked_classes.warn_if_undefined(type(self).__name__, view, self._needs_negatives)

    def _create_ranked_classes(
        self,
        thresholds: Bins,
        score_thresholds: ScoreThresholds,
        average: Average | None,
        classes: Sequence[int] | None,
    ) -> RankedClasses:
        """Return the metric's `RankedClasses`. A subclass can change its score statistic."""
        return RankedClasses(self.task, thresholds, score_thresholds, average, classes)

    @abstractmethod
    def formula(self, counts: curves.CurveCounts) -> Any:
        """Return one class's curve, as a named tuple."""

    def evaluate(self, view: StateView) -> Any:
        return self._compute_curves(view)

    def _compute_curves(self, view: StateView) -> Any:
        return self._ranked_classes.compute_curves(view, self.formula)

    def estimate(self, view: StateView) -> Estimate:
        if self._get_band_values is None:
            return UnsupportedReason.CURVE
        return self._ranked_classes.estimate(
            view, self._needs_negatives, point_selection="condition"
        )

    def _compute_interval_values(self, view: StateView) -> Array:
        """Return the y-values that the confidence band covers, with classes on the last axis."""
        assert self._get_band_values is not None
        curve = self._compute_curves(view)
        if self._ranked_classes.is_pooled:
            return self._get_band_values(curve)
        return xp.stack(
            [
                self._get_band_values(type(curve)(*class_fields))
                for class_fields in zip(*curve, strict=True)
            ],
            -1,
        )

    def _format_bound(self, bound: Array) -> Array:
        return bound.T  # Move the classes, if there are several, to the first axis.


class ROC(RankingCurve):
    """The true-positive rate against the false-positive rate: (fpr, tpr, thresholds).

    `interval()` covers the true-positive rate at false-positive rates of 0.01, 0.02, ..., 0.99.

    Args:
        convex_hull: Keep only the vertices of the upper hull, which are optimal for some
            costs and prevalence.

    >>> ROC("binary")([0.75, 0.5, 0.25], [1, 0, 1]).tpr
    tensor([0.0000, 0.5000, 0.5000, 1.0000], dtype=torch.float64)
    """

    _logging_advice = "`AUROC`"

    _get_band_values = staticmethod(curves.interpolate_tpr)

    def __init__(
        self, task: TaskName, *, convex_hull: bool = False, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.convex_hull = validate_choice("convex_hull", convex_hull, (False, True))

    def formula(self, counts: curves.CurveCounts) -> points.ROCPoints:
        return curves.compute_roc(
            curves.compute_convex_hull(counts) if self.convex_hull else counts
        )

    def _describe_value(self) -> Description:
        return replace(
            super()._describe_value(), hull=self.convex_hull, from_logits=self.task.from_logits
        )


class PrecisionRecallCurve(RankingCurve):
    """(precision, recall, thresholds) by ascending threshold.

    The last point, with a precision of 1 and a recall of 0, has no threshold. `interval()` covers
    the precision at recalls of 0.01, 0.02, ..., 0.99.

    >>> PrecisionRecallCurve("binary")([0.75, 0.5, 0.25], [1, 0, 1]).precision
    tensor([0.6667, 0.5000, 1.0000, 1.0000], dtype=torch.float64)
    """

    _logging_advice = "`AveragePrecision`"
    _needs_negatives = False
    formula = staticmethod(curves.compute_precision_recall)
    _get_band_values = staticmethod(curves.interpolate_precision)


class DETCurve(RankingCurve):
    """The false-negative rate against the false-positive rate: (fpr, fnr, thresholds).

    >>> DETCurve("binary")([0.75, 0.5, 0.25], [1, 0, 1]).fnr
    tensor([0.0000, 0.5000, 0.5000], dtype=torch.float64)
    """

    _logging_advice = "`EER`"
    formula = staticmethod(curves.compute_detection_error_tradeoff)


class GainCurve(RankingCurve):
    """(share, gain, lift, thresholds): the cumulative gain curve.

    `share` is the fraction of rows that score at or above each threshold, and `gain` is the recall
    of those rows. `lift` is gain / share, and NaN at the origin.

    >>> GainCurve("binary")([0.75, 0.5, 0.25], [1, 0, 1]).lift
    tensor([   nan, 1.5000, 0.7500, 1.0000], dtype=torch.float64)
    """

    _logging_advice = "`RecallAtK`"
    _needs_negatives = False
    formula = staticmethod(curves.compute_gain)


class NetBenefit(RankingCurve):
    """The decision curve: (probability, net_benefit, treat_all, thresholds).

    Predicting the rows with probability p or more as positive has the net benefit
    (TP - FP p / (1 - p)) / N. `treat_all` is the net benefit of predicting every row as positive.
    Memory is constant. Each class of a multiclass task is a separate decision, so its score must be
    its probability, but a row need not sum to 1. `interval()` covers each `net_benefit`.

    Args:
        thresholds: The points, as a list of probabilities or as a number of bins. By default p is
            0.01, 0.02, ..., 0.99. A p of 1 has no finite odds, and is omitted.

    >>> NetBenefit("binary", thresholds=[0.2, 0.6])([0.75, 0.5, 0.25], [1, 0, 1]).net_benefit
    tensor([0.5833, 0.3333], dtype=torch.float64)
    """

    _logging_advice = "`ExpectedCost`"

    _get_band_values = attrgetter("net_benefit")

    def _get_value_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def estimate(self, view: StateView) -> Estimate:
        return self._ranked_classes.estimate(view, needs_negatives=False)

    def _create_ranked_classes(
        self,
        thresholds: Bins,
        score_thresholds: ScoreThresholds,
        average: Average | None,
        classes: Sequence[int] | None,
    ) -> RankedClasses:
        if thresholds is None and score_thresholds is None:
            thresholds = [percent / 100 for percent in range(1, 100)]
        ranked_classes = super()._create_ranked_classes(
            thresholds, score_thresholds, average, classes
        )
        bins = ranked_classes.scores
        assert isinstance(bins, ScoreBins)
        edges = bins.thresholds
        if not (self.task.from_logits or isinstance(edges, int) or 0 <= edges[0] <= edges[-1] <= 1):
            name = "thresholds" if score_thresholds is None else "score_thresholds"
            raise ValueError(
                f"`{name}` must be probabilities, but got {edges!r:.100}. For logits, use "
                "`from_logits=True`."
            )
        # The net benefit treats each threshold as a probability, so rebuild the statistic with its
        # default `requires_probabilities=True`.
        ranked_classes.scores = ScoreBins(self.task, bins.thresholds)
        return ranked_classes

    def formula(self, counts: curves.CurveCounts) -> points.NetBenefitPoints:
        return curves.compute_net_benefit(counts, self.task.from_logits)

    def _check_value(self, view: StateView, value: Any) -> None:
        """Never warn, since the net benefit is defined without positives or negatives."""

"""Calibration metrics without bins: the calibration ratio, slope and temperature."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Averaging, ClassAverage
from torch_clfmetrics.formulas.calibration import POSITIVES, PROBABILITY_SUM
from torch_clfmetrics.formulas.recalibration import CalibrationLine, fit_calibration_line
from torch_clfmetrics.formulas.temperature import fit_temperature
from torch_clfmetrics.intervals.estimates import Estimate, RankingEstimate
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.ranking_family import RankedClasses
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.calibration import ProbabilityBins, ProbabilityCheck
from torch_clfmetrics.statistics.scores import Scores


class CalibrationRatio(ClassificationMetric):
    """The predicted number of positives divided by the observed number.

    It is the sum of the predicted probabilities over the sum of the targets. Above 1, the model
    predicts too many positives. Clinical papers report the inverse, the observed-to-expected ratio
    O/E. The value of a class without positives is NaN.

    Args:
        average: The "macro" or "weighted" mean of the classes' ratios, the ratio of their pooled
            sums ("micro"), or None for one ratio per class.
        classes: The classes or labels to include in the result.

    >>> CalibrationRatio("binary")([0.75, 0.25, 0.25], [1, 0, 0])
    tensor(1.2500, dtype=torch.float64)
    """

    higher_is_better = None
    plot_lower_bound = 0.0
    _traceable = _stackable = True
    _averaging: Averaging

    def __init__(
        self,
        task: TaskName,
        *,
        average: ClassAverage | None = "macro",
        classes: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        validate_choice("average", average, CLASS_AVERAGES)
        self._averaging = Averaging.from_arguments(self.task, average, classes)
        self._output = self._averaging.output
        self.track(ProbabilityBins(self.task, bin_count=1, top_label=False))

    def evaluate(self, view: StateView) -> Array:
        observed, predicted = self._get_positive_sums(view)
        ratios = xp.where(observed > 0, predicted / observed, math.nan)
        is_pooled = self._averaging.average == "micro"
        return ratios if is_pooled else self._averaging.average_classes(ratios, observed)

    def _check_value(self, view: StateView, value: Array) -> None:
        is_pooled = self._averaging.average == "micro"
        observed, _ = self._get_positive_sums(view)
        selected_positives = observed if is_pooled else self._averaging.select_classes(observed)
        has_no_positives = selected_positives == 0
        if has_no_positives.any() and view.counters[ValidationCounter.USABLE]:
            class_clause = "" if is_pooled else " for some classes"
            if self._averaging.combines_classes:
                class_clause += ", which are excluded from the average"
            warn(f"CalibrationRatio is NaN{class_clause}: there are no positives.")

    def _get_positive_sums(self, view: StateView) -> list[Array]:
        """Return the observed and the predicted positives, per class or pooled for "micro"."""
        bins = view[self._statistics[0]]  # Each class has a single bin.
        sums = [bins[..., 0, field] for field in (POSITIVES, PROBABILITY_SUM)]
        return (
            list(map(self._averaging.sum_classes, sums))
            if self._averaging.average == "micro"
            else sums
        )


class CalibrationSlope(ClassificationMetric):
    """(slope, intercept) of the logistic regression of the target on the predicted log-odds.

    A calibrated model has (1, 0), and an overconfident one has a slope below 1. Each class or label
    is fitted one-vs-rest. The fit is exact, so it stores every score, in a store that it can share
    with `AUROC`, and `forward` synchronizes with a GPU.

    Args:
        classes: The classes or labels to include in the result.

    >>> line = CalibrationSlope("binary")([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    >>> line.slope
    tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = None
    _field_names = CalibrationLine._fields

    def __init__(
        self, task: TaskName, *, classes: Sequence[int] | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(task, **options)
        self._ranked_classes = RankedClasses(
            self.task, thresholds=None, score_thresholds=None, average=None, classes=classes
        )
        self._averaging, self._scores = self._ranked_classes.averaging, Scores(self.task)
        self._output = OutputType.VECTOR if self._ranked_classes.is_pooled else OutputType.TABLE
        self.track(self._scores, ProbabilityCheck(self.task))

    def evaluate(self, view: StateView) -> CalibrationLine:
        ranking = view[self._scores][0]  # There is one ranking per model.
        line = fit_calibration_line(
            ranking, self._ranked_classes.selected_classes, self.task.from_logits
        )
        return (
            CalibrationLine(*(field[0] for field in line))
            if self._ranked_classes.is_pooled
            else line
        )

    def estimate(self, view: StateView) -> Estimate:
        return replace(self._ranked_classes.estimate(view, needs_negatives=True), needs_rows=True)

    def _format_bound(self, bound: Array) -> CalibrationLine:
        return CalibrationLine(*bound)

    def _check_value(self, view: StateView, value: CalibrationLine) -> None:
        if value.slope.isnan().any() and view.counters[ValidationCounter.USABLE]:
            class_clause = "" if self._ranked_classes.is_pooled else " for some classes"
            warn(
                f"CalibrationSlope is NaN{class_clause}, because the maximum-likelihood fit does "
                "not exist: there are no positives or no negatives, the scores are all equal or "
                "separate the positives from the negatives, or a true class has probability 0."
            )


class CalibrationTemperature(ClassificationMetric):
    """The temperature T that minimizes the cross-entropy of logits / T.

    A calibrated model has T = 1, and an overconfident one has T > 1. Probabilities are converted to
    logits. One temperature is fitted to all classes or labels. The fit is exact, so it stores every
    score, in a store that it can share with `AUROC`, and `forward` synchronizes with a GPU.

    >>> CalibrationTemperature("binary")([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    tensor(2.0000, dtype=torch.float64)
    """

    higher_is_better = None
    plot_lower_bound = 0.0

    def __init__(self, task: TaskName, **options: Unpack[Options]) -> None:
        super().__init__(task, **options)
        self._scores = Scores(self.task)
        self.track(self._scores, ProbabilityCheck(self.task))

    def evaluate(self, view: StateView) -> Array:
        ranking = view[self._scores][0]  # There is one ranking per model.
        temperature = fit_temperature(ranking, self.task.from_logits)
        return xp.convert_like(temperature, view.buffer)

    def estimate(self, view: StateView) -> Estimate:
        # Nothing is averaged. "weighted" makes `interval` count the positives of all classes as one
        # sample size, instead of requiring enough positives in each class.
        averaging = Averaging(self.task, "weighted")
        ranking = view[self._scores][0]  # There is one ranking per model.
        return RankingEstimate(ranking, averaging, needs_negatives=False, needs_rows=True)

    def _check_value(self, view: StateView, value: Array) -> None:
        is_nan = value != value
        if is_nan and view.counters[ValidationCounter.USABLE]:
            warn(
                "CalibrationTemperature is NaN, because the cross-entropy has no minimum: every "
                "prediction is correct, the scores are no better than chance, or a true class has "
                "probability 0."
            )

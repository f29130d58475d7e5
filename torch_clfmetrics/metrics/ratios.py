"""Ratios of counts that are defined per class."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice, validate_float
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Average, ClassAverage
from torch_clfmetrics.kernels.spec import HAS_CORRELATED_ROWS, ValidationCounter
from torch_clfmetrics.metrics.count_family import (
    AverageOptions,
    CountOptions,
    RatioMetric,
    Thresholds,
)
from torch_clfmetrics.metrics.samplewise import MultidimAverage
from torch_clfmetrics.state.view import StateView


class Precision(RatioMetric):
    """The fraction of positive predictions that are correct, TP / (TP + FP).

    At a fixed recall and specificity, it decreases as positive rows become rarer.

    Args:
        prevalence: Give the value for this fraction of positive rows, by Bayes' rule on the
            observed recall and specificity. One number, or one per class or label, each of which
            is evaluated one-vs-rest.

    >>> Precision("binary")([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.6667, dtype=torch.float64)
    >>> Precision("binary", prevalence=0.1)([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.1818, dtype=torch.float64)
    """

    _has_disjoint_denominators = True
    formula = staticmethod(formulas.compute_precision)

    def __init__(
        self,
        task: TaskName,
        *,
        prevalence: Thresholds | None = None,
        average: Average | None = "macro",
        **options: Unpack[AverageOptions],
    ) -> None:
        self._assumed_prevalence = prevalence
        super().__init__(task, average=average, **options)


class NegativePredictiveValue(RatioMetric):
    """The fraction of negative predictions that are correct, TN / (TN + FN).

    Args:
        prevalence: As for `Precision`.

    >>> NegativePredictiveValue("binary")([1, 0, 0, 0], [1, 1, 0, 0])
    tensor(0.6667, dtype=torch.float64)
    """

    formula = staticmethod(formulas.compute_negative_predictive_value)

    def __init__(
        self,
        task: TaskName,
        *,
        prevalence: Thresholds | None = None,
        average: Average | None = "macro",
        **options: Unpack[AverageOptions],
    ) -> None:
        self._assumed_prevalence = prevalence
        super().__init__(task, average=average, **options)


class Recall(RatioMetric):
    """The fraction of positives that are detected, TP / (TP + FN). Also called sensitivity.

    >>> Recall("multiclass", num_classes=3, average=None)([0, 2, 1, 1], [0, 2, 2, 1])
    tensor([1.0000, 1.0000, 0.5000], dtype=torch.float64)
    """

    _has_disjoint_denominators = True
    formula = staticmethod(formulas.compute_recall)


class TruePositiveRate(RatioMetric):
    """`Recall`, under the name that it has on a ROC curve.

    >>> TruePositiveRate("binary")([1, 0, 1, 0], [1, 1, 0, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    _has_disjoint_denominators = True
    formula = staticmethod(formulas.compute_recall)


class FalsePositiveRate(RatioMetric):
    """The fraction of negatives that are predicted positive, FP / (FP + TN).

    >>> FalsePositiveRate("binary")([0, 1, 0, 1], [0, 0, 0, 1])
    tensor(0.3333, dtype=torch.float64)
    """

    higher_is_better = False
    formula = staticmethod(formulas.compute_false_positive_rate)


class FalseNegativeRate(RatioMetric):
    """The fraction of positives that are predicted negative, FN / (TP + FN).

    >>> FalseNegativeRate("binary")([1, 0, 1, 0], [1, 1, 1, 0])
    tensor(0.3333, dtype=torch.float64)
    """

    higher_is_better = False
    _has_disjoint_denominators = True
    formula = staticmethod(formulas.compute_false_negative_rate)


class Specificity(RatioMetric):
    """The fraction of negatives that are predicted negative, TN / (TN + FP).

    >>> Specificity("binary")([0, 1, 0, 1], [0, 0, 0, 1])
    tensor(0.6667, dtype=torch.float64)
    """

    formula = staticmethod(formulas.compute_specificity)


class SelectionRate(RatioMetric):
    """The fraction of rows that are predicted positive, (TP + FP) / N.

    Demographic parity means that it is equal across the groups of `ByGroup`.

    >>> SelectionRate("binary")([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = None
    formula = staticmethod(formulas.compute_selection_rate)


class JaccardIndex(RatioMetric):
    """The intersection of target and prediction over their union (IoU), TP / (TP + FP + FN).

    >>> JaccardIndex("binary")([1, 1, 0, 0], [1, 0, 1, 0])
    tensor(0.3333, dtype=torch.float64)
    """

    formula = staticmethod(formulas.compute_jaccard)


class YoudenJ(RatioMetric):
    """Recall + specificity - 1: 0 for chance and 1 for no errors. Also called informedness.

    A class that lacks positives or negatives gets `zero_division`.

    >>> YoudenJ("binary")([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    plot_lower_bound = -1.0
    _is_proportion = False
    formula = staticmethod(formulas.compute_youden_j)

    def _compute_score(self, counts: Any) -> Array:
        if self._averaging.average != "micro":
            return super()._compute_score(counts)
        # The numerator and the denominator are nonlinear in the counts, so they cannot be summed
        # over the classes. The counts are summed instead.
        pooled_counts = self._averaging.pool_counts(counts)
        value = self._averaging.divide(*self.formula(pooled_counts))
        return xp.where(pooled_counts.total > 0, value, math.nan)[..., 0]


class F1Score(RatioMetric):
    """The harmonic mean of precision and recall, 2 TP / (2 TP + FP + FN).

    >>> F1Score("binary")([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.8000, dtype=torch.float64)
    """

    _is_proportion = False
    formula = staticmethod(partial(formulas.compute_f_beta, beta=1.0))


class DiceScore(RatioMetric):
    """The mean over the images of each image's Dice coefficient, 2 TP / (2 TP + FP + FN).

    An image's coefficient is the mean over the classes in its target. The result equals that of
    MONAI's `DiceMetric` under its defaults. For its `include_background=False`, omit the
    background from `classes`. `F1Score` is the same ratio on all pixels pooled.

    Args:
        ignore_empty: Exclude a class that an image's target lacks, even if it is predicted there.
            If False, such a class scores 1 if it is not predicted, and 0 if it is.

    >>> preds, target = [[1, 1, 0], [1, 0, 0], [0, 0, 0]], [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    >>> DiceScore("binary")(preds, target)
    tensor(0.6667, dtype=torch.float64)
    >>> DiceScore("binary", ignore_empty=False)(preds, target)
    tensor(0.5556, dtype=torch.float64)
    """

    _is_proportion = False

    def __init__(
        self,
        task: TaskName,
        *,
        ignore_empty: bool = True,
        average: ClassAverage | None = "macro",
        classes: Sequence[int] | None = None,
        multidim_average: MultidimAverage = "mean",
        **options: Unpack[CountOptions],
    ) -> None:
        if "zero_division" in options:
            raise TypeError(
                "DiceScore has no argument `zero_division`, because `ignore_empty` determines "
                f"the value of 0/0, but got zero_division={dict(options)['zero_division']!r}."
            )
        self.ignore_empty = bool(validate_choice("ignore_empty", ignore_empty, (True, False)))
        # This formula returns scores instead of a `Ratio`, so `_compute_score` is overridden.
        self.formula = partial(formulas.compute_dice, ignore_empty=self.ignore_empty)
        average = validate_choice("average", average, CLASS_AVERAGES)
        super().__init__(
            task, average=average, classes=classes, multidim_average=multidim_average, **options
        )

    def _compute_score(self, counts: Any) -> Array:
        if self._averaging.average == "micro":
            pooled_counts = self._averaging.pool_counts(counts)
            return formulas.compute_dice(pooled_counts, self.ignore_empty)[..., 0]
        return self._averaging.average_classes(self.formula(counts), counts.support)

    def _check_value(self, view: StateView, value: Array) -> None:
        counters = view.counters
        # With `multidim_average="global"`, the tracked statistic is `_counts` itself.
        is_per_sample = self._statistics[0] != self._counts
        # `HAS_CORRELATED_ROWS` and `HAS_CLUSTER_IDS` share one counter. The first adds a fraction
        # far below 1 and the second adds 1, so the fractional part is nonzero only for the first.
        has_multirow_samples = counters[HAS_CORRELATED_ROWS.counter] % 1
        if is_per_sample and counters[ValidationCounter.USABLE] and not has_multirow_samples:
            warn(
                "DiceScore scores each sample, but every sample had only one pixel. Keep the "
                'axes of the images, or pool all pixels with `multidim_average="global"`.'
            )


class FBetaScore(RatioMetric):
    """(1 + beta^2) P R / (beta^2 P + R), for precision P and recall R.

    Recall has `beta` times the weight of precision.

    Args:
        beta: 0 gives precision, 1 gives F1, and `math.inf` gives recall.

    >>> FBetaScore("binary", beta=2)([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.9091, dtype=torch.float64)
    """

    def __init__(
        self,
        task: TaskName,
        *,
        beta: float = 1.0,
        average: Average | None = "macro",
        **options: Unpack[AverageOptions],
    ) -> None:
        self.beta = validate_float("beta", beta, 0)
        self.formula = partial(formulas.compute_f_beta, beta=self.beta)
        # A `beta` of 0 gives the precision, and inf gives the recall. Both are proportions.
        self._is_proportion = self._has_disjoint_denominators = self.beta in (0, math.inf)
        super().__init__(task, average=average, **options)

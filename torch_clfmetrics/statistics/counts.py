"""Counts of correct and incorrect predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import AccumulatorSpec, SoftTargetRule, StatisticType
from torch_clfmetrics.statistics.base import ReducedStatistic

# The relative tolerance between two sums of the same weights.
_RELATIVE_TOLERANCE = 1e-12
# Sums of integer weights are exact in float64 up to this value.
_MAX_EXACT_SUM = 2.0**53


class Counts:
    """The four one-vs-rest counts, with classes or labels on the last axis.

    Any leading axes are batch axes, such as groups or resamples. For a multiclass task, omit `tn`:
    it is derived from the others on demand, and most formulas do not need it.
    """

    def __init__(self, tp: Array, fp: Array, fn: Array, tn: Array = None) -> None:
        self.tp, self.fp, self.fn = tp, fp, fn
        self.is_multiclass = tn is None
        """Whether the classes partition one set of rows, instead of being binary tasks."""
        if tn is not None:
            self.tn = tn

    @cached_property
    def support(self) -> Array:
        """TP + FN: for each class, the rows whose target is that class."""
        return self.tp + self.fn

    @cached_property
    def predicted(self) -> Array:
        """TP + FP: for each class, the rows that are predicted as that class."""
        return self.tp + self.fp

    @cached_property
    def total(self) -> Array:
        """The total weight of all rows. It broadcasts against the counts."""
        if self.is_multiclass:
            return self.support.sum(-1, keepdims=True)
        return self.support + self.negatives

    @cached_property
    def tn(self) -> Array:
        """Multiclass: per class, the rows that have it as neither target nor prediction."""
        total_errors = self.fn.sum(-1, keepdims=True)
        # Per class, the misclassified rows that have it as neither target nor prediction.
        other_errors = total_errors - self.fn - self.fp
        tolerance = total_errors * _RELATIVE_TOLERANCE
        # With fractional weights, `other_errors` can be a tiny positive or negative number where it
        # should be 0. Set it to 0, so that a formula's 0/0 is still detected. While integer counts
        # are exact, the tolerance is at most 0.5, so that a count of 1 is never set to 0.
        tolerance = xp.where(total_errors > _MAX_EXACT_SUM, tolerance, xp.minimum(tolerance, 0.5))
        return (
            self.tp.sum(-1, keepdims=True)
            - self.tp
            + xp.where(other_errors < tolerance, 0, other_errors)
        )

    @cached_property
    def negatives(self) -> Array:
        """TN + FP: for each class, the rows whose target is not that class."""
        return self.tn + self.fp

    @cached_property
    def predicted_negatives(self) -> Array:
        """TN + FN: for each class, the rows that are not predicted as that class."""
        return self.tn + self.fn

    @property
    def determinant(self) -> Array:
        """TP * TN - FP * FN, which is `total`^2 times the covariance of target and prediction."""
        return self.tp * self.tn - self.fp * self.fn

    def map(self, function: Callable[[Array], Array]) -> "Counts":
        """Apply `function` to each of the four counts, and return the results as binary counts."""
        return Counts(*map(function, (self.tp, self.fp, self.fn, self.tn)))

    def stack_counts(self) -> Array:
        """Stack tp, fp, tn, fn and support on a new second-to-last axis."""
        return xp.stack([self.tp, self.fp, self.tn, self.fn, self.support], -2)


@dataclass(frozen=True)
class CountStatistic[Data](ReducedStatistic[Data]):
    """A statistic of predicted labels, so `preds` may hold labels if `top_k` is 1."""

    top_k: int = 1
    soft_target_rule: SoftTargetRule | None = None
    """How a row with a soft target is counted, or None if soft targets are not accepted."""

    @property
    def needs_scores(self) -> bool:
        return self.top_k > 1

    @property
    def _key_settings(self) -> str:
        """The settings as they appear in `key`."""
        soft_setting = f", soft_targets={self.soft_target_rule}" if self.soft_target_rule else ""
        return f"top_k={self.top_k}{soft_setting}"

    def _create_spec(
        self, statistic_type: StatisticType, shape: tuple[int, ...], **settings: Any
    ) -> AccumulatorSpec:
        spec = AccumulatorSpec(statistic_type, shape, top_k=self.top_k, **settings)
        return replace(
            spec,
            accepts_soft_targets=self.soft_target_rule is not None,
            soft_target_rule=self.soft_target_rule,
        )


@dataclass(frozen=True)
class ClassCounts(CountStatistic[Counts]):
    """The counts per class or label, in memory that is linear in their number."""

    thresholds: tuple[float, ...] = ()
    """Binary and multilabel: the lowest score that is predicted positive.

    If `task.infers_logits`, a score must exceed the threshold. There is one threshold for all
    labels, or one for each label.
    """
    requires_probabilities: bool = False
    """Whether the thresholds were given as probabilities."""

    @cached_property
    def key(self) -> str:
        # `cuts` is the name of `thresholds` in saved state.
        return (
            f"ClassCounts({self._key_settings}, cuts={self.thresholds}, "
            f"probabilities={self.requires_probabilities})"
        )

    @cached_property
    def spec(self) -> AccumulatorSpec:
        class_count = self.task.width
        shape = (3 if self.task.is_multiclass else 4, class_count)  # Multiclass counts omit tn.
        thresholds = self.thresholds * class_count if len(self.thresholds) == 1 else self.thresholds
        return self._create_spec(
            StatisticType.COUNTS,
            shape,
            requires_probabilities=self.requires_probabilities,
            thresholds=thresholds,
            strict_thresholds=self.task.infers_logits,
        )

    def read(self, accumulator: Array) -> Counts:
        if self.task.is_multiclass:
            return Counts(*xp.unstack(accumulator))
        tn, fp, fn, tp = xp.unstack(accumulator)
        return Counts(tp, fp, fn, tn)

    def to_hits(self) -> "Hits":
        """Return the multiclass statistic of the same predictions, summed over the classes."""
        return Hits(self.task, self.top_k, self.soft_target_rule)

    def to_confusion(self) -> "Confusion":
        """Return the multiclass statistic of the same predictions, by true and predicted class."""
        return Confusion(self.task, self.top_k, self.soft_target_rule)

    def require_integer_counts(self, feature: str) -> None:
        """Raise a `ValueError` if soft targets are counted fractionally, naming `feature`."""
        if self.soft_target_rule == "share":
            raise ValueError(
                f'{feature} requires one target class per row, but got `soft_targets="share"`, '
                'which counts a row in several classes. Use `soft_targets="top"`.'
            )


class Outcomes(NamedTuple):
    """The total weights of the correctly and of the incorrectly predicted rows or samples."""

    correct: Array
    incorrect: Array


class Hits(CountStatistic[Outcomes]):
    """The correct and incorrect multiclass rows in total, which suffice for micro accuracy."""

    @cached_property
    def key(self) -> str:
        return f"Hits({self._key_settings})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self._create_spec(StatisticType.HITS, (2,))

    def read(self, accumulator: Array) -> Outcomes:
        return Outcomes(accumulator[..., 0], accumulator[..., 1])


class Confusion(CountStatistic[Array]):
    """The multiclass confusion matrix, of true class by predicted class."""

    @cached_property
    def key(self) -> str:
        return f"Confusion({self._key_settings})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self._create_spec(StatisticType.CONFUSION, (self.task.width, self.task.width))

    def read(self, accumulator: Array) -> Array:
        return accumulator

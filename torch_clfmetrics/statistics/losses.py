"""Sums of per-row probability losses."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import ReducedStatistic


class Moments(NamedTuple):
    """Weighted sums over rows of 1, of a loss and of its square, with a column per loss."""

    weight: Array
    total: Array
    sum_of_squares: Array

    def select_column(self, index: int) -> "Moments":
        return Moments(*(sums[..., index : index + 1] for sums in self))


class LossSums(NamedTuple):
    """The moments of the probability losses: one column, or one per label if multilabel."""

    log_loss: Moments
    squared_error: Moments
    """Summed over all classes of a multiclass row, but only over class 1 of a binary row."""


@dataclass(frozen=True)
class Losses(ReducedStatistic[LossSums]):
    """Log loss and squared error, with the squares that their variances need."""

    needs_squared_error: bool = field(default=True, compare=False, kw_only=True)
    """Whether a metric reads the squared error. Summing it precisely is slow for soft targets."""

    key = "Losses()"

    def combine(self, other: Self) -> Self:
        return self if self.needs_squared_error else other

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return AccumulatorSpec(
            StatisticType.LOSSES,
            (5, self.task.targets_per_row),
            requires_probabilities=True,
            accepts_soft_targets=True,
            needs_squared_error=self.needs_squared_error,
        )

    def read(self, accumulator: Array) -> LossSums:
        weight, log_loss, log_loss_squares, squared_error, squared_error_squares = xp.unstack(
            accumulator
        )
        return LossSums(
            log_loss=Moments(weight, log_loss, log_loss_squares),
            squared_error=Moments(weight, squared_error, squared_error_squares),
        )


@dataclass(frozen=True)
class ClassLosses(ReducedStatistic[dict[str, Array]]):
    """Each field of `LossSums`, summed over the rows of each class or each label's positives."""

    key = "ClassLosses()"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        shape = (2, self.task.width)
        return AccumulatorSpec(
            StatisticType.CLASS_LOSSES,
            shape,
            requires_probabilities=True,
            accepts_soft_targets=True,
        )

    def read(self, accumulator: Array) -> dict[str, Array]:
        return dict(zip(LossSums._fields, xp.unstack(accumulator), strict=True))


class TargetSums(NamedTuple):
    """Weighted sums of the one-hot or soft target and of its square, per class or label."""

    total: Array
    sum_of_squares: Array


@dataclass(frozen=True)
class Priors(ReducedStatistic[TargetSums]):
    """The target sums from which the loss of the best constant prediction is computed.

    They cover the same rows as `Losses`.
    """

    key = "Priors()"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return AccumulatorSpec(
            StatisticType.PRIORS,
            (2, self.task.width),
            requires_probabilities=True,
            accepts_soft_targets=True,
        )

    def read(self, accumulator: Array) -> TargetSums:
        return TargetSums(*xp.unstack(accumulator))

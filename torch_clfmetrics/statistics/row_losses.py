"""Sums of the per-row losses other than log loss and squared error."""

from dataclasses import dataclass
from functools import cached_property

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import ReducedStatistic
from torch_clfmetrics.statistics.losses import Moments


class RowLosses(ReducedStatistic[Moments]):
    """An accumulator with three fields: the sums of weights, losses and squared losses."""

    def read(self, accumulator: Array) -> Moments:
        return Moments(*xp.unstack(accumulator))


class CumulativeErrors(RowLosses):
    """Multiclass: the ranked probability score, the mean squared error of the predicted CDF."""

    key = "CumulativeErrors()"
    spec = AccumulatorSpec(
        StatisticType.CUMULATIVE_ERRORS,
        (3, 1),
        requires_probabilities=True,
        accepts_soft_targets=True,
    )


class Divergences(RowLosses):
    """Multiclass: KL(target || preds), the Kullback-Leibler divergence of two models' scores."""

    key = "Divergences()"
    spec = AccumulatorSpec(StatisticType.DIVERGENCES, (3, 1), requires_probabilities=True)


@dataclass(frozen=True)
class Hinges(RowLosses):
    """The hinge loss max(0, 1 - margin)."""

    squared: bool
    crammer_singer: bool
    """Multiclass: whether to use one Crammer-Singer margin per row instead of one per class."""

    @cached_property
    def key(self) -> str:
        # `against_rival` is the name of `crammer_singer` in saved state.
        return f"Hinges(squared={self.squared}, against_rival={self.crammer_singer})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        if self.task.is_multiclass and not self.crammer_singer:
            return AccumulatorSpec(
                StatisticType.CLASS_HINGES, (3, self.task.width), squared=self.squared
            )
        return AccumulatorSpec(
            StatisticType.HINGES, (3, self.task.targets_per_row), squared=self.squared
        )


class Coverage(RowLosses):
    """Multilabel: the number of labels that score at or above a row's lowest-scoring positive."""

    key = "Coverage()"
    spec = AccumulatorSpec(StatisticType.COVERAGE, (3, 1))


class LabelRanks(RowLosses):
    """Multilabel: two losses per row, with one column each.

    Column 0 is the fraction of misordered (positive, negative) label pairs, and column 1 is
    1 - average precision.
    """

    key = "LabelRanks()"
    spec = AccumulatorSpec(StatisticType.LABEL_RANKS, (3, 2))

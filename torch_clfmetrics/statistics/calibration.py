"""Histograms of rows by their predicted probability."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import ReducedStatistic

# The edges of 2,048 fine bins, as log-odds. The bins are 1/128 wide around a probability of 0.5,
# and widen towards probabilities of 1e-24 and 1 - 1e-24, so that they also cover rare events and
# confident models.
_FINE_LOG_ODDS = [2 * math.sinh(step / 256) for step in range(-1023, 1024)]


class ProbabilityCheck(ReducedStatistic[None]):
    """An empty accumulator that makes the kernel count scores that are not probabilities."""

    key = "ProbabilityCheck()"
    spec = AccumulatorSpec(StatisticType.NONE, requires_probabilities=True)

    def read(self, accumulator: Array) -> None:
        return None


@dataclass(frozen=True)
class ProbabilityBins(ReducedStatistic[Array]):
    """A histogram of the predicted probabilities, with shape (classes, bins, 4).

    The last axis holds the weighted sums of negatives, positives, probability and squared error.
    """

    bin_count: int | None
    """The number of bins of equal width, or None for the 2,048 bins of `_FINE_LOG_ODDS`."""
    top_label: bool
    """Multiclass: whether to bin only each row's top class, as a single class."""

    @cached_property
    def key(self) -> str:
        return f"ProbabilityBins(count={self.bin_count}, top_label={self.top_label})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        task = self.task
        if self.bin_count is not None:
            edges = [
                task.to_score_units(edge_index / self.bin_count)
                for edge_index in range(1, self.bin_count)
            ]
        elif task.from_logits:
            edges = _FINE_LOG_ODDS
        else:
            edges = [1 / (1 + math.exp(-log_odds)) for log_odds in _FINE_LOG_ODDS]
        statistic_type, class_count = (
            (StatisticType.TOP_BINS, 1) if self.top_label else (StatisticType.BINS, task.width)
        )
        shape, has_uniform_bins = (class_count, len(edges) + 1, 4), self.bin_count is not None
        return AccumulatorSpec(
            statistic_type,
            shape,
            requires_probabilities=True,
            allows_unnormalized=task.infers_logits and task.is_multiclass,
            thresholds=tuple(edges),
            uniform_bins=has_uniform_bins,
        )

    def read(self, accumulator: Array) -> Array:
        return accumulator

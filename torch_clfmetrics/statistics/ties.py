"""Expected multiclass counts when ties between classes are broken uniformly at random."""

from typing import Any

from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.counts import ClassCounts, Counts, CountStatistic, Hits, Outcomes

# The `StatisticType` that averages over ties, for each one that does not.
_TIED_TYPES = {
    StatisticType.HITS: StatisticType.TIED_HITS,
    StatisticType.COUNTS: StatisticType.TIED_COUNTS,
}


class _TiedStatistic[Data](CountStatistic[Data]):
    """A mixin that switches a count statistic to the `StatisticType` that averages over ties."""

    @property
    def _key_settings(self) -> str:
        return f"{super()._key_settings}, ties=average"

    def _create_spec(
        self, statistic_type: StatisticType, shape: tuple[int, ...], **settings: Any
    ) -> AccumulatorSpec:
        return super()._create_spec(_TIED_TYPES[statistic_type], shape, **settings)


class TiedHits(_TiedStatistic[Outcomes], Hits):
    """The expected number of correct rows, and of incorrect rows."""


class TiedCounts(_TiedStatistic[Counts], ClassCounts):
    """The expected tp and fn of each class.

    fp is not an expectation: a row's whole probability of being incorrect is added to its top
    class, instead of being split among the tied classes. So fp shows only which classes were
    predicted.
    """

    def to_hits(self) -> TiedHits:
        return TiedHits(self.task, self.top_k, self.soft_target_rule)

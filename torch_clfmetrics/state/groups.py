"""Read a grouped task's state as one view per group, or as one view of all groups."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReducedStatistic, Statistic
from torch_clfmetrics.statistics.confidences import Confidences
from torch_clfmetrics.statistics.group_ranking import GroupRanking
from torch_clfmetrics.statistics.groups import (
    MAX_SEQUENTIAL_GROUPS,
    AccumulatorsById,
    GroupScores,
    RowWeights,
)
from torch_clfmetrics.statistics.per_sample import PerSample


class GroupViews:
    """The data of `statistics` in `view`, for every group. It is the same on every rank.

    Attributes:
        has_few_groups: Whether the task has a `num_groups` of at most `MAX_SEQUENTIAL_GROUPS`.
        ids: The group ids that occurred, ascending, or None if the task has `num_groups`.
        group_count: The number of groups. If no id occurred, there is one group without rows.
        stackable: Whether `stack_groups` is possible, and faster than `iterate_groups`.
        has_buffer_views: Whether each view of `iterate_groups` holds its group's sums in `buffer`,
            which a traced formula requires.
    """

    def __init__(self, view: StateView, statistics: Sequence[Statistic[Any]]) -> None:
        # `view.values` will hold this object. The copy avoids a reference cycle, which would keep
        # the rows alive until the next garbage collection.
        self._view, self._statistics = copy(view), statistics
        self._view.values = {}
        self.group_count = statistics[0].task.num_groups or 0
        self.has_few_groups = 0 < self.group_count <= MAX_SEQUENTIAL_GROUPS
        self.ids: Tensor | None = None
        # Each fixed-size statistic, with its sums in the shape (groups, *spec.shape).
        self._sums: list[tuple[ReducedStatistic[Any], Array]] = []
        self._rankings: dict[str, GroupRanking] = {}
        for statistic in statistics:
            if isinstance(statistic, AccumulatorsById):
                self.ids, sums = view[statistic]
                self._sums += zip(statistic.components, sums, strict=True)
            elif isinstance(statistic, GroupScores | Confidences) and not self.has_few_groups:
                self.ids, self._rankings[statistic.key] = view[statistic]  # type: ignore[assignment]
            elif isinstance(statistic, ReducedStatistic) and statistic.spec.element_count:
                elements = view.buffer[view.spans[statistic.key]]
                shape = (self.group_count, *statistic.spec.shape)
                self._sums.append((statistic, elements.reshape(shape)))
        if self.ids is not None:
            self.group_count = max(1, len(self.ids))
        self.has_buffer_views = self.ids is None and not self._rankings
        is_samplewise = any(isinstance(statistic, PerSample) for statistic in statistics)
        self.stackable = not self.has_few_groups and not is_samplewise

    def stack_groups(self) -> StateView:
        """Return a view whose statistics have the groups on a new first axis."""
        data_by_key = {statistic.key: statistic.read(sums) for statistic, sums in self._sums}
        rankings = {key: [ranking] for key, ranking in self._rankings.items()}
        return self._view.with_data(data_by_key | rankings)

    def iterate_groups(self) -> Iterator[StateView]:
        """Yield one view per group."""
        for group in range(self.group_count):
            if self.has_buffer_views:
                yield self._view.select_group(group, self._statistics)
                continue
            data_by_key = {
                statistic.key: statistic.read(sums[group]) for statistic, sums in self._sums
            }
            rankings = {
                key: [ranking.select_group(group)] for key, ranking in self._rankings.items()
            }
            yield self._view.with_data(data_by_key | rankings)

    def get_weights(self) -> Array:
        """Return each group's row count or, with weights, the sum of its rows' weights."""
        for statistic, sums in self._sums:
            if isinstance(statistic, RowWeights):
                return statistic.read(sums)
        return next(iter(self._rankings.values())).compute_group_weights()

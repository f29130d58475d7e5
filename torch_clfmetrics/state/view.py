"""The read-only view of a state that formulas evaluate."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, cast

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import HAS_WEIGHTS, NUM_COUNTERS, ValidationCounter
from torch_clfmetrics.state.accumulator import COUNTERS, Accumulator
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.logit_inference import resolve_logits
from torch_clfmetrics.statistics.base import ReadScope, Statistic


class StateView:
    """`view[statistic]` returns a statistic's data, which is read once for all metrics.

    Args:
        accumulator: The data to read. Its buffer must already be summed over the ranks.
        scope: Which stored rows to read.

    Attributes:
        buffer: The validation counters and the accumulator tensors, summed over any buckets.
        spans: The slice of `buffer` that each statistic occupies, by key.
        has_logits: Whether a task that infers logits has seen any. On a GPU it is a tensor.
        values: The value that each metric has computed from this view.
        resampling_units: The data per bucket of each resampled statistic, by key. It is cached here
            by `state/resampled_view.py`, so that all resamples share it.
    """

    has_logits: Array = False

    def __init__(self, accumulator: Accumulator, scope: ReadScope) -> None:
        if accumulator.planner.task.infers_logits:
            accumulator, self.has_logits = resolve_logits(accumulator)
        self.accumulator, self.scope = accumulator, scope
        planner, buffer = accumulator.planner, accumulator.buffer
        self.buffer = planner.pool_buckets(buffer) if planner.task.clustered else buffer
        self.spans: Mapping[str, slice] = planner.pooled_spans
        self.values: dict[MetricHandle, Any] = {}
        self.resampling_units: dict[str, Any] = {}
        self._data: dict[str, Any] = {}
        self._counters: list[float] = []

    def __getitem__[Data](self, statistic: Statistic[Data]) -> Data:
        key = statistic.key
        if key not in self._data:
            # Read with the planner's statistic of the same key instead of `statistic`, because a
            # wrapper such as `ByGroup` tracks its metric's statistic under another task.
            tracked_statistic: Any = self.accumulator.planner.statistics[key]
            if key in self.accumulator.stores:
                if tracked_statistic.task.infers_logits:
                    logit_variant = tracked_statistic.assume_logits()
                    # Reading `has_logits` synchronizes a GPU, so it is tested last.
                    tracked_statistic = (
                        logit_variant
                        if logit_variant is not tracked_statistic and self.has_logits
                        else tracked_statistic
                    )
                self._data[key] = tracked_statistic.read(self.accumulator.stores[key], self.scope)
            else:
                sums = self.buffer[self.spans[key]].reshape(tracked_statistic.spec.shape)
                self._data[key] = tracked_statistic.read(sums)
        return cast("Data", self._data[key])

    @property
    def counters(self) -> list[float]:
        """The validation counters. Reading them synchronizes the host with the device."""
        self._counters = self._counters or self.accumulator.buffer[COUNTERS].tolist()
        return self._counters

    @property
    def weighted(self) -> bool:
        """Whether weights were given. For a single batch this needs no synchronization."""
        if self.scope.is_single_batch:
            return HAS_WEIGHTS in self.accumulator.flags
        return self.counters[ValidationCounter.WEIGHTED] > 0

    def select_group(self, group: int, statistics: Iterable[Statistic[Any]]) -> "StateView":
        """Return a view of `statistics` that covers only the rows of the group at index `group`."""
        element_counts = {statistic.key: statistic.spec.element_count for statistic in statistics}
        parts = [self.buffer[COUNTERS]]
        for key, element_count in element_counts.items():
            start = self.spans[key].start + group * element_count
            parts.append(self.buffer[start : start + element_count])
        view = self.with_buffer(xp.concatenate(parts), element_counts)
        view.scope = self.scope._replace(group=group)
        return view

    def with_buffer(self, buffer: Array, element_counts: Mapping[str, int]) -> "StateView":
        """Return a view of another buffer.

        Args:
            buffer: The validation counters, followed by the sums of each statistic.
            element_counts: The length of each statistic's sums, by key and in the buffer's order.
        """
        view, start, spans = copy(self), NUM_COUNTERS, {}
        for key, element_count in element_counts.items():
            spans[key] = slice(start, start + element_count)
            start += element_count
        view.buffer, view.spans = buffer, spans
        view.values, view.resampling_units, view._data = {}, {}, {}
        return view

    def with_data(self, data: dict[str, Any]) -> "StateView":
        """Return a view for which `view[statistic]` is `data[statistic.key]`."""
        view = self.with_buffer(self.buffer, {})
        view._data = data
        return view

"""Protocols for the planners and accumulators of `state`.

`state` imports `distributed`, so importing those classes here would be circular.
"""

from typing import Any, Protocol, Self

import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.spec import AccumulatorSpec
from torch_clfmetrics.statistics.base import ConcatenatedStatistic, Statistic
from torch_clfmetrics.statistics.store import Store


class TaskPlanner(Protocol):
    """The members of `state.planner.Planner` that this package uses. They are documented there."""

    task: Task
    class_dim: int | None
    buffer_device: torch.device
    statistics: dict[str, Statistic[Any]]
    stored_statistics: dict[str, ConcatenatedStatistic[Any]]

    @property
    def needs_whole_samples(self) -> bool: ...

    @property
    def source_specs(self) -> list[tuple[Task, AccumulatorSpec]]: ...

    @property
    def keys_needing_all_scores(self) -> list[str]: ...

    def to_tensor(self, name: str, value: Any) -> Tensor: ...


class TaskAccumulator(Protocol):
    """The members of `state.accumulator.Accumulator` that this package uses."""

    totals: Tensor
    stores: dict[str, Store]

    @property
    def planner(self) -> TaskPlanner: ...

    def get_pooled_buffer(self) -> Array: ...

    def with_totals(self, totals: Tensor) -> Self: ...

"""The entry point of this package: select the rows that a rank counts, and sum over the ranks.

*Sampler padding* is the duplicate samples that a sampler adds to give all ranks equally many.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from torch_clfmetrics.base.ranks import Ranks, is_distributed
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.distributed.all_reduce import StateReducer
from torch_clfmetrics.distributed.dtensor import extract_local_rows
from torch_clfmetrics.distributed.loader_batches import CURRENT_BATCHES, LoaderBatch
from torch_clfmetrics.distributed.padding_filter import PaddingFilter
from torch_clfmetrics.distributed.protocols import TaskAccumulator
from torch_clfmetrics.distributed.row_matching import drop_rows
from torch_clfmetrics.distributed.sharding import is_dtensor


class RowSelection(NamedTuple):
    """The part of a batch that this rank counts."""

    local_inputs: Sequence[BatchInputs]
    """Each model's rows on this rank, with any `DTensor` replaced by its local part."""
    counted_inputs: Sequence[BatchInputs] | None
    """`local_inputs` without the rows that another rank counts, or None if no row is removed."""


class RankCoordinator:
    """Keeps what a metric state needs between two resets to count each row once across ranks.

    Args:
        reducer: Sums accumulators over the ranks. The same object is kept across resets.

    Attributes:
        padding_filter: Identifies sampler padding, and records a `PaddingFlag` if it cannot.
        may_be_in_framework: False once an update has found no training framework on the call stack,
            so that later updates skip that slow search. `MetricState.move_to` sets it to True
            again, because a framework moves the metric to its device before the first step.
        logged_name: The name under which a framework is computing the state, if any.
        may_have_process_group: False once an update has found no process group. That query is slow,
            so its result is kept until the next reset.
    """

    may_have_process_group = may_be_in_framework = True
    logged_name = ""
    _has_process_group = False
    # Whether `compute` syncs, or None until `select_rows` first needs to know.
    _syncs: bool | None = None

    def __init__(self, reducer: StateReducer) -> None:
        self.reducer = reducer

    @cached_property
    def padding_filter(self) -> PaddingFilter:
        """Created at first use, because every `reset` creates a coordinator."""
        return PaddingFilter()

    def copy(self) -> "RankCoordinator":
        """Return a snapshot that later updates do not change."""
        snapshot = RankCoordinator(self.reducer)
        vars(snapshot).update(vars(self))
        snapshot.padding_filter = copy(self.padding_filter)
        return snapshot

    def copy_from(self, source: "RankCoordinator") -> None:
        """Copy the padding filter of `source`. Call it when the accumulators are copied."""
        self.padding_filter = copy(source.padding_filter)

    def select_rows(
        self,
        model_inputs: Sequence[BatchInputs],
        accumulators: Sequence[TaskAccumulator],
        get_ranks: Callable[[], Ranks | None],
        get_framework_batches: Callable[[], Sequence[LoaderBatch] | None],
    ) -> RowSelection | None:
        """Remove from a batch the rows that another rank counts. It is called once per update.

        With `DTensor` inputs, all ranks of the device mesh must call it together.

        Args:
            model_inputs: The batch of each model. There are two only when models are compared.
            accumulators: The accumulators that the batch will be added to.
            get_ranks: Returns the ranks that `compute` syncs with, or None if it does not sync.
            get_framework_batches: Returns the batches of a training framework's running step, or
                None outside a framework. It is not called while `CURRENT_BATCHES` is set, as it is
                inside a loop over `loader_batches.each_row_once`.

        Returns:
            The selection, or None if this rank counts the batch as it is.
        """
        if not self._has_process_group:
            self.may_have_process_group = self._has_process_group = is_distributed()
            if not self.may_have_process_group:
                return None
        counted_inputs, preds = None, model_inputs[0].preds
        # The type comparison skips the call of `is_dtensor` for a plain tensor.
        has_dtensor = (type(preds) is not Tensor and is_dtensor(preds)) or (
            len(model_inputs) > 1 and is_dtensor(model_inputs[1].preds)
        )
        if has_dtensor and accumulators:
            planners = [accumulator.planner for accumulator in accumulators]
            model_inputs, should_count_rows = extract_local_rows(
                planners, model_inputs, get_ranks()
            )
            if not should_count_rows:
                all_rows = range(len(model_inputs[0].target))
                counted_inputs = _drop_input_rows(model_inputs, all_rows)
        if (batches := CURRENT_BATCHES.get()) is None and self.may_be_in_framework:
            batches = get_framework_batches()
            self.may_be_in_framework = batches is not None
        if batches and counted_inputs is None:
            if self._syncs is None:
                self._syncs = get_ranks() is not None
            preds, target = model_inputs[0].preds, model_inputs[0].target
            if self._syncs and (
                padding_rows := self.padding_filter.find_padding_rows(batches, preds, target)
            ):
                counted_inputs = _drop_input_rows(model_inputs, padding_rows)
        if counted_inputs is None and not has_dtensor:
            return None
        return RowSelection(model_inputs, counted_inputs)

    def reduce_state[Accumulator: TaskAccumulator](
        self, accumulators: Sequence[Accumulator], ranks: Ranks, gather_rows: bool = False
    ) -> list[Accumulator]:
        """Sum the accumulators over `ranks`, counting replicas once.

        Returns:
            New accumulators. They hold the stored rows of all ranks if `gather_rows` is true, and
            otherwise this rank's.
        """
        reduced = self.reducer.reduce(accumulators, self.padding_filter, self.logged_name, ranks)
        if gather_rows:
            self.reducer.gather_stored_rows(reduced, ranks)
        return reduced


def _drop_input_rows(model_inputs: Sequence[BatchInputs], row_indices: range) -> list[BatchInputs]:
    """Return each model's batch without `row_indices`, which index the first axis of `target`."""
    row_count = len(model_inputs[0].target)
    return [
        BatchInputs(*(drop_rows(value, row_count, row_indices) for value in inputs))
        for inputs in model_inputs
    ]

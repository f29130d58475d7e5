"""The accumulators that the members of a collection share. A single metric is the only member."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.distributed.all_reduce import StateReducer
from torch_clfmetrics.distributed.coordinator import RankCoordinator, RowSelection
from torch_clfmetrics.kernels.spec import StagedWrite
from torch_clfmetrics.state.accumulator import COUNTERS, Accumulator
from torch_clfmetrics.state.chunks import accumulate_batch, has_lazy_logits
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.forking import register_state
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.planner import Planner
from torch_clfmetrics.state.recorded_batch import RecordedBatch
from torch_clfmetrics.state.transaction import Transaction
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope, Statistic

_LOCAL_SCOPE = ReadScope()
_BATCH_SCOPE = ReadScope(is_single_batch=True)


class StateHistory(NamedTuple):
    """The attributes of a `MetricState` that a copy needs in addition to the accumulators."""

    update_count: int
    loaded: bool
    """Whether data was loaded or merged from another state since the last reset."""
    coordinator: RankCoordinator


class MetricState:
    """One accumulator per task. They are updated, reduced, moved and reset together.

    Args:
        statistics: What to accumulate. Those with equal keys and tasks are accumulated once.
        device: The device of the inputs and results.
        rows_on_cpu: Whether to keep stored rows on the CPU.
        shared: Whether a collection owns the state, so that no member may change it alone.

    Attributes:
        tasks: The distinct tasks of `statistics`, in the order of `accumulators`.
        clustered: Whether any task is clustered.
        lacks_float64: Whether `device` has no float64, so that results must be cast to float32.
        coordinator: Selects this rank's rows, and sums the accumulators over the ranks. That sum is
            called a *sync* below.
        handles: The metrics that read the state.
        is_superseded: Whether a member has moved to another state, so that updates would miss it.
        update_count: The number of batches since the last reset.
        settings_version: Incremented when a member's settings change, to invalidate evaluators.
        reset_by: The member that last called `reset`, or None if that call discarded no rows.
        synced: Whether the accumulators hold the data of all ranks, from `sync` until `unsync`.
        is_computing_all: Whether all members are being computed, so that one sync serves them.
        recorded_batch: If set, it also receives every update, and metrics read only its rows.
        moves_to_next_batch_device: Whether the state moves to the device of the next batch.
        lock: Held while the data is read or changed.
        commit_lock: Held while staged writes run. A fork waits for it.
    """

    def __init__(
        self,
        statistics: Sequence[Statistic[Any]],
        device: torch.device,
        rows_on_cpu: bool,
        shared: bool = False,
    ) -> None:
        self.statistics = list(statistics)
        self.device, self.rows_on_cpu, self.shared = device, rows_on_cpu, shared
        self.lacks_float64 = device.type == "mps"
        self.tasks = list(dict.fromkeys(statistic.task for statistic in statistics))
        self.clustered = any(task.clustered for task in self.tasks)
        self.accumulators = self._create_accumulators(device)
        self.coordinator = RankCoordinator(StateReducer())
        self.handles: list[MetricHandle] = []
        self.is_superseded = False
        self.update_count = 0
        self.settings_version = 0
        self.reset_by: MetricHandle | None = None
        self.synced = False
        self.is_computing_all = False
        self.recorded_batch: RecordedBatch | None = None
        self.moves_to_next_batch_device = False
        self.lock, self.commit_lock = threading.RLock(), threading.RLock()
        self._has_stores = any(accumulator.stores for accumulator in self.accumulators)
        self._has_loaded_data = False
        # This rank's own accumulators, while `synced` is true.
        self._local_accumulators: list[Accumulator] = []
        # The cached result of `get_views`, and the members that have already received it.
        self._views: list[StateView] | None = None
        self._view_readers: set[MetricHandle] = set()
        # Whether `_views` were created with `is_computing_all`, so that other members may reuse
        # them.
        self._are_views_reusable = False
        # The host copies that `_views` read, each with its buffer on the device.
        self._copied_buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        register_state(self)

    @property
    def is_empty(self) -> bool:
        """Whether nothing was added, merged or loaded since the last reset."""
        return not (self.update_count or self._has_loaded_data)

    def register_metric(self, name: str) -> MetricHandle:
        """Register a metric of the class `name` as a reader, and return its handle."""
        self.handles.append(MetricHandle(name))
        self.coordinator.reducer.metric_names.append(name)
        return self.handles[-1]

    def register_statistics(self, statistics: Sequence[Statistic[Any]]) -> None:
        """Combine each of `statistics` with the equal one that the state must already have."""
        for statistic in statistics:
            self.statistics = [
                existing.combine(statistic) if existing == statistic else existing
                for existing in self.statistics
            ]
            planner = self.accumulators[self.tasks.index(statistic.task)].planner
            planner.register_statistic(statistic)

    def update(
        self,
        model_inputs: Sequence[BatchInputs],
        selection: RowSelection | None,
        evaluators: Sequence[FormulaEvaluator] | None,
        ranks: Ranks | None,
        before_commit: Callable[[], None] | None = None,
    ) -> dict[MetricHandle, Any]:
        """Add a batch atomically. The caller must hold `lock`.

        Args:
            model_inputs: The batch of each model. There are one or two.
            selection: The part of the batch that this rank counts, or None for all of it.
            evaluators: The formulas to evaluate on the batch alone, if any.
            ranks: If given, `evaluators` read the sum of these ranks' batches.
            before_commit: A last step that may fail. It runs once the batch has been validated.

        Returns:
            The batch value of each metric in `evaluators`.
        """
        transaction, scratch_accumulators, counted_inputs = Transaction(), None, None
        values: dict[MetricHandle, Any] = {}
        if selection is not None:
            model_inputs, counted_inputs = selection
        if evaluators is not None:
            # Sampler padding is excluded only from a sum over `ranks`, so that a local batch has a
            # value even if all of its rows are padding.
            evaluated_inputs = counted_inputs if ranks and counted_inputs else model_inputs
            scratch_accumulators, values = self._evaluate_batch(evaluated_inputs, evaluators, ranks)
        if self.recorded_batch is not None:
            scratch_accumulators = scratch_accumulators or accumulate_batch(
                self.accumulators, model_inputs
            )
            self.recorded_batch.stage_merge(transaction, scratch_accumulators)
        if counted_inputs is not None:
            scratch_accumulators, model_inputs = None, counted_inputs
        if not scratch_accumulators and has_lazy_logits(model_inputs):
            scratch_accumulators = accumulate_batch(self.accumulators, model_inputs)
        if scratch_accumulators:
            for accumulator, batch_accumulator in zip(
                self.accumulators, scratch_accumulators, strict=True
            ):
                accumulator.stage_merge(transaction, batch_accumulator)
        else:
            for accumulator in self.accumulators:
                accumulator.stage_batch(transaction, model_inputs, accumulator)
        if before_commit is not None:
            before_commit()
        self._views = None
        transaction.append(partial(setattr, self, "update_count", self.update_count + 1))
        with self.commit_lock:
            transaction.commit()
        return values

    def merge(self, accumulators: Sequence[Accumulator], update_count: int) -> None:
        """Add the rows of `accumulators`, which have the same statistics, from any device."""
        with self.lock:
            transaction = Transaction()
            for accumulator, source in zip(self.accumulators, accumulators, strict=True):
                planner = accumulator.planner
                moved_source = Accumulator(
                    planner, source.totals.detach().to(planner.buffer_device)
                )
                moved_source.stores = source.stores
                accumulator.stage_merge(transaction, moved_source)
            self.commit_load(transaction, self.update_count + update_count)

    def commit_load(self, transaction: Transaction, update_count: int | None = None) -> None:
        """Commit data that comes from another state, and set `update_count` if it is given."""
        new_update_count = self.update_count if update_count is None else update_count
        transaction.append(
            partial(
                vars(self).update, update_count=new_update_count, _has_loaded_data=True, _views=None
            )
        )
        with self.lock, self.commit_lock:
            transaction.commit()

    def copy_from(self, source: "MetricState") -> None:
        """Copy the data of the statistics that both states have."""
        for task, accumulator in zip(source.tasks, source.accumulators, strict=True):
            if task in self.tasks:
                self.accumulators[self.tasks.index(task)].copy_from(accumulator)
        self.restore_history(source.get_history())

    def get_history(self) -> StateHistory:
        return StateHistory(self.update_count, self._has_loaded_data, self.coordinator.copy())

    def restore_history(self, history: StateHistory) -> None:
        self.update_count, self._has_loaded_data = history.update_count, history.loaded
        self.coordinator.copy_from(history.coordinator)

    def create_rollback(self) -> StagedWrite:
        """Return a write that restores the current data."""
        copies = self._create_empty_accumulators()
        for copy, original in zip(copies, self.accumulators, strict=True):
            copy.copy_from(original)
        snapshot = {"accumulators": copies, "coordinator": self.coordinator.copy(), "_views": None}
        return partial(vars(self).update, vars(self) | snapshot)

    def reset(self, requester: MetricHandle) -> None:
        """Discard all rows, on behalf of the member `requester`.

        Buffers are replaced instead of zeroed, because a sliding-window wrapper (`Running`)
        keeps references to the old ones.
        """
        with self.lock:
            was_empty, accumulators = self.is_empty, self.accumulators
            if self.synced or not was_empty:
                accumulators = self._create_empty_accumulators()
            vars(self).update(
                accumulators=accumulators,
                coordinator=RankCoordinator(self.coordinator.reducer),
                update_count=0,
                reset_by=None if was_empty else requester,
                synced=False,
                _has_loaded_data=False,
                _local_accumulators=[],
                _views=None,
            )
            for handle in self.handles:
                handle.batch_value = None

    def move_to(self, device: torch.device) -> None:
        """Replace the accumulators by copies on `device`, unless the state is already there."""

        def copy_to_device(originals: list[Accumulator]) -> list[Accumulator]:
            copies = self._create_accumulators(device)
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_from(original)
            return copies

        # A training framework moves a metric to its device before the first step, so the next
        # update must search the call stack again for a framework that may add sampler padding.
        self.coordinator.may_be_in_framework = True
        if device == self.device:
            return
        with self.lock:
            vars(self).update(
                accumulators=copy_to_device(self.accumulators),
                device=device,
                moves_to_next_batch_device=False,
                lacks_float64=device.type == "mps",
                _local_accumulators=copy_to_device(self._local_accumulators) if self.synced else [],
                _views=None,
            )

    def get_views(
        self, requester: MetricHandle, ranks: Ranks | None, is_computing_all: bool
    ) -> list[StateView]:
        """Return one view per task of all rows since the reset.

        A member's second call gets new views, even if this state has seen no update, because
        another rank may have new rows, and a replayed CUDA graph adds rows without running Python.

        Args:
            requester: The member that will read the views.
            ranks: The ranks to sum over, or None for the local rows.
            is_computing_all: Whether every rank calls this for all members, with no update in
                between. Only then can the members share one sync. Otherwise, a rank that was
                updated in between would start a collective that the other ranks do not join.
        """
        views, accumulators = self._views, self.accumulators
        if ranks is not None and not self.synced:
            scope = ReadScope(ranks)
            is_stale = not (is_computing_all and self.can_reuse_sync(requester))
        else:
            # Views of stored rows are always reused: they are slow to rebuild, and a replayed CUDA
            # graph cannot make them stale, because it cannot store rows.
            scope = _LOCAL_SCOPE
            is_stale = not self._has_stores and (
                requester in self._view_readers
                or not (
                    (is_computing_all and self._are_views_reusable) or self._are_views_current()
                )
            )
        if is_stale or views is None or views[0].scope.ranks != scope.ranks:
            if scope.ranks is not None:
                accumulators = self.coordinator.reduce_state(accumulators, scope.ranks)
                scope = scope._replace(is_interleaved=self.coordinator.reducer.is_interleaved)
            sources = [accumulator.to_host_if_small() for accumulator in accumulators]
            views = self._views = [StateView(source, scope) for source in sources]
            self._copied_buffers = [
                (source.totals, accumulator.totals)
                for source, accumulator in zip(sources, accumulators, strict=True)
                if source is not accumulator
            ]
            self._view_readers, self._are_views_reusable = set(), is_computing_all
        self._view_readers.add(requester)
        return views

    def can_reuse_sync(self, requester: MetricHandle) -> bool:
        """Return whether `get_views` with `is_computing_all` gives `requester` cached views."""
        return (
            self._are_views_reusable
            and self._views is not None
            and requester not in self._view_readers
        )

    def run_with_one_sync[Result](self, compute: Callable[[], Result]) -> Result:
        """Call `compute`, during which one new sync serves all members."""
        with self.lock:
            try:
                self.is_computing_all, self._are_views_reusable = True, False
                return compute()
            finally:
                self.is_computing_all = self._are_views_reusable = False

    @property
    def cached_views(self) -> list[StateView] | None:
        """The views that members last computed from, or None if the state has changed since."""
        return self._views

    def clear_cached_views(self) -> None:
        self._views = None

    def sync(self, ranks: Ranks) -> None:
        """Hold the data of all `ranks`, stored rows included, until `unsync`."""
        local_accumulators = self.accumulators
        reduced_accumulators = self.coordinator.reduce_state(
            local_accumulators, ranks, gather_rows=True
        )
        vars(self).update(
            accumulators=reduced_accumulators,
            synced=True,
            _local_accumulators=local_accumulators,
            _views=None,
        )

    def unsync(self) -> None:
        """Restore this rank's own data."""
        if self.synced:
            local_accumulators = self._local_accumulators
            vars(self).update(
                accumulators=local_accumulators, synced=False, _local_accumulators=[], _views=None
            )

    def _are_views_current(self) -> bool:
        """Return whether no CUDA graph has changed a buffer of which a view holds a host copy."""
        return all(
            torch.equal(copy[COUNTERS], buffer[COUNTERS].cpu())
            for copy, buffer in self._copied_buffers
        )

    def _evaluate_batch(
        self,
        model_inputs: Sequence[BatchInputs],
        evaluators: Sequence[FormulaEvaluator],
        ranks: Ranks | None,
    ) -> tuple[list[Accumulator], dict[MetricHandle, Any]]:
        """Return scratch accumulators that hold only this batch, and each metric's batch value."""
        scratch_accumulators = accumulate_batch(self.accumulators, model_inputs)
        if ranks is None:
            views = [StateView(accumulator, _BATCH_SCOPE) for accumulator in scratch_accumulators]
        else:
            flagged_accumulators = [
                accumulator.with_flags() for accumulator in scratch_accumulators
            ]
            reduced_accumulators = self.coordinator.reduce_state(flagged_accumulators, ranks)
            views = [
                StateView(accumulator, ReadScope(ranks)) for accumulator in reduced_accumulators
            ]
        values: dict[MetricHandle, Any] = {}
        for evaluator in evaluators:
            task_index = 0 if len(views) == 1 else self.tasks.index(evaluator.task)
            values |= evaluator.evaluate_batch(views[task_index])
        return scratch_accumulators, values

    def _create_empty_accumulators(self) -> list[Accumulator]:
        """Return empty accumulators that keep the current planners, and thus their plans."""
        create_accumulator = Accumulator.create_outside_inference_mode
        return [create_accumulator(accumulator.planner) for accumulator in self.accumulators]

    def _create_accumulators(self, device: torch.device) -> list[Accumulator]:
        accumulators = []
        for task in self.tasks:
            statistics = [statistic for statistic in self.statistics if statistic.task == task]
            planner = Planner(statistics, device, self.rows_on_cpu)
            accumulators.append(Accumulator.create_outside_inference_mode(planner))
        return accumulators

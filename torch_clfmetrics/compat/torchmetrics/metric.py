"""Present a `MetricState`, which may be shared, as the states of a `torchmetrics.Metric`."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchmetrics import Metric, SumMetric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.base.ranks import Ranks, is_distributed
from torch_clfmetrics.compat.lightning.idle_ranks import install_idle_rank_watcher
from torch_clfmetrics.compat.lightning.log_calls import LogHistory, validate_log_call
from torch_clfmetrics.compat.torch import omit_submodule
from torch_clfmetrics.compat.torchmetrics import added_states
from torch_clfmetrics.compat.torchmetrics.added_states import STATE_NAMES
from torch_clfmetrics.compat.torchmetrics.composition import add_arithmetic
from torch_clfmetrics.compat.torchmetrics.rollback import run_with_rollback
from torch_clfmetrics.compat.torchmetrics.wrapper_forward import (
    is_temporary_reset,
    restore_after_compute,
)
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks
from torch_clfmetrics.kernels.spec import NUM_COUNTERS
from torch_clfmetrics.state import serialization
from torch_clfmetrics.state.accumulator import COUNTERS, Accumulator
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.metric_state import MetricState
from torch_clfmetrics.state.transaction import Transaction
from torch_clfmetrics.statistics.base import Statistic

# The attributes that `_attach_state` sets.
_ATTACHED_ATTRIBUTES = ("_state", "_handle", "_task_index", "_evaluator", "_log_history")


@add_arithmetic
class StatefulMetric(Metric):
    """The base of `ClassificationMetric` that resets, merges, syncs, moves, copies and loads.

    Attributes:
        _statistics: What the metric tracks.
        _state: The data of those statistics, which the members of a collection share.
        _handle: Identifies this metric among those that share `_state`.
        _task_index: The index of its accumulator in the state.
        _evaluator: Evaluates its formula.
        _log_history: How Lightning has logged the state. Members share it, as they do the state.
        _overridden_methods: The names of the public methods, such as "update" and "compute", that
            a user's subclass or mixin overrides.
    """

    _statistics: tuple[Statistic[Any], ...]
    _state: MetricState
    _handle: MetricHandle
    _task_index: int
    _evaluator: FormulaEvaluator
    _log_history: LogHistory
    _overridden_methods: frozenset[str] = frozenset()

    def track(self, *statistics: Statistic[Any]) -> None:
        """Register the statistics that the subclass's formula, `evaluate`, reads.

        Call it at the end of `__init__`.

        Args:
            *statistics: They must have the same task, and at most one may store rows.
        """
        self._statistics = statistics
        self._signature = serialization.encode_signature(statistics)
        # torchmetrics' collection puts metrics with equal states into one compute group. The
        # signature prevents that for metrics with different settings whose sums are equal.
        self.add_state("signature", self._signature, "max")
        self.add_state("totals", torch.empty(0), "sum")
        self.add_state("rows", [], "cat")
        self._attach_state(MetricState(statistics, self._device, self.compute_on_cpu))

    def _replace_statistics(self, *statistics: Statistic[Any]) -> None:
        """Replace the tracked statistics by equal ones, whose `min_fold_bytes` may differ.

        That field is the size in bytes above which stored scores may be replaced by a histogram.
        """
        self._statistics = statistics
        self._state.register_statistics(statistics)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A Trainer calls this on every rank when it starts to evaluate."""
        if not mode and is_distributed():
            install_idle_rank_watcher()
        return super().train(mode)

    def reset(self) -> None:
        """Discard all rows. In a collection, this resets every member."""
        if not self._state.shared and is_temporary_reset(sys._getframe()):
            restore_after_compute(self)
        self._state.reset(self._handle)
        self._log_history.clear()
        added_states.reset_added_states(self)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of another metric.

        Args:
            incoming_state: A metric with the same settings, or its `metric_state`.
        """
        self._require_own_state("merge_state")
        saved = getattr(incoming_state, "metric_state", incoming_state)
        if not isinstance(saved, dict) or not saved.keys() >= set(STATE_NAMES):
            raise ValueError(
                f"`merge_state` takes another {type(self).__name__} or its `metric_state` as "
                f"`incoming_state`, but got {incoming_state!r:.100}."
            )
        incoming_accumulator, transaction = Accumulator(self._accumulator.planner), Transaction()
        self._stage_load(transaction, saved, incoming_accumulator)
        transaction.apply()
        # A `metric_state` dict has no update count, so it counts as one update.
        incoming_count = getattr(incoming_state, "update_count", 1)
        # Rows that were loaded have no update count either.
        local_weight = self.update_count or int(not self._state.is_empty)
        incoming_weight = incoming_count or int(incoming_accumulator.totals[COUNTERS].any())
        combined_states = added_states.combine_added_states(
            self, saved, local_weight, incoming_weight
        )
        self._state.merge([incoming_accumulator], incoming_count)
        vars(self).update(combined_states)

    def sync(
        self,
        dist_sync_fn: Callable[..., list[Tensor]] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Replace this rank's state by that of all ranks, stored rows included, until `unsync`.

        `compute` does not need this call, because it reduces the state over the ranks itself.
        """
        if should_sync and self._state.synced and not self._state.shared:
            raise TorchMetricsUserError("The Metric has already been synced.")
        if not should_sync or not (distributed_available or self.distributed_available_fn)():
            return
        if not self._state.synced:
            group = process_group or self.process_group
            gather_fn = dist_sync_fn or self.dist_sync_fn
            device = self._accumulator.planner.buffer_device
            self._state.sync(ProcessGroupRanks(device, group, gather_fn))

    def unsync(self, should_unsync: bool = True) -> None:
        """Restore this rank's own state."""
        if should_unsync and not self._state.synced and not self._state.shared:
            raise TorchMetricsUserError("The Metric has already been un-synced.")
        if should_unsync:
            self._state.unsync()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load saved state as any module does, but change nothing if the load raises."""
        return run_with_rollback([self], partial(super().load_state_dict, *args, **kwargs))

    @property
    def device(self) -> torch.device:
        return self._state.device

    # The states that `track` registers with `add_state`. `__setattr__` copies a value that is
    # assigned to `totals` or `rows` into the accumulator, and only validates a `signature`.

    @property
    def signature(self) -> Tensor:
        """The format version and the settings of the state, as the bytes of a JSON object."""
        return self._signature

    @property
    def totals(self) -> Tensor:
        """The validation counters and this metric's accumulator tensors, in float64."""
        return self._accumulator.get_totals(self._statistic_keys)

    @property
    def rows(self) -> list[Tensor]:
        """The tensors that grow with the data, if the metric stores any."""
        with self._state.lock:
            return self._accumulator.get_rows(self._statistic_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        # `_state` also provides `_update_count` and `_is_synced`. An assignment to `_is_synced` is
        # ignored, as is one to any of these names before `track` has created `_state`.
        if name not in (*STATE_NAMES, "_update_count", "_is_synced"):
            super().__setattr__(name, value)
        elif "_state" in vars(self) and name != "_is_synced":
            transaction = Transaction()
            self._stage_load(transaction, {name: value})
            if name != "signature":
                self._state.commit_load(transaction, value if name == "_update_count" else None)

    def __hash__(self) -> int:
        return id(self)

    # A copied metric has its own state. A copied collection rebuilds its members' shared state.

    def __getstate__(self) -> dict[str, Any]:
        attributes = omit_submodule(super().__getstate__(), "_entries")
        omitted = (*_ATTACHED_ATTRIBUTES, "process_group")
        saved = {name: value for name, value in attributes.items() if name not in omitted}
        saved["_device"] = self._state.device
        # The state's update count and coordinator, and the class axis of `preds`.
        saved["_history"] = (self._state.get_history(), self._accumulator.planner.class_dim)
        saved["_contents"] = _StateContents(self.totals, self.rows, self.process_group)
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = dict(saved)
        history, class_dim = saved.pop("_history")
        totals, rows, saved["process_group"] = saved.pop("_contents")
        super().__setstate__(saved)
        expected_signature = serialization.encode_signature(self._statistics)
        serialization.validate_signature(expected_signature, self._signature)
        # `torch.load(map_location=...)` moves tensors, but not a pickled device, so use the device
        # of `totals`. The exceptions are "mps" and "meta", whose totals are kept on the CPU.
        device = self._device if self._device.type in ("mps", "meta") else totals.device
        self._attach_state(MetricState(self._statistics, device, self.compute_on_cpu))
        transaction = Transaction()
        self._stage_load(transaction, {"totals": totals, "rows": rows})
        transaction.apply()
        self._state.restore_history(history)
        self._accumulator.planner.class_dim = class_dim

    # Internals that collections and subclasses use.

    @property
    def _accumulator(self) -> Accumulator:
        return self._state.accumulators[self._task_index]

    @property
    def _statistic_keys(self) -> list[str]:
        return list(dict.fromkeys(statistic.key for statistic in self._statistics))

    @property
    def _totals_length(self) -> int:
        """The length of `totals`: the counters, and each statistic's slice of the buffer."""
        slices = map(self._accumulator.planner.spans.__getitem__, self._statistic_keys)
        return NUM_COUNTERS + sum(part.stop - part.start for part in slices)

    def _attach_state(self, state: MetricState, log_history: LogHistory | None = None) -> None:
        """Make `state` this metric's state. A collection also passes its shared `log_history`."""
        vars(self).update(
            _state=state,
            _handle=state.register_metric(type(self).__name__),
            _task_index=state.tasks.index(self._statistics[0].task),
            _evaluator=FormulaEvaluator([self]),  # type: ignore[list-item]
            _log_history=log_history or LogHistory(),
        )
        # `expand` gives the default of `totals` its length without allocating that many elements.
        zeros = torch.zeros(1, dtype=torch.float64, device="cpu").expand(self._totals_length)
        self._defaults |= {"signature": self._signature, "totals": zeros}

    def _can_share_state(self) -> bool:
        """Return whether a collection may update and reset the state on this metric's behalf."""
        return self._overridden_methods.isdisjoint(("update", "forward", "reset"))

    def _require_own_state(self, method_name: str) -> None:
        """Raise if the state belongs to a collection, on which `method_name` must be called."""
        if self._state.shared:
            raise TorchMetricsUserError(
                f"This {type(self).__name__} shares its state with a MetricCollection, so call "
                f"`{method_name}` on the collection. `clone()` gives an independent metric."
            )

    def _get_ranks(self, on_step: bool = False) -> Ranks | None:
        """Return the ranks that `compute`, or `forward` if `on_step`, syncs with, or else None."""
        should_sync = self.dist_sync_on_step if on_step else self.sync_on_compute
        if not should_sync or not self.distributed_available_fn():
            return None
        device = self._state.accumulators[0].planner.buffer_device
        return ProcessGroupRanks(device, self.process_group, self.dist_sync_fn)

    def _get_constructor_attributes(self) -> dict[str, Any]:
        """Return the attributes that subclasses' constructors have derived from the arguments."""
        excluded = {*_ATTACHED_ATTRIBUTES, *_get_torchmetrics_attributes()}
        return {name: value for name, value in vars(self).items() if name not in excluded}

    def _stage_load(
        self,
        transaction: Transaction,
        saved: Mapping[str, Any],
        destination: Accumulator | None = None,
    ) -> None:
        """Validate saved states, and stage the writes that load them.

        Args:
            transaction: Receives the writes.
            saved: Values for any of `STATE_NAMES`.
            destination: The accumulator to overwrite, by default this metric's.
        """
        destination = destination or self._accumulator
        if "signature" in saved:
            serialization.validate_signature(self._signature, saved["signature"])
        if "totals" in saved:
            totals = serialization.migrate_totals(
                saved["totals"], saved.get("signature"), self._signature
            )
            serialization.validate_totals(totals, self._totals_length)
            destination.stage_totals(transaction, self._statistic_keys, totals)
        if "rows" in saved:
            serialization.validate_rows(saved["rows"])
            destination.stage_store(transaction, self._statistic_keys, saved["rows"])

    def _has_same_counters(self, saved: Mapping[str, Any]) -> bool:
        """Return whether the validation counters in `saved` equal those of the current state.

        They do if another member of the collection has just been loaded from the same checkpoint.
        """
        if "totals" not in saved:
            return True
        totals = serialization.migrate_totals(
            saved["totals"], saved.get("signature"), self._signature
        )
        return bool(totals[COUNTERS].tolist() == self.totals[COUNTERS].tolist())

    # Overrides of torchmetrics' private members.

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        if self.device.type == "meta" and local_metadata.get("assign_to_params_buffers"):
            # With `assign=True`, the parent module moves to the device of the loaded tensors. This
            # metric is not told that device, so it takes the device of its next batch.
            self._state.move_to(torch.device("cpu"))
            self._state.moves_to_next_batch_device = True
        if saved := pop_saved_states(state_dict, prefix):
            state, transaction = self._state, Transaction()
            self._stage_load(transaction, saved)
            if state.shared and not state.is_empty and not self._has_same_counters(saved):
                raise ValueError(
                    f"This {type(self).__name__} shares its rows with the other members of a "
                    "MetricCollection, so load the state of the whole collection."
                )
            state.commit_load(transaction)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    @property
    def _update_count(self) -> int:  # type: ignore[override]
        return self._state.update_count

    @property
    def _is_synced(self) -> bool:  # type: ignore[override]
        return self._state.synced

    @property
    def _forward_cache(self) -> Any:
        """The last batch's value, which Lightning reads on every `self.log`."""
        validate_log_call(self, self._log_history, sys._getframe(1))
        return self._handle.batch_value

    @_forward_cache.setter
    def _forward_cache(self, value: Any) -> None:
        if "_handle" in vars(self):
            self._handle.batch_value = value

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Self:
        """Follow moves between devices, and ignore casts: the state stays in float64."""
        # Apply `fn` to an empty tensor, to find the device that it moves tensors to.
        try:
            probe = fn(torch.empty(0, device=self.device))
        except NotImplementedError:  # A meta tensor cannot be moved, but the buffer is on the CPU.
            probe = fn(torch.empty(0, device="cpu"))
        self._state.move_to(probe.device)
        added_states.move_added_states(self)
        return self

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return torch.no_grad()(update) if "update" in self._overridden_methods else update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        if "compute" in self._overridden_methods:
            return added_states.sync_added_states(self, compute)
        return compute


def pop_saved_states(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the states of the metric at `prefix` from `state_dict`, and return them by name."""
    present_names = [name for name in STATE_NAMES if prefix + name in state_dict]
    return {name: state_dict.pop(prefix + name) for name in present_names}


@cache
def _get_torchmetrics_attributes() -> frozenset[str]:
    """Return the attributes of any `Metric`, except `compute_on_cpu`, which is a setting here."""
    metric = SumMetric()  # `Metric` is abstract, so use a subclass, and exclude its states.
    return frozenset(vars(metric).keys() - metric.metric_state.keys() - {"compute_on_cpu"})


class _StateContents(NamedTuple):
    """The data that a copy of a metric takes from the original.

    `deepcopy` returns it unchanged: the totals are copied into a new buffer anyway, stored rows are
    immutable, and a process group cannot be copied. The metric cannot define `__deepcopy__` itself,
    because `ClasswiseWrapper` would forward that attribute and copy only the wrapped metric.
    """

    totals: Tensor
    rows: list[Tensor]
    process_group: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle the totals by value. `multiprocessing` sends a tensor as a shared-memory handle,
        # which becomes invalid when a temporary tensor is freed.
        totals = self.totals.cpu().numpy()
        device_probe = self.totals.new_empty(0)  # `torch.load(map_location=...)` moves it.
        return _unpickle_contents, (totals, device_probe, self.rows, self.process_group)


def _unpickle_contents(
    totals: Any, device_probe: Tensor, rows: list[Tensor], process_group: Any
) -> _StateContents:
    return _StateContents(device_probe.new_tensor(totals), rows, process_group)

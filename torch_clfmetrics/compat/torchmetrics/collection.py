"""Keep the members of a `torchmetrics.MetricCollection` on one state as they change.

A *member* is a metric in the collection. A *derived* member only combines the values of other
metrics, by arithmetic or in a wrapper. Those metrics are its *leaves*, and any other member is its
own leaf.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from types import FrameType
from typing import Any

import torch
import torchmetrics
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.compat.lightning.log_calls import LogHistory
from torch_clfmetrics.compat.torch import get_submodules
from torch_clfmetrics.compat.torchmetrics.added_states import STATE_NAMES
from torch_clfmetrics.compat.torchmetrics.composition import is_derived, iterate_leaves
from torch_clfmetrics.compat.torchmetrics.entries import add_entries
from torch_clfmetrics.compat.torchmetrics.metric import (
    StatefulMetric,
    pop_saved_states,
)
from torch_clfmetrics.compat.torchmetrics.rollback import run_with_rollback
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.metric_state import MetricState
from torch_clfmetrics.state.transaction import Transaction

MetricOrCollection = Metric | torchmetrics.MetricCollection
# The options that must be equal for all metrics that share a state, because they sync together.
SYNC_OPTIONS = ("sync_on_compute", "dist_sync_on_step", "process_group", "dist_sync_fn")
# The attributes that `_rebuild_state` sets.
_REBUILT_ATTRIBUTES = (
    "_state",
    "_log_history",
    "_shared_members",
    "_own_state_members",
    "_derived_members",
    "_overriding_members",
    "_batch_evaluators",
)


class StatefulCollection(torchmetrics.MetricCollection):
    """The base of `MetricCollection` that adds, removes, merges, copies and loads members.

    Attributes:
        _state: The data of the shared members.
        _log_history: How Lightning has logged that state.
        _shared_members: The metrics that read `_state`, by name or submodule path.
        _own_state_members: The metrics with a state of their own, by name or submodule path. Each
            object occurs once.
        _derived_members: The derived members, by name. Their leaves are in `_shared_members` or
            `_own_state_members`.
        _overriding_members: The shared metrics that override `compute`.
        _batch_evaluators: The state's `settings_version`, and the evaluators that `forward` has
            cached for that version. It is None until they are built.
    """

    _state: MetricState
    _log_history: LogHistory
    _shared_members: dict[str, Any]
    _own_state_members: dict[str, Metric]
    _derived_members: dict[str, Metric]
    _overriding_members: dict[str, Any]
    _batch_evaluators: tuple[int, list[FormulaEvaluator]] | None

    def add_metrics(self, metrics: Any, *additional_metrics: Metric) -> None:
        """Add members. Those that will share the state must all be empty, or already share one.

        Args:
            metrics: A metric, a collection, or a list or dict of them.
            *additional_metrics: More members, under their classes' names.
        """
        members = get_submodules(self)
        previous_members = dict(members)
        try:
            # The flag makes `add_module` register a member, instead of calling this method again.
            vars(self)["_adding_members"] = True
            metrics = dict(metrics) if isinstance(metrics, Mapping) else metrics
            super().add_metrics(metrics, *additional_metrics)
            self._rebuild_state(is_unpickling=False)
        except Exception:
            members.clear()
            members.update(previous_members)
            raise
        finally:
            del vars(self)["_adding_members"]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, MetricOrCollection):
            return self.add_module(name, value)
        return super().__setattr__(name, value)

    def add_module(self, name: str, module: Any) -> None:
        """Add a member, and rebuild the shared state. Item and attribute assignment call this."""
        if "_adding_members" not in vars(self):
            return self.add_metrics({name: module})
        try:
            return super().add_module(name, module)
        except KeyError as error:
            raise ValueError(
                f"{name!r} cannot be a key. Members are submodules, so a key cannot be empty, hold "
                'a "." or name an attribute of the collection. For example, write "f0.5" as "f0_5".'
            ) from error

    def __delitem__(self, key: str) -> None:
        del get_submodules(self)[key]
        self._rebuild_state(is_unpickling=False)

    def clear(self) -> None:
        for key in list(get_submodules(self)):
            del self[key]

    def merge_state(self, other: "StatefulCollection") -> None:
        """Add the rows of another collection.

        Args:
            other: A collection whose members have the same keys and settings.
        """
        self._require_own_state("merge_state")
        if (
            not isinstance(other, StatefulCollection)
            or other._state.statistics != self._state.statistics
            or other._own_state_members.keys() != self._own_state_members.keys()
        ):
            raise ValueError(
                "`other` must be a MetricCollection whose members have the same settings, but got "
                f"{other!r:.200}."
            )

        def merge_members() -> None:
            for name, metric in self._own_state_members.items():
                metric.merge_state(other._own_state_members[name])
                metric._computed = None
            self._state.merge(other._state.accumulators, other._state.update_count)

        run_with_rollback([self], merge_members)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load saved state as any module does, but change nothing if the load raises."""
        return run_with_rollback([self], partial(super().load_state_dict, *args, **kwargs))

    def __copy__(self) -> Any:
        return deepcopy(self)  # A shallow copy would move the members to the copy's state.

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _REBUILT_ATTRIBUTES}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)  # type: ignore[no-untyped-call]
        self._rebuild_state(is_unpickling=True)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        """Load all shared members in one transaction, before torch loads each one separately."""
        members = self._shared_members
        saved = {name: pop_saved_states(state_dict, f"{prefix}{name}.") for name in members}
        if any(saved.values()):
            transaction = Transaction()
            for name, metric in members.items():
                metric._stage_load(transaction, saved[name])
                missing_keys += [
                    f"{prefix}{name}.{key}" for key in STATE_NAMES if key not in saved[name]
                ]
            self._state.commit_load(transaction)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *args
        )

    def _prepare_members(self) -> None:
        """A hook that may configure or reject the members, before they move to a new state."""

    def _rebuild_state(self, is_unpickling: bool) -> None:
        """Move all members that can share a state to a new one.

        Args:
            is_unpickling: Whether the members are copies, which have all seen the same rows.
        """
        members = get_submodules(self)
        leaves = dict(pair for item in members.items() for pair in iterate_leaves(*item))
        shared_members = {
            name: metric
            for name, metric in leaves.items()
            if isinstance(metric, StatefulMetric) and metric._can_share_state()
        }
        _require_disjoint_leaves(leaves)
        require_equal_options(shared_members.values(), SYNC_OPTIONS)
        states = {metric._state for metric in shared_members.values()}
        if not is_unpickling and len(states) > 1 and not all(state.is_empty for state in states):
            raise ValueError(
                "Members share their state, but some of these have already seen rows that the "
                "others have not. Call `reset()` on them first."
            )
        self._prepare_members()
        log_history = LogHistory()
        self._state = _move_to_new_state(list(shared_members.values()), log_history)
        self._log_history, self._batch_evaluators = log_history, None
        for member in members.values():
            add_entries(member)
        shared_member_ids = set(map(id, shared_members.values()))
        for metric in vars(self).get("_shared_members", {}).values():
            if id(metric) not in shared_member_ids:
                _move_to_new_state([metric])  # A removed or replaced member gets its own state.
        self._shared_members = shared_members
        self._overriding_members = {
            name: metric
            for name, metric in shared_members.items()
            if "compute" in metric._overridden_methods
        }
        self._derived_members = {
            name: metric for name, metric in members.items() if is_derived(metric)
        }
        # An object that is a member under two keys must still see each batch once.
        own_state_members_by_id = {
            id(metric): (name, metric)
            for name, metric in leaves.items()
            if name not in shared_members
        }
        self._own_state_members = dict(own_state_members_by_id.values())
        self._groups = {}  # This disables torchmetrics' compute groups.

    def _release_members_if_nested(self, caller: FrameType) -> None:
        """Give each member its own state if `caller` is adding them to torchmetrics' collection.

        A plain `torchmetrics.MetricCollection` takes the members of a nested collection, discards
        the nested collection, and updates the members one by one.
        """
        is_adding = caller.f_code is torchmetrics.MetricCollection.add_metrics.__code__
        if not is_adding or isinstance(caller.f_locals["self"], StatefulCollection):
            return
        members = get_submodules(self)
        seen_leaf_ids: set[int] = set()
        for name, member in members.items():
            leaf_ids = {id(leaf) for _, leaf in iterate_leaves(name, member)}
            if leaf_ids & seen_leaf_ids:  # A leaf of two members would be updated twice.
                members[name] = deepcopy(member)
            seen_leaf_ids |= leaf_ids
        for metric in self._shared_members.values():
            _move_to_new_state([metric])
        self._state.is_superseded = True

    def _require_own_state(self, method_name: str) -> None:
        """Raise if members have moved to another state, which `method_name` would not reach."""
        if self._state.is_superseded:
            raise TorchMetricsUserError(
                f"Members of this collection now belong to another one. Call `{method_name}` on "
                "that one, or give each collection its own metrics with `clone()`."
            )


def require_equal_options(members: Iterable[Metric], options: Sequence[str]) -> None:
    """Raise a `ValueError` if `members` differ in any of the attributes `options`."""
    for option in options:
        values = [getattr(member, option) for member in members]
        if any(value != values[0] for value in values):
            raise ValueError(
                f"Members sync together, so all need the same `{option}`, but got {values!r:.200}."
            )


def filter_update_keywords(metric: Metric, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `keywords` that the `update` of `metric` accepts."""
    return metric._filter_kwargs(**keywords)


def get_inherited_affixes(metric: Metric) -> tuple[str, str]:
    """Return the prefix and postfix of the nested collection that `metric` came from, if any."""
    if not vars(metric).get("_from_collection"):
        return "", ""
    return str(metric.prefix or ""), str(metric.postfix or "")


def _require_disjoint_leaves(leaves: Mapping[str, Metric]) -> None:
    """Raise a `ValueError` if two distinct `leaves` would update the same metric."""
    owner_names: dict[int, str] = {}
    for name, leaf in leaves.items():
        for module in (module for module in leaf.modules() if isinstance(module, StatefulMetric)):
            owner_name = owner_names.setdefault(id(module), name)
            if leaves[owner_name] is not leaf:
                raise ValueError(
                    f"The members {owner_name!r} and {name!r} would both update the same "
                    f"{type(module).__name__}. Give one of them a `clone()` of it."
                )


def _move_to_new_state(
    members: Sequence[StatefulMetric], collection_log_history: LogHistory | None = None
) -> MetricState:
    """Move `members`, with their data, to one new state, and return it.

    Args:
        members: Metrics on one device.
        collection_log_history: The log history of the collection that will own the state, or None
            if the state is for a single metric outside a collection.
    """
    devices = {metric.device for metric in members}
    if len(devices) > 1:
        raise ValueError(f"Members must be on one device, but are on {sorted(map(str, devices))}.")
    state = MetricState(
        [statistic for metric in members for statistic in metric._statistics],
        next(iter(devices), torch.device("cpu")),
        rows_on_cpu=any(metric.compute_on_cpu for metric in members),
        shared=collection_log_history is not None,
    )
    for old_state in dict.fromkeys(metric._state for metric in members):
        state.copy_from(old_state)
        old_state.is_superseded = True
    for metric in members:
        metric._attach_state(state, collection_log_history)
    return state

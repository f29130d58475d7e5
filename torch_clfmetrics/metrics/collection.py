"""Many metrics that share one pass over the batch and one collective.

A member of a collection is one of three kinds:

- A *shared* member reads the collection's state. An *overriding* member is a shared member whose
  class overrides `compute`.
- A *foreign* member keeps its own state, and is in `_own_state_members`. Examples are a metric from
  another library, and one that overrides `update`, `forward` or `reset`.
- A *derived* member only combines the values of other metrics, its *leaves*, as `a + b` does.
"""

import importlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch.compiler import is_compiling
from torchmetrics import Metric

from torch_clfmetrics.base.arguments import validate_confidence_level, validate_names
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.base.results import Interval, OutputType
from torch_clfmetrics.batch.inputs import BatchInputs, create_batch_inputs
from torch_clfmetrics.compat.lightning.log_calls import filter_logged_metrics, is_log_dict_frame
from torch_clfmetrics.compat.lightning.log_keys import collect_unique_keys, iterate_loggable_metrics
from torch_clfmetrics.compat.torch import (
    call_outside_compiler,
    construct_outside_compiler,
    get_submodules,
)
from torch_clfmetrics.compat.torchmetrics.collection import (
    MetricOrCollection,
    StatefulCollection,
    filter_update_keywords,
    get_inherited_affixes,
    require_equal_options,
)
from torch_clfmetrics.compat.torchmetrics.composition import evaluate_derived_batch, iterate_leaves
from torch_clfmetrics.compat.torchmetrics.entries import get_wrapper_entries
from torch_clfmetrics.metrics.base import ClassificationMetric, Values
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.foreign import ForeignUpdate
from torch_clfmetrics.metrics.overrides import compute_batch_value, record_batch
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.handle import MetricHandle

ClassNames = Sequence[str] | Mapping[int, str] | Mapping[str, int]


class MetricCollection(StatefulCollection):
    """Metrics that share their statistics, and so are updated and reset together.

    Members with the same task settings share one pass over the batch, and all members share one
    `all_reduce`. Other torchmetrics metrics can be members too, and keep their own state.

    Args:
        metrics: A metric, a collection, or a list or dict of them.
        additional_metrics: More members, each with its class name as its key.
        prefix: Prepended to every key.
        postfix: Appended to every key.
        class_names: One name per class or label, for keys and plots. It is a list, or a dict that
            maps indices to names or names to indices.
        compute_groups: Accepted and unused, because the members' settings determine what they
            share.

    >>> from torch_clfmetrics import Accuracy, Recall
    >>> metrics = MetricCollection({"acc": Accuracy("binary"), "recall": Recall("binary")})
    >>> metrics.update([0.9, 0.2, 0.4, 0.1], [1, 0, 1, 0])
    >>> {name: value.item() for name, value in metrics.compute().items()}
    {'acc': 0.75, 'recall': 0.5}
    """

    class_names: Any
    _is_collection = True

    @construct_outside_compiler
    def __init__(
        self,
        metrics: MetricOrCollection
        | Sequence[MetricOrCollection]
        | Mapping[str, MetricOrCollection],
        *additional_metrics: Metric,
        prefix: str | None = None,
        postfix: str | None = None,
        class_names: ClassNames | None = None,
        compute_groups: bool | list[list[str]] = True,
    ) -> None:
        vars(self)["class_names"] = _validate_class_names(class_names)
        super().__init__(metrics, *additional_metrics, prefix=prefix, postfix=postfix)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "class_names":
            value = _validate_class_names(value)
            _set_class_names(get_submodules(self).values(), value)
        super().__setattr__(name, value)

    def update(  # type: ignore[override]
        self,
        preds: Values,
        target: Values,
        sample_weight: Values | None = None,
        groups: Values | None = None,
        clusters: Values | None = None,
        **member_keywords: Any,
    ) -> None:
        """Add a batch to every member. If this raises, no member has changed.

        Args:
            preds: As for `ClassificationMetric.update`.
            target: As for `ClassificationMetric.update`.
            sample_weight: As for `ClassificationMetric.update`.
            groups: For the `ByGroup` members: one group per sample or per row.
            clusters: For the members with `clustered=True`: one id per sample or per row.
            **member_keywords: Passed to the members that keep their own state, such as other
                libraries' metrics.
        """
        members = self._own_state_members
        foreign_update = (
            ForeignUpdate(members, member_keywords) if members or member_keywords else None
        )
        inputs = create_batch_inputs((preds, target, sample_weight, groups, clusters))
        dispatch_batch(self, (inputs,), evaluate=False, foreign_update=foreign_update)

    def forward(
        self,
        preds: Values,
        target: Values,
        sample_weight: Values | None = None,
        groups: Values | None = None,
        clusters: Values | None = None,
        **member_keywords: Any,
    ) -> dict[str, Any]:
        """Add a batch, with the arguments of `update`.

        Returns:
            Each member's value on that batch alone, by key. Curves are omitted.
        """
        members = self._own_state_members
        foreign_update = (
            ForeignUpdate(members, member_keywords) if members or member_keywords else None
        )
        inputs = create_batch_inputs((preds, target, sample_weight, groups, clusters))
        if self._overriding_members:
            return self._forward_recorded_batch(inputs, foreign_update)
        values: dict[str, Any] = dispatch_batch(
            self, (inputs,), evaluate=True, foreign_update=foreign_update
        )
        return values

    def compute(self) -> dict[str, Any]:
        """Evaluate every member. In a distributed run, every rank must call this method.

        Returns:
            Each member's value on all rows since the last reset, over all ranks, by key.
        """
        if is_compiling():
            return call_outside_compiler(MetricCollection.compute, self)
        members = get_submodules(self).items()
        values = self._state.run_with_one_sync(
            lambda: {name: metric.compute() for name, metric in members}
        )
        return self._format_results(values)

    def interval(self, level: float = 0.95, *, independent: bool = False) -> dict[str, Interval]:
        """Compute every member's confidence interval, from one sync.

        Args:
            level: As for `ClassificationMetric.interval`.
            independent: As for `ClassificationMetric.interval`.

        Returns:
            The intervals by key. Matrices, curves, other libraries' metrics and values that never
            have an interval are omitted.
        """
        level, members = validate_confidence_level(level), get_submodules(self).items()
        intervals = self._state.run_with_one_sync(
            lambda: {
                name: metric._compute_optional_interval(level, independent)
                for name, metric in members
                if isinstance(metric, ClassificationMetric)
            }
        )
        return self._format_results(
            {name: bounds for name, bounds in intervals.items() if bounds is not None}
        )

    def plot(self, val: Any = None, ax: Any = None, together: bool = False) -> Any:
        """Plot each member.

        Args:
            val: A dict of values by key, or one such dict per epoch. By default it is the result of
                `compute`.
            ax: One matplotlib axes object per member, or a single one with `together`.
            together: Draw one figure. Without `val`, it shows only the scalar members.

        Returns:
            One (figure, axes) pair per member, or a single pair with `together`.
        """
        if together:
            val = val or {
                key: value
                for key, value in self.compute().items()
                if getattr(value, "ndim", None) == 0
            }
            figure, axes = super().plot(val, ax, together)
            plots = importlib.import_module("torch_clfmetrics.plots")  # matplotlib is optional.
            plots.render_legend_literally(axes)
            return figure, axes
        if isinstance(val, Sequence):
            val = {key: [epoch_values[key] for epoch_values in val] for key in val[0]}
        values, all_axes = val or {}, [None] * len(self) if ax is None else ax
        return [
            metric.plot(values.get(key), ax=axes)
            for (key, metric), axes in zip(self.items(), all_axes, strict=True)
            if key in values or not val
        ]

    @property
    def metric_state(self) -> dict[str, dict[str, Any]]:
        """Each member's `metric_state`, by key."""
        return {name: metric.metric_state for name, metric in self.items()}

    def items(  # type: ignore[override]
        self, keep_base: bool = False, copy_state: bool = True
    ) -> Iterable[tuple[str, Metric]]:
        """Return (key, member) pairs.

        Args:
            keep_base: Whether to omit the prefix and the postfix from the keys.
            copy_state: False selects only what Lightning can log: the scalar members, and one
                metric per entry of a vector or of a table with named fields.
                `LightningModule.log_dict` passes False. The name is torchmetrics', and no state is
                copied.
        """
        if is_compiling():
            return call_outside_compiler(self.items, keep_base, copy_state)
        if keep_base:
            return get_submodules(self).items()
        # Two callers need special handling: torchmetrics' `add_metrics`, and Lightning's
        # `log_dict`, for which the metrics that an earlier step has logged are filtered out.
        caller = sys._getframe(1)
        if copy_state:
            self._release_members_if_nested(caller)
        members = {self._format_key(name): metric for name, metric in get_submodules(self).items()}
        if copy_state:
            return members.items()
        if self._derived_members:
            # Replace each derived member that computes a dict with one metric per key of that dict.
            members = self._format_results(
                {
                    name: (name in self._derived_members and get_wrapper_entries(metric)) or metric
                    for name, metric in get_submodules(self).items()
                }
            )
        loggable = list(collect_unique_keys(iterate_loggable_metrics(members)).items())
        if is_log_dict_frame(caller):
            return filter_logged_metrics(caller, loggable, self._log_history)
        return loggable

    def keys(self, keep_base: bool = False) -> Iterable[str]:  # type: ignore[override]
        """Return the members' keys, without the prefix and the postfix if `keep_base`."""
        return dict(self.items(keep_base)).keys()

    def __getitem__(self, key: str, copy_state: bool = True) -> Metric:
        members: dict[str, Metric] = get_submodules(self)
        return members[key] if key in members else dict(self.items())[key]

    # The interface of `dispatch.StateOwner`, which documents these methods.

    def _get_group_name_lists(self) -> Collection[Sequence[str]]:
        members = self._shared_members.values()
        return {getattr(metric, "group_names", ()) for metric in members} - {()}

    def _passes_clusters_to_members(self) -> bool:
        members = self._own_state_members.values()
        return any(filter_update_keywords(metric, {"clusters": None}) for metric in members)

    def _get_ranks(self, on_step: bool = False) -> Ranks | None:
        # All shared members have the same sync options.
        first_member = next(iter(self._shared_members.values()), None)
        return None if first_member is None else first_member._get_ranks(on_step)

    def _prepare_forward(self) -> tuple[Sequence[FormulaEvaluator], Ranks | None]:
        # The cache is a pair of the settings version and the evaluators for that version.
        cache, version = self._batch_evaluators, self._state.settings_version
        if cache is None or cache[0] != version:
            cache = self._batch_evaluators = version, self._create_batch_evaluators()
        return cache[1], self._get_ranks(on_step=True)

    def _finish_forward(
        self, values: dict[MetricHandle, Any], foreign_update: ForeignUpdate | None
    ) -> dict[str, Any]:
        results = {
            name: metric._finish_forward(values)
            for name, metric in self._shared_members.items()
            if metric._handle in values
        }
        if foreign_update is not None or self._derived_members or self._overriding_members:
            results = self._complete_batch_results(results, foreign_update)
        return self._format_results(results)

    @property
    def _accepts_clusters(self) -> bool:
        members = (self._shared_members | self._own_state_members).values()
        return any(getattr(metric, "_accepts_clusters", False) for metric in members)

    # Other internals.

    def _forward_recorded_batch(
        self, inputs: BatchInputs, foreign_update: ForeignUpdate | None
    ) -> dict[str, Any]:
        """Run `forward` while the state records the batch, which an overridden `compute` reads."""
        if is_compiling():
            return call_outside_compiler(self._forward_recorded_batch, inputs, foreign_update)
        with record_batch(self._state):
            values: dict[str, Any] = dispatch_batch(
                self, (inputs,), evaluate=True, foreign_update=foreign_update
            )
        return values

    def _complete_batch_results(
        self, shared_results: dict[str, Any], foreign_update: ForeignUpdate | None
    ) -> dict[str, Any]:
        """Return the batch value of every member, by name.

        Args:
            shared_results: Each shared member's batch value by name, ignoring any overridden
                `compute`.
            foreign: The completed update of the foreign members, or None if there are none.
        """
        values_by_id = {
            id(self._shared_members[name]): value for name, value in shared_results.items()
        }
        if foreign_update is not None:
            values_by_id |= foreign_update.values
        for metric in self._overriding_members.values():
            values_by_id[id(metric)] = compute_batch_value(metric)
        for name, metric in self._derived_members.items():
            if all(id(leaf) in values_by_id for _, leaf in iterate_leaves(name, metric)):
                values_by_id[id(metric)] = evaluate_derived_batch(metric, values_by_id)
        members = get_submodules(self).items()
        return {
            name: values_by_id[id(metric)] for name, metric in members if id(metric) in values_by_id
        }

    def _create_batch_evaluators(self) -> list[FormulaEvaluator]:
        """Return one evaluator per task, for the shared members that are not curves."""
        require_equal_options(self._shared_members.values(), ["dist_sync_on_step"])
        # Keyed by handle, as one object may be a member under two names.
        members_by_task: dict[int, dict[MetricHandle, Any]] = {}
        for metric in self._shared_members.values():
            if metric._output is not OutputType.CURVE:
                members_by_task.setdefault(metric._task_index, {})[metric._handle] = metric
        return [FormulaEvaluator(list(members.values())) for members in members_by_task.values()]

    def _prepare_members(self) -> None:
        if self.class_names is not None:
            _set_class_names(get_submodules(self).values(), self.class_names)

    def _format_key(self, name: str, member_name: str | None = None) -> str:
        """Return `name` with this collection's prefix and postfix.

        If the member `member_name` came from a nested collection, the prefix and postfix of that
        collection are added too.
        """
        prefix = postfix = ""
        if member_name is not None:
            prefix, postfix = get_inherited_affixes(get_submodules(self)[member_name])
        return f"{self.prefix or ''}{prefix}{name}{postfix}{self.postfix or ''}"

    def _format_results(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` under their formatted keys, in the order of the members.

        A dict value is flattened, as in torchmetrics. If that would repeat a key, every flattened
        key is prefixed with its member's name.
        """
        inner_keys = [key for value in values.values() if isinstance(value, dict) for key in value]
        if not (inner_keys or self._own_state_members or self.prefix or self.postfix):
            return values
        keys = inner_keys + [name for name, value in values.items() if not isinstance(value, dict)]
        has_duplicates = len(set(keys)) < len(keys)
        keyed_values = []
        for name in filter(values.__contains__, get_submodules(self)):
            if isinstance(values[name], dict):
                for key, value in values[name].items():
                    unique_key = f"{name}_{key}" if has_duplicates else key
                    keyed_values.append((self._format_key(unique_key, name), value))
            else:
                keyed_values.append((self._format_key(name), values[name]))
        results = dict(keyed_values)
        # `results` is shorter than `keyed_values` if a key still repeats.
        return results if len(results) == len(keyed_values) else collect_unique_keys(keyed_values)


def _validate_class_names(names: ClassNames | None) -> tuple[str, ...] | None:
    return None if names is None else validate_names("class_names", names)


def _set_class_names(members: Iterable[Metric], names: Sequence[str] | None) -> None:
    """Assign `names` to this library's `members`, or raise unless there is one per class."""
    native_members = [metric for metric in members if isinstance(metric, ClassificationMetric)]
    for metric in native_members:
        class_count = 2 if metric.task.kind == "binary" else metric.task.width
        if names is not None and len(names) != class_count:
            raise ValueError(
                f"`class_names` must hold {class_count} names, but got {names!r:.200}."
            )
    for metric in native_members:
        metric.class_names = names

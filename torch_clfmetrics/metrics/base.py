"""The base class of every metric: from a batch to the state, and from the state to a value.

A *field* is a named part of a value, such as the `threshold` of an operating point. An *entry* is
one number in a value that has several, such as one class's recall. A *wrapper*, such as `ByGroup`
or `Compare`, applies another metric's formula to a state of its own. A metric's *handle* is the
key under which a state caches its values.
"""

import importlib
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from numpy.typing import ArrayLike
from torch import Tensor
from torch.compiler import is_compiling

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import (
    validate_choice,
    validate_confidence_level,
    validate_names,
)
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.base.results import (
    Comparison,
    Interval,
    OutputType,
    cast_to_float32,
    convert_to_tensors,
)
from torch_clfmetrics.base.settings import Settings
from torch_clfmetrics.base.task import Task, TaskName
from torch_clfmetrics.batch.inputs import create_batch_inputs
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.compat.lightning.idle_ranks import check_for_idle_ranks
from torch_clfmetrics.compat.lightning.loops import is_computing_logged_metrics
from torch_clfmetrics.compat.torch import call_outside_compiler, construct_outside_compiler
from torch_clfmetrics.compat.torchmetrics.added_states import STATE_NAMES
from torch_clfmetrics.compat.torchmetrics.metric import StatefulMetric
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.intervals import policy
from torch_clfmetrics.intervals.estimates import Estimate, UnsupportedReason
from torch_clfmetrics.metrics import overrides
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.estimators import create_estimator, get_sampling_design
from torch_clfmetrics.metrics.settings import change_setting, record_init_arguments
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.validation import raise_on_invalid_inputs
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.per_sample import PerSample

Values = Tensor | ArrayLike | LazyLogits
"""The type of a batch argument, such as `preds` or `target`."""
# With more classes than this, `interval` may be slow, so `plot` draws it only on request.
_MAX_ERROR_BAR_CLASSES = 1024
# The confidence level of the intervals that `plot` computes.
_PLOT_CONFIDENCE_LEVEL = 0.95


class SyncOptions(TypedDict, total=False):
    """The keyword arguments that have the same meaning as for any `torchmetrics.Metric`."""

    compute_with_cache: bool
    dist_sync_on_step: bool
    sync_on_compute: bool
    process_group: Any
    dist_sync_fn: Callable[..., list[Tensor]] | None
    distributed_available_fn: Callable[[], bool] | None


class Options(SyncOptions, total=False):
    """The keyword arguments that every metric takes. `ClassificationMetric` describes them."""

    num_classes: int | None
    num_labels: int | None
    from_logits: bool
    ignore_index: int | None
    class_dim: Literal[1, -1] | None
    clustered: bool
    on_invalid: Literal["raise", "skip"]
    validate_args: bool
    compute_on_cpu: bool


class ClassificationMetric(StatefulMetric):
    """The base class of every metric, with the methods and arguments that all of them have.

    A metric is a formula over statistics. A subclass registers them with `track`, and defines
    `evaluate`. As in torchmetrics, it may also override `update`, `compute` or `reset`.

    Args:
        task: "binary", "multiclass" or "multilabel".
        num_classes: The number of classes, which the multiclass task requires.
        num_labels: The number of labels, which the multilabel task requires.
        from_logits: Whether floating-point `preds` are logits. It is never inferred from values.
        ignore_index: Rows with this target are excluded, whatever their `preds` are.
        class_dim: The class axis of `preds` with three or more axes, if shapes are ambiguous.
        clustered: Make `interval` valid for rows that have sampling weights, or are correlated
            within clusters such as images or patients. The state is kept per bucket of clusters.
        on_invalid: Whether `compute` raises for invalid values, or warns and skips their rows.
        validate_args: Accepted and unused: validation is part of the kernels, and always on.
        compute_on_cpu: Keep stored rows on the CPU.
        **options: The other arguments of `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False
    class_names: Sequence[str] | None = None
    """Shown in keys and plots in place of class indices. A collection sets it."""
    settings: Settings
    """The metric's class and constructor arguments.

    Each argument is also an attribute. Assigning to it reconfigures the metric, or raises an
    `AttributeError`.
    """

    _is_collection = False
    _output = OutputType.SCALAR
    """The category of the value, which determines how it is logged and plotted."""
    _field_names: Sequence[str] = ()
    """The names of the value's fields, if it has any."""
    _is_named_tuple = True
    """Whether the fields form a named tuple, rather than the last axis of one tensor."""
    _logging_advice: str | None = "a metric with one number, or with one per class"
    """The alternative that a warning suggests if the value cannot be logged. None disables it."""
    _has_target_scores = False
    """Whether `target` holds another model's scores instead of labels."""
    _infers_logits = False
    """Whether the range of the scores, instead of `from_logits`, determines if they are logits."""
    _averaging: Averaging | None = None
    """How per-class values are selected and averaged, or None if the metric has none."""
    _traceable = False
    """Whether `evaluate` can be traced once and compiled.

    It must then be plain arithmetic on the accumulators, with no sort, search or branch on their
    values, and must read no attribute that changes between calls.
    """
    _stackable = False
    """Whether `evaluate` accepts statistics with a leading group axis, and preserves that axis."""
    _formula_settings: Hashable = None
    """The cache key of `evaluate`: `settings`, or None if they may not determine its result.

    It is None for a user's subclass with its own `__init__`, and after an assignment to an
    attribute that is not a setting but that `evaluate` may read.
    """
    _argument_names: frozenset[str] = frozenset()
    """The attributes whose assignment changes a setting."""
    _is_template = False
    """Whether this is a wrapper's private copy of a metric, whose settings must not change."""
    _forward_calls_overrides = False
    """Whether `forward` must call `update` and `compute`, because the class overrides one."""
    _standard_layout_cache: tuple[Settings, bool] | None = None
    """The cached result of `_has_standard_layout`, with the settings that it is for."""

    @construct_outside_compiler
    @record_init_arguments
    def __init__(
        self,
        task: TaskName,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_dim: Literal[1, -1] | None = None,
        clustered: bool = False,
        on_invalid: Literal["raise", "skip"] = "raise",
        validate_args: bool = True,
        compute_on_cpu: bool = False,
        **options: Unpack[SyncOptions],
    ) -> None:
        if unknown_names := sorted(options.keys() - SyncOptions.__optional_keys__):
            raise TypeError(
                f"{type(self).__name__} takes no argument `{'`, `'.join(unknown_names)}`."
            )
        super().__init__(compute_on_cpu=compute_on_cpu, **options)
        self.task = Task.from_arguments(
            task, num_classes, num_labels, from_logits, ignore_index, class_dim, clustered
        )
        if self._infers_logits:
            self.task = replace(self.task, infers_logits=True)
        if self._has_target_scores:
            self.task = self.task.with_target_scores(type(self).__name__)
        self.on_invalid = validate_choice("on_invalid", on_invalid, ("raise", "skip"))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("torch_clfmetrics."):
            # A user's subclass may have another formula, so it does not inherit these two flags.
            cls._traceable = vars(cls).get("_traceable", False)
            cls._stackable = vars(cls).get("_stackable", False)
        elif "__init__" in vars(cls):
            cls.__init__ = record_init_arguments(cls.__init__)  # type: ignore[method-assign]
        if "__init__" in vars(cls):
            cls.__init__ = construct_outside_compiler(cls.__init__)  # type: ignore[method-assign]
        overridden_methods = cls._overridden_methods = overrides.find_overridden_methods(cls)
        cls._forward_calls_overrides = not overridden_methods.isdisjoint(("update", "compute"))
        # The overriding `update` may take other arguments than the inherited `forward`.
        if "update" in overridden_methods and "forward" not in overridden_methods:
            cls.forward = overrides.forward_with_overrides  # type: ignore[assignment]

    # The methods that users call.

    def update(
        self,
        preds: Values,
        target: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> None:
        """Add a batch. If this raises, the state is unchanged.

        `Values` are tensors, NumPy arrays or lists.

        Args:
            preds: Scores or `LazyLogits`, of shape (B, ...) for the binary task and otherwise
                (B, C, ...) or (B, ..., C); or predicted labels in the shape of `target`.
            target: The true labels or, for the metrics that take them, soft targets. The shape is
                that of `preds`, without the class axis for multiclass labels.
            sample_weight: One per target or per sample. A weight of k counts as k rows.
            clusters: With `clustered=True`, one integer cluster id per sample or per row. By
                default each sample is its own cluster.
        """
        inputs = create_batch_inputs((preds, target, sample_weight, None, clusters))
        dispatch_batch(self, (inputs,))

    def forward(
        self,
        preds: Values,
        target: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> Any:
        """Add a batch, with the arguments of `update`.

        Returns:
            The value on that batch alone.
        """
        if self._forward_calls_overrides:
            return overrides.delegate_forward(
                self, preds, target, sample_weight=sample_weight, clusters=clusters
            )
        inputs = create_batch_inputs((preds, target, sample_weight, None, clusters))
        return dispatch_batch(self, (inputs,), evaluate=True)

    def compute(self) -> Any:
        """Evaluate the metric. In a distributed run, every rank must call this method.

        Returns:
            The value on all rows since the last reset, over all ranks.
        """
        if is_compiling():
            return call_outside_compiler(ClassificationMetric.compute, self)
        with self._state.lock:
            if self._state.recorded_batch is not None:
                return self._evaluate_recorded_batch()
            return self._convert_to_result(self._compute_value(self._handle))

    @xp.ignore_floating_point_errors
    def interval(self, level: float = 0.95, *, independent: bool = False) -> Interval:
        """Compute a confidence interval for the value of `compute`.

        Args:
            level: The confidence level: the probability that the interval covers the true value.
            independent: Assert that the rows of one sample, such as pixels, are independent, and
                that a weight of k stands for k separate rows. A metric with `clustered=True` needs
                neither assumption.

        Returns:
            The bounds (low, high), each in the form of the value. They are equal on all ranks.
        """
        level = validate_confidence_level(level)
        self._require_matching_interval()
        with self._state.lock:
            view = self._get_validated_view(self._handle)
            bounds = self._compute_interval(view, level, independent)
            return Interval(*self._convert_to_result(bounds))

    def plot(self, val: Any = None, ax: Any = None, **options: Any) -> tuple[Any, Any]:
        """Plot a value of this metric.

        Args:
            val: The value, by default that of `compute`.
            ax: The matplotlib axes to draw on, by default those of a new figure.
            **options: `band` is the confidence interval to draw: the result of `interval`, True for
                the 95% interval, or False for none. It applies to scalar and per-class values,
                `ROC`, `PrecisionRecallCurve` and `NetBenefit`. Without `val` and `band`, a scalar
                or per-class value shows its 95% interval if it has one. `point` is an operating
                point to mark on a `ROC` or `PrecisionRecallCurve`. For `ROC`, `hull=True` adds the
                convex hull, and `iso_cost` is the slope of an iso-cost line to add. `max_classes`
                limits the number of classes that a `ConfusionMatrix` shows.

        Returns:
            The figure and the axes.
        """
        plots = importlib.import_module("torch_clfmetrics.plots")  # matplotlib is optional.
        value = self.compute() if val is None else val
        description = self._describe_value()
        if val is None and "band" not in options and self._shows_error_bars(value):
            options["band"] = self._compute_error_bars()
            description = replace(description, level=_PLOT_CONFIDENCE_LEVEL)
        elif options.get("band") is True:
            if val is not None:
                raise ValueError(
                    "With `val`, pass the `interval()` of the same rows as `band`, but got True."
                )
            options["band"] = self.interval()  # Its default level is `_PLOT_CONFIDENCE_LEVEL`.
            description = replace(description, level=_PLOT_CONFIDENCE_LEVEL)
        figure_and_axes: tuple[Any, Any] = plots.draw_value(description, value, ax, **options)
        return figure_and_axes

    def __repr__(self) -> str:
        arguments = [
            f"{name}={value!r}"
            for name, value in self.task.to_arguments().items()
            if value is not None and value is not False
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    # The methods that a subclass defines.

    @abstractmethod
    def evaluate(self, view: StateView) -> Any:
        """Apply the formula, if possible without synchronizing the host with the device.

        Args:
            view: `view[statistic]` is the data of each statistic that was passed to `track`.

        Returns:
            The value, in NumPy arrays or tensors as the view provides them.
        """

    def estimate(self, view: StateView) -> Estimate:
        """Describe the value statistically, which determines the method that `interval` uses.

        Returns:
            A description such as a proportion or a mean, or the reason why there is no interval.
        """
        return UnsupportedReason.UNKNOWN

    def _check_value(self, view: StateView, value: Any) -> None:
        """Warn if the value of `compute` is unexpected, such as NaN. `forward` skips this hook."""

    def _compute_interval_values(self, view: StateView) -> Array:
        """Return the numbers that `interval` computes bounds for, as one array.

        By default they are the value, with any fields stacked on a new first axis.
        """
        value = self.evaluate(view)
        return xp.stack(value) if isinstance(value, tuple) else value

    def _format_bound(self, bound: Array) -> Any:
        """Convert a bound from the form of `_compute_interval_values` to the form of the value."""
        return bound

    def _get_value_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum of the metric."""
        lower, upper = self.plot_lower_bound, self.plot_upper_bound
        return -math.inf if lower is None else lower, math.inf if upper is None else upper

    # Settings can be read as attributes. An assignment to one either takes effect or raises.

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelled attribute.

        def __getattr__(self, name: str) -> Any:
            settings = vars(self).get("settings", ())
            return settings[name] if name in settings else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._argument_names:
            change_setting(self, name, value)
            return
        if name == "class_names" and value is not None:
            value = validate_names("class_names", value)
        # `_state` is absent until the constructor calls `track`, and nothing is cached before that.
        affects_formula = "_state" in vars(self) and self._may_affect_formula(name)
        super().__setattr__(name, value)
        if affects_formula:
            self._clear_cached_values()
            if name != "class_names":
                vars(self)["_formula_settings"] = None

    def _may_affect_formula(self, name: str) -> bool:
        """Return whether `evaluate` may read the attribute `name`, which is about to be set."""
        if name.startswith("_"):  # torch and torchmetrics also set private attributes.
            return name in self._get_constructor_attributes()
        return name not in ("training", *STATE_NAMES)

    def _get_init_arguments(self) -> dict[str, Any]:
        """Return the arguments that build a metric with the same settings."""
        return dict(self.settings)

    def _clear_cached_values(self) -> None:
        """Discard the values and traces that were produced under the previous settings."""
        vars(self)["_evaluator"] = FormulaEvaluator([self])
        self._state.settings_version += 1
        for view in self._state.cached_views or ():
            view.values.pop(self._handle, None)

    # The names of a value's entries and fields.

    def _get_entry_names(self) -> Sequence[int | str]:
        """Return the class index or the name of each entry of a vector value."""
        if self._field_names and self._output is OutputType.VECTOR:
            return self._field_names
        return (
            range(self.task.width) if self._averaging is None else self._averaging.selected_classes
        )

    def _get_entry_labels(self) -> list[str]:
        """Return the label that each entry of a vector value has in keys and plots."""
        class_names = self.class_names
        return [
            class_names[entry] if class_names and isinstance(entry, int) else str(entry)
            for entry in self._get_entry_names()
        ]

    def _iterate_logged_entries(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the label of each logged entry, and the successive indices that select it.

        A table, which is a value with two axes, is logged only if it has fields. Its labels are
        then `<class>/<field>`.
        """
        if self._output is OutputType.VECTOR:
            yield from ((label, (index,)) for index, label in enumerate(self._get_entry_labels()))
        elif self._output is OutputType.TABLE and not isinstance(self._statistics[0], PerSample):
            class_labels = self._get_entry_labels() if self._field_names else ()
            for class_index, label in enumerate(class_labels):
                for field_index, field in enumerate(self._field_names):
                    yield (
                        f"{label}/{field}",
                        (field_index, class_index)
                        if self._is_named_tuple
                        else (class_index, field_index),
                    )

    def _describe_value(self) -> Description:
        """Return the metadata for a plot of this metric's value."""
        entry_labels = [] if self._output is OutputType.SCALAR else self._get_entry_labels()
        axis_labels: list[Sequence[str] | None] = [entry_labels, self._field_names or None]
        if isinstance(self._statistics[0], PerSample):
            # The first axis indexes the samples, which have no labels.
            axis_labels = [None]
            if self._averaging is not None and self._averaging.average == "none":
                axis_labels.append(entry_labels)
            if self._field_names:
                axis_labels.append(self._field_names)
        return Description(
            type(self).__name__,
            self._output,
            self.higher_is_better,
            self.plot_upper_bound,
            self.task.width,
            entry_labels,
            axis_labels,
            level=self.settings.get("level"),
        )

    # The interface of `dispatch.StateOwner`, which documents these methods.

    def _get_group_name_lists(self) -> Collection[Sequence[str]]:
        return ()

    def _passes_clusters_to_members(self) -> bool:
        return False

    def _prepare_forward(self) -> tuple[Sequence[FormulaEvaluator], Ranks | None]:
        return (self._evaluator,), self._get_ranks(on_step=True) if self.dist_sync_on_step else None

    def _finish_forward(self, values: dict[MetricHandle, Any], foreign_update: Any = None) -> Any:
        handle = self._handle
        value = values[handle]
        if self._state.lacks_float64:
            value = self._cast_for_mps(value)
        handle.batch_value = value  # Lightning's `self.log` reads it.
        return value

    # Internals that collections and wrappers use.

    @property
    def _accepts_clusters(self) -> bool:
        return self.task.clustered

    @property
    def _compares_two_models(self) -> bool:
        return self._field_names == Comparison._fields

    def _find_override_without_interval(self) -> str | None:
        """Return the name of an overridden method whose value `interval` would not describe."""
        overridden_methods = self._overridden_methods
        if "interval" in overridden_methods:
            return None
        if "compute" in overridden_methods:
            return "compute"
        inherits_estimate = (
            "estimate" not in overridden_methods
            and type(self).estimate is not ClassificationMetric.estimate
        )
        return "evaluate" if "evaluate" in overridden_methods and inherits_estimate else None

    def _require_matching_interval(self) -> None:
        """Raise a `ValueError` if an override makes the inherited interval misleading."""
        if method_name := self._find_override_without_interval():
            required_override = "interval" if method_name == "compute" else "estimate"
            raise ValueError(
                f"{type(self).__name__} overrides `{method_name}`, so the inherited interval would "
                f"be that of another value. Override `{required_override}` too."
            )

    def _has_standard_layout(self) -> bool:
        """Return whether an overridden `compute` keeps the type and shapes of `evaluate`'s value.

        Only then do the names from `_get_entry_names` apply to the result of `compute`. A scalar
        has no entries, so this method returns False for it.
        """
        if self._output is OutputType.SCALAR:
            return False
        if (
            self._standard_layout_cache is None
            or self._standard_layout_cache[0] is not self.settings
        ):
            vars(self)["_standard_layout_cache"] = self.settings, overrides.preserves_layout(self)
        return self._standard_layout_cache == (self.settings, True)

    def _evaluate_recorded_batch(self) -> Any:
        """Return the value on the state's recorded batch, ignoring an overridden `compute`.

        The state records the batch of a `forward` that calls an overridden `update` or `compute`.
        """
        value = self._evaluator.evaluate_batch(overrides.create_batch_view(self))[self._handle]
        return self._cast_for_mps(value) if self._state.lacks_float64 else value

    def _convert_to_result(self, value: Any) -> Any:
        """Copy the value of a formula into tensors on the device of the state."""
        state = self._state
        value = convert_to_tensors(value, state.accumulators[0].planner.buffer_device)
        return self._cast_for_mps(value) if state.lacks_float64 else value

    def _get_validated_view(self, requester: MetricHandle) -> StateView:
        """Return a view of all ranks' rows since the reset, after reporting invalid values.

        Args:
            requester: The handle of this metric, or of the submodule that logs one of its entries.
        """
        state, ranks = self._state, self._get_ranks()
        if state.recorded_batch is not None:
            return overrides.create_batch_view(self)
        # If Lightning is computing every logged metric in turn, one sync serves all of a
        # collection's members. Before that sync, check that all ranks have logged the same keys.
        is_computing_all = state.is_computing_all
        if ranks is not None and not is_computing_all and is_computing_logged_metrics():
            is_computing_all = True
            if not state.can_reuse_sync(requester):
                check_for_idle_ranks()
                state.coordinator.logged_name = self._log_history.first_logged_name
        view = state.get_views(requester, ranks, is_computing_all)[self._task_index]
        if self._handle not in view.values:  # A cached value means that the view was validated.
            raise_on_invalid_inputs(self, view.counters)
            if (
                not state.update_count
                and state.reset_by not in (None, self._handle)
                and not any(view.counters)
            ):
                warn(
                    f"{type(self).__name__} has no rows, because resetting another member of its "
                    "collection reset them all. Compute every member before you reset any."
                )
        return view

    @xp.ignore_floating_point_errors
    def _compute_value(self, requester: MetricHandle) -> Any:
        """Return the value of `compute`, cached per view. It may share memory with the state."""
        view, handle = self._get_validated_view(requester), self._handle
        if handle not in view.values:
            value = self._evaluator.evaluate(view)
            self._check_value(view, value)
            view.values[handle] = value
        if not self.compute_with_cache and not self._state.shared:
            self._state.clear_cached_views()
        return view.values[handle]

    def _evaluate_view(self, view: StateView) -> Any:
        """Return the result of `evaluate`, from the compiled trace if there is one."""
        return self._evaluator.evaluate(view)

    def _compute_interval(self, view: StateView, level: float, independent: bool) -> Interval:
        """Return the bounds for the rows of `view`, before their conversion to tensors."""
        self._require_matching_interval()  # Wrappers and reports do not call `interval`.
        bounds = policy.compute_interval(
            create_estimator(self, view), get_sampling_design(self, view, independent), level
        )
        return Interval(*map(self._format_bound, bounds))

    @xp.ignore_floating_point_errors
    def _compute_optional_interval(self, level: float, independent: bool) -> Interval | None:
        """Return `interval`, or None for a curve, a matrix or a metric without an interval."""
        if self._output is not OutputType.SCALAR and not any(self._iterate_logged_entries()):
            return None
        if self._find_override_without_interval():
            return None
        if "interval" in self._overridden_methods:
            return self.interval(level, independent=independent)
        view = self._get_validated_view(self._handle)
        if not self._has_interval(view):
            return None
        return Interval(*self._convert_to_result(self._compute_interval(view, level, independent)))

    def _shows_error_bars(self, value: Any) -> bool:
        """Return whether `plot` shows the interval of `value` by default."""
        is_scalar_or_vector = self._output in (OutputType.SCALAR, OutputType.VECTOR)
        return (
            is_scalar_or_vector
            and isinstance(value, Tensor)
            and self.task.width <= _MAX_ERROR_BAR_CLASSES
        )

    def _compute_error_bars(self) -> Interval | None:
        """Return the 95% interval, or None if the metric or its rows do not support one."""
        with self._state.lock, suppress(ValueError), warnings.catch_warnings():
            # Suppress the warning about too few rows, which the width of the error bars shows.
            warnings.simplefilter("ignore", UserWarning)
            return self._compute_optional_interval(_PLOT_CONFIDENCE_LEVEL, independent=False)
        return None

    def _has_interval(self, view: StateView) -> bool:
        """Return whether this metric's type of estimate has an interval method."""
        if self._find_override_without_interval():
            return False
        return not policy.is_interval_unsupported(self.estimate(view), self.task.clustered)

    def _cast_for_mps(self, value: Any) -> Any:
        """Cast a loggable value to float32: Lightning moves it to MPS, which has no float64."""
        is_loggable = self._output is OutputType.SCALAR or any(self._iterate_logged_entries())
        return cast_to_float32(value) if is_loggable else value

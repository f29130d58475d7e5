"""The base class of the drop-in replacements for torchmetrics: logit inference, float32 results."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

from torch_clfmetrics.base.results import cast_to_float32, convert_to_tensors
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.metrics.base import ClassificationMetric, SyncOptions
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import Statistic
from torch_clfmetrics.statistics.logit_inference import add_logit_variants

Average = Literal["micro", "macro", "weighted", "none"] | None
CurveAverage = Literal["micro", "macro"] | None
MultidimAverage = Literal["global", "samplewise"]
KappaWeights = Literal["linear", "quadratic", "none"] | None
Normalize = Literal["true", "pred", "all", "none"] | None
_LEGEND_NAMES = {"binary": None, "multiclass": "Class", "multilabel": "Label"}


class DropInOptions(SyncOptions, total=False):
    """torchmetrics' keyword arguments, plus this package's `clustered` and `on_invalid`."""

    compute_on_cpu: bool
    clustered: bool
    on_invalid: Literal["raise", "skip"]


class RatioOptions(DropInOptions, total=False):
    """The keyword arguments of a metric that is a ratio of counts, such as precision."""

    zero_division: float


class DropInMetric(ClassificationMetric):
    """A mixin that gives one of the package's metrics the conventions of torchmetrics.

    List the mixin before that metric in the base classes. Its constructor stores `validate_args`,
    which has no effect because validation is always on, and forwards all other arguments.
    """

    _infers_logits = True
    """The scores are interpreted as logits if any of them is outside [0, 1]."""
    _is_computing = False
    """Whether a subclass's own `compute` is running."""

    def __init__(self, task: TaskName, *, validate_args: bool = True, **options: Any) -> None:
        if "from_logits" in options:
            raise TypeError(
                f"{type(self).__name__} takes no `from_logits`, because it reads the scores as "
                f"logits if any is outside [0, 1], but got {options['from_logits']!r}."
            )
        # torchmetrics always has the classes or labels on axis 1.
        super().__init__(task, class_dim=None if task == "binary" else 1, **options)
        self.validate_args = validate_args

    @property
    def plot_legend_name(self) -> str | None:  # type: ignore[override]
        """The prefix of each per-class entry in a plot's legend, or None for the binary task."""
        return _LEGEND_NAMES[self.task.kind]

    def __init_subclass__(cls, **options: Any) -> None:
        if "compute" in vars(cls):
            cls.compute = _mark_as_computing(cls.compute)  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    def track(self, *statistics: Statistic[Any]) -> None:
        (statistic,) = statistics
        # Also accumulate the scores as logits, since a later batch may reveal that they are logits.
        super().track(*add_logit_variants(statistic))

    def _format_result(self, value: Any) -> Any:
        """Convert a value that holds tensors to the types that torchmetrics returns."""
        return cast_to_float32(value)

    def _convert_to_result(self, value: Any) -> Any:
        device = self._accumulator.planner.buffer_device
        return self._format_result(convert_to_tensors(value, device, to_float32=True))

    def _evaluate_recorded_batch(self) -> Any:
        return self._format_result(super()._evaluate_recorded_batch())

    def _finish_forward(self, values: dict[MetricHandle, Any], foreign_update: Any = None) -> Any:
        """Format this metric's batch value, cache it for Lightning's `self.log`, and return it.

        Args:
            values: The batch value of each metric that shares this metric's state.
            foreign_update: Unused. Only a collection receives it, for members that have their own
                state.
        """
        handle = self._handle
        handle.batch_value = self._format_result(values[handle])
        return handle.batch_value

    def _get_state_view(self) -> StateView:
        """Return a view of all ranks' rows inside `compute`, and otherwise of this rank's rows.

        torchmetrics' state attributes, such as `tp`, behave in the same way.
        """
        if self._is_computing:
            return self._get_validated_view(self._handle)
        views = self._state.get_views(self._handle, ranks=None, is_computing_all=False)
        return views[self._task_index]


def _mark_as_computing(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `compute`, so that `_is_computing` is True while it runs."""

    @wraps(compute)
    def marked_compute(self: DropInMetric, /, *args: Any, **kwargs: Any) -> Any:
        was_computing = self._is_computing
        # `vars` bypasses `__setattr__`, whose checks for changed settings are not needed here.
        vars(self)["_is_computing"] = True
        try:
            return compute(self, *args, **kwargs)
        finally:
            vars(self)["_is_computing"] = was_computing

    return marked_compute

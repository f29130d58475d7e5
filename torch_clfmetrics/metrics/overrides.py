"""Run the methods that a subclass overrides wherever torchmetrics would run them.

A *standard* class or method is one that this library defines, as opposed to a user's override. The
standard `forward` calls neither `update` nor `compute`. If a class overrides one of them, `forward`
calls both while the state records the batch, and the standard `compute` then reads only that
recording. The overrides are found once per class, so a class without any makes no additional call.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

from torch.compiler import is_compiling

from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.compat.torch import call_outside_compiler
from torch_clfmetrics.compat.torchmetrics.added_states import isolate_added_states
from torch_clfmetrics.state.metric_state import MetricState
from torch_clfmetrics.state.recorded_batch import RecordedBatch
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope

_METHOD_NAMES = ("update", "forward", "compute", "reset", "interval", "evaluate", "estimate")
_STANDARD_PACKAGES = (
    "torch_clfmetrics.metrics.",
    "torch_clfmetrics.compat.",
    "torch_clfmetrics.classification.",
)


def find_overridden_methods(cls: type) -> frozenset[str]:
    """Return those of `_METHOD_NAMES` that `cls` takes from a user's subclass or mixin."""
    return frozenset(name for name in _METHOD_NAMES if not _is_standard(cls, name))


def get_update_parameters(metric: Any) -> list[inspect.Parameter]:
    """Return the named parameters of `metric.update`.

    If `update` takes `*args` or `**kwargs`, the result includes the parameters of the base class's
    `update` that they can be forwarded to.
    """
    named_parameters: dict[str, inspect.Parameter] = {}
    for cls in (cls for cls in type(metric).__mro__ if "update" in vars(cls)):
        _, *parameters = inspect.signature(vars(cls)["update"]).parameters.values()
        is_variadic, override_parameter_count = False, len(named_parameters)
        for index, parameter in enumerate(parameters):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                is_variadic = True
            # A base class's required parameter is skipped if the override has a parameter at the
            # same index, which is taken to replace it.
            elif index >= override_parameter_count or parameter.default is not parameter.empty:
                named_parameters.setdefault(parameter.name, parameter)
        if not is_variadic or _is_standard(cls, "update"):
            break
    return list(named_parameters.values())


def forward_with_overrides(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add a batch with `update`, and return what `compute` gives for that batch alone."""
    if is_compiling():
        return call_outside_compiler(forward_with_overrides, self, *args, **kwargs)
    with record_batch(self._state), isolate_added_states(self):
        self.update(*args, **kwargs)
        return compute_batch_value(self)


def delegate_forward(metric: Any, *args: Any, **optional_kwargs: Any) -> Any:
    """Call `forward_with_overrides` with the arguments of a standard `forward`.

    Those of `optional_kwargs` that are None are omitted, because an overriding `update` might not
    accept them.
    """
    kwargs = {name: value for name, value in optional_kwargs.items() if value is not None}
    return forward_with_overrides(metric, *args, **kwargs)


@contextmanager
def record_batch(state: MetricState) -> Iterator[None]:
    """Within this context, the metrics of `state` read only the rows that are added in it."""
    with state.lock:
        try:
            state.recorded_batch = RecordedBatch()
            yield
        finally:
            state.recorded_batch = None


def compute_batch_value(metric: Any) -> Any:
    """Call `compute` within `record_batch`, and keep the result for Lightning's `self.log`."""
    metric._handle.batch_value = metric.compute()
    return metric._handle.batch_value


def create_batch_view(metric: Any) -> StateView:
    """Return a view of the recorded batch, over all ranks if `dist_sync_on_step` is set."""
    state, ranks = metric._state, metric._get_ranks(on_step=True)
    accumulators = state.recorded_batch.get_accumulators(state.accumulators)
    if ranks is not None:
        accumulators = state.coordinator.reduce_state(accumulators, ranks)
    return StateView(accumulators[metric._task_index], ReadScope(ranks))


def preserves_layout(metric: Any) -> bool:
    """Return whether an overridden `compute` gives the type and shapes of the standard value.

    Only then do the names of classes and fields apply. A copy of `metric` is evaluated on no rows,
    so the result is the same on all ranks. It is False if the override raises on an empty state.
    """
    metric_copy = deepcopy(metric)
    metric_copy.dist_sync_on_step = False
    with (
        suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        record_batch(metric_copy._state),
    ):
        overridden_layout = _get_layout(metric_copy.compute())
        return overridden_layout == _get_layout(metric_copy._evaluate_recorded_batch())
    return False


def _get_layout(value: Any) -> tuple[type, Any]:
    """Return the type of `value`, and `value` with each tensor replaced by its shape."""
    return type(value), map_tensors(lambda tensor: getattr(tensor, "shape", None), value)


def _is_standard(cls: type, name: str) -> bool:
    """Return whether the class that defines the attribute `name` of `cls` is a standard one."""
    defining_class = next(base for base in cls.__mro__ if name in vars(base))
    # This library sets `forward_with_overrides` as the `forward` of a user's class.
    is_library_forward = vars(defining_class)[name] is forward_with_overrides
    return is_library_forward or defining_class.__module__.startswith(_STANDARD_PACKAGES)

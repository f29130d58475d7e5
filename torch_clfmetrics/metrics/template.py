"""Support for wrappers, which apply another metric's formula to a state of their own.

`ByGroup` and `Compare` are wrappers. A wrapper's *template* is its private copy of the wrapped
metric, which provides only the formula.
"""

from copy import deepcopy
from typing import Any

from torch_clfmetrics.metrics.base import ClassificationMetric, SyncOptions


def get_base_arguments(metric: Any, wrapper_name: str, advice: str) -> dict[str, Any]:
    """Return the arguments of `ClassificationMetric` that a wrapper inherits from `metric`.

    Args:
        metric: The wrapped metric. It must be this library's, and not override `update`.
        wrapper_name: The wrapper's class name, for the error message.
        advice: Sentences that suggest an alternative if `metric` is not supported. They end the
            error message.
    """
    is_library_metric = isinstance(metric, ClassificationMetric)
    if is_library_metric and metric._infers_logits:
        raise TypeError(
            f"{wrapper_name} needs a `metric` that declares `from_logits`, but got "
            f"{type(metric).__name__}, which infers it. Use the corresponding class of "
            "`torch_clfmetrics`, which takes the task as its first argument."
        )
    if is_library_metric and metric._forward_calls_overrides:
        raise TypeError(
            f"{wrapper_name} applies only the formula of `metric`, so it would bypass the `update` "
            f"or `compute` that {type(metric).__name__} overrides. Subclass {wrapper_name} with "
            "that override, and pass it the standard metric."
        )
    if not is_library_metric or type(metric).update is not ClassificationMetric.update:
        raise TypeError(
            f"{wrapper_name} takes one torch_clfmetrics metric with `update(preds, target)` as "
            f"`metric`, but got {metric!r:.100}. {advice}"
        )
    option_names = (*SyncOptions.__optional_keys__, "on_invalid", "compute_on_cpu")
    task_arguments: dict[str, Any] = metric.task.to_arguments()
    return {name: getattr(metric, name) for name in option_names} | task_arguments


def create_template(metric: ClassificationMetric) -> ClassificationMetric:
    """Return an empty CPU copy of `metric`, whose settings are read-only.

    The caller must not register the copy as a submodule, because it would then be saved and synced.
    """
    template = deepcopy(metric).cpu()
    template.reset()
    template._is_template = True
    return template

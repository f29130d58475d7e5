"""Select the binary, multiclass or multilabel class for a `task` argument."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torchmetrics import Metric

from torch_clfmetrics.base.arguments import validate_choice

# These arguments apply to some tasks only, and torchmetrics ignores them for the others.
_TASK_SPECIFIC_ARGUMENTS = {
    "num_classes",
    "num_labels",
    "threshold",
    "top_k",
    "average",
    "max_fpr",
    "multiclass_mode",
}


class TaskDispatcher(Metric):
    """The base of the classes whose `__new__` returns a task-specific metric.

    For example, `Accuracy(task="binary")` returns a `BinaryAccuracy`.
    """

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(_format_subclass_error(self))

    def compute(self) -> None:
        raise NotImplementedError(_format_subclass_error(self))


def create_task_metric(metric_classes: Sequence[type], arguments: Mapping[str, Any]) -> Any:
    """Build the metric for a task.

    Args:
        metric_classes: One class per supported task. Each class name begins with "Binary",
            "Multiclass" or "Multilabel".
        arguments: The `locals()` of a dispatcher's `__new__`: `cls`, `task`, the other named
            arguments, and `kwargs`.

    Returns:
        An instance of the class for `task`, built from the arguments that apply to that task.
    """
    options = dict(arguments)
    del options["cls"]
    options |= options.pop("kwargs")
    # `task` may be a member of a string enum, and torchmetrics ignores its case.
    task = getattr(options["task"], "value", options["task"])
    classes_by_task = _index_classes_by_task(tuple(metric_classes))
    task = validate_choice(
        "task", task.lower() if isinstance(task, str) else task, list(classes_by_task)
    )
    del options["task"]
    metric_class = classes_by_task[task]
    inapplicable_names = _TASK_SPECIFIC_ARGUMENTS - _get_parameter_names(metric_class)
    return metric_class(
        **{name: value for name, value in options.items() if name not in inapplicable_names}
    )


@cache
def _index_classes_by_task(metric_classes: tuple[type, ...]) -> dict[str, type]:
    """Map each task name to the class whose name begins with it, such as `BinaryAccuracy`."""
    tasks = ("binary", "multiclass", "multilabel")
    return {
        task: cls
        for cls in metric_classes
        for task in tasks
        if cls.__name__.lower().startswith(task)
    }


@cache
def _get_parameter_names(metric_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(metric_class.__init__).parameters)


def _format_subclass_error(metric: Metric) -> str:
    return (
        f"{type(metric).__name__} only selects a class by its `task`. Subclass the binary, "
        "multiclass or multilabel class instead."
    )

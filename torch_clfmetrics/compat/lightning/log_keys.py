"""Determine which numbers of a metric are logged, and under which keys.

An *entry* is one number in a value that has several, such as one class's recall. A *member* is a
metric in a collection. An entry's *label* is the last part of its key, such as a class name, and
its *path* is the sequence of indices that selects it from the value.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torchmetrics import Metric

from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.formulas.points import expand_fields
from torch_clfmetrics.state.handle import MetricHandle

# The maximum number of logged entries per metric. Lightning requires a logged metric to be a
# submodule, so each entry needs an `Entry` module, which is created in advance.
MAX_ENTRIES = 2048
# The unloggable members that have caused a warning. `log_dict` requests them again at every step.
_WARNED_HANDLES: WeakSet[MetricHandle] = WeakSet()


def iterate_loggable_metrics(members: Mapping[str, Any]) -> Iterator[tuple[str, Metric]]:
    """Yield (key, metric) for each scalar member, and for each entry of the other members."""
    for key, metric in members.items():
        if get_output_type(metric) in (None, OutputType.SCALAR):
            yield key, metric
        elif entries := get_logged_entries(metric):
            keys = (f"{key}/{label}" for label, _ in entries)
            yield from zip(keys, getattr(metric, "_entries", ()), strict=True)
        elif metric._output is OutputType.VECTOR:
            raise ValueError(_describe_too_many_entries(key))
        elif metric._handle not in _WARNED_HANDLES:
            _WARNED_HANDLES.add(metric._handle)
            if message := explain_unlogged_metric(key, metric):
                warn(message)


def collect_unique_keys[Value](pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Return `pairs` as a dict, or raise a `ValueError` if one would overwrite another."""
    values: dict[str, Value] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(
                f"Two different values have the key {key!r}. Rename a member, a group or a class, "
                'for example by replacing each "/" in its name.'
            )
        values[key] = value
    return values


def explain_unlogged_metric(
    key: str, metric: Any, value: Any = None, is_plotted: bool = False
) -> str | None:
    """Return the warning for a member that logs no number, or None if no warning applies.

    Args:
        key: The member's key.
        metric: The member, from this library or another.
        value: Its computed value, which is needed only for another library's metric.
        is_plotted: Whether a logger receives its figure.
    """
    if get_output_type(metric) is None:
        has_too_many_entries = getattr(value, "ndim", None) == 1 and len(value) > 0
        alternative = "a tensor with at most one axis"
    else:
        has_too_many_entries = get_logged_entries(metric) is None
        alternative = metric._logging_advice
    if has_too_many_entries:
        return _describe_too_many_entries(key)
    if is_plotted or alternative is None:
        return None
    return (
        f"{key!r} has no numbers that can be logged, so it is skipped. Read it from `compute()` "
        f"or `plot()`. To log it, use {alternative}."
    )


def get_logged_entries(metric: Any) -> list[tuple[str, tuple[int, ...]]] | None:
    """Return (label, path) for each logged entry, or None if there are more than `MAX_ENTRIES`."""
    entries = list(islice(metric._iterate_logged_entries(), MAX_ENTRIES + 1))
    return entries if len(entries) <= MAX_ENTRIES else None


def get_entry(value: Any, path: tuple[Any, ...]) -> Any:
    """Return `value[path[0]][path[1]]...`.

    If `value` is an `OperatingPoint`, its property `probability` is indexed as a last field.
    """
    return reduce(getitem, path, expand_fields(value))


def iterate_scalars(key: str, metric: Any, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield (key, floating-point scalar) for each loggable number in the `value` of `metric`."""
    output_type = get_output_type(metric)
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from iterate_scalars(f"{key}/{name}", None, part)
    elif output_type not in (None, OutputType.SCALAR):
        for label, path in get_logged_entries(metric) or ():
            yield f"{key}/{label}", _to_floating_point(get_entry(value, path))
    elif output_type is None and getattr(value, "ndim", None) == 1:
        if len(value) <= MAX_ENTRIES:
            for index, entry in enumerate(value):
                yield f"{key}/{index}", _to_floating_point(entry)
    elif isinstance(value, Tensor) and value.ndim == 0:
        yield key, _to_floating_point(value)


def get_output_type(metric: Any) -> OutputType | None:
    """Return the category of a metric's value, or None if it is unknown before `compute`.

    It is unknown for another library's metric, and if an overridden `compute` may change the
    value's shape or type.
    """
    if not is_library_metric(metric):
        return None
    is_known = "compute" not in metric._overridden_methods or metric._has_standard_layout()
    return metric._output if is_known else None


def is_library_metric(metric: Any) -> bool:
    """Return whether `metric` is from this library.

    Only this library's metrics define `_get_entry_labels`. It is looked up on the class, because a
    wrapper from another library may forward attribute lookups to the metric that it wraps.
    """
    return hasattr(type(metric), "_get_entry_labels")


def _to_floating_point(number: Tensor) -> Tensor:
    """Convert an integer `number` to float64, because Lightning would round it to float32.

    A tensor on MPS, which has no float64, is moved to the CPU first.
    """
    if number.is_floating_point():
        return number
    return (number.cpu() if number.device.type == "mps" else number).double()


def _describe_too_many_entries(key: str) -> str:
    return (
        f"{key!r} has more than {MAX_ENTRIES:,} entries, which is too many to log. Select a subset "
        "with `classes`, or read them all from the computed value."
    )

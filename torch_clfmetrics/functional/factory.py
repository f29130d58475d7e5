"""Create a function from a metric class. Each thread caches the metrics that its calls build."""

import inspect
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, cast, get_args, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.base.settings import freeze_value
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.compat.torch import call_outside_compiler
from torch_clfmetrics.metrics.base import ClassificationMetric, SyncOptions
from torch_clfmetrics.state.functional_state import FunctionalState

_MAX_CACHED_METRICS = 64
_PRIMITIVE_TYPES = frozenset({str, int, float, bool, type(None)})
# These constructor arguments are omitted from a function's signature. All but `validate_args`,
# which is accepted and unused, configure the state, which a function does not keep.
_STATE_ARGUMENTS = {*SyncOptions.__optional_keys__, "compute_on_cpu", "validate_args"}


class Function[**Arguments](Protocol):
    """The type of a function of (preds, target), followed by a constructor's `Arguments`.

    A `ParamSpec` cannot be extended with a keyword, so a second overload accepts `sample_weight`.
    """

    @overload
    def __call__(
        self, preds: Any, target: Any, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Any: ...
    @overload
    def __call__(
        self, preds: Any, target: Any, *args: Any, sample_weight: Any, **kwargs: Any
    ) -> Any: ...


class ThreeInputFunction[**Arguments](Protocol):
    """The type of a function of (preds_a, preds_b, target), or of (preds, target, groups)."""

    @overload
    def __call__(
        self,
        first_input: Any,
        second_input: Any,
        third_input: Any,
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Any: ...
    @overload
    def __call__(
        self, first_input: Any, second_input: Any, third_input: Any, /, *args: Any, **kwargs: Any
    ) -> Any: ...


class _MetricCache(threading.local):
    """One thread's metrics by class, device and arguments. The oldest is evicted first."""

    def __init__(self) -> None:
        self.metrics: dict[Hashable, ClassificationMetric] = {}


_CACHE = _MetricCache()


def create_function[**Arguments](metric_class: Callable[Arguments, Any]) -> Function[Arguments]:
    """Return the function of a metric class whose `update` takes (preds, target)."""
    return cast("Function[Arguments]", _create_function(metric_class))


def create_three_input_function[**Arguments](
    metric_class: Callable[Arguments, Any],
) -> ThreeInputFunction[Arguments]:
    """Return the function of a metric class whose `update` has three required arguments."""
    return cast("ThreeInputFunction[Arguments]", _create_function(metric_class))


def _create_function(metric_class: Any) -> Callable[..., Any]:
    """Return a function that evaluates `metric_class` on one batch.

    Its parameters are the required parameters of `update`, then those of the constructor, and then
    the optional parameters of `update`, which are keyword-only.
    """
    _, *update_parameters = inspect.signature(metric_class.update).parameters.values()
    batch_parameters = [
        parameter
        for parameter in update_parameters
        if parameter.kind is not parameter.VAR_POSITIONAL
    ]
    required_names = [
        parameter.name for parameter in batch_parameters if parameter.default is parameter.empty
    ]
    optional_names = [parameter.name for parameter in batch_parameters[len(required_names) :]]
    required_count = len(required_names)

    def evaluate_metric(*args: Any, **options: Any) -> Any:
        if is_compiling():
            return call_outside_compiler(evaluate_metric, *args, **options)
        batch = args[:required_count]
        if len(batch) < required_count:
            batch += _pop_required_arguments(evaluate_metric, required_names[len(batch) :], options)
        optional_values = {name: options.pop(name, None) for name in optional_names}
        metric = _get_metric(metric_class, args[required_count:], options, _get_device(batch))
        value = metric.forward(*batch, **optional_values)
        metric._handle.batch_value = None  # The cached metric must not keep the result alive.
        return value

    evaluate_metric.__name__ = evaluate_metric.__qualname__ = to_snake_case(metric_class.__name__)
    evaluate_metric.__module__ = __package__
    # Use the docstring of the class, without its examples.
    evaluate_metric.__doc__ = re.sub(
        r"\n *>>> .*", "", inspect.getdoc(metric_class) or "", flags=re.DOTALL
    )
    keyword_only_parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in batch_parameters[required_count:]
    ]
    parameters = [
        *batch_parameters[:required_count],
        *get_constructor_parameters(metric_class),
        *keyword_only_parameters,
    ]
    vars(evaluate_metric)["__signature__"] = inspect.Signature(parameters)
    return evaluate_metric


def evaluate_batch(metric_class: Any, arguments: dict[str, Any]) -> Any:
    """Return the value of a metric on one batch.

    Args:
        metric_class: The metric's class.
        arguments: `preds`, `target`, any `groups`, and the arguments of the constructor.
    """
    if is_compiling():
        return call_outside_compiler(evaluate_batch, metric_class, arguments)
    options = dict(arguments)
    batch = tuple(options.pop(name) for name in ("preds", "target", "groups") if name in options)
    metric = _get_metric(metric_class, (), options, _get_device(batch))
    value = metric.forward(*batch)
    metric._handle.batch_value = None  # The cached metric must not keep the result alive.
    return value


def _get_metric(
    metric_class: Any, args: tuple[Any, ...], options: dict[str, Any], device: Any
) -> Any:
    """Return this thread's cached `metric_class(*args, **options)` on `device`, or create it."""
    values = (*args, *options.values())
    if not _PRIMITIVE_TYPES.issuperset(types := tuple(map(type, values))):
        values = tuple(map(_to_cache_key, values))
    # The key includes `types` because equal values such as 1, 1.0 and True are validated
    # differently.
    key, cache = (metric_class, device, values, types, *options), _CACHE.metrics
    if (metric := cache.get(key)) is None:
        if unsupported_names := sorted(_STATE_ARGUMENTS & options.keys() - {"validate_args"}):
            raise TypeError(
                f"A function keeps no state, so it takes no `{'`, `'.join(unsupported_names)}`."
            )
        metric = metric_class(*args, **options)
        # `ByGroup.__new__` returns a collection if its argument `metric` is a collection.
        if not isinstance(metric, ClassificationMetric):
            raise TypeError(
                f"`metric` must be a single metric, but got a collection: {type(metric).__name__}."
            )
        metric._attach_state(FunctionalState(metric._statistics, device))
        if len(cache) >= _MAX_CACHED_METRICS:
            del cache[next(iter(cache))]
        cache[key] = metric
    return metric


def _to_cache_key(value: Any) -> Hashable:
    """Return a hashable key for a constructor argument.

    For a `value` that cannot be cached, it is a new `object()`, which causes a cache miss.
    """
    if isinstance(value, ClassificationMetric):
        # `_formula_settings` is None if the settings may not determine the metric's result.
        return value._formula_settings or object()
    if isinstance(value, Iterator):  # Hashing its contents would consume it.
        return object()
    key: Hashable = freeze_value(value)
    return key


def _get_device(batch: tuple[Any, ...]) -> torch.device:
    """Return the device of the first tensor or `LazyLogits` in `batch`, or else the CPU."""
    for value in batch:
        if isinstance(value, Tensor):
            return CPU if value.is_cpu else value.device
        if isinstance(value, LazyLogits):
            return value.device
    return CPU


def _pop_required_arguments(
    function: Any, names: list[str], options: dict[str, Any]
) -> tuple[Any, ...]:
    """Remove and return the `options` called `names`, or raise a `TypeError` if one is missing."""
    if missing_names := [name for name in names if name not in options]:
        raise TypeError(f"`{function.__name__}` needs `{'`, `'.join(missing_names)}`.")
    return tuple(map(options.pop, names))


def get_constructor_parameters(metric_class: type) -> list[inspect.Parameter]:
    """Return the constructor's parameters, with `**options` expanded from the base classes."""
    parameters_by_name: dict[str, inspect.Parameter] = {}
    accepted_names: set[str] | None = None
    for base in metric_class.__mro__[: metric_class.__mro__.index(ClassificationMetric) + 1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named_parameters = [
            parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD
        ]
        parameters_by_name |= {
            parameter.name: parameter
            for parameter in named_parameters
            if parameter.name not in parameters_by_name
            and (accepted_names is None or parameter.name in accepted_names)
        }
        # Of its base classes' parameters, the most derived `__init__` accepts only the keys of the
        # `TypedDict` in its `**options: Unpack[...]`.
        if accepted_names is None:
            options_types = (
                get_args(parameters[-1].annotation)
                if len(named_parameters) < len(parameters)
                else ()
            )
            accepted_names = {
                name for options_type in options_types for name in options_type.__optional_keys__
            }
    return [
        parameter for name, parameter in parameters_by_name.items() if name not in _STATE_ARGUMENTS
    ]


def to_snake_case(name: str) -> str:
    # Each of these is one word, as in `mcnemar_test`.
    for compound_word in ("McNemar", "DeLong", "FBeta"):
        name = name.replace(compound_word, compound_word.capitalize())
    # A word starts at an uppercase letter that follows a lowercase letter or a digit (`F1Score`),
    # or that ends a run of uppercase letters and precedes a lowercase one (`DETCurve`).
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()

"""Record a metric's constructor arguments, and apply or reject a later assignment to one.

A *setting* is a constructor argument that is recorded in `metric.settings`.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, get_args

from torch_clfmetrics.base.settings import Settings, freeze_value
from torch_clfmetrics.compat.torch import get_submodules
from torch_clfmetrics.compat.torchmetrics.collection import SYNC_OPTIONS
from torch_clfmetrics.compat.torchmetrics.entries import add_entries

# torchmetrics' own options are not settings: they are plain attributes that are read at each use.
_NON_SETTING_OPTIONS = {
    *SYNC_OPTIONS,
    "distributed_available_fn",
    "compute_with_cache",
    "validate_args",
}


@cache
def _inspect_parameters(init: Callable[..., None]) -> tuple[dict[str, Any], set[str]]:
    """Return the default of each named parameter of `init`, and all keywords that it accepts."""
    _, *parameters = inspect.signature(init).parameters.values()
    has_options = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    named_parameters = parameters[:-1] if has_options else parameters
    defaults = {parameter.name: parameter.default for parameter in named_parameters}
    accepted_names = set(defaults)
    # `**options` is annotated as `Unpack[...]` of a `TypedDict`, whose keys are accepted too.
    for options_type in get_args(parameters[-1].annotation) if has_options else ():
        accepted_names |= options_type.__optional_keys__
    return defaults, accepted_names


def record_init_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap an `__init__`, so that the outermost one in a call chain sets `metric.settings`.

    Every `__init__` in the chain records its named arguments with their defaults, because a base
    class may declare a parameter that a subclass only forwards in `**options`.
    """

    @wraps(init)
    def init_and_record(metric: Any, /, *args: Any, **kwargs: Any) -> None:
        defaults, accepted_names = _inspect_parameters(init)
        attributes = vars(metric)
        is_outermost = "_recorded_arguments" not in attributes
        recorded_arguments = attributes.setdefault("_recorded_arguments", {})
        positional_arguments = dict(zip(defaults, args, strict=False))
        keyword_arguments = {name: value for name, value in kwargs.items() if name in defaults}
        for name, value in (defaults | positional_arguments | keyword_arguments).items():
            recorded_arguments.setdefault(name, value)
        init(metric, *args, **kwargs)
        if is_outermost:
            del attributes["_recorded_arguments"]
            setting_names = sorted(
                (accepted_names & recorded_arguments.keys()) - _NON_SETTING_OPTIONS
            )
            attributes["settings"] = Settings(
                type(metric), {name: recorded_arguments[name] for name in setting_names}
            )
            if _is_rebuildable(type(metric)):
                # Metrics with equal `_formula_settings` share the compiled trace of `evaluate`.
                attributes["_formula_settings"] = metric.settings
            # An assignment to any of `_argument_names` goes through `change_setting`.
            argument_names = recorded_arguments.keys() - _NON_SETTING_OPTIONS
            attributes["_argument_names"] = metric._argument_names | argument_names

    vars(init_and_record)["records_arguments"] = True
    return init_and_record


def change_setting(metric: Any, name: str, value: Any) -> None:
    """Change `metric` as if it had been built with `name=value`, or raise an `AttributeError`."""
    cls, state = type(metric), vars(metric).get("_state")
    if name in metric.settings and metric.settings[name] == freeze_value(value):
        return
    advice = f"Build a new {cls.__name__} with `{name}={value!r:.100}`."
    # `_is_template` marks the copy of a metric that `ByGroup` or `Compare` holds and evaluates.
    is_changeable = name in metric.settings and not metric._is_template and _is_rebuildable(cls)
    if not is_changeable or state is None:
        raise AttributeError(f"`{name}` is read-only after construction. {advice}")
    rebuilt_metric = cls(**metric._get_init_arguments() | {name: value})
    keeps_state = (
        rebuilt_metric._statistics == metric._statistics
        and rebuilt_metric.compute_on_cpu == metric.compute_on_cpu
    )
    if not keeps_state and (state.shared or not state.is_empty):
        reason = "shares its state with a collection" if state.shared else "has already seen rows"
        raise AttributeError(
            f"`{name}` determines which statistics are accumulated, and this {cls.__name__} "
            f"{reason}. {advice}"
        )
    _copy_derived_attributes(rebuilt_metric, metric)
    if keeps_state:
        metric._replace_statistics(*rebuilt_metric._statistics)
    else:
        metric._attach_state(rebuilt_metric.to(state.device)._state)
    metric._clear_cached_values()
    # Rebuild the submodules that log the value's entries, whose number may have changed.
    if get_submodules(metric).pop("_entries", None) is not None or state.shared:
        add_entries(metric)


def _is_rebuildable(cls: Any) -> bool:
    """Return whether `cls` can be constructed from `settings` alone.

    It cannot if a user's subclass defines `__init__`, whose arguments are not recorded.
    """
    return hasattr(cls.__init__, "records_arguments")


def _copy_derived_attributes(source: Any, destination: Any) -> None:
    """Give `destination` every attribute that `source` has derived from its arguments."""
    attributes = source._get_constructor_attributes()
    # `class_names` is assigned by the user instead of being derived, so it is never removed.
    for name in (
        destination._get_constructor_attributes().keys() - attributes.keys() - {"class_names"}
    ):
        # `source` uses the class attribute, so remove the instance attribute that shadows it.
        if hasattr(type(destination), name):
            del vars(destination)[name]
    vars(destination).update(attributes)

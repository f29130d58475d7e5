"""Validate and convert constructor arguments, so that an invalid one raises at construction."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# The maximum number of classes, thresholds or groups that Python code iterates over.
MAX_LIST_LENGTH = 2**24


def validate_choice[Choice](name: str, value: Choice, choices: Sequence[object]) -> Choice:
    """Return `value`, or raise a `ValueError` for the parameter `name` if it is not a choice."""
    if value not in choices:
        expected = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {expected}, but got {value!r}.")
    return value


def validate_integer(name: str, value: Any, minimum: float, maximum: float = math.inf) -> int:
    """Validate that the parameter `name` is an integer of any type in [minimum, maximum].

    Returns:
        `value` as an `int`.
    """
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not minimum <= number <= maximum:
        raise ValueError(
            f"`{name}` must be an integer {_describe_range(minimum, maximum)}, but got {value!r}."
        )
    return number


def validate_float(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """Validate that the parameter `name` is a real number of any type in [minimum, maximum].

    Returns:
        `value` as a `float`.
    """
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not minimum <= number <= maximum:
        raise ValueError(
            f"`{name}` must be a number {_describe_range(minimum, maximum)}, but got {value!r}."
        )
    return number


def validate_confidence_level(level: Any) -> float:
    """Return `level` as a `float`, or raise a `ValueError` if it is not in (0, 1)."""
    if validate_float("level", level, 0, 1) in (0, 1):
        raise ValueError(f"`level` must be strictly between 0 and 1, but got {level}.")
    return float(level)


def convert_to_list(name: str, values: Any) -> list[Any]:
    """Convert the parameter `name` from a sequence, an array, a tensor or a scalar to a list."""
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str)
    if not getattr(values, "ndim", is_sequence):  # A scalar, or an array without axes.
        return [values.tolist() if hasattr(values, "tolist") else values]
    if len(values) > MAX_LIST_LENGTH:
        raise ValueError(
            f"`{name}` must have at most {MAX_LIST_LENGTH:,} entries, but got {len(values):,}."
        )
    return list(values.tolist() if hasattr(values, "tolist") else values)


def validate_names(parameter_name: str, names: Any) -> tuple[str, ...]:
    """Return the result of `convert_to_names` as a tuple, with duplicate names made unique."""
    return _make_names_unique(convert_to_names(parameter_name, names))


def convert_to_names(parameter_name: str, names: Any) -> list[str]:
    """Convert names to a list of strings, ordered by index.

    Args:
        parameter_name: The parameter's name, for the error message.
        names: An ordered iterable, or a mapping between indices and names in either direction,
            such as `id2label` or `class_to_idx`.

    Raises:
        ValueError: If `names` has another type, or its indices are not 0 to `len(names) - 1`.
    """
    if isinstance(names, Mapping):
        indices = list(map(str, range(len(names))))
        # Try the keys as the indices, and then the values.
        for pairs in (names.items(), zip(names.values(), names, strict=True)):
            names_by_index = {str(index): str(name) for index, name in pairs}
            if names_by_index.keys() == set(indices):
                return [names_by_index[index] for index in indices]
    elif isinstance(names, Iterable) and not isinstance(names, str | set | frozenset):
        sequence = names if isinstance(names, Sequence) or hasattr(names, "ndim") else [*names]
        return list(map(str, convert_to_list(parameter_name, sequence)))
    raise ValueError(
        f"`{parameter_name}` must be a list of names, or a dict between the indices from 0 "
        f"and names, but got {names!r:.200}."
    )


def _make_names_unique(names: list[str]) -> tuple[str, ...]:
    """Append its index to each duplicate name. ImageNet, for example, has two "crane" classes."""
    while len(counts := Counter(names)) < len(names):
        names = [
            f"{name}_{index}" if counts[name] > 1 else name for index, name in enumerate(names)
        ]
    return tuple(names)


def _describe_range(minimum: float, maximum: float) -> str:
    """Describe the valid range, as the words that follow "must be a number" in an error."""
    if isinstance(maximum, int) and maximum >= 2**63 - 1:  # The largest int64.
        return "of at most 64 bits"
    if maximum < math.inf:
        return f"from {minimum} to {maximum}"
    return f"of {minimum} or more" if minimum > -math.inf else "other than NaN"

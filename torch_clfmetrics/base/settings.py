"""A metric's arguments, as one immutable and hashable value."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class FrozenDict(Mapping[Any, Any]):
    """An immutable dict. Lists, arrays and tensors among its values become nested tuples."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        self._items = {key: freeze_value(value) for key, value in items.items()}

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling creates new NaN objects, which `__init__` replaces with `math.nan` again.
        return FrozenDict, (self._items,)


class Settings(FrozenDict):
    """A metric's class and its arguments by name.

    Two metrics with equal settings compute the same value from the same rows.
    """

    def __init__(self, metric_class: type, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self._metric_class = metric_class

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._metric_class, super().__hash__()))

    def __repr__(self) -> str:
        return f"Settings({self._metric_class.__name__}, {self._items})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self._metric_class, self._items)


def freeze_value(value: Any) -> Any:
    """Convert an argument to a hashable form, which is equal for equal arguments."""
    if isinstance(value, float):
        # Containers compare NaN by identity, so every NaN becomes the one object `math.nan`.
        return value if value == value else math.nan
    if value is None or isinstance(value, str | int | FrozenDict):
        return value
    # An argument may itself be a metric, such as the one that `ByGroup` wraps.
    if isinstance(settings := getattr(value, "settings", None), Settings):
        return settings
    if hasattr(value, "tolist"):
        return freeze_value(value.tolist())
    if isinstance(value, Mapping):
        return FrozenDict(value)
    return tuple(map(freeze_value, value)) if isinstance(value, Iterable) else value

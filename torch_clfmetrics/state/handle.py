"""How a state refers to the metrics that read it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch_clfmetrics.statistics.base import Statistic


@dataclass(eq=False)
class MetricHandle:
    """The cache key of a metric that reads a state.

    The metric itself cannot be the key, because its `==` returns a composed metric.
    """

    name: str
    """The metric's class name, for messages."""
    batch_value: Any = None
    """The result of the last `forward` since the reset."""


class HasFormula(Protocol):
    """The part of a metric that `state/` uses.

    `metrics.base.ClassificationMetric` and its base class `StatefulMetric` document each attribute.
    """

    on_invalid: Literal["raise", "skip"]
    _handle: MetricHandle
    _statistics: tuple[Statistic[Any], ...]
    _traceable: bool
    _formula_settings: Hashable

    def evaluate(self, view: Any) -> Any: ...

    def _check_value(self, view: Any, value: Any) -> None: ...

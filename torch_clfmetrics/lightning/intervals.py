"""The bounds of confidence intervals, as values that an Evaluator logs with the others."""

from collections.abc import Mapping
from typing import Any

from torch_clfmetrics.base.arguments import validate_confidence_level
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.lightning import keys
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.collection import MetricCollection


class IntervalLogger:
    """Computes the intervals that an Evaluator logs.

    Args:
        members: The Evaluator's metrics by name.
        intervals: The names of the metrics whose intervals to log, or True for all that have one.
        level: The confidence level.
        independent: As for `ClassificationMetric.interval`.
    """

    def __init__(
        self,
        members: Mapping[str, Any],
        intervals: keys.KeySelection,
        level: float,
        independent: bool,
    ) -> None:
        names = [
            name for name, metric in members.items() if isinstance(metric, ClassificationMetric)
        ]
        self._logs_all_intervals = intervals is True
        if not self._logs_all_intervals:
            names = keys.validate_selection("intervals", intervals, names)
        # The value of a paired test of two models already includes its bounds.
        self._names = [name for name in names if not members[name]._compares_two_models]
        self._level, self._independent = validate_confidence_level(level), independent
        bound_keys = [key for name in self._names for key in _get_bound_keys(name)]
        if duplicates := [key for key in bound_keys if key in members]:
            raise ValueError(
                f"`intervals` logs the keys {duplicates}, which `metrics` also has. Rename those "
                "members."
            )

    def compute_bounds(self, metrics: Any) -> list[tuple[str, str, Any]]:
        """Return (key, member name, value) for each bound of the metric or collection `metrics`.

        Every rank must call this method, because it runs collectives.
        """
        return [
            (key, name, bound)
            for name, bounds in self._compute_intervals(metrics).items()
            for key, bound in zip(_get_bound_keys(name), bounds, strict=True)
        ]

    def _compute_intervals(self, metrics: Any) -> Mapping[str, Interval]:
        level, independent = self._level, self._independent
        if self._logs_all_intervals and isinstance(metrics, MetricCollection):
            return keys.strip_stage_prefixes(metrics.interval(level, independent=independent))
        members = keys.get_members(metrics)
        return {
            name: members[name].interval(level, independent=independent) for name in self._names
        }


def _get_bound_keys(name: str) -> list[str]:
    """Return the keys of the bounds of the metric `name`, such as "f1_low" and "f1_high"."""
    return [f"{name}_{field}" for field in Interval._fields]

"""The collection that `ByGroup` returns for a collection or a `ClassificationReport`."""

from collections.abc import Callable
from typing import Any

from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.metrics.base import ClassificationMetric, Values
from torch_clfmetrics.metrics.collection import MetricCollection


class GroupedCollection(MetricCollection):
    """A collection with a `ByGroup` of each original member, under the same keys.

    As in `ByGroup`, `groups` is the third argument of `update` and `forward`.
    """

    @classmethod
    def _wrap_members(
        cls, metrics: Any, wrap_member: Callable[[Any], ClassificationMetric], reduces_groups: bool
    ) -> "GroupedCollection":
        """Wrap each member of `metrics`.

        Args:
            metrics: The original collection.
            wrap_member: Returns the `ByGroup` of one member.
            reduces_groups: Whether that `ByGroup` reduces the groups' values to one.

        Raises:
            TypeError, ValueError: If `wrap_member` rejects a member, which then cannot be evaluated
                per group. The message starts with that member's key.
        """
        members = {}
        for key, metric in metrics.items(keep_base=True):
            # Only a `ClassificationReport` sets the `_logging_advice` of its members to None.
            is_report_member = getattr(metric, "_logging_advice", "") is None
            if (
                reduces_groups
                and is_report_member
                and metric._output in (OutputType.TABLE, OutputType.CURVE)
            ):
                continue  # Omit a report's confusion matrix and curves, which are not reduced.
            try:
                members[key] = wrap_member(metric)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{key!r} cannot be evaluated by group. {error}") from None
        class_names = getattr(metrics, "class_names", None)
        return cls(members, prefix=metrics.prefix, postfix=metrics.postfix, class_names=class_names)

    def update(  # type: ignore[override]
        self,
        preds: Values,
        target: Values,
        groups: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> None:
        """Add a batch to every member. If this raises, no member has changed."""
        super().update(preds, target, sample_weight, groups, clusters)

    def forward(  # type: ignore[override]
        self,
        preds: Values,
        target: Values,
        groups: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> dict[str, Any]:
        """Add a batch, and return each member's value on that batch alone, except for curves."""
        return super().forward(preds, target, sample_weight, groups, clusters)

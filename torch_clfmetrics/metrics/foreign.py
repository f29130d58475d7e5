"""Update the *foreign* members of a collection: those that keep their own state.

Examples are a metric from another library, and one that overrides `update`, `forward` or `reset`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torchmetrics import Metric

from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.compat.lightning.log_keys import is_library_metric
from torch_clfmetrics.compat.torchmetrics.collection import filter_update_keywords
from torch_clfmetrics.compat.torchmetrics.rollback import run_with_rollback
from torch_clfmetrics.distributed.coordinator import RowSelection
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.metric_state import MetricState


class ForeignUpdate:
    """One batch's update of the foreign members, which is atomic with that of the shared state.

    Args:
        members: The foreign members by name.
        keywords: The additional keyword arguments of the collection's `update`.

    Attributes:
        values: After `run`, the result of each member's call, by the member's `id`.
    """

    def __init__(self, members: Mapping[str, Metric], keywords: dict[str, Any]) -> None:
        self._members, self._keywords = members, keywords
        self.values: dict[int, Any] = {}

    def run(
        self,
        state: MetricState,
        inputs: BatchInputs,
        selection: RowSelection | None,
        evaluators: Sequence[FormulaEvaluator] | None,
        ranks: Ranks | None,
    ) -> dict[MetricHandle, Any]:
        """Call `state.update`, and update the foreign members just before it commits.

        The foreign members are rolled back if the commit does not happen. `MetricState.update`
        describes the arguments and the result.
        """
        update_members = partial(self._update_members, inputs, evaluate=evaluators is not None)
        update = partial(state.update, (inputs,), selection, evaluators, ranks, update_members)
        previous_update_count = state.update_count
        # A commit increments `update_count`, so the callback returns whether it has happened.
        return run_with_rollback(
            self._members.values(), update, lambda: state.update_count > previous_update_count
        )

    def _update_members(self, inputs: BatchInputs, evaluate: bool) -> None:
        """Update each member with the keyword arguments that it accepts.

        If `evaluate` is true, this calls the member's `forward` instead of its `update`.
        """
        available_keywords = {
            "sample_weight": inputs.sample_weight,
            "groups": inputs.groups,
            "clusters": inputs.clusters,
            **self._keywords,
        }
        available_keywords = {
            name: value for name, value in available_keywords.items() if value is not None
        }
        keywords_by_member = {}
        for name, metric in self._members.items():
            keywords_by_member[name] = filter_update_keywords(metric, available_keywords)
            _validate_member(name, metric, inputs, keywords_by_member[name])
        used_keywords = {
            keyword for keywords in keywords_by_member.values() for keyword in keywords
        }
        if unused_keywords := [
            keyword for keyword in self._keywords if keyword not in used_keywords
        ]:
            raise TypeError(f"No member of the collection takes `{'`, `'.join(unused_keywords)}`.")
        for name, metric in self._members.items():
            method = metric if evaluate else metric.update
            self.values[id(metric)] = method(
                inputs.preds, inputs.target, **keywords_by_member[name]
            )


def _validate_member(
    name: str, metric: Metric, inputs: BatchInputs, keywords: Mapping[str, Any]
) -> None:
    """Raise a `TypeError` if the member `metric`, whose key is `name`, cannot take `inputs`.

    `keywords` are the keyword arguments of this update that the member accepts.
    """
    if getattr(metric, "_compares_two_models", False):
        raise TypeError(
            f"The member {name!r} takes two models' outputs, but a collection passes only one "
            "`preds`. Update it outside this collection."
        )
    if not is_library_metric(metric) and LazyLogits in (type(inputs.preds), type(inputs.target)):
        raise TypeError(
            f"The member {name!r} has its own `update`, which does not support LazyLogits. "
            "Update it outside this collection, with `preds.materialize()`."
        )
    if inputs.sample_weight is not None and "sample_weight" not in keywords:
        raise TypeError(
            f"The member {name!r} takes no `sample_weight`, so its value would ignore the "
            "weights. Update it outside this collection."
        )

"""The code path that `update` and `forward` of every metric and collection take to the state."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_compiling
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.batch.group_names import contains_group_names, encode_group_names
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.compat.lightning.loops import get_current_batches
from torch_clfmetrics.compat.torch import call_outside_compiler
from torch_clfmetrics.metrics.foreign import ForeignUpdate
from torch_clfmetrics.state.evaluation import FormulaEvaluator
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.metric_state import MetricState


class StateOwner(Protocol):
    """A metric or a collection, as `dispatch_batch` uses it."""

    _state: MetricState
    _is_collection: bool

    @property
    def _accepts_clusters(self) -> bool:
        """Whether the metric, or any member of the collection, has `clustered=True`.

        This can differ from `MetricState.clustered`: with `multidim_average="samplewise"`, such a
        metric accepts `clusters`, although its state is not clustered.
        """

    def _require_own_state(self, method_name: str) -> None:
        """Raise if the state belongs to a collection other than `self`.

        `method_name` is the method that was called, for the error message.
        """

    def _get_group_name_lists(self) -> Collection[Sequence[str]]:
        """Return the distinct `group_names` of the metrics."""

    def _passes_clusters_to_members(self) -> bool:
        """Return whether `clusters` is passed on to a member that keeps its own state."""

    def _get_ranks(self) -> Ranks | None:
        """Return the ranks that `compute` syncs with, or None."""

    def _prepare_forward(self) -> tuple[Sequence[FormulaEvaluator], Ranks | None]:
        """Return the evaluators that `forward` runs, and the ranks that it syncs with, or None."""

    def _finish_forward(self, values: dict[MetricHandle, Any], foreign_update: Any) -> Any:
        """Return the result of `forward`, given the batch values and any `ForeignUpdate`."""


def dispatch_batch(
    owner: StateOwner,
    model_inputs: Sequence[BatchInputs],
    evaluate: bool = False,
    foreign_update: ForeignUpdate | None = None,
) -> Any:
    """Add a batch to the state of `owner`. If this raises, the state is unchanged.

    Args:
        owner: The metric or collection that was called.
        model_inputs: The batch of each model: two for a test of two models, and otherwise one.
        evaluate: Whether to evaluate the batch alone, as `forward` does.
        foreign_update: The update of a collection's *foreign* members, which keep their own state,
            or None.

    Returns:
        The result of `forward` if `evaluate` is true, and otherwise None.
    """
    if is_compiling():
        return call_outside_compiler(dispatch_batch, owner, model_inputs, evaluate, foreign_update)
    state, inputs = owner._state, model_inputs[0]
    # Only the collection that currently owns a shared state may update it. A state is superseded
    # once a member has moved to another state.
    if state.shared is not owner._is_collection or state.is_superseded:
        owner._require_own_state("forward" if evaluate else "update")
    if inputs.groups is not None and contains_group_names(inputs.groups):
        groups = encode_group_names(inputs.groups, owner._get_group_name_lists())
        inputs = inputs._replace(groups=groups)
        model_inputs = (inputs,)
    if inputs.clusters is not None and not (
        state.clustered or owner._accepts_clusters or owner._passes_clusters_to_members()
    ):
        raise ValueError(
            "`clusters` needs a metric that was built with `clustered=True`, but this one has "
            "`clustered=False`. Its intervals would treat the rows as independent."
        )
    evaluators, step_ranks = owner._prepare_forward() if evaluate else (None, None)
    with state.lock:
        if state.synced:
            raise TorchMetricsUserError("A synced metric cannot be updated. Call `unsync` first.")
        if state.moves_to_next_batch_device and isinstance(inputs.preds, Tensor | LazyLogits):
            state.move_to(inputs.preds.device)
            state.moves_to_next_batch_device = False
        row_selection = None
        if state.coordinator.may_have_process_group:
            row_selection = state.coordinator.select_rows(
                model_inputs, state.accumulators, owner._get_ranks, get_current_batches
            )
        if foreign_update is None:
            values = state.update(model_inputs, row_selection, evaluators, step_ranks)
        else:
            values = foreign_update.run(state, inputs, row_selection, evaluators, step_ranks)
    return owner._finish_forward(values, foreign_update) if evaluate else None

"""Restore metrics after a failure in code that changes them non-atomically."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from torch_clfmetrics.state.metric_state import MetricState
from torch_clfmetrics.state.transaction import Transaction


def run_with_rollback[Result](
    modules: Iterable[Module],
    operation: Callable[[], Result],
    is_committed: Callable[[], bool] = lambda: False,
) -> Result:
    """Call `operation`, and restore every metric in `modules` if it raises.

    Args:
        modules: Metrics, or modules that contain some.
        operation: Changes those metrics.
        is_committed: Called after an exception. If it returns True, the changes are kept.

    Returns:
        The result of `operation`.
    """
    rollback = create_rollback(modules)
    try:
        return operation()
    except BaseException:
        if not is_committed():
            rollback.commit()
        raise


def create_rollback(modules: Iterable[Module]) -> Transaction:
    """Return the writes that restore every metric in `modules` to its current state."""
    submodules = (submodule for module in modules for submodule in module.modules())
    metrics = [submodule for submodule in submodules if isinstance(submodule, Metric)]
    # Only this library's metrics hold a `MetricState`, which several of them may share.
    state_attributes = (vars(metric).get("_state") for metric in metrics)
    states = {state for state in state_attributes if isinstance(state, MetricState)}
    rollback = Transaction(state.create_rollback() for state in states)
    for metric in metrics:
        rollback.append(partial(vars(metric).update, _snapshot_attributes(metric)))
    return rollback


def _snapshot_attributes(metric: Metric) -> dict[str, Any]:
    """Return all attributes of `metric`, with copies of the states that `add_state` registered.

    The other attributes are included by reference, because torchmetrics' `forward` reassigns some
    of them, such as `_update_count`.
    """
    attributes = dict(vars(metric))
    for name in attributes.keys() & metric._defaults.keys():
        value = attributes[name]
        attributes[name] = value.clone() if isinstance(value, Tensor) else list(value)
    return attributes

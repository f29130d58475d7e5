"""Keep a metric's rows during the `forward` of torchmetrics' `MinMaxMetric` and `BootStrapper`.

That method updates the wrapper, resets it, and updates and computes it again for the batch's value.
It then restores the wrapper's own states, but not the wrapped metrics, which keep only that batch.
To prevent that, a wrapped metric takes a snapshot before this *temporary reset*, and restores the
snapshot after the `compute` that follows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torchmetrics import Metric
from torchmetrics.wrappers import BootStrapper, MinMaxMetric

from torch_clfmetrics.compat.torchmetrics.rollback import create_rollback
from torch_clfmetrics.state.transaction import Transaction


def is_temporary_reset(frame: FrameType | None) -> bool:
    """Return whether the `reset` that runs in `frame` comes from a wrapper's `forward`.

    Only `MinMaxMetric` and `BootStrapper` count as wrappers here.
    """
    # Skip the frames of the metric's and the wrappers' own `reset` methods.
    while frame is not None and frame.f_code.co_name == "reset":
        frame = frame.f_back
    return (
        frame is not None
        and frame.f_code is Metric._forward_full_state_update.__code__
        and isinstance(frame.f_locals["self"], BootStrapper | MinMaxMetric)
    )


def restore_after_compute(metric: Metric) -> None:
    """Make the next `compute` of `metric` end by restoring its current state and attributes."""
    if not isinstance(metric.compute, _RestoringCompute):
        vars(metric)["compute"] = _RestoringCompute(metric.compute, create_rollback([metric]))


@dataclass
class _RestoringCompute:
    """Replaces `compute` for one call, after which `rollback` restores the metric."""

    compute: Callable[[], Any]
    rollback: Transaction

    def __call__(self) -> Any:
        try:
            return self.compute()
        finally:
            self.rollback.commit()

"""Build a `Trial`, which is a unit of timed work, from a metric or an adapter of one.

An `adapter` is any object with `update`, `compute` and `reset` methods.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import Trial

Batch = tuple[Tensor, ...]
"""The positional arguments of one `update` call, such as (preds, target)."""


@dataclass(frozen=True)
class MetricAdapter:
    """One interface for any library's metrics, with the conversions that a user would write."""

    update: Callable[..., Any]
    compute: Callable[[], Any]
    metrics: Sequence[Any]
    """The underlying stateful objects, which `reset` resets."""
    forward: Callable[..., Any] | None = None

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()


def run_updates(adapter: Any, batches: Iterable[Batch]) -> None:
    for batch in batches:
        adapter.update(*batch)


def build_epoch_trial(adapter: Any, batches: Sequence[Batch]) -> Trial:
    """Build a trial that times all updates and the final `compute`."""

    def run_epoch(epoch_batches: Iterable[Batch] = batches) -> Any:
        run_updates(adapter, epoch_batches)
        return adapter.compute()

    def run_on_clones() -> Any:
        """Clone each batch, like a new model output, so that retained batches count as memory."""
        return run_epoch(tuple(map(torch.clone, batch)) for batch in batches)

    return Trial(run_epoch, prepare=adapter.reset, run_for_memory=run_on_clones)


def build_compute_trial(adapter: Any, batches: Sequence[Batch]) -> Trial:
    """Build a trial that times the first `compute` after an epoch's updates."""

    def accumulate_epoch() -> None:
        adapter.reset()
        run_updates(adapter, batches)

    return Trial(adapter.compute, prepare=accumulate_epoch)


def build_update_trial(adapter: Any, batches: Sequence[Batch]) -> Trial:
    """Build a trial that times one steady-state `update`, for a metric with fixed-size state."""
    update, batch_iterator = adapter.update, cycle(batches)

    def compute_epoch_value() -> Any:
        adapter.reset()
        return build_epoch_trial(adapter, batches).run()

    return Trial(lambda: update(*next(batch_iterator)), get_value=compute_epoch_value)


def build_forward_trial(metric: Any, batches: Sequence[Batch]) -> Trial:
    """Build a trial that times one steady-state `forward`, for a metric with fixed-size state."""
    batch_iterator = cycle(batches)
    return Trial(
        lambda: metric(*next(batch_iterator)),
        get_value=lambda: [metric(*batch) for batch in batches],
    )


def build_read_trials(batches: Sequence[Batch], whole_epoch: bool = False) -> dict[str, Trial]:
    """Build trials that only read the input once, as a lower bound on a metric's time.

    There is one trial per reduction, because the fastest depends on the dtype, layout and device.

    Args:
        batches: The input batches.
        whole_epoch: Whether a run reads all batches instead of one.

    Returns:
        The trials by name.
    """

    def build_read_trial(reduce_tensor: Callable[[Tensor], Tensor]) -> Trial:
        # `sum` concatenates the batches' tuples into one tuple of all tensors.
        batch_iterator = cycle([sum(batches, ())] if whole_epoch else batches)
        return Trial(lambda: [reduce_tensor(tensor) for tensor in next(batch_iterator)])

    return {
        "read by sum": build_read_trial(torch.sum),
        "read by maximum": build_read_trial(torch.amax),
    }

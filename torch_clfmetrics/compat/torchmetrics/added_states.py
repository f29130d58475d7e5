"""Reset, move, merge and sync the states that a subclass registers with `add_state`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_mean
from torchmetrics.utilities.distributed import gather_all_tensors

STATE_NAMES = ("signature", "totals", "rows")
"""The states that every metric of this library registers, and their keys in a state dict.

They hold the encoded settings, the fixed-size sums and the stored rows, respectively. An *added*
state is any other one.
"""


def get_added_states(metric: Metric) -> dict[str, Any]:
    """Return the current value of each state other than `STATE_NAMES`."""
    return {name: getattr(metric, name) for name in metric._defaults if name not in STATE_NAMES}


def reset_added_states(metric: Metric) -> None:
    if len(metric._defaults) == len(STATE_NAMES):  # Most metrics add no state.
        return
    for name, value in get_added_states(metric).items():
        default = metric._defaults[name]
        vars(metric)[name] = default.clone().to(value.device) if isinstance(default, Tensor) else []


def move_added_states(metric: Metric) -> None:
    """Move the added states to the device of `metric`."""
    for name, value in get_added_states(metric).items():
        vars(metric)[name] = (
            value.to(metric.device)
            if isinstance(value, Tensor)
            else [tensor.to(metric.device) for tensor in value]
        )


def combine_added_states(
    metric: Metric, incoming_states: Mapping[str, Any], local_count: int, incoming_count: int
) -> dict[str, Any]:
    """Combine each added state with its value in `incoming_states`, by its `dist_reduce_fx`.

    Args:
        metric: The metric with the local states. It is not changed.
        incoming_states: The other value of each added state.
        local_count: The number of updates in the local states, which is their weight in a "mean".
        incoming_count: The same for `incoming_states`.

    Returns:
        The combined states by name.
    """
    proxy = _create_proxy(metric)
    proxy._update_count = 1  # `_reduce_states` reads it for the means, which are replaced below.
    Metric._reduce_states(proxy, dict(incoming_states))
    # `_reduce_states` assumes that the local states hold exactly one update.
    local_weight = local_count / (local_count + incoming_count) if incoming_count else 1.0
    return get_added_states(proxy) | {
        name: local_weight * getattr(metric, name) + (1 - local_weight) * incoming_states[name]
        for name, reduction in proxy._reductions.items()
        if reduction is dim_zero_mean
    }


@contextmanager
def isolate_added_states(metric: Metric) -> Iterator[None]:
    """Reset the added states for one batch, and merge the earlier values back afterwards."""
    earlier_states, earlier_update_count = get_added_states(metric), metric.update_count
    reset_added_states(metric)

    def merge_earlier_states() -> None:
        vars(metric).update(combine_added_states(metric, earlier_states, 1, earlier_update_count))

    try:
        yield
    except BaseException:
        if metric.update_count == earlier_update_count:  # The batch was not added.
            vars(metric).update(earlier_states)
        else:
            merge_earlier_states()
        raise
    merge_earlier_states()


def sync_added_states(metric: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an overridden `compute`, so that it reads the added states of all ranks."""

    @wraps(compute)
    def compute_with_synced_states(*args: Any, **kwargs: Any) -> Any:
        local_states = get_added_states(metric)
        # A batch is recorded only while `forward` calls the overridden `compute`.
        on_step = metric._state.recorded_batch is not None
        if not local_states or metric._get_ranks(on_step) is None:
            return compute(*args, **kwargs)
        try:
            gather_fn = metric.dist_sync_fn or gather_all_tensors
            proxy = _create_proxy(metric)
            Metric._sync_dist(proxy, gather_fn)
            vars(metric).update(get_added_states(proxy))
            return compute(*args, **kwargs)
        finally:
            vars(metric).update(local_states)

    return compute_with_synced_states


def _create_proxy(metric: Metric) -> Any:
    """Return an object that has the attributes of `metric`, but registers only the added states.

    It is the `self` for those methods of `torchmetrics.Metric` that process every registered state.
    """
    names = list(get_added_states(metric))
    proxy = SimpleNamespace(**vars(metric), device=metric.device, dtype=metric.dtype)
    proxy._defaults = {name: metric._defaults[name] for name in names}
    proxy._reductions = {name: metric._reductions[name] for name in names}
    return proxy

"""Save and restore every rank's metric states of an unfinished epoch in a checkpoint.

*Replicas* are ranks that have seen identical rows, which a reduction over the ranks counts once.
"""

from copy import deepcopy
from typing import Any

from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available

from torch_clfmetrics.compat.lightning.loops import is_handling_requeue_signal
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks
from torch_clfmetrics.distributed.padding_filter import UnidentifiedPaddingError
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.state.serialization import FORMAT_VERSION, validate_format_version


def gather_checkpoint(metrics: Module, trainer: Any) -> dict[str, Any]:
    """Reduce the state of `metrics` over all ranks. Every rank must call it.

    Returns:
        A dict with these keys, of which the last two are present only after a reduction:

        - "format": The version of the saved state's format.
        - "ranks": State dicts for `load_state_dict`. The first holds the reduced states, and any
          others hold one rank's states that cannot be reduced. It is empty if nothing was saved.
        - "replicas": By each metric's path, the other ranks that had the same rows as rank 0.
        - "world_size": The number of ranks.
    """
    metrics_by_path = {
        path: metric for path, metric in metrics.named_modules() if isinstance(metric, Metric)
    }
    checkpoint: dict[str, Any] = {"format": FORMAT_VERSION, "ranks": []}
    if not jit_distributed_available():
        return checkpoint | {"ranks": [_copy_states(metrics_by_path)]}
    if (trainer.interrupted and not trainer.received_sigterm) or is_handling_requeue_signal():
        # After an exception, or while SLURM requeues the job, the other ranks may never join a
        # collective, which would block the save.
        return checkpoint
    synced_metrics = {
        path: metric
        for path, metric in metrics_by_path.items()
        if isinstance(metric, ClassificationMetric)
        and metric.sync_on_compute
        and metric.process_group is None
    }
    try:
        reduced_state, replicas = _copy_synced_states(synced_metrics)
    except UnidentifiedPaddingError:
        # The sampler's duplicate rows could not be excluded. This error is raised again at the end
        # of the epoch, and must not prevent saving the model.
        return checkpoint
    unsynced_metrics = {
        path: metric for path, metric in metrics_by_path.items() if path not in synced_metrics
    }
    rank_0_state, *other_rank_states = _gather_states(unsynced_metrics, trainer)
    return checkpoint | {
        "ranks": [reduced_state | rank_0_state, *other_rank_states],
        "replicas": replicas,
        "world_size": trainer.world_size,
    }


def restore_checkpoint(template: Any, checkpoint: dict[str, Any], trainer: Any) -> Any:
    """Distribute the saved states round-robin over the ranks, whose number may have changed.

    Args:
        template: The metrics without any rows. They are not modified.
        checkpoint: The result of `gather_checkpoint`.
        trainer: The trainer of the resumed run.

    Returns:
        A copy of `template` that holds this rank's part of the rows.
    """
    validate_format_version(checkpoint["format"])
    if not checkpoint["ranks"]:
        raise ValueError(
            "The checkpoint was saved during a crash or a requeue, without the ranks' rows."
        )
    local_states = checkpoint["ranks"][trainer.global_rank :: trainer.world_size] or [{}]
    # Replicas must hold the same rows again, or their later rows would count separately.
    if checkpoint.get("world_size") == trainer.world_size:
        replicated_paths = {
            path for path, ranks in checkpoint["replicas"].items() if trainer.global_rank in ranks
        }
        reduced_items = checkpoint["ranks"][0].items()
        replicated_state = {
            key: value for key, value in reduced_items if key.rpartition(".")[0] in replicated_paths
        }
        local_states[0] = replicated_state | local_states[0]
    merged_metrics, *other_copies = copies = [template.clone() for _ in local_states]
    for metrics, state in zip(copies, local_states, strict=True):
        metrics.load_state_dict(state)
    for metrics in other_copies:
        merged_metrics.merge_state(metrics)
    return merged_metrics.to(trainer.strategy.root_device)


def _copy_states(metrics_by_path: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict with a copy of each metric's state, with its path as the key prefix."""
    return {
        _join_key(path, name): deepcopy(value)
        for path, metric in metrics_by_path.items()
        for name, value in metric.metric_state.items()
    }


def _copy_synced_states(
    metrics_by_path: dict[str, ClassificationMetric],
) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Return the states of all ranks' rows, and the replicas of rank 0 by each metric's path."""
    synced_metrics, replicas = [], {}
    try:
        for path, metric in metrics_by_path.items():
            metric.sync()
            synced_metrics.append(metric)
            replica_sets = metric._state.coordinator.reducer.replica_sets
            replicas[path] = next((ranks[1:] for ranks in replica_sets if ranks[0] == 0), [])
        return _copy_states(metrics_by_path), replicas
    finally:
        for metric in synced_metrics:
            metric.unsync()


def _gather_states(metrics_by_path: dict[str, Metric], trainer: Any) -> list[dict[str, Any]]:
    """Return each rank's states, after merging the mergeable ones into rank 0's."""
    if not metrics_by_path:
        return [{}]
    states = ProcessGroupRanks(trainer.strategy.root_device).all_gather_objects(
        _copy_states(metrics_by_path)
    )
    for path, metric in metrics_by_path.items():
        keys_by_name = {name: _join_key(path, name) for name in metric.metric_state}
        # torchmetrics' `merge_state` does not support a metric with `full_state_update`. A
        # `ClassificationMetric` that does not sync must keep a separate state per rank.
        if (
            not keys_by_name
            or metric.full_state_update is not False
            or isinstance(metric, ClassificationMetric)
        ):
            continue
        merged_metric = metric.clone().cpu()
        merged_metric.dist_sync_on_step = False  # `merge_state` would otherwise raise.
        merged_metric.load_state_dict(
            {name: states[0][key] for name, key in keys_by_name.items()}, strict=False
        )
        for state in states[1:]:
            merged_metric.merge_state({name: state.pop(key) for name, key in keys_by_name.items()})
        states[0] |= {
            keys_by_name[name]: value for name, value in merged_metric.metric_state.items()
        }
    return states if any(states[1:]) else states[:1]


def _join_key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

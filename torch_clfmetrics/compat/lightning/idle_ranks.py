"""Raise on every rank if an idle rank, which is one without batches, would deadlock the others.

Lightning computes the metrics that a rank has logged. A rank with no batches has logged none, so
it would never join the collective in which the other ranks sync those metrics.
"""

from collections.abc import Sized
from functools import cache
from typing import Any

from torch.utils.data import IterableDataset
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.compat.lightning import loops
from torch_clfmetrics.compat.lightning.log_keys import get_output_type
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks, require_metric_sync
from torch_clfmetrics.distributed.sampler_padding import describe_shard


class _IdleRankWatcher:
    """A callback that joins the all_gather of logged keys at the end of the epoch.

    Lightning computes logged metrics before `on_validation_epoch_end` or `on_test_epoch_end`, so a
    rank that reaches that hook has no more metrics to sync, and contributes an empty list of keys.

    Attributes:
        checked_keys: The logged keys that `check_for_idle_ranks` last compared across the ranks.
    """

    def __init__(self) -> None:
        self.checked_keys: list[str] = []

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        _check_logged_keys_match(trainer, [])

    on_test_epoch_end = on_validation_epoch_end


def install_idle_rank_watcher() -> None:
    """Add an `_IdleRankWatcher` to a Trainer that starts an evaluation, if a rank may be idle."""
    trainer = loops.get_trainer_starting_evaluation()
    if trainer is None or trainer.world_size == 1:
        return
    # Lightning itself rejects a loader whose length is 0 on some ranks.
    if all(_has_reliable_length(loader) for loader in loops.get_loaders(trainer)):
        return
    watcher_class = _create_watcher_class(loops.get_callback_class(trainer))
    if not any(isinstance(callback, watcher_class) for callback in trainer.callbacks):
        trainer.callbacks = [watcher_class(), *trainer.callbacks]


def check_for_idle_ranks() -> None:
    """Raise if a rank would not join the sync of a logged metric. Call it before that sync.

    The ranks' logged keys are compared only if an `_IdleRankWatcher` is installed.
    """
    trainer = loops.get_evaluating_trainer()
    if trainer is None:
        return
    reject_skippable_loaders(trainer)
    for callback in trainer.callbacks:
        if isinstance(callback, _IdleRankWatcher):
            keys = _get_synced_keys(trainer)
            if keys != callback.checked_keys:
                callback.checked_keys = keys
                _check_logged_keys_match(trainer, keys)


def reject_skippable_loaders(trainer: Any) -> None:
    """Raise if a rank may have skipped this evaluation, and so would never join a collective.

    Lightning calls no hook on a rank whose loaders all have length 0.
    """
    if not trainer.lightning_module.allow_zero_length_dataloader_with_multiple_devices:
        return
    # A loader whose sharding is unknown may have length 0 on some ranks.
    is_skippable = all(
        _has_reliable_length(loader) and describe_shard(loader).shard_index is None
        for loader in loops.get_loaders(trainer)
    )
    if is_skippable and trainer.world_size > 1:
        raise TorchMetricsUserError(
            "With `allow_zero_length_dataloader_with_multiple_devices=True`, an idle rank "
            "skips the evaluation, so the other ranks would deadlock. Set it to False, and shard "
            "the data with `torch_clfmetrics.drop_sampler_padding(loader)`."
        )


def require_process_group(trainer: Any, metrics: Any) -> None:
    """Raise if `trainer` has several processes, but `metrics` cannot sync over them.

    Args:
        trainer: A Trainer, or None to skip the check.
        metrics: A metric, or a module that contains metrics. Only this library's metrics with a
            known output type are checked.
    """
    if trainer is None:
        return
    # A `compat.torchmetrics.entries.Entry` exposes one number of its `parent_metric`, and syncs
    # through that metric.
    modules = (getattr(module, "parent_metric", module) for module in metrics.modules())
    require_metric_sync(trainer.world_size, filter(get_output_type, modules), TorchMetricsUserError)


def _has_reliable_length(loader: Any) -> bool:
    """Return whether `loader` has a reliable length, which an `IterableDataset` may not have."""
    dataset = getattr(loader, "dataset", loader)
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


@cache
def _create_watcher_class(callback_class: type) -> type:
    """Derive the watcher from `callback_class`, as a Trainer requires its package's `Callback`."""
    return type("IdleRankWatcher", (_IdleRankWatcher, callback_class), {})


def _get_synced_keys(trainer: Any) -> list[str]:
    """Return the keys of this rank's logged epoch metrics that sync over the default group."""
    metrics = loops.get_epoch_metrics(trainer)
    return [key for key, metric in metrics.items() if _syncs_with_all_ranks(metric)]


def _check_logged_keys_match(trainer: Any, local_keys: list[str]) -> None:
    """All-gather `local_keys`, and raise on every rank if a rank lacks a key that another has."""
    keys_by_rank = ProcessGroupRanks(trainer.strategy.root_device).all_gather_objects(local_keys)
    all_keys = list(dict.fromkeys(key for keys in keys_by_rank for key in keys))
    for rank, keys in enumerate(keys_by_rank):
        if missing_keys := [key for key in all_keys if key not in keys]:
            trainer.callbacks = [
                callback
                for callback in trainer.callbacks
                if not isinstance(callback, _IdleRankWatcher)
            ]
            raise TorchMetricsUserError(
                f"Rank {rank} has not logged {', '.join(missing_keys):.200}, probably because it "
                "got no batches, so the other ranks would deadlock. Keep `update` in the step and "
                "move `self.log` to the end of the epoch, or use the Evaluator."
            )


def _syncs_with_all_ranks(logged_metric: Any) -> bool:
    """Return whether `logged_metric` syncs one of this library's metrics over the default group."""
    metrics = (getattr(module, "parent_metric", module) for module in logged_metric.modules())
    return any(
        get_output_type(metric) and metric.sync_on_compute and metric.process_group is None
        for metric in metrics
    )

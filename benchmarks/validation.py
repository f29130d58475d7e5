"""Trials that run Lightning validation epochs with a no-op model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks.measure import Trial, synchronize_device
from benchmarks.settings import Settings
from benchmarks.trials import Batch

# Values for the `hooks` of `build_hook_trial`. They time a metric callback's updates, its final
# `compute`, and its whole epoch.
BATCH_HOOKS = ("on_validation_batch_end",)
END_HOOKS = ("on_validation_epoch_end",)
ALL_HOOKS = ("on_validation_epoch_start", *BATCH_HOOKS, *END_HOOKS)


class PassThroughModule(LightningModule):
    """A module whose step returns the batch as a dict, keyed by the parameter names of `update`."""

    def __init__(self, parameter_names: Sequence[str] = ("preds", "target")) -> None:
        super().__init__()
        self.parameter_names = parameter_names

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return dict(zip(self.parameter_names, batch, strict=True))


class LoggingModule(LightningModule):
    """A module whose step calls `update(*batch)`, and then `log_dict` on each of `collections`.

    Each collection maps names to metrics.
    """

    def __init__(self, update: Callable[..., Any], *collections: Any) -> None:
        super().__init__()
        self.update, self.collections = update, collections
        # Lightning logs only the metrics that are submodules.
        self.metrics = torch.nn.ModuleList(
            metric for collection in collections for metric in collection.values()
        )

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.update(*batch)
        for collection in self.collections:
            self.log_dict(collection)


class PeerMetricCallback(Callback):
    """The minimal callback for another library's metric, instead of this package's `Evaluator`."""

    def __init__(self, adapter: Any) -> None:
        self.adapter = adapter

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.adapter.reset()

    def on_validation_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.adapter.update(*outputs.values())

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.result = self.adapter.compute()
        # Lightning can log only scalars.
        if isinstance(self.result, float) or getattr(self.result, "ndim", None) == 0:
            module.log("score", self.result)
        elif isinstance(self.result, dict):
            module.log_dict(
                {key: value for key, value in self.result.items() if getattr(value, "ndim", 0) == 0}
            )


class _TimestampCallback(Callback):
    """Records a timestamp whenever Lightning calls one of `hooks`."""

    def __init__(self, hooks: Sequence[str], settings: Settings) -> None:
        self.timestamps, self.settings = [], settings
        for hook in hooks:
            setattr(self, hook, self._record_timestamp)

    def _record_timestamp(self, *_: Any) -> None:
        synchronize_device(self.settings)
        self.timestamps.append(perf_counter())


def build_validation_trial(
    module: LightningModule, batches: Sequence[Batch], settings: Settings, *callbacks: Callback
) -> Trial:
    """Build a trial that runs one epoch and returns the logged values without the "val/" prefix."""
    trainer = Trainer(
        accelerator=settings.device.type,
        devices=1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(batches, batch_size=None)

    def run_validation() -> dict[str, float]:
        [logged_values] = trainer.validate(module, loader, verbose=False)
        return {key.removeprefix("val/"): value for key, value in logged_values.items()}

    return Trial(run_validation)


def build_hook_trial(
    callback: Callback,
    hooks: Sequence[str],
    module: LightningModule,
    batches: Sequence[Batch],
    settings: Settings,
) -> Trial:
    """Build a trial that runs one epoch and times only the `hooks` of `callback`.

    Lightning calls callbacks in order, so one callback before `callback` and one after it record
    the start and the end of each hook.
    """
    start_callback = _TimestampCallback(hooks, settings)
    end_callback = _TimestampCallback(hooks, settings)

    def clear_timestamps() -> None:
        start_callback.timestamps, end_callback.timestamps = [], []

    def get_timed_seconds() -> float:
        intervals = zip(start_callback.timestamps, end_callback.timestamps, strict=True)
        return sum(end - start for start, end in intervals)

    trial = build_validation_trial(
        module, batches, settings, start_callback, callback, end_callback
    )
    return replace(trial, prepare=clear_timestamps, get_timed_seconds=get_timed_seconds)

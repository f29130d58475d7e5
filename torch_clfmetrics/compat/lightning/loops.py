"""Read the private state of a Trainer's loops. A missing attribute raises an `AttributeError`."""

import sys
from collections.abc import Mapping, Sized
from typing import Any

from torch_clfmetrics.compat.lightning import call_stack
from torch_clfmetrics.compat.lightning.call_stack import find_frame, index_by_name
from torch_clfmetrics.distributed.loader_batches import LoaderBatch

_STEP_CALLERS = index_by_name(call_stack.EVALUATION_STEP, call_stack.TRAINING_STEP)
_STEP_METHOD_NAMES = ("training_step", "validation_step", "test_step")
_EVALUATION_START = index_by_name(call_stack.EVALUATION_START)
_EVALUATION_RUN = index_by_name(call_stack.EVALUATION_RUN)
_RESULT_COMPUTE = index_by_name(call_stack.RESULT_COMPUTE)
_REQUEUE_HANDLER = index_by_name(call_stack.REQUEUE_HANDLER)


def get_current_batches() -> list[LoaderBatch] | None:
    """Return each data loader's batch in a Trainer's step, or None if no Trainer is running.

    The list is empty if a Trainer is running but has no current batch.
    """
    frame = find_frame(_STEP_CALLERS)
    if frame is None:
        return [] if call_stack.is_any_trainer_running() else None
    variables = frame.f_locals
    trainer = variables["self"].trainer
    if "batch" not in variables:  # The loop has not fetched its batch yet.
        return []
    if variables["using_dataloader_iter"]:  # The step fetches its batches itself.
        return [LoaderBatch(loader, None, None) for loader in get_loaders(trainer)]
    batches = split_batch(trainer, variables["batch"], variables["batch_idx"])
    if trainer.lightning_module._current_fx_name not in _STEP_METHOD_NAMES:
        # The caller is a hook, such as `on_train_batch_end`.
        # The training and evaluation loops keep the step's result in differently named variables.
        step_outputs = [variables.get("batch_output" if trainer.training else "output")]
        return [batch._replace(step_outputs=step_outputs) for batch in batches]
    return batches


def split_batch(trainer: Any, batch: Any, batch_idx: int) -> list[LoaderBatch]:
    """Split the current `batch` into the parts that each of the loop's data loaders produced."""
    loop = trainer._active_loop
    combined_loader = loop._combined_loader
    loaders = combined_loader.flattened
    if not trainer.training and loop._is_sequential:
        return [LoaderBatch(loaders[trainer._results.dataloader_idx or 0], batch, batch_idx)]
    if trainer.training and not hasattr(loaders[0], "load_state_dict"):
        # In a resumed epoch `batch_idx` continues, while a loader without state restarts at 0.
        # `_idx` counts the batches that were fetched since that restart.
        batch_idx = combined_loader._iterator._idx - 1
    batches = []
    for loader, part in _pair_with_loaders(combined_loader.iterables, batch, loaders):
        # In the mode "max_size_cycle", a shorter loader restarts, so its batch index wraps around.
        is_cycling = combined_loader._mode == "max_size_cycle" and len(loaders) > 1
        cycle_length = (
            len(loader) if is_cycling and isinstance(getattr(loader, "dataset", None), Sized) else 0
        )
        loader_batch_idx = batch_idx % cycle_length if cycle_length else batch_idx
        batches.append(LoaderBatch(loader, part, loader_batch_idx))
    return batches


def get_trainer_starting_evaluation() -> Any:
    """Return the calling Trainer if it is putting its model into evaluation mode, or else None."""
    frame = find_frame(_EVALUATION_START)
    return None if frame is None else frame.f_locals["self"].trainer


def get_evaluating_trainer() -> Any:
    """Return the Trainer whose evaluation loop is on the call stack, or None."""
    frame = find_frame(_EVALUATION_RUN)
    return None if frame is None else frame.f_locals["self"].trainer


def get_trainer_in_step() -> Any:
    """Return the Trainer whose training or evaluation step is on the call stack, or None."""
    frame = find_frame(_STEP_CALLERS)
    return None if frame is None else frame.f_locals["self"].trainer


def is_handling_requeue_signal() -> bool:
    """Return whether the caller is in the signal handler that saves a checkpoint for SLURM."""
    return find_frame(_REQUEUE_HANDLER) is not None


def is_computing_logged_metrics() -> bool:
    """Return whether the caller is Lightning, which is computing every logged metric in turn."""
    return find_frame(_RESULT_COMPUTE) is not None


def get_loaders(trainer: Any) -> list[Any]:
    """Return the data loaders of the running loop."""
    return list(trainer._active_loop._combined_loader.flattened)


def count_sequential_loaders(trainer: Any) -> int:
    """Return the number of data loaders that the running evaluation iterates one after another."""
    loop = trainer._active_loop
    return int(loop.num_dataloaders) if loop._is_sequential else 1


def get_epoch_metrics(trainer: Any) -> dict[str, Any]:
    """Return the metric objects that this rank has logged for the epoch, by Lightning's key."""
    return {
        key: result.value
        for key, result in trainer._results.valid_items()
        if result.meta.on_epoch and not result.is_tensor
    }


def get_logged_names(trainer: Any) -> set[str]:
    """Return every name that any hook has passed to `self.log` in the running loop."""
    return {result.meta.name for _, result in trainer._results.valid_items()}


def supports_printed_columns(trainer: Any) -> bool:
    """Return whether `get_printed_columns` works with this version of Lightning."""
    return hasattr(trainer._active_loop, "_logged_outputs")


def get_printed_columns(trainer: Any) -> list[dict[str, Any]]:
    """Return, for each data loader, the dict that is printed at the end of an evaluation."""
    columns: list[dict[str, Any]] = trainer._active_loop._logged_outputs
    return columns


def get_callback_class(trainer: Any) -> type:
    """Return the `Callback` class of the Lightning package that `trainer` comes from."""
    package = type(trainer._active_loop).__module__.partition(".loops")[0]
    callback_class: type = sys.modules[package].Callback
    return callback_class


def generate_state_key(callback: Any, **arguments: Any) -> str:
    """Return the key under which a checkpoint stores a callback with these `arguments`."""
    return str(callback._generate_state_key(**arguments))


def _pair_with_loaders(iterables: Any, batch: Any, loaders: list[Any]) -> list[tuple[Any, Any]]:
    """Pair each data loader with the part of `batch` that it produced.

    Args:
        iterables: A data loader, or nested dicts, lists and tuples of data loaders.
        batch: The batches of those loaders, nested in the same way. None stands for a loader that
            is exhausted.
        loaders: All data loaders of the loop, as a flat list.

    Returns:
        The (loader, part) pairs. Exhausted loaders are omitted if there are several loaders.
    """
    if len(loaders) == 1:
        return [(loaders[0], batch)]
    is_loader = any(iterables is loader for loader in loaders)
    if is_loader or not isinstance(iterables, Mapping | list | tuple):
        return [] if batch is None else [(iterables, batch)]
    keys = iterables.keys() if isinstance(iterables, Mapping) else range(len(iterables))
    is_nested = isinstance(batch, Mapping | list | tuple) and len(batch) == len(iterables)
    return [
        pair
        for key in keys
        for pair in _pair_with_loaders(iterables[key], batch[key] if is_nested else batch, loaders)
    ]

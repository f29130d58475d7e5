"""Remove Accelerate's padding from an evaluation loader, and gather its uneven batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch_clfmetrics.compat.data_loaders import copy_without_padding, has_index_sampler
from torch_clfmetrics.distributed.sampler_padding import describe_shard


@contextmanager
def remove_loader_padding(trainer: Any, loader: Any) -> Iterator[Any]:
    """Yield a copy of `loader` without padding, or `loader` if it has no padding or no sampler.

    Padding consists of duplicate samples that give all ranks the same sample count. Batches are
    never split to equalize the ranks' batch counts, so that the gathered predictions stay in the
    data set's order. Inside the context, `trainer.gather_function` accepts last batches of unequal
    sizes.
    """
    # Only a loader that Accelerate has prepared has `end_of_dataloader`.
    is_prepared = hasattr(loader, "end_of_dataloader") and has_index_sampler(loader)
    if not (is_prepared and describe_shard(loader).has_padding):
        yield loader
        return
    unpadded_loader = copy_without_padding(loader, splits_batches=False)
    original_gather: Callable[[Any], Any] = trainer.gather_function

    def gather_uneven_batches(tensors: Any) -> Any:
        """Pad the ranks' last batches to equal sizes. Accelerate's gather removes that padding."""
        if unpadded_loader.end_of_dataloader:
            tensors = trainer.accelerator.pad_across_processes(tensors, dim=0)
        return original_gather(tensors)

    trainer.gather_function = gather_uneven_batches
    try:
        yield unpadded_loader
    finally:
        # The Trainer resets `gather_function` itself if its loop completes.
        if trainer.gather_function is gather_uneven_batches:
            trainer.gather_function = original_gather

"""Copy a data loader of torch, Fabric or Accelerate with a sampler that yields no duplicates."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from torch_clfmetrics.distributed.loader_batches import publish_batches
from torch_clfmetrics.distributed.unpadded_sampler import UnpaddedSampler

# The attributes that `UnpaddedLoader` copies from the loader that it wraps.
_FORWARDED_ATTRIBUTES = ("dataset", "sampler", "batch_sampler", "batch_size", "collate_fn")


class UnpaddedLoader:
    """The result of `drop_sampler_padding`.

    It is not a `DataLoader`, so that no framework replaces its sampler or shards it again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        vars(self).update({name: getattr(loader, name) for name in _FORWARDED_ATTRIBUTES})

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # `publish_batches` stores the latest fetched batch in a context variable, which metrics
        # read. Skip it if Lightning's `CombinedLoader` is the caller, because Lightning may
        # prefetch, and never exhausts the iterator. `compat.lightning.loops.get_current_batches`
        # reads the batch from the Trainer's loop instead.
        if sys._getframe(1).f_globals.get("__name__", "").endswith("utilities.combined_loader"):
            batches: Iterator[Any] = iter(self.loader)
            return batches
        return publish_batches(self, self.loader)


def drop_sampler_padding(loader: Any) -> UnpaddedLoader:
    """Return a loader that is sharded over the ranks, and yields each sample on exactly one rank.

    Metrics are then exact for any `collate_fn` and any step, provided that `update` receives this
    rank's own rows, and not the result of `all_gather` or `gather_for_metrics`.

    All ranks get the same number of steps. A rank with too few batches splits a batch in two or, if
    no batch has two samples, runs a batch of padding, whose updates the metrics ignore.

    Args:
        loader: A `DataLoader` over an indexable data set, which Fabric or Accelerate may have
            prepared. It is not changed. If it is sharded already, it keeps its shards. Otherwise
            its sampler must cover the same samples on every rank.

    Returns:
        An iterable with a length, for a Lightning `Trainer` or a plain loop.

    >>> from torch.utils.data import DataLoader
    >>> [batch.tolist() for batch in drop_sampler_padding(DataLoader(range(3), batch_size=2))]
    [[0, 1], [2]]
    """
    if isinstance(loader, UnpaddedLoader):
        return loader
    if not has_index_sampler(loader):
        raise TypeError(
            "`loader` must be a DataLoader that samples an indexable data set on each rank, but "
            f"got {loader!r:.100}. "
            "For an `IterableDataset`, shard the samples inside the data set, without duplicates. "
            "With Accelerate, set `dispatch_batches=False`."
        )
    return UnpaddedLoader(copy_without_padding(loader, splits_batches=True))


def has_index_sampler(loader: Any) -> bool:
    """Return whether `loader` samples an indexable data set on each rank.

    `copy_without_padding` supports only such loaders.
    """
    loader = getattr(loader, "_dataloader", loader)  # Unwrap Fabric's loader.
    is_dispatcher = hasattr(loader, "slice_fn")  # Accelerate's `DataLoaderDispatcher`.
    is_loader = isinstance(loader, DataLoader) and not is_dispatcher
    return is_loader and not isinstance(loader.dataset, IterableDataset)


def copy_without_padding(loader: Any, splits_batches: bool) -> Any:
    """Return a shallow copy of `loader` whose indices come from `UnpaddedSampler`.

    If `splits_batches` is true, a rank with fewer batches than the others splits a batch in two,
    instead of running a batch of padding.
    """
    # Accelerate's loaders override `__class__`, so `copy.copy` would create another type.
    loader_copy, attributes = object.__new__(type(loader)), dict(vars(loader))
    if "base_dataloader" in attributes:
        # Accelerate's wrapper forwards attribute lookups to this inner loader.
        attributes["base_dataloader"] = copy_without_padding(loader.base_dataloader, splits_batches)
    elif "_dataloader" in attributes:
        # Fabric's wrapper holds copies of its inner loader's attributes, so replace those too.
        inner_loader = copy_without_padding(loader._dataloader, splits_batches)
        attributes |= vars(inner_loader) | {"_dataloader": inner_loader}
    else:
        attribute_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = attributes[attribute_name]
        # A `BatchSampler` is passed as `sampler` if the data set is indexed with lists of indices.
        is_batched = attribute_name == "batch_sampler" or isinstance(sampler, BatchSampler)
        attributes[attribute_name] = UnpaddedSampler(sampler, is_batched, splits_batches)
        # Clear `_iterator`, whose persistent workers belong to the original loader. Set `in_order`,
        # because a padding step is identified by its batch index.
        attributes |= {"_iterator": None, "in_order": True}
    vars(loader_copy).update(attributes)
    return loader_copy

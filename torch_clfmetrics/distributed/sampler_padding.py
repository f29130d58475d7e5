"""Derive from a data loader's sampler which samples of each step are padding.

*Padding* is the duplicate samples that a sampler adds so that all ranks get the same number of
samples, and a *real* sample is one that is not padding. A *pass* is one iteration over a data
loader, and a *step* processes one batch of it.
"""

import math
from collections.abc import Sized
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, SequentialSampler

from torch_clfmetrics.distributed.samplers import (
    has_padding_sample,
    is_accelerate_shard,
    is_builtin_sampler,
    is_round_robin,
    list_batches,
    list_shard_indices,
)
from torch_clfmetrics.distributed.unpadded_sampler import UnpaddedSampler


class StepSamples(NamedTuple):
    """The samples of one step on this rank."""

    sample_count: int
    padding: range = range(0)
    """The indices in the batch of the duplicates, which some rank receives as real samples."""
    gathered_offset: int = 0
    """The number of real samples of the same step on the lower ranks."""
    gathered_count: int = 0
    """The number of real samples of the same step on all ranks, or 0 if it is unknown."""


class LoaderShard:
    """This rank's part of one pass of a data loader. By default, the pass has no padding.

    Attributes:
        shard_index: Ranks with the same index get the same samples. None if it is unknown.
        has_padding: Whether the pass may have padding on any rank.
        is_identifiable: Whether `get_step` can determine which samples are padding.
        is_batched: Whether the loader collates samples. If not, each batch is one sample.
        is_interleaved: Whether rank r gets the samples r, r + world_size, ... in that order.
    """

    shard_index: int | None = None
    has_padding = False
    is_identifiable = True
    is_batched = True
    is_interleaved = False

    def is_padded(self, batch_idx: int) -> bool:
        """Return whether this rank's step `batch_idx` has padding."""
        return False

    def get_step(self, batch_idx: int) -> StepSamples | None:
        """Return the samples of step `batch_idx`, or None if they are unknown."""
        return None

    def get_indices(self, batch_idx: int) -> list[Any] | None:
        """Return the data set's indices of step `batch_idx`, or None if they are unknown."""
        return None


class UnpaddedShard(LoaderShard):
    """The shard of `drop_sampler_padding`, in which a step is either real or only padding."""

    def __init__(self, sampler: UnpaddedSampler) -> None:
        self._sampler, self.shard_index = sampler, sampler.shard_index
        self.is_interleaved = (is_builtin_sampler(sampler.source)) and (
            type(sampler.sampler) is SequentialSampler or _is_sequential(sampler.sampler)
        )

    def is_padded(self, batch_idx: int) -> bool:
        return batch_idx >= self._sampler.real_step_count


class _RoundRobinShard(LoaderShard):
    """A `DistributedSampler` in its own order. Only a rank's last sample can be padding."""

    def __init__(self, sampler: Any, batch_sampler: Any) -> None:
        self._sampler, self.shard_index = sampler, sampler.rank
        self.is_batched, self.is_interleaved = batch_sampler is not None, _is_sequential(sampler)
        self._batch_size = batch_sampler.batch_size if self.is_batched else 1
        drops_last = self.is_batched and batch_sampler.drop_last
        # `drop_last` discards an incomplete last batch, and the padding with it.
        self.has_padding = sampler.total_size > len(sampler.dataset) and not (
            drops_last and len(sampler) % self._batch_size
        )
        is_padded = self.has_padding and has_padding_sample(sampler)
        self._padded_batch_idx = (len(sampler) - 1) // self._batch_size if is_padded else None

    def is_padded(self, batch_idx: int) -> bool:
        return batch_idx == self._padded_batch_idx

    def get_step(self, batch_idx: int) -> StepSamples | None:
        sampler, start = self._sampler, batch_idx * self._batch_size
        sample_count = min(self._batch_size, len(sampler) - start)
        if sample_count <= 0:
            return None
        real_counts = [
            min(sample_count, len(range(rank, len(sampler.dataset), sampler.num_replicas)) - start)
            for rank in range(sampler.num_replicas)
        ]
        padding = range(real_counts[sampler.rank], sample_count)
        return StepSamples(
            sample_count, padding, sum(real_counts[: sampler.rank]), sum(real_counts)
        )

    def get_indices(self, batch_idx: int) -> list[Any] | None:
        start = batch_idx * self._batch_size
        return list_shard_indices(self._sampler)[start : start + self._batch_size]


class _CustomBatchShard(LoaderShard):
    """A user's batch sampler over a `DistributedSampler`.

    A copy of the batch sampler is iterated twice. The padding is identifiable only if both passes
    are equal.
    """

    def __init__(self, sampler: Any, batch_sampler: Any) -> None:
        self.shard_index = sampler.rank
        self.has_padding = sampler.total_size > len(sampler.dataset)
        self._batches: list[list[Any]] = []
        self._padding_by_batch_idx: dict[int, range] = {}
        if not self.has_padding:
            return
        self._batches, second_pass = list_batches(batch_sampler, pass_count=2)
        self.is_identifiable = self._batches == second_pass
        padding_index = list_shard_indices(sampler)[-1]
        for batch_idx, batch in enumerate(self._batches if has_padding_sample(sampler) else ()):
            for index_in_batch, index in enumerate(batch):
                if index == padding_index:
                    self._padding_by_batch_idx = {
                        batch_idx: range(index_in_batch, index_in_batch + 1)
                    }

    def is_padded(self, batch_idx: int) -> bool:
        return batch_idx in self._padding_by_batch_idx

    def get_step(self, batch_idx: int) -> StepSamples | None:
        if batch_idx >= len(self._batches):
            return None
        return StepSamples(
            len(self._batches[batch_idx]), self._padding_by_batch_idx.get(batch_idx, range(0))
        )

    def get_indices(self, batch_idx: int) -> list[Any] | None:
        return self._batches[batch_idx]


class _AccelerateShard(LoaderShard):
    """The shard of a loader that Accelerate has prepared.

    Accelerate assigns whole batches or, with `split_batches`, a slice of each batch. It pads the
    last step with samples from the start of the data.

    Args:
        loader: The prepared data loader.
        source: Its `BatchSamplerShard` or `IterableDatasetShard`.
    """

    def __init__(self, loader: Any, source: Any) -> None:
        self._loader, self._source, self.shard_index = loader, source, source.process_index
        self._batches: list[list[Any]] | None = None
        self._batch_size = source.batch_size
        """The samples per step on this rank, or None if the batches vary in size."""
        if source.split_batches:
            self._batch_size //= source.num_processes
        self._remainder = 0
        """The number of real samples on all ranks in a padded last step, or 0 without padding.

        If `_batch_size` is None, it counts batches instead of samples.
        """
        if source.drop_last or not getattr(source, "even_batches", True):
            return
        if not hasattr(source, "batch_sampler"):  # Every rank reads the whole `IterableDataset`.
            self.is_identifiable = isinstance(source.dataset, Sized)
            # For an unknown length, 1 is a placeholder that makes the last step count as padded.
            item_count = len(source.dataset) if self.is_identifiable else 1
        elif self._batch_size is None:
            item_count = len(source.batch_sampler)
        elif is_builtin_sampler(source.batch_sampler):
            item_count = len(source.batch_sampler.sampler)
        else:
            batch_sizes = list(map(len, self._list_batches()))
            item_count = sum(batch_sizes)
            self.is_identifiable = set(batch_sizes[:-1]) <= {source.batch_size}
        self._remainder = item_count % ((self._batch_size or 1) * source.num_processes)
        self.has_padding = bool(self._remainder) or not self.is_identifiable

    def is_padded(self, batch_idx: int) -> bool:
        if not (self._remainder and self._loader.end_of_dataloader):
            return False
        return bool(self._remainder < (self._source.process_index + 1) * (self._batch_size or 1))

    def get_step(self, batch_idx: int) -> StepSamples | None:
        if self._batch_size is None:  # A batch is then either real or only padding.
            indices = self.get_indices(batch_idx) or []
            return StepSamples(len(indices), range(len(indices) * self.is_padded(batch_idx)))
        is_incomplete_step = self._remainder and self._loader.end_of_dataloader
        real_count = (
            self._remainder if is_incomplete_step else self._batch_size * self._source.num_processes
        )
        return _describe_rank_slice(self._batch_size, self._source.process_index, real_count)

    def get_indices(self, batch_idx: int) -> list[Any] | None:
        source = self._source
        if not hasattr(source, "batch_sampler"):
            return None
        batches = self._list_batches()
        if not source.split_batches:
            batch_idx = batch_idx * source.num_processes + source.process_index
        indices = batches[batch_idx % len(batches)]
        # Append the first batch, from which Accelerate pads a short last batch.
        return indices if self._batch_size is None else indices + batches[0]

    def _list_batches(self) -> list[list[Any]]:
        if self._batches is None:
            (self._batches,) = list_batches(self._source.batch_sampler)
        return self._batches


class DispatchedShard(LoaderShard):
    """Accelerate's `dispatch_batches`: one rank collates each step's samples for all ranks.

    The last step has `loader.remainder` real samples, and is padded so that all ranks get the same
    number of samples.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self.shard_index = loader, loader.state.process_index
        self.has_padding = not loader.drop_last

    def is_padded(self, batch_idx: int) -> bool:
        step = self.get_step(batch_idx)
        return step is not None and bool(step.padding)

    def get_step(self, batch_idx: int) -> StepSamples | None:
        loader = self._loader
        if not (self.has_padding and loader.end_of_dataloader and loader.remainder > 0):
            return None
        sample_count = math.ceil(loader.remainder / loader.state.num_processes)
        return _describe_rank_slice(sample_count, loader.state.process_index, loader.remainder)


def describe_shard(loader: Any) -> LoaderShard:
    """Return the description of the current pass of `loader`."""
    batch_sampler, sampler = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    index_sampler = sampler if batch_sampler is None else batch_sampler
    if isinstance(index_sampler, UnpaddedSampler):
        return UnpaddedShard(index_sampler)
    if hasattr(loader, "end_of_dataloader"):  # Accelerate has prepared the loader.
        if hasattr(loader, "slice_fn"):  # It is a `DataLoaderDispatcher`.
            return DispatchedShard(loader)
        # `skip_first_batches` wraps the sharded batch sampler.
        inner_sampler = getattr(index_sampler, "batch_sampler", None)
        for source in (index_sampler, inner_sampler, loader.dataset):
            if is_accelerate_shard(source):
                return _AccelerateShard(loader, source)
    if batch_sampler is None and hasattr(sampler, "sampler"):
        # A batch sampler as `sampler`: the data set then returns a whole batch.
        batch_sampler = sampler
    sampler = getattr(index_sampler, "sampler", index_sampler)
    if not (isinstance(sampler, DistributedSampler) and is_round_robin(sampler)):
        return LoaderShard()
    if batch_sampler is None or is_builtin_sampler(batch_sampler):
        return _RoundRobinShard(sampler, batch_sampler)
    return _CustomBatchShard(sampler, batch_sampler)


def _describe_rank_slice(sample_count: int, rank: int, real_count: int) -> StepSamples:
    """Describe the samples of `rank`, if each rank gets `sample_count` consecutive samples.

    The step's first `real_count` samples, over all ranks, are real. The others are padding.
    """
    offset = min(real_count, rank * sample_count)
    padding = range(min(sample_count, real_count - offset), sample_count)
    return StepSamples(sample_count, padding, offset, real_count)


def _is_sequential(sampler: Any) -> bool:
    return type(sampler) is DistributedSampler and not sampler.shuffle

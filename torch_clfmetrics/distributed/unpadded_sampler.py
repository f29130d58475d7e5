"""Shard a data loader's indices over the ranks without duplicates, in equal numbers of steps."""

import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from torch_clfmetrics.base.ranks import get_global_rank
from torch_clfmetrics.distributed.collectives import get_world_size
from torch_clfmetrics.distributed.samplers import (
    has_padding_sample,
    is_accelerate_shard,
    is_round_robin,
    isolate_random_state,
    list_shard_indices,
)


class UnpaddedSampler:
    """Yields this rank's part of the batches of `source`, without sampler padding.

    *Padding* is duplicate samples, which give all ranks equal numbers of samples or steps.

    A *pass* is one iteration over this sampler. The rank and the world size are looked up at each
    pass, because a Trainer creates the process group after it has received the data loader.

    Args:
        source: A loader's batch sampler or, if `is_batched` is false, its sampler.
        is_batched: Whether `source` yields lists of indices.
        splits_batches: Whether a rank with fewer batches than the others splits one in two.
            Otherwise, or if all its batches have one sample, it gets a batch of padding.

    Attributes:
        real_step_count: In the current pass, the steps from this index on hold only padding.
    """

    def __init__(self, source: Any, is_batched: bool, splits_batches: bool) -> None:
        self.source, self.is_batched, self.splits_batches = source, is_batched, splits_batches
        self.sampler: Any = getattr(source, "sampler", None) if is_batched else source
        self.real_step_count: float = math.inf
        self._pass_count = 0

    def __getattr__(self, name: str) -> Any:
        """Forward the attributes that frameworks read, such as `batch_size` and `set_epoch`."""
        # While an instance is copied or unpickled, `source` is unset and its lookup would recurse.
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    @property
    def shard_index(self) -> int:
        """The index of this rank's shard. Ranks with the same index get the same samples."""
        if is_accelerate_shard(self.source):
            return int(self.source.process_index)
        if isinstance(self.sampler, DistributedSampler):
            return self.sampler.rank
        return get_global_rank()

    def __len__(self) -> int:
        source = self.source
        if is_accelerate_shard(source):
            shard_count = 1 if source.split_batches else source.num_processes
            round_to_integer = math.floor if source.drop_last else math.ceil
            return int(round_to_integer(len(source.batch_sampler) / shard_count))
        if isinstance(self.sampler, DistributedSampler):
            return len(source)
        if type(source) is not BatchSampler:
            return math.ceil(len(source) / get_world_size())
        samples_per_step = get_world_size() * source.batch_size
        round_to_integer = math.floor if source.drop_last else math.ceil
        return int(round_to_integer(len(self.sampler) / samples_per_step))

    def __iter__(self) -> Iterator[Any]:
        if is_accelerate_shard(self.source):
            batches, padding_batch, step_count = self._shard_as_accelerate()
        elif isinstance(self.sampler, DistributedSampler):
            batches, padding_batch, step_count = self._remove_padding_sample()
        elif type(self.source) is BatchSampler or not self.is_batched:
            batches, padding_batch, step_count = self._shard_samples()
        else:
            batches, padding_batch, step_count = self._shard_batches()
        batches = [batch for batch in batches if batch][:step_count]
        if self.splits_batches and self.is_batched:
            _split_batches(batches, step_count)
        self.real_step_count = len(batches)
        self._pass_count += 1
        for batch in batches + [padding_batch] * (step_count - len(batches)):
            yield batch if self.is_batched else batch[0]

    # Each method below returns this rank's batches, a batch to pad with, and the number of steps.

    def _shard_as_accelerate(self) -> tuple[list[list[Any]], list[Any], int]:
        """Assign a slice of each batch, or whole batches round-robin, as Accelerate does."""
        source = self.source
        batches = [list(batch) for batch in source.batch_sampler]
        if source.split_batches:
            slice_size = source.batch_size // source.num_processes
            start = slice_size * source.process_index
            local_batches = [batch[start : start + slice_size] for batch in batches]
            return local_batches, batches[0][:slice_size] if batches else [], len(self)
        local_batches = batches[source.process_index :: source.num_processes]
        return local_batches, batches[0] if batches else [], len(self)

    def _remove_padding_sample(self) -> tuple[list[list[Any]], list[Any], int]:
        """Keep the shard of a `DistributedSampler`, without the duplicate that pads it."""
        batches = [list(batch) if self.is_batched else [batch] for batch in self.source]
        if not (has_padding_sample(self.sampler) and is_round_robin(self.sampler)):
            return batches, [], len(batches)
        *real_indices, padding_index = list_shard_indices(self.sampler)
        occurrences = [
            (batch, index_in_batch)
            for batch in batches
            for index_in_batch, index in enumerate(batch)
            if index == padding_index
        ]
        # A batch sampler with `drop_last` may have dropped the padding already.
        if len(occurrences) > real_indices.count(padding_index):
            batch, index_in_batch = occurrences[-1]
            del batch[index_in_batch]
        return batches, [padding_index], len(batches)

    def _shard_samples(self) -> tuple[list[list[Any]], list[Any], int]:
        """Assign samples by their index, so that the ranks need not shuffle in the same order."""
        indices = list(self.sampler)
        # An offset is an index into `indices`. Ascending offsets are in the sampler's order.
        offsets_by_sample = sorted(range(len(indices)), key=indices.__getitem__)
        local_offsets = sorted(offsets_by_sample[get_global_rank() :: get_world_size()])
        batch_size = self.source.batch_size if self.is_batched else 1
        batches = [
            [indices[offset] for offset in local_offsets[start : start + batch_size]]
            for start in range(0, len(local_offsets), batch_size)
        ]
        return batches, indices[:1], len(self)

    def _shard_batches(self) -> tuple[list[list[Any]], list[Any], int]:
        """Assign whole batches. All ranks use one seed, so they list the same batches."""
        with isolate_random_state(seed=self._pass_count):
            batches = [list(batch) for batch in self.source]
        world_size = get_world_size()
        step_count = math.ceil(len(batches) / world_size)
        return batches[get_global_rank() :: world_size], batches[0] if batches else [], step_count


def _split_batches(batches: list[list[Any]], step_count: int) -> None:
    """Halve the last batches in place, until there are `step_count` or all have one sample."""
    batch_idx = len(batches) - 1
    while len(batches) < step_count and batch_idx >= 0:
        batch = batches[batch_idx]
        if len(batch) == 1:
            batch_idx -= 1
            continue
        split_index = math.ceil(len(batch) / 2)
        batches[batch_idx : batch_idx + 1] = [batch[:split_index], batch[split_index:]]
        batch_idx += 1

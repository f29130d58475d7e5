"""Inspect the samplers of a data loader, without changing their state or the random state.

A *pass* is one iteration over a sampler. *Padding* is the duplicate samples that a sampler adds so
that all ranks get the same number of samples.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

# The samplers and batch samplers of these packages yield indices in the same order as torch's.
_BUILTIN_SAMPLER_PACKAGES = (
    "torch",
    "torchdata",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)


def is_builtin_sampler(sampler: Any) -> bool:
    """Return whether one of `_BUILTIN_SAMPLER_PACKAGES` defines the `__iter__` of `sampler`."""
    module_name = getattr(type(sampler).__iter__, "__module__", "")
    return module_name.partition(".")[0] in _BUILTIN_SAMPLER_PACKAGES


def is_accelerate_shard(value: Any) -> bool:
    """Return whether `value` is a batch sampler or `IterableDataset` that Accelerate sharded."""
    return hasattr(value, "process_index") and hasattr(value, "split_batches")


def is_round_robin(sampler: DistributedSampler[Any]) -> bool:
    """Return whether `sampler` assigns the samples to the ranks as `DistributedSampler` does.

    A subclass may shard the data in its own way, and then no sample can be treated as padding.
    """
    return is_builtin_sampler(sampler) or (
        sampler.num_samples * sampler.num_replicas == sampler.total_size
        and list(copy(sampler)) == list(DistributedSampler.__iter__(sampler))
    )


def has_padding_sample(sampler: Any) -> bool:
    """Return whether this rank's last sample of a round-robin `DistributedSampler` is padding."""
    return bool((len(sampler) - 1) * sampler.num_replicas + sampler.rank >= len(sampler.dataset))


def list_shard_indices(sampler: Any) -> list[Any]:
    """Return the indices of the current pass of a round-robin `DistributedSampler`."""
    indices = list(DistributedSampler.__iter__(sampler))
    if _wraps_sampler(sampler):  # Iterating over the wrapper would draw new indices.
        return [sampler.dataset[index] for index in indices]
    return indices


def list_batches(batch_sampler: Any, pass_count: int = 1) -> list[list[list[Any]]]:
    """Return the batches of each of `pass_count` passes over a copy of `batch_sampler`."""
    sampler = getattr(batch_sampler, "sampler", None)
    attributes = [
        value for owner in (batch_sampler, sampler) for value in _get_attribute_values(owner)
    ]
    # This dict is the `memo` of `deepcopy`, which therefore shares the data sets with the original.
    uncopied_datasets = {
        id(value): value
        for value in attributes
        if isinstance(value, Dataset) or value is getattr(sampler, "dataset", None)
    }
    if isinstance(sampler, DistributedSampler) and _wraps_sampler(sampler):
        # This `dataset` holds the wrapped sampler, whose state must not change, so it is copied.
        del uncopied_datasets[id(sampler.dataset)]
    sampler_copy = deepcopy(batch_sampler, uncopied_datasets)
    with isolate_random_state():
        return [[list(batch) for batch in sampler_copy] for _ in range(pass_count)]


@contextmanager
def isolate_random_state(seed: int | None = None) -> Iterator[None]:
    """Restore the CPU generators of torch, NumPy and `random` on exit, and optionally seed them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _get_attribute_values(owner: Any) -> list[Any]:
    return list(getattr(owner, "__dict__", {}).values())


def _wraps_sampler(sampler: Any) -> bool:
    """Return whether `sampler` is Lightning's wrapper, whose `dataset` lists a sampler's output."""
    return is_builtin_sampler(sampler) and type(sampler).__name__.endswith("SamplerWrapper")

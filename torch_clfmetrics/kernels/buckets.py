"""Hash cluster ids into buckets. Kernels treat a bucket like any other group.

The hash must be pseudo-random. If the data is sorted, such as by class, a round-robin assignment
would give every bucket the same distribution, and so underestimate the variance between clusters.
"""

import hashlib
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.ranks import get_global_rank
from torch_clfmetrics.base.task import BUCKET_COUNT, CLUSTER_HASH_PERIOD
from torch_clfmetrics.kernels.compilation import import_kernel_module

# The bucket of each id modulo `CLUSTER_HASH_PERIOD`. Saved state and all ranks must agree on this
# table, so it comes from a standardized hash function and not from a seeded generator.
_BUCKET_TABLE = (
    np.frombuffer(hashlib.shake_128().digest(CLUSTER_HASH_PERIOD), np.uint8) % BUCKET_COUNT
)
# The distance between the first sample ids of consecutive ranks. It is the hash's period divided by
# the golden ratio, so any number of ranks is spread evenly over the period.
_RANK_ID_STRIDE = 40_494


def get_first_sample_id() -> int:
    """Return the cluster id of this rank's first sample, for batches without cluster ids.

    Each sample of such a batch is its own cluster, and later samples get the following ids. The
    first id is never 0, which callers use to mean that no id has been assigned yet.
    """
    return 1 + get_global_rank() * _RANK_ID_STRIDE


def hash_ids(ids: Tensor) -> Tensor:
    """Return the bucket of each integer id, as a uint8 tensor with the shape of `ids`."""
    if ids.is_cpu and (cpu_kernel := import_kernel_module("cpu.buckets")) is not None:
        return torch.from_numpy(cpu_kernel.look_up_buckets(ids.numpy(), _BUCKET_TABLE))
    return _get_tiled_table(ids.device, 1).take(ids.long() % CLUSTER_HASH_PERIOD)


@lru_cache(maxsize=2**12)  # Every epoch requests the same ranges.
def hash_id_range(first_id: int, id_count: int, device: torch.device) -> Tensor:
    """Return the buckets of `id_count` consecutive ids from `first_id`, as a cached view."""
    start = first_id % CLUSTER_HASH_PERIOD
    # The table is repeated often enough for any `start`. The count is rounded up to a power of two,
    # so that `_get_tiled_table` caches few tensors.
    repeat_count = 1 << (1 + id_count // CLUSTER_HASH_PERIOD).bit_length()
    return _get_tiled_table(device, repeat_count)[start : start + id_count]


@cache
def _get_tiled_table(device: torch.device, repeat_count: int) -> Tensor:
    """Return `repeat_count` concatenated copies of `_BUCKET_TABLE`, on `device`."""
    return xp.as_tensor(np.tile(_BUCKET_TABLE, repeat_count)).to(device)

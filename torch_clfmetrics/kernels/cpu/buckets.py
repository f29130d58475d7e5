"""Look up cluster buckets in one compiled loop.

In NumPy, `np.remainder` on the ids alone would take as long as a metric's `update`.
"""

from functools import partial
from typing import Any

import numba
import numpy as np

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import CLUSTER_HASH_PERIOD
from torch_clfmetrics.kernels.caching import compile_with_cache


def look_up_buckets(ids: Array, bucket_table: Array) -> Array:
    """Return `bucket_table[ids % CLUSTER_HASH_PERIOD]`, as uint8 in the shape of `ids`."""
    buckets = np.empty(ids.shape, np.uint8)
    _compiled_fill_buckets(
        np.ascontiguousarray(ids, np.int64).ravel(), bucket_table, buckets.ravel()
    )
    return buckets


def _fill_buckets(ids: Any, bucket_table: Any, buckets: Any) -> None:
    """Write the bucket of each of the flat int64 `ids` to `buckets`."""
    # Indices are unsigned, because numba emits a check for negative values at each signed index.
    for index in range(np.uint64(len(ids))):
        cluster_id = ids[index]
        # A 32-bit remainder by a constant compiles to multiplications instead of a division.
        # A negative id becomes a large uint64, and so takes the second branch.
        if np.uint64(cluster_id) < np.uint64(2**32):
            buckets[index] = bucket_table[np.uint32(cluster_id) % np.uint32(CLUSTER_HASH_PERIOD)]
        else:
            buckets[index] = bucket_table[np.uint64(cluster_id % CLUSTER_HASH_PERIOD)]


_jit_with_signature = partial(numba.njit, "void(int64[::1], uint8[::1], uint8[::1])", nogil=True)
_compiled_fill_buckets = compile_with_cache("look_up_buckets", _fill_buckets, _jit_with_signature)

"""Vectorized `searchsorted` of ascending levels in ascending keys.

A *key* is a score's sort key, and a *level* is the key of a threshold (see `reference/ranking.py`).
The keys must be followed by `VECTOR_WIDTH` elements of +inf.
"""

import math
from collections.abc import Callable
from operator import le, lt

from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    INT32,
    INT64,
    VECTOR_WIDTH,
    Value,
    Variable,
    do_while,
    splat,
)


def count_keys_below(
    keys: Array, first_key_index: Value, levels: Array, first_level_index: Value, counts: Array
) -> Value:
    """For each of `VECTOR_WIDTH` consecutive levels, count the keys strictly below it.

    Args:
        keys: Ascending keys.
        first_key_index: The index in `keys` at which the search starts. All earlier keys must be
            below all of the searched levels.
        levels: Ascending levels.
        first_level_index: The index in `levels` of the first level to search for.
        counts: The output, with one count per level.

    Returns:
        The count of the last level, which is a valid `first_key_index` for the following levels.
    """
    return _count_keys(lt, keys, first_key_index, levels.advance(first_level_index), counts)


def count_keys_at_or_below(
    keys: Array, first_key_index: Value, levels: Array, first_level_index: Value, counts: Array
) -> Value:
    """Like `count_keys_below`, but include equal keys. A level of +inf has no defined count."""
    return _count_keys(le, keys, first_key_index, levels.advance(first_level_index), counts)


def _count_keys(
    compare: Callable[[Value, Value], Value],
    keys: Array,
    first_key_index: Value,
    levels: Array,
    counts: Array,
) -> Value:
    """Count the keys for which `compare(key, level)` is true, for one vector of `levels`.

    Each iteration compares `VECTOR_WIDTH` keys with all levels, which avoids the branches and
    dependency chains of a scalar merge.
    """
    level_vector = levels.load_vector_clamped()
    key_index, running_counts = Variable(first_key_index), Variable(first_key_index.broadcast())
    with do_while() as should_repeat:
        key_block = [keys[key_index + lane] for lane in range(VECTOR_WIDTH)]
        block_counts = sum((compare(key, level_vector) for key in key_block), splat(0, INT32))
        running_counts.add(block_counts.to(INT64))
        key_index.add(VECTOR_WIDTH)
        # Stop once a key no longer counts for the highest level, or is the +inf padding.
        should_repeat.set(
            compare(key_block[-1], level_vector.extract_lane(VECTOR_WIDTH - 1))
            & (key_block[-1] < math.inf)
        )
    counts.store_vector(running_counts)
    return running_counts.extract_lane(VECTOR_WIDTH - 1)

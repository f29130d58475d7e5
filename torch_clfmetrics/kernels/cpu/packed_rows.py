"""Pack a binary row into one int64, so that one sort orders by group and by decreasing score.

From the most significant bit down, a packed row holds the group index, the sort key (32 bits) and
the label (1 bit). The key is the float32 -score. It is stored as a uint32 with the same order.
The label is the lowest bit, so among rows with equal scores, negatives sort before positives. A
*level* is a distinct score of one group's positives.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from torch_clfmetrics.kernels.caching import compile_with_cache
from torch_clfmetrics.kernels.cpu.ranking_loops import to_sortable_bits

# Group indices are below this bound, so that a packed row's sign bit is 0.
GROUP_INDEX_LIMIT = 2**30
_GROUP_SHIFT = 33  # The bits of the sort key and the label.
# Adding this to an int32 gives a uint32 with the same order.
_UNSIGNED_OFFSET = 2**31
# Fibonacci hashing: 2^64 divided by the golden ratio, which spreads any ids over the high bits.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@register_jitable  # type: ignore[untyped-decorator]
def _unpack_sort_key(packed_row: Any) -> Any:
    """Return the float32 sort key of a packed row, which is its negated score."""
    sortable_key = packed_row >> 1 & 2**32 - 1
    return np.int32(to_sortable_bits(sortable_key - _UNSIGNED_OFFSET)).view(np.float32)


def _hash_ids(ids: Any, slot_ids: Any, is_occupied: Any, group_indices: Any) -> None:
    """Insert `ids` into a hash table with linear probing, and use each slot as a group index.

    Args:
        ids: Each row's group id.
        slot_ids: The id in each slot, which is updated in place. Its length is a power of two.
        is_occupied: Whether each slot holds an id, which is updated in place.
        group_indices: Receives each row's slot.
    """
    slot_mask = np.uint64(len(slot_ids) - 1)
    for row, group_id in enumerate(ids):
        id_hash = np.uint64(group_id ^ group_id >> 32) * _HASH_MULTIPLIER
        slot = id_hash >> np.uint64(32) & slot_mask
        while slot_ids[slot] != group_id and is_occupied[slot]:
            slot = slot + np.uint64(1) & slot_mask
        slot_ids[slot], is_occupied[slot], group_indices[row] = group_id, True, slot


def _pack_rows(group_indices: Any, min_id: int, scores: Any, labels: Any, packed: Any) -> int:
    """Pack the rows that are not excluded.

    Args:
        group_indices: Each row's group index plus `min_id`.
        min_id: The value in `group_indices` that becomes group index 0.
        scores: Each row's float32 score.
        labels: Each row's label: 0, 1, or -1 if the row is excluded.
        packed: Receives the packed rows, starting at index 0.

    Returns:
        The number of packed rows.
    """
    packed_count = np.uint64(0)
    for row in range(len(labels)):
        key = np.float32(np.float32(0) - scores[row])  # Maps -0.0 and 0.0 to the same key.
        sortable_key = to_sortable_bits(np.int64(key.view(np.int32))) + _UNSIGNED_OFFSET
        # Branchless: write every row, and advance only past the included ones.
        packed[packed_count] = (
            group_indices[row] - min_id << _GROUP_SHIFT | sortable_key << 1 | labels[row] & 1
        )
        packed_count += np.uint64(labels[row] >= 0)
    return int(packed_count)


def _unpack_rows(packed: Any, scores: Any, labels: Any) -> None:
    """Write each packed row's score to `scores`, and its label to `labels`."""
    for index, packed_row in enumerate(packed):
        scores[index], labels[index] = -_unpack_sort_key(packed_row), packed_row & 1


def _find_groups(packed: Any, group_ends: Any) -> int:
    """Find where each group ends.

    Args:
        packed: The sorted packed rows.
        group_ends: A (rows, 3) array. Its row i receives the index of the i-th nonempty group, and
            the numbers of rows and of positives up to the end of that group.

    Returns:
        The number of nonempty groups.
    """
    group_count, positive_count = np.uint64(0), 0
    for index, packed_row in enumerate(packed):
        group_index, positive_count = packed_row >> _GROUP_SHIFT, positive_count + (packed_row & 1)
        # Branchless: write at every row, and advance only after a group's last row.
        group_ends[group_count, 0] = group_index
        group_ends[group_count, 1], group_ends[group_count, 2] = index + 1, positive_count
        group_count += np.uint64(
            index + 1 == len(packed) or packed[index + 1] >> _GROUP_SHIFT != group_index
        )
    return int(group_count)


def _count_steps(packed: Any, starts: Any, row_counts: Any, counts: Any, keys: Any) -> None:
    """Compute the `RankingSteps` of several groups, which `statistics/steps.py` defines.

    To avoid branches, every row writes to the current level, and the last positive among equal
    scores advances to the next level.

    Args:
        packed: The sorted packed rows.
        starts: The index of each group's first row.
        row_counts: Each group's row count.
        counts: A (3, groups, levels) array. It receives `tp` and `fp`, the positives and negatives
            that score at or above each level, and `fp_above`, the negatives strictly above it.
        keys: An array of the same shape, which is not written if it is empty. It receives each
            level's key, the key of the lowest-scoring negative strictly above it (or -inf) and, at
            level 0, the group's smallest key. These are the fields of `ThresholdKeys`.
    """
    writes_keys, one = len(keys) > 0, np.uint64(1)
    # Indices are unsigned, because numba checks every signed index for wraparound.
    for group in range(np.uint64(len(starts))):
        start, stop = np.uint64(starts[group]), np.uint64(starts[group] + row_counts[group])
        tp = fp = fp_above = 0
        level, previous_score_bits = np.uint64(0), -1
        last_negative_key, previous_key = -np.inf, -np.inf
        for index in range(start, stop):
            packed_row, next_packed_row = packed[index], packed[min(index + one, stop - one)]
            score_bits, label = packed_row >> 1, packed_row & 1
            is_new_score = score_bits != previous_score_bits
            fp_above, previous_score_bits = fp if is_new_score else fp_above, score_bits
            tp, fp = tp + label, fp + 1 - label
            counts[0, group, level], counts[1, group, level] = tp, fp
            counts[2, group, level] = fp_above
            if writes_keys:
                previous_key = last_negative_key if is_new_score else previous_key
                last_negative_key = last_negative_key if label else _unpack_sort_key(packed_row)
                keys[0, group, level], keys[1, group, level] = (
                    _unpack_sort_key(packed_row),
                    previous_key,
                )
            level += np.uint64(label & ((next_packed_row != packed_row) | (index + one == stop)))
        # The remaining levels are padding, with the key +inf (a score of -inf). All rows score
        # strictly above them, unless the last rows also have a score of -inf.
        if start == stop or _unpack_sort_key(packed[stop - one]) < np.inf:
            fp_above, previous_key = fp, last_negative_key
        for padding_level in range(level, np.uint64(counts.shape[2])):
            (
                counts[0, group, padding_level],
                counts[1, group, padding_level],
                counts[2, group, padding_level],
            ) = tp, fp, fp_above
            if writes_keys:
                keys[0, group, padding_level], keys[1, group, padding_level] = np.inf, previous_key
        if writes_keys:
            keys[2, group, 0] = _unpack_sort_key(packed[start]) if start < stop else np.inf


def _compile_loop(function: Any, signature: str) -> Any:
    return compile_with_cache(
        function.__name__, function, partial(numba.njit, signature, nogil=True)
    )


hash_ids = _compile_loop(_hash_ids, "void(int64[::1], int64[::1], bool_[::1], int64[::1])")
pack_rows = _compile_loop(
    _pack_rows, "int64(int64[::1], int64, float32[::1], int8[::1], int64[::1])"
)
unpack_rows = _compile_loop(_unpack_rows, "void(int64[::1], float32[::1], int8[::1])")
find_groups = _compile_loop(_find_groups, "int64(int64[::1], int64[:, ::1])")
count_steps = _compile_loop(
    _count_steps, "void(int64[::1], int64[::1], int64[::1], int32[:, :, :], float32[:, :, :])"
)

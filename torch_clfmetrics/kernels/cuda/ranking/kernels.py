# mypy: ignore-errors
"""The Triton kernels that gather the positives, and count all scores against the sorted levels.

A score's sort *key* decreases as the score increases, and the levels are the positives' keys. They
have the shape (classes, width), for the classes of one launch. Each row ascends and ends in at
least one +inf.

An index of shape (classes, buckets + 1) shortens the binary search: a key's bucket is the leading
bits of its float32 value, and the index holds each bucket's first level. Its last column is the
number of finite levels. These buckets are unrelated to those of clusters.

A kernel's `chunks` holds the fields of `tiles.Chunks`, `arguments` holds int64 addresses and
sizes, and `config` is the `chunk_sets.RankingConfig`.
"""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import INFINITY
from torch_clfmetrics.kernels.cuda.ranking.tiles import (
    get_assignment,
    load_keys,
    load_labels,
    load_weights,
)

# The rows of the levels and of the index for a program's classes. The index has 2 ** `bucket_bits`
# buckets, and `finite_count` is the number of finite levels. `max_level` is the largest finite
# level, which belongs to the positive with the lowest score above -inf.
Levels = namedtuple("Levels", "levels_ptr index_ptr bucket_bits finite_count max_level")
# The counters on the last axis of the histogram: the negatives whose key lies strictly between the
# previous level and this one, the negatives whose key equals the level, and the positives.
BEFORE_LEVEL, AT_LEVEL, POSITIVE, COUNTERS_PER_LEVEL = map(tl.constexpr, range(4))
# The number of index elements that one program of `index_levels_kernel` fills.
INDEX_BLOCK_SIZE = tl.constexpr(512)


@triton.jit
def count_positives_kernel(chunks, arguments, config: tl.constexpr):
    """Add each class's number of positives to the int64 tensor at `arguments[0]`."""
    assignment = get_assignment(config, chunks)
    counts = tl.full((config.tile_row_count, config.tile_column_count), 0, tl.int32)
    for first_row in range(assignment.first_row, assignment.row_count, assignment.row_stride):
        counts += load_labels(config, assignment, first_row)[1]  # The mask of the positives.
    totals = tl.sum(counts, 0, keep_dims=True).to(tl.int64)
    counts_ptr = arguments[0].to(tl.pointer_type(tl.int64))
    tl.atomic_add(counts_ptr + assignment.columns, totals, totals > 0, sem="relaxed")


@triton.jit
def gather_positives_kernel(chunks, arguments, config: tl.constexpr):
    """Append the positives' keys to their class's row of keys, in any order.

    The int64 tensor at `next_indices_address` holds each class's next free index in its row, which
    is advanced atomically.
    """
    keys_address, width, next_indices_address = arguments
    assignment = get_assignment(config, chunks)
    keys_ptr = keys_address.to(tl.pointer_type(config.key_dtype)) + assignment.columns * width
    next_indices_ptr = next_indices_address.to(tl.pointer_type(tl.int64)) + assignment.columns
    for first_row in range(assignment.first_row, assignment.row_count, assignment.row_stride):
        rows, is_positive, _ = load_labels(config, assignment, first_row)
        keys = load_keys(config, assignment, rows, is_positive)
        positive_indicators = is_positive.to(tl.int32)
        counts = tl.sum(positive_indicators, 0, keep_dims=True).to(tl.int64)
        starts = tl.atomic_add(next_indices_ptr, counts, counts > 0, sem="relaxed")
        tl.store(keys_ptr + starts + (tl.cumsum(positive_indicators, 0) - 1), keys, is_positive)


@triton.jit
def index_levels_kernel(arguments, key_dtype: tl.constexpr):
    """Fill the index, by one binary search per bucket."""
    levels_address, width, index_address, bucket_bits, index_size = arguments
    elements = tl.program_id(0).to(tl.int64) * INDEX_BLOCK_SIZE + tl.arange(0, INDEX_BLOCK_SIZE)
    mask, index_width = elements < index_size, (1 << bucket_bits) + 1
    levels_ptr = levels_address.to(tl.pointer_type(key_dtype)) + elements // index_width * width
    buckets = (elements % index_width).to(tl.int32)
    low, remaining_length = tl.full(elements.shape, 0, tl.int32), (width - 1).to(tl.int32)
    high = tl.where(mask, remaining_length, 0)
    while remaining_length > 0:
        middle, is_active = low + ((high - low) >> 1), low < high
        level = tl.load(levels_ptr + middle, is_active, INFINITY)
        is_before = (level < INFINITY) & (_get_bucket(level, bucket_bits) < buckets)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
        remaining_length >>= 1
    tl.store(index_address.to(tl.pointer_type(tl.int32)) + elements, low, mask)


@triton.jit
def histogram_kernel(chunks, arguments, config: tl.constexpr):
    """Add each score's weight at the first level that is not below its key.

    The histogram has the shape (classes, width, 3). Its last `replicated_level_count` levels have
    `copy_count` more copies, because most negatives of an accurate model are counted there, so
    their atomics contend. If `skips_positives` is nonzero, only the negatives are added.
    """
    levels_address, width, index_address, bucket_bits = arguments[:4]
    histogram_address, copies_address, copy_count, replicated_level_count, skips_positives = (
        arguments[4:]
    )
    assignment = get_assignment(config, chunks)
    levels = _locate_levels(config, assignment, levels_address, width, index_address, bucket_bits)
    histogram_ptr = histogram_address.to(tl.pointer_type(config.count_dtype))
    histogram_ptr += assignment.columns * width * COUNTERS_PER_LEVEL
    copy_row = assignment.columns * copy_count + tl.program_id(0) % copy_count
    copy_ptr = copies_address.to(tl.pointer_type(config.count_dtype))
    # Offset the pointer so that the first replicated level addresses the start of this copy.
    copy_ptr += ((copy_row + 1) * replicated_level_count - width) * COUNTERS_PER_LEVEL

    # Most negatives score below all positives. Those need neither a search nor an atomic.
    weight_after_last_level = tl.full(
        (config.tile_row_count, config.tile_column_count), 0, config.count_dtype
    )
    for first_row in range(assignment.first_row, assignment.row_count, assignment.row_stride):
        rows, is_positive, is_negative = load_labels(config, assignment, first_row)
        mask = is_negative | (is_positive & (skips_positives == 0))
        keys = load_keys(config, assignment, rows, mask)
        weights = load_weights(config, assignment, rows, mask)
        is_after_last_level = is_negative & (keys > levels.max_level) & (keys < INFINITY)
        weight_after_last_level += tl.where(is_after_last_level, weights, 0)
        mask &= ~is_after_last_level
        level_index = _search_levels(levels, keys, mask, False)
        is_tie = tl.load(levels.levels_ptr + level_index, mask) == keys
        counter_index = tl.where(is_positive, POSITIVE, tl.where(is_tie, AT_LEVEL, BEFORE_LEVEL))
        pointers = tl.where(level_index < width - replicated_level_count, histogram_ptr, copy_ptr)
        tl.atomic_add(
            pointers + level_index.to(tl.int64) * COUNTERS_PER_LEVEL + counter_index,
            weights,
            mask,
            sem="relaxed",
        )
    total_weight = tl.sum(weight_after_last_level, 0, keep_dims=True)
    pointers = histogram_ptr + levels.finite_count.to(tl.int64) * COUNTERS_PER_LEVEL + BEFORE_LEVEL
    tl.atomic_add(pointers, total_weight, total_weight != 0, sem="relaxed")


@triton.jit
def extremes_kernel(chunks, arguments, config: tl.constexpr):
    """Find the largest key of a negative in each interval between consecutive levels.

    These keys are written at `maxima_address`, with the shape of the levels. Each class's smallest
    key of a negative is combined with the value at `minima_address`.
    """
    levels_address, width, index_address, bucket_bits, maxima_address, minima_address = arguments
    assignment = get_assignment(config, chunks)
    levels = _locate_levels(config, assignment, levels_address, width, index_address, bucket_bits)
    maxima_ptr = maxima_address.to(tl.pointer_type(config.key_dtype)) + assignment.columns * width
    min_key = tl.full((config.tile_row_count, config.tile_column_count), INFINITY, config.key_dtype)
    for first_row in range(assignment.first_row, assignment.row_count, assignment.row_stride):
        rows, _, mask = load_labels(config, assignment, first_row)
        keys = load_keys(config, assignment, rows, mask)
        min_key = tl.minimum(min_key, tl.where(mask, keys, INFINITY))
        mask &= keys < INFINITY
        pointers = maxima_ptr + _search_levels(levels, keys, mask, True)
        # The maxima only increase, so a key that does not exceed even a stale maximum needs no
        # atomic. ".cg" bypasses the L1 cache, which the atomics do not update.
        mask &= keys > tl.load(pointers, mask, cache_modifier=".cg")
        tl.atomic_max(pointers, keys, mask, sem="relaxed")
    minima_ptr = minima_address.to(tl.pointer_type(config.key_dtype)) + assignment.columns
    min_key = tl.min(min_key, 0, keep_dims=True)
    tl.atomic_min(minima_ptr, min_key, assignment.column_mask, sem="relaxed")


@triton.jit
def _locate_levels(config, assignment, levels_address, width, index_address, bucket_bits):
    """Return the `Levels` of the program's classes."""
    bucket_count = 1 << bucket_bits
    levels_ptr = levels_address.to(tl.pointer_type(config.key_dtype)) + assignment.columns * width
    index_ptr = index_address.to(tl.pointer_type(tl.int32)) + assignment.columns * (
        bucket_count + 1
    )
    finite_count = tl.load(index_ptr + bucket_count, assignment.column_mask, 0)
    max_level = tl.load(levels_ptr + finite_count - 1, finite_count > 0, -INFINITY)
    return Levels(levels_ptr, index_ptr, bucket_bits, finite_count, max_level)


@triton.jit
def _search_levels(levels, keys, mask, skips_ties):
    """Return the index of the first level at or above each key, or above it if `skips_ties`."""
    bucket_ptr = levels.index_ptr + _get_bucket(keys, levels.bucket_bits)
    low, high = tl.load(bucket_ptr, mask, 0), tl.load(bucket_ptr + 1, mask, 0)
    remaining_length = tl.max(high - low)
    while remaining_length > 0:
        middle, is_active = low + ((high - low) >> 1), low < high
        level = tl.load(levels.levels_ptr + middle, is_active)
        is_before = is_active & (level <= keys if skips_ties else level < keys)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
        remaining_length >>= 1
    return low


@triton.jit
def _get_bucket(keys, bucket_bits):
    """Return the leading `bucket_bits` of the keys' float32 bits, ordered as the keys are."""
    bits = keys.to(tl.float32).to(tl.int32, bitcast=True)
    ordered_bits = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0.0 and 0.0 both give 0.
    # Halve and offset the signed value into [0, 2**31), and keep its leading bits.
    return ((ordered_bits >> 1) + 2**30) >> (31 - bucket_bits.to(tl.int32))

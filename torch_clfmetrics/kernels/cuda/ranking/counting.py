"""Allocate the output tensors of exact ranking, and fill them with the kernels.

A score's sort *key* decreases as the score increases, and the levels are keys. The module `kernels`
describes the search index and its buckets, which are unrelated to the buckets of clusters.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from triton import cdiv

from torch_clfmetrics.kernels.cuda.compiler import compile_kernel
from torch_clfmetrics.kernels.cuda.config import to_triton_dtype
from torch_clfmetrics.kernels.cuda.ranking import kernels
from torch_clfmetrics.kernels.cuda.ranking.chunk_sets import THREAD_COUNT, ChunkSet

# The search index has at most 2 ** `_MAX_BUCKET_BITS` buckets per class, and at most one bucket per
# `_ROWS_PER_BUCKET` rows.
_MAX_BUCKET_BITS = 24
_ROWS_PER_BUCKET = 4
# With fewer bits, a bucket is determined by little more than a key's sign and exponent, and barely
# shortens the search.
_MIN_BUCKET_BITS = 11
# The maximum number of levels, over all classes, whose histogram bins are replicated to reduce
# atomic contention, and the maximum number of copies.
_MAX_REPLICATED_LEVELS = 2**15
_MAX_COPIES = 32
# The minimum number of scores per element of the copies, which bounds the cost of zeroing and
# summing them.
_SCORES_PER_COPIED_ELEMENT = 16


def count_positives(
    chunk_sets: Iterable[ChunkSet], class_count: int, device: torch.device
) -> Tensor:
    """Return the number of positives of each class, as int64."""
    counts = torch.zeros(class_count, dtype=torch.int64, device=device)
    for chunk_set in chunk_sets:
        chunk_set.launch(kernels.count_positives_kernel, slice(0, class_count), counts)
    return counts


def gather_positive_keys(
    chunk_sets: Iterable[ChunkSet],
    classes: slice,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return the positives' unsorted keys with shape (classes, `width`), padded with +inf.

    `width` must be at least the largest number of positives of a class.
    """
    class_count = classes.stop - classes.start
    keys = torch.full((class_count, width), math.inf, dtype=dtype, device=device)
    next_indices = torch.zeros(class_count, dtype=torch.int64, device=device)
    for chunk_set in chunk_sets:
        kernel = kernels.gather_positives_kernel
        chunk_set.launch(kernel, classes, keys, width, next_indices, key_dtype=dtype)
    return keys


def count_at_levels(
    chunk_sets: Iterable[ChunkSet],
    classes: slice,
    levels: Tensor,
    row_count: int,
    weighted: bool,
    true_positives: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Count the scores at or above each level's score, which are the keys at or below the level.

    Args:
        chunk_sets: The chunks to count.
        classes: The classes of `levels`.
        levels: Contiguous, of shape (classes, width). Each row ascends, includes the key of every
            positive, and ends in +inf.
        row_count: The total number of rows in `chunk_sets`.
        weighted: Whether to sum weights in float64, instead of counting in int32.
        true_positives: The positives at or above each level's score, if the caller has already
            counted them. The kernel then counts only the negatives.

    Returns:
        The positives at or above each level's score, the negatives at or above it, and the
        negatives strictly above it, each with the shape of `levels`.
    """
    (class_count, width), dtype = levels.shape, torch.float64 if weighted else torch.int32
    counters_per_level = kernels.COUNTERS_PER_LEVEL.value
    # Only the last levels of each class are replicated, because most negatives are counted there.
    replicated_level_count = min(width, _MAX_REPLICATED_LEVELS // class_count)
    max_copy_count = row_count // (
        _SCORES_PER_COPIED_ELEMENT * counters_per_level * max(1, replicated_level_count)
    )
    copy_count = min(_MAX_COPIES, max_copy_count)
    if copy_count < 2:
        copy_count, replicated_level_count = 1, 0
    histogram = levels.new_zeros((class_count, width, counters_per_level), dtype=dtype)
    copies = levels.new_zeros(
        (class_count, copy_count, replicated_level_count, counters_per_level), dtype=dtype
    )
    arguments = (
        *_build_search_index(levels, row_count),
        histogram,
        copies,
        copy_count,
        replicated_level_count,
    )
    for chunk_set in chunk_sets:
        chunk_set.launch(
            kernels.histogram_kernel,
            classes,
            *arguments,
            int(true_positives is not None),  # The kernel's `skips_positives`.
            key_dtype=levels.dtype,
            count_dtype=dtype,
        )
    if replicated_level_count:
        histogram[:, -replicated_level_count:] += copies.sum(1, dtype=dtype)
    if true_positives is None:
        true_positives = _compute_prefix_sums(histogram[..., kernels.POSITIVE.value])
    # The counters `BEFORE_LEVEL` and `AT_LEVEL` alternate, so the even prefix sums exclude the
    # negatives that tie with a level, and the odd ones include them.
    cumulative_negatives = _compute_prefix_sums(histogram[..., : kernels.POSITIVE.value].flatten(1))
    return true_positives, cumulative_negatives[:, 1::2], cumulative_negatives[:, ::2]


def find_negative_extremes(
    chunk_sets: Iterable[ChunkSet], classes: slice, levels: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """Find the keys from which the thresholds of a ROC or precision-recall curve are computed.

    The arguments are those of `count_at_levels`.

    Returns:
        Two tensors. The first has the shape of `levels`, and holds the largest key of a negative
        below each level, or -inf if there is none. The second has the shape (classes, 1), and holds
        the smallest key of any score.
    """
    maxima = torch.full_like(levels, -math.inf)
    minima = levels[:, :1].clone(memory_format=torch.contiguous_format)
    arguments = (*_build_search_index(levels, row_count), maxima, minima)
    for chunk_set in chunk_sets:
        chunk_set.launch(kernels.extremes_kernel, classes, *arguments, key_dtype=levels.dtype)
    return _fill_forward(maxima, maxima > -math.inf), minima


def _build_search_index(levels: Tensor, row_count: int) -> tuple[Tensor, int, Tensor, int]:
    """Build the search index of `levels`.

    Returns:
        The first four arguments of `histogram_kernel` and `extremes_kernel`: `levels`, its width,
        the (classes, buckets + 1) index, and the base-2 logarithm of the number of buckets.
    """
    (class_count, width), device = levels.shape, levels.device
    bucket_bits = min(_MAX_BUCKET_BITS, (row_count // _ROWS_PER_BUCKET).bit_length() - 1)
    if min(bucket_bits, width.bit_length()) < _MIN_BUCKET_BITS:
        bucket_bits = 0
    search_index = levels.new_empty((class_count, (1 << bucket_bits) + 1), dtype=torch.int32)
    # The first parameter of the kernel receives the five `arguments` below.
    signature, key_dtype = (("i64",) * 5, "constexpr"), to_triton_dtype(levels.dtype)
    kernel = compile_kernel(kernels.index_levels_kernel, signature, key_dtype, THREAD_COUNT, device)
    arguments = (
        levels.data_ptr(),
        width,
        search_index.data_ptr(),
        bucket_bits,
        search_index.numel(),
    )
    with torch.cuda.device(device):
        kernel[cdiv(search_index.numel(), kernels.INDEX_BLOCK_SIZE.value), 1, 1](
            arguments, key_dtype
        )
    return levels, width, search_index, bucket_bits


def _compute_prefix_sums(values: Tensor) -> Tensor:
    """Return each row's prefix sums, which stay exactly constant over zeros.

    A GPU's parallel `cumsum` adds floats in a different order for each prefix, so its result can
    change at a zero. That would add false points to a curve.
    """
    sums = values.cumsum(1, dtype=values.dtype)
    return _fill_forward(sums, values != 0) if values.is_floating_point() else sums


def _fill_forward(values: Tensor, is_set: Tensor) -> Tensor:
    """Replace each value where `is_set` is false by the last set value before it in its row.

    If there is none, the row's first value is used.
    """
    set_counts = is_set.cumsum(1, dtype=torch.int32).contiguous()
    return values.gather(1, torch.searchsorted(set_counts, set_counts))

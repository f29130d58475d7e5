"""The CPU implementation of `reference.ranking`, which documents the public functions.

NumPy sorts the keys, and the numba loops of `ranking_loops` gather and merge them. An *entry* is
one class's score in one row, its sort *key* decreases as the score increases, and a *level* is the
key of a threshold.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.cpu import ranking_loops as loops
from torch_clfmetrics.kernels.cpu.calling import (
    call_compiled,
    iterate_results,
    run_over_range,
    to_float_array,
)
from torch_clfmetrics.kernels.reference.ranking import (
    KeyCounts,
    LevelCounts,
    RankingCounts,
    ScoreChunk,
    SortedKeys,
    SortJob,
    get_fixed_point_scale,
)
from torch_clfmetrics.kernels.simd.values import VECTOR_WIDTH

# The number of negatives sorted at a time, unless there are more levels than that.
SORT_RUN_LENGTH = 2**20
# Up to this many scores, the keys of all classes fit in the cache together.
_MAX_SMALL_CHUNK_SCORES = 2**17
# A sort job with more than this fraction of all entries would leave most threads idle, unless
# the threads divide its classes.
_MAX_JOB_FRACTION = 0.75
# A merge reads one vector of keys at a time, so a vector of +inf terminates each class's keys.
_PADDING_LENGTH = VECTOR_WIDTH
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
# The loops take an empty array for an optional argument that does not apply.
_NO_LABELS, _NO_CLASSES = np.empty((0, 0), np.int8), np.empty(0, np.int64)
_NO_SOFTMAX_TERMS, _NO_PREFIX_SUMS = np.empty((0, 3)), np.empty((0, 0), np.int32)
_NO_WEIGHTS = np.empty((0, 0), np.float32)


def create_filled_array(
    shape: Sequence[int], value: float, dtype: str | None, like: Array
) -> Array:
    dtype = dtype or like.dtype
    return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)


def compute_softmax_terms(logits: Tensor) -> Tensor:
    logit_array, terms = to_float_array(logits, slice(None)), np.empty((len(logits), 3))
    scale = float(get_fixed_point_scale(logits.shape[1]))
    run_over_range(
        partial(call_compiled, loops.compute_softmax_terms, logit_array, scale, terms),
        len(terms),
        logit_array.size,
    )
    return torch.from_numpy(terms)


def count_positives(chunk: ScoreChunk) -> Array:
    counts = np.zeros(chunk.scores.shape[1], np.int64)
    call_compiled(loops.count_positives, chunk.labels.numpy(), counts)
    return counts


def add_to_histogram(chunk: ScoreChunk, histogram: Tensor) -> None:
    score_bits = np.ascontiguousarray(chunk.scores.view(torch.uint16).numpy())
    inputs = (score_bits, *_get_targets(chunk, slice(None), weighted=False))
    add_classes = partial(call_compiled, loops.add_to_histogram, *inputs, histogram.numpy())
    run_over_range(add_classes, len(histogram), score_bits.size)


def run_sort_jobs(
    jobs: Sequence[SortJob], classes: slice, dtype: torch.dtype, weighted: bool
) -> Iterator[SortedKeys]:
    capacities, class_count = [job.capacity for job in jobs], classes.stop - classes.start
    run_job = partial(_run_sort_job, classes=classes, dtype=dtype, weighted=weighted)
    # If one job has most of the work, the threads divide each job's classes instead of the jobs.
    if class_count > 1 and not weighted and max(capacities) > _MAX_JOB_FRACTION * sum(capacities):
        return map(partial(run_job, sorts_in_parallel=True), jobs)
    return iterate_results([partial(run_job, job) for job in jobs], sum(capacities) * class_count)


def count_small_chunk(chunk: ScoreChunk) -> RankingCounts | None:
    """Count a small chunk in a few compiled calls, or return None if it is too large.

    For such a chunk, the Python overhead of `run_sort_jobs` and `accumulate_level_counts` would
    dominate.
    """
    if (sorted_chunk := _sort_small_chunk(chunk)) is None:
        return None
    (keys, lengths, prefix_sums), max_positives = sorted_chunk
    class_count = len(keys) // 2
    # The first axis holds the `positives`, `negatives` and `negatives_below` of `RankingCounts`.
    # There is room for one level per positive, and a last level of +inf.
    counts = np.zeros((3, class_count, max_positives + 1), prefix_sums.dtype)
    levels, previous_key = np.empty((2, class_count, max_positives + 1), keys.dtype)
    min_key, run_ends = (
        np.empty((class_count, 1), keys.dtype),
        np.empty(max_positives + 1, np.int64),
    )
    outputs = (counts[0], levels, previous_key, min_key)
    level_count = call_compiled(
        loops.count_positive_levels, keys, lengths, prefix_sums, run_ends, *outputs
    )
    sorted_negatives = (keys[class_count:], lengths[class_count:], prefix_sums[class_count:])
    _merge_levels((*sorted_negatives, levels, counts[1], counts[2], previous_key), 0, level_count)
    tp, fp, fp_above = counts[..., :level_count]
    return RankingCounts(
        levels[:, :level_count], tp, fp, fp_above, previous_key[:, :level_count], min_key
    )


def sort_small_chunk(chunk: ScoreChunk) -> list[SortedKeys] | None:
    if (sorted_chunk := _sort_small_chunk(chunk)) is None:
        return None
    (keys, lengths, prefix_sums), _ = sorted_chunk
    class_count = len(keys) // 2
    return [
        SortedKeys(keys[rows], lengths[rows], None if chunk.weights is None else prefix_sums[rows])
        for rows in (slice(class_count), slice(class_count, None))
    ]


def convert_keys_to_probabilities(keys: Array, from_softmax: bool) -> Array:
    probabilities = np.empty(len(keys))
    call_compiled(
        loops.convert_keys_to_probabilities, np.ascontiguousarray(keys), from_softmax, probabilities
    )
    return probabilities


def find_unique_keys(sorted_keys: Array) -> tuple[Array, Array]:
    unique_keys, run_ends = np.empty_like(sorted_keys), np.empty(len(sorted_keys), np.int64)
    unique_count = call_compiled(loops.find_unique_keys, sorted_keys, unique_keys, run_ends)
    return unique_keys[:unique_count], run_ends[:unique_count]


def find_levels(keys: Tensor, levels: Tensor) -> Tensor:
    indices = np.empty(keys.shape, np.int64)
    search_levels = partial(call_compiled, loops.find_levels, keys.numpy(), levels.numpy(), indices)
    run_over_range(search_levels, keys.shape[1], indices.size)
    return torch.from_numpy(indices)


def accumulate_level_counts(sorted_keys: SortedKeys, levels: Array, counts: LevelCounts) -> None:
    at_or_below, below, previous_key = counts
    # An absent argument is an empty slice, `[:0]`, which has the dtype that the loop expects.
    prefix_sums = (
        at_or_below[:0]
        if sorted_keys.cumulative_weights is None
        else sorted_keys.cumulative_weights
    )
    outputs = (
        (at_or_below, at_or_below[:0], levels[:0])
        if below is None
        else (at_or_below, below, previous_key)
    )
    arrays = (sorted_keys.keys, sorted_keys.lengths, prefix_sums, levels, *outputs)
    run_over_range(partial(_merge_levels, arrays), levels.shape[1], levels.shape[1])


def count_at_distinct_keys(positives: SortedKeys, negatives: SortedKeys) -> Iterator[KeyCounts]:
    lengths = positives.lengths + negatives.lengths
    # Besides one point per entry, a curve has its origin and a last point with the key +inf.
    keys = np.empty((len(lengths), lengths.max() + 2), positives.keys.dtype)
    prefix_sums = [sorted_keys.cumulative_weights for sorted_keys in (positives, negatives)]
    if prefix_sums[0] is None:  # The empty arrays determine the dtype of `tp` and `fp`.
        prefix_sums = [np.empty((0, 0), np.int32 if lengths.max() < 2**31 else np.int64)] * 2
    tp, fp = np.empty((2, *keys.shape), prefix_sums[0].dtype)
    point_counts = np.empty(len(lengths), np.int64)
    inputs = (positives.keys, positives.lengths, negatives.keys, negatives.lengths, *prefix_sums)
    merge_classes = partial(
        call_compiled, loops.merge_distinct_keys, *inputs, keys, tp, fp, point_counts
    )
    run_over_range(merge_classes, len(lengths), keys.size)
    for class_index, point_count in enumerate(point_counts.tolist()):
        yield KeyCounts(
            keys[class_index, :point_count],
            tp[class_index, :point_count],
            fp[class_index, :point_count],
        )


def _sort_small_chunk(chunk: ScoreChunk) -> tuple[SortedKeys, int] | None:
    """Sort the positives and the negatives of a small chunk, or return None if it is too large.

    Returns:
        The sorted keys, and the largest number of positives of any class. The keys' first axis
        holds each class's positives, and then each class's negatives. Without weights, their
        `cumulative_weights` are an empty array.
    """
    row_count, class_count = chunk.scores.shape
    if (row_count + _PADDING_LENGTH) * class_count >= _MAX_SMALL_CHUNK_SCORES:
        return None
    weighted = chunk.weights is not None
    keys = np.empty((2 * class_count, row_count + _PADDING_LENGTH), _NUMPY_DTYPES[chunk.key_dtype])
    inputs = _get_gather_inputs(chunk, slice(0, class_count), weighted)
    source_weights = inputs[-1]
    weights = np.empty(keys.shape if weighted else (0, 0), source_weights.dtype)
    lengths = np.zeros(2 * class_count, np.int64)
    gather_keys = (
        loops.gather_single_class if class_count == 1 else loops.gather_positives_and_negatives
    )
    # The largest numbers of positives and of negatives of any class.
    max_positives, max_negatives = call_compiled(gather_keys, *inputs, keys, weights, lengths)
    padded_length = max(max_positives, max_negatives) + _PADDING_LENGTH
    call_compiled(loops.pad_keys, keys, weights, lengths, padded_length)
    # The prefix sums of the sorted keys' weights, from 0.
    prefix_sums = np.empty((2 * class_count, padded_length + 1)) if weighted else _NO_PREFIX_SUMS
    sort_calls = [
        partial(_sort_weighted_keys, keys[key_rows], weights[key_rows], prefix_sums[key_rows])
        if weighted
        else keys[key_rows, :max_length].sort
        for key_rows, max_length in (
            (slice(class_count), max_positives),
            (slice(class_count, None), max_negatives),
        )
    ]
    list(iterate_results(sort_calls, row_count * class_count))  # The sorts are in place.
    return SortedKeys(keys, lengths, prefix_sums), max_positives


def _merge_levels(arrays: Sequence[Array], start: int, stop: int) -> None:
    """Call `loops.merge_levels`. `arrays` holds its arguments before `scratch`."""
    call_compiled(loops.merge_levels, *arrays, np.empty((2, VECTOR_WIDTH), np.int64), start, stop)


def _run_sort_job(
    job: SortJob,
    classes: slice,
    dtype: torch.dtype,
    weighted: bool,
    sorts_in_parallel: bool = False,
) -> SortedKeys:
    """Gather and sort the keys of `job` for the slice `classes`.

    Args:
        job: The chunks to read, and whether to sort their positives or their negatives.
        classes: The classes to sort.
        dtype: The dtype of the keys.
        weighted: Whether to compute the cumulative weights.
        sorts_in_parallel: Whether threads divide the classes. It is ignored if `weighted`.
    """
    lengths = np.zeros(classes.stop - classes.start, np.int64)
    keys = np.empty((len(lengths), job.capacity + _PADDING_LENGTH), _NUMPY_DTYPES[dtype])
    weights = np.empty(keys.shape, np.float32) if weighted else _NO_WEIGHTS
    for chunk in job.chunks:
        inputs = _get_gather_inputs(chunk, classes, weighted)
        source_weights = inputs[-1]
        if source_weights.itemsize > weights.itemsize:
            weights = _widen_weights(weights, lengths.max())
        call_compiled(
            loops.gather_entries, *inputs, classes.start, job.positive, keys, weights, lengths
        )
    if len(keys) == 1:  # Drop the unused capacity. A slice of several rows would not be contiguous.
        keys, weights = (array[:, : lengths[0] + _PADDING_LENGTH] for array in (keys, weights))
    call_compiled(loops.pad_keys, keys, weights, lengths, keys.shape[1])
    if not weighted:
        if sorts_in_parallel:
            run_over_range(lambda start, stop: keys[start:stop].sort(), len(keys), keys.size)
        else:
            keys.sort()
        return SortedKeys(keys, lengths, None)
    prefix_sums = np.empty((len(keys), keys.shape[1] + 1))
    _sort_weighted_keys(keys, weights, prefix_sums)
    return SortedKeys(keys, lengths, prefix_sums)


def _get_gather_inputs(chunk: ScoreChunk, classes: slice, weighted: bool) -> tuple[Array, ...]:
    """Return the scores, binary labels, true classes, softmax terms and weights of `classes`.

    An argument that does not apply is an empty array.
    """
    labels, true_classes, weights = _get_targets(chunk, classes, weighted)
    softmax_terms = (
        _NO_SOFTMAX_TERMS if chunk.softmax_terms is None else chunk.softmax_terms.numpy()
    )
    return to_float_array(chunk.scores, classes), labels, true_classes, softmax_terms, weights


def _get_targets(chunk: ScoreChunk, classes: slice, weighted: bool) -> tuple[Array, Array, Array]:
    """Return the binary labels, true classes and weights of `_get_gather_inputs`."""
    chunk_labels = chunk.labels.numpy()
    labels, true_classes, weights = _NO_LABELS, _NO_CLASSES, _NO_WEIGHTS
    if chunk_labels.shape == chunk.scores.shape:
        labels = np.ascontiguousarray(chunk_labels[:, classes])
    else:
        true_classes = chunk_labels[:, 0].astype(np.int64)
    if chunk.weights is not None:
        float_weights = (
            chunk.weights if chunk.weights.is_floating_point() else chunk.weights.double()
        )
        weights = to_float_array(
            float_weights, classes if float_weights.shape[1] > 1 else slice(None)
        )
    elif weighted:
        weights = np.ones((len(chunk_labels), 1), np.float32)
    return labels, true_classes, weights


def _widen_weights(weights: Array, filled_length: int) -> Array:
    """Convert `weights` to float64. Only the first `filled_length` columns are initialized."""
    float64_weights = np.empty(weights.shape)
    float64_weights[:, :filled_length] = weights[:, :filled_length]
    return float64_weights


def _sort_weighted_keys(keys: Array, weights: Array, prefix_sums: Array) -> None:
    """Sort each class's keys in place, and write their cumulative weights to `prefix_sums`.

    The width of `prefix_sums`, minus 1, is the number of keys to sort. `argsort` is several times
    slower than `sort`, so a 32-bit key is packed into an int64 with its weight or, if the weight is
    a float64, with its index.
    """
    key_count = prefix_sums.shape[1] - 1
    if keys.itemsize == weights.itemsize == 4:
        key_bits, packed = keys.view(np.int32), prefix_sums.view(np.int64)
        call_compiled(loops.pack_with_weights, key_bits, weights.view(np.uint32), packed)
        packed[:, 1:].sort()
        call_compiled(loops.unpack_weights, packed, key_bits, prefix_sums)
        return
    # `index_mask` selects the bits of `order` that hold an index: all of them, or the low 32.
    if keys.itemsize > 4 or key_count > 2**32:
        order, index_mask = keys[:, :key_count].argsort(), -1
    else:
        order, index_mask = np.empty((len(keys), key_count), np.int64), 2**32 - 1
        call_compiled(loops.pack_with_indices, keys.view(np.int32), order)
        order.sort()
    call_compiled(
        loops.apply_order, order, index_mask, keys[:, :key_count].copy(), weights, keys, prefix_sums
    )


# If numba cannot compile, fail at import instead of partway through a count.
call_compiled(loops.count_positives, np.zeros((0, 1), np.int8), np.zeros(1, np.int64))

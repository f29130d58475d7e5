"""The CPU implementation of `reference.top_labels`.

A *hit* is a positive label among a row's k highest scores. A label of -1 is excluded.

In a short row, each positive's rank is counted directly, in one vectorized pass over the row.

A long row's labels are partitioned into *lanes*: label j is in lane j modulo the number of lanes.
One vectorized pass finds each lane's maximum score. The k-th highest of these maxima is a lower
bound on the row's k-th highest score, so only the few lanes that reach that bound are read again.

Indices are unsigned, because numba checks every signed index for wraparound.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.kernels.cpu.calling import call_compiled, run_over_range, to_float_array

# Up to this many labels, one pass per positive is faster than a search for the k-th highest score,
# unless most labels are positive.
_MAX_SHORT_ROW_LENGTH = 128
# The number of lanes is a multiple of this, so that the vectorized loop has no scalar remainder.
_LANE_MULTIPLE = 32
# Up to this k, a branchless insertion sort is faster than a heap, whose branches are mispredicted.
_MAX_INSERTION_LENGTH = 16


def count_top_labels(scores: Tensor, labels: Tensor, k: int) -> Tensor:
    """Return (rows, 3): each row's positives in the top `k`, positives, and included labels.

    See `reference.top_labels.count_top_labels` for the arguments.
    """
    counts, score_array = np.empty((len(scores), 3)), to_float_array(scores, slice(None))
    label_count = scores.shape[1]
    k = min(k, label_count)
    inputs = score_array, labels.contiguous().numpy(), k
    if label_count <= _MAX_SHORT_ROW_LENGTH:
        count_rows = partial(call_compiled, count_short_rows, *inputs, counts)
    else:
        # The search among the maxima costs `lane_count`, and reading k lanes again costs
        # k * label_count / lane_count. The total is minimal at sqrt(k * label_count).
        lane_count = _LANE_MULTIPLE * math.ceil(math.sqrt(k * label_count) / _LANE_MULTIPLE)
        lane_count = min(lane_count, label_count)
        count_rows = partial(call_compiled, count_long_rows, *inputs, lane_count, counts)
    run_over_range(count_rows, len(counts), score_array.size)
    return torch.from_numpy(counts)


def count_short_rows(scores: Any, labels: Any, k: int, counts: Any, start: int, stop: int) -> None:
    """Fill rows `start` to `stop` of `counts`. See `reference.top_labels.count_top_labels`."""
    label_count = scores.shape[1]
    # Excluded labels and the padding have a score of -inf, which is never in the top k.
    padded_length = label_count + -label_count % _LANE_MULTIPLE  # Rounds up to a multiple.
    row_scores = np.full(padded_length, -np.inf, scores.dtype)
    positive_columns = np.empty(label_count, np.uint64)
    for row in range(np.uint64(start), np.uint64(stop)):
        row_labels, positive_count, included_count = labels[row], np.uint64(0), np.int32(0)
        for column in range(np.uint64(label_count)):
            score, is_included = scores[row, column], row_labels[column] >= 0
            row_scores[column] = score if is_included else scores.dtype.type(-np.inf)
            included_count = np.int32(included_count + is_included)
        # A separate loop, because it cannot be vectorized. It advances only past a positive.
        for column in range(np.uint64(label_count)):
            positive_columns[positive_count] = column
            positive_count += np.uint64(row_labels[column] > 0)
        expected_hits = 0.0
        for index in range(positive_count):
            score, higher_count, tied_count = (
                row_scores[positive_columns[index]],
                np.int32(0),
                np.int32(0),
            )
            for column in range(np.uint64(padded_length)):
                higher_count = np.int32(higher_count + (row_scores[column] > score))
                tied_count = np.int32(tied_count + (row_scores[column] == score))
            # The labels that tie with this positive share the remaining top-k ranks equally.
            expected_hits += (
                (score > -np.inf) * min(max(k - higher_count, 0), tied_count) / tied_count
            )
        counts[row, 0], counts[row, 1], counts[row, 2] = (
            expected_hits,
            positive_count,
            included_count,
        )


def count_long_rows(
    scores: Any, labels: Any, k: int, lane_count: int, counts: Any, start: int, stop: int
) -> None:
    """Like `count_short_rows`, by a search for the k-th highest score in `lane_count` lanes."""
    label_count = scores.shape[1]
    heap, lane_maxima = np.empty(k, scores.dtype), np.empty(lane_count, scores.dtype)
    candidate_scores = np.empty(label_count, scores.dtype)
    candidate_labels = np.empty(label_count, labels.dtype)
    for row in range(np.uint64(start), np.uint64(stop)):
        _fill_lane_maxima(scores, labels, row, lane_maxima)
        lower_bound = _find_kth_highest(lane_maxima, lane_count, heap)
        candidate_count = np.uint64(0)
        for lane in range(np.uint64(lane_count)):
            if lane_maxima[lane] >= lower_bound:
                # Branchless: write every entry, and advance only past the candidates.
                for column in range(lane, np.uint64(label_count), np.uint64(lane_count)):
                    score, label = scores[row, column], labels[row, column]
                    candidate_scores[candidate_count] = score
                    candidate_labels[candidate_count] = label
                    candidate_count += np.uint64((score >= lower_bound) & (label >= 0))
        kth_score = _find_kth_highest(candidate_scores, candidate_count, heap)
        higher_count = tied_count = higher_hit_count = tied_positive_count = 0
        for index in range(candidate_count):
            score, label = candidate_scores[index], candidate_labels[index]
            higher_count += score > kth_score
            tied_count += score == kth_score
            higher_hit_count += (score > kth_score) & (label > 0)
            tied_positive_count += (score == kth_score) & (label > 0)
        # Without the casts, numba would widen the sums to 64 bits and halve the vector width.
        positive_count = included_count = np.int32(0)
        for column in range(np.uint64(label_count)):
            positive_count = np.int32(positive_count + (labels[row, column] > 0))
            included_count = np.int32(included_count + (labels[row, column] >= 0))
        # The labels that tie at `kth_score` share the remaining k - `higher_count` ranks equally.
        tied_hit_probability = (k - higher_count) / tied_count if kth_score > -np.inf else 0.0
        counts[row, 0] = higher_hit_count + tied_positive_count * tied_hit_probability
        counts[row, 1], counts[row, 2] = positive_count, included_count


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _fill_lane_maxima(scores: Any, labels: Any, row: int, lane_maxima: Any) -> None:
    """Write each lane's highest score among the included labels of `row`, or -inf."""
    label_count, lane_count = np.uint64(scores.shape[1]), np.uint64(len(lane_maxima))
    for lane in range(lane_count):
        lane_maxima[lane] = -np.inf
    for first_column in range(np.uint64(0), label_count, lane_count):
        for lane in range(min(lane_count, label_count - first_column)):
            score, maximum = scores[row, first_column + lane], lane_maxima[lane]
            score = score if labels[row, first_column + lane] >= 0 else scores.dtype.type(-np.inf)
            # Without adding 0, LLVM would emit a masked store, which is slow on AMD processors.
            lane_maxima[lane] = (score if score > maximum else maximum) + scores.dtype.type(0)


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _find_kth_highest(scores: Any, score_count: int, heap: Any) -> Any:
    """Return the k-th highest of the first `score_count` scores, or -inf if `score_count` < k.

    `heap` is scratch memory of length k, for a min-heap or, if k is small, a sorted list. `scores`
    holds no NaN.
    """
    for index in range(np.uint64(len(heap))):
        heap[index] = -np.inf
    if len(heap) <= _MAX_INSERTION_LENGTH:
        for index in range(np.uint64(score_count)):
            score = scores[index]
            for rank in range(np.uint64(len(heap))):  # `heap` is in descending order here.
                stored_score = heap[rank]
                heap[rank] = score if score > stored_score else stored_score
                score = stored_score if stored_score < score else score
        return heap[len(heap) - 1]
    for index in range(np.uint64(score_count)):
        if scores[index] > heap[0]:
            _replace_minimum(heap, scores[index])
    return heap[0]


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _replace_minimum(heap: Any, score: Any) -> None:
    """Replace the root of the min-heap `heap` by `score`, and sift it down."""
    parent = np.int64(0)
    while 2 * parent + 1 < len(heap):
        left_child = 2 * parent + 1
        smaller_child = left_child + np.int64(
            heap[min(left_child + 1, len(heap) - 1)] < heap[left_child]
        )
        if heap[smaller_child] >= score:
            break
        heap[parent] = heap[smaller_child]
        parent = smaller_child
    heap[parent] = score


# If numba cannot compile, fail at import, so that the reference replaces this module.
count_top_labels(
    torch.empty(0, 1, dtype=torch.float32, device=CPU),
    torch.empty(0, 1, dtype=torch.int8, device=CPU),
    1,
)

"""The loops of `ranking`, which numba compiles.

An *entry* is one class's score in one row, its sort *key* decreases as the score increases, and a
*level* is the key of a threshold. `reference.ranking` defines the named tuples `ScoreChunk`,
`SortedKeys`, `LevelCounts`, `KeyCounts` and `RankingCounts`. The variable `column` is a class's
column in the scores, and also indexes the first axis of the keys, levels and counts.

Indices in inner loops are unsigned, because numba checks every signed index for wraparound. An
optional argument that does not apply is an empty array. The loops avoid NumPy's functions, slice
assignment and nested calls, each of which takes numba longer to compile than a loop.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from torch_clfmetrics.kernels.simd import elementary, searching
from torch_clfmetrics.kernels.simd.intrinsics import create_intrinsic
from torch_clfmetrics.kernels.simd.values import VECTOR_WIDTH

# The number of rows read at a time, class by class, so that they stay in the cache.
_TILE_ROWS = 128
# `add_to_histogram` reads more rows at a time, so that one class's bins also stay in the cache.
_HISTOGRAM_TILE_ROWS = 2**12
_MIN_FLOAT64 = np.finfo(np.float64).min
_exp = create_intrinsic(elementary.exp, numba.float64)
_log = create_intrinsic(elementary.log, numba.float64)
_log1p = create_intrinsic(elementary.log1p, numba.float64)
_count_keys_below = create_intrinsic(searching.count_keys_below, numba.int64)
_count_keys_at_or_below = create_intrinsic(searching.count_keys_at_or_below, numba.int64)


def compute_softmax_terms(logits: Any, scale: float, terms: Any, start: int, stop: int) -> None:
    """Fill rows `start` to `stop` of `terms`. See `reference.ranking.compute_softmax_terms`.

    The exponentials are summed in fixed point, in which the integer `scale` represents 1.
    """
    for row in range(np.uint64(start), np.uint64(stop)):
        max_logit, second_logit, fixed_point_sum = logits[row, 0], -np.inf, 0
        for column in range(np.uint64(1), np.uint64(logits.shape[1])):
            second_logit = max(second_logit, min(max_logit, logits[row, column]))
            max_logit = max(max_logit, logits[row, column])
        shift = max(second_logit, _MIN_FLOAT64)  # A finite shift avoids -inf - (-inf) = NaN.
        for column in range(np.uint64(logits.shape[1])):
            fixed_point_sum += int(_exp(min(logits[row, column] - shift, 0.0)) * scale)
        # Columns 1 and 2 hold intermediate values for the next loop: the sum of exp(logit -
        # second_logit) over all classes but the top one, and the difference of the top two logits.
        terms[row, 0], terms[row, 1], terms[row, 2] = (
            max_logit,
            (fixed_point_sum - int(scale)) / scale,
            second_logit - max_logit,
        )
    # In a separate loop, the processor can execute the logarithms of several rows concurrently.
    for row in range(np.uint64(start), np.uint64(stop)):
        log_remainder = terms[row, 2] + _log(terms[row, 1])
        terms[row, 1] = _log1p(terms[row, 1] * _exp(terms[row, 2]))
        terms[row, 2] = log_remainder if log_remainder < 0 else terms[row, 1]


def convert_keys_to_probabilities(keys: Any, from_softmax: bool, probabilities: Any) -> None:
    """Fill `probabilities`. See `reference.ranking.convert_keys_to_probabilities`."""
    for index in range(np.uint64(len(keys))):
        key = np.float64(keys[index])
        power = _exp(-abs(key))  # `_exp` requires an argument that is not positive.
        denominator = 1.0 if from_softmax and key > 0 else 1 + power
        probabilities[index] = (power if key > 0 else 1.0) / denominator


def count_positives(labels: Any, counts: Any) -> None:
    """Count each class's positives into the zeroed `counts`, given a `ScoreChunk`'s `labels`."""
    if len(counts) == 1:
        positive_count = 0
        for row in range(np.uint64(len(labels))):
            positive_count += labels[row, 0] == 1
        counts[0] = positive_count
    elif labels.shape[1] == 1:  # A multiclass row has one label, which is its class.
        for row in range(len(labels)):
            if labels[row, 0] >= 0:
                counts[labels[row, 0]] += 1
    else:
        for row in range(len(labels)):
            for column in range(len(counts)):
                counts[column] += labels[row, column] == 1


def add_to_histogram(
    score_bits: Any,
    labels: Any,
    true_classes: Any,
    weights: Any,
    histogram: Any,
    start: int,
    stop: int,
) -> None:
    """Add the classes `start` to `stop` to `histogram`. See `reference.ranking.add_to_histogram`.

    `score_bits` holds the (rows, classes) 16-bit scores as unsigned integers. `labels` and
    `true_classes` are as in `gather_entries`, and `weights` is that function's `source_weights`.
    """
    weight_column_step = np.uint64(weights.shape[1] > 1)  # 0 if a row has one weight.
    for start_row in range(0, len(score_bits), _HISTOGRAM_TILE_ROWS):
        stop_row = min(start_row + _HISTOGRAM_TILE_ROWS, len(score_bits))
        for column in range(np.uint64(start), np.uint64(stop)):
            for row in range(np.uint64(start_row), np.uint64(stop_row)):
                label = true_classes[row] if len(true_classes) else labels[row, column]
                if label >= 0:
                    is_positive = label == (np.int64(column) if len(true_classes) else 1)
                    bin_index = np.uint64(2 * np.int64(score_bits[row, column]) + is_positive)
                    histogram[column, bin_index] += (
                        weights[row, column * weight_column_step] if len(weights) else 1.0
                    )


@register_jitable  # type: ignore[untyped-decorator]
def gather_entries(
    scores: Any, labels: Any, true_classes: Any, softmax_terms: Any, source_weights: Any,
    first_class: int, selects_positives: bool, keys: Any, weights: Any, lengths: Any,
) -> None:  # fmt: skip
    """Append the keys of the positives, or of the negatives, to each class's row of `keys`.

    Args:
        scores: The (rows, classes) scores.
        labels: The (rows, classes) binary labels, if `true_classes` is empty.
        true_classes: Each row's class, if `labels` is empty.
        softmax_terms: For multiclass logits, the (rows, 3) `terms` of `compute_softmax_terms`.
        source_weights: One weight per entry or per row, if weighted.
        first_class: The class that column 0 of `scores` belongs to.
        selects_positives: Whether to gather the positives instead of the negatives.
        keys: Receives the sort keys.
        weights: Receives their weights, if weighted.
        lengths: The number of keys per class, which is updated.
    """
    row_count, class_count = scores.shape
    weight_column_step = source_weights.shape[1] > 1  # 0 if a row has one weight.
    # Positives are sparse, so iterate row by row. In a multiclass row, the inner loop reads only
    # the true class's column, or no column if that class is not in `scores`.
    if selects_positives and (class_count > 1 or len(true_classes)):
        for row in range(row_count):
            true_column = true_classes[row] - first_class if len(true_classes) else 0
            for column in range(
                max(true_column, 0),
                min(true_column + 1, class_count) if len(true_classes) else class_count,
            ):
                if len(true_classes) or labels[row, np.uint64(column)] == 1:
                    keys[column, lengths[column]] = _compute_sort_key(
                        scores[row, column], softmax_terms, row
                    )
                    if len(weights):
                        weights[column, lengths[column]] = source_weights[
                            row, column * weight_column_step
                        ]
                    lengths[column] += 1
        return
    for start_row in range(0, row_count, _TILE_ROWS):
        for column in range(class_count):
            class_keys, length = keys[column], np.uint64(lengths[column])
            for row in range(
                np.uint64(start_row), np.uint64(min(start_row + _TILE_ROWS, row_count))
            ):
                # Branchless: write every entry, and advance only past the selected ones.
                class_keys[length] = _compute_sort_key(scores[row, column], softmax_terms, row)
                if len(weights):
                    weights[column, length] = source_weights[row, column * weight_column_step]
                if len(true_classes):
                    length += np.uint64(
                        (true_classes[row] >= 0) & (true_classes[row] != first_class + column)
                    )
                else:
                    length += np.uint64(labels[row, column] == selects_positives)
            lengths[column] = length


@register_jitable  # type: ignore[untyped-decorator]
def _compute_sort_key(score: Any, softmax_terms: Any, row: Any) -> Any:
    """Return the key of one `score` of `row`, as `ScoreChunk.compute_sort_keys` does."""
    if not len(softmax_terms):
        return -score
    # The columns of `softmax_terms` are the maximum logit, log(sum(exp(logits - maximum))), and the
    # top class's key.
    return (
        softmax_terms[row, 2]
        if score == softmax_terms[row, 0]
        else softmax_terms[row, 0] - score + softmax_terms[row, 1]
    )


def pad_keys(keys: Any, weights: Any, lengths: Any, padded_length: int) -> None:
    """Pad each class from its length to `padded_length`, with keys of +inf and weights of 0."""
    for column in range(len(lengths)):
        for index in range(np.uint64(lengths[column]), np.uint64(padded_length)):
            keys[column, index] = np.inf
            if len(weights):
                weights[column, index] = 0


@register_jitable  # type: ignore[untyped-decorator]
def to_sortable_bits(bits: Any) -> Any:
    """Map float32 bits to an integer that sorts like the float. The mapping is its own inverse.

    It inverts the 31 magnitude bits of a negative number.
    """
    return bits ^ (bits >> 31 & 2**31 - 1)


def pack_with_indices(key_bits: Any, packed: Any) -> None:
    """Pack each key's bits and its index into one int64 that sorts by key."""
    for column in range(len(packed)):
        for index in range(np.uint64(packed.shape[1])):
            packed[column, index] = to_sortable_bits(
                np.int64(key_bits[column, index])
            ) << 32 | np.int64(index)


def pack_with_weights(key_bits: Any, weight_bits: Any, packed: Any) -> None:
    """Pack the 32 bits of each key and of its weight into one int64 that sorts by key.

    `packed[:, 0]` is not written. `unpack_weights` stores the first prefix sum, 0, there.
    """
    for column in range(len(packed)):
        class_entries = packed[column, 1:]
        for index in range(np.uint64(len(class_entries))):
            class_entries[index] = (
                to_sortable_bits(np.int64(key_bits[column, index])) << 32
                | weight_bits[column, index]
            )


def unpack_weights(packed: Any, key_bits: Any, prefix_sums: Any) -> None:
    """Invert `pack_with_weights`, and write the prefix sums of the weights.

    `prefix_sums` is a float64 view of `packed`, which is therefore overwritten.
    """
    for column in range(len(packed)):
        class_entries, class_prefix_sums = packed[column, 1:], prefix_sums[column, 1:]
        total_weight = prefix_sums[column, 0] = 0.0
        for index in range(np.uint64(len(class_entries))):
            key_bits[column, index] = to_sortable_bits(class_entries[index] >> 32)
            total_weight += float(np.uint32(class_entries[index]).view(np.float32))
            class_prefix_sums[index] = total_weight


def apply_order(
    order: Any, index_mask: int, keys: Any, weights: Any, sorted_keys: Any, prefix_sums: Any
) -> None:
    """Permute each class's keys by `order`, and write the prefix sums of their weights.

    `index_mask` selects the bits of `order` that hold an entry's original index.
    """
    for column in range(len(order)):
        total_weight = prefix_sums[column, 0] = 0.0
        for index in range(order.shape[1]):
            key_index = np.uint64(order[column, index] & index_mask)
            total_weight += weights[column, key_index]
            sorted_keys[column, index], prefix_sums[column, index + 1] = (
                keys[column, key_index],
                total_weight,
            )


@register_jitable  # type: ignore[untyped-decorator]
def find_unique_keys(sorted_keys: Any, unique_keys: Any, run_ends: Any) -> int:
    """Write each distinct key to `unique_keys`, and the index after its run to `run_ends`.

    Returns:
        The number of distinct keys.
    """
    unique_count = 0
    for index in range(len(sorted_keys) - 1):
        unique_keys[np.uint64(unique_count)], run_ends[np.uint64(unique_count)] = (
            sorted_keys[index],
            index + 1,
        )
        unique_count += sorted_keys[index] != sorted_keys[index + 1]
    unique_keys[unique_count], run_ends[unique_count] = sorted_keys[-1], len(sorted_keys)
    return unique_count + 1


def merge_levels(
    keys: Any, lengths: Any, prefix_sums: Any, levels: Any,
    at_or_below: Any, below: Any, previous_key: Any, scratch: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """Merge each class's sorted keys with its levels `start` to `stop`, and add the counts.

    `keys`, `lengths` and `prefix_sums` are the fields of a `SortedKeys`. `at_or_below`, `below` and
    `previous_key` are the fields of a `LevelCounts`, and are updated in place. `scratch` is an
    int64 array of shape (2, `VECTOR_WIDTH`).
    """
    below_counts, at_or_below_counts = scratch[0], scratch[1]
    for column in range(len(lengths)):
        class_keys, class_levels, length = keys[column], levels[column, :stop], lengths[column]
        # The index of the total count or weight, for levels of +inf. The key of a score of -inf is
        # +inf, and may sort anywhere among the padding, whose weights are 0. So use the last prefix
        # sum.
        total_index = prefix_sums.shape[1] - 1 if len(prefix_sums) else length
        # Binary search for the first key that is not below the first level.
        below_start, search_stop = np.int64(0), length
        while below_start < search_stop:
            middle = (below_start + search_stop) >> 1
            if class_keys[middle] < class_levels[start]:
                below_start = middle + 1
            else:
                search_stop = middle
        # Each search for a vector of levels resumes at the key index where the previous one ended.
        at_or_below_start = below_start
        for first_level in range(start, stop, VECTOR_WIDTH):
            if class_levels[first_level] < np.inf:
                at_or_below_start = _count_keys_at_or_below(
                    class_keys, at_or_below_start, class_levels, first_level, at_or_below_counts
                )
            if len(below):
                below_start = _count_keys_below(
                    class_keys, below_start, class_levels, first_level, below_counts
                )
            for lane in range(np.uint64(min(VECTOR_WIDTH, stop - first_level))):
                level_index = np.uint64(first_level) + lane
                key_index = np.uint64(
                    at_or_below_counts[lane] if class_levels[level_index] < np.inf else total_index
                )
                at_or_below[column, level_index] += (
                    prefix_sums[column, key_index] if len(prefix_sums) else key_index
                )
                if len(below):
                    key_index = np.uint64(below_counts[lane])
                    below[column, level_index] += (
                        prefix_sums[column, key_index] if len(prefix_sums) else key_index
                    )
                    nearest_key_below = (
                        class_keys[key_index - np.uint64(1)]
                        if key_index
                        else previous_key[column, level_index]
                    )
                    previous_key[column, level_index] = max(
                        previous_key[column, level_index], nearest_key_below
                    )


def merge_distinct_keys(
    positive_keys: Any, positive_lengths: Any, negative_keys: Any, negative_lengths: Any,
    positive_sums: Any, negative_sums: Any,
    keys: Any, tp: Any, fp: Any, point_counts: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """Merge the sorted positives and negatives of the classes `start` to `stop`.

    The first six arguments are the fields of two `SortedKeys`. Each row of `keys`, `tp` and `fp`
    receives the fields of one class's `KeyCounts`, and `point_counts` receives their length.
    """
    weighted = len(positive_sums) > 0
    for column in range(np.uint64(start), np.uint64(stop)):
        class_positives, class_negatives = positive_keys[column], negative_keys[column]
        class_keys, class_tp, class_fp = keys[column], tp[column], fp[column]
        class_keys[0], class_tp[0], class_fp[0] = -np.inf, 0, 0
        positive_index = negative_index = np.uint64(0)
        point_index, key = np.uint64(1), min(class_positives[0], class_negatives[0])
        while key < np.inf:
            # Branchless: write every point, and advance only after a key's last occurrence.
            positive_index += np.uint64(class_positives[positive_index] == key)
            negative_index += np.uint64(class_negatives[negative_index] == key)
            class_keys[point_index] = key
            class_tp[point_index] = (
                positive_sums[column, positive_index] if weighted else positive_index
            )
            class_fp[point_index] = (
                negative_sums[column, negative_index] if weighted else negative_index
            )
            next_key = min(class_positives[positive_index], class_negatives[negative_index])
            point_index, key = point_index + np.uint64(next_key > key), next_key
        # Scores of -inf share the key +inf with the padding. The point at that key is kept only if
        # it has weight.
        class_keys[point_index], previous_index = np.inf, point_index - np.uint64(1)
        class_tp[point_index] = positive_sums[column, -1] if weighted else positive_lengths[column]
        class_fp[point_index] = negative_sums[column, -1] if weighted else negative_lengths[column]
        has_weight = (
            class_tp[point_index] > class_tp[previous_index]
            or class_fp[point_index] > class_fp[previous_index]
        )
        point_counts[column] = point_index + np.uint64(has_weight)


def find_levels(keys: Any, levels: Any, indices: Any, start: int, stop: int) -> None:
    """Fill entries `start` to `stop` of `indices`. See `reference.ranking.find_levels`.

    The binary searches of `_TILE_ROWS` entries are branchless and advance together, so that their
    cache misses overlap.
    """
    for column in range(len(keys)):
        class_keys, class_levels, lower_bounds = keys[column], levels[column], indices[column]
        for signed_tile_start in range(start, stop, _TILE_ROWS):
            tile_start, tile_stop = (
                np.uint64(signed_tile_start),
                np.uint64(min(signed_tile_start + _TILE_ROWS, stop)),
            )
            for entry in range(tile_start, tile_stop):
                lower_bounds[entry] = 0
            search_length = len(class_levels)
            while search_length > 1:
                half_length = search_length >> 1
                search_length -= half_length
                for entry in range(tile_start, tile_stop):
                    level = class_levels[np.uint64(lower_bounds[entry] + half_length - 1)]
                    lower_bounds[entry] += half_length * (level < class_keys[entry])
            for entry in range(tile_start, tile_stop):
                level_index = lower_bounds[entry]
                lower_bounds[entry] = 2 * level_index + (
                    class_levels[np.uint64(level_index)] == class_keys[entry]
                )


def gather_positives_and_negatives(
    scores: Any, labels: Any, true_classes: Any, softmax_terms: Any, source_weights: Any,
    keys: Any, weights: Any, lengths: Any,
) -> tuple[int, int]:  # fmt: skip
    """Like `gather_entries`, for the positives and the negatives of all classes.

    The first axis of `keys`, `weights` and `lengths` holds each class's positives, and then each
    class's negatives.

    Returns:
        The largest number of positives of any class, and the largest number of negatives.
    """
    class_count = scores.shape[1]
    for half_index in range(2):
        selects_positives = half_index == 0
        key_rows = slice(half_index * class_count, (half_index + 1) * class_count)
        outputs = (keys[key_rows], weights[key_rows], lengths[key_rows])
        gather_entries(
            scores,
            labels,
            true_classes,
            softmax_terms,
            source_weights,
            0,  # `first_class`
            selects_positives,
            *outputs,
        )
    max_positive_count = max_negative_count = 0
    for column in range(class_count):
        max_positive_count = max(max_positive_count, lengths[column])
        max_negative_count = max(max_negative_count, lengths[class_count + column])
    return max_positive_count, max_negative_count


def gather_single_class(
    scores: Any, labels: Any, true_classes: Any, softmax_terms: Any, source_weights: Any,
    keys: Any, weights: Any, lengths: Any,
) -> tuple[int, int]:  # fmt: skip
    """`gather_positives_and_negatives` for one class, in a single pass.

    `true_classes` and `softmax_terms` are unused, and only make the two signatures equal.
    """
    positive_count = negative_count = np.uint64(0)
    for row in range(np.uint64(len(scores))):  # Branchless, as in `gather_entries`.
        keys[0, positive_count] = keys[1, negative_count] = -scores[row, 0]
        if len(weights):
            weights[0, positive_count] = weights[1, negative_count] = source_weights[row, 0]
        label = labels[row, 0]
        positive_count, negative_count = (
            positive_count + np.uint64(label == 1),
            negative_count + np.uint64(label == 0),
        )
    lengths[0], lengths[1] = positive_count, negative_count
    return lengths[0], lengths[1]


def count_positive_levels(
    keys: Any, lengths: Any, prefix_sums: Any, run_ends: Any,
    positives: Any, levels: Any, previous_key: Any, min_key: Any,
) -> int:  # fmt: skip
    """Find each class's levels, and count its positives at them.

    Args:
        keys: The keys of `gather_positives_and_negatives`, padded and sorted.
        lengths: The number of keys in each row of `keys`, without the padding.
        prefix_sums: The prefix sums of the keys' weights, if weighted.
        run_ends: Scratch memory with one int64 per level.
        positives: Receives `RankingCounts.positives`.
        levels: Receives `RankingCounts.levels`, padded with +inf.
        previous_key: Is filled with -inf, for `merge_levels` to update.
        min_key: Receives `RankingCounts.min_key`.

    Returns:
        The largest number of levels of any class.
    """
    class_count, max_level_count = len(levels), 0
    for column in range(class_count):
        # One padding key is included, so that the last level is +inf.
        level_count = find_unique_keys(
            keys[column, : lengths[column] + 1], levels[column], run_ends
        )
        # The index of the total count or weight, as in `merge_levels`.
        total_index = prefix_sums.shape[1] - 1 if len(prefix_sums) else lengths[column]
        for level_index in range(levels.shape[1]):
            run_end = run_ends[level_index] if level_index < level_count - 1 else total_index
            positives[column, level_index] = (
                prefix_sums[column, run_end] if len(prefix_sums) else run_end
            )
            previous_key[column, level_index] = -np.inf
            if level_index >= level_count:
                levels[column, level_index] = np.inf
        min_key[column, 0] = min(keys[column, 0], keys[class_count + column, 0])
        max_level_count = max(max_level_count, level_count)
    return max_level_count

"""Reduce the scores of multiclass rows to the few values that all accumulators are built from.

Other modules call this reduction the *scan*. A row's *remainder* is all classes but its top class.
`partition.py` defines the terms for vectors, such as lane, block and `along_columns`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import or_
from typing import Literal

from torch_clfmetrics.kernels.cpu.partition import (
    VECTORS_PER_BLOCK,
    BlockedSum,
    Partition,
    VectorIndex,
)
from torch_clfmetrics.kernels.cpu.specialization import MIN_VECTORIZED_WIDTH
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.elementary import exp
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Value,
    Variable,
    for_range,
    if_then,
    int64,
    is_unordered,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import StatisticType

# Prefetch distances in elements, keyed by `along_columns`. The hardware prefetcher stops at page
# boundaries, and tracks only a few streams, whereas each class is a separate stream if vectors span
# rows.
_PREFETCH_DISTANCE = {True: 32 * VECTOR_WIDTH, False: 2 * VECTOR_WIDTH}
# The vectors per iteration of `find_max_score`. One bit for each of their lanes fills an int64.
_UNROLL_FACTOR = 4
# The number of sums over the soft targets in the results of `scan_rows`.
_SOFT_SUM_COUNT = 3

_ClassVector = tuple[VectorIndex, Value, Value | Literal[True]]
"""A vector's location, its scores, and a mask of the lanes to include, or True for all lanes.

The mask excludes the top class, and classes that another vector also holds.
"""


def should_sum_soft_targets(partition: Partition) -> bool:
    """Whether the scan also reads soft targets, to reuse the exponentials of the logits."""
    specialization = partition.specialization
    has_losses = any(
        accumulator.statistic_type is StatisticType.LOSSES
        for accumulator in specialization.accumulators
    )
    return (
        has_losses
        and specialization.dense_targets
        and partition.has_float_targets
        and specialization.from_logits
    )


def scan_rows(partition: Partition, targets: TargetVector) -> list[Value]:
    """Reduce each row at `targets.vector_index`.

    With p as the probability or, for logits, exp(score - maximum), the results are:

    - The true class's score.
    - The maximum score, which is NaN if any score is, and the lowest class that has it.
    - The number of classes that rank before the true class, if an accumulator needs it.
    - The sums of p and of p^2 over all classes but the top one, if an accumulator needs them. A
      negative probability makes the sum of p NaN.
    - If `should_sum_soft_targets`, the sums of y * (maximum - score), y * p and y^2 over the same
      classes, where y is the target.

    Returns:
        One vector per value, in that order, with one lane per row.
    """
    vector_index, labels = targets.vector_index, targets.labels
    true_score = partition.gather("preds", vector_index, labels)
    result_types = [
        true_score.type,  # The maximum score.
        INT32,  # The top class.
        INT32,  # The true class's rank.
        FLOAT64,  # The sum of p.
        FLOAT64,  # The sum of p^2.
        *[FLOAT64] * (_SOFT_SUM_COUNT * should_sum_soft_targets(partition)),
    ]
    scan_row = partial(_scan_lanes, partition)
    if partition.specialization.along_columns or partition.inputs["preds"].position_stride != 1:
        return [
            true_score,
            *partition.map_rows(
                vector_index, targets.usable, scan_row, result_types, labels, true_score
            ),
        ]
    # Emit separate code for full vectors, whose loads need no check for the end of the tensor.
    is_full = vector_index.active_count == VECTOR_WIDTH
    full_vector_results = partition.map_rows(
        vector_index._replace(is_full=True),
        targets.usable & is_full,
        scan_row,
        result_types,
        labels,
        true_score,
    )
    partial_vector_results = partition.map_rows(
        vector_index, targets.usable & ~is_full, scan_row, result_types, labels, true_score
    )
    return [true_score, *map(partial(where, is_full), full_vector_results, partial_vector_results)]


def _scan_lanes(
    partition: Partition, vector_index: VectorIndex, true_class: Value, true_score: Value
) -> list[Value]:
    """Compute the results of `scan_rows` that follow the true class's score.

    One pass finds the maximum, and a second computes the sums and ranks. The vector holds either
    the classes of one row, or one row per lane. `p` and `y` are as in `scan_rows`.
    """
    needs_ranks = any(not output.specialization.is_top_one for output in partition.outputs)
    needs_sums = partition.specialization.checks_probabilities or partition.specialization.has_bins
    # Contiguous rows get one lane each only if they are narrow. Each of their loads is then a slow
    # gather, so the first pass saves the loaded vectors for the second.
    has_narrow_rows = (
        not vector_index.along_columns and partition.inputs["preds"].column_stride == 1
    )
    saved_scores = None
    if has_narrow_rows and (needs_ranks or needs_sums):
        saved_scores = Array.allocate_on_stack(true_score.type, MIN_VECTORIZED_WIDTH[True])
    max_score, top_class = find_max_score(
        partition, "preds", vector_index, true_score.type, saved_scores
    )
    outranking_count, min_score = Variable(splat(0, INT32)), Variable(splat(0, true_score.type))
    remainder_sum = BlockedSum(true_score.type, vector_index)
    remainder_square_sum = BlockedSum(true_score.type, vector_index)
    soft_type = FLOAT64 if partition.inputs["target"].dtype == "float64" else true_score.type
    soft_sums = [
        BlockedSum(soft_type, vector_index)
        for _ in range(_SOFT_SUM_COUNT * should_sum_soft_targets(partition))
    ]
    class_vectors = (
        _iterate_class_vectors(
            partition,
            vector_index,
            top_class,
            (remainder_sum, remainder_square_sum, *soft_sums),
            saved_scores,
        )
        if needs_ranks or needs_sums
        else ()
    )
    for location, scores, mask in class_vectors:
        if needs_ranks:
            # Among equal scores, the lower class ranks first. The mask excludes the top class,
            # which is counted after the loop.
            outranking_count.add(
                (
                    (scores > true_score)
                    | ((scores == true_score) & (location.class_indices < true_class))
                )
                & mask
            )
        if needs_sums:
            p = exp(scores - max_score) if partition.specialization.from_logits else scores
            p = p if mask is True else where(mask, p, 0)
            min_score.set(
                min_score if partition.specialization.from_logits else minimum(scores, min_score)
            )
            remainder_sum.add(p)
            remainder_square_sum.add(p * p)
        if soft_sums:
            y = partition.load("target", location)
            y = y if mask is True else where(mask, y, 0)
            # `where` avoids 0 * inf = NaN for a logit of -inf whose target is 0.
            for blocked_sum, factor in zip(
                soft_sums, (where(y > 0, max_score - scores, 0), p, y), strict=True
            ):
                blocked_sum.add(y * factor)
    remainder_or_nan = where(
        vector_index.reduce_row(min_score, minimum) < 0, math.nan, remainder_sum.total
    )
    true_class_rank = vector_index.reduce_row(outranking_count) + (top_class != true_class)
    return [
        max_score,
        top_class,
        true_class_rank,
        remainder_or_nan,
        remainder_square_sum.total,
        *(blocked_sum.total for blocked_sum in soft_sums),
    ]


def find_max_score(
    partition: Partition,
    input_name: str,
    vector_index: VectorIndex,
    element_type: object,
    saved_scores: Array | None = None,
) -> tuple[Value, Value]:
    """Find each row's maximum in the input `input_name`, whose compute type is `element_type`.

    If the lanes are columns, the loop records only the iteration in which each lane reached its
    maximum. The vectors of one iteration are then reloaded to find the class. If the lanes are
    rows, each class's vector is also written to `saved_scores`, if that is given.

    Returns:
        The maximum, which is NaN if any score is, and the lowest class that has it.
    """
    along_columns, class_count = vector_index.along_columns, partition.class_count

    def load_iteration_vectors(start: Value) -> list[tuple[Value, Value]]:
        """Return the first class and the scores of each vector of the iteration at class `start`.

        A vector that would extend past the row's end is replaced by the row's last vector.
        """
        columns = (
            [
                minimum(start + unroll_index * VECTOR_WIDTH, class_count - VECTOR_WIDTH)
                for unroll_index in range(_UNROLL_FACTOR)
            ]
            if along_columns
            else [start]
        )
        return [
            (column, _load_scores(partition, vector_index, column, input_name))
            for column in columns
        ]

    max_score = Variable(splat(-math.inf, element_type))
    argmax_iteration_start, has_nan = Variable(splat(0, INT32)), Variable(splat(0, INT32))
    for start in for_range(0, class_count, _UNROLL_FACTOR * VECTOR_WIDTH if along_columns else 1):
        columns, vectors = zip(*load_iteration_vectors(start), strict=True)
        if not isinstance(
            partition.get_stride(input_name, "column" if along_columns else "position"), Value
        ):
            for column in columns:
                partition.get_array(input_name, vector_index._replace(column=column)).prefetch(
                    _PREFETCH_DISTANCE[along_columns]
                )
        if saved_scores is not None:
            saved_scores.advance_vectors(start).store_vector(vectors[0])
        iteration_max = reduce(maximum, vectors)
        # Set `argmax_iteration_start` to `start` in the lanes with a new maximum. `start` only
        # increases, so `maximum` can replace a blend instruction.
        argmax_iteration_start.set(
            maximum(where(iteration_max > max_score, start.to(INT32), 0), argmax_iteration_start)
        )
        max_score.set(maximum(iteration_max, max_score))
        # One comparison tests two vectors for NaN. A single vector is paired with itself.
        for vector_pair in zip(vectors[::2], vectors[1::2] or vectors, strict=True):
            has_nan.flag_lanes(is_unordered(*vector_pair))
    if not along_columns:
        return where(has_nan != 0, math.nan, max_score), Value(argmax_iteration_start.ir_value)
    # Find the first iteration that holds the row's maximum. A short row has only iteration 0.
    row_max, start = max_score.reduce(maximum), Variable(int64(0))
    with if_then(class_count > _UNROLL_FACTOR * VECTOR_WIDTH):
        start.set(
            where(max_score == row_max, argmax_iteration_start, class_count.to(INT32) - 1).reduce(
                minimum
            )
        )
    max_bitmasks = (
        (scores == row_max).to_bitmask() << unroll_index * VECTOR_WIDTH
        for unroll_index, (_, scores) in enumerate(load_iteration_vectors(start))
    )
    first_max_bit = reduce(or_, max_bitmasks).count_trailing_zeros()
    # The first class of the vector that holds `first_max_bit`, plus that bit's lane in the vector.
    first_max_class = minimum(
        start + (first_max_bit & -VECTOR_WIDTH), class_count - VECTOR_WIDTH
    ) + (first_max_bit & VECTOR_WIDTH - 1)
    return where((has_nan != 0).any(), math.nan, row_max), first_max_class.to(INT32)


def _iterate_class_vectors(
    partition: Partition,
    vector_index: VectorIndex,
    top_class: Value,
    blocked_sums: Sequence[BlockedSum],
    saved_scores: Array | None,
) -> Iterator[_ClassVector]:
    """Emit a run-time loop over the classes, which flushes `blocked_sums` after each block.

    If `saved_scores` is given, the scores are read from it. See `find_max_score`.
    """
    class_count, along_columns = partition.class_count, vector_index.along_columns
    # Along columns, `stop` omits one full vector, because the loop skips one. `n & -VECTOR_WIDTH`
    # rounds n down to whole vectors.
    step, stop = (
        (VECTOR_WIDTH, (class_count & -VECTOR_WIDTH) - VECTOR_WIDTH)
        if along_columns
        else (1, class_count)
    )
    row_stride = partition.get_stride("preds", "position")
    # Only two vectors need masks, and they come first. One is the full vector with the top class,
    # or else the last full vector. The other ends at the row's end, and may repeat some classes.
    if along_columns:
        vector_index = vector_index._replace(active_count=int64(VECTOR_WIDTH), is_full=True)
        top_vector_column = minimum(top_class & -VECTOR_WIDTH, stop)
        for column, first_included_class in (
            (top_vector_column, top_vector_column),
            (class_count - VECTOR_WIDTH, stop + VECTOR_WIDTH),
        ):
            location = vector_index._replace(column=column)
            mask = (location.class_indices >= first_included_class.to(INT32)) & (
                location.class_indices != top_class
            )
            yield location, _load_scores(partition, vector_index, column), mask
    for start in for_range(0, stop, VECTORS_PER_BLOCK * step):
        for column in for_range(start, minimum(start + VECTORS_PER_BLOCK * step, stop), step):
            if along_columns:  # Skip the vector at `top_vector_column`.
                column = where(column < top_vector_column, column, column + VECTOR_WIDTH)
            location = vector_index._replace(column=column)
            if along_columns or not isinstance(row_stride, Value):
                # Prefetch the next row or, with one row per lane, the rows four vectors ahead.
                partition.get_array("preds", location).prefetch(
                    row_stride * (1 if along_columns else 4 * VECTOR_WIDTH)
                )
            scores = (
                _load_scores(partition, vector_index, column)
                if saved_scores is None
                else saved_scores.advance_vectors(column).load_vector()
            )
            yield location, scores, along_columns or location.class_indices != top_class
        for blocked_sum in blocked_sums:
            blocked_sum.flush()


def _load_scores(
    partition: Partition, vector_index: VectorIndex, column: Value, input_name: str = "preds"
) -> Value:
    """Load a vector of `input_name` at `column`. Along columns, it must fit within the row."""
    location = vector_index._replace(column=column)
    if not vector_index.along_columns:
        return partition.load(input_name, location)
    if partition.inputs[input_name].column_stride == 1:
        return partition.get_array(input_name, location).load_vector()
    return partition.load(
        input_name, location._replace(active_count=int64(VECTOR_WIDTH), is_full=True)
    )

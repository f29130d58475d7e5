"""Accumulators that depend on all labels of a multilabel row, with one loop over rows per type.

These functions run at compile time, and *emit* vector instructions with `simd/`. An *output* is an
accumulator that the kernel fills. The *fast path* assumes valid, hard targets, and sets
`fallback_flags` in the lanes where that is false. Its sums are then discarded and recomputed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch_clfmetrics.kernels.cpu.labels import to_indices
from torch_clfmetrics.kernels.cpu.partition import (
    VECTORS_PER_BLOCK,
    OutputAccumulator,
    Partition,
    VectorIndex,
)
from torch_clfmetrics.kernels.cpu.specialization import (
    MAX_PAIRWISE_VECTORS,
    are_all_per_multilabel_row,
)
from torch_clfmetrics.kernels.cpu.sums import PendingSums
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    BOOL,
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Value,
    Variable,
    constant,
    for_range,
    if_then,
    int64,
    iterate_set_bits,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import StatisticType


class _MultilabelRows:
    """The rows of one vector: a single row with one label per lane, or one row per lane.

    Args:
        vector_index: The location of the rows' first label.
        sums: Receives all additions.
        updates_counters: Whether the first loop over the labels updates the validation counters.
        fallback_flags: The flags of the fast path, or None for the general path.
    """

    def __init__(
        self,
        vector_index: VectorIndex,
        sums: PendingSums,
        updates_counters: bool,
        fallback_flags: Variable | None,
    ) -> None:
        self.partition, self.vector_index, self.sums = sums.partition, vector_index, sums
        self._updates_counters, self._fallback_flags = updates_counters, fallback_flags

    def iterate_labels(self) -> Iterator[tuple[Value, TargetVector]]:
        """Emit a run-time loop over the labels, which yields each vector's scores and targets."""
        partition = self.partition
        updates_counters, self._updates_counters = self._updates_counters, False
        for vector_index in partition.iterate_columns(self.vector_index):
            scores = partition.load("preds", vector_index)
            # A loop that must not update the counters adds to sums that are never flushed.
            sums = self.sums if updates_counters else PendingSums(partition, vector_index)
            targets = TargetVector(partition, vector_index, sums, self._fallback_flags)
            yield targets.validate_binary_predictions(scores), targets
            if updates_counters:
                targets.count_invalid_lanes()


class _RowAccumulator:
    """Adds the terms of `rows` to `output`. A row's weight is the mean of its labels' weights."""

    def __init__(self, rows: _MultilabelRows, output: OutputAccumulator) -> None:
        self.rows, self.output = rows, output
        self._label_count, self._weight_sum = Variable(splat(0, INT32)), Variable(splat(0, FLOAT64))

    def get_label_masks(self, targets: TargetVector) -> tuple[Value, Value]:
        """Return the masks of the positive and of the negative labels that `output` includes."""
        is_included, is_positive = targets.get_included_mask(self.output), targets.labels == 1
        return is_included & is_positive, is_included & ~is_positive

    def add_label_weights(self, targets: TargetVector) -> None:
        """Include `targets` in the rows' weights. Call it in exactly one loop over the labels."""
        self._label_count.add(targets.get_included_mask(self.output))
        self._weight_sum.add(targets.get_weights(self.output))

    def add_terms(self, *terms: Value) -> None:
        """Add `terms[i]` times the row's weight to element i of `output`."""
        partition, vector_index, output = self.rows.partition, self.rows.vector_index, self.output
        is_counted = vector_index.active_mask & vector_index.reduce_row_mask(self._label_count != 0)
        for offset, term in enumerate(terms):
            if "weights" in partition.inputs:
                label_count = maximum(vector_index.reduce_row(self._label_count), 1)
                term = term * (vector_index.reduce_row(self._weight_sum) / label_count)
            increment = is_counted & term if term.type == BOOL else where(is_counted, term, 0)
            if "groups" in partition.inputs:
                groups = partition.load("groups", vector_index)
                group, _ = to_indices(groups, partition.arguments["num_groups"])
                index = group * output.element_count + offset
                self.rows.sums.scatter(output, index, [increment.to(FLOAT64)])
            else:
                self.rows.sums.add(output, offset, increment)


def fills_all_outputs(partition: Partition) -> bool:
    """Return whether this module fills all accumulators.

    If so, no other kernel body runs, and the first accumulator's loop updates the validation
    counters.
    """
    return are_all_per_multilabel_row(partition.specialization.accumulators)


def add_partition(partition: Partition) -> None:
    """Add the partition's rows to each accumulator whose type is in `_ADD_FUNCTIONS_BY_TYPE`."""
    rows_per_block = VECTORS_PER_BLOCK * _get_rows_per_vector(partition)
    for statistic_type in _ADD_FUNCTIONS_BY_TYPE:
        outputs = [
            output for output in partition.outputs if output.statistic_type is statistic_type
        ]
        if not outputs:
            continue
        for block in partition.iterate_blocks(rows_per_block):
            needs_general_path = Variable(constant(True, BOOL))
            # Validation is most of the work for exact matches, so they try the fast path first.
            if statistic_type is StatisticType.ROW_MATCHES:
                fallback_flags = Variable(splat(0, INT32))
                sums = _sum_block(partition, outputs, *block, fallback_flags)
                needs_general_path.set((fallback_flags != 0).any())
                with if_then(~needs_general_path):
                    sums.flush()
            with if_then(needs_general_path):
                _sum_block(partition, outputs, *block, None).flush()


def _get_rows_per_vector(partition: Partition) -> int:
    return 1 if partition.specialization.along_columns else VECTOR_WIDTH


def _sum_block(
    partition: Partition,
    outputs: Sequence[OutputAccumulator],
    sample: Value,
    start: Value,
    stop: Value,
    fallback_flags: Variable | None,
) -> PendingSums:
    """Return the unflushed sums of the positions `start` to `stop`, for `outputs` of one type.

    If `fallback_flags` is given, emit the fast path of `TargetVector`.
    """
    along_columns = partition.specialization.along_columns
    rows_per_vector = _get_rows_per_vector(partition)
    updates_counters = fills_all_outputs(partition) and outputs[0] is partition.outputs[0]
    first_vector = VectorIndex(sample, start, 0, int64(rows_per_vector))
    sums = PendingSums(partition, first_vector, by_lane=along_columns, has_whole_rows=True)
    for position in for_range(start, stop, rows_per_vector):
        row_count = minimum(stop - position, rows_per_vector)
        vector_index = VectorIndex(sample, position, 0, row_count, along_columns)
        rows = _MultilabelRows(vector_index, sums, updates_counters, fallback_flags)
        _ADD_FUNCTIONS_BY_TYPE[outputs[0].statistic_type](rows, outputs)
    return sums


def _add_matches(rows: _MultilabelRows, outputs: Sequence[OutputAccumulator]) -> None:
    """Count each row as an exact match if every included label is correct, or else a mismatch.

    The `outputs` differ in their thresholds, and share one loop over the labels.
    """
    accumulators = [_RowAccumulator(rows, output) for output in outputs]
    error_counts = [Variable(splat(0, INT32)) for _ in outputs]
    for scores, targets in rows.iterate_labels():
        vector_index = targets.vector_index
        for accumulator, error_count in zip(accumulators, error_counts, strict=True):
            accumulator.add_label_weights(targets)
            thresholds = accumulator.output.thresholds.advance(vector_index.column)
            predicted_positive = scores >= (
                thresholds.load_vector_clamped() if vector_index.along_columns else thresholds[0]
            )
            is_error = predicted_positive ^ (targets.labels == 1)
            error_count.add(targets.get_included_mask(accumulator.output) & is_error)
    for accumulator, error_count in zip(accumulators, error_counts, strict=True):
        has_error = rows.vector_index.reduce_row_mask(error_count != 0)
        accumulator.add_terms(~has_error, has_error)


def _add_to_each_output(
    add_rows: Callable[[_MultilabelRows, _RowAccumulator], None],
    rows: _MultilabelRows,
    outputs: Sequence[OutputAccumulator],
) -> None:
    """Call `add_rows`, which has its own loops over the labels, for each of `outputs`."""
    for output in outputs:
        add_rows(rows, _RowAccumulator(rows, output))


def _add_coverage(rows: _MultilabelRows, accumulator: _RowAccumulator) -> None:
    """Add the coverage error: the number of labels scoring at or above the lowest positive."""
    min_positive_score = Variable(splat(math.inf, FLOAT64))
    positive_count, covered_count = Variable(splat(0, INT32)), Variable(splat(0, INT32))
    for scores, targets in rows.iterate_labels():
        accumulator.add_label_weights(targets)
        positive_mask, _ = accumulator.get_label_masks(targets)
        min_positive_score.set(minimum(where(positive_mask, scores, math.inf), min_positive_score))
        positive_count.add(positive_mask)
    threshold = rows.vector_index.reduce_row(min_positive_score, minimum).to(scores.type)
    for scores, targets in rows.iterate_labels():
        covered_count.add(targets.get_included_mask(accumulator.output) & (scores >= threshold))
    coverage_error = where(
        rows.vector_index.reduce_row(positive_count) > 0,
        rows.vector_index.reduce_row(covered_count),
        0,
    ).to(FLOAT64)
    accumulator.add_terms(splat(1, FLOAT64), coverage_error, coverage_error * coverage_error)


def _add_label_ranks(rows: _MultilabelRows, accumulator: _RowAccumulator) -> None:
    """Add the label ranking loss, and 1 - label ranking average precision.

    It compares all pairs of labels, which is faster than sorting if there are few labels.
    """
    partition = rows.partition
    along_columns = rows.vector_index.along_columns
    reduce_row = rows.vector_index.reduce_row
    # A score is stored in `positive_scores` or `negative_scores`, according to its target. The
    # other array gets NaN, for which every comparison is false.
    positive_scores, negative_scores = (
        Array.allocate_on_stack(partition.compute_type, MAX_PAIRWISE_VECTORS) for _ in range(2)
    )
    positive_count, negative_count = (Variable(splat(0, INT32)) for _ in range(2))
    vector_count = Variable(int64(0))
    for scores, targets in rows.iterate_labels():
        accumulator.add_label_weights(targets)
        positive_mask, negative_mask = accumulator.get_label_masks(targets)
        positive_scores.advance_vectors(vector_count).store_vector(
            where(positive_mask, scores, math.nan)
        )
        negative_scores.advance_vectors(vector_count).store_vector(
            where(negative_mask, scores, math.nan)
        )
        positive_count.add(positive_mask)
        negative_count.add(negative_mask)
        vector_count.add(1)
    misordered_pair_count, precision_loss_sum = (
        Variable(reduce_row(splat(0, FLOAT64))) for _ in range(2)
    )
    for vector_number in for_range(0, vector_count):
        thresholds_or_nan = positive_scores.advance_vectors(vector_number).load_vector()
        # The lanes that are not NaN hold positives. Each positive's score is a `threshold`.
        positive_lanes = iterate_set_bits((thresholds_or_nan == thresholds_or_nan).to_bitmask())
        for threshold in (
            (thresholds_or_nan.extract_lane(lane) for lane in positive_lanes)
            if along_columns
            else [thresholds_or_nan]
        ):
            negatives_at_or_above, positives_at_or_above = (
                Variable(splat(0, INT32)),
                Variable(splat(0, INT32)),
            )
            for compared_vector_number in for_range(0, vector_count):
                negatives_at_or_above.add(
                    negative_scores.advance_vectors(compared_vector_number).load_vector()
                    >= threshold
                )
                positives_at_or_above.add(
                    positive_scores.advance_vectors(compared_vector_number).load_vector()
                    >= threshold
                )
            false_positive_count = reduce_row(negatives_at_or_above).to(FLOAT64)
            misordered_pair_count.add(false_positive_count)
            precision_loss_sum.add(
                false_positive_count
                / maximum(false_positive_count + reduce_row(positives_at_or_above), 1)
            )
    ranking_loss = misordered_pair_count / maximum(
        reduce_row(positive_count) * reduce_row(negative_count), 1
    )
    precision_loss = precision_loss_sum / maximum(reduce_row(positive_count), 1)
    weight_term = splat(1, FLOAT64)  # `add_terms` multiplies each term by the row's weight.
    # The fields are weight, loss and squared loss, with one column for each of the two losses.
    accumulator.add_terms(
        weight_term,
        weight_term,
        ranking_loss,
        precision_loss,
        ranking_loss * ranking_loss,
        precision_loss * precision_loss,
    )


_ADD_FUNCTIONS_BY_TYPE: dict[
    StatisticType, Callable[[_MultilabelRows, Sequence[OutputAccumulator]], None]
] = {
    StatisticType.ROW_MATCHES: _add_matches,
    StatisticType.COVERAGE: partial(_add_to_each_output, _add_coverage),
    StatisticType.LABEL_RANKS: partial(_add_to_each_output, _add_label_ranks),
}

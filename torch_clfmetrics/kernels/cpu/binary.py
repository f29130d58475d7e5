"""The kernel body for binary and multilabel batches, where each score is a binary task.

These functions run at compile time, and *emit* vector instructions with `simd/`. A vector's lanes
hold consecutive columns (labels) of one row if `along_columns`, and otherwise one column of
consecutive rows. An *output* is an accumulator that the kernel fills.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch_clfmetrics.kernels.cpu.partition import (
    VECTORS_PER_BLOCK,
    OutputAccumulator,
    Partition,
    VectorIndex,
)
from torch_clfmetrics.kernels.cpu.sums import PendingSums
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.elementary import exp, log, log1p_of_fraction
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    BOOL,
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Value,
    Variable,
    for_range,
    if_then,
    int64,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import StatisticType


class VectorLosses(NamedTuple):
    """The per-lane values that are derived from a vector of scores and their targets."""

    probability: Value
    log_loss: Value
    squared_error: Value


def add_partition(partition: Partition) -> None:
    """Add the partition's rows to the accumulators, one strip at a time.

    A *strip* is up to `VECTORS_PER_BLOCK` vectors at consecutive positions, in which each lane
    stays in the same column.
    """
    along_columns = partition.specialization.along_columns
    start_column, stop_column = partition.label_range
    # Invalid values and soft targets are rare. A fast path that assumes there are none halves the
    # work for full vectors, and its sums are discarded if it finds one. The fast path doubles the
    # code size, which is not worthwhile if loads are gathers and additions are scatters.
    needs_scatter = "groups" in partition.inputs or partition.specialization.has_bins
    has_fast_path = (
        along_columns or partition.inputs["preds"].position_stride == 1 or not needs_scatter
    )
    for sample, start, stop in partition.iterate_blocks(
        VECTORS_PER_BLOCK if along_columns else VECTORS_PER_BLOCK * VECTOR_WIDTH
    ):
        for column in for_range(start_column, stop_column, VECTOR_WIDTH if along_columns else 1):
            strip = VectorIndex(
                sample, start, column, minimum(stop_column - column, VECTOR_WIDTH), along_columns
            )
            next_position = Variable(start)
            if has_fast_path:
                # `& -VECTOR_WIDTH` rounds down to a multiple of that power of two.
                full_vectors_stop = start + ((stop - start) & -VECTOR_WIDTH)
                fast_path_stop = (
                    where(strip.active_count == VECTOR_WIDTH, stop, start)
                    if along_columns
                    else full_vectors_stop
                )
                fallback_flags = Variable(splat(0, INT32))
                sums = _sum_strip(
                    partition, strip._replace(is_full=True), fast_path_stop, fallback_flags
                )
                with if_then((fast_path_stop > start) & ~(fallback_flags != 0).any()):
                    sums.flush()
                    next_position.set(fast_path_stop)
            with if_then(next_position < stop):
                _sum_strip(partition, strip._replace(position=next_position), stop, None).flush()


def _sum_strip(
    partition: Partition, strip: VectorIndex, stop: Value, fallback_flags: Variable | None
) -> PendingSums:
    """Return the sums of `strip` up to position `stop`, which `flush` then adds to the buffer.

    If `fallback_flags` is given, emit the fast path, which flags the lanes that it cannot handle.
    """
    along_columns, column = strip.along_columns, int64(strip.column)
    thresholds = {
        output: output.thresholds.advance(column).load_vector_clamped()
        if along_columns
        else output.thresholds[column]
        for output in partition.outputs
        if output.statistic_type is StatisticType.COUNTS
    }
    compute_losses = (
        _LogitLosses(partition, strip, stop)
        if partition.specialization.from_logits
        else _compute_probability_losses
    )
    sums = PendingSums(partition, strip, partition.class_count)
    for vector_number, vector_index in _iterate_vectors(strip, stop):
        scores = partition.load("preds", vector_index)
        targets = TargetVector(partition, vector_index, sums, fallback_flags)
        _add_vector(
            scores,
            targets,
            thresholds,
            partial(compute_losses, vector_number, scores, targets.binary_target),
        )
    return sums


def _iterate_vectors(strip: VectorIndex, stop: Value) -> Iterator[tuple[Value, VectorIndex]]:
    """Emit a run-time loop over the vectors of `strip`, up to position `stop`.

    Yields:
        The vector's number within the strip, and its location in the batch.
    """
    positions_per_vector = 1 if strip.along_columns else VECTOR_WIDTH
    for vector_number in for_range(
        0, (stop - strip.position + positions_per_vector - 1) // positions_per_vector
    ):
        position = strip.position + vector_number * positions_per_vector
        active_count = (
            strip.active_count if strip.along_columns else minimum(stop - position, VECTOR_WIDTH)
        )
        yield (
            vector_number,
            strip._replace(
                position=position,
                active_count=int64(VECTOR_WIDTH) if strip.is_full else active_count,
            ),
        )


def _add_vector(
    scores: Value,
    targets: TargetVector,
    thresholds: dict[OutputAccumulator, Value],
    compute_losses: Callable[[], VectorLosses],
) -> None:
    """Validate one vector of `scores`, and add its terms to every accumulator.

    Args:
        scores: The scores or predicted labels.
        targets: The targets of the same lanes.
        thresholds: Each lane's threshold, for each accumulator of type `COUNTS`.
        compute_losses: Emits the losses of this vector.
    """
    partition, scores = targets.partition, targets.validate_binary_predictions(scores)
    is_positive = targets.labels == 1
    for output in partition.outputs:
        if output.statistic_type is StatisticType.COUNTS:
            targets.add_outcomes(output, scores >= thresholds[output])
        elif output.statistic_type is StatisticType.LOSSES:
            losses = compute_losses()
            targets.add_losses(output, losses.log_loss, losses.squared_error)
        elif output.statistic_type is StatisticType.CLASS_LOSSES:
            _, log_loss, squared_error = compute_losses()
            positive_losses = (
                where(is_positive & ~targets.is_soft, loss, 0) for loss in (log_loss, squared_error)
            )
            targets.add_fields(
                output,
                *targets.compute_weighted_terms(
                    output, *(loss.to(FLOAT64) for loss in positive_losses)
                ),
            )
        elif output.statistic_type is StatisticType.PRIORS and targets.binary_target.type == BOOL:
            # A target of 0 or 1 equals its square, so both fields get the same increment.
            targets.add_fields(output, *[targets.get_weights(output, is_positive)] * 2)
        elif output.statistic_type is StatisticType.PRIORS:
            target = targets.binary_target.to(FLOAT64)
            targets.add_fields(
                output, *targets.compute_weighted_terms(output, target, target * target)
            )
        elif output.statistic_type is StatisticType.BINS:
            probability, _, squared_error = compute_losses()
            columns = targets.vector_index.column_indices
            targets.add_bins(
                output, columns, lambda: scores, is_positive, probability, squared_error
            )
        elif output.statistic_type is StatisticType.LABELS:
            targets.write_labels(output)
        elif output.statistic_type is StatisticType.HINGES:
            targets.add_hinges(output, where(is_positive, scores, -scores).to(FLOAT64))
    targets.count_invalid_lanes()


def _compute_probability_losses(
    _vector_number: Value, probability: Value, target: Value
) -> VectorLosses:
    """Return the losses of a vector of probabilities, for boolean or soft targets.

    It has the signature of `_LogitLosses.__call__`.
    """
    # The second argument of `log` is its first argument minus 1, computed without cancellation.
    if target.type == BOOL:
        log_loss = -log(
            where(target, probability, 1 - probability),
            where(target, probability - 1, -probability),
        )
    else:
        positive_term = where(target > 0, target * log(probability), 0)
        negative_term = where(target < 1, (1 - target) * log(1 - probability, -probability), 0)
        log_loss = -(positive_term + negative_term)
    return VectorLosses(probability, log_loss, (probability - target) * (probability - target))


class _LogitLosses:
    """The losses of a strip of logits, computed from min(p, 1 - p), which does not saturate at 1.

    The constructor emits one loop over the strip for exp, and one for log1p. In a single loop they
    would form a dependency chain too long for the processor to overlap with the next vector's.

    Attributes:
        less_likely_probability: For each vector, the probability of the less likely of 0 and 1.
        more_likely_loss: For each vector, the log loss if the more likely one is the target.
    """

    def __init__(self, partition: Partition, strip: VectorIndex, stop: Value) -> None:
        # The difference between a probability and a nearly equal soft target needs float64.
        # `strip.is_full` identifies the fast path, which has no soft targets.
        may_be_soft = partition.has_float_targets and not strip.is_full
        float_type = FLOAT64 if may_be_soft else partition.compute_type
        self.less_likely_probability, self.more_likely_loss = (
            Array.allocate_on_stack(float_type, VECTORS_PER_BLOCK) for _ in range(2)
        )
        if any(
            output.statistic_type.reads_losses or output.specialization.has_moments
            for output in partition.outputs
        ):
            # Between the two loops, `less_likely_probability` holds odds instead of probabilities.
            for vector_number, vector_index in _iterate_vectors(strip, stop):
                odds = exp(-abs(partition.load("preds", vector_index).to(float_type)))
                self.less_likely_probability.advance_vectors(vector_number).store_vector(odds)
            for vector_number, _ in _iterate_vectors(strip, stop):
                odds = self.less_likely_probability.advance_vectors(vector_number).load_vector()
                self.more_likely_loss.advance_vectors(vector_number).store_vector(
                    log1p_of_fraction(odds)
                )
                self.less_likely_probability.advance_vectors(vector_number).store_vector(
                    odds / (1 + odds)
                )

    def __call__(self, vector_number: Value, scores: Value, target: Value) -> VectorLosses:
        """Return the losses of the strip's vector `vector_number`, whose logits are `scores`."""
        less_likely_probability = self.less_likely_probability.advance_vectors(
            vector_number
        ).load_vector()
        predicted_positive = scores > 0
        # `less_likely_target` is the target's probability of the less likely label.
        if target.type == BOOL:
            less_likely_target = predicted_positive ^ target
            additional_loss = where(less_likely_target, abs(scores), 0)
        else:
            less_likely_target = where(predicted_positive, 1 - target.to(FLOAT64), target)
            additional_loss = where(less_likely_target > 0, abs(scores) * less_likely_target, 0)
        probability = where(
            predicted_positive, 1 - less_likely_probability, less_likely_probability
        )
        error = less_likely_probability - less_likely_target
        log_loss = (
            self.more_likely_loss.advance_vectors(vector_number).load_vector() + additional_loss
        )
        return VectorLosses(probability, log_loss, error * error)

"""The kernel body for multiclass batches. Each lane holds one row.

These functions run at compile time, and *emit* vector instructions with `simd/`. An *output* is an
accumulator that the kernel fills. A row's *top class* has its highest score, and the row is a *hit*
if its true class is among the `top_k` classes. *Dense* targets have one value per class.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

from torch_clfmetrics.kernels.cpu.dense_targets import compute_soft_losses, decode_dense_targets
from torch_clfmetrics.kernels.cpu.labels import to_indices
from torch_clfmetrics.kernels.cpu.model_targets import compute_divergence, decode_model_targets
from torch_clfmetrics.kernels.cpu.partition import (
    VECTORS_PER_BLOCK,
    OutputAccumulator,
    Partition,
    VectorIndex,
)
from torch_clfmetrics.kernels.cpu.scan import scan_rows
from torch_clfmetrics.kernels.cpu.sums import PendingSums
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.cpu.ties import add_tied_counts
from torch_clfmetrics.kernels.simd.elementary import exp, log, log1p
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
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE, StatisticType

# In float32, terms below 1e-38 underflow to 0. That error is negligible in a sum above this value.
_MIN_ACCURATE_SUM = 1e-25


def add_partition(partition: Partition) -> None:
    """Add the partition's rows to the accumulators, one block of vectors at a time."""
    for sample, start, stop in partition.iterate_blocks(VECTORS_PER_BLOCK * VECTOR_WIDTH):
        sums = PendingSums(partition, VectorIndex(sample, start, 0, int64(VECTOR_WIDTH)))
        for position in for_range(start, stop, VECTOR_WIDTH):
            vector_index = VectorIndex(sample, position, 0, minimum(stop - position, VECTOR_WIDTH))
            decode_targets = (
                decode_model_targets
                if partition.specialization.has_target_scores
                else decode_dense_targets
            )
            dense_targets = (
                decode_targets(partition, vector_index)
                if partition.specialization.dense_targets
                else None
            )
            _add_rows(partition, TargetVector(partition, vector_index, sums, dense=dense_targets))
        sums.flush()


def _add_rows(partition: Partition, targets: TargetVector) -> None:
    """Validate the predictions of one vector of rows, and add their terms to every accumulator."""
    labels, class_count = targets.labels, partition.class_count.to(INT32)
    if "float" in partition.inputs["preds"].dtype:
        scanned_rows = _ScannedRows(partition, targets)
        top_class, has_scores = scanned_rows.top_class, True
        targets.add_checksum(abs(scanned_rows.max_score), top_class != labels)
    else:
        top_class, is_valid = to_indices(partition.load("preds", targets.vector_index), class_count)
        targets.validate_predictions(~is_valid, not_probability=None, out_of_range=None)
        targets.add_checksum(top_class, top_class != labels)
        has_scores = False
    for output in partition.outputs:
        is_hit = (
            top_class == labels
            if output.specialization.is_top_one
            else scanned_rows.true_class_rank < output.top_k.to(INT32)
        )
        weights, miss_weights = targets.get_weights(output), targets.get_weights(output, ~is_hit)
        if output.statistic_type is StatisticType.HITS:
            targets.add_fields(output, targets.get_weights(output, is_hit), miss_weights)
        elif output.statistic_type is StatisticType.COUNTS:
            # The fields are tp, fp and fn, with `class_count` elements each.
            tp_or_fn_index = labels + where(is_hit, 0, 2 * class_count)
            targets.scatter_add(output, tp_or_fn_index, weights)
            targets.scatter_add(output, class_count + top_class, miss_weights)
        elif output.statistic_type in (StatisticType.TIED_HITS, StatisticType.TIED_COUNTS):
            add_tied_counts(
                targets, output, top_class, scanned_rows.true_score if has_scores else None
            )
        elif output.statistic_type is StatisticType.CONFUSION:
            targets.scatter_add(
                output, labels * class_count + where(is_hit, labels, top_class), weights
            )
        elif output.statistic_type is StatisticType.PRIORS:
            _add_priors(targets, output)
        elif output.statistic_type is StatisticType.LOSSES:
            targets.add_losses(output, *scanned_rows.compute_losses())
        elif output.statistic_type is StatisticType.CLASS_LOSSES:
            class_losses = (
                where(targets.is_soft, 0, loss.to(FLOAT64))
                for loss in scanned_rows.compute_hard_losses()
            )
            for field, term in enumerate(targets.compute_weighted_terms(output, *class_losses)):
                targets.scatter_add(output, field * class_count + labels, term)
        elif output.statistic_type is StatisticType.TOP_BINS:
            scanned_rows.add_top_bins(output)
        elif output.statistic_type is StatisticType.BINS:
            scanned_rows.add_class_bins(output)
        elif output.statistic_type is StatisticType.LABELS:
            targets.write_labels(output)
        elif output.statistic_type is StatisticType.CUMULATIVE_ERRORS:
            targets.add_loss_moments(output, scanned_rows.compute_cumulative_error())
        elif output.statistic_type is StatisticType.DIVERGENCES:
            targets.add_loss_moments(output, compute_divergence(targets, scanned_rows.max_score))
        elif output.statistic_type is StatisticType.HINGES:
            max_other_score = scanned_rows.find_max_except(labels)
            # Two equal infinite scores have a margin of 0, although their difference is NaN.
            targets.add_hinges(
                output,
                where(
                    scanned_rows.true_score == max_other_score,
                    0,
                    scanned_rows.true_score.to(FLOAT64) - max_other_score,
                ),
            )
    targets.count_invalid_lanes()


def _iterate_classes(targets: TargetVector) -> Iterator[tuple[TargetVector, VectorIndex]]:
    """Emit a run-time loop over the classes of the rows of `targets`.

    Yields:
        A copy of `targets` whose `sums` are flushed after each block of classes, and the location
        of the rows' values for the current class.
    """
    partition, class_targets = targets.partition, copy(targets)
    for start in for_range(0, partition.class_count, VECTORS_PER_BLOCK):
        class_targets.sums = PendingSums(partition, targets.vector_index, by_lane=True)
        for column in for_range(start, minimum(start + VECTORS_PER_BLOCK, partition.class_count)):
            yield class_targets, targets.vector_index._replace(column=column)
        class_targets.sums.flush()


def _add_priors(targets: TargetVector, output: OutputAccumulator) -> None:
    """Add each target and its square. A hard target adds 1 to both fields of its class."""
    partition = targets.partition
    class_count = targets.partition.class_count.to(INT32)
    is_soft = targets.is_soft
    for index in (targets.labels, class_count + targets.labels):
        targets.scatter_add(output, index, targets.get_weights(output, ~is_soft))
    if is_soft.is_vector:  # It is a scalar if the targets cannot be soft.
        with if_then((is_soft & targets.usable).any()):
            for class_targets, vector_index in _iterate_classes(targets):
                soft_target = where(is_soft, partition.load("target", vector_index), 0).to(FLOAT64)
                for field, term in enumerate(
                    targets.compute_weighted_terms(output, soft_target, soft_target * soft_target)
                ):
                    class_targets.scatter_add(
                        output, field * class_count + vector_index.class_indices, term
                    )


def _add_bins(
    targets: TargetVector,
    output: OutputAccumulator,
    column: Value,
    compute_bin_key: Callable[[], Value],
    is_positive: Value,
    probability: Value,
    complement: Value,
) -> None:
    """Call `TargetVector.add_bins` with the probability and the squared error of one class.

    Args:
        targets: The targets of one vector of rows.
        output: A binned accumulator.
        column: The index of the class in `output`.
        compute_bin_key: Emits the value that is compared with the thresholds to select the bin.
        is_positive: The rows for which the class is the true class.
        probability: The predicted probability of the class.
        complement: 1 - `probability`, computed without cancellation.
    """
    error = where(is_positive, complement, probability)
    targets.add_bins(output, column, compute_bin_key, is_positive, probability, error * error)


class _ScannedRows:
    """The results of `scan_rows` for one vector of rows, and the values derived from them.

    `remainder_sum` and `remainder_square_sum` are sums over all classes but the top one, so that
    1 - p(top class) has no cancellation error.

    Attributes:
        softmax_scale: For logits, the factor that converts exp(score - `max_score`) to a
            probability. It is also the top class's probability.
        soft_sums: The three sums over soft targets that `scan_rows` may return, or an empty list.
    """

    def __init__(self, partition: Partition, targets: TargetVector) -> None:
        (
            true_score,
            max_score,
            self.top_class,
            true_class_rank,
            remainder_sum,
            remainder_square_sum,
            *self.soft_sums,
        ) = scan_rows(partition, targets)
        # A true class with a score of -inf gets the last rank, so it is never in the top k.
        self.true_class_rank = where(
            true_score > -math.inf, true_class_rank, partition.class_count.to(INT32)
        )
        self.targets, self.from_logits = targets, partition.specialization.from_logits
        self.max_score, self.true_score = max_score, true_score
        self.remainder_sum = remainder_sum.to(max_score.type)
        self.remainder_square_sum = remainder_square_sum.to(max_score.type)
        self.softmax_scale = 1 / (1 + self.remainder_sum)
        if self.from_logits:
            targets.validate_predictions(
                is_invalid=~(max_score > -math.inf),
                not_probability=max_score == math.inf,
                out_of_range=(true_score < 0) | (max_score > 1),
            )
        else:
            # A negative probability has made `remainder_sum` NaN, which does not equal itself.
            is_in_range = (max_score >= 0) & (max_score <= 1) & (remainder_sum == remainder_sum)
            is_normalized = is_in_range & (abs(max_score + remainder_sum - 1) <= SUM_TOLERANCE)
            targets.validate_predictions(
                is_invalid=~(max_score > -math.inf),
                not_probability=~is_normalized,
                out_of_range=~is_in_range,
            )

    def compute_hard_losses(self) -> list[Value]:
        """Return the log loss and the squared error, treating every target as a hard label."""
        return [self._compute_log_loss(), self._compute_squared_error()]

    def compute_losses(self) -> list[Value]:
        """Return the log loss and the squared error, for both hard and soft targets."""
        targets, hard_losses = self.targets, self.compute_hard_losses()
        if not targets.is_soft.is_vector:  # It is a scalar if the targets cannot be soft.
            return hard_losses
        return list(
            map(partial(where, targets.is_soft), compute_soft_losses(targets, self), hard_losses)
        )

    def _compute_log_loss(self) -> Value:
        if self.from_logits:
            return self.max_score.to(FLOAT64) - self.true_score + log1p(self.remainder_sum)
        return -log(self.true_score)

    def _compute_squared_error(self) -> Value:
        remainder_square_sum, top_probability = self.remainder_square_sum, self.max_score
        if self.from_logits:
            remainder_square_sum = remainder_square_sum * self.softmax_scale * self.softmax_scale
            top_probability = self.softmax_scale
        is_correct = self.top_class == self.targets.labels
        probability, complement = self._compute_probability(self.true_score, is_correct)
        # The error is sum(p^2) - 2 p(true class) + 1. If the top class is the true class, its three
        # terms are computed as (1 - p)^2 to avoid cancellation.
        return remainder_square_sum + where(
            is_correct,
            complement * complement,
            top_probability * top_probability + 1 - 2 * probability,
        )

    def compute_cumulative_error(self) -> Value:
        """Return the ranked probability score: the mean squared error of the predicted CDF."""
        partition = self.targets.partition
        vector_index = self.targets.vector_index
        labels = self.targets.labels
        lower_sum, upper_sum, squared_error_sum = (Variable(splat(0, FLOAT64)) for _ in range(3))

        def get_probability(column: Value) -> Value:
            scores = partition.load("preds", vector_index._replace(column=column))
            return self._compute_probability(scores, self.top_class == column.to(INT32))[0]

        for lower_class in for_range(0, partition.class_count - 1):
            lower_sum.add(get_probability(lower_class))
            # `lower_sum` is the predicted CDF. Its error is `lower_sum` below the true class, and
            # 1 - `lower_sum` from the true class onwards. For logits, `upper_sum` computes that
            # difference without cancellation, by summing from the last class downwards.
            if self.from_logits:
                upper_class = partition.class_count - 1 - lower_class
                upper_sum.add(get_probability(upper_class))
                squared_error_sum.add(
                    where(labels < upper_class.to(INT32), upper_sum * upper_sum, 0)
                )
            cdf_error = where(
                labels > lower_class.to(INT32), lower_sum, 0 if self.from_logits else lower_sum - 1
            )
            squared_error_sum.add(cdf_error * cdf_error)
        return squared_error_sum / (partition.class_count - 1)

    def add_top_bins(self, output: OutputAccumulator) -> None:
        """Add each row's top class to an accumulator of type `TOP_BINS`."""
        probability, complement = self._compute_probability(self.max_score, constant(True, BOOL))
        compute_bin_key = partial(self._compute_top_bin_key, output)
        _add_bins(
            self.targets,
            output,
            int64(0),
            compute_bin_key,
            self.top_class == self.targets.labels,
            probability,
            complement,
        )

    def add_class_bins(self, output: OutputAccumulator) -> None:
        """Add every class of each row to an accumulator of type `BINS`."""
        top_bin_key = self._compute_top_bin_key(output)

        def compute_bin_key(scores: Value, is_top_class: Value, complement: Value) -> Value:
            """Return the class's probability or, for logits, its one-vs-rest log-odds."""
            if not self.from_logits:
                return scores
            return where(
                is_top_class,
                top_bin_key,
                scores - self.max_score - log(complement * (1 + self.remainder_sum)),
            )

        for class_targets, vector_index in _iterate_classes(self.targets):
            scores = class_targets.partition.load("preds", vector_index)
            is_top_class = self.top_class == vector_index.class_indices
            probability, complement = self._compute_probability(scores, is_top_class)
            compute_class_key = partial(compute_bin_key, scores, is_top_class, complement)
            is_positive = class_targets.labels == vector_index.class_indices
            _add_bins(
                class_targets,
                output,
                vector_index.column_indices,
                compute_class_key,
                is_positive,
                probability,
                complement,
            )

    def find_max_except(self, excluded_class: Value) -> Value:
        """Return each row's maximum score, without that row's `excluded_class`."""
        max_score = Variable(splat(-math.inf, self.max_score.type))
        for scores in self._iterate_scores_except(excluded_class):
            max_score.set(maximum(scores, max_score))
        return max_score

    def _iterate_scores_except(self, excluded_class: Value) -> Iterator[Value]:
        """Emit a run-time loop over the rows' scores, with -inf in place of `excluded_class`."""
        partition = self.targets.partition
        for vector_index in partition.iterate_columns(self.targets.vector_index):
            yield where(
                excluded_class == vector_index.class_indices,
                -math.inf,
                partition.load("preds", vector_index),
            )

    def _compute_top_bin_key(self, output: OutputAccumulator) -> Value:
        """Return the top class's probability or log-odds, to be compared with the thresholds."""
        if not self.from_logits:
            return self.max_score
        log_odds = Variable(-log(self.remainder_sum))
        # Where `remainder_sum` underflows, recompute it relative to the second-highest score.
        # Uniform bins do not need this, because such a row is in the last bin either way.
        if output.specialization.uniform_bins:
            return log_odds
        has_underflow = self.targets.usable & (self.remainder_sum < _MIN_ACCURATE_SUM)
        with if_then(has_underflow.any(), likely=False):
            second_score = self.find_max_except(self.top_class)
            exponential_sum = Variable(splat(0, FLOAT64))
            for scores in self._iterate_scores_except(self.top_class):
                exponential_sum.add(exp(scores - second_score))
            recomputed_log_odds = (
                self.max_score - second_score - log(exponential_sum.to(self.max_score.type))
            )
            log_odds.set(where(has_underflow, recomputed_log_odds, log_odds))
        return log_odds

    def _compute_probability(self, scores: Value, is_top_class: Value) -> tuple[Value, Value]:
        """Return the probability p of `scores`, and 1 - p, without cancellation near p = 1."""
        if not self.from_logits:
            return scores, 1 - scores
        probability = where(
            is_top_class, self.softmax_scale, exp(scores - self.max_score) * self.softmax_scale
        )
        return probability, where(
            is_top_class, self.remainder_sum * self.softmax_scale, 1 - probability
        )

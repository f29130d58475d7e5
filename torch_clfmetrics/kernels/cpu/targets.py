"""Validate a vector of targets, weights and groups, and add its terms to accumulators.

`partition.py` defines the terms vector, lane, output and emit. A *field* is one of an accumulator's
sums, such as the true positives. A target is *soft* if it is strictly between 0 and 1, and
otherwise *hard*.
"""

import math
from collections.abc import Callable
from operator import or_

from torch_clfmetrics.kernels.cpu.labels import (
    DecodedTargets,
    compare_with_label,
    decode_targets,
    to_indices,
)
from torch_clfmetrics.kernels.cpu.partition import OutputAccumulator, Partition, VectorIndex
from torch_clfmetrics.kernels.cpu.sums import PendingSums
from torch_clfmetrics.kernels.cpu.thresholds import SEARCH_TABLE_BITS
from torch_clfmetrics.kernels.simd.memory import Array, iterate_lanes
from torch_clfmetrics.kernels.simd.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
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
from torch_clfmetrics.kernels.spec import (
    HASH_MASK,
    LOW_MANTISSA_MASK,
    ROW_MULTIPLIER,
    SCORE_MULTIPLIER,
    ValidationCounter,
)

# A log loss above this value is recomputed in float64, outside the fast path of `TargetVector`.
# Models often mask a logit with -1e30, and the square of that loss overflows float32.
_MAX_FLOAT32_LOSS = 1e15
# If a probability is this close to a bin edge, its bin is found by searching the thresholds. The
# value exceeds the combined rounding error of a probability and a threshold.
_BIN_EDGE_TOLERANCE = 4e-6
# The number of adjacent fields that `PendingSums.scatter` updates with one vector addition.
_FIELDS_PER_VECTOR_ADDITION = 4


class TargetVector:
    """The targets, weights and groups of one vector.

    Args:
        partition: The partition that holds the vector.
        vector_index: The location of the vector.
        sums: Receives all additions.
        fallback_flags: If given, emit the fast path, which handles only valid hard targets. It
            makes the other lanes of `fallback_flags` nonzero, and the caller must then discard
            `sums` and process the vector again without `fallback_flags`.
        dense: The decoded targets, if they have one value per class.

    Attributes:
        labels: The labels, which are valid indices except in lanes that the fast path flags.
        binary_target: For binary and multilabel tasks: a boolean or, if it may be soft, a float.
        target_sum: The sum of a row's targets, if it has one per class.
        is_soft: The lanes whose target is strictly between 0 and 1.
        usable: The lanes for `ValidationCounter.USABLE`, once `validate_predictions` has removed
            those with invalid predictions.
    """

    def __init__(
        self,
        partition: Partition,
        vector_index: VectorIndex,
        sums: PendingSums,
        fallback_flags: Variable | None = None,
        dense: DecodedTargets | None = None,
    ) -> None:
        self.partition = partition
        self.vector_index = vector_index
        self.sums = sums
        self._fallback_flags = fallback_flags
        self._invalid_masks: dict[ValidationCounter, Value] = {}
        self._weights: Value | None = None
        self._groups = None
        self._not_probability = self._out_of_range = constant(False, BOOL)
        # Emit all loads before any mask. A load may branch, and LLVM emits slow packing and
        # unpacking instructions for a mask that is live across a branch.
        input_vectors = {
            name: partition.load(name, vector_index) for name in partition.inputs if name != "preds"
        }
        self.usable = vector_index.active_mask
        if dense is not None and dense.is_ignored is not None:
            self.usable &= ~dense.is_ignored
        elif partition.specialization.has_ignore_index:
            self.usable &= ~compare_with_label(
                input_vectors["target"], partition.arguments["ignore_index"]
            )
        if "weights" in input_vectors:
            self._validate_weights(input_vectors["weights"])
        if "groups" in input_vectors:
            self._groups, is_valid = to_indices(
                input_vectors["groups"], partition.arguments["num_groups"]
            )
            self._exclude(ValidationCounter.INVALID_GROUP, ~is_valid)
        # Decode labels last, so that their masks occupy registers for the shortest time.
        decoded = dense or decode_targets(
            partition, input_vectors["target"], fast_path=fallback_flags is not None
        )
        self.labels, self.target_sum = decoded.labels, decoded.target_sum
        self.binary_target = (
            decoded.labels == 1 if decoded.binary_target is None else decoded.binary_target
        )
        self.is_soft = constant(False, BOOL) if decoded.is_soft is None else decoded.is_soft
        all_lanes_usable = not self.usable.is_vector  # It is then the constant True.
        if (
            fallback_flags is not None
            and all_lanes_usable
            and input_vectors["target"].type == INT64
        ):
            # `& -2` clears the lowest bit, so the result is nonzero if a target is not 0 or 1. Any
            # flagged lane triggers the fallback for the whole vector, so the halves are ORed
            # without the shuffle that would keep each target in its own 32-bit lane.
            fallback_flags.set(
                fallback_flags | (input_vectors["target"].fold_halves(or_) & -2).to_words()
            )
        else:
            self._exclude(ValidationCounter.INVALID_TARGET, ~decoded.is_valid)

    @property
    def lanes_share_sum(self) -> bool:
        """Whether all lanes have the same group, and are unweighted."""
        return self._weights is None and (
            self._groups is None or self.partition.has_per_sample_groups
        )

    def validate_predictions(
        self, is_invalid: Value, not_probability: Value | None, out_of_range: Value | None
    ) -> None:
        """Exclude the lanes with invalid predictions, and update the validation counters.

        Args:
            is_invalid: The lanes for `INVALID_PREDICTION`.
            not_probability: The lanes for `NOT_PROBABILITY`, or None if there can be none.
            out_of_range: The lanes for `OUT_OF_RANGE`, or None if there can be none.
        """
        self._exclude(ValidationCounter.INVALID_PREDICTION, is_invalid)
        counter_masks = {ValidationCounter.USABLE: self.usable}
        if self.partition.specialization.checks_probabilities and not_probability is not None:
            self._not_probability = self._record_range_violation(
                ValidationCounter.NOT_PROBABILITY, not_probability
            )
        if self.partition.specialization.checks_probabilities and out_of_range is not None:
            if self.partition.specialization.from_logits:
                counter_masks[ValidationCounter.OUT_OF_RANGE] = self.usable & out_of_range
            elif self.partition.specialization.counts_out_of_range:
                self._out_of_range = self._record_range_violation(
                    ValidationCounter.OUT_OF_RANGE, out_of_range
                )
        if self.is_soft.is_vector:  # It is the scalar False if no target can be soft.
            counter_masks[ValidationCounter.SOFT_TARGET] = self.usable & self.is_soft
        if self._weights is not None:
            counter_masks[ValidationCounter.FRACTIONAL_WEIGHT] = self.usable & self._is_fractional
            counter_masks[ValidationCounter.WEIGHTED] = self.usable & self._is_weighted
        for counter, mask in counter_masks.items():
            self.sums.add(None, counter, mask)

    def add_checksum(self, prediction: Value, is_misclassified: Value | None = None) -> None:
        """Update the checksum counters as `reference.checksum` does, after validation.

        Args:
            prediction: The value to hash. See `ValidationCounter.CHECKSUM`.
            is_misclassified: For multiclass tasks, the lanes for `ValidationCounter.MISCLASSIFIED`.
        """
        prediction_bits, labels = prediction.to(FLOAT32).view(INT32), self.labels.to(INT32)
        score_hash = prediction_bits * SCORE_MULTIPLIER
        row_hash = (score_hash + labels) * ROW_MULTIPLIER
        has_negative_hash, is_class_0 = (
            self.usable & (score_hash < 0),
            self.usable & (labels == 0),
        )
        terms = {
            ValidationCounter.CHECKSUM: where(
                self.usable, (row_hash ^ (row_hash >> 16)) & HASH_MASK, 0
            ),
            ValidationCounter.NEGATIVE_HASH: has_negative_hash,
            ValidationCounter.CLASS_0: is_class_0,
            ValidationCounter.CLASS_0_NEGATIVE_HASH: is_class_0 & has_negative_hash,
            ValidationCounter.HIGH_PRECISION: self.usable
            & ((prediction_bits & LOW_MANTISSA_MASK) != 0),
        }
        if is_misclassified is not None:
            terms[ValidationCounter.MISCLASSIFIED] = self.usable & is_misclassified
        for counter, term in terms.items():
            self.sums.add(None, counter, term)

    def validate_binary_predictions(self, preds: Value) -> Value:
        """Validate binary or multilabel predictions, and return them as floats."""
        if not preds.is_float:
            predicted_labels, is_valid = to_indices(preds, 2)
            self.validate_predictions(~is_valid, None, None)
            self.add_checksum(predicted_labels)
            return predicted_labels.to(FLOAT32)
        outside_unit_interval, is_nan = (preds < 0) | (preds > 1), preds != preds
        not_probability, out_of_range = (
            (None, outside_unit_interval)
            if self.partition.specialization.from_logits
            else (outside_unit_interval, None)
        )
        self.validate_predictions(is_nan, not_probability, out_of_range)
        self.add_checksum(preds)
        return preds

    def count_invalid_lanes(self) -> None:
        """Add the invalid lanes to their counters.

        Call it after all other code for this vector, so that no mask is live across its branch.
        """
        buffer, any_invalid = self.partition.local_buffers, constant(False, BOOL)
        for mask in self._invalid_masks.values():
            any_invalid |= mask
        with if_then(any_invalid.any(), likely=False):
            for counter, mask in self._invalid_masks.items():
                buffer.advance(counter).add(mask.to(INT32).sum())

    def get_included_mask(self, output: OutputAccumulator) -> Value:
        """Return the mask of the lanes that `output` accepts."""
        has_invalid_range = (
            self._out_of_range
            if output.specialization.allows_unnormalized
            else self._not_probability
        )
        mask = (
            self.usable & ~has_invalid_range
            if output.specialization.requires_probabilities
            else self.usable
        )
        return mask if output.specialization.accepts_soft_targets else mask & ~self.is_soft

    def get_weights(self, output: OutputAccumulator, mask: Value | None = None) -> Value:
        """Return each lane's weight in `output`: 0 if it is excluded, or is not in `mask`."""
        included = (
            self.get_included_mask(output)
            if mask is None
            else self.get_included_mask(output) & mask
        )
        return included if self._weights is None else where(included, self._weights, 0)

    def compute_weighted_terms(self, output: OutputAccumulator, *terms: Value) -> list[Value]:
        """Return each term times its weight. Excluded lanes are 0 even if the term is NaN."""
        return [
            self._apply_weight(where(self.get_included_mask(output), term, 0)) for term in terms
        ]

    def add_fields(self, output: OutputAccumulator, *increments: Value) -> None:
        """Add `increments[i]` to field i of `output`, in each lane's group and column."""
        if self._groups is None or self.partition.has_per_sample_groups:
            for field, increment in enumerate(increments):
                self.sums.add(output, field, increment)
            return
        # With one column, fields are adjacent, so one vector addition updates the first fields.
        vectorized_count = (
            _FIELDS_PER_VECTOR_ADDITION
            if len(increments) >= _FIELDS_PER_VECTOR_ADDITION
            and self.partition.specialization.is_grouped_single_column
            else 0
        )
        if vectorized_count:
            self.scatter_add(output, int64(0), *increments[:vectorized_count])
        for field, increment in enumerate(increments[vectorized_count:], vectorized_count):
            self.scatter_add(
                output, self.vector_index.column_indices + field * self.sums.stride, increment
            )

    def add_outcomes(self, output: OutputAccumulator, predicted_positive: Value) -> None:
        """Add each lane's weight to its field of a binary or multilabel `StatisticType.COUNTS`."""
        fields = 2 * self.labels | where(predicted_positive, splat(1, INT32), 0)  # tn, fp, fn or tp
        if self.lanes_share_sum:
            self.sums.count_fields(output, fields, self.get_included_mask(output))
        else:
            weights = [self.get_weights(output, fields == field) for field in range(4)]
            self.add_fields(output, *weights)

    def scatter_add(self, output: OutputAccumulator, index: Value, *increments: Value) -> None:
        """Add `increments` to consecutive elements of each lane's group, starting at `index`."""
        if self._groups is not None:
            index = index.to(INT32) + self._groups * output.element_count.to(INT32)
        self.sums.scatter(output, index, increments)

    def add_losses(self, output: OutputAccumulator, log_loss: Value, squared_error: Value) -> None:
        """Add the five fields of `StatisticType.LOSSES`.

        They are the weight, `log_loss` and its square, and `squared_error` and its square.
        """
        included_loss = where(self.get_included_mask(output), log_loss, 0)
        if self._fallback_flags is None:
            included_loss = included_loss.to(FLOAT64)
        else:
            self._fallback_flags.flag_lanes(included_loss > _MAX_FLOAT32_LOSS)
        included_error = where(self.get_included_mask(output), squared_error, 0)
        weighted_terms = [
            self._apply_weight(term)
            for term in (
                included_loss,
                included_loss * included_loss,
                included_error,
                included_error * included_error,
            )
        ]
        self.add_fields(output, self.get_weights(output), *weighted_terms)

    def add_hinges(self, output: OutputAccumulator, margins: Value) -> None:
        """Add the hinge loss of each lane's margin, as `add_loss_moments` does."""
        loss = maximum(1 - margins, 0)
        self.add_loss_moments(output, loss * loss if output.specialization.squared else loss)

    def add_loss_moments(self, output: OutputAccumulator, loss: Value) -> None:
        """Add the three fields weight, weight * `loss` and weight * `loss`^2."""
        self.add_fields(
            output,
            self.get_weights(output),
            *self.compute_weighted_terms(output, loss, loss * loss),
        )

    def add_bins(
        self,
        output: OutputAccumulator,
        column: Value,
        compute_key: Callable[[], Value],
        is_positive: Value,
        *moments: Value,
    ) -> None:
        """Add each lane to the bin of its key.

        Args:
            output: A binned accumulator.
            column: Each lane's class or label index in the accumulator.
            compute_key: Emits the *key*, the score or log-odds to compare with the thresholds.
            is_positive: The lanes that are positives.
            *moments: The probability and the squared error, which are summed if
                `output.specialization.has_moments` is true.
        """
        # A bin has 2 fields (negatives and positives), or 4 with `moments`.
        first_bin = (output.num_thresholds + 1).to(INT32) * column.to(INT32)
        if not output.specialization.has_moments:
            offset = (first_bin + _count_thresholds_up_to(output, compute_key())) * 2 + is_positive
            return self.scatter_add(output, offset, self.get_weights(output))
        bin_index = (
            _find_uniform_bin(output, moments[0], compute_key)
            if output.specialization.uniform_bins
            else _count_thresholds_up_to(output, compute_key())
        )
        label_weights = (self.get_weights(output, mask) for mask in (~is_positive, is_positive))
        return self.scatter_add(
            output,
            (first_bin + bin_index) * 4,
            *label_weights,
            *self.compute_weighted_terms(output, *moments),
        )

    def write_labels(self, output: OutputAccumulator) -> None:
        """Store each lane's validated label, or -1 if `output` excludes it."""
        partition = self.partition
        vector_index = self.vector_index
        arguments = self.partition.arguments
        column_count = int64(1) if partition.specialization.is_multiclass else partition.class_count
        length = arguments["sample_count"] * arguments["position_count"] * column_count
        validated_labels = Array(
            partition.specialization.label_dtype, arguments["validated_labels"], length
        )
        row = vector_index.sample * arguments["position_count"] + vector_index.position
        validated_labels = validated_labels.advance(row * column_count + vector_index.column)
        values = where(self.get_included_mask(output), self.labels, -1)
        stride = int64(1) if vector_index.along_columns else column_count
        is_contiguous = (stride == 1) & (vector_index.active_count == VECTOR_WIDTH)
        with if_then(is_contiguous):
            validated_labels.store_vector(values)
        # Otherwise store one lane at a time.
        for offset, label in iterate_lanes(
            where(is_contiguous, 0, vector_index.active_count),
            vector_index.lane_offsets * stride,
            values,
        ):
            validated_labels[offset] = label

    def _validate_weights(self, weights: Value) -> None:
        """Exclude the lanes whose weight is 0 or invalid, and store the weights unless boolean."""
        self.usable &= weights != 0
        if self.partition.inputs["weights"].dtype != "bool":
            weights = weights if weights.is_float else weights.to(FLOAT64)
            self._exclude(
                ValidationCounter.INVALID_WEIGHT, ~((weights >= 0) & (weights < math.inf))
            )
            self._weights = where(self.usable, weights, 0).to(FLOAT64)
            self._is_fractional, self._is_weighted = weights.floor() != weights, weights != 1

    def _apply_weight(self, term: Value) -> Value:
        return term if self._weights is None else term * self._weights

    def _exclude(self, counter: ValidationCounter, mask: Value) -> None:
        """Record the lanes in `mask` for `counter`. Outside the fast path, also exclude them."""
        self.usable &= ~self._record_invalid(counter, mask)

    def _record_range_violation(self, counter: ValidationCounter, mask: Value) -> Value:
        """Like `_record_invalid`, but without leaving the fast path if the scores may be logits.

        Scores outside [0, 1] are then valid input, and may be frequent.
        """
        if not self.partition.specialization.infers_logits:
            return self._record_invalid(counter, mask)
        self.sums.add(None, counter, self.usable & mask)
        return mask

    def _record_invalid(self, counter: ValidationCounter, mask: Value) -> Value:
        """Record the lanes in `mask` for `counter`, and return the lanes to exclude."""
        if self._fallback_flags is not None:
            self._fallback_flags.flag_lanes(self.usable & mask)
            return constant(False, BOOL)
        self._invalid_masks[counter] = self.usable & mask
        return mask


def _find_uniform_bin(
    output: OutputAccumulator, probability: Value, compute_key: Callable[[], Value]
) -> Value:
    """Derive a uniform bin from the probability. Near a bin edge, compare the key instead.

    `compute_key` is as in `TargetVector.add_bins`.
    """
    bin_count = (output.num_thresholds + 1).to(probability.type)
    # Clamp to the centers of the outer bins, so that 0 and 1 are not treated as bin edges.
    scaled_probability = minimum(maximum(probability * bin_count, 0.5), bin_count - 0.5)
    bin_index = Variable(scaled_probability.to(INT32))
    edge_distance = abs(scaled_probability - (scaled_probability + 0.5).floor())
    with if_then((edge_distance < bin_count * _BIN_EDGE_TOLERANCE).any(), likely=False):
        bin_index.set(_count_thresholds_up_to(output, compute_key()))
    return bin_index


def _count_thresholds_up_to(output: OutputAccumulator, key: Value) -> Value:
    """Count the thresholds that are at or below each lane's `key`."""
    threshold_count = Variable(splat(0, INT32))
    if output.specialization.uses_linear_search:
        for index in for_range(0, output.num_thresholds):
            threshold_count.add(key >= output.thresholds[index])
        return threshold_count
    # Look up a lower bound of the count, and complete it with a branchless binary search.
    highest_bits = key.to(FLOAT32).view(INT32) >> (32 - SEARCH_TABLE_BITS)
    threshold_count.set(output.search_table[highest_bits & (2**SEARCH_TABLE_BITS - 1)])
    for depth in for_range(0, output.search_depth):
        step = constant(1, INT32) << (output.search_depth - 1 - depth).to(INT32)
        threshold_count.add(where(key >= output.thresholds[threshold_count + step - 1], step, 0))
    return threshold_count

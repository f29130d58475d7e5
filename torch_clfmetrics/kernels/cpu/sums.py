"""Collect the additions of one block of vectors, and apply them to the buffer in `flush`.

`partition.py` defines the terms block, lane and output. A *field* is one of an accumulator's sums,
such as the true positives. An *outlined* function is compiled separately instead of being inlined.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch_clfmetrics.kernels.cpu.labels import to_indices
from torch_clfmetrics.kernels.cpu.partition import (
    VECTORS_PER_BLOCK,
    OutputAccumulator,
    Partition,
    VectorIndex,
)
from torch_clfmetrics.kernels.simd.memory import Array, call_outlined, iterate_lanes
from torch_clfmetrics.kernels.simd.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    VECTOR_WIDTH,
    Operand,
    Value,
    Variable,
    codegen_state,
    constant,
    for_range,
    get_lane_indices,
    has_full_width_registers,
    if_then,
    int64,
    iterate_set_bits,
    splat,
    transpose_blocks,
    where,
)
from torch_clfmetrics.kernels.spec import ValidationCounter

# `count_fields` keeps each of four counts in one byte of an int32.
_PACKED_FIELD_COUNT, _BITS_PER_COUNT = 4, 8
# `_add_ones` reads the masks in words of this many bits.
_WORD_BITS = 64
# The number of lanes in one iteration of `_add_increments`.
_LANES_PER_ITERATION = 4


class PendingSums:
    """The pending additions of up to `VECTORS_PER_BLOCK` vectors.

    Args:
        partition: The partition whose buffer they are flushed to.
        vector_index: The location of the first vector.
        stride: The number of elements per field of an accumulator. It is the label count if each
            label has its own sums, and otherwise 1.
        by_lane: Whether the outer loop of a scatter is over lanes instead of vectors. That is
            faster if indices differ more between vectors than between the lanes of one vector.
        has_whole_rows: Whether the validation counters receive every label of each vector's rows,
            and thus any number of additions.
    """

    def __init__(
        self,
        partition: Partition,
        vector_index: VectorIndex,
        stride: Operand = 1,
        by_lane: bool = False,
        has_whole_rows: bool = False,
    ) -> None:
        self.partition = partition
        self.stride = stride
        self._vector_index = vector_index
        self._by_lane = by_lane
        self._has_whole_rows = has_whole_rows
        # The LLVM basic block before the loop over the vectors. Running sums are initialized there.
        self._entry_block = codegen_state.builder.block
        self._flushes: list[Callable[[], None]] = []

    def add(self, output: OutputAccumulator | None, field: int, values: Value) -> None:
        """Add `values` to a running sum, which `flush` adds to the buffer.

        Args:
            output: The accumulator, or None for the validation counters.
            field: The index of the field in `output`, or the `ValidationCounter`.
            values: One term per lane. If the lanes are columns, each is added to its own column of
                `output`. Otherwise, and for a counter, all lanes are added to one element.
        """
        values = values.to(INT32) if values.type == BOOL else values
        lane_count = VECTOR_WIDTH
        if (
            not values.is_float
            and self._adds_lanes_to_one_element(output)
            and not has_full_width_registers()
        ):
            values, lane_count = values.broadcast().fold_halves(), VECTOR_WIDTH // 2
        if self._has_whole_rows and output is None and field == ValidationCounter.CHECKSUM:
            values = values.to(INT64)  # The hashes of many labels would overflow int32.
        running_sum = Variable(splat(0, values.type, lane_count), init_block=self._entry_block)
        running_sum.add(values)
        self._flushes.append(partial(self._flush_running_sum, output, field, running_sum))

    def count_fields(self, output: OutputAccumulator, fields: Value, mask: Value) -> None:
        """For each lane in `mask`, add 1 to the field of `output` whose index is in `fields`.

        The indices must be below 4, and there must be one call per vector. The four counts then fit
        in the four bytes of one running sum, which is faster than four calls of `add`.
        """
        packed_counts = Variable(splat(0, INT32), init_block=self._entry_block)
        packed_counts.add(where(mask, splat(1, INT32) << fields * _BITS_PER_COUNT, 0))

        def flush_counts() -> None:
            for field in range(_PACKED_FIELD_COUNT):
                field_counts = (packed_counts >> field * _BITS_PER_COUNT) & 0xFF
                self._flush_running_sum(output, field, field_counts)

        self._flushes.append(flush_counts)

    def scatter(self, output: OutputAccumulator, index: Value, increments: Sequence[Value]) -> None:
        """Record a scatter-add to `output`, which `flush` performs.

        Args:
            output: The accumulator.
            index: Each lane's index in `output`.
            increments: One or four vectors, which are added to consecutive elements starting at
                `index`. They must be 0 in inactive lanes.
        """
        arguments = self.partition.arguments
        vector_count = Variable(int64(0), init_block=self._entry_block)
        # Each addition to an element waits for the previous one, so lanes use different copies of
        # the buffer. `copy_count` is a power of two.
        copy_indices = get_lane_indices() & (arguments["copy_count"] - 1).to(INT32)
        copy_offsets = copy_indices * arguments["copy_stride"].to(INT32)
        offsets = Array.allocate_on_stack(INT32, VECTORS_PER_BLOCK)
        offsets.advance_vectors(vector_count).store_vector(index.to(INT32) + copy_offsets)
        if [increment.type for increment in increments] == [BOOL] and not self._by_lane:
            # Boolean increments are stored as one 16-bit mask per vector.
            masks = Array.allocate_on_stack(INT16, VECTORS_PER_BLOCK // VECTOR_WIDTH)
            masks[vector_count] = increments[0].broadcast().to_bitmask()
            # Threads that partition the labels also share accumulators, but they write to disjoint
            # elements and need no atomics.
            is_atomic = (
                output.is_shared
                if self.partition.specialization.is_multiclass
                else constant(False, BOOL)
            )
            # The function to call, followed by its first arguments.
            outlined_call: tuple[Any, ...] = (_add_ones, masks, is_atomic)
        else:
            float_type = (
                FLOAT64 if any(increment.type == FLOAT64 for increment in increments) else FLOAT32
            )
            increments, field_count = (
                [increment.to(float_type).broadcast() for increment in increments],
                len(increments),
            )
            stored_increments = Array.allocate_on_stack(float_type, VECTORS_PER_BLOCK * field_count)
            for field, increment in enumerate(
                transpose_blocks(increments) if field_count > 1 else increments
            ):
                stored_increments.advance_vectors(vector_count * field_count + field).store_vector(
                    increment
                )
            outlined_call = (
                _add_increments,
                stored_increments,
                field_count,
                self._by_lane,
                self._vector_index.active_count,
            )
        self._flushes.append(
            partial(call_outlined, *outlined_call, output.elements, offsets, vector_count)
        )
        vector_count.add(1)

    def flush(self) -> None:
        """Emit the code that applies all pending additions to the buffer."""
        for add_to_buffer in self._flushes:
            add_to_buffer()

    def _adds_lanes_to_one_element(self, output: OutputAccumulator | None) -> bool:
        """Whether all lanes of a running sum are added to the same element of `output`."""
        return output is None or not self._vector_index.along_columns

    def _flush_running_sum(
        self, output: OutputAccumulator | None, field: int, running_sum: Value
    ) -> None:
        """Add `running_sum` to the buffer. `output` and `field` are as in `add`."""
        vector_index, elements = self._vector_index, self.partition.local_buffers.advance(field)
        if output is not None:
            elements = output.elements.advance(field * self.stride + vector_index.column)
            # An invalid group is mapped to 0, and its sums are 0.
            if self.partition.has_per_sample_groups:
                first_group = self.partition.get_array("groups", vector_index._replace(column=0))[0]
                group, _ = to_indices(
                    first_group.broadcast(), self.partition.arguments["num_groups"]
                )
                elements = elements.advance(group.extract_lane(0).to(INT64) * output.element_count)
        if self._adds_lanes_to_one_element(output):
            elements.add((running_sum.to(FLOAT64) if running_sum.is_float else running_sum).sum())
        elif vector_index.is_full:
            elements.add(running_sum)
        else:
            call_outlined(_add_active_lanes, elements, running_sum, vector_index.active_count)


def _add_active_lanes(elements: Array, increments: Value, active_count: Value) -> None:
    """Add lane i of `increments` to `elements[i]`, for the first `active_count` lanes."""
    for lane, increment in iterate_lanes(active_count, get_lane_indices(), increments):
        elements.advance(lane).add(increment)


def _add_ones(
    masks: Array, is_atomic: Value, elements: Array, offsets: Array, vector_count: Value
) -> None:
    """Add 1 to `elements` for each set bit of `masks`. Other lanes are skipped, to save time.

    Args:
        masks: One bit per lane of each vector. They are read as 64-bit words.
        is_atomic: Whether to add atomically.
        elements: The accumulator.
        offsets: The index in `elements` for each lane of each vector.
        vector_count: The number of vectors.
    """
    one, masks_per_word = constant(1, FLOAT64), _WORD_BITS // VECTOR_WIDTH
    # Clear the unused masks of the last word.
    for padding_index in for_range(
        vector_count, (vector_count + masks_per_word - 1) & -masks_per_word
    ):
        masks[padding_index] = constant(0, INT32)
    words = Array("int64", masks.address, int64(VECTORS_PER_BLOCK // masks_per_word))
    for word_index in for_range(0, (vector_count + masks_per_word - 1) // masks_per_word):
        for bit_index in iterate_set_bits(words[word_index]):
            element = elements.advance(offsets[word_index * _WORD_BITS + bit_index])
            with if_then(is_atomic):
                element.fetch_add(0, one)
            with if_then(~is_atomic):
                element.add(one)


def _add_increments(
    stored_increments: Array,
    field_count: int,
    by_lane: bool,
    active_count: Value,
    elements: Array,
    offsets: Array,
    vector_count: Value,
) -> None:
    """Add `stored_increments` to `elements`, `_LANES_PER_ITERATION` lanes at a time.

    Args:
        stored_increments: `field_count` vectors for each recorded vector.
        field_count: 1 or 4. If it is 4, `transpose_blocks` has made each lane's increments
            contiguous, so that they take one vector addition.
        by_lane: Whether the outer loop is over lanes instead of vectors.
        active_count: The number of active lanes. It is read only if `by_lane` is true.
        elements: The accumulator.
        offsets: The index in `elements` for each lane of each recorded vector.
        vector_count: The number of recorded vectors.
    """
    iterations = (
        (vector, first_lane)
        for vector in for_range(0, vector_count)
        for first_lane in for_range(0, VECTOR_WIDTH, _LANES_PER_ITERATION)
    )
    if by_lane:
        iterations = (
            (vector, first_lane)
            for first_lane in for_range(0, active_count, _LANES_PER_ITERATION)
            for vector in for_range(0, vector_count)
        )
    for vector, first_lane in iterations:
        # Load all offsets first. Otherwise each load may stall until the preceding store's address
        # is known.
        lane_offsets = [
            offsets[vector * VECTOR_WIDTH + first_lane + lane]
            for lane in range(_LANES_PER_ITERATION)
        ]
        first_increment = stored_increments.advance(
            vector * VECTOR_WIDTH * field_count + first_lane
        )
        for lane, offset in enumerate(lane_offsets):
            elements.advance(offset).add(
                first_increment.advance_vectors(lane).load_vector(field_count)
                if field_count > 1
                else first_increment[lane]
            )

"""One thread's partition of a batch, with loops over its rows and vector loads from them.

A vector's lanes hold either consecutive columns of one row (`along_columns`), or one column of
consecutive rows. A lane is *active* if it is within the batch. An *output* is an accumulator that
the kernel fills, and an input is named "preds", "target", "weights" or "groups".

This code runs at compile time. To *emit* is to generate instructions that the kernel executes at
run time, and a `Value` is the result of such an instruction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch_clfmetrics.kernels.cpu.specialization import KernelSpecialization
from torch_clfmetrics.kernels.cpu.thresholds import SEARCH_TABLE_BITS
from torch_clfmetrics.kernels.simd.memory import Array, iterate_lanes
from torch_clfmetrics.kernels.simd.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    VECTOR_WIDTH,
    Operand,
    Value,
    Variable,
    constant,
    for_range,
    get_lane_indices,
    has_full_width_registers,
    if_then,
    int64,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import NUM_COUNTERS

# A *block* of this many vectors is summed in 32 bits, and that sum is then added to a float64
# total. The relative rounding error stays well below 1e-6.
VECTORS_PER_BLOCK = 32
# With at least this many labels, the next block of rows is too large to prefetch.
_MIN_WIDE_ROW_LABELS = 256


class VectorIndex(NamedTuple):
    """The location of one vector in the batch.

    Attributes:
        sample: The sample index.
        position: The position of the first lane.
        column: The column of the first lane.
        active_count: The number of lanes that hold elements.
        along_columns: Whether lanes are consecutive columns. If not, they are consecutive
            positions.
        is_full: Whether all lanes are known at compile time to be active.
    """

    sample: Value
    position: Value
    column: Operand
    active_count: Value
    along_columns: bool = False
    is_full: bool = False

    @property
    def active_mask(self) -> Value:
        return (
            constant(True, BOOL)
            if self.is_full
            else get_lane_indices() < self.active_count.to(INT32)
        )

    @property
    def column_indices(self) -> Value:
        """Each lane's column as int64. Inactive lanes repeat the last active one."""
        return int64(self.column) + self.lane_offsets if self.along_columns else int64(self.column)

    @property
    def class_indices(self) -> Value:
        """Each lane's column as int32.

        Unlike `column_indices`, it is not clamped to active lanes.
        """
        return int64(self.column).to(INT32) + (get_lane_indices() if self.along_columns else 0)

    def reduce_row(self, lanes: Value, combine: Callable[..., Value] = Value.__add__) -> Value:
        """Reduce `lanes` to a scalar if they belong to one row. Otherwise return them unchanged."""
        return lanes.reduce(combine) if self.along_columns else lanes

    def reduce_row_mask(self, mask: Value) -> Value:
        """Like `reduce_row`, for the logical OR of the lanes of `mask`."""
        return mask.any() if self.along_columns else mask

    @property
    def lane_offsets(self) -> Value:
        """Each lane's distance from the first. Inactive lanes repeat the last active one."""
        return minimum(get_lane_indices(), self.active_count.to(INT32) - 1)


class BlockedSum:
    """A sum over a row's classes, whose rounding error does not grow with their number.

    Args:
        element_type: The float type of the terms, in which each block is summed.
        vector_index: Determines whether the lanes are the classes of one row, or separate rows.

    Attributes:
        total: Each row's float64 sum of the blocks that `flush` has added.
    """

    def __init__(self, element_type: object, vector_index: VectorIndex) -> None:
        self._adds_vector_halves = vector_index.along_columns and not has_full_width_registers()
        lane_count = VECTOR_WIDTH // 2 if self._adds_vector_halves else VECTOR_WIDTH
        self._block_sum = Variable(splat(0, element_type, lane_count))
        self._reduce_row = vector_index.reduce_row
        self.total = Variable(vector_index.reduce_row(splat(0, FLOAT64)))

    def add(self, terms: Value) -> None:
        """Add one term per lane to the current block's sum, which is kept in `element_type`."""
        self._block_sum.add(terms.fold_halves() if self._adds_vector_halves else terms)

    def flush(self) -> None:
        """Add the current block's sum to `total`, and start a new block."""
        self.total.add(self._reduce_row(self._block_sum))
        self._block_sum.set(0)


class OutputAccumulator:
    """The run-time arguments and the memory of one accumulator.

    Args:
        partition: The partition that adds to the accumulator.
        index: The accumulator's index in `KernelSpecialization.accumulators`.

    Attributes:
        offset: The accumulator's offset in the buffer.
        element_count: The accumulator's size for one group.
        is_shared: Whether all threads add to the shared buffer instead of to their own copies.
        elements: The accumulator in the buffer that this partition adds to.
        thresholds: `SearchableThresholds.values`. That class also describes `search_table` and
            `search_depth`.
    """

    def __init__(self, partition: "Partition", index: int) -> None:
        def get_argument(name: str) -> Value:
            return partition.arguments[f"{index}.{name}"]

        self.specialization = specialization = partition.specialization.accumulators[index]
        self.statistic_type = specialization.statistic_type
        self.offset, self.element_count = get_argument("offset"), get_argument("element_count")
        self.top_k, self.search_depth = get_argument("top_k"), get_argument("search_depth")
        self.num_thresholds = get_argument("num_thresholds")
        self.is_shared = get_argument("is_shared") != 0
        address = where(
            self.is_shared, partition.shared_buffer.address, partition.local_buffers.address
        )
        self.elements = replace(partition.local_buffers, address=address).advance(self.offset)
        dtype = "float64" if partition.compute_type == FLOAT64 else "float32"
        padded_length = self.num_thresholds + (int64(1) << self.search_depth)
        self.thresholds = Array(dtype, get_argument("thresholds"), padded_length)
        self.search_table = Array(
            "int32", get_argument("search_table"), int64(2**SEARCH_TABLE_BITS)
        )


class Partition:
    """The rows or labels that one thread processes.

    Args:
        specialization: The kernel's compile-time constants.
        arguments: The kernel's run-time arguments, by name.
        local_buffers: This partition's consecutive copies of the buffer.
        partition_index: The index of this partition.

    Attributes:
        shared_buffer: The buffer that all copies are merged into.
        class_count: The number of classes or labels, which is 1 for a binary task.
        compute_type: The float type in which `preds` is processed.
        label_range: The start and stop index of the labels to read.
    """

    def __init__(
        self,
        specialization: KernelSpecialization,
        arguments: dict[str, Value],
        local_buffers: Array,
        partition_index: Value,
    ) -> None:
        self.specialization = specialization
        self.arguments = arguments
        self.local_buffers = local_buffers
        self.shared_buffer = Array("float64", arguments["buffer"], arguments["buffer_size"])
        self.class_count = arguments["class_count"]
        self.inputs = {tensor.name: tensor for tensor in specialization.inputs}
        self.compute_type = self.get_compute_type("preds")
        self.has_float_targets = "float" in self.inputs["target"].dtype
        self.outputs = [
            OutputAccumulator(self, index) for index in range(len(specialization.accumulators))
        ]

        def get_range(count: Value, is_partitioned: Value) -> list[Value]:
            """Return this partition's start and stop, or (0, `count`) unless `is_partitioned`."""
            start, stop = (
                count * (partition_index + offset) // arguments["partition_count"]
                for offset in (0, 1)
            )
            return [where(is_partitioned, start, 0), where(is_partitioned, stop, count)]

        self._row_start, self._row_stop = get_range(
            arguments["sample_count"] * arguments["position_count"], arguments["by_labels"] == 0
        )
        self.label_range = get_range(self.class_count, arguments["by_labels"] != 0)

    @property
    def has_per_sample_groups(self) -> bool:
        """Whether groups are per sample, so that all rows of a block are in the same group."""
        return "groups" in self.inputs and self.inputs["groups"].position_stride == 0

    def get_compute_type(self, name: str) -> Any:
        """Return the float type in which the input tensor `name` is processed."""
        return FLOAT64 if self.inputs[name].dtype == "float64" else FLOAT32

    def iterate_local_ranges(self) -> Iterator[tuple[Operand, Operand]]:
        """Yield the start and stop offsets of the ranges that are written in a local buffer."""
        yield 0, NUM_COUNTERS
        for output in self.outputs:
            length = where(output.is_shared, 0, output.element_count * self.arguments["num_groups"])
            yield output.offset, output.offset + length

    def iterate_blocks(self, block_length: int) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a run-time loop over blocks of at most `block_length` positions of one sample.

        Yields:
            The sample index, and the block's start and stop position.
        """
        position_count = self.arguments["position_count"]
        for sample in for_range(
            self._row_start // position_count,
            (self._row_stop + position_count - 1) // position_count,
        ):
            stop = minimum(self._row_stop - sample * position_count, position_count)
            for start in for_range(
                maximum(self._row_start - sample * position_count, 0), stop, block_length
            ):
                yield sample, start, minimum(start + block_length, stop)

    def iterate_columns(self, row: VectorIndex) -> Iterator[VectorIndex]:
        """Emit a run-time loop over the columns of the row, or rows, at `row`.

        With `row.along_columns`, the caller's loop body is emitted twice: for the full vectors, and
        for a trailing partial vector. `n & -VECTOR_WIDTH` rounds n down to whole vectors.
        """
        if not row.along_columns:
            yield from (row._replace(column=column) for column in for_range(0, self.class_count))
            return
        for column in for_range(0, self.class_count & -VECTOR_WIDTH, VECTOR_WIDTH):
            yield row._replace(column=column, active_count=int64(VECTOR_WIDTH), is_full=True)
        for column in for_range(self.class_count & -VECTOR_WIDTH, self.class_count, VECTOR_WIDTH):
            yield row._replace(column=column, active_count=self.class_count - column)

    def iterate_columns_blocked(
        self, row: VectorIndex, blocked_sum: BlockedSum
    ) -> Iterator[VectorIndex]:
        """Like `iterate_columns`, but flush `blocked_sum` after each block.

        With `row.along_columns`, the row must fill at least one vector, because its trailing
        columns are flushed with the first block.
        """
        along_columns = row.along_columns
        step, stop = (
            (VECTOR_WIDTH, self.class_count & -VECTOR_WIDTH)
            if along_columns
            else (1, self.class_count)
        )
        full_vector = (
            row._replace(active_count=int64(VECTOR_WIDTH), is_full=True) if along_columns else row
        )
        for column in for_range(stop, self.class_count, VECTOR_WIDTH) if along_columns else ():
            yield row._replace(column=column, active_count=self.class_count - column)
        for start in for_range(0, stop, VECTORS_PER_BLOCK * step):
            for column in for_range(start, minimum(start + VECTORS_PER_BLOCK * step, stop), step):
                yield full_vector._replace(column=column)
            blocked_sum.flush()

    def map_rows(
        self,
        vector_index: VectorIndex,
        mask: Value,
        row_function: Callable[..., list[Value]],
        result_types: Sequence[Any],
        *row_values: Value,
    ) -> list[Value]:
        """Apply `row_function` to the rows at `vector_index`.

        If the kernel vectorizes along columns, `row_function` runs once per row. Otherwise it runs
        once, with one row per lane.

        Args:
            vector_index: A vector with one row per lane.
            mask: The lanes whose results are needed. The other lanes' results are arbitrary.
            row_function: Called as `row_function(row, *row_values)`, where `row` is a
                `VectorIndex`. If it runs once per row, its other arguments and results are scalars.
            result_types: The element type of each result.
            *row_values: Vectors with one value per row.

        Returns:
            One vector per result, with one lane per row.
        """
        if not self.specialization.along_columns:
            variables = [Variable(splat(0, element_type)) for element_type in result_types]
            with if_then(mask.any()):
                for variable, value in zip(
                    variables, row_function(vector_index, *row_values), strict=True
                ):
                    variable.set(value)
            return list(variables)
        arrays = [Array.from_vector(splat(0, element_type)) for element_type in result_types]
        for lane, is_selected, *scalars in iterate_lanes(
            vector_index.active_count, get_lane_indices(), mask.to(INT32), *row_values
        ):
            with if_then(is_selected != 0):
                row = VectorIndex(
                    vector_index.sample,
                    vector_index.position + lane,
                    column=0,
                    active_count=vector_index.active_count,
                    along_columns=True,
                )
                for array, value in zip(arrays, row_function(row, *scalars), strict=True):
                    array[lane] = value
        return [array.load_vector() for array in arrays]

    def get_stride(self, name: str, axis: str) -> Operand:
        """Return the stride of the input `name` along the `axis` "sample", "position" or "column".

        It is an int if it is known at compile time, and otherwise a `Value`.
        """
        constant_stride: int | None = getattr(self.inputs[name], f"{axis}_stride", None)
        return (
            self.arguments[f"{name}.{axis}_stride"] if constant_stride is None else constant_stride
        )

    def get_array(self, name: str, vector_index: VectorIndex) -> Array:
        """Return the input tensor `name`, advanced to `vector_index`."""
        tensor = Array(
            self.inputs[name].dtype, self.arguments[name], self.arguments[f"{name}.length"]
        )
        axes = {
            "sample": vector_index.sample,
            "position": vector_index.position,
            "column": vector_index.column,
        }
        return tensor.advance(
            sum(index * self.get_stride(name, axis) for axis, index in axes.items())
        )

    def gather(self, name: str, vector_index: VectorIndex, columns: Value) -> Value:
        """Load one element per row of the input `name`: lane i reads row i at `columns[i]`."""
        row_offsets = vector_index.lane_offsets * self.get_stride(name, "position")
        return self.get_array(name, vector_index)[
            row_offsets + columns * self.get_stride(name, "column")
        ]

    def load(self, name: str, vector_index: VectorIndex) -> Value:
        """Load a vector from the input tensor `name`. Inactive lanes hold arbitrary values."""
        array = self.get_array(name, vector_index)
        stride = self.get_stride(name, "column" if vector_index.along_columns else "position")
        if isinstance(stride, Value):
            return array[vector_index.lane_offsets * stride]
        if stride == 0:
            return array[0].broadcast()
        # The hardware prefetcher does not predict these loads, which read the same columns of
        # consecutive rows. Prefetch these columns of the next block of rows or, if rows are wide,
        # later columns of this row. A vector of 64-bit elements spans two cache lines.
        if vector_index.along_columns:
            block_stride = self.get_stride(name, "position") * int64(VECTORS_PER_BLOCK)
            prefetched = array.advance(
                where(self.class_count < _MIN_WIDE_ROW_LABELS, block_stride, 2 * VECTOR_WIDTH)
            )
            for cache_line_offset in range(
                0, VECTOR_WIDTH, VECTOR_WIDTH // 2 if "64" in array.dtype else VECTOR_WIDTH
            ):
                prefetched.prefetch(cache_line_offset)
        return array.load_vector() if vector_index.is_full else array.load_vector_clamped()

"""The shape of the tiles in which a program loads a batch.

A *program* is Triton's name for a thread block, and a *tile* is the rows that it loads at once. A
*lane* is one of the threads that share a row. Programs *split* a long multiclass row by each
reading a range of its classes.
"""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout

# The maximum and the minimum number of threads per program.
_MAX_THREAD_COUNT = 256
_MIN_THREAD_COUNT = 32
# The size of one vectorized load.
_VECTOR_BYTES = 16
# In a binary or multilabel tile: the rows that a thread loads, and the maximum number of labels.
_ROWS_PER_THREAD = 4
_MAX_LABELS_PER_TILE = 64
# Multiclass rows with up to this many classes are held in the registers of one thread.
_MAX_CLASSES_IN_REGISTERS = 32
# With fewer classes than this, a thread processes two rows, which halves the overhead per row.
_MIN_CLASSES_FOR_ONE_ROW_PER_THREAD = 16
# The loads that a thread issues per loop iteration, so that their latencies overlap.
_SCALAR_LOAD_COUNT = 16
_VECTOR_LOAD_COUNT = 4
# Contiguous rows shorter than this are loaded as scalars: their unaligned ends would cost too much.
_MIN_VECTORIZED_BYTES = 1024
# After the scan (the pass over a multiclass row's scores), every lane of the row repeats the same
# per-row computation. To amortize it, each lane should load about this many classes. 16-bit scores
# load faster, so a lane needs more of them.
_CLASSES_PER_LANE = 32
_CLASSES_PER_LANE_16_BIT = 128
# If programs split a row with a non-unit class stride, each gets at least this many classes. With
# fewer, exchanging the partial results takes longer than the scan.
_MIN_STRIDED_CLASSES_PER_PROGRAM = 128


@dataclass(frozen=True)
class Tiling:
    """Scores are loaded in blocks of shape (vector_size, rows, lanes).

    One thread holds all of axis 0, and `lanes` threads share a row. For the multiclass task, axes 0
    and 2 index classes, and a loop advances through each row's classes. For the other tasks, axes 0
    and 1 index rows, and axis 2 labels.
    """

    thread_count: int
    warp_size: int
    vector_size: int
    """The size of axis 0: the classes per load if multiclass, and else the rows per thread."""
    rows: int
    """The size of axis 1. It equals `row_count` only for the multiclass task."""
    lanes: int
    """The size of axis 2."""
    target_shape: tuple[int, int, int]
    """The shape of the tile's targets: rows on the first two axes, and columns on the last."""
    load_count: int = 1
    """The number of multiclass blocks that are loaded per loop iteration."""
    min_split_classes: int = 0
    """The minimum classes per program when programs split a row, or 0 if they never do."""

    @classmethod
    def choose(cls, task: Task, layout: BatchLayout, warp_size: int) -> "Tiling":
        """Choose the tiling from the widths and strides of a batch, but not from its row count."""
        preds = layout.preds
        if not task.is_multiclass:
            lane_count = min(_MAX_LABELS_PER_TILE, next_power_of_2(task.width))
            lane_count = 1 if preds.position_stride == 1 else lane_count
            block_shape = (_ROWS_PER_THREAD, _MAX_THREAD_COUNT // lane_count, lane_count)
            return cls(_MAX_THREAD_COUNT, warp_size, *block_shape, block_shape)

        class_count, item_size = preds.width, preds.dtype.itemsize
        thread_count, vector_size, lane_count, min_split_classes = _MAX_THREAD_COUNT, 1, 1, 0
        if class_count <= _MAX_CLASSES_IN_REGISTERS:
            load_count = class_count
        elif preds.column_stride != 1:
            load_count = _SCALAR_LOAD_COUNT
            if class_count >= 2 * _MIN_STRIDED_CLASSES_PER_PROGRAM:
                min_split_classes = _MIN_STRIDED_CLASSES_PER_PROGRAM
        elif class_count * item_size < _MIN_VECTORIZED_BYTES:
            lane_count = next_power_of_2(cdiv(class_count, _MAX_CLASSES_IN_REGISTERS))
            load_count = cdiv(class_count, lane_count)
        else:
            vector_size, load_count = _VECTOR_BYTES // item_size, _VECTOR_LOAD_COUNT
            classes_per_lane = _CLASSES_PER_LANE_16_BIT if item_size == 2 else _CLASSES_PER_LANE
            lane_count = min(
                _MAX_THREAD_COUNT, next_power_of_2(cdiv(class_count, classes_per_lane))
            )
            thread_count = max(lane_count, warp_size, _MIN_THREAD_COUNT)
            if lane_count == _MAX_THREAD_COUNT:
                min_split_classes = vector_size * lane_count * load_count
        if layout.target.width > 1:  # Every program of a split row would load the whole target.
            min_split_classes = 0
        row_count = thread_count // lane_count
        block_shape = (vector_size, row_count, lane_count)
        tiling = cls(
            thread_count, warp_size, *block_shape, (1, row_count, 1), load_count, min_split_classes
        )
        return tiling.double_rows() if class_count < _MIN_CLASSES_FOR_ONE_ROW_PER_THREAD else tiling

    def double_rows(self) -> "Tiling":
        """Return this multiclass tiling with twice as many rows per thread."""
        return replace(self, rows=2 * self.rows, target_shape=(1, 2 * self.rows, 1))

    @property
    def row_count(self) -> int:
        """The number of rows of the batch in one tile."""
        return self.target_shape[0] * self.target_shape[1]

    @property
    def column_count(self) -> int:
        """The number of target columns in one tile."""
        return self.target_shape[2]

    @property
    def classes_per_iteration(self) -> int:
        return self.load_count * self.lanes * self.vector_size

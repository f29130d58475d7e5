"""Distribute a batch over the programs of one launch, and replicate contended accumulators.

A *program* is Triton's name for a thread block, and a *tile* is the rows that it loads at once. The
*workspace* is scratch memory on the device. A row is *split* if several programs each read a range
of its classes. An accumulator is *contended* if many atomics may target the same elements.
"""

from typing import NamedTuple

from triton import cdiv

from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels.cuda.accumulators import AccumulatorConfig
from torch_clfmetrics.kernels.cuda.config import KernelConfig

# This limit keeps a program's partial counts, which are int32, from overflowing.
_MAX_TARGETS_PER_PROGRAM = 2**30
# Several programs may split the classes of a long multiclass row. These limits on the programs and
# on their total rows bound the workspace for their partial results at about 6 MiB.
MAX_SPLIT_PROGRAMS = 2**11
_MAX_SPLIT_ROWS = 2**17
# Copies of an accumulator spread its atomics over more cache lines. Together they take at most
# `_MAX_REPLICATED_WORDS` 8-byte words, which is 2 MiB.
MAX_COPIES = 128
_MAX_REPLICATED_WORDS = 2**18


class LaunchLimits(NamedTuple):
    """What the grid depends on besides the batch."""

    program_count: int
    """The number of programs that the device runs concurrently. Each loops over some tiles."""
    min_replicated_atomics: int = 2**16
    """The minimum number of atomics for which a contended accumulator is replicated.

    With fewer, the contention costs less than launching the kernel that merges the copies.
    """


class Grid(NamedTuple):
    """The programs of one launch, in program groups.

    All programs of a group process the same rows, each for different labels or classes.
    """

    program_group_count: int
    program_group_size: int
    log2_positions: int
    """A tile holds 2 ** `log2_positions` positions of as many samples as fit."""
    scan_word_count: int
    """The size of the workspace for split rows, in 8-byte words, or 0 if no row is split.

    A nonzero size does not depend on the batch, so the workspace is allocated only once.
    """


def plan_grid(config: KernelConfig, layout: BatchLayout, limits: LaunchLimits) -> Grid:
    """Choose the number and the size of the program groups that process a batch with `layout`."""
    tiling, rows_per_tile = config.tiling, config.tiling.row_count
    log2_positions = (min(rows_per_tile, max(1, layout.position_count)) - 1).bit_length()
    sample_tile_count = cdiv(layout.sample_count, rows_per_tile >> log2_positions)
    tile_count = sample_tile_count * cdiv(layout.position_count, 1 << log2_positions)
    program_group_size, scan_word_count = config.label_block_count, 0
    if tiling.min_split_classes and tile_count:
        max_program_count = min(
            limits.program_count, MAX_SPLIT_PROGRAMS, _MAX_SPLIT_ROWS // rows_per_tile
        )
        # A program group that splits rows gets only one tile, because the workspace holds only one
        # partial result per program.
        max_program_group_size = config.task.width // tiling.min_split_classes
        program_group_size = max(1, min(max_program_count // tile_count, max_program_group_size))
        if program_group_size > 1:
            # One counter of finished programs per program group, followed by the partial results.
            scan_word_count = (
                MAX_SPLIT_PROGRAMS + max_program_count * config.partial_scan_word_count
            )
    target_count = tile_count * rows_per_tile * tiling.column_count
    min_program_group_count = target_count // _MAX_TARGETS_PER_PROGRAM + 1
    program_group_count = max(
        min(tile_count, limits.program_count // program_group_size), min_program_group_count
    )
    return Grid(program_group_count, program_group_size, log2_positions, scan_word_count)


def count_staged_copies(
    accumulator: AccumulatorConfig,
    element_count: int,
    atomic_count: int,
    grid: Grid,
    limits: LaunchLimits,
) -> int:
    """Return the number of copies of `accumulator` in the workspace.

    If it is 0, the kernel adds directly to the buffer. `element_count` is the size of one copy, and
    `atomic_count` is an estimate of the atomic additions to `accumulator` in one launch.
    """
    if accumulator.is_contended and atomic_count >= limits.min_replicated_atomics:
        words_per_copy = element_count * accumulator.words_per_element
        copy_count = min(
            grid.program_group_count, MAX_COPIES, _MAX_REPLICATED_WORDS // words_per_copy
        )
        if copy_count > 1:
            return copy_count
    # Fixed-point sums and per-sample sums differ in format from the buffer, so they need one copy.
    return int(accumulator.is_fixed_point or accumulator.granularity == "sample")

# mypy: ignore-errors
"""The persistent update kernel: each program validates tiles and adds them to all accumulators.

A *tile* is the rows that a program loads at once. A *program group* is the programs that process
the same rows, each for different labels or classes.

The code works around two limits of Triton 3.6. An attribute of a `constexpr` cannot be passed to
a function, so functions take `config` and an index into it. A named tuple loses its field names
inside another tuple, so it is constructed again after indexing.
"""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda import reductions
from torch_clfmetrics.kernels.cuda.accumulate import accumulate_tile
from torch_clfmetrics.kernels.cuda.grid import MAX_SPLIT_PROGRAMS
from torch_clfmetrics.kernels.cuda.load import Tile, get_row_indices
from torch_clfmetrics.kernels.cuda.offsets import AccumulatorLocation
from torch_clfmetrics.kernels.cuda.reductions import AccumulatorPointer
from torch_clfmetrics.kernels.cuda.scan import ProgramGroup
from torch_clfmetrics.kernels.cuda.validation import get_included_mask, validate_tile

# `labels` receives the validated targets. `staged_sums` is the workspace (scratch memory) for the
# sums that `merge_kernel` adds to the buffer. `partial_scans` is the workspace in which programs
# that split a row's classes exchange their results.
Addresses = namedtuple(
    "Addresses", "preds target weights groups buffer labels staged_sums partial_scans"
)
# `log2_positions` and `program_group_size` are fields of the launch's `grid.Grid`.
Sizes = namedtuple(
    "Sizes", "sample_count position_count num_groups log2_positions program_group_size"
)
_WORD_BYTES = tl.constexpr(8)
_MAX_SPLIT_PROGRAMS = tl.constexpr(MAX_SPLIT_PROGRAMS)


@triton.jit
def update_kernel(addresses, sizes, strides, locations, config: tl.constexpr):
    """Add one batch to the accumulators.

    Args:
        addresses: The fields of `Addresses`, with 0 for an absent tensor.
        sizes: The fields of `Sizes`.
        strides: The sample, position and column strides of each input.
        locations: The fields of an `AccumulatorLocation` for each of `config.accumulators`.
        config: The `KernelConfig`.
    """
    addresses, sizes = Addresses(*addresses), Sizes(*sizes)
    if config.tiling.min_split_classes:
        program_group_size = sizes.program_group_size.to(tl.int32)
    else:
        program_group_size: tl.constexpr = config.label_block_count
    program_group_index = tl.program_id(0) // program_group_size
    program_group_count = tl.num_programs(0) // program_group_size
    program_group = _get_program_group(
        config, addresses.partial_scans, program_group_index, program_group_size
    )
    inputs, pointers, partial_sums = (), (), ()
    for index in tl.static_range(len(strides)):
        inputs += ((addresses[index],) + strides[index],)
    for index in tl.static_range(len(config.accumulators)):
        location = AccumulatorLocation(*locations[index])
        pointers += (
            _get_accumulator_pointer(config, index, addresses, location, program_group_index),
        )
        partial_sums += (reductions.init_partial_sums(config, index),)
    column = tl.arange(0, config.tiling.column_count)[None, None, :]
    if not config.task.is_multiclass:
        column += program_group.program_index * config.tiling.column_count

    # Tiles form a matrix of sample blocks by position blocks. Both coordinates are advanced
    # incrementally, because a 64-bit division per tile costs as much as a short row.
    position_block_count = tl.maximum(((sizes.position_count - 1) >> sizes.log2_positions) + 1, 1)
    sample_block_count = tl.cdiv(
        sizes.sample_count, config.tiling.row_count >> sizes.log2_positions
    )
    tile_count = tl.where(sizes.position_count > 0, sample_block_count * position_block_count, 0)
    sample_block, position_block = _divmod(program_group_index, position_block_count)
    sample_increment, position_increment = _divmod(program_group_count, position_block_count)
    iteration_count = tl.cdiv(tile_count - program_group_index, program_group_count).to(tl.int32)
    for iteration in range(iteration_count):
        tile = _get_tile(config, sizes, sample_block, position_block, column)
        validated = validate_tile(config, inputs, tile, program_group)
        updated_sums = ()
        for index in tl.static_range(len(config.accumulators)):
            pointer = AccumulatorPointer(*pointers[index])
            tile_arguments = (inputs, tile, program_group, iteration, validated)
            updated_sums += (
                accumulate_tile(config, index, partial_sums[index], pointer, *tile_arguments),
            )
        partial_sums = updated_sums
        if config.label_output is not None:
            _store_labels(config, addresses.labels, sizes.position_count, tile, validated)
        position_block += position_increment
        carry = position_block >= position_block_count
        position_block -= tl.where(carry, position_block_count, 0)
        sample_block += sample_increment + carry

    for index in tl.static_range(len(config.accumulators)):
        pointer = AccumulatorPointer(*pointers[index])
        reductions.flush_partial_sums(config, index, partial_sums[index], pointer, column)


@triton.jit
def _divmod(dividend, divisor):
    quotient = dividend // divisor
    return quotient, dividend - quotient * divisor


@triton.jit
def _get_program_group(config, workspace_address, program_group_index, program_group_size):
    """Return this program's `ProgramGroup`.

    The workspace holds each program group's counter of finished programs, followed by all
    partial scans.
    """
    finished_count_ptr = workspace_address.to(tl.pointer_type(tl.int64)) + program_group_index
    partial_scans_ptr = workspace_address.to(tl.pointer_type(tl.float64)) + _MAX_SPLIT_PROGRAMS
    partial_scans_ptr += program_group_index * program_group_size * config.partial_scan_word_count
    return ProgramGroup(
        tl.program_id(0) % program_group_size,
        program_group_size,
        finished_count_ptr,
        partial_scans_ptr,
    )


@triton.jit
def _get_accumulator_pointer(config, accumulator_index, addresses, location, program_group_index):
    """Point to the buffer, or to this program's copy in the workspace."""
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    address = addresses.buffer
    if accumulator.is_staged:
        copy_index = program_group_index % tl.maximum(location.copy_count, 1).to(tl.int32)
        address = tl.where(location.copy_count > 0, addresses.staged_sums, address)
        address += copy_index * location.element_count * accumulator.words_per_element * _WORD_BYTES
    return AccumulatorPointer(
        address + location.offset * _WORD_BYTES,
        location.element_count,
        location.group_stride,
        location.column_stride,
        location.thresholds_address,
        location.threshold_count,
    )


@triton.jit
def _get_tile(config, sizes, sample_block, position_block, column):
    """Return the `Tile` at the coordinates (`sample_block`, `position_block`)."""
    row_count: tl.constexpr = config.tiling.row_count
    log2_positions, row_indices = sizes.log2_positions.to(tl.int32), get_row_indices(config)
    first_sample = sample_block * (row_count >> log2_positions)
    first_position = position_block << log2_positions
    sample_offsets = row_indices >> log2_positions
    position_offsets = row_indices & ((1 << log2_positions) - 1)
    sample_count = tl.minimum(sizes.sample_count - first_sample, row_count).to(tl.int32)
    position_count = tl.minimum(sizes.position_count - first_position, 1 << log2_positions).to(
        tl.int32
    )
    mask = (sample_offsets < sample_count) & (position_offsets < position_count)
    is_full = position_count == row_count
    return Tile(
        first_sample,
        first_position,
        sample_offsets,
        position_offsets,
        column,
        mask,
        is_full,
        sizes.num_groups,
    )


@triton.jit
def _store_labels(config, address, position_count, tile, validated):
    """Store each validated target, or -1 if it is excluded."""
    label_output: tl.constexpr = config.label_output
    sample = tile.first_sample + tile.sample_offsets
    row = sample * position_count + tile.first_position + tile.position_offsets
    labels_ptr = address.to(tl.pointer_type(config.label_dtype)) + row * config.task.targets_per_row
    labels = tl.where(get_included_mask(label_output, validated), validated.targets.label, -1)
    tl.store(labels_ptr + tile.column, labels, validated.mask)

# mypy: ignore-errors
"""Load a *tile*, the rows that a program reads at once, from a tensor with arbitrary strides."""

from collections import namedtuple

import triton
import triton.language as tl

# The indices of the batch's tensors in `config.inputs` and in `inputs`.
PREDS, TARGET, WEIGHTS, GROUPS = map(tl.constexpr, range(4))
# The alignment, in bytes, that a vectorized load requires.
_ALIGNMENT = tl.constexpr(16)

StridedInput = namedtuple("StridedInput", "address sample_stride position_stride column_stride")
# A tile's rows are the positions `first_position + position_offsets` of the samples
# `first_sample + sample_offsets`. `mask` is true for rows within the batch. `is_full` means that
# all rows are within the batch, and are consecutive positions of one sample. `column` holds the
# label index of each column, and `num_groups` is the task's number of groups.
Tile = namedtuple(
    "Tile",
    "first_sample first_position sample_offsets position_offsets column mask is_full num_groups",
)
# Multiclass rows, which start `offsets` elements after the 16-byte aligned `base_ptr`.
# `locate_class_rows` points each row whose `mask` is false at the batch's first row.
ClassRows = namedtuple("ClassRows", "base_ptr offsets class_stride mask")


@triton.jit
def get_row_indices(config):
    """Return the index of each row within a tile."""
    shape: tl.constexpr = config.tiling.target_shape
    first_rows = tl.arange(0, shape[1])[None, :, None] * shape[0]
    return first_rows + tl.arange(0, shape[0])[:, None, None]


@triton.jit
def get_target_mask(config, tile):
    """Return the mask of the tile's targets that lie within the batch."""
    return tile.mask & (tile.column < config.task.targets_per_row)


@triton.jit
def load_tile(config, input_index, inputs, tile):
    """Load one value per target of the tile, and 0 outside the batch.

    Args:
        config: The `KernelConfig`.
        input_index: `PREDS`, `TARGET`, `WEIGHTS` or `GROUPS`.
        inputs: The fields of a `StridedInput` for each of those tensors.
        tile: The `Tile` to load.

    Returns:
        A block of shape `config.tiling.target_shape`, with 16-bit floats converted to float32.
    """
    input_config: tl.constexpr = config.inputs[input_index]
    strided_input = StridedInput(*inputs[input_index])
    tile_offset, row_offsets = _get_offsets(input_config, strided_input, tile)
    tile_ptr = strided_input.address.to(tl.pointer_type(input_config.dtype)) + tile_offset
    column_stride = 1 if input_config.has_contiguous_columns else strided_input.column_stride
    pointers = tile_ptr + (row_offsets + tile.column.to(tl.int64) * column_stride)
    if input_config.has_contiguous_rows and tile.mask.shape[0] > 1 and tile.column.shape[2] == 1:
        # `tile.column` has one element, which `tl.sum` converts to a scalar.
        address = (tile_ptr + tl.sum(tile.column) * column_stride).to(tl.int64)
        # A full tile of one contiguous column is loaded with vector instructions, if it is aligned.
        if tile.is_full & (address % _ALIGNMENT == 0):
            values = tl.load(align_pointer(address, input_config.dtype) + get_row_indices(config))
        else:
            values = _load_masked(pointers, get_target_mask(config, tile))
    else:
        values = _load_masked(pointers, get_target_mask(config, tile))
    return upcast(values)


@triton.jit
def locate_class_rows(config, input_index, inputs, tile, mask):
    """Return the `ClassRows` of an input that has one value per class.

    `mask` selects the rows to load. `load_tile` describes the other arguments.
    """
    input_config: tl.constexpr = config.inputs[input_index]
    strided_input = StridedInput(*inputs[input_index])
    tile_offset, row_offsets = _get_offsets(input_config, strided_input, tile)
    misalignment = (strided_input.address & (_ALIGNMENT - 1)) // input_config.dtype.itemsize
    offsets = misalignment + tl.where(mask, tile_offset + row_offsets, 0)
    class_stride = 1 if input_config.has_contiguous_columns else strided_input.column_stride
    return ClassRows(
        align_pointer(strided_input.address, input_config.dtype), offsets, class_stride, mask
    )


@triton.jit
def mask_rows(rows, mask):
    """Return the same `ClassRows` with `mask`, which must be a subset of `rows.mask`."""
    return ClassRows(rows.base_ptr, rows.offsets, rows.class_stride, mask)


@triton.jit
def load_classes(rows, classes, mask):
    """Load the given classes of each row, and 0 where `mask` is false."""
    pointers = rows.base_ptr + rows.offsets + classes.to(tl.int64) * rows.class_stride
    return upcast(_load_masked(pointers, mask))


@triton.jit
def load_unmasked(pointers):
    """Load a block of valid `pointers`, in the register layout of `load_classes`."""
    return upcast(tl.load(pointers.reshape(pointers.numel)).reshape(pointers.shape))


@triton.jit
def upcast(values):
    """Convert 16-bit floats to float32."""
    if values.dtype.is_floating() and values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def align_pointer(address, dtype):
    """Round a scalar address down to 16 bytes. Triton vectorizes loads only from such a pointer."""
    return tl.multiple_of((address & -_ALIGNMENT).to(tl.pointer_type(dtype)), _ALIGNMENT)


@triton.jit
def _get_offsets(input_config, strided_input, tile):
    """Return the element offset of the tile, and the loop-invariant offsets of its rows."""
    position_stride = 1 if input_config.has_contiguous_rows else strided_input.position_stride
    tile_offset = (
        tile.first_sample * strided_input.sample_stride + tile.first_position * position_stride
    )
    row_offsets = tile.sample_offsets * strided_input.sample_stride
    return tile_offset, row_offsets + tile.position_offsets * position_stride


@triton.jit
def _load_masked(pointers, mask):
    """Load a block so that each thread holds all of axis 0, with 0 where `mask` is false.

    The block is loaded as a flat tensor, because Triton versions distribute a 3-D load over the
    threads differently, but a 1-D load in the same way.
    """
    pointers, mask = tl.broadcast(pointers, mask)
    flat_shape: tl.constexpr = (pointers.numel,)
    return tl.load(pointers.reshape(flat_shape), mask.reshape(flat_shape), 0).reshape(mask.shape)

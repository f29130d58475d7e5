# mypy: ignore-errors
"""Load tiles of labels, sort keys and weights from the chunks of a `ChunkSet`.

A *chunk* is a `reference.ranking.ScoreChunk`, and `config` is the `chunk_sets.RankingConfig`. A
*tile* is the block of shape (`config.tile_row_count`, `config.tile_column_count`) that a program
loads at once. Each program reads one block of columns of one chunk, and every `split_count`th tile
of those columns.
"""

from collections import namedtuple

import triton
import triton.language as tl

# The first argument of every ranking kernel:
# - `descriptors_address`: The address of an array with one descriptor per chunk.
# - `class_count`: The number of all classes, which is the row length of the scores.
# - `first_class`, `selected_class_count`: The range of classes that the launch processes.
# - `split_count`: The number of programs over which the rows of one block of columns are split.
Chunks = namedtuple(
    "Chunks", "descriptors_address class_count first_class selected_class_count split_count"
)
# The part of a chunk that one program reads:
# - `descriptor_ptr`, `class_count`, `row_count`: The chunk's descriptor, and its dimensions.
# - `columns`: Shape (1, tile columns). The program's classes, relative to `Chunks.first_class`.
# - `classes`: The same classes, relative to class 0.
# - `column_mask`: Whether each column is within the launch's range of classes.
# - `first_row`, `row_stride`: The start and the step of the program's loop over tiles, in rows.
Assignment = namedtuple(
    "Assignment",
    "descriptor_ptr class_count columns classes column_mask first_row row_count row_stride",
)
# The fields of a chunk's int64 descriptor: the addresses of its four tensors, and its row count.
SCORES, LABELS, WEIGHTS, SOFTMAX_TERMS, ROW_COUNT, _DESCRIPTOR_SIZE = map(tl.constexpr, range(6))
# The number of `ScoreChunk.softmax_terms` per row.
SOFTMAX_TERM_COUNT = tl.constexpr(3)


@triton.jit
def get_assignment(config, chunks):
    """Return this program's `Assignment`, given the fields of `Chunks`."""
    chunks = Chunks(*chunks)
    column_block_count = tl.cdiv(chunks.selected_class_count, config.tile_column_count)
    column_block_index = tl.program_id(0) % column_block_count
    # This index runs over the `split_count` splits of each chunk in turn.
    row_split_index = tl.program_id(0) // column_block_count
    descriptor_ptr = chunks.descriptors_address.to(tl.pointer_type(tl.int64))
    descriptor_ptr += row_split_index // chunks.split_count * _DESCRIPTOR_SIZE
    columns = (
        column_block_index * config.tile_column_count
        + tl.arange(0, config.tile_column_count)[None, :]
    )
    return Assignment(
        descriptor_ptr,
        chunks.class_count,
        columns,
        chunks.first_class + columns,
        columns < chunks.selected_class_count,
        row_split_index % chunks.split_count * config.tile_row_count,
        tl.load(descriptor_ptr + ROW_COUNT),
        chunks.split_count * config.tile_row_count,
    )


@triton.jit
def get_tensor_pointer(assignment, field, dtype):
    """Return the pointer to one of the chunk's tensors, whose elements are of `dtype`.

    `field` is `SCORES`, `LABELS`, `WEIGHTS` or `SOFTMAX_TERMS`.
    """
    return tl.load(assignment.descriptor_ptr + field).to(tl.pointer_type(dtype))


@triton.jit
def load_labels(config, assignment, first_row):
    """Return the tile's row indices, and the masks of its positives and of its negatives.

    The label -1 marks an excluded target, which is in neither mask.
    """
    rows = first_row + tl.arange(0, config.tile_row_count)[:, None]
    row_mask = rows < assignment.row_count
    labels_ptr = get_tensor_pointer(assignment, LABELS, config.label_dtype)
    if config.has_row_labels:
        labels = tl.load(labels_ptr + rows, row_mask, other=-1)
        is_included = (labels >= 0) & assignment.column_mask
        is_positive = is_included & (labels == assignment.classes)
        return rows, is_positive, is_included & ~is_positive
    else:
        offsets = rows * assignment.class_count + assignment.classes
        labels = tl.load(labels_ptr + offsets, row_mask & assignment.column_mask, other=-1)
        return rows, labels == 1, labels == 0


@triton.jit
def load_keys(config, assignment, rows, mask):
    """Return the sort keys, computed exactly as in the reference so that ties are identical."""
    scores_ptr = get_tensor_pointer(assignment, SCORES, config.score_dtype)
    scores = tl.load(scores_ptr + rows * assignment.class_count + assignment.classes, mask, other=0)
    scores = scores.to(config.key_dtype)
    if config.has_softmax:
        # `softmax.compute_softmax_terms` defines the terms.
        terms_ptr = get_tensor_pointer(assignment, SOFTMAX_TERMS, tl.float64)
        terms_ptr += rows * SOFTMAX_TERM_COUNT
        row_mask = rows < assignment.row_count
        max_logit, log_sum_exp = tl.load(terms_ptr, row_mask), tl.load(terms_ptr + 1, row_mask)
        top_class_key = tl.load(terms_ptr + 2, row_mask)
        return tl.where(scores != max_logit, max_logit - scores + log_sum_exp, top_class_key)
    else:
        return scores * -1  # Keys decrease as scores increase.


@triton.jit
def load_weights(config, assignment, rows, mask):
    """Return the weights in `config.count_dtype`. Values where `mask` is False are undefined."""
    if config.weight_dtype is None:
        weights = tl.full(mask.shape, 1, config.count_dtype)
    else:
        weights_ptr = get_tensor_pointer(assignment, WEIGHTS, config.weight_dtype)
        if config.has_row_weights:
            weights = tl.load(weights_ptr + rows, rows < assignment.row_count)
        else:
            weights = tl.load(
                weights_ptr + rows * assignment.class_count + assignment.classes, mask
            )
    return weights.to(config.count_dtype)

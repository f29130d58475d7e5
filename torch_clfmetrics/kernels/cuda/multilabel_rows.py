# mypy: ignore-errors
"""Terms that depend on all labels of a multilabel row.

The programs of a *program group* process the same rows, and each normally loads only one block of
their labels. For these terms, the programs take tiles in round-robin order, and the program that
owns a tile loads all label blocks of its rows.
"""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import INFINITY, get_loop_bound
from torch_clfmetrics.kernels.cuda.load import Tile
from torch_clfmetrics.kernels.cuda.reductions import Contributions
from torch_clfmetrics.kernels.cuda.terms import Loss, Match
from torch_clfmetrics.kernels.cuda.thresholds import apply_threshold
from torch_clfmetrics.kernels.cuda.validation import get_included_mask, validate_tile


@triton.jit
def compute_row_contributions(config, accumulator, pointer, inputs, tile, program_group, iteration):
    """Compute each row's exact match, for `ROW_MATCHES`, or its coverage error, for `COVERAGE`.

    The coverage error is the number of labels that score at least as high as the row's lowest
    positive. `accumulator` is an `AccumulatorConfig`. `accumulate.accumulate_tile` describes the
    other arguments.

    Returns:
        The `Contributions` of the rows. A row's weight is the mean over its included labels. All
        rows are masked out if another program owns the tile.
    """
    owns_tile = iteration % program_group.size == program_group.program_index
    label_count = get_loop_bound(owns_tile, config.task.width)
    zeros = tl.full(config.tiling.target_shape, 0, tl.int32)
    included_count, mismatch_count, positive_count, group = zeros, zeros, zeros, zeros
    weight_sum = zeros.to(tl.float64)
    min_positive_score = tl.full(zeros.shape, INFINITY, config.compute_dtype)
    for first_label in range(0, label_count, config.tiling.column_count):
        label_block = _get_label_block(config, tile, first_label)
        validated = validate_tile(config, inputs, label_block, program_group)
        mask, score = get_included_mask(accumulator, validated), validated.scores.prediction.key
        included_count += mask
        weight_sum += tl.where(mask, validated.weight, 0)
        group = tl.maximum(group, validated.group)
        if accumulator.statistic == "ROW_MATCHES":
            predicted = apply_threshold(config, pointer, score, label_block.column)
            mismatch_count += mask & (predicted != validated.targets.label)
        else:
            is_positive = mask & (validated.targets.label == 1)
            positive_count += is_positive
            positive_score = tl.where(is_positive, score, INFINITY)
            min_positive_score = tl.minimum(min_positive_score, positive_score)
    if accumulator.statistic == "ROW_MATCHES":
        terms = Match(tl.max(mismatch_count, 2, keep_dims=True) > 0)
    else:
        row_min_positive_score = tl.min(min_positive_score, 2, keep_dims=True)
        coverage_error = _count_labels_at_or_above(
            config, accumulator, inputs, tile, program_group, label_count, row_min_positive_score
        )
        terms = Loss(tl.where(tl.max(positive_count, 2, keep_dims=True) > 0, coverage_error, 0))
    included_count = tl.sum(included_count, 2, keep_dims=True)
    mean_weight = tl.sum(weight_sum, 2, keep_dims=True) / included_count
    group = tl.max(group, 2, keep_dims=True)
    return Contributions(terms, included_count > 0, mean_weight, group, tile.column)


@triton.jit
def _count_labels_at_or_above(
    config, accumulator, inputs, tile, program_group, label_count, min_score
):
    """Count each row's included labels whose score is at least `min_score`."""
    counts_by_column = tl.full(config.tiling.target_shape, 0, tl.int32)
    for first_label in range(0, label_count, config.tiling.column_count):
        label_block = _get_label_block(config, tile, first_label)
        validated = validate_tile(config, inputs, label_block, program_group)
        mask = get_included_mask(accumulator, validated)
        counts_by_column += mask & (validated.scores.prediction.key >= min_score)
    return tl.sum(counts_by_column, 2, keep_dims=True)


@triton.jit
def _get_label_block(config, tile, first_label):
    """Return the tile with the same rows and the columns from `first_label` on."""
    return Tile(
        tile.first_sample,
        tile.first_position,
        tile.sample_offsets,
        tile.position_offsets,
        first_label + tl.arange(0, config.tiling.column_count)[None, None, :],
        tile.mask,
        tile.is_full,
        tile.num_groups,
    )

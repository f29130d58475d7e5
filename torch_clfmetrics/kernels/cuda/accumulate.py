# mypy: ignore-errors
"""Compute the terms of each type of statistic from a validated tile, and add them to accumulators.

In every function, `config` is the `KernelConfig`, and `accumulator` is one of its
`AccumulatorConfig`s. The package's docstring defines *term*, *tile* and *program*.
"""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda import dense_targets, multiclass, reductions, thresholds
from torch_clfmetrics.kernels.cuda.arithmetic import compute_hinge_loss, get_loop_bound, reduce_any
from torch_clfmetrics.kernels.cuda.load import TARGET, load_classes, locate_class_rows, mask_rows
from torch_clfmetrics.kernels.cuda.model_targets import compute_kl_divergence
from torch_clfmetrics.kernels.cuda.multilabel_rows import compute_row_contributions
from torch_clfmetrics.kernels.cuda.reductions import Contributions
from torch_clfmetrics.kernels.cuda.terms import (
    ClassLosses,
    Loss,
    Match,
    Outcome,
    Prior,
    TiedOutcome,
)
from torch_clfmetrics.kernels.cuda.ties import compute_top_k_probability
from torch_clfmetrics.kernels.cuda.validation import get_included_mask


@triton.jit
def accumulate_tile(
    config,
    accumulator_index,
    partial_sums,
    pointer,
    inputs,
    tile,
    program_group,
    iteration,
    validated,
):
    """Add a tile to one accumulator.

    Args:
        accumulator_index: The index in `config.accumulators`.
        partial_sums: This program's sums for the accumulator so far.
        pointer: The `AccumulatorPointer`, for reductions that use atomics.
        inputs: The fields of a `StridedInput` for each of the batch's tensors.
        tile: The `Tile`, which gives the rows and columns to add.
        program_group: The `ProgramGroup` of the programs that process the same rows.
        iteration: The number of tiles that this program has already processed.
        validated: The `ValidatedTile`.

    Returns:
        The updated `partial_sums`.
    """
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    mask, group = get_included_mask(accumulator, validated), validated.group
    target_rows = locate_class_rows(config, TARGET, inputs, tile, mask)
    if accumulator.granularity == "class":
        _accumulate_classes(config, accumulator_index, pointer, validated, target_rows)
    elif accumulator.granularity == "row":
        contributions = compute_row_contributions(
            config, accumulator, pointer, inputs, tile, program_group, iteration
        )
        partial_sums = reductions.reduce_tile(
            config, accumulator_index, partial_sums, contributions, pointer
        )
    else:
        if accumulator.granularity == "sample":
            # Each (sample, group) pair is summed as a separate group.
            group += ((tile.first_sample + tile.sample_offsets) * tile.num_groups).to(tl.int32)
        terms = _compute_terms(config, accumulator, pointer, validated, target_rows, tile.column)
        contributions = Contributions(terms, mask, validated.weight, group, tile.column)
        partial_sums = reductions.reduce_tile(
            config, accumulator_index, partial_sums, contributions, pointer
        )
    return partial_sums


@triton.jit
def _compute_terms(config, accumulator, pointer, validated, target_rows, column):
    """Return the accumulator's terms, with one value per target in each field.

    The result is one of the named tuples of the module `terms`.

    `target_rows` are the `ClassRows` of `target`, masked to the rows that the accumulator includes.
    `column` holds the label index of each column of the tile.
    """
    statistic: tl.constexpr = accumulator.statistic
    targets, scores = validated.targets, validated.scores
    if statistic == "COUNTERS":
        return validated.flags
    elif (
        statistic == "LOSSES"
        and config.has_dense_target
        and config.inputs[TARGET].dtype.is_floating()
    ):
        soft_rows = mask_rows(target_rows, target_rows.mask & targets.is_soft)
        return dense_targets.compute_soft_losses(config, scores, soft_rows)
    elif statistic == "LOSSES":
        return scores.losses
    elif statistic == "CLASS_LOSSES":
        return _compute_class_losses(config, targets, scores.losses)
    elif statistic == "PRIORS":
        return Prior(targets.label, targets.value)
    elif statistic == "BINS" or statistic == "TOP_BINS":
        return thresholds.find_bins(config, accumulator, pointer, scores.prediction)
    elif statistic == "HINGES":
        return Loss(compute_hinge_loss(scores.margin, accumulator.squared))
    elif statistic == "CUMULATIVE_ERRORS":
        label = targets.label
        return Loss(dense_targets.compute_cumulative_error(config, scores, label, target_rows))
    elif statistic == "DIVERGENCES":
        return Loss(compute_kl_divergence(config, scores, targets, target_rows))
    elif statistic == "TIED_HITS" or statistic == "TIED_COUNTS":
        label, mask = targets.label, target_rows.mask
        probability = compute_top_k_probability(config, accumulator, scores, label, mask)
        return TiedOutcome(label, scores.argmax, probability, 1 - probability)
    elif statistic == "ROW_MATCHES" or statistic == "SAMPLE_MATCHES":
        outcome = _compute_outcome(config, accumulator, pointer, targets.label, scores, column)
        return Match(outcome.is_misclassified)
    else:
        return _compute_outcome(config, accumulator, pointer, targets.label, scores, column)


@triton.jit
def _compute_class_losses(config, targets, losses):
    """Keep the losses of hard targets only, and of positive ones unless the task is multiclass."""
    mask = ~targets.is_soft
    if not config.task.is_multiclass:
        mask &= targets.label == 1
    log_loss = tl.where(mask, losses.log_loss, 0)
    return ClassLosses(targets.label, log_loss, tl.where(mask, losses.squared_error, 0))


@triton.jit
def _compute_outcome(config, accumulator, pointer, label, scores, column):
    """Return the `Outcome` of each target. A true class in the top k counts as the prediction."""
    if config.task.is_multiclass:
        predicted = scores.argmax
        if accumulator.top_k > 1:
            predicted = tl.where(scores.outranking_count < accumulator.top_k, label, predicted)
        confusion_index = label * config.task.width + predicted
    else:
        predicted = thresholds.apply_threshold(config, pointer, scores.prediction.key, column)
        confusion_index = 2 * label + predicted
    return Outcome(label, predicted, predicted != label, confusion_index)


@triton.jit
def _accumulate_classes(config, accumulator_index, pointer, validated, target_rows):
    """Load the multiclass rows again, for an accumulator with one term per class.

    The arguments are as in `accumulate_tile` and `_compute_terms`.
    """
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    # Terms per class are always added with atomics, so the partial sums are unused.
    no_partial_sums = reductions.init_partial_sums(config, accumulator_index)
    label = validated.targets.label
    # The bound is 0, which skips the loop, if the accumulator includes no row of the tile.
    class_count = get_loop_bound(reduce_any(target_rows.mask), config.task.width)
    for first_class in range(0, class_count, config.tiling.lanes):
        class_indices = first_class + tl.arange(0, config.tiling.lanes)[None, None, :]
        mask, is_positive = target_rows.mask & (class_indices < class_count), class_indices == label
        score = load_classes(validated.scores.rows, class_indices, mask)
        if accumulator.statistic == "PRIORS":
            target_value = dense_targets.load_class_targets(
                config, target_rows, label, class_indices, mask
            )
            terms = Prior(label, target_value)
        elif accumulator.statistic == "CLASS_HINGES":
            margin = tl.where(is_positive, score, -score).to(tl.float64)
            terms = Loss(compute_hinge_loss(margin, accumulator.squared))
        else:
            prediction = multiclass.compute_class_prediction(
                config, validated.scores, score, class_indices, is_positive
            )
            terms = thresholds.find_bins(config, accumulator, pointer, prediction)
        contributions = Contributions(terms, mask, validated.weight, validated.group, class_indices)
        reductions.reduce_tile(config, accumulator_index, no_partial_sums, contributions, pointer)

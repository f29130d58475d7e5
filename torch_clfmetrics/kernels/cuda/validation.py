# mypy: ignore-errors
"""Load a *tile*, the rows that a program reads at once, and decide which targets are valid."""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda import binary, multiclass
from torch_clfmetrics.kernels.cuda.arithmetic import INFINITY, is_ignore_index, validate_index
from torch_clfmetrics.kernels.cuda.checksum import hash_predictions
from torch_clfmetrics.kernels.cuda.dense_targets import load_dense_targets
from torch_clfmetrics.kernels.cuda.load import (
    GROUPS,
    PREDS,
    TARGET,
    WEIGHTS,
    get_target_mask,
    load_tile,
    locate_class_rows,
)
from torch_clfmetrics.kernels.cuda.model_targets import load_model_targets
from torch_clfmetrics.kernels.cuda.terms import ScoreFlags, Targets, ValidationFlags

# `mask` is true for the targets that lie within the batch and that this program accumulates.
# `flags` are `ValidationFlags`, and `scores` is a `binary.Scores` or a `multiclass.Scores`.
ValidatedTile = namedtuple("ValidatedTile", "mask flags targets scores weight group")
# Replaces `multiclass.Scores` when `preds` holds labels.
PredictedLabels = namedtuple("PredictedLabels", "flags argmax")


@triton.jit
def validate_tile(config, inputs, tile, program_group):
    """Load all inputs of a tile, and return a `ValidatedTile`.

    Args:
        config: The `KernelConfig`.
        inputs: The fields of a `StridedInput` for each of the batch's tensors.
        tile: The `Tile` to load.
        program_group: The `ProgramGroup` of the programs that process the same rows.
    """
    targets = _load_targets(config, inputs, tile)
    # The defaults, for a batch without weights or groups.
    weight, group, is_valid_group = tl.full((1, 1, 1), 1, tl.int32), tl.full((), 0, tl.int32), True
    if config.inputs[WEIGHTS] is not None:
        weight = load_tile(config, WEIGHTS, inputs, tile)
    if config.inputs[GROUPS] is not None:
        group = load_tile(config, GROUPS, inputs, tile)
        group, is_valid_group = validate_index(group, tile.num_groups)
    mask = get_target_mask(config, tile)
    # Each of these masks is a subset of the previous one.
    is_counted = mask & (weight != 0) & ~targets.is_ignored
    has_valid_weight = is_counted & (weight >= 0) & (weight < INFINITY)
    has_valid_group = has_valid_weight & is_valid_group
    has_valid_target = has_valid_group & targets.is_valid
    # If several programs split a row's classes, only the one with `is_owner` accumulates the row.
    scores, is_owner = _evaluate_preds(
        config, inputs, tile, targets, has_valid_target, program_group
    )
    is_usable, weight = has_valid_target & ~scores.flags.invalid & is_owner, weight.to(tl.float64)
    row_hash, has_negative_hash, is_misclassified, has_high_precision = hash_predictions(
        config, scores, targets.label
    )
    is_class_0 = is_usable & (targets.label == 0)
    flags = ValidationFlags(
        invalid_weight=is_counted & ~has_valid_weight,
        invalid_group=has_valid_weight & ~has_valid_group,
        invalid_target=has_valid_group & ~has_valid_target,
        invalid_prediction=has_valid_target & ~is_usable,
        not_probability=is_usable & scores.flags.not_probability,
        soft_target=is_usable & targets.is_soft,
        usable=is_usable,
        out_of_range=is_usable & scores.flags.outside_unit_interval,
        fractional_weight=is_usable & (tl.floor(weight) != weight),
        weighted=is_usable & (weight != 1),
        checksum=tl.where(is_usable, row_hash, 0),
        negative_hash=is_usable & has_negative_hash,
        class_0=is_class_0,
        class_0_negative_hash=is_class_0 & has_negative_hash,
        misclassified=is_usable & is_misclassified,
        high_precision=is_usable & has_high_precision,
    )
    return ValidatedTile(mask & is_owner, flags, targets, scores, weight, group)


@triton.jit
def get_included_mask(accumulator, validated):
    """Return the mask of the targets that contribute to `accumulator`."""
    mask = validated.mask
    if accumulator.statistic != "COUNTERS":
        mask = validated.flags.usable
        if accumulator.allows_unnormalized:
            mask &= ~validated.flags.out_of_range
        elif accumulator.requires_probabilities:
            mask &= ~validated.flags.not_probability
        if not accumulator.accepts_soft_targets:
            mask &= ~validated.flags.soft_target
    return mask


@triton.jit
def _load_targets(config, inputs, tile):
    """Return the `Targets` of the tile, from scores, one value per class, or labels."""
    if config.task.has_target_scores:
        return load_model_targets(
            config, locate_class_rows(config, TARGET, inputs, tile, tile.mask)
        )
    elif config.has_dense_target:
        return load_dense_targets(
            config, locate_class_rows(config, TARGET, inputs, tile, tile.mask)
        )
    else:
        target = load_tile(config, TARGET, inputs, tile)
        label, is_valid_label = validate_index(
            target, config.task.width if config.task.is_multiclass else 2
        )
        value = tl.where(label == 0, 0, 1).to(config.compute_dtype)
        is_soft = tl.full(target.shape, 0, tl.int1)
        if target.dtype.is_floating() and not config.task.is_multiclass:
            value = target.to(tl.float64) if config.compute_dtype == tl.float64 else target
            is_soft = (target > 0) & (target < 1)
        return Targets(
            label, value, is_ignore_index(config, target), is_valid_label | is_soft, is_soft
        )


@triton.jit
def _evaluate_preds(config, inputs, tile, targets, has_valid_target, program_group):
    """Return the values derived from `preds`, and whether this program accumulates the rows."""
    always_true = tl.full((), 1, tl.int1)
    if not config.task.is_multiclass:
        preds = load_tile(config, PREDS, inputs, tile)
        return binary.evaluate_scores(config, preds, targets), always_true
    elif config.inputs[PREDS].dtype.is_floating():
        # Long rows are loaded only where `has_valid_target`. Short rows are loaded unconditionally,
        # so that their loads do not wait for the loads of the targets.
        fits_one_iteration: tl.constexpr = config.task.width <= config.tiling.classes_per_iteration
        rows = locate_class_rows(
            config, PREDS, inputs, tile, tile.mask if fits_one_iteration else has_valid_target
        )
        return multiclass.evaluate_scores(config, rows, targets.label, program_group)
    else:
        label, is_valid = validate_index(load_tile(config, PREDS, inputs, tile), config.task.width)
        all_false = tl.full(is_valid.shape, 0, tl.int1)
        return PredictedLabels(ScoreFlags(~is_valid, all_false, all_false), label), always_true

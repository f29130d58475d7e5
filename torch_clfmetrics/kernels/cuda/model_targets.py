# mypy: ignore-errors
"""Multiclass targets that are another model's scores."""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import (
    INFINITY,
    get_loop_bound,
    reduce_any,
    weight_loss,
)
from torch_clfmetrics.kernels.cuda.dense_targets import CLASSES_PER_THREAD, get_class_block
from torch_clfmetrics.kernels.cuda.load import load_classes
from torch_clfmetrics.kernels.cuda.terms import Targets
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE

_SUM_TOLERANCE = tl.constexpr(SUM_TOLERANCE)


@triton.jit
def load_model_targets(config, rows):
    """Load and validate the `ClassRows` of a target that holds scores.

    Returns:
        `Targets` of shape (1, rows, 1), with each row's argmax as its `label` and its maximum as
        its `value`. No row is ignored or soft.
    """
    class_count: tl.constexpr = config.task.width
    label = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.int32)
    has_invalid_score, score_sum = label, label.to(tl.float64)
    maximum = tl.full(label.shape, -INFINITY, tl.float64)
    for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
        classes = get_class_block(config, first_class)
        mask = rows.mask & (classes < class_count)
        score = load_classes(rows, classes, mask)
        is_valid_score = score < INFINITY if config.task.from_logits else score >= 0
        has_invalid_score |= tl.max((~is_valid_score).to(tl.int32), 0, keep_dims=True)
        score_sum += tl.sum(score.to(tl.float64), 0, keep_dims=True)
        score = tl.where(mask & is_valid_score, score, -INFINITY)
        block_maximum = tl.max(score, 0, keep_dims=True)
        block_argmax = tl.min(
            tl.where(score == block_maximum, classes, class_count), 0, keep_dims=True
        )
        label = tl.where(block_maximum > maximum, block_argmax, label)
        maximum = tl.where(block_maximum > maximum, block_maximum, maximum)
    row_maximum = tl.max(maximum, 2, keep_dims=True)
    label = tl.min(tl.where(maximum == row_maximum, label, class_count - 1), 2, keep_dims=True)
    is_valid = (tl.max(has_invalid_score, 2, keep_dims=True) == 0) & (row_maximum > -INFINITY)
    if not config.task.from_logits:
        is_valid &= tl.abs(tl.sum(score_sum, 2, keep_dims=True) - 1) <= _SUM_TOLERANCE
    all_false = tl.full(is_valid.shape, 0, tl.int1)
    return Targets(label, row_maximum, all_false, is_valid, all_false)


@triton.jit
def compute_kl_divergence(config, scores, targets, target_rows):
    """Return KL(target || preds) per row, in float64 because it is a difference of similar terms.

    Args:
        config: The `KernelConfig`.
        scores: The `multiclass.Scores` of `preds`.
        targets: The result of `load_model_targets`.
        target_rows: The `ClassRows` of `target`, masked to the included rows.
    """
    class_count = get_loop_bound(reduce_any(target_rows.mask), config.task.width)
    # Subtracting each row's maximum logit keeps the exponentials from overflowing.
    preds_shift = _convert_to_logits(config, scores.maximum)
    target_shift = _convert_to_logits(config, targets.value)
    log_ratio_sum = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.float64)
    preds_exp_sum, target_exp_sum = log_ratio_sum, log_ratio_sum
    for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
        classes = get_class_block(config, first_class)
        mask = target_rows.mask & (classes < class_count)
        preds_logits = (
            _convert_to_logits(config, load_classes(scores.rows, classes, mask)) - preds_shift
        )
        target_logits = (
            _convert_to_logits(config, load_classes(target_rows, classes, mask)) - target_shift
        )
        target_exp = tl.where(mask, tl.exp(target_logits), 0)
        log_ratio_sum += tl.sum(
            weight_loss(target_exp, target_logits - preds_logits), 0, keep_dims=True
        )
        preds_exp_sum += tl.sum(tl.where(mask, tl.exp(preds_logits), 0), 0, keep_dims=True)
        target_exp_sum += tl.sum(target_exp, 0, keep_dims=True)
    target_normalizer = tl.sum(target_exp_sum, 2, keep_dims=True)
    log_normalizer_ratio = tl.log(tl.sum(preds_exp_sum, 2, keep_dims=True) / target_normalizer)
    mean_log_ratio = tl.sum(log_ratio_sum, 2, keep_dims=True) / target_normalizer
    # The divergence is nonnegative, except for rounding errors.
    return tl.maximum(mean_log_ratio + log_normalizer_ratio, 0)


@triton.jit
def _convert_to_logits(config, scores):
    return scores.to(tl.float64) if config.task.from_logits else tl.log(scores.to(tl.float64))

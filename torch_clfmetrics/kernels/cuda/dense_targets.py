# mypy: ignore-errors
"""One-hot and soft multiclass targets, and the losses that need the error of every class.

A class's *error* is its predicted probability minus its target, and a *lane* is one of the threads
that share a row. In every function, `config` is the `KernelConfig`, and `scores` is the
`multiclass.Scores` of `preds`.
"""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import (
    get_loop_bound,
    is_ignore_index,
    log,
    log1p,
    reduce_any,
    weight_loss,
)
from torch_clfmetrics.kernels.cuda.load import load_classes
from torch_clfmetrics.kernels.cuda.terms import Losses, Targets
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE

_SUM_TOLERANCE = tl.constexpr(SUM_TOLERANCE)
# The number of classes that a thread loads per iteration, so that the load latencies overlap.
CLASSES_PER_THREAD = tl.constexpr(4)
# The categories of a target value. The values 0 and 1 have the category 0. A row has the highest
# category of its values.
_SOFT, _INVALID, _IGNORED = map(tl.constexpr, (1, 2, 3))


@triton.jit
def load_dense_targets(config, rows):
    """Load and validate the `ClassRows` of a one-hot or soft target.

    Returns:
        `Targets` of shape (1, rows, 1). A row's `label` is its first class with a value of 1, or 0
        if there is none, and its `value` is the sum over its classes.
    """
    class_count: tl.constexpr = config.task.width
    row_category = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.int32)
    # `label` is `class_count` until a class with a value of 1 is found.
    label, target_sum = row_category + class_count, row_category.to(tl.float64)
    for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
        classes = get_class_block(config, first_class)
        value = load_classes(rows, classes, rows.mask & (classes < class_count))
        out_of_range_category = tl.where(is_ignore_index(config, value), _IGNORED, _INVALID)
        in_range_category = tl.where((value > 0) & (value < 1), _SOFT, 0)
        value_categories = tl.where(
            (value >= 0) & (value <= 1), in_range_category, out_of_range_category
        )
        row_category = tl.maximum(row_category, tl.max(value_categories, 0, keep_dims=True))
        label = tl.minimum(
            label, tl.min(tl.where(value == 1, classes, class_count), 0, keep_dims=True)
        )
        target_sum += tl.sum(value.to(tl.float64), 0, keep_dims=True)
    row_category, label = tl.max(row_category, 2, keep_dims=True), tl.min(label, 2, keep_dims=True)
    label = tl.where(label < class_count, label, 0)
    target_sum = tl.sum(target_sum, 2, keep_dims=True)
    is_valid = (row_category < _INVALID) & (tl.abs(target_sum - 1) <= _SUM_TOLERANCE)
    is_soft = row_category == _SOFT
    is_ignored = (row_category == _IGNORED) | (is_valid & ~is_soft & is_ignore_index(config, label))
    return Targets(label, target_sum, is_ignored, is_valid, is_soft)


@triton.jit
def compute_soft_losses(config, scores, soft_rows):
    """Return `scores.losses`, with the losses of soft targets where `soft_rows.mask` is true.

    `soft_rows` are the `ClassRows` of `target`.
    """
    class_count = get_loop_bound(reduce_any(soft_rows.mask), config.task.width)
    odds_against = _compute_precise_odds(config, scores, soft_rows.mask, class_count)
    log_normalizer = log1p(odds_against)
    log_loss = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.float64)
    squared_error = log_loss
    for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
        classes = get_class_block(config, first_class)
        mask = soft_rows.mask & (classes < class_count)
        score = load_classes(scores.rows, classes, mask)
        target = load_classes(soft_rows, classes, mask).to(tl.float64)
        if config.task.from_logits:
            class_loss = scores.maximum.to(tl.float64) - score + log_normalizer
        else:
            class_loss = -log(score)
        error = _compute_error(config, scores, odds_against, score, classes, target)
        error = tl.where(mask, error, 0)
        log_loss += tl.sum(weight_loss(target, class_loss), 0, keep_dims=True)
        squared_error += tl.sum(error * error, 0, keep_dims=True)
    log_loss = tl.sum(log_loss, 2, keep_dims=True)
    squared_error = tl.sum(squared_error, 2, keep_dims=True)
    return Losses(
        tl.where(soft_rows.mask, log_loss, scores.losses.log_loss),
        tl.where(soft_rows.mask, squared_error, scores.losses.squared_error),
    )


@triton.jit
def compute_cumulative_error(config, scores, label, target_rows):
    """Return the ranked probability score: the mean squared error of the cumulative sums.

    `label` is each row's true class, and `target_rows` are the `ClassRows` of `target`. The last
    cumulative sum is omitted, because it is 1 for both the probabilities and the target.
    """
    term_count: tl.constexpr = config.task.width - 1
    odds_against = _compute_precise_odds(config, scores, target_rows.mask, config.task.width)
    square_sum = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.float64)
    prefix_error = tl.full((1, config.tiling.rows, 1), 0, tl.float64)
    for first_class in range(0, term_count, config.tiling.lanes):
        classes = first_class + tl.arange(0, config.tiling.lanes)[None, None, :]
        mask = target_rows.mask & (classes < term_count)
        score = load_classes(scores.rows, classes, mask)
        target = load_class_targets(config, target_rows, label, classes, mask).to(tl.float64)
        error = _compute_error(config, scores, odds_against, score, classes, target)
        error = tl.where(mask, error, 0)
        cumulative_error = prefix_error + (
            tl.cumsum(error, 2) if config.tiling.lanes > 1 else error
        )
        square_sum += tl.where(mask, cumulative_error * cumulative_error, 0)
        prefix_error += tl.sum(error, 2, keep_dims=True)
    return tl.sum(square_sum, 2, keep_dims=True) / term_count


@triton.jit
def load_class_targets(config, target_rows, label, classes, mask):
    """Return the target probability of `classes`, from a dense target or from the label."""
    if config.has_dense_target:
        return load_classes(target_rows, classes, mask)
    else:
        return classes == label


@triton.jit
def get_class_block(config, first_class):
    """Return the class indices of one loop iteration, `CLASSES_PER_THREAD` per lane.

    Callers load these classes as scalars and not as vectors, because the rows of `target` and
    `preds` may be aligned differently.
    """
    lane_count: tl.constexpr = config.tiling.lanes
    load_offsets = first_class + tl.arange(0, CLASSES_PER_THREAD)[:, None, None] * lane_count
    return load_offsets + tl.arange(0, lane_count)[None, None, :]


@triton.jit
def _compute_precise_odds(config, scores, row_mask, class_count):
    """Recompute `scores.odds_against`, which is (1 - p) / p for the top class, in float64.

    A probability minus a nearly equal target would be imprecise in float32. The result is 0 if
    the scores are probabilities, for which `_compute_error` does not read it.
    """
    odds = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.float64)
    if config.task.from_logits:
        for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
            classes = get_class_block(config, first_class)
            mask = row_mask & (classes < class_count) & (classes != scores.argmax)
            score = load_classes(scores.rows, classes, mask).to(tl.float64)
            odds += tl.sum(tl.where(mask, tl.exp(score - scores.maximum), 0), 0, keep_dims=True)
    return tl.sum(odds, 2, keep_dims=True)


@triton.jit
def _compute_error(config, scores, odds_against, score, classes, target):
    """Return probability minus target.

    For the top class, with probability p, it is computed as p (1 - target) - (1 - p) target, which
    is precise even if p and `target` are both near 1.
    """
    if config.task.from_logits:
        top_probability = 1 / (1 + odds_against)
        error = tl.exp(score.to(tl.float64) - scores.maximum) * top_probability - target
        top_error = top_probability * (1 - target) - odds_against * top_probability * target
        return tl.where(classes == scores.argmax, top_error, error)
    else:
        return score - target

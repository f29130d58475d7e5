# mypy: ignore-errors
"""The probability and losses of binary and multilabel scores, which are elementwise."""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import (
    log,
    log1p,
    log1p_of_fraction,
    precise_exp,
    reduce_any,
    validate_index,
    weight_loss,
)
from torch_clfmetrics.kernels.cuda.load import TARGET
from torch_clfmetrics.kernels.cuda.terms import BinaryPrediction, Losses, ScoreFlags

# The values derived from a tile of `preds`: `ScoreFlags`, `Losses`, a `BinaryPrediction`, and the
# hinge loss's `margin`, which is the score for a positive target and minus the score otherwise.
Scores = namedtuple("Scores", "flags losses prediction margin")


@triton.jit
def evaluate_scores(config, score, targets):
    """Return the `Scores` of a tile. The compiler removes the values that no accumulator uses.

    Args:
        config: The `KernelConfig`.
        score: The tile's scores or predicted labels.
        targets: The `terms.Targets` of the same tile.
    """
    is_out_of_range = (score < 0) | (score > 1)
    all_false = tl.full(score.shape, 0, tl.int1)
    # The fields of `ScoreFlags` are: invalid, not a probability, and outside [0, 1].
    if not score.dtype.is_floating():
        # A predicted label is invalid unless it is 0 or 1.
        is_valid_label = validate_index(score, 2)[1]
        flags = ScoreFlags(~is_valid_label, all_false, all_false)
    elif config.task.from_logits:
        flags = ScoreFlags(score != score, all_false, is_out_of_range)
    else:
        flags = ScoreFlags(score != score, is_out_of_range, all_false)

    score, target = score.to(config.compute_dtype), targets.value
    if config.task.from_logits:
        # All values are computed for the less likely class, which avoids cancellation.
        odds = precise_exp(-tl.abs(score))
        max_probability = 1 / (1 + odds)
        probability = tl.where(score < 0, odds * max_probability, max_probability)
        less_likely_class_target = tl.where(score < 0, target, 1 - target)
        log_loss = log1p_of_fraction(odds) + weight_loss(less_likely_class_target, tl.abs(score))
        error = odds * max_probability - less_likely_class_target
        if config.inputs[TARGET].dtype.is_floating() and config.compute_dtype != tl.float64:
            error = _recompute_soft_errors(error, score, target, targets.is_soft)
    else:
        probability, error = score, score - target
        log_loss = weight_loss(target, -log(score)) + weight_loss(1 - target, -log1p(-score))
    prediction = BinaryPrediction(score, targets.label, probability, error)
    margin = tl.where(targets.label == 1, score, -score).to(tl.float64)
    return Scores(flags, Losses(log_loss, error * error), prediction, margin)


@triton.jit
def _recompute_soft_errors(error, logit, target, is_soft):
    """Recompute `error`, the probability minus the target, in float64 where `is_soft`.

    A soft target can be close to the predicted probability, so their float32 difference is
    imprecise.
    """
    if reduce_any(is_soft):
        float64_error = 1 / (1 + tl.exp(-logit.to(tl.float64))) - target
        error = tl.where(is_soft, float64_error.to(error.dtype), error)
    return error

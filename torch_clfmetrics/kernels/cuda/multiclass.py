# mypy: ignore-errors
"""The prediction, losses and confidence of multiclass rows, from one scan of their scores.

A *scan* is a single pass over a row's scores. It excludes the true class, and its sums are relative
to the highest other score. The losses of a row whose true class has a probability near 1 then keep
their relative precision, because none is a small difference of large sums.
"""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import (
    INFINITY,
    exp_of_difference,
    get_loop_bound,
    log,
    log1p,
    maximum_with_nan,
    precise_exp,
    reduce_any,
)
from torch_clfmetrics.kernels.cuda.load import load_classes, mask_rows
from torch_clfmetrics.kernels.cuda.scan import ExcludedClass, scan_rows, scan_split_rows
from torch_clfmetrics.kernels.cuda.terms import BinaryPrediction, Losses, ScoreFlags
from torch_clfmetrics.kernels.spec import SUM_TOLERANCE

_SUM_TOLERANCE = tl.constexpr(SUM_TOLERANCE)
# For a misclassified row, `odds_against` is computed by a subtraction. Below this value it has lost
# precision to cancellation, and the log-odds are recomputed.
_MIN_PRECISE_ODDS = tl.constexpr(0.25)

# `prediction` describes the top class, and `margin` is the true score minus the highest other
# score. `odds_against` is the sum of exp(logit - maximum) over all classes except `argmax`, which
# is (1 - p) / p for the top class. `outranking_count` counts the classes that rank above the true
# class. `rows` are the `ClassRows` of `preds`.
Scores = namedtuple(
    "Scores", "flags losses prediction margin argmax outranking_count maximum odds_against rows"
)


@triton.jit
def evaluate_scores(config, rows, label, program_group):
    """Compute all per-row values. The compiler removes those that no accumulator uses.

    Args:
        config: The `KernelConfig`.
        rows: The `ClassRows` of `preds`.
        label: The true class of each row, with shape (1, rows, 1).
        program_group: The `ProgramGroup` of the programs that may split the rows' classes.

    Returns:
        The `Scores`, and whether this program is the one of its group that accumulates them.
    """
    true_score = load_classes(rows, label, rows.mask)
    if config.tiling.min_split_classes:
        other_classes, is_owner = scan_split_rows(
            config, rows, ExcludedClass(label, true_score), program_group
        )
        rows = mask_rows(rows, rows.mask & is_owner)
    else:
        other_classes = scan_rows(config, rows, ExcludedClass(label, true_score), config.task.width)
        is_owner = tl.full((), 1, tl.int1)
    wins_tie = (true_score == other_classes.maximum) & (label < other_classes.argmax)
    is_correct = (true_score > other_classes.maximum) | wins_tie
    argmax = tl.where(is_correct, label, other_classes.argmax)
    maximum = maximum_with_nan(true_score, other_classes.maximum)
    is_invalid = ~(maximum > -INFINITY)  # A score is NaN, or all scores are -inf.
    score_sum = other_classes.score_sum.to(maximum.dtype)
    square_sum = other_classes.square_sum.to(maximum.dtype)
    is_out_of_range = (true_score < 0) | (maximum > 1)
    if config.task.from_logits:
        flags = ScoreFlags(is_invalid, maximum == INFINITY, is_out_of_range)
        # Of the true class and the highest other class, `probability_ratio` is the lower
        # probability divided by the higher one.
        lower_score = tl.minimum(true_score, other_classes.maximum)
        probability_ratio = exp_of_difference(lower_score, maximum)
        odds_against = tl.where(
            is_correct, score_sum * probability_ratio, score_sum - 1 + probability_ratio
        )
        top_probability = 1 / (1 + odds_against)
        # Halving keeps the difference of two finite scores from overflowing.
        half_loss = 0.5 * log1p(odds_against) + (0.5 * maximum - 0.5 * true_score)
        log_loss = 2 * half_loss.to(tl.float64)
        # `normalization` converts the terms of `score_sum` to probabilities.
        normalization = tl.where(is_correct, probability_ratio, 1) * top_probability
        squared_error = (score_sum * score_sum + square_sum) * normalization * normalization
        error = tl.where(is_correct, odds_against, 1) * top_probability
        # The value that is compared with thresholds is the top class's log-odds.
        key = tl.where(is_correct, maximum - lower_score - tl.log(score_sum), -tl.log(odds_against))
        if config.has_bins:
            is_imprecise = rows.mask & ~is_correct & (odds_against < _MIN_PRECISE_ODDS)
            key = _recompute_log_odds(config, mask_rows(rows, is_imprecise), argmax, maximum, key)
    else:
        is_out_of_range |= other_classes.minimum < 0
        is_unnormalized = tl.abs(score_sum + true_score - 1) > _SUM_TOLERANCE
        flags = ScoreFlags(is_invalid, is_out_of_range | is_unnormalized, is_out_of_range)
        log_loss, squared_error = -log(true_score), (1 - true_score) * (1 - true_score) + square_sum
        key, top_probability, odds_against = maximum, maximum, score_sum
        error = maximum - is_correct.to(maximum.dtype)
    # A true class with a score of -inf gets the last rank, so it is never in the top k.
    outranking_count = tl.where(
        true_score == -INFINITY, config.task.width, other_classes.outranking_count
    )
    scores = Scores(
        flags,
        Losses(log_loss, squared_error),
        BinaryPrediction(key, is_correct, top_probability, error),
        true_score.to(tl.float64) - other_classes.maximum,
        argmax,
        outranking_count,
        maximum,
        odds_against,
        rows,
    )
    return scores, is_owner


@triton.jit
def compute_class_prediction(config, scores, class_score, classes, is_positive):
    """Return the one-vs-rest `BinaryPrediction` of `classes`, whose scores are `class_score`."""
    target = is_positive.to(class_score.dtype)
    key, probability, error = class_score, class_score, class_score - target
    if config.task.from_logits:
        log_ratio, is_top = class_score - scores.maximum, classes == scores.argmax
        probability_ratio = precise_exp(log_ratio)
        key = tl.where(
            is_top,
            scores.prediction.key,
            log_ratio - log1p(scores.odds_against - probability_ratio),
        )
        probability = probability_ratio * scores.prediction.probability
        error = tl.where(is_top, scores.prediction.error, probability - target)
    return BinaryPrediction(key, is_positive, probability, error)


@triton.jit
def _recompute_log_odds(config, rows, argmax, maximum, log_odds):
    """Recompute `log_odds` where `rows.mask` is true, by a scan that excludes the top class."""
    class_count = get_loop_bound(reduce_any(rows.mask), config.task.width)
    other_classes = scan_rows(config, rows, ExcludedClass(argmax, maximum), class_count)
    precise_log_odds = (
        maximum - other_classes.maximum - tl.log(other_classes.score_sum.to(maximum.dtype))
    )
    return tl.where(rows.mask, precise_log_odds, log_odds)

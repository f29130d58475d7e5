"""Temperature scaling: the T that minimizes the cross-entropy of logits / T.

The loss is convex in the inverse temperature 1 / T, so the fit finds the root of its derivative.
"""

import math

import torch
from torch import Tensor

from torch_clfmetrics import kernels
from torch_clfmetrics.kernels.reference import softmax
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.statistics.exact import ExactRanking

# A fit takes about 5 iterations, and more if nearly every row is correct.
_MAX_ITERATIONS = 200
# Newton's method converges quadratically, so after a relative step this small only rounding error
# remains.
_CONVERGENCE_TOLERANCE = 1e-7
# Used instead of an inverse temperature of 0, so that a class whose logit is -inf still has a
# probability of 0.
_MIN_INVERSE_TEMPERATURE = 1e-25
# If a Newton step leaves the bracket, the next inverse temperature is at most this multiple of the
# bracket's lower bound. The bracket is the interval that is known to contain the root.
_MAX_GROWTH_FACTOR = 16


def fit_temperature(ranking: ExactRanking, from_logits: bool) -> float:
    """Fit one temperature to all stored rows, by Newton's method within a bracket.

    Args:
        ranking: The stored rows. A binary or multilabel target counts as a row with two classes.
        from_logits: Whether the scores are logits instead of probabilities.

    Returns:
        The temperature, or NaN if the loss has no minimum.
    """
    chunks = [_convert_to_class_logits(chunk, from_logits) for chunk in ranking.chunks]
    backend = kernels.get_cpu_module("softmax", ranking.device) or softmax
    # The root is bracketed by `lower_bound` and `upper_bound`.
    inverse_temperature, lower_bound, upper_bound = 1.0, 0.0, math.inf
    for _ in range(_MAX_ITERATIONS):
        # The weighted sums over the rows of the true class's logit, and of the logits' mean and
        # variance under the softmax. Every rank gets the same sums, and therefore runs the same
        # iterations.
        true_logit_sum, mean_logit_sum, variance_sum = ranking.sum_over_ranks(
            sum(backend.sum_logit_moments(*chunk, inverse_temperature) for chunk in chunks)
        ).tolist()
        gradient = mean_logit_sum - true_logit_sum
        # The logits are relative to each row's maximum, so `true_logit_sum` is 0 if there are no
        # errors, and the loss then decreases towards T = 0. It is -inf if a true class has
        # probability 0. For scores no better than chance, the loss decreases towards T = inf.
        is_uninformative = inverse_temperature == _MIN_INVERSE_TEMPERATURE and gradient >= 0
        if not -math.inf < true_logit_sum < 0 or is_uninformative:
            break
        lower_bound, upper_bound = (
            (lower_bound, inverse_temperature)
            if gradient > 0
            else (inverse_temperature, upper_bound)
        )
        # `mean_logit_sum` approaches 0 about exponentially as the inverse temperature grows, so
        # Newton's method is applied to log(mean_logit_sum / true_logit_sum).
        has_newton_step = variance_sum > 0 and mean_logit_sum < 0
        step = (
            math.log(mean_logit_sum / true_logit_sum) * -mean_logit_sum / variance_sum
            if has_newton_step
            else math.inf
        )
        if abs(step) <= _CONVERGENCE_TOLERANCE * inverse_temperature:
            return 1 / (inverse_temperature + step)
        if lower_bound < inverse_temperature + step < upper_bound:
            inverse_temperature += step
        else:
            inverse_temperature = (
                min(_MAX_GROWTH_FACTOR * lower_bound, (lower_bound + upper_bound) / 2)
                if lower_bound
                else _MIN_INVERSE_TEMPERATURE
            )
    return math.nan


def _convert_to_class_logits(
    chunk: ScoreChunk, from_logits: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Convert stored rows to the arguments of `sum_logit_moments`.

    Each binary or multilabel target becomes one row with two classes.

    Returns:
        The (rows, classes) logits, the (rows, 1) labels, and the (rows, 1) weights or None.
    """
    scores, labels, weights, _ = chunk
    if labels.shape != scores.shape:  # Multiclass rows have one label each.
        return scores if from_logits else scores.double().log(), labels, weights
    log_odds = scores.to(chunk.key_dtype) if from_logits else scores.double().logit()
    log_odds = log_odds.reshape(-1)
    # These are the logits (0, log-odds) minus their maximum, so that neither is +inf.
    logits = torch.stack([log_odds.neg().clamp_(max=0), log_odds.clamp(max=0)], 1)
    weights = None if weights is None else weights.expand_as(scores).reshape(-1, 1)
    return logits, labels.reshape(-1, 1), weights

"""Cox's recalibration: the logistic regression of an outcome on its predicted log-odds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics import kernels
from torch_clfmetrics.kernels.reference import logistic
from torch_clfmetrics.kernels.reference.logistic import RegressionData
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk, convert_keys_to_log_odds
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.steps import ALL, get_class_index

# A fit takes about 8 iterations. Reaching this limit indicates that the scores separate the
# positives from the negatives perfectly, in which case the slope diverges.
_MAX_ITERATIONS = 60
# Newton's method converges quadratically, so after a relative step this small only rounding error
# remains.
_CONVERGENCE_TOLERANCE = 1e-9
# An upper bound on the relative rounding error of a sum. A smaller difference is treated as 0.
_RELATIVE_TOLERANCE = 1e-12


class CalibrationLine(NamedTuple):
    """logit(frequency) = intercept + slope * logit(predicted probability).

    The frequency is the fraction of positives among the rows with that predicted probability.
    """

    slope: Tensor
    intercept: Tensor


def fit_calibration_line(
    ranking: ExactRanking, classes: Sequence[int], from_logits: bool
) -> CalibrationLine:
    """Fit each class's line by maximum likelihood, with Newton's method and step halving.

    Args:
        ranking: The stored rows.
        classes: The classes to fit.
        from_logits: Whether the scores are logits instead of probabilities.

    Returns:
        One slope and intercept per class, which are NaN if the likelihood has no maximum.
    """
    regression_chunks = [
        _create_regression_data(chunk, classes, from_logits)
        for chunk in ranking.iterate_small_chunks()
    ]
    label_weights = sum(
        torch.stack([(weights * (signs > 0)).sum(1), (weights * (signs < 0)).sum(1)])
        for _, signs, weights in regression_chunks
    )
    positives, negatives = ranking.sum_over_ranks(label_weights)
    # (2, classes): the slope and the intercept, starting from the best constant prediction.
    line = torch.stack([torch.zeros_like(positives), (positives / negatives).log()])
    step, best_loss = torch.zeros_like(line), torch.full_like(positives, math.inf)
    is_unconverged = torch.ones_like(positives, dtype=torch.bool)
    backend = kernels.get_cpu_module("logistic", ranking.device) or logistic
    for _ in range(_MAX_ITERATIONS):
        # Every rank gets the same sums, and therefore runs the same iterations.
        loss, *derivatives = ranking.sum_over_ranks(
            sum(
                backend.compute_loss_and_derivatives(regression_chunk, line + step)
                for regression_chunk in regression_chunks
            )
        )
        has_loss_increased = is_unconverged & (loss > best_loss * (1 + _RELATIVE_TOLERANCE))
        # A step that increases the loss is rejected and halved. Any other step is applied.
        line = line.where(has_loss_increased, line + step)
        best_loss = best_loss.where(has_loss_increased, loss)
        step = (step / 2).where(has_loss_increased, _compute_newton_step(*derivatives))
        exceeds_tolerance = step.abs() > _CONVERGENCE_TOLERANCE * (line.abs() + 1)
        is_unconverged = exceeds_tolerance.any(0) | has_loss_increased
        if not is_unconverged.any():
            break
    return CalibrationLine(*(line + step).where(~is_unconverged, math.nan))


def _create_regression_data(
    chunk: ScoreChunk, classes: Sequence[int], from_logits: bool
) -> RegressionData:
    """Return the log-odds, signs and weights of `chunk` for `classes`, each as (classes, rows).

    A sign is 1 for a positive and -1 for a negative. An excluded row has a weight of 0.
    """
    sort_keys = chunk.compute_sort_keys(ALL, torch.float64)
    # A sort key is minus the score, except for multiclass logits, which have `softmax_terms`.
    log_odds = -sort_keys if chunk.softmax_terms is None else convert_keys_to_log_odds(sort_keys)
    if not from_logits:
        log_odds = log_odds.logit()
    signs = chunk.get_label_mask(ALL, True).to(torch.int8) * 2 - 1
    # A correct prediction with infinite log-odds has zero loss for every positive slope, so it is
    # excluded. An incorrect one is included, and makes the sums NaN. A label of -1 marks an
    # excluded target.
    is_included = (chunk.labels >= 0) & (log_odds * signs < math.inf)
    tensors = (
        log_odds.where(is_included, 0),
        signs,
        chunk.get_entry_weights(ALL).where(is_included, 0),
    )
    class_index = (
        ALL
        if list(classes) == list(range(sort_keys.shape[1]))
        else get_class_index(classes, sort_keys)
    )
    return RegressionData(*(tensor.T[class_index].contiguous() for tensor in tensors))


def _compute_newton_step(*derivatives: Tensor) -> Tensor:
    """Solve the 2 x 2 Newton system of each class.

    Args:
        *derivatives: Five (classes,) tensors: the two elements of the loss's negative gradient, and
            the three distinct elements of its Hessian.

    Returns:
        The (2, classes) step in slope and intercept, which is NaN if the log-odds are constant.
    """
    slope_gradient, intercept_gradient, slope_curvature, cross_term, intercept_curvature = (
        derivatives
    )
    # Centering the log-odds on their curvature-weighted mean makes the Hessian diagonal.
    center = cross_term / intercept_curvature
    centered_curvature = slope_curvature - center * cross_term
    slope_step = (slope_gradient - center * intercept_gradient) / centered_curvature.where(
        centered_curvature > _RELATIVE_TOLERANCE * slope_curvature, math.nan
    )
    return torch.stack([slope_step, intercept_gradient / intercept_curvature - center * slope_step])

"""The reference for the sums of one Newton step of a logistic regression on a single predictor."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class RegressionData(NamedTuple):
    """The rows of one regression per class, as contiguous (classes, rows) tensors."""

    log_odds: Tensor
    """The predictor. It is infinite only where a wrong label has the predicted probability 1."""
    signs: Tensor
    """int8: 1 for a positive, and -1 for a negative."""
    weights: Tensor


def compute_loss_and_derivatives(regression_data: RegressionData, coefficients: Tensor) -> Tensor:
    """Compute the weighted log loss of sigmoid(slope * log_odds + intercept), and its derivatives.

    Args:
        regression_data: The rows of each class's regression.
        coefficients: (2, classes): the slopes, then the intercepts.

    Returns:
        (6, classes): the loss, its negative gradient for the slope and for the intercept, and the
        Hessian's elements (slope, slope), (slope, intercept) and (intercept, intercept).
    """
    predictors, signs, weights = regression_data
    slopes, intercepts = coefficients[0, :, None], coefficients[1, :, None]
    margins = torch.addcmul(intercepts, predictors, slopes).mul_(signs)
    error_probability = margins.neg().sigmoid_()
    loss = logsigmoid(margins).mul_(weights).sum(1).neg_()
    absolute_residuals = error_probability * weights
    # With the predicted probability p, a residual is weight * (label - p), and a curvature is
    # weight * p * (1 - p), the second derivative of the row's loss for the intercept.
    curvatures = absolute_residuals * margins.sigmoid_()
    residuals, cross_terms = absolute_residuals.mul_(signs), curvatures * predictors
    terms = (residuals * predictors, residuals, cross_terms * predictors, cross_terms, curvatures)
    return torch.stack([loss, *(term.sum(1) for term in terms)])

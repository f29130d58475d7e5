"""Means of per-row losses.

The last axis of a loss has one column per label. A binary or multiclass task has a single column.
A multilabel loss is the mean over the labels that have rows. The *baseline* is the constant
prediction of the *priors*, which are the class frequencies in the target.
"""

import math

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.statistics.losses import Moments, TargetSums

# A baseline loss below this is treated as 0 plus rounding error.
_MIN_BASELINE_LOSS = 1e-12


def compute_label_means(loss: Moments) -> Array:
    """Compute each label's weighted mean of the loss over the rows."""
    return loss.total / loss.weight


def compute_label_totals(loss: Moments) -> Array:
    """Compute each label's weighted sum of the loss, or NaN for a label without rows."""
    return xp.where(loss.weight > 0, loss.total, math.nan)


def average_labels(values: Array) -> Array:
    """Return the mean over the last axis, skipping the NaN of a label without rows."""
    return values[..., 0] if values.shape[-1] == 1 else xp.nanmean(values)


def compute_mean_loss(loss: Moments) -> Array:
    """Compute the mean over the rows, and then over the labels."""
    return average_labels(compute_label_means(loss))


def compute_entropy_terms(priors: Array) -> Array:
    """Compute -q log q for each element q of `priors`, with a value of 0 at q = 0."""
    return xp.where(priors == 0, 0, -priors * xp.log(priors))


def compute_baseline_log_loss(targets: TargetSums, weight: Array, is_multiclass: bool) -> Array:
    """Compute -sum_c q_c log q_c: the mean log loss of always predicting the priors q.

    Args:
        targets: The (..., classes) sums of the targets.
        weight: The (..., labels) total weight of the rows.
        is_multiclass: Whether the classes are mutually exclusive, instead of being binary labels.

    Returns:
        The (..., labels) losses.
    """
    priors = targets.total / weight
    if is_multiclass:
        return compute_entropy_terms(priors).sum(-1, keepdims=True)
    return compute_entropy_terms(priors) + compute_entropy_terms(xp.maximum(1 - priors, 0))


def compute_baseline_squared_error(
    targets: TargetSums, weight: Array, is_multiclass: bool
) -> Array:
    """Compute sum_c Var(y_c): the mean squared error of always predicting the priors.

    y_c is a row's target for class c. The arguments and the result are as for
    `compute_baseline_log_loss`.
    """
    variances = targets.sum_of_squares / weight - (targets.total / weight) ** 2
    return variances.sum(-1, keepdims=True) if is_multiclass else variances


def compute_relative_loss(loss: Array, baseline_loss: Array, per_label: bool) -> Array:
    """Compute `loss` / `baseline_loss` for each label, or NaN where `baseline_loss` is 0.

    Unless `per_label` is true, the result is the mean of those ratios.
    """
    ratios = xp.where(baseline_loss > _MIN_BASELINE_LOSS, loss / baseline_loss, math.nan)
    return ratios if per_label else average_labels(ratios)


def compute_skill_score(loss: Array, baseline_loss: Array, per_label: bool) -> Array:
    """Compute 1 - `loss` / `baseline_loss`, for each label or from the means over labels."""
    if not per_label:
        loss, baseline_loss = average_labels(loss), average_labels(baseline_loss)
    return 1 - compute_relative_loss(loss, baseline_loss, per_label=True)

"""Corrections for samples that are too small for a reliable sample variance.

A *unit* is an independent observation, such as a row. `level` is the two-sided confidence level.
"""

import math

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.statistics.losses import Moments

MIN_RELIABLE_UNITS = 20
"""With fewer rows, samples or groups, the sample variance is too uncertain for nominal coverage."""


def compute_zero_event_bound(trial_count: Array, level: float) -> Array:
    """Return the Clopper-Pearson upper bound of a probability, given 0 events in the trials."""
    return 1 - ((1 - level) / 2) ** (1 / trial_count)


def compute_small_class_variance(success_probability: Array, class_sizes: Array) -> Array:
    """Return the variance to add for each class whose sample variance is unreliable.

    A class whose three rows are all correct has a sample variance of 0. Each class with fewer than
    `MIN_RELIABLE_UNITS` rows therefore gets the variance of one more Bernoulli trial.

    Args:
        success_probability: The success probability of that trial.
        class_sizes: The number of rows of each class.
    """
    is_small = (class_sizes > 0) & (class_sizes < MIN_RELIABLE_UNITS)
    return xp.where(
        is_small,
        success_probability * (1 - success_probability) / (class_sizes * (class_sizes + 1)),
        0,
    )


def compute_unseen_error_bound(
    loss_moments: Moments, unit_count: Array, max_loss: float, level: float
) -> Array:
    """Return the upper bound of a mean loss if confident errors exist but none was observed.

    A *confident error* is a row that the model misclassifies with a probability near 1. Such rows
    are given the highest frequency that 0 events in `unit_count` trials allow.

    Args:
        loss_moments: The total weight and the sums of the observed losses.
        unit_count: The number of observed units.
        max_loss: The loss of a confident error. If it is infinite, the larger of the mean loss and
            -log(1 - p) replaces it, where p = exp(-mean loss) is the typical probability of the
            true class.
        level: The confidence level.
    """
    mean_loss = loss_moments.total / loss_moments.weight
    error_loss = max_loss
    if math.isinf(max_loss):
        error_loss = xp.maximum(-xp.log(xp.maximum(1 - xp.exp(-mean_loss), 0)), mean_loss)
    return mean_loss + (error_loss - mean_loss) * compute_zero_event_bound(unit_count, level)

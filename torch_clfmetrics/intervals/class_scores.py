"""Intervals on independent rows for AUROC, and for scores of counts or of a confusion matrix.

A score is either per class or averaged over the classes.
"""

import math

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.formulas import placements
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.intervals import normal
from torch_clfmetrics.intervals.bootstrap import compute_bootstrap_interval
from torch_clfmetrics.intervals.estimates import ROCArea, TableScore
from torch_clfmetrics.intervals.proportions import compute_z_critical_value
from torch_clfmetrics.intervals.small_samples import (
    compute_small_class_variance,
    compute_zero_event_bound,
)
from torch_clfmetrics.statistics.counts import Counts
from torch_clfmetrics.statistics.exact import ExactRanking

# Below this harmonic mean of the class sizes, resampling underestimates the variance.
_MIN_MEAN_CLASS_SIZE = 5
# Resampling a confusion matrix with more classes would take many seconds.
_MAX_BOOTSTRAP_CLASSES = 128
# For Gaussian scores, a row's placement (the fraction of the opposite class's rows that it is
# correctly ordered with) has about this fraction of a Bernoulli trial's variance.
_PLACEMENT_VARIANCE_RATIO = 0.2
_RANDOM_AUROC = 0.5


def compute_table_interval(estimate: TableScore, metric_name: str, level: float) -> Interval:
    """Compute the interval of a score of counts, by the bootstrap or the delta method."""
    table, (lower_bound, upper_bound) = estimate.table, estimate.bounds
    value = estimate.score(table)
    if (value != value).all():  # Every element is NaN.
        return Interval(value, value)
    if estimate.combines_classes and _has_too_few_rows(estimate):
        warn(
            f"Some classes have too few rows to estimate the variance of {metric_name}, so "
            "its interval is its whole range. Merge or exclude the rarest classes."
        )
        return Interval(*(xp.convert_like(float(bound), value) for bound in estimate.bounds))
    if not estimate.combines_classes:
        # `Counts.map` returns counts that are not `multiclass`, so each class is resampled as a
        # separate one-vs-rest task.
        table = table.map(lambda count: count)
    if not isinstance(table, Counts) and len(table) > _MAX_BOOTSTRAP_CLASSES:
        interval = normal.compute_confusion_matrix_interval(
            estimate.score, xp.to_numpy(table), level
        )
    else:
        interval = compute_bootstrap_interval(
            estimate.score, table, level, estimate.combines_classes, estimate.is_mean_of_proportions
        )
    if estimate.combines_classes and estimate.class_sizes is not None:
        interval = _widen_for_small_classes(interval, float(value), estimate, level)
    low, high = (xp.convert_like(bound, value).clip(lower_bound, upper_bound) for bound in interval)
    # The interval must contain the observed value.
    return Interval(xp.minimum(low, value), xp.maximum(high, value))


def _has_too_few_rows(estimate: TableScore) -> bool:
    """Return whether the harmonic mean of the class sizes is below `_MIN_MEAN_CLASS_SIZE`.

    That harmonic mean determines the variance of a macro average.
    """
    if estimate.class_sizes is None:
        return False
    # Both `class_sizes` and `class_support` must be small, so that a class that is frequent in the
    # target but rarely predicted does not widen the interval to the whole range. The sum is
    # positive exactly if the harmonic mean of the positive `sizes` is below the minimum.
    return all(
        (_MIN_MEAN_CLASS_SIZE / sizes[sizes > 0] - 1).sum() > 0
        for sizes in (estimate.class_sizes, estimate.class_support)
    )


def _widen_for_small_classes(
    interval: Interval, value: float, estimate: TableScore, level: float
) -> Interval:
    """Widen the bootstrap interval of a macro average, for the variance of its small classes.

    If a class's size, which is the denominator of its score, is 0, the resamples score that class
    from its pseudo-counts, whereas `value` uses the metric's argument `zero_division`. The true
    value can be near either, so the result then has the same margin around both `value` and the
    center of `interval`.

    Args:
        interval: The bootstrap interval.
        value: The observed macro average.
        estimate: The score, with its `class_sizes` and `class_support`.
        level: The confidence level.
    """
    lower_bound, upper_bound = estimate.bounds
    range_width, class_sizes = upper_bound - lower_bound, xp.to_numpy(estimate.class_sizes)
    class_count = np.count_nonzero(class_sizes + xp.to_numpy(estimate.class_support))
    proportion = (value - lower_bound) / range_width
    if estimate.is_mean_of_proportions:
        # The Bayesian bootstrap underestimates a small class's variance, so add twice the
        # correction of `compute_small_class_variance`. A rare class is usually less accurate than
        # the mean, so its proportion gets Jeffreys' prior.
        variances = 2 * compute_small_class_variance(
            (proportion * class_sizes + 0.5) / (class_sizes + 1), class_sizes
        )
    else:
        variances = compute_small_class_variance(proportion, class_sizes)
    extra_margin = (
        compute_z_critical_value(level) * range_width * np.sqrt(variances.sum()) / class_count
    )
    center, margin = (interval.high + interval.low) / 2, (interval.high - interval.low) / 2
    margin = np.hypot(margin, extra_margin)
    has_zero_denominator = class_count > np.count_nonzero(class_sizes)
    centers = (center, value) if has_zero_denominator else (center,)
    return Interval(min(centers) - margin, max(centers) + margin)


def compute_delong_interval(estimate: ROCArea, level: float) -> Interval:
    """Compute the interval of an AUROC from DeLong's variance."""
    ranking, averaging, area = estimate.ranking, estimate.averaging, estimate.compute_value()
    # The number of disjoint (positive, negative) pairs of rows in each class.
    pair_counts = ranking.map_classes(lambda steps: xp.minimum(steps.positives, steps.negatives))
    pair_counts = xp.convert_like(averaging.select_classes(pair_counts), area)
    if averaging.average == "macro" and isinstance(ranking, ExactRanking):
        return _compute_macro_delong_interval(ranking, averaging, area, pair_counts, level)
    variance = averaging.select_classes(ranking.map_classes(placements.compute_delong_variance))
    if averaging.average != "none":  # `area` is then a scalar, so remove the class axis.
        variance, pair_counts = variance[..., 0], pair_counts[..., 0]
    variance = xp.convert_like(variance, area)
    low, high = normal.compute_auroc_interval(area, variance, pair_counts, level)
    # The population may have a fraction of rows that the model ranks at random, although the sample
    # has none. Extend the interval to the area with the largest plausible such fraction.
    area_with_random_rows = area + (_RANDOM_AUROC - area) * compute_zero_event_bound(
        pair_counts, level
    )
    return Interval(xp.minimum(low, area_with_random_rows), xp.maximum(high, area_with_random_rows))


def _compute_macro_delong_interval(
    ranking: ExactRanking, averaging: Averaging, area: Array, pair_counts: Array, level: float
) -> Interval:
    """Compute the interval of a macro AUROC, including the covariance between its classes.

    `pair_counts` is each selected class's number of disjoint (positive, negative) pairs.
    """
    variance = placements.compute_joint_delong_variance([ranking], averaging, skips_singletons=True)
    extra_variance = _PLACEMENT_VARIANCE_RATIO * compute_small_class_variance(area, pair_counts)
    variance = xp.convert_like(variance, area) + extra_variance.sum() / (pair_counts > 0).sum() ** 2
    min_pair_count = xp.where(pair_counts > 0, pair_counts, math.inf).min()
    return normal.compute_auroc_interval(area, variance, min_pair_count, level)

"""Intervals for a mean over independent *units*, which are rows, samples or groups.

They remain valid if there are *few* units, that is, fewer than `MIN_RELIABLE_UNITS`.
"""

import math

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.intervals import normal
from torch_clfmetrics.intervals.estimates import Mean, MeanOfLoss, MeanScore
from torch_clfmetrics.intervals.proportions import compute_bounded_mean_interval
from torch_clfmetrics.intervals.small_samples import MIN_RELIABLE_UNITS, compute_unseen_error_bound
from torch_clfmetrics.statistics.losses import Moments


def compute_score_interval(estimate: MeanScore, level: float) -> Interval:
    """Compute the interval of a mean of bounded scores.

    With few units it assumes the largest possible variance for the observed mean, which results if
    every score is either `lower_bound` or 1.
    """
    # `compute_bounded_mean_interval` requires a last axis of size 1.
    unit_count, total, sum_of_squares = (
        sums[:, None] if estimate.is_per_class else sums for sums in estimate.moments
    )
    lower_bound = estimate.lower_bound
    # If a score x is `lower_bound` or 1, then x^2 = (1 + lower_bound) x - lower_bound.
    max_sum_of_squares = (1 + lower_bound) * total - lower_bound * unit_count
    moments = Moments(
        unit_count, total, xp.where(_has_few_units(unit_count), max_sum_of_squares, sum_of_squares)
    )
    return compute_bounded_mean_interval(moments, level, lower_bound)


def compute_unbounded_interval(estimate: Mean, metric_name: str, level: float) -> Interval:
    """Compute the Wald interval, or the whole range if there are few units."""
    interval = normal.compute_wald_interval(estimate.moments, level)
    return _apply_full_range(interval, estimate.moments, (-math.inf, math.inf), metric_name)


def compute_loss_interval(estimate: MeanOfLoss, metric_name: str, level: float) -> Interval:
    """Compute the interval of a transformed mean loss, which allows for errors not yet observed."""
    moments, max_loss = estimate.moments, estimate.upper_bound
    low, high = normal.compute_mean_loss_interval(moments, level, max_loss)
    if estimate.min_error_loss is not None:
        high = xp.maximum(
            high, compute_unseen_error_bound(moments, moments.weight, max_loss, level)
        )
    interval = _apply_full_range(Interval(low, high), moments, (0, max_loss), metric_name)
    transformed_low, transformed_high = (
        estimate.transform(bound if estimate.is_per_class else bound[0]) for bound in interval
    )
    if estimate.is_decreasing:
        return Interval(transformed_high, transformed_low)
    return Interval(transformed_low, transformed_high)


def _has_few_units(unit_count: Array) -> Array:
    """Return a mask of the positive counts that round to less than `MIN_RELIABLE_UNITS`."""
    # An effective number of units need not be an integer.
    return (unit_count > 0) & (unit_count < MIN_RELIABLE_UNITS - 0.5)


def _apply_full_range(
    interval: Interval, moments: Moments, bounds: tuple[float, float], metric_name: str
) -> Interval:
    """Warn, and replace `interval` with the metric's range `bounds`, where there are few units."""
    has_few_units = _has_few_units(moments.weight) & xp.isfinite(moments.total)
    if has_few_units.any():
        min_unit_count = float(moments.weight[has_few_units].min())
        warn(
            f"There are too few rows, samples or groups to estimate the variance of {metric_name}: "
            f"it needs {MIN_RELIABLE_UNITS}, but has {min_unit_count:.0f}. So its interval is its "
            "whole range."
        )
    return Interval(
        *(
            xp.where(has_few_units, range_bound, interval_bound)
            for range_bound, interval_bound in zip(bounds, interval, strict=True)
        )
    )

"""Intervals by resampling: the choice of method, and the handling of too few units.

A *unit* is an independent observation: a row or, with `clustered=True`, a bucket of clusters.
`unit_name` is "rows" or "clusters" accordingly. `level` is the confidence level, and `metric_name`
is used only in messages.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.base.task import BUCKET_COUNT
from torch_clfmetrics.intervals import calibration, resampling, units
from torch_clfmetrics.intervals.estimates import (
    BinnedCalibrationError,
    Estimate,
    MeanOfLoss,
    RankingEstimate,
)
from torch_clfmetrics.intervals.proportions import (
    compute_t_critical_value,
    compute_z_critical_value,
)
from torch_clfmetrics.intervals.resampling import Formula, ResamplingStats
from torch_clfmetrics.intervals.small_samples import (
    compute_unseen_error_bound,
    compute_zero_event_bound,
)
from torch_clfmetrics.intervals.units import UnitCounts
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.resamples import Resample

# The minimum number of units, by `unit_name`. With fewer, the sample variance is too unreliable.
MIN_UNITS = {"clusters": 6, "rows": 5}


class Estimator(NamedTuple):
    """A metric bound to a view of its state.

    `get_estimate` and `compute_value` take a resample, or None for the original rows.
    """

    get_estimate: Callable[[Resample | None], Estimate]
    compute_value: Callable[[Resample | None], Array]
    """Returns the values that the interval is for, as a NumPy array."""
    bounds: tuple[float, float]
    """The minimum and the maximum of the metric."""


def compute_cluster_interval(estimator: Estimator, metric_name: str, level: float) -> Interval:
    """Compute an interval by resampling the buckets of clusters."""
    estimate = estimator.get_estimate(None)
    if isinstance(estimate, BinnedCalibrationError):
        return compute_calibration_interval(estimator, metric_name, level, clustered=True)
    compute_value, bounds = estimator.compute_value, estimator.bounds
    # The mean loss is closer to normal than a transform of it, such as the perplexity.
    if isinstance(estimate, MeanOfLoss):
        compute_value, bounds = partial(_compute_mean_loss, estimator), (0, estimate.upper_bound)
    stats, unit_counts = resample_buckets(estimate, compute_value), count_buckets(estimator)
    interval = compute_interval_or_full_range(
        compute_value(None), stats, unit_counts, bounds, metric_name, level, "clusters"
    )
    if not isinstance(estimate, MeanOfLoss):
        return interval
    if estimate.min_error_loss is not None:
        interval = _extend_for_unseen_errors(interval, estimate, unit_counts.count, level)
    reference_array = estimate.moments.weight
    return sort_bounds(
        xp.to_numpy(estimate.transform(xp.convert_like(bound, reference_array)))
        for bound in interval
    )


def compute_ranking_interval(
    estimator: Estimator, estimate: RankingEstimate, metric_name: str, level: float
) -> Interval:
    """Compute the interval of a ranking score of independent rows.

    Per-class histograms do not record the covariance between classes, so a score that combines
    classes resamples buckets of rows instead of the histograms' bin counts.
    """
    unit_counts = _count_rows(estimator)
    if estimate.needs_rows or estimate.averaging.combines_classes:
        stats = resample_buckets(estimate, estimator.compute_value)
        unit_counts = unit_counts._replace(effective=np.minimum(unit_counts.count, BUCKET_COUNT))
    else:
        stats = resampling.run_cell_bootstrap(
            estimator.compute_value, estimate.point_selection == "optimum"
        )
    value, bounds = estimator.compute_value(None), estimator.bounds
    low, high = compute_interval_or_full_range(
        value, stats, unit_counts, bounds, metric_name, level, "rows"
    )
    if not np.isfinite(bounds).all():
        return Interval(low, high)
    # A nearly perfect score has little variance, but the population may have rows that the model
    # ranks badly and the sample lacks. Extend the interval by the largest plausible fraction of
    # such rows.
    unseen_fraction = compute_zero_event_bound(unit_counts.count, level)
    extended_low, extended_high = (value + (bound - value) * unseen_fraction for bound in bounds)
    return Interval(np.minimum(low, extended_low), np.maximum(high, extended_high))


def compute_delta_method_interval(
    estimator: Estimator, variance: Array, metric_name: str, level: float
) -> Interval:
    """Compute the t interval on independent rows from a delta-method `variance`."""
    stats = ResamplingStats(standard_error=np.sqrt(variance), bias=np.zeros_like(variance))
    unit_counts = _count_rows(estimator)
    return compute_interval_or_full_range(
        estimator.compute_value(None),
        stats,
        unit_counts,
        estimator.bounds,
        metric_name,
        level,
        "rows",
    )


def compute_calibration_interval(
    estimator: Estimator, metric_name: str, level: float, clustered: bool
) -> Interval:
    """Compute the interval of a binned calibration error, by test inversion.

    The sampling noise is bootstrapped from the buckets if `clustered`, and otherwise simulated.
    """
    estimate: Any = estimator.get_estimate(None)
    bins = xp.to_numpy(estimate.bins)
    unit_counts = (count_buckets if clustered else _count_rows)(estimator)
    if clustered:
        resampled_estimates: Iterable[Any] = map(
            estimator.get_estimate, resampling.iterate_bootstrap_resamples()
        )
        noise = calibration.compute_bootstrap_noise(
            bins, (resampled.bins for resampled in resampled_estimates)
        )
    else:
        noise = calibration.simulate_row_noise(bins)
    t_to_z_ratio = compute_t_critical_value(
        level, unit_counts.effective
    ) / compute_z_critical_value(level)
    interval = calibration.invert_calibration_test(estimate, noise, t_to_z_ratio, level)
    unit_name = "clusters" if clustered else "rows"
    return _apply_full_range(
        interval,
        has_too_few_units(interval.high, unit_counts.per_class_count, unit_name),
        (0, 1),
        metric_name,
        unit_name,
    )


def compute_interval_or_full_range(
    value: Array,
    stats: ResamplingStats,
    unit_counts: UnitCounts,
    bounds: tuple[float, float],
    metric_name: str,
    level: float,
    unit_name: str,
) -> Interval:
    """Compute the t interval, or warn and return `bounds` where there are too few units."""
    interval = resampling.compute_t_interval(value, stats, unit_counts, bounds, level)
    is_below_min_units = has_too_few_units(value, unit_counts.per_class_count, unit_name) & (
        unit_counts.count > 0
    )
    return _apply_full_range(interval, is_below_min_units, bounds, metric_name, unit_name)


def _apply_full_range(
    interval: Interval,
    is_below_min_units: Array,
    bounds: tuple[float, float],
    metric_name: str,
    unit_name: str,
) -> Interval:
    """Warn, and replace `interval` with the metric's range `bounds`, where a mask is true.

    The mask `is_below_min_units` marks the values that have fewer units than `MIN_UNITS`.
    """
    if is_below_min_units.any():
        qualifier = "" if is_below_min_units.all() else " for those classes"
        warn(
            f"{format_too_few_units_message(metric_name, unit_name)} So its interval is its whole "
            f"range{qualifier}."
        )
    return Interval(
        *(
            xp.where(is_below_min_units, range_bound, interval_bound)
            for range_bound, interval_bound in zip(bounds, interval, strict=True)
        )
    )


def format_too_few_units_message(metric_name: str, unit_name: str = "clusters") -> str:
    return (
        f"There are too few {unit_name} to estimate the variance of {metric_name}: it needs "
        f"{MIN_UNITS[unit_name]} for each class that it depends on, such as the positives."
    )


def sort_bounds(bounds: Iterable[Array]) -> Interval:
    """Return the interval between two arrays of bounds, which may be in either order."""
    first_bound, second_bound = bounds
    return Interval(np.minimum(first_bound, second_bound), np.maximum(first_bound, second_bound))


def resample_buckets(estimate: Estimate, formula: Formula) -> ResamplingStats:
    """Estimate the standard error and bias of `formula` by resampling the buckets.

    It uses the bootstrap if `estimate` selects a point of a curve, and otherwise the jackknife.
    """
    if not isinstance(estimate, RankingEstimate):
        return resampling.run_jackknife(formula)
    if estimate.point_selection is None:
        return resampling.run_jackknife(formula, estimate.needs_rows)
    return resampling.run_bucket_bootstrap(formula, estimate.point_selection == "optimum")


def _count_rows(estimator: Estimator) -> UnitCounts:
    """Count the units of the estimate, with each row as one unit."""
    sizes = units.get_sample_sizes(estimator.get_estimate(None))
    assert sizes is not None
    return units.count_row_units(sizes)


def count_buckets(estimator: Estimator) -> UnitCounts:
    """Count the buckets that contribute rows to the estimate, by evaluating each bucket alone."""
    return units.count_bucket_units(
        units.get_sample_sizes(estimator.get_estimate(resample))
        or units.infer_sample_sizes(estimator.compute_value(resample))
        for resample in resampling.iterate_single_buckets()
    )


def has_too_few_units(value: Array, unit_count: Array, unit_name: str = "clusters") -> Array:
    """Return a mask of the values that are not NaN and have a `unit_count` below `MIN_UNITS`."""
    return (unit_count < MIN_UNITS[unit_name]) & (value == value)


def _extend_for_unseen_errors(
    interval: Interval, estimate: MeanOfLoss, unit_count: Array, level: float
) -> Interval:
    """Increase the upper bound of a mean loss if the rows appear to include no errors."""
    assert estimate.min_error_loss is not None
    moment_arrays = map(xp.to_numpy, estimate.moments)
    loss_moments = Moments(
        *(values if estimate.is_per_class else values.sum() for values in moment_arrays)
    )
    # sum_of_squares / total is the mean of the losses, weighted by the losses themselves. If it is
    # at most half of `min_error_loss`, misclassified rows are taken to be absent.
    has_no_errors = loss_moments.sum_of_squares <= loss_moments.total * estimate.min_error_loss / 2
    unseen_error_bound = compute_unseen_error_bound(
        loss_moments, unit_count, estimate.upper_bound, level
    )
    return interval._replace(
        high=xp.where(has_no_errors, np.maximum(interval.high, unseen_error_bound), interval.high)
    )


def _compute_mean_loss(estimator: Estimator, resample: Resample | None) -> Array:
    """Return the mean loss of `resample`, before the `transform` of its `MeanOfLoss`."""
    estimate = estimator.get_estimate(resample)
    assert isinstance(estimate, MeanOfLoss)
    means = xp.to_numpy(estimate.moments.total / estimate.moments.weight)
    return means if estimate.is_per_class else xp.nanmean(means)

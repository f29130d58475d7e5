"""Jackknife and bootstrap standard errors of any formula, and the t intervals built on them.

A *unit* is an independent observation: a row, or a bucket of clusters. `level` is the confidence
level. Resamples use a fixed seed, so equal state gives equal intervals on every rank.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Comparison, Interval
from torch_clfmetrics.base.task import BUCKET_COUNT
from torch_clfmetrics.intervals.normal import compute_transformed_interval
from torch_clfmetrics.intervals.proportions import (
    compute_t_critical_value,
    compute_z_critical_value,
    import_scipy_special,
)
from torch_clfmetrics.intervals.small_samples import compute_zero_event_bound
from torch_clfmetrics.intervals.units import UnitCounts
from torch_clfmetrics.statistics.resamples import BucketResample, CellResample, Resample

Formula = Callable[[Resample], Array]
"""Returns a metric's value on a resample."""
# The number of bootstrap resamples. A standard error then has a relative error of about 5%.
RESAMPLE_COUNT = 200
# A difference, a standard error or a distance to a bound that is at most this large is treated as 0
# plus rounding error.
_ZERO_TOLERANCE = 1e-12
# The bias of a noisy curve's maximum grows as the variance to the power 2/3, and resampling doubles
# the variance. So the bias that the bootstrap observes is only this fraction of the true bias.
_OBSERVED_EXTREMUM_BIAS_FRACTION = 2 ** (2 / 3) - 1
_SEED = 0
# Each weight matrix has shape (resamples, buckets). This one reproduces the original rows.
_IDENTITY_WEIGHTS = np.ones((1, BUCKET_COUNT))
_SINGLE_BUCKET_WEIGHTS = np.eye(BUCKET_COUNT)
# Each resample omits one bucket. The remaining buckets are scaled up, so that the total weight, on
# which sums and metrics such as `PrecisionAtK` depend, stays about the same.
_JACKKNIFE_WEIGHTS = (1 - _SINGLE_BUCKET_WEIGHTS) * BUCKET_COUNT / (BUCKET_COUNT - 1)


class ResamplingStats(NamedTuple):
    """The estimated standard error and bias of a value."""

    standard_error: Array
    bias: Array
    deviations: Array = None
    """For the jackknife, how much the value changes without each bucket, on the first axis."""


def iterate_single_buckets() -> Iterable[Resample]:
    """Return one resample per bucket, which contains only that bucket's rows."""
    return (BucketResample(_SINGLE_BUCKET_WEIGHTS, index) for index in range(BUCKET_COUNT))


def iterate_bootstrap_resamples() -> Iterable[Resample]:
    """Return `RESAMPLE_COUNT` resamples that each draw the buckets with replacement."""
    draw_counts = np.random.default_rng(_SEED).multinomial(
        BUCKET_COUNT, _IDENTITY_WEIGHTS[0] / BUCKET_COUNT, RESAMPLE_COUNT
    )
    resample_weights = draw_counts.astype(np.float64)
    return (BucketResample(resample_weights, index) for index in range(RESAMPLE_COUNT))


def run_jackknife(formula: Formula, keeps_rows: bool = False) -> ResamplingStats:
    """Run the leave-one-bucket-out jackknife, for formulas that are smooth in the row weights.

    Args:
        formula: Returns the value on a resample.
        keeps_rows: Whether stored rows are reweighted individually, instead of being binned.
    """
    resamples = (
        BucketResample(_JACKKNIFE_WEIGHTS, index, keeps_rows) for index in range(BUCKET_COUNT)
    )
    deviations = _compute_deviations(
        formula, BucketResample(_IDENTITY_WEIGHTS, 0, keeps_rows), resamples
    )
    variance = (deviations**2).mean(0) * (BUCKET_COUNT - 1)
    return ResamplingStats(np.sqrt(variance), deviations.mean(0) * (BUCKET_COUNT - 1), deviations)


def compute_empty_bucket_correction(bucket_count: Array) -> Array:
    """Return the factor for a jackknife standard error if only `bucket_count` buckets have rows."""
    return np.sqrt((1 - 1 / bucket_count) / (1 - 1 / BUCKET_COUNT))


def run_bucket_bootstrap(formula: Formula, is_extremum: bool) -> ResamplingStats:
    """Run the bootstrap over buckets, for formulas too discontinuous for the jackknife.

    `is_extremum` is whether the value is a curve's maximum or minimum, which has a larger bias.
    """
    return _summarize_bootstrap(
        _compute_deviations(
            formula, BucketResample(_IDENTITY_WEIGHTS, 0), iterate_bootstrap_resamples()
        ),
        is_extremum,
    )


def run_cell_bootstrap(formula: Formula, is_extremum: bool) -> ResamplingStats:
    """Run the Bayesian bootstrap over the cells (bin counts) of a histogram of independent rows.

    `is_extremum` is as for `run_bucket_bootstrap`.
    """
    # The same resample draws new counts from its generator each time that it is applied.
    resamples = [CellResample(np.random.default_rng(_SEED))] * RESAMPLE_COUNT
    return _summarize_bootstrap(
        _compute_deviations(formula, CellResample(rng=None), resamples), is_extremum
    )


def compute_t_interval(
    value: Array,
    stats: ResamplingStats,
    units: UnitCounts,
    bounds: tuple[float, float],
    level: float,
) -> Interval:
    """Compute a bias-corrected Student's t interval.

    Args:
        value: The estimate.
        stats: Its standard error and bias.
        units: The number of independent units, which gives the degrees of freedom.
        bounds: The range of possible values.
        level: The confidence level.

    Returns:
        An interval that contains `value` and lies within `bounds`.
    """
    lower_bound, upper_bound = bounds
    distance_to_bound = np.minimum(value - lower_bound, upper_bound - value)
    # The bias correction is limited, so that the center stays strictly inside `bounds`.
    center = value - stats.bias.clip(-distance_to_bound / 2, distance_to_bound / 2)
    margin = compute_t_critical_value(level, units.effective) * stats.standard_error
    low, high = compute_transformed_interval(center, margin, lower_bound, upper_bound)
    if math.isfinite(upper_bound - lower_bound):
        # The logit interval diverges if the margin far exceeds the distance to a bound.
        korn_graubard_low, korn_graubard_high = _compute_korn_graubard_interval(
            value, margin, units.count, bounds, level
        )
        is_near_bound = margin > distance_to_bound
        low = xp.where(is_near_bound, np.fmax(low, korn_graubard_low), low)
        high = xp.where(is_near_bound, np.fmin(high, korn_graubard_high), high)
    # A value at one of `bounds` has no variance, so use the Clopper-Pearson bound for 0 events,
    # where an event is a unit with another value.
    zero_event_margin = compute_zero_event_bound(units.count, level) * (upper_bound - lower_bound)
    is_at_bound = distance_to_bound <= _ZERO_TOLERANCE * min(1, upper_bound - lower_bound)
    return Interval(
        xp.where(
            is_at_bound, np.maximum(value - zero_event_margin, lower_bound), np.minimum(low, value)
        ),
        xp.where(
            is_at_bound, np.minimum(value + zero_event_margin, upper_bound), np.maximum(high, value)
        ),
    )


def _compute_korn_graubard_interval(
    value: Array, margin: Array, unit_count: Array, bounds: tuple[float, float], level: float
) -> Interval:
    """Compute the Clopper-Pearson interval of a proportion that has the same `margin`.

    `value` is rescaled from `bounds` to a proportion p, whose effective number of trials is
    p (1 - p) / variance. That estimate is too noisy if p is within 1 / `unit_count` of 0 or 1, so
    at least `unit_count` / 3 trials are used.
    """
    range_width = bounds[1] - bounds[0]
    proportion = (value - bounds[0]) / range_width
    variance = (margin / range_width / compute_z_critical_value(level)) ** 2
    trial_count = np.maximum(proportion * (1 - proportion) / variance, unit_count / 3)
    success_count, failure_count = proportion * trial_count, (1 - proportion) * trial_count
    beta_quantile = import_scipy_special().betaincinv
    return Interval(
        bounds[0] + range_width * beta_quantile(success_count, failure_count + 1, (1 - level) / 2),
        bounds[0] + range_width * beta_quantile(success_count + 1, failure_count, (1 + level) / 2),
    )


def run_t_test(
    difference: Array, standard_error: Array, unit_count: Array, max_difference: float, level: float
) -> Comparison:
    """Run the two-sided t-test of the difference between two models' values.

    Args:
        difference: The observed difference.
        standard_error: The standard error of `difference`.
        unit_count: The number of units, which is one more than the degrees of freedom.
        max_difference: The largest possible magnitude of `difference`.
        level: The confidence level of the difference's interval.

    Returns:
        The difference, its t statistic, the p-value and the bounds of the interval.
    """
    are_models_equal = (abs(difference) <= _ZERO_TOLERANCE) & (standard_error <= _ZERO_TOLERANCE)
    statistic = xp.where(are_models_equal, 0, difference / standard_error)
    p_value = 2 * import_scipy_special().stdtr(unit_count - 1, -abs(statistic))
    margin = compute_t_critical_value(level, unit_count) * standard_error
    # If one model is better by `max_difference` on every unit, the sample variance is 0. Use the
    # bound for 0 events instead, where an event is a unit with the opposite difference.
    zero_event_margin = 2 * max_difference * compute_zero_event_bound(unit_count, level)
    margin = xp.where(abs(difference) >= max_difference, zero_event_margin, margin)
    low, high = (
        np.clip(difference + sign * margin, -max_difference, max_difference) for sign in (-1, 1)
    )
    return Comparison(difference, statistic, p_value, low, high)


def _compute_deviations(
    formula: Formula, identity: Resample, resamples: Iterable[Resample]
) -> Array:
    """Return each resample's value minus the value of `identity`, on a new first axis.

    `identity` is the resample that reproduces the original rows. It bins stored scores as the other
    resamples do, so the binning error cancels.
    """
    return np.array([formula(resample) for resample in resamples]) - formula(identity)


def _summarize_bootstrap(deviations: Array, is_extremum: bool) -> ResamplingStats:
    """Return the standard error and bias from (resamples, ...) `deviations`.

    `is_extremum` is whether the value is a curve's maximum or minimum.
    """
    is_finite = np.isfinite(deviations)  # A resample may have no rows of some class.
    finite_count, deviations = is_finite.sum(0), np.where(is_finite, deviations, 0)
    bias = deviations.sum(0) / finite_count
    variance = np.maximum((deviations**2).sum(0) / finite_count - bias**2, 0)
    observed_fraction = _OBSERVED_EXTREMUM_BIAS_FRACTION if is_extremum else 1
    return ResamplingStats(
        np.where(finite_count > 1, np.sqrt(variance), math.nan), bias / observed_fraction
    )

"""An interval for the true binned calibration error, by test inversion.

A bin's *residual* is its number of positives minus the sum of its probabilities. Sampling noise in
the residuals counts as miscalibration, so the estimate is biased upwards, and an interval centered
on it would not cover a calibrated model. Instead, the observed residuals are scaled to a candidate
true error, and simulated noise is added. The interval contains every candidate under which the
observed error lies within the central `level` quantile range of the simulated estimates. The
interval may lie entirely below the observed error.

`bins` is the (..., bins, 4) histogram that `formulas.calibration` describes.
"""

from collections.abc import Iterable

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.formulas.calibration import (
    NEGATIVES_AND_POSITIVES,
    SQUARED_ERROR_SUM,
    compute_residuals,
)
from torch_clfmetrics.intervals.estimates import BinnedCalibrationError
from torch_clfmetrics.intervals.resampling import RESAMPLE_COUNT

# Each bound is found to within 2^-12.
_BISECTION_STEPS = 12


def simulate_row_noise(bins: Array) -> Array:
    """Return (resamples, ..., bins) simulated sampling errors of residuals of independent rows.

    The generator's seed is fixed, so that equal `bins` give equal bounds.
    """
    # A row's residual is its target minus its probability, so the sum of the squared errors
    # estimates the variance of a bin's residual.
    standard_deviation = np.sqrt(bins[..., SQUARED_ERROR_SUM])
    return (
        np.random.default_rng(0).standard_normal((RESAMPLE_COUNT, *standard_deviation.shape))
        * standard_deviation
    )


def compute_bootstrap_noise(bins: Array, resamples: Iterable[Array]) -> Array:
    """Return the (resamples, ..., bins) residuals of `resamples` minus those of `bins`.

    Each histogram in `resamples` is first rescaled to the total weight of `bins`.
    """

    def normalize_residuals(histogram: Array) -> Array:
        return compute_residuals(histogram) / _sum_weights(histogram)

    return np.nan_to_num(
        [normalize_residuals(resample) - normalize_residuals(bins) for resample in resamples]
    ) * _sum_weights(bins)


def invert_calibration_test(
    estimate: BinnedCalibrationError, noise: Array, t_to_z_ratio: Array, level: float
) -> Interval:
    """Compute the interval by bisection on the true error.

    Args:
        estimate: The observed bins and their norm.
        noise: The (resamples, ..., bins) sampling errors of the residuals.
        t_to_z_ratio: Student's t critical value divided by the normal one. It scales the spread of
            the simulated estimates.
        level: The confidence level.

    Returns:
        The bounds for the true calibration error.
    """
    bins, score = xp.to_numpy(estimate.bins), estimate.score
    residuals = compute_residuals(bins)
    observed_error = score(bins, residuals)

    def find_bound(side: int) -> Array:
        """Find the lower bound if `side` is -1, or the upper bound if it is 1.

        That is the true error under which the observed error is at the upper or the lower critical
        quantile of the simulated estimates, respectively.
        """
        # `direction` is the vector of true residuals, up to a scale factor. Noise inflates the norm
        # least if the error is spread over all bins, so the upper bound adds one standard deviation
        # of the noise to the magnitude of every bin's residual.
        direction = residuals + np.copysign(noise.std(0), residuals) if side > 0 else residuals
        # If all residuals are 0, use the direction in which all bins are equally miscalibrated.
        direction = np.where(
            direction.any(-1, keepdims=True), direction, bins[..., NEGATIVES_AND_POSITIVES].sum(-1)
        )
        direction_norm = score(bins, direction)
        low, high = np.zeros_like(observed_error), np.ones_like(observed_error)
        for _ in range(_BISECTION_STEPS):
            candidate_error = (low + high) / 2
            simulated_errors = score(
                bins, (candidate_error / direction_norm)[..., None] * direction + noise
            )
            quantile, median = np.quantile(simulated_errors, [(1 - side * level) / 2, 0.5], 0)
            is_too_high = median + (quantile - median) * t_to_z_ratio > observed_error
            low, high = (
                np.where(is_too_high, low, candidate_error),
                np.where(is_too_high, candidate_error, high),
            )
        # The comparison is false if `observed_error` is NaN.
        return np.where(observed_error == observed_error, high if side > 0 else low, np.nan)

    # An estimate below every simulated one does not prove perfect calibration. So the upper bound
    # is at least the standard deviation of a calibrated model's estimates, or `observed_error` if
    # that is smaller.
    return Interval(
        find_bound(-1),
        np.maximum(find_bound(1), np.minimum(observed_error, score(bins, noise).std(0))),
    )


def _sum_weights(bins: Array) -> Array:
    """Return the (..., 1) total weight of all bins."""
    return bins[..., NEGATIVES_AND_POSITIVES].sum((-2, -1))[..., None]

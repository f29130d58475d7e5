"""The paired test of two models on the same clusters."""

import math

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Comparison
from torch_clfmetrics.base.task import BUCKET_COUNT
from torch_clfmetrics.intervals import resampled, resampling
from torch_clfmetrics.intervals.estimates import RankingEstimate
from torch_clfmetrics.intervals.randomization import run_sign_flip_test
from torch_clfmetrics.intervals.resampled import Estimator
from torch_clfmetrics.statistics.resamples import Resample, SwapResample

# A change in the difference between two models that is below this tolerance is rounding error. It
# is relative to the models' values for a swap, and absolute for a jackknife deviation.
_ROUNDING_TOLERANCE = 1e-13


def compare_estimators(
    first_estimator: Estimator, second_estimator: Estimator, min_p_value: float, level: float
) -> Comparison:
    """Run a paired t-test and a randomization test of two models, and report the larger p-value.

    The t-test is anti-conservative if the models differ on few clusters. The randomization test is
    exact in that case, but only if the models are exchangeable.

    Args:
        first_estimator: The metric on the first model's predictions.
        second_estimator: The metric on the second model's predictions of the same rows.
        min_p_value: A lower bound on the p-value, from another exact test.
        level: The confidence level.

    Returns:
        The comparison. With too few clusters, its statistic and p-value are NaN and its interval
        is the whole range.
    """

    def compute_difference(resample: Resample | None) -> Array:
        return first_estimator.compute_value(resample) - second_estimator.compute_value(resample)

    difference = compute_difference(None)
    max_difference = first_estimator.bounds[1] - first_estimator.bounds[0]
    estimate = first_estimator.get_estimate(None)
    standard_error, _, deviations = resampled.resample_buckets(estimate, compute_difference)
    # Use the smaller of the two models' counts. `units.UnitCounts` describes the fields.
    bucket_count, per_class_bucket_count, _ = map(
        np.minimum,
        resampled.count_buckets(first_estimator),
        resampled.count_buckets(second_estimator),
    )
    if deviations is None:
        # The bootstrap does not attribute the difference to single buckets, so use the smallest
        # p-value that a randomization test of `bucket_count` buckets can give.
        randomization_p_value = 2.0 ** (1 - bucket_count)
    else:
        standard_error = standard_error * resampling.compute_empty_bucket_correction(bucket_count)
        randomization_p_value = run_sign_flip_test(
            _compute_pseudo_values(difference, deviations)
            if isinstance(estimate, RankingEstimate)
            else _compute_swap_effects(first_estimator, second_estimator)
        )
    comparison = resampling.run_t_test(
        difference, standard_error, bucket_count, max_difference, level
    )
    comparison = _increase_p_value(
        comparison, np.maximum(randomization_p_value, min_p_value), level
    )
    has_too_few_units = resampled.has_too_few_units(difference, per_class_bucket_count)
    # These are in the order of the fields of `Comparison`.
    fallbacks = (difference, math.nan, math.nan, -max_difference, max_difference)
    fields = (
        xp.where(has_too_few_units, fallback, field)
        for fallback, field in zip(fallbacks, comparison, strict=True)
    )
    return Comparison(*fields)


def _compute_swap_effects(first_estimator: Estimator, second_estimator: Estimator) -> Array:
    """Return how much the difference decreases if the models swap their predictions in one bucket.

    The result has shape (buckets, ...). It is exactly 0 for a bucket on which the models agree.
    """
    swaps = [SwapResample(index) for index in range(BUCKET_COUNT)]
    model_values = first_estimator.compute_value(None), second_estimator.compute_value(None)
    swapped_differences = np.array(
        [
            first_estimator.compute_value(swap) - second_estimator.compute_value(swap)
            for swap in swaps
        ]
    )
    effects = model_values[0] - model_values[1] - swapped_differences
    tolerance = _ROUNDING_TOLERANCE * np.maximum(*np.abs(model_values))
    return np.where(abs(effects) > tolerance, effects, 0)


def _compute_pseudo_values(difference: Array, deviations: Array) -> Array:
    """Return the jackknife pseudo-value of each bucket that affects `difference`, or else 0.

    Ranking scores use pseudo-values instead of `_compute_swap_effects`, because swapping two
    models' scores in a bucket is invalid if their scales differ.

    Args:
        difference: The difference between the models on all rows.
        deviations: The (buckets, ...) change in `difference` when each bucket is left out.
    """
    has_effect = abs(deviations) > _ROUNDING_TOLERANCE
    # If no bucket changes the difference, all buckets contribute equally to it.
    has_effect |= ~has_effect.any(0)
    return np.where(has_effect, difference - (has_effect.sum(0) - 1) * deviations, 0)


def _increase_p_value(comparison: Comparison, min_p_value: Array, level: float) -> Comparison:
    """Increase the p-value to at least `min_p_value`.

    If the test is then not significant at `level`, its interval is extended to include 0.
    """
    p_value = xp.maximum(comparison.p_value, min_p_value)
    is_significant = p_value < 1 - level
    return comparison._replace(
        p_value=p_value,
        low=xp.where(is_significant, comparison.low, np.minimum(comparison.low, 0)),
        high=xp.where(is_significant, comparison.high, np.maximum(comparison.high, 0)),
    )

"""Intervals and tests for proportions of independent rows."""

# From Python 3.15 on, this defers the import of `statistics` until its first use (PEP 810).
__lazy_modules__ = ["statistics"]

import importlib
import math
from statistics import NormalDist
from typing import Any

import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.statistics.losses import Moments

# A variance below this is treated as 0 plus rounding error.
_MIN_VARIANCE = 1e-12
# With more trials, McNemar's exact test uses the normal tail with a continuity correction, which
# then has a relative error below 1e-4 for p-values of at least 0.001.
_MAX_EXACT_TRIALS = 2**17
# The binomial tail is summed over this many terms, which span 11 standard deviations at
# `_MAX_EXACT_TRIALS` trials.
_TAIL_TERM_COUNT = 2**11
# The modified Wilson interval uses a Poisson bound for up to this many successes or failures.
_MAX_POISSON_EVENTS = 3


def import_scipy_special() -> Any:
    return importlib.import_module("scipy.special")  # Imported lazily, as it takes 0.1 s.


def compute_z_critical_value(level: float) -> float:
    """Return the z for which a standard normal variable is in [-z, z] with probability `level`."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def compute_t_critical_value(level: float, unit_count: Array) -> Array:
    """Return the two-sided critical value of Student's t for a mean over `unit_count` units."""
    return -import_scipy_special().stdtrit(unit_count - 1, (1 - level) / 2)


def compute_wilson_interval(successes: Array, trials: Array, level: float) -> Interval:
    """Compute Wilson's score interval for k `successes` in n `trials`.

    Returns:
        (k + z^2/2 +/- z sqrt(k (n - k) / n + z^2/4)) / (n + z^2).
    """
    z = compute_z_critical_value(level)
    center = successes + z**2 / 2
    margin = z * xp.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    low, high = ((center + side * margin) / (trials + z**2) for side in (-1, 1))
    # Rounding must not put a proportion of 0 or 1 outside its own interval.
    proportion = successes / trials
    return Interval(
        xp.minimum(low, proportion).clip(min=0), xp.maximum(high, proportion).clip(max=1)
    )


def compute_modified_wilson_interval(successes: Array, trials: Array, level: float) -> Interval:
    """Compute Brown, Cai and DasGupta's modification of Wilson's interval.

    Near 0 and 1, the coverage of Wilson's 95% interval falls to 84%. With up to three successes or
    failures, the nearer bound is therefore at least as wide as the one-sided Poisson bound.
    """
    low, high = compute_wilson_interval(successes, trials, level)
    event_counts = range(1, _MAX_POISSON_EVENTS + 1)
    # The lower confidence bound of a Poisson mean, given k events, is a quantile of Gamma(k).
    poisson_lower_bounds = import_scipy_special().gammaincinv(event_counts, 1 - level).tolist()
    for event_count, poisson_bound in zip(event_counts, poisson_lower_bounds, strict=True):
        low = xp.where(successes == event_count, xp.minimum(low, poisson_bound / trials), low)
        high = xp.where(
            trials - successes == event_count, xp.maximum(high, 1 - poisson_bound / trials), high
        )
    return Interval(low, high)


def compute_bounded_mean_interval(moments: Moments, level: float, lower_bound: float) -> Interval:
    """Compute Wilson's interval for the mean of values in [`lower_bound`, 1].

    The values are rescaled to [0, 1], where their mean is p and their variance is s^2. The interval
    uses the number of Bernoulli trials that gives the same variance of the mean: p (1 - p) / s^2
    times the row count, or the row count itself if s^2 is 0. The last axis of `moments` must have
    size 1, and the result omits it.
    """
    row_count, total, sum_of_squares = (sums[..., 0] for sums in moments)
    range_width, mean = 1 - lower_bound, total / row_count
    proportion = (mean - lower_bound) / range_width
    variance = (sum_of_squares / row_count - mean**2) / range_width**2
    effective_trials = xp.where(
        variance > _MIN_VARIANCE, row_count * proportion * (1 - proportion) / variance, row_count
    )
    return Interval(
        *(
            lower_bound + range_width * bound
            for bound in compute_wilson_interval(
                proportion * effective_trials, effective_trials, level
            )
        )
    )


def compute_bonett_price_interval(
    first_only_count: Array, second_only_count: Array, row_count: Array, level: float
) -> Interval:
    """Compute Bonett and Price's interval for the difference of two paired proportions.

    It is the Wald interval after adding one pseudo-count to each discordant cell, that is, to
    `first_only_count` and to `second_only_count`.

    Args:
        first_only_count: The number of rows that only the first model classifies correctly.
        second_only_count: The number of rows that only the second model classifies correctly.
        row_count: The number of all rows.
        level: The confidence level.

    Returns:
        The bounds for (`first_only_count` - `second_only_count`) / `row_count`.
    """
    adjusted_count = xp.where(row_count > 0, row_count + 2, math.nan)
    difference = (first_only_count - second_only_count) / adjusted_count
    discordant_fraction = (first_only_count + second_only_count + 2) / adjusted_count
    margin = compute_z_critical_value(level) * xp.sqrt(
        (discordant_fraction - difference**2) / adjusted_count
    )
    return Interval(xp.maximum(difference - margin, -1), xp.minimum(difference + margin, 1))


def run_mcnemar_test(
    first_only_count: Array, second_only_count: Array, row_count: Array, exact: bool
) -> tuple[Array, Array, Array]:
    """Run McNemar's test of two models on the same rows.

    Args:
        first_only_count: A, the number of rows that only the first model classifies correctly.
        second_only_count: B, the number of rows that only the second model classifies correctly.
        row_count: N, the number of all rows.
        exact: Whether the p-value is from the binomial distribution, instead of chi-squared.

    Returns:
        The difference (A - B) / N, the statistic (A - B)^2 / (A + B), and the two-sided p-value.
    """
    count_difference = xp.where(row_count > 0, first_only_count - second_only_count, math.nan)
    trials = first_only_count + second_only_count
    statistic = xp.where(count_difference != 0, count_difference**2 / trials, 0)
    if not exact:
        return count_difference / row_count, statistic, xp.erfc(xp.sqrt(statistic / 2))
    tail_probability = _compute_binomial_tail(
        xp.minimum(first_only_count, second_only_count), trials
    )
    normal_p_value = xp.erfc((abs(count_difference) - 1) / xp.sqrt(2 * trials))
    p_value = xp.where(
        (trials <= _MAX_EXACT_TRIALS) & (row_count > 0), 2 * tail_probability, normal_p_value
    )
    return count_difference / row_count, statistic, xp.minimum(p_value, 1)


@xp.accept_numpy_arrays
def _compute_binomial_tail(max_successes: torch.Tensor, trials: torch.Tensor) -> torch.Tensor:
    """Return P(X <= `max_successes`) for X ~ Binomial(`trials`, 1/2)."""
    n = trials[..., None]
    k = max_successes[..., None] - torch.arange(_TAIL_TERM_COUNT, device=max_successes.device)
    log_coefficients = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    return (log_coefficients - n * math.log(2)).exp().where(k >= 0, 0).sum(-1)

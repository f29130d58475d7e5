"""Fisher's randomization test for paired data, which is exact for any number of pairs."""

import numpy as np

from torch_clfmetrics.arrays import Array

# The absolute differences are scaled to this sum and rounded to integers, so that dynamic
# programming can count the choices of signs.
_SCALED_MAGNITUDE_SUM = 2**13
# A smaller difference, relative to the largest, is rounding error.
_ZERO_TOLERANCE = 1e-9


def run_sign_flip_test(differences: Array) -> Array:
    """Return the two-sided p-value of a sum of paired differences, over all choices of signs.

    For differences of equal magnitude, this is McNemar's exact test.

    Args:
        differences: An array of shape (pairs, ...). A NaN counts as 0.

    Returns:
        The p-values, of shape (...). With k nonzero differences, each is at least 2^(1 - k).
    """
    return np.apply_along_axis(_compute_p_value, 0, np.nan_to_num(differences, posinf=0, neginf=0))


def _compute_p_value(differences: Array) -> float:
    """Return the two-sided p-value of one vector of paired differences."""
    differences = differences[abs(differences) > _ZERO_TOLERANCE * abs(differences).max()]
    if not len(differences):
        return 1.0
    magnitudes = abs(differences) * (_SCALED_MAGNITUDE_SUM / abs(differences).sum())
    rounded_magnitudes = np.maximum(magnitudes.round(), 1).astype(np.int64)
    observed_statistic = min(magnitudes[differences > 0].sum(), magnitudes[differences < 0].sum())
    # A choice of signs is at least as extreme as the observed one if its negative differences sum
    # to at most `observed_statistic` in magnitude. The total rounding error is added, so that
    # rounding can only increase the p-value. If all signs are equal, only the empty subset counts.
    max_subset_sum = (
        int(observed_statistic + abs(rounded_magnitudes - magnitudes).sum() + 0.5)
        if observed_statistic
        else 0
    )
    # `subset_counts[s]` is the number of subsets of `rounded_magnitudes` whose sum is s. Each
    # subset is one choice of the differences that are negative.
    subset_counts = np.zeros(max_subset_sum + 1)
    subset_counts[0] = 1
    for magnitude in rounded_magnitudes:
        subset_counts[magnitude:] += subset_counts[:-magnitude]
    # Divide by the 2^n choices of signs, and double the result for the opposite tail.
    return float(min(1.0, subset_counts.sum() * 2.0 ** (1 - len(rounded_magnitudes))))

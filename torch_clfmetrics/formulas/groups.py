"""Summaries of a metric's values over groups: their disparity and their mean."""

import math
from typing import NamedTuple

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.statistics.losses import Moments


class Disparity(NamedTuple):
    """The extremes of a metric over the groups whose value is not NaN.

    If every value is NaN, `worst_group` is -1 and the other fields are NaN.
    """

    worst_group: Tensor
    """The index or id of the group with the worst value."""
    worst: Tensor
    """The lowest value, or the highest if lower values are better."""
    gap: Tensor
    """The highest value minus the lowest."""
    ratio: Tensor
    """The lowest value divided by the highest.

    It is 1 if they are equal, and otherwise NaN if the lowest is negative.
    """


def compute_disparity(values: Array, lower_is_better: bool) -> Disparity:
    """Compute the extremes of (groups, ...) `values`. A tie selects the lowest group index."""
    values, is_defined = xp.double(values), values == values
    lowest = xp.where(
        is_defined.any(0), xp.amin(xp.where(is_defined, values, math.inf), 0), math.nan
    )
    highest = xp.where(
        is_defined.any(0), xp.amax(xp.where(is_defined, values, -math.inf), 0), math.nan
    )
    worst_value = highest if lower_is_better else lowest
    are_all_equal = lowest == highest
    worst_group = xp.where(is_defined.any(0), xp.long(values == worst_value).argmax(0), -1)
    ratio = xp.where(are_all_equal, 1, xp.where(lowest >= 0, lowest / highest, math.nan))
    return Disparity(worst_group, worst_value, xp.where(are_all_equal, 0, highest - lowest), ratio)


def average_groups(values: Array, weights: Array | None) -> Array:
    """Compute the unweighted or weighted mean along the first axis, skipping NaN groups."""
    return (_normalize_weights(values, weights) * xp.fill_nan(xp.double(values), 0)).sum(0)


def compute_effective_moments(values: Array, weights: Array | None) -> Moments:
    """Return the moments of an unweighted sample that is equivalent to the weighted groups.

    That sample has the same mean and standard error, and its size is Kish's effective sample size.

    Args:
        values: The (groups, ...) values. A NaN is excluded.
        weights: The (groups,) weights, or None for equal weights.
    """
    normalized_weights, mean = _normalize_weights(values, weights), average_groups(values, weights)
    effective_size = 1 / (normalized_weights**2).sum(0)
    variance = effective_size * (xp.fill_nan(normalized_weights * (values - mean), 0) ** 2).sum(0)
    return Moments(effective_size, effective_size * mean, effective_size * (variance + mean**2))


def _normalize_weights(values: Array, weights: Array | None) -> Array:
    """Return weights shaped like `values` that sum to 1 over the groups, with 0 for a NaN value."""
    masked_weights = xp.double(values == values)
    if weights is not None:
        masked_weights = masked_weights * xp.convert_like(weights, values).reshape(
            -1, *[1] * (values.ndim - 1)
        )
    return masked_weights / masked_weights.sum(0)

"""Calibration formulas on `bins`: a (..., bins, 4) histogram of the predicted probabilities.

The last axis holds four weighted sums over each bin's rows, which the constants below index. A
bin's *frequency* is its fraction of positives, its *confidence* is its mean predicted probability,
and its *residual* is its weight of positives minus the sum of its probabilities. *Fine bins* are
narrow bins that are merged into *quantile bins* of nearly equal weight.
"""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array

Norm = Literal["l1", "l2", "max"]
_SUMS_PER_BIN = 4
NEGATIVES, POSITIVES, PROBABILITY_SUM, SQUARED_ERROR_SUM = range(_SUMS_PER_BIN)
NEGATIVES_AND_POSITIVES = slice(2)
# If a fine bin's midpoint lies exactly on a quantile, adding this assigns it to the upper quantile
# bin regardless of rounding error.
_QUANTILE_TOLERANCE = 1e-9


class ReliabilityPoints(NamedTuple):
    """A reliability curve, with one point per non-empty bin, by increasing confidence.

    If there is one curve per class, each field is a list with one tensor per class.
    """

    frequency: Tensor | list[Tensor]
    """The fraction of the bin's rows that are positive."""
    confidence: Tensor | list[Tensor]
    """The mean predicted probability of the bin's rows."""
    weight: Tensor | list[Tensor]
    """The number of rows, or the sum of their weights."""


class BrierParts(NamedTuple):
    """The Brier score is reliability - resolution + uncertainty + within_bin."""

    reliability: Tensor
    """The weighted mean over the bins of (frequency - confidence)^2."""
    resolution: Tensor
    """The weighted mean over the bins of (frequency - base rate)^2."""
    uncertainty: Tensor
    """base rate * (1 - base rate), where the base rate is the fraction of positives in all rows."""
    within_bin: Tensor
    """The remainder, which is 0 if the probabilities within each bin are equal."""


@xp.accept_numpy_arrays
def merge_into_quantile_bins(fine_bins: Tensor, bin_count: int) -> Tensor:
    """Merge many narrow bins into `bin_count` bins of nearly equal weight.

    Each fine bin goes to the quantile bin that contains the midpoint of its cumulative weight.

    Args:
        fine_bins: The (..., fine bins, 4) sums.
        bin_count: The number of quantile bins.

    Returns:
        The (..., `bin_count`, 4) sums.
    """
    weight = fine_bins[..., NEGATIVES_AND_POSITIVES].sum(-1, keepdim=True)
    cumulative_weight = weight.cumsum(-2)
    total_weight = cumulative_weight[..., -1:, :]
    midpoints = (cumulative_weight - weight / 2) * bin_count / total_weight + _QUANTILE_TOLERANCE
    bin_indices = midpoints.nan_to_num(0).long().clamp(max=bin_count - 1).expand_as(fine_bins)
    return fine_bins.new_zeros(*fine_bins.shape[:-2], bin_count, _SUMS_PER_BIN).scatter_add_(
        -2, bin_indices, fine_bins
    )


def compute_calibration_error(weight: Array, residual: Array, norm: Norm) -> Array:
    """Compute a norm of |frequency - confidence| over the bins, weighted by `weight`.

    Args:
        weight: The (..., bins) total weight of each bin.
        residual: Each bin's positives minus the sum of its probabilities.
        norm: "l1" for the mean, "l2" for the root mean square, or "max" for the maximum.

    Returns:
        The error, with the last axis reduced.
    """
    residual = abs(residual)
    total_weight = weight.sum(-1)
    if norm == "l1":
        return residual.sum(-1) / total_weight
    bin_errors = xp.fill_nan(residual / weight, 0)
    if norm == "l2":
        return xp.sqrt((residual * bin_errors).sum(-1) / total_weight)
    return xp.where(total_weight > 0, xp.amax(bin_errors), math.nan)


def compute_reliability_points(bins: Array) -> ReliabilityPoints:
    """Compute the reliability curve of one class from its (bins, 4) sums."""
    negatives, positives, probability_sum, _ = bins[bins[:, NEGATIVES_AND_POSITIVES].any(-1)].T
    weight = negatives + positives
    return ReliabilityPoints(positives / weight, probability_sum / weight, weight)


def decompose_brier_score(bins: Array) -> Array:
    """Decompose each class's Brier score into `BrierParts`, stacked on a new first axis."""
    negatives, positives, probability_sum, squared_error_sum = (
        bins[..., field] for field in range(_SUMS_PER_BIN)
    )
    weight = negatives + positives
    total_weight = weight.sum(-1)
    base_rate = positives.sum(-1) / total_weight
    reliability = xp.nansum((positives - probability_sum) ** 2 / weight)
    resolution = xp.nansum((positives - weight * base_rate[..., None]) ** 2 / weight)
    uncertainty = base_rate * negatives.sum(-1)
    within_bin = squared_error_sum.sum(-1) - reliability + resolution - uncertainty
    return xp.stack([reliability, resolution, uncertainty, within_bin]) / total_weight


def compute_residuals(bins: Array) -> Array:
    """Return each bin's weight of positives minus its sum of probabilities."""
    return bins[..., POSITIVES] - bins[..., PROBABILITY_SUM]

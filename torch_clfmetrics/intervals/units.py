"""Count the independent units that an estimate is computed from: rows, or buckets of clusters."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.calibration import NEGATIVES_AND_POSITIVES
from torch_clfmetrics.intervals.estimates import (
    BinnedCalibrationError,
    Estimate,
    MeanOfLoss,
    MeanScore,
    Proportion,
    RankingEstimate,
    RatioOfLosses,
    TableScore,
)
from torch_clfmetrics.statistics.counts import Counts

# The effective number of clusters assumes perfectly correlated rows, which is usually too
# conservative. Without this lower bound on that number, a 95% interval over 30 clusters of unequal
# sizes would have 99% coverage.
_MIN_EFFECTIVE_UNITS = 8


class UnitCounts(NamedTuple):
    """Numbers of independent units. All fields broadcast against the metric's value."""

    count: Array
    """The number of units that have the rarer outcome, such as the positives.

    For a macro mean, it is `per_class_count` times the number of classes, and at most the number of
    non-empty buckets if the units are buckets.
    """
    per_class_count: Array
    """The same as `count` or, for a macro mean, the harmonic mean of the classes' counts."""
    effective: Array
    """The number of equal-sized units that would estimate the variance equally well."""


class SampleSizes(NamedTuple):
    """The amount of data that an estimate uses, by outcome.

    An *outcome* is a kind of row that the value needs. AUROC has two, the positives and the
    negatives, and most other values have one.
    """

    outcome_weights: Array
    """The (outcomes, ...) total row weights. Any further axis indexes the classes."""
    is_macro_mean: bool = False
    """Whether the last axis indexes the classes of a macro mean."""


def count_row_units(sizes: SampleSizes) -> UnitCounts:
    """Count the units of an estimate whose rows are independent, so that each row is a unit."""
    row_counts = sizes.outcome_weights.min(0)
    if not sizes.is_macro_mean:
        count = row_counts.reshape(()) if row_counts.size == 1 else row_counts
        return UnitCounts(count, per_class_count=count, effective=count)
    nonzero_counts = row_counts[row_counts > 0]
    harmonic_mean = np.nan_to_num(len(nonzero_counts) / (1 / nonzero_counts).sum())
    count = harmonic_mean * len(nonzero_counts)
    return UnitCounts(count, per_class_count=harmonic_mean, effective=count)


def count_bucket_units(bucket_sizes: Iterable[SampleSizes]) -> UnitCounts:
    """Count the buckets that contribute rows to an estimate, given each bucket's sample sizes."""
    bucket_weights, macro_mean_flags = zip(*bucket_sizes, strict=True)
    is_macro_mean = macro_mean_flags[0]  # It is the same for every bucket.
    weights = np.array(bucket_weights, float)  # (buckets, outcomes[, classes])
    # With each nonempty bucket counted as one row, `count_row_units` counts buckets.
    count, per_class_count, _ = count_row_units(SampleSizes((weights > 0).sum(0), is_macro_mean))
    weight_fractions = np.nan_to_num(weights / weights.sum(0))
    if is_macro_mean:
        count = np.minimum(count, weights.any((1, 2)).sum())
        weight_fractions = weight_fractions.sum(2)
    # Carter, Schnepel and Steigerwald's effective number of clusters, for perfectly correlated
    # rows. `count_row_units` takes its minimum over the outcomes.
    effective_count = count_row_units(
        SampleSizes((weight_fractions**2).sum(0) ** 2 / (weight_fractions**4).sum(0))
    ).count
    return UnitCounts(
        count, per_class_count, np.maximum(effective_count, np.minimum(count, _MIN_EFFECTIVE_UNITS))
    )


def get_sample_sizes(estimate: Estimate) -> SampleSizes | None:
    """Return the sample sizes of `estimate`, or None if its type does not record them."""
    match estimate:
        case Proportion():
            return _create_single_outcome_sizes(estimate.trials)
        case MeanScore() | MeanOfLoss():
            weight = estimate.moments.weight
            return _create_single_outcome_sizes(weight if estimate.is_per_class else weight.sum())
        case RatioOfLosses():
            return _get_loss_ratio_sizes(estimate)
        case BinnedCalibrationError():
            weight = estimate.bins[..., NEGATIVES_AND_POSITIVES].sum((-2, -1))
            return _create_single_outcome_sizes(weight if estimate.is_per_class else weight.sum())
        case TableScore():
            return _get_table_sizes(estimate)
        case RankingEstimate():
            return _get_ranking_sizes(estimate)
    return None


def infer_sample_sizes(value: Array) -> SampleSizes:
    """Infer whether a bucket has rows, for a formula whose estimate records no sample sizes.

    Args:
        value: The formula's value on the bucket's rows. An empty bucket gives NaN, or only zeros.
    """
    is_finite = np.isfinite(value)
    return _create_single_outcome_sizes(is_finite & value[is_finite].any())


def _create_single_outcome_sizes(weights: Array, is_macro_mean: bool = False) -> SampleSizes:
    return SampleSizes(np.asarray(xp.to_numpy(weights))[None], is_macro_mean)


def _get_table_sizes(estimate: TableScore) -> SampleSizes:
    """Return the sample sizes of a function of per-class counts or of a confusion matrix."""
    table = estimate.table
    if estimate.class_sizes is not None:
        return _create_single_outcome_sizes(estimate.class_sizes, estimate.combines_classes)
    if not isinstance(table, Counts):
        return _create_single_outcome_sizes(table.sum())
    return _create_single_outcome_sizes(
        table.total.sum() if estimate.combines_classes else table.support
    )


def _get_loss_ratio_sizes(estimate: RatioOfLosses) -> SampleSizes:
    """Return the weights of the positives and the negatives or, if multiclass, of all rows."""
    total_weight = xp.to_numpy(estimate.losses.log_loss.weight)
    positive_weight = xp.to_numpy(estimate.targets.total)
    # A multiclass task has one loss for several classes.
    if len(positive_weight) > len(total_weight):
        return _create_single_outcome_sizes(total_weight)
    outcome_weights = np.stack([positive_weight, total_weight - positive_weight])
    return SampleSizes(outcome_weights if estimate.is_per_class else outcome_weights.sum(1))


def _get_ranking_sizes(estimate: RankingEstimate) -> SampleSizes:
    """Return the weights of the positives and, if `estimate` needs them, of the negatives."""
    outcome_count = 1 + estimate.needs_negatives
    outcome_weights = xp.to_numpy(estimate.ranking.get_class_sizes())[:outcome_count]
    averaging = estimate.averaging
    if averaging.average == "micro":
        return SampleSizes(outcome_weights)
    outcome_weights = averaging.select_classes(outcome_weights)
    if averaging.average in ("none", "macro"):
        return SampleSizes(outcome_weights, averaging.combines_classes)
    return SampleSizes(outcome_weights.sum(1))

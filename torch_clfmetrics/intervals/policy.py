"""Select the interval method for an estimate, or raise if no method is valid."""

from typing import NamedTuple

from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.intervals import means, normal, resampled
from torch_clfmetrics.intervals.class_scores import compute_delong_interval, compute_table_interval
from torch_clfmetrics.intervals.estimates import (
    BinnedCalibrationError,
    Difference,
    Estimate,
    Mean,
    MeanOfLoss,
    MeanScore,
    Proportion,
    RankingEstimate,
    RatioOfLosses,
    ROCArea,
    TableScore,
    UnsupportedReason,
)
from torch_clfmetrics.intervals.proportions import compute_modified_wilson_interval
from torch_clfmetrics.intervals.resampled import Estimator
from torch_clfmetrics.kernels.spec import HAS_CLUSTER_IDS, ValidationCounter
from torch_clfmetrics.statistics.exact import ExactRanking

# These two strings end without punctuation, so that an error message can append alternatives.
_CLUSTERED_ADVICE = "Build the metric with `clustered=True`"
_CORRELATED_LABELS_MESSAGE = (
    "The labels of a row are correlated and the state does not record their covariance, so there "
    f"is no valid interval. {_CLUSTERED_ADVICE}"
)
# In each message, {} is replaced with the metric's name. `multidim_average`, `per_sample` and
# `reduce` are arguments of the metric's constructor. Only `ByGroup` has `reduce`.
_UNSUPPORTED_MESSAGES = {
    UnsupportedReason.UNKNOWN: (
        f"{{}} has no interval method without clusters. {_CLUSTERED_ADVICE}."
    ),
    UnsupportedReason.CURVE: (
        "{} has no interval. Of the curves, only ROC, PrecisionRecallCurve and NetBenefit have "
        "confidence bands."
    ),
    UnsupportedReason.PER_SAMPLE: (
        'With `multidim_average="samplewise"`, each value belongs to one sample and has no '
        'interval. Use "mean" for an interval over the samples.'
    ),
    UnsupportedReason.BEST_CONSTANT: (
        "{} selects the most frequent prediction on the same rows that it scores. With several "
        "classes or labels, an interval cannot correct that selection bias."
    ),
    UnsupportedReason.BINNED_CALIBRATION: (
        "There is no valid interval for {}: noise in a bin counts as miscalibration, so the "
        "estimate is biased, and an interval around it would not cover the true value of a "
        "well-calibrated model. CalibrationError corrects for that, and BrierScore has no such "
        "bias."
    ),
    UnsupportedReason.PRODUCT: (
        "The product of the likelihoods decreases with every row, so it estimates no quantity "
        "that an interval could cover. Use `per_sample=True`, or `LogLikelihood`."
    ),
    UnsupportedReason.EXTREME_GROUPS: (
        "`reduce` selects the extreme groups, which differ even by chance alone, so there is no "
        "valid interval. With `reduce=None`, each group has one."
    ),
}


class SamplingDesign(NamedTuple):
    """What is known about how the rows of an estimate were sampled."""

    metric_name: str
    counters: list[float]
    """The validation counters, which `ValidationCounter` indexes."""
    independent: bool
    """Whether the user asserts that rows and labels are independent.

    It also asserts that any weights are frequency weights.
    """
    has_fractional_counts: bool = False
    """Whether a row with a soft target is counted fractionally."""
    clustered: bool = False
    """Whether the metric has `clustered=True`."""


def compute_interval(estimator: Estimator, design: SamplingDesign, level: float) -> Interval:
    """Compute the confidence interval of a metric.

    Args:
        estimator: The metric and its rows.
        design: How the rows were sampled.
        level: The confidence level.

    Returns:
        Bounds with the shape of the metric's value.

    Raises:
        ValueError: If no method is valid for this estimate and design.
    """
    estimate = estimator.get_estimate(None)
    if isinstance(estimate, Difference) and design.clustered:
        return _compute_difference_interval(estimate, level)
    if design.clustered:
        require_cluster_support(estimate, design.metric_name)
        return resampled.compute_cluster_interval(estimator, design.metric_name, level)
    return compute_independent_interval(estimate, estimator, design, level)


def compute_independent_interval(
    estimate: Estimate, estimator: Estimator, design: SamplingDesign, level: float
) -> Interval:
    """Compute an interval for a metric without clusters, or raise if its rows are correlated."""
    if isinstance(estimate, UnsupportedReason):
        raise ValueError(_UNSUPPORTED_MESSAGES[estimate].format(design.metric_name))
    if getattr(estimate, "combines_labels", False) and not design.independent:
        raise ValueError(
            f"This {design.metric_name} combines several labels. {_CORRELATED_LABELS_MESSAGE}, use "
            "`average=None` for one interval per label, or pass `independent=True` if the labels "
            "are independent."
        )
    is_per_sample = getattr(estimate, "is_per_sample", False)
    # In a mean of per-sample values, each sample counts once, whatever the weights of its rows.
    if is_per_sample and isinstance(estimate, MeanScore | MeanOfLoss):
        _require_independent_units(design, is_per_sample)
    else:
        require_independent_rows(design, is_per_sample)
    match estimate:
        case Proportion():
            return compute_modified_wilson_interval(estimate.successes, estimate.trials, level)
        case MeanScore():
            return means.compute_score_interval(estimate, level)
        case Mean():
            return means.compute_unbounded_interval(estimate, design.metric_name, level)
        case TableScore():
            return compute_table_interval(estimate, design.metric_name, level)
        case MeanOfLoss():
            return _compute_loss_interval(estimate, design, level)
        case RatioOfLosses():
            return _compute_loss_ratio_interval(estimate, estimator, design, level)
        case BinnedCalibrationError():
            return resampled.compute_calibration_interval(
                estimator, design.metric_name, level, clustered=False
            )
        case RankingEstimate():
            return _compute_ranking_interval(estimate, estimator, design, level)
        case Difference():
            return _compute_difference_interval(estimate, level)


def is_interval_unsupported(estimate: Estimate, clustered: bool) -> bool:
    """Return whether this type of estimate has no interval, regardless of the rows.

    `clustered` is whether the metric has `clustered=True`.
    """
    return isinstance(estimate, UnsupportedReason) and not (
        clustered and estimate is UnsupportedReason.UNKNOWN
    )


def require_cluster_support(estimate: Estimate, metric_name: str) -> None:
    """Raise a `ValueError` if resampling the clusters cannot give `estimate` an interval."""
    if isinstance(estimate, UnsupportedReason) and is_interval_unsupported(
        estimate, clustered=True
    ):
        raise ValueError(_UNSUPPORTED_MESSAGES[estimate].format(metric_name))


def _require_independent_units(design: SamplingDesign, is_per_sample: bool) -> None:
    """Raise a `ValueError` if the units are correlated, unless the user asserts independence.

    If `is_per_sample`, the units are whole samples, which are correlated if `clusters` were passed.
    Otherwise the units are rows, which are also correlated if one sample has several rows.
    """
    has_correlated_units = (
        _has_cluster_ids(design) if is_per_sample else design.counters[ValidationCounter.CLUSTERED]
    )
    if has_correlated_units and not design.independent:
        raise ValueError(
            "Samples or clusters contributed several rows each, such as pixels or tokens. Those "
            "rows are correlated, and an interval that ignores this is far too narrow. "
            f"{_CLUSTERED_ADVICE}, or pass `independent=True` if the rows are independent."
        )


def require_independent_rows(design: SamplingDesign, is_per_sample: bool = False) -> None:
    """Raise a `ValueError` unless the rows are independent, as unclustered methods assume."""
    _require_independent_units(design, is_per_sample)
    counters = design.counters
    if counters[ValidationCounter.FRACTIONAL_WEIGHT]:
        raise ValueError(
            "`sample_weight` must hold integers to be read as frequency weights, but held "
            f"fractions. {_CLUSTERED_ADVICE}, which reads them as sampling weights."
        )
    # A counter value strictly between 0 and 1 only records that `sample_weight` was passed. See
    # `kernels.spec.HAS_WEIGHTS`.
    if counters[ValidationCounter.WEIGHTED] >= 1 and not design.independent:
        raise ValueError(
            "`sample_weight` held weights other than 0 and 1, which is ambiguous. For sampling "
            "weights, such as after keeping one negative in 100, build the metric with "
            "`clustered=True`. For frequency weights, where weight k stands for k separate rows, "
            "pass `independent=True`."
        )
    if design.has_fractional_counts and counters[ValidationCounter.SOFT_TARGET]:
        raise ValueError(
            '`soft_targets="share"` split rows into fractions, but an interval needs counts of '
            f'independent rows. {_CLUSTERED_ADVICE}, or use `soft_targets="top"`.'
        )


def require_independent_groups(design: SamplingDesign) -> None:
    """Raise a `ValueError` unless the groups are independent, as their mean's interval assumes."""
    if _has_cluster_ids(design) and not design.independent:
        raise ValueError(
            f"The interval of a mean of {design.metric_name} assumes independent groups, but "
            "`clusters` were passed, which may join groups. If the groups are the clusters, pass "
            "the same tensor for both. If no cluster spans groups, pass `independent=True`. "
            "Otherwise, group by the clusters."
        )


def _has_cluster_ids(design: SamplingDesign) -> bool:
    """Return whether any batch had `clusters`.

    A nonzero counter is not sufficient, because `kernels.spec.HAS_CORRELATED_ROWS` adds a much
    smaller increment to the same counter.
    """
    return design.counters[HAS_CLUSTER_IDS.counter] >= HAS_CLUSTER_IDS.increment


def _compute_difference_interval(estimate: Difference, level: float) -> Interval:
    *_, low, high = estimate.run_test(level)
    return Interval(low, high)


def _compute_loss_interval(estimate: MeanOfLoss, design: SamplingDesign, level: float) -> Interval:
    if not estimate.is_per_class and len(estimate.moments.weight) > 1:
        raise ValueError(
            f"{design.metric_name} is a mean over labels. {_CORRELATED_LABELS_MESSAGE}, or use "
            "`average=None`."
        )
    return means.compute_loss_interval(estimate, design.metric_name, level)


def _compute_loss_ratio_interval(
    estimate: RatioOfLosses, estimator: Estimator, design: SamplingDesign, level: float
) -> Interval:
    if design.counters[ValidationCounter.SOFT_TARGET]:
        raise ValueError(
            "With soft targets, the state does not record the covariance of the two losses of "
            f"{design.metric_name}. {_CLUSTERED_ADVICE}."
        )
    # Version 1 of the saved state's format has no `class_losses`, so loading fills them with NaN.
    if (estimate.class_losses != estimate.class_losses).any():
        raise ValueError(
            "This state was saved in format 1, without the per-class losses that an interval of "
            f"{design.metric_name} needs. Evaluate the data again."
        )
    return resampled.compute_delta_method_interval(
        estimator, normal.compute_loss_ratio_variance(estimate), design.metric_name, level
    )


def _compute_ranking_interval(
    estimate: RankingEstimate, estimator: Estimator, design: SamplingDesign, level: float
) -> Interval:
    if estimate.averaging.combines_classes and not isinstance(estimate.ranking, ExactRanking):
        raise ValueError(
            f"This {design.metric_name} combines several classes of the same rows, so its interval "
            f"needs each row's scores. {_CLUSTERED_ADVICE}, or use `thresholds=None`."
        )
    if isinstance(estimate, ROCArea):
        return compute_delong_interval(estimate, level)
    return resampled.compute_ranking_interval(estimator, estimate, design.metric_name, level)

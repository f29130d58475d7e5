"""A report's confidence intervals and bands. Those that a metric cannot provide are omitted."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.formulas.counts import compute_f_beta, compute_jaccard
from torch_clfmetrics.intervals import policy
from torch_clfmetrics.intervals.estimates import Estimate, Proportion, TableScore
from torch_clfmetrics.intervals.resampled import Estimator
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.count_family import RatioMetric
from torch_clfmetrics.metrics.estimators import get_sampling_design
from torch_clfmetrics.metrics.ranking_curves import RankingCurve
from torch_clfmetrics.report.classes import compute_class_scores, expand_binary_counts
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.resampled_view import resample_view
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts
from torch_clfmetrics.statistics.resamples import Resample

# Above this many classes, the per-class F1 intervals are not resampled, which would be slow.
_MAX_RESAMPLED_CLASSES = 100
# Above this many classes, the curves' confidence bands are omitted because they would overlap.
_MAX_CLASSES_WITH_BANDS = 4
# The lowest and highest possible values of F1 and of the Jaccard index.
_SCORE_RANGE = (0, 1)


def compute_optional_interval(
    metric: ClassificationMetric, view: StateView, level: float, independent: bool
) -> Interval | None:
    """Return the interval, or None if computing it raises a `ValueError` or a `UserWarning`."""
    with suppress(ValueError, UserWarning), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return metric._compute_interval(view, level, independent)
    return None


@xp.ignore_floating_point_errors
def compute_bands(
    members: Mapping[str, Any], view: StateView, level: float, independent: bool
) -> dict[MetricHandle, Interval | None]:
    """Return each ranking curve's confidence band, or None for a curve that cannot provide one.

    Curves with more than `_MAX_CLASSES_WITH_BANDS` classes are omitted.
    """
    curves = (member for member in members.values() if isinstance(member, RankingCurve))
    curves_with_bands = (curve for curve in curves if curve.task.width <= _MAX_CLASSES_WITH_BANDS)
    return {
        curve._handle: compute_optional_interval(curve, view, level, independent)
        for curve in curves_with_bands
    }


def compute_f1_intervals(
    f1_metric: RatioMetric, view: StateView, level: float, independent: bool
) -> Sequence[Array]:
    """Return the (classes,) lower and upper bounds of F1, or () if no interval method applies."""
    task = f1_metric.task
    # F1 = 2 J / (1 + J), and the Jaccard index J is a proportion, whose interval has a closed form.
    uses_jaccard = task.width > _MAX_RESAMPLED_CLASSES
    formula = compute_jaccard if uses_jaccard else partial(compute_f_beta, beta=1)
    compute_scores = partial(compute_class_scores, task, formula)

    def get_counts(resample: Resample | None) -> Counts:
        return expand_binary_counts(task, resample_view(view, resample)[f1_metric._counts])

    def get_estimate(resample: Resample | None) -> Estimate:
        counts = get_counts(resample)
        return (
            Proportion(*formula(counts))
            if uses_jaccard
            else TableScore(compute_scores, counts, _SCORE_RANGE)
        )

    estimator = Estimator(
        get_estimate,
        lambda resample: xp.to_numpy(compute_scores(get_counts(resample))),
        _SCORE_RANGE,
    )
    with suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A rare class gets the interval [0, 1].
        design = get_sampling_design(f1_metric, view, independent)
        bounds = policy.compute_interval(estimator, design, level)
        return [2 * bound / (1 + bound) for bound in bounds] if uses_jaccard else bounds
    return ()

"""`multidim_average`: pool the rows of all samples, score each sample, or average those scores."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.intervals.estimates import (
    Estimate,
    Mean,
    MeanOfLoss,
    MeanScore,
    UnsupportedReason,
)
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReducedStatistic
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.per_sample import CompositeStatistic, PerSample, SampleScores

MultidimAverage = Literal["global", "samplewise", "mean"]
Score = Callable[[Any], Array]
"""Maps a statistic's data, which may have leading batch axes, to a metric's value."""


def track_samples(
    metric: ClassificationMetric,
    multidim_average: MultidimAverage,
    statistic: ReducedStatistic[Any],
    named_score: tuple[str, Score] | None = None,
) -> None:
    """Make `metric` track `statistic` over all samples, per sample, or as a mean of scores.

    Args:
        metric: The metric that is being constructed.
        multidim_average: "global" pools the rows of all samples, "samplewise" keeps one accumulator
            per sample, and "mean" accumulates the moments of the per-sample scores.
        statistic: The statistic that the score reads.
        named_score: (name, function) of the score. The name includes the score's settings, and is
            part of the key of saved state. If this is None, "mean" is not supported.
    """
    choices = ("global", "samplewise") if named_score is None else get_args(MultidimAverage)
    if validate_choice("multidim_average", multidim_average, choices) == "global":
        metric.track(
            *statistic.components if isinstance(statistic, CompositeStatistic) else [statistic]
        )
    elif named_score is None or multidim_average == "samplewise":
        metric._output = OutputType.TABLE
        metric._logging_advice = f'`multidim_average="{"mean" if named_score else "global"}"`'
        # A single sample's value has no interval, so its statistic needs no cluster buckets.
        metric.track(PerSample(replace(metric.task, clustered=False), statistic))
    else:
        column_count = len(metric._get_entry_names()) if metric._output is OutputType.VECTOR else 1
        name, score = named_score
        metric.track(SampleScores(metric.task, statistic, name, column_count, score))


def apply_score(metric: ClassificationMetric, view: StateView, score: Score) -> Array:
    """Apply `score` to the statistic that `track_samples` registered."""
    statistic, *remaining_statistics = metric._statistics
    # Several statistics are the components of one `CompositeStatistic`, unless the task infers
    # logits. The second is then the logit variant of the first, which `score` does not read.
    if remaining_statistics and not metric.task.infers_logits:
        return score(tuple(view[component] for component in metric._statistics))
    statistic_data = view[statistic]
    if isinstance(statistic, SampleScores):
        means = statistic_data.total / statistic_data.weight
        return means if metric._output is OutputType.VECTOR else means[..., 0]
    return statistic_data.map(score) if isinstance(statistic, PerSample) else score(statistic_data)


def estimate_per_sample(metric: ClassificationMetric, view: StateView) -> Estimate | None:
    """Return the estimate of a per-sample metric, or None if the rows are pooled."""
    statistic = metric._statistics[0]
    if isinstance(statistic, SampleScores):
        return estimate_mean(metric, view[statistic], metric._output is OutputType.VECTOR)
    return UnsupportedReason.PER_SAMPLE if isinstance(statistic, PerSample) else None


def estimate_mean(metric: ClassificationMetric, moments: Moments, is_per_class: bool) -> Estimate:
    """Return the estimate for the mean of a metric's values on independent samples or groups.

    Args:
        metric: The metric, whose range determines the type of the estimate.
        moments: The moments of its values, with one column per class or a single column.
        is_per_class: Whether the result has one mean per column, instead of being a scalar.
    """
    lower_bound, upper_bound = metric._get_value_range()
    if math.isfinite(lower_bound) and upper_bound == 1:
        return MeanScore(moments, lower_bound, is_per_class, is_per_sample=True)
    # The distance of each value from its finite bound is right-skewed, like a loss.
    bound, sign = (lower_bound, 1) if math.isfinite(lower_bound) else (upper_bound, -1)
    if not math.isfinite(bound):
        return Mean(Moments(*(moment if is_per_class else moment[0] for moment in moments)))
    weight, total, sum_of_squares = moments
    # The moments of sign * (value - bound), expanded in terms of the moments of the values.
    distance_moments = Moments(
        weight,
        sign * (total - bound * weight),
        sum_of_squares - bound * (2 * total - bound * weight),
    )
    return MeanOfLoss(
        distance_moments,
        upper_bound=upper_bound - lower_bound,
        transform=lambda distance: bound + sign * distance,
        is_decreasing=sign < 0,
        is_per_class=is_per_class,
        is_per_sample=True,
    )

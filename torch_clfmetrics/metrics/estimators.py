"""Convert a metric and a view of its state to the inputs that the `intervals` package takes."""

from typing import Any

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.intervals.policy import SamplingDesign
from torch_clfmetrics.intervals.resampled import Estimator
from torch_clfmetrics.state.resampled_view import resample_view
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.resamples import Resample


def get_sampling_design(metric: Any, view: StateView, independent: bool) -> SamplingDesign:
    """Return how the rows of `view` were sampled, which determines the valid interval methods.

    `independent` is the argument of `ClassificationMetric.interval`.
    """
    # The rule "share" splits a row with a soft target among the classes.
    has_fractional_counts = any(
        statistic.spec.soft_target_rule == "share" for statistic in metric._statistics
    )
    metric_name, is_clustered = type(metric).__name__, metric.task.clustered
    return SamplingDesign(
        metric_name, view.counters, independent, has_fractional_counts, is_clustered
    )


def create_estimator(metric: Any, view: StateView) -> Estimator:
    """Return an `Estimator` that evaluates the metric on `view`, and on resamples of it."""

    def compute_value(resample: Resample | None) -> Array:
        """Return the metric's value on `resample`, or on the original rows if it is None."""
        values = metric._compute_interval_values(resample_view(view, resample))
        return np.asarray(xp.to_numpy(values), np.float64)

    return Estimator(
        lambda resample: metric.estimate(resample_view(view, resample)),
        compute_value,
        metric._get_value_range(),
    )

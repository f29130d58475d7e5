"""A paired significance test of two models, for any metric."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.arguments import validate_confidence_level
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import Comparison, OutputType
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.batch.two_models import bind_positional_options
from torch_clfmetrics.intervals import policy, resampled
from torch_clfmetrics.intervals.comparison import compare_estimators
from torch_clfmetrics.intervals.estimates import (
    BinnedCalibrationError,
    Difference,
    Estimate,
    RankingEstimate,
)
from torch_clfmetrics.intervals.proportions import run_mcnemar_test
from torch_clfmetrics.kernels.spec import StatisticType, ValidationCounter
from torch_clfmetrics.metrics.accuracy import Accuracy
from torch_clfmetrics.metrics.base import ClassificationMetric, Values
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.estimators import create_estimator
from torch_clfmetrics.metrics.overrides import delegate_forward
from torch_clfmetrics.metrics.template import create_template, get_base_arguments
from torch_clfmetrics.state.resampled_view import count_differing_buckets
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope
from torch_clfmetrics.statistics.counts import ClassCounts, Hits
from torch_clfmetrics.statistics.predictions import DiscordantPairs


class Compare(ClassificationMetric):
    """A paired test of the difference metric(a) - metric(b) between two models, a and b.

    The value is (difference, statistic, p_value, low, high).

    The test resamples clusters, as `interval()` does with `clustered=True`. If `update` receives no
    `clusters`, each sample is a cluster. Weights are sampling weights. The statistic is the
    difference divided by its standard error, and the two-sided p-value is the larger of two: that
    of a t-test, and that of an exact randomization test.

    Args:
        metric: Any metric with a scalar or per-class value. It is copied without its state.
        level: The confidence level of (low, high).

    >>> from torch_clfmetrics import Recall
    >>> comparison = Compare(Recall("binary"))
    >>> comparison.update([1] * 40, [1, 1, 1, 0] * 10, [1] * 40)
    >>> comparison.compute().difference
    tensor(0.2500, dtype=torch.float64)
    """

    metric: ClassificationMetric
    _field_names = Comparison._fields

    def __init__(self, metric: ClassificationMetric, *, level: float = 0.95) -> None:
        # The error for an unsupported `metric` ends with this advice.
        advice = (
            "For a collection, make a Compare of each member. For one group, pass its mask as "
            "`sample_weight`. For the mean over groups, give each model's values per group to "
            "`scipy.stats.ttest_rel`."
        )
        super().__init__(**get_base_arguments(metric, "Compare", advice) | {"clustered": True})
        self.level = validate_confidence_level(level)
        # Bypass `__setattr__`, which would register this private copy of `metric` as a submodule.
        self.__dict__["metric"] = create_template(metric)
        axis_count = self._validate_metric()
        self._output = OutputType.TABLE if axis_count else OutputType.VECTOR
        # Each model is accumulated as one group.
        task = replace(metric.task, num_groups=2, clustered=True, per_model=True)
        # Excluding the rows that are invalid for either model costs two more passes over the batch,
        # so it is done only for `on_invalid="skip"`.
        task = replace(task, skips_rows_for_both_models=self.on_invalid == "skip")
        self._discordant_pairs = _create_discordant_pairs(metric)
        statistics = [
            *metric._statistics,
            *([self._discordant_pairs] if self._discordant_pairs else []),
        ]
        self.track(*(replace(statistic, task=task) for statistic in statistics))
        self.to(metric.device)
        self._argument_names = metric._argument_names

    def update(  # type: ignore[override]
        self,
        preds_a: Values,
        preds_b: Values,
        target: Values,
        *positional_options: Values | None,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> None:
        """Add two models' outputs for the same rows. If this raises, the state is unchanged."""
        if positional_options:
            sample_weight, clusters = bind_positional_options(
                (preds_a, preds_b),
                target,
                positional_options,
                sample_weight=sample_weight,
                clusters=clusters,
            )
        dispatch_batch(
            self, _create_model_inputs(preds_a, preds_b, target, sample_weight, clusters)
        )

    def forward(  # type: ignore[override]
        self,
        preds_a: Values,
        preds_b: Values,
        target: Values,
        *positional_options: Values | None,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> Any:
        """Add a batch, and return the test on that batch alone. This synchronizes with a GPU."""
        if positional_options:
            sample_weight, clusters = bind_positional_options(
                (preds_a, preds_b),
                target,
                positional_options,
                sample_weight=sample_weight,
                clusters=clusters,
            )
        if self._forward_calls_overrides:
            return delegate_forward(
                self, preds_a, preds_b, target, sample_weight=sample_weight, clusters=clusters
            )
        return dispatch_batch(
            self,
            _create_model_inputs(preds_a, preds_b, target, sample_weight, clusters),
            evaluate=True,
        )

    def evaluate(self, view: StateView) -> Comparison:
        return self._compare_models(view, self.level)

    def estimate(self, view: StateView) -> Estimate:
        return Difference(lambda level: self._compare_models(view, level))

    def _check_value(self, view: StateView, value: Comparison) -> None:
        for model_index in (0, 1):
            model_view = view.select_group(model_index, self._statistics)
            self.metric._check_value(model_view, self.metric.evaluate(model_view))
        # Only NaN differs from itself.
        if ((value.p_value != value.p_value) & xp.isfinite(value.difference)).any():
            warn(
                f"{resampled.format_too_few_units_message(type(self.metric).__name__)} "
                "So its p-value is NaN."
            )

    def _can_share_state(self) -> bool:
        return False

    def _get_init_arguments(self) -> dict[str, Any]:
        return super()._get_init_arguments() | {"metric": self.metric}

    def _get_entry_names(self) -> Sequence[int | str]:
        return (
            self._field_names
            if self._output is OutputType.VECTOR
            else self.metric._get_entry_names()
        )

    def _describe_value(self) -> Description:
        return replace(
            super()._describe_value(), title=f"Difference in {type(self.metric).__name__}"
        )

    def _compare_models(self, view: StateView, level: float) -> Comparison:
        """Run the paired test on the rows of `view`, with an interval at the confidence `level`."""
        model_views = view.select_group(0, self._statistics), view.select_group(1, self._statistics)
        # `forward` sets `is_single_batch`, with which a GPU would build a ranking of the scores
        # that cannot be resampled.
        for model_view in model_views:
            model_view.scope = model_view.scope._replace(is_single_batch=False)
        estimator_a, estimator_b = (
            create_estimator(self.metric, model_view) for model_view in model_views
        )
        if isinstance(estimator_a.get_estimate(None), RankingEstimate):
            # A randomization test of k differing buckets has 2^k equally likely outcomes, so its
            # two-sided p-value is at least 2 / 2^k.
            differing_bucket_count = count_differing_buckets(*model_views, self._statistics[0])
            min_p_value = min(1.0, 2.0 ** (1 - differing_bucket_count))
        else:
            min_p_value = self._run_mcnemar_test(model_views[0])
        comparison = compare_estimators(estimator_a, estimator_b, min_p_value, level)
        return Comparison(*(xp.convert_like(field, view.buffer) for field in comparison))

    def _run_mcnemar_test(self, view_a: StateView) -> float:
        """Return McNemar's exact p-value for accuracies on independent rows, and otherwise 0.

        The result is a lower bound on the reported p-value. The randomization test needs that
        bound, because it swaps the models' predictions for whole buckets: a row that only one model
        classifies correctly cancels one in the same bucket that only the other does.

        Args:
            view_a: The view of model a, which also holds the counts of the discordant pairs.
        """
        if self._discordant_pairs is None:
            return 0.0
        # In `forward`, the increments that mark a batch as clustered or weighted (its *flags*) are
        # not yet part of the validation counters.
        counters = view_a.accumulator.with_flags().buffer
        # The `WEIGHTED` counter is at least 1 if any row has a weight other than 1.
        if counters[ValidationCounter.CLUSTERED] or counters[ValidationCounter.WEIGHTED] >= 1:
            return 0.0
        _, _, p_value = run_mcnemar_test(*view_a[self._discordant_pairs], exact=True)
        return float(xp.fill_nan(p_value, 0))

    @xp.ignore_floating_point_errors
    def _validate_metric(self) -> int:
        """Raise a `ValueError` if `self.metric` cannot be compared.

        Returns:
            The number of axes of its value: 0 for a scalar, or 1 for one value per class.
        """
        metric_name = type(self.metric).__name__
        empty_estimator = create_estimator(
            self.metric, StateView(self.metric._accumulator, ReadScope())
        )
        policy.require_cluster_support(empty_estimator.get_estimate(None), metric_name)
        if isinstance(empty_estimator.get_estimate(None), BinnedCalibrationError):
            raise ValueError(
                f"`metric` must not be {metric_name}: its bias from sampling noise differs between "
                "models, so a test of the difference would be misleading. Compare BrierScore or "
                "CalibrationSlope instead."
            )
        axis_count: int = empty_estimator.compute_value(None).ndim
        if axis_count > 1 or self.metric._output is OutputType.CURVE:
            raise ValueError(
                f"`metric` must have a scalar or per-class value, but got {metric_name}, whose "
                "value is a matrix or a curve."
            )
        return axis_count


def _create_discordant_pairs(metric: ClassificationMetric) -> DiscordantPairs | None:
    """Return the statistic for McNemar's test if `metric` is the fraction of correct rows.

    A *discordant pair* is a row that exactly one of the two models classifies correctly. For any
    other metric, the result is None.
    """
    counts = metric._statistics[0]
    if not (isinstance(metric, Accuracy) and isinstance(counts, ClassCounts | Hits)):
        return None
    statistic_type = counts.spec.statistic_type
    counts_correct_rows = metric.task.kind == "binary" or statistic_type is StatisticType.HITS
    if not counts_correct_rows or counts.soft_target_rule == "share":
        return None
    return DiscordantPairs(metric.task, metric._counts)


def _create_model_inputs(
    preds_a: Any, preds_b: Any, target: Any, sample_weight: Any, clusters: Any
) -> list[BatchInputs]:
    """Return the inputs of both models. Each is accumulated as one group."""
    return [
        BatchInputs(preds, target, sample_weight, model_index, clusters)
        for model_index, preds in enumerate((preds_a, preds_b))
    ]

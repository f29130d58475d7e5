"""The base classes of the losses: averaging over labels and samples, and their estimates."""

import math
from collections.abc import Callable
from typing import Any, Literal, Unpack

import numpy as np

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import losses as formulas
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.intervals.estimates import Estimate, MeanOfLoss, RatioOfLosses
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.samplewise import (
    MultidimAverage,
    apply_score,
    estimate_per_sample,
    track_samples,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReducedStatistic
from torch_clfmetrics.statistics.losses import (
    ClassLosses,
    Losses,
    LossSums,
    Moments,
    Priors,
    TargetSums,
)
from torch_clfmetrics.statistics.per_sample import CompositeStatistic, PerSample

LabelAverage = Literal["macro", "none"] | None


class LossOptions(Options, total=False):
    """The keyword arguments of every loss. `MeanLoss` documents them."""

    average: LabelAverage
    multidim_average: MultidimAverage


class MeanLoss(ClassificationMetric):
    """The mean of a loss over rows and then over labels, or a monotone function of that mean.

    Args:
        average: Multilabel: "macro" is the mean over the labels, and None gives one value for
            each, such as one per output of a multi-task model.
        multidim_average: "samplewise" gives one result per sample, such as a sequence, on a
            new first axis. "mean" gives the mean of those results that are not NaN, in constant
            memory. "global" pools the rows of all samples.
    """

    higher_is_better: bool | None = False
    _traceable = _stackable = True
    _max_row_loss = math.inf
    """The upper bound of one row's loss."""
    _min_error_loss: float | None = None
    """The minimum loss of a misclassified row, or None if the loss has no such bound.

    If it is set, `interval` accounts for misclassified rows with a high loss, which are too rare
    to have occurred among the observed rows.
    """
    _loss_name: Literal["log_loss", "squared_error"] = "log_loss"
    """The field of `LossSums` to use, unless the metric tracks another statistic."""
    _formula_parameter: object = None
    """A setting of the formula. It is part of the key of saved per-sample means."""

    def __init__(
        self,
        task: TaskName,
        *,
        average: LabelAverage = "macro",
        multidim_average: MultidimAverage = "global",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self._averaging = _create_label_averaging(self, average)
        statistic = self.statistic()
        _track_loss(self, multidim_average, statistic, self._formula_parameter)

    def statistic(self) -> ReducedStatistic[Any]:
        """Return the statistic to track, whose data is `LossSums` or `Moments`."""
        return Losses(self.task, needs_squared_error=self._loss_name == "squared_error")

    def _get_moments(self, sums: Any) -> Moments:
        """Return the moments of this metric's loss, from the tracked statistic's data."""
        moments: Moments = getattr(sums, self._loss_name) if isinstance(sums, LossSums) else sums
        return moments

    def _transform_mean(self, mean: Array) -> Array:
        """Return the metric's value for a given mean loss."""
        return mean

    def _average_labels(self, losses: Array) -> Array:
        """Return the mean over the labels, or `losses` itself if the value is per label."""
        return losses if self._averaging else formulas.average_labels(losses)

    def _compute_score(self, sums: Any) -> Array:
        """Return the value for the tracked statistic's data.

        Leading axes index data sets, such as samples or groups, that are scored separately.
        """
        return self._transform_mean(
            self._average_labels(formulas.compute_label_means(self._get_moments(sums)))
        )

    def evaluate(self, view: StateView) -> Array:
        return apply_score(self, view, self._compute_score)

    def _get_value_range(self) -> tuple[float, float]:
        lower, upper = sorted(self._transform_mean(np.array([0, self._max_row_loss])).tolist())
        return lower, upper

    def estimate(self, view: StateView) -> Estimate:
        return estimate_per_sample(self, view) or self._estimate_pooled_loss(
            self._get_moments(view[self._statistics[0]])
        )

    def _estimate_pooled_loss(self, loss_moments: Moments) -> MeanOfLoss:
        """Return the estimate for `multidim_average="global"`, which pools all samples' rows."""
        is_decreasing, is_per_class = bool(self.higher_is_better), self._output is OutputType.VECTOR
        return MeanOfLoss(
            loss_moments,
            self._max_row_loss,
            self._transform_mean,
            is_decreasing,
            is_per_class,
            min_error_loss=self._min_error_loss,
        )


class RelativeLoss(ClassificationMetric):
    """A loss relative to that of always predicting the class frequencies of the same rows.

    `MeanLoss` describes the arguments.
    """

    _traceable = _stackable = True
    _loss_name: str
    """The field of `LossSums` that is compared."""
    _compute_baseline_loss: Callable[[TargetSums, Array, bool], Array]
    """Maps the target sums, total weight and `task.is_multiclass` to the baseline's mean loss."""
    _relate_to_baseline: Callable[[Array, Array, bool], Array]
    """Maps (loss, baseline_loss, per_label) to the metric's value.

    Both losses have one mean per label. `per_label` is whether the value also has one per label.
    """

    def __init__(
        self,
        task: TaskName,
        *,
        average: LabelAverage = "macro",
        multidim_average: MultidimAverage = "global",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self._averaging = _create_label_averaging(self, average)
        components: tuple[ReducedStatistic[Any], ...] = (Losses(self.task), Priors(self.task))
        # The interval needs the covariance of the model's loss and the baseline's loss.
        if multidim_average == "global":
            components += (ClassLosses(self.task),)
        _track_loss(self, multidim_average, CompositeStatistic(self.task, components))

    def _compute_score(self, sums: tuple[LossSums, TargetSums]) -> Array:
        """Return the value from the sums of the losses and of the targets, in that order."""
        loss_moments = getattr(sums[0], self._loss_name)
        baseline_loss = self._compute_baseline_loss(
            sums[1], loss_moments.weight, self.task.is_multiclass
        )
        return self._relate_to_baseline(
            formulas.compute_label_means(loss_moments), baseline_loss, self._averaging is not None
        )

    def evaluate(self, view: StateView) -> Array:
        return apply_score(self, view, self._compute_score)

    def _check_value(self, view: StateView, value: Array) -> None:
        is_pooled = not isinstance(self._statistics[0], PerSample)
        # Only NaN differs from itself. Without usable targets, a NaN is expected.
        if is_pooled and (value != value).any() and view.counters[ValidationCounter.USABLE]:
            warn(
                f"{type(self).__name__} is NaN{' for some labels' * bool(self._averaging)}: every "
                "row has the same target, so a constant prediction is perfect and no model can "
                "improve on it."
            )

    def estimate(self, view: StateView) -> Estimate:
        if samplewise_estimate := estimate_per_sample(self, view):
            return samplewise_estimate
        loss_sums, target_sums, class_losses = (view[statistic] for statistic in self._statistics)
        per_label = self._averaging is not None
        combines_labels = self.task.targets_per_row > 1 and not per_label
        sums = (loss_sums, target_sums, self._loss_name, class_losses[self._loss_name])
        return RatioOfLosses(self._compute_score, *sums, per_label, combines_labels)


def _create_label_averaging(
    metric: ClassificationMetric, average: LabelAverage
) -> Averaging | None:
    """Validate `average`, and return the `Averaging` of a per-label loss, or None for a scalar."""
    is_per_label = validate_choice("average", average, ("macro", "none", None)) != "macro"
    if not is_per_label or metric.task.kind == "binary":
        return None
    metric.task.require_kind(f"`average={average!r}` on a loss", "multilabel")
    return Averaging(metric.task, "none")


def _track_loss(
    metric: Any,
    multidim_average: MultidimAverage,
    statistic: ReducedStatistic[Any],
    formula_parameter: object = None,
) -> None:
    """Set the output type of `metric`, and make it track `statistic` under `multidim_average`.

    `formula_parameter` is any setting of the formula that must be part of the key of saved
    per-sample means.
    """
    metric._output = OutputType.VECTOR if metric._averaging else OutputType.SCALAR
    name = f"{type(metric).__name__}, {metric._output.name}, {formula_parameter}"
    track_samples(metric, multidim_average, statistic, (name, metric._compute_score))

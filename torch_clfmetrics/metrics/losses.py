"""Losses of the predicted probabilities. Their targets may be soft."""

import math
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import losses as formulas
from torch_clfmetrics.intervals.estimates import Estimate, MeanOfLoss, UnsupportedReason
from torch_clfmetrics.metrics.loss_family import LossOptions, MeanLoss, RelativeLoss
from torch_clfmetrics.metrics.samplewise import apply_score, estimate_per_sample
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReducedStatistic
from torch_clfmetrics.statistics.losses import Losses, Moments
from torch_clfmetrics.statistics.per_sample import SampleScores
from torch_clfmetrics.statistics.row_losses import CumulativeErrors

# A misclassified row gives its true class a probability of at most 1/2.
_MIN_ERROR_LOG_LOSS = math.log(2)


class CrossEntropy(MeanLoss):
    """The mean of -log p(true class), in nats. Also called log loss.

    Probabilities are not clipped: a true class with probability 0 gives infinity. For a soft
    target y, a row's loss is -sum_c y_c log p_c.

    >>> CrossEntropy("binary")([0.5, 0.25], [1, 1])
    tensor(1.0397, dtype=torch.float64)
    """

    _min_error_loss = _MIN_ERROR_LOG_LOSS


class Perplexity(MeanLoss):
    """exp(cross-entropy): the number of equally likely classes that would be as hard to guess.

    Each token is a row, and `ignore_index` excludes padding.

    >>> metric = Perplexity("multiclass", num_classes=3, ignore_index=-100)
    >>> metric([[[0.1, 0.5, 0.4], [0.2, 0.2, 0.6]]], [[2, -100]])
    tensor(2.5000, dtype=torch.float64)
    """

    _min_error_loss = _MIN_ERROR_LOG_LOSS

    def _transform_mean(self, mean: Array) -> Array:
        return xp.exp(mean)


class LogLikelihood(MeanLoss):
    """The sum of log p(true class) over the rows.

    `interval()` covers the expected sum over the same number of rows.

    >>> LogLikelihood("binary")([0.5, 0.25], [1, 1])
    tensor(-2.0794, dtype=torch.float64)
    """

    _min_error_loss = _MIN_ERROR_LOG_LOSS
    higher_is_better = True

    def _transform_mean(self, mean: Array) -> Array:
        return -mean

    def _compute_score(self, sums: Any) -> Array:
        return -self._average_labels(formulas.compute_label_totals(self._get_moments(sums)))

    def _estimate_pooled_loss(self, loss_moments: Moments) -> MeanOfLoss:
        row_count = loss_moments.weight
        if self._averaging is None:
            # The value is the mean of the labels' totals, which is their mean row count times their
            # pooled mean loss. So each label that has rows gets the mean of those labels' moments.
            has_rows = row_count > 0
            label_means = [sums.sum() / has_rows.sum() for sums in loss_moments]
            loss_moments = Moments(*(xp.where(has_rows, mean, 0) for mean in label_means))
            row_count = label_means[0]
        return replace(
            super()._estimate_pooled_loss(loss_moments), transform=lambda mean: -row_count * mean
        )


class Likelihood(MeanLoss):
    """The product of p(true class) over the rows. It underflows after a few hundred rows.

    Args:
        per_sample: Give the geometric mean instead, which does not shrink with more rows.

    >>> Likelihood("binary")([0.5, 0.25], [1, 1])
    tensor(0.1250, dtype=torch.float64)
    """

    _min_error_loss = _MIN_ERROR_LOG_LOSS
    higher_is_better = True

    def __init__(
        self, task: TaskName, *, per_sample: bool = False, **options: Unpack[LossOptions]
    ) -> None:
        self._formula_parameter = self.per_sample = bool(
            validate_choice("per_sample", per_sample, (False, True))
        )
        super().__init__(task, **options)

    def _transform_mean(self, mean: Array) -> Array:
        return xp.exp(-mean)

    def _compute_score(self, sums: Any) -> Array:
        return self._transform_mean(self._reduce_losses(sums))

    def estimate(self, view: StateView) -> Estimate:
        if self.per_sample:
            return super().estimate(view)
        return estimate_per_sample(self, view) or UnsupportedReason.PRODUCT

    def _check_value(self, view: StateView, value: Array) -> None:
        float_limits = torch.finfo(torch.float32 if self._state.lacks_float64 else torch.float64)
        if not (value < float_limits.tiny).any() or isinstance(self._statistics[0], SampleScores):
            return
        losses = np.asarray(xp.to_numpy(apply_score(self, view, self._reduce_losses)))
        # An infinite loss means a likelihood of exactly 0, which is not an underflow.
        max_loss = losses[np.isfinite(losses)].max(initial=0)
        if max_loss > -math.log(float_limits.tiny):
            warn(
                f"The likelihood is exp({-max_loss:.6g}), which underflows {float_limits.dtype}. "
                "Use `LogLikelihood`, or `per_sample=True` for the geometric mean."
            )

    def _reduce_losses(self, sums: Any) -> Array:
        """Return minus the logarithm of the value: the mean loss if `per_sample`, else the sum."""
        reduce_rows = (
            formulas.compute_label_means if self.per_sample else formulas.compute_label_totals
        )
        return self._average_labels(reduce_rows(self._get_moments(sums)))


class BrierScore(MeanLoss):
    """The mean squared error of the probabilities, (1/N) sum_n sum_c (1[y_n = c] - p_nc)^2.

    Row n has the true class y_n, and the predicted probability p_nc for class c. The sum includes
    both classes of a binary task, so the score ranges from 0 to 2. A soft target replaces
    1[y_n = c].

    Args:
        scale_by_half: Halve the score, which gives the common binary form, the mean of (p - y)^2.

    >>> BrierScore("binary")([0.5, 0.0], [1, 0])
    tensor(0.2500, dtype=torch.float64)
    """

    _loss_name = "squared_error"

    def __init__(
        self, task: TaskName, *, scale_by_half: bool = False, **options: Unpack[LossOptions]
    ) -> None:
        self._formula_parameter = get_brier_upper_bound(scale_by_half)
        super().__init__(task, **options)
        # The accumulator omits a binary row's class 0, whose squared error equals class 1's.
        self._max_row_loss = 2 if self.task.is_multiclass else 1
        # A misclassified row has the lowest loss if two classes each have probability 0.5.
        self._min_error_loss = self._max_row_loss / 4
        self._scale = get_brier_upper_bound(scale_by_half) / self._max_row_loss

    def _transform_mean(self, mean: Array) -> Array:
        return mean * self._scale


def get_brier_upper_bound(scale_by_half: bool) -> int:
    """Return the upper bound of the Brier score."""
    return 1 if validate_choice("scale_by_half", scale_by_half, (False, True)) else 2


class RankedProbabilityScore(MeanLoss):
    """The mean over rows of sum_{k < C} (P_k - Y_k)^2 / (C - 1), for ordinal classes.

    P_k and Y_k are the predicted and the true probability of the first k classes, so the loss grows
    with the distance between the predicted and the true class. It ranges from 0 to 1. With two
    classes it is the mean of (p - y)^2.

    >>> RankedProbabilityScore("multiclass", num_classes=3)([[0.5, 0.5, 0.0]], [0])
    tensor(0.1250, dtype=torch.float64)
    """

    _max_row_loss = 1
    _loss_name = "squared_error"

    def statistic(self) -> ReducedStatistic[Any]:
        return CumulativeErrors(self.task) if self.task.is_multiclass else Losses(self.task)

    @property
    def _min_error_loss(self) -> float:  # type: ignore[override]
        """The loss of a row whose true class and one adjacent class each have probability 0.5."""
        return 0.25 / (self.task.width - 1 if self.task.is_multiclass else 1)


class BrierSkillScore(RelativeLoss):
    """1 - Brier score / (the Brier score of predicting the class frequencies). Also called D2.

    1 is perfect, 0 is no better than that baseline, and there is no lower bound. For multilabel,
    both losses are means over the labels.

    >>> BrierSkillScore("binary")([0.75, 0.25], [1, 0])
    tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    _loss_name = "squared_error"
    _compute_baseline_loss = staticmethod(formulas.compute_baseline_squared_error)
    _relate_to_baseline = staticmethod(formulas.compute_skill_score)


class CrossEntropySkillScore(RelativeLoss):
    """1 - cross-entropy / (the entropy of the class frequencies). Also called D2, or McFadden's R2.

    1 is perfect, 0 is no better than always predicting the class frequencies, and there is no lower
    bound. For multilabel, both losses are means over the labels.

    >>> CrossEntropySkillScore("binary")([0.75, 0.25], [1, 0])
    tensor(0.5850, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    _loss_name = "log_loss"
    _compute_baseline_loss = staticmethod(formulas.compute_baseline_log_loss)
    _relate_to_baseline = staticmethod(formulas.compute_skill_score)


class NormalizedEntropy(RelativeLoss):
    """Cross-entropy / (the entropy of the class frequencies), as used in click prediction.

    0 is perfect and 1 is no better than always predicting the class frequencies. For multilabel it
    is the mean of the labels' own ratios. Otherwise it is 1 - `CrossEntropySkillScore`.

    >>> NormalizedEntropy("binary")([0.75, 0.25], [1, 0])
    tensor(0.4150, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _loss_name = "log_loss"
    _compute_baseline_loss = staticmethod(formulas.compute_baseline_log_loss)
    _relate_to_baseline = staticmethod(formulas.compute_relative_loss)

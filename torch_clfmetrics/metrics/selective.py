"""Selective classification: the errors that remain if a model abstains where it is uncertain."""

from functools import partial
from typing import Any, Unpack

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import Task, TaskName
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.formulas.curves import iterate_curve_counts
from torch_clfmetrics.formulas.points import mark_as_logits
from torch_clfmetrics.formulas.selective import compute_mean_risk, compute_risk_coverage
from torch_clfmetrics.intervals.estimates import Estimate, RankingEstimate, UnsupportedReason
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.confidences import Confidences
from torch_clfmetrics.statistics.steps import Ranking

# All rows form one binary ranking by confidence, so there are no classes to average over.
_SINGLE_RANKING = Averaging(Task("binary", 1), "micro")


class SelectiveMetric(ClassificationMetric):
    """A metric of the rows in order of confidence: the probability of the predicted class.

    It is for the binary and multiclass tasks, and stores one confidence per row. The binary task
    predicts class 1 at a probability of 0.5 or more.
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, task: TaskName, **options: Unpack[Options]) -> None:
        super().__init__(task, **options)
        self.task.require_kind(type(self).__name__, "binary", "multiclass")
        self.track(Confidences(self.task))

    def _get_ranking(self, view: StateView) -> Ranking:
        """Return the ranking of the rows by confidence, in which errors are the positives."""
        ranking: Ranking = view[self._statistics[0]][0]  # There is one ranking per model.
        return ranking


class AURC(SelectiveMetric):
    """The area under the risk-coverage curve: the mean error rate of the k most confident rows.

    The mean is over k = 1, ..., N. For rows with equal confidence, it uses the expected value over
    all their orders. If any weight is fractional, the mean becomes an integral over the coverage,
    which is the fraction of the total weight that is accepted.

    >>> AURC("binary")([0.9, 0.8, 0.3, 0.6], [1, 1, 1, 1])
    tensor(0.1458, dtype=torch.float64)
    """

    higher_is_better = False
    _stackable = True

    def evaluate(self, view: StateView) -> Array:
        # Without fractional weights, the area is a finite sum instead of an integral.
        is_discrete = view.buffer[ValidationCounter.FRACTIONAL_WEIGHT] == 0
        formula = partial(compute_mean_risk, is_discrete=is_discrete)
        return self._get_ranking(view).map_classes(formula)[..., 0]

    def estimate(self, view: StateView) -> Estimate:
        return RankingEstimate(self._get_ranking(view), _SINGLE_RANKING, needs_negatives=False)


class RiskCoverageCurve(SelectiveMetric):
    """(coverage, risk, thresholds): the fraction of rows that is accepted, and their error rate.

    A row is accepted if its confidence is at or above the threshold. Under `from_logits`, the
    thresholds are log-odds, and the attribute `probabilities` holds them as probabilities. A run of
    consecutive correct rows has a point only at its last row.

    >>> RiskCoverageCurve("binary")([0.9, 0.8, 0.3, 0.6], [1, 1, 1, 1]).risk
    tensor([0.0000, 0.3333, 0.2500], dtype=torch.float64)
    """

    _output = OutputType.CURVE
    _logging_advice = "`AURC`"

    def evaluate(self, view: StateView) -> Any:
        (steps,) = self._get_ranking(view).blocks
        curve = compute_risk_coverage(next(iterate_curve_counts(steps)))
        return mark_as_logits(curve) if self.task.from_logits else curve

    def estimate(self, view: StateView) -> Estimate:
        return UnsupportedReason.CURVE

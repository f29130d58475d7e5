"""Accuracy and the other metrics that count correct predictions."""

from typing import Any, Literal, Unpack

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Average, ClassAverage
from torch_clfmetrics.intervals.estimates import Estimate, Proportion, UnsupportedReason
from torch_clfmetrics.metrics.count_family import (
    AverageOptions,
    CountMetric,
    CountOptions,
    RatioMetric,
)
from torch_clfmetrics.metrics.samplewise import (
    MultidimAverage,
    apply_score,
    estimate_per_sample,
    track_samples,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import ClassCounts, Outcomes
from torch_clfmetrics.statistics.predictions import Matches
from torch_clfmetrics.statistics.ties import TiedCounts


class Accuracy(RatioMetric):
    """The fraction of correct predictions. Compare it with `BaselineAccuracy`.

    In a multilabel task, each label of a row is a separate prediction. In a multiclass task, the
    accuracy of one class is its recall.

    Args:
        ties: Multiclass: "first" predicts the lowest class index among equal scores. "average"
            gives the expected value over all orders of the tied classes.

    >>> Accuracy("multiclass", num_classes=3)([0, 2, 1, 1], [0, 2, 2, 1])
    tensor(0.7500, dtype=torch.float64)
    >>> Accuracy("multiclass", num_classes=4, ties="average")([[0.0, 0.0, 0.0, 0.0]], [0])
    tensor(0.2500, dtype=torch.float64)
    """

    _has_disjoint_denominators = True
    _counted_outcome = "correct"
    formula = staticmethod(formulas.compute_recall)
    _label_formula = staticmethod(formulas.compute_accuracy)

    def __init__(
        self,
        task: TaskName,
        *,
        average: Average | None = "micro",
        ties: Literal["first", "average"] = "first",
        **options: Unpack[AverageOptions],
    ) -> None:
        self.ties = validate_choice("ties", ties, ("first", "average"))
        super().__init__(task, average=average, **options)

    def _choose_count_statistic(self, counts: ClassCounts) -> ClassCounts:
        if self.ties == "first":
            return counts
        self.task.require_kind('`ties="average"`', "multiclass")
        counts.require_integer_counts('`ties="average"`')
        return TiedCounts(self.task, counts.top_k, counts.soft_target_rule)


class HammingDistance(RatioMetric):
    """The fraction of incorrect predictions. Also called the error rate.

    In a multilabel task, each label of a row is a separate prediction.

    >>> HammingDistance("multilabel", num_labels=2)([[1, 0], [1, 1]], [[1, 0], [0, 1]])
    tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False
    _has_disjoint_denominators = True
    _counted_outcome = "incorrect"
    formula = staticmethod(formulas.compute_false_negative_rate)
    _label_formula = staticmethod(formulas.compute_error_rate)

    def __init__(
        self,
        task: TaskName,
        *,
        average: Average | None = "micro",
        **options: Unpack[AverageOptions],
    ) -> None:
        super().__init__(task, average=average, **options)


class BaselineAccuracy(RatioMetric):
    """The accuracy of always predicting the majority class, which a useful model must exceed.

    If `classes` is given for a multiclass task, the prediction is the most frequent class in it.

    >>> BaselineAccuracy("binary")([0.9, 0.8, 0.7, 0.1], [0, 0, 0, 1])
    tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = None
    formula = staticmethod(formulas.compute_recall)
    _label_formula = staticmethod(formulas.compute_majority_accuracy)

    def __init__(
        self,
        task: TaskName,
        *,
        average: ClassAverage | None = "micro",
        **options: Unpack[AverageOptions],
    ) -> None:
        super().__init__(
            task, average=validate_choice("average", average, CLASS_AVERAGES), **options
        )
        self._traceable &= not self.task.is_multiclass  # The multiclass formula sorts the classes.

    def _compute_score(self, sums: Any) -> Array:
        if self.task.is_multiclass:
            sums = formulas.compute_baseline_counts(
                sums,
                is_multiclass=True,
                top_k=self._counts.top_k,
                select_classes=self._averaging.select_classes,
            )
        return super()._compute_score(sums)

    def estimate(self, view: StateView) -> Estimate:
        if self.task.is_multiclass or self._averaging.combines_classes:
            return UnsupportedReason.BEST_CONSTANT
        return super().estimate(view)


class ExactMatch(CountMetric):
    """The fraction of multilabel rows with every label correct. Also called subset accuracy.

    For the other tasks it is the fraction of samples, such as sequences, with every position
    correct. Ignored targets never count as incorrect, and a row or sample that has only ignored
    targets is excluded.

    Args:
        multidim_average: "samplewise" gives one value per sample, and "mean" their mean. "global"
            pools the rows of all samples.

    >>> ExactMatch("multilabel", num_labels=2)([[1, 0], [1, 1]], [[1, 0], [0, 1]])
    tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _stackable = True

    def __init__(
        self,
        task: TaskName,
        *,
        multidim_average: MultidimAverage = "global",
        **options: Unpack[CountOptions],
    ) -> None:
        super().__init__(task, **options)
        self._counts.require_integer_counts("ExactMatch")
        matches = Matches(self.task, self._counts)
        # The name "ExactMatch" is part of the key of saved per-sample means.
        track_samples(self, multidim_average, matches, ("ExactMatch", _compute_correct_fraction))

    def evaluate(self, view: StateView) -> Array:
        return apply_score(self, view, _compute_correct_fraction)

    def estimate(self, view: StateView) -> Estimate:
        if samplewise_estimate := estimate_per_sample(self, view):
            return samplewise_estimate
        correct_count, incorrect_count = view[self._statistics[0]]
        return Proportion(
            correct_count,
            correct_count + incorrect_count,
            is_per_sample=self.task.kind != "multilabel",
        )


def _compute_correct_fraction(outcomes: Outcomes) -> Array:
    return outcomes.correct / (outcomes.correct + outcomes.incorrect)

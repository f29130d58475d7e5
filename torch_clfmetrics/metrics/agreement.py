"""Metrics that are computed from the confusion matrix of all classes together."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import convert_to_list, validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.batch import convert_argument
from torch_clfmetrics.formulas import agreement as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Averaging, ClassAverage
from torch_clfmetrics.formulas.counts import to_binary_confusion_matrices
from torch_clfmetrics.intervals.estimates import Estimate, TableScore
from torch_clfmetrics.kernels.spec import SoftTargetRule
from torch_clfmetrics.metrics.base import ClassificationMetric, Options, Values
from torch_clfmetrics.metrics.count_family import (
    CountMetric,
    CountOptions,
    Thresholds,
    create_class_counts,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import Statistic
from torch_clfmetrics.statistics.counts import Counts


class LabelOptions(CountOptions, total=False):
    """The keyword arguments of a `TableMetric`, which documents them."""

    average: ClassAverage | None
    classes: Sequence[int] | None


class TableMetric(ClassificationMetric):
    """A metric of the whole confusion matrix. It also takes the arguments of `CountMetric`.

    Each label of a multilabel task has its own 2 x 2 confusion matrix. The argument `table` of a
    method is the data of `statistic()`: either per-class `Counts` or a confusion matrix.

    Args:
        average: Multilabel: "macro" or "weighted" for a mean over the labels, "micro" to pool
            their counts, or None for one value each.
        classes: Multilabel: the labels to include in the result.
    """

    higher_is_better = True
    _traceable = _stackable = True
    _averaging: Averaging
    _default_average: ClassAverage = "macro"
    """The default of `average`. A multiclass task accepts no other value."""

    def __init__(
        self,
        task: TaskName,
        *,
        average: ClassAverage | None = "macro",
        classes: Sequence[int] | None = None,
        threshold: Thresholds = 0.5,
        score_threshold: Thresholds | None = None,
        top_k: int = 1,
        soft_targets: SoftTargetRule | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self._counts = create_class_counts(
            self.task, threshold, score_threshold, top_k, soft_targets
        )
        if average != self._default_average or classes is not None:
            feature_description = (
                f"{type(self).__name__} scores all classes together, so `average` or `classes`"
            )
            self.task.require_kind(feature_description, "binary", "multilabel")
        validate_choice("average", average, CLASS_AVERAGES)
        self._averaging = Averaging.from_arguments(self.task, average, classes)
        self._output = self._averaging.output
        self.track(self.statistic())

    def statistic(self) -> Statistic[Any]:
        """Return the statistic to track: the per-class counts, or the full confusion matrix."""
        return self._counts

    @abstractmethod
    def formula(self, table: Any) -> Array:
        """Return the value for multiclass counts, or for a confusion matrix."""

    def _label_formula(self, counts: Counts) -> Array:
        """Return one value per label of a binary or multilabel task, on the last axis."""
        return self.formula(formulas.convert_to_two_classes(counts))

    def _get_class_supports(self, table: Any) -> Array:
        """Return each class's support if the value is an unweighted mean over classes, or None."""
        return None

    def evaluate(self, view: StateView) -> Array:
        return self._compute_score(view[self._statistics[0]])

    def estimate(self, view: StateView) -> Estimate:
        table = view[self._statistics[0]]
        class_supports = self._get_class_supports(table)
        return TableScore.from_averaging(
            self._compute_score,
            table,
            self._get_value_range(),
            self._averaging,
            class_supports,
            is_proportion=class_supports is not None,
        )

    def _compute_score(self, table: Any) -> Array:
        """Return the value for the tracked statistic's data.

        Leading axes index data sets, such as groups or resamples, that are scored separately.
        """
        if self.task.is_multiclass:
            return self.formula(table)
        if self._averaging.average == "micro":
            pooled_counts = table if self.task.width == 1 else self._averaging.pool_counts(table)
            return self._label_formula(pooled_counts)[..., 0]
        return self._averaging.average_classes(self._label_formula(table), table.support)


class BalancedAccuracy(TableMetric):
    """The mean recall over the K classes that occur in the target, class 0 included.

    Args:
        adjusted: Rescale the value so that random predictions give 0 instead of 1 / K. The result
            is NaN if K is 1.

    >>> BalancedAccuracy("binary")([0, 0, 0, 0], [0, 0, 0, 1])
    tensor(0.5000, dtype=torch.float64)
    """

    plot_upper_bound = 1.0

    def __init__(
        self, task: TaskName, *, adjusted: bool = False, **options: Unpack[LabelOptions]
    ) -> None:
        super().__init__(task, **options)
        self.adjusted = validate_choice("adjusted", adjusted, (False, True))

    @property
    def plot_lower_bound(self) -> float:  # type: ignore[override]
        return -1.0 if self.adjusted else 0.0

    def _get_class_supports(self, table: Counts) -> Array:
        return table.support

    def formula(self, table: Counts) -> Array:
        return formulas.compute_balanced_accuracy(table, self.adjusted)


class MatthewsCorrCoef(TableMetric):
    """The correlation of targets and predictions. It is 0 if either is constant.

    For two classes, (TP TN - FP FN) / sqrt((TP + FP)(TP + FN)(TN + FP)(TN + FN)). The labels of a
    multilabel task are pooled by default (`average="micro"`).

    >>> MatthewsCorrCoef("binary")([1, 1, 1, 0], [1, 1, 0, 0])
    tensor(0.5774, dtype=torch.float64)
    """

    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    _default_average = "micro"

    def __init__(
        self,
        task: TaskName,
        *,
        average: ClassAverage | None = "micro",
        classes: Sequence[int] | None = None,
        **options: Unpack[CountOptions],
    ) -> None:
        super().__init__(task, average=average, classes=classes, **options)

    def formula(self, table: Counts) -> Array:
        return formulas.compute_matthews_corrcoef(table)


class CohenKappa(TableMetric):
    """Agreement beyond chance, (observed - chance) / (1 - chance). NaN if only one class occurs.

    Args:
        weights: For ordered classes: an error costs the "linear" or "quadratic" distance between
            the class indices. This accumulates a full confusion matrix.

    >>> CohenKappa("multiclass", num_classes=3, weights="linear")([0, 1, 2, 1], [0, 1, 2, 2])
    tensor(0.7143, dtype=torch.float64)
    """

    plot_lower_bound = -1.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        task: TaskName,
        *,
        weights: Literal["linear", "quadratic", "none"] | None = None,
        **options: Unpack[LabelOptions],
    ) -> None:
        self.weights = validate_choice("weights", weights, ("linear", "quadratic", "none", None))
        super().__init__(task, **options)

    def statistic(self) -> Statistic[Any]:
        is_ordinal = self.task.is_multiclass and self.weights in ("linear", "quadratic")
        return self._counts.to_confusion() if is_ordinal else self._counts

    def formula(self, table: Array) -> Array:
        if isinstance(table, Counts):
            return formulas.compute_kappa(table)
        return formulas.compute_weighted_kappa(table, power=1 if self.weights == "linear" else 2)


class ExpectedCost(TableMetric):
    """The mean cost per row, (1/N) sum_n costs[true class of n][predicted class of n].

    Args:
        costs: A (C, C) matrix for C classes. For multilabel, one 2 x 2 matrix for all labels, or
            one for each.

    >>> ExpectedCost("binary", costs=[[0, 1], [10, 0]])([1, 0, 1, 0], [1, 1, 0, 0])
    tensor(2.7500, dtype=torch.float64)
    """

    higher_is_better = False

    def __init__(self, task: TaskName, *, costs: Values, **options: Unpack[LabelOptions]) -> None:
        super().__init__(task, **options)
        cpu, class_count = torch.device("cpu"), self.task.width
        values = convert_to_list("costs", costs) if isinstance(costs, Sequence) else costs
        costs = convert_argument(
            "costs", values.cpu() if isinstance(values, Tensor) else values, cpu
        )
        valid_shapes: list[tuple[int, ...]] = [
            (class_count, class_count) if self.task.is_multiclass else (2, 2)
        ]
        if self.task.kind == "multilabel" and self._averaging.average != "micro":
            valid_shapes.append((class_count, 2, 2))
        if costs.shape not in valid_shapes or not costs.isfinite().all():
            raise ValueError(
                f"`costs` must be finite numbers of shape {' or '.join(map(str, valid_shapes))}, "
                f"by true and predicted class, but got shape {tuple(costs.shape)}: "
                f"{costs.tolist()!s:.100}."
            )
        # `interval` differentiates the formula (the delta method), and autograd cannot save a
        # tensor that was created in inference mode.
        with torch.inference_mode(False):
            self._costs = costs.to(torch.float64, copy=True)

    def statistic(self) -> Statistic[Any]:
        return self._counts.to_confusion() if self.task.is_multiclass else self._counts

    def formula(self, table: Array) -> Array:
        return formulas.compute_expected_cost(table, xp.convert_constant_like(self._costs, table))

    def _label_formula(self, counts: Counts) -> Array:
        return self.formula(to_binary_confusion_matrices(counts))

    def _get_value_range(self) -> tuple[float, float]:
        return float(self._costs.min()), float(self._costs.max())


class Ratios(NamedTuple):
    """The factors by which a positive and a negative prediction change the odds of the class."""

    positive: Tensor
    negative: Tensor


class LikelihoodRatios(CountMetric):
    """TPR / FPR and FNR / TNR, which do not depend on prevalence. A division by 0 gives NaN.

    Multiclass and multilabel tasks give both ratios for each class.

    >>> LikelihoodRatios("binary")([1, 1, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0])
    Ratios(positive=tensor(2., dtype=torch.float64), negative=tensor(0.5000, dtype=torch.float64))
    """

    _field_names = Ratios._fields

    def __init__(self, task: TaskName, **options: Unpack[CountOptions]) -> None:
        super().__init__(task, **options)
        self._output = OutputType.VECTOR if self.task.kind == "binary" else OutputType.TABLE
        self.track(self._counts)

    def _compute_score(self, table: Counts) -> Array:
        ratios = formulas.compute_likelihood_ratios(table)
        return ratios[..., 0] if self.task.kind == "binary" else ratios

    def _get_value_range(self) -> tuple[float, float]:
        return 0, math.inf

    def _format_bound(self, bound: Array) -> Ratios:
        return Ratios(*bound)

    def evaluate(self, view: StateView) -> Ratios:
        return Ratios(*self._compute_score(view[self._counts]))

    def estimate(self, view: StateView) -> Estimate:
        return TableScore(self._compute_score, view[self._counts], self._get_value_range())

    def _check_value(self, view: StateView, value: Ratios) -> None:
        # Only NaN differs from itself.
        if view[self._counts].total.any() and any((ratio != ratio).any() for ratio in value):
            warn(
                "A likelihood ratio is NaN: its class has no positives, no false positives or no "
                "true negatives."
            )

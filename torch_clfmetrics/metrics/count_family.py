"""The base classes of the count metrics: thresholding, top-k and averaging over classes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Unpack, get_args

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import (
    MAX_LIST_LENGTH,
    convert_to_list,
    validate_choice,
    validate_float,
    validate_integer,
)
from torch_clfmetrics.base.task import Task, TaskName
from torch_clfmetrics.formulas.averaging import Average, Averaging, Ratio
from torch_clfmetrics.formulas.counts import reweight_to_prevalence
from torch_clfmetrics.formulas.losses import compute_mean_loss
from torch_clfmetrics.intervals.estimates import (
    Estimate,
    MeanScore,
    Proportion,
    TableScore,
)
from torch_clfmetrics.kernels.spec import SoftTargetRule
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.samplewise import (
    MultidimAverage,
    apply_score,
    estimate_per_sample,
    track_samples,
)
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import ClassCounts, Counts, Outcomes
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.predictions import RowScores

Thresholds = float | Sequence[float] | Tensor
"""One number for all classes or labels, or one number for each."""
# The default of the argument `threshold`, as `validate_per_class` returns it.
_DEFAULT_THRESHOLDS = (0.5,)


class CountOptions(Options, total=False):
    """The keyword arguments of every `CountMetric`, which documents them."""

    threshold: Thresholds
    score_threshold: Thresholds | None
    top_k: int
    soft_targets: SoftTargetRule | None


class AverageOptions(CountOptions, total=False):
    """The keyword arguments of a count metric that is defined per class."""

    classes: Sequence[int] | None
    zero_division: float
    multidim_average: MultidimAverage


class CountMetric(ClassificationMetric):
    """A metric that counts predicted labels. Scores in `preds` are converted to labels.

    Args:
        threshold: Binary and multilabel: the lowest probability that is predicted positive. It is a
            probability even with `from_logits`. Pass one number, or one per label.
        score_threshold: A threshold in the units of `preds`, such as one that a curve returns.
            Scores may then be any numbers.
        top_k: Multiclass: a row is correct if its true class is among the k highest scores.
        soft_targets: Accept targets between 0 and 1. "top" counts a row for its most probable
            class, which suits label smoothing. "share" splits it among the classes, for mixup.
    """

    _traceable = True

    def __init__(
        self,
        task: TaskName,
        *,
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

    def _has_integer_counts(self, view: StateView) -> bool:
        """Return whether the counts are guaranteed to be integers.

        For a single batch, this does not synchronize the host with the device.
        """
        return not view.weighted and self._counts.soft_target_rule != "share"


class RatioMetric(ClassificationMetric):
    """A ratio of counts that is defined per class. It also takes the arguments of `CountMetric`.

    Args:
        average: "macro" is the mean over the classes that occur in target or prediction, or over
            all labels; "weighted" weights them by support; "micro" pools the counts; None gives
            one value per class. Multilabel: "samples" scores each row over its labels, and takes
            the mean. The binary task scores class 1 for any `average`.
        classes: The classes or labels to include in the result.
        zero_division: The value of 0/0: 0, 1 or NaN. A NaN class is excluded from the average.
        multidim_average: "samplewise" gives one result per sample, such as an image, on a new
            first axis. It stores each sample's counts. "mean" gives the mean of those results that
            are not NaN, in constant memory. "global" pools the rows of all samples.
    """

    higher_is_better: bool | None = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _traceable = _stackable = True
    _averaging: Averaging
    formula: Callable[[Counts], Ratio]
    """Maps the counts to the numerator and the denominator of each class's score."""
    _label_formula: Callable[[Counts], Ratio] | None = None
    """The formula for the binary and multilabel tasks, if it differs from `formula`."""
    _is_proportion = True
    """Whether each class's score is a binomial proportion of rows."""
    _has_disjoint_denominators = False
    """Whether each multiclass row is in the denominator of exactly one class.

    The "micro" average is then a binomial proportion.
    """
    _counted_outcome: Literal["correct", "incorrect"] | None = None
    """Set if the multiclass "micro" average is the fraction of correct, or of incorrect, rows.

    That average then needs only those two totals, instead of per-class counts.
    """
    _assumed_prevalence: Thresholds | None = None
    """The fraction of positives to reweight the counts to, or None.

    A subclass sets it before it calls `super().__init__`.
    """
    _prevalence: Tensor | None = None
    """`_assumed_prevalence` after validation."""

    def __init__(
        self,
        task: TaskName,
        *,
        average: Average | None = "macro",
        classes: Sequence[int] | None = None,
        zero_division: float = 0.0,
        multidim_average: MultidimAverage = "global",
        threshold: Thresholds = 0.5,
        score_threshold: Thresholds | None = None,
        top_k: int = 1,
        soft_targets: SoftTargetRule | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        counts = create_class_counts(self.task, threshold, score_threshold, top_k, soft_targets)
        self._counts = self._choose_count_statistic(counts)
        self._averaging = Averaging.from_arguments(self.task, average, classes, zero_division)
        self._output = self._averaging.output
        if self._label_formula is not None and not self.task.is_multiclass:
            self.formula = self._label_formula
        prevalence = self._assumed_prevalence
        prevalences = None if prevalence is None else self._configure_prevalence(prevalence)
        if self._averaging.average == "samples":
            self.track(self._create_row_scores(multidim_average))
            return
        pools_all_classes = self._averaging.average == "micro" and self._averaging.classes is None
        needs_only_outcome_totals = (
            self._counted_outcome is not None and self.task.is_multiclass and pools_all_classes
        )
        statistic = self._counts.to_hits() if needs_only_outcome_totals else self._counts
        # This name is part of the key of saved per-sample means.
        name = f"{self._get_formula_name()}, {self._averaging.average}, {prevalences}"
        track_samples(self, multidim_average, statistic, (name, self._compute_score))

    def _choose_count_statistic(self, counts: ClassCounts) -> ClassCounts:
        """Return the count statistic to track. A metric with its own counting rule overrides it."""
        return counts

    def _configure_prevalence(self, prevalence: Thresholds) -> tuple[float, ...]:
        """Validate `prevalence`, configure the metric to reweight its counts, and return it."""
        if self._averaging.average == "samples":
            raise ValueError(
                '`average` must not be "samples" when `prevalence` is given, but got '
                f"prevalence={prevalence!r}."
            )
        self._is_proportion = False
        prevalences = validate_per_class(self.task, "prevalence", prevalence, 0, 1)
        self._prevalence = torch.tensor(prevalences, dtype=torch.float64, device="cpu")
        return prevalences

    def evaluate(self, view: StateView) -> Array:
        return apply_score(self, view, self._compute_score)

    def _compute_score(self, sums: Counts | Outcomes | Moments) -> Array:
        """Return the value for the tracked statistic's data.

        `sums` is per-class `Counts`, the `Outcomes` of a metric that needs only the totals of
        correct and incorrect rows, or the `Moments` of the row scores for `average="samples"`.
        Leading axes index data sets, such as samples or groups, that are scored separately.
        """
        if isinstance(sums, Outcomes):
            return getattr(sums, str(self._counted_outcome)) / (sums.correct + sums.incorrect)
        if isinstance(sums, Moments):
            return compute_mean_loss(sums)
        if self._prevalence is None:
            return self._averaging.compute_ratio(self.formula, sums)
        reweighted_counts = reweight_to_prevalence(
            sums, xp.convert_constant_like(self._prevalence, sums.tp)
        )
        # The ratios use the reweighted counts. The average over classes uses the observed `sums`.
        return self._averaging.compute_ratio(lambda _: self.formula(reweighted_counts), sums)

    def estimate(self, view: StateView) -> Estimate:
        if samplewise_estimate := estimate_per_sample(self, view):
            return samplewise_estimate
        sums, averaging = view[self._statistics[0]], self._averaging
        if isinstance(sums, Outcomes):
            return Proportion(
                getattr(sums, str(self._counted_outcome)), sums.correct + sums.incorrect
            )
        if isinstance(sums, Moments):
            return MeanScore(sums, self.plot_lower_bound)
        pools_rows = averaging.average == "micro" and (
            self._has_disjoint_denominators or not sums.is_multiclass
        )
        if self._is_proportion and (pools_rows or not averaging.combines_classes):
            reduce_classes = (
                averaging.select_classes if averaging.average == "none" else averaging.sum_classes
            )
            successes, trials = map(reduce_classes, self.formula(sums))
            return Proportion(successes, trials, averaging.combines_labels)
        class_row_counts = self.formula(sums).denominator if self._is_proportion else sums.support
        return TableScore.from_averaging(
            self._compute_score,
            sums,
            self._get_value_range(),
            averaging,
            class_row_counts,
            self._is_proportion,
        )

    def _get_formula_name(self) -> str:
        """Return the name under which saved state holds this formula's values."""
        # A formula that is a `partial` has `keywords`, such as the `beta` of F-beta.
        averaging, formula_keywords = self._averaging, getattr(self.formula, "keywords", {})
        return (
            f"{type(self).__name__}, {averaging.classes}, {averaging.zero_division}, "
            f"{formula_keywords}"
        )

    def _create_row_scores(self, multidim_average: MultidimAverage) -> RowScores:
        """Return the statistic for `average="samples"`, which scores each row over its labels."""
        if multidim_average != "global":
            raise ValueError(
                f'`average="samples"` is a mean over all rows, so `multidim_average` must be '
                f'"global", but got {multidim_average!r}. Use "micro" to score each sample.'
            )
        self._counts.require_integer_counts('`average="samples"`')
        averaging, name = self._averaging, self._get_formula_name()
        score_rows = partial(averaging.compute_row_ratio, self.formula)
        return RowScores(self.task, self._counts, name, score_rows, averaging.select_classes)


def validate_per_class(
    task: Task, name: str, values: Thresholds, *bounds: float
) -> tuple[float, ...]:
    """Validate the argument `name`, which is one number or one per class or label.

    `bounds` are the optional minimum and maximum of each number.
    """
    numbers = tuple(validate_float(name, value, *bounds) for value in convert_to_list(name, values))
    if len(numbers) not in (1, task.width):
        raise ValueError(
            f"`{name}` must be one number, or one per class or label ({task.width}), but got "
            f"{len(numbers)} numbers."
        )
    return numbers


def create_class_counts(
    task: Task,
    threshold: Thresholds,
    score_threshold: Thresholds | None,
    top_k: int,
    soft_targets: SoftTargetRule | None,
) -> ClassCounts:
    """Validate the arguments that turn scores into predictions, and return their statistic."""
    probability_thresholds = validate_per_class(task, "threshold", threshold, 0, 1)
    soft_target_rule = validate_choice(
        "soft_targets", soft_targets, (None, *get_args(SoftTargetRule))
    )
    if top_k != 1:
        task.require_kind("`top_k`", "multiclass")
    if probability_thresholds != _DEFAULT_THRESHOLDS or score_threshold is not None:
        task.require_kind("A threshold", "binary", "multilabel")
    if task.kind == "multilabel":  # Limit the length of the per-label list of thresholds.
        validate_integer("num_labels", task.width, 1, MAX_LIST_LENGTH)
    if task.is_multiclass:
        return ClassCounts(task, validate_integer("top_k", top_k, 1, task.width), soft_target_rule)
    if score_threshold is None:
        score_thresholds = tuple(map(task.to_score_units, probability_thresholds))
    elif probability_thresholds == _DEFAULT_THRESHOLDS:
        score_thresholds = validate_per_class(task, "score_threshold", score_threshold)
    else:
        raise ValueError(
            f"Pass `threshold` or `score_threshold`, but not both. Got threshold={threshold!r} "
            f"and score_threshold={score_threshold!r}."
        )
    return ClassCounts(
        task,
        soft_target_rule=soft_target_rule,
        thresholds=score_thresholds,
        requires_probabilities=score_threshold is None,
    )

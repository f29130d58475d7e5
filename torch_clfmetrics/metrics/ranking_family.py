"""The base classes of the ranking metrics: exact or binned statistics, and averaging."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Unpack, cast

import numpy as np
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
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.task import Task, TaskName
from torch_clfmetrics.formulas.averaging import Average, Averaging
from torch_clfmetrics.formulas.curves import CurveCounts, iterate_curve_counts
from torch_clfmetrics.formulas.losses import compute_mean_loss
from torch_clfmetrics.formulas.placements import average_rows
from torch_clfmetrics.formulas.points import mark_as_logits
from torch_clfmetrics.intervals.estimates import (
    Estimate,
    MeanScore,
    PointSelection,
    RankingEstimate,
)
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.score_bins import ScoreBins
from torch_clfmetrics.statistics.scores import Scores
from torch_clfmetrics.statistics.steps import Ranking, RankingSteps
from torch_clfmetrics.statistics.top_labels import TopLabelScores

Bins = int | Sequence[float] | Tensor | None
"""The type of `thresholds`: a number of bins, a list of bin edges, or None for no binning."""
ScoreThresholds = Sequence[float] | Tensor | None
"""The type of `score_thresholds`: a list of bin edges in the units of `preds`, or None."""
PER_CLASS_OR_POOLED: Sequence[Average | None] = (None, "none", "micro")
"""The values of `average` for results that have no mean over classes, such as curves."""
# More thresholds than this would not differ in float32.
_MAX_THRESHOLDS = 2**24
# Stored 16-bit scores can be *folded* into a histogram, which saves memory but discards the
# individual rows. The interval of an average over classes needs those rows, so such a metric folds
# its scores only above this many bytes.
_MIN_AVERAGE_FOLD_BYTES = 2**30


class RankingOptions(Options, total=False):
    """The keyword arguments of every ranking metric. `RankedClasses` documents them."""

    thresholds: Bins
    score_thresholds: ScoreThresholds
    average: Average | None
    classes: Sequence[int] | None


class RankedClasses:
    """The score statistic of a ranking metric, and the classes that it ranks one-vs-rest.

    Args:
        thresholds: None stores every score, and is exact. A number of bins, or a list of
            probabilities, takes constant memory: scores in one bin then count as tied. A list with
            an entry outside [0, 1] is read as `score_thresholds`.
        score_thresholds: A list of thresholds in the units of `preds`, as curves give them.
        average: None gives one result per class, and "micro" ranks the scores of all classes
            together. Metrics with one number per class, such as `AUROC`, also take "macro", which
            is their default, and "weighted", which weights each class by its positives. Multilabel
            `AUROC`, `AveragePrecision`, `PrecisionAtK` and `RecallAtK` take "samples", which ranks
            the labels within each row, and gives the mean over the rows.
        classes: The classes or labels to include in the result.
        averages: The values of `average` that the metric supports.

    Attributes:
        averaging: The validated `average` and `classes`.
        is_pooled: Whether there is a single ranking, as for "micro" and for the binary task.
        scores: The statistic to track: the stored `Scores`, or their `ScoreBins`.
    """

    def __init__(
        self,
        task: Task,
        thresholds: Bins,
        score_thresholds: ScoreThresholds,
        average: Average | None,
        classes: Sequence[int] | None,
        averages: Sequence[Average | None] = PER_CLASS_OR_POOLED,
    ) -> None:
        if task.kind != "binary":
            validate_choice("average", average, averages)
        validate_integer(
            "num_classes" if task.is_multiclass else "num_labels", task.width, 1, MAX_LIST_LENGTH
        )
        self.averaging = Averaging.from_arguments(task, average, classes)
        self.is_pooled = self.averaging.average == "micro"
        self.scores = _create_statistic(task, thresholds, score_thresholds)
        if isinstance(self.scores, Scores):
            min_fold_bytes = _MIN_AVERAGE_FOLD_BYTES if self.averaging.combines_classes else 0
            self.scores = Scores(task, min_fold_bytes=min_fold_bytes)
        if average == "samples":
            self.require_exact_ranking('`average="samples"`')

    @cached_property
    def selected_classes(self) -> list[int]:
        """The classes to include in the result."""
        indices = self.averaging.select_classes(np.arange(self.averaging.task.width))
        return cast("list[int]", indices.tolist())

    def require_exact_ranking(self, feature: str) -> None:
        """Replace `scores` with a statistic that keeps every row, and is never folded.

        The metric must then track the new `scores`.

        Raises:
            ValueError: If the scores are binned. The message names `feature`.
        """
        if isinstance(self.scores, ScoreBins):
            raise ValueError(
                f"{feature} needs each row's scores, so `thresholds` and `score_thresholds` must "
                f"be None, but got {self.scores.thresholds!r:.100}."
            )
        self.scores = Scores(self.scores.task)

    def get_ranking(self, view: StateView) -> Ranking:
        """Return the ranking of every class or, if `is_pooled`, one of all selected classes."""
        scores = self.scores
        # The data of `Scores` is a list with one ranking per model.
        ranking = view[scores][0] if isinstance(scores, Scores) else view[scores]
        return (
            ranking.pool_classes(self.selected_classes)
            if self.is_pooled and scores.task.width > 1
            else ranking
        )

    def compute_curves(self, view: StateView, formula: Callable[[CurveCounts], Any]) -> Any:
        """Return the pooled curve, or a curve whose fields list one array per selected class."""
        blocks = self.get_ranking(view).blocks
        class_counts = [counts for steps in blocks for counts in iterate_curve_counts(steps)]
        if self.is_pooled:
            curve = formula(class_counts[0])
        else:
            class_curves = [formula(class_counts[index]) for index in self.selected_classes]
            curve = type(class_curves[0])(*map(list, zip(*class_curves, strict=True)))
        return mark_as_logits(curve) if self.scores.task.from_logits else curve

    def average_classes(self, ranking: Ranking, values: Array) -> Array:
        """Apply the averaging to `values`, which have the classes on the last axis."""
        if self.is_pooled:
            return values[..., 0]
        is_weighted = self.averaging.average == "weighted"
        # Only a weighted mean reads `support`, so `values` is otherwise a placeholder.
        support = ranking.map_classes(lambda steps: steps.positives) if is_weighted else values
        return self.averaging.average_classes(values, support)

    def estimate(
        self, view: StateView, needs_negatives: bool, point_selection: PointSelection = None
    ) -> RankingEstimate:
        """Return the estimate of a score of the ranking in `view`.

        Args:
            view: The metric's state.
            needs_negatives: Whether a class's score is undefined without negatives.
            point_selection: How the score selects one point of a curve, or None if it selects none.
        """
        is_row_mean = self.averaging.average == "samples"
        return RankingEstimate(
            self.get_ranking(view), self.averaging, needs_negatives, point_selection, is_row_mean
        )

    def warn_if_undefined(self, metric_name: str, view: StateView, needs_negatives: bool) -> None:
        """Warn about the selected classes that lack positives, or negatives if those are needed."""
        if not view.counters[ValidationCounter.USABLE] or self.averaging.average == "samples":
            return
        is_defined = (
            self.get_ranking(view)
            .map_classes(lambda steps: is_class_defined(steps, needs_negatives))
            .tolist()
        )
        if undefined_classes := [
            class_index
            for class_index in ([0] if self.is_pooled else self.selected_classes)
            if not is_defined[class_index]
        ]:
            missing_rows = "positives or no negatives" if needs_negatives else "positives"
            class_clause = (
                ""
                if self.is_pooled
                else f" for {len(undefined_classes):,} of the classes, {undefined_classes!s:.100}"
            )
            is_averaged = self.averaging.average in ("macro", "weighted")
            warn(
                f"{metric_name} is NaN{class_clause}: there are no {missing_rows}."
                + (" They are excluded from the average." if is_averaged else "")
            )


class RankingScore(ClassificationMetric):
    """A ranking metric with one number per class, which can be averaged over the classes.

    `RankedClasses` describes the arguments.
    """

    higher_is_better: bool | None = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _averaging: Averaging
    _supported_averages: Sequence[Average | None] = ("macro", "weighted", "micro", "none", None)
    """The values of `average` that the metric supports."""
    _needs_negatives = True
    """Whether a class's score is undefined without negatives. It always needs positives."""
    _stackable = True
    _point_selection: PointSelection = None
    _top_label_score: str | None = None
    """The field of `TopLabelMoments` that `average="samples"` reads, in a metric with `k`."""
    _top_labels: TopLabelScores | None = None
    """The statistic that a metric with `k` tracks for `average="samples"`, or None."""
    k: int
    """The number of highest-scoring rows or labels. Only the top-k subclasses set it."""

    def __init__(
        self,
        task: TaskName,
        *,
        thresholds: Bins = None,
        score_thresholds: ScoreThresholds = None,
        average: Average | None = "macro",
        classes: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self._ranked_classes = RankedClasses(
            self.task, thresholds, score_thresholds, average, classes, self._supported_averages
        )
        self._averaging = self._ranked_classes.averaging
        self._output = self._averaging.output
        if average == "samples" and self._top_label_score:
            self._top_labels = TopLabelScores(self.task, self.k, self._averaging.classes)
        else:
            self._stackable &= average != "samples"
        self.track(self._top_labels or self._ranked_classes.scores)

    @abstractmethod
    def formula(self, steps: RankingSteps) -> Array:
        """Return the score of each class."""

    def evaluate(self, view: StateView) -> Array:
        if moments := self._get_top_label_moments(view):
            return compute_mean_loss(moments)
        ranking = self._ranked_classes.get_ranking(view)
        if self._averaging.average == "samples" and isinstance(ranking, ExactRanking):
            return average_rows(ranking, self.formula, self._ranked_classes.selected_classes)
        return self._ranked_classes.average_classes(ranking, ranking.map_classes(self.formula))

    def estimate(self, view: StateView) -> Estimate:
        if moments := self._get_top_label_moments(view):
            return MeanScore(moments, 0)  # A precision or a recall has the lower bound 0.
        return self._ranked_classes.estimate(view, self._needs_negatives, self._point_selection)

    def _get_top_label_moments(self, view: StateView) -> Moments | None:
        """Return the moments of the rows' top-k scores, or None if they are not tracked."""
        if self._top_labels is None:
            return None
        return cast(Moments, getattr(view[self._top_labels], str(self._top_label_score)))

    def _check_value(self, view: StateView, value: Any) -> None:
        # A pooled ranking has one value, which needs no warning unless it is NaN.
        if self._ranked_classes.is_pooled and value == value:
            return
        self._ranked_classes.warn_if_undefined(type(self).__name__, view, self._needs_negatives)


def is_class_defined(steps: RankingSteps, needs_negatives: bool) -> Array:
    """Return the mask of the classes that have positives and, if required, negatives."""
    positives = steps.tp[:, -1]
    return (xp.minimum(positives, steps.fp[:, -1]) if needs_negatives else positives) > 0


def _create_statistic(task: Task, thresholds: Any, score_thresholds: Any) -> Scores | ScoreBins:
    """Validate the two threshold arguments, and return the statistic that they select."""
    if score_thresholds is not None:
        if thresholds is not None:
            raise ValueError(
                "Pass `thresholds` or `score_thresholds`, but not both. Got "
                f"thresholds={thresholds!r:.100} and score_thresholds={score_thresholds!r:.100}."
            )
        edges = _validate_edges(task, "score_thresholds", score_thresholds)
        # For binary logits, `requires_probabilities` excludes no score, but it is part of the key
        # of saved state. Keys in version 2 of the saved format have it set if all thresholds are in
        # [0, 1], so it is set here too, for such a state to load.
        matches_format_2_key = task.from_logits and 0 <= edges[0] <= edges[-1] <= 1
        return ScoreBins(
            task, edges, requires_probabilities=task.is_multiclass or matches_format_2_key
        )
    if thresholds is None:
        return Scores(task)
    if not _is_list_like(thresholds):
        return ScoreBins(task, validate_integer("thresholds", thresholds, 2, _MAX_THRESHOLDS))
    edges = _validate_edges(task, "thresholds", thresholds)
    if 0 <= edges[0] <= edges[-1] <= 1:
        return ScoreBins(task, tuple(sorted(set(map(task.to_score_units, edges)))))
    return ScoreBins(task, edges, requires_probabilities=task.is_multiclass)


def _validate_edges(task: Task, argument_name: str, values: Any) -> tuple[float, ...]:
    """Return the sorted distinct numbers in `values`. Errors refer to `argument_name`."""
    if not _is_list_like(values) or not len(values):
        raise ValueError(
            f"`{argument_name}` must be a nonempty list or None, but got {values!r:.100}."
        )
    bounds = (0, 1) if task.has_class_probabilities else ()
    edges = {
        validate_float(argument_name, edge, *bounds)
        for edge in convert_to_list(argument_name, values)
    }
    return tuple(sorted(edges))


def _is_list_like(value: Any) -> bool:
    """Return whether `value` is a sequence, or an array or tensor with at least one axis."""
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))

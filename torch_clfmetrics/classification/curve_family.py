"""The base classes of the ranking metrics with torchmetrics' interface."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import neg
from typing import Any, Literal, NamedTuple

import numpy as np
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
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.averaging import DropInAveraging
from torch_clfmetrics.classification.base import DropInMetric
from torch_clfmetrics.kernels.reference.ranking import KeyCounts
from torch_clfmetrics.metrics.ranking_family import RankedClasses
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.full_curves import iterate_full_curves
from torch_clfmetrics.statistics.score_bins import ScoreBins
from torch_clfmetrics.statistics.steps import Ranking

Thresholds = int | list[float] | Tensor | None
"""A number of evenly spaced thresholds in [0, 1], the thresholds, or None for an exact metric."""
Normalization = Literal["sigmoid", "softmax"] | None


class ClassCurve(NamedTuple):
    """One class's counts at each point of a curve. The first point is the origin, (0, 0)."""

    tp: Array
    """The (points,) total weight of the positives at or above each point's threshold."""
    fp: Array
    """The (points,) total weight of the negatives at or above each point's threshold."""
    positives: Array
    """The total weight of the positives."""
    negatives: Array
    """The total weight of the negatives."""
    keys: Array
    """The sort key of each point's threshold. A higher threshold has a lower key."""
    convert_keys: Callable[[Array], Array]
    """Converts keys to thresholds. Callers apply it only where needed, as it is slow for logits."""

    def compute_roc_rates(self) -> tuple[Array, Array]:
        """Return the float32 FPRs and TPRs, which are 0 without negatives or without positives."""
        return (
            xp.divide_to_float32(self.fp, self.negatives + (self.negatives == 0)),
            xp.divide_to_float32(self.tp, self.positives + (self.positives == 0)),
        )

    def compute_precision_recall(self) -> tuple[Array, Array]:
        """Return the float32 precisions and recalls, which are NaN for 0/0."""
        return (
            xp.divide_to_float32(self.tp, self.tp + self.fp),
            xp.divide_to_float32(self.tp, self.positives),
        )


class DropInRanking(DropInMetric):
    """A ranking metric whose thresholds are probabilities, even if its scores are logits.

    Args:
        thresholds: The thresholds of a binned metric, or their number. None gives an exact metric,
            for which every distinct score is a threshold.
        normalization: "sigmoid" converts logits to probabilities. With None, the scores are used
            unchanged, and the thresholds are in their units. "softmax" is rejected.
    """

    _ranked_classes: RankedClasses
    _bin_thresholds: Tensor | None
    """The thresholds of a binned metric, on the CPU and in their given order, or None if exact."""

    def __init__(
        self,
        task: TaskName,
        *,
        thresholds: Thresholds,
        normalization: Normalization = "sigmoid",
        **options: Any,
    ) -> None:
        normalization = validate_choice("normalization", normalization, ("sigmoid", None))
        normalizes_logits = normalization is not None
        bin_thresholds = _create_bin_thresholds(thresholds, are_probabilities=normalizes_logits)
        # The base metric takes probabilities as `thresholds`, and raw scores as `score_thresholds`.
        parameter_name = "thresholds" if normalizes_logits else "score_thresholds"
        options[parameter_name] = None if bin_thresholds is None else bin_thresholds.tolist()
        self._normalizes_logits, self._bin_thresholds = normalizes_logits, bin_thresholds
        super().__init__(task, **options)
        # Select all classes. torchmetrics also evaluates the class whose index is `ignore_index`,
        # although that class has only negatives.
        ranked_classes = self._ranked_classes
        ranked_classes.averaging = self._averaging = DropInAveraging(
            self.task, ranked_classes.averaging.average
        )
        ranked_classes.selected_classes = list(range(self.task.width))

    @property
    def thresholds(self) -> Tensor | None:
        """The thresholds of a binned metric, or None for an exact one."""
        return None if self._bin_thresholds is None else self._bin_thresholds.to(self.device)

    @property
    def _roc_point_slice(self) -> slice:
        """The points of a `ClassCurve` that form the ROC curve. A binned curve omits the origin."""
        return slice(0 if self._bin_thresholds is None else 1, None)

    def _get_init_arguments(self) -> dict[str, Any]:
        # `settings` stores a list or tensor as a tuple, which has no dtype. `_bin_thresholds`
        # keeps the dtype.
        has_threshold_list = isinstance(self.settings["thresholds"], tuple)
        return super()._get_init_arguments() | (
            {"thresholds": self._bin_thresholds} if has_threshold_list else {}
        )

    def _iterate_curves(self, view: StateView, includes_all_scores: bool) -> Iterator[ClassCurve]:
        """Yield each class's counts at torchmetrics' thresholds.

        Binned points are in the reverse order of `self.thresholds`, and exact points are ordered by
        decreasing score.

        Args:
            view: The accumulated state.
            includes_all_scores: Whether an exact curve has a point for every distinct score. If
                False, it has points only for the scores of the positives and for -inf.
        """
        ranking = self._ranked_classes.get_ranking(view)
        if not isinstance(ranking, ExactRanking):
            yield from self._iterate_binned_curves(ranking)
            return
        has_logits = self._normalizes_logits and bool(view.has_logits)
        convert_keys = ranking.convert_logit_keys if has_logits else ranking.convert_keys_to_scores
        curves = (
            iterate_full_curves(ranking) if includes_all_scores else _iterate_level_counts(ranking)
        )
        for keys, tp, fp in curves:
            yield ClassCurve(tp, fp, tp[-1], fp[-1], keys, convert_keys)

    def _iterate_binned_curves(self, ranking: Ranking) -> Iterator[ClassCurve]:
        statistic = self._ranked_classes.scores
        assert isinstance(statistic, ScoreBins)
        assert self._bin_thresholds is not None
        thresholds = self._bin_thresholds.flip(0).double().numpy()
        # `edges` holds the distinct thresholds in ascending order, followed by +inf. The columns of
        # `steps.tp` and `steps.fp` are the cumulative counts at those edges in descending order,
        # followed by the totals. `column_indices` selects each threshold's column.
        edges = np.array(statistic.spec.thresholds)
        column_indices = (len(edges) - 1 - edges.searchsorted(thresholds)).tolist()
        for steps in ranking.blocks:
            # A key is a negated threshold, so `neg` converts it back. The origin's key is -inf.
            keys = xp.convert_like([-math.inf, *-thresholds], steps.tp)
            tp, fp = (
                _prepend_column(counts[:, column_indices], 0) for counts in (steps.tp, steps.fp)
            )
            for class_index, totals in enumerate(
                zip(steps.positives, steps.negatives, strict=True)
            ):
                yield ClassCurve(tp[class_index], fp[class_index], *totals, keys, neg)


def _iterate_level_counts(ranking: ExactRanking) -> Iterator[KeyCounts]:
    """Yield each class's counts at the origin and at the levels of `ranking`.

    A level is the sort key of a positive's score. The same level may occur more than once.
    """
    for _, levels, steps in ranking.get_class_blocks():
        tp, fp = (_prepend_column(counts, 0) for counts in (steps.tp, steps.fp))
        yield from map(KeyCounts, _prepend_column(levels, -math.inf), tp, fp)


def _prepend_column(values: Array, fill_value: float) -> Array:
    padded = xp.concatenate([values[:, :1], values])
    padded[:, 0] = fill_value
    return padded


def _create_bin_thresholds(thresholds: Any, are_probabilities: bool) -> Tensor | None:
    """Validate the argument `thresholds`, and convert it to a tensor.

    Args:
        thresholds: A number of evenly spaced thresholds in [0, 1], a sequence of them, or None.
        are_probabilities: Whether each threshold must be in [0, 1].

    Returns:
        The thresholds on the CPU, in their given order, or None if `thresholds` is None.
    """
    if thresholds is None:
        return None
    if not isinstance(thresholds, Sequence) and not getattr(thresholds, "ndim", 0):
        threshold_count = validate_integer("thresholds", thresholds, 2, MAX_LIST_LENGTH)
        return torch.linspace(0, 1, threshold_count, dtype=torch.float32, device="cpu")
    float32_max = torch.finfo(torch.float32).max
    bounds = (0, 1) if are_probabilities else (-float32_max, float32_max)
    values = [
        validate_float("thresholds", value, *bounds)
        for value in convert_to_list("thresholds", thresholds)
    ]
    is_float64 = getattr(thresholds, "dtype", None) == torch.float64
    return torch.tensor(values, dtype=torch.float64 if is_float64 else torch.float32, device="cpu")

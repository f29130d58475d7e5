"""The cumulative counts that every ranking metric reads, whether scores were stored or binned.

A *level* is a score threshold at which rows are counted, and a *step* is the counts at one level.
A *block* is a range of classes, and a *span* is a range of levels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from operator import neg
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.reference.ranking import SORT_RUN_LENGTH
from torch_clfmetrics.statistics.counts import Counts

# The number of elements per block of classes, which bounds a formula's temporaries.
BLOCK_ELEMENTS = 2**20
# The number of elements that NumPy processes at a time, so that they stay in the cache.
CACHE_ELEMENTS = 2**14
# The minimum number of levels in a span. NumPy is slow on short inner loops.
_MIN_SPAN_LEVELS = 64
ALL = slice(0, None)
"""The slice that selects all classes or all levels."""


class ThresholdKeys(NamedTuple):
    """The score thresholds of the steps, as sort keys. A higher score has a lower key."""

    levels: Array
    """(classes, levels): the key of each level."""
    previous_key: Array
    """The key of the lowest-scoring negative strictly above each level, or -inf."""
    min_key: Array
    """(classes, 1): the smallest key, which is -inf if some score is +inf."""
    convert_keys_to_scores: Callable[[Array], Array] = neg
    """Converts keys to the units of `preds`."""


class CurvePoints(Counts):
    """The counts at consecutive points of each class's curve."""

    is_multiclass = False

    def __init__(self, tp: Array, fp: Array, support: Array, negatives: Array) -> None:
        self.tp, self.fp, self.support, self.negatives = tp, fp, support, negatives

    def compute_rates(self) -> tuple[Array, Array]:
        """Return the false positive rates and the true positive rates."""
        return self.fp / self.negatives, self.tp / self.support

    @cached_property
    def fn(self) -> Array:
        return self.support - self.tp

    @cached_property
    def tn(self) -> Array:
        return self.negatives - self.fp


class RankingSteps(NamedTuple):
    """Cumulative weights at decreasing score levels, as (classes, levels) arrays of any dtype.

    Every positive's score equals a level, and the last level includes all rows. Levels may repeat.
    """

    tp: Array
    """Positives at or above each level."""
    fp: Array
    """Negatives at or above each level."""
    fp_above: Array
    """Negatives strictly above each level."""
    get_threshold_keys: Callable[[], ThresholdKeys]
    """Returns the thresholds of the steps. It may run a collective, so all ranks must call it."""

    @property
    def positives(self) -> Array:
        return xp.double(self.tp[:, -1])

    @property
    def negatives(self) -> Array:
        return xp.double(self.fp[:, -1])

    def split_levels(self) -> list[slice]:
        """Split the levels into spans, which bound the size of a formula's temporaries."""
        class_count, level_count = self.tp.shape
        levels_per_span = max(
            _MIN_SPAN_LEVELS,
            (SORT_RUN_LENGTH if isinstance(self.tp, Tensor) else CACHE_ELEMENTS) // class_count,
        )
        return [
            slice(start, start + levels_per_span)
            for start in range(0, level_count, levels_per_span)
        ]

    def sum_over_positives(self, term: Callable[[Array, Array, Array], Array]) -> Array:
        """Return the weighted sum of a finite `term(tp, fp, fp_above)` at each positive's level."""
        total = 0
        for span in self.split_levels():
            tp, fp, fp_above = (counts[:, span] for counts in (self.tp, self.fp, self.fp_above))
            new_positives = tp + 0  # This copies both arrays and tensors.
            new_positives[:, 1:] -= tp[:, :-1]
            if span.start:
                new_positives[:, 0] -= self.tp[:, span.start - 1]
            total = total + (new_positives * term(tp, fp, fp_above)).sum(1)
        return total

    def compute_points(self, span: slice = ALL) -> CurvePoints:
        """Return the curve points of the levels in `span`.

        The first point has the counts of all earlier levels. Each level then has two points: the
        counts of the scores strictly above it, and of those at or above it. Straight lines between
        these points form that part of the ROC curve.
        """
        tp, fp = (
            counts[:, span.start - 1 : span.start] if span.start else 0
            for counts in (self.tp, self.fp)
        )
        tp = _interleave(tp, self.tp[:, span], None)
        fp = _interleave(fp, self.fp[:, span], self.fp_above[:, span])
        return CurvePoints(tp, fp, xp.double(self.tp[:, -1:]), xp.double(self.fp[:, -1:]))

    def compute_points_in_range(
        self, measure: Callable[[CurvePoints], Array], low: float, high: float
    ) -> CurvePoints:
        """Return a range of curve points that covers `low` <= `measure(points)` <= `high`.

        `measure` must not decrease along the curve. The range may include further points.
        """
        # On a GPU, a search would synchronize the host.
        if isinstance(self.tp, Tensor) or self.tp.size <= CACHE_ELEMENTS:
            return self.compute_points()
        # Locate the range by evaluating `measure` only once per `_MIN_SPAN_LEVELS` levels.
        tp, fp = (
            xp.double(counts[:, _MIN_SPAN_LEVELS - 1 :: _MIN_SPAN_LEVELS])
            for counts in (self.tp, self.fp)
        )
        coarse_measures = measure(
            CurvePoints(tp, fp, self.positives[:, None], self.negatives[:, None])
        )
        first_span, last_span = (
            (coarse_measures < low).sum(1).min(),
            (coarse_measures <= high).sum(1).max(),
        )
        return self.compute_points(
            slice(first_span * _MIN_SPAN_LEVELS, (last_span + 1) * _MIN_SPAN_LEVELS)
        )

    def compute_thresholds(self, predicted: Array, indices: Array = None) -> Array:
        """Return the threshold of each point, in the units of `preds`.

        Args:
            predicted: The weight that each point predicts as positive.
            indices: The (classes, n) indices of the points, or None for all points.

        Returns:
            An array shaped like `predicted`. If a score is +inf, no threshold predicts all rows as
            negative, so the points where `predicted` is 0 get NaN.
        """
        levels, previous_key, min_key, convert_keys_to_scores = self.get_threshold_keys()
        keys = _interleave(-math.inf, levels, previous_key)
        scores = convert_keys_to_scores(keys if indices is None else xp.gather(keys, indices))
        return xp.where((min_key == -math.inf) & (predicted == 0), math.nan, scores)


class Ranking(ABC):
    """The ranking steps of every class, over all ranks."""

    @property
    @abstractmethod
    def blocks(self) -> Iterable[RankingSteps]:
        """The steps of consecutive blocks of classes."""

    @abstractmethod
    def pool_classes(self, classes: Sequence[int]) -> "Ranking":
        """Pool all entries of `classes` into one binary ranking."""

    def get_class_sizes(self) -> Array:
        """Return the (2, classes) total weights of the positives and of the negatives."""
        return self.map_classes(lambda steps: xp.stack([steps.positives, steps.negatives]))

    def map_classes(self, formula: Callable[[RankingSteps], Array]) -> Array:
        """Evaluate `formula` on every block, and concatenate the values on the last axis."""
        first_values, *other_values = map(formula, self.blocks)
        return xp.concatenate([first_values, *other_values]) if other_values else first_values


def get_class_index(classes: Sequence[int], like: Array) -> Array:
    """Return `classes` as an index array for `like`.

    The array is cached on the device, whereas a list would be copied to a GPU at every use.
    """
    return xp.convert_constant_like(_to_index_tensor(tuple(classes)), like)


@lru_cache(maxsize=256)
def _to_index_tensor(classes: tuple[int, ...]) -> Tensor:
    return torch.tensor(classes, device=xp.CPU)


def _interleave(first_value: Array, at_levels: Array, above_levels: Array) -> Array:
    """Interleave a curve's values above each level with its values at each level.

    Args:
        first_value: The value of the first point.
        at_levels: The (classes, levels) values at each level.
        above_levels: The values strictly above each level, or None to repeat the previous
            point's value.

    Returns:
        (classes, 2 * levels + 1): `first_value`, and then two values per level. They are the
        maximum of `above_levels` and the previous value, and the value in `at_levels`.
    """
    interleaved = xp.empty((len(at_levels), 2 * at_levels.shape[1] + 1), at_levels)
    interleaved[:, :1], interleaved[:, 2::2] = first_value, at_levels
    interleaved[:, 1::2] = (
        interleaved[:, :-1:2]
        if above_levels is None
        else xp.maximum(interleaved[:, :-1:2], above_levels)
    )
    return interleaved

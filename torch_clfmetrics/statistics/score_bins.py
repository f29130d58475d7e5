"""Ranking in constant memory, from a histogram of each class's positives and negatives."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import ReducedStatistic
from torch_clfmetrics.statistics.steps import (
    BLOCK_ELEMENTS,
    Ranking,
    RankingSteps,
    ThresholdKeys,
    get_class_index,
)

# If `ScoreBins.thresholds` is an integer, the generated thresholds are quantiles of a Cauchy
# distribution with this scale, in logits. Half of them lie in [-_LOGIT_SCALE, _LOGIT_SCALE], where
# their spacing is at most twice the spacing at 0.
_LOGIT_SCALE = 10.0


@dataclass(frozen=True)
class ScoreBins(ReducedStatistic[Ranking]):
    """The weights of the positives and negatives between consecutive thresholds."""

    thresholds: int | tuple[float, ...]
    """The number of thresholds to generate, or ascending thresholds in the units of `preds`."""
    requires_probabilities: bool = True
    """Whether scores other than logits must be probabilities."""

    @cached_property
    def key(self) -> str:
        return (
            f"ScoreBins(thresholds={self.thresholds}, probabilities={self.requires_probabilities})"
        )

    @cached_property
    def spec(self) -> AccumulatorSpec:
        edges = self.thresholds
        if isinstance(edges, int):
            angles = (np.arange(edges) + 0.5 - edges / 2) * (math.pi / edges)
            logits = torch.from_numpy(_LOGIT_SCALE * np.tan(angles))
            scores = logits if self.task.from_logits else logits.sigmoid()
            # Round to float32, so that scores of every dtype are compared with the same thresholds.
            edges = tuple(np.unique(scores.float().numpy()).tolist())
        # The last edge separates scores of +inf, which every threshold predicts as positive.
        edges = (*filter(math.isfinite, edges), math.inf)
        shape = (self.task.width, len(edges) + 1, 2)
        allows_unnormalized = self.task.has_class_probabilities
        return AccumulatorSpec(
            StatisticType.BINS,
            shape,
            requires_probabilities=self.requires_probabilities,
            allows_unnormalized=allows_unnormalized,
            thresholds=edges,
        )

    def read(self, accumulator: Array) -> Ranking:
        return BinnedRanking(accumulator, self._levels)

    @cached_property
    def _levels(self) -> Tensor:
        """The sort key of each bin's lower edge, from the top bin down."""
        edges = [*reversed(self.spec.thresholds), -math.inf]
        return -torch.tensor(edges, dtype=torch.float64, device=xp.CPU)


class BinnedRanking(Ranking):
    """A ranking that treats the scores in a bin as tied at its lower edge.

    Args:
        histogram: The (classes, bins, 2) weights of the negatives and the positives, by increasing
            score. It may have a leading axis of groups.
        levels: The sort key of each bin's lower edge, by decreasing score.
    """

    def __init__(self, histogram: Array, levels: Tensor) -> None:
        self._histogram, self._levels = histogram, levels

    @property
    def blocks(self) -> Iterator[RankingSteps]:
        histogram = self._histogram.reshape(-1, *self._histogram.shape[-2:])
        classes_per_block = max(1, BLOCK_ELEMENTS // histogram.shape[1])
        for start in range(0, len(histogram), classes_per_block):
            fp, tp = (
                xp.flip(histogram[start : start + classes_per_block, :, label]).cumsum(1)
                for label in (0, 1)
            )
            fp_above = xp.concatenate([0 * fp[:, :1], fp[:, :-1]])
            yield RankingSteps(tp, fp, fp_above, partial(self._compute_threshold_keys, tp, fp))

    def get_class_sizes(self) -> Array:
        return xp.stack([self._histogram[..., label].sum(-1) for label in (1, 0)])

    def pool_classes(self, classes: Sequence[int]) -> Ranking:
        histogram = self._histogram
        if len(classes) < histogram.shape[-3]:
            histogram = histogram[..., get_class_index(classes, histogram), :, :]
        return BinnedRanking(histogram.sum(-3, keepdims=True), self._levels)

    def map_classes(self, formula: Callable[[RankingSteps], Array]) -> Array:
        values = super().map_classes(formula)
        return values.reshape(*values.shape[:-1], *self._histogram.shape[:-2])

    def _compute_threshold_keys(self, tp: Array, fp: Array) -> ThresholdKeys:
        levels = xp.broadcast_to(xp.convert_constant_like(self._levels, tp), tp.shape)
        # The top bin holds the scores of +inf. Readers only test whether `min_key` is -inf.
        min_key = xp.where(tp[:, :1] + fp[:, :1] > 0, -math.inf, 0)
        return ThresholdKeys(levels, previous_key=-math.inf, min_key=min_key)

"""Statistics that score several predictions together: those of a row, a sample or two models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import EagerStatistic, ReducedStatistic
from torch_clfmetrics.statistics.counts import ClassCounts, Counts, Outcomes
from torch_clfmetrics.statistics.losses import Moments


@dataclass(frozen=True)
class PredictionStatistic[Data](ReducedStatistic[Data]):
    """A statistic of the labels that `counts` predicts under its `top_k` or `thresholds`."""

    counts: ClassCounts

    @property
    def needs_scores(self) -> bool:
        return self.counts.needs_scores

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return [self.counts.spec]


class Matches(PredictionStatistic[Outcomes]):
    """The total weights of the exact matches, and of the rows or samples that have an error.

    A multilabel task is scored per row, and the other tasks per sample. The weight of a row or a
    sample is the mean weight of its included targets, or 0 if it has none.
    """

    @cached_property
    def key(self) -> str:
        return f"Matches({self.counts.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        statistic_type = (
            StatisticType.ROW_MATCHES
            if self.task.kind == "multilabel"
            else StatisticType.SAMPLE_MATCHES
        )
        return replace(self.counts.spec, statistic_type=statistic_type, shape=(2,))

    @property
    def is_per_sample(self) -> bool:
        return self.spec.statistic_type is StatisticType.SAMPLE_MATCHES

    def read(self, accumulator: Array) -> Outcomes:
        return Outcomes(accumulator[..., 0], accumulator[..., 1])


@dataclass(frozen=True)
class RowScores(PredictionStatistic[Moments], EagerStatistic[Moments]):
    """The moments of a score that is computed from each multilabel row's own counts."""

    name: str
    """The name of the score with its settings, which becomes part of `key`."""
    score: Callable[[Counts], Array] = field(compare=False)
    select_labels: Callable[[Array], Array] = field(compare=False)
    """Selects the labels that are scored, from the last axis."""

    @cached_property
    def key(self) -> str:
        return f"RowScores({self.name}, {self.counts.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self.counts.spec.derive_spec(StatisticType.NONE, (3, 1))

    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        validated = batches[0].get_validated_targets(self.spec)
        true_labels, predicted = map(
            self.select_labels, validated.get_true_and_predicted_labels(self.task, self.counts.spec)
        )
        weights = self.select_labels(validated.weights)
        counts = weights.new_zeros((*weights.shape[:2], 4), dtype=torch.float64)
        counts.scatter_add_(2, (2 * true_labels + predicted).long(), weights.double())
        tn, fp, fn, tp = counts.split(1, 2)
        row_scores = self.score(Counts(tp, fp, fn, tn))
        row_weights = average_nonzero_weights(weights, 2)[..., None]
        is_defined = row_scores == row_scores  # False for NaN.
        terms = torch.cat(
            [is_defined * row_weights, row_scores * row_weights, row_scores**2 * row_weights], 2
        )
        validated.add_by_group(accumulator, terms.nan_to_num_(0))

    def read(self, accumulator: Array) -> Moments:
        return Moments(*xp.unstack(accumulator))


Discordance = tuple[Array, Array, Array]
"""The three total weights that `DiscordantPairs` describes."""


class DiscordantPairs(PredictionStatistic[Discordance], EagerStatistic[Discordance]):
    """The counts for McNemar's test of two models.

    They are the total weights of the rows that only the first model predicts correctly, of those
    that only the second does, and of all rows. The test is over all rows, so if the task has a
    group axis, all counts are added to group 0.
    """

    reads_both_models = True

    @cached_property
    def key(self) -> str:
        # `Duels` is the name of this class in saved state.
        return f"Duels({self.counts.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        shape = (3, self.task.width) if self.task.kind == "multilabel" else (3,)
        return self.counts.spec.derive_spec(StatisticType.NONE, shape)

    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        first_targets, second_targets = model_targets = [
            batch.get_validated_targets(self.spec) for batch in batches
        ]
        first_correct, second_correct = (
            torch.eq(*targets.get_true_and_predicted_labels(self.task, self.counts.spec))
            for targets in model_targets
        )
        # A row has a weight of 0 if either model excludes it.
        weights = first_targets.weights * second_targets.weights.bool()
        accumulator[: self.spec.element_count] += torch.cat(
            [
                (weights * mask).sum((0, 1))
                for mask in (first_correct & ~second_correct, second_correct & ~first_correct, True)
            ]
        )

    def read(self, accumulator: Array) -> Discordance:
        return accumulator[0], accumulator[1], accumulator[2]

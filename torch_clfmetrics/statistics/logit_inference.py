"""Statistics for a task that infers, once per epoch, whether its scores are logits.

A statistic that differs between logits and probabilities is accumulated twice: as if the scores
were probabilities, and by a *variant* as if they were logits. A validation counter records whether
any score was outside [0, 1], and `state.logit_inference` then selects one of the two accumulators.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch.layout import BatchLayout, Operand
from torch_clfmetrics.kernels.execution_plan import BatchContext, ExecutionPlan
from torch_clfmetrics.kernels.spec import (
    NUM_COUNTERS,
    AccumulatorSpec,
    BufferSpec,
    Kernel,
    StagedWrite,
    StatisticType,
    get_compute_dtype,
)
from torch_clfmetrics.statistics.base import EagerStatistic, ReducedStatistic, Statistic
from torch_clfmetrics.statistics.calibration import ProbabilityBins
from torch_clfmetrics.statistics.counts import ClassCounts
from torch_clfmetrics.statistics.per_sample import AlternativeStatistics, PerSample
from torch_clfmetrics.statistics.predictions import Matches
from torch_clfmetrics.statistics.row_losses import Hinges
from torch_clfmetrics.statistics.score_bins import ScoreBins
from torch_clfmetrics.statistics.scores import Scores

# The probabilities 0 and 1 get finite logits, so that both variants have the same number of bins.
_MAX_LOGIT = torch.finfo(torch.float32).max
# The rounding error of the float32 log-odds that kernels compute from multiclass logits. It is
# absolute below a magnitude of 1, and relative above.
_LOG_ODDS_TOLERANCE = 2**-22


class RangeCheck(ReducedStatistic[None]):
    """An empty accumulator that makes the kernel count the scores outside [0, 1]."""

    key = "RangeCheck()"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return AccumulatorSpec(
            StatisticType.NONE,
            requires_probabilities=True,
            allows_unnormalized=self.task.is_multiclass,
        )

    def read(self, accumulator: Array) -> None:
        return None


@dataclass(frozen=True)
class LogitVariant(ReducedStatistic[Any]):
    """An accumulator that replaces that of `original` if the scores are inferred to be logits."""

    original: ReducedStatistic[Any]
    variant: ReducedStatistic[Any]
    """The same statistic for logits."""

    @cached_property
    def key(self) -> str:
        return f"LogitVariant({self.original.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self.variant.spec

    @property
    def needs_scores(self) -> bool:
        return self.original.needs_scores

    def read(self, accumulator: Array) -> Any:
        return self.original.read(accumulator)


@dataclass(frozen=True)
class SeparateLogitVariant(LogitVariant, EagerStatistic[Any]):
    """A variant that needs the probabilities of the logits, and so has its own kernel launch.

    If the task of `variant` declares logits, its kernel applies the sigmoid or softmax. Otherwise
    torch applies that function before the launch. The accumulator is the kernel's whole buffer,
    including its validation counters.
    """

    @cached_property
    def spec(self) -> AccumulatorSpec:
        element_count = NUM_COUNTERS + self.variant.spec.element_count
        return AccumulatorSpec(StatisticType.NONE, (element_count,), needs_labels=False)

    def build_kernel(self, plan: ExecutionPlan) -> Kernel | None:
        """Return a kernel that fills the accumulator from the batches of `plan`, or None."""
        from_logits, layout = self.variant.task.from_logits, plan.layout
        buffer_spec = BufferSpec(replace(plan.task, from_logits=from_logits), [self.variant.spec])
        variant_plan = ExecutionPlan(
            buffer_spec, layout if from_logits else _get_probabilities_layout(layout)
        )
        kernel = None if variant_plan.unfused_specs else variant_plan.kernel
        if kernel is None or from_logits:
            return kernel

        def bind(preds: Tensor, *tensors: Any) -> StagedWrite:
            probabilities = self._compute_probabilities(layout.view_preds(preds)).contiguous()
            # A write holds only addresses, so `probabilities` is attached to keep it alive. It is
            # attached to a new wrapper, because the kernel may cache and reuse its own write.
            write = partial(operator.call, kernel.bind(probabilities, *tensors))
            vars(write)["keepalive"] = probabilities
            return write

        return kernel._replace(bind=bind)

    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        batch, task = batches[0].batch, self.variant.task
        if not task.from_logits:
            batch = batch._replace(preds=self._compute_probabilities(batch.preds))
        plan = batches[0].execution_plan
        plan = plan.get_auxiliary_plan(
            self.variant.spec, plan.task.num_groups, batch, from_logits=task.from_logits
        )
        sums = BatchContext(plan, batch).execute()
        accumulator[: len(sums)] += sums

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        """Apply the softmax or sigmoid to (samples, positions, width) logits."""
        logits = logits.to(get_compute_dtype(logits.dtype))
        return logits.softmax(2) if self.task.is_multiclass else logits.sigmoid()


def add_logit_variants(statistic: Statistic[Any]) -> list[Statistic[Any]]:
    """Return the statistics to track instead of `statistic`. Formulas read the one at index 0."""
    task = statistic.task
    logit_task = replace(task, from_logits=True, infers_logits=False)
    variant: LogitVariant
    match statistic:
        case Scores():
            return [statistic, RangeCheck(task)]
        case ClassCounts() | Matches() if not task.is_multiclass:
            return [statistic, LogitVariant(task, statistic, _convert_thresholds(statistic))]
        case PerSample(statistic=ClassCounts() | Matches() as counts) if not task.is_multiclass:
            return [
                PerSample(task, AlternativeStatistics(task, (counts, _convert_thresholds(counts))))
            ]
        case ScoreBins(thresholds=tuple(edges)) if task.is_multiclass:
            bins = ScoreBins(logit_task, _convert_edges(task, edges))
            variant = SeparateLogitVariant(task, statistic, bins)
        case ScoreBins(thresholds=tuple(edges), requires_probabilities=True):
            variant = LogitVariant(
                task,
                statistic,
                ScoreBins(task, _convert_edges(task, edges), requires_probabilities=False),
            )
        case ProbabilityBins():
            variant = SeparateLogitVariant(task, statistic, replace(statistic, task=logit_task))
        case Hinges():
            variant = SeparateLogitVariant(task, statistic, statistic)
        case _:
            return [statistic]
    return [statistic, variant, RangeCheck(task)]


def _get_probabilities_layout(layout: BatchLayout) -> BatchLayout:
    """Return `layout` with its logits replaced by their contiguous probabilities."""
    dtype, width = get_compute_dtype(layout.preds.dtype), layout.preds.width
    strides = (layout.position_count * width, width, 1)
    return replace(layout, preds=Operand(dtype, width, *strides))


def _convert_thresholds(statistic: ClassCounts | Matches) -> Any:
    """Return `statistic` with the thresholds that make the same predictions from logits."""
    if isinstance(statistic, Matches):
        return replace(statistic, counts=_convert_thresholds(statistic.counts))
    thresholds = _convert_to_logits(statistic.task, statistic.thresholds)
    return replace(statistic, thresholds=thresholds, requires_probabilities=False)


def _convert_edges(task: Task, probabilities: Sequence[float]) -> tuple[float, ...]:
    """Return the lowest logits whose probabilities round to `probabilities` in float32.

    A curve reports its thresholds in float32, and they must select the same rows when passed back.
    """
    rounded = np.array(probabilities, np.float32)
    float32_spacings = rounded - np.nextafter(rounded, np.float32(0))
    edges = np.array(
        _convert_to_logits(task, (np.array(probabilities) - float32_spacings / 2).tolist())
    )
    if task.is_multiclass:
        margins = _LOG_ODDS_TOLERANCE * (1 + abs(edges))
        edges = np.where(abs(edges) < _MAX_LOGIT, edges - margins, edges)
    return tuple(edges.tolist())


def _convert_to_logits(task: Task, probabilities: Sequence[float]) -> tuple[float, ...]:
    """Return the logits of `probabilities`, clamped to [-_MAX_LOGIT, _MAX_LOGIT]."""
    logits = map(replace(task, from_logits=True).to_score_units, probabilities)
    return tuple(min(max(logit, -_MAX_LOGIT), _MAX_LOGIT) for logit in logits)

"""Evaluate metrics' formulas on a view: with one compiled trace if possible, or else eagerly.

A *trace* records the arithmetic of several formulas, and is compiled to one function of the buffer.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import convert_to_tensors, map_tensors
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.kernels.tracing import compiler
from torch_clfmetrics.state.accumulator import COUNTERS
from torch_clfmetrics.state.handle import HasFormula, MetricHandle
from torch_clfmetrics.state.validation import get_error_counters, warn_about_invalid_batch
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReducedStatistic

# Tracing takes milliseconds, so metrics with equal settings share their compiled CPU traces.
_TRACE_CACHE: dict[Hashable, compiler.CompiledFormula] = {}
_MAX_CACHED_TRACES = 64
# The counters before `USABLE` count invalid values.
_ERROR_COUNTERS = slice(0, int(ValidationCounter.USABLE))


class _TracedFormulas(NamedTuple):
    handles: list[MetricHandle]
    """The metrics in the trace."""
    compiled_formula: Callable[[Array], list[Any]] | None
    """Returns those metrics' values for a buffer. It is None if no metric was traced."""
    eager_metrics: Sequence[HasFormula]
    """The metrics that are not in the trace."""


class FormulaEvaluator:
    """Evaluates the formulas of metrics that share a task and whose settings no longer change."""

    def __init__(self, metrics: Sequence[HasFormula]) -> None:
        self.metrics, self.task = metrics, metrics[0]._statistics[0].task
        # Keyed by whether the rows have weights, and by the planner that lays out the buffer.
        self._traces: dict[tuple[bool, Any], _TracedFormulas] = {}

    def evaluate(self, view: StateView) -> Any:
        """Return the value of an evaluator's single metric. It may share memory with the state."""
        # This runs once per epoch, too rarely to amortize compiling a trace for a GPU.
        if isinstance(view.buffer, np.ndarray) and view.accumulator.planner.buffer_device is xp.CPU:
            trace_key = (view.weighted, view.accumulator.planner)
            trace = self._traces.get(trace_key) or self._create_trace(view, trace_key)
            if compiled_formula := trace.compiled_formula:
                return compiled_formula(view.buffer)[0]
        return self.metrics[0].evaluate(view)

    def evaluate_batch(self, view: StateView) -> dict[MetricHandle, Any]:
        """Evaluate every metric on one batch, without synchronizing the host with the device.

        Returns:
            Each metric's result as tensors. It is NaN, or -1 for counts, if the batch is invalid.
        """
        planner = view.accumulator.planner
        device, trace_key = planner.buffer_device, (view.weighted, planner)
        # To mask a result is to replace it by NaN or -1 if the batch is invalid. A GPU trace masks
        # its own results, and `unmasked_metrics` lists the metrics whose results are masked below.
        trace = self._traces.get(trace_key) or self._create_trace(view, trace_key)
        handles, compiled_formula, unmasked_metrics = trace
        values = {}
        for index, value in enumerate(
            () if compiled_formula is None else compiled_formula(view.buffer)
        ):
            values[handles[index]] = convert_to_tensors(value, device, copy=False)
        for metric in unmasked_metrics:
            value = _evaluate_eagerly(metric, view)
            # On the CPU, `value` may be a view of the scratch buffer, which the next batch reuses.
            values[metric._handle] = convert_to_tensors(value, device, copy=device is xp.CPU)
        if isinstance(view.buffer, np.ndarray):
            if not any(view.counters[_ERROR_COUNTERS]):
                return values
            unmasked_metrics = self.metrics
            for metric in self.metrics:
                warn_about_invalid_batch(metric, view.counters)
        for metric in unmasked_metrics:
            value = values[metric._handle]
            values[metric._handle] = _mask_invalid_result(metric, value, view.accumulator.totals)
        return values

    @xp.ignore_floating_point_errors
    def _create_trace(self, view: StateView, trace_key: tuple[bool, Any]) -> _TracedFormulas:
        """Trace the metrics that allow it, and cache the result under `trace_key`."""
        device = view.accumulator.planner.buffer_device
        metrics = [metric for metric in self.metrics if _should_trace(metric, view)]
        statistics = [statistic for metric in metrics for statistic in metric._statistics]
        spans = {statistic.key: view.spans[statistic.key] for statistic in statistics}

        def evaluate_metrics(buffer: Array) -> list[Any]:
            element_counts = {
                statistic_key: span.stop - span.start for statistic_key, span in spans.items()
            }
            traced_view = view.with_buffer(buffer, element_counts)
            values = [metric.evaluate(traced_view) for metric in metrics]
            # On the CPU, `evaluate_batch` reads the counters instead, and masks only if needed.
            if isinstance(view.buffer, Tensor):
                return list(map(_mask_invalid_result, metrics, values, [buffer] * len(metrics)))
            return values

        settings = tuple(metric._formula_settings for metric in metrics)
        shared_cache_key = (
            settings,
            view.weighted,
            *[(span.start, span.stop) for span in spans.values()],
        )
        # `_formula_settings` is None if a metric's settings may not determine its result.
        is_cacheable = device == xp.CPU and None not in settings
        compiled_formula = _TRACE_CACHE.get(shared_cache_key) if is_cacheable else None
        if metrics and compiled_formula is None:
            element_indices = np.r_[(COUNTERS, *spans.values())]
            compiled_formula = compiler.compile_formula(evaluate_metrics, element_indices, device)
            if is_cacheable and compiled_formula is not None:
                if len(_TRACE_CACHE) >= _MAX_CACHED_TRACES:
                    _TRACE_CACHE.clear()
                _TRACE_CACHE[shared_cache_key] = compiled_formula
        handles = [metric._handle for metric in metrics] if compiled_formula else []
        eager_metrics = [metric for metric in self.metrics if metric._handle not in handles]
        self._traces[trace_key] = _TracedFormulas(handles, compiled_formula, eager_metrics)
        return self._traces[trace_key]


@xp.ignore_floating_point_errors
def _evaluate_eagerly(metric: HasFormula, view: StateView) -> Any:
    return metric.evaluate(view)


def _should_trace(metric: HasFormula, view: StateView) -> bool:
    """Return whether `metric` can be traced, and reads few enough elements to gain from it."""
    statistics = metric._statistics
    if not metric._traceable or not all(
        isinstance(statistic, ReducedStatistic) for statistic in statistics
    ):
        return False
    spans = [view.spans[statistic.key] for statistic in statistics]
    max_element_count = compiler.get_max_traced_elements(view.accumulator.planner.buffer_device)
    return bool(sum(span.stop - span.start for span in spans) <= max_element_count)


def _mask_invalid_result(metric: HasFormula, value: Any, counters: Array) -> Any:
    """Replace `value` by NaN, or counts by -1, if `compute` would raise for these `counters`."""
    if metric.on_invalid == "skip":
        return value
    error_counts = [counters[counter] for counter in get_error_counters(metric._statistics)]
    is_invalid = xp.stack(error_counts).any(0)
    return map_tensors(
        lambda part: xp.where(is_invalid, -1 if xp.is_integer(part) else math.nan, part), value
    )

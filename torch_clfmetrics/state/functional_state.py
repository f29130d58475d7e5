"""The state behind the functional API, which evaluates each batch and keeps no rows."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.results import convert_to_tensors
from torch_clfmetrics.batch import BatchInputs, BatchTensors
from torch_clfmetrics.batch.input_checks import InputValidator
from torch_clfmetrics.state.accumulator import Accumulator
from torch_clfmetrics.state.chunks import accumulate_batch
from torch_clfmetrics.state.handle import MetricHandle
from torch_clfmetrics.state.metric_state import MetricState
from torch_clfmetrics.state.planner import Planner, UpdatePlan
from torch_clfmetrics.state.validation import raise_on_invalid_inputs
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope, Statistic

_LOCAL_SCOPE = ReadScope()


class FunctionalState(MetricState):
    """The state of a single metric. It never communicates with other ranks."""

    def __init__(self, statistics: Sequence[Statistic[Any]], device: torch.device) -> None:
        super().__init__(statistics, device, rows_on_cpu=False)
        self.coordinator.may_have_process_group = False

    @xp.ignore_floating_point_errors
    def update(
        self, model_inputs: Sequence[BatchInputs], selection: Any, evaluators: Any, *_: Any
    ) -> dict[MetricHandle, Any]:
        """Evaluate the batch as `compute` would, with its errors and warnings, and discard it.

        The arguments are those of `MetricState.update`. Only `model_inputs` and `evaluators`, which
        must hold exactly one evaluator, are read.
        """
        (scratch,), (evaluator,) = accumulate_batch(self.accumulators, model_inputs), evaluators
        view = StateView(scratch.with_flags().to_host_if_small(), _LOCAL_SCOPE)
        metric = evaluator.metrics[0]
        raise_on_invalid_inputs(metric, view.counters)
        value = evaluator.evaluate(view)
        metric._check_value(view, value)
        device = scratch.planner.buffer_device
        return {metric._handle: convert_to_tensors(value, device, copy=device is xp.CPU)}

    def _create_accumulators(self, device: torch.device) -> list[Accumulator]:
        return [Accumulator(_StatelessPlanner(self.statistics, device, rows_on_cpu=False))]


class _StatelessPlanner(Planner):
    """Caches plans, but resets the inferred `class_dim` and the input validator on every call."""

    def plan_update(
        self, inputs: BatchInputs, first_cluster_id: int = 0
    ) -> tuple[UpdatePlan, BatchTensors]:
        self.class_dim = self.task.class_dim
        validator = InputValidator(self.task, self.buffer_spec.checks_probabilities)
        self._validator = validator
        plan, tensors = super().plan_update(inputs, first_cluster_id)
        preds, target, _, _ = tensors
        # On a cache hit, `plan_update` returns the caller's own tensors and skips the validator.
        if preds is inputs.preds and validator.needs_values(target):
            validator.validate_batch(plan.execution_plan.layout.view(*tensors), preds, target)
        return plan, tensors

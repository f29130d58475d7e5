"""Determine how to read a batch, once for each combination of shapes, strides and dtypes."""

from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import CPU, Array
from torch_clfmetrics.base.task import BUCKET_COUNT, Task
from torch_clfmetrics.batch import (
    Batch,
    BatchInputs,
    BatchLayout,
    BatchTensors,
    arrange_batch,
    convert_argument,
    normalize_preds,
)
from torch_clfmetrics.batch.input_checks import InputValidator
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.batch.summarized import SummarizedLogits, create_placeholder
from torch_clfmetrics.kernels.execution_plan import BatchContext, ExecutionPlan
from torch_clfmetrics.kernels.reference.summaries import SUMMARY_COMPATIBLE_TYPES
from torch_clfmetrics.kernels.spec import (
    HAS_CORRELATED_ROWS,
    HAS_WEIGHTS,
    NUM_COUNTERS,
    AccumulatorSpec,
    BatchFlag,
    BufferSpec,
    Kernel,
    chain_kernels,
)
from torch_clfmetrics.state.clusters import BucketIndexer
from torch_clfmetrics.statistics.base import ConcatenatedStatistic, EagerStatistic, Statistic
from torch_clfmetrics.statistics.logit_inference import LogitVariant, SeparateLogitVariant
from torch_clfmetrics.statistics.pending_rows import RowCopier, allocate_label_memory
from torch_clfmetrics.statistics.per_sample import PerSample

# 4 GiB of float64, which is a confusion matrix of 23,170 classes.
_MAX_BUFFER_ELEMENTS = 2**29
_ELEMENTS_PER_GIB = 2**30 // torch.float64.itemsize
# 1 GiB. This limit is lower because an interval reads a clustered buffer many times, and because
# setting `clustered=True` should not allocate several GiB.
_MAX_CLUSTERED_BUFFER_ELEMENTS = 2**27
# Enough for one plan per sequence length of a data loader. A plan takes a few kB.
_MAX_PLANS = 2**13


class UpdatePlan(NamedTuple):
    """How batches of one layout are added to a buffer."""

    execution_plan: ExecutionPlan
    kernel: Kernel | None
    """The fused kernel, if it fills the whole buffer and so can add directly to the state."""
    flags: frozenset[BatchFlag]
    """The flags that a batch of this layout sets, whatever its values."""
    row_copier: RowCopier | None
    """Stores the batch's rows after `kernel` has run, if the only store supports that."""


class Planner:
    """Plans the updates of the statistics of one task, which share one buffer.

    Attributes:
        statistics: All statistics, by key.
        stored_statistics: The statistics that store rows.
        eager_statistics: The statistics that are accumulated by their own torch code.
        spans: The slice of the buffer that each statistic occupies.
        pooled_spans: The slice that each statistic occupies in the result of `pool_buckets`.
        logit_variants: The statistics that replace another one if the scores are logits.
        device: The device of the inputs.
        buffer_device: The device of the buffer.
        store_device: The device of stored rows.
        class_dim: The class axis, once an argument or a batch has determined it.
    """

    def __init__(
        self, statistics: Sequence[Statistic[Any]], device: torch.device, rows_on_cpu: bool
    ) -> None:
        self.statistics: dict[str, Statistic[Any]] = {}
        self.stored_statistics: dict[str, ConcatenatedStatistic[Any]] = {}
        self.eager_statistics: dict[str, EagerStatistic[Any]] = {}
        for statistic in statistics:
            self.register_statistic(statistic)
        self.task = statistics[0].task
        specs = [statistic.spec for statistic in self.statistics.values()]
        self.buffer_spec = BufferSpec(self.task.to_kernel_task(), specs)
        self.spans = self.pooled_spans = self._get_spans(self.buffer_spec)
        if self.task.clustered:
            self.pooled_spans = self._get_spans(BufferSpec(self.task, specs))
        self.logit_variants = [
            statistic
            for statistic in self.statistics.values()
            if isinstance(statistic, LogitVariant)
        ]
        self.device = device
        # MPS devices have no float64, and the meta device has no memory.
        self.buffer_device = CPU if device.type in ("cpu", "mps", "meta") else device
        self.store_device = CPU if rows_on_cpu else self.buffer_device
        self.class_dim = self.task.class_dim
        self._validator = InputValidator(self.task, self.buffer_spec.checks_probabilities)
        self._plans: dict[Hashable, UpdatePlan] = {}
        # Slicing a tensor takes longer than a small launch, so each statistic's latest slice of a
        # buffer is cached. All plans share these caches, because an entry keeps its buffer alive.
        self._span_getters = {
            key: lru_cache(maxsize=1)(itemgetter(self.spans[key])) for key in self.eager_statistics
        }
        self._has_per_sample_statistic = any(statistic.is_per_sample for statistic in statistics)
        if self.task.clustered:
            self._bucket_indexer = BucketIndexer(
                self.task,
                self.buffer_device,
                self._has_per_sample_statistic,
                self.to_tensor,
                self._count_samples,
            )
        self._has_groups = bool(
            self.task.num_groups or self.task.has_group_ids or self.task.clustered
        )
        self._validate_buffer_size()

    def register_statistic(self, statistic: Statistic[Any]) -> None:
        """Combine `statistic` with the one that has its key. Only `__init__` may add a new key."""
        key = statistic.key
        statistic = self.statistics[key] = self.statistics.get(key, statistic).combine(statistic)
        if isinstance(statistic, ConcatenatedStatistic):
            self.stored_statistics[key] = statistic
        elif isinstance(statistic, EagerStatistic):
            self.eager_statistics[key] = statistic

    @property
    def needs_whole_samples(self) -> bool:
        """Whether a statistic needs all rows of a sample at once."""
        stored_statistics = self.stored_statistics.values()
        return self._has_per_sample_statistic or any(
            isinstance(statistic, PerSample) for statistic in stored_statistics
        )

    @property
    def source_specs(self) -> list[tuple[Task, AccumulatorSpec]]:
        """The `source_specs` of all statistics, each paired with the task."""
        statistics = self.statistics.values()
        return [(self.task, spec) for statistic in statistics for spec in statistic.source_specs]

    @property
    def keys_needing_all_scores(self) -> list[str]:
        """The keys of the statistics that cannot be computed from `SummarizedLogits`."""
        return [
            key
            for key, statistic in self.statistics.items()
            if not self.task.is_multiclass
            or self.task.has_target_scores
            or any(
                spec.statistic_type not in SUMMARY_COMPATIBLE_TYPES
                for spec in statistic.source_specs
            )
        ]

    def plan_update(
        self, inputs: BatchInputs, first_cluster_id: int = 0
    ) -> tuple[UpdatePlan, BatchTensors]:
        """Look up or create the plan for a batch.

        Args:
            inputs: One model's batch.
            first_cluster_id: The first sample's cluster, for a clustered task without `clusters`.

        Returns:
            The plan, and the tensors whose addresses it reads.
        """
        groups = self._get_group_indices(inputs, first_cluster_id) if self._has_groups else None
        tensors = (inputs.preds, inputs.target, inputs.sample_weight, groups)
        plan = self._plans.get(_get_plan_key(tensors))
        return self._convert_and_plan(*tensors) if plan is None else (plan, tensors)

    def to_tensor(self, name: str, value: Any) -> Tensor:
        """Return the argument `name` as a tensor on `buffer_device`.

        Lazy and summarized logits become a placeholder with the shape of the logits.
        """
        if type(value) is SummarizedLogits:
            return value.to_placeholder()
        if type(value) is LazyLogits:
            convert_argument(name, value.hidden, self.device)  # This validates the device.
            return create_placeholder(value.shape, self.buffer_device)
        expected_device = self.device if isinstance(value, Tensor) else self.buffer_device
        return convert_argument(name, value, expected_device).to(self.buffer_device)

    def arrange_lazy_batch(
        self, inputs: BatchInputs, groups: Any = None, groups_name: str = "groups"
    ) -> Batch:
        """Return a batch as (samples, positions, width) views, with placeholders for `LazyLogits`.

        Args:
            inputs: One model's batch. Its `groups` and `clusters` are not read.
            groups: The values for the view's `groups` field.
            groups_name: The parameter that `groups` came from, for error messages.
        """
        preds, target = self._convert_preds_and_target(inputs.preds, inputs.target)
        weights = inputs.sample_weight
        weights = None if weights is None else self.to_tensor("sample_weight", weights)
        groups = None if groups is None else self.to_tensor(groups_name, groups)
        class_dim = -1 if type(inputs.preds) is LazyLogits else self.class_dim
        return arrange_batch(self.task, class_dim, preds, target, weights, groups)[0]

    def get_group_ids(self, inputs: BatchInputs, layout: BatchLayout) -> Tensor:
        """Convert the `groups` of a task whose groups have arbitrary ids.

        Returns:
            An int64 tensor of shape (samples, 1) or (samples, positions).
        """
        ids = self.to_tensor("groups", inputs.groups)
        if ids.is_floating_point() and ids.numel():
            raise TypeError(
                f"`groups` must hold integers, but has dtype {ids.dtype}, in which large ids would "
                "collide."
            )
        if ids.shape == (layout.sample_count,) or not layout.sample_count:
            return ids.long().reshape(-1, 1)[: layout.sample_count]
        preds, target = self._convert_preds_and_target(inputs.preds, inputs.target)
        row_ids = arrange_batch(self.task, self.class_dim, preds, target, None, ids)[0].groups
        assert row_ids is not None
        # A position stride of 0 means that one id per sample was broadcast over the positions.
        return (row_ids[..., 0] if row_ids.stride(1) else row_ids[:, 0]).long()

    def restrict_to_common_rows(self, batches: Sequence[BatchContext]) -> list[BatchContext]:
        """In each model's batch, zero the weights of rows that are invalid only in the other."""
        spec = next(iter(self.statistics.values())).spec
        first_valid_mask, second_valid_mask = (
            context.get_validated_targets(spec).labels >= 0 for context in batches
        )
        masks = (second_valid_mask | ~first_valid_mask, first_valid_mask | ~second_valid_mask)
        restricted_batches = []
        for context, mask in zip(batches, masks, strict=True):
            weights = context.batch.weights
            batch = context.batch._replace(weights=mask if weights is None else weights * mask)
            if (layout := BatchLayout.from_batch(batch)) not in self._plans:
                self._cache_plan(layout, self._create_plan(layout))
            restricted_batches.append(BatchContext(self._plans[layout].execution_plan, batch))
        return restricted_batches

    def pool_buckets(self, buffer: Array) -> Array:
        """Return a clustered buffer with each accumulator tensor summed over its buckets."""
        group_count = self.task.num_groups or 1
        parts = (buffer[span] for span in self.spans.values() if span.start < span.stop)
        sums = (part.reshape(group_count, BUCKET_COUNT, -1).sum(1).reshape(-1) for part in parts)
        return xp.concatenate([buffer[:NUM_COUNTERS], *sums])

    def _get_spans(self, buffer_spec: BufferSpec) -> dict[str, slice]:
        return {key: buffer_spec.get_slice(index) for index, key in enumerate(self.statistics)}

    def _validate_buffer_size(self) -> None:
        task, element_count = self.task, self.buffer_spec.element_count
        max_element_count = (
            _MAX_CLUSTERED_BUFFER_ELEMENTS if task.clustered else _MAX_BUFFER_ELEMENTS
        )
        if element_count <= max_element_count:
            return
        cause = f"{task.width:,} classes"
        advice = (
            "Instead of a confusion matrix, use `StatScores(average=None)` for the counts per "
            "class. For a binned metric, use fewer bins."
        )
        if task.num_groups and not task.per_model:
            cause += f" and `num_groups={task.num_groups}`"
        if task.clustered:
            cause += f", because clusters need {BUCKET_COUNT} copies of each accumulator tensor"
        if task.clustered and not task.per_model:
            advice += " Or pass `clustered=False` to this metric."
        raise ValueError(
            f"{', '.join(self.statistics):.200} would take "
            f"{element_count / _ELEMENTS_PER_GIB:,.1f} GiB for {cause}, and the limit is "
            f"{max_element_count // _ELEMENTS_PER_GIB} GiB. {advice}"
        )

    def _get_group_indices(self, inputs: BatchInputs, first_cluster_id: int) -> Any:
        """Return the `groups` that kernels read, which include the cluster buckets, or None."""
        task = self.task
        if inputs.groups is None and (task.num_groups or task.has_group_ids):
            raise ValueError(
                "A metric that is computed per group needs `groups`, with one value per sample or "
                "per row, but got None."
            )
        if task.clustered:
            return self._bucket_indexer.compute_indices(inputs, first_cluster_id)
        return inputs.groups if task.num_groups else None

    def _convert_preds_and_target(self, preds: Any, target: Any) -> tuple[Tensor, Tensor]:
        preds, target = self.to_tensor("preds", preds), self.to_tensor("target", target)
        return normalize_preds(self.task, preds, target), target

    def _count_samples(self, preds: Any, target: Any) -> int:
        preds, target = self._convert_preds_and_target(preds, target)
        return len(arrange_batch(self.task, self.class_dim, preds, target, None, None)[0].preds)

    def _convert_and_plan(
        self, original_preds: Any, target: Any, weights: Any, groups: Any
    ) -> tuple[UpdatePlan, BatchTensors]:
        """Like `plan_update`, for arguments that need conversion or have no cached plan."""
        preds, target = self.to_tensor("preds", original_preds), self.to_tensor("target", target)
        if weights is not None:
            weights = self.to_tensor("sample_weight", weights)
        if groups is not None and not self.task.clustered:
            groups = self.to_tensor("groups", groups)
        preds = normalize_preds(self.task, preds, target)
        tensors = (preds, target, weights, groups)
        # Do not cache if the tensors were moved to `buffer_device`. Their key would later match
        # inputs on that device, which must be rejected.
        key = _get_plan_key(tensors) if self.device == self.buffer_device else None
        if key in self._plans:
            return self._plans[key], tensors
        batch, class_dim = arrange_batch(self.task, self.class_dim, *tensors)
        if not batch.preds.numel():
            batch = self._create_empty_batch(weights, groups)
        elif type(original_preds) is SummarizedLogits:
            summaries = original_preds.summaries.reshape(*batch.preds.shape[:2], -1)
            batch, key = batch._replace(preds=summaries), None
        else:
            self._validator.validate_batch(batch, preds, target)
            for statistic in self.statistics.values():
                statistic.validate_target_shape(
                    target.shape, has_class_axis=batch.target.shape[2] > 1
                )
        plan = self._create_plan(BatchLayout.from_batch(batch))
        self.class_dim = class_dim
        # A cache hit skips the validator, so cache only once it needs no more batches.
        is_cacheable = key is not None and len(batch.preds) and self._validator.is_finished
        if is_cacheable and all(map(_aliases_argument, batch, tensors)):
            self._cache_plan(key, plan)
        return plan, batch

    def _cache_plan(self, key: Hashable, plan: UpdatePlan) -> None:
        if len(self._plans) >= _MAX_PLANS:
            # Evict pseudo-randomly. Evicting the oldest plan would make every lookup miss if more
            # than `_MAX_PLANS` shapes repeat in a cycle.
            del self._plans[list(self._plans)[hash(key) % _MAX_PLANS]]
        self._plans[key] = plan

    def _create_plan(self, layout: BatchLayout) -> UpdatePlan:
        statistics = self.statistics.values()
        if not layout.has_scores and any(statistic.needs_scores for statistic in statistics):
            raise ValueError(
                f"`preds` has dtype {layout.preds.dtype}, so it holds predicted labels, but this "
                "metric needs scores. Pass the model's floating probabilities or logits, or give a "
                "ClassificationReport `scores=False`."
            )
        execution_plan = ExecutionPlan(self.buffer_spec, layout)
        # Stored rows can be copied to `store_device` only after the kernel has written their
        # labels, so the kernel must then run before the update commits its writes to the state.
        moves_rows_to_cpu = bool(self.stored_statistics) and self.store_device != self.buffer_device
        adds_directly = not (execution_plan.unfused_specs or moves_rows_to_cpu)
        flags = {
            HAS_WEIGHTS: layout.weights is not None,
            HAS_CORRELATED_ROWS: layout.position_count > 1,
        }
        kernel = self._build_direct_kernel(execution_plan) if adds_directly else None
        row_copier = None
        if kernel is not None and len(self.stored_statistics) == 1:
            (statistic,) = self.stored_statistics.values()
            row_copier = statistic.create_row_copier(execution_plan, self._label_memory)
        return UpdatePlan(execution_plan, kernel, frozenset(filter(flags.get, flags)), row_copier)

    @cached_property
    def _label_memory(self) -> Tensor:
        """The memory that the `RowCopier`s of all plans share."""
        return allocate_label_memory()

    def _build_direct_kernel(self, execution_plan: ExecutionPlan) -> Kernel | None:
        """Return a kernel that fills the whole buffer, or None if a statistic needs torch code."""
        kernel = execution_plan.kernel
        for key, statistic in self.eager_statistics.items():
            if kernel is None or not isinstance(statistic, SeparateLogitVariant):
                return None
            variant_kernel = statistic.build_kernel(execution_plan)
            kernel = variant_kernel and chain_kernels(
                kernel, variant_kernel, self._span_getters[key]
            )
        return kernel

    def _create_empty_batch(self, weights: Tensor | None, groups: Tensor | None) -> Batch:
        """Return a float32 batch without rows, to replace an empty batch of any dtype and shape."""
        scores = torch.empty(
            (0, 1, self.task.width), dtype=torch.float32, device=self.buffer_device
        )
        target = scores[..., : self.task.targets_per_row]
        return Batch(
            scores,
            target,
            None if weights is None else target,
            None if groups is None else target[..., :1],
        )


def _get_plan_key(tensors: Sequence[Any]) -> Hashable:
    """Return all that a plan depends on, or None unless every argument is a plain tensor.

    It runs on every update, so `_get_layout_key` is inlined for `preds` and `target`. The key
    includes `is_neg`, because the memory of a lazily negated tensor holds the opposite sign.
    """
    preds, target, weights, groups = tensors
    if type(preds) is not Tensor or type(target) is not Tensor:
        return None
    try:
        # Only a GPU's plan depends on whether deterministic algorithms are enabled.
        is_on_cpu = preds.is_cpu and target.is_cpu
        key = (
            is_on_cpu
            or (preds.device, target.device, torch.are_deterministic_algorithms_enabled()),
            preds.shape,
            preds.stride(),
            preds.dtype,
            preds.is_neg(),
            target.shape,
            target.stride(),
            (dtype := target.dtype),
            dtype.is_floating_point and target.is_neg(),
        )
        if weights is None and groups is None:
            return key
        optional_keys = [_get_layout_key(weights), _get_layout_key(groups)]
    except RuntimeError:  # A nested tensor has no shape, and a compressed sparse one no strides.
        return None
    return None if None in optional_keys else (key, *optional_keys)


def _get_layout_key(value: Any) -> Hashable:
    """Return one argument's part of a plan key: () for None, and None for any other non-tensor."""
    if type(value) is not Tensor:
        return () if value is None else None
    return value.shape, value.stride(), value.dtype, value.is_cpu or value.device, value.is_neg()


def _aliases_argument(view: Tensor | None, argument: Any) -> bool:
    """Return whether `view` reads the memory of `argument`, so that its plan can be reused."""
    if view is None:
        return True
    # A tensor whose strides are all 0 has the same plan key as a sparse tensor, which the plan
    # could not read.
    if argument.ndim and not any(argument.stride()):
        return False
    return bool((view.data_ptr(), view.dtype) == (argument.data_ptr(), argument.dtype))

"""Fill a buffer from a batch, with a fused kernel where possible and otherwise the reference."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.batch import Batch, BatchLayout, BatchTensors
from torch_clfmetrics.batch.layout import Operand
from torch_clfmetrics.kernels import reference
from torch_clfmetrics.kernels.reference.chunks import iterate_chunks
from torch_clfmetrics.kernels.reference.matches import compute_sample_matches
from torch_clfmetrics.kernels.reference.soft_targets import (
    add_fractional_counts,
    convert_soft_targets_to_labels,
)
from torch_clfmetrics.kernels.reference.terms import add_terms
from torch_clfmetrics.kernels.reference.validated_targets import ValidatedTargets
from torch_clfmetrics.kernels.spec import (
    NUM_COUNTERS,
    AccumulatorSpec,
    BufferSpec,
    SoftTargetRule,
    StatisticType,
    get_label_dtype,
)

MAX_PER_SAMPLE_ELEMENTS = 2**20
"""The maximum number of elements of dense per-sample accumulators that exist at one time."""


class ExecutionPlan:
    """How batches of one layout fill one buffer. It is not thread-safe.

    An *auxiliary plan* makes a further pass over the same batch to fill a single accumulator, for
    example with other groups. *Validated labels* are the targets' labels as the kernel writes them,
    with -1 for each excluded target. A *per-sample* accumulator has one copy for each sample.

    Attributes:
        buffer_spec: The requested buffer spec, as the kernel or the reference fills it. Skipped
            accumulators have the type `NONE`, and a `LABELS` spec may be appended.
        kernel: The fused kernel, or None if the reference reads the batch.
        may_have_soft_targets: Whether batches of this layout can hold soft targets.
        per_sample_spec: If all accumulators are per sample, the spec whose auxiliary plan also
            fills the validation counters, so that this plan needs no kernel. Otherwise None.
        unfused_specs: The accumulators that torch code fills after the kernel, by index.
        labels_spec: The spec of the validated labels, which determines the targets that they
            exclude, or None if the plan writes no labels.
    """

    def __init__(self, buffer_spec: BufferSpec, layout: BatchLayout) -> None:
        self.task, self.layout, target = buffer_spec.task, layout, layout.target
        has_target_per_class = target.width == self.task.width
        self.may_have_soft_targets = (
            layout.sample_count > 0 and has_target_per_class and target.dtype.is_floating_point
        )
        if layout.position_count == 1 and not self.may_have_soft_targets:
            buffer_spec = _replace_matches_with_hits(buffer_spec)
        requested_specs = buffer_spec.specs
        soft_count_indices = (
            _find_soft_count_indices(requested_specs) if self.may_have_soft_targets else []
        )
        buffer_spec = _skip_specs(
            buffer_spec, soft_count_indices + _find_extra_label_indices(requested_specs)
        )
        unfused_indices = (
            kernels.find_unfused_accumulators(buffer_spec, layout) if layout.sample_count else []
        )
        self.buffer_spec = _append_labels_spec(buffer_spec, layout, unfused_indices)
        self.per_sample_spec = _find_per_sample_spec(requested_specs, layout)
        needs_kernel = layout.sample_count and self.per_sample_spec is None
        self.kernel = (
            kernels.build_fused_kernel(*_flatten_multilabel_task(self.buffer_spec, layout))
            if needs_kernel
            else None
        )
        self.unfused_specs = {
            index: requested_specs[index]
            for index in soft_count_indices + (unfused_indices if self.kernel else [])
        }
        specs = self.buffer_spec.specs
        self.labels_spec = next(
            (spec for spec in specs if spec.statistic_type is StatisticType.LABELS), None
        )
        self._labels_shape = (
            layout.sample_count * layout.position_count,
            self.task.targets_per_row,
        )
        self._label_dtype = get_label_dtype(self.task)
        self._auxiliary_plans: dict[Hashable, ExecutionPlan] = {}

    @cached_property
    def flat_layout(self) -> BatchLayout:
        """The cached value of `layout.flattened`."""
        return self.layout.flattened

    def allocate_labels(self) -> Tensor | None:
        """Return an uninitialized tensor for the validated labels, or None if none are written."""
        if self.labels_spec is None:
            return None
        return torch.empty(self._labels_shape, dtype=self._label_dtype, device=self.layout.device)

    def get_auxiliary_plan(
        self, spec: AccumulatorSpec, num_groups: int | None, batch: Batch, from_logits: bool = False
    ) -> "ExecutionPlan":
        """Return a cached plan that fills only `spec`, with `num_groups` groups.

        Args:
            spec: The accumulator to fill.
            num_groups: The number of groups, or None for no groups.
            batch: A batch of this plan or a slice of one. Its targets or groups may be replaced.
            from_logits: Whether to treat the scores as logits even if this plan's task does not.
        """
        key: tuple[Hashable, ...] = (spec, num_groups, len(batch.preds), batch.target.dtype)
        key += (from_logits, batch.preds.dtype, batch.preds.stride())
        key += (None if batch.groups is None else batch.groups.stride(),)
        if key not in self._auxiliary_plans:
            from_logits |= self.task.from_logits
            task = replace(self.task, num_groups=num_groups, from_logits=from_logits)
            buffer_spec = BufferSpec(task, [spec])
            self._auxiliary_plans[key] = ExecutionPlan(buffer_spec, BatchLayout.from_batch(batch))
        return self._auxiliary_plans[key]


class BatchContext:
    """One batch and its execution plan, with the intermediate results that statistics share.

    Attributes:
        labels: The (rows, targets per row) validated labels, if the plan writes any. They are
            uninitialized until `execute` has run or the kernel has been launched on them.
        group_ids: The (samples, 1) or (samples, positions) group ids, if the task groups by id.
    """

    group_ids: Tensor | None = None

    def __init__(self, execution_plan: ExecutionPlan, tensors: BatchTensors) -> None:
        self.execution_plan = execution_plan
        self.tensors = tensors
        self.labels = execution_plan.allocate_labels()
        self._validated_targets: dict[
            tuple[AccumulatorSpec, SoftTargetRule | None], ValidatedTargets
        ] = {}
        self._sample_buffers: dict[AccumulatorSpec, Tensor] = {}
        self._has_executed = False

    @cached_property
    def batch(self) -> Batch:
        return self.execution_plan.layout.view(*self.tensors)

    def execute(self) -> Tensor:
        """Execute the plan now, and return the newly allocated buffer that it filled."""
        execution_plan, buffer_spec = self.execution_plan, self.execution_plan.buffer_spec
        buffer = xp.as_tensor(xp.zeros(buffer_spec.element_count, execution_plan.layout.device))
        if execution_plan.per_sample_spec is not None:
            buffer[:NUM_COUNTERS] = self._get_sample_buffer(execution_plan.per_sample_spec)[
                :NUM_COUNTERS
            ]
        elif execution_plan.kernel is None:
            reference.add_batch(buffer_spec, self.batch, buffer, self.labels)
        else:
            execution_plan.kernel.bind(*self.tensors, buffer, self.labels)()
        self._has_executed = True
        for index, spec in execution_plan.unfused_specs.items():
            self._fill_unfused_accumulator(spec, buffer[buffer_spec.get_slice(index)])
        return buffer

    def get_validated_targets(self, spec: AccumulatorSpec) -> ValidatedTargets:
        """Return the labels, weights and groups of the targets that `spec` accepts."""
        rule = self._get_soft_target_rule(spec)
        key = (spec.labels_spec, rule)
        if key not in self._validated_targets:
            task, labels = self.execution_plan.task, self.get_validated_labels(spec)
            if rule == "top":  # Replace each soft target by its argmax.
                labels = convert_soft_targets_to_labels(task, self.batch.target, labels)
            self._validated_targets[key] = ValidatedTargets.from_batch(task, self.batch, labels)
        return self._validated_targets[key]

    def get_validated_labels(self, spec: AccumulatorSpec) -> Tensor:
        """Return the (rows, targets per row) labels, with -1 for targets that `spec` excludes."""
        plan, context = self.execution_plan, self
        if not (self._has_executed and plan.labels_spec == spec.labels_spec):
            plan = plan.get_auxiliary_plan(spec.labels_spec, plan.task.num_groups, self.batch)
            context = BatchContext(plan, self.batch)
            context.execute()
        assert context.labels is not None
        return context.labels

    def compute_per_sample(self, spec: AccumulatorSpec) -> Tensor:
        """Return the accumulator `spec` of each sample, with shape (samples, groups, elements)."""
        if spec.statistic_type is StatisticType.SAMPLE_MATCHES:
            return self._compute_sample_matches(spec)
        shape = (
            self.execution_plan.layout.sample_count,
            self.execution_plan.task.num_groups or 1,
            spec.element_count,
        )
        return self._get_sample_buffer(spec)[NUM_COUNTERS:][: math.prod(shape)].view(shape)

    def _get_sample_buffer(self, spec: AccumulatorSpec) -> Tensor:
        """Return a buffer in which each sample is a separate group. It is filled once per spec."""
        if spec in self._sample_buffers:
            return self._sample_buffers[spec]
        task, batch = self.execution_plan.task, self.batch
        sample_count, position_count, _ = batch.preds.shape
        groups_per_sample = task.num_groups or 1
        sample_groups = torch.arange(sample_count, device=batch.preds.device)
        sample_groups = sample_groups.as_strided((sample_count, position_count, 1), (1, 0, 0))
        if batch.groups is not None:
            validated_targets = self.get_validated_targets(spec)
            assert validated_targets.groups is not None
            # `validated_targets.groups` is clamped to the valid range, so it differs from
            # `batch.groups` where a group is invalid. Each such group becomes -1.
            sample_groups = (sample_groups * groups_per_sample + validated_targets.groups).where(
                validated_targets.groups == batch.groups, -1
            )
        # Triton compiles a kernel per group count, so round the count up to a power of two.
        group_count = (
            sample_count * groups_per_sample
            if batch.preds.is_cpu
            else 1 << (sample_count * groups_per_sample - 1).bit_length()
        )
        return self._sample_buffers.setdefault(
            spec, self.create_regrouped_context(spec, sample_groups, group_count).execute()
        )

    def create_regrouped_context(
        self, spec: AccumulatorSpec, groups: Tensor | None, group_count: int | None
    ) -> "BatchContext":
        """Return a context that assigns the same rows to `groups`, and fills only `spec`."""
        batch = self.batch._replace(groups=groups)
        return BatchContext(self.execution_plan.get_auxiliary_plan(spec, group_count, batch), batch)

    def add_sample_terms(
        self, accumulator: Tensor, compute_terms: Callable[["BatchContext"], Iterable[Tensor]]
    ) -> None:
        """Add per-sample terms to a flat accumulator.

        If all rows of a sample are in one group, terms are computed without groups, and each
        sample's terms are then added to its group.

        Args:
            accumulator: The accumulator of all groups, which is updated in place.
            compute_terms: Given a context, yields (samples, groups, elements) tensors for
                consecutive chunks of its samples.
        """
        groups, group_count = self.batch.groups, self.execution_plan.task.num_groups or 1
        if groups is None or _samples_span_groups(self.execution_plan.layout):
            for terms in compute_terms(self):
                accumulator += terms.sum(0).flatten()
            return
        group_indices, start = groups[:, 0, 0].long().clamp(0, group_count - 1), 0
        is_valid_group = (group_indices == groups[:, 0, 0])[:, None]
        for terms in compute_terms(self._ungrouped_context):
            samples = slice(start, start := start + len(terms))
            accumulator.view(group_count, -1).index_add_(
                0, group_indices[samples], terms[:, 0].where(is_valid_group[samples], 0)
            )

    @cached_property
    def _ungrouped_context(self) -> "BatchContext":
        return self.create_regrouped_context(AccumulatorSpec(StatisticType.NONE), None, None)

    def iterate_per_sample(self, spec: AccumulatorSpec, max_elements: int) -> Iterator[Tensor]:
        """Yield `compute_per_sample` in chunks of samples, of about `max_elements` each."""
        sample_count = self.execution_plan.layout.sample_count
        num_groups = self.execution_plan.task.num_groups
        chunk_size = max(1, max_elements // ((num_groups or 1) * spec.element_count))
        if sample_count <= chunk_size:
            yield self.compute_per_sample(spec)
            return
        for start in range(0, sample_count, chunk_size):
            chunk = Batch._make(
                view if view is None else view[start : start + chunk_size] for view in self.batch
            )
            empty_plan = self.execution_plan.get_auxiliary_plan(
                AccumulatorSpec(StatisticType.NONE), num_groups, chunk
            )
            yield BatchContext(empty_plan, chunk).compute_per_sample(spec)

    def _get_soft_target_rule(self, spec: AccumulatorSpec) -> SoftTargetRule | None:
        """Return the `soft_target_rule` of `spec`, or None if no target can be soft."""
        return spec.soft_target_rule if self.execution_plan.may_have_soft_targets else None

    def _fill_unfused_accumulator(self, spec: AccumulatorSpec, accumulator: Tensor) -> None:
        """Add the batch to the flat `accumulator` of a `spec` that the kernel has skipped."""
        task, rule = self.execution_plan.task, self._get_soft_target_rule(spec)
        if rule == "top":  # Count each soft target as the hard label of its argmax.
            hard_batch = self.batch._replace(target=self.get_validated_targets(spec).labels)
            auxiliary_context = BatchContext(
                self.execution_plan.get_auxiliary_plan(spec, task.num_groups, hard_batch),
                hard_batch,
            )
            accumulator += auxiliary_context.execute()[NUM_COUNTERS:]
        elif rule == "share":  # Count each soft target fractionally for each class.
            add_fractional_counts(
                task, spec, self.get_validated_targets(spec), self.batch.target, accumulator
            )
        elif spec.statistic_type is StatisticType.SAMPLE_MATCHES:
            self.add_sample_terms(
                accumulator, lambda context: [context._compute_sample_matches(spec)]
            )
        elif spec.statistic_type in reference.LABEL_BASED_FUNCTIONS:
            reference.LABEL_BASED_FUNCTIONS[spec.statistic_type](
                task, spec, self.get_validated_targets(spec), accumulator
            )
        else:
            for rows in iterate_chunks(task, self.batch):
                add_terms(accumulator, rows, spec)

    def _compute_sample_matches(self, spec: AccumulatorSpec) -> Tensor:
        """Return each sample's terms of `StatisticType.SAMPLE_MATCHES`, as (samples, groups, 2)."""
        task = self.execution_plan.task
        if not _can_match_from_counts(spec, self.execution_plan.layout):
            return compute_sample_matches(task, spec, self.get_validated_targets(spec)).double()
        if task.is_multiclass:
            counts = self.compute_per_sample(replace(spec, statistic_type=StatisticType.HITS))
            error_counts = counts[..., 1:]  # The fields of `counts` are hits and misses.
        else:
            counts = self.compute_per_sample(
                replace(spec, statistic_type=StatisticType.COUNTS, shape=(4, 1))
            )
            error_counts = counts[..., 1:3]  # The fields of `counts` are tn, fp, fn and tp.
        counts, error_counts = map(xp.to_backend_array, (counts, error_counts))
        has_error = error_counts.any(2)
        return xp.as_tensor(xp.double(xp.stack([counts.any(2) & ~has_error, has_error], -1)))


def _can_match_from_counts(spec: AccumulatorSpec, layout: BatchLayout) -> bool:
    """Whether exact matches can be derived from per-sample counts, which a fused kernel fills."""
    return (
        spec.statistic_type is StatisticType.SAMPLE_MATCHES
        and layout.weights is None
        and layout.groups is None
    )


def _samples_span_groups(layout: BatchLayout) -> bool:
    """Whether the rows of one sample may belong to different groups."""
    return (
        layout.groups is not None
        and layout.position_count > 1
        and layout.groups.position_stride > 0
    )


def _find_per_sample_spec(
    specs: Sequence[AccumulatorSpec], layout: BatchLayout
) -> AccumulatorSpec | None:
    """Return a per-sample spec whose plan fills the same validation counters as `specs` would.

    Returns:
        The first accumulator's `per_sample_spec`, or None if the counters need their own kernel.
    """
    first_spec = specs[0].per_sample_spec if specs else None
    if (
        first_spec is None
        or first_spec.statistic_type is StatisticType.SAMPLE_MATCHES
        or layout.groups is not None
    ):
        return None
    are_all_compatible = all(
        spec.per_sample_spec and spec.labels_spec == first_spec.labels_spec for spec in specs
    )
    return (
        first_spec
        if are_all_compatible
        and 0 < layout.sample_count * first_spec.element_count <= MAX_PER_SAMPLE_ELEMENTS
        else None
    )


def _find_soft_count_indices(specs: Sequence[AccumulatorSpec]) -> list[int]:
    """Return the indices of the count accumulators that kernels fill only from hard targets."""
    return [
        index
        for index, spec in enumerate(specs)
        if spec.soft_target_rule and spec.statistic_type is not StatisticType.NONE
    ]


def _find_extra_label_indices(specs: Sequence[AccumulatorSpec]) -> list[int]:
    """Return the indices of the `LABELS` specs that differ from the least restrictive one.

    A plan has only one output for labels, so auxiliary plans write the labels of these specs.
    """
    label_specs = {
        index: spec
        for index, spec in enumerate(specs)
        if spec.statistic_type is StatisticType.LABELS
    }
    written_spec = min(
        label_specs.values(), key=lambda spec: spec.requires_probabilities, default=None
    )
    return [index for index, spec in label_specs.items() if spec != written_spec]


def _replace_matches_with_hits(buffer_spec: BufferSpec) -> BufferSpec:
    """Replace multiclass `SAMPLE_MATCHES` by `HITS`, which are equal if each sample has one row.

    A fused kernel fills multiclass `HITS` directly, without an accumulator per sample.
    """
    specs = [
        replace(spec, statistic_type=StatisticType.HITS)
        if spec.statistic_type is StatisticType.SAMPLE_MATCHES and buffer_spec.task.is_multiclass
        else spec
        for spec in buffer_spec.specs
    ]
    is_unchanged = tuple(specs) == buffer_spec.specs
    return buffer_spec if is_unchanged else BufferSpec(buffer_spec.task, specs)


def _flatten_multilabel_task(
    buffer_spec: BufferSpec, layout: BatchLayout
) -> tuple[BufferSpec, BatchLayout]:
    """Describe a contiguous multilabel batch as one binary task, if the kernel only validates it.

    The kernel then reads memory sequentially, instead of a few labels of many rows at a time.

    Returns:
        The spec and layout to compile the kernel for. If the batch cannot be flattened, these are
        `buffer_spec` and `layout`.
    """
    task = buffer_spec.task
    if task.kind != "multilabel":
        return buffer_spec, layout
    flat_layout = layout.flattened
    only_validates = all(
        spec.statistic_type in (StatisticType.NONE, StatisticType.LABELS)
        for spec in buffer_spec.specs
    )
    is_contiguous = flat_layout.sample_count == 1 and all(
        (operand.width, operand.position_stride, operand.column_stride)
        == (task.width, task.width, 1)
        for operand in flat_layout.operands.values()
    )
    if not (only_validates and is_contiguous and not flat_layout.groups):
        return buffer_spec, layout
    score_count = flat_layout.position_count * task.width
    operands: dict[str, Any] = {
        name: Operand(operand.dtype, 1, score_count, 1, 1)
        for name, operand in flat_layout.operands.items()
    }
    binary_spec = BufferSpec(replace(task, kind="binary", width=1), buffer_spec.specs)
    return binary_spec, replace(flat_layout, position_count=score_count, **operands)


def _skip_specs(buffer_spec: BufferSpec, indices: list[int]) -> BufferSpec:
    """Return the same buffer layout, with the accumulators at `indices` skipped by kernels."""
    specs = list(buffer_spec.specs)
    for index in indices:
        specs[index] = specs[index].derive_spec(StatisticType.NONE, specs[index].shape)
    return BufferSpec(buffer_spec.task, specs) if indices else buffer_spec


def _append_labels_spec(
    buffer_spec: BufferSpec, layout: BatchLayout, unfused_indices: list[int]
) -> BufferSpec:
    """Append a spec for validated labels if torch code will fill an accumulator from them.

    `unfused_indices` are the indices of the accumulators that the fused kernel does not support.
    """
    specs = buffer_spec.specs
    skipped_specs = [
        spec for spec in specs if spec.statistic_type is StatisticType.NONE and spec.element_count
    ]
    label_consumers = [
        spec
        for spec in skipped_specs
        if spec.needs_labels and (spec.per_sample_spec is None or _samples_span_groups(layout))
    ]
    label_consumers += [
        specs[index]
        for index in unfused_indices
        if specs[index].statistic_type in reference.LABEL_BASED_FUNCTIONS
    ]
    label_consumers = [spec for spec in label_consumers if not _can_match_from_counts(spec, layout)]
    if not label_consumers or any(spec.statistic_type is StatisticType.LABELS for spec in specs):
        return buffer_spec
    return BufferSpec(buffer_spec.task, [*specs, label_consumers[0].labels_spec])

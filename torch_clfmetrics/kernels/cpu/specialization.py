"""Separate a buffer spec and a batch layout into compile-time constants and run-time arguments.

A *vector* is `VECTOR_WIDTH` values that one instruction processes, and each is in one *lane*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout, Operand
from torch_clfmetrics.kernels.cpu.splitting import WorkSplit
from torch_clfmetrics.kernels.cpu.thresholds import SearchableThresholds, prepare_thresholds
from torch_clfmetrics.kernels.simd.values import VECTOR_WIDTH
from torch_clfmetrics.kernels.spec import (
    AccumulatorSpec,
    BufferSpec,
    StatisticType,
    get_label_dtype,
)

# The minimum row width for vectorizing along columns, keyed by whether the kernel reduces each row
# to a few values, which takes extra work per row. Narrower rows get one row per lane.
MIN_VECTORIZED_WIDTH = {True: 32, False: 8}
# Up to this many vectors per row, comparing all pairs of labels is faster than sorting them.
MAX_PAIRWISE_VECTORS = 128
# Each copy of the buffer is padded to whole cache lines, and is followed by a gap of one 4 KiB page
# plus one line, so that no core prefetches another thread's copy. Sizes are in float64 elements.
_CACHE_LINE_ELEMENTS = 8
_PREFETCH_GAP_ELEMENTS = 512 + _CACHE_LINE_ELEMENTS
# The types that the kernel fills for any layout. `supports_accumulator` checks the other types.
_FUSED_TYPES = {
    StatisticType.HITS,
    StatisticType.COUNTS,
    StatisticType.CONFUSION,
    StatisticType.LOSSES,
    StatisticType.PRIORS,
    StatisticType.CLASS_LOSSES,
    StatisticType.BINS,
    StatisticType.TOP_BINS,
    StatisticType.ROW_MATCHES,
    StatisticType.HINGES,
    StatisticType.COVERAGE,
    StatisticType.LABELS,
    StatisticType.TIED_HITS,
    StatisticType.TIED_COUNTS,
    StatisticType.DIVERGENCES,
}
ADDRESS_ARGUMENTS = ("preds", "target", "weights", "groups", "buffer", "validated_labels")
PER_CALL_ARGUMENTS = (
    *ADDRESS_ARGUMENTS,
    "scratch",
    "partition_count",
    "claimed_count",
    "finished_count",
)
"""The first kernel arguments, which are those that change between calls.

`scratch` is the address of the threads' copies of the buffer. The threads atomically increment
`claimed_count` before they process a partition (a range of rows or labels), and `finished_count`
afterwards.
"""


class InputSpecialization(NamedTuple):
    """The compile-time properties of one input tensor."""

    name: str
    dtype: str
    position_stride: int | None
    """The stride if it is 0 or 1. Any other stride is None, and is passed at run time."""
    column_stride: int | None
    """Like `position_stride`. It is 0 if the tensor has one column."""


class AccumulatorSpecialization(NamedTuple):
    """The compile-time properties of one accumulator. See `AccumulatorSpec`."""

    statistic_type: StatisticType
    squared: bool
    requires_probabilities: bool
    allows_unnormalized: bool
    accepts_soft_targets: bool
    is_top_one: bool
    """Whether `top_k` is 1."""
    uses_linear_search: bool
    """Whether a score's bin is found by comparing the score with every threshold."""
    uniform_bins: bool
    has_moments: bool
    """Whether bins also sum probabilities and squared errors."""


class KernelSpecialization(NamedTuple):
    """Everything that a kernel is compiled for. It has no sizes, so any batch size reuses it."""

    is_multiclass: bool
    is_grouped_single_column: bool
    """Whether a row has one target and the task has groups.

    A group's fields are then adjacent, so one vector addition updates four of them. A *field* is
    one of an accumulator's sums, such as the true positives.
    """
    from_logits: bool
    along_columns: bool
    """Whether a vector holds several scores of one row, instead of one score of several rows."""
    dense_targets: bool
    """Whether a multiclass target has one value per class."""
    recomputes_squared_error: bool
    """Whether an inaccurate squared error of a dense target is recomputed in float64."""
    has_target_scores: bool
    """Whether `target` holds another model's scores."""
    has_ignore_index: bool
    """Whether the task has an `ignore_index` that a loaded `target` value can equal."""
    checks_probabilities: bool
    """See `BufferSpec.checks_probabilities`."""
    counts_out_of_range: bool
    """See `BufferSpec.counts_out_of_range`."""
    infers_logits: bool
    """Whether scores that are not probabilities are valid input, and so may be frequent."""
    label_dtype: str
    """The dtype of `validated_labels`, or "" if the kernel does not write them."""
    inputs: tuple[InputSpecialization, ...]
    accumulators: tuple[AccumulatorSpecialization, ...]
    argument_names: tuple[str, ...]
    """The names of the kernel's int64 arguments, in order."""

    @property
    def has_bins(self) -> bool:
        return any(accumulator.statistic_type.is_binned for accumulator in self.accumulators)


def specialize_kernel(
    buffer_spec: BufferSpec, layout: BatchLayout, work_split: WorkSplit
) -> tuple[KernelSpecialization, dict[str, int], list[SearchableThresholds]]:
    """Derive a kernel's specialization and arguments.

    The argument names of an input tensor start with its name, as in "preds.length". Those of an
    accumulator start with its index among the fused accumulators, as in "0.offset".

    Returns:
        The specialization, the arguments by name, and the threshold tables that they point to. The
        caller must keep those tables alive.
    """
    task, preds = buffer_spec.task, layout.preds
    arguments = dict.fromkeys(PER_CALL_ARGUMENTS, 0) | {
        "copy_count": work_split.copy_count,
        "by_labels": work_split.by_labels,
        # The number of elements from one copy of the buffer to the next. -(-a // b) rounds up.
        "copy_stride": -(-buffer_spec.element_count // _CACHE_LINE_ELEMENTS) * _CACHE_LINE_ELEMENTS
        + _PREFETCH_GAP_ELEMENTS,
        "sample_count": layout.sample_count,
        "position_count": layout.position_count,
        "class_count": task.width,
        "num_groups": task.num_groups or 1,
        "buffer_size": buffer_spec.element_count,
        "ignore_index": -1 if task.ignore_index is None else task.ignore_index,
    }
    for name, operand in layout.operands.items():
        for stride_name in ("sample_stride", "position_stride", "column_stride"):
            arguments[f"{name}.{stride_name}"] = getattr(operand, stride_name)
        arguments[f"{name}.length"] = _get_storage_length(layout, operand)
    accumulators: list[AccumulatorSpecialization] = []
    threshold_tables: list[SearchableThresholds] = []
    for spec, offset, is_shared in zip(
        buffer_spec.specs, buffer_spec.offsets, work_split.is_shared, strict=True
    ):
        if not supports_accumulator(task, spec, layout):
            continue
        threshold_tables.append(thresholds := prepare_thresholds(spec, preds.dtype))
        accumulator_arguments = {
            "offset": offset,
            "element_count": spec.element_count,
            "top_k": spec.top_k,
            "search_depth": thresholds.search_depth,
            "num_thresholds": len(spec.thresholds),
            "thresholds": thresholds.values.data_ptr(),
            "search_table": thresholds.search_table.data_ptr(),
            "is_shared": is_shared,
        }
        arguments |= {
            f"{len(accumulators)}.{name}": value for name, value in accumulator_arguments.items()
        }
        accumulators.append(_specialize_accumulator(spec, thresholds))
    dense_targets = layout.target.width > task.targets_per_row
    loss_specs = (spec for spec in buffer_spec.specs if spec.statistic_type is StatisticType.LOSSES)
    reduces_rows = task.is_multiclass or are_all_per_multilabel_row(accumulators)
    specialization = KernelSpecialization(
        is_multiclass=task.is_multiclass,
        is_grouped_single_column=task.targets_per_row == 1 and layout.groups is not None,
        from_logits=task.from_logits and layout.has_scores,
        along_columns=_should_vectorize_columns(preds, reduces_rows),
        dense_targets=dense_targets,
        recomputes_squared_error=dense_targets
        and any(spec.needs_squared_error for spec in loss_specs),
        has_target_scores=task.has_target_scores,
        has_ignore_index=_can_represent(layout.target.dtype, task.ignore_index),
        checks_probabilities=buffer_spec.checks_probabilities,
        counts_out_of_range=buffer_spec.counts_out_of_range,
        infers_logits=task.infers_logits and buffer_spec.checks_probabilities,
        label_dtype=_get_dtype_name(get_label_dtype(task))
        if any(accumulator.statistic_type is StatisticType.LABELS for accumulator in accumulators)
        else "",
        inputs=tuple(_specialize_input(name, operand) for name, operand in layout.operands.items()),
        accumulators=tuple(accumulators),
        argument_names=tuple(arguments),
    )
    return specialization, arguments, threshold_tables


def supports_accumulator(task: Task, spec: AccumulatorSpec, layout: BatchLayout) -> bool:
    """Whether the kernel fills the accumulator `spec`. The reference fills all others."""
    if spec.statistic_type is StatisticType.LABEL_RANKS:
        along_columns = _should_vectorize_columns(layout.preds, reduces_rows=True)
        labels_per_vector = VECTOR_WIDTH if along_columns else 1
        return task.width / labels_per_vector <= MAX_PAIRWISE_VECTORS
    if spec.statistic_type is StatisticType.CUMULATIVE_ERRORS:
        return layout.target.width == 1  # The target must be a class index.
    return spec.statistic_type in _FUSED_TYPES


def are_all_per_multilabel_row(accumulators: Sequence[AccumulatorSpecialization]) -> bool:
    """Whether there are `accumulators`, and each has a type that `is_per_multilabel_row`."""
    return bool(accumulators) and all(
        accumulator.statistic_type.is_per_multilabel_row for accumulator in accumulators
    )


def _should_vectorize_columns(preds: Operand, reduces_rows: bool) -> bool:
    return preds.column_stride == 1 and preds.width >= MIN_VECTORIZED_WIDTH[reduces_rows]


def _specialize_accumulator(
    spec: AccumulatorSpec, thresholds: SearchableThresholds
) -> AccumulatorSpecialization:
    return AccumulatorSpecialization(
        statistic_type=spec.statistic_type,
        squared=spec.squared,
        requires_probabilities=spec.requires_probabilities,
        allows_unnormalized=spec.allows_unnormalized,
        accepts_soft_targets=spec.accepts_soft_targets,
        is_top_one=spec.top_k == 1,
        uses_linear_search=spec.is_binned and not len(thresholds.search_table),
        uniform_bins=spec.uniform_bins,
        has_moments=spec.is_binned and spec.shape[2] == 4,  # The number of fields per bin.
    )


def _specialize_input(name: str, operand: Operand) -> InputSpecialization:
    strides = (operand.position_stride, operand.column_stride if operand.width > 1 else 0)
    return InputSpecialization(
        name,
        _get_dtype_name(operand.dtype),
        *(stride if stride <= 1 else None for stride in strides),
    )


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _get_storage_length(layout: BatchLayout, operand: Operand) -> int:
    """Return the number of storage elements that `operand` spans."""
    sizes = (layout.sample_count, layout.position_count, operand.width)
    strides = (operand.sample_stride, operand.position_stride, operand.column_stride)
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _can_represent(dtype: torch.dtype, label: int | None) -> bool:
    """Whether a target of `dtype` can equal `label`.

    If it cannot, the kernel must skip the comparison, because casting `label` to the type of the
    loaded targets could turn it into another value that does occur.
    """
    if label is None:
        return False
    if dtype.is_floating_point:
        return torch.tensor(float(label), dtype=dtype, device="cpu").item() == float(label)
    # The kernel loads all narrower integers as int32.
    return dtype == torch.int64 or -(2**31) <= label < 2**31

"""Test a newly compiled GPU kernel on a synthetic batch, to detect compiler bugs."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from torch_clfmetrics.batch import Batch, BatchLayout, Operand
from torch_clfmetrics.kernels import reference
from torch_clfmetrics.kernels.spec import (
    CHECKSUM_COUNTERS,
    AccumulatorSpec,
    BufferSpec,
    Kernel,
    StatisticType,
    get_label_dtype,
)
from torch_clfmetrics.kernels.synthetic_batch import generate_synthetic_batch

# These limits keep the check cheap relative to compilation, for any task.
_MAX_SCORES = 2**19
_MAX_ACCUMULATOR_ELEMENTS = 2**19
_MAX_GROUPS = 3
# The tolerances are far above a kernel's rounding error, but still detect one miscounted target in
# a few thousand.
_RELATIVE_TOLERANCE = 2e-5
_ABSOLUTE_TOLERANCE = 1e-6


class KernelMismatchWarning(RuntimeWarning):
    """A kernel compiled, but its results differ from the reference implementation's."""


def matches_reference(
    build_kernel: Callable[[BufferSpec, BatchLayout], Kernel],
    buffer_spec: BufferSpec,
    is_fused: list[bool],
    layout: BatchLayout,
    shape: tuple[int, int],
) -> bool:
    """Check a kernel against the reference. This synchronizes the host with the device.

    Args:
        build_kernel: Returns the compiled kernel for the test's smaller buffer spec and layout.
        buffer_spec: The buffer that the kernel was compiled for.
        is_fused: For each accumulator, whether the kernel fills it.
        layout: Supplies the test batch's dtypes and device, and which of its strides are 1.
        shape: The test batch's sample and position counts. They are reduced if the batch would
            have more than `_MAX_SCORES` scores.

    Returns:
        Whether the buffers agree within tolerance and the validated labels are equal.
    """
    small_spec = _shrink_buffer_spec(buffer_spec, is_fused)
    max_row_count = _MAX_SCORES // small_spec.task.width
    max_sample_count, max_position_count = shape
    # Limit the samples, so that each can have three positions. Reduce no axis below a size of 2.
    sample_count = min(max_sample_count, max(2, max_row_count // 3))
    position_count = min(max_position_count, max(2, max_row_count // sample_count))
    batch = generate_synthetic_batch(small_spec, layout, sample_count, position_count)
    expected_buffer, expected_labels = _allocate_outputs(small_spec, batch)
    reference.add_batch(small_spec, batch, expected_buffer, expected_labels)
    with _allow_synchronization():
        device_batch = Batch._make(
            None
            if values is None or operand is None
            else _copy_with_strides(values, operand, layout.device)
            for values, operand in zip(
                batch, (layout.preds, layout.target, layout.weights, layout.groups), strict=True
            )
        )
        outputs = _allocate_outputs(small_spec, device_batch)
        kernel = build_kernel(small_spec, BatchLayout.from_batch(device_batch))
        kernel.bind(*device_batch, *outputs)()
        buffer, labels = (output.cpu() for output in outputs)
    buffers_match = torch.allclose(
        buffer, expected_buffer, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
    )
    checksums_match = torch.equal(buffer[CHECKSUM_COUNTERS], expected_buffer[CHECKSUM_COUNTERS])
    return buffers_match and checksums_match and torch.equal(labels, expected_labels)


def warn_kernel_mismatch(buffer_spec: BufferSpec, layout: BatchLayout) -> None:
    """Warn that the kernel for `buffer_spec` and `layout` has failed `matches_reference`."""
    warnings.warn(
        f"The kernel that Triton compiled for {buffer_spec.task.kind} {layout.preds.dtype} "
        f"`preds` on {layout.device} does not match the reference on a test batch, so batches "
        "with this layout run in plain torch. The results are correct, but slower to compute. "
        "Another version of Triton may fix this.",
        KernelMismatchWarning,
        stacklevel=2,
    )


def _shrink_buffer_spec(buffer_spec: BufferSpec, is_fused: list[bool]) -> BufferSpec:
    """Return a spec with few groups and small accumulators. Unfused accumulators become empty."""
    task = buffer_spec.task
    specs = [
        _shrink_accumulator_spec(spec) if is_spec_fused else spec.derive_spec(StatisticType.NONE)
        for spec, is_spec_fused in zip(buffer_spec.specs, is_fused, strict=True)
    ]
    group_count = task.num_groups and min(task.num_groups, _MAX_GROUPS)
    return BufferSpec(replace(task, num_groups=group_count), specs)


def _shrink_accumulator_spec(spec: AccumulatorSpec) -> AccumulatorSpec:
    """Shrink a large accumulator by subsampling its thresholds or truncating its true classes."""
    shrink_factor = math.ceil(spec.element_count / _MAX_ACCUMULATOR_ELEMENTS)
    if shrink_factor > 1 and spec.is_binned:
        thresholds = spec.thresholds[::shrink_factor]
        class_count, _, field_count = spec.shape
        shape = (class_count, len(thresholds) + 1, field_count)
        return replace(spec, shape=shape, thresholds=thresholds, uniform_bins=False)
    if shrink_factor > 1 and spec.statistic_type is StatisticType.CONFUSION:
        return replace(spec, shape=(max(2, spec.shape[0] // shrink_factor), spec.shape[1]))
    return spec


def _allocate_outputs(buffer_spec: BufferSpec, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a zeroed buffer and a tensor for the validated labels (see `StatisticType.LABELS`)."""
    task, (sample_count, position_count, _) = buffer_spec.task, batch.preds.shape
    buffer = batch.preds.new_zeros(buffer_spec.element_count, dtype=torch.float64)
    return buffer, buffer.new_zeros(
        (sample_count * position_count, task.targets_per_row), dtype=get_label_dtype(task)
    )


def _copy_with_strides(values: Tensor, operand: Operand, device: torch.device) -> Tensor:
    """Copy `values` to `device`, with a stride of 1 on the same axis as in `operand`.

    The outer strides are odd, so the first row is aligned for vector loads and most others are not.
    """
    sample_count, position_count, width = values.shape
    # `strides` is (position stride, column stride), and `| 1` rounds up to an odd number.
    if operand.column_stride == 1 and width > 1:
        strides = (width | 1, 1)
    elif operand.position_stride == 1:
        strides = (1, position_count | 1)
    else:  # Neither axis is contiguous, so leave a gap of one element between columns.
        strides = (2 * width + 1, 2)
    sample_stride = max(strides[0] * position_count, strides[1] * width) | 1
    storage = values.new_ones(sample_count * sample_stride)
    storage.as_strided(values.shape, (sample_stride, *strides)).copy_(values)
    return storage.to(device).as_strided(values.shape, (sample_stride, *strides))


@contextmanager
def _allow_synchronization() -> Iterator[None]:
    """Suspend `torch.cuda.set_sync_debug_mode`, so that it does not report this one-time check."""
    sync_debug_mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if sync_debug_mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(sync_debug_mode)

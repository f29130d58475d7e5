"""Compute the kernel arguments once per layout, so that a batch only supplies its addresses.

An update launches `update_kernel`. If that kernel *stages* sums in a workspace, which is scratch
memory of 8-byte *words*, `merge_kernel` then adds them to the buffer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from torch_clfmetrics.batch import BatchLayout, Operand
from torch_clfmetrics.kernels.cuda.compiler import (
    compile_kernel,
    launch_sequentially,
    make_stream_getter,
)
from torch_clfmetrics.kernels.cuda.config import KernelConfig
from torch_clfmetrics.kernels.cuda.grid import LaunchLimits, plan_grid
from torch_clfmetrics.kernels.cuda.merge_kernel import MergeConfig, merge_kernel
from torch_clfmetrics.kernels.cuda.offsets import (
    AccumulatorLocation,
    MergeRange,
    locate_accumulators,
)
from torch_clfmetrics.kernels.cuda.update_kernel import Addresses, Sizes, update_kernel
from torch_clfmetrics.kernels.cuda.workspace import get_workspace
from torch_clfmetrics.kernels.spec import BufferSpec, Kernel, StagedWrite

_MERGE_THREAD_COUNT = 256
_MAX_MERGE_PROGRAMS = 1024


def compile_update_kernel(config: KernelConfig, device: torch.device) -> Any:
    # Each input has a sample stride, a position stride and a column stride.
    stride_types = (("i64",) * 3,) * len(config.inputs)
    location_types = (_get_signature(AccumulatorLocation),) * len(config.accumulators)
    # The signature lists the types of the parameters of `update_kernel`, in their order.
    signature = (
        _get_signature(Addresses),
        _get_signature(Sizes),
        stride_types,
        location_types,
        "constexpr",
    )
    return compile_kernel(update_kernel, signature, config, config.tiling.thread_count, device)


def build_kernel(
    config: KernelConfig, limits: LaunchLimits, buffer_spec: BufferSpec, layout: BatchLayout
) -> Kernel:
    """Bind the compiled kernel to a buffer layout and a batch layout.

    `config` may have been built for more groups or thresholds than `buffer_spec` has, or for
    non-unit strides that differ from those of `layout`.
    """
    device, num_groups = layout.device, buffer_spec.task.num_groups or 1
    grid = plan_grid(config, layout, limits)
    locations, merge_ranges, staged_word_count = locate_accumulators(
        config, limits, buffer_spec, layout, grid
    )
    sizes = Sizes(
        layout.sample_count,
        layout.position_count,
        num_groups,
        grid.log2_positions,
        grid.program_group_size,
    )
    strides = map(_get_strides, (layout.preds, layout.target, layout.weights, layout.groups))
    # Triton's launcher takes plain tuples.
    arguments = (tuple(sizes), tuple(strides), tuple(map(tuple, locations)), config)
    program_count = grid.program_group_count * grid.program_group_size
    launcher = compile_update_kernel(config, device)[program_count, 1, 1]
    bind_merge = (
        _build_merge(config, num_groups, merge_ranges, device) if staged_word_count else None
    )
    get_stream, device_index = make_stream_getter(device), device.index
    scan_word_count = grid.scan_word_count

    def bind_batch(
        preds: Tensor,
        target: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        buffer: Tensor,
        labels: Tensor | None,
        _thresholds_owner: object = buffer_spec,  # Keeps the memory at `thresholds_address` alive.
    ) -> StagedWrite:
        stream = get_stream()
        staged_sums = (
            get_workspace("sums", staged_word_count, device, stream) if staged_word_count else None
        )
        partial_scans = (
            get_workspace("scans", scan_word_count, device, stream) if scan_word_count else None
        )
        tensors = (preds, target, weights, groups, buffer, labels, staged_sums, partial_scans)
        addresses = tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        staged_write = partial(launcher, addresses, *arguments, stream=stream)
        if bind_merge is not None:
            merge_launch = bind_merge(Addresses(*addresses), stream)
            staged_write = partial(launch_sequentially, device, staged_write, merge_launch)
        elif torch.cuda.current_device() != device_index:
            staged_write = partial(launch_sequentially, device, staged_write)
        if staged_word_count or scan_word_count:
            # `staged_write` receives only the addresses of the workspaces, so this reference keeps
            # them alive until it runs.
            vars(staged_write)["workspaces"] = staged_sums, partial_scans
        return staged_write

    return Kernel(bind_batch, runs_python=True)


def _build_merge(
    config: KernelConfig, num_groups: int, merge_ranges: list[MergeRange], device: torch.device
) -> Callable[[Addresses, int], StagedWrite]:
    """Return a function that binds the merge kernel to an update's addresses and stream."""
    merge_config = MergeConfig.build(config.accumulators)
    range_types = (_get_signature(MergeRange),) * len(merge_ranges)
    # The signature lists the types of the parameters of `merge_kernel`, in their order.
    signature = (("i64", "i64"), "i64", range_types, "constexpr")
    compiled_kernel = compile_kernel(
        merge_kernel, signature, merge_config, _MERGE_THREAD_COUNT, device
    )
    block_count = max(
        cdiv(merge_range.element_count, accumulator.elements_per_block)
        for merge_range, accumulator in zip(merge_ranges, merge_config.accumulators, strict=True)
    )
    launcher = compiled_kernel[min(block_count, _MAX_MERGE_PROGRAMS), 1, 1]
    arguments = (num_groups, tuple(map(tuple, merge_ranges)), merge_config)

    def bind_merge(addresses: Addresses, stream: int) -> StagedWrite:
        return partial(
            launcher, (addresses.staged_sums, addresses.buffer), *arguments, stream=stream
        )

    return bind_merge


def _get_signature(named_tuple_class: Any) -> tuple[str, ...]:
    """Return Triton's signature for a named tuple class whose fields are all int64."""
    return ("i64",) * len(named_tuple_class._fields)


def _get_strides(operand: Operand | None) -> tuple[int, int, int]:
    """Return the sample, position and column strides. A width of 1 broadcasts over the columns."""
    if operand is None:
        return 0, 0, 0
    column_stride = operand.column_stride if operand.width > 1 else 0
    return operand.sample_stride, operand.position_stride, column_stride

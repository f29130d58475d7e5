"""The fused CPU kernel, which numba compiles for a given buffer spec and batch layout."""

import ctypes
from array import array
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels.cpu.compiler import compile_kernel
from torch_clfmetrics.kernels.cpu.specialization import (
    ADDRESS_ARGUMENTS,
    PER_CALL_ARGUMENTS,
    specialize_kernel,
)
from torch_clfmetrics.kernels.cpu.specialization import supports_accumulator as supports_accumulator
from torch_clfmetrics.kernels.cpu.splitting import split_work
from torch_clfmetrics.kernels.spec import BufferSpec, Kernel, StagedWrite
from torch_clfmetrics.kernels.threads import bind_parallel_call, has_openmp

# The indices of `PER_CALL_ARGUMENTS` in the kernel's argument array.
_PREDS, _TARGET, _WEIGHTS, _GROUPS, _BUFFER, _LABELS = range(len(ADDRESS_ARGUMENTS))
_SCRATCH, _PARTITION_COUNT, _CLAIMED_COUNT, _FINISHED_COUNT = range(
    len(ADDRESS_ARGUMENTS), len(PER_CALL_ARGUMENTS)
)


def prepare_kernel(buffer_spec: BufferSpec, layout: BatchLayout) -> Kernel:
    """Compile or load the kernel for `buffer_spec` and `layout`.

    Returns:
        A kernel whose `bind` writes the batch's addresses into one reused argument array.
    """
    layout = layout.flattened
    work_split = split_work(buffer_spec, layout)
    specialization, argument_values, thresholds = specialize_kernel(buffer_spec, layout, work_split)
    c_function = compile_kernel(specialization).ctypes
    arguments = array("q", argument_values.values())  # "q" is int64.
    arguments_address, _ = arguments.buffer_info()
    # A *partition* is one thread's part of the batch. It adds to `copy_count` copies of the buffer,
    # which are `copy_stride` elements apart in scratch memory.
    copy_stride = argument_values["copy_stride"]
    max_partition_count, copy_count = work_split.max_partitions, work_split.copy_count
    # A bin's four sums are added as one 32-byte vector, which is slow if it spans two cache lines.
    # `bind` therefore aligns the first binned accumulator in the scratch memory.
    specs_and_offsets = zip(buffer_spec.specs, buffer_spec.offsets, strict=True)
    bins_offset = next((offset for spec, offset in specs_and_offsets if spec.is_binned), 0)

    # A staged write passes only raw addresses, so it must hold references to the arrays at those
    # addresses.
    serial_write = partial(c_function, arguments_address)
    vars(serial_write)["keepalive"] = keepalive = arguments, thresholds
    is_always_serial = max_partition_count <= 1 and copy_count == 1
    arguments[_PARTITION_COUNT] = 1

    def bind(
        preds: Tensor,
        target: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        buffer: Tensor,
        validated_labels: Tensor | None,
    ) -> StagedWrite:
        arguments[_PREDS], arguments[_TARGET] = preds.data_ptr(), target.data_ptr()
        arguments[_BUFFER] = buffer.data_ptr()
        if weights is not None:
            arguments[_WEIGHTS] = weights.data_ptr()
        if groups is not None:
            arguments[_GROUPS] = groups.data_ptr()
        if validated_labels is not None:
            arguments[_LABELS] = validated_labels.data_ptr()
        if is_always_serial:
            return serial_write
        # The threads increment these counts as they start and finish partitions.
        arguments[_CLAIMED_COUNT] = arguments[_FINISHED_COUNT] = 0
        arguments[_PARTITION_COUNT] = partition_count = max(
            1, min(max_partition_count, torch.get_num_threads())
        )
        if partition_count * copy_count == 1:
            return serial_write
        # If `copy_count` is 1, the first partition adds directly to `buffer`, and needs no copy.
        scratch = np.empty((partition_count * copy_count - (copy_count == 1), copy_stride))
        scratch_address = ctypes.addressof(ctypes.c_char.from_buffer(scratch.data))
        # Advance by up to 31 bytes, so that the float64 at `bins_offset` is 32-byte aligned.
        # `copy_stride` includes padding after each copy, so the last copy still fits.
        arguments[_SCRATCH] = scratch_address + -(scratch_address + 8 * bins_offset) % 32
        write = (
            partial(c_function, arguments_address)
            if partition_count == 1
            else bind_parallel_call(c_function, arguments_address, partition_count)
        )
        vars(write)["keepalive"] = keepalive, scratch
        return write

    return Kernel(bind, runs_python=max_partition_count > 1 and not has_openmp())

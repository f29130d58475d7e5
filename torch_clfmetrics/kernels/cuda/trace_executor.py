"""Execute a trace on a GPU, in one launch.

A *trace* is a formula's arithmetic as instructions on numbered *slots*, which each hold one
float64. A slot is *live* if an output depends on it. The *scratch slots* hold intermediate results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.kernels.cuda.compiler import (
    compile_kernel,
    launch_sequentially,
    make_stream_getter,
)
from torch_clfmetrics.kernels.cuda.trace_kernel import AS_FLOAT, AS_INTEGER, trace_kernel
from torch_clfmetrics.kernels.cuda.trace_schedule import (
    RUNS_PER_ROUND,
    THREADS_PER_RUN,
    schedule_instructions,
)
from torch_clfmetrics.kernels.tracing.trace import Instruction, Trace
from torch_clfmetrics.kernels.tracing.traced_array import TracedArray

# The types of the `addresses`, `slot_offsets` and `program_count` of `trace_kernel`.
_SIGNATURE = (("i64",) * 7, ("i64",) * 3, "i64")
_THREAD_COUNT = RUNS_PER_ROUND * THREADS_PER_RUN
# Launches on different streams may overlap, so each stream has its own counter of finished
# programs. There are more counters than torch has streams, so no two streams share a counter.
_MAX_STREAMS = 256


def compile_trace(trace: Trace, value: Any, device: torch.device) -> Callable[[Tensor], Any]:
    """Return a function that computes `value`, a pytree of traced arrays, from a buffer."""
    output_start = trace.slot_count
    output_readers = map_tensors(partial(_add_output, trace, output_start), value)
    output_size = trace.slot_count - output_start
    is_live = trace.eliminate_dead_code([np.arange(output_start, trace.slot_count)])
    kernel_slot_indices, constants, slot_offsets = _renumber_slots(trace, is_live, output_size)
    rounds, round_starts = schedule_instructions(trace.instructions, kernel_slot_indices)
    _, first_scratch_slot, first_output_slot = slot_offsets
    scratch_size = first_output_slot - first_scratch_slot
    program_count = len(round_starts) - 2  # `Schedule.round_starts` has the shape (programs + 2,).
    tables = [constants, rounds, round_starts, np.zeros(_MAX_STREAMS, np.int64)]
    device_tables = [torch.from_numpy(table).to(device) for table in tables]
    constants_address, rounds_address, round_starts_address, counters_address = (
        tensor.data_ptr() for tensor in device_tables
    )
    compiled_kernel = compile_kernel(trace_kernel, _SIGNATURE, None, _THREAD_COUNT, device)
    launcher = compiled_kernel[program_count, 1, 1]
    get_stream = make_stream_getter(device)
    counter_addresses = {get_stream(): counters_address}

    def execute_trace(buffer: Tensor) -> Any:
        stream = get_stream()
        if stream not in counter_addresses:
            counter_index = len(counter_addresses) % _MAX_STREAMS
            counter_addresses[stream] = counters_address + 8 * counter_index  # 8 bytes per int64.
            for tensor in device_tables:  # They must outlive launches on this stream.
                tensor.record_stream(torch.cuda.current_stream(device))
        scratch, output = buffer.new_empty(scratch_size), buffer.new_empty(output_size)
        slot_addresses = (
            buffer.data_ptr(),
            constants_address,
            scratch.data_ptr(),
            output.data_ptr(),
        )
        addresses = (
            *slot_addresses,
            rounds_address,
            round_starts_address,
            counter_addresses[stream],
        )
        launch = partial(launcher, addresses, slot_offsets, program_count, stream=stream)
        if torch.cuda.current_device() == device.index:
            launch()
        else:
            launch_sequentially(device, launch)
        return map_tensors(lambda read_output: read_output(output), output_readers)

    return execute_trace


def _add_output(trace: Trace, output_start: int, array: TracedArray) -> Callable[[Tensor], Tensor]:
    """Add an instruction to `trace` that copies `array` to the output.

    `output_start` is the first slot of the output.

    Returns:
        A function that maps the output tensor to the view that holds the values of `array`.
    """
    offset, slots = trace.slot_count - output_start, trace.allocate_slots(array.shape)
    is_integer = array.dtype == np.int64
    operation = AS_INTEGER if is_integer else AS_FLOAT
    trace.instructions.append(Instruction(operation.value, slots, [array.slots]))
    as_strided_arguments = (
        slots.shape,
        [stride // slots.itemsize for stride in slots.strides],
        offset,
    )
    return lambda output: (output.view(torch.int64) if is_integer else output).as_strided(
        *as_strided_arguments
    )


def _renumber_slots(
    trace: Trace, is_live: Array, output_size: int
) -> tuple[Array, Array, tuple[int, ...]]:
    """Number the live slots in the kernel's order: buffer, constants, scratch slots, output.

    Returns:
        The new number of each slot of `trace`, the values of the constants, and the first numbers
        of the constants, of the scratch slots and of the output.
    """
    kernel_slot_indices, input_count = (
        np.zeros(trace.slot_count, np.int32),
        len(trace.input_offsets),
    )
    kernel_slot_indices[:input_count] = trace.input_offsets
    constant_slots, constants = trace.get_constants()
    first_constant = int(trace.input_offsets.max(initial=0)) + 1
    kernel_slot_indices[constant_slots] = first_constant + np.arange(len(constant_slots))
    is_computed = is_live.copy()
    is_computed[:input_count] = is_computed[constant_slots] = False
    first_computed, computed_count = first_constant + len(constant_slots), int(is_computed.sum())
    kernel_slot_indices[is_computed] = np.arange(
        first_computed, first_computed + computed_count, dtype=np.int32
    )
    slot_offsets = (first_constant, first_computed, first_computed + computed_count - output_size)
    return kernel_slot_indices, constants, slot_offsets

"""Execute a trace on the CPU, with an interpreter over scalars.

A *trace* is the recorded arithmetic of a formula, and a *slot* holds one of its float64 scalars. A
slot is *live* if an output depends on it.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numba
import numpy as np
import torch

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.kernels.caching import compile_with_cache
from torch_clfmetrics.kernels.tracing.trace import Operation, Trace
from torch_clfmetrics.kernels.tracing.traced_array import TracedArray

# The integers of a scalar instruction: an operation, a result slot and three operand slots.
_INSTRUCTION_LENGTH = 5


def compile_trace(trace: Trace, traced_value: Any, _device: torch.device) -> Any:
    """Convert `trace` to the interpreter's scalar instructions.

    Args:
        trace: The recorded operations. `tracing/trace.py` defines its slots and instructions.
        traced_value: A formula's result, with a `TracedArray` in place of each array.
        _device: Unused. It matches the signature of the CUDA backend.

    Returns:
        A function that maps a buffer to that result, with NumPy values.
    """
    outputs: list[TracedArray] = []
    map_tensors(outputs.append, traced_value)
    is_live = trace.eliminate_dead_code([output.slots for output in outputs])
    loaded_slots = np.flatnonzero(is_live[: len(trace.input_offsets)])
    loads = np.stack([loaded_slots, trace.input_offsets[loaded_slots]], 1).astype(np.uint64)
    # One row per live result, in the format that `_interpret_instructions` describes.
    scalar_instructions = [
        np.insert(instruction.stack_slots()[:, instruction.is_live], 0, instruction.operation, 0).T
        for instruction in trace.instructions
    ]
    # The empty array is needed if the trace has no instructions.
    instructions = np.concat(
        [np.zeros((0, _INSTRUCTION_LENGTH), int), *scalar_instructions]
    ).astype(np.uint32, order="C")
    initial_slots, (constant_slots, constants) = np.zeros(trace.slot_count), trace.get_constants()
    initial_slots[constant_slots] = constants
    readers = map_tensors(_create_reader, traced_value)

    def execute_trace(buffer: Array) -> Any:
        # Copy the slots, because metrics with equal settings share this function across threads.
        slots = initial_slots.copy()
        _compiled_interpreter(instructions, slots, loads, buffer)
        return map_tensors(lambda read_output: read_output(slots), readers)

    return execute_trace


def _create_reader(output: TracedArray) -> Callable[[Array], Array]:
    """Return a function that reads `output` from the slots, and does not keep its trace alive."""
    # `[()]` converts a 0-d array to a scalar, and leaves other arrays unchanged.
    slot_indices, dtype = output.slots.astype(np.intp, order="C")[()], output.dtype
    if dtype == np.float64:
        return itemgetter(slot_indices)
    return lambda slots: slots[slot_indices].astype(dtype)


def _interpret_instructions(instructions: Any, slots: Any, loads: Any, buffer: Any) -> None:
    """Execute all loads, then all instructions.

    A load is (slot, buffer offset). An instruction is (operation, result slot, three operand
    slots).
    """
    for load_index in range(len(loads)):
        slots[loads[load_index, 0]] = buffer[loads[load_index, 1]]
    for index in range(len(instructions)):
        operation = instructions[index, 0]
        x = slots[instructions[index, 2]]
        y = slots[instructions[index, 3]]
        if operation == Operation.ADD:
            result = x + y
        elif operation == Operation.SUBTRACT:
            result = x - y
        elif operation == Operation.MULTIPLY:
            result = x * y
        elif operation == Operation.DIVIDE:
            result = x / y
        elif operation == Operation.WHERE:
            result = y if x else slots[instructions[index, 4]]
        elif operation == Operation.EQUAL:
            result = 1.0 * (x == y)
        elif operation == Operation.LESS:
            result = 1.0 * (x < y)
        elif operation == Operation.MINIMUM:
            result = np.minimum(x, y)
        elif operation == Operation.MAXIMUM:
            result = np.maximum(x, y)
        elif operation == Operation.SIGN:
            result = np.sign(x)
        elif operation == Operation.ABSOLUTE:
            result = abs(x)
        elif operation == Operation.SQRT:
            result = np.sqrt(x)
        elif operation == Operation.EXP:
            result = np.exp(x)
        else:  # Operation.LOG
            result = np.log(x)
        slots[instructions[index, 1]] = result


_SIGNATURE = "void(uint32[:, ::1], float64[::1], uint64[:, ::1], float64[::1])"
_compiled_interpreter = compile_with_cache(
    "execute_trace", _interpret_instructions, partial(numba.njit, _SIGNATURE, error_model="numpy")
)

# mypy: ignore-errors
"""The kernel that interprets any trace, from the rounds that `trace_schedule` builds.

A *trace* is a formula's arithmetic as instructions on numbered *slots*, which each hold one
float64. A *run* is one operation on up to 32 slots, with one thread per slot, and a *round* is up
to 32 independent runs, which a program executes between two barriers.
"""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda import trace_schedule
from torch_clfmetrics.kernels.tracing.trace import Operation

# These two operations copy a slot to the output, as a float64 or as an int64. Operation codes are
# ordered by cost, and a copy is the cheapest, so these codes are below those of `Operation`.
AS_FLOAT, AS_INTEGER = tl.constexpr(0), tl.constexpr(-1)
_THREADS_PER_RUN = tl.constexpr(trace_schedule.THREADS_PER_RUN)
_RUNS_PER_ROUND = tl.constexpr(trace_schedule.RUNS_PER_ROUND)
_RUN_FIELD_COUNT = tl.constexpr(trace_schedule.RUN_FIELD_COUNT)
# Indices into the kernel's `addresses`, after the four arrays of slots.
_ROUNDS_INDEX, _ROUND_STARTS_INDEX, _FINISHED_COUNT_INDEX = map(tl.constexpr, range(4, 7))
_SLOT_BYTES = tl.constexpr(8)
_OPERATION_CODES = [tl.constexpr(operation.value) for operation in Operation]
_ADD, _SUBTRACT, _MULTIPLY, _WHERE, _EQUAL, _LESS, _MINIMUM, _MAXIMUM = _OPERATION_CODES[:8]
_SIGN, _ABSOLUTE, _DIVIDE, _SQRT, _EXP, _LOG = _OPERATION_CODES[8:]


@triton.jit
def trace_kernel(addresses, slot_offsets, program_count):
    """Execute one program's rounds, with one thread per result of each run.

    Args:
        addresses: In this order: the buffer, the constants, the scratch slots, the output,
            `Schedule.rounds`, `Schedule.round_starts`, and this stream's running count of finished
            programs.
        slot_offsets: Slots are numbered consecutively across the first four arrays. These are the
            indices of the first constant, the first scratch slot and the first output.
        program_count: The size of the grid. The program that finishes last also executes the
            final rounds, which read the results of several programs.
    """
    round_starts_ptr = addresses[_ROUND_STARTS_INDEX].to(tl.pointer_type(tl.int64))
    program_index = tl.program_id(0)
    first_round = tl.load(round_starts_ptr + program_index)
    stop_round = tl.load(round_starts_ptr + program_index + 1)
    first_final_round = tl.load(round_starts_ptr + program_count)
    stop_final_round = tl.load(round_starts_ptr + program_count + 1)
    _execute_rounds(addresses, slot_offsets, first_round, stop_round)
    if first_final_round < stop_final_round:
        # Releases this program's results, and acquires those of the earlier programs.
        finished_count = tl.atomic_add(
            addresses[_FINISHED_COUNT_INDEX].to(tl.pointer_type(tl.int64)), 1, sem="acq_rel"
        )
        # The counter is never reset, and each launch advances it by `program_count`.
        if (finished_count + 1) % program_count == 0:
            _execute_rounds(addresses, slot_offsets, first_final_round, stop_final_round)


@triton.jit
def _execute_rounds(addresses, slot_offsets, first_round, stop_round):
    """Execute the rounds in [`first_round`, `stop_round`), with a barrier after each.

    `x`, `y` and `z` are the operands of an operation. Only `WHERE` reads `z`.
    """
    rounds_ptr = addresses[_ROUNDS_INDEX].to(tl.pointer_type(tl.int32))
    next_round = _load_round(rounds_ptr, first_round)
    for round_index in range(first_round, stop_round):
        max_operation, operation, mask, result_slot, x_slot, y_slot, z_slot = next_round
        # Prefetch the next round, because it is seldom in the cache.
        next_round = _load_round(rounds_ptr, round_index + 1)
        x = tl.load(_get_slot_pointer(addresses, slot_offsets, x_slot), mask, 1.0)
        y = tl.load(_get_slot_pointer(addresses, slot_offsets, y_slot), mask, 1.0)
        is_where = mask & (operation == _WHERE)
        z = tl.load(_get_slot_pointer(addresses, slot_offsets, z_slot), is_where, 1.0)
        value = _apply_operation(operation, max_operation, x, y, z)
        tl.store(_get_slot_pointer(addresses, slot_offsets, result_slot), value, mask)
        tl.debug_barrier()


@triton.jit
def _load_round(rounds_ptr, round_index):
    """Return the round's most expensive operation, and each thread's operation, mask and slots.

    Field 0 of a run is its operation, and field 1 its length. Fields 2 to 5 are the first slots of
    the result and of the three operands, and fields 6 to 9 are their strides. The runs of a round
    are sorted by descending cost, so the first has the most expensive operation.
    """
    thread_index = tl.arange(0, _RUNS_PER_ROUND * _THREADS_PER_RUN)
    first_run_ptr = rounds_ptr + round_index * (_RUNS_PER_ROUND * _RUN_FIELD_COUNT)
    run_ptr = first_run_ptr + thread_index // _THREADS_PER_RUN * _RUN_FIELD_COUNT
    index_in_run = thread_index % _THREADS_PER_RUN
    return (
        tl.load(first_run_ptr),
        tl.load(run_ptr),
        index_in_run < tl.load(run_ptr + 1),
        tl.load(run_ptr + 2) + index_in_run * tl.load(run_ptr + 6),
        tl.load(run_ptr + 3) + index_in_run * tl.load(run_ptr + 7),
        tl.load(run_ptr + 4) + index_in_run * tl.load(run_ptr + 8),
        tl.load(run_ptr + 5) + index_in_run * tl.load(run_ptr + 9),
    )


@triton.jit
def _get_slot_pointer(addresses, slot_offsets, slot):
    """Return the pointer to `slot`, in whichever of the four arrays of 8-byte slots holds it."""
    base_address = addresses[0]
    for array_index in tl.static_range(3):
        slot_offset = slot_offsets[array_index]
        base_address = tl.where(
            slot < slot_offset.to(tl.int32),
            base_address,
            addresses[array_index + 1] - _SLOT_BYTES * slot_offset,
        )
    return base_address.to(tl.pointer_type(tl.float64)) + slot


@triton.jit
def _apply_operation(operation, max_operation, x, y, z):
    """Select each thread's result. Expensive operations run only in rounds that have any."""
    value = tl.where(operation == AS_INTEGER, x.to(tl.int64).to(tl.float64, bitcast=True), x)
    value = tl.where(operation == _ADD, x + y, value)
    value = tl.where(operation == _SUBTRACT, x - y, value)
    value = tl.where(operation == _MULTIPLY, x * y, value)
    if max_operation >= _WHERE:
        value = tl.where(operation == _WHERE, tl.where(x == 0, z, y), value)
        value = tl.where(operation == _EQUAL, (x == y).to(tl.float64), value)
        value = tl.where(operation == _LESS, (x < y).to(tl.float64), value)
        value = tl.where((operation == _MINIMUM) & ((y < x) | (y != y)), y, value)
        value = tl.where((operation == _MAXIMUM) & ((y > x) | (y != y)), y, value)
        sign = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, tl.abs(x)))
        value = tl.where(operation == _SIGN, sign, value)
        value = tl.where(operation == _ABSOLUTE, tl.abs(x), value)
    if max_operation >= _DIVIDE:
        value = tl.where(operation == _DIVIDE, x / y, value)
    if max_operation >= _SQRT:
        value = tl.where(operation == _SQRT, tl.sqrt(x), value)
        value = tl.where(operation == _EXP, tl.exp(x), value)
        value = tl.where(operation == _LOG, tl.log(x), value)
    return value

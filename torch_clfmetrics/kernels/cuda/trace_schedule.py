"""Schedule the instructions of a trace for a GPU.

A *trace* is a formula's arithmetic as instructions on numbered *slots*, which each hold one
float64. A *run* is one operation on up to 32 evenly spaced slots, which 32 threads execute
together. A *round* is up to 32 independent runs, which a program (a thread block) executes between
two barriers. An instruction's *depth*, which all its results share, is 1 more than that of its
deepest operand.

A slot's *owner* is the program that computes it. Each program owns the results for a range of the
classes. A result that needs slots of several programs is computed by the program that finishes
last. Its owner is then `program_count`, which is one more than the last program's index.
"""

from typing import NamedTuple

import numpy as np

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.tracing.trace import Instruction

THREADS_PER_RUN = RUNS_PER_ROUND = 32
RUN_FIELD_COUNT = 10
"""The fields of a run: operation, length, four first slots (result, operands) and four strides."""
# About one program per multiprocessor.
_MAX_PROGRAMS = 128
# At most one more program is launched per this many results, which is 4 full rounds.
_TARGET_RESULTS_PER_PROGRAM = 4 * THREADS_PER_RUN * RUNS_PER_ROUND
# The owner of the slots that every program can read. These are the inputs, the constants, and the
# results that every program computes for itself: those of an instruction that reads only such slots
# and has at most `THREADS_PER_RUN` results.
_ALL_PROGRAMS = -1


class Schedule(NamedTuple):
    rounds: Array
    """Shape (rounds + 1, runs, fields), sorted by owner, depth and descending cost.

    The last round is empty, so that a program can always prefetch the next one.
    """
    round_starts: Array
    """Shape (programs + 2,): indices into `rounds`.

    They are each program's first round, the first of the extra rounds for the program that finishes
    last, and the number of nonempty rounds.
    """


def schedule_instructions(instructions: list[Instruction], kernel_slot_indices: Array) -> Schedule:
    """Return the rounds for `instructions`. `kernel_slot_indices` has one index per slot."""
    classes_per_program, program_count = _partition_classes(instructions)
    slot_count = len(kernel_slot_indices)
    # All results of an instruction have one depth, which is 1 more than its deepest operand's.
    depths, owners = np.zeros(slot_count, np.int16), np.full(slot_count, _ALL_PROGRAMS, np.int16)
    # Each row holds an owner, a depth and the fields of a run.
    runs = [np.zeros((0, 2 + RUN_FIELD_COUNT), np.int32)]
    for instruction in instructions:
        slots, class_indices = _flatten_live_slots(instruction)
        results, operands = slots[0], slots[1:]
        depths[results] = depth = depths[operands].max() + 1
        owners[results] = result_owners = _assign_owners(
            owners[operands], class_indices // classes_per_program, program_count
        )
        order = result_owners.argsort(kind="stable")
        instruction_runs = _pack_runs(
            kernel_slot_indices[slots.take(order, 1)], result_owners[order]
        )
        # The columns become: owner, depth, operation, and the remaining fields of a run.
        runs.append(np.insert(instruction_runs, [1, 1], [depth, instruction.operation], 1))
    return _pack_rounds(np.concat(runs), program_count)


def _partition_classes(instructions: list[Instruction]) -> tuple[int, int]:
    """Return the number of classes per program, and the number of programs."""
    class_count = max(
        (length for instruction in instructions for length in instruction.result_slots.shape),
        default=1,
    )
    result_count = sum(int(instruction.is_live.sum()) for instruction in instructions)
    program_count = min(_MAX_PROGRAMS, result_count // _TARGET_RESULTS_PER_PROGRAM + 1)
    # A power of two, so that pairwise sums stay within a program as long as possible.
    classes_per_program = max(
        THREADS_PER_RUN, 1 << ((class_count - 1) // program_count).bit_length()
    )
    return classes_per_program, (class_count - 1) // classes_per_program + 1


def _flatten_live_slots(instruction: Instruction) -> tuple[Array, Array]:
    """Flatten the results of `instruction` that an output depends on.

    Returns:
        The (4, results) slots of each result and its three operands, and each result's index on the
        instruction's longest axis, which is assumed to be the class axis.
    """
    # The extra axis gives a scalar instruction an axis too.
    slots = instruction.stack_slots()[..., None]
    is_live = np.asarray(instruction.is_live)[..., None]
    longest_axis = int(np.argmax(is_live.shape))
    slots = np.moveaxis(slots, 1 + longest_axis, -1)
    is_live = np.moveaxis(is_live, longest_axis, -1)
    return slots[:, is_live], is_live.nonzero()[-1]


def _assign_owners(operand_owners: Array, class_owners: Array, last_owner: int) -> Array:
    """Assign each result to the program that owns its operands, or else to `last_owner`.

    Args:
        operand_owners: Shape (3, results).
        class_owners: Shape (results,): the program that owns each result's class. It applies
            if every program can read the operands, and there are more results than one run holds.
        last_owner: The owner that stands for the program that finishes last.
    """
    owners = operand_owners.max(0)
    has_one_owner = ((operand_owners == owners) | (operand_owners == _ALL_PROGRAMS)).all(0)
    if len(owners) > THREADS_PER_RUN:
        owners = np.where(owners == _ALL_PROGRAMS, class_owners, owners)
    return np.where(has_one_owner, owners, last_owner).astype(operand_owners.dtype)


def _pack_runs(slots: Array, owners: Array) -> Array:
    """Partition results into runs, each of which has one owner and constant strides.

    Args:
        slots: Shape (4, results): the slots of each result and of its three operands.
        owners: Shape (results,), sorted.

    Returns:
        One row per run: its owner, its length, its four first slots and their four strides.
    """
    strides, is_segment_start = np.diff(slots, append=slots[:, -1:]), np.ones(len(owners), bool)
    is_segment_start[1:] = owners[1:] != owners[:-1]
    is_segment_start[2:] |= (strides[:, 1:-1] != strides[:, :-2]).any(0)
    run_starts = np.flatnonzero(
        _get_indices_within_segments(is_segment_start, THREADS_PER_RUN) == 0
    )
    lengths = np.diff(run_starts, append=len(owners))
    return np.vstack(
        [owners[run_starts], lengths, slots[:, run_starts], strides[:, run_starts]], dtype=np.int32
    ).T


def _pack_rounds(runs: Array, program_count: int) -> Schedule:
    """Pack rows of (owner, depth, fields of a run) into rounds of one owner and one depth each."""
    # Each program gets its own copy of the runs whose owner is `_ALL_PROGRAMS`.
    is_shared = runs[:, 0] == _ALL_PROGRAMS
    replicated_runs = np.tile(runs[is_shared], (program_count, 1))
    replicated_runs[:, 0] = np.arange(program_count).repeat(is_shared.sum())
    runs = np.concat([runs[~is_shared], replicated_runs])
    # Sort by owner, then by depth, and then by descending operation code, which is descending cost.
    runs = runs[np.lexsort([-runs[:, 2], runs[:, 1], runs[:, 0]])]
    run_indices = _get_indices_within_segments(
        np.diff(runs[:, :2], axis=0, prepend=-1).any(1), RUNS_PER_ROUND
    )
    is_round_start = run_indices == 0
    rounds = np.zeros((is_round_start.sum() + 1, RUNS_PER_ROUND, RUN_FIELD_COUNT), np.int32)
    rounds[is_round_start.cumsum() - 1, run_indices] = runs[:, 2:]
    return Schedule(rounds, np.searchsorted(runs[is_round_start, 0], np.arange(program_count + 2)))


def _get_indices_within_segments(is_segment_start: Array, max_length: int) -> Array:
    """Return each entry's index in its segment.

    A new segment begins wherever `is_segment_start` is true, and after `max_length` entries.
    """
    index = np.arange(len(is_segment_start))
    return (index - np.maximum.accumulate(index * is_segment_start)) % max_length

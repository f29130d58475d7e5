"""A formula's arithmetic as instructions on numbered slots, which any device can execute.

A slot holds one float64 scalar.
"""

import math
from enum import IntEnum, auto
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from torch_clfmetrics.arrays import Array


class Operation(IntEnum):
    """The NumPy functions of the same names, in order of increasing cost.

    `cuda/trace_kernel.py` depends on this order. Booleans are represented as 0 and 1.
    """

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    WHERE = auto()
    EQUAL = auto()
    LESS = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    SIGN = auto()
    ABSOLUTE = auto()
    DIVIDE = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()


class Instruction(NamedTuple):
    """One elementwise operation on whole arrays. At most one instruction writes each slot."""

    operation: int
    result_slots: Array
    operand_slots: list[Array]
    """The slots of each operand, which broadcast against `result_slots`."""
    is_live: Array = True
    """A mask of the results that an output depends on."""

    def stack_slots(self) -> Array:
        """Return the slots of the results and of three operands, stacked on a new first axis.

        If the operation has fewer than three operands, they are repeated.
        """
        return np.stack(np.broadcast_arrays(self.result_slots, *(self.operand_slots * 3)[:3]))


class Trace:
    """Instructions in execution order. Equal instructions and constants are recorded once.

    Attributes:
        input_offsets: The buffer offset that each of the first slots is loaded from.
        slot_count: The number of allocated slots.
        instructions: The recorded instructions.
    """

    def __init__(self, input_offsets: Array) -> None:
        self.input_offsets, self.slot_count = input_offsets, len(input_offsets)
        self.instructions: list[Instruction] = []
        # Both lists start with an empty array, because `np.concat` rejects an empty list.
        self._constant_slots: list[Array] = [np.zeros(0, np.int32)]
        self._constants: list[Array] = [np.zeros(0)]
        self._slots_by_key: dict[tuple[object, ...], Array] = {}

    def add_constant(self, values: Array) -> Array:
        """Return the slots that hold the float64 `values`, allocating them if they are new."""
        key = _hash_array(values)
        if key not in self._slots_by_key:
            self._slots_by_key[key] = self.allocate_slots(values.shape)
            self._constant_slots.append(self._slots_by_key[key].ravel())
            self._constants.append(values.flatten())
        return self._slots_by_key[key]

    def get_constants(self) -> tuple[Array, Array]:
        """Return the slots of all constants, and their values."""
        return np.concat(self._constant_slots), np.concat(self._constants)

    def add_instruction(self, operation: Operation, operands: list[Array]) -> Array:
        """Record `operation` on the slots in `operands`, and return the slots of its results."""
        key = (operation, *map(_hash_array, operands))
        if key not in self._slots_by_key:
            self._slots_by_key[key] = self.allocate_slots(np.broadcast(*operands).shape)
            self.instructions.append(Instruction(operation, self._slots_by_key[key], operands))
        return self._slots_by_key[key]

    def allocate_slots(self, shape: tuple[int, ...]) -> Array:
        """Return the indices of new, consecutive slots, as an array of `shape`."""
        first_slot = self.slot_count
        self.slot_count += math.prod(shape)
        return np.arange(first_slot, self.slot_count, dtype=np.int32).reshape(shape)

    def eliminate_dead_code(self, outputs: list[Array]) -> Array:
        """Remove instructions that `outputs` do not depend on.

        Args:
            outputs: The slots of each output array.

        Returns:
            A mask of the *live* slots, which are the outputs and the slots that they depend on.
        """
        is_live, live_instructions = np.zeros(self.slot_count, bool), []
        for slots in outputs:
            is_live[slots] = True
        for instruction in reversed(self.instructions):
            if (is_result_live := is_live[instruction.result_slots]).any():
                live_instructions.append(instruction._replace(is_live=is_result_live))
                for slots in instruction.operand_slots:
                    is_live[np.broadcast_to(slots, is_result_live.shape)[is_result_live]] = True
        self.instructions = live_instructions[::-1]
        return is_live


def _hash_array(values: Array) -> tuple[object, ...]:
    """Return a key that identifies an array's contents without keeping a copy of them."""
    return values.shape, blake2b(values.tobytes()).digest()

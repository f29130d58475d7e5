"""A record of the launches, synchronizations and allocations on an emulated device."""

import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.emulator.program import count_by_instruction_class

# The modules whose stack frames are skipped to find the call site of a synchronization.
EMULATOR_MODULES = ("log", "function_mode", "dispatch_mode", "hardware")


@dataclass(frozen=True)
class KernelRun:
    """One launch of a Triton kernel."""

    name: str
    block_count: int
    threads_per_block: int
    registers_per_thread: int
    """The count that ptxas, NVIDIA's assembler, allocates."""
    stack_bytes: int
    """Stack bytes per thread, which include spilled registers."""
    shared_bytes: int
    """Shared memory bytes per block."""
    ptx: str = field(repr=False)
    opcode_counts: Counter = field(repr=False)
    """The number of thread-level executions of each opcode."""
    atomic_addresses: np.ndarray = field(repr=False)
    """The address of each global atomic operation."""


@dataclass
class Log:
    launches: list[str] = field(default_factory=list)
    """The names of the Triton kernels and torch operations. Each operation counts as one launch."""
    kernels: list[KernelRun] = field(default_factory=list)
    synchronizations: list[str] = field(default_factory=list)
    """The cause and source location of each host synchronization."""
    allocations: list[int] = field(default_factory=list)
    """The size of each allocation in bytes."""

    def clear(self):
        for entries in vars(self).values():
            entries.clear()

    def record_synchronization(self, reason):
        """Record a host synchronization, with its call site outside torch and the emulator."""
        for frame, line_number in traceback.walk_stack(None):
            path = Path(frame.f_code.co_filename)
            if path.stem not in EMULATOR_MODULES and "torch" not in path.parts:
                reason = f"{reason} at {path.parent.name}/{path.name}:{line_number}"
                break
        self.synchronizations.append(reason)

    @property
    def instruction_counts(self):
        """The number of instructions executed by all threads of all kernels.

        The keys are "all" and those of `opcodes.INSTRUCTION_CLASSES`.
        """
        return count_by_instruction_class(
            sum((kernel.opcode_counts for kernel in self.kernels), Counter())
        )

    @property
    def atomic_counts_by_address(self):
        """The number of global atomic operations on each address."""
        return Counter(
            address for kernel in self.kernels for address in kernel.atomic_addresses.tolist()
        )

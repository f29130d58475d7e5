"""An assembled PTX kernel, and its execution on the virtual machine."""

import ctypes
from collections import Counter

import numpy as np

from tests.emulator import machine
from tests.emulator.assembler import Assembler
from tests.emulator.opcodes import classify_opcode
from tests.emulator.parsing import parse_ptx

WARP_SIZE = 32


class KernelFaultError(Exception):
    """A kernel performed an operation that is an error on a GPU."""


class Program:
    """A kernel that is assembled from the text `ptx`.

    Attributes:
        opcodes: The distinct opcodes of the kernel's statements.
        opcode_indices: The index in `opcodes` of each of `first_instruction_indices`.

    `Assembler` and `parsing.Module` describe the attributes that are copied from them.
    """

    def __init__(self, ptx):
        module = parse_ptx(ptx)
        assembler = Assembler(module)
        self.ptx, self.name, self.parameter_sizes = ptx, module.name, module.parameter_sizes
        self.code = assembler.code
        self.register_count = assembler.register_count
        self.local_bytes = module.local_bytes
        self.constants = np.array(assembler.constants, np.uint64)
        self.statement_indices = np.array(assembler.statement_indices)
        opcodes = [
            module.statements[assembler.statement_indices[index]].opcode
            for index in assembler.first_instruction_indices
        ]
        self.opcodes, self.opcode_indices = np.unique(opcodes, return_inverse=True)
        self.first_instruction_indices = np.array(assembler.first_instruction_indices)

    def run(
        self,
        arguments,
        grid,
        thread_count,
        shared_bytes,
        address_ranges,
        block_order,
        reverse_order,
    ):
        """Execute one launch.

        Args:
            arguments: The kernel's parameters, as unsigned integers.
            grid: The number of blocks along x, y and z.
            thread_count: The number of threads per block.
            shared_bytes: The size of shared memory per block.
            address_ranges: The (start, stop) addresses of each accessible range of global memory.
            block_order: The linear block indices, in execution order.
            reverse_order: Whether the first block runs its warps and lanes from last to first.
                The order alternates with each later block.

        Returns:
            A counter of thread-level executions by opcode, and the address of each global atomic.

        Raises:
            KernelFaultError: On an invalid memory access, a divergent barrier or an infinite loop.
        """
        # The assembler reserves the first constants for these values.
        constants, launch_values = self.constants.copy(), [*arguments, *grid, thread_count]
        constants[: len(launch_values)] = np.array(launch_values, np.uint64)
        block_coordinates = np.stack(np.unravel_index(block_order, grid, order="F"), 1).astype(
            np.uint64, order="C"
        )
        address_ranges, execution_counts = (
            np.array(address_ranges, np.uint64),
            np.zeros(len(self.code), np.uint64),
        )
        launch = machine.Launch(
            *(
                array.ctypes.data
                for array in (
                    self.code,
                    constants,
                    address_ranges,
                    block_coordinates,
                    execution_counts,
                )
            ),
            *(len(array) for array in (constants, address_ranges, block_coordinates)),
            *(
                self.register_count,
                thread_count // WARP_SIZE,
                shared_bytes,
                self.local_bytes,
                reverse_order,
            ),
        )
        machine.load_library().run_launch(ctypes.byref(launch))
        if launch.fault:
            statement = parse_ptx(self.ptx).statements[self.statement_indices[launch.fault_index]]
            raise KernelFaultError(f"{launch.fault.decode()}, at `{statement}` in {self.name}")
        opcode_counts = np.bincount(
            self.opcode_indices, execution_counts[self.first_instruction_indices]
        ).astype(np.int64)
        atomic_addresses = np.frombuffer(
            ctypes.string_at(launch.atomic_addresses, 8 * launch.atomic_count), np.uint64
        )
        count_by_opcode = dict(zip(self.opcodes.tolist(), opcode_counts.tolist(), strict=True))
        return Counter(count_by_opcode), atomic_addresses


def count_by_instruction_class(opcode_counts):
    """Sum the counts in `opcode_counts` by the classes of `opcodes.INSTRUCTION_CLASSES`."""
    class_counts = Counter()
    for opcode, count in opcode_counts.items():
        class_counts.update(dict.fromkeys(classify_opcode(opcode), count))
    return class_counts

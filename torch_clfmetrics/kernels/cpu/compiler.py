"""Compile a specialization into a C function that several threads can call concurrently.

A *specialization* holds the compile-time settings of a kernel. A *partition* is one thread's part
of the batch. To *emit* code is to generate its instructions with `simd/`, at compile time.
"""

import hashlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numba
from numba.extending import intrinsic

from torch_clfmetrics.kernels.caching import compile_with_cache
from torch_clfmetrics.kernels.cpu import binary, multiclass, multilabel_rows
from torch_clfmetrics.kernels.cpu.partition import Partition
from torch_clfmetrics.kernels.cpu.specialization import KernelSpecialization
from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    Operand,
    Value,
    codegen_state,
    constant,
    for_range,
    if_then,
    int64,
    maximum,
    where,
)

# Each specialization, by its hash. numba can pass the hash string to `_kernel_intrinsic` as a
# literal, but cannot pass the specialization itself, which is a named tuple.
_SPECIALIZATIONS: dict[str, KernelSpecialization] = {}


@cache
def compile_kernel(specialization: KernelSpecialization) -> Any:
    """Return the numba cfunc `run_kernel(arguments_address)`, using the disk cache."""
    specialization_hash = hashlib.sha256(str(specialization).encode()).hexdigest()
    _SPECIALIZATIONS[specialization_hash] = specialization

    def run_kernel(arguments_address: int) -> None:
        _kernel_intrinsic(arguments_address, specialization_hash)

    return compile_with_cache(
        f"kernel_{specialization_hash[:24]}", run_kernel, partial(numba.cfunc, "void(int64)")
    )


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _kernel_intrinsic(typing_context: Any, arguments_address: Any, specialization_hash: Any) -> Any:
    """Return the signature and the code generator of the kernel body, as `intrinsic` requires."""

    def emit_code(context: Any, builder: Any, signature: Any, ir_arguments: Any) -> Any:
        codegen_state.context, codegen_state.builder = context, builder
        _emit_kernel_body(
            _SPECIALIZATIONS[specialization_hash.literal_value], Value(ir_arguments[0])
        )
        return context.get_dummy_value()

    return numba.void(arguments_address, specialization_hash), emit_code


def _emit_kernel_body(specialization: KernelSpecialization, arguments_address: Value) -> None:
    """Emit the kernel body, in which each thread claims partitions until none is left.

    The thread that finishes the last partition merges all of them. Each partition adds to its own
    copies of the buffer in scratch memory, except that the first adds to the buffer itself if it
    has only one copy. Neither the partitioning nor the merge order depends on thread scheduling, so
    results are bitwise reproducible.
    """
    argument_array = Array("int64", arguments_address, int64(len(specialization.argument_names)))
    arguments = {
        name: argument_array[index] for index, name in enumerate(specialization.argument_names)
    }
    partition_count, buffer_size = arguments["partition_count"], arguments["buffer_size"]
    copy_count = arguments["copy_count"]
    # The index of the first copy in scratch memory. If it is 1, copy 0 is the buffer itself.
    first_scratch_copy = where(copy_count == 1, int64(1), 0)

    def get_buffer_copy(copy_index: Value, spanned_copy_count: Operand = 1) -> Array:
        """Return an array that spans consecutive copies of the buffer, from `copy_index`."""
        # The argument "scratch" is an address, and a float64 has 8 bytes.
        copy_address = (
            arguments["scratch"] + (copy_index - first_scratch_copy) * arguments["copy_stride"] * 8
        )
        length = arguments["copy_stride"] * (spanned_copy_count - 1) + buffer_size
        return Array(
            "float64",
            where(copy_index < first_scratch_copy, arguments["buffer"], copy_address),
            length,
        )

    def iterate_scratch_elements(
        partition: Partition, start_copy: Value, stop_copy: Value
    ) -> Iterator[tuple[Array, Value]]:
        """Emit a run-time loop over the used elements of a range of copies in scratch memory.

        Yields:
            The copy, and the element's offset in it.
        """
        for copy_index in for_range(maximum(start_copy, first_scratch_copy), stop_copy):
            for start, stop in partition.iterate_local_ranges():
                for offset in for_range(start, stop):
                    yield get_buffer_copy(copy_index), offset

    def increment_count(name: str) -> Value:
        """Increment the argument `name` atomically, and return its previous value.

        With one partition, return 0, so that the caller need not reset the argument.
        """
        previous_count = argument_array.fetch_add(
            specialization.argument_names.index(name), int64(1)
        )
        return where(partition_count == 1, int64(0), previous_count)

    # One thread may have to process all partitions. An empty batch has none.
    for _ in for_range(
        0, where(arguments["sample_count"] * arguments["position_count"] > 0, partition_count, 0)
    ):
        partition_index = increment_count("claimed_count")
        with if_then(partition_index < partition_count):
            buffer_copies = get_buffer_copy(partition_index * copy_count, copy_count)
            partition = Partition(specialization, arguments, buffer_copies, partition_index)
            for buffer_copy, offset in iterate_scratch_elements(
                partition, partition_index * copy_count, (partition_index + 1) * copy_count
            ):
                buffer_copy[offset] = constant(0, FLOAT64)
            if not multilabel_rows.fills_all_outputs(partition):
                (multiclass if specialization.is_multiclass else binary).add_partition(partition)
            multilabel_rows.add_partition(partition)
            with if_then(increment_count("finished_count") == partition_count - 1):
                for buffer_copy, offset in iterate_scratch_elements(
                    partition, int64(0), partition_count * copy_count
                ):
                    partition.shared_buffer.advance(offset).add(buffer_copy[offset])

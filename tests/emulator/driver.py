"""Replace NVIDIA's driver with a mock, below Triton's own compiler and launcher."""

import ctypes
import math
import re
import subprocess
from ctypes import POINTER, c_char, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver

from tests.emulator import hardware, machine, placement
from tests.emulator.log import KernelRun
from tests.emulator.program import KernelFaultError, Program


class LoadedKernel(NamedTuple):
    program: Program
    register_count: int
    stack_bytes: int


KERNELS_BY_HANDLE = {}
"""The loaded kernels, by the function handle that was returned to Triton."""


def get_driver_variable(name, ctype=c_int):
    """Return the global variable `name` of the mock driver, which machine/libcuda.c defines."""
    return ctype.in_dll(machine.load_library(), name)


def load_kernel(module, function, name, files, key):
    """Assemble a kernel's PTX. Triton calls this hook just before it loads the binary."""
    paths_by_suffix = {Path(path).suffix: path for path in files.values()}
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", paths_by_suffix[".cubin"]]
    resource_usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    register_count, stack_bytes = map(
        int, re.search(r"REG:(\d+) STACK:(\d+)", resource_usage).groups()
    )
    handle = len(KERNELS_BY_HANDLE) + 1
    KERNELS_BY_HANDLE[handle] = LoadedKernel(
        Program(Path(paths_by_suffix[".ptx"]).read_text()), register_count, stack_bytes
    )
    # The mock driver reports these three values for the binary that Triton loads next.
    get_driver_variable("next_function", c_size_t).value = handle
    get_driver_variable("next_register_count").value = register_count
    get_driver_variable("next_stack_bytes").value = stack_bytes


def launch_kernel(kernel, dimensions, stream, parameters):
    """Validate the launch configuration, run the kernel, and log the launch.

    Args:
        kernel: A `LoadedKernel`.
        dimensions: The grid's x, y and z, the thread count, and the shared memory size in bytes.
        stream: The handle of the stream that the launch specifies.
        parameters: A C array with a pointer to each of the kernel's arguments.
    """
    gpu, program = hardware.get_current_gpu(), kernel.program
    *grid, thread_count, shared_bytes = dimensions
    if stream != gpu.stream:
        raise KernelFaultError(f"{program.name} was not launched on the current stream")
    if any(size > limit for size, limit in zip(grid, hardware.MAX_GRID_SHAPE, strict=True)):
        raise KernelFaultError(
            f"the grid {grid} of {program.name} exceeds {hardware.MAX_GRID_SHAPE}"
        )
    if thread_count * kernel.register_count > hardware.REGISTERS_PER_MULTIPROCESSOR:
        raise KernelFaultError(
            f"{thread_count} threads of {program.name} with {kernel.register_count} registers each "
            f"exceed the limit of {hardware.REGISTERS_PER_MULTIPROCESSOR} registers"
        )
    arguments = [
        int.from_bytes(ctypes.string_at(parameters[index], size), "little")
        for index, size in enumerate(program.parameter_sizes.values())
    ]
    block_count, spans = math.prod(grid), placement.find_storage_spans(arguments)
    block_order = list(gpu.block_order(range(block_count)))
    assert sorted(block_order) == list(range(block_count)), (
        f"`block_order` must yield each of {block_count} blocks once, but yielded {block_order}"
    )
    # Alternate the order of warps and lanes, to expose results that depend on that order.
    gpu.reverse_order = not gpu.reverse_order
    opcode_counts_and_atomics = program.run(
        arguments, grid, thread_count, shared_bytes, spans, block_order, gpu.reverse_order
    )
    resources = kernel.register_count, kernel.stack_bytes, shared_bytes
    gpu.log.launches.append(program.name)
    gpu.log.kernels.append(
        KernelRun(
            program.name,
            block_count,
            thread_count,
            *resources,
            program.ptx,
            *opcode_counts_and_atomics,
        )
    )


@ctypes.CFUNCTYPE(c_int, c_size_t, POINTER(c_uint), c_size_t, POINTER(c_void_p))
def on_launch(handle, dimensions, stream, parameters):
    """Handle `cuLaunchKernelEx`, and return whether the launch succeeded.

    Exceptions cannot propagate through C, so Triton raises a RuntimeError with `last_error`.
    """
    try:
        # A C pointer has no length, so slice the 5 values that `launch_kernel` documents.
        launch_kernel(KERNELS_BY_HANDLE[handle], dimensions[:5], stream, parameters)
    except BaseException as error:
        # Truncate the message to fit the 1000-byte array of libcuda.c.
        get_driver_variable("last_error", c_char * 1000).value = repr(error).encode()[:900]
        return False
    return True


@cache
def install_driver():
    """Activate the mock driver permanently, since Triton may unload kernels at any later time."""
    get_driver_variable("on_launch", c_void_p).value = ctypes.cast(on_launch, c_void_p).value
    get_driver_variable("max_shared_bytes").value = hardware.MAX_SHARED_BYTES[hardware.ARCHITECTURE]
    triton.knobs.nvidia.libcuda_path = str(machine.build_library().parent)
    triton.knobs.runtime.kernel_load_start_hook.add(load_kernel)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda _: divmod(hardware.ARCHITECTURE, 10)
    driver.get_current_stream = lambda _: hardware.get_current_gpu().stream
    triton.runtime.driver.set_active(driver)

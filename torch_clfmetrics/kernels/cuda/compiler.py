"""Compile a Triton kernel once, so that a launch skips the per-call dispatch of `kernel[grid]`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton

from torch_clfmetrics.kernels.spec import StagedWrite

# A hardware limit. A *program* is Triton's name for a thread block.
_MAX_PROGRAMS_PER_MULTIPROCESSOR = 32
# The GPU rounds each thread's register count up to a multiple of this.
_REGISTER_ALLOCATION_UNIT = 8
# NVIDIA's assembler may allocate more registers than a kernel needs. The register limit is the most
# registers per thread with which this many programs fit on a multiprocessor.
_TARGET_PROGRAMS_PER_MULTIPROCESSOR = 3
# A kernel that exceeds the register limit by at most this factor is compiled again with that limit.
_MAX_REGISTER_EXCESS_FACTOR = 1.6
# The recompiled kernel is used only if it spills at most this many registers.
_MAX_SPILLED_REGISTERS = 4


@cache
def compile_kernel(
    kernel: Any,
    signature: tuple[Any, ...],
    constexpr_value: Any,
    thread_count: int,
    device: torch.device,
) -> Any:
    """Compile a `triton.jit` function for `device`, and load the binary.

    Args:
        kernel: The function.
        signature: The types of its arguments. Triton specializes on none of their values.
        constexpr_value: The value of the argument whose type is "constexpr", if there is one.
        thread_count: The threads per program, a multiple of the warp size.
        device: A CUDA device with an index.

    Returns:
        Triton's `CompiledKernel`. Indexing it with a grid gives a launcher.
    """
    argument_types = dict(zip(kernel.arg_names, signature, strict=True))
    constexprs = {
        name: constexpr_value
        for name, type_name in argument_types.items()
        if type_name == "constexpr"
    }
    options = {"num_warps": thread_count // get_warp_size(device), "enable_fp_fusion": True}
    with torch.cuda.device(device):
        source = triton.compiler.ASTSource(kernel, argument_types, constexprs)
        compiled_kernel = _compile_and_load(source, options)
        register_limit = _get_register_limit(thread_count, device)
        is_near_limit = (
            register_limit < compiled_kernel.n_regs <= _MAX_REGISTER_EXCESS_FACTOR * register_limit
        )
        if is_near_limit and torch.version.hip is None:  # `maxnreg` is an NVIDIA option.
            recompiled_kernel = _compile_and_load(source, options | {"maxnreg": register_limit})
            if recompiled_kernel.n_spills <= _MAX_SPILLED_REGISTERS:
                return recompiled_kernel
    return compiled_kernel


def _compile_and_load(source: Any, options: dict[str, Any]) -> Any:
    compiled_kernel = triton.compile(source, options=options)
    compiled_kernel[1, 1, 1]  # Indexing loads the binary onto the current device.
    return compiled_kernel


def _get_register_limit(thread_count: int, device: torch.device) -> int:
    """Return the maximum registers per thread for `_TARGET_PROGRAMS_PER_MULTIPROCESSOR`."""
    register_count = torch.cuda.get_device_properties(device).regs_per_multiprocessor
    allocation_unit = _REGISTER_ALLOCATION_UNIT
    resident_thread_count = _TARGET_PROGRAMS_PER_MULTIPROCESSOR * thread_count
    return int(register_count // (resident_thread_count * allocation_unit) * allocation_unit)


def get_warp_size(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).warp_size)


def count_resident_programs(compiled_kernel: Any, device: torch.device) -> int:
    """Return how many programs of a compiled kernel can run concurrently on `device`."""
    properties = torch.cuda.get_device_properties(device)
    allocation_unit = _REGISTER_ALLOCATION_UNIT
    registers_per_thread = allocation_unit * triton.cdiv(compiled_kernel.n_regs, allocation_unit)
    threads_per_multiprocessor = min(
        properties.max_threads_per_multi_processor,
        properties.regs_per_multiprocessor // registers_per_thread,
    )
    programs_per_multiprocessor = threads_per_multiprocessor // (
        properties.warp_size * compiled_kernel.metadata.num_warps
    )
    programs_per_multiprocessor = min(
        max(1, programs_per_multiprocessor), _MAX_PROGRAMS_PER_MULTIPROCESSOR
    )
    return int(properties.multi_processor_count * programs_per_multiprocessor)


def make_stream_getter(device: torch.device) -> Callable[[], int]:
    """Return a getter of the current stream's handle, faster than `torch.cuda.current_stream`."""
    return partial(triton.runtime.driver.active.get_current_stream, device.index)


def launch_sequentially(device: torch.device, *launches: StagedWrite) -> None:
    """Run `launches` with `device` current, as Triton ignores which device owns the stream."""
    with torch.cuda.device(device):
        for launch in launches:
            launch()

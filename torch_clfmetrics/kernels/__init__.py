"""Kernels that read a batch once and add it to a buffer. They contain no metric's formula.

A *fused* kernel is compiled, and fills several accumulators in one pass. The *reference* is the
subpackage `reference`, which computes the same sums in plain torch.
"""

from functools import partial
from types import ModuleType

import torch

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels import threads as threads  # Records the process id before any fork.
from torch_clfmetrics.kernels.compilation import compile_or_warn, import_kernel_module
from torch_clfmetrics.kernels.reference import ranking
from torch_clfmetrics.kernels.reference.summaries import holds_summaries
from torch_clfmetrics.kernels.spec import BufferSpec, Kernel, StatisticType


def build_fused_kernel(buffer_spec: BufferSpec, layout: BatchLayout) -> Kernel | None:
    """Return a compiled kernel for batches of `layout`, or None to fall back to the reference."""
    if (backend := _get_backend(buffer_spec, layout)) is None:
        return None
    dtypes = tuple((name, operand.dtype) for name, operand in layout.operands.items())
    kernel_key = (layout.device, buffer_spec.task, buffer_spec.specs, dtypes)
    return compile_or_warn(
        kernel_key, layout.device.type, partial(backend.prepare_kernel, buffer_spec, layout)
    )


def find_unfused_accumulators(buffer_spec: BufferSpec, layout: BatchLayout) -> list[int]:
    """Return the indices of the accumulators that the fused kernel does not support.

    The list is empty if there is no backend for `layout`, and hence no fused kernel.
    """
    if (backend := _get_backend(buffer_spec, layout)) is None:
        return []
    return [
        index
        for index, spec in enumerate(buffer_spec.specs)
        if spec.statistic_type is not StatisticType.NONE
        and not backend.supports_accumulator(buffer_spec.task, spec, layout)
    ]


def get_sorting_backend(device: torch.device) -> ModuleType:
    """Return the module that sorts stored scores on `device`, for exact ranking metrics."""
    return get_cpu_module("ranking", device) or ranking


def get_cpu_module(name: str, device: torch.device) -> ModuleType | None:
    """Return the compiled counterpart of the reference module `name`, if `device` is the CPU."""
    return import_kernel_module(f"cpu.{name}") if device == CPU else None


def get_search_backend(device: torch.device) -> ModuleType | None:
    """Return the module that ranks stored scores by binary search, if `device` has one."""
    return import_kernel_module("cuda.ranking") if device.type == "cuda" else None


def _get_backend(buffer_spec: BufferSpec, layout: BatchLayout) -> ModuleType | None:
    """Return the package `cpu` or `cuda`, or None if only the reference can read the batch."""
    # Fused kernels read one score per class, and cannot read a row's `LogitSummary` instead.
    if holds_summaries(buffer_spec.task, layout.preds.dtype, layout.preds.width):
        return None
    return import_kernel_module(layout.device.type)

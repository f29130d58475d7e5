"""The fused update on CUDA devices, which Triton compiles for the accumulators and batch layout.

On the host, `accumulators` describes each statistic as a list of reductions, `tiling` chooses the
tile shape, and `config` collects these compile-time constants. `grid` distributes a batch over the
programs, `offsets` locates the accumulators, and `launch` binds the kernel arguments.

On the device, `update_kernel` loops over tiles. `validation` loads and validates a tile, with
`binary` or `multiclass` for its scores. `accumulate` computes the `terms` of each accumulator, and
`reductions` sums them. Sums that cannot be added directly to the buffer are staged in the
`workspace`, and `merge_kernel` moves them to the buffer.

The modules share these terms:

- A *program* is Triton's name for a thread block, and a *tile* is the rows that it loads at once.
- A *program group* is the programs that process the same rows. Each takes a block of the labels or,
  for *split rows*, a range of a multiclass row's classes.
- A *lane* is one of the threads that share a row.
- A *term* is a value that one row or target adds to an accumulator.
- A *reduction* is one sum of a term into an accumulator's elements.
- The *workspace* is scratch memory on the device, and a *word* is 8 bytes of it.
"""

from dataclasses import replace
from functools import partial

import torch

from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels import self_check
from torch_clfmetrics.kernels.cuda import workspace
from torch_clfmetrics.kernels.cuda.accumulators import supports_accumulator as supports_accumulator
from torch_clfmetrics.kernels.cuda.compiler import count_resident_programs, get_warp_size
from torch_clfmetrics.kernels.cuda.config import KernelConfig
from torch_clfmetrics.kernels.cuda.grid import LaunchLimits
from torch_clfmetrics.kernels.cuda.launch import build_kernel, compile_update_kernel
from torch_clfmetrics.kernels.spec import BufferSpec, Kernel, StatisticType

# For each configuration that has been tried, whether it compiled and passed the self-check.
_IS_VERIFIED: dict[tuple[KernelConfig, torch.device], bool] = {}


def prepare_kernel(buffer_spec: BufferSpec, layout: BatchLayout) -> Kernel | None:
    """Compile the kernel for `layout`, and check it against the reference at its first use.

    Returns:
        The kernel, or None if it failed the check or could not be checked.
    """
    simplified_spec, layout = _simplify_layout(buffer_spec, layout)
    device = layout.device
    config = KernelConfig.build(simplified_spec, layout, get_warp_size(device))
    if (config, device) not in _IS_VERIFIED:
        if torch.cuda.is_current_stream_capturing():  # The check has to synchronize.
            return None
        _IS_VERIFIED[config, device] = _run_self_check(config, simplified_spec, layout)
        if not _IS_VERIFIED[config, device]:
            workspace.clear_workspaces()  # The incorrect kernel may have corrupted them.
            self_check.warn_kernel_mismatch(buffer_spec, layout)
    if not _IS_VERIFIED[config, device]:
        return None
    program_count = count_resident_programs(compile_update_kernel(config, device), device)
    return build_kernel(config, LaunchLimits(program_count), buffer_spec, layout)


def _simplify_layout(
    buffer_spec: BufferSpec, layout: BatchLayout
) -> tuple[BufferSpec, BatchLayout]:
    """Flatten the samples into one, unless an accumulator has to distinguish them."""
    specs = buffer_spec.specs
    if all(spec.statistic_type is not StatisticType.SAMPLE_MATCHES for spec in specs):
        return buffer_spec, layout.flattened
    if layout.position_count > 1:
        return buffer_spec, layout
    # Each sample has a single row, so matching whole samples is the same as matching rows.
    rowwise_specs = [
        replace(spec, statistic_type=StatisticType.ROW_MATCHES)
        if spec.statistic_type is StatisticType.SAMPLE_MATCHES
        else spec
        for spec in specs
    ]
    return BufferSpec(buffer_spec.task, rowwise_specs), layout.flattened


def _run_self_check(config: KernelConfig, buffer_spec: BufferSpec, layout: BatchLayout) -> bool:
    """Compare with the reference on two batches, which cover all run-time branches."""
    row_count = max(32, config.tiling.row_count)
    # Each trial has launch limits and a batch shape of (samples, positions). To *replicate* an
    # accumulator is to spread its atomic additions over several copies.
    trials = [
        # Full and partial tiles, several per program, added directly to the buffer.
        (LaunchLimits(program_count=1), (2, row_count + row_count // 8 + 1)),
        # Tiles of several samples, with split rows and replicated accumulators where supported.
        (LaunchLimits(program_count=256, min_replicated_atomics=0), (row_count // 4 + 3, 3)),
    ]
    is_supported = [
        supports_accumulator(buffer_spec.task, spec, layout) for spec in buffer_spec.specs
    ]
    return all(
        self_check.matches_reference(
            partial(build_kernel, config, limits), buffer_spec, is_supported, layout, shape
        )
        for limits, shape in trials
    )

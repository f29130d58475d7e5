"""Locate each accumulator for a launch: in the buffer, or staged in the workspace.

The *workspace* is scratch memory on the device, and a *word* is 8 bytes. An accumulator is *staged*
if the update kernel sums it in the workspace, from which the merge kernel adds it to the buffer.
"""

from typing import NamedTuple

from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels.cuda.accumulators import ELEMENTS_PER_SAMPLE
from torch_clfmetrics.kernels.cuda.config import KernelConfig
from torch_clfmetrics.kernels.cuda.grid import Grid, LaunchLimits, count_staged_copies
from torch_clfmetrics.kernels.spec import NUM_COUNTERS, BufferSpec


class AccumulatorLocation(NamedTuple):
    """The run-time arguments of the update kernel for one accumulator."""

    offset: int
    """In 8-byte words, from the start of the workspace if there are copies, else of the buffer."""
    element_count: int
    """The number of elements of one copy, over all groups."""
    copy_count: int = 0
    """The number of copies in the workspace, or 0 if the kernel adds directly to the buffer."""
    group_stride: int = 0
    """The distance in elements between the sums of consecutive groups."""
    column_stride: int = 0
    """The distance in elements between the sums of consecutive classes or labels."""
    thresholds_address: int = 0
    threshold_count: int = 0


class MergeRange(NamedTuple):
    """The run-time arguments of the merge kernel for one accumulator that may be staged."""

    workspace_offset: int
    """In words, as is `buffer_offset`."""
    element_count: int
    """The elements per copy, or 0 if this launch adds directly to the buffer."""
    copy_count: int
    buffer_offset: int


def locate_accumulators(
    config: KernelConfig,
    limits: LaunchLimits,
    buffer_spec: BufferSpec,
    layout: BatchLayout,
    grid: Grid,
) -> tuple[list[AccumulatorLocation], list[MergeRange], int]:
    """Decide where the update kernel adds to each of `config.accumulators`.

    Returns:
        The accumulators' locations, the ranges for the merge kernel, and the size of the workspace
        in words.
    """
    task, row_count = buffer_spec.task, layout.sample_count * layout.position_count
    # The first accumulator is the validation counters, at the start of the buffer.
    buffer_locations = [AccumulatorLocation(0, NUM_COUNTERS)]
    buffer_locations += [
        _locate_in_buffer(buffer_spec, index, layout) for index in config.accumulator_indices
    ]
    locations, merge_ranges, staged_word_count = [], [], 0
    for accumulator, location in zip(config.accumulators, buffer_locations, strict=True):
        if accumulator.granularity == "sample":
            location = location._replace(
                element_count=layout.sample_count * (task.num_groups or 1) * ELEMENTS_PER_SAMPLE,
                group_stride=ELEMENTS_PER_SAMPLE,
            )
        element_count = location.element_count
        atomic_count = row_count * (task.width if accumulator.is_per_column else 1)
        copy_count = count_staged_copies(accumulator, element_count, atomic_count, grid, limits)
        if accumulator.is_staged:
            merged_element_count = element_count if copy_count else 0
            merge_ranges.append(
                MergeRange(staged_word_count, merged_element_count, copy_count, location.offset)
            )
        if copy_count:
            location = location._replace(offset=staged_word_count, copy_count=copy_count)
            staged_word_count += copy_count * element_count * accumulator.words_per_element
        locations.append(location)
    return locations, merge_ranges, staged_word_count


def _locate_in_buffer(
    buffer_spec: BufferSpec, spec_index: int, layout: BatchLayout
) -> AccumulatorLocation:
    spec, buffer_slice = buffer_spec.specs[spec_index], buffer_spec.get_slice(spec_index)
    return AccumulatorLocation(
        buffer_slice.start,
        buffer_slice.stop - buffer_slice.start,
        group_stride=spec.element_count,
        column_stride=spec.element_count // spec.shape[0] if spec.is_binned else 1,
        thresholds_address=spec.get_thresholds(layout.preds.dtype, layout.device).data_ptr(),
        threshold_count=len(spec.thresholds),
    )

# mypy: ignore-errors
"""The second kernel of an update: it adds staged sums to the buffer, and zeroes the workspace.

A staged accumulator is one that the update kernel has summed in the workspace. It has the shape
(copies, digits, elements), in 8-byte words. Outside deterministic mode an element has one digit,
which is a float64. `fixed_point` describes the digits in deterministic mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.accumulators import ELEMENTS_PER_SAMPLE, AccumulatorConfig
from torch_clfmetrics.kernels.cuda.fixed_point import convert_to_float
from torch_clfmetrics.kernels.cuda.grid import MAX_COPIES
from torch_clfmetrics.kernels.cuda.offsets import MergeRange

# The number of words that a program loads at once.
_WORDS_PER_BLOCK = 1024
# The maximum number of those words that belong to one element.
_MAX_WORDS_PER_LOAD = 32
_ELEMENTS_PER_SAMPLE = tl.constexpr(ELEMENTS_PER_SAMPLE)


@dataclass(frozen=True)
class StagedAccumulator:
    """The subset of `AccumulatorConfig` that this kernel needs.

    Update kernels that differ only in the other fields thus share one compiled merge kernel.
    """

    is_fixed_point: bool
    first_digit: int
    words_per_element: int
    is_per_sample: bool
    """Whether each sample has its own staged sums, which `_count_matches` reduces."""
    is_weighted: bool
    """With `is_per_sample`: whether those sums include the sample's total weight."""
    words_per_load: int
    """The words of each element that one block loads."""

    @classmethod
    def build(cls, config: AccumulatorConfig) -> "StagedAccumulator":
        is_per_sample = config.granularity == "sample"
        max_word_count = config.words_per_element * (MAX_COPIES if config.is_contended else 1)
        return cls(
            config.is_fixed_point,
            config.first_digit,
            config.words_per_element,
            is_per_sample,
            is_per_sample and any(reduction.weighted for reduction in config.reductions),
            min(triton.next_power_of_2(max_word_count), _MAX_WORDS_PER_LOAD),
        )

    @property
    def elements_per_block(self) -> int:
        return _WORDS_PER_BLOCK // self.words_per_load


@dataclass(frozen=True)
class MergeConfig:
    """The kernel's `constexpr` argument."""

    accumulators: tuple[StagedAccumulator, ...]

    @classmethod
    def build(cls, configs: Sequence[AccumulatorConfig]) -> "MergeConfig":
        return cls(tuple(StagedAccumulator.build(config) for config in configs if config.is_staged))


@triton.jit
def merge_kernel(addresses, num_groups, merge_ranges, config: tl.constexpr):
    """Merge one `MergeRange` per accumulator. `addresses` are the workspace's and the buffer's."""
    staged_ptr = addresses[0].to(tl.pointer_type(tl.int64))
    buffer_ptr = addresses[1].to(tl.pointer_type(tl.float64))
    for index in tl.static_range(len(config.accumulators)):
        merge_range = MergeRange(*merge_ranges[index])
        _merge_accumulator(config, index, staged_ptr, buffer_ptr, num_groups, merge_range)


@triton.jit
def _merge_accumulator(config, accumulator_index, staged_ptr, buffer_ptr, num_groups, merge_range):
    """Add one accumulator's staged sums to the buffer. Each program merges some of its blocks."""
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    block_size: tl.constexpr = accumulator.elements_per_block
    staged_ptr += merge_range.workspace_offset
    buffer_ptr += merge_range.buffer_offset
    element_count = merge_range.element_count
    if accumulator.is_per_sample:
        sample_count = element_count // (num_groups * _ELEMENTS_PER_SAMPLE)
        # In deterministic mode one program sums a whole group, so that its atomics are ordered.
        partitions_per_group = (
            1 if accumulator.is_fixed_point else tl.cdiv(sample_count, block_size)
        )
        for partition in range(
            tl.program_id(0), num_groups * partitions_per_group, tl.num_programs(0)
        ):
            group = partition // partitions_per_group
            first_sample = partition % partitions_per_group * block_size
            for block_start in range(first_sample, sample_count, partitions_per_group * block_size):
                samples = block_start + tl.arange(0, block_size)
                elements = (samples * num_groups + group) * _ELEMENTS_PER_SAMPLE
                # The buffer has two elements per group, which `_count_matches` describes.
                mask, output_ptr = samples < sample_count, buffer_ptr + 2 * group
                _count_matches(accumulator, staged_ptr, merge_range, elements, mask, output_ptr)
    else:
        stride = tl.num_programs(0) * block_size
        for block_start in range(tl.program_id(0) * block_size, element_count, stride):
            elements = block_start + tl.arange(0, block_size)
            mask = elements < element_count
            values = _load_and_clear(accumulator, staged_ptr, merge_range, elements, mask)
            tl.atomic_add(buffer_ptr + elements, values, values != 0, sem="relaxed")


@triton.jit
def _count_matches(accumulator, staged_ptr, merge_range, elements, mask, output_ptr):
    """Count the samples whose targets are all classified correctly, and the other samples.

    The two counts are added to `output_ptr[0]` and `output_ptr[1]`. Each sample counts with the
    mean weight of its targets. `elements` indexes the first of each sample's three staged sums: its
    correct targets, its misclassified targets and its total weight.
    """
    correct_count = _load_and_clear(accumulator, staged_ptr, merge_range, elements, mask)
    misclassified_count = _load_and_clear(accumulator, staged_ptr, merge_range, elements + 1, mask)
    weight, zeros = 1.0, tl.zeros_like(correct_count)
    if accumulator.is_weighted:
        weight = _load_and_clear(accumulator, staged_ptr, merge_range, elements + 2, mask)
        weight /= correct_count + misclassified_count
    match_weights = tl.where((misclassified_count == 0) & (correct_count > 0), weight, zeros)
    tl.atomic_add(output_ptr, tl.sum(match_weights), sem="relaxed")
    tl.atomic_add(
        output_ptr + 1, tl.sum(tl.where(misclassified_count > 0, weight, zeros)), sem="relaxed"
    )


@triton.jit
def _load_and_clear(accumulator, staged_ptr, merge_range, elements, mask):
    """Return the float64 sums of `elements` over all copies and digits, and zero their words."""
    word_count = merge_range.copy_count * accumulator.words_per_element
    sums = tl.full(elements.shape, 0, tl.float64)
    for first_word in range(0, word_count, accumulator.words_per_load):
        word_indices = first_word + tl.arange(0, accumulator.words_per_load)[:, None]
        pointers = staged_ptr + word_indices * merge_range.element_count + elements[None, :]
        words = tl.load(pointers, (word_indices < word_count) & mask[None, :], 0)
        tl.debug_barrier()  # The thread that clears a word need not be the one that loaded it.
        tl.store(pointers, 0, words != 0)
        if accumulator.is_fixed_point:
            digit_indices = accumulator.first_digit + word_indices % accumulator.words_per_element
            sums += tl.sum(convert_to_float(words, digit_indices), 0)
        else:
            sums += tl.sum(words.to(tl.float64, bitcast=True), 0)
    return sums

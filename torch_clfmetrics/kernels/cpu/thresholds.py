"""Prepare an accumulator's thresholds for the kernel's search."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.kernels.spec import AccumulatorSpec

# Up to this many thresholds, a linear search is the fastest.
_MAX_LINEAR_THRESHOLDS = 32
# A binary search starts from a lookup table over this many high bits of the float32 score.
SEARCH_TABLE_BITS = 16


class SearchableThresholds(NamedTuple):
    """Thresholds with a lookup table that narrows the search for a score's bin."""

    values: Tensor
    """The thresholds, padded with NaN up to the last index that a search can read.

    No score compares as greater than or equal to NaN.
    """
    search_table: Tensor
    """For each value of a score's high bits, the number of thresholds at or below all such scores.

    It is empty if there are few thresholds, or if the accumulator has no bins.
    """
    search_depth: int
    """The number of binary search steps that remain after the lookup."""


@lru_cache(maxsize=64)
def prepare_thresholds(spec: AccumulatorSpec, preds_dtype: torch.dtype) -> SearchableThresholds:
    """Return the padded thresholds of `spec`, with a lookup table if there are many."""
    thresholds = spec.get_thresholds(preds_dtype, torch.device("cpu"))
    search_table, search_depth = thresholds.new_zeros(0, dtype=torch.int32), 0
    if spec.is_binned and len(thresholds) > _MAX_LINEAR_THRESHOLDS:
        # Each table entry covers a range of consecutive float32 bit patterns. `roll` puts the
        # signed patterns in the order of their unsigned high bits, which index the table.
        patterns_per_entry = 2 ** (32 - SEARCH_TABLE_BITS)
        first_patterns = torch.arange(-(2**31), 2**31, patterns_per_entry, device="cpu").roll(
            2 ** (SEARCH_TABLE_BITS - 1)
        )
        bounds = (
            torch.stack([first_patterns, first_patterns + patterns_per_entry - 1])
            .int()
            .view(torch.float32)
        )
        # Replace NaN by the infinity of the same sign, and sort the two bounds of each range,
        # because negative floats decrease as their bit patterns increase.
        bounds = (
            bounds.where(~bounds.isnan(), bounds.new_tensor(math.inf).copysign(bounds))
            .sort(0)
            .values
        )
        # Widen each range to the adjacent float32 values, for float64 scores that round into it.
        widened_bounds = bounds.nextafter(bounds.new_tensor([[-math.inf], [math.inf]])).to(
            thresholds.dtype
        )
        # The numbers of thresholds at or below each range's minimum, and at or below its maximum.
        search_table, max_counts = torch.searchsorted(
            thresholds, widened_bounds.contiguous(), right=True, out_int32=True
        )
        search_depth = int((max_counts - search_table).max()).bit_length()
    return SearchableThresholds(
        torch.constant_pad_nd(thresholds, (0, 2**search_depth), math.nan),
        search_table,
        search_depth,
    )

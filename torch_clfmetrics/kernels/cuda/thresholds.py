# mypy: ignore-errors
"""Compare scores with an accumulator's thresholds.

`config` is the `KernelConfig`, `accumulator` is the `AccumulatorConfig`, and `pointer` is its
`reductions.AccumulatorPointer`.
"""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.terms import Binned


@triton.jit
def apply_threshold(config, pointer, score, column):
    """Return 1 where `score` is at least the threshold of the label `column`, and 0 elsewhere."""
    thresholds_ptr = pointer.thresholds_address.to(tl.pointer_type(config.compute_dtype))
    # The index is clamped, because all labels may share one threshold, and `column` may be padding.
    threshold = tl.load(thresholds_ptr + tl.minimum(column, pointer.threshold_count - 1))
    return (score.to(config.compute_dtype) >= threshold).to(tl.int32)


@triton.jit
def find_bins(config, accumulator, pointer, prediction):
    """Return the `Binned` terms of a `terms.BinaryPrediction`.

    A bin is the number of thresholds at or below `prediction.key`, and is found by binary search.
    """
    thresholds_ptr = pointer.thresholds_address.to(tl.pointer_type(config.compute_dtype))
    bin_index = tl.full(prediction.key.shape, 0, tl.int32)
    step_count: tl.constexpr = accumulator.search_step_count
    for bit in tl.static_range(step_count - 1, -1, -1):
        candidate_bin = tl.minimum(bin_index + (1 << bit), pointer.threshold_count.to(tl.int32))
        threshold = tl.load(thresholds_ptr + candidate_bin - 1)
        bin_index = tl.where(prediction.key >= threshold, candidate_bin, bin_index)
    # Element 0 of a bin counts its negatives, and element 1 its positives.
    count_index = bin_index * accumulator.elements_per_bin + prediction.is_positive
    return Binned(bin_index, count_index, prediction.probability, prediction.error)

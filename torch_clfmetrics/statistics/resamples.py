"""Accumulators that are split by bucket, and the resamples that recombine them.

`replicate_weights` is a (resamples, buckets) array with the weight of each bucket in each resample.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torch_clfmetrics.arrays import Array

# The total number of elements of the resamples that one matrix product computes.
_ELEMENTS_PER_PRODUCT = 2**21
# The minimum number of resamples per matrix product, which amortizes reading the accumulators.
_MIN_RESAMPLES_PER_PRODUCT = 8


class BucketAccumulators:
    """One accumulator per bucket, on the CPU.

    Args:
        accumulators: An array of shape (buckets, ...).
        offset: A constant that is added to every resample, or None.
        paired: The accumulators of another model on the same rows, or None.
    """

    def __init__(self, accumulators: Array, offset: Array = None, paired: Array = None) -> None:
        self.accumulators, self.paired, self._offset = accumulators, paired, offset
        # The most recent `replicate_weights`, the index of the first cached resample, and the
        # weighted sums of the cached resamples.
        self._cache: tuple[Array, int, Array] = (None, 0, None)

    @cached_property
    def total(self) -> Array:
        return self.accumulators.sum(0)

    def compute_weighted_sum(self, replicate_weights: Array, index: int) -> Array:
        """Sum the buckets, weighted by row `index` of the (resamples, buckets) `replicate_weights`.

        The sums of the following resamples are computed in the same matrix product, and cached.
        """
        cached_weights, start, sums = self._cache
        if cached_weights is not replicate_weights or not start <= index < start + len(sums):
            resample_count = max(
                _MIN_RESAMPLES_PER_PRODUCT,
                _ELEMENTS_PER_PRODUCT // max(1, self.accumulators[0].size),
            )
            start = index
            sums = np.tensordot(
                replicate_weights[index : index + resample_count], self.accumulators, 1
            )
            if self._offset is not None:
                sums += self._offset
            self._cache = replicate_weights, start, sums
        return sums[index - start]


@dataclass(frozen=True)
class BucketResample:
    """A resample that weights the buckets by row `index` of `replicate_weights`."""

    replicate_weights: Array
    index: int
    keeps_rows: bool = False
    """Whether stored rows are reweighted individually, instead of binned into a histogram."""

    def apply(self, buckets: BucketAccumulators) -> Array:
        return buckets.compute_weighted_sum(self.replicate_weights, self.index)


@dataclass(frozen=True)
class CellResample:
    """A Bayesian bootstrap resample of a histogram of independent rows, which has one bucket.

    A *cell* is one count of that histogram. Each is replaced by a draw from the gamma distribution
    whose shape is that count. If `rng` is None, the counts are unchanged.
    """

    rng: np.random.Generator | None

    def apply(self, buckets: BucketAccumulators) -> Array:
        (counts,) = buckets.accumulators
        return counts if self.rng is None else self.rng.standard_gamma(counts)


@dataclass(frozen=True)
class SwapResample:
    """A resample in which bucket `index` has the paired model's predictions."""

    index: int

    def apply(self, buckets: BucketAccumulators) -> Array:
        return buckets.total + (buckets.paired[self.index] - buckets.accumulators[self.index])


type Resample = BucketResample | CellResample | SwapResample

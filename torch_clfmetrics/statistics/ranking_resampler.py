"""Resample an exact ranking without sorting it again.

Its rows are counted into one histogram per bucket, whose edges are the positives' scores. The
histograms are summed over the ranks, and any resample is a weighted sum of them.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import BUCKET_COUNT, CLUSTER_HASH_PERIOD
from torch_clfmetrics.kernels import buckets
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.statistics.exact import ClassBlock, ExactRanking
from torch_clfmetrics.statistics.resamples import BucketAccumulators, BucketResample, Resample
from torch_clfmetrics.statistics.score_bins import BinnedRanking
from torch_clfmetrics.statistics.steps import Ranking, RankingSteps

# A class with n positives gets this many times sqrt(n) bin edges, so that one bin changes the
# recall by about half of the recall's standard error. Edges are denser towards recalls of 0 and 1,
# where that error is smaller.
_EDGES_PER_SQRT_POSITIVES = 6
# With up to this many positives, every positive's score is a bin edge, at negligible cost.
_MAX_EXACT_EDGES = 256
# The maximum total number of edges (128 MiB of histograms), and the minimum per class.
_MAX_TOTAL_EDGES, _MIN_EDGES_PER_CLASS = 2**16, 64
# An arbitrary large odd number. Products with it wrap around in int64.
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class RankingResampler:
    """Creates resamples of an exact ranking. All ranks must request the same ones together.

    Args:
        ranking: The ranking to resample.
        clustered: Whether the rows were stored with buckets. If not, each row is its own cluster,
            and a weight of k is a frequency weight that stands for k such rows.
    """

    def __init__(self, ranking: ExactRanking, clustered: bool) -> None:
        self._ranking, self._clustered = ranking, clustered
        self._pooled_resamplers: dict[tuple[int, ...], RankingResampler] = {}

    def resample(self, resample: Resample) -> Ranking:
        if isinstance(resample, BucketResample) and resample.keeps_rows:
            return self._reweight_rows(resample.replicate_weights[resample.index])
        return _ResampledRanking(self, resample)

    def pool_classes(self, classes: Sequence[int]) -> "RankingResampler":
        cache_key = tuple(classes)
        if cache_key not in self._pooled_resamplers:
            self._pooled_resamplers[cache_key] = RankingResampler(
                self._ranking.pool_classes(classes), self._clustered
            )
            self._pooled_resamplers[cache_key]._bucket_indices = [
                indices.repeat_interleave(len(classes), 0) for indices in self._bucket_indices
            ]
        return self._pooled_resamplers[cache_key]

    def compute_bucket_checksums(self) -> Array:
        """Return a checksum of each bucket's scores and labels, over all ranks and in any order."""
        checksums = torch.zeros(BUCKET_COUNT, dtype=torch.float64, device=self._ranking.device)
        for chunk, bucket_indices in zip(self._ranking.chunks, self._bucket_indices, strict=True):
            hashes = _hash_contents(chunk)
            # `_hash_contents` is linear, so changes in two rows could cancel in the sum. Mix each
            # hash's bits, and keep the highest 20, whose sums are exact in float64.
            hashes = ((hashes ^ (hashes >> 32)) * _HASH_MULTIPLIER) >> 44
            checksums.index_add_(0, bucket_indices.long().flatten(), hashes.double())
        return xp.to_numpy(self._ranking.sum_over_ranks(checksums))

    @cached_property
    def bucket_histograms(self) -> list[BucketAccumulators]:
        """For each block of classes, the (buckets, classes, bins, 2) negatives and positives."""
        if self._clustered or not self._ranking.is_weighted:
            return list(map(BucketAccumulators, self._compute_histograms(BUCKET_COUNT)))
        # A frequency weight of k stands for k independent rows, which have the variance of one
        # cluster with weight sqrt(k). So sqrt(k) is resampled, and the remaining weight is
        # constant.
        pairs = zip(
            self._compute_histograms(BUCKET_COUNT, power=0.5), self.total_histograms, strict=True
        )
        return [
            BucketAccumulators(histogram, (total.accumulators[0] - histogram.sum(0)).clip(min=0))
            for histogram, total in pairs
        ]

    @cached_property
    def total_histograms(self) -> list[BucketAccumulators]:
        """Like `bucket_histograms`, with all rows in a single bucket."""
        return list(map(BucketAccumulators, self._compute_histograms(1)))

    @cached_property
    def _bucket_indices(self) -> list[Tensor]:
        """The (rows, 1) bucket indices of each chunk."""
        ranking, chunks = self._ranking, list(self._ranking.chunks)
        row_counts = [len(chunk.scores) for chunk in chunks]
        if self._clustered and any(row_counts):
            return [groups % BUCKET_COUNT for groups in ranking.groups]
        return list(buckets.hash_ids(_compute_row_ids(chunks))[:, None].split(row_counts))

    def _reweight_rows(self, replicate_weights: Array) -> ExactRanking:
        """Rank the rows again, each weighted by its bucket's element of `replicate_weights`.

        Of a frequency weight k, only sqrt(k) is reweighted, as in `bucket_histograms`.
        """
        ranking, chunks = self._ranking, []
        device_weights = torch.as_tensor(replicate_weights, device=ranking.device)
        for chunk, bucket_indices in zip(ranking.chunks, self._bucket_indices, strict=True):
            weights = bucket_weights = device_weights[bucket_indices.long()]
            if chunk.weights is not None:
                row_weights = chunk.weights.double()
                weights = (
                    row_weights * bucket_weights
                    if self._clustered
                    else row_weights + (bucket_weights - 1) * row_weights.sqrt()
                )
            labels = chunk.labels.where(weights > 0, -1)
            chunks.append(chunk._replace(labels=labels, weights=weights))
        return ExactRanking(chunks, ranking.ranks)

    def _compute_histograms(self, bucket_count: int, power: float = 1) -> Iterator[Array]:
        """Yield each block's (bucket_count, classes, bins, 2) sums of weight ** `power`."""
        ranking = self._ranking
        blocks = list(ranking.get_class_blocks())
        max_edges = max(_MIN_EDGES_PER_CLASS, _MAX_TOTAL_EDGES // blocks[-1].classes.stop)
        for block in blocks:
            edges = torch.as_tensor(_select_edges(block, max_edges), device=ranking.device)
            histogram = edges.new_zeros(
                (bucket_count, len(edges), 2 * edges.shape[1], 2), dtype=torch.float64
            )
            for index, chunk in enumerate(ranking.entry_chunks):
                offsets, weights = _find_histogram_offsets(chunk, block.classes, edges)
                if bucket_count > 1:
                    offsets += self._bucket_indices[index].long().T * histogram[0].numel()
                terms = weights if power == 1 else weights**power
                histogram.view(-1).index_add_(0, offsets.flatten(), terms.flatten())
            yield xp.to_numpy(ranking.sum_over_ranks(histogram))


class _ResampledRanking(Ranking):
    """The ranking of one resample. Its thresholds are bin indices, not scores."""

    def __init__(self, resampler: RankingResampler, resample: Resample) -> None:
        self._resampler, self._resample = resampler, resample

    @property
    def blocks(self) -> Iterator[RankingSteps]:
        return (steps for binned in self._binned_rankings for steps in binned.blocks)

    def get_class_sizes(self) -> Array:
        return np.concat([binned.get_class_sizes() for binned in self._binned_rankings], 1)

    def pool_classes(self, classes: Sequence[int]) -> Ranking:
        return _ResampledRanking(self._resampler.pool_classes(classes), self._resample)

    @cached_property
    def _binned_rankings(self) -> list[BinnedRanking]:
        resampler, resample = self._resampler, self._resample
        histograms = map(
            resample.apply,
            resampler.bucket_histograms
            if isinstance(resample, BucketResample)
            else resampler.total_histograms,
        )
        return [
            BinnedRanking(histogram, xp.as_tensor(np.arange(float(histogram.shape[1]))))
            for histogram in histograms
        ]


def _hash_contents(chunk: ScoreChunk) -> Tensor:
    """Return an int64 hash of each row's scores and labels."""
    bits = torch.cat([chunk.scores.double().view(torch.int64), chunk.labels.long()], 1)
    # Each column gets a different odd multiplier, so the hash depends on the column order.
    odd_numbers = torch.arange(1, 2 * bits.shape[1], 2, device=bits.device)
    return (bits * (odd_numbers * _HASH_MULTIPLIER)).sum(1)


def _compute_row_ids(chunks: Sequence[ScoreChunk]) -> Tensor:
    """Hash each row's contents to an id that is independent of batching and ranks.

    Duplicates of a row get distinct ids, by an offset that does depend on the rank.
    """
    sorted_hashes, order = torch.cat(list(map(_hash_contents, chunks))).sort()
    duplicate_index = torch.arange(len(order), device=order.device) - torch.searchsorted(
        sorted_hashes, sorted_hashes
    )
    ids = sorted_hashes % CLUSTER_HASH_PERIOD + (
        duplicate_index + buckets.get_first_sample_id()
    ) * (duplicate_index > 0)
    return torch.empty_like(ids).scatter_(0, order, ids)


def _select_edges(block: ClassBlock, max_edges: int) -> Array:
    """Return (classes, edges): the ascending sort keys of some or all positives, and then +inf."""
    levels = xp.to_numpy(block.levels)
    edge_count = min(
        max_edges,
        max(_MAX_EXACT_EDGES, math.ceil(_EDGES_PER_SQRT_POSITIVES * levels.shape[1] ** 0.5)),
    )
    if levels.shape[1] > edge_count:
        finite_level_counts = (levels < math.inf).sum(1, keepdims=True)
        # The spacing of sin^2 makes the edges denser towards recalls of 0 and 1.
        quantiles = np.sin(np.linspace(0, math.pi / 2, edge_count)) ** 2
        fractional_indices = quantiles * (finite_level_counts - 1).clip(min=0)
        indices = np.where(
            finite_level_counts > edge_count,
            fractional_indices.round().astype(np.int64),
            np.arange(edge_count),
        )
        levels = xp.gather(levels, indices)
    return np.pad(levels, ((0, 0), (0, 1)), constant_values=math.inf)


def _find_histogram_offsets(
    chunk: ScoreChunk, classes: slice, edges: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (classes, rows) flat histogram offset and weight of each entry.

    Each edge has one bin for the entries that tie with it, and one for those above it, so the
    histogram is lossless if every positive's score is an edge. Bins are ordered by increasing
    score, as in `BinnedRanking`.
    """
    keys = chunk.compute_sort_keys(classes, edges.dtype).T.contiguous()
    offsets = torch.searchsorted(edges, keys).clamp_(max=edges.shape[1] - 1)
    is_tied, is_positive = edges.gather(1, offsets) == keys, chunk.get_label_mask(classes, True).T
    # Each edge takes 4 elements: 2 bins of 2 labels. `offsets` holds edge indices, which ascend as
    # scores decrease, so count backwards from each class's last bin.
    last_offsets = torch.arange(1, len(edges) + 1, device=edges.device) * (4 * edges.shape[1]) - 2
    offsets.mul_(-4).add_(is_tied, alpha=-2).add_(is_positive).add_(last_offsets[:, None])
    is_included = is_positive | chunk.get_label_mask(classes, False).T
    return offsets, chunk.get_entry_weights(classes).T.where(is_included, 0)

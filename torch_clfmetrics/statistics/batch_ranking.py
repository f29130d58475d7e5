"""Rank one batch without host synchronization: all shapes depend only on the batch's shape.

`ExactRanking` first reads the number of positives to size its arrays. Here each class has capacity
for all rows. That is more work, and is faster only for a batch on a GPU.

An *entry* is one row's score for one class, and its *key* is the sort key of that score: a higher
score has a lower key. A *block* is a range of classes that are ranked together.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clfmetrics.kernels.reference.ranking import (
    ScoreChunk,
    SortedKeys,
    sort_keys_with_weights,
)
from torch_clfmetrics.statistics.exact import ClassBlock, ExactRanking, reduce_threshold_keys
from torch_clfmetrics.statistics.steps import RankingSteps, ThresholdKeys

# The number of scores ranked at a time. Each needs about 100 bytes of temporaries.
_SCORES_PER_BLOCK = 2**21
# A ranking with up to this many blocks caches them for the next formula. A larger one recomputes
# its blocks for each formula.
_MAX_CACHED_BLOCKS = 2
# The maximum number of entries of one class that are sorted at once. A larger batch falls back to
# `ExactRanking`, which synchronizes the host at a small cost relative to the sort.
_MAX_SINGLE_SORT_ENTRIES = 2**24


def rank_batch(batch: ScoreChunk) -> ExactRanking:
    """Return the ranking of the rows of `batch` alone."""
    return (
        BatchRanking([batch], None)
        if len(batch.scores) <= _MAX_SINGLE_SORT_ENTRIES
        else _rank_in_chunks(batch)
    )


class BatchRanking(ExactRanking):
    """The ranking of a single chunk, on a single rank."""

    def pool_classes(self, classes: Sequence[int]) -> ExactRanking:
        if len(classes) * len(self._batch.scores) > _MAX_SINGLE_SORT_ENTRIES:
            return self._chunked_ranking.pool_classes(classes)
        return super().pool_classes(classes)

    def get_class_blocks(self) -> Iterable[ClassBlock]:
        if len(self._block_class_slices) <= _MAX_CACHED_BLOCKS:
            return self._all_blocks
        return map(self._compute_block, self._block_class_slices)

    def _get_placement_tables(self) -> Iterable[tuple[slice, Tensor, Tensor]]:
        return map(self._create_placement_table, self.get_class_blocks())  # Too large to cache.

    @cached_property
    def _all_blocks(self) -> list[ClassBlock]:
        return list(map(self._compute_block, self._block_class_slices))

    @cached_property
    def _batch(self) -> ScoreChunk:
        return next(self.chunks)

    @cached_property
    def _block_class_slices(self) -> list[slice]:
        row_count, class_count = self._batch.scores.shape
        # `_sort_by_label` pads each class with one entry.
        classes_per_block = max(1, _SCORES_PER_BLOCK // (row_count + 1))
        return [
            slice(start, min(start + classes_per_block, class_count))
            for start in range(0, class_count, classes_per_block)
        ]

    @cached_property
    def _chunked_ranking(self) -> ExactRanking:
        return _rank_in_chunks(self._batch)

    def _compute_block(self, classes: slice) -> ClassBlock:
        return _compute_class_block(self._batch, classes, self._from_softmax)


def _compute_class_block(batch: ScoreChunk, classes: slice, from_softmax: bool) -> ClassBlock:
    """Return the ranking steps of `classes`. `from_softmax` is true for multiclass logits."""
    positives, negatives = _sort_by_label(batch, classes)
    levels = positives.keys
    tp, fp, fp_above = (
        sorted_keys.get_prefix_weight(torch.searchsorted(sorted_keys.keys, levels, right=with_ties))
        for sorted_keys, with_ties in ((positives, True), (negatives, True), (negatives, False))
    )

    def get_threshold_keys() -> ThresholdKeys:
        previous_key = negatives.get_prefix_max(torch.searchsorted(negatives.keys, levels))
        min_key = levels[:, :1].minimum(negatives.keys[:, :1])
        return reduce_threshold_keys(levels, previous_key, min_key, from_softmax, None)

    return ClassBlock(classes, levels, RankingSteps(tp, fp, fp_above, get_threshold_keys))


def _sort_by_label(batch: ScoreChunk, classes: slice) -> list[SortedKeys]:
    """Return the sorted keys of the positives and of the negatives, from one call to `sort`.

    In each result, the rows that do not have that label are replaced by +inf padding.
    """
    label_masks = torch.stack(
        [batch.get_label_mask(classes, positive).T for positive in (True, False)]
    )
    keys = batch.compute_sort_keys(classes, batch.key_dtype).T.where(label_masks, math.inf)
    # `SortedKeys` requires at least one +inf of padding, even if all rows have the same label.
    keys = pad(keys, (0, 1), value=math.inf).contiguous()
    weights = (
        None if batch.weights is None else batch.get_entry_weights(classes).T.where(label_masks, 0)
    )
    keys, cumulative_weights = sort_keys_with_weights(keys, weights)
    return list(
        map(
            SortedKeys,
            keys,
            label_masks.sum(2),
            [None, None] if cumulative_weights is None else cumulative_weights,
        )
    )


def _rank_in_chunks(batch: ScoreChunk) -> ExactRanking:
    """Return an `ExactRanking` of `batch`, in chunks of about `_SCORES_PER_BLOCK` scores."""
    row_count, class_count = batch.scores.shape
    rows_per_chunk = max(1, _SCORES_PER_BLOCK // class_count)
    return ExactRanking(
        [
            batch.slice_rows(slice(start, start + rows_per_chunk))
            for start in range(0, row_count, rows_per_chunk)
        ],
        None,
    )

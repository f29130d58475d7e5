"""Compute exact ranking steps: sort each class's positives, and count negatives against them.

The counts are additive over chunks of rows and over ranks, so only the positives' scores are
communicated.

An *entry* is one class's score in one row. Its sort *key* decreases as the score increases, and a
*level* is the key of a threshold (see `kernels.reference.ranking`). A *chunk* is a `ScoreChunk`,
which holds the scores, labels and weights of some rows. A *block* is a range of classes that are
counted together, and a *run* is a range of chunks whose negatives are sorted together.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial, reduce
from itertools import accumulate
from operator import add, attrgetter, neg
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.kernels.reference import ranking
from torch_clfmetrics.kernels.reference.ranking import LevelCounts, ScoreChunk, SortedKeys, SortJob
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.statistics.steps import (
    ALL,
    BLOCK_ELEMENTS,
    Ranking,
    RankingSteps,
    ThresholdKeys,
    get_class_index,
)


class ClassBlock(NamedTuple):
    """The ranking steps of a range of classes."""

    classes: slice
    levels: Array
    """(classes, levels): the sort key of each level."""
    steps: RankingSteps


# The number of scores per chunk of `iterate_small_chunks`. On a CPU, they fit in the cache.
_CPU_CHUNK_SCORES, _GPU_CHUNK_SCORES = 2**15, 2**22
# The dtype of the sort keys, by whether any chunk needs float64.
_KEY_DTYPES = {False: torch.float32, True: torch.float64}
_get_steps = attrgetter("steps")


def _return_chunk_unchanged(chunk: ScoreChunk) -> ScoreChunk:
    return chunk


class ExactRanking(Ranking):
    """The exact ranking of stored rows, over all ranks.

    Its methods run collectives, so every rank must call them in the same order, even with no rows.

    Args:
        stored_chunks: This rank's rows, as one or more chunks.
        ranks: The ranks that hold the other rows, or None.
        transform: Maps each stored chunk to the one to rank. It runs on every access, so that its
            results are not kept in memory.
        groups: The stored group and bucket indices of each chunk, if there are any.
        is_folded: Whether some rank's rows were folded into a histogram. See `score_histogram`.
    """

    def __init__(
        self,
        stored_chunks: Sequence[ScoreChunk],
        ranks: Ranks | None,
        transform: Callable[[ScoreChunk], ScoreChunk] = _return_chunk_unchanged,
        groups: Sequence[Tensor] = (),
        is_folded: bool = False,
    ) -> None:
        self._stored_chunks, self._ranks, self._transform = stored_chunks, ranks, transform
        self.groups, self.is_folded = groups, is_folded
        self.device = stored_chunks[0].scores.device
        self._from_softmax = stored_chunks[0].softmax_terms is not None
        self._sorting_backend = kernels.get_sorting_backend(self.device)
        self._pooled_rankings: dict[tuple[int, ...], ExactRanking] = {}

    @property
    def chunks(self) -> Iterator[ScoreChunk]:
        """The individual rows. A metric that reads them must track `Scores` that never fold."""
        if self.is_folded:
            raise ValueError(
                "This result needs each row's scores, but the 16-bit `preds` have been folded into "
                "a histogram per class. Evaluate the data again with `preds.float()`, or build the "
                "metric with `clustered=True`. Both keep every row."
            )
        return self.entry_chunks

    @property
    def entry_chunks(self) -> Iterator[ScoreChunk]:
        """Like `chunks`, but also after a fold. A chunk's row may then mix several input rows."""
        return map(self._transform, self._stored_chunks)

    @property
    def ranks(self) -> Ranks | None:
        return self._ranks

    def convert_keys_to_scores(self, keys: Array) -> Array:
        """Convert sort keys to the units of `preds`, or for multiclass logits to log-odds."""
        return ranking.convert_keys_to_log_odds(keys) if self._from_softmax else -keys

    def convert_logit_keys(self, keys: Array) -> Array:
        """Convert the sort keys of logits to float64 probabilities."""
        return self._sorting_backend.convert_keys_to_probabilities(keys, self._from_softmax)

    @property
    def is_weighted(self) -> bool:
        """Whether counts are floats, because some rank has weights or int32 would overflow."""
        return not xp.is_integer(next(iter(self.blocks)).tp)

    @property
    def blocks(self) -> Iterator[RankingSteps]:
        return map(_get_steps, self.get_class_blocks())

    def iterate_small_chunks(self) -> Iterator[ScoreChunk]:
        """Yield the rows in one or more chunks that are small enough to convert to float64."""
        scores_per_chunk = _CPU_CHUNK_SCORES if self.device.type == "cpu" else _GPU_CHUNK_SCORES
        for chunk in self.chunks:
            row_count, class_count = chunk.scores.shape
            rows_per_chunk = max(1, scores_per_chunk // class_count)
            for start in range(0, max(1, row_count), rows_per_chunk):
                yield chunk.slice_rows(slice(start, start + rows_per_chunk))

    def get_class_blocks(self) -> Iterable[ClassBlock]:
        """Return the blocks of all classes, in class order."""
        return self._all_blocks

    def pool_classes(self, classes: Sequence[int]) -> "ExactRanking":
        class_indices = tuple(classes)
        if class_indices not in self._pooled_rankings:
            flatten = partial(
                as_binary, classes=class_indices, reshape=lambda tensor: tensor.reshape(-1, 1)
            )
            self._pooled_rankings[class_indices] = type(self)(
                self._stored_chunks, self._ranks, flatten, is_folded=self.is_folded
            )
        return self._pooled_rankings[class_indices]

    def iterate_row_rankings(
        self, classes: Sequence[int]
    ) -> Iterator[tuple["ExactRanking", Tensor]]:
        """Rank the entries of `classes` within each of this rank's rows.

        Yields:
            For each chunk, a ranking whose "classes" are the chunk's rows, and each row's weight.
        """
        for chunk in filter(lambda chunk: len(chunk.labels), self.chunks):
            transposed = as_binary(chunk, classes, lambda tensor: tensor.T.contiguous())
            weights = transposed.get_entry_weights(ALL).where(transposed.labels >= 0, 0)
            yield type(self)([transposed], None), average_nonzero_weights(weights, 0)

    def compute_placements(self, chunk: ScoreChunk) -> Iterator[tuple[slice, Tensor]]:
        """Yield DeLong's placement values for `chunk`, one block of classes at a time.

        A positive's placement is the fraction of negatives below it, and a negative's is the
        fraction of positives above it. A tie counts half. The mean over the positives, or over the
        negatives, is the AUROC.

        Yields:
            The block's classes, and their (rows, classes) placement values.
        """
        for classes, levels, table in self._get_placement_tables():
            keys = chunk.compute_sort_keys(classes, levels.dtype).T.contiguous()
            indices = self._sorting_backend.find_levels(keys, levels)
            # `indices` holds 2 * level_index + is_tied. Convert it to the table's column, which is
            # 3 * level_index + is_tied + is_positive.
            indices.add_(indices >> 1).add_(chunk.get_label_mask(classes, True).T)
            yield classes, table.gather(1, indices).T

    def sum_over_ranks(self, local_values: Array) -> Array:
        """Return the sum of `local_values` over all ranks."""
        return local_values if self._ranks is None else self._ranks.all_reduce(local_values)

    def _get_placement_tables(self) -> Iterable[tuple[slice, Tensor, Tensor]]:
        """Return the result of `_create_placement_table` for each block."""
        return self._placement_tables

    @cached_property
    def _placement_tables(self) -> list[tuple[slice, Tensor, Tensor]]:
        return list(map(self._create_placement_table, self.get_class_blocks()))

    @xp.ignore_floating_point_errors
    def _create_placement_table(self, block: ClassBlock) -> tuple[slice, Tensor, Tensor]:
        """Return the block's classes, its levels, and three placement values per level.

        The values have shape (classes, 3 * levels). For each level, they are those of a negative
        that scores between this level and the previous one, a negative at it, and a positive at it.
        """
        tp, fp, fp_above = block.steps[:3]
        table = xp.empty((*tp.shape, 3), tp)
        recall = tp / xp.double(tp[:, -1:])
        table[:, :1, 0], table[:, 1:, 0] = 0 * recall[:, :1], recall[:, :-1]
        table[..., 1] = (table[..., 0] + recall) / 2
        table[..., 2] = 1 - (xp.double(fp) + fp_above) / (2 * xp.double(fp[:, -1:]))
        levels, table = (
            torch.as_tensor(array, device=self.device) for array in (block.levels, table)
        )
        return block.classes, levels.contiguous(), table.flatten(1)

    @cached_property
    def _all_blocks(self) -> list[ClassBlock]:
        is_single_chunk = self._ranks is None and len(self._stored_chunks) == 1
        if not (
            is_single_chunk
            and (
                counts := self._sorting_backend.count_small_chunk(
                    self._transform(self._stored_chunks[0])
                )
            )
        ):
            return self._count_in_runs()
        levels, tp, fp, fp_above, previous_key, min_key = counts
        get_threshold_keys = partial(
            reduce_threshold_keys, levels, previous_key, min_key, self._from_softmax, None
        )
        return [
            ClassBlock(
                slice(0, len(levels)), levels, RankingSteps(tp, fp, fp_above, get_threshold_keys)
            )
        ]

    def _count_in_runs(self) -> list[ClassBlock]:
        """Count all chunks of all ranks, by a `ChunkCounter` if possible or else in sorted runs."""
        has_float64_keys = any(chunk.key_dtype == torch.float64 for chunk in self._stored_chunks)
        is_weighted = any(chunk.weights is not None for chunk in self._stored_chunks)
        counter = self._create_counter()
        if counter and counter.supports(_KEY_DTYPES[has_float64_keys], is_weighted):
            local_positive_counts = counter.count_positives().tolist()
            row_counts = counter.row_counts
        else:
            chunk_positive_counts, row_counts = zip(
                *(
                    (self._sorting_backend.count_positives(chunk), len(chunk.labels))
                    for chunk in self.entry_chunks
                ),
                strict=True,
            )
            local_positive_counts = reduce(add, chunk_positive_counts).tolist()
        # The ranks must agree on the dtypes and on the blocks, so they exchange these numbers.
        header = [sum(row_counts), has_float64_keys, is_weighted]
        local_summary = np.array([*header, *local_positive_counts])
        rank_summaries = (
            local_summary[None] if self._ranks is None else self._ranks.all_gather(local_summary)
        )
        totals = rank_summaries.sum(0).tolist()
        total_row_count, has_float64_keys, is_weighted, *total_positive_counts = totals
        key_dtype = _KEY_DTYPES[bool(has_float64_keys)]
        # Without weights, counts are int32, unless the row count would overflow that dtype.
        use_float_counts = bool(is_weighted) or total_row_count >= 2**31
        blocks = []
        for classes in _split_classes(total_positive_counts):
            positive_counts = rank_summaries[:, len(header) :][:, classes]
            if counter and counter.supports(key_dtype, use_float_counts):
                keys = counter.gather_positive_keys(
                    classes, max(local_positive_counts[classes]) + 1, key_dtype
                )
                blocks.append(
                    self._search_levels(counter, classes, keys, positive_counts, use_float_counts)
                )
                continue
            max_positives = max(total_positive_counts[classes])
            class_count = classes.stop - classes.start
            # The first job sorts all positives, and each other job sorts one run of negatives.
            jobs = [
                SortJob(
                    self.entry_chunks, positive=True, capacity=max(local_positive_counts[classes])
                )
            ] + [
                SortJob(
                    map(self._transform, self._stored_chunks[run]),
                    positive=False,
                    capacity=sum(row_counts[run]),
                )
                for run in _split_chunks(
                    row_counts,
                    max(self._sorting_backend.SORT_RUN_LENGTH // class_count, 2 * max_positives),
                )
            ]
            sorted_runs = self._sorting_backend.run_sort_jobs(
                jobs, classes, key_dtype, use_float_counts
            )
            blocks.append(ClassBlock(classes, *self._count_levels(sorted_runs, positive_counts)))
        return blocks

    def _create_counter(self) -> Any:
        """Return the device's `ChunkCounter`, which needs no sort of the negatives, or None."""
        backend = kernels.get_search_backend(self.device)
        transform = None if self._transform is _return_chunk_unchanged else self._transform
        return backend and backend.ChunkCounter(self._stored_chunks, transform)

    def _search_levels(
        self,
        counter: Any,
        classes: slice,
        keys: Tensor,
        positive_counts: Array,
        use_float_counts: bool,
    ) -> ClassBlock:
        """Count one block of classes with a `ChunkCounter`.

        It runs the same collectives as `_count_levels`, which another rank may be using.

        Args:
            counter: The result of `_create_counter`.
            classes: The classes of the block.
            keys: The (classes, width) unsorted keys of this rank's positives, padded with at least
                one +inf.
            positive_counts: The (ranks, classes) number of positives.
            use_float_counts: Whether to count in float64 instead of int32.
        """
        ranks, from_softmax, true_positives = self._ranks, self._from_softmax, None
        if ranks is not None:
            keys = self._gather_keys(ranks, keys, positive_counts)
        if len(keys) > 1:  # Several classes need equally many levels, so duplicates are kept.
            levels = self._resize_keys(xp.sort(keys), positive_counts.sum(0).max())
        elif ranks is None and not use_float_counts:
            unique_keys, key_counts = keys.unique(return_counts=True)
            levels, true_positives = (
                unique_keys[None],
                key_counts.cumsum(0, dtype=torch.int32)[None],
            )
            true_positives[:, -1].sub_(1)  # Do not count the +inf padding as a positive.
        else:
            levels = keys.unique()[None]
        counts = counter.count_at_levels(classes, levels, use_float_counts, true_positives)
        tp, fp, fp_above = counts if ranks is None else ranks.all_reduce(torch.stack(counts))

        # Only curves and operating points need thresholds, so they are computed on demand, in a
        # separate pass over the scores.
        find_extremes = cache(partial(counter.find_negative_extremes, classes, levels))

        def get_threshold_keys() -> ThresholdKeys:
            previous_key, min_key = find_extremes()
            return reduce_threshold_keys(levels, previous_key, min_key, from_softmax, ranks)

        return ClassBlock(classes, levels, RankingSteps(tp, fp, fp_above, get_threshold_keys))

    def _gather_keys(self, ranks: Ranks, keys: Array, positive_counts: Array) -> Array:
        """Return the keys of all ranks' positives, unsorted and padded with +inf."""
        gathered = ranks.all_gather(self._resize_keys(keys, positive_counts.max()))
        return gathered.swapaxes(0, 1).reshape(len(keys), -1)

    def _count_levels(
        self, sorted_runs: Iterator[SortedKeys], positive_counts: Array
    ) -> tuple[Array, RankingSteps]:
        """Count the sorted keys of one block of classes against the positives' levels.

        Args:
            sorted_runs: The positives, followed by each run of negatives.
            positive_counts: The (ranks, classes) number of positives.

        Returns:
            The levels and their steps.
        """
        backend, ranks, positives = self._sorting_backend, self._ranks, next(sorted_runs)
        levels, use_float_counts = positives.keys, positives.cumulative_weights is not None
        if ranks is not None:
            levels = xp.sort(self._gather_keys(ranks, levels, positive_counts))
        if len(levels) == 1:  # Only a block of a single class can drop its duplicate levels.
            unique_keys, end_indices = backend.find_unique_keys(levels[0])
            levels = unique_keys[None]
        else:
            levels = self._resize_keys(levels, positive_counts.sum(0).max())
        # The first axis holds `tp`, `fp` and `fp_above`.
        counts = backend.create_filled_array(
            (3, *levels.shape), 0, "float64" if use_float_counts else "int32", levels
        )
        # Without weights, the index after a key's last occurrence is the number of positives at or
        # above that level.
        if len(levels) == 1 and ranks is None and not use_float_counts:
            counts[0, 0], counts[0, 0, -1] = end_indices, positives.lengths[0]
        else:
            backend.accumulate_level_counts(positives, levels, LevelCounts(counts[0]))
        del positives
        previous_key, min_key = (
            backend.create_filled_array(levels.shape, -math.inf, None, levels),
            levels[:, :1],
        )
        for negatives in sorted_runs:
            backend.accumulate_level_counts(
                negatives, levels, LevelCounts(counts[1], counts[2], previous_key)
            )
            min_key = xp.minimum(min_key, negatives.keys[:, :1])
        # Do not capture `self`: a cycle would keep the arrays until the next garbage collection.
        get_threshold_keys = partial(
            reduce_threshold_keys, levels, previous_key, min_key, self._from_softmax, ranks
        )
        tp, fp, fp_above = self.sum_over_ranks(counts)
        return levels, RankingSteps(tp, fp, fp_above, get_threshold_keys)

    def _resize_keys(self, keys: Array, max_length: int) -> Array:
        """Pad `keys`, or truncate their padding, to `max_length` entries followed by one +inf."""
        resized = self._sorting_backend.create_filled_array(
            (len(keys), int(max_length) + 1), math.inf, None, keys
        )
        kept_keys = keys[:, :max_length]
        resized[:, : kept_keys.shape[1]] = kept_keys
        return resized


def reduce_threshold_keys(
    levels: Array, previous_key: Array, min_key: Array, from_softmax: bool, ranks: Ranks | None
) -> ThresholdKeys:
    """Reduce this rank's threshold keys over all ranks.

    `levels`, `previous_key` and `min_key` are this rank's fields of a `ThresholdKeys`.
    `from_softmax` is whether the keys are those of multiclass logits.
    """
    if ranks is not None:
        maxima = ranks.all_reduce(xp.concatenate([previous_key, -min_key]), maximum=True)
        previous_key, min_key = maxima[:, :-1], -maxima[:, -1:]
    return ThresholdKeys(
        levels, previous_key, min_key, ranking.convert_keys_to_log_odds if from_softmax else neg
    )


def as_binary(
    chunk: ScoreChunk, classes: Sequence[int], reshape: Callable[[Tensor], Tensor]
) -> ScoreChunk:
    """Convert the entries of `classes` to one-vs-rest binary tasks.

    Args:
        chunk: The rows, with binary labels or class indices.
        classes: The classes to keep.
        reshape: Rearranges a (rows, classes) tensor so that each column is one binary task.

    Returns:
        A chunk whose scores, binary labels and any weights have the shape that `reshape` gives.
    """
    scores, labels, weights, softmax_terms = chunk
    class_index = ALL if len(classes) == scores.shape[1] else get_class_index(classes, scores)
    if softmax_terms is not None:
        scores = -chunk.compute_sort_keys(ALL, torch.float64)
    if labels.shape != scores.shape:
        labels = chunk.get_binary_labels(ALL)
    if weights is not None:
        weights = reshape(weights.expand_as(scores)[:, class_index])
    return ScoreChunk(reshape(scores[:, class_index]), reshape(labels[:, class_index]), weights)


def _split_classes(positive_counts: Sequence[int]) -> Iterator[slice]:
    """Yield ranges of classes whose levels, padded to equal length, fit in `BLOCK_ELEMENTS`.

    `positive_counts` holds each class's number of positives. A range has at least one class.
    """
    start = max_length = 0
    all_classes_fit = len(positive_counts) * max(positive_counts) <= BLOCK_ELEMENTS
    for index, positive_count in enumerate(() if all_classes_fit else positive_counts):
        max_length = max(max_length, positive_count)
        if (index + 1 - start) * max_length > BLOCK_ELEMENTS and index > start:
            yield slice(start, index)
            start, max_length = index, positive_count
    yield slice(start, len(positive_counts))


def _split_chunks(row_counts: Sequence[int], target_row_count: int) -> Iterator[slice]:
    """Yield ranges of chunks that have about `target_row_count` rows each."""
    total_row_count, start = sum(row_counts), 0
    rows_per_run = total_row_count / max(1, round(total_row_count / max(1, target_row_count)))
    for index, cumulative_rows in enumerate(accumulate(row_counts[:-1]), start=1):
        if (
            cumulative_rows < total_row_count
            and cumulative_rows // rows_per_run
            > (cumulative_rows - row_counts[index - 1]) // rows_per_run
        ):
            yield slice(start, index)
            start = index
    yield slice(start, None)

"""The counts at every distinct score. An `ExactRanking` has them only at the positives' scores.

The module `exact` defines the terms entry, sort key, level and block.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import add

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.kernels.reference.ranking import KeyCounts, ScoreChunk, SortJob
from torch_clfmetrics.statistics.exact import ExactRanking

# The number of scores sorted at a time, unless one class has more.
_SCORES_PER_BLOCK = 2**22


def iterate_full_curves(ranking: ExactRanking) -> Iterator[KeyCounts]:
    """Yield each class's counts at every distinct score of all ranks, by decreasing score."""
    if ranking.ranks is None:
        yield from _count_chunks(list(ranking.entry_chunks))
        return
    # The ranks have agreed on the blocks, on the dtype of the levels and on `is_weighted`.
    for classes, levels, _ in ranking.get_class_blocks():
        key_dtype = xp.as_tensor(levels).dtype
        yield from _count_chunks([_gather_entries(ranking, ranking.ranks, classes, key_dtype)])


def _count_chunks(chunks: Sequence[ScoreChunk]) -> Iterator[KeyCounts]:
    """Sort each class's positives and negatives separately, and yield the counts of their merge."""
    backend = kernels.get_sorting_backend(chunks[0].scores.device)
    if len(chunks) == 1 and (sorted_keys := backend.sort_small_chunk(chunks[0])):
        yield from backend.count_at_distinct_keys(*sorted_keys)
        return
    key_dtype = reduce(torch.promote_types, (chunk.key_dtype for chunk in chunks))
    is_weighted = any(chunk.weights is not None for chunk in chunks)
    row_count = sum(len(chunk.labels) for chunk in chunks)
    positive_counts = reduce(add, map(backend.count_positives, chunks)).tolist()
    class_count = len(positive_counts)
    classes_per_block = max(1, _SCORES_PER_BLOCK // max(1, row_count))
    for start in range(0, class_count, classes_per_block):
        classes = slice(start, min(start + classes_per_block, class_count))
        jobs = [
            SortJob(chunks, positive=True, capacity=max(positive_counts[classes])),
            SortJob(chunks, positive=False, capacity=row_count - min(positive_counts[classes])),
        ]
        positives, negatives = backend.run_sort_jobs(jobs, classes, key_dtype, is_weighted)
        yield from backend.count_at_distinct_keys(positives, negatives)


def _gather_entries(
    ranking: ExactRanking, ranks: Ranks, classes: slice, key_dtype: torch.dtype
) -> ScoreChunk:
    """Return all ranks' entries of `classes` as one multilabel chunk with the same sort keys."""
    chunks = list(ranking.entry_chunks)

    def gather_rows(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat(ranks.all_gather_ragged(torch.cat(list(tensors))))

    scores = gather_rows(-chunk.compute_sort_keys(classes, key_dtype) for chunk in chunks)
    labels = gather_rows(chunk.get_binary_labels(classes) for chunk in chunks)
    if not ranking.is_weighted:
        return ScoreChunk(scores, labels, None)
    weights = gather_rows(chunk.get_entry_weights(classes) for chunk in chunks)
    return ScoreChunk(scores, labels, weights)

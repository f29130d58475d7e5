"""The interface of this package: count stored positives and negatives, with verified kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from torch_clfmetrics.kernels.cuda.ranking import counting
from torch_clfmetrics.kernels.cuda.ranking.chunk_sets import ChunkFormat, ChunkSet, group_chunks
from torch_clfmetrics.kernels.cuda.ranking.verification import verify_counting
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk


class ChunkCounter:
    """Runs the functions of `counting`, which document the results, on one rank's chunks.

    Args:
        stored_chunks: The chunks of stored rows, of which there must be at least one.
        transform: Maps a stored chunk to the one to count. Its results are not kept in memory.

    Attributes:
        row_counts: The number of rows in each chunk after `transform`.
    """

    def __init__(
        self,
        stored_chunks: Sequence[ScoreChunk],
        transform: Callable[[ScoreChunk], ScoreChunk] | None,
    ) -> None:
        self._stored_chunks, self._transform = stored_chunks, transform
        self._device = stored_chunks[0].scores.device
        self._stored_chunk_sets = list(group_chunks(stored_chunks)) if transform is None else []
        self._formats: set[ChunkFormat] = set()
        self.row_counts: list[int] = []
        for chunk in stored_chunks if transform is None else map(transform, stored_chunks):
            self.row_counts.append(chunk.scores.shape[0])
            if chunk.scores.numel():
                self._formats.add(ChunkFormat.from_chunk(chunk))
        self._row_count = sum(self.row_counts)

    def supports(self, key_dtype: torch.dtype, weighted: bool) -> bool:
        """Return whether the kernels can count these chunks, and match the reference.

        Args:
            key_dtype: The dtype of the sort keys.
            weighted: Whether the kernels must sum weights, instead of counting rows.
        """
        if weighted and torch.are_deterministic_algorithms_enabled():
            return False  # The order of float atomics changes their sum.
        return self._row_count > 0 and all(
            verify_counting(chunk_format, key_dtype, weighted, self._device)
            for chunk_format in self._formats
        )

    def count_positives(self) -> Tensor:
        class_count = next(iter(self._formats)).class_count
        return counting.count_positives(self._iterate_chunk_sets(), class_count, self._device)

    def gather_positive_keys(self, classes: slice, width: int, dtype: torch.dtype) -> Tensor:
        chunk_sets = self._iterate_chunk_sets()
        return counting.gather_positive_keys(chunk_sets, classes, width, dtype, self._device)

    def count_at_levels(
        self, classes: slice, levels: Tensor, weighted: bool, true_positives: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return counting.count_at_levels(
            self._iterate_chunk_sets(), classes, levels, self._row_count, weighted, true_positives
        )

    def find_negative_extremes(self, classes: slice, levels: Tensor) -> tuple[Tensor, Tensor]:
        chunk_sets = self._iterate_chunk_sets()
        return counting.find_negative_extremes(chunk_sets, classes, levels, self._row_count)

    def _iterate_chunk_sets(self) -> Iterable[ChunkSet]:
        if self._transform is None:
            return self._stored_chunk_sets
        return group_chunks(map(self._transform, self._stored_chunks))

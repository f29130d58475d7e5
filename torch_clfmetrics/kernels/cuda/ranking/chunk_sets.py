"""Group stored chunks by `ChunkFormat`, so that one launch reads many without copying them.

A *chunk* is a `ScoreChunk` of consecutive stored rows. A *program* is Triton's name for a thread
block, and a *tile* is the block of rows and classes that it loads at once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torch_clfmetrics.kernels.cuda.compiler import compile_kernel, count_resident_programs
from torch_clfmetrics.kernels.cuda.config import to_triton_dtype
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk

THREAD_COUNT = 128
_SCORES_PER_THREAD = 4
_SCORES_PER_TILE = _SCORES_PER_THREAD * THREAD_COUNT
_MAX_TILE_COLUMNS = 32
# `group_chunks` yields its pending sets once they hold this many scores, which bounds the memory of
# chunks that are generated on demand.
_PENDING_SCORE_THRESHOLD = 2**27
# Launch this many times the number of programs that run concurrently, to balance the load of chunks
# of unequal size.
_WAVE_COUNT = 4


class ChunkFormat(NamedTuple):
    """What the chunks of a set have in common."""

    score_dtype: torch.dtype
    label_dtype: torch.dtype
    weight_dtype: torch.dtype | None
    class_count: int
    has_row_labels: bool
    """Whether each row has one class label, instead of a binary label per class."""
    has_row_weights: bool
    """Whether each row has one weight, instead of a weight per class or none."""
    has_softmax: bool
    """Whether the scores are multiclass logits, for which the chunks have `softmax_terms`."""

    @classmethod
    def from_chunk(cls, chunk: ScoreChunk) -> "ChunkFormat":
        scores, labels, weights, softmax_terms = chunk
        class_count = scores.shape[1]
        return cls(
            scores.dtype,
            labels.dtype,
            None if weights is None else weights.dtype,
            class_count,
            labels.shape[1] != class_count,
            weights is not None and weights.shape[1] == 1,
            softmax_terms is not None,
        )

    @property
    def tile_column_count(self) -> int:
        return min(_MAX_TILE_COLUMNS, int(next_power_of_2(self.class_count)))


@dataclass(frozen=True)
class RankingConfig:
    """The `constexpr` argument of the ranking kernels. The class count is passed at run time."""

    score_dtype: Any
    label_dtype: Any
    weight_dtype: Any
    key_dtype: Any
    """The dtype of the sort keys, which decrease as the scores increase."""
    count_dtype: Any
    """The dtype of the counts or summed weights."""
    has_row_labels: bool
    has_row_weights: bool
    has_softmax: bool
    tile_row_count: int
    tile_column_count: int


class ChunkSet:
    """Chunks of contiguous tensors, of one format, on one device."""

    def __init__(self, chunk_format: ChunkFormat, chunks: list[ScoreChunk]) -> None:
        self.format, self.chunks = chunk_format, chunks
        self.device = chunks[0].scores.device
        self.row_counts = [chunk.scores.shape[0] for chunk in chunks]

    def launch(
        self,
        kernel: Any,
        classes: slice,
        *arguments: Tensor | int,
        key_dtype: torch.dtype = torch.float32,
        count_dtype: torch.dtype = torch.int32,
    ) -> None:
        """Run a kernel on some classes of all chunks.

        Args:
            kernel: A `triton.jit` function with the parameters (chunks, arguments, config).
            classes: A slice with a start and a stop.
            arguments: Tensors, which are passed by address, and integers.
            key_dtype: The dtype of the sort keys, if the kernel computes any.
            count_dtype: The dtype of the counts or summed weights, if the kernel adds any.
        """
        chunk_format, device = self.format, self.device
        config = RankingConfig(
            to_triton_dtype(chunk_format.score_dtype),
            to_triton_dtype(chunk_format.label_dtype),
            chunk_format.weight_dtype and to_triton_dtype(chunk_format.weight_dtype),
            to_triton_dtype(key_dtype),
            to_triton_dtype(count_dtype),
            chunk_format.has_row_labels,
            chunk_format.has_row_weights,
            chunk_format.has_softmax,
            _SCORES_PER_TILE // chunk_format.tile_column_count,
            chunk_format.tile_column_count,
        )
        # The first parameter has the five fields of `tiles.Chunks`.
        signature = (("i64",) * 5, ("i64",) * len(arguments), "constexpr")
        compiled_kernel = compile_kernel(kernel, signature, config, THREAD_COUNT, device)

        selected_class_count = classes.stop - classes.start
        column_block_count = len(self.chunks) * cdiv(selected_class_count, config.tile_column_count)
        max_split_count = cdiv(max(self.row_counts), config.tile_row_count)
        program_count = _WAVE_COUNT * count_resident_programs(compiled_kernel, device)
        # The tiles of each chunk's rows are distributed over `split_count` programs.
        split_count = min(max_split_count, cdiv(program_count, column_block_count))
        descriptors_address = self._descriptors.data_ptr()
        chunks_argument = (
            descriptors_address,
            chunk_format.class_count,
            classes.start,
            selected_class_count,
            split_count,
        )
        integer_arguments = tuple(
            argument.data_ptr() if isinstance(argument, Tensor) else argument
            for argument in arguments
        )
        with torch.cuda.device(device):
            compiled_kernel[column_block_count * split_count, 1, 1](
                chunks_argument, integer_arguments, config
            )

    @cached_property
    def _descriptors(self) -> Tensor:
        """Shape (chunks, 5): the addresses of each chunk's four tensors, and its row count."""
        descriptors = [
            [*[0 if tensor is None else tensor.data_ptr() for tensor in chunk], row_count]
            for chunk, row_count in zip(self.chunks, self.row_counts, strict=True)
        ]
        return torch.from_numpy(np.array(descriptors, np.int64)).to(self.device, non_blocking=True)


def group_chunks(chunks: Iterable[ScoreChunk]) -> Iterator[ChunkSet]:
    """Yield all nonempty chunks, in sets of equal format."""
    pending_chunks: dict[ChunkFormat, list[ScoreChunk]] = {}
    pending_score_count = 0
    for chunk in chunks:
        if chunk.scores.numel():
            contiguous_tensors = [
                None if tensor is None else tensor.contiguous() for tensor in chunk
            ]
            pending_chunks.setdefault(ChunkFormat.from_chunk(chunk), []).append(
                ScoreChunk._make(contiguous_tensors)
            )
            pending_score_count += chunk.scores.numel()
        if pending_score_count >= _PENDING_SCORE_THRESHOLD:
            yield from map(ChunkSet, pending_chunks, pending_chunks.values())
            pending_chunks, pending_score_count = {}, 0
    yield from map(ChunkSet, pending_chunks, pending_chunks.values())

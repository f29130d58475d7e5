"""Rank many groups after one sort.

Groups of similar size are padded to equal length and ranked together, with one column for each
class of each group. In this module, a *batch* is such a set of groups.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.statistics.exact import ExactRanking, as_binary
from torch_clfmetrics.statistics.steps import ALL, Ranking, RankingSteps

# The number of scores ranked at a time. On a CPU, they fit in the cache.
_CPU_CHUNK_SCORES, _GPU_CHUNK_SCORES = 2**17, 2**22
# Groups share a batch if their sizes differ by less than this factor, which bounds the padding.
_SIZE_RATIO = 1.25


class GroupRanking(Ranking):
    """The rankings of all groups. Formula values have the groups on the second-to-last axis.

    Args:
        group_batches: One array of group indices per batch, in the order of `blocks`.
        class_count: The number of classes per group.
    """

    def __init__(self, group_batches: list[Array], class_count: int) -> None:
        self.group_batches, self.class_count = group_batches, class_count

    def map_classes(self, formula: Callable[[RankingSteps], Array]) -> Array:
        values, order = super().map_classes(formula), np.concat(self.group_batches)
        values = values.reshape(*values.shape[:-1], len(order), self.class_count)
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return values[..., xp.convert_like(inverse_order, values), :]

    @abstractmethod
    def select_group(self, group: int) -> ExactRanking:
        """Return the ranking of only the group at index `group`."""

    @abstractmethod
    def compute_group_weights(self) -> Array:
        """Return each group's row count, or its total weight."""


def batch_groups_by_size(sizes: Array, max_rows: int) -> list[Array]:
    """Split the groups into batches, each of which holds groups of similar size.

    Args:
        sizes: The number of rows that each group takes in a batch, before padding.
        max_rows: The maximum row count of a batch after padding, unless it holds a single group.

    Returns:
        One array of group indices per batch.
    """
    size_bins, group_batches = (np.log1p(sizes) / np.log(_SIZE_RATIO)).astype(np.uint8), []
    for size_bin in np.flatnonzero(np.bincount(size_bins)):
        groups = np.flatnonzero(size_bins == size_bin)
        groups_per_batch = max(1, max_rows // (sizes[groups].max() + 1))
        group_batches += [
            groups[start : start + groups_per_batch]
            for start in range(0, len(groups), groups_per_batch)
        ]
    return group_batches


class BatchedGroupRanking(GroupRanking):
    """A group ranking for any task, on any device.

    Args:
        rows: The rows of all ranks, sorted by group.
        row_counts: A NumPy array with each group's row count.
        pooled_classes: The classes whose entries are pooled into one ranking, if any.
    """

    def __init__(
        self, rows: ScoreChunk, row_counts: Array, pooled_classes: Sequence[int] = ()
    ) -> None:
        max_scores = _CPU_CHUNK_SCORES if rows.scores.is_cpu else _GPU_CHUNK_SCORES
        class_count = rows.scores.shape[1]
        super().__init__(
            batch_groups_by_size(row_counts, max_scores // class_count),
            1 if pooled_classes else class_count,
        )
        self._rows, self._row_counts, self._pooled_classes = rows, row_counts, pooled_classes
        self._row_starts = row_counts.cumsum() - row_counts
        self._pooled_rankings: dict[tuple[int, ...], BatchedGroupRanking] = {}

    @cached_property
    def blocks(self) -> list[RankingSteps]:
        return [steps for groups in self.group_batches for steps in self._rank_batch(groups).blocks]

    def pool_classes(self, classes: Sequence[int]) -> Ranking:
        key = tuple(classes)
        if key not in self._pooled_rankings:
            self._pooled_rankings[key] = BatchedGroupRanking(self._rows, self._row_counts, key)
        return self._pooled_rankings[key]

    def select_group(self, group: int) -> ExactRanking:
        start = int(self._row_starts[group])
        return ExactRanking(
            [self._rows.slice_rows(slice(start, start + int(self._row_counts[group])))], None
        )

    def compute_group_weights(self) -> Array:
        rows = self._rows
        if rows.weights is None:
            return xp.double(self._row_counts)
        entry_weights = rows.get_entry_weights(ALL).where(rows.labels >= 0, 0)
        row_groups = np.arange(len(self._row_counts)).repeat(self._row_counts)
        return np.bincount(
            row_groups,
            xp.to_numpy(average_nonzero_weights(entry_weights, 1)),
            len(self._row_counts),
        )

    def _rank_batch(self, groups: Array) -> ExactRanking:
        """Rank the classes of `groups` as binary tasks, padding each group to the largest."""
        starts, row_counts = self._row_starts[groups], self._row_counts[groups]
        row_indices = np.arange(row_counts.max())[:, None]
        source_rows, is_padding = (
            xp.convert_like(array.reshape(-1), self._rows.scores)
            for array in (
                (starts + row_indices).clip(max=len(self._rows.scores) - 1),
                row_indices >= row_counts,
            )
        )
        chunk = ScoreChunk._make(
            tensor if tensor is None else take_rows(tensor, source_rows) for tensor in self._rows
        )
        chunk.labels.masked_fill_(is_padding[:, None], -1)  # A label of -1 excludes the row.
        classes = self._pooled_classes or range(self.class_count)
        reshape = partial(
            _to_pooled_columns if self._pooled_classes else _to_columns,
            len(row_indices),
            len(groups),
        )
        binary_chunk = as_binary(chunk, classes, reshape)
        return ExactRanking([chunk], None, lambda _: binary_chunk)


def _to_columns(row_count: int, group_count: int, tensor: Tensor) -> Tensor:
    """Reshape (rows * groups, classes) to (rows, groups * classes)."""
    return tensor.reshape(row_count, group_count * tensor.shape[1]).contiguous()


def _to_pooled_columns(row_count: int, group_count: int, tensor: Tensor) -> Tensor:
    """Rearrange (rows * groups, classes) to (rows * classes, groups)."""
    class_count = tensor.shape[1]
    return (
        tensor.reshape(row_count, group_count, class_count)
        .mT.reshape(row_count * class_count, group_count)
        .contiguous()
    )


def take_rows(tensor: Tensor, row_indices: Tensor) -> Tensor:
    """Select rows. torch indexes a vector several times faster than a one-column matrix."""
    if tensor.shape[1] > 1:
        return tensor.index_select(0, row_indices)
    return tensor[:, 0].index_select(0, row_indices)[:, None]


def sort_ids(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted int64 `ids` and their original indices, as `torch.sort` does.

    On a CPU, NumPy is faster, especially if each index can be packed into the low bits of its id.
    """
    if not ids.is_cpu or not len(ids):
        return ids.sort()
    values, index_bits = ids.numpy(), len(ids).bit_length()
    min_id = int(values.min())
    if (int(values.max()) - min_id).bit_length() + index_bits > 63:
        # An id and its index do not fit in one int64.
        order = values.argsort()
        return torch.from_numpy(values.take(order)), torch.from_numpy(order)
    packed, order = values - min_id, np.arange(len(ids))
    packed <<= index_bits
    packed |= order
    packed.sort()
    np.bitwise_and(packed, 2**index_bits - 1, order)
    packed >>= index_bits
    packed += min_id
    return torch.from_numpy(packed), torch.from_numpy(order)

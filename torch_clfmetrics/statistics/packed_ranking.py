"""A fast path for ranking many groups: unweighted binary float32 rows on the CPU.

A *packed row* is one int64 that holds a row's group index, sort key and label, so that one sort
orders the rows by group and by decreasing score. `kernels.cpu.packed_rows` defines its bits.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.compilation import import_kernel_module
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.kernels.threads import run_in_parallel
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.group_ranking import GroupRanking, batch_groups_by_size
from torch_clfmetrics.statistics.score_histogram import GROUPS_FIELD, Record
from torch_clfmetrics.statistics.steps import Ranking, RankingSteps, ThresholdKeys

# The number of levels per block, so that a formula's temporaries stay in the cache.
_LEVELS_PER_BLOCK = 2**15
# The maximum row count. Counts are int32, and with more rows the hash table of ids would have slot
# indices that exceed the bits of a packed row's group index.
_MAX_ROWS = 2**29
# Fewer rows than this are sorted by one thread.
_MIN_PARALLEL_ROWS = 2**16
# An empty output makes the kernel `count_steps` skip the threshold keys.
_NO_KEYS = np.empty((0, 0, 0), np.float32)


class PackedRanking(GroupRanking):
    """A group ranking over packed rows.

    Args:
        kernel_module: The module `kernels.cpu.packed_rows`.
        packed_rows: The sorted packed rows.
        row_starts: The index of each group's first row.
        row_counts: Each group's row count.
        positive_counts: Each group's number of positives.
    """

    def __init__(
        self,
        kernel_module: ModuleType,
        packed_rows: Array,
        row_starts: Array,
        row_counts: Array,
        positive_counts: Array,
    ) -> None:
        # A group has one level per positive, so its number of positives determines its padding.
        super().__init__(batch_groups_by_size(positive_counts, _LEVELS_PER_BLOCK), 1)
        self._kernel_module, self._packed_rows = kernel_module, packed_rows
        self._row_starts, self._row_counts, self._positive_counts = (
            row_starts,
            row_counts,
            positive_counts,
        )

    def pool_classes(self, classes: Sequence[int]) -> Ranking:
        return self

    def select_group(self, group: int) -> ExactRanking:
        rows = self._packed_rows[self._row_starts[group] :][: self._row_counts[group]]
        scores, labels = np.empty(len(rows), np.float32), np.empty(len(rows), np.int8)
        self._kernel_module.unpack_rows(rows, scores, labels)
        chunk = ScoreChunk(
            torch.from_numpy(scores[:, None]), torch.from_numpy(labels[:, None]), None
        )
        return ExactRanking([chunk], None)

    def compute_group_weights(self) -> Array:
        return self._row_counts.astype(np.float64)

    @cached_property
    def blocks(self) -> list[RankingSteps]:
        return run_in_parallel(
            [partial(self._count_steps, groups) for groups in self.group_batches]
        )

    def _count_steps(self, groups: Array) -> RankingSteps:
        row_arguments = (self._packed_rows, self._row_starts[groups], self._row_counts[groups])
        count_steps = partial(self._kernel_module.count_steps, *row_arguments)
        shape = (len(groups), self._positive_counts[groups].max() + 1)
        # NumPy is slow on short inner loops, so make the longer axis contiguous.
        counts = np.empty((3, *sorted(shape)), np.int32)
        counts = counts.swapaxes(1, 2) if shape[0] > shape[1] else counts
        count_steps(counts, _NO_KEYS)
        tp, fp, fp_above = counts
        return RankingSteps(tp, fp, fp_above, partial(_compute_threshold_keys, count_steps, counts))


def _compute_threshold_keys(count_steps: "partial[None]", counts: Array) -> ThresholdKeys:
    """Run `count_steps` again, now with an output for the keys in the shape of `counts`."""
    keys = np.empty(counts.shape, np.float32)
    count_steps(np.empty_like(counts), keys)
    return ThresholdKeys(levels=keys[0], previous_key=keys[1], min_key=keys[2, :, :1])


def rank_packed(
    task: Task, records: Sequence[Record]
) -> tuple[Tensor | None, PackedRanking] | None:
    """Rank `records` on the fast path.

    Returns:
        The group ids (None if the task has `num_groups`) and the ranking, or None if the rows
        cannot be packed.
    """
    row_count = sum(len(labels) for labels, *_ in records)
    can_pack = all(
        scores.is_cpu and scores.itemsize <= 4 and not len(weights)
        for _, weights, _, scores in records
    )
    if not (task.kind == "binary" and can_pack and 0 < row_count <= _MAX_ROWS):
        return None
    if (kernel_module := import_kernel_module("cpu.packed_rows")) is None:
        return None
    packed_rows, min_id, ids_by_index = _pack_records(kernel_module, task, records, row_count)
    if not len(packed_rows):
        return None
    _sort_in_parallel(packed_rows)
    # There is at most one group per row, and only the pages that are written use memory.
    group_ends = np.empty((len(packed_rows), 3), np.int64)
    group_indices, ends, cumulative_positives = group_ends[
        : kernel_module.find_groups(packed_rows, group_ends)
    ].T
    row_counts, positive_counts = np.diff(ends, prepend=0), np.diff(cumulative_positives, prepend=0)
    # `group_layout` stacks `row_starts`, `row_counts` and `positive_counts` for `PackedRanking`.
    group_layout, ids = np.stack([ends - row_counts, row_counts, positive_counts]), None
    if task.num_groups:
        group_layout, nonempty_layout = np.zeros((3, task.num_groups), np.int64), group_layout
        group_layout[:, group_indices] = nonempty_layout
    elif ids_by_index is None:
        ids = torch.from_numpy(group_indices + min_id)
    else:
        order = ids_by_index[group_indices].argsort()
        ids = torch.from_numpy(ids_by_index[group_indices[order]])
        group_layout = group_layout.take(order, 1)
    return ids, PackedRanking(kernel_module, packed_rows, *group_layout)


def _sort_in_parallel(rows: Array) -> None:
    """Sort in place. Partitioning at medians is cheap, and threads then sort the parts."""
    parts = [rows]
    while 2 * len(parts) <= torch.get_num_threads() and len(parts[0]) >= _MIN_PARALLEL_ROWS:
        run_in_parallel([partial(part.partition, len(part) // 2) for part in parts])
        parts = [half for part in parts for half in np.split(part, [len(part) // 2])]
    run_in_parallel([part.sort for part in parts])


def _pack_records(
    kernel_module: ModuleType, task: Task, records: Sequence[Record], row_count: int
) -> tuple[Array, int, Array]:
    """Pack the rows that are not excluded.

    Returns:
        The packed rows, the id of group index 0, and a table from group index to id. That table is
        None unless the ids span too wide a range to be used as indices.
    """
    groups = [record[GROUPS_FIELD].long().numpy()[:, 0] for record in records]
    min_id, ids_by_index, is_occupied = 0, None, None
    if task.has_group_ids:
        min_id = min(int(ids.min()) for ids in groups)
        max_id = max(int(ids.max()) for ids in groups)
        if max_id - min_id >= kernel_module.GROUP_INDEX_LIMIT:
            # Hash the ids to indices. The table is at most two thirds full, even if all ids differ.
            slot_count = 1 << (row_count + row_count // 2).bit_length()
            min_id = 0
            ids_by_index = np.zeros(slot_count, np.int64)
            is_occupied = np.zeros(slot_count, bool)
    packed_rows, packed_count = np.empty(row_count, np.int64), 0
    for (labels, _, _, scores), group_indices in zip(records, groups, strict=True):
        if ids_by_index is not None:
            kernel_module.hash_ids(
                group_indices,
                ids_by_index,
                is_occupied,
                group_indices := np.empty_like(group_indices),
            )
        elif task.clustered:
            group_indices = group_indices // task.bucket_count
        columns = (tensor.numpy()[:, 0] for tensor in (scores.float(), labels))
        packed_count += kernel_module.pack_rows(
            group_indices, min_id, *columns, packed_rows[packed_count:]
        )
    return packed_rows[:packed_count], min_id, ids_by_index

"""Store every score once, in its original dtype, for exact ranking."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.kernels.execution_plan import BatchContext, ExecutionPlan
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType, get_label_dtype
from torch_clfmetrics.statistics import score_histogram
from torch_clfmetrics.statistics.base import ConcatenatedStatistic, ReadScope
from torch_clfmetrics.statistics.batch_ranking import rank_batch
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.pending_rows import EMPTY_FIELD, RowCopier
from torch_clfmetrics.statistics.score_histogram import (
    FIELD_COUNT,
    FOLDABLE_DTYPES,
    GROUPS_FIELD,
    LABELS_FIELD,
    SCORES_FIELD,
    WEIGHTS_FIELD,
    Record,
    is_histogram,
    to_chunk,
)
from torch_clfmetrics.statistics.steps import ALL
from torch_clfmetrics.statistics.store import Store

# Records with fewer than `_SMALL_RECORD_SCORES` scores are concatenated. For ranking, records are
# split into chunks of at most `_SCORES_PER_CHUNK` scores.
_SMALL_RECORD_SCORES, _SCORES_PER_CHUNK = 2**15, 2**22
# Small records are concatenated until they have this many times `_SMALL_RECORD_SCORES` scores.
_JOINED_SIZE_FACTOR = 16
# A record keeps its excluded rows if more than this fraction of its rows is included.
_MAX_INCLUDED_FRACTION = 0.75
# The bit flags of `get_store_flags`. `_DTYPE_FLAGS` assigns a further bit to each foldable dtype.
_HAS_HISTOGRAM, _HAS_UNFOLDABLE_SCORES = 1, 2
_DTYPE_FLAGS = {dtype: 4 << index for index, dtype in enumerate(FOLDABLE_DTYPES)}


@dataclasses.dataclass(frozen=True)
class Scores(ConcatenatedStatistic[list[ExactRanking]]):
    """The rows themselves, read as one ranking per model.

    The store is a flat list of records. A record consists of 2-D tensors that share their first
    axis: labels, weights, groups, and each model's scores. Absent weights or groups are empty
    tensors. A record may also be a histogram, into which rows of 16-bit scores have been *folded*
    (see `score_histogram`).
    """

    model_count: int = 1
    min_fold_bytes: float = dataclasses.field(default=math.inf, compare=False, kw_only=True)
    """The minimum total size in bytes at which 16-bit rows are folded into a histogram.

    The first fold also requires the rows to be as large as their histogram. Once a histogram
    exists, rows of any size may be added to it.
    """

    @cached_property
    def key(self) -> str:
        return f"Scores(models={self.model_count})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        task = self.task
        if task.infers_logits:
            return AccumulatorSpec(StatisticType.LABELS)
        return AccumulatorSpec(
            StatisticType.LABELS,
            requires_probabilities=task.is_multiclass,
            allows_unnormalized=task.has_class_probabilities,
        )

    def assume_logits(self) -> "Scores":
        # A sigmoid preserves the order of the scores, but a softmax does not.
        if not self.task.is_multiclass:
            return self
        return dataclasses.replace(self, task=dataclasses.replace(self.task, from_logits=True))

    def combine(self, other: Self) -> Self:
        return self if self.min_fold_bytes > other.min_fold_bytes else other

    def extract_tensors(self, batches: Sequence[BatchContext], store: Store) -> list[Tensor]:
        layout, labels = batches[0].execution_plan.flat_layout, batches[0].labels
        if labels is None or not (row_count := labels.shape[0]):
            return []
        _, _, weights, groups = batches[0].tensors
        score_count = row_count * layout.preds.width * self.model_count
        if layout.preds.dtype in FOLDABLE_DTYPES and (
            store.nbytes - store.checked_nbytes >= self._histogram_bytes
        ):
            self._fold_if_large(store)
        store.check_memory(
            score_count * layout.preds.dtype.itemsize + labels.nbytes,
            "Exact ranking stores every score. For constant memory, pass `thresholds=4096`, or "
            "fewer for many classes. To store the scores on the CPU, pass `compute_on_cpu=True`.",
        )
        store.compact(self._join_small_records)
        record = [labels, EMPTY_FIELD, EMPTY_FIELD]
        if weights is not None and layout.is_stored("weights"):
            record[WEIGHTS_FIELD] = layout.copy_rows("weights", weights, store.copy_tensor)
        if groups is not None:
            record[GROUPS_FIELD] = layout.copy_rows("groups", groups, store.copy_tensor)
        if (ids := batches[0].group_ids) is not None:
            row_ids = ids.expand(-1, len(labels) // len(ids))
            record[GROUPS_FIELD] = store.copy_tensor(row_ids).view(-1, 1)
        for batch in batches:
            if batch.labels is not labels:
                labels.clamp_(max=batch.labels)  # -1 where either model's row is invalid.
            record.append(
                batch.execution_plan.flat_layout.copy_rows(
                    "preds", batch.tensors[0], store.copy_tensor
                )
            )
        return record

    def create_row_copier(self, plan: ExecutionPlan, label_memory: Tensor) -> RowCopier | None:
        # Group ids and a second model's scores are not among the tensors that a kernel reads.
        if self.task.has_group_ids or self.model_count > 1:
            return None
        if not RowCopier.supports_layout(plan.flat_layout):
            return None
        row_count, label_dtype = plan.flat_layout.position_count, get_label_dtype(self.task)
        labels = label_memory.view(label_dtype)[: row_count * self.task.targets_per_row]
        return RowCopier(plan.flat_layout, labels.view(row_count, -1))

    def create_record(
        self,
        store: Store,
        labels: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        scores: Tensor,
    ) -> list[Tensor]:
        """Return the tensors to append to `store` for rows that another statistic has derived."""
        store.compact(self._join_small_records)
        optional_fields = (
            EMPTY_FIELD if tensor is None else tensor for tensor in (weights, groups)
        )
        return [labels, *optional_fields, scores]

    def read(self, store: Store, scope: ReadScope) -> list[ExactRanking]:
        ranks, group, is_single_batch = scope.ranks, scope.group, scope.is_single_batch
        if is_single_batch and ranks is None and store.device != xp.CPU:
            return self._read_batch(store.tensors or self._create_empty_record(store.device), group)
        is_folded = False
        if store.nbytes >= self._histogram_bytes:
            if store.is_global:
                ranks = None
            elif ranks is None:
                # Several ranks must agree on `is_folded`, so they fold in `reduce_store` instead.
                self._fold_if_large(store)
            is_folded = any(map(is_histogram, self._iterate_records(store)))
        records: list[Record] = [store.tensors]
        # Join and filter the records, unless the store holds only one small record.
        if (
            len(store.tensors) != SCORES_FIELD + self.model_count
            or store.tensors[SCORES_FIELD].numel() >= _SMALL_RECORD_SCORES
        ):
            records = list(
                map(_drop_excluded_rows, _join_records(self._split_fields(store.tensors)))
            )
            store.replace_tensors([tensor for record in records for tensor in record])
        if is_folded:
            records = list(map(score_histogram.expand_histogram, records))
        if group is not None:
            records = [
                _select_rows(
                    record, xp.flatnonzero(self._get_group_mask(record[GROUPS_FIELD], group))
                )
                for record in records
            ]
        rows_per_chunk = max(1, _SCORES_PER_CHUNK // self.task.width)
        chunks = [
            record
            if record[LABELS_FIELD].shape[0] <= rows_per_chunk
            else _select_rows(record, slice(start, start + rows_per_chunk))
            for record in records
            for start in range(0, record[LABELS_FIELD].shape[0], rows_per_chunk)
        ] or [self._create_empty_record(store.device)]
        groups = [chunk[GROUPS_FIELD] for chunk in chunks]
        return [
            ExactRanking(
                self._create_chunks(chunks, model_index), ranks, groups=groups, is_folded=is_folded
            )
            for model_index in range(self.model_count)
        ]

    def get_store_flags(self, store: Store) -> int:
        records = list(self._iterate_records(store))
        flags = {
            _DTYPE_FLAGS.get(record[SCORES_FIELD].dtype, _HAS_UNFOLDABLE_SCORES)
            for record in records
        }
        return sum(flags) + _HAS_HISTOGRAM * any(map(is_histogram, records))

    def reduce_store(self, store: Store, flags: int, ranks: Ranks) -> Store:
        """If any rank has a histogram, fold the 16-bit rows of every rank.

        The histograms are then summed over the ranks, unless some rank has rows of another dtype.
        """
        if not flags & _HAS_HISTOGRAM:
            return store
        dtypes = [dtype for dtype, flag in _DTYPE_FLAGS.items() if flags & flag]
        folded = Store(store.device, self._fold_records(store, dtypes))
        if not flags & _HAS_UNFOLDABLE_SCORES:
            histogram_slice = slice(WEIGHTS_FIELD, None, FIELD_COUNT)
            histograms = torch.stack(folded.tensors[histogram_slice])
            folded.tensors[histogram_slice] = ranks.all_reduce(histograms).unbind()
            folded.is_global = True
        return folded

    def iterate_checksum_inputs(self, store: Store) -> Iterator[tuple[Tensor, Tensor | float]]:
        for record in _join_records(self._split_fields(store.tensors)):
            chunk = to_chunk(score_histogram.expand_histogram(record))
            weights = chunk.get_entry_weights(ALL).where(chunk.labels >= 0, 0)
            # Adding 1 to each positive's score makes the checksum depend on the labels too.
            yield chunk.scores.double() + chunk.get_label_mask(ALL, True), weights

    @cached_property
    def _histogram_bytes(self) -> float:
        """The size of one histogram, or inf if no histogram can represent the task's rows."""
        task = self.task
        has_groups = task.num_groups or task.has_group_ids or task.clustered
        may_need_softmax = task.is_multiclass and (task.from_logits or task.infers_logits)
        if has_groups or may_need_softmax or self.model_count > 1:
            return math.inf
        return task.width * score_histogram.BYTES_PER_CLASS

    def _fold_if_large(self, store: Store) -> None:
        """Fold each dtype that already has a histogram, or has enough rows for one."""
        min_bytes = max(self.min_fold_bytes, self._histogram_bytes)
        if min_bytes < math.inf and (
            dtypes := score_histogram.find_dtypes_to_fold(self._iterate_records(store), min_bytes)
        ):
            store.replace_tensors(self._fold_records(store, dtypes))
        store.checked_nbytes = store.nbytes

    def _fold_records(self, store: Store, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Return the tensors of `store`, with one histogram for the records of each of `dtypes`."""
        records = _join_records(self._split_fields(store.tensors))
        return list(
            chain(*score_histogram.fold_records(records, dtypes, self.task.width, store.device))
        )

    def _iterate_records(self, store: Store) -> Iterator[Record]:
        return zip(*self._split_fields(store.tensors), strict=True)

    def _split_fields(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Split a flat list of records into one list per field, such as all labels."""
        field_count = SCORES_FIELD + self.model_count
        return [tensors[field_index::field_count] for field_index in range(field_count)]

    def _join_small_records(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensor for record in _join_records(self._split_fields(tensors)) for tensor in record
        ]

    def _read_batch(self, record: Record, group: int | None) -> list[ExactRanking]:
        """Rank without synchronizing, by masking other groups' rows instead of removing them."""
        labels, weights, groups, *scores = record
        if group is not None and len(groups):
            record = [
                labels.where(self._get_group_mask(groups, group), -1),
                weights,
                groups,
                *scores,
            ]
        return [
            rank_batch(*self._create_chunks([record], model_index, may_synchronize=False))
            for model_index in range(self.model_count)
        ]

    def _get_group_mask(self, groups: Tensor, group: int) -> Tensor:
        """Return which rows are in `group`. `groups` holds `group * bucket_count + bucket`."""
        return groups.long() // self.task.bucket_count == group

    def _create_chunks(
        self, records: Sequence[Record], model_index: int, may_synchronize: bool = True
    ) -> list[ScoreChunk]:
        """Return one model's chunks, with the softmax terms that multiclass logits need."""
        scores = [record[SCORES_FIELD + model_index] for record in records]
        terms: Sequence[Tensor | None] = [None] * len(records)
        if self.task.is_multiclass and self.task.from_logits:
            terms = _compute_softmax_terms(scores, may_synchronize)
        return [
            to_chunk(record, model_index, record_terms)
            for record, record_terms in zip(records, terms, strict=True)
        ]

    def _create_empty_record(self, device: torch.device) -> Record:
        labels = torch.empty(
            0, self.task.targets_per_row, dtype=get_label_dtype(self.task), device=device
        )
        scores = labels.new_empty(0, self.task.width, dtype=torch.float32)
        return [labels, EMPTY_FIELD, EMPTY_FIELD, *[scores] * self.model_count]


def _compute_softmax_terms(logits: Sequence[Tensor], may_synchronize: bool) -> list[Tensor]:
    """Return the `ScoreChunk.softmax_terms` of each tensor in `logits`.

    The CUDA kernel is used only if `may_synchronize`, because its self-check at first use
    synchronizes the host.
    """
    device = logits[0].device
    logits_by_dtype = {tensor.dtype: tensor for tensor in logits}
    backend = kernels.get_search_backend(device) if may_synchronize else None
    if backend and all(map(backend.verify_softmax, logits_by_dtype.values())):
        return list(backend.compute_softmax_terms(logits))
    return list(map(kernels.get_sorting_backend(device).compute_softmax_terms, logits))


def _select_rows(record: Record, rows: Tensor | slice) -> Record:
    if isinstance(rows, slice):
        return [tensor[rows] for tensor in record]
    return [tensor.index_select(0, rows) if len(tensor) else tensor for tensor in record]


def _drop_excluded_rows(record: Record) -> Record:
    """Drop the excluded rows of a large record if there are many, which speeds up ranking."""
    if record[SCORES_FIELD].numel() < _SMALL_RECORD_SCORES or record[LABELS_FIELD].shape[1] > 1:
        return record
    # Counting the excluded rows would synchronize a GPU, whose kernels skip them anyway.
    if record[LABELS_FIELD].is_cuda:
        return record
    is_included = xp.to_backend_array(record[LABELS_FIELD]).ravel() >= 0
    if not 0 < xp.count_nonzero(is_included) <= _MAX_INCLUDED_FRACTION * len(is_included):
        return record
    return _select_rows(record, xp.as_tensor(xp.flatnonzero(is_included)))


def _join_records(fields: Sequence[Sequence[Tensor]]) -> Iterator[Record]:
    """Yield the records in any order, joining small ones that have equal dtypes and widths.

    `fields` holds the records as `Scores._split_fields` returns them.
    """
    if _is_small_and_uniform(fields):
        yield _concatenate_fields(fields)
        return
    pending_records: dict[object, list[Record]] = defaultdict(list)
    score_counts: dict[object, int] = defaultdict(int)
    for record in zip(*fields, strict=True):
        score_count = record[SCORES_FIELD].numel()
        if score_count >= _SMALL_RECORD_SCORES or is_histogram(record):
            yield record
            continue
        signature = (record[WEIGHTS_FIELD].shape[1], *[tensor.dtype for tensor in record])
        pending_records[signature].append(record)
        score_counts[signature] += score_count
        if score_counts[signature] >= _JOINED_SIZE_FACTOR * _SMALL_RECORD_SCORES:
            del score_counts[signature]
            yield _concatenate_fields(zip(*pending_records.pop(signature), strict=True))
    yield from (
        _concatenate_fields(zip(*records, strict=True)) for records in pending_records.values()
    )


def _is_small_and_uniform(fields: Sequence[Sequence[Tensor]]) -> bool:
    """Return whether all records together are small, and have equal dtypes and weight widths.

    This common case is faster to check field by field than record by record.
    """
    if not 0 < sum(map(Tensor.numel, fields[SCORES_FIELD])) < _SMALL_RECORD_SCORES:
        return False
    weight_widths = {tensor.shape[1] for tensor in fields[WEIGHTS_FIELD]}
    return len(weight_widths) == 1 and all(
        len({tensor.dtype for tensor in field}) == 1 for field in fields
    )


def _concatenate_fields(fields: Iterable[Sequence[Tensor]]) -> Record:
    # Passing `out` bypasses autocast, which rejects a 16-bit float dtype other than its own.
    return [
        torch.cat([*field], out=field[0].new_empty(0))
        if len(field) > 1 and field[0].numel()
        else field[0]
        for field in fields
    ]

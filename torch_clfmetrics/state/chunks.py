"""Add a batch to scratch accumulators. `LazyLogits` are computed one chunk of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.batch.summarized import SummarizedLogits
from torch_clfmetrics.kernels import buckets
from torch_clfmetrics.kernels.reference.summaries import (
    RequiredFields,
    gather_true_scores,
    summarize_logits,
)
from torch_clfmetrics.kernels.spec import HAS_CORRELATED_ROWS, HAS_WEIGHTS
from torch_clfmetrics.state.accumulator import Accumulator
from torch_clfmetrics.state.clusters import get_cluster_flags
from torch_clfmetrics.state.planner import Planner
from torch_clfmetrics.state.transaction import Transaction
from torch_clfmetrics.statistics.scores import Scores

# The size of one chunk of logits. A GPU needs many rows per chunk to amortize reading the output
# layer's weight matrix.
_CHUNK_BYTES = {"cpu": 24 * 2**20, "gpu": 256 * 2**20}

ChunkIndex = tuple[Tensor, Tensor] | tuple[slice]
"""Selects rows by their sample and position indices, or a range of whole samples."""


def has_lazy_logits(model_inputs: Sequence[BatchInputs]) -> bool:
    """Return whether any model's `preds` or `target` is `LazyLogits`."""
    for inputs in model_inputs:  # This runs on every update, and `any` would take twice as long.
        if type(inputs.preds) is LazyLogits or type(inputs.target) is LazyLogits:
            return True
    return False


def accumulate_batch(
    accumulators: Sequence[Accumulator], model_inputs: Sequence[BatchInputs]
) -> list[Accumulator]:
    """Return, for each of `accumulators`, a scratch accumulator that holds only this batch."""
    if accumulators and has_lazy_logits(model_inputs):
        return _accumulate_lazy_batch(accumulators, model_inputs)
    return [*map(_add_to_scratch, accumulators, repeat(model_inputs))]


def _accumulate_lazy_batch(
    accumulators: Sequence[Accumulator], model_inputs: Sequence[BatchInputs]
) -> list[Accumulator]:
    """Like `accumulate_batch`, for `LazyLogits`. Each chunk is computed once for all tasks."""
    for accumulator in accumulators:
        _raise_if_scores_are_stored(accumulator.planner)
    lazy_logits_by_id = {
        id(value): value for inputs in model_inputs for value in inputs if type(value) is LazyLogits
    }
    if any(accumulator.planner.task.kind == "binary" for accumulator in accumulators):
        # A binary task has at most two logits per row, so all of them fit in memory.
        logits_by_id = {
            logits_id: lazy_logits.materialize()
            for logits_id, lazy_logits in lazy_logits_by_id.items()
        }
        materialized_inputs = [
            BatchInputs(*(logits_by_id.get(id(value), value) for value in inputs))
            for inputs in model_inputs
        ]
        return [_add_to_scratch(accumulator, materialized_inputs) for accumulator in accumulators]
    readers = [_create_reader(accumulator, model_inputs) for accumulator in accumulators]
    chunk_indices, max_row_count = _split_into_chunks(readers, list(lazy_logits_by_id.values()))
    chunk_iterators = {}
    for logits_id, lazy_logits in lazy_logits_by_id.items():
        hidden_chunks = map(
            lazy_logits.reshape_hidden(readers[0].row_shape).__getitem__, chunk_indices
        )
        flat_chunks = (chunk.flatten(0, -2) for chunk in hidden_chunks)
        chunk_iterators[logits_id] = lazy_logits.compute_chunks(flat_chunks, max_row_count)
    for index in chunk_indices:
        logits_by_id = {
            logits_id: next(iterator) for logits_id, iterator in chunk_iterators.items()
        }
        for reader in readers:
            reader.add_chunk(index, logits_by_id)
    return [reader.finish_batch() for reader in readers]


class _Reader(ABC):
    """Consumes the chunks of a lazy batch for one task.

    Attributes:
        batches: Each model's batch as (samples, positions, width) views, with placeholders for
            lazy logits.
        row_shape: The number of samples and the number of positions.
        needs_whole_samples: Whether a chunk must hold all positions of its samples.
    """

    needs_whole_samples = False

    def __init__(self, accumulator: Accumulator, model_inputs: Sequence[BatchInputs]) -> None:
        self.accumulator, self.planner = accumulator, accumulator.planner
        self.model_inputs = model_inputs
        task = self.planner.task
        uses_groups = (task.num_groups or task.has_group_ids) and not task.per_model
        self.batches = [
            self.planner.arrange_lazy_batch(inputs, inputs.groups if uses_groups else None)
            for inputs in model_inputs
        ]
        self.row_shape = self.batches[0].preds.shape[:2]
        if (second_shape := self.batches[-1].preds.shape[:2]) != self.row_shape:
            raise ValueError(
                "The two models' `preds` must have the same samples and positions, but got "
                f"{tuple(self.row_shape)} and {tuple(second_shape)}."
            )

    def get_counted_mask(self) -> Tensor | None:
        """Return a (samples, positions) mask of the rows that are not ignored, or None for all."""
        task, (_, target, weights, _) = self.planner.task, self.batches[0]
        masks = [] if weights is None else [weights != 0]
        if task.ignore_index is not None and target.shape[2] == task.targets_per_row:
            # A narrower dtype might not represent `ignore_index`.
            promoted_target = target.double() if target.is_floating_point() else target.long()
            masks.append(promoted_target != task.ignore_index)
        return reduce(torch.logical_and, masks).any(2) if masks else None

    @abstractmethod
    def add_chunk(self, index: ChunkIndex, logits_by_id: dict[int, Tensor]) -> None:
        """Consume one chunk.

        Args:
            index: The chunk's rows within the batch.
            logits_by_id: The (rows, classes) logits at `index`, by the `id()` of their
                `LazyLogits`.
        """

    @abstractmethod
    def finish_batch(self) -> Accumulator:
        """Return the scratch accumulator that holds all chunks."""


class _ChunkReader(_Reader):
    """Adds each chunk as an ordinary batch, with its rows' cluster ids from the whole batch."""

    def __init__(self, accumulator: Accumulator, model_inputs: Sequence[BatchInputs]) -> None:
        super().__init__(accumulator, model_inputs)
        planner, inputs = self.planner, model_inputs[0]
        self.needs_whole_samples = planner.needs_whole_samples
        self._scratch = Accumulator(planner)
        self._first_cluster_id = accumulator.next_cluster_id or buckets.get_first_sample_id()
        cluster_ids = inputs.clusters
        if cluster_ids is None and planner.task.clustered:
            cluster_ids = (
                torch.arange(self.row_shape[0], device=planner.device) + self._first_cluster_id
            )
        self._cluster_ids = (
            None
            if cluster_ids is None
            else planner.arrange_lazy_batch(inputs, cluster_ids, "clusters").groups
        )

    def add_chunk(self, index: ChunkIndex, logits_by_id: dict[int, Tensor]) -> None:
        chunk_inputs = []
        for inputs, batch in zip(self.model_inputs, self.batches, strict=True):
            arguments = (
                value
                if view is None
                else self._select_rows(view, index, logits_by_id.get(id(value)))
                for value, view in zip(inputs, (*batch, self._cluster_ids), strict=True)
            )
            chunk_inputs.append(BatchInputs(*arguments))
        _add_to_scratch(self.accumulator, chunk_inputs, self._scratch)

    def finish_batch(self) -> Accumulator:
        sample_count, position_count = self.row_shape
        scratch, task, inputs = self._scratch, self.planner.task, self.model_inputs[0]
        # Recompute every flag but `HAS_WEIGHTS` for the whole batch. `scratch.flags` describes only
        # the last chunk, and treats the cluster ids that this reader generated as the caller's.
        scratch.flags &= {HAS_WEIGHTS}
        scratch.flags |= get_cluster_flags(task, inputs.groups, inputs.clusters)
        if sample_count and position_count > 1:
            scratch.flags |= {HAS_CORRELATED_ROWS}
        if task.clustered:
            scratch.next_cluster_id = self._first_cluster_id + sample_count
        return scratch

    def _select_rows(self, view: Tensor, index: ChunkIndex, logits: Tensor | None) -> Tensor:
        """Return one argument's part of a chunk, in a shape whose class axis is unambiguous.

        Args:
            view: The argument for the whole batch, with shape (samples, positions, width).
            index: The chunk's rows.
            logits: If the argument is a `LazyLogits`, its (rows, classes) logits at `index`.

        Returns:
            (rows, width) if `index` selects individual rows. For whole samples, it is
            (samples, width, positions) if `class_dim` is 1, and else (samples, 1, positions,
            width). A width of 1 gives (samples, positions), or (samples,) for a value per sample.
        """
        if len(index) == 2:  # Sample indices and position indices.
            return (view[index] if logits is None else logits).to(self.planner.device)
        part = view[index] if logits is None else logits.view(view[index].shape)
        part = part.to(self.planner.device)
        if view.shape[2] > 1:
            return part.mT if self.planner.class_dim == 1 else part[:, None]
        return part[:, 0, 0] if logits is None and view.stride(1) == 0 else part[..., 0]


class _SummaryReader(_Reader):
    """Reduces each row to a summary (see `SummarizedLogits`), and adds all summaries at once.

    A statistic can then read whole samples, although a chunk may hold only a part of one.
    """

    def __init__(self, accumulator: Accumulator, model_inputs: Sequence[BatchInputs]) -> None:
        super().__init__(accumulator, model_inputs)
        self._required_fields = RequiredFields.from_specs(self.planner.source_specs)
        self._summaries: dict[int, Tensor] = {}

    def add_chunk(self, index: ChunkIndex, logits_by_id: dict[int, Tensor]) -> None:
        target = self.batches[0].target[index]
        labels = target.reshape(-1, 1).long()
        for logits_id, scores in logits_by_id.items():
            scores = scores.to(self.planner.buffer_device)
            summary = summarize_logits(
                scores, labels, gather_true_scores(scores, labels), self._required_fields
            )
            packed_summary = summary.pack(self.planner.task)
            if logits_id not in self._summaries:
                self._summaries[logits_id] = packed_summary.new_zeros(
                    (*self.row_shape, packed_summary.shape[1])
                )
            self._summaries[logits_id][index] = packed_summary.unflatten(0, target.shape[:-1])

    def finish_batch(self) -> Accumulator:
        summarized_inputs = [
            inputs._replace(preds=self._get_summarized_preds(inputs.preds))
            for inputs in self.model_inputs
        ]
        return _add_to_scratch(self.accumulator, summarized_inputs)

    def _get_summarized_preds(self, preds: Any) -> Any:
        """Return the `SummarizedLogits` that replace lazy `preds`, or else `preds` itself."""
        if id(preds) not in self._summaries:
            return preds
        (*row_shape, num_classes), summaries = preds.shape, self._summaries[id(preds)]
        summaries = summaries.view(*row_shape, summaries.shape[2])
        if self.planner.class_dim == 1:
            return SummarizedLogits(summaries, 1, num_classes)
        if row_shape[1:2] == [num_classes]:
            # With as many positions as classes, an axis of size 1 disambiguates the class axis.
            summaries = summaries[:, None]
        return SummarizedLogits(summaries, -1, num_classes)


def _create_reader(accumulator: Accumulator, model_inputs: Sequence[BatchInputs]) -> _Reader:
    """Return a `_ChunkReader`, unless a `_SummaryReader` can avoid chunks of whole samples."""
    planner = accumulator.planner
    can_summarize = planner.needs_whole_samples and not planner.keys_needing_all_scores
    # `_SummaryReader` also needs a target of width 1, which holds each row's class index.
    if can_summarize and planner.arrange_lazy_batch(model_inputs[0]).target.shape[2] == 1:
        return _SummaryReader(accumulator, model_inputs)
    return _ChunkReader(accumulator, model_inputs)


def _add_to_scratch(
    accumulator: Accumulator,
    model_inputs: Sequence[BatchInputs],
    scratch: Accumulator | None = None,
) -> Accumulator:
    """Add a batch to `scratch` and return it. The default is `get_scratch_accumulator()`."""
    transaction, scratch = Transaction(), scratch or accumulator.get_scratch_accumulator()
    accumulator.stage_batch(transaction, model_inputs, scratch)
    transaction.apply()  # An interrupt discards `scratch`, so this need not be atomic.
    return scratch


def _split_into_chunks(
    readers: Sequence[_Reader], lazy_inputs: Sequence[LazyLogits]
) -> tuple[list[ChunkIndex], int]:
    """Split the rows into chunks. Skipping ignored rows synchronizes the host with the device.

    Args:
        readers: One reader per task. A row is skipped only if all of them ignore it.
        lazy_inputs: The distinct `LazyLogits`, whose chunks together should fit `_CHUNK_BYTES`.

    Returns:
        The index of each chunk, and the row count of the largest. There is at least one chunk.
    """
    (sample_count, position_count), device = readers[0].row_shape, lazy_inputs[0].device
    row_bytes = sum(
        lazy_logits.shape[-1] * lazy_logits.dtype.itemsize for lazy_logits in lazy_inputs
    )
    max_row_count = max(1, _CHUNK_BYTES["cpu" if device.type == "cpu" else "gpu"] // row_bytes)
    rows_per_sample = max(1, position_count)
    if any(reader.needs_whole_samples for reader in readers):
        samples_per_chunk = max(1, min(sample_count, max_row_count // rows_per_sample))
        starts = range(0, sample_count or 1, samples_per_chunk)
        return [
            (slice(start, start + samples_per_chunk),) for start in starts
        ], samples_per_chunk * position_count
    masks = [mask for reader in readers if (mask := reader.get_counted_mask()) is not None]
    is_capturing_graph = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    # Keep every row if a CUDA graph capture forbids synchronizing, or if a reader has no mask.
    if is_capturing_graph or len(masks) < len(readers):
        row_indices = torch.arange(
            sample_count * position_count, device=readers[0].planner.buffer_device
        )
    else:
        row_indices = reduce(torch.logical_or, masks).flatten().nonzero()[:, 0]
    chunks = row_indices.split(max_row_count)
    return [(chunk // rows_per_sample, chunk % rows_per_sample) for chunk in chunks], len(chunks[0])


def _raise_if_scores_are_stored(planner: Planner) -> None:
    if any(isinstance(statistic, Scores) for statistic in planner.stored_statistics.values()):
        raise TypeError(
            "This metric stores every row's scores, so `preds` must be a tensor, but got "
            "LazyLogits. Bound a ranking metric's memory with `thresholds`, or pass "
            "`preds.materialize()`."
        )

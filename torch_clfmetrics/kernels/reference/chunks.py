"""Read a batch of scores or logit summaries in chunks of bounded size.

A *summary* is a `LogitSummary`, which replaces a multiclass row's scores by a few numbers. In
shapes, N is the number of rows in a chunk.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch
from torch_clfmetrics.kernels.reference.rows import Rows
from torch_clfmetrics.kernels.reference.summaries import LogitSummary, holds_summaries

# This bounds each float64 temporary at 16 MiB.
_SCORES_PER_CHUNK = 2**21


def iterate_chunks(task: Task, batch: Batch) -> Iterator[Rows]:
    """Yield the rows of `batch` in order, one chunk at a time."""
    sample_count, position_count, width = batch.preds.shape
    is_summarized = holds_summaries(task, batch.preds.dtype, width)
    rows_per_chunk = max(1, _SCORES_PER_CHUNK // (width if is_summarized else task.width))
    samples_per_chunk = max(1, rows_per_chunk // max(1, position_count))
    for start_sample in range(0, sample_count, samples_per_chunk):
        for start_position in range(0, position_count, rows_per_chunk):
            chunk_slices = (
                slice(start_sample, start_sample + samples_per_chunk),
                slice(start_position, start_position + rows_per_chunk),
            )
            chunk = Batch._make(None if view is None else view[chunk_slices] for view in batch)
            yield SummarizedRows(task, chunk) if is_summarized else Rows(task, chunk)


class SummarizedRows(Rows):
    """Rows whose scores, and all derived tensors, have three columns instead of one per class.

    The columns are the true class, the highest-scoring other class, and all remaining classes
    combined. Labels keep their original class indices.
    """

    def __init__(self, task: Task, batch: Batch) -> None:
        self._summary = summary = LogitSummary.unpack(batch.preds.flatten(0, 1))
        # The logit or the probability of all remaining classes combined.
        remainder_score = (
            summary.max_other_score + summary.remainder_sum.log()
            if task.from_logits
            else summary.remainder_sum
        )
        # `_collapsed` is a batch of one sample with three classes, whose true class is always 0.
        columns = [summary.true_score, summary.max_other_score, remainder_score]
        collapsed_scores = torch.cat(columns, 1)[None]
        collapsed_labels = torch.zeros_like(collapsed_scores[..., :1], dtype=torch.int64)
        collapsed_task = replace(task, width=3, ignore_index=None)
        self._collapsed = collapsed = Rows(
            collapsed_task, Batch(collapsed_scores, collapsed_labels, None, None)
        )
        super().__init__(task, batch)
        # The top class is column 0 or 1, even if the combined score in column 2 is higher.
        collapsed.top_class = (~summary.is_correct(self.labels)).long()
        self.scores, self.target_probabilities = collapsed.scores, collapsed.target_probabilities

    def gather_top_class(self, values: Tensor) -> Tensor:
        return self._collapsed.gather_top_class(values)

    def get_target_distribution(self) -> tuple[Tensor, Tensor]:
        return self.labels, self.target_probabilities[:, :1]

    @cached_property
    def not_probability(self) -> Tensor:
        if self.task.from_logits:
            return self._get_max_score().isinf()
        return self._collapsed.not_probability | self.out_of_range

    @cached_property
    def out_of_range(self) -> Tensor:
        if self.task.from_logits:
            return self._collapsed.out_of_range
        return (self._summary.min_probability < 0) | (self._get_max_score() > 1)

    @cached_property
    def log_odds(self) -> Tensor:
        return self._collapsed.log_odds

    @cached_property
    def errors(self) -> Tensor:
        """(N, 3): predicted minus target probability.

        The last column is the square root of the remaining classes' sum of squared errors.
        """
        # For logits, `remainder_square_sum` is relative to the squared probability of column 1.
        scale = self._collapsed.probabilities[:, 1:2] if self.task.from_logits else 1
        return torch.cat(
            [self._collapsed.errors[:, :2], self._summary.remainder_square_sum.sqrt() * scale], 1
        )

    def _get_max_score(self) -> Tensor:
        return self._summary.true_score.maximum(self._summary.max_other_score)

    def _find_invalid_predictions(self) -> Tensor:
        return self._get_max_score().isnan() | self._get_max_score().isneginf()

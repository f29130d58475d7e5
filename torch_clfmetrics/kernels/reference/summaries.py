"""A fixed-size summary of a multiclass row's scores, which suffices for most accumulators.

A *shard* is a contiguous range of the classes. The summaries of a row's shards merge into the
summary of the whole row. Only the reference reads a batch whose `preds` hold summaries. In
shapes, N is the number of rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType, get_compute_dtype

_TIED_TYPES = {StatisticType.TIED_HITS, StatisticType.TIED_COUNTS}
SUMMARY_COMPATIBLE_TYPES = {
    StatisticType.HITS,
    StatisticType.COUNTS,
    StatisticType.CONFUSION,
    StatisticType.SAMPLE_MATCHES,
    StatisticType.HINGES,
    *_TIED_TYPES,
    StatisticType.LOSSES,
    StatisticType.CLASS_LOSSES,
    StatisticType.PRIORS,
    StatisticType.TOP_BINS,
}
"""The statistic types that can be computed from a summary."""
# Keyed by `Tensor.is_cpu`. On the CPU a chunk fits in the cache, and on a GPU it is large enough to
# amortize the kernel launches.
_SCORES_PER_CHUNK = {True: 2**19, False: 2**25}


class TrueClassRank(NamedTuple):
    """The true class's score, and how many other classes have a higher or an equal score.

    Each tensor has a last axis of size 1.
    """

    true_score: Tensor
    higher_count: Tensor
    tied_count: Tensor
    tied_before_count: Tensor
    """The number of tied classes that have a lower index than the true class."""

    @classmethod
    def from_scores(cls, scores: Tensor, labels: Tensor, true_score: Tensor) -> "TrueClassRank":
        classes = torch.arange(scores.shape[-1], device=scores.device)
        is_tied = (scores == true_score) & (classes != labels)
        masks = (scores > true_score, is_tied, is_tied & (classes < labels))
        return cls(true_score, *(mask.sum(-1, keepdim=True, dtype=torch.int32) for mask in masks))


class RequiredFields(NamedTuple):
    """Which optional fields of a `LogitSummary` to compute. The others are unspecified.

    They are optional because each costs a pass over the scores.
    """

    ranks: bool
    """Whether to compute the three counts of `TrueClassRank`."""
    sums: bool
    """Whether to compute `remainder_sum`, `remainder_square_sum` and `min_probability`."""
    from_logits: bool
    """Whether those sums treat the scores as logits, instead of as probabilities."""

    @classmethod
    def from_specs(cls, specs: Sequence[tuple[Task, AccumulatorSpec]]) -> "RequiredFields":
        needs_ranks = any(spec.top_k > 1 or spec.statistic_type in _TIED_TYPES for _, spec in specs)
        # This list has an element only for the specs that need the sums.
        from_logits_flags = [
            task.from_logits for task, spec in specs if spec.requires_probabilities
        ]
        return cls(
            ranks=needs_ranks, sums=bool(from_logits_flags), from_logits=any(from_logits_flags)
        )


class LogitSummary(NamedTuple):
    """The summary of each row, as float64 tensors with a last axis of size 1.

    The first four fields form a `TrueClassRank`. The scores may be logits or probabilities.
    """

    true_score: Tensor
    higher_count: Tensor
    tied_count: Tensor
    tied_before_count: Tensor
    max_other_score: Tensor
    """The highest score of any class but the true one. NaN if any of those scores is NaN."""
    max_other_class: Tensor
    """The lowest class with `max_other_score`, as an index into the scores that were summarized."""
    remainder_sum: Tensor
    """The sum of p over all classes except the true class and `max_other_class`.

    p is the probability or, for logits, exp(score - `max_other_score`).
    """
    remainder_square_sum: Tensor
    """The sum of p^2 over the same classes."""
    min_probability: Tensor
    """The minimum of 0 and the row's probabilities.

    A negative value marks a row whose scores are not probabilities. `merge_summaries` adds the
    shards' values, so only the sign is meaningful.
    """

    @classmethod
    def unpack(cls, preds: Tensor) -> "LogitSummary":
        """Split the result of `pack` into its fields."""
        return cls._make(preds.split(1, -1)[: len(cls._fields)])

    def pack(self, task: Task) -> Tensor:
        """Concatenate the fields into a `preds` tensor.

        Summaries are distinguished from scores by their width, so one field is repeated if the
        width would equal the number of classes.
        """
        return torch.cat([*self, *[self.true_score] * (task.width == len(self))], -1)

    def is_correct(self, labels: Tensor) -> Tensor:
        """Return a mask of the rows whose top class is the true one. A lower index wins a tie."""
        return (self.true_score > self.max_other_score) | (
            (self.true_score == self.max_other_score) & (labels < self.max_other_class)
        )


def holds_summaries(task: Task, dtype: torch.dtype, width: int) -> bool:
    """Return whether `preds` of this `dtype` and `width` hold the result of `LogitSummary.pack`."""
    return task.is_multiclass and dtype.is_floating_point and width != task.width


def gather_true_scores(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the (N, 1) true-class scores, or 0 where the class is outside the shard `scores`.

    `labels` are relative to the shard's first class.
    """
    if not scores.shape[1]:
        return scores.new_zeros(labels.shape)
    indices = labels.clamp(0, scores.shape[1] - 1)
    return scores.gather(1, indices).where(indices == labels, 0)


def summarize_logits(
    scores: Tensor, labels: Tensor, true_score: Tensor, required_fields: RequiredFields
) -> LogitSummary:
    """Summarize a shard of the classes, which may be all of them.

    Args:
        scores: The (N, classes) scores of the shard.
        labels: The (N, 1) true classes, relative to the shard's first class.
        true_score: The (N, 1) scores of the true classes, from whichever shard holds them.
        required_fields: The optional fields to compute.

    Returns:
        A summary with fields of shape (N, 1).
    """
    if not scores.numel():
        zero = torch.zeros_like(true_score, dtype=torch.float64)
        return LogitSummary(
            true_score.double(), zero, zero, zero, zero - math.inf, zero, zero, zero, zero
        )
    rows_per_chunk = max(1, _SCORES_PER_CHUNK[scores.is_cpu] // scores.shape[1])
    chunks = zip(
        scores.split(rows_per_chunk),
        labels.split(rows_per_chunk),
        true_score.split(rows_per_chunk),
        strict=True,
    )
    summaries = [_summarize_chunk(*chunk, required_fields) for chunk in chunks]
    return LogitSummary._make(torch.cat(field).double() for field in zip(*summaries, strict=True))


def merge_summaries(shards: LogitSummary, required_fields: RequiredFields) -> LogitSummary:
    """Merge the summaries of class shards, which are stacked on axis 0 in class order.

    The caller must have converted each shard's `max_other_class` to an index among all classes.
    """
    max_other_score, max_shard = shards.max_other_score.max(0, keepdim=True)
    shard_indices = torch.arange(len(shards.true_score), device=max_shard.device).view(-1, 1, 1)
    # Each shard's sums are relative to its own maximum, so rescale them to the overall maximum.
    scale = (
        _convert_to_remainder_terms(
            shards.max_other_score.clone(), max_other_score, from_logits=True
        )
        if required_fields.from_logits
        else 1
    )
    # The maxima of all shards but `max_shard` become part of the remainder.
    shard_maximum_terms = _convert_to_remainder_terms(
        shards.max_other_score.clone(), max_other_score, required_fields.from_logits
    ).where(shard_indices != max_shard, 0)
    square_sums = shards.remainder_square_sum * scale**2 + shard_maximum_terms**2
    return LogitSummary._make(field.sum(0) for field in shards)._replace(
        true_score=shards.true_score[0],
        max_other_score=max_other_score[0],
        max_other_class=shards.max_other_class.gather(0, max_shard)[0],
        remainder_sum=(shards.remainder_sum * scale + shard_maximum_terms).sum(0),
        remainder_square_sum=square_sums.sum(0),
    )


def _summarize_chunk(
    scores: Tensor, labels: Tensor, true_score: Tensor, required_fields: RequiredFields
) -> LogitSummary:
    other_scores = scores.to(get_compute_dtype(scores.dtype), copy=True)
    zero = remainder_sum = remainder_square_sum = min_probability = torch.zeros_like(true_score)
    rank = (
        TrueClassRank.from_scores(other_scores, labels, true_score)
        if required_fields.ranks
        else TrueClassRank(true_score, zero, zero, zero)
    )
    if required_fields.sums and not required_fields.from_logits:
        min_probability = other_scores.amin(1, keepdim=True).clamp_(max=0)
    indices = labels.clamp(0, scores.shape[1] - 1)
    # Replace the true class's score by -inf, if that class is in this shard.
    other_scores.scatter_(
        1, indices, other_scores.gather(1, indices).where(indices != labels, -math.inf)
    )
    max_other_score, max_other_class = other_scores.max(1, keepdim=True)
    if required_fields.sums:
        terms = _convert_to_remainder_terms(
            other_scores, max_other_score, required_fields.from_logits
        ).scatter_(1, max_other_class, 0)
        remainder_sum = terms.sum(1, keepdim=True)
        remainder_square_sum = terms.square_().sum(1, keepdim=True)
    return LogitSummary(
        *rank,
        max_other_score,
        max_other_class,
        remainder_sum,
        remainder_square_sum,
        min_probability,
    )


def _convert_to_remainder_terms(
    scores: Tensor, max_other_score: Tensor, from_logits: bool
) -> Tensor:
    """Overwrite `scores` with their terms of `remainder_sum`. A score of -inf gives 0."""
    if from_logits:
        return scores.sub_(max_other_score.where(max_other_score > -math.inf, 0)).exp_()
    return scores.clamp_(min=0)

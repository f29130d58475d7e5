"""The reference implementation of counting stored scores against sorted levels, in plain torch.

Rows are ordered by a sort *key* that decreases as the score increases. An ascending sort thus puts
the most confident rows first, and +inf can pad the end. A *level* is the key of a threshold, and an
*entry* is one class's score in one row. In shapes, C is the count of all classes or labels, and
`classes` is the count of those that a slice selects. An entry is *positive* if its class is a true
class of its row, and *negative* if it is not. Entries of excluded targets are neither.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import get_compute_dtype

# The number of negatives sorted at a time, unless there are more levels than that. It also bounds
# the number of logits that `compute_softmax_terms` converts to float64 at a time.
SORT_RUN_LENGTH = 2**24
# The number of values of a 16-bit dtype.
BIT_PATTERN_COUNT = 2**16


class ScoreChunk(NamedTuple):
    """A chunk of consecutive stored rows."""

    scores: Tensor
    """(rows, C), contiguous and in the dtype of the original `preds`."""
    labels: Tensor
    """(rows, C) binary labels or (rows, 1) class indices, with -1 for excluded targets."""
    weights: Tensor | None
    """(rows, 1), or (rows, C)."""
    softmax_terms: Tensor | None = None
    """For multiclass logits, the result of `compute_softmax_terms`."""

    def slice_rows(self, row_slice: slice) -> "ScoreChunk":
        scores, labels, weights, softmax_terms = self
        optional_fields = (
            None if tensor is None else tensor[row_slice] for tensor in (weights, softmax_terms)
        )
        return ScoreChunk(scores[row_slice], labels[row_slice], *optional_fields)

    def compute_sort_keys(self, classes: slice, dtype: torch.dtype) -> Tensor:
        """Return the (rows, classes) sort keys.

        A key is -score, except for multiclass logits, whose keys `compute_softmax_terms` defines.
        """
        scores = self.scores[:, classes].to(dtype)
        if self.softmax_terms is None:
            return -scores
        max_logit, log_total, top_key = self.softmax_terms.chunk(3, 1)
        return (max_logit - scores + log_total).where(scores != max_logit, top_key)

    @property
    def key_dtype(self) -> torch.dtype:
        """The narrowest dtype in which `compute_sort_keys` is lossless."""
        return get_compute_dtype(self.scores.dtype) if self.softmax_terms is None else torch.float64

    def get_label_mask(self, classes: slice, positive: bool) -> Tensor:
        """Return a (rows, classes) mask of the positives if `positive`, else of the negatives."""
        class_count = self.scores.shape[1]
        if self.labels.shape[1] == class_count:
            return self.labels[:, classes] == int(positive)
        is_true_class = self.labels == torch.arange(
            *classes.indices(class_count), device=self.labels.device
        )
        return is_true_class if positive else ~is_true_class & (self.labels >= 0)

    def get_binary_labels(self, classes: slice) -> Tensor:
        """Return (rows, classes) int8 one-vs-rest labels, with -1 for excluded targets."""
        if self.labels.shape == self.scores.shape:
            return self.labels[:, classes].to(torch.int8)
        return self.get_label_mask(classes, True).to(torch.int8).masked_fill_(self.labels < 0, -1)

    def get_entry_weights(self, classes: slice) -> Tensor:
        """Return (rows, classes) float64 weights. Those of excluded targets may be NaN."""
        ones = self.labels.new_ones(1, 1)
        weights = ones if self.weights is None else self.weights
        class_weights = weights[:, classes] if weights.shape[1] > 1 else weights
        return class_weights.double().expand_as(self.scores[:, classes])


class SortJob(NamedTuple):
    """A request to sort the positives, or the negatives, of one or more chunks."""

    chunks: Iterable[ScoreChunk]
    positive: bool
    """Whether to sort the positives instead of the negatives."""
    capacity: int
    """An upper bound on the number of entries to sort in any one class."""


class SortedKeys(NamedTuple):
    """The sorted keys of some positives, or of some negatives, for each class."""

    keys: Array
    """(classes, width), ascending and padded to a common width with at least one +inf."""
    lengths: Array
    """(classes,): the number of entries before the padding."""
    cumulative_weights: Array
    """(classes, 1 + width): prefix sums of the weights, from 0. None if unweighted."""

    def get_prefix_weight(self, lengths: Tensor) -> Array:
        """Return the total weight of each class's first `lengths` entries. Padding has weight 0."""
        if self.cumulative_weights is None:
            return lengths.minimum(self.lengths[:, None])
        return self.cumulative_weights.gather(1, lengths)

    def get_prefix_max(self, lengths: Tensor) -> Tensor:
        """Return the greatest key among each class's first `lengths` entries, or -inf if none."""
        return pad(self.keys, (1, 0), value=-math.inf).gather(1, lengths)


class LevelCounts(NamedTuple):
    """(classes, levels) counts of positives, or of negatives, relative to ascending levels."""

    at_or_below: Array
    """The weight of the keys at or below each level."""
    below: Array = None
    """The weight of the keys strictly below each level."""
    previous_key: Array = None
    """The greatest key strictly below each level, or -inf."""


class RankingCounts(NamedTuple):
    """The (classes, levels) `LevelCounts` of positives and negatives."""

    levels: Array
    """The unique keys of the positives, in ascending order."""
    positives: Array
    """The weight of the positives with a key at or below each level."""
    negatives: Array
    """The weight of the negatives with a key at or below each level."""
    negatives_below: Array
    """The weight of the negatives with a key strictly below each level."""
    previous_key: Array
    """The greatest key of a negative strictly below each level, or -inf."""
    min_key: Array
    """(classes, 1): the smallest key of any entry."""


class KeyCounts(NamedTuple):
    """One class's cumulative weights at ascending keys.

    The first point is the curve's origin, whose key is -inf and whose weights are 0.
    """

    keys: Array
    positives: Array
    """The weight of the positives at or below each key."""
    negatives: Array
    """The weight of the negatives at or below each key."""


def count_small_chunk(chunk: ScoreChunk) -> RankingCounts | None:
    """Return None, because only `cpu/ranking.py` has a fast path for small chunks."""
    return None


def sort_small_chunk(chunk: ScoreChunk) -> list[SortedKeys] | None:
    """Return the sorted positives and negatives of `chunk`, or None if there is no fast path.

    Only `cpu/ranking.py` has one, for small chunks.
    """
    return None


def compute_softmax_terms(logits: Tensor) -> Tensor:
    """Compute the per-row terms from which the sort keys of multiclass logits are derived.

    A class with the softmax probability p has the key -log(p) if p <= 1/2, and -log(p / (1 - p))
    otherwise, so keys keep their precision near both 0 and 1. Exponentials are summed in fixed
    point, so equal rows get equal keys regardless of the device's summation order.

    Args:
        logits: A (rows, C) tensor.

    Returns:
        (rows, 3): the maximum logit, log(sum(exp(logits - maximum))), and the top class's key.
    """
    max_logit, second_logit = logits.topk(2).values.double().chunk(2, 1)
    scale = get_fixed_point_scale(logits.shape[1])
    rows_per_chunk = max(1, SORT_RUN_LENGTH // logits.shape[1])
    # Sum relative to the second-highest logit, so that the other classes' terms do not all round to
    # 0. The top class's term is clamped to 1, and is subtracted from the sum afterwards.
    shifts = second_logit.clamp(min=torch.finfo(torch.float64).min)
    fixed_point_sums = [
        logit_chunk.to(torch.float64, copy=True)
        .sub_(shift)
        .clamp_(max=0)
        .exp_()
        .mul_(scale)
        .long()
        .sum(1)
        for logit_chunk, shift in zip(
            logits.split(rows_per_chunk), shifts.split(rows_per_chunk), strict=True
        )
    ]
    fixed_point_remainder = torch.cat(fixed_point_sums)[:, None] - scale
    # The log of the sum of exp(logit - maximum) over all classes but the top one.
    log_remainder = second_logit - max_logit + (fixed_point_remainder.double() / scale).log()
    log_total = log_remainder.exp().log1p()
    return torch.cat([max_logit, log_total, log_remainder.where(log_remainder < 0, log_total)], 1)


def get_fixed_point_scale(term_count: int) -> int:
    """Return the integer that represents 1 in an int64 sum of `term_count` terms in [0, 1]."""
    # The sum then stays below 2^62, so it cannot overflow.
    return 1 << (62 - term_count.bit_length())


@xp.accept_numpy_arrays
def convert_keys_to_probabilities(keys: Tensor, from_softmax: bool) -> Tensor:
    """Convert a vector of the sort keys of logits to float64 probabilities.

    `from_softmax` is whether the logits are multiclass, instead of binary or multilabel.
    """
    # exp(key) is the odds (1 - p) / p, except for a positive multiclass key, where it is 1 / p.
    return 1 / (keys.double().exp() + (keys <= 0 if from_softmax else 1))


def convert_keys_to_log_odds(keys: Array) -> Array:
    """Convert the sort keys of multiclass logits to one-vs-rest log-odds."""
    return xp.where(keys > 0, -keys - xp.log1p(-xp.exp(-keys)), -keys)


def count_positives(chunk: ScoreChunk) -> Tensor:
    """Return the (C,) number of positives of each class."""
    class_count = chunk.scores.shape[1]
    if chunk.labels.shape[1] == class_count:
        return (chunk.labels == 1).sum(0)
    # Shift by 1, so that the excluded label -1 is counted in bin 0, which is then dropped.
    return torch.bincount(chunk.labels.flatten().long() + 1, minlength=class_count + 1)[1:]


def add_to_histogram(chunk: ScoreChunk, histogram: Tensor) -> None:
    """Add each included entry's weight to `histogram[class, 2 * bits + label]`.

    `bits` is the entry's 16-bit score, reinterpreted as an unsigned integer. `label` is 1 for a
    positive, and 0 for a negative.
    """
    all_classes = slice(None)
    offsets = chunk.scores.view(torch.int16).long().bitwise_and_(BIT_PATTERN_COUNT - 1).mul_(2)
    offsets += chunk.get_label_mask(all_classes, True)
    offsets += torch.arange(0, histogram.numel(), histogram.shape[1], device=offsets.device)
    weights = chunk.get_entry_weights(all_classes).where(chunk.labels >= 0, 0)
    histogram.view(-1).index_add_(0, offsets.flatten(), weights.flatten())


def create_filled_array(
    shape: Sequence[int], value: float, dtype: str | None, like: Tensor
) -> Tensor:
    """Return a tensor of `shape` that is filled with `value`, on the device of `like`.

    `dtype` is a name such as "float64", or None for the dtype of `like`.
    """
    return like.new_full(shape, value, dtype=getattr(torch, dtype) if dtype else None)


def run_sort_jobs(
    jobs: Sequence[SortJob], classes: slice, dtype: torch.dtype, weighted: bool
) -> Iterator[SortedKeys]:
    """Yield the sorted keys of `classes` for each job, in order.

    Args:
        jobs: The chunks to sort, and whether to sort their positives or their negatives.
        classes: Selects the classes to sort.
        dtype: The dtype of the keys.
        weighted: Whether to compute `SortedKeys.cumulative_weights`.
    """
    for job in jobs:
        chunk_entries = (
            _gather_entries(chunk, classes, job.positive, dtype, weighted) for chunk in job.chunks
        )
        keys, lengths, weights = zip(*chunk_entries, strict=True)
        padding = keys[0].new_full((len(keys[0]), 1), math.inf)
        keys_and_weights = (
            torch.cat([*keys, padding], 1),
            torch.cat(weights, 1) if weighted else None,
        )
        del keys, weights  # Free each chunk's tensors before the sort allocates its output.
        sorted_keys, cumulative_weights = sort_keys_with_weights(*keys_and_weights)
        del keys_and_weights
        yield SortedKeys(sorted_keys, torch.stack(lengths).sum(0), cumulative_weights)


def sort_keys_with_weights(keys: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Sort keys along the last axis, and accumulate their weights in that order.

    Args:
        keys: Keys whose last column is +inf.
        weights: The weights of all other columns, or None.

    Returns:
        The `keys` and `cumulative_weights` of a `SortedKeys`.
    """
    sorted_keys, order = keys.sort()
    if weights is None:
        return sorted_keys, None
    return sorted_keys, pad(pad(weights, (0, 1)).gather(-1, order).cumsum(-1), (1, 0))


def find_unique_keys(sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unique values of sorted keys, and the index after each one's last occurrence."""
    values, counts = sorted_keys.unique_consecutive(return_counts=True)
    return values, counts.cumsum(0)


def find_levels(keys: Tensor, levels: Tensor) -> Tensor:
    """Locate each key among its class's levels.

    Args:
        keys: (classes, entries), contiguous. A NaN key gets an arbitrary index that is in range.
        levels: (classes, levels), contiguous, ascending, and with +inf last.

    Returns:
        (classes, entries): twice the index of the first level at or above each key, plus 1 if the
        key equals that level.
    """
    indices = torch.searchsorted(levels, keys).clamp_(max=levels.shape[1] - 1)
    return (levels.gather(1, indices) == keys).long().add_(indices, alpha=2)


def accumulate_level_counts(sorted_keys: SortedKeys, levels: Tensor, counts: LevelCounts) -> None:
    """Add the entries of `sorted_keys` to `counts`, at (classes, levels) ascending `levels`."""
    counts.at_or_below.add_(
        sorted_keys.get_prefix_weight(torch.searchsorted(sorted_keys.keys, levels, right=True))
    )
    if counts.below is not None and counts.previous_key is not None:
        lengths = torch.searchsorted(sorted_keys.keys, levels)
        counts.below.add_(sorted_keys.get_prefix_weight(lengths))
        counts.previous_key.clamp_(min=sorted_keys.get_prefix_max(lengths))


def count_at_distinct_keys(positives: SortedKeys, negatives: SortedKeys) -> Iterator[KeyCounts]:
    """Yield each class's counts at every distinct key of its positives and negatives."""
    keys = torch.cat([positives.keys, negatives.keys], 1).sort().values
    positive_weights, negative_weights = (
        sorted_keys.get_prefix_weight(torch.searchsorted(sorted_keys.keys, keys, right=True))
        for sorted_keys in (positives, negatives)
    )
    # Prepend the curve's origin.
    keys = pad(keys, (1, 0), value=-math.inf)
    positive_weights = pad(positive_weights, (1, 0))
    negative_weights = pad(negative_weights, (1, 0))
    # Scores of -inf share the key +inf with the padding, so that key is kept only if it has weight.
    has_weight = (positive_weights.diff() > 0) | (negative_weights.diff() > 0)
    is_new_key = pad(keys[:, 2:] > keys[:, 1:-1], (1, 0), value=True)
    is_kept = pad(is_new_key & (has_weight | (keys[:, 1:] < math.inf)), (1, 0), value=True)
    for index, mask in enumerate(is_kept):
        yield KeyCounts(
            *xp.compress(mask, keys[index], positive_weights[index], negative_weights[index])
        )


def _gather_entries(
    chunk: ScoreChunk, classes: slice, positive: bool, dtype: torch.dtype, weighted: bool
) -> SortedKeys:
    """Gather a chunk's positives if `positive`, and otherwise its negatives.

    Returns:
        The fields of a `SortedKeys` before sorting: (classes, width) keys with +inf for padding,
        each class's entry count, and each entry's own weight (None unless `weighted`).
    """
    is_selected = chunk.get_label_mask(classes, positive).T
    lengths = is_selected.sum(1)
    # With several classes, nearly all entries are negatives, so it is cheaper to overwrite the
    # other entries with padding than to copy the negatives to the front.
    if positive or len(is_selected) == 1:
        indices = is_selected.nonzero(as_tuple=True)
        is_entry = torch.arange(int(lengths.max()), device=is_selected.device) < lengths[:, None]

        def gather_selected(values: Tensor, padding: float) -> Tensor:
            return values.new_full(is_entry.shape, padding).masked_scatter_(
                is_entry, values.T[indices]
            )
    else:

        def gather_selected(values: Tensor, padding: float) -> Tensor:
            return values.T.where(is_selected, padding).contiguous()

    weights = gather_selected(chunk.get_entry_weights(classes), 0) if weighted else None
    return SortedKeys(
        gather_selected(chunk.compute_sort_keys(classes, dtype), math.inf), lengths, weights
    )

"""A batch as validated float64 rows, in plain torch. This defines the meaning of all inputs."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch
from torch_clfmetrics.kernels.reference.summaries import (
    LogitSummary,
    TrueClassRank,
    holds_summaries,
)
from torch_clfmetrics.kernels.spec import (
    SUM_TOLERANCE,
    AccumulatorSpec,
    ValidationCounter,
    get_label_dtype,
)


class Rows:
    """The N rows of a batch as 2-D tensors. No method synchronizes the host with the device.

    In shapes, C is the class or label count, and `columns` is `Task.targets_per_row`. A target
    is *usable* if it is valid, is not ignored and has a nonzero weight. It is *soft* if it has a
    value strictly between 0 and 1.

    Attributes:
        scores: The (N, C) scores or (N, columns) predicted labels, cast to float64.
        labels: The (N, columns) int64 targets, always in the valid index range.
        groups: The (N, 1) int64 groups, always in the valid index range.
        counter_masks: By validation counter, an (N, columns) mask of the targets that it counts.
            `NOT_PROBABILITY`, `OUT_OF_RANGE` and the checksum counters are absent.
    """

    def __init__(self, task: Task, batch: Batch) -> None:
        self.task = task
        self.preds_dtype = batch.preds.dtype
        self._preds = batch.preds.flatten(0, 1)
        self.scores = self._preds.double()
        self._target = batch.target.flatten(0, 1)
        self.labels, is_ignored, is_invalid_target, is_soft = self._read_target()
        self._weights = torch.ones_like(self.labels, dtype=torch.float64)
        if batch.weights is not None:
            self._weights = batch.weights.flatten(0, 1).double()
        self.groups = torch.zeros_like(self.labels[:, :1])
        is_valid_group = self.groups == 0
        if batch.groups is not None:
            self.groups, is_valid_group = _to_indices(
                batch.groups.flatten(0, 1), task.num_groups or 1
            )

        is_usable = ~is_ignored & (self._weights != 0)
        self.counter_masks: dict[ValidationCounter, Tensor] = {}
        for counter, mask in (
            (ValidationCounter.INVALID_WEIGHT, ~(self._weights.isfinite() & (self._weights >= 0))),
            (ValidationCounter.INVALID_GROUP, ~is_valid_group),
            (ValidationCounter.INVALID_TARGET, is_invalid_target),
            (ValidationCounter.INVALID_PREDICTION, self._find_invalid_predictions()),
        ):
            self.counter_masks[counter] = is_usable & mask
            is_usable = is_usable & ~mask
        self.counter_masks[ValidationCounter.USABLE] = is_usable
        self.counter_masks[ValidationCounter.SOFT_TARGET] = is_usable & is_soft
        self.counter_masks[ValidationCounter.FRACTIONAL_WEIGHT] = is_usable & (
            self._weights.frac() != 0
        )
        self.counter_masks[ValidationCounter.WEIGHTED] = is_usable & (self._weights != 1)

    def get_weights(self, spec: AccumulatorSpec) -> Tensor:
        """Return the (N, columns) weights, with 0 for the targets that `spec` excludes."""
        is_included = self.counter_masks[ValidationCounter.USABLE]
        if spec.requires_probabilities:
            is_included = is_included & ~(
                self.out_of_range if spec.allows_unnormalized else self.not_probability
            )
        if not spec.accepts_soft_targets:
            is_included = is_included & ~self.counter_masks[ValidationCounter.SOFT_TARGET]
        return self._weights.where(is_included, 0)

    def get_validated_labels(self, spec: AccumulatorSpec) -> Tensor:
        """Return the (N, columns) labels, with -1 for the targets that `spec` excludes."""
        return self.labels.where(self.get_weights(spec) > 0, -1).to(get_label_dtype(self.task))

    @cached_property
    def not_probability(self) -> Tensor:
        """(N, columns): the condition of `NOT_PROBABILITY`, for usable and unusable targets."""
        task, scores = self.task, self.scores
        if not self.preds_dtype.is_floating_point or (task.from_logits and not task.is_multiclass):
            return torch.zeros_like(self.labels, dtype=torch.bool)
        if task.from_logits:
            return scores.amax(1, keepdim=True) == math.inf
        if not task.is_multiclass:
            return self._is_outside_unit_interval
        return self.out_of_range | ((scores.sum(1, keepdim=True) - 1).abs() > SUM_TOLERANCE)

    @cached_property
    def out_of_range(self) -> Tensor:
        """(N, columns): the condition of `OUT_OF_RANGE`, for usable and unusable targets."""
        task = self.task
        if not self.preds_dtype.is_floating_point or not (task.from_logits or task.is_multiclass):
            return torch.zeros_like(self.labels, dtype=torch.bool)
        if not task.is_multiclass:
            return self._is_outside_unit_interval
        if not task.from_logits:
            return self._is_outside_unit_interval.any(1, keepdim=True)
        return (self.scores.gather(1, self.labels) < 0) | (self.gather_top_class(self.scores) > 1)

    @property
    def _is_outside_unit_interval(self) -> Tensor:
        return (self.scores < 0) | (self.scores > 1)

    @cached_property
    def target_probabilities(self) -> Tensor:
        """(N, C): the target's probability of each class, or of each label being positive."""
        if self._target.shape[1] == self.task.width:
            return self._target.double()
        return (self.classes == self.labels).double()

    @cached_property
    def classes(self) -> Tensor:
        """(C,): the index of each class or label."""
        return torch.arange(self.task.width, device=self.scores.device)

    @cached_property
    def top_class(self) -> Tensor:
        """(N, 1), multiclass: the predicted class."""
        return find_top_class(self.task, self._preds, self.labels)

    def gather_top_class(self, values: Tensor) -> Tensor:
        """Return the (N, 1) elements of (N, C) `values` at each row's predicted class."""
        return values.gather(1, self.top_class)

    def get_target_distribution(self) -> tuple[Tensor, Tensor]:
        """Return class indices, and target probabilities that they broadcast against.

        A subclass may omit the classes whose target probability is 0.
        """
        return self.classes, self.target_probabilities

    def predict_labels(self, spec: AccumulatorSpec) -> Tensor:
        """Return the (N, columns) labels predicted under the `top_k` or `thresholds` of `spec`."""
        return predict_labels(self.task, spec, self._preds, self.labels).long()

    def compute_hit_probability(self, spec: AccumulatorSpec) -> Tensor:
        """Return the (N, 1) probability that the true class is in the top k under random ties."""
        if not self.preds_dtype.is_floating_point:
            return (self.top_class == self.labels).double()
        rank = rank_true_class(self.task, self._preds, self.labels)
        probability = ((spec.top_k - rank.higher_count).double() / (1 + rank.tied_count)).clamp_(
            0, 1
        )
        return probability.where(rank.true_score > -math.inf, 0)

    @cached_property
    def log_odds(self) -> Tensor:
        """(N, C): log(p / (1 - p)) of each class or label. Unlike p, it does not saturate."""
        if not self.task.from_logits:
            return self.scores.logit()
        if not self.task.is_multiclass:
            return self.scores
        # A class's odds are its exponential divided by the sum of those of all other classes.
        # `log_complement` is the log of that sum, and `log_remainder` is its value for the top
        # class, which is computed separately to avoid cancellation.
        shifted_logits = self.scores - self.gather_top_class(self.scores)
        log_remainder = shifted_logits.scatter(1, self.top_class, -math.inf).logsumexp(
            1, keepdim=True
        )
        log_complement = (log_remainder.exp() - shifted_logits.exp()).log1p()
        return shifted_logits - log_complement.scatter(1, self.top_class, log_remainder)

    @cached_property
    def probabilities(self) -> Tensor:
        """(N, C): the predicted probability of each class, or of each label being positive."""
        return self.log_odds.sigmoid() if self.task.from_logits else self.scores

    @cached_property
    def errors(self) -> Tensor:
        """(N, C): predicted minus target probability, without cancellation if both are near 1."""
        if not self.task.from_logits:
            return self.scores - self.target_probabilities
        return (
            self.probabilities * (1 - self.target_probabilities)
            - (-self.log_odds).sigmoid() * self.target_probabilities
        )

    def _read_target(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return (N, columns) labels, and masks of the ignored, invalid and soft targets."""
        task, target = self.task, self._target
        # Cast to 64 bits before comparing: in uint8, 156 would equal an `ignore_index` of -100.
        target = target.double() if target.is_floating_point() else target.long()
        all_false = torch.zeros_like(target[:, : task.targets_per_row], dtype=torch.bool)
        is_ignored = all_false if task.ignore_index is None else target == task.ignore_index
        if task.is_multiclass and target.shape[1] == 1:
            labels, is_valid = _to_indices(target, task.width)
            return labels, is_ignored, ~is_valid, all_false
        if task.has_target_scores:
            max_score, labels = target.max(1, keepdim=True)
            is_valid = max_score.isfinite()
            if not task.from_logits:
                is_normalized = (target.sum(1, keepdim=True) - 1).abs() <= SUM_TOLERANCE
                is_valid = is_normalized & (target >= 0).all(1, keepdim=True)
            return labels, all_false, ~is_valid, all_false
        is_invalid, is_soft = ~((target >= 0) & (target <= 1)), (target > 0) & (target < 1)
        if not task.is_multiclass:
            return (target == 1).long(), is_ignored, is_invalid, is_soft
        labels, is_soft = (target == 1).byte().argmax(1, keepdim=True), is_soft.any(1, keepdim=True)
        is_unnormalized = (target.sum(1, keepdim=True) - 1).abs() > SUM_TOLERANCE
        # A row with one value per class is ignored if it holds an `ignore_index` outside [0, 1], or
        # if it is the one-hot encoding of `ignore_index`.
        is_row_ignored = (is_ignored & is_invalid).any(1, keepdim=True)
        is_invalid = is_invalid.any(1, keepdim=True) | is_unnormalized
        if task.ignore_index is not None:
            is_row_ignored |= ~is_invalid & ~is_soft & (labels == task.ignore_index)
        return labels, is_row_ignored, is_invalid, is_soft

    def _find_invalid_predictions(self) -> Tensor:
        """Return the (N, columns) mask for `ValidationCounter.INVALID_PREDICTION`."""
        if not self.preds_dtype.is_floating_point:
            _, is_valid = _to_indices(
                self.scores, self.task.width if self.task.is_multiclass else 2
            )
            return ~is_valid
        if not self.task.is_multiclass:
            return self.scores.isnan()
        return ~(self.scores.amax(1, keepdim=True) > -math.inf)


def predict_labels(task: Task, spec: AccumulatorSpec, preds: Tensor, labels: Tensor) -> Tensor:
    """Return the labels predicted under the `top_k` or `thresholds` of `spec`.

    Args:
        task: Determines whether `top_k` (multiclass) or `thresholds` applies.
        spec: The accumulator that the predictions are counted in.
        preds: The (..., width) scores, predicted labels or packed `LogitSummary`.
        labels: The (..., columns) true labels, which must be valid indices.

    Returns:
        A tensor of shape (..., columns). A multiclass row predicts its true class if that is in
        the `top_k`, and its top class otherwise.
    """
    if not task.is_multiclass:
        return preds >= spec.get_thresholds(preds.dtype, preds.device)
    if spec.top_k == 1:
        return find_top_class(task, preds, labels)
    rank = rank_true_class(task, preds, labels)
    is_hit = (rank.higher_count + rank.tied_before_count < spec.top_k) & (
        rank.true_score > -math.inf
    )
    return labels.where(is_hit, find_top_class(task, preds, labels))


def rank_true_class(task: Task, preds: Tensor, labels: Tensor) -> TrueClassRank:
    """Return the rank of each row's true class among the row's scores."""
    if holds_summaries(task, preds.dtype, preds.shape[-1]):
        return TrueClassRank(*LogitSummary.unpack(preds)[: len(TrueClassRank._fields)])
    return TrueClassRank.from_scores(preds, labels, preds.gather(-1, labels.long()))


def find_top_class(task: Task, preds: Tensor, labels: Tensor) -> Tensor:
    """Return the (..., 1) class with the highest score, or the lowest such class in a tie.

    The true `labels` are read only if `preds` holds a packed `LogitSummary`.
    """
    if holds_summaries(task, preds.dtype, preds.shape[-1]):
        summary = LogitSummary.unpack(preds)
        return labels.where(summary.is_correct(labels), summary.max_other_class.long())
    if preds.is_floating_point():
        return xp.argmax_rows(preds)
    return preds.long().clamp(0, task.width - 1)


def _to_indices(values: Tensor, index_count: int) -> tuple[Tensor, Tensor]:
    """Return `values` as indices in [0, `index_count`), with 0 if invalid, and a validity mask."""
    values = values.double()
    is_valid = (values >= 0) & (values < index_count) & (values.frac() == 0)
    return values.where(is_valid, 0).long(), is_valid

"""Detect two input errors from the values of the first batches.

1. `preds` are probabilities, the outputs of a softmax or a sigmoid, but `from_logits` is True.
2. `target` is one-hot, but each of its elements would be counted as a separate row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.base.task import SUM_TOLERANCE, Task
from torch_clfmetrics.batch.layout import Batch

# Batches are inspected until one rules out both input errors, up to this many. The check for a
# sigmoid's outputs continues beyond that until it has seen `_MIN_SIGMOID_SCORES` scores.
_MAX_BATCHES = 64
# The checks read a slice of each batch, with at most this many indices on each sliced axis.
_MAX_SLICE_LENGTH = 64
# The maximum number of rows per batch that the check for a softmax's outputs reads.
_MAX_SOFTMAX_ROWS = 64
# The maximum number of vectors per batch that the check for one-hot targets reads.
_MAX_ONE_HOT_VECTORS = 4096
# The number of values that must be consistent with an input error before it is reported, since
# fewer could be a coincidence. The values are non-integer scores in rows that sum to 1, and
# elements of one-hot targets.
_MIN_FRACTIONAL_SCORES = 8
_MIN_ONE_HOT_ELEMENTS = 16
# Scores are reported as a sigmoid's outputs if there are at least `_MIN_SIGMOID_SCORES` of them,
# all in [0, 1], and their extremes are within `_SIGMOID_MARGIN` of 0 and of 1. That many logits
# would almost never cover that interval without leaving it.
_MIN_SIGMOID_SCORES, _SIGMOID_MARGIN = 1000, 0.02


class _ScoreRange(NamedTuple):
    """The extremes of the inspected binary or multilabel scores, and their number."""

    minimum: float = math.inf
    maximum: float = -math.inf
    score_count: int = 0


class InputValidator:
    """Detects probabilities that are declared as logits, and one-hot targets read as rows.

    Reading values synchronizes the host with the device. For ordinary input, the shapes or the
    first batch rule out both input errors, and no later batch is read.

    Args:
        task: How the batches are interpreted.
        needs_probabilities: Whether a metric's value depends on `from_logits` being correct.
    """

    def __init__(self, task: Task, needs_probabilities: bool) -> None:
        self._task = task
        self._batch_count = 0
        # `_fractional_score_count`, `_score_range` and `_one_hot_count` hold the evidence so far
        # for softmax outputs, sigmoid outputs and one-hot targets. Each becomes None once that
        # input error is ruled out.
        applies_softmax = task.is_multiclass and task.from_logits and needs_probabilities
        self._fractional_score_count = 0 if applies_softmax else None
        applies_sigmoid = not task.is_multiclass and task.from_logits and needs_probabilities
        self._score_range = _ScoreRange() if applies_sigmoid else None
        self._one_hot_count = None if task.kind == "multilabel" or task.infers_logits else 0

    @property
    def is_finished(self) -> bool:
        """Whether later batches need no inspection."""
        if self._score_range is not None:
            has_enough_scores = self._score_range.score_count >= _MIN_SIGMOID_SCORES
            return has_enough_scores and self._batch_count >= _MAX_BATCHES
        are_errors_ruled_out = self._fractional_score_count is None and self._one_hot_count is None
        return are_errors_ruled_out or self._batch_count >= _MAX_BATCHES

    def needs_values(self, target: Tensor) -> bool:
        """Return False if the settings and the shape of `target` rule out both input errors."""
        if self._score_range is not None and target.numel() >= _MIN_SIGMOID_SCORES:
            return True
        return self._fractional_score_count is not None or (
            self._one_hot_count is not None and target.ndim > 1
        )

    def validate_batch(self, batch: Batch, preds: Tensor, target: Tensor) -> None:
        """Raise a `ValueError` if this batch and the earlier ones show either input error.

        Args:
            batch: `preds` and `target`, viewed as (samples, positions, width).
            preds: The predictions, in their original shape.
            target: The targets, in their original shape.
        """
        if self.is_finished or not len(batch.preds):
            return
        # Reading values would synchronize, which is not allowed during CUDA graph capture.
        if preds.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if self._fractional_score_count is not None:
            self._fractional_score_count = self._check_softmax_outputs(
                batch.preds, self._fractional_score_count
            )
        if self._score_range is not None:
            self._score_range = _check_sigmoid_outputs(batch.preds, self._score_range)
        if self._one_hot_count is not None:
            is_one_row_per_element = batch.preds.shape[2] == 1 and preds.numel() == target.numel()
            if is_one_row_per_element:
                self._one_hot_count = self._check_one_hot_target(preds, target, self._one_hot_count)
            else:
                self._one_hot_count = None
        self._batch_count += 1

    def _check_softmax_outputs(self, scores: Tensor, previous_count: int) -> int | None:
        """Raise if `scores` are the outputs of a softmax, although they are declared as logits.

        Args:
            scores: Shape (samples, positions, classes).
            previous_count: The result for the earlier batches.

        Returns:
            The number of non-integer scores so far, or None if `scores` are not probabilities.
        """
        # Logits usually have a negative value in the first row, so this check avoids the copy
        # to the CPU below.
        if not scores.is_floating_point() or scores[0, 0].amin().item() < 0:
            return None
        sample_count = max(1, _MAX_SOFTMAX_ROWS // scores.shape[1])
        rows = scores[:sample_count, :_MAX_SOFTMAX_ROWS].flatten(0, 1)
        rows = rows.cpu().double().nan_to_num(0)
        rows = rows[rows.any(1)]  # Padding rows may be all zeros or NaN.
        if (rows < 0).any() or ((rows.sum(1) - 1).abs() > SUM_TOLERANCE).any():
            return None
        fractional_score_count = previous_count + int(rows.frac().count_nonzero())
        if fractional_score_count >= _MIN_FRACTIONAL_SCORES:
            raise ValueError(
                "The metric has `from_logits=True`, but `preds` are probabilities: every row sums "
                "to 1. If the model ends in a softmax, use `from_logits=False`."
            )
        return fractional_score_count

    def _check_one_hot_target(
        self, preds: Tensor, target: Tensor, previous_count: int
    ) -> int | None:
        """Raise if `target` is one-hot and its class axis would be read as pixels or tokens.

        Args:
            preds: The predictions, with as many elements as `target`.
            target: The targets, in their original shape.
            previous_count: The result for the earlier batches.

        Returns:
            The number of one-hot elements so far, or None if `target` is not one-hot.
        """
        num_classes = max(2, self._task.width)  # The binary task has size 1, but two classes.
        class_axes = [
            axis for axis in (1, -1) if target.ndim > 1 and target.shape[axis] == num_classes
        ]
        for axis in class_axes:
            pred_vectors = _subsample_vectors(preds.reshape(target.shape), axis)
            target_vectors = _subsample_vectors(target, axis)
            if not _is_one_hot(target_vectors):
                continue
            # With one-hot targets, `preds` would be either scores or one-hot as well.
            if not (preds.is_floating_point() or _is_one_hot(pred_vectors)):
                continue
            # In a valid batch, each sample may hold the scores of one positive and one negative,
            # so that every target vector is [1, 0]. Identical target vectors are therefore
            # inconclusive, unless `preds` sum to 1.
            preds_sum_to_one = ((pred_vectors.sum(1) - 1).abs() <= SUM_TOLERANCE).all()
            vector_count = len(target_vectors)
            are_targets_identical = (target_vectors == target_vectors[0]).all() and vector_count > 1
            if not preds_sum_to_one and are_targets_identical:
                return previous_count
            one_hot_count = previous_count + target_vectors.numel()
            if one_hot_count < _MIN_ONE_HOT_ELEMENTS:
                return one_hot_count
            advice = "`preds.float()`" if self._task.is_multiclass else f"`target.argmax({axis})`"
            raise ValueError(
                f"`target` of shape {tuple(target.shape)} is one-hot, but with `preds` of the same "
                f"shape each of its elements would count as a separate row. Pass {advice} or, if "
                "the elements are separate rows, flatten both."
            )
        return None


def _check_sigmoid_outputs(scores: Tensor, previous_range: _ScoreRange) -> _ScoreRange | None:
    """Raise if `scores` are the outputs of a sigmoid, although they are declared as logits.

    Args:
        scores: Shape (samples, positions, labels).
        previous_range: The result for the earlier batches.

    Returns:
        The range of the scores so far, or None if `scores` are not probabilities.
    """
    if not scores.is_floating_point():
        return None
    # A small slice of logits nearly always has a value outside [0, 1]. Checking it first avoids
    # reading a large batch in full.
    leading_scores = scores[:_MAX_SLICE_LENGTH, :_MAX_SLICE_LENGTH, :_MAX_SLICE_LENGTH]
    for inspected_scores in leading_scores, scores:
        minimum, maximum = (bound.item() for bound in inspected_scores.aminmax())
        if not 0 <= minimum <= maximum <= 1:
            return None
    minimum, maximum = min(minimum, previous_range.minimum), max(maximum, previous_range.maximum)
    score_count = previous_range.score_count + scores.numel()
    # Rounding to three decimals removes the representation error of the scores' dtype. For example,
    # 0.02 in bfloat16 is 0.02002, which would exceed `_SIGMOID_MARGIN`.
    reaches_bounds = round(max(minimum, 1 - maximum), 3) <= _SIGMOID_MARGIN
    if score_count >= _MIN_SIGMOID_SCORES and reaches_bounds:
        raise ValueError(
            f"The metric has `from_logits=True`, but `preds` are probabilities: {score_count:,} "
            f"scores range from {minimum:.3g} to {maximum:.3g}. If the model ends in a sigmoid, "
            "use `from_logits=False`."
        )
    return _ScoreRange(minimum, maximum, score_count)


def _subsample_vectors(tensor: Tensor, axis: int) -> Tensor:
    """Return evenly spaced vectors along `axis`, from the first samples of `tensor`.

    Returns:
        A float64 tensor on the CPU, of shape (vectors, tensor.shape[axis]), with at most
        `_MAX_ONE_HOT_VECTORS` vectors.
    """
    vectors = tensor[:_MAX_SLICE_LENGTH].movedim(axis, -1).flatten(0, -2)
    return vectors[:: 1 + len(vectors) // _MAX_ONE_HOT_VECTORS].cpu().double()


def _is_one_hot(vectors: Tensor) -> bool:
    return bool(((vectors == 0) | (vectors == 1)).all() and (vectors.sum(1) == 1).all())

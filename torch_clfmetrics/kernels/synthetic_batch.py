"""Generate a small batch that exercises every validation counter.

Its values are chosen so that rounding differences between kernels cannot change any count.
"""

import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch, BatchLayout
from torch_clfmetrics.kernels.reference.rows import Rows
from torch_clfmetrics.kernels.spec import BufferSpec, StatisticType

# A coarse grid of logits produces ties, and keeps most rows away from thresholds.
_LOGIT_GRID = np.arange(-12, 13) / 4
# The increase of a confident prediction's logit. A binary logit is shifted by half of this value.
_LOGIT_MARGIN = 7
# The expected fraction of rows whose predicted labels are copied from the true labels. The other
# rows predict random labels.
_CORRECT_FRACTION = 0.7
# The expected fraction of multiclass rows whose predicted class gets `_LOGIT_MARGIN`.
_CONFIDENT_FRACTION = 0.8
# The values for `_EdgeCase.INVALID_TARGET` and `_EdgeCase.NOT_PROBABILITY`.
_INVALID_TARGET = -2
_INVALID_PROBABILITY = 1.5
# The minimum distance between a row's log-odds and any threshold. It is much larger than the
# rounding error of a kernel's log-odds.
_MIN_THRESHOLD_DISTANCE = 1e-4
# Each edge case occurs once in this many targets.
_EDGE_CASE_PERIOD = 23


class _EdgeCase(IntEnum):
    """The target index, modulo `_EDGE_CASE_PERIOD`, at which each edge case occurs.

    The cases with the lowest values occur even in a batch that has few rows.
    """

    IGNORED = 1
    SOFT = 2
    INVALID_PREDICTION = 4
    INVALID_TARGET = 7
    INVALID_WEIGHT = 9
    INVALID_GROUP = 12
    NOT_PROBABILITY = 16


def generate_synthetic_batch(
    buffer_spec: BufferSpec, layout: BatchLayout, sample_count: int, position_count: int
) -> Batch:
    """Generate a deterministic batch of contiguous CPU tensors.

    Args:
        buffer_spec: The task and the accumulators that the batch is for.
        layout: Supplies the dtypes and widths of the tensors.
        sample_count: The size of the first axis.
        position_count: The size of the second axis.

    Returns:
        Tensors of shape (samples, positions, width).
    """
    task, rng = buffer_spec.task, np.random.default_rng(0)
    shape = (sample_count, position_count, task.targets_per_row)
    edge_cases = np.arange(math.prod(shape)).reshape(shape) % _EDGE_CASE_PERIOD
    # `self_check.py` truncates a large confusion matrix to the rows of its first true classes.
    confusion_row_counts = [
        spec.shape[0]
        for spec in buffer_spec.specs
        if spec.statistic_type is StatisticType.CONFUSION
    ]
    class_count = min([task.width if task.is_multiclass else 2, *confusion_row_counts])
    labels = rng.integers(class_count, size=shape)
    # Make class 0 frequent, like the background class in segmentation, unless it is ignored.
    if task.ignore_index != 0:
        labels *= rng.integers(2, size=shape)

    preds = _to_tensor(_generate_preds(task, layout, labels, edge_cases, rng), layout.preds.dtype)
    target = _to_tensor(_generate_target(task, layout, labels, edge_cases), layout.target.dtype)
    # The cast to a narrow dtype can turn an invalid label into a valid class that has no row in the
    # truncated confusion matrix.
    if confusion_row_counts and layout.target.width == 1:
        target[(target.double() >= class_count) & (target.double() < task.width)] = 0
    weights = groups = None
    if layout.weights is not None:
        # Multiples of 0.5 include the weights 0 and 1, and fractional weights.
        valid_weights = rng.integers(8, size=shape) / 2
        weights = _to_tensor(
            np.where(edge_cases == _EdgeCase.INVALID_WEIGHT, -1, valid_weights),
            layout.weights.dtype,
        )
    if layout.groups is not None:
        group_indices = rng.integers(task.num_groups or 1, size=(sample_count, position_count, 1))
        groups = _to_tensor(
            np.where(edge_cases[..., :1] == _EdgeCase.INVALID_GROUP, -1, group_indices),
            layout.groups.dtype,
        )
    batch = Batch(preds, target, weights, groups)
    if task.is_multiclass and task.from_logits and layout.has_scores:
        _invalidate_rows_near_thresholds(buffer_spec, batch)
    return batch


def _generate_preds(
    task: Task, layout: BatchLayout, labels: Array, edge_cases: Array, rng: np.random.Generator
) -> Array:
    """Generate (samples, positions, width) scores or predicted labels.

    Args:
        task: Determines the width, and whether scores are logits or probabilities.
        layout: Determines whether to generate scores or predicted labels.
        labels: The (samples, positions, targets per row) true labels.
        edge_cases: Each target's index modulo `_EDGE_CASE_PERIOD`, in the shape of `labels`.
        rng: The source of the random values.
    """
    is_correct = rng.random((*labels.shape[:2], 1)) < _CORRECT_FRACTION
    random_labels = rng.integers(task.width if task.is_multiclass else 2, size=labels.shape)
    predicted_labels = np.where(is_correct, labels, random_labels)
    if not layout.has_scores:
        return np.where(edge_cases == _EdgeCase.INVALID_PREDICTION, -1, predicted_labels)
    scores = rng.choice(_LOGIT_GRID, (*labels.shape[:2], task.width))
    if task.is_multiclass:
        margins = _LOGIT_MARGIN * (rng.random(is_correct.shape) < _CONFIDENT_FRACTION)
        scores += margins * (np.arange(task.width) == predicted_labels)
    else:
        scores += _LOGIT_MARGIN / 2 * is_correct * (2 * predicted_labels - 1)
    if not task.from_logits:
        odds = np.exp(scores)
        scores = odds / (odds.sum(2, keepdims=True) if task.is_multiclass else 1 + odds)
        scores = np.where(edge_cases == _EdgeCase.NOT_PROBABILITY, _INVALID_PROBABILITY, scores)
    # In a multiclass row, only the last class's score becomes NaN.
    scores[..., -task.targets_per_row :][edge_cases == _EdgeCase.INVALID_PREDICTION] = math.nan
    return scores


def _generate_target(task: Task, layout: BatchLayout, labels: Array, edge_cases: Array) -> Array:
    """Encode `labels` as indices or one-hot rows, and insert soft, ignored and invalid targets."""
    target = labels
    if layout.target.width > task.targets_per_row:
        target = np.arange(task.width) == labels
    if layout.target.width == task.width and layout.target.dtype.is_floating_point:
        # A soft target moves a quarter of the probability to the next class or the opposite label.
        wrong_target = np.roll(target, 1, axis=2) if task.is_multiclass else 1 - target
        target = np.where(edge_cases == _EdgeCase.SOFT, 0.75 * target + 0.25 * wrong_target, target)
    if task.ignore_index is not None:
        target = np.where(edge_cases == _EdgeCase.IGNORED, np.int64(task.ignore_index), target)
    return np.where(edge_cases == _EdgeCase.INVALID_TARGET, _INVALID_TARGET, target)


def _to_tensor(values: Array, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`. A cast to integers goes through int64, so that overflow wraps around."""
    tensor = torch.from_numpy(values)
    return (tensor if dtype.is_floating_point else tensor.long()).to(dtype)


def _invalidate_rows_near_thresholds(buffer_spec: BufferSpec, batch: Batch) -> None:
    """Set rows to NaN if one of their multiclass log-odds is close to a threshold.

    Those log-odds are the only values that a kernel computes, and thus rounds, before comparing
    them with thresholds.
    """
    binned_specs = [spec for spec in buffer_spec.specs if spec.is_binned]
    if binned_specs:
        log_odds, preds = Rows(buffer_spec.task, batch).log_odds, batch.preds
        spec_thresholds = [spec.get_thresholds(preds.dtype, preds.device) for spec in binned_specs]
        thresholds = torch.cat(spec_thresholds).double().sort().values
        lower_bins, upper_bins = (
            torch.searchsorted(thresholds, log_odds + offset)
            for offset in (-_MIN_THRESHOLD_DISTANCE, _MIN_THRESHOLD_DISTANCE)
        )
        preds.flatten(0, 1)[(lower_bins != upper_bins).any(1)] = math.nan

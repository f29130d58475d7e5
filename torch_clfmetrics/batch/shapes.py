"""Infer the role of each axis from shapes, and view each tensor as (samples, positions, width)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch_clfmetrics.base.task import SUM_TOLERANCE, UNKNOWN_CLASS_COUNT, Task
from torch_clfmetrics.batch.layout import Batch


def arrange_batch(
    task: Task,
    class_dim: int | None,
    preds: Tensor,
    target: Tensor,
    weights: Tensor | None,
    groups: Tensor | None,
) -> tuple[Batch, int | None]:
    """View each tensor of a batch as (samples, positions, width).

    Nothing is copied unless a sample's position axes cannot be flattened to one stride, as in a
    cropped image.

    Args:
        task: Determines the number of classes or labels.
        class_dim: The class axis, 1 or -1, if an argument or an earlier batch has determined it.
        preds: Scores or predicted labels, as `normalize_preds` returns them.
        target: Labels, or one-hot or soft targets in the shape of `preds`.
        weights: One weight per sample or per target.
        groups: One group index per sample or per row.

    Returns:
        The views, and the `class_dim` for later batches.
    """
    class_axis = _find_class_axis(task, class_dim, preds, target)
    # A (B, C) batch does not determine `class_dim`, since its axis 1 is also its last axis.
    if class_axis is not None and _find_last_non_singleton_axis(preds) > 1:
        class_dim = 1 if class_axis == 1 else -1
    row_shape = [size for axis, size in enumerate(preds.shape) if axis != class_axis]
    has_target_per_class = class_axis is not None and not _are_equal_when_squeezed(
        row_shape, target.shape
    )
    if (
        task.has_target_scores
        and preds.numel()
        and not (has_target_per_class and target.is_floating_point())
    ):
        raise ValueError(
            f"`target` must hold the other model's floating-point scores, in the shape of "
            f"`preds`, {tuple(preds.shape)}, but has shape {tuple(target.shape)} and dtype "
            f"{target.dtype}."
        )
    if not has_target_per_class and _are_equal_when_squeezed(row_shape, target.shape):
        row_shape = list(target.shape)
    sample_count, position_count = (row_shape[0] if row_shape else 1), math.prod(row_shape[1:])

    def view_like_preds(tensor: Tensor) -> Tensor:
        """View a tensor with as many elements as `preds` as (samples, positions, width)."""
        if class_axis is None:
            return tensor.reshape(sample_count, position_count, 1)
        classes_last = tensor.reshape(preds.shape).movedim(class_axis, -1)
        return classes_last.reshape(sample_count, position_count, task.width)

    def view_per_row(name: str, tensor: Tensor, allows_per_label: bool) -> Tensor:
        """View the argument `name` as (samples, positions, width), broadcasting it if necessary.

        The width is 1 or, if `allows_per_label` and `tensor` has a value per label, `task.width`.
        """
        if tensor.numel() == sample_count and tensor.shape[:1] in ((), (sample_count,)):
            return tensor.reshape(sample_count, 1, 1).expand(sample_count, position_count, 1)
        if allows_per_label and _are_equal_when_squeezed(tensor.shape, target.shape):
            return view_like_preds(tensor)
        if allows_per_label and _is_broadcastable_to(tensor.shape, target.shape):
            return view_like_preds(tensor.expand(target.shape))
        if _are_equal_when_squeezed(tensor.shape, row_shape):
            return tensor.reshape(sample_count, position_count, 1)
        if _is_broadcastable_to(tensor.shape, row_shape):
            return tensor.expand(row_shape).reshape(sample_count, position_count, 1)
        per_target_shape = tuple(target.shape if allows_per_label else row_shape)
        raise ValueError(
            f"`{name}` has shape {tuple(tensor.shape)}, but must hold one value per sample, "
            f"{(sample_count,)}"
            + (
                "."
                if per_target_shape == (sample_count,)
                else f", or per target, {per_target_shape}."
            )
        )

    if weights is not None:
        weights = view_per_row("sample_weight", weights, allows_per_label=task.kind == "multilabel")
        weights = weights.expand(sample_count, position_count, task.targets_per_row)
    if groups is not None:
        groups = view_per_row(_get_group_parameter_names(task), groups, allows_per_label=False)
    scores = view_like_preds(preds)
    if task.is_multiclass and class_axis is not None and not scores.is_floating_point():
        scores = _convert_one_hot_predictions(scores)
    targets = (
        view_like_preds(target)
        if has_target_per_class
        else target.reshape(sample_count, position_count, 1)
    )
    return Batch(scores, targets, weights, groups), class_dim


def normalize_preds(task: Task, preds: Tensor, target: Tensor) -> Tensor:
    """Convert `preds` to a form that `arrange_batch` accepts.

    Returns:
        - For the binary task with two scores per target, the scores of class 1.
        - For scores under `num_classes=None`, the int64 labels with the highest scores.
        - For predicted labels of a floating-point dtype, the same labels in int64.
        - Otherwise, `preds` itself.
    """
    if not preds.is_floating_point() or not preds.numel():
        return preds
    if task.kind == "binary" and preds.numel() == 2 * target.numel() and 2 in preds.shape:
        return _get_positive_class_scores(task, preds, target)
    if task.width == UNKNOWN_CLASS_COUNT and preds.ndim == target.ndim + 1:
        # A row with a NaN score gets the invalid label -1, which the validation counters report.
        return preds.argmax(1).masked_fill_(preds.isnan().any(1), -1)
    has_class_axis = task.width in preds.shape[1:] or preds.shape == (task.width,)
    if (
        task.is_multiclass
        and _are_equal_when_squeezed(preds.shape, target.shape)
        and not has_class_axis
    ):
        # A non-integer becomes an out-of-range label, which the validation counters report.
        return preds.double().where(preds.frac() == 0, -1).clamp(-1, task.width).long()
    return preds


def _convert_one_hot_predictions(scores: Tensor) -> Tensor:
    """Convert integer or boolean `scores` with the classes on the last axis to float64.

    A row of zeros and ones that is not one-hot predicts no single class. It becomes NaN, which the
    validation counters report. A row with any other integer is kept as scores, such as vote counts.
    """
    values = scores.double()
    is_zero_or_one = values * values == values
    has_other_integers = ~is_zero_or_one.all(-1, keepdim=True)
    return values.where(has_other_integers | (values.sum(-1, keepdim=True) == 1), math.nan)


def _get_group_parameter_names(task: Task) -> str:
    """Return the names of the parameters that the group index is derived from.

    The result has no outer backticks, because the error message in `arrange_batch` adds them.
    """
    if (task.num_groups or task.has_group_ids) and not task.per_model:
        return "groups` or `clusters" if task.clustered else "groups"
    return "clusters"


def _get_positive_class_scores(task: Task, preds: Tensor, target: Tensor) -> Tensor:
    """Return the logit or probability of class 1, from `preds` with the scores of two classes."""
    axis = _find_class_axis(
        replace(task, kind="multiclass", width=2), task.class_dim, preds, target
    )
    assert axis is not None
    if task.from_logits:
        # The softmax probability of class 1 is the sigmoid of the difference of the two logits.
        dtype = torch.promote_types(preds.dtype, torch.float32)
        return preds.select(axis, 1).to(dtype) - preds.select(axis, 0)
    # With `from_logits=False`, two outputs that do not sum to 1 are probably logits. Their score
    # becomes NaN, which the validation counters report.
    sums_to_one = (preds.sum(axis, dtype=torch.float32) - 1).abs() <= SUM_TOLERANCE
    return preds.select(axis, 1).where(sums_to_one, math.nan)


def _find_class_axis(
    task: Task, class_dim: int | None, preds: Tensor, target: Tensor
) -> int | None:
    """Return the class or label axis of `preds`, or None if `preds` has none.

    Only axis 1 and the last axis are considered, or the one of them that `class_dim` selects.

    Raises:
        ValueError: If the shapes fit both of those axes, or do not fit `task`.
    """
    has_same_shape = _are_equal_when_squeezed(preds.shape, target.shape)
    # Bools cannot index more than two classes, so with an axis of `task.width` they are one-hot.
    is_one_hot = preds.dtype == torch.bool and task.width > 2 and task.width in preds.shape[1:]
    has_predicted_labels = not preds.is_floating_point() and not is_one_hot
    if has_same_shape and (task.width == 1 or (task.is_multiclass and has_predicted_labels)):
        return None
    last_axis = _find_last_non_singleton_axis(preds)
    candidate_axes = {last_axis} if last_axis <= 1 else {1, last_axis}
    if class_dim is not None and last_axis > 1:
        candidate_axes = {1 if class_dim == 1 else last_axis}

    def can_be_class_axis(axis: int) -> bool:
        if task.kind == "binary" or preds.shape[axis : axis + 1] != (task.width,):
            return False
        row_shape = _remove_axis(preds.shape, axis)
        return has_same_shape or (
            task.is_multiclass and _are_equal_when_squeezed(row_shape, target.shape)
        )

    matching_axes = list(filter(can_be_class_axis, candidate_axes))
    if len(matching_axes) == 1:
        return matching_axes[0]
    received_shapes = (
        f"`preds` has shape {tuple(preds.shape)} and `target` has shape {tuple(target.shape)}"
    )
    if matching_axes:
        raise ValueError(
            f"{received_shapes}, so the classes could lie on axis 1 or on the last axis. Build "
            "the metric with `class_dim=1` for (B, C, ...) or `class_dim=-1` for (B, ..., C)."
        )
    if preds.numel() == target.numel() == 0 and has_same_shape:
        return None
    raise ValueError(
        f"{received_shapes}. {_describe_expected_shapes(task, class_dim, preds, target)}"
    )


def _describe_expected_shapes(
    task: Task, class_dim: int | None, preds: Tensor, target: Tensor
) -> str:
    """Return the part of a shape error that lists the accepted shapes and the likely causes."""
    if task.kind == "binary":
        return (
            'The "binary" task takes one score or predicted label per target, or the '
            "floating-point scores of two classes."
        )
    layouts = {1: f"(B, {task.width}, ...)", -1: f"(B, ..., {task.width})"}
    layout = " or ".join(layouts.values())
    if class_dim is not None:
        source = "`class_dim` says" if task.class_dim else "in earlier batches"
        layout = f"{layouts[class_dim]}, as {source},"
    if not task.is_multiclass:
        return (
            f"With `num_labels={task.width}`, both must have shape {layout} with 0 or 1 per label."
        )
    is_floating_point = preds.is_floating_point()
    # Each hint maps to whether the shapes suggest it.
    hints = {
        "The order is `(preds, target)`.": target.numel() == preds.numel() * task.width,
        "Floating-point `preds` with an axis of size `num_classes` are scores: for labels pass "
        "`preds.long()`.": is_floating_point and preds.numel() == target.numel(),
        f"If the vocabulary is padded, pass `logits[..., :{task.width}]`.": (
            is_floating_point
            and preds.shape[:-1] == target.shape
            and preds.shape[-1:] > (task.width,)
        ),
        "Flatten both `preds` and `target`, or neither.": (
            preds.numel() == target.numel() * task.width and preds.ndim != target.ndim + 1
        ),
    }
    return (
        f"With `num_classes={task.width}`, pass floating-point scores of shape {layout} with a "
        "target of shape (B, ...) or a one-hot target, or integer predicted labels of the target's "
        "shape."
    ) + "".join(f" {hint}" for hint, applies in hints.items() if applies)


def _find_last_non_singleton_axis(tensor: Tensor) -> int:
    """Return the last axis, not counting trailing axes of size 1."""
    return max((axis for axis, size in enumerate(tensor.shape) if size != 1), default=0)


def _remove_axis(shape: Sequence[int], axis: int) -> list[int]:
    return [*shape[:axis], *shape[axis + 1 :]]


def _are_equal_when_squeezed(shape_a: Sequence[int], shape_b: Sequence[int]) -> bool:
    """Return whether two shapes differ only in axes of size 1."""
    return [size for size in shape_a if size != 1] == [size for size in shape_b if size != 1]


def _is_broadcastable_to(shape: Sequence[int], result_shape: Sequence[int]) -> bool:
    """Return whether `shape` broadcasts to `result_shape` without adding axes."""
    return len(shape) == len(result_shape) and all(
        size in (1, result_size) for size, result_size in zip(shape, result_shape, strict=True)
    )

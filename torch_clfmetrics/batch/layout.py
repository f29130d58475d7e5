"""The canonical view of a batch, and its memory layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Four views of shape (samples, positions, width), with any strides, zero included.

    A sample is one element of the batch axis; its positions are its pixels or tokens. A row is one
    position of one sample.
    """

    preds: Tensor
    """Floating-point scores, one per class or label, or predicted labels, one per target."""
    target: Tensor
    """One value per row or label or, for one-hot and soft multiclass targets, one per class."""
    weights: Tensor | None
    """One weight per row or, for the multilabel task, per label."""
    groups: Tensor | None
    """One group index per row."""


BatchTensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""The tensors of a batch in any shapes. `BatchLayout.view` uses only their addresses."""


class Operand(NamedTuple):
    """The dtype, width and strides of one of a batch's tensors. Strides count elements."""

    dtype: torch.dtype
    width: int
    sample_stride: int
    position_stride: int
    column_stride: int
    """The stride of the last axis, whose length is `width`."""


@dataclass(frozen=True)
class BatchLayout:
    """The shapes, strides, dtypes and device of a batch, without its data addresses."""

    sample_count: int
    position_count: int
    device: torch.device
    preds: Operand
    target: Operand
    weights: Operand | None
    groups: Operand | None

    @classmethod
    def from_batch(cls, batch: Batch) -> "BatchLayout":
        """Read the layout from the views of `batch`."""

        def describe_operand(view: Tensor) -> Operand:
            return Operand(view.dtype, view.shape[2], *view.stride())

        preds, target = describe_operand(batch.preds), describe_operand(batch.target)
        optional_views = (batch.weights, batch.groups)
        weights, groups = (
            None if view is None else describe_operand(view) for view in optional_views
        )
        sample_count, position_count, _ = batch.preds.shape
        return cls(sample_count, position_count, batch.preds.device, preds, target, weights, groups)

    @property
    def operands(self) -> dict[str, Operand]:
        """The tensors that are present, by their names in `Batch`."""
        return {name: operand for name in Batch._fields if (operand := getattr(self, name))}

    @property
    def has_scores(self) -> bool:
        return self.preds.dtype.is_floating_point

    def view(self, *tensors: Tensor | None) -> Batch:
        """View the memory at the addresses of `tensors` as a batch with this layout."""
        views: list[Any] = list(tensors)
        for index, operand in enumerate((self.preds, self.target, self.weights, self.groups)):
            if operand is not None:
                shape = (self.sample_count, self.position_count, operand.width)
                views[index] = _view_with_strides(views[index], shape, operand)
        return Batch(*views)

    def view_preds(self, preds: Tensor) -> Tensor:
        """Like the method `view`, for `preds` alone."""
        shape = (self.sample_count, self.position_count, self.preds.width)
        return _view_with_strides(preds, shape, self.preds)

    def is_stored(self, name: str) -> bool:
        """Return whether the field `name` of `Batch` is present, and must be stored with its rows.

        Boolean weights need not be stored, because the kernel gives a target with weight 0 the
        stored label -1, which excludes it.
        """
        operand = getattr(self, name)
        return operand is not None and (name != "weights" or operand.dtype != torch.bool)

    def get_stored_width(self, name: str) -> int:
        """Return the number of columns to store of the field `name` of `Batch`."""
        operand: Operand = getattr(self, name)
        # Columns with a stride of 0 are equal, so one is stored. `preds` keeps its full width.
        return operand.width if operand.column_stride or name == "preds" else 1

    def copy_rows(self, name: str, tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
        """Copy one tensor of a `flattened` layout to contiguous memory.

        Args:
            name: The field of `Batch` that `tensor` is.
            tensor: The tensor to copy. Only its data address is used, not its shape or strides.
            copy: Returns a contiguous copy of a view.

        Returns:
            A tensor of shape (rows, width).
        """
        operand, width = getattr(self, name), self.get_stored_width(name)
        if self.sample_count == 1:
            return copy(_view_with_strides(tensor, (self.position_count, width), operand))
        return copy(
            _view_with_strides(tensor, (self.sample_count, self.position_count, width), operand)
        ).flatten(0, 1)

    @property
    def flattened(self) -> "BatchLayout":
        """The same rows in the same order, as positions of one sample where the strides allow.

        Kernels iterate over positions, so this maximizes the length of their inner loop.
        """
        operands = self.operands
        if self.position_count == 1:
            operands = {
                name: operand._replace(position_stride=operand.sample_stride)
                for name, operand in operands.items()
            }
        if any(
            operand.sample_stride != operand.position_stride * self.position_count
            for operand in operands.values()
        ):
            return self
        row_count = self.sample_count * self.position_count
        return replace(self, sample_count=1, position_count=row_count, **operands)  # type: ignore[arg-type]


def _view_with_strides(tensor: Tensor, shape: tuple[int, ...], operand: Operand) -> Tensor:
    """View the memory of `tensor` with `shape` and the last `len(shape)` strides of `operand`."""
    detached = tensor.detach() if tensor.requires_grad else tensor
    strides = (operand.sample_stride, operand.position_stride, operand.column_stride)
    return detached.as_strided(shape, strides[-len(shape) :])

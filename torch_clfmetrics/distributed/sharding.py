"""Determine which part of a `DTensor` this rank holds.

`DTensor` is slow to import, so an instance is recognized by its attributes.
"""

import math
from typing import Any

from torch import Tensor

from torch_clfmetrics.base.task import Task


def is_dtensor(value: Any) -> bool:
    return type(value) is not Tensor and hasattr(value, "placements")


class Sharding:
    """The distribution of `preds` over a device mesh.

    An *axis* belongs to a tensor, and a *dimension* to the mesh.

    Args:
        preds: The `DTensor` argument of `update`.
        task: The metric's task.
        class_dim: The metric's argument `class_dim`: 1, -1, or None to infer the class axis.
        target_ndim: The number of axes of `target`.

    Attributes:
        class_axis: The class axis of `preds`, or None if there is no such axis.
        class_mesh_dims: The dimensions of the mesh that shard the classes.
        local_ranges: For each sharded axis of `preds`, the indices that this rank holds.
    """

    def __init__(self, preds: Any, task: Task, class_dim: int | None, target_ndim: int) -> None:
        self.preds, self.mesh = preds, preds.device_mesh
        self.local_ranges: dict[int, range] = {}
        axis_by_mesh_dim: dict[int, int] = {}
        for mesh_dim, placement in enumerate(preds.placements):
            if placement.is_replicate() or self.mesh.size(mesh_dim) == 1:
                continue
            if type(placement).__name__ != "Shard":
                raise ValueError(
                    f"`preds` must have `Shard` or `Replicate` placements, but got {placement!r}. "
                    "Call `redistribute` first."
                )
            axis = axis_by_mesh_dim[mesh_dim] = placement.dim % preds.ndim
            indices = self.local_ranges.get(axis, range(preds.shape[axis]))
            # `Shard` splits an axis as `torch.chunk` does.
            chunk_length = math.ceil(len(indices) / self.mesh.size(mesh_dim))
            start = self.mesh.get_local_rank(mesh_dim) * chunk_length
            self.local_ranges[axis] = indices[start : start + chunk_length]
        self.class_axis = self._find_class_axis(task, class_dim, target_ndim)
        self.class_mesh_dims = [
            mesh_dim for mesh_dim, axis in axis_by_mesh_dim.items() if axis == self.class_axis
        ]
        self._row_mesh_dims = axis_by_mesh_dim.keys() - self.class_mesh_dims

    @property
    def splits_samples(self) -> bool:
        """Whether a position axis is sharded, so that a sample's rows are on several ranks."""
        return bool(self.local_ranges.keys() - {0, self.class_axis})

    def get_row_owners(self) -> list[int]:
        """Return the global ranks that hold this rank's rows, or other classes of those rows."""
        mesh_index = [
            self.mesh.get_local_rank(mesh_dim) if mesh_dim in self._row_mesh_dims else slice(None)
            for mesh_dim in range(self.mesh.ndim)
        ]
        ranks: list[int] = self.mesh.mesh[tuple(mesh_index)].flatten().tolist()
        return ranks

    def get_local_part(self, value: Any) -> Any:
        """Return this rank's rows of an argument of `update`.

        An argument that is not a `DTensor` may hold either all rows or only the local ones.
        """
        if is_dtensor(value):
            if (value.shape, value.placements) == (self.preds.shape, self.preds.placements):
                local_tensor = value.detach().to_local()
                # The result of an asynchronous collective has a `wait` method.
                return local_tensor.wait() if hasattr(local_tensor, "wait") else local_tensor
            value = value.detach().full_tensor()
        if not hasattr(value, "shape"):
            has_all_rows = isinstance(value, list | tuple) and len(value) == self.preds.shape[0]
            local_samples = self.local_ranges.get(0)
            if has_all_rows and local_samples is not None:
                return value[local_samples.start : local_samples.stop]
            return value
        has_same_axes = self.class_axis is None or len(value.shape) == self.preds.ndim
        for axis, indices in self.local_ranges.items():
            # If `value` lacks the class axis, the index of each later axis is lower by one.
            value_axis = axis if has_same_axes or axis < (self.class_axis or 0) else axis - 1
            is_full_length = value.shape[value_axis : value_axis + 1] == (self.preds.shape[axis],)
            if axis != self.class_axis and is_full_length:
                value = value[(*[slice(None)] * value_axis, slice(indices.start, indices.stop))]
        return value

    def _find_class_axis(self, task: Task, class_dim: int | None, target_ndim: int) -> int | None:
        """Return the class axis of `preds`, or None if it has none.

        Raises:
            ValueError: If a sharded axis is one of two possible class axes, or if the last axis is
                sharded and should hold the classes, but no axis has one element per class.
        """
        shape, last_axis = self.preds.shape, self.preds.ndim - 1
        has_extra_axis = self.preds.ndim > target_ndim
        has_class_scores = task.width > 1 and self.preds.is_floating_point()
        if last_axis < 1 or not (has_extra_axis or has_class_scores):
            return last_axis if task.kind == "multilabel" and last_axis else None
        candidate_axes = (
            {1, last_axis} if class_dim is None else {1 if class_dim == 1 else last_axis}
        )
        num_classes = 2 if task.kind == "binary" else task.width
        matching_axes = sorted(axis for axis in candidate_axes if shape[axis] == num_classes)
        if len(matching_axes) > 1 and self.local_ranges.keys() & matching_axes:
            raise ValueError(
                f"`preds` has shape {tuple(shape)}, so the classes could lie on axis 1 or on the "
                "last axis. Build the metric with `class_dim=1` or `class_dim=-1`."
            )
        if not matching_axes and has_extra_axis and last_axis in self.local_ranges:
            raise ValueError(
                f"`preds` has shape {tuple(shape)}, but the metric has {num_classes} classes. "
                "Slicing a padded vocabulary would gather the logits: use "
                f"`num_classes={shape[last_axis]}`, and set the padding's logits to -inf."
            )
        return matching_axes[-1] if matching_axes else None

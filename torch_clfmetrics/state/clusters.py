"""Flatten a batch's cluster buckets into the group axis, at `group * BUCKET_COUNT + bucket`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.base.task import BUCKET_COUNT, Task
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.kernels import buckets
from torch_clfmetrics.kernels.spec import HAS_CLUSTER_IDS, HAS_CORRELATED_ROWS, BatchFlag

# The maximum number of (preds, target) shapes whose sample count a `BucketIndexer` caches.
_MAX_CACHED_SHAPES = 2**13


def get_cluster_flags(task: Task, groups: Any, clusters: Any) -> set[BatchFlag]:
    """Return the flags that the argument `clusters` sets.

    If `groups` equals `clusters`, no cluster spans several groups, so the flag is
    `HAS_CORRELATED_ROWS` instead of `HAS_CLUSTER_IDS`. They count as equal only if they alias the
    same memory, because comparing their values would synchronize the host with the device.
    """
    if clusters is None:
        return set()
    if groups is None or not (task.num_groups or task.has_group_ids):
        return {HAS_CLUSTER_IDS}
    are_comparable = type(groups) is type(clusters) is Tensor and groups.device == clusters.device
    groups_are_clusters = groups is clusters or (are_comparable and groups.is_set_to(clusters))
    return {HAS_CORRELATED_ROWS if groups_are_clusters else HAS_CLUSTER_IDS}


@dataclass
class BucketIndexer:
    """Computes the `groups` that kernels read for a clustered task.

    Attributes:
        has_per_sample_statistic: Whether a statistic scores each sample as a whole.
        to_tensor: Converts an argument to a tensor on `device`, given its name and value.
        count_samples: Returns the batch size, given `preds` and `target`.
    """

    task: Task
    device: torch.device
    has_per_sample_statistic: bool
    to_tensor: Callable[[str, Any], Tensor]
    count_samples: Callable[[Any, Any], int]
    _sample_counts: dict[Hashable, int] = field(default_factory=dict)

    def compute_indices(self, inputs: BatchInputs, first_cluster_id: int) -> Tensor:
        """Return `group * BUCKET_COUNT + bucket` for each sample or row.

        Without `inputs.clusters`, the samples get consecutive ids from `first_cluster_id`.
        """
        cluster_ids, groups = inputs.clusters, inputs.groups
        if cluster_ids is None:
            sample_count = self._get_sample_count(inputs)
            bucket_indices = buckets.hash_id_range(first_cluster_id, sample_count, self.device)
        elif (
            type(cluster_ids) is Tensor
            and cluster_ids.dtype is torch.int64
            and cluster_ids.device == self.device
        ):
            bucket_indices = buckets.hash_ids(cluster_ids)
        else:
            bucket_indices = _hash_cluster_ids(self.to_tensor("clusters", cluster_ids))
        if (
            self.has_per_sample_statistic
            and bucket_indices.numel() > self._get_sample_count(inputs)
        ):  # fmt: skip
            raise ValueError(
                "This metric scores each sample as a whole, so `clusters` must hold one id per "
                f"sample, with shape {(self._get_sample_count(inputs),)}, but has shape "
                f"{tuple(bucket_indices.shape)}."
            )
        if self.task.per_model:  # `groups` is the model's index, 0 or 1.
            return bucket_indices + groups * BUCKET_COUNT if groups else bucket_indices
        if self.task.num_groups:
            groups = self.to_tensor("groups", groups)
            return _add_group_offsets(groups, bucket_indices, self.task.num_groups)
        return bucket_indices

    def _get_sample_count(self, inputs: BatchInputs) -> int:
        preds, target = inputs.preds, inputs.target
        if type(preds) is not Tensor or type(target) is not Tensor:
            return self.count_samples(preds, target)
        if (shapes := (preds.shape, target.shape)) not in self._sample_counts:
            if len(self._sample_counts) >= _MAX_CACHED_SHAPES:
                self._sample_counts.clear()
            self._sample_counts[shapes] = self.count_samples(preds, target)
        return self._sample_counts[shapes]


def _hash_cluster_ids(clusters: Tensor) -> Tensor:
    if clusters.is_floating_point() and clusters.numel():
        raise TypeError(
            f"`clusters` must hold integers, but has dtype {clusters.dtype}, in which large ids "
            "would collide."
        )
    return buckets.hash_ids(clusters.long())


def _add_group_offsets(groups: Tensor, bucket_indices: Tensor, num_groups: int) -> Tensor:
    """Return `groups * BUCKET_COUNT + bucket_indices`, for tensors per sample or per row.

    A group that is not an integer from 0 to `num_groups - 1` gives an index that is out of range,
    so that the kernel counts it as invalid.
    """
    group_indices = (
        groups.where(groups.frac() == 0, -1) if groups.is_floating_point() else groups.long()
    )
    offsets = group_indices.clamp(-1, num_groups).long() * BUCKET_COUNT
    ndim = max(offsets.ndim, bucket_indices.ndim)
    operands = (
        tensor.reshape(*tensor.shape, *[1] * (ndim - tensor.ndim))
        for tensor in (offsets, bucket_indices)
    )
    try:
        return torch.add(*operands)
    except RuntimeError as error:
        raise ValueError(
            "`groups` and `clusters` must each hold one value per sample or one per row, but have "
            f"shapes {tuple(groups.shape)} and {tuple(bucket_indices.shape)}. If `clusters` is "
            "None, the second shape is that of the batch's samples."
        ) from error

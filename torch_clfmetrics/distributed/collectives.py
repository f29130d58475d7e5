"""The collectives of `torch.distributed`, for arrays on any device."""

import io
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import CPU, Array
from torch_clfmetrics.base.ranks import is_distributed


def get_world_size() -> int:
    """Return the size of the default process group, or 1 if there is none."""
    return dist.get_world_size() if is_distributed() else 1


class ProcessGroupRanks(NamedTuple):
    """Implements `base.ranks.Ranks`, which documents the methods, on a process group.

    Collectives run outside inference mode, because gloo writes their results from its own thread.
    """

    device: torch.device
    """The device of the caller's data. The group's backends may require another for collectives."""
    group: Any = None
    """The process group, or None for the default one."""
    gather_fn: Callable[..., list[Tensor]] | None = None
    """A user's `dist_sync_fn`, which replaces every collective. It may take any type of `group`."""

    def get_rank_and_world_size(self) -> tuple[int, int]:
        if not is_distributed():
            return 0, 1
        group = self._get_process_group()
        return dist.get_rank(group), dist.get_world_size(group)

    def get_global_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self._get_process_group())

    def all_reduce(self, values: Array, maximum: bool = False) -> Array:
        if self.gather_fn is not None:
            stacked = self.all_gather(values)
            return xp.amax(stacked, 0) if maximum else stacked.sum(0, dtype=values.dtype)
        with torch.inference_mode(False):
            local_values = torch.as_tensor(values, device=self._select_collective_device())
            reduced = local_values.clone(memory_format=torch.contiguous_format)
            reduce_op = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
            dist.all_reduce(reduced, reduce_op, self.group)
        return xp.convert_like(reduced, values)

    def all_gather(self, values: Array) -> Array:
        with torch.inference_mode(False):
            device = self._select_collective_device()
            local_values = torch.as_tensor(values, device=device).contiguous()
            if self.gather_fn is not None:
                stacked = torch.stack(self.gather_fn(local_values, group=self.group))
                return xp.convert_like(stacked, values)
            stacked = local_values.new_empty((dist.get_world_size(self.group), *local_values.shape))
            dist.all_gather(
                [stacked[rank] for rank in range(len(stacked))], local_values, self.group
            )
        return xp.convert_like(stacked, values)

    def all_gather_ragged(self, tensor: Tensor) -> list[Tensor]:
        lengths = self.all_gather(np.array([len(tensor)]))[:, 0].tolist()
        # `all_gather` needs equal shapes, so pad to the maximum length, and to at least 1.
        padded = tensor.new_zeros((max(1, *lengths), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        return [
            part[:length] for part, length in zip(self.all_gather(padded), lengths, strict=True)
        ]

    def all_gather_objects[Value](self, value: Value) -> list[Value]:
        stream = io.BytesIO()
        torch.save(value, stream)
        parts = self.all_gather_ragged(torch.frombuffer(stream.getbuffer(), dtype=torch.uint8))
        streams = (io.BytesIO(part.numpy().tobytes()) for part in parts)
        return [torch.load(stream, map_location="cpu", weights_only=True) for stream in streams]

    def _get_process_group(self) -> Any:
        """Return the torch process group, or raise if this rank is not a member of it."""
        if self.gather_fn is None and dist.get_rank(self.group) < 0:
            raise ValueError(
                f"Rank {dist.get_rank()} is not in this metric's `process_group`, so it cannot "
                "sync with it. Give each rank a group that it belongs to, or call `compute` only "
                "on the group's ranks."
            )
        # `group` is None for the default group, and may have any type if there is a `gather_fn`.
        return self.group if isinstance(self.group, dist.ProcessGroup) else dist.group.WORLD

    def _select_collective_device(self) -> torch.device:
        """Return the device on which this rank passes tensors to a collective.

        A tensor's device type selects the backend, so all ranks must choose the same type. It
        therefore depends only on the group: the CPU if a backend supports it, and otherwise the
        group's accelerator. A `gather_fn` gets the data's own device if the group supports that.
        """
        if not is_distributed():
            return self.device
        group = self._get_process_group()
        # The configuration has the form "cpu:gloo,cuda:nccl".
        device_types = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if self.gather_fn is not None and self.device.type in device_types:
            return self.device
        if "cpu" in device_types:
            return CPU
        if self.device.type == device_types[0]:
            return self.device
        # A device without an index is the current one, which `torch.cuda.set_device` selects.
        return group.bound_device_id or torch.device(device_types[0])


def gather_ragged(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Return the nonempty `tensor` of each rank in `group`, or `[tensor]` if all are empty.

    It is a `dist_sync_fn`. Empty tensors are omitted, because their dtype and shape may differ from
    those of the other ranks' tensors.
    """
    parts = ProcessGroupRanks(tensor.device, group).all_gather_objects(tensor)
    return [part.to(tensor.device) for part in parts if part.numel()] or [tensor]


def require_metric_sync(
    process_count: int, metrics: Iterable[Any], error_type: type[Exception]
) -> None:
    """Raise `error_type` if a Trainer's processes cannot sync one of `metrics`.

    That happens if the processes communicate without `torch.distributed`, as they do under XLA.
    """
    if process_count <= 1:
        return
    for metric in metrics:
        if metric.sync_on_compute and not metric.distributed_available_fn():
            raise error_type(
                f"The Trainer has {process_count} processes, but `torch.distributed` is not "
                f"initialized, so {type(metric).__name__} would report one rank's value. Create a "
                "process group, or pass `sync_on_compute=False`."
            )

"""The storage of a concatenated statistic's tensors."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.kernels.spec import StagedWrite
from torch_clfmetrics.statistics.pending_rows import PendingRows, RowCopier

# Free memory is checked each time a store has grown by this many bytes.
_MEMORY_CHECK_BYTES = 2**26
# `compact` merges the newly appended tensors once there are this many.
_MAX_UNCOMPACTED_TENSORS = 2**11
# The maximum size of `PendingRows`, whose byte arrays are copied whenever they are reallocated.
_MAX_PENDING_BYTES = 2**20
# The size of a *slab*, which is one large allocation that holds many tensors.
_SLAB_BYTES = 2**25
# The minimum size in bytes of a tensor that is allocated from a slab.
_MIN_SLAB_ALLOCATION_BYTES = 2**17


class Store:
    """A list of tensors. No tensor is modified once it is stored, so stores may share them.

    Attributes:
        device: The device that holds the tensors.
        is_sorted: Whether the rows were sorted by group in the last call of `replace_tensors`.
        is_global: Whether the tensors hold the rows of all ranks.
        checked_nbytes: The value of `nbytes` when `Scores` last checked whether to fold the rows
            into a histogram.
    """

    is_sorted = is_global = False
    checked_nbytes = 0
    _pending: PendingRows | None = None

    def __init__(self, device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
        self.device = device
        self._tensors, self._nbytes = self._move_to_device(tensors) if tensors else ([], 0)
        self._compacted_count = len(self._tensors)
        self._slab: Any = ()

    @property
    def tensors(self) -> list[Tensor]:
        """The stored tensors. Reading them converts any `PendingRows` to tensors."""
        if (pending := self._pending) is not None and (pending_bytes := pending.nbytes):
            # A single call changes all attributes, so that Ctrl-C cannot leave them inconsistent.
            vars(self).update(
                _tensors=self._tensors + pending.to_tensors(),
                _nbytes=self._nbytes + pending_bytes,
                _pending=None,
            )
        return self._tensors

    @property
    def nbytes(self) -> int:
        """The total size of the stored rows."""
        return self._nbytes if self._pending is None else self._nbytes + self._pending.nbytes

    def get_pending_rows(self, copier: RowCopier) -> PendingRows | None:
        """Return the `PendingRows` to which `copier` may append a batch.

        Returns:
            The pending rows, or None if they are full or have another format. After None, the
            caller must call `check_memory`, `compact` and `stage_append`, as for a large batch.
        """
        if (pending := self._pending) is None:
            # The capacity ends before the size at which `check_memory` must next check.
            bytes_until_check = _MEMORY_CHECK_BYTES - 1 - self._nbytes % _MEMORY_CHECK_BYTES
            capacity = min(_MAX_PENDING_BYTES, bytes_until_check)
            pending = self._pending = PendingRows(copier.record_format, capacity)
        has_capacity = (
            len(pending.field_bytes[0]) + copier.label_byte_count <= pending.max_label_bytes
        )
        return pending if has_capacity and pending.record_format == copier.record_format else None

    def stage_append(self, tensors: Iterable[Tensor]) -> list[StagedWrite]:
        """Return the writes that append `tensors`."""
        new_tensors, nbytes = self._move_to_device(tensors)
        stored_tensors = self.tensors
        # Reading `tensors` has converted any pending rows. An empty `PendingRows` may remain, whose
        # capacity would be outdated after this append.
        self._pending = None
        return [
            partial(stored_tensors.extend, new_tensors),
            partial(setattr, self, "_nbytes", self._nbytes + nbytes),
        ]

    def replace_tensors(self, tensors: Iterable[Tensor], is_sorted: bool = False) -> None:
        """Replace the tensors by others that hold the same rows."""
        moved, nbytes = self._move_to_device(tensors)
        vars(self).update(
            _tensors=moved,
            _nbytes=nbytes,
            _pending=None,
            _compacted_count=len(moved),
            is_sorted=is_sorted,
        )

    def compact(self, join: Callable[[list[Tensor]], list[Tensor]]) -> None:
        """Merge the tensors that were appended since the last merge, once there are many.

        `join` must return fewer tensors that hold the same rows.
        """
        if len(self.tensors) - self._compacted_count >= _MAX_UNCOMPACTED_TENSORS:
            tensors = self.tensors[: self._compacted_count] + join(
                self.tensors[self._compacted_count :]
            )
            vars(self).update(_tensors=tensors, _compacted_count=len(tensors))

    def _move_to_device(self, tensors: Iterable[Tensor]) -> tuple[list[Tensor], int]:
        """Return `tensors` on the store's device, and their total size in bytes."""
        device, is_cpu_store, moved, nbytes = self.device, self.device is CPU, [], 0
        for tensor in tensors:
            moved.append(tensor if is_cpu_store and tensor.is_cpu else tensor.to(device))
            nbytes += tensor.nbytes
        return moved, nbytes

    def copy_tensor(self, view: Tensor) -> Tensor:
        """Return a contiguous copy of `view`, to be appended later.

        On a CPU, page faults on fresh memory cost more than the copy. So once a store is large, its
        tensors are allocated from NumPy slabs, which use huge pages.
        """
        byte_count = view.nbytes
        # A small store uses no slab, most of which would stay empty.
        if (
            byte_count < _MIN_SLAB_ALLOCATION_BYTES
            or not view.is_cpu
            or self.nbytes + byte_count < _SLAB_BYTES // 16
        ):
            return view.clone(memory_format=torch.contiguous_format)
        if byte_count > len(self._slab):
            self._slab = np.empty(byte_count * max(1, _SLAB_BYTES // byte_count), np.uint8)
        # The rest of the slab starts at a multiple of 8 bytes, so that it is aligned for any dtype.
        memory, self._slab = self._slab[:byte_count], self._slab[byte_count + -byte_count % 8 :]
        return torch.from_numpy(memory).view(view.dtype).view(view.shape).copy_(view)

    def check_memory(self, nbytes: int, advice: str) -> None:
        """Check that the store can grow by `nbytes`, and that `compute` could then still copy it.

        Raises:
            MemoryError: If the store would exceed the remaining free memory. The message ends with
                `advice`.
        """
        required_bytes = self.nbytes + nbytes
        if required_bytes // _MEMORY_CHECK_BYTES == self.nbytes // _MEMORY_CHECK_BYTES:
            return
        free_bytes = get_free_memory(self.device)
        if required_bytes > free_bytes - nbytes:
            raise MemoryError(
                f"With this batch the stored rows would take {required_bytes / 2**30:,.2f} GiB, "
                f"and {self.device} has only {free_bytes / 2**30:,.2f} GiB free. {advice}"
            )


def get_free_memory(device: torch.device) -> float:
    """Return the bytes that this process can still allocate, or inf if that is unknown.

    It is known only for CUDA devices, and for the CPU on Linux.
    """
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes = math.inf
    with suppress(OSError, IndexError):
        free_bytes = 1024 * _read_integer("/proc/meminfo", "MemAvailable: +")  # Convert from KiB.
        # A container's memory limit. Without one, the file holds "max", which raises `IndexError`.
        limit_bytes = _read_integer("/sys/fs/cgroup/memory.max", "")
        # "anon" is the container's anonymous memory, which excludes the page cache.
        free_bytes = min(
            free_bytes, limit_bytes - _read_integer("/sys/fs/cgroup/memory.stat", "anon ")
        )
    return free_bytes


def _read_integer(path: str, prefix_pattern: str) -> int:
    """Return the first integer in the file that follows `prefix_pattern` at a line's start."""
    return int(re.findall(rf"^{prefix_pattern}(\d+)", Path(path).read_text(), re.MULTILINE)[0])

"""Scratch memory on the device, which is reused between launches."""

import threading

import torch
from torch import Tensor

# 16 MiB, in *words*, which are int64 elements. A larger workspace is allocated per call.
_MAX_CACHED_WORDS = 2**21


class _WorkspaceCache(threading.local):
    """The workspaces of one thread, by purpose, device index and stream.

    If threads shared a workspace, one could overwrite it between another thread's launches of
    `update_kernel` and `merge_kernel`.
    """

    def __init__(self) -> None:
        self.tensors: dict[tuple[str, int, int], Tensor] = {}


_CACHE = _WorkspaceCache()


def get_workspace(purpose: str, word_count: int, device: torch.device, stream: int) -> Tensor:
    """Return at least `word_count` int64 values for launches on the current stream.

    A newly allocated workspace is zeroed. A cached one keeps what the last launch with the same
    `purpose` wrote. A CUDA graph gets a private workspace, since the graph can be replayed later on
    any stream.

    Args:
        purpose: Any name. Workspaces with different purposes do not overlap.
        word_count: The minimum number of elements.
        device: A CUDA device with an index.
        stream: The handle of the current stream.
    """
    if word_count > _MAX_CACHED_WORDS or torch.cuda.is_current_stream_capturing():
        return torch.zeros(word_count, dtype=torch.int64, device=device)
    key = (purpose, device.index, stream)
    workspace = _CACHE.tensors.get(key)
    if workspace is None or workspace.numel() < word_count:
        # Round up to a power of two, so that a growing request seldom reallocates.
        capacity = 1 << (word_count - 1).bit_length()
        workspace = _CACHE.tensors[key] = torch.zeros(capacity, dtype=torch.int64, device=device)
    return workspace


def clear_workspaces() -> None:
    """Drop this thread's cached workspaces, which a miscompiled kernel may have corrupted."""
    _CACHE.tensors.clear()

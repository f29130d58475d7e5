"""This process's rank, and the interface through which statistics communicate with other ranks."""

from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from torch_clfmetrics.arrays import Array


def is_distributed() -> bool:
    """Return whether the default process group is initialized."""
    return dist.is_available() and dist.is_initialized()


def get_global_rank() -> int:
    """Return this process's rank in the default process group, or 0 if there is none."""
    return dist.get_rank() if is_distributed() else 0


class Ranks(Protocol):
    """The collectives of the processes that evaluate a metric together.

    Every rank must make the same calls in the same order. Results have the array library and the
    device of the argument. `distributed.collectives.ProcessGroupRanks` implements this interface.
    """

    def get_rank_and_world_size(self) -> tuple[int, int]:
        """Return this process's rank within the group, and the size of the group."""

    def get_global_ranks(self) -> list[int]:
        """Return the rank that each process of the group has in the default process group."""

    def all_reduce(self, values: Array, maximum: bool = False) -> Array:
        """All-reduce an array that has the same shape on every rank.

        Returns:
            A new array with the elementwise sum or, if `maximum` is true, the maximum.
        """

    def all_gather(self, values: Array) -> Array:
        """All-gather an array that has the same shape on every rank.

        Returns:
            An array of shape (world_size, *values.shape).
        """

    def all_gather_ragged(self, tensor: Tensor) -> list[Tensor]:
        """All-gather tensors of one dtype whose shapes differ at most in the first axis.

        Returns:
            One tensor per rank.
        """

    def all_gather_objects[Value](self, value: Value) -> list[Value]:
        """All-gather nested lists and dicts of strings, numbers and tensors.

        Returns:
            One value per rank, with all tensors on the CPU.
        """

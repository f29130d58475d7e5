"""A pool of processes in one gloo process group, reused between calls because startup is slow."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

# On Linux and macOS, the network interface with index 1 is the loopback interface.
LOOPBACK_INTERFACE = socket.if_indextoname(1)


class RankError(Exception):
    """A function raised an exception on one of the ranks."""


class RankPool:
    """Single-threaded ranks that start at the first `run` and are killed when the context exits.

    Args:
        world_size: The number of ranks.
        timeout_seconds: The timeout for a rank's response in `run`, and for each collective.
        preload: Modules to import once, in the fork server from which the ranks start. If it is
            empty, the ranks are spawned instead.
    """

    def __init__(
        self, world_size: int, timeout_seconds: float = 120, preload: Sequence[str] = ()
    ) -> None:
        self.world_size, self.timeout_seconds = world_size, timeout_seconds
        self._context = multiprocessing.get_context("forkserver" if preload else "spawn")
        if preload:
            self._context.set_forkserver_preload(list(preload))
        self._processes, self._pipes = [], []

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: Any) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a module-level `function(rank, *arguments)` on every rank.

        Returns:
            The return values, ordered by rank.

        Raises:
            RankError: If the function raises on any rank.
            TimeoutError: If a rank does not respond within `timeout_seconds`.
        """
        if not self._processes:
            self._start_ranks()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments)))
            return self._receive_results()
        except BaseException:
            self.__exit__()  # The other ranks may be blocked in a collective.
            raise

    def _receive_results(self) -> list[Any]:
        results = [None] * self.world_size
        pending_ranks = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while pending_ranks:
            if not (ready_pipes := wait(pending_ranks, self.timeout_seconds)):
                raise TimeoutError(
                    f"Ranks {list(pending_ranks.values())} did not respond within "
                    f"{self.timeout_seconds} s."
                )
            rank = pending_ranks.pop(ready_pipes[0])
            has_failed, results[rank] = pickle.loads(ready_pipes[0].recv_bytes())
            if has_failed:
                raise RankError(f"rank {rank}:\n{results[rank]}")
        return results

    def _start_ranks(self) -> None:
        self._store_directory = tempfile.TemporaryDirectory()
        for rank in range(self.world_size):
            parent_pipe, child_pipe = self._context.Pipe()
            group_arguments = (
                f"file://{self._store_directory.name}/store",
                timedelta(seconds=self.timeout_seconds),
                self.world_size,
            )
            process = self._context.Process(
                target=_serve_requests, args=(rank, group_arguments, child_pipe), daemon=True
            )
            process.start()
            child_pipe.close()
            self._processes.append(process)
            self._pipes.append(parent_pipe)


def _serve_requests(
    rank: int, group_arguments: tuple[str, timedelta, int], pipe: Connection
) -> None:
    """Join the process group, and run each function that arrives on `pipe` until killed.

    Args:
        rank: This process's rank.
        group_arguments: The `init_method`, `timeout` and `world_size` of `init_process_group`.
        pipe: Receives (function, arguments). The reply is (False, return value) or, if the function
            raises, (True, traceback).
    """
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # Raise if a kernel fails to compile, instead of using the slower reference implementation.
    warnings.filterwarnings("error", ".*cannot compile a kernel")
    dist.init_process_group("gloo", *group_arguments, rank)
    while True:
        request = pipe.recv_bytes()
        try:
            function, arguments = pickle.loads(request)
            pipe.send_bytes(pickle.dumps((False, function(rank, *arguments))))
        except BaseException:  # A failed `pytest.raises` is not an `Exception`.
            pipe.send_bytes(pickle.dumps((True, traceback.format_exc())))

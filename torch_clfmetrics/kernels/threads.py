"""Run functions in parallel, on torch's OpenMP threads where possible."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from torch_clfmetrics.kernels.spec import StagedWrite

# After a model's forward pass, torch's OpenMP threads are still spin-waiting. They start work
# within microseconds, whereas a separate thread pool would compete with them for the cores.
_gomp_parallel = (
    getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
)
if _gomp_parallel is not None:
    # The arguments are the function, its argument, the thread count and flags.
    _gomp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _gomp_parallel.restype = None
_IMPORT_PROCESS_ID = os.getpid()
# The C signature `void (void *)` of the function that `GOMP_parallel` runs on each thread.
_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def has_openmp() -> bool:
    """Whether GNU OpenMP is usable.

    Only torch's Linux builds have it, and its threads do not exist in a forked child process.
    """
    return _gomp_parallel is not None and os.getpid() == _IMPORT_PROCESS_ID


def bind_parallel_call(function: Any, argument: int, thread_count: int) -> StagedWrite:
    """Prepare a call of the ctypes `function(argument)` on several threads.

    Returns:
        A callable that runs `function` on each thread, and blocks until all finish. It uses
        `torch.get_num_threads()` OpenMP threads or, without OpenMP, `thread_count` pool threads.
    """
    if _gomp_parallel is not None and has_openmp():
        # With fewer threads than torch uses, OpenMP would destroy the idle threads and later
        # recreate them.
        return partial(_gomp_parallel, function, argument, torch.get_num_threads(), 0)
    return partial(_run_in_thread_pool, function, argument, thread_count)


def run_in_parallel(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run `tasks`, which should release the GIL, in parallel and return their results in order."""
    if (thread_count := min(len(tasks), torch.get_num_threads())) <= 1:
        return [task() for task in tasks]
    pending_tasks = enumerate(tasks)  # All workers take their next task from this one iterator.
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []

    def run_worker() -> Iterator[None]:
        try:
            yield
            for index, task in pending_tasks:
                results[index] = task()
        except BaseException as error:  # An exception cannot propagate through C.
            errors.append(error)

    # Each thread resumes a generator that is already inside its `try` block. A `KeyboardInterrupt`
    # raised on entry to an ordinary function would be lost.
    workers = [run_worker() for _ in range(thread_count)]
    for worker in workers:
        next(worker)
    # Each call of the callback resumes one worker until it ends. The callback's argument becomes
    # the default of the outer `next`, which suppresses the `StopIteration`.
    callback = _CALLBACK_TYPE(partial(next, map(next, workers)))
    bind_parallel_call(callback, 0, thread_count)()
    if errors:
        raise errors.pop()
    return results


def _run_in_thread_pool(function: Any, argument: int, thread_count: int) -> None:
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(function, [argument] * thread_count))

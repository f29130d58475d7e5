"""Call plain numba loops on NumPy arrays, on several threads if the work is large.

A parameter `score_count` is the total number of scores that the loops read.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.caching import compile_with_cache
from torch_clfmetrics.kernels.threads import run_in_parallel

# With fewer scores than this, starting threads takes longer than the work itself.
_MIN_PARALLEL_SCORES = 2**15
# The compiled functions, by Python function and the dtypes of its array arguments.
_COMPILED_FUNCTIONS: dict[tuple[Any, ...], Any] = {}


def to_float_array(scores: Tensor, classes: slice) -> Array:
    """Return `scores[:, classes]` as a contiguous NumPy array.

    16-bit scores become float32, because NumPy lacks bfloat16, and its float16 is slow.
    """
    if scores.itemsize < torch.float32.itemsize:
        selects_all_classes = classes.indices(scores.shape[1]) == (0, scores.shape[1], 1)
        return np.ascontiguousarray(
            (scores if selects_all_classes else scores[:, classes]).float().numpy()
        )
    return np.ascontiguousarray(scores.numpy()[:, classes])


def run_over_range(job: Callable[[int, int], None], length: int, score_count: int) -> None:
    """Run `job(start, stop)` over `range(length)`, in parallel if `score_count` is large."""
    if score_count < _MIN_PARALLEL_SCORES:
        return job(0, length)
    thread_count = min(length, torch.get_num_threads())
    bounds = [length * index // thread_count for index in range(thread_count + 1)]
    jobs = [partial(job, start, stop) for start, stop in pairwise(bounds)]
    list(iterate_results(jobs, score_count))
    return None


def iterate_results(jobs: Sequence[Callable[[], Any]], score_count: int) -> Iterator[Any]:
    """Yield the results of `jobs` in order. They run in parallel if `score_count` is large.

    At most two jobs per thread run before their results are consumed, because each result may be
    large.
    """
    if score_count < _MIN_PARALLEL_SCORES or (thread_count := torch.get_num_threads()) == 1:
        yield from (job() for job in jobs)
        return
    max_pending_jobs = 2 * thread_count
    for start in range(0, len(jobs), max_pending_jobs):
        # A deque drops its reference to each result as that result is yielded.
        results = deque(run_in_parallel(jobs[start : start + max_pending_jobs]))
        while results:
            yield results.popleft()


def call_compiled(function: Any, *arguments: Any) -> Any:
    """Call `function`, compiled for the dtypes of the arrays in `arguments`.

    The arrays must be contiguous, and the other arguments must have the same types in every call.
    """
    key = (function, *[argument.dtype for argument in arguments if type(argument) is np.ndarray])
    if key not in _COMPILED_FUNCTIONS:
        jit = partial(
            numba.njit,
            tuple(map(numba.typeof, arguments)),
            nogil=True,
            error_model="numpy",  # Division by zero does not raise.
            no_cfunc_wrapper=True,  # Skip compiling the entry point for C callers.
        )
        name = "_".join(map(str, (function.__name__, *key[1:])))
        _COMPILED_FUNCTIONS[key] = compile_with_cache(name, function, jit)
    return _COMPILED_FUNCTIONS[key](*arguments)

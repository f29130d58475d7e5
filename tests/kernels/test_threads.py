"""Parallel Python tasks on torch's OpenMP threads, and on the thread pool fallback."""

import _thread
import threading
from functools import partial

import pytest
import torch

from torch_clfmetrics.kernels import threads


@pytest.fixture(autouse=True, params=["openmp", "thread_pool"])
def _use_two_threads(request, monkeypatch):
    if request.param == "thread_pool":
        monkeypatch.setattr(threads, "_gomp_parallel", None)
    elif not threads.has_openmp():
        pytest.skip("needs OpenMP")
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


def test_tasks_run_concurrently_and_results_keep_order():
    # A task passes the barrier only while a second task runs on the other thread.
    barrier = threading.Barrier(2, timeout=30)

    def wait_and_return(task_index):
        barrier.wait()
        return task_index

    assert threads.run_in_parallel(
        [partial(wait_and_return, task_index) for task_index in range(6)]
    ) == [*range(6)]


@pytest.mark.parametrize("error_class", [MemoryError, KeyboardInterrupt])
def test_worker_exception_propagates_to_caller(error_class):
    def raise_error():
        raise error_class

    with pytest.raises(error_class):
        # `int` serves as a task that does nothing.
        threads.run_in_parallel([int, raise_error, int, raise_error])


def test_keyboard_interrupt_at_thread_start_propagates_to_caller(monkeypatch):
    original_bind_parallel_call = threads.bind_parallel_call

    def bind_interrupted_call(*arguments):
        # No bytecode runs between the two calls, so with OpenMP the main thread first handles the
        # signal while it runs one of the parallel tasks.
        calls = [_thread.interrupt_main, original_bind_parallel_call(*arguments)]
        # Return a callable that runs both `calls` in order, entirely in C.
        return partial(list, map(partial.__call__, map(partial, calls)))

    monkeypatch.setattr(threads, "bind_parallel_call", bind_interrupted_call)
    with pytest.raises(KeyboardInterrupt):
        # `int` serves as a task that does nothing.
        threads.run_in_parallel([int, int])

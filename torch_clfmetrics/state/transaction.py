"""Apply several writes atomically, so that an interrupt leaves all of them or none."""

import _signal  # type: ignore[import-not-found]
import operator
import threading
from functools import partial
from typing import Any

from torch_clfmetrics.kernels.spec import Kernel, StagedWrite


class Transaction(list[StagedWrite]):
    """A list of writes that are applied together. Staging a write may fail, but `commit` cannot."""

    _keep_alive: tuple[Any, ...] = ()
    """References to the staged kernels and tensors, so that they are not freed before `commit`."""
    _runs_python = False
    """Whether a staged write executes Python code, during which SIGINT could interrupt it."""

    def stage_launch(self, kernel: Kernel, tensors: tuple[Any, ...]) -> None:
        """Stage a launch of `kernel` with `tensors` as its arguments."""
        self.append(kernel.bind(*tensors))
        self._keep_alive = self._keep_alive, kernel, tensors  # The write holds only addresses.
        if kernel.runs_python:
            self._runs_python = True

    def commit(self) -> None:
        """Apply all writes atomically with respect to `KeyboardInterrupt`.

        Python raises that exception only between bytecodes, and `map` executes none. If a write
        executes Python code, as Triton's launcher does, SIGINT is deferred until all writes are
        applied.
        """
        if self._runs_python and threading.current_thread() is threading.main_thread():
            _apply_with_sigint_deferred(self)
        else:
            tuple(map(operator.call, self))

    def apply(self) -> None:
        """Apply the writes without atomicity, for a destination that is discarded on failure."""
        for write in self:
            write()


def _apply_with_sigint_deferred(writes: list[StagedWrite]) -> None:
    """Apply `writes`, and then raise any SIGINT that arrived in the meantime."""
    # The public `signal` module converts handlers to enums, which costs as much as a kernel launch.
    deferred_signals: list[int] = []
    original_handler = _signal.getsignal(_signal.SIGINT)
    if not callable(original_handler):  # Without a Python handler, SIGINT raises no exception.
        tuple(map(operator.call, writes))
        return
    defer_sigint = partial(
        _signal.signal,
        _signal.SIGINT,
        lambda signal_number, _: deferred_signals.append(signal_number),
    )
    restore_handler = partial(_signal.signal, _signal.SIGINT, original_handler)
    try:
        tuple(map(operator.call, [defer_sigint, *writes, restore_handler]))
    except BaseException:
        restore_handler()
        raise
    if deferred_signals:
        _signal.raise_signal(_signal.SIGINT)

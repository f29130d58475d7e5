"""Give a forked child a consistent and unlocked copy of every `metric_state.MetricState`.

A fork copies only the calling thread, so a lock that another thread holds would never be released.
A *commit* is the short last step of an update, which writes the state's data under `commit_lock`.
The fork waits for commits. It does not wait for a whole `update` or `compute`, which holds the
state's `lock` and may itself be waiting for other ranks.
"""

import os
import threading
from typing import Any
from weakref import WeakSet

_REGISTERED_STATES: WeakSet[Any] = WeakSet()
_REGISTRY_LOCK = threading.RLock()
# The states whose `commit_lock` the fork in progress holds.
_paused_states: list[Any] = []


def register_state(state: Any) -> None:
    """Include a `MetricState` in the handling of forks, for as long as it exists."""
    with _REGISTRY_LOCK:
        _REGISTERED_STATES.add(state)


def _pause_commits() -> None:
    """Wait for running commits, and block new commits and new states until `_resume_commits`."""
    _REGISTRY_LOCK.acquire()
    for state in list(_REGISTERED_STATES):
        state.commit_lock.acquire()
        _paused_states.append(state)


def _resume_commits() -> None:
    while _paused_states:
        _paused_states.pop().commit_lock.release()
    _REGISTRY_LOCK.release()


def _resume_commits_in_child() -> None:
    """Like `_resume_commits`, but first replace each `lock` that another thread held."""
    for state in _paused_states:
        if state.lock.acquire(blocking=False):
            state.lock.release()
        else:
            # The thread that holds `lock` does not exist in the child. Replace the lock, and reset
            # the attributes that the thread would have restored before releasing it.
            state.lock, state.is_computing_all, state.recorded_batch = (
                threading.RLock(),
                False,
                None,
            )
            state.clear_cached_views()
    _resume_commits()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_pause_commits,
        after_in_parent=_resume_commits,
        after_in_child=_resume_commits_in_child,
    )

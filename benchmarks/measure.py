"""Measure the time and peak memory of implementations, after checking that their values match.

A peer is an implementation that this package is compared with. A round times each trial in turn.
"""

import ctypes
import gc
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks.report import Cost, Result, Target
from benchmarks.settings import Settings

PACKAGE_NAME = "torch_clfmetrics"
MIN_ROUNDS = 3
MAX_ROUNDS = 11
# A peer that is this many times slower than the fastest peer in round 1 is not timed again.
PRUNE_RATIO = 2.0
# A call that takes at least this long is timed only once, since timing noise is then negligible.
LONG_RUN_SECONDS = 2.0
# A trial whose first run is short is timed again over this many runs, because cold caches
# dominate that first run.
_SHORT_TRIAL_RUN_COUNT = 4


class ValueMismatchError(Exception):
    """A peer's value differs from this package's, so their times are not comparable."""


@dataclass(frozen=True)
class Trial:
    """One implementation of the timed work."""

    run: Callable[[], Any]
    prepare: Callable[[], Any] | None = None
    """Called before every run, and not timed."""
    get_value: Callable[[], Any] | None = None
    """Returns the value to compare between implementations. If None, `run` returns that value."""
    call_count: int = 1
    """The number of metric calls, such as updates, in one run. Reported times are per call."""
    run_for_memory: Callable[[], Any] | None = None
    """Replaces `run` when memory is measured."""
    get_timed_seconds: Callable[[], float] | None = None
    """Returns the seconds to report for the last run, if only part of a run is timed.

    It is used only if `prepare` is set.
    """


def compare_trials(
    package_trial: Trial,
    peers: Mapping[str, Trial],
    target: Target,
    settings: Settings,
    read_trials: Mapping[str, Trial] | None = None,
    tolerance: float = 1e-4,
    seconds: float = 2.0,
) -> Result:
    """Check that the values match, then measure time and peak memory.

    Args:
        package_trial: This package's implementation.
        peers: The other implementations, by name. Only the fastest is reported.
        target: The performance target to report against.
        settings: The command-line settings.
        read_trials: Trials that only read the input. The fastest is a lower bound on the time.
        tolerance: The relative tolerance for comparing values.
        seconds: The approximate total time to spend on timing.

    Returns:
        The costs of this package and of the fastest peer.

    Raises:
        ValueMismatchError: If a peer's value differs.
    """
    read_trials = read_trials or {}
    check_trials(package_trial, peers, tolerance)
    seconds_by_trial = _time_adaptively(
        {PACKAGE_NAME: package_trial, **peers, **read_trials}, set(peers), settings, seconds
    )
    fastest_peer = min(peers, key=seconds_by_trial.__getitem__, default=None)
    return Result(
        cost=Cost(seconds_by_trial[PACKAGE_NAME], measure_peak_bytes(package_trial, settings)),
        peer=fastest_peer,
        peer_cost=fastest_peer
        and Cost(seconds_by_trial[fastest_peer], measure_peak_bytes(peers[fastest_peer], settings)),
        target=target,
        read_seconds=min((seconds_by_trial[name] for name in read_trials), default=None),
    )


def check_trials(package_trial: Trial, peers: Mapping[str, Trial], tolerance: float = 1e-4) -> None:
    """Run every trial once as a warmup, and raise `ValueMismatchError` if the values differ."""
    package_value = _compute_value(package_trial)
    for name, peer in peers.items():
        check_values_match(name, _compute_value(peer), package_value, tolerance)


def check_values_match(
    peer_name: str, peer_value: Any, package_value: Any, tolerance: float = 1e-4
) -> None:
    """Raise `ValueMismatchError` unless two values match within the relative `tolerance`.

    Values are numbers, tensors and arrays, or sequences and dicts of them. The default tolerance
    allows for peers that accumulate in float32. The absolute tolerance is `tolerance / 100`.
    """
    peer_value, package_value = _flatten_to_array(peer_value), _flatten_to_array(package_value)
    if peer_value.shape != package_value.shape or not np.allclose(
        peer_value, package_value, rtol=tolerance, atol=tolerance / 100, equal_nan=True
    ):
        raise ValueMismatchError(
            f"{peer_name} returned {peer_value}, but torch_clfmetrics returned {package_value}."
        )


def measure_peak_bytes(trial: Trial, settings: Settings) -> int | None:
    """Measure how much one run raises peak memory.

    Returns:
        The increase in bytes: of allocated memory on CUDA, or of the resident set size on Linux.
        None on other platforms.
    """
    run = trial.run_for_memory or trial.run
    if trial.prepare:
        trial.prepare()
    if settings.is_cuda:
        torch.cuda.reset_peak_memory_stats(settings.device)
        baseline_bytes = torch.cuda.memory_allocated(settings.device)
        run()
        return torch.cuda.max_memory_allocated(settings.device) - baseline_bytes
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # Release freed pages, whose reuse would not raise the peak.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    baseline_bytes = _read_peak_resident_bytes()
    run()
    return max(0, _read_peak_resident_bytes() - baseline_bytes)


def time_runs(trial: Trial, repeat_count: int, settings: Settings) -> float:
    """Return the mean seconds per call over `repeat_count` runs, synchronizing the device."""
    if trial.prepare is None:
        return _time_calls(trial.run, repeat_count, settings) / repeat_count / trial.call_count
    total_seconds = 0.0
    for _ in range(repeat_count):
        trial.prepare()
        elapsed_seconds = _time_calls(trial.run, 1, settings)
        total_seconds += trial.get_timed_seconds() if trial.get_timed_seconds else elapsed_seconds
    return total_seconds / repeat_count / trial.call_count


def time_interleaved(
    trials: Mapping[str, Trial], round_count: int, settings: Settings
) -> dict[str, list[float]]:
    """Time one run of each trial per round, for `round_count` rounds.

    The number of runs does not depend on the measured times, so all ranks run the same collectives.

    Returns:
        The seconds per call in each round, by trial name.
    """
    timings = {name: [] for name in trials}
    for _ in range(1 if settings.tiny else round_count):
        for name, trial in trials.items():
            timings[name].append(time_runs(trial, 1, settings))
    return timings


def _time_adaptively(
    trials: Mapping[str, Trial], peer_names: set[str], settings: Settings, budget_seconds: float
) -> dict[str, float]:
    """Time the trials in round-robin order, so that drift in machine speed affects all equally.

    Repetition counts adapt to fill about `budget_seconds`. Slow peers are pruned after round 1:
    see `PRUNE_RATIO`.

    Args:
        trials: All trials to time, by name.
        peer_names: The names of the trials that may be pruned.
        settings: The command-line settings.
        budget_seconds: The approximate total time to spend on timing.

    Returns:
        The median seconds per call, by trial name.
    """
    if settings.tiny:
        return {name: time_runs(trial, 1, settings) for name, trial in trials.items()}
    seconds_per_timing = budget_seconds / MAX_ROUNDS / len(trials)
    repeat_counts, timings = {}, {}
    for name, trial in trials.items():
        start = perf_counter()
        first_round_seconds = time_runs(trial, 1, settings)
        wall_seconds = perf_counter() - start
        if wall_seconds < seconds_per_timing:
            start = perf_counter()
            first_round_seconds = time_runs(trial, _SHORT_TRIAL_RUN_COUNT, settings)
            wall_seconds = (perf_counter() - start) / _SHORT_TRIAL_RUN_COUNT
        repeat_counts[name] = max(1, int(seconds_per_timing / wall_seconds))
        timings[name] = [first_round_seconds]
    best_peer_seconds = min((timings[name][0] for name in peer_names), default=0.0)
    active_names = [
        name
        for name in trials
        if name not in peer_names or timings[name][0] <= PRUNE_RATIO * best_peer_seconds
    ]
    active_names = [name for name in active_names if timings[name][0] < LONG_RUN_SECONDS]
    deadline = perf_counter() + budget_seconds
    for round_index in range(1, MAX_ROUNDS):
        if round_index >= MIN_ROUNDS and perf_counter() > deadline:
            break
        for name in active_names:
            timings[name].append(time_runs(trials[name], repeat_counts[name], settings))
    return {name: median(times) for name, times in timings.items()}


def _time_calls(run: Callable[[], Any], repeat_count: int, settings: Settings) -> float:
    """Return the total seconds of `repeat_count` calls of `run`."""
    gc.disable()  # A garbage collection would add to the time of whichever trial triggers it.
    try:
        synchronize_device(settings)
        start = perf_counter()
        for _ in range(repeat_count):
            run()
        synchronize_device(settings)
        return perf_counter() - start
    finally:
        gc.enable()


def synchronize_device(settings: Settings) -> None:
    if settings.is_cuda:
        torch.cuda.synchronize(settings.device)


def _compute_value(trial: Trial) -> Any:
    if trial.prepare:
        trial.prepare()
    return (trial.get_value or trial.run)()


def _flatten_to_array(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return np.concatenate([np.empty(0), *map(_flatten_to_array, value)])
    if isinstance(value, torch.Tensor):
        value = value.to("cpu", torch.float64).numpy()
    return np.asarray(value, np.float64).ravel()


def _read_peak_resident_bytes() -> int:
    """Return this process's peak resident set size, which Linux reports in KiB as VmHWM."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

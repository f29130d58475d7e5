"""Measure state synchronization between two gloo processes on the loopback interface."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.measure import (
    PACKAGE_NAME,
    Trial,
    check_trials,
    measure_peak_bytes,
    time_interleaved,
)
from benchmarks.processes import RankPool
from benchmarks.report import Cost, Result, Target
from benchmarks.settings import Settings

RANK_POOL = RankPool(2, timeout_seconds=600)  # The ranks run until the interpreter exits.
COLLECTIVE_NAMES = ("all_reduce", "all_gather", "all_gather_into_tensor", "barrier", "broadcast")


def run_on_ranks(measure: Callable[..., Result], settings: Settings, *arguments: Any) -> Result:
    """Call `measure(*arguments, settings)` on every rank, each with its own seed.

    Returns:
        The result of rank 0.
    """
    return RANK_POOL.run(_measure_on_rank, measure, settings, arguments)[0]


def compare_distributed_trials(
    package_trial: Trial,
    peers: Mapping[str, Trial],
    target: Target,
    settings: Settings,
    round_count: int,
    tolerance: float = 1e-4,
) -> Result:
    """Measure the time, memory and collectives of trials that communicate. Call it on every rank.

    Args:
        package_trial: This package's implementation.
        peers: The implementation to compare with, by name. It has at most one entry.
        target: The performance target. Its `condition` is met if a run issues exactly one
            collective.
        settings: The command-line settings.
        round_count: The number of timed runs.
        tolerance: The relative tolerance for comparing values.

    Returns:
        The median costs, with the collectives and their payloads in the note.
    """
    trials = {
        name: _add_barrier(trial) for name, trial in {PACKAGE_NAME: package_trial, **peers}.items()
    }
    check_trials(trials[PACKAGE_NAME], {name: trials[name] for name in peers}, tolerance)
    costs = {
        name: Cost(median(seconds), measure_peak_bytes(trials[name], settings))
        for name, seconds in time_interleaved(trials, round_count, settings).items()
    }
    payload_sizes = {name: _record_payload_sizes(trial) for name, trial in trials.items()}
    note = "; ".join(
        f"{name}: {len(sizes)} collectives, {sum(sizes):,} bytes from each rank"
        for name, sizes in payload_sizes.items()
    )
    peer_name = next(iter(peers), None)
    return Result(
        costs[PACKAGE_NAME],
        peer_name,
        costs.get(peer_name),
        target,
        note=note,
        is_condition_met=len(payload_sizes[PACKAGE_NAME]) == 1,
    )


def _add_barrier(trial: Trial) -> Trial:
    """Add a barrier before each run, so that waiting for other ranks' updates is not timed."""

    def prepare_and_synchronize() -> None:
        trial.prepare()
        dist.barrier()

    return replace(trial, prepare=prepare_and_synchronize)


def _record_payload_sizes(trial: Trial) -> list[int]:
    """Return the bytes that this rank passes to each collective of one run."""
    trial.prepare()
    with ExitStack() as stack:
        spies = [
            stack.enter_context(patch.object(dist, name, wraps=getattr(dist, name)))
            for name in COLLECTIVE_NAMES
        ]
        trial.run()
    call_arguments = [call.args for spy in spies for call in spy.call_args_list]
    # A collective's input is its last tensor argument. A barrier has none.
    return [
        next((argument.nbytes for argument in reversed(arguments) if torch.is_tensor(argument)), 0)
        for arguments in call_arguments
    ]


def _measure_on_rank(
    rank: int, measure: Callable[..., Result], settings: Settings, arguments: Any
) -> Result:
    """Call `measure` on the CPU, with a distinct seed for each `rank` and `settings.seed`."""
    rank_settings = replace(
        settings, device=torch.device("cpu"), seed=RANK_POOL.world_size * settings.seed + rank
    )
    return measure(*arguments, rank_settings)

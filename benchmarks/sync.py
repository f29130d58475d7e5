"""Time `update` and `compute`, which synchronizes the state, on two single-threaded gloo ranks.

The suite is accuracy, macro precision, recall and F1, cross-entropy and Brier score.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

from benchmarks import six_metrics
from benchmarks.measure import Trial
from benchmarks.ranks import compare_distributed_trials, run_on_ranks
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import build_compute_trial, build_epoch_trial, run_updates
from benchmarks.workloads import Workload

WORKLOADS = (
    Workload("multiclass", (256, 10)),
    Workload("multiclass", (256, 1000)),
    Workload("binary", (256,)),
)
_UPDATE_COUNT = 100
# The number of timed runs of one `compute`, and of `_UPDATE_COUNT` updates.
_COMPUTE_ROUND_COUNT, _UPDATE_ROUND_COUNT = 41, 11


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    workloads = WORKLOADS[:1] if settings.tiny else WORKLOADS
    for workload in workloads:
        yield f"suite: {workload}", partial(run_on_ranks, _measure_suite, settings, workload)
    yield (
        f"twenty metrics: {workloads[0]}",
        partial(run_on_ranks, _measure_twenty_metrics, settings, workloads[0]),
    )
    yield (
        f"{_UPDATE_COUNT} updates: {workloads[0]}",
        partial(run_on_ranks, _measure_updates, settings, workloads[0]),
    )


def _measure_suite(workload: Workload, settings: Settings) -> Result:
    """Measure `compute` of the suite, against torchmetrics."""
    batches = workload.generate_batches(settings)
    package_trial = build_compute_trial(six_metrics.build_suite(workload, settings.device), batches)
    peers = {
        "torchmetrics": build_compute_trial(
            six_metrics.build_torchmetrics_suite(workload, settings.device), batches
        )
    }
    return compare_distributed_trials(
        package_trial,
        peers,
        Target(speedup=5, condition="one collective"),
        settings,
        round_count=_COMPUTE_ROUND_COUNT,
    )


def _measure_twenty_metrics(workload: Workload, settings: Settings) -> Result:
    """Measure `compute` of twenty metrics, against this package's own suite."""
    batches = workload.generate_batches(settings)
    package_trial = build_compute_trial(
        six_metrics.build_twenty_metrics(workload, settings.device), batches
    )
    peers = {
        "six-metric suite": build_compute_trial(
            six_metrics.build_suite(workload, settings.device), batches
        )
    }
    return compare_distributed_trials(
        package_trial,
        peers,
        Target(condition="one collective"),
        settings,
        round_count=_COMPUTE_ROUND_COUNT,
    )


def _measure_updates(workload: Workload, settings: Settings) -> Result:
    """Measure distributed updates, which also check for sampler padding and replicated rows."""
    batches = [*islice(cycle(workload.generate_batches(settings)), _UPDATE_COUNT)]

    def build_trial(adapter: Any) -> Trial:
        return Trial(
            partial(run_updates, adapter, batches),
            prepare=adapter.reset,
            get_value=build_epoch_trial(adapter, batches).run,
        )

    package_trial = build_trial(six_metrics.build_suite(workload, settings.device))
    peers = {
        "torchmetrics": build_trial(six_metrics.build_torchmetrics_suite(workload, settings.device))
    }
    return compare_distributed_trials(
        package_trial, peers, Target(speedup=10), settings, round_count=_UPDATE_ROUND_COUNT
    )

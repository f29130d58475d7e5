"""The time that a suite of six metrics adds to a Lightning validation epoch.

This package runs in its `Evaluator` callback or through `self.log_dict`, and torchmetrics through
`self.log_dict`. The model is a no-op, and each round of timing subtracts an epoch without metrics.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from benchmarks import six_metrics
from benchmarks.measure import PACKAGE_NAME, check_trials, measure_peak_bytes, time_interleaved
from benchmarks.report import Cost, Result, Target, format_duration
from benchmarks.settings import Settings
from benchmarks.validation import LoggingModule, PassThroughModule, build_validation_trial
from benchmarks.workloads import Workload
from torch_clfmetrics.lightning import Evaluator

WORKLOADS = (Workload("multiclass", (256, 10)), Workload("multiclass", (256, 1000)))
STEP_COUNT = 200
"""The number of batches in a validation epoch."""
ROUND_COUNT = 11
"""The number of timing rounds. A round times one epoch of each implementation."""


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    for workload in WORKLOADS[:1] if settings.tiny else WORKLOADS:
        yield (
            f"Evaluator: {workload}",
            partial(_measure_overhead, workload, settings, use_evaluator=True),
        )
    yield (
        f"log_dict: {WORKLOADS[0]}",
        partial(_measure_overhead, WORKLOADS[0], settings, use_evaluator=False),
    )


def _measure_overhead(workload: Workload, settings: Settings, use_evaluator: bool) -> Result:
    """Measure the time that the metrics add to a baseline, which is an epoch without metrics.

    This package runs in an `Evaluator` if `use_evaluator`, and otherwise through `self.log_dict`.
    """
    batches = workload.generate_batches(settings) * (
        1 if settings.tiny else STEP_COUNT // workload.batch_count
    )
    suite = six_metrics.build_suite(workload, settings.device)
    if use_evaluator:
        package_trial = build_validation_trial(
            PassThroughModule(), batches, settings, Evaluator(suite)
        )
    else:
        package_trial = build_validation_trial(
            LoggingModule(suite.update, suite), batches, settings
        )
    peer_suite = six_metrics.build_torchmetrics_suite(workload, settings.device)
    # torchmetrics' suite is a collection of the label-based metrics, then one mean per loss.
    count_metrics, *loss_means = peer_suite.metrics
    loss_metrics = dict(zip(six_metrics.LOSS_NAMES, loss_means, strict=True))
    peer_trial = build_validation_trial(
        LoggingModule(peer_suite.update, count_metrics, loss_metrics), batches, settings
    )
    baseline_trial = build_validation_trial(PassThroughModule(), batches, settings)

    baseline_trial.run()  # A warmup. `check_trials` warms up the other two trials.
    check_trials(package_trial, {"torchmetrics": peer_trial})
    seconds_by_trial = time_interleaved(
        {PACKAGE_NAME: package_trial, "baseline": baseline_trial, "torchmetrics": peer_trial},
        ROUND_COUNT,
        settings,
    )
    package_overheads, peer_overheads = (
        [
            total - baseline
            for total, baseline in zip(
                seconds_by_trial[name], seconds_by_trial["baseline"], strict=True
            )
        ]
        for name in (PACKAGE_NAME, "torchmetrics")
    )
    median_overhead = median(package_overheads)
    median_deviation = median(abs(overhead - median_overhead) for overhead in package_overheads)
    baseline_seconds = median(seconds_by_trial["baseline"])
    return Result(
        Cost(median_overhead, measure_peak_bytes(package_trial, settings)),
        "torchmetrics",
        Cost(median(peer_overheads), measure_peak_bytes(peer_trial, settings)),
        Target(speedup=5),
        note=f"{len(batches)} steps take {format_duration(baseline_seconds)} without metrics; "
        f"the overhead's median absolute deviation is {format_duration(median_deviation)}",
    )

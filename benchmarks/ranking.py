"""Whole epochs of ranking metrics: all updates and the final `compute`.

Memory is measured on newly allocated batches, so it includes the inputs that a metric retains,
whether by reference or as a copy. A peer is an implementation that this package is compared with.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import torch_clfmetrics as cm
from benchmarks.measure import check_values_match, compare_trials
from benchmarks.peers import (
    Peer,
    build_peer_adapters,
    describe_rust_peers,
    describe_torcheval_peer,
    describe_torchmetrics_peer,
)
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import build_epoch_trial, build_read_trials
from benchmarks.workloads import Workload

BIN_COUNT = 200
THRESHOLDS = torch.linspace(0, 1, BIN_COUNT).tolist()
# This package's class name -> torcheval's, without its task prefix.
TORCHEVAL_NAMES = {"AUROC": "AUROC", "AveragePrecision": "AUPRC"}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""

    def build_workload(
        task: str, shape: tuple[int, ...], batch_count: int, positive_fraction: float = 0.5
    ) -> Workload:
        if settings.tiny:  # 1,000 rows per batch, and 3 classes unless the task is binary.
            shape, batch_count = (1000, 3)[: len(shape)], 10
        return Workload(
            task,
            shape,
            batch_count=batch_count,
            positive_fraction=positive_fraction,
            form="probabilities",
        )

    def build_case(label: str, measure: Callable, workload: Workload, *arguments: Any) -> tuple:
        """Return the case's name, and a call of `measure(workload, settings, *arguments)`."""
        name = f"{label}: {workload.batch_count} batches of {workload}"
        return name, partial(measure, workload, settings, *arguments)

    def build_target(cpu_speedup: float, gpu_speedup: float) -> Target:
        """Return the device's performance target. On a GPU it also limits the memory."""
        return Target(gpu_speedup, memory=1 / 3) if settings.is_cuda else Target(cpu_speedup)

    multiclass = build_workload(
        "multiclass", (1000, 1000), batch_count=50 if settings.is_cuda else 20
    )
    imbalanced, balanced = (
        build_workload(
            "binary",
            (10**6 if settings.is_cuda else 10**5,),
            batch_count=100,
            positive_fraction=positive_fraction,
        )
        for positive_fraction in (0.03, 0.5)
    )
    # 527 labels, as in AudioSet.
    multilabel = build_workload("multilabel", (1000, 527), batch_count=20, positive_fraction=0.01)
    multiclass_target = build_target(cpu_speedup=12, gpu_speedup=4)
    binary_target = build_target(cpu_speedup=8, gpu_speedup=2)
    for metric_name in TORCHEVAL_NAMES:
        yield build_case(metric_name, _measure_exact, multiclass, metric_name, multiclass_target)
    yield build_case(
        "AUROC", _measure_exact, replace(multiclass, form="logits"), "AUROC", multiclass_target
    )
    for binary in (imbalanced, balanced):
        yield build_case("AUROC", _measure_exact, binary, "AUROC", binary_target)
    multilabel_target = Target(speedup=4 if settings.is_cuda else 12)
    yield build_case(
        "AveragePrecision", _measure_exact, multilabel, "AveragePrecision", multilabel_target
    )
    # torchmetrics reads a batch once per threshold, so these epochs are shorter.
    for short_workload in (
        replace(balanced, batch_count=10),
        build_workload("multiclass", (1000, 100), batch_count=10),
    ):
        yield build_case(f"AUROC, {BIN_COUNT} bins", _measure_binned, short_workload)
        for metric_name in TORCHEVAL_NAMES:
            yield build_case(
                f"{metric_name}, {BIN_COUNT} fixed thresholds",
                _measure_fixed_thresholds,
                short_workload,
                metric_name,
            )
    for large_workload in (balanced, multiclass):
        yield build_case("AUROC, ten times the rows", _measure_scaling, large_workload)


def _measure_exact(
    workload: Workload, settings: Settings, metric_name: str, target: Target
) -> Result:
    """Measure the metric without thresholds, so that it ranks every score."""
    peers = [
        describe_torchmetrics_peer(metric_name, "ranking_scores"),
        describe_torcheval_peer(TORCHEVAL_NAMES[metric_name], "ranking_scores"),
    ]
    peers += describe_rust_peers(metric_name)
    return _compare_epochs(
        getattr(cm, metric_name)(**workload.package_arguments), peers, workload, settings, target
    )


def _measure_fixed_thresholds(workload: Workload, settings: Settings, metric_name: str) -> Result:
    """Measure the metric with the same `THRESHOLDS` in every library."""
    peers = [describe_torchmetrics_peer(metric_name, "ranking_scores", {"thresholds": THRESHOLDS})]
    # torcheval's binned AUROC is not compared, because it stores every score.
    if metric_name == "AveragePrecision":
        # torcheval's `optimization` selects the algorithm, except for the binary task.
        optimization = {} if workload.task == "binary" else {"optimization": "memory"}
        options = {"threshold": THRESHOLDS, **optimization}
        peers.append(describe_torcheval_peer("BinnedAUPRC", "ranking_scores", options))
    package_metric = getattr(cm, metric_name)(**workload.package_arguments, thresholds=THRESHOLDS)
    return _compare_epochs(package_metric, peers, workload, settings, Target(speedup=20))


def _measure_binned(workload: Workload, settings: Settings) -> Result:
    """Measure AUROC with `BIN_COUNT` thresholds that each library chooses itself.

    The libraries' values then match only roughly, so this also checks that this package's value is
    within its `error_bound` of the exact AUROC.
    """
    package_metric = cm.AUROC(**workload.package_arguments, thresholds=BIN_COUNT)
    peers = [describe_torchmetrics_peer("AUROC", "ranking_scores", {"thresholds": BIN_COUNT})]
    result = _compare_epochs(
        package_metric, peers, workload, settings, Target(speedup=20), tolerance=0.01
    )
    exact_metric = cm.AUROC(**workload.package_arguments).to(settings.device)
    exact_value = build_epoch_trial(exact_metric, workload.generate_batches(settings)).run()
    error_bound = package_metric.error_bound()
    check_values_match(
        "Exact AUROC",
        exact_value,
        package_metric.compute(),
        tolerance=float(error_bound / package_metric.compute()),
    )
    absolute_error = abs(package_metric.compute() - exact_value)
    return replace(result, note=f"error {absolute_error:.1e}, bound {error_bound:.1e}")


def _measure_scaling(workload: Workload, settings: Settings) -> Result:
    """Measure exact AUROC on all batches, against the same metric on a tenth of them."""
    batches = workload.generate_batches(settings)
    all_batches_trial, subset_trial = (
        build_epoch_trial(cm.AUROC(**workload.package_arguments).to(settings.device), subset)
        for subset in (batches, batches[: len(batches) // 10])
    )
    # Ten times the rows may take 13 times as long, since sorting is O(n log n).
    peers, target = {"a tenth of the rows": subset_trial}, Target(speedup=1 / 13, memory=10)
    # The value on a tenth of the rows matches only up to sampling error.
    return compare_trials(all_batches_trial, peers, target, settings, tolerance=0.02)


def _compare_epochs(
    package_metric: cm.ClassificationMetric,
    peers: list[Peer],
    workload: Workload,
    settings: Settings,
    target: Target,
    tolerance: float = 1e-4,
) -> Result:
    """Measure an epoch of each implementation. Values must match to the relative `tolerance`."""
    batches = workload.generate_batches(settings)
    adapters = build_peer_adapters(peers, workload, settings.device)
    return compare_trials(
        build_epoch_trial(package_metric.to(settings.device), batches),
        {name: build_epoch_trial(adapter, batches) for name, adapter in adapters.items()},
        target,
        settings,
        build_read_trials(batches, whole_epoch=True),
        tolerance,
    )

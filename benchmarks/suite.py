"""One update of the suite, and of single metrics, from logits.

The suite is accuracy, macro precision, recall and F1, cross-entropy and Brier score. A peer is an
implementation that this package is compared with.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchmetrics
from torch.nn import functional

import torch_clfmetrics as cm
from benchmarks import six_metrics
from benchmarks.compiled_suite import CompiledSuite
from benchmarks.libraries import build_installed_peers, import_peer
from benchmarks.measure import Trial, compare_trials
from benchmarks.peers import adapt_ignite_metric, flatten_batch
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import (
    Batch,
    MetricAdapter,
    build_forward_trial,
    build_read_trials,
    build_update_trial,
)
from benchmarks.workloads import Workload

ignite = import_peer("ignite.metrics")
torcheval = import_peer("torcheval.metrics")

# On the CPU, the performance target for a batch of at least this many scores is a multiple of the
# time to read the batch once, instead of a speedup.
LARGE_BATCH_SCORE_COUNT = 2**21
# The approximate time to spend on timing a case of a single metric or of twenty metrics.
SHORT_TIMING_SECONDS = 1.0
# Workload -> the suite's minimum speedup over the fastest other library. Infinity requires a time
# close to that of reading the batch once. 50,257 is the vocabulary size of GPT-2.
CPU_SPEEDUPS = {
    Workload("multiclass", (256, 10)): 10,
    Workload("multiclass", (256, 1000)): 10,
    Workload("multiclass", (4096, 1000)): 10,
    Workload("multiclass", (256, 50257)): 10,
    Workload("multiclass", (2, 19, 256, 512)): 10,
    Workload("binary", (256,)): 10,
    Workload("binary", (65536,)): 10,
    Workload("binary", (2**21,)): 10,
}
GPU_SPEEDUPS = {
    Workload("multiclass", (256, 10)): 25,
    Workload("multiclass", (256, 1000)): 25,
    Workload("multiclass", (4096, 1000)): 25,
    Workload("multiclass", (8192, 50257), torch.bfloat16): math.inf,
    Workload("multiclass", (8, 19, 512, 1024)): math.inf,
    Workload("binary", (256,)): 25,
    Workload("binary", (65536,)): 25,
    Workload("binary", (2**24,)): math.inf,
}
# The workloads for `Settings.tiny`, which checks only the values.
TINY_SPEEDUPS = {
    Workload("multiclass", (16, 5)): 10,
    Workload("multiclass", (4, 5000)): 10,
    Workload("multiclass", (2, 3, 4, 5)): 10,
    Workload("binary", (16,)): 10,
}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    speedups = (
        TINY_SPEEDUPS if settings.tiny else GPU_SPEEDUPS if settings.is_cuda else CPU_SPEEDUPS
    )
    workloads = list(speedups)
    for workload, speedup in speedups.items():
        is_large = not settings.is_cuda and math.prod(workload.shape) >= LARGE_BATCH_SCORE_COUNT
        target = Target(read_time_multiple=1.5) if is_large else Target(speedup)
        yield f"suite: {workload}", partial(_measure_suite, workload, settings, target)
    for workload in workloads:
        yield (
            f"against torch.compile: {workload}",
            partial(_measure_against_torch_compile, workload, settings),
        )
    for workload in workloads:
        if workload.task == "multiclass":
            name = f"peers share one argmax: {workload}"
            yield name, partial(_measure_suite, workload, settings, Target(), share_argmax=True)
    for name, measure in (
        ("accuracy", _measure_accuracy),
        ("forward", _measure_forward),
        ("twenty metrics", _measure_twenty_metrics),
    ):
        for workload in workloads:
            yield f"{name}: {workload}", partial(measure, workload, settings)
    for workload in workloads[:2]:  # Both are multiclass, with shape (rows, classes).
        yield f"soft targets: {workload}", partial(_measure_soft_targets, workload, settings)
        distillation_workload = replace(workload, soft_targets=True)
        yield (
            f"soft targets: {distillation_workload}",
            partial(_measure_soft_targets, distillation_workload, settings),
        )


def _measure_suite(
    workload: Workload, settings: Settings, target: Target, share_argmax: bool = False
) -> Result:
    """Measure one update of the suite. `build_peer_suites` documents `share_argmax`."""
    batches = workload.generate_batches(settings)
    package_trial = build_update_trial(six_metrics.build_suite(workload, settings.device), batches)
    adapters = six_metrics.build_peer_suites(workload, batches, share_argmax)
    peers = {name: build_update_trial(adapter, batches) for name, adapter in adapters.items()}
    return compare_trials(package_trial, peers, target, settings, build_read_trials(batches))


def _measure_against_torch_compile(workload: Workload, settings: Settings) -> Result:
    """Measure the suite against the same sums, written in plain torch and compiled."""
    batches = workload.generate_batches(settings)
    package_trial = build_update_trial(six_metrics.build_suite(workload, settings.device), batches)
    peers = {"torch.compile": build_update_trial(CompiledSuite(workload, settings.device), batches)}
    return compare_trials(
        package_trial,
        peers,
        Target(speedup=2 if settings.is_cuda else 3),
        settings,
        build_read_trials(batches),
    )


def _build_torcheval_accuracy(workload: Workload, device: torch.device) -> Any:
    if workload.task == "binary":  # A logit of 0 is a probability of 0.5.
        return torcheval.BinaryAccuracy(threshold=0.0, device=device)
    metric = torcheval.MulticlassAccuracy(device=device)
    if len(workload.shape) == 2:
        return metric
    return MetricAdapter(
        lambda *batch: metric.update(*flatten_batch(workload, "scores", *batch)),
        metric.compute,
        [metric],
    )


def _build_ignite_accuracy(workload: Workload, device: torch.device) -> MetricAdapter:
    metric = ignite.Accuracy(device=device)
    if workload.task != "binary":
        return adapt_ignite_metric(metric)
    return MetricAdapter(
        lambda logits, target: metric.update((logits >= 0, target)), metric.compute, [metric]
    )


def _compare_single_metric(
    package_trial: Trial,
    peers: dict[str, Trial],
    target: Target,
    batches: list[Batch],
    settings: Settings,
) -> Result:
    """Time one metric against `peers`, and against only reading `batches`."""
    read_trials = build_read_trials(batches)
    return compare_trials(
        package_trial, peers, target, settings, read_trials, seconds=SHORT_TIMING_SECONDS
    )


def _measure_accuracy(workload: Workload, settings: Settings) -> Result:
    batches, device = workload.generate_batches(settings), settings.device
    peer_metric = torchmetrics.Accuracy(**workload.task_arguments, validate_args=False).to(device)
    adapters = {"torchmetrics": peer_metric} | build_installed_peers(
        {
            "torcheval": partial(_build_torcheval_accuracy, workload, device),
            "ignite": partial(_build_ignite_accuracy, workload, device),
        }
    )
    package_trial = build_update_trial(
        cm.Accuracy(**workload.package_arguments).to(device), batches
    )
    peers = {name: build_update_trial(adapter, batches) for name, adapter in adapters.items()}
    return _compare_single_metric(package_trial, peers, Target(speedup=2), batches, settings)


def _measure_forward(workload: Workload, settings: Settings) -> Result:
    """Measure `forward` of macro F1, or of micro F1 if a confusion matrix would be too large."""
    batches = workload.generate_batches(settings)
    average = "macro" if workload.fits_confusion_matrix else "micro"
    peer_metric = torchmetrics.F1Score(
        **workload.task_arguments, average=average, validate_args=False
    )
    package_metric = cm.F1Score(**workload.package_arguments, average=average)
    package_trial = build_forward_trial(package_metric.to(settings.device), batches)
    peers = {"torchmetrics": build_forward_trial(peer_metric.to(settings.device), batches)}
    return _compare_single_metric(package_trial, peers, Target(speedup=5), batches, settings)


def _measure_soft_targets(workload: Workload, settings: Settings) -> Result:
    """Measure cross-entropy with the workload's soft targets, or else with smoothed labels."""
    batches = workload.generate_batches(settings)
    if not workload.soft_targets:
        label_smoothing = 0.1
        batches = [
            (
                logits,
                (1 - label_smoothing) * functional.one_hot(target, workload.width)
                + label_smoothing / workload.width,
            )
            for logits, target in batches
        ]
    build_loss = partial(ignite.Loss, functional.cross_entropy, device=settings.device)
    peers = build_installed_peers(
        {"ignite": lambda: build_update_trial(adapt_ignite_metric(build_loss()), batches)}
    )
    package_trial = build_update_trial(
        cm.CrossEntropy(**workload.package_arguments).to(settings.device), batches
    )
    return _compare_single_metric(package_trial, peers, Target(speedup=2), batches, settings)


def _measure_twenty_metrics(workload: Workload, settings: Settings) -> Result:
    """Measure a collection of twenty metrics against this package's own six-metric suite."""
    batches = workload.generate_batches(settings)
    package_trial = build_update_trial(
        six_metrics.build_twenty_metrics(workload, settings.device), batches
    )
    peers = {
        "six-metric suite": build_update_trial(
            six_metrics.build_suite(workload, settings.device), batches
        )
    }
    return compare_trials(
        package_trial,
        peers,
        Target(speedup=1 / 1.5),
        settings,
        build_read_trials(batches),
        seconds=SHORT_TIMING_SECONDS,
    )

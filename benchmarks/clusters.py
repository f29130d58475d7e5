"""The overhead of `clustered=True` and `Compare`, relative to the same metric without them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torch_clfmetrics as cm
from benchmarks.measure import Trial, compare_trials
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Workload

# Metric name -> the workloads on which it is measured.
_WORKLOADS = {
    "F1Score": [
        Workload("multiclass", (256, 10)),
        Workload("multiclass", (1024, 1000)),
        Workload("multiclass", (4, 19, 256, 512), batch_count=2),
        Workload("binary", (16, 256, 256)),
    ],
    "CrossEntropy": [
        Workload("multiclass", (8, 32_000, 64), layout="class-last", batch_count=2),
        Workload("binary", (100_000,)),
    ],
    "AveragePrecision": [
        Workload("binary", (256,)),
        Workload("binary", (500_000,), positive_fraction=0.1),
        Workload("multiclass", (2500, 100)),
    ],
    "SensitivityAtSpecificity": [Workload("binary", (25_000,))],
    "DiceScore": [Workload("multiclass", (4, 14, 128, 128))],
}
_METRIC_OPTIONS = {"SensitivityAtSpecificity": {"min_specificity": 0.9}}
_CLUSTER_COUNT = 10_000
# A batch with fewer scores than this is repeated, so that the first update after `reset` does not
# dominate the time.
_MIN_UNREPEATED_SCORE_COUNT = 10_000
# The targets, as time ratios: of a clustered update to an unclustered update, and of a clustered
# `interval` to an unclustered `compute`.
_MAX_UPDATE_SLOWDOWN = 1.3
_MAX_INTERVAL_SLOWDOWN = 10
# An `interval` that takes at most this long meets its target, however fast `compute` is.
_NEGLIGIBLE_SECONDS = 0.05


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    for metric_name, workloads in _WORKLOADS.items():
        for workload in workloads[:1] if settings.tiny else workloads:
            for operation, measure in [
                ("update", partial(_measure_updates, with_ids=False)),
                ("update with ids", partial(_measure_updates, with_ids=True)),
                ("interval", _measure_interval),
                ("Compare", _measure_compare),
            ]:
                yield (
                    f"{operation}: {metric_name}, {workload}",
                    partial(measure, metric_name, workload, settings),
                )


def _build_metric(metric_name: str, workload: Workload, settings: Settings, clustered: bool) -> Any:
    options = workload.package_arguments | _METRIC_OPTIONS.get(metric_name, {})
    return getattr(cm, metric_name)(**options, clustered=clustered).to(settings.device)


def _generate_batches(
    workload: Workload, settings: Settings, with_ids: bool
) -> list[tuple[Any, ...]]:
    """Return the (preds, target, sample_weight, clusters) of each batch.

    `sample_weight` is None. `clusters` has one random id per sample if `with_ids`, or else is None.
    """
    generator = torch.Generator().manual_seed(settings.seed)
    cluster_ids = torch.randint(
        _CLUSTER_COUNT, (workload.batch_count, workload.shape[0]), generator=generator
    )
    pairs = zip(workload.generate_batches(settings), cluster_ids.to(settings.device), strict=True)
    return [(*batch, None, clusters if with_ids else None) for batch, clusters in pairs]


def _build_updates_trial(metric: Any, batches: list[tuple[Any, ...]]) -> Trial:
    """Build a trial that runs the updates of an epoch, and reports the time per update."""

    def run_updates() -> None:
        for batch in batches:
            metric.update(*batch)

    def get_value() -> Any:
        run_updates()
        return metric.compute()

    return Trial(run_updates, prepare=metric.reset, get_value=get_value, call_count=len(batches))


def _measure_updates(
    metric_name: str, workload: Workload, settings: Settings, with_ids: bool
) -> Result:
    """Measure `update` with and without `clustered=True`.

    If `with_ids`, the clustered metric also receives a cluster id per sample.
    """
    is_small = torch.Size(workload.shape).numel() < _MIN_UNREPEATED_SCORE_COUNT
    repeat_count = 25 if is_small else 1
    clustered_trial, unclustered_trial = (
        _build_updates_trial(
            _build_metric(metric_name, workload, settings, is_clustered),
            _generate_batches(workload, settings, with_ids and is_clustered) * repeat_count,
        )
        for is_clustered in (True, False)
    )
    return compare_trials(
        clustered_trial,
        {"unclustered": unclustered_trial},
        Target(speedup=1 / _MAX_UPDATE_SLOWDOWN),
        settings,
        seconds=1,
    )


def _build_post_epoch_trial(
    metric: Any, batches: list[tuple[Any, ...]], run: Callable[[], Any]
) -> Trial:
    """Build a trial that times `run` after an epoch's updates."""
    updates_trial = _build_updates_trial(metric, batches)

    def accumulate_epoch() -> None:
        metric.reset()
        updates_trial.run()

    return Trial(run, prepare=accumulate_epoch, get_value=metric.compute)


def _measure_interval(metric_name: str, workload: Workload, settings: Settings) -> Result:
    """Measure a clustered metric's `interval` against an unclustered metric's `compute`."""
    clustered_metric, unclustered_metric = (
        _build_metric(metric_name, workload, settings, is_clustered)
        for is_clustered in (True, False)
    )
    interval_trial = _build_post_epoch_trial(
        clustered_metric,
        _generate_batches(workload, settings, with_ids=True),
        clustered_metric.interval,
    )
    compute_trial = _build_post_epoch_trial(
        unclustered_metric,
        _generate_batches(workload, settings, with_ids=False),
        unclustered_metric.compute,
    )
    result = compare_trials(
        interval_trial, {"compute": compute_trial}, Target(), settings, seconds=1
    )
    is_condition_met = result.cost.seconds <= max(
        _MAX_INTERVAL_SLOWDOWN * result.peer_cost.seconds, _NEGLIGIBLE_SECONDS
    )
    target = Target(
        condition=f"{_MAX_INTERVAL_SLOWDOWN}x the time, or {1000 * _NEGLIGIBLE_SECONDS:.0f} ms"
    )
    return Result(
        result.cost, result.peer, result.peer_cost, target, is_condition_met=is_condition_met
    )


def _measure_compare(metric_name: str, workload: Workload, settings: Settings) -> Result:
    """Measure an epoch of `Compare` against two metrics whose values are subtracted."""
    batches = _generate_batches(workload, settings, with_ids=True)
    comparison = cm.Compare(_build_metric(metric_name, workload, settings, clustered=False))
    metrics = [_build_metric(metric_name, workload, settings, clustered=False) for _ in range(2)]
    # The second model's predictions are the first model's, shifted by one sample.
    second_model_preds = [preds.roll(1, 0) for preds, *_ in batches]

    def run_compare() -> Any:
        comparison.reset()
        for (preds, *other_inputs), preds_b in zip(batches, second_model_preds, strict=True):
            comparison.update(preds, preds_b, *other_inputs)
        return comparison.compute().difference

    def run_two_metrics() -> Any:
        values = []
        for metric, model_preds in zip(
            metrics, ([preds for preds, *_ in batches], second_model_preds), strict=True
        ):
            metric.reset()
            for preds, (_, target, _, _) in zip(model_preds, batches, strict=True):
                metric.update(preds, target)
            value = metric.compute()
            # `SensitivityAtSpecificity` returns a named tuple, whose field `value` is compared.
            values.append(getattr(value, "value", value))
        return values[0] - values[1]

    return compare_trials(
        Trial(run_compare), {"two metrics": Trial(run_two_metrics)}, Target(), settings, seconds=1
    )

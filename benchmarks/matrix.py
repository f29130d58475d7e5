"""Every metric through every interface, on random inputs that `Settings.seed` determines.

A cell is one combination of a metric, an operation, an interface and an input. Its peers, which are
other libraries' implementations, are called directly, or from a minimal Lightning callback when
this package runs in its `Evaluator` callback. A cell has no peer if no library has the metric or
supports the input, or if a class is absent and the libraries treat absent classes differently. The
mean speedup excludes the cells that time only `update` or only `compute` if the peer stores each
batch, because that peer defers its work from `update` to `compute`. Whole epochs always count.

The sampled cells are followed by cells of the operation "drop-in", which have fixed shapes. Each is
an epoch of one class of `torch_clfmetrics.classification`, against the class that it replaces.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import matplotlib
import torch
from matplotlib import pyplot

import torch_clfmetrics as cm
from benchmarks import drop_in, validation
from benchmarks.catalogue import CATALOGUE, build_catalogue_metric
from benchmarks.cells import EVALUATOR, IN_COLLECTION, Cell, sample_cells
from benchmarks.measure import Trial, compare_trials
from benchmarks.peers import RUST_FUNCTIONS, build_peer_adapters
from benchmarks.ranks import compare_distributed_trials, run_on_ranks
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import (
    Batch,
    MetricAdapter,
    build_compute_trial,
    build_epoch_trial,
    build_read_trials,
    run_updates,
)
from benchmarks.workloads import IGNORE_INDEX, Workload
from torch_clfmetrics.lightning import Evaluator

TARGETS_BY_OPERATION = {"epoch": Target(speedup=2), "forward": Target(speedup=5)}
MIN_MEAN_EPOCH_SPEEDUP = 10
DEFERRED_WORK_NOTE = "the peer defers its work to compute"
_WORST_CELL_COUNT = 5
# Among the peers, only torchmetrics has these operations.
TORCHMETRICS_ONLY_OPERATIONS = ("forward", "sync", "plot")
# torchmetrics cannot plot these metrics, or their peer is the class of a different metric.
METRICS_WITHOUT_PEER_PLOT = (
    *("ByGroup", "EER", "FPRAtTPR", "LogAUC", "StatScores"),
    *("SensitivityAtSpecificity", "SpecificityAtSensitivity"),
)
# Values are compared with this tolerance, which allows for the rounding error of peers that sum a
# million float32 terms sequentially.
RELATIVE_TOLERANCE = 1e-3
# The Lightning callback hooks that are timed for each operation.
HOOKS_BY_OPERATION = {
    "epoch": validation.ALL_HOOKS,
    "update": validation.BATCH_HOOKS,
    "compute": validation.END_HOOKS,
}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    for cell in sample_cells(settings):
        yield str(cell), partial(measure_cell, cell, settings)
    yield from drop_in.generate_cases(settings)


def get_severity_key(result: Result) -> tuple[bool, bool, float]:
    """Return a key that sorts the worst results first.

    Cells that miss their target come first, and then the other cells with a peer, each by ascending
    speedup. Cells without a peer come last, the slowest relative to reading the input first.

    Returns:
        (whether no target is missed, whether there is no speedup, the ratio to sort by).
    """
    if result.ratio is None:
        return True, True, (result.read_seconds or 1.0) / result.cost.seconds
    return result.is_target_met is not False, False, result.ratio


def format_summary(results: Mapping[str, Result]) -> str:
    """Summarize the geometric mean speedups, the missed targets and the worst cells."""
    speedups = {
        name: result.ratio
        for name, result in results.items()
        if result.ratio and result.note != DEFERRED_WORK_NOTE
    }
    if not speedups:
        return "No cell had a peer."
    formatted_means = []
    # A cell's name begins with "<metric> <operation>".
    operations = {name: name.split()[1].removesuffix(":") for name in speedups}
    for operation in sorted(set(operations.values())):
        operation_speedups = [
            speedup for name, speedup in speedups.items() if operations[name] == operation
        ]
        formatted_means.append(f"{operation} {geometric_mean(operation_speedups):.3g}x")
    mean_speedup = geometric_mean(speedups.values())
    missed_count = sum(result.is_target_met is False for result in results.values())
    names_by_severity = sorted(speedups, key=lambda name: get_severity_key(results[name]))
    return (
        f"Geometric mean over the {len(speedups)} of {len(results)} cells with a peer: "
        f"{mean_speedup:.3g}x. By operation: {', '.join(formatted_means)}; "
        f"the target for epochs is {MIN_MEAN_EPOCH_SPEEDUP}x. "
        f"Cells that miss their target: {missed_count}. The worst:\n"
        + "".join(
            f"\n- {name}: {speedups[name]:.2g}x" for name in names_by_severity[:_WORST_CELL_COUNT]
        )
    )


def measure_cell(cell: Cell, settings: Settings, target: Target | None = None) -> Result:
    """Measure a cell against its peers, by default with the target of its operation."""
    if cell.operation == "sync":
        return run_on_ranks(_measure_sync, settings, cell)
    batches = cell.workload.generate_batches(settings)
    package_trial, peers = _build_trials(cell, batches, settings)
    read_trials = {}
    if cell.operation in ("epoch", "update", "forward"):
        read_trials = build_read_trials(batches, whole_epoch=cell.operation == "epoch")
    target = (target or TARGETS_BY_OPERATION.get(cell.operation, Target())) if peers else Target()
    result = compare_trials(
        package_trial, peers, target, settings, read_trials, RELATIVE_TOLERANCE, seconds=0.25
    )
    metric = build_catalogue_metric(cell.metric, cell.workload)
    # If this package must store the rows for a metric, the peer is assumed to store them too.
    stores_rows = isinstance(metric, cm.ClassificationMetric) and metric._accumulator.stores
    peer_stores_batches = result.peer and (
        stores_rows or result.peer in ("scikit-learn", "seqeval", *RUST_FUNCTIONS)
    )
    return (
        replace(result, note=DEFERRED_WORK_NOTE)
        if peer_stores_batches and cell.operation in ("update", "compute")
        else result
    )


def _measure_sync(cell: Cell, settings: Settings) -> Result:
    """Measure a cell of the operation "sync". Every rank runs this function."""
    package_trial, peers = _build_trials(cell, cell.workload.generate_batches(settings), settings)
    # Each rank has different rows, so a class may be absent on some ranks, whose `peers` can then
    # be empty. The peer's collectives need all ranks, so it runs only if no rank has dropped it.
    min_peer_count = torch.tensor(len(peers))
    torch.distributed.all_reduce(min_peer_count, torch.distributed.ReduceOp.MIN)
    return compare_distributed_trials(
        package_trial,
        peers if min_peer_count else {},
        Target(),
        settings,
        round_count=3,
        tolerance=RELATIVE_TOLERANCE,
    )


def _build_trials(
    cell: Cell, batches: list[Batch], settings: Settings
) -> tuple[Trial, dict[str, Trial]]:
    """Return this package's trial for `cell`, and the trial of each comparable peer by name."""
    entry, workload = CATALOGUE[cell.metric], cell.workload
    peers = [
        peer
        for peer in entry.peers
        if peer.name == "torchmetrics" or cell.operation not in TORCHMETRICS_ONLY_OPERATIONS
    ]
    if cell.operation == "plot" and cell.metric in METRICS_WITHOUT_PEER_PLOT:
        peers = []
    # `forward` computes one value per batch, and the other operations one for the whole epoch.
    batches_per_value = [[batch] for batch in batches] if cell.operation == "forward" else [batches]
    if not all(_has_every_class(workload, subset) for subset in batches_per_value):
        peers = [
            peer for peer in peers if not (entry.requires_all_classes or peer.requires_all_classes)
        ]

    def build_trial(adapter: MetricAdapter, callback: Any) -> Trial:
        if cell.interface == EVALUATOR:
            return _build_trainer_trial(cell, callback, batches, settings)
        return _build_direct_trial(cell, adapter, batches)

    metric = build_catalogue_metric(cell.metric, workload).to(settings.device)
    callback = Evaluator(metric) if cell.interface == EVALUATOR else None
    return build_trial(_build_package_adapter(cell, metric), callback), {
        name: build_trial(adapter, validation.PeerMetricCallback(adapter))
        for name, adapter in build_peer_adapters(peers, workload, settings.device).items()
    }


def _build_package_adapter(cell: Cell, metric: Any) -> MetricAdapter:
    """Return an adapter for `metric`, which is put in a collection for `IN_COLLECTION`."""
    argument_names = cell.workload.arguments

    def bind_keywords(method: Callable[..., Any]) -> Callable[..., Any]:
        """Pass keyword arguments where positional ones would be misread or rejected.

        A collection and `ByGroup` take `groups` at different positions. A test of two models
        rejects positional weights, because the call could also mean three models and a target.
        """
        reorders_groups = cell.interface == IN_COLLECTION and "groups" in argument_names
        if not (reorders_groups or {"preds_b", "sample_weight"} <= set(argument_names)):
            return method
        return lambda *batch: method(**dict(zip(argument_names, batch, strict=True)))

    if cell.interface != IN_COLLECTION:
        update = bind_keywords(metric.update)
        return MetricAdapter(update, metric.compute, [metric], forward=bind_keywords(metric))
    collection = cm.MetricCollection({"metric": metric})
    forward = bind_keywords(collection)
    return MetricAdapter(
        bind_keywords(collection.update),
        lambda: collection.compute()["metric"],
        [collection],
        forward=lambda *batch: forward(*batch)["metric"],
    )


def _build_direct_trial(cell: Cell, adapter: MetricAdapter, batches: list[Batch]) -> Trial:
    """Build a trial that times the cell's operation by calling `adapter`, without a Trainer."""
    extract_comparable = CATALOGUE[cell.metric].extract_comparable
    epoch_trial = build_epoch_trial(adapter, batches)

    def get_value() -> Any:
        return extract_comparable(epoch_trial.run())

    def forward() -> list[Any]:
        return [adapter.forward(*batch) for batch in batches]

    def prepare_plot() -> None:
        matplotlib.use("agg")
        pyplot.close("all")
        build_compute_trial(adapter, batches).prepare()

    match cell.operation:
        case "epoch":
            return replace(epoch_trial, get_value=get_value)
        case "update":
            return Trial(
                partial(run_updates, adapter, batches),
                prepare=adapter.reset,
                get_value=get_value,
                call_count=len(batches),
            )
        case "forward":
            return Trial(
                forward,
                prepare=adapter.reset,
                get_value=lambda: list(map(extract_comparable, forward())),
                call_count=len(batches),
            )
        case "plot":
            return Trial(
                adapter.metrics[0].plot,
                prepare=prepare_plot,
                get_value=lambda: extract_comparable(adapter.compute()),
            )
        case _:  # "compute" and "sync"
            return replace(
                build_compute_trial(adapter, batches),
                get_value=lambda: extract_comparable(adapter.compute()),
            )


def _build_trainer_trial(
    cell: Cell, callback: Any, batches: list[Batch], settings: Settings
) -> Trial:
    """Build a trial that runs a validation epoch, and times `callback` in the cell's operation."""
    module = validation.PassThroughModule(cell.workload.parameter_names)
    hook_trial = validation.build_hook_trial(
        callback, HOOKS_BY_OPERATION[cell.operation], module, batches, settings
    )

    def get_value() -> Any:
        hook_trial.run()
        is_evaluator = isinstance(callback, Evaluator)
        result = callback.metrics("val").compute() if is_evaluator else callback.result
        return CATALOGUE[cell.metric].extract_comparable(result)

    return replace(
        hook_trial,
        get_value=get_value,
        call_count=len(batches) if cell.operation == "update" else 1,
    )


def _has_every_class(workload: Workload, batches: Sequence[Batch]) -> bool:
    """Return whether hard targets include every class, or both values of every label."""
    if "target" not in workload.arguments or workload.soft_targets:
        return False
    target = torch.cat([batch[workload.arguments.index("target")] for batch in batches])
    if workload.task == "multilabel":
        return bool(target.amax(0).all() and not target.amin(0).any())
    return len(target[target != IGNORE_INDEX].unique()) == max(2, workload.width)

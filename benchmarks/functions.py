"""One call of a functional metric, compared with other libraries' functions (peers)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torchmetrics.functional as torchmetrics_functional

from benchmarks.libraries import MISSING_PEERS, import_peer
from benchmarks.measure import Trial, compare_trials
from benchmarks.peers import RUST_FUNCTIONS
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Workload
from torch_clfmetrics import functional

torcheval_functional = import_peer("torcheval.metrics.functional")

# Row count -> the minimum speedup (without weights, with weights).
MIN_AUROC_SPEEDUPS = {1000: (1, 1), 100_000: (3, 2), 5_000_000: (8, 3)}
WEIGHTED_ARGUMENTS = ("preds", "target", "sample_weight")


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    small_workload = Workload("multiclass", (256, 10), batch_count=1)
    for workload, target in (
        (small_workload, Target(speedup=4)),
        (replace(small_workload, shape=(4096, 1000)), Target()),
    ):
        for function_name in ("f1_score", "calibration_error"):
            case_target = target if function_name == "f1_score" else Target()
            yield (
                f"{function_name}: {workload}",
                partial(
                    _measure_against_torchmetrics, function_name, workload, case_target, settings
                ),
            )
    for row_count, speedups in list(MIN_AUROC_SPEEDUPS.items())[: 1 if settings.tiny else None]:
        unweighted = Workload("binary", (row_count,), batch_count=1, form="probabilities")
        for workload, speedup in zip(
            (unweighted, replace(unweighted, arguments=WEIGHTED_ARGUMENTS)), speedups, strict=True
        ):
            yield f"auroc: {workload}", partial(_measure_auroc, workload, Target(speedup), settings)


def _measure_against_torchmetrics(
    function_name: str, workload: Workload, target: Target, settings: Settings
) -> Result:
    (batch,) = workload.generate_batches(settings)
    # `average` defaults to "macro" in this package, and to "micro" in torchmetrics.
    peer_options = {"average": "macro"} if function_name == "f1_score" else {}
    call_package = partial(getattr(functional, function_name), *batch, **workload.package_arguments)
    call_peer = partial(
        getattr(torchmetrics_functional, function_name),
        *batch,
        **workload.task_arguments,
        **peer_options,
        validate_args=False,
    )
    return compare_trials(
        Trial(call_package), {"torchmetrics": Trial(call_peer)}, target, settings, seconds=1
    )


def _measure_auroc(workload: Workload, target: Target, settings: Settings) -> Result:
    """Measure binary `auroc` against torcheval, and the Rust libraries scors and rapidstats.

    The Rust libraries get NumPy arrays of the dtypes that they require, converted before timing.
    """
    ((preds, labels, *weights),) = workload.generate_batches(settings)
    weight_options = {"sample_weight": weights[0]} if weights else {}
    call_package = partial(functional.auroc, preds, labels, "binary", **weight_options)
    arrays = [tensor.cpu().numpy() for tensor in (labels.bool(), preds, *weights)]
    peers = {
        name: Trial(partial(functions["AUROC"], *arrays))
        for name, functions in RUST_FUNCTIONS.items()
    }
    weight = weight_options.get("sample_weight")
    peers["torcheval"] = Trial(
        partial(torcheval_functional.binary_auroc, preds, labels, weight=weight)
    )
    peers = {name: trial for name, trial in peers.items() if name not in MISSING_PEERS}
    return compare_trials(Trial(call_package), peers, target, settings, seconds=1)

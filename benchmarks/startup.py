"""One-time costs of a new process: importing this package, and the first update.

torch and torchmetrics are imported first, and their time is reported separately.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch_clfmetrics as cm
from benchmarks.measure import check_values_match
from benchmarks.report import Cost, Result, Target, format_duration
from benchmarks.settings import Settings

# The number of process pairs over which the median is computed.
_REPETITION_COUNT = 3

Measurements = dict[str, Any]
"""The JSON object that `benchmarks.first_update` prints.

The keys "torchmetrics" and "torch_clfmetrics" hold import times in seconds, "peak_bytes" the peak
memory increase of the first update, and "values" the metric values of both libraries.
"""


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    yield "import", partial(_measure_import, settings)
    yield (
        "first update, empty compile cache",
        partial(_measure_first_update, settings, cache_state="empty", max_seconds=3.0),
    )
    yield (
        "first update, warm compile cache",
        partial(_measure_first_update, settings, cache_state="warm", max_seconds=0.15),
    )
    yield "three new batch sizes", partial(_measure_new_batch_sizes, settings)


def _measure_import(settings: Settings) -> Result:
    runs = _measure_processes(settings)["warm"]
    note = (
        f"after {format_duration(_compute_median(runs, 'torchmetrics'))} for torch and torchmetrics"
    )
    return Result(
        Cost(_compute_median(runs, "torch_clfmetrics")), target=Target(seconds=0.1), note=note
    )


def _measure_first_update(settings: Settings, cache_state: str, max_seconds: float) -> Result:
    runs = _measure_processes(settings)[cache_state]
    return Result(
        Cost(_compute_median(runs, "first_update_seconds"), runs[0]["peak_bytes"]),
        target=Target(seconds=max_seconds),
    )


def _measure_new_batch_sizes(settings: Settings) -> Result:
    """Measure the updates after the first, each of which has a different batch size."""
    runs = _measure_processes(settings)["empty"]
    compile_count = max(run["compile_count"] for run in runs)
    return Result(
        Cost(_compute_median(runs, "later_update_seconds")),
        target=Target(condition="compiles nothing"),
        note=f"{compile_count} functions compiled",
        is_condition_met=compile_count == 0,
    )


def _compute_median(runs: list[Measurements], key: str) -> float:
    return median(run[key] for run in runs)


@cache
def _measure_processes(settings: Settings) -> dict[str, list[Measurements]]:
    """Measure pairs of new processes that share a compile cache.

    The first process of a pair starts with an empty cache, and the second reuses that cache.

    Returns:
        The measurements of each process, under "empty" and "warm".
    """
    # Compile bytecode, as pip does at install time.
    compileall.compile_dir(Path(cm.__file__).parent, quiet=1)
    runs_by_cache_state = {"empty": [], "warm": []}
    for _ in range(1 if settings.tiny else _REPETITION_COUNT):
        with tempfile.TemporaryDirectory() as cache_directory:
            for runs in runs_by_cache_state.values():
                runs.append(_measure_process(settings, cache_directory))
    return runs_by_cache_state


def _measure_process(settings: Settings, cache_directory: str) -> Measurements:
    """Run `benchmarks.first_update` in a new process, and compare its values to torchmetrics."""
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.first_update", str(settings.device)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NUMBA_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": cache_directory},
    )
    measurements = json.loads(output.splitlines()[-1])
    check_values_match("torchmetrics", *measurements["values"])
    return measurements

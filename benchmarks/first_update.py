"""Print the cost of importing the package and of its first updates as JSON.

`benchmarks.startup` runs this module in a new process, with the device as its argument. The suite
is the collection of six metrics that `six_metrics` builds.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from time import perf_counter


def main(device: str) -> None:
    """Print one JSON object with these keys.

    - "torchmetrics", "torch_clfmetrics": The seconds to import each package, in this order.
    - "first_update_seconds", "peak_bytes": The time and the peak memory of the suite's first
      update.
    - "later_update_seconds": The mean time of the later updates, which each have a new batch size.
    - "compile_count": The number of numba and Triton compilations during the later updates.
    - "values": The values of the torchmetrics suite and of this package's suite, by metric name.
    """
    measurements = {}
    for module_name in ("torchmetrics", "torch_clfmetrics"):
        start = perf_counter()
        importlib.import_module(module_name)
        measurements[module_name] = perf_counter() - start

    # Imported late, so that they do not preload the modules that are timed above.
    import torch

    from benchmarks import six_metrics
    from benchmarks.measure import Trial, measure_peak_bytes, time_runs
    from benchmarks.settings import Settings
    from benchmarks.trials import run_updates
    from benchmarks.workloads import Workload

    settings = Settings(torch.device(device))
    workloads = [
        Workload("multiclass", (row_count, 1000), batch_count=1) for row_count in (256, 1, 37, 4096)
    ]
    first_batch, *later_batches = batches = [
        workload.generate_batches(settings)[0] for workload in workloads
    ]
    suite = six_metrics.build_suite(workloads[0], settings.device)

    def time_first_update() -> None:
        measurements["first_update_seconds"] = time_runs(
            Trial(lambda: suite.update(*first_batch)), repeat_count=1, settings=settings
        )

    # There is only one first update, so one run measures both its time and its memory.
    measurements["peak_bytes"] = measure_peak_bytes(Trial(time_first_update), settings)

    # Imported only now, so that the first update includes the time to import numba.
    from numba.core.event import install_recorder

    def count_triton_kernels() -> int:
        """Count the compiled kernels, which are the .cubin files in Triton's cache directory."""
        return len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")))

    initial_kernel_count = count_triton_kernels()
    with install_recorder("numba:compile") as recorder:
        trial = Trial(lambda: run_updates(suite, later_batches), call_count=len(later_batches))
        measurements["later_update_seconds"] = time_runs(trial, repeat_count=1, settings=settings)
    numba_compile_count = sum(event.is_start for _, event in recorder.buffer)
    measurements["compile_count"] = (
        numba_compile_count + count_triton_kernels() - initial_kernel_count
    )

    # The torchmetrics suite averages the losses per batch, so it gets all rows in one batch.
    concatenated_batches = [tuple(map(torch.cat, zip(*batches, strict=True)))]
    torchmetrics_suite = six_metrics.build_torchmetrics_suite(workloads[0], settings.device)
    run_updates(torchmetrics_suite, concatenated_batches)
    measurements["values"] = [
        {name: float(value) for name, value in adapter.compute().items()}
        for adapter in (torchmetrics_suite, suite)
    ]
    print(json.dumps(measurements))


if __name__ == "__main__":
    main(*sys.argv[1:])

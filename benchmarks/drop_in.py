"""The "drop-in" cells of the `matrix` section.

A cell is one benchmark case. Each of these cells times an epoch of one class of
`torch_clfmetrics.classification`, against the class of torchmetrics that it replaces.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torchmetrics.classification

from benchmarks.measure import Trial, compare_trials
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import Batch, build_epoch_trial
from benchmarks.workloads import Workload
from torch_clfmetrics import classification

BATCH_SIZE, CLASS_COUNT, GROUP_COUNT, BATCH_COUNT = 512, 20, 4, 20
# A binary epoch of `BATCH_SIZE` rows per batch is mostly call overhead, so a larger one is added.
LARGE_BINARY_BATCH_SIZE = BATCH_SIZE * CLASS_COUNT
# Matches the class names that end in "Curve" or "ROC", but not in "AUROC".
_CURVE_NAME_PATTERN = "(?<!AU)ROC$|Curve$"
# The constructor arguments. Each class receives those that are in its signature.
REQUIRED_ARGUMENTS = {
    "num_classes": CLASS_COUNT,
    "num_labels": CLASS_COUNT,
    "num_groups": GROUP_COUNT,
    "beta": 2.0,
    "min_precision": 0.5,
    "min_recall": 0.5,
    "min_sensitivity": 0.5,
    "min_specificity": 0.5,
}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    class_names = [
        class_name for class_name in classification.__all__ if re.match("Binary|Multi", class_name)
    ]
    if settings.tiny:
        class_names = ["BinaryF1Score"]
    for class_name, form in product(class_names, ("logits", "probabilities")):
        task = re.findall("Binary|Multi[a-z]+", class_name)[0].lower()
        binary_shapes = [(BATCH_SIZE,), (LARGE_BINARY_BATCH_SIZE,)]
        for shape in binary_shapes if task == "binary" else [(BATCH_SIZE, CLASS_COUNT)]:
            workload = Workload(task, shape, batch_count=BATCH_COUNT, form=form)
            yield (
                f"{class_name} drop-in: {BATCH_COUNT} batches of {workload}",
                partial(_measure_epoch, class_name, workload, settings),
            )


def _measure_epoch(class_name: str, workload: Workload, settings: Settings) -> Result:
    metric_class = getattr(classification, class_name)
    parameters = inspect.signature(metric_class.__init__).parameters
    arguments = {key: value for key, value in REQUIRED_ARGUMENTS.items() if key in parameters}
    batches = workload.generate_batches(settings)
    if "num_groups" in arguments:
        groups = torch.arange(len(batches[0][0]), device=settings.device) % GROUP_COUNT
        batches = [(*batch, groups) for batch in batches]
    peer_metric = getattr(torchmetrics.classification, class_name)(**arguments, validate_args=False)
    compares_areas = workload.form == "logits" and bool(re.search(_CURVE_NAME_PATTERN, class_name))
    package_trial, peer_trial = (
        _build_trial(metric.to(settings.device), batches, compares_areas)
        for metric in (metric_class(**arguments), peer_metric)
    )
    return compare_trials(
        package_trial, {"torchmetrics": peer_trial}, Target(speedup=4), settings, seconds=0.2
    )


def _build_trial(metric: Any, batches: list[Batch], compares_areas: bool) -> Trial:
    """Build an epoch's trial. With `compares_areas`, a curve's value is its area.

    For logits, two curves cannot be compared point by point: torchmetrics' float32 sigmoid and
    softmax round distinct logits to equal probabilities, so its curves have fewer points.
    """
    trial = build_epoch_trial(metric, batches)
    if not compares_areas:
        return trial

    def compute_areas() -> list[torch.Tensor]:
        # The rates are (fpr, tpr) or (precision, recall), as tensors or as per-class lists.
        first_rates, second_rates, _ = trial.run()
        is_per_class = isinstance(first_rates, list)
        pairs = (
            zip(first_rates, second_rates, strict=True)
            if is_per_class
            else [(first_rates, second_rates)]
        )
        return [torch.trapezoid(*pair) for pair in pairs]

    return replace(trial, get_value=compute_areas)

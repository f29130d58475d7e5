"""Epochs of selective classification, temperature scaling, top-k label and entity metrics.

`FPRAtTPR` is compared with torchmetrics' ROC, the entity metrics with seqeval, and all others with
plain torch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.catalogue import CATALOGUE
from benchmarks.cells import STANDALONE, Cell
from benchmarks.matrix import measure_cell
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Workload

# With `--tiny`, every axis of a workload's shape is limited to this length.
_TINY_MAX_AXIS_LENGTH = 64
_BINARY = Workload("binary", (10_000,), batch_count=20)
_FEW_CLASSES = Workload("multiclass", (1000, 10), batch_count=50)
_MANY_CLASSES = Workload("multiclass", (500, 1000), batch_count=10)
_FEW_LABELS = Workload("multilabel", (4096, 80), positive_fraction=0.04)
_MANY_LABELS = Workload("multilabel", (256, 4000), positive_fraction=0.01)
_MILLION_LABELS = Workload("multilabel", (8, 10**6), batch_count=2, positive_fraction=0.01)
# Both workloads have 10,000 sentences: the batch size times `batch_count`. The 9 classes are the
# entity tags. `CatalogueEntry.adapt_workload` adds the token axis.
_SENTENCES = Workload("multiclass", (250, 9), batch_count=40)
_SMALL_SENTENCE_BATCHES = Workload("multiclass", (40, 9), batch_count=250)
# Metric name -> the workloads on which it is measured.
WORKLOADS = {
    "FPRAtTPR": [_BINARY],
    "AURC": [_BINARY, _FEW_CLASSES, _MANY_CLASSES],
    "RiskCoverageCurve": [_BINARY, _FEW_CLASSES],
    "CalibrationTemperature": [_BINARY, _FEW_CLASSES, _MANY_CLASSES],
    "PrecisionAtK": [_FEW_LABELS, _MANY_LABELS, _MILLION_LABELS],
    "RecallAtK": [_FEW_LABELS, _MANY_LABELS, _MILLION_LABELS],
    "SpanF1Score": [_SENTENCES, replace(_SENTENCES, form="labels"), _SMALL_SENTENCE_BATCHES],
    "SpanPrecision": [_SENTENCES],
    "SpanRecall": [_SENTENCES],
}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    for metric_name, workloads in WORKLOADS.items():
        for workload in workloads:
            if settings.tiny:
                shape = tuple(min(length, _TINY_MAX_AXIS_LENGTH) for length in workload.shape)
                workload = replace(workload, shape=shape, batch_count=2)
            cell = Cell(
                metric_name, "epoch", STANDALONE, CATALOGUE[metric_name].adapt_workload(workload)
            )
            target = Target(speedup=50) if metric_name.startswith("Span") else None
            yield str(cell), partial(measure_cell, cell, settings, target)

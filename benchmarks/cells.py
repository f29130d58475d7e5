"""Sample the cases of the `matrix` section, which are called cells.

A new seed gives new inputs, so the library cannot be tuned to a fixed set of them. A value that is
repeated in a sequence of choices is sampled more often.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from benchmarks.catalogue import CATALOGUE, NO_LIMIT, CatalogueEntry
from benchmarks.settings import Settings
from benchmarks.workloads import Workload

# The interfaces through which a metric is used. The Evaluator is this package's Lightning callback.
STANDALONE, IN_COLLECTION, EVALUATOR = "alone", "in a collection", "through the Evaluator"
# The operations of each interface. "epoch" is all updates and the final `compute`, and "sync" is
# `compute` on two ranks.
OPERATIONS = {
    STANDALONE: (
        "epoch",
        "epoch",
        "epoch",
        "epoch",
        "update",
        "forward",
        "compute",
        "sync",
        "plot",
    ),
    IN_COLLECTION: ("epoch", "epoch", "update", "forward", "compute", "sync", "plot"),
    EVALUATOR: ("epoch", "epoch", "update", "compute"),
}
# 21,843 is the class count of ImageNet-21k, and 128,256 is the vocabulary size of Llama 3.
CLASS_COUNTS = (2, 3, 37, 21_843, 128_256)
LOGIT_DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)
# 16-bit probabilities do not sum to 1 within the other libraries' tolerance.
PROBABILITY_DTYPES = (torch.float32, torch.float32, torch.float64)
SCORE_PATTERNS = ("random", "random", "random", "sorted", "tied", "confident")
MAX_PLOTTED_CLASSES = 10
# The maximum number of scores in a small batch, a large CPU batch and a large GPU batch.
SMALL_BATCH_SCORES, LARGE_CPU_BATCH_SCORES, LARGE_GPU_BATCH_SCORES = 2**13, 3 * 2**20, 2**25
# The maximum number of rows in a small batch and in a large batch.
SMALL_BATCH_ROWS, LARGE_BATCH_ROWS = 300, 10**6
# The probability of sampling each property, for a cell that can have it.
LARGE_BATCH_PROBABILITY = 0.5
SOFT_TARGETS_PROBABILITY = 0.5
SPATIAL_AXES_PROBABILITY = 0.6
# The probability of each of the modifiers: weights, mostly ignored targets and one dominant class.
MODIFIER_PROBABILITY = 0.15


@dataclass(frozen=True)
class Cell:
    """One benchmark case: a metric, an operation, an interface and an input."""

    metric: str
    operation: str
    interface: str
    workload: Workload

    def __str__(self) -> str:
        inputs = f"{self.workload.batch_count} batches of {self.workload}"
        return f"{self.metric} {self.operation} {self.interface}: {inputs}"


def sample_cells(settings: Settings) -> Iterator[Cell]:
    """Yield `settings.cell_count` cells, cycling through the metrics.

    For one seed, a larger `cell_count` yields the same cells first, followed by new ones.
    """
    rng, distribution_rng = random.Random(settings.seed), random.Random(f"values {settings.seed}")
    for metric_name in islice(
        cycle(rng.sample(list(CATALOGUE), len(CATALOGUE))), settings.cell_count
    ):
        interface = rng.choice((STANDALONE, STANDALONE, STANDALONE, IN_COLLECTION, EVALUATOR))
        operation = rng.choice(OPERATIONS[interface])
        entry = CATALOGUE[metric_name]
        if interface == IN_COLLECTION and not _supports_collection(metric_name, operation):
            interface = STANDALONE
        workload = entry.adapt_workload(_sample_workload(entry, operation, rng, settings))
        workload = _sample_value_distribution(entry, workload, distribution_rng)
        yield Cell(metric_name, operation, interface, workload)


def _sample_value_distribution(
    entry: CatalogueEntry, workload: Workload, rng: random.Random
) -> Workload:
    """Return `workload` with a sampled score pattern, and with or without soft targets."""
    workload = replace(workload, score_pattern=rng.choice(SCORE_PATTERNS))
    if not (
        entry.accepts_soft_targets
        and workload.task == "multiclass"
        and rng.random() < SOFT_TARGETS_PROBABILITY
    ):
        return workload
    shape = (workload.row_count // workload.batch_count, workload.width)
    return replace(workload, shape=shape, layout="plain", mostly_ignored=False, soft_targets=True)


def _supports_collection(metric_name: str, operation: str) -> bool:
    """Return whether the metric can run `operation` as a member of a `MetricCollection`.

    Collections and two-model tests are excluded, and a collection's `forward` omits curves.
    """
    is_curve = metric_name.endswith("Curve") or metric_name in ("ROC", "NetBenefit")
    is_collection = metric_name in ("MetricCollection", "ClassificationReport")
    takes_two_models = metric_name.endswith("Test") or metric_name == "Compare"
    return not (is_collection or takes_two_models or (is_curve and operation == "forward"))


def _sample_workload(
    entry: CatalogueEntry, operation: str, rng: random.Random, settings: Settings
) -> Workload:
    """Sample the task, shape, dtype and memory layout of an input that `entry` supports."""
    task = _choose_option(entry.tasks, preferred="multiclass", rng=rng)
    needs_few_classes = operation == "plot" or settings.tiny
    max_classes = min(entry.max_classes, MAX_PLOTTED_CLASSES if needs_few_classes else NO_LIMIT)
    class_counts = (*CLASS_COUNTS, rng.randint(4, 100), rng.randint(100, 1000))
    class_count = (
        1
        if task == "binary"
        else rng.choice([count for count in class_counts if count <= max_classes])
    )

    is_large = not needs_few_classes and rng.random() < LARGE_BATCH_PROBABILITY
    max_scores = (
        (LARGE_GPU_BATCH_SCORES if settings.is_cuda else LARGE_CPU_BATCH_SCORES)
        if is_large
        else SMALL_BATCH_SCORES
    )
    row_limit = LARGE_BATCH_ROWS if is_large else SMALL_BATCH_ROWS
    max_rows = max(1, min(max_scores // class_count, entry.max_rows, row_limit))
    # A small batch has a single row in about a third of the cells. Its epoch has 4 to 32 batches,
    # and about 64 rows if those limits allow it.
    row_count = max_rows if is_large else rng.choice((1, *rng.choices(range(1, max_rows + 1), k=2)))
    batch_count = 2 if is_large else min(32, max(4, 64 // row_count))

    form = _choose_option(entry.forms, preferred="logits", rng=rng)
    dtype_by_form = {
        "logits": rng.choice(LOGIT_DTYPES),
        "probabilities": rng.choice(PROBABILITY_DTYPES),
    }
    shape, layout = (row_count,) if task == "binary" else (row_count, class_count), "plain"
    if (
        task == "multiclass"
        and form != "labels"
        and row_count >= 16
        and rng.random() < SPATIAL_AXES_PROBABILITY
    ):
        layout = rng.choice(("plain", "class-last", "channels-last", "sliced"))
        # Divide the rows among 4 samples: images of height 2, or sequences.
        spatial_shape = (
            (2, row_count // 8) if layout in ("plain", "channels-last") else (row_count // 4,)
        )
        shape = (4, class_count, *spatial_shape)
    weight_arguments = ("sample_weight",) if rng.random() < MODIFIER_PROBABILITY else ()
    return Workload(
        task,
        shape,
        dtype_by_form.get(form, torch.float32),
        batch_count,
        form=form,
        layout=layout,
        mostly_ignored=task != "multilabel"
        and rng.random() < MODIFIER_PROBABILITY
        and "target" in entry.arguments,
        one_dominant_class=rng.random() < MODIFIER_PROBABILITY,
        arguments=entry.arguments + weight_arguments,
    )


def _choose_option(options: Sequence[str], preferred: str, rng: random.Random) -> str:
    """Return one of `options`. If `preferred` is among them, it is twice as likely as any other."""
    return rng.choice([*options, preferred] if preferred in options else options)

"""The benchmark matrix: the sampling of its cells, their measurement and their summary.

A cell is one combination of a metric, an operation (such as "update", or "epoch" for all updates
and `compute`), an interface (how the metric is used, such as standalone) and a workload (the task,
shape, dtype and layout of the inputs). A workload's `width` is its number of classes or labels, and
its `form` is "logits", "probabilities" or "labels". A peer is another library's implementation of
the same metric.
"""

from dataclasses import replace

import pytest
import torch

from benchmarks.catalogue import CATALOGUE
from benchmarks.cells import (
    CLASS_COUNTS,
    OPERATIONS,
    SCORE_PATTERNS,
    STANDALONE,
    Cell,
    sample_cells,
)
from benchmarks.matrix import format_summary, get_severity_key, measure_cell
from benchmarks.peers import build_peer_adapters, flatten_batch
from benchmarks.report import Cost, Result, Target
from benchmarks.settings import Settings
from benchmarks.workloads import IGNORE_INDEX, Workload
from tests.support.checkout import METRICS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DEFAULT_SETTINGS = Settings(torch.device("cpu"))
TINY_SETTINGS = replace(DEFAULT_SETTINGS, tiny=True)
OPERATION_INTERFACE_PAIRS = [
    pytest.param(operation, interface, marks=[pytest.mark.slow] * (operation == "sync"))
    for interface, operations in OPERATIONS.items()
    for operation in dict.fromkeys(operations)  # `operations` has duplicates.
]


def test_catalogue_lists_every_exported_metric():
    assert CATALOGUE.keys() == {*METRICS, "MetricCollection", "ClassificationReport"}


def test_default_cells_cover_every_metric_interface_operation_layout_and_dtype():
    cells = list(sample_cells(DEFAULT_SETTINGS))
    workloads = [cell.workload for cell in cells]
    assert {cell.metric for cell in cells} == CATALOGUE.keys()
    assert {cell.interface for cell in cells} == OPERATIONS.keys()
    assert {cell.operation for cell in cells} == set(OPERATIONS[STANDALONE])
    assert {workload.width for workload in workloads} >= set(CLASS_COUNTS)
    assert {workload.shape[0] for workload in workloads} >= {1, 10**6}
    assert len({workload.layout for workload in workloads}) == 4
    assert len({workload.dtype for workload in workloads}) == 4


def test_cells_depend_on_seed_and_longer_runs_extend_shorter_ones():
    default_cells = list(sample_cells(DEFAULT_SETTINGS))
    assert (
        list(sample_cells(replace(DEFAULT_SETTINGS, cell_count=500)))[: len(default_cells)]
        == default_cells
    )
    assert list(sample_cells(replace(DEFAULT_SETTINGS, seed=1))) != default_cells


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("metric_name", CATALOGUE)
def test_metric_matches_its_peers(metric_name):
    """`measure_cell` raises if a peer's value differs from this package's."""
    entry = CATALOGUE[metric_name]
    task = entry.tasks[0]
    shape = (64,) if task == "binary" else (64, 3)
    workload = Workload(task, shape, form=entry.forms[-1], arguments=entry.arguments)
    workload = entry.adapt_workload(workload)
    result = measure_cell(Cell(metric_name, "epoch", STANDALONE, workload), TINY_SETTINGS)
    assert (result.peer is not None) == bool(entry.peers)


@pytest.mark.parametrize(("operation", "interface"), OPERATION_INTERFACE_PAIRS)
def test_measure_cell_supports_every_operation_and_interface(operation, interface):
    result = measure_cell(
        Cell("F1Score", operation, interface, Workload("binary", (64,))), TINY_SETTINGS
    )
    assert result.ratio > 0


def test_cells_include_every_score_pattern_and_soft_targets():
    cells = sample_cells(replace(DEFAULT_SETTINGS, cell_count=2000))
    workloads = [cell.workload for cell in cells]
    assert {workload.score_pattern for workload in workloads} == set(SCORE_PATTERNS)
    assert any(workload.soft_targets for workload in workloads)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("pattern", dict.fromkeys(SCORE_PATTERNS))
def test_score_patterns_and_soft_targets_match_the_peer(pattern):
    workload = Workload("multiclass", (64, 3), score_pattern=pattern, soft_targets=True)
    preds, target = workload.generate_batches(TINY_SETTINGS)[0]
    assert (preds[:, 0].diff() <= 0).all() == (pattern == "sorted")
    # "tied" draws 4 distinct noise rows, which give at most 12 distinct rows with 3 classes.
    assert (len(preds.unique(dim=0)) < 16) == (pattern == "tied")
    # The logits' standard deviation is about 1.7, and "confident" multiplies it by 3.
    assert (preds.std() > 4) == (pattern == "confident")
    assert (target > 0).all()  # Soft targets give every class a positive probability.
    assert measure_cell(Cell("CrossEntropy", "epoch", STANDALONE, workload), TINY_SETTINGS).peer


def test_weighted_workload_falls_back_to_scikit_learn():
    workload = Workload("binary", (64,), arguments=("preds", "target", "sample_weight"))
    assert (
        measure_cell(Cell("F1Score", "epoch", STANDALONE, workload), TINY_SETTINGS).peer
        == "scikit-learn"
    )


@pytest.mark.parametrize("layout", ["class-last", "channels-last", "sliced"])
def test_flatten_batch_gives_same_rows_for_every_layout(layout):
    contiguous_workload = Workload("multiclass", (4, 3, 30), mostly_ignored=True)
    rearranged_workload = replace(contiguous_workload, layout=layout)
    preds, target = contiguous_workload.generate_batches(TINY_SETTINGS)[0]
    is_valid = target != IGNORE_INDEX
    rows = flatten_batch(
        rearranged_workload, "scores", *rearranged_workload.generate_batches(TINY_SETTINGS)[0]
    )
    torch.testing.assert_close(list(rows), [preds.movedim(1, -1)[is_valid], target[is_valid]])


@pytest.mark.slow
def test_peers_allocate_no_confusion_matrix_for_large_vocabulary():
    """A dense confusion matrix would take 122 GiB, so `update` or `compute` would fail."""
    workload = Workload("multiclass", (2, max(CLASS_COUNTS)), batch_count=1)
    [batch] = workload.generate_batches(TINY_SETTINGS)
    entries = [entry for entry in CATALOGUE.values() if entry.max_classes >= workload.width]
    peer_names = set()
    for entry in (
        candidate
        for candidate in entries
        if "labels" in candidate.forms and "multiclass" in candidate.tasks
    ):
        if entry.adapt_workload(workload) is not workload:
            continue  # The metric cannot read this workload.
        peers = [peer for peer in entry.peers if not peer.requires_all_classes]
        for name, adapter in build_peer_adapters(peers, workload, TINY_SETTINGS.device).items():
            adapter.update(*batch)
            adapter.compute()
            peer_names.add(name)
    assert peer_names == {"torchmetrics", "torcheval", "ignite", "scikit-learn"}


def test_summary_sorts_worst_cells_first_and_uses_geometric_mean():
    def build_result(speedup, target_speedup=None):
        return Result(Cost(1.0), "peer", Cost(speedup), Target(target_speedup))

    results = {
        "A epoch": build_result(16, 2),
        "B compute": Result(Cost(1.0)),
        "C update": build_result(1),
        "D forward": build_result(4, 5),
    }
    sorted_names = sorted(results, key=lambda name: get_severity_key(results[name]))
    # The missed target is first, then the others by increasing speedup, then the cell with no peer.
    assert sorted_names == ["D forward", "C update", "A epoch", "B compute"]
    # The geometric mean of the speedups 16, 1 and 4 is 4.
    assert "3 of 4 cells with a peer: 4x" in format_summary(results)

"""How exact ranking stores, sorts and communicates its rows."""

import gc
import os
import pickle
import sys
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import ranking as oracles
from tests.conformance.cases.ranking import CASES as RANKING_CASES
from tests.conformance.data import TASKS, make_data, make_data_strategy
from tests.kernels.selection import use_kernel
from torch_clfmetrics.kernels import compilation
from torch_clfmetrics.kernels.cpu import calling
from torch_clfmetrics.kernels.cpu import ranking as ranking_cpu
from torch_clfmetrics.kernels.reference import ranking
from torch_clfmetrics.statistics import exact, scores, steps, store

compute_expected_auroc = oracles.make_averaged_oracle(
    lambda binary_data: oracles.call_sklearn(sk.roc_auc_score, binary_data)
)
UNEVEN_BATCH_SIZE = 31  # It does not divide the row count, so the last batch is shorter.


@pytest.fixture(params=["numba", "torch"])
def ranking_backend(request, monkeypatch):
    """Run the test with the numba ranking kernels, and with the torch fallback."""
    if request.param == "torch":
        monkeypatch.delitem(compilation.COMPILERS, "cpu")


@pytest.fixture
def tiny_size_limits(monkeypatch):
    """Lower the size limits, so that about 100 rows take the code paths of large inputs.

    Large inputs are stored in several allocations, processed in several chunks of rows and blocks
    of classes, and sorted in several runs on several threads.
    """
    for module, name, value in [
        (scores, "_SMALL_RECORD_SCORES", 2),
        (scores, "_SCORES_PER_CHUNK", 24),
        (exact, "BLOCK_ELEMENTS", 100),
        (steps, "CACHE_ELEMENTS", 10),
        (steps, "_MIN_SPAN_LEVELS", 3),
        (ranking, "SORT_RUN_LENGTH", 16),
        (ranking_cpu, "SORT_RUN_LENGTH", 16),
        (calling, "_MIN_PARALLEL_SCORES", 4),
        (ranking_cpu, "_MAX_SMALL_CHUNK_SCORES", 2),
        (store, "_MIN_SLAB_ALLOCATION_BYTES", 8),
        (store, "_SLAB_BYTES", 2000),
        (store, "_MAX_PENDING_BYTES", 400),
    ]:
        monkeypatch.setattr(module, name, value)


def update_in_batches(metric, data, batch_size):
    for start in range(0, len(data), batch_size):
        batch = data[start : start + batch_size]
        metric.update(*map(batch.get_tensor, ("preds", "target", "weights")))
    return metric


def compute_with_received_bytes(rank, metric, batches_by_rank):
    """Return the value, and the number of bytes that this rank received."""
    for batch in batches_by_rank[rank]:
        metric.update(*batch)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather_spy,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce_spy,
    ):
        value = metric.compute()
    gathered_tensors = [tensor for call in gather_spy.call_args_list for tensor in call.args[0]]
    return value, sum(
        tensor.nbytes
        for tensor in gathered_tensors + [call.args[0] for call in reduce_spy.call_args_list]
    )


@pytest.mark.quick_sample(3)
@pytest.mark.usefixtures("ranking_backend", "tiny_size_limits")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("weight_type", "from_logits"), [(None, True), ("per_target", False)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_result_is_independent_of_chunking(task, weight_type, from_logits, has_ties):
    options = {
        "weight_type": weight_type,
        "from_logits": from_logits,
        "has_ties": has_ties,
        "dtype": np.float32,
    }
    data = make_data(task, row_count=150, width=5, ignore_index=-1, **options)
    for average in (None, "micro"):
        value = update_in_batches(
            cm.AUROC(**data.settings, average=average), data, UNEVEN_BATCH_SIZE
        ).compute()
        assert_values_close(value, compute_expected_auroc(data, average))
    roc_case_fields = oracles.make_curve_case_fields(oracles.check_roc)
    curve = update_in_batches(cm.ROC(**data.settings), data, UNEVEN_BATCH_SIZE).compute()
    roc_case_fields["assert_matches"](
        curve, roc_case_fields["oracle"](data, None, convex_hull=False)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("tiny_size_limits")
@pytest.mark.parametrize("case", RANKING_CASES, ids=str)
@settings(max_examples=max(2, settings().max_examples // 2))
@given(draws=st.data())
def test_ranking_metrics_match_oracle_with_tiny_size_limits(case, draws):
    data = draws.draw(
        make_data_strategy(draws.draw(st.sampled_from(case.tasks)), **case.data_strategies)
    )
    metric = case.build(data, options := draws.draw(case.options(data)))
    with use_kernel("reference"):
        metric.update(*case.get_arguments(data))
    case.assert_matches(metric.compute(), case.oracle(data, **options), **case.get_tolerance(data))


def test_compute_drops_ignored_rows():
    data = make_data(
        "multiclass", row_count=20_000, width=3, ignore_index=-1, weight_type="fractional"
    )
    data.target[np.arange(20_000) % 10 > 0] = -1  # Ignore nine rows in ten.
    metric = update_in_batches(cm.AUROC(**data.settings), data, batch_size=20_000)
    assert_values_close(metric.compute(), compute_expected_auroc(data, "macro"))
    assert len(metric.rows[-1]) <= 2000  # The last stored tensor holds the scores.
    assert_values_close(metric.clone().compute(), compute_expected_auroc(data, "macro"))


@pytest.mark.usefixtures("ranking_backend")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_infinite_scores_are_distinguished_from_padding(is_weighted):
    """The classes' sorted positives are padded with inf, which must not count as a score."""
    data = make_data(
        "multilabel", weight_type="fractional" if is_weighted else None, from_logits=True
    )
    # Replacing -1 and 1 by infinities keeps the order. The oracle reads the finite scores.
    data.preds[:] = data.preds.clip(-1, 1)
    preds = np.where(abs(data.preds) == 1, data.preds * np.inf, data.preds)
    value = cm.AUROC(**data.settings, average=None)(preds, data.target, data.weights)
    assert_values_close(value, compute_expected_auroc(data, None))


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("positive_fraction", [0.03, 0.5])
def test_million_rows_match_scikit_learn_with_compact_storage(dtype, positive_fraction):
    generator = torch.Generator().manual_seed(0)
    target = torch.rand(10**6, generator=generator) < positive_fraction
    preds = (torch.randn(10**6, generator=generator) + target).to(dtype)
    metrics = cm.MetricCollection([cm.AUROC("binary"), cm.AveragePrecision("binary")])
    for batch in zip(preds.split(70_001), target.split(70_001), strict=True):
        metrics.update(*batch)
    oracles_by_name = {"AUROC": sk.roc_auc_score, "AveragePrecision": sk.average_precision_score}
    assert_values_close(
        metrics.compute(),
        {name: oracle(target, preds.double()) for name, oracle in oracles_by_name.items()},
    )
    stored_tensors = metrics["AUROC"].rows
    # 16-bit scores are replaced by a histogram with two float64 counts per bit pattern. Other
    # scores are stored as they are, with one byte per label.
    expected_bytes = 2**16 * 2 * 8 if dtype == torch.bfloat16 else preds.nbytes + len(target)
    assert sum(tensor.nbytes for tensor in stored_tensors) == expected_bytes
    # Pickling adds under 1%, so the tensors are not views of larger allocations.
    assert len(pickle.dumps(stored_tensors)) < 1.01 * expected_bytes


@pytest.mark.quick_sample(4)
@pytest.mark.usefixtures("ranking_backend")
@pytest.mark.parametrize("row_count", [40, 20_000, 150_000])
@pytest.mark.parametrize(
    "weight_dtype", [None, torch.float32, torch.float64, torch.bfloat16], ids=str
)
def test_ties_and_gaps_between_positives_match_scikit_learn(row_count, weight_dtype):
    """A gap is a sequence of negatives between two positives in score order.

    The kernel scans sorted scores in SIMD vectors, so the ties and gaps span several vectors.
    """
    torch.manual_seed(row_count)
    unrounded_preds = torch.randn(row_count, 2)
    # Rounding creates ties among the scores between -1 and 1.
    preds = torch.where(
        unrounded_preds.abs() < 1, unrounded_preds.round(decimals=1), unrounded_preds
    )
    # Positives are rare at the low scores of label 0 and the high scores of label 1, which gives
    # long gaps at both ends.
    target = (
        torch.rand(row_count, 2) < (4 * unrounded_preds * torch.tensor([1, -1])).sigmoid()
    ).long()
    sample_weight = None if weight_dtype is None else torch.rand(row_count).to(weight_dtype)
    oracle_options = {
        "sample_weight": None if sample_weight is None else sample_weight.double(),
        "average": None,
    }
    oracle_by_class = {cm.AUROC: sk.roc_auc_score, cm.AveragePrecision: sk.average_precision_score}
    for metric_class, oracle in oracle_by_class.items():
        expected = oracle(target, preds.double(), **oracle_options)
        metric = metric_class("multilabel", num_labels=2, from_logits=True, average=None)
        assert_values_close(metric(preds, target, sample_weight), expected)
        assert_values_close(
            metric_class("binary", from_logits=True)(preds[:, 0], target[:, 0], sample_weight),
            expected[0],
        )


@pytest.mark.slow
def test_batches_may_differ_in_dtype_and_weights():
    data = make_data("binary", row_count=80)
    dtypes = (torch.float16, torch.float64, torch.bfloat16, torch.float32)
    preds = [
        batch_preds.to(dtype)
        for batch_preds, dtype in zip(data.get_tensor("preds").split(20), dtypes, strict=True)
    ]
    weights = [None, torch.full((20,), 3), torch.arange(20) < 15, torch.full((20,), 0.5).bfloat16()]
    metric = cm.AUROC("binary")
    for batch in zip(preds, data.get_tensor("target").split(20), weights, strict=True):
        metric.update(*batch)
    expected = sk.roc_auc_score(
        data.target,
        torch.cat([batch_preds.double() for batch_preds in preds]),
        sample_weight=np.repeat([1, 3, 1, 0, 0.5], [20, 20, 15, 5, 20]),
    )
    assert_values_close(metric.compute(), expected)


@pytest.mark.quick_sample(4)
@pytest.mark.usefixtures("ranking_backend")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("dtype", "autocast_dtype"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_result_is_independent_of_autocast_dtype(task, dtype, autocast_dtype):
    data = make_data(task, from_logits=True, weight_type="integer")
    inputs = (
        data.get_tensor("preds").to(dtype),
        data.get_tensor("target"),
        data.get_tensor("weights").to(dtype),
    )
    data = replace(data, preds=inputs[0].double().numpy())
    option_sets = [{"average": "macro"}, {"average": "micro"}]
    if task == "multiclass":
        option_sets.append({"average": "macro", "multi_class": "ovo"})
    for options in option_sets:
        metric = cm.AUROC(**data.settings, **options)
        with torch.autocast("cpu", autocast_dtype):
            for batch in zip(*(tensor.split(25) for tensor in inputs), strict=True):
                metric(*batch)
            value = metric.compute()
        oracle = (
            oracles.compute_hand_till_auroc if "multi_class" in options else compute_expected_auroc
        )
        assert_values_close(value, oracle(data, **options))


def test_row_weight_is_mean_of_label_weights():
    metric = cm.AUROC("multilabel", num_labels=2, average="samples")
    value = metric([[0.9, 0.1], [0.1, 0.9]], [[1, 0], [1, 0]], [[1.0, 9.0], [1.0, 1.0]])
    # The rows have AUROCs of 1 and 0, and mean weights of 5 and 1.
    assert_values_close(value, (5 * 1 + 1 * 0) / (5 + 1))


def test_update_copies_its_inputs():
    batch = (torch.tensor([0.1, 0.9, 0.5]), torch.tensor([0, 1, 1]), torch.ones(3))
    metric = cm.AUROC("binary")
    metric.update(*batch)
    for tensor in batch:
        tensor.zero_()
    assert metric.compute() == 1


def test_tiny_batches_are_concatenated():
    data = make_data("binary", row_count=2000)
    metric = update_in_batches(cm.AUROC("binary"), data, batch_size=1)
    assert_values_close(metric.compute(), compute_expected_auroc(data, None))
    assert len(metric.rows) == 4  # One tensor each for the labels, weights, groups and scores.


# The CPU sorts a small and a large input with different functions.
@pytest.mark.parametrize(
    ("row_count", "function_name"), [(60, "count_small_chunk"), (60_000, "run_sort_jobs")]
)
def test_collection_stores_and_sorts_once(row_count, function_name):
    data = make_data("multiclass", row_count=row_count)
    metric_classes = [cm.AUROC, cm.AveragePrecision, cm.ROC, cm.EER, cm.BestThreshold]
    metrics = update_in_batches(
        cm.MetricCollection([metric_class(**data.settings) for metric_class in metric_classes]),
        data,
        row_count,
    )
    with mock.patch.object(
        ranking_cpu, function_name, wraps=getattr(ranking_cpu, function_name)
    ) as spy:
        metrics.compute()
    assert spy.call_count == 1
    # All members share the last stored tensor, which holds the scores.
    assert len({metric.rows[-1].data_ptr() for metric in metrics.values()}) == 1


def test_reset_frees_rows_without_garbage_collection():
    metric = update_in_batches(cm.ROC("binary"), make_data("binary"), batch_size=60)
    metric.compute()
    weak_reference = weakref.ref(metric.rows[-1])
    gc.disable()
    try:
        metric.reset()
        assert weak_reference() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_update_raises_if_store_exceeds_free_memory(monkeypatch):
    metric = cm.AUROC("multiclass", num_classes=50_000, from_logits=True, ignore_index=-1)
    # `expand` allocates no memory.
    logits = torch.zeros(1, 50_000).expand(10**6, -1)
    monkeypatch.setattr(store, "get_free_memory", lambda _: 64 * 2**30)
    # 1e6 rows of 50,000 float32 scores take 186 GiB.
    with pytest.raises(MemoryError, match=r"186\.\d\d GiB.*thresholds="):
        metric.update(logits, torch.zeros(10**6, dtype=torch.long))
    assert (metric.rows, metric.update_count) == ([], 0)


def test_store_raises_at_half_of_memory(monkeypatch):
    """The stored rows may not exceed the memory that remains free.

    Each batch stores 1,000 bytes of a simulated memory of 10,000, so five batches fit.
    """
    metric, batch = cm.AUROC("binary"), (torch.zeros(200), torch.zeros(200))
    monkeypatch.setattr(store, "_MEMORY_CHECK_BYTES", 1000)
    monkeypatch.setattr(store, "get_free_memory", lambda _: 10_000 - 1000 * metric.update_count)
    for _ in range(5):
        metric.update(*batch)
    with pytest.raises(MemoryError):
        metric.update(*batch)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports free memory")
def test_free_memory_is_below_physical_memory():
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < store.get_free_memory(torch.device("cpu")) < physical_bytes


def test_ranks_may_differ_in_rows_dtype_and_weights(three_ranks):
    data = make_data("multiclass", row_count=90, weight_type="fractional", dtype=np.float32)
    data.weights[:40] = 1
    unweighted_data, weighted_data = data[:40], data[40:]
    batches_by_rank = [
        [(unweighted_data.preds, unweighted_data.target)],
        [],
        [(weighted_data.preds.astype(float), weighted_data.target, weighted_data.weights)],
    ]
    for value, _ in three_ranks.run(
        compute_with_received_bytes, cm.AUROC(**data.settings), batches_by_rank
    ):
        assert_values_close(value, compute_expected_auroc(data, "macro"))


@pytest.mark.slow
def test_ranks_exchange_only_positives(two_ranks):
    data = make_data("multiclass", row_count=4000, width=200, dtype=np.float32)
    batches_by_rank = [
        [(rank_data.preds, rank_data.target)] for rank_data in (data[:2000], data[2000:])
    ]
    expected = compute_expected_auroc(data, "macro")
    for value, received_bytes in two_ranks.run(
        compute_with_received_bytes, cm.AUROC(**data.settings), batches_by_rank
    ):
        assert_values_close(value, expected)
        assert received_bytes < data.preds.nbytes / 10


def test_ranking_falls_back_to_torch_if_numba_fails(monkeypatch):
    metric = cm.AUROC("binary")
    metric.update([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    # An entry of None makes the import of the numba kernels raise.
    monkeypatch.setitem(sys.modules, ranking_cpu.__name__, None)
    with pytest.warns(RuntimeWarning, match="cannot compile a kernel"):
        assert metric.compute() == 0.75
    assert metric([0.9, 0.1], [1, 0]) == 1


@pytest.mark.parametrize("compute_on_cpu", [False, True])
def test_compute_on_cpu_stores_rows_on_cpu(compute_on_cpu, cuda):
    data = make_data("multiclass", from_logits=True)
    metric = cm.AUROC(**data.settings, compute_on_cpu=compute_on_cpu).cuda()
    metric.update(data.get_tensor("preds").cuda(), data.get_tensor("target").cuda())
    assert {tensor.is_cpu for tensor in metric.rows} == {compute_on_cpu}
    assert metric.compute().is_cuda
    assert_values_close(metric.compute(), compute_expected_auroc(data, "macro"))

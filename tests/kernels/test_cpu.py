"""Properties specific to the numba kernel: its memory accesses, threads and arithmetic."""

import math
import sys
from dataclasses import replace
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import settings
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from tests.kernels.scenarios import check_scenario, generate_scenarios
from tests.kernels.selection import use_kernel
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout, arrange_batch
from torch_clfmetrics.kernels import cpu, threads
from torch_clfmetrics.kernels.cpu import compiler, specialization
from torch_clfmetrics.kernels.spec import AccumulatorSpec, BufferSpec, StatisticType


@pytest.fixture
def bounds_checks(monkeypatch):
    """Enable bounds checks. A failure reaches `sys.unraisablehook`, which fails the test."""
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_BOUNDSCHECK", "1")
        numba.core.config.reload_config()
        compiler.compile_kernel.cache_clear()
        yield
    numba.core.config.reload_config()
    compiler.compile_kernel.cache_clear()


@pytest.mark.compiled_sample(cpu=(0, 2))
@pytest.mark.parametrize("scenario", list(generate_scenarios(settings().max_examples)), ids=str)
def test_kernel_stays_in_bounds(scenario, bounds_checks):
    check_scenario(scenario, batch_count=8, max_scores=200_000)


ONE_HOT_AND_SOFT_TARGET_SCENARIOS = [
    replace(scenario, has_dense_target=True)
    for scenario in generate_scenarios(2 * settings().max_examples)
    if scenario.task == "multiclass" and scenario.preds_dtype.is_floating_point
]


@pytest.mark.compiled_sample(cpu=(0, 1))
@pytest.mark.parametrize("scenario", ONE_HOT_AND_SOFT_TARGET_SCENARIOS, ids=str)
def test_one_hot_and_soft_targets_match_reference_and_stay_in_bounds(scenario, bounds_checks):
    check_scenario(scenario, batch_count=6, max_scores=100_000)


@pytest.mark.quick_sample(3)
@pytest.mark.filterwarnings("ignore:.*skipped invalid values")
@pytest.mark.parametrize(
    ("task", "width"), [("multilabel", 3), ("multilabel", 37), ("multiclass", 5)]
)
@pytest.mark.slow
def test_per_row_metric_kernels_match_reference_and_stay_in_bounds_on_invalid_inputs(
    task, width, bounds_checks
):
    data = make_data(
        task,
        row_count=101,
        width=width,
        from_logits=True,
        ignore_index=-100,
        weight_type="per_target",
        dtype=np.float32,
        has_ties=True,
    )
    rng = np.random.default_rng(0)
    for array, invalid_values in [
        (data.preds, [math.nan, math.inf, -math.inf]),
        (data.target, [-1, width + 2, 2**32]),
        (data.weights, [-1, math.nan]),
        (data.groups, [-1, 3, 2**32]),
    ]:
        array.flat[rng.integers(array.size, size=9)] = np.resize(invalid_values, 9)
    metric_classes = [cm.HingeLoss, cm.ExactMatch, cm.RankedProbabilityScore]
    metric_classes += [cm.CoverageError, cm.RankingLoss] * (task == "multilabel")
    values_by_kernel = []
    for kernel in ("numba", "reference"):
        with use_kernel(kernel):
            members = {
                metric_class.__name__: metric_class(**data.settings, on_invalid="skip")
                for metric_class in metric_classes
            }
            metrics = cm.MetricCollection(
                {name: cm.ByGroup(metric, 3) for name, metric in members.items()}
            )
            metrics.update(data.preds, data.target, data.weights, data.groups)
            values_by_kernel.append(metrics.compute())
    assert_values_close(*values_by_kernel, rtol=1e-6)


def test_bounds_check_detects_out_of_range_access(bounds_checks, monkeypatch):
    error_types = []
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: error_types.append(failure.exc_type))
    # The kernel is told that each tensor has 20 elements, and then reads 64.
    monkeypatch.setattr(specialization, "_get_storage_length", lambda *_: 20)
    cm.Accuracy("binary").update(torch.rand(64), torch.ones(64))
    assert error_types == [IndexError]


def test_kernel_handles_offsets_beyond_32_bits():
    """The storage of `logits` spans 4 GiB, but only the pages that hold the rows take memory."""
    row_count, stride = 33, 2**26 + 1
    logits = torch.empty(row_count * stride, dtype=torch.bfloat16).as_strided(
        (row_count, 40), (stride, 1)
    )
    logits.copy_(torch.eye(row_count, 40).flip(0))
    # With 40 classes, a SIMD vector holds classes of one row. With 20, it holds several rows.
    for class_count in (40, 20):
        metric = cm.Accuracy("multiclass", num_classes=class_count)
        target = logits[:, :class_count].argmax(1)
        assert metric(logits[:, :class_count], target) == 1


@pytest.mark.slow
def test_batch_may_exceed_2_to_the_31_rows():
    row_count = 2**31 + 5
    matrix = cm.ConfusionMatrix("binary")
    matrix.update(torch.tensor(0.9).expand(row_count), torch.tensor(True).expand(row_count))
    assert matrix.compute().tolist() == [[0, 0], [0, row_count]]


@pytest.mark.parametrize("uses_openmp", [True, False], ids=["openmp", "thread_pool"])
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_rows_are_counted_once_for_any_thread_count(thread_count, uses_openmp, monkeypatch):
    if not uses_openmp:
        monkeypatch.setattr(threads, "_gomp_parallel", None)
    generator = torch.Generator().manual_seed(0)
    # The slice leaves a gap in memory between the 7 samples, and an odd number of positions.
    preds, target = torch.randint(3, (2, 7, 10_002), generator=generator)[..., 1:]
    expected = np.histogram2d(target.flatten(), preds.flatten(), bins=3)[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    matrix = cm.ConfusionMatrix("multiclass", num_classes=3)
    np.testing.assert_array_equal(matrix(preds, target), expected)


@pytest.mark.parametrize("thread_count", [2, 5])
@pytest.mark.parametrize(
    ("task", "width", "row_count"), [("multiclass", 300, 2000), ("multilabel", 9001, 9)]
)
def test_threads_share_large_accumulators(task, width, row_count, thread_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    data = make_data(task, row_count=row_count, width=width, dtype=np.float32)
    data.target[: row_count // 2] = 0  # Makes the threads contend for one element.
    with mock.patch.object(cpu, "bind_parallel_call", wraps=cpu.bind_parallel_call) as bind_spy:
        matrix = cm.ConfusionMatrix(**data.settings)(data.preds, data.target)
    # `bind_parallel_call` prepares a launch on several threads.
    assert bind_spy.called
    if task == "multiclass":
        expected = sk.confusion_matrix(data.target, data.preds.argmax(1), labels=range(width))
    else:
        expected = sk.multilabel_confusion_matrix(data.target, data.preds >= 0.5)
    assert_values_close(matrix, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-7), (torch.float64, 1e-14)])
@pytest.mark.parametrize("from_logits", [True, False])
def test_exp_and_log_are_accurate_to_near_machine_precision(from_logits, dtype, tolerance):
    """Each score is a separate label, so that no error is averaged away."""
    logits = torch.linspace(-80, 80, 20_001, dtype=dtype)[None]
    scores, task = logits if from_logits else logits.sigmoid(), Task("multilabel", 20_001)
    task = replace(task, from_logits=from_logits)
    batch, _ = arrange_batch(
        task, None, scores, torch.ones_like(scores, dtype=torch.long), None, None
    )
    buffer_spec = BufferSpec(
        task, [AccumulatorSpec(StatisticType.LOSSES, (5, task.width), requires_probabilities=True)]
    )
    buffer = torch.zeros(buffer_spec.element_count, dtype=torch.float64)
    kernel = cpu.prepare_kernel(buffer_spec, BatchLayout.from_batch(batch))
    kernel.bind(*batch, buffer, None)()
    expected = [
        math.log1p(math.exp(-score)) if from_logits else -math.log(score)
        for score in scores[0].tolist()
    ]
    # The 5 fields of `LOSSES` start with the sum of the weights and the sum of the log losses.
    _weights, log_losses, *_ = buffer[buffer_spec.offsets[0] :].view(5, -1)
    np.testing.assert_allclose(log_losses, expected, rtol=tolerance)


def test_new_batch_size_or_class_count_does_not_recompile():
    def update_new_metric(row_count, class_count):
        metric = cm.CrossEntropy("multiclass", num_classes=class_count, from_logits=True)
        metric.update(torch.zeros(row_count, class_count), torch.zeros(row_count, dtype=torch.long))

    update_new_metric(5, 40)
    compiled_kernel_count = compiler.compile_kernel.cache_info().currsize
    for row_count, class_count in [(1, 40), (16, 41), (1000, 3000)]:
        update_new_metric(row_count, class_count)
    assert compiler.compile_kernel.cache_info().currsize == compiled_kernel_count


@pytest.mark.quick_sample(1)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_checksum_of_wide_multilabel_rows_does_not_overflow(is_transposed):
    """The 16-bit hashes of these 1.3 million targets add up to about 2**35."""
    generator, shape = torch.Generator().manual_seed(0), (32, 40_000)
    preds = torch.rand(shape, generator=generator)
    target = torch.randint(2, shape, generator=generator)
    if is_transposed:
        preds = preds.T.contiguous().T
    totals = []
    for kernel_name in ("numba", "reference"):
        with use_kernel(kernel_name):
            metric = cm.ExactMatch("multilabel", num_labels=shape[1])
            metric.update(preds, target)
        totals.append(metric.totals)
    assert torch.equal(*totals)

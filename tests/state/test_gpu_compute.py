"""`compute` and `interval` on a GPU read a small state from one copy on the host."""

import pytest
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)

pytestmark = pytest.mark.usefixtures("reference")
LOGITS, TARGET = make_batch(40)


def update_on_gpu(metric):
    metric.cuda().update(*(tensor.cuda() for tensor in (LOGITS, TARGET)))
    return metric


def test_collection_copies_its_buffer_once_and_then_only_its_results(emulated):
    metrics = update_on_gpu(build_collection(include_auroc=False))
    emulated.log.clear()
    values = metrics.compute()
    # The log counts copies as launches: one of the buffer to the host, and one of each result back.
    assert len(emulated.log.launches) <= 1 + len(values)
    assert all(value.is_cuda for value in values.values())
    assert_close(values, compute_expected_values(LOGITS, TARGET, include_auroc=False))


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("metric_class", [cm.F1Score, cm.CrossEntropy])
def test_gpu_interval_equals_cpu_interval(emulated, metric_class, clustered):
    gpu_metric, cpu_metric = (metric_class(**TASK_SETTINGS, clustered=clustered) for _ in range(2))
    update_on_gpu(gpu_metric)
    cpu_metric.update(LOGITS, TARGET)
    emulated.log.clear()
    bounds = gpu_metric.interval()
    # One copy of the buffer to the host, and one of each bound back to the GPU.
    assert len(emulated.log.launches) <= 1 + len(bounds)
    assert all(bound.is_cuda for bound in bounds)
    assert_values_close(bounds, cpu_metric.interval())


def test_compute_reads_buffer_changes_made_without_update(emulated):
    """`mul_` simulates a replayed CUDA graph, which changes the buffer without running Python."""
    metrics = update_on_gpu(
        cm.MetricCollection([cm.Accuracy(**TASK_SETTINGS), cm.ConfusionMatrix(**TASK_SETTINGS)])
    )
    metrics["Accuracy"].compute()  # The host copy that this makes must not be reused below.
    metrics["Accuracy"]._accumulator.totals.mul_(2)
    expected = 2 * sk.confusion_matrix(TARGET, LOGITS.argmax(1))
    assert_values_close(metrics["ConfusionMatrix"].compute(), expected)

"""Metrics work in a forked child, in compiled code, and after construction on the meta device."""

import os
import signal
import threading

import pytest
import torch

import torch_clfmetrics as cm
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    compute_expected_auroc,
    compute_expected_f1,
    make_batch,
)

pytestmark = pytest.mark.usefixtures("reference")
BATCH = make_batch(30)
BUILDERS = {
    "metric": lambda: cm.F1Score(**TASK_SETTINGS),
    "collection": lambda: cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)}),
    "report": lambda: cm.ClassificationReport(**TASK_SETTINGS),
    "arithmetic": lambda: 1 * cm.F1Score(**TASK_SETTINGS),
}
parametrize_builders = pytest.mark.parametrize("build_metric", BUILDERS.values(), ids=BUILDERS)


def get_f1(result):
    return result["f1"] if isinstance(result, dict) else result


class BlockingScores:
    """An argument whose conversion to an array blocks `update` until `may_continue` is set."""

    def __init__(self):
        self.has_started, self.may_continue = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.has_started.set()
        self.may_continue.wait()
        return BATCH[0].numpy()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@parametrize_builders
def test_forked_child_can_update_while_parent_thread_is_in_update(build_metric):
    metric, scores, expected = build_metric(), BlockingScores(), compute_expected_f1(*BATCH)
    # The blocked update swaps classes 0 and 2 in the target, so the child's value is wrong if it
    # includes that batch.
    thread = threading.Thread(target=metric.update, args=(scores, 2 - BATCH[1]))
    thread.start()
    scores.has_started.wait()
    if (child_pid := os.fork()) == 0:
        try:
            signal.alarm(20)  # Terminate the child after 20 seconds if it deadlocks.
            torch.set_num_threads(1)
            metric.update(*BATCH)
            # The exit status is 0 if the value is correct, and 1 otherwise.
            os._exit(int(abs(get_f1(metric.compute()) - expected) > 1e-12))
        finally:
            os._exit(2)  # Reached only after an exception. The child must not return to pytest.
    scores.may_continue.set()
    thread.join()
    assert os.waitpid(child_pid, 0)[1] == 0


@parametrize_builders
@pytest.mark.slow
def test_metric_is_built_inside_compiled_function(build_metric):
    @torch.compile(backend="eager")
    def compute_results(preds, target):
        metric = build_metric()
        metric.update(preds, target)
        return metric(preds, target), metric.compute()

    torch.compiler.reset()
    for result in compute_results(*BATCH):
        assert_close(get_f1(result), compute_expected_f1(*BATCH))


@pytest.mark.slow
def test_wrapper_and_subclass_are_built_inside_compiled_function():
    class AUROCComplement(cm.AUROC):
        def __init__(self):
            super().__init__(**TASK_SETTINGS)

        def compute(self):
            return 1 - super().compute()

    @torch.compile(backend="eager")
    def compute_results(preds, target):
        grouped = cm.ByGroup(cm.AUROC(**TASK_SETTINGS), num_groups=1)
        # `0 * target` puts every row in group 0, so both results equal the plain AUROC.
        return grouped(preds, target, 0 * target)[0], 1 - AUROCComplement()(preds, target)

    torch.compiler.reset()
    for result in compute_results(*BATCH):
        assert_close(result, compute_expected_auroc(*BATCH))


def load_weights_by_assignment(build_metric, device):
    """Build a model on the meta device, load weights with `assign=True`, and return its metric."""
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 2), "metric": build_metric()})
    weights = {"layer.weight": torch.ones(2, 2), "layer.bias": torch.ones(2)}
    model.load_state_dict({name: value.to(device) for name, value in weights.items()}, assign=True)
    return model["metric"]


@parametrize_builders
def test_metric_follows_module_from_meta_device_to_cpu(build_metric):
    assert_close(
        get_f1(load_weights_by_assignment(build_metric, "cpu")(*BATCH)), compute_expected_f1(*BATCH)
    )


@pytest.mark.slow
def test_metric_follows_module_from_meta_device_to_gpu(cuda):
    metric = load_weights_by_assignment(BUILDERS["metric"], cuda)
    metric.update(*(tensor.to(cuda) for tensor in BATCH))
    assert metric.device.type == "cuda"
    assert_close(metric.compute(), compute_expected_f1(*BATCH))

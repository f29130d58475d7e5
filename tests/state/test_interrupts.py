"""State changes are atomic under a `KeyboardInterrupt` at any line, and under threads."""

import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
from torchmetrics.classification import MulticlassF1Score

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import use_kernel
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)
from torch_clfmetrics.kernels.spec import Kernel
from torch_clfmetrics.state.transaction import Transaction

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PACKAGE_DIRECTORY = str(Path(cm.__file__).parent)
FIRST_BATCH, SECOND_BATCH = make_batch(12, seed=1), make_batch(12, seed=2)
WEIGHTS, GROUPS = torch.arange(12) % 3, torch.arange(12) % 2


def build_two_task_collection():
    """Build a collection with two buffers, because a different `ignore_index` is another task."""
    return cm.MetricCollection(
        {
            "f1": cm.F1Score(**TASK_SETTINGS),
            "auroc": cm.AUROC(**TASK_SETTINGS),
            "f1_ignoring_class_0": cm.F1Score(**TASK_SETTINGS, ignore_index=0),
        }
    )


def build_unfused_collection():
    """Build a collection whose update runs torch code in addition to the compiled kernel."""
    hinge = cm.HingeLoss(**TASK_SETTINGS, multiclass_mode="one-vs-all")
    samplewise = cm.F1Score(**TASK_SETTINGS, multidim_average="samplewise")
    return cm.MetricCollection([hinge, samplewise, cm.ByGroup(cm.Recall(**TASK_SETTINGS), 2)])


def build_collection_with_torchmetrics_member():
    return cm.MetricCollection(
        {"own_f1": cm.F1Score(**TASK_SETTINGS), "torchmetrics_f1": MulticlassF1Score(3)}
    )


# The metric factory of each scenario, and the batch whose update is interrupted. With weights, an
# update makes one more write, to the validation counter that records that weights were passed.
SCENARIOS = {
    "single metric": (partial(cm.F1Score, **TASK_SETTINGS), (*SECOND_BATCH, WEIGHTS)),
    "two tasks and exact AUROC": (build_two_task_collection, (*SECOND_BATCH, WEIGHTS)),
    "unfused statistics": (build_unfused_collection, (*SECOND_BATCH, WEIGHTS, GROUPS)),
    "torchmetrics member": (build_collection_with_torchmetrics_member, SECOND_BATCH),
    "McNemar": (partial(cm.McNemarTest, **TASK_SETTINGS), (FIRST_BATCH[0], *SECOND_BATCH)),
    "DeLong": (partial(cm.DeLongTest, **TASK_SETTINGS), (FIRST_BATCH[0], *SECOND_BATCH)),
}


def run_with_interrupt(call, line_index, interrupt=None):
    """Run `call` and interrupt it once. Return whether it ran long enough to be interrupted.

    Args:
        call: A function without arguments.
        line_index: How many lines and returns of this package run before the interrupt. If it is
            negative, `call` is not interrupted, and the result is meaningless.
        interrupt: A function to call instead of raising `KeyboardInterrupt`.
    """
    line_counter = count()

    def trace_line(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return None
        if event in ("line", "return") and next(line_counter) == line_index:
            if interrupt is None:
                raise KeyboardInterrupt
            interrupt()
        return trace_line

    original_trace = sys.gettrace()
    # An interrupt in a generator that is being closed goes to `sys.unraisablehook`, where pytest
    # would report it.
    with suppress(KeyboardInterrupt), mock.patch.object(sys, "unraisablehook"):
        sys.settrace(trace_line)
        try:
            call()
        finally:
            sys.settrace(original_trace)
    return next(line_counter) > line_index


def snapshot_state(metrics):
    """Return the update count and state of every metric as Python values."""
    # A metric's `_defaults` is a nonempty dict of its states, as in torchmetrics.
    modules = [module for module in metrics.modules() if getattr(module, "_defaults", None)]
    snapshot = []
    for module in modules:
        states = (
            value if isinstance(value, list) else [value] for value in module.metric_state.values()
        )
        snapshot.append(
            (module.update_count, [tensor.tolist() for state in states for tensor in state])
        )
    return snapshot


def assert_atomic_at_every_line(metrics, method_name, batch, interrupt=None):
    """Assert that an interrupt at any line leaves either the initial or the updated state.

    Args:
        metrics: A metric or collection.
        method_name: "update" or "forward".
        batch: The arguments of that method.
        interrupt: A function to call instead of raising `KeyboardInterrupt`.
    """

    def reset_to_one_batch():
        metrics.reset()
        metrics.update(*(tensor.flip(0) for tensor in batch))

    reset_to_one_batch()
    initial_state = snapshot_state(metrics)
    reset_to_one_batch()  # Reading stored rows changes how later ones are split into tensors.
    getattr(metrics, method_name)(*batch)
    valid_states, observed_state_indices = [initial_state, snapshot_state(metrics)], set()
    for line_index in count():
        reset_to_one_batch()
        if not run_with_interrupt(
            partial(getattr(metrics, method_name), *batch), line_index, interrupt
        ):
            break
        assert snapshot_state(metrics) in valid_states, (
            f"partial state change after an interrupt at traced line {line_index}"
        )
        observed_state_indices.add(valid_states.index(snapshot_state(metrics)))
    # Some interrupts must have left the initial state, and some the updated state.
    assert observed_state_indices == {0, 1}


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize("method_name", ["update", "forward"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_update_and_forward_are_atomic(scenario, method_name):
    build_metrics, batch = SCENARIOS[scenario]
    assert_atomic_at_every_line(build_metrics(), method_name, batch)


def test_update_is_atomic_with_reference_kernel():
    with use_kernel("reference"):
        assert_atomic_at_every_line(
            cm.MetricCollection([cm.AUROC(**TASK_SETTINGS)]), "update", SECOND_BATCH
        )


def test_update_is_atomic_with_multithreaded_kernel():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        # Repeat the batch, because the kernel processes a small one on a single thread.
        batch = [tensor.repeat(2000, *[1] * (tensor.ndim - 1)) for tensor in SECOND_BATCH]
        metrics = cm.MetricCollection(
            [cm.F1Score(**TASK_SETTINGS), cm.Recall(**TASK_SETTINGS, ignore_index=0)]
        )
        assert_atomic_at_every_line(metrics, "update", batch)
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.slow
def test_update_is_atomic_on_plan_cache_miss():
    expected = compute_expected_values(*FIRST_BATCH)
    for line_index in count():
        metrics = cm.MetricCollection([cm.F1Score(**TASK_SETTINGS), cm.AUROC(**TASK_SETTINGS)])
        initial_state = snapshot_state(metrics)
        if line_index == 0:
            metrics.clone().update(*FIRST_BATCH)  # Compile first: tracing the compiler is slow.
        if not run_with_interrupt(partial(metrics.update, *FIRST_BATCH), line_index):
            break
        if snapshot_state(metrics) == initial_state:
            metrics.update(*FIRST_BATCH)
        assert_close(metrics.compute(), {"F1Score": expected["f1"], "AUROC": expected["auroc"]})


@pytest.fixture
def default_sigint_handler():
    """Install Python's SIGINT handler, because a background process ignores the signal."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.mark.usefixtures("cuda", "default_sigint_handler")
def test_gpu_update_is_atomic_under_sigint():
    metrics = cm.MetricCollection([cm.F1Score(**TASK_SETTINGS), cm.AUROC(**TASK_SETTINGS)]).to(
        "cuda:0"
    )
    batch = [tensor.cuda() for tensor in SECOND_BATCH]
    assert_atomic_at_every_line(
        metrics, "update", batch, partial(signal.raise_signal, signal.SIGINT)
    )


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_during_launch_is_deferred_until_commit_ends():
    events, original_handler = [], signal.getsignal(signal.SIGINT)

    def raise_sigint_in_launch():
        signal.raise_signal(signal.SIGINT)
        events.append("launch")

    transaction = Transaction()
    transaction.stage_launch(Kernel(lambda: partial(raise_sigint_in_launch), runs_python=True), ())
    transaction.append(partial(events.append, "next write"))
    with pytest.raises(KeyboardInterrupt):
        transaction.commit()
    assert events == ["launch", "next write"]
    assert signal.getsignal(signal.SIGINT) is original_handler


@pytest.mark.slow
def test_interrupted_compute_preserves_state():
    metrics = build_collection()
    combined_batch = [torch.cat(pair) for pair in zip(FIRST_BATCH, SECOND_BATCH, strict=True)]
    expected = compute_expected_values(*combined_batch)
    # The first iteration, with a `line_index` of -1, is not interrupted.
    for line_index in count(-1):
        metrics.reset()
        metrics.update(*FIRST_BATCH)
        metrics.update(*SECOND_BATCH)
        if not run_with_interrupt(metrics.compute, line_index) and line_index >= 0:
            break
        assert_close(metrics.compute(), expected)
    # Guard against passing because hardly any lines were traced.
    assert line_index > 100


@pytest.mark.parametrize("method_name", ["reset", "merge_state", "load_state_dict"])
def test_reset_merge_and_load_are_atomic(method_name):
    metrics, source_metrics = build_two_task_collection(), build_two_task_collection()
    source_metrics.update(*SECOND_BATCH)
    source_metrics.persistent(True)
    arguments_by_method = {
        "reset": [],
        "merge_state": [source_metrics],
        "load_state_dict": [source_metrics.state_dict()],
    }
    arguments = arguments_by_method[method_name]
    valid_states = []
    # The first iteration is not interrupted. It records the states before and after the call.
    for line_index in count(-1):
        metrics.reset()
        metrics.update(*FIRST_BATCH)
        if line_index < 0:
            valid_states.append(snapshot_state(metrics))
        has_finished = not run_with_interrupt(
            partial(getattr(metrics, method_name), *arguments), line_index
        )
        if line_index < 0:
            valid_states.append(snapshot_state(metrics))
        assert snapshot_state(metrics) in valid_states, (
            f"partial state change after an interrupt at traced line {line_index}"
        )
        if has_finished and line_index >= 0:
            break
    assert valid_states[0] != valid_states[1]


def test_concurrent_updates_count_every_row():
    metrics, batches = build_collection(), [make_batch(9, seed) for seed in range(2)]

    def update_repeatedly(batch):
        for step in range(1000):
            metrics.update(*batch)
            if step % 100 == 0:
                metrics.compute()

    original_switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # Switch threads often, so that the updates interleave.
    try:
        threads = [threading.Thread(target=update_repeatedly, args=[batch]) for batch in batches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(original_switch_interval)
    combined_batch = [torch.cat(pair * 1000) for pair in zip(*batches, strict=True)]
    assert_close(metrics.compute(), compute_expected_values(*combined_batch))
    assert_values_close(metrics["f1"].update_count, 2000)

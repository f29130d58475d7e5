"""Metrics leak no memory, change no global setting, and need neither numba nor a disk cache."""

import gc
import os
import shutil
import sys
import textwrap
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.catalogue import AllMetrics, get_update_arguments
from tests.conformance.data import TASKS, make_data
from tests.support.checkout import run_command

PACKAGE_DIRECTORY = Path(cm.__file__).parent
# The batch is large enough to use several threads. The expected value comes from torch.
METRIC_CHECK_SCRIPT = """
import torch
import torch_clfmetrics as cm

scores, target = torch.rand(400_000), torch.randint(2, (400_000,))
expected = ((scores >= 0.5) == target).double().mean()


def check_metric_values():
    assert cm.Accuracy("binary")(scores, target) == expected
    # Adding the target ranks every positive above every negative.
    assert cm.AUROC("binary")(target + scores, target) == 1
"""


def run_script(*parts, directory=PACKAGE_DIRECTORY.parent, **environment):
    """Concatenate the source code `parts`, run them in a subprocess, and return its stderr."""
    source = "\n".join(map(textwrap.dedent, parts))
    return run_command(sys.executable, "-c", source, directory=directory, **environment).stderr


@pytest.mark.slow
def test_memory_stays_bounded_over_many_updates_and_shapes(monkeypatch):
    monkeypatch.setattr("torch_clfmetrics.state.planner._MAX_PLANS", 256)
    settings = {"task": "multiclass", "num_classes": 10, "from_logits": True}
    metrics = cm.MetricCollection([cm.F1Score(**settings), cm.CrossEntropy(**settings)])
    logits, target = torch.randn(2_000, 10), torch.randint(10, (2_000,))

    def measure_memory_after_updates(update_count):
        for step in range(update_count):
            # Every 50th update has a new shape. The metrics cache one update plan per shape, up to
            # `_MAX_PLANS` plans.
            row_count = 8 if step % 50 else 1 + step // 50
            metrics.update(logits[:row_count], target[:row_count])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after_updates(1)  # Compile the kernel before allocations are traced.
    tracemalloc.start()
    try:
        # The limit is 16 bytes per update, which any leaked Python object would exceed.
        assert measure_memory_after_updates(100_000) < 1_600_000
    finally:
        tracemalloc.stop()


@pytest.mark.quick_sample(3)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_input_tensors_and_autograd_graph_are_not_retained(task):
    data = make_data(task, from_logits=True, weight_type="integer")
    all_metrics, (leaf, *other_inputs) = AllMetrics(data), get_update_arguments(data)
    preds = leaf.requires_grad_() * 2  # The autograd graph of `preds` references `leaf`.
    all_metrics.update(preds, *other_inputs)
    values = all_metrics.collection(preds, *other_inputs[1:])  # Omit `second_preds`.
    storage_references = [
        weakref.ref(tensor.untyped_storage()) for tensor in (leaf, preds, *other_inputs)
    ]
    del leaf, preds, other_inputs
    assert [storage() for storage in storage_references] == [None] * len(storage_references)
    assert not any(value.requires_grad for value in values.values() if torch.is_tensor(value))


def test_separate_metrics_update_concurrently():
    def compute_actual_and_expected(seed):
        generator = torch.Generator().manual_seed(seed)
        preds, target = torch.randint(5, (2, 100_000), generator=generator)
        metric = cm.ConfusionMatrix("multiclass", num_classes=5)
        for _ in range(100):
            metric.update(preds, target)
        return metric.compute().tolist(), (100 * sk.confusion_matrix(target, preds)).tolist()

    with ThreadPoolExecutor(2) as pool:
        for value, expected in pool.map(compute_actual_and_expected, range(2)):
            assert value == expected


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_import_is_lazy_global_settings_are_unchanged_and_fork_works():
    run_script(
        """
        import os, sys, warnings
        import torch, torchmetrics

        warnings.filterwarnings("error", ".*cannot compile")
        torch.set_num_threads(3)

        def get_global_settings():
            return (
                torch.get_num_threads(),
                torch.get_default_dtype(),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.are_deterministic_algorithms_enabled(),
                torch.get_rng_state().tolist(),
            )

        modules_before_import = set(sys.modules)
        settings_before_import = get_global_settings()
        import torch_clfmetrics

        assert get_global_settings() == settings_before_import
        lazy_modules = {"numba", "triton", "matplotlib", "scipy", "pytorch_lightning", "lightning"}
        assert not lazy_modules & (set(sys.modules) - modules_before_import)
        """,
        METRIC_CHECK_SCRIPT,
        """
        settings_before_update = get_global_settings()
        check_metric_values()
        assert get_global_settings() == settings_before_update
        if os.fork() == 0:
            # torch is still set to three threads, which do not exist in a forked child, so a
            # parallel torch operation would hang. The metric must not run one.
            value = cm.Accuracy("binary")(scores, target)
            torch.set_num_threads(1)
            check_metric_values()
            os._exit(int(value != expected))
        assert os.wait()[1] == 0
        """,
    )


@pytest.mark.slow
def test_kernels_compile_without_writable_cache_directory(tmp_path):
    """A regular file at each cache directory's path prevents writes, even by the root user."""
    shutil.copytree(
        PACKAGE_DIRECTORY,
        tmp_path / PACKAGE_DIRECTORY.name,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for directory in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    unwritable_cache_environment = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "home")
    )
    check_script = f"check_metric_values(); assert cm.__file__.startswith({str(tmp_path)!r})"
    assert "cannot compile" not in run_script(
        METRIC_CHECK_SCRIPT, check_script, directory=tmp_path, **unwritable_cache_environment
    )
    assert not list(tmp_path.rglob("*.nbc"))  # numba's cache files.


@pytest.mark.slow
def test_missing_numba_gives_same_values_and_one_warning():
    block_numba_script = "import sys; sys.modules['numba'] = None"
    check_twice_script = """
        import warnings

        warnings.simplefilter("always")
        check_metric_values()
        check_metric_values()
    """
    assert (
        run_script(block_numba_script, METRIC_CHECK_SCRIPT, check_twice_script).count(
            "cannot compile a kernel"
        )
        == 1
    )

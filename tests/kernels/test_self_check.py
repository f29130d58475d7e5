"""The *self-check*, which compares a newly compiled GPU kernel with the reference implementation.

It runs on synthetic batches, before the kernel reads a user's batch. An *update kernel* adds a
batch to the buffer of a metric.
"""

import random
import re
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import torch_clfmetrics as cm
from tests.kernels.scenarios import BatchGenerator, generate_scenarios
from torch_clfmetrics import kernels
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch, BatchLayout
from torch_clfmetrics.kernels import compilation, reference
from torch_clfmetrics.kernels.spec import (
    AccumulatorSpec,
    BufferSpec,
    StatisticType,
    ValidationCounter,
)
from torch_clfmetrics.kernels.synthetic_batch import generate_synthetic_batch

triton = pytest.importorskip("triton")
backend = pytest.importorskip("torch_clfmetrics.kernels.cuda")
compiler = pytest.importorskip("torch_clfmetrics.kernels.cuda.compiler")


@pytest.fixture(autouse=True)
def _clear_verified_kernels():
    with mock.patch.dict(backend._IS_VERIFIED, clear=True):
        yield


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    """Simulate a compiler bug: `miscompile(pattern, replacement)` edits the update kernel.

    The arguments are those of `re.sub`, which is applied to the kernel's PTX (GPU assembly).
    """
    from triton.backends.nvidia.compiler import CUDABackend

    def patch_ptx(pattern, replacement):
        def make_ptx(*arguments):
            ptx = original_make_ptx(*arguments)
            if ".entry update_kernel" in ptx:
                ptx, replacement_count = re.subn(pattern, replacement, ptx)
                assert replacement_count
            return ptx

        monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)

    original_make_ptx = CUDABackend.make_ptx
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiler.compile_kernel.cache_clear()
    yield patch_ptx
    compiler.compile_kernel.cache_clear()


def create_binary_batch(row_count, device):
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(row_count, generator=generator)
    target = (torch.rand(row_count, generator=generator) < scores).long()
    return scores.to(device), target.to(device)


def assert_accuracy_matches_batches(metric, *batches):
    scores, target = map(torch.cat, zip(*batches, strict=True))
    assert metric.compute().item() == ((scores >= 0.5) == target).double().mean().item()


def test_miscompiled_kernel_falls_back_and_warns_once(cuda, miscompile):
    """Two scores are swapped, but only in full, aligned tiles, which use vector loads."""
    # Swap the first two destination registers of each load of four 32-bit values.
    miscompile(r"(ld\.global\.v4\.b32 \{ )(%r\d+), (%r\d+)", r"\1\3, \2")
    metric = cm.Accuracy("binary").to(cuda)
    batches = [create_binary_batch(row_count, cuda) for row_count in (3000, 2048)]
    with pytest.warns(RuntimeWarning, match="does not match the reference"):
        metric.update(*batches[0])
    metric.update(*batches[1])  # pytest's `filterwarnings` makes a second warning an error.
    assert_accuracy_matches_batches(metric, *batches)
    # A mismatch is not recorded as a compilation failure.
    assert not compilation.FAILED_KERNELS


@pytest.mark.slow
def test_self_check_detects_wrong_merge_kernel_even_for_small_batch(cuda, monkeypatch):
    """The merge kernel adds the copies of an accumulator in a scratch workspace to the buffer."""
    from torch_clfmetrics.kernels.cuda import launch

    original_build_merge = launch._build_merge

    def build_without_last_copy(config, num_groups, merge_ranges, device):
        return original_build_merge(
            config,
            num_groups,
            [
                merge_range._replace(copy_count=merge_range.copy_count - 1)
                for merge_range in merge_ranges
            ],
            device,
        )

    with monkeypatch.context() as patch:
        patch.setattr(launch, "_build_merge", build_without_last_copy)
        with pytest.warns(RuntimeWarning, match="does not match the reference"):
            cm.CalibrationError("binary").to(cuda).update(*create_binary_batch(5, cuda))
    # Check the correct kernel, which fails if the first check left stale sums in the workspace.
    backend._IS_VERIFIED.clear()
    cm.CalibrationError("binary").to(cuda).update(*create_binary_batch(5, cuda))
    assert list(backend._IS_VERIFIED.values()) == [True]


@pytest.mark.usefixtures("emulated")
def test_compile_error_falls_back_and_names_cause(monkeypatch):
    def raise_lookup_error(_):
        raise LookupError("the cause")

    monkeypatch.setattr(backend.KernelConfig, "has_bins", property(raise_lookup_error))
    # No other test uses this `ignore_index`, so the kernel is not in a cache.
    metric = cm.Accuracy("multiclass", num_classes=3, from_logits=True, ignore_index=-77).cuda()
    with pytest.warns(RuntimeWarning, match=r"triton cannot compile a kernel .*the cause"):
        assert metric(torch.eye(3).cuda(), torch.tensor([0, 1, 1]).cuda()) == 2 / 3
    # Another batch size neither compiles nor warns again.
    assert metric(torch.eye(3)[:2].cuda(), torch.tensor([0, 0]).cuda()) == 1 / 2


def test_compile_error_disables_only_that_kernel(emulated, monkeypatch):
    # Break the import of the kernel that computes `forward`'s value. The update kernel is intact.
    monkeypatch.setitem(sys.modules, "torch_clfmetrics.kernels.cuda.trace_executor", None)
    metric, batch = cm.Accuracy("binary").cuda(), create_binary_batch(9, "cuda")
    with pytest.warns(RuntimeWarning, match="cannot compile a kernel"):
        metric(*batch)
    other_metric = cm.Accuracy("binary").cuda()
    emulated.log.clear()
    other_metric.update(*batch)
    assert emulated.log.launches == ["update_kernel"]
    assert_accuracy_matches_batches(metric, batch)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_unfused_accumulators_pass_self_check(emulated, task):
    """The kernel fills no accumulator here, but still counts scores that are not probabilities."""
    row_width = 3 if task == "multiclass" else 1
    spec = AccumulatorSpec(StatisticType.NONE, requires_probabilities=True)
    batch = Batch(
        torch.rand(1, 5, row_width).cuda(),
        torch.ones(1, 5, 1).long().cuda(),
        weights=None,
        groups=None,
    )
    assert kernels.build_fused_kernel(
        BufferSpec(Task(task, row_width), [spec]), BatchLayout.from_batch(batch)
    )


def test_self_check_runs_once_per_specialization(emulated):
    cm.Accuracy("binary").cuda().update(*create_binary_batch(5, "cuda"))
    assert emulated.log.launches.count("update_kernel") > 1
    metric = cm.Accuracy("binary").cuda()
    batches = [create_binary_batch(row_count, "cuda") for row_count in (7, 1, 5000)]
    metric.update(*batches[0])
    # The self-check launched the kernel twice, and each of the two updates launched it once.
    assert emulated.log.launches.count("update_kernel") == 4
    emulated.log.clear()
    for batch in batches[1:]:
        metric.update(*batch)
    assert (emulated.log.launches, emulated.log.synchronizations) == (["update_kernel"] * 2, [])


@pytest.mark.parametrize(
    "create_context",
    [nullcontext, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
)
def test_self_check_preserves_metric_and_rng_state(cuda, create_context):
    def get_rng_states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    metric = cm.Accuracy("binary").to(cuda)
    batch = create_binary_batch(9, cuda)
    initial_rng_states = get_rng_states()
    with create_context():
        metric.update(*batch)
    assert list(backend._IS_VERIFIED.values()) == [True]
    assert get_rng_states() == initial_rng_states
    assert_accuracy_matches_batches(metric, batch)


def test_self_check_suspends_sync_debug_mode(emulated, monkeypatch):
    requested_modes = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", requested_modes.append)
    cm.Accuracy("binary").cuda().update(*create_binary_batch(5, "cuda"))
    monkeypatch.undo()
    # Mode 2 is "error". It is disabled and then restored for each of the self-check's two batches.
    assert requested_modes == [0, 2, 0, 2]


def test_graph_capture_uses_reference_for_unchecked_kernel(emulated):
    """The self-check synchronizes, which is not allowed during the capture of a CUDA graph."""
    metric, labels = cm.Accuracy("multiclass", num_classes=3).cuda(), torch.arange(3).cuda()
    emulated.log.clear()
    emulated.is_capturing = True
    metric.update(labels, labels)
    emulated.is_capturing = False
    assert (emulated.log.kernels, emulated.log.synchronizations) == ([], [])
    metric.update(labels[:2], labels[1:])
    assert emulated.log.kernels
    assert metric.compute() == 3 / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "spec"),
    [
        (Task("multiclass", 20_000), AccumulatorSpec(StatisticType.CONFUSION, (20_000, 20_000))),
        (
            Task("multiclass", 50_257, num_groups=3000),
            AccumulatorSpec(StatisticType.COUNTS, (3, 50_257)),
        ),
        (
            Task("multiclass", 50_257, from_logits=True),
            AccumulatorSpec(
                StatisticType.BINS, (50_257, 1001, 2), thresholds=tuple(np.linspace(-15, 9, 1000))
            ),
        ),
    ],
    ids=["confusion", "groups", "bins"],
)
def test_self_check_bounds_memory_for_large_accumulator(emulated, task, spec):
    scores, labels = torch.zeros((1, 1, task.width)).cuda(), torch.zeros((1, 1, 1)).byte().cuda()
    layout = BatchLayout.from_batch(
        Batch(scores, labels, weights=None, groups=labels if task.num_groups else None)
    )
    assert kernels.build_fused_kernel(BufferSpec(task, [spec]), layout)
    # The accumulator itself would take several hundred MiB or more.
    max_allocation_bytes = 8 * 2**20
    assert max(emulated.log.allocations) <= max_allocation_bytes


def test_synthetic_batch_increments_every_validation_counter():
    # Kernels do not write `CLUSTERED`, and the counters after it belong to the checksum.
    counter_totals = torch.zeros(ValidationCounter.CLUSTERED)
    for scenario in generate_scenarios(24):
        generator = BatchGenerator(scenario, 0, max_scores=300)
        buffer_spec = generator.buffer_spec
        layout = BatchLayout.from_batch(generator.generate_batch("cpu"))
        buffer = torch.zeros(buffer_spec.element_count, dtype=torch.float64)
        reference.add_batch(
            buffer_spec,
            generate_synthetic_batch(buffer_spec, layout, sample_count=2, position_count=50),
            buffer,
            validated_labels=None,
        )
        counter_totals += buffer[: len(counter_totals)]
        # Despite the invalid values, the 100 rows must leave enough targets to accumulate.
        assert buffer[ValidationCounter.USABLE] > 20
    assert counter_totals.all()

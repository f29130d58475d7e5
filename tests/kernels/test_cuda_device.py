"""The Triton kernel on a real GPU, through the public API."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import cross_entropy

import torch_clfmetrics as cm
from tests.kernels.scenarios import VOCABULARY_SIZE

pytestmark = pytest.mark.gpu
# Shapes of logits, with the classes on axis 1.
WORKLOAD_SHAPES = [(4096, 10), (512, 1000), (64, VOCABULARY_SIZE), (2, 19, 128, 256)]
parametrize_workloads = pytest.mark.parametrize("shape", WORKLOAD_SHAPES, ids=str)
LLAMA_3_VOCABULARY_SIZE = 128_256


def create_collection(class_count, device="cuda"):
    task = {"task": "multiclass", "num_classes": class_count, "from_logits": True, "class_dim": 1}
    members = {"accuracy": cm.Accuracy, "f1": cm.F1Score, "loss": cm.CrossEntropy}
    return cm.MetricCollection(
        {name: metric_class(**task) for name, metric_class in members.items()}
    ).to(device)


def generate_batch(shape, device="cuda"):
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), generator=generator)
    return torch.randn(shape, generator=generator).to(device), target.to(device)


def assert_matches_torch(metrics, logits, target):
    values = metrics.compute()
    accuracy = (logits.argmax(1) == target).double().mean()
    assert values["accuracy"].item() == pytest.approx(accuracy.item(), rel=1e-12)
    loss = cross_entropy(logits.double(), target)
    assert values["loss"].item() == pytest.approx(loss.item(), rel=1e-6)


@contextmanager
def override_setting(setter, value, default):
    """Call `setter(value)` on entering the `with` block, and `setter(default)` on leaving it."""
    setter(value)
    try:
        yield
    finally:
        setter(default)


@parametrize_workloads
def test_update_does_not_synchronize_or_allocate(shape):
    metrics, (logits, target) = create_collection(shape[1]), generate_batch(shape)
    metrics.update(logits, target)
    torch.cuda.reset_peak_memory_stats()
    initial_allocated_bytes = torch.cuda.memory_allocated()
    with override_setting(torch.cuda.set_sync_debug_mode, "error", "default"):
        metrics.update(logits, target)
        # Two new batch sizes. They add each row once more, which leaves the means unchanged.
        metrics.update(logits[:1], target[:1])
        metrics.update(logits[1:], target[1:])
    assert torch.cuda.max_memory_allocated() <= initial_allocated_bytes
    assert_matches_torch(metrics, logits, target)


# The classes of a split row are divided among several Triton programs (CUDA thread blocks).
@pytest.mark.parametrize("class_count", [10, VOCABULARY_SIZE], ids=["whole rows", "split rows"])
def test_update_can_be_captured_in_cuda_graph(class_count):
    metrics, (logits, target) = create_collection(class_count), generate_batch((32, class_count))
    static_inputs = logits[:16].clone(), target[:16].clone()
    metrics.update(*static_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        metrics.update(*static_inputs)
    for static_input, values in zip(static_inputs, (logits, target), strict=True):
        static_input.copy_(values[16:])
    graph.replay()
    assert_matches_torch(metrics, logits, target)


def test_programs_that_share_a_row_merge_their_partial_results():
    """Several programs each scan a part of a row's classes, and then merge their results.

    Programs run concurrently only on a real GPU, where reading a stale result changes the value.
    """
    metrics = create_collection(LLAMA_3_VOCABULARY_SIZE)
    logits, target = generate_batch((512, LLAMA_3_VOCABULARY_SIZE))
    for batch in zip(logits.split(4), target.split(4), strict=True):
        metrics.update(*batch)
    assert_matches_torch(metrics, logits, target)


def test_update_runs_on_current_stream():
    metrics, (logits, target) = create_collection(10), generate_batch((512, 10))
    metrics.update(logits, target)
    pending_logits, matrix = torch.zeros_like(logits), torch.ones((8192, 8192), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # This product delays the copy, so a kernel on another stream would read zeros.
        matrix.mm(matrix)
        metrics.update(pending_logits.copy_(logits), target)
    torch.cuda.synchronize()
    assert_matches_torch(metrics, logits, target)


def test_update_supports_non_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    metrics, batch = create_collection(10, "cuda:1"), generate_batch((512, 10), "cuda:1")
    metrics.update(*batch)
    assert torch.cuda.current_device() == 0
    assert_matches_torch(metrics, *batch)


@parametrize_workloads
@pytest.mark.parametrize("weighted", [False, True])
def test_deterministic_mode_is_bitwise_reproducible(shape, weighted):
    logits, target = generate_batch(shape)
    weights = torch.rand_like(target, dtype=torch.float64) if weighted else None
    distinct_results = set()
    with override_setting(torch.use_deterministic_algorithms, True, False):
        for _ in range(5):
            metrics = create_collection(shape[1])
            metrics.update(logits, target, weights)
            distinct_results.add(tuple(value.item() for value in metrics.compute().values()))
    assert len(distinct_results) == 1


def test_score_offsets_may_exceed_int32():
    row_count, class_count = 2**31 // VOCABULARY_SIZE + 64, VOCABULARY_SIZE
    logits = torch.zeros((row_count, class_count), dtype=torch.bfloat16, device="cuda")
    # Only the last 32 rows, whose offsets exceed 2^31, predict the target class.
    logits[-32:, -1] = 1
    metric = cm.Accuracy("multiclass", num_classes=class_count).cuda()
    metric.update(logits, torch.full((row_count,), class_count - 1, device="cuda"))
    assert metric.compute().item() == pytest.approx(32 / row_count, rel=1e-12)


def test_row_count_may_exceed_int32():
    preds = torch.zeros(2**31 + 7, dtype=torch.bool, device="cuda")
    target = torch.zeros_like(preds)
    preds[-3:], target[-2:] = True, True
    metric = cm.ConfusionMatrix("binary").cuda()
    metric.update(preds, target)
    assert metric.compute().tolist() == [[2**31 + 4, 1], [0, 2]]

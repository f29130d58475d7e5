"""The launches, loads, atomics and allocations of the CUDA update kernel, on the emulator.

The *suite* is the buffer of `create_suite_spec`: accuracy, F1, cross-entropy and Brier score. A
*split row* is a row whose classes are divided among several Triton programs. They exchange their
partial results through a *workspace*, which is scratch memory on the device. A Triton *program* is
one CUDA thread block.
"""

import math
import random
import re
from fractions import Fraction

import pytest
import torch

import torch_clfmetrics as cm
from tests.kernels.scenarios import (
    VOCABULARY_SIZE,
    assert_matches_reference,
    check_scenario,
    create_suite_spec,
    generate_scenarios,
)
from tests.kernels.selection import use_kernel
from torch_clfmetrics import kernels
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch, BatchLayout, arrange_batch
from torch_clfmetrics.kernels.execution_plan import BatchContext, ExecutionPlan
from torch_clfmetrics.kernels.spec import AccumulatorSpec, BufferSpec, StatisticType

cuda_backend = pytest.importorskip("torch_clfmetrics.kernels.cuda", reason="needs Triton")
# The PTX instructions that read 16 bytes of global memory at once.
VECTOR_LOAD_PATTERN = r"ld\.global\.v4\.b32|cp\.async\.cg\.shared\.global.*0x10"
MULTIPROCESSOR_COUNT = 132  # The number of multiprocessors of an H100.
SEGMENTATION_SHAPE = (1, 19, 64, 128)  # (images, classes, height, width)
slow = pytest.mark.slow


def create_task(task_name, shape):
    return Task(task_name, 1 if task_name == "binary" else shape[1], from_logits=True)


def generate_cuda_batch(task, shape, dtype=torch.float32, weighted=False):
    """Return a CUDA batch of logits of `shape`, which has the classes on axis 1.

    Multiclass logits favor the true class. If `shape` has 4 axes, the samples are images, and most
    of their pixels have class 0, the background.
    """
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator)
    target_shape = logits[:, 0].shape if task.is_multiclass else shape
    target = torch.randint(
        task.width if task.is_multiclass else 2, target_shape, generator=generator
    )
    if len(shape) == 4:
        target *= torch.rand(target_shape, generator=generator) < 0.3
    if task.is_multiclass:
        logits.scatter_add_(1, target[:, None], torch.full_like(logits[:, :1], 7))
    weights = torch.rand(target_shape, generator=generator).cuda() if weighted else None
    return arrange_batch(task, 1, logits.to(dtype).cuda(), target.cuda(), weights, None)[0]


def run_kernel(buffer_spec, batch, buffer=None):
    """Add `batch` to a CUDA copy of `buffer`, or to zeros, and return the result on the CPU."""
    buffer = (
        torch.zeros(buffer_spec.element_count, dtype=torch.float64) if buffer is None else buffer
    )
    buffer = buffer.cuda()
    kernels.build_fused_kernel(buffer_spec, BatchLayout.from_batch(batch)).bind(
        *batch, buffer, None
    )()
    return buffer.cpu()


def record_launch(emulated, buffer_spec, batch):
    """Check one launch against the reference, and return the emulator's log of a second one."""
    assert_matches_reference(buffer_spec, batch)
    emulated.log.clear()
    run_kernel(buffer_spec, batch)
    return emulated.log


def record_suite_launch(emulated, task_name, shape, dtype=torch.float32):
    task = create_task(task_name, shape)
    return record_launch(emulated, create_suite_spec(task), generate_cuda_batch(task, shape, dtype))


def create_calibration_spec(task):
    """Return the spec of a calibration error with 15 bins of equal width."""
    statistic_type = StatisticType.TOP_BINS if task.is_multiclass else StatisticType.BINS
    bin_edges = tuple(task.to_score_units(step / 15) for step in range(1, 15))
    return AccumulatorSpec(
        statistic_type,
        (1, 15, 4),
        requires_probabilities=True,
        thresholds=bin_edges,
        uniform_bins=True,
    )


def shuffle_blocks(blocks):
    """Return `blocks` in a random order, as the emulator's `block_order` function."""
    return random.Random(0).sample(blocks, len(blocks))


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_contiguous_scores_use_vector_loads(emulated):
    for launch_arguments in [
        ("multiclass", (2, VOCABULARY_SIZE), torch.bfloat16),
        ("binary", (8,)),
    ]:
        assert re.search(
            VECTOR_LOAD_PATTERN, record_suite_launch(emulated, *launch_arguments).kernels[0].ptx
        )


@pytest.mark.parametrize(
    ("task_name", "shape"), [("multiclass", SEGMENTATION_SHAPE), ("binary", (8192,))]
)
def test_suite_issues_at_most_one_atomic_per_block_and_element(emulated, task_name, shape):
    (kernel,) = record_suite_launch(emulated, task_name, shape).kernels
    # A block sums all of its tiles before it adds to the buffer.
    assert (
        len(kernel.atomic_addresses)
        <= kernel.block_count * create_suite_spec(create_task(task_name, shape)).element_count
    )


@pytest.mark.parametrize(
    ("task_name", "shapes"),
    [
        ("binary", [(1,), (2,), (16,), (17,), (2**32,), (3, 5)]),
        ("multilabel", [(1, 14), (16, 14), (1001, 14)]),
        ("multiclass", [(1, 1000), (16, 1000), (2**24 + 1, 1000)]),
        ("multiclass", [(1, 19, 16, 16), (2, 19, 5, 7), (16, 19, 512, 1024)]),
    ],
)
def test_kernel_config_is_independent_of_batch_size(task_name, shapes):
    task, configs, warp_size = create_task(task_name, shapes[0]), set(), 32
    for shape in shapes:
        preds = torch.empty(shape, device="meta")
        target = torch.empty_like(preds[:, 0] if task.is_multiclass else preds, dtype=torch.int64)
        batch, _ = arrange_batch(task, 1, preds, target, None, None)
        configs.add(
            cuda_backend.KernelConfig.build(
                create_suite_spec(task), BatchLayout.from_batch(batch).flattened, warp_size
            )
        )
    assert len(configs) == 1


def test_per_sample_counts_do_not_synchronize_for_new_batch_size(emulated):
    task = create_task("multiclass", SEGMENTATION_SHAPE)
    spec = AccumulatorSpec(StatisticType.COUNTS, (3, 19))
    for sample_count in (1, 2, 40):
        batch = generate_cuda_batch(task, (sample_count, 19, 8, 16))
        emulated.log.clear()
        plan = ExecutionPlan(BufferSpec(task, []), BatchLayout.from_batch(batch))
        counts = BatchContext(plan, batch).compute_per_sample(spec)
        # The first batch synchronizes to check the newly compiled kernel against the reference.
        assert sample_count == 1 or not emulated.log.synchronizations
        correct_counts = (batch.preds.argmax(2, keepdim=True) == batch.target).sum((1, 2))
        # `counts` is (samples, groups, elements). The first 19 elements are the true positives.
        assert counts[:, 0, :19].sum(1).tolist() == correct_counts.tolist()


@pytest.mark.parametrize(
    ("task_name", "shape", "max_float64_operations_per_score", "max_shuffles_per_score"),
    [("binary", (2**16,), 30, 9), ("multiclass", SEGMENTATION_SHAPE, 2, 2)],
    ids=["calibration", "weighted counts"],
)
def test_float_sums_stay_within_instruction_limits(
    emulated, task_name, shape, max_float64_operations_per_score, max_shuffles_per_score
):
    task = create_task(task_name, shape)
    spec = (
        AccumulatorSpec(StatisticType.COUNTS, (3, 19))
        if task.is_multiclass
        else create_calibration_spec(task)
    )
    batch = generate_cuda_batch(task, shape, weighted=task.is_multiclass)
    log = record_launch(emulated, BufferSpec(task, [spec]), batch)
    assert log.instruction_counts["float64"] <= max_float64_operations_per_score * math.prod(shape)
    assert log.instruction_counts["shuffles"] <= max_shuffles_per_score * math.prod(shape)
    # More registers per thread would lower the occupancy.
    assert log.kernels[0].registers_per_thread <= 96
    # Atomics on one address run serially.
    assert max(log.atomic_counts_by_address.values()) < 0.05 * batch.target.numel()


@pytest.mark.parametrize(
    ("class_count", "weighted"), [(40, False), pytest.param(19, True, marks=slow)]
)
def test_warp_aggregation_limits_atomics_on_background_class(emulated, class_count, weighted):
    shape = (1, class_count, 64, 64)
    task = create_task("multiclass", shape)
    buffer_spec = BufferSpec(
        task, [AccumulatorSpec(StatisticType.CONFUSION, (class_count, class_count))]
    )
    log = record_launch(emulated, buffer_spec, generate_cuda_batch(task, shape, weighted=weighted))
    # Without aggregation, most of the 64 x 64 pixels would issue an atomic on the same cell.
    assert max(log.atomic_counts_by_address.values()) < 0.05 * 64 * 64


def test_short_samples_share_tiles(emulated):
    """512 samples of 8 positions take about as many instructions as one of 4,096 positions."""
    instruction_count = record_suite_launch(
        emulated, "multiclass", (512, 19, 8)
    ).instruction_counts["all"]
    assert (
        instruction_count
        <= 1.5
        * record_suite_launch(emulated, "multiclass", (1, 19, 4096)).instruction_counts["all"]
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((256, 1000), torch.float32), ((24, VOCABULARY_SIZE), torch.bfloat16)],
    ids=str,
)
def test_few_long_rows_use_all_multiprocessors(emulated, shape, dtype):
    emulated.multiprocessor_count, emulated.block_order = MULTIPROCESSOR_COUNT, shuffle_blocks
    (kernel,) = record_suite_launch(emulated, "multiclass", shape, dtype).kernels
    assert kernel.block_count >= MULTIPROCESSOR_COUNT


@slow
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("shape", [(5, 9000), (2, 300, 7)], ids=["2D", "3D"])
def test_split_rows_match_reference(emulated, shape, from_logits):
    emulated.multiprocessor_count, emulated.block_order = MULTIPROCESSOR_COUNT, shuffle_blocks
    task = Task("multiclass", shape[1], from_logits)
    batch = generate_cuda_batch(task, shape)
    batch.preds.round_()  # Creates ties between programs, which the lower class index must win.
    batch.preds[1, 0] = 0  # A row in which all classes tie.
    if not from_logits:
        batch.preds.copy_(batch.preds.softmax(2))
    batch.preds[0, 0, -1] = math.nan  # Only the program with the last class reads this NaN.
    extra_specs = [
        AccumulatorSpec(StatisticType.HITS, (2,), top_k=3),
        AccumulatorSpec(StatisticType.HINGES, (3, 1)),
        create_calibration_spec(task),
    ]
    log = record_launch(
        emulated, BufferSpec(task, [*create_suite_spec(task).specs, *extra_specs]), batch
    )
    # Without splitting, the 2D shape would take at most one block per row, and the 3D shape one
    # block in total.
    assert log.kernels[0].block_count > (5 if len(shape) == 2 else 1)


@pytest.fixture
def update_split_rows(emulated):
    """Yield a function that runs an update whose rows are split between programs."""
    emulated.multiprocessor_count = MULTIPROCESSOR_COUNT
    metric = cm.Accuracy("multiclass", num_classes=10_000).cuda()
    batch = torch.eye(2, 10_000).cuda(), torch.arange(2).cuda()
    metric.update(*batch)
    emulated.log.clear()
    yield lambda: metric.update(*batch)
    assert metric.compute() == 1


def test_split_rows_take_one_launch_and_no_allocation(emulated, update_split_rows):
    update_split_rows()
    assert (emulated.log.launches, emulated.log.allocations) == (["update_kernel"], [])
    assert emulated.log.kernels[0].block_count > 2


def test_workspace_is_private_to_stream_and_graph(emulated, update_split_rows):
    """A new stream allocates one workspace. Under graph capture, each launch allocates its own."""
    emulated.stream += 1
    update_split_rows()
    update_split_rows()
    assert len(emulated.log.allocations) == 1
    emulated.is_capturing = True
    update_split_rows()
    update_split_rows()
    emulated.is_capturing = False
    assert (len(emulated.log.allocations), emulated.log.synchronizations) == (3, [])


LOGIT_SETTINGS = {"task": "multiclass", "num_classes": 10, "from_logits": True}
# Each entry has a metric class, its arguments, and a function from the logits to the target.
FUSED_METRIC_CASES = {
    "soft targets": (cm.CrossEntropy, LOGIT_SETTINGS, lambda logits: logits.softmax(1)),
    "one-hot targets": (cm.F1Score, LOGIT_SETTINGS, lambda logits: logits == logits.amax(1, True)),
    "hinge": (cm.HingeLoss, LOGIT_SETTINGS, lambda logits: logits.argmin(1)),
    "class hinges": (
        cm.HingeLoss,
        LOGIT_SETTINGS | {"multiclass_mode": "one-vs-all"},
        lambda logits: logits.argmin(1),
    ),
    "ranked probability": (
        cm.RankedProbabilityScore,
        LOGIT_SETTINGS,
        lambda logits: logits.argmin(1),
    ),
    # The targets of the `ExactMatch` entries differ from the predictions in only some positions.
    "multiclass sequences": (
        cm.ExactMatch,
        LOGIT_SETTINGS,
        lambda logits: logits[:, 1:].argmax(1) + 1,
    ),
    "binary sequences": (
        cm.ExactMatch,
        {"task": "binary", "from_logits": True},
        lambda logits: logits > 0.1,
    ),
    "multilabel rows": (
        cm.ExactMatch,
        {"task": "multilabel", "num_labels": 10, "from_logits": True},
        lambda logits: logits > 0.1,
    ),
}


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("case_name", FUSED_METRIC_CASES)
def test_update_uses_only_fused_kernels(emulated, case_name):
    metric_class, settings, create_target = FUSED_METRIC_CASES[case_name]
    logits = torch.randn((300, 10, 3), generator=torch.Generator().manual_seed(0))
    with use_kernel("reference"):
        expected = metric_class(**settings)(logits, create_target(logits))
    metric, batch = metric_class(**settings).cuda(), (logits.cuda(), create_target(logits).cuda())
    metric.update(*batch)
    emulated.log.clear()
    metric.update(*batch)
    assert emulated.log.launches in (["update_kernel"], ["update_kernel", "merge_kernel"])
    assert (emulated.log.allocations, emulated.log.synchronizations) == ([], [])
    torch.testing.assert_close(metric.compute().cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.usefixtures("deterministic_mode")
@pytest.mark.parametrize(
    ("task_name", "shape", "weighted"),
    [
        ("multiclass", (64, 1000), True),
        pytest.param("binary", (70_000,), True, marks=slow),
        pytest.param("multiclass", (4, 10_000), False, marks=slow),
    ],
)
def test_deterministic_mode_is_independent_of_program_order(emulated, task_name, shape, weighted):
    emulated.multiprocessor_count, task = 8, create_task(task_name, shape)
    buffer_spec = BufferSpec(task, [*create_suite_spec(task).specs, create_calibration_spec(task)])
    batch = generate_cuda_batch(task, shape, weighted=weighted)
    assert [kernel.name for kernel in record_launch(emulated, buffer_spec, batch).kernels] == [
        "update_kernel",
        "merge_kernel",
    ]
    # If the buffer holds fractions, even adding integers rounds, and so depends on the order.
    generator = torch.Generator().manual_seed(0)
    initial_buffer = torch.rand(buffer_spec.element_count, generator=generator, dtype=torch.float64)
    distinct_results = set()
    for emulated.block_order in (list, reversed, shuffle_blocks):
        distinct_results.add(tuple(run_kernel(buffer_spec, batch, initial_buffer).tolist()))
    assert len(distinct_results) == 1


@pytest.mark.usefixtures("deterministic_mode", "emulated")
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=slow)], ids=str)
def test_deterministic_mode_sums_weights_of_any_magnitude_exactly(dtype):
    """Each class has weights of one magnitude, from subnormal to near the dtype's maximum."""
    dtype_info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    # The upper margin of 2^3 keeps the sum of 3 weights, each below twice its scale, finite.
    exponent_range = (
        math.log2(dtype_info.smallest_normal * dtype_info.eps) + 1,
        math.log2(dtype_info.max) - 3,
    )
    scales = 2 ** torch.linspace(*exponent_range, 200, dtype=torch.float64)
    weights = (scales * (1 + torch.rand((3, 200), generator=generator).double())).to(dtype)
    labels = torch.arange(200).expand(3, -1)[..., None].cuda()
    buffer_spec = BufferSpec(
        Task("multiclass", 200), [AccumulatorSpec(StatisticType.COUNTS, (3, 200))]
    )
    buffer = run_kernel(buffer_spec, Batch(labels, labels, weights[..., None].cuda(), None))
    expected = [float(sum(map(Fraction, column))) for column in weights.T.tolist()]
    # The first 200 elements are the true positives. The tolerance is two float64 epsilons.
    assert buffer[buffer_spec.get_slice(0)][:200].tolist() == pytest.approx(
        expected, rel=2**-51, abs=0
    )


@pytest.mark.usefixtures("deterministic_mode")
def test_deterministic_mode_uses_reference_for_large_weighted_accumulator():
    task, spec = Task("multiclass", 2000), AccumulatorSpec(StatisticType.CONFUSION, (2000, 2000))
    labels = torch.zeros((1, 1, 1), dtype=torch.int64)
    unweighted, weighted = (
        Batch(labels, labels, weights, None) for weights in (None, labels.float())
    )
    assert cuda_backend.supports_accumulator(task, spec, BatchLayout.from_batch(unweighted))
    assert not cuda_backend.supports_accumulator(task, spec, BatchLayout.from_batch(weighted))


@slow
@pytest.mark.usefixtures("deterministic_mode")
@pytest.mark.parametrize(
    "scenario",
    # Every second scenario, after excluding those with the largest set of accumulators.
    [scenario for scenario in generate_scenarios(24) if scenario.accumulator_set != "all"][::2],
    ids=str,
)
def test_deterministic_mode_matches_reference_on_fuzzed_batches(emulated, scenario):
    emulated.multiprocessor_count, emulated.block_order = MULTIPROCESSOR_COUNT, shuffle_blocks
    check_scenario(scenario, batch_count=1, max_scores=100_000, device="cuda:0")

"""Every fused kernel adds the same values to a buffer as the reference."""

import math
import random
from itertools import product

import pytest
import torch
from hypothesis import settings

from tests.kernels.scenarios import (
    VOCABULARY_SIZE,
    BatchGenerator,
    assert_matches_reference,
    check_scenario,
    create_suite_spec,
    generate_scenarios,
)
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch
from torch_clfmetrics.kernels.spec import AccumulatorSpec, BufferSpec, StatisticType

# Hypothesis' `max_examples`, which the environment variable `EXAMPLES` sets, scales the fuzzing.
SCENARIOS = list(generate_scenarios(5 * settings().max_examples))
# The number of batches per scenario, and the maximum number of scores per batch.
BATCH_LIMITS_BY_DEVICE = {"cpu": (8, 200_000), "cuda:0": (2, 200_000)}


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture(autouse=True)
def _use_two_threads():
    """Make the CPU kernel partition large batches, even if the tests run with one thread."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def create_batch(preds, target, device):
    """Return a batch of one sample, with a position for each row of the 2D tensor `preds`."""
    return Batch(preds.to(device)[None], target.to(device).reshape(1, len(preds), -1), None, None)


@pytest.mark.compiled_sample(cpu=(3, 11), triton=(0, 2))
@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
@pytest.mark.slow
def test_kernel_matches_reference_on_edge_cases(device, scenario):
    check_scenario(scenario, *BATCH_LIMITS_BY_DEVICE[device], device)


@pytest.mark.compiled_sample(triton=(5, 27))
@pytest.mark.parametrize(
    "scenario", list(generate_scenarios(20 * settings().max_examples)), ids=str
)
def test_cuda_kernel_matches_reference_on_spec_subsets(cuda, scenario):
    """Each subset of accumulators generates different code.

    A subset has at most 3 accumulators, because larger kernels compile slowly.
    """
    batch_generator = BatchGenerator(scenario, 0, max_scores=200_000)
    specs = batch_generator.buffer_spec.specs
    spec_subset = random.Random(scenario.seed).sample(specs, min(len(specs), 1 + scenario.seed % 3))
    assert_matches_reference(
        BufferSpec(batch_generator.task, spec_subset), batch_generator.generate_batch(cuda)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_kernel_reads_first_and_last_classes_at_every_alignment(device, generator, dtype):
    """The vocabulary size is odd, so each of the 8 rows has a different memory alignment."""
    task = Task("multiclass", VOCABULARY_SIZE, from_logits=True)
    logits = torch.randn((8, VOCABULARY_SIZE), generator=generator).to(dtype)
    boundary_classes = torch.tensor([0, 1, 6, 8, -9, -7, -2, -1]) % VOCABULARY_SIZE
    # In each row, two of these classes tie for the highest logit.
    logits[torch.arange(8), boundary_classes] = logits[
        torch.arange(8), boundary_classes.roll(3)
    ] = 25
    # In even rows, the target is one of the two tied classes.
    target = torch.where(torch.arange(8) % 2 == 0, boundary_classes, boundary_classes.flip(0))
    assert_matches_reference(create_suite_spec(task), create_batch(logits, target, device))


@pytest.mark.parametrize(
    ("task_name", "width"), [("binary", 1), ("multilabel", 3), ("multiclass", 19)]
)
def test_kernel_matches_reference_for_confident_model(device, generator, task_name, width):
    task, row_count = Task(task_name, width, from_logits=True), 5000
    target = torch.randint(
        max(2, width // task.targets_per_row),
        (row_count, task.targets_per_row),
        generator=generator,
    )
    # The logits favor the target by about 17, which gives losses near exp(-17), or 4e-8.
    logit_direction = target == torch.arange(width) if task.is_multiclass else 2 * target - 1
    logits = torch.randn((row_count, width), generator=generator) + 17 * logit_direction
    assert_matches_reference(create_suite_spec(task), create_batch(logits, target, device))


def test_kernel_matches_reference_for_soft_targets_near_preds(device, generator):
    logits = torch.randn((5, 1), generator=generator)
    batch = create_batch(logits, logits.sigmoid() + 1e-4, device)
    assert_matches_reference(create_suite_spec(Task("binary", 1, from_logits=True)), batch)


@pytest.mark.parametrize("width", [5, 1000])
def test_cpu_kernel_matches_reference_at_any_distance_from_soft_targets(generator, width):
    """The float32 terms of the squared error cancel if predictions are near the soft targets.

    The kernel must detect the cancellation in a batch of one row and in a batch of several.
    """
    buffer_spec = create_suite_spec(Task("multiclass", width, from_logits=True))
    for row_count, logit_scale, noise_scale in product(
        (1, 16), (1, 4), [10, *(0.5**exponent for exponent in range(12))]
    ):
        teacher_logits, noise = torch.randn((2, row_count, width), generator=generator)
        logits = logit_scale * teacher_logits + noise_scale * noise
        assert_matches_reference(
            buffer_spec, create_batch(logits, (logit_scale * teacher_logits).softmax(1), "cpu")
        )


def test_log_odds_of_confident_error_do_not_saturate(device):
    # The top classes have log-odds of about 20, 200 and infinity. The first two each lie between
    # two close thresholds, so a saturated log-odds would fall in another bin.
    thresholds = (19.0, 21.0, 199.0, 201.0, math.inf)
    specs = [
        AccumulatorSpec(
            StatisticType.TOP_BINS, (1, 6, 4), requires_probabilities=True, thresholds=thresholds
        ),
        AccumulatorSpec(
            StatisticType.BINS, (3, 6, 2), requires_probabilities=True, thresholds=thresholds
        ),
    ]
    logits = torch.tensor([[20, 0, -50], [200, -50, 0], [0, -math.inf, -math.inf]])
    batch = create_batch(logits, torch.tensor([2, 1, 1]), device)
    assert_matches_reference(BufferSpec(Task("multiclass", 3, from_logits=True), specs), batch)


@pytest.mark.parametrize("large_stride_axis", range(3))
@pytest.mark.parametrize("task_name", ["multilabel", "multiclass"])
def test_kernel_handles_offsets_beyond_32_bits(device, generator, task_name, large_stride_axis):
    """Each stride fits in 32 bits, but twice the largest does not.

    The storage spans 4 GiB, but on the CPU only the pages that are written take memory.
    """
    task, strides = Task(task_name, 3, from_logits=True), [9, 3, 1]
    strides[large_stride_axis] = 2**30 + 1
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    logits = storage.as_strided((3, 3, 3), strides)
    logits.copy_(torch.randn((3, 3, 3), generator=generator))
    target = torch.randint(2, (3, 3, task.targets_per_row), generator=generator).to(device)
    assert_matches_reference(create_suite_spec(task), Batch(logits, target, None, None))

"""Ranks with identical rows (replicas) count once, and ranks with distinct rows all count.

Distinct shards can have equal rows if the predictions are a function of the target, as those of a
perfect or constant model are. Such ranks must count separately. Ranks detect replicas by comparing
a checksum of their rows, which is part of a metric's `totals`.
"""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint
from torch.utils.data import DataLoader, DistributedSampler

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.catalogue import iterate_metrics
from tests.conformance.data import TASKS, make_data
from tests.kernels.selection import use_kernel
from tests.support.collectives import get_collective_count
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)
from torch_clfmetrics.kernels.spec import CHECKSUM_COUNTERS, NUM_COUNTERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_every_metric(rank, task):
    """Return three values per metric: from `compute`, from a clone, and from `compute` again."""
    data, values = make_data(task, row_count=41, weight_type="integer"), {}
    with use_kernel("reference"):
        for name, case, metric in iterate_metrics(data):
            for batch in (data[:30], data[30:]):
                metric.update(*case.get_arguments(batch))
            values[name] = [metric.compute(), metric.clone().compute(), metric.compute()]
    return values


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_every_metric_counts_replicas_once(two_ranks, task):
    data = make_data(task, row_count=41, weight_type="integer")
    results = two_ranks.run(compute_every_metric, task)
    with use_kernel("reference"):
        for name, case, metric in iterate_metrics(data):
            expected = metric(*case.get_arguments(data))
            for values in results:
                assert_values_close(values[name], [expected] * 3)


def compute_label_interval(rank, class_count, batch_size):
    """Return the accuracy interval, and the collective count of the second `interval` call.

    Every rank has all predicted labels, as in the `compute_metrics` of Hugging Face's Trainer.
    """
    preds, target = make_labels(class_count)
    metric, collective_counts = cm.Accuracy("multiclass", num_classes=class_count), []
    for _ in range(2):
        metric.reset()
        for batch in zip(preds.split(batch_size), target.split(batch_size), strict=True):
            metric.update(*batch)
        initial_count = get_collective_count()
        bounds = metric.interval()
        collective_counts.append(get_collective_count() - initial_count)
    return bounds, collective_counts[1]


def make_labels(class_count):
    """Return 41 predicted labels and their targets, which are the same on every rank.

    About 60% of the predictions copy the target, and the others are random.
    """
    generator = torch.Generator().manual_seed(0)
    target, random_labels = torch.randint(class_count, (2, 41), generator=generator)
    return target.where(torch.rand(41, generator=generator) < 0.6, random_labels), target


@pytest.mark.parametrize(("class_count", "batch_size"), [(2, 41), (3, 1), (1000, 8)])
def test_replica_interval_matches_wilson_in_one_collective(three_ranks, class_count, batch_size):
    preds, target = make_labels(class_count)
    expected = proportion_confint(int((preds == target).sum()), 41, method="wilson")
    for bounds, collective_count in three_ranks.run(
        compute_label_interval, class_count, batch_size
    ):
        assert_values_close(bounds, expected)
        assert collective_count == 1


def update_with_constant_first_rows(rank):
    """Return (matrix, preds, target) for 1,000 correct rows of class 0, and then varied rows."""
    preds, target = (
        torch.cat([torch.zeros(1000, dtype=torch.long), tensor]) for tensor in make_labels(10)
    )
    metric = cm.ConfusionMatrix("multiclass", num_classes=10)
    metric.update(preds, target)
    return metric.compute(), preds, target


def test_replicas_with_constant_first_rows_count_once(two_ranks):
    for matrix, preds, target in two_ranks.run(update_with_constant_first_rows):
        assert_values_close(matrix, sk.confusion_matrix(target, preds, labels=range(10)))


def update_one_position(rank, position):
    """Return the support of sequences whose targets are all ignored except at `position`."""
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.zeros(32, 8, 20_000), torch.full((32, 8), -100)
    logits[:, position, :4] = torch.randn(32, 4, generator=generator)
    target[:, position] = torch.randint(4, (32,), generator=generator)
    return compute_support(logits, target, class_count=20_000)


def compute_support(preds, target, class_count):
    """Return the number of rows that are counted over all ranks, the last value of `StatScores`."""
    metric = cm.StatScores(
        "multiclass", num_classes=class_count, average="micro", ignore_index=-100
    )
    with use_kernel("reference"):
        metric.update(preds, target)
    return metric.compute()[-1]


@pytest.mark.parametrize("position", [0, 3, 7])
def test_replicas_with_one_counted_position_count_once(two_ranks, position):
    assert two_ranks.run(update_one_position, position) == [32] * 2


def update_with_patterned_labels(rank, sample_count, position_count):
    """Return the support of perfect predictions, for each of three label patterns."""
    alternating_by_sample = (torch.arange(sample_count) % 2)[:, None].repeat(1, position_count)
    increasing_by_position = (8 * torch.arange(position_count) // position_count).repeat(
        sample_count, 1
    )
    alternating_by_position = (torch.arange(position_count) % 2).repeat(sample_count, 1)
    targets = (alternating_by_sample, increasing_by_position, alternating_by_position)
    return [compute_support(target, target, class_count=8) for target in targets]


@pytest.mark.parametrize(("sample_count", "position_count"), [(4096, 64), (5000, 33), (100, 1001)])
def test_ranks_with_patterned_labels_count_separately(two_ranks, sample_count, position_count):
    assert (
        two_ranks.run(update_with_patterned_labels, sample_count, position_count)
        == [[2 * sample_count * position_count] * 3] * 2
    )


def update_with_background_border(rank):
    """Return the support of images that are the same on every rank, with a border of class 0."""
    target = torch.zeros(16, 512, 512, dtype=torch.uint8)
    interior = target[:, 9:-9, 9:-9]
    interior.copy_(torch.randint(3, interior.shape, generator=torch.Generator().manual_seed(0)))
    preds = target.roll(shifts=1, dims=2)  # Shifting by one pixel makes the predictions imperfect.
    return compute_support(preds, target, class_count=3)


def test_replicas_of_images_with_background_border_count_once(two_ranks):
    assert two_ranks.run(update_with_background_border) == [16 * 512 * 512] * 2


def update_replica_sets(rank, seeds, options):
    """Return the values of `forward`, those of `compute`, and the AUROC under `sync_context`.

    `seeds` has one seed per rank, which determines its batch, so ranks with equal seeds are
    replicas. A rank whose seed is None gets no batch.
    """
    metrics = build_collection(**options)
    step_values = (
        None if seeds[rank] is None else metrics(*make_batch(20 + seeds[rank], seeds[rank]))
    )
    with metrics["auroc"].sync_context():
        manually_synced_auroc = metrics["auroc"].compute()
    return step_values, metrics.compute(), manually_synced_auroc


@pytest.mark.parametrize(
    ("pool_fixture", "seeds"),
    [
        ("three_ranks", [1, 2, 1]),
        ("three_ranks", [None, 1, 1]),
        pytest.param("four_ranks", [1, 1, 2, 2], marks=pytest.mark.slow),
        pytest.param("four_ranks", [1, 2, 1, 2], marks=pytest.mark.slow),
    ],
)
def test_replica_sets_count_once_beside_distinct_ranks(pool_fixture, seeds, request):
    batches = [make_batch(20 + seed, seed) for seed in set(seeds) - {None}]
    expected = compute_expected_values(*map(torch.cat, zip(*batches, strict=True)))
    # `dist_sync_on_step` runs a collective in `forward`, so it requires a batch on every rank.
    options = {"dist_sync_on_step": None not in seeds}
    for step_values, values, manually_synced_auroc in request.getfixturevalue(pool_fixture).run(
        update_replica_sets, seeds, options
    ):
        assert_close(values, expected)
        assert_close(manually_synced_auroc, expected["auroc"])
        if None not in seeds:
            assert_close(step_values, expected)


# In each of `TARGET_PATTERNS`, equal labels come in runs of even length, so two ranks that read
# alternate rows receive equal targets.
SORTED_TARGET = torch.arange(10).repeat_interleave(torch.arange(1, 11) * 6)
GROUPED_TARGET = torch.randperm(50, generator=torch.Generator().manual_seed(0)).repeat_interleave(
    12
)
TARGET_PATTERNS = {
    "sorted": SORTED_TARGET,
    "grouped in any order": GROUPED_TARGET,
    "one row per class and rank": torch.arange(40).repeat_interleave(2),
    "periodic": torch.tensor([0, 0, 0, 0, 1, 1, 0, 0, 2, 2, 1, 1] * 20),
    "one class": torch.zeros(100, dtype=torch.long),
}
# Each function maps (target, class count) to `preds`.
MODELS = {
    "perfect labels": lambda target, _: target,
    "constant labels": lambda target, _: 0 * target,
    "perfect scores": lambda target, class_count: 9 * torch.eye(class_count)[target],
    "constant scores": lambda target, class_count: (
        torch.arange(class_count).sin().expand(len(target), -1)
    ),
    "a score per class": lambda target, class_count: torch.diag(1.0 + torch.arange(class_count))[
        target
    ],
}


def update_round_robin(rank, target_name, model_name):
    """Return the support of each class, after each of two ranks has read every second row."""
    target = TARGET_PATTERNS[target_name][rank::2]
    # One class is absent from the target, so that the pattern "one class" also has two classes.
    class_count = int(TARGET_PATTERNS[target_name].max()) + 2
    metric = cm.ConfusionMatrix("multiclass", num_classes=class_count)
    metric.update(MODELS[model_name](target, class_count), target)
    return metric.compute().sum(1)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("target_name", TARGET_PATTERNS)
def test_ranks_count_separately_if_preds_depend_only_on_target(two_ranks, target_name, model_name):
    for support in two_ranks.run(update_round_robin, target_name, model_name):
        # The metric has one more class than the target contains. That class's support is 0.
        assert support.tolist() == [*TARGET_PATTERNS[target_name].bincount().tolist(), 0]


def update_with_equal_first_batch(rank, metric_class):
    metric = metric_class(**TASK_SETTINGS)
    metric.update(*make_batch(300))
    metric.update(*make_batch(30, seed=1 + rank))
    return metric.compute()


@pytest.mark.parametrize(
    ("metric_class", "value_key"), [(cm.AUROC, "auroc"), (cm.ConfusionMatrix, "matrix")]
)
def test_ranks_with_equal_first_batch_count_separately(two_ranks, metric_class, value_key):
    batches = [make_batch(300), make_batch(300), make_batch(30, seed=1), make_batch(30, seed=2)]
    for value in two_ranks.run(update_with_equal_first_batch, metric_class):
        assert_close(
            value, compute_expected_values(*map(torch.cat, zip(*batches, strict=True)))[value_key]
        )


def update_with_equal_counts(rank):
    """Return the confusion matrix of perfect predictions, whose order differs between ranks."""
    target = np.random.default_rng(rank).permutation(np.arange(60) % 3)
    metric = cm.ConfusionMatrix("multiclass", num_classes=3)
    metric.update(target, target)
    return metric.compute()


def test_ranks_with_equal_counts_count_separately(two_ranks):
    target = np.arange(120) % 3
    for matrix in two_ranks.run(update_with_equal_counts):
        assert_close(matrix, sk.confusion_matrix(target, target))


def update_with_equal_labels(rank, model_name):
    target = torch.arange(90) % 3
    preds = target.clone() if model_name == "errors on rank 0" else torch.zeros_like(target)
    if model_name == "errors on rank 0" and rank == 0:
        preds[:37] = (preds[:37] + 1) % 3
    metric = cm.ConfusionMatrix("multiclass", num_classes=3)
    metric.update(preds, target)
    return metric.compute()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "correct_count"), [("errors on rank 0", 323), ("constant", 120)]
)
def test_ranks_with_equal_labels_count_separately(four_ranks, model_name, correct_count):
    """Of the 4 * 90 rows, either 37 are misclassified, or only the 120 with label 0 are correct."""
    for matrix in four_ranks.run(update_with_equal_labels, model_name):
        assert (matrix.sum(), matrix.trace()) == (360, correct_count)


def update_after_shared_prompt(rank):
    """Return the support of two sequences per rank, in which only the last token is not ignored.

    The logits of the ignored tokens, which stand for a prompt, are the same on every rank.
    """
    logits = torch.randn(2, 600, 5, generator=torch.Generator().manual_seed(0))
    target = torch.full((2, 600), -100)
    logits[:, -1] = torch.randn(2, 5, generator=torch.Generator().manual_seed(1 + rank))
    target[:, -1] = logits[:, -1].argmax(1)
    return compute_support(logits, target, class_count=5)


def test_ranks_that_share_an_ignored_prompt_count_separately(two_ranks):
    assert two_ranks.run(update_after_shared_prompt) == [4] * 2


def load_state_on_every_rank(rank, restore_mode):
    """Return the total row count after every rank has restored the same state of 360 rows.

    `restore_mode` is "merge" for `merge_state`, "load" for `load_state_dict`, or "format 2" for
    `load_state_dict` with a state in that format version.
    """
    source_metric, metric = (
        cm.ConfusionMatrix(**TASK_SETTINGS, sync_on_compute=sync_on_compute)
        for sync_on_compute in (False, True)
    )
    source_metric.update(*make_batch(360))
    state = dict(source_metric.metric_state)
    if restore_mode == "format 2":
        # Convert the state to format version 2, which has no checksum counters.
        settings = json.loads(bytes(state["signature"].tolist())) | {"format": 2}
        state["signature"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
        totals = state["totals"]
        state["totals"] = torch.cat([totals[: CHECKSUM_COUNTERS.start], totals[NUM_COUNTERS:]])
    (metric.merge_state if restore_mode == "merge" else metric.load_state_dict)(state)
    return int(metric.compute().sum())


@pytest.mark.parametrize(
    ("restore_mode", "expected_row_count"), [("load", 360), ("merge", 360), ("format 2", 720)]
)
def test_same_loaded_state_counts_once_if_it_has_a_checksum(
    two_ranks, restore_mode, expected_row_count
):
    assert two_ranks.run(load_state_on_every_rank, restore_mode) == [expected_row_count] * 2


def update_from_shard(rank, shard_count):
    """Return the total row count after each rank reads one of `shard_count` shards.

    A perfect model can give equal checksums on different shards, so only the sampler's rank
    identifies replicas.
    """
    # Equal labels come in consecutive pairs, so two shards of alternate rows have equal targets.
    target, metric = torch.arange(24) // 2 % 3, cm.ConfusionMatrix("multiclass", num_classes=3)
    sampler = DistributedSampler(
        target, num_replicas=shard_count, rank=rank % shard_count, shuffle=False
    )
    for labels in cm.each_row_once(DataLoader(target, batch_size=4, sampler=sampler)):
        metric.update(labels, labels)
    return int(metric.compute().sum())


@pytest.mark.parametrize("shard_count", [1, 2])
def test_sampler_rank_decides_which_ranks_are_replicas(two_ranks, shard_count):
    assert two_ranks.run(update_from_shard, shard_count) == [24] * 2


def test_checksum_is_independent_of_batching_and_order():
    (logits, target), checksums = make_batch(500), []
    for batch_size, row_order in [(500, torch.arange(500)), (7, torch.arange(500).flip(0))]:
        metric = cm.ConfusionMatrix(**TASK_SETTINGS)
        for indices in row_order.split(batch_size):
            metric.update(logits[indices], target[indices])
        checksums.append(metric.totals[CHECKSUM_COUNTERS].tolist())
    assert checksums[0] == checksums[1]
    # The last counter stays 0: it counts the rows loaded from a saved state without a checksum.
    assert all(checksums[0][:-1])

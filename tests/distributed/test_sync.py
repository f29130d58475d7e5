"""Metrics in a distributed loop without Lightning, in real processes."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchmetrics.utilities.distributed import gather_all_tensors

import torch_clfmetrics as cm
from tests.support.collectives import get_collective_count
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_auroc,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
)

ALL_ROWS = make_batch(40)
# The rows of each rank. Rank 2 has none.
SHARDS = [slice(0, 13), slice(13, 40), slice(0, 0)]

EMPTY_RANK = 2


def get_shard(rank):
    return [tensor[SHARDS[rank]] for tensor in ALL_ROWS]


def update_with_shard(metrics, rank):
    """Update `metrics` with the rows of `rank`, unless it is `EMPTY_RANK`, and return `metrics`."""
    if rank != EMPTY_RANK:
        metrics.update(*get_shard(rank))
    return metrics


def count_epoch_collectives(rank):
    """Return the collective counts of the second and third epochs, and the third's values.

    The first epoch is omitted, because its sync also compares the ranks' settings. The second
    computes the collection, and the third computes each member separately.
    """
    metrics, collective_counts = build_collection(include_auroc=False), []
    # Its `ignore_index` gives this member another task, and so a buffer of its own.
    metrics["other task"] = cm.Accuracy(**TASK_SETTINGS, ignore_index=0)

    def compute_each_member():
        return {name: member.compute() for name, member in metrics.items()}

    for compute_values in [metrics.compute, metrics.compute, compute_each_member]:
        initial_count = get_collective_count()
        metrics.reset()
        metrics(*get_shard(rank))
        values = compute_values()
        collective_counts.append(get_collective_count() - initial_count)
    del values["other task"]
    return collective_counts[1:], values


def test_compute_takes_one_collective_after_first_epoch(two_ranks):
    for collective_counts, values in two_ranks.run(count_epoch_collectives):
        # The collection takes one collective. Computed separately, its 5 members take one each.
        assert collective_counts == [1, 5]
        assert_close(values, compute_expected_values(*ALL_ROWS, include_auroc=False))


def update_on_one_rank(rank, updating_rank):
    metric = cm.AUROC(**TASK_SETTINGS)
    if rank == updating_rank:
        metric.update(*ALL_ROWS)
    return metric.compute()


@pytest.mark.parametrize("updating_rank", [0, 1])
def test_auroc_syncs_with_empty_rank(two_ranks, updating_rank):
    for value in two_ranks.run(update_on_one_rank, updating_rank):
        assert_close(value, compute_expected_auroc(*ALL_ROWS))


def compute_between_updates(rank, options):
    """Compute twice after an update on rank 0, and twice more after an update on rank 1."""
    metrics = build_collection(**options)
    values = [
        update_with_shard(metrics, 0 if rank == 0 else EMPTY_RANK).compute(),
        metrics.compute(),
    ]
    return [
        *values,
        update_with_shard(metrics, 1 if rank == 1 else EMPTY_RANK).compute(),
        metrics["auroc"].compute(),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compute_with_cache": False},
        {"compute_on_cpu": True},
        {"dist_sync_fn": gather_all_tensors},
    ],
    ids=lambda options: "".join(options) or "default",
)
def test_repeated_compute_includes_new_rows_of_any_rank(three_ranks, options):
    expected = [
        compute_expected_values(*get_shard(0)),
        compute_expected_values(*get_shard(0)),
        compute_expected_values(*ALL_ROWS),
        compute_expected_auroc(*ALL_ROWS),
    ]
    for values in three_ranks.run(compute_between_updates, options):
        # `assert_close` recurses into dicts, but not into lists.
        assert_close(dict(enumerate(values)), dict(enumerate(expected)))


def compute_step_and_epoch(rank, options):
    """Return the `forward` values, then the `compute` values, of a collection and of an AUROC."""
    metrics, single_metric = build_collection(**options), cm.AUROC(**TASK_SETTINGS, **options)
    step_values = metrics(*get_shard(rank)), single_metric(*get_shard(rank))
    return step_values, (metrics.compute(), single_metric.compute())


@pytest.mark.parametrize("syncs_on_step", [False, True])
@pytest.mark.parametrize("syncs_on_compute", [False, True])
def test_sync_options_select_synced_values(two_ranks, syncs_on_step, syncs_on_compute):
    options = {"dist_sync_on_step": syncs_on_step, "sync_on_compute": syncs_on_compute}
    for rank, results in enumerate(two_ranks.run(compute_step_and_epoch, options)):
        for (values, auroc), is_synced in zip(
            results, (syncs_on_step, syncs_on_compute), strict=True
        ):
            expected = compute_expected_values(*(ALL_ROWS if is_synced else get_shard(rank)))
            assert_close(values, expected)
            assert_close(auroc, expected["auroc"])


def compute_in_subgroups(rank):
    two_rank_group, one_rank_group = dist.new_group([0, 1]), dist.new_group([2])
    metrics = build_collection(
        process_group=one_rank_group if rank == 2 else two_rank_group
    ).clone()
    metrics.update(*(make_batch(9) if rank == 2 else get_shard(rank)))
    return metrics.compute()


def test_process_group_limits_sync(three_ranks):
    for values, group_rows in zip(
        three_ranks.run(compute_in_subgroups), (ALL_ROWS, ALL_ROWS, make_batch(9)), strict=True
    ):
        assert_close(values, compute_expected_values(*group_rows))


def sync_manually(rank):
    metric = update_with_shard(cm.AUROC(**TASK_SETTINGS, sync_on_compute=False), rank)
    with metric.sync_context():
        initial_count = get_collective_count()
        synced_value = metric.clone().compute()
        assert get_collective_count() == initial_count
    return synced_value, metric.compute()


def test_sync_context_has_all_ranks_rows_and_restores_local_state(two_ranks):
    for rank, (synced_value, local_value) in enumerate(two_ranks.run(sync_manually)):
        assert_close(synced_value, compute_expected_auroc(*ALL_ROWS))
        assert_close(local_value, compute_expected_auroc(*get_shard(rank)))


def compute_in_torchmetrics_collection(rank):
    members = {name: metric.clone() for name, metric in build_collection().items()}
    metrics = torchmetrics.MetricCollection(members)
    return update_with_shard(metrics, rank).compute()


def test_torchmetrics_collection_syncs_with_empty_rank(three_ranks):
    for values in three_ranks.run(compute_in_torchmetrics_collection):
        assert_close(values, compute_expected_values(*ALL_ROWS))


def update_with_invalid_row(rank):
    metrics = update_with_shard(build_collection(), rank)
    skipping_metrics = update_with_shard(build_collection(on_invalid="skip"), rank)
    for collection in (metrics, skipping_metrics) if rank == 1 else ():
        collection.update(torch.zeros(1, 3), torch.tensor([3]))
    with pytest.raises(ValueError, match="`target` is not a class from 0 to 2 in 1 row") as raised:
        metrics.compute()
    return str(raised.value), skipping_metrics.compute()


def test_invalid_value_raises_on_every_rank(three_ranks):
    results = three_ranks.run(update_with_invalid_row)
    assert len({message for message, _ in results}) == 1
    for _, values in results:
        assert_close(values, compute_expected_values(*ALL_ROWS))


def compute_mismatched_metrics(rank, metrics_by_rank):
    with pytest.raises(ValueError, match="ranks built different metrics") as raised:
        metrics_by_rank[rank].compute()
    return str(raised.value)


@pytest.mark.parametrize(
    "metrics_by_rank",
    [
        (cm.F1Score(**TASK_SETTINGS), cm.F1Score(**TASK_SETTINGS | {"num_classes": 4})),
        (cm.F1Score(**TASK_SETTINGS), cm.Recall(**TASK_SETTINGS)),
        (cm.F1Score("binary"), cm.F1Score("binary", threshold=0.3)),
        (build_collection(), build_collection(include_auroc=False)),
    ],
)
def test_mismatched_metrics_raise_on_every_rank(two_ranks, metrics_by_rank):
    rank_0_message, rank_1_message = two_ranks.run(compute_mismatched_metrics, metrics_by_rank)
    assert rank_0_message == rank_1_message


class ScoringModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.metric = cm.F1Score(**TASK_SETTINGS)

    def forward(self, logits, target):
        self.metric.update(logits * self.weight, target)
        return self.weight.sum()


def update_in_wrapped_model(rank, uses_fsdp):
    model = wrapped_model = ScoringModel()
    if uses_fsdp:
        policy = MixedPrecisionPolicy(param_dtype=torch.float64)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    else:
        wrapped_model = torch.nn.parallel.DistributedDataParallel(model)
    for half_shard in zip(*(tensor.chunk(2) for tensor in get_shard(rank)), strict=True):
        wrapped_model(*half_shard).backward()
    return model.metric.compute()


@pytest.mark.parametrize("uses_fsdp", [False, True], ids=["DDP", "FSDP"])
def test_ddp_and_fsdp_do_not_overwrite_each_ranks_metric_state(two_ranks, uses_fsdp):
    for value in two_ranks.run(update_in_wrapped_model, uses_fsdp):
        assert_close(value, compute_expected_f1(*ALL_ROWS))


def compute_members_separately(rank):
    metrics = build_collection()
    metrics.update(*(get_shard(0) if rank == 0 else get_shard(EMPTY_RANK)))
    first_f1 = metrics["f1"].compute()
    if rank == 1:
        metrics.update(*get_shard(1))
    return first_f1, {name: metrics[name].compute() for name in ("loss", "auroc", "matrix")}


def test_separately_computed_members_include_new_rows(two_ranks):
    for first_f1, later_values in two_ranks.run(compute_members_separately):
        assert_close(first_f1, compute_expected_f1(*get_shard(0)))
        assert_close(
            later_values, {name: compute_expected_values(*ALL_ROWS)[name] for name in later_values}
        )


def compute_outside_group(rank):
    metric = update_with_shard(
        cm.F1Score(**TASK_SETTINGS, process_group=dist.new_group([0, 1])), rank
    )
    if rank < 2:
        return metric.compute()
    metric.update(*get_shard(0))
    with pytest.raises(ValueError, match="Rank 2 is not in this metric's `process_group`"):
        metric.compute()
    return None


def test_rank_outside_process_group_raises(three_ranks):
    assert_close(three_ranks.run(compute_outside_group)[0], compute_expected_f1(*ALL_ROWS))

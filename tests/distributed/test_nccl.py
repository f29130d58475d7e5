"""Compare two NCCL ranks on one GPU with scikit-learn. The tests also run with gloo on the CPU.

NCCL rejects two ranks on one device of one host. With a distinct `NCCL_HOSTID`, each rank counts as
a host of its own, and they communicate through sockets on the loopback interface.
"""

import os
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from sklearn.metrics import average_precision_score
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import torch_clfmetrics as cm
from benchmarks.processes import LOOPBACK_INTERFACE, RankPool
from tests.kernels.selection import use_kernel
from tests.lightning.harness import QUIET_TRAINER_OPTIONS, MetricLoggingModule, create_loader
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_auroc,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.lightning import Evaluator

WORLD_SIZE = 2
# An odd row count makes a `DistributedSampler` pad the second rank.
LOGITS_AND_TARGET = make_batch(101)


def initialize_backend(rank, backend, store_path):
    """Replace the pool's gloo group by one of `backend`."""
    dist.destroy_process_group()
    # Both ranks use GPU 0. InfiniBand, peer-to-peer and shared memory are disabled, which leaves
    # sockets as NCCL's only transport.
    os.environ.update(
        LOCAL_RANK="0",
        NCCL_HOSTID=f"test-host-{rank}",
        NCCL_NET="Socket",
        NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        NCCL_IB_DISABLE="1",
        NCCL_P2P_DISABLE="1",
        NCCL_SHM_DISABLE="1",
    )
    if backend == "nccl":
        torch.cuda.set_device(0)
    dist.init_process_group(
        backend, f"file://{store_path}", timedelta(seconds=45), WORLD_SIZE, rank
    )


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def run_on_ranks(request, tmp_path_factory):
    """Return a function that calls `function(rank, device, *arguments)` on both ranks."""
    backend = request.param
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    with RankPool(WORLD_SIZE) as pool:
        pool.run(initialize_backend, backend, tmp_path_factory.mktemp(backend) / "store")

        def run(function, *arguments):
            # After a failure the pool restarts with gloo, on which an NCCL test must not pass.
            assert pool.run(get_backend) == [backend] * WORLD_SIZE
            return pool.run(function, device, *arguments)

        yield run


def get_backend(rank):
    return dist.get_backend()


def get_shard(rank, device):
    return [tensor[rank::WORLD_SIZE].to(device) for tensor in LOGITS_AND_TARGET]


def to_cpu(values):
    return {key: value.cpu() for key, value in values.items()}


def compute_collection(rank, device):
    """Return CPU copies of the computed values, and whether the originals are all on `device`."""
    metrics = build_collection().to(device)
    metrics.update(*get_shard(rank, device))
    values = metrics.compute()
    return to_cpu(values), {value.device for value in values.values()} == {device}


@pytest.mark.slow
def test_collection_syncs_and_keeps_its_device(run_on_ranks):
    for values, is_on_device in run_on_ranks(compute_collection):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))
        assert is_on_device


def compute_on_cpu(rank, device):
    with use_kernel("reference"):  # This avoids compiling the CPU kernels.
        return compute_collection(rank, torch.device("cpu"))


def test_cpu_metric_syncs_and_stays_on_the_cpu(run_on_ranks):
    for values, is_on_cpu in run_on_ranks(compute_on_cpu):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))
        assert is_on_cpu


def compute_with_empty_rank(rank, device, moves_empty_metric):
    """Update only rank 0. Rank 1's metrics stay on the CPU unless `moves_empty_metric`."""
    metrics = build_collection()
    if rank == 0 or moves_empty_metric:
        metrics.to(device)
    if rank == 0:
        metrics.update(*(tensor.to(device) for tensor in LOGITS_AND_TARGET))
    return to_cpu(metrics.compute())


@pytest.mark.parametrize("moves_empty_metric", [True, False])
def test_rank_without_batches_syncs(run_on_ranks, moves_empty_metric):
    for values in run_on_ranks(compute_with_empty_rank, moves_empty_metric):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


def compute_exact_ranking(rank, device):
    members = {
        "auroc": cm.AUROC(**TASK_SETTINGS),
        "average_precision": cm.AveragePrecision(**TASK_SETTINGS),
    }
    metrics = cm.MetricCollection(members).to(device)
    shard = slice(0, 30) if rank == 0 else slice(30, None)
    metrics.update(*(tensor[shard].to(device) for tensor in LOGITS_AND_TARGET))
    return to_cpu(metrics.compute())


def test_exact_ranking_of_unequal_shards_matches_scikit_learn(run_on_ranks):
    logits, target = LOGITS_AND_TARGET
    auroc = compute_expected_auroc(logits, target)
    average_precision = average_precision_score(target, logits.double().softmax(1))
    for values in run_on_ranks(compute_exact_ranking):
        assert_close(values, {"auroc": auroc, "average_precision": average_precision})


def compute_on_all_rows(rank, device):
    metrics = build_collection().to(device)
    metrics.update(*(tensor.to(device) for tensor in LOGITS_AND_TARGET))
    return to_cpu(metrics.compute())


def test_replicas_count_once(run_on_ranks):
    """Replicas are ranks with identical rows."""
    for values in run_on_ranks(compute_on_all_rows):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


class MetricUpdatingModel(torch.nn.Module):
    """Updates its metrics in `forward`. Its parameter is all ones, so the logits are unchanged."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.metrics = build_collection()

    def forward(self, logits, target):
        self.metrics.update(logits * self.weight, target)
        return self.weight.sum()


def train_wrapped_model(rank, device, wrapper):
    model = wrapped_model = MetricUpdatingModel().to(device)
    if wrapper == "FSDP":
        fully_shard(model, mesh=init_device_mesh(device.type, (WORLD_SIZE,)))
    else:
        wrapped_model = DistributedDataParallel(model)
    loader = create_loader(
        *LOGITS_AND_TARGET,
        batch_size=17,
        sampler=DistributedSampler(LOGITS_AND_TARGET[1], shuffle=False),
    )
    for logits, target in cm.each_row_once(loader):
        wrapped_model(logits.to(device), target.to(device)).backward()
    return to_cpu(model.metrics.compute())


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_wrapped_model_counts_each_row_once(run_on_ranks, wrapper):
    for values in run_on_ranks(train_wrapped_model, wrapper):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


class OneRankPerNodeEnvironment(LightningEnvironment):
    """Makes Lightning treat each running rank as its own node, and start no processes."""

    creates_processes_externally = True

    def node_rank(self):
        return dist.get_rank()


def validate_with_lightning(rank, device):
    trainer = pl.Trainer(
        **QUIET_TRAINER_OPTIONS | {"accelerator": device.type},
        devices=1,
        num_nodes=WORLD_SIZE,
        strategy="ddp",
        plugins=[OneRankPerNodeEnvironment()],
        callbacks=[Evaluator(build_collection())],
    )
    trainer.validate(
        MetricLoggingModule(build_collection()),
        create_loader(*LOGITS_AND_TARGET, batch_size=17),
        verbose=False,
    )
    return to_cpu(trainer.callback_metrics)


def test_lightning_ddp_counts_each_row_once(run_on_ranks):
    expected = compute_expected_values(*LOGITS_AND_TARGET)
    # The module logs the keys without a prefix, and the `Evaluator` logs them with "val/".
    for logged_values in run_on_ranks(validate_with_lightning):
        assert_close(logged_values, to_logged_values(expected) | to_logged_values(expected, "val/"))

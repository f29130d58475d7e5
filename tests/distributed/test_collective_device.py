"""The device of a collective depends on the process group's backends, not the metric's device."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchmetrics.utilities.distributed import gather_all_tensors

from tests import emulator
from tests.kernels.selection import use_kernel
from tests.support.samples import (
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)

LOGITS_AND_TARGET = make_batch(40)


@contextmanager
def record_collective_devices():
    """Run collectives on the default group, and yield the device types of their tensors."""
    device_types = set()
    all_reduce, all_gather, barrier = dist.all_reduce, dist.all_gather, dist.barrier

    def record_all_reduce(tensor, op, group):
        device_types.add(tensor.device.type)
        all_reduce(tensor, op)

    def record_all_gather(outputs, tensor, group):
        device_types.update(operand.device.type for operand in (*outputs, tensor))
        all_gather(outputs, tensor)

    with mock.patch.multiple(
        dist,
        all_reduce=record_all_reduce,
        all_gather=record_all_gather,
        barrier=lambda group: barrier(),
    ):
        yield device_types


def compute_in_group(rank, backend, devices, shards, options):
    """Update and compute a collection on a new process group.

    Args:
        rank: This process's rank.
        backend: Maps device types to backends. "cuda:gloo" accepts only CUDA tensors, as NCCL does.
            Such a group rejects the tensors of the emulated GPU, so it only determines the device
            type, and the collectives run on the default group.
        devices: The device of each rank's metrics.
        shards: Each rank's slice of `LOGITS_AND_TARGET`, or None for no update.
        options: Constructor arguments for every metric.

    Returns:
        The values on the CPU, the set of their original devices, and the set of device types that
        the collectives received.
    """
    group = dist.new_group(backend=backend)
    with emulator.cuda(), use_kernel("reference"), record_collective_devices() as device_types:
        metrics = build_collection(process_group=group, **options).to(devices[rank])
        if shards[rank] is not None:
            metrics.update(
                *(tensor[shards[rank]].to(devices[rank]) for tensor in LOGITS_AND_TARGET)
            )
        values = metrics.compute()
        result_devices = {str(value.device) for value in values.values()}
        return {key: value.cpu() for key, value in values.items()}, result_devices, device_types


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("backend", "expected_device_type"), [("cuda:gloo", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]
)
@pytest.mark.parametrize(
    ("devices", "shards"),
    [
        pytest.param(["cpu", "cpu"], [slice(0, 13), slice(13, 40)], id="cpu"),
        pytest.param(["cuda:0", "cuda:0"], [slice(0, 13), slice(13, 40)], id="cuda"),
        pytest.param(["cuda:0", "cpu"], [slice(0, 40), None], id="empty rank on the cpu"),
        pytest.param(["cpu", "cpu"], [slice(0, 40), slice(0, 40)], id="replicas"),
    ],
)
def test_all_ranks_use_the_device_type_of_the_group(
    two_ranks, backend, expected_device_type, devices, shards
):
    results = two_ranks.run(compute_in_group, backend, devices, shards, {})
    for device, (values, result_devices, device_types) in zip(devices, results, strict=True):
        assert device_types == {expected_device_type}
        assert result_devices == {device}
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


@pytest.mark.usefixtures("emulated")
def test_dist_sync_fn_receives_tensors_that_the_group_accepts(two_ranks):
    shards, options = [slice(0, 13), slice(13, 40)], {"dist_sync_fn": gather_all_tensors}
    results = two_ranks.run(compute_in_group, "cuda:gloo", ["cpu", "cpu"], shards, options)
    for values, _, device_types in results:
        assert device_types == {"cuda"}
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


def compute_cpu_metric_in_cuda_group(rank):
    torch.cuda.set_device(0)
    with use_kernel("reference"):
        metrics = build_collection(process_group=dist.new_group(backend="cuda:gloo"))
        metrics.update(*(tensor[rank::2] for tensor in LOGITS_AND_TARGET))
        return metrics.compute()


@pytest.mark.gpu
def test_cpu_metric_syncs_in_a_real_cuda_only_group(two_ranks):
    for values in two_ranks.run(compute_cpu_metric_in_cuda_group):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))

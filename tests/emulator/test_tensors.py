"""Tensors on an emulated device follow the rules of a physical device."""

import copy
import pickle

import numpy as np
import pytest
import torch

from tests import emulator


@pytest.fixture
def log():
    with emulator.mps() as log:
        yield log


@pytest.fixture
def ones(log):
    """A tensor on the emulated device. Its creation is cleared from `log`."""
    result = torch.ones(4, device="mps")
    log.clear()
    return result


def test_results_views_and_copies_stay_on_device(ones):
    results = [ones + 1, ones[1:], ones.new_zeros(2), ones.new_tensor([1]), torch.zeros_like(ones)]
    results += [copy.deepcopy(ones), pickle.loads(pickle.dumps(ones)), torch.ones(1).to(ones)]
    results += [torch.nn.functional.one_hot(ones.long()), torch.nn.Linear(4, 1).to("mps")(ones)]
    assert {(tensor.device, tensor.is_cpu, tensor.is_mps) for tensor in results} == {
        (torch.device("mps:0"), False, True)
    }
    assert ones.cpu().is_cpu
    assert torch.zeros_like(ones, device="cpu").is_cpu


@pytest.mark.parametrize(
    ("operation", "error_type"),
    [
        (lambda tensor: tensor + torch.ones(4), RuntimeError),
        (lambda tensor: torch.stack([tensor[0], torch.tensor(1.0)]), RuntimeError),
        (lambda tensor: torch.tensor(1.0).add_(tensor[0]), RuntimeError),
        (lambda tensor: torch.ones(4)[tensor.long()], RuntimeError),
        (
            lambda tensor: torch.rand(1, device=tensor.device, generator=torch.Generator()),
            RuntimeError,
        ),
        (lambda tensor: tensor.numpy(), TypeError),
        (np.asarray, TypeError),
        (lambda tensor: tensor.double(), TypeError),
        (lambda tensor: tensor.sum(dtype=torch.float64), TypeError),
        (lambda tensor: torch.as_tensor(np.ones(1), device=tensor.device), TypeError),
    ],
)
def test_invalid_device_operation_raises(ones, operation, error_type):
    with pytest.raises(error_type):
        operation(ones)


@pytest.mark.parametrize("is_inference_mode", [False, True])
@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor[0].item(),
        lambda tensor: bool(tensor.any()),
        lambda tensor: tensor.tolist(),
        lambda tensor: tensor.cpu(),
        lambda tensor: tensor.numpy(force=True),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor[[0, 1]],
        lambda tensor: tensor.nonzero(),
        lambda tensor: tensor.copy_(torch.ones(4)),
        lambda tensor: torch.tensor([1.0], device=tensor.device),
    ],
)
def test_synchronization_is_logged_with_source_location(log, ones, operation, is_inference_mode):
    with torch.inference_mode(is_inference_mode):
        operation(ones)
    assert len(log.synchronizations) == 1
    assert "test_tensors.py" in log.synchronizations[0]


def test_views_do_not_launch_and_arithmetic_does_not_synchronize(log, ones):
    (ones.view(2, 2).T[0] * torch.tensor(2.0)).add_(1)
    ones.new_empty(5)
    torch.ones(3).sum().item()
    # The allocations are the product's 2 floats and the 5 floats of `new_empty`.
    assert (log.launches, log.allocations, log.synchronizations) == (["mul", "add_"], [8, 20], [])


def test_tensors_are_cpu_tensors_after_context_exit():
    with emulator.mps():
        ones = torch.ones(2, device="mps")
    assert ones.double().numpy().tolist() == [1, 1]

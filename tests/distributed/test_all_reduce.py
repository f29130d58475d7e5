"""Dividing the summed counts of replicas, which are ranks with identical rows, is exact."""

from unittest import mock

import pytest
import torch

from torch_clfmetrics.distributed.all_reduce import divide_exactly


@pytest.mark.parametrize("replica_count", [3, 49, 98, 103])
def test_divide_exactly_restores_counts(cuda, replica_count):
    """For n = 49, 98 and 103, `n * (1 / n)` is not 1 in float64."""
    counts = torch.arange(1000, dtype=torch.float64, device=cuda)
    assert torch.equal(divide_exactly(counts * replica_count, replica_count), counts)


def test_divisor_is_a_tensor_on_the_device(cuda):
    """CUDA divides by a host scalar by multiplying with its reciprocal, which is inexact.

    The emulator does not model that, so this test inspects the argument of `div_`.
    """
    totals = torch.ones(4, dtype=torch.float64, device=cuda)
    with mock.patch.object(torch.Tensor, "div_", autospec=True) as mock_div:
        divide_exactly(totals, 49)
    divisor = mock_div.call_args.args[-1]
    assert (divisor.device, divisor.tolist()) == (totals.device, [49])

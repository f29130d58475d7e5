import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.libraries import stub_torchscript
from benchmarks.processes import RankPool
from tests import emulator
from tests.kernels.selection import FUSED_KERNELS, use_kernel
from tests.support.sampling import mark_slow_cases
from torch_clfmetrics.kernels import compilation

# These modules are slow to import, so `RankPool` imports them once, before it forks the ranks.
PRELOADED_MODULES = ["pytorch_lightning", "sklearn.metrics"]

stub_torchscript()  # The oracles torcheval and MONAI use TorchScript decorators on import.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # The environment variable `EXAMPLES` sets the number of Hypothesis examples per test.
    max_examples=int(os.environ.get("EXAMPLES", "6")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Must run before `-m` selects tests.
def pytest_collection_modifyitems(items):
    """Mark the tests that use a CUDA fixture as `triton`, then assign each case to a run.

    `tests/support/sampling.py` describes the quick, slow and exhaustive runs.
    """
    for item in items:
        if {"cuda", "emulated"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.triton)
    mark_slow_cases(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _reset_failed_kernels():
    """Clear a test's compile failures, so that later tests still use the compiled kernels."""
    with mock.patch.dict(compilation.FAILED_KERNELS):
        yield


@pytest.fixture
def emulated():
    """The emulated `cuda:0`, as a `Gpu` that logs launches, synchronizations and allocations."""
    if reason := emulator.get_unsupported_reason():
        pytest.skip(reason)
    with emulator.cuda() as gpu:
        yield gpu


@pytest.fixture
def cuda(request):
    """The name of a CUDA device: a physical one if available, and otherwise the emulated one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("emulated")
    return "cuda:0"


@pytest.fixture(params=FUSED_KERNELS)
def device(request):
    """The name of a device, parametrized over the fused kernels."""
    if request.param == "triton":
        yield request.getfixturevalue("cuda")
    else:
        with use_kernel(request.param):
            yield "cpu"


@pytest.fixture
def reference():
    """Select the reference implementation, so that the test compiles no kernel."""
    with use_kernel("reference"):
        yield


@pytest.fixture(scope="session")
def two_ranks():
    """A `RankPool` of two processes in one process group.

    `run(function, *arguments)` calls `function(rank, *arguments)` on every rank, and returns the
    ranks' results.
    """
    with RankPool(2, preload=PRELOADED_MODULES) as pool:
        yield pool


@pytest.fixture(scope="module")
def four_ranks():
    """Like `two_ranks`, with four processes."""
    with RankPool(4, preload=PRELOADED_MODULES) as pool:
        yield pool


@pytest.fixture(scope="session")
def three_ranks():
    """Like `two_ranks`, with three processes."""
    with RankPool(3, preload=PRELOADED_MODULES) as pool:
        yield pool

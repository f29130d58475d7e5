"""Select the kernel that a test's metrics run."""

from contextlib import contextmanager
from unittest import mock

import pytest

from torch_clfmetrics import kernels

TRITON = pytest.param("triton", marks=pytest.mark.triton)
FUSED_KERNELS = ["numba", TRITON]
_KERNEL_FACTORIES = {"reference": lambda *_: None, "numba": kernels.build_fused_kernel}
# The `device` fixture takes a kernel's name, activates that kernel, and returns its device.
parametrize_kernels = pytest.mark.parametrize(
    "device", ["reference", *FUSED_KERNELS], indirect=True
)


@contextmanager
def use_kernel(kernel_name):
    """Use the named kernel for the batch layouts that a metric first receives in the `with` block.

    Args:
        kernel_name: "numba" for the fused kernel, or "reference" for the torch implementation,
            which needs no compilation.
    """
    with mock.patch.object(kernels, "build_fused_kernel", _KERNEL_FACTORIES[kernel_name]):
        yield

"""Emulated CUDA and MPS devices, for machines that have none.

    with emulator.cuda(multiprocessor_count=2, block_order=reversed) as gpu:
        metric.to("cuda:0").update(preds.cuda(), target.cuda())
        gpu.log.launches, gpu.log.synchronizations, gpu.log.allocations
        gpu.log.kernels[-1].block_count, gpu.log.kernels[-1].registers_per_thread
        gpu.log.instruction_counts["float64"], max(gpu.log.atomic_counts_by_address.values())
        gpu.log.clear()

    with emulator.mps() as log:
        metric.to("mps:0")

Tests use the fixture `cuda`, which is the physical device if there is one and otherwise the
emulated one, or the fixture `emulated`, which yields the `Gpu` with its log. Both skip the test on
platforms that the emulator does not support.

On both devices, torch operations run on the CPU. They raise for mixed devices, for conversion to
NumPy and, on `mps`, for float64. Outside the context, the tensors are ordinary CPU tensors. The
device exists only in the thread that enters the context.

On `cuda`, Triton compiles and launches kernels as it does for a GPU, and a virtual machine runs
their PTX (NVIDIA's assembly language) on the CPU. A launch raises a RuntimeError if it is not on
the current stream, if threads diverge at a barrier, or if an access is misaligned or outside the
storages that its arguments point into. Shared memory is filled with a nonzero byte, to expose
uninitialized reads. The environment variable `EMULATED_ARCH` selects compute capability 80 or 90
for the whole process.

The emulator runs neither NVIDIA's driver nor SASS (the GPU's machine code), and does not model
run time. Blocks run sequentially, so a block cannot wait for a later one, and a missing memory
fence is not detected. Approximate instructions are computed exactly. Loading a kernel with
unsupported PTX, such as `wgmma` or `call`, raises NotImplementedError.

Modules:

- `function_mode` applies the device rules, `dispatch_mode` fills the `log`, and `placement` tracks
  the device of each storage.
- `driver` receives kernels from Triton. `parsing`, `opcodes` and `assembler` turn them into a
  `program`, which `machine/` runs. `hardware` describes the GPU.
"""

import platform
import shutil
from contextlib import contextmanager
from ctypes.util import find_library
from functools import cache
from importlib.util import find_spec

import torch

from tests.emulator.function_mode import emulate_device
from tests.emulator.hardware import Gpu
from tests.emulator.log import Log


@cache
def get_unsupported_reason():
    """Return the reason why CUDA cannot be emulated on this machine, or None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulator needs x86-64 Linux"
    if find_spec("triton") is None or shutil.which("gcc") is None:
        return "the emulator needs Triton and gcc"
    # Query torch before the mock driver is loaded. torch caches that CUDA is unavailable, and so
    # never initializes the mock.
    if torch.cuda.is_available() or find_library("cuda"):
        return "the emulator cannot replace NVIDIA's driver on a machine where that is installed"
    return None


@contextmanager
def cuda(**settings):
    """Yield a `Gpu` with these `settings`, which is `cuda:0` within the context."""
    if reason := get_unsupported_reason():
        raise RuntimeError(reason)
    from tests.emulator import driver  # Imports Triton, which is optional.

    driver.install_driver()
    with Gpu(**settings).activate() as gpu, emulate_device(torch.device("cuda:0"), gpu.log):
        yield gpu


@contextmanager
def mps():
    """Yield the `Log` of an emulated `mps:0`. This requires only torch."""
    log = Log()
    with emulate_device(torch.device("mps:0"), log):
        yield log

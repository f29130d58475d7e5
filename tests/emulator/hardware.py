"""The emulated GPU's properties, and mocks of the `torch.cuda` functions that report them."""

import os
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from tests.emulator.log import Log

# The compute capability, such as 90 for 9.0. It is fixed for the whole process, because Triton
# caches compiled kernels by device.
ARCHITECTURE = int(os.environ.get("EMULATED_ARCH", "90"))
# The maximum shared memory per block, by compute capability.
MAX_SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
REGISTERS_PER_MULTIPROCESSOR = 2**16
MAX_GRID_SHAPE = (2**31 - 1, 2**16 - 1, 2**16 - 1)
MEMORY_BYTES = 2**36
# The `Gpu` of each enclosing `Gpu.activate` context, innermost last.
ACTIVE_GPUS = []


@dataclass
class Gpu:
    """The emulated device. A test may change any field between launches."""

    multiprocessor_count: int = 2
    block_order: Callable = list
    """Maps the range of block indices to their execution order. An example is `reversed`."""
    stream: int = 0x57
    """The current stream's handle.

    It is nonzero, so that a launch on the default stream is detected.
    """
    is_capturing: bool = False
    """Whether the stream reports that a CUDA graph is being captured."""
    reverse_order: bool = False
    """The `reverse_order` that the last launch passed to `Program.run`. Each launch toggles it."""
    log: Log = field(default_factory=Log)

    def get_properties(self, device=None):
        return SimpleNamespace(
            name="emulated",
            major=ARCHITECTURE // 10,
            minor=ARCHITECTURE % 10,
            multi_processor_count=self.multiprocessor_count,
            max_threads_per_multi_processor=2048,
            regs_per_multiprocessor=REGISTERS_PER_MULTIPROCESSOR,
            shared_memory_per_block_optin=MAX_SHARED_BYTES[ARCHITECTURE],
            # CUDA reserves 1 KiB of shared memory per block.
            shared_memory_per_multiprocessor=MAX_SHARED_BYTES[ARCHITECTURE] + 1024,
            total_memory=MEMORY_BYTES,
            warp_size=32,
        )

    def synchronize(self, device=None):
        self.log.record_synchronization("synchronize")

    def current_stream(self, device=None):
        return SimpleNamespace(cuda_stream=self.stream, synchronize=self.synchronize)

    @contextmanager
    def activate(self):
        """Make this the current device, and patch `torch.cuda` to describe it."""
        with mock.patch.multiple(
            torch.cuda,
            current_device=lambda: 0,
            current_stream=self.current_stream,
            device=lambda device: nullcontext(),
            get_device_capability=lambda device=None: divmod(ARCHITECTURE, 10),
            get_device_properties=self.get_properties,
            is_current_stream_capturing=lambda: self.is_capturing,
            mem_get_info=lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
            memory_allocated=lambda device=None: 0,
            memory_reserved=lambda device=None: 0,
            synchronize=self.synchronize,
        ):
            ACTIVE_GPUS.append(self)
            try:
                yield self
            finally:
                ACTIVE_GPUS.pop()


def get_current_gpu():
    if not ACTIVE_GPUS:
        raise RuntimeError("A kernel was launched outside `emulator.cuda()`.")
    return ACTIVE_GPUS[-1]

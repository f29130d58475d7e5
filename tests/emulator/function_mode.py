"""Apply a device's rules to torch functions: result placement, and errors for mixed devices."""

from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.emulator.dispatch_mode import LoggingDispatchMode, collect_tensors
from tests.emulator.placement import (
    assign_device,
    get_emulated_device,
    get_storage,
    register_serialization,
)

CPU = torch.device("cpu")
DATA_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# These functions read only metadata, so their arguments may be on different devices.
METADATA_FUNCTIONS = {
    *("__set__", "_has_compatible_shallow_copy_type", "is_set_to", "is_same_size", "result_type"),
    *("expand_as", "view_as", "reshape_as", "broadcast_tensors"),
}
# These functions reject a 0-dimensional CPU tensor, which other functions treat as a scalar.
SCALAR_REJECTING_FUNCTIONS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "equal"}


class DeviceFunctionMode(TorchFunctionMode):
    """Emulates one device.

    A method `on_x` overrides the torch function `x`. The mode is inactive within such a method, so
    the torch functions that it calls see ordinary CPU tensors.
    """

    def __init__(self, dispatch_mode):
        super().__init__()
        self.dispatch_mode = dispatch_mode
        self.device = dispatch_mode.device
        self.log = dispatch_mode.log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        override = (
            self.construct_from_data
            if name in DATA_CONSTRUCTORS
            else getattr(self, f"on_{name}", None)
        )
        if override:
            return override(function, *args, **kwargs or {})
        return self.call_function(function, args, dict(kwargs or {}))

    def is_on_device(self, tensor):
        return get_emulated_device(tensor) == self.device

    def matches_device(self, device):
        """Whether the `device` argument of a torch function refers to the emulated device."""
        return isinstance(device, int) or torch.device(device).type == self.device.type

    def call_function(self, function, args, kwargs):
        """Check the devices of the arguments, and run `function` on the CPU."""
        tensors = collect_tensors((args, kwargs))
        runs_on_device = any(map(self.is_on_device, tensors))
        if runs_on_device:
            self.check_same_device(getattr(function, "__name__", ""), args, tensors)
        if kwargs.get("device") is not None and (
            runs_on_device := self.matches_device(kwargs["device"])
        ):
            kwargs["device"] = CPU
        if runs_on_device and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' generator but found 'cpu'")
        kwargs.pop("pin_memory", None)
        was_on_device, self.dispatch_mode.is_on_device = (
            self.dispatch_mode.is_on_device,
            runs_on_device,
        )
        try:
            return self.check_dtypes(function(*args, **kwargs))
        finally:
            self.dispatch_mode.is_on_device = was_on_device

    def check_same_device(self, name, args, tensors):
        """Raise if the function `name` cannot mix host and device `tensors`.

        Indexing a device tensor with host data is allowed, and is logged as a synchronization.
        """
        host_tensors = [tensor for tensor in tensors if not self.is_on_device(tensor)]
        if name in INDEXING_FUNCTIONS and self.is_on_device(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            has_host_index = any(isinstance(index, list | np.ndarray) for index in indices)
            if has_host_index or any(tensor.ndim for tensor in host_tensors):
                self.log.record_synchronization("indexing with host data")
        elif host_tensors and name not in METADATA_FUNCTIONS:
            is_in_place = name.endswith("_") and not name.endswith("__")
            writes_to_host = is_in_place and not self.is_on_device(tensors[0])
            if (
                writes_to_host
                or name in SCALAR_REJECTING_FUNCTIONS
                or any(tensor.ndim for tensor in host_tensors)
            ):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} found "
                    f"{self.device} and cpu"
                )

    def check_dtypes(self, result):
        """Return `result`, or raise if it has a float64 tensor on the emulated MPS device."""
        if self.device.type == "mps":
            for tensor in collect_tensors(result):
                if tensor.dtype == torch.float64 and self.is_on_device(tensor):
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result

    def move_tensor(self, tensor, device, non_blocking=False, **options):
        """Emulate `tensor.to(device)`, and log the synchronization and allocation."""
        targets_device = self.matches_device(device)
        if targets_device and self.is_on_device(tensor):
            return self.call_function(Tensor.to, (tensor,), options)
        if not targets_device and not self.is_on_device(tensor):
            return tensor.to(device, **options)
        if tensor.numel() and not non_blocking:
            self.log.record_synchronization(f"a copy to {device}")
        result = tensor.to(CPU if targets_device else device, **options | {"copy": True})
        if targets_device:
            self.log.allocations.append(assign_device(get_storage(result), self.device).nbytes())
        return self.check_dtypes(result)

    def get_device(self, tensor):
        return self.device if self.is_on_device(tensor) else tensor.device

    def construct_from_data(self, function, *args, device=None, pin_memory=False, **options):
        """Emulate the constructors that take data, such as `torch.tensor`."""
        if device is None and isinstance(args[0], Tensor):
            device = self.get_device(args[0])
        # `args` is (source,), or (self, source) for `Tensor.new_tensor`.
        source = args[-1]
        if isinstance(source, Tensor):
            makes_copy = options.get("copy") or function.__name__ in ("tensor", "new_tensor")
            dtype = options.get("dtype", args[0].dtype)
            return self.move_tensor(
                source.detach() if makes_copy else source,
                device,
                dtype=dtype,
                copy=bool(makes_copy),
            )
        if any(map(self.is_on_device, collect_tensors(source))):
            self.log.record_synchronization("a list of tensors")
        result = function(*args, **options)
        return result if device is None else self.move_tensor(result, device)

    def on_to(self, function, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = self.get_device(args[0])
        options = {"dtype": dtype, "copy": copy, "memory_format": memory_format}
        return self.move_tensor(tensor, device or self.get_device(tensor), non_blocking, **options)

    def on_type_as(self, function, tensor, other):
        return self.move_tensor(tensor, self.get_device(other), dtype=other.dtype)

    def on_cuda(self, function, tensor, device=None, non_blocking=False):
        return self.move_tensor(tensor, "cuda", non_blocking)

    def on_cpu(self, function, tensor):
        return self.move_tensor(tensor, CPU)

    def on_pin_memory(self, function, tensor):
        return tensor.clone()

    def on_copy_(self, function, tensor, source, non_blocking=False):
        if not isinstance(source, Tensor) or self.is_on_device(tensor) == self.is_on_device(source):
            return self.call_function(function, (tensor, source), {})
        if tensor.numel() and not non_blocking:
            self.log.record_synchronization("copy_ between devices")
        return function(tensor, source)

    def on_numpy(self, function, tensor, *args, **kwargs):
        if self.is_on_device(tensor) and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.on_tolist(function, tensor, *args, **kwargs)

    on___array__ = on_numpy

    def on_tolist(self, function, tensor, *args, **kwargs):
        return function(
            self.move_tensor(tensor, CPU) if self.is_on_device(tensor) else tensor, *args, **kwargs
        )

    def on___deepcopy__(self, function, tensor, memo):
        duplicate = function(tensor, memo)
        if self.is_on_device(tensor):
            assign_device(get_storage(duplicate), self.device)
        return duplicate

    def on_get_device(self, function, tensor):
        return self.device.index if self.is_on_device(tensor) else function(tensor)

    def on___get__(self, function, tensor):
        """Read a property of `tensor`. Those that describe its device report the emulated one."""
        name = getattr(function.__self__, "__name__", "")
        if name in ("device", "is_cpu", f"is_{self.device.type}") and self.is_on_device(tensor):
            return self.device if name == "device" else name != "is_cpu"
        return function(tensor)


@contextmanager
def emulate_device(device, log):
    """Emulate `device` for torch functions within the context, and record the work in `log`."""
    dispatch_mode = LoggingDispatchMode(device, log)
    with dispatch_mode, DeviceFunctionMode(dispatch_mode), register_serialization(device):
        yield

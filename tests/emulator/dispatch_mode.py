"""Intercept ATen operations, and log the launches, allocations and synchronizations they cause."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulator.placement import assign_device, get_emulated_device, get_storage

# These operations synchronize, because the host needs the result's value or size.
SYNCHRONIZING_OPERATIONS = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "bincount"),
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
# These operations only allocate or change metadata, and launch no kernel.
NON_LAUNCHING_OPERATIONS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("detach_", "squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_", "lift_fresh"),
}


def collect_tensors(value):
    """Return all tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for element in value for tensor in collect_tensors(element)]
    return []


def is_synchronizing(name, args, kwargs):
    """Whether this call of the operation `name` synchronizes the host with the device."""
    if name in ("index", "index_put", "index_put_"):
        has_mask_index = any(index.dtype == torch.bool for index in collect_tensors(args[1]))
        # Assigning a host scalar through one mask is lowered to `masked_fill`.
        is_masked_fill = (
            name != "index" and len(args[1]) == 1 and get_emulated_device(args[2]) is None
        )
        return has_mask_index and not is_masked_fill
    if name == "repeat_interleave":
        repeats = args[:2][-1]  # The second argument, or the first if there is only one.
        return kwargs.get("output_size") is None and isinstance(repeats, Tensor)
    if name == "where":
        return len(args) == 1  # `where(condition)` is `nonzero`.
    return name in SYNCHRONIZING_OPERATIONS


class LoggingDispatchMode(TorchDispatchMode):
    """Records in `log` each ATen operation that runs on the emulated `device`."""

    def __init__(self, device, log):
        super().__init__()
        self.device, self.log = device, log
        # `DeviceFunctionMode` sets this attribute around each torch function.
        self.is_on_device = False
        """Whether the torch function that is currently executing runs on the emulated device."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Returning True would make torch import Dynamo, which takes seconds.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if self.is_on_device:
            self.record_operation(operation, args, kwargs, result)
        return result

    def record_operation(self, operation, args, kwargs, result):
        name = operation.overloadpacket.__name__
        if is_synchronizing(name, args, kwargs):
            self.log.record_synchronization(name)
        input_storage_ids = {id(get_storage(tensor)) for tensor in collect_tensors((args, kwargs))}
        results = collect_tensors(result)
        new_storages = [
            output for output in map(get_storage, results) if id(output) not in input_storage_ids
        ]
        for storage in new_storages:
            self.log.allocations.append(assign_device(storage, self.device).nbytes())
        writes_memory = (
            new_storages and any(output.numel() for output in results)
        ) or operation._schema.is_mutable
        if writes_memory and name not in NON_LAUNCHING_OPERATIONS:
            self.log.launches.append(name)

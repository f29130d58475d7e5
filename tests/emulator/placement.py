"""Track which tensors are on an emulated device.

All tensors are in CPU memory. The device is an attribute of the storage, so views inherit it.
"""

import ctypes
from contextlib import contextmanager
from unittest import mock
from weakref import WeakValueDictionary

import numpy as np
import torch

# The live storages on emulated devices, by `id`.
DEVICE_STORAGES = WeakValueDictionary()
# A storage of at most this size may be a table of pointers.
_MAX_POINTER_TABLE_BYTES = 2**14


def get_storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def get_emulated_device(tensor):
    """Return the emulated device of `tensor`, or None."""
    return getattr(get_storage(tensor), "emulated_device", None)


def assign_device(storage, device):
    """Mark `storage` as being on the emulated `device`, and return `storage`."""
    storage.emulated_device = device
    DEVICE_STORAGES[id(storage)] = storage
    return storage


def find_storage_spans(addresses):
    """Return the (start, stop) range of each device storage that a kernel may access.

    Those are the storages that contain one of `addresses`. The small ones among them are also read
    as tables of pointers, and the storages that those point into are included.
    """
    direct_spans = _select_spans(np.array(addresses, np.uint64))
    pointer_tables = [
        # Round the size down to whole 8-byte pointers.
        np.frombuffer(ctypes.string_at(start, (stop - start) // 8 * 8), np.uint64)
        for start, stop in direct_spans
        if stop - start <= _MAX_POINTER_TABLE_BYTES
    ]
    return _select_spans(np.concat([np.array(addresses, np.uint64), *pointer_tables]))


def _select_spans(addresses):
    """Return the (start, stop) range of each device storage that contains one of `addresses`."""
    spans = [
        (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        for storage in list(DEVICE_STORAGES.values())
    ]
    return [
        (start, stop) for start, stop in spans if ((addresses >= start) & (addresses < stop)).any()
    ]


@contextmanager
def register_serialization(device):
    """Make `torch.save` and pickle record `device`, and make loading restore it."""

    def get_location(storage):
        return str(device) if getattr(storage, "emulated_device", None) == device else None

    def restore_location(storage, location):
        return assign_device(storage, device) if location.startswith(device.type) else None

    # The entry with priority 0 takes precedence over torch's own entries.
    registry = [(0, get_location, restore_location), *torch.serialization._package_registry]
    with mock.patch.object(torch.serialization, "_package_registry", registry):
        yield

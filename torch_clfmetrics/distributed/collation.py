"""Check whether a data loader's `collate_fn` keeps the samples in the sampler's order.

The *probe* is the list of samples that the check collates. A *time-major* tensor has the shape
(tokens, samples, ...), with its samples on axis 1.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from torch_clfmetrics.distributed.row_matching import iterate_tensors
from torch_clfmetrics.distributed.samplers import isolate_random_state

# With fewer samples, a rotation cannot be distinguished from a reversal.
_MIN_PROBE_SAMPLES = 3


def keeps_sample_order(
    loader: Any, sample_count: int, get_indices: Callable[[], Sequence[Any] | None]
) -> bool:
    """Return whether the `collate_fn` of `loader` is known or checked to keep the order.

    The check loads the samples of one batch again and collates them twice, the second time rotated
    by one. The two results must differ by the same rotation, and no tensor may hold the samples in
    another order, as after a sort.

    Args:
        loader: The data loader.
        sample_count: The number of samples in the batch.
        get_indices: Returns the data set's indices of the batch, or None if they are unknown.
    """
    collate = loader.collate_fn
    if _is_known_collate_function(collate):
        return True
    if not (indices := get_indices()):
        return False
    try:
        with isolate_random_state():
            samples = [loader.dataset[index] for index in indices]
            # Pad a smaller probe with its first sample.
            samples += samples[:1] * (_MIN_PROBE_SAMPLES - len(samples))
            original, rotated = (
                list(iterate_tensors(collate([deepcopy(sample) for sample in probe])))
                for probe in (samples, samples[-1:] + samples[:-1])
            )
    except Exception:  # A data set or a `collate_fn` may work only inside a worker process.
        return False
    if len(original) != len(rotated) or not _are_tensors_rotated(original, rotated, len(samples)):
        return False
    return not any(
        _has_misleading_order(before, after, len(samples), sample_count)
        for before, after in zip(original, rotated, strict=True)
    )


def _is_known_collate_function(collate: Any) -> bool:
    """Return whether `collate` is one of torch's or of transformers' that keep the order."""
    if collate is default_collate or collate is default_convert:
        return True
    module_name = getattr(collate, "__module__", None) or ""
    if not module_name.startswith("transformers."):
        return False
    if hasattr(collate, "data_collator"):  # A `RemoveColumnsCollator` wraps another function.
        return _is_known_collate_function(collate.data_collator)
    # `DataCollatorWithFlattening` concatenates all samples into one.
    return "Flattening" not in type(collate).__name__


def _are_tensors_rotated(
    original: Sequence[Tensor], rotated: Sequence[Tensor], probe_size: int
) -> bool:
    """Return whether the collated tensors were rotated by one, as their samples were.

    One rotated tensor whose samples differ is sufficient. Without such a tensor, there must be an
    axis of size `probe_size`, and every such axis must be consistent with the rotation.

    Args:
        original: The tensors that were collated from the probe.
        rotated: The same tensors, collated from the rotated probe.
        probe_size: The number of samples that were collated.
    """
    has_sample_axis, has_mismatch = False, False
    for before, after in zip(original, rotated, strict=True):
        # The samples are on axis 0, or on axis 1 of a time-major tensor.
        for axis in (axis for axis, size in enumerate(before.shape[:2]) if size == probe_size):
            expected = before.roll(1, axis)
            is_constant = _are_tensors_equal(before, expected)
            is_rotated = _are_tensors_equal(after, expected)
            if is_rotated and not is_constant:
                return True
            has_sample_axis, has_mismatch = True, has_mismatch or not is_rotated
    return has_sample_axis and not has_mismatch


def _has_misleading_order(
    before: Tensor, after: Tensor, probe_size: int, sample_count: int
) -> bool:
    """Return whether a tensor seems to have the samples in order on its first axis, but does not.

    Args:
        before: A tensor that was collated from `probe_size` samples.
        after: The same tensor, collated from the rotated samples.
        probe_size: The number of samples that were collated.
        sample_count: The number of samples in the step's batch.
    """
    if (
        not before.ndim
        or before.shape != after.shape
        or _are_tensors_equal(after, before.roll(1, 0))
    ):
        return False
    if before.shape[1:2] == (probe_size,) and _are_tensors_equal(after, before.roll(1, 1)):
        # The tensor is time-major. If it is constant, such as position ids, no axis has samples.
        # Otherwise its token axis is mistaken for the sample axis if its length is `sample_count`.
        return len(before) == sample_count and not _are_tensors_equal(before, after)
    if len(before) != probe_size:
        return False
    if before.ndim == 1 and _are_tensors_equal(before, after) and _is_arithmetic_sequence(before):
        return False  # It holds positions or offsets in the batch, and no data of the samples.
    # The tensor is misleading if both collations hold the same samples, as after a sort.
    return _are_tensors_equal(*(tensor.nan_to_num().unique(dim=0) for tensor in (before, after)))


def _is_arithmetic_sequence(vector: Tensor) -> bool:
    """Return whether `vector` is 0, k, 2k, ... for some k."""
    return _are_tensors_equal(
        vector.double(), torch.arange(len(vector), device=vector.device) * vector[1].double()
    )


def _are_tensors_equal(left: Tensor, right: Tensor) -> bool:
    """Return whether two tensors are equal, with NaN replaced by 0 so that it equals itself."""
    return torch.equal(left.nan_to_num(), right.nan_to_num())

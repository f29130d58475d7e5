"""Determine which sample of a loader's batch each row of `target` came from.

These functions match rows by shared memory or by equal values. Comparing values synchronizes the
host with the device. A *real* sample is one that is not sampler padding.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.distributed.sampler_padding import StepSamples


def iterate_tensors(batch: Any, is_attribute: bool = False) -> Iterator[Tensor]:
    """Yield the dense tensors, numeric arrays and lists of numbers in `batch`, as tensors.

    Args:
        batch: Any nesting of containers and objects.
        is_attribute: Whether `batch` was found among an object's attributes. The attributes of
            further objects, other than dataclasses, are then not searched.
    """
    if isinstance(batch, Tensor):
        if batch.layout is torch.strided and not batch.is_nested and not batch.is_complex():
            yield batch.detach()
    elif isinstance(batch, np.ndarray):
        if batch.dtype.kind in "biuf":  # Boolean, signed, unsigned or floating-point.
            yield torch.from_numpy(batch.copy())
    elif isinstance(batch, Mapping | list | tuple):
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
        if parts and all(type(part) in (int, float) for part in parts):
            yield torch.tensor(list(map(float, parts)), dtype=torch.float64, device="cpu")
        for part in parts:
            yield from iterate_tensors(part, is_attribute)
    elif is_dataclass(batch):
        yield from iterate_tensors([getattr(batch, field.name) for field in fields(batch)], True)
    elif not is_attribute and hasattr(batch, "__dict__"):
        yield from iterate_tensors(vars(batch), True)


def shares_storage(tensor_a: Tensor, tensor_b: Tensor) -> bool:
    if type(tensor_a) is not Tensor or type(tensor_b) is not Tensor or not tensor_a.numel():
        return False
    return tensor_a.untyped_storage().data_ptr() == tensor_b.untyped_storage().data_ptr()


def is_ordered_view(target: Tensor, tensor: Tensor) -> bool:
    """Return whether `target` is a view of `tensor` with equally many rows of each sample in order.

    It may be `tensor` itself, a slice of its later axes, or its flattened form.
    """
    if not (tensor.ndim and shares_storage(target, tensor)) or len(target) % len(tensor):
        return False
    offset = target.storage_offset() - tensor.storage_offset()
    if len(target) == len(tensor) and target.stride(0) == tensor.stride(0):
        return bool(0 <= offset < tensor.stride(0))
    is_dense = target.is_contiguous() and tensor.is_contiguous()
    return bool(is_dense and offset == 0 and target.numel() == tensor.numel())


def contains_values(tensors: Sequence[Tensor], values: Tensor) -> bool:
    """Return whether `values` is a view of one of `tensors`, or has the same elements."""
    return any(shares_storage(values, tensor) for tensor in tensors) or any(
        _have_equal_values(tensor, values) for tensor in tensors
    )


def match_row_offsets(target: Tensor, tensors: Sequence[Tensor]) -> list[int] | None:
    """Find the row of `target` at which each sample starts, by comparing values with `tensors`.

    Args:
        target: The argument of `update`. It matches a tensor if it holds that tensor's values in
            order. It may be flattened or shifted by a token, have tokens set to a negative
            `ignore_index`, or omit every token of some ids.
        tensors: The batch's tensors whose first axis runs over its samples.

    Returns:
        Each sample's first row, followed by `len(target)`. None if no tensor matches, or if two of
        them give different offsets.
    """
    target_values, distinct_offsets = _to_flat_float64(target), set()
    for candidate in _iterate_candidates(tensors, target):
        if candidate.numel() == len(target_values):
            is_equal, is_ignored = candidate.flatten() == target_values, target_values < 0
            if not (is_equal | is_ignored).all() or not is_equal.any():
                continue
            is_kept = torch.ones_like(candidate, dtype=torch.bool)
        else:
            # `target` is shorter. It matches only if it keeps every occurrence of each of its
            # values, because that determines which tokens it has omitted.
            is_kept = torch.isin(candidate, target_values.unique())
            if not torch.equal(candidate[is_kept], target_values):
                continue
        cumulative_value_counts = is_kept.sum(1).cumsum(0)
        row_width = len(target_values) // len(target)
        if not (cumulative_value_counts % row_width).any():
            distinct_offsets.add((0, *(cumulative_value_counts // row_width).tolist()))
    return list(distinct_offsets.pop()) if len(distinct_offsets) == 1 else None


def equals_real_samples(
    target: Tensor, tensors: Sequence[Tensor], padding: range, has_requested_mask: bool
) -> bool:
    """Return whether `target` holds a tensor's values without those of the `padding` samples.

    Args:
        target: The argument of `update`.
        tensors: The batch's tensors whose first axis runs over its samples.
        padding: The indices of the padding samples in the batch.
        has_requested_mask: Whether the step has requested the mask of its padding rows from
            `padding_filter.compute_padding_mask`. If not, the last value of `target` must not
            occur in the padding samples, because the step could otherwise have dropped real rows
            and kept the padding.
    """
    for tensor in tensors:
        real_samples = torch.cat([tensor[: padding.start], tensor[padding.stop :]])
        if (
            has_requested_mask
            and len(real_samples)
            and match_row_offsets(target, [real_samples]) is not None
        ):
            return True
        if _have_equal_values(real_samples, target) and padding.stop == len(tensor):
            last_value = _to_flat_float64(target)[-1]
            if not (_to_flat_float64(tensor[padding.start :]) == last_value).any():
                return True
    return False


def holds_gathered_samples(target: Tensor, tensors: Sequence[Tensor], step: StepSamples) -> bool:
    """Return whether `target` holds the real samples of all ranks, as after an all-gather.

    This rank's samples must be at `step.gathered_offset`.
    """
    if not step.gathered_count or len(target) % step.gathered_count:
        return False
    real_count = step.sample_count - len(step.padding)
    target_by_sample = target.reshape(step.gathered_count, -1)
    local_part = target_by_sample[step.gathered_offset : step.gathered_offset + real_count]
    return any(
        tensor[0].numel() == target_by_sample.shape[1]
        and _have_equal_values(tensor[:real_count], local_part)
        for tensor in tensors
    )


def is_stacked_gather(target: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Return whether some `target[i]` equals one of `tensors`, as after a gather that stacks."""
    return any(
        _have_equal_values(part, tensor)
        for tensor in tensors
        if tensor.shape == target.shape[1:]
        for part in target
    )


def find_permuted_tensors(values: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the `tensors` that have the same elements as `values`, but in different samples."""
    permuted_tensors = []
    for tensor in tensors:
        if tensor.numel() != values.numel() or float(tensor.max()) != float(values.max()):
            continue
        sample_matrices = [
            _to_flat_float64(part).view(len(tensor), -1) for part in (tensor, values)
        ]
        has_same_elements = torch.equal(*(part.flatten().sort().values for part in sample_matrices))
        if has_same_elements and not torch.equal(
            *(part.sort(1).values for part in sample_matrices)
        ):
            permuted_tensors.append(tensor)
    return permuted_tensors


def is_elementwise_function(target: Tensor, tensor: Tensor) -> bool:
    """Return whether equal elements of `tensor` correspond to equal elements of `target`."""
    pairs = torch.stack([_to_flat_float64(tensor), _to_flat_float64(target)])
    return len(pairs.unique(dim=1).T) == len(pairs[0].unique())


def is_monotonic_after_reordering(target: Tensor, tensor: Tensor) -> bool:
    """Return whether `target` is a monotonic function of some permutation of `tensor`."""
    sorted_target, sorted_tensor = (
        _to_flat_float64(part).sort().values for part in (target, tensor)
    )
    return any(
        is_elementwise_function(ordered_target, sorted_tensor)
        for ordered_target in (sorted_target, sorted_target.flip(0))
    )


def drop_rows(value: Any, row_count: int, dropped_rows: range) -> Any:
    """Remove `dropped_rows` from `value`, an argument of `update`.

    A `value` whose length is not `row_count` is broadcast over the rows, and is returned unchanged.
    """
    if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0 or len(value) != row_count:
        return value
    if dropped_rows.stop == row_count:
        return value[: dropped_rows.start]
    kept_rows = [*range(dropped_rows.start), *range(dropped_rows.stop, row_count)]
    return value[kept_rows] if hasattr(value, "ndim") else [value[row] for row in kept_rows]


def _iterate_candidates(tensors: Sequence[Tensor], target: Tensor) -> Iterator[Tensor]:
    """Yield the (samples, values) matrices that `target` may have been selected from."""
    for tensor in tensors:
        variants = [tensor]
        if tensor.ndim == 2 and tensor.shape[1] > 1:
            # A causal language model shifts its labels by one token, and may pad the last position.
            # The fill value -1 represents a negative `ignore_index`.
            variants += [
                tensor[:, 1:],
                torch.nn.functional.pad(tensor[:, 1:].double(), (0, 1), value=-1),
            ]
        for variant in variants:
            # A floating-point tensor that is larger than `target` is assumed to be the model's
            # input and is skipped, unless all its values are integers.
            may_be_model_input = variant.numel() > target.numel() and variant.is_floating_point()
            if variant.numel() >= target.numel() and not (
                may_be_model_input and variant.frac().any()
            ):
                yield _to_flat_float64(variant).view(len(tensor), -1)


def _have_equal_values(tensor_a: Tensor, tensor_b: Tensor) -> bool:
    return tensor_a.numel() == tensor_b.numel() and torch.equal(
        _to_flat_float64(tensor_a), _to_flat_float64(tensor_b)
    )


def _to_flat_float64(tensor: Tensor) -> Tensor:
    return tensor.flatten().cpu().double()

"""All metrics and kernels give the same result for every input dtype, layout and container."""

import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.conformance.catalogue import AllMetrics, get_update_arguments
from tests.conformance.data import NUM_GROUPS, TASKS, make_data
from tests.kernels.selection import parametrize_kernels, use_kernel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BATCH_SIZE, HEIGHT, WIDTH, NUM_CLASSES = 6, 2, 4, 5


class TensorSubclass(torch.Tensor):
    """A tensor subclass, like those of torchvision and MONAI."""


def make_sliced_view(tensor, axis):
    """Return the same values as a slice of a larger tensor, like `logits[:, 1:]`."""
    return torch.cat([tensor.narrow(axis, 0, 1), tensor], axis).narrow(axis, 1, tensor.shape[axis])


def make_nonnative_array(tensor):
    """Return a read-only array with negative strides and swapped byte order."""
    array = tensor.numpy(force=True)
    array = array[::-1].astype(array.dtype.newbyteorder())[::-1]
    array.flags.writeable = False
    return array


# Each function takes (tensor, has_class_axis). If the tensor has a class axis, it is axis 1.
LAYOUTS = {
    "channels_first": lambda tensor, _: tensor.contiguous(),
    "channels_last": lambda tensor, _: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
    "class_last": lambda tensor, has_class_axis: (
        tensor.movedim(1, -1).contiguous() if has_class_axis else tensor
    ),
    "sliced_tokens": lambda tensor, has_class_axis: make_sliced_view(
        (tensor.movedim(1, -1) if has_class_axis else tensor).flatten(1, 2), 1
    ),
    "cropped": lambda tensor, _: make_sliced_view(tensor, -1),
    "strided": lambda tensor, _: torch.stack([tensor, tensor], -1)[..., 1],
    "trailing_axis": lambda tensor, _: tensor[..., None],
    "channel_axis": lambda tensor, has_class_axis: tensor if has_class_axis else tensor[:, None],
}
# Each function converts a tensor to the object that is passed to `update`.
CONTAINERS = {
    "tensor": lambda tensor: tensor,
    "grad": lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()),
    "subclass": lambda tensor: tensor.as_subclass(TensorSubclass),
    # NumPy has no bfloat16.
    "array": lambda tensor: (
        tensor if tensor.dtype == torch.bfloat16 else make_nonnative_array(tensor)
    ),
    "list": lambda tensor: tensor.tolist(),
    "tensors": list,  # A list with one tensor per sample.
    "sparse": lambda tensor: tensor.to_sparse(),
}
SCORE_DTYPES = [torch.bfloat16, torch.float32, torch.float16, torch.float64]
TARGET_DTYPES = [torch.uint8, torch.int64, torch.float32, torch.int16, torch.int32, torch.uint16]
TARGET_DTYPES += [torch.bool, torch.bfloat16, torch.float64, torch.int8]


@dataclass(frozen=True)
class InputFormat:
    """One way to pass a batch. `layout` and `container` are keys of `LAYOUTS` and `CONTAINERS`.

    `weights` is "mask", "per_sample" or None. `one_hot` is whether the target is one-hot.
    """

    score_dtype: torch.dtype
    target_dtype: torch.dtype
    layout: str
    container: str
    weights: str | None
    from_logits: bool
    one_hot: bool = False

    def __str__(self):
        return "-".join(str(value).removeprefix("torch.") for value in vars(self).values())


def generate_input_formats(task):
    """Yield one fixed format, then seeded ones that cycle through the choices of every field."""
    yield InputFormat(
        torch.bfloat16, torch.uint8, "channels_last", "tensor", "mask", from_logits=True
    )
    rng = random.Random(task)
    # There is one list per field of `InputFormat`, in the order of the fields.
    choice_lists = [SCORE_DTYPES, TARGET_DTYPES, LAYOUTS, CONTAINERS, ["mask", "per_sample", None]]
    choice_lists += [[True, False], [False, False, task == "multiclass"]]
    choice_lists = [rng.sample(list(choices), len(choices)) for choices in choice_lists]
    for index in range(max(len(LAYOUTS), settings().max_examples)):
        yield InputFormat(*(choices[index % len(choices)] for choices in choice_lists))


def reshape_to_images(tensor):
    """Reshape rows to (batch, height, width), with the class or label axis, if any, at index 1."""
    tensor = tensor.unflatten(0, (BATCH_SIZE, HEIGHT, WIDTH))
    return tensor.movedim(-1, 1) if tensor.ndim == 4 else tensor


@pytest.mark.compiled_sample(cpu=(3, 11), triton=(0, 3))
@parametrize_kernels
@pytest.mark.parametrize(
    ("task", "input_format"),
    [(task, input_format) for task in TASKS for input_format in generate_input_formats(task)],
    ids=str,
)
@pytest.mark.slow
def test_input_format_matches_float64_reference(task, input_format, device):
    if input_format.container == "sparse" and device != "cpu" and not torch.cuda.is_available():
        # The emulator has no sparse tensors.
        input_format = replace(input_format, container="tensor")
    if input_format.target_dtype == torch.bool and task == "multiclass":
        # A bool target can hold more than two classes only if it is one-hot.
        input_format = replace(input_format, one_hot=True)
    # `ignore_index` must be representable in the target's dtype.
    ignore_index = {torch.bool: None, torch.int8: -100}.get(input_format.target_dtype, 255)
    data = make_data(
        task,
        seed=1,
        row_count=BATCH_SIZE * HEIGHT * WIDTH,
        width=NUM_CLASSES,
        from_logits=input_format.from_logits,
        ignore_index=ignore_index,
    )
    preds, second_preds = (
        reshape_to_images(data.get_tensor(name)).to(input_format.score_dtype)
        for name in ("preds", "second_preds")
    )
    target = reshape_to_images(data.get_tensor("target"))
    groups = torch.arange(BATCH_SIZE) % NUM_GROUPS
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(target.shape, generator=generator) < 0.8
    sample_weights = torch.arange(BATCH_SIZE) % 4
    weights = {None: None, "mask": mask, "per_sample": sample_weights}[input_format.weights]
    if input_format.from_logits and task == "multiclass":
        preds[:, 0][target != 0] = -math.inf  # Mask class 0 where it is not the target.

    with use_kernel("reference"):
        float64_weights = None if weights is None else weights.double()
        expected = AllMetrics(data).update(
            preds.double(), second_preds.double(), target, float64_weights, groups
        )

    # The scores of ignored rows must not affect the result.
    if ignore_index is not None:
        is_ignored = target == ignore_index
        preds = preds.masked_fill(
            is_ignored[:, None] if task == "multiclass" else is_ignored, math.nan
        )
    if input_format.one_hot:
        one_hot = (target[:, None] == torch.arange(NUM_CLASSES).view(1, -1, 1, 1)).long()
        # An ignored row keeps `ignore_index` in all its entries.
        target = one_hot.where(target[:, None] < NUM_CLASSES, target[:, None]).where(
            target[:, None] >= 0, target[:, None]
        )

    def convert_input(tensor, dtype=None):
        """Return `tensor` in `dtype`, on `device`, in the format's layout and container."""
        if tensor is None:
            return None
        tensor = tensor.to(device)
        if tensor.ndim > 1:
            tensor = LAYOUTS[input_format.layout](tensor, tensor.ndim == 4)
        if input_format.container == "sparse" and dtype == torch.uint16:
            dtype = torch.int32  # torch has no sparse uint16 tensors.
        return CONTAINERS[input_format.container](tensor.to(dtype))

    batch = (
        convert_input(preds),
        convert_input(second_preds),
        convert_input(target, input_format.target_dtype),
        convert_input(weights),
        convert_input(groups),
    )
    AllMetrics(data.to(device)).update(*batch).assert_equals(expected)


@pytest.mark.quick_sample(3)
@pytest.mark.compiled_sample(triton=(0, 1))
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_squeezed_rows_empty_batches_and_reused_buffers_match_single_batch(task, device):
    data = make_data(task, row_count=20, from_logits=True, dtype=np.float32).to(device)
    single_batch, row_by_row = (
        AllMetrics(data).update(*get_update_arguments(data)),
        AllMetrics(data),
    )
    row_by_row.update(*get_update_arguments(data[:0]))
    # One tensor per argument, without a batch axis, which is overwritten for every row.
    input_buffers = [
        None if tensor is None else tensor[0].clone() for tensor in get_update_arguments(data)
    ]
    for row_index in range(len(data)):
        for buffer, source in zip(input_buffers, get_update_arguments(data), strict=True):
            if buffer is not None:
                buffer.copy_(source[row_index])
        row_by_row.update(*input_buffers)
    # This would corrupt a metric that kept a reference to `preds`.
    input_buffers[0].fill_(math.nan)
    row_by_row.update([], [], [], None, [])
    row_by_row.assert_equals(single_batch)


@pytest.mark.quick_sample(6)
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("task", TASKS)
def test_integer_weight_equals_repeated_rows(task):
    data = make_data(task, row_count=30, weight_type="integer")
    repeated_data = replace(data[np.repeat(np.arange(len(data)), data.weights)], weights=None)
    weighted_metrics, repeated_metrics = (
        AllMetrics(data_set).update(*get_update_arguments(data_set))
        for data_set in (data, repeated_data)
    )
    for all_metrics in (weighted_metrics, repeated_metrics):
        for name in [name for name in all_metrics.collection if re.search("samplewise|Dice", name)]:
            # Per-sample metrics count each copy of a row as another sample, unlike a weight.
            del all_metrics.collection[name]
    weighted_metrics.assert_equals(repeated_metrics)


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_autocast_and_default_dtype_do_not_affect_results(task):
    data = make_data(task, from_logits=True, dtype=np.float32)
    expected = AllMetrics(data).update(*get_update_arguments(data))
    batch = get_update_arguments(data)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            autocast_metrics = AllMetrics(data).update(*batch)
            values = autocast_metrics.compute()
    finally:
        torch.set_default_dtype(torch.float32)
    # Compare the values that were computed under autocast, instead of computing them again.
    autocast_metrics.compute = lambda: values
    autocast_metrics.assert_equals(expected)

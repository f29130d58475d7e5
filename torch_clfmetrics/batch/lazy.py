"""Logits that are computed from hidden states and a linear layer, one chunk of rows at a time."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from torch_clfmetrics.base.arguments import validate_float

# On the CPU, a matrix multiplication with few rows is about 25% faster if it is split into tiles of
# this many classes.
_CLASSES_PER_TILE = 512
# The row stride of the logits' buffer is the smallest multiple of this many elements that exceeds
# the class count. That aligns each row and, if the class count is a power of two, avoids cache
# conflicts between rows.
_ROW_ALIGNMENT = 32
# The range of `softcap`. Within it, `softcap` and its reciprocal are finite and nonzero in float32.
_SOFTCAP_BOUNDS = (1e-30, 1e30)
# The instances that were created with gradients enabled, whose weights an optimizer may change.
_TRAINING_INSTANCES: WeakSet["LazyLogits"] = WeakSet()


class LazyLogits:
    """`preds` that represent `hidden @ weight.T + bias`, and are never materialized in full.

    A metric computes only the rows that it does not ignore. It reads the tensors during `update`,
    and does not copy them. Indexing works as on a tensor of logits, as in `logits[:, :-1]` or
    `logits[..., :vocabulary_size]`.

    Args:
        hidden: (..., width), the input of the last linear layer. `width` is the hidden size.
        weight: (classes, width), as in `torch.nn.Linear`.
        bias: (classes,).
        softcap: If given, the logits are `softcap * tanh(logits / softcap)`.

    >>> from torch_clfmetrics import Accuracy
    >>> hidden, weight = torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.eye(3, 2)
    >>> Accuracy("multiclass", num_classes=3)(LazyLogits(hidden, weight), [0, 2])
    tensor(0.5000, dtype=torch.float64)
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        softcap: float | None = None,
    ) -> None:
        _validate_tensors(hidden, weight, bias)
        self.hidden, self.weight = hidden.detach(), weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.softcap = (
            None if softcap is None else validate_float("softcap", softcap, *_SOFTCAP_BOUNDS)
        )
        self.dtype = torch.promote_types(hidden.dtype, weight.dtype)
        """The dtype of the layer's output. It is set here, as autocast may end before `update`."""
        device_type = hidden.device.type
        is_autocast_available = torch.amp.is_autocast_available(device_type)
        is_autocast_enabled = is_autocast_available and torch.is_autocast_enabled(device_type)
        if is_autocast_enabled and self.dtype != torch.float64:
            self.dtype = torch.get_autocast_dtype(device_type)
        if torch.is_grad_enabled():
            _TRAINING_INSTANCES.add(self)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], len(self.weight)))

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, index: Any) -> "LazyLogits":
        # The part of `index` for the last axis selects rows of `weight` and elements of `bias`.
        # The other parts apply to `hidden`.
        parts = index if isinstance(index, tuple) else (index,)
        indexed_axis_count = sum(map(_count_indexed_axes, parts))
        spans_all_axes = indexed_axis_count == self.ndim or any(part is ... for part in parts)
        row_index, class_index = parts, slice(None)
        if spans_all_axes and parts[-1] is not ...:
            row_index, class_index = parts[:-1], parts[-1]
        elif not spans_all_axes:
            row_index = (*parts, ...)
        if not isinstance(class_index, slice) and getattr(class_index, "ndim", 0) != 1:
            raise IndexError(
                "The classes of LazyLogits take a slice or a 1-D tensor of indices, but got "
                f"{class_index!r:.80}."
            )
        result = copy(self)
        result.hidden = self.hidden[(*row_index, slice(None))]
        result.weight = self.weight[class_index]
        result.bias = None if self.bias is None else self.bias[class_index]
        if self in _TRAINING_INSTANCES:
            _TRAINING_INSTANCES.add(result)
        return result

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def materialize(self) -> Tensor:
        """Compute all logits.

        Returns:
            A tensor of shape (..., classes).
        """
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        return next(self.compute_chunks(iter([hidden]), len(hidden))).contiguous().view(self.shape)

    def reshape_hidden(self, row_shape: Sequence[int]) -> Tensor:
        """Return the hidden states in the shape (*row_shape, width)."""
        return self.hidden.reshape(*row_shape, self.hidden.shape[-1])

    def compute_chunks(self, chunks: Iterator[Tensor], max_rows: int) -> Iterator[Tensor]:
        """Compute the logits of each chunk of hidden states.

        Args:
            chunks: Tensors of shape (rows, width).
            max_rows: The row count of the largest chunk.

        Yields:
            Logits of shape (rows, classes). All share one buffer, so each overwrites the previous.
        """
        weight = self.weight.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        class_count = len(weight)
        row_stride = (class_count // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
        buffer = weight.new_empty((max_rows, row_stride))
        tile_size = _CLASSES_PER_TILE if weight.is_cpu else class_count
        for chunk in chunks:
            hidden, logits = chunk.to(self.dtype), buffer[: len(chunk), :class_count]
            for start in range(0, class_count, tile_size):
                tile = slice(start, start + tile_size)
                if bias is None:
                    torch.mm(hidden, weight[tile].T, out=logits[:, tile])
                else:
                    torch.addmm(bias[tile], hidden, weight[tile].T, out=logits[:, tile])
            if self.softcap is not None:
                logits.div_(self.softcap).tanh_().mul_(self.softcap)
            yield logits


def snapshot_training_weights() -> None:
    """Give each `LazyLogits` that was created with gradients enabled its own `weight` and `bias`.

    Call this before the optimizer step, so that the logits remain those of the forward pass.
    """
    for logits in list(_TRAINING_INSTANCES):
        logits.weight = logits.weight.to(logits.dtype, copy=True)
        logits.bias = None if logits.bias is None else logits.bias.clone()
    _TRAINING_INSTANCES.clear()


def _count_indexed_axes(part: Any) -> int:
    """Return the number of axes that `part`, one element of an index tuple, selects from."""
    if part is None or part is ...:
        return 0
    return int(part.ndim) if getattr(part, "dtype", None) == torch.bool else 1


def _validate_tensors(hidden: Any, weight: Any, bias: Any) -> None:
    tensors = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, value in tensors.items():
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise TypeError(
                f"`{name}` must be a floating-point tensor, but got {value!r:.80}. For a linear "
                "layer, pass `LazyLogits(hidden, head.weight, head.bias)`."
            )
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"`{name}` must be a plain tensor, but got a {type(value).__name__}. "
                "Gather or dequantize it once per evaluation, or pass the layer's output."
            )
        if value.device != hidden.device:
            raise ValueError(
                f"`{name}` must be on {hidden.device}, as `hidden` is, but is on {value.device}."
            )
    shapes_match = hidden.ndim >= 2 and weight.ndim == 2 and weight.shape[1] == hidden.shape[-1]
    if not shapes_match or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(f"`{name}` {tuple(value.shape)}" for name, value in tensors.items())
        raise ValueError(
            "LazyLogits takes `hidden` (B, ..., width), `weight` (classes, width) and `bias` "
            f"(classes,), but got {shapes}."
        )

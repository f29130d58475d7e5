"""Logits that are reduced to a few numbers per row, as `kernels.reference.summaries` defines.

If the classes of a `DTensor` are sharded, the ranks exchange these summaries instead of the logits.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class SummarizedLogits:
    """Per-row summaries that replace `preds`. Like the logits, they can be indexed by sample."""

    summaries: Tensor
    """Shape (*row_shape, fields), where `row_shape` is the logits' shape without the class axis.

    The fields are those of `kernels.reference.summaries.LogitSummary`, as its `pack` returns them.
    """
    class_axis: int
    """The class axis of the original logits."""
    num_classes: int

    def __len__(self) -> int:
        return len(self.summaries)

    def __getitem__(self, sample_index: Any) -> "SummarizedLogits":
        return replace(self, summaries=self.summaries[sample_index])

    @property
    def ndim(self) -> int:
        return self.summaries.ndim

    def to_placeholder(self) -> Tensor:
        """Return a placeholder tensor in the shape of the original logits."""
        shape = (*self.summaries.shape[:-1], self.num_classes)
        return create_placeholder(shape, self.summaries.device).movedim(-1, self.class_axis)


def create_placeholder(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a float32 tensor with zero strides, for code that reads only the shape of scores."""
    return torch.empty((), dtype=torch.float32, device=device).expand(shape)

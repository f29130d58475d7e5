"""Mask the padding of a `DistributedSampler`.

*Padding* is the duplicate samples that the sampler adds so that all ranks have equally many.
"""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.compat.lightning import loops
from torch_clfmetrics.distributed.padding_filter import compute_padding_mask


def real_rows(module: Any, target: Sized, batch_idx: int) -> Tensor:
    """Compute the mask of the current step's rows that are not sampler padding.

    This package's metrics exclude padding themselves. Use the mask for a loss or another metric.

    Args:
        module: The `LightningModule` whose step is running.
        target: The step's targets. The first axis has one row per sample of the batch, or equally
            many consecutive rows per sample, as after `flatten(0, 1)`.
        batch_idx: The index of the batch, which Lightning passes to the step.

    Returns:
        A bool tensor of shape (len(target),), which is False for padding.
    """
    if module.trainer.world_size == 1:
        return torch.ones(len(target), dtype=torch.bool, device=module.device)
    # If the call stack does not provide the current batches, identify them by `batch_idx` alone.
    batches = loops.get_current_batches() or loops.split_batch(module.trainer, (), batch_idx)
    return ~compute_padding_mask(batches, target).to(module.device)

"""Report the flags of an evaluation loop's `PaddingFilter` on every rank.

A distributed sampler pads its shards with duplicate samples, which the filter excludes. Its
flags record, for example, that a rank could not identify those duplicates.
"""

import numpy as np
import torch
from torch.nn import Module

from torch_clfmetrics.base.ranks import is_distributed
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks
from torch_clfmetrics.distributed.padding_filter import PaddingFilter, raise_on_unidentified_padding
from torch_clfmetrics.metrics.base import ClassificationMetric


def submit_padding_flags(
    padding_filter: PaddingFilter, metrics: Module, device: torch.device
) -> None:
    """Share the flags of `padding_filter` among the ranks, so that all ranks raise together.

    The flags are sent with the next reduction of `metrics` over the ranks. If none of this
    library's metrics in `metrics` is synchronized, the flags are all-gathered and checked now.

    Args:
        padding_filter: The filter that selected the rows for the updates of `metrics`.
        metrics: A metric or a collection, of any library.
        device: This rank's device.
    """
    synced_metrics = [
        metric
        for metric in metrics.modules()
        if isinstance(metric, ClassificationMetric) and metric._get_ranks() is not None
    ]
    for metric in synced_metrics:
        metric._state.coordinator.padding_filter.merge(padding_filter)
    if not synced_metrics and is_distributed():
        flags_by_rank = ProcessGroupRanks(device).all_gather(np.array([int(padding_filter.flags)]))
        raise_on_unidentified_padding(flags_by_rank.flatten().tolist(), has_equal_rows=False)

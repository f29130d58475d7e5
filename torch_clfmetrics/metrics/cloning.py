"""Create the copies of a user's metrics that an evaluation loop keeps."""

from copy import deepcopy
from typing import Any

from torchmetrics import Metric

from torch_clfmetrics.distributed.collectives import gather_ragged
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.collection import MetricCollection
from torch_clfmetrics.metrics.overrides import get_update_parameters


def clone_empty(metrics: Any) -> Any:
    """Copy `metrics`, and reset the state of the copy.

    Args:
        metrics: A metric, a collection, or a list or dict of them, from any library.

    Returns:
        A `ClassificationMetric` or a `MetricCollection`.
    """
    clone = deepcopy(metrics)
    if not isinstance(clone, ClassificationMetric | MetricCollection):
        clone = MetricCollection(clone)
    elif all(parameter.name != "target" for parameter in get_update_parameters(clone)):
        # Callers pass `target` by keyword, which this `update` does not accept. A collection
        # accepts that keyword, and passes `target` to its members by position.
        clone = MetricCollection(clone)
    clone.reset()
    for module in clone.modules():
        # Removing sampler padding can leave a rank without rows, which aborts torchmetrics' gather.
        # `gather_ragged` supports such ranks.
        if isinstance(module, Metric) and not isinstance(module, ClassificationMetric):
            module.dist_sync_fn = module.dist_sync_fn or gather_ragged
    return clone

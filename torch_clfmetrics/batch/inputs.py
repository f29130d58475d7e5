"""The arguments of one `update`, before any conversion."""

from functools import partial
from typing import Any, NamedTuple


class BatchInputs(NamedTuple):
    """One model's batch as the caller passed it. Each field may be a tensor, an array or a list.

    A metric that compares two models takes one `BatchInputs` per model, with the same `target`.
    """

    preds: Any
    """Scores or predicted labels. They may also be `LazyLogits` or a `DTensor`."""
    target: Any
    """Labels, soft targets or a reference model's scores."""
    sample_weight: Any = None
    """One weight per sample or per target."""
    groups: Any = None
    """One group per sample or per row or, from `metrics.compare.Compare`, the model's index."""
    clusters: Any = None
    """One integer cluster id per sample or per row."""


create_batch_inputs = partial(tuple.__new__, BatchInputs)
"""Create a `BatchInputs` from a tuple of all its fields, in half the time of its constructor."""

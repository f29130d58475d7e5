"""Flatten results to one number per key, which loggers, JSON and data frames accept."""

from collections.abc import Mapping
from typing import Any

import torchmetrics

from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.compat.lightning.log_keys import (
    collect_unique_keys,
    explain_unlogged_metric,
    iterate_scalars,
)
from torch_clfmetrics.compat.torchmetrics.collection import MetricOrCollection


def as_numbers(metrics: MetricOrCollection, values: Any = None) -> dict[str, float]:
    """Flatten the values of `metrics` to a dict of floats.

    A per-class value gives the keys `<key>/<class>`, and a per-class value with named fields gives
    `<key>/<class>/<field>`. A single metric's key is its class name. Matrices, curves and values
    per sample are omitted, with a warning.

    Args:
        metrics: A metric or a collection, of this library or of torchmetrics.
        values: A result of its `compute` or `forward`. By default `compute` is called, which every
            rank must then do.

    Returns:
        The floats, under the keys that `torch_clfmetrics.lightning.Evaluator` logs, without their
        stage prefix.

    >>> from torch_clfmetrics import F1Score, MetricCollection, Recall
    >>> task = {"task": "multiclass", "num_classes": 2}
    >>> members = {"f1": F1Score(**task, average="micro"), "recall": Recall(**task, average=None)}
    >>> metrics = MetricCollection(members, class_names=["cat", "dog"])
    >>> metrics.update([0, 0, 0, 1], [0, 0, 1, 1])
    >>> as_numbers(metrics)
    {'f1': 0.75, 'recall/cat': 1.0, 'recall/dog': 0.5}
    """
    if not isinstance(metrics, MetricOrCollection):
        raise TypeError(
            "`metrics` must be the metric or collection itself, which knows the names of its "
            f"entries, but got {metrics!r:.100}. Pass its results as `values`."
        )
    members = get_members_by_key(metrics)
    key_number_pairs: list[tuple[str, float]] = []
    for key, value in get_values_by_key(metrics, values).items():
        entries = [
            (name, float(number)) for name, number in iterate_scalars(key, members.get(key), value)
        ]
        if not entries and (
            warning_message := explain_unlogged_metric(key, members.get(key), value)
        ):
            warn(warning_message)
        key_number_pairs += entries
    return collect_unique_keys(key_number_pairs)


def get_members_by_key(metrics: Any) -> dict[str, Any]:
    """Return a collection's members by key, or a single metric under its class name."""
    if isinstance(metrics, torchmetrics.MetricCollection):
        return dict(metrics.items())
    return {type(metrics).__name__: metrics}


def get_values_by_key(metrics: Any, values: Any = None) -> Mapping[str, Any]:
    """Return `values`, by default those of `compute`, under the keys of `get_members_by_key`."""
    values = metrics.compute() if values is None else values
    if isinstance(values, Mapping):
        return values
    if isinstance(metrics, torchmetrics.MetricCollection):
        raise TypeError(f"The `values` of a collection are a dict, but got {values!r:.100}.")
    return {type(metrics).__name__: values}

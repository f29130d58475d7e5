"""Metrics that are derived from others, by arithmetic or by a wrapper that only reads values.

A derived metric is a tree whose leaves hold the state. torchmetrics updates a leaf once for each
of its occurrences. Here each distinct leaf is updated once, and the tree is evaluated afterwards.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from operator import getitem
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import ClasswiseWrapper, MinMaxMetric

from torch_clfmetrics.compat.lightning.log_calls import validate_log_call
from torch_clfmetrics.compat.torch import construct_outside_compiler
from torch_clfmetrics.formulas.points import OperatingPoint

_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_REFLECTABLE_OPERATORS = (*_ARITHMETIC_OPERATORS, "and", "or", "xor")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "abs", "inv", "neg", "pos")


def add_arithmetic[MetricType: type](cls: MetricType) -> MetricType:
    """Make the operators of the metric class `cls` return a `Composition`."""
    # A reflected operator, such as `__radd__`, has the metric as its right operand.
    reflected_names = (f"r{name}" for name in _REFLECTABLE_OPERATORS)
    for name in (*_REFLECTABLE_OPERATORS, *reflected_names, *_OTHER_OPERATORS):
        setattr(cls, f"__{name}__", _wrap_operator(getattr(Metric, f"__{name}__")))
    cls.__getitem__ = _select_index  # type: ignore[index]
    return cls


def _wrap_operator(operator: Callable[..., CompositionalMetric]) -> Callable[..., "Composition"]:
    """Make an `operator` method of `torchmetrics.Metric` return a `Composition`."""

    @wraps(operator)
    def create_composition(*operands: Any) -> "Composition":
        result = operator(*operands)
        return Composition(result.op, result.metric_a, result.metric_b)

    return create_composition


def _select_index(metric: Metric, index: Any) -> "Composition":
    return Composition(getitem, metric, index)


@add_arithmetic
class Composition(CompositionalMetric):
    """The result of arithmetic on metrics. An `OperatingPoint` operand contributes its `value`."""

    @construct_outside_compiler
    def __init__(self, operator: Callable[..., Any], metric_a: Any, metric_b: Any) -> None:
        super().__init__(operator, metric_a, metric_b)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for leaf in self._get_distinct_leaves():
            leaf.update(*args, **leaf._filter_kwargs(**kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaf_values = {
            id(leaf): leaf(*args, **leaf._filter_kwargs(**kwargs))
            for leaf in self._get_distinct_leaves()
        }
        return evaluate_derived_batch(self, leaf_values)

    def compute(self) -> Any:
        leaf_values = {id(leaf): leaf.compute() for leaf in self._get_distinct_leaves()}
        return _evaluate_tree(self, leaf_values)

    def _get_distinct_leaves(self) -> list[Metric]:
        return list({id(leaf): leaf for _, leaf in iterate_leaves("", self)}.values())

    @property
    def _forward_cache(self) -> Any:
        """The last batch's value, which Lightning reads on every `self.log`."""
        for leaf in self._get_distinct_leaves():
            if "_log_history" in vars(leaf):
                validate_log_call(self, vars(leaf)["_log_history"], sys._getframe(1))
        return self._batch_value

    @_forward_cache.setter
    def _forward_cache(self, value: Any) -> None:
        self._batch_value = value


# For each type of derived metric, the attributes that hold its operands. The types are matched
# exactly, because a subclass may override `update`.
_OPERAND_NAMES: dict[type, tuple[str, ...]] = {
    Composition: ("metric_a", "metric_b"),
    CompositionalMetric: ("metric_a", "metric_b"),
    ClasswiseWrapper: ("metric",),
    MinMaxMetric: ("_base_metric",),
}


def is_derived(metric: Metric) -> bool:
    return type(metric) in _OPERAND_NAMES


def iterate_leaves(path: str, metric: Metric) -> Iterator[tuple[str, Metric]]:
    """Yield each occurrence of a leaf in `metric`, with its submodule path below `path`.

    If `metric` is not derived, the only leaf is `metric` itself.
    """
    if not is_derived(metric):
        yield path, metric
        return
    for name in _OPERAND_NAMES[type(metric)]:
        if isinstance(operand := getattr(metric, name), Metric):
            yield from iterate_leaves(f"{path}.{name}", operand)


def evaluate_derived_batch(metric: Metric, leaf_values: Mapping[int, Any]) -> Any:
    """Return the batch's value of a derived `metric`, and cache it for Lightning's `self.log`.

    `leaf_values` maps the `id` of each leaf to the result of that leaf's `forward`.
    """
    metric._forward_cache = value = _evaluate_tree(metric, leaf_values)
    return value


def get_result_keys(metric: Any) -> list[str]:
    """Return the keys of the dict that a derived `metric` computes, or else an empty list."""
    if type(metric) is MinMaxMetric:
        return ["raw", "max", "min"]
    if type(metric) is not ClasswiseWrapper:
        return []
    wrapped = metric.metric
    if hasattr(type(wrapped), "_get_entry_names"):  # The wrapped metric is from this library.
        class_count = len(wrapped._get_entry_names())  # type: ignore[operator]
    else:
        count_attributes = (getattr(wrapped, name, None) for name in ("num_classes", "num_labels"))
        class_count = next(filter(None, count_attributes), len(metric.labels or ()))
    # `_convert_output` converts a vector to a dict. The values of that vector are placeholders.
    return list(metric._convert_output(torch.arange(class_count, device="cpu")))


def _evaluate_tree(metric: Any, leaf_values: Mapping[int, Any]) -> Any:
    """Evaluate a derived metric, a leaf or a constant. `leaf_values` is keyed by a leaf's `id`."""
    if not is_derived(metric):
        return leaf_values[id(metric)] if isinstance(metric, Metric) else metric
    operands = (getattr(metric, name) for name in _OPERAND_NAMES[type(metric)])
    values = [_evaluate_tree(operand, leaf_values) for operand in operands]
    if isinstance(metric, ClasswiseWrapper):
        return metric._convert_output(values[0])
    if isinstance(metric, MinMaxMetric):
        (value,) = values
        metric.max_val = torch.fmax(metric.max_val.to(value), value)
        metric.min_val = torch.fmin(metric.min_val.to(value), value)
        return {"raw": value, "max": metric.max_val, "min": metric.min_val}
    if metric.op is getitem:
        return getitem(*values)
    numbers = (value.value if isinstance(value, OperatingPoint) else value for value in values)
    # The second operand of a unary operator is None.
    return metric.op(*(number for number in numbers if number is not None))

"""Averaging over classes, and the handling of 0/0, for every metric that is defined per class."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import convert_to_list, validate_choice, validate_integer
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.statistics.counts import Counts

ClassAverage = Literal["macro", "micro", "weighted", "none"]
"""The choices of `average` that combine classes, or "none" for one value per class."""
Average = Literal[ClassAverage, "samples"]
"""A `ClassAverage`, or "samples" for the mean of each multilabel row's score over its labels."""
CLASS_AVERAGES = (*get_args(ClassAverage), None)


class Ratio(NamedTuple):
    """A score's numerator and denominator, so that `Averaging` handles 0/0 for all formulas."""

    numerator: Array
    denominator: Array


@dataclass(frozen=True)
class Averaging:
    """How per-class values, on the last axis, are reduced to a metric's result."""

    task: Task
    average: Average
    classes: tuple[int, ...] | None = None
    """The classes that the user selected. Each is averaged even if no row has that class."""
    zero_division: float = 0.0
    """The value of a ratio that is 0/0."""

    @classmethod
    def from_arguments(
        cls,
        task: Task,
        average: Average | None,
        classes: Sequence[int] | None,
        zero_division: float = 0.0,
    ) -> "Averaging":
        """Validate the arguments of a metric's constructor, and return their `Averaging`."""
        average = validate_choice("average", average, (*get_args(Average), None)) or "none"
        if zero_division == zero_division:  # NaN is valid, but compares unequal to every choice.
            validate_choice("zero_division", zero_division, (0, 1, math.nan))
        selected_classes = None
        if classes is not None:
            task.require_kind("`classes`", "multiclass", "multilabel")
            selected_classes = tuple(
                validate_integer("classes", index, 0, task.width - 1)
                for index in convert_to_list("classes", classes)
            )
            if not 0 < len(selected_classes) == len(set(selected_classes)):
                raise ValueError(
                    f"`classes` must list one or more classes, each once, but got {classes!r}."
                )
            if (
                task.is_multiclass
                and average != "none"
                and selected_classes == (task.ignore_index,)
            ):
                raise ValueError(
                    "`classes` must include a class other than `ignore_index`, which is not "
                    f"averaged, but names only the `ignore_index` {task.ignore_index}."
                )
        if task.kind == "binary" and average == "samples":
            raise ValueError(
                '`average="samples"` scores each multilabel row over its labels, so `task` must '
                'be "multilabel", but got "binary". For the mean over images or sequences, count '
                'metrics take `multidim_average="mean"`.'
            )
        # The binary task has one score per row, so its micro average is the value of class 1.
        if task.kind == "binary":
            average = "micro"
        elif average == "samples":
            task.require_kind('`average="samples"`', "multilabel")
        return cls(task, average, selected_classes, float(zero_division))

    @property
    def output(self) -> OutputType:
        """The type of the result: one value per class, or a scalar."""
        return OutputType.VECTOR if self.average == "none" else OutputType.SCALAR

    @property
    def selected_classes(self) -> Sequence[int]:
        """The classes of an unaveraged result, in the order of its entries."""
        return self.classes or range(self.task.width)

    @property
    def combines_classes(self) -> bool:
        """Whether the result combines the counts of several classes or labels."""
        return self.average not in ("none", "samples") and len(self.selected_classes) > 1

    @property
    def combines_labels(self) -> bool:
        """Whether the result combines the counts of several labels of a multilabel task."""
        return self.combines_classes and self.task.kind == "multilabel"

    def select_classes(self, values: Array) -> Array:
        """Return the `values` of the classes that contribute to the result."""
        return (
            values
            if self._class_indices is None
            else values[..., xp.convert_constant_like(self._class_indices, values)]
        )

    def average_classes(self, values: Array, support: Array) -> Array:
        """Select the contributing classes of `values`, and average them.

        Args:
            values: The (..., classes) values of all classes.
            support: Each class's TP + FN, which is its weight in a "weighted" mean.
        """
        weights = self.select_classes(support) if self.average == "weighted" else None
        return self.average_selected_classes(self.select_classes(values), weights)

    def average_selected_classes(self, values: Array, support: Array) -> Array:
        """Return the macro or weighted mean over the last axis, or `values` for "none".

        `values` and `support` hold only the selected classes. A mean skips NaN values.
        """
        if self.average == "none":
            return values
        unweighted_mean = xp.nanmean(values)
        if self.average != "weighted":
            return unweighted_mean
        weights = xp.where(values == values, support, 0)
        total_weight = weights.sum(-1)
        # If the total support is 0, scikit-learn uses the unweighted mean.
        return xp.where(
            total_weight > 0, xp.nansum(values * weights) / total_weight, unweighted_mean
        )

    def sum_classes(self, values: Array) -> Array:
        """Sum `values` over the classes that contribute to a micro average."""
        return self.select_classes(values).sum(-1)

    def pool_counts(self, counts: Counts) -> Counts:
        """Return the counts of a micro average, as those of a single label."""
        return counts.map(lambda count: self.sum_classes(count)[..., None])

    def get_defined_mask(self, counts: Counts) -> Array:
        """Return a mask of the classes for which the score is defined.

        A class needs at least one included row. In a multiclass average without `classes`, it must
        also occur as a target or a prediction.
        """
        return self._count_defining_rows(counts) > 0

    def compute_ratio(self, formula: Callable[[Counts], Ratio], counts: Counts) -> Array:
        """Compute a ratio of counts under this averaging.

        Args:
            formula: Maps counts to each class's ratio. The numerator and denominator must be linear
                in the counts, so that summing them over classes is the same as pooling the counts.
            counts: The counts, with classes on the last axis.

        Returns:
            The averaged or per-class values, which are NaN if there are no rows.
        """
        numerator, denominator = formula(counts)
        if self.zero_division == 0 and (self.average == "macro" or self.task.kind == "binary"):
            # A fast path for the default settings. A denominator of 0 is replaced with 1, which
            # turns 0/0 into 0 without a `where`.
            is_defined = self.get_defined_mask(counts)
            return self.sum_classes(
                numerator * is_defined / (denominator + (denominator == 0))
            ) / self.sum_classes(is_defined)
        if self.average == "micro":
            value = self.divide(self.sum_classes(numerator), self.sum_classes(denominator))
            return xp.where(counts.total.any(-1), value, math.nan)
        values = xp.where(
            self.get_defined_mask(counts), self.divide(numerator, denominator), math.nan
        )
        return self.average_classes(values, counts.support)

    def compute_row_ratio(self, formula: Callable[[Counts], Ratio], counts: Counts) -> Array:
        """Compute a ratio of the counts over one row's labels, for `average="samples"`."""
        return self.divide(*formula(counts))

    def divide(self, numerator: Array, denominator: Array) -> Array:
        """Return `numerator` / `denominator`, with `zero_division` as the value of 0/0."""
        return xp.fill_nan(numerator / denominator, self.zero_division)

    @cached_property
    def _class_indices(self) -> torch.Tensor | None:
        """The indices of the classes that contribute to the result, or None if all do."""
        task = self.task
        ignored_class = task.ignore_index if task.is_multiclass and self.average != "none" else None
        if self.classes is None and not (
            ignored_class is not None and 0 <= ignored_class < task.width
        ):
            return None
        classes = np.arange(task.width) if self.classes is None else np.array(self.classes)
        return torch.from_numpy(
            classes if ignored_class is None else classes[classes != ignored_class]
        )

    def _count_defining_rows(self, counts: Counts) -> Array:
        """Return, per class, a weighted row count that is positive if its score is defined."""
        if not self.task.is_multiclass:
            return counts.total
        if self.classes is None and self.average != "none":
            return counts.support + counts.fp
        return xp.broadcast_to(counts.total, counts.tp.shape)

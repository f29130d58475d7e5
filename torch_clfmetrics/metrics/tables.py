"""Metrics whose value is a table of counts: the confusion matrix, and the per-class counts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Unpack

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Averaging, ClassAverage
from torch_clfmetrics.metrics.count_family import CountMetric, CountOptions
from torch_clfmetrics.metrics.samplewise import apply_score, track_samples
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts


class ConfusionMatrix(CountMetric):
    """The matrix of counts, indexed by true class and then by predicted class.

    A multilabel task has one 2 x 2 matrix per label.

    Args:
        normalize: Divide each count by the total of its true class ("true"), of its predicted class
            ("pred"), or of the whole matrix ("all").

    >>> ConfusionMatrix("binary")([0.9, 0.2, 0.4, 0.1], [1, 0, 1, 0])
    tensor([[2, 0],
            [1, 1]])
    """

    _output = OutputType.TABLE
    _logging_advice = "`StatScores(average=None)`"

    def __init__(
        self,
        task: TaskName,
        *,
        normalize: Literal["true", "pred", "all", "none"] | None = None,
        **options: Unpack[CountOptions],
    ) -> None:
        super().__init__(task, **options)
        self.normalize = validate_choice(
            "normalize", normalize, ("true", "pred", "all", "none", None)
        )
        self.track(self._counts.to_confusion() if self.task.is_multiclass else self._counts)

    def evaluate(self, view: StateView) -> Array:
        table = view[self._statistics[0]]
        matrix = (
            formulas.to_binary_confusion_matrices(table) if isinstance(table, Counts) else table
        )
        if self.task.kind == "binary":
            matrix = matrix[0]
        if self.normalize is not None and self.normalize != "none":
            return formulas.normalize_confusion_matrix(matrix, self.normalize)
        return xp.long(matrix) if self._has_integer_counts(view) else matrix

    def _describe_value(self) -> Description:
        class_count = 2 if self.task.kind == "binary" else self.task.width
        names = self.class_names or list(map(str, range(class_count)))
        # A multilabel value has shape (labels, 2, 2). Its plot reads only the label names.
        axes = [names] * (3 if self.task.kind == "multilabel" else 2)
        return replace(super()._describe_value(), axes=axes, confusion=True)


class StatScores(CountMetric):
    """The counts tp, fp, tn, fn and support, on the last axis.

    Args:
        average: None gives each class's counts, "micro" their sum, and "macro" and "weighted"
            their mean.
        classes: The classes or labels to include in the result.
        multidim_average: "samplewise" gives one result per sample, on a new first axis.

    >>> StatScores("binary")([0.9, 0.2, 0.4, 0.1], [1, 0, 1, 0])
    tensor([1, 0, 2, 1, 2])
    """

    _field_names = ("tp", "fp", "tn", "fn", "support")
    _is_named_tuple = False
    _averaging: Averaging

    def __init__(
        self,
        task: TaskName,
        *,
        average: ClassAverage | None = "macro",
        classes: Sequence[int] | None = None,
        multidim_average: Literal["global", "samplewise"] = "global",
        **options: Unpack[CountOptions],
    ) -> None:
        super().__init__(task, **options)
        validate_choice("average", average, CLASS_AVERAGES)
        self._averaging = Averaging.from_arguments(self.task, average, classes)
        self._output = OutputType.TABLE if self._averaging.average == "none" else OutputType.VECTOR
        track_samples(self, multidim_average, self._counts)

    def evaluate(self, view: StateView) -> Array:
        table = apply_score(self, view, self._average_counts)
        is_integer = self._averaging.average in ("micro", "none") and self._has_integer_counts(view)
        return xp.long(table) if is_integer else table

    def _average_counts(self, counts: Counts) -> Array:
        """Return the counts in shape (..., 5), or (..., classes, 5) for `average=None`."""
        table, averaging = counts.stack_counts(), self._averaging
        if averaging.average == "micro":
            table = averaging.sum_classes(table)
        elif averaging.average == "none":
            table = averaging.select_classes(table).swapaxes(-1, -2)
        else:
            table = xp.where(averaging.get_defined_mask(counts)[..., None, :], table, math.nan)
            table = averaging.average_classes(table, counts.support[..., None, :])
        return table

"""The base classes of the count metrics with torchmetrics' interface."""

from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import UNKNOWN_CLASS_COUNT, TaskName
from torch_clfmetrics.classification.averaging import DropInAveraging
from torch_clfmetrics.classification.base import DropInMetric
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.formulas.counts import to_binary_confusion_matrices
from torch_clfmetrics.statistics.counts import Counts, Outcomes
from torch_clfmetrics.statistics.per_sample import SampleAccumulators


class DropInCounts(DropInMetric):
    """A count metric with torchmetrics' state attributes, which users' subclasses may read."""

    @property
    def tp(self) -> Tensor:
        """The true positives."""
        return self._final_state()[0]

    @property
    def fp(self) -> Tensor:
        """The false positives."""
        return self._final_state()[1]

    @property
    def tn(self) -> Tensor:
        """The true negatives."""
        return self._final_state()[2]

    @property
    def fn(self) -> Tensor:
        """The false negatives."""
        return self._final_state()[3]

    @property
    def confmat(self) -> Tensor:
        """The confusion matrix, indexed by true and predicted class. Multilabel: one per label.

        Raises:
            TypeError: If this is a multiclass metric that does not accumulate the whole matrix.
        """
        sums = self._get_state_view()[self._statistics[0]]
        if not self.task.is_multiclass:
            sums = to_binary_confusion_matrices(sums)
        elif isinstance(sums, Counts | Outcomes | SampleAccumulators):
            raise TypeError(
                f"{type(self).__name__} has no `confmat`, because it does not accumulate a "
                "confusion matrix. Use `tp`, `fp`, `tn` and `fn`, or MulticlassConfusionMatrix."
            )
        return xp.as_tensor(sums[0] if self.task.kind == "binary" else sums).long()

    def _final_state(self) -> tuple[Tensor, ...]:
        """Return (tp, fp, tn, fn). Subclasses written for torchmetrics call it by this name."""
        sums = self._get_state_view()[self._statistics[0]]
        is_samplewise = isinstance(sums, SampleAccumulators)
        counts = sums.map(self._stack_counts) if is_samplewise else self._stack_counts(sums)
        # `counts` has shape (..., 4, classes). Per-sample binary counts have no class axis in
        # torchmetrics.
        if is_samplewise and self.task.kind == "binary":
            return tuple(xp.as_tensor(counts).long()[..., 0].unbind(-1))
        return tuple(xp.as_tensor(counts).long().unbind(-2))

    def _stack_counts(self, sums: Any) -> Array:
        """Convert the accumulated sums of the tracked statistic to one-vs-rest counts.

        Args:
            sums: `Counts`, a (..., classes, classes) confusion matrix, or `Outcomes`, which holds
                only the numbers of correct and incorrect multiclass rows.

        Returns:
            tp, fp, tn and fn, of shape (..., 4, classes). For `Outcomes` they are summed over the
            classes, and the last axis has length 1.
        """
        if isinstance(sums, Outcomes):
            correct, incorrect = (count[..., None] for count in sums)
            # Each row is a negative for all classes but one. An incorrect row is one false positive
            # and one false negative.
            tn = (self.task.width - 1) * (correct + incorrect) - incorrect
            sums = Counts(tp=correct, fp=incorrect, fn=incorrect, tn=tn)
        elif not isinstance(sums, Counts):
            matrix = torch.as_tensor(sums)
            tp = matrix.diagonal(dim1=-2, dim2=-1)
            sums = Counts(tp, fp=matrix.sum(-2) - tp, fn=matrix.sum(-1) - tp)
        return sums.stack_counts()[..., :4, :]  # Omit the fifth entry, the support.


class DropInAveragedCounts(DropInCounts):
    """A count metric that is averaged over the classes as torchmetrics does."""

    _averaging: Averaging
    _excludes_ignored_class = False
    """Whether the class whose index equals `ignore_index` is excluded from the average."""
    _includes_absent_classes = False
    """Whether a macro average includes the classes that are in neither targets nor predictions."""
    _top_k_requires_support = False
    """Whether `top_k` above 1 limits a macro average to the classes in the targets."""
    _counted_outcome: Any = None
    """Set if the multiclass "micro" average is the fraction of "correct" or of "incorrect" rows.

    That average needs no per-class counts, so `num_classes` may then be None.
    """

    def __init__(self, task: TaskName, **options: Any) -> None:
        if task == "multiclass" and options["num_classes"] is None:
            self._validate_missing_class_count(options)
            options["num_classes"] = UNKNOWN_CLASS_COUNT
        super().__init__(task, **options)
        default_averaging = self._averaging
        self._averaging = DropInAveraging(
            self.task,
            default_averaging.average,
            classes=None,
            zero_division=default_averaging.zero_division,
            excludes_ignored_class=self._excludes_ignored_class,
            includes_absent_classes=self._includes_absent_classes,
            requires_support=self._top_k_requires_support and options.get("top_k", 1) > 1,
        )

    def _compute_score(self, sums: Any) -> Array:
        value = super()._compute_score(sums)  # type: ignore[misc]
        # The totals of correct and incorrect rows are divided without `_averaging`, so 0/0 is NaN.
        bypasses_averaging = isinstance(sums, Outcomes)
        return xp.fill_nan(value, self._averaging.zero_division) if bypasses_averaging else value

    def _validate_missing_class_count(self, options: dict[str, Any]) -> None:
        """Raise `ValueError` unless the constructor's `options` allow `num_classes=None`."""
        if self._counted_outcome is None or options["average"] != "micro" or options["top_k"] != 1:
            raise ValueError(
                '`num_classes` must be an integer, except for the "micro" accuracy, precision, '
                "recall or Hamming distance with `top_k=1`, but got None for "
                f"{type(self).__name__} with average={options['average']!r} and "
                f"top_k={options['top_k']!r}."
            )

"""The counts TP, FP, TN and FN and their ratios, with torchmetrics' interface.

Each public class inherits its task's constructor from one private base class, and its formula from
another. The formula's base class may set these attributes of `DropInAveragedCounts`, to reproduce
torchmetrics' averages over the classes:

- `_top_k_requires_support`: with `top_k` above 1, a macro average includes only the classes that
  occur in the targets.
- `_includes_absent_classes`: a macro average also includes the classes that occur in neither the
  targets nor the predictions.
- `_counted_outcome`: the multiclass "micro" average is the fraction of "correct" or of
  "incorrect" rows, so `num_classes` may be None.
"""

from typing import Any, Unpack

from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import Average, MultidimAverage, RatioOptions
from torch_clfmetrics.classification.count_family import DropInAveragedCounts
from torch_clfmetrics.metrics import accuracy, ratios, tables


class _Accuracy(DropInAveragedCounts, accuracy.Accuracy):
    _top_k_requires_support = True
    _counted_outcome = "correct"


class _HammingDistance(DropInAveragedCounts, accuracy.HammingDistance):
    _counted_outcome = "incorrect"

    def __init__(self, task: TaskName, **options: Any) -> None:
        # torchmetrics computes 1 - accuracy, with an accuracy of 0 for 0/0, so 0/0 gives 1 here.
        super().__init__(task, **{"zero_division": 1} | options)


class _Precision(DropInAveragedCounts, ratios.Precision):
    _top_k_requires_support = True
    _counted_outcome = "correct"


class _Recall(DropInAveragedCounts, ratios.Recall):
    _top_k_requires_support = True
    _counted_outcome = "correct"


class _Specificity(DropInAveragedCounts, ratios.Specificity):
    pass


class _NegativePredictiveValue(DropInAveragedCounts, ratios.NegativePredictiveValue):
    _top_k_requires_support = True


class _StatScores(DropInAveragedCounts, tables.StatScores):
    _includes_absent_classes = True


class _BinaryArguments(DropInAveragedCounts):
    """The constructor that the binary classes share."""

    def __init__(
        self,
        threshold: float = 0.5,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[RatioOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class _MulticlassArguments(DropInAveragedCounts):
    """The constructor that the multiclass classes share."""

    def __init__(
        self,
        num_classes: int | None = None,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[RatioOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            top_k=top_k,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class _MultilabelArguments(DropInAveragedCounts):
    """The constructor that the multilabel classes share."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[RatioOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryAccuracy(_BinaryArguments, _Accuracy):
    """The fraction of correct predictions, for the binary task."""


class MulticlassAccuracy(_MulticlassArguments, _Accuracy):
    """The fraction of correct predictions, for the multiclass task."""


class MultilabelAccuracy(_MultilabelArguments, _Accuracy):
    """The fraction of correct predictions, for the multilabel task."""


class BinaryHammingDistance(_BinaryArguments, _HammingDistance):
    """The fraction of incorrect predictions, for the binary task."""


class MulticlassHammingDistance(_MulticlassArguments, _HammingDistance):
    """The fraction of incorrect predictions, for the multiclass task."""


class MultilabelHammingDistance(_MultilabelArguments, _HammingDistance):
    """The fraction of incorrect predictions, for the multilabel task."""


class BinaryPrecision(_BinaryArguments, _Precision):
    """TP / (TP + FP), for the binary task."""


class MulticlassPrecision(_MulticlassArguments, _Precision):
    """TP / (TP + FP), for the multiclass task."""


class MultilabelPrecision(_MultilabelArguments, _Precision):
    """TP / (TP + FP), for the multilabel task."""


class BinaryRecall(_BinaryArguments, _Recall):
    """TP / (TP + FN), for the binary task."""


class MulticlassRecall(_MulticlassArguments, _Recall):
    """TP / (TP + FN), for the multiclass task."""


class MultilabelRecall(_MultilabelArguments, _Recall):
    """TP / (TP + FN), for the multilabel task."""


class BinarySpecificity(_BinaryArguments, _Specificity):
    """TN / (TN + FP), for the binary task."""


class MulticlassSpecificity(_MulticlassArguments, _Specificity):
    """TN / (TN + FP), for the multiclass task."""


class MultilabelSpecificity(_MultilabelArguments, _Specificity):
    """TN / (TN + FP), for the multilabel task."""


class BinaryNegativePredictiveValue(_BinaryArguments, _NegativePredictiveValue):
    """TN / (TN + FN), for the binary task."""


class MulticlassNegativePredictiveValue(_MulticlassArguments, _NegativePredictiveValue):
    """TN / (TN + FN), for the multiclass task."""


class MultilabelNegativePredictiveValue(_MultilabelArguments, _NegativePredictiveValue):
    """TN / (TN + FN), for the multilabel task."""


class BinaryStatScores(_BinaryArguments, _StatScores):
    """The counts [tp, fp, tn, fn, support], for the binary task."""


class MulticlassStatScores(_MulticlassArguments, _StatScores):
    """The counts [tp, fp, tn, fn, support], for the multiclass task."""


class MultilabelStatScores(_MultilabelArguments, _StatScores):
    """The counts [tp, fp, tn, fn, support], for the multilabel task."""

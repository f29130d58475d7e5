"""The counts TP, FP, TN and FN and their ratios, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.ratios`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import Average, MultidimAverage
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_accuracy(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryAccuracy` on one batch."""
    return evaluate_batch(classification.BinaryAccuracy, locals())


def multiclass_accuracy(
    preds: Values,
    target: Values,
    num_classes: int | None = None,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassAccuracy` on one batch."""
    return evaluate_batch(classification.MulticlassAccuracy, locals())


def multilabel_accuracy(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelAccuracy` on one batch."""
    return evaluate_batch(classification.MultilabelAccuracy, locals())


def accuracy(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `Accuracy` on one batch."""
    return evaluate_batch(classification.Accuracy, locals())


def binary_hamming_distance(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryHammingDistance` on one batch."""
    return evaluate_batch(classification.BinaryHammingDistance, locals())


def multiclass_hamming_distance(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassHammingDistance` on one batch."""
    return evaluate_batch(classification.MulticlassHammingDistance, locals())


def multilabel_hamming_distance(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelHammingDistance` on one batch."""
    return evaluate_batch(classification.MultilabelHammingDistance, locals())


def hamming_distance(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `HammingDistance` on one batch."""
    return evaluate_batch(classification.HammingDistance, locals())


def binary_precision(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `BinaryPrecision` on one batch."""
    return evaluate_batch(classification.BinaryPrecision, locals())


def multiclass_precision(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MulticlassPrecision` on one batch."""
    return evaluate_batch(classification.MulticlassPrecision, locals())


def multilabel_precision(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MultilabelPrecision` on one batch."""
    return evaluate_batch(classification.MultilabelPrecision, locals())


def precision(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `Precision` on one batch."""
    return evaluate_batch(classification.Precision, locals())


def binary_recall(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `BinaryRecall` on one batch."""
    return evaluate_batch(classification.BinaryRecall, locals())


def multiclass_recall(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MulticlassRecall` on one batch."""
    return evaluate_batch(classification.MulticlassRecall, locals())


def multilabel_recall(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MultilabelRecall` on one batch."""
    return evaluate_batch(classification.MultilabelRecall, locals())


def recall(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `Recall` on one batch."""
    return evaluate_batch(classification.Recall, locals())


def binary_specificity(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinarySpecificity` on one batch."""
    return evaluate_batch(classification.BinarySpecificity, locals())


def multiclass_specificity(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassSpecificity` on one batch."""
    return evaluate_batch(classification.MulticlassSpecificity, locals())


def multilabel_specificity(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelSpecificity` on one batch."""
    return evaluate_batch(classification.MultilabelSpecificity, locals())


def specificity(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `Specificity` on one batch."""
    return evaluate_batch(classification.Specificity, locals())


def binary_negative_predictive_value(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `BinaryNegativePredictiveValue` on one batch."""
    return evaluate_batch(classification.BinaryNegativePredictiveValue, locals())


def multiclass_negative_predictive_value(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MulticlassNegativePredictiveValue` on one batch."""
    return evaluate_batch(classification.MulticlassNegativePredictiveValue, locals())


def multilabel_negative_predictive_value(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MultilabelNegativePredictiveValue` on one batch."""
    return evaluate_batch(classification.MultilabelNegativePredictiveValue, locals())


def negative_predictive_value(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `NegativePredictiveValue` on one batch."""
    return evaluate_batch(classification.NegativePredictiveValue, locals())


def binary_stat_scores(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryStatScores` on one batch."""
    return evaluate_batch(classification.BinaryStatScores, locals())


def multiclass_stat_scores(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassStatScores` on one batch."""
    return evaluate_batch(classification.MulticlassStatScores, locals())


def multilabel_stat_scores(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelStatScores` on one batch."""
    return evaluate_batch(classification.MultilabelStatScores, locals())


def stat_scores(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "micro",
    multidim_average: MultidimAverage = "global",
    top_k: int = 1,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `StatScores` on one batch."""
    return evaluate_batch(classification.StatScores, locals())

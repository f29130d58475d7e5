"""AUROC, average precision, equal error rate and log AUC, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.ranking_scores`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import Average, CurveAverage
from torch_clfmetrics.classification.curve_family import Thresholds
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_auroc(
    preds: Values,
    target: Values,
    max_fpr: float | None = None,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryAUROC` on one batch."""
    return evaluate_batch(classification.BinaryAUROC, locals())


def multiclass_auroc(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassAUROC` on one batch."""
    return evaluate_batch(classification.MulticlassAUROC, locals())


def multilabel_auroc(
    preds: Values,
    target: Values,
    num_labels: int,
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelAUROC` on one batch."""
    return evaluate_batch(classification.MultilabelAUROC, locals())


def auroc(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "macro",
    max_fpr: float | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `AUROC` on one batch."""
    return evaluate_batch(classification.AUROC, locals())


def binary_average_precision(
    preds: Values,
    target: Values,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryAveragePrecision` on one batch."""
    return evaluate_batch(classification.BinaryAveragePrecision, locals())


def multiclass_average_precision(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassAveragePrecision` on one batch."""
    return evaluate_batch(classification.MulticlassAveragePrecision, locals())


def multilabel_average_precision(
    preds: Values,
    target: Values,
    num_labels: int,
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelAveragePrecision` on one batch."""
    return evaluate_batch(classification.MultilabelAveragePrecision, locals())


def average_precision(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "macro",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `AveragePrecision` on one batch."""
    return evaluate_batch(classification.AveragePrecision, locals())


def binary_eer(
    preds: Values,
    target: Values,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryEER` on one batch."""
    return evaluate_batch(classification.BinaryEER, locals())


def multiclass_eer(
    preds: Values,
    target: Values,
    num_classes: int,
    thresholds: Thresholds = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassEER` on one batch."""
    return evaluate_batch(classification.MulticlassEER, locals())


def multilabel_eer(
    preds: Values,
    target: Values,
    num_labels: int,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelEER` on one batch."""
    return evaluate_batch(classification.MultilabelEER, locals())


def eer(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `EER` on one batch."""
    return evaluate_batch(classification.EER, locals())


def binary_logauc(
    preds: Values,
    target: Values,
    fpr_range: tuple[float, float] = (0.001, 0.1),
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryLogAUC` on one batch."""
    return evaluate_batch(classification.BinaryLogAUC, locals())


def multiclass_logauc(
    preds: Values,
    target: Values,
    num_classes: int,
    fpr_range: tuple[float, float] = (0.001, 0.1),
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassLogAUC` on one batch."""
    return evaluate_batch(classification.MulticlassLogAUC, locals())


def multilabel_logauc(
    preds: Values,
    target: Values,
    num_labels: int,
    fpr_range: tuple[float, float] = (0.001, 0.1),
    average: Average = "macro",
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelLogAUC` on one batch."""
    return evaluate_batch(classification.MultilabelLogAUC, locals())


def logauc(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    fpr_range: tuple[float, float] = (0.001, 0.1),
    average: Average = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `LogAUC` on one batch."""
    return evaluate_batch(classification.LogAUC, locals())

"""Confusion matrix, Cohen's kappa, MCC and exact match, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.tables`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import KappaWeights, MultidimAverage, Normalize
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_confusion_matrix(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    normalize: Normalize = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryConfusionMatrix` on one batch."""
    return evaluate_batch(classification.BinaryConfusionMatrix, locals())


def multiclass_confusion_matrix(
    preds: Values,
    target: Values,
    num_classes: int,
    normalize: Normalize = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassConfusionMatrix` on one batch."""
    return evaluate_batch(classification.MulticlassConfusionMatrix, locals())


def multilabel_confusion_matrix(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    normalize: Normalize = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelConfusionMatrix` on one batch."""
    return evaluate_batch(classification.MultilabelConfusionMatrix, locals())


def confusion_matrix(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    normalize: Normalize = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `ConfusionMatrix` on one batch."""
    return evaluate_batch(classification.ConfusionMatrix, locals())


def binary_cohen_kappa(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    weights: KappaWeights = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryCohenKappa` on one batch."""
    return evaluate_batch(classification.BinaryCohenKappa, locals())


def multiclass_cohen_kappa(
    preds: Values,
    target: Values,
    num_classes: int,
    weights: KappaWeights = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassCohenKappa` on one batch."""
    return evaluate_batch(classification.MulticlassCohenKappa, locals())


def cohen_kappa(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    weights: KappaWeights = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `CohenKappa` on one batch."""
    return evaluate_batch(classification.CohenKappa, locals())


def binary_matthews_corrcoef(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryMatthewsCorrCoef` on one batch."""
    return evaluate_batch(classification.BinaryMatthewsCorrCoef, locals())


def multiclass_matthews_corrcoef(
    preds: Values,
    target: Values,
    num_classes: int,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassMatthewsCorrCoef` on one batch."""
    return evaluate_batch(classification.MulticlassMatthewsCorrCoef, locals())


def multilabel_matthews_corrcoef(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelMatthewsCorrCoef` on one batch."""
    return evaluate_batch(classification.MultilabelMatthewsCorrCoef, locals())


def matthews_corrcoef(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MatthewsCorrCoef` on one batch."""
    return evaluate_batch(classification.MatthewsCorrCoef, locals())


def multiclass_exact_match(
    preds: Values,
    target: Values,
    num_classes: int,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassExactMatch` on one batch."""
    return evaluate_batch(classification.MulticlassExactMatch, locals())


def multilabel_exact_match(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelExactMatch` on one batch."""
    return evaluate_batch(classification.MultilabelExactMatch, locals())


def exact_match(
    preds: Values,
    target: Values,
    task: TaskName,
    num_classes: int | None = None,
    num_labels: int | None = None,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `ExactMatch` on one batch."""
    return evaluate_batch(classification.ExactMatch, locals())

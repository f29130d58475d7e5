"""ROC and precision-recall curves, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.curves`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from typing import Any

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import CurveAverage
from torch_clfmetrics.classification.curve_family import Thresholds
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_roc(
    preds: Values,
    target: Values,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `BinaryROC` on one batch."""
    return evaluate_batch(classification.BinaryROC, locals())


def multiclass_roc(
    preds: Values,
    target: Values,
    num_classes: int,
    thresholds: Thresholds = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `MulticlassROC` on one batch."""
    return evaluate_batch(classification.MulticlassROC, locals())


def multilabel_roc(
    preds: Values,
    target: Values,
    num_labels: int,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `MultilabelROC` on one batch."""
    return evaluate_batch(classification.MultilabelROC, locals())


def roc(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `ROC` on one batch."""
    return evaluate_batch(classification.ROC, locals())


def binary_precision_recall_curve(
    preds: Values,
    target: Values,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `BinaryPrecisionRecallCurve` on one batch."""
    return evaluate_batch(classification.BinaryPrecisionRecallCurve, locals())


def multiclass_precision_recall_curve(
    preds: Values,
    target: Values,
    num_classes: int,
    thresholds: Thresholds = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `MulticlassPrecisionRecallCurve` on one batch."""
    return evaluate_batch(classification.MulticlassPrecisionRecallCurve, locals())


def multilabel_precision_recall_curve(
    preds: Values,
    target: Values,
    num_labels: int,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `MultilabelPrecisionRecallCurve` on one batch."""
    return evaluate_batch(classification.MultilabelPrecisionRecallCurve, locals())


def precision_recall_curve(
    preds: Values,
    target: Values,
    task: TaskName,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: CurveAverage = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the value of `PrecisionRecallCurve` on one batch."""
    return evaluate_batch(classification.PrecisionRecallCurve, locals())

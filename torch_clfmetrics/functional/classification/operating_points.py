"""Operating points of a curve, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.curve_family import Thresholds
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_recall_at_fixed_precision(
    preds: Values,
    target: Values,
    min_precision: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `BinaryRecallAtFixedPrecision` on one batch."""
    return evaluate_batch(classification.BinaryRecallAtFixedPrecision, locals())


def multiclass_recall_at_fixed_precision(
    preds: Values,
    target: Values,
    num_classes: int,
    min_precision: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MulticlassRecallAtFixedPrecision` on one batch."""
    return evaluate_batch(classification.MulticlassRecallAtFixedPrecision, locals())


def multilabel_recall_at_fixed_precision(
    preds: Values,
    target: Values,
    num_labels: int,
    min_precision: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MultilabelRecallAtFixedPrecision` on one batch."""
    return evaluate_batch(classification.MultilabelRecallAtFixedPrecision, locals())


def recall_at_fixed_precision(
    preds: Values,
    target: Values,
    task: TaskName,
    min_precision: float,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `RecallAtFixedPrecision` on one batch."""
    return evaluate_batch(classification.RecallAtFixedPrecision, locals())


def binary_precision_at_fixed_recall(
    preds: Values,
    target: Values,
    min_recall: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `BinaryPrecisionAtFixedRecall` on one batch."""
    return evaluate_batch(classification.BinaryPrecisionAtFixedRecall, locals())


def multiclass_precision_at_fixed_recall(
    preds: Values,
    target: Values,
    num_classes: int,
    min_recall: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MulticlassPrecisionAtFixedRecall` on one batch."""
    return evaluate_batch(classification.MulticlassPrecisionAtFixedRecall, locals())


def multilabel_precision_at_fixed_recall(
    preds: Values,
    target: Values,
    num_labels: int,
    min_recall: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MultilabelPrecisionAtFixedRecall` on one batch."""
    return evaluate_batch(classification.MultilabelPrecisionAtFixedRecall, locals())


def precision_at_fixed_recall(
    preds: Values,
    target: Values,
    task: TaskName,
    min_recall: float,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `PrecisionAtFixedRecall` on one batch."""
    return evaluate_batch(classification.PrecisionAtFixedRecall, locals())


def binary_sensitivity_at_specificity(
    preds: Values,
    target: Values,
    min_specificity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `BinarySensitivityAtSpecificity` on one batch."""
    return evaluate_batch(classification.BinarySensitivityAtSpecificity, locals())


def multiclass_sensitivity_at_specificity(
    preds: Values,
    target: Values,
    num_classes: int,
    min_specificity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MulticlassSensitivityAtSpecificity` on one batch."""
    return evaluate_batch(classification.MulticlassSensitivityAtSpecificity, locals())


def multilabel_sensitivity_at_specificity(
    preds: Values,
    target: Values,
    num_labels: int,
    min_specificity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MultilabelSensitivityAtSpecificity` on one batch."""
    return evaluate_batch(classification.MultilabelSensitivityAtSpecificity, locals())


def sensitivity_at_specificity(
    preds: Values,
    target: Values,
    task: TaskName,
    min_specificity: float,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `SensitivityAtSpecificity` on one batch."""
    return evaluate_batch(classification.SensitivityAtSpecificity, locals())


def binary_specificity_at_sensitivity(
    preds: Values,
    target: Values,
    min_sensitivity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `BinarySpecificityAtSensitivity` on one batch."""
    return evaluate_batch(classification.BinarySpecificityAtSensitivity, locals())


def multiclass_specificity_at_sensitivity(
    preds: Values,
    target: Values,
    num_classes: int,
    min_sensitivity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MulticlassSpecificityAtSensitivity` on one batch."""
    return evaluate_batch(classification.MulticlassSpecificityAtSensitivity, locals())


def multilabel_specificity_at_sensitivity(
    preds: Values,
    target: Values,
    num_labels: int,
    min_sensitivity: float,
    thresholds: Thresholds = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `MultilabelSpecificityAtSensitivity` on one batch."""
    return evaluate_batch(classification.MultilabelSpecificityAtSensitivity, locals())


def specificity_at_sensitivity(
    preds: Values,
    target: Values,
    task: TaskName,
    min_sensitivity: float,
    thresholds: Thresholds = None,
    num_classes: int | None = None,
    num_labels: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the value of `SpecificityAtSensitivity` on one batch."""
    return evaluate_batch(classification.SpecificityAtSensitivity, locals())

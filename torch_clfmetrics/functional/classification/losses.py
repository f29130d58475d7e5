"""Calibration error and the per-row losses, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.losses`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas.calibration import Norm
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values
from torch_clfmetrics.metrics.score_losses import MulticlassMode


def binary_calibration_error(
    preds: Values,
    target: Values,
    n_bins: int = 15,
    norm: Norm = "l1",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `BinaryCalibrationError` on one batch."""
    return evaluate_batch(classification.BinaryCalibrationError, locals())


def multiclass_calibration_error(
    preds: Values,
    target: Values,
    num_classes: int,
    n_bins: int = 15,
    norm: Norm = "l1",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MulticlassCalibrationError` on one batch."""
    return evaluate_batch(classification.MulticlassCalibrationError, locals())


def calibration_error(
    preds: Values,
    target: Values,
    task: TaskName,
    n_bins: int = 15,
    norm: Norm = "l1",
    num_classes: int | None = None,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `CalibrationError` on one batch."""
    return evaluate_batch(classification.CalibrationError, locals())


def binary_hinge_loss(
    preds: Values,
    target: Values,
    squared: bool = False,
    ignore_index: int | None = None,
    validate_args: bool = False,
) -> Tensor:
    """Return the value of `BinaryHingeLoss` on one batch."""
    return evaluate_batch(classification.BinaryHingeLoss, locals())


def multiclass_hinge_loss(
    preds: Values,
    target: Values,
    num_classes: int,
    squared: bool = False,
    multiclass_mode: MulticlassMode = "crammer-singer",
    ignore_index: int | None = None,
    validate_args: bool = False,
) -> Tensor:
    """Return the value of `MulticlassHingeLoss` on one batch."""
    return evaluate_batch(classification.MulticlassHingeLoss, locals())


def hinge_loss(
    preds: Values,
    target: Values,
    task: TaskName,
    num_classes: int | None = None,
    squared: bool = False,
    multiclass_mode: MulticlassMode = "crammer-singer",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `HingeLoss` on one batch."""
    return evaluate_batch(classification.HingeLoss, locals())


def multilabel_coverage_error(
    preds: Values,
    target: Values,
    num_labels: int,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelCoverageError` on one batch."""
    return evaluate_batch(classification.MultilabelCoverageError, locals())


def multilabel_ranking_loss(
    preds: Values,
    target: Values,
    num_labels: int,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelRankingLoss` on one batch."""
    return evaluate_batch(classification.MultilabelRankingLoss, locals())


def multilabel_ranking_average_precision(
    preds: Values,
    target: Values,
    num_labels: int,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> Tensor:
    """Return the value of `MultilabelRankingAveragePrecision` on one batch."""
    return evaluate_batch(classification.MultilabelRankingAveragePrecision, locals())

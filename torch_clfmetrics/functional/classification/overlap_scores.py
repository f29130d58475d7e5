"""F-scores and the Jaccard index, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.overlap_scores`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification.base import Average, MultidimAverage
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_f1_score(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `BinaryF1Score` on one batch."""
    return evaluate_batch(classification.BinaryF1Score, locals())


def multiclass_f1_score(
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
    """Return the value of `MulticlassF1Score` on one batch."""
    return evaluate_batch(classification.MulticlassF1Score, locals())


def multilabel_f1_score(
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
    """Return the value of `MultilabelF1Score` on one batch."""
    return evaluate_batch(classification.MultilabelF1Score, locals())


def f1_score(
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
    """Return the value of `F1Score` on one batch."""
    return evaluate_batch(classification.F1Score, locals())


def binary_fbeta_score(
    preds: Values,
    target: Values,
    beta: float,
    threshold: float = 0.5,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `BinaryFBetaScore` on one batch."""
    return evaluate_batch(classification.BinaryFBetaScore, locals())


def multiclass_fbeta_score(
    preds: Values,
    target: Values,
    beta: float,
    num_classes: int,
    average: Average = "macro",
    top_k: int = 1,
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MulticlassFBetaScore` on one batch."""
    return evaluate_batch(classification.MulticlassFBetaScore, locals())


def multilabel_fbeta_score(
    preds: Values,
    target: Values,
    beta: float,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    multidim_average: MultidimAverage = "global",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0,
) -> Tensor:
    """Return the value of `MultilabelFBetaScore` on one batch."""
    return evaluate_batch(classification.MultilabelFBetaScore, locals())


def fbeta_score(
    preds: Values,
    target: Values,
    task: TaskName,
    beta: float = 1.0,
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
    """Return the value of `FBetaScore` on one batch."""
    return evaluate_batch(classification.FBetaScore, locals())


def binary_jaccard_index(
    preds: Values,
    target: Values,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0.0,
) -> Tensor:
    """Return the value of `BinaryJaccardIndex` on one batch."""
    return evaluate_batch(classification.BinaryJaccardIndex, locals())


def multiclass_jaccard_index(
    preds: Values,
    target: Values,
    num_classes: int,
    average: Average = "macro",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0.0,
) -> Tensor:
    """Return the value of `MulticlassJaccardIndex` on one batch."""
    return evaluate_batch(classification.MulticlassJaccardIndex, locals())


def multilabel_jaccard_index(
    preds: Values,
    target: Values,
    num_labels: int,
    threshold: float = 0.5,
    average: Average = "macro",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0.0,
) -> Tensor:
    """Return the value of `MultilabelJaccardIndex` on one batch."""
    return evaluate_batch(classification.MultilabelJaccardIndex, locals())


def jaccard_index(
    preds: Values,
    target: Values,
    task: TaskName,
    threshold: float = 0.5,
    num_classes: int | None = None,
    num_labels: int | None = None,
    average: Average = "macro",
    ignore_index: int | None = None,
    validate_args: bool = True,
    zero_division: float = 0.0,
) -> Tensor:
    """Return the value of `JaccardIndex` on one batch."""
    return evaluate_batch(classification.JaccardIndex, locals())

"""The classes that take a `task`, and return the binary, multiclass or multilabel metric.

Each has the signature of torchmetrics' class of the same name. Its `__new__` forwards all arguments
as `locals()`, so it must not define any other local variable.

TP, FP, TN and FN count the true and false positives and negatives. FPR and TPR are the false and
true positive rates.
"""
# mypy expects `__new__` to return an instance of its own class, and `create_task_metric` returns
# `Any`.
# mypy: disable-error-code="misc, no-any-return"

from typing import Any

from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.classification import (
    curves,
    losses,
    operating_points,
    overlap_scores,
    ranking_scores,
    ratios,
    tables,
)
from torch_clfmetrics.classification.base import (
    Average,
    CurveAverage,
    KappaWeights,
    MultidimAverage,
    Normalize,
)
from torch_clfmetrics.classification.curve_family import Thresholds
from torch_clfmetrics.classification.dispatch import TaskDispatcher, create_task_metric
from torch_clfmetrics.formulas.calibration import Norm
from torch_clfmetrics.metrics.score_losses import MulticlassMode


class Accuracy(TaskDispatcher):
    """The fraction of correct predictions, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ratios.BinaryAccuracy | ratios.MulticlassAccuracy | ratios.MultilabelAccuracy:
        return create_task_metric(
            (ratios.BinaryAccuracy, ratios.MulticlassAccuracy, ratios.MultilabelAccuracy), locals()
        )


class HammingDistance(TaskDispatcher):
    """The fraction of incorrect predictions, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        ratios.BinaryHammingDistance
        | ratios.MulticlassHammingDistance
        | ratios.MultilabelHammingDistance
    ):
        return create_task_metric(
            (
                ratios.BinaryHammingDistance,
                ratios.MulticlassHammingDistance,
                ratios.MultilabelHammingDistance,
            ),
            locals(),
        )


class Precision(TaskDispatcher):
    """TP / (TP + FP), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ratios.BinaryPrecision | ratios.MulticlassPrecision | ratios.MultilabelPrecision:
        return create_task_metric(
            (ratios.BinaryPrecision, ratios.MulticlassPrecision, ratios.MultilabelPrecision),
            locals(),
        )


class Recall(TaskDispatcher):
    """TP / (TP + FN), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ratios.BinaryRecall | ratios.MulticlassRecall | ratios.MultilabelRecall:
        return create_task_metric(
            (ratios.BinaryRecall, ratios.MulticlassRecall, ratios.MultilabelRecall), locals()
        )


class Specificity(TaskDispatcher):
    """TN / (TN + FP), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ratios.BinarySpecificity | ratios.MulticlassSpecificity | ratios.MultilabelSpecificity:
        return create_task_metric(
            (ratios.BinarySpecificity, ratios.MulticlassSpecificity, ratios.MultilabelSpecificity),
            locals(),
        )


class NegativePredictiveValue(TaskDispatcher):
    """TN / (TN + FN), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        ratios.BinaryNegativePredictiveValue
        | ratios.MulticlassNegativePredictiveValue
        | ratios.MultilabelNegativePredictiveValue
    ):
        return create_task_metric(
            (
                ratios.BinaryNegativePredictiveValue,
                ratios.MulticlassNegativePredictiveValue,
                ratios.MultilabelNegativePredictiveValue,
            ),
            locals(),
        )


class StatScores(TaskDispatcher):
    """The counts [tp, fp, tn, fn, support], for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: MultidimAverage = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ratios.BinaryStatScores | ratios.MulticlassStatScores | ratios.MultilabelStatScores:
        return create_task_metric(
            (ratios.BinaryStatScores, ratios.MulticlassStatScores, ratios.MultilabelStatScores),
            locals(),
        )


class F1Score(TaskDispatcher):
    """The harmonic mean of precision and recall, for the given `task`."""

    def __new__(
        cls,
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
        **kwargs: Any,
    ) -> (
        overlap_scores.BinaryF1Score
        | overlap_scores.MulticlassF1Score
        | overlap_scores.MultilabelF1Score
    ):
        return create_task_metric(
            (
                overlap_scores.BinaryF1Score,
                overlap_scores.MulticlassF1Score,
                overlap_scores.MultilabelF1Score,
            ),
            locals(),
        )


class FBetaScore(TaskDispatcher):
    """The weighted harmonic mean of precision and recall, for the given `task`."""

    def __new__(
        cls,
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
        **kwargs: Any,
    ) -> (
        overlap_scores.BinaryFBetaScore
        | overlap_scores.MulticlassFBetaScore
        | overlap_scores.MultilabelFBetaScore
    ):
        return create_task_metric(
            (
                overlap_scores.BinaryFBetaScore,
                overlap_scores.MulticlassFBetaScore,
                overlap_scores.MultilabelFBetaScore,
            ),
            locals(),
        )


class JaccardIndex(TaskDispatcher):
    """TP / (TP + FP + FN), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        overlap_scores.BinaryJaccardIndex
        | overlap_scores.MulticlassJaccardIndex
        | overlap_scores.MultilabelJaccardIndex
    ):
        return create_task_metric(
            (
                overlap_scores.BinaryJaccardIndex,
                overlap_scores.MulticlassJaccardIndex,
                overlap_scores.MultilabelJaccardIndex,
            ),
            locals(),
        )


class ConfusionMatrix(TaskDispatcher):
    """The counts by true and predicted class, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        normalize: Normalize = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        tables.BinaryConfusionMatrix
        | tables.MulticlassConfusionMatrix
        | tables.MultilabelConfusionMatrix
    ):
        return create_task_metric(
            (
                tables.BinaryConfusionMatrix,
                tables.MulticlassConfusionMatrix,
                tables.MultilabelConfusionMatrix,
            ),
            locals(),
        )


class CohenKappa(TaskDispatcher):
    """Cohen's kappa, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        weights: KappaWeights = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> tables.BinaryCohenKappa | tables.MulticlassCohenKappa:
        return create_task_metric((tables.BinaryCohenKappa, tables.MulticlassCohenKappa), locals())


class MatthewsCorrCoef(TaskDispatcher):
    """The Matthews correlation coefficient, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        tables.BinaryMatthewsCorrCoef
        | tables.MulticlassMatthewsCorrCoef
        | tables.MultilabelMatthewsCorrCoef
    ):
        return create_task_metric(
            (
                tables.BinaryMatthewsCorrCoef,
                tables.MulticlassMatthewsCorrCoef,
                tables.MultilabelMatthewsCorrCoef,
            ),
            locals(),
        )


class ExactMatch(TaskDispatcher):
    """The fraction of samples without any incorrect prediction, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> tables.MulticlassExactMatch | tables.MultilabelExactMatch:
        return create_task_metric(
            (tables.MulticlassExactMatch, tables.MultilabelExactMatch), locals()
        )


class ROC(TaskDispatcher):
    """The ROC curve, as (fpr, tpr, thresholds), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> curves.BinaryROC | curves.MulticlassROC | curves.MultilabelROC:
        return create_task_metric(
            (curves.BinaryROC, curves.MulticlassROC, curves.MultilabelROC), locals()
        )


class PrecisionRecallCurve(TaskDispatcher):
    """The precision-recall curve, as (precision, recall, thresholds), for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        curves.BinaryPrecisionRecallCurve
        | curves.MulticlassPrecisionRecallCurve
        | curves.MultilabelPrecisionRecallCurve
    ):
        return create_task_metric(
            (
                curves.BinaryPrecisionRecallCurve,
                curves.MulticlassPrecisionRecallCurve,
                curves.MultilabelPrecisionRecallCurve,
            ),
            locals(),
        )


class AUROC(TaskDispatcher):
    """The area under the ROC curve, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        max_fpr: float | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        ranking_scores.BinaryAUROC | ranking_scores.MulticlassAUROC | ranking_scores.MultilabelAUROC
    ):
        return create_task_metric(
            (
                ranking_scores.BinaryAUROC,
                ranking_scores.MulticlassAUROC,
                ranking_scores.MultilabelAUROC,
            ),
            locals(),
        )


class AveragePrecision(TaskDispatcher):
    """The step-wise area under the precision-recall curve, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        ranking_scores.BinaryAveragePrecision
        | ranking_scores.MulticlassAveragePrecision
        | ranking_scores.MultilabelAveragePrecision
    ):
        return create_task_metric(
            (
                ranking_scores.BinaryAveragePrecision,
                ranking_scores.MulticlassAveragePrecision,
                ranking_scores.MultilabelAveragePrecision,
            ),
            locals(),
        )


class EER(TaskDispatcher):
    """The equal error rate, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: CurveAverage = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> ranking_scores.BinaryEER | ranking_scores.MulticlassEER | ranking_scores.MultilabelEER:
        return create_task_metric(
            (ranking_scores.BinaryEER, ranking_scores.MulticlassEER, ranking_scores.MultilabelEER),
            locals(),
        )


class LogAUC(TaskDispatcher):
    """The area under the ROC curve on a logarithmic FPR axis, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        thresholds: Thresholds = None,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        ranking_scores.BinaryLogAUC
        | ranking_scores.MulticlassLogAUC
        | ranking_scores.MultilabelLogAUC
    ):
        return create_task_metric(
            (
                ranking_scores.BinaryLogAUC,
                ranking_scores.MulticlassLogAUC,
                ranking_scores.MultilabelLogAUC,
            ),
            locals(),
        )


class RecallAtFixedPrecision(TaskDispatcher):
    """The highest recall that meets `min_precision`, and its threshold."""

    def __new__(
        cls,
        task: TaskName,
        min_precision: float,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        operating_points.BinaryRecallAtFixedPrecision
        | operating_points.MulticlassRecallAtFixedPrecision
        | operating_points.MultilabelRecallAtFixedPrecision
    ):
        return create_task_metric(
            (
                operating_points.BinaryRecallAtFixedPrecision,
                operating_points.MulticlassRecallAtFixedPrecision,
                operating_points.MultilabelRecallAtFixedPrecision,
            ),
            locals(),
        )


class PrecisionAtFixedRecall(TaskDispatcher):
    """The highest precision that meets `min_recall`, and its threshold."""

    def __new__(
        cls,
        task: TaskName,
        min_recall: float,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        operating_points.BinaryPrecisionAtFixedRecall
        | operating_points.MulticlassPrecisionAtFixedRecall
        | operating_points.MultilabelPrecisionAtFixedRecall
    ):
        return create_task_metric(
            (
                operating_points.BinaryPrecisionAtFixedRecall,
                operating_points.MulticlassPrecisionAtFixedRecall,
                operating_points.MultilabelPrecisionAtFixedRecall,
            ),
            locals(),
        )


class SensitivityAtSpecificity(TaskDispatcher):
    """The highest sensitivity that meets `min_specificity`, and its threshold."""

    def __new__(
        cls,
        task: TaskName,
        min_specificity: float,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        operating_points.BinarySensitivityAtSpecificity
        | operating_points.MulticlassSensitivityAtSpecificity
        | operating_points.MultilabelSensitivityAtSpecificity
    ):
        return create_task_metric(
            (
                operating_points.BinarySensitivityAtSpecificity,
                operating_points.MulticlassSensitivityAtSpecificity,
                operating_points.MultilabelSensitivityAtSpecificity,
            ),
            locals(),
        )


class SpecificityAtSensitivity(TaskDispatcher):
    """The highest specificity that meets `min_sensitivity`, and its threshold."""

    def __new__(
        cls,
        task: TaskName,
        min_sensitivity: float,
        thresholds: Thresholds = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> (
        operating_points.BinarySpecificityAtSensitivity
        | operating_points.MulticlassSpecificityAtSensitivity
        | operating_points.MultilabelSpecificityAtSensitivity
    ):
        return create_task_metric(
            (
                operating_points.BinarySpecificityAtSensitivity,
                operating_points.MulticlassSpecificityAtSensitivity,
                operating_points.MultilabelSpecificityAtSensitivity,
            ),
            locals(),
        )


class CalibrationError(TaskDispatcher):
    """The binned calibration error, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        n_bins: int = 15,
        norm: Norm = "l1",
        num_classes: int | None = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> losses.BinaryCalibrationError | losses.MulticlassCalibrationError:
        return create_task_metric(
            (losses.BinaryCalibrationError, losses.MulticlassCalibrationError), locals()
        )


class HingeLoss(TaskDispatcher):
    """The hinge loss of the predicted probabilities, for the given `task`."""

    def __new__(
        cls,
        task: TaskName,
        num_classes: int | None = None,
        squared: bool = False,
        multiclass_mode: MulticlassMode = "crammer-singer",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> losses.BinaryHingeLoss | losses.MulticlassHingeLoss:
        return create_task_metric((losses.BinaryHingeLoss, losses.MulticlassHingeLoss), locals())

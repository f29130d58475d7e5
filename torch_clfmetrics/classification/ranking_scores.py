"""AUROC, average precision, equal error rate and log AUC, with torchmetrics' interface."""

from typing import Unpack

from torch_clfmetrics.classification.base import Average, CurveAverage, DropInOptions
from torch_clfmetrics.classification.curve_bases import DropInAveragePrecision, DropInEER
from torch_clfmetrics.classification.curve_family import DropInRanking, Normalization, Thresholds
from torch_clfmetrics.metrics import ranking_scores


class BinaryAUROC(DropInRanking, ranking_scores.AUROC):
    """The area under the ROC curve, for the binary task."""

    def __init__(
        self,
        max_fpr: float | None = None,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            max_fpr=max_fpr,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassAUROC(DropInRanking, ranking_scores.AUROC):
    """The area under the ROC curve, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        average: Average = "macro",
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelAUROC(DropInRanking, ranking_scores.AUROC):
    """The area under the ROC curve, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        average: Average = "macro",
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryAveragePrecision(DropInAveragePrecision):
    """The step-wise area under the precision-recall curve, for the binary task."""

    def __init__(
        self,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        normalization: Normalization = "sigmoid",
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            normalization=normalization,
            **kwargs,
        )


class MulticlassAveragePrecision(DropInAveragePrecision):
    """The step-wise area under the precision-recall curve, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        average: Average = "macro",
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelAveragePrecision(DropInAveragePrecision):
    """The step-wise area under the precision-recall curve, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        average: Average = "macro",
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryEER(DropInEER):
    """The equal error rate, where FPR is closest to 1 - TPR, for the binary task."""

    def __init__(
        self,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        normalization: Normalization = "sigmoid",
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            normalization=normalization,
            **kwargs,
        )


class MulticlassEER(DropInEER):
    """The equal error rate, where FPR is closest to 1 - TPR, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        thresholds: Thresholds = None,
        average: CurveAverage = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            thresholds=thresholds,
            average=average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelEER(DropInEER):
    """The equal error rate, where FPR is closest to 1 - TPR, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryLogAUC(DropInRanking, ranking_scores.LogAUC):
    """The area under the ROC curve on a logarithmic FPR axis, for the binary task."""

    def __init__(
        self,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = False,  # torchmetrics' default is also False for this class.
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            fpr_range=fpr_range,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassLogAUC(DropInRanking, ranking_scores.LogAUC):
    """The area under the ROC curve on a logarithmic FPR axis, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        average: Average = None,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            fpr_range=fpr_range,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelLogAUC(DropInRanking, ranking_scores.LogAUC):
    """The area under the ROC curve on a logarithmic FPR axis, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        fpr_range: tuple[float, float] = (0.001, 0.1),
        average: Average = None,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            fpr_range=fpr_range,
            average=average,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )

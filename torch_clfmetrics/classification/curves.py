"""The ROC and precision-recall curves, with torchmetrics' interface."""

from typing import Unpack

from torch_clfmetrics.classification.base import CurveAverage, DropInOptions
from torch_clfmetrics.classification.curve_bases import DropInPrecisionRecallCurve, DropInROC
from torch_clfmetrics.classification.curve_family import Normalization, Thresholds


class BinaryROC(DropInROC):
    """The ROC curve, as (fpr, tpr, thresholds), for the binary task."""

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


class MulticlassROC(DropInROC):
    """The ROC curve, as (fpr, tpr, thresholds), for the multiclass task."""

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


class MultilabelROC(DropInROC):
    """The ROC curve, as (fpr, tpr, thresholds), for the multilabel task."""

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


class BinaryPrecisionRecallCurve(DropInPrecisionRecallCurve):
    """The precision-recall curve, as (precision, recall, thresholds), for the binary task."""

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


class MulticlassPrecisionRecallCurve(DropInPrecisionRecallCurve):
    """The precision-recall curve, as (precision, recall, thresholds), for the multiclass task."""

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


class MultilabelPrecisionRecallCurve(DropInPrecisionRecallCurve):
    """The precision-recall curve, as (precision, recall, thresholds), for the multilabel task."""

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

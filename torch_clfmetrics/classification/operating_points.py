"""Operating points, with the signatures of torchmetrics' classes of the same names.

Each metric maximizes one rate over the thresholds at which another rate is at least a given value.
For example, "recall at `min_precision`" considers the thresholds with precision >= `min_precision`.
"""

from typing import Unpack

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.classification.base import DropInOptions
from torch_clfmetrics.classification.curve_bases import DropInOperatingPoint
from torch_clfmetrics.classification.curve_family import Thresholds
from torch_clfmetrics.metrics import operating_points


class _RecallAtFixedPrecision(DropInOperatingPoint, operating_points.RecallAtFixedPrecision):
    _is_on_roc = False

    def _evaluate_points(self, precision: Array, recall: Array, /) -> tuple[Array, Array]:
        """Return the recalls to maximize, and a mask of the points that meet the constraint."""
        return recall, precision >= self.min_precision


class _PrecisionAtFixedRecall(DropInOperatingPoint, operating_points.PrecisionAtFixedRecall):
    _is_on_roc = False

    def _evaluate_points(self, precision: Array, recall: Array, /) -> tuple[Array, Array]:
        return precision, recall >= self.min_recall


class _SensitivityAtSpecificity(DropInOperatingPoint, operating_points.SensitivityAtSpecificity):
    _is_on_roc = True

    def _evaluate_points(self, fpr: Array, tpr: Array, /) -> tuple[Array, Array]:
        return tpr, 1 - fpr >= self.min_specificity


class _SpecificityAtSensitivity(DropInOperatingPoint, operating_points.SpecificityAtSensitivity):
    _is_on_roc = True

    def _evaluate_points(self, fpr: Array, tpr: Array, /) -> tuple[Array, Array]:
        return 1 - fpr, tpr >= self.min_sensitivity


class BinaryRecallAtFixedPrecision(_RecallAtFixedPrecision):
    """The highest recall with precision >= `min_precision`, and its threshold."""

    def __init__(
        self,
        min_precision: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            min_precision=min_precision,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassRecallAtFixedPrecision(_RecallAtFixedPrecision):
    """Each class's highest recall with precision >= `min_precision`, and its threshold."""

    def __init__(
        self,
        num_classes: int,
        min_precision: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            min_precision=min_precision,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelRecallAtFixedPrecision(_RecallAtFixedPrecision):
    """Each label's highest recall with precision >= `min_precision`, and its threshold."""

    def __init__(
        self,
        num_labels: int,
        min_precision: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            min_precision=min_precision,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryPrecisionAtFixedRecall(_PrecisionAtFixedRecall):
    """The highest precision with recall >= `min_recall`, and its threshold."""

    def __init__(
        self,
        min_recall: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            min_recall=min_recall,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassPrecisionAtFixedRecall(_PrecisionAtFixedRecall):
    """Each class's highest precision with recall >= `min_recall`, and its threshold."""

    def __init__(
        self,
        num_classes: int,
        min_recall: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            min_recall=min_recall,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelPrecisionAtFixedRecall(_PrecisionAtFixedRecall):
    """Each label's highest precision with recall >= `min_recall`, and its threshold."""

    def __init__(
        self,
        num_labels: int,
        min_recall: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            min_recall=min_recall,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinarySensitivityAtSpecificity(_SensitivityAtSpecificity):
    """The highest sensitivity with specificity >= `min_specificity`, and its threshold."""

    def __init__(
        self,
        min_specificity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            min_specificity=min_specificity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassSensitivityAtSpecificity(_SensitivityAtSpecificity):
    """Each class's highest sensitivity with specificity >= `min_specificity`, and its threshold."""

    def __init__(
        self,
        num_classes: int,
        min_specificity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            min_specificity=min_specificity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelSensitivityAtSpecificity(_SensitivityAtSpecificity):
    """Each label's highest sensitivity with specificity >= `min_specificity`, and its threshold."""

    def __init__(
        self,
        num_labels: int,
        min_specificity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            min_specificity=min_specificity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinarySpecificityAtSensitivity(_SpecificityAtSensitivity):
    """The highest specificity with sensitivity >= `min_sensitivity`, and its threshold."""

    def __init__(
        self,
        min_sensitivity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            min_sensitivity=min_sensitivity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassSpecificityAtSensitivity(_SpecificityAtSensitivity):
    """Each class's highest specificity with sensitivity >= `min_sensitivity`, and its threshold."""

    def __init__(
        self,
        num_classes: int,
        min_sensitivity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            min_sensitivity=min_sensitivity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelSpecificityAtSensitivity(_SpecificityAtSensitivity):
    """Each label's highest specificity with sensitivity >= `min_sensitivity`, and its threshold."""

    def __init__(
        self,
        num_labels: int,
        min_sensitivity: float,
        thresholds: Thresholds = None,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            min_sensitivity=min_sensitivity,
            thresholds=thresholds,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )

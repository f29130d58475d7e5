"""Calibration error and the per-row losses, with torchmetrics' interface."""

from typing import Unpack

from torch_clfmetrics.classification.base import DropInMetric, DropInOptions
from torch_clfmetrics.formulas.calibration import Norm
from torch_clfmetrics.metrics import calibration, score_losses
from torch_clfmetrics.metrics.score_losses import MulticlassMode


class BinaryCalibrationError(DropInMetric, calibration.CalibrationError):
    """The binned calibration error, for the binary task."""

    def __init__(
        self,
        n_bins: int = 15,
        norm: Norm = "l1",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            n_bins=n_bins,
            norm=norm,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassCalibrationError(DropInMetric, calibration.CalibrationError):
    """The binned calibration error, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        n_bins: int = 15,
        norm: Norm = "l1",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            n_bins=n_bins,
            norm=norm,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryHingeLoss(DropInMetric, score_losses.HingeLoss):
    """The hinge loss of the predicted probabilities, for the binary task."""

    def __init__(
        self,
        squared: bool = False,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            squared=squared,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassHingeLoss(DropInMetric, score_losses.HingeLoss):
    """The hinge loss of the predicted probabilities, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        squared: bool = False,
        multiclass_mode: MulticlassMode = "crammer-singer",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            squared=squared,
            multiclass_mode=multiclass_mode,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelCoverageError(DropInMetric, score_losses.CoverageError):
    """The mean number of top-scored labels needed to include all of a row's positive labels."""

    def __init__(
        self,
        num_labels: int,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelRankingLoss(DropInMetric, score_losses.RankingLoss):
    """The fraction of misordered (positive, negative) label pairs, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelRankingAveragePrecision(DropInMetric, score_losses.RankingAveragePrecision):
    """The average precision of each multilabel row's label ranking, averaged over the rows."""

    def __init__(
        self,
        num_labels: int,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )

"""F-scores and the Jaccard index, with torchmetrics' interface."""

from typing import Unpack

from torch_clfmetrics.classification.base import Average, DropInOptions, MultidimAverage
from torch_clfmetrics.classification.count_family import DropInAveragedCounts
from torch_clfmetrics.metrics import ratios


class _F1Score(DropInAveragedCounts, ratios.F1Score):
    beta = 1.0  # torchmetrics' F1 classes inherit this attribute from its F-beta classes.


class _FBetaScore(DropInAveragedCounts, ratios.FBetaScore):
    pass


class _JaccardIndex(DropInAveragedCounts, ratios.JaccardIndex):
    # As in torchmetrics, averages omit the class whose index equals `ignore_index`.
    _excludes_ignored_class = True


class BinaryF1Score(_F1Score):
    """The harmonic mean of precision and recall, for the binary task."""

    def __init__(
        self,
        threshold: float = 0.5,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MulticlassF1Score(_F1Score):
    """The harmonic mean of precision and recall, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            top_k=top_k,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MultilabelF1Score(_F1Score):
    """The harmonic mean of precision and recall, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class BinaryFBetaScore(_FBetaScore):
    """The weighted harmonic mean of precision and recall, for the binary task."""

    def __init__(
        self,
        beta: float,
        threshold: float = 0.5,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            beta=beta,
            threshold=threshold,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MulticlassFBetaScore(_FBetaScore):
    """The weighted harmonic mean of precision and recall, for the multiclass task."""

    def __init__(
        self,
        beta: float,
        num_classes: int,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            beta=beta,
            num_classes=num_classes,
            top_k=top_k,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MultilabelFBetaScore(_FBetaScore):
    """The weighted harmonic mean of precision and recall, for the multilabel task."""

    def __init__(
        self,
        beta: float,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            beta=beta,
            num_labels=num_labels,
            threshold=threshold,
            average=average,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class BinaryJaccardIndex(_JaccardIndex):
    """The intersection over union, TP / (TP + FP + FN), for the binary task."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MulticlassJaccardIndex(_JaccardIndex):
    """The intersection over union, TP / (TP + FP + FN), for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            average=average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )


class MultilabelJaccardIndex(_JaccardIndex):
    """The intersection over union, TP / (TP + FP + FN), for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            average=average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            zero_division=zero_division,
            **kwargs,
        )

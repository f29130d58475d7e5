"""Confusion matrix, Cohen's kappa, MCC and exact match, with torchmetrics' interface."""

import importlib
from typing import Any, Unpack

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.classification.base import (
    DropInMetric,
    DropInOptions,
    KappaWeights,
    MultidimAverage,
    Normalize,
)
from torch_clfmetrics.classification.count_family import DropInCounts
from torch_clfmetrics.metrics import accuracy, agreement, tables
from torch_clfmetrics.state.view import StateView


class _ConfusionMatrix(DropInCounts, tables.ConfusionMatrix):
    def plot(  # type: ignore[override]
        self,
        val: Tensor | None = None,
        ax: Any = None,
        add_text: bool = True,
        labels: list[str] | None = None,
        cmap: Any = None,
    ) -> Any:
        """Plot a confusion matrix.

        Args:
            val: The matrix to plot, by default the result of `compute`.
            ax: The matplotlib axes to draw on, by default those of a new figure.
            add_text: Whether to write each cell's value.
            labels: The name of each class or label.
            cmap: The matplotlib colormap.

        Returns:
            The figure and the axes.
        """
        plot_module = importlib.import_module("torchmetrics.utilities.plot")
        matrix = self.compute() if val is None else val
        return plot_module.plot_confusion_matrix(matrix, ax, add_text, labels, cmap)


class _MatthewsCorrCoef(DropInCounts, agreement.MatthewsCorrCoef):
    def evaluate(self, view: StateView) -> Array:
        # torchmetrics returns 0 instead of NaN for an undefined coefficient.
        return xp.fill_nan(super().evaluate(view), 0)


class _ExactMatch(DropInMetric, accuracy.ExactMatch):
    def evaluate(self, view: StateView) -> Array:
        # Replace the NaN of 0/0. With "samplewise", a sample whose targets are all ignored has no
        # incorrect prediction, so its value is 1. With "global", the value is 0 if no sample is
        # counted.
        is_samplewise = self.settings["multidim_average"] == "samplewise"
        return xp.fill_nan(super().evaluate(view), 1 if is_samplewise else 0)


class BinaryConfusionMatrix(_ConfusionMatrix):
    """The counts by true and predicted class, for the binary task."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            ignore_index=ignore_index,
            normalize=normalize,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassConfusionMatrix(_ConfusionMatrix):
    """The counts by true and predicted class, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            ignore_index=ignore_index,
            normalize=normalize,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelConfusionMatrix(_ConfusionMatrix):
    """The counts by true and predicted class, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            ignore_index=ignore_index,
            normalize=normalize,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryCohenKappa(DropInCounts, agreement.CohenKappa):
    """Cohen's kappa, for the binary task."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        weights: KappaWeights = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            ignore_index=ignore_index,
            weights=weights,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassCohenKappa(DropInCounts, agreement.CohenKappa):
    """Cohen's kappa, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        weights: KappaWeights = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            ignore_index=ignore_index,
            weights=weights,
            validate_args=validate_args,
            **kwargs,
        )


class BinaryMatthewsCorrCoef(_MatthewsCorrCoef):
    """The Matthews correlation coefficient, for the binary task."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "binary",
            threshold=threshold,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassMatthewsCorrCoef(_MatthewsCorrCoef):
    """The Matthews correlation coefficient, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelMatthewsCorrCoef(_MatthewsCorrCoef):
    """The Matthews correlation coefficient, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MulticlassExactMatch(_ExactMatch):
    """The fraction of samples without any incorrect prediction, for the multiclass task."""

    def __init__(
        self,
        num_classes: int,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multiclass",
            num_classes=num_classes,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )


class MultilabelExactMatch(_ExactMatch):
    """The fraction of samples without any incorrect prediction, for the multilabel task."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        multidim_average: MultidimAverage = "global",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            "multilabel",
            num_labels=num_labels,
            threshold=threshold,
            multidim_average=multidim_average,
            ignore_index=ignore_index,
            validate_args=validate_args,
            **kwargs,
        )

"""Binned calibration: whether events with predicted probability p occur with frequency p."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Unpack, get_args

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice, validate_integer
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import calibration as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Averaging, ClassAverage
from torch_clfmetrics.formulas.calibration import (
    NEGATIVES,
    POSITIVES,
    BrierParts,
    Norm,
    ReliabilityPoints,
)
from torch_clfmetrics.intervals.estimates import BinnedCalibrationError, Estimate, UnsupportedReason
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.losses import get_brier_upper_bound
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.calibration import ProbabilityBins

Strategy = Literal["uniform", "quantile"]
MAX_BINS = 2**16
# At a confidence level this close to 0, the interval shrinks to the median-unbiased estimate.
_POINT_ESTIMATE_LEVEL = 1e-9


class BinOptions(Options, total=False):
    """The keyword arguments of every `BinnedMetric`, which documents them."""

    n_bins: int
    strategy: Strategy


class BinnedMetric(ClassificationMetric):
    """A metric over bins of predicted probability, in memory that does not grow with the rows.

    Args:
        n_bins: The number of bins. Each is closed on the left, and the last includes 1.
        strategy: "uniform" bins have equal widths. "quantile" bins have near-equal weights. They
            are merged from 2,048 narrow bins, each of which is assigned to one quantile bin as a
            whole.
        classwise: Multiclass: bin every class's probability, not only each row's highest. The
            binary task always bins class 1, and the multilabel task every label.
    """

    _traceable = True

    def __init__(
        self,
        task: TaskName,
        *,
        n_bins: int = 15,
        strategy: Strategy = "uniform",
        classwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, **options)
        self.n_bins = validate_integer("n_bins", n_bins, 1, MAX_BINS)
        is_uniform = validate_choice("strategy", strategy, get_args(Strategy)) == "uniform"
        # *Top-label* calibration bins only the highest probability of each multiclass row.
        is_top_label = (
            not validate_choice("classwise", classwise, (False, True)) and self.task.is_multiclass
        )
        self._histogram = ProbabilityBins(
            self.task, self.n_bins if is_uniform else None, is_top_label
        )
        self._has_per_class_bins = self.task.kind != "binary" and not is_top_label
        self._traceable &= is_uniform  # Quantile bins are found by a search.
        self.track(self._histogram)

    def _merge_bins(self, histogram: Array) -> Array:
        """Return `n_bins` bins, by merging the narrow bins of the quantile strategy.

        A uniform `histogram`, whose statistic has a `bin_count`, is returned unchanged.
        """
        return (
            histogram
            if self._histogram.bin_count
            else formulas.merge_into_quantile_bins(histogram, self.n_bins)
        )

    def estimate(self, view: StateView) -> Estimate:
        return UnsupportedReason.BINNED_CALIBRATION


class CalibrationError(BinnedMetric):
    """The expected calibration error, sum_b (n_b / N) |frequency_b - confidence_b| over bins b.

    Bin b has n_b of the N rows. Its frequency is its fraction of positives, and its confidence is
    its mean predicted probability. The binary task bins the probability of class 1. Unless
    `classwise` is set, the multiclass task bins each row's highest probability. Sampling noise
    biases the value upwards. `debiased()` and `interval()` estimate the true error.

    Args:
        norm: "l1" is the formula above, "l2" the root mean square difference, and "max" the
            largest.
        average: For `classwise` and multilabel: the "macro" or "weighted" mean of the classes'
            errors, the error of their pooled bins ("micro"), or None for one error per class.
        classes: The classes or labels to include in the result.

    >>> CalibrationError("binary", n_bins=10)([0.92, 0.92, 1.0, 1.0], [1, 1, 1, 0])
    tensor(0.2100, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _averaging: Averaging

    def __init__(
        self,
        task: TaskName,
        *,
        norm: Norm = "l1",
        classwise: bool = False,
        average: ClassAverage | None = "macro",
        classes: Sequence[int] | None = None,
        **options: Unpack[BinOptions],
    ) -> None:
        super().__init__(task, classwise=classwise, **options)
        self.norm = validate_choice("norm", norm, get_args(Norm))
        validate_choice("average", average, CLASS_AVERAGES)
        if self._histogram.top_label and (average != "macro" or classes is not None):
            raise ValueError(
                "`average` and `classes` require `classwise=True`, since top-label calibration "
                f"has a single value, but got average={average!r} and classes={classes!r}."
            )
        self._averaging = Averaging.from_arguments(self.task, average, classes)
        self._output = self._averaging.output

    def evaluate(self, view: StateView) -> Array:
        bins = self._get_bins(view)
        return self._compute_score(bins, formulas.compute_residuals(bins))

    def estimate(self, view: StateView) -> Estimate:
        combines_labels = self._has_per_class_bins and self._averaging.combines_classes
        return BinnedCalibrationError(
            self._get_bins(view),
            self._compute_score,
            self._output is OutputType.VECTOR,
            combines_labels,
        )

    def debiased(self, *, independent: bool = False) -> Tensor:
        """Return the median-unbiased estimate of the calibration error.

        It is the limit of `interval` as its level tends to 0.

        Args:
            independent: As for `interval`.
        """
        return self.interval(_POINT_ESTIMATE_LEVEL, independent=independent).low

    def _get_bins(self, view: StateView) -> Array:
        """Return the (bins, 4) sums, with a leading class axis unless the classes are pooled.

        `formulas.calibration` describes the four sums of each bin.
        """
        histogram, averaging = view[self._histogram], self._averaging
        if not self._has_per_class_bins:
            return self._merge_bins(histogram[0])
        # `select_classes` indexes the last axis, so move the class axis there and back.
        selected_bins = averaging.select_classes(histogram.swapaxes(0, 2)).swapaxes(0, 2)
        return self._merge_bins(
            selected_bins.sum(0) if averaging.average == "micro" else selected_bins
        )

    def _compute_score(self, bins: Array, residuals: Array) -> Array:
        """Return the calibration error.

        Args:
            bins: The result of `_get_bins`.
            residuals: For each bin, the weight of its positives minus the sum of its probabilities.
        """
        bin_weights = bins[..., NEGATIVES] + bins[..., POSITIVES]
        errors = formulas.compute_calibration_error(bin_weights, residuals, self.norm)
        if not self._has_per_class_bins or self._averaging.average == "micro":
            return errors
        return self._averaging.average_selected_classes(errors, bins[..., POSITIVES].sum(-1))


class ReliabilityCurve(BinnedMetric):
    """The (frequency, confidence, weight) of each nonempty bin.

    A bin's frequency is its fraction of positives, and its confidence is its mean predicted
    probability. They are equal for a calibrated model.

    With `classwise`, and for multilabel, each field is a list with one tensor per class.

    >>> curve = ReliabilityCurve("binary", n_bins=2)([0.25, 0.5, 1.0], [0, 0, 1])
    >>> curve.frequency.tolist(), curve.confidence.tolist(), curve.weight.tolist()
    ([0.0, 0.5], [0.25, 0.75], [1.0, 2.0])
    """

    _output = OutputType.CURVE
    _logging_advice = "`CalibrationError`"
    _traceable = False

    def evaluate(self, view: StateView) -> ReliabilityPoints:
        curves = list(
            map(formulas.compute_reliability_points, self._merge_bins(view[self._histogram]))
        )
        if not self._has_per_class_bins:
            return curves[0]
        return ReliabilityPoints(*map(list, zip(*curves, strict=True)))

    def _describe_value(self) -> Description:
        histogram = self._histogram
        return replace(
            super()._describe_value(),
            top_label=histogram.top_label,
            uniform_bins=histogram.bin_count,
        )


class BrierDecomposition(BinnedMetric):
    """Four parts, with `BrierScore` = reliability - resolution + uncertainty + within_bin.

    For a class with frequency q, reliability is the weighted mean of (frequency_b - confidence_b)^2
    over its bins b, resolution is the weighted mean of (frequency_b - q)^2, and uncertainty is
    q (1 - q). within_bin is the remainder: the variance of the probabilities inside the bins, minus
    twice their covariance with the target. The parts are summed over the classes, and averaged over
    the labels of a multilabel task.

    Args:
        scale_by_half: Halve every part, as `BrierScore` does.

    >>> parts = BrierDecomposition("binary", scale_by_half=True)([0.25, 0.75], [0, 1])
    >>> [part.item() for part in parts]
    [0.0625, 0.25, 0.25, 0.0]
    """

    _output = OutputType.VECTOR
    _field_names = BrierParts._fields

    def __init__(
        self, task: TaskName, *, scale_by_half: bool = False, **options: Unpack[BinOptions]
    ) -> None:
        super().__init__(task, classwise=True, **options)
        # `evaluate` takes the mean over the classes. For multiclass, `_scale` turns that mean into
        # their sum or, with `scale_by_half`, into half of their sum.
        self._scale = get_brier_upper_bound(scale_by_half) * (
            self.task.width / 2 if self.task.is_multiclass else 1
        )

    def evaluate(self, view: StateView) -> BrierParts:
        parts = formulas.decompose_brier_score(self._merge_bins(view[self._histogram]))
        return BrierParts(*xp.nanmean(parts) * self._scale)

"""The statistical types of a metric's value. `intervals.policy` selects the method for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.statistics.counts import Counts
from torch_clfmetrics.statistics.losses import LossSums, Moments, TargetSums
from torch_clfmetrics.statistics.steps import Ranking

PointSelection = Literal["condition", "optimum"] | None
"""How a score selects one point of a curve, or None if it selects none.

The point either meets a fixed "condition", such as a minimum recall, or is the curve's "optimum".
Such a score is discontinuous in the rows' weights, so it needs the bootstrap instead of the
jackknife.
"""


class UnsupportedReason(Enum):
    """The reason why a value has none of the estimate types below, and so has no interval."""

    UNKNOWN = auto()
    """An arbitrary formula, for which only resampling the clusters is known to be valid."""
    CURVE = auto()
    """A curve without a confidence band."""
    PER_SAMPLE = auto()
    """One value for each sample."""
    BEST_CONSTANT = auto()
    """The score of predicting the most frequent of several classes or labels."""
    BINNED_CALIBRATION = auto()
    """A binned calibration statistic whose bias is not corrected."""
    PRODUCT = auto()
    """The product of p(true class) over all rows, which decreases with the row count."""
    EXTREME_GROUPS = auto()
    """The worst value among groups, or the gap or ratio between the extreme groups."""


@dataclass(frozen=True, eq=False)
class Proportion:
    """A binomial proportion."""

    successes: Array
    trials: Array
    combines_labels: bool = False
    """Whether the value combines several labels of each multilabel row."""
    is_per_sample: bool = False
    """Whether its trials are whole samples instead of rows."""


@dataclass(frozen=True, eq=False)
class TableScore:
    """Any function of per-class counts or of a confusion matrix."""

    score: Callable[[Any], Array]
    """Maps `table`, which may have leading axes of resamples, to the value."""
    table: Any
    """`Counts`, or a confusion matrix."""
    bounds: tuple[float, float]
    """The minimum and the maximum of the score."""
    combines_classes: bool = False
    """Whether the value combines the counts of several classes or labels."""
    combines_labels: bool = False
    """Whether the value combines several labels of each multilabel row."""
    class_sizes: Array = None
    """The number of rows that each class's value uses.

    It is None unless the score is per class, or is the macro mean of per-class values.
    """
    is_mean_of_proportions: bool = False
    """Whether the value is the macro mean of proportions whose denominators are `class_sizes`."""
    class_support: Array = None
    """The support (TP + FN) of each class in `class_sizes`, or None if that field is None."""

    @classmethod
    def from_averaging(
        cls,
        score: Callable[[Any], Array],
        table: Any,
        bounds: tuple[float, float],
        averaging: Averaging,
        class_sizes: Array,
        is_proportion: bool = False,
    ) -> "TableScore":
        """Create the estimate of a score under `averaging`.

        Args:
            score: Maps `table` to the value.
            table: `Counts`, or a confusion matrix.
            bounds: The minimum and the maximum of the score.
            averaging: How the score selects and combines the classes.
            class_sizes: For every class, the number of rows that its value uses. It is None if the
                score is not computed class by class.
            is_proportion: Whether each class's value is a proportion of its `class_sizes` rows.
        """
        selected_sizes = None
        if not averaging.combines_classes and isinstance(table, Counts):
            selected_sizes = averaging.select_classes(
                table.support if class_sizes is None else class_sizes
            )
        elif class_sizes is not None and averaging.average == "macro":
            selected_sizes = averaging.select_classes(class_sizes)
        support = None if selected_sizes is None else averaging.select_classes(table.support)
        is_mean_of_proportions = (
            is_proportion and averaging.combines_classes and selected_sizes is not None
        )
        return cls(
            score,
            table,
            bounds,
            averaging.combines_classes,
            averaging.combines_labels,
            selected_sizes,
            is_mean_of_proportions,
            support,
        )


@dataclass(frozen=True, eq=False)
class MeanScore:
    """The mean of a per-row score that ranges from `lower_bound` to 1."""

    moments: Moments
    lower_bound: float
    is_per_class: bool = False
    """Whether each column of `moments` gives a value. If not, there is only one column."""
    is_per_sample: bool = False
    """Whether the mean is over whole samples or groups instead of rows."""


@dataclass(frozen=True, eq=False)
class Mean:
    """The mean of unbounded values. Each element of the arrays in `moments` gives one mean."""

    moments: Moments


@dataclass(frozen=True, eq=False)
class MeanOfLoss:
    """A monotone `transform` of the mean of a loss that ranges from 0 to `upper_bound`."""

    moments: Moments
    upper_bound: float
    transform: Callable[[Array], Array]
    is_decreasing: bool
    """Whether `transform` is decreasing, so that it swaps the bounds of the interval."""
    is_per_class: bool
    """Whether each column of `moments` gives a value, instead of only their mean."""
    is_per_sample: bool = False
    """Whether the mean is over whole samples or groups instead of rows."""
    min_error_loss: float | None = None
    """The minimum loss of a misclassified row, or None.

    If it is set, the interval's upper bound allows for confident errors that were not observed.
    """


@dataclass(frozen=True, eq=False)
class RatioOfLosses:
    """A function of two mean losses: a model's, and the best constant prediction's."""

    score: Callable[[tuple[LossSums, TargetSums]], Array]
    losses: LossSums
    targets: TargetSums
    loss_name: str
    """The field of `losses` that `score` reads."""
    class_losses: Array
    """The loss `loss_name`, summed over the rows of each class, or over each label's positives."""
    is_per_class: bool
    """Whether there is one value per label, instead of a scalar."""
    combines_labels: bool
    """Whether the value combines several labels of each multilabel row."""


@dataclass(frozen=True, eq=False)
class BinnedCalibrationError:
    """A norm of the differences between each bin's frequency and confidence."""

    bins: Array
    """The (bins, 4) or (classes, bins, 4) sums that `formulas.calibration` describes."""
    score: Callable[[Array, Array], Array]
    """Maps the bins and their residuals, which may have leading axes, to the norm."""
    is_per_class: bool
    """Whether there is one value per class or label, instead of a scalar."""
    combines_labels: bool
    """Whether the value combines several classes or labels of each row."""


@dataclass(frozen=True, eq=False)
class RankingEstimate:
    """Any function of stored or binned scores."""

    ranking: Ranking
    averaging: Averaging
    needs_negatives: bool
    """Whether a class's score is undefined without negatives. Every score needs positives."""
    point_selection: PointSelection = None
    needs_rows: bool = False
    """Whether the score needs individual rows, because per-class histograms are insufficient."""


@dataclass(frozen=True, eq=False)
class ROCArea(RankingEstimate):
    """The full area under each class's ROC curve, or the macro mean of those areas."""

    compute_value: Callable[[], Array] = field(kw_only=True)
    """Returns the metric's value."""


@dataclass(frozen=True, eq=False)
class Difference:
    """The difference between two models, whose test provides its own interval."""

    run_test: Callable[[float], Any]
    """Maps a confidence level to a `base.results.Comparison`."""


type Estimate = (
    UnsupportedReason
    | Proportion
    | TableScore
    | MeanScore
    | Mean
    | MeanOfLoss
    | RatioOfLosses
    | BinnedCalibrationError
    | RankingEstimate
    | Difference
)

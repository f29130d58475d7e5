"""torchmetrics' conventions for averaging a ratio of counts over the classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.averaging import Averaging, Ratio
from torch_clfmetrics.statistics.counts import Counts


@dataclass(frozen=True)
class DropInAveraging(Averaging):
    """The averaging of the drop-in replacements for torchmetrics' classes.

    If there are no rows, a ratio is `zero_division` and an average over no classes is 0, whereas
    `Averaging` gives NaN.
    """

    excludes_ignored_class: bool = False
    """Whether the class whose index equals `ignore_index` is excluded from the average."""
    includes_absent_classes: bool = False
    """Whether a macro average includes the classes that are in neither targets nor predictions."""
    requires_support: bool = False
    """Whether a macro average includes only the classes that occur in the targets."""

    def get_defined_mask(self, counts: Counts) -> Array:
        """Return a (..., classes) mask of the classes that a macro average includes."""
        if self.includes_absent_classes or not self.task.is_multiclass:
            return counts.tp >= 0  # All True.
        return (counts.support if self.requires_support else counts.support + counts.fp) > 0

    def compute_ratio(self, formula: Callable[[Counts], Ratio], counts: Counts) -> Array:
        """Compute a ratio of counts under this averaging.

        Args:
            formula: Maps the counts to each class's numerator and denominator.
            counts: The counts, each of shape (..., classes).

        Returns:
            The (..., classes) ratios if `average` is "none", and otherwise their (...) average.
        """
        numerator, denominator = formula(counts)
        if self.average == "micro":
            return self.divide(self.sum_classes(numerator), self.sum_classes(denominator))
        values = self.divide(numerator, denominator)
        if self.average == "none":
            return values
        weights = counts.support if self.average == "weighted" else self.get_defined_mask(counts)
        total_weight = self.sum_classes(weights)
        # The ratio of a class with weight 0 may be NaN, which must not reach the sum.
        weighted_sum = self.sum_classes(xp.where(weights > 0, values * weights, 0))
        # A total weight of 0 is replaced with 1, so that the average of no classes is 0.
        return weighted_sum / (total_weight + (total_weight == 0))

    @cached_property
    def _class_indices(self) -> Tensor | None:
        """The indices of the classes that contribute to the result, or None if all do."""
        return super()._class_indices if self.excludes_ignored_class else None

"""The metadata that a plot needs in addition to a metric's value."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_clfmetrics.base.results import OutputType


@dataclass(frozen=True)
class Description:
    """The title, labels and bounds with which a metric's value is plotted."""

    title: str
    output: OutputType
    """The category of the value, such as a scalar or a curve."""
    higher_is_better: bool | None
    """None if neither a higher nor a lower value is better."""
    upper_bound: float | None
    """The metric's `plot_upper_bound`: the upper limit of the value's axis, if any."""
    num_classes: int
    """The number of classes or labels, and 1 for the binary task."""
    entries: Sequence[str]
    """The names of a vector's elements or, for a curve, of the classes that are plotted."""
    axes: Sequence[Sequence[str] | None] = ()
    """The labels along each axis of a table, or None for an axis without labels."""
    confusion: bool = False
    """Whether the value is a confusion matrix, of true classes by predicted classes."""
    hull: bool = False
    """Whether a ROC curve contains only the vertices of its convex hull."""
    top_label: bool = False
    """Whether a reliability curve uses only each row's highest probability."""
    uniform_bins: int | None = None
    """The number of bins of a reliability curve, if they have equal widths, and otherwise None."""
    from_logits: bool = False
    """Whether the thresholds of a ROC curve are logits."""
    level: float | None = None
    """The confidence level of the intervals that are drawn, if it is known."""
    point_metric_name: str = ""
    """The name of the metric whose operating point is marked on a curve."""

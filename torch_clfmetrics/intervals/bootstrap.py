"""Bootstrap intervals for any score of a contingency table, by resampling its cells.

The resamples come from a private NumPy generator with a fixed seed, so equal counts give equal
bounds on every device and rank.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Interval
from torch_clfmetrics.statistics.counts import Counts

_MIN_RESAMPLES = 2000
# The minimum number of resamples outside the interval, in both tails together.
_MIN_TAIL_RESAMPLES = 100
# At this confidence level, `_MIN_TAIL_RESAMPLES` requires a million resamples in total.
_MAX_LEVEL = 0.9999
# The number of cells drawn at a time, which bounds each temporary array at about 16 MiB.
_CELLS_PER_CHUNK = 2**21
# Poisson draws overflow int64 not far above this count. Larger counts use gamma draws, whose
# distribution is then practically the same.
_MAX_POISSON_COUNT = 2.0**60
# These two functions use torch, because NumPy's equivalents loop over the classes.
_compute_quantiles = xp.accept_numpy_arrays(torch.nanquantile)
_sum_by_index = xp.accept_numpy_arrays(
    lambda like, index, terms: torch.zeros_like(like).index_add(-1, index, terms)
)
"""`_sum_by_index(like, index, terms)` adds `terms[..., i]` to element `index[i]` of zeros.

The result has the shape of `like`.
"""


class ContingencyCells(NamedTuple):
    """The disjoint cells of a contingency table.

    Their counts include pseudo-counts. Otherwise an error that a model has not yet made would have
    probability 0 in every resample.
    """

    counts: Array
    to_table: Callable[[Array], Any]
    """Converts resampled `counts` to the table that the score takes, preserving leading axes."""
    is_bayesian: bool = False
    """Whether to use the Bayesian bootstrap, which draws gamma counts.

    It is better for few, small cells. The Poisson bootstrap is better for many small classes.
    """


def compute_bootstrap_interval(
    score: Callable[[Any], Array],
    table: Array,
    level: float,
    combines_classes: bool,
    is_mean_of_proportions: bool = False,
) -> Interval:
    """Compute the percentile bootstrap interval of a score.

    Args:
        score: Maps tables with a leading axis of resamples to their values.
        table: A confusion matrix, or per-class `Counts`.
        level: The confidence level.
        combines_classes: Whether the score combines several classes. Averaging reduces their
            variance but not their bias, so the bounds are then bias-corrected.
        is_mean_of_proportions: Whether the score is a macro mean of proportions, which always uses
            the Bayesian bootstrap. In a Poisson resample, a rare class's denominator is often 0,
            which would bias the mean.

    Returns:
        Bounds with the shape of the score.
    """
    if level > _MAX_LEVEL:
        raise ValueError(f"A bootstrap takes a `level` up to {_MAX_LEVEL}, but got {level}.")
    if not isinstance(table, Counts):
        cells = ContingencyCells(add_pseudo_counts(xp.to_numpy(table)), lambda matrices: matrices)
    elif table.is_multiclass:
        cells = _create_class_cells(*map(xp.to_numpy, (table.tp, table.fp, table.fn)))
    else:
        cells = _create_label_cells(table.map(xp.to_numpy), combines_classes)
    generator, counts = np.random.default_rng(0), cells.counts
    draw_counts = (
        generator.standard_gamma
        if cells.is_bayesian or is_mean_of_proportions or counts.max() > _MAX_POISSON_COUNT
        else generator.poisson
    )
    resample_count = max(_MIN_RESAMPLES, round(_MIN_TAIL_RESAMPLES / (1 - level)))
    resamples_per_chunk = min(resample_count, math.ceil(_CELLS_PER_CHUNK / counts.size))
    resample_chunks = (
        draw_counts(counts, (resamples_per_chunk, *counts.shape))
        for _ in range(0, resample_count, resamples_per_chunk)
    )
    resampled_scores = np.concat(
        [score(cells.to_table(xp.double(chunk))) for chunk in resample_chunks]
    )
    bounds = _compute_quantiles(resampled_scores, np.array([1 - level, 1 + level]) / 2, 0)
    if combines_classes:
        # Subtract the bias twice: once for the resamples relative to the observed value, and once
        # for the observed value relative to the true value.
        bounds -= 2 * (xp.nanmean(resampled_scores, 0) - score(cells.to_table(cells.counts)))
    return Interval(*bounds)


def _create_label_cells(counts: Counts, combines_labels: bool) -> ContingencyCells:
    """Create the (4, labels) cells TP, FP, FN and TN of a binary or multilabel task.

    Each cell of a label with rows gets Jeffreys' pseudo-count of 1/2. If `combines_labels`, that
    pseudo-count is divided by the number of labels.
    """
    pseudo_counts = np.sign(counts.total) / (2 * len(counts.tp) if combines_labels else 2)
    cell_counts = np.array([counts.tp, counts.fp, counts.fn, counts.tn]) + pseudo_counts
    return ContingencyCells(
        cell_counts, lambda resampled: Counts(*xp.unstack(resampled)), is_bayesian=True
    )


def add_pseudo_counts(matrix: Array) -> Array:
    """Return a confusion matrix plus two pseudo-counts, which are spread over its cells.

    One is spread over the diagonal, and the other over the off-diagonal cells.
    """
    true_fractions, predicted_fractions = _distribute_pseudo_count(matrix.sum(1))
    error_fractions = np.outer(true_fractions, predicted_fractions) - np.diag(
        true_fractions * predicted_fractions
    )
    return matrix + np.diag(true_fractions) + error_fractions / error_fractions.sum()


def _create_class_cells(tp: Array, fp: Array, fn: Array) -> ContingencyCells:
    """Create the cells of a sparse multiclass confusion matrix that has the given per-class counts.

    The diagonal cells come first, followed by the off-diagonal cells of `_pair_errors`.
    """
    true_fractions, predicted_fractions = _distribute_pseudo_count(tp + fn)
    tp, class_count = tp + true_fractions, len(tp)
    true_classes, predicted_classes, error_counts = _pair_errors(
        fn + true_fractions, fp + predicted_fractions, 2 * tp + fp + fn
    )

    def to_table(resampled: Array) -> Counts:
        correct, incorrect = resampled[..., :class_count], resampled[..., class_count:]
        return Counts(
            correct,
            _sum_by_index(correct, predicted_classes, incorrect),
            _sum_by_index(correct, true_classes, incorrect),
        )

    return ContingencyCells(np.concat([tp, error_counts]), to_table)


def _distribute_pseudo_count(support: Array) -> tuple[Array, Array]:
    """Spread one pseudo-count evenly over the classes whose `support` is positive.

    Returns:
        Two distributions over the classes: that of the true class, and that of an incorrectly
        predicted class. If only one class has support, the second is uniform over the others.
    """
    true_fractions = np.sign(support)
    predicted_fractions = true_fractions if true_fractions.sum() > 1 else 1 - true_fractions
    return true_fractions / true_fractions.sum(), predicted_fractions / predicted_fractions.sum()


def _pair_errors(fn: Array, fp: Array, class_sizes: Array) -> tuple[Array, Array, Array]:
    """Construct off-diagonal cells whose row sums are `fn` and whose column sums are `fp`.

    An error is a false negative of one class and a false positive of another, but the counts do not
    record the pairs. Pairing the smallest classes with each other maximizes the variance of an
    average, so the interval is conservative. The class with the most errors cannot pair with
    itself, so its errors are paired with those that remain of the other classes. That is exact for
    two classes.

    Args:
        fn: The false negatives of each class.
        fp: The false positives of each class.
        class_sizes: Each class's number of true rows plus predicted rows, which orders the classes.

    Returns:
        The true class, the predicted class and the count of each cell.
    """
    most_confused_class = (fn + fp).argmax(keepdims=True)
    other_classes = class_sizes.argsort(stable=True)
    other_classes = other_classes[other_classes != most_confused_class]
    # The number of errors that do not involve the most confused class.
    errors_among_others = np.maximum(fn[other_classes].sum() - fp[most_confused_class], 0)
    cumulative_fp = fp[other_classes].cumsum()
    # List all errors twice: ordered by true class, and ordered by predicted class. The false
    # positives of the most confused class start at `errors_among_others` in the second list, so
    # that they end before its false negatives start in the first.
    true_order, predicted_order = (
        np.r_[other_classes, most_confused_class],
        np.r_[other_classes, most_confused_class, other_classes],
    )
    # A boundary is the index in a list at which one class's errors end.
    trailing_boundaries = (
        np.r_[errors_among_others, np.maximum(cumulative_fp, errors_among_others)]
        + fp[most_confused_class]
    )
    true_boundaries = fn[true_order].cumsum()
    predicted_boundaries = np.r_[
        np.minimum(cumulative_fp, errors_among_others), trailing_boundaries
    ]
    # Both sets of boundaries partition the same range of errors. Each segment between two
    # consecutive boundaries is one cell.
    boundaries = np.unique(
        np.r_[true_boundaries, predicted_boundaries].clip(
            max=min(true_boundaries[-1], predicted_boundaries[-1])
        )
    )
    class_pairs = (
        true_order[true_boundaries.searchsorted(boundaries)],
        predicted_order[predicted_boundaries.searchsorted(boundaries)],
    )
    return *class_pairs, np.diff(boundaries, prepend=0)

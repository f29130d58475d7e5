"""Per-class ranking scores.

Each function takes `RankingSteps`, the cumulative counts at decreasing score levels, and returns
one value per class. A score is NaN if its class lacks the positives or negatives it needs.
"""

import math
from functools import reduce
from operator import sub

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.statistics.steps import CurvePoints, RankingSteps


def compute_auroc(steps: RankingSteps) -> Array:
    """Compute the fraction of positive-negative pairs that are ordered correctly. Ties are 1/2."""
    negatives = steps.negatives
    twice_negatives = 2 * negatives[:, None]
    # A positive scores above (negatives - fp) negatives, and ties with (fp - fp_above) negatives.
    twice_concordant_pair_count = steps.sum_over_positives(
        lambda _, fp, fp_above: twice_negatives - fp - fp_above
    )
    return twice_concordant_pair_count / (2 * steps.positives * negatives)


def compute_partial_auroc(steps: RankingSteps, max_fpr: float) -> Array:
    """Compute the area up to `max_fpr`, with McClish's scaling: 1/2 for chance, 1 for perfect."""
    fpr, tpr = _clamp_roc(steps, 0, max_fpr)
    chance_area = max_fpr**2 / 2
    return (1 + (_integrate_trapezoid(fpr, tpr) - chance_area) / (max_fpr - chance_area)) / 2


def compute_auroc_error_bound(steps: RankingSteps, max_fpr: float) -> Array:
    """Bound the error in the AUROC up to `max_fpr` that results from binning the scores.

    The rows in one histogram bin count as tied. The bound holds for every ordering of the rows
    within each bin.
    """
    fpr, tpr = steps.compute_points().compute_rates()
    rectangle_areas = xp.diff(tpr) * xp.diff(xp.minimum(fpr, max_fpr))
    # Tied rows form a diagonal segment of the ROC curve. Reordering them changes the area by at
    # most half of the segment's bounding rectangle, or by all of it if `max_fpr` truncates the
    # segment.
    max_area_error = xp.where(fpr[:, 1:] > max_fpr, rectangle_areas, rectangle_areas / 2).sum(1)
    # Apply McClish's scaling, as `compute_partial_auroc` does.
    return max_area_error / (2 * max_fpr - max_fpr**2)


def compute_average_precision(steps: RankingSteps) -> Array:
    """Compute the mean over the positives of the precision at their score."""

    def compute_precision(tp: Array, fp: Array, _: Array) -> Array:
        # A threshold above every score has tp + fp = 0. Its weight in the sum is 0, but a precision
        # of 0/0 would still make the sum NaN. `math.ulp(0)` is the smallest positive float.
        return tp / xp.maximum(xp.double(tp + fp), math.ulp(0))

    return steps.sum_over_positives(compute_precision) / steps.positives


def compute_log_auc(steps: RankingSteps, min_fpr: float, max_fpr: float) -> Array:
    """Compute the mean TPR over log(FPR) from `min_fpr` to `max_fpr`, by the trapezoidal rule."""
    fpr, tpr = _clamp_roc(steps, min_fpr, max_fpr)
    return _integrate_trapezoid(xp.log(fpr), tpr) / math.log(max_fpr / min_fpr)


def compute_equal_error_rate(steps: RankingSteps) -> Array:
    """Compute the FPR at which the ROC curve crosses FPR + TPR = 1, where FPR equals FNR."""
    fpr, tpr = steps.compute_points_in_range(
        lambda points: sum(points.compute_rates()), low=1, high=1
    ).compute_rates()
    return _interpolate_curves(fpr + tpr, fpr, 1)[:, 0]


def compute_fpr_at_tpr(steps: RankingSteps, min_tpr: float) -> Array:
    """Compute the lowest FPR of any threshold whose TPR is `min_tpr` or more."""
    fpr, tpr = steps.compute_points_in_range(_compute_tpr, min_tpr, min_tpr).compute_rates()
    return xp.where(steps.positives > 0, xp.amin(xp.where(tpr < min_tpr, 1, fpr)), math.nan)


def compute_kolmogorov_smirnov(steps: RankingSteps) -> Array:
    """Compute the maximum of |TPR - FPR|."""
    rate_differences = (
        abs(sub(*steps.compute_points(level_slice).compute_rates()))
        for level_slice in steps.split_levels()
    )
    return reduce(xp.maximum, map(xp.amax, rate_differences))


def count_hits_at_k(steps: RankingSteps, k: int) -> tuple[Array, Array]:
    """Count the `k` highest-scoring rows of each class. Rows tied at rank k count fractionally.

    Returns:
        The number of positives among those rows, and the number of those rows, which is less than
        `k` if the class has fewer rows.
    """
    points = steps.compute_points_in_range(lambda points: points.predicted, k, k)
    row_count = xp.minimum(steps.positives + steps.negatives, k)
    return _interpolate_curves(points.predicted, points.tp, k)[:, 0], row_count


def _compute_fpr(points: CurvePoints) -> Array:
    fpr, _ = points.compute_rates()
    return fpr


def _compute_tpr(points: CurvePoints) -> Array:
    _, tpr = points.compute_rates()
    return tpr


def _clamp_roc(steps: RankingSteps, min_fpr: float, max_fpr: float) -> tuple[Array, Array]:
    """Return the ROC curve's FPRs and TPRs, restricted to FPRs in [`min_fpr`, `max_fpr`].

    A point outside that range is replaced by the curve's interpolated point at the nearer bound.
    """
    fpr, tpr = steps.compute_points_in_range(_compute_fpr, min_fpr, max_fpr).compute_rates()
    left_clamped_tpr = xp.where(fpr >= min_fpr, tpr, _interpolate_curves(fpr, tpr, min_fpr))
    return fpr.clip(min_fpr, max_fpr), xp.where(
        fpr <= max_fpr, left_clamped_tpr, _interpolate_curves(fpr, tpr, max_fpr)
    )


def _integrate_trapezoid(x: Array, y: Array) -> Array:
    return (xp.diff(x) * (y[:, 1:] + y[:, :-1])).sum(1) / 2


def _interpolate_curves(x: Array, y: Array, x_value: float) -> Array:
    """Interpolate each class's curve linearly at `x_value`.

    Args:
        x: The (classes, points) x-coordinates, in ascending order.
        y: The y-coordinates, of the same shape.
        x_value: The x-coordinate to interpolate at. Beyond a curve's last point, its last y is
            used.

    Returns:
        The (classes, 1) y-coordinates.
    """
    right_index = (x <= x_value).sum(1, keepdims=True)
    neighbor_indices = xp.concatenate(
        [xp.maximum(right_index - 1, 0), xp.minimum(right_index, x.shape[1] - 1)]
    )
    (x0, x1), (y0, y1) = xp.gather(x, neighbor_indices).T, xp.gather(y, neighbor_indices).T
    return xp.where(x1 != x0, y0 + (y1 - y0) * (x_value - x0) / (x1 - x0), y0)[:, None]

"""Normal-approximation intervals and tests, each on the scale where it is most accurate."""

import math
from collections.abc import Callable

import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import Comparison, Interval
from torch_clfmetrics.intervals.bootstrap import add_pseudo_counts
from torch_clfmetrics.intervals.estimates import RatioOfLosses
from torch_clfmetrics.intervals.proportions import (
    compute_t_critical_value,
    compute_wilson_interval,
    compute_z_critical_value,
)
from torch_clfmetrics.statistics.losses import LossSums, Moments, TargetSums


def compute_transformed_interval(
    value: Array, margin: Array, lower_bound: float, upper_bound: float
) -> Interval:
    """Compute a symmetric interval on a scale that maps the value's range to the real line.

    That scale is the logit if both bounds are finite, the logarithm if one is, and otherwise the
    identity.

    Args:
        value: The estimate.
        margin: The half-width on the original scale. The delta method transforms it.
        lower_bound: The minimum possible value, which may be -inf.
        upper_bound: The maximum possible value, which may be inf.

    Returns:
        The interval, mapped back to the original scale.
    """
    distance_to_lower, distance_to_upper = value - lower_bound, upper_bound - value
    if math.isinf(lower_bound) and math.isinf(upper_bound):
        return Interval(value - margin, value + margin)
    # The exponent is the margin on the transformed scale. An infinite bound adds 0 to it.
    factor = xp.exp(margin / distance_to_lower + margin / distance_to_upper)
    if math.isinf(upper_bound):
        return Interval(
            lower_bound + distance_to_lower / factor, lower_bound + distance_to_lower * factor
        )
    if math.isinf(lower_bound):
        return Interval(
            upper_bound - distance_to_upper * factor, upper_bound - distance_to_upper / factor
        )
    fractions = (
        distance_to_lower / (distance_to_lower + distance_to_upper * scale)
        for scale in (factor, 1 / factor)
    )
    return Interval(
        *(lower_bound + (upper_bound - lower_bound) * fraction for fraction in fractions)
    )


def compute_wald_interval(moments: Moments, level: float) -> Interval:
    """Compute the Wald interval m +/- z * standard error, for the mean m of unbounded values."""
    mean, standard_error = _compute_mean_and_standard_error(moments)
    return compute_transformed_interval(
        mean, compute_z_critical_value(level) * standard_error, -math.inf, math.inf
    )


def _compute_mean_and_standard_error(moments: Moments) -> tuple[Array, Array]:
    row_count, mean = moments.weight, moments.total / moments.weight
    return mean, xp.sqrt(
        xp.maximum(moments.sum_of_squares / row_count - mean**2, 0) / (row_count - 1)
    )


def compute_mean_loss_interval(loss: Moments, level: float, upper_bound: float) -> Interval:
    """Compute an interval for the mean m of each column of a loss in [0, `upper_bound`].

    Student's t interval is computed for log(m / (1 - m / upper_bound)) and mapped back. A good
    model's loss comes from few rows, and on such a skewed sample the Wald interval undercovers.
    """
    z = compute_z_critical_value(level)
    row_count, (mean, standard_error) = loss.weight, _compute_mean_and_standard_error(loss)
    relative_distance_to_bound = 1 - mean / upper_bound
    # The delta method gives the standard error on the transformed scale.
    standard_error = standard_error / (mean * relative_distance_to_bound)
    if upper_bound == math.inf:
        # `standard_error` is now relative to the mean, so about 1 / standard_error^2 rows account
        # for the loss. Apply the first-order Student's t correction for n such rows, which is
        # t / z = 1 + (z^2 + 1) / (4 n).
        standard_error = standard_error * (1 + (z**2 + 1) / 4 * standard_error**2)
    t = xp.convert_like(compute_t_critical_value(level, xp.to_numpy(row_count)), row_count)
    factor = xp.exp(t * standard_error)
    low, high = (
        mean / (relative_distance_to_bound * scale + mean / upper_bound)
        for scale in (factor, 1 / factor)
    )
    # Losses that all equal one bound have no variance, so use Wilson's bound for 0 events.
    zero_event_bound = upper_bound * compute_wilson_interval(0 * row_count, row_count, level).high
    bounds = xp.where(row_count > 1, xp.stack([low, high]), math.nan)
    bounds = xp.where(mean == 0, xp.stack([mean, zero_event_bound]), bounds)
    return Interval(
        *xp.where(
            relative_distance_to_bound <= 0,
            xp.stack([upper_bound - zero_event_bound, mean]),
            bounds,
        )
    )


def compute_auroc_interval(
    area: Array, variance: Array, pair_count: Array, level: float
) -> Interval:
    """Compute the normal interval for logit(`area`), and map it back.

    An area of 1 has no variance. Its interval contains the areas A for which the probability
    A^`pair_count` of ordering that many independent pairs correctly is at least (1 - `level`) / 2.
    The interval of an area of 0 is 1 minus that interval.
    """
    low, high = compute_transformed_interval(
        area, compute_z_critical_value(level) * xp.sqrt(variance), 0, 1
    )
    perfect_lower_bound = xp.exp(math.log((1 - level) / 2) / pair_count)
    low = xp.where(area < 1, xp.where(area == 0, 0, low), perfect_lower_bound)
    high = xp.where(area < 1, xp.where(area == 0, 1 - perfect_lower_bound, high), 1)
    # The comparison is false if `variance` is NaN.
    return Interval(*(xp.where(variance >= 0, bound, math.nan) for bound in (low, high)))


def compare_aurocs(difference: Array, variance: Array, level: float) -> Comparison:
    """Run the two-sided z-test of the `difference` between two AUROCs, given its `variance`."""
    standard_error = xp.sqrt(variance)
    # The statistic 0 / 0 is defined as 0, which gives a p-value of 1.
    statistic = xp.where((difference != 0) | (standard_error != 0), difference / standard_error, 0)
    p_value = xp.erfc(abs(statistic) / math.sqrt(2))
    margin = standard_error * compute_z_critical_value(level)
    low, high = ((difference + side * margin).clip(-1, 1) for side in (-1, 1))
    return Comparison(difference, statistic, p_value, low, high)


def compute_loss_ratio_variance(estimate: RatioOfLosses) -> Array:
    """Compute the delta-method variance: the sum of every row's squared influence.

    A row's influence is the derivative of the value with respect to that row's weight. It is
    `loss_gradient` times the row's loss, plus the `class_gradient` of its class, plus a constant.

    Returns:
        One variance per label if `estimate.is_per_class`, and otherwise their sum.
    """
    loss = Moments(*map(xp.to_numpy, getattr(estimate.losses, estimate.loss_name)))
    class_weights = xp.to_numpy(estimate.targets.total)
    class_losses = xp.to_numpy(estimate.class_losses)
    with torch.inference_mode(False), torch.enable_grad():
        total_loss, target_totals = (
            torch.tensor(array, requires_grad=True) for array in (loss.total, class_weights)
        )
        # The score reads the total of either the log loss or the squared error, so `total_loss`
        # also fills the unused fields. A hard target is 0 or 1, so `target_totals` is also the
        # targets' sum of squares.
        moments = Moments(torch.tensor(loss.weight), total_loss, total_loss)
        value = estimate.score(
            (LossSums(moments, moments), TargetSums(target_totals, target_totals))
        )
        gradients = torch.autograd.grad(value.nansum(), [total_loss, target_totals])
    loss_gradient, class_gradient = (array.nan_to_num(0).numpy() for array in gradients)

    def sum_classes(terms: Array) -> Array:
        """Sum per-class `terms` into one value per loss column. Each label has its own column."""
        return terms.reshape(len(loss_gradient), -1).sum(1)

    # The value is invariant to scaling all weights, so the influences sum to 0.
    constant_influence = (
        -(loss_gradient * loss.total + sum_classes(class_gradient * class_weights)) / loss.weight
    )
    variances = (
        loss_gradient**2 * loss.sum_of_squares
        + 2 * loss_gradient * sum_classes(class_gradient * class_losses)
        + sum_classes(class_gradient**2 * class_weights)
        - constant_influence**2 * loss.weight
    ).clip(min=0)
    return variances if estimate.is_per_class else variances[loss.weight > 0].sum()


def compute_confusion_matrix_interval(
    score: Callable[[Array], Array], matrix: Array, level: float
) -> Interval:
    """Compute the delta-method interval of a scale-invariant `score` of a confusion matrix.

    The score must not change if all cells are multiplied by one factor. Its variance is then the
    sum over the cells of their count times the squared gradient.
    """
    with torch.inference_mode(False), torch.enable_grad():
        cells = torch.from_numpy(add_pseudo_counts(matrix)).requires_grad_()
        (gradient,) = torch.autograd.grad(score(cells), cells)
    margin = compute_z_critical_value(level) * float((cells.detach() * gradient**2).sum().sqrt())
    value = score(matrix)
    return Interval(value - margin, value + margin)

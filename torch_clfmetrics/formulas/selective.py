"""Selective classification: the error rate among the most confident rows.

The rankings here order the rows by confidence, and their positives are the misclassified rows. At a
confidence threshold, the *coverage* is the fraction of rows that are accepted, and the *risk* is
the error rate among them.
"""

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.curves import CurveCounts
from torch_clfmetrics.formulas.points import RiskCoveragePoints
from torch_clfmetrics.statistics.steps import RankingSteps


def compute_mean_risk(steps: RankingSteps, is_discrete: Array) -> Array:
    """Compute each class's area under the risk-coverage curve (AURC).

    It is the mean of E(k) / k over k = 1, ..., N, where E(k) counts the errors among the k most
    confident rows. Averaged over the orders of tied rows, E(k) = intercept + slope * k between
    consecutive curve points. The sum of E(k) / k over such a segment is therefore its number of
    errors, plus its intercept times a difference of harmonic numbers.

    Args:
        steps: The errors and the correct rows, by decreasing confidence.
        is_discrete: Whether weights are row counts. If not, k is continuous, and logarithms replace
            the harmonic numbers, so that the scale of the weights has no effect.

    Returns:
        The (classes,) areas.
    """
    is_discrete = xp.convert_like(is_discrete, steps.tp)
    risk_sum = steps.positives  # The errors of all segments.
    for level_slice in steps.split_levels():
        points = steps.compute_points(level_slice)
        error_counts, accepted_counts = points.tp, points.predicted
        # digamma(k + 1) is the k-th harmonic number minus a constant, which cancels in `diff`.
        harmonic_numbers = xp.where(
            is_discrete, xp.digamma(accepted_counts + 1), xp.log(accepted_counts)
        )
        intercepts = error_counts[:, :-1] - accepted_counts[:, :-1] * (
            xp.diff(error_counts) / xp.diff(accepted_counts)
        )
        # The NaNs are from empty segments, and from 0 * log(0) at the origin.
        risk_sum = risk_sum + xp.nansum(intercepts * xp.diff(harmonic_numbers))
    return risk_sum / (steps.positives + steps.negatives)


def compute_risk_coverage(counts: CurveCounts) -> RiskCoveragePoints:
    """Return the points by increasing coverage, without coverage 0, where the risk is undefined."""
    error_counts, correct_counts, thresholds = (values[1:] for values in counts)
    accepted_counts = error_counts + correct_counts
    return RiskCoveragePoints(
        accepted_counts / accepted_counts[-1:], error_counts / accepted_counts, thresholds
    )

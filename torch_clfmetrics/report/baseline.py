"""The baseline scores of a predictor that ignores its input.

That *constant predictor* predicts the majority class, with the class frequencies as its
probabilities.
"""

import math

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.formulas.counts import compute_baseline_counts
from torch_clfmetrics.formulas.losses import compute_entropy_terms
from torch_clfmetrics.metrics.agreement import TableMetric
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.count_family import RatioMetric
from torch_clfmetrics.statistics.counts import ClassCounts, Counts, Hits


def compute_baseline_score(name: str, metric: ClassificationMetric, counts: Counts) -> float:
    """Return the value that a report's member has for the constant predictor, or NaN if unknown.

    Args:
        name: The member's key in the report.
        metric: The member.
        counts: The per-class counts of the evaluated rows, which give the class frequencies.
    """
    is_multiclass = metric.task.is_multiclass
    is_count_metric = isinstance(metric._statistics[0], ClassCounts | Hits)
    if is_count_metric and isinstance(metric, RatioMetric | TableMetric):
        return float(
            metric._compute_score(
                compute_baseline_counts(counts, is_multiclass, metric._counts.top_k)
            )
        )
    prevalence = xp.to_numpy(counts.support / counts.total)
    # One row per distribution: one for a multiclass task, and one per label otherwise.
    priors = prevalence[None] if is_multiclass else np.stack([1 - prevalence, prevalence], 1)
    # Each score is the mean of its array. AUROC is undefined for a class without positives or
    # without negatives, and average precision for a class without positives.
    baselines_by_name = {
        "auroc": np.full_like(prevalence[(prevalence > 0) & (prevalence < 1)], 0.5),
        "average_precision": prevalence[prevalence > 0],
        "cross_entropy": compute_entropy_terms(priors).sum(1),
        "brier_score": 1 - (priors**2).sum(1),
        "calibration_error": 0 * priors,
    }
    return (
        float(xp.nanmean(baselines_by_name[name].ravel()))
        if name in baselines_by_name
        else math.nan
    )

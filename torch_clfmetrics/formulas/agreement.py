"""Scores of a whole confusion matrix, to which every class contributes.

Balanced accuracy, MCC and kappa take multiclass `Counts`, and sum over their last axis. With t_k
rows of true class k, p_k rows of predicted class k, and N rows in total, the textbook formulas
subtract terms near N^2. The formulas here multiply per-class counts instead, so rounding does not
lose a rare class even if another class has 2^50 rows. n_ij, an element of the (..., classes,
classes) `matrix`, is the number of rows of true class i and predicted class j.
"""

import math

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.statistics.counts import Counts


def convert_to_two_classes(counts: Counts) -> Counts:
    """Convert binary counts to those of the classes 0 and 1, on a new last axis."""
    tp, fn = xp.stack([counts.tn, counts.tp], -1), xp.stack([counts.fp, counts.fn], -1)
    # The FN of one class are the FP of the other, and the TP of one are the TN of the other.
    return Counts(tp, xp.flip(fn), fn, xp.flip(tp))


def compute_balanced_accuracy(counts: Counts, adjusted: bool) -> Array:
    """Compute the mean recall over the K classes that occur in the target.

    If `adjusted`, return (K * mean recall - 1) / (K - 1), which is 0 for random predictions.
    """
    recall_sum, class_count = xp.nansum(counts.tp / counts.support), xp.sign(counts.support).sum(-1)
    if adjusted:
        return xp.where(class_count > 1, (recall_sum - 1) / (class_count - 1), math.nan)
    return recall_sum / class_count


def compute_matthews_corrcoef(counts: Counts) -> Array:
    """Compute sum_k (TP_k TN_k - FP_k FN_k) / sqrt(sum_k t_k (N - t_k) sum_k p_k (N - p_k)).

    It is 0 if either the target or the prediction is constant.
    """
    target_variance = (counts.support * counts.negatives).sum(-1)
    predicted_variance = (counts.predicted * counts.predicted_negatives).sum(-1)
    value = counts.determinant.sum(-1) / (xp.sqrt(target_variance) * xp.sqrt(predicted_variance))
    value = xp.where(xp.isfinite(value), value.clip(-1, 1), 0)
    return xp.where(counts.support.any(-1), value, math.nan)


def compute_kappa(counts: Counts) -> Array:
    """Compute Cohen's kappa, (observed agreement - chance agreement) / (1 - chance agreement).

    That equals sum_k (TP_k TN_k - FP_k FN_k) / sum_k t_k (N - p_k).
    """
    return counts.determinant.sum(-1) / (counts.support * counts.predicted_negatives).sum(-1)


def compute_weighted_kappa(matrix: Array, power: int) -> Array:
    """Compute 1 - N sum_ij w_ij n_ij / sum_ij w_ij t_i p_j, with w_ij = |i - j|^power."""
    classes = xp.double(xp.arange(matrix.shape[-1], matrix))
    distances = abs(classes[:, None] - classes) ** power
    true_totals, predicted_totals = matrix.sum(-1), matrix.sum(-2)
    expected_disagreement = (true_totals @ distances * predicted_totals).sum(-1)
    return 1 - true_totals.sum(-1) * (matrix * distances).sum((-2, -1)) / expected_disagreement


def compute_likelihood_ratios(counts: Counts) -> Array:
    """Return the (..., 2, classes) ratios TPR / FPR and FNR / TNR. A division by 0 gives NaN."""
    tpr_and_fnr = xp.stack([counts.tp, counts.fn], -2) / counts.support[..., None, :]
    fp_and_tn = xp.stack([counts.fp, counts.tn], -2)
    ratios = tpr_and_fnr * counts.negatives[..., None, :] / fp_and_tn
    return xp.where(ratios < math.inf, ratios, math.nan)


def compute_expected_cost(matrix: Array, costs: Array) -> Array:
    """Compute (1/N) sum_ij cost_ij n_ij."""
    return (matrix * costs).sum((-2, -1)) / matrix.sum((-2, -1))

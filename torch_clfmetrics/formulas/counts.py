"""Formulas on the per-class counts TP, FP, FN and TN, whose sum is N. Most are ratios."""

import math
from collections.abc import Callable

import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.averaging import Ratio
from torch_clfmetrics.statistics.counts import Counts


def compute_accuracy(counts: Counts) -> Ratio:
    """Compute (TP + TN) / N: the fraction of correct binary predictions."""
    return Ratio(counts.tp + counts.tn, counts.total)


def compute_error_rate(counts: Counts) -> Ratio:
    """Compute (FP + FN) / N: the fraction of incorrect binary predictions."""
    return Ratio(counts.fp + counts.fn, counts.total)


def compute_selection_rate(counts: Counts) -> Ratio:
    """Compute (TP + FP) / N: the fraction of rows that are predicted positive."""
    return Ratio(counts.predicted, xp.broadcast_to(counts.total, counts.tp.shape))


def compute_precision(counts: Counts) -> Ratio:
    """Compute TP / (TP + FP): the fraction of positive predictions that are correct."""
    return Ratio(counts.tp, counts.predicted)


def compute_recall(counts: Counts) -> Ratio:
    """Compute TP / (TP + FN): the fraction of positives that are predicted positive."""
    return Ratio(counts.tp, counts.support)


def compute_false_positive_rate(counts: Counts) -> Ratio:
    """Compute FP / (FP + TN): the fraction of negatives that are predicted positive."""
    return Ratio(counts.fp, counts.negatives)


def compute_false_negative_rate(counts: Counts) -> Ratio:
    """Compute FN / (TP + FN): the fraction of positives that are predicted negative."""
    return Ratio(counts.fn, counts.support)


def compute_specificity(counts: Counts) -> Ratio:
    """Compute TN / (TN + FP): the fraction of negatives that are predicted negative."""
    return Ratio(counts.tn, counts.negatives)


def compute_negative_predictive_value(counts: Counts) -> Ratio:
    """Compute TN / (TN + FN): the fraction of negative predictions that are correct."""
    return Ratio(counts.tn, counts.predicted_negatives)


def compute_jaccard(counts: Counts) -> Ratio:
    """Compute TP / (TP + FP + FN): the intersection over union of target and prediction."""
    return Ratio(counts.tp, counts.support + counts.fp)


def compute_dice(counts: Counts, ignore_empty: bool) -> Array:
    """Compute 2 TP / (2 TP + FP + FN).

    A class without positives gets NaN if `ignore_empty`. Otherwise it gets 1 if it was never
    predicted, and 0 if it was.
    """
    values = 2 * counts.tp / (counts.support + counts.predicted)
    if ignore_empty:
        return xp.where(counts.support > 0, values, math.nan)
    return xp.where(counts.total > 0, xp.fill_nan(values, 1), math.nan)


def compute_youden_j(counts: Counts) -> Ratio:
    """Compute recall + specificity - 1, as (TP TN - FP FN) / ((TP + FN) (TN + FP)).

    The terms are nonlinear in the counts, so a micro average must pool the counts first.
    """
    return Ratio(counts.determinant, counts.support * counts.negatives)


def reweight_to_prevalence(counts: Counts, prevalence: Array) -> Counts:
    """Rescale `counts` to sum to 1 per class, with the fraction `prevalence` of positives.

    Recall and specificity are unchanged. A class without positives or without negatives gets all
    zeros, because one of its rates is undefined.
    """
    is_defined = xp.minimum(counts.support, counts.negatives) > 0
    positive_scale = xp.where(is_defined, prevalence / counts.support, 0)
    negative_scale = xp.where(is_defined, (1 - prevalence) / counts.negatives, 0)
    return Counts(
        counts.tp * positive_scale,
        counts.fp * negative_scale,
        counts.fn * positive_scale,
        counts.tn * negative_scale,
    )


def compute_f_beta(counts: Counts, beta: float) -> Ratio:
    """Compute TP / (TP + a FN + (1 - a) FP), with a = beta^2 / (1 + beta^2).

    In this form, beta = 0 gives exactly precision and beta = inf exactly recall.
    """
    beta_squared = beta * beta
    fn_weight = 1.0 if beta_squared == math.inf else beta_squared / (1 + beta_squared)
    return Ratio(counts.tp, counts.tp + fn_weight * counts.fn + (1 - fn_weight) * counts.fp)


def compute_majority_accuracy(counts: Counts) -> Ratio:
    """Compute max(TP + FN, TN + FP) / N: the accuracy of always predicting the majority label."""
    return Ratio(xp.maximum(counts.support, counts.negatives), counts.total)


def compute_baseline_counts(
    counts: Counts,
    is_multiclass: bool,
    top_k: int,
    select_classes: Callable[[Array], Array] = lambda values: values,
) -> Counts:
    """Compute the counts of always predicting the most frequent label or classes.

    Args:
        counts: The model's counts. Only each class's numbers of positives and negatives are used.
        is_multiclass: Whether the classes are mutually exclusive.
        top_k: How many of the most frequent classes are predicted, for a multiclass task.
        select_classes: Selects the classes that may be predicted, from the last axis.

    Returns:
        Counts of the same shape.
    """
    support = counts.support
    if not is_multiclass:
        predicts_positive = support > counts.negatives
        tp, fp = support * predicts_positive, counts.negatives * predicts_positive
        return Counts(tp, fp, support - tp, counts.negatives - fp)
    classes = select_classes(xp.arange(support.shape[-1], support))
    classes_by_frequency = classes[(-select_classes(support)).argsort(stable=True)]
    tp = support * _create_class_mask(support, classes_by_frequency[..., :top_k])
    fn = support - tp
    # Each incorrect row is a false positive of the most frequent class only.
    fp = fn.sum(-1, keepdims=True) * _create_class_mask(support, classes_by_frequency[..., :1])
    return Counts(tp, fp, fn)


def to_binary_confusion_matrices(counts: Counts) -> Array:
    """Return [[TN, FP], [FN, TP]] for each label."""
    elements = xp.stack([counts.tn, counts.fp, counts.fn, counts.tp], -1)
    return elements.reshape(*counts.tp.shape, 2, 2)


def normalize_confusion_matrix(matrix: Array, over: str) -> Array:
    """Divide a (..., true classes, predicted classes) `matrix` by its sums. 0/0 gives 0.

    `over` selects what sums to 1: each row for "true", each column for "pred", or the whole matrix
    for "all".
    """
    axes = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}[over]
    return xp.fill_nan(matrix / matrix.sum(axes, keepdims=True), 0)


@xp.accept_numpy_arrays
def _create_class_mask(like: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return an array shaped like `like`, with 1 at the last-axis indices `classes`, else 0."""
    return torch.zeros_like(like).scatter(-1, classes, 1)

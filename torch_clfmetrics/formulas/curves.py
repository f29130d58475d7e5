"""Curves of one class, from its counts at decreasing thresholds, in scikit-learn's order."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.points import (
    DETPoints,
    GainPoints,
    NetBenefitPoints,
    PrecisionRecallPoints,
    ROCPoints,
)
from torch_clfmetrics.statistics.steps import RankingSteps

BAND_GRID = np.arange(1, 100) / 100
"""The x values at which a curve's confidence band is evaluated."""
# A recall that is below a grid value by at most this rounding error still reaches that value.
_RECALL_TOLERANCE = 1e-12


class CurveCounts(NamedTuple):
    """One class's counts by decreasing threshold.

    The first point predicts no row as positive, and the last point predicts all rows as positive.
    """

    tp: Array
    fp: Array
    thresholds: Array


def interpolate_tpr(curve: Any) -> Array:
    """Interpolate a ROC curve's TPR at each FPR in `BAND_GRID`."""
    return np.interp(BAND_GRID, xp.to_numpy(curve.fpr), xp.to_numpy(curve.tpr))


def interpolate_precision(curve: Any) -> Array:
    """Return the precision at the highest threshold that reaches each recall in `BAND_GRID`.

    `curve` is one class's `PrecisionRecallPoints`. Without positives, the result is all NaN.
    """
    precision, recall, *_ = curve
    precision, recall = xp.to_numpy(precision)[::-1], xp.to_numpy(recall)[::-1]
    values = precision[recall.searchsorted(BAND_GRID - _RECALL_TOLERANCE).clip(max=len(recall) - 1)]
    return values if recall[-1] > 0 else values * math.nan


def iterate_curve_counts(steps: RankingSteps) -> Iterator[CurveCounts]:
    """Yield each class's points, omitting any that repeats the previous point."""
    points = steps.compute_points()
    tp, fp, thresholds = points.tp, points.fp, steps.compute_thresholds(points.predicted)
    previous_points, current_points = (slice(None), slice(-1)), (slice(None), slice(1, None))
    has_new_threshold = (thresholds[current_points] < thresholds[previous_points]) & (
        thresholds[current_points] > -math.inf
    )
    has_new_counts = (tp[current_points] > tp[previous_points]) | (
        fp[current_points] > fp[previous_points]
    )
    # The first point has a TP of 0, so it is always kept.
    is_kept = xp.concatenate([tp[:, :1] == 0, has_new_counts | has_new_threshold])
    tp, fp, thresholds = xp.compress(is_kept, tp, fp, thresholds)
    for start, stop in pairwise(accumulate(is_kept.sum(1).tolist(), initial=0)):
        yield CurveCounts(tp[start:stop], fp[start:stop], thresholds[start:stop])


def compute_roc(counts: CurveCounts) -> ROCPoints:
    tp, fp, thresholds = counts
    return ROCPoints(fp / fp[-1], tp / tp[-1], thresholds)


def compute_convex_hull(counts: CurveCounts) -> CurveCounts:
    """Return the vertices of the ROC curve's upper convex hull, by the Quickhull algorithm."""
    tp, fp = xp.to_numpy(counts.tp), xp.to_numpy(counts.fp)
    vertex_indices, chords = {0, len(tp) - 1}, [(0, len(tp) - 1)]
    while chords:
        start_index, end_index = chords.pop()
        tp_offsets = tp[start_index : end_index + 1] - tp[start_index]
        fp_offsets = fp[start_index : end_index + 1] - fp[start_index]
        # This cross product is proportional to each point's distance above the chord.
        heights = tp_offsets * fp_offsets[-1] - fp_offsets * tp_offsets[-1]
        if heights[farthest_offset := heights.argmax()] > 0:
            vertex_indices.add(vertex_index := start_index + int(farthest_offset))
            chords += [(start_index, vertex_index), (vertex_index, end_index)]
    return CurveCounts._make(values[sorted(vertex_indices)] for values in counts)


def compute_precision_recall(counts: CurveCounts) -> PrecisionRecallPoints:
    """Return the points by increasing threshold.

    A last point, with precision 1 and recall 0, has no threshold.
    """
    tp, fp, thresholds = map(xp.flip, counts)
    # Keep the points that predict some row as positive, and the first one that predicts none.
    threshold_count = int((tp + fp > 0).sum())
    tp = tp[: threshold_count + 1]
    fp = fp[: threshold_count + 1]
    thresholds = thresholds[:threshold_count]
    precision, recall = tp / (tp + fp), tp / tp[0]
    precision[threshold_count] = 1
    return PrecisionRecallPoints(precision, recall, thresholds)


def compute_detection_error_tradeoff(counts: CurveCounts) -> DETPoints:
    """Return the points by increasing threshold.

    They range from the highest threshold without false negatives to the lowest threshold without
    false positives.
    """
    positives, negatives = counts.tp[-1], counts.fp[-1]
    first_index, last_index = sorted(
        (int((counts.fp == 0).sum()) - 1, int((counts.tp < positives).sum()))
    )
    tp, fp, thresholds = (xp.flip(values[first_index : last_index + 1]) for values in counts)
    return DETPoints(fp / negatives, (positives - tp) / positives, thresholds)


def compute_gain(counts: CurveCounts) -> GainPoints:
    tp, fp, thresholds = counts
    selected_fraction, recall = (tp + fp) / (tp[-1] + fp[-1]), tp / tp[-1]
    return GainPoints(selected_fraction, recall, recall / selected_fraction, thresholds)


def compute_net_benefit(counts: CurveCounts, from_logits: bool) -> NetBenefitPoints:
    """Compute the net benefit (TP - FP * odds) / N by increasing threshold.

    The odds are p / (1 - p) for the threshold's probability p, and N is the total weight. Points
    whose threshold or odds are not finite are omitted. With `from_logits`, the thresholds of
    `counts` are log-odds instead of probabilities.
    """
    odds = xp.exp(counts.thresholds) if from_logits else counts.thresholds / (1 - counts.thresholds)
    is_finite = xp.isfinite(odds) & xp.isfinite(counts.thresholds)
    tp, fp, thresholds, odds = map(xp.flip, xp.compress(is_finite, *counts, odds))
    total_weight = counts.tp[-1] + counts.fp[-1]
    probability = odds / (1 + odds) if from_logits else thresholds * 1  # `* 1` makes a copy.
    # The net benefit of predicting every row as positive.
    treat_all = (counts.tp[-1] - counts.fp[-1] * odds) / total_weight
    return NetBenefitPoints(probability, (tp - fp * odds) / total_weight, treat_all, thresholds)

"""The per-class scores of a report, from the counts that its members already accumulate."""

import math
from collections.abc import Callable

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.formulas.averaging import Averaging, Ratio
from torch_clfmetrics.statistics.counts import Counts


def expand_binary_counts(task: Task, counts: Counts) -> Counts:
    """Return per-class counts, in which the binary task has two classes."""
    if task.kind != "binary":
        return counts
    tp, fp, fn, tn = counts.tp, counts.fp, counts.fn, counts.tn
    # The arguments are tp, fp and fn. Class 0 comes first, with positives and negatives swapped.
    return Counts(*map(xp.concatenate, ([tn, tp], [fn, fp], [fp, fn])))


def compute_class_scores(task: Task, formula: Callable[[Counts], Ratio], counts: Counts) -> Array:
    """Return `formula` per class, with NaN for a class that occurs in no target or prediction."""
    scores = Averaging(task, "none").divide(*formula(counts))
    return xp.where(counts.support + counts.fp > 0, scores, math.nan)

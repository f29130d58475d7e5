"""The contents of a report, as plain Python values."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.messages import sanitize_name
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.metrics.count_family import RatioMetric
from torch_clfmetrics.report.baseline import compute_baseline_score
from torch_clfmetrics.report.classes import compute_class_scores, expand_binary_counts
from torch_clfmetrics.report.intervals import compute_f1_intervals, compute_optional_interval
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts

# With fractional weights, two equal accuracies can differ by rounding.
_ACCURACY_TOLERANCE = 1e-12
_CHANCE_AUROC = 0.5

ReportData = dict[str, Any]
"""A report's contents, which `ClassificationReport.to_dict` converts to JSON types.

- "task", "rows", "level": The task's name, the row count and the confidence level.
- "verdict": A sentence that compares the accuracy with that of the constant predictor, which always
  predicts the majority class.
- "overall": For each scalar member, its "value", the "low" and "high" bounds of its interval, and
  the constant predictor's value, "constant".
- "classes": For each class name, its "precision", "recall", "f1", "support" and, if F1 has an
  interval, "f1_low" and "f1_high".
- "confusions": The most confused pairs of a "true" and a "predicted" class. "rows" is a pair's row
  count, and "share" is that count divided by the true class's support.
- "notes": The footnotes.
"""


@xp.ignore_floating_point_errors
def compute_findings(
    members: Mapping[str, Any],
    view: StateView,
    level: float,
    independent: bool,
    max_pair_count: int | None,
) -> ReportData:
    """Compute a report's contents. It runs collectives, so every rank must call it.

    Args:
        members: The report's metrics, by key.
        view: A view on which every member has been computed.
        level: The confidence level of the intervals.
        independent: Whether the rows of one sample are declared independent.
        max_pair_count: The number of most confused pairs of classes to list, or None for all.
    """
    f1_metric: RatioMetric = members["f1"]
    task, counts = f1_metric.task, view[f1_metric._counts]
    class_names = f1_metric.class_names or list(
        map(str, range(2 if task.kind == "binary" else task.width))
    )
    overall_scores = {}
    for name, metric in members.items():
        if metric._output is OutputType.SCALAR:
            low, high = compute_optional_interval(metric, view, level, independent) or (
                math.nan,
                math.nan,
            )
            numbers = (
                view.values[metric._handle],
                low,
                high,
                compute_baseline_score(name, metric, counts),
            )
            keys = ("value", "low", "high", "constant")
            overall_scores[name] = dict(zip(keys, map(float, numbers), strict=True))
    confusion_metric = members.get("confusion_matrix")
    matrix = None if confusion_metric is None else view.values[confusion_metric._handle]
    class_rows = _compute_class_rows(
        task, counts, class_names, compute_f1_intervals(f1_metric, view, level, independent)
    )
    majority_class = max(class_rows, key=lambda name: class_rows[name]["support"])
    baseline_name = f'"{sanitize_name(majority_class)}"'
    baseline_name = "each label's majority value" if task.kind == "multilabel" else baseline_name
    return {
        "task": task.kind,
        "rows": float(counts.total.max()),
        "level": level,
        "verdict": _format_verdict(overall_scores, baseline_name),
        "overall": overall_scores,
        "classes": class_rows,
        "confusions": []
        if matrix is None or matrix.ndim > 2
        else _find_confused_pairs(matrix, class_names, max_pair_count),
        "notes": _list_notes(task, view, independent, matrix is not None, overall_scores),
    }


def _compute_class_rows(
    task: Task, counts: Counts, class_names: Sequence[str], f1_bounds: Sequence[Array]
) -> dict[str, dict[str, float]]:
    """Return each class's scores, which are NaN if the class occurs in no target or prediction.

    `f1_bounds` holds the (classes,) lower and upper bounds of F1, or is empty if there are none.
    """
    counts = expand_binary_counts(task, counts)
    ratio_formulas = (
        formulas.compute_precision,
        formulas.compute_recall,
        partial(formulas.compute_f_beta, beta=1),
    )
    columns = [
        *(compute_class_scores(task, formula, counts) for formula in ratio_formulas),
        counts.support,
        *f1_bounds,
    ]
    table = np.stack(list(map(xp.to_numpy, columns)), -1).tolist()
    keys = ("precision", "recall", "f1", "support", "f1_low", "f1_high")
    return {
        name: dict(zip(keys, table[index], strict=False))
        for index, name in enumerate(class_names)
        if not (task.is_multiclass and index == task.ignore_index)
    }


def _find_confused_pairs(
    matrix: Array, class_names: Sequence[str], max_pair_count: int | None
) -> list[dict[str, Any]]:
    """Return the largest nonzero off-diagonal cells of a confusion matrix, in descending order."""
    matrix = xp.to_numpy(matrix)
    pairs = np.argwhere(matrix - np.diag(matrix.diagonal()))
    order = (-matrix[tuple(pairs.T)]).argsort(stable=True)
    return [
        {
            "true": class_names[true_index],
            "predicted": class_names[predicted_index],
            "rows": float(matrix[true_index, predicted_index]),
            "share": float(matrix[true_index, predicted_index]) / float(matrix[true_index].sum()),
        }
        for true_index, predicted_index in pairs[order[:max_pair_count]].tolist()
    ]


def _format_verdict(overall_scores: ReportData, baseline_name: str) -> str:
    """Return the sentence that compares the accuracy with that of the constant predictor."""
    accuracy, low, _, baseline_accuracy = overall_scores["accuracy"].values()
    if math.isnan(accuracy):
        return "There are no rows yet."
    qualifier = (
        "no "
        if accuracy <= baseline_accuracy + _ACCURACY_TOLERANCE
        else "not clearly "
        if low <= baseline_accuracy
        else ""
    )
    verdict = (
        f"An accuracy of {accuracy:.2%} is {qualifier}better than always predicting "
        f"{baseline_name}, which gets {baseline_accuracy:.2%}."
    )
    if qualifier and "auroc" in overall_scores and overall_scores["auroc"]["low"] > _CHANCE_AUROC:
        verdict += " The scores do rank better than chance, so accuracy may be the wrong metric."
    return verdict


def _list_notes(
    task: Task, view: StateView, independent: bool, has_matrix: bool, overall_scores: ReportData
) -> list[str]:
    """Return the footnotes that apply to the report."""
    # Correlated or weighted rows get intervals only with `independent=True` or `clustered=True`.
    is_sampling_undeclared = not (independent or task.clustered)
    has_correlated_rows = is_sampling_undeclared and view.counters[ValidationCounter.CLUSTERED]
    # The `WEIGHTED` counter is at least 1 if any row has a weight other than 1.
    has_weighted_rows = (
        is_sampling_undeclared
        and not has_correlated_rows
        and view.counters[ValidationCounter.WEIGHTED] >= 1
    )
    averaging_description = (
        "those of the positive class" if task.kind == "binary" else "macro averages"
    )
    conditions_by_note = {
        "The constant predictor always predicts the majority class, with the class frequencies as "
        "its probabilities.": True,
        f"Precision, recall, F1 and the ranking scores are {averaging_description}.": True,
        "There are no intervals, because samples have several rows each, such as pixels or "
        "tokens, and those are correlated. Use `clustered=True` to get intervals.": (
            has_correlated_rows
        ),
        "There are no intervals, because the rows have weights. Use `clustered=True` for sampling "
        "weights, or `independent=True` for frequency weights.": has_weighted_rows,
        "The intervals account for clusters, and treat any weights as sampling weights.": (
            task.clustered
        ),
        "Where an interval is missing, that metric's `interval()` says why.": (
            not (has_correlated_rows or has_weighted_rows)
            and any(math.isnan(row["low"]) for row in overall_scores.values())
        ),
        "Cross-entropy is infinite, because a true class was given probability 0.": (
            overall_scores.get("cross_entropy", {}).get("value") == math.inf
        ),
        "With this many classes, ranking scores and confused pairs are omitted to keep memory "
        "small.": not has_matrix,
    }
    return [note for note, applies in conditions_by_note.items() if applies]

"""Format a report's contents as tables of strings, for both the terminal and HTML."""

import math
from typing import NamedTuple

from torch_clfmetrics.base.messages import format_count, format_score, sanitize_name
from torch_clfmetrics.report.findings import ReportData

# With more than `MAX_LISTED_CLASSES` classes, only the `WORST_CLASS_COUNT` lowest in F1 are listed.
MAX_LISTED_CLASSES = 25
WORST_CLASS_COUNT = 10
_MAX_NAME_LENGTH = 60
_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "matthews": "Matthews correlation",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "cross_entropy": "Cross-entropy",
    "brier_score": "Brier score",
    "calibration_error": "Calibration error",
}


class Table(NamedTuple):
    """A table whose cells are formatted, but not yet padded or escaped."""

    title: str
    header: list[str]
    rows: list[list[str]]
    name_column_count: int = 1
    """How many columns on the left hold names. The others hold numbers."""
    bar_fractions: list[float] | None = None
    """For each row, a fraction that the HTML page shows as a bar."""


def format_heading(findings: ReportData) -> str:
    """Return one line with the task, the class or label count, and the row count."""
    noun = "labels" if findings["task"] == "multilabel" else "classes"
    class_count_text = f"{len(findings['classes']):,} {noun}"
    row_count_text = f"{format_count(findings['rows'])} rows"
    return f"{findings['task'].capitalize()}, {class_count_text}, {row_count_text}"


def format_tables(findings: ReportData) -> list[Table]:
    """Return the nonempty tables. There are none if no rows have been evaluated."""
    all_tables = [
        _format_overall_table(findings),
        _format_class_table(findings),
        _format_confusion_table(findings),
    ]
    return [table for table in all_tables if table.rows and findings["rows"]]


def _format_overall_table(findings: ReportData) -> Table:
    header = ["Score", "Value", _format_interval_title(findings), "Constant predictor"]
    # Merging into the keys of `_TITLES` puts the standard metrics first, in that order.
    rows = [
        [
            _TITLES.get(name, sanitize_name(name)),
            format_score(row["value"]),
            _format_interval(row["low"], row["high"]),
            format_score(row["constant"]),
        ]
        for name, row in (dict.fromkeys(_TITLES) | findings["overall"]).items()
        if row
    ]
    if not any(row[2] for row in rows):  # Column 2 holds the intervals. Omit it if it is empty.
        header, *rows = ([*row[:2], row[3]] for row in [header, *rows])
    return Table("Overall", header, rows)


def _format_class_table(findings: ReportData) -> Table:
    noun, plural_noun = (
        ("label", "labels") if findings["task"] == "multilabel" else ("class", "classes")
    )
    title, listed_classes = f"Per {noun}", list(findings["classes"].items())
    if len(listed_classes) > MAX_LISTED_CLASSES:
        # Among classes with equal F1, those with the largest support come first.
        classes_with_rows = [(name, row) for name, row in listed_classes if row["support"]]
        listed_classes = sorted(
            classes_with_rows, key=lambda pair: (pair[1]["f1"], -pair[1]["support"])
        )[:WORST_CLASS_COUNT]
        title = (
            f"The {len(listed_classes)} lowest in F1 of the {len(classes_with_rows):,} "
            f"{plural_noun} that have rows"
        )
    rows = [
        [
            sanitize_name(name, _MAX_NAME_LENGTH),
            *(format_score(row[key]) for key in ("precision", "recall", "f1")),
            format_count(row["support"]),
        ]
        for name, row in listed_classes
    ]
    header = [noun.capitalize(), "Precision", "Recall", "F1", "Support"]
    if all("f1_low" in row for _, row in listed_classes):
        interval_column = header.index("Support")
        header.insert(interval_column, _format_interval_title(findings))
        for cells, (_, row) in zip(rows, listed_classes, strict=True):
            cells.insert(interval_column, _format_interval(row["f1_low"], row["f1_high"]))
    return Table(title, header, rows, bar_fractions=[row["f1"] for _, row in listed_classes])


def _format_interval_title(findings: ReportData) -> str:
    return f"{findings['level'] * 100:g}% interval"


def _format_interval(low: float, high: float) -> str:
    return "" if math.isnan(low) else f"{format_score(low)} to {format_score(high)}"


def _format_confusion_table(findings: ReportData) -> Table:
    rows = [
        [
            sanitize_name(pair["true"], _MAX_NAME_LENGTH),
            sanitize_name(pair["predicted"], _MAX_NAME_LENGTH),
            format_count(pair["rows"]),
            f"{pair['share']:.1%}",
        ]
        for pair in findings["confusions"]
    ]
    return Table(
        "Most confused",
        ["True", "Predicted", "Rows", "Fraction of true"],
        rows,
        name_column_count=2,
    )

"""The standard metrics in one collection, with text, HTML and dict views."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.base.arguments import (
    validate_choice,
    validate_confidence_level,
    validate_integer,
)
from torch_clfmetrics.base.results import Interval, OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.compat.torch import construct_outside_compiler
from torch_clfmetrics.kernels.spec import SoftTargetRule
from torch_clfmetrics.metrics.accuracy import Accuracy
from torch_clfmetrics.metrics.agreement import BalancedAccuracy, MatthewsCorrCoef
from torch_clfmetrics.metrics.base import ClassificationMetric, Options
from torch_clfmetrics.metrics.calibration import CalibrationError, ReliabilityCurve
from torch_clfmetrics.metrics.collection import ClassNames, MetricCollection
from torch_clfmetrics.metrics.count_family import Thresholds
from torch_clfmetrics.metrics.losses import BrierScore, CrossEntropy
from torch_clfmetrics.metrics.ranking_curves import ROC, PrecisionRecallCurve, RankingCurve
from torch_clfmetrics.metrics.ranking_family import Bins, ScoreThresholds
from torch_clfmetrics.metrics.ranking_scores import AUROC, AveragePrecision
from torch_clfmetrics.metrics.ratios import F1Score, Precision, Recall
from torch_clfmetrics.metrics.tables import ConfusionMatrix
from torch_clfmetrics.report.findings import ReportData, compute_findings
from torch_clfmetrics.report.intervals import compute_bands
from torch_clfmetrics.report.page import PlotInput, render_html, wrap_html_document
from torch_clfmetrics.report.text import render_text
from torch_clfmetrics.state.handle import MetricHandle

# Above this many classes, the report omits the confusion matrix and the ranking metrics, so that
# its memory grows only linearly with the number of classes. The limit is lower with
# `clustered=True`, which keeps one copy of each accumulator per bucket.
MAX_MATRIX_CLASSES, MAX_CLUSTERED_MATRIX_CLASSES = 2048, 512
# Above this many classes, the report omits the per-class members, because logging one key per class
# would take longer than the model's step.
MAX_LOGGED_CLASSES = 100
# The constructor's arguments that configure the members, and so cannot be assigned later.
_MEMBER_ARGUMENTS = {"task", "scores", "threshold", "score_threshold", "soft_targets"}
_MEMBER_ARGUMENTS |= {"thresholds", "score_thresholds", *Options.__optional_keys__}
_NOT_COMPUTED_MESSAGE = (
    "This report holds only one rank's rows. Call `compute()` on every rank first; after that, any "
    "rank can print, save or convert it alone."
)


class ClassificationReport(MetricCollection):
    """The standard metrics, each with its confidence interval and a baseline value.

    The baseline is a *constant predictor*, which always predicts the majority class.

    The report updates, syncs and logs as any collection does. Read it with `print`, `to_dict`,
    `save` or in a notebook. None of those runs a collective, so with several ranks, first call
    `compute()` on every rank.

    Args:
        task: As for every metric. `**options` are the other arguments of `ClassificationMetric`.
        class_names: One per class or label; for the binary task, negative and then positive.
        scores: False if `preds` are predicted labels. Metrics that need scores are then omitted.
        threshold: Binary and multilabel: the probability threshold, as for `Accuracy`.
        score_threshold: `threshold` in the units of `preds`.
        soft_targets: As for `Accuracy`. It requires `scores=False`.
        thresholds: Bound the memory of the ranking metrics, as for `AUROC`. Use it for pixels.
        score_thresholds: A list of `thresholds` in the units of `preds`.
        level: The confidence level of the intervals.
        independent: Declare that the rows of one sample, such as pixels, are independent.
            If they are not, `clustered=True` gives intervals that account for the correlation.
        confused_pairs: The number of most confused pairs of classes to list, or None for all.
        prefix: A string to prepend to every key.
        postfix: A string to append to every key.

    >>> report = ClassificationReport("binary", class_names=["healthy", "ill"], scores=False)
    >>> report.update([0] * 100, [0] * 99 + [1])
    >>> report.to_dict()["verdict"]
    'An accuracy of 99.00% is no better than always predicting "healthy", which gets 99.00%.'
    """

    @construct_outside_compiler
    def __init__(
        self,
        task: TaskName,
        *,
        class_names: ClassNames | None = None,
        scores: bool = True,
        threshold: Thresholds = 0.5,
        score_threshold: Thresholds | None = None,
        soft_targets: SoftTargetRule | None = None,
        thresholds: Bins = None,
        score_thresholds: ScoreThresholds = None,
        level: float = 0.95,
        independent: bool = False,
        confused_pairs: int | None = 5,
        prefix: str | None = None,
        postfix: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        # Arguments such as `average` or `top_k` would change the values of some members, but not
        # the titles under which the report shows them. For the binary task, `average` has no
        # effect, so it is accepted and discarded.
        accepted_names = Options.__optional_keys__ | ({"average"} if task == "binary" else set())
        if unknown_names := sorted(options.keys() - accepted_names):
            raise TypeError(
                f"ClassificationReport takes no argument `{'`, `'.join(unknown_names)}`. "
                "Add a metric with other settings by `add_metrics`."
            )
        options.pop("average", None)  # type: ignore[typeddict-item]
        validate_choice("scores", scores, (True, False))
        bin_options = {"thresholds": thresholds, "score_thresholds": score_thresholds}
        for name, value in bin_options.items():
            if not scores and value is not None:
                raise ValueError(
                    f"`{name}` must be None with `scores=False`, but got {value!r:.100}."
                )
        if scores and soft_targets is not None:
            raise ValueError(
                f"`soft_targets={soft_targets!r}` requires `scores=False`, since ranking and "
                "calibration metrics take no soft targets. `preds` may still be scores."
            )
        prediction_options = {
            "threshold": threshold,
            "score_threshold": score_threshold,
            "soft_targets": soft_targets,
        }
        members = _create_members(
            {"task": task, **options}, prediction_options, scores, bin_options
        )
        super().__init__(members, prefix=prefix, postfix=postfix, class_names=class_names)
        self.level, self.independent, self.confused_pairs = level, independent, confused_pairs

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MEMBER_ARGUMENTS:
            raise AttributeError(
                f"`{name}` is read-only after construction. "
                f"Build a new {type(self).__name__} with `{name}={value!r:.100}`."
            )
        if name == "confused_pairs" and value is not None:
            value = validate_integer(name, value, 0)
        super().__setattr__(name, validate_confidence_level(value) if name == "level" else value)
        if name in ("level", "independent", "confused_pairs", "class_names"):
            # The handle is the cache key of the findings, so a new handle invalidates them.
            self._findings_handle = MetricHandle(type(self).__name__)

    def compute(self) -> dict[str, Any]:
        """Return every member's value. Under several ranks, this also computes the intervals."""
        values = super().compute()
        if self._is_distributed():
            self._compute_findings()
        return values

    def interval(
        self, level: float | None = None, *, independent: bool | None = None
    ) -> dict[str, Interval]:
        """As for any collection, but by default with the report's own settings."""
        is_independent = self.independent if independent is None else independent
        return super().interval(self.level if level is None else level, independent=is_independent)

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report in JSON types, with None for values that are not finite."""
        findings, _ = self._get_contents()
        # `parse_constant` receives NaN and the infinities, and replaces them by None.
        json_text = json.dumps(findings)
        result: dict[str, Any] = json.loads(json_text, parse_constant=lambda _: None)
        return result

    def save(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page. Its figures need the `plot` extra."""
        Path(path).write_text(
            wrap_html_document(render_html(*self._get_contents())), encoding="utf-8"
        )

    def __str__(self) -> str:
        if self._needs_collective():
            return _NOT_COMPUTED_MESSAGE
        findings, _ = self._get_contents()
        return render_text(findings)

    def _repr_html_(self) -> str:
        return (
            _NOT_COMPUTED_MESSAGE
            if self._needs_collective()
            else render_html(*self._get_contents())
        )

    def _is_distributed(self) -> bool:
        # Every report has the member "f1", which represents the settings that all members share.
        f1_metric = self._shared_members["f1"]
        return f1_metric._get_ranks() is not None and not self._state.synced

    def _get_view(self) -> Any:
        """Return the view that the members were last computed from, or None if it is stale."""
        self._require_own_state("compute")
        views = self._state.cached_views
        return views and views[self._shared_members["f1"]._task_index]

    def _has_findings(self) -> bool:
        """Return whether `ReportData` are cached for the current rows and report settings."""
        return bool(self._get_view()) and self._findings_handle in self._get_view().values

    def _needs_collective(self) -> bool:
        """Return whether reading requires a collective, which all ranks would have to join."""
        return self._is_distributed() and not self._has_findings()

    def _get_contents(self) -> tuple[ReportData, list[PlotInput]]:
        """Return the numbers and texts of the report, and the matrices and curves to plot."""
        if self._needs_collective():
            raise TorchMetricsUserError(_NOT_COMPUTED_MESSAGE)
        # If the state stores rows, reuse the cached findings: they are slow to compute, and any
        # change to the stored rows clears the cached view.
        if not self._is_distributed() and not (
            self._has_findings() and self._get_view().accumulator.stores
        ):
            self._state.clear_cached_views()
            super().compute()
            self._compute_findings()
        values = self._get_view().values
        plotted_metrics = [
            metric
            for metric in self._get_members_with_report_task().values()
            if metric._output in (OutputType.TABLE, OutputType.CURVE)
        ]
        # Ranking curves, such as the ROC curve, come last.
        plotted_metrics.sort(key=lambda metric: isinstance(metric, RankingCurve))
        findings, bands = values[self._findings_handle]
        return findings, [
            (metric, values[metric._handle], bands.get(metric._handle))
            for metric in plotted_metrics
        ]

    def _compute_findings(self) -> None:
        """Compute the `ReportData` and the curves' confidence bands, and cache them in the view."""
        view = self._get_view()
        arguments = (self._get_members_with_report_task(), view, self.level, self.independent)
        findings = compute_findings(*arguments, self.confused_pairs)
        view.values[self._findings_handle] = findings, compute_bands(*arguments)

    def _get_members_with_report_task(self) -> dict[str, ClassificationMetric]:
        """Return the members, including added ones, that have the report's task and state."""
        task_index = self._shared_members["f1"]._task_index
        return {
            name: metric
            for name, metric in self._shared_members.items()
            if metric._task_index == task_index
            and name in self
            and name not in self._overriding_members
        }


def _create_members(
    common_options: dict[str, Any],
    prediction_options: dict[str, Any],
    has_scores: bool,
    bin_options: dict[str, Any],
) -> dict[str, ClassificationMetric]:
    """Return the report's metrics, by key.

    Args:
        common_options: The arguments of every member.
        prediction_options: The additional arguments of the members that count predicted labels.
        has_scores: Whether to include the members that need scores.
        bin_options: The additional arguments of the ranking metrics.
    """
    count_options = common_options | prediction_options
    ranking_options = common_options | bin_options
    accuracy = Accuracy(**count_options)
    task = accuracy.task
    ratio_classes = {"precision": Precision, "recall": Recall, "f1": F1Score}
    members: dict[str, ClassificationMetric] = {
        "accuracy": accuracy,
        "balanced_accuracy": BalancedAccuracy(**count_options),
        **{name: ratio_class(**count_options) for name, ratio_class in ratio_classes.items()},
        "matthews": MatthewsCorrCoef(**count_options),
    }
    if task.kind != "binary" and task.width <= MAX_LOGGED_CLASSES:
        for name, ratio_class in ratio_classes.items():
            members[f"class_{name}"] = ratio_class(**count_options, average=None)
    has_few_classes = task.width <= (
        MAX_CLUSTERED_MATRIX_CLASSES if task.clustered else MAX_MATRIX_CLASSES
    )
    if has_few_classes:
        members["confusion_matrix"] = ConfusionMatrix(**count_options)
    if has_scores and has_few_classes:
        members["auroc"] = AUROC(**ranking_options)
        members["average_precision"] = AveragePrecision(**ranking_options)
        members["roc"] = ROC(**ranking_options)
        members["precision_recall"] = PrecisionRecallCurve(**ranking_options)
    if has_scores:
        members["cross_entropy"] = CrossEntropy(**common_options)
        members["brier_score"] = BrierScore(**common_options)
        members["calibration_error"] = CalibrationError(**common_options)
        members["reliability"] = ReliabilityCurve(**common_options)
    for member in members.values():
        # Do not warn that matrices and curves are not logged, since the report's page shows them.
        vars(member)["_logging_advice"] = None
    return members

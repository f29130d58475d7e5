"""Every exported metric, with the inputs that it supports and the peers that implement it.

A peer is another library's implementation. A `_describe_*` function returns one or more `Peer`s if
its name ends in "peer" or "peers", and otherwise a `CatalogueEntry`. Its `fields` are further
fields of the returned type. A count metric is one that is computed from predicted labels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics.regression import KLDivergence

import torch_clfmetrics as cm
from benchmarks import entities, plain_torch, six_metrics
from benchmarks.libraries import import_peer
from benchmarks.peers import (
    TASKS,
    Peer,
    describe_ignite_peer,
    describe_rust_peers,
    describe_sklearn_peer,
    describe_torcheval_peer,
    describe_torchmetrics_peer,
    extend_one_vs_rest,
)
from benchmarks.trials import MetricAdapter
from benchmarks.workloads import GROUP_COUNT, IGNORE_INDEX, MAX_CONFUSION_MATRIX_CLASSES, Workload

ignite = import_peer("ignite.metrics")
sklearn = import_peer("sklearn.metrics")
sklearn_calibration = import_peer("sklearn.calibration")
sklearn_linear_model = import_peer("sklearn.linear_model")
torcheval = import_peer("torcheval.metrics")

SINGLE_LABEL_TASKS = ("binary", "multiclass")
SCORE_FORMS = ("logits", "probabilities")
MACRO = {"average": "macro"}
MICRO = {"average": "micro"}
# A value of `max_classes` or `max_rows` that no workload reaches.
NO_LIMIT = 2**30
# Offset from 0.95, so that no TPR equals it within the rounding error of a float32 peer.
_MIN_TPR = 0.950_03
_TOP_K = 10
# The minimum of the constrained rate, such as `min_recall` of `PrecisionAtFixedRecall`.
_MIN_CONSTRAINED_RATE = 0.79
# torchmetrics' `CalibrationError` sums in float32, so its value matches only up to this many rows.
# Its relative error is 4% on two million confident predictions.
_MAX_TORCHMETRICS_CALIBRATION_ROWS = 2**18


@dataclass(frozen=True)
class CatalogueEntry:
    """How to benchmark one metric."""

    peers: Sequence[Peer] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Constructor arguments of this package's metric, in addition to the workload's."""
    build: Callable[[Workload], Any] | None = None
    """Builds the metric, if its class and `options` do not suffice."""
    tasks: Sequence[str] = TASKS
    forms: Sequence[str] = SCORE_FORMS
    """The supported forms of `preds`: "logits", "probabilities" or "labels"."""
    arguments: tuple[str, ...] = ("preds", "target")
    """The positional arguments of `update`. "reference" is a second model's scores."""
    extract_comparable: Callable[[Any], Any] = lambda value: value
    """Extracts the part of a value that must match the peers'. It is not timed."""
    adapt_workload: Callable[[Workload], Workload] = lambda workload: workload
    """Replaces a workload that the metric cannot read by a similar one."""
    requires_all_classes: bool = False
    """Whether peers run only if every class occurs, since they treat absent classes differently."""
    accepts_soft_targets: bool = False
    """Whether a multiclass workload may have class probabilities as its target."""
    max_classes: int = NO_LIMIT
    """The maximum number of classes or labels in a workload.

    Set it if the result grows with that number, or if a peer loops over the classes in Python.
    """
    max_rows: int = NO_LIMIT
    """The maximum number of rows per batch. Set it if a peer loops over the rows in Python."""


def _fits_confusion_matrix(workload: Workload) -> bool:
    return workload.fits_confusion_matrix


def _has_at_least_32_bit_scores(workload: Workload) -> bool:
    return workload.dtype.itemsize > 2


def _has_scores(workload: Workload) -> bool:
    return workload.form != "labels"


def _describe_count_metric(*peers: Peer, **fields: Any) -> CatalogueEntry:
    return CatalogueEntry(peers, forms=(*SCORE_FORMS, "labels"), **fields)


def _describe_torchmetrics_count_peer(name: str, options: Any = None, **fields: Any) -> Peer:
    """Describe a torchmetrics count metric that allocates a confusion matrix."""
    return describe_torchmetrics_peer(
        name, "labels", options, supports=_fits_confusion_matrix, **fields
    )


def _describe_sklearn_count_peer(
    function: Callable[..., Any], tasks: Sequence[str] = SINGLE_LABEL_TASKS, **fields: Any
) -> Peer:
    return describe_sklearn_peer(function, "labels", tasks=tasks, **fields)


def _describe_ignite_count_peers(metric_class: type, **fields: Any) -> tuple[Peer, Peer]:
    """Describe an ignite count metric, which takes labels if binary and scores if multiclass."""
    # ignite's multiclass precision and recall return one value per class.
    fields["postprocess"] = lambda value: value.mean() if torch.is_tensor(value) else value
    return (
        describe_ignite_peer(metric_class, "labels", tasks=["binary"], **fields),
        describe_ignite_peer(
            metric_class, "scores", tasks=["multiclass"], supports=_has_scores, **fields
        ),
    )


def _describe_ratio_metric(
    name: str, function: Callable[..., float], *other_peers: Peer, **options: Any
) -> CatalogueEntry:
    """Describe a macro-averaged count ratio that torchmetrics and scikit-learn both implement.

    Args:
        name: torchmetrics' class name, without its task prefix.
        function: The scikit-learn function.
        other_peers: The implementations of further libraries.
        options: Arguments for this package, torchmetrics and scikit-learn, such as `beta`.
    """
    function = partial(function, zero_division=0.0, **options)
    peers = (
        _describe_torchmetrics_count_peer(name, options | MACRO),
        _describe_sklearn_count_peer(function, ["binary"]),
        _describe_sklearn_count_peer(partial(function, **MACRO), ["multiclass", "multilabel"]),
    )
    return _describe_count_metric(*peers, *other_peers, options=options)


def _describe_ranking_metric(*peers: Peer, **fields: Any) -> CatalogueEntry:
    """Describe a metric of ranked scores, by default on at most 1000 classes."""
    return CatalogueEntry(peers, requires_all_classes=True, **{"max_classes": 1000} | fields)


def _describe_torchmetrics_ranking_metric(
    name: str, *other_peers: Peer, options: Any = None, **fields: Any
) -> CatalogueEntry:
    """Describe a ranking metric whose peers are torchmetrics' class `name` and `other_peers`.

    `options` are constructor arguments of both this package's metric and torchmetrics'.
    """
    peer = describe_torchmetrics_peer(name, "probabilities", options)
    return _describe_ranking_metric(peer, *other_peers, options=options or {}, **fields)


def _describe_sklearn_one_vs_rest_peer(function: Callable[..., Any]) -> Peer:
    return describe_sklearn_peer(extend_one_vs_rest(function), "ranking_scores")


def _describe_operating_point(name: str, **options: Any) -> CatalogueEntry:
    """Describe a metric that returns (value, threshold, ...), of which the value is compared."""
    return _describe_torchmetrics_ranking_metric(
        name, options=options, extract_comparable=lambda point: point[0]
    )


def _describe_top_k_metric(metric_class: type, score_rows: Callable[..., Tensor]) -> CatalogueEntry:
    """Describe a metric of each multilabel row's top k labels or, for other tasks, the top k rows.

    Args:
        metric_class: This package's metric.
        score_rows: The peer's function, which maps (scores, target, k) to one value per row.
    """

    def build_metric(workload: Workload) -> Any:
        average = "samples" if workload.task == "multilabel" else "macro"
        return metric_class(**workload.package_arguments, k=_TOP_K, average=average)

    peer = plain_torch.describe_torch_peer(
        lambda preds, target: (score_rows(preds, target, min(_TOP_K, preds.shape[1])),),
        Tensor.nanmean,
        "scores",
        tasks=["multilabel"],
        # The peer breaks ties arbitrarily, and 16-bit scores have many ties.
        supports=_has_at_least_32_bit_scores,
    )
    # "multilabel" is first because only it has a peer, and the benchmarks' tests compare this
    # package's value with the peers' on `tasks[0]`.
    tasks = ("multilabel", "multiclass", "binary")
    return CatalogueEntry([peer], build=build_metric, tasks=tasks, max_classes=1000)


def _describe_span_metric(metric_class: type, function_name: str) -> CatalogueEntry:
    """Describe the named-entity metric `metric_class`, whose peer is seqeval's `function_name`."""
    return _describe_count_metric(
        entities.describe_seqeval_peer(function_name),
        build=lambda workload: metric_class(entities.TAGS, ignore_index=IGNORE_INDEX),
        tasks=["multiclass"],
        adapt_workload=entities.SentenceWorkload.from_workload,
    )


def _describe_ignite_loss_peer(loss: Callable[[Tensor, Tensor], Tensor], **fields: Any) -> Peer:
    metric_class = partial(ignite.Loss, loss)
    return describe_ignite_peer(
        metric_class, "scores", supports=lambda workload: workload.form == "logits", **fields
    )


def _describe_log_loss_metric(
    postprocess: Callable[[float], float], **fields: Any
) -> CatalogueEntry:
    """Describe a metric whose value is `postprocess(mean cross-entropy)`."""
    peers = (
        _describe_ignite_loss_peer(_compute_cross_entropy, postprocess=postprocess),
        describe_sklearn_peer(
            sklearn.log_loss,
            "probabilities",
            pass_labels=True,
            tasks=SINGLE_LABEL_TASKS,
            supports=lambda workload: not workload.soft_targets,
            postprocess=postprocess,
        ),
    )
    return CatalogueEntry(peers, **fields)


def _build_torchmetrics_divergence(workload: Workload, device: torch.device) -> MetricAdapter:
    """Adapt torchmetrics' `KLDivergence`, which takes (reference, preds) as (log) probabilities."""
    from_logits = workload.form == "logits"
    metric = KLDivergence(log_prob=from_logits).to(device)

    def convert_inputs(preds: Tensor, reference: Tensor) -> list[Tensor]:
        return [scores.log_softmax(1) if from_logits else scores for scores in (reference, preds)]

    return MetricAdapter(
        lambda *pair: metric.update(*convert_inputs(*pair)),
        metric.compute,
        [metric],
        forward=lambda *pair: metric(*convert_inputs(*pair)),
    )


def _describe_skill_score(sklearn_name: str) -> CatalogueEntry:
    peer = describe_sklearn_peer(
        getattr(sklearn, sklearn_name), "probabilities", pass_labels=True, tasks=SINGLE_LABEL_TASKS
    )
    return CatalogueEntry([peer], requires_all_classes=True)


def _describe_label_ranking(
    name: str, function: Callable[..., float], **torchmetrics_fields: Any
) -> CatalogueEntry:
    """Describe a multilabel metric by torchmetrics' class `name` and scikit-learn's `function`."""
    peers = (
        describe_torchmetrics_peer(name, "probabilities", **torchmetrics_fields),
        describe_sklearn_peer(function, "ranking_scores"),
    )
    return CatalogueEntry(peers, tasks=["multilabel"], max_rows=1000)


def _compute_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the multiclass loss for a class axis or soft targets, or else the binary loss."""
    if logits.ndim > target.ndim or target.is_floating_point():
        return functional.cross_entropy(logits, target)
    return functional.binary_cross_entropy_with_logits(logits, target.to(logits.dtype))


def _compute_brier_score(logits: Tensor, target: Tensor) -> Tensor:
    if logits.ndim > target.ndim:
        _, brier_score = six_metrics.compute_multiclass_losses(logits, target)
        return brier_score
    # The score sums the squared errors of both classes, which are equal.
    return 2 * functional.mse_loss(logits.sigmoid(), target.to(logits.dtype))


def _compute_log_likelihood(*arrays: np.ndarray, **options: Any) -> float:
    return -sklearn.log_loss(*arrays, normalize=False, **options)


def _build_normalized_entropy(workload: Workload, device: torch.device) -> MetricAdapter:
    metric = torcheval.BinaryNormalizedEntropy(from_logits=workload.form == "logits", device=device)
    return MetricAdapter(
        lambda preds, target: metric.update(preds, target.to(preds.dtype)), metric.compute, [metric]
    )


def _build_weighted_calibration(workload: Workload, device: torch.device) -> Any:
    return torcheval.WeightedCalibration(device=device)


def _has_many_rows(workload: Workload) -> bool:
    """Whether a batch has at least 64 samples, and the workload is not `mostly_ignored`."""
    return workload.shape[0] >= 64 and not workload.mostly_ignored


def _fit_calibration_line(
    target: np.ndarray, scores: np.ndarray, **options: Any
) -> tuple[float, float]:
    """Fit a logistic regression of `target` on `scores`, and return its slope and intercept."""
    model = sklearn_linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    model.fit(scores[:, None].astype(float), target, **options)
    return model.coef_[0, 0], model.intercept_[0]


def _compute_max_roc_gap(*arrays: np.ndarray, signed: bool, **options: Any) -> float:
    """Return the maximum of TPR - FPR, or of its absolute value unless `signed`."""
    fpr, tpr, _ = sklearn.roc_curve(*arrays, **options)
    return np.max(tpr - fpr if signed else abs(tpr - fpr))


def _map_class_curves(
    function: Callable[[np.ndarray, np.ndarray], float], curve: Any
) -> list[float]:
    """Reduce each class's curve to one number, since libraries keep different curve points.

    Args:
        function: Maps the first two fields of one curve, such as (fpr, tpr), to a number.
        curve: A tuple of fields. Each is an array, or a sequence with one array per class.

    Returns:
        One number per class.
    """
    pairs = zip(*curve[:2], strict=True) if isinstance(curve[0], list | tuple) else [curve[:2]]
    return [function(*(torch.as_tensor(axis).cpu().numpy() for axis in pair)) for pair in pairs]


def _describe_roc_score(function: Callable[[np.ndarray, np.ndarray], float]) -> CatalogueEntry:
    """Describe a metric whose peer is the mean of `function(fpr, tpr)` over torchmetrics' ROCs.

    torchmetrics' own class for the metric only approximates that mean, so it is not the peer.
    """

    def compute_mean(curve: Any) -> float:
        return np.mean(_map_class_curves(function, curve))

    return _describe_ranking_metric(
        describe_torchmetrics_peer("ROC", "probabilities", postprocess=compute_mean)
    )


def _compute_log_auc(
    fpr: np.ndarray, tpr: np.ndarray, min_fpr: float = 0.001, max_fpr: float = 0.1
) -> float:
    """Return the normalized area under the ROC curve over log(FPR), between the two bounds."""
    # If the curve has a vertical step on a bound, the margin selects the step's end that adjoins
    # the range between the bounds.
    margin = 1e-9
    is_in_range = (fpr > min_fpr + margin) & (fpr < max_fpr - margin)
    first_tpr, last_tpr = np.interp([min_fpr + margin, max_fpr - margin], fpr, tpr)
    clipped_fpr = np.r_[min_fpr, fpr[is_in_range], max_fpr]
    clipped_tpr = np.r_[first_tpr, tpr[is_in_range], last_tpr]
    return np.trapezoid(clipped_tpr, np.log(clipped_fpr)) / np.log(max_fpr / min_fpr)


def _find_fpr_at_tpr(fpr: np.ndarray, tpr: np.ndarray) -> float:
    """Return the FPR of the first point of a ROC curve whose TPR is at least `_MIN_TPR`."""
    return fpr[np.argmax(tpr >= _MIN_TPR)]


# Both functions map a curve to its area per class: by the trapezoidal rule, or for a
# precision-recall curve, as the step function that defines average precision.
_compute_trapezoid_areas = partial(_map_class_curves, lambda x, y: abs(np.trapezoid(y, x)))
_compute_step_areas = partial(
    _map_class_curves, lambda precision, recall: -np.diff(recall) @ precision[:-1]
)
_RECALL_ENTRY = _describe_ratio_metric(
    "Recall",
    sklearn.recall_score,
    describe_torcheval_peer("Recall", "labels", MACRO, requires_all_classes=True),
    *_describe_ignite_count_peers(ignite.Recall, requires_all_classes=True),
)

# Class name in this package -> how to benchmark it.
CATALOGUE = {
    # Count metrics.
    "Accuracy": _describe_count_metric(
        describe_torchmetrics_peer("Accuracy", "labels", MICRO),
        describe_torcheval_peer("Accuracy", "labels", tasks=SINGLE_LABEL_TASKS),
        *_describe_ignite_count_peers(ignite.Accuracy),
        _describe_sklearn_count_peer(sklearn.accuracy_score),
    ),
    "BalancedAccuracy": _describe_count_metric(
        _describe_sklearn_count_peer(
            sklearn.balanced_accuracy_score, supports=_fits_confusion_matrix
        )
    ),
    "BaselineAccuracy": _describe_count_metric(),
    "CohenKappa": _describe_count_metric(
        _describe_torchmetrics_count_peer("CohenKappa"),
        _describe_sklearn_count_peer(sklearn.cohen_kappa_score, supports=_fits_confusion_matrix),
        requires_all_classes=True,
    ),
    "ConfusionMatrix": _describe_count_metric(
        _describe_torchmetrics_count_peer("ConfusionMatrix"),
        describe_torcheval_peer("ConfusionMatrix", "labels", tasks=["multiclass"]),
        describe_ignite_peer(
            ignite.ConfusionMatrix,
            "scores",
            pass_class_count=True,
            tasks=["multiclass"],
            supports=_has_scores,
        ),
        _describe_sklearn_count_peer(sklearn.confusion_matrix, pass_labels=True),
        max_classes=MAX_CONFUSION_MATRIX_CLASSES,
    ),
    # The `users` section measures per-image Dice against MONAI.
    "DiceScore": _describe_count_metric(
        _describe_torchmetrics_count_peer("F1Score", MACRO),
        options={"multidim_average": "global"},
        requires_all_classes=True,
    ),
    "ExactMatch": _describe_count_metric(
        describe_torchmetrics_peer("ExactMatch", "labels"),
        Peer(
            "torcheval",
            lambda workload, device: torcheval.MultilabelAccuracy(device=device),
            "labels",
        ),
        _describe_sklearn_count_peer(sklearn.accuracy_score, TASKS),
        tasks=["multilabel"],
    ),
    "ExpectedCost": _describe_count_metric(
        describe_torchmetrics_peer("HammingDistance", "labels", MICRO),
        _describe_sklearn_count_peer(sklearn.zero_one_loss),
        # With a cost of 1 for every error, the expected cost is the peers' error rate.
        build=lambda workload: cm.ExpectedCost(
            **workload.package_arguments, costs=1 - torch.eye(max(2, workload.width))
        ),
        tasks=SINGLE_LABEL_TASKS,
        max_classes=1000,
    ),
    "F1Score": _describe_ratio_metric(
        "F1Score", sklearn.f1_score, describe_torcheval_peer("F1Score", "labels", MACRO)
    ),
    "FBetaScore": _describe_ratio_metric("FBetaScore", sklearn.fbeta_score, beta=2.0),
    "FalseNegativeRate": _describe_count_metric(
        _describe_torchmetrics_count_peer("Recall", MACRO, postprocess=lambda value: 1 - value),
        requires_all_classes=True,
    ),
    "FalsePositiveRate": _describe_count_metric(
        _describe_torchmetrics_count_peer(
            "Specificity", MACRO, postprocess=lambda value: 1 - value
        ),
        requires_all_classes=True,
    ),
    "HammingDistance": _describe_count_metric(
        describe_torchmetrics_peer("HammingDistance", "labels", MICRO),
        _describe_sklearn_count_peer(sklearn.hamming_loss, TASKS),
    ),
    "JaccardIndex": _describe_ratio_metric("JaccardIndex", sklearn.jaccard_score),
    "LikelihoodRatios": _describe_count_metric(
        _describe_sklearn_count_peer(sklearn.class_likelihood_ratios, ["binary"]),
        requires_all_classes=True,
    ),
    "MatthewsCorrCoef": _describe_count_metric(
        _describe_torchmetrics_count_peer("MatthewsCorrCoef"),
        _describe_sklearn_count_peer(sklearn.matthews_corrcoef, supports=_fits_confusion_matrix),
        requires_all_classes=True,
    ),
    "NegativePredictiveValue": _describe_count_metric(
        _describe_torchmetrics_count_peer("NegativePredictiveValue", MACRO)
    ),
    "Precision": _describe_ratio_metric(
        "Precision",
        sklearn.precision_score,
        describe_torcheval_peer("Precision", "labels", MACRO),
        *_describe_ignite_count_peers(ignite.Precision, requires_all_classes=True),
    ),
    "Recall": _RECALL_ENTRY,
    "SelectionRate": _describe_count_metric(),
    "Specificity": _describe_count_metric(_describe_torchmetrics_count_peer("Specificity", MACRO)),
    "StatScores": _describe_count_metric(
        _describe_torchmetrics_count_peer("StatScores", {"average": None}),
        options={"average": None},
    ),
    "TruePositiveRate": _RECALL_ENTRY,
    "YoudenJ": _describe_count_metric(
        _describe_sklearn_count_peer(
            partial(sklearn.balanced_accuracy_score, adjusted=True), ["binary"]
        ),
        requires_all_classes=True,
    ),
    # Losses and calibration.
    "BrierScore": CatalogueEntry(
        [
            _describe_ignite_loss_peer(_compute_brier_score),
            describe_sklearn_peer(
                partial(sklearn.brier_score_loss, scale_by_half=False),
                "probabilities",
                pass_labels=True,
                tasks=SINGLE_LABEL_TASKS,
            ),
        ]
    ),
    "BrierSkillScore": _describe_skill_score("d2_brier_score"),
    "CrossEntropy": _describe_log_loss_metric(lambda loss: loss, accepts_soft_targets=True),
    "CrossEntropySkillScore": _describe_skill_score("d2_log_loss_score"),
    "Likelihood": _describe_log_loss_metric(
        lambda loss: np.exp(-loss), options={"per_sample": True}
    ),
    "LogLikelihood": CatalogueEntry(
        [
            describe_sklearn_peer(
                _compute_log_likelihood, "probabilities", pass_labels=True, tasks=SINGLE_LABEL_TASKS
            )
        ]
    ),
    "NormalizedEntropy": CatalogueEntry(
        [
            Peer(
                "torcheval",
                _build_normalized_entropy,
                "scores",
                ["binary"],
                postprocess=torch.squeeze,
            ),
            describe_sklearn_peer(
                sklearn.d2_log_loss_score,
                "probabilities",
                pass_labels=True,
                tasks=SINGLE_LABEL_TASKS,
                postprocess=lambda value: 1 - value,
            ),
        ],
        requires_all_classes=True,
    ),
    "Perplexity": _describe_log_loss_metric(np.exp),
    "RankedProbabilityScore": CatalogueEntry(),
    # torchmetrics applies a sigmoid or softmax to logits, whereas this package uses raw scores.
    "HingeLoss": CatalogueEntry(
        [describe_torchmetrics_peer("HingeLoss", "scores")], forms=["probabilities"]
    ),
    "CoverageError": _describe_label_ranking("CoverageError", sklearn.coverage_error),
    # torchmetrics' ranking loss orders tied scores arbitrarily, and 16-bit scores have many ties.
    "RankingLoss": _describe_label_ranking(
        "RankingLoss",
        sklearn.label_ranking_loss,
        supports=_has_at_least_32_bit_scores,
    ),
    "RankingAveragePrecision": _describe_label_ranking(
        "RankingAveragePrecision", sklearn.label_ranking_average_precision_score
    ),
    "BrierDecomposition": CatalogueEntry(),
    "CalibrationError": CatalogueEntry(
        [
            describe_torchmetrics_peer(
                "CalibrationError",
                "probabilities",
                supports=lambda workload: workload.row_count <= _MAX_TORCHMETRICS_CALIBRATION_ROWS,
            )
        ]
    ),
    "CalibrationRatio": CatalogueEntry(
        [
            Peer(
                "torcheval",
                _build_weighted_calibration,
                "probabilities",
                ["binary"],
                postprocess=torch.squeeze,
            )
        ],
        requires_all_classes=True,
    ),
    "CalibrationSlope": _describe_ranking_metric(
        # With few rows the classes may be separable, and then the fit has no finite solution.
        describe_sklearn_peer(
            _fit_calibration_line, "scores", tasks=["binary"], supports=_has_many_rows
        ),
        forms=["logits"],
    ),
    # With few rows every prediction may be correct, and then the fit has no solution.
    "CalibrationTemperature": CatalogueEntry(
        [plain_torch.describe_temperature_peer(supports=_has_many_rows)],
        forms=["logits"],
        max_classes=1000,
    ),
    "ReliabilityCurve": CatalogueEntry(
        [
            describe_sklearn_peer(
                partial(sklearn_calibration.calibration_curve, n_bins=15),
                "probabilities",
                tasks=["binary"],
                supports=lambda workload: not workload.weighted,
            )
        ],
        # scikit-learn returns only the observed frequencies and the mean predicted probabilities.
        extract_comparable=lambda curve: curve[:2],
        max_classes=1000,
    ),
    # Ranking.
    "AUROC": _describe_torchmetrics_ranking_metric(
        "AUROC",
        describe_torcheval_peer("AUROC", "ranking_scores"),
        _describe_sklearn_one_vs_rest_peer(sklearn.roc_auc_score),
        *describe_rust_peers("AUROC"),
    ),
    "AveragePrecision": _describe_torchmetrics_ranking_metric(
        "AveragePrecision",
        describe_torcheval_peer("AUPRC", "ranking_scores"),
        _describe_sklearn_one_vs_rest_peer(sklearn.average_precision_score),
        *describe_rust_peers("AveragePrecision"),
    ),
    "BestThreshold": _describe_ranking_metric(
        describe_sklearn_peer(
            partial(_compute_max_roc_gap, signed=True), "ranking_scores", tasks=["binary"]
        ),
        options={"objective": "youden"},
        # Only the maximum of the objective is compared, which is this package's first field.
        extract_comparable=lambda point: point[0] if isinstance(point, tuple) else point,
    ),
    "DETCurve": _describe_ranking_metric(
        _describe_sklearn_one_vs_rest_peer(sklearn.det_curve),
        extract_comparable=_compute_trapezoid_areas,
    ),
    # At the equal error rate, FPR = 1 - TPR.
    "EER": _describe_roc_score(lambda fpr, tpr: np.interp(1, fpr + tpr, fpr)),
    "FPRAtTPR": _describe_ranking_metric(
        describe_torchmetrics_peer(
            "ROC",
            "probabilities",
            postprocess=lambda curve: np.mean(_map_class_curves(_find_fpr_at_tpr, curve)),
        ),
        options={"min_tpr": _MIN_TPR},
    ),
    "GainCurve": _describe_ranking_metric(),
    "KolmogorovSmirnov": _describe_ranking_metric(
        _describe_sklearn_one_vs_rest_peer(partial(_compute_max_roc_gap, signed=False))
    ),
    "LogAUC": _describe_roc_score(_compute_log_auc),
    "NetBenefit": _describe_ranking_metric(),
    "PrecisionAtFixedRecall": _describe_operating_point(
        "PrecisionAtFixedRecall", min_recall=_MIN_CONSTRAINED_RATE
    ),
    "PrecisionAtK": _describe_top_k_metric(cm.PrecisionAtK, plain_torch.compute_precisions_at_k),
    "PrecisionRecallCurve": _describe_torchmetrics_ranking_metric(
        "PrecisionRecallCurve",
        describe_torcheval_peer("PrecisionRecallCurve", "ranking_scores"),
        _describe_sklearn_one_vs_rest_peer(sklearn.precision_recall_curve),
        extract_comparable=_compute_step_areas,
    ),
    "ROC": _describe_torchmetrics_ranking_metric(
        "ROC",
        _describe_sklearn_one_vs_rest_peer(sklearn.roc_curve),
        extract_comparable=_compute_trapezoid_areas,
    ),
    "RecallAtFixedPrecision": _describe_operating_point(
        "RecallAtFixedPrecision", min_precision=_MIN_CONSTRAINED_RATE
    ),
    "RecallAtK": _describe_top_k_metric(cm.RecallAtK, plain_torch.compute_recalls_at_k),
    "SensitivityAtSpecificity": _describe_operating_point(
        "SensitivityAtSpecificity", min_specificity=_MIN_CONSTRAINED_RATE
    ),
    "SpecificityAtSensitivity": _describe_operating_point(
        "SpecificityAtSensitivity", min_sensitivity=_MIN_CONSTRAINED_RATE
    ),
    # Named entities.
    "SpanF1Score": _describe_span_metric(cm.SpanF1Score, "f1_score"),
    "SpanPrecision": _describe_span_metric(cm.SpanPrecision, "precision_score"),
    "SpanRecall": _describe_span_metric(cm.SpanRecall, "recall_score"),
    # Selective classification.
    "AURC": CatalogueEntry([plain_torch.AURC_PEER], tasks=SINGLE_LABEL_TASKS),
    "RiskCoverageCurve": CatalogueEntry(
        [plain_torch.RISK_COVERAGE_PEER],
        tasks=SINGLE_LABEL_TASKS,
        # The curve is (coverage, risk, thresholds). Only the risk at full coverage is compared.
        extract_comparable=lambda curve: curve[1][-1],
    ),
    # Two models, and wrappers.
    # Agreement is the accuracy against the labels that the reference model predicts.
    "Agreement": CatalogueEntry(
        [
            describe_torchmetrics_peer("Accuracy", "labels", MICRO),
            describe_torcheval_peer("Accuracy", "labels"),
        ],
        tasks=["multiclass"],
        arguments=("preds", "reference"),
    ),
    "KLDivergence": CatalogueEntry(
        [
            Peer("torchmetrics", _build_torchmetrics_divergence, "scores"),
            describe_ignite_peer(
                ignite.KLDivergence, "scores", supports=lambda workload: workload.form == "logits"
            ),
        ],
        tasks=["multiclass"],
        arguments=("preds", "reference"),
    ),
    "Compare": _describe_count_metric(
        build=lambda workload: cm.Compare(cm.Accuracy(**workload.package_arguments)),
        tasks=SINGLE_LABEL_TASKS,
        arguments=("preds_a", "preds_b", "target"),
    ),
    "DeLongTest": _describe_ranking_metric(
        options={"independent": True}, tasks=["binary"], arguments=("preds_a", "preds_b", "target")
    ),
    "McNemarTest": _describe_count_metric(
        options={"independent": True},
        tasks=SINGLE_LABEL_TASKS,
        arguments=("preds_a", "preds_b", "target"),
    ),
    "ByGroup": _describe_count_metric(
        describe_torchmetrics_peer(
            "GroupStatRates",
            "labels",
            {"num_groups": GROUP_COUNT},
            # torchmetrics assigns rates to the wrong groups if a batch lacks a group.
            supports=_has_many_rows,
            # A group's rates are [tp, fp, tn, fn], so its accuracy is tp + tn.
            postprocess=lambda rates: [rate[0] + rate[2] for rate in rates.values()],
        ),
        build=lambda workload: cm.ByGroup(cm.Accuracy(**workload.package_arguments), GROUP_COUNT),
        tasks=SINGLE_LABEL_TASKS,
        arguments=("preds", "target", "groups"),
        requires_all_classes=True,
    ),
    "ClassificationReport": _describe_count_metric(
        # Given scores, this package's report adds ranking and calibration metrics, which
        # scikit-learn's report lacks.
        _describe_sklearn_count_peer(
            partial(sklearn.classification_report, output_dict=True),
            supports=lambda workload: not _has_scores(workload),
        ),
        build=lambda workload: cm.ClassificationReport(
            **workload.package_arguments, scores=_has_scores(workload)
        ),
        extract_comparable=lambda report: report["accuracy"],
        max_classes=100,
    ),
    "MetricCollection": _describe_count_metric(
        Peer(
            "torchmetrics",
            lambda workload, device: six_metrics.build_torchmetrics_count_metrics(workload).to(
                device
            ),
            "labels",
            supports=_fits_confusion_matrix,
        ),
        build=lambda workload: cm.MetricCollection(
            {
                name: six_metrics.build_metric(name, workload)
                for name in six_metrics.COUNT_METRIC_NAMES
            }
        ),
    ),
}


def build_catalogue_metric(name: str, workload: Workload) -> Any:
    """Build this package's metric `name` for the workload."""
    entry = CATALOGUE[name]
    if entry.build:
        return entry.build(workload)
    return getattr(cm, name)(**workload.package_arguments, **entry.options)

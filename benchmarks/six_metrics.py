"""Build the suite, which is a set of six metrics, in each library.

The metrics are accuracy, macro precision, recall and F1, cross-entropy and Brier score.

No peer (another library) has metrics that compute the two losses from logits. Plain torch therefore
computes both from one `log_softmax`, and the peer averages them over the batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import torch_clfmetrics as cm
from benchmarks.libraries import MISSING_PEERS, build_installed_peers, import_peer
from benchmarks.peers import adapt_ignite_metric, flatten_batch, predict_labels
from benchmarks.trials import Batch, MetricAdapter
from benchmarks.workloads import Workload

ignite = import_peer("ignite.metrics")
torcheval = import_peer("torcheval.metrics")

# The count metrics are ratios of confusion counts, such as the true positives.
COUNT_METRIC_NAMES = ("accuracy", "precision", "recall", "f1")
LOSS_NAMES = ("cross_entropy", "brier")
SUITE_METRIC_NAMES = COUNT_METRIC_NAMES + LOSS_NAMES
# This package's class for each of `SUITE_METRIC_NAMES`, in the same order.
METRIC_CLASSES = (cm.Accuracy, cm.Precision, cm.Recall, cm.F1Score, cm.CrossEntropy, cm.BrierScore)
# These extend the suite to twenty count, loss and calibration metrics.
EXTRA_METRIC_NAMES = (
    *("BalancedAccuracy", "BaselineAccuracy", "Specificity", "NegativePredictiveValue"),
    *("FalsePositiveRate", "FalseNegativeRate", "JaccardIndex", "MatthewsCorrCoef", "CohenKappa"),
    *("LogLikelihood", "Perplexity", "BrierSkillScore", "CrossEntropySkillScore"),
    "CalibrationError",
)


def build_metric(name: str, workload: Workload) -> cm.ClassificationMetric:
    return METRIC_CLASSES[SUITE_METRIC_NAMES.index(name)](**workload.package_arguments)


def build_suite(workload: Workload, device: torch.device) -> cm.MetricCollection:
    return cm.MetricCollection(
        {name: build_metric(name, workload) for name in SUITE_METRIC_NAMES}
    ).to(device)


def build_twenty_metrics(workload: Workload, device: torch.device) -> MetricAdapter:
    """Build a collection that computes twenty metrics but returns only the suite's six."""
    collection = build_suite(workload, device)
    collection.add_metrics(
        [getattr(cm, name)(**workload.package_arguments).to(device) for name in EXTRA_METRIC_NAMES]
    )

    def compute() -> dict[str, Tensor]:
        return {
            name: value
            for name, value in collection.compute().items()
            if name in SUITE_METRIC_NAMES
        }

    return MetricAdapter(collection.update, compute, [collection])


def build_peer_suites(
    workload: Workload, batches: Sequence[Batch], share_argmax: bool = False
) -> dict[str, MetricAdapter]:
    """Build the suite in every installed peer that supports the workload.

    Args:
        workload: The input's description.
        batches: The input, which determines the device and the classes that are present.
        share_argmax: Whether the count metrics of torchmetrics and torcheval share one argmax,
            instead of each receiving the logits. ignite's metrics always receive the logits.

    Returns:
        The adapters by peer name.
    """
    device, compute_macro_average = batches[0][0].device, _build_macro_average(workload, batches)
    build_ignite_mean, build_torcheval_mean = (
        partial(mean_class, device=device) for mean_class in (ignite.Average, torcheval.Mean)
    )
    adapters = build_installed_peers(
        {
            "torcheval": lambda: _add_losses(
                _build_torcheval_count_metrics(workload, device, compute_macro_average),
                build_torcheval_mean,
                share_argmax,
            ),
            "ignite": lambda: _add_losses(
                _build_ignite_count_metrics(workload, device, compute_macro_average),
                build_ignite_mean,
            ),
        }
    )
    if workload.fits_confusion_matrix:
        adapters["torchmetrics"] = build_torchmetrics_suite(workload, device, share_argmax)
        if workload.task == "multiclass" and "ignite" not in MISSING_PEERS:
            confusion_matrix = _build_ignite_confusion_matrix(
                workload, device, compute_macro_average
            )
            adapters["ignite, confusion matrix"] = _add_losses(confusion_matrix, build_ignite_mean)
    return adapters


def build_torchmetrics_suite(
    workload: Workload, device: torch.device, share_argmax: bool = False
) -> MetricAdapter:
    def build_mean() -> torchmetrics.Metric:
        return torchmetrics.MeanMetric(nan_strategy="disable").to(device)

    return _add_losses(
        build_torchmetrics_count_metrics(workload).to(device), build_mean, share_argmax
    )


def build_torchmetrics_count_metrics(workload: Workload) -> torchmetrics.MetricCollection:
    """Build torchmetrics' collection of the metrics in `COUNT_METRIC_NAMES`."""
    shared_options = {**workload.task_arguments, "validate_args": False}
    return torchmetrics.MetricCollection(
        {
            "accuracy": torchmetrics.Accuracy(average="micro", **shared_options),
            "precision": torchmetrics.Precision(average="macro", **shared_options),
            "recall": torchmetrics.Recall(average="macro", **shared_options),
            "f1": torchmetrics.F1Score(average="macro", **shared_options),
        }
    )


def compute_multiclass_losses(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean cross-entropy and the mean Brier score of a batch.

    `logits` has shape (samples, classes, ...), and `target` has shape (samples, ...).
    """
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    target_log_probabilities = log_probabilities.gather(1, target.unsqueeze(1))
    # For probabilities p, the Brier score is sum(p^2) - 2 p[target] + 1.
    squared_norms = log_probabilities.exp_().square_().sum(1)
    return (
        -target_log_probabilities.mean(),
        squared_norms.mean() - 2 * target_log_probabilities.exp().mean() + 1,
    )


def _add_losses(
    count_metrics: Any, build_mean: Callable[[], Any], share_argmax: bool = False
) -> MetricAdapter:
    """Extend a peer's count metrics to the whole suite.

    Args:
        count_metrics: The peer's metrics for `COUNT_METRIC_NAMES`, as one collection or adapter.
        build_mean: Builds the peer's running mean, which averages one loss over the batches.
        share_argmax: Whether `count_metrics` gets predicted labels instead of multiclass logits.

    Returns:
        An adapter whose `metrics` are `count_metrics` and the running means for `LOSS_NAMES`.
    """
    cross_entropy, brier = build_mean(), build_mean()

    def update(logits: Tensor, target: Tensor) -> None:
        if logits.ndim == 1:
            probabilities, float_target = logits.sigmoid(), target.float()
            count_metrics.update(probabilities, target)
            cross_entropy.update(binary_cross_entropy_with_logits(logits, float_target))
            # The Brier score sums the squared errors of both classes, which are equal.
            brier.update(2 * torch.nn.functional.mse_loss(probabilities, float_target))
        else:
            count_metrics.update(predict_labels(logits, 1) if share_argmax else logits, target)
            batch_cross_entropy, batch_brier = compute_multiclass_losses(logits, target)
            cross_entropy.update(batch_cross_entropy)
            brier.update(batch_brier)

    def compute() -> dict[str, Any]:
        losses = {"cross_entropy": cross_entropy.compute(), "brier": brier.compute()}
        return count_metrics.compute() | losses

    return MetricAdapter(update, compute, [count_metrics, cross_entropy, brier])


def _build_macro_average(workload: Workload, batches: Sequence[Batch]) -> Callable[[Any], Tensor]:
    """Return a function that averages per-class values over the classes present in `batches`.

    The peers' own macro averages cannot be used: ignite's includes absent classes, and torcheval's
    recall fails on them. For the binary task, the peers return only the positive class's value.
    """
    present_class_count = 1
    if workload.task == "multiclass":
        unique_labels = [
            labels.unique() for preds, target in batches for labels in (preds.argmax(1), target)
        ]
        present_class_count = len(torch.cat(unique_labels).unique())
    return lambda class_values: (
        torch.as_tensor(class_values).nan_to_num().sum() / present_class_count
    )


def _build_torcheval_count_metrics(
    workload: Workload, device: torch.device, compute_macro_average: Callable
) -> MetricAdapter:
    if workload.task == "binary":
        metric_classes = (
            torcheval.BinaryAccuracy,
            torcheval.BinaryPrecision,
            torcheval.BinaryRecall,
            torcheval.BinaryF1Score,
        )
        metrics = [metric_class(device=device) for metric_class in metric_classes]
    else:
        per_class_options = {"num_classes": workload.width, "average": None, "device": device}
        metrics = [
            torcheval.MulticlassAccuracy(device=device),
            torcheval.MulticlassPrecision(**per_class_options),
            torcheval.MulticlassRecall(**per_class_options),
            torcheval.MulticlassF1Score(**per_class_options),
        ]

    def update(preds: Tensor, target: Tensor) -> None:
        if target.ndim > 1:
            preds, target = flatten_batch(workload, "scores", preds, target)
        for metric in metrics:
            metric.update(preds, target)

    def compute() -> dict[str, Any]:
        accuracy, *per_class_values = (metric.compute() for metric in metrics)
        return dict(
            zip(
                COUNT_METRIC_NAMES,
                (accuracy, *map(compute_macro_average, per_class_values)),
                strict=True,
            )
        )

    return MetricAdapter(update, compute, metrics)


def _build_ignite_count_metrics(
    workload: Workload, device: torch.device, compute_macro_average: Callable
) -> MetricAdapter:
    metrics = [
        metric_class(device=device)
        for metric_class in (ignite.Accuracy, ignite.Precision, ignite.Recall)
    ]

    def update(preds: Tensor, target: Tensor) -> None:
        # ignite requires binary predictions to be 0 or 1.
        output = (preds.round() if workload.task == "binary" else preds, target)
        for metric in metrics:
            metric.update(output)

    return MetricAdapter(
        update,
        lambda: _collect_count_values(
            *(metric.compute() for metric in metrics), compute_macro_average
        ),
        metrics,
    )


def _build_ignite_confusion_matrix(
    workload: Workload, device: torch.device, compute_macro_average: Callable
) -> MetricAdapter:
    """Compute the count metrics from one confusion matrix, of true by predicted classes."""
    confusion_matrix = ignite.ConfusionMatrix(workload.width, device=device)

    def compute() -> dict[str, Any]:
        counts = confusion_matrix.compute().double()
        true_positives = counts.diagonal()
        return _collect_count_values(
            true_positives.sum() / counts.sum(),
            true_positives / counts.sum(0),
            true_positives / counts.sum(1),
            compute_macro_average,
        )

    return replace(adapt_ignite_metric(confusion_matrix), compute=compute)


def _collect_count_values(
    accuracy: Any, precision: Any, recall: Any, compute_macro_average: Callable
) -> dict[str, Any]:
    """Return the values for `COUNT_METRIC_NAMES`, given the per-class `precision` and `recall`."""
    f1 = torch.as_tensor(2 * precision * recall) / (precision + recall)
    return dict(
        zip(
            COUNT_METRIC_NAMES,
            (accuracy, *map(compute_macro_average, (precision, recall, f1))),
            strict=True,
        )
    )

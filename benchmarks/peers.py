"""Peers, which are other libraries' metrics, with the minimum input conversion for each.

Each `describe_*` function returns a `Peer` or several. Its `options` are constructor arguments of
the library's metric, and its `fields` are further fields of `Peer`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torchmetrics.classification as torchmetrics
from torch import Tensor

from benchmarks.libraries import MISSING_PEERS, import_peer
from benchmarks.trials import Batch, MetricAdapter
from benchmarks.workloads import IGNORE_INDEX, Workload

rapidstats = import_peer("rapidstats.metrics")
scors = import_peer("scors")
torcheval = import_peer("torcheval.metrics")

TASKS = ("binary", "multiclass", "multilabel")
# The form of `preds` that a peer requires. "scores" are the unchanged logits or probabilities.
# "ranking_scores" need only order each class's rows correctly, so they are the softmax of
# multiclass logits, and otherwise the unchanged scores.
InputKind = Literal["labels", "probabilities", "ranking_scores", "scores"]
# The number of scores up to which `predict_labels` uses `argmax`.
_MAX_ARGMAX_SCORE_COUNT = 2**15
# Library -> metric -> function. Both libraries are written in Rust, and take whole NumPy arrays.
RUST_FUNCTIONS = {
    "scors": {"AUROC": scors.roc_auc, "AveragePrecision": scors.average_precision},
    "rapidstats": {"AUROC": rapidstats.roc_auc, "AveragePrecision": rapidstats.average_precision},
}


@dataclass(frozen=True)
class Peer:
    """One metric of another library, and the workloads that it supports."""

    name: str
    """The name of the library."""
    build: Callable[[Workload, torch.device], Any]
    """Builds the library's metric, or a `MetricAdapter` for it."""
    input_kind: InputKind
    tasks: Sequence[str] = TASKS
    supports: Callable[[Workload], bool] = lambda workload: True
    """Whether the peer can run a workload whose task is in `tasks`."""
    postprocess: Callable[[Any], Any] = lambda value: value
    """Converts the peer's value to this package's format. It is included in the timing."""
    requires_all_classes: bool = False
    """Whether the peer's value matches only if every class is present."""

    def build_adapter(self, workload: Workload, device: torch.device) -> MetricAdapter:
        """Build the metric, wrapped so that it accepts the workload's batches unchanged."""
        metric = self.build(workload, device)
        convert_batch = partial(flatten_batch, workload, self.input_kind)
        return MetricAdapter(
            lambda *batch: metric.update(*convert_batch(*batch)),
            lambda: self.postprocess(metric.compute()),
            metric.metrics if isinstance(metric, MetricAdapter) else [metric],
            forward=lambda *batch: self.postprocess(metric.forward(*convert_batch(*batch))),
        )


def build_peer_adapters(
    peers: Sequence[Peer], workload: Workload, device: torch.device
) -> dict[str, MetricAdapter]:
    """Build adapters for the installed peers that support the workload.

    Only the Rust libraries and scikit-learn are used for a workload with sample weights.
    scikit-learn is used only if no other peer applies.

    Returns:
        The adapters by peer name.
    """
    installed = [peer for peer in peers if peer.name not in MISSING_PEERS]
    supported = [
        peer for peer in installed if workload.task in peer.tasks and peer.supports(workload)
    ]
    fallbacks = [peer for peer in supported if peer.name == "scikit-learn"]
    usable = (peer for peer in supported if peer.name in RUST_FUNCTIONS or not workload.weighted)
    preferred = [peer for peer in usable if peer not in fallbacks]
    return {peer.name: peer.build_adapter(workload, device) for peer in preferred or fallbacks}


def flatten_batch(
    workload: Workload, input_kind: InputKind, preds: Tensor, target: Tensor, *extra_tensors: Tensor
) -> Batch:
    """Convert a batch to a peer's input: a single row axis, with ignored targets removed.

    Args:
        workload: The description of the batch.
        input_kind: The form of `preds` that the peer requires.
        preds: The scores or predicted labels, in the workload's layout.
        target: The targets, or a reference model's scores, which are converted like `preds`.
        extra_tensors: Any further tensors, such as weights or groups.

    Returns:
        (preds, target, *extra_tensors), each of shape (rows,) or (rows, classes).
    """
    if "reference" in workload.arguments:
        flattened_scores = (
            tensor.movedim(workload.class_dim, -1).flatten(0, -2) for tensor in (preds, target)
        )
        return (
            *(_convert_preds(workload, input_kind, tensor) for tensor in flattened_scores),
            *(tensor.flatten() for tensor in extra_tensors),
        )
    has_class_axis = preds.ndim > target.ndim
    if has_class_axis and input_kind == "labels" and not workload.mostly_ignored:
        # Take the argmax first, so that the steps below copy labels instead of all scores.
        preds, has_class_axis = predict_labels(preds, workload.class_dim), False
    if has_class_axis and preds.ndim > 2:
        preds = preds.movedim(workload.class_dim, -1)
    batch = (preds, target, *extra_tensors)
    if workload.mostly_ignored:
        is_valid = target != IGNORE_INDEX
        batch = [tensor[is_valid] for tensor in batch]
    elif target.ndim > 1 and workload.task != "multilabel" and not workload.soft_targets:
        batch = [tensor.flatten(0, target.ndim - 1) for tensor in batch]
    return (_convert_preds(workload, input_kind, batch[0]), *batch[1:])


def predict_labels(scores: Tensor, axis: int) -> Tensor:
    """Return the index of the highest score along `axis`.

    `max` is faster than `argmax` on large CPU tensors, but slower on small tensors, because of the
    overhead of its threads.
    """
    return (
        scores.max(axis).indices
        if scores.numel() > _MAX_ARGMAX_SCORE_COUNT
        else scores.argmax(axis)
    )


def _convert_preds(workload: Workload, input_kind: InputKind, preds: Tensor) -> Tensor:
    """Convert (rows,) or (rows, classes) scores to `input_kind`. Labels are returned unchanged."""
    is_multiclass, from_logits = workload.task == "multiclass", workload.form == "logits"
    if not preds.is_floating_point():
        return preds
    if input_kind == "labels":
        return predict_labels(preds, 1) if is_multiclass else preds >= (0 if from_logits else 0.5)
    if preds.itemsize < 4:  # Rounding in 16-bit arithmetic would change the metric's value.
        preds = preds.float()
    if from_logits and is_multiclass and input_kind != "scores":
        return preds.softmax(1)
    return preds.sigmoid() if from_logits and input_kind == "probabilities" else preds


def describe_torchmetrics_peer(
    name: str, input_kind: InputKind, options: Any = None, **fields: Any
) -> Peer:
    """Describe torchmetrics' metric `name`. The option `average` is dropped for the binary task."""

    def build_metric(workload: Workload, device: torch.device) -> Any:
        metric_class = getattr(torchmetrics, workload.task.title() + name)
        arguments = _filter_options(options, workload) | workload.class_count_argument
        return metric_class(**arguments, validate_args=False).to(device)

    fields.setdefault("tasks", _get_supported_tasks(torchmetrics, name))
    return Peer("torchmetrics", build_metric, input_kind, **fields)


def describe_torcheval_peer(
    name: str, input_kind: InputKind, options: Any = None, **fields: Any
) -> Peer:
    """Describe torcheval's metric `name`. The option `average` is dropped for the binary task."""

    def build_metric(workload: Workload, device: torch.device) -> Any:
        metric_class = getattr(torcheval, workload.task.title() + name)
        return metric_class(
            **_filter_options(options, workload), **workload.class_count_argument, device=device
        )

    fields.setdefault("tasks", _get_supported_tasks(torcheval, name))
    return Peer("torcheval", build_metric, input_kind, **fields)


def adapt_ignite_metric(metric: Any) -> MetricAdapter:
    """Adapt an ignite metric, whose `update` takes the batch as one tuple."""
    return MetricAdapter(lambda *batch: metric.update(batch), metric.compute, [metric])


def describe_ignite_peer(
    metric_class: Callable[..., Any],
    input_kind: InputKind,
    pass_class_count: bool = False,
    **fields: Any,
) -> Peer:
    """Describe an ignite metric. With `pass_class_count`, its constructor gets `num_classes`."""

    def build_metric(workload: Workload, device: torch.device) -> MetricAdapter:
        return adapt_ignite_metric(
            metric_class(**workload.class_count_argument if pass_class_count else {}, device=device)
        )

    return Peer("ignite", build_metric, input_kind, **fields)


def describe_sklearn_peer(
    function: Callable[..., Any], input_kind: InputKind, pass_labels: bool = False, **fields: Any
) -> Peer:
    """Describe a peer that stores all rows and calls `function(target, preds, sample_weight=...)`.

    Args:
        function: The scikit-learn function.
        input_kind: The input that it requires.
        pass_labels: Whether to pass `labels`, for functions that otherwise infer the classes from
            the data.
        fields: Further fields of `Peer`.
    """

    def build_metric(workload: Workload, device: torch.device) -> MetricAdapter:
        stored_batches = BatchList()
        needs_labels = pass_labels and workload.task != "multilabel"
        label_options = {"labels": np.arange(max(2, workload.width))} if needs_labels else {}

        def compute() -> Any:
            preds, target, *weights = (
                torch.cat(column).cpu().numpy() for column in zip(*stored_batches, strict=True)
            )
            weight_options = {"sample_weight": weights[0]} if weights else {}
            return function(target, preds, **weight_options, **label_options)

        return MetricAdapter(lambda *batch: stored_batches.append(batch), compute, [stored_batches])

    return Peer("scikit-learn", build_metric, input_kind, **fields)


def describe_rust_peers(metric_name: str) -> list[Peer]:
    """Describe the binary, non-streaming implementations of a metric in `RUST_FUNCTIONS`."""

    def describe_peer(name: str, function: Callable[..., float]) -> Peer:
        def call_function(
            target: np.ndarray, preds: np.ndarray, sample_weight: Any = None
        ) -> float:
            weights = None if sample_weight is None else np.asarray(sample_weight, preds.dtype)
            return function(target.astype(bool), preds, weights)

        return replace(
            describe_sklearn_peer(call_function, "ranking_scores", tasks=["binary"]), name=name
        )

    return [
        describe_peer(name, functions[metric_name]) for name, functions in RUST_FUNCTIONS.items()
    ]


def extend_one_vs_rest(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a binary scikit-learn function to every task, one-vs-rest.

    Returns:
        A function that returns the macro mean of scalar values, or one curve per class.
    """

    def apply_one_vs_rest(target: np.ndarray, scores: np.ndarray, **options: Any) -> Any:
        if scores.ndim == 1:
            return function(target, scores, **options)
        values = [
            function(
                target[:, class_index] if target.ndim > 1 else target == class_index,
                scores[:, class_index],
                **options,
            )
            for class_index in range(scores.shape[1])
        ]
        return list(zip(*values, strict=True)) if isinstance(values[0], tuple) else np.mean(values)

    return apply_one_vs_rest


class BatchList(list):
    """A list of batches with a metric's `reset` method."""

    reset = list.clear


def _get_supported_tasks(library: Any, name: str) -> list[str]:
    """Return the tasks for which `library` has a class such as `Binary<name>`."""
    return [task for task in TASKS if hasattr(library, task.title() + name)]


def _filter_options(options: dict[str, Any] | None, workload: Workload) -> dict[str, Any]:
    """Return `options`, without `average` if the task is binary."""
    is_binary = workload.task == "binary"
    return {
        key: value for key, value in (options or {}).items() if not (is_binary and key == "average")
    }

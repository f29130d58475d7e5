"""Plain torch implementations to compare with (peers), for metrics that no other library has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import BatchList, InputKind, Peer
from benchmarks.trials import Batch, MetricAdapter
from benchmarks.workloads import Workload


def describe_torch_peer(
    reduce_batch: Callable[..., Batch],
    compute: Callable[..., Any],
    input_kind: InputKind,
    **fields: Any,
) -> Peer:
    """Describe a peer that stores tensors for each batch, and computes its value at the end.

    Args:
        reduce_batch: Maps a batch's tensors to the tuple of tensors to store.
        compute: Maps the stored tensors, each concatenated over the batches, to the value.
        input_kind: The form of `preds` that `reduce_batch` requires.
        fields: Further fields of `Peer`.
    """

    def build_adapter(workload: Workload, device: torch.device) -> MetricAdapter:
        batches = BatchList()
        return MetricAdapter(
            lambda *batch: batches.append(reduce_batch(*batch)),
            lambda: compute(*map(torch.cat, zip(*batches, strict=True))),
            [batches],
        )

    return Peer("torch", build_adapter, input_kind, **fields)


def _compute_confidences_and_errors(probabilities: Tensor, target: Tensor) -> Batch:
    """Return each row's probability of its predicted class, and whether that class is wrong.

    `probabilities` has shape (rows,) for the binary task, and (rows, classes) otherwise.
    """
    if probabilities.ndim == 1:
        return probabilities.maximum(1 - probabilities), (probabilities >= 0.5) != target
    confidences, predicted_labels = probabilities.max(1)
    return confidences, predicted_labels != target


def _compute_risk_coverage(confidences: Tensor, errors: Tensor) -> Batch:
    """Return (coverage, risk, thresholds), with one point per row, by decreasing confidence.

    Coverage is the fraction of rows that a threshold accepts, and risk is their error rate.
    """
    thresholds, order = confidences.sort(descending=True)
    accepted_counts = torch.arange(1, len(order) + 1, dtype=torch.float64, device=order.device)
    return accepted_counts / len(order), errors[order].cumsum(0) / accepted_counts, thresholds


_describe_selective_peer = partial(
    describe_torch_peer, _compute_confidences_and_errors, _compute_risk_coverage, "probabilities"
)
RISK_COVERAGE_PEER = _describe_selective_peer()
# The peer orders ties arbitrarily, so it does not support 16-bit scores, which have many ties.
AURC_PEER = _describe_selective_peer(
    postprocess=lambda curve: curve[1].mean(),  # The area under the curve is the mean risk.
    supports=lambda workload: workload.dtype.itemsize > 2,
)


def _fit_temperature(logits: Tensor, target: Tensor) -> Tensor:
    """Return the temperature T that minimizes the cross-entropy of `logits` / T, using L-BFGS.

    16-bit logits are cast to float32, since their rounding error would limit convergence.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.ndim > target.ndim:
        compute_loss = functional.cross_entropy
    else:
        compute_loss, target = functional.binary_cross_entropy_with_logits, target.to(logits.dtype)
    log_temperature = logits.new_zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([log_temperature], line_search_fn="strong_wolfe")

    def compute_loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(logits / log_temperature.exp(), target)
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)
    return log_temperature.detach().exp()


def describe_temperature_peer(**fields: Any) -> Peer:
    """Describe the peer of `CalibrationTemperature`. `fields` are further fields of `Peer`."""
    fit_with_autograd = torch.inference_mode(False)(_fit_temperature)  # L-BFGS needs autograd.
    return describe_torch_peer(lambda *batch: batch, fit_with_autograd, "scores", **fields)


def compute_precisions_at_k(scores: Tensor, target: Tensor, k: int) -> Tensor:
    return _count_top_k_positives(scores, target, k) / k


def compute_recalls_at_k(scores: Tensor, target: Tensor, k: int) -> Tensor:
    return _count_top_k_positives(scores, target, k) / target.sum(1)


def _count_top_k_positives(scores: Tensor, target: Tensor, k: int) -> Tensor:
    """Count the positives among each row's `k` highest scores. Both inputs are (rows, labels)."""
    return target.gather(1, scores.topk(k, sorted=False).indices).sum(1)

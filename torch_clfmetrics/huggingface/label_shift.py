"""Determine whether each position of a model predicts its own label or the next one."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torch_clfmetrics.base.ranks import is_distributed
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks
from torch_clfmetrics.huggingface.outputs import IGNORE_INDEX, shift_to_next_token

# The relative error within which a float32 loss can be reproduced.
_RELATIVE_TOLERANCE = 1e-5
# In `transformers`, each position of these model classes predicts its own label.
_UNSHIFTED_CLASS_SUFFIXES = ("ForTokenClassification", "ForMaskedLM")


class _Evidence(IntEnum):
    """What one rank's batch shows about the label shift.

    `_Evidence(False)` is `UNSHIFTED`, and `_Evidence(True)` is `SHIFTED`.
    """

    UNSHIFTED = 0
    SHIFTED = 1
    INCONCLUSIVE = 2
    NO_LABELS = 3


def infer_label_shift(
    trainer: Any, outputs: Any, logits: Tensor, labels: Tensor, token_count: Any
) -> bool | None:
    """Return whether the labels must be shifted, or None if all ranks' labels are ignored.

    All ranks must call it together.

    Args:
        trainer: The Trainer that computed `outputs`.
        outputs: The model's outputs, which may hold its loss.
        logits: Shape (batch, tokens, classes).
        labels: Shape (batch, tokens), as the model received them.
        token_count: The divisor of the summed loss that the Trainer passed, if any.

    Raises:
        ValueError: If neither the architecture nor the loss determines the shift.
    """
    evidence_by_rank = [int(_find_evidence(trainer, outputs, logits, labels, token_count))]
    if is_distributed():
        ranks = ProcessGroupRanks(logits.device)
        evidence_by_rank = ranks.all_gather(np.array(evidence_by_rank))[:, 0].tolist()
    if set(evidence_by_rank) == {_Evidence.NO_LABELS}:
        return None
    if (_Evidence.SHIFTED in evidence_by_rank) != (_Evidence.UNSHIFTED in evidence_by_rank):
        return _Evidence.SHIFTED in evidence_by_rank
    raise ValueError(
        "The model's loss is not the plain cross-entropy of either the labels or the next labels, "
        "so it does not show which of them each position predicts. Pass `shift_labels=True` to "
        "`attach` for a model that predicts the next label, or else `shift_labels=False`."
    )


def _find_evidence(
    trainer: Any, outputs: Any, logits: Tensor, labels: Tensor, token_count: Any
) -> _Evidence:
    """Infer the shift from the model's class or, failing that, by recomputing its loss."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    # Unwrap a `peft.PeftModel`.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    class_name, config = type(model).__name__, getattr(model, "config", None)
    is_transformers_model = type(model).__module__.startswith("transformers.")
    is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    if is_transformers_model and (
        is_encoder_decoder or class_name.endswith(_UNSHIFTED_CLASS_SUFFIXES)
    ):
        return _Evidence.UNSHIFTED
    if (
        is_transformers_model
        and trainer.label_smoother is not None
        and trainer.compute_loss_func is None
    ):
        # The Trainer then computes the loss itself, and shifts the labels only for the model
        # classes in this mapping.
        return _Evidence(class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    if (labels == IGNORE_INDEX).all():
        return _Evidence.NO_LABELS
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        return _Evidence.INCONCLUSIVE
    # With a `token_count`, the Trainer may have multiplied the loss in place by the rank count.
    loss_scales = [1] if token_count is None else [1, trainer.accelerator.num_processes]
    matches_unshifted, matches_shifted = (
        any(
            _reproduces_loss(logits, candidate_labels, loss / scale, token_count)
            for scale in loss_scales
        )
        for candidate_labels in (labels, shift_to_next_token(labels))
    )
    if matches_unshifted == matches_shifted:
        return _Evidence.INCONCLUSIVE
    return _Evidence(matches_shifted)


def _reproduces_loss(logits: Tensor, labels: Tensor, loss: Tensor, token_count: Any) -> bool:
    """Return whether the mean cross-entropy of `logits` and `labels` equals `loss`.

    The summed loss may be divided by either the number of valid labels or `token_count`.
    """
    is_valid = (labels >= 0) & (labels < logits.shape[-1])
    # Only one sample's logits are converted to float32 at a time.
    total_loss = sum(
        torch.nn.functional.cross_entropy(
            sample_logits.float(), sample_labels.long(), reduction="sum"
        )
        for sample_logits, sample_labels in zip(
            logits, labels.where(is_valid, IGNORE_INDEX), strict=True
        )
    )
    tolerance = max(_RELATIVE_TOLERANCE, torch.finfo(loss.dtype).eps)
    divisors = [is_valid.sum()]
    if token_count is not None:
        divisors.append(torch.as_tensor(token_count).sum())
    return any(
        abs(float(total_loss / divisor) - float(loss)) <= tolerance * loss for divisor in divisors
    )

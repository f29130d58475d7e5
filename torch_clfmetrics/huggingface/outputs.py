"""Find the logits in a model's outputs, and the label that each of them predicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORE_INDEX = -100
"""The label that the cross-entropy losses of `transformers` ignore."""
# `preprocess_logits` tests whether a function returns probabilities on *probe* logits of up to this
# magnitude, which no typical temperature or bias maps into [0, 1].
_MAX_PROBE_LOGIT = 1000


def extract_logits(outputs: Any) -> Tensor:
    """Return the logits from a model's `outputs`.

    They are `outputs["logits"]`, `outputs` itself if it is a tensor, or the only non-scalar tensor
    in `outputs[1:]`. A tuple's element 0 is assumed to be the loss.
    """
    if isinstance(outputs, Mapping):
        logits, received = outputs.get("logits"), f"the keys {list(outputs)}"
    elif isinstance(outputs, tuple | list):
        tensors = [value for value in outputs[1:] if isinstance(value, Tensor) and value.ndim]
        logits = tensors[0] if len(tensors) == 1 else None
        received = f"{len(tensors)} tensors after the loss"
    else:
        logits, received = outputs, f"a {type(outputs).__name__}"
    if not isinstance(logits, Tensor):
        raise ValueError(
            f'The model must return "logits", or (loss, logits), but it returned {received}. '
            "Select the logits with `attach(..., extract=lambda outputs, batch: ...)`."
        )
    return logits


def shift_to_next_token(labels: Tensor) -> Tensor:
    """Return the label that each position of a causal model predicts."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def has_token_axis(logits: Tensor, labels: Tensor) -> bool:
    """Return whether `logits` are (batch, tokens, classes), with an integer label per token."""
    return logits.ndim == 3 and logits.shape[:2] == labels.shape and not labels.is_floating_point()


def preprocess_logits(trainer: Any, outputs: Any, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the result of `preprocess_logits_for_metrics` if it is logits, or else `logits`.

    That user-defined function may instead return predicted labels, probabilities or a selection
    of scores.

    Args:
        trainer: The Trainer, which may have a `preprocess_logits_for_metrics`.
        outputs: The model's outputs.
        logits: The tensor of `outputs` that `extract_logits` returned.
        labels: The batch's labels.
    """
    if trainer.preprocess_logits_for_metrics is None:
        return logits
    # Select the outputs that `Trainer.prediction_step` passes to the function.
    if isinstance(outputs, Mapping):
        config = getattr(trainer.model, "config", None)
        ignored_keys = ["loss", *getattr(config, "keys_to_ignore_at_inference", ["cache"])]
        selected_outputs = tuple(value for key, value in outputs.items() if key not in ignored_keys)
    else:
        selected_outputs = tuple(outputs[1:]) if isinstance(outputs, tuple | list) else (outputs,)

    def call_preprocessor(input_logits: Tensor) -> Any:
        """Call the user's function on `outputs`, with `logits` replaced by `input_logits`."""
        arguments = tuple(input_logits if value is logits else value for value in selected_outputs)
        return trainer.preprocess_logits_for_metrics(
            arguments[0] if len(arguments) == 1 else arguments, labels
        )

    result = call_preprocessor(logits)
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return logits
    # The original shape, or the labels' shape with the class axis last or at index 1.
    logit_shapes = [
        logits.shape,
        (*labels.shape, logits.shape[-1]),
        (*labels.shape[:1], *logits.shape[1:2], *labels.shape[1:]),
    ]
    if result.shape not in logit_shapes:
        return logits
    if not _is_in_unit_interval(result):
        return result
    # Logits can lie in [0, 1] too, but only probabilities do for inputs of any magnitude.
    probe_logits = torch.linspace(
        -_MAX_PROBE_LOGIT, _MAX_PROBE_LOGIT, logits.numel(), device=logits.device
    )
    probe_result = call_preprocessor(probe_logits.to(logits.dtype).view(logits.shape))
    return logits if _is_in_unit_interval(probe_result) else result


def _is_in_unit_interval(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())

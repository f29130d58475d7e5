# mypy: ignore-errors
"""The terms of the checksum counters, which `reference.checksum` defines."""

import triton
import triton.language as tl

from torch_clfmetrics.kernels import spec
from torch_clfmetrics.kernels.cuda.load import PREDS

_SCORE_MULTIPLIER = tl.constexpr(spec.SCORE_MULTIPLIER)
_ROW_MULTIPLIER = tl.constexpr(spec.ROW_MULTIPLIER)
_HASH_MASK = tl.constexpr(spec.HASH_MASK)
_LOW_MANTISSA_MASK = tl.constexpr(spec.LOW_MANTISSA_MASK)


@triton.jit
def hash_predictions(config, scores, label):
    """Hash each target's `label` together with its prediction in `scores`.

    Args:
        config: The `KernelConfig`.
        scores: A tile's `binary.Scores`, `multiclass.Scores` or `validation.PredictedLabels`.
        label: The true labels of the same tile.

    Returns:
        The terms of the validation counters `CHECKSUM`, `NEGATIVE_HASH`, `MISCLASSIFIED` and
        `HIGH_PRECISION`. The term of `CHECKSUM` is a 16-bit hash, and the others are masks.
    """
    if not config.task.is_multiclass:
        # Here `scores.prediction.key` is the score or the predicted label in `preds`.
        # `MISCLASSIFIED` counts only multiclass targets.
        prediction, is_misclassified = scores.prediction.key, tl.full(label.shape, 0, tl.int1)
    elif config.inputs[PREDS].dtype.is_floating():
        # The absolute value makes 0.0 and -0.0 equal, either of which may be the maximum.
        prediction, is_misclassified = tl.abs(scores.maximum), scores.argmax != label
    else:
        prediction, is_misclassified = scores.argmax, scores.argmax != label
    prediction_bits = prediction.to(tl.float32).to(tl.int32, bitcast=True)
    # These operations wrap around on purpose, which Triton's debug mode would report.
    score_hash = tl.mul(prediction_bits, _SCORE_MULTIPLIER, sanitize_overflow=False)
    row_hash = tl.add(score_hash, label.to(tl.int32), sanitize_overflow=False)
    row_hash = tl.mul(row_hash, _ROW_MULTIPLIER, sanitize_overflow=False)
    # The XOR mixes the high 16 bits of `row_hash` into the low 16 bits, which the mask keeps.
    row_hash = (row_hash ^ (row_hash >> 16)) & _HASH_MASK
    has_high_precision = (prediction_bits & _LOW_MANTISSA_MASK) != 0
    return row_hash, score_hash < 0, is_misclassified, has_high_precision

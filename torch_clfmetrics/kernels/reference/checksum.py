"""The checksum counters of the rows, which every fused kernel must reproduce exactly."""

import torch
from torch import Tensor

from torch_clfmetrics.kernels.reference.rows import Rows
from torch_clfmetrics.kernels.spec import (
    HASH_MASK,
    LOW_MANTISSA_MASK,
    ROW_MULTIPLIER,
    SCORE_MULTIPLIER,
    ValidationCounter,
)


def compute_checksum_terms(rows: Rows) -> dict[ValidationCounter, Tensor]:
    """Return each target's increment of each checksum counter (see `ValidationCounter.CHECKSUM`).

    Returns:
        By counter, a (rows, targets per row) tensor. It is 0 for ignored and invalid targets.
    """
    labels, terms = rows.labels, {}
    prediction = rows.scores
    if rows.task.is_multiclass:
        terms[ValidationCounter.MISCLASSIFIED] = rows.top_class != labels
    if rows.task.is_multiclass and rows.preds_dtype.is_floating_point:
        # The absolute value makes 0.0 and -0.0 equal, either of which may be the maximum.
        prediction = rows.gather_top_class(rows.scores).abs()
    prediction_bits = prediction.float().view(torch.int32)
    score_hash = prediction_bits * SCORE_MULTIPLIER
    row_hash = (score_hash + labels.int()) * ROW_MULTIPLIER
    has_negative_hash, is_class_0 = score_hash < 0, labels == 0
    # The XOR mixes the high 16 bits of `row_hash` into the low 16 bits, which the mask keeps.
    terms |= {
        ValidationCounter.CHECKSUM: (row_hash ^ (row_hash >> 16)) & HASH_MASK,
        ValidationCounter.NEGATIVE_HASH: has_negative_hash,
        ValidationCounter.CLASS_0: is_class_0,
        ValidationCounter.CLASS_0_NEGATIVE_HASH: is_class_0 & has_negative_hash,
        ValidationCounter.HIGH_PRECISION: (prediction_bits & LOW_MANTISSA_MASK) != 0,
    }
    is_usable = rows.counter_masks[ValidationCounter.USABLE]
    return {counter: term * is_usable for counter, term in terms.items()}

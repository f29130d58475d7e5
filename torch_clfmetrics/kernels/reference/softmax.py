"""The reference for the float64 softmax sums of top-class confidence and temperature scaling."""

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.kernels.reference.ranking import (
    compute_softmax_terms,
    convert_keys_to_log_odds,
)

MIN_LOGIT = -1e30
"""The replacement for a logit of -inf, whose product with a probability of 0 would be NaN."""
# The number of scores whose float64 temporaries exist at one time.
_SCORES_PER_CHUNK = 2**22


def find_top_log_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (rows, 1) log-odds and index of each row's top class.

    The log-odds stay accurate where the probability would round to 1, and do not depend on the
    order of a row's classes.
    """
    top_class_key = compute_softmax_terms(logits)[:, 2:]  # The last term is the sort key.
    return convert_keys_to_log_odds(top_class_key), xp.argmax_rows(logits)


def sum_logit_moments(
    logits: Tensor, labels: Tensor, weights: Tensor | None, inverse_temperature: float
) -> Tensor:
    """Sum three terms over the rows, after subtracting each row's maximum from its logits.

    Args:
        logits: A (rows, classes) tensor.
        labels: The (rows, 1) true classes, with -1 for the rows to exclude.
        weights: The (rows, 1) weights, or None.
        inverse_temperature: The factor of the logits in the softmax.

    Returns:
        (3,): the weighted sums of the true class's logit, and of the logits' mean and variance
        under the softmax.
    """
    rows_per_chunk = max(1, _SCORES_PER_CHUNK // logits.shape[1])
    chunks = zip(logits.split(rows_per_chunk), labels.split(rows_per_chunk), strict=True)
    terms = torch.cat([_compute_moments(*chunk, inverse_temperature) for chunk in chunks])
    return (terms if weights is None else terms * weights).where(labels >= 0, 0).sum(0)


def _compute_moments(logits: Tensor, labels: Tensor, inverse_temperature: float) -> Tensor:
    """Return the (rows, 3) unweighted terms of `sum_logit_moments`."""
    logits = logits.double() - logits.amax(1, keepdim=True)
    true_logit = logits.gather(1, labels.long().clamp(min=0))
    terms = (logits.clamp_(min=MIN_LOGIT) * inverse_temperature).softmax(1)
    # In place, the probabilities become p * logit, and then p * logit^2.
    mean = terms.mul_(logits).sum(1, keepdim=True)
    mean_square = terms.mul_(logits).sum(1, keepdim=True)
    return torch.cat([true_logit, mean, mean_square - mean * mean], 1)

"""Decide whether a task's scores are logits, and select the accumulators for that case.

A statistic's *logit variant* accumulates the same scores, interpreted as logits.
"""

import numpy as np

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.spec import NUM_COUNTERS, ValidationCounter
from torch_clfmetrics.state.accumulator import Accumulator
from torch_clfmetrics.statistics.logit_inference import SeparateLogitVariant

# These counters count the scores that are not probabilities, which is not an error for logits.
_RANGE_COUNTERS = (ValidationCounter.NOT_PROBABILITY, ValidationCounter.OUT_OF_RANGE)


def resolve_logits(accumulator: Accumulator) -> tuple[Accumulator, Array]:
    """Replace each statistic by its logit variant if any score was outside [0, 1].

    It neither changes `accumulator` nor synchronizes the host with the device.

    Returns:
        The accumulator for formulas to read, and a boolean scalar that is true for logits.
    """
    planner, buffer = accumulator.planner, accumulator.buffer
    if not planner.buffer_spec.checks_probabilities:
        return accumulator, False
    # For multiclass rows, `NOT_PROBABILITY` also counts scores in [0, 1] that do not sum to 1.
    if planner.task.is_multiclass:
        has_logits = buffer[ValidationCounter.OUT_OF_RANGE] > 0
    else:
        has_logits = buffer[ValidationCounter.NOT_PROBABILITY] > 0
    is_on_host = isinstance(buffer, np.ndarray)
    if is_on_host and not has_logits:
        return accumulator, False
    resolved_buffer = buffer + 0  # This copies both arrays and tensors.
    for counter in _RANGE_COUNTERS:
        resolved_buffer[counter : counter + 1] = 0
    for variant in planner.logit_variants:
        original_span = planner.spans[variant.original.key]
        variant_sums = buffer[planner.spans[variant.key]]
        if isinstance(variant, SeparateLogitVariant):
            # This variant's sums start with its own validation counters.
            if planner.task.is_multiclass:  # Only the variant's kernel detects a logit of +inf.
                resolved_buffer[ValidationCounter.INVALID_PREDICTION] += variant_sums[
                    ValidationCounter.NOT_PROBABILITY
                ]
            variant_sums = variant_sums[NUM_COUNTERS:]
        resolved_buffer[original_span] = variant_sums[: original_span.stop - original_span.start]
    if not is_on_host:  # Select on the device, because branching would synchronize the host.
        resolved_buffer = resolved_buffer.where(has_logits, buffer)
    result = accumulator.with_totals(xp.as_tensor(resolved_buffer))
    result.flags = accumulator.flags
    return result, has_logits

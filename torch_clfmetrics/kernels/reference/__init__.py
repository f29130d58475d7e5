"""The reference implementation of every kernel, in plain torch and float64, for any device.

A *term* is the value that one row adds to an accumulator or a counter. The *validated labels* are
the hard targets after decoding and validation, with -1 for each excluded target.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import Batch
from torch_clfmetrics.kernels.reference.checksum import compute_checksum_terms
from torch_clfmetrics.kernels.reference.chunks import iterate_chunks
from torch_clfmetrics.kernels.reference.matches import add_row_matches, add_sample_matches
from torch_clfmetrics.kernels.reference.score_losses import add_score_losses
from torch_clfmetrics.kernels.reference.terms import TERM_GENERATORS, add_terms
from torch_clfmetrics.kernels.reference.validated_targets import ValidatedTargets
from torch_clfmetrics.kernels.spec import (
    AccumulatorSpec,
    BufferSpec,
    StatisticType,
    ValidationCounter,
)

LABEL_BASED_FUNCTIONS: dict[
    StatisticType, Callable[[Task, AccumulatorSpec, ValidatedTargets, Tensor], None]
] = {
    StatisticType.ROW_MATCHES: add_row_matches,
    StatisticType.SAMPLE_MATCHES: add_sample_matches,
    StatisticType.HINGES: add_score_losses,
    StatisticType.CLASS_HINGES: add_score_losses,
    StatisticType.COVERAGE: add_score_losses,
    StatisticType.LABEL_RANKS: add_score_losses,
}
"""The function that fills the accumulator of each type that is computed from validated labels.

A fused kernel can supply those labels. `TERM_GENERATORS` covers the other types.
"""


def add_batch(
    buffer_spec: BufferSpec, batch: Batch, buffer: Tensor, validated_labels: Tensor | None
) -> None:
    """Add `batch` to the counters and accumulators of `buffer`, and write `validated_labels`.

    Args:
        buffer_spec: The task, and the accumulators that `buffer` holds.
        batch: The batch, with the shape (samples, positions, width).
        buffer: The flat float64 buffer, which is updated in place.
        validated_labels: The output for a spec of type `StatisticType.LABELS`, or None.
    """
    task = buffer_spec.task
    counters, *accumulators = buffer.split(buffer_spec.section_sizes)
    label_chunks_by_spec_index: dict[int, list[Tensor]] = {}
    for rows in iterate_chunks(task, batch):
        counter_terms = rows.counter_masks | compute_checksum_terms(rows)
        if buffer_spec.checks_probabilities:
            counter_terms[ValidationCounter.NOT_PROBABILITY] = (
                counter_terms[ValidationCounter.USABLE] & rows.not_probability
            )
        if buffer_spec.counts_out_of_range:
            counter_terms[ValidationCounter.OUT_OF_RANGE] = (
                counter_terms[ValidationCounter.USABLE] & rows.out_of_range
            )
        for counter, terms in counter_terms.items():
            counters[counter].add_(terms.sum())
        for spec_index, spec in enumerate(buffer_spec.specs):
            if spec.statistic_type in TERM_GENERATORS:
                add_terms(accumulators[spec_index], rows, spec)
            elif spec.statistic_type is not StatisticType.NONE:
                label_chunks_by_spec_index.setdefault(spec_index, []).append(
                    rows.get_validated_labels(spec)
                )
    for spec_index, label_chunks in label_chunks_by_spec_index.items():
        spec = buffer_spec.specs[spec_index]
        if spec.statistic_type in LABEL_BASED_FUNCTIONS:
            validated = ValidatedTargets.from_batch(task, batch, torch.cat(label_chunks))
            LABEL_BASED_FUNCTIONS[spec.statistic_type](
                task, spec, validated, accumulators[spec_index]
            )
        elif validated_labels is not None:  # The type is `StatisticType.LABELS`.
            validated_labels.view(-1, task.targets_per_row).copy_(torch.cat(label_chunks))

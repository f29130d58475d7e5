"""Decide how threads partition a batch, and which copy of the buffer each one adds to.

A thread processes several rows or labels with each vector instruction, one in each *lane*.
"""

from typing import NamedTuple

import torch

from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels.spec import AccumulatorSpec, BufferSpec, StatisticType

# Costs are in units of the time to process one multiclass score.

# The fixed cost of one multiclass row, in addition to that of its scores.
_ROW_COST = 8
# The cost of one binary or multilabel score.
_BINARY_SCORE_COST = 4
# The cost of binning one score.
_BIN_COST = 12
# The minimum cost that justifies waking a thread.
_THREAD_COST = 60_000
# The cost of zeroing and merging one element of a thread's scratch memory.
_ELEMENT_COST = 8
# Each thread gets `_COPY_COUNT` copies of a buffer that has at most `_MAX_COPIED_ELEMENTS`
# elements, if the batch has at least `_MIN_ROWS_PER_ELEMENT` rows per element. Adjacent lanes then
# add to different copies, so that additions to the same element do not wait for each other.
_COPY_COUNT, _MAX_COPIED_ELEMENTS, _MIN_ROWS_PER_ELEMENT = 8, 2**12, 128
# With at least this many classes, a row costs much more than an atomic addition.
_MIN_CLASSES_FOR_ATOMICS = 128
# The minimum number of labels per thread, if threads partition the labels.
_MIN_LABELS_PER_THREAD = 512
# The types to which a multiclass row adds at the index of a class, and which may use atomics.
_PER_CLASS_TYPES = (StatisticType.COUNTS, StatisticType.CONFUSION, StatisticType.PRIORS)
# If the buffer has one of these types, or one that `is_per_multilabel_row`, each thread reads whole
# rows instead of a range of labels.
_WHOLE_ROW_TYPES = (StatisticType.HINGES, StatisticType.NONE)


class WorkSplit(NamedTuple):
    """How threads divide a batch. A *partition* is the rows or labels that one thread processes."""

    max_partitions: int
    """The maximum number of threads that the batch has enough work for."""
    copy_count: int
    """The number of buffer copies per thread."""
    by_labels: bool
    """Whether threads partition the labels instead of the rows."""
    is_shared: list[bool]
    """For each accumulator, whether all threads add to the shared buffer instead of a copy."""


def split_work(buffer_spec: BufferSpec, layout: BatchLayout) -> WorkSplit:
    """Choose the partitioning, by rows or by labels, that can use the most threads."""
    task, specs = buffer_spec.task, buffer_spec.specs
    row_count, width = layout.sample_count * layout.position_count, layout.preds.width
    cost = row_count * (width + _ROW_COST if task.is_multiclass else _BINARY_SCORE_COST * width)
    # A multiclass target with one value per class costs as much to read as the scores.
    cost += row_count * width * task.is_multiclass * (layout.target.width > 1)
    cost += (
        row_count
        * width
        * _BIN_COST
        * sum(spec.statistic_type is StatisticType.BINS for spec in specs)
    )

    def create_split(
        partition_limit: int, copy_count: int, by_labels: bool, is_shared: list[bool]
    ) -> WorkSplit:
        """Return a split into as many partitions as `cost` justifies, up to `partition_limit`."""
        # Section 0 of the buffer holds the validation counters, and the others the accumulators.
        local_element_count = sum(
            section_size
            for section_size, is_section_shared in zip(
                buffer_spec.section_sizes[1:], is_shared, strict=True
            )
            if not is_section_shared
        )
        return WorkSplit(
            min(partition_limit, cost // (_THREAD_COST + _ELEMENT_COST * local_element_count)),
            copy_count,
            by_labels,
            is_shared,
        )

    def needs_scatter(spec: AccumulatorSpec) -> bool:
        """Whether the element that a lane adds to depends on its group, bin or class."""
        is_per_class = task.is_multiclass and spec.statistic_type in (
            *_PER_CLASS_TYPES,
            StatisticType.CLASS_LOSSES,
        )
        return bool(layout.groups) or spec.is_binned or is_per_class

    is_buffer_small = buffer_spec.element_count <= min(
        _MAX_COPIED_ELEMENTS, row_count // _MIN_ROWS_PER_ELEMENT
    )
    if is_buffer_small and any(map(needs_scatter, specs)):
        return create_split(row_count, _COPY_COUNT, by_labels=False, is_shared=[False] * len(specs))
    # Integer sums do not depend on the order of the additions. Threads can therefore share an
    # accumulator that has more elements than the batch has rows, and add to it atomically.
    has_integer_sums = layout.weights is None or layout.weights.dtype == torch.bool
    # `PRIORS` sums the target values, which may be fractions if the target has one per class.
    has_integer_sums &= layout.target.width == 1 or all(
        spec.statistic_type is not StatisticType.PRIORS for spec in specs
    )
    can_use_atomics = task.is_multiclass and has_integer_sums and width >= _MIN_CLASSES_FOR_ATOMICS
    uses_atomics = [
        can_use_atomics
        and spec.statistic_type in _PER_CLASS_TYPES
        and spec.element_count > row_count
        for spec in specs
    ]
    row_split = create_split(row_count, copy_count=1, by_labels=False, is_shared=uses_atomics)
    if task.is_multiclass or any(
        spec.statistic_type.is_per_multilabel_row or spec.statistic_type in _WHOLE_ROW_TYPES
        for spec in specs
    ):
        return row_split
    label_split = create_split(
        width // _MIN_LABELS_PER_THREAD, copy_count=1, by_labels=True, is_shared=[True] * len(specs)
    )
    # The tuples compare by `max_partitions` first. In a tie, `by_labels` selects `label_split`.
    return max(row_split, label_split)

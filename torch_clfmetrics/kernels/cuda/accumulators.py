"""Describe each type of statistic as a list of reductions, and choose the method for each.

The *workspace* is scratch memory on the device, and a *word* is 8 bytes of it. The package's
docstring defines *term*, *tile* and *program*. In a tile's shape, the first two axes are rows, and
the last is columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from triton import next_power_of_2

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout
from torch_clfmetrics.kernels.cuda import terms
from torch_clfmetrics.kernels.cuda.fixed_point import COUNT_DIGITS, FLOAT64_DIGITS, get_sum_digits
from torch_clfmetrics.kernels.cuda.tiling import Tiling
from torch_clfmetrics.kernels.spec import (
    AccumulatorSpec,
    BufferSpec,
    StatisticType,
    ValidationCounter,
)

# The size limits of a reduction in each thread's registers, and in one program's histogram.
_MAX_REGISTER_ELEMENTS = 4
_MAX_HISTOGRAM_ELEMENTS = 1024
# Atomics contend only if a tile has at least `_MIN_CONTENDED_ROWS` rows, of at most
# `_MAX_CONTENDED_CLASSES` classes. Other tiles issue atomics too slowly to contend.
_MIN_CONTENDED_ROWS = 64
_MAX_CONTENDED_CLASSES = 1024
# The limit on the size of an accumulator, because the kernel indexes its elements with int32.
_MAX_ELEMENTS = 2**31 - 1
# In deterministic mode, the fixed-point copy of an accumulator may take 64 MiB of workspace.
_MAX_FIXED_POINT_WORDS = 2**23
ELEMENTS_PER_SAMPLE = 3
"""The sums per sample of `SAMPLE_MATCHES`: correct and misclassified targets, and total weight."""

_TERMS: dict[StatisticType, Any] = {
    StatisticType.HITS: terms.Outcome,
    StatisticType.COUNTS: terms.Outcome,
    StatisticType.TIED_HITS: terms.TiedOutcome,
    StatisticType.TIED_COUNTS: terms.TiedOutcome,
    StatisticType.CONFUSION: terms.Outcome,
    StatisticType.LOSSES: terms.Losses,
    StatisticType.PRIORS: terms.Prior,
    StatisticType.CLASS_LOSSES: terms.ClassLosses,
    StatisticType.BINS: terms.Binned,
    StatisticType.TOP_BINS: terms.Binned,
    StatisticType.ROW_MATCHES: terms.Match,
    StatisticType.SAMPLE_MATCHES: terms.Match,
    StatisticType.HINGES: terms.Loss,
    StatisticType.CLASS_HINGES: terms.Loss,
    StatisticType.CUMULATIVE_ERRORS: terms.Loss,
    StatisticType.DIVERGENCES: terms.Loss,
    StatisticType.COVERAGE: terms.Loss,
    StatisticType.LABELS: terms.Prior,  # It has no reductions, and the kernel reads only `label`.
}
"""The statistic types that the kernel supports, and the named tuple of terms for each."""

type Granularity = Literal["target", "class", "row", "sample"]


@dataclass(frozen=True)
class Reduction:
    """One sum: `accumulator[offset + index * index_stride] += term` where `condition` holds.

    `term`, `condition` and `index` are field names in the accumulator's terms.
    """

    offset: int
    term: str | None = None
    """The field to sum, or None to add 1 for each contribution."""
    squared: bool = False
    """Whether the square of `term` is summed instead."""
    condition: str | None = None
    condition_value: int = 1
    """The value that the field `condition` must have."""
    index: str | None = None
    index_count: int = 1
    """The field `index` has values in [0, `index_count`)."""
    index_stride: int = 1
    weighted: bool = True
    """Whether each contribution is multiplied by its sample weight."""
    is_integer: bool = False
    """Whether `term` is an integer below 2^16, which is summed in int64 instead of float64."""
    method: Literal["registers", "histogram", "atomics"] = "atomics"
    """How the sum is computed. The module `reductions` describes each method."""
    partial_sum_count: int = 0
    """The number of groups times `index_count`, unless the method is "atomics"."""
    histogram_size: int = 0
    """For the method "histogram": `partial_sum_count`, padded to a size that Triton accepts."""

    @property
    def is_count(self) -> bool:
        """Whether only ones are added."""
        return self.term is None and not self.weighted


@dataclass(frozen=True)
class AccumulatorConfig:
    """The compile-time description of an accumulator, or of the validation counters."""

    statistic: str
    """The name of the statistic type, or "COUNTERS"."""
    term_names: tuple[str, ...]
    reductions: tuple[Reduction, ...] = ()
    granularity: Granularity = "target"
    """What contributes one term: a target, a class of a multiclass row, or a multilabel row.

    "sample" is like "target", but each sample has its own `ELEMENTS_PER_SAMPLE` sums.
    """
    shape: tuple[int, int, int] = (1, 1, 1)
    """The shape of a tile of contributions."""
    register_shape: tuple[int, int, int] = (1, 1, 1)
    """`shape` with all of a thread's rows on axis 0, so that they share one partial sum."""
    warp_shape: tuple[int, int, int, int] | None = None
    """`shape` as (rows per thread, warps, rows per warp, columns), if warps aggregate atomics."""
    is_per_column: bool = False
    """Whether each label or class has its own elements."""
    is_contended: bool = False
    """Whether many atomics could target the same elements."""
    digits: range = range(0)
    """In deterministic mode, the fixed-point digits of each element. See `fixed_point`."""
    requires_probabilities: bool = False
    allows_unnormalized: bool = False
    """Whether multiclass probabilities are accepted even if they do not sum to 1."""
    accepts_soft_targets: bool = False
    top_k: int = 1
    squared: bool = False
    """Whether hinge losses are squared."""
    elements_per_bin: int = 0
    search_step_count: int = 0
    """The iterations of the binary search over the thresholds."""

    def get_term_index(self, name: str) -> int:
        """Look up a field by name, since Triton 3.6 has no `getattr` for named tuples."""
        return self.term_names.index(name)

    @property
    def first_digit(self) -> int:
        return self.digits.start

    @property
    def is_fixed_point(self) -> bool:
        return bool(self.digits)

    @property
    def is_staged(self) -> bool:
        """Whether the sums may be written to the workspace before they reach the buffer."""
        return self.is_fixed_point or self.is_contended or self.granularity == "sample"

    @property
    def words_per_element(self) -> int:
        return max(1, len(self.digits))


def supports_accumulator(task: Task, spec: AccumulatorSpec, layout: BatchLayout) -> bool:
    """Return whether the kernel fills this accumulator. The reference fills the others."""
    if spec.statistic_type not in _TERMS:
        return False
    has_sums_per_sample = (
        spec.statistic_type is StatisticType.SAMPLE_MATCHES and layout.position_count > 1
    )
    elements_per_group = (
        layout.sample_count * ELEMENTS_PER_SAMPLE if has_sums_per_sample else spec.element_count
    )
    element_count = (task.num_groups or 1) * elements_per_group
    digit_count = len(_get_digits(spec, task, layout))
    fits_workspace = digit_count <= 1 or element_count * digit_count <= _MAX_FIXED_POINT_WORDS
    return element_count <= _MAX_ELEMENTS and fits_workspace


def configure_counters(
    buffer_spec: BufferSpec, layout: BatchLayout, tiling: Tiling
) -> AccumulatorConfig:
    """Describe the validation counters that this layout can increment. Each takes a register."""
    task = buffer_spec.task
    checks_scores = buffer_spec.checks_probabilities and layout.has_scores
    may_be_soft = layout.target.dtype.is_floating_point and layout.target.width == task.width
    is_possible = {
        ValidationCounter.INVALID_WEIGHT: layout.weights,
        ValidationCounter.INVALID_GROUP: layout.groups,
        ValidationCounter.INVALID_TARGET: True,
        ValidationCounter.INVALID_PREDICTION: True,
        ValidationCounter.NOT_PROBABILITY: checks_scores
        and (task.is_multiclass or not task.from_logits),
        ValidationCounter.SOFT_TARGET: may_be_soft,
        ValidationCounter.USABLE: True,
        ValidationCounter.OUT_OF_RANGE: checks_scores and buffer_spec.counts_out_of_range,
        ValidationCounter.FRACTIONAL_WEIGHT: layout.weights
        and layout.weights.dtype.is_floating_point,
        ValidationCounter.WEIGHTED: _has_weights(layout),
        ValidationCounter.NEGATIVE_HASH: True,
        ValidationCounter.CLASS_0: True,
        ValidationCounter.CLASS_0_NEGATIVE_HASH: True,
        ValidationCounter.MISCLASSIFIED: task.is_multiclass,
        ValidationCounter.HIGH_PRECISION: True,
    }
    count_reduction = Reduction(0, weighted=False, method="registers", partial_sum_count=1)
    reductions = tuple(
        replace(count_reduction, offset=counter.value, condition=counter.name.lower())
        for counter, can_increment in is_possible.items()
        if can_increment
    )
    reductions += (
        replace(
            count_reduction,
            offset=ValidationCounter.CHECKSUM.value,
            term="checksum",
            is_integer=True,
        ),
    )
    digits = COUNT_DIGITS if torch.are_deterministic_algorithms_enabled() else range(0)
    term_names = terms.ValidationFlags._fields
    return AccumulatorConfig(
        "COUNTERS",
        term_names,
        reductions,
        shape=tiling.target_shape,
        register_shape=_get_register_shape(tiling.target_shape, tiling),
        digits=digits,
    )


def configure_accumulator(
    spec: AccumulatorSpec, task: Task, layout: BatchLayout, tiling: Tiling
) -> AccumulatorConfig:
    """Describe the accumulator `spec`, and choose the method of each of its reductions."""
    granularity, weighted = _get_granularity(spec, task, layout), _has_weights(layout)
    shape_by_granularity = {
        "class": (1, tiling.rows, tiling.lanes),
        "row": (*tiling.target_shape[:2], 1),
    }
    shape = shape_by_granularity.get(granularity, tiling.target_shape)
    reductions = [
        replace(reduction, weighted=reduction.weighted and weighted)
        for reduction in _list_reductions(spec, task, granularity, weighted)
    ]
    # A position stride of 0 means one group per sample. The group count may then be the batch size,
    # which must not be a compile-time constant, so all reductions use atomics.
    has_per_sample_groups = layout.groups is not None and layout.groups.position_stride == 0
    if not has_per_sample_groups and granularity in ("target", "row"):
        group_count = task.num_groups or 1
        reductions = [
            _choose_method(reduction, group_count, shape, tiling.warp_size)
            for reduction in reductions
        ]
    uses_atomics = any(reduction.method == "atomics" for reduction in reductions)
    has_high_atomic_rate = granularity == "class" or (
        math.prod(shape) >= _MIN_CONTENDED_ROWS
        and (not task.is_multiclass or layout.preds.width <= _MAX_CONTENDED_CLASSES)
    )
    return AccumulatorConfig(
        spec.statistic_type.name,
        _TERMS[spec.statistic_type]._fields,
        tuple(reductions),
        granularity,
        shape,
        _get_register_shape(shape, tiling),
        _get_warp_shape(shape, tiling),
        is_per_column=granularity == "class"
        or (granularity == "target" and task.targets_per_row > 1),
        is_contended=uses_atomics and has_high_atomic_rate and granularity != "sample",
        digits=_get_digits(spec, task, layout),
        requires_probabilities=spec.requires_probabilities,
        allows_unnormalized=spec.allows_unnormalized,
        accepts_soft_targets=spec.accepts_soft_targets,
        top_k=spec.top_k,
        squared=spec.squared,
        elements_per_bin=spec.shape[2] if spec.is_binned else 0,
        search_step_count=len(spec.thresholds).bit_length() if spec.is_binned else 0,
    )


def _get_granularity(spec: AccumulatorSpec, task: Task, layout: BatchLayout) -> Granularity:
    has_dense_target = layout.target.width > task.targets_per_row
    if spec.statistic_type in (StatisticType.BINS, StatisticType.CLASS_HINGES) or (
        spec.statistic_type is StatisticType.PRIORS and has_dense_target
    ):
        return "class" if task.is_multiclass else "target"
    if spec.statistic_type is StatisticType.COVERAGE or (
        spec.statistic_type is StatisticType.ROW_MATCHES and task.targets_per_row > 1
    ):
        return "row"
    return "sample" if spec.statistic_type is StatisticType.SAMPLE_MATCHES else "target"


def _list_reductions(
    spec: AccumulatorSpec, task: Task, granularity: Granularity, weighted: bool
) -> Iterator[Reduction]:
    """Yield the sums that fill one group's accumulator, in the layout that `StatisticType` gives.

    The first argument of each `Reduction` is its offset within that layout.
    """
    statistic_type, class_count = spec.statistic_type, task.width
    if statistic_type in (StatisticType.HITS, StatisticType.ROW_MATCHES):
        yield Reduction(0, index="is_misclassified", index_count=2)
    elif statistic_type is StatisticType.SAMPLE_MATCHES:
        yield Reduction(0, index="is_misclassified", index_count=2, weighted=False)
        if weighted:
            yield Reduction(2)  # The total weight.
    elif statistic_type is StatisticType.COUNTS and task.is_multiclass:
        # The accumulator's rows are tp, fp and fn.
        for row, (class_field, is_misclassified) in enumerate(
            [("label", 0), ("predicted", 1), ("label", 1)]
        ):
            class_reduction = Reduction(
                row * class_count, index=class_field, index_count=class_count
            )
            yield replace(
                class_reduction, condition="is_misclassified", condition_value=is_misclassified
            )
    elif statistic_type is StatisticType.COUNTS:
        yield Reduction(0, index="confusion_index", index_count=4, index_stride=class_count)
    elif statistic_type is StatisticType.TIED_HITS:
        yield Reduction(0, "correct_probability")
        yield Reduction(1, "misclassification_probability")
    elif statistic_type is StatisticType.TIED_COUNTS:
        yield Reduction(0, "correct_probability", index="label", index_count=class_count)
        yield Reduction(
            class_count, "misclassification_probability", index="predicted", index_count=class_count
        )
        yield Reduction(
            2 * class_count, "misclassification_probability", index="label", index_count=class_count
        )
    elif statistic_type is StatisticType.CONFUSION:
        yield Reduction(0, index="confusion_index", index_count=class_count * class_count)
    elif statistic_type is StatisticType.PRIORS and task.is_multiclass and granularity == "target":
        # The rows sum the targets and their squares, which are equal for a target of 1.
        yield Reduction(0, index="label", index_count=class_count)
        yield Reduction(class_count, index="label", index_count=class_count)
    elif statistic_type is StatisticType.PRIORS:
        yield Reduction(0, "target_value")
        yield Reduction(class_count, "target_value", squared=True)
    elif statistic_type is StatisticType.CLASS_LOSSES:
        for row, term in enumerate(terms.Losses._fields):
            loss_sum = Reduction(row * class_count, term)
            yield (
                replace(loss_sum, index="label", index_count=class_count)
                if task.is_multiclass
                else loss_sum
            )
    elif _TERMS[statistic_type] in (terms.Losses, terms.Loss):
        # Row 0 is the total weight. Each loss then has a row for its sum and one for its squares.
        yield Reduction(0)
        for term_index, term in enumerate(_TERMS[statistic_type]._fields):
            yield Reduction((2 * term_index + 1) * spec.shape[1], term)
            yield Reduction((2 * term_index + 2) * spec.shape[1], term, squared=True)
    elif spec.is_binned:
        _, bin_count, elements_per_bin = spec.shape
        yield Reduction(0, index="count_index", index_count=bin_count * elements_per_bin)
        if elements_per_bin == 4:  # Negatives, positives, summed probability and squared error.
            bin_reduction = Reduction(
                0, index="bin", index_count=bin_count, index_stride=elements_per_bin
            )
            yield replace(bin_reduction, offset=2, term="probability")
            yield replace(bin_reduction, offset=3, term="error", squared=True)


def _choose_method(
    reduction: Reduction, group_count: int, shape: tuple[int, int, int], warp_size: int
) -> Reduction:
    """Keep partial sums within the program if they are few enough, and else use atomics."""
    partial_sum_count = group_count * reduction.index_count
    if partial_sum_count <= _MAX_REGISTER_ELEMENTS:
        return replace(reduction, method="registers", partial_sum_count=partial_sum_count)
    has_many_rows = shape[0] * shape[1] >= _MIN_CONTENDED_ROWS and shape[2] == 1
    if reduction.is_count and has_many_rows and partial_sum_count <= _MAX_HISTOGRAM_ELEMENTS:
        # Triton needs a bin per thread of a warp.
        histogram_size = max(warp_size, next_power_of_2(partial_sum_count))
        return replace(
            reduction,
            method="histogram",
            partial_sum_count=partial_sum_count,
            histogram_size=histogram_size,
        )
    return reduction


def _get_register_shape(shape: tuple[int, int, int], tiling: Tiling) -> tuple[int, int, int]:
    """Return the `AccumulatorConfig.register_shape` of a tile of `shape`."""
    has_two_rows_per_thread = shape == (1, 2 * tiling.thread_count, 1)
    return (2, tiling.thread_count, 1) if has_two_rows_per_thread else shape


def _get_warp_shape(
    shape: tuple[int, int, int], tiling: Tiling
) -> tuple[int, int, int, int] | None:
    """Return `AccumulatorConfig.warp_shape`, or None if a warp would have too few rows.

    Each thread of a warp must get at least two rows.
    """
    row_count, column_count = shape[0] * shape[1], shape[2]
    rows_per_warp = max(1, tiling.warp_size // column_count)
    warp_count = max(1, tiling.thread_count // (rows_per_warp * column_count))
    warp_count = min(warp_count, row_count // (2 * rows_per_warp))
    if not warp_count:
        return None
    return row_count // (warp_count * rows_per_warp), warp_count, rows_per_warp, column_count


def _has_weights(layout: BatchLayout) -> bool:
    """Return whether the batch has numeric weights. A boolean mask only selects rows."""
    return layout.weights is not None and layout.weights.dtype != torch.bool


def _get_digits(spec: AccumulatorSpec, task: Task, layout: BatchLayout) -> range:
    """Return the fixed-point digits that the sums can reach, or none outside deterministic mode."""
    if (
        not torch.are_deterministic_algorithms_enabled()
        or spec.statistic_type is StatisticType.LABELS
    ):
        return range(0)
    granularity = _get_granularity(spec, task, layout)
    if any(
        reduction.term for reduction in _list_reductions(spec, task, granularity, weighted=True)
    ):
        return FLOAT64_DIGITS
    if layout.weights is None or not _has_weights(layout):
        return COUNT_DIGITS
    # A row's weight is the mean of its labels' weights, which their dtype may not represent.
    return FLOAT64_DIGITS if granularity == "row" else get_sum_digits(layout.weights.dtype)

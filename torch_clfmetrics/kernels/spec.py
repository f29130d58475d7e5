"""Specifications of the sums that a kernel accumulates, and of their layout in the buffer."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_clfmetrics.base.task import SUM_TOLERANCE as SUM_TOLERANCE
from torch_clfmetrics.base.task import Task

StagedWrite = partial[Any]
"""A call without arguments that writes to memory. It performs no validation and no allocation."""
SoftTargetRule = Literal["top", "share"]
"""How a soft target is counted: for its argmax ("top"), or fractionally per class ("share")."""


class Kernel(NamedTuple):
    """A fused kernel, compiled for one buffer spec and one batch layout."""

    bind: Callable[
        [Tensor, Tensor, Tensor | None, Tensor | None, Tensor, Tensor | None], StagedWrite
    ]
    """`bind(preds, target, weights, groups, buffer, validated_labels)` prepares a launch.

    It does everything that can fail, and returns the `StagedWrite` that adds the batch to `buffer`
    and fills `validated_labels` (see `StatisticType.LABELS`). The write holds only addresses, so
    the caller must keep the tensors and the kernel alive. Calling `bind` again invalidates the
    previous write.
    """
    runs_python: bool
    """Whether the write executes Python code, which a `KeyboardInterrupt` can interrupt."""


def chain_kernels(
    first_kernel: Kernel, second_kernel: Kernel, get_second_buffer: Callable[[Tensor], Tensor]
) -> Kernel:
    """Return a kernel that runs `first_kernel`, and then `second_kernel` on a part of the buffer.

    `get_second_buffer` returns that part, given the whole buffer.
    """

    def bind(*tensors: Any) -> StagedWrite:
        preds, target, weights, groups, buffer, _ = tensors
        writes = (
            first_kernel.bind(*tensors),
            second_kernel.bind(preds, target, weights, groups, get_second_buffer(buffer), None),
        )
        # `tuple` consumes the lazy `map`, which calls both writes without running Python bytecode.
        return partial(tuple, map(operator.call, writes))

    return Kernel(bind, first_kernel.runs_python or second_kernel.runs_python)


class ValidationCounter(IntEnum):
    """Indices of the unweighted target counts at the start of every buffer.

    A target that is ignored or has weight 0 is not counted. An invalid target is counted under the
    first of `INVALID_WEIGHT` to `INVALID_PREDICTION` that applies, and is excluded from every
    accumulator. Any other target is *usable*, and is counted under `USABLE`.
    """

    INVALID_WEIGHT = 0
    """Targets whose weight is negative, infinite or NaN."""
    INVALID_GROUP = 1
    """Targets whose group is not an integer in [0, `Task.num_groups`)."""
    INVALID_TARGET = 2
    """Targets that are not a valid label, soft target, or row of another model's scores."""
    INVALID_PREDICTION = 3
    """Targets with a predicted label out of range, a NaN score, or -inf for every class."""
    NOT_PROBABILITY = 4
    """Usable targets whose scores are not probabilities, or are multiclass logits with a +inf.

    Specs with `requires_probabilities` exclude them, and they are counted only if the buffer has
    such a spec.
    """
    SOFT_TARGET = 5
    """Usable soft targets. Only specs with `accepts_soft_targets` include them."""
    USABLE = 6
    """Targets that are valid, are not ignored, and have a nonzero weight."""
    OUT_OF_RANGE = 7
    """Usable targets with a score outside [0, 1], if `BufferSpec.counts_out_of_range` is true.

    For multiclass logits, only two conditions are tested: a maximum above 1, and a true-class
    score below 0.
    """
    FRACTIONAL_WEIGHT = 8
    """Usable targets whose weight is not an integer."""
    WEIGHTED = 9
    """Usable targets with a weight other than 1, plus the increments of `HAS_WEIGHTS`."""
    CLUSTERED = 10
    """The increments of `HAS_CORRELATED_ROWS` and `HAS_CLUSTER_IDS`. Kernels do not write it."""

    CHECKSUM = 11
    """The sum of a 16-bit hash of each usable target and its prediction.

    The prediction is the float32 score or predicted label or, for multiclass scores, the absolute
    top score. This counter and the next five are integers, so they do not depend on the order of
    the additions. `distributed/replicas.py` compares the checksums of the ranks, and estimates from
    those five counters how likely the checksums are to be equal by chance.
    """
    NEGATIVE_HASH = 12
    """Usable targets whose prediction has a negative int32 hash.

    The hash of the prediction 1 is negative and that of 0 is not, so this counter also
    distinguishes binary predicted labels.
    """
    CLASS_0 = 13
    """Usable targets with the label 0."""
    CLASS_0_NEGATIVE_HASH = 14
    """Targets that are counted under both `CLASS_0` and `NEGATIVE_HASH`."""
    MISCLASSIFIED = 15
    """Usable multiclass targets that differ from the predicted label, or from the top class."""
    HIGH_PRECISION = 16
    """Usable targets whose prediction has over five significant bits, as a model's scores do."""
    WITHOUT_CHECKSUM = 17
    """The usable targets loaded from a saved state without a checksum. Kernels do not write it."""
    ASSIGNED_CLUSTER_IDS = 18
    """Only in saved state: the number of samples whose running index was their cluster id."""


NUM_COUNTERS = len(ValidationCounter)
# The counters from `CHECKSUM` to `WITHOUT_CHECKSUM`, inclusive.
CHECKSUM_COUNTERS = slice(int(ValidationCounter.CHECKSUM), ValidationCounter.WITHOUT_CHECKSUM + 1)
# The odd multipliers of the checksum's two hashes: that of a prediction, and that of a prediction
# with its label. They are signed, because the hashes use int32 arithmetic that wraps around.
SCORE_MULTIPLIER, ROW_MULTIPLIER = 0x85EBCA6B - 2**32, 0x27D4EB2F
# The bits of each target's hash that are added to `ValidationCounter.CHECKSUM`.
HASH_MASK = 2**16 - 1
# The mantissa bits of a float32 that follow its first five significant bits.
LOW_MANTISSA_MASK = 2**19 - 1


class BatchFlag(NamedTuple):
    """A property of a batch that is known without reading its values.

    `state/`, and not the kernel, records it by incrementing a validation counter.
    """

    counter: ValidationCounter
    increment: float = 2.0**-30
    """The value added to `counter` per batch.

    The default is so small that its sum over all batches and ranks stays below 1, which
    distinguishes the flag from a count of targets.
    """


HAS_WEIGHTS = BatchFlag(ValidationCounter.WEIGHTED)
"""Weights were passed, even if all of them are 1."""
HAS_CORRELATED_ROWS = BatchFlag(ValidationCounter.CLUSTERED)
"""One sample, or one group that is a cluster, contributed several rows."""
HAS_CLUSTER_IDS = BatchFlag(ValidationCounter.CLUSTERED, 1.0)
"""Cluster ids were passed, so a cluster may span several samples or groups."""


class StatisticType(Enum):
    """The accumulators that kernels fill with weighted sums.

    Each docstring gives the accumulator's shape, and then the terms that it sums. C is the class or
    label count, and `columns` is `Task.targets_per_row`. A *field* is one kind of term, such as tp
    or the log loss. A *hit* is a row whose true class is among the `top_k` classes, and a *miss* is
    any other row.
    """

    HITS = auto()
    """Multiclass, (2,): hits and misses.

    A class with a score of -inf is never in the `top_k`.
    """
    COUNTS = auto()
    """Per-class counts.

    Multiclass, (3, C): tp, fp and fn. A row predicts its true class if that is in the `top_k`, and
    its top class otherwise. Binary and multilabel, (4, C): tn, fp, fn and tp, with one of
    `thresholds` per label.
    """
    TIED_HITS = auto()
    """The expectation of `HITS` when ties between classes are broken uniformly at random."""
    TIED_COUNTS = auto()
    """The expectation of multiclass `COUNTS` under random ties. A miss predicts its top class."""
    CONFUSION = auto()
    """Multiclass, (C, C): true class by predicted class."""
    LOSSES = auto()
    """(5, columns): weight, log loss, log loss^2, squared error (Brier score), squared error^2."""
    PRIORS = auto()
    """(2, C): the one-hot or soft target, and its square."""
    CLASS_LOSSES = auto()
    """(2, C): log loss and squared error of hard targets, by true class or positive label."""
    BINS = auto()
    """(C, bins, 2 or 4): negatives, positives and, optionally, probability and squared error.

    A score's bin is the number of ascending `thresholds` at or below it. Multiclass logits are
    compared as one-vs-rest log-odds.
    """
    TOP_BINS = auto()
    """Multiclass, (1, bins, 4): `BINS` of each row's top class, which is positive if correct."""
    ROW_MATCHES = auto()
    """Multilabel, (2,): rows with every label correct, and all other rows.

    The CUDA kernel also uses it in place of `SAMPLE_MATCHES`, if each sample has one row.
    """
    SAMPLE_MATCHES = auto()
    """Binary and multiclass, (2,): samples with every position correct, and all other samples."""
    HINGES = auto()
    """(3, columns): weight, hinge loss and its square. Multiclass margins are Crammer-Singer."""
    CLASS_HINGES = auto()
    """Multiclass, (3, C): `HINGES` with one-vs-rest margins."""
    CUMULATIVE_ERRORS = auto()
    """Multiclass, (3, 1): weight, ranked probability score, and the square of that score."""
    DIVERGENCES = auto()
    """With `Task.has_target_scores`, (3, 1): weight, KL(target || preds), and its square."""
    COVERAGE = auto()
    """Multilabel, (3, 1): a row's weight, its coverage error, and the square of that error."""
    LABEL_RANKS = auto()
    """Multilabel, (3, 2): a row's weight, its loss, and the square of that loss.

    The loss is the label ranking loss in column 0, and 1 - label ranking average precision in
    column 1.
    """
    LABELS = auto()
    """No sums. The kernel writes each target's label, or -1 if excluded, to `validated_labels`."""
    NONE = auto()
    """An accumulator that kernels skip, because its statistic or the `ExecutionPlan` fills it."""

    @property
    def is_binned(self) -> bool:
        return self in (StatisticType.BINS, StatisticType.TOP_BINS)

    @property
    def is_per_multilabel_row(self) -> bool:
        """Whether each term of this type depends on all labels of a multilabel row."""
        return self in (
            StatisticType.ROW_MATCHES,
            StatisticType.COVERAGE,
            StatisticType.LABEL_RANKS,
        )

    @property
    def reads_losses(self) -> bool:
        """Whether this type needs log losses or squared errors, which kernels otherwise skip."""
        return self in (StatisticType.LOSSES, StatisticType.CLASS_LOSSES)


@dataclass(frozen=True)
class AccumulatorSpec:
    """The type, shape and settings of one accumulator.

    With groups, the buffer holds one such accumulator per group, one after another.
    """

    statistic_type: StatisticType
    shape: tuple[int, ...] = (0,)
    requires_probabilities: bool = False
    """Whether scores must be probabilities, or logits that define probabilities."""
    allows_unnormalized: bool = False
    """Whether multiclass probabilities need not sum to 1. Always false under `from_logits`."""
    accepts_soft_targets: bool = False
    """Whether to include soft targets, which have a value strictly between 0 and 1."""
    top_k: int = 1
    thresholds: tuple[float, ...] = ()
    """The decision threshold of each label or, for a binned type, the ascending bin edges."""
    strict_thresholds: bool = False
    """Whether a score must exceed its threshold, in the dtype of `preds`, to be positive."""
    squared: bool = False
    """Whether hinge losses are squared."""
    needs_squared_error: bool = True
    """For `LOSSES`: whether a metric reads the squared error.

    If not, the CPU kernel skips the float64 pass that corrects cancellation in the squared error of
    soft targets.
    """
    uniform_bins: bool = False
    """Whether the thresholds divide the probability range [0, 1] into bins of equal width."""
    soft_target_rule: SoftTargetRule | None = None
    """How counts treat soft targets. The `ExecutionPlan` applies it, and kernels ignore it."""
    per_sample_spec: "AccumulatorSpec | None" = None
    """For type `NONE`: an accumulator that the statistic needs separately for each sample.

    The `ExecutionPlan` computes it, and kernels ignore this field.
    """
    needs_labels: bool = True
    """For type `NONE`: whether its statistic reads the validated labels."""

    @cached_property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_binned(self) -> bool:
        return self.statistic_type.is_binned

    def derive_spec(
        self, statistic_type: StatisticType, shape: tuple[int, ...] = (0,)
    ) -> "AccumulatorSpec":
        """Return the spec of another accumulator that accepts exactly the same targets."""
        input_requirements = (
            self.requires_probabilities,
            self.allows_unnormalized,
            self.accepts_soft_targets,
        )
        return AccumulatorSpec(
            statistic_type, shape, *input_requirements, soft_target_rule=self.soft_target_rule
        )

    @cached_property
    def labels_spec(self) -> "AccumulatorSpec":
        """The spec of type `LABELS` that accepts the same targets as this spec."""
        return AccumulatorSpec(
            StatisticType.LABELS,
            (0,),
            self.requires_probabilities,
            self.allows_unnormalized,
            self.accepts_soft_targets,
        )

    @cached_property
    def _threshold_cache(self) -> dict[tuple[torch.dtype, torch.device], Tensor]:
        return {}

    def get_thresholds(self, preds_dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the thresholds in the compute dtype of `preds_dtype`, on `device`.

        The compute dtype is the result of `get_compute_dtype`. The thresholds are cached, because
        a copy to a GPU synchronizes the host with the device.
        """
        if (preds_dtype, device) not in self._threshold_cache:
            self._threshold_cache[preds_dtype, device] = self._round_thresholds(preds_dtype).to(
                device
            )
        return self._threshold_cache[preds_dtype, device]

    def _round_thresholds(self, preds_dtype: torch.dtype) -> Tensor:
        """Round the thresholds to the compute dtype, so that a float32 score of 0.7 is >= 0.7.

        Kernels always test score >= threshold. A metric's `score_threshold` argument must reproduce
        the point of a ROC or precision-recall curve at that threshold exactly, so it is rounded up.
        The thresholds of a binned spec, or of one that `requires_probabilities`, are rounded to the
        nearest value, but never down to 0 or to -inf.
        """
        if not preds_dtype.is_floating_point:  # A predicted label is positive if it is 1.
            return torch.ones(len(self.thresholds), dtype=torch.float32, device="cpu")
        exact_thresholds = torch.tensor(self.thresholds, dtype=torch.float64, device="cpu")
        if self.strict_thresholds:
            rounded_thresholds = exact_thresholds.to(preds_dtype).to(get_compute_dtype(preds_dtype))
            # score > threshold is equivalent to score >= the next float. Kernels may flush
            # subnormal numbers to 0, so a threshold of 0 becomes the smallest normal number.
            successors = rounded_thresholds.nextafter(rounded_thresholds.new_tensor(math.inf))
            return successors.where(
                rounded_thresholds != 0, torch.finfo(rounded_thresholds.dtype).tiny
            )
        thresholds = exact_thresholds.to(get_compute_dtype(preds_dtype))
        rounds_to_nearest = self.requires_probabilities or self.is_binned
        must_round_up = (thresholds < exact_thresholds) & (
            (thresholds == 0) | thresholds.isinf() | (not rounds_to_nearest)
        )
        return thresholds.nextafter(thresholds.new_tensor(math.inf)).where(
            must_round_up, thresholds
        )


class BufferSpec:
    """The layout of one float64 buffer: the validation counters, then each accumulator.

    Attributes:
        section_sizes: The number of counters, then each accumulator's size for all groups.
        offsets: The index in the buffer of each accumulator's first element.
        element_count: The size of the buffer.
        checks_probabilities: Whether kernels count `ValidationCounter.NOT_PROBABILITY`.
        counts_out_of_range: Whether kernels count `ValidationCounter.OUT_OF_RANGE`.
    """

    def __init__(self, task: Task, specs: Sequence[AccumulatorSpec]) -> None:
        self.task = task
        self.specs = tuple(specs)
        self.section_sizes = [
            NUM_COUNTERS,
            *((task.num_groups or 1) * spec.element_count for spec in specs),
        ]
        *self.offsets, self.element_count = accumulate(self.section_sizes)
        self.checks_probabilities = any(spec.requires_probabilities for spec in specs)
        self.counts_out_of_range = self.checks_probabilities and (
            task.from_logits or any(spec.allows_unnormalized for spec in specs)
        )

    def get_slice(self, index: int) -> slice:
        """Return the slice of the buffer that holds accumulator `index`, for all groups."""
        return slice(self.offsets[index], self.offsets[index] + self.section_sizes[1 + index])


def get_compute_dtype(preds_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which fused kernels compare and transform scores."""
    return torch.float64 if preds_dtype == torch.float64 else torch.float32


def get_label_dtype(task: Task) -> torch.dtype:
    """Return the smallest dtype that holds every label of `task`, and -1."""
    class_count = task.width if task.is_multiclass else 2
    return (
        torch.int8 if class_count <= 2**7 else torch.int16 if class_count <= 2**15 else torch.int32
    )

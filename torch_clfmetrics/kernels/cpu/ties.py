"""Expected multiclass counts when ties with the true class's score are broken at random."""

import math

from torch_clfmetrics.kernels.cpu.partition import OutputAccumulator, VectorIndex
from torch_clfmetrics.kernels.cpu.targets import TargetVector
from torch_clfmetrics.kernels.simd.values import (
    FLOAT64,
    INT32,
    Value,
    Variable,
    maximum,
    minimum,
    splat,
    where,
)
from torch_clfmetrics.kernels.spec import StatisticType


def add_tied_counts(
    targets: TargetVector, output: OutputAccumulator, top_class: Value, true_score: Value | None
) -> None:
    """Add each row's probability that its true class is in the top k, and the complement.

    Args:
        targets: The targets of one vector of rows.
        output: An accumulator of type `TIED_HITS` or `TIED_COUNTS`.
        top_class: Each row's predicted class.
        true_score: The score of each row's true class, or None if `preds` are labels.
    """
    labels, class_count = targets.labels, targets.partition.class_count.to(INT32)
    hit_probability = (
        (top_class == labels).to(FLOAT64)
        if true_score is None
        else _compute_hit_probability(targets, output, true_score)
    )
    hits, misses = targets.compute_weighted_terms(output, hit_probability, 1 - hit_probability)
    if output.statistic_type is StatisticType.TIED_HITS:
        targets.add_fields(output, hits, misses)
        return
    for index, increment in (
        (labels, hits),  # tp
        (class_count + top_class, misses),  # fp
        (2 * class_count + labels, misses),  # fn
    ):
        targets.scatter_add(output, index, increment)


def _compute_hit_probability(
    targets: TargetVector, output: OutputAccumulator, true_score: Value
) -> Value:
    """Return each row's probability that its true class is among the `output.top_k` highest.

    The classes that tie with `true_score` share equally the top-k ranks that the higher scores
    leave. A true class with a score of -inf is never in the top k.
    """
    partition = targets.partition

    def count_classes(row: VectorIndex, true_score: Value) -> list[Value]:
        """Count the classes above `true_score`, and those at it, including the true class."""
        higher_count, tied_count = Variable(splat(0, INT32)), Variable(splat(0, INT32))
        for location in partition.iterate_columns(row):
            scores = partition.load("preds", location)
            higher_count.add((scores > true_score) & location.active_mask)
            tied_count.add((scores == true_score) & location.active_mask)
        return [row.reduce_row(higher_count), row.reduce_row(tied_count)]

    higher_count, tied_count = partition.map_rows(
        targets.vector_index, targets.usable, count_classes, [INT32, INT32], true_score
    )
    hit_probability = (output.top_k.to(INT32) - higher_count).to(FLOAT64) / tied_count.to(FLOAT64)
    return where(true_score > -math.inf, minimum(maximum(hit_probability, 0), 1), 0)

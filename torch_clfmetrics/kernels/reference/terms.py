"""The terms that each row, or each label of a row, adds to an accumulator.

The docstrings of `StatisticType` give the layout of each accumulator, which the indices follow.
tp, fp, tn and fn are the true and false positives and negatives. A *hit* is a row whose true class
is among its `top_k` classes. With ties, `Rows.compute_hit_probability` gives a fractional hit.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_clfmetrics.kernels.reference.rows import Rows
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType, ValidationCounter

Terms = Iterator[tuple[Tensor | int, Tensor | float]]
"""Pairs of a flat accumulator index and the unweighted term that each row adds there."""


def add_terms(accumulator: Tensor, rows: Rows, spec: AccumulatorSpec) -> None:
    """Add each row's weighted terms to its group in the flat `accumulator`."""
    weights = rows.get_weights(spec)
    for index, term in TERM_GENERATORS[spec.statistic_type](rows, spec):
        # An excluded row may hold NaN, and NaN times a weight of 0 is still NaN.
        weighted_terms = (weights * term).where(weights > 0, 0)
        offsets, weighted_terms = torch.broadcast_tensors(
            rows.groups * spec.element_count + index, weighted_terms
        )
        accumulator.index_add_(0, offsets.flatten(), weighted_terms.flatten())


def _generate_hits(rows: Rows, spec: AccumulatorSpec) -> Terms:
    # The index is 0 for a hit, and 1 for a miss.
    yield (rows.predict_labels(spec) != rows.labels).long(), 1


def _generate_counts(rows: Rows, spec: AccumulatorSpec) -> Terms:
    predicted_labels, class_count = rows.predict_labels(spec), rows.task.width
    if rows.task.is_multiclass:
        is_miss = predicted_labels != rows.labels
        yield rows.labels, ~is_miss  # tp
        yield class_count + predicted_labels, is_miss  # fp
        yield 2 * class_count + rows.labels, is_miss  # fn
    else:
        # 2 * label + prediction is the index of the field: tn, fp, fn or tp.
        yield (2 * rows.labels + predicted_labels) * class_count + rows.classes, 1


def _generate_tied_hits(rows: Rows, spec: AccumulatorSpec) -> Terms:
    hit_probability = rows.compute_hit_probability(spec)
    yield from enumerate([hit_probability, 1 - hit_probability])


def _generate_tied_counts(rows: Rows, spec: AccumulatorSpec) -> Terms:
    hit_probability, class_count = rows.compute_hit_probability(spec), rows.task.width
    yield rows.labels, hit_probability  # tp
    yield class_count + rows.top_class, 1 - hit_probability  # fp
    yield 2 * class_count + rows.labels, 1 - hit_probability  # fn


def _generate_confusion(rows: Rows, spec: AccumulatorSpec) -> Terms:
    yield rows.labels * rows.task.width + rows.predict_labels(spec), 1


def _compute_row_losses(rows: Rows) -> tuple[Tensor, Tensor]:
    """Return the log losses and the squared errors, each of shape (rows, targets per row)."""

    def compute_cross_entropy(target: Tensor, log_probability: Tensor) -> Tensor:
        # A target of 0 adds 0, even if the log-probability is -inf.
        return -(target * log_probability).where(target > 0, 0)

    log_loss = compute_cross_entropy(rows.target_probabilities, logsigmoid(rows.log_odds))
    squared_error = rows.errors.square()
    if rows.task.is_multiclass:
        return log_loss.sum(1, keepdim=True), squared_error.sum(1, keepdim=True)
    negative_label_loss = compute_cross_entropy(
        1 - rows.target_probabilities, logsigmoid(-rows.log_odds)
    )
    return log_loss + negative_label_loss, squared_error


def _generate_losses(rows: Rows, spec: AccumulatorSpec) -> Terms:
    log_loss, squared_error = _compute_row_losses(rows)
    column_count = rows.task.targets_per_row
    terms = (
        torch.ones_like(log_loss),
        log_loss,
        log_loss.square(),
        squared_error,
        squared_error.square(),
    )
    for field_index, term in enumerate(terms):
        yield field_index * column_count + rows.classes[:column_count], term


def _generate_class_losses(rows: Rows, spec: AccumulatorSpec) -> Terms:
    """Yield the losses of hard targets, under the true class or under each positive label."""
    is_included, classes = ~rows.counter_masks[ValidationCounter.SOFT_TARGET], rows.labels
    if not rows.task.is_multiclass:
        is_included, classes = is_included & (rows.labels == 1), rows.classes
    for field_index, loss in enumerate(_compute_row_losses(rows)):
        yield field_index * rows.task.width + classes, loss.where(is_included, 0)


def _generate_priors(rows: Rows, spec: AccumulatorSpec) -> Terms:
    classes, target_probabilities = rows.get_target_distribution()
    yield classes, target_probabilities
    yield rows.task.width + classes, target_probabilities.square()


def _generate_bins(rows: Rows, spec: AccumulatorSpec) -> Terms:
    """Yield each score's terms for the histogram bin that `spec`'s thresholds assign it to."""

    def select_classes(values: Tensor) -> Tensor:
        return (
            rows.gather_top_class(values)
            if spec.statistic_type is StatisticType.TOP_BINS
            else values
        )

    column_count, bin_count, field_count = spec.shape
    scores = select_classes(rows.log_odds if rows.task.from_logits else rows.scores).contiguous()
    thresholds = spec.get_thresholds(rows.preds_dtype, scores.device).double()
    bin_offset = (
        rows.classes[:column_count] * bin_count + torch.searchsorted(thresholds, scores, right=True)
    ) * field_count
    # A bin's fields are negatives, positives and, optionally, probability and squared error.
    yield bin_offset + (select_classes(rows.target_probabilities) == 1), 1
    if field_count == 4:
        yield bin_offset + 2, select_classes(rows.probabilities)
        yield bin_offset + 3, select_classes(rows.errors).square()


def _generate_cumulative_errors(rows: Rows, spec: AccumulatorSpec) -> Terms:
    """Yield 1, the ranked probability score (mean squared error of the CDF), and its square."""
    losses = rows.errors[:, :-1].cumsum(1).square_().mean(1, keepdim=True)
    for power in range(3):
        yield power, losses**power


def _generate_divergences(rows: Rows, spec: AccumulatorSpec) -> Terms:
    """Yield 1, KL(target || preds) and its square, after normalizing each row to a sum of 1."""
    log_preds, log_target = (
        (scores if rows.task.from_logits else scores.log()).log_softmax(1)
        for scores in (rows.scores, rows.target_probabilities)
    )
    target_probabilities = log_target.exp()
    losses = (
        (target_probabilities * (log_target - log_preds))
        .where(target_probabilities > 0, 0)
        .sum(1, keepdim=True)
        .clamp_(min=0)
    )
    for power in range(3):
        yield power, losses**power


TERM_GENERATORS: dict[StatisticType, Callable[[Rows, AccumulatorSpec], Terms]] = {
    StatisticType.HITS: _generate_hits,
    StatisticType.COUNTS: _generate_counts,
    StatisticType.TIED_HITS: _generate_tied_hits,
    StatisticType.TIED_COUNTS: _generate_tied_counts,
    StatisticType.CONFUSION: _generate_confusion,
    StatisticType.LOSSES: _generate_losses,
    StatisticType.PRIORS: _generate_priors,
    StatisticType.CLASS_LOSSES: _generate_class_losses,
    StatisticType.BINS: _generate_bins,
    StatisticType.TOP_BINS: _generate_bins,
    StatisticType.CUMULATIVE_ERRORS: _generate_cumulative_errors,
    StatisticType.DIVERGENCES: _generate_divergences,
}

"""Formulas that need individual rows: per-row means, Hand and Till's AUROC, DeLong's variance.

DeLong's *placement* of a positive is the fraction of negatives that score below it, and that of a
negative is the fraction of positives that score above it. A tie counts half. The mean placement of
the positives, or of the negatives, is the AUROC.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.formulas.ranking import compute_auroc
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.steps import ALL, RankingSteps, get_class_index


def average_rows(
    ranking: ExactRanking, formula: Callable[[RankingSteps], Array], labels: Sequence[int]
) -> Array:
    """Rank the labels within each multilabel row, and average `formula` over the rows.

    Args:
        ranking: The stored rows.
        formula: A per-class ranking score. It receives each row as if that row were a class.
        labels: The indices of the labels to rank.

    Returns:
        The scalar weighted mean over the rows of all ranks, skipping rows whose score is NaN.
    """
    sums = next(ranking.chunks).scores.new_zeros(2, dtype=torch.float64)
    for row_ranking, weights in ranking.iterate_row_rankings(labels):
        values = _map_classes_to_tensor(row_ranking, formula)
        sums += torch.stack([(values * weights).nansum(), weights.where(values == values, 0).sum()])
    weighted_sum, total_weight = ranking.sum_over_ranks(sums).unbind()
    return weighted_sum / total_weight


def compute_one_vs_one_sums(
    ranking: ExactRanking, classes: Sequence[int], weighted: bool
) -> Tensor:
    """Compute the sums behind Hand and Till's one-vs-one AUROC.

    A(i | j) is the AUROC of class i's score on the rows of classes i and j. The weight w_ij of a
    pair is 1 or, if `weighted`, the pair's total support.

    Returns:
        (2, classes): for each class i, the sums over j of w_ij A(i | j) and of w_ij.
    """
    support = _map_classes_to_tensor(ranking, lambda steps: steps.positives)
    is_selected = torch.zeros_like(support).index_fill_(0, get_class_index(classes, support), 1)
    is_present = is_selected * (support > 0)
    # w_ij is class_weights[i] + class_weights[j].
    class_weights = support if weighted else torch.full_like(support, 0.5)
    weighted_auroc_sums = torch.zeros_like(support)
    for chunk in ranking.chunks:
        # A label of -1 marks an excluded target. It is clamped so that it is a valid index.
        true_class = chunk.labels.long().clamp(min=0)
        for class_slice, placements in ranking.compute_placements(chunk):
            pair_weights = (
                (class_weights[class_slice] + class_weights[true_class])
                * chunk.get_entry_weights(class_slice)
                / support[true_class]
            )
            is_included = (
                chunk.get_label_mask(class_slice, False)
                & (is_present[true_class] > 0)
                & (is_present[class_slice] > 0)
            )
            weighted_auroc_sums[class_slice] += (
                (pair_weights * placements).where(is_included, 0).sum(0)
            )
    # With K classes present, the sum of w_i + w_j over all j != i is (K - 2) w_i + sum_j w_j.
    weight_sums = is_present * (class_weights * (is_present.sum() - 2) + class_weights @ is_present)
    return torch.stack([ranking.sum_over_ranks(weighted_auroc_sums), weight_sums])


def compute_delong_variance(steps: RankingSteps) -> Array:
    """Compute DeLong's variance of each class's AUROC.

    It is the variance of the positives' mean placement plus that of the negatives'.
    """
    points, auroc = steps.compute_points(), compute_auroc(steps)[:, None]

    def compute_mean_variance(counts: Array, opposite_counts: Array, mean_fraction: Array) -> Array:
        """Return the variance of the mean placement of the positives, or of the negatives.

        Args:
            counts: The (classes, points) cumulative counts of those rows along the ROC curve.
            opposite_counts: The cumulative counts of the rows with the opposite label.
            mean_fraction: The (classes, 1) mean fraction of opposite rows that score above one of
                those rows.
        """
        # For a negative this is its placement. For a positive it is 1 minus its placement, which
        # has the same variance.
        fractions_above = (opposite_counts[:, 1:] + opposite_counts[:, :-1]) / (
            2 * opposite_counts[:, -1:]
        )
        row_count = counts[:, -1]
        squared_deviations = (xp.diff(counts) * (fractions_above - mean_fraction) ** 2).sum(1)
        return xp.where(
            row_count > 1, squared_deviations / (row_count * (row_count - 1)), torch.nan
        )

    return compute_mean_variance(points.tp, points.fp, 1 - auroc) + compute_mean_variance(
        points.fp, points.tp, auroc
    )


def compute_joint_delong_variance(
    models: Sequence[ExactRanking], averaging: Averaging, skips_singletons: bool = False
) -> Array:
    """Compute DeLong's variance of one model's AUROC, or of the difference between two models'.

    All classes are scored on the same rows, so for a mean over classes, each row's deviations are
    averaged before they are squared.

    Args:
        models: The stored scores of one or two models on the same rows.
        averaging: Selects the classes, and either their macro mean or one value per class.
        skips_singletons: Whether a class's only positive or only negative adds a variance of 0.
            Otherwise that variance is undefined, and the result is NaN.

    Returns:
        A scalar variance, or one per selected class.
    """
    first_model = models[0]
    # `reduce(torch.sub, ...)` returns one model's value unchanged, or the difference of two.
    mean_placement = reduce(
        torch.sub, (_map_classes_to_tensor(model, compute_auroc) for model in models)
    )
    class_sizes = torch.as_tensor(first_model.get_class_sizes(), device=first_model.device)
    # The variance of a mean of n values is the sum of their squared deviations over n (n - 1).
    positive_scale, negative_scale = (
        (class_sizes * (class_sizes - 1)).rsqrt().where(class_sizes > 1, 0)
    )
    is_defined = (class_sizes > 1).all(0) | skips_singletons
    is_per_class = averaging.average == "none"
    chunk_variances = []

    def reduce_classes(values: Tensor) -> Array:
        """Select the classes and, unless `is_per_class`, average those whose AUROC is defined."""
        values = averaging.select_classes(values.where(mean_placement == mean_placement, torch.nan))
        return values if is_per_class else values.nanmean(-1)

    for chunks in zip(*(model.iterate_small_chunks() for model in models), strict=True):
        deviations = (
            reduce(torch.sub, map(_concatenate_placements, models, chunks)) - mean_placement
        )
        chunk = chunks[0]
        scale = positive_scale.where(chunk.get_label_mask(ALL, True), negative_scale)
        deviations *= scale * chunk.get_entry_weights(ALL).sqrt()
        # A label of -1 marks an excluded target.
        chunk_variances.append(
            reduce_classes(deviations.where(chunk.labels >= 0, 0)).square().sum(0)
        )
    return first_model.sum_over_ranks(torch.stack(chunk_variances).sum(0)).where(
        reduce_classes(is_defined.double()) == 1, torch.nan
    )


def _concatenate_placements(ranking: ExactRanking, chunk: ScoreChunk) -> Tensor:
    """Return the (rows, classes) placements of the rows of `chunk`."""
    return torch.cat([placements for _, placements in ranking.compute_placements(chunk)], 1)


def _map_classes_to_tensor(
    ranking: ExactRanking, formula: Callable[[RankingSteps], Array]
) -> Tensor:
    """Return `ranking.map_classes(formula)` as a tensor, to combine it with the stored rows."""
    return torch.as_tensor(ranking.map_classes(formula), device=ranking.device)

"""The CPU implementation of `reference.softmax`.

Short rows are processed in tiles of many rows, so that the loops are vectorized for any number of
classes. A function with the parameters `start` and `stop` fills only that range of its outputs, so
that threads can split the work. Indices are unsigned, because numba checks every signed index for
wraparound. A row's `top_logit` and `second_logit` are its two highest logits.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from torch_clfmetrics.kernels.cpu.calling import call_compiled, run_over_range, to_float_array
from torch_clfmetrics.kernels.reference.softmax import MIN_LOGIT
from torch_clfmetrics.kernels.simd import elementary, rows
from torch_clfmetrics.kernels.simd.intrinsics import create_intrinsic
from torch_clfmetrics.kernels.simd.values import VECTOR_WIDTH

# The number of scores in a tile. It is small enough for a tile to fit in the first-level cache.
_TILE_SCORES = 1024
# Rows of up to this many classes are transposed, `_TRANSPOSED_ROW_COUNT` at a time.
_MAX_TRANSPOSED_CLASSES, _TRANSPOSED_ROW_COUNT = 128, 64
_ALL_CLASSES = slice(None)
_exp = create_intrinsic(elementary.exp, numba.float64)
_log = create_intrinsic(elementary.log, numba.float64)
_apply_exp = create_intrinsic(rows.apply_exp, numba.int64)
_find_maximum = create_intrinsic(rows.find_maximum, numba.float64)
# These flags let LLVM vectorize a reduction, by reassociating additions and ignoring the sign of
# zero. They would break `_exp`, so only reductions have them.
_register_reduction = register_jitable(fastmath={"reassoc", "nsz"}, forceinline=True)


def find_top_log_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (rows, 1) log-odds and index of the top class of (rows, classes) `logits`."""
    scores = to_float_array(logits, _ALL_CLASSES)
    log_odds, indices = np.empty(len(scores)), np.empty(len(scores), np.int64)
    has_few_classes = scores.shape[1] <= _MAX_TRANSPOSED_CLASSES
    loop = fill_log_odds_by_tile if has_few_classes else fill_log_odds_by_row
    fill_rows = partial(call_compiled, loop, scores, log_odds, indices)
    run_over_range(fill_rows, len(scores), scores.size)
    return torch.from_numpy(log_odds[:, None]), torch.from_numpy(indices[:, None])


def sum_logit_moments(
    logits: Tensor, labels: Tensor, weights: Tensor | None, inverse_temperature: float
) -> Tensor:
    """Return the weighted sums of the true class's logit, and of the logits' mean and variance.

    See `reference.softmax.sum_logit_moments` for the arguments.
    """
    scores = to_float_array(logits, _ALL_CLASSES)
    row_weights = np.empty(0) if weights is None else weights.double().numpy().ravel()
    # Each tile has its own sums, so that the result does not depend on the number of threads.
    tile_row_count = max(1, _TILE_SCORES // scores.shape[1])
    tile_count = (len(scores) + tile_row_count - 1) // tile_row_count
    sums = np.zeros((tile_count, 3))
    arguments = (
        scores,
        labels.numpy().ravel(),
        row_weights,
        inverse_temperature,
        tile_row_count,
        sums,
    )
    loop = fill_two_class_moments if scores.shape[1] == 2 else fill_logit_moments
    run_over_range(partial(call_compiled, loop, *arguments), len(sums), scores.size)
    return torch.from_numpy(sums.sum(0))


def fill_log_odds_by_row(logits: Any, log_odds: Any, indices: Any, start: int, stop: int) -> None:
    """Fill rows `start` to `stop` of `log_odds` and `indices`, vectorized over the classes."""
    width = np.uint64(logits.shape[1])
    exponentials = np.empty(logits.shape[1] + VECTOR_WIDTH)
    rounding_constant = _get_rounding_constant(width)
    for row in range(np.uint64(start), np.uint64(stop)):
        # The last argument is a column to skip, and `width` skips none.
        top_logit, top_index = _find_maximum(logits, row * width, width, width), np.int32(width)
        for column in range(width):
            candidate_index = (
                np.int32(column) if logits[row, column] == top_logit else np.int32(width)
            )
            top_index = min(top_index, candidate_index)
        second_logit = _find_maximum(logits, row * width, width, top_index)
        for column in range(width):
            exponentials[column] = _shift_logit(logits[row, column], second_logit)
        _apply_exp(exponentials, width, rounding_constant)
        log_odds[row] = _compute_log_odds(
            top_logit, second_logit, _sum_terms(exponentials, np.uint64(0), width)
        )
        indices[row] = top_index


def fill_log_odds_by_tile(logits: Any, log_odds: Any, indices: Any, start: int, stop: int) -> None:
    """`fill_log_odds_by_row` for few classes, vectorized over the rows of a transposed tile."""
    width = np.uint64(logits.shape[1])
    tile = np.empty((logits.shape[1], _TRANSPOSED_ROW_COUNT), logits.dtype)
    top_logits = np.empty(_TRANSPOSED_ROW_COUNT, logits.dtype)
    second_logits = np.empty(_TRANSPOSED_ROW_COUNT, logits.dtype)
    top_indices, exponential_sums = (
        np.empty(_TRANSPOSED_ROW_COUNT, np.int32),
        np.empty(_TRANSPOSED_ROW_COUNT),
    )
    exponentials, rounding_constant = np.empty(_TRANSPOSED_ROW_COUNT), _get_rounding_constant(width)
    for signed_first_row in range(start, stop, _TRANSPOSED_ROW_COUNT):
        first_row = np.uint64(signed_first_row)
        row_count = np.uint64(min(_TRANSPOSED_ROW_COUNT, stop - signed_first_row))
        for row in range(row_count):
            top_logits[row] = second_logits[row] = -np.inf
            top_indices[row] = exponential_sums[row] = 0
        for column in range(width):
            for row in range(row_count):
                tile[column, row] = logits[first_row + row, column]
            for row in range(row_count):
                logit, top_logit, second_logit = (
                    tile[column, row],
                    top_logits[row],
                    second_logits[row],
                )
                lower_logit, top_index = logit if logit < top_logit else top_logit, top_indices[row]
                second_logits[row] = lower_logit if lower_logit > second_logit else second_logit
                top_indices[row] = np.int32(column) if logit > top_logit else top_index
                top_logits[row] = logit if logit > top_logit else top_logit
        for column in range(width):
            for row in range(row_count):
                exponentials[row] = _shift_logit(tile[column, row], second_logits[row])
            _apply_exp(exponentials, row_count, rounding_constant)
            for row in range(row_count):
                exponential_sums[row] += exponentials[row]
        for row in range(row_count):
            log_odds[first_row + row] = _compute_log_odds(
                top_logits[row], second_logits[row], exponential_sums[row]
            )
            indices[first_row + row] = top_indices[row]


def fill_logit_moments(
    logits: Any, labels: Any, weights: Any, inverse_temperature: float, tile_row_count: int,
    sums: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """Compute the three sums of `sum_logit_moments` for each of the tiles `start` to `stop`.

    Args:
        logits: The (rows, classes) logits.
        labels: Each row's true class, or -1 to exclude the row.
        weights: Each row's weight, or an empty array.
        inverse_temperature: The factor of the logits in the softmax.
        tile_row_count: The number of rows per tile.
        sums: The (tiles, 3) output.
        start: The first tile.
        stop: The tile after the last.
    """
    width = np.uint64(logits.shape[1])
    shifted_logits = np.empty(tile_row_count * logits.shape[1])
    exponentials = np.empty(len(shifted_logits) + VECTOR_WIDTH)
    row_weights = np.empty(tile_row_count)
    for tile in range(start, stop):
        included_count, true_logit_sum, mean_sum, variance_sum = 0, 0.0, 0.0, 0.0
        for signed_row in range(
            tile * tile_row_count, min((tile + 1) * tile_row_count, len(logits))
        ):
            row, offset = np.uint64(signed_row), np.uint64(included_count) * width
            if labels[row] < 0:
                continue
            top_logit = _find_maximum(logits, row * width, width, width)  # No column is skipped.
            for column in range(width):
                shifted_logits[offset + column] = max(logits[row, column] - top_logit, MIN_LOGIT)
            row_weights[included_count] = weights[row] if len(weights) else 1.0
            true_logit_sum += row_weights[included_count] * (
                logits[row, np.uint64(labels[row])] - top_logit
            )
            included_count += 1
        for element in range(np.uint64(included_count) * width):
            exponentials[element] = shifted_logits[element] * inverse_temperature
        _apply_exp(exponentials, np.uint64(included_count) * width, 0.0)  # 0.0: no rounding.
        for included_row in range(np.uint64(included_count)):
            mean, mean_square = _compute_moments(
                exponentials, shifted_logits, included_row * width, width
            )
            mean_sum += row_weights[included_row] * mean
            variance_sum += row_weights[included_row] * (mean_square - mean * mean)
        sums[tile, 0], sums[tile, 1], sums[tile, 2] = true_logit_sum, mean_sum, variance_sum


def fill_two_class_moments(
    logits: Any, labels: Any, weights: Any, inverse_temperature: float, tile_row_count: int,
    sums: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """`fill_logit_moments` for two classes, vectorized over the rows instead of the classes."""
    true_logit_terms = np.empty(tile_row_count)
    lower_logits, row_weights = np.empty(tile_row_count), np.empty(tile_row_count)
    mean_terms, variance_terms = np.empty(tile_row_count), np.empty(tile_row_count)
    unit_weights = np.ones(tile_row_count)
    for tile in range(start, stop):
        first_row = tile * tile_row_count
        tile_labels, tile_logits = (
            labels[first_row : first_row + tile_row_count],
            logits[first_row:],
        )
        tile_weights = weights[first_row:] if len(weights) else unit_weights
        row_count = np.uint64(len(tile_labels))
        for row in range(row_count):
            log_odds = np.float64(tile_logits[row, 1]) - tile_logits[row, 0]
            label, weight = tile_labels[row], tile_weights[row]
            # `margin` is the true class's logit minus the other one. Relative to the row's maximum,
            # the true class's logit is min(margin, 0), and the lower logit is -abs(margin).
            margin = log_odds * (2 * label - 1)
            true_logit_terms[row] = weight * margin if (label >= 0) & (margin < 0) else 0.0
            lower_logits[row] = -abs(margin) if -abs(margin) > MIN_LOGIT else MIN_LOGIT
            row_weights[row] = weight if label >= 0 else 0.0
        for row in range(row_count):
            lower_logit, weight = lower_logits[row], row_weights[row]
            odds = _exp(lower_logit * inverse_temperature)
            mean = lower_logit * odds / (1 + odds)
            mean_terms[row], variance_terms[row] = (
                weight * mean,
                weight * mean * (lower_logit - mean),
            )
        for field, terms in enumerate((true_logit_terms, mean_terms, variance_terms)):
            sums[tile, field] = _sum_terms(terms, np.uint64(0), row_count)


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _get_rounding_constant(width: int) -> float:
    """Return the `rounding_constant` of `apply_exp` for a sum of `width` terms in [0, 1].

    The float64 sum of the rounded terms is exact, so it does not depend on their order.
    """
    return 2.0 ** np.ceil(np.log2(width))  # type: ignore[no-any-return]


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _shift_logit(logit: Any, second_logit: Any) -> Any:
    """Return `logit` minus the row's second highest logit, or 0 for the highest."""
    return min(logit - max(second_logit, MIN_LOGIT), 0.0)


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _compute_log_odds(top_logit: Any, second_logit: Any, exponential_sum: float) -> Any:
    """Return the top class's log-odds, given the row's two highest logits.

    `exponential_sum` is the sum of exp(`_shift_logit`) over the row, in which the top class's term
    is 1.
    """
    return np.float64(top_logit) - second_logit - _log(max(exponential_sum - 1, 1.0))


@_register_reduction  # type: ignore[untyped-decorator]
def _sum_terms(terms: Any, offset: int, term_count: int) -> float:
    total = 0.0
    for index in range(term_count):
        total += terms[offset + index]
    return total


@_register_reduction  # type: ignore[untyped-decorator]
def _compute_moments(
    exponentials: Any, logits: Any, offset: int, width: int
) -> tuple[float, float]:
    """Return the means of one row's `logits` and of their squares, weighted by `exponentials`.

    The row is the `width` elements from index `offset` of both flat arrays.
    """
    exponential_sum = logit_sum = square_sum = 0.0
    for column in range(width):
        exponential, logit = exponentials[offset + column], logits[offset + column]
        exponential_sum += exponential
        logit_sum += exponential * logit
        square_sum += exponential * logit * logit
    return logit_sum / exponential_sum, square_sum / exponential_sum


# If numba cannot compile, fail at import, so that the reference replaces this module.
find_top_log_odds(torch.from_numpy(np.zeros((0, 2), np.float32)))

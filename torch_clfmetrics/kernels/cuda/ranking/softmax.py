# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""The per-row terms from which the sort keys of multiclass logits are computed.

The module `tiles` defines tiles, and describes the parameters `chunks`, `config` and `assignment`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_clfmetrics.kernels.cuda.arithmetic import INFINITY, log1p
from torch_clfmetrics.kernels.cuda.load import upcast
from torch_clfmetrics.kernels.cuda.ranking.chunk_sets import group_chunks
from torch_clfmetrics.kernels.cuda.ranking.tiles import (
    SCORES,
    SOFTMAX_TERM_COUNT,
    SOFTMAX_TERMS,
    get_assignment,
    get_tensor_pointer,
)
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk, get_fixed_point_scale


def compute_softmax_terms(logits: Sequence[Tensor]) -> list[Tensor]:
    """Compute what `reference.ranking.compute_softmax_terms` does, for several chunks at once.

    Args:
        logits: Tensors of shape (rows, classes), with equal class counts.

    Returns:
        A float64 tensor of shape (rows, 3) for each tensor of `logits`: the maximum logit,
        log(sum(exp(logits - maximum))), and the top class's sort key.
    """
    row_counts = [chunk.shape[0] for chunk in logits]
    terms_shape = (sum(row_counts), SOFTMAX_TERM_COUNT.value)
    terms = logits[0].new_empty(terms_shape, dtype=torch.float64).split(row_counts)
    # A `ScoreChunk` requires labels, but the kernel does not read them.
    empty_labels = logits[0].new_empty((0, 1), dtype=torch.int8)
    chunks = (
        ScoreChunk(chunk, empty_labels, None, chunk_terms)
        for chunk, chunk_terms in zip(logits, terms, strict=True)
    )
    for chunk_set in group_chunks(chunks):
        # The kernel loops over all classes itself. Launching it for a slice of one class gives each
        # tile of rows to a single program.
        chunk_set.launch(softmax_kernel, slice(0, 1), get_fixed_point_scale(logits[0].shape[1]))
    return list(terms)


@triton.jit
def softmax_kernel(chunks, arguments, config: tl.constexpr):
    """Write the three terms of `compute_softmax_terms` for each row.

    The exponentials are summed in fixed point, so that the terms do not depend on the order of a
    row's classes. `arguments[0]` is the integer that represents 1 in that sum.
    """
    assignment, scale = get_assignment(config, chunks), arguments[0]
    scores_ptr = get_tensor_pointer(assignment, SCORES, config.score_dtype)
    terms_ptr = get_tensor_pointer(assignment, SOFTMAX_TERMS, tl.float64)
    for first_row in range(assignment.first_row, assignment.row_count, assignment.row_stride):
        rows = first_row + tl.arange(0, config.tile_row_count)[:, None]
        row_mask = rows < assignment.row_count
        row_ptrs = scores_ptr + rows * assignment.class_count
        maximum, second_largest = _find_two_largest(config, assignment, row_ptrs, row_mask)

        # Sum relative to the second-largest logit, so that the other classes' terms do not all
        # round to 0. If that logit is -inf, subtracting it would give NaN, so use the maximum.
        shift = tl.where(second_largest > -INFINITY, second_largest, maximum)
        partial_sums = tl.full((config.tile_row_count, config.tile_column_count), 0, tl.int64)
        for first_class in range(0, assignment.class_count, config.tile_column_count):
            logits = _load_logits(assignment, row_ptrs, row_mask, first_class).to(tl.float64)
            exponentials = tl.exp(tl.minimum(logits - shift, 0))
            partial_sums += (exponentials * scale.to(tl.float64)).to(tl.int64)
        # The top class's term is clamped to 1, which is `scale`. Subtracting it leaves the sum over
        # the other classes.
        fixed_point_sum = tl.sum(partial_sums, 1, keep_dims=True) - scale
        other_classes_exp_sum = fixed_point_sum.to(tl.float64) / scale.to(tl.float64)
        # This is -log(p / (1 - p)) for the top class's probability p.
        negative_log_odds = second_largest - maximum + tl.log(other_classes_exp_sum)
        log_sum_exp = log1p(tl.exp(negative_log_odds))
        # The key is -log(p / (1 - p)) if p > 1/2, and -log(p) otherwise.
        top_class_key = tl.where(negative_log_odds < 0, negative_log_odds, log_sum_exp)
        row_terms_ptr = terms_ptr + rows * SOFTMAX_TERM_COUNT
        tl.store(row_terms_ptr, maximum, row_mask)
        tl.store(row_terms_ptr + 1, log_sum_exp, row_mask)
        tl.store(row_terms_ptr + 2, top_class_key, row_mask)


@triton.jit
def _find_two_largest(config, assignment, row_ptrs, row_mask):
    """Return each row's two largest logits in float64. They are equal if the maximum is tied."""
    # The two largest logits that each element of the tile has held in any iteration.
    maxima = upcast(
        tl.full((config.tile_row_count, config.tile_column_count), -INFINITY, config.score_dtype)
    )
    second_maxima = maxima
    for first_class in range(0, assignment.class_count, config.tile_column_count):
        logits = _load_logits(assignment, row_ptrs, row_mask, first_class)
        second_maxima = tl.maximum(second_maxima, tl.minimum(maxima, logits))
        maxima = tl.maximum(maxima, logits)
    maximum = tl.max(maxima, 1, keep_dims=True)
    is_tied = tl.sum((maxima == maximum).to(tl.int32), 1, keep_dims=True) > 1
    second_largest = tl.max(tl.where(maxima == maximum, second_maxima, maxima), 1, keep_dims=True)
    return maximum.to(tl.float64), tl.where(is_tied, maximum, second_largest).to(tl.float64)


@triton.jit
def _load_logits(assignment, row_ptrs, row_mask, first_class):
    """Load the tile of logits that starts at `first_class`. Masked elements are -inf."""
    classes = first_class + assignment.columns
    mask = row_mask & (classes < assignment.class_count)
    return upcast(tl.load(row_ptrs + classes, mask, other=-INFINITY))

"""Check the ranking kernels against the reference on a synthetic chunk, once per configuration.

`reference.ranking` defines chunks, sort keys and levels, and `chunk_sets` defines tiles.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.kernels.compilation import compile_or_warn
from torch_clfmetrics.kernels.cuda.ranking import counting
from torch_clfmetrics.kernels.cuda.ranking.chunk_sets import ChunkFormat, group_chunks
from torch_clfmetrics.kernels.cuda.ranking.softmax import compute_softmax_terms
from torch_clfmetrics.kernels.reference import ranking as reference
from torch_clfmetrics.kernels.reference.ranking import LevelCounts, ScoreChunk, SortJob
from torch_clfmetrics.kernels.self_check import KernelMismatchWarning

# The score count of the synthetic chunk: enough for at least two full tiles and a partial one.
_SCORE_COUNT = 1300
# The `row_count` that `counting` receives instead of the real one. It is large enough to enable the
# search index and the histogram copies.
_NOMINAL_ROW_COUNT = 2**14
# The relative and absolute tolerance for float64 rounding errors.
_TOLERANCE = 1e-12


def verify_counting(
    chunk_format: ChunkFormat, key_dtype: torch.dtype, weighted: bool, device: torch.device
) -> bool:
    """Return whether the counting kernels match the reference.

    The first call for each configuration synchronizes with `device`.

    Args:
        chunk_format: The format of the chunks to count.
        key_dtype: The dtype of the sort keys.
        weighted: Whether the kernels sum weights, instead of counting rows.
        device: The CUDA device to run the kernels on.
    """
    return _run_check(
        _check_counting, _minimize_class_count(chunk_format), device, key_dtype, weighted
    )


def verify_softmax(logits: Tensor) -> bool:
    """Return whether the softmax kernel matches the reference for the format of `logits`."""
    chunk_format = ChunkFormat(
        score_dtype=logits.dtype,
        label_dtype=torch.int8,
        weight_dtype=None,
        class_count=logits.shape[1],
        has_row_labels=True,
        has_row_weights=False,
        has_softmax=False,
    )
    return _run_check(_check_softmax, _minimize_class_count(chunk_format), logits.device)


@cache
def _run_check(
    check: Callable[..., bool], chunk_format: ChunkFormat, device: torch.device, *arguments: Any
) -> bool:
    """Return whether the kernels compile and pass `check`, and warn if they do not."""
    bound_check = partial(check, chunk_format, device, *arguments)
    passed = compile_or_warn((check, chunk_format, device, *arguments), device.type, bound_check)
    if passed is False:  # None means that compilation failed, which has already warned.
        warnings.warn(
            f"The ranking kernels that Triton compiled for {chunk_format.score_dtype} scores on "
            f"{device} differ from the reference on a synthetic batch, so plain torch replaces "
            "them. The results are correct, but slower to compute.",
            KernelMismatchWarning,
            stacklevel=2,
        )
    return bool(passed)


def _minimize_class_count(chunk_format: ChunkFormat) -> ChunkFormat:
    """Return a format with few classes that compiles to the same kernels."""
    column_count = chunk_format.tile_column_count
    # One class fewer than a tile has columns also tests the column mask. A tile of 1 or 2 columns
    # is selected only by exactly that many classes.
    class_count = column_count if column_count <= 2 else column_count - 1
    return chunk_format._replace(class_count=class_count)


def _check_softmax(chunk_format: ChunkFormat, device: torch.device) -> bool:
    logits = _generate_chunk(chunk_format).scores
    (actual,) = compute_softmax_terms([logits.to(device)])
    return _is_close(actual, reference.compute_softmax_terms(logits))


def _check_counting(
    chunk_format: ChunkFormat, device: torch.device, key_dtype: torch.dtype, weighted: bool
) -> bool:
    chunk = _generate_chunk(chunk_format)
    row_count, class_count = chunk.scores.shape
    classes = slice(0, class_count)
    jobs = [SortJob([chunk], positive, row_count) for positive in (True, False)]
    positives, negatives = reference.run_sort_jobs(jobs, classes, key_dtype, weighted)
    levels = positives.keys
    # For each level: the positives at or above its score, the negatives at or above it, and the
    # negatives strictly above it.
    counts = levels.new_zeros((3, *levels.shape), dtype=torch.float64)
    # For each level, the greatest key of a negative strictly below it.
    previous_keys = torch.full_like(levels, -math.inf)
    reference.accumulate_level_counts(positives, levels, LevelCounts(counts[0]))
    reference.accumulate_level_counts(
        negatives, levels, LevelCounts(counts[1], counts[2], previous_keys)
    )
    min_keys = levels[:, :1].minimum(negatives.keys[:, :1])
    # Where a level repeats the previous one, the kernels count the negatives that tie with it as
    # strictly above it. The resulting curves are the same, so adjust the expected counts.
    is_repeated = torch.nn.functional.pad(levels[:, 1:] == levels[:, :-1], (1, 0))
    counts[2] = counts[1].where(is_repeated, counts[2])

    device_chunk = ScoreChunk._make(
        None if tensor is None else tensor.to(device) for tensor in chunk
    )
    # Split the rows into two chunks of unequal size, which one launch then reads.
    chunk_sets = list(
        group_chunks(
            [device_chunk.slice_rows(slice(0, 3)), device_chunk.slice_rows(slice(3, None))]
        )
    )
    if not _is_close(counting.count_positives(chunk_sets, class_count, device), positives.lengths):
        return False
    positive_keys = counting.gather_positive_keys(
        chunk_sets, classes, levels.shape[1], key_dtype, device
    )
    search_arguments = (chunk_sets, classes, levels.contiguous().to(device), _NOMINAL_ROW_COUNT)
    actual = [
        positive_keys.sort().values,
        *counting.count_at_levels(*search_arguments, weighted),
        *counting.find_negative_extremes(*search_arguments),
    ]
    return all(map(_is_close, actual, [levels, *counts, previous_keys, min_keys]))


def _generate_chunk(chunk_format: ChunkFormat) -> ScoreChunk:
    """Return a fixed CPU chunk with ties, -inf scores, excluded targets and unequal weights."""
    rng, class_count = np.random.default_rng(0), chunk_format.class_count
    shape = (_SCORE_COUNT // class_count, class_count)
    # These multiples of 1/8 are exact in every float dtype, and few enough to tie often.
    score_values = rng.integers(-40, 40, shape) / 8
    score_values[::7, -1] = -math.inf
    scores = torch.from_numpy(score_values).to(chunk_format.score_dtype)
    if chunk_format.has_row_labels:  # In both cases, the label -1 excludes a target.
        labels = rng.integers(-1, class_count, (shape[0], 1))
    else:
        labels = rng.integers(-1, 2, shape)
    weights = None
    if chunk_format.weight_dtype is not None:
        weight_shape = (shape[0], 1) if chunk_format.has_row_weights else shape
        weights = torch.from_numpy(rng.integers(2, 9, weight_shape) / 2).to(
            chunk_format.weight_dtype
        )
    softmax_terms = reference.compute_softmax_terms(scores) if chunk_format.has_softmax else None
    return ScoreChunk(
        scores, torch.from_numpy(labels).to(chunk_format.label_dtype), weights, softmax_terms
    )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(
        actual.cpu().double(), expected.double(), rtol=_TOLERANCE, atol=_TOLERANCE
    )

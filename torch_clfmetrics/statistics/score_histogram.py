"""Fold records of 16-bit scores into a lossless histogram, with one bin per bit pattern.

*Folding* preserves each class's ranking, but not which scores were in the same row. A histogram is
stored as a `Record` whose only nonempty field is the weights, which hold the weight of each class,
bit pattern and label at `[class, 2 * bits + label]`. The record's empty scores give the dtype.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_clfmetrics import kernels
from torch_clfmetrics.kernels.reference.ranking import BIT_PATTERN_COUNT, ScoreChunk

Record = Sequence[Tensor]
"""The 2-D tensors that `Scores` stores for some rows: labels, weights, groups and scores."""
LABELS_FIELD, WEIGHTS_FIELD, GROUPS_FIELD, SCORES_FIELD = range(4)
"""The indices of a record's tensors. A second model's scores follow those of the first."""
FIELD_COUNT = 4
"""The number of tensors in a record of one model."""

FOLDABLE_DTYPES = (torch.bfloat16, torch.float16)
_BIN_COUNT = 2 * BIT_PATTERN_COUNT  # Negatives and positives have separate bins.
BYTES_PER_CLASS = _BIN_COUNT * torch.float64.itemsize
# The number of scores that are added at a time, which bounds the temporaries.
_SCORES_PER_CHUNK = 2**22


def is_histogram(record: Record) -> bool:
    """Return whether `record` is a histogram, which has weights but no labels."""
    return record[WEIGHTS_FIELD].shape[0] > record[LABELS_FIELD].shape[0]


def to_chunk(record: Record, model: int = 0, softmax_terms: Tensor | None = None) -> ScoreChunk:
    """Return one model's rows of a record that is not a histogram."""
    weights = record[WEIGHTS_FIELD] if record[WEIGHTS_FIELD].numel() else None
    return ScoreChunk(record[SCORES_FIELD + model], record[LABELS_FIELD], weights, softmax_terms)


def find_dtypes_to_fold(records: Iterable[Record], min_bytes: float) -> list[torch.dtype]:
    """Return the 16-bit dtypes that have a histogram, or at least `min_bytes` of rows."""
    bytes_by_dtype: dict[torch.dtype, float] = defaultdict(float)
    for record in records:
        record_bytes = sum(tensor.nbytes for tensor in record)
        bytes_by_dtype[record[SCORES_FIELD].dtype] += (
            math.inf if is_histogram(record) else record_bytes
        )
    return [dtype for dtype in FOLDABLE_DTYPES if bytes_by_dtype[dtype] >= min_bytes]


def fold_records(
    records: Iterable[Record], dtypes: Sequence[torch.dtype], class_count: int, device: torch.device
) -> list[Record]:
    """Replace the records of each of `dtypes` by one new histogram, without synchronizing."""
    shape, rows_per_chunk = (class_count, _BIN_COUNT), max(1, _SCORES_PER_CHUNK // class_count)
    histograms = {dtype: torch.zeros(shape, dtype=torch.float64, device=device) for dtype in dtypes}
    backend, output_records = kernels.get_sorting_backend(device), []
    for record in records:
        if (histogram := histograms.get(record[SCORES_FIELD].dtype)) is None:
            output_records.append(record)
        elif is_histogram(record):
            histogram += record[WEIGHTS_FIELD]
        else:
            for start in range(0, len(record[LABELS_FIELD]), rows_per_chunk):
                chunk = to_chunk(record).slice_rows(slice(start, start + rows_per_chunk))
                backend.add_to_histogram(chunk, histogram)
    for dtype, histogram in histograms.items():
        empty_field = histogram.new_empty(0, 0, dtype=dtype)
        output_records.append([empty_field, histogram, empty_field, empty_field])
    return output_records


def expand_histogram(record: Record) -> Record:
    """Convert a histogram to one weighted row per nonempty bin. Other records are unchanged."""
    if not is_histogram(record):
        return record
    _, histogram, groups, empty_scores = record
    bin_indices = histogram.any(0).nonzero()
    weights = histogram.T[bin_indices[:, 0]].contiguous()
    labels = (bin_indices % 2).to(torch.int8).expand_as(weights).where(weights > 0, -1)
    scores = (bin_indices // 2).to(torch.int16).view(empty_scores.dtype).expand_as(weights)
    return [labels.contiguous(), weights, groups, scores.contiguous()]

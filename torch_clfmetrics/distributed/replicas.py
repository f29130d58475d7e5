"""Detect replicas, which are ranks that counted identical rows, so that those count once.

Replicas must have equal checksums. That is sufficient if the ranks are known to read the same
sampler shard, or to have gathered their rows. Otherwise, distinct shards must also be unlikely to
give equal checksums by chance. If the predictions are a function of the target, any shards with
equal labels have equal checksums, so those ranks are not treated as replicas.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics.distributed.padding_filter import PaddingFilter, PaddingFlag
from torch_clfmetrics.kernels.spec import CHECKSUM_COUNTERS, NUM_COUNTERS, ValidationCounter

# Ranks count as replicas if distinct shards would have equal checksums with a probability of at
# most 2**-_MIN_EVIDENCE_BITS.
_MIN_EVIDENCE_BITS = 8
# The `evidence_bits` of a known shard index, of gathered rows, or of scores that vary. It exceeds
# the required bits for any number of ranks.
_CONCLUSIVE_BITS = 2.0**20
# If the predictions of at least this many rows of class 0 all have hashes of the same sign, their
# score is assumed to be constant.
_MIN_ROWS_FOR_CONSTANT_SCORE = 16
# The maximum number of a buffer's elements that enter its checksum.
_MAX_CHECKSUM_ELEMENTS = 2**16
# Atomic additions run in any order, so two replicas' sums may differ in their last digits.
_RELATIVE_TOLERANCE = 1e-9


class Fingerprint(NamedTuple):
    """Identifies the rows that one rank has counted. It is all zeros for a rank without rows."""

    digest: float = 0.0
    """A hash of the row count and the checksum counters, which are exact integers."""
    checksum: float = 0.0
    """A checksum of the other sums, which also depend on weights, groups and all scores."""
    evidence_bits: float = 0.0
    """-log2 of the estimated probability that another shard has the same digest."""
    shard_number: float = 0.0
    """The index of the sampler's shard plus 1, or 0 if it is unknown."""


def compute_fingerprint(
    buffers: Sequence[Tensor], class_count_by_task: Sequence[int], padding_filter: PaddingFilter
) -> Fingerprint:
    """Compute this rank's fingerprint.

    Args:
        buffers: The buffer of each task.
        class_count_by_task: The number of classes of each task, or 0 if it is not multiclass.
        padding_filter: Holds the index of the sampler's shard, and whether the rows were gathered.
    """
    counters = torch.stack([buffer[:NUM_COUNTERS] for buffer in buffers]).numpy(force=True)
    if not counters[:, ValidationCounter.USABLE].any():
        return Fingerprint()
    exact_counters = np.c_[counters[:, ValidationCounter.USABLE], counters[:, CHECKSUM_COUNTERS]]
    # Six bytes are exact in float64. The 1 that is added below reserves 0 for a rank without rows.
    digest = hashlib.blake2b(exact_counters.tobytes(), digest_size=6).digest()
    # The slice's stride limits each buffer to `_MAX_CHECKSUM_ELEMENTS` elements.
    checksum = sum(
        compute_checksum(buffer[None, NUM_COUNTERS :: 1 + len(buffer) // _MAX_CHECKSUM_ELEMENTS])
        for buffer in buffers
    )
    shard_index = padding_filter.shard_index
    if counters[:, ValidationCounter.WITHOUT_CHECKSUM].any():
        # Some rows come from a loaded state that has no checksum.
        evidence_bits = 0.0
    elif shard_index is not None or PaddingFlag.GATHERED_ROWS in padding_filter.flags:
        evidence_bits = _CONCLUSIVE_BITS
    else:
        evidence_bits = max(map(_estimate_evidence, counters.tolist(), class_count_by_task))
    shard_number = 0 if shard_index is None else 1 + shard_index
    return Fingerprint(1 + int.from_bytes(digest, "big"), checksum, evidence_bits, shard_number)


def find_replica_sets(fingerprints: Sequence[Fingerprint]) -> list[list[int]]:
    """Partition the ranks that have rows into sets with identical rows."""
    sets_by_digest_and_shard: dict[tuple[float, float], list[list[int]]] = {}
    for rank, fingerprint in enumerate(fingerprints):
        if not fingerprint.digest:
            continue
        candidate_sets = sets_by_digest_and_shard.setdefault(
            (fingerprint.digest, fingerprint.shard_number), []
        )
        for ranks in candidate_sets:
            checksum = fingerprints[ranks[0]].checksum
            if math.isclose(checksum, fingerprint.checksum, rel_tol=_RELATIVE_TOLERANCE):
                ranks.append(rank)
                break
        else:
            candidate_sets.append([rank])
    replica_sets = []
    for ranks in (
        ranks for candidate_sets in sets_by_digest_and_shard.values() for ranks in candidate_sets
    ):
        evidence_bits = (len(ranks) - 1) * min(fingerprints[rank].evidence_bits for rank in ranks)
        # Any `len(ranks)` of the ranks could have matched by chance, so the required evidence grows
        # with the number of such subsets.
        required_bits = _MIN_EVIDENCE_BITS + math.log2(math.comb(len(fingerprints), len(ranks)))
        replica_sets += [ranks] if evidence_bits >= required_bits else [[rank] for rank in ranks]
    return replica_sets


def compute_checksum(matrix: Tensor, weights: Tensor | float = 1.0) -> float:
    """Return a checksum of `matrix` that depends on the order of its columns, but not of its rows.

    `weights` broadcast against `matrix`. NaN and infinite elements are replaced by 1.
    """
    column_sums = matrix.double().nan_to_num(1, 1, 1).abs().log1p().mul_(weights).sum(0)
    indices = torch.arange(len(column_sums), dtype=torch.float64, device=column_sums.device)
    # Multiples of an irrational number give each column a distinct factor in [1, 2).
    return float((column_sums * (1 + (indices * math.pi).frac())).sum())


def _estimate_evidence(counters: Sequence[float], class_count: int) -> float:
    """Estimate `Fingerprint.evidence_bits` for one task.

    The kernels hash each prediction to an int32, and count the negative hashes. Rows whose hashes
    differ in sign therefore have different predictions.

    Args:
        counters: The task's validation counters.
        class_count: The task's number of classes, or 0 if it is not multiclass.
    """
    row_count = counters[ValidationCounter.USABLE]
    negative_hash_count = counters[ValidationCounter.NEGATIVE_HASH]
    class_0_row_count = counters[ValidationCounter.CLASS_0]
    class_0_negative_hash_count = counters[ValidationCounter.CLASS_0_NEGATIVE_HASH]
    error_count = counters[ValidationCounter.MISCLASSIFIED]
    # Predictions with many significant bits are continuous scores, and not labels.
    has_continuous_scores = counters[ValidationCounter.HIGH_PRECISION] > 1
    # If the predictions for one class have both negative and nonnegative hashes, they differ, so
    # they are not a function of the target.
    varies_within_class = 0 < class_0_negative_hash_count < class_0_row_count
    if class_count <= 2:
        class_1_row_count = row_count - class_0_row_count
        class_1_negative_hash_count = negative_hash_count - class_0_negative_hash_count
        varies_within_class |= 0 < class_1_negative_hash_count < class_1_row_count
        # The 2 x 2 table of the rows, by whether the label is 0 and whether the hash is negative.
        table_counts = [
            class_0_negative_hash_count,
            class_0_row_count - class_0_negative_hash_count,
            class_1_negative_hash_count,
            class_1_row_count - class_1_negative_hash_count,
        ]
        if not varies_within_class:
            return 0.0
        return _CONCLUSIVE_BITS if has_continuous_scores else _compute_surprisal(table_counts)
    varies_and_has_errors = error_count > 0 and 0 < negative_hash_count < row_count
    if has_continuous_scores:
        may_vary_within_class = (
            varies_and_has_errors and class_0_row_count < _MIN_ROWS_FOR_CONSTANT_SCORE
        )
        return _CONCLUSIVE_BITS if varies_within_class or may_vary_within_class else 0.0
    if not (varies_within_class or (varies_and_has_errors and error_count < row_count)):
        return 0.0
    # The checksum also depends on the predicted class of each misclassified row. That adds at least
    # one bit of evidence per such row, up to `class_count - 2` bits.
    return min(error_count, class_count - 2) + sum(
        _compute_surprisal([count, row_count - count]) for count in (error_count, class_0_row_count)
    )


def _compute_surprisal(category_counts: Sequence[float]) -> float:
    """Return -log2 of the probability of `category_counts`, by Stirling's approximation.

    The distribution is the multinomial whose probabilities are proportional to those counts.
    """
    stirling_terms = [
        math.log2(2 * math.pi * count) / 2
        for count in (sum(category_counts), *category_counts)
        if count > 0
    ]
    return sum(stirling_terms[1:]) - stirling_terms[0]

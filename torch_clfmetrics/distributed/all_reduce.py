"""Sum accumulators over the ranks, usually in one `all_reduce`.

*Replicas* are ranks that have counted identical rows, and a rank's *fingerprint* identifies its
rows. A *store* holds the tensors that grow with the data. Its *store flags* are bit flags that its
statistic needs from all ranks in `reduce_store`, such as whether any rank holds a histogram.
"""

import zlib
from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.distributed.padding_filter import (
    PaddingFilter,
    PaddingFlag,
    raise_on_unidentified_padding,
)
from torch_clfmetrics.distributed.protocols import TaskAccumulator
from torch_clfmetrics.distributed.replicas import (
    Fingerprint,
    compute_checksum,
    compute_fingerprint,
    find_replica_sets,
)
from torch_clfmetrics.statistics.store import Store

# The columns of the metadata that each rank sends with the buffers in `StateReducer.reduce`. A
# rank's *padding flags* are the `PaddingFlag` that its checks for sampler padding have recorded.
_PADDING_FLAGS_COLUMN, _NAME_HASH_COLUMN, _FINGERPRINT_START = range(3)


class StateReducer:
    """Sums accumulators over the ranks. Its first sum also checks that all ranks' metrics match.

    Attributes:
        metric_names: The class names of the metrics that read the accumulators.
        replica_sets: The sets of ranks with identical rows, in the latest sum.
        is_interleaved: Whether, in the latest sum, the samples had been assigned to the ranks
            round-robin and in the data set's order.
    """

    def __init__(self) -> None:
        self.metric_names: list[str] = []
        self.replica_sets: list[list[int]] = []
        self.is_interleaved = False
        self._settings_checked = False

    def reduce[Accumulator: TaskAccumulator](
        self,
        accumulators: Sequence[Accumulator],
        padding_filter: PaddingFilter,
        logged_name: str,
        ranks: Ranks,
    ) -> list[Accumulator]:
        """Sum the buffers over `ranks`. Replicas, which are ranks with the same rows, count once.

        Args:
            accumulators: This rank's accumulator of each task.
            padding_filter: Holds the results of this rank's checks for sampler padding.
            logged_name: The name under which a framework logs the state, or "". All ranks that
                have a name must have the same one.
            ranks: The ranks to sum over, all of which must make this call.

        Returns:
            New accumulators with the summed totals and this rank's stored rows. In a set of
            replicas, only the lowest rank keeps its stored rows. A store whose rows have been
            folded into a histogram is summed too.
        """
        if not self._settings_checked:
            self._check_settings_match(accumulators, ranks)
        rank, world_size = ranks.get_rank_and_world_size()
        store_flags = [
            statistic.get_store_flags(accumulator.stores[key])
            for accumulator in accumulators
            for key, statistic in accumulator.planner.stored_statistics.items()
        ]
        # Emulate all_gather inside the all_reduce: each rank writes to row `rank` of a zeroed
        # tensor. The columns are its padding flags, the hash of `logged_name`, its fingerprint and
        # its `store_flags`.
        store_flags_start = _FINGERPRINT_START + len(Fingerprint._fields)
        metadata_shape = (world_size, store_flags_start + len(store_flags))
        metadata = torch.zeros(metadata_shape, dtype=torch.float64, device="cpu")
        if world_size > 1:
            buffers = [
                xp.as_tensor(accumulator.get_pooled_buffer()) for accumulator in accumulators
            ]
            tasks = [accumulator.planner.task for accumulator in accumulators]
            class_counts = [task.width if task.is_multiclass else 0 for task in tasks]
            fingerprint = compute_fingerprint(buffers, class_counts, padding_filter)
            name_hash = zlib.crc32(logged_name.encode())
            metadata[rank] = metadata.new_tensor(
                [padding_filter.flags, name_hash, *fingerprint, *store_flags]
            )
        local_parts = [accumulator.totals for accumulator in accumulators]
        local_parts.append(metadata.flatten().to(local_parts[0].device))
        lengths = [len(part) for part in local_parts]
        *totals, metadata = ranks.all_reduce(torch.cat(local_parts)).split(lengths)

        metadata_by_rank = metadata.view(metadata_shape).tolist()
        # A rank without a `logged_name` is ignored: the hash of "" is 0.
        if len({row[_NAME_HASH_COLUMN] for row in metadata_by_rank} - {0}) > 1:
            raise ValueError(
                "The ranks compute metrics that are logged under different names, so their rows "
                "would be mixed. Call `self.log` with the same names and order on all ranks."
            )
        padding_flags = [PaddingFlag(int(row[_PADDING_FLAGS_COLUMN])) for row in metadata_by_rank]
        fingerprints = [
            Fingerprint(*row[_FINGERPRINT_START:store_flags_start]) for row in metadata_by_rank
        ]
        has_equal_rows = len({fingerprint.digest for fingerprint in fingerprints}) == 1
        raise_on_unidentified_padding(padding_flags, has_equal_rows)
        replica_sets = find_replica_sets(fingerprints)
        has_stores = any(accumulator.stores for accumulator in accumulators)
        if has_stores and any(len(replicas) > 1 for replicas in replica_sets):
            fingerprints = _add_store_checksums(fingerprints, accumulators, ranks)
            replica_sets = find_replica_sets(fingerprints)
        self.replica_sets = replica_sets
        self.is_interleaved = PaddingFlag.INTERLEAVED_SAMPLES in padding_flags[0] and not any(
            PaddingFlag.NON_INTERLEAVED_SAMPLES in rank_flags for rank_flags in padding_flags
        )
        is_redundant_replica = any(rank in replicas[1:] for replicas in replica_sets)
        if any(len(replicas) > 1 for replicas in replica_sets):
            if _has_uniform_replication(replica_sets, accumulators, world_size):
                totals = [divide_exactly(part, len(replica_sets[0])) for part in totals]
            else:  # Sum again, with zeros from all but the lowest rank of each replica set.
                contribution = torch.cat(local_parts)
                if is_redundant_replica:
                    contribution.zero_()
                *totals, _ = ranks.all_reduce(contribution).split(lengths)

        reduced = [
            accumulator.with_totals(part)
            for accumulator, part in zip(accumulators, totals, strict=True)
        ]
        for accumulator in reduced if is_redundant_replica else ():
            stores = accumulator.stores
            accumulator.stores = {key: Store(store.device) for key, store in stores.items()}
        _reduce_stores(reduced, [row[store_flags_start:] for row in metadata_by_rank], ranks)
        return reduced

    def gather_stored_rows(self, accumulators: Sequence[TaskAccumulator], ranks: Ranks) -> None:
        """All-gather the rows of each store, in place. `accumulators` must come from `reduce`."""
        for accumulator in accumulators:
            for key, store in list(accumulator.stores.items()):
                if store.is_global:  # It already covers all ranks.
                    continue
                tensors_by_rank = ranks.all_gather_objects(store.tensors)
                tensors = [tensor for rank_tensors in tensors_by_rank for tensor in rank_tensors]
                accumulator.stores[key] = Store(store.device, tensors)

    def _check_settings_match(self, accumulators: Sequence[TaskAccumulator], ranks: Ranks) -> None:
        """Raise on every rank if the ranks' metrics differ.

        An all_reduce of buffers with different sizes would abort the process, and one of equal
        sizes would add unrelated values.
        """
        planners = [accumulator.planner for accumulator in accumulators]
        task_descriptions = [
            f"{planner.task}: {', '.join(planner.statistics)}" for planner in planners
        ]
        local_settings = [*self.metric_names, *task_descriptions]
        expected, *other_ranks_settings = ranks.all_gather_objects(local_settings)
        for rank, actual in enumerate(other_ranks_settings, start=1):
            if actual != expected:
                raise ValueError(
                    "The ranks built different metrics, or compute them in a different order. "
                    f"Rank 0 has {expected!s:.600}, but rank {rank} has {actual!s:.600}."
                )
        self._settings_checked = True


def divide_exactly(totals: Tensor, divisor: int) -> Tensor:
    """Divide `totals` in place with correct rounding, so that multiples of `divisor` stay integers.

    CUDA multiplies by the reciprocal of a Python scalar, and 49 * (1 / 49) is not 1. It performs
    a true division for a divisor on the device.
    """
    return totals.div_(totals.new_full((1,), divisor))


def _reduce_stores(
    accumulators: Sequence[TaskAccumulator], flags_by_rank: Sequence[Sequence[float]], ranks: Ranks
) -> None:
    """Apply `reduce_store` to every store. `flags_by_rank` has the shape (ranks, stores)."""
    combined_flags = (reduce(or_, map(int, flags)) for flags in zip(*flags_by_rank, strict=True))
    for accumulator in accumulators:
        stores = accumulator.stores
        for key, statistic in accumulator.planner.stored_statistics.items():
            stores[key] = statistic.reduce_store(stores[key], next(combined_flags), ranks)


def _has_uniform_replication(
    replica_sets: Sequence[Sequence[int]], accumulators: Sequence[TaskAccumulator], world_size: int
) -> bool:
    """Return whether the sum counts every row equally often, so that a division corrects it."""
    # A rank without usable targets is in no replica set. It may still have counted invalid values,
    # and those counts must not be divided.
    covers_all_ranks = sum(map(len, replica_sets)) == world_size
    # Without cluster ids, replicas put the same sample into different buckets.
    is_clustered = any(accumulator.planner.task.clustered for accumulator in accumulators)
    return covers_all_ranks and len(set(map(len, replica_sets))) == 1 and not is_clustered


def _add_store_checksums(
    fingerprints: Sequence[Fingerprint], accumulators: Sequence[TaskAccumulator], ranks: Ranks
) -> list[Fingerprint]:
    """Add each rank's checksum of its stored rows, which can differ even if its sums do not."""
    rank, _ = ranks.get_rank_and_world_size()
    checksums = np.zeros(len(fingerprints))
    checksums[rank] = sum(
        compute_checksum(matrix, weights)
        for accumulator in accumulators
        for key, statistic in accumulator.planner.stored_statistics.items()
        for matrix, weights in statistic.iterate_checksum_inputs(accumulator.stores[key])
    )
    return [
        fingerprint._replace(checksum=fingerprint.checksum + checksum)
        for fingerprint, checksum in zip(
            fingerprints, ranks.all_reduce(checksums).tolist(), strict=True
        )
    ]

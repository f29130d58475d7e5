"""Statistics for many groups, and for groups that are identified by arbitrary ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.kernels.spec import NUM_COUNTERS, AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import (
    ConcatenatedStatistic,
    EagerStatistic,
    ReadScope,
    ReducedStatistic,
    Statistic,
)
from torch_clfmetrics.statistics.group_ranking import BatchedGroupRanking, sort_ids, take_rows
from torch_clfmetrics.statistics.packed_ranking import rank_packed
from torch_clfmetrics.statistics.score_histogram import (
    FIELD_COUNT,
    GROUPS_FIELD,
    LABELS_FIELD,
    Record,
)
from torch_clfmetrics.statistics.scores import Scores
from torch_clfmetrics.statistics.store import Store

MAX_SEQUENTIAL_GROUPS = 32
"""Up to this many groups are read one at a time, and their rows stay on their ranks.

With more groups, all of them are read at once.
"""
# `AccumulatorsById` sums the stored accumulators of equal ids when its store has more than
# `_MAX_UNREDUCED_TENSORS` tensors, or is larger than both `_MAX_UNREDUCED_BYTES` and twice its size
# after the previous reduction.
_MAX_UNREDUCED_BYTES, _MAX_UNREDUCED_TENSORS = 2**25, 2**11


class GroupedData(NamedTuple):
    """What a grouped statistic returns when it is read for all groups at once."""

    ids: Tensor | None
    """The ascending group ids, or None if the task has `num_groups`."""
    data: Any
    """The statistic's data for all groups. If `ids` is empty, it holds one group without rows."""


@dataclass(frozen=True)
class RowWeights(EagerStatistic[Array]):
    """The number of rows that another statistic accepts, or their total weight."""

    statistic: Statistic[Any]
    needs_scores = False

    @cached_property
    def key(self) -> str:
        return f"RowWeights({self.statistic.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self.statistic.spec.derive_spec(StatisticType.NONE, (1,))

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return []

    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        validated = batches[0].get_validated_targets(self.spec)
        validated.add_by_group(
            accumulator, average_nonzero_weights(validated.weights, 2)[..., None]
        )

    def read(self, accumulator: Array) -> Array:
        return accumulator[..., 0]


@dataclass(frozen=True)
class AccumulatorsById(ConcatenatedStatistic[GroupedData]):
    """The accumulators of `components` for each group id, read as one (ids, ...) array each.

    The store holds pairs of tensors: (n, 1) ids, and then their (n, elements) accumulators. An id
    may occur in several pairs.
    """

    components: tuple[ReducedStatistic[Any], ...]

    @cached_property
    def key(self) -> str:
        # `TablesById` is the name of this class in saved state.
        return f"TablesById({', '.join(component.key for component in self.components)})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return self.components[0].spec.derive_spec(StatisticType.NONE)

    @property
    def needs_scores(self) -> bool:
        return any(component.needs_scores for component in self.components)

    @property
    def is_per_sample(self) -> bool:
        return any(component.is_per_sample for component in self.components)

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return [spec for component in self.components for spec in component.source_specs]

    def validate_target_shape(self, shape: Sequence[int], has_class_axis: bool) -> None:
        for component in self.components:
            component.validate_target_shape(shape, has_class_axis)

    def extract_tensors(self, batches: Sequence[BatchContext], store: Store) -> list[Tensor]:
        context, group_ids = batches[0], batches[0].group_ids
        if group_ids is None or not group_ids.numel():
            return []
        if group_ids.is_cpu or group_ids.shape[1] > 1:
            ids, group_indices = group_ids.unique(return_inverse=True)
        else:
            # On a GPU, one accumulator per sample is cheaper than synchronizing to find the unique
            # ids.
            ids = group_ids[:, 0].clone()
            group_indices = torch.arange(len(group_ids), device=group_ids.device)
        group_indices = group_indices.reshape(*group_ids.shape, 1).expand(
            -1, context.execution_plan.layout.position_count, 1
        )
        store.check_memory(
            8 * len(ids) * sum(self._element_counts),  # A float64 has 8 bytes.
            "Each group has its own accumulators. If the groups are small, a binned ranking "
            "metric needs far less memory without `thresholds`.",
        )
        # The first pair is the result of the previous reduction.
        reduced_bytes = sum(tensor.nbytes for tensor in store.tensors[:2])
        if (
            store.nbytes > max(_MAX_UNREDUCED_BYTES, 2 * reduced_bytes)
            or len(store.tensors) > _MAX_UNREDUCED_TENSORS
        ):
            store.replace_tensors(_reduce_by_id(store.tensors))
        accumulators = [
            _compute_group_accumulators(context, component, group_indices, len(ids))
            for component in self.components
        ]
        return [ids[:, None], torch.cat(accumulators, 1)]

    def read(self, store: Store, scope: ReadScope) -> GroupedData:
        empty_accumulators = torch.zeros(
            (0, sum(self._element_counts)), dtype=torch.float64, device=store.device
        )
        store.replace_tensors(
            _reduce_by_id([empty_accumulators[:, :1].long(), empty_accumulators, *store.tensors])
        )
        ids, accumulators = store.tensors
        if scope.ranks is not None:
            gathered_store = Store(store.device, _gather_tensors(store.tensors, scope.ranks))
            ids, accumulators = _reduce_by_id(gathered_store.tensors)
        component_elements = (
            accumulators
            if len(ids)
            else empty_accumulators.new_zeros((1, empty_accumulators.shape[1]))
        ).split(self._element_counts, 1)
        component_accumulators = (
            elements.unflatten(1, component.spec.shape)
            for component, elements in zip(self.components, component_elements, strict=True)
        )
        return GroupedData(ids[:, 0], list(map(xp.to_backend_array, component_accumulators)))

    @property
    def _element_counts(self) -> list[int]:
        return [component.spec.element_count for component in self.components]


class GroupScores(Scores):
    """The rows of a grouped task. For all groups at once, they are read as a `GroupRanking`."""

    def read(self, store: Store, scope: ReadScope) -> Any:
        if scope.group is None:
            return self._read_all_groups(store, scope.ranks)
        if (self.task.num_groups or 0) > MAX_SEQUENTIAL_GROUPS:
            record = self._sort_store(store)
            start, stop = self._find_group_starts(record, np.array([scope.group, scope.group + 1]))
            store = Store(store.device, [tensor[start:stop] for tensor in record])
        return super().read(store, scope)

    def _read_all_groups(self, store: Store, ranks: Ranks | None) -> GroupedData:
        if ranks is not None:
            store = Store(
                store.device, _gather_tensors(self._join_small_records(store.tensors), ranks)
            )
        if ids_and_ranking := rank_packed(self.task, self._get_nonempty_records(store)):
            return GroupedData(*ids_and_ranking)
        record = self._sort_store(store)
        if self.task.num_groups:
            ids = None
            row_counts = np.diff(
                self._find_group_starts(record, np.arange(self.task.num_groups + 1))
            )
        else:
            ids, id_counts = record[GROUPS_FIELD][:, 0].unique_consecutive(return_counts=True)
            row_counts = xp.to_numpy(id_counts) if len(ids) else np.zeros(1, np.int64)
        (chunk,) = self._create_chunks([record], model_index=0)
        return GroupedData(ids, BatchedGroupRanking(chunk, row_counts))

    def _get_nonempty_records(self, store: Store) -> list[Record]:
        return [record for record in self._iterate_records(store) if len(record[LABELS_FIELD])]

    def _sort_store(self, store: Store) -> Record:
        """Sort the store's rows by group into a single record, if necessary, and return it."""
        if not store.is_sorted or len(store.tensors) > FIELD_COUNT:
            store.replace_tensors(
                self._sort_by_group(self._get_nonempty_records(store), store.device), is_sorted=True
            )
        return store.tensors

    def _find_group_starts(self, record: Record, groups: Array) -> Array:
        """Return the index of the first row of each of `groups` in a sorted `record`."""
        # A row stores `group * bucket_count + bucket`.
        stored_groups = record[GROUPS_FIELD][:, 0]
        return xp.to_numpy(
            torch.searchsorted(
                stored_groups, xp.convert_like(groups * self.task.bucket_count, stored_groups)
            )
        )

    def _sort_by_group(self, records: Sequence[Record], device: torch.device) -> Record:
        """Return one record of the rows that are not excluded, sorted by group."""
        if not records:
            labels, weights, _, scores = self._create_empty_record(device)
            return [labels, weights, labels[:, :1].long(), scores]
        all_labels, all_weights, all_groups, all_scores = zip(*records, strict=True)
        labels, weights = _concatenate(all_labels), all_weights[0]
        groups, order = sort_ids(_concatenate([tensor.long() for tensor in all_groups])[:, 0])
        labels = take_rows(labels, order)
        if not (is_included := xp.amax(xp.to_backend_array(labels)) >= 0).all():
            labels, groups, order = (
                tensor[xp.as_tensor(is_included)] for tensor in (labels, groups, order)
            )
        if weight_width := max(tensor.shape[1] for tensor in all_weights):
            expanded_weights = (
                (tensor if len(tensor) else labels.new_ones(1, 1)).expand(
                    len(record_labels), weight_width
                )
                for record_labels, tensor in zip(all_labels, all_weights, strict=True)
            )
            weights = take_rows(
                _concatenate([tensor.double() for tensor in expanded_weights]), order
            )
        return [labels, weights, groups[:, None], take_rows(_concatenate(all_scores), order)]


def create_grouped_statistics(
    statistics: Sequence[Statistic[Any]], num_groups: int | None, weighted: bool
) -> list[Statistic[Any]]:
    """Create the statistics that accumulate `statistics` separately for each group.

    Args:
        statistics: The statistics of an ungrouped metric.
        num_groups: The number of groups, or None to group by id.
        weighted: Whether each group's total row weight is needed too.

    Returns:
        The statistics for the grouped metric to track.
    """
    first_statistic = statistics[0]
    task = replace(first_statistic.task, num_groups=num_groups)
    if not num_groups:  # Each id is an independent unit of an interval, so it needs no buckets.
        task = replace(task, has_group_ids=True, clustered=False)
    grouped_statistics = [
        GroupScores(task) if isinstance(statistic, Scores) else replace(statistic, task=task)
        for statistic in statistics
    ]
    row_weights = RowWeights(task, grouped_statistics[0])
    if num_groups:
        return [*grouped_statistics, *[row_weights] * weighted]
    reduced_statistics = tuple(
        statistic
        for statistic in grouped_statistics
        if isinstance(statistic, ReducedStatistic) and statistic.spec.element_count
    )
    stores_rows = first_statistic.spec.statistic_type is StatisticType.LABELS
    if stores_rows and not reduced_statistics:
        return grouped_statistics
    if len(reduced_statistics) < len(grouped_statistics):
        raise ValueError(
            "`num_groups` must be an integer for this metric, but got None. Grouping by id "
            "supports either sums or stored scores, but not values per sample. Pass `num_groups`, "
            'or use `multidim_average="mean"`.'
        )
    # An eager statistic can be all zeros for a group that has rows, so count the rows too.
    needs_weights = weighted or isinstance(first_statistic, EagerStatistic)
    return [AccumulatorsById(task, (*reduced_statistics, *[row_weights] * needs_weights))]


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` in their promoted dtype. Passing `out` bypasses autocast."""
    if len(tensors) == 1:
        return tensors[0]
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return torch.cat(list(tensors), out=tensors[0].new_empty(0, dtype=dtype))


def _gather_tensors(tensors: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Return the `tensors` of all ranks as one flat list, in rank order."""
    return [
        tensor
        for rank_tensors in ranks.all_gather_objects(list(tensors))
        for tensor in rank_tensors
    ]


def _compute_group_accumulators(
    context: BatchContext, statistic: ReducedStatistic[Any], group_indices: Tensor, group_count: int
) -> Tensor:
    """Return the (group_count, elements) accumulators of `statistic`, given each row's group."""
    # Execution plans are cached by group count, so round it up to a power of two to reuse them.
    spec, capacity = statistic.spec, 1 << (group_count - 1).bit_length()
    regrouped = context.create_regrouped_context(spec, group_indices, capacity)
    accumulators = regrouped.execute()[NUM_COUNTERS:]
    if isinstance(statistic, EagerStatistic):
        statistic.add([regrouped], accumulators)
    return accumulators[: group_count * spec.element_count].view(group_count, spec.element_count)


def _reduce_by_id(pairs: Sequence[Tensor]) -> list[Tensor]:
    """Sum the accumulators of equal ids, and drop the ids whose sums are all 0.

    Args:
        pairs: Alternating (n, 1) ids and (n, elements) accumulators.

    Returns:
        One such pair, whose ids are unique and ascending.
    """
    ids, inverse = torch.cat(list(pairs[::2]))[:, 0].unique(return_inverse=True)
    accumulators = pairs[1].new_zeros((len(ids), pairs[1].shape[1]))
    for indices, partial_sums in zip(
        inverse.split(list(map(len, pairs[1::2]))), pairs[1::2], strict=True
    ):
        accumulators.index_add_(0, indices, partial_sums)
    is_nonzero = accumulators.any(1)
    return (
        [ids[:, None], accumulators]
        if is_nonzero.all()
        else [ids[is_nonzero, None], accumulators[is_nonzero]]
    )

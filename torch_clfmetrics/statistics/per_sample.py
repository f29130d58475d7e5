"""Statistics that are computed from a separate accumulator for each sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.execution_plan import MAX_PER_SAMPLE_ELEMENTS, BatchContext
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import (
    ConcatenatedStatistic,
    EagerStatistic,
    ReadScope,
    ReducedStatistic,
)
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.store import Store

# An accumulator is stored sparsely if it has more than `_MIN_SPARSE_ELEMENTS` elements, and more
# than `_SPARSITY_FACTOR` times as many as one sample can make nonzero.
_MIN_SPARSE_ELEMENTS, _SPARSITY_FACTOR = 2**10, 4


@dataclass(frozen=True)
class CompositeStatistic(ReducedStatistic[tuple[Any, ...]]):
    """The concatenated accumulators of several statistics that one per-sample score reads."""

    components: tuple[ReducedStatistic[Any], ...]

    @cached_property
    def key(self) -> str:
        return " + ".join(component.key for component in self.components)

    @cached_property
    def spec(self) -> AccumulatorSpec:
        element_count = sum(component.spec.element_count for component in self.components)
        return self.components[0].spec.derive_spec(StatisticType.NONE, (element_count,))

    @property
    def needs_scores(self) -> bool:
        return any(component.needs_scores for component in self.components)

    def read(self, accumulator: Array) -> tuple[Any, ...]:
        results, start = [], 0
        for component in self.components:
            elements = accumulator[:, start : start + component.spec.element_count]
            results.append(
                component.read(elements.reshape(len(accumulator), *component.spec.shape))
            )
            start += component.spec.element_count
        return tuple(results)


@dataclass(frozen=True)
class AlternativeStatistics(CompositeStatistic):
    """One statistic for probabilities and one for logits, of which only one is read."""

    reads_logits: bool = False

    def read(self, accumulator: Array) -> Any:
        return super().read(accumulator)[self.reads_logits]


@dataclass(frozen=True)
class SampleAccumulators:
    """The accumulators of all samples, ordered by rank and then by update."""

    statistic: ReducedStatistic[Any]
    store: Store
    scope: ReadScope

    def map(self, formula: Callable[[Any], Array]) -> Array:
        """Evaluate `formula` on each sample, and return the values along the first axis."""
        accumulators = (
            xp.to_backend_array(accumulator.unflatten(1, self.statistic.spec.shape))
            for accumulator in self._iterate_chunks()
        )
        values = xp.concatenate(
            [formula(self.statistic.read(accumulator)) for accumulator in accumulators], 0
        )
        if self.scope.ranks is None:
            return values
        rank_values = self.scope.ranks.all_gather_ragged(xp.as_tensor(values))
        gathered = torch.cat(rank_values)
        if self.scope.is_interleaved:
            # Restore the data set's order: by the index within a rank, and then by rank.
            local_indices = torch.cat(
                [torch.arange(len(tensor), device=gathered.device) for tensor in rank_values]
            )
            gathered = gathered[local_indices.argsort(stable=True)]
        return xp.to_backend_array(gathered)

    def _iterate_chunks(self) -> Iterator[Tensor]:
        """Yield dense accumulators in chunks of samples. At least one chunk is yielded."""
        element_count = self.statistic.spec.element_count
        samples_per_chunk, sample_count = max(1, MAX_PER_SAMPLE_ELEMENTS // element_count), 0
        pending_chunks: list[Tensor] = []
        for stored_tensor in self.store.tensors:
            for chunk in stored_tensor[:, self.scope.group or 0].split(samples_per_chunk):
                pending_chunks.append(chunk)
                sample_count += len(chunk)
                if sample_count >= samples_per_chunk:
                    yield _concatenate_dense(pending_chunks, element_count, self.store.device)
                    pending_chunks, sample_count = [], 0
        yield _concatenate_dense(pending_chunks, element_count, self.store.device)


@dataclass(frozen=True)
class PerSample(ConcatenatedStatistic[SampleAccumulators]):
    """Another statistic's accumulator for each sample.

    The store holds (samples, groups, elements) tensors. Sparse accumulators are stored as (samples,
    groups, entries, 2) tensors, where an *entry* is the index and the value of one element.
    """

    statistic: ReducedStatistic[Any]

    @cached_property
    def key(self) -> str:
        # `PerItem` is the name of this class in saved state.
        return f"PerItem({self.statistic.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return _create_per_sample_spec(self.statistic, (0,))

    @property
    def needs_scores(self) -> bool:
        return self.statistic.needs_scores

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return _get_component_specs(self.statistic)

    def extract_tensors(self, batches: Sequence[BatchContext], store: Store) -> list[Tensor]:
        context, spec = batches[0], self.statistic.spec
        layout = context.execution_plan.layout
        # Each position of a multiclass sample adds either one TP, or one FP and one FN.
        max_nonzero_count = 2 * layout.position_count
        # Fractional counts can fill the elements of every class.
        is_fractional = (
            spec.soft_target_rule == "share" and context.execution_plan.may_have_soft_targets
        )
        has_few_nonzeros = (
            self.task.is_multiclass
            and spec.statistic_type is StatisticType.COUNTS
            and not is_fractional
        )
        is_sparse = has_few_nonzeros and spec.element_count > max(
            _MIN_SPARSE_ELEMENTS, _SPARSITY_FACTOR * max_nonzero_count
        )
        store.check_memory(
            8  # The bytes of a float64.
            * layout.sample_count
            * (self.task.num_groups or 1)
            * (2 * max_nonzero_count if is_sparse else spec.element_count),
            '`multidim_average="samplewise"` stores sums for every sample. For constant memory, '
            'use `multidim_average="mean"`.',
        )
        store.compact(_join_tensors)
        accumulators = _iterate_sample_accumulators(context, self.statistic)
        return [
            _to_sparse(accumulator, max_nonzero_count) if is_sparse else accumulator.clone()
            for accumulator in accumulators
        ]

    def assume_logits(self) -> "PerSample":
        if not isinstance(self.statistic, AlternativeStatistics):
            return self
        return replace(self, statistic=replace(self.statistic, reads_logits=True))

    def read(self, store: Store, scope: ReadScope) -> SampleAccumulators:
        return SampleAccumulators(self.statistic, store, scope)


@dataclass(frozen=True)
class SampleScores(EagerStatistic[Moments]):
    """The moments of a per-sample score, with one column for each of its values."""

    statistic: ReducedStatistic[Any]
    name: str
    """The name of the score with its settings, which becomes part of `key`."""
    column_count: int
    score: Callable[[Any], Array] = field(compare=False)
    """Maps the data of `statistic` to `column_count` values per sample. NaNs are excluded."""

    is_per_sample = True

    @cached_property
    def key(self) -> str:
        # `ItemScores` is the name of this class in saved state.
        return f"ItemScores({self.name}, {self.statistic.key})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return _create_per_sample_spec(self.statistic, (3, self.column_count))

    @property
    def needs_scores(self) -> bool:
        return self.statistic.needs_scores

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return _get_component_specs(self.statistic)

    @xp.ignore_floating_point_errors
    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        batches[0].add_sample_terms(accumulator, self._compute_terms)

    def _compute_terms(self, context: BatchContext) -> Iterator[Tensor]:
        """Yield the (samples, groups, 3 * column_count) terms of `Moments`, chunk by chunk."""
        for accumulators in _iterate_sample_accumulators(context, self.statistic):
            sample_count, group_count, _ = accumulators.shape
            flattened = xp.to_backend_array(
                accumulators.reshape(sample_count * group_count, *self.statistic.spec.shape)
            )
            values = self.score(self.statistic.read(flattened)).reshape(
                sample_count, group_count, self.column_count
            )
            is_defined = values == values  # False for NaN.
            terms = xp.stack([xp.double(is_defined), values, values * values], -2)
            yield xp.as_tensor(xp.fill_nan(terms, 0)).flatten(2)

    def read(self, accumulator: Array) -> Moments:
        return Moments(*xp.unstack(accumulator))


def _get_component_specs(statistic: ReducedStatistic[Any]) -> list[AccumulatorSpec]:
    return (
        [component.spec for component in statistic.components]
        if isinstance(statistic, CompositeStatistic)
        else [statistic.spec]
    )


def _create_per_sample_spec(
    statistic: ReducedStatistic[Any], shape: tuple[int, ...]
) -> AccumulatorSpec:
    return replace(
        statistic.spec.derive_spec(StatisticType.NONE, shape),
        per_sample_spec=_get_component_specs(statistic)[0],
    )


def _iterate_sample_accumulators(
    context: BatchContext, statistic: ReducedStatistic[Any]
) -> Iterator[Tensor]:
    """Yield (samples, groups, elements) accumulators in chunks of samples."""
    samples_per_chunk = max(1, MAX_PER_SAMPLE_ELEMENTS // statistic.spec.element_count)
    iterators = [
        context.iterate_per_sample(spec, samples_per_chunk * spec.element_count)
        for spec in _get_component_specs(statistic)
    ]
    return (
        iterators[0]
        if len(iterators) == 1
        else (torch.cat(chunks, 2) for chunks in zip(*iterators, strict=True))
    )


def _to_sparse(accumulators: Tensor, entry_count: int) -> Tensor:
    """Return the index and value of each accumulator's `entry_count` largest elements.

    Elements are nonnegative, so these include all nonzero ones. Unlike `nonzero`, `topk` does not
    synchronize a GPU.
    """
    values, indices = accumulators.topk(entry_count, sorted=False)
    return torch.stack([indices.double(), values], -1)


def _concatenate_dense(chunks: list[Tensor], element_count: int, device: torch.device) -> Tensor:
    """Return the (samples, elements) accumulators of dense or (samples, entries, 2) sparse chunks.

    On the CPU, NumPy allocates the result. glibc often cannot reuse torch's large aligned blocks
    while small results lie between them, so memory would grow with the number of samples.
    """
    sample_counts = [len(chunk) for chunk in chunks]
    dense = xp.as_tensor(xp.zeros(sum(sample_counts) * element_count, device))
    dense = dense.view(sum(sample_counts), element_count)
    for chunk, destination in zip(chunks, dense.split(sample_counts), strict=False):
        if chunk.ndim == 2:
            destination.copy_(chunk)
        else:
            destination.scatter_(1, chunk[..., 0].long(), chunk[..., 1])
    return dense


def _join_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Concatenate consecutive tensors that differ only in their number of samples."""
    return [torch.cat(list(run)) for _, run in groupby(tensors, lambda tensor: tensor.shape[1:])]

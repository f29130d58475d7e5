"""Counts of the entities in sequences of tags."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.tags import TagSet
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.reference import spans
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import EagerStatistic
from torch_clfmetrics.statistics.counts import Counts


@dataclass(frozen=True)
class SpanCounts(EagerStatistic[Counts]):
    """TP, FP and FN per entity type. Each sample is a sentence, and its positions are the tokens.

    Excluded tokens are removed from both sequences. An entity has the weight of its sentence.
    """

    tag_set: TagSet

    needs_scores = False
    is_per_sample = True

    @cached_property
    def key(self) -> str:
        return f"SpanCounts(tags={self.tag_set.tags}, scheme={self.tag_set.scheme})"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        # The TP of all entity types, then their FP, then their FN, and last the number of tokens.
        return AccumulatorSpec(StatisticType.NONE, (3 * len(self.tag_set.entity_types) + 1,))

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return [self.spec.labels_spec]

    def validate_target_shape(self, shape: Sequence[int], has_class_axis: bool) -> None:
        if len(shape) - has_class_axis < 2:
            raise ValueError(
                "Entities are read from whole sentences, so `target` must have the shape "
                f"(sentences, tokens), but has shape {tuple(shape)}. Pass the batch without "
                "flattening it, and pad its sentences with `ignore_index`."
            )

    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        context, batch = batches[0], batches[0].batch
        if not context.execution_plan.layout.sample_count:
            return
        weights = None
        if batch.weights is not None:
            weights = context.get_validated_targets(self.spec).weights[..., 0]
            weights = average_nonzero_weights(weights, 1)
        backend = kernels.get_cpu_module("spans", accumulator.device) or spans
        backend.add_span_counts(
            batch.preds,
            context.get_validated_labels(self.spec).view(batch.preds.shape[:2]),
            weights,
            None if batch.groups is None else batch.groups[..., 0],
            xp.convert_constant_like(self.tag_set.table, accumulator),
            accumulator.view(-1, self.spec.element_count),
        )

    def read(self, accumulator: Array) -> Counts:
        type_count = len(self.tag_set.entity_types)
        counts = Counts(
            *(accumulator[..., index * type_count : (index + 1) * type_count] for index in range(3))
        )
        # `total` is the token count, so that a metric's value is NaN if there are no tokens, and
        # equals its argument `zero_division` if there are tokens but no entities.
        counts.total = accumulator[..., 3 * type_count :]
        return counts

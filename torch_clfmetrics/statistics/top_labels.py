"""The precision and the recall of each multilabel row's k highest-scoring labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.reference import top_labels
from torch_clfmetrics.kernels.reference.validated_targets import average_nonzero_weights
from torch_clfmetrics.kernels.spec import AccumulatorSpec, StatisticType
from torch_clfmetrics.statistics.base import EagerStatistic
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.steps import get_class_index


class TopLabelMoments(NamedTuple):
    precision: Moments
    recall: Moments
    """Rows without positives have no recall, and are excluded from these moments."""


@dataclass(frozen=True)
class TopLabelScores(EagerStatistic[TopLabelMoments]):
    """The three `Moments` of the rows' precision at k (column 0) and recall at k (column 1)."""

    k: int
    classes: tuple[int, ...] | None
    """The labels that are ranked, or None for all."""

    spec = AccumulatorSpec(StatisticType.NONE, (3, 2))

    @cached_property
    def key(self) -> str:
        return f"TopLabelScores(k={self.k}, classes={self.classes})"

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        return [self.spec.labels_spec]

    @xp.ignore_floating_point_errors
    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        context, batch = batches[0], batches[0].batch
        scores = self._select_labels(batch.preds)
        labels = self._select_labels(context.get_validated_labels(self.spec))
        backend = kernels.get_cpu_module("top_labels", scores.device) or top_labels
        counts = xp.to_backend_array(backend.count_top_labels(scores, labels, self.k))
        hit_counts, positive_counts, included_counts = counts[:, 0], counts[:, 1], counts[:, 2]
        values = xp.stack(
            [hit_counts / xp.minimum(included_counts, self.k), hit_counts / positive_counts]
        )
        is_defined = values == values  # False for NaN.
        values = xp.fill_nan(values, 0)
        # Each row has 6 terms, on the first axis: three moments of both the precision and recall.
        terms = xp.concatenate([xp.double(is_defined), values, values * values], 0)
        # Without weights or groups, skip `get_validated_targets`, which reads the labels again.
        if batch.weights is None and batch.groups is None:
            accumulator += xp.as_tensor(terms.sum(1))
            return
        validated = context.get_validated_targets(self.spec)
        weights = average_nonzero_weights(self._select_labels(validated.weights), 1)
        row_terms = (xp.as_tensor(terms) * weights).T
        validated.add_by_group(accumulator, row_terms.reshape(*batch.preds.shape[:2], 6))

    def _select_labels(self, values: Tensor) -> Tensor:
        """Return the (rows, labels) `values` of the labels that are ranked."""
        rows = values.flatten(0, -2)
        return rows if self.classes is None else rows[:, get_class_index(self.classes, rows)]

    def read(self, accumulator: Array) -> TopLabelMoments:
        columns = accumulator[..., :1], accumulator[..., 1:]
        return TopLabelMoments._make(Moments(*xp.unstack(column)) for column in columns)

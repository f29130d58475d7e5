"""The base classes of statistics: reduced by kernels, reduced by torch code, or concatenated."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from torch import Tensor

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.ranks import Ranks
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.kernels.execution_plan import BatchContext, ExecutionPlan
from torch_clfmetrics.kernels.spec import AccumulatorSpec
from torch_clfmetrics.statistics.pending_rows import RowCopier
from torch_clfmetrics.statistics.store import Store


class ReadScope(NamedTuple):
    """Which rows a statistic is read over."""

    ranks: Ranks | None = None
    """The ranks that hold the other stored rows, or None if all rows are local."""
    group: int | None = None
    """The group to read, or None for all groups."""
    is_single_batch: bool = False
    """Whether the rows are one local batch, so that reading must not synchronize the device."""
    is_interleaved: bool = False
    """Whether sample i of rank r is sample `i * world_size + r` of the data set."""


@dataclass(frozen=True)
class Statistic[Data](ABC):
    """A description of something to accumulate. It holds settings, and never data.

    `Data` is the type that formulas receive from `view[statistic]`.
    """

    task: Task

    @property
    @abstractmethod
    def key(self) -> str:
        """The name and settings under which the data is shared and saved.

        It is part of the saved-state format, so its text is fixed, and may differ from the names of
        the class and its fields.
        """

    @property
    @abstractmethod
    def spec(self) -> AccumulatorSpec:
        """The accumulator that this statistic needs, and which rows it accepts."""

    @property
    def needs_scores(self) -> bool:
        """Whether `preds` must be scores, because predicted labels are insufficient."""
        return True

    @property
    def is_per_sample(self) -> bool:
        """Whether it scores each sample as a whole, so that clusters must not split a sample."""
        return False

    @property
    def source_specs(self) -> list[AccumulatorSpec]:
        """The specs of the accumulators that this statistic is computed from.

        They determine whether a row's summary (see `SummarizedLogits`) can replace its scores.
        """
        return [self.spec]

    def validate_target_shape(self, shape: Sequence[int], has_class_axis: bool) -> None:
        """Raise a `ValueError` if the statistic cannot read a `target` of this original shape."""
        return

    def combine(self, other: Self) -> Self:
        """Return a statistic that can replace both this one and `other`, whose keys are equal."""
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Return only the dataclass fields, so that cached properties are not pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


class ReducedStatistic[Data](Statistic[Data]):
    """A fixed-size accumulator that batches add to. `spec.statistic_type` defines what it sums."""

    @abstractmethod
    def read(self, accumulator: Array) -> Data:
        """Split `accumulator`, which has the shape `spec.shape`, into named fields for formulas."""


class EagerStatistic[Data](ReducedStatistic[Data]):
    """An accumulator of `StatisticType.NONE`, which eager torch code fills instead of a kernel."""

    reads_both_models = False
    """Whether `add` needs both models' batches, even if each model has its own accumulators."""

    @abstractmethod
    def add(self, batches: Sequence[BatchContext], accumulator: Tensor) -> None:
        """Add `batches`, which hold the same rows for each model, to the flat `accumulator`."""


class ConcatenatedStatistic[Data](Statistic[Data]):
    """A statistic whose tensors grow with the number of rows."""

    @abstractmethod
    def extract_tensors(self, batches: Sequence[BatchContext], store: Store) -> list[Tensor]:
        """Return the tensors to append to `store`. They share no memory with the inputs.

        Args:
            batches: The same rows for each model. With one model, the batch's `labels` may be
                returned, but they are filled only after this call.
            store: The tensors that were stored so far.
        """

    def create_row_copier(self, plan: ExecutionPlan, label_memory: Tensor) -> RowCopier | None:
        """Return a faster equivalent of `extract_tensors` for the batches of `plan`, or None.

        `label_memory` is a result of `allocate_label_memory`.
        """
        return None

    @abstractmethod
    def read(self, store: Store, scope: ReadScope) -> Data:
        """Return the stored rows within `scope`, in the form that formulas take."""

    def assume_logits(self) -> "ConcatenatedStatistic[Data]":
        """Return the statistic that reads the same store once the scores are known to be logits."""
        return self

    def get_store_flags(self, store: Store) -> int:
        """Return this rank's bit flags for `reduce_store`. Ranks exchange them with the buffer."""
        return 0

    def reduce_store(self, store: Store, flags: int, ranks: Ranks) -> Store:
        """Return the store that this rank reads when `ranks` compute a value together.

        `flags` is the bitwise OR of every rank's `get_store_flags`.
        """
        return store

    def iterate_checksum_inputs(self, store: Store) -> Iterator[tuple[Tensor, Tensor | float]]:
        """Yield the inputs of the stored rows' checksum, which detects ranks with identical rows.

        Yields:
            A (rows, columns) tensor, and the weights of its elements. The total weight of each
            value in a column does not depend on how the rows are ordered or split into tensors, or
            on whether they have been replaced by a histogram.
        """
        return ((tensor.flatten(1), 1.0) for tensor in store.tensors)

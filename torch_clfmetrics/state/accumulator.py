"""The data of all statistics of one task, and the writes that change it."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import CPU, Array
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.kernels import buckets
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.spec import (
    NUM_COUNTERS,
    BatchFlag,
    Kernel,
    StagedWrite,
    ValidationCounter,
)
from torch_clfmetrics.state.clusters import get_cluster_flags
from torch_clfmetrics.state.planner import Planner
from torch_clfmetrics.state.transaction import Transaction
from torch_clfmetrics.statistics.pending_rows import PendingRows, RowCopier
from torch_clfmetrics.statistics.store import Store

COUNTERS = slice(0, NUM_COUNTERS)
"""The slice of a buffer that holds the validation counters."""
# Up to this many elements, allocating a scratch buffer takes longer than zeroing a cached one.
_MAX_CACHED_SCRATCH_ELEMENTS = 2**12
_ASSIGNED_CLUSTER_IDS_INDEX = int(ValidationCounter.ASSIGNED_CLUSTER_IDS)
# Up to this many elements, a device buffer is copied to the host and evaluated with NumPy, which is
# faster than launching a kernel for each operation of a formula.
_MAX_HOST_COPY_ELEMENTS = 2**16


class Accumulator:
    """One task's data: a float64 buffer, and a store for each statistic that keeps rows.

    The buffer holds the validation counters, followed by the sums of each fixed-size statistic. The
    `stage_*` methods do all the work that can fail, and append writes to a transaction. The
    accumulated data changes only when that transaction is committed. A *scratch* accumulator is a
    temporary one that holds a single batch.

    Attributes:
        planner: Defines the buffer's layout, and plans each update.
        buffer: The buffer as formulas read it: a NumPy array on the CPU, and otherwise a tensor.
        totals: The same memory as a tensor.
        stores: The store of each statistic that keeps rows, by the statistic's key.
        flags: The `BatchFlag`s that batches have set, which are known without reading the device.
        next_cluster_id: The next sample's cluster if no ids are given, or 0 before the first batch.
    """

    next_cluster_id = 0
    _cached_scratch: "Accumulator | None" = None

    def __init__(self, planner: Planner, totals: Tensor | None = None) -> None:
        self.planner = planner
        if totals is None:
            self.buffer = xp.zeros(planner.buffer_spec.element_count, planner.buffer_device)
        else:
            self.buffer = xp.to_backend_array(totals)
        self.totals = xp.as_tensor(self.buffer)
        self.stores: dict[str, Store] = {}
        for key in planner.stored_statistics:
            self.stores[key] = Store(planner.store_device)
        self.flags: frozenset[BatchFlag] = frozenset()

    @classmethod
    def create_outside_inference_mode(cls, planner: Planner) -> "Accumulator":
        """Return an empty accumulator that stays writable after inference mode has ended."""
        if not torch.is_inference_mode_enabled():
            return cls(planner)
        with torch.inference_mode(False):
            return cls(planner)

    def get_scratch_accumulator(self) -> "Accumulator":
        """Return a zeroed accumulator for one batch.

        On the CPU the next call may reuse its buffer, so callers must copy their results.
        """
        scratch = self._cached_scratch
        if scratch is None:
            scratch = Accumulator.create_outside_inference_mode(self.planner)
            is_on_cpu = self.planner.buffer_device is CPU
            if is_on_cpu and not self.stores and len(self.buffer) <= _MAX_CACHED_SCRATCH_ELEMENTS:
                self._cached_scratch = scratch
            return scratch
        scratch.buffer.fill(0)
        scratch.next_cluster_id = 0
        return scratch

    def with_totals(self, totals: Tensor) -> "Accumulator":
        """Return an accumulator with the buffer `totals` and the same stores."""
        result = Accumulator(self.planner, totals)
        result.stores = dict(self.stores)
        return result

    def to_host_if_small(self) -> "Accumulator":
        """Return a host copy of a small device buffer without stores, or else `self`."""
        if self.totals.is_cpu or self.stores or len(self.buffer) > _MAX_HOST_COPY_ELEMENTS:
            return self
        return self.with_totals(self.totals.cpu())

    def with_flags(self) -> "Accumulator":
        """Return a scratch accumulator's data with its flags added to the validation counters."""
        if not self.flags:
            return self
        buffer = self.buffer + 0  # This copies both arrays and tensors.
        for counter, increment in self.flags:
            buffer[counter] += increment
        return self.with_totals(xp.as_tensor(buffer))

    def stage_batch(
        self,
        transaction: Transaction,
        model_inputs: Sequence[BatchInputs],
        destination: "Accumulator",
    ) -> None:
        """Stage the addition of a batch.

        Args:
            transaction: Receives the writes.
            model_inputs: Each model's batch of the same rows.
            destination: This accumulator, or a scratch accumulator. A scratch accumulator keeps the
                batch's flags only in `flags`. `stage_merge` later adds them to the counters.
        """
        planner, inputs, first_cluster_id = self.planner, model_inputs[0], 0
        if planner.task.clustered:
            first_cluster_id = self.next_cluster_id or buckets.get_first_sample_id()
        plan, tensors = planner.plan_update(inputs, first_cluster_id)
        kernel = plan.kernel if len(model_inputs) == 1 else None
        # The first two branches are fast paths for one model: without stored rows, and with rows
        # that a `RowCopier` appends to the only store. The last branch handles every other case.
        if kernel is not None and not self.stores:
            # The last argument is the output for validated labels, which only stores need.
            transaction.stage_launch(kernel, (*tensors, destination.totals, None))
        elif (
            kernel is not None
            and (copier := plan.row_copier) is not None
            and (pending_rows := self._get_pending_rows(copier, destination)) is not None
        ):
            transaction.stage_launch(kernel, (*tensors, destination.totals, copier.labels))
            copier.stage_copy(transaction, tensors, pending_rows)
        else:
            layout = plan.execution_plan.layout
            batches = [BatchContext(plan.execution_plan, tensors)]
            if planner.task.has_group_ids:
                batches[0].group_ids = planner.get_group_ids(inputs, layout)
            for second_inputs in model_inputs[1:]:
                second_plan, second_tensors = planner.plan_update(second_inputs, first_cluster_id)
                batches.append(BatchContext(second_plan.execution_plan, second_tensors))
            if planner.task.skips_rows_for_both_models and layout.sample_count:
                batches = planner.restrict_to_common_rows(batches)
            destination._stage_sums(transaction, kernel, batches)
            self._stage_rows(transaction, batches, destination)
        if first_cluster_id:
            next_cluster_id = first_cluster_id + plan.execution_plan.layout.sample_count
            transaction.append(partial(setattr, destination, "next_cluster_id", next_cluster_id))
        flags = plan.flags
        if inputs.clusters is not None:
            flags |= get_cluster_flags(planner.task, inputs.groups, inputs.clusters)
        if destination is not self:
            destination.flags = flags
        elif flags and not flags <= self.flags:
            self._stage_flags(transaction, flags)

    def stage_merge(self, transaction: Transaction, other: "Accumulator") -> None:
        """Stage `self += other`. Both must have the same device and the same list of statistics."""
        transaction.append(_bind_addition(self.buffer, other.buffer))
        for key, store in self.stores.items():
            transaction += store.stage_append(other.stores[key].tensors)
        if other.next_cluster_id > self.next_cluster_id:
            transaction.append(partial(setattr, self, "next_cluster_id", other.next_cluster_id))
        if not other.flags <= self.flags:
            self._stage_flags(transaction, other.flags)

    def stage_totals(self, transaction: Transaction, keys: Iterable[str], totals: Tensor) -> None:
        """Stage overwriting the counters and the statistics `keys` with a `get_totals` result."""
        parts = self._get_buffer_views(keys)
        sources = totals.detach().to(self.totals.device).split([len(part) for part in parts])
        for part, source in zip(parts, sources, strict=True):
            transaction.append(partial(part.copy_, source))
        transaction.append(partial(setattr, self, "flags", frozenset()))
        if self.planner.task.clustered:
            # `get_totals` has saved the number of assigned cluster ids in this counter.
            sample_count = int(totals[_ASSIGNED_CLUSTER_IDS_INDEX])
            next_cluster_id = buckets.get_first_sample_id() + sample_count if sample_count else 0
            transaction.append(partial(setattr, self, "next_cluster_id", next_cluster_id))
            transaction.append(partial(self.totals[_ASSIGNED_CLUSTER_IDS_INDEX].zero_))

    def stage_store(
        self, transaction: Transaction, keys: Iterable[str], rows: Iterable[Tensor]
    ) -> None:
        """Stage replacing a store's tensors by `rows`. At most one of `keys` may have a store."""
        for key in self.stores.keys() & keys:
            store = Store(self.planner.store_device, rows)
            transaction.append(partial(self.stores.update, {key: store}))

    def get_totals(self, keys: Iterable[str]) -> Tensor:
        """Return the buffer that an accumulator of only the statistics `keys` would have."""
        # Save the sample count, so that a resumed state continues the sequence of cluster ids.
        if self.next_cluster_id:
            totals = torch.cat(self._get_buffer_views(keys))
            totals[_ASSIGNED_CLUSTER_IDS_INDEX] = (
                self.next_cluster_id - buckets.get_first_sample_id()
            )
            return totals
        if list(keys) == list(self.planner.statistics):
            # Do not return `self.totals`. `torch.multiprocessing` moves the storage of a tensor
            # that it sends to shared memory, after which `totals` would no longer alias `buffer`.
            return xp.as_tensor(self.buffer)
        return torch.cat(self._get_buffer_views(keys))

    def get_rows(self, keys: Iterable[str]) -> list[Tensor]:
        """Return the stored tensors of the statistics `keys`."""
        return [tensor for key in keys if key in self.stores for tensor in self.stores[key].tensors]

    def get_pooled_buffer(self) -> Array:
        """Return the buffer, summed over the cluster buckets if it has any."""
        planner = self.planner
        return planner.pool_buckets(self.buffer) if planner.task.clustered else self.buffer

    def copy_from(self, source: "Accumulator") -> None:
        """Copy the data of the statistics that both accumulators have."""
        keys = [key for key in self.planner.statistics if key in source.planner.statistics]
        transaction = Transaction()
        self.stage_totals(transaction, keys, source.get_totals(keys))
        for key in keys:
            self.stage_store(transaction, [key], source.get_rows([key]))
        transaction.commit()
        self.planner.class_dim = self.planner.class_dim or source.planner.class_dim

    def _get_buffer_views(self, keys: Iterable[str]) -> list[Tensor]:
        """Return views of the validation counters and of each statistic in `keys`."""
        spans = [COUNTERS, *(self.planner.spans[key] for key in keys)]
        return [self.totals[span] for span in spans]

    def _get_pending_rows(
        self, copier: RowCopier, destination: "Accumulator"
    ) -> PendingRows | None:
        """Return the rows of `destination` to append to, or None if `_stage_rows` is needed."""
        (key,) = self.stores
        # A scratch accumulator is later merged into this one. Unless this one is empty, its store
        # must first be compacted and checked against the free memory, which `_stage_rows` does.
        if destination is not self and self.stores[key].nbytes:
            return None
        return destination.stores[key].get_pending_rows(copier)

    def _stage_sums(
        self, transaction: Transaction, kernel: Kernel | None, batches: Sequence[BatchContext]
    ) -> None:
        """Stage adding each model's batch to the buffer.

        If `kernel` is None, the sums are computed now in a temporary buffer, and only the addition
        of that buffer is staged.
        """
        if kernel is not None:
            transaction.stage_launch(kernel, (*batches[0].tensors, self.totals, batches[0].labels))
            return
        sums, *sums_of_other_models = (batch.execute() for batch in batches)
        for other_sums in sums_of_other_models:
            # Both models see the same rows, which must be counted once. The counters before
            # `CHECKSUM` take the maximum, to report invalid values of either model. The checksum
            # must cover both models' predictions, so it is a sum. The later counters describe how
            # much one model's predictions vary, and keep the first model's counts.
            checksum_index = ValidationCounter.CHECKSUM.value
            sums[:checksum_index].clamp_(min=other_sums[:checksum_index])
            sums[checksum_index] += other_sums[checksum_index]
            sums[NUM_COUNTERS:] += other_sums[NUM_COUNTERS:]
        for key, statistic in self.planner.eager_statistics.items():
            partitions = (
                [batches] if statistic.reads_both_models else self._partition_batches(batches)
            )
            for statistic_batches in partitions:
                statistic.add(statistic_batches, sums[self.planner.spans[key]])
        transaction.append(_bind_addition(self.buffer, xp.to_backend_array(sums)))

    def _stage_rows(
        self, transaction: Transaction, batches: Sequence[BatchContext], destination: "Accumulator"
    ) -> None:
        """Stage appending the rows of each model's batch to the stores of `destination`."""
        if (
            self.stores
            and self.planner.buffer_device is not CPU
            and self.totals.is_cuda
            and torch.cuda.is_current_stream_capturing()
        ):
            raise RuntimeError(
                "A metric that stores its rows cannot be captured in a CUDA graph. Update it "
                "outside the graph or, for a ranking metric, bound its memory with `thresholds`."
            )
        for key, statistic in self.planner.stored_statistics.items():
            rows: list[Tensor] = []
            for statistic_batches in self._partition_batches(batches):
                rows += statistic.extract_tensors(statistic_batches, self.stores[key])
            transaction += destination.stores[key].stage_append(rows)

    def _partition_batches(
        self, batches: Sequence[BatchContext]
    ) -> Sequence[Sequence[BatchContext]]:
        """Split `batches` into one list per call of a statistic's `add` or `extract_tensors`."""
        return [[batch] for batch in batches] if self.planner.task.per_model else [batches]

    def _stage_flags(self, transaction: Transaction, flags: frozenset[BatchFlag]) -> None:
        """Stage setting `flags`. Only a flag that is not yet set increments its counter."""
        for counter, increment in flags - self.flags:
            transaction.append(_bind_addition(self.buffer[counter : counter + 1], increment))
        transaction.append(partial(setattr, self, "flags", self.flags | flags))


def _bind_addition(destination: Array, addend: Array) -> StagedWrite:
    """Return a write that performs `destination += addend` without running Python code."""
    if isinstance(destination, np.ndarray):
        return partial(np.add, destination, addend, destination)
    return partial(Tensor.add_, destination, addend)

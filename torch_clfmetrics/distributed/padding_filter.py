"""Find the rows of each update that are sampler padding, or record that they cannot be found.

`update` never communicates, so a rank records each result as a `PaddingFlag`, and all ranks
raise at the next sync.

*Padding* is the duplicate samples that a sampler adds so that all ranks get the same number of
samples, and a *real* sample is one that is not padding. A *pass* is one iteration over a data
loader, and a *step* processes one batch of it. A *hook* is a method that Lightning calls with a
step's outputs. A *derived* target is computed from a tensor of the batch, as in `labels > 0`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from torch_clfmetrics.arrays import CPU
from torch_clfmetrics.batch import convert_argument
from torch_clfmetrics.distributed import row_matching as matching
from torch_clfmetrics.distributed.collation import keeps_sample_order
from torch_clfmetrics.distributed.loader_batches import CURRENT_BATCHES, LoaderBatch
from torch_clfmetrics.distributed.sampler_padding import (
    DispatchedShard,
    LoaderShard,
    StepSamples,
    UnpaddedShard,
    describe_shard,
)

# The rows of `target` are matched with the batch in this many initial steps of a pass, and in the
# padded step. The initial checks end early if `target` is an ordered view of a batch tensor.
_MAX_CHECKED_STEPS = 8
_NO_ROWS = range(0)
# For each loader, the batch index and the row count of the latest `compute_padding_mask`.
_MASKED_STEPS: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


class PaddingFlag(IntFlag):
    """Flags for the results of a rank's padding checks. `_ERROR_CAUSES` lists the errors."""

    UNKNOWN_POSITION = auto()
    """The step or the sample that is padding could not be determined."""
    UNKNOWN_ORDER = auto()
    """`collate_fn` could not be shown to keep the samples in the sampler's order."""
    UNMATCHED_ROWS = auto()
    """The rows of `target` could not be matched with the batch's samples."""
    AMBIGUOUS_ROWS = auto()
    """`target` was either derived from a batch tensor, or reordered."""
    DERIVED_TARGET = auto()
    """`target` had one row per sample, and was not a permutation of a batch tensor."""
    MAYBE_REORDERED_LABELS = auto()
    """`target` could be computed from the labels in a batch tensor only after reordering them."""
    NOT_FROM_LABELS = auto()
    """`target` was not a monotonic function of a batch tensor's labels in any order."""
    GATHERED_ROWS = auto()
    """`target` had the rows of all ranks, as after an all-gather in the step.

    This is an error unless the ranks' checksums are equal, which confirms the gather.
    """
    INTERLEAVED_SAMPLES = auto()
    """The loader assigned samples round-robin, in the data set's order."""
    NON_INTERLEAVED_SAMPLES = auto()
    """Some rows did not come from a single, round-robin pass in the data set's order."""


# Each cause completes the message of `raise_on_unidentified_padding`, so "its position" is the
# padding's. `dataloader_iter` is the argument of a Lightning step that fetches its batches itself.
_ERROR_CAUSES = {
    PaddingFlag.UNKNOWN_POSITION: (
        "its position is unknown, as with a random batch sampler, an `IterableDataset` without a "
        "length, a `dataloader_iter` or a prefetcher"
    ),
    PaddingFlag.UNKNOWN_ORDER: (
        "`collate_fn` does not keep one row per sample in the sampler's order"
    ),
    PaddingFlag.UNMATCHED_ROWS
    | PaddingFlag.AMBIGUOUS_ROWS
    | PaddingFlag.GATHERED_ROWS
    | PaddingFlag.MAYBE_REORDERED_LABELS: (
        "the rows of `target` are not those of the batch's samples in their order"
    ),
}


class UnidentifiedPaddingError(ValueError):
    """A rank could not tell which of its rows are sampler padding."""


def raise_on_unidentified_padding(flags_by_rank: Iterable[int], has_equal_rows: bool) -> None:
    """Raise if a rank could not identify the padding. All ranks must call it.

    Args:
        flags_by_rank: Each rank's `PaddingFlag`.
        has_equal_rows: Whether all ranks have counted the same rows, as after a gather.
    """
    flags = PaddingFlag(0)
    for rank_flags in flags_by_rank:
        flags |= rank_flags
    # All steps run the same code, so one step that rules out a reordering does so for all of them.
    if PaddingFlag.DERIVED_TARGET in flags:
        flags &= ~PaddingFlag.AMBIGUOUS_ROWS
    if PaddingFlag.NOT_FROM_LABELS in flags:
        flags &= ~PaddingFlag.MAYBE_REORDERED_LABELS
    if has_equal_rows:
        flags &= ~PaddingFlag.GATHERED_ROWS
    for flag, cause in _ERROR_CAUSES.items():
        if flags & flag:
            raise UnidentifiedPaddingError(
                "The data loader pads its shards with duplicate samples, and this padding cannot "
                f"be excluded from the metric, because {cause}. Wrap the data loader in "
                "`torch_clfmetrics.drop_sampler_padding(loader)`. If a prefetcher wraps that "
                "loader, iterate over `each_row_once(prefetcher)`."
            )


@dataclass
class _LoaderPass:
    """The state that a `PaddingFilter` keeps for the current pass of one loader."""

    get_loader: Callable[[], Any]
    """A weak reference to the data loader."""
    shard: LoaderShard
    first_batch_idx: int
    """The batch index of the first update in this pass."""
    last_batch_idx: int
    """The batch index of the latest update. A lower index starts a new pass."""
    remaining_check_count: int
    """The number of further steps to check even if they have no padding."""
    has_gathered_rows: bool = False
    """Whether an earlier `target` held the samples of all ranks."""
    has_unrelated_rows: bool = False
    """Whether the metric's rows come from another source than this loader's batches.

    It is set once a hook passes tensors that are not the step's, with another number of rows.
    """


class PaddingFilter:
    """Identifies sampler padding in the updates between two resets.

    Attributes:
        flags: The results of its checks.
        shard_index: The shard whose rows the steps passed, or None if that is unknown.
    """

    def __init__(self) -> None:
        self.flags = PaddingFlag(0)
        self.shard_index: int | None = None
        self._passes: dict[int, _LoaderPass] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit `_passes`, whose weak references cannot be pickled."""
        return vars(self) | {"_passes": {}}

    def merge(self, other: "PaddingFilter") -> None:
        """Add the results of `other`, which has checked other updates of the same metric."""
        self.flags |= other.flags
        if other.shard_index is not None:
            self.shard_index = other.shard_index

    def find_padding_rows(self, batches: Sequence[LoaderBatch], preds: Any, target: Any) -> range:
        """Return the padding rows of an update, as indices on the first axis of `target`.

        `batches` holds the current batch of each data loader. If the padding cannot be identified,
        a `PaddingFlag` is recorded and the result is empty.
        """
        passes, needs_check = [], False
        for batch in batches:
            loader_pass, batch_idx = self._passes.get(id(batch.loader)), batch.batch_idx or 0
            if (
                loader_pass is None
                or batch_idx < loader_pass.last_batch_idx
                or loader_pass.get_loader() is not batch.loader
            ):
                loader_pass = self._start_pass(batch, target)
            loader_pass.last_batch_idx = batch_idx
            passes.append(loader_pass)
            if loader_pass.remaining_check_count or loader_pass.shard.is_padded(batch_idx):
                needs_check = True
        if not needs_check:
            return _NO_ROWS
        target = _to_tensor(target)
        if not target.ndim or not target.numel():
            return _NO_ROWS
        batch_pass_pairs = list(zip(batches, passes, strict=True))
        if len(batch_pass_pairs) > 1:
            # Keep the loaders whose batch contains `target`, if there are any.
            batch_pass_pairs = [
                (batch, loader_pass)
                for batch, loader_pass in batch_pass_pairs
                if matching.contains_values(list(matching.iterate_tensors(batch.batch)), target)
            ] or batch_pass_pairs
        padding_ranges = {self._check_step(*pair, preds, target) for pair in batch_pass_pairs}
        return (
            padding_ranges.pop()
            if len(padding_ranges) == 1
            else self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        )

    def update_without_padding(
        self,
        update: Callable[..., None],
        arguments: Mapping[str, Any],
        batches: Sequence[LoaderBatch],
    ) -> None:
        """Call `update(**arguments)` without the rows that are sampler padding in `batches`."""
        target = arguments["target"]
        if padding_rows := self.find_padding_rows(batches, arguments.get("preds"), target):
            if len(padding_rows) == len(target):
                return
            arguments = {
                name: matching.drop_rows(value, len(target), padding_rows)
                for name, value in arguments.items()
            }
        context = copy_context()
        context.run(CURRENT_BATCHES.set, ())  # The metric must not remove padding a second time.
        context.run(update, **arguments)

    def _start_pass(self, batch: LoaderBatch, target: Any) -> _LoaderPass:
        """Register and return a new pass of `batch.loader`, and record its sample order."""
        shard, batch_idx = describe_shard(batch.loader), batch.batch_idx or 0
        check_count = _MAX_CHECKED_STEPS if shard.has_padding else 0
        if batch.batch_idx is None:
            check_count = 0
            if shard.has_padding or (
                isinstance(shard, UnpaddedShard) and shard.is_padded(len(batch.loader) - 1)
            ):
                self._record_flag(PaddingFlag.UNKNOWN_POSITION)
        is_batch_view = isinstance(target, Tensor) and any(
            matching.shares_storage(target, tensor)
            for tensor in matching.iterate_tensors(batch.batch)
        )
        if is_batch_view:
            self.shard_index = shard.shard_index
        is_interleaved = shard.is_interleaved and not self._passes and batch_idx == 0
        self._record_flag(
            PaddingFlag.INTERLEAVED_SAMPLES
            if is_interleaved
            else PaddingFlag.NON_INTERLEAVED_SAMPLES
        )
        # A list of batches has no padding, and cannot be referenced weakly.
        get_loader = ref(batch.loader) if hasattr(batch.loader, "__weakref__") else lambda: None
        loader_pass = _LoaderPass(get_loader, shard, batch_idx, batch_idx, check_count)
        self._passes[id(batch.loader)] = loader_pass
        return loader_pass

    def _check_step(
        self, batch: LoaderBatch, loader_pass: _LoaderPass, preds: Any, target: Tensor
    ) -> range:
        """Return the padding rows of `target`, assuming that it comes from `batch`.

        If they cannot be identified, a `PaddingFlag` is recorded and the result is empty.
        """
        shard, batch_idx = loader_pass.shard, batch.batch_idx
        if batch_idx is None or not (
            loader_pass.remaining_check_count or shard.is_padded(batch_idx)
        ):
            return _NO_ROWS
        is_first_check = loader_pass.remaining_check_count == _MAX_CHECKED_STEPS
        loader_pass.remaining_check_count = max(0, loader_pass.remaining_check_count - 1)
        tensors = list(matching.iterate_tensors(batch.batch))
        if isinstance(shard, UnpaddedShard):
            # `drop_sampler_padding` added this step, so all of its rows are padding. If a hook
            # passes several rows that are unrelated to the step, those rows are kept.
            sample_tensors = _select_sample_tensors(tensors, 1)
            is_in_hook = batch.step_outputs is not None
            if (
                is_in_hook
                and len(target) > 1
                and not _uses_step_values(batch, sample_tensors, preds, target)
            ):
                return _NO_ROWS
            # A prefetcher fetches batch 1 before it yields batch 0. So if the loader was at
            # batch 0 in the first update, there is no prefetcher, and `batch` is this step's batch.
            is_current_batch = not batch.may_be_prefetched or loader_pass.first_batch_idx == 0
            if is_current_batch or any(
                matching.shares_storage(target, tensor) for tensor in tensors
            ):
                return range(len(target))
            return self._record_flag(PaddingFlag.UNKNOWN_POSITION)
        if not shard.is_identifiable:
            return self._record_flag(PaddingFlag.UNKNOWN_POSITION)
        if (step_samples := shard.get_step(batch_idx)) is None:
            return _NO_ROWS
        if not shard.is_batched:
            tensors = [tensor[None] for tensor in tensors]
        sample_tensors = _select_sample_tensors(tensors, step_samples.sample_count)
        if batch.step_outputs is not None and not _uses_step_values(
            batch, sample_tensors, preds, target
        ):
            loader_pass.has_unrelated_rows |= len(target) != step_samples.sample_count
            if loader_pass.has_unrelated_rows or not step_samples.padding:
                return _NO_ROWS
            return self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        needs_order_check = is_first_check or bool(step_samples.padding)
        # Accelerate pads a dispatched batch after collating it, so any `collate_fn` is safe there.
        if needs_order_check and shard.is_batched and not isinstance(shard, DispatchedShard):
            keeps_order = step_samples.sample_count == 1 or keeps_sample_order(
                batch.loader, step_samples.sample_count, lambda: shard.get_indices(batch_idx)
            )
            if not keeps_order:
                loader_pass.remaining_check_count = 0
                return self._record_flag(PaddingFlag.UNKNOWN_ORDER)
        return self._match_rows(batch, loader_pass, step_samples, sample_tensors, preds, target)

    def _match_rows(
        self,
        batch: LoaderBatch,
        loader_pass: _LoaderPass,
        step_samples: StepSamples,
        tensors: Sequence[Tensor],
        preds: Any,
        target: Tensor,
    ) -> range:
        """Match the rows of `target` with the batch's samples, by the first rule that applies.

        Args:
            batch: The step's batch.
            loader_pass: The pass that produced `batch`.
            step_samples: The number of samples in `batch`, and which of them are padding.
            tensors: The tensors of `batch` whose first axis runs over its samples.
            preds: The argument of `update`.
            target: The argument of `update`.

        Returns:
            The padding rows, as indices on the first axis of `target`.
        """
        sample_count, padding = step_samples.sample_count, step_samples.padding
        if any(matching.is_ordered_view(target, tensor) for tensor in tensors):
            loader_pass.remaining_check_count = 0
            return _convert_to_row_range(padding, len(target) // sample_count)
        may_be_gathered = (
            loader_pass.has_gathered_rows or step_samples.gathered_count > sample_count
        )
        if may_be_gathered and matching.holds_gathered_samples(target, tensors, step_samples):
            loader_pass.has_gathered_rows = True
            return self._record_flag(PaddingFlag.GATHERED_ROWS)
        if loader_pass.has_gathered_rows:
            return self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        masked_batch_idx, masked_row_count = _MASKED_STEPS.get(batch.loader, (None, 0))
        has_requested_mask = masked_batch_idx == batch.batch_idx
        # If `preds` is a permutation of a batch tensor, the step has reordered its samples.
        if type(preds) is Tensor and matching.find_permuted_tensors(preds.detach(), tensors):
            return self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        if (offsets := matching.match_row_offsets(target, tensors)) is not None:
            return range(offsets[padding.start], offsets[padding.stop])
        if padding and matching.equals_real_samples(target, tensors, padding, has_requested_mask):
            return _NO_ROWS  # The step has already removed the padding.
        if has_requested_mask and masked_row_count == len(target):
            return _convert_to_row_range(padding, len(target) // sample_count)
        is_unordered_view = any(matching.shares_storage(target, tensor) for tensor in tensors)
        if len(target) != sample_count or is_unordered_view:
            has_rows_on_axis_1 = any(tensor.shape[1:2] == (len(target),) for tensor in tensors)
            if has_rows_on_axis_1 and not loader_pass.shard.is_batched:
                # The batch is one sample, so all rows of `target` belong to it.
                return _convert_to_row_range(padding, len(target))
            return self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        permuted_tensors = matching.find_permuted_tensors(target, tensors)
        if not all(matching.is_elementwise_function(target, tensor) for tensor in permuted_tensors):
            return self._record_flag(PaddingFlag.UNMATCHED_ROWS)
        # A derived target can look reordered: `1 - labels` is a permutation of balanced labels. The
        # ambiguity is an error unless another step records `DERIVED_TARGET`.
        is_ambiguous = bool(permuted_tensors) or matching.is_stacked_gather(target, tensors)
        self._record_flag(
            PaddingFlag.AMBIGUOUS_ROWS if is_ambiguous else PaddingFlag.DERIVED_TARGET
        )
        self._record_flag(_classify_derived_target(target, tensors))
        return padding

    def _record_flag(self, flag: PaddingFlag) -> range:
        """Record `flag`, and return an empty range, as no row is dropped without a match."""
        self.flags |= flag
        return _NO_ROWS


def compute_padding_mask(batches: Sequence[LoaderBatch], target: Any) -> Tensor:
    """Return a CPU mask of the padding rows of `target`.

    The caller guarantees that the rows of `target` are in the order of the batch's samples. If the
    batch's index is unknown, the mask is all False.

    Raises:
        ValueError: If the row count is not a multiple of the sample count, and the values of
            `target` do not show where each sample's rows start.
    """
    target_tensor, row_count = _to_tensor(target), len(target)
    batch_tensor_pairs = [(batch, list(matching.iterate_tensors(batch.batch))) for batch in batches]
    if len(batch_tensor_pairs) > 1:
        # Keep the loaders whose batch contains `target`, if there are any. Only the first is used.
        batch_tensor_pairs = [
            (batch, tensors)
            for batch, tensors in batch_tensor_pairs
            if matching.contains_values(tensors, target_tensor)
        ] or batch_tensor_pairs
    mask = torch.zeros(row_count, dtype=torch.bool, device="cpu")
    for (loader, _, batch_idx, *_), tensors in batch_tensor_pairs[:1]:
        shard = describe_shard(loader)
        if batch_idx is None:
            continue
        if shard.has_padding:
            _MASKED_STEPS[loader] = (batch_idx, row_count)
        if not shard.is_padded(batch_idx):
            continue
        # If the step's samples are unknown, the whole batch counts as one sample of padding.
        step_samples = shard.get_step(batch_idx) or StepSamples(sample_count=1, padding=range(1))
        sample_tensors = _select_sample_tensors(tensors, step_samples.sample_count)
        if row_count and (offsets := matching.match_row_offsets(target_tensor, sample_tensors)):
            mask[offsets[step_samples.padding.start] : offsets[step_samples.padding.stop]] = True
        elif row_count % step_samples.sample_count == 0:
            rows = _convert_to_row_range(
                step_samples.padding, row_count // step_samples.sample_count
            )
            mask[rows.start : rows.stop] = True
        else:
            raise ValueError(
                "`target` must have the same number of rows for each of "
                f"{step_samples.sample_count} samples, but has {row_count}. Wrap the data loader "
                "in `torch_clfmetrics.drop_sampler_padding(loader)`."
            )
    return mask


def _select_sample_tensors(tensors: Sequence[Tensor], sample_count: int) -> list[Tensor]:
    """Return the `tensors` whose first axis has the length `sample_count`."""
    return [tensor for tensor in tensors if tensor.shape[:1] == (sample_count,)]


def _classify_derived_target(target: Tensor, tensors: Sequence[Tensor]) -> PaddingFlag:
    """Look for evidence that `target` was computed from reordered labels, as in `y[order] > 0`.

    The candidate labels are the `tensors` with as many elements as `target`, some of them equal.

    Returns:
        No flag if there is no candidate, or if `target` is an elementwise function of one.
        Otherwise `MAYBE_REORDERED_LABELS` or `NOT_FROM_LABELS`.
    """
    candidates = [
        tensor for tensor in tensors if tensor.numel() == target.numel() > tensor.unique().numel()
    ]
    if not candidates or any(
        matching.is_elementwise_function(target, tensor) for tensor in candidates
    ):
        return PaddingFlag(0)
    if any(matching.is_monotonic_after_reordering(target, tensor) for tensor in candidates):
        return PaddingFlag.MAYBE_REORDERED_LABELS
    return PaddingFlag.NOT_FROM_LABELS


def _uses_step_values(
    batch: LoaderBatch, sample_tensors: Sequence[Tensor], preds: Any, target: Tensor
) -> bool:
    """Return whether an update in a hook passes values of the batch or of the step's outputs."""
    step_tensors = list(matching.iterate_tensors([batch.batch, batch.step_outputs]))
    arguments = [value.detach() for value in (preds, target) if type(value) is Tensor]
    return any(matching.contains_values(step_tensors, value) for value in arguments) or (
        matching.match_row_offsets(target, sample_tensors) is not None
    )


def _convert_to_row_range(samples: range, rows_per_sample: int) -> range:
    """Convert a range of samples to the range of their rows."""
    return range(samples.start * rows_per_sample, samples.stop * rows_per_sample)


def _to_tensor(target: Any) -> Tensor:
    return target.detach() if torch.is_tensor(target) else convert_argument("target", target, CPU)

"""The compile-time constants of the update kernel. Row and group counts are run-time arguments.

A *program* is Triton's name for a thread block, and a *tile* is the rows that it loads at once.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from triton import cdiv

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout, Operand
from torch_clfmetrics.kernels.cuda.accumulators import (
    AccumulatorConfig,
    configure_accumulator,
    configure_counters,
    supports_accumulator,
)
from torch_clfmetrics.kernels.cuda.scan import ScanState
from torch_clfmetrics.kernels.cuda.tiling import Tiling
from torch_clfmetrics.kernels.spec import (
    BufferSpec,
    StatisticType,
    get_compute_dtype,
    get_label_dtype,
)


@dataclass(frozen=True)
class InputConfig:
    """The dtype of one input tensor, and which of its strides is 1."""

    dtype: Any
    has_contiguous_rows: bool
    """Whether the position stride is 1. It is false if `has_contiguous_columns` is true."""
    has_contiguous_columns: bool
    """Whether a row has several columns, with a stride of 1."""

    @classmethod
    def from_operand(cls, operand: Operand) -> "InputConfig":
        has_contiguous_columns = operand.column_stride == 1 and operand.width > 1
        has_contiguous_rows = operand.position_stride == 1 and not has_contiguous_columns
        return cls(to_triton_dtype(operand.dtype), has_contiguous_rows, has_contiguous_columns)


@dataclass(frozen=True)
class KernelConfig:
    """The kernel's only `constexpr` argument. Its `repr` is part of Triton's cache key."""

    task: Task
    """The task without `class_dim` and `num_groups`, so that those cause no recompilation."""
    tiling: Tiling
    inputs: tuple[InputConfig | None, ...]
    """One each for `preds`, `target`, `weights` and `groups`, or None for an absent tensor."""
    has_dense_target: bool
    """Whether a multiclass target has one value per class."""
    compute_dtype: Any
    """The Triton dtype in which probabilities and losses are computed."""
    label_dtype: Any
    """The Triton dtype in which validated targets are stored."""
    accumulators: tuple[AccumulatorConfig, ...]
    """The validation counters, followed by the buffer's accumulators at `accumulator_indices`."""
    accumulator_indices: tuple[int, ...]
    """The index in `BufferSpec.specs` of each of `accumulators[1:]`."""
    label_output: AccumulatorConfig | None
    """The `LABELS` accumulator, which selects the validated targets to store, or None."""

    @classmethod
    def build(cls, buffer_spec: BufferSpec, layout: BatchLayout, warp_size: int) -> "KernelConfig":
        tiling = Tiling.choose(buffer_spec.task, layout, warp_size)
        config = cls._build_for_tiling(buffer_spec, layout, tiling)
        is_contended = any(accumulator.is_contended for accumulator in config.accumulators)
        if (
            is_contended
            and buffer_spec.task.is_multiclass
            and tiling.row_count == tiling.thread_count
        ):
            # `reductions._aggregate_in_warps` compares the rows within each thread, so a thread
            # needs at least two rows. Binary and multilabel tilings already have more.
            return cls._build_for_tiling(buffer_spec, layout, tiling.double_rows())
        return config

    @classmethod
    def _build_for_tiling(
        cls, buffer_spec: BufferSpec, layout: BatchLayout, tiling: Tiling
    ) -> "KernelConfig":
        task = buffer_spec.task
        operands = (layout.preds, layout.target, layout.weights, layout.groups)
        supported_configs = {
            index: configure_accumulator(spec, task, layout, tiling)
            for index, spec in enumerate(buffer_spec.specs)
            if supports_accumulator(task, spec, layout)
        }
        # `LABELS` has no reductions. It becomes `label_output` instead of an accumulator.
        configs_with_reductions = {
            index: config for index, config in supported_configs.items() if config.reductions
        }
        return cls(
            task=replace(task, class_dim=None, num_groups=None),
            tiling=tiling,
            inputs=tuple(operand and InputConfig.from_operand(operand) for operand in operands),
            has_dense_target=layout.target.width > task.targets_per_row,
            compute_dtype=to_triton_dtype(get_compute_dtype(layout.preds.dtype)),
            label_dtype=to_triton_dtype(get_label_dtype(task)),
            accumulators=(
                configure_counters(buffer_spec, layout, tiling),
                *configs_with_reductions.values(),
            ),
            accumulator_indices=tuple(configs_with_reductions),
            label_output=next(
                (config for config in supported_configs.values() if config.statistic == "LABELS"),
                None,
            ),
        )

    @property
    def label_block_count(self) -> int:
        """The number of tiles that cover the labels of one row."""
        return int(cdiv(self.task.targets_per_row, self.tiling.column_count))

    @property
    def statistic_types(self) -> list[StatisticType]:
        """The types of all accumulators except the validation counters."""
        return [StatisticType[accumulator.statistic] for accumulator in self.accumulators[1:]]

    @property
    def has_bins(self) -> bool:
        return any(statistic.is_binned for statistic in self.statistic_types)

    @property
    def has_top_k(self) -> bool:
        """Whether any accumulator has a `top_k` above 1, and so needs the true class's rank."""
        return any(accumulator.top_k > 1 for accumulator in self.accumulators)

    @property
    def used_scan_fields(self) -> tuple[bool, ...]:
        """For each field of `ScanState`, whether the programs that split a row exchange it.

        Programs *split* a long multiclass row by each scanning a range of its classes.
        """
        needs_losses = any(statistic.reads_losses for statistic in self.statistic_types)
        is_used = ScanState(
            maximum=True,
            argmax=True,
            score_sum=needs_losses or self.has_bins or not self.task.from_logits,
            square_sum=needs_losses,
            minimum=not self.task.from_logits,
            outranking_count=self.has_top_k,
        )
        return tuple(is_used)

    @property
    def partial_scan_word_count(self) -> int:
        """The 8-byte words of workspace for one program's `ScanState` of a tile."""
        return len(ScanState._fields) * self.tiling.rows


def to_triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch."))

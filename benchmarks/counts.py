"""Operation counts of the compiled GPU kernels, measured on the test suite's emulator.

They are not times. Instruction counts are PTX instructions summed over threads, and each torch
operation counts as one launch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import torch_clfmetrics as cm
from benchmarks import report
from benchmarks.settings import Settings
from benchmarks.six_metrics import METRIC_CLASSES as SIX_METRICS
from benchmarks.trials import Batch
from benchmarks.workloads import Workload
from tests import emulator

COLUMNS = ("Case", "Quantity", "Count", "Target", "Met")
MULTIPROCESSOR_COUNT = 132  # As on an H100.
MAX_REGISTERS = 96
"""The target for the number of registers per thread."""
BACKGROUND_FRACTION = 0.7
"""The fraction of an image's pixels whose target is set to class 0."""
POSITIVE_FRACTION = 0.05
"""The fraction of binary or multilabel targets that are 1."""
CONFIDENT_LOGIT = 10
"""The offset by which a random logit is shifted toward its target."""
IMAGE_WORKLOAD = Workload("multiclass", (1, 19, 128, 128))
ROW_WORKLOAD = Workload("multiclass", (256, 1000))
LARGE_ROW_WORKLOAD = Workload("multiclass", (4096, 1000))


@dataclass(frozen=True)
class Count:
    """One measured quantity and the bound that it must satisfy."""

    quantity: str
    value: float
    relation: str
    """How `value` must compare with `target`: "under", "at most" or "at least"."""
    target: float

    @property
    def is_target_met(self) -> bool:
        outcomes = {
            "under": self.value < self.target,
            "at most": self.value <= self.target,
            "at least": self.value >= self.target,
        }
        return outcomes[self.relation]


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], list[Count]]]]:
    """Yield the name of each case, and the function that measures it."""

    def build_case(
        name: str,
        count_function: Callable,
        metric_classes: Sequence[type],
        workload: Workload,
        **options: Any,
    ):
        """Return a case that calls `count_function` on a `_Scenario` with the fields `options`."""
        return f"{name}: {workload}", partial(
            count_function, _Scenario(metric_classes, workload, settings, **options)
        )

    binary_workload = Workload("binary", (2**16,))
    many_class_image_workload = Workload("multiclass", (1, 150, 64, 128))
    yield build_case(
        "calibration",
        partial(_count_instructions_per_score, max_float64_operations=30, max_shuffles=9),
        [cm.CalibrationError],
        binary_workload,
    )
    yield build_case(
        "weighted IoU",
        partial(_count_instructions_per_score, max_float64_operations=2, max_shuffles=2),
        [cm.JaccardIndex],
        IMAGE_WORKLOAD,
        weighted=True,
    )
    yield build_case(
        "confusion", _count_atomic_contention, [cm.ConfusionMatrix], many_class_image_workload
    )
    yield build_case(
        "weighted confusion",
        _count_atomic_contention,
        [cm.ConfusionMatrix],
        IMAGE_WORKLOAD,
        weighted=True,
    )
    yield build_case(
        "short spatial axis",
        _count_instructions_relative_to_rows,
        SIX_METRICS,
        Workload("multiclass", (2048, 10, 8)),
    )
    # 128,256 is the vocabulary size of Llama 3.
    for workload in (ROW_WORKLOAD, Workload("multiclass", (16, 128_256))):
        yield build_case("blocks", _count_blocks, SIX_METRICS, workload)
    yield build_case(
        "forward", partial(_count_forward_launches, max_launches=4), SIX_METRICS, ROW_WORKLOAD
    )
    yield build_case(
        "forward with exact AUROC",
        partial(_count_forward_launches, max_launches=None),
        [*SIX_METRICS, cm.AUROC],
        ROW_WORKLOAD,
    )
    yield build_case(
        "soft targets",
        _count_update_launches,
        [cm.CrossEntropy],
        LARGE_ROW_WORKLOAD,
        label_smoothing=0.1,
    )
    yield build_case(
        "one-hot targets",
        _count_update_launches,
        SIX_METRICS,
        LARGE_ROW_WORKLOAD,
        label_smoothing=0.0,
    )
    yield build_case("hinge", _count_update_launches, [cm.HingeLoss], LARGE_ROW_WORKLOAD)
    for workload in (Workload("multilabel", (4096, 80)), Workload("multiclass", (64, 10, 512))):
        yield build_case("exact match", _count_update_launches, [cm.ExactMatch], workload)
    build_deterministic_case = partial(
        build_case,
        count_function=_count_update_launches,
        workload=LARGE_ROW_WORKLOAD,
        deterministic=True,
    )
    yield build_deterministic_case(
        "deterministic, weighted", metric_classes=SIX_METRICS, weighted=True
    )
    yield build_deterministic_case(
        "deterministic calibration", metric_classes=[*SIX_METRICS, cm.CalibrationError]
    )


def format_table_header() -> str:
    return report.format_table_header(COLUMNS)


def format_table_row(name: str, counts: list[Count]) -> str:
    def format_cells(count: Count) -> tuple[str, ...]:
        target = f"{count.relation} {count.target:g}"
        return (
            name,
            count.quantity,
            report.format_number(count.value),
            target,
            report.MET_LABELS[count.is_target_met],
        )

    return "\n".join(report.format_markdown_row(format_cells(count)) for count in counts)


@dataclass(frozen=True)
class _Scenario:
    """The metrics and the input of one case."""

    metric_classes: Sequence[type]
    workload: Workload
    settings: Settings
    weighted: bool = False
    label_smoothing: float | None = None
    """If set, targets are one-hot with this label smoothing."""
    deterministic: bool = False
    """Whether to enable `torch.use_deterministic_algorithms`."""

    def generate_batch(self) -> Batch:
        """Generate (logits, target), followed by the weights if `weighted`.

        The model is confident and images are mostly background, so that many atomic additions
        contend for the same addresses.
        """
        shape, generator = self.workload.shape, torch.Generator().manual_seed(self.settings.seed)
        sample_uniform = partial(torch.rand, generator=generator)
        logits = torch.randn(shape, generator=generator)
        if self.workload.task == "multiclass":
            target = (sample_uniform(logits[:, 0].shape) * shape[1]).long()
            if len(shape) > 3:  # An image: (samples, classes, height, width).
                target *= sample_uniform(target.shape) >= BACKGROUND_FRACTION
            logits.scatter_add_(1, target[:, None], torch.full_like(logits[:, :1], CONFIDENT_LOGIT))
        else:
            target = (sample_uniform(shape) < POSITIVE_FRACTION).long()
            logits = 2 * logits + 2 * CONFIDENT_LOGIT * target - CONFIDENT_LOGIT
        weights = (sample_uniform(target.shape),) if self.weighted else ()
        if self.label_smoothing is not None:
            one_hot = functional.one_hot(target, shape[1])
            target = (1 - self.label_smoothing) * one_hot + self.label_smoothing / shape[1]
        return logits, target, *weights

    def record_log(self, multiprocessor_count: int, method_name: str = "update") -> emulator.Log:
        """Call a method of the metrics twice on an emulated GPU.

        Args:
            multiprocessor_count: The number of multiprocessors of the GPU.
            method_name: "update" or "forward".

        Returns:
            The log of the second call, since the first compiles and verifies the kernels.
        """
        metrics = cm.MetricCollection(
            [
                metric_class(**self.workload.package_arguments)
                for metric_class in self.metric_classes
            ]
        )
        batch = self.generate_batch()
        torch.use_deterministic_algorithms(self.deterministic)
        try:
            with emulator.cuda(multiprocessor_count=multiprocessor_count) as gpu:
                method = getattr(metrics.cuda(), method_name)
                batch = [tensor.cuda() for tensor in batch]
                method(*batch)
                gpu.log.clear()
                method(*batch)
        finally:
            torch.use_deterministic_algorithms(False)
        return gpu.log

    def record_kernel_log(self, multiprocessor_count: int = 1) -> emulator.Log:
        """Return the log of an update that must launch a kernel.

        With one multiprocessor, per-block setup is amortized as it is in a large batch.
        """
        log = self.record_log(multiprocessor_count)
        if not log.kernels:
            raise RuntimeError(
                f"Expected a Triton kernel launch for {self.workload}, but the log has none."
            )
        return log


def _count_instructions_per_score(
    scenario: _Scenario, max_float64_operations: float, max_shuffles: float
) -> list[Count]:
    """Count an update's float64 operations and warp shuffles per score, and its registers."""
    log, score_count = scenario.record_kernel_log(), math.prod(scenario.workload.shape)
    instruction_counts = log.instruction_counts
    register_count = max(kernel.registers_per_thread for kernel in log.kernels)
    return [
        Count(
            "float64 operations per score",
            instruction_counts["float64"] / score_count,
            "at most",
            max_float64_operations,
        ),
        Count(
            "shuffles per score",
            instruction_counts["shuffles"] / score_count,
            "at most",
            max_shuffles,
        ),
        Count("registers", register_count, "at most", MAX_REGISTERS),
    ]


def _count_atomic_contention(scenario: _Scenario) -> list[Count]:
    """Count an update's atomic operations on the address that receives the most, per pixel."""
    pixel_count = math.prod(scenario.workload.shape) / scenario.workload.width
    max_atomics_per_pixel = (
        max(scenario.record_kernel_log().atomic_counts_by_address.values(), default=0) / pixel_count
    )
    return [
        Count(
            "atomics on the most contended address, per pixel", max_atomics_per_pixel, "under", 0.05
        )
    ]


def _count_instructions_relative_to_rows(scenario: _Scenario) -> list[Count]:
    """Compare the instructions for (samples, classes, positions) scores and for (rows, classes)."""
    sample_count, num_classes, position_count = scenario.workload.shape
    flat_scenario = replace(
        scenario, workload=Workload("multiclass", (sample_count * position_count, num_classes))
    )
    ratio = (
        scenario.record_kernel_log().instruction_counts["all"]
        / flat_scenario.record_kernel_log().instruction_counts["all"]
    )
    return [Count("instructions, relative to flattened input", ratio, "at most", 3)]


def _count_blocks(scenario: _Scenario) -> list[Count]:
    """Count the thread blocks of the largest launch, which should occupy every multiprocessor."""
    block_count = max(
        kernel.block_count for kernel in scenario.record_kernel_log(MULTIPROCESSOR_COUNT).kernels
    )
    return [Count("blocks", block_count, "at least", MULTIPROCESSOR_COUNT)]


def _count_forward_launches(scenario: _Scenario, max_launches: int | None) -> list[Count]:
    """Count the host synchronizations of `forward`, and its launches if `max_launches` is set."""
    log = scenario.record_log(MULTIPROCESSOR_COUNT, "forward")
    synchronizations = Count("host synchronizations", len(log.synchronizations), "at most", 0)
    if max_launches is None:
        return [synchronizations]
    return [Count("launches", len(log.launches), "at most", max_launches), synchronizations]


def _count_update_launches(scenario: _Scenario) -> list[Count]:
    """Count the launches of `update`, and the bytes that it allocates per byte of scores."""
    log = scenario.record_log(MULTIPROCESSOR_COUNT)
    score_bytes = math.prod(scenario.workload.shape) * scenario.workload.dtype.itemsize
    return [
        Count("launches", len(log.launches), "at most", 3),
        Count(
            "bytes allocated, relative to the scores",
            sum(log.allocations) / score_bytes,
            "under",
            1,
        ),
    ]

"""Operations that must scale linearly, each measured at one input size and at ten times that."""

import io
from collections.abc import Callable, Iterator
from functools import partial

import torch

import torch_clfmetrics as cm
from benchmarks.measure import Trial, measure_peak_bytes, time_runs
from benchmarks.report import Cost, Result, Target, format_duration
from benchmarks.settings import Settings

OperationBuilder = Callable[[int, Settings], Callable[[], object]]
"""Maps an input size and the settings to the function to time."""
# The maximum time ratio for ten times the input. It allows for cache effects and noise.
MAX_TIME_RATIO = 20


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    for name_template, build_operation, input_size in [
        (
            "exact AUROC, saved and loaded: {:,} batches of 8 rows",
            _build_small_batch_auroc,
            100_000,
        ),
        (
            "samplewise F1 over 50,000 classes: {:,} samples of 64 tokens",
            _build_samplewise_f1,
            1000,
        ),
        ("interval of weighted kappa: {:,} matrix elements", _build_kappa_interval, 1_000_000),
        ("accuracy, 20 rounds: {:,} alternating batch shapes", _build_varying_shape_updates, 600),
    ]:
        input_size = input_size // 100 if settings.tiny else input_size
        yield (
            name_template.format(input_size),
            partial(_measure_growth, build_operation, input_size, settings),
        )


def _measure_growth(
    build_operation: OperationBuilder, base_size: int, settings: Settings
) -> Result:
    """Measure an operation at the input sizes `base_size` and `10 * base_size`."""
    costs = []
    for input_size in (base_size, 10 * base_size):
        trial = Trial(build_operation(input_size, settings))
        trial.run()  # A warmup.
        seconds = time_runs(trial, repeat_count=1, settings=settings)
        costs.append(Cost(seconds, measure_peak_bytes(trial, settings)))
    small_cost, large_cost = costs
    time_ratio = large_cost.seconds / small_cost.seconds
    memory_text = (
        "" if large_cost.peak_bytes is None else f" and {large_cost.peak_bytes / 2**20:,.0f} MiB"
    )
    return Result(
        small_cost,
        target=Target(condition=f"10x the input in {MAX_TIME_RATIO}x the time"),
        note=f"10x the input: {format_duration(large_cost.seconds)}{memory_text}",
        is_condition_met=time_ratio <= MAX_TIME_RATIO,
    )


def _generate_labels(
    num_classes: int, shape: tuple[int, ...], settings: Settings
) -> list[torch.Tensor]:
    """Return random predicted and true labels, which match in about two thirds of the rows."""
    generator = torch.Generator().manual_seed(settings.seed)
    target, random_labels = torch.randint(num_classes, (2, *shape), generator=generator)
    preds = target.where(torch.rand(shape, generator=generator) < 2 / 3, random_labels)
    return [preds.to(settings.device), target.to(settings.device)]


def _build_small_batch_auroc(batch_count: int, settings: Settings) -> Callable[[], object]:
    preds, target = _generate_labels(2, (8,), settings)
    # The offsets make the 8 scores distinct.
    scores = preds + torch.linspace(0, 0.5, 8, device=settings.device)

    def run_operation() -> object:
        metric, restored_metric = (cm.AUROC("binary").to(settings.device) for _ in range(2))
        for _ in range(batch_count):
            metric.update(scores, target)
        metric.persistent(True)
        torch.save(metric.state_dict(), stream := io.BytesIO())
        stream.seek(0)
        restored_metric.load_state_dict(torch.load(stream))
        return restored_metric.compute()

    return run_operation


def _build_samplewise_f1(sample_count: int, settings: Settings) -> Callable[[], object]:
    batch = _generate_labels(50_000, (sample_count, 64), settings)
    metric = cm.F1Score("multiclass", num_classes=50_000, multidim_average="samplewise")

    def run_operation() -> object:
        metric.to(settings.device).reset()
        metric.update(*batch)
        return metric.compute()

    return run_operation


def _build_kappa_interval(element_count: int, settings: Settings) -> Callable[[], object]:
    """Return kappa's `interval` for a confusion matrix with `element_count` elements."""
    num_classes = round(element_count**0.5)
    metric = cm.CohenKappa("multiclass", num_classes=num_classes, weights="quadratic")
    rows_per_class = 50
    batch = _generate_labels(num_classes, (rows_per_class * num_classes,), settings)
    metric.to(settings.device).update(*batch)
    return metric.interval


def _build_varying_shape_updates(shape_count: int, settings: Settings) -> Callable[[], object]:
    """Return a function that cycles 20 times through updates with 1 to `shape_count` rows."""
    preds, target = _generate_labels(2, (shape_count,), settings)
    batches = [(preds[:row_count], target[:row_count]) for row_count in range(1, shape_count + 1)]
    metric = cm.Accuracy("binary").to(settings.device)

    def run_operation() -> None:
        for batch in 20 * batches:
            metric.update(*batch)

    return run_operation

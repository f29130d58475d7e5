"""Simulate confidence intervals and `Compare` on few independent rows, and on rare classes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import torch_clfmetrics as cm
from benchmarks import report
from benchmarks.settings import Settings

METRIC_NAMES = (
    "Accuracy",
    "Precision",
    "Recall",
    "F1Score",
    "MatthewsCorrCoef",
    "CrossEntropy",
    "BrierScore",
    "AUROC",
    "AveragePrecision",
)
# The other metrics range from 0 to 1.
_VALUE_RANGES = {"MatthewsCorrCoef": (-1, 1), "CrossEntropy": (0, np.inf), "BrierScore": (0, 2)}
_ROW_COUNTS = (20, 100, 3000)
_TRIAL_COUNT = 600
"""The number of trials per case. A trial evaluates one simulated data set."""
_REFERENCE_ROW_COUNT = 1_000_000
"""The size of the sample that approximates the true values."""
_SIGNIFICANCE_LEVEL = 0.05


class Population(NamedTuple):
    """Classes whose frequencies decrease geometrically, and a model with Gaussian logits."""

    class_count: int
    imbalance: float
    """The frequency of the first class divided by that of the last."""
    separation: float
    """The mean of the true class's feature. Each class has one Gaussian feature of variance 1.

    The features of the other classes have mean 0.
    """

    @property
    def task_arguments(self) -> dict[str, Any]:
        if self.class_count == 2:
            return {"task": "binary", "from_logits": True}
        return {"task": "multiclass", "num_classes": self.class_count, "from_logits": True}

    def sample_rows(self, rng: np.random.Generator, row_count: int) -> tuple[Tensor, ...]:
        """Return the logits of two equally accurate, calibrated models, and the targets."""
        priors = np.geomspace(self.imbalance, 1, self.class_count)
        target = rng.choice(self.class_count, row_count, p=priors / priors.sum())
        shared_noise, *model_noises = rng.standard_normal(
            (3, row_count, self.class_count), np.float32
        )
        signal = self.separation * (np.arange(self.class_count) == target[:, None])
        # The shared noise correlates the two models. The total noise has variance
        # 0.8^2 + 0.6^2 = 1, so these logits are the log posteriors, up to a constant per row.
        logits = [
            self.separation * (signal + 0.8 * shared_noise + 0.6 * noise) + np.log(priors)
            for noise in model_noises
        ]
        if self.class_count == 2:
            logits = [model_logits[:, 1] - model_logits[:, 0] for model_logits in logits]
        logit_tensors = [torch.from_numpy(model_logits).float() for model_logits in logits]
        return *logit_tensors, torch.from_numpy(target)


POPULATIONS = {
    "binary, balanced": Population(class_count=2, imbalance=1, separation=1.5),
    "binary, 5% positive": Population(class_count=2, imbalance=19, separation=1.5),
    "5 balanced classes": Population(class_count=5, imbalance=1, separation=2),
    "30 classes at 100:1": Population(class_count=30, imbalance=100, separation=3),
}


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], dict[str, str]]]]:
    """Yield the name of each case, and the function that measures it."""
    row_counts, trial_count = ((100,), 2) if settings.tiny else (_ROW_COUNTS, _TRIAL_COUNT)
    reference_row_count = 1000 if settings.tiny else _REFERENCE_ROW_COUNT
    for (name, population), row_count in product(POPULATIONS.items(), row_counts):
        arguments = (METRIC_NAMES, population, row_count, trial_count)
        yield (
            f"coverage: {name}, {row_count:,} rows",
            partial(_format_coverage, *arguments, reference_row_count),
        )
        yield (
            f"type I error rate: {name}, {row_count:,} rows",
            partial(_format_type_1_errors, *arguments),
        )


def format_table_header() -> str:
    return report.format_table_header(("Case", *METRIC_NAMES))


def format_table_row(name: str, cells: dict[str, str]) -> str:
    return report.format_markdown_row((name, *cells.values()))


class Coverage(NamedTuple):
    """Rates among the trials whose interval is not NaN."""

    covered: float
    """How often the interval includes the true value."""
    full_range: float
    """How often the interval includes every value that the metric can have."""


def estimate_coverage(
    metric_names: Sequence[str],
    population: Population,
    row_count: int,
    trial_count: int,
    reference_row_count: int = _REFERENCE_ROW_COUNT,
) -> dict[str, Coverage]:
    """Estimate how often 95% intervals include the true value.

    Args:
        metric_names: The metrics' class names.
        population: The distribution of the rows.
        row_count: The number of rows in each simulated data set.
        trial_count: The number of data sets to simulate.
        reference_row_count: The size of the sample that approximates the true values.

    Returns:
        The coverage by metric name.
    """
    rng = np.random.default_rng(row_count)
    metrics = cm.MetricCollection({name: _build_metric(name, population) for name in metric_names})
    logits, _, target = population.sample_rows(rng, reference_row_count)
    true_values = metrics(logits, target)
    intervals: dict[str, list[cm.Interval]] = {name: [] for name in metric_names}
    with warnings.catch_warnings(action="ignore"):  # Small samples warn about missing classes.
        for _ in range(trial_count):
            logits, _, target = population.sample_rows(rng, row_count)
            metrics.reset()
            metrics.update(logits, target)
            for name, interval in metrics.interval().items():
                intervals[name].append(interval)
    return {
        name: _summarize_intervals(name, np.array(intervals[name]), float(true_values[name]))
        for name in metric_names
    }


def estimate_type_1_error(
    metric_names: Sequence[str], population: Population, row_count: int, trial_count: int
) -> dict[str, float]:
    """Estimate how often `Compare` finds a difference between two equally accurate models.

    The arguments are those of `estimate_coverage`.

    Returns:
        The fraction of p-values below `_SIGNIFICANCE_LEVEL`, by metric name.
    """
    rng = np.random.default_rng(row_count)
    comparisons = {name: cm.Compare(_build_metric(name, population)) for name in metric_names}
    rejection_counts = dict.fromkeys(metric_names, 0)
    with warnings.catch_warnings(action="ignore"):  # Small samples warn about missing classes.
        for _ in range(trial_count):
            logits_and_target = population.sample_rows(rng, row_count)
            for name, comparison in comparisons.items():
                p_value = float(comparison(*logits_and_target).p_value)
                rejection_counts[name] += p_value < _SIGNIFICANCE_LEVEL
                comparison.reset()
    return {name: count / trial_count for name, count in rejection_counts.items()}


def _summarize_intervals(name: str, intervals: np.ndarray, true_value: float) -> Coverage:
    """Return the coverage of the metric `name`, given its (trials, 2) lower and upper bounds."""
    low, high = intervals[~np.isnan(intervals).any(1)].T
    minimum, maximum = _VALUE_RANGES.get(name, (0, 1))
    is_full_range = (low <= minimum) & (high >= maximum)
    return Coverage(((low <= true_value) & (true_value <= high)).mean(), is_full_range.mean())


def _format_coverage(*arguments: Any) -> dict[str, str]:
    """Run `estimate_coverage(*arguments)`, and return each metric's table cell."""
    return {
        name: f"{covered:.1%}" + (f" ({full_range:.0%} whole range)" if full_range else "")
        for name, (covered, full_range) in estimate_coverage(*arguments).items()
    }


def _format_type_1_errors(*arguments: Any) -> dict[str, str]:
    """Run `estimate_type_1_error(*arguments)`, and return each metric's table cell."""
    return {name: f"{rate:.1%}" for name, rate in estimate_type_1_error(*arguments).items()}


def _build_metric(name: str, population: Population) -> Any:
    return getattr(cm, name)(**population.task_arguments)

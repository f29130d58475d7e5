"""Simulate the coverage of confidence intervals, and the type I error rate of `Compare`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

import torch_clfmetrics as cm
from benchmarks import report
from benchmarks.settings import Settings

TASK = {"task": "binary", "from_logits": True}
# Metric name -> its constructor arguments, in addition to `TASK`.
METRIC_OPTIONS = {
    "Accuracy": {},
    "F1Score": {},
    "MatthewsCorrCoef": {},
    "CrossEntropy": {},
    "BrierSkillScore": {},
    "AUROC": {},
    "AveragePrecision": {},
    "SensitivityAtSpecificity": {"min_specificity": 0.9},
    "CalibrationError": {},
}
_MEAN_ROWS_PER_CLUSTER = 10
_REFERENCE_CLUSTER_COUNT = 150_000
"""The number of clusters in the data set that approximates the metrics' true values."""
_SIGNIFICANCE_LEVEL = 0.05
_TRIAL_COUNT = 600
"""The number of simulated data sets per case."""


class SimulatedRows(NamedTuple):
    """A binary data set. Each tensor has shape (rows,), and the predictions are logits."""

    preds: Tensor
    preds_b: Tensor
    """The predictions of a second, equally accurate model."""
    target: Tensor
    weights: Tensor | None
    clusters: Tensor | None


def simulate_patients(
    rng: np.random.Generator, cluster_count: int, weighted: bool, clustered: bool = True
) -> SimulatedRows:
    """Simulate patients, each with a risk, a score offset, a weight and a random number of visits.

    Args:
        rng: The random number generator.
        cluster_count: The number of patients.
        weighted: Whether to return sampling weights.
        clustered: If False, each patient has one visit and no cluster ids are returned.

    Returns:
        One row per visit.
    """
    # The gamma factor has a mean of 1, and varies the expected number of visits between patients.
    visit_counts = 1 + rng.poisson((_MEAN_ROWS_PER_CLUSTER - 1) * rng.gamma(2, 0.5, cluster_count))
    patient_indices = np.repeat(np.arange(cluster_count), visit_counts if clustered else 1)

    def sample_noise(patient_std: float, visit_std: float) -> Any:
        """Return, per visit, the sum of its patient's Gaussian offset and its own."""
        return rng.normal(0, patient_std, cluster_count)[patient_indices] + rng.normal(
            0, visit_std, len(patient_indices)
        )

    # About 30% of the visits are positive. Both models shift the logits of negatives by -1.6.
    target = rng.binomial(1, expit(sample_noise(patient_std=1.5, visit_std=0) - 1.2))
    shared_logits = 1.6 * (target - 1) + sample_noise(patient_std=1, visit_std=0.7)
    weights = np.exp(sample_noise(patient_std=0.5, visit_std=0)) if weighted else None
    cluster_ids = rng.integers(2**40, size=cluster_count)[patient_indices] if clustered else None
    columns = (
        shared_logits + sample_noise(patient_std=0.4, visit_std=0.4),
        shared_logits + sample_noise(patient_std=0.4, visit_std=0.4),
        target,
        weights,
        cluster_ids,
    )
    return SimulatedRows(
        *(None if column is None else torch.from_numpy(column) for column in columns)
    )


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], dict[str, float]]]]:
    """Yield the name of each case, and the function that measures it."""
    metric_names, trial_count = list(METRIC_OPTIONS), 2 if settings.tiny else _TRIAL_COUNT
    for quantity, measure in (
        ("coverage", estimate_coverage),
        ("type I error rate", estimate_type_1_error),
    ):
        for cluster_count, weighted in product(
            (30,) if settings.tiny else (30, 200, 2000), (False, True)
        ):
            name = f"{quantity}: {cluster_count:,} clusters{', weights' * weighted}"
            yield name, partial(measure, metric_names, cluster_count, weighted, trial_count)
    yield (
        "coverage: 500 independent rows",
        partial(
            estimate_coverage,
            metric_names,
            cluster_count=500,
            weighted=False,
            trial_count=trial_count,
            clustered=False,
        ),
    )


def format_table_header() -> str:
    return report.format_table_header(("Case", *METRIC_OPTIONS))


def format_table_row(name: str, rates: dict[str, float]) -> str:
    return report.format_markdown_row(
        (
            name,
            *(
                f"{rates[metric_name]:.1%}" if metric_name in rates else ""
                for metric_name in METRIC_OPTIONS
            ),
        )
    )


def estimate_coverage(
    metric_names: Sequence[str],
    cluster_count: int,
    weighted: bool,
    trial_count: int,
    clustered: bool = True,
) -> dict[str, float]:
    """Estimate, per metric, the fraction of 95% intervals that cover the true value.

    The true value is approximated on a very large sample.

    Args:
        metric_names: The metrics, as keys of `METRIC_OPTIONS`.
        cluster_count: The number of patients in each simulated data set.
        weighted: Whether the rows have sampling weights.
        trial_count: The number of data sets to simulate.
        clustered: If False, each patient has one row, so the rows are independent.

    Returns:
        The fraction by metric name.
    """
    rng = np.random.default_rng(cluster_count)
    metrics = cm.MetricCollection({name: _build_metric(name, clustered) for name in metric_names})

    def accumulate_new_sample(cluster_count: int) -> None:
        rows = simulate_patients(rng, cluster_count, weighted, clustered)
        metrics.reset()
        metrics.update(rows.preds, rows.target, rows.weights, clusters=rows.clusters)

    accumulate_new_sample(_REFERENCE_CLUSTER_COUNT * (1 if clustered else _MEAN_ROWS_PER_CLUSTER))
    true_values, covered_counts = metrics.compute(), dict.fromkeys(metric_names, 0)
    for _ in _iterate_trials(trial_count):
        accumulate_new_sample(cluster_count)
        for name, (low, high) in metrics.interval().items():
            covered_counts[name] += (
                _to_float(low) <= _to_float(true_values[name]) <= _to_float(high)
            )
    return {name: count / trial_count for name, count in covered_counts.items()}


def estimate_type_1_error(
    metric_names: Sequence[str], cluster_count: int, weighted: bool, trial_count: int
) -> dict[str, float]:
    """Estimate, per metric, the fraction of p-values below 0.05 for two equally accurate models.

    The arguments are those of `estimate_coverage`. `CalibrationError` is omitted from the result,
    because `Compare` rejects it.
    """
    rng = np.random.default_rng(cluster_count)
    comparisons = {
        name: cm.Compare(_build_metric(name, clustered=False))
        for name in metric_names
        if name != "CalibrationError"
    }
    rejection_counts = dict.fromkeys(comparisons, 0)
    for _ in _iterate_trials(trial_count):
        rows = simulate_patients(rng, cluster_count, weighted)
        for name, comparison in comparisons.items():
            rejection_counts[name] += float(comparison(*rows).p_value) < _SIGNIFICANCE_LEVEL
            comparison.reset()
    return {name: count / trial_count for name, count in rejection_counts.items()}


def _build_metric(name: str, clustered: bool) -> Any:
    return getattr(cm, name)(**TASK, **METRIC_OPTIONS[name], clustered=clustered)


def _to_float(value: Any) -> float:
    """Convert a scalar, or the field `value` of a metric's named tuple, to a float."""
    return float(getattr(value, "value", value))


def _iterate_trials(trial_count: int) -> Iterator[int]:
    """Yield each simulated data set's index, suppressing the warning about too few clusters."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There are too few")
        yield from range(trial_count)

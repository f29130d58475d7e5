"""Numerical accuracy on many rows and extreme scores, and run-to-run determinism."""

import math

import numpy as np
import pytest
import scipy.stats
import torch

import torch_clfmetrics as cm
from tests.kernels.selection import parametrize_kernels


def test_counts_are_exact_beyond_32_bits():
    matrix = cm.ConfusionMatrix("multiclass", num_classes=2)
    matrix.update([0, 0, 1], [0, 1, 1])
    for _ in range(50):
        # Each merge doubles the counts.
        matrix.merge_state(matrix.clone())
    matrix.update([1], [1])
    assert matrix.compute().tolist() == [[2**50, 0], [2**50, 2**50 + 1]]


@pytest.mark.parametrize("true_class_margin", [0, 14], ids=["low confidence", "loss near 1e-6"])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_mean_loss_over_1e8_rows_matches_float64(task, true_class_margin):
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=1_000_000)
    logits = rng.normal(size=(len(target), 2)) * 0.5 + true_class_margin * np.eye(2)[target]
    logits = logits.astype(np.float32)
    preds = logits[:, 1] - logits[:, 0] if task == "binary" else logits
    float64_log_odds = (
        preds.astype(float) if task == "binary" else np.diff(preds.astype(float))[:, 0]
    )
    losses = np.logaddexp(0, np.where(target, -float64_log_odds, float64_log_odds))
    settings = {"task": task, "num_classes": 2, "from_logits": True}
    metrics = cm.MetricCollection([cm.CrossEntropy(**settings), cm.BrierScore(**settings)])
    for _ in range(100):
        metrics.update(preds, target)
    values = metrics.compute()
    assert values["CrossEntropy"].item() == pytest.approx(losses.mean(), rel=1e-6, abs=0)
    # `-expm1(-loss)` is 1 - p for the true class. Both classes have that absolute error.
    expected_brier_score = 2 * np.mean(np.expm1(-losses) ** 2)
    assert values["BrierScore"].item() == pytest.approx(expected_brier_score, rel=1e-6, abs=0)


@parametrize_kernels
def test_cross_entropy_of_extreme_scores_matches_definition(device):
    float32_min = torch.finfo(torch.float32).min
    multiclass_metric = cm.CrossEntropy("multiclass", num_classes=3, from_logits=True).to(device)
    binary_metric = cm.CrossEntropy("binary").to(device)

    def compute_loss(metric, scores, target):
        return metric(torch.tensor([scores], device=device), [target]).item()

    assert compute_loss(multiclass_metric, [1e4, 0, -math.inf], 1) == 1e4
    assert compute_loss(multiclass_metric, [-float32_min, float32_min, 0], 1) == -2 * float32_min
    assert compute_loss(multiclass_metric, [0, 0, -math.inf], 2) == math.inf
    assert compute_loss(binary_metric, 0.0, 1) == math.inf
    # 2^-140 is subnormal in float32.
    assert compute_loss(binary_metric, 2.0**-140, 1) == pytest.approx(140 * math.log(2))


def test_perplexity_of_near_uniform_vocabulary_is_accurate(device):
    """Equal terms round in the same direction, so their rounding errors accumulate."""
    vocabulary_size = 128_256
    logits = torch.full((2, vocabulary_size), 0.3)
    logits[:, 0] = 0.7
    logit_difference = (logits[0, 0].double() - logits[0, 1].double()).item()
    metric = cm.Perplexity("multiclass", num_classes=vocabulary_size, from_logits=True).to(device)
    value = metric(logits.to(device), [1, 2])
    assert value.item() == pytest.approx(vocabulary_size - 1 + math.exp(logit_difference), rel=1e-6)


def test_multithreaded_runs_are_bitwise_identical():
    generator = torch.Generator().manual_seed(0)
    logits, weights = torch.randn(50_000, 40, generator=generator), torch.rand(50_000)
    target = torch.randint(40, (50_000,), generator=generator)
    settings = {"task": "multiclass", "num_classes": 40, "from_logits": True}
    metrics = cm.MetricCollection([cm.F1Score(**settings), cm.CrossEntropy(**settings)])
    runs = [torch.stack(list(metrics(logits, target, weights).values())) for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize("logit_scale", [1, 30])
def test_losses_stay_accurate_for_soft_targets_near_predictions(logit_scale):
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 50, 100, generator=generator)
    logits, settings = logit_scale * logits, {"num_classes": 100, "from_logits": True}
    target = (logits + noise / 100).softmax(1)
    expected = torch.nn.functional.cross_entropy(logits.double(), target.double())
    cross_entropy = cm.CrossEntropy("multiclass", **settings)
    torch.testing.assert_close(cross_entropy(logits, target), expected, rtol=1e-6, atol=0)
    members = [cm.BrierScore("multiclass", **settings), cm.CrossEntropy("multiclass", **settings)]
    squared_error = cm.MetricCollection(members)(logits, target)["BrierScore"]
    expected = (logits.double().softmax(1) - target).square().sum(1).mean()
    torch.testing.assert_close(squared_error, expected, rtol=1e-6, atol=0)


# 5e-324 is the smallest positive float64.
@pytest.mark.parametrize("min_probability", [0.0, 5e-324, 1e-300, 1e-5])
def test_kl_divergence_is_accurate_for_zero_and_tiny_probabilities(min_probability):
    probabilities = torch.rand(2, 1, 37, generator=torch.Generator().manual_seed(0)).double()
    probabilities[0, 0, 0] = 0
    first_distribution, second_distribution = probabilities / probabilities.sum(2, keepdim=True)
    first_distribution[0, 0] = min_probability
    for preds, target in (
        (first_distribution, second_distribution),
        (second_distribution, first_distribution),
        (first_distribution, first_distribution),
    ):
        expected = scipy.stats.entropy(target[0], preds[0])
        value = cm.KLDivergence("multiclass", num_classes=37)(preds, target)
        assert value.item() == pytest.approx(expected, rel=1e-12, abs=0)

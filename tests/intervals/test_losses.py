"""Intervals of mean losses: their definition, their errors, and their simulated coverage."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit, logit, logsumexp, softmax
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from torch_clfmetrics.intervals.normal import compute_mean_loss_interval
from torch_clfmetrics.statistics.losses import Moments

ROW_COUNT, CLASS_COUNT = 500, 4


def generate_logits_and_target(separation, row_count, seed=0):
    """Generate calibrated logits or, if `separation` is negative, logits worse than chance.

    Each class has a standard normal feature, and `separation` is added to that of the true class.

    Returns:
        The logits, of shape (row_count, CLASS_COUNT), and the targets, of shape (row_count,).
    """
    rng = np.random.default_rng(seed)
    target = rng.integers(CLASS_COUNT, size=row_count)
    features = rng.normal(size=(row_count, CLASS_COUNT)) + separation * np.eye(CLASS_COUNT)[target]
    return abs(separation) * features, target


def split_scores(logits, target):
    """Return the true class's score, and the other classes' scores."""
    is_true_class = np.eye(CLASS_COUNT, dtype=bool)[target]
    return logits[is_true_class], logits[~is_true_class].reshape(len(target), -1)


def compute_log_losses(logits, target):
    return logsumexp(logits, 1) - split_scores(logits, target)[0]


def compute_overconfident_log_losses(logits, target):
    return compute_log_losses(1.5 * logits, target)


def compute_brier_losses(logits, target):
    return ((softmax(logits, 1) - np.eye(CLASS_COUNT)[target]) ** 2).sum(1)


def compute_ranked_probability_scores(logits, target):
    return ((softmax(logits, 1) - np.eye(CLASS_COUNT)[target]).cumsum(1) ** 2).sum(1) / (
        CLASS_COUNT - 1
    )


def compute_hinge_losses(logits, target):
    true_score, other_scores = split_scores(logits, target)
    return np.maximum(0, 1 - true_score + other_scores.max(1))


def count_classes_above_true_class(logits, target):
    """Return, for each row, how many other classes score at least as high as the true class."""
    true_score, other_scores = split_scores(logits, target)
    return (other_scores >= true_score[:, None]).sum(1)


def compute_ranking_losses(logits, target):
    return count_classes_above_true_class(logits, target) / (CLASS_COUNT - 1)


def compute_precision_losses(logits, target):
    """Return 1 - label ranking average precision, for rows with one true label."""
    return 1 - 1 / (1 + count_classes_above_true_class(logits, target))


def compute_expected_interval(losses, max_loss, level):
    """Compute SciPy's t interval of the mean loss, by the delta method on a transformed scale.

    The scale is the log if `max_loss`, the largest possible loss, is infinite. Otherwise it is
    the logit of the mean divided by `max_loss`.
    """
    mean, standard_error = losses.mean(), stats.sem(losses)
    if max_loss == math.inf:
        degrees_of_freedom = (mean / standard_error) ** 2
        normal_quantile = stats.norm.interval(level)[1]
        # The last factor is the first-order correction from the normal distribution to Student's t.
        log_scale_error = (
            standard_error / mean * (1 + (normal_quantile**2 + 1) / (4 * degrees_of_freedom))
        )
        return np.exp(stats.t.interval(level, len(losses) - 1, np.log(mean), log_scale_error))
    fraction = mean / max_loss
    standard_error /= max_loss * fraction * (1 - fraction)
    return max_loss * expit(
        stats.t.interval(level, len(losses) - 1, logit(fraction), standard_error)
    )


def create_metric(metric_class, **options):
    if metric_class in (cm.CoverageError, cm.RankingLoss, cm.RankingAveragePrecision):
        return metric_class("multilabel", num_labels=CLASS_COUNT, from_logits=True, **options)
    return metric_class("multiclass", num_classes=CLASS_COUNT, from_logits=True, **options)


# `transform` maps the mean loss to the metric's value. `np.positive` is the identity.
@pytest.mark.parametrize(
    ("metric_class", "options", "loss_function", "max_loss", "transform"),
    [
        (cm.CrossEntropy, {}, compute_log_losses, math.inf, np.positive),
        (cm.Perplexity, {}, compute_log_losses, math.inf, np.exp),
        (cm.LogLikelihood, {}, compute_log_losses, math.inf, lambda mean: -ROW_COUNT * mean),
        (
            cm.Likelihood,
            {"per_sample": True},
            compute_log_losses,
            math.inf,
            lambda mean: np.exp(-mean),
        ),
        (cm.BrierScore, {}, compute_brier_losses, 2, np.positive),
        (cm.BrierScore, {"scale_by_half": True}, compute_brier_losses, 2, lambda mean: mean / 2),
        (cm.RankedProbabilityScore, {}, compute_ranked_probability_scores, 1, np.positive),
        (cm.HingeLoss, {}, compute_hinge_losses, math.inf, np.positive),
        (
            cm.HingeLoss,
            {"squared": True},
            lambda *batch: compute_hinge_losses(*batch) ** 2,
            math.inf,
            np.positive,
        ),
        (
            cm.CoverageError,
            {},
            lambda *batch: 1.0 + count_classes_above_true_class(*batch),
            CLASS_COUNT,
            np.positive,
        ),
        (cm.RankingLoss, {}, compute_ranking_losses, 1, np.positive),
        (cm.RankingAveragePrecision, {}, compute_precision_losses, 1, lambda mean: 1 - mean),
    ],
)
def test_interval_matches_t_interval_of_transformed_mean(
    metric_class, options, loss_function, max_loss, transform
):
    logits, target = generate_logits_and_target(1.5, ROW_COUNT)
    metric = create_metric(metric_class, **options)
    metric.update(logits, np.eye(CLASS_COUNT)[target] if metric.num_labels else target)
    expected = transform(compute_expected_interval(loss_function(logits, target), max_loss, 0.9))
    assert_values_close(metric.interval(0.9), sorted(expected), rtol=1e-10)


def generate_population_losses(loss_function, mean_loss):
    """Return 100,000 rows' losses, with the `separation` that gives a mean of about `mean_loss`."""

    def generate_losses(separation, row_count):
        return loss_function(*generate_logits_and_target(separation, row_count))

    separation = optimize.brentq(
        lambda candidate: generate_losses(candidate, 20_000).mean() - mean_loss, -6, 6
    )
    return generate_losses(separation, 100_000)


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(
    ("loss_function", "max_loss", "mean_loss"),
    [
        (loss_function, max_loss, mean_loss)
        for loss_function, max_loss, max_mean_loss in [
            (compute_log_losses, math.inf, 0.95),
            (compute_overconfident_log_losses, math.inf, 0.95),
            (compute_brier_losses, 2, 0.95),
            (compute_hinge_losses, math.inf, 0.95),
            (compute_ranking_losses, 1, 0.95),
            (compute_ranked_probability_scores, 1, 0.5),
            (compute_precision_losses, 1, 0.5),
        ]
        for mean_loss in (0.05, 0.25, 0.5, 0.75, 0.95)
        if mean_loss <= max_mean_loss
    ],
)
def test_mean_loss_interval_has_nominal_coverage(loss_function, max_loss, mean_loss):
    losses = generate_population_losses(loss_function, mean_loss)
    trial_losses = torch.from_numpy(np.random.default_rng(1).choice(losses, (8000, ROW_COUNT)))
    low, high = compute_mean_loss_interval(
        # The powers 0, 1 and 2 give the count, the sum and the sum of squares.
        Moments(*((trial_losses**power).sum(1) for power in range(3))),
        0.95,
        max_loss,
    )
    coverage = ((low <= losses.mean()) & (losses.mean() <= high)).double().mean()
    assert 0.93 <= coverage <= 0.97


def test_brier_interval_has_nominal_coverage_for_rare_event():
    """With calibrated probabilities p ~ Beta(alpha, beta), the Brier score is 2 E[p (1 - p)]."""
    alpha, beta, rng = 0.2, 5.0, np.random.default_rng(0)
    true_value = 2 * alpha * beta / ((alpha + beta) * (alpha + beta + 1))
    metric, is_covered = cm.BrierScore("binary"), []
    for probabilities in rng.beta(alpha, beta, (2000, ROW_COUNT)):
        metric.reset()
        metric.update(probabilities, rng.random(ROW_COUNT) < probabilities)
        low, high = metric.interval()
        is_covered.append(low <= true_value <= high)
    assert 0.93 <= np.mean(is_covered) <= 0.97


def test_integer_weight_equals_repeated_rows():
    data = make_data("binary", weight_type="integer")
    weighted, repeated = cm.CrossEntropy("binary"), cm.CrossEntropy("binary")
    weighted.update(data.preds, data.target, data.weights)
    repeated.update(data.preds.repeat(data.weights), data.target.repeat(data.weights))
    assert_values_close(weighted.interval(independent=True), repeated.interval())


def test_one_vs_all_hinge_has_interval_per_class():
    logits, target = generate_logits_and_target(1.5, ROW_COUNT)
    metric = create_metric(cm.HingeLoss, multiclass_mode="one-vs-all")
    metric.update(logits, target)
    losses = np.maximum(0, 1 - logits * (2 * np.eye(CLASS_COUNT)[target] - 1))
    expected = np.array(
        [compute_expected_interval(class_losses, math.inf, 0.95) for class_losses in losses.T]
    )
    assert_values_close(metric.interval(), tuple(expected.T), rtol=1e-10)


@pytest.mark.parametrize("error_count", [0, 50])
def test_constant_minimum_or_maximum_loss_gets_wilson_interval(error_count):
    """All 50 losses are 0, or all are 1, so their sample variance is 0."""
    metric = cm.BrierScore("binary", scale_by_half=True)
    metric.update(np.full(50, error_count / 50), np.zeros(50))
    assert_values_close(metric.interval(), proportion_confint(error_count, 50, method="wilson"))


def test_unbounded_loss_has_infinite_upper_bound_if_all_losses_are_zero():
    metric = cm.HingeLoss("binary")
    metric.update([2.0, -3.0] * 20, [1, 0] * 20)
    assert_values_close(metric.interval(), (0, math.inf))


@pytest.mark.parametrize("preds", [[], [0.0, 0.3]], ids=["no rows", "infinite loss"])
def test_undefined_variance_gives_nan(preds):
    metric = cm.CrossEntropy("binary")
    metric.update(preds, [1] * len(preds))
    assert all(bound.isnan() for bound in metric.interval())


@pytest.mark.parametrize(
    ("metric_class", "task", "message"),
    [
        (cm.CrossEntropy, "multilabel", "labels of a row are correlated"),
        (cm.LogLikelihood, "multilabel", "labels of a row are correlated"),
        (cm.HingeLoss, "multilabel", "labels of a row are correlated"),
        (cm.Likelihood, "binary", "per_sample=True"),
        (cm.BrierSkillScore, "multilabel", "labels of a row are correlated"),
        (cm.CalibrationError, "multilabel", "labels of a row are correlated"),
        (cm.BrierDecomposition, "binary", "biased"),
    ],
)
def test_unsupported_interval_raises_with_reason(metric_class, task, message):
    data = make_data(task)
    metric = metric_class(**data.settings)
    metric.update(data.preds, data.target)
    with pytest.raises(ValueError, match=message):
        metric.interval()


def test_tokens_raise_unless_declared_independent():
    logits, target = generate_logits_and_target(1.5, ROW_COUNT)
    token_metric, row_metric = create_metric(cm.Perplexity), create_metric(cm.Perplexity)
    token_metric.update(logits.reshape(10, -1, CLASS_COUNT), target.reshape(10, -1))
    row_metric.update(logits, target)
    with pytest.raises(ValueError, match="independent=True"):
        token_metric.interval()
    assert_values_close(token_metric.interval(independent=True), row_metric.interval())

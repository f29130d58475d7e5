"""Probability losses and skill scores."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from scipy.stats import entropy
from sklearn import metrics as sk
from torch.nn import functional

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT32_TOLERANCE, assert_values_close
from tests.conformance.data import TASKS, make_data
from tests.support import published

PROBABILITY_LOSSES = [
    cm.CrossEntropy,
    cm.Perplexity,
    cm.LogLikelihood,
    cm.Likelihood,
    cm.BrierScore,
    cm.RankedProbabilityScore,
    cm.BrierSkillScore,
    cm.CrossEntropySkillScore,
]
SKILL_SCORES = [cm.BrierSkillScore, cm.CrossEntropySkillScore]


# In the keys of the published values, the prefix "w." marks a weighted value.
@pytest.mark.parametrize("key_prefix", ["", "w."])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    ("key", "metric_class"),
    [
        ("cross_entropy", cm.CrossEntropy),
        ("log_likelihood", cm.LogLikelihood),
        ("brier_full", cm.BrierScore),
        ("ranked_probability_score", cm.RankedProbabilityScore),
    ],
)
def test_matches_published_values(key, metric_class, task, key_prefix):
    data = published.load_dataset("two_class_example")
    preds, target = data.scores, data.target
    if task == "multiclass":
        # The positive class becomes class 0.
        preds, target = np.stack([preds, data.negative_class_scores], 1), 1 - target
    value = metric_class(task, num_classes=2)(preds, target, data.weights if key_prefix else None)
    data.assert_matches_published(key_prefix + key, value)


def make_soft_target_data(task):
    """Return the data, its logits, and a soft target whose first 10 rows are hard."""
    data = make_data(task, from_logits=True)
    target = make_data(task, seed=1).preds
    target[:10] = np.eye(data.width)[data.target[:10]] if task == "multiclass" else data.target[:10]
    return data, data.get_tensor("preds"), torch.from_numpy(target)


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_soft_target_losses_match_definitions(task, from_logits):
    data, logits, target = make_soft_target_data(task)
    # A skill score's baseline predicts the base rate, the mean target of each class or label.
    base_rates = target.mean(0).expand_as(target)
    if task == "multiclass":
        log_loss = functional.cross_entropy(logits, target)
        base_rate_log_loss, class_count = entropy(base_rates[0]), data.width
    else:
        log_loss = functional.binary_cross_entropy_with_logits(logits, target)
        base_rate_log_loss, class_count = functional.binary_cross_entropy(base_rates, target), 2
    squared_error = sk.mean_squared_error(target, data.probabilities)
    expected_by_metric_class = {
        cm.CrossEntropy: log_loss,
        cm.Perplexity: log_loss.exp(),
        cm.LogLikelihood: -len(data) * log_loss,
        cm.CrossEntropySkillScore: 1 - log_loss / base_rate_log_loss,
        cm.BrierScore: class_count * squared_error,
        cm.BrierSkillScore: sk.r2_score(
            target, data.probabilities, multioutput="variance_weighted"
        ),
        cm.RankedProbabilityScore: squared_error,
    }
    if task == "multiclass":
        cumulative_probabilities = (
            np.cumsum(array, 1)[:, :-1] for array in (target.numpy(), data.probabilities)
        )
        expected_by_metric_class[cm.RankedProbabilityScore] = sk.mean_squared_error(
            *cumulative_probabilities
        )
    settings = data.settings | {"from_logits": from_logits}
    for metric_class, expected_value in expected_by_metric_class.items():
        assert_values_close(
            metric_class(**settings)(logits if from_logits else data.probabilities, target),
            expected_value,
        )


@pytest.mark.parametrize("metric_class", [cm.HingeLoss, cm.CalibrationError])
def test_hinge_loss_and_calibration_error_reject_soft_targets(metric_class):
    metric = metric_class("binary")
    metric.update([0.2, 0.7], [0.1, 1.0])
    with pytest.raises(ValueError, match="Probability losses take soft targets"):
        metric.compute()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_perplexity_of_padded_tokens_from_large_vocabulary_matches_torchmetrics(dtype):
    generator, vocabulary_size = torch.Generator().manual_seed(0), 50_257
    logits = (3 * torch.randn(2, 8, vocabulary_size, generator=generator)).to(dtype)
    target = torch.randint(vocabulary_size, (2, 8), generator=generator)
    target[:, -3:] = -100
    expected = torchmetrics.functional.text.perplexity(logits.double(), target, ignore_index=-100)
    logits[:, -3:] = math.nan  # The logits of ignored tokens must not affect the value.
    metric = cm.Perplexity(
        "multiclass", num_classes=vocabulary_size, from_logits=True, ignore_index=-100
    )
    # Compare the logarithms, because `exp` amplifies the relative error of the cross-entropy.
    assert_values_close(metric(logits, target).log(), expected.log(), **FLOAT32_TOLERANCE)
    assert metric.totals.numel() < 100  # The state does not grow with the vocabulary.


@pytest.mark.parametrize(
    ("settings", "logits", "target"),
    [
        ({"task": "binary"}, [1e4, -1e4], [0, 0]),
        ({"task": "multiclass", "num_classes": 3}, [[1e4, 0, -math.inf]] * 2, [1, 0]),
    ],
)
def test_huge_logits_do_not_saturate(settings, logits, target):
    logits = torch.tensor(logits)
    # The first row has a log loss of 1e4 and a squared error of 2. Both are 0 for the second row.
    assert cm.CrossEntropy(**settings, from_logits=True)(logits, target) == 5000
    assert cm.BrierScore(**settings, from_logits=True)(logits, target) == 1


def test_probabilities_are_not_clipped():
    assert cm.CrossEntropy("binary")([0.0, 0.5], [1, 0]) == math.inf
    assert cm.CrossEntropySkillScore("binary")([0.0, 0.5], [1, 0]) == -math.inf
    assert cm.CrossEntropy("binary")([0.0, 1.0], [0, 1]) == 0


def test_likelihood_underflow_warning_suggests_log_likelihood():
    metric = cm.Likelihood("binary")
    metric.update(np.full(2000, 0.5), np.ones(2000))
    # The log-likelihood is 2000 * log(0.5) = -1386.29.
    with pytest.warns(UserWarning, match=r"exp\(-1386.29\).*LogLikelihood"):
        assert metric.compute() == 0


@pytest.mark.parametrize("metric_class", SKILL_SCORES)
@pytest.mark.parametrize("task", TASKS)
def test_base_rate_prediction_has_zero_skill(metric_class, task):
    data = make_data(task, weight_type="fractional")
    one_hot = np.eye(data.width)[data.target] if task == "multiclass" else data.target
    base_rates = np.broadcast_to(np.average(one_hot, 0, data.weights), one_hot.shape)
    assert_values_close(
        metric_class(**data.settings)(base_rates, data.target, data.weights), 0, atol=1e-14
    )


@pytest.mark.parametrize("metric_class", SKILL_SCORES)
@pytest.mark.parametrize("label", [0, 1])
def test_skill_on_one_class_is_nan_with_a_warning(metric_class, label):
    data, metric = make_data("binary", weight_type="fractional"), metric_class("binary")
    metric.update(data.preds, np.full(len(data), label), data.weights)
    with pytest.warns(UserWarning, match="every row has the same target"):
        assert metric.compute().isnan()


@pytest.mark.quick_sample(4)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric_class", [*PROBABILITY_LOSSES, cm.HingeLoss, cm.CalibrationError])
@pytest.mark.parametrize("task", TASKS)
def test_value_is_nan_if_all_rows_are_ignored(metric_class, task):
    data = make_data(task, ignore_index=-1)
    metric = metric_class(**data.settings)
    metric.update(data.preds, np.full_like(data.target, -1))
    assert metric.compute().isnan()


@pytest.mark.parametrize(
    "metric_class", [*PROBABILITY_LOSSES, cm.CalibrationError, cm.ReliabilityCurve]
)
def test_logits_passed_as_probabilities_raise(metric_class):
    data = make_data("multiclass", from_logits=True)
    metric = metric_class("multiclass", num_classes=data.width)
    metric.update(data.preds, data.target)
    with pytest.raises(ValueError, match="from_logits=True"):
        metric.compute()


@pytest.mark.parametrize(
    ("metric_class", "argument_name"),
    [(cm.BrierScore, "scale_by_half"), (cm.Likelihood, "per_sample"), (cm.HingeLoss, "squared")],
)
def test_boolean_arguments_reject_other_types(metric_class, argument_name):
    with pytest.raises(ValueError, match=argument_name):
        metric_class("binary", **{argument_name: "auto"})

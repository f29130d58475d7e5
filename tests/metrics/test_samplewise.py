"""Metrics that score a whole row or a whole sample."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint
from torchmetrics import classification as torchmetrics_classification

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.metrics.test_counts import TASK_SETTINGS

_, MULTICLASS, MULTILABEL = TASK_SETTINGS
parametrize_tasks = pytest.mark.parametrize("task", TASK_SETTINGS, ids=lambda task: task["task"])


def make_sequences(task, position_count):
    """Return mostly correct scores and partly padded targets for 12 samples."""
    generator = torch.Generator().manual_seed(0)
    shape = (12, 3, position_count) if task["task"] == "multilabel" else (12, position_count)
    target = torch.randint(task.get("num_classes", 2), shape, generator=generator)
    one_hot = torch.eye(3)[target].movedim(-1, 1) if "num_classes" in task else target
    preds = 0.3 * one_hot + 0.7 * torch.rand(one_hot.shape, generator=generator)
    # Pad the last position of every other sample with -1, which the tests use as `ignore_index`.
    target[::2, ..., -1] = -1
    return preds, target


@pytest.mark.quick_sample(4)
@parametrize_tasks
@pytest.mark.parametrize("average", ["micro", "macro", "weighted", "none"])
@pytest.mark.parametrize("class_name", ["Accuracy", "F1Score", "Specificity", "StatScores"])
def test_samplewise_matches_torchmetrics(class_name, average, task):
    preds, target = make_sequences(task, 40)
    options = task | {"average": average, "multidim_average": "samplewise", "ignore_index": -1}
    metric = getattr(cm, class_name)(**options)
    for batch in zip(preds.split(5), target.split(5), strict=True):
        metric.update(*batch)
    expected = getattr(torchmetrics_classification, class_name)(**options)(preds, target)
    if (class_name, average, task["task"]) == ("StatScores", "weighted", "multilabel"):
        # torchmetrics divides each sample's weights by the support of all samples.
        support = (target == 1).sum((1, 2))
        expected = expected * support.sum() / support[:, None]
    assert_values_close(metric.compute(), expected, rtol=1e-6)


@pytest.mark.parametrize("task", [MULTICLASS, MULTILABEL], ids=lambda task: task["task"])
@pytest.mark.parametrize("multidim_average", ["global", "samplewise"])
def test_exact_match_of_sequences_matches_torchmetrics(task, multidim_average):
    preds, target = make_sequences(task, 2)
    # torchmetrics counts a row whose labels are all ignored as correct, so replace each -1 by 1.
    target = target.abs() if task["task"] == "multilabel" else target
    options = task | {"multidim_average": multidim_average, "ignore_index": -1}
    expected = torchmetrics_classification.ExactMatch(**options)(preds, target)
    assert 0 < expected.mean() < 1
    assert_values_close(cm.ExactMatch(**options)(preds, target), expected, rtol=1e-6)
    uniformly_weighted_value = cm.ExactMatch(**options)(preds, target, torch.full((12,), 0.3))
    assert_values_close(uniformly_weighted_value, expected, rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("zero_division", [0, 1])
def test_samples_average_matches_scikit_learn(weighted, zero_division):
    rng = np.random.default_rng(0)
    preds, target = rng.random((2, 60, 4)) < 0.3
    weights = rng.random(60) if weighted else None
    options = {"average": "samples", "zero_division": zero_division}
    metric_options = {"task": "multilabel", "num_labels": 4, "classes": [3, 0, 1]} | options
    members = {
        "precision": cm.Precision(**metric_options),
        "recall": cm.Recall(**metric_options),
        "f1": cm.F1Score(**metric_options),
        "jaccard": cm.JaccardIndex(**metric_options),
    }
    for name, value in cm.MetricCollection(members)(preds, target, weights).items():
        oracle = getattr(sk, f"{name}_score")
        expected = oracle(target, preds, labels=[3, 0, 1], sample_weight=weights, **options)
        assert_values_close(value, expected)


def test_samples_averages_with_different_settings_are_independent():
    task = {"task": "multilabel", "num_labels": 3, "average": "samples"}
    members = {str(beta): cm.FBetaScore(**task, beta=beta) for beta in (0, math.inf)}
    metrics = cm.MetricCollection(members)
    metrics.update([[1, 1, 0]], [[1, 0, 0]])
    metrics.merge_state(metrics.clone())
    # `beta=0` gives the precision, and `beta=inf` the recall.
    assert [value.item() for value in metrics.compute().values()] == [0.5, 1]
    with pytest.raises(ValueError, match="other settings"):
        members["0"].clone().merge_state(members["inf"])


def test_ignored_sample_gives_nan_and_empty_batch_adds_no_sample():
    metric = cm.F1Score("binary", multidim_average="samplewise", ignore_index=-1)
    metric.update([], [])
    assert metric.compute().shape == (0,)
    metric.update([[1, 1], [1, 0]], [[-1, -1], [1, 0]])
    assert_values_close(metric.compute(), np.array([math.nan, 1]))


@pytest.mark.parametrize(
    "metric",
    [
        cm.ExactMatch(**MULTILABEL),
        cm.F1Score(**MULTILABEL, average="samples"),
        cm.F1Score(**MULTILABEL, multidim_average="samplewise"),
    ],
)
def test_logits_passed_as_probabilities_raise(metric):
    metric.update([[1.5, 0.2, 0.7]], [[1, 0, 1]])
    with pytest.raises(ValueError, match="from_logits=True"):
        metric.compute()


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("average", ["macro", "micro", None])
@pytest.mark.parametrize("weighted", [False, True])
def test_mean_over_samples_and_its_interval_match_oracles(device, average, weighted):
    generator = torch.Generator().manual_seed(0)
    target, random_labels = torch.randint(3, (2, 30, 12), generator=generator)
    preds = target.where(torch.rand(target.shape, generator=generator) < 0.6, random_labels)
    weights = torch.randint(1, 4, target.shape, generator=generator) if weighted else None
    target[7] = -100  # Ignore every position of sample 7.
    sklearn_options = {"labels": [0, 1, 2], "average": average, "zero_division": 0}
    valid_samples = [sample for sample in range(30) if sample != 7]
    sample_values = np.array(
        [
            sk.f1_score(
                target[sample],
                preds[sample],
                sample_weight=weights[sample] if weighted else None,
                **sklearn_options,
            )
            for sample in valid_samples
        ]
    )
    settings = {"num_classes": 3, "ignore_index": -100, "classes": [0, 1, 2], "average": average}
    metric = cm.F1Score("multiclass", **settings, multidim_average="mean").to(device)
    for batch_slice in (slice(0, 16), slice(16, None)):
        inputs = (preds, target, weights) if weighted else (preds, target)
        metric.update(*(tensor[batch_slice].to(device) for tensor in inputs))
    np.testing.assert_allclose(metric.compute().cpu(), sample_values.mean(0), rtol=1e-12)
    # The expected interval is Wilson's, for the number of Bernoulli trials whose mean has the same
    # variance as the mean of `sample_values`.
    effective_count = (
        len(sample_values)
        * sample_values.mean(0)
        * (1 - sample_values.mean(0))
        / sample_values.var(0)
    )
    expected = proportion_confint(
        sample_values.mean(0) * effective_count, effective_count, method="wilson"
    )
    np.testing.assert_allclose([bound.cpu() for bound in metric.interval()], expected, rtol=1e-9)


def test_binary_samples_average_error_suggests_multidim_average_mean():
    with pytest.raises(ValueError, match='multidim_average="mean"'):
        cm.F1Score("binary", average="samples")

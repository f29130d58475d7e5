"""A masked class (score -inf) is never in the top k, even if fewer than k classes are unmasked."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import parametrize_kernels

TOP_K = 3


def make_masked_data(num_classes, row_count=48):
    """Return logits with 1 to 4 unmasked classes, targets, and the expected predictions.

    A row predicts its target if that is among its `TOP_K` highest unmasked classes, and otherwise
    its top class.
    """
    rng = np.random.default_rng(0)
    logits = np.full((row_count, num_classes), -math.inf, np.float32)
    target = rng.integers(4, size=row_count)
    predictions = []
    for scores, label in zip(logits, target, strict=True):
        unmasked_classes = rng.choice(5, rng.integers(1, 5), replace=False)
        scores[unmasked_classes] = rng.normal(size=len(unmasked_classes))
        ranked_classes = sorted(unmasked_classes, key=scores.__getitem__, reverse=True)
        predictions.append(label if label in ranked_classes[:TOP_K] else ranked_classes[0])
    return torch.from_numpy(logits), torch.from_numpy(target), np.array(predictions)


@parametrize_kernels
@pytest.mark.parametrize("num_classes", [5, pytest.param(70, marks=pytest.mark.slow)])
def test_count_metrics_treat_masked_target_as_incorrect(device, num_classes):
    logits, target, predictions = make_masked_data(num_classes)
    task = {"task": "multiclass", "num_classes": num_classes, "top_k": TOP_K}
    metrics = cm.MetricCollection(
        [cm.Accuracy(**task), cm.F1Score(**task), cm.ConfusionMatrix(**task)]
    ).to(device)
    metrics.update(logits.to(device), target.to(device))
    expected = {
        "Accuracy": sk.accuracy_score(target, predictions),
        "F1Score": sk.f1_score(target, predictions, average="macro"),
        "ConfusionMatrix": sk.confusion_matrix(target, predictions, labels=range(num_classes)),
    }
    assert_values_close(metrics.compute(), expected)


@pytest.mark.parametrize(
    "device",
    [
        "reference",
        pytest.param("numba", marks=pytest.mark.slow),
        pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow]),
    ],
    indirect=True,
)
def test_samplewise_grouped_and_two_model_metrics_treat_masked_target_as_incorrect(device):
    logits, target, predictions = make_masked_data(5)
    # Reshape the 48 rows to 24 samples of two positions.
    is_correct = (predictions == target.numpy()).reshape(24, 2)
    logits, target = logits.view(24, 2, 5).to(device), target.view(24, 2).to(device)
    task = {"task": "multiclass", "num_classes": 5, "top_k": TOP_K}

    assert_values_close(cm.ExactMatch(**task).to(device)(logits, target), is_correct.all(1).mean())
    samplewise_accuracy = cm.Accuracy(**task, multidim_average="samplewise").to(device)
    assert_values_close(samplewise_accuracy(logits, target), is_correct.mean(1))
    by_group = cm.ByGroup(cm.Accuracy(**task), 2).to(device)
    groups = torch.arange(2, device=device).repeat(24, 1)
    assert_values_close(by_group(logits, target, groups), is_correct.mean(0))
    perfect_scores = torch.eye(5)[target.cpu()].to(device)
    mcnemar_test = cm.McNemarTest(**task, independent=True).to(device)
    assert_values_close(
        mcnemar_test(logits, perfect_scores, target).difference, is_correct.mean() - 1
    )


@pytest.mark.usefixtures("reference")
def test_zero_probability_is_tied_rather_than_masked():
    accuracy = cm.Accuracy("multiclass", num_classes=3, top_k=2)
    assert accuracy([[-math.inf, -math.inf, 0.0]], [0]) == 0
    # Classes 0 and 1 tie for the second rank, and the lower index wins.
    assert accuracy([[0.0, 0.0, 1.0]], [0]) == 1
    assert accuracy([[0.0, 0.0, 1.0]], [1]) == 0

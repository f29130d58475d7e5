"""`ties="average"`, checked against an enumeration of all class permutations.

With that setting, a row whose top scores are tied counts as correct with the probability that a
random order of the tied classes ranks its target in the top k.
"""

import itertools
import math

import numpy as np
import pytest
import torch

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import parametrize_kernels

NUM_CLASSES = 4
SETTINGS = {"task": "multiclass", "num_classes": NUM_CLASSES, "ties": "average"}


def make_tied_data():
    """Return scores with many ties, and targets, for 6 samples of 10 positions.

    A score of -inf masks its class, which is then never in the top k.
    """
    rng = np.random.default_rng(0)
    scores = rng.choice([-math.inf, 0.0, 0.0, 1.0], (6, 10, NUM_CLASSES))
    scores[..., 2] = scores[..., 2].clip(0)  # Every row needs a finite score.
    return scores, rng.integers(NUM_CLASSES, size=(6, 10))


def compute_hit_fractions(scores, target, top_k):
    """Return per row the fraction of class permutations that rank the target in the top k."""
    hits = []
    for permutation in map(np.array, itertools.permutations(range(NUM_CLASSES))):
        top_classes = permutation[np.argsort(-scores[..., permutation], kind="stable")[..., :top_k]]
        is_unmasked = np.take_along_axis(scores, top_classes, -1) > -math.inf
        hits.append(((top_classes == target[..., None]) & is_unmasked).any(-1))
    return np.mean(hits, 0)


@parametrize_kernels
def test_accuracy_equals_mean_over_class_permutations(device):
    (scores, target), top_k = make_tied_data(), 2
    hit_fractions = compute_hit_fractions(scores, target, top_k)
    weights = np.linspace(0, 2, 60).reshape(6, 10)
    members = {
        "overall": cm.Accuracy(**SETTINGS, top_k=top_k),
        "per_class": cm.Accuracy(**SETTINGS, top_k=top_k, average=None),
    }
    batch = (torch.from_numpy(array).to(device) for array in (scores, target, weights))
    recalls = [
        np.average(hit_fractions, weights=weights * (target == class_index))
        for class_index in range(NUM_CLASSES)
    ]
    expected = {
        "overall": np.average(hit_fractions, weights=weights),
        "per_class": np.array(recalls),
    }
    assert_values_close(cm.MetricCollection(members).to(device)(*batch), expected)


@pytest.mark.usefixtures("reference")
def test_averaged_ties_support_samplewise_values_smoothed_targets_and_predicted_labels():
    scores, target = make_tied_data()
    hit_fractions = compute_hit_fractions(scores, target, 1)
    assert_values_close(
        cm.Accuracy(**SETTINGS, multidim_average="samplewise")(scores, target),
        hit_fractions.mean(1),
    )
    # Label smoothing of 0.2. `soft_targets="top"` takes the most probable class as the target.
    smoothed_target = 0.8 * np.eye(NUM_CLASSES)[target] + 0.2 / NUM_CLASSES
    assert_values_close(
        cm.Accuracy(**SETTINGS, soft_targets="top")(scores, smoothed_target), hit_fractions.mean()
    )
    # Predicted labels have no ties. Three of these four are correct.
    assert cm.Accuracy(**SETTINGS)([0, 1, 3, 3], [0, 1, 2, 3]) == 0.75


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("average", ["micro", "macro"])
def test_averaged_ties_have_interval_and_do_not_share_state_with_ties_first(average):
    scores, target = (array.reshape(60, *array.shape[2:]) for array in make_tied_data())
    metric = cm.Accuracy(**SETTINGS, average=average)
    value, (low, high) = metric(scores, target), metric.interval()
    assert 0 < low < value < high < 1
    members = {
        ties: cm.Accuracy(**SETTINGS | {"ties": ties}, average=average)
        for ties in ("first", "average")
    }
    values = cm.MetricCollection(members)(scores, target)
    assert values["average"] == value != values["first"]


def test_constructor_rejects_invalid_tie_settings():
    with pytest.raises(ValueError, match='applies to "multiclass" tasks only'):
        cm.Accuracy("binary", ties="average")
    with pytest.raises(ValueError, match="requires one target class per row"):
        cm.Accuracy(**SETTINGS, soft_targets="share")
    with pytest.raises(ValueError, match="`ties`"):
        cm.Accuracy(**SETTINGS | {"ties": "random"})

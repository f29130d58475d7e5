"""On inputs where this package and torchmetrics differ, this package matches scikit-learn."""

import numpy as np
import pytest
import torch
import torchmetrics.classification
from scipy.special import expit
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from torch_clfmetrics import classification

pytestmark = [pytest.mark.usefixtures("reference"), pytest.mark.filterwarnings("ignore")]
THREE_CLASS_SCORES = np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.4, 0.5, 0.1], [0.5, 0.3, 0.2]])


def compute_calibration_error(target, probabilities):
    """Return the calibration error of `probabilities` that all lie in the same one of two bins."""
    (frequency,), (confidence,) = calibration_curve(target, probabilities, n_bins=2)
    return abs(frequency - confidence)


# Each case is (class name, arguments, batches, a function that returns scikit-learn's value).
CASES = {
    "batch of logits within the unit interval": (
        "BinaryAccuracy",
        {},
        [([0.2, 0.4], [1, 1]), ([-3.0, 2.0], [0, 1])],
        lambda: sk.accuracy_score([1, 1, 0, 1], expit([0.2, 0.4, -3, 2]) > 0.5),
    ),
    "saturated sigmoid": (
        "BinaryAUROC",
        {},
        [([20.0, 30.0, -1.0], [0, 1, 0])],
        lambda: sk.roc_auc_score([0, 1, 0], [20, 30, -1]),
    ),
    "class without positives": (
        "MulticlassAUROC",
        {"num_classes": 3},
        [(THREE_CLASS_SCORES, [0, 1, 0, 1])],
        # Class 2 never occurs in the target, so it is excluded from the mean.
        lambda: np.mean(
            [
                sk.roc_auc_score(np.arange(4) % 2 == label, THREE_CLASS_SCORES[:, label])
                for label in (0, 1)
            ]
        ),
    ),
    "scores beyond the thresholds": (
        "BinaryAUROC",
        {"thresholds": [0.25, 0.75]},
        [([0.1, 0.5, 0.5, 0.9], [0, 0, 1, 1])],
        lambda: sk.roc_auc_score([0, 0, 1, 1], [0.1, 0.5, 0.5, 0.9]),
    ),
    "constant predictions": (
        "BinaryMatthewsCorrCoef",
        {},
        [([1, 1, 1, 1], [1, 1, 1, 0])],
        lambda: sk.matthews_corrcoef([1, 1, 1, 0], [1, 1, 1, 1]),
    ),
    "probability of one": (
        "BinaryCalibrationError",
        {"n_bins": 2},
        [([0.6, 1.0], [1, 0])],
        lambda: compute_calibration_error([1, 0], [0.6, 1.0]),
    ),
    "tied labels": (
        "MultilabelRankingLoss",
        {"num_labels": 2},
        [([[0.5, 0.5]], [[0, 1]])],
        lambda: sk.label_ranking_loss([[0, 1]], [[0.5, 0.5]]),
    ),
    "ignored label": (
        "MultilabelCoverageError",
        {"num_labels": 3, "ignore_index": -1},
        [([[0.9, 0.5, 0.1]], [[1, -1, 0]])],
        lambda: sk.coverage_error([[1, 0]], [[0.9, 0.1]]),
    ),
    "ignored sample": (
        "MultilabelExactMatch",
        {"num_labels": 2, "ignore_index": -1},
        [([[1, 0], [1, 0], [1, 1]], [[1, 0], [0, 1], [-1, -1]])],
        lambda: sk.accuracy_score([[1, 0], [0, 1]], [[1, 0], [1, 0]]),
    ),
}


@pytest.mark.parametrize(
    ("class_name", "arguments", "batches", "oracle"), CASES.values(), ids=CASES
)
def test_value_matches_scikit_learn_and_differs_from_torchmetrics(
    class_name, arguments, batches, oracle
):
    def compute_value(package):
        metric = getattr(package, class_name)(**arguments)
        for batch in batches:
            metric.update(*map(torch.tensor, batch))
        return float(metric.compute())

    assert compute_value(classification) == pytest.approx(oracle(), abs=1e-6)
    assert compute_value(torchmetrics.classification) != pytest.approx(oracle(), abs=1e-2)

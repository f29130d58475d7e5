"""Screen for a rare disease: choose a threshold by cost, check calibration, compare two models.

python examples/screening.py
"""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torch_clfmetrics as cm

# Indexed by [true class][predicted class]: a false negative costs as much as ten false positives.
COSTS = [[0, 1], [10, 0]]


def load_splits():
    """Return training, validation and test splits, in which about one tumor in six is malignant."""
    features, is_benign = load_breast_cancer(return_X_y=True)
    # Keep every benign tumor and a third of the malignant ones, so that the disease is rare.
    is_sampled = (is_benign == 1) | (np.arange(len(is_benign)) % 3 == 0)
    features = features[is_sampled, :6]  # The first six of the 30 features.
    target = 1 - is_benign[is_sampled]
    folds = StratifiedKFold(3, shuffle=True, random_state=0).split(features, target)
    return [(features[indices], target[indices]) for _, indices in folds]


def fit_models(features, target):
    """Return a fitted logistic regression, and a fitted naive Bayes model as its baseline."""
    logistic_regression = make_pipeline(StandardScaler(), LogisticRegression())
    return logistic_regression.fit(features, target), GaussianNB().fit(features, target)


def main():
    training_split, validation_split, (test_features, test_target) = load_splits()
    validation_features, validation_target = validation_split
    model, baseline_model = fit_models(*training_split)
    # Each model's scores are its predicted probabilities that a tumor is malignant.
    validation_scores = model.predict_proba(validation_features)[:, 1]
    test_scores = model.predict_proba(test_features)[:, 1]
    baseline_scores = baseline_model.predict_proba(test_features)[:, 1]

    # Choose the threshold on the validation data, and evaluate it on the test data.
    best_threshold = cm.BestThreshold("binary", objective="cost", costs=COSTS)
    threshold = best_threshold(validation_scores, validation_target).threshold
    print(f"threshold: {threshold:.6f}")
    for name, score_threshold in {"0.5": 0.5, "the chosen threshold": threshold}.items():
        expected_cost = cm.ExpectedCost("binary", costs=COSTS, score_threshold=score_threshold)
        print(f"cost at {name}: {expected_cost(test_scores, test_target):.6f}")

    # Check whether the scores are calibrated probabilities.
    calibration_error = cm.CalibrationError("binary", n_bins=5)(test_scores, test_target)
    print(f"calibration error: {calibration_error:.6f}")

    # Test whether the two models' AUROC on the same patients differs significantly.
    comparison = cm.DeLongTest("binary")(test_scores, baseline_scores, test_target)
    print(f"AUROC difference: {comparison.difference:.6f}")
    print(f"p-value: {comparison.p_value:.6f}\n")

    class_names = ["benign", "malignant"]
    report = cm.ClassificationReport("binary", class_names=class_names, score_threshold=threshold)
    report.update(test_scores, test_target)
    print(report)


if __name__ == "__main__":
    main()

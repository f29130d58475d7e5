"""Run the screening example, and check its output against scikit-learn and DeLong's test."""

import re
import runpy

import numpy as np
import pytest
from scipy.stats import norm
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from tests.support.checkout import ROOT

SCRIPT = ROOT / "examples" / "screening.py"


def compute_placement_values(scores, target):
    """Return DeLong's placement values of the positives, and those of the negatives.

    A row's value is the fraction of its pairs with rows of the other class in which the positive
    has the higher score. A tie counts as 1/2.
    """
    concordance = (1 + np.sign(scores[target == 1, None] - scores[None, target == 0])) / 2
    return concordance.mean(1), concordance.mean(0)


def test_printed_values_match_scikit_learn_and_delong(capsys):
    example = runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr().out
    # Parse the lines of the form "name: value".
    printed = {
        name: float(value) for name, value in re.findall(r"^(.+): (\S+)$", output, re.MULTILINE)
    }

    training_split, (validation_features, validation_target), (test_features, test_target) = (
        example["load_splits"]()
    )
    model, baseline_model = example["fit_models"](*training_split)
    # A risk is the predicted probability of the positive class.
    validation_risk, test_risk = (
        model.predict_proba(features)[:, 1] for features in (validation_features, test_features)
    )
    baseline_risk = baseline_model.predict_proba(test_features)[:, 1]

    def compute_cost(scores, target, score_threshold):
        return (
            sk.confusion_matrix(target, scores >= score_threshold) * example["COSTS"]
        ).sum() / len(target)

    threshold = min(
        np.sort(validation_risk),
        key=lambda score_threshold: compute_cost(
            validation_risk, validation_target, score_threshold
        ),
    )
    positive_fractions, mean_risks = calibration_curve(test_target, test_risk, n_bins=5)
    bin_counts = np.histogram(test_risk, 5, (0, 1))[0]
    auroc_difference = sk.roc_auc_score(test_target, test_risk) - sk.roc_auc_score(
        test_target, baseline_risk
    )
    placement_differences = map(
        np.subtract,
        compute_placement_values(test_risk, test_target),
        compute_placement_values(baseline_risk, test_target),
    )
    standard_error = np.sqrt(
        sum(values.var(ddof=1) / len(values) for values in placement_differences)
    )
    expected = {
        "threshold": threshold,
        "cost at 0.5": compute_cost(test_risk, test_target, 0.5),
        "cost at the chosen threshold": compute_cost(test_risk, test_target, threshold),
        "calibration error": np.average(
            abs(positive_fractions - mean_risks), weights=bin_counts[bin_counts > 0]
        ),
        "AUROC difference": auroc_difference,
        "p-value": 2 * norm.sf(abs(auroc_difference) / standard_error),
    }
    # Values are printed with six decimals.
    assert printed == pytest.approx(expected, abs=5e-7)
    assert printed["cost at the chosen threshold"] < printed["cost at 0.5"]
    assert re.search(rf"Recall +{sk.recall_score(test_target, test_risk >= threshold):.3f}", output)

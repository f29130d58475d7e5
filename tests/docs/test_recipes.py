"""Check the results of docs/recipes.md against scikit-learn, SciPy and statsmodels."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn import metrics as sk
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from torch.nn.functional import cross_entropy

from tests.conformance.case import assert_values_close
from tests.support.checkout import ROOT
from tests.support.pages import run_page


@pytest.mark.slow
def test_recipes_match_other_libraries(reference, monkeypatch):
    # The attributes of `page` are the variables that the recipes define. `page.test` and
    # `page.validation` are row indices. Each comment below names the section that is checked.
    page = run_page(ROOT / "docs" / "recipes.md", monkeypatch)
    logits, digits = page.logits[page.test], page.digits[page.test]

    # Deploy a threshold
    is_detected = logits[:, 3] >= page.point.threshold
    assert_values_close(page.recall.compute(), sk.recall_score(digits == 3, is_detected))

    # Temperature scaling
    validation_logits, validation_digits = (
        page.logits[page.validation],
        page.digits[page.validation],
    )
    minimum = minimize_scalar(
        lambda temperature: cross_entropy(
            validation_logits / temperature, validation_digits
        ).item(),
        bracket=(0.5, 1),
    )
    assert_values_close(page.temperature, minimum.x, rtol=1e-6)

    # Out-of-distribution detection
    fpr, tpr, _ = sk.roc_curve(page.is_known, page.detection_scores, drop_intermediate=False)
    assert_values_close(page.detection["FPRAtTPR"].compute(), fpr[tpr >= 0.95].min())

    # Conformal coverage and set size
    prediction_sets = (logits.softmax(1) >= page.cutoff).numpy()
    assert_values_close(
        page.coverage, prediction_sets[np.arange(len(prediction_sets)), digits].mean()
    )
    assert_values_close(page.set_size, prediction_sets.sum(1).mean())

    # Folds and seeds. `page.runs` holds the test logits of one model per seed.
    assert_values_close(
        page.values,
        np.array([sk.accuracy_score(digits, run_logits.argmax(1)) for run_logits in page.runs]),
    )
    # Three or more models. `page.ranks` holds the indices that sort the p-values.
    is_correct = [run_logits.argmax(1) == digits for run_logits in page.runs]
    contingency_tables = (sk.confusion_matrix(is_correct[a], is_correct[b]) for a, b in page.pairs)
    adjusted_p_values = multipletests(
        [mcnemar(table).pvalue for table in contingency_tables], method="holm"
    )[1]
    assert_values_close(page.adjusted, adjusted_p_values[page.ranks], rtol=1e-9)

    # Long-tail accuracy
    for name, classes in page.parts.items():
        expected = sk.recall_score(digits, logits.argmax(1), labels=classes, average="macro")
        assert_values_close(page.long_tail[name].compute(), expected)

    # The worst samples
    losses = cross_entropy(logits, digits, reduction="none")
    assert_values_close(page.worst, page.test[losses.topk(3).indices])

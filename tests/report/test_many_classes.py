"""The intervals and the confused pairs of a report on many classes.

A confused pair is a true class and a different predicted class, with their number of rows.
"""

import numpy as np
import pytest
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.data import make_data

pytestmark = pytest.mark.usefixtures("reference")


def build_report_and_confusion_matrix(class_count, **options):
    data = make_data("multiclass", row_count=100 * class_count, width=class_count)
    # Make a random two thirds of the rows correct: those whose group is not 0.
    predicted = np.where(data.groups > 0, data.target, data.preds.argmax(1))
    report = cm.ClassificationReport(**data.settings, scores=False, **options)
    report.update(predicted, data.target)
    return report, sk.confusion_matrix(data.target, predicted)


def test_f1_intervals_of_many_classes_are_transformed_wilson_intervals():
    # Above 100 classes (`_MAX_RESAMPLED_CLASSES`), the F1 intervals are not resampled.
    report, matrix = build_report_and_confusion_matrix(120)
    true_positives = matrix.diagonal()
    jaccard_bounds = np.array(
        proportion_confint(
            true_positives, matrix.sum(0) + matrix.sum(1) - true_positives, method="wilson"
        )
    )
    bounds = [(row["f1_low"], row["f1_high"]) for row in report.to_dict()["classes"].values()]
    # F1 is 2 J / (1 + J), where the Jaccard index J is a proportion.
    np.testing.assert_allclose(
        np.transpose(bounds), 2 * jaccard_bounds / (1 + jaccard_bounds), rtol=1e-9
    )


# Above 25 classes (`MAX_LISTED_CLASSES`), the report lists only those with the lowest F1.
@pytest.mark.parametrize(("class_count", "clustered"), [(30, False), (120, True)])
def test_table_of_worst_classes_has_intervals(class_count, clustered):
    text = str(build_report_and_confusion_matrix(class_count, clustered=clustered)[0])
    # The table lists 10 classes, and formats each interval as "low to high".
    assert text.partition("lowest in F1")[2].count(" to ") == 10


def test_report_lists_requested_number_of_confused_pairs():
    report, matrix = build_report_and_confusion_matrix(8, confused_pairs=12)
    error_counts = sorted(matrix[(matrix > 0) & ~np.eye(8, dtype=bool)], reverse=True)
    for pair_count in 12, 0, None:
        report.confused_pairs = pair_count
        listed_counts = [pair["rows"] for pair in report.to_dict()["confusions"]]
        assert listed_counts == error_counts[:pair_count]
    with pytest.raises(ValueError, match="`confused_pairs` must be an integer of 0 or more"):
        report.confused_pairs = -1

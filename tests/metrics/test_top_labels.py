"""`PrecisionAtK` and `RecallAtK` of each multilabel row's k labels with the highest scores."""

import math

import numpy as np
import pytest
import torch
from statsmodels.stats.proportion import proportion_confint
from torchmetrics.retrieval import RetrievalPrecision, RetrievalRecall

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from torch_clfmetrics.functional import precision_at_k, recall_at_k
from torch_clfmetrics.kernels.cpu import top_labels as cpu_top_labels
from torch_clfmetrics.kernels.reference import top_labels as reference_top_labels

SAMPLES_AVERAGE_SETTINGS = {"task": "multilabel", "average": "samples"}


def create_collection(label_count, k):
    metric_classes = cm.PrecisionAtK, cm.RecallAtK
    return cm.MetricCollection(
        [
            metric_class(**SAMPLES_AVERAGE_SETTINGS, num_labels=label_count, k=k)
            for metric_class in metric_classes
        ]
    )


def test_top_label_scores_match_torchmetrics_retrieval_metrics(reference):
    data = make_data("multilabel", width=6)
    preds, target = data.get_tensor("preds"), data.get_tensor("target")
    assert not target.any(1).all()  # Some row has no positive label.
    # torchmetrics treats each row as one query.
    query_indices = torch.arange(len(data))[:, None].expand_as(target)
    expected = {
        "PrecisionAtK": RetrievalPrecision(top_k=2)(preds, target, query_indices),
        "RecallAtK": RetrievalRecall(empty_target_action="skip", top_k=2)(
            preds, target, query_indices
        ),
    }
    # torchmetrics computes in float32.
    assert_values_close(create_collection(6, 2)(preds, target), expected, rtol=1e-6)


# The CPU loop has separate code for rows of up to 128 labels (`_MAX_SHORT_ROW_LENGTH`), and for k
# up to 16 (`_MAX_INSERTION_LENGTH`). k may also equal or exceed the number of labels.
@pytest.mark.parametrize("k", [1, 2, 7, 200, 1000])
@pytest.mark.parametrize("label_count", [50, 200], ids=["short rows", "long rows"])
def test_cpu_loop_matches_reference_on_ties_masks_and_excluded_labels(label_count, k):
    generator = torch.Generator().manual_seed(k)
    # Rounding creates ties.
    scores = torch.randn(40, label_count, generator=generator).mul(10).round().bfloat16()
    # A score of -inf masks a label. Mask the low scores and all of row 0, and tie row 1 at +inf.
    scores[scores < -10], scores[0], scores[1, :3] = -math.inf, -math.inf, math.inf
    # The value -1 marks an excluded label, whose score may be NaN. Row 3 is entirely excluded.
    validated_labels = torch.randint(-1, 2, scores.shape, generator=generator, dtype=torch.int8)
    scores[2, :9], validated_labels[2, :9], validated_labels[3] = math.nan, -1, -1
    assert_values_close(
        cpu_top_labels.count_top_labels(scores, validated_labels, k),
        reference_top_labels.count_top_labels(scores, validated_labels, k),
    )


def test_label_with_score_of_negative_infinity_is_never_in_top_k(reference):
    batch = [[0.5, -math.inf, -math.inf]], [[1, 1, 0]]
    assert precision_at_k(*batch, **SAMPLES_AVERAGE_SETTINGS, num_labels=3, k=2) == 0.5
    assert recall_at_k(*batch, **SAMPLES_AVERAGE_SETTINGS, num_labels=3, k=3) == 0.5


def test_million_labels_use_fixed_size_state():
    label_count = 10**6
    preds = torch.arange(float(label_count)).repeat(2, 1)
    target = torch.zeros(2, label_count, dtype=torch.bool)
    target[0, [0, 1, -1, -5]], target[1, -6] = True, True
    metrics = create_collection(label_count, 5)
    metrics.update(preds, target)
    # The top 5 labels include 2 of the first row's 4 positives, and not the second row's positive.
    assert_values_close(metrics.compute(), {"PrecisionAtK": 0.2, "RecallAtK": 0.25})
    assert metrics["RecallAtK"].totals.shape == create_collection(6, 5)["RecallAtK"].totals.shape
    assert not metrics["RecallAtK"].rows  # No scores are stored.


def test_interval_of_precision_at_one_is_wilson_interval(reference):
    data = make_data("multilabel", row_count=400)
    metric = cm.PrecisionAtK(**SAMPLES_AVERAGE_SETTINGS, num_labels=4, k=1)
    metric.update(data.preds, data.target)
    hit_count = data.target[np.arange(400), data.preds.argmax(1)].sum()
    # `interval` estimates the number of trials from the variance, which gives about 400 +/- 1.
    assert_values_close(
        metric.interval(), proportion_confint(hit_count, 400, method="wilson"), atol=1e-3
    )


def test_samples_average_rejects_other_tasks_and_thresholds():
    with pytest.raises(ValueError, match='"multilabel" tasks only'):
        cm.PrecisionAtK("multiclass", num_classes=3, k=1, average="samples")
    with pytest.raises(ValueError, match="`thresholds` and `score_thresholds` must be None"):
        cm.RecallAtK(**SAMPLES_AVERAGE_SETTINGS, num_labels=3, k=1, thresholds=10)

"""Per-sample losses, their mean, and per-label losses."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import losses
from tests.conformance.data import make_data
from torch_clfmetrics.statistics import per_sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAMPLE_COUNT, POSITION_COUNT = 4, 30


def reshape_to_samples(tensor):
    return tensor.unflatten(0, (SAMPLE_COUNT, POSITION_COUNT))


@pytest.mark.compiled_sample(cpu=(3, 12), triton=(1, 5))
@pytest.mark.parametrize(
    ("case", "task"), [(case, task) for case in losses.CASES for task in case.tasks], ids=str
)
@settings(max_examples=2)
@given(draws=st.data())
def test_samplewise_and_mean_losses_match_oracle(case, task, device, draws):
    data = make_data(
        task,
        row_count=SAMPLE_COUNT * POSITION_COUNT,
        width=3,
        from_logits=True,
        ignore_index=-100,
        weight_type="fractional",
    ).to(device)
    # Ignore every target of the first sample, whose value is then NaN.
    data = replace(
        data,
        target=np.concat([0 * data.target[:POSITION_COUNT] - 100, data.target[POSITION_COUNT:]]),
    )
    options = draws.draw(case.options(data))
    row_indices_by_sample = np.arange(len(data)).reshape(SAMPLE_COUNT, POSITION_COUNT)
    sample_values = np.array(
        [case.oracle(data[rows], **options) for rows in row_indices_by_sample[1:]]
    )
    members = {
        multidim_average: case.build(data, options | {"multidim_average": multidim_average})
        for multidim_average in ("samplewise", "mean")
    }
    metrics = cm.MetricCollection(members)
    for batch_slice in (slice(0, 2), slice(2, None)):
        metrics.update(
            *(reshape_to_samples(tensor)[batch_slice] for tensor in case.get_arguments(data))
        )
    expected = {
        "samplewise": np.concat([sample_values[:1] * math.nan, sample_values]),
        "mean": sample_values.mean(0),
    }
    assert_values_close(metrics.compute(), expected, **case.get_tolerance(data))


@pytest.mark.slow
def test_composite_statistic_components_share_chunk_boundaries(monkeypatch):
    """`NormalizedEntropy` reads accumulators of different sizes, whose chunks must stay aligned."""
    data = make_data("multiclass", row_count=SAMPLE_COUNT * POSITION_COUNT, width=3)
    # Lower the limit, so that the four samples do not fit in one chunk.
    monkeypatch.setattr(per_sample, "MAX_PER_SAMPLE_ELEMENTS", 35)
    metric = cm.NormalizedEntropy(**data.settings, multidim_average="samplewise")
    row_indices_by_sample = np.arange(len(data)).reshape(SAMPLE_COUNT, POSITION_COUNT)
    expected = np.array(
        [losses.compute_normalized_entropy(data[rows]) for rows in row_indices_by_sample]
    )
    assert_values_close(
        metric(
            reshape_to_samples(data.get_tensor("preds")),
            reshape_to_samples(data.get_tensor("target")),
        ),
        expected,
    )


def test_large_loss_accumulator_is_not_stored_as_sparse_counts():
    """Large per-sample counts are stored in a sparse layout, which cannot represent losses."""
    scores, target = torch.randn(2, 1, 400, dtype=torch.float64), torch.tensor([[3], [7]])
    options = {
        "num_classes": 400,
        "multiclass_mode": "one-vs-all",
        "multidim_average": "samplewise",
    }
    # The sign is 1 for the true class, and -1 for every other class.
    signs = 2 * torch.eye(400)[target[:, 0]] - 1
    assert_values_close(
        cm.HingeLoss("multiclass", **options)(scores, target), (1 - signs * scores[:, 0]).relu()
    )


@pytest.mark.quick_sample(5)
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "metric_class",
    [cm.CrossEntropy, cm.Perplexity, cm.LogLikelihood, cm.BrierScore, cm.BrierSkillScore],
)
def test_interval_over_samples_has_nominal_coverage_with_correlated_rows(metric_class):
    generator, trial_count, sample_count = torch.Generator().manual_seed(0), 400, 60
    # The 8 rows of a sample share one margin, which makes their losses correlated.
    sample_margins = 1 + 0.7 * torch.randn(trial_count * sample_count, 1, generator=generator)
    target = torch.arange(8).expand(trial_count * sample_count, 8) % 2
    logits = sample_margins * (2 * target - 1) + torch.randn(target.shape, generator=generator)
    metric = metric_class("binary", from_logits=True, multidim_average="mean")
    # The value over the samples of all trials approximates the population value.
    true_value, covered_count = metric(logits, target), 0
    for batch in zip(logits.split(sample_count), target.split(sample_count), strict=True):
        metric.reset()
        metric.update(*batch)
        low, high = metric.interval()
        covered_count += bool(low <= true_value <= high)
    # The nominal coverage is 0.95, and its standard error over 400 trials is 0.011.
    assert 0.91 <= covered_count / trial_count <= 0.985


def test_per_label_loss_has_own_key_and_binary_interval():
    data = make_data("multilabel", width=2)
    per_label_loss = cm.CrossEntropy(**data.settings, average=None)
    metrics = cm.MetricCollection({"loss": per_label_loss}, class_names=["click", "buy"])
    metrics.update(data.preds, data.target)
    for index, name in enumerate(["click", "buy"]):
        preds, target = data.preds[:, index], data.target[:, index]
        assert_values_close(cm.as_numbers(metrics)[f"loss/{name}"], sk.log_loss(target, preds))
        binary_metric = cm.CrossEntropy("binary")
        binary_metric.update(preds, target)
        assert_values_close(
            [bound[index] for bound in per_label_loss.interval()], binary_metric.interval()
        )


def test_means_with_different_settings_are_independent_and_invalid_averages_raise():
    settings = {"task": "binary", "multidim_average": "mean"}
    members = {
        str(scale_by_half): cm.BrierScore(**settings, scale_by_half=scale_by_half)
        for scale_by_half in (False, True)
    }
    assert_values_close(
        cm.MetricCollection(members)([[0.5, 0.5]], [[0, 1]]), {"False": 0.5, "True": 0.25}
    )
    with pytest.raises(ValueError, match='"multilabel" tasks only'):
        cm.CrossEntropy("multiclass", num_classes=3, average=None)
    with pytest.raises(ValueError, match="all labels of a row together"):
        cm.RankingLoss("multilabel", num_labels=3, average=None)

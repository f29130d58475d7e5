"""DeLong's interval and test, checked against a pairwise oracle and by simulation."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases.ranking import (
    compute_delong_moments,
    compute_pair_matrix,
    get_binary_problems,
)
from tests.conformance.data import make_data

# Over 1,000 trials, a simulated rate of 0.95 or 0.05 has a standard error of 0.007. The simulations
# allow a deviation of 0.02.
TRIAL_COUNT = 1000


def compute_logit_interval(auroc, variance):
    """Return the 95% normal interval of logit(`auroc`), transformed back to the AUROC scale."""
    margin = stats.norm.ppf(0.975) * np.sqrt(variance) / (auroc * (1 - auroc))
    return tuple(special.expit(special.logit(auroc) + sign * margin) for sign in (-1, 1))


def compute_interval(metric, *batch):
    metric.reset()
    metric.update(*batch)
    return metric.interval(independent=True)


def compute_interval_on_shard(rank, metric, shards):
    return compute_interval(metric, *shards[rank])


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("weight_type", [None, "integer"])
def test_interval_matches_pairwise_oracle(task, weight_type):
    data = make_data(task, row_count=120, has_ties=True, weight_type=weight_type, ignore_index=-1)
    metric = cm.AUROC(**data.settings, average=None)
    moments = np.array(
        [compute_delong_moments(compute_pair_matrix(rows)) for rows in get_binary_problems(data)]
    )
    expected = compute_logit_interval(*moments.squeeze().T)
    assert_values_close(
        compute_interval(metric, data.preds, data.target, data.weights), expected, rtol=1e-10
    )


def test_binned_interval_matches_interval_of_tied_scores():
    data, thresholds = make_data("binary", row_count=120), [0.25, 0.5, 0.75]
    expected = compute_logit_interval(
        *compute_delong_moments(
            compute_pair_matrix(*get_binary_problems(data, thresholds=thresholds))
        )
    )
    metric = cm.AUROC("binary", thresholds=thresholds)
    assert_values_close(compute_interval(metric, data.preds, data.target), expected, rtol=1e-10)


@pytest.mark.slow
def test_duplicate_labels_do_not_narrow_interval_of_mean(three_ranks):
    data = make_data("binary", row_count=120, has_ties=True, weight_type="integer")
    expected = compute_logit_interval(
        *compute_delong_moments(compute_pair_matrix(data.select_valid_rows()))
    )
    # Repeat the binary problem as three identical labels.
    batch = (np.tile(data.preds[:, None], 3), np.tile(data.target[:, None], 3), data.weights)
    # Rank 1 has no rows.
    shards = [[array[rows] for array in batch] for rows in (slice(50), slice(0), slice(50, None))]
    for bounds in three_ranks.run(
        compute_interval_on_shard, cm.AUROC("multilabel", num_labels=3), shards
    ):
        assert_values_close(bounds, expected, rtol=1e-10)


def test_perfect_ranking_of_few_rows_has_nonzero_interval_width():
    bounds = compute_interval(cm.AUROC("binary"), [0.1, 0.2, 0.3, 0.8, 0.9], [0, 0, 0, 1, 1])
    # Two positives form only two independent pairs with the negatives, so the lower bound is the
    # Clopper-Pearson bound for two successes in two trials.
    assert_values_close(bounds, (stats.binomtest(2, 2).proportion_ci().low, 1), rtol=1e-9)


@pytest.mark.parametrize("auroc", [0.05, 0.5, 0.8, 0.95])
@pytest.mark.parametrize("prevalence", [0.5, 0.2])
def test_interval_has_nominal_coverage_at_500_rows(auroc, prevalence):
    """Each label is an independent trial, with normal scores whose true AUROC is `auroc`."""
    rng = np.random.default_rng(0)
    target = rng.random((500, 2 * TRIAL_COUNT)) < prevalence
    scores = rng.normal(size=target.shape) + math.sqrt(2) * stats.norm.ppf(auroc) * target
    metric = cm.AUROC("multilabel", num_labels=2 * TRIAL_COUNT, average=None)
    low, high = compute_interval(metric, scores, target)
    assert 0.93 <= ((low <= auroc) & (auroc <= high)).double().mean() <= 0.97


def test_interval_of_mean_over_correlated_labels_has_nominal_coverage():
    # With unit-variance normal noise, shifting the positives by d gives an AUROC of
    # norm.cdf(d / sqrt(2)). Here d is sqrt(2).
    rng, auroc, covered_count = np.random.default_rng(0), stats.norm.cdf(1), 0
    metric = cm.AUROC("multilabel", num_labels=3)
    for _ in range(TRIAL_COUNT):
        target = rng.normal(size=(500, 1)) + rng.normal(size=(500, 3)) > 0.5
        # The noise is correlated between the labels, and has variance 0.8^2 + 0.6^2 = 1.
        noise = rng.normal(size=(500, 1)) * 0.8 + rng.normal(size=(500, 3)) * 0.6
        low, high = compute_interval(metric, noise + math.sqrt(2) * target, target)
        covered_count += bool(low <= auroc <= high)
    assert 0.93 <= covered_count / TRIAL_COUNT <= 0.97


def test_type_1_error_rate_is_5_percent():
    """Each label is an independent trial, in which both models have the same true AUROC."""
    rng = np.random.default_rng(0)
    target = rng.random((500, 2 * TRIAL_COUNT)) < 0.3
    shared_scores = rng.normal(size=target.shape) + 1.5 * target
    first_preds, second_preds = shared_scores + rng.normal(size=(2, *target.shape)) * 0.5
    result = cm.DeLongTest("multilabel", num_labels=2 * TRIAL_COUNT, average=None)(
        first_preds, second_preds, target
    )
    assert 0.03 <= (result.p_value < 0.05).double().mean() <= 0.07


def test_identical_models_have_zero_difference():
    data = make_data("multiclass", from_logits=True)
    result = cm.DeLongTest(**data.settings)(data.preds, data.preds, data.target)
    # The fields are difference, statistic, p_value, low and high.
    assert_values_close(result, (0, 0, 1, 0, 0))


def test_difference_interval_accepts_custom_level():
    data, delong_test = make_data("binary"), cm.DeLongTest("binary")
    delong_test.update(data.preds, data.second_preds, data.target)
    second_data = replace(data, preds=data.second_preds)
    mean, variance = compute_delong_moments(
        compute_pair_matrix(data.select_valid_rows())
        - compute_pair_matrix(second_data.select_valid_rows())
    )
    assert_values_close(
        delong_test.interval(0.8), stats.norm.interval(0.8, mean, variance**0.5), rtol=1e-10
    )


def test_row_invalid_for_one_model_is_excluded_for_both():
    data = make_data("binary")
    first_preds, second_preds = data.get_tensor("preds"), data.get_tensor("second_preds")
    first_preds[0] = second_preds[1] = math.nan
    raising_test, skipping_test = (
        cm.DeLongTest("binary"),
        cm.DeLongTest("binary", on_invalid="skip"),
    )
    assert raising_test(first_preds, second_preds, data.target).p_value.isnan()
    with pytest.raises(ValueError, match="NaN"):
        raising_test.compute()
    pair_matrix = compute_pair_matrix(data[2:].select_valid_rows())
    pair_matrix -= compute_pair_matrix(
        replace(data, preds=data.second_preds)[2:].select_valid_rows()
    )
    assert_values_close(
        skipping_test(first_preds, second_preds, data.target).difference, pair_matrix.mean()
    )


def test_invalid_second_model_shape_leaves_state_empty():
    delong_test = cm.DeLongTest("binary")
    with pytest.raises(ValueError, match="shape"):
        delong_test.update([0.1, 0.9], [0.1, 0.9, 0.5], [0, 1])
    assert (delong_test.rows, delong_test.update_count) == ([], 0)


def test_multidimensional_input_requires_independent_flag():
    batch = (torch.rand(2, 5), torch.rand(2, 5), torch.arange(10).view(2, 5) % 2)
    default_test = cm.DeLongTest("binary")
    independent_test = cm.DeLongTest("binary", independent=True)
    default_test.update(*batch)
    independent_test.update(*batch)
    with pytest.raises(ValueError, match="independent=True"):
        default_test.compute()
    assert_values_close(
        independent_test.compute(), cm.DeLongTest("binary")(*(tensor.flatten() for tensor in batch))
    )


def test_interval_of_binned_class_average_requires_clusters():
    data = make_data("multiclass")
    with pytest.raises(ValueError, match="clustered=True"):
        compute_interval(cm.AUROC(**data.settings, thresholds=10), data.preds, data.target)


def test_difference_interval_is_clipped_to_valid_range():
    result = cm.DeLongTest("binary")([0.9, 0.8, 0.1, 0.85], [0.1, 0.3, 0.9, 0.2], [1, 1, 0, 0])
    assert -1 < result.low < result.difference < result.high == 1

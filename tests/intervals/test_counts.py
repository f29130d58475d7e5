"""Intervals of count metrics, and McNemar's test."""

import math
import random

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from torch_clfmetrics.intervals.proportions import (
    compute_bonett_price_interval,
    compute_bounded_mean_interval,
    compute_wilson_interval,
)
from torch_clfmetrics.statistics.losses import Moments

ROW_COUNT = 500
MULTICLASS = {"task": "multiclass", "num_classes": 4}
MULTILABEL = {"task": "multilabel", "num_labels": 4}


def update_from_matrix(metric, matrix):
    """Reset `metric`, and add one row per cell of the confusion `matrix`, weighted by that cell."""
    target, preds = torch.from_numpy(np.indices(np.shape(matrix)).reshape(2, -1))
    metric.reset()
    metric.update(preds, target, torch.tensor(np.ravel(matrix)))
    return metric


def create_cell_probabilities(class_frequencies, recall, error_mask=1):
    """Return the probability of each cell of a confusion matrix.

    Args:
        class_frequencies: The relative frequency of each class.
        recall: The recall of every class.
        error_mask: A mask of the (true, predicted) pairs over which the errors are spread evenly.
            The default selects all pairs.
    """
    is_error_cell = error_mask * (1 - np.eye(len(class_frequencies)))
    error_probabilities = (1 - recall) * is_error_cell / is_error_cell.sum(1, keepdims=True)
    probabilities_given_class = recall * np.eye(len(class_frequencies)) + error_probabilities
    return probabilities_given_class * np.array(class_frequencies)[:, None] / sum(class_frequencies)


def simulate_coverage(metric, probabilities, trial_count=1000):
    """Return the fraction of trials whose 95% interval contains the true value of `metric`.

    Each trial draws a confusion matrix of `ROW_COUNT` rows from the cell `probabilities`.
    """
    true_value = update_from_matrix(metric, probabilities).compute()
    matrices = np.random.default_rng(0).multinomial(ROW_COUNT, probabilities.ravel(), trial_count)
    intervals = [
        update_from_matrix(metric, matrix.reshape(probabilities.shape)).interval(independent=True)
        for matrix in matrices
    ]
    return np.mean([bool(low <= true_value <= high) for low, high in intervals])


# `success_count` and `trial_count` are the metric's numerator and denominator for the test's
# confusion matrix, which has tn = 40, fp = 5, fn = 8 and tp = 17.
@pytest.mark.parametrize(
    ("metric", "success_count", "trial_count"),
    [
        (cm.Accuracy("binary"), 57, 70),
        (cm.BaselineAccuracy("binary"), 45, 70),
        (cm.HammingDistance("multiclass", num_classes=2), 13, 70),
        (cm.Precision("binary"), 17, 22),
        (cm.Recall("binary"), 17, 25),
        (cm.Recall("multiclass", num_classes=2, average=None), [40, 17], [45, 25]),
        (cm.Precision("multiclass", num_classes=2, average="micro"), 57, 70),
        (cm.Specificity("multiclass", num_classes=2, classes=[1]), 40, 45),
        (cm.NegativePredictiveValue("binary"), 40, 48),
        (cm.JaccardIndex("binary"), 17, 30),
        (cm.ExactMatch("binary"), 57, 70),
    ],
)
def test_proportion_interval_matches_wilson(metric, success_count, trial_count):
    # statsmodels takes 1 - level, so 0.1 gives the 90% interval.
    expected = proportion_confint(np.array(success_count), np.array(trial_count), 0.1, "wilson")
    assert_values_close(
        update_from_matrix(metric, [[40, 5], [8, 17]]).interval(0.9, independent=True), expected
    )


def test_wilson_interval_has_nominal_coverage():
    successes = torch.arange(ROW_COUNT + 1, dtype=torch.float64)
    low, high = compute_wilson_interval(successes, torch.tensor(float(ROW_COUNT)), 0.95)
    for true_value in np.linspace(0.05, 0.95, 91):
        covering_successes = successes[(low <= true_value) & (true_value <= high)]
        assert 0.93 <= stats.binom.pmf(covering_successes, ROW_COUNT, true_value).sum() <= 0.97


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(
    ("metric", "probabilities"),
    [
        (cm.F1Score("binary"), create_cell_probabilities([1, 1], 0.05)),
        (cm.F1Score("binary"), create_cell_probabilities([1, 1], 0.95)),
        (cm.MatthewsCorrCoef("binary"), create_cell_probabilities([4, 1], 0.8)),
        (cm.F1Score(**MULTICLASS), create_cell_probabilities([1, 1, 1, 1], 0.05)),
        (cm.BalancedAccuracy(**MULTICLASS), create_cell_probabilities([6, 2, 1, 1], 0.95)),
        (
            cm.CohenKappa(**MULTICLASS, weights="quadratic"),
            create_cell_probabilities([1, 1, 1, 1], 0.6),
        ),
        # Rare classes that are confused only with each other maximize the variance of macro F1.
        (
            cm.F1Score(**MULTICLASS),
            create_cell_probabilities([9, 9, 1, 1], 0.7, np.kron(np.eye(2), np.ones((2, 2)))),
        ),
    ],
)
def test_bootstrap_interval_has_nominal_coverage(metric, probabilities):
    assert 0.93 <= simulate_coverage(metric, probabilities) <= 0.97


@pytest.mark.parametrize("true_value", [0.05, 0.5, 0.95])
def test_bounded_mean_interval_has_nominal_coverage(true_value):
    # 4,000 trials of `ROW_COUNT` values in [0, 1], whose expected value is `true_value`.
    values = torch.tensor(
        np.random.default_rng(0).binomial(4, true_value, (4000, ROW_COUNT, 1)) / 4
    )
    # The powers 0, 1 and 2 give the count, the sum and the sum of squares.
    sums = Moments(*(values.pow(power).sum(1) for power in range(3)))
    low, high = compute_bounded_mean_interval(sums, 0.95, lower_bound=0)
    assert 0.93 <= ((low <= true_value) & (true_value <= high)).double().mean() <= 0.97


# The probabilities that only the first model is correct, and that only the second is.
@pytest.mark.parametrize("probabilities", [[0.05, 0.05], [0.06, 0.01], [0.55, 0.05], [0.96, 0.01]])
def test_bonett_price_interval_has_nominal_coverage(probabilities):
    counts = np.random.default_rng(0).multinomial(
        ROW_COUNT, [*probabilities, 1 - sum(probabilities)], 20_000
    )
    first_only_correct, second_only_correct, _ = torch.tensor(counts.T).double()
    low, high = compute_bonett_price_interval(
        first_only_correct, second_only_correct, torch.tensor(float(ROW_COUNT)), 0.95
    )
    true_value = probabilities[0] - probabilities[1]
    assert 0.93 <= ((low <= true_value) & (true_value <= high)).double().mean() <= 0.97


@pytest.mark.parametrize(
    "metric",
    [
        cm.MatthewsCorrCoef(**MULTICLASS),
        cm.YoudenJ(**MULTICLASS, average=None),
        cm.Recall(**MULTILABEL, average="samples"),
        cm.LikelihoodRatios(**MULTILABEL),
        cm.Precision("binary", prevalence=0.1),
        cm.ExpectedCost(**MULTICLASS, costs=np.arange(16).reshape(4, 4)),
    ],
)
def test_interval_has_shape_of_value_and_contains_it(metric):
    data = make_data(metric.task.kind, row_count=400)
    value = metric(data.preds, data.target)
    narrow, wide = metric.interval(0.8), metric.interval(0.99)
    ascending_values = [wide.low, narrow.low, value, narrow.high, wide.high]
    assert {type(bound) for bound in ascending_values} == {type(value)}
    ascending_values = [
        torch.stack(bound) if isinstance(bound, tuple) else bound for bound in ascending_values
    ]
    assert torch.stack(ascending_values).diff(dim=0).min() > 0


def test_bootstrap_matches_scipy_row_bootstrap():
    data = make_data("multiclass", row_count=2000)
    metric, predicted = cm.CohenKappa(**MULTICLASS), data.preds.argmax(1)
    metric.update(data.preds, data.target)

    def compute_kappa(cell_indices):
        matrix = np.bincount(cell_indices, minlength=16).reshape(4, 4)
        joint_probabilities = matrix / len(cell_indices)
        chance_agreement = joint_probabilities.sum(0) @ joint_probabilities.sum(1)
        return (joint_probabilities.trace() - chance_agreement) / (1 - chance_agreement)

    # Each row is encoded as the flat index of its cell in the confusion matrix.
    result = stats.bootstrap(
        [4 * data.target + predicted], compute_kappa, method="percentile", rng=0
    )
    assert_values_close(
        metric.interval(), tuple(result.confidence_interval), atol=result.standard_error / 4
    )


def test_perfect_model_has_nondegenerate_interval():
    for metric in (cm.F1Score("binary"), cm.F1Score("multiclass", num_classes=2)):
        low, high = update_from_matrix(metric, [[20, 0], [0, 20]]).interval(independent=True)
        assert 0.8 < low < 0.97
        assert high == 1


def compute_shard_interval(rank, metric, shards):
    torch.manual_seed(rank)
    metric.update(*shards[rank])
    return metric.interval()


def test_interval_is_equal_on_all_ranks_and_preserves_rng_state(two_ranks):
    data, metric = make_data("multiclass", row_count=200), cm.F1Score(**MULTICLASS)
    shards = [(shard.preds, shard.target) for shard in (data[:30], data[30:])]
    rank_intervals = two_ranks.run(compute_shard_interval, metric, shards)
    metric.update(data.preds, data.target)

    def get_rng_states():
        return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()

    initial_rng_states = get_rng_states()
    assert rank_intervals == [metric.interval()] * 2
    assert get_rng_states() == initial_rng_states


@pytest.mark.parametrize(
    "metric",
    [
        cm.Accuracy(**MULTICLASS),
        cm.F1Score(**MULTICLASS),
        cm.Recall(**MULTILABEL, average="samples"),
    ],
)
def test_interval_is_nan_without_rows(metric):
    assert torch.stack(metric.interval()).isnan().all()


def test_class_with_one_row_gives_interval_from_0_to_1():
    with pytest.warns(UserWarning, match="too few rows"):
        assert update_from_matrix(cm.Recall(**MULTICLASS), np.diag([400, 300, 300, 1])).interval(
            independent=True
        ) == (0, 1)


def test_correlated_rows_raise_unless_declared_independent():
    data = make_data("multilabel")
    successes = ((data.preds >= 0.5) == data.target).sum()
    for metric, message in [
        (cm.Accuracy(**MULTILABEL), "labels"),
        (cm.Accuracy("binary"), "pixels"),
    ]:
        metric.update(data.preds, data.target)
        with pytest.raises(ValueError, match=message):
            metric.interval()
        expected = proportion_confint(successes, data.target.size, method="wilson")
        assert_values_close(metric.interval(independent=True), expected)


def test_exact_match_treats_sequences_as_independent():
    metric = cm.ExactMatch(**MULTICLASS)
    metric.update([[0, 1], [2, 3], [1, 1]] * 4, [[0, 1], [2, 3], [1, 0]] * 4)
    assert_values_close(metric.interval(), proportion_confint(8, 12, method="wilson"))


@pytest.mark.parametrize(
    ("metric", "weight", "level", "message"),
    [
        (cm.F1Score(**MULTICLASS), 0.5, 0.95, "fractions"),
        (cm.F1Score(**MULTICLASS), 9, 1 - 1e-9, "up to 0.9999"),
        (cm.F1Score(**MULTICLASS, multidim_average="samplewise"), 1, 0.95, "belongs to one sample"),
        (cm.BaselineAccuracy(**MULTICLASS), 1, 0.95, "most frequent prediction"),
        (cm.ConfusionMatrix(**MULTICLASS), 1, 0.95, "no interval method"),
    ],
)
def test_unsupported_interval_raises_with_reason(metric, weight, level, message):
    with pytest.raises(ValueError, match=message):
        update_from_matrix(metric, np.full((4, 4), weight)).interval(level, independent=True)


# The models differ on just under 2^17 rows in the fourth case, and on just over 2^17 in the last.
# Above that limit, the p-value is a normal approximation.
@pytest.mark.parametrize(
    ("first_only_correct", "second_only_correct", "tolerance"),
    [(0, 0, 0), (7, 7, 0), (0, 900, 1e-11), (65_000, 66_000, 1e-9), (65_000, 66_190, 1e-4)],
)
def test_mcnemar_p_value_matches_binomial_test(first_only_correct, second_only_correct, tolerance):
    # The three weighted rows are correct for only the first model, only the second, and both.
    result = cm.McNemarTest("binary", independent=True)(
        [1, 0, 1], [0, 1, 1], [1, 1, 1], sample_weight=[first_only_correct, second_only_correct, 5]
    )
    expected = (
        stats.binomtest(first_only_correct, first_only_correct + second_only_correct).pvalue
        if first_only_correct + second_only_correct
        else 1
    )
    assert_values_close(result.p_value, expected, rtol=tolerance)


def test_mcnemar_uses_rows_valid_for_both_models():
    mcnemar_test = cm.McNemarTest("multiclass", num_classes=2, on_invalid="skip")
    assert torch.stack(mcnemar_test.compute()).isnan().all()
    # The first model has a NaN in row 1, and the second an out-of-range label in row 2.
    mcnemar_test.update(
        [[0.2, 0.8], [math.nan, 0], [0.2, 0.8], [0.9, 0.1]], [0, 1, 7, 0], [1, 1, 1, 0]
    )
    with pytest.raises(ValueError, match="shape"):
        mcnemar_test.update([1, 1], [1], [1, 1])
    with pytest.warns(UserWarning, match="skipped invalid values"):
        # Rows 0 and 3 are valid for both models, whose accuracies on them are 1 and 1/2.
        assert mcnemar_test.compute().difference == 1 / 2


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        # Each batch is (first model's preds, second model's preds, target[, weights]).
        (([0.2], [1.5], [1]), "from_logits=True"),
        (([0.9], [0.9], [1], [0.5]), "fractions"),
        (([[1, 1]], [[1, 0]], [[1, 1]]), "independent=True"),
    ],
)
def test_mcnemar_rejects_unsupported_inputs(batch, message):
    mcnemar_test = cm.McNemarTest("binary")
    mcnemar_test.update(*batch)
    with pytest.raises(ValueError, match=message):
        mcnemar_test.compute()

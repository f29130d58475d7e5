"""Resampling and delta-method intervals for independent rows, and their coverage."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as sk

import torch_clfmetrics as cm
from benchmarks.coverage import METRIC_OPTIONS, estimate_coverage, estimate_type_1_error
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data
from tests.state.test_saved_formats import FIXTURES, get_fixture_inputs

# The half-width of a normal 95% interval, in standard errors.
NORMAL_QUANTILE = 1.96


def run_row_bootstrap(oracle, data):
    """Return SciPy's interval and standard error of `oracle(data)`, from resampling the rows."""
    result = stats.bootstrap(
        [np.arange(len(data))],
        lambda row_indices: oracle(data[row_indices]),
        n_resamples=400,
        method="basic",
        rng=0,
    )
    return tuple(result.confidence_interval), result.standard_error


def compute_recall_at_precision(data):
    precision, recall, _ = sk.precision_recall_curve(data.target, data.preds)
    return recall[precision >= 0.8].max()


def compute_macro_average_precision(data):
    return sk.average_precision_score(np.eye(data.width)[data.target], data.preds)


def compute_brier_skill_score(data):
    one_hot_target = np.eye(max(2, data.width))[data.target]
    scores = data.preds if data.task == "multiclass" else np.c_[1 - data.preds, data.preds]
    return sk.r2_score(one_hot_target, scores, multioutput="variance_weighted")


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize(
    ("task", "metric_class", "options", "oracle"),
    [
        (
            "binary",
            cm.AveragePrecision,
            {},
            lambda data: sk.average_precision_score(data.target, data.preds),
        ),
        (
            "binary",
            cm.AUROC,
            {"max_fpr": 0.3},
            lambda data: sk.roc_auc_score(data.target, data.preds, max_fpr=0.3),
        ),
        ("binary", cm.RecallAtFixedPrecision, {"min_precision": 0.8}, compute_recall_at_precision),
        ("multiclass", cm.AveragePrecision, {}, compute_macro_average_precision),
        ("multiclass", cm.BrierSkillScore, {}, compute_brier_skill_score),
        (
            "multiclass",
            cm.CrossEntropySkillScore,
            {},
            lambda data: sk.d2_log_loss_score(data.target, data.preds),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.slow
def test_interval_width_matches_row_bootstrap(task, metric_class, options, oracle):
    data = make_data(task, row_count=1500, width=3)
    metric = metric_class(**data.settings, **options)
    metric.update(data.preds, data.target)
    # The bounds of `RecallAtFixedPrecision` are operating points, which have a field `value`.
    low, high = (getattr(bound, "value", bound) for bound in metric.interval())
    _, standard_error = run_row_bootstrap(oracle, data)
    # The sampling error of the width is up to 9% for the tested interval, and 4% for SciPy's.
    assert (high - low) / (2 * NORMAL_QUANTILE) == pytest.approx(standard_error, rel=0.25)
    assert low < oracle(data) < high


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_skill_score_interval_matches_row_jackknife(task, device):
    data = make_data(task, row_count=300, width=3)
    value = compute_brier_skill_score(data)
    jackknife_values = [
        compute_brier_skill_score(data[np.arange(300) != row]) for row in range(300)
    ]
    # For the binary task, the rows of the rarer class determine the degrees of freedom.
    effective_row_count = 300 if task == "multiclass" else min(np.bincount(data.target))
    half_width = stats.t.ppf(0.975, effective_row_count - 1) * np.sqrt(
        299 * np.var(jackknife_values)
    )
    metric = cm.BrierSkillScore(**data.settings).to(device)
    metric.update(data.preds, data.target)
    # The interval is symmetric on the scale of log(1 - value).
    expected = 1 - (1 - value) * np.exp(np.array([half_width, -half_width]) / (1 - value))
    assert_values_close(metric.interval(), expected, atol=half_width / 50)


def test_skill_score_interval_rejects_format_1_state():
    """Version 1 of the saved-state format lacks the per-class losses, which the interval needs."""
    # `FIXTURES[1]` holds states saved in version 1, and `get_fixture_inputs` returns their inputs.
    entry = next(
        candidate
        for candidate in FIXTURES[1]["states"]
        if candidate["case"] == "BrierSkillScore"
        and get_fixture_inputs(1, candidate).weights is None
    )
    metric = cm.BrierSkillScore(**get_fixture_inputs(1, entry).settings)
    metric.load_state_dict(entry["state"])
    with pytest.raises(ValueError, match="Evaluate the data again"):
        metric.interval(independent=True)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.slow
def test_frequency_weight_narrows_interval_by_its_square_root(task):
    data, widths = make_data(task, row_count=600, width=3), []
    for weight in (1, 25):
        metric = cm.AveragePrecision(**data.settings)
        metric.update(data.preds, data.target, np.full(600, weight))
        low, high = metric.interval(independent=True)
        widths.append(float(high - low))
    assert widths[0] / widths[1] == pytest.approx(5, rel=0.1)


def test_net_benefit_interval_matches_standard_error_of_mean():
    data = make_data("binary", row_count=2000)
    metric = cm.NetBenefit("binary", thresholds=[0.2, 0.5])
    metric.update(data.preds, data.target)
    for index, threshold in enumerate([0.2, 0.5]):
        row_benefits = (data.preds >= threshold) * np.where(
            data.target, 1, -threshold / (1 - threshold)
        )
        expected = stats.norm.interval(0.95, row_benefits.mean(), stats.sem(row_benefits))
        assert_values_close(
            [bound[index] for bound in metric.interval()],
            expected,
            atol=0.4 * stats.sem(row_benefits),
        )


# The x values at which a confidence band is evaluated.
BAND_GRID = np.arange(1, 100) / 100


def interpolate_tpr(rows):
    return np.interp(BAND_GRID, *sk.roc_curve(rows.target, rows.preds)[:2])


def interpolate_precision(rows):
    """Return the precision at the highest threshold that reaches each recall of `BAND_GRID`."""
    precision, recall, _ = sk.precision_recall_curve(rows.target, rows.preds)
    # `recall` is nonincreasing. The 1e-12 allows for rounding where it equals a grid value.
    return precision[(recall >= BAND_GRID[:, None] - 1e-12).sum(1) - 1]


@pytest.mark.parametrize(("task", "clustered"), [("binary", True), ("multiclass", False)])
@pytest.mark.parametrize(
    ("metric_class", "interpolate_curve"),
    [(cm.ROC, interpolate_tpr), (cm.PrecisionRecallCurve, interpolate_precision)],
)
def test_band_width_matches_bootstrap_of_sklearn_curve(
    metric_class, interpolate_curve, task, clustered
):
    data = make_data(task, row_count=900, width=3)
    metric, rows = metric_class(**data.settings, clustered=clustered), data.select_one_vs_rest(1)
    metric.update(data.preds, data.target)
    # Select the band of class 1. A binary task has only one band.
    low, high = (np.atleast_2d(bound)[int(task == "multiclass")] for bound in metric.interval())
    assert (
        (low - 1e-12 <= interpolate_curve(rows)) & (interpolate_curve(rows) <= high + 1e-12)
    ).all()
    resamples = np.random.default_rng(0).integers(900, size=(100, 900))
    standard_errors = np.std([interpolate_curve(rows[resample]) for resample in resamples], 0)
    # The normal approximation fails where the curve is within 0.1 of 0 or 1.
    is_central = abs(interpolate_curve(rows) - 0.5) < 0.4
    assert (high - low)[is_central].mean() == pytest.approx(
        2 * NORMAL_QUANTILE * standard_errors[is_central].mean(), rel=0.3
    )


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_calibration_interval_covers_zero_for_calibrated_model(norm):
    rng, metric, lower_bounds = (
        np.random.default_rng(0),
        cm.CalibrationError("binary", norm=norm),
        [],
    )
    for _ in range(200):
        scores = rng.random(300)
        # Sampling noise biases the value upward, although the true error is 0.
        assert metric(scores, rng.random(300) < scores) > 0.02
        lower_bounds.append(metric.interval().low)
        metric.reset()
    # The lower bound should exceed 0 in at most 2.5% of the trials, up to sampling error.
    assert np.count_nonzero(lower_bounds) <= stats.binom.ppf(0.995, 200, 0.025)


@pytest.mark.parametrize("true_value", [0, 0.04])
def test_debiased_calibration_error_is_median_unbiased(true_value):
    rng, metric, estimates = np.random.default_rng(0), cm.CalibrationError("binary"), []
    for _ in range(100):
        scores = 0.9 * rng.random(1000)
        # Each target's probability exceeds its score by `true_value`, the calibration error.
        estimates.append(
            [metric(scores, rng.random(1000) < scores + true_value), metric.debiased()]
        )
        metric.reset()
    # A sign test of each estimator, whose null hypothesis is that its median is `true_value`.
    biased_p_value, debiased_p_value = (
        stats.binomtest(int(overestimate_count), 100).pvalue
        for overestimate_count in (np.array(estimates) > true_value).sum(0)
    )
    assert biased_p_value < 0.01 < debiased_p_value


def generate_downsampled_batch(rng, row_count=30_000):
    """Return probabilities, targets and weights. One negative in 100 is kept, with weight 100."""
    target = rng.random(row_count) < 0.01
    is_kept = target | (rng.random(row_count) < 0.01)
    target = target[is_kept]
    return expit(rng.normal(2.5 * target - 1)), target, np.where(target, 1, 100)


@pytest.mark.slow
def test_ambiguous_weights_raise():
    """Integer weights may be frequencies or sampling weights, which need different intervals."""
    preds, target, weights = generate_downsampled_batch(np.random.default_rng(0))
    for metric in (cm.Precision("binary"), cm.AUROC("binary"), cm.CrossEntropy("binary")):
        metric.update(preds, target, weights)
        with pytest.raises(ValueError, match=r"clustered=True.*independent=True"):
            metric.interval()
    for two_model_test in (cm.McNemarTest("binary"), cm.DeLongTest("binary")):
        two_model_test.update(preds, preds, target, sample_weight=weights)
        with pytest.raises(ValueError, match=r"clustered=True.*independent=True"):
            two_model_test.compute()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_binary_weights_act_as_mask(dtype, device):
    data, mask = make_data("binary").to(device), torch.arange(60, device=device) % 3 > 0
    masked, sliced = (cm.Recall("binary").to(device) for _ in range(2))
    masked.update(data.get_tensor("preds"), data.get_tensor("target"), mask.to(dtype))
    sliced.update(data.get_tensor("preds")[mask], data.get_tensor("target")[mask])
    assert_values_close(masked.interval(), sliced.interval())


@pytest.mark.slow
def test_clustered_interval_has_nominal_coverage_with_sampling_weights():
    # In `generate_downsampled_batch`, 1% of the rows are positive, and the logits are normal with
    # mean 1.5 for positives and -1 for negatives.
    recall, false_positive_rate = stats.norm.sf(0, 1.5), stats.norm.sf(0, -1)
    true_value = 0.01 * recall / (0.01 * recall + 0.99 * false_positive_rate)
    rng, metric, covered_count = np.random.default_rng(0), cm.Precision("binary", clustered=True), 0
    for _ in range(400):
        metric.reset()
        metric.update(*generate_downsampled_batch(rng))
        low, high = metric.interval()
        covered_count += bool(low <= true_value <= high)
    assert 0.92 <= covered_count / 400 <= 0.98


def test_macro_interval_over_small_classes_is_bias_corrected():
    """With about 12 rows per class, the interval must still contain the population's value."""

    def generate_preds_and_target(rng, row_count):
        target = rng.integers(100, size=row_count)
        return softmax(rng.normal(size=(row_count, 100)) + 3 * np.eye(100)[target], 1), target

    rng = np.random.default_rng(0)
    metric = cm.Precision("multiclass", num_classes=100, clustered=True)
    preds, target = generate_preds_and_target(rng, 100_000)
    true_value, covered_count = sk.precision_score(target, preds.argmax(1), average="macro"), 0
    for _ in range(100):
        metric.reset()
        metric.update(*generate_preds_and_target(rng, 1200))
        low, high = metric.interval()
        covered_count += bool(low <= true_value <= high)
    assert covered_count >= 90


FAST_TO_SIMULATE_METRICS = [
    name for name in METRIC_OPTIONS if name not in ("SensitivityAtSpecificity", "MatthewsCorrCoef")
]


@pytest.mark.slow
def test_cluster_intervals_have_nominal_coverage():
    coverages = estimate_coverage(
        FAST_TO_SIMULATE_METRICS, cluster_count=200, weighted=True, trial_count=500
    )
    for name, coverage in coverages.items():
        assert 0.92 <= coverage <= 0.98, name


@pytest.mark.slow
def test_compare_has_nominal_type_1_error_rate():
    # `Compare` reports the larger p-value of a t-test and a randomization test, so its error rate
    # is below the nominal 0.05. The 2,500 trials estimate the rate with a standard error of 0.004.
    for name, rate in estimate_type_1_error(
        ["F1Score", "CrossEntropy"], cluster_count=30, weighted=True, trial_count=2500
    ).items():
        assert 0.03 <= rate <= 0.07, name

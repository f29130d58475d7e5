"""Calibration oracles, computed from the definitions on all rows at once.

An event is a binary outcome that the model forecasts, such as "the class is c" or "the top class is
correct". It is represented as the arrays (probability, outcome, weight), with one entry per row.

`tests/metrics/` compares these metrics with other libraries.
"""

import numpy as np
from hypothesis import strategies as st
from scipy.special import expit, logit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

import torch_clfmetrics as cm
from tests.conformance.case import Case
from tests.conformance.cases import counts
from tests.conformance.cases.losses import DifferenceCase

# With `strategy="quantile"`, a metric accumulates 2,048 fixed fine bins, and merges them into
# `n_bins` bins of about equal weight. These are the fine bins' edges in
# `torch_clfmetrics.statistics.calibration`, converted from log-odds to probabilities.
FINE_BIN_EDGES = expit(2 * np.sinh(np.arange(-1023, 1024) / 256))


def get_events(data, classwise):
    """Return one event per class or label, or only the top class's event if not `classwise`.

    `classwise` affects only multiclass data.
    """
    if data.task == "multiclass" and not classwise:
        rows = data.select_valid_rows()
        return [(rows.probabilities.max(1), rows.preds.argmax(1) == rows.target, rows.weights)]
    problems = map(data.select_one_vs_rest, range(data.width))
    return [(rows.probabilities, rows.target, rows.weights) for rows in problems]


def split_into_bins(probability, outcome, weight, n_bins, strategy):
    """Return (probability, outcome, weight) for each nonempty bin."""
    if strategy == "uniform":
        bin_indices = np.digitize(probability, np.arange(1, n_bins) / n_bins)
    else:
        # Each fine bin goes to the quantile bin that contains the midpoint of its cumulative
        # weight. Rounding to 9 digits keeps a midpoint on a bin edge from falling just below it.
        fine_indices = np.digitize(probability, FINE_BIN_EDGES)
        midpoints = [
            weight[fine_indices < fine_index].sum() + weight[fine_indices == fine_index].sum() / 2
            for fine_index in fine_indices
        ]
        bin_indices = np.floor(np.round(np.array(midpoints) * n_bins / weight.sum(), 9))
    bin_masks = (bin_indices == bin_index for bin_index in np.unique(bin_indices))
    return [(probability[mask], outcome[mask], weight[mask]) for mask in bin_masks]


def compute_reliability_points(event, **bin_arguments):
    """Return the observed frequency, mean confidence and total weight of each bin."""
    points = [
        (np.average(outcome, weights=weight), np.average(probability, weights=weight), weight.sum())
        for probability, outcome, weight in split_into_bins(*event, **bin_arguments)
    ]
    return tuple(np.array(points).T)


def compute_reliability_curve(data, classwise=False, **bin_arguments):
    curves = [
        compute_reliability_points(event, **bin_arguments) for event in get_events(data, classwise)
    ]
    is_per_class = classwise or data.task == "multilabel"
    return tuple(zip(*curves, strict=True)) if is_per_class else curves[0]


def compute_calibration_error(data, norm, classwise=False, average="macro", **bin_arguments):
    """Follow Naeini et al. (2015) for one event, and Kull et al. (2019) for the class average."""

    def compute_error(event):
        frequency, confidence, weight = compute_reliability_points(event, **bin_arguments)
        bin_errors = abs(frequency - confidence)
        if norm == "max":
            return bin_errors.max()
        power = {"l1": 1, "l2": 2}[norm]
        return np.average(bin_errors**power, weights=weight) ** (1 / power)

    events = get_events(data, classwise)
    if average is None:
        return np.array([compute_error(event) for event in events])
    if classwise:
        events = [
            event for class_index, event in enumerate(events) if class_index != data.ignore_index
        ]
    if average == "micro":
        return compute_error([np.concatenate(column) for column in zip(*events, strict=True)])
    support = [outcome @ weight for _, outcome, weight in events] if average == "weighted" else None
    return np.average([compute_error(event) for event in events], weights=support)


def compute_brier_decomposition(data, scale_by_half, **bin_arguments):
    """Return (reliability, resolution, uncertainty, within-bin term), after Murphy (1973).

    The last term combines the within-bin variance and covariance of Stephenson et al. (2008).
    """

    def compute_terms(event):
        _, outcome, weight = event
        base_rate, term_sums = np.average(outcome, weights=weight), np.zeros(4)
        # p, y and w are the probabilities, outcomes and weights of one bin's rows.
        for p, y, w in split_into_bins(*event, **bin_arguments):
            frequency, confidence = np.average(y, weights=w), np.average(p, weights=w)
            term_sums += (
                w.sum() * (confidence - frequency) ** 2,
                w.sum() * (frequency - base_rate) ** 2,
                w @ (y - base_rate) ** 2,
                w @ (p - confidence) ** 2 - 2 * w @ ((p - confidence) * (y - frequency)),
            )
        return term_sums / weight.sum()

    class_terms = np.array([compute_terms(event) for event in get_events(data, classwise=True)])
    # The unhalved Brier score of a binary event sums the equal terms of its two classes.
    terms = class_terms.sum(0) if data.task == "multiclass" else 2 * class_terms.mean(0)
    return tuple(terms / (2 if scale_by_half else 1))


def make_bin_option_strategy(**extra_options):
    bin_strategies = {
        "n_bins": st.sampled_from([15, 1, 40]),
        "strategy": st.sampled_from(["uniform", "quantile"]),
    }
    return st.fixed_dictionaries(bin_strategies | extra_options)


def make_curve_option_strategy(data):
    return make_bin_option_strategy(
        classwise=st.booleans() if data.task == "multiclass" else st.just(False)
    )


def make_error_option_strategy(data):
    norm = st.sampled_from(["l1", "l2", "max"])
    average = st.sampled_from(["macro", None, "micro", "weighted"])
    if data.task == "multiclass":
        return make_bin_option_strategy(norm=norm) | make_bin_option_strategy(
            norm=norm, classwise=st.just(True), average=average
        )
    return make_bin_option_strategy(
        norm=norm, average=st.just("macro") if data.task == "binary" else average
    )


def compute_calibration_ratio(data, average, classes=None):
    """Return the weighted sum of the probabilities, divided by the weight of the positives."""

    def compute_ratio(probability, outcome, weight):
        return probability @ weight / (outcome @ weight) if outcome.any() else np.nan

    # With `average=None`, the ignored class keeps its entry.
    ignored_class = data.ignore_index if data.task == "multiclass" and average else None
    events = get_events(data, classwise=True)
    selected_events = [
        events[class_index]
        for class_index in classes or range(data.width)
        if class_index != ignored_class
    ]
    support = [outcome @ weight for _, outcome, weight in selected_events]
    return counts.average_scores(
        compute_ratio, selected_events, "micro" if data.task == "binary" else average, support
    )


def fit_logistic_regression(log_odds, outcome, weight):
    """Return the (slope, intercept) of statsmodels' logistic regression, or NaN if none exists.

    The maximum likelihood estimate exists only if the classes overlap (Albert and Anderson, 1984).
    """
    positives, negatives = log_odds[outcome == 1], log_odds[outcome == 0]
    if not (
        len(positives)
        and len(negatives)
        and positives.min() < negatives.max()
        and negatives.min() < positives.max()
    ):
        return np.nan, np.nan
    design_matrix = np.column_stack([log_odds, np.ones_like(log_odds)])
    model = GLM(outcome, design_matrix, families.Binomial(), var_weights=weight)
    return model.fit(tol=1e-13, tol_criterion="params").params


def compute_calibration_slope(data):
    """Return (slope, intercept), with one entry per class or label unless `data` is binary."""
    coefficients = [
        fit_logistic_regression(logit(probability), outcome, weight)
        for probability, outcome, weight in get_events(data, classwise=True)
    ]
    return tuple(coefficients[0] if data.task == "binary" else np.transpose(coefficients))


CASES = [
    Case(
        cm.CalibrationRatio,
        compute_calibration_ratio,
        lambda data: st.fixed_dictionaries(counts.get_averaging_strategies(data)),
        uses_input_precision=True,
    ),
    DifferenceCase(
        cm.CalibrationSlope,
        compute_calibration_slope,
        # The oracle fits one regression per class, which needs both positives and negatives.
        # With many classes, some would have no positives.
        data_strategies={"width": st.just(3)},
        uses_input_precision=True,
    ),
    DifferenceCase(
        cm.CalibrationError,
        compute_calibration_error,
        make_error_option_strategy,
        uses_input_precision=True,
    ),
    Case(
        cm.ReliabilityCurve,
        compute_reliability_curve,
        make_curve_option_strategy,
        uses_input_precision=True,
    ),
    DifferenceCase(
        cm.BrierDecomposition,
        compute_brier_decomposition,
        lambda data: make_bin_option_strategy(scale_by_half=st.booleans()),
        uses_input_precision=True,
    ),
]

"""Cases for the ranking metrics: binary oracles, and their averaging over classes.

A binary problem, usually named `rows`, is a binary `Data` with the valid rows of one class or
label. A `row` is one row of multilabel data, as a binary problem whose entries are its labels.
"""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
from hypothesis import strategies as st
from scipy import spatial, special, stats
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import Case, assert_values_close

AVERAGES = ["macro", "weighted", "micro", None]


def get_binary_problems(data, average=None, classes=None, thresholds=None):
    """Return the binary data sets that a metric ranks, with scores in the units of `thresholds`.

    With `thresholds`, each score is rounded down to a threshold, as binning does.
    """
    ignored_class = data.ignore_index if data.task == "multiclass" and average else None
    problems = [
        data.select_one_vs_rest(class_index)
        for class_index in classes or range(data.width)
        if class_index != ignored_class
    ]
    if data.task == "multiclass" and data.from_logits:
        # `select_one_vs_rest` gives probabilities, but the thresholds for logits are log-odds.
        problems = [replace(rows, preds=special.logit(rows.preds)) for rows in problems]
    if thresholds is not None:
        edges = np.array([-np.inf, *thresholds])
        # The first bin holds the scores below all thresholds, so it gets a score below them too.
        bin_scores = np.array([thresholds[0] - 1, *thresholds])
        problems = [
            replace(rows, preds=bin_scores[np.digitize(rows.preds, edges) - 1]) for rows in problems
        ]
    if average == "micro":
        attributes = ("preds", "target", "weights")
        pooled_arrays = {
            attribute: np.concatenate([getattr(rows, attribute) for rows in problems])
            for attribute in attributes
        }
        return [replace(problems[0], **pooled_arrays)]
    return problems


def has_required_classes(rows, needs_negatives=True):
    """Whether `rows` has a positive and, if `needs_negatives`, also a negative."""
    return rows.target.any() and not (needs_negatives and rows.target.all())


def has_valid_labels(row):
    return len(row) > 0


def has_positives(rows):
    return rows.target.any()


def make_averaged_oracle(score_function, needs_negatives=True):
    """Return an oracle that averages `score_function(rows)` over the classes.

    A class is excluded unless it satisfies `has_required_classes(rows, needs_negatives)`.
    """

    def compute_expected_value(data, average, classes=None, thresholds=None, **options):
        problems = get_binary_problems(data, average, classes, thresholds)
        values = np.array(
            [
                score_function(rows, **options)
                if has_required_classes(rows, needs_negatives)
                else np.nan
                for rows in problems
            ]
        )
        if data.task == "binary" or average == "micro":
            return values[0]
        if average is None:
            return values
        is_defined = ~np.isnan(values)
        support = np.array([rows.weights @ rows.target for rows in problems])[is_defined]
        if not is_defined.any():
            return np.nan
        return np.average(values[is_defined], weights=support if average == "weighted" else None)

    return compute_expected_value


def make_option_factory(averages=AVERAGES, **metric_options):
    """Return a `Case.options` function for the ranking arguments and `metric_options`."""

    def make_strategy(data):
        thresholds = [-2.0, -0.5, 0.25, 1.5] if data.from_logits else [0.125, 0.25, 0.5, 0.875]
        shared_strategies = {
            "average": st.sampled_from(averages),
            # None is listed twice, so that exact ranking is drawn more often than binning.
            "thresholds": st.sampled_from([None, None, thresholds]),
        }
        if data.width > 2:
            shared_strategies["classes"] = st.sampled_from([None, [2, 1]])
        return st.fixed_dictionaries(shared_strategies | metric_options)

    return make_strategy


def call_sklearn(function, rows, **keywords):
    """Call `function` on `rows`, in float64, since scikit-learn computes in the scores' dtype."""
    scores = rows.preds.astype(np.float64)
    return function(rows.target, scores, sample_weight=rows.weights, **keywords)


def compute_full_roc(rows):
    """Return (FPR, TPR, thresholds) with a point for every distinct score."""
    return call_sklearn(sk.roc_curve, rows, drop_intermediate=False)


def make_samples_oracle(score_function, is_defined):
    """Return an oracle for `average="samples"`, which ranks the labels within each row.

    It averages `score_function(row)` over the rows for which `is_defined(row)` is true.
    """

    def compute_expected_value(data, average, classes=slice(None), **options):
        # Transposing turns each row into a label column, which `select_one_vs_rest` can extract.
        columns = {
            name: getattr(data, name).T[classes] for name in ("preds", "second_preds", "target")
        }
        transposed_data = replace(
            data, weights=data.entry_weights.T[classes], groups=None, **columns
        )
        row_problems = [transposed_data.select_one_vs_rest(index) for index in range(len(data))]
        defined_indices = [index for index, row in enumerate(row_problems) if is_defined(row)]
        values = [score_function(row_problems[index], **options) for index in defined_indices]
        return np.average(
            values, weights=[row_problems[index].weights.mean() for index in defined_indices]
        )

    return compute_expected_value


def compute_hand_till_auroc(data, average, multi_class):
    """Compute the one-vs-one AUROC of Hand and Till (2001)."""
    rows = data.select_valid_rows()
    values, pair_weights = [], []
    for class_pair in combinations(np.unique(rows.target), 2):
        pair_rows = rows[np.isin(rows.target, class_pair)]
        values.append(
            np.mean(
                [
                    call_sklearn(sk.roc_auc_score, pair_rows.select_one_vs_rest(class_index))
                    for class_index in class_pair
                ]
            )
        )
        pair_weights.append(pair_rows.weights.sum() if average == "weighted" else 1)
    return np.average(values, weights=pair_weights) if values else np.nan


def compute_equal_error_rate(rows):
    """Interpolate the ROC curve, parametrized by FPR + TPR, at FPR = 1 - TPR."""
    fpr, tpr, _ = compute_full_roc(rows)
    return np.interp(1, fpr + tpr, fpr)


def compute_fpr_at_tpr(rows, min_tpr):
    fpr, tpr, _ = compute_full_roc(rows)
    return fpr[tpr >= min_tpr].min()


def compute_kolmogorov_smirnov(rows):
    if (rows.weights == 1).all():
        scores = rows.preds.astype(np.float64)
        class_scores = scores[rows.target == 1], scores[rows.target == 0]
        return stats.ks_2samp(*class_scores, method="asymp").statistic
    fpr, tpr, _ = compute_full_roc(rows)
    return np.abs(tpr - fpr).max()


def compute_log_auc(rows, fpr_range):
    """Return the mean TPR over `fpr_range`, with the FPR on a logarithmic axis."""
    fpr, tpr, _ = compute_full_roc(rows)
    min_fpr, max_fpr = fpr_range
    is_in_range = (fpr > min_fpr) & (fpr < max_fpr)
    clipped_fpr = [min_fpr, *fpr[is_in_range], max_fpr]
    clipped_tpr = [np.interp(min_fpr, fpr, tpr), *tpr[is_in_range], np.interp(max_fpr, fpr, tpr)]
    return np.trapezoid(clipped_tpr, np.log10(clipped_fpr)) / np.log10(max_fpr / min_fpr)


def count_top_k_positives(rows, k):
    """Return the weight of the positives in the top `k`. Tied rows contribute proportionally."""
    positive_weight, remaining_weight = 0, k
    for score in np.unique(rows.preds)[::-1]:
        tied_weights = rows.weights * (rows.preds == score)
        selected_weight = min(remaining_weight, tied_weights.sum())
        positive_weight += selected_weight * (tied_weights @ rows.target) / tied_weights.sum()
        remaining_weight -= selected_weight
    return positive_weight


def compute_precision_at_k(rows, k):
    return count_top_k_positives(rows, k) / min(k, rows.weights.sum())


def compute_recall_at_k(rows, k):
    return count_top_k_positives(rows, k) / (rows.weights @ rows.target)


def count_top_k_true_labels(row, k):
    """Return the number of true labels among the `k` highest scores of `row`.

    scikit-learn's discounted cumulative gain (DCG) averages over ties, so the count is derived from
    it by removing the discount of each rank.
    """
    if len(row) == 1:  # `dcg_score` rejects a single label.
        return row.target[0]
    gains = [0, *(sk.dcg_score([row.target], [row.preds], k=rank) for rank in range(1, k + 1))]
    return np.diff(gains) @ np.log2(np.arange(2, k + 2))


def make_curve_case_fields(check_curve, needs_negatives=True, **metric_options):
    """Return `Case` fields that run `check_curve(points, rows)` on each binary problem.

    `points` has the fields of the metric's result for the problem `rows`, as arrays. The case's
    oracle computes no value: it only passes the problems and options on to `assert_matches`.
    """

    def collect_problems(data, average, classes=None, thresholds=None, **options):
        is_single_curve = data.task == "binary" or average == "micro"
        return is_single_curve, get_binary_problems(data, average, classes), options

    def assert_matches(value, expected, **_):
        is_single_curve, problems, options = expected
        curves = [value] if is_single_curve else zip(*value, strict=True)
        for points, rows in zip(curves, problems, strict=True):
            if has_required_classes(rows, needs_negatives):
                check_curve([field.numpy() for field in points], rows, **options)

    unbinned_options = make_option_factory([None, "micro"], thresholds=st.none(), **metric_options)
    return {
        "oracle": collect_problems,
        "assert_matches": assert_matches,
        "options": unbinned_options,
    }


def assert_same_polyline(points, full_curve):
    """Assert that `points` (x, y, threshold) is `full_curve` without some collinear points."""
    points, full_curve = np.array(points), np.array(full_curve)
    # Match each point with the point of `full_curve` that has the nearest threshold. 1e9 replaces
    # infinite thresholds, whose difference would be NaN.
    threshold_distances = np.abs(
        np.nan_to_num(full_curve[2], posinf=1e9) - np.nan_to_num(points[2], posinf=1e9)[:, None]
    )
    indices = threshold_distances.argmin(1)
    assert (np.diff(indices) > 0).all()
    assert (indices[0], indices[-1]) == (0, full_curve.shape[1] - 1)
    assert_values_close(points[:2], full_curve[:2, indices], rtol=1e-12, atol=1e-13)
    assert_values_close(points[2], full_curve[2, indices], rtol=1e-9, atol=1e-9)
    for omitted_index in set(range(full_curve.shape[1])) - set(indices):
        # The vectors from an omitted point to its two neighbors must have a cross product of 0.
        next_index = np.searchsorted(indices, omitted_index)
        neighbors = points[:2, next_index - 1 : next_index + 1]
        (x0, y0), (x1, y1) = (neighbors - full_curve[:2, [omitted_index]]).T
        assert abs(x0 * y1 - y0 * x1) < 1e-12


def check_roc(points, rows, convex_hull):
    fpr, tpr, thresholds = compute_full_roc(rows)
    if not convex_hull:
        return assert_same_polyline(points, (fpr, tpr, thresholds))
    # The extra point (1, -1) keeps the ROC points that are below the upper hull from being
    # vertices. It has the highest index, so `[:-1]` drops it.
    hull = spatial.ConvexHull(np.c_[[*fpr, 1], [*tpr, -1]])
    vertex_indices = np.sort(hull.vertices)[:-1]
    # The metric's `points` may include collinear points besides the hull's vertices.
    return assert_same_polyline(
        (fpr[vertex_indices], tpr[vertex_indices], thresholds[vertex_indices]), points
    )


def check_precision_recall(points, rows):
    expected = call_sklearn(sk.precision_recall_curve, rows)
    # The last point, at recall 0, has no threshold in either curve, so it gets infinity.
    assert_same_polyline(
        *(
            [precision, recall, [*thresholds, np.inf]]
            for precision, recall, thresholds in (points, expected)
        )
    )


def check_det(points, rows):
    assert_same_polyline(points, call_sklearn(sk.det_curve, rows))


def check_gain(points, rows):
    selected_fraction, gain, lift, thresholds = points
    _, tpr, expected_thresholds = compute_full_roc(rows)
    expected_fractions = [
        np.average(rows.preds >= threshold, weights=rows.weights)
        for threshold in expected_thresholds
    ]
    assert_same_polyline(
        (selected_fraction, gain, thresholds), (expected_fractions, tpr, expected_thresholds)
    )
    # The first point selects no rows, so its lift is 0/0.
    assert_values_close(lift[1:], gain[1:] / selected_fraction[1:])


def compute_net_benefit(data, average, classes=None, thresholds=None):
    """Compute the net benefit of Vickers and Elkin (2006) at each threshold.

    Each curve is (threshold probabilities, the model's net benefit, the net benefit of predicting
    every row positive, thresholds in the units of the scores).
    """
    if thresholds is None:  # Use the default thresholds of `NetBenefit`.
        probabilities = np.arange(1, 100) / 100
        score_thresholds = special.logit(probabilities) if data.from_logits else probabilities
    else:
        score_thresholds = np.array(thresholds)
        probabilities = special.expit(score_thresholds) if data.from_logits else score_thresholds

    def compute_curve(rows):
        # The benefit of predicting a row positive, with shape (thresholds, rows): 1 for a positive,
        # and minus the odds of the threshold probability for a negative.
        row_benefits = (
            np.where(rows.target, 1, -(probabilities / (1 - probabilities))[:, None]) * rows.weights
        )
        is_predicted_positive = rows.preds >= score_thresholds.astype(rows.preds.dtype)[:, None]
        total_weight = rows.weights.sum()
        return (
            probabilities,
            (row_benefits * is_predicted_positive).sum(1) / total_weight,
            row_benefits.sum(1) / total_weight,
            score_thresholds,
        )

    curves = [compute_curve(rows) for rows in get_binary_problems(data, average, classes)]
    return (
        curves[0]
        if data.task == "binary" or average == "micro"
        else list(zip(*curves, strict=True))
    )


def compute_rates(rows, threshold):
    """Return (recall, specificity, precision) at `threshold`, from scikit-learn's matrix."""
    is_predicted_positive = rows.preds >= threshold
    tn, fp, fn, tp = sk.confusion_matrix(
        rows.target, is_predicted_positive, sample_weight=rows.weights, labels=[0, 1]
    ).ravel()
    return tp / (tp + fn), tn / (tn + fp), tp / (tp + fp) if is_predicted_positive.any() else 0


def make_operating_point_case_fields(objective, **metric_options):
    """Return `Case` fields for a metric that maximizes `objective` over thresholds.

    The maximum of `objective(recall, specificity, precision, prevalence)` over scikit-learn's
    thresholds must equal both the metric's value and the objective at the metric's threshold.
    """

    def check_operating_point(point, rows, **options):
        value, threshold = point
        prevalence = np.average(rows.target, weights=rows.weights)
        fpr, tpr, _ = compute_full_roc(rows)
        selection_rate = tpr * prevalence + fpr * (1 - prevalence)
        precision = tpr * prevalence / np.where(selection_rate > 0, selection_rate, 1)
        max_objective = objective(tpr, 1 - fpr, precision, prevalence, **options).max()
        # The oracle converts logits to probabilities and back, so its scores can be slightly below
        # the metric's threshold.
        threshold_tolerance = 1e-9 if rows.preds.dtype == np.float64 and threshold < np.inf else 0
        objective_at_threshold = objective(
            *compute_rates(rows, threshold - threshold_tolerance), prevalence, **options
        )
        # `abs` converts the objective "cost", which is negated for maximization, back to a cost.
        assert_values_close(
            (value, value),
            (abs(max_objective), abs(objective_at_threshold)),
            rtol=1e-11,
            atol=1e-13,
        )

    return make_curve_case_fields(check_operating_point, **metric_options)


def compute_threshold_objective(
    recall,
    specificity,
    _precision,
    positive_fraction,
    objective,
    beta=1,
    costs=None,
    prevalence=None,
):
    """Return the value that `BestThreshold` maximizes: Youden's J, the negated cost or F-beta.

    `prevalence`, if given, replaces `positive_fraction`, which is the data's own prevalence.
    """
    positive_fraction = positive_fraction if prevalence is None else prevalence
    tp = recall * positive_fraction
    fn = (1 - recall) * positive_fraction
    fp = (1 - specificity) * (1 - positive_fraction)
    if objective == "youden":
        return recall + specificity - 1
    if objective == "cost":
        return -(fp * costs[0][1] + fn * costs[1][0])
    return (1 + beta**2) * tp / ((1 + beta**2) * tp + beta**2 * fn + fp)


def compute_pair_matrix(rows):
    """Return a (positives, negatives) matrix: 1 if ranked correctly, 1/2 if tied, else 0.

    A row with integer weight w is repeated w times.
    """
    scores, target = (
        np.repeat(array, rows.weights.astype(int)) for array in (rows.preds, rows.target)
    )
    return (np.sign(scores[target == 1, None] - scores[target == 0].astype(float)) + 1) / 2


def compute_delong_moments(pair_matrix):
    """Return the mean of `pair_matrix` and the variance of that mean (DeLong et al., 1988)."""
    if min(pair_matrix.shape) < 2:
        return (pair_matrix.mean() if pair_matrix.size else np.nan), np.nan
    return pair_matrix.mean(), sum(
        pair_matrix.mean(axis).var(ddof=1) / pair_matrix.shape[1 - axis] for axis in (0, 1)
    )


def compute_delong_test(data, average):
    """Return (AUROC difference, z statistic, p-value, lower bound, upper bound).

    The bounds are those of a 95% confidence interval. The `Case` draws only `average=None`.
    """
    problem_pairs = zip(
        get_binary_problems(data),
        get_binary_problems(replace(data, preds=data.second_preds)),
        strict=True,
    )
    moments = np.array(
        [
            compute_delong_moments(
                compute_pair_matrix(first_model_rows) - compute_pair_matrix(second_model_rows)
            )
            for first_model_rows, second_model_rows in problem_pairs
        ]
    )
    difference, variance = moments[0] if data.task == "binary" else moments.T
    standard_error = np.sqrt(variance)
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.where((difference == 0) & (standard_error == 0), 0, difference / standard_error)
    margin = stats.norm.ppf(0.975) * standard_error
    return difference, z, 2 * stats.norm.sf(abs(z)), difference - margin, difference + margin


def make_constant_option_factory(**values):
    return lambda data: st.just(values)


def make_objective_option_strategy(data):
    metric_options = [
        {"objective": "fbeta", "beta": 1.7},
        {"objective": "youden"},
        {"objective": "cost", "costs": [[0, 1], [np.pi, 0]]},
        {"objective": "cost", "costs": [[0, 1], [np.pi, 0]], "prevalence": 0.1},
        {"objective": "fbeta", "prevalence": 0.1},
    ]
    shared_strategy = make_option_factory([None, "micro"], thresholds=st.none())(data)
    return st.builds(dict.__or__, shared_strategy, st.sampled_from(metric_options))


# Values for constraints such as `min_recall`. They are offset from round numbers, so that no ratio
# of small counts is within rounding error of them.
CONSTRAINT_VALUES = st.sampled_from([0.80003, 0.30007, 0.99991])
SAMPLES_CASE_FIELDS = {
    "options": make_constant_option_factory(average="samples"),
    "tasks": ("multilabel",),
    "data_strategies": {"width": st.just(5)},
    "variant": "-samples",
}
# `k=10_000` exceeds the total weight of the rows.
make_top_k_option_strategy = make_option_factory(k=st.sampled_from([1, 7, 30, 10_000]))
TOP_LABEL_CASE_FIELDS = SAMPLES_CASE_FIELDS | {
    "options": lambda data: st.fixed_dictionaries(
        {"average": st.just("samples"), "k": st.sampled_from([2, 1, 4])},
        optional={"classes": st.just([2, 0, 1])},
    )
}

CASES = [
    Case(
        cm.AUROC,
        make_averaged_oracle(
            lambda rows, max_fpr: call_sklearn(sk.roc_auc_score, rows, max_fpr=max_fpr)
        ),
        make_option_factory(max_fpr=st.sampled_from([None, None, 0.25])),
    ),
    Case(
        cm.AUROC,
        compute_hand_till_auroc,
        lambda data: st.fixed_dictionaries(
            {"average": st.sampled_from(["macro", "weighted"]), "multi_class": st.just("ovo")}
        ),
        tasks=("multiclass",),
        data_strategies={"width": st.sampled_from([3, 2, 5])},
        variant="-ovo",
    ),
    Case(
        cm.AUROC,
        make_samples_oracle(partial(call_sklearn, sk.roc_auc_score), has_required_classes),
        **SAMPLES_CASE_FIELDS,
    ),
    Case(
        cm.AveragePrecision,
        make_averaged_oracle(
            lambda rows: call_sklearn(sk.average_precision_score, rows), needs_negatives=False
        ),
        make_option_factory(),
    ),
    Case(
        cm.AveragePrecision,
        make_samples_oracle(partial(call_sklearn, sk.average_precision_score), has_positives),
        **SAMPLES_CASE_FIELDS,
    ),
    Case(cm.EER, make_averaged_oracle(compute_equal_error_rate), make_option_factory()),
    Case(
        cm.FPRAtTPR,
        make_averaged_oracle(compute_fpr_at_tpr),
        make_option_factory(min_tpr=CONSTRAINT_VALUES),
    ),
    Case(
        cm.KolmogorovSmirnov,
        make_averaged_oracle(compute_kolmogorov_smirnov),
        make_option_factory(),
    ),
    Case(
        cm.LogAUC,
        make_averaged_oracle(compute_log_auc),
        # As in `CONSTRAINT_VALUES`, no bound is a ratio of small counts. The ROC curve can be
        # vertical at such an FPR, where interpolation is ambiguous.
        make_option_factory(fpr_range=st.sampled_from([(0.001, 0.1003), (0.0503, 0.7001)])),
    ),
    Case(
        cm.PrecisionAtK,
        make_averaged_oracle(compute_precision_at_k, needs_negatives=False),
        make_top_k_option_strategy,
    ),
    Case(
        cm.RecallAtK,
        make_averaged_oracle(compute_recall_at_k, needs_negatives=False),
        make_top_k_option_strategy,
    ),
    Case(
        cm.PrecisionAtK,
        make_samples_oracle(
            lambda row, k: count_top_k_true_labels(row, k) / min(k, len(row)), has_valid_labels
        ),
        **TOP_LABEL_CASE_FIELDS,
    ),
    Case(
        cm.RecallAtK,
        make_samples_oracle(
            lambda row, k: count_top_k_true_labels(row, k) / row.target.sum(), has_positives
        ),
        **TOP_LABEL_CASE_FIELDS,
    ),
    Case(cm.ROC, **make_curve_case_fields(check_roc, convex_hull=st.booleans())),
    Case(
        cm.PrecisionRecallCurve,
        **make_curve_case_fields(check_precision_recall, needs_negatives=False),
    ),
    Case(cm.DETCurve, **make_curve_case_fields(check_det)),
    Case(cm.GainCurve, **make_curve_case_fields(check_gain)),
    Case(cm.NetBenefit, compute_net_benefit, make_option_factory([None, "micro"])),
    Case(
        cm.RecallAtFixedPrecision,
        **make_operating_point_case_fields(
            lambda recall, _specificity, precision, _prevalence, min_precision: (
                recall * (precision >= min_precision)
            ),
            min_precision=CONSTRAINT_VALUES,
        ),
    ),
    Case(
        cm.PrecisionAtFixedRecall,
        **make_operating_point_case_fields(
            lambda recall, _specificity, precision, _prevalence, min_recall: (
                precision * (recall >= min_recall)
            ),
            min_recall=CONSTRAINT_VALUES,
        ),
    ),
    Case(
        cm.SensitivityAtSpecificity,
        **make_operating_point_case_fields(
            lambda tpr, tnr, *_, min_specificity: tpr * (tnr >= min_specificity),
            min_specificity=CONSTRAINT_VALUES,
        ),
    ),
    Case(
        cm.SpecificityAtSensitivity,
        **make_operating_point_case_fields(
            lambda tpr, tnr, *_, min_sensitivity: tnr * (tpr >= min_sensitivity),
            min_sensitivity=CONSTRAINT_VALUES,
        ),
    ),
    Case(
        cm.BestThreshold,
        **make_operating_point_case_fields(compute_threshold_objective)
        | {"options": make_objective_option_strategy},
    ),
    Case(
        cm.DeLongTest,
        compute_delong_test,
        make_constant_option_factory(average=None),
        data_strategies={"weight_type": st.sampled_from([None, "integer"]), "width": st.just(3)},
        assert_matches=lambda value, expected, **_: assert_values_close(
            value, expected, rtol=1e-9, atol=1e-13
        ),
        update_argument_names=("preds", "second_preds", "target"),
        construct=lambda **settings: cm.DeLongTest(**settings | {"independent": True}),
    ),
]

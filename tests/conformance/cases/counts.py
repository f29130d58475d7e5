"""Cases for the metrics that are computed from confusion counts.

A problem is a tuple (target, predicted, weights) of arrays with one entry per valid row. In a
binary problem, `target` and `predicted` are 0 or 1.
"""

import math
from functools import partial

import numpy as np
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import Case


def get_decision_strategies(data):
    """Return strategies for the arguments that convert scores to predicted labels."""
    if data.task == "multiclass":
        return {"top_k": st.integers(1, min(3, data.width))}
    threshold = st.sampled_from([0.5, 0.3, 0.75])
    return {"threshold": threshold | st.lists(threshold, min_size=data.width, max_size=data.width)}


def get_averaging_strategies(data):
    averages = st.sampled_from(["macro", "micro", "weighted", None])
    if data.task == "binary":
        return {"average": averages}
    unignored_classes = [
        class_index for class_index in range(data.width) if class_index != data.ignore_index
    ]
    selected_classes = st.lists(st.sampled_from(unignored_classes), min_size=1, unique=True)
    return {"average": averages, "classes": st.none() | selected_classes}


def make_count_option_strategy(data, **extra_options):
    """Return a strategy for `threshold` or `top_k`, and for the `extra_options` strategies."""
    return st.fixed_dictionaries(get_decision_strategies(data) | extra_options)


def make_ratio_option_strategy(data, **extra_options):
    """Extend `make_count_option_strategy` with `average`, `classes` and `zero_division`."""
    zero_division = st.sampled_from([0.0, 1.0, math.nan])
    return make_count_option_strategy(
        data, **get_averaging_strategies(data), zero_division=zero_division, **extra_options
    )


def get_predictions(data, threshold=0.5, top_k=1):
    """Return a list of problems: one per label for multilabel data, and otherwise a single one.

    A multiclass row's prediction is its target if the target is among the `top_k` highest-scoring
    classes, and otherwise the highest-scoring class.
    """
    if data.task != "multiclass":
        thresholds = np.broadcast_to(threshold, data.width)
        rows_by_label = [data.select_one_vs_rest(label) for label in range(data.width)]
        return [
            (rows.target, (rows.probabilities >= label_threshold).astype(int), rows.weights)
            for rows, label_threshold in zip(rows_by_label, thresholds, strict=True)
        ]
    rows = data.select_valid_rows()
    ranked_classes = np.argsort(-rows.preds, axis=1, kind="stable")
    is_in_top_k = (ranked_classes[:, :top_k] == rows.target[:, None]).any(axis=1)
    return [(rows.target, np.where(is_in_top_k, rows.target, ranked_classes[:, 0]), rows.weights)]


def select_classes(data, target, predicted, average, classes):
    """Return the classes that a multiclass result includes."""
    if classes is not None or average is None:
        return list(classes or range(data.width))
    # The macro and weighted averages exclude classes that are neither a target nor predicted.
    candidates = range(data.width) if average == "micro" else np.union1d(target, predicted)
    return [class_index for class_index in candidates if class_index != data.ignore_index]


def get_binary_problems(data, problems, average, classes):
    """Return one binary problem per class or label that is included in the result."""
    if data.task != "multiclass":
        return [problems[label] for label in classes or range(data.width)]
    [(target, predicted, weights)] = problems
    selected_classes = select_classes(data, target, predicted, average, classes)
    return [
        ((target == class_index).astype(int), (predicted == class_index).astype(int), weights)
        for class_index in selected_classes
    ]


def average_binary_problems(score_function, data, problems, average, classes):
    """Average `score_function(target, predicted, weights)` over the selected classes or labels."""
    problems = get_binary_problems(data, problems, average, classes)
    support = [target @ weights for target, _, weights in problems]
    return average_scores(
        score_function, problems, "micro" if data.task == "binary" else average, support
    )


def average_scores(score_function, problems, average, support):
    """Average `score_function(*problem)` over the `problems` for which it is not NaN.

    `support` has the total weight of each problem's positives, for `average="weighted"`.
    """
    if average == "micro":
        return score_function(*map(np.concatenate, zip(*problems, strict=True)))
    values = np.array([score_function(*problem) for problem in problems])
    support = np.array(support)
    if average is None:
        return values
    is_defined = ~np.isnan(values).reshape(len(values), -1).any(axis=1)
    if not is_defined.any():
        return math.nan
    is_weighted = average == "weighted" and support[is_defined].any()
    return np.average(
        values[is_defined], axis=0, weights=support[is_defined] if is_weighted else None
    )


def compute_with_sklearn(
    function, data, average, classes=None, threshold=0.5, top_k=1, **metric_options
):
    """Evaluate a scikit-learn `function`, passing it `labels` and `average` for multiclass data.

    For the other tasks, it is called on each binary problem, and the results are averaged.
    """
    problems = get_predictions(data, threshold, top_k)
    if data.task == "multiclass":
        [(target, predicted, weights)] = problems
        labels = select_classes(data, target, predicted, average, classes)
        return function(
            target,
            predicted,
            labels=labels,
            average=average,
            sample_weight=weights,
            **metric_options,
        )

    def compute_score(target, predicted, weights):
        return function(target, predicted, sample_weight=weights, **metric_options)

    return average_binary_problems(compute_score, data, problems, average, classes)


def compute_from_definition(
    score_function, data, average, classes=None, threshold=0.5, top_k=1, **metric_options
):
    """Average `score_function(target, predicted, weights, **metric_options)` over the classes."""
    problems = get_predictions(data, threshold, top_k)
    return average_binary_problems(
        partial(score_function, **metric_options), data, problems, average, classes
    )


def compute_rate(target, predicted, weights, zero_division, flip_target, flip_prediction):
    """Compute a rate as the recall of the problem with flipped targets or predictions."""
    target, predicted = target ^ flip_target, predicted ^ flip_prediction
    return sk.recall_score(target, predicted, sample_weight=weights, zero_division=zero_division)


def make_rate_oracle(flip_target, flip_prediction):
    return partial(
        compute_from_definition,
        compute_rate,
        flip_target=flip_target,
        flip_prediction=flip_prediction,
    )


def compute_precision(target, predicted, weights, zero_division):
    return sk.precision_score(target, predicted, sample_weight=weights, zero_division=zero_division)


def compute_negative_predictive_value(target, predicted, weights, zero_division):
    return compute_precision(1 - target, 1 - predicted, weights, zero_division)


def compute_selection_rate(target, predicted, weights, zero_division):
    return np.average(predicted, weights=weights)


def compute_jaccard(target, predicted, weights, zero_division):
    """Handle 0/0 here, because scikit-learn's `jaccard_score` rejects `zero_division=nan`."""
    if not (target | predicted).any():
        return zero_division
    return sk.jaccard_score(target, predicted, sample_weight=weights)


def compute_youden_j(target, predicted, weights, zero_division):
    if target.all() or not target.any():
        return zero_division
    return sk.balanced_accuracy_score(target, predicted, sample_weight=weights, adjusted=True)


def compute_at_prevalence(
    score_function, data, prevalence, zero_division, average, classes=None, **decision_options
):
    """Score each class after reweighting its rows so that `prevalence` is its positive fraction."""
    problems = get_binary_problems(
        data, get_predictions(data, **decision_options), average, classes
    )
    reweighted_problems, support = [], []
    for target, predicted, weights in problems:
        class_weights = np.bincount(target, weights, minlength=2)
        class_fractions = np.array([1 - prevalence, prevalence])
        weight_factors = class_fractions / class_weights if class_weights.all() else np.zeros(2)
        reweighted_problems.append((target, predicted, weights * weight_factors[target]))
        support.append(class_weights[1])

    def compute_score_if_defined(target, predicted, weights):
        return (
            score_function(target, predicted, weights, zero_division)
            if weights.any()
            else zero_division
        )

    return average_scores(
        compute_score_if_defined,
        reweighted_problems,
        "micro" if data.task == "binary" else average,
        support,
    )


def compute_matrix_score(
    function, data, average=None, classes=None, threshold=0.5, top_k=1, **metric_options
):
    """Compute a score of the full confusion matrix, or its average over the labels."""
    problems = get_predictions(data, threshold, top_k)

    def compute_score(target, predicted, weights):
        return function(target, predicted, sample_weight=weights, **metric_options)

    if data.task == "multiclass":
        return compute_score(*problems[0])
    return average_binary_problems(compute_score, data, problems, average, classes)


def make_matrix_score_option_strategy(data, **extra_options):
    return make_count_option_strategy(
        data,
        **({} if data.task == "multiclass" else get_averaging_strategies(data)),
        **extra_options,
    )


def compute_balanced_accuracy(target, predicted, sample_weight, adjusted):
    """Return scikit-learn's balanced accuracy, or NaN where the adjusted value is undefined.

    If `target` has one class, `adjusted=True` divides by 0, and scikit-learn gives NaN or -inf.
    """
    if adjusted and len(set(target)) == 1:
        return math.nan
    return sk.balanced_accuracy_score(
        target, predicted, sample_weight=sample_weight, adjusted=adjusted
    )


def compute_cohen_kappa(data, **options):
    labels = range(data.width if data.task == "multiclass" else 2)
    return compute_matrix_score(sk.cohen_kappa_score, data, labels=labels, **options)


def compute_mean_cost(target, predicted, sample_weight, costs):
    return np.average(np.array(costs)[target, predicted], weights=sample_weight)


def make_cost_option_strategy(data):
    class_count = data.width if data.task == "multiclass" else 2
    costs = np.random.default_rng(class_count).uniform(0, 9, (class_count, class_count))
    return make_matrix_score_option_strategy(
        data, costs=st.sampled_from([costs, costs.astype(int).tolist()])
    )


def compute_likelihood_ratios(data, **decision_options):
    """Return the (positive, negative) likelihood ratios, per class or label unless binary."""
    problems = get_binary_problems(data, get_predictions(data, **decision_options), None, None)
    ratio_pairs = [
        sk.class_likelihood_ratios(target, predicted, labels=[0, 1], sample_weight=weights)
        for target, predicted, weights in problems
    ]
    return ratio_pairs[0] if data.task == "binary" else tuple(np.transpose(ratio_pairs))


def compute_hamming_distance(data, **options):
    """For multiclass data, this is 1 - recall, as in torchmetrics."""
    if data.task == "multiclass":
        return make_rate_oracle(flip_target=False, flip_prediction=True)(data, **options)

    def compute_error_fraction(target, predicted, weights, zero_division):
        return sk.hamming_loss(target, predicted, sample_weight=weights)

    return compute_from_definition(compute_error_fraction, data, **options)


def compute_accuracy(data, **options):
    """For multiclass data, a class's accuracy is its recall, as in torchmetrics."""
    if data.task == "multiclass":
        return compute_with_sklearn(sk.recall_score, data, **options)

    def compute_correct_fraction(target, predicted, weights, zero_division):
        return sk.accuracy_score(target, predicted, sample_weight=weights)

    return compute_from_definition(compute_correct_fraction, data, **options)


def compute_baseline_accuracy(data, top_k=1, **_):
    """Return the accuracy of the best constant prediction, pooled over the labels."""
    class_totals = [np.bincount(target, weights) for target, _, weights in get_predictions(data)]
    best_correct_weight = sum(np.sort(totals)[-top_k:].sum() for totals in class_totals)
    return best_correct_weight / sum(totals.sum() for totals in class_totals)


def compute_stat_scores(target, predicted, weights):
    tn, fp, fn, tp = sk.confusion_matrix(
        target, predicted, labels=[0, 1], sample_weight=weights
    ).ravel()
    return np.array([tp, fp, tn, fn, tp + fn])


def compute_confusion_matrix(data, normalize, **decision_options):
    labels = range(data.width if data.task == "multiclass" else 2)
    matrices = [
        sk.confusion_matrix(
            target, predicted, labels=labels, sample_weight=weights, normalize=normalize
        )
        for target, predicted, weights in get_predictions(data, **decision_options)
    ]
    return np.array(matrices) if data.task == "multilabel" else matrices[0]


CASES = [
    Case(cm.Accuracy, compute_accuracy, make_ratio_option_strategy),
    Case(cm.BaselineAccuracy, compute_baseline_accuracy, make_count_option_strategy),
    Case(
        cm.Precision, partial(compute_with_sklearn, sk.precision_score), make_ratio_option_strategy
    ),
    Case(cm.Recall, partial(compute_with_sklearn, sk.recall_score), make_ratio_option_strategy),
    Case(
        cm.TruePositiveRate,
        partial(compute_with_sklearn, sk.recall_score),
        make_ratio_option_strategy,
    ),
    Case(
        cm.FalsePositiveRate,
        make_rate_oracle(flip_target=True, flip_prediction=False),
        make_ratio_option_strategy,
    ),
    Case(
        cm.FalseNegativeRate,
        make_rate_oracle(flip_target=False, flip_prediction=True),
        make_ratio_option_strategy,
    ),
    Case(
        cm.Specificity,
        make_rate_oracle(flip_target=True, flip_prediction=True),
        make_ratio_option_strategy,
    ),
    Case(cm.HammingDistance, compute_hamming_distance, make_ratio_option_strategy),
    Case(
        cm.SelectionRate,
        partial(compute_from_definition, compute_selection_rate),
        make_ratio_option_strategy,
    ),
    Case(
        cm.JaccardIndex,
        partial(compute_from_definition, compute_jaccard),
        make_ratio_option_strategy,
    ),
    Case(
        cm.YoudenJ, partial(compute_from_definition, compute_youden_j), make_ratio_option_strategy
    ),
    Case(
        cm.NegativePredictiveValue,
        partial(compute_from_definition, compute_negative_predictive_value),
        make_ratio_option_strategy,
    ),
    *(
        Case(
            metric,
            partial(compute_at_prevalence, score_function),
            partial(make_ratio_option_strategy, prevalence=st.sampled_from([0.02, 0.7])),
            variant="-prevalence",
        )
        for metric, score_function in [
            (cm.Precision, compute_precision),
            (cm.NegativePredictiveValue, compute_negative_predictive_value),
        ]
    ),
    Case(
        cm.BalancedAccuracy,
        partial(compute_matrix_score, compute_balanced_accuracy),
        partial(make_matrix_score_option_strategy, adjusted=st.booleans()),
    ),
    Case(
        cm.MatthewsCorrCoef,
        partial(compute_matrix_score, sk.matthews_corrcoef),
        make_matrix_score_option_strategy,
    ),
    Case(
        cm.CohenKappa,
        compute_cohen_kappa,
        partial(
            make_matrix_score_option_strategy,
            weights=st.sampled_from([None, "linear", "quadratic"]),
        ),
    ),
    Case(
        cm.ExpectedCost, partial(compute_matrix_score, compute_mean_cost), make_cost_option_strategy
    ),
    Case(cm.LikelihoodRatios, compute_likelihood_ratios, make_count_option_strategy),
    Case(cm.F1Score, partial(compute_with_sklearn, sk.f1_score), make_ratio_option_strategy),
    Case(
        cm.FBetaScore,
        partial(compute_with_sklearn, sk.fbeta_score),
        partial(make_ratio_option_strategy, beta=st.sampled_from([2, 0.5, 0, math.inf])),
    ),
    Case(
        cm.StatScores,
        partial(compute_from_definition, compute_stat_scores),
        lambda data: make_count_option_strategy(data, **get_averaging_strategies(data)),
    ),
    Case(
        cm.ConfusionMatrix,
        compute_confusion_matrix,
        partial(
            make_count_option_strategy, normalize=st.sampled_from([None, "true", "pred", "all"])
        ),
    ),
]

"""Cases for the losses, skill scores and label ranking metrics."""

from functools import partial

import numpy as np
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import Case


def split_by_label(data):
    """Return the valid rows: one data set per label if `data` is multilabel, and otherwise one."""
    if data.task == "multiclass":
        return [data.select_valid_rows()]
    return [data.select_one_vs_rest(label) for label in range(data.width)]


def compute_label_loss(loss, data, average="macro", **options):
    """Apply the scikit-learn function `loss` to each data set of `split_by_label`.

    Return the mean of the values or, if `average` is None, all of them.
    """
    labels = range(data.width if data.task == "multiclass" else 2)
    values = [
        loss(rows.target, rows.probabilities, sample_weight=rows.weights, labels=labels, **options)
        for rows in split_by_label(data)
    ]
    return np.mean(values) if average else np.array(values)


def compute_log_likelihood(data, **average_option):
    return -compute_label_loss(sk.log_loss, data, normalize=False, **average_option)


def compute_likelihood(data, per_sample, **average_option):
    return np.exp(-compute_label_loss(sk.log_loss, data, normalize=per_sample, **average_option))


def compute_perplexity(data, **average_option):
    return np.exp(compute_label_loss(sk.log_loss, data, **average_option))


compute_brier_score = partial(compute_label_loss, sk.brier_score_loss)


def compute_skill_score(d2_score, loss, data, average="macro"):
    """Return 1 - the model's `loss` / the `loss` of predicting the class frequencies.

    `d2_score` computes that value for binary and multiclass data. For multilabel data, both losses
    are averaged over the labels before the division. For the other tasks, the result is NaN if
    only one class occurs, since the class frequencies then have a loss of 0.
    """
    if data.task != "multilabel":
        return (
            compute_label_loss(d2_score, data)
            if len(set(data.select_valid_rows().target)) > 1
            else np.nan
        )

    def compute_base_rate_loss(target, probabilities, sample_weight, labels):
        base_rate = np.full(len(target), np.average(target, weights=sample_weight))
        return loss(target, base_rate, sample_weight=sample_weight, labels=labels)

    return 1 - compute_label_loss(loss, data, average) / compute_label_loss(
        compute_base_rate_loss, data, average
    )


def compute_normalized_entropy(data, average="macro"):
    """Compute each label's cross-entropy relative to that of its base rate (He et al., 2014)."""
    ratios = 1 - compute_skill_score(sk.d2_log_loss_score, sk.log_loss, data, None)
    return np.mean(ratios) if average else ratios


def compute_ranked_probability_score(data, **average_option):
    """Return the mean over k of the Brier score of the event `target <= k` (Epstein, 1969)."""
    if data.task != "multiclass":
        return compute_brier_score(data, scale_by_half=True, **average_option)
    rows = data.select_valid_rows()
    outcomes = rows.target[:, None] <= np.arange(data.width - 1)
    cumulative_probabilities = rows.probabilities.cumsum(1)[:, :-1]
    return sk.mean_squared_error(outcomes, cumulative_probabilities, sample_weight=rows.weights)


def compute_hinge_loss(data, squared, multiclass_mode="crammer-singer", average="macro"):
    def compute_loss(target, scores, weights):
        if scores.shape[1:] == (2,):  # For two classes, scikit-learn takes one margin per row.
            scores = scores[:, 1] - scores[:, 0]
        if len(set(target)) == 1 and scores.ndim == 1:
            # If only one class occurs, scikit-learn treats it as the negative class.
            scores = -scores if target[0] else scores
        labels = range(2 if scores.ndim == 1 else data.width)
        compute_mean_hinge = partial(sk.hinge_loss, target, scores, labels=labels)
        if not squared:
            return compute_mean_hinge(sample_weight=weights)
        # One-hot weights select the loss of a single row.
        row_losses = np.array(
            [
                compute_mean_hinge(sample_weight=one_hot_weights)
                for one_hot_weights in np.eye(len(target))
            ]
        )
        return np.average(row_losses**2, weights=weights)

    problems = [
        (rows.target, rows.preds.astype(float), rows.weights) for rows in split_by_label(data)
    ]
    if multiclass_mode == "crammer-singer":
        return (np.mean if average else np.array)([compute_loss(*problem) for problem in problems])
    [(target, scores, weights)] = problems
    return np.array(
        [
            compute_loss(target == class_index, scores[:, class_index], weights)
            for class_index in range(data.width)
        ]
    )


def get_label_average_strategies(data):
    return {"average": st.sampled_from(["macro", None])} if data.task == "multilabel" else {}


def make_hinge_option_strategy(data):
    # Draw `squared` only for few classes, since its oracle calls scikit-learn per row and label.
    options = {"squared": st.booleans() if data.width <= 3 else st.just(False)}
    if data.task == "multiclass":
        options["multiclass_mode"] = st.sampled_from(["crammer-singer", "one-vs-all"])
    return st.fixed_dictionaries(options | get_label_average_strategies(data))


def average_over_rows(score_function, data):
    """Average a scikit-learn label ranking score over rows, using each row's valid labels."""
    values, row_weights = [], []
    preds = data.preds.astype(np.float64)
    for target, scores, label_weights in zip(data.target, preds, data.entry_weights, strict=True):
        if (is_valid := label_weights > 0).any():
            if is_valid.sum() > 1:
                values.append(score_function([target[is_valid]], [scores[is_valid]]))
            else:
                # scikit-learn requires two labels, so duplicate the label. That changes only the
                # coverage error, from 1 to 2, which `min` reverts.
                value = score_function([target[is_valid].repeat(2)], [scores[is_valid].repeat(2)])
                values.append(min(value, 1))
            row_weights.append(label_weights[is_valid].mean())
    return np.average(values, weights=row_weights)


def make_label_ranking_case(metric, score_function):
    return Case(metric, partial(average_over_rows, score_function), tasks=("multilabel",))


class DifferenceCase(Case):
    """A case whose value is a difference of terms near 1, so it needs an absolute tolerance."""

    def get_tolerance(self, data):
        rtol = super().get_tolerance(data)["rtol"]
        return {"rtol": rtol, "atol": rtol}


def make_loss_option_factory(*flag_names):
    """Return a `Case.options` function that draws a boolean for each argument in `flag_names`.

    For multilabel data, the function also draws `average`.
    """
    strategies = dict.fromkeys(flag_names, st.booleans())
    return lambda data: st.fixed_dictionaries(strategies | get_label_average_strategies(data))


CASES = [
    Case(
        cm.CrossEntropy,
        partial(compute_label_loss, sk.log_loss),
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    Case(
        cm.LogLikelihood,
        compute_log_likelihood,
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    # The likelihood is exp(log-likelihood), so its relative error is that of the log-likelihood
    # times |log-likelihood|. Few rows and float64 scores keep it within the tolerance.
    Case(
        cm.Likelihood,
        compute_likelihood,
        make_loss_option_factory("per_sample"),
        data_strategies={"dtype": st.just(np.float64), "row_count": st.integers(20, 40)},
    ),
    Case(
        cm.BrierScore,
        compute_brier_score,
        make_loss_option_factory("scale_by_half"),
        uses_input_precision=True,
    ),
    Case(cm.Perplexity, compute_perplexity, make_loss_option_factory(), uses_input_precision=True),
    DifferenceCase(
        cm.BrierSkillScore,
        partial(compute_skill_score, sk.d2_brier_score, sk.brier_score_loss),
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    DifferenceCase(
        cm.CrossEntropySkillScore,
        partial(compute_skill_score, sk.d2_log_loss_score, sk.log_loss),
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    Case(
        cm.NormalizedEntropy,
        compute_normalized_entropy,
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    Case(
        cm.RankedProbabilityScore,
        compute_ranked_probability_score,
        make_loss_option_factory(),
        uses_input_precision=True,
    ),
    Case(cm.HingeLoss, compute_hinge_loss, make_hinge_option_strategy, uses_input_precision=True),
    make_label_ranking_case(cm.CoverageError, sk.coverage_error),
    make_label_ranking_case(cm.RankingLoss, sk.label_ranking_loss),
    make_label_ranking_case(cm.RankingAveragePrecision, sk.label_ranking_average_precision_score),
]

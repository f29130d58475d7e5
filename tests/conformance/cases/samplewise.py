"""Cases for per-row and per-sample metrics, two-model tests and `ByGroup`."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.contingency_tables import mcnemar

import torch_clfmetrics as cm
from tests.conformance.case import Case, assert_values_close
from tests.conformance.cases import counts, losses
from tests.conformance.data import NUM_GROUPS


def get_row_predictions(data, threshold=0.5, top_k=1, classes=None):
    """Return (target, predicted, weights) of the valid targets of each row that has any."""
    if data.task != "multilabel":
        [columns] = counts.get_predictions(data, threshold, top_k)
        return list(zip(*(column[:, None] for column in columns), strict=True))
    labels = classes or slice(None)
    predicted = (data.probabilities >= np.array(threshold)).astype(int)
    columns = (array[:, labels] for array in (data.target, predicted, data.entry_weights))
    return [
        (target[weights > 0], predicted[weights > 0], weights[weights > 0])
        for target, predicted, weights in zip(*columns, strict=True)
        if weights.any()
    ]


def average_over_rows(score_function, data, average=None, zero_division=None, **decision_options):
    """Average `score_function(target, predicted, weights, zero_division)` over the rows.

    A row's weight is the mean weight of its valid targets, and NaN scores are skipped. `average` is
    ignored, since this oracle is for `average="samples"`.
    """
    rows = get_row_predictions(data, **decision_options)
    values = np.array([score_function(*row, zero_division) for row in rows], dtype=float)
    weights = np.array([row[2].mean() for row in rows]) * ~np.isnan(values)
    return np.nansum(values * weights) / weights.sum() if weights.any() else math.nan


def is_exact_match(target, predicted, *_):
    return (target == predicted).all()


def compute_f2(target, predicted, weights, zero_division):
    """Return the F-beta score for beta = 2: 5 TP / (5 TP + 4 FN + FP)."""
    _, fp, fn, tp = np.bincount(2 * target + predicted, weights, minlength=4)
    return 5 * tp / (5 * tp + 4 * fn + fp) if tp + fp + fn else zero_division


def bind_samples_average(metric_factory):
    """Return a factory that calls `metric_factory` with `average` replaced by "samples"."""
    return lambda **settings: metric_factory(**settings | {"average": "samples"})


def compute_samplewise_accuracy(data, **options):
    """Treat each row as a sample. An ignored sample has the value NaN."""
    oracle = partial(counts.compute_with_sklearn, sk.recall_score, average="micro", zero_division=0)
    samples = (data[[row_index]] for row_index in range(len(data)))
    return np.array(
        [
            oracle(sample, **options) if sample.entry_weights.any() else math.nan
            for sample in samples
        ]
    )


def compute_dice(data, ignore_empty, **decision_options):
    """Treat each row as a one-pixel image. `tests/metrics/test_dice.py` tests larger images."""
    image_scores = []
    for target, predicted, _ in get_row_predictions(data, **decision_options):
        if data.task == "multiclass":
            classes = np.array(
                [
                    class_index
                    for class_index in range(data.width)
                    if class_index != data.ignore_index
                ]
            )
            target, predicted = classes == target, classes == predicted
        # A class's Dice on one pixel is 1 if it is predicted correctly, and otherwise 0.
        # `ignore_empty` excludes the classes that are absent from the target.
        if len(is_correct := (target == predicted)[(target == 1) | (not ignore_empty)]):
            image_scores.append(is_correct.mean())
    return np.mean(image_scores)


def compute_mcnemar_test(data, exact, **decision_options):
    """Return (accuracy difference, statistic, p-value, lower bound, upper bound).

    Model A has the scores `data.preds`, and model B has `data.second_preds`.
    """
    problems_by_model = (
        counts.get_predictions(replace(data, preds=preds), **decision_options)
        for preds in (data.preds, data.second_preds)
    )
    results = []
    for (target, predicted_a, weights), (_, predicted_b, _) in zip(*problems_by_model, strict=True):
        table = sk.confusion_matrix(
            predicted_a != target, predicted_b != target, labels=[0, 1], sample_weight=weights
        )
        total_weight = table.sum()
        only_a_correct_count, only_b_correct_count = table[0, 1], table[1, 0]
        statistic, p_value = 0, 1
        if only_a_correct_count + only_b_correct_count:
            statistic = mcnemar(table, exact=False, correction=False).statistic
            p_value = mcnemar(table, exact=exact, correction=False).pvalue
        # Bonett and Price (2012): add 1 to both counts of rows on which only one model is correct.
        only_a_fraction = (only_a_correct_count + 1) / (total_weight + 2)
        only_b_fraction = (only_b_correct_count + 1) / (total_weight + 2)
        center = only_a_fraction - only_b_fraction
        variance = (only_a_fraction + only_b_fraction - center**2) / (total_weight + 2)
        bounds = stats.norm.interval(0.95, center, math.sqrt(variance))
        results.append(
            (
                (only_a_correct_count - only_b_correct_count) / total_weight,
                statistic,
                p_value,
                *np.clip(bounds, -1, 1),
            )
        )
    return tuple(np.transpose(results)) if data.task == "multilabel" else results[0]


class CompareOneCluster(cm.Compare):
    """Puts all rows in one cluster, so that the result is independent of row order.

    With one cluster there is no variance estimate, so only the result's `difference` is defined.
    """

    def update(self, preds_a, preds_b, target, sample_weight=None, clusters=None):
        ids = self._create_cluster_ids(target)
        super().update(preds_a, preds_b, target, sample_weight=sample_weight, clusters=ids)

    def forward(self, preds_a, preds_b, target, sample_weight=None, clusters=None):
        ids = self._create_cluster_ids(target)
        return super().forward(preds_a, preds_b, target, sample_weight=sample_weight, clusters=ids)

    def _create_cluster_ids(self, target):
        # A single row without a batch axis has 1 dimension if multilabel, and otherwise 0.
        is_single_row = getattr(target, "ndim", None) == int(self.task.kind == "multilabel")
        return np.zeros(1 if is_single_row else len(target), int)


def build_f1_comparison(independent=None, **settings):
    """Discard `independent`, which `iterate_metrics` passes to every two-model test."""
    return CompareOneCluster(cm.F1Score(**settings))


def compute_f1_difference(data):
    """Return (difference, statistic, p-value, lower bound, upper bound) for a single cluster.

    Without a variance estimate, the bounds are the whole range of an F1 difference.
    """
    compute_f1 = partial(counts.compute_with_sklearn, sk.f1_score, average="macro", zero_division=0)
    difference = compute_f1(data) - compute_f1(replace(data, preds=data.second_preds))
    return difference, math.nan, math.nan, -1, 1


def make_group_index_case(metric_class, oracle, **case_fields):
    """Make a `ByGroup` case whose groups are indices below `NUM_GROUPS`."""
    return Case(
        cm.ByGroup,
        lambda data: np.array([oracle(data[data.groups == index]) for index in range(NUM_GROUPS)]),
        construct=lambda **settings: cm.ByGroup(metric_class(**settings), NUM_GROUPS),
        update_argument_names=("preds", "target", "groups"),
        data_strategies={"row_count": st.integers(100, 150), "width": st.just(3)},
        variant=f"-{metric_class.__name__}",
        **case_fields,
    )


def make_group_id_case(metric_class, oracle, reduce, **case_fields):
    """Make a binary `ByGroup` case whose groups are arbitrary ids, without `num_groups`.

    `reduce` is "mean" or "weighted", and selects how the values of the groups are averaged.
    """

    def compute_group_mean(data):
        groups = [data[data.groups == group_id] for group_id in range(NUM_GROUPS)]
        group_weights = (
            [group.entry_weights.sum() for group in groups] if reduce == "weighted" else None
        )
        return np.average(list(map(oracle, groups)), weights=group_weights)

    def build_metric(**settings):
        return cm.ByGroup(metric_class(**settings), reduce=reduce)

    index_case = make_group_index_case(metric_class, oracle, tasks=("binary",), **case_fields)
    return replace(
        index_case,
        oracle=compute_group_mean,
        construct=build_metric,
        variant=f"-{reduce}{index_case.variant}",
    )


def compute_auroc(data):
    rows = data.select_valid_rows()
    return sk.roc_auc_score(rows.target, rows.preds.astype(float), sample_weight=rows.weights)


CASES = [
    Case(
        cm.DiceScore,
        compute_dice,
        partial(counts.make_count_option_strategy, ignore_empty=st.booleans()),
    ),
    Case(
        cm.ExactMatch, partial(average_over_rows, is_exact_match), counts.make_count_option_strategy
    ),
    Case(
        cm.FBetaScore,
        partial(average_over_rows, compute_f2),
        counts.make_ratio_option_strategy,
        tasks=("multilabel",),
        construct=bind_samples_average(partial(cm.FBetaScore, beta=2)),
        variant="-samples",
    ),
    Case(
        cm.Accuracy,
        compute_samplewise_accuracy,
        counts.make_count_option_strategy,
        tasks=("multiclass",),
        data_strategies={"row_count": st.just(12)},
        construct=partial(cm.Accuracy, multidim_average="samplewise"),
        is_per_sample=True,
        variant="-samplewise",
    ),
    Case(
        cm.McNemarTest,
        compute_mcnemar_test,
        partial(counts.make_count_option_strategy, exact=st.booleans()),
        data_strategies={"weight_type": st.sampled_from([None, "integer"])},
        assert_matches=lambda value, expected, **_: assert_values_close(
            value, expected, rtol=1e-11, atol=1e-14
        ),
        update_argument_names=("preds", "second_preds", "target"),
        construct=lambda **settings: cm.McNemarTest(**settings | {"independent": True}),
    ),
    Case(
        cm.Compare,
        compute_f1_difference,
        construct=build_f1_comparison,
        update_argument_names=("preds", "second_preds", "target"),
    ),
    make_group_index_case(
        cm.F1Score,
        partial(counts.compute_with_sklearn, sk.f1_score, average="macro", zero_division=0),
    ),
    make_group_index_case(cm.ExactMatch, partial(average_over_rows, is_exact_match)),
    make_group_index_case(
        cm.CrossEntropy, partial(losses.compute_label_loss, sk.log_loss), uses_input_precision=True
    ),
    make_group_index_case(cm.AUROC, compute_auroc, tasks=("binary",)),
    make_group_id_case(cm.AUROC, compute_auroc, "mean"),
    make_group_id_case(
        cm.CrossEntropy,
        partial(losses.compute_label_loss, sk.log_loss),
        "weighted",
        uses_input_precision=True,
    ),
]

"""Every metric that declares `_traceable` gives the same value traced and untraced.

Tracing records a formula's array operations, and compiles them into one kernel.
"""

import inspect
from itertools import product
from unittest import mock

import numpy as np
import pytest

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import NUM_GROUPS, TASKS, make_data
from tests.kernels.selection import use_kernel
from torch_clfmetrics.kernels.tracing import compiler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Every argument that changes which code a formula runs.
OPTION_VALUES = {
    "average": ["macro", "micro", "weighted", None, "samples"],
    "classes": [None, [2, 0]],
    "zero_division": [0, 1],
    "ignore_index": [None, 0],
    "prevalence": [None, 0.1],
    "adjusted": [False, True],
    "weights": [None, "linear"],
    "normalize": [None, "true", "pred", "all"],
    "norm": ["l1", "l2", "max"],
    "strategy": ["uniform", "quantile"],
    "classwise": [False, True],
    "per_sample": [False, True],
    "multiclass_mode": ["crammer-singer", "one-vs-all"],
}
# `ByGroup` needs a metric to wrap, so the test adds it separately.
TRACEABLE_CLASSES = [
    metric_class
    for metric_class in map(vars(cm).get, cm.__all__)
    if getattr(metric_class, "_traceable", False) and metric_class is not cm.ByGroup
]


# The task of each metric that supports only one.
SINGLE_SUPPORTED_TASK = {
    cm.Agreement: "multiclass",
    cm.KLDivergence: "multiclass",
    cm.CoverageError: "multilabel",
    cm.RankingAveragePrecision: "multilabel",
    cm.RankingLoss: "multilabel",
}
LABEL_RANKING_METRICS = {cm.CoverageError, cm.RankingAveragePrecision, cm.RankingLoss}
LOSS_METRICS = {
    *(cm.BrierScore, cm.BrierSkillScore, cm.CrossEntropy, cm.CrossEntropySkillScore, cm.HingeLoss),
    *(cm.KLDivergence, cm.Likelihood, cm.LogLikelihood, cm.NormalizedEntropy, cm.Perplexity),
    cm.RankedProbabilityScore,
}
# On the multiclass task, these compute one value from the whole confusion matrix, so they have no
# per-class values to average.
WHOLE_MATRIX_METRICS = {cm.BalancedAccuracy, cm.CohenKappa, cm.ExpectedCost, cm.MatthewsCorrCoef}
METRICS_WITHOUT_SAMPLES_AVERAGE = WHOLE_MATRIX_METRICS | {
    *(cm.BaselineAccuracy, cm.CalibrationError, cm.CalibrationRatio, cm.DiceScore, cm.StatScores)
}
# These return a named tuple, which `ByGroup` cannot reduce over the groups.
MULTI_FIELD_METRICS = {cm.BrierDecomposition, cm.LikelihoodRatios}


def get_valid_averages(metric_class, task, options):
    """Return the values of `average` that the constructor accepts, given the other `options`.

    A metric without that argument is treated as having `average="macro"`.
    """
    if metric_class is cm.MatthewsCorrCoef and task == "multiclass":
        return ["micro"]
    if metric_class in LABEL_RANKING_METRICS or has_single_value(metric_class, task, options):
        return ["macro"]
    if metric_class in LOSS_METRICS:
        return ["macro"] if task == "multiclass" else ["macro", None]
    averages = ["macro", "micro", "weighted", None]
    supports_samples = metric_class not in METRICS_WITHOUT_SAMPLES_AVERAGE
    if task == "multilabel" and supports_samples and options.get("prevalence") is None:
        averages.append("samples")
    return averages


def has_single_value(metric_class, task, options):
    """Whether the metric has no per-class values to select or average."""
    is_top_label_calibration = metric_class is cm.CalibrationError and not options["classwise"]
    return task == "multiclass" and (
        metric_class in WHOLE_MATRIX_METRICS or is_top_label_calibration
    )


def are_valid_options(metric_class, task, options):
    """Whether the constructor must accept this combination of `OPTION_VALUES`."""
    if options.get("classes") and (
        task == "binary" or has_single_value(metric_class, task, options)
    ):
        return False
    if options.get("multiclass_mode") == "one-vs-all" and task != "multiclass":
        return False
    if options["ignore_index"] is not None and metric_class in (cm.Agreement, cm.KLDivergence):
        return False
    return options.get("average", "macro") in get_valid_averages(metric_class, task, options)


def build_variants(metric_class, data):
    """Yield a metric for each valid combination of `OPTION_VALUES`.

    Also assert that the constructor raises for each invalid combination.
    """
    arguments = data.settings
    if "costs" in inspect.signature(metric_class).parameters:
        arguments["costs"] = 1 - np.eye(data.width if data.task == "multiclass" else 2)
    option_names = [name for name in OPTION_VALUES if name in metric_class(**arguments).settings]
    for option_values in product(*map(OPTION_VALUES.get, option_names)):
        options = dict(zip(option_names, option_values, strict=True))
        if are_valid_options(metric_class, data.task, options):
            yield metric_class(**arguments | options)
        else:
            with pytest.raises(ValueError, match="|".join(option_names)):
                metric_class(**arguments | options)


@pytest.mark.quick_sample(8)
@pytest.mark.parametrize(
    ("metric_class", "task"),
    [
        (metric_class, task)
        for metric_class in TRACEABLE_CLASSES
        for task in TASKS
        if SINGLE_SUPPORTED_TASK.get(metric_class, task) == task
    ],
)
def test_traced_formula_matches_untraced_for_all_options(metric_class, task):
    data = make_data(task, row_count=20, width=3, weight_type="integer")
    members = {}
    for index, metric in enumerate(build_variants(metric_class, data)):
        members[str(index)] = metric
        if index % 7 == 0:  # To save time, only some variants are also tested by group.
            members[f"groups {index}"] = cm.ByGroup(metric, NUM_GROUPS)
            reduction = ("worst", "gap", "ratio")[index % 3]
            if metric_class not in MULTI_FIELD_METRICS:
                members[f"{reduction} {index}"] = cm.ByGroup(metric, NUM_GROUPS, reduce=reduction)
    metrics = cm.MetricCollection(members)
    # `Agreement` and `KLDivergence` take a second model's scores as their target.
    target = data.second_preds if members["0"].task.has_target_scores else data.target
    for weights in (None, data.weights):
        with use_kernel("reference"):
            traced_values = metrics(data.preds, target, weights, data.groups)
            # A limit of 0 disables tracing.
            with mock.patch.object(compiler, "get_max_traced_elements", return_value=0):
                untraced_values = metrics.clone()(data.preds, target, weights, data.groups)
        assert_values_close(traced_values, untraced_values)

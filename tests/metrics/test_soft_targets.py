"""Count metrics on soft targets, checked against scikit-learn on equivalent hard targets."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import counts, samplewise
from tests.conformance.catalogue import assert_matches_oracle, iterate_metrics
from tests.conformance.data import TASKS, make_data, make_data_strategy
from tests.kernels.selection import parametrize_kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# A rule is a value of the argument `soft_targets`. "top" counts a row for the argmax of its target,
# and "share" counts it fractionally for every class.
RULES = ["top", "share"]
parametrize_rules = pytest.mark.parametrize("rule", RULES)
MULTICLASS = {"task": "multiclass", "num_classes": 4}
# The cases that score a row as a whole, and so do not support "share".
ROW_LEVEL_CASE_NAMES = {"ExactMatch", "FBetaScore-samples", "McNemarTest", "ByGroup-ExactMatch"}
CASE_TASK_RULE_COMBINATIONS = [
    (case, task, rule)
    for case in counts.CASES + samplewise.CASES
    for task in case.tasks
    for rule in RULES
    if repr(case) in ROW_LEVEL_CASE_NAMES | {"ByGroup-F1Score"} or case in counts.CASES
    if rule == "top" or repr(case) not in ROW_LEVEL_CASE_NAMES
]


def convert_to_dense_target(data):
    """Return `data.target` as floats of the same shape as `data.preds`, one-hot if multiclass."""
    return np.eye(data.width)[data.target] if data.task == "multiclass" else data.target * 1.0


def make_soft_target(data):
    """Mix each row's target with the previous row's.

    A mixing weight of 1 keeps the target hard, and 0.5 ties the two rows' classes.
    """
    hard_target = convert_to_dense_target(data)
    mixing_weight = np.resize(
        [1, 0.75, 0.5, 0.125, 0.625], (len(hard_target),) + (1,) * (hard_target.ndim - 1)
    )
    return mixing_weight * hard_target + (1 - mixing_weight) * np.roll(hard_target, 1, 0)


def convert_to_hard_data(data, soft_target, rule):
    """Return the weighted hard-target data that is equivalent to `soft_target` under `rule`."""
    if rule == "top":
        labels = (
            soft_target.argmax(1) if data.task == "multiclass" else (soft_target >= 0.5).astype(int)
        )
        return replace(data, target=labels)
    fractions = list(soft_target.T) if data.task == "multiclass" else [1 - soft_target, soft_target]
    weights = replace(data, ignore_index=None).entry_weights
    return replace(
        data[np.tile(np.arange(len(soft_target)), len(fractions))],
        target=np.concatenate(
            [np.full_like(data.target, label) for label in range(len(fractions))]
        ),
        weights=np.concatenate([fraction * weights for fraction in fractions]),
    )


def compute_expected_accuracy(data, top_k=1):
    [(target, predicted, weights)] = counts.get_predictions(data, top_k=top_k)
    return sk.accuracy_score(target, predicted, sample_weight=weights)


@pytest.mark.quick_sample(8)
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("case", "task", "rule"), CASE_TASK_RULE_COMBINATIONS, ids=str)
@given(st.data())
def test_count_metrics_match_oracle(case, task, rule, draws):
    data_strategies = {
        "width": st.sampled_from([3, 5]),
        **case.data_strategies,
        "ignore_index": st.none(),
    }
    data = draws.draw(make_data_strategy(task, **data_strategies))
    soft_target = make_soft_target(data)
    if task == "multiclass":
        data = replace(data, ignore_index=draws.draw(st.sampled_from([None, 0])))
    options = draws.draw(case.options(data))
    metric = case.build(data, options | {"soft_targets": rule})
    *batch, weights = case.get_arguments(replace(data, target=soft_target))
    metric.update(*batch, sample_weight=weights)
    expected = case.oracle(convert_to_hard_data(data, soft_target, rule), **options)
    case.assert_matches(metric.compute(), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.compiled_sample(triton=(0, 3))
@parametrize_rules
@pytest.mark.parametrize("task", TASKS)
def test_metrics_with_soft_targets_match_oracle_on_gpu(task, rule, cuda):
    data, members = make_data(task, weight_type="fractional"), {}
    soft_data = replace(data, target=make_soft_target(data)).to(cuda)
    for name, case, metric in iterate_metrics(data):
        # The oracle would treat each fraction of a row as a separate sample.
        is_per_sample = metric.settings.get("multidim_average", "global") != "global"
        oracle_supports_rule = rule == "top" or not (
            is_per_sample or repr(case) in ROW_LEVEL_CASE_NAMES
        )
        if (
            oracle_supports_rule
            and "soft_targets" in metric.settings
            and "second_preds" not in case.update_argument_names
        ):
            metric.soft_targets = rule
            members[name] = metric
    metrics = cm.MetricCollection(members).to(cuda)
    metrics.update(*map(soft_data.get_tensor, ("preds", "target", "weights")))
    # Fail if the filter above excludes too many metrics.
    assert len(members) >= 20
    for name, value in metrics.compute().items():
        assert_matches_oracle(name, value, convert_to_hard_data(data, soft_data.target, rule))


@parametrize_kernels
@pytest.mark.quick_sample(2)
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_collection_combines_both_rules_with_loss(task, device):
    data = make_data(task, from_logits=True, weight_type="fractional", dtype=np.float32)
    soft_target, settings = make_soft_target(data), data.settings | {"on_invalid": "skip"}
    members = {"loss": cm.CrossEntropy(**settings), "hard_only": cm.Accuracy(**data.settings)}
    for rule in RULES:
        members[f"{rule} f1"] = cm.F1Score(**settings, soft_targets=rule)
        members[f"{rule} matrix"] = cm.ConfusionMatrix(**settings, soft_targets=rule)
    metrics = cm.MetricCollection(members).to(device)
    corrupted_data = replace(
        data, preds=data.preds.copy(), target=soft_target.astype(np.float32)
    ).to(device)
    # Make rows 1 to 3 invalid.
    corrupted_data.preds[1] = corrupted_data.target[2] = math.nan
    corrupted_data.target[3] = 1.5
    metrics.update(*map(corrupted_data.get_tensor, ("preds", "target", "weights")))

    valid_rows = np.r_[0, 4 : len(data)]
    for rule in RULES:
        hard_data = convert_to_hard_data(data[valid_rows], soft_target[valid_rows], rule)
        matrices = [
            sk.confusion_matrix(target, predicted, sample_weight=weights)
            for target, predicted, weights in counts.get_predictions(hard_data)
        ]
        assert_values_close(metrics[f"{rule} matrix"].compute(), np.squeeze(matrices))
        assert_values_close(
            metrics[f"{rule} f1"].compute(),
            counts.compute_with_sklearn(sk.f1_score, hard_data, "macro"),
        )
    # `hard_data` is from the last rule, "share", and has the same loss as the soft targets.
    expected_loss = sk.log_loss(
        hard_data.target if task == "multiclass" else hard_data.target.ravel(),
        hard_data.probabilities if task == "multiclass" else hard_data.probabilities.ravel(),
        sample_weight=hard_data.weights.ravel(),
    )
    assert_values_close(metrics["loss"].compute(), expected_loss, rtol=1e-6)
    with pytest.raises(ValueError, match=r'soft_targets="top".*soft_targets="share"'):
        metrics["hard_only"].compute()


@parametrize_kernels
@parametrize_rules
@pytest.mark.quick_sample(4)
def test_samplewise_and_grouped_values_handle_tied_and_masked_classes(rule, device):
    data = make_data("multiclass", row_count=48, from_logits=True)
    # Mask the low logits with -inf, and round the others to create ties.
    data = replace(data, preds=np.where(data.preds < -0.5, -math.inf, data.preds.round()))
    data.preds[:, 3] = 0  # Every row needs a finite logit.
    soft_target = make_soft_target(data)

    def compute_expected_matrix(rows):
        hard_data = convert_to_hard_data(data[rows], soft_target[rows], rule)
        is_target_masked = (
            np.take_along_axis(hard_data.preds, hard_data.target[:, None], 1)[:, 0] == -math.inf
        )
        ranked_classes = np.argsort(-hard_data.preds, 1, stable=True)
        is_target_in_top_k = (ranked_classes[:, :3] == hard_data.target[:, None]).any(1)
        is_target_in_top_k &= ~is_target_masked
        predictions = np.where(is_target_in_top_k, hard_data.target, ranked_classes[:, 0])
        return sk.confusion_matrix(
            hard_data.target, predictions, labels=range(4), sample_weight=hard_data.weights
        )

    options = data.settings | {"top_k": 3, "soft_targets": rule, "class_dim": -1}
    preds, target = (
        torch.tensor(array).view(6, 8, 4).to(device) for array in (data.preds, soft_target)
    )
    sample_accuracies = np.array(
        [compute_expected_matrix(rows).trace() / 8 for rows in np.arange(48).reshape(6, 8)]
    )
    for multidim_average, expected in (
        ("samplewise", sample_accuracies),
        ("mean", sample_accuracies.mean()),
    ):
        metric = cm.Accuracy(**options, multidim_average=multidim_average).to(device)
        assert_values_close(metric(preds, target), expected)
    by_group = cm.ByGroup(cm.ConfusionMatrix(**options), 3).to(device)
    value = by_group(preds, target, torch.tensor(data.groups).view(6, 8).to(device))
    assert_values_close(
        value, np.array([compute_expected_matrix(data.groups == group) for group in range(3)])
    )


@pytest.mark.usefixtures("reference")
@parametrize_rules
@pytest.mark.parametrize("task", TASKS)
def test_hard_targets_give_the_same_values_and_intervals(task, rule):
    data = make_data(task)
    hard_metric = cm.Recall(**data.settings, average=None)
    hard_metric.update(data.preds, data.target)
    for target in (
        data.target,
        convert_to_dense_target(data),
        convert_to_dense_target(data).astype(bool),
    ):
        metric = cm.Recall(**data.settings, average=None, soft_targets=rule)
        metric.update(data.preds[:0], target[:0])
        assert_values_close(metric(data.preds, target), hard_metric.compute())
        assert_values_close(metric.interval(), hard_metric.interval())


@pytest.mark.usefixtures("reference")
@parametrize_rules
def test_padding_is_ignored(rule):
    metric = cm.StatScores("binary", ignore_index=-1, soft_targets=rule)
    # The fields are tp, fp, tn, fn and support.
    expected = {"top": [1, 0, 1, 0, 1], "share": [0.5, 0.5, 0.75, 0.25, 0.75]}[rule]
    assert metric([0.9, 0.1, math.nan], [0.5, 0.25, -1]).tolist() == expected


@pytest.mark.usefixtures("reference")
def test_samplewise_state_keeps_fractions_of_many_classes():
    """Hard counts of 1,024 classes are stored sparsely, but a soft target can fill every class."""
    num_classes, target = 1024, torch.full((1, 1024), 2.0**-10)
    options = {"average": "micro", "multidim_average": "samplewise", "soft_targets": "share"}
    metric = cm.StatScores("multiclass", num_classes=num_classes, **options)
    # The last field is the support, which sums the 1,024 fractions.
    assert metric(torch.eye(num_classes)[:1], target)[0, -1] == 1


@pytest.mark.usefixtures("reference")
def test_dice_score_uses_fractional_targets():
    tp, fp, fn = 0.5 + 1, 0.5, 0.25
    value = cm.DiceScore("binary", soft_targets="share")([[0.9, 0.9, 0.1]], [[0.5, 1, 0.25]])
    assert_values_close(value, 2 * tp / (2 * tp + fp + fn))


@pytest.mark.usefixtures("reference")
def test_interval_is_unsupported_for_share_rule():
    data = make_data("multiclass")
    top_metric, share_metric = (cm.Accuracy(**MULTICLASS, soft_targets=rule) for rule in RULES)
    hard_metric, by_group = cm.Accuracy(**MULTICLASS), cm.ByGroup(share_metric, 3)
    hard_metric.update(data.preds, make_soft_target(data).argmax(1))
    by_group.update(data.preds, make_soft_target(data), data.groups)
    for metric in top_metric, share_metric:
        metric.update(data.preds, make_soft_target(data))
    assert_values_close(top_metric.interval(), hard_metric.interval())
    for metric in share_metric, by_group:
        with pytest.raises(ValueError, match="split rows into fractions"):
            metric.interval()


@pytest.mark.usefixtures("reference")
@parametrize_rules
def test_report_supports_soft_targets_without_scores(rule):
    data = make_data("multiclass")
    report = cm.ClassificationReport(**MULTICLASS, scores=False, soft_targets=rule)
    report.update(data.preds, make_soft_target(data))
    actual = report.to_dict()["overall"]["accuracy"]
    assert_values_close(
        actual["value"],
        compute_expected_accuracy(convert_to_hard_data(data, make_soft_target(data), rule)),
    )
    assert (actual["low"] is None) == (rule == "share")
    assert "accuracy" in str(report)
    with pytest.raises(ValueError, match="`scores=False`"):
        cm.ClassificationReport(**MULTICLASS, soft_targets=rule)


def test_row_level_metrics_reject_share_rule():
    multilabel_options = {"task": "multilabel", "num_labels": 3, "soft_targets": "share"}
    for metric_class, options in (
        (cm.ExactMatch, {}),
        (cm.McNemarTest, {}),
        (cm.Recall, {"average": "samples"}),
    ):
        with pytest.raises(ValueError, match='Use `soft_targets="top"`'):
            metric_class(**multilabel_options, **options)
    with pytest.raises(ValueError, match="`soft_targets` must be one of"):
        cm.Accuracy("binary", soft_targets=True)


def test_load_state_dict_rejects_state_of_other_rule():
    top_metric, share_metric = (cm.Accuracy(**MULTICLASS, soft_targets=rule) for rule in RULES)
    for metric in top_metric, share_metric:
        metric.persistent(True)
    with pytest.raises((ValueError, RuntimeError), match="other settings"):
        share_metric.load_state_dict(top_metric.state_dict())

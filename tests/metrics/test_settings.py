"""`settings` is hashable, and assigning a setting either takes full effect or raises."""

import math
import pickle
from collections import UserList
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.cases import CASES
from tests.conformance.catalogue import iterate_metrics
from tests.conformance.data import TASKS, make_data
from tests.kernels.selection import use_kernel
from tests.support.samples import TASK_SETTINGS, assert_close, make_batch
from torch_clfmetrics.base.settings import freeze_value
from torch_clfmetrics.formulas.averaging import Ratio
from torch_clfmetrics.metrics.count_family import RatioMetric

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOGITS, TARGET = make_batch(30)
PREDICTED_LABELS = LOGITS.argmax(1)


@pytest.mark.parametrize("task", TASKS)
def test_settings_distinguish_metrics_and_are_equal_after_pickling_and_rebuilding(task):
    metrics = [metric for _, _, metric in iterate_metrics(make_data(task))]
    for metric in metrics:
        rebuilt_metric = type(metric)(**metric._get_init_arguments())
        assert (
            len(
                {
                    instance.settings
                    for instance in (metric, rebuilt_metric, pickle.loads(pickle.dumps(metric)))
                }
            )
            == 1
        )
        assert rebuilt_metric._statistics == metric._statistics
    assert len({metric.settings for metric in metrics}) >= len(set(map(type, metrics)))


def test_equal_arguments_in_any_container_give_equal_settings():
    containers = [list, tuple, UserList, np.array, torch.tensor, lambda _: range(1, 3)]
    distinct_settings = {
        cm.Recall(**TASK_SETTINGS, classes=container([1, 2])).settings for container in containers
    }
    assert distinct_settings == {
        cm.Recall(**TASK_SETTINGS, classes=[1, 2], average="macro", top_k=1).settings
    }
    nan_metrics = [
        cm.Recall("binary", zero_division=nan) for nan in (float("nan"), np.float32("nan"))
    ]
    assert len({instance.settings for instance in (*nan_metrics, nan_metrics[0].clone())}) == 1


def test_mutating_list_argument_does_not_change_settings():
    classes = [1]
    metric = cm.Recall(**TASK_SETTINGS, classes=classes)
    classes.append(2)
    assert metric.classes == metric.settings["classes"] == (1,)
    with pytest.raises(TypeError):
        metric.settings["classes"] = classes


def assign_setting(metric, name, value, has_rows):
    """Assign `value` to the setting `name`, and assert which error, if any, that raises.

    A value that the constructor rejects must raise a `ValueError`. If `has_rows`, a value that
    changes the metric's statistics must raise an `AttributeError`.

    Returns:
        Whether the setting was assigned.
    """
    try:
        rebuilt_metric = type(metric)(**metric._get_init_arguments() | {name: value})
    except ValueError:
        expected_error = ValueError
    else:
        changes_state = rebuilt_metric._statistics != metric._statistics
        expected_error = AttributeError if has_rows and changes_state else None
    with pytest.raises(expected_error) if expected_error else nullcontext():
        setattr(metric, name, value)
    return expected_error is None


@pytest.mark.quick_sample(6)
@pytest.mark.parametrize(
    ("case", "task"), [(case, task) for case in CASES for task in case.tasks], ids=str
)
@settings(max_examples=4)
@given(draws=st.data())
def test_assigned_setting_matches_oracle_or_raises(case, task, draws):
    data = make_data(task, width=3)
    options, new_options = (draws.draw(case.options(data)) for _ in range(2))
    with use_kernel("reference"):
        metric, new_settings = case.build(data, options), case.build(data, new_options).settings
        # Skip the drawn options that `case.build` replaced with another value.
        applied_option_names = [
            name
            for name in new_options
            if new_settings.get(name, freeze_value(new_options[name]))
            == freeze_value(new_options[name])
        ]
        if has_rows := draws.draw(st.booleans()):
            metric(*case.get_arguments(data))
            metric.compute()
        # Two passes, because one assignment can make another valid.
        for name in 2 * sorted(metric._argument_names.intersection(applied_option_names)):
            if assign_setting(metric, name, new_options[name], has_rows):
                options = options | {name: new_options[name]}
        if not has_rows:
            metric.update(*case.get_arguments(data))
    case.assert_matches(metric.compute(), case.oracle(data, **options), **case.get_tolerance(data))


def test_threshold_is_assignable_only_on_empty_state():
    metric = cm.Recall("binary")
    metric.threshold = 0.2
    assert (metric.threshold, metric([0.3, 0.1], [1, 1])) == (0.2, 0.5)
    with pytest.raises(AttributeError, match=r"`threshold` determines.*already seen rows"):
        metric.threshold = 0.05
    assert (metric.threshold, metric.compute()) == (0.2, 0.5)
    metric.reset()
    metric.threshold = 0.05
    assert metric([0.3, 0.1], [1, 1]) == 1


def test_member_setting_is_assignable_unless_it_changes_shared_state():
    metrics = cm.MetricCollection(
        {"recall": cm.Recall(**TASK_SETTINGS)}, class_names=["a", "b", "c"]
    )
    metrics(LOGITS, TARGET)
    metrics.compute()
    metrics["recall"].average, metrics["recall"].classes = None, [2, 0]
    expected = {"recall": sk.recall_score(TARGET, PREDICTED_LABELS, average=None, labels=[2, 0])}
    assert_close(metrics.compute(), expected)
    assert_close(metrics(LOGITS, TARGET), expected)
    logged = {key: entry.compute() for key, entry in metrics.items(copy_state=False)}
    assert_close(logged, dict(zip(["recall/c", "recall/a"], expected["recall"], strict=True)))
    with pytest.raises(AttributeError, match="shares its state"):
        metrics["recall"].top_k = 2


def test_invalid_assignment_raises_and_keeps_setting():
    metric = cm.FBetaScore(**TASK_SETTINGS, beta=2)
    with pytest.raises(ValueError, match="`beta`"):
        metric.beta = -1
    assert_close(
        metric(LOGITS, TARGET), sk.fbeta_score(TARGET, PREDICTED_LABELS, beta=2, average="macro")
    )


def test_assignment_raises_if_metric_cannot_be_rebuilt():
    class CustomRatio(RatioMetric):
        def __init__(self):
            super().__init__("binary", threshold=0.3)
            self.threshold, self.offset = 0.3, 0

        def formula(self, counts):
            return Ratio(counts.tp + self.offset, counts.support)

    by_group, custom_metric = cm.ByGroup(cm.Recall("binary"), 2), CustomRatio()
    for metric in (custom_metric, by_group, by_group.metric, cm.ClassificationReport("binary")):
        with pytest.raises(AttributeError, match="`threshold` is read-only"):
            metric.threshold = 0.9
    custom_metric.update([0.4, 0.1], [1, 1])
    assert custom_metric.compute() == 0.5
    custom_metric.offset = 1
    assert custom_metric.compute() == 1


def test_by_group_reduce_is_assignable():
    by_group = cm.ByGroup(cm.Recall("binary"), 2, group_names=iter(["a", "b"]))
    by_group.update([1, 1, 1, 0], [1, 1, 1, 1], groups=[0, 0, 1, 1])
    by_group.reduce = "worst"
    assert (by_group.compute(), by_group.group_names) == (0.5, ("a", "b"))


def test_report_class_names_and_level_are_assignable():
    report = cm.ClassificationReport(**TASK_SETTINGS)
    report.update(LOGITS, TARGET)
    initial_lower_bound = report.to_dict()["overall"]["accuracy"]["low"]
    report.class_names, report.level = ["x", "y", "z"], 0.5
    assert list(report.to_dict()["classes"]) == ["x", "y", "z"]
    # A lower confidence level gives a narrower interval.
    assert report.to_dict()["overall"]["accuracy"]["low"] > initial_lower_bound
    with pytest.raises(ValueError, match="3 names"):
        report.class_names = ["x"]


def test_forward_rejects_inconsistent_dist_sync_on_step():
    metrics = cm.MetricCollection([cm.Recall(**TASK_SETTINGS), cm.F1Score(**TASK_SETTINGS)])
    metrics(LOGITS, TARGET)
    metrics["F1Score"].dist_sync_on_step = True
    with pytest.raises(ValueError, match="same `dist_sync_on_step`"):
        metrics(LOGITS, TARGET)


def test_assigned_zero_division_applies_to_existing_state():
    metric = cm.Precision("binary")
    assert metric([0], [1]) == metric.compute() == 0
    metric.zero_division = math.nan
    assert metric.compute().isnan()

"""On ambiguous input, every metric matches its oracle or raises an error that names the cause."""

import math
from collections import UserList
from dataclasses import replace

import numpy as np
import pytest
import torch

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.catalogue import assert_matches_oracle, iterate_metrics
from tests.conformance.data import TASKS, make_data

# These tests cover every metric, and use the reference implementation, which compiles nothing.
# `tests/batch/` and `tests/metrics/` test the fused kernels on such input.
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("reference"),
]
# The cases that have the setting `thresholds`, but do not support a value for it.
CASES_WITHOUT_THRESHOLDS = {
    "PrecisionAtK-samples",
    "RecallAtK-samples",
    "AUROC-ovo",
    "AUROC-samples",
    "AveragePrecision-samples",
    "DeLongTest",
}
# The cases that have the setting `classes`, but do not support a value for it on multiclass data.
MULTICLASS_CASES_WITHOUT_CLASSES = {
    "BalancedAccuracy",
    "CalibrationError",
    "CohenKappa",
    "ExpectedCost",
    "MatthewsCorrCoef",
}


def update_and_compute(metric, case, data):
    metric.update(*case.get_arguments(data))
    return metric.compute()


def transform_preds(data, transform):
    """Apply `transform` to the `preds` of both models."""
    return replace(data, preds=transform(data.preds), second_preds=transform(data.second_preds))


def collect_error_messages(oracle_data, input_data):
    """Return the error message of each metric that rejects `input_data`, by metric name.

    All other metrics must match their oracle on `oracle_data`.
    """
    messages = {}
    for name, case, metric in iterate_metrics(input_data):
        try:
            value = update_and_compute(metric, case, input_data)
        except (ValueError, TypeError) as error:
            messages[name] = str(error)
        else:
            assert_matches_oracle(name, value, oracle_data)
    return messages


def get_metrics_with_setting(setting_name, data):
    """Return the entries of `iterate_metrics` whose metric has the setting `setting_name`."""
    return [
        (name, case, metric)
        for name, case, metric in iterate_metrics(data)
        if setting_name in metric.settings
    ]


def get_label_metric_names(data):
    """Return the names of the metrics that accept predicted labels instead of scores.

    Those are the metrics with the setting `top_k`, and their wrappers, such as `ByGroup`.
    """
    return {
        name
        for name, _, metric in iterate_metrics(data)
        if "top_k" in getattr(metric, "metric", metric).settings
    }


@pytest.mark.parametrize("from_logits", [False, True])
def test_binary_task_reads_class_1_of_two_column_preds(from_logits):
    data = make_data("binary", from_logits=from_logits)
    # The softmax of the logits (0, x) gives class 1 the probability sigmoid(x).
    two_column_data = transform_preds(
        data, lambda preds: np.stack([0 * preds if from_logits else 1 - preds, preds], 1)
    )
    assert collect_error_messages(data, two_column_data) == {}


def test_only_label_metrics_accept_labels_with_float_dtype():
    data = make_data("multiclass")
    messages = collect_error_messages(
        data, transform_preds(data, lambda preds: preds.argmax(1)[:, None].astype("float32"))
    )
    names = {name for name, _, _ in iterate_metrics(data)}
    assert names - messages.keys() == get_label_metric_names(data)
    assert all("scores" in message for message in messages.values())


@pytest.mark.parametrize(
    ("task", "transform"),
    [
        ("multiclass", lambda preds: np.eye(4, dtype=int)[preds.argmax(1)]),
        ("binary", lambda preds: np.stack([1 - preds, preds], 1)),
    ],
)
def test_one_hot_preds_and_target_raise(task, transform):
    data = make_data(task)
    one_hot_data = replace(
        transform_preds(data, transform), target=np.eye(max(2, data.width), dtype=int)[data.target]
    )
    messages = collect_error_messages(data, one_hot_data)
    assert all("one-hot" in messages[name] for name in get_label_metric_names(data))
    assert all("one-hot" in message or "scores" in message for message in messages.values())


def test_probabilities_declared_as_logits_raise_in_score_metrics():
    data = make_data("multiclass")
    data_declared_as_logits = replace(data, from_logits=True)
    messages = collect_error_messages(data, data_declared_as_logits)
    assert not messages.keys() & get_label_metric_names(data)
    assert all("`from_logits=False`" in message for message in messages.values())


def test_top_k_excludes_masked_classes():
    data = make_data("multiclass", from_logits=True)
    # Mask all but the two highest logits of each row with -inf, so `top_k=3` must equal `top_k=2`.
    masked_data = transform_preds(
        data, lambda preds: np.where(preds >= np.sort(preds)[:, -2:-1], preds, -math.inf)
    )
    for name, case, metric in get_metrics_with_setting("top_k", data):
        if not isinstance(metric, cm.BaselineAccuracy):  # The baseline ignores `preds`.
            metric.top_k = 3
            assert_matches_oracle(
                name, update_and_compute(metric, case, masked_data), data, top_k=2
            )


def test_row_weight_is_mean_of_label_weights():
    data = make_data("multilabel", weight_type="per_target")
    for name, case, metric in iterate_metrics(data):
        if (
            "second_preds" not in case.update_argument_names
        ):  # Two-model tests require integer weights.
            assert_matches_oracle(name, update_and_compute(metric, case, data), data)


def test_binary_task_rejects_samples_average():
    for _, _, metric in get_metrics_with_setting("average", make_data("binary")):
        # The error suggests `multidim_average="mean"`, or, if the metric rejects "samples" on every
        # task, lists the valid choices.
        message_pattern = 'multidim_average="mean"|`average` must be one of'
        with pytest.raises(ValueError, match=message_pattern):
            type(metric)(**metric._get_init_arguments() | {"average": "samples"})


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
def test_settings_accept_any_sequence_type(task):
    def to_user_lists(value):
        return UserList(map(to_user_lists, value)) if isinstance(value, tuple | list) else value

    data = make_data(task)
    list_settings = {"thresholds": [0.25, 0.5]} | ({} if task == "binary" else {"classes": [2, 1]})
    unsupported_cases = {"thresholds": CASES_WITHOUT_THRESHOLDS}
    unsupported_cases["classes"] = (
        MULTICLASS_CASES_WITHOUT_CLASSES if task == "multiclass" else set()
    )
    for _, case, metric in iterate_metrics(data):
        for setting_name in list_settings.keys() & metric.settings.keys():
            if repr(case) not in unsupported_cases[setting_name]:
                setattr(metric, setting_name, list_settings[setting_name])
        rebuilt_metric = type(metric)(
            **{key: to_user_lists(value) for key, value in metric._get_init_arguments().items()}
        )
        assert rebuilt_metric.settings == metric.settings
        assert_values_close(
            update_and_compute(rebuilt_metric, case, data), update_and_compute(metric, case, data)
        )


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
def test_float16_scores_match_oracle_under_bfloat16_autocast(task):
    data = make_data(task, dtype=np.float16, from_logits=True)
    for name, case, metric in iterate_metrics(data):
        with torch.autocast("cpu", torch.bfloat16):
            value = update_and_compute(metric, case, data)
        assert_matches_oracle(name, value, transform_preds(data, np.float64))


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
def test_oversized_setting_raises_error_with_its_name(task):
    oversized_settings = {"n_bins": 10**9, "num_groups": 10**9, "top_k": 10**9, "thresholds": 10**9}
    oversized_settings |= dict.fromkeys(
        ["classes", "threshold", "prevalence", "costs"], range(10**9)
    )
    for _, _, metric in iterate_metrics(make_data(task)):
        # `thresholds` accepts both a count and a sequence, so it is tested with each.
        for setting_name, value in [*oversized_settings.items(), ("thresholds", range(10**9))]:
            if setting_name in metric.settings:
                with pytest.raises(ValueError, match=f"`{setting_name}"):
                    type(metric)(**metric._get_init_arguments() | {setting_name: value})

"""Every metric raises a clear error for invalid input and preserves its state.

An `AllMetrics` holds one instance of every metric that supports the task of its data.
"""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.catalogue import (
    AllMetrics,
    get_simplest_options,
    get_update_arguments,
    iterate_metrics,
)
from tests.conformance.data import NUM_GROUPS, TASKS, make_data
from tests.kernels.selection import parametrize_kernels, use_kernel
from torch_clfmetrics.base.results import OutputType, map_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
parametrize_tasks = pytest.mark.parametrize("task", TASKS)
# (attribute of `Data`, invalid value, pattern of the error message). The target 4 is out of range:
# `make_valid_data` generates targets from 0 to 3 if multiclass, and otherwise 0 or 1.
INVALID_VALUES = [
    ("preds", math.nan, "`preds` is NaN"),
    ("target", 4, "`target` is not"),
    ("target", -1, "`target` is not"),
    ("target", 2**32, "`target` is not"),  # A cast to 32 bits would give the valid label 0.
    ("weights", -1.0, "`sample_weight` is negative"),
    ("weights", math.inf, "`sample_weight` is negative, infinite"),
]


def make_valid_data(task):
    return replace(make_data(task, row_count=40, width=4), weights=np.ones(40))


def collect_tensors(value):
    tensors = []
    map_tensors(lambda tensor: tensors.append(tensor) or tensor, value)
    return tensors


@pytest.mark.quick_sample(6)
@pytest.mark.compiled_sample(triton=(1, 1))
@parametrize_tasks
@parametrize_kernels
@pytest.mark.slow
def test_invalid_values_are_reported_with_count_or_skipped(task, device):
    data = make_valid_data(task)
    # The first 3 rows are made invalid. A multilabel row has 4 entries.
    count_text = "12 entries" if task == "multilabel" else "3 rows"
    with use_kernel("reference"):
        valid_rows_metrics = AllMetrics(data).update(*get_update_arguments(data[3:]))
    for attribute, invalid_value, message_pattern in INVALID_VALUES:
        invalid_data = replace(data, device=device, **{attribute: getattr(data, attribute).copy()})
        getattr(invalid_data, attribute)[:3] = invalid_value
        for metric in (
            AllMetrics(invalid_data)
            .update(*get_update_arguments(invalid_data))
            .get_metrics()
            .values()
        ):
            with pytest.raises(ValueError, match=f"{message_pattern}.* in {count_text}"):
                metric.compute()
        skipping_metrics = AllMetrics(invalid_data, on_invalid="skip").update(
            *get_update_arguments(invalid_data)
        )
        for key in [key for key in skipping_metrics.collection if "samplewise" in key]:
            # A samplewise metric reports NaN for each skipped sample, so its result is longer than
            # that of `valid_rows_metrics`.
            del skipping_metrics.collection[key]
        with pytest.warns(UserWarning, match=f"skipped invalid values.*{count_text}"):
            skipping_metrics.assert_equals(valid_rows_metrics)


@pytest.mark.quick_sample(3)
@pytest.mark.compiled_sample(triton=(1, 1))
@parametrize_tasks
@pytest.mark.slow
def test_forward_returns_nan_for_batch_with_invalid_value(task, device):
    data = make_valid_data(task).to(device)
    data.preds[0] = math.nan
    preds, _, target, weights, groups = get_update_arguments(data)
    for name, value in AllMetrics(data).collection(preds, target, weights, groups).items():
        assert all(tensor.isnan().all() for tensor in collect_tensors(value)), name


@pytest.mark.usefixtures("reference")
@parametrize_tasks
def test_logits_passed_as_probabilities_raise_or_give_correct_value(task):
    unweighted_data = make_data(task, from_logits=True)
    logit_data = replace(unweighted_data, weights=np.ones(len(unweighted_data)))
    misconfigured_metrics = (
        AllMetrics(replace(logit_data, from_logits=False))
        .update(*get_update_arguments(logit_data))
        .get_metrics()
    )
    with use_kernel("reference"):
        expected = AllMetrics(logit_data).update(*get_update_arguments(logit_data)).compute()
    messages = {}
    for name, metric in misconfigured_metrics.items():
        try:
            assert_values_close(metric.compute(), expected[name])
        except ValueError as error:
            messages[name] = str(error)
        except AssertionError:
            pytest.fail(f"{name} returned an incorrect value without an error")
    assert messages
    assert all("from_logits=True" in message for message in messages.values())


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_probabilities_passed_as_logits_warn(task):
    data = make_data(task)
    metric = cm.CrossEntropy(**data.settings | {"from_logits": True})
    metric.update(data.preds, data.target)
    with pytest.warns(UserWarning, match="looked like probabilities"):
        metric.compute()


@pytest.mark.quick_sample(5)
@pytest.mark.compiled_sample(triton=(0, 2))
@parametrize_tasks
@pytest.mark.parametrize("row_kind", ["no_rows", "ignored", "zero_weight"])
@pytest.mark.slow
def test_values_are_nan_and_counts_are_zero_without_valid_rows(task, row_kind, device):
    data = replace(make_valid_data(task), ignore_index=-100, device=device)
    all_metrics = AllMetrics(data)
    if row_kind == "ignored":
        all_metrics.update(
            *get_update_arguments(replace(data, target=np.full_like(data.target, -100)))
        )
    elif row_kind == "zero_weight":
        all_metrics.update(*get_update_arguments(replace(data, weights=data.weights * 0)))
    for name, metric in all_metrics.get_metrics().items():
        value = metric.compute()
        if isinstance(metric, cm.ConfusionMatrix | cm.StatScores):
            assert not value.nan_to_num().any(), name
        elif metric._output is not OutputType.CURVE:
            assert all(tensor.isnan().all() for tensor in collect_tensors(value)), name


def make_invalid_arguments(data):
    """Return (argument name, invalid value, exception type, message pattern) tuples."""
    preds, target = data.get_tensor("preds"), data.get_tensor("target")
    # The axis length 7 matches neither the row count nor the number of classes or labels.
    return [
        ("preds", preds[:-1], ValueError, rf"shape \({len(data) - 1},.*shape \({len(data)},"),
        ("preds", preds.to(torch.complex64), TypeError, "`preds.*complex64"),
        ("preds", {"logits": preds}, TypeError, "`preds.* must be a tensor.*dict"),
        ("preds", None, TypeError, "`preds.* must be a tensor.*None"),
        ("preds", preds.to("meta"), ValueError, "`preds.* is on meta, but the metric is on cpu"),
        ("target", ["cat"] * len(data), TypeError, "`target`.*class names as integers"),
        ("target", [[0], [0, 1]], TypeError, "`target`.*evenly nested"),
        ("target", torch.stack([target] * 7, 1), ValueError, "`target` has shape"),
        ("weights", torch.ones(7), ValueError, r"`sample_weight` has shape \(7,\).*\(40,\)"),
    ]


@parametrize_tasks
def test_invalid_batch_raises_immediately_and_preserves_state(task):
    data = make_valid_data(task)
    with use_kernel("reference"):
        for _, case, metric in iterate_metrics(data):
            valid_arguments = case.get_arguments(data)
            metric.update(*valid_arguments)
            initial_value = metric.compute()
            invalid_arguments = make_invalid_arguments(data)
            for argument_name, invalid_value, error_type, message_pattern in invalid_arguments:
                batch = list(valid_arguments)
                batch[(*case.update_argument_names, "weights").index(argument_name)] = invalid_value
                for method in (metric.update, metric.forward):
                    with pytest.raises(error_type, match=message_pattern):
                        method(*batch)
            assert_values_close(metric.compute(), initial_value, rtol=0)
            assert metric.update_count == 1


class OutOfMemoryInjector(TorchDispatchMode):
    """Raises `OutOfMemoryError` after `allocation_index` allocating torch operations."""

    def __init__(self, allocation_index):
        super().__init__()
        self.remaining_allocations = allocation_index

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # A view or in-place operation returns an alias of its input, and allocates nothing.
        if not any(result.alias_info for result in operation._schema.returns):
            self.remaining_allocations -= 1
            if self.remaining_allocations < 0:
                raise torch.OutOfMemoryError("out of memory")
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kernel", ["reference", "numba"])
@pytest.mark.parametrize("method_name", ["update", "forward"])
def test_out_of_memory_at_any_allocation_preserves_state(method_name, kernel, monkeypatch):
    # Store the rows as a large batch would be stored, which allocates tensors.
    monkeypatch.setattr("torch_clfmetrics.statistics.store._MAX_PENDING_BYTES", 0)
    data = make_valid_data("multiclass")
    preds, _, target, weights, groups = get_update_arguments(data)
    settings = data.settings
    with use_kernel(kernel):
        metric_classes = [cm.F1Score, cm.CrossEntropy, cm.AUROC, cm.HingeLoss]
        by_group = cm.ByGroup(cm.Recall(**settings), NUM_GROUPS)
        metrics = cm.MetricCollection(
            [*(metric_class(**settings) for metric_class in metric_classes), by_group]
        )
        metrics.update(preds, target, weights, groups)
        initial_state = metrics.clone().metric_state
        # Inject the error at each allocation in turn, until the call succeeds. The reference kernel
        # makes many allocations, so only every seventh is tried with it.
        for allocation_index in range(0, 10_000, 7 if kernel == "reference" else 1):
            try:
                with OutOfMemoryInjector(allocation_index):
                    getattr(metrics, method_name)(preds, target, weights, groups)
                break
            except torch.OutOfMemoryError:
                assert_values_close(metrics.metric_state, initial_state, rtol=0)
    assert allocation_index > 0
    assert metrics["F1Score"].update_count == 2


def test_out_of_memory_during_compilation_keeps_kernels_enabled():
    metric = cm.Accuracy("binary")
    failing_compilation = mock.patch(
        "torch_clfmetrics.kernels.cpu.prepare_kernel", side_effect=torch.OutOfMemoryError
    )
    with failing_compilation, pytest.raises(torch.OutOfMemoryError):
        metric.update([0.9], [1])
    assert not cm.kernels.compilation.FAILED_KERNELS


@parametrize_tasks
def test_constructors_validate_common_arguments(task):
    data = make_data(task)
    for invalid_option, error_type in [
        ({"colour": "red"}, TypeError),
        ({"on_invalid": "ignore"}, ValueError),
        ({"class_dim": 2}, ValueError),
    ]:
        for case_index, case in enumerate(CASES):
            if task in case.tasks:
                with pytest.raises(error_type, match=next(iter(invalid_option))):
                    case.build(
                        data, get_simplest_options(case_index, task, data.width) | invalid_option
                    )


@pytest.mark.parametrize(
    ("metric_class", "settings", "message_pattern"),
    [
        (cm.Accuracy, {"task": "ternary"}, "`task` must be one of"),
        (cm.Accuracy, {"task": "multiclass"}, "`num_classes` must be an integer"),
        (cm.Accuracy, {"task": "multiclass", "num_classes": 2.5}, "`num_classes`.*2.5"),
        (cm.Accuracy, {"task": "multilabel", "num_classes": 3}, "takes `num_labels`"),
        (cm.Accuracy, {"task": "binary", "num_classes": 3}, "`num_classes=3` applies"),
        (cm.Accuracy, {"task": "binary", "ignore_index": "pad"}, "`ignore_index`"),
        (cm.Accuracy, {"task": "binary", "from_logits": "auto"}, "`from_logits`"),
        (cm.Accuracy, {"task": "binary", "threshold": 1.5}, "`threshold`.*from 0 to 1"),
        (cm.Accuracy, {"task": "binary", "score_threshold": math.nan}, "`score_threshold`"),
        (cm.Accuracy, {"task": "binary", "top_k": 2}, "`top_k` applies"),
        (cm.Accuracy, {"task": "multiclass", "num_classes": 3, "top_k": 4}, "`top_k`.*1 to 3"),
        (cm.FBetaScore, {"task": "binary", "beta": -1}, "`beta`"),
        (cm.Recall, {"task": "multilabel", "num_labels": 3, "average": "mean"}, "`average`"),
        # GPT-2's vocabulary size. A float64 matrix of 50,257 x 50,257 elements takes 18.8 GiB.
        (cm.ConfusionMatrix, {"task": "multiclass", "num_classes": 50_257}, "18.8 GiB.*StatScores"),
    ],
)
def test_constructor_error_names_invalid_argument(metric_class, settings, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        metric_class(**settings)


def test_binary_task_accepts_redundant_num_classes_average_and_validate_args():
    metric = cm.F1Score("binary", num_classes=2, average="macro", validate_args=False)
    assert metric([1, 1, 1, 0], [1, 1, 0, 0]) == 0.8

"""Every class and function matches the value that torchmetrics gives for all rows in one batch."""

import inspect
import os
import re

import pytest
import torchmetrics.classification
import torchmetrics.functional.classification

from tests.classification.cases import (
    GROUP_COUNT,
    TASK_CLASS_NAMES,
    assert_equal_results,
    compute_expected_value,
    draw_case,
)
from torch_clfmetrics import classification
from torch_clfmetrics.functional import classification as functional

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The environment variable `EXAMPLES` sets the number of random cases per class.
SEEDS = range(int(os.environ.get("EXAMPLES", "6")))
CLASS_NAMES_BY_FUNCTION = {
    function_name: class_name
    for function_name in functional.__all__
    for class_name in classification.__all__
    if function_name.replace("_", "") == class_name.lower()
}


def assert_class_matches_torchmetrics(name, seed, device="cpu"):
    """Check the class `name` with `update` on the split batch, and `forward` on the whole batch."""
    case = draw_case(name, seed)
    expected = compute_expected_value(name, case.arguments, case.batch)
    metric = getattr(classification, name)(**case.arguments).to(device)
    for batch in case.split_batch():
        metric.update(*(tensor.to(device) for tensor in batch))
    whole_batch = [tensor.to(device) for tensor in case.batch]
    try:
        assert_equal_results(metric.compute(), expected)
        assert_equal_results(metric(*whole_batch), expected)
    except AssertionError as error:
        error.add_note(f"seed {seed}: {case.arguments}")
        raise


@pytest.mark.quick_sample(4)
@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("name", TASK_CLASS_NAMES)
def test_class_matches_torchmetrics_for_any_batching(name):
    for seed in SEEDS:
        assert_class_matches_torchmetrics(name, seed)


@pytest.mark.compiled_sample(cpu=(3, 14), triton=(1, 4))
@pytest.mark.parametrize("name", TASK_CLASS_NAMES)
def test_class_matches_torchmetrics_on_fused_kernels(name, device):
    assert_class_matches_torchmetrics(name, seed=1, device=device)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("function_name", CLASS_NAMES_BY_FUNCTION)
def test_function_matches_torchmetrics(function_name):
    class_name = CLASS_NAMES_BY_FUNCTION[function_name]
    torchmetrics_function = getattr(torchmetrics.functional.classification, function_name)
    parameters = inspect.signature(torchmetrics_function).parameters
    task_class_names = [
        name
        for name in TASK_CLASS_NAMES
        if re.fullmatch(f"(Binary|Multi[a-z]+)?{class_name}", name)
    ]
    for seed, name in enumerate(task_class_names):
        case = draw_case(name, seed)
        arguments = {key: value for key, value in case.arguments.items() if key in parameters}
        if name != class_name:  # A function such as `auroc` takes the task as an argument.
            arguments["task"] = re.match("Binary|Multi[a-z]+", name)[0].lower()
        actual = getattr(functional, function_name)(*case.batch, **arguments)
        expected = torchmetrics_function(*case.batch, **arguments)
        if "LogAUC" in name:  # torchmetrics interpolates the curve incorrectly.
            expected = compute_expected_value(name, case.arguments, case.batch)
        assert_equal_results(actual, expected)


@pytest.mark.usefixtures("reference")
def test_group_functions_match_torchmetrics():
    preds, target, groups = draw_case("BinaryFairness", seed=1).batch
    for name, arguments in {
        "binary_groups_stat_rates": (preds, target, groups, GROUP_COUNT),
        "demographic_parity": (preds, groups),
        "equal_opportunity": (preds, target, groups),
    }.items():
        expected = getattr(torchmetrics.functional.classification, name)(*arguments)
        assert_equal_results(getattr(functional, name)(*arguments), expected)


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.default, parameter.kind) for parameter in parameters]


def test_all_names_exist_with_equal_signatures():
    assert sorted(classification.__all__) == sorted(torchmetrics.classification.__all__)
    for name in classification.__all__:
        # A dispatcher such as `AUROC` takes its arguments in `__new__`.
        method = "__init__" if name in TASK_CLASS_NAMES else "__new__"
        actual, expected = (
            list_parameters(getattr(getattr(package, name), method))[1:]  # Skip `self` or `cls`.
            for package in (classification, torchmetrics.classification)
        )
        assert actual == expected, name
    assert sorted(functional.__all__) == sorted(torchmetrics.functional.classification.__all__)
    for name in functional.__all__:
        expected = list_parameters(getattr(torchmetrics.functional.classification, name))
        assert list_parameters(getattr(functional, name)) == expected, name

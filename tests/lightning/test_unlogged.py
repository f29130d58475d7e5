"""`as_numbers` returns the logged values, and a value that cannot be logged causes a warning."""

import json
import re
import warnings

import pytest
import torch
import torchmetrics
from pytorch_lightning.loggers import TensorBoardLogger

import torch_clfmetrics as cm
from tests.lightning.harness import (
    MetricLoggingModule,
    PassthroughModule,
    create_loader,
    create_trainer,
)
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.lightning import Evaluator

DATA = make_batch(22)
# For each member that cannot be logged, the alternative that its warning suggests.
SUGGESTED_ALTERNATIVES = {
    "samplewise": '`multidim_average="mean"`',
    "roc": "`AUROC`",
    "matrix": "`StatScores(average=None)`",
}


def build_partly_loggable_metrics():
    members = {
        "f1": cm.F1Score(**TASK_SETTINGS),
        "samplewise": cm.F1Score(**TASK_SETTINGS, multidim_average="samplewise"),
        "roc": cm.ROC(**TASK_SETTINGS),
        "matrix": cm.ConfusionMatrix(**TASK_SETTINGS),
    }
    return cm.MetricCollection(members)


def record_unlogged_warnings(action):
    """Run `action`, and return the key and the suggested alternative of each warning."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        action()
    matches = (
        # The warning starts with the quoted key, and ends with "use <alternative>."
        re.match(r"'(\w+)' has no numbers.* use (.*)\.$", str(warning.message))
        for warning in caught_warnings
    )
    return sorted(match.groups() for match in matches if match)


def fit_two_epochs(model, *callbacks, **trainer_options):
    create_trainer(*callbacks, max_epochs=2, **trainer_options).fit(
        model, create_loader(*DATA), create_loader(*DATA)
    )


def test_each_logging_method_warns_once_per_unlogged_member():
    evaluator = Evaluator(build_partly_loggable_metrics(), stages=("train", "val"))
    metrics = build_partly_loggable_metrics()
    metrics.update(*DATA)
    expected = sorted(SUGGESTED_ALTERNATIVES.items())
    assert (
        record_unlogged_warnings(lambda: fit_two_epochs(PassthroughModule(), evaluator)) == expected
    )
    assert (
        record_unlogged_warnings(
            lambda: fit_two_epochs(MetricLoggingModule(build_partly_loggable_metrics()))
        )
        == expected
    )
    assert record_unlogged_warnings(lambda: cm.as_numbers(metrics)) == expected


def test_plotted_and_report_members_cause_no_warning():
    evaluator = Evaluator(build_partly_loggable_metrics(), figures=["roc", "matrix"])
    trainer = create_trainer(evaluator, logger=TensorBoardLogger("."))
    assert record_unlogged_warnings(
        lambda: trainer.validate(PassthroughModule(), create_loader(*DATA))
    ) == [("samplewise", SUGGESTED_ALTERNATIVES["samplewise"])]
    # A report's own members that cannot be logged cause no warning either.
    report = cm.ClassificationReport(**TASK_SETTINGS)
    trainer = create_trainer(Evaluator(report))
    assert (
        record_unlogged_warnings(
            lambda: trainer.validate(MetricLoggingModule(report), create_loader(*DATA))
        )
        == []
    )


@pytest.mark.filterwarnings("ignore:.*has no numbers that can be logged")
def test_as_numbers_matches_evaluator():
    metrics = build_collection()
    metrics.add_metrics(
        {"third_party": torchmetrics.Recall("multiclass", num_classes=3, average=None)}
    )
    metrics.add_metrics({"counts": cm.StatScores(**TASK_SETTINGS, average=None)})
    (logged,) = create_trainer(Evaluator(metrics)).validate(
        PassthroughModule(), create_loader(*DATA), verbose=False
    )
    metrics.update(*DATA)
    numbers = cm.as_numbers(metrics)
    assert {type(number) for number in numbers.values()} == {float}
    json_round_trip = json.loads(json.dumps(numbers))
    assert {f"val/{key}": value for key, value in json_round_trip.items()} == logged
    expected = to_logged_values(compute_expected_values(*DATA))
    assert_close({key: numbers[key] for key in expected}, expected)


@pytest.mark.filterwarnings("ignore:.*has no numbers that can be logged")
def test_as_numbers_accepts_single_metrics_prefixes_and_batch_values():
    single_metric, metrics = cm.F1Score(**TASK_SETTINGS), build_collection().clone(prefix="val/")
    # `as_numbers` must convert the values passed to it, not the accumulated state.
    metrics.update(*make_batch(9))
    assert_close(
        cm.as_numbers(metrics, metrics(*DATA)),
        to_logged_values(compute_expected_values(*DATA), "val/"),
    )
    assert_close(
        cm.as_numbers(single_metric, single_metric(*DATA)), {"F1Score": compute_expected_f1(*DATA)}
    )
    with pytest.raises(TypeError, match="collection itself"):
        cm.as_numbers(metrics.compute())
    with pytest.raises(TypeError, match="are a dict"):
        cm.as_numbers(metrics, torch.ones(2))


def test_third_party_matrix_causes_warning():
    matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    matrix.update(*DATA)
    with pytest.warns(UserWarning, match="'MulticlassConfusionMatrix' has no numbers"):
        assert cm.as_numbers(matrix) == {}

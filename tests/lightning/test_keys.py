"""Logged keys are unique, and a later run does not overwrite the results of an earlier one."""

import io

import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

import torch_clfmetrics as cm
from tests.lightning.test_overrides import DATA, ValidationModule, compute_accuracy, run_validation
from torch_clfmetrics.lightning import Evaluator

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def test_results_and_metrics_of_each_run_are_kept():
    evaluator, results, metrics = Evaluator({"accuracy": cm.Accuracy(**DATA.settings)}), [], []
    for data in DATA[:20], DATA[20:]:
        run_validation(ValidationModule(), evaluator, data=data)
        results.append(evaluator.results)
        metrics.append(evaluator.metrics("val"))
    expected = pytest.approx([compute_accuracy(DATA[:20]), compute_accuracy(DATA[20:])])
    assert [result["val/accuracy"].item() for result in results] == expected
    assert [metric.compute()["accuracy"].item() for metric in metrics] == expected


def test_underscore_separator_gives_file_name_without_directory():
    evaluator = Evaluator({"val_accuracy": cm.Accuracy(**DATA.settings)}, separator="_")
    assert run_validation(ValidationModule(), evaluator) == pytest.approx(
        {"val_accuracy": compute_accuracy(DATA)}
    )
    checkpoint_name = ModelCheckpoint(filename="{val_accuracy:.2f}").format_checkpoint_name(
        evaluator.results
    )
    assert checkpoint_name == f"val_accuracy={compute_accuracy(DATA):.2f}.ckpt"


def test_colliding_group_and_class_names_raise():
    # Group "a" with class "b/c" has the same key as group "a/b" with class "c".
    recall = cm.ByGroup(cm.Recall(**DATA.settings, average=None), group_names=["a", "a/b"])
    metrics = cm.MetricCollection({"recall": recall}, class_names=["b/c", "c"])
    metrics.update(DATA.preds, DATA.target, groups=DATA.groups % 2)
    # `log_dict` calls `items(copy_state=False)`.
    for flatten_values in cm.as_numbers, lambda metrics: metrics.items(copy_state=False):
        with pytest.raises(ValueError, match="the key 'recall/a/b/c'"):
            flatten_values(metrics)


@pytest.mark.parametrize("uses_evaluator", [False, True])
def test_member_key_that_collides_with_per_class_key_raises(uses_evaluator):
    recall = cm.Recall(**DATA.settings, average=None)
    metrics = cm.MetricCollection({"recall": recall, "recall/0": cm.Accuracy(**DATA.settings)})
    module = ValidationModule(None if uses_evaluator else metrics)
    callbacks = [Evaluator(metrics)] if uses_evaluator else []
    with pytest.raises(ValueError, match="Two different values have the key"):
        run_validation(module, *callbacks)


def test_joint_plot_does_not_parse_key_as_mathtext():
    # Matplotlib parses text between two dollar signs as mathtext, and "5_to_" is invalid there.
    metrics = cm.MetricCollection({"acc_$5_to_$10": cm.Accuracy(**DATA.settings)})
    metrics.update(DATA.preds, DATA.target)
    figure, axes = metrics.plot(together=True)
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["acc_$5_to_$10"]

"""Collections, subclasses, configurations and plots work as they do with torchmetrics' classes."""

import importlib
import re

import matplotlib.pyplot as plt
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from jsonargparse import ArgumentParser
from statsmodels.stats.proportion import proportion_confint
from torch.utils.data import DataLoader, TensorDataset

import torch_clfmetrics as cm
from tests.classification.cases import TASK_CLASS_NAMES, assert_equal_results, draw_case
from torch_clfmetrics import classification

pytestmark = [pytest.mark.usefixtures("reference"), pytest.mark.filterwarnings("ignore")]
GENERATOR = torch.Generator().manual_seed(0)
LOGITS = torch.randn(90, 4, generator=GENERATOR)
TARGET = torch.randint(4, (90,), generator=GENERATOR)
PACKAGES = (classification, torchmetrics.classification)


def build_members(package):
    """Build metrics from `package`, with positional arguments and an uppercase task among them."""
    return {
        "accuracy": package.Accuracy("multiclass", num_classes=4),
        "f1": package.MulticlassF1Score(4, 1, "none"),
        "auroc": package.AUROC(task="MULTICLASS", num_classes=4, average="weighted"),
        "calibration": package.MulticlassCalibrationError(4, 5),
        "matrix": package.ConfusionMatrix("multiclass", num_classes=4),
    }


@pytest.mark.parametrize("collection_class", [cm.MetricCollection, torchmetrics.MetricCollection])
def test_collection_of_either_library_matches_torchmetrics(collection_class):
    actual = collection_class(build_members(classification)).clone(prefix="val/")
    expected = torchmetrics.MetricCollection(
        build_members(torchmetrics.classification), prefix="val/"
    )
    for batch in zip(LOGITS.split(30), TARGET.split(30), strict=True):
        assert_equal_results(actual(*batch), expected(*batch))
    assert_equal_results(actual.compute(), expected.compute())


def test_collection_members_share_one_accumulator():
    assert len(cm.MetricCollection(build_members(classification))._state.accumulators) == 1


def test_trainer_logs_same_values_as_with_torchmetrics():
    class Model(pl.LightningModule):
        def __init__(self, package):
            super().__init__()
            self.accuracy = package.Accuracy(task="multiclass", num_classes=4)
            self.metrics = torchmetrics.MetricCollection(
                package.MulticlassJaccardIndex(4), package.MulticlassAveragePrecision(4)
            )

        def validation_step(self, batch):
            self.accuracy(batch[0].argmax(1), batch[1])
            self.metrics.update(*batch)
            self.log("accuracy", self.accuracy)
            self.log_dict(self.metrics)

    def run_validation(package):
        trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        loader = DataLoader(TensorDataset(LOGITS, TARGET), batch_size=32)
        return trainer.validate(Model(package), loader, verbose=False)

    assert_equal_results(*map(run_validation, PACKAGES))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("BinaryStatScores", {}),
        ("BinaryRecall", {"multidim_average": "samplewise"}),
        ("MulticlassAccuracy", {"num_classes": 4, "average": "micro"}),
        ("MulticlassStatScores", {"num_classes": 4, "average": None}),
        ("MultilabelF1Score", {"num_labels": 4}),
        ("BinaryConfusionMatrix", {}),
        ("MulticlassConfusionMatrix", {"num_classes": 4}),
        ("MultilabelJaccardIndex", {"num_labels": 4}),
    ],
)
def test_subclass_reads_states_by_torchmetrics_names(name, arguments):
    """`confmat` and `_final_state`, which returns (tp, fp, tn, fn), are torchmetrics' names."""
    # Binary and multilabel targets have the shape of `LOGITS`. `roll` shifts them by one element,
    # so that the predictions are not all correct.
    preds, target = LOGITS, TARGET if "Multiclass" in name else (LOGITS.roll(1) > 0).long()

    def evaluate_subclass(package):
        class Subclass(getattr(package, name)):
            def compute(self):
                if "Confusion" in name or "Jaccard" in name:
                    return 2 * self.confmat
                return torch.stack(self._final_state())

        metric = Subclass(**arguments)
        return metric(preds[:40], target[:40]), metric(preds[40:], target[40:]), metric.compute()

    assert_equal_results(*map(evaluate_subclass, PACKAGES))


def test_micro_accuracy_needs_no_class_count():
    for preds in (LOGITS, LOGITS.argmax(1)):
        values = (
            package.MulticlassAccuracy(average="micro")(preds, TARGET) for package in PACKAGES
        )
        assert_equal_results(*values)
    with pytest.raises(ValueError, match="`num_classes` must be an integer"):
        classification.MulticlassAccuracy()


def test_lightning_cli_parser_builds_class_from_configuration():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--metric", type=torchmetrics.Metric)
    configuration = {
        "class_path": "torch_clfmetrics.classification.MulticlassF1Score",
        "init_args": {"num_classes": 4, "average": "weighted", "sync_on_compute": False},
    }
    metric = parser.instantiate(parser.parse_object({"metric": configuration})).metric
    expected = torchmetrics.classification.MulticlassF1Score(4, average="weighted")(LOGITS, TARGET)
    assert_equal_results(metric(LOGITS, TARGET), expected)


def test_arguments_are_attributes():
    metric = classification.MultilabelAUROC(3, "weighted", 5, -1)
    assert (metric.num_labels, metric.average, metric.ignore_index) == (3, "weighted", -1)
    assert metric.thresholds.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert classification.BinaryF1Score().beta == torchmetrics.classification.BinaryF1Score().beta


def test_curve_thresholds_of_multiclass_logits_reproduce_their_points(device):
    """A binned curve at the thresholds of a class's exact curve has that curve's points."""

    def compute_curves(thresholds):
        metric = classification.MulticlassROC(4, thresholds).to(device)
        return metric(LOGITS.to(device), TARGET.to(device))

    for class_index, (fpr, tpr, thresholds) in enumerate(zip(*compute_curves(None), strict=True)):
        binned_fpr, binned_tpr, _ = compute_curves(thresholds.flip(0).tolist())
        assert_equal_results((binned_fpr[class_index], binned_tpr[class_index]), (fpr, tpr))


def test_average_precision_without_positives_is_zero_with_warning():
    metric = classification.BinaryAveragePrecision()
    metric.update(LOGITS[:, 0], torch.zeros_like(TARGET))
    with pytest.warns(UserWarning, match="no positives"):
        assert metric.compute() == 0


def test_task_specific_classes_are_also_at_package_root():
    assert importlib.import_module("torch_clfmetrics").BinaryAUROC is classification.BinaryAUROC
    assert cm.AUROC is not classification.AUROC


def test_accuracy_has_wilson_interval():
    metric = classification.BinaryAccuracy()
    correct_count = round(len(TARGET) * float(metric(LOGITS[:, 0], TARGET % 2)))
    expected = torch.tensor(proportion_confint(correct_count, len(TARGET), method="wilson")).float()
    assert_equal_results(torch.stack(metric.interval()), expected)


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize("name", TASK_CLASS_NAMES)
def test_interval_bounds_are_ordered_and_plot_returns_figure(name):
    case = draw_case(name, seed=1)
    metric = getattr(classification, name)(**case.arguments)
    metric.update(*case.batch)
    is_samplewise = case.arguments.get("multidim_average") == "samplewise"
    is_binned = case.arguments.get("thresholds") is not None
    # The pattern matches the confusion matrix, stat score and group fairness classes.
    if not (is_samplewise or is_binned or re.search("Matrix|Stat|Fairness", name)):
        # Where the result is a named tuple, such as (value, threshold), check its `value`.
        low, high = (getattr(bound, "value", bound) for bound in metric.interval(independent=True))
        has_rows = torch.ones_like(low, dtype=torch.bool)
        if name.startswith("Multiclass") and low.ndim:
            # The class that equals `ignore_index` has no rows, so its bounds are not checked.
            has_rows = torch.arange(len(low)) != case.arguments.get("ignore_index")
        assert (low <= high)[has_rows].all()
    if not is_samplewise and "StatRates" not in name:
        figure, _ = metric.plot()
        assert figure.axes
        plt.close(figure)

"""Subclasses, arithmetic and wrappers under `self.log`, `self.log_dict` and the Evaluator."""

from typing import ClassVar

import pytest
import pytorch_lightning as pl
from sklearn import metrics as sk
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.wrappers import ClasswiseWrapper

import torch_clfmetrics as cm
from tests.conformance.data import make_data
from torch_clfmetrics.lightning import Evaluator

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
# Weighted rows with the probabilities of two classes.
DATA = make_data("multiclass", width=2, weight_type="fractional")


class FlippedAccuracy(cm.Accuracy):
    """Inverts each two-class prediction, so its value is 1 - accuracy."""

    def update(self, preds, *args, **kwargs):
        super().update(1 - preds, *args, **kwargs)


class RenamedParametersAccuracy(cm.Accuracy):
    """Like `FlippedAccuracy`, but its `update` has other parameter names."""

    def update(self, scores, labels, sample_weight=None):
        super().update(1 - scores, labels, sample_weight)


class MissRate(cm.Recall):
    def compute(self):
        return 1 - super().compute()


class ValidationModule(pl.LightningModule):
    """Returns each batch for an Evaluator.

    If `metrics` is given, it also passes the batch to their method `method_name`, and logs them.
    """

    def __init__(self, metrics=None, method_name="update"):
        super().__init__()
        self.metrics, self.method_name = metrics, method_name

    def validation_step(self, batch, batch_idx):
        preds, target, weights = batch
        if self.metrics is not None:
            getattr(self.metrics, self.method_name)(preds, target, weights)
            self.log_dict(self.metrics, on_step=self.method_name == "forward", on_epoch=True)
        return {"preds": preds, "target": target, "sample_weight": weights}


def run_validation(module, *callbacks, data=DATA):
    """Return the logged values, without the key suffix "_epoch" that `on_step=True` causes."""
    trainer = pl.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=list(callbacks)
    )
    dataset = TensorDataset(*map(data.get_tensor, ("preds", "target", "weights")))
    (logged,) = trainer.validate(module, DataLoader(dataset, batch_size=16), verbose=False)
    return {key.removesuffix("_epoch"): value for key, value in logged.items()}


def compute_accuracy(data):
    return sk.accuracy_score(data.target, data.preds.argmax(1), sample_weight=data.weights)


@pytest.mark.parametrize("method_name", ["update", "forward"])
def test_logged_values_match_scikit_learn(method_name):
    accuracy, per_class_settings = cm.Accuracy(**DATA.settings), DATA.settings | {"average": None}
    members = {
        "flipped": FlippedAccuracy(**DATA.settings),
        "miss": MissRate(**per_class_settings),
        "accuracy": accuracy,
        "error": 1 - accuracy,
        "classwise": ClasswiseWrapper(cm.Recall(**per_class_settings), ["cat", "dog"]),
    }
    metrics = cm.MetricCollection(members, class_names=["cat", "dog"])
    cat_recall, dog_recall = sk.recall_score(
        DATA.target, DATA.preds.argmax(1), average=None, sample_weight=DATA.weights
    )
    expected = dict.fromkeys(("flipped", "error"), 1 - compute_accuracy(DATA))
    expected |= {
        "accuracy": compute_accuracy(DATA),
        "recall_cat": cat_recall,
        "recall_dog": dog_recall,
    }
    expected |= {"miss/cat": 1 - cat_recall, "miss/dog": 1 - dog_recall}
    expected |= {f"val/{key}": value for key, value in expected.items()}
    assert run_validation(
        ValidationModule(metrics, method_name), Evaluator(metrics)
    ) == pytest.approx(expected)
    # Lightning has reset the logged metrics at the end of the epoch.
    assert not any(member.update_count for member in (accuracy, members["flipped"]))


@pytest.mark.parametrize("metric_class", [FlippedAccuracy, RenamedParametersAccuracy])
def test_evaluator_passes_batch_to_override_with_other_signature(metric_class):
    logged = run_validation(ValidationModule(), Evaluator(metric_class(**DATA.settings)))
    assert logged == pytest.approx({f"val/{metric_class.__name__}": 1 - compute_accuracy(DATA)})


class AccuracyWithHistory(cm.Accuracy):
    """Records its value when it is reset. Its copies share `history`, a class attribute."""

    history: ClassVar[list] = []

    def reset(self):
        if self.update_count:
            self.history.append(self.compute().item())
        super().reset()


@pytest.mark.parametrize("uses_evaluator", [False, True])
def test_overridden_reset_runs_once_per_epoch(uses_evaluator, monkeypatch):
    monkeypatch.setattr(AccuracyWithHistory, "history", [])
    metrics = cm.MetricCollection([AccuracyWithHistory(**DATA.settings)])
    module = ValidationModule(None if uses_evaluator else metrics)
    callbacks = [Evaluator(metrics)] if uses_evaluator else []
    for _ in range(2):
        run_validation(module, *callbacks)
    # The Evaluator keeps an epoch's rows until the next epoch starts.
    reset_count = 1 if uses_evaluator else 2
    assert AccuracyWithHistory.history == pytest.approx([compute_accuracy(DATA)] * reset_count)

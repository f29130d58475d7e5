"""A repeated `log_dict` call bypasses Lightning's `log`, but logs the same values."""

import pytest
from pytorch_lightning import Callback
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torchmetrics.classification import MulticlassF1Score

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

DATA = make_batch(40, seed=3)


@pytest.fixture
def logged_names(monkeypatch):
    """A list that receives the name of each value that reaches Lightning's internal `log`."""
    names, original_log = [], _ResultCollection.log

    def record_log_call(self, hook, name, *args, **kwargs):
        names.append(name)
        return original_log(self, hook, name, *args, **kwargs)

    monkeypatch.setattr(_ResultCollection, "log", record_log_call)
    return names


def test_each_key_calls_log_once_per_epoch(logged_names):
    model = MetricLoggingModule(build_collection())
    trainer = create_trainer()
    expected = to_logged_values(compute_expected_values(*DATA))
    for _ in range(2):
        assert_close(trainer.validate(model, create_loader(*DATA))[0], expected)
    assert sorted(logged_names) == sorted([*expected] * 2)


def test_every_step_logs_its_value_including_third_party_members():
    step_values = []

    class RecordingCallback(Callback):
        def on_train_batch_end(self, trainer, *_):
            step_values.append(
                {key: trainer.callback_metrics[key].item() for key in ("native", "third_party")}
            )

    class ForwardLoggingModule(MetricLoggingModule):
        def step(self, stage, batch, batch_idx):
            self.metrics(*batch)
            self.log_dict(self.metrics)

    members = {
        "native": cm.F1Score(**TASK_SETTINGS),
        "third_party": MulticlassF1Score(TASK_SETTINGS["num_classes"]),
    }
    loader = create_loader(*DATA, batch_size=10)
    create_trainer(RecordingCallback(), max_epochs=2).fit(
        ForwardLoggingModule(cm.MetricCollection(members)), loader
    )
    expected = [
        dict.fromkeys(members, pytest.approx(float(compute_expected_f1(*batch))))
        for batch in loader
    ]
    assert step_values == expected * 2


def test_overridden_log_receives_every_step():
    names = []

    class LogOverridingModule(MetricLoggingModule):
        def log(self, name, *args, **kwargs):
            names.append(name)
            super().log(name, *args, **kwargs)

    create_trainer().validate(
        LogOverridingModule(cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)})),
        create_loader(*DATA),
    )
    assert names == ["f1"] * 10  # 40 rows in batches of 4.


def test_changed_log_arguments_raise():
    class ChangingOptionsModule(MetricLoggingModule):
        def step(self, stage, batch, batch_idx):
            self.metrics.update(*batch)
            self.log_dict(self.metrics, prog_bar=batch_idx > 4)

    # Lightning rejects a key that is logged twice with different arguments.
    with pytest.raises(MisconfigurationException, match="twice"):
        create_trainer().validate(ChangingOptionsModule(build_collection()), create_loader(*DATA))


def test_prefix_changed_during_epoch_adds_keys_for_each_loader():
    class PrefixChangingModule(PassthroughModule):
        def __init__(self):
            super().__init__()
            self.loader_0_metrics, self.loader_1_metrics = (
                cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)}) for _ in range(2)
            )

        def validation_step(self, batch, batch_idx, dataloader_idx):
            metrics = (self.loader_0_metrics, self.loader_1_metrics)[dataloader_idx]
            metrics.prefix = "late/" if batch_idx > 2 else None
            metrics.update(*batch)
            self.log_dict(metrics)

    datasets = (DATA, make_batch(30, seed=4))
    results = create_trainer().validate(
        PrefixChangingModule(), [create_loader(*data) for data in datasets]
    )
    for loader_index, (logged, data) in enumerate(zip(results, datasets, strict=True)):
        keys = (f"{prefix}f1/dataloader_idx_{loader_index}" for prefix in ("", "late/"))
        assert_close(logged, dict.fromkeys(keys, compute_expected_f1(*data)))

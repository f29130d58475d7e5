"""Every logging method, in a real Trainer, on a mock of Apple's MPS device without float64."""

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.strategies import SingleDeviceStrategy
from torchmetrics.classification import MulticlassRecall, MulticlassStatScores

import torch_clfmetrics as cm
from tests import emulator
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.lightning import Evaluator, real_rows

DATA = make_batch(24)  # (logits, target)
BATCH_SIZE = 12
EXPECTED_F1 = compute_expected_f1(*DATA)
EXPECTED_MEAN_BATCH_F1 = (
    compute_expected_f1(*(tensor[:BATCH_SIZE] for tensor in DATA))
    + compute_expected_f1(*(tensor[BATCH_SIZE:] for tensor in DATA))
) / 2


class AppleStrategy(SingleDeviceStrategy):
    def __init__(self):
        super().__init__("mps:0")

    def setup_environment(self):
        """Skip the device setup, in which the CPU accelerator would reject "mps:0"."""


class AppleModel(PassthroughModule):
    """Keeps one metric per stage on the MPS device, and calls `update_and_log` in each step.

    `build_metric()` returns a metric or a collection. The signature of `update_and_log` is
    `(model, stage, metric, batch, batch_idx)`.
    """

    def __init__(self, build_metric, update_and_log):
        super().__init__()
        # The keys end in "_", because "train" would collide with `Module.train`.
        self.stage_metrics = torch.nn.ModuleDict({"train_": build_metric(), "val_": build_metric()})
        self.update_and_log = update_and_log

    def to(self, device):
        # `self.weight` stays on the CPU: only the optimizer needs it.
        self.stage_metrics.to(device)
        self._device = device
        return self

    def step(self, stage, batch, batch_idx):
        assert batch[0].device.type == "mps"
        self.update_and_log(self, stage, self.stage_metrics[f"{stage}_"], batch, batch_idx)
        return super().step(stage, batch, batch_idx)


def fit_on_mps(model, *callbacks, **options):
    """Fit on the emulated MPS device, and return the logged validation values.

    It runs two epochs, because Lightning moves an epoch's cached results to the device when the
    next epoch logs.
    """
    trainer = create_trainer(
        *callbacks, strategy=AppleStrategy(), max_epochs=2, inference_mode=False, **options
    )
    with emulator.mps():
        trainer.fit(
            model,
            create_loader(*DATA, batch_size=BATCH_SIZE),
            create_loader(*DATA, batch_size=BATCH_SIZE),
        )
    return {key: value for key, value in trainer.callback_metrics.items() if key.startswith("val")}


def forward_and_log_metric(model, stage, metric, batch, batch_idx):
    metric(*batch)
    model.log(stage, metric, on_step=stage == "train", on_epoch=True)


def update_and_log_metric(model, stage, metric, batch, batch_idx):
    # The sample weights are the `real_rows` mask, which is false only for sampler padding.
    metric.update(*batch, real_rows(model, batch[1], batch_idx))
    model.log(stage, metric, on_step=False, on_epoch=True)


def log_batch_value(model, stage, metric, batch, batch_idx):
    model.log(stage, metric(*batch), on_epoch=True)


def log_collection(model, stage, metrics, batch, batch_idx):
    metrics.prefix = f"{stage}/"
    metrics(*batch)
    model.log_dict(metrics, on_step=stage == "train", on_epoch=True)


def build_f1_score():
    return cm.F1Score(**TASK_SETTINGS)


@pytest.mark.parametrize(
    ("build_metric", "update_and_log", "expected"),
    [
        (build_f1_score, forward_and_log_metric, {"val": EXPECTED_F1}),
        (build_f1_score, update_and_log_metric, {"val": EXPECTED_F1}),
        (build_f1_score, log_batch_value, {"val": EXPECTED_MEAN_BATCH_F1}),
        (lambda: 1 - build_f1_score(), forward_and_log_metric, {"val": 1 - EXPECTED_F1}),
        (
            build_collection,
            log_collection,
            to_logged_values(compute_expected_values(*DATA), "val/"),
        ),
    ],
    ids=["forward", "update", "batch_value", "arithmetic", "log_dict"],
)
def test_module_logging_works_without_float64(build_metric, update_and_log, expected, tmp_path):
    monitored_key = next(iter(expected))
    callbacks = [EarlyStopping(monitored_key), ModelCheckpoint(tmp_path, monitor=monitored_key)]
    assert_close(
        fit_on_mps(AppleModel(build_metric, update_and_log), *callbacks, enable_checkpointing=True),
        expected,
    )


def test_evaluator_logs_vectors_without_float64():
    metrics = build_collection()
    metrics["third_party"] = MulticlassRecall(3, average=None)
    metrics["counts"] = MulticlassStatScores(3, average="micro")
    evaluator = Evaluator(metrics, stages=["train", "val"], prog_bar=True)
    logged = fit_on_mps(
        AppleModel(build_f1_score, lambda *_: None), evaluator, EarlyStopping("val/f1")
    )
    values = compute_expected_values(*DATA)
    correct_count = values["matrix"].trace()
    expected = to_logged_values(values, "val/")
    expected |= {
        f"val/third_party/{index}": element for index, element in enumerate(values["recall"])
    }
    # The micro-averaged tp, fp, tn, fn and support.
    # Each of the 24 rows is a true negative for 2 classes if correct, and for 1 otherwise.
    counts = [correct_count, 24 - correct_count, 24 + correct_count, 24 - correct_count, 24]
    assert_close(
        logged,
        expected | {f"val/counts/{index}": element for index, element in enumerate(counts)},
    )


def test_only_loggable_values_are_cast_to_float32():
    metrics = cm.MetricCollection(
        [build_f1_score(), cm.ConfusionMatrix(**TASK_SETTINGS, normalize="all")]
    )
    with emulator.mps():
        values = metrics.to("mps:0")(*(tensor.to("mps:0") for tensor in DATA))
        # The F1 score can be logged, and the matrix cannot.
        assert [value.dtype for value in values.values()] == [torch.float32, torch.float64]

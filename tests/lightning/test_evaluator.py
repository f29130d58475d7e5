"""`Evaluator`, the Lightning callback that updates and logs metrics, in one process."""

import warnings

import lightning
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.lightning.harness import (
    QUIET_TRAINER_OPTIONS,
    PassthroughModule,
    PassthroughSteps,
    create_loader,
    create_trainer,
)
from tests.support.checkout import run_python
from tests.support.samples import (
    TASK_SETTINGS,
    add_key_affixes,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.lightning import Evaluator

# Each is a (logits, target) pair with three classes. `create_loader` makes batches of 4 rows.
TRAIN_DATA, VAL_DATA, TEST_DATA = (
    make_batch(18, seed=1),
    make_batch(22, seed=2),
    make_batch(13, seed=3),
)


class MetricHistoryCallback(pl.Callback):
    def __init__(self):
        self.snapshots = []

    def on_validation_end(self, trainer, pl_module):
        self.snapshots.append(dict(trainer.callback_metrics))


def test_stages_keep_separate_states():
    metrics, model = build_collection(), PassthroughModule()
    metrics.update(*make_batch(9))  # The Evaluator must neither count nor reset these rows.
    evaluator = Evaluator(metrics, stages=("train", "val", "test"))
    trainer = create_trainer(evaluator, max_epochs=2)

    assert_close(
        trainer.validate(model, create_loader(*TEST_DATA))[0],
        to_logged_values(compute_expected_values(*TEST_DATA), "val/"),
    )
    trainer.fit(model, create_loader(*TRAIN_DATA), create_loader(*VAL_DATA))
    assert_close(
        trainer.callback_metrics,
        to_logged_values(compute_expected_values(*TRAIN_DATA), "train/")
        | to_logged_values(compute_expected_values(*VAL_DATA), "val/"),
    )
    assert_close(
        trainer.test(model, create_loader(*TEST_DATA))[0],
        to_logged_values(compute_expected_values(*TEST_DATA), "test/"),
    )

    data_by_prefix = {"train/": TRAIN_DATA, "val/": VAL_DATA, "test/": TEST_DATA}
    expected = [
        add_key_affixes(compute_expected_values(*data), prefix)
        for prefix, data in data_by_prefix.items()
    ]
    assert_close(evaluator.results, expected[0] | expected[1] | expected[2])
    assert_close(evaluator.metrics("test").compute(), compute_expected_values(*TEST_DATA))
    assert_close(metrics.compute(), compute_expected_values(*make_batch(9)))
    # The metrics add nothing to the model's checkpoint.
    assert list(model.state_dict()) == ["weight"]


def test_sanity_check_and_training_are_not_logged_by_default():
    evaluator, history = Evaluator(build_collection()), MetricHistoryCallback()
    trainer = create_trainer(evaluator, history, val_check_interval=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*AUROC")
        # With sorted rows, the sanity check sees only one class, for which AUROC would warn.
        sorted_by_class = [tensor[VAL_DATA[1].argsort()] for tensor in VAL_DATA]
        trainer.fit(
            PassthroughModule(),
            create_loader(*TRAIN_DATA),
            create_loader(*sorted_by_class, batch_size=3),
        )
    # The sanity check, and the validations after training steps 2 and 4.
    assert len(history.snapshots) == 3
    assert history.snapshots[0] == {}
    for snapshot in history.snapshots[1:]:
        assert_close(snapshot, to_logged_values(compute_expected_values(*VAL_DATA), "val/"))
    with pytest.raises(ValueError, match="'train' has not been evaluated"):
        evaluator.metrics("train")


def test_configuration_error_raises_in_sanity_check():
    # The loaders yield logits, so `from_logits=False` is a configuration error.
    trainer = create_trainer(Evaluator(build_collection(from_logits=False)))
    with pytest.raises(ValueError, match="from_logits=True"):
        trainer.fit(PassthroughModule(), create_loader(*TRAIN_DATA), create_loader(*VAL_DATA))
    assert trainer.global_step == 0


def test_each_loader_has_separate_values_and_result_dict():
    evaluator = Evaluator(build_collection(), prog_bar="f1")
    trainer = create_trainer(evaluator)
    loader_results = trainer.validate(
        PassthroughModule(), [create_loader(*VAL_DATA), create_loader(*TEST_DATA)]
    )
    expected = [
        to_logged_values(compute_expected_values(*data), "val/", f"/dataloader_idx_{index}")
        for index, data in enumerate((VAL_DATA, TEST_DATA))
    ]
    assert_close(dict(enumerate(loader_results)), dict(enumerate(expected)))
    assert_close(trainer.callback_metrics, expected[0] | expected[1])
    expected_progress_bar = {
        "val/f1/dataloader_idx_0": compute_expected_f1(*VAL_DATA),
        "val/f1/dataloader_idx_1": compute_expected_f1(*TEST_DATA),
    }
    assert_close(trainer.progress_bar_metrics, expected_progress_bar)
    assert_close(evaluator.metrics("val", 1).compute(), compute_expected_values(*TEST_DATA))

    trainer.validate(PassthroughModule(), create_loader(*TRAIN_DATA))
    assert_close(evaluator.results, add_key_affixes(compute_expected_values(*TRAIN_DATA), "val/"))


class AccuracyPeakModule(PassthroughModule):
    """Mispredicts `abs(current_epoch - 1)` rows per batch, so its accuracy peaks in epoch 1."""

    def __init__(self, monitor):
        super().__init__()
        self.monitor = monitor

    def step(self, stage, batch, batch_idx):
        is_mispredicted = torch.arange(len(batch[1])) < abs(self.current_epoch - 1)
        return {"preds": (batch[1] + is_mispredicted) % 3, "target": batch[1]}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, mode="max", factor=0.5, patience=0
        )
        return [optimizer], [{"scheduler": scheduler, "monitor": self.monitor}]


@pytest.mark.parametrize(
    ("monitor", "loader_count"), [("val/acc", 1), ("train/acc", 1), ("val/acc/dataloader_idx_1", 2)]
)
def test_monitors_read_current_epoch_value(monitor, loader_count):
    checkpoint = ModelCheckpoint(monitor=monitor, mode="max", filename="{epoch}")
    early_stopping = EarlyStopping(monitor, mode="max", patience=2)
    evaluator = Evaluator({"acc": cm.Accuracy(**TASK_SETTINGS)}, stages=("train", "val"))
    trainer = create_trainer(
        early_stopping, checkpoint, evaluator, max_epochs=9, enable_checkpointing=True
    )
    trainer.fit(
        AccuracyPeakModule(monitor),
        create_loader(*TRAIN_DATA),
        [create_loader(*VAL_DATA) for _ in range(loader_count)],
    )
    assert checkpoint.best_model_path.endswith("epoch=1.ckpt")
    assert checkpoint.best_model_score == 1
    assert early_stopping.stopped_epoch == 3
    # The scheduler halved the learning rate after epochs 2 and 3.
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.1 / 4


@pytest.mark.parametrize(
    ("metrics", "key"),
    [
        (cm.F1Score(**TASK_SETTINGS), "test/F1Score"),
        ([cm.F1Score(**TASK_SETTINGS)], "test/F1Score"),
        ({"val/f1": cm.F1Score(**TASK_SETTINGS)}, "test/f1"),
        (cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)}, prefix="test/"), "test/f1"),
        (
            cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)}, prefix="val_", postfix="!"),
            "test/f1!",
        ),
        (
            torchmetrics.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS)}, prefix="a/"),
            "test/a/f1",
        ),
        (torchmetrics.classification.MulticlassF1Score(3), "test/MulticlassF1Score"),
    ],
)
def test_logged_keys_have_stage_prefix(metrics, key):
    assert_close(
        create_trainer(Evaluator(metrics)).test(PassthroughModule(), create_loader(*TEST_DATA))[0],
        {key: compute_expected_f1(*TEST_DATA)},
    )


def test_vectors_log_by_class_name_and_selected_keys_reach_progress_bar():
    # Class names are logged verbatim, even with a key separator, markup or non-ASCII characters.
    class_names = ["a/b", "<b>", "猫"]
    members = {
        "recall": cm.Recall(**TASK_SETTINGS, average=None),
        "third_party": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "counts": cm.StatScores(**TASK_SETTINGS, average="micro"),
    }
    trainer = create_trainer(
        Evaluator(cm.MetricCollection(members, class_names=class_names), prog_bar=["recall"])
    )
    (logged,) = trainer.validate(PassthroughModule(), create_loader(*VAL_DATA))
    recall = compute_expected_values(*VAL_DATA)["recall"]
    correct_count = int((VAL_DATA[0].argmax(1) == VAL_DATA[1]).sum())
    recall_by_name = add_key_affixes(dict(zip(class_names, recall, strict=True)), "val/recall/")
    # Each of the 22 rows is a true negative for 2 classes if correct, and for 1 otherwise.
    counts = {
        "tp": correct_count,
        "fp": 22 - correct_count,
        "tn": 22 + correct_count,
        "fn": 22 - correct_count,
        "support": 22,
    }
    recall_by_index = add_key_affixes(dict(enumerate(recall)), "val/third_party/")
    assert_close(logged, recall_by_name | recall_by_index | add_key_affixes(counts, "val/counts/"))
    assert_close(trainer.progress_bar_metrics, recall_by_name)


def test_oversized_vector_remains_in_results():
    """A vector with more entries than `log_keys.MAX_ENTRIES` is computed, but not logged."""
    evaluator = Evaluator(cm.Recall("multiclass", num_classes=3000, average=None))
    with pytest.warns(UserWarning, match="too many to log"):
        create_trainer(evaluator).validate(
            PassthroughModule(), create_loader(VAL_DATA[0].argmax(1), VAL_DATA[1])
        )
    assert_close(evaluator.results["val/Recall"][:3], compute_expected_values(*VAL_DATA)["recall"])


def test_sample_weight_is_applied():
    weights, evaluator = torch.arange(22) / 4, Evaluator(build_collection())
    create_trainer(evaluator).validate(PassthroughModule(), create_loader(*VAL_DATA, weights))
    assert_close(
        evaluator.results, add_key_affixes(compute_expected_values(*VAL_DATA, weights), "val/")
    )


class TensorOutputModule(PassthroughModule):
    def step(self, stage, batch, batch_idx):
        return batch[0]


def test_extract_builds_arguments_or_skips_batch():
    def extract_arguments(outputs, batch):
        return {"preds": outputs, "target": batch[1]} if len(outputs) == 4 else None

    # `extract_arguments` skips the last batch, which has only 2 of the 22 rows.
    trainer = create_trainer(
        Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)}, extract=extract_arguments)
    )
    assert_close(
        trainer.validate(TensorOutputModule(), create_loader(*VAL_DATA))[0],
        {"val/f1": compute_expected_f1(VAL_DATA[0][:20], VAL_DATA[1][:20])},
    )


def test_training_step_may_skip_batch():
    class FirstBatchSkippingModule(PassthroughModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    trainer = create_trainer(Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)}, stages="train"))
    trainer.fit(FirstBatchSkippingModule(), create_loader(*TRAIN_DATA))
    assert_close(
        trainer.callback_metrics,
        {"train/f1": compute_expected_f1(TRAIN_DATA[0][4:], TRAIN_DATA[1][4:])},
    )


@pytest.mark.parametrize(
    ("outputs", "received"),
    [(None, "None"), (torch.ones(1), "Tensor"), ({"preds": 1}, r"keys \['preds'\]")],
)
def test_missing_key_error_names_expected_outputs(outputs, received):
    model = PassthroughModule()
    model.step = lambda *_: outputs
    expected_message = (
        rf'`validation_step` to return {{"preds": ..., "target": ...}}, but got {received}'
    )
    with pytest.raises(ValueError, match=expected_message):
        create_trainer(Evaluator(build_collection())).validate(model, create_loader(*VAL_DATA))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stages": "validation"}, "`stages` must be one of 'train', 'val', 'test'"),
        ({"stages": None}, "`stages` must be one of"),
        ({"prog_bar": ["f2"]}, "`prog_bar` must be one of .*'f1'"),
        ({"figures": "roc"}, "`figures` must be one of"),
        ({"extract": "logits"}, "`extract` must be a function"),
        ({"metrics": cm.F1Score}, "Expected, `Metric`"),
        (
            {"metrics": {name: cm.F1Score(**TASK_SETTINGS) for name in ("val_f1", "test_f1")}},
            "only in their stage",
        ),
    ],
)
def test_invalid_arguments_raise_in_constructor(arguments, message):
    with pytest.raises(ValueError, match=message):
        Evaluator(**{"metrics": build_collection()} | arguments)


def test_trainer_accepts_two_evaluators():
    train_evaluator = Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)}, stages="train")
    trainer = create_trainer(train_evaluator, Evaluator(build_collection()))
    trainer.fit(PassthroughModule(), create_loader(*TRAIN_DATA), create_loader(*VAL_DATA))
    assert_close(
        trainer.callback_metrics,
        to_logged_values(compute_expected_values(*VAL_DATA), "val/")
        | {"train/f1": compute_expected_f1(*TRAIN_DATA)},
    )


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("16-mixed", torch.float32), ("64-true", torch.float64)],
)
def test_model_precision_does_not_round_state(precision, dtype):
    logits, target = make_batch(1000)
    trainer = create_trainer(Evaluator(build_collection(include_auroc=False)), precision=precision)
    (logged,) = trainer.validate(PassthroughModule(), create_loader(logits, target, batch_size=100))
    assert_close(
        logged,
        to_logged_values(
            compute_expected_values(logits.to(dtype).double(), target, include_auroc=False), "val/"
        ),
    )


def test_trainer_of_lightning_package_accepts_evaluator():
    class LightningPackageModule(PassthroughSteps, lightning.LightningModule):
        pass

    trainer = lightning.Trainer(
        callbacks=Evaluator(build_collection()), max_epochs=1, **QUIET_TRAINER_OPTIONS
    )
    trainer.fit(LightningPackageModule(), create_loader(*TRAIN_DATA), create_loader(*VAL_DATA))
    assert_close(
        trainer.callback_metrics, to_logged_values(compute_expected_values(*VAL_DATA), "val/")
    )


@pytest.mark.slow
def test_evaluator_works_with_only_pytorch_lightning_installed():
    # `if True:` allows the script to be indented.
    script = """if True:
        import sys
        sys.modules["lightning"] = None
        from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
        from tests.support.samples import assert_close, build_collection, compute_expected_values
        from tests.support.samples import make_batch, to_logged_values
        from torch_clfmetrics.lightning import Evaluator
        trainer = create_trainer(Evaluator(build_collection()))
        (logged,) = trainer.validate(PassthroughModule(), create_loader(*make_batch(9)))
        assert_close(logged, to_logged_values(compute_expected_values(*make_batch(9)), "val/"))
    """
    run_python("-c", script)


def test_outputs_are_read_by_update_parameter_names():
    logits_a, logits_b = VAL_DATA[0], make_batch(22, seed=7)[0]
    groups = torch.arange(22) % 2

    class TwoModelModule(PassthroughModule):
        def step(self, stage, batch, batch_idx):
            output_keys = ("preds_a", "preds_b", "target", "groups")
            # `McNemarTest` reads `preds_a` and `preds_b`. `ByGroup` reads `preds` and `groups`.
            return dict(zip(output_keys, batch, strict=True), preds=batch[0])

    mcnemar_evaluator, group_evaluator = (
        Evaluator(cm.McNemarTest(**TASK_SETTINGS)),
        Evaluator(cm.ByGroup(cm.F1Score(**TASK_SETTINGS), num_groups=2)),
    )
    (logged,) = create_trainer(mcnemar_evaluator, group_evaluator).validate(
        TwoModelModule(), create_loader(logits_a, logits_b, VAL_DATA[1], groups)
    )
    accuracies = [
        sk.accuracy_score(VAL_DATA[1], logits.argmax(1)) for logits in (logits_a, logits_b)
    ]
    assert_close(logged["val/McNemarTest/difference"], accuracies[0] - accuracies[1])
    for group in (0, 1):
        expected = compute_expected_f1(logits_a[groups == group], VAL_DATA[1][groups == group])
        assert_close(logged[f"val/ByGroup/{group}"], expected)


def test_sanity_check_does_not_affect_min_max_wrapper():
    # `MinMaxMetric` tracks the extremes of its values. A sanity check value would be one of them.
    evaluator = Evaluator(torchmetrics.MinMaxMetric(cm.F1Score(**TASK_SETTINGS)))
    create_trainer(evaluator).fit(
        PassthroughModule(), create_loader(*TRAIN_DATA), create_loader(*VAL_DATA)
    )
    assert_close(
        evaluator.results,
        dict.fromkeys(["val/raw", "val/min", "val/max"], compute_expected_f1(*VAL_DATA)),
    )


@pytest.mark.parametrize("options", [{}, {"logger": False, "prog_bar": True}])
def test_evaluator_value_overrides_step_value_of_same_key(options):
    class SameKeyModule(PassthroughModule):
        def step(self, stage, batch, batch_idx):
            self.log("val/f1", -1.0, **options)
            return super().step(stage, batch, batch_idx)

    data = make_batch(30)
    trainer = create_trainer(Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)}))
    assert_close(
        trainer.validate(SameKeyModule(), create_loader(*data))[0],
        {"val/f1": compute_expected_f1(*data)},
    )
    assert_close(trainer.callback_metrics, {"val/f1": compute_expected_f1(*data)})


def test_key_logged_again_at_epoch_end_raises():
    class SameKeyModule(PassthroughModule):
        def on_validation_epoch_end(self):
            self.log("val/f1", -1.0)

    trainer = create_trainer(Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)}))
    with pytest.raises(ValueError, match=r"'val/f1'.*another name"):
        trainer.validate(SameKeyModule(), create_loader(*make_batch(30)))


def test_mutating_logged_value_does_not_change_results():
    data, evaluator = make_batch(30), Evaluator({"f1": cm.F1Score(**TASK_SETTINGS)})

    class PercentScalingModule(PassthroughModule):
        def on_validation_epoch_end(self):
            self.trainer.callback_metrics["val/f1"] *= 100

    create_trainer(evaluator).validate(PercentScalingModule(), create_loader(*data))
    assert_close(evaluator.results, {"val/f1": compute_expected_f1(*data)})

"""Scalars and figures in real loggers, which write local files and use no network."""

import csv
import sys
from pathlib import Path

import lightning
import pytest
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_clfmetrics as cm
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from tests.support.collectives import get_collective_count
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_f1,
    make_batch,
)
from torch_clfmetrics.lightning import Evaluator

DATA = make_batch(19)
PNG_SIGNATURE = b"\x89PNG"


def fit_with_logger(logger, **evaluator_options):
    metrics = {
        "f1": cm.F1Score(**TASK_SETTINGS),
        "matrix": cm.ConfusionMatrix(**TASK_SETTINGS),
        "roc": cm.ROC(**TASK_SETTINGS),
    }
    trainer = create_trainer(Evaluator(metrics, **evaluator_options), logger=logger)
    trainer.fit(PassthroughModule(), create_loader(*make_batch(8)), create_loader(*DATA))


def check_f1_and_read_images(directory):
    """Assert the F1 score in the TensorBoard `directory`, and return its images by tag."""
    events = EventAccumulator(str(directory)).Reload()
    assert_close(events.Scalars("val/f1")[-1].value, compute_expected_f1(*DATA))
    return {tag: events.Images(tag) for tag in events.Tags()["images"]}


@pytest.mark.parametrize(
    ("logger_class", "figures", "expected_tags"),
    [
        (TensorBoardLogger, True, ["val/matrix", "val/roc"]),
        (lightning.pytorch.loggers.TensorBoardLogger, "roc", ["val/roc"]),
        (TensorBoardLogger, False, []),
    ],
)
def test_tensorboard_receives_scalars_and_figures(logger_class, figures, expected_tags):
    logger = logger_class(".")
    fit_with_logger([logger], figures=figures)
    images = check_f1_and_read_images(logger.log_dir)
    assert sorted(images) == expected_tags
    for (image,) in images.values():  # One image per tag: the sanity check logs none.
        assert image.step == 2  # The epoch has two training steps.
        assert image.encoded_image_string.startswith(PNG_SIGNATURE)


def test_only_scalars_are_logged_without_matplotlib(monkeypatch):
    # None in `sys.modules` makes the import raise ImportError.
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    logger = TensorBoardLogger(".")
    fit_with_logger(logger)
    assert check_f1_and_read_images(logger.log_dir) == {}


def test_csv_logger_receives_no_figures(monkeypatch):
    # Any `plot` call now reaches torchmetrics' `Metric.plot`, which raises.
    monkeypatch.delattr(cm.ClassificationMetric, "plot")
    logger = CSVLogger(".")
    fit_with_logger(logger)
    (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert_close(float(row["val/f1"]), compute_expected_f1(*DATA))


def test_mlflow_receives_figures(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tmp_path.as_uri())
    logger = MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri())
    fit_with_logger(logger)
    assert_close(
        logger.experiment.get_run(logger.run_id).data.metrics["val/f1"], compute_expected_f1(*DATA)
    )
    for name in ("matrix", "roc"):
        # The image is logged after the epoch's two training steps.
        (image,) = tmp_path.rglob(f"artifacts/val/{name}/step_2.png")
        assert image.read_bytes().startswith(PNG_SIGNATURE)


def test_weights_and_biases_receives_figures(tmp_path, monkeypatch):
    option_variables = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    directory_variables = dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in (option_variables | directory_variables).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    # Disable the collection of system statistics and host metadata.
    wandb_settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    logger = WandbLogger(save_dir=tmp_path, offline=True, settings=wandb_settings)
    try:
        fit_with_logger(logger)
        assert_close(logger.experiment.summary["val/f1"], compute_expected_f1(*DATA))
    finally:
        wandb.teardown()
    for name in ("matrix", "roc"):
        (image,) = tmp_path.glob(f"wandb/offline-run-*/files/media/images/val/{name}_*.png")
        assert image.read_bytes().startswith(PNG_SIGNATURE)


def plot_on_rank_zero(rank, directory):
    """Return the number of plots, and the number of collectives that plotting took."""
    fit_with_logger(TensorBoardLogger(directory, name=f"rank_{rank}", version=0))
    metrics = cm.MetricCollection(
        [build_collection(), cm.ROC(**TASK_SETTINGS), cm.PrecisionRecallCurve(**TASK_SETTINGS)]
    )
    metrics.update(*DATA)
    values, initial_collective_count = metrics.compute(), get_collective_count()
    plots = metrics.plot(values) if rank == 0 else []
    return len(plots), get_collective_count() - initial_collective_count


@pytest.mark.slow
def test_rank_zero_plots_without_collective(two_ranks, tmp_path):
    # Rank 0 plots the five members of `build_collection` and the two curves.
    assert two_ranks.run(plot_on_rank_zero, tmp_path) == [(7, 0), (0, 0)]
    images = check_f1_and_read_images(tmp_path / "rank_0" / "version_0")
    assert {tag: len(events) for tag, events in images.items()} == {"val/matrix": 1, "val/roc": 1}
    assert not (tmp_path / "rank_1").exists()

"""A run that is resumed in the middle of a training epoch.

The Evaluator saves the epoch's metric state in the checkpoint. A `StatefulDataLoader` continues
after the saved batch, whereas a stateless `DataLoader` starts again at its first batch.

Functions with a `rank` parameter can run in a pool of ranks, which passes that argument.
"""

import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_clfmetrics as cm
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from tests.support.samples import (
    TASK_SETTINGS,
    add_key_affixes,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
)
from torch_clfmetrics.lightning import Evaluator

DATA = make_batch(31)  # Eight batches of up to 4 rows.
ROWS_AFTER_STEP_3 = slice(12, None)


def build_mixed_collection():
    """Return the result of `build_collection` with an additional member from torchmetrics."""
    metrics = build_collection()
    metrics["third_party"] = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    return metrics


def compute_expected_results(row_indices=slice(None)):
    data = [tensor[row_indices] for tensor in DATA]
    return add_key_affixes(
        compute_expected_values(*data) | {"third_party": compute_expected_f1(*data)}, "train/"
    )


def fit_with_step_checkpoints(rank, directory, loader_class):
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = create_trainer(
        Evaluator(build_mixed_collection(), stages="train"), checkpoint, enable_checkpointing=True
    )
    trainer.fit(PassthroughModule(), create_loader(*DATA, loader_class=loader_class))


def resume_training(rank, checkpoint_path, loader_class, metrics=None, **options):
    """Resume from `checkpoint_path`, and return the results. `options` are for `Trainer`."""
    evaluator = Evaluator(metrics or build_mixed_collection(), stages="train")
    loader = create_loader(*DATA, loader_class=loader_class)
    # This raises if the checkpoint needs arbitrary unpickling.
    torch.load(checkpoint_path, weights_only=True)
    create_trainer(evaluator, **options).fit(PassthroughModule(), loader, ckpt_path=checkpoint_path)
    return evaluator.results


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("steps")
    fit_with_step_checkpoints(0, directory, StatefulDataLoader)
    return directory


def test_stateful_loader_gives_uninterrupted_value(checkpoint_directory):
    assert_close(
        resume_training(0, checkpoint_directory / "step=3.ckpt", StatefulDataLoader),
        compute_expected_results(),
    )


def test_rows_saved_at_last_batch_are_excluded_from_next_epoch(tmp_path):
    fit_with_step_checkpoints(0, tmp_path, DataLoader)
    assert_close(
        resume_training(0, tmp_path / "step=8.ckpt", DataLoader, max_epochs=2),
        compute_expected_results(),
    )


def test_run_stopped_by_max_steps_resumes():
    trainer = create_trainer(
        Evaluator(build_mixed_collection(), stages="train"), max_steps=3, enable_checkpointing=True
    )
    trainer.fit(PassthroughModule(), create_loader(*DATA, loader_class=StatefulDataLoader))
    checkpoint_path = trainer.checkpoint_callback.best_model_path
    results = resume_training(0, checkpoint_path, StatefulDataLoader, max_steps=8, max_epochs=-1)
    assert_close(results, compute_expected_results())


def test_finished_epoch_saves_no_state():
    trainer = create_trainer(Evaluator(build_collection(), stages=("train", "val")))
    trainer.fit(PassthroughModule(), create_loader(*DATA), create_loader(*DATA))
    trainer.save_checkpoint("finished.ckpt")
    assert torch.load("finished.ckpt")["callbacks"] == {}


def test_checkpoint_with_other_settings_warns_and_counts_only_remaining_rows(checkpoint_directory):
    metrics = build_collection(ignore_index=-1)
    metrics["third_party"] = build_mixed_collection()["third_party"]
    with pytest.warns(UserWarning, match="start empty.*ignore_index"):
        results = resume_training(
            0, checkpoint_directory / "step=3.ckpt", StatefulDataLoader, metrics
        )
    assert_close(results, compute_expected_results(ROWS_AFTER_STEP_3))


def test_checkpoint_of_other_metrics_counts_only_remaining_rows(checkpoint_directory):
    results = resume_training(
        0, checkpoint_directory / "step=3.ckpt", StatefulDataLoader, cm.F1Score(**TASK_SETTINGS)
    )
    assert_close(
        results, {"train/F1Score": compute_expected_results(ROWS_AFTER_STEP_3)["train/f1"]}
    )


@pytest.mark.parametrize("pool_fixture", ["two_ranks", "three_ranks"])
def test_rows_of_all_ranks_are_restored(pool_fixture, request, tmp_path):
    rank_pool = request.getfixturevalue(pool_fixture)
    rank_pool.run(fit_with_step_checkpoints, tmp_path, StatefulDataLoader)
    for results in rank_pool.run(resume_training, tmp_path / "step=2.ckpt", StatefulDataLoader):
        assert_close(results, compute_expected_results())


class ShardedF1Score(cm.F1Score):
    """Counts only this rank's half of each batch, so its ranks are never replicas.

    *Replicas* are ranks that have seen identical rows, which count once.
    """

    def update(self, preds, target):
        rank = torch.distributed.get_rank()
        super().update(preds[rank::2], target[rank::2])


def fit_with_replicated_batches(rank, directory, checkpoint_path, member_names):
    """Fit with equal batches on all ranks, resuming from `checkpoint_path` if it is given."""
    metric_classes = {"replicated": cm.F1Score, "sharded": ShardedF1Score}
    metrics = cm.MetricCollection(
        {name: metric_classes[name](**TASK_SETTINGS) for name in member_names}
    )
    evaluator = Evaluator(metrics, stages="train")
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"enable_checkpointing": True, "use_distributed_sampler": False}
    loader = create_loader(*DATA, loader_class=StatefulDataLoader)
    create_trainer(evaluator, checkpoint, **options).fit(
        PassthroughModule(), loader, ckpt_path=checkpoint_path
    )
    return evaluator.results


@pytest.mark.parametrize("member_names", [("replicated", "sharded"), ("sharded", "replicated")])
def test_replicas_are_restored_for_each_member_separately(member_names, two_ranks, tmp_path):
    two_ranks.run(fit_with_replicated_batches, tmp_path, None, member_names)
    arguments = (tmp_path / "resumed", tmp_path / "step=3.ckpt", member_names)
    expected = {f"train/{name}": compute_expected_f1(*DATA) for name in member_names}
    for results in two_ranks.run(fit_with_replicated_batches, *arguments):
        assert_close(results, expected)


class RowRecordingModule(PassthroughModule):
    def __init__(self):
        super().__init__()
        self.row_indices = []

    def step(self, stage, batch, batch_idx):
        self.row_indices += batch[2].tolist()
        return super().step(stage, batch[:2], batch_idx)


def fit_and_record_rows(rank, directory, checkpoint_path, dist_sync_on_step=False):
    """Return the processed row indices and the results. Resume from `checkpoint_path`, if any."""
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    metrics = build_mixed_collection()
    metrics["third_party"].dist_sync_on_step = dist_sync_on_step
    model, evaluator = RowRecordingModule(), Evaluator(metrics, stages="train")
    trainer = create_trainer(evaluator, checkpoint, enable_checkpointing=True)
    trainer.fit(model, create_loader(*DATA, torch.arange(31)), ckpt_path=checkpoint_path)
    return model.row_indices, evaluator.results


@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_stateless_loader_gives_processed_rows_on_any_rank_count(
    two_ranks, tmp_path, dist_sync_on_step
):
    original_run = two_ranks.run(fit_and_record_rows, tmp_path, None, dist_sync_on_step)
    # By step 2, each rank has processed 8 rows.
    checkpointed_rows = [row for row_indices, _ in original_run for row in row_indices[:8]]
    checkpoint_path = tmp_path / "step=2.ckpt"

    resumed_run = two_ranks.run(fit_and_record_rows, tmp_path / "two_ranks", checkpoint_path)
    resumed_rows = [row for row_indices, _ in resumed_run for row in row_indices]
    for _, results in resumed_run:
        assert_close(results, compute_expected_results(checkpointed_rows + resumed_rows))

    row_indices, results = fit_and_record_rows(0, tmp_path / "one_rank", checkpoint_path)
    assert_close(results, compute_expected_results(checkpointed_rows + row_indices))


class CrashingModule(PassthroughModule):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            raise OSError("disk full")


def fit_until_crash(rank, directory):
    evaluator = Evaluator(build_mixed_collection(), stages="train")
    exception_checkpoint = OnExceptionCheckpoint(directory)
    trainer = create_trainer(evaluator, exception_checkpoint, enable_checkpointing=True)
    with pytest.raises(OSError, match="disk full"):
        trainer.fit(CrashingModule(), create_loader(*DATA, loader_class=StatefulDataLoader))
    return exception_checkpoint.ckpt_path


def test_crash_checkpoint_resumes(tmp_path):
    assert_close(
        resume_training(0, fit_until_crash(0, tmp_path), StatefulDataLoader),
        compute_expected_results(),
    )


def test_distributed_crash_checkpoint_omits_rows_and_warns(two_ranks, tmp_path):
    checkpoint_path = two_ranks.run(fit_until_crash, tmp_path)[0]
    with pytest.warns(UserWarning, match="start empty.*during a crash"):
        assert_close(
            resume_training(0, checkpoint_path, StatefulDataLoader),
            compute_expected_results(ROWS_AFTER_STEP_3),
        )

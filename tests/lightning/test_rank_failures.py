"""Ranks without batches, signals and mismatched logging cause no deadlock or lost checkpoint."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.trainer.connectors import signal_connector
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import torch_clfmetrics as cm
from tests.lightning.harness import (
    MetricLoggingModule,
    PassthroughModule,
    create_loader,
    create_trainer,
)
from tests.lightning.test_ranks import LastRankIterableDataset
from tests.support.collectives import get_collective_count
from tests.support.samples import TASK_SETTINGS, build_collection, make_batch
from torch_clfmetrics.lightning import Evaluator


class SizedIterableDataset(LastRankIterableDataset):
    """Reports the full length on every rank, even on those for which it yields no rows."""

    def __len__(self):
        return len(self.dataset)


def validate_sized_iterable_dataset(rank):
    loader = DataLoader(SizedIterableDataset(TensorDataset(*make_batch(19))), batch_size=4)
    with pytest.raises(TorchMetricsUserError, match="Rank 0 has not logged") as raised:
        create_trainer().validate(MetricLoggingModule(build_collection()), loader, verbose=False)
    return str(raised.value)


@pytest.mark.slow
def test_sized_iterable_dataset_that_yields_nothing_raises_on_every_rank(two_ranks):
    rank_0_message, rank_1_message = two_ranks.run(validate_sized_iterable_dataset)
    assert rank_0_message == rank_1_message


def validate_empty_loader(rank, uses_evaluator):
    """Return the results of `Trainer.validate`, or the message of the error that it raises."""
    model = PassthroughModule() if uses_evaluator else MetricLoggingModule(build_collection())
    model.allow_zero_length_dataloader_with_multiple_devices = True
    callbacks = [Evaluator(build_collection())] if uses_evaluator else []
    # Rank 0 has no rows, and rank 1 has 8.
    loader = create_loader(*(tensor[: 8 * rank] for tensor in make_batch(8)))
    try:
        return create_trainer(*callbacks, use_distributed_sampler=False).validate(
            model, loader, verbose=False
        )
    except TorchMetricsUserError as error:
        return str(error)


@pytest.mark.parametrize("uses_evaluator", [False, True])
def test_rank_with_empty_loader_makes_other_rank_raise(two_ranks, uses_evaluator):
    rank_0_results, rank_1_message = two_ranks.run(validate_empty_loader, uses_evaluator)
    assert rank_0_results == []
    assert "drop_sampler_padding" in rank_1_message


class RankDependentOrderModule(PassthroughModule):
    def __init__(self):
        super().__init__()
        self.metrics = torch.nn.ModuleDict({name: cm.Accuracy(**TASK_SETTINGS) for name in "ab"})

    def step(self, stage, batch, batch_idx):
        for name in "ba" if self.global_rank else "ab":
            self.metrics[name].update(*batch)
            self.log(name, self.metrics[name])


def validate_with_rank_dependent_order(rank):
    with pytest.raises(ValueError, match="same names and order") as raised:
        create_trainer().validate(
            RankDependentOrderModule(), create_loader(*make_batch(8)), verbose=False
        )
    return str(raised.value)


def test_keys_logged_in_rank_dependent_order_raise_on_every_rank(two_ranks):
    rank_0_message, rank_1_message = two_ranks.run(validate_with_rank_dependent_order)
    assert rank_0_message == rank_1_message


class SlurmRequeueModule(PassthroughModule):
    """Rank 0 receives SLURM's requeue signal while rank 1 waits in DDP's all_reduce.

    Lightning's signal handler saves a checkpoint, so a collective in it would deadlock.
    """

    def step(self, stage, batch, batch_idx):
        if batch_idx == 1 and self.global_rank == 0:
            handler = signal_connector._SignalConnector(self.trainer)._slurm_sigusr_handler_fn
            previous_handler = signal.signal(signal.SIGUSR1, handler)
            initial_collective_count = get_collective_count()
            with (
                # `call` would run `scontrol requeue`.
                mock.patch.object(signal_connector, "call", return_value=0),
                mock.patch.object(self.trainer.strategy, "barrier"),
                mock.patch.dict(os.environ, SLURM_JOB_ID="1"),
            ):
                signal.raise_signal(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, previous_handler)
            assert get_collective_count() == initial_collective_count
        return super().step(stage, batch, batch_idx)


def fit_with_requeue(rank, directory):
    trainer = create_trainer(
        Evaluator(build_collection(), stages="train"), default_root_dir=directory
    )
    trainer.fit(SlurmRequeueModule(), create_loader(*make_batch(24)))


def test_requeue_signal_saves_checkpoint_without_a_collective(two_ranks, tmp_path):
    two_ranks.run(fit_with_requeue, tmp_path)
    (path,) = tmp_path.glob("hpc_ckpt_*.ckpt")
    assert torch.load(path)["global_step"] == 1


def read_first_step_states(rank, directory):
    """Fit, and return the Evaluator's list of states from the checkpoint of the first step."""
    third_party_metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    evaluator = Evaluator(
        {"matrix": cm.ConfusionMatrix(**TASK_SETTINGS), "third_party": third_party_metric},
        stages="train",
    )
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    create_trainer(evaluator, checkpoint, enable_checkpointing=True).fit(
        PassthroughModule(), create_loader(*make_batch(24))
    )
    dist.barrier()
    return torch.load(Path(directory, "step=1.ckpt"))["callbacks"][evaluator.state_key]["ranks"]


def test_checkpoint_holds_one_reduced_state(two_ranks, tmp_path):
    (state,), _ = two_ranks.run(read_first_step_states, tmp_path)
    (totals,) = (value for key, value in state.items() if key.endswith("matrix.totals"))
    # The buffer ends with the 3 x 3 matrix. In the first step, each of the two ranks added 4 rows.
    assert totals[-9:].sum() == 8
    # In the third-party metric, each row is either a true positive or a false negative.
    assert sum(value.sum() for key, value in state.items() if key.endswith((".tp", ".fn"))) == 8


@pytest.mark.parametrize("uses_evaluator", [False, True])
def test_several_processes_without_a_process_group_raise(uses_evaluator):
    callbacks = [Evaluator(build_collection())] if uses_evaluator else []
    trainer = create_trainer(*callbacks)
    trainer.strategy.world_size = 2
    with pytest.raises(TorchMetricsUserError, match="has 2 processes"):
        trainer.validate(
            PassthroughModule() if uses_evaluator else MetricLoggingModule(build_collection()),
            create_loader(*make_batch(8)),
        )

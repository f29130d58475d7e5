"""Every row counts once under DDP, through the Evaluator or with `real_rows`.

*Padding* is the samples that `DistributedSampler` repeats to give all ranks equally many.
`real_rows` returns the mask of a step's rows that are not padding. Most tests use 19 samples,
which neither two nor three ranks divide evenly.
"""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning_fabric import Fabric
from pytorch_lightning.callbacks import Callback, TQDMProgressBar
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import torch_clfmetrics as cm
from tests.lightning.harness import (
    MetricLoggingModule,
    PassthroughModule,
    RankPoolEnvironment,
    create_loader,
    create_trainer,
)
from tests.support.checkout import run_python
from tests.support.collectives import get_collective_count
from tests.support.loopback import start_rendezvous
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
from torch_clfmetrics.lightning import Evaluator, real_rows

TOKENS_PER_SAMPLE = 5


class BlockSampler(DistributedSampler):
    """Yields contiguous shards without padding.

    The last rank's shard is as long as a padded shard of `DistributedSampler`, so its length does
    not show that it has no padding.
    """

    def __iter__(self):
        return iter(self._get_shard())

    def __len__(self):
        return len(self._get_shard())

    def _get_shard(self):
        bounds = (
            len(self.dataset) * rank // self.num_replicas for rank in (self.rank, self.rank + 1)
        )
        return range(*bounds)


class DelegatingSampler(DistributedSampler):
    """Overrides `__iter__`, but pads as `DistributedSampler` does."""

    def __iter__(self):
        yield from super().__iter__()


class LastRankIterableDataset(IterableDataset):
    """Yields all rows on the last rank, and none on the other ranks."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset if dist.get_rank() == dist.get_world_size() - 1 else ())


class ReversedBatchSampler(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


LOADER_FACTORIES = {
    # A default `DataLoader`, to which Lightning adds a `DistributedSampler`.
    "default": lambda dataset: DataLoader(dataset, batch_size=4),
    "shuffled": lambda dataset: DataLoader(
        dataset, batch_size=4, sampler=DistributedSampler(dataset, seed=3)
    ),
    # The padding sample fills a whole batch.
    "batch size 1": lambda dataset: DataLoader(dataset, batch_size=1),
    # Lightning shards a custom sampler by wrapping it in a `DistributedSamplerWrapper`.
    "wrapped sampler": lambda dataset: DataLoader(
        dataset, batch_size=4, sampler=SubsetRandomSampler(range(19), torch.Generator())
    ),
    "batch sampler": lambda dataset: DataLoader(
        dataset,
        batch_sampler=BatchSampler(DistributedSampler(dataset), batch_size=4, drop_last=False),
    ),
    "batches as items": lambda dataset: DataLoader(
        list(DataLoader(dataset, batch_size=3)), batch_size=None
    ),
    "padded sampler subclass": lambda dataset: DataLoader(
        dataset, batch_size=4, sampler=DelegatingSampler(dataset)
    ),
    # A `DistributedSampler` subclass that does not pad.
    "unpadded sampler subclass": lambda dataset: DataLoader(
        dataset, batch_size=4, sampler=BlockSampler(dataset)
    ),
    "iterable": lambda dataset: DataLoader(LastRankIterableDataset(dataset), batch_size=4),
}


def validate_with_loader(rank, loader_name, row_count):
    # AUROC needs a row of each of the three classes.
    evaluator = Evaluator(build_collection(include_auroc=row_count > 2))
    # Lightning must keep the batch sampler, which already wraps a `DistributedSampler`.
    trainer = create_trainer(evaluator, use_distributed_sampler=loader_name != "batch sampler")
    trainer.validate(
        PassthroughModule(),
        LOADER_FACTORIES[loader_name](TensorDataset(*make_batch(row_count))),
        verbose=False,
    )
    return evaluator.results, trainer.callback_metrics


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize("pool_fixture", ["two_ranks", "three_ranks"])
@pytest.mark.parametrize(
    ("loader_name", "row_count"),
    [
        *((loader_name, 19) for loader_name in LOADER_FACTORIES),
        *(("default", row_count) for row_count in (1, 2, 24)),
    ],
)
def test_evaluator_counts_every_row_once(pool_fixture, loader_name, row_count, request):
    expected = compute_expected_values(*make_batch(row_count), include_auroc=row_count > 2)
    for results, logged in request.getfixturevalue(pool_fixture).run(
        validate_with_loader, loader_name, row_count
    ):
        assert_close(results, add_key_affixes(expected, "val/"))
        assert_close(logged, to_logged_values(expected, "val/"))
        assert results["val/matrix"].dtype == torch.int64


def validate_with_iterable_loader(rank):
    """Return the confusion matrices of two padded loaders and one loader without a length.

    The loader without a length makes Lightning prefetch one batch from every loader.
    """
    loaders = [
        LOADER_FACTORIES[loader_name](TensorDataset(*make_batch(19)))
        for loader_name in ("default", "iterable", "default")
    ]
    evaluator = Evaluator({"matrix": cm.ConfusionMatrix(**TASK_SETTINGS)})
    create_trainer(evaluator).validate(PassthroughModule(), loaders, verbose=False)
    return list(evaluator.results.values())


def test_padded_loaders_count_rows_once_with_unsized_loader(two_ranks):
    for matrices in two_ranks.run(validate_with_iterable_loader):
        assert_close(
            torch.stack(matrices), [compute_expected_values(*make_batch(19))["matrix"]] * 3
        )


class BatchCountingModule(PassthroughModule):
    """Logs a torchmetrics metric, so that its collectives interleave with the Evaluator's."""

    def __init__(self):
        super().__init__()
        self.batch_count = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.batch_count.update(1)
        self.log("batches", self.batch_count, on_step=False, on_epoch=True, prog_bar=True)
        return super().training_step(batch, batch_idx)


def fit_with_two_validation_loaders(rank):
    third_party_metric = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    metrics = cm.MetricCollection(
        [build_collection(), cm.MetricCollection({"third_party": third_party_metric})]
    )
    evaluator = Evaluator(metrics, stages=("train", "val"))
    trainer = create_trainer(TQDMProgressBar(), evaluator, max_epochs=2, enable_progress_bar=True)
    validation_loaders = [
        create_loader(*make_batch(13, seed=1)),
        create_loader(*make_batch(20, seed=2)),
    ]
    trainer.fit(
        BatchCountingModule(), create_loader(*make_batch(19), shuffle=True), validation_loaders
    )
    return evaluator.results


def test_training_and_several_loaders_count_rows_once_with_third_party_members(three_ranks):
    expected = {}
    for data, *affixes in [
        (make_batch(19), "train/"),
        (make_batch(13, seed=1), "val/", "/dataloader_idx_0"),
        (make_batch(20, seed=2), "val/", "/dataloader_idx_1"),
    ]:
        expected |= add_key_affixes(
            compute_expected_values(*data) | {"third_party": compute_expected_f1(*data)}, *affixes
        )
    for results in three_ranks.run(fit_with_two_validation_loaders):
        assert_close(results, expected)


def evaluate_with_empty_rank(rank):
    loader = create_loader(torch.tensor([[0.75, 0.25], [0.125, 0.875]]), torch.tensor([0, 1]))
    metric_classes = (torchmetrics.AUROC, torchmetrics.Accuracy)
    evaluator = Evaluator(
        [metric_class("multiclass", num_classes=2) for metric_class in metric_classes]
    )
    return create_trainer(evaluator).test(PassthroughModule(), loader, verbose=False)[0]


def test_third_party_members_sync_with_fewer_rows_than_ranks(three_ranks):
    expected = {"test/MulticlassAUROC": 1, "test/MulticlassAccuracy": 1}
    assert three_ranks.run(evaluate_with_empty_rank) == [expected] * 3


class TokenModule(PassthroughModule):
    """Masks padding with `real_rows` for its own metrics, and gives the Evaluator all rows."""

    def __init__(self, flatten_tokens):
        super().__init__()
        self.flatten_tokens = flatten_tokens
        self.metrics = build_collection()

    def step(self, stage, batch, batch_idx):
        logits, target = (
            tensor.flatten(0, 1) if self.flatten_tokens else tensor for tensor in batch
        )
        self.metrics.update(logits, target, sample_weight=real_rows(self, target, batch_idx))
        self.log_dict(self.metrics)
        return {"preds": logits, "target": target}


def evaluate_tokens(rank, flatten_tokens, sample_count):
    logits, target = make_batch(sample_count * TOKENS_PER_SAMPLE)
    loader = create_loader(
        logits.view(sample_count, TOKENS_PER_SAMPLE, 3),
        target.view(sample_count, TOKENS_PER_SAMPLE),
    )
    return create_trainer(Evaluator(build_collection())).validate(
        TokenModule(flatten_tokens), loader, verbose=False
    )[0]


@pytest.mark.parametrize(("flatten_tokens", "sample_count"), [(False, 19), (True, 19), (True, 2)])
def test_real_rows_mask_and_evaluator_drop_all_tokens_of_padding_samples(
    three_ranks, flatten_tokens, sample_count
):
    expected = compute_expected_values(*make_batch(sample_count * TOKENS_PER_SAMPLE))
    for logged in three_ranks.run(evaluate_tokens, flatten_tokens, sample_count):
        assert_close(logged, to_logged_values(expected) | to_logged_values(expected, "val/"))


def evaluate_three_rows(rank):
    # The padding repeats the only mispredicted row, so counting it would give an accuracy of 2 / 4.
    loader = create_loader(torch.tensor([0, 1, 1]), torch.tensor([1, 1, 1]))
    return create_trainer(Evaluator(cm.Accuracy("binary"))).test(
        PassthroughModule(), loader, verbose=False
    )[0]


def test_three_rows_on_two_ranks_count_once(two_ranks):
    assert two_ranks.run(evaluate_three_rows) == [{"test/Accuracy": 2 / 3}] * 2


class CollectiveCounter(Callback):
    def __init__(self):
        self.collective_counts = []

    def on_validation_start(self, trainer, pl_module):
        self.initial_collective_count = get_collective_count()

    def on_validation_end(self, trainer, pl_module):
        self.collective_counts.append(get_collective_count() - self.initial_collective_count)


def count_collectives(rank, logging_api):
    """Return the number of collectives in validation epochs 2 and 3, and the logged values."""
    metrics, counter = build_collection(include_auroc=False), CollectiveCounter()
    model, callbacks = (
        (MetricLoggingModule(metrics), [])
        if logging_api == "log_dict"
        else (PassthroughModule(), [Evaluator(metrics)])
    )
    trainer = create_trainer(counter, *callbacks, max_epochs=3, num_sanity_val_steps=0)
    trainer.fit(model, create_loader(*make_batch(8)), create_loader(*make_batch(19)))
    # Omit the first epoch, whose sync also compares the ranks' settings.
    return counter.collective_counts[1:], trainer.callback_metrics


@pytest.mark.parametrize(("logging_api", "prefix"), [("log_dict", ""), ("Evaluator", "val/")])
def test_later_epoch_takes_one_collective(two_ranks, logging_api, prefix):
    for collective_counts, logged in two_ranks.run(count_collectives, logging_api):
        assert collective_counts == [1, 1]
        assert_close(
            logged,
            to_logged_values(compute_expected_values(*make_batch(19), include_auroc=False), prefix),
        )


def validate_nan_logits(rank):
    logits, target = make_batch(8)
    logits[1] = torch.nan
    with pytest.raises(ValueError, match="NaN") as raised:
        create_trainer(Evaluator(build_collection())).validate(
            PassthroughModule(), create_loader(logits, target)
        )
    return str(raised.value)


def test_invalid_value_raises_on_every_rank(two_ranks):
    rank_0_message, rank_1_message = two_ranks.run(validate_nan_logits)
    assert rank_0_message == rank_1_message
    assert "in 1 row" in rank_0_message


def compute_with_fabric(rank):
    fabric = Fabric(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        precision="bf16-true",
        plugins=RankPoolEnvironment(),
    )
    fabric.launch()
    model = torch.nn.Linear(1, 1)
    model.metrics = build_collection(include_auroc=False)
    model = fabric.setup(model)
    # bfloat16 would round counts above 256. The sampler shards the rows without padding.
    loader = create_loader(*make_batch(1001), batch_size=100, sampler=range(rank, 1001, 2))
    for logits, target in fabric.setup_dataloaders(loader, use_distributed_sampler=False):
        model.metrics.update(logits, target)
    return model.metrics.compute()


def test_fabric_precision_does_not_round_state(two_ranks):
    for values in two_ranks.run(compute_with_fabric):
        assert_close(values, compute_expected_values(*make_batch(1001), include_auroc=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "strategy"),
    [
        ("cpu", "ddp_spawn"),
        pytest.param("cuda", "ddp_spawn", marks=pytest.mark.gpu, id="nccl"),
        pytest.param("cuda", "fsdp", marks=pytest.mark.gpu),
    ],
)
def test_spawning_strategies_count_every_row_once(accelerator, strategy):
    device_count = 2 if accelerator == "cpu" else min(2, torch.cuda.device_count())
    with start_rendezvous() as environment_variables:
        run_python(
            "-m",
            "tests.lightning.fit_script",
            accelerator,
            strategy,
            str(device_count),
            **environment_variables,
        )
    expected = compute_expected_values(*make_batch(19))
    assert_close(
        torch.load("logged.pt"), to_logged_values(expected) | to_logged_values(expected, "val/")
    )

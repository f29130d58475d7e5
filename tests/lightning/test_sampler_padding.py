"""Every row counts once under `self.log` and in plain loops, with no masking by the user.

The sampler's *padding* is the samples that `DistributedSampler` repeats to give all ranks equally
many. An *idle* rank is one whose loader yields no batches. `real_rows` returns the mask of a step's
rows that are not padding. Most tests use 19 samples, which no tested number of ranks divides.
"""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning_fabric import Fabric
from pytorch_lightning.utilities import CombinedLoader
from sklearn import metrics as sk
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import torch_clfmetrics as cm
from tests.distributed.test_sampler_padding import collate_sorted
from tests.lightning.harness import (
    PassthroughModule,
    RankPoolEnvironment,
    create_loader,
    create_trainer,
)
from tests.lightning.test_ranks import LOADER_FACTORIES, ReversedBatchSampler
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

IGNORE_INDEX = -100
POOL_FIXTURES = ["two_ranks", "three_ranks", pytest.param("four_ranks", marks=pytest.mark.slow)]


class BucketingBatchSampler(BatchSampler):
    """Reorders the indices into batches of unequal size, as bucketing by sequence length does."""

    def __iter__(self):
        # `index * 7 % 19` is a fixed permutation, which stands for the sequence lengths.
        sorted_indices = sorted(self.sampler, key=lambda index: index * 7 % 19)
        return iter([sorted_indices[:1], sorted_indices[1:4], sorted_indices[4:]])

    def __len__(self):
        return 3


class ShufflingBatchSampler(BatchSampler):
    def __iter__(self):
        batches = list(super().__iter__())
        return (batches[index] for index in torch.randperm(len(batches)))


def create_loader_factory(sampler_class):
    return lambda dataset: DataLoader(
        dataset,
        batch_sampler=sampler_class(DistributedSampler(dataset), batch_size=4, drop_last=False),
    )


NON_IDLE_LOADER_FACTORIES = LOADER_FACTORIES | {
    "reversed": create_loader_factory(ReversedBatchSampler),
    "bucketed": create_loader_factory(BucketingBatchSampler),
    "combined": lambda dataset: CombinedLoader(
        {"a": DataLoader(dataset, batch_size=4), "b": DataLoader(dataset, batch_size=4)}
    ),
    "combined with a longer loader": lambda dataset: CombinedLoader(
        {
            "a": DataLoader(dataset, batch_size=4),
            "b": create_loader(*make_batch(47, seed=5), batch_size=5),
        },
        "min_size",
    ),
}
# This loader leaves ranks idle, so logging in a step raises. The `test_idle_rank_*` tests use it.
del NON_IDLE_LOADER_FACTORIES["iterable"]


class CollectionLoggingModule(PassthroughModule):
    """Passes each batch to the method `method_name` of a collection, and logs the collection.

    `prepare_batch(model, batch, batch_idx)`, if given, returns the method's arguments. `options`
    are passed to `build_collection`.
    """

    def __init__(self, prepare_batch=None, method_name="update", **options):
        super().__init__()
        self.metrics = build_collection(**options)
        self.prepare_batch, self.method_name = prepare_batch, method_name

    def step(self, stage, batch, batch_idx):
        # A `CombinedLoader` yields a dict with one batch per loader.
        batch = batch["a"] if isinstance(batch, dict) else batch
        arguments = (
            batch if self.prepare_batch is None else self.prepare_batch(self, batch, batch_idx)
        )
        getattr(self.metrics, self.method_name)(*arguments)
        self.log_dict(self.metrics, on_step=False, on_epoch=True, batch_size=1)
        return {"preds": batch[0], "target": batch[1]}


def validate_with_loader(rank, loader_name):
    evaluator, model = Evaluator(build_collection()), CollectionLoggingModule()
    # One case disables Lightning's sampler injection, to test a batch sampler that is not rebuilt.
    trainer = create_trainer(evaluator, use_distributed_sampler=loader_name != "batch sampler")
    return trainer.validate(
        model, NON_IDLE_LOADER_FACTORIES[loader_name](TensorDataset(*make_batch(19))), verbose=False
    )[0]


@pytest.mark.parametrize("pool_fixture", POOL_FIXTURES)
@pytest.mark.parametrize("loader_name", NON_IDLE_LOADER_FACTORIES)
@pytest.mark.quick_sample(2)
def test_every_loader_counts_each_row_once(pool_fixture, loader_name, request):
    expected = compute_expected_values(*make_batch(19))
    for logged in request.getfixturevalue(pool_fixture).run(validate_with_loader, loader_name):
        assert_close(logged, to_logged_values(expected) | to_logged_values(expected, "val/"))


class SingleMetricModule(PassthroughModule):
    def __init__(self):
        super().__init__()
        self.accuracy, self.batch_values = cm.Accuracy("binary"), []

    def step(self, stage, batch, batch_idx):
        self.batch_values.append(self.accuracy(*batch).item())
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)


def evaluate_three_rows(rank, stage):
    loader = create_loader(torch.tensor([0, 1, 1]), torch.tensor([1, 1, 1]), batch_size=1)
    model = SingleMetricModule()
    trainer = create_trainer(limit_val_batches=0)
    if stage == "fit":
        trainer.fit(model, loader)
    else:
        trainer.test(model, loader, verbose=False)
    return trainer.callback_metrics["accuracy"].item(), model.batch_values


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_padding_step_has_batch_value_but_is_not_counted(two_ranks, stage):
    for accuracy, batch_values in two_ranks.run(evaluate_three_rows, stage):
        assert accuracy == pytest.approx(2 / 3)
        # One rank's second batch is only padding, but `forward` returns its accuracy, not NaN.
        assert len(batch_values) == 2
        assert set(batch_values) <= {0, 1}


def make_tokens(sample_count):
    """Return the logits and targets of 6-token sequences, whose last 0 to 4 tokens are ignored."""
    logits, target = make_batch(sample_count * 6)
    is_ignored = torch.arange(6) >= 2 + torch.arange(sample_count)[:, None] % 5
    return logits.view(sample_count, 6, 3), target.view(sample_count, 6).masked_fill(
        is_ignored, IGNORE_INDEX
    )


def flatten_rows(model, batch, batch_idx):
    return [tensor.flatten(0, 1) for tensor in batch]


def mask_sampler_padding(model, batch, batch_idx):
    logits, target = flatten_rows(model, batch, batch_idx)
    return logits, target, real_rows(model, target, batch_idx)


def filter_sampler_padding(model, batch, batch_idx):
    return flatten_rows(
        model, [tensor[real_rows(model, batch[1], batch_idx)] for tensor in batch], 0
    )


def gather_real_rows(model, batch, batch_idx):
    mask = real_rows(model, batch[1], batch_idx)
    logits, target, mask = (
        model.all_gather(tensor).flatten(0, 1) for tensor in (*batch, mask.byte())
    )
    return logits[mask.bool()], target[mask.bool()]


BATCH_PREPARATIONS = {
    "unmodified": lambda model, batch, _: batch,
    "flattened": flatten_rows,
    "flattened and converted": lambda model, batch, _: [
        # `+ 0` creates a new tensor instead of a view.
        tensor.double().flatten(0, 1) + 0
        for tensor in batch
    ],
    "without ignored tokens": lambda model, batch, _: [
        tensor[batch[1] != IGNORE_INDEX] for tensor in batch
    ],
    "as lists": lambda model, batch, _: [tensor.tolist() for tensor in batch],
    "masked manually": mask_sampler_padding,
    "filtered manually": filter_sampler_padding,
    "gathered manually": gather_real_rows,
}


def validate_tokens(rank, preparation_name, sample_count, method_name):
    model = CollectionLoggingModule(
        BATCH_PREPARATIONS[preparation_name], method_name, ignore_index=IGNORE_INDEX, class_dim=-1
    )
    return create_trainer().validate(
        model, create_loader(*make_tokens(sample_count)), verbose=False
    )[0]


@pytest.mark.parametrize("preparation_name", BATCH_PREPARATIONS)
@pytest.mark.parametrize(
    ("sample_count", "method_name"), [(19, "update"), (17, "forward"), (21, "update")]
)
@pytest.mark.quick_sample(2)
def test_common_batch_preparations_count_each_row_once(
    two_ranks, preparation_name, sample_count, method_name
):
    logits, target = make_tokens(sample_count)
    expected = to_logged_values(
        compute_expected_values(logits[target != IGNORE_INDEX], target[target != IGNORE_INDEX])
    )
    for logged in two_ranks.run(validate_tokens, preparation_name, sample_count, method_name):
        assert_close(logged, expected)


def shift_targets(model, batch, batch_idx):
    """Pair each token's logits with the next token's target, as a causal language model does."""
    return batch[0][:, :-1].flatten(0, 1), batch[1][:, 1:].flatten()


def validate_shifted_targets(rank):
    model = CollectionLoggingModule(shift_targets, ignore_index=IGNORE_INDEX)
    return create_trainer().validate(model, create_loader(*make_tokens(19)), verbose=False)[0]


def test_shifted_targets_count_once(three_ranks):
    logits, target = shift_targets(None, make_tokens(19), 0)
    expected = to_logged_values(
        compute_expected_values(logits[target != IGNORE_INDEX], target[target != IGNORE_INDEX])
    )
    for logged in three_ranks.run(validate_shifted_targets):
        assert_close(logged, expected)


def duplicate_rows(model, batch, batch_idx):
    return [torch.cat([tensor, tensor]) for tensor in batch]


class TransformingModule(PassthroughModule):
    """Returns `transform`'s output for each batch, and logs metrics if `logs_metrics`."""

    def __init__(self, transform, logs_metrics):
        super().__init__()
        self.transform, self.metrics = transform, build_collection() if logs_metrics else None

    def step(self, stage, batch, batch_idx):
        logits, target = self.transform(self, batch, batch_idx)
        if self.metrics is not None and stage == "val":
            self.metrics.update(logits, target)
            self.log_dict(self.metrics, batch_size=1)
        return {"preds": logits, "target": target}


TRANSFORMS = {
    "identity": lambda model, batch, _: batch,
    "duplicate rows": duplicate_rows,
    "gather": lambda model, batch, _: list(map(model.all_gather, batch)),
    "gather and flatten": lambda model, batch, _: [
        model.all_gather(tensor).flatten(0, 1) for tensor in batch
    ],
}


def fit_until_error(rank, transform_name, loader_name, consumer):
    """Return the error message, and the number of training steps before the error.

    `consumer` names what receives the rows: "log_dict" for the module's own metrics, "Evaluator"
    for an Evaluator of this package's metric, or "third_party" for an Evaluator of a torchmetrics
    metric.
    """
    third_party_metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    metrics = {
        "Evaluator": cm.Accuracy(**TASK_SETTINGS, class_dim=-1),
        "third_party": third_party_metric,
    }
    callbacks = [Evaluator(metrics[consumer])] if consumer in metrics else []
    model = TransformingModule(TRANSFORMS[transform_name], logs_metrics=not callbacks)
    trainer = create_trainer(*callbacks)
    # Each rank has 25 validation batches, of which the sanity check reads only the first two.
    dataset = TensorDataset(*make_batch(199))
    loaders = {
        "default": DataLoader(dataset, batch_size=4),
        "sorted": DataLoader(dataset, batch_size=4, collate_fn=collate_sorted),
        "random order": create_loader_factory(ShufflingBatchSampler)(dataset),
    }
    with pytest.raises(ValueError, match="drop_sampler_padding") as raised:
        trainer.fit(model, create_loader(*make_batch(8)), loaders[loader_name])
    return str(raised.value), trainer.global_step


@pytest.mark.parametrize(
    ("transform_name", "loader_name", "consumer", "expected_step_count"),
    [
        ("duplicate rows", "default", "log_dict", 0),
        ("duplicate rows", "default", "third_party", 0),
        ("identity", "sorted", "Evaluator", 0),
        ("identity", "random order", "log_dict", 0),
        ("gather", "default", "Evaluator", 0),
        # Only the last validation step shows that the gathered rows include the padding. The sanity
        # check stops before it, so the error follows the training epoch.
        ("gather and flatten", "default", "Evaluator", 1),
    ],
)
def test_unidentified_padding_raises_early_on_every_rank(
    two_ranks, transform_name, loader_name, consumer, expected_step_count
):
    """In each case, the metric's rows cannot be matched with the batch's samples."""
    rank_0_result, rank_1_result = two_ranks.run(
        fit_until_error, transform_name, loader_name, consumer
    )
    assert rank_0_result == rank_1_result
    _, step_count = rank_0_result
    assert step_count == expected_step_count


def fit_without_padding(rank, batch_size):
    loader = create_loader(*make_batch(19), batch_size=batch_size, collate_fn=collate_sorted)
    loader = cm.drop_sampler_padding(loader)
    evaluator = Evaluator(build_collection(), stages=("train", "val"))
    trainer = create_trainer(evaluator, max_epochs=2)
    trainer.fit(TransformingModule(duplicate_rows, logs_metrics=True), loader, loader)
    return trainer.callback_metrics


@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_drop_sampler_padding_removes_padding_for_any_batch_size(two_ranks, batch_size):
    values = compute_expected_values(*duplicate_rows(None, make_batch(19), 0))
    expected = {}
    for prefix in ("", "train/", "val/"):
        expected |= to_logged_values(values, prefix)
    for logged in two_ranks.run(fit_without_padding, batch_size):
        assert_close(logged, expected)


class HoldoutModule(PassthroughModule):
    """Adds each batch to `batch_matrix`, and rows from outside the loader to `holdout_matrix`."""

    def __init__(self):
        super().__init__()
        self.holdout_matrix, self.batch_matrix = (
            cm.ConfusionMatrix(**TASK_SETTINGS) for _ in range(2)
        )

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batch_matrix.update(outputs["preds"], outputs["target"])
        if self.trainer.is_last_batch:
            self.holdout_matrix.update(*make_batch(40, seed=1 + self.global_rank))


def fit_with_holdout(rank):
    model = HoldoutModule()
    create_trainer(limit_val_batches=0).fit(model, create_loader(*make_batch(31), batch_size=8))
    return int(model.holdout_matrix.compute().sum()), int(model.batch_matrix.compute().sum())


def test_training_hook_counts_all_holdout_rows(two_ranks):
    # Each of the two ranks adds 40 holdout rows. The training set has 31 rows.
    assert two_ranks.run(fit_with_holdout) == [(80, 31)] * 2


class ValidationHoldoutModule(HoldoutModule):
    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.batch_matrix.update(outputs["preds"], outputs["target"])
        if batch_idx == self.trainer.num_val_batches[0] - 1:
            self.holdout_matrix.update(*make_batch(40, seed=1 + self.global_rank))


def validate_with_holdout(rank, batch_size, drops_padding):
    model, loader = ValidationHoldoutModule(), create_loader(*make_batch(19), batch_size=batch_size)
    loader = cm.drop_sampler_padding(loader) if drops_padding else loader
    create_trainer().validate(model, loader, verbose=False)
    return int(model.holdout_matrix.compute().sum()), int(model.batch_matrix.compute().sum())


# With a batch size of 1, `drop_sampler_padding` gives rank 1 a last batch of only padding.
@pytest.mark.parametrize(("batch_size", "drops_padding"), [(4, False), (1, True)])
def test_validation_hook_counts_all_holdout_rows(two_ranks, batch_size, drops_padding):
    assert two_ranks.run(validate_with_holdout, batch_size, drops_padding) == [(80, 19)] * 2


def validate_with_idle_ranks(rank):
    trainer = create_trainer()
    with pytest.raises(TorchMetricsUserError, match=r"Rank 0 has not logged .*f1") as raised:
        trainer.validate(
            CollectionLoggingModule(),
            LOADER_FACTORIES["iterable"](TensorDataset(*make_batch(19))),
            verbose=False,
        )
    return str(raised.value), trainer.callbacks


def test_idle_rank_raises_on_every_rank(three_ranks):
    rank_0_result, *other_rank_results = three_ranks.run(validate_with_idle_ranks)
    assert other_rank_results == [rank_0_result] * 2
    # The temporary callback that the package adds to detect idle ranks must have been removed.
    _, remaining_callbacks = rank_0_result
    assert remaining_callbacks == []


class EpochEndLoggingModule(CollectionLoggingModule):
    def step(self, stage, batch, batch_idx):
        self.metrics.update(*batch)

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics)


def log_at_epoch_end(rank):
    loader = LOADER_FACTORIES["iterable"](TensorDataset(*make_batch(19)))
    return create_trainer().validate(EpochEndLoggingModule(), loader, verbose=False)[0]


def test_idle_rank_syncs_when_logging_at_epoch_end(three_ranks):
    for logged in three_ranks.run(log_at_epoch_end):
        assert_close(logged, to_logged_values(compute_expected_values(*make_batch(19))))


def run_plain_loop(rank, launcher):
    """Update metrics in a loop without a `Trainer`.

    Returns:
        The values of the collection, the accuracy difference of the McNemar test, the F1 score of
        a batch that is added after the loop, and the size of this rank's last batch.
    """
    dataset = TensorDataset(*make_batch(19))
    loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
    if launcher == "fabric":
        world_size = dist.get_world_size()
        fabric = Fabric(
            accelerator="cpu", strategy="ddp", devices=world_size, plugins=RankPoolEnvironment()
        )
        fabric.launch()
        loader = fabric.setup_dataloaders(DataLoader(dataset, batch_size=4))
    metrics, mcnemar_test, post_loop_f1 = (
        build_collection(),
        cm.McNemarTest(**TASK_SETTINGS),
        cm.F1Score(**TASK_SETTINGS),
    )
    for logits, target in cm.each_row_once(loader):
        metrics.update(logits, target)
        mcnemar_test.update(logits, -logits, target)
    # After the loop, a batch of the same size as the last one must not be treated as padded.
    post_loop_f1.update(*make_batch(len(target), seed=rank))
    return metrics.compute(), mcnemar_test.compute().difference, post_loop_f1.compute(), len(target)


@pytest.mark.parametrize("pool_fixture", POOL_FIXTURES)
@pytest.mark.parametrize("launcher", ["torch.distributed", "fabric"])
def test_each_row_once_excludes_padding_in_plain_loop(pool_fixture, launcher, request):
    logits, target = make_batch(19)
    results = request.getfixturevalue(pool_fixture).run(run_plain_loop, launcher)
    post_loop_batches = [
        make_batch(last_batch_size, seed=rank) for rank, (*_, last_batch_size) in enumerate(results)
    ]
    accuracy_a, accuracy_b = (
        sk.accuracy_score(target, model_logits.argmax(1)) for model_logits in (logits, -logits)
    )
    for values, difference, post_loop_f1, _ in results:
        assert_close(values, compute_expected_values(logits, target))
        assert_close(difference, accuracy_a - accuracy_b)
        assert_close(
            post_loop_f1, compute_expected_f1(*map(torch.cat, zip(*post_loop_batches, strict=True)))
        )

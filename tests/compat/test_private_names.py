"""Other packages' private APIs that `compat` relies on. A failure names a changed API."""

import inspect

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch._compile import _disable_dynamo

from tests.lightning.harness import QUIET_TRAINER_OPTIONS, PassthroughSteps, create_loader
from tests.support.samples import make_batch

parametrize_packages = pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch])


@pytest.mark.parametrize(
    "name",
    [
        *("_apply", "_wrap_update", "_wrap_compute", "_filter_kwargs", "_modules"),
        *("_computed", "_forward_cache", "_update_count", "_is_synced", "_defaults", "_device"),
    ],
)
def test_torchmetrics_metric_has_private_attribute(name):
    assert hasattr(torchmetrics.SumMetric(), name)


def test_torchmetrics_wraps_update_and_compute_through_two_methods():
    """Overriding `_wrap_update` and `_wrap_compute` disables the update count and the cache."""

    class UnwrappedMetric(torchmetrics.SumMetric):
        def _wrap_update(self, update):
            return update

        _wrap_compute = _wrap_update

    metric = UnwrappedMetric()
    metric.update(1)
    metric.compute()
    assert (metric.update_count, metric._computed) == (0, None)
    metric._update_count = 3
    assert metric.update_count == 3


def test_torchmetrics_collection_has_groups_and_marks_nested_members():
    inner = torchmetrics.MetricCollection(torchmetrics.SumMetric(), prefix="a")
    outer = torchmetrics.MetricCollection([inner])
    assert outer.compute_groups is outer._groups
    assert vars(outer["aSumMetric"])["_from_collection"]
    assert outer["aSumMetric"].prefix == "a"


def test_torchmetrics_exposes_jit_distributed_available():
    assert torchmetrics.metric.jit_distributed_available() is False


def test_disable_dynamo_runs_function_eagerly():
    is_compiling_without_dynamo = _disable_dynamo(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda: is_compiling_without_dynamo(), backend="eager")() is False


def fit_with_callback(package, callback, on_step=None):
    """Fit for one epoch of two batches, with validation loaders of one and of two batches.

    If `on_step` is given, every training and validation step calls `on_step(model, stage)`.
    """

    class Model(PassthroughSteps, package.LightningModule):
        def step(self, stage, batch, batch_idx):
            return on_step and on_step(self, stage)

    trainer = package.Trainer(
        callbacks=[callback], max_epochs=1, num_sanity_val_steps=0, **QUIET_TRAINER_OPTIONS
    )
    loaders = [create_loader(*make_batch(4)), create_loader(*make_batch(8))]
    trainer.fit(Model(), loaders[1], loaders)


@parametrize_packages
def test_lightning_loop_exposes_dataloader_index_and_batch_count(package):
    observed = []

    class Probe(package.Callback):
        def on_train_batch_end(self, trainer, *_):
            combined_loader = trainer._active_loop._combined_loader
            loader_index = trainer._results.dataloader_idx
            observed.append(
                (len(combined_loader.flattened), loader_index, combined_loader._iterator._idx)
            )

        on_validation_batch_end = on_train_batch_end

        def on_validation_epoch_end(self, trainer, pl_module):
            loop = trainer._active_loop
            observed.append(
                (loop.num_dataloaders, loop._is_sequential, loop._logged_outputs.copy())
            )

    fit_with_callback(package, Probe())
    assert observed == [
        # Training batches: (loader count, `dataloader_idx`, batches fetched so far).
        (1, None, 1),
        (1, None, 2),
        # Validation batches, with the same fields.
        (2, 0, 1),
        (2, 1, 1),
        (2, 1, 2),
        # The end of validation: (loader count, `_is_sequential`, `_logged_outputs`).
        (2, True, [{}, {}]),
    ]
    assert Probe()._generate_state_key(a=1).endswith("Probe{'a': 1}")


@parametrize_packages
def test_lightning_reads_forward_cache_from_frame_with_dataloader_index(package):
    observed = set()

    class Probe(torchmetrics.SumMetric):
        def __getattribute__(self, name):
            caller = inspect.currentframe().f_back
            if name == "_forward_cache" and caller.f_code.co_name == "update":
                # `meta` describes the `log` call, and `meta.fx` names the hook that made it.
                meta = caller.f_locals["self"].meta
                observed.add(
                    (meta.fx.partition(".")[0], meta.name, meta.dataloader_idx, meta.on_epoch)
                )
            return super().__getattribute__(name)

    def update_and_log_probe(model, stage):
        model.probe = probe
        model.probe(1)
        model.log("probe", model.probe)

    probe = Probe()
    fit_with_callback(package, package.Callback(), update_and_log_probe)
    expected_validation_reads = {("validation_step", "probe", index, True) for index in (0, 1)}
    assert observed == {("training_step", "probe", None, False), *expected_validation_reads}


@parametrize_packages
def test_log_dict_calls_collection_items_without_copying_state(package):
    calls = []

    class Probe(torchmetrics.MetricCollection):
        def items(self, **arguments):
            calls.append(arguments)
            return []

    package.LightningModule().log_dict(Probe([]))
    assert calls == [{"keep_base": False, "copy_state": False}]

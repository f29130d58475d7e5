"""A model whose input is its output, so that a test knows every prediction, and its trainer."""

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

QUIET_TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class PassthroughSteps:
    """The steps of a module, as a mixin for `lightning`'s or `pytorch_lightning`'s base class.

    Every stage calls `step`, which returns the batch as the outputs that the Evaluator reads.
    A batch is `(preds, target)` or `(preds, target, sample_weight)`. Subclasses override `step`,
    whose `stage` is "train", "val" or "test".
    """

    def __init__(self):
        super().__init__()
        # Training needs a parameter to optimize. It does not affect the predictions.
        self.weight = torch.nn.Parameter(torch.ones(1))

    def step(self, stage, batch, batch_idx):
        return dict(zip(("preds", "target", "sample_weight"), batch, strict=False))

    def training_step(self, batch, batch_idx):
        return {"loss": self.weight.sum(), **(self.step("train", batch, batch_idx) or {})}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step("val", batch, batch_idx)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step("test", batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class PassthroughModule(PassthroughSteps, pl.LightningModule):
    pass


class MetricLoggingModule(PassthroughModule):
    """Also updates `metrics` in each validation step, and logs them with `log_dict`."""

    def __init__(self, metrics):
        super().__init__()
        self.metrics = metrics

    def step(self, stage, batch, batch_idx):
        if stage == "val":
            self.metrics.update(*batch)
            self.log_dict(self.metrics)
        return super().step(stage, batch, batch_idx)


class RankPoolEnvironment(LightningEnvironment):
    """Makes Lightning use the process group of a running `benchmarks.processes.RankPool`."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def create_loader(*tensors, batch_size=4, loader_class=DataLoader, **options):
    return loader_class(TensorDataset(*tensors), batch_size=batch_size, **options)


def create_trainer(*callbacks, **options):
    """Create a trainer for one process or, inside a `RankPool`, for DDP over its ranks."""
    default_options = QUIET_TRAINER_OPTIONS | {"callbacks": list(callbacks), "max_epochs": 1}
    if dist.is_initialized():
        strategy = DDPStrategy(cluster_environment=RankPoolEnvironment())
        default_options |= {"strategy": strategy, "devices": dist.get_world_size()}
    return pl.Trainer(**default_options | options)

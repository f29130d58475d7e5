"""Script that fits with `log_dict` and the Evaluator, and saves the logged values to logged.pt.

Usage: python -m tests.lightning.fit_script ACCELERATOR STRATEGY DEVICE_COUNT

The arguments are passed to Lightning's `Trainer`. The 19 validation rows do not divide evenly
between two devices, so the distributed sampler repeats one.
"""

import sys

import torch

from tests.lightning.harness import MetricLoggingModule, create_loader, create_trainer
from tests.support.samples import build_collection, make_batch
from torch_clfmetrics.lightning import Evaluator

if __name__ == "__main__":
    accelerator, strategy, device_count = sys.argv[1:]
    trainer = create_trainer(
        Evaluator(build_collection()),
        accelerator=accelerator,
        strategy=strategy,
        devices=device_count,
    )
    trainer.fit(
        MetricLoggingModule(build_collection()),
        create_loader(*make_batch(8)),
        create_loader(*make_batch(19)),
    )
    if trainer.is_global_zero:
        torch.save(trainer.callback_metrics, "logged.pt")

"""Evaluation in a Lightning `Trainer`, from `pytorch_lightning` or `lightning.pytorch`."""

from torch_clfmetrics.lightning.evaluator import Evaluator
from torch_clfmetrics.lightning.padding import real_rows

__all__ = ["Evaluator", "real_rows"]

"""Reshape the arguments of `update` to (samples, positions, width), and detect common errors."""

from torch_clfmetrics.batch.inputs import BatchInputs
from torch_clfmetrics.batch.layout import Batch, BatchLayout, BatchTensors, Operand
from torch_clfmetrics.batch.shapes import arrange_batch, normalize_preds
from torch_clfmetrics.batch.tensors import convert_argument

__all__ = [
    "Batch",
    "BatchInputs",
    "BatchLayout",
    "BatchTensors",
    "Operand",
    "arrange_batch",
    "convert_argument",
    "normalize_preds",
]

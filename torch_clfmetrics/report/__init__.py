"""`ClassificationReport`: the standard metrics with confidence intervals and baselines."""

from torch_clfmetrics.report.collection import ClassificationReport

__all__ = ["ClassificationReport"]

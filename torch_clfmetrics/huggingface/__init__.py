"""Evaluation in Hugging Face's `Trainer`. It requires the package extra `huggingface`."""

from torch_clfmetrics.huggingface.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]

"""Build a Hugging Face Trainer in a single process, or on a rank of a process group."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist


def patch_launcher_environment(rank):
    """Return a context manager that sets the environment variables of `torchrun` for `rank`.

    Without a process group it sets no variable. In both cases it restores `os.environ` on exit.
    """
    if not dist.is_initialized():
        return mock.patch.dict(os.environ)
    world_size = str(dist.get_world_size())
    variables = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], world_size)
    return mock.patch.dict(
        os.environ, variables | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    )


class IdentityModel(torch.nn.Module):
    """A model whose logits are its inputs."""

    def __init__(self):
        super().__init__()
        # A factor of 1, which is the model's only trainable parameter.
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, labels):
        logits = inputs * self.scale
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@contextmanager
def build_trainer(model, output_directory, rank=0, training_options=None, seq2seq=False, **options):
    """Yield a CPU Trainer that reports to no logger.

    Args:
        model: The model to evaluate.
        output_directory: The Trainer's output directory.
        rank: This process's rank, if a process group exists.
        training_options: Keyword arguments of `TrainingArguments`, which override the defaults
            below.
        seq2seq: Whether to build a `Seq2SeqTrainer`.
        options: Further keyword arguments of the Trainer.
    """
    import transformers  # Imported lazily, because it takes seconds.
    from accelerate.state import AcceleratorState

    class_prefix = "Seq2Seq" if seq2seq else ""
    defaults = {"per_device_eval_batch_size": 4, "report_to": [], "disable_tqdm": True}
    defaults |= {"use_cpu": True, "ddp_backend": "gloo" if dist.is_initialized() else None}
    # Accelerate's state is a process-wide singleton, so clear what an earlier Trainer set.
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch_launcher_environment(rank):
        training_arguments = getattr(transformers, f"{class_prefix}TrainingArguments")(
            str(output_directory), **defaults | (training_options or {})
        )
        assert training_arguments.world_size == (
            dist.get_world_size() if dist.is_initialized() else 1
        )
        yield getattr(transformers, f"{class_prefix}Trainer")(model, training_arguments, **options)

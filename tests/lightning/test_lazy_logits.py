"""`LazyLogits` in a step's output give the same values as the step's materialized logits.

`LazyLogits` represents `hidden @ weight.T + bias`. The *materialized* logits are that tensor.
"""

import pytest
import pytorch_lightning as pl
import torch

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import use_kernel
from tests.lightning.harness import create_loader, create_trainer
from tests.support.tokens import TASK_SETTINGS, TokenBatch
from torch_clfmetrics.lightning import Evaluator

DATA = TokenBatch(seed=0)
CLASS_COUNT, HIDDEN_SIZE = DATA.weight.shape


class LinearHeadModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(HIDDEN_SIZE, CLASS_COUNT, dtype=torch.float64)
        self.head.load_state_dict({"weight": DATA.weight, "bias": DATA.bias})

    def training_step(self, batch, batch_idx):
        (hidden, target), head = batch, self.head
        loss = torch.nn.functional.cross_entropy(head(hidden).mT, target)
        # `[:, :]` keeps all rows, and gives the Evaluator a `LazyLogits` that has been indexed.
        lazy_logits = cm.LazyLogits(hidden, head.weight, head.bias)[:, :]
        return {
            "loss": loss,
            "preds": lazy_logits,
            "target": target,
            "materialized": head(hidden).detach(),
        }

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit_head(rank=0):
    """Return the Evaluator's results for the lazy logits, and for the materialized logits.

    `rank` is unused: `two_ranks.run` passes it to the function that it runs.
    """
    metrics = {
        "loss": cm.CrossEntropy(**TASK_SETTINGS),
        "exact": cm.ExactMatch(**TASK_SETTINGS, top_k=2),
    }
    lazy_evaluator = Evaluator(metrics, stages=("train", "val"))
    materialized_evaluator = Evaluator(
        {f"materialized_{name}": metric for name, metric in metrics.items()},
        stages=("train", "val"),
        extract=lambda outputs, _: outputs | {"preds": outputs["materialized"]},
    )
    # Sequence 3 is omitted, because all of its tokens are ignored. With an odd number of sequences,
    # the sampler repeats one as padding on two ranks.
    sequence_indices = [0, 1, 2, 4, 0]
    loader = create_loader(
        DATA.hidden[sequence_indices], DATA.target[sequence_indices], batch_size=2
    )
    with use_kernel("reference"):
        create_trainer(lazy_evaluator, materialized_evaluator).fit(
            LinearHeadModule(), loader, loader
        )
    return lazy_evaluator.results, {
        key.replace("materialized_", ""): value
        for key, value in materialized_evaluator.results.items()
    }


def test_training_uses_weights_before_optimizer_step():
    lazy_results, materialized_results = fit_head()
    assert len(lazy_results) == 4  # Two metrics in two stages.
    assert_values_close(lazy_results, materialized_results)


@pytest.mark.slow
def test_sampler_padding_is_excluded(two_ranks):
    for lazy_results, materialized_results in two_ranks.run(fit_head):
        assert_values_close(lazy_results, materialized_results)

"""`forward` on a GPU: few launches, no synchronization, and NaN for invalid batches."""

import math

import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)

FIRST_BATCH, SECOND_BATCH = make_batch(20, seed=1), make_batch(20, seed=2)


def move_to_gpu(*tensors):
    return [tensor.cuda() for tensor in tensors]


@pytest.mark.parametrize("input_type", ["flat", "weights", "tokens"])
def test_collection_forward_uses_at_most_four_launches_without_synchronization(
    emulated, input_type
):
    def make_arguments(logits, target):
        if input_type == "tokens":
            return move_to_gpu(logits.view(4, 5, 3), target.view(4, 5))
        if input_type == "weights":
            return move_to_gpu(logits, target, torch.ones(20, dtype=torch.bool))
        return move_to_gpu(logits, target)

    metrics = build_collection(include_auroc=False).to("cuda:0")
    # The first call also compiles and checks the kernels, so only the second call is measured.
    first_values = metrics(*make_arguments(*FIRST_BATCH))
    second_arguments = make_arguments(*SECOND_BATCH)
    emulated.log.clear()
    second_values = metrics(*second_arguments)
    assert len(emulated.log.launches) <= 4
    assert not emulated.log.synchronizations
    assert_close(first_values, compute_expected_values(*FIRST_BATCH, include_auroc=False))
    assert_close(second_values, compute_expected_values(*SECOND_BATCH, include_auroc=False))
    combined_batch = map(torch.cat, zip(FIRST_BATCH, SECOND_BATCH, strict=True))
    assert_close(metrics.compute(), compute_expected_values(*combined_batch, include_auroc=False))


@pytest.mark.usefixtures("cuda")
def test_invalid_input_gives_nan_in_traced_and_untraced_results_unless_skipped():
    """An integer result, which cannot hold NaN, is filled with -1 instead.

    A traced formula is compiled into a kernel. The formula of `BaselineAccuracy` sorts, so it
    cannot be traced.
    """
    metrics = build_collection(include_auroc=False)
    metrics["baseline"] = cm.BaselineAccuracy(**TASK_SETTINGS)
    metrics["skipping_f1"] = cm.F1Score(**TASK_SETTINGS, on_invalid="skip")
    logits, target = FIRST_BATCH[0].clone(), FIRST_BATCH[1]
    logits[0, 0] = math.nan
    values = metrics.to("cuda:0")(*move_to_gpu(logits, target))
    assert_close(
        values.pop("skipping_f1"), sk.f1_score(target[1:], logits[1:].argmax(1), average="macro")
    )
    assert values.pop("matrix").tolist() == [[-1] * 3] * 3
    assert all(value.isnan().all() for value in values.values())

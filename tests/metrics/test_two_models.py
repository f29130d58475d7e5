"""`KLDivergence` and `Agreement`, against SciPy and an `argmax`.

Both metrics compare two models: `preds` holds the scores of the *student*, and `target` holds
those of the *teacher*. A *masked* class has a logit of -inf, or a probability of 0.
"""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import parametrize_kernels
from tests.support.tokens import TokenBatch
from torch_clfmetrics.state import chunks

TASK_SETTINGS = {"task": "multiclass", "num_classes": 11, "from_logits": True}
use_reference_kernel = pytest.mark.usefixtures("reference")


def build_metrics(**options):
    settings = TASK_SETTINGS | options
    return cm.MetricCollection(
        {"kl": cm.KLDivergence(**settings), "agreement": cm.Agreement(**settings)}
    )


def compute_expected_row_values(student, teacher, from_logits=True):
    model_scores = (scores.double().numpy() for scores in (student, teacher))
    student_probabilities, teacher_probabilities = (
        softmax(scores, -1) if from_logits else scores for scores in model_scores
    )
    return {
        "kl": entropy(teacher_probabilities, student_probabilities, axis=-1),
        "agreement": (student.argmax(-1) == teacher.argmax(-1)).numpy(),
    }


def average_rows(row_values, weights=None):
    return {name: np.average(values, weights=weights) for name, values in row_values.items()}


slow = pytest.mark.slow
INPUT_FORMATS = [
    (75, torch.bfloat16, True, "channels_last"),
    pytest.param(5, torch.float32, True, "channels_first", marks=slow),
    pytest.param(1030, torch.float64, False, "channels_last", marks=slow),
]


@parametrize_kernels
@pytest.mark.parametrize(("num_classes", "dtype", "from_logits", "layout"), INPUT_FORMATS, ids=str)
def test_similar_models_match_oracle_with_tied_masked_and_invalid_rows(
    device, num_classes, dtype, from_logits, layout
):
    generator = torch.Generator().manual_seed(0)
    # 3 samples of 7 positions. Rounding creates ties, which the student's noise breaks.
    teacher = (3 * torch.randn(3, 7, num_classes, generator=generator)).round()
    # Mask class 1 in sample 0, and give one row of sample 1 two tied top classes.
    teacher[0, :, 1] = -math.inf
    teacher[1, 0, [2, -1]] = 30
    student = teacher + torch.randn(teacher.shape, generator=generator) / 10
    student, teacher = (
        scores.to(dtype) if from_logits else scores.to(dtype).softmax(2)
        for scores in (student, teacher)
    )
    is_valid = torch.ones(3, 7, dtype=torch.bool)
    is_valid[2, :5] = False  # These rows are made invalid below.
    expected = average_rows(compute_expected_row_values(student, teacher, from_logits), is_valid)
    assert 0 < expected["agreement"] < 1

    # In sample 2, the teacher has three invalid rows and the student has two, one of which has
    # weight 0.
    teacher[2, 0, -1], teacher[2, 1, 0], teacher[2, 2] = math.nan, math.inf, -math.inf
    student[2, 3, -1], student[2, 4], weight_mask = math.nan, math.nan, torch.ones_like(is_valid)
    weight_mask[2, 4] = False
    score_pair = [
        scores.mT.contiguous() if layout == "channels_first" else scores
        for scores in (student, teacher)
    ]
    metrics = build_metrics(num_classes=num_classes, from_logits=from_logits, on_invalid="skip")
    metrics = metrics.to(device)
    metrics.update(*(tensor.to(device) for tensor in (*score_pair, weight_mask)))
    with pytest.warns(UserWarning, match="`target`, the other model's .* 3 rows.*NaN.* in 1 row"):
        assert_values_close(metrics.compute(), expected, rtol=1e-11)

    # Compare the teacher with itself, on the two samples that have no invalid rows.
    teacher_scores = score_pair[1][:2].to(device)
    assert_values_close(
        metrics(teacher_scores, teacher_scores, weight_mask[:2].to(device)),
        {"kl": 0, "agreement": 1},
        rtol=0,
    )
    # The divergence is infinite if the student has probability 0 where the teacher does not.
    # Swapping the two samples moves the masked class to a sample where the teacher masks none.
    student_with_masked_class = teacher_scores.roll(1, 0).clone()
    assert (
        metrics(student_with_masked_class, teacher_scores, weight_mask[:2].to(device))["kl"]
        == math.inf
    )


@pytest.mark.parametrize(
    "transposed_index", [0, pytest.param(1, marks=slow)], ids=["preds", "target"]
)
def test_models_may_have_different_strides(transposed_index):
    generator = torch.Generator().manual_seed(0)
    teacher = torch.randn(37, 150, generator=generator).round()
    score_pair = [teacher + torch.randn(37, 150, generator=generator) / 10, teacher]
    score_pair = [tensor.softmax(1) for tensor in score_pair]
    expected = average_rows(
        compute_expected_row_values(*(tensor[1:] for tensor in score_pair), from_logits=False)
    )
    # Give the teacher's row 0 a negative probability, while keeping the row's sum at 1.
    score_pair[1][0, -2:] += torch.tensor([0.5, -0.5])
    score_pair[transposed_index] = score_pair[transposed_index].T.contiguous().T
    metrics = build_metrics(num_classes=150, from_logits=False, on_invalid="skip")
    metrics.update(*score_pair)
    with pytest.warns(UserWarning, match="not probabilities in 1 row"):
        assert_values_close(metrics.compute(), expected, rtol=1e-5)


def test_update_uses_one_launch_without_synchronization(emulated):
    metrics = build_metrics(num_classes=75).to("cuda:0")
    batch = [torch.randn(3, 7, 75).bfloat16().cuda() for _ in range(2)]
    batch.append(torch.ones(3, 7, dtype=torch.bool).cuda())
    metrics.update(*batch)  # The first update also compiles and checks the kernel.
    emulated.log.clear()
    metrics.update(*batch)
    assert (len(emulated.log.launches), emulated.log.synchronizations) == (1, [])


@use_reference_kernel
def test_lazy_logits_match_oracle_globally_per_sample_and_per_group():
    student, teacher = TokenBatch(0), TokenBatch(1)
    row_values = compute_expected_row_values(student.logits, teacher.logits)
    weight_mask = student.sample_weights > 0
    lazy_logits = [
        cm.LazyLogits(batch.hidden, batch.weight, batch.bias) for batch in (student, teacher)
    ]
    sample_values = {
        name: np.average(values, 1, weight_mask) for name, values in row_values.items()
    }
    group_values = [
        np.average(row_values["kl"], weights=weight_mask * (student.groups == group)[:, None])
        for group in range(2)
    ]
    for score_pair in (
        lazy_logits,
        (student.logits, lazy_logits[1]),
        (lazy_logits[0], teacher.logits),
    ):
        # Lower the limit, so that the logits are computed in several chunks.
        with mock.patch.dict(chunks._CHUNK_BYTES, {"cpu": 1000}):
            assert_values_close(
                build_metrics()(*score_pair, weight_mask), average_rows(row_values, weight_mask)
            )
            assert_values_close(
                build_metrics(multidim_average="samplewise")(*score_pair, weight_mask),
                sample_values,
            )
            by_group = cm.ByGroup(cm.KLDivergence(**TASK_SETTINGS), 2)
            assert_values_close(
                by_group(*score_pair, student.groups, weight_mask), np.array(group_values)
            )


@use_reference_kernel
def test_top_k_agreement_checks_that_top_class_of_teacher_is_in_top_k_of_student():
    student, teacher = TokenBatch(0).logits, TokenBatch(1).logits
    expected = (student.topk(3).indices == teacher.argmax(2, keepdim=True)).any(2).double().mean()
    assert_values_close(cm.Agreement(**TASK_SETTINGS, top_k=3)(student, teacher), expected)


@use_reference_kernel
def test_invalid_usage_raises_descriptive_errors():
    tokens = TokenBatch(0)
    with pytest.raises(ValueError, match=r"has no labels.*`sample_weight`"):
        cm.KLDivergence(**TASK_SETTINGS, ignore_index=-100)
    with pytest.raises(ValueError, match='Agreement applies to "multiclass" tasks only'):
        cm.Agreement("binary")
    for target in (tokens.target, tokens.logits.long()):
        with pytest.raises(ValueError, match="`target` must hold the other model's"):
            build_metrics().update(tokens.logits, target)
    probability_metric = cm.Agreement("multiclass", num_classes=11)
    probability_metric.update(tokens.logits, tokens.logits)
    with pytest.raises(ValueError, match="for logits, use `from_logits=True`"):
        probability_metric.compute()
    # `has_target_scores` is the field of the task that says that `target` holds a model's scores.
    with pytest.raises(ValueError, match="target_scores"):
        cm.Accuracy("multiclass", num_classes=11).merge_state(probability_metric)

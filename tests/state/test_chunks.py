"""`LazyLogits`, evaluated in chunks of rows, match materialized logits."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from sklearn import metrics as sk
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics.classification import MulticlassAccuracy

import torch_clfmetrics as cm
from tests import emulator
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.catalogue import get_simplest_options
from tests.conformance.data import TASKS, make_data
from tests.support.tokens import (
    TASK_SETTINGS,
    TokenBatch,
    build_full_score_metrics,
    build_per_sequence_metrics,
    build_per_token_metrics,
)
from torch_clfmetrics.state import chunks
from torch_clfmetrics.statistics.scores import Scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IGNORE_INDEX = TASK_SETTINGS["ignore_index"]  # The target of a padding token.
use_reference_kernel = pytest.mark.usefixtures("reference")


@pytest.fixture(autouse=True)
def _use_small_chunks():
    """Limit chunks to 7 rows of `TokenBatch`, which is less than one sample."""
    chunk_bytes = 7 * TASK_SETTINGS["num_classes"] * torch.float64.itemsize
    with mock.patch.dict(chunks._CHUNK_BYTES, {"cpu": chunk_bytes, "gpu": chunk_bytes}):
        yield


@use_reference_kernel
@pytest.mark.parametrize("task", TASKS)
def test_metrics_match_oracle_or_reject_lazy_logits_if_they_store_scores(task):
    data = make_data(task, from_logits=True, ignore_index=-100, weight_type="integer")
    observed_stores_scores = set()
    for case_index, case in enumerate(CASES):
        if task not in case.tasks or "target" not in case.update_argument_names:
            continue
        options = get_simplest_options(case_index, task, data.width)
        metric = case.build(data, options)
        arguments = list(case.get_arguments(data))
        for argument_index, argument_name in enumerate(case.update_argument_names):
            if argument_name in ("preds", "second_preds"):
                hidden = arguments[argument_index].reshape(len(data), -1)
                # With the identity as the weight, the logits equal `hidden`.
                arguments[argument_index] = cm.LazyLogits(
                    hidden, torch.eye(data.width, dtype=torch.float64)
                )
        stores_scores = any(isinstance(statistic, Scores) for statistic in metric._statistics)
        observed_stores_scores.add(stores_scores)
        if stores_scores:
            with pytest.raises(TypeError, match=r"stores every row's scores.*`thresholds`"):
                metric.update(*arguments)
        else:
            metric.update(*arguments)
            case.assert_matches(
                metric.compute(), case.oracle(data, **options), **case.get_tolerance(data)
            )
    # Both branches must have run.
    assert observed_stores_scores == {False, True}


# The builders of a collection's members. Each key says whether a chunk may consist of any rows, or
# must consist of whole samples. "all scores" means that some members also need every class score of
# a row, and not only reductions such as the maximum.
MEMBER_BUILDERS = {
    "rows": lambda **options: (
        build_per_token_metrics(**options) | build_full_score_metrics(**options)
    ),
    "samples": lambda **options: (
        build_per_token_metrics(**options) | build_per_sequence_metrics(**options)
    ),
    "samples and all scores": lambda **options: (
        build_per_sequence_metrics(**options) | build_full_score_metrics(**options)
    ),
}


@use_reference_kernel
@pytest.mark.parametrize("chunk_unit", MEMBER_BUILDERS)
@pytest.mark.parametrize("clustered_by", ["none", "samples", "ids"])
def test_lazy_and_materialized_logits_give_same_state(chunk_unit, clustered_by):
    lazy_metrics, materialized_metrics = (
        cm.MetricCollection(MEMBER_BUILDERS[chunk_unit](clustered=clustered_by != "none"))
        for _ in range(2)
    )
    softcap = 4
    for seed in range(2):
        tokens = TokenBatch(seed)
        update_options = {"sample_weight": tokens.sample_weights, "groups": tokens.groups}
        update_options |= {"clusters": tokens.documents} if clustered_by == "ids" else {}
        logits = cm.LazyLogits(tokens.hidden, tokens.weight, tokens.bias, softcap=softcap)
        assert_values_close(
            lazy_metrics(logits, tokens.target, **update_options),
            materialized_metrics(
                softcap * (tokens.logits / softcap).tanh(), tokens.target, **update_options
            ),
        )
    assert_values_close(lazy_metrics.compute(), materialized_metrics.compute())
    # The buffers also contain the cluster buckets and the validation counters.
    for lazy_member, materialized_member in zip(
        lazy_metrics.values(), materialized_metrics.values(), strict=True
    ):
        assert_values_close(
            lazy_member._accumulator.totals, materialized_member._accumulator.totals
        )


@pytest.mark.slow
@pytest.mark.parametrize("chunk_unit", ["rows", "samples"])
def test_fused_kernels_process_chunks(device, chunk_unit):
    tokens = TokenBatch(0)
    members = {
        "loss": cm.CrossEntropy(**TASK_SETTINGS),
        "top_3_accuracy": cm.Accuracy(**TASK_SETTINGS, top_k=3),
    }
    members |= (
        {"exact_match": cm.ExactMatch(**TASK_SETTINGS, top_k=10)} if chunk_unit == "samples" else {}
    )
    operands = (tensor.to(device) for tensor in (tokens.hidden, tokens.weight, tokens.bias))
    values = cm.MetricCollection(members).to(device)(
        cm.LazyLogits(*operands), tokens.target.to(device)
    )
    is_valid = tokens.target != IGNORE_INDEX
    assert_values_close(values["loss"], F.cross_entropy(tokens.logits.mT, tokens.target))
    top_3_accuracy = sk.top_k_accuracy_score(
        tokens.target[is_valid], tokens.logits[is_valid], k=3, labels=range(11)
    )
    assert_values_close(values["top_3_accuracy"], top_3_accuracy)
    if chunk_unit == "samples":
        # Of 11 classes, only the one with the lowest logit is outside the top 10.
        is_in_top_10 = tokens.logits.argmin(2) != tokens.target
        is_correct = (is_in_top_10 | ~is_valid).all(1)[is_valid.any(1)]
        assert_values_close(values["exact_match"], is_correct.double().mean())


@use_reference_kernel
@pytest.mark.parametrize("build_members", [build_per_token_metrics, build_per_sequence_metrics])
def test_logits_are_computed_once_and_only_for_valid_rows(build_members):
    tokens, metrics = TokenBatch(0), cm.MetricCollection(build_members())
    with FlopCounterMode(display=False) as flop_counter:
        metrics.update(
            cm.LazyLogits(tokens.hidden, tokens.weight),
            tokens.target,
            tokens.sample_weights,
            tokens.groups,
        )
    is_valid = (tokens.target != IGNORE_INDEX) & (tokens.sample_weights != 0)
    assert 0 < is_valid.sum() < (tokens.target != IGNORE_INDEX).sum() < tokens.target.numel()
    # Each row costs one multiplication and one addition per element of `weight`.
    assert flop_counter.get_total_flops() == 2 * is_valid.sum() * tokens.weight.numel()


@use_reference_kernel
@pytest.mark.parametrize("chunk_unit", MEMBER_BUILDERS)
def test_empty_ignored_and_invalid_rows_match_materialized_logits(chunk_unit):
    tokens = TokenBatch(0)
    lazy_metrics = cm.MetricCollection(MEMBER_BUILDERS[chunk_unit](on_invalid="skip"))
    materialized_metrics = lazy_metrics.clone()
    # One row gets NaN logits and a valid target, and another gets a target that is out of range.
    tokens.hidden[0, 1], tokens.target[0, 1], tokens.target[2, 0] = torch.nan, 1, 11
    for collection, logits in (
        (lazy_metrics, cm.LazyLogits(tokens.hidden, tokens.weight, tokens.bias)),
        (materialized_metrics, tokens.logits),
    ):
        collection.update(logits[:0], tokens.target[:0], groups=tokens.groups[:0])
        collection.update(
            logits, torch.full_like(tokens.target, IGNORE_INDEX), groups=tokens.groups
        )
        collection.update(logits, tokens.target, groups=tokens.groups)
    with pytest.warns(UserWarning, match="`target` is not a class.* in 1 row.*is NaN.* in 1 row"):
        assert_values_close(lazy_metrics.compute(), materialized_metrics.compute())


@use_reference_kernel
def test_failure_in_later_chunk_preserves_state():
    tokens, metrics = TokenBatch(0), cm.MetricCollection(build_per_token_metrics())
    batch = (cm.LazyLogits(tokens.hidden, tokens.weight), tokens.target, None, tokens.groups)
    expected_values = metrics(*batch)
    # `torch.mm` computes each chunk's logits.
    original_mm, allowed_calls = torch.mm, iter(range(3))

    def fail_on_fourth_call(*operands, out):
        if next(allowed_calls, None) is None:
            raise torch.OutOfMemoryError
        return original_mm(*operands, out=out)

    with mock.patch.object(torch, "mm", fail_on_fourth_call), pytest.raises(torch.OutOfMemoryError):
        metrics.update(*batch)
    assert_values_close(metrics.compute(), expected_values)


@use_reference_kernel
def test_interval_over_tokens_requires_independent_flag():
    tokens, metric = TokenBatch(0), cm.Accuracy(**TASK_SETTINGS)
    metric.update(cm.LazyLogits(tokens.hidden, tokens.weight), tokens.target)
    with pytest.raises(ValueError, match="independent=True"):
        metric.interval()


@use_reference_kernel
def test_mcnemar_test_accepts_lazy_logits_for_one_model():
    first_tokens, second_tokens = TokenBatch(0), TokenBatch(1)
    mcnemar_test = cm.McNemarTest(**TASK_SETTINGS, independent=True)
    lazy_logits = cm.LazyLogits(second_tokens.hidden, second_tokens.weight, second_tokens.bias)
    expected = mcnemar_test(first_tokens.logits, second_tokens.logits, first_tokens.target)
    assert_values_close(
        mcnemar_test(first_tokens.logits, lazy_logits, first_tokens.target), expected
    )


@use_reference_kernel
@pytest.mark.parametrize("chunk_unit", MEMBER_BUILDERS)
def test_class_axis_is_last_when_class_count_equals_sequence_length(chunk_unit):
    tokens = TokenBatch(0, class_count=9)
    build_members = partial(MEMBER_BUILDERS[chunk_unit], num_classes=9)
    batch = (tokens.target, None, tokens.groups)
    lazy_logits = cm.LazyLogits(tokens.hidden, tokens.weight, tokens.bias)
    expected = cm.MetricCollection(build_members(class_dim=-1))(tokens.logits, *batch)
    assert_values_close(cm.MetricCollection(build_members())(lazy_logits, *batch), expected)


@use_reference_kernel
def test_gpu_synchronizes_once_and_only_to_drop_ignored_rows(emulated):
    tokens = TokenBatch(0)
    # `abs() % 11` maps the padding, -100, to a class, so that `ignore_index` may be None or 0.
    target = tokens.target.abs() % 11
    lazy_logits = cm.LazyLogits(tokens.hidden.cuda(), tokens.weight.cuda())
    # During the capture of a CUDA graph, synchronizing is not allowed, so no rows are dropped.
    for ignore_index, is_capturing, synchronization_count in [
        (None, False, 0),
        (0, False, 1),
        (0, True, 0),
    ]:
        metric = cm.Accuracy(**TASK_SETTINGS | {"ignore_index": ignore_index}).cuda()
        gpu_target = target.cuda()
        metric.update(lazy_logits, gpu_target)
        emulated.log.clear()
        emulated.is_capturing = is_capturing
        metric.update(lazy_logits, gpu_target)
        emulated.is_capturing = False
        assert len(emulated.log.synchronizations) == synchronization_count
        is_correct = (tokens.hidden @ tokens.weight.T).argmax(2) == target
        assert_values_close(
            metric.compute(),
            is_correct[(target > 0) | (ignore_index is None)].double().mean(),
        )


@use_reference_kernel
@pytest.mark.parametrize("build_members", [build_per_token_metrics, build_per_sequence_metrics])
def test_lazy_logits_work_on_device_without_float64(build_members):
    tokens = TokenBatch(0)
    tensors = (tokens.hidden.float(), tokens.weight.float(), tokens.target, tokens.groups)

    def compute_values(hidden, weight, target, groups):
        metrics = cm.MetricCollection(build_members()).to(hidden.device)
        return metrics(cm.LazyLogits(hidden, weight), target, groups=groups)

    with emulator.mps():
        actual = compute_values(*(tensor.to("mps:0") for tensor in tensors))
        # The tolerance is that of float32, because `mps` has no float64.
        assert_values_close(actual, compute_values(*tensors), rtol=1e-6)


@use_reference_kernel
@pytest.mark.parametrize("metric_class", [cm.Perplexity, cm.ExactMatch, cm.KLDivergence])
def test_compare_accepts_lazy_logits_for_both_models(metric_class):
    models = [TokenBatch(seed) for seed in range(3)]
    lazy_logits = [cm.LazyLogits(model.hidden, model.weight, model.bias) for model in models]
    materialized_logits, task = (
        [model.logits for model in models],
        TASK_SETTINGS | {"ignore_index": None},
    )
    if metric_class is not cm.KLDivergence:
        # The third argument is the target: a teacher's logits for `KLDivergence`, and labels
        # otherwise.
        lazy_logits[2] = materialized_logits[2] = models[0].logits.argmax(2)
    comparison, single_model = cm.Compare(metric_class(**task)), metric_class(**task)
    value = comparison(*lazy_logits)
    assert_values_close(
        value.difference,
        single_model(materialized_logits[0], materialized_logits[2])
        - single_model(materialized_logits[1], materialized_logits[2]),
    )
    assert_values_close(value, cm.Compare(metric_class(**task))(*materialized_logits))


def test_unsupported_uses_raise_descriptive_errors():
    tokens = TokenBatch(0)
    lazy_logits = cm.LazyLogits(tokens.hidden, tokens.weight)
    with pytest.raises(TypeError, match=r"'third_party' has its own `update`, .* LazyLogits"):
        cm.MetricCollection({"third_party": MulticlassAccuracy(11)}).update(
            lazy_logits, tokens.target
        )
    with pytest.raises(ValueError, match=r"padded, pass `logits\[\.\.\., :10\]`"):
        cm.Accuracy("multiclass", num_classes=10).update(lazy_logits, tokens.target)
    with pytest.raises(ValueError, match=r"`preds` has shape \(5, 9, 11\) and `target`"):
        cm.Accuracy(**TASK_SETTINGS).update(lazy_logits, tokens.target[:, 1:])
    meta_logits = cm.LazyLogits(tokens.hidden.to("meta"), tokens.weight.to("meta"))
    with pytest.raises(ValueError, match="`preds` is on meta, but the metric is on cpu"):
        cm.Accuracy(**TASK_SETTINGS).update(meta_logits, tokens.target)

"""Compare metrics on `DTensor` logits, in real processes, with those on unsharded logits.

If the logits are sharded by class, the ranks exchange a summary of 9 numbers per row, such as the
highest logit, instead of the logits themselves.
"""

import math
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.kernels.selection import use_kernel
from tests.support.tokens import (
    TASK_SETTINGS,
    TokenBatch,
    build_full_score_metrics,
    build_per_sequence_metrics,
    build_per_token_metrics,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
# The axis of the logits that a mesh axis shards. With None, the mesh axis replicates the logits.
BATCH_AXIS, SEQUENCE_AXIS, CLASS_AXIS, REPLICATED = 0, 1, 2, None
ROW_SUMMARY_SIZE = 9
# A `TokenBatch` has 5 sequences of 9 tokens, and hidden states of 6 features.
TOKEN_COUNT, HIDDEN_SIZE = 5 * 9, 6
# The class count of the tensor-parallel head. It is odd, so the two class shards differ in size.
VOCABULARY_SIZE = 5001


@cache
def build_mesh(shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape)


def to_dtensor(tensor, axes):
    """Return a `DTensor`: mesh axis `i` shards tensor axis `axes[i]`, or replicates if None."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = build_mesh((dist.get_world_size(),) if len(axes) == 1 else (2, 2))
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def make_edge_case_batch(seed, class_count=11):
    """Return a `TokenBatch`, and its logits with edge cases.

    The logits have ties within and across class shards, rows in which one shard is all -inf, and a
    row with one very large logit.
    """
    tokens = TokenBatch(seed, class_count)
    logits = tokens.logits.round()
    logits[0, :3, class_count // 2 :] = -math.inf
    logits[2, 0, -1] = 40
    tokens.target[0, :3] = 1  # A class whose logit is finite in these rows.
    return tokens, logits


def build_collection(axes, **options):
    """Return a collection of the metrics that support logits that are sharded along `axes`."""
    members = build_per_token_metrics(**options) | (
        {} if SEQUENCE_AXIS in axes else build_per_sequence_metrics(**options)
    )
    return cm.MetricCollection(
        members | ({} if CLASS_AXIS in axes else build_full_score_metrics(**options))
    )


def evaluate_collection(rank, axes, class_count, is_sharded=True):
    """Return the values of two batches. If `is_sharded`, `axes` shards their logits."""
    metrics = build_collection(axes, num_classes=class_count, clustered=True, class_dim=-1)
    with use_kernel("reference"):
        for seed in range(2):
            tokens, logits = make_edge_case_batch(seed, class_count)
            target, weights = tokens.target, tokens.sample_weights
            if is_sharded:
                logits = to_dtensor(logits, axes)
                row_axes = [REPLICATED if axis == CLASS_AXIS else axis for axis in axes]
                # The first batch passes the full `target` and `weights`. The second passes `target`
                # as a `DTensor`, and only this rank's rows of `weights`.
                if seed == 1:
                    target, weights = (
                        to_dtensor(target, row_axes),
                        to_dtensor(weights, row_axes).to_local(),
                    )
            metrics.update(logits, target, weights, tokens.groups, tokens.documents)
        values = metrics.compute()
    if "samplewise_accuracy" in values:  # Sharding reorders the samples, so sort their values.
        values["samplewise_accuracy"] = values["samplewise_accuracy"].nan_to_num(-1).sort().values
    return values


def assert_matches_unsharded(pool, axes, class_count=11):
    expected = evaluate_collection(0, axes, class_count, is_sharded=False)
    for values in pool.run(evaluate_collection, axes, class_count):
        assert_values_close(values, expected)


@pytest.mark.parametrize("axis", [CLASS_AXIS, BATCH_AXIS, SEQUENCE_AXIS, REPLICATED])
def test_sharded_logits_match_unsharded_on_two_ranks(two_ranks, axis):
    assert_matches_unsharded(two_ranks, (axis,))


@pytest.mark.parametrize(
    ("axes", "class_count"),
    [
        ((CLASS_AXIS,), 11),
        # The last rank has no classes, and the class count equals the size of a row summary.
        ((CLASS_AXIS,), ROW_SUMMARY_SIZE),
        ((BATCH_AXIS,), 11),  # The last rank has no samples.
        ((BATCH_AXIS, CLASS_AXIS), 11),
        ((CLASS_AXIS, SEQUENCE_AXIS), 11),
        ((CLASS_AXIS, CLASS_AXIS), 11),
        ((REPLICATED, CLASS_AXIS), 11),
        ((BATCH_AXIS, REPLICATED), 11),
    ],
    ids=str,
)
def test_sharded_logits_match_unsharded_on_four_ranks(four_ranks, axes, class_count):
    assert_matches_unsharded(four_ranks, axes, class_count)


def evaluate_parallel_head(rank):
    """Evaluate a linear head on a 2 x 2 mesh of data and tensor parallelism.

    Each tensor-parallel pair of ranks splits the head's classes, and has its own sequences.

    Returns:
        The `forward` values and the `compute` values of three metrics, one per entry of
        `sync_variants`, and the element count of each collective during `forward`.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    head_parameters, tokens = (
        TokenBatch(0, VOCABULARY_SIZE),
        TokenBatch(1 + mesh.get_local_rank("data"), VOCABULARY_SIZE),
    )
    head = torch.nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)
    head.load_state_dict({"weight": head_parameters.weight, "bias": head_parameters.bias})
    parallelize_module(head, mesh["tensor"], ColwiseParallel(use_local_output=False))
    logits, task = head(tokens.hidden.float()), TASK_SETTINGS | {"num_classes": VOCABULARY_SIZE}
    sync_variants = [{}, {"process_group": mesh.get_group("data")}, {"sync_on_compute": False}]
    metrics = [cm.LogLikelihood(**task, **sync_options) for sync_options in sync_variants]
    with torch.profiler.profile(record_shapes=True) as profile:
        forward_values = [metric(logits, tokens.target) for metric in metrics]
    collective_shapes = [
        event.input_shapes for event in profile.events() if event.name.startswith("gloo:")
    ]
    return (
        forward_values,
        [metric.compute() for metric in metrics],
        [math.prod(shapes[0]) for shapes in collective_shapes],
    )


def test_parallel_head_exchanges_only_summaries_and_counts_rows_once(four_ranks):
    head_parameters, log_likelihoods = TokenBatch(0, VOCABULARY_SIZE), []
    for tokens in (TokenBatch(1, VOCABULARY_SIZE), TokenBatch(2, VOCABULARY_SIZE)):
        logits = F.linear(tokens.hidden, head_parameters.weight, head_parameters.bias)
        log_likelihoods.append(-F.cross_entropy(logits.mT, tokens.target, reduction="sum").item())
    for rank, (forward_values, computed_values, collective_sizes) in enumerate(
        four_ranks.run(evaluate_parallel_head)
    ):
        # Ranks 0 and 1 have the first batch, and ranks 2 and 3 have the second.
        local_log_likelihood = log_likelihoods[rank // 2]
        assert forward_values == pytest.approx([local_log_likelihood] * 3, rel=1e-6)
        assert computed_values == pytest.approx(
            [sum(log_likelihoods), sum(log_likelihoods), local_log_likelihood], rel=1e-6
        )
        # Each metric exchanges every token's true-class score, and then every token's summary.
        assert collective_sizes == [TOKEN_COUNT, TOKEN_COUNT * ROW_SUMMARY_SIZE] * 3


def evaluate_input_variants(rank, is_sharded=True):
    """Return the values for other layouts, invalid scores, replicated rows and two models."""

    def shard_input(tensor, axis):
        return to_dtensor(tensor, (axis,)) if is_sharded else tensor

    tokens, logits = make_edge_case_batch(0)
    invalid_logits, probabilities = logits.clone(), logits.softmax(2)
    # A row with a NaN, a row of only -inf, a row with +inf, and a negative probability.
    invalid_logits[0, 0, 9], invalid_logits[0, 1], invalid_logits[0, 2, 0] = (
        math.nan,
        -math.inf,
        math.inf,
    )
    probabilities[0, 4, 9] = -1e-3
    # Each entry has the metrics' options, `preds` sharded along its class axis, and `target`.
    batches = [
        ({}, shard_input(logits.mT, 1), tokens.target),
        ({}, shard_input(logits.flatten(0, 1), 1), tokens.target.flatten().tolist()),
        ({}, shard_input(invalid_logits, 2), tokens.target),
        ({"from_logits": False}, shard_input(probabilities, 2), tokens.target),
    ]
    with use_kernel("reference"):
        collections = [
            cm.MetricCollection(
                build_per_token_metrics(on_invalid="skip", **options)
                # Replace the `ByGroup` member, because these batches have no `groups`.
                | {"groups": cm.Recall(**TASK_SETTINGS, on_invalid="skip")}
            )
            for options, _, _ in batches
        ]
        for metrics, (_, *batch) in zip(collections, batches, strict=True):
            metrics.update(*batch)
        # Every rank has the same constant rows, which distinct shards could also have. Only the
        # placement `Replicate` shows that they must count once.
        confusion_matrix = cm.ConfusionMatrix("binary")
        confusion_matrix.update(shard_input(torch.ones(6), REPLICATED), torch.ones(6))
        mcnemar = cm.McNemarTest(**TASK_SETTINGS, independent=True)
        mcnemar.update(
            shard_input(logits, 2), shard_input(make_edge_case_batch(1)[1], 2), tokens.target
        )
        comparison = cm.Compare(cm.CrossEntropy(**TASK_SETTINGS))
        logits_by_model = (shard_input(TokenBatch(seed).logits, 2) for seed in range(2))
        comparison.update(
            *logits_by_model, tokens.target, clusters=torch.arange(TOKEN_COUNT).view(5, 9)
        )
        return [
            metric.compute() for metric in (*collections, confusion_matrix, mcnemar, comparison)
        ]


def test_input_variants_match_unsharded(two_ranks):
    for values in two_ranks.run(evaluate_input_variants):
        assert_values_close(values, evaluate_input_variants(0, is_sharded=False))


def collect_error_messages(rank):
    """Return the error message of `update` for each unsupported or mismatched `DTensor` input."""
    from torch.distributed.tensor import DTensor, Partial

    tokens, messages = TokenBatch(0), []
    class_sharded, token_sharded = (
        to_dtensor(tokens.logits, (CLASS_AXIS,)),
        to_dtensor(tokens.logits, (SEQUENCE_AXIS,)),
    )
    for metric, *batch in [
        (cm.AUROC(**TASK_SETTINGS), class_sharded, tokens.target),
        (cm.CalibrationError(**TASK_SETTINGS, classwise=True), class_sharded, tokens.target),
        (cm.CrossEntropy(**TASK_SETTINGS), class_sharded, tokens.logits.softmax(2)),
        (cm.Agreement("multiclass", num_classes=11), class_sharded, class_sharded),
        (cm.CrossEntropy(**TASK_SETTINGS), class_sharded, tokens.target[:, 1:]),
        (cm.Accuracy("multiclass", num_classes=10), class_sharded, tokens.target),
        (cm.ExactMatch(**TASK_SETTINGS), token_sharded, tokens.target),
        (cm.Accuracy(**TASK_SETTINGS, clustered=True), token_sharded, tokens.target),
        (
            cm.Accuracy(**TASK_SETTINGS),
            DTensor.from_local(tokens.logits, build_mesh((2,)), [Partial()]),
            tokens.target,
        ),
    ]:
        with pytest.raises((TypeError, ValueError)) as raised:
            metric.update(*batch)
        messages.append(str(raised.value))
    return messages


def test_unsupported_sharding_raises_with_remedy(two_ranks):
    # One fragment for each case of `collect_error_messages`, in order.
    expected_fragments = ["redistribute"] * 4 + ["`target` has shape (5, 8)", "`num_classes=11`"]
    expected_fragments += ["Shard `preds` by batch", "pass `clusters`", "`Shard` or `Replicate`"]
    for messages in two_ranks.run(collect_error_messages):
        for message, expected in zip(messages, expected_fragments, strict=True):
            assert expected in message

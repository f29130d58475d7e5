"""The hinge loss, ranked probability score and label ranking metrics."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics.functional.classification import hinge_loss

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT32_TOLERANCE, assert_values_close
from tests.conformance.data import make_data
from tests.kernels.selection import use_kernel
from torch_clfmetrics.kernels.reference import score_losses

LABEL_RANKING_METRICS_AND_ORACLES = [
    (cm.CoverageError, sk.coverage_error),
    (cm.RankingLoss, sk.label_ranking_loss),
    (cm.RankingAveragePrecision, sk.label_ranking_average_precision_score),
]
SCORE_LOSS_CONFIGS = [
    (cm.HingeLoss, "binary", {}),
    (cm.HingeLoss, "multiclass", {}),
    (cm.HingeLoss, "multiclass", {"multiclass_mode": "one-vs-all"}),
    (cm.RankedProbabilityScore, "multiclass", {}),
    *((metric_class, "multilabel", {}) for metric_class, _ in LABEL_RANKING_METRICS_AND_ORACLES),
]


@pytest.fixture(autouse=True, params=["reference", "numba"])
def kernel(request):
    """Run each test with the numba kernel, and with the torch reference implementation."""
    with use_kernel(request.param):
        yield


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("task", "multiclass_mode"),
    [("binary", "crammer-singer"), ("multiclass", "crammer-singer"), ("multiclass", "one-vs-all")],
)
def test_hinge_loss_on_probabilities_matches_torchmetrics(task, multiclass_mode, squared):
    data, options = make_data(task), {"squared": squared, "multiclass_mode": multiclass_mode}
    preds, target = data.get_tensor("preds"), data.get_tensor("target")
    expected = hinge_loss(preds, target, task, num_classes=data.width, **options)
    assert_values_close(cm.HingeLoss(**data.settings, **options)(preds, target), expected)


def test_hinge_loss_does_not_transform_decision_values():
    scores, target, metric = [-2.0, 0.9, 1.5, 3.0], [0, 0, 1, 1], cm.HingeLoss("binary")
    for row in zip(scores, target, strict=True):
        metric.update(*row)
    assert_values_close(metric.compute(), sk.hinge_loss(target, scores))


@pytest.mark.parametrize(
    ("scores", "expected_loss"),
    [([0.5, 0, -math.inf], 0.5), ([math.inf, math.inf, 0], 1), ([-math.inf, 0, 0], math.inf)],
)
def test_hinge_loss_handles_infinite_scores(scores, expected_loss):
    assert cm.HingeLoss("multiclass", num_classes=3)([scores], [0]) == expected_loss


@pytest.mark.parametrize(("metric_class", "oracle"), LABEL_RANKING_METRICS_AND_ORACLES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("positive_rate", [0, 0.4, 1])
def test_label_rankings_handle_ties_infinities_and_constant_targets(
    metric_class, oracle, dtype, positive_rate
):
    rng = np.random.default_rng(0)
    score_ranks, target = rng.integers(4, size=(200, 4)), rng.random((200, 4)) < positive_rate
    scores = torch.tensor([-math.inf, -1, 2, math.inf], dtype=dtype)[score_ranks]
    assert_values_close(
        metric_class("multilabel", num_labels=4)(scores, target), oracle(target, score_ranks)
    )


@pytest.mark.parametrize(("metric_class", "oracle"), LABEL_RANKING_METRICS_AND_ORACLES)
def test_ignored_label_is_excluded_regardless_of_score(metric_class, oracle):
    data = make_data("multilabel")
    preds, target = data.preds.copy(), data.target.copy()
    preds[:, 0], target[:, 0] = math.nan, -1
    value = metric_class("multilabel", num_labels=4, ignore_index=-1)(preds, target)
    assert_values_close(value, oracle(target[:, 1:], preds[:, 1:]))


@pytest.mark.parametrize(("metric_class", "task", "options"), SCORE_LOSS_CONFIGS)
def test_invalid_rows_are_skipped_without_modifying_input(metric_class, task, options):
    data = make_data(task, weight_type="fractional")
    preds, target, weights = map(data.get_tensor, ("preds", "target", "weights"))
    # Each of the first four rows gets one invalid value. The target 77 is out of range.
    preds[0], target[1], weights[2], weights[3] = math.nan, 77, -1, math.inf
    original_preds = preds.clone()
    skipping_metric = metric_class(**data.settings, **options, on_invalid="skip")
    skipping_metric.update(preds, target, weights)
    expected = metric_class(**data.settings, **options)(preds[4:], target[4:], weights[4:])
    with pytest.warns(UserWarning, match="skipped invalid values"):
        assert_values_close(skipping_metric.compute(), expected)
    assert_values_close(preds, original_preds)


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(("metric_class", "task", "options"), SCORE_LOSS_CONFIGS)
def test_chunked_channels_first_input_matches_flat_rows(metric_class, task, options, monkeypatch):
    data = make_data(task, weight_type="per_target", ignore_index=-1)
    flat_batch = [data.get_tensor(name) for name in ("preds", "target", "weights")]
    channels_first_batch = [
        tensor.unflatten(0, (3, 20)).movedim(1, -1).contiguous() for tensor in flat_batch
    ]
    expected = metric_class(**data.settings, **options)(*flat_batch)
    # Lower the limit, so that the reference kernel splits the 60 rows into several chunks.
    monkeypatch.setattr(score_losses, "_SCORES_PER_CHUNK", 13)
    assert_values_close(metric_class(**data.settings, **options)(*channels_first_batch), expected)


def test_half_precision_scores_are_upcast_before_arithmetic():
    scores = torch.tensor([[300.0, -0.001, 0.5], [0.3, 0.2, -60_000]], dtype=torch.float16)
    value = cm.HingeLoss("multiclass", num_classes=3)(scores, [1, 2])
    assert_values_close(
        value, sk.hinge_loss([1, 2], scores.double(), labels=range(3)), **FLOAT32_TOLERANCE
    )


def test_constructor_rejects_inapplicable_arguments():
    with pytest.raises(ValueError, match='RankingLoss applies to "multilabel"'):
        cm.RankingLoss("multiclass", num_classes=3)
    with pytest.raises(ValueError, match='`multiclass_mode` applies to "multiclass"'):
        cm.HingeLoss("binary", multiclass_mode="one-vs-all")
    with pytest.raises(ValueError, match="`multiclass_mode` must be one of"):
        cm.HingeLoss("multiclass", num_classes=3, multiclass_mode="ovr")


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(("metric_class", "task", "options"), SCORE_LOSS_CONFIGS)
def test_by_group_matches_metric_on_group_rows(metric_class, task, options):
    data = make_data(task, weight_type="per_target", ignore_index=-1)
    metric = metric_class(**data.settings, **options, on_invalid="skip")
    # `data` has three groups and `ByGroup` has two, so the rows of group 2 are skipped as invalid.
    values = cm.ByGroup(metric, 2)(data.preds, data.target, data.groups, data.weights)
    data_by_group = (data[data.groups == group] for group in range(2))
    assert_values_close(
        values,
        torch.stack(
            [
                metric(group_data.preds, group_data.target, group_data.weights)
                for group_data in data_by_group
            ]
        ),
    )


# Above `MAX_PAIRWISE_VECTORS` SIMD vectors per row, the CPU kernel does not compare all pairs of
# labels, and the reference ranks them instead. That limit is 128 vectors, or 2,048 labels. The case
# of 129 labels, which need only nine vectors, would exceed the limit if it counted labels.
@pytest.mark.parametrize("num_labels", [129, 2048, 2049])
def test_label_rankings_match_scikit_learn_around_kernel_label_limit(num_labels):
    data = make_data("multilabel", row_count=5, width=num_labels, has_ties=True)
    metrics = cm.MetricCollection(
        [cm.RankingLoss(**data.settings), cm.RankingAveragePrecision(**data.settings)]
    )
    oracles = {
        "RankingLoss": sk.label_ranking_loss,
        "RankingAveragePrecision": sk.label_ranking_average_precision_score,
    }
    values = metrics(data.preds, data.target)
    assert_values_close(
        values, {name: oracle(data.target, data.preds) for name, oracle in oracles.items()}
    )

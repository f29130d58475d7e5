"""`ByGroup` with many groups, arbitrary ids, group names, and a wrapped collection."""

import math
import pickle
from operator import itemgetter
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.data import make_data, make_data_strategy
from tests.kernels.selection import use_kernel
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.lightning import Evaluator
from torch_clfmetrics.statistics import group_ranking, groups
from torch_clfmetrics.statistics.groups import MAX_SEQUENTIAL_GROUPS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The limits of int64, and two ids that are equal after a conversion to float64.
EXTREME_IDS = np.array([-(2**63), -7, 2**53, 2**53 + 1, 2**63 - 1])
SINGLE_MODEL_CASES = [
    case
    for case in CASES
    if case.update_argument_names == ("preds", "target") and not case.is_per_sample
]


def make_user_data(group_count=60, row_count=900, seed=0):
    """Simulate click prediction, in which each user is one group.

    Returns:
        Logits with ties, binary targets, user ids and weights, each of shape (`row_count`,). The
        ids are unsorted, and the users have very different row counts.
    """
    rng = np.random.default_rng(seed)
    # The cube skews the row counts. The factor and the offset make the ids non-consecutive, and the
    # lowest id negative.
    ids = (rng.random(row_count) ** 3 * group_count).astype(int) * 7919 - 1000
    target = (rng.random(row_count) < 0.3).astype(int)
    preds = (rng.normal(size=row_count) + target).round(1)
    return preds, target, ids, rng.integers(1, 4, row_count) / 2


def compute_expected_user_auroc(preds, target, ids, weights):
    """Return scikit-learn's values for the collection `build_per_user_metrics(AUROC)`."""
    values, weight_totals = [], []
    for is_user_row in (ids == user_id for user_id in np.unique(ids)):
        has_both_classes = len(set(target[is_user_row])) > 1
        weight_argument = {"sample_weight": weights[is_user_row]}
        values.append(
            sk.roc_auc_score(target[is_user_row], preds[is_user_row], **weight_argument)
            if has_both_classes
            else math.nan
        )
        weight_totals.append(weights[is_user_row].sum())
    values, is_defined = np.array(values), ~np.isnan(values)
    weighted_mean = np.average(values[is_defined], weights=np.array(weight_totals)[is_defined])
    return {
        "per_user": (np.unique(ids), values),
        "mean": np.nanmean(values),
        "weighted": weighted_mean,
    }


def build_per_user_metrics(metric):
    reductions = {"per_user": None, "mean": "mean", "weighted": "weighted"}
    return cm.MetricCollection(
        {key: cm.ByGroup(metric, reduce=reduction) for key, reduction in reductions.items()}
    )


@pytest.mark.usefixtures("reference")
@pytest.mark.quick_sample(20)
@pytest.mark.parametrize(
    ("case", "task"), [(case, task) for case in SINGLE_MODEL_CASES for task in case.tasks], ids=str
)
@settings(max_examples=2)
@given(draws=st.data())
def test_each_of_many_groups_matches_metric_on_its_rows(case, task, draws):
    data = draws.draw(make_data_strategy(task, **case.data_strategies | {"width": st.just(3)}))
    metric = case.build(data, draws.draw(case.options(data)))
    # Interleave groups 0 to 4, of which group 4 is the largest. Group 5 has no rows.
    group_indices = np.minimum(np.arange(len(data)) * 7 % 11, 4)
    group_indices[:2] = 0
    metrics = {"ids": cm.ByGroup(metric), "indices": cm.ByGroup(metric, MAX_SEQUENTIAL_GROUPS + 1)}
    for row_indices in np.array_split(np.arange(len(data)), 2):
        preds, target, weights = case.get_arguments(data[row_indices])
        metrics["ids"].update(preds, target, EXTREME_IDS[group_indices[row_indices]], weights)
        metrics["indices"].update(preds, target, group_indices[row_indices], weights)
    (ids, values_by_id), values_by_index = metrics["ids"].compute(), metrics["indices"].compute()
    observed_groups = [
        group for group in range(5) if data[group_indices == group].entry_weights.any()
    ]
    assert ids.tolist() == EXTREME_IDS[observed_groups].tolist()
    for group in range(6):
        expected = metric(*case.get_arguments(data[group_indices == group]))
        for values, index in [
            (values_by_index, group),
            *[
                (values_by_id, index)
                for index, observed_group in enumerate(observed_groups)
                if observed_group == group
            ],
        ]:
            actual = (
                values[index]
                if isinstance(values, list)
                else map_tensors(itemgetter(index), values)
            )
            assert_values_close(actual, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.compiled_sample(cpu=(1, 1), triton=(0, 2))
@pytest.mark.parametrize("weighted", [False, True])
def test_per_user_auroc_matches_scikit_learn(weighted, device, monkeypatch):
    monkeypatch.setattr(group_ranking, "_CPU_CHUNK_SCORES", 40)  # Rank the rows in many chunks.
    preds, target, ids, weights = data = make_user_data()
    metrics = build_per_user_metrics(cm.AUROC("binary")).to(device)
    batches = zip(*(torch.from_numpy(array).to(device).chunk(3) for array in data), strict=True)
    for batch_index, (batch_preds, batch_target, batch_ids, batch_weights) in enumerate(batches):
        # Only the first batch has weights. Each `compute` sorts the rows stored so far.
        metrics.update(
            batch_preds,
            batch_target,
            batch_weights if weighted and not batch_index else None,
            batch_ids,
        )
        metrics.compute()
    # Rows that were passed without weights have weight 1. The first batch has 300 rows.
    weights[300 if weighted else 0 :] = 1
    assert_values_close(metrics.compute(), compute_expected_user_auroc(preds, target, ids, weights))
    assert_values_close(pickle.loads(pickle.dumps(metrics)).compute(), metrics.compute())


@pytest.mark.quick_sample(8)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("id_type", ["dense", "sparse", "indices", "clustered"])
def test_packed_ranking_matches_float64_ranking(id_type, dtype):
    """`statistics/packed_ranking.py` ranks scores of up to 32 bits by group.

    float64 scores use the slower `BatchedGroupRanking`, which gives the expected values.
    """
    preds, target, user_ids, _ = make_user_data()
    # Insert zeros and infinities of both signs, and ignored targets.
    preds[::7], preds[::11], preds[::13], preds[::17], target[::19] = 0, -0.0, np.inf, -np.inf, -1
    group_indices, group_count = np.unique(user_ids, return_inverse=True)[1], 70
    # "dense" ids lie in a narrow range, and "sparse" ids span most of int64. "indices" and
    # "clustered" use indices below `group_count`, of which the last ten or more have no rows.
    # "clustered" also constructs the metrics with `clustered=True`.
    user_ids = {"dense": user_ids, "sparse": group_indices * 2**58 + EXTREME_IDS[0]}.get(
        id_type, group_indices
    )
    task = {"task": "binary", "ignore_index": -1, "clustered": id_type == "clustered"}
    metric_classes = [cm.AUROC, cm.AveragePrecision, cm.EER, cm.BestThreshold, cm.ROC]
    members = [metric_class(**task) for metric_class in metric_classes]
    members += [cm.SensitivityAtSpecificity(**task, min_specificity=0.9), cm.RecallAtK(**task, k=2)]

    def compute_values(scores):
        metrics = cm.ByGroup(
            cm.MetricCollection(members).clone(), group_count if user_ids is group_indices else None
        )
        for batch in zip(
            *(np.array_split(array, 2) for array in (scores, target, user_ids)), strict=True
        ):
            metrics.update(*batch)
        return metrics.compute()

    scores = torch.from_numpy(preds).to(dtype)
    # Fail if these scores use the slower ranking.
    with mock.patch.object(groups, "BatchedGroupRanking", side_effect=AssertionError):
        packed_values = compute_values(scores)
    assert_values_close(packed_values, compute_values(scores.double()))


def test_group_mean_has_normal_interval_for_each_field():
    preds, target, ids, _ = make_user_data(group_count=25, row_count=3000)
    calibration_slope = cm.CalibrationSlope("binary", from_logits=True)
    metrics = build_per_user_metrics(calibration_slope)
    metrics.update(preds, target, groups=ids)
    intervals = metrics.interval()
    assert intervals.keys() == {"mean", "weighted"}
    for index, group_values in enumerate(metrics["per_user"].compute().values):
        group_values = group_values[~group_values.isnan()].numpy()
        expected = stats.norm.interval(0.95, group_values.mean(), stats.sem(group_values))
        assert_values_close([bound[index] for bound in intervals["mean"]], expected)


def compute_on_shard(rank, metrics, data, sharding):
    """Update `metrics` with the rows of `data` that `sharding` assigns to `rank`.

    Returns:
        The values of `metrics`, the interval of its member "mean", and the mean per-user AUROC of
        the same scores in float32, without weights.
    """
    rows_by_sharding = {
        "round robin": slice(rank, None, 2),
        "one rank": slice(0, 900 * rank),  # Rank 1 has all 900 rows.
        "replicas": slice(None),
    }
    preds, target, ids, weights = (array[rows_by_sharding[sharding]] for array in data)
    unweighted_metric = cm.ByGroup(cm.AUROC("binary"), reduce="mean")
    if len(preds):
        with use_kernel("reference"):
            metrics.update(preds, target, weights, ids)
            unweighted_metric.update(preds.astype(np.float32), target, ids)
    return metrics.compute(), metrics["mean"].interval(), unweighted_metric.compute()


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("sharding", ["round robin", "one rank", "replicas"])
@pytest.mark.slow
def test_group_rows_may_span_ranks(two_ranks, sharding):
    preds, target, ids, weights = data = make_user_data()
    metrics = build_per_user_metrics(cm.AUROC("binary"))
    metrics["loss"] = cm.ByGroup(cm.CrossEntropy("binary", from_logits=True), reduce="weighted")
    rank_results = two_ranks.run(compute_on_shard, metrics, data, sharding)
    expected_loss = sk.log_loss(target, 1 / (1 + np.exp(-preds)), sample_weight=weights)
    metrics.update(preds, target, weights, ids)
    for values, interval, unweighted_auroc in rank_results:
        assert_values_close(
            unweighted_auroc,
            compute_expected_user_auroc(preds, target, ids, np.ones(len(ids)))["mean"],
        )
        assert_values_close(values, compute_expected_user_auroc(*data) | {"loss": expected_loss})
        assert_values_close(interval, metrics["mean"].interval())


@pytest.mark.compiled_sample(cpu=(1, 1), triton=(0, 2))
@pytest.mark.parametrize("id_granularity", ["samples", "rows"])
def test_slices_aggregate_to_per_patient_dice(id_granularity, device, monkeypatch):
    """Each sample is one 2D slice of a patient's scan.

    "volume" is the Dice score of all of a patient's pixels, and "slice" is the mean over the
    patient's slices.
    """
    # Lower the number of stored tensors above which the accumulators of equal ids are summed.
    monkeypatch.setattr(groups, "_MAX_UNREDUCED_TENSORS", 3)
    generator = torch.Generator().manual_seed(0)
    preds, target = torch.randint(2, (2, 12, 5, 4), generator=generator)
    patient_ids = torch.tensor([40, 10**12, 40, -3] * 3)
    target[patient_ids == -3] = 0  # An empty mask has a Dice score of NaN.
    volume_metric, slice_metric = (
        cm.DiceScore("binary", multidim_average=multidim_average)
        for multidim_average in ("global", "mean")
    )
    members = {"volume": volume_metric, "slice": slice_metric}
    metrics = cm.ByGroup(cm.MetricCollection(members)).to(device)
    ids = patient_ids if id_granularity == "samples" else patient_ids[:, None, None].repeat(1, 5, 4)
    for batch in zip(*(tensor.to(device).split(3) for tensor in (preds, target, ids)), strict=True):
        metrics.update(*batch)
    # The accumulators of equal ids were summed. Otherwise each of the four batches would have added
    # its own tensors.
    assert len(metrics["volume"].rows) <= 4

    def compute_f1(slice_indices):
        return sk.f1_score(target[slice_indices].flatten(), preds[slice_indices].flatten())

    observed_groups = np.array([-3, 40, 10**12])
    slices_by_patient = [(patient_ids == patient).nonzero() for patient in (40, 10**12)]
    volume_dice = np.array([math.nan, *map(compute_f1, slices_by_patient)])
    mean_slice_dice = np.array(
        [
            math.nan,
            *(
                np.mean(list(map(compute_f1, patient_slices)))
                for patient_slices in slices_by_patient
            ),
        ]
    )
    assert_values_close(
        metrics.compute(),
        {"volume": (observed_groups, volume_dice), "slice": (observed_groups, mean_slice_dice)},
    )
    assert metrics["volume"].disparity().worst_group == observed_groups[np.nanargmin(volume_dice)]


def test_update_with_per_sample_ids_does_not_synchronize(emulated):
    metrics = cm.ByGroup(cm.MetricCollection([cm.AUROC("binary"), cm.F1Score("binary")])).cuda()
    batch = [torch.tensor(values).cuda() for values in ([0.9, 0.2, 0.6], [1, 0, 0], [5, 5, 9])]
    metrics.update(*batch)
    emulated.log.clear()
    metrics.update(*batch)
    assert not emulated.log.synchronizations
    assert metrics.compute()["F1Score"].values.tolist() == [1, 0]


@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.Recall, cm.ROC, cm.CalibrationSlope])
def test_empty_and_ignored_rows_create_no_groups(metric_class):
    metric = cm.ByGroup(metric_class("binary", ignore_index=-1))
    for batch in ([], [], []), ([0.5], [-1], [0]):
        metric.update(*batch)
        ids, values = metric.compute()
        assert len(ids) == len(values[0] if isinstance(values, tuple) else values) == 0
    metric.plot()
    metric.update([0.2, 0.9], [0, 1], [3, 3])
    assert metric.compute().groups.tolist() == [3]
    metric.plot()


@pytest.mark.usefixtures("reference")
@pytest.mark.quick_sample(4)
@pytest.mark.parametrize("reduce", ["mean", "weighted"])
@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.CrossEntropy])
def test_interval_over_groups_has_nominal_coverage(metric_class, reduce):
    rng, trial_count, group_count = np.random.default_rng(0), 300, 80
    ids = np.arange(trial_count * group_count).repeat(
        rng.integers(2, 30, trial_count * group_count)
    )
    target = (rng.random(len(ids)) < 0.4).astype(int)
    # The rows of a group share one margin, which makes them correlated.
    logits = rng.normal(0.6, 0.7, trial_count * group_count)[ids] * (2 * target - 1) + rng.normal(
        size=len(ids)
    )
    metric = cm.ByGroup(metric_class("binary", from_logits=True), reduce=reduce)
    # The value over the groups of all trials approximates the population value.
    true_value, covered_count = metric(logits, target, ids), 0
    split_points = np.searchsorted(ids, np.arange(1, trial_count) * group_count)
    for batch in zip(
        *(np.split(array, split_points) for array in (logits, target, ids)), strict=True
    ):
        metric.reset()
        metric.update(*batch)
        low, high = metric.interval()
        covered_count += bool(low <= true_value <= high)
    # The nominal coverage is 0.95, and its standard error over 300 trials is 0.013.
    assert 0.91 <= covered_count / trial_count <= 0.985


@pytest.mark.parametrize("group_count", [3, MAX_SEQUENTIAL_GROUPS + 1])
def test_indexed_groups_support_weighted_mean_and_per_group_intervals(group_count):
    data = make_data("binary", row_count=200)
    batch = data.preds, data.target, data.groups
    weighted_metric = cm.ByGroup(cm.Accuracy("binary"), group_count, reduce="weighted")
    assert_values_close(weighted_metric(*batch), sk.accuracy_score(data.target, data.preds >= 0.5))
    row_counts = np.bincount(data.groups)
    # Kish's effective sample size of the groups, which are weighted by their row counts.
    effective_count = row_counts.sum() ** 2 / (row_counts**2).sum()
    successes = float(weighted_metric.compute()) * effective_count
    assert_values_close(
        weighted_metric.interval(), proportion_confint(successes, effective_count, method="wilson")
    )
    per_group = cm.ByGroup(cm.AUROC("binary"), group_count)
    ungrouped_metric = cm.AUROC("binary")
    group_data = data[data.groups == 1]
    per_group.update(*batch)
    ungrouped_metric.update(group_data.preds, group_data.target)
    assert_values_close([bound[1] for bound in per_group.interval()], ungrouped_metric.interval())


def test_groups_may_be_given_by_name():
    recall_by_age = cm.ByGroup(cm.Recall("binary"), group_names=["young", "old"])
    metrics = cm.MetricCollection({"all": cm.Recall("binary"), "by_age": recall_by_age.clone()})
    ages = ["old", "young", "old"]
    for container in (list, tuple, np.array, lambda names: np.array(names, dtype=object)):
        assert recall_by_age([1, 1, 0], [1, 1, 1], container(ages)).tolist() == [1, 0.5]
        metrics.update([1, 1, 0], [1, 1, 1], groups=container(ages))
    assert cm.as_numbers(metrics) == {"all": 2 / 3, "by_age/young": 1, "by_age/old": 0.5}
    with pytest.raises(ValueError, match="'adult', which is not among"):
        metrics.update([1], [1], groups=["adult"])
    with pytest.raises(TypeError, match="List them as `group_names`"):
        cm.ByGroup(cm.Recall("binary"))([1], [1], ["old"])
    metrics.reset()
    metrics["reversed_names"] = cm.ByGroup(cm.Recall("binary"), group_names=["old", "young"])
    with pytest.raises(ValueError, match="the same `group_names`"):
        metrics.update([1], [1], groups=["old"])


class GroupOutputModule(PassthroughModule):
    def step(self, stage, batch, batch_idx):
        return dict(zip(("preds", "target", "groups"), batch, strict=True))


@pytest.mark.usefixtures("reference")
def test_grouped_report_logs_per_group_values_and_their_mean():
    data = make_data("multiclass", row_count=200, width=3)
    report = cm.ClassificationReport(**data.settings, class_names=["a", "b", "c"])
    batch = [data.get_tensor(name) for name in ("preds", "target", "groups")]
    per_group_report = cm.ByGroup(report, group_names=["x", "y", "z"])
    mean_report = cm.ByGroup(report, reduce="mean")
    assert len(per_group_report._state.accumulators) == 1
    trainer = create_trainer(
        Evaluator(per_group_report), Evaluator(mean_report.clone(prefix="mean/"))
    )
    (logged,) = trainer.validate(
        GroupOutputModule(), create_loader(*batch, batch_size=100), verbose=False
    )
    values_by_group = []
    for group in range(3):
        report.reset()
        report.update(*(tensor[batch[2] == group] for tensor in batch[:2]))
        values_by_group.append(cm.as_numbers(report))
    for key in values_by_group[0]:
        member_name, *key_suffix = key.split("/")
        values = [group_values[key] for group_values in values_by_group]
        assert_values_close(
            [
                logged["/".join(["val", member_name, group_name, *key_suffix])]
                for group_name in "xyz"
            ],
            values,
        )
        assert_values_close(logged[f"val/mean/{key}"], np.mean(values))


def test_unsupported_uses_of_group_ids_raise_and_preserve_state():
    metric = cm.ByGroup(cm.AUROC("binary"))
    for ids, error, message in [
        ([1.0, 2.0], TypeError, "large ids would collide"),
        ([1, 2, 3], ValueError, r"`groups` has shape \(3,\)"),
        (None, ValueError, "needs `groups`"),
    ]:
        with pytest.raises(error, match=message):
            metric.update([0.2, 0.9], [0, 1], ids)
    assert metric.update_count == 0
    with pytest.raises(ValueError, match='`reduce="mean"`'):
        metric.interval()
    with pytest.warns(UserWarning, match='`reduce="mean"`, or `num_groups`'):
        assert cm.as_numbers(metric) == {}
    with pytest.raises(ValueError, match="by_id"):
        cm.AUROC("binary").merge_state(metric)
    with pytest.raises(ValueError, match="not values per sample"):
        cm.ByGroup(cm.F1Score("binary", multidim_average="samplewise"))
    with pytest.raises(ValueError, match=r"'ROC' cannot be evaluated by group.*no mean"):
        cm.ByGroup(cm.MetricCollection([cm.ROC("binary")]), reduce="mean")
    with pytest.raises(TypeError, match="'MeanMetric' cannot be evaluated by group"):
        cm.ByGroup(cm.MetricCollection([torchmetrics.MeanMetric()]))

"""Cluster intervals: their definition, their invariances and their errors.

The *full range* is the interval of all values that a metric can take, such as (0, 1).
"""

import hashlib
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics as sk

import torch_clfmetrics as cm
from benchmarks.coverage import simulate_patients
from tests.conformance.case import assert_values_close
from tests.conformance.catalogue import LOSS_DIFFERENCE_TOLERANCE, iterate_metrics
from tests.conformance.data import TASKS, make_data
from tests.kernels.selection import use_kernel
from tests.support.collectives import get_collective_count
from torch_clfmetrics.kernels.cpu import ranking

CLUSTERED_BINARY = {"task": "binary", "from_logits": True, "clustered": True}
# The hash of `kernels/buckets.py`, which maps a cluster id to `BUCKET_TABLE[id % HASH_PERIOD]`.
HASH_PERIOD = 65_521
BUCKET_TABLE = np.frombuffer(hashlib.shake_128().digest(HASH_PERIOD), np.uint8) % 64


def generate_patient_rows(patient_count=100, weighted=True, seed=0):
    """Return binary logits and targets with one row per visit. Each patient is a cluster."""
    return simulate_patients(np.random.default_rng(seed), patient_count, weighted)


def update_metric(metric, rows):
    metric.update(rows.preds, rows.target, rows.weights, clusters=rows.clusters)
    return metric


def generate_cluster_ids(data):
    """Return a random cluster id for each row of `data`. Each cluster has two rows."""
    return torch.from_numpy(
        np.random.default_rng(0).integers(-(2**62), 2**62, len(data) // 2)
    ).repeat(2)


def compute_effective_cluster_count(cluster_weights):
    """Return Carter, Schnepel and Steigerwald's effective cluster count.

    `cluster_weights` has the total weight of each cluster. As in `intervals/units.py`, the result
    is at least 8, or the number of nonempty clusters if that is smaller.
    """
    return max(
        (cluster_weights**2).sum() ** 2 / (cluster_weights**4).sum(),
        min(8, np.count_nonzero(cluster_weights)),
    )


def compute_expected_interval(compute_value, weights, cluster_ids, memberships):
    """Compute the jackknife over 64 buckets, and Student's 95% t interval on the logit scale.

    Args:
        compute_value: A function from the rows' weights to the metric's value.
        weights: The weight of each row.
        cluster_ids: The cluster id of each row.
        memberships: For each outcome that the metric needs, such as the positives, the extent to
            which each row belongs to it. The outcome with the smallest effective cluster count
            determines the degrees of freedom.

    Returns:
        The lower and the upper bound.
    """
    buckets, value = BUCKET_TABLE[cluster_ids % HASH_PERIOD], compute_value(weights)
    jackknife_values = np.array(
        [compute_value(weights * (buckets != bucket)) for bucket in range(64)]
    )
    bias_corrected = value - 63 * (jackknife_values.mean() - value)
    standard_error = math.sqrt(63 * ((jackknife_values - value) ** 2).mean())
    bucket_weights_by_outcome = [
        np.bincount(buckets, weights * membership, 64) for membership in memberships
    ]
    effective_count = min(map(compute_effective_cluster_count, bucket_weights_by_outcome))
    return tuple(
        expit(
            stats.t.interval(
                0.95,
                effective_count - 1,
                logit(bias_corrected),
                standard_error / bias_corrected / (1 - bias_corrected),
            )
        )
    )


@pytest.mark.parametrize(
    ("metric_class", "oracle", "required_labels"),
    [
        (
            cm.F1Score,
            lambda target, logits, **options: sk.f1_score(target, logits >= 0, **options),
            [1],
        ),
        (cm.AUROC, sk.roc_auc_score, [0, 1]),
        (cm.AveragePrecision, sk.average_precision_score, [1]),
    ],
)
def test_interval_matches_jackknife_of_sklearn_score(metric_class, oracle, required_labels, device):
    rows = generate_patient_rows(24)
    preds, _, target, weights, cluster_ids = (column.numpy() for column in rows)
    # `required_labels` lists the target values without which the metric is undefined.
    memberships = [target == label for label in required_labels]
    expected = compute_expected_interval(
        lambda row_weights: oracle(target, preds, sample_weight=row_weights),
        weights,
        cluster_ids,
        memberships,
    )
    actual = update_metric(
        metric_class(**CLUSTERED_BINARY).to(device),
        rows._make(tensor.to(device) for tensor in rows),
    ).interval()
    assert_values_close(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("options", [{"multi_class": "ovo"}, {"average": "micro"}])
def test_multiclass_auroc_interval_matches_jackknife(options):
    data = make_data("multiclass", row_count=32, width=3)
    metric = cm.AUROC(**data.settings, **options, clustered=True)
    cluster_ids = generate_cluster_ids(data)
    metric.update(data.preds, data.target, clusters=cluster_ids)

    def compute_auroc(weights):
        is_included = weights > 0
        return sk.roc_auc_score(
            data.target[is_included], data.preds[is_included], **{"multi_class": "ovr"} | options
        )

    buckets = BUCKET_TABLE[cluster_ids.numpy() % HASH_PERIOD]
    buckets_per_class = [len(set(buckets[data.target == label])) for label in range(3)]
    # With a harmonic mean below 6 buckets per class, the interval would be the metric's full range.
    assert stats.hmean(buckets_per_class) >= 6
    one_hot = np.eye(3)[data.target]
    # AUROC needs positives and negatives. The micro average weights all of them equally. The macro
    # average of "ovo" weights each by 1 / the number of positives, or of negatives, of its class.
    outcomes = (one_hot, 1 - one_hot)
    memberships = [
        (outcome if "average" in options else outcome / outcome.sum(0)).sum(1)
        for outcome in outcomes
    ]
    expected = compute_expected_interval(
        compute_auroc, np.ones(32), cluster_ids.numpy(), memberships
    )
    assert_values_close(metric.interval(), expected, rtol=1e-10)


def test_jackknife_of_score_histograms_approximates_jackknife_of_rows():
    rows = generate_patient_rows(1500)
    preds, _, target, weights, cluster_ids = (column.numpy() for column in rows)
    compute_average_precision = partial(sk.average_precision_score, target, preds)
    low, high = compute_expected_interval(
        lambda row_weights: compute_average_precision(sample_weight=row_weights),
        weights,
        cluster_ids,
        [target == 1],
    )
    actual = update_metric(cm.AveragePrecision(**CLUSTERED_BINARY), rows).interval()
    assert_values_close(actual, (low, high), atol=(high - low) / 100)


def test_mean_loss_matches_statsmodels_cluster_robust_error():
    standard_error_ratios = []
    for seed in range(40):
        rows = generate_patient_rows(300, seed=seed)
        losses = np.logaddexp(0, rows.preds.numpy() * (1 - 2 * rows.target.numpy()))
        fit = sm.WLS(losses, np.ones(len(losses)), rows.weights.numpy()).fit(
            cov_type="cluster", cov_kwds={"groups": rows.clusters.unique(return_inverse=True)[1]}
        )
        bucket_weights = np.bincount(BUCKET_TABLE[rows.clusters % HASH_PERIOD], rows.weights)
        effective_count = compute_effective_cluster_count(bucket_weights)
        low, high = update_metric(cm.CrossEntropy(**CLUSTERED_BINARY), rows).interval()
        standard_error_ratios.append(
            float(high - low) / (2 * stats.t.ppf(0.975, effective_count - 1) * fit.bse[0])
        )
    # A standard error from 64 buckets has a relative standard deviation of 1 / sqrt(2 * 63), or
    # 0.09. That of the mean of 40 ratios is about a sixth as large.
    assert np.std(standard_error_ratios) < 0.11
    assert np.mean(standard_error_ratios) == pytest.approx(1, abs=0.04)


def create_unclustered_and_clustered_collections(data):
    """Return two collections of all one-model metrics. The second has `clustered=True`."""
    members = {
        name: member
        for name, case, member in iterate_metrics(data)
        if "second_preds" not in case.update_argument_names
    }

    def make_clustered(metric):
        if isinstance(metric, cm.ByGroup):
            return type(metric)(
                **metric._get_init_arguments() | {"metric": make_clustered(metric.metric)}
            )
        return type(metric)(**metric._get_init_arguments() | {"clustered": True})

    return cm.MetricCollection(members), cm.MetricCollection(
        {name: make_clustered(member) for name, member in members.items()}
    )


def update_and_compute(rank, metrics, shards):
    """Return the values and the intervals after updating with the batches of `shards[rank]`."""
    with use_kernel("reference"):
        for batch in shards[rank]:
            metrics.update(*batch)
    # `independent=True` affects only the means over groups. It declares the groups independent.
    return metrics.compute(), metrics.interval(independent=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_values_and_intervals_are_invariant_to_batches_and_ranks(task, three_ranks):
    data = make_data(task, row_count=240, width=3, weight_type="fractional")
    unclustered, clustered = create_unclustered_and_clustered_collections(data)
    columns = [
        *map(data.get_tensor, ("preds", "target", "weights", "groups")),
        generate_cluster_ids(data),
    ]
    values, intervals = update_and_compute(0, clustered.clone(), [[columns]])
    with use_kernel("reference"):
        unclustered.update(*columns[:4])  # All columns but the cluster ids.
    assert_values_close(values, unclustered.compute(), rtol=1e-9, atol=1e-13)
    # All metrics that log scalars have an interval, except for the three classes named below.
    logged_metric_classes = {
        type(member)
        for key, member in unclustered.items()
        if any(member._iterate_logged_entries()) or member._output.name == "SCALAR"
    }
    names_without_interval = {
        metric_class.__name__
        for metric_class in logged_metric_classes - {type(unclustered[key]) for key in intervals}
    }
    assert names_without_interval <= {"BaselineAccuracy", "BrierDecomposition", "Likelihood"}

    permutation = torch.randperm(240, generator=torch.Generator().manual_seed(0))
    batches = [[column[row_indices] for column in columns] for row_indices in permutation.split(70)]
    for _, rank_intervals in three_ranks.run(
        update_and_compute, clustered, [batches[:3], [], batches[3:]]
    ):
        assert_values_close(rank_intervals, intervals, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("cluster_granularity", [None, "per_image", "per_pixel"])
def test_segmentation_interval_is_equal_on_every_kernel(cluster_granularity, device):
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(3, (40, 5, 4), generator=generator)
    preds = torch.randn(40, 3, 5, 4, generator=generator) + torch.eye(3)[target].movedim(3, 1)
    clusters = {
        None: None,
        "per_image": torch.arange(40) // 2,
        # Runs of about 30 pixels share an id, so clusters cross the boundaries of the images.
        "per_pixel": target.flatten().cumsum(0).view_as(target) // 30,
    }[cluster_granularity]
    task = {"task": "multiclass", "num_classes": 3, "from_logits": True, "clustered": True}
    weights = groups = None

    def compute_value_and_interval(device):
        members = [
            metric_class(**task) for metric_class in (cm.JaccardIndex, cm.CrossEntropy, cm.AUROC)
        ]
        metrics = cm.MetricCollection(members).to(device)
        batch = [
            None if tensor is None else tensor.to(device)
            for tensor in (preds, target, weights, groups, clusters)
        ]
        return metrics(*batch), metrics.interval()

    with use_kernel("reference"):
        expected = compute_value_and_interval("cpu")
    assert_values_close(compute_value_and_interval(device), expected, **LOSS_DIFFERENCE_TOLERANCE)


def test_clustered_update_does_not_synchronize(emulated):
    rows = generate_patient_rows()
    rows = rows._make(tensor.cuda() for tensor in rows)
    metric = cm.F1Score(**CLUSTERED_BINARY).cuda()
    for clusters in (rows.clusters, None):
        metric.update(rows.preds, rows.target, clusters=clusters)  # This compiles the kernel.
        sync_count = len(emulated.log.synchronizations)
        metric.update(rows.preds, rows.target, clusters=clusters)
        assert len(emulated.log.synchronizations) == sync_count


def test_samples_are_default_clusters_for_any_batching():
    rows = generate_patient_rows(40)
    preds, target = (column[:240].view(60, 4) for column in (rows.preds, rows.target))
    with_ids, without_ids = cm.F1Score(**CLUSTERED_BINARY), cm.F1Score(**CLUSTERED_BINARY)
    # The default cluster ids number the samples from 1.
    with_ids.update(preds.flatten(), target.flatten(), clusters=torch.arange(240) // 4 + 1)
    for start in range(0, 60, 7):
        # Alternate between `update` and `forward`.
        (without_ids if start % 2 else without_ids.update)(
            preds[start : start + 7], target[start : start + 7]
        )
    assert_values_close(without_ids.interval(), with_ids.interval())


def count_collectives_and_compute_bounds(rank, metrics, shards):
    """Return the number of collectives that `interval` runs, and its result."""
    metrics.update(*shards[rank])
    metrics.compute()  # The first sync also compares the ranks' settings.
    initial_count, bounds = get_collective_count(), metrics.interval()
    return get_collective_count() - initial_count, bounds


@pytest.mark.slow
def test_interval_of_fixed_size_accumulators_takes_one_collective(three_ranks):
    rows = generate_patient_rows(40)
    preds, target = (column[:240].view(3, 4, 20) for column in (rows.preds, rows.target))
    metrics = cm.MetricCollection(
        [cm.Accuracy(**CLUSTERED_BINARY), cm.BrierScore(**CLUSTERED_BINARY)]
    )
    for collective_count, bounds in three_ranks.run(
        count_collectives_and_compute_bounds, metrics, list(zip(preds, target, strict=True))
    ):
        assert collective_count == 1
        assert 0 < bounds["Accuracy"].low < bounds["Accuracy"].high < 1


def test_replicas_count_their_clusters_once(two_ranks):
    """Replicas are ranks that were updated with identical rows."""
    rows = generate_patient_rows(40)
    metrics = cm.MetricCollection([cm.Accuracy(**CLUSTERED_BINARY), cm.AUROC(**CLUSTERED_BINARY)])
    results = two_ranks.run(
        count_collectives_and_compute_bounds, metrics, [(rows.preds, rows.target)] * 2
    )
    metrics.update(rows.preds, rows.target)
    assert_values_close([bounds for _, bounds in results], [metrics.interval()] * 2)


def test_interval_is_invariant_to_weight_scale():
    rows = generate_patient_rows()
    metric_classes = (cm.F1Score, cm.CrossEntropy, cm.AveragePrecision, cm.EER, cm.CalibrationError)
    with_small_weights, with_large_weights = (
        update_metric(
            cm.MetricCollection(
                [metric_class(**CLUSTERED_BINARY) for metric_class in metric_classes]
            ),
            rows._replace(weights=rows.weights * scale),
        )
        for scale in (2.0**-10, 2.0**20)
    )
    assert_values_close(with_small_weights.interval(), with_large_weights.interval(), rtol=1e-9)


def test_exact_ranking_sorts_once():
    members = [
        cm.AUROC(**CLUSTERED_BINARY),
        cm.AveragePrecision(**CLUSTERED_BINARY),
        cm.BestThreshold(**CLUSTERED_BINARY),
    ]
    metrics = update_metric(cm.MetricCollection(members), generate_patient_rows())
    # `count_small_chunk` sorts the stored scores.
    with mock.patch.object(ranking, "count_small_chunk", wraps=ranking.count_small_chunk) as spy:
        assert len(metrics.interval()) == 3
    assert spy.call_count == 1


def test_group_interval_equals_interval_of_its_rows():
    rows = generate_patient_rows()
    groups = torch.arange(len(rows.target)) % 2
    for metric_class in (cm.F1Score, cm.AveragePrecision):
        by_group = cm.ByGroup(metric_class(**CLUSTERED_BINARY), 2)
        by_group.update(rows.preds, rows.target, groups, rows.weights, rows.clusters)
        single_group = update_metric(
            metric_class(**CLUSTERED_BINARY), rows._make(column[groups == 1] for column in rows)
        )
        assert_values_close([bound[1] for bound in by_group.interval()], single_group.interval())


@pytest.mark.parametrize(
    "metric_class", [cm.Recall, cm.F1Score, cm.AUROC, cm.AveragePrecision, cm.EER]
)
def test_too_few_positive_clusters_give_full_range(metric_class):
    rows = generate_patient_rows()
    # Keep the positives of only 5 clusters. An interval narrower than (0, 1) needs 6.
    is_positive_cluster = torch.isin(rows.clusters, rows.clusters[rows.target == 1].unique()[:5])
    with pytest.warns(UserWarning, match="too few clusters"):
        assert update_metric(
            metric_class(**CLUSTERED_BINARY),
            rows._replace(target=rows.target * is_positive_cluster),
        ).interval() == (0, 1)


def test_too_few_clusters_give_full_range_and_empty_state_gives_nan():
    assert torch.stack(cm.CrossEntropy(**CLUSTERED_BINARY).interval()).isnan().all()
    with pytest.warns(UserWarning, match="too few clusters"):
        assert update_metric(
            cm.Perplexity(**CLUSTERED_BINARY), generate_patient_rows(5)
        ).interval() == (1, math.inf)


@pytest.mark.slow
def test_only_rare_class_gets_full_range():
    target = torch.tensor([0, 1] * 50 + [2] * 3)
    metric = cm.Recall("multiclass", num_classes=3, average=None, clustered=True)
    # Every seventh row is predicted as class 2, so that classes 0 and 1 have some errors.
    metric.update(target.where(torch.arange(103) % 7 > 0, 2), target)
    with pytest.warns(UserWarning, match="for those classes"):
        low, high = metric.interval()
    assert (high - low < 0.4).tolist() == [True, True, False]


def test_perfect_model_gets_clopper_pearson_interval():
    metric = cm.Accuracy("binary", clustered=True)
    metric.update(torch.ones(12, 1000), torch.ones(12, 1000))
    # The 12 samples have the default cluster ids 1 to 12. Each nonempty bucket is one trial.
    bucket_count = len(set(BUCKET_TABLE[1:13]))
    assert_values_close(
        metric.interval(), stats.binomtest(bucket_count, bucket_count).proportion_ci()
    )


@pytest.mark.parametrize(
    ("metric", "clusters", "error", "message"),
    [
        (cm.F1Score("binary"), [1, 2], ValueError, "clustered=True"),
        (cm.MetricCollection(cm.F1Score("binary")), [1, 2], ValueError, "clustered=True"),
        (cm.F1Score(**CLUSTERED_BINARY), [1, 2, 3], ValueError, r"`clusters` has shape \(3,\)"),
        (cm.F1Score(**CLUSTERED_BINARY), [1.0, 2.0], TypeError, "`clusters` must hold integers"),
        (cm.F1Score(**CLUSTERED_BINARY), ["a", "b"], TypeError, "`clusters` must be"),
        (cm.DiceScore(**CLUSTERED_BINARY), [[1, 1], [1, 2]], ValueError, "one id per sample"),
        (cm.ExactMatch(**CLUSTERED_BINARY), [[1, 1], [1, 2]], ValueError, "one id per sample"),
    ],
)
def test_invalid_clusters_raise_and_leave_state_unchanged(metric, clusters, error, message):
    with pytest.raises(error, match=message):
        metric.update([[0.9, 0.2], [0.6, 0.1]], [[1, 0], [0, 1]], clusters=clusters)
    assert not any(module.totals.any() for module in metric.modules() if hasattr(module, "totals"))


def test_unclustered_member_rejects_clustered_rows():
    metrics = cm.MetricCollection(
        [cm.F1Score(**CLUSTERED_BINARY), cm.Accuracy("binary", from_logits=True)]
    )
    with pytest.raises(ValueError, match="correlated"):
        update_metric(metrics, generate_patient_rows(weighted=False)).interval()


def test_unsupported_clustered_metric_error_names_alternative():
    with pytest.raises(ValueError, match=r"64 copies.*pass `clustered=False`"):
        cm.ConfusionMatrix("multiclass", num_classes=2000, clustered=True)
    with pytest.raises(ValueError, match="use `Compare"):
        cm.McNemarTest(**CLUSTERED_BINARY)


def test_clustered_state_loads_only_into_clustered_metric():
    metric = update_metric(cm.AveragePrecision(**CLUSTERED_BINARY), generate_patient_rows())
    loaded = cm.AveragePrecision(**CLUSTERED_BINARY)
    loaded.load_state_dict(metric.metric_state)
    assert loaded.interval() == metric.interval()
    with pytest.raises(ValueError, match="clustered is True in the loaded state"):
        cm.AveragePrecision("binary", from_logits=True).load_state_dict(metric.metric_state)


def test_multilabel_log_likelihood_interval_allows_unequal_label_counts(reference):
    """Label 0 is ignored in 90% of the rows, so the two labels have different row counts."""
    generator, shape = torch.Generator().manual_seed(0), (2_000, 2)
    preds = torch.rand(shape, generator=generator, dtype=torch.float64)
    target = torch.bernoulli(preds, generator=generator).long()
    target[200:, 0] = -1
    metric = cm.LogLikelihood("multilabel", num_labels=2, ignore_index=-1, clustered=True)
    metric.update(preds, target)
    log_probabilities = torch.where(target == 1, preds, 1 - preds).log()
    expected = log_probabilities[target >= 0].sum().item() / 2
    low, high = metric.interval()
    assert metric.compute().item() == pytest.approx(expected)
    # The standard error of the mean of 2,200 losses is about 2.5% of that mean.
    assert 1.15 * expected < low < expected < high < 0.85 * expected

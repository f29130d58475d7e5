"""Intervals over samples or groups, when there are few of them or a cluster spans several."""

import pytest
import torch
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close

pytestmark = pytest.mark.usefixtures("reference")
TASK_SETTINGS = {"task": "multiclass", "num_classes": 3, "from_logits": True}
GENERATOR = torch.Generator().manual_seed(0)
LAZY_LOGITS = cm.LazyLogits(
    torch.randn(48, 4, 2, generator=GENERATOR), torch.randn(3, 2, generator=GENERATOR)
)
TARGET = torch.randint(3, (48, 4), generator=GENERATOR)
# Each user is a group of two samples, and each family is a cluster of three users.
USER_IDS, FAMILY_IDS = torch.arange(48) // 2, torch.arange(48) // 6
parametrize_dense_and_lazy = pytest.mark.parametrize(
    "preds", [LAZY_LOGITS.materialize(), LAZY_LOGITS], ids=["dense", "lazy"]
)


def update_in_collection(metric, preds, **kwargs):
    """Update `metric` in a collection, whose clustered member makes it accept `clusters`."""
    metrics = cm.MetricCollection(
        {"tested": metric, "clustered": cm.Accuracy(**TASK_SETTINGS, clustered=True)}
    )
    metrics.update(preds, TARGET, **kwargs)
    return metrics["tested"]


@parametrize_dense_and_lazy
@pytest.mark.parametrize("num_groups", [None, 24])
@pytest.mark.parametrize("clustered", [False, True])
def test_group_mean_interval_rejects_clusters_that_differ_from_groups(preds, num_groups, clustered):
    def create_group_mean(**kwargs):
        metric = cm.ByGroup(
            cm.Accuracy(**TASK_SETTINGS, clustered=clustered), num_groups, reduce="mean"
        )
        return update_in_collection(metric, preds, groups=USER_IDS, **kwargs)

    with_clusters, expected = create_group_mean(clusters=FAMILY_IDS), create_group_mean().interval()
    # A cluster that contains several groups makes those groups correlated.
    with pytest.raises(ValueError, match="may join groups"):
        with_clusters.clone().interval()
    assert_values_close(with_clusters.interval(independent=True), expected)
    # The clusters may be another view of the tensor that holds the groups.
    assert_values_close(create_group_mean(clusters=USER_IDS[:]).interval(), expected)


@parametrize_dense_and_lazy
@pytest.mark.parametrize("metric_class", [cm.DiceScore, cm.ExactMatch])
def test_per_sample_interval_of_unclustered_metric_rejects_cluster_ids(preds, metric_class):
    with_clusters = update_in_collection(metric_class(**TASK_SETTINGS), preds, clusters=FAMILY_IDS)
    with pytest.raises(ValueError, match="clustered=True"):
        with_clusters.interval()
    assert_values_close(
        with_clusters.interval(independent=True),
        update_in_collection(metric_class(**TASK_SETTINGS), preds).interval(),
    )


def test_empty_cluster_list_is_accepted():
    metric = cm.Accuracy("binary", clustered=True)
    metric.update([], [], clusters=[])
    assert metric([1, 0], [1, 1], clusters=[7, 8]) == metric.compute() == 0.5


@pytest.mark.filterwarnings("error::UserWarning")
def test_mean_loss_of_few_samples_has_full_range():
    """With fewer than 20 samples, the interval spans all possible perplexities."""
    metric = cm.Perplexity(**TASK_SETTINGS, multidim_average="mean")
    metric.update(LAZY_LOGITS[:19], TARGET[:19])
    with pytest.warns(UserWarning, match="needs 20, but has 19"):
        assert_values_close(metric.interval(), (1, torch.inf))
    metric.update(LAZY_LOGITS[19:20], TARGET[19:20])
    assert 1 < metric.interval().low < metric.interval().high < torch.inf


@pytest.mark.filterwarnings("error::UserWarning")
def test_mean_score_of_few_samples_assumes_largest_variance():
    preds, target = [[1, 1, 1, 0]] * 4 + [[1, 1, 0, 0]], [[1, 1, 1, 1]] * 5
    by_sample = cm.Accuracy("binary", multidim_average="mean")
    by_sample.update(preds, target)
    by_group = cm.ByGroup(cm.Accuracy("binary"), reduce="mean")
    by_group.update(preds, target, groups=torch.arange(5))
    for metric in (by_sample, by_group):
        # The five samples have a mean accuracy of 0.7, and each counts as one Bernoulli trial.
        assert_values_close(metric.interval(), proportion_confint(0.7 * 5, 5, method="wilson"))

"""A subclass's `update`, `compute` and `reset` run wherever they would in torchmetrics."""

import pickle

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torchmetrics.classification import BinaryAccuracy

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.catalogue import get_simplest_options
from tests.conformance.data import make_data

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
BATCHES = [
    (torch.tensor([0.1, 0.2, 0.9, 0.7]), torch.tensor([1, 1, 0, 1])),
    (torch.tensor([0.8, 0.6, 0.3]), torch.tensor([1, 1, 1])),
]


# Mixins that override standard methods, for a metric of this library or of torchmetrics.
class ComplementsScores:
    def update(self, preds, target):
        super().update(1 - preds, target)


class ComplementsValue:
    def compute(self):
        return 1 - super().compute()


class UpdatesInChunks:
    def update(self, preds, target, chunk_size=2):
        for chunk in zip(preds.split(chunk_size), target.split(chunk_size), strict=True):
            super().update(*chunk)


class AddsState:
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.add_state("score_sum", torch.tensor(0.0), "sum")

    def update(self, preds, target):
        super().update(preds, target)
        self.score_sum += preds.sum()

    def compute(self):
        return super().compute() + self.score_sum


class DoublesBatchValue(ComplementsScores):
    def forward(self, preds, target):
        return 2 * super().forward(preds, target)


class AccuracyWithAddedState(AddsState, cm.Accuracy):
    pass


def create_accuracy_and_oracle(mixin):
    """Return this library's and torchmetrics' binary accuracy, both with `mixin`."""
    return type("Subclass", (mixin, cm.Accuracy), {})("binary"), type(
        "Subclass", (mixin, BinaryAccuracy), {}
    )()


def run_epochs(metric):
    """Run one epoch with `forward` and one with `update`, and return all results."""
    values = []
    for method in metric, metric.update:
        values += [method(*batch) for batch in BATCHES]
        values.append(metric.compute())
        metric.reset()
    return values


@pytest.mark.parametrize(
    "collection_class", [None, cm.MetricCollection, torchmetrics.MetricCollection]
)
@pytest.mark.parametrize(
    "mixin", [ComplementsScores, ComplementsValue, UpdatesInChunks, AddsState, DoublesBatchValue]
)
def test_overrides_match_torchmetrics(mixin, collection_class):
    metric, oracle = create_accuracy_and_oracle(mixin)
    if collection_class:
        metric = collection_class({"subclass": metric, "base": cm.Accuracy("binary")})
        members = {"subclass": oracle, "base": BinaryAccuracy()}
        oracle = torchmetrics.MetricCollection(members, compute_groups=False)
    torch.testing.assert_close(run_epochs(metric), run_epochs(oracle), check_dtype=False)


@pytest.mark.quick_sample(8)
@pytest.mark.parametrize("case", [case for case in CASES if not case.construct], ids=repr)
def test_forward_of_every_metric_runs_overridden_update_and_compute(case):
    class Subclass(case.metric_class):
        def update(self, batch):
            super().update(*map(batch.get_tensor, case.update_argument_names))

        def compute(self):
            return {"value": super().compute()}

    data = make_data(case.tasks[0])
    options = get_simplest_options(CASES.index(case), data.task, data.width)
    metric = Subclass(**data.settings, **options)
    for batch in data[:30], data[30:]:
        case.assert_matches(
            metric(batch)["value"], case.oracle(batch, **options), **case.get_tolerance(data)
        )
    case.assert_matches(
        metric.compute()["value"], case.oracle(data, **options), **case.get_tolerance(data)
    )


@pytest.mark.slow
def test_forward_on_gpu_concatenates_stored_rows_of_several_updates(cuda):
    class ChunkedAUROC(UpdatesInChunks, cm.AUROC):
        pass

    data, metric = make_data("binary", row_count=20), ChunkedAUROC("binary").to(cuda)
    for batch in data[:10].to(cuda), data[10:].to(cuda):
        actual = metric(batch.get_tensor("preds"), batch.get_tensor("target"), chunk_size=5)
        assert_values_close(actual, sk.roc_auc_score(batch.target, batch.preds))
    assert_values_close(metric.compute(), sk.roc_auc_score(data.target, data.preds))


def test_overridden_reset_runs_before_collection_clears_state():
    class StoresValueOnReset(cm.Accuracy):
        def reset(self):
            self.last_value = self.compute()
            super().reset()

    metrics = cm.MetricCollection({"a": cm.Recall("binary"), "b": StoresValueOnReset("binary")})
    metrics.update(*BATCHES[0])
    metrics.reset()
    assert metrics["b"].last_value == 0.25


def test_added_states_are_copied_and_merged():
    metric = AccuracyWithAddedState("binary")
    metric.update(*BATCHES[1])
    metric.merge_state(pickle.loads(pickle.dumps(metric)))
    # The batch has an accuracy of 2/3 and a score sum of 1.7, which the merge doubles.
    assert metric.compute().item() == pytest.approx(2 / 3 + 2 * 1.7)


class AccuracyWithMeanState(cm.Accuracy):
    def __init__(self, batch_mean, update_count):
        super().__init__("binary")
        self.add_state("batch_mean", torch.tensor(batch_mean), "mean")
        for _ in range(update_count):
            self.update(*BATCHES[0])


@pytest.mark.parametrize(("local_count", "incoming_count"), [(3, 1), (1, 3), (0, 2), (2, 0)])
def test_merge_weights_added_mean_state_by_update_counts(local_count, incoming_count):
    metric = AccuracyWithMeanState(2.0, local_count)
    metric.merge_state(AccuracyWithMeanState(10.0, incoming_count))
    expected = (2 * local_count + 10 * incoming_count) / (local_count + incoming_count)
    assert metric.batch_mean.item() == pytest.approx(expected)


def test_merge_counts_loaded_mean_state_as_one_update():
    saved_metric, loaded_metric = AccuracyWithMeanState(10.0, 1), AccuracyWithMeanState(0.0, 0)
    saved_metric.persistent(True)
    loaded_metric.load_state_dict(saved_metric.state_dict())
    metric = AccuracyWithMeanState(2.0, 1)
    metric.merge_state(loaded_metric)
    assert metric.batch_mean.item() == pytest.approx((2 + 10) / 2)


def test_forward_broadcasts_default_of_added_mean_state():
    class StoresScores(AccuracyWithMeanState):
        def update(self, preds, target):
            super().update(preds, target)
            self.batch_mean = preds

    metric, (preds, target) = StoresScores(0.0, 0), BATCHES[0]
    metric(preds, target)
    torch.testing.assert_close(metric.batch_mean, preds)


def test_merge_without_added_state_raises_and_adds_no_rows():
    metric = AccuracyWithAddedState("binary")
    metric.update(*BATCHES[0])
    totals_before, incomplete_state = metric.totals.clone(), dict(metric.metric_state)
    del incomplete_state["score_sum"]
    with pytest.raises(ValueError, match="score_sum"):
        metric.merge_state(incomplete_state)
    assert torch.equal(metric.totals, totals_before)


def evaluate_added_state_on_rank(rank):
    """Return the value of `forward` on this rank's batch, and those of two `compute` calls."""
    metric = AccuracyWithAddedState("binary")
    batch_value = metric(*BATCHES[rank])
    return [batch_value.item(), metric.compute().item(), metric.compute().item()]


@pytest.mark.slow
def test_added_states_are_synced_in_compute_only(two_ranks):
    rank_0_values, rank_1_values = two_ranks.run(evaluate_added_state_on_rank)
    # The two batches have accuracies of 1/4 and 2/3, and score sums of 1.9 and 1.7.
    epoch_value = 3 / 7 + 1.9 + 1.7
    assert rank_0_values == pytest.approx([1 / 4 + 1.9, epoch_value, epoch_value])
    assert rank_1_values == pytest.approx([2 / 3 + 1.7, epoch_value, epoch_value])


def test_interval_supports_overridden_update_but_not_compute_or_evaluate():
    update_overriding_metric, compute_overriding_metric = (
        create_accuracy_and_oracle(ComplementsScores)[0],
        create_accuracy_and_oracle(ComplementsValue)[0],
    )
    base_metric, (preds, target) = cm.Accuracy("binary"), BATCHES[0]
    update_overriding_metric.update(preds, target)
    base_metric.update(1 - preds, target)
    assert_values_close(update_overriding_metric.interval(), base_metric.interval())
    with pytest.raises(ValueError, match="overrides `compute`"):
        compute_overriding_metric.interval()
    metrics = cm.MetricCollection({"a": compute_overriding_metric, "b": cm.Recall("binary")})
    metrics.update(preds, target)
    assert list(metrics.interval()) == ["b"]

    class DoubledAccuracy(cm.Accuracy):
        def evaluate(self, view):
            return 2 * super().evaluate(view)

    for metric in DoubledAccuracy("binary"), cm.ByGroup(DoubledAccuracy("binary"), 2):
        with pytest.raises(ValueError, match="overrides `evaluate`"):
            metric.interval()


@pytest.mark.parametrize("wrapper", [cm.ByGroup, cm.Compare])
@pytest.mark.parametrize("mixin", [ComplementsScores, ComplementsValue])
def test_by_group_and_compare_reject_overrides(wrapper, mixin):
    with pytest.raises(TypeError, match="would bypass"):
        wrapper(create_accuracy_and_oracle(mixin)[0])


def test_class_names_apply_only_if_compute_keeps_shape():
    class MissRate(ComplementsValue, cm.Recall):
        pass

    class LastClassRecall(cm.Recall):
        def compute(self):
            return super().compute()[-1]

    data = make_data("multiclass", width=2)
    metric_classes = {"miss": MissRate, "last": LastClassRecall}
    metrics = cm.MetricCollection(
        {
            name: metric_class(**data.settings, average=None)
            for name, metric_class in metric_classes.items()
        },
        class_names=["cat", "dog"],
    )
    metrics.update(data.preds, data.target)
    cat_recall, dog_recall = sk.recall_score(data.target, data.preds.argmax(1), average=None)
    expected = {"miss/cat": 1 - cat_recall, "miss/dog": 1 - dog_recall, "last": dog_recall}
    assert_values_close(cm.as_numbers(metrics), expected)
    assert_values_close(
        {key: logged_metric.compute() for key, logged_metric in metrics.items(copy_state=False)},
        expected,
    )

"""Arithmetic, torchmetrics' wrappers and nested collections count each row once."""

import pickle

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torchmetrics import wrappers

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import make_data

pytestmark = pytest.mark.usefixtures("reference")
DATA = make_data("binary")
BATCHES = [(part.get_tensor("preds"), part.get_tensor("target")) for part in (DATA[:25], DATA[25:])]
EXPECTED_MATRIX = sk.confusion_matrix(DATA.target, DATA.preds >= 0.5)
parametrize_methods = pytest.mark.parametrize("method", ["update", "forward"])


def run_epoch(metric, method):
    """Pass every batch to `method`, "update" or "forward", and return the computed value."""
    for batch in BATCHES:
        getattr(metric, method)(*batch)
    return metric.compute()


def create_true_positive_count():
    """Return a composite metric whose value is the number of true positives, as a float."""
    return cm.ConfusionMatrix("binary")[1, 1] * 1.0


def create_derived_members():
    """Return collection members that are arithmetic expressions of two shared metrics."""
    matrix, accuracy = cm.ConfusionMatrix("binary"), cm.Accuracy("binary")
    return {
        "tn": matrix[0, 0] * 1.0,
        "tp": matrix[1, 1] * 1.0,
        "correct": matrix[0, 0] + matrix[1, 1],
        "accuracy": accuracy,
        "error": 1 - accuracy,
        "matrix": matrix,
    }


def compute_derived_values(preds, target):
    """Return the expected values of the members that `create_derived_members` returns."""
    matrix = sk.confusion_matrix(target, preds >= 0.5)
    accuracy = sk.accuracy_score(target, preds >= 0.5)
    counts = {"tn": matrix[0, 0], "tp": matrix[1, 1], "correct": matrix.trace()}
    return counts | {"accuracy": accuracy, "error": 1 - accuracy, "matrix": matrix}


@parametrize_methods
def test_repeated_operand_is_updated_once(method):
    matrix = cm.ConfusionMatrix("binary")
    assert run_epoch(matrix[0, 0] + abs(matrix[1, 1]), method) == EXPECTED_MATRIX.trace()


@parametrize_methods
@pytest.mark.parametrize("outer_class", [None, cm.MetricCollection, torchmetrics.MetricCollection])
def test_members_with_common_operands_count_rows_once(method, outer_class):
    metrics = cm.MetricCollection(create_derived_members())
    metrics = pickle.loads(pickle.dumps(outer_class([metrics]) if outer_class else metrics))
    assert_values_close(metrics(*BATCHES[0]), compute_derived_values(*BATCHES[0]))
    metrics.reset()
    assert_values_close(run_epoch(metrics, method), compute_derived_values(DATA.preds, DATA.target))


def test_derived_members_can_be_saved_merged_and_removed():
    first_metrics, second_metrics, loaded_metrics = (
        cm.MetricCollection(create_derived_members()) for _ in range(3)
    )
    first_metrics.update(*BATCHES[0])
    second_metrics.update(*BATCHES[1])
    first_metrics.persistent(True)
    loaded_metrics.load_state_dict(first_metrics.state_dict())
    loaded_metrics.merge_state(second_metrics)
    del loaded_metrics["matrix"]
    expected = compute_derived_values(DATA.preds, DATA.target)
    del expected["matrix"]
    assert_values_close(loaded_metrics.compute(), expected)


@parametrize_methods
def test_arithmetic_uses_value_of_operating_point(method):
    """The result is (value, threshold). Arithmetic applies to `value`, and indexing to the pair."""
    fpr, tpr, _ = sk.roc_curve(DATA.target, DATA.preds)
    operating_point = cm.SpecificityAtSensitivity("binary", min_sensitivity=0.9)
    metrics = cm.MetricCollection({"fpr": 1 - operating_point, "threshold": operating_point[1]})
    values = run_epoch(metrics, method)
    assert_values_close(
        values, {"fpr": fpr[tpr >= 0.9].min(), "threshold": operating_point.compute().threshold}
    )


@parametrize_methods
@pytest.mark.parametrize("outer_class", [cm.MetricCollection, torchmetrics.MetricCollection])
@pytest.mark.parametrize("inner_class", [cm.MetricCollection, torchmetrics.MetricCollection])
def test_collections_of_both_libraries_nest_in_each_other(outer_class, inner_class, method):
    members = {"matrix": cm.ConfusionMatrix("binary"), "auroc": cm.AUROC("binary")}
    values = run_epoch(outer_class({"x": inner_class(members, prefix="p_")}), method)
    auroc = sk.roc_auc_score(DATA.target, DATA.preds)
    assert_values_close(values, {"x_p_matrix": EXPECTED_MATRIX, "x_p_auroc": auroc})


@parametrize_methods
@pytest.mark.parametrize("in_collection", [False, True])
@pytest.mark.parametrize(
    "wrapper_class",
    [
        wrappers.MinMaxMetric,
        wrappers.BinaryTargetTransformer,
        wrappers.LambdaInputTransformer,
        wrappers.MetricInputTransformer,
    ],
)
def test_wrapper_counts_rows_once(wrapper_class, in_collection, method):
    wrapper = wrapper_class(create_true_positive_count())
    metric = cm.MetricCollection({"raw": wrapper}) if in_collection else wrapper
    run_epoch(metric, method)
    value = wrapper.compute()
    # `MinMaxMetric` returns a dict, with the wrapped metric's value under "raw".
    assert (value["raw"] if isinstance(value, dict) else value) == EXPECTED_MATRIX[1, 1]


@parametrize_methods
def test_bootstrapper_keeps_every_batch(method):
    """Multinomial resampling keeps the batch size, so each matrix sums to the row count."""
    matrix = cm.ConfusionMatrix("binary") * 1.0
    wrapper = wrappers.BootStrapper(matrix, 3, raw=True, sampling_strategy="multinomial")
    assert run_epoch(wrapper, method)["raw"].sum((1, 2)).tolist() == [len(DATA)] * 3


@parametrize_methods
def test_running_tracker_multioutput_and_multitask_wrappers_count_rows_once(method):
    running = wrappers.Running(cm.ConfusionMatrix("binary"), window=2)
    assert_values_close(run_epoch(running, method), EXPECTED_MATRIX)
    tracker = wrappers.MetricTracker(cm.MetricCollection(create_derived_members()), maximize=True)
    tracker.increment()
    assert_values_close(run_epoch(tracker, method)["tp"], EXPECTED_MATRIX[1, 1])
    multioutput = wrappers.MultioutputWrapper(create_true_positive_count(), 2)
    multitask = wrappers.MultitaskWrapper({"a": cm.MetricCollection(create_derived_members())})
    for preds, target in BATCHES:
        getattr(multioutput, method)(torch.stack([preds] * 2, 1), torch.stack([target] * 2, 1))
        getattr(multitask, method)({"a": preds}, {"a": target})
    assert multioutput.compute().tolist() == [EXPECTED_MATRIX[1, 1]] * 2
    assert multitask.compute()["a"]["tp"] == EXPECTED_MATRIX[1, 1]


def test_two_wrappers_of_one_metric_raise():
    accuracy = cm.Accuracy("binary")
    with pytest.raises(ValueError, match="would both update the same Accuracy"):
        cm.MetricCollection({name: wrappers.BinaryTargetTransformer(accuracy) for name in "ab"})

"""`MetricCollection`: shared state, and members from other libraries."""

import copy
import pickle
import warnings

import pytest
import torch
import torchmetrics
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import torch_clfmetrics as cm
from tests.support.samples import (
    TASK_SETTINGS,
    add_key_affixes,
    assert_close,
    build_collection,
    compute_expected_auroc,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
)

FIRST_BATCH, SECOND_BATCH = make_batch(20, seed=1), make_batch(30, seed=2)
COMBINED_BATCH = [torch.cat(pair) for pair in zip(FIRST_BATCH, SECOND_BATCH, strict=True)]


def update_with_batches(metrics, *batches):
    for batch in batches:
        metrics.update(*batch)
    return metrics


def test_update_forward_compute_and_reset_give_expected_values():
    metrics = update_with_batches(build_collection(), FIRST_BATCH)
    assert isinstance(metrics, torchmetrics.MetricCollection)
    assert_close(metrics.compute(), compute_expected_values(*FIRST_BATCH))
    assert_close(metrics(*SECOND_BATCH), compute_expected_values(*SECOND_BATCH))
    assert_close(metrics.compute(), compute_expected_values(*COMBINED_BATCH))
    # The members share one state, so resetting one member resets all of them.
    metrics["f1"].reset()
    assert_close(
        update_with_batches(metrics, SECOND_BATCH).compute(), compute_expected_values(*SECOND_BATCH)
    )


def test_forward_omits_curves():
    metrics = cm.MetricCollection([cm.ROC(**TASK_SETTINGS), cm.AUROC(**TASK_SETTINGS)])
    assert list(metrics(*FIRST_BATCH)) == ["AUROC"]
    assert list(metrics.compute()) == ["ROC", "AUROC"]


def test_sample_weight_reaches_every_member():
    metrics, weights = build_collection(), torch.arange(50) / 8
    metrics.update(*COMBINED_BATCH, sample_weight=weights)
    assert_close(metrics.compute(), compute_expected_values(*COMBINED_BATCH, weights))


def test_members_with_equal_first_batch_state_stay_independent():
    metrics = cm.MetricCollection(
        {str(tenths): cm.Recall("binary", threshold=tenths / 10) for tenths in (3, 7)}
    )
    # Both thresholds give equal counts for the first batch, but not for the score 0.5.
    update_with_batches(metrics, ([0.9, 0.1], [1, 1]), ([0.5], [1]))
    assert_close(metrics.compute(), {"3": 2 / 3, "7": 1 / 3})


def test_members_may_have_different_task_settings():
    metrics = cm.MetricCollection(
        {
            "all": cm.Accuracy(**TASK_SETTINGS),
            "ignoring": cm.Accuracy(**TASK_SETTINGS, ignore_index=0),
        }
    )
    is_correct = (FIRST_BATCH[0].argmax(1) == FIRST_BATCH[1]).double()
    assert_close(
        metrics(*FIRST_BATCH),
        {"all": is_correct.mean(), "ignoring": is_correct[FIRST_BATCH[1] != 0].mean()},
    )


@pytest.mark.parametrize(
    "copy_metric",
    [lambda metric: metric.clone(), lambda metric: pickle.loads(pickle.dumps(metric))],
)
def test_copy_keeps_state_and_is_independent(copy_metric):
    metrics = update_with_batches(build_collection(), FIRST_BATCH)
    assert_close(
        update_with_batches(copy_metric(metrics), SECOND_BATCH).compute(),
        compute_expected_values(*COMBINED_BATCH),
    )
    assert_close(
        update_with_batches(copy_metric(metrics["auroc"]), SECOND_BATCH).compute(),
        compute_expected_auroc(*COMBINED_BATCH),
    )
    assert_close(metrics.compute(), compute_expected_values(*FIRST_BATCH))


def test_merge_and_load_invalidate_cached_result():
    metrics = update_with_batches(build_collection(), FIRST_BATCH)
    other_metrics = update_with_batches(build_collection(), SECOND_BATCH)
    metrics.compute()
    metrics.merge_state(other_metrics)
    assert_close(metrics.compute(), compute_expected_values(*COMBINED_BATCH))
    # The state is saved only after `persistent(True)`.
    assert other_metrics.state_dict() == {}
    other_metrics.persistent(True)
    metrics.load_state_dict(other_metrics.state_dict())
    assert_close(metrics.compute(), compute_expected_values(*SECOND_BATCH))
    with pytest.raises(ValueError, match="same settings"):
        metrics.merge_state(build_collection(include_auroc=False))


@pytest.mark.parametrize("method_name", ["update", "forward"])
def test_updating_member_directly_raises(method_name):
    with pytest.raises(TorchMetricsUserError, match=f"call `{method_name}` on the collection"):
        getattr(build_collection()["f1"], method_name)(*FIRST_BATCH)


def test_adding_member_requires_empty_state_and_popped_member_keeps_state():
    metrics = build_collection(include_auroc=False)
    metrics["auroc"] = cm.AUROC(**TASK_SETTINGS)
    update_with_batches(metrics, FIRST_BATCH)
    with pytest.raises(ValueError, match="already seen rows"):
        metrics["late"] = cm.Accuracy(**TASK_SETTINGS)
    assert_close(
        update_with_batches(metrics.pop("auroc"), SECOND_BATCH).compute(),
        compute_expected_auroc(*COMBINED_BATCH),
    )
    assert_close(
        update_with_batches(metrics, SECOND_BATCH).compute(),
        compute_expected_values(*COMBINED_BATCH, include_auroc=False),
    )


def test_update_raises_after_members_moved_to_other_collection():
    inner_collection = build_collection().clone(prefix="a/")
    outer_collection = cm.MetricCollection([inner_collection], postfix="!")
    assert_close(
        outer_collection(*FIRST_BATCH),
        add_key_affixes(compute_expected_values(*FIRST_BATCH), "a/", "!"),
    )
    with pytest.raises(TorchMetricsUserError, match="belong to another"):
        inner_collection.update(*FIRST_BATCH)


@pytest.mark.parametrize("key", ["val/f1", "f1@3", "top 5", "猫"])
def test_keys_are_preserved_verbatim(key):
    metrics = cm.MetricCollection({key: cm.F1Score(**TASK_SETTINGS)}, prefix="run.1/")
    assert_close(metrics(*FIRST_BATCH), {f"run.1/{key}": compute_expected_f1(*FIRST_BATCH)})
    assert metrics[key] is metrics[f"run.1/{key}"]


# A submodule name cannot contain a dot, be empty, or equal an attribute of the collection.
@pytest.mark.parametrize("key", ["f0.5", "", "train", "values"])
def test_invalid_submodule_name_is_rejected_as_key(key):
    with pytest.raises(ValueError, match="cannot be a key"):
        cm.MetricCollection({key: cm.F1Score(**TASK_SETTINGS)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_names": ["a", "b"]}, "3 names"),
        (
            {
                "metrics": [
                    cm.F1Score(**TASK_SETTINGS),
                    cm.Recall(**TASK_SETTINGS, sync_on_compute=False),
                ]
            },
            "the same",
        ),
        (
            {"metrics": [cm.F1Score(**TASK_SETTINGS), cm.Recall(**TASK_SETTINGS).to("meta")]},
            "one device",
        ),
    ],
)
def test_constructor_rejects_incompatible_members(arguments, message):
    with pytest.raises(ValueError, match=message):
        cm.MetricCollection(**{"metrics": cm.F1Score(**TASK_SETTINGS)} | arguments)


def test_log_dict_rejects_vector_with_too_many_entries():
    metrics = cm.MetricCollection(cm.Recall("multiclass", num_classes=3000, average=None))
    with pytest.raises(ValueError, match="too many to log"):
        metrics.items(copy_state=False)  # The call that `log_dict` makes.


def build_mixed_collection():
    """Return the result of `build_collection` with three more members from torchmetrics."""
    metrics = build_collection()
    metrics.add_metrics(
        {
            "classwise": torchmetrics.ClasswiseWrapper(
                MulticlassRecall(3, average=None), prefix="class_recall_"
            ),
            "third_party_auroc": MulticlassAUROC(3),
            "third_party_f1": MulticlassF1Score(3),
        }
    )
    return metrics


def compute_expected_mixed_values(logits, target):
    native_values = compute_expected_values(logits, target)
    third_party_values = {
        "third_party_auroc": native_values["auroc"],
        "third_party_f1": native_values["f1"],
    }
    return (
        native_values
        | third_party_values
        | add_key_affixes(dict(enumerate(native_values["recall"])), "class_recall_")
    )


def test_third_party_members_support_update_forward_and_reset():
    metrics = update_with_batches(build_mixed_collection(), FIRST_BATCH).clone()
    assert_close(metrics(*SECOND_BATCH), compute_expected_mixed_values(*SECOND_BATCH))
    assert_close(metrics.compute(), compute_expected_mixed_values(*COMBINED_BATCH))
    metrics.reset()
    assert_close(
        update_with_batches(metrics, SECOND_BATCH).compute(),
        compute_expected_mixed_values(*SECOND_BATCH),
    )


def test_merge_state_with_third_party_members_is_atomic():
    metrics = update_with_batches(build_mixed_collection(), FIRST_BATCH)
    other_metrics = update_with_batches(build_mixed_collection(), SECOND_BATCH)
    for collection in metrics, other_metrics:
        collection["running"] = torchmetrics.wrappers.Running(cm.F1Score(**TASK_SETTINGS))
    # torchmetrics' wrappers do not support `merge_state`.
    with pytest.raises(RuntimeError, match="not supported"):
        metrics.merge_state(other_metrics)
    del metrics["running"], other_metrics["running"]
    assert_close(metrics.compute(), compute_expected_mixed_values(*FIRST_BATCH))
    metrics.merge_state(other_metrics)
    assert_close(metrics.compute()["third_party_f1"], compute_expected_f1(*COMBINED_BATCH))
    assert_close(metrics.compute()["f1"], compute_expected_f1(*COMBINED_BATCH))


class FailingMetric(torchmetrics.SumMetric):
    """Counts the rows, or raises if `should_fail` is true."""

    def update(self, preds, target, should_fail=False):
        if should_fail:
            raise OSError("injected failure")
        super().update(len(target))


@pytest.mark.parametrize("method_name", ["update", "forward"])
@pytest.mark.parametrize(
    ("keyword_arguments", "error_class", "message"),
    [
        ({"should_fail": True}, OSError, "injected failure"),
        ({"sample_weight": torch.ones(30)}, TypeError, "takes no `sample_weight`"),
        ({"weight": torch.ones(30)}, TypeError, "No member of the collection takes `weight`"),
    ],
)
def test_failed_update_changes_no_member(method_name, keyword_arguments, error_class, message):
    metrics = build_mixed_collection()
    # The failing member comes last, after members that accept the batch.
    metrics["failing"] = FailingMetric()
    with pytest.raises(error_class, match=message):
        getattr(update_with_batches(metrics, FIRST_BATCH), method_name)(
            *SECOND_BATCH, **keyword_arguments
        )
    # `FailingMetric` counts the rows, of which the first batch has 20.
    assert_close(metrics.compute(), compute_expected_mixed_values(*FIRST_BATCH) | {"failing": 20})


@pytest.mark.parametrize("library", [cm, torchmetrics])
def test_metric_under_two_keys_is_updated_once(library):
    metric = library.ConfusionMatrix(task="multiclass", num_classes=TASK_SETTINGS["num_classes"])
    metrics = update_with_batches(cm.MetricCollection({"a": metric, "b": metric}), FIRST_BATCH)
    assert [value.sum() for value in metrics(*SECOND_BATCH).values()] == [30, 30]
    metrics.merge_state(metrics.clone())
    # The two batches have 50 rows, which the merge doubles.
    assert [value.sum() for value in metrics.compute().values()] == [100, 100]


@pytest.mark.parametrize("method_name", ["__setitem__", "__setattr__", "add_module"])
def test_replacing_member_detaches_previous_member(method_name):
    replaced_member = cm.Recall(**TASK_SETTINGS)
    metrics = cm.MetricCollection({"f1": replaced_member})
    getattr(metrics, method_name)("f1", cm.F1Score(**TASK_SETTINGS))
    getattr(metrics, method_name)("auroc", cm.AUROC(**TASK_SETTINGS))
    replaced_member.update(*SECOND_BATCH)
    assert_close(
        update_with_batches(metrics, FIRST_BATCH).compute(),
        {"f1": compute_expected_f1(*FIRST_BATCH), "auroc": compute_expected_auroc(*FIRST_BATCH)},
    )


def test_shallow_copy_is_independent_of_original():
    metrics = update_with_batches(build_collection(), FIRST_BATCH)
    other_metrics = copy.copy(metrics)
    assert_close(
        update_with_batches(metrics, SECOND_BATCH).compute(),
        compute_expected_values(*COMBINED_BATCH),
    )
    assert_close(other_metrics.compute(), compute_expected_values(*FIRST_BATCH))


def test_compute_warns_after_reset_by_other_member():
    metrics = update_with_batches(
        cm.MetricCollection([cm.F1Score(**TASK_SETTINGS), cm.Recall(**TASK_SETTINGS)]), FIRST_BATCH
    )
    metrics["F1Score"].reset()
    with pytest.warns(UserWarning, match="Recall has no rows.*before you reset") as caught_warnings:
        metrics.compute()
    # The warning's `stacklevel` points to the caller of `compute`.
    assert [warning.filename for warning in caught_warnings] == [__file__]
    update_with_batches(metrics, FIRST_BATCH).reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        metrics.compute()


@pytest.mark.parametrize(
    "class_names", [["z", "a"], {1: "a", 0: "z"}, {"1": "a", "0": "z"}, {"a": 1, "z": 0}]
)
def test_class_names_are_ordered_by_index(class_names):
    metrics = cm.MetricCollection(cm.Recall("binary"), class_names=class_names)
    assert metrics.class_names == ("z", "a")


@pytest.mark.parametrize("class_names", [{"a", "b"}, "ab", {1: "a", 2: "b"}, 2])
def test_class_names_without_indices_are_rejected(class_names):
    with pytest.raises(ValueError, match="`class_names` must be a list"):
        cm.MetricCollection(cm.Recall("binary"), class_names=class_names)


def test_collection_with_stored_rows_merges_with_itself():
    metrics = cm.MetricCollection({"recall_at_1": cm.RecallAtK("binary", k=1)})
    metrics.update([0.9, 0.1], [1, 0])
    metrics.merge_state(metrics)
    # The merge duplicates the positive row, and the top 1 holds only one of the two.
    assert metrics.compute() == {"recall_at_1": 0.5}


def test_dict_key_may_equal_its_member_name_as_in_torchmetrics():
    class NamedAccuracy(cm.Accuracy):
        def compute(self):
            return {"accuracy": super().compute()}

    for collection_class in (cm.MetricCollection, torchmetrics.MetricCollection):
        metrics = collection_class({"accuracy": NamedAccuracy("binary")})
        metrics.update(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 1, 1, 1]))
        assert metrics.compute() == {"accuracy": 0.75}


def test_member_subclass_may_return_dict():
    class AccuracyAndError(cm.Accuracy):
        def compute(self):
            return {"accuracy": super().compute(), "error": 1 - super().compute()}

    metrics = cm.MetricCollection([AccuracyAndError("binary")])
    metrics.update([1, 1, 1, 0], [1, 1, 1, 1])
    assert metrics.compute() == {"accuracy": 0.75, "error": 0.25}

"""A failed `load_state_dict` leaves the state unchanged."""

import pytest
import torch
from torchmetrics import SumMetric

import torch_clfmetrics as cm
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
)

FIRST_BATCH, SECOND_BATCH = make_batch(20, seed=1), make_batch(30, seed=2)


def update_and_persist(metrics, *batch):
    """Update `metrics` with `batch`, include its state in `state_dict`, and return it."""
    metrics.update(*batch)
    metrics.persistent(True)
    return metrics


def build_recalls(second_threshold):
    return cm.MetricCollection(
        {"a": cm.Recall("binary"), "b": cm.Recall("binary", threshold=second_threshold)}
    )


@pytest.mark.parametrize("in_model", [False, True])
def test_settings_mismatch_in_one_member_loads_no_member(in_model):
    wrap_metrics = torch.nn.Sequential if in_model else lambda metrics: metrics
    metrics = update_and_persist(build_recalls(0.3), [0.9], [1])
    source = update_and_persist(build_recalls(0.7), [0.1], [1])
    with pytest.raises(ValueError, match="other settings"):
        wrap_metrics(metrics).load_state_dict(wrap_metrics(source).state_dict())
    assert metrics.compute() == {"a": 1, "b": 1}


def test_strict_load_requires_every_member():
    metrics = update_and_persist(build_collection(), *FIRST_BATCH)
    state = update_and_persist(build_collection(include_auroc=False), *SECOND_BATCH).state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*auroc\.totals"):
        metrics.load_state_dict(state)
    assert_close(metrics.compute(), compute_expected_values(*FIRST_BATCH))


def test_unexpected_key_raises_and_preserves_state():
    class RowCounter(SumMetric):
        def update(self, preds, target):
            super().update(len(target))

    def build_updated_collection(batch):
        return update_and_persist(
            cm.MetricCollection({"f1": cm.F1Score(**TASK_SETTINGS), "rows": RowCounter()}), *batch
        )

    metrics = build_updated_collection(FIRST_BATCH)
    single_metric = update_and_persist(cm.F1Score(**TASK_SETTINGS), *FIRST_BATCH)
    for destination, source in [
        (metrics, build_updated_collection(SECOND_BATCH)),
        (single_metric, update_and_persist(cm.F1Score(**TASK_SETTINGS), *SECOND_BATCH)),
    ]:
        with pytest.raises(RuntimeError, match="Unexpected key"):
            destination.load_state_dict(source.state_dict() | {"unexpected": torch.ones(1)})
    assert_close(metrics.compute(), {"f1": compute_expected_f1(*FIRST_BATCH), "rows": 20})
    assert_close(single_metric.compute(), compute_expected_f1(*FIRST_BATCH))


def test_loading_single_member_requires_empty_collection():
    metrics = update_and_persist(build_collection(), *FIRST_BATCH)
    source = update_and_persist(build_collection(), *SECOND_BATCH)
    with pytest.raises(ValueError, match="whole collection"):
        metrics["f1"].load_state_dict(source["f1"].state_dict())
    assert_close(metrics.compute(), compute_expected_values(*FIRST_BATCH))

    metrics.reset()
    for name, member in source.items():
        metrics[name].load_state_dict(member.state_dict())
    assert_close(metrics.compute(), compute_expected_values(*SECOND_BATCH))


@pytest.mark.parametrize(
    ("key", "corrupt_value", "message"),
    [
        ("totals", lambda totals: totals.bfloat16(), "cast to torch.bfloat16"),
        ("totals", lambda totals: totals.float(), "cast to torch.float32"),
        ("totals", lambda totals: totals[:-1], "must have shape"),
        ("rows", lambda rows: torch.zeros(3), "list of tensors"),
    ],
)
@pytest.mark.parametrize("method", ["load_state_dict", "merge_state"])
def test_corrupted_state_is_rejected(method, key, corrupt_value, message):
    """In a state dict, "totals" is the float64 buffer, and "rows" is the list of stored tensors."""
    metric = update_and_persist(cm.F1Score(**TASK_SETTINGS), *FIRST_BATCH)
    state = update_and_persist(cm.F1Score(**TASK_SETTINGS), *SECOND_BATCH).state_dict()
    with pytest.raises(ValueError, match=message):
        getattr(metric, method)(state | {key: corrupt_value(state[key])})
    assert_close(metric.compute(), compute_expected_f1(*FIRST_BATCH))

"""`ByGroup`: the value of each group equals the metric on that group's rows."""

import math
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text
from pytorch_lightning import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryFairness, BinaryGroupStatRates

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.data import NUM_GROUPS, make_data
from torch_clfmetrics.base.results import OutputType, map_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = make_data("binary", row_count=200)
BATCH = tuple(map(DATA.get_tensor, ("preds", "target", "groups")))


def select_group(metric, value, group):
    """Return the entry of `value`, the result of `ByGroup(metric)`, for the index `group`."""
    return (
        value[group]
        if metric._output is OutputType.CURVE
        else map_tensors(lambda tensor: tensor[group], value)
    )


@pytest.mark.quick_sample(8)
@pytest.mark.parametrize(
    "case",
    [
        case
        for case in CASES
        if case.update_argument_names == ("preds", "target") and not case.is_per_sample
    ],
    ids=str,
)
@settings(max_examples=1)
@given(draws=st.data())
def test_group_value_equals_metric_on_group_rows(case, draws):
    data = make_data(case.tasks[0], row_count=120)
    metric = case.build(data, draws.draw(case.options(data)))
    # The last group has no rows.
    by_group = cm.ByGroup(metric, NUM_GROUPS + 1)
    by_group.update(data.preds, data.target, data.groups)
    value = by_group.compute()
    for group in range(NUM_GROUPS + 1):
        group_data = data[data.groups == group]
        assert_values_close(
            select_group(metric, value, group), metric(group_data.preds, group_data.target)
        )


def test_fairness_ratios_and_rates_match_torchmetrics():
    """torchmetrics abbreviates demographic parity as "DP", and equal opportunity as "EO"."""
    metrics = cm.MetricCollection(
        {
            "DP": cm.ByGroup(cm.SelectionRate("binary"), NUM_GROUPS, reduce="ratio"),
            "EO": cm.ByGroup(cm.Recall("binary"), NUM_GROUPS, reduce="ratio"),
            "rates": cm.ByGroup(cm.ConfusionMatrix("binary", normalize="all"), NUM_GROUPS),
        }
    )
    actual = metrics(*BATCH[:2], groups=BATCH[2])
    for key, ratio in BinaryFairness(NUM_GROUPS)(*BATCH).items():
        # Each key has the form "<name>_<group with the lowest rate>_<group with the highest rate>".
        name, lowest_group, _ = key.split("_")
        assert_values_close(actual[name], ratio, rtol=1e-6)
        assert metrics[name].disparity().worst_group == int(lowest_group)
    rates = torch.stack(list(BinaryGroupStatRates(NUM_GROUPS)(*BATCH).values()))
    # Reorder the matrix's tn, fp, fn, tp to torchmetrics' tp, fp, tn, fn.
    assert_values_close(actual["rates"].flatten(1)[:, [3, 1, 0, 2]], rates, rtol=1e-6)
    # The three members have equal tasks, so they share one accumulator.
    assert len(metrics._state.accumulators) == 1


def test_disparity_selects_highest_loss_and_skips_empty_group():
    metric = cm.ByGroup(cm.CrossEntropy("binary"), 3)
    # The fields are worst_group, worst, gap and ratio.
    assert_values_close(metric.disparity(), (-1, math.nan, math.nan, math.nan))
    metric.update([0.5, 0.125], [1, 1], [0, 2])
    assert_values_close(metric.disparity(), (2, math.log(8), math.log(4), 1 / 3))


def test_interval_is_per_group_and_unsupported_for_gap():
    metric = cm.ByGroup(cm.F1Score("binary"), NUM_GROUPS)
    metric.update(*BATCH)
    ungrouped_metric, group_data = cm.F1Score("binary"), DATA[DATA.groups == 1]
    ungrouped_metric.update(group_data.preds, group_data.target)
    assert_values_close([bound[1] for bound in metric.interval()], ungrouped_metric.interval())
    with pytest.raises(ValueError, match="extreme groups"):
        cm.ByGroup(ungrouped_metric, NUM_GROUPS, reduce="gap").interval()


@pytest.mark.parametrize("multidim_average", ["global", "samplewise"])
def test_groups_may_differ_between_positions_of_sample(multidim_average):
    metric = cm.ByGroup(cm.ExactMatch("binary", multidim_average=multidim_average), 2)
    metric.update([], [], [])
    metric.update([[1, 1, 0], [1, 0, 0]], [[1, 1, 1], [1, 1, 0]], [[0, 0, 1], [0, 0, 0]])
    # The shape is (groups, samples). The second sample has no position in group 1.
    sample_values = np.array([[1, 0], [0, math.nan]])
    assert_values_close(
        metric.compute(),
        sample_values if multidim_average == "samplewise" else np.nanmean(sample_values, 1),
    )


def test_copies_settings_but_not_state_of_wrapped_metric():
    wrapped_metric = cm.Accuracy(
        "binary", on_invalid="skip", ignore_index=-1, sync_on_compute=False
    )
    wrapped_metric.update([0], [1])
    metric = pickle.loads(pickle.dumps(cm.ByGroup(wrapped_metric, 1)))
    # Only the first row counts. The second has an invalid group, and the third is ignored.
    metric.update([1, 0, 0], [1, 1, -1], [0, 5, 0])
    with pytest.warns(UserWarning, match="`groups` is not from 0 to 0 in 1 row"):
        assert metric.compute().tolist() == [1]
    assert (wrapped_metric.compute(), metric.sync_on_compute) == (0, False)


def test_works_in_torchmetrics_collection():
    members = {"all": cm.Accuracy("binary"), "per_group": cm.ByGroup(cm.Accuracy("binary"), 2)}
    metrics = torchmetrics.MetricCollection(members)
    for _ in range(2):
        metrics.update(torch.tensor([1, 0]), torch.tensor([1, 1]), groups=torch.tensor([0, 1]))
    assert_values_close(metrics.compute(), {"all": 0.5, "per_group": np.array([1, 0])})


def test_lightning_logs_one_key_per_group():
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            accuracy = cm.Accuracy("binary")
            per_group = cm.ByGroup(accuracy, NUM_GROUPS, group_names=["a", "b", "c"])
            gap = cm.ByGroup(accuracy, NUM_GROUPS, reduce="gap")
            self.metrics = cm.MetricCollection(
                {"accuracy": per_group, "gap": gap}, class_names=["no", "yes"]
            )

        def validation_step(self, batch, _):
            self.metrics.update(*batch[:2], groups=batch[2])
            self.log_dict(self.metrics)

    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    [logged] = trainer.validate(Model(), DataLoader(list(zip(*BATCH, strict=True)), batch_size=64))
    is_correct = (DATA.preds >= 0.5) == DATA.target
    expected = {
        f"accuracy/{name}": is_correct[DATA.groups == group].mean()
        for group, name in enumerate("abc")
    }
    assert_values_close(logged, expected | {"gap": np.ptp(list(expected.values()))}, rtol=1e-6)


@pytest.mark.parametrize(
    ("metric_class", "subplot_count"), [(cm.Recall, 1), (cm.ROC, 1), (cm.ConfusionMatrix, 3)]
)
def test_plot_shows_group_names(metric_class, subplot_count):
    metric = cm.ByGroup(metric_class("binary"), NUM_GROUPS, group_names=["young", "adult", "old"])
    metric.update(*BATCH)
    figure, axes = metric.plot()
    figure.draw_without_rendering()
    assert np.size(axes) == subplot_count
    assert any("adult" in text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize(
    ("wrapped_metric", "options", "error", "message"),
    [
        (torchmetrics.MeanMetric(), {}, TypeError, "one torch_clfmetrics metric"),
        (cm.McNemarTest("binary"), {}, TypeError, "test of two models"),
        (cm.Recall("binary"), {"num_groups": 0}, ValueError, "`num_groups`"),
        (cm.Recall("binary"), {"group_names": ["a"]}, ValueError, "2 names"),
        (cm.Recall("binary"), {"reduce": "median"}, ValueError, "`reduce`"),
        (cm.ROC("binary"), {"reduce": "gap"}, ValueError, "no mean, worst, gap or ratio"),
    ],
)
def test_constructor_rejects_invalid_arguments(wrapped_metric, options, error, message):
    with pytest.raises(error, match=message):
        cm.ByGroup(wrapped_metric, **{"num_groups": 2} | options)

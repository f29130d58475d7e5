"""`forward` ranks a batch on a GPU without synchronizing the host.

The scores are ranked in *blocks* of classes. `_SCORES_PER_BLOCK` limits a block's size.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import ranking as oracles
from tests.conformance.data import NUM_GROUPS, TASKS, make_data, make_data_strategy
from tests.kernels.selection import use_kernel
from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.formulas import ranking as formulas
from torch_clfmetrics.kernels.reference.ranking import ScoreChunk
from torch_clfmetrics.statistics import batch_ranking

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
compute_expected_auroc = oracles.make_averaged_oracle(
    lambda binary_data: oracles.call_sklearn(sk.roc_auc_score, binary_data)
)
# A curve's length depends on the scores, so computing a curve has to synchronize.
CURVE_CLASSES = (cm.ROC, cm.PrecisionRecallCurve, cm.DETCurve, cm.GainCurve, cm.NetBenefit)


@pytest.fixture(autouse=True)
def _use_reference_kernel():
    with use_kernel("reference"):
        yield


def run_forward(emulated, metric, *batch):
    """Return the value and the synchronizations of a second `forward` call.

    The first call synchronizes to copy the metric's settings to the device.
    """
    batch = [None if tensor is None else tensor.cuda() for tensor in batch]
    metric.to("cuda:0")(*batch)
    emulated.log.clear()
    value = metric(*batch)
    return value, list(emulated.log.synchronizations)


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("case", oracles.CASES, ids=str)
@settings(suppress_health_check=list(HealthCheck))
@given(draws=st.data())
def test_ranking_metrics_match_oracle_and_only_curves_synchronize(
    case, draws, emulated, monkeypatch
):
    # Draw the default block size, or one that splits the batch into several blocks.
    monkeypatch.setattr(
        batch_ranking, "_SCORES_PER_BLOCK", draws.draw(st.sampled_from([2**21, 100]))
    )
    data = draws.draw(
        make_data_strategy(draws.draw(st.sampled_from(case.tasks)), **case.data_strategies)
    )
    metric = case.build(data, options := draws.draw(case.options(data)))
    value, synchronizations = run_forward(emulated, metric, *case.get_arguments(data))
    assert case.metric_class in CURVE_CLASSES or synchronizations == []
    value = map_tensors(torch.Tensor.cpu, value)
    case.assert_matches(value, case.oracle(data, **options), **case.get_tolerance(data))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("average", [None, "micro"])
@pytest.mark.parametrize("weight_type", [None, "integer"])
def test_thresholds_match_cpu_with_ties_and_infinities(task, average, weight_type, emulated):
    data = make_data(
        task,
        seed=3,
        row_count=50,
        width=3,
        from_logits=True,
        ignore_index=-1,
        weight_type=weight_type,
        has_ties=True,
        dtype=np.float32,
    )
    # Replace the lowest logits by -inf and, unless the task is multiclass, the highest by +inf.
    data.preds[data.preds < -1.5] = -np.inf
    if task == "multiclass":
        data.preds[:, 0] = data.preds[:, 0].clip(-1)  # Every row needs a finite logit.
    else:
        data.preds[data.preds > 2.5] = np.inf
    batch = [data.get_tensor(name) for name in ("preds", "target", "weights")]
    for metric_class, options in [
        (cm.ROC, {}),
        (cm.BestThreshold, {"objective": "youden"}),
        (cm.RecallAtFixedPrecision, {"min_precision": 1}),
        (cm.SpecificityAtSensitivity, {"min_sensitivity": 1}),
    ]:
        metric = metric_class(**data.settings, **options, average=average)
        expected = metric(*batch)
        assert_values_close(run_forward(emulated, metric, *batch)[0], expected)


@pytest.mark.parametrize("task", TASKS)
def test_by_group_does_not_synchronize(task, emulated):
    data = make_data(task, row_count=90, ignore_index=-1, weight_type="fractional")
    # The extra group has no rows, so its value is NaN.
    metric = cm.ByGroup(cm.AUROC(**data.settings), NUM_GROUPS + 1)
    batch = map(data.get_tensor, ("preds", "target", "groups", "weights"))
    value, synchronizations = run_forward(emulated, metric, *batch)
    expected = [
        compute_expected_auroc(data[data.groups == group], "macro") for group in range(NUM_GROUPS)
    ]
    assert_values_close(value, np.array([*expected, np.nan]))
    assert synchronizations == []


def test_mostly_ignored_batch_does_not_synchronize(emulated):
    data = make_data("multiclass", row_count=20_000, width=3, ignore_index=-1)
    data.target[np.arange(20_000) % 10 > 0] = -1  # Ignore nine rows in ten.
    metric = cm.AUROC(**data.settings)
    value, synchronizations = run_forward(
        emulated, metric, data.get_tensor("preds"), data.get_tensor("target")
    )
    assert_values_close(value, compute_expected_auroc(data, "macro"))
    assert synchronizations == []


def test_empty_batch_gives_nan(emulated):
    metric = cm.AUROC("multiclass", num_classes=3, from_logits=True)
    value, _ = run_forward(emulated, metric, torch.zeros(0, 3), torch.zeros(0, dtype=torch.long))
    assert value.isnan()


def test_temporaries_are_bounded_by_block_size(emulated, monkeypatch):
    monkeypatch.setattr(batch_ranking, "_SCORES_PER_BLOCK", 1000)
    data = make_data(
        "multilabel", row_count=99, width=200, weight_type="fractional", dtype=np.float32
    )
    scores, target, weights = (
        data.get_tensor(name).cuda() for name in ("preds", "target", "weights")
    )
    emulated.log.clear()
    ranking = batch_ranking.rank_batch(ScoreChunk(scores, target, weights[:, None]))
    assert_values_close(
        ranking.map_classes(formulas.compute_auroc), compute_expected_auroc(data, None)
    )
    assert max(emulated.log.allocations) < scores.nbytes / 4


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_batch_above_sort_limit_matches_oracle_and_synchronizes(task, emulated, monkeypatch):
    """Above `_MAX_SINGLE_SORT_ENTRIES`, `forward` uses `ExactRanking`, which synchronizes."""
    monkeypatch.setattr(batch_ranking, "_MAX_SINGLE_SORT_ENTRIES", 100)
    monkeypatch.setattr(batch_ranking, "_SCORES_PER_BLOCK", 40)
    # The micro average ranks all scores together: 60 x 4 for multiclass, and 150 for binary.
    data = make_data(task, row_count=60 if task == "multiclass" else 150, from_logits=True)
    data = replace(data, weights=np.arange(len(data)) % 3)
    metric = cm.AUROC(**data.settings, average="micro")
    value, synchronizations = run_forward(
        emulated, metric, *map(data.get_tensor, ("preds", "target", "weights"))
    )
    assert_values_close(value, compute_expected_auroc(data, "micro"))
    assert synchronizations

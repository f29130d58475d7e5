"""Small formulas are traced once, and the compiled trace matches NumPy.

Tracing records a formula's array operations, and compiles them into one kernel.
"""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import TASKS, make_data
from torch_clfmetrics import arrays as xp
from torch_clfmetrics.formulas.averaging import Ratio
from torch_clfmetrics.kernels.tracing import compiler
from torch_clfmetrics.kernels.tracing.compiler import compile_formula
from torch_clfmetrics.metrics.count_family import RatioMetric

# 5e-324 is the smallest positive float64, and 1e308 is close to the largest.
SPECIAL_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 5e-324, 1e308]
# `x` and `y` hold all 9 x 9 pairs of `SPECIAL_VALUES`.
OPERATIONS = {
    "arithmetic": lambda x, y: (x + y) * -x - y / x + x**2,
    "minimum, maximum and clip": lambda x, y: xp.stack(
        [xp.minimum(x, y), xp.maximum(x, y), x.clip(-1, 1)], -1
    ),
    "where and fill_nan": lambda x, y: xp.where(
        x > y, xp.fill_nan(x, 3), xp.where(xp.isfinite(y), y, 7)
    ),
    "elementwise functions": lambda x, y: xp.stack(
        [xp.sign(x), abs(x), xp.sqrt(x), xp.exp(y), xp.log(y)]
    ),
    "nanmean and amax": lambda x, y: xp.nanmean(x.reshape(9, 9), 0) + xp.amax(y.reshape(9, 9)),
    "any": lambda x, y: xp.where(xp.stack([x, y], -1).any(-1), x, 5),
}


@pytest.fixture(autouse=True)
def _clear_trace_cache():
    with mock.patch.dict("torch_clfmetrics.state.evaluation._TRACE_CACHE", clear=True):
        yield


def test_new_metric_reuses_trace_unless_formula_attributes_differ():
    def build_brier_score():
        return cm.BrierScore("binary")

    rescaled_metric = build_brier_score()
    rescaled_metric._scale = 4  # The factor of the mean squared error, which is 2 by default.
    with mock.patch.object(
        compiler, "compile_formula", wraps=compiler.compile_formula
    ) as compile_spy:
        values = [
            metric([0.5], [1]).item()
            for metric in (
                build_brier_score(),
                build_brier_score(),
                rescaled_metric,
                build_brier_score(),
            )
        ]
    # `rescaled_metric` is compiled separately, and the other three metrics share one trace.
    assert (values, compile_spy.call_count) == ([0.5, 0.5, 1, 0.5], 2)


@pytest.mark.parametrize("operation_name", OPERATIONS)
def test_traced_formula_matches_numpy_on_special_values(operation_name):
    def apply_operation(elements):
        return OPERATIONS[operation_name](*elements.reshape(2, -1))

    pairs = np.array(list(itertools.product(SPECIAL_VALUES, SPECIAL_VALUES))).T.flatten()
    with np.errstate(all="ignore"):
        # The second argument of `compile_formula` is the offset of each element in the buffer.
        np.testing.assert_allclose(
            compile_formula(apply_operation, np.arange(len(pairs)), xp.CPU)(pairs),
            apply_operation(pairs),
            rtol=1e-15,
        )


@pytest.mark.parametrize(
    "formula", [np.sort, lambda x: x.argmax(), lambda x: x if x[0] > 0 else -x, xp.erfc]
)
def test_tracing_rejects_data_dependent_and_unsupported_operations(formula):
    with pytest.raises((TypeError, AttributeError)):
        compile_formula(formula, np.arange(4), xp.CPU)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "metric_class",
    [
        *(cm.Accuracy, cm.F1Score, cm.Specificity, cm.ConfusionMatrix, cm.StatScores),
        *(cm.MatthewsCorrCoef, cm.CohenKappa, cm.CrossEntropySkillScore, cm.CalibrationError),
    ],
)
def test_formula_is_traced_once_across_batches(metric_class, task):
    data = make_data(task)
    metric = metric_class(**data.settings)
    with mock.patch.object(
        metric_class, "evaluate", autospec=True, side_effect=metric_class.evaluate
    ) as evaluate_spy:
        for start in range(3):
            # Vary the batch size, and switch between training and evaluation mode.
            metric.train(start == 1)(data.preds[start:], data.target[start:])
        metric.compute()
    assert evaluate_spy.call_count == 1


def test_traces_are_reused_in_torchmetrics_collection():
    metrics = torchmetrics.MetricCollection([cm.Recall("binary"), cm.Precision("binary")])
    with mock.patch.object(compiler, "compile_formula", wraps=compile_formula) as compile_spy:
        for _ in range(3):
            metrics.update(torch.rand(4), torch.ones(4))
            metrics.compute()
    assert compile_spy.call_count == 2  # One trace per member.


def test_fractional_counts_after_unweighted_batch_are_not_rounded():
    """The trace of the first call, whose result holds integers, must not round the second."""
    matrix = cm.ConfusionMatrix("binary")
    assert matrix([1, 0], [1, 1]).tolist() == [[0, 0], [1, 1]]
    assert matrix([1, 0], [1, 1], [0.5, 0.25]).tolist() == [[0, 0], [0.25, 0.5]]


def test_assigned_setting_invalidates_trace():
    data, metric = make_data("binary"), cm.BalancedAccuracy("binary")
    metric(data.preds, data.target)
    metric.adjusted = True
    expected = sk.balanced_accuracy_score(data.target, data.preds >= 0.5, adjusted=True)
    assert_values_close(metric(data.preds, data.target), expected)


def test_custom_formula_may_read_mutable_state():
    """A user's subclass is not traced, because a trace would keep the first scale."""
    scale_holder = [1]

    class ScaledRecall(RatioMetric):
        def formula(self, counts):
            return Ratio(scale_holder[0] * counts.tp, counts.support)

    metric = ScaledRecall("binary")
    assert metric([1, 0], [1, 1]) == 0.5
    scale_holder[0] = 2
    assert metric([1, 0], [1, 1]) == 1


def test_updates_continue_after_share_memory():
    """`share_memory_` moves the buffer to a new address, which later updates must use."""
    metric = cm.Accuracy("binary")
    metric.update([1], [1])
    metric.metric_state["totals"].share_memory_()
    metric([0], [1])
    metric.update([0, 0], [1, 1])
    assert metric.compute() == 0.25


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_formulas_work_when_numpy_raises_on_floating_point_errors():
    """Each of these metrics divides by zero or takes the logarithm of zero."""
    with np.errstate(all="raise"):
        assert cm.Recall("multiclass", num_classes=5000).compute().isnan()
        assert cm.ROC("binary")(torch.rand(3), torch.ones(3)).fpr.isnan().all()
        likelihood = cm.Likelihood("multilabel", num_labels=2, per_sample=True, ignore_index=-1)
        likelihood.update([[0.0, 0.5]], [[1, -1]])
        assert likelihood.compute() == 0
        precision = cm.Precision("multiclass", num_classes=3, classes=[1, 2])
        precision.update([0, 0], [0, 1])
        assert precision.interval().low == 0


def test_stored_rows_may_be_on_cpu_while_buffer_is_torch_tensor():
    # Allocate the buffer as a tensor, as on a GPU. On the CPU it is normally a NumPy array.
    with mock.patch.object(
        xp, "zeros", lambda element_count, _: torch.zeros(element_count).double()
    ):
        curve = cm.GainCurve("binary", compute_on_cpu=True)
        with np.errstate(all="raise"):
            assert_values_close(curve([0.75, 0.25], [1, 0]).lift, np.array([math.nan, 2, 1]))

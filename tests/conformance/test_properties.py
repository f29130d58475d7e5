"""Property-based tests that run on every exported metric."""

import pickle
import re
from operator import itemgetter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.catalogue import get_update_arguments, iterate_metrics
from tests.conformance.data import NUM_GROUPS, TASKS, make_data, make_data_strategy
from tests.kernels.selection import use_kernel
from tests.support.checkout import METRICS
from torch_clfmetrics.base.results import OutputType, map_tensors
from torch_clfmetrics.kernels.tracing import compiler
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
parametrize_cases = pytest.mark.parametrize(
    ("case", "task"), [(case, task) for case in CASES for task in case.tasks], ids=str
)
use_reference_kernel = pytest.mark.usefixtures("reference")


def scale_max_examples(fraction):
    """Return a decorator that multiplies Hypothesis's `max_examples` by `fraction`."""
    return settings(max_examples=max(2, int(settings().max_examples * fraction)))


def draw_data_and_options(draws, case, task):
    data = draws.draw(make_data_strategy(task, **case.data_strategies))
    return data, draws.draw(case.options(data))


def draw_split(draws, data, part_count):
    """Split `data` into `part_count` consecutive parts, which may be empty."""
    split_points = st.lists(
        st.integers(0, len(data)), min_size=part_count - 1, max_size=part_count - 1
    )
    return [data[rows] for rows in np.split(np.arange(len(data)), sorted(draws.draw(split_points)))]


def build_and_update(case, options, *batches):
    metric = case.build(batches[0], options)
    for batch in batches:
        metric.update(*case.get_arguments(batch))
    return metric


def compute_on_shard(rank, metric, shards):
    """Update `metric` with the arguments `shards[rank]`, unless they have no rows, and compute."""
    if len(shards[rank][0]):
        with use_kernel("reference"):
            metric.update(*shards[rank])
    return metric.compute()


def test_every_exported_metric_has_a_case():
    assert set(METRICS.values()) == {case.metric_class for case in CASES}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", TASKS)
def test_constructors_do_not_warn(task):
    assert list(iterate_metrics(make_data(task)))


def assert_matches_oracle(value, case, data, options):
    case.assert_matches(value, case.oracle(data, **options), **case.get_tolerance(data))

    def assert_result_dtype(tensor):
        """Results are float64, except that counts of unweighted rows may be int64."""
        assert tensor.dtype == torch.float64 or (tensor.dtype, data.weights) == (torch.int64, None)

    map_tensors(assert_result_dtype, value)


@pytest.mark.quick_sample(4)
@use_reference_kernel
@parametrize_cases
@given(draws=st.data())
def test_reference_kernel_matches_oracle(case, task, draws):
    data, options = draw_data_and_options(draws, case, task)
    assert_matches_oracle(build_and_update(case, options, data).compute(), case, data, options)


# One input layout for all cases, so that metrics with the same accumulators share a kernel.
SHARED_LAYOUT_STRATEGIES = {
    "width": st.just(3),
    "from_logits": st.just(True),
    "ignore_index": st.just(-100),
    "weight_type": st.just(None),
    "dtype": st.just(np.float32),
}


@pytest.mark.quick_sample(40)
@parametrize_cases
@scale_max_examples(0.5)
@given(draws=st.data())
def test_cpu_kernel_matches_oracle(case, task, draws):
    data = draws.draw(make_data_strategy(task, **SHARED_LAYOUT_STRATEGIES | case.data_strategies))
    options = draws.draw(case.options(data))
    assert_matches_oracle(build_and_update(case, options, data).compute(), case, data, options)


# The cases whose metric runs GPU code of its own, besides the fused kernel that all metrics use to
# read a batch and the formula that computes the value from the state.
CASES_WITH_OWN_GPU_CODE = [
    pytest.param(case, task, id=f"{case!r}-{task}")
    for case in CASES
    for task in case.tasks
    if re.match(
        "AURC|AUROC$|AveragePrecision$|ROC$|Risk|FPRAt|Span|.*AtK|.*Temperature", repr(case)
    )
]


@pytest.mark.quick_sample(1)
@pytest.mark.parametrize(("case", "task"), CASES_WITH_OWN_GPU_CODE)
@scale_max_examples(0.1)
@given(draws=st.data())
def test_own_gpu_code_matches_oracle(case, task, cuda, draws):
    data = draws.draw(make_data_strategy(task, **SHARED_LAYOUT_STRATEGIES | case.data_strategies))
    options = draws.draw(case.options(data))
    value = build_and_update(case, options, data.to(cuda)).compute()
    assert_matches_oracle(map_tensors(lambda tensor: tensor.cpu(), value), case, data, options)


@pytest.mark.compiled_sample(cpu=(2, 10))
@parametrize_cases
@given(draws=st.data())
@pytest.mark.slow
def test_cpu_kernel_matches_oracle_and_reference_kernel(case, task, draws):
    data, options = draw_data_and_options(draws, case, task)
    value = build_and_update(case, options, data).compute()
    assert_matches_oracle(value, case, data, options)
    with use_kernel("reference"):
        assert_values_close(
            value, build_and_update(case, options, data).compute(), **case.get_tolerance(data)
        )


@pytest.mark.quick_sample(4)
@use_reference_kernel
@parametrize_cases
@scale_max_examples(0.5)
@given(draws=st.data())
def test_value_is_invariant_to_batching_order_and_merging(case, task, draws):
    data, options = draw_data_and_options(draws, case, task)
    expected, tolerance = build_and_update(case, options, data).compute(), case.get_tolerance(data)
    if not case.is_per_sample:
        data = data[np.random.default_rng(len(data)).permutation(len(data))]
    first_batch, second_batch, third_batch = draw_split(draws, data, 3)
    assert_values_close(
        build_and_update(case, options, first_batch, second_batch, third_batch).compute(),
        expected,
        **tolerance,
    )

    merged_metric = pickle.loads(pickle.dumps(build_and_update(case, options, first_batch)))
    merged_metric.compute()  # Caches a result, which `merge_state` must invalidate.
    merged_metric.merge_state(build_and_update(case, options, second_batch))
    batch_value = merged_metric(*case.get_arguments(third_batch))
    assert_values_close(
        batch_value, build_and_update(case, options, third_batch).compute(), **tolerance
    )
    assert_values_close(merged_metric.clone().compute(), expected, **tolerance)

    merged_metric.reset()
    merged_metric.update(*case.get_arguments(data))
    assert_values_close(merged_metric.compute(), expected, **tolerance)


@pytest.mark.quick_sample(6)
@use_reference_kernel
@parametrize_cases
@scale_max_examples(0.25)
@given(draws=st.data())
def test_value_is_invariant_to_sharding_over_ranks(case, task, two_ranks, draws):
    data, options = draw_data_and_options(draws, case, task)
    expected = build_and_update(case, options, data).compute()
    shards = [case.get_arguments(part) for part in draw_split(draws, data, 2)]
    for value in two_ranks.run(compute_on_shard, case.build(data, options), shards):
        assert_values_close(value, expected, **case.get_tolerance(data))


CASES_WITHOUT_INTERVAL = {
    "Accuracy-samplewise",
    "BrierDecomposition",
    "CalibrationRatio",
    "ConfusionMatrix",
    "DETCurve",
    "GainCurve",
    "ReliabilityCurve",
    "RiskCoverageCurve",
    "StatScores",
}


def has_interval(case, data, options):
    """Whether docs/uncertainty.md states that `interval(independent=True)` succeeds."""
    has_fractional_weights = data.weights is not None and (data.weights % 1 != 0).any()
    if has_fractional_weights or repr(case) in CASES_WITHOUT_INTERVAL:
        return False
    # The remaining conditions follow the table "Where there is no interval" in the docs.
    averages_classes = data.task != "binary" and options.get("average", "macro") is not None
    is_binned = options.get("thresholds") is not None or case.metric_class is cm.NetBenefit
    # `uses_input_precision` selects the losses and calibration metrics, except for `Likelihood`.
    is_multilabel_loss = data.task == "multilabel" and (
        case.uses_input_precision or case.metric_class is cm.Likelihood
    )
    if averages_classes and (is_binned or is_multilabel_loss):
        return False
    if case.metric_class is cm.Likelihood:
        return options["per_sample"]
    if case.metric_class is cm.BaselineAccuracy:
        return data.task == "binary"
    return True


def compute_results(metric, with_interval):
    """Return a list of the metric's value and, if `with_interval`, its confidence interval."""
    value = metric.compute()
    return [value, metric.interval(independent=True)] if with_interval else [value]


def disable_tracing():
    """Make formulas run one array operation at a time, instead of as one compiled trace."""
    return mock.patch.object(compiler, "get_max_traced_elements", return_value=0)


@pytest.mark.quick_sample(4)
@use_reference_kernel
@parametrize_cases
@scale_max_examples(0.5)
@given(draws=st.data())
def test_traced_formulas_match_numpy(case, task, draws):
    data, options = draw_data_and_options(draws, case, task)
    traced_value = build_and_update(case, options, data).compute()
    with disable_tracing():
        assert_values_close(build_and_update(case, options, data).compute(), traced_value)


@pytest.mark.compiled_sample(triton=(20, 60))
@use_reference_kernel
@parametrize_cases
@scale_max_examples(0.5)
@given(draws=st.data())
def test_gpu_formulas_match_cpu_and_traced_formulas(case, task, cuda, draws):
    data, options = draw_data_and_options(draws, case, task)
    metric = build_and_update(case, options, data)
    with_interval = has_interval(case, data, options)
    assert_values_close(
        compute_results(metric.clone().to(cuda), with_interval),
        compute_results(metric, with_interval),
    )
    # On a GPU, only `forward` uses traced formulas.
    traced_value = case.build(data.to(cuda), options)(*case.get_arguments(data.to(cuda)))
    with disable_tracing():
        assert_values_close(
            case.build(data.to(cuda), options)(*case.get_arguments(data.to(cuda))), traced_value
        )


@pytest.mark.parametrize("task", TASKS)
def test_accumulator_formulas_do_not_synchronize_with_device(task):
    """Meta tensors have no values, so any host synchronization raises."""
    for _, _, metric in iterate_metrics(make_data(task)):
        accumulator = metric._accumulator
        resamples_on_cpu = isinstance(metric, cm.Compare)
        # `accumulator.stores` holds the tensors that grow with the data, such as exact scores.
        if not (accumulator.stores or resamples_on_cpu) and metric._output is not OutputType.CURVE:
            view = StateView(
                accumulator.with_totals(accumulator.totals.to("meta")),
                ReadScope(is_single_batch=True),
            )
            map_tensors(
                lambda tensor: assert_values_close(tensor.is_meta, True),
                metric._evaluate_view(view),
            )


@pytest.mark.compiled_sample(triton=(1, 1))
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weight_type", [None, "fractional"])
def test_by_group_on_gpu_matches_metric_on_group_rows(task, weight_type, cuda):
    data, expected, members = make_data(task, weight_type=weight_type), {}, {}
    for name, case, metric in iterate_metrics(data):
        if case.update_argument_names == ("preds", "target") and not case.is_per_sample:
            members[name] = cm.ByGroup(metric.clone(), NUM_GROUPS)
            with use_kernel("reference"):
                expected[name] = metric(*case.get_arguments(data[data.groups == 0]))
    metrics = cm.MetricCollection(members).to(cuda)
    preds, _, target, sample_weight, groups = get_update_arguments(data.to(cuda))
    for name, value in [
        *metrics(preds, target, sample_weight, groups).items(),
        *metrics.compute().items(),
    ]:
        # The result is either a list with one value per group, or has a leading group axis.
        group_0_value = value[0] if isinstance(value, list) else map_tensors(itemgetter(0), value)
        assert_values_close(group_0_value, expected[name])


@pytest.mark.compiled_sample(triton=(4, 14))
@parametrize_cases
@scale_max_examples(0.25)
@given(draws=st.data())
def test_gpu_results_match_cpu_reference(case, task, cuda, draws):
    data, options = draw_data_and_options(draws, case, task)

    def compute_batch_and_total_results(data):
        metric = build_and_update(case, options, data[:20])
        batch_value = metric(*case.get_arguments(data[20:]))
        return [batch_value, *compute_results(metric, has_interval(case, data, options))]

    with use_kernel("reference"):
        expected = compute_batch_and_total_results(data)
    actual = compute_batch_and_total_results(data.to(cuda))
    assert_values_close(actual, expected, **case.get_tolerance(data))
    map_tensors(lambda tensor: assert_values_close(tensor.is_cuda, True), actual)

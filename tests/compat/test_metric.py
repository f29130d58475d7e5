"""The lifecycle of one metric, standalone and inside torchmetrics' wrappers."""

import copy
import io
import pickle

import pytest
import torch
import torchmetrics
from torchmetrics.classification import MulticlassF1Score
from torchmetrics.wrappers import (
    BootStrapper,
    ClasswiseWrapper,
    MetricTracker,
    MinMaxMetric,
    Running,
)

import torch_clfmetrics as cm
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    compute_expected_auroc,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
)

FIRST_BATCH, SECOND_BATCH = make_batch(20, seed=1), make_batch(30, seed=2)
COMBINED_BATCH = [torch.cat(pair) for pair in zip(FIRST_BATCH, SECOND_BATCH, strict=True)]
# `F1Score` has fixed-size sums ("reduced"), and `AUROC` stores its rows ("concatenated").
parametrize_state_types = pytest.mark.parametrize(
    ("metric_class", "oracle"),
    [(cm.F1Score, compute_expected_f1), (cm.AUROC, compute_expected_auroc)],
    ids=["reduced", "concatenated"],
)


def build_and_update(metric_class, *batches, **options):
    metric = metric_class(**TASK_SETTINGS | options)
    for batch in batches:
        metric.update(*batch)
    return metric


@parametrize_state_types
def test_update_forward_compute_and_reset(metric_class, oracle):
    metric = build_and_update(metric_class, FIRST_BATCH)
    assert isinstance(metric, torchmetrics.Metric)
    assert_close(metric.compute(), oracle(*FIRST_BATCH))
    assert_close(metric(*SECOND_BATCH), oracle(*SECOND_BATCH))
    metric.compute().zero_()  # Mutating a result must not affect the next result.
    assert_close(metric.compute(), oracle(*COMBINED_BATCH))
    assert metric.update_count == 2

    metric.reset()
    assert not metric.update_called
    assert metric.compute().isnan()
    metric.update(*SECOND_BATCH)
    assert_close(metric.compute(), oracle(*SECOND_BATCH))


@parametrize_state_types
@pytest.mark.parametrize("method", ["update", "forward"])
def test_failed_update_preserves_state(metric_class, oracle, method):
    metric = build_and_update(metric_class, FIRST_BATCH)
    with pytest.raises(ValueError, match="shape"):
        getattr(metric, method)(SECOND_BATCH[0], SECOND_BATCH[1][:7])
    assert metric.update_count == 1
    assert_close(metric.compute(), oracle(*FIRST_BATCH))


@parametrize_state_types
def test_merge_and_load_invalidate_cached_result(metric_class, oracle):
    metric = build_and_update(metric_class, FIRST_BATCH)
    other_metric = build_and_update(metric_class, SECOND_BATCH)
    metric.compute()
    metric.merge_state(other_metric)
    assert_close(metric.compute(), oracle(*COMBINED_BATCH))

    other_metric.persistent(True)
    metric.load_state_dict(other_metric.state_dict())
    assert_close(metric.compute(), oracle(*SECOND_BATCH))
    metric.merge_state(build_and_update(metric_class, FIRST_BATCH).metric_state)
    assert_close(metric.compute(), oracle(*COMBINED_BATCH))
    assert_close(other_metric.compute(), oracle(*SECOND_BATCH))


def test_merge_state_rejects_other_settings_and_types():
    metric = build_and_update(cm.F1Score, FIRST_BATCH)
    with pytest.raises(
        ValueError, match="ignore_index is 2 in the loaded state and None in this metric"
    ):
        metric.merge_state(build_and_update(cm.F1Score, SECOND_BATCH, ignore_index=2))
    for invalid_source in (MulticlassF1Score(3), None):
        with pytest.raises(ValueError, match="takes another F1Score"):
            metric.merge_state(invalid_source)
    assert_close(metric.compute(), compute_expected_f1(*FIRST_BATCH))


def save_and_load(metric):
    stream = io.BytesIO()
    torch.save(metric, stream)
    return torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=False)


@parametrize_state_types
@pytest.mark.parametrize(
    "copy_metric",
    [
        lambda metric: metric.clone(),
        copy.copy,
        lambda metric: pickle.loads(pickle.dumps(metric)),
        save_and_load,
    ],
    ids=["clone", "copy", "pickle", "torch.save"],
)
def test_copy_keeps_state_and_is_independent(metric_class, oracle, copy_metric):
    metric = build_and_update(metric_class, FIRST_BATCH)
    copied_metric = copy_metric(metric)
    copied_metric.update(*SECOND_BATCH)
    assert_close(copied_metric.compute(), oracle(*COMBINED_BATCH))
    assert_close(metric.compute(), oracle(*FIRST_BATCH))
    assert (metric.update_count, copied_metric.update_count) == (1, 2)


@pytest.mark.parametrize(
    "cast_model",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half(),
        lambda model: model.type(torch.float16),
        lambda model: model[0].set_dtype(torch.bfloat16),
    ],
    ids=["to", "half", "type", "set_dtype"],
)
def test_state_is_not_cast_with_the_model(cast_model):
    """Neither float16 nor bfloat16 can represent the counts 2051 and 2053."""
    model, ones = torch.nn.Sequential(cm.StatScores("binary")), torch.ones(2051)
    model[0].update(ones, ones)
    cast_model(model)
    model[0].update(ones[:2], ones[:2])
    assert model[0].compute().tolist() == [2053, 0, 0, 0, 2053]  # TP, FP, TN, FN and support.


@parametrize_state_types
def test_state_moves_with_metric_and_device_mismatch_raises(metric_class, oracle):
    metric = build_and_update(metric_class, FIRST_BATCH).to("meta")
    assert metric.device.type == "meta"
    with pytest.raises(ValueError, match="is on cpu, but the metric is on meta"):
        metric.update(*SECOND_BATCH)
    metric.to("cpu").update(*SECOND_BATCH)
    assert_close(metric.compute(), oracle(*COMBINED_BATCH))


@parametrize_state_types
def test_metric_built_on_meta_device_works_after_to_empty(metric_class, oracle):
    with torch.device("meta"):
        model = torch.nn.Sequential(metric_class(**TASK_SETTINGS))
    metric = copy.deepcopy(model).to_empty(device="cpu")[0]
    assert_close(metric(*FIRST_BATCH), oracle(*FIRST_BATCH))


@parametrize_state_types
def test_state_created_in_inference_mode_is_updatable_outside_it(metric_class, oracle):
    with torch.inference_mode():
        metric = build_and_update(metric_class, SECOND_BATCH)
        metric.reset()
        metric(*FIRST_BATCH)
    assert not metric(SECOND_BATCH[0].clone().requires_grad_(), SECOND_BATCH[1]).requires_grad
    assert_close(metric.compute(), oracle(*COMBINED_BATCH))


@pytest.mark.slow
def test_metric_arithmetic_and_indexing():
    weights = torch.arange(len(COMBINED_BATCH[1])) % 4
    composite = (2 * cm.F1Score(**TASK_SETTINGS) + cm.AUROC(**TASK_SETTINGS)) / 3
    assert_close(
        composite(*FIRST_BATCH),
        (2 * compute_expected_f1(*FIRST_BATCH) + compute_expected_auroc(*FIRST_BATCH)) / 3,
    )
    composite.reset()
    composite.update(*COMBINED_BATCH, sample_weight=weights)
    assert_close(
        composite.compute(),
        (
            2 * compute_expected_f1(*COMBINED_BATCH, weights)
            + compute_expected_auroc(*COMBINED_BATCH, weights)
        )
        / 3,
    )
    assert_close(
        cm.Recall(**TASK_SETTINGS, average=None)[1](*FIRST_BATCH),
        compute_expected_values(*FIRST_BATCH)["recall"][1],
    )


def test_unknown_argument_raises_type_error():
    with pytest.raises(TypeError, match="F1Score takes no argument `treshold`"):
        cm.F1Score("binary", treshold=0.3)


@parametrize_state_types
def test_compiled_step_does_not_recompile(metric_class, oracle):
    metric = metric_class(**TASK_SETTINGS)

    @torch.compile(backend="eager")
    def run_step(logits, target):
        metric.update(logits * 2, target)
        return metric(logits * 2, target) + metric.compute()

    torch.compiler.reset()
    run_step(*FIRST_BATCH)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            value = run_step(*FIRST_BATCH)
    assert metric.update_count == 8  # Each of the four steps calls `update` and `forward`.
    # The step adds the results of `forward` and `compute`, which are equal for a repeated batch.
    assert_close(value, 2 * oracle(FIRST_BATCH[0] * 2, FIRST_BATCH[1]))


# Each function takes `build_f1(average)`, which builds the F1 metric of either library.
WRAPPER_BUILDERS = {
    "Running": lambda build_f1: Running(build_f1("macro"), window=2),
    "MinMax": lambda build_f1: MinMaxMetric(build_f1("macro")),
    "Classwise": lambda build_f1: ClasswiseWrapper(build_f1(None), list("abc"), prefix="f1_"),
    "BootStrapper": lambda build_f1: BootStrapper(build_f1("macro"), 4, raw=True),
    "collection": lambda build_f1: torchmetrics.MetricCollection(
        {"macro": build_f1("macro"), "per_class": build_f1(None), "weighted": build_f1("weighted")}
    ),
}


def build_package_f1(average):
    return cm.F1Score(**TASK_SETTINGS, average=average)


def build_torchmetrics_f1(average):
    return MulticlassF1Score(3, average=average)


# MinMax and BootStrapper are not tested with `forward`: around a torchmetrics metric, their
# `forward` discards the earlier batches, so it gives no expected value.
@pytest.mark.parametrize(
    ("name", "method"),
    [(name, "update") for name in WRAPPER_BUILDERS]
    + [(name, "forward") for name in WRAPPER_BUILDERS if name not in ("MinMax", "BootStrapper")],
)
def test_wrappers_give_same_values_as_with_torchmetrics_metric(name, method):
    def collect_values(build_f1):
        torch.manual_seed(0)  # `BootStrapper` must draw the same resamples for both libraries.
        wrapper, values = WRAPPER_BUILDERS[name](build_f1), []
        for seed in range(6):
            values += [getattr(wrapper, method)(*make_batch(30, seed)), wrapper.compute()]
            if seed == 3:  # Also compare `clone` and `reset`, partway through the batches.
                wrapper = wrapper.clone()
                wrapper.reset()
        return values

    # torchmetrics computes in float32.
    actual, expected = collect_values(build_package_f1), collect_values(build_torchmetrics_f1)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=0, atol=1e-6)


def test_running_wrapper_supports_stored_rows():
    running = Running(cm.AUROC(**TASK_SETTINGS), window=2)
    for batch in (make_batch(9), FIRST_BATCH, SECOND_BATCH):
        running.update(*batch)
    assert_close(running.compute(), compute_expected_auroc(*COMBINED_BATCH))


@pytest.mark.parametrize("in_collection", [False, True])
def test_metric_tracker_finds_best_epoch(in_collection):
    metric = cm.F1Score(**TASK_SETTINGS)
    tracker = MetricTracker(cm.MetricCollection({"f1": metric}) if in_collection else metric)
    scores = [compute_expected_f1(*make_batch(30, seed)) for seed in range(4)]
    for seed in range(4):
        tracker.increment()
        tracker.update(*make_batch(30, seed))
    best_result = tracker.best_metric(return_step=True)
    best_score, epoch = (value["f1"] if in_collection else value for value in best_result)
    assert_close(best_score, max(scores))
    assert epoch == scores.index(max(scores))


def test_torchmetrics_collection_keeps_members_independent_and_passes_weights():
    metrics = torchmetrics.MetricCollection(
        {str(tenths): cm.Recall("binary", threshold=tenths / 10) for tenths in (3, 7)}
    )
    metrics.update(torch.tensor([0.9, 0.1]), torch.tensor([1, 1]))
    metrics.update(torch.tensor([0.5]), torch.tensor([1]), sample_weight=torch.tensor([2]))
    # The positives have a total weight of 4. The score 0.5, of weight 2, lies between the
    # thresholds.
    assert_close(metrics.compute(), {"3": 3 / 4, "7": 1 / 4})


@pytest.mark.gpu
def test_update_can_be_captured_in_cuda_graph_and_recaptured_after_reset():
    metric = cm.F1Score(**TASK_SETTINGS).cuda()
    logits, target = (tensor.cuda() for tensor in make_batch(20))
    metric.update(logits, target)  # Compile first: compilation cannot be captured.
    for batches in ([FIRST_BATCH, make_batch(20, seed=3)], [make_batch(20, seed=4)]):
        metric.reset()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            metric.update(logits, target)
        for batch_count, batch in enumerate(batches, start=1):
            logits.copy_(batch[0])
            target.copy_(batch[1])
            graph.replay()
            accumulated_batch = map(torch.cat, zip(*batches[:batch_count], strict=True))
            assert_close(metric.compute(), compute_expected_f1(*accumulated_batch))


@parametrize_state_types
def test_state_moves_to_a_gpu_and_back(metric_class, oracle, cuda):
    metric = build_and_update(metric_class, FIRST_BATCH).cuda()
    metric.update(*(tensor.cuda() for tensor in SECOND_BATCH))
    assert metric.compute().is_cuda
    assert_close(save_and_load(metric).compute(), oracle(*COMBINED_BATCH))
    assert_close(metric.cpu().compute(), oracle(*COMBINED_BATCH))


def test_forward_on_logits_without_from_logits_warns_and_returns_sentinel_values():
    batch = [0.9, 2.0, -1.0], [1, 1, 0]
    with pytest.warns(UserWarning, match="invalid values.*`from_logits=True`") as recorded_warnings:
        counts, loss = cm.ConfusionMatrix("binary")(*batch), cm.CrossEntropy("binary")(*batch)
    assert (counts == -1).all()
    assert loss.isnan()
    assert {warning.filename for warning in recorded_warnings} == {__file__}


def test_repr_shows_task_settings():
    metric = cm.Recall("multilabel", num_labels=3, ignore_index=-1, average=None)
    expected = "Recall(task='multilabel', num_labels=3, ignore_index=-1)"
    assert repr(cm.MetricCollection(metric)) == f"MetricCollection(\n  (Recall): {expected}\n)"

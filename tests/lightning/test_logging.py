"""Metrics on the module, logged with `self.log` and `self.log_dict`."""

import pytest
import torch
from pytorch_lightning import Callback
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import torch_clfmetrics as cm
from tests.lightning.harness import (
    MetricLoggingModule,
    PassthroughModule,
    create_loader,
    create_trainer,
)
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_f1,
    compute_expected_values,
    make_batch,
    to_logged_values,
)
from torch_clfmetrics.lightning import Evaluator

# Each is a (logits, target) pair with three classes. `create_loader` makes batches of 4 rows.
TRAIN_DATA, VAL_DATA = make_batch(36, seed=1), make_batch(22, seed=2)


class StepValueRecorder(Callback):
    def __init__(self):
        self.step_values = []

    def on_train_batch_end(self, trainer, *_):
        self.step_values.append(
            {key: value for key, value in trainer.callback_metrics.items() if "_step" in key}
        )


class AllStagesModule(PassthroughModule):
    """Logs one collection per stage. In training, it also logs an F1 score and 1 - F1."""

    def __init__(self):
        super().__init__()
        # The keys end in "_", because "train" would collide with `Module.train`.
        self.stage_metrics = torch.nn.ModuleDict(
            {
                f"{stage}_": build_collection().clone(prefix=f"{stage}/")
                for stage in ("train", "val", "test")
            }
        )
        self.standalone = cm.F1Score(**TASK_SETTINGS)
        self.complement = 1 - cm.F1Score(**TASK_SETTINGS)

    def step(self, stage, batch, batch_idx):
        self.stage_metrics[f"{stage}_"](*batch)
        self.log_dict(self.stage_metrics[f"{stage}_"], on_step=stage == "train", on_epoch=True)
        if stage == "train":
            for name in ("standalone", "complement"):
                getattr(self, name)(*batch)
                self.log(name, getattr(self, name), on_step=True, on_epoch=True)


def compute_expected_training_values(data, suffix):
    """Return what `AllStagesModule` logs for `data`. `suffix` is "_step" or "_epoch"."""
    standalone_values = {
        f"standalone{suffix}": compute_expected_f1(*data),
        f"complement{suffix}": 1 - compute_expected_f1(*data),
    }
    return to_logged_values(compute_expected_values(*data), "train/", suffix) | standalone_values


def test_step_and_epoch_values_match_in_every_stage():
    model, recorder = AllStagesModule(), StepValueRecorder()
    trainer = create_trainer(recorder, max_epochs=2)
    assert_close(
        trainer.validate(model, create_loader(*TRAIN_DATA))[0],
        to_logged_values(compute_expected_values(*TRAIN_DATA), "val/"),
    )

    trainer.fit(model, create_loader(*TRAIN_DATA, batch_size=18), create_loader(*VAL_DATA))
    for step_values, batch in zip(
        recorder.step_values, [*create_loader(*TRAIN_DATA, batch_size=18)] * 2, strict=True
    ):
        assert_close(step_values, compute_expected_training_values(batch, "_step"))
    expected = compute_expected_training_values(TRAIN_DATA, "_epoch") | to_logged_values(
        compute_expected_values(*VAL_DATA), "val/"
    )
    assert_close({key: trainer.callback_metrics[key] for key in expected}, expected)

    assert_close(
        trainer.test(model, create_loader(*VAL_DATA))[0],
        to_logged_values(compute_expected_values(*VAL_DATA), "test/"),
    )
    # The metrics add nothing to the model's checkpoint.
    assert list(model.state_dict()) == ["weight"]


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("16-mixed", torch.float32), ("64-true", torch.float64)],
)
def test_state_is_not_cast_with_the_model(precision, dtype):
    logits, target = make_batch(1000)
    trainer = create_trainer(precision=precision, val_check_interval=0.5)
    trainer.fit(
        MetricLoggingModule(build_collection(include_auroc=False)),
        create_loader(*TRAIN_DATA),
        create_loader(logits, target, batch_size=100),
    )
    expected = compute_expected_values(logits.to(dtype).double(), target, include_auroc=False)
    assert_close(trainer.callback_metrics, to_logged_values(expected))


@pytest.mark.slow
def test_compiled_model_is_not_recompiled():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    class LogitScalingModule(MetricLoggingModule):
        def validation_step(self, batch, batch_idx):
            self.metrics(batch[0] * self.weight, batch[1])
            self.log_dict(self.metrics)

    model = torch.compile(LogitScalingModule(build_collection()), backend=record_graph)
    create_trainer().validate(model, create_loader(*make_batch(12)))
    assert graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        (logged,) = create_trainer().validate(model, create_loader(*make_batch(60)))
    assert_close(logged, to_logged_values(compute_expected_values(*make_batch(60))))


class SharedMetricModule(PassthroughModule):
    """Updates and logs the same `metric` in each of `stages`, and for every loader.

    If `resets_per_loader` is true, it resets `metric` before each validation loader. `log_options`
    are passed to `log_dict`.
    """

    def __init__(self, metric, stages=("val",), resets_per_loader=False, **log_options):
        super().__init__()
        self.metric, self.stages = metric, stages
        self.resets_per_loader, self.log_options = resets_per_loader, log_options

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
        if self.resets_per_loader and batch_idx == 0:
            self.metric.reset()

    def step(self, stage, batch, batch_idx):
        if stage in self.stages:
            self.metric(*batch)
            is_collection = isinstance(self.metric, cm.MetricCollection)
            self.log_dict(self.metric if is_collection else {"f1": self.metric}, **self.log_options)


@pytest.mark.parametrize(
    "metric",
    [cm.F1Score(**TASK_SETTINGS), cm.MetricCollection(cm.Recall(**TASK_SETTINGS, average=None))],
)
def test_metric_shared_by_two_loaders_raises(metric):
    with pytest.raises(TorchMetricsUserError, match=r"loader 0 and for validation data loader 1"):
        create_trainer().validate(
            SharedMetricModule(metric), [create_loader(*VAL_DATA), create_loader(*TRAIN_DATA)]
        )


def test_metric_shared_by_two_stages_raises():
    model = SharedMetricModule(cm.F1Score(**TASK_SETTINGS), stages=("train", "val"))
    with pytest.raises(TorchMetricsUserError, match="train loop and for the validation loop"):
        create_trainer().fit(model, create_loader(*TRAIN_DATA), create_loader(*VAL_DATA))


def test_metric_reset_between_loaders_gives_separate_values():
    loader_results = create_trainer().validate(
        SharedMetricModule(cm.F1Score(**TASK_SETTINGS), resets_per_loader=True),
        [create_loader(*VAL_DATA), create_loader(*TRAIN_DATA)],
    )
    expected = {
        "f1/dataloader_idx_0": compute_expected_f1(*VAL_DATA),
        "f1/dataloader_idx_1": compute_expected_f1(*TRAIN_DATA),
    }
    assert_close(loader_results[0] | loader_results[1], expected)


def test_shared_metric_may_log_step_values():
    model = SharedMetricModule(
        cm.F1Score(**TASK_SETTINGS), stages=("train", "val"), on_step=True, on_epoch=False
    )
    trainer = create_trainer()
    trainer.fit(
        model, create_loader(*TRAIN_DATA), [create_loader(*VAL_DATA), create_loader(*VAL_DATA)]
    )
    # The logged value is that of the last training batch.
    assert_close(
        trainer.callback_metrics["f1"], compute_expected_f1(TRAIN_DATA[0][-4:], TRAIN_DATA[1][-4:])
    )


@pytest.mark.parametrize(
    "metric", [cm.Recall(**TASK_SETTINGS, average=None), cm.ConfusionMatrix(**TASK_SETTINGS)]
)
def test_logging_vector_as_scalar_raises_at_first_step(metric):
    class SingleKeyModule(MetricLoggingModule):
        def step(self, stage, batch, batch_idx):
            self.log("value", self.metrics)

    with pytest.raises(TorchMetricsUserError, match="logged as 'value' has several"):
        create_trainer().validate(SingleKeyModule(metric), create_loader(*VAL_DATA))


def build_multi_field_metrics():
    """Build a collection whose values have several numbers per class."""
    operating_point = cm.SpecificityAtSensitivity(**TASK_SETTINGS, min_sensitivity=0.5)
    members = {
        "operating_point": operating_point,
        "ratios": cm.LikelihoodRatios(**TASK_SETTINGS),
        "counts": cm.StatScores(**TASK_SETTINGS, average=None),
        "groups": cm.ByGroup(
            cm.Recall(**TASK_SETTINGS, average=None), num_groups=2, group_names=["old", "young"]
        ),
        "grouped_point": cm.ByGroup(operating_point, num_groups=2),
    }
    return cm.MetricCollection(members, class_names=["crane", "cat", "crane"])


class GroupedMetricsModule(PassthroughModule):
    def __init__(self):
        super().__init__()
        self.metrics = build_multi_field_metrics()

    def step(self, stage, batch, batch_idx):
        self.metrics.update(*batch[:2], groups=batch[2])
        self.log_dict(self.metrics)
        return dict(zip(("preds", "target", "groups"), batch, strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_result_field_gets_a_key():
    data, metrics = (*TRAIN_DATA, torch.arange(36) % 2), build_multi_field_metrics()
    logged = create_trainer(Evaluator(metrics)).validate(
        GroupedMetricsModule(), create_loader(*data), verbose=False
    )[0]
    values, expected = metrics(*data[:2], groups=data[2]), {}
    # A duplicate class name gets its class index as a suffix.
    for class_index, class_name in enumerate(["crane_0", "cat", "crane_2"]):
        for key in ("operating_point", "ratios"):
            expected |= {
                f"{key}/{class_name}/{field_name}": tensor[class_index]
                for field_name, tensor in values[key]._asdict().items()
            }
        for field_name, count in zip(
            ("tp", "fp", "tn", "fn", "support"), values["counts"][class_index], strict=True
        ):
            expected[f"counts/{class_name}/{field_name}"] = count
        # `probability` is a property of the result, so `_asdict` omits it.
        probability = values["operating_point"].probability[class_index]
        expected[f"operating_point/{class_name}/probability"] = probability
        for group_index, group_name in enumerate(["old", "young"]):
            entry_index = (group_index, class_index)
            expected[f"groups/{group_name}/{class_name}"] = values["groups"][entry_index]
            prefix = f"grouped_point/{group_index}/{class_name}"
            grouped_point = values["grouped_point"]
            expected |= {
                f"{prefix}/{field_name}": tensor[entry_index]
                for field_name, tensor in grouped_point._asdict().items()
            }
            expected[f"{prefix}/probability"] = grouped_point.probability[entry_index]
    assert_close(logged, expected | {f"val/{key}": value for key, value in expected.items()})

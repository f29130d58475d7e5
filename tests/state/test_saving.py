"""Handwritten state in format version 1, which every later version must load unchanged.

Handwritten state specifies the layout of each accumulator. `test_saved_formats.py` loads the
state that the releases wrote.
"""

import json
import math

import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from tests.support.samples import assert_close
from torch_clfmetrics.lightning import Evaluator

SCORES, LABELS = [0.875, 0.25, 0.125, 0.0625], [1, 0, 1, 0]
PREDICTED_CLASSES, TRUE_CLASSES = [0, 1, 2, 0], [0, 1, 2, 2]
BINARY, MULTICLASS = {"task": "binary"}, {"task": "multiclass", "num_classes": 3}
# The 11 counters of format 1. Index 6 (`ValidationCounter.USABLE`) counts the four valid rows.
VALIDATION_COUNTERS = [0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0]
TRUE_CLASS_PROBABILITIES = [0.875, 0.75, 0.125, 0.9375]  # From `SCORES` and `LABELS`.
LOSSES = [-math.log(probability) for probability in TRUE_CLASS_PROBABILITIES]
SQUARED_ERRORS = [0.125**2, 0.25**2, 0.875**2, 0.0625**2]


def make_state_dict(statistic_key, accumulator_values, rows=(), kind="binary", size=1, version=1):
    """Return the saved state of a metric that has one statistic.

    Args:
        statistic_key: The string that identifies the statistic in saved state.
        accumulator_values: The elements of the buffer that follow the validation counters.
        rows: The stored tensors.
        kind: The task, under its name in the signature.
        size: The number of classes, or 1 for the binary task, under its name in the signature.
        version: The format version.
    """
    settings = {"format": version, "kind": kind, "size": size, "from_logits": False}
    settings |= {"ignore_index": None, "num_groups": None, "statistics": [statistic_key]}
    return {
        "signature": torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8),
        "totals": torch.tensor(VALIDATION_COUNTERS + accumulator_values, dtype=torch.float64),
        "rows": list(rows),
    }


def compute_sum_and_sum_of_squares(values):
    return [sum(values), sum(value**2 for value in values)]


ABSENT_FIELD = torch.empty(0, 0, dtype=torch.uint8)
# The accumulator holds tn, fp, fn and tp.
COUNTS_STATE = make_state_dict(
    "ClassCounts(top_k=1, cuts=(0.5,), probabilities=True)", [2, 0, 1, 1]
)
# The stored tensors are the labels, weights, groups and scores. An absent field is empty.
SCORES_STATE = make_state_dict(
    "Scores(models=1)",
    [],
    [
        torch.tensor(LABELS, dtype=torch.int8)[:, None],
        ABSENT_FIELD,
        ABSENT_FIELD,
        torch.tensor(SCORES)[:, None],
    ],
)
# The accumulator holds the total weight, and then the sum and the sum of squares of the log losses
# and of the squared errors.
LOSSES_STATE = make_state_dict(
    "Losses()",
    [4, *compute_sum_and_sum_of_squares(LOSSES), *compute_sum_and_sum_of_squares(SQUARED_ERRORS)],
)
THREE_CLASS_SIGNATURE = {"kind": "multiclass", "size": 3}
# The accumulator holds the numbers of correct and incorrect rows.
HITS_STATE = make_state_dict("Hits(top_k=1)", [3, 1], **THREE_CLASS_SIGNATURE)
# The accumulator holds the tp of each class, then the fp, then the fn.
PER_CLASS_STATE = make_state_dict(
    "ClassCounts(top_k=1, cuts=(), probabilities=False)",
    [1, 1, 1, 1, 0, 0, 0, 0, 1],
    **THREE_CLASS_SIGNATURE,
)
MATRIX_STATE = make_state_dict(
    "Confusion(top_k=1)", [1, 0, 0, 0, 1, 0, 1, 0, 1], **THREE_CLASS_SIGNATURE
)


@pytest.mark.parametrize(
    ("metric", "state", "expected"),
    [
        (
            cm.Recall(**BINARY),
            COUNTS_STATE,
            sk.recall_score(LABELS, [score >= 0.5 for score in SCORES]),
        ),
        (cm.AUROC(**BINARY), SCORES_STATE, sk.roc_auc_score(LABELS, SCORES)),
        (cm.CrossEntropy(**BINARY), LOSSES_STATE, sk.log_loss(LABELS, SCORES)),
        (
            cm.BrierScore(**BINARY),
            LOSSES_STATE,
            sk.brier_score_loss(LABELS, SCORES, scale_by_half=False),
        ),
        (cm.Accuracy(**MULTICLASS), HITS_STATE, sk.accuracy_score(TRUE_CLASSES, PREDICTED_CLASSES)),
        (
            cm.Precision(**MULTICLASS, average=None),
            PER_CLASS_STATE,
            sk.precision_score(TRUE_CLASSES, PREDICTED_CLASSES, average=None),
        ),
        (
            cm.ConfusionMatrix(**MULTICLASS),
            MATRIX_STATE,
            sk.confusion_matrix(TRUE_CLASSES, PREDICTED_CLASSES),
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, cm.ClassificationMetric) else "",
)
def test_metric_loads_format_1(metric, state, expected):
    metric.load_state_dict(state)
    assert_close(metric.compute(), expected)


def test_evaluator_loads_format_1(tmp_path):
    next_batch = torch.tensor([0.75, 0.5, 0.375, 0.5]), torch.tensor([1, 1, 0, 0])
    # The loader yields `next_batch` twice: once before the checkpoint, and once after resuming.
    loader = create_loader(*(tensor.repeat(2) for tensor in next_batch))
    checkpoint_path = tmp_path / "step.ckpt"
    first_trainer = create_trainer(max_steps=1)
    first_trainer.fit(PassthroughModule(), loader)
    first_trainer.save_checkpoint(checkpoint_path)
    states = {"auroc": SCORES_STATE, "recall": COUNTS_STATE}
    rank_state = {
        f"{metric_name}.{name}": tensor
        for metric_name, state in states.items()
        for name, tensor in state.items()
    }
    # Lightning saves a callback's state under its `state_key`.
    state_key = "Evaluator{'stages': ['train'], 'metrics': ['auroc', 'recall']}"
    torch.save(
        torch.load(checkpoint_path)
        | {"callbacks": {state_key: {"format": 1, "ranks": [rank_state, rank_state]}}},
        checkpoint_path,
    )

    metrics = {"auroc": cm.AUROC(**BINARY), "recall": cm.Recall(**BINARY)}
    resumed_trainer = create_trainer(Evaluator(metrics, stages="train"), max_steps=2, max_epochs=-1)
    resumed_trainer.fit(PassthroughModule(), loader, ckpt_path=checkpoint_path)

    # The checkpoint holds the rows of two ranks, and the resumed run adds one batch.
    scores, labels = SCORES * 2 + next_batch[0].tolist(), LABELS * 2 + next_batch[1].tolist()
    recall = sk.recall_score(labels, [score >= 0.5 for score in scores])
    expected = {"train/auroc": sk.roc_auc_score(labels, scores), "train/recall": recall}
    assert_close(resumed_trainer.callback_metrics, expected)


def test_state_dict_records_format_and_loads_with_weights_only(tmp_path):
    model = torch.nn.Sequential(cm.AUROC(**BINARY))
    model[0].update(SCORES, LABELS)
    assert model.state_dict() == {}
    model[0].persistent(True)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert json.loads(bytes(state["0.signature"].tolist()))["format"] == 3
    loaded_model = torch.nn.Sequential(cm.AUROC(**BINARY))
    loaded_model.load_state_dict(state)
    assert_close(loaded_model[0].compute(), sk.roc_auc_score(LABELS, SCORES))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (make_state_dict("Anything()", [], version=4), "format version 4.*Upgrade"),
        (LOSSES_STATE, "other settings: statistics is"),
    ],
)
def test_load_state_dict_rejects_newer_format_and_other_settings(state, message):
    metric = cm.Recall(**BINARY)
    metric.update([1], [1])
    with pytest.raises(ValueError, match=message):
        metric.load_state_dict(state)
    # The rejected state leaves the metric unchanged.
    assert metric.compute() == 1

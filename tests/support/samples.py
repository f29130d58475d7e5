"""A small three-class dataset, a collection of metrics for it, and scikit-learn's values."""

import numpy as np
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm

TASK_SETTINGS = {"task": "multiclass", "num_classes": 3, "from_logits": True}
CLASSES = [0, 1, 2]


def make_batch(row_count, seed=0):
    """Return float32 logits of shape (row_count, 3), and targets of shape (row_count,).

    The classes are balanced, and the highest logit is the target's in about 2/3 of the rows.
    """
    generator = torch.Generator().manual_seed(seed)
    target = (torch.arange(row_count) % 3)[torch.randperm(row_count, generator=generator)]
    return 2 * torch.randn(row_count, 3, generator=generator) + 2 * torch.eye(3)[target], target


def build_collection(include_auroc=True, **options):
    """Build a collection of two scalar metrics, a per-class metric and a confusion matrix.

    With `include_auroc`, it also has an exact AUROC, which stores its rows. `options` are passed to
    every member.
    """
    task = TASK_SETTINGS | options
    members = {
        "f1": cm.F1Score(**task),
        "loss": cm.CrossEntropy(**task),
        "recall": cm.Recall(**task, average=None),
        "matrix": cm.ConfusionMatrix(**task),
    }
    return cm.MetricCollection(members | ({"auroc": cm.AUROC(**task)} if include_auroc else {}))


def compute_expected_f1(logits, target, weights=None):
    return sk.f1_score(target, logits.argmax(1), average="macro", sample_weight=weights)


def compute_expected_auroc(logits, target, weights=None):
    probabilities = logits.double().softmax(1)
    return sk.roc_auc_score(target, probabilities, multi_class="ovr", sample_weight=weights)


def compute_expected_values(logits, target, weights=None, include_auroc=True):
    """Return scikit-learn's value for each member of `build_collection`."""
    predicted, options = logits.argmax(1), {"labels": CLASSES, "sample_weight": weights}
    values = {
        "f1": compute_expected_f1(logits, target, weights),
        "loss": sk.log_loss(target, logits.double().softmax(1).numpy(), **options),
        "recall": sk.recall_score(target, predicted, average=None, zero_division=0, **options),
        "matrix": sk.confusion_matrix(target, predicted, **options),
    }
    return values | (
        {"auroc": compute_expected_auroc(logits, target, weights)} if include_auroc else {}
    )


def add_key_affixes(values, prefix="", suffix=""):
    """Add `prefix` and `suffix` to every key of `values`."""
    return {f"{prefix}{name}{suffix}": value for name, value in values.items()}


def to_logged_values(values, prefix="", suffix=""):
    """Convert the `values` of `build_collection` to the scalars that are logged.

    The recall gets one key per class, and the confusion matrix is omitted. `prefix` and `suffix`
    are added to every key.
    """
    scalars = {name: value for name, value in values.items() if np.ndim(value) == 0}
    per_class_recalls = {f"recall/{index}": value for index, value in enumerate(values["recall"])}
    return add_key_affixes(scalars | per_class_recalls, prefix, suffix)


def assert_close(actual, expected_value):
    """Assert equal keys and shapes, and values within the tolerance of float32 losses."""
    if isinstance(expected_value, dict):
        assert sorted(actual) == sorted(expected_value)
        for key, value in expected_value.items():
            assert_close(actual[key], value)
        return
    actual = torch.as_tensor(actual, dtype=torch.float64).cpu().numpy()
    assert actual.shape == np.shape(expected_value)
    np.testing.assert_allclose(actual, expected_value, rtol=1e-6)

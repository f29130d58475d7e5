"""Random arguments and batches for every class of `torchmetrics.classification`."""

import inspect
import re
import zlib
from typing import NamedTuple

import numpy as np
import torch
import torchmetrics.classification
from torch.testing import assert_close

CLASS_COUNT, GROUP_COUNT, SAMPLE_COUNT = 4, 3, 60
# The classes for one task, such as `BinaryAUROC`, as opposed to dispatchers such as `AUROC`.
TASK_CLASS_NAMES = sorted(
    name for name in torchmetrics.classification.__all__ if re.match("Binary|Multi", name)
)
# Matches the names of the classes that reject predicted labels. "At[FS]" matches names such as
# `BinaryRecallAtFixedPrecision` and `BinarySensitivityAtSpecificity`.
_SCORE_ONLY_CLASS_PATTERN = re.compile(
    "ROC|Curve|AveragePrecision|EER|AUC|At[FS]|Calibration|Hinge|Rank|Cover"
)
# The values to draw for each constructor argument. A repeated value is drawn more often.
_CHOICES = {
    "num_classes": [CLASS_COUNT],
    "num_labels": [CLASS_COUNT],
    "num_groups": [GROUP_COUNT],
    "threshold": [0.5, 0.3, 0.75],
    "thresholds": [None, None, 21, [0.0, 0.25, 0.3, 0.5, 0.875, 1.0]],
    "average": ["macro", "weighted", "micro", "none", None],
    "multidim_average": ["global", "global", "samplewise"],
    "ignore_index": [None, -1, 0],
    "top_k": [1, 2],
    "zero_division": [0, 1],
    "beta": [0.5, 2.0],
    "max_fpr": [None, 0.4],
    "fpr_range": [(0.051, 0.601)],
    "n_bins": [1, 7, 15],
    "norm": ["l1", "l2", "max"],
    "weights": [None, "linear", "quadratic"],
    "normalize": [None, "true", "pred", "all"],
    "squared": [False, True],
    "multiclass_mode": ["crammer-singer", "one-vs-all"],
    "task": ["all", "demographic_parity", "equal_opportunity"],  # For `BinaryFairness`.
    "min_recall": [0.2, 0.8],
    "min_precision": [0.35, 0.7, 1.0],
    "min_specificity": [0.3, 0.9],
    "min_sensitivity": [0.3, 0.9],
}
# Overrides of `_CHOICES`, as (class name pattern, argument, allowed values). torchmetrics rejects
# or mishandles the other values.
_RESTRICTIONS = [
    ("ROC|Curve|EER", "average", [None, "micro", "macro"]),
    ("AUROC|AveragePrecision", "average", ["macro", "weighted", None]),
    ("Multilabel(AUROC|AveragePrecision)", "average", ["macro", "weighted", "micro", None]),
    ("LogAUC", "average", ["macro", None]),
    ("Binary|Multilabel|ExactMatch|AUC|AUROC", "ignore_index", [None, -1]),
    ("Ranking|Coverage|Fairness", "ignore_index", [None]),
    ("MultilabelStatScores", "average", ["macro", "micro", None]),
    ("MulticlassStatScores", "ignore_index", [None, -1]),
]


class Case(NamedTuple):
    """The inputs with which one class is tested."""

    arguments: dict
    """The keyword arguments of the constructor."""
    batch: tuple
    """(preds, target), followed by the group indices for a class that takes `num_groups`."""
    split_indices: list
    """The indices at which to split `batch`."""

    def split_batch(self):
        """Return an iterator over the smaller batches that `split_indices` delimit."""
        return zip(*(tensor.tensor_split(self.split_indices) for tensor in self.batch), strict=True)


def draw_case(class_name, seed, input_kind=None):
    """Return a `Case` with random constructor arguments and inputs for the class `class_name`.

    `input_kind` is "labels", "probabilities" or "logits". If it is None, consecutive seeds cycle
    through the kinds that the class accepts.
    """
    rng = np.random.default_rng([zlib.crc32(class_name.encode()), seed])
    parameters = inspect.signature(
        getattr(torchmetrics.classification, class_name).__init__
    ).parameters
    choices = _CHOICES | {
        parameter: values
        for pattern, parameter, values in _RESTRICTIONS
        if re.search(pattern, class_name)
    }
    arguments = {
        parameter: choices[parameter][rng.integers(len(choices[parameter]))]
        for parameter in parameters
        if parameter in choices
    }
    is_samplewise = arguments.get("multidim_average") == "samplewise"
    if is_samplewise and "top_k" in arguments:
        arguments["top_k"] = 1
    if "EER" in class_name and arguments.get("average") == "micro":
        arguments["thresholds"] = None  # torchmetrics raises for any other value.
    needs_scores = _SCORE_ONLY_CLASS_PATTERN.search(class_name) or arguments.get("top_k", 1) > 1
    input_kinds = ["probabilities", "logits", "labels"][: 2 if needs_scores else 3]
    has_positions = is_samplewise or "ExactMatch" in class_name or rng.random() < 0.3
    has_positions &= arguments.get("top_k", 1) == 1 and "num_groups" not in arguments
    batch = _draw_batch(
        rng, class_name, input_kind or input_kinds[seed % len(input_kinds)], has_positions
    )
    if arguments.get("ignore_index") == -1:
        is_ignored = torch.from_numpy(rng.random(batch[1].shape) < 0.1)
        if "ExactMatch" in class_name:
            # The two libraries treat a sample differently if all its targets are ignored.
            is_ignored[:, 0] = False
        batch[1][is_ignored] = -1
    if "num_groups" in arguments:
        batch += (torch.arange(SAMPLE_COUNT) % GROUP_COUNT,)
    return Case(arguments, batch, sorted(rng.integers(2, SAMPLE_COUNT - 2, 2).tolist()))


def _draw_batch(rng, class_name, input_kind, has_positions):
    """Return (preds, target) of a model that is better than chance.

    The first axis holds the samples. Multiclass scores and multilabel inputs have the classes on
    axis 1. If `has_positions` is true, both tensors have a last axis of 3 positions.
    """
    position_shape = (3,) if has_positions else ()
    shape = (
        SAMPLE_COUNT,
        *(() if class_name.startswith("Binary") else (CLASS_COUNT,)),
        *position_shape,
    )
    logits = torch.from_numpy(rng.standard_normal(shape, np.float32))
    if class_name.startswith("Multiclass"):
        target = torch.from_numpy(rng.integers(CLASS_COUNT, size=(SAMPLE_COUNT, *position_shape)))
        # Add 1 to the logit of the true class.
        logits.scatter_add_(1, target[:, None], torch.ones_like(logits))
        labels, probabilities = logits.argmax(1), logits.softmax(1)
    else:
        target = torch.from_numpy(rng.integers(2, size=shape))
        logits += target - 0.5
        labels, probabilities = (logits > 0).long(), logits.sigmoid()
        if not re.search("Calibration|RankingLoss", class_name):
            # Rounding makes scores tie with each other, and with the thresholds. The excluded
            # metrics resolve such ties differently in the two libraries.
            probabilities = probabilities.round(decimals=2).clamp(0.01, 0.99)
    return {"labels": labels, "probabilities": probabilities, "logits": logits}[input_kind], target


def compute_expected_value(class_name, arguments, batch):
    """Return the value of torchmetrics' class `class_name` for one batch."""
    if "LogAUC" not in class_name:
        return getattr(torchmetrics.classification, class_name)(**arguments)(*batch)
    # torchmetrics' `LogAUC` interpolates incorrectly after a vertical segment of the ROC curve, so
    # compute the area from torchmetrics' ROC curve instead.
    arguments = dict(arguments)
    (min_fpr, max_fpr), average = arguments.pop("fpr_range"), arguments.pop("average", None)
    fprs, tprs, _ = compute_expected_value(class_name.replace("LogAUC", "ROC"), arguments, batch)

    def integrate_curve(fpr, tpr):
        """Return the mean TPR over log(FPR), from `min_fpr` to `max_fpr`."""
        fpr, tpr = fpr.double().numpy(), tpr.double().numpy()
        is_inside = (min_fpr < fpr) & (fpr < max_fpr)
        clipped_fpr = np.r_[min_fpr, fpr[is_inside], max_fpr]
        clipped_tpr = np.r_[
            np.interp(min_fpr, fpr, tpr), tpr[is_inside], np.interp(max_fpr, fpr, tpr)
        ]
        area = np.trapezoid(clipped_tpr, np.log(clipped_fpr))
        return torch.tensor(area / np.log(max_fpr / min_fpr), dtype=torch.float32)

    if class_name.startswith("Binary"):
        return integrate_curve(fprs, tprs)
    areas = torch.stack(list(map(integrate_curve, fprs, tprs)))
    return areas.mean() if average == "macro" else areas


def assert_equal_results(actual, expected):
    """Compare structures, shapes, dtypes and values, allowing for torchmetrics' float32 errors."""
    assert_close(actual, expected, rtol=1e-5, atol=2e-6, equal_nan=True, check_device=False)

"""Check every row of the tables in docs/migration.md against the library that it names.

That library, or its implementation of a metric, is called the peer. In a row, `call` is the peer's
code, and `expression` is the code of this package that replaces it.
"""

import inspect
import math
import re
from functools import partial

import monai.metrics
import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torcheval.metrics
import torchmetrics.classification as tm
import torchmetrics.functional.classification as tm_functions
from sklearn.calibration import calibration_curve

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.data import NUM_GROUPS, TASKS, make_data
from tests.support.checkout import METRICS, ROOT
from torch_clfmetrics import functional

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAGE_TEXT = (ROOT / "docs" / "migration.md").read_text()
DATASET_BY_TASK = {task: make_data(task, row_count=300) for task in TASKS}
THREE_CLASSES = {"task": "multiclass", "num_classes": 3}
TWO_LABELS = {"task": "multilabel", "num_labels": 2}
# torchmetrics computes in float32.
PEER_TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}
# Required arguments that the tables omit. Both this package and the peer receive them.
SHARED_ARGUMENTS = {
    "FBetaScore": {"beta": 2.0},
    "RecallAtFixedPrecision": {"min_precision": 0.71},
    "PrecisionAtFixedRecall": {"min_recall": 0.71},
    "SensitivityAtSpecificity": {"min_specificity": 0.71},
    "SpecificityAtSensitivity": {"min_sensitivity": 0.71},
}
SCIKIT_LEARN_NAMESPACE = vars(sk) | {
    "calibration_curve": calibration_curve,
    "fbeta_score": partial(sk.fbeta_score, **SHARED_ARGUMENTS["FBetaScore"]),
}


def parse_table(marker):
    """Return the cells of each row of the table that follows `<!-- {marker} -->`."""
    # The first two lines are the header and its separator.
    lines = PAGE_TEXT.split(f"<!-- {marker} -->\n")[1].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def get_supported_tasks(name):
    """Return the tasks that the torchmetrics class `name` supports."""
    prefixed_tasks = [task for task in TASKS if name.startswith(task.title())]
    return prefixed_tasks or [task for task in TASKS if task.title() + name in tm.__all__]


TORCHMETRICS_ROWS = [
    (name, task, expression.strip("`"))
    for names, expression, _ in parse_table("torchmetrics")
    for name in re.findall(r"`(\w+)`", names)
    for task in get_supported_tasks(name)
]
SCIKIT_LEARN_ROWS = [
    (call.strip("`"), task, expression.strip("`"))
    for call, tasks, expression, _ in parse_table("scikit-learn")
    for task in (TASKS if tasks == "all" else re.findall(r"\w+", tasks))
]


def get_size_arguments(dataset):
    """Return the `num_classes` or `num_labels` argument for `dataset`, or neither if binary."""
    return {key: value for key, value in dataset.settings.items() if key.startswith("num_")}


def evaluate_expression(expression, dataset, *batch):
    """Evaluate a table's `expression` on `batch`, supplying the arguments that the table omits."""
    constructors = {
        name: partial(
            value, dataset.task, **get_size_arguments(dataset), **SHARED_ARGUMENTS.get(name, {})
        )
        for name, value in vars(cm).items()
        if isinstance(value, type)
    }
    metrics = eval(
        expression, constructors | {"ByGroup": partial(cm.ByGroup, num_groups=NUM_GROUPS)}
    )
    return (
        tuple(metric(*batch) for metric in metrics)
        if isinstance(metrics, tuple)
        else metrics(*batch)
    )


def assert_same_curve(actual, expected, **tolerance):
    """Assert that each point matches the peer's at its threshold, and that the areas are equal.

    `actual` and `expected` are (x, y, thresholds). Each is an array, or a list of one per class.
    """
    if isinstance(actual[0], list):
        for class_curves in zip(
            zip(*actual, strict=True), zip(*expected, strict=True), strict=True
        ):
            assert_same_curve(*class_curves, **tolerance)
        return
    (x, y, thresholds), (peer_x, peer_y, peer_thresholds) = (
        map(np.asarray, curve) for curve in (actual, expected)
    )
    point_indices = np.flatnonzero(np.isfinite(thresholds))
    peer_indices = [
        np.flatnonzero(peer_thresholds == threshold)[-1] for threshold in thresholds[point_indices]
    ]
    assert_values_close(
        (x[point_indices], y[point_indices]),
        (peer_x[peer_indices], peer_y[peer_indices]),
        **tolerance,
    )
    assert_values_close(np.trapezoid(y, x), np.trapezoid(peer_y, peer_x), **tolerance)


def test_table_lists_every_torchmetrics_class_once():
    listed_names = [
        name for row in parse_table("torchmetrics") for name in re.findall(r"`(\w+)`", row[0])
    ]
    assert sorted(listed_names) == sorted(tm.__all__)
    assert {name for name, _, _ in TORCHMETRICS_ROWS} == set(listed_names)


def test_table_lists_every_scikit_learn_classification_function():
    modules = ("sklearn.metrics._classification", "sklearn.metrics._ranking")
    names = {name for name in sk.__all__ if getattr(vars(sk)[name], "__module__", "") in modules}
    listed_names = {row[0].strip("`").split("(")[0] for row in parse_table("scikit-learn")}
    assert listed_names == names | {"calibration_curve"}


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(("name", "task", "expression"), TORCHMETRICS_ROWS)
def test_replacement_matches_torchmetrics(name, task, expression):
    dataset, base_name = DATASET_BY_TASK[task], name.removeprefix(task.title())
    batch, options = (
        [dataset.get_tensor("preds"), dataset.get_tensor("target")],
        SHARED_ARGUMENTS.get(base_name, {}),
    )
    if "ByGroup" in expression:
        batch, options = [*batch, dataset.get_tensor("groups")], {"num_groups": NUM_GROUPS}
    if (base_name, task) == ("ExactMatch", "multiclass"):
        # torchmetrics requires several positions per sample: 100 samples of 3 positions.
        batch = [batch[0].view(100, 3, -1).transpose(1, 2), batch[1].view(100, 3)]
    peer = getattr(tm, name)(
        **get_size_arguments(dataset), **options, **{"task": task} if name == base_name else {}
    )
    actual, expected = evaluate_expression(expression, dataset, *batch), peer(*batch)

    assert_matches, tolerance = assert_values_close, PEER_TOLERANCE
    if base_name in ("ROC", "PrecisionRecallCurve"):
        assert_matches = assert_same_curve
    elif base_name == "EER":
        # torchmetrics takes the ROC point nearest to FPR = FNR, which is off by at most 1 / (row
        # count of the smallest class).
        tolerance = {"rtol": 0, "atol": 1 / np.bincount(DATASET_BY_TASK["multiclass"].target).min()}
    elif base_name == "SpecificityAtSensitivity":
        # The peer returns (value, threshold). Of equally good points, this package selects the one
        # with the highest recall, so its threshold can be lower.
        assert (actual.threshold <= expected[1] + 1e-6).all()
        actual, expected = actual.value, expected[0]
    elif base_name == "GroupStatRates":
        # Reorder each group's (tn, fp, fn, tp) to the peer's (tp, fp, tn, fn).
        actual, expected = actual.flatten(1)[:, [3, 1, 0, 2]], torch.stack(list(expected.values()))
    elif base_name == "Fairness":
        expected = list(expected.values())
    assert_matches(actual, expected, **tolerance)


@pytest.mark.quick_sample(4)
@pytest.mark.parametrize(("call", "task", "expression"), SCIKIT_LEARN_ROWS)
def test_replacement_matches_scikit_learn(call, task, expression):
    dataset, name = DATASET_BY_TASK[task], call.split("(")[0]
    predicted = (
        dataset.preds.argmax(1) if task == "multiclass" else (dataset.preds >= 0.5).astype(int)
    )
    # The name of the second parameter shows whether the function takes labels or scores.
    parameter_names = list(inspect.signature(SCIKIT_LEARN_NAMESPACE[name]).parameters)
    takes_labels = parameter_names[1] in ("y_pred", "y2")
    peer = partial(
        SCIKIT_LEARN_NAMESPACE[name], dataset.target, predicted if takes_labels else dataset.preds
    )
    expected = eval(call, SCIKIT_LEARN_NAMESPACE | {name: peer})
    actual = evaluate_expression(
        expression, dataset, dataset.get_tensor("preds"), dataset.get_tensor("target")
    )

    assert_matches = assert_values_close
    if name in ("roc_curve", "precision_recall_curve", "det_curve"):
        assert_matches = assert_same_curve
    elif name == "confusion_matrix_at_thresholds":
        # Convert the peer's counts to a ROC curve that starts at (0, 0).
        _, fp, _, tp, thresholds = expected
        expected = np.r_[0, fp / fp[-1]], np.r_[0, tp / tp[-1]], np.r_[math.inf, thresholds]
        assert_matches = assert_same_curve
    elif name == "metric_at_thresholds":
        # The peer returns (values, thresholds). `BestThreshold` returns only the best point.
        expected = [array[expected[0].argmax()] for array in expected]
    elif name == "calibration_curve":
        actual = actual[:2]  # The peer does not return the third field, the bins' weights.
    elif name == "classification_report":
        report_keys = ("precision", "recall", "f1-score")
        expected = [expected["accuracy"], *(expected["macro avg"][key] for key in report_keys)]
        actual = [actual[key] for key in ("accuracy", "precision", "recall", "f1")]
    assert_matches(actual, expected)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("call", "task", "expression", "_note"), parse_table("torcheval"))
def test_replacement_matches_torcheval(call, task, expression, _note):
    dataset, call = DATASET_BY_TASK[task], call.strip("`")
    name, batch = call.split("(")[0], [dataset.get_tensor("preds"), dataset.get_tensor("target")]
    peer_class, peer_batch, update_keywords = getattr(torcheval.metrics, name), list(batch), {}
    size_arguments = {
        key: value
        for key, value in get_size_arguments(dataset).items()
        if key in inspect.signature(peer_class).parameters
    }
    if "num_tasks" in call:
        # torcheval takes (tasks, rows) instead of (rows, labels).
        peer_batch = [array.T.contiguous() for array in peer_batch]
    if name == "BinaryNormalizedEntropy":
        peer_batch[1] = peer_batch[1].double()
    elif name == "Perplexity":
        # torcheval takes logits with a sequence axis. The log-probabilities serve as logits.
        peer_batch = [array[None] for array in peer_batch]
        batch[0] = peer_batch[0][0] = batch[0].log()
    elif name == "RetrievalPrecision":
        batch.append(update_keywords.setdefault("indexes", dataset.get_tensor("groups")))
    expected = (
        eval(call, {name: partial(peer_class, **size_arguments)})
        .update(*peer_batch, **update_keywords)
        .compute()
    )
    actual = evaluate_expression(expression.strip("`"), dataset, *batch)
    assert_matches = assert_same_curve if "Curve" in name else assert_values_close
    assert_matches(
        actual, expected.squeeze() if torch.is_tensor(expected) else expected, **PEER_TOLERANCE
    )


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("call", "expression", "_note"), parse_table("MONAI"))
def test_replacement_matches_monai(call, expression, _note):
    dataset = make_data("multiclass", row_count=96, width=3)
    # 8 images of 3 x 4 pixels, with 3 classes.
    preds, target = (
        dataset.get_tensor("preds").view(8, 3, 4, 3),
        dataset.get_tensor("target").view(8, 3, 4),
    )
    target[0], preds[1], target[1] = 0, torch.eye(3)[2], 2  # Two images lack some classes.
    peer = eval(call.strip("`"), vars(monai.metrics).copy())
    peer(*(torch.eye(3)[labels].movedim(-1, 1) for labels in (preds.argmax(-1), target)))
    expected = peer.aggregate()
    actual = evaluate_expression(expression.strip("`"), dataset, preds.movedim(-1, 1), target)
    assert_values_close(
        actual,
        (expected[0] if isinstance(expected, list) else expected).squeeze(),
        **PEER_TOLERANCE,
    )


def test_documented_differences_from_torcheval_and_monai_hold():
    def run_torcheval(name, preds, target, **options):
        metric = getattr(torcheval.metrics, name)(**options)
        return metric.update(torch.tensor(preds), torch.tensor(target)).compute()

    tied_batch = [[0.5, 0.25, 0.25]], [2]
    assert run_torcheval("MulticlassAccuracy", *tied_batch, k=2) == 1
    assert cm.Accuracy(**THREE_CLASSES, top_k=2)(*tied_batch) == 0
    negatives_only_batch = [0.2, 0.7], [0.0, 0.0]
    assert run_torcheval("BinaryAUROC", *negatives_only_batch) == 0.5
    assert run_torcheval("BinaryNormalizedEntropy", *negatives_only_batch) > 1e3
    assert run_torcheval("RetrievalPrecision", *negatives_only_batch, k=1) == 0
    for metric in (cm.AUROC, cm.NormalizedEntropy, partial(cm.PrecisionAtK, k=1)):
        assert metric("binary")(*negatives_only_batch).isnan()

    peer, empty_mask = monai.metrics.DiceMetric(), torch.zeros(1, 1, 3, 3)
    peer(empty_mask, empty_mask)
    assert peer.aggregate() == 0
    assert cm.DiceScore("binary")(empty_mask, empty_mask).isnan()


def compute_with_both_libraries(name, preds, target, task="binary", **options):
    """Return this package's value and torchmetrics' value for the same arguments."""
    peer = getattr(tm, task.title() + name)(**options)
    batch = torch.tensor(preds), torch.tensor(target)
    return getattr(cm, name)(task, **options)(*batch), peer(*batch)


@pytest.mark.parametrize(
    ("name", "preds", "target", "options", "package_value", "peer_value"),
    [
        ("Recall", [0.5], [1], {}, 1, 0),
        ("Recall", [0, 1, 2], [1, 1, 2], THREE_CLASSES | {"ignore_index": 0}, 0.75, 0.5),
        ("Accuracy", [0.9], [-1], {"ignore_index": -1}, math.nan, 0),
        (
            "StatScores",
            [0],
            [0],
            THREE_CLASSES,
            np.array([1, 0, 0, 0, 1]),
            np.array([1, 0, 2, 0, 1]) / 3,
        ),
        ("MatthewsCorrCoef", [1, 1], [1, 1], {}, 0, 1),
        ("CalibrationError", [0.92, 0.92, 1, 1], [1, 1, 1, 0], {"n_bins": 10}, 0.21, 0.29),
        ("HingeLoss", [2.0, 0.0], [1, 1], {}, 0.5, 0.75 - 0.5 / (1 + math.exp(-2))),
        ("CoverageError", [[0.9, 0.2]], [[1, -1]], TWO_LABELS | {"ignore_index": -1}, 1, 2),
        (
            "HammingDistance",
            [0, 1],
            [0, 1],
            THREE_CLASSES | {"average": None},
            np.zeros(3),
            np.eye(3)[2],
        ),
        (
            "Precision",
            [[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]],
            [0, 0],
            THREE_CLASSES | {"top_k": 2},
            0.5,
            1,
        ),
        ("RankingLoss", [[0.5, 0.5]], [[0, 1]], TWO_LABELS, 1, 0),
        ("RankingLoss", [[0.5, 0.5]], [[1, 0]], TWO_LABELS, 1, 1),
        ("AUROC", [0.2, 0.7], [0, 0], {}, math.nan, 0),
        ("EER", [0.9, 0.5, 0.5, 0.5], [1, 1, 0, 0], {}, 1 / 3, 0.25),
        (
            "RecallAtFixedPrecision",
            [0.9, 0.2],
            [0, 1],
            {"min_precision": 0.9},
            (0, math.inf),
            (0, math.nan),
        ),
    ],
)
def test_documented_difference_from_torchmetrics_holds(
    name, preds, target, options, package_value, peer_value
):
    """Each case is a minimal input for one difference that docs/migration.md explains."""
    assert_values_close(
        compute_with_both_libraries(name, preds, target, **options),
        (package_value, peer_value),
        **PEER_TOLERANCE,
    )


def find_metrics_in_paragraph(first_sentence):
    """Return the metric names in the paragraph that starts with `first_sentence`."""
    return (
        set(re.findall(r"`(\w+)`", PAGE_TEXT.split(first_sentence)[1].split("\n\n")[0]))
        & METRICS.keys()
    )


def differs_from_torchmetrics(name, **options):
    """Whether the class `name` gives a different multiclass value in the two libraries."""
    dataset = DATASET_BY_TASK["multiclass"]
    options |= {
        "task": "multiclass",
        **get_size_arguments(dataset),
        **SHARED_ARGUMENTS.get(name, {}),
    }
    batch = dataset.get_tensor("preds"), dataset.get_tensor("target")
    package_value, peer_value = (getattr(library, name)(**options)(*batch) for library in (cm, tm))
    return package_value.shape != peer_value.shape or not np.allclose(
        package_value, peer_value, **PEER_TOLERANCE
    )


@pytest.mark.usefixtures("reference")
def test_page_lists_metrics_whose_value_differs_from_torchmetrics():
    # The curves are excluded, because `differs_from_torchmetrics` compares single tensors.
    shared_names = METRICS.keys() & set(tm.__all__) - {"ROC", "PrecisionRecallCurve"}
    peer_parameters = {
        name: inspect.signature(getattr(tm, f"Multiclass{name}")).parameters
        for name in shared_names
    }
    names_with_average = {name for name in shared_names if "average" in peer_parameters[name]}
    differing_names = set(filter(differs_from_torchmetrics, names_with_average))
    assert differing_names == find_metrics_in_paragraph('**The default average is `"macro"`.**')

    names_with_micro_average = names_with_average - {"AUROC", "AveragePrecision", "EER", "LogAUC"}
    differing_names = {
        name
        for name in names_with_micro_average
        if differs_from_torchmetrics(name, average="micro", ignore_index=0)
    }
    assert differing_names == find_metrics_in_paragraph(
        "**Micro precision differs when `ignore_index` is a class.**"
    )
    assert not any(
        differs_from_torchmetrics(name, average="micro", ignore_index=-100)
        for name in names_with_micro_average
    )


@pytest.mark.usefixtures("reference")
def test_micro_precision_with_ignored_class_matches_scikit_learn():
    predicted, target = [0, 1, 2, 0, 2], [1, 1, 2, 0, 1]
    package_value, peer_value = compute_with_both_libraries(
        "Precision", predicted, target, **THREE_CLASSES, average="micro", ignore_index=0
    )
    valid_rows = np.array([target, predicted])[:, np.array(target) != 0]
    assert_values_close(
        package_value, sk.precision_score(*valid_rows, labels=[1, 2], average="micro")
    )
    assert_values_close(
        cm.Accuracy(**THREE_CLASSES, ignore_index=0)(predicted, target),
        peer_value,
        **PEER_TOLERANCE,
    )


def test_every_torchmetrics_function_exists_or_is_listed():
    def strip_task_prefix(name):
        return re.sub("^(binary|multiclass|multilabel)_", "", name)

    rows = parse_table("functions")
    listed_names = {
        strip_task_prefix(name) for row in rows for name in re.findall(r"`(\w+)`", row[0])
    }
    assert (
        set(map(strip_task_prefix, tm_functions.__all__)) - vars(functional).keys() == listed_names
    )
    # The first name in backticks in a row's second cell is the replacement function.
    assert all(callable(getattr(functional, row[1].split("`")[1])) for row in rows)


def test_documented_differences_from_scikit_learn_hold():
    tied_scores = [[0.5, 0.25, 0.25]]
    assert sk.top_k_accuracy_score([1], tied_scores, labels=range(3)) == 0
    assert cm.Accuracy(**THREE_CLASSES, top_k=2)(tied_scores, [1]) == 1

    assert math.isfinite(sk.log_loss([1, 0], [0.0, 0.5]))
    assert cm.CrossEntropy("binary")([0.0, 0.5], [1, 0]) == math.inf

    assert sk.hinge_loss([1, 1], [2.0, 2.0]) == 3
    assert cm.HingeLoss("binary")([2.0, 2.0], [1, 1]) == 0

    assert len(calibration_curve([0, 1], [0.25, 0.5], n_bins=2)[0]) == 1
    assert len(cm.ReliabilityCurve("binary", n_bins=2)([0.25, 0.5], [0, 1]).weight) == 2

    assert sk.average_precision_score([0, 0], [0.2, 0.7]) == 0
    assert cm.AveragePrecision("binary")([0.2, 0.7], [0, 0]).isnan()

    assert sk.f1_score([0, 1, 2], [0, 1, 2], sample_weight=[1, 1, 0], average="macro") == 2 / 3
    assert cm.F1Score(**THREE_CLASSES)([0, 1, 2], [0, 1, 2], [1, 1, 0]) == 1

    # Class 2 is absent. Without `labels`, scikit-learn omits it, which changes the linear weights.
    predicted, target = [0, 1, 3, 1], [0, 1, 3, 3]
    kappa = cm.CohenKappa("multiclass", num_classes=4, weights="linear")(predicted, target)
    assert_values_close(
        kappa, sk.cohen_kappa_score(target, predicted, weights="linear", labels=range(4))
    )
    assert abs(kappa - sk.cohen_kappa_score(target, predicted, weights="linear")) > 0.01

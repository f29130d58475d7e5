"""The functional API matches the oracles, keeps no state and runs no collective."""

import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.catalogue import get_simplest_options
from tests.conformance.data import TASKS, make_data
from tests.support.checkout import METRICS
from tests.support.collectives import get_collective_count
from torch_clfmetrics import functional
from torch_clfmetrics.functional import accuracy, auroc, cross_entropy, f1_score

# Only the functions that are generated from a metric class have a `__signature__`.
FUNCTIONS = {
    name: value for name, value in vars(functional).items() if hasattr(value, "__signature__")
}
# A function's name is its class's name in snake case, so the two are equal once normalized to
# lowercase without underscores. A class without a function maps to None.
FUNCTION_BY_NORMALIZED_NAME = {name.replace("_", ""): value for name, value in FUNCTIONS.items()}
FUNCTION_BY_CLASS_NAME = {name: FUNCTION_BY_NORMALIZED_NAME.get(name.lower()) for name in METRICS}
THREE_CLASSES = {"task": "multiclass", "num_classes": 3}


def test_functional_module_is_imported_lazily(monkeypatch):
    monkeypatch.delattr(cm, "functional")
    assert cm.functional.accuracy([1, 0], [1, 1], "binary") == 0.5
    # The lazy import must not resolve any other attribute name.
    assert not hasattr(cm, "functionals")


def test_every_metric_has_picklable_function():
    assert [name for name, function in FUNCTION_BY_CLASS_NAME.items() if function is None] == []
    for function in FUNCTIONS.values():
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", TASKS)
def test_functions_match_oracle_on_repeated_calls(task, reference):
    dataset, earlier_dataset = (make_data(task, seed, weight_type="mask") for seed in (0, 1))
    for case_index, case in enumerate(CASES):
        # A case with `construct` builds its metric with a factory, instead of from options alone.
        if task not in case.tasks or case.construct:
            continue
        options = get_simplest_options(case_index, task, dataset.width)
        # Only the second call's value is checked. It must not include the first call's rows.
        for call_dataset in (earlier_dataset, dataset):
            *batch, weights = case.get_arguments(call_dataset)
            function = FUNCTION_BY_CLASS_NAME[case.metric_class.__name__]
            value = function(*batch, **call_dataset.settings, **options, sample_weight=weights)
        case.assert_matches(value, case.oracle(dataset, **options), **case.get_tolerance(dataset))


def test_grouped_and_two_model_functions_match_scikit_learn(device):
    dataset = make_data("binary", row_count=200).to(device)
    preds, second_preds, target, groups = map(
        dataset.get_tensor, ("preds", "second_preds", "target", "groups")
    )
    aurocs = [
        sk.roc_auc_score(dataset.target, scores) for scores in (dataset.preds, dataset.second_preds)
    ]
    for comparison in (
        functional.compare(
            preds,
            second_preds,
            target,
            cm.AUROC("binary"),
            clusters=torch.arange(200, device=device),
        ),
        functional.delong_test(preds, second_preds, target, "binary"),
    ):
        assert_values_close(comparison.difference, aurocs[0] - aurocs[1])
    group_recalls = [
        sk.recall_score(rows.target, rows.preds >= 0.5)
        for rows in (dataset[dataset.groups == group] for group in range(3))
    ]
    actual = functional.by_group(preds, target, groups, cm.Recall("binary"), 3)
    assert_values_close(actual, np.array(group_recalls))
    assert actual.device == preds.device


def test_signature_and_docstring_derive_from_metric_class():
    parameters = inspect.signature(f1_score).parameters
    assert list(parameters)[:3] == ["preds", "target", "task"]
    assert {"average", "threshold", "num_classes", "sample_weight"} <= parameters.keys()
    assert "process_group" not in parameters
    assert inspect.signature(accuracy).parameters["average"].default == "micro"
    assert cm.F1Score.__doc__.startswith(f1_score.__doc__.splitlines()[0])
    assert f1_score(target=[1, 0], preds=[1, 1], task="binary") == pytest.approx(2 / 3)


def test_invalid_values_raise_immediately_without_affecting_next_call():
    with pytest.raises(ValueError, match="NaN"):
        accuracy([math.nan, 0.9], [1, 1], "binary")
    assert accuracy([0.1, 0.9], [1, 1], "binary") == 0.5
    with pytest.warns(UserWarning, match="no positives"):
        assert auroc([0.1, 0.9], [0, 0], "binary").isnan()


def test_class_axis_inference_and_input_checks_repeat_in_every_call():
    """Each invalid call follows a valid call, which has cached a metric with the same settings."""
    accuracy(torch.rand(2, 3, 5), torch.zeros(2, 5, dtype=torch.long), **THREE_CLASSES)
    with pytest.raises(ValueError, match="could lie on axis 1 or on the last"):
        accuracy(torch.rand(2, 3, 3), torch.zeros(2, 3, dtype=torch.long), **THREE_CLASSES)
    logits, target = torch.linspace(-2, 2, 24).view(8, 3), torch.arange(8) % 3
    cross_entropy(logits, target, **THREE_CLASSES, from_logits=True)
    with pytest.raises(ValueError, match="are probabilities"):
        cross_entropy(logits.softmax(1), target, **THREE_CLASSES, from_logits=True)
    one_hot = torch.eye(3).long()[target]
    # Valid class indices, with the same shape and dtype as `one_hot`.
    accuracy(torch.full_like(one_hot, 2), torch.zeros_like(one_hot), **THREE_CLASSES)
    with pytest.raises(ValueError, match="one-hot"):
        accuracy(one_hot, one_hot, **THREE_CLASSES)


def test_argument_mutated_in_place_takes_effect():
    threshold = torch.tensor([0.5])
    assert accuracy([0.6], [1], "binary", threshold=threshold) == 1
    assert accuracy([0.6], [1], "binary", threshold=threshold.add_(0.2)) == 0


def test_result_is_not_overwritten_by_next_call():
    first_matrix = functional.confusion_matrix([1], [1], "binary", sample_weight=[2.5])
    functional.confusion_matrix([0], [0], "binary", sample_weight=[1.5])
    assert first_matrix.tolist() == [[0, 0], [0, 2.5]]


def test_functions_are_thread_safe():
    def compute_values(seed):
        """Return the set of distinct values of 200 identical calls, and the expected value."""
        dataset = make_data("multiclass", seed, row_count=3000)
        batch = dataset.get_tensor("preds"), dataset.get_tensor("target")
        distinct_values = {f1_score(*batch, **dataset.settings).item() for _ in range(200)}
        return distinct_values, sk.f1_score(
            dataset.target, dataset.preds.argmax(1), average="macro"
        )

    with ThreadPoolExecutor(4) as pool:
        for (actual,), expected in pool.map(compute_values, range(4)):
            assert actual == pytest.approx(expected)


def test_function_works_under_torch_compile():
    @torch.compile(backend="eager")
    def compute_accuracy_percent(logits, target):
        return 100 * accuracy(logits.softmax(1), target, **THREE_CLASSES)

    percentages = [
        compute_accuracy_percent(torch.eye(3), torch.tensor(target)).round()
        for target in ([0, 1, 2], [0, 0, 0])
    ]
    assert percentages == [100, 33]


def compute_local_accuracy(rank):
    """Return the accuracy of predicting `rank` for the target 1, and the collective count."""
    initial_count = get_collective_count()
    return accuracy([rank], [1], "binary").item(), get_collective_count() - initial_count


def test_functions_run_no_collectives(two_ranks):
    assert two_ranks.run(compute_local_accuracy) == [(0, 0), (1, 0)]
    with pytest.raises(TypeError, match="keeps no state"):
        accuracy([1], [1], "binary", dist_sync_on_step=True)

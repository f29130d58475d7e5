"""Invalid inputs that resemble valid ones raise, instead of giving a plausible but wrong value.

The similar valid inputs are accepted.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.catalogue import iterate_metrics
from tests.conformance.data import make_data
from torch_clfmetrics import functional

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_prediction_sets_raise_for_every_metric(dtype):
    """A prediction set, as in conformal prediction, marks any number of classes in each row."""
    data = make_data("multiclass")
    # Each row's set contains the classes with a probability above 0.2.
    prediction_sets = (data.get_tensor("preds") > 0.2).to(dtype)
    for _, case, metric in iterate_metrics(data):
        metric.update(
            *(
                prediction_sets if "preds" in name else data.get_tensor(name)
                for name in case.update_argument_names
            )
        )
        with pytest.raises(ValueError, match="one true entry per row"):
            metric.compute()


def test_one_hot_predictions_and_vote_counts_match_scikit_learn():
    data = make_data("multiclass")
    labels = data.get_tensor("preds").argmax(1)
    one_hot = torch.nn.functional.one_hot(labels, data.width)
    vote_counts = 3 * one_hot + 1  # 4 votes for the predicted class, and 1 for each other class.
    for preds in one_hot.bool(), one_hot, vote_counts:
        actual = cm.Accuracy(**data.settings)(preds, data.target)
        assert_values_close(actual, sk.accuracy_score(data.target, labels))


# Builders of the statistical tests that compare the predictions of two models.
TWO_MODEL_TEST_BUILDERS = {
    "Compare": lambda: cm.Compare(cm.Accuracy("binary")),
    "McNemarTest": lambda: cm.McNemarTest("binary"),
    "DeLongTest": lambda: cm.DeLongTest("binary"),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", TWO_MODEL_TEST_BUILDERS)
def test_two_model_test_rejects_preds_of_three_models(name, method, dtype):
    # Three `preds` and a `target`. The fourth argument is in the position of `sample_weight`.
    arguments = torch.randint(2, (4, 40), generator=torch.Generator().manual_seed(0)).to(dtype)
    with pytest.raises(TypeError, match="three models' outputs"):
        getattr(TWO_MODEL_TEST_BUILDERS[name](), method)(*arguments)


def test_comparison_accepts_weights_by_position_or_keyword_but_not_both():
    data = make_data("binary", weight_type="fractional")
    first_accuracy, second_accuracy = (
        sk.accuracy_score(data.target, preds >= 0.5, sample_weight=data.weights)
        for preds in (data.preds, data.second_preds)
    )
    comparison = TWO_MODEL_TEST_BUILDERS["Compare"]()
    batch = (data.preds, data.second_preds, data.target)
    assert_values_close(
        comparison(*batch, data.weights).difference, first_accuracy - second_accuracy
    )
    assert_values_close(
        comparison(*batch, sample_weight=data.weights).difference, first_accuracy - second_accuracy
    )
    with pytest.raises(TypeError, match="each once"):
        comparison(*batch, data.weights, sample_weight=data.weights)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_probabilities_declared_as_logits_raise_unless_value_is_unaffected(task):
    data = make_data(task, row_count=1000, width=2)
    probability_metrics = {name: metric for name, _, metric in iterate_metrics(data)}
    rejecting_metric_names = []
    for name, case, metric in iterate_metrics(replace(data, from_logits=True)):
        try:
            actual = metric(*case.get_arguments(data))
        except ValueError as error:
            rejecting_metric_names += [name] if "`preds` are probabilities" in str(error) else []
            continue
        assert_values_close(actual, probability_metrics[name](*case.get_arguments(data)))
    # Guard against passing because the check for probabilities rarely or never raised.
    assert len(rejecting_metric_names) > 20


@pytest.mark.parametrize("batch_size", [8, 1000])
def test_probabilities_declared_as_logits_raise_at_any_batch_size(batch_size):
    """The check raises once it has seen 1,000 scores in [0, 1] that span at least 0.02 to 0.98."""
    scores, metric = torch.linspace(0.02, 0.98, 1000), cm.Accuracy("binary", from_logits=True)
    *batches, last_batch = scores.split(batch_size)
    for batch in batches:
        metric.update(batch, batch > 0.5)
    with pytest.raises(ValueError, match=r"1,000 scores range from 0\.02 to 0\.98"):
        metric.update(last_batch, last_batch > 0.5)
    # A valid call with the same shapes and settings must not disable the check in the next call.
    functional.accuracy(scores.logit(), scores > 0.5, "binary", from_logits=True)
    with pytest.raises(ValueError, match="`preds` are probabilities"):
        functional.accuracy(scores, scores > 0.5, "binary", from_logits=True)


def test_logits_in_small_part_of_unit_interval_are_accepted():
    """Scores in [0, 1] are detected as probabilities only if they come close to both 0 and 1."""
    logits, target = torch.linspace(0.0, 0.3, 2000).double(), np.arange(2000) % 2
    metric = cm.CrossEntropy("binary", from_logits=True)
    metric.update(logits, target)
    assert_values_close(metric.compute(), sk.log_loss(target, logits.sigmoid()))

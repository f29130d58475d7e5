"""Build all exported metrics together, so that one test covers them and they share kernels."""

from functools import cache

from hypothesis import Phase, find, settings

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT64_TOLERANCE, assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.data import make_data

# Some values are differences of two losses, each with a relative error of up to 1e-6.
LOSS_DIFFERENCE_TOLERANCE = {"rtol": 1e-6, "atol": 1e-6}


@cache
def get_simplest_options(case_index, task, class_count):
    """Return the first, and so simplest, options that Hypothesis generates for a case.

    `case_index` is its index in `CASES`, and `class_count` is the number of classes or labels.
    """
    strategy = CASES[case_index].options(make_data(task, width=class_count))
    return find(strategy, lambda _: True, settings=settings(phases=[Phase.generate]))


def iterate_metrics(data, **extra_options):
    """Yield (name, case, metric) for each case that supports `data.task` and has a `target`.

    `name` starts with the case's index in `CASES`. `extra_options` are passed to every metric.
    Two-model tests, the statistical tests that compare two models' predictions, get
    `independent=True`, which declares that a weight of k stands for k rows.
    """
    for index, case in enumerate(CASES):
        if data.task in case.tasks and "target" in case.update_argument_names:
            options = get_simplest_options(index, data.task, data.width) | extra_options
            if "second_preds" in case.update_argument_names:
                options["independent"] = True
            yield f"{index}-{case!r}", case, case.build(data, options)


def assert_matches_oracle(name, value, data, **extra_options):
    """Assert that `value` matches the oracle of the case `name` of `iterate_metrics`."""
    index = int(name.partition("-")[0])
    case, options = CASES[index], get_simplest_options(index, data.task, data.width) | extra_options
    try:
        case.assert_matches(value, case.oracle(data, **options), **case.get_tolerance(data))
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def get_update_arguments(data):
    """Return the arguments of `AllMetrics.update` for `data`."""
    return [
        data.get_tensor(name) for name in ("preds", "second_preds", "target", "weights", "groups")
    ]


class AllMetrics:
    """A collection of all single-model metrics, and a separate dict of the two-model tests.

    Attributes:
        collection: The single-model metrics of `iterate_metrics`, and a binned AUROC.
        two_model_tests: The metrics that also take `second_preds`, by name.
        low_precision_names: The names of the metrics that `assert_equals` compares with
            `LOSS_DIFFERENCE_TOLERANCE`, because their precision depends on the scores' dtype.
    """

    def __init__(self, data, **extra_options):
        members, self.two_model_tests, self.low_precision_names = {}, {}, set()
        for name, case, metric in iterate_metrics(data, **extra_options):
            (self.two_model_tests if "second_preds" in case.update_argument_names else members)[
                name
            ] = metric
            if case.uses_input_precision or case.metric_class is cm.Likelihood:
                self.low_precision_names.add(name)
        members["binned"] = cm.AUROC(**data.settings, thresholds=64, **extra_options).to(
            data.device
        )
        self.collection = cm.MetricCollection(members).to(data.device)

    def update(self, preds, second_preds, target, weights, groups):
        self.collection.update(preds, target, weights, groups)
        for test in self.two_model_tests.values():
            test.update(preds, second_preds, target, sample_weight=weights)
        return self

    def get_metrics(self):
        return dict(self.collection.items()) | self.two_model_tests

    def compute(self):
        return {name: metric.compute() for name, metric in self.get_metrics().items()}

    def assert_equals(self, expected_metrics):
        """Assert that every metric has the same value as in `expected_metrics`."""
        expected = expected_metrics.compute()
        for name, value in self.compute().items():
            try:
                assert_values_close(
                    value,
                    expected[name],
                    **(
                        LOSS_DIFFERENCE_TOLERANCE
                        if name in self.low_precision_names
                        else FLOAT64_TOLERANCE
                    ),
                )
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None

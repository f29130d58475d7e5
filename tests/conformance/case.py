"""`Case`, which describes how the conformance tests build and check one metric class."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from hypothesis import strategies as st

from tests.conformance.data import TASKS

FLOAT64_TOLERANCE = {"rtol": 1e-12, "atol": 1e-14}
FLOAT32_TOLERANCE = {"rtol": 1e-6, "atol": 1e-14}


def assert_values_close(actual, expected, **tolerance):
    """Compare tensors, arrays or numbers, or tuples, lists and dicts of them.

    Shapes must be equal. `tolerance` holds `rtol` and `atol`, and defaults to `FLOAT64_TOLERANCE`.
    """
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), [expected[key] for key in actual]
    if isinstance(actual, tuple | list):
        for actual_element, expected_element in zip(actual, expected, strict=True):
            assert_values_close(actual_element, expected_element, **tolerance)
        return
    actual, expected = (
        np.asarray(torch.as_tensor(value).cpu() if torch.is_tensor(value) else value)
        for value in (actual, expected)
    )
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, **(tolerance or FLOAT64_TOLERANCE))


@dataclass(frozen=True)
class Case:
    """A metric class, its oracle, and the strategies that generate its data and options."""

    metric_class: type
    oracle: Callable
    """`oracle(data, **options)`: the expected value, from another library or a definition."""
    options: Callable = lambda data: st.just({})
    """`options(data)`: a strategy for the metric-specific constructor arguments."""
    tasks: tuple = TASKS
    data_strategies: dict = field(default_factory=dict)
    """Keyword arguments of `make_data_strategy`, for a metric that is not defined on all data."""
    uses_input_precision: bool = False
    """Whether the value is computed in the dtype of the scores, as a loss is."""
    assert_matches: Callable = assert_values_close
    """`assert_matches(actual, expected, **tolerance)`, with the oracle's `expected`."""
    update_argument_names: tuple = ("preds", "target")
    """The positional arguments of `update`, as names of attributes of `Data`."""
    construct: Callable | None = None
    """A factory that is called instead of the class, with `data.settings` and the options."""
    is_per_sample: bool = False
    """Whether the value has one entry per sample, in update order."""
    variant: str = ""
    """A suffix for the `repr`, which distinguishes cases of the same class."""

    def __repr__(self):
        return self.metric_class.__name__ + self.variant

    def build(self, data, options):
        """Return the metric for the task and device of `data`, with the arguments `options`."""
        return (self.construct or self.metric_class)(**data.settings, **options).to(data.device)

    def get_arguments(self, data):
        """Return the positional arguments of `update`: `update_argument_names` and the weights."""
        weights = data.get_tensor("weights")
        if weights is not None and "second_preds" in self.update_argument_names:
            # A two-model metric could mistake integer weights for labels.
            weights = weights.double()
        return (*map(data.get_tensor, self.update_argument_names), weights)

    def get_tolerance(self, data):
        """Return the `rtol` and `atol` for comparing the metric's value on `data`."""
        return (
            FLOAT32_TOLERANCE
            if self.uses_input_precision and data.preds.dtype != np.float64
            else FLOAT64_TOLERANCE
        )

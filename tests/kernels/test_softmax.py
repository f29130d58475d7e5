"""The float64 softmax sums of the CPU loops and of the reference, against SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from tests.conformance.case import assert_values_close
from torch_clfmetrics.kernels.cpu import softmax as cpu_softmax
from torch_clfmetrics.kernels.reference import softmax

pytestmark = [
    pytest.mark.parametrize("backend", [softmax, cpu_softmax], ids=["reference", "numba"]),
    pytest.mark.parametrize("class_count", [2, 7, 1500]),
]
ROW_COUNT = 600


def make_logits(class_count):
    """Return (ROW_COUNT, class_count) random logits, whose first four rows are edge cases."""
    logits = 5 * torch.randn(ROW_COUNT, class_count, generator=torch.Generator().manual_seed(0))
    logits[0] = 3  # All classes are tied.
    logits[1, 1:] = -math.inf  # Only one logit is finite.
    logits[2, 0] = -math.inf  # One class is masked.
    logits[3, -1] = 1000  # exp(1000) overflows float64.
    return logits


def test_top_log_odds_match_scipy_and_ignore_class_order(backend, class_count):
    """The top log odds are log(p / (1 - p)), where p is a row's highest softmax probability."""
    logits = make_logits(class_count)
    log_odds, top_classes = backend.find_top_log_odds(logits)
    sorted_logits = logits.double().sort().values.numpy()
    expected = sorted_logits[:, -1] - special.logsumexp(sorted_logits[:, :-1], 1)
    assert_values_close(log_odds[:, 0], expected, rtol=0, atol=1e-11)
    assert_values_close(top_classes[:, 0], logits.argmax(1))
    assert torch.equal(backend.find_top_log_odds(logits.flip(1))[0], log_odds)


def test_logit_moments_match_scipy(backend, class_count):
    """The summed terms are the true class's logit, and the logits' softmax mean and variance."""
    logits = make_logits(class_count)
    labels, weights = logits.argmax(1, keepdim=True), torch.arange(float(ROW_COUNT))[:, None] + 1
    labels[10:20] = 1  # Include rows whose true class is not the top class.
    # The label -1 excludes a row, so its NaNs must not reach the sums.
    excluded_row = 20
    labels[excluded_row], logits[excluded_row], weights[excluded_row] = -1, math.nan, math.nan
    row_logits, row_weights = (
        np.delete(tensor.double().numpy(), excluded_row, 0) for tensor in (logits, weights)
    )
    row_labels = np.delete(labels.numpy(), excluded_row, 0)
    row_logits -= row_logits.max(1, keepdims=True)
    true_logits = np.take_along_axis(row_logits, row_labels, 1)[:, 0]
    inverse_temperature = 0.7
    probabilities = special.softmax(inverse_temperature * row_logits, 1)
    # A masked class has a probability of 0, and 0 * -inf would be NaN.
    finite_logits = np.nan_to_num(row_logits, neginf=0)
    means = (probabilities * finite_logits).sum(1)
    variances = (probabilities * (finite_logits - means[:, None]) ** 2).sum(1)
    expected = np.stack([true_logits, means, variances]) @ row_weights[:, 0]
    assert_values_close(
        backend.sum_logit_moments(logits, labels, weights, inverse_temperature), expected
    )

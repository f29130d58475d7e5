"""Cases for the metrics whose target is a second model's scores instead of labels."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st
from scipy.stats import entropy
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import Case


def compute_kl_divergence(data):
    """Return the weighted mean over the rows of KL(`second_preds` || `preds`)."""
    row_divergences = entropy(
        replace(data, preds=data.second_preds).probabilities, data.probabilities, axis=1
    )
    return np.average(row_divergences, weights=data.entry_weights)


def compute_agreement(data):
    return sk.accuracy_score(
        data.second_preds.argmax(1), data.preds.argmax(1), sample_weight=data.entry_weights
    )


def make_two_model_case(metric, oracle):
    """Make a multiclass case. It has no `ignore_index`, since the metric receives no labels."""
    fields = {
        "data_strategies": {"ignore_index": st.none()},
        "update_argument_names": ("preds", "second_preds"),
    }
    return Case(metric, oracle, tasks=("multiclass",), **fields)


CASES = [
    make_two_model_case(cm.KLDivergence, compute_kl_divergence),
    make_two_model_case(cm.Agreement, compute_agreement),
]

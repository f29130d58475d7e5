"""Averaging of per-class counts whose leading axes index separate datasets, as in resampling."""

import math

import numpy as np
import pytest
from sklearn import metrics as sk

from torch_clfmetrics.base.task import Task
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.formulas.counts import compute_precision
from torch_clfmetrics.statistics.counts import Counts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zero_division", [0, 1, math.nan])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_datasets_are_averaged_independently(average, zero_division):
    # The shape is (dataset, target or prediction, row).
    datasets = np.random.default_rng(0).integers(4, size=(20, 2, 6))
    classes = [0, 1, 2, 3]
    # The shape is (dataset, class, 2, 2), and each matrix is [[tn, fp], [fn, tp]].
    confusion_matrices = np.array(
        [sk.multilabel_confusion_matrix(*dataset, labels=classes) for dataset in datasets]
    )
    tp, fp, fn = (
        confusion_matrices[..., row, column].astype(float)
        for row, column in [(1, 1), (0, 1), (1, 0)]
    )
    counts = Counts(tp, fp, fn)
    averaging = Averaging.from_arguments(Task("multiclass", 4), average, classes, zero_division)
    options = {"labels": classes, "average": average, "zero_division": zero_division}
    expected = [sk.precision_score(*dataset, **options) for dataset in datasets]
    np.testing.assert_allclose(
        averaging.compute_ratio(compute_precision, counts), expected, rtol=1e-12
    )

"""Two public datasets with published metric values, from tidymodels/yardstick (MIT license).

The datasets are not part of the project. Tests read them from the directory that the environment
variable `REFERENCE_DATA` names, or else from `DEFAULT_DIRECTORY`, and are skipped if the files are
missing.
"""

import csv
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

DEFAULT_DIRECTORY = Path(__file__).parents[3] / "shared" / "reference"
# Dataset name -> the label of its positive class in the CSV file.
POSITIVE_CLASSES = {"two_class_example": "Class1", "pathology": "abnorm"}


def load_dataset(name):
    """Load the dataset `name`, or skip the test if it is missing.

    Returns:
        A namespace with these attributes. Each array has one element per row.

        - `target`, `predicted`: The true and predicted labels, with 1 for the positive class.
        - `scores`: The probabilities of the positive class, or None if the dataset has none.
        - `negative_class_scores`: The probabilities of the negative class, or None if the dataset
          has none.
        - `weights`: The sample weights, or None if the dataset has none.
        - `published_names`: The names of the published values.
        - `assert_matches_published(key, value)`: Asserts that `value` matches the published value
          of `key`.
    """
    directory = Path(os.environ.get("REFERENCE_DATA", DEFAULT_DIRECTORY))
    if not (directory / f"{name}.csv").exists():
        pytest.skip(f"REFERENCE_DATA must name a directory that contains {name}.csv")
    with (directory / f"{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    published_values = json.loads((directory / f"{name}.json").read_text())["expected"]

    def read_labels(column):
        return np.array([int(row[column] == POSITIVE_CLASSES[name]) for row in rows])

    def read_floats(column):
        return np.array([float(row[column]) for row in rows]) if column in rows[0] else None

    def assert_matches_published(key, value):
        published = published_values[key]
        np.testing.assert_allclose(value, published["value"], rtol=0, atol=published["abs_tol"])

    target_column, prediction_column = (
        ("pathology", "scan") if name == "pathology" else ("truth", "predicted")
    )
    return SimpleNamespace(
        target=read_labels(target_column),
        predicted=read_labels(prediction_column),
        scores=read_floats("Class1"),
        negative_class_scores=read_floats("Class2"),
        weights=read_floats("weight"),
        published_names=list(published_values),
        assert_matches_published=assert_matches_published,
    )

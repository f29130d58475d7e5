"""State saved in each released format still loads, and gives the oracle's value.

A fixture `format_<version>.pt.xz` holds state that the release of that version wrote, with the
input data and constructor options that produced it. Fixtures are never regenerated. Each is a dict:

- "data": the fields of each data set, by the key that an entry holds under its own "data".
- "states": entries for single metrics. Each has the name of a conformance "case", its constructor
  "options" and the saved "state".
- "collections" and "per_sample", in format 2: entries for collections, and for metrics that are
  computed per sample.
"""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases import CASES
from tests.conformance.data import Data
from torch_clfmetrics.kernels.spec import CHECKSUM_COUNTERS, NUM_COUNTERS, ValidationCounter

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("reference"),
]


def load_fixture(version):
    with lzma.open(Path(__file__).with_name(f"format_{version}.pt.xz")) as file:
        return torch.load(file, weights_only=True)


FIXTURES = {version: load_fixture(version) for version in (1, 2)}
CASE_NAMES = {
    version: list(dict.fromkeys(entry["case"] for entry in fixture["states"]))
    for version, fixture in FIXTURES.items()
}


def get_fixture_inputs(version, entry):
    """Return the data set from which `entry`, of the fixture of format `version`, was computed."""
    fields = dict(FIXTURES[version]["data"][entry["data"]])
    # The fixtures store `second_preds` as "rival", and `width` as "size".
    fields["second_preds"] = fields.pop("rival")
    fields["width"] = fields.pop("size")
    return Data(
        **{
            name: value.numpy() if torch.is_tensor(value) else value
            for name, value in fields.items()
        }
    )


def find_case(name, task):
    (case,) = (case for case in CASES if repr(case) == name and task in case.tasks)
    return case


def normalize_flags(totals):
    """Replace the counters `WEIGHTED` and `CLUSTERED` by their signs, because they are flags."""
    start, stop = int(ValidationCounter.WEIGHTED), ValidationCounter.CLUSTERED + 1
    return torch.cat([totals[:start], totals[start:stop].sign(), totals[stop:]])


@pytest.mark.quick_sample(6)
@pytest.mark.parametrize(
    ("version", "case_name"),
    [(version, case_name) for version in FIXTURES for case_name in CASE_NAMES[version]],
)
def test_saved_metric_state_matches_oracle_and_current_layout(version, case_name):
    for entry in (entry for entry in FIXTURES[version]["states"] if entry["case"] == case_name):
        data, options = get_fixture_inputs(version, entry), entry["options"]
        case = find_case(case_name, data.task)
        clustered_option = {"clustered": True} if entry.get("clustered") else {}
        loaded_metric, updated_metric = (
            case.build(data, options | clustered_option) for _ in range(2)
        )
        loaded_metric.load_state_dict(entry["state"])
        case.assert_matches(
            loaded_metric.compute(), case.oracle(data, **options), **case.get_tolerance(data)
        )

        # Accumulate the same data again and compare the buffers, because elements that `compute`
        # does not read, such as sums of squares, must also keep their offsets.
        for batch in (data[:25], data[25:]):
            cluster_arguments = {"clusters": batch.get_tensor("groups")} if clustered_option else {}
            updated_metric.update(*case.get_arguments(batch), **cluster_arguments)
        saved_totals = entry["state"]["totals"]
        # Formats 1 and 2 lack the `CHECKSUM_COUNTERS`, which are the last validation counters.
        current_totals = torch.cat(
            [updated_metric.totals[: CHECKSUM_COUNTERS.start], updated_metric.totals[NUM_COUNTERS:]]
        )
        # Format 1 also lacks the last accumulator of the skill scores.
        current_totals = current_totals[: len(saved_totals)] if version == 1 else current_totals
        assert_values_close(normalize_flags(current_totals), normalize_flags(saved_totals))
        # The saved state has no checksum, so loading counts its rows under `WITHOUT_CHECKSUM`.
        *checksums, count_without_checksum = loaded_metric.totals[CHECKSUM_COUNTERS].tolist()
        assert not any(checksums)
        assert count_without_checksum == saved_totals[ValidationCounter.USABLE]


def test_saved_comparison_of_accuracies_loads_without_discordant_pairs():
    """A `Compare` of accuracies loads format 2, which lacks the counts for McNemar's test.

    The test loads the fixture's `Compare` of `F1Score`, because for the binary task, format 2 has
    the same state for both metrics.
    """
    entries = [entry for entry in FIXTURES[2]["states"] if entry["case"].startswith("Compare")]
    entry = next(entry for entry in entries if get_fixture_inputs(2, entry).task == "binary")
    data = get_fixture_inputs(2, entry)
    comparison = cm.Compare(cm.Accuracy(**data.settings))
    comparison.load_state_dict(entry["state"])
    first_accuracy, second_accuracy = (
        find_case("Accuracy", "binary").oracle(
            replace(data, preds=preds), average="micro", zero_division=0
        )
        for preds in (data.preds, data.second_preds)
    )
    assert_values_close(comparison.compute().difference, first_accuracy - second_accuracy)


@pytest.mark.parametrize("entry", FIXTURES[2]["collections"], ids=lambda entry: entry["data"])
def test_saved_collection_state_matches_oracles(entry):
    data = get_fixture_inputs(2, entry)
    cases = {name: find_case(name, data.task) for name in entry["options"]}
    collection = cm.MetricCollection(
        {name: case.build(data, entry["options"][name]) for name, case in cases.items()}
    )
    collection.load_state_dict(entry["state"])
    for name, case in cases.items():
        expected = case.oracle(data, **entry["options"][name])
        case.assert_matches(collection[name].compute(), expected, **case.get_tolerance(data))


def compute_sample_f1(logits, target):
    return sk.f1_score(target, logits.argmax(0), average="macro")


def compute_sample_cross_entropy(logits, target):
    return sk.log_loss(target, softmax(logits, axis=0).T, labels=range(len(logits)))


SAMPLE_ORACLES = {"F1Score": compute_sample_f1, "CrossEntropy": compute_sample_cross_entropy}


@pytest.mark.parametrize(
    "entry",
    FIXTURES[2]["per_sample"],
    ids=lambda entry: f"{entry['metric']}-{entry['multidim_average']}-{entry['logits'].shape[1]}",
)
def test_saved_per_sample_state_matches_scikit_learn(entry):
    """With 600 classes, the samplewise counts are saved in the sparse layout."""
    logits, target = entry["logits"].double().numpy(), entry["target"].numpy()
    metric = getattr(cm, entry["metric"])(
        "multiclass",
        num_classes=logits.shape[1],
        from_logits=True,
        multidim_average=entry["multidim_average"],
    )
    metric.load_state_dict(entry["state"])
    values = np.array(list(map(SAMPLE_ORACLES[entry["metric"]], logits, target)))
    expected = values.mean() if entry["multidim_average"] == "mean" else values
    assert_values_close(metric.compute(), expected)


@pytest.mark.parametrize(("version", "metric_class_count"), [(1, 58), (2, 65)])
def test_fixture_covers_every_metric_class_of_its_version(version, metric_class_count):
    metric_classes = {case.metric_class for case in CASES if repr(case) in CASE_NAMES[version]}
    assert len(metric_classes) == metric_class_count
    assert cm.ByGroup in metric_classes
    signatures = (entry["state"]["signature"] for entry in FIXTURES[version]["states"])
    assert {json.loads(bytes(signature.tolist()))["format"] for signature in signatures} == {
        version
    }

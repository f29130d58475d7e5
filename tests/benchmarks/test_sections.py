"""Run sections of the benchmark suite on tiny inputs.

A section is a group of benchmark cases that the command line selects by name, such as "ranking".
Exit status 0 means that every case ran and matched its peers, which are the other libraries'
implementations. "Read time" is the time to read the input once.
"""

import json

import pytest

import torch_clfmetrics as cm
from benchmarks.__main__ import main
from benchmarks.report import COLUMNS, format_duration
from tests.support.checkout import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
parametrize_physical_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture
def run_benchmark(capsys):
    """A function that runs the benchmarks, and returns each row of their table as a dict."""

    def run_and_parse_table(*arguments):
        status = main([*arguments, "--tiny"])
        output = capsys.readouterr()
        assert status == 0, output.err
        assert "torchmetrics 1." in output.out  # The header lists the library versions.
        table_lines = [line for line in output.out.splitlines() if line.startswith("|")]
        header, _separator, *rows = (line[2:-2].split(" | ") for line in table_lines)
        assert tuple(header) == COLUMNS
        return [dict(zip(COLUMNS, row, strict=True)) for row in rows]

    return run_and_parse_table


def get_case_types(rows):
    """Return the prefixes of the case names, such as "accuracy" for "accuracy: binary 16"."""
    return {row["Case"].split(":")[0] for row in rows}


@pytest.mark.slow
@parametrize_physical_devices
def test_suite_section_reports_peer_and_read_time(run_benchmark, device):
    # The pattern excludes the cases that run `torch.compile`, which the next test covers.
    rows = run_benchmark("suite", "--device", device, "-k", "^(?!against torch.compile)")
    single_metric_cases = {"accuracy", "forward", "soft targets"}
    assert get_case_types(rows) == {
        "suite",
        "peers share one argmax",
        "twenty metrics",
        *single_metric_cases,
    }
    assert all(row["Fastest peer"] and row["Ratio"] and row["Read time"] for row in rows)


@pytest.mark.slow
@parametrize_physical_devices
def test_compiled_suite_matches_and_is_reported_in_separate_rows(run_benchmark, device):
    """Check three workloads: one binary and two multiclass.

    The multiclass ones have 3 and 5000 classes, on either side of
    `benchmarks.compiled_suite.MAX_COMPARED_CLASSES`. The pattern excludes the workload "16 x 5",
    whose 5 classes are also below that limit.
    """
    rows = run_benchmark("suite", "--device", device, "-k", "^against torch.compile: (?!.*16 x 5)")
    assert [row["Fastest peer"] for row in rows] == ["torch.compile"] * 3


@pytest.mark.slow
def test_absent_peers_are_skipped_and_listed():
    script = """
import sys
for package in ("ignite", "monai", "rapidstats", "scors", "seqeval", "sklearn", "torcheval"):
    sys.modules[package] = None  # Importing it then raises ModuleNotFoundError.
from benchmarks.__main__ import main
sections = ["suite", "ranking", "functions", "users", "matrix"]
# 14 is the class count of the Dice workload, and " alone:" selects the cases of `matrix` that have
# a standalone metric.
pattern = r"^(suite|accuracy|soft targets|AUROC|auroc|DiceScore): .*(binary|16 x 5|14)| alone:"
sys.exit(main([*sections, "--tiny", "--cells", "4", "-k", pattern]))
"""
    output = run_python("-c", script).stdout
    absent_peers = "MONAI, ignite, rapidstats, scikit-learn, scors, seqeval, torcheval"
    assert f"not installed: {absent_peers}." in output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")]
    peer_column = COLUMNS.index("Fastest peer")
    # `rows` includes the table's header and separator, and the cases that have no peer.
    assert {row[peer_column] for row in rows} == {"Fastest peer", "---", "torchmetrics", ""}


@parametrize_physical_devices
def test_ranking_section_reports_ratios_and_targets(run_benchmark, device):
    rows = run_benchmark("ranking", "--device", device)
    assert get_case_types(rows) >= {
        "AUROC",
        "AveragePrecision",
        "AUROC, 200 bins",
        "AUROC, ten times the rows",
    }
    assert all(row["Ratio"] and row["Target"] for row in rows)


@pytest.mark.slow
def test_sync_section_counts_collectives(run_benchmark):
    """A note gives this package's number of collective operations against the peer's."""
    suite_row, twenty_metrics_row, updates_row = run_benchmark("sync")
    assert suite_row["Fastest peer"] == "torchmetrics"
    assert suite_row["Note"].startswith("torch_clfmetrics: 1 collectives,")
    assert twenty_metrics_row["Met"] == "yes"
    assert updates_row["Note"].startswith("torch_clfmetrics: 0 collectives,")


def test_lightning_section_compares_with_torchmetrics(run_benchmark):
    rows = run_benchmark("lightning")
    assert get_case_types(rows) == {"Evaluator", "log_dict"}
    assert {row["Fastest peer"] for row in rows} == {"torchmetrics"}


@pytest.mark.slow
def test_language_section_reports_ratios(run_benchmark):
    pytest.importorskip("accelerate")
    rows = run_benchmark("language")
    assert get_case_types(rows) >= {"LazyLogits against full logits", "two models", "attach"}
    assert all(row["Ratio"] for row in rows)


@pytest.mark.slow
def test_users_section_compares_with_torch_and_monai(run_benchmark):
    """The section has four cases of mean AUROC over users, and two of Dice."""
    rows = run_benchmark("users")
    assert [row["Fastest peer"] for row in rows] == ["plain torch"] * 4 + ["MONAI"] * 2


@pytest.mark.slow
def test_applications_section_has_peer_for_every_case(run_benchmark, reference):
    assert all(row["Fastest peer"] for row in run_benchmark("applications"))


@pytest.mark.slow
def test_startup_section_compiles_nothing_for_new_batch_sizes(run_benchmark):
    *timed_rows, new_sizes_row = run_benchmark("startup")
    # The targets for the import, and for the first update with an empty and a warm compile cache.
    assert [row["Target"] for row in timed_rows] == ["0.1 s", "3 s", "0.15 s"]
    assert (new_sizes_row["Note"], new_sizes_row["Met"]) == ("0 functions compiled", "yes")


@pytest.mark.slow
def test_growth_section_measures_ten_times_the_input(run_benchmark):
    rows = run_benchmark("growth")
    assert len(rows) == 4
    assert all(row["Note"].startswith("10x the input") for row in rows)


@pytest.mark.slow
def test_matrix_section_runs_requested_cell_count_and_drop_in_classes(run_benchmark):
    rows = run_benchmark("matrix", "--cells", "4")
    assert all(" drop-in: " not in row["Case"] for row in rows[:4])
    assert get_case_types(rows[4:]) == {"BinaryF1Score drop-in"}


@pytest.mark.slow
def test_functions_section_reports_ratios(run_benchmark):
    # "256" selects the smaller multiclass workload, which has 256 rows.
    rows = run_benchmark("functions", "-k", "256|auroc")
    assert get_case_types(rows) == {"f1_score", "calibration_error", "auroc"}
    assert all(row["Ratio"] for row in rows)


@pytest.mark.slow
def test_clusters_section_measures_every_operation(run_benchmark):
    rows = run_benchmark("clusters", "-k", "F1|Average")
    assert get_case_types(rows) == {"update", "update with ids", "interval", "Compare"}


def test_pattern_option_selects_cases(run_benchmark):
    assert [row["Case"] for row in run_benchmark("suite", "-k", "^acc.*binary")] == [
        "accuracy: binary 16"
    ]


def test_json_option_writes_results(run_benchmark, tmp_path):
    (row,) = run_benchmark("suite", "-k", "^acc.*binary", "--json", str(tmp_path / "results.json"))
    result = json.loads((tmp_path / "results.json").read_text())["suite"][row["Case"]]
    assert (format_duration(result["cost"]["seconds"]), result["peer"]) == (
        row["Time"],
        row["Fastest peer"],
    )


def test_value_mismatch_sets_exit_status(monkeypatch, capsys):
    # Make this package's value differ from the peers' values.
    monkeypatch.setattr(cm, "Accuracy", cm.Recall)
    assert main(["suite", "--tiny", "-k", "^accuracy: binary"]) == 1
    assert "ValueMismatchError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unknown_section"], "but got 'unknown_section'"),
        (["-k", "("], "must be a regular expression"),
        (["--cells", "0"], "at least 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err

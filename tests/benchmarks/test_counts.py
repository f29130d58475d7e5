"""The GPU kernels meet the benchmark's targets for operation counts.

An operation count, such as the number of kernel launches or host synchronizations, is read from the
emulated GPU of `tests/emulator`.
"""

import pytest
import torch

from benchmarks import counts
from benchmarks.__main__ import main
from benchmarks.settings import Settings
from tests import emulator

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(
        bool(emulator.get_unsupported_reason()), reason=str(emulator.get_unsupported_reason())
    ),
]
# Maps each case's name to a function that returns its list of `counts.Count`.
CASES = dict(counts.generate_cases(Settings(torch.device("cpu"))))


@pytest.mark.quick_sample(8)
@pytest.mark.parametrize("case_name", CASES)
def test_operation_counts_meet_targets(case_name):
    assert [count for count in CASES[case_name]() if not count.is_target_met] == []


def test_table_row_marks_missed_target():
    row = counts.format_table_row("case", [counts.Count("blocks", 16, "at least", 132)])
    assert row == "| case | blocks | 16 | at least 132 | **no** |"


def test_counts_section_states_that_counts_are_not_times(capsys):
    assert main(["counts", "-k", "^forward:"]) == 0
    output = capsys.readouterr().out
    assert "They are not times." in output
    assert "| host synchronizations | 0 | at most 0 | yes |" in output

"""Timing, memory measurement and reporting.

A peer is another library's implementation, and a `Trial` is one implementation of the timed work.
A `Cost` is (seconds, bytes), and the first field of a `Target` is the required speedup.
"""

import math
import sys

import pytest
import torch

from benchmarks.measure import (
    Trial,
    ValueMismatchError,
    check_values_match,
    compare_trials,
    measure_peak_bytes,
)
from benchmarks.report import Cost, Result, Target, format_table_row
from benchmarks.settings import Settings

CPU_SETTINGS = Settings(torch.device("cpu"))


def test_check_values_match_ignores_container_type_and_key_order():
    check_values_match(
        "peer", {"b": [1.0, math.nan], "a": 2}, {"a": torch.tensor(2), "b": (1, math.nan)}
    )


@pytest.mark.parametrize("peer_value", [0.501, math.nan, [0.5, 0.5]])
def test_compare_trials_rejects_peer_with_different_value(peer_value):
    with pytest.raises(ValueMismatchError, match="peer returned"):
        compare_trials(
            Trial(lambda: 0.5), {"peer": Trial(lambda: peer_value)}, Target(), CPU_SETTINGS
        )


def test_compare_trials_interleaves_runs_and_reports_fastest_peer():
    call_order = []

    def build_trial(name, seconds):
        def record_call():
            call_order.append(name)
            return 1  # All trials must return the same value.

        # `get_timed_seconds` is used only if `prepare` is set.
        return Trial(record_call, prepare=lambda: None, get_timed_seconds=lambda: seconds)

    peers = {"slow": build_trial("slow", 0.75), "fast": build_trial("fast", 0.5)}
    result = compare_trials(build_trial("package", 0.25), peers, Target(2), CPU_SETTINGS, seconds=0)
    assert (result.peer, result.ratio, result.is_target_met) == ("fast", 2, True)
    # One round compares the values, and three rounds measure time. Then peak memory is measured for
    # this package and the fastest peer.
    assert call_order == ["package", "slow", "fast"] * 4 + ["package", "fast"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_includes_freed_buffers_and_excludes_earlier_peaks():
    for mebibytes in (128, 16):
        trial = Trial(
            lambda byte_count=mebibytes * 2**20: torch.ones(byte_count, dtype=torch.uint8).numel()
        )
        assert measure_peak_bytes(trial, CPU_SETTINGS) / 2**20 == pytest.approx(mebibytes, abs=4)


@pytest.mark.gpu
def test_peak_memory_on_cuda_equals_allocated_bytes():
    trial = Trial(lambda: torch.ones(2**24, dtype=torch.uint8, device="cuda").numel())
    assert measure_peak_bytes(trial, Settings(torch.device("cuda"))) == 2**24


@pytest.mark.parametrize(
    ("target", "read_seconds", "expected_met"),
    [
        (Target(4), None, True),
        (Target(5), 0.5, False),
        (Target(5), 0.8, True),
        (Target(math.inf), 0.5, False),
        (Target(4, memory=0.5), None, True),
        (Target(4, memory=0.4), None, False),
        (Target(seconds=0.9), None, False),
        (Target(4, condition="an unmet condition"), None, False),
        (Target(), None, None),
    ],
)
def test_result_reports_whether_target_is_met(target, read_seconds, expected_met):
    """The package takes 1 s and 50 bytes, and the peer 4 s and 100 bytes.

    `read_seconds` is the time to read the input once. A time of at most `READ_TIME_TOLERANCE` times
    `read_seconds` meets any speedup target.
    """
    assert (
        Result(Cost(1.0, 50), "peer", Cost(4.0, 100), target, read_seconds).is_target_met
        is expected_met
    )


def test_table_row_formats_every_column():
    result = Result(Cost(2e-5, 0), "peer", Cost(0.003, 3 * 2**20), Target(10), 5e-6, "note")
    assert format_table_row("case", result) == (
        "| case | 20 us | peer | 3 ms | 150x | 5 us | 0.0 MiB | 3.0 MiB | 10x | yes | note |"
    )

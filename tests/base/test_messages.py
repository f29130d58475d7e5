"""Formatting of scores, counts and class names in messages."""

import math

import pytest

from torch_clfmetrics.base.messages import format_count, format_score, sanitize_name


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.5, "0.500"), (-0.0, "0.000"), (2e-5, "2.0e-05"), (3e7, "3.0e+07"), (math.nan, "n/a")],
)
def test_format_score_uses_scientific_notation_for_extreme_values(value, expected):
    assert format_score(value) == expected


def test_format_count_shows_decimals_only_for_fractional_counts():
    assert (format_count(12_345.0), format_count(2.5)) == ("12,345", "2.50")


def test_sanitize_name_escapes_control_characters_and_truncates():
    assert sanitize_name("a\x1b[2J\nb") == r"a\x1b[2J\nb"
    assert len(sanitize_name("x" * 1000, max_length=20)) == 20

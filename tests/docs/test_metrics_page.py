"""The first column of the tables in docs/metrics.md names every exported metric."""

import re

from tests.support.checkout import METRICS, ROOT

PAGE_TEXT = (ROOT / "docs" / "metrics.md").read_text()


def test_metrics_page_lists_every_exported_metric():
    first_cells = re.findall(r"^\|[^|]*", PAGE_TEXT, re.MULTILINE)
    listed_names = set(re.findall(r"`(\w+)", " ".join(first_cells)))
    assert not METRICS.keys() - listed_names

"""Run every Python code block of the documentation. The blocks of one page share a namespace.

docs/recipes.md is excluded, because `test_recipes.py` runs it.
"""

import pytest

from tests.support.checkout import PAGES
from tests.support.pages import PYTHON_BLOCK_PATTERN, run_page


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if PYTHON_BLOCK_PATTERN.search(page.read_text()) and page.name != "recipes.md"
    ],
    ids=lambda page: page.name,
)
def test_code_blocks_run_and_print_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)

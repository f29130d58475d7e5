"""Every internal link points to a file and a heading that exist."""

import re

import pytest

from tests.support.checkout import PAGES, ROOT

CODE_BLOCK_PATTERN = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_links(page):
    """Yield the (path, anchor) of each internal link on `page`."""
    # Match the target of each Markdown link `[text](target)`, unless it is a web address.
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def find_broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in get_anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_no_broken_links(page):
    assert find_broken_links(page) == []


def test_find_broken_links_detects_missing_file_and_heading(tmp_path):
    page = tmp_path / "page.md"
    # Link 1 is valid. Link 2 is broken, because "# d" is in a code block and so is not a heading.
    page.write_text("# A `b`, c's\n```\n# d\n```\n[1](#a-b-cs) [2](page.md#d) [3](missing.md)")
    assert find_broken_links(page) == [("page.md", "d"), ("missing.md", "")]


def test_readme_links_to_every_page_and_page_names_are_kebab_case():
    pages = set(ROOT.resolve().glob("docs/*.md"))
    assert pages <= {path for path, _ in find_links(ROOT / "README.md")}
    assert all(re.fullmatch(r"[a-z]+(-[a-z]+)*", page.stem) for page in pages)

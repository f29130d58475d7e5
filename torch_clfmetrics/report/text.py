"""Render a report for the terminal."""

import textwrap
import unicodedata

from torch_clfmetrics.report.findings import ReportData
from torch_clfmetrics.report.tables import Table, format_heading, format_tables

_LINE_WIDTH = 100


def render_text(findings: ReportData) -> str:
    if not findings["rows"]:
        return str(findings["verdict"])
    introduction, notes = (
        "\n".join(textwrap.fill(sentence, _LINE_WIDTH) for sentence in sentences)
        for sentences in ([format_heading(findings), findings["verdict"]], findings["notes"])
    )
    return "\n\n".join([introduction, *map(_render_table, format_tables(findings)), notes])


def _render_table(table: Table) -> str:
    widths = [
        max(map(_get_display_width, column))
        for column in zip(table.header, *table.rows, strict=True)
    ]
    lines = [table.title]
    for row in [table.header, ["-" * width for width in widths], *table.rows]:
        paddings = (
            " " * (width - _get_display_width(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        cells = (
            cell + padding if index < table.name_column_count else padding + cell
            for index, (cell, padding) in enumerate(zip(row, paddings, strict=True))
        )
        lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


def _get_display_width(text: str) -> int:
    """Return the width of `text` in columns: two per wide character, none per combining mark."""
    # The categories are nonspacing marks, enclosing marks and format characters.
    spacing_characters = (
        character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1  # Wide or fullwidth.
        for character in spacing_characters
    )

"""Render a report as self-contained HTML without scripts."""

import base64
import importlib
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.report.findings import ReportData
from torch_clfmetrics.report.tables import Table, format_heading, format_tables

PlotInput = tuple[ClassificationMetric, Any, Any]
"""A metric of the report, its value, and its confidence band or None."""

# All rules are scoped to the report's root element, of class "clf", and set no text color, so that
# they suit any notebook theme.
_STYLE = """
.clf { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: auto; padding: 8px 16px }
.clf h1 { font-size: 1.7em; margin: .6em 0 0 }
.clf h2 { font-size: 1.1em; margin: 0 0 .4em }
.clf .aside { opacity: .7; margin: .2em 0; font-size: .92em }
.clf .verdict { font-size: 1.15em; padding: .7em 1em; margin: 1em 0 0; background: #0072b218;
  border-left: 4px solid #0072b2 }
.clf .grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(470px, 100%), 1fr));
  gap: 28px 48px; margin: 28px 0; align-items: start }
.clf section { overflow-x: auto }
.clf section:first-child { grid-row: span 2 }
.clf table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
.clf th, .clf td { padding: 4px 8px; text-align: right; border-bottom: 1px solid #8883;
  white-space: nowrap }
.clf th { font-size: .85em; opacity: .7; border-bottom-color: #888 }
.clf .name { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere; min-width: 5em }
.clf .bar { width: 80px; height: 8px; background: #8883 }
.clf .bar div { height: 100%; background: #0072b2 }
.clf img { width: 100%; background: white }
"""


def wrap_html_document(fragment: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Classification report</title></head><body>{fragment}</body></html>\n"
    )


def render_html(findings: ReportData, drawables: Sequence[PlotInput]) -> str:
    parts = [
        f'<div class="clf"><style>{_STYLE}</style><h1>Classification report</h1>',
        f'<p class="aside">{escape(format_heading(findings))}</p>',
        f'<p class="verdict">{escape(findings["verdict"])}</p>',
    ]
    if findings["rows"]:
        parts += ['<div class="grid">', *map(_render_table, format_tables(findings)), "</div>"]
        parts += [f'<p class="aside">{escape(note)}</p>' for note in findings["notes"]]
        parts += ['<div class="grid">', *_render_figures(drawables), "</div>"]
    return "\n".join([*parts, "</div>"])


def _render_table(table: Table) -> str:
    def render_cells(tag: str, row: list[str]) -> str:
        name_cells = (
            f'<{tag} class="name"><bdi>{escape(cell)}</bdi></{tag}>'
            for cell in row[: table.name_column_count]
        )
        return "".join(
            [
                *name_cells,
                *(f"<{tag}>{escape(cell)}</{tag}>" for cell in row[table.name_column_count :]),
            ]
        )

    header, rows = render_cells("th", table.header), [render_cells("td", row) for row in table.rows]
    for index, fraction in enumerate(table.bar_fractions or ()):
        bar = f'<div style="width: {fraction:.0%}"></div>' if fraction > 0 else ""
        rows[index] += f'<td><div class="bar" title="F1">{bar}</div></td>'
    header += '<th class="name">F1</th>' if table.bar_fractions else ""
    body = "\n".join(f"<tr>{row}</tr>" for row in [header, *rows])
    return f"<section><h2>{escape(table.title)}</h2><table>\n{body}\n</table></section>"


def _render_figures(drawables: Sequence[PlotInput]) -> Iterator[str]:
    """Yield one `img` element per figure, or the import error if the `plot` extra is missing.

    In an `img` element, a browser runs no script of the SVG, and isolates its styles.
    """
    try:
        plots = importlib.import_module("torch_clfmetrics.plots")
    except ModuleNotFoundError as error:
        yield f'<p class="aside">{escape(str(error))}</p>'
        return
    for metric, value, band in drawables:
        figure, axes = plots.draw_value(metric._describe_value(), value, band=band)
        data_url = (
            f"data:image/svg+xml;base64,{base64.b64encode(plots.render_svg(figure)).decode()}"
        )
        yield f'<img alt="{escape(axes.get_title("left"))}" src="{data_url}">'

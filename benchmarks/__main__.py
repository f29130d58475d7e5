"""Print Markdown tables of speed and memory, compared with peers: other libraries' implementations.

Each section is a module of `benchmarks`, and prints one table of named cases.
"""

import argparse
import importlib
import json
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.settings import Settings

DEFAULT_SECTIONS = ("suite", "ranking", "functions", "sync", "lightning", "startup")
SECTIONS = (
    *DEFAULT_SECTIONS,
    "language",
    "users",
    "applications",
    "growth",
    "clusters",
    "coverage",
    "small_samples",
    "matrix",
    "counts",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the selected sections.

    Returns:
        The exit status: 1 if a case raised or its value differed from a peer's, and otherwise 0. A
        missed target is reported in the table only.
    """
    sections, json_path, settings = _parse_arguments(arguments)
    print(report.format_header(settings))
    results_by_section = {section: _run_section(section, settings) for section in sections}
    if json_path:
        json_path.write_text(json.dumps(results_by_section, default=asdict, indent=1))
    return int(any(None in results.values() for results in results_by_section.values()))


def _parse_arguments(
    arguments: Sequence[str] | None,
) -> tuple[Sequence[str], Path | None, Settings]:
    """Return the section names, the path of `--json` or None, and the settings."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "sections",
        nargs="*",
        help=f"one or more of {', '.join(SECTIONS)}; default: {' '.join(DEFAULT_SECTIONS)}",
    )
    add_argument(
        "-k",
        "--pattern",
        default="",
        help="run only the cases whose name matches this regular expression",
    )
    add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    add_argument(
        "--seed",
        default=0,
        type=int,
        help="random seed for the input data, and for sampling the cases of the `matrix` section",
    )
    add_argument(
        "--cells",
        dest="cell_count",
        default=Settings.cell_count,
        type=int,
        help="number of cases (cells) that the `matrix` section samples",
    )
    add_argument(
        "--tiny",
        action="store_true",
        help="use tiny inputs, to check that every case runs and matches its peers",
    )
    add_argument(
        "--json", type=Path, help="write the unrounded results to this file, by section and case"
    )
    options = vars(parser.parse_args(arguments))
    sections, json_path = options.pop("sections") or DEFAULT_SECTIONS, options.pop("json")
    if unknown_sections := set(sections) - set(SECTIONS):
        parser.error(
            f"`sections` must be among {', '.join(SECTIONS)}, but got {min(unknown_sections)!r}"
        )
    if options["device"] == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda requires a CUDA device, but torch.cuda.is_available() is False")
    if options["cell_count"] < 1:
        parser.error(f"--cells must be at least 1, but got {options['cell_count']}")
    try:
        re.compile(options["pattern"])
    except re.error as error:
        parser.error(
            f"--pattern must be a regular expression, but got {options['pattern']!r}: {error}"
        )
    return sections, json_path, Settings(**options | {"device": torch.device(options["device"])})


def _run_section(section_name: str, settings: Settings) -> dict[str, Any]:
    """Measure the cases of a section and print a table row for each.

    Returns:
        The result of each case by name, or None for a case that failed.
    """
    section = importlib.import_module(f"benchmarks.{section_name}")
    # A section with its own columns defines the formatting functions itself.
    formatter = section if hasattr(section, "format_table_row") else report
    print(
        f"\n## {section_name}\n\n{section.__doc__.strip()}\n\n{formatter.format_table_header()}",
        flush=True,
    )
    selected_cases = [
        (case_name, measure_case)
        for case_name, measure_case in section.generate_cases(settings)
        if re.search(settings.pattern, case_name)
    ]
    results, failures = {}, {}
    for case_name, measure_case in selected_cases:
        try:
            results[case_name] = measure_case()
        except Exception:  # Continue, so that one failure does not discard a long run.
            print(f"FAILED {case_name}\n{traceback.format_exc()}", file=sys.stderr)
            failures[case_name] = None
            continue
        print(formatter.format_table_row(case_name, results[case_name]), flush=True)
    if section_name == "matrix":
        print(f"\n{section.format_summary(results)}")
    return results | failures


if __name__ == "__main__":
    # Every library warns about absent classes, which are common in small random batches.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(main())

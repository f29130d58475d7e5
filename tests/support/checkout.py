"""Paths of the checkout, its exported metric classes, and subprocesses that import it."""

import os
import subprocess
import sys
from pathlib import Path

import torch_clfmetrics as cm

ROOT = Path(__file__).parents[2]
COMMAND_TIMEOUT_SECONDS = 240
# The Markdown pages of the documentation.
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The exported metric classes, by name.
METRICS = {
    name: value
    for name, value in vars(cm).items()
    if isinstance(value, type)
    and issubclass(value, cm.ClassificationMetric)
    and value is not cm.ClassificationMetric
}


def run_command(*command, directory=None, **environment_variables):
    """Run a command, assert that it succeeds, and return the completed process.

    Args:
        command: The program and its arguments.
        directory: The working directory.
        environment_variables: Additional environment variables.
    """
    environment = os.environ | environment_variables
    process = subprocess.run(
        command,
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_python(*arguments, **options):
    """Like `run_command`, for this interpreter with the checkout on `PYTHONPATH`."""
    return run_command(sys.executable, *arguments, **{"PYTHONPATH": str(ROOT)} | options)

"""Benchmark results, their performance targets, and their Markdown formatting.

A peer is an implementation that this package is compared with. The read time is the time to read
the input once. A case is one benchmark, and one row of the table.
"""

import math
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.libraries import MISSING_PEERS, OPTIONAL_PEERS
from benchmarks.settings import Settings

# The read time is a lower bound, so a time within this factor of it meets any speedup target.
READ_TIME_TOLERANCE = 1.25
# The distributions whose versions the header lists.
REPORTED_PACKAGES = ("torch", "numba", "numpy", "pytorch-lightning", "torchmetrics")
COLUMNS = (
    *("Case", "Time", "Fastest peer", "Peer time", "Ratio", "Read time"),
    *("Memory", "Peer memory", "Target", "Met", "Note"),
)
MET_LABELS = {True: "yes", False: "**no**", None: ""}


@dataclass(frozen=True)
class Cost:
    """The time and memory of one implementation."""

    seconds: float
    peak_bytes: int | None = None
    """The peak increase in memory, or None if it was not measured."""

    def fits_in(self, max_bytes: float) -> bool | None:
        """Return whether the memory is at most `max_bytes`, or None if it was not measured."""
        return None if self.peak_bytes is None else self.peak_bytes <= max_bytes


@dataclass(frozen=True)
class Target:
    """Performance requirements for one case. Fields that are None are not checked."""

    speedup: float | None = None
    """The minimum ratio of the peer's time to this package's. A ratio below 1 allows a slowdown.

    Infinity requires a time of at most `READ_TIME_TOLERANCE` times the read time.
    """
    memory: float | None = None
    """The maximum memory, as a multiple of the peer's."""
    seconds: float | None = None
    """The maximum time."""
    read_time_multiple: float | None = None
    """The maximum time, as a multiple of the time to read the input once."""
    condition: str = ""
    """A description of a further condition, whose outcome is `Result.is_condition_met`."""

    def __str__(self) -> str:
        parts = []
        if self.speedup == math.inf:
            parts.append(f"{READ_TIME_TOLERANCE}x the read time")
        elif self.speedup is not None:
            max_slowdown = f"{1 / self.speedup:.3g}x the time"
            parts.append(f"{self.speedup:g}x" if self.speedup >= 1 else max_slowdown)
        if self.memory is not None:
            parts.append(f"{self.memory:.2g}x the memory")
        if self.read_time_multiple is not None:
            parts.append(f"{self.read_time_multiple:g}x the read time")
        if self.seconds is not None:
            parts.append(f"{self.seconds:g} s")
        return ", ".join(filter(None, [*parts, self.condition]))


@dataclass(frozen=True)
class Result:
    """The measurements of one case.

    Attributes:
        cost: This package's time and memory.
        peer: The name of the fastest peer, if any.
        peer_cost: That peer's time and memory.
        target: The performance requirements.
        read_seconds: The time to read the input once.
        note: The text of the table's last column.
        is_condition_met: Whether `target.condition` holds, or None if that could not be measured.
    """

    cost: Cost
    peer: str | None = None
    peer_cost: Cost | None = None
    target: Target = Target()
    read_seconds: float | None = None
    note: str = ""
    is_condition_met: bool | None = False

    @property
    def ratio(self) -> float | None:
        """The peer's time divided by this package's, or None if either is unavailable."""
        if self.peer_cost is None or min(self.cost.seconds, self.peer_cost.seconds) <= 0:
            return None
        return self.peer_cost.seconds / self.cost.seconds

    @property
    def is_target_met(self) -> bool | None:
        """Whether the target is met, or None if it has no requirement or lacks a measurement."""
        target, cost = self.target, self.cost
        if target.condition and self.is_condition_met is None:
            return None
        checks = [self.is_condition_met] if target.condition else []
        if target.seconds is not None:
            checks.append(cost.seconds <= target.seconds)
        if target.read_time_multiple is not None and self.read_seconds is not None:
            checks.append(cost.seconds <= target.read_time_multiple * self.read_seconds)
        if target.speedup is not None:
            is_near_read_time = (
                self.read_seconds is not None
                and cost.seconds <= READ_TIME_TOLERANCE * self.read_seconds
            )
            if self.ratio is None and not is_near_read_time:
                return None
            checks.append(is_near_read_time or self.ratio >= target.speedup)
        if target.memory is not None:
            if self.peer_cost is None or None in (cost.peak_bytes, self.peer_cost.peak_bytes):
                return None
            checks.append(cost.peak_bytes <= target.memory * self.peer_cost.peak_bytes)
        return all(checks) if checks else None


def format_header(settings: Settings) -> str:
    """Return the report's title, hardware, library versions and skipped peers."""
    hardware = f"{_get_processor_name()}, {torch.get_num_threads()} threads"
    if settings.is_cuda:
        hardware = f"{torch.cuda.get_device_name(settings.device)}; {hardware}"
    packages = [*REPORTED_PACKAGES, "triton"] if settings.is_cuda else list(REPORTED_PACKAGES)
    packages += [
        distribution
        for name, (_, distribution) in OPTIONAL_PEERS.items()
        if name not in MISSING_PEERS
    ]
    missing_names = ", ".join(sorted(MISSING_PEERS))
    skipped_line = f"Skipped peers that are not installed: {missing_names}.\n"
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    memory_type = "allocated memory" if settings.is_cuda else "resident memory"
    return (
        f"# Benchmarks\n\n{hardware}; {platform.system()}; seed {settings.seed}.\n"
        f"Python {platform.python_version()}, {versions}.\n"
        f"{skipped_line if MISSING_PEERS else ''}\n"
        "Ratio is the peer's time divided by this package's. Read time is the time to read the "
        f"input once, which is a lower bound. Memory is the peak increase in {memory_type}."
    )


def format_table_header(columns: tuple[str, ...] = COLUMNS) -> str:
    return f"{format_markdown_row(columns)}\n{format_markdown_row(('---',) * len(columns))}"


def format_table_row(case_name: str, result: Result) -> str:
    peer_cost, ratio = result.peer_cost, result.ratio
    return format_markdown_row(
        (
            case_name,
            format_duration(result.cost.seconds),
            result.peer or "",
            format_duration(peer_cost and peer_cost.seconds),
            "" if ratio is None else f"{format_number(ratio)}x",
            format_duration(result.read_seconds),
            _format_bytes(result.cost.peak_bytes),
            _format_bytes(peer_cost and peer_cost.peak_bytes),
            str(result.target),
            MET_LABELS[result.is_target_met],
            result.note,
        )
    )


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if abs(seconds) < 1e-3:
        return f"{format_number(seconds * 1e6)} us"
    return (
        f"{format_number(seconds * 1e3)} ms" if abs(seconds) < 1 else f"{format_number(seconds)} s"
    )


def format_number(number: float) -> str:
    """Format `number` with three significant digits or, from 100 upward, as an integer."""
    return f"{number:.3g}" if abs(number) < 100 else f"{number:,.0f}"


def _format_bytes(byte_count: int | None) -> str:
    return "" if byte_count is None else f"{byte_count / 2**20:,.1f} MiB"


def format_markdown_row(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    model_names = (
        re.findall(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else []
    )
    return model_names[0] if model_names else platform.machine()

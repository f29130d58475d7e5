"""Command-line settings that apply to every section, which is one module of benchmark cases."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    """The parsed options of `python -m benchmarks`."""

    device: torch.device
    seed: int = 0
    """The seed of the random inputs."""
    pattern: str = ""
    """A regular expression. Only cases whose name matches it are run."""
    cell_count: int = 150
    """The number of cases (cells) that the `matrix` section samples."""
    tiny: bool = False
    """Use minimal inputs and one repetition.

    Values are still compared, but times are meaningless.
    """

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

"""Import the peers, which are the libraries to compare with. Any of them may be absent."""

import importlib
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

# Peer name -> (top-level package, distribution name).
OPTIONAL_PEERS = {
    "torcheval": ("torcheval", "torcheval"),
    "ignite": ("ignite", "pytorch-ignite"),
    "scikit-learn": ("sklearn", "scikit-learn"),
    "scors": ("scors", "scors"),
    "rapidstats": ("rapidstats", "rapidstats"),
    "seqeval": ("seqeval", "seqeval"),
    "MONAI": ("monai", "monai"),
}
MISSING_PEERS = {name for name, (package, _) in OPTIONAL_PEERS.items() if not find_spec(package)}
# This torch function is the peer of `LazyLogits`, and older torch releases lack it.
if not hasattr(torch.nn.functional, "linear_cross_entropy"):
    MISSING_PEERS.add("linear_cross_entropy")


class MissingModule:
    """Placeholder for an absent library: its attributes can be referenced, but not called."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, attribute: str) -> Callable[..., NoReturn]:
        def raise_not_installed(*_: Any, **__: Any) -> NoReturn:
            raise ModuleNotFoundError(
                f"Cannot call `{self._module_name}.{attribute}`: the library is not installed."
            )

        return raise_not_installed


def stub_torchscript() -> None:
    """Define `torch.jit.script` and `torch.jit.interface` as no-ops if this torch lacks them.

    torcheval and MONAI apply these decorators when they are imported.
    """
    for decorator in ("script", "interface"):
        vars(torch.jit).setdefault(decorator, lambda definition: definition)


def import_peer(module_name: str) -> Any:
    """Import a module of a peer library.

    Returns:
        The module, or a `MissingModule` if its library is not installed.
    """
    if not find_spec(module_name.partition(".")[0]):
        return MissingModule(module_name)
    stub_torchscript()
    return importlib.import_module(module_name)


def build_installed_peers[Peer](builders: Mapping[str, Callable[[], Peer]]) -> dict[str, Peer]:
    """Call the builder of each installed peer, and return the results by peer name."""
    return {name: build() for name, build in builders.items() if name not in MISSING_PEERS}

"""Import and compile kernels on demand. If one fails to compile, the others stay enabled."""

import importlib
import sys
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType

import torch

from torch_clfmetrics.kernels.self_check import KernelMismatchWarning

COMPILERS = {"cpu": "numba", "cuda": "triton"}
"""The compiler for each device type. A device type's kernels are in the subpackage of that name."""
FAILED_KERNELS: dict[Hashable, str] = {}
"""Maps the `key` of each failed `compile_or_warn` call to a description of the error."""
# The number of characters of a compiler's error message that a warning quotes.
_MAX_CAUSE_LENGTH = 300
# The results of `import_kernel_module`, by its argument `name`.
_IMPORTED_MODULES: dict[str, ModuleType] = {}


def import_kernel_module(name: str) -> ModuleType | None:
    """Import a module that needs a compiler, such as "cpu.ranking".

    Returns:
        The module, or None if its device type has no compiler or the import fails.
    """
    device_type = name.partition(".")[0]
    if (compiler := COMPILERS.get(device_type)) is None:
        return None
    # A cached module is imported again if it has been removed from `sys.modules`.
    if name in _IMPORTED_MODULES and sys.modules.get(_IMPORTED_MODULES[name].__name__):
        # Even for a loaded module, `importlib.import_module` takes as long as computing a ranking
        # metric on a small batch.
        return _IMPORTED_MODULES[name]
    # A missing compiler is reported once, instead of once for each module that imports it.
    if compile_or_warn(compiler, device_type, partial(importlib.import_module, compiler)) is None:
        return None
    import_module = partial(importlib.import_module, f"{__package__}.{name}")
    module = compile_or_warn(name, device_type, import_module)
    return module and _IMPORTED_MODULES.setdefault(name, module)


def compile_or_warn[Result](
    key: Hashable, device_type: str, build: Callable[[], Result]
) -> Result | None:
    """Return `build()`, or None if that raises or has raised for the same `key`.

    The first failure for each `key` emits a warning. The caller then falls back to plain torch.
    Out-of-memory errors propagate, and so does a `KernelMismatchWarning` that a warning filter has
    turned into an error.

    Args:
        key: Identifies the kernel or module in `FAILED_KERNELS`.
        device_type: A key of `COMPILERS`, for the warning's text.
        build: Compiles the kernel or imports the module.
    """
    if FAILED_KERNELS and key in FAILED_KERNELS:
        return None
    try:
        return build()
    except (MemoryError, torch.OutOfMemoryError, KernelMismatchWarning):
        raise
    except Exception as error:  # The compilers have no common exception type.
        FAILED_KERNELS[key] = cause = _format_root_cause(error)
        warnings.warn(
            f"{COMPILERS[device_type]} cannot compile a kernel for {device_type} ({cause}), so "
            "plain torch replaces that kernel. The results are correct, but slower to compute.",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def _format_root_cause(error: BaseException) -> str:
    """Return the type and the last message line of the innermost cause of `error`.

    Triton wraps an error once per calling function, and its messages start with source code.
    """
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:_MAX_CAUSE_LENGTH]}"

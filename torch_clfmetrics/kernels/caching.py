"""Compile functions with numba, using its disk cache if a cache directory is writable."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

if hasattr(os, "register_at_fork"):  # Windows has no fork.
    # Make a fork wait until other threads finish compiling. Otherwise the child would inherit
    # numba's compiler lock while it is held, and deadlock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def compile_with_cache(name: str, function: Any, jit: Callable[..., Any]) -> Any:
    """Compile `function`, and cache it under `name`.

    Each name and each type of CPU gets its own cache files. Ranks that compile concurrently would
    race on a shared index file, which could then point to the code of another specialization or
    CPU. Code with bounds checks also gets its own files, because numba's cache key omits that flag.

    Args:
        name: A unique name for this specialization of `function`.
        function: The Python function to compile.
        jit: A numba decorator factory, which is called as `jit(cache=...)`.

    Returns:
        The compiled function.
    """
    # numba names the cache files after `__qualname__`, so compile a renamed copy of the function.
    renamed_function = FunctionType(
        function.__code__, function.__globals__, closure=function.__closure__
    )
    renamed_function.__qualname__ = f"{name}_{_hash_kernel_sources()}_{_hash_cpu_target()}"
    if numba.config.BOUNDSCHECK:
        renamed_function.__qualname__ += "_checked"
    try:
        cache_files = _CacheFiles(renamed_function)
        cache_files.remove_if_corrupted()
        compiled_function = jit(cache=True)(renamed_function)
    except (RuntimeError, OSError):  # No writable cache directory.
        return jit(cache=False)(renamed_function)
    with suppress(OSError):
        cache_files.save_checksum()
    return compiled_function


def _hash_cpu_target() -> str:
    """Hash the platform, the CPU model and the instruction sets that numba compiles for."""
    target = cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(repr(target).encode()).hexdigest()[:8]


@cache
def _hash_kernel_sources() -> str:
    """Hash all kernel sources. numba's cache tracks only the file that defines a function."""
    kernels_directory = Path(__file__).parent
    patterns = ("cpu/*.py", "simd/*.py", "spec.py", "tracing/trace.py")
    files = sorted(file for pattern in patterns for file in kernels_directory.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _CacheFiles:
    """A function's cache files and their checksum.

    numba does not verify its cache, so it would raise on a corrupted file or execute it.
    """

    def __init__(self, function: Any) -> None:
        self._directory = Path(FunctionCache(function).cache_path)
        # numba writes an index file (.nbi) and code files (.nbc). Each file name has the module
        # name before the function's `__qualname__`, and a line number and Python version after it.
        self._pattern = f"*.{function.__qualname__}-*.nb[ic]"
        self._checksum_file = self._directory / f"{function.__qualname__}.sha256"

    def remove_if_corrupted(self) -> None:
        if self._compute_checksum() != self._load_checksum():
            for file in self._list_files():
                file.unlink(missing_ok=True)

    def save_checksum(self) -> None:
        if (checksum := self._compute_checksum()) != self._load_checksum():
            self._checksum_file.write_bytes(checksum)

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob(self._pattern))

    def _compute_checksum(self) -> bytes:
        return hashlib.sha256(b"".join(file.read_bytes() for file in self._list_files())).digest()

    def _load_checksum(self) -> bytes:
        return self._checksum_file.read_bytes() if self._checksum_file.exists() else b""

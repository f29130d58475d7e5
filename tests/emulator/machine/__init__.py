"""Build and load the virtual machine that runs PTX. It is written in C and cached on disk."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from ctypes import c_char, c_int64, c_void_p
from functools import cache
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
COMPILER_FLAGS = [
    *("-O3", "-march=native", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"),
    # Disable FMA contraction, honor the dynamic rounding mode, and allow type punning.
    *("-ffp-contract=off", "-frounding-math", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition"),
]
MAX_OPERANDS = 14  # The length of `Instruction.operands` in machine.h.


def read_enums(header):
    """Return the value of every enum member in the C source `header`, by name."""
    values = {}
    for members in re.findall(r"enum \{(.*?)\}", re.sub(r"(?s)/\*.*?\*/", "", header), re.DOTALL):
        value = -1
        for name, explicit_value in re.findall(r"(\w+)(?: = (\w+))?", members):
            values[name] = value = int(explicit_value, 0) if explicit_value else value + 1
    return values


ENUMS = read_enums((SOURCE_DIRECTORY / "machine.h").read_text())


class Launch(ctypes.Structure):
    """Mirrors the struct `Launch` in machine.h."""

    _fields_ = (
        *(
            (name, c_void_p)
            for name in ("code", "constants", "spans", "block_coordinates", "execution_counts")
        ),
        *((name, c_int64) for name in ("constant_count", "span_count", "block_count")),
        *(
            (name, c_int64)
            for name in ("register_count", "warp_count", "shared_bytes", "local_bytes")
        ),
        ("reverse_order", c_int64),
        ("atomic_addresses", c_void_p),
        ("atomic_count", c_int64),
        ("fault_index", c_int64),
        ("fault", c_char * 160),
    )


@cache
def build_library():
    """Build the library unless it is cached, and return its path.

    It is named `libcuda.so.1`, so that Triton's launcher links against it.
    """
    import triton

    # `-march=native` makes the library specific to this CPU's features.
    cpu_flags = re.search(r"flags.*", Path("/proc/cpuinfo").read_text())[0]
    sources = [path.read_text() for path in sorted(SOURCE_DIRECTORY.glob("*.[ch]"))]
    cache_key = hashlib.sha256(repr((sources, COMPILER_FLAGS, cpu_flags)).encode()).hexdigest()[:16]
    directory = Path(triton.knobs.cache.dir) / f"emulator-{cache_key}"
    path = directory / "libcuda.so.1"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        include_directory = Path(triton.__file__).parent / "backends/nvidia/include"
        # Several processes may build concurrently, so publish the finished file by a rename.
        with tempfile.TemporaryDirectory(dir=directory) as build_directory:
            built_path = Path(build_directory) / path.name
            command = [
                "gcc",
                *COMPILER_FLAGS,
                f"-I{include_directory}",
                *SOURCE_DIRECTORY.glob("*.c"),
                "-o",
                built_path,
                "-lm",
            ]
            subprocess.run(command, check=True)
            os.replace(built_path, path)
    return path


@cache
def load_library():
    return ctypes.CDLL(build_library())

"""Compile a formula into a trace that a device's backend executes in one call.

On a few dozen elements, call overhead dominates each NumPy operation, and on a GPU each operation
is a kernel launch. So the formula runs once on a `TracedArray`, and every later evaluation executes
only the resulting *trace*, the list of its arithmetic instructions. A *backend* is the module
`trace_executor` of `kernels/cpu/` or `kernels/cuda/`.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.kernels.compilation import compile_or_warn, import_kernel_module
from torch_clfmetrics.kernels.tracing.trace import Trace
from torch_clfmetrics.kernels.tracing.traced_array import TracedArray

Formula = Callable[[Any], Any]
CompiledFormula = Callable[[Array], Any]

# On the CPU, NumPy's vectorized loops are faster than the scalar trace executor above this size. On
# a GPU, the limit bounds the trace's memory, and allows four counts for each of 262,144 labels.
_MAX_TRACED_ELEMENTS = {"cpu": 2**11, "cuda": 2**20}
# The operands with which a backend is tested. 5e-324 is the smallest subnormal number, exp(-720) is
# subnormal, and 1e308 overflows in a sum or a product.
_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 0.1, 5e-324, -720.0, 1e308)
# The number of consecutive integers that follow the special values in a backend's test. It is large
# enough for their sum to span several GPU thread blocks.
_TEST_INTEGER_COUNT = 5000


def get_max_traced_elements(device: torch.device) -> int:
    """Return the largest accumulator size for which tracing is worthwhile on `device`."""
    return _MAX_TRACED_ELEMENTS.get(device.type, 0)


def compile_formula(
    formula: Formula, offsets: Array, device: torch.device
) -> CompiledFormula | None:
    """Trace `formula` and compile it for `device`.

    Args:
        formula: Returns an array, or nested lists and named tuples of arrays. Tracing raises if it
            sorts, searches or branches on values.
        offsets: The buffer offset of each element of the formula's argument.
        device: The device of the buffers.

    Returns:
        A function that maps a float64 buffer to `formula(buffer[offsets])` in newly allocated
        arrays, or None if the device has no working backend.
    """
    if device.type not in _MAX_TRACED_ELEMENTS:
        return None
    backend = _load_backend(device)
    return None if backend is None else _trace_and_compile(formula, offsets, device, backend)


def _trace_and_compile(
    formula: Formula, offsets: Array, device: torch.device, backend: ModuleType
) -> CompiledFormula:
    input_offsets, input_slots = np.unique(offsets, return_inverse=True)
    trace = Trace(input_offsets)
    traced_result = formula(TracedArray(trace, input_slots.astype(np.int32).reshape(offsets.shape)))
    return cast("CompiledFormula", backend.compile_trace(trace, traced_result, device))


def _load_backend(device: torch.device) -> ModuleType | None:
    """Return the backend of `device`, or None if it is unavailable or fails its test."""
    backend = import_kernel_module(f"{device.type}.trace_executor")
    is_usable = backend and (device.type == "cpu" or _verify_backend(backend, device))
    return backend if is_usable else None


@cache
def _verify_backend(backend: ModuleType, device: torch.device) -> bool:
    """Return whether `backend` compiles and matches NumPy on `device`, and warn once if not."""
    check = partial(_matches_numpy, backend, device)
    matches = compile_or_warn((backend, device), device.type, check)
    if matches is False:  # None means that compilation failed, which has already warned.
        warnings.warn(
            f"Compiled formulas differ from NumPy's results on {device}, so formulas on that "
            "device run in plain torch. The results are correct, but slower to compute.",
            RuntimeWarning,
            stacklevel=2,
        )
    return bool(matches)


@xp.ignore_floating_point_errors
def _matches_numpy(backend: ModuleType, device: torch.device) -> bool:
    """Return whether `backend` computes the same results as NumPy for a test formula."""
    integers = np.arange(_TEST_INTEGER_COUNT, dtype=np.float64)
    values = np.concat([np.array(_SPECIAL_VALUES), integers])
    compiled = _trace_and_compile(_evaluate_test_formula, np.arange(len(values)), device, backend)
    buffer = torch.from_numpy(values).to(device)
    # The second call detects stale state left by the first.
    actual = [*compiled(buffer.flip(0)), *compiled(buffer)]
    expected = [*_evaluate_test_formula(values[::-1]), *_evaluate_test_formula(values)]
    # The tolerances allow for rounding errors. `atol` is twice the smallest subnormal number.
    return all(
        np.allclose(
            xp.to_numpy(actual_array), expected_array, rtol=1e-14, atol=1e-323, equal_nan=True
        )
        for actual_array, expected_array in zip(actual, expected, strict=True)
    )


def _evaluate_test_formula(values: Array) -> list[Array]:
    """Apply every operation to all pairs of special values, and sum the other `values`."""
    y = values[: len(_SPECIAL_VALUES)]
    # The special values are at the end if `values` is reversed, so exclude both ends from the sum.
    magnitudes = abs(values[len(_SPECIAL_VALUES) : -len(_SPECIAL_VALUES)])
    x = y[:, None]
    binary_results = [x + y, x - y, x * y, x / y, x == y, x < y, np.minimum(x, y), np.maximum(x, y)]
    unary_results = [np.sign(y), abs(y), np.sqrt(y), np.exp(y), np.log(y), np.where(y, 3.0, y)]
    # This result tests an operation that depends on a sum, and an integer output.
    integer_result = xp.long(magnitudes.sum(0) - magnitudes[::100])
    return [*binary_results, *unary_results, integer_result]

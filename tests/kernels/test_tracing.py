"""A compiled trace matches NumPy on every device, and takes one launch on a GPU.

A *trace* is the list of instructions that a formula executes on placeholder arrays.
`compile_formula(formula, offsets, device)` compiles it into a function of a buffer, which returns
`formula(buffer[offsets])`.
"""

import itertools
import math
import random
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.checkout import run_python
from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.results import map_tensors
from torch_clfmetrics.formulas import agreement, counts, groups
from torch_clfmetrics.kernels.tracing import compiler
from torch_clfmetrics.kernels.tracing.trace import Operation, Trace
from torch_clfmetrics.kernels.tracing.traced_array import TracedArray
from torch_clfmetrics.statistics.counts import Counts

GPU = torch.device("cuda:0")
# 5e-324 and 3e-310 are subnormal, and 1e308 is near the largest float64.
SPECIAL_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 5e-324, 3e-310, 1e308]
# `x` and `y` each have 100 elements, which form all pairs of the 10 `SPECIAL_VALUES`.
OPERATIONS = {
    "arithmetic": lambda x, y: [x + y, x - y, x * y, x / y, -x, x**3],
    "order": lambda x, y: [xp.minimum(x, y), xp.maximum(x, y), x.clip(-1, 1)],
    "logic": lambda x, y: [
        xp.where(condition, 1.0, 0.0)
        for condition in (x, x <= y, x >= y, x != y, (x > 0) & (y < 1), (x == 0) | ~xp.isfinite(y))
    ],
    "functions": lambda x, y: [xp.sign(x), abs(x), xp.sqrt(x), xp.exp(y), xp.log(y)],
    "reductions": lambda x, y: [
        xp.nanmean(x.reshape(10, 10).T, 0),
        xp.amax(y.reshape(10, 10)),
        xp.stack([x, y], -1).argmax(-1),
        xp.where(xp.stack([x, y]).any(0), x, 5),
    ],
}


class MixedDtypeResult(NamedTuple):
    integer: object
    fraction: object


def flatten_arrays(value):
    arrays = []
    map_tensors(arrays.append, value)
    return arrays


def to_device(device, values):
    return xp.to_backend_array(torch.from_numpy(values).to(device))


def assert_trace_matches_numpy(formula, values, device):
    compiled_formula = compiler.compile_formula(
        formula, np.arange(len(values)), torch.device(device)
    )
    with np.errstate(all="ignore"):
        expected = flatten_arrays(formula(values))
    for actual, expected_array in zip(
        flatten_arrays(compiled_formula(to_device(device, values))), expected, strict=True
    ):
        np.testing.assert_allclose(xp.to_numpy(actual), expected_array, rtol=1e-14, strict=True)


def compute_count_metrics(elements):
    """Compute per-class values, a partial sum, and a mean that depends on an earlier sum.

    `elements` holds three counts per class, as `generate_counts` returns them.
    """
    class_counts = Counts(*elements.reshape(3, -1))
    recall = xp.fill_nan(np.divide(*counts.compute_recall(class_counts)), 0)
    specificity = np.divide(*counts.compute_specificity(class_counts))
    return [
        recall,
        recall[1:].sum(-1),
        xp.nanmean(specificity),
        xp.long(class_counts.stack_counts().T),
    ]


def generate_counts(class_count, seed=0):
    """Return a flattened (3, class_count) array of counts from 0 to 3, so that 0 / 0 occurs."""
    return np.random.default_rng(seed).integers(4, size=3 * class_count).astype(float)


@pytest.mark.parametrize("operation_kind", OPERATIONS)
def test_trace_matches_numpy_on_special_values(operation_kind, device):
    pairs = np.array(list(itertools.product(SPECIAL_VALUES, SPECIAL_VALUES))).T.flatten()
    assert_trace_matches_numpy(
        lambda elements: OPERATIONS[operation_kind](*elements.reshape(2, -1)), pairs, device
    )


@pytest.mark.parametrize("class_count", [2, 33, 1000, 4099])
def test_trace_matches_numpy_for_any_class_count(class_count, device):
    assert_trace_matches_numpy(compute_count_metrics, generate_counts(class_count), device)


def test_trace_supports_matmul_and_extrema(device):
    def evaluate_formula(elements):
        matrix = elements.reshape(9, 9)
        return [
            agreement.compute_weighted_kappa(matrix, power=2),
            groups.compute_disparity(matrix, lower_is_better=False),
        ]

    # `generate_counts` returns 3 * 27 elements, which fill the 9 x 9 matrix.
    assert_trace_matches_numpy(evaluate_formula, generate_counts(27), device)


def test_result_keeps_structure_and_dtypes_and_is_not_overwritten(device):
    def evaluate_formula(elements):
        is_invalid = elements[0, 0] > 0
        integer = xp.where(is_invalid, -1, xp.long(elements[1]))
        return [
            MixedDtypeResult(integer, xp.where(is_invalid, math.nan, elements[1, 0] / 2)),
            elements[1],
        ]

    # The formula receives the buffer's elements at these indices.
    compiled_formula = compiler.compile_formula(
        evaluate_formula, np.array([[3, 3], [4, 1]]), torch.device(device)
    )
    # The formula does not read the 9s. float64 holds every integer up to 2**53 exactly.
    buffer = to_device(device, np.array([9.0, 2**53, 9, 0, 5]))
    valid_result = compiled_formula(buffer)
    buffer[3:] += 1  # Element 3 becomes positive, which sets `is_invalid`.
    invalid_result = compiled_formula(buffer)
    assert isinstance(valid_result[0], MixedDtypeResult)
    assert [xp.is_integer(array) for array in flatten_arrays(valid_result)] == [True, False, False]
    assert [array.tolist() for array in flatten_arrays(valid_result)] == [
        [5, 2**53],
        2.5,
        [5, 2**53],
    ]
    assert invalid_result[0].integer.tolist() == [-1, -1]
    assert math.isnan(invalid_result[0].fraction)


def test_trace_eliminates_duplicate_and_dead_instructions():
    trace = Trace(np.arange(8))
    x, y = TracedArray(trace, np.arange(8, dtype=np.int32).reshape(2, 4))
    np.exp(x)  # Dead code.
    trace.eliminate_dead_code([((x + y) * 2 + (x + y) * 2)[1:].slots])
    # `x + y`, the product and the final sum remain, each for 3 of the 4 elements.
    assert [instruction.is_live.sum() for instruction in trace.instructions] == [3, 3, 3]


def test_compile_formula_returns_none_without_compiler(monkeypatch):
    assert compiler.compile_formula(abs, np.arange(2), torch.device("meta")) is None
    monkeypatch.setitem(sys.modules, "torch_clfmetrics.kernels.cpu.trace_executor", None)
    with pytest.warns(RuntimeWarning, match="cannot compile a kernel"):
        assert compiler.compile_formula(abs, np.arange(2), xp.CPU) is None


@pytest.mark.slow
def test_import_loads_no_compiler():
    code = "import sys, torch_clfmetrics.kernels.tracing.compiler; print(*sys.modules)"
    assert not {"numba", "triton"} & set(run_python("-c", code).stdout.split())


# `block_order` is the order in which the emulated GPU executes the thread blocks. Sorting by
# `block ^ 3` reverses each run of four blocks.
@pytest.mark.parametrize(
    "block_order", [list, reversed, lambda blocks: sorted(blocks, key=lambda block: block ^ 3)]
)
def test_trace_takes_one_launch_without_sync_in_any_block_order(block_order, emulated):
    compiled_formula = compiler.compile_formula(compute_count_metrics, np.arange(9000), GPU)
    emulated.block_order = block_order
    for seed in range(2):
        buffer = to_device(GPU, values := generate_counts(3000, seed))
        emulated.log.clear()
        value = compiled_formula(buffer)
        assert (emulated.log.launches, emulated.log.synchronizations) == (["trace_kernel"], [])
        # With more than four blocks, the three block orders differ from each other.
        assert emulated.log.kernels[0].block_count > 4
        with np.errstate(all="ignore"):
            for actual, expected_array in zip(value, compute_count_metrics(values), strict=True):
                np.testing.assert_allclose(actual.cpu(), expected_array, rtol=1e-14)


def test_each_stream_has_own_block_counter(emulated):
    compiled_formula = compiler.compile_formula(compute_count_metrics, np.arange(3000), GPU)
    buffer = to_device(GPU, generate_counts(1000))
    emulated.log.clear()
    with mock.patch.object(torch.Tensor, "record_stream") as record_stream:
        values = []
        other_stream = 0x99  # An arbitrary stream handle.
        for stream in (emulated.stream, other_stream, other_stream):
            emulated.stream = stream
            values.append(compiled_formula(buffer)[1])
    # `record_stream` keeps the kernel's device tensors alive for launches on the other stream.
    assert record_stream.called
    assert (emulated.log.launches, emulated.log.synchronizations) == (["trace_kernel"] * 3, [])
    # Each launch's atomics give the address of its counter of finished blocks.
    initial_stream_addresses, other_stream_addresses, repeated_addresses = (
        set(kernel.atomic_addresses.tolist()) for kernel in emulated.log.kernels
    )
    assert initial_stream_addresses != other_stream_addresses == repeated_addresses
    assert len({value.item() for value in values}) == 1


@pytest.fixture
def unverified_backend():
    """Make the next `compile_formula` call compare its backend with NumPy again."""
    compiler._verify_backend.cache_clear()
    yield
    compiler._verify_backend.cache_clear()


def test_backend_verification_preserves_rng_state(cuda, unverified_backend):
    def get_rng_states():
        return random.getstate(), torch.get_rng_state().tolist(), str(np.random.get_state())

    initial_rng_states = get_rng_states()
    assert compiler.compile_formula(abs, np.arange(2), torch.device(cuda)) is not None
    assert get_rng_states() == initial_rng_states


def test_mismatching_backend_is_disabled_and_warns_once(cuda, unverified_backend, monkeypatch):
    from torch_clfmetrics.kernels.cuda import trace_executor as backend

    def schedule_with_wrong_maximum(instructions, addresses):
        replacements = {Operation.MAXIMUM: Operation.MINIMUM}
        instructions = [
            instruction._replace(
                operation=replacements.get(instruction.operation, instruction.operation)
            )
            for instruction in instructions
        ]
        return original_schedule_instructions(instructions, addresses)

    original_schedule_instructions = backend.schedule_instructions
    monkeypatch.setattr(backend, "schedule_instructions", schedule_with_wrong_maximum)
    with pytest.warns(RuntimeWarning, match="differ from NumPy") as caught_warnings:
        assert [
            compiler.compile_formula(abs, np.arange(2), torch.device(cuda)) for _ in range(2)
        ] == [None] * 2
    assert len(caught_warnings) == 1

"""Small Triton kernels on the emulated GPU, compared with torch.

The launches pass `enable_fp_fusion=True`, as `kernels/cuda/compiler.py` does.
"""

import pytest
import torch
from torch.testing import assert_close

from tests.emulator.hardware import ARCHITECTURE

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("emulated")]


@pytest.fixture
def normal_samples():
    return torch.randn(256, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@triton.jit
def elementary_functions_kernel(input_ptr, output_ptr):
    offsets = tl.arange(0, 256)
    x = tl.load(input_ptr + offsets, cache_modifier=".cg")
    values = (tl.exp(x), tl.log(x), tl.sqrt(x), tl.rsqrt(x), 1 / x, tl.floor(x), tl.cumsum(offsets))
    for index in tl.static_range(len(values)):
        tl.store(output_ptr + 256 * index + offsets, values[index])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-15)])
def test_elementary_functions_match_torch(normal_samples, dtype, tolerance):
    # Special values. exp(800) overflows and exp(-800) underflows, even in float64.
    normal_samples[:7] = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 1, 800, -800])
    x, results = normal_samples.to(dtype), torch.empty((7, 256), dtype=dtype, device="cuda")
    elementary_functions_kernel[(1,)](x.cuda(), results, enable_fp_fusion=True)
    expected = [
        x.exp(),
        x.log(),
        x.sqrt(),
        x.rsqrt(),
        1 / x,
        x.floor(),
        torch.arange(256).cumsum(0),
    ]
    assert_close(results.cpu(), torch.stack(expected), rtol=tolerance, atol=0, equal_nan=True)


@triton.jit
def square_kernel(input_ptr, output_ptr):
    offsets = tl.arange(0, 256)
    x = tl.load(input_ptr + offsets, volatile=True).to(output_ptr.dtype.element_ty)
    tl.store(output_ptr + offsets, x * x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_rounding_matches_torch(normal_samples, dtype):
    # In float16, the squares of these magnitudes range from underflow to overflow.
    x = (normal_samples * 2.0 ** torch.linspace(-16, 10, 256)).float()
    results = torch.empty(256, dtype=dtype, device="cuda")
    square_kernel[(1,)](x.cuda(), results, enable_fp_fusion=True)
    assert torch.equal(results.cpu(), x.to(dtype).square())


@triton.jit
def atomics_kernel(counters_ptr, total_ptr, arrival_order_ptr):
    # The linear index in a grid of 2 x 3 x 2 blocks.
    block_index = tl.program_id(0) + 2 * tl.program_id(1) + 6 * tl.program_id(2)
    tl.store(arrival_order_ptr + block_index, tl.atomic_add(counters_ptr, 1, sem="acq_rel"))
    tl.atomic_min(counters_ptr + 1, -block_index, sem="release")
    tl.atomic_max(counters_ptr + 2, block_index, sem="acquire")
    tl.atomic_and(counters_ptr + 3, ~(1 << block_index))
    tl.atomic_or(counters_ptr + 4, 1 << block_index)
    tl.atomic_xor(counters_ptr + 5, 3 << block_index)
    tl.atomic_xchg(counters_ptr + 6, block_index)
    tl.atomic_cas(counters_ptr + 7, -1, block_index)
    tl.atomic_add(total_ptr + tl.arange(0, 512), 0.25, sem="relaxed")


@pytest.mark.parametrize("block_order", [list, reversed])
def test_atomics_follow_configured_block_order(emulated, block_order):
    # The initial value for each atomic operation, in the order of the expected values below.
    counters = torch.tensor([0, 0, -5, -1, 0, 0, 0, -1], dtype=torch.int32, device="cuda")
    total, arrival_order = torch.zeros(512, device="cuda"), counters.new_empty(12)
    emulated.block_order, expected_order = block_order, list(block_order(range(12)))
    atomics_kernel[(2, 3, 2)](counters, total, arrival_order, enable_fp_fusion=True)
    assert counters.tolist() == [
        12,  # atomic_add
        -11,  # atomic_min
        11,  # atomic_max
        -4096,  # atomic_and
        4095,  # atomic_or
        4097,  # atomic_xor
        expected_order[-1],  # atomic_xchg
        expected_order[0],  # atomic_cas
    ]
    assert arrival_order.tolist() == expected_order
    assert (total == 3).all()  # Each of the 12 blocks adds 0.25.
    (kernel,) = emulated.log.kernels
    # Triton's default is 4 warps of 32 threads.
    assert (kernel.block_count, kernel.threads_per_block) == (12, 128)
    assert kernel.name == "atomics_kernel"
    assert 0 < kernel.registers_per_thread < 64
    assert f".target sm_{ARCHITECTURE}" in kernel.ptx
    assert emulated.log.atomic_counts_by_address[total[5].data_ptr()] == 12


@triton.jit
def matmul_kernel(left_ptr, right_ptr, output_ptr):
    offsets = 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)
    tl.store(
        output_ptr + offsets, tl.dot(tl.load(left_ptr + offsets), tl.load(right_ptr + offsets))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_matrix_product_matches_torch(emulated, dtype):
    # These integers are exact in every tested dtype, and their dot products are exact in float32.
    left, right = torch.randint(-99, 99, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    results = torch.empty((32, 32), device="cuda")
    matmul_kernel[(1,)](
        left.to("cuda", dtype), right.to("cuda", dtype), results, enable_fp_fusion=True
    )
    assert torch.equal(results.cpu().long(), left @ right)
    assert emulated.log.instruction_counts["matrix products"]


def test_access_outside_device_arguments_raises():
    output = torch.ones(256, device="cuda")
    # The kernel reads 256 elements. One input is too short, and the other is in host memory.
    for invalid_input in (torch.ones(255, device="cuda"), torch.ones(256)):
        with pytest.raises(RuntimeError, match="out of bounds"):
            square_kernel[(1,)](invalid_input, output, enable_fp_fusion=True)


def test_launch_on_other_stream_raises():
    ones = torch.ones(256, device="cuda")
    kernel = square_kernel[(1,)](ones, ones, enable_fp_fusion=True)
    with pytest.raises(RuntimeError, match="current stream"):
        # 0 is the default stream, which is not the emulated GPU's current stream.
        kernel[1, 1, 1](ones, ones, stream=0)

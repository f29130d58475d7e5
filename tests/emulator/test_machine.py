"""PTX snippets: the results that the PTX ISA defines, and the faults that must be detected."""

import numpy as np
import pytest

from tests import emulator
from tests.emulator.program import KernelFaultError, Program, count_by_instruction_class

pytestmark = pytest.mark.skipif(
    bool(emulator.get_unsupported_reason()), reason=str(emulator.get_unsupported_reason())
)
THREAD_INDICES = np.arange(64)
LANE_INDICES = THREAD_INDICES % 32
# In a snippet, %t is the thread index, %base is the start of global memory, and %element is the
# address of the thread's 8 bytes in it. A literal such as 0f3F800000 is the bit pattern of a
# float32, and the last operand -1 of a warp instruction is the mask of all lanes.
KERNEL_TEMPLATE = """
.visible .entry snippet(.param .u64 memory) {{
    .local .align 8 .b8 __local_depot0[8];
    ld.param.b64 %base, [memory];
    mov.u32 %t, %tid.x;
    mad.wide.u32 %element, %t, 8, %base;
    {body};
    ret;
    // -- End function
"""


def run_snippet(body, reverse_order=False):
    """Run `body` on two warps, with 256 bytes of shared memory and 8 global bytes per thread.

    Returns:
        Global memory, the execution counts by opcode, and the addresses of the global atomics.
    """
    memory = np.zeros(64, np.int64)
    start, program = memory.ctypes.data, Program(KERNEL_TEMPLATE.format(body=body))
    address_ranges = [(start, start + memory.nbytes)]
    return memory, *program.run(
        [start],
        grid=(1, 1, 1),
        thread_count=64,
        shared_bytes=256,
        address_ranges=address_ranges,
        block_order=[0],
        reverse_order=reverse_order,
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("clz.b32 %x, %t", [32 - int(thread).bit_length() for thread in THREAD_INDICES]),
        ("bfind.u32 %x, %t", [int(thread).bit_length() - 1 for thread in THREAD_INDICES]),
        # 0x6a is the truth table of (a & b) ^ c.
        ("lop3.b32 %x, %t, 12, 5, 0x6a", THREAD_INDICES & 12 ^ 5),
        ("bfe.s32 %x, %t, 1, 2", ((THREAD_INDICES >> 1 & 3) ^ 2) - 2),
        ("prmt.b32 %x, 0x33221100, 0x77668044, 0x7d10", 0x77FF1100),
        ("shf.l.wrap.b32 %x, 0x80000000, 1, 33", 3),
        ("shr.s32 %x, -8, 99", -1),
        ("mul.hi.s32 %x, -2, 0x40000000", -1),
        ("rem.s32 %x, -7, 3", -1),
        ("cvt.rzi.s32.f32 %x, 0f7F800000", 2**31 - 1),
        ("cvt.rmi.s32.f32 %x, 0fBF000000", -1),
        ("cvt.rn.bf16x2.f32 %x, 0f3F808000, 0f3F818000", 0x3F803F82),  # Ties round to even.
        ("add.rz.f32 %x, 0f3F800000, 0fB0000000", 0x3F7FFFFF),
        ("mul.ftz.f32 %x, 0f00000001, 0f7F000000", 0),
        ("max.f32 %x, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("max.NaN.f32 %x, 0f7FC00000, 0f3F800000", 0x7FFFFFFF),
        ("setp.ltu.f32 %p|%q, 0f7FC00000, 0f00000000; selp.b32 %x, 1, 2, %q", 2),
        (
            "shfl.sync.up.b32 %x, %t, 3, 0, -1",
            np.where(LANE_INDICES >= 3, THREAD_INDICES - 3, THREAD_INDICES),
        ),
        (
            "shfl.sync.down.b32 %x, %t, 3, 31, -1",
            np.where(LANE_INDICES < 29, THREAD_INDICES + 3, THREAD_INDICES),
        ),
        ("shfl.sync.bfly.b32 %x, %t, 5, 31, -1", THREAD_INDICES ^ 5),
        # 0x181f splits the warp into segments of 8 lanes.
        ("shfl.sync.idx.b32 %x, %t, 2, 0x181f, -1", THREAD_INDICES // 8 * 8 + 2),
        ("setp.lt.u32 %p, %t, 33; vote.sync.ballot.b32 %x, !%p, -1", -2 * (THREAD_INDICES >= 32)),
        ("setp.lt.u32 %p, %t, 33; vote.sync.all.pred %x, %p, -1", THREAD_INDICES < 32),
        ("setp.gt.u32 %p, %t, 62; vote.sync.any.pred %x, %p, -1", THREAD_INDICES >= 32),
        (
            "and.b32 %v, %t, 1; match.any.sync.b32 %x, %v, -1",
            np.where(LANE_INDICES % 2, ~0x55555555, 0x55555555),
        ),
        # The thread indices of the first warp sum to 496, and those of the second to 496 + 32 * 32.
        ("redux.sync.add.s32 %x, %t, -1", 496 + 1024 * (THREAD_INDICES >= 32)),
        (
            "cvta.local.u64 %a, __local_depot0; st.b32 [%a+4], %t; ld.local.b32 %x, [4]",
            THREAD_INDICES,
        ),
        ("cvta.shared.u64 %a, 8; st.b32 [%a], 7; ld.shared.b32 %x, [global_smem+8]", 7),
        ("atom.global.inc.u32 %x, [%base+4], 9; bar.sync 0", THREAD_INDICES % 10),
        # Some lanes reach the barrier through a backward branch.
        (
            "mov.b32 %x, 1; setp.lt.u32 %p, %t, 5; @%p bra $late_block;"
            "$barrier: bar.sync 0; bra $end;"
            "$late_block: mov.b32 %x, 2; bra $barrier; $end:",
            1 + (THREAD_INDICES < 5),
        ),
        # Lanes diverge in a loop, and must reconverge for the shuffle.
        (
            "mov.b32 %v, 0; $L: add.s32 %v, %v, 1; setp.le.u32 %p, %v, %t; @%p bra $L;"
            "shfl.sync.bfly.b32 %x, %v, 1, 31, -1",
            (THREAD_INDICES ^ 1) + 1,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_instruction_matches_ptx_specification(body, expected):
    """`expected` is the value of %x in each thread, as a signed 32-bit integer."""
    memory, *_ = run_snippet(f"{body}; cvt.s64.s32 %y, %x; st.global.b64 [%element], %y")
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b64 %x, [%element+8]", "out of bounds.*thread 63"),
        ("st.global.b8 [%element+-1], 0", "out of bounds.*thread 0"),
        ("red.global.add.u32 [%base+512], 1", "out of bounds"),
        ("ld.global.v2.b64 {%x, %y}, [%element]", "misaligned.*thread 1"),
        ("st.shared.b32 [global_smem+256], 0", "out of bounds"),
        ("ld.local.b32 %x, [__local_depot0+8]", "out of bounds"),
        ("setp.lt.u32 %p, %t, 5; @%p bra $L; bar.sync 0; $L:", "some threads of a warp"),
        ("setp.lt.u32 %p, %t, 32; @%p bra $L; bar.sync 0; $L:", "some warps of a block"),
        ("setp.lt.u32 %p, %t, 5; @%p vote.sync.any.pred %x, %p, -1", "some threads of a warp"),
        ("$L: bra.uni $L", "does not terminate"),
    ],
)
def test_invalid_program_raises_kernel_fault(body, message):
    with pytest.raises(KernelFaultError, match=message):
        run_snippet(body)


@pytest.mark.parametrize("reverse_order", [False, True])
@pytest.mark.parametrize("barrier", ["", "bar.sync 0"])
def test_missing_barrier_changes_result(barrier, reverse_order):
    """Each thread stores its index in shared memory, and loads that of the other warp's thread."""
    # Each thread's element has 4 bytes, so XOR with 128 selects the same lane of the other warp.
    exchange = f"""shl.b32 %a, %t, 2; st.shared.b32 [%a], %t; {barrier};
        xor.b32 %a, %a, 128; ld.shared.u32 %x, [%a]; st.global.b32 [%element], %x"""
    assert (run_snippet(exchange, reverse_order)[0] == THREAD_INDICES ^ 32).all() == bool(barrier)


def test_counts_exclude_predicated_off_threads():
    memory, opcode_counts, atomic_addresses = run_snippet(
        "setp.lt.u32 %p, %t, 5; @%p red.global.add.u64 [%base], 2; @!%p add.f64 %x, %x, %x"
    )
    # Each thread runs the template's 4 instructions, `setp`, and one of the 2 predicated
    # instructions.
    assert count_by_instruction_class(opcode_counts) == {
        "all": 6 * 64,
        "float64": 59,
        "global atomics": 5,
    }
    assert (memory[0], atomic_addresses.tolist()) == (10, [memory.ctypes.data] * 5)


@pytest.mark.parametrize("body", ["add.cc.u32 %x, %t, %t", "trap", "mov.u32 %x, %clock"])
def test_unsupported_instruction_raises(body):
    with pytest.raises(NotImplementedError, match=body):
        run_snippet(body)

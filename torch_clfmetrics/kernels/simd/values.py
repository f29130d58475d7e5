"""Vector arithmetic and control flow that emit LLVM IR while numba compiles a kernel.

A kernel is plain Python that runs once, inside a numba intrinsic, and each operation on a `Value`
emits an instruction. So Python's `if` and `for` act at compile time, and `if_then` and `for_range`
at run time. Unlike LLVM's auto-vectorizer, this yields vector code for every dtype and layout.
Functions that emit one operation are named after the NumPy, LLVM or llvmlite operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import add
from types import SimpleNamespace
from typing import Any, Union

from llvmlite import ir
from numba.core import cgutils

# The number of lanes per vector. LLVM splits a vector over as many registers as it needs.
VECTOR_WIDTH = 16
BOOL, INT8, INT16, INT32, INT64 = map(ir.IntType, (1, 8, 16, 32, 64))
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()
# An operation on two types converts both to the type that comes later in this tuple.
_PROMOTION_ORDER = (BOOL, INT32, INT64, FLOAT32, FLOAT64)

codegen_state = SimpleNamespace(context=None, builder=None)
"""The numba context and IR builder in use. numba's compiler lock serializes compilations."""

Operand = Union["Value", float]
"""A run-time `Value`, or a Python number that is a compile-time constant."""


def _create_arithmetic_operator(
    integer_opcode: str, float_opcode: str = "", is_reflected: bool = False
) -> Callable[..., "Value"]:
    """Return a binary operator method for `Value`.

    Args:
        integer_opcode: The `IRBuilder` method for integers, or "" if they are not supported.
        float_opcode: The `IRBuilder` method for floats, or "" if they are not supported.
        is_reflected: Whether `self` is the right operand, as in `__rsub__`.
    """

    def emit_operation(self: "Value", other: Operand) -> "Value":
        left, right = _promote(other, self) if is_reflected else _promote(self, other)
        if left.type == BOOL and left.is_vector:
            return _Mask(emit_operation(_to_mask_bits(self), _to_mask_bits(other)))
        if left.is_float:
            # Allow only fused multiply-add, so that NaN and infinity keep their IEEE semantics.
            emit = getattr(codegen_state.builder, float_opcode)
            return Value(emit(left.ir_value, right.ir_value, flags=("contract",)))
        return Value(getattr(codegen_state.builder, integer_opcode)(left.ir_value, right.ir_value))

    return emit_operation


def _create_comparison_operator(symbol: str) -> Callable[..., "Value"]:
    """Return the method of `Value` for a comparison `symbol`, such as "<"."""

    def emit_operation(self: "Value", other: Operand) -> "Value":
        left, right = _promote(self, other)
        # As in Python, a comparison with NaN is true only for `!=`.
        float_opcode = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        emit = getattr(codegen_state.builder, float_opcode if left.is_float else "icmp_signed")
        return Value(emit(symbol, left.ir_value, right.ir_value))

    return emit_operation


class Value:
    """An LLVM scalar, or a vector of `VECTOR_WIDTH` lanes.

    Operators broadcast scalars and promote types. A Python number takes the other operand's type.

    Attributes:
        type: The LLVM type of the scalar, or of one lane of the vector.
    """

    def __init__(self, ir_value: Any) -> None:
        self._ir_value = ir_value
        self.is_vector = isinstance(ir_value.type, ir.VectorType)
        self.type = ir_value.type.element if self.is_vector else ir_value.type
        self.is_float = not isinstance(self.type, ir.IntType)

    @property
    def ir_value(self) -> Any:
        return self._ir_value

    __add__ = __radd__ = _create_arithmetic_operator("add", "fadd")
    __mul__ = __rmul__ = _create_arithmetic_operator("mul", "fmul")
    __sub__ = _create_arithmetic_operator("sub", "fsub")
    __rsub__ = _create_arithmetic_operator("sub", "fsub", is_reflected=True)
    __truediv__ = _create_arithmetic_operator("", "fdiv")
    __rtruediv__ = _create_arithmetic_operator("", "fdiv", is_reflected=True)
    __floordiv__, __lshift__, __rshift__ = map(_create_arithmetic_operator, ("sdiv", "shl", "ashr"))
    __and__, __or__, __xor__ = map(_create_arithmetic_operator, ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_create_comparison_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_create_comparison_operator, ("==", "!="))  # type: ignore[assignment]

    def __invert__(self) -> "Value":
        return self ^ True

    def __neg__(self) -> "Value":
        return Value(codegen_state.builder.fneg(self.ir_value))

    def __abs__(self) -> "Value":
        return self._call_intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError(
            "A `Value` is not known at compile time, so it has no truth value. Use `if_then` or "
            "`where`."
        )

    def floor(self) -> "Value":
        return self._call_intrinsic("floor")

    def to(self, target_type: Any, signed: bool = True) -> "Value":
        """Convert to `target_type`. True becomes 1.

        A narrower integer is sign-extended if `signed`, and zero-extended otherwise.
        """
        if target_type == self.type:
            return self
        if self.type == BOOL:
            return (
                0 - _to_mask_bits(self)
                if target_type == INT32
                else where(self, constant(1, target_type), 0)
            )
        if not isinstance(target_type, ir.IntType):
            resize_opcode = "fptrunc" if self.type == FLOAT64 else "fpext"
            return self._cast(resize_opcode if self.is_float else "sitofp", target_type)
        if self.is_float:
            return self._cast("fptosi", target_type)
        extend_opcode = "sext" if signed else "zext"
        return self._cast(
            "trunc" if target_type.width < self.type.width else extend_opcode, target_type
        )

    def view(self, target_type: Any) -> "Value":
        """Reinterpret the bits as `target_type`."""
        return self._cast("bitcast", target_type)

    def to_words(self) -> "Value":
        """Reinterpret a vector of 64-bit integers as twice as many 32-bit integers."""
        words_type = ir.VectorType(INT32, 2 * self.ir_value.type.count)
        return Value(codegen_state.builder.bitcast(self.ir_value, words_type))

    def split_words(self) -> tuple["Value", "Value"]:
        """Return the low and the high 32 bits of a vector of 64-bit integers."""
        words = self.to_words()
        low, high = (
            words._shuffle(range(word_index, 2 * VECTOR_WIDTH, 2)).insert_fence()
            for word_index in (0, 1)
        )
        return low, high

    def insert_fence(self) -> "Value":
        """Return these int32 values unchanged, through `llvm.arithmetic.fence`.

        LLVM does not combine the instructions before that intrinsic with those after it. It accepts
        only floats, hence the bitcasts.
        """
        return self.view(FLOAT32)._call_intrinsic("arithmetic.fence").view(INT32)

    def broadcast(self, lane_count: int = VECTOR_WIDTH) -> "Value":
        """Broadcast a scalar to all lanes. A vector is returned unchanged."""
        return self if self.is_vector else self._shuffle([0] * lane_count)

    def fold_halves(self, combine: Callable[["Value", "Value"], "Value"] = add) -> "Value":
        """Combine the two halves of a vector, which gives a vector of half as many lanes."""
        half = self.ir_value.type.count // 2
        return combine(self._shuffle(range(half)), self._shuffle(range(half, 2 * half)))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce all lanes to a scalar by pairwise application of `combine`."""
        result = self
        while result.is_vector and result.ir_value.type.count > 1:
            result = result.fold_halves(combine)
        return result.extract_lane(0) if result.is_vector else result

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)

    def any(self) -> "Value":
        return self.to_bitmask() != 0 if self.is_vector else self

    def to_bitmask(self) -> "Value":
        """Pack a boolean vector into the low bits of an int64 scalar."""
        return Value(codegen_state.builder.bitcast(self.ir_value, ir.IntType(VECTOR_WIDTH))).to(
            INT64, signed=False
        )

    def count_trailing_zeros(self, never_zero: bool = False) -> "Value":
        """Return the index of the lowest set bit. `never_zero` lets LLVM omit the check for 0."""
        return Value(codegen_state.builder.cttz(self.ir_value, BOOL(never_zero)))

    def count_set_bits(self) -> "Value":
        return Value(codegen_state.builder.ctpop(self.ir_value))

    def extract_lane(self, index: Operand) -> "Value":
        return Value(codegen_state.builder.extract_element(self.ir_value, int64(index).ir_value))

    def _cast(self, opcode: str, target_type: Any) -> "Value":
        ir_value = self.ir_value
        result_type = (
            ir.VectorType(target_type, ir_value.type.count) if self.is_vector else target_type
        )
        return Value(getattr(codegen_state.builder, opcode)(ir_value, result_type))

    def _shuffle(self, indices: Any) -> "Value":
        """Return a vector of the lanes at the compile-time `indices`. A scalar has only lane 0."""
        source = self.ir_value if self.is_vector else build_vector([self]).ir_value
        return Value(
            codegen_state.builder.shuffle_vector(
                source, source, build_constant_vector(indices).ir_value
            )
        )

    def _call_intrinsic(self, name: str) -> "Value":
        """Emit a call to the unary float intrinsic `llvm.<name>` on this value."""
        ir_value = self.ir_value
        suffix = (f"v{VECTOR_WIDTH}" if self.is_vector else "") + self.type.intrinsic_name
        return Value(call_function(f"llvm.{name}.{suffix}", ir_value.type, ir_value))


class _Mask(Value):
    """The result of a boolean vector operation, stored as 0 or -1 in 32-bit lanes.

    By default, LLVM packs each comparison into bytes before it combines them, and unpacks the
    result. That doubles a kernel's run time on processors without mask registers.
    """

    def __init__(self, bits: Value) -> None:
        super().__init__((bits < 0).ir_value)
        self.bits = bits


def _to_mask_bits(condition: Operand) -> Value:
    """Convert a boolean to int32: -1 (all bits set) for true, and 0 for false."""
    if isinstance(condition, _Mask):
        return condition.bits
    if not isinstance(condition, Value):
        return constant(-condition, INT32)
    bits = condition._cast("sext", INT32)
    return bits.insert_fence() if bits.is_vector else bits


class Variable(Value):
    """A mutable value on the stack, which can outlive a `for_range` or an `if_then` block."""

    def __init__(self, initial_value: Value, init_block: Any = None) -> None:
        """Allocate the variable, and emit the store of `initial_value`.

        Args:
            initial_value: The initial value. It must be a constant if `init_block` is given.
            init_block: An earlier basic block to emit the store in, instead of the current one. A
                variable that is created inside a loop is then initialized once, before the loop.
        """
        builder, ir_value = codegen_state.builder, initial_value.ir_value
        super().__init__(ir_value)
        self._pointer = cgutils.alloca_once(builder, ir_value.type)
        with builder.goto_block(init_block or builder.block):
            builder.store(ir_value, self._pointer)

    @property
    def ir_value(self) -> Any:
        return codegen_state.builder.load(self._pointer)

    def set(self, value: Operand) -> None:
        codegen_state.builder.store(_promote(self, value)[1].ir_value, self._pointer)

    def add(self, value: Operand) -> None:
        self.set(self + value)

    def flag_lanes(self, mask: Value) -> None:
        """Make the lanes of this integer vector nonzero where `mask` is true."""
        self.set(self | _to_mask_bits(mask))


def has_cpu_feature(name: str) -> bool:
    """Return whether the target CPU has the LLVM feature `name`."""
    _, _, features = codegen_state.context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


def has_full_width_registers() -> bool:
    """Return whether one register holds all lanes of a 32-bit vector.

    If not, a running sum over all lanes should use `Value.fold_halves`. That takes no extra
    instruction, and halves the registers that the sum occupies, so that fewer are spilled.
    """
    return has_cpu_feature("avx512f")


def constant(scalar: float, element_type: Any) -> Value:
    """Return `scalar` as an LLVM constant of `element_type`."""
    return Value(
        element_type(int(scalar) if isinstance(element_type, ir.IntType) else float(scalar))
    )


def int64(scalar: Operand) -> Value:
    """Convert a `Value` or a Python number to an int64 `Value`."""
    return scalar.to(INT64) if isinstance(scalar, Value) else constant(scalar, INT64)


def splat(scalar: float, element_type: Any, lane_count: int = VECTOR_WIDTH) -> Value:
    """Return a constant vector with `scalar` in every lane."""
    lanes = [constant(scalar, element_type).ir_value] * lane_count
    return Value(ir.VectorType(element_type, lane_count)(lanes))


def build_vector(scalars: list[Value]) -> Value:
    ir_value = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        ir_value = codegen_state.builder.insert_element(ir_value, scalar.ir_value, INT32(lane))
    return Value(ir_value)


def transpose_blocks(vectors: list[Value]) -> list[Value]:
    """Transpose 4 x 4 matrices, each formed by the same four adjacent lanes of four `vectors`.

    Such a group of four lanes is a *block*. For each block's first lane b, lane b + j of result i
    is lane b + i of `vectors[j]`. Shuffles that stay within blocks are the fastest.
    """

    def shuffle_pair(pair: list[Value], *selectors: int) -> Value:
        """Select four lanes per block: `selectors` 0-3 from `pair[0]`, and 4-7 from `pair[1]`."""
        indices = [
            block_start + selector % 4 + selector // 4 * VECTOR_WIDTH
            for block_start in range(0, VECTOR_WIDTH, 4)
            for selector in selectors
        ]
        ir_value = codegen_state.builder.shuffle_vector(
            pair[0].ir_value, pair[1].ir_value, build_constant_vector(indices).ir_value
        )
        # The fence keeps LLVM from combining this shuffle with the next one.
        return Value(ir_value)._call_intrinsic("arithmetic.fence")

    # Interleave single lanes of adjacent vectors, and then pairs of lanes of those results.
    pairs = [
        [
            shuffle_pair(vectors[start : start + 2], lane, lane + 4, lane + 1, lane + 5)
            for start in (0, 2)
        ]
        for lane in (0, 2)
    ]
    return [
        shuffle_pair(pair, lane, lane + 1, lane + 4, lane + 5) for pair in pairs for lane in (0, 2)
    ]


def build_constant_vector(scalars: Sequence[int]) -> Value:
    return Value(ir.VectorType(INT32, len(scalars))(list(scalars)))


def get_lane_indices() -> Value:
    return build_constant_vector(range(VECTOR_WIDTH))


def where(condition: Value, true_value: Operand, false_value: Operand) -> Value:
    false_is_zero = isinstance(false_value, int) and false_value == 0
    true_value, false_value = _promote(true_value, false_value)
    # A bitwise AND with the mask is cheaper than a `select`.
    if false_is_zero and isinstance(condition, _Mask) and true_value.type in (INT32, FLOAT32):
        return (true_value.view(INT32) & condition.bits).view(true_value.type)
    if condition.is_vector:
        true_value, false_value = true_value.broadcast(), false_value.broadcast()
    return Value(
        codegen_state.builder.select(condition.ir_value, true_value.ir_value, false_value.ir_value)
    )


def maximum(left: Value, right: Operand) -> Value:
    """Return the larger value, or `right` if either is NaN."""
    return where(left > right, left, right)


def minimum(left: Value, right: Operand) -> Value:
    """Return the smaller value, or `right` if either is NaN."""
    return where(left < right, left, right)


def is_unordered(left: Value, right: Value) -> Value:
    """Return whether either value is NaN."""
    return Value(codegen_state.builder.fcmp_unordered("uno", left.ir_value, right.ir_value))


def call_function(name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM function `name`. The arguments and result are llvmlite values."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(codegen_state.builder.module, signature, name)
    return codegen_state.builder.call(function, arguments)


def for_range(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """Emit a run-time loop over a range. The body of the Python `for` is emitted once."""
    ir_range = int64(start).ir_value, int64(stop).ir_value, INT64(step)
    with cgutils.for_range_slice(codegen_state.builder, *ir_range) as (index, _):
        yield Value(index)


@contextmanager
def do_while() -> Iterator[Variable]:
    """Emit a do-while loop, which repeats while the yielded boolean variable is true."""
    builder, should_repeat = codegen_state.builder, Variable(constant(False, BOOL))
    body_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body_block)
    builder.position_at_end(body_block)
    yield should_repeat
    builder.cbranch(should_repeat.ir_value, body_block, exit_block)
    builder.position_at_end(exit_block)


def iterate_set_bits(word: Value) -> Iterator[Value]:
    """Emit a run-time loop over the indices of the set bits of the int64 `word`."""
    remaining_bits = Variable(word)
    for _ in for_range(0, word.count_set_bits()):
        yield remaining_bits.count_trailing_zeros(never_zero=True)
        remaining_bits.set(remaining_bits & (remaining_bits - 1))


@contextmanager
def if_then(condition: Value, likely: bool | None = None) -> Iterator[None]:
    """Emit a run-time branch on the scalar `condition`. `likely` is a branch weight hint."""
    with codegen_state.builder.if_then(condition.ir_value, likely):
        yield


def _promote(left: Operand, right: Operand) -> tuple[Value, Value]:
    """Convert two operands to a common element type and shape."""
    if not isinstance(left, Value):
        assert isinstance(right, Value)
        left = constant(left, right.type)
    if not isinstance(right, Value):
        right = constant(right, left.type)
    if left.type != right.type:
        common_type = max(left.type, right.type, key=_PROMOTION_ORDER.index)
        left, right = left.to(common_type), right.to(common_type)
    if left.is_vector != right.is_vector:
        lane_count = (left if left.is_vector else right).ir_value.type.count
        return left.broadcast(lane_count), right.broadcast(lane_count)
    return left, right

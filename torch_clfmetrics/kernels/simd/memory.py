"""Loads and stores for kernels. Each is bounds-checked if `NUMBA_BOUNDSCHECK` is set.

As in the module `values`, the functions here run at compile time and emit LLVM IR.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from torch_clfmetrics.kernels.simd.values import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    VECTOR_WIDTH,
    Operand,
    Value,
    build_vector,
    call_function,
    codegen_state,
    for_range,
    has_cpu_feature,
    if_then,
    int64,
    minimum,
    where,
)

# The LLVM type in which each torch dtype is stored. 16-bit floats are loaded as their bits.
STORAGE_TYPES = {
    "float64": FLOAT64,
    "float32": FLOAT32,
    "float16": INT16,
    "bfloat16": INT16,
    "int64": INT64,
    "int32": INT32,
    "int16": INT16,
    "int8": INT8,
    "uint8": INT8,
    "bool": INT8,
}
_DTYPES_BY_STORAGE_TYPE = {
    STORAGE_TYPES[dtype]: dtype for dtype in ("float64", "float32", "int64", "int32", "int16")
}
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Array:
    """A pointer into `length` elements of a torch dtype.

    Loads widen 8-bit and 16-bit elements to int32 or float32.

    Attributes:
        dtype: The name of the torch dtype.
        address: The address of the allocation.
        length: The number of elements in the allocation.
        offset: The element of the allocation that index 0 refers to.
    """

    dtype: str
    address: Value
    length: Value
    offset: Operand = 0

    @classmethod
    def allocate_on_stack(cls, element_type: Any, vector_count: int = 1) -> "Array":
        """Allocate `vector_count` uninitialized vectors on the stack."""
        builder, length = codegen_state.builder, vector_count * VECTOR_WIDTH
        allocation = _allocate_aligned(element_type, length)
        # Compute the address in the entry block, so that every later block can use it.
        with builder.goto_entry_block():
            return cls(
                _DTYPES_BY_STORAGE_TYPE[element_type],
                Value(builder.ptrtoint(allocation, INT64)),
                int64(length),
            )

    @classmethod
    def from_vector(cls, values: Value) -> "Array":
        """Store a vector on the stack, where its lanes can be indexed at run time."""
        array = cls.allocate_on_stack(values.type)
        array.store_vector(values.broadcast())
        return array

    def advance(self, offset: Operand) -> "Array":
        """Return a pointer to the same allocation, `offset` elements after this one."""
        return replace(self, offset=self.offset + offset)

    def advance_vectors(self, vector_count: Operand) -> "Array":
        """Return this array advanced by `vector_count` whole vectors."""
        return self.advance(vector_count * VECTOR_WIDTH)

    def __getitem__(self, index: Operand) -> Value:
        """Load one element or, if `index` is a vector, gather one element per lane."""
        if not (isinstance(index, Value) and index.is_vector):
            return self._widen_elements(self._load_element(index))
        self._check_bounds(index)
        builder, base_pointer = codegen_state.builder, self._get_pointer(0, check_bounds=False)
        pointers = (
            builder.gep(base_pointer, [index.extract_lane(lane).ir_value])
            for lane in range(VECTOR_WIDTH)
        )
        return self._widen_elements(
            build_vector([Value(builder.load(pointer)) for pointer in pointers])
        )

    def __setitem__(self, index: Operand, value: Value) -> None:
        codegen_state.builder.store(
            value.to(STORAGE_TYPES[self.dtype]).ir_value, self._get_pointer(index)
        )

    def load_vector(self, count: int = VECTOR_WIDTH) -> Value:
        """Load the first `count` elements as a vector."""
        self._check_bounds(count - 1)
        return self._load_vector_at(self._get_pointer(0), count)

    def load_vector_clamped(self) -> Value:
        """Load a vector, repeating the last element in lanes past the end of the allocation."""
        builder, remaining_count = codegen_state.builder, self.length - self.offset
        element_type = STORAGE_TYPES[self.dtype]
        padded_copy = _allocate_aligned(element_type, VECTOR_WIDTH)
        with if_then(remaining_count < VECTOR_WIDTH, likely=False):
            # If this loop were inlined, LLVM would hoist its index arithmetic out of the branch.
            address = Value(builder.ptrtoint(padded_copy, INT64))
            destination = Array(self.dtype, address, int64(VECTOR_WIDTH))
            call_outlined(_copy_clamped, self, int64(remaining_count), destination)
        return self._load_vector_at(
            builder.select(
                (remaining_count < VECTOR_WIDTH).ir_value, padded_copy, self._get_pointer(0)
            )
        )

    def store_vector(self, values: Value) -> None:
        """Store a vector in the first `VECTOR_WIDTH` elements, which need not be aligned."""
        self._check_bounds(VECTOR_WIDTH - 1)
        ir_value = values.to(STORAGE_TYPES[self.dtype]).ir_value
        pointer = codegen_state.builder.bitcast(self._get_pointer(0), ir_value.type.as_pointer())
        codegen_state.builder.store(ir_value, pointer, align=1)

    def add(self, increments: Value) -> None:
        """Add a scalar to the first element, or a vector of any length to as many elements."""
        increments = increments.to(STORAGE_TYPES[self.dtype])
        builder, ir_value = codegen_state.builder, increments.ir_value
        self._check_bounds(ir_value.type.count - 1 if increments.is_vector else 0)
        pointer = builder.bitcast(self._get_pointer(0), ir_value.type.as_pointer())
        builder.store(
            (Value(builder.load(pointer, align=1)) + increments).ir_value, pointer, align=1
        )

    def fetch_add(self, index: int, increment: Value) -> Value:
        """Add `increment` atomically, and return the previous value."""
        pointer, operation = self._get_pointer(index), "fadd" if increment.is_float else "add"
        return Value(
            codegen_state.builder.atomic_rmw(operation, pointer, increment.ir_value, "acq_rel")
        )

    def prefetch(self, index: Operand) -> None:
        """Prefetch an element into the cache. An out-of-bounds address is harmless."""
        pointer = codegen_state.builder.bitcast(
            self._get_pointer(index, check_bounds=False), INT8.as_pointer()
        )
        # These operands select a read, the highest temporal locality, and the data cache.
        access_type, locality, cache_type = INT32(0), INT32(3), INT32(1)
        call_function("llvm.prefetch.p0", ir.VoidType(), pointer, access_type, locality, cache_type)

    def _load_vector_at(self, pointer: Any, count: int = VECTOR_WIDTH) -> Value:
        builder = codegen_state.builder
        vector_pointer_type = ir.VectorType(STORAGE_TYPES[self.dtype], count).as_pointer()
        return self._widen_elements(
            Value(builder.load(builder.bitcast(pointer, vector_pointer_type), align=1))
        )

    def _load_element(self, index: Operand) -> Value:
        return Value(codegen_state.builder.load(self._get_pointer(index)))

    def _get_pointer(self, index: Operand, check_bounds: bool = True) -> Any:
        if check_bounds:
            self._check_bounds(index)
        builder = codegen_state.builder
        base_pointer = builder.inttoptr(
            self.address.ir_value, STORAGE_TYPES[self.dtype].as_pointer()
        )
        return builder.gep(
            builder.gep(base_pointer, [int64(self.offset).ir_value]), [int64(index).ir_value]
        )

    def _check_bounds(self, index: Operand) -> None:
        # numba's own bounds check is not used, because it would wrap a negative index around.
        if codegen_state.context.enable_boundscheck:
            allocation_index = int64(self.offset) + index
            with if_then(
                ((allocation_index < 0) | (allocation_index >= self.length)).any(), likely=False
            ):
                message = (f"a kernel accessed a {self.dtype} array out of bounds",)
                codegen_state.context.call_conv.return_user_exc(
                    codegen_state.builder, IndexError, message
                )

    def _widen_elements(self, elements: Value) -> Value:
        """Convert loaded 8-bit or 16-bit elements to int32 or float32."""
        if self.dtype == "float16":
            return _convert_float16_bits(elements)
        if self.dtype == "bfloat16":  # Its bits are the high half of a float32.
            return (elements.to(INT32, signed=False) << 16).view(FLOAT32)
        if elements.type in (INT8, INT16):
            return elements.to(INT32, signed=self.dtype.startswith("int"))
        return elements


def _allocate_aligned(element_type: Any, length: int) -> Any:
    """Allocate `length` elements on the stack, starting at a cache line.

    This also aligns the function's stack frame, so that no spilled register spans two cache lines.
    """
    allocation = cgutils.alloca_once(codegen_state.builder, element_type, length)
    allocation.align = _CACHE_LINE_BYTES
    return allocation


def _copy_clamped(source: Array, count: Value, destination: Array) -> None:
    """Fill one vector of `destination` with `count` elements of `source`, repeating the last."""
    for lane in for_range(0, VECTOR_WIDTH):
        destination[lane] = source._load_element(minimum(lane, count - 1))


def _convert_float16_bits(bits: Value) -> Value:
    """Convert float16 bits to float32.

    On a CPU without the F16C instructions, LLVM's conversion would call a runtime library that
    numba does not link, so the bits are converted with integer operations.
    """
    if has_cpu_feature("f16c"):
        return bits.view(ir.HalfType()).to(FLOAT32)
    # Clear the sign, and shift the 10 mantissa bits to the top of float32's 23. From 0x7C00 on, a
    # value is inf or NaN, so all exponent bits are set. The final factor changes the exponent bias
    # from 15 to 127.
    magnitude = bits.to(INT32) & 0x7FFF
    value = where(magnitude < 0x7C00, magnitude << 13, (magnitude << 13) | 0x7F800000).view(FLOAT32)
    return where(bits < 0, -value, value) * 2.0 ** (127 - 15)


def call_outlined(body: Callable[..., None], *arguments: Array | Value | int) -> None:
    """Emit a call to `body` as a separate function, which compiles faster than inlining it.

    Python integers among `arguments` are compile-time constants of that function.
    """
    # A failed bounds check must return from the kernel itself, so inline `body` if checks are on.
    if codegen_state.context.enable_boundscheck:
        return body(*arguments)
    caller_builder = codegen_state.builder
    runtime_arguments = [argument for argument in arguments if not isinstance(argument, int)]
    ir_arguments = [
        argument._get_pointer(0) if isinstance(argument, Array) else argument.ir_value
        for argument in runtime_arguments
    ]
    # One function is emitted per combination of argument types and compile-time constants.
    specialization_keys = [
        argument.type if isinstance(argument, Value) else getattr(argument, "dtype", argument)
        for argument in arguments
    ]
    name = "_".join(map(str, [body.__name__, *specialization_keys]))
    if name not in caller_builder.module.globals:
        signature = ir.FunctionType(ir.VoidType(), [ir_value.type for ir_value in ir_arguments])
        function = ir.Function(caller_builder.module, signature, name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        codegen_state.builder = builder = ir.IRBuilder(function.append_basic_block())
        parameters = iter(function.args)

        def bind_parameter(argument: Array | Value | int) -> Array | Value | int:
            """Return what `body` receives for `argument` inside the new function."""
            if isinstance(argument, Array):
                # The length is unused, because bounds checks are off.
                return Array(
                    argument.dtype, Value(builder.ptrtoint(next(parameters), INT64)), int64(0)
                )
            return argument if isinstance(argument, int) else Value(next(parameters))

        body(*map(bind_parameter, arguments))
        builder.ret_void()
        codegen_state.builder = caller_builder
    caller_builder.call(caller_builder.module.globals[name], ir_arguments)
    return None


def iterate_lanes(count: Value, *values: Value) -> Iterator[list[Value]]:
    """Emit a run-time loop over the first `count` lanes, yielding that lane of all `values`."""
    arrays = list(map(Array.from_vector, values))
    for lane in for_range(0, count):
        yield [array[lane] for array in arrays]

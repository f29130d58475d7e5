"""Lower PTX statements to the smaller instruction set of the virtual machine."""

import numpy as np

from tests.emulator.machine import ENUMS, MAX_OPERANDS
from tests.emulator.opcodes import encode_type, get_bit_width, parse_opcode

# Maps the PTX registers that identify a thread to members of `SpecialRegister` in machine.h.
SPECIAL_REGISTERS = {
    "%tid.x": "TID",
    "%laneid": "LANEID",
    "%warpid": "WARPID",
    **{f"%ctaid.{axis}": f"CTAID_{axis.upper()}" for axis in "xyz"},
}
# The PTX registers that hold the grid's size along each axis, and the thread count per block.
DIMENSION_REGISTERS = ("%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x")
# Symbols for the base address of shared and local memory, which is 0 in each space.
BASE_SYMBOLS = ("global_smem", "__local_depot")
# The generic address at which each address space starts. A generic address is valid without naming
# a space, because each space is mapped to its own range (window) of those addresses.
GENERIC_ADDRESS_WINDOWS = {
    ENUMS["SHARED"]: ENUMS["SHARED_WINDOW"],
    ENUMS["LOCAL"]: ENUMS["LOCAL_WINDOW"],
}
# The index of the field `mode` in a row of `Assembler.code`.
MODE_FIELD_INDEX = 3


def split_vector(operand):
    return operand.strip("{}").split(",")


def split_address(operand):
    """Split an address operand such as `[%rd1+8]` into its base and offset."""
    base, _, offset = operand.strip("[]").partition("+")
    return base, offset or "0"


def split_destinations(operand):
    """Split a destination such as `%p|%q`. A missing second destination is returned as "_"."""
    first, _, second = operand.partition("|")
    return first, second or "_"


def parse_literal(text):
    """Return the bit pattern of a numeric literal, or None if `text` names a register."""
    # "0f" and "0d" precede the hexadecimal bits of a float32 and of a float64.
    if text[:2] in ("0f", "0d", "0F", "0D"):
        return int(text[2:], 16)
    if text[0] in "-0123456789":
        return int(text.removesuffix("U"), 0) % 2**64
    if text.startswith(BASE_SYMBOLS):
        return int(split_address(text)[1], 0)
    return None


def check_modifiers(opcode, *modifiers):
    """Raise `NotImplementedError` if `opcode` has a modifier that is not in `modifiers`."""
    if not opcode.modifiers <= set(modifiers):
        raise NotImplementedError


class Assembler:
    """Lowers a parsed PTX module to an array of instructions.

    The method `on_x` lowers the PTX instruction `x`. Operand names that start with "#", such as
    `#high`, are scratch registers, which the PTX does not declare. The name "_" discards a result.

    Attributes:
        code: The int32 instructions, one per row, in the layout of `Instruction` in machine.h.
        statement_indices: The index of the PTX statement from which each instruction came.
        first_instruction_indices: The index of each statement's first instruction, whose execution
            count is reported as that of the statement.
        constants: The bit pattern of each constant operand.
        register_count: The number of registers per thread, including the special registers.
    """

    def __init__(self, module):
        self.instructions, self.statement_indices, self.first_instruction_indices = [], [], []
        self.register_count = ENUMS["FIRST_FREE"]
        # An encoding n >= 0 is register n, and n < 0 is the constant at index ~n.
        self.encodings = {name: ENUMS[special] for name, special in SPECIAL_REGISTERS.items()}
        # Each launch overwrites the first constants with its parameters and dimensions.
        launch_values = [*module.parameter_sizes, *DIMENSION_REGISTERS]
        self.encodings |= {name: ~index for index, name in enumerate(launch_values)}
        self.constants = [0] * len(launch_values)
        self.branch_labels, first_instruction_indices = {}, []
        for self.statement_index, statement in enumerate(module.statements):
            first_instruction_indices.append(len(self.instructions))
            try:
                self.lower_statement(statement)
            except (NotImplementedError, LookupError) as error:
                raise NotImplementedError(
                    f"The emulator does not support the PTX statement `{statement}`."
                ) from error
        first_instruction_indices.append(len(self.instructions))
        # The encoding of the predicate that guards each emitted instruction, or 0 for no guard.
        self.guard = 0
        self.emit_instruction("RET", "pred")
        for branch_index, label in self.branch_labels.items():
            # A branch stores its target in the mode field.
            target_index = first_instruction_indices[module.labels[label]]
            self.instructions[branch_index][MODE_FIELD_INDEX] = target_index
        self.code = np.array(self.instructions, np.int32)

    def encode_operand(self, name):
        """Return the encoding of an operand, allocating a register or constant at its first use."""
        if name not in self.encodings:
            if name[0] == "!":
                self.emit_instruction("NOT", "pred", "#not", name[1:])
                return self.encode_operand("#not")
            if (value := parse_literal(name)) is not None:
                self.encodings[name] = ~len(self.constants)
                self.constants.append(value)
            # These are the special registers that the emulator does not implement.
            elif "." in name or name.startswith(("%lanemask", "%clock", "%smid", "%globaltimer")):
                raise NotImplementedError
            else:
                self.encodings[name] = self.register_count
                self.register_count += 1
        return self.encodings[name]

    def emit_instruction(
        self, operation, result_type, *operands, source_type=None, mode=0, flags=0, space=0, count=0
    ):
        """Append one instruction. `result_type` and `source_type` are PTX types.

        `operands` are names or literals, with the destinations first. `mode`, `flags` and `space`
        are as in `opcodes.Opcode`.

        `count` is the vector length of a load, store or atomic, or the bytes of an asynchronous
        copy. An instruction without a result, such as a branch, has the placeholder type "pred".
        """
        encodings = [self.encode_operand(name) for name in operands]
        types = encode_type(result_type), encode_type(source_type or result_type)
        fields = [ENUMS[operation], *types, mode, flags, space, count, self.guard]
        self.instructions.append(fields + encodings + [0] * (MAX_OPERANDS - len(encodings)))
        self.statement_indices.append(self.statement_index)

    def emit_with_opcode(self, opcode, operation, *operands, count=0):
        """Emit `operation` with the types, mode, flags and address space of `opcode`."""
        settings = {"mode": opcode.mode, "flags": opcode.flags, "space": opcode.space}
        result_type, source_type = opcode.types[0], opcode.types[-1]
        self.emit_instruction(
            operation, result_type, *operands, source_type=source_type, count=count, **settings
        )

    def lower_statement(self, statement):
        self.guard = 0
        if statement.guard:
            self.guard = self.encode_operand(statement.guard)
        first_index, opcode = len(self.instructions), parse_opcode(statement.opcode)
        if opcode.name != "cvt" and opcode.types and opcode.types[0].endswith("x2"):
            self.lower_packed_pair(opcode, *statement.operands)
        else:
            self.get_handler(opcode)(opcode, *statement.operands)
        if len(self.instructions) > first_index:
            self.first_instruction_indices.append(first_index)  # Count each PTX statement once.

    def get_handler(self, opcode):
        return getattr(self, f"on_{opcode.name}", self.lower_arithmetic)

    def lower_arithmetic(self, opcode, *operands):
        check_modifiers(opcode)
        self.emit_with_opcode(opcode, opcode.name.upper(), *operands)

    def emit_pack(self, result, parts, bit_width):
        """Concatenate the `bit_width`-bit `parts` into `result`, least significant first."""
        self.emit_instruction("MOV", "u64", "#packed", parts[0])
        for index, part in enumerate(parts[1:], 1):
            self.emit_instruction(
                "BFI", "u64", "#packed", part, "#packed", str(index * bit_width), str(bit_width)
            )
        self.emit_instruction("MOV", "u64", result, "#packed")

    def lower_packed_pair(self, opcode, result, *sources):
        """Lower a packed instruction such as `add.f16x2`, which has two values per register."""
        if opcode.name in ("atom", "red"):
            raise NotImplementedError
        scalar_opcode = opcode._replace(types=(opcode.types[0].removesuffix("x2"),))
        bit_width, upper_halves = (
            get_bit_width(scalar_opcode.types[0]),
            [f"#upper{index}" for index in range(len(sources))],
        )
        results = split_destinations(result) if opcode.name == "setp" else ("#low", "#high")
        for upper, source in zip(upper_halves, sources, strict=True):
            self.emit_instruction("SHR", "u64", upper, source, str(bit_width))
        self.get_handler(scalar_opcode)(scalar_opcode, results[0], *sources)
        self.get_handler(scalar_opcode)(scalar_opcode, results[1], *upper_halves)
        if opcode.name != "setp":
            self.emit_pack(result, results, bit_width)

    def on_mov(self, opcode, result, source):
        results, sources = split_vector(result), split_vector(source)
        if len(sources) > 1:
            self.emit_pack(result, sources, get_bit_width(opcode.types[0]) // len(sources))
        elif len(results) > 1:
            bit_width = get_bit_width(opcode.types[0]) // len(results)
            for index, part in enumerate(results):
                self.emit_instruction("SHR", "u64", part, sources[0], str(index * bit_width))
        else:
            self.emit_instruction("MOV", "u64", *results, *sources)

    def on_selp(self, opcode, *operands):
        self.emit_instruction("SELP", "u64", *operands)

    def on_setp(self, opcode, result, left, right, extra_predicate=None):
        """Compare `left` with `right`, and combine the outcome with `extra_predicate`."""
        check_modifiers(opcode, "and", "or", "xor")
        if extra_predicate is None and "|" not in result:
            self.emit_with_opcode(opcode, "SETP", result, left, right)
            return
        (boolean_operation,) = opcode.modifiers or ["and"]
        self.emit_with_opcode(opcode, "SETP", "#predicate", left, right)
        self.emit_instruction("MOV", "pred", "#extra", extra_predicate or "1")
        for destination, predicate in zip(
            split_destinations(result), ("#predicate", "!#predicate"), strict=True
        ):
            self.emit_instruction(
                boolean_operation.upper(), "pred", destination, predicate, "#extra"
            )

    def on_cvt(self, opcode, result, *sources):
        check_modifiers(opcode)
        if not opcode.types[0].endswith("x2"):
            self.emit_with_opcode(opcode, "CVT", result, *sources)
            return
        scalar_opcode = opcode._replace(types=(opcode.types[0].removesuffix("x2"), opcode.types[1]))
        self.emit_with_opcode(scalar_opcode, "CVT", "#high", sources[0])
        self.emit_with_opcode(scalar_opcode, "CVT", "#low", sources[1])
        self.emit_pack(result, ("#low", "#high"), 16)

    def on_mul(self, opcode, *operands):
        check_modifiers(opcode, "lo", "wide", "hi")  # All products are computed in 64 bits.
        self.emit_with_opcode(opcode, "MUL_HIGH" if "hi" in opcode.modifiers else "MUL", *operands)

    def on_mad(self, opcode, result, left, right, addend):
        check_modifiers(opcode, "lo", "wide", "hi")
        if "hi" in opcode.modifiers:
            self.emit_with_opcode(opcode, "MUL_HIGH", "#high", left, right)
            self.emit_with_opcode(opcode, "ADD", result, "#high", addend)
        else:
            self.emit_with_opcode(
                opcode, "MAD" if opcode.modifiers else "FMA", result, left, right, addend
            )

    def on_shf(self, opcode, result, low, high, shift):
        """Lower a funnel shift, which shifts the 64-bit concatenation of `high` and `low`."""
        if "wrap" in opcode.modifiers:
            self.emit_instruction("AND", "u32", "#shift", shift, "31")
        else:
            self.emit_instruction("MIN", "u32", "#shift", shift, "32")
        operation = "SHF_LEFT" if "l" in opcode.modifiers else "SHF_RIGHT"
        self.emit_with_opcode(opcode, operation, result, low, high, "#shift")

    def on_cvta(self, opcode, result, source):
        """Convert an address in `opcode.space` to a generic address, or the reverse with `.to`."""
        check_modifiers(opcode, "to")
        window = str(GENERIC_ADDRESS_WINDOWS.get(opcode.space, 0))
        self.emit_instruction("SUB" if opcode.modifiers else "ADD", "u64", result, source, window)

    def on_ld(self, opcode, result, address_operand, cache_policy=None):
        check_modifiers(opcode, "param")
        results, (base, offset) = split_vector(result), split_address(address_operand)
        if "param" not in opcode.modifiers:
            self.emit_with_opcode(opcode, "LD", *results, base, offset, count=len(results))
        elif len(results) == 1 and offset == "0" and self.encodings[base] < 0:
            # A kernel parameter is a constant, so loading it copies its bits.
            self.emit_instruction("MOV", opcode.types[0].replace("f", "b"), *results, base)
        else:
            raise NotImplementedError

    def on_st(self, opcode, address_operand, source, cache_policy=None):
        check_modifiers(opcode)
        sources = split_vector(source)
        self.emit_with_opcode(
            opcode, "ST", *sources, *split_address(address_operand), count=len(sources)
        )

    def on_atom(self, opcode, result, address_operand, value, *swap_operand):
        check_modifiers(opcode)
        results, values = split_vector(result), split_vector(value)
        self.emit_with_opcode(
            opcode,
            "ATOM",
            *results,
            *split_address(address_operand),
            *values,
            *swap_operand,  # Only `atom.cas` has it.
            count=len(values),
        )

    def on_red(self, opcode, address_operand, value):
        """Lower a reduction, which is an atomic operation whose result is discarded."""
        self.on_atom(opcode, ",".join("_" for _ in split_vector(value)), address_operand, value)

    def on_cp(self, opcode, *operands):
        """Perform an asynchronous copy immediately, so that its wait instructions are no-ops."""
        check_modifiers(opcode, "async", "commit_group", "wait_group", "wait_all")
        if opcode.modifiers == {"async"}:
            destination, source, copy_bytes, *source_sizes = operands
            addresses = *split_address(destination), *split_address(source)
            self.emit_instruction(
                "CP",
                "u8",
                *addresses,
                source_sizes[0] if source_sizes else copy_bytes,
                count=int(copy_bytes, 0),
            )

    def on_fence(self, opcode, *operands):
        """Emit nothing: threads run sequentially, so every write is immediately visible."""

    on_membar = on_prefetch = on_createpolicy = on_nanosleep = on_fence

    def on_shfl(self, opcode, result, *sources):
        check_modifiers(opcode)
        self.emit_with_opcode(opcode, opcode.name.upper(), *split_destinations(result), *sources)

    on_vote = on_match = on_redux = on_shfl

    def on_ldmatrix(self, opcode, registers, address_operand):
        check_modifiers(opcode)
        registers = split_vector(registers)
        self.emit_with_opcode(
            opcode,
            opcode.name.upper(),
            *registers,
            *split_address(address_operand),
            count=len(registers),
        )

    def on_stmatrix(self, opcode, address_operand, registers):
        self.on_ldmatrix(opcode, registers, address_operand)

    def on_mma(self, opcode, *matrices):
        result_type, left_type, right_type, _ = opcode.types
        # Only the shape in which a row of the left matrix has 256 bits is supported.
        check_modifiers(opcode, f"m16n8k{256 // get_bit_width(left_type)}")
        if left_type != right_type or get_bit_width(result_type) != 32:
            raise NotImplementedError
        self.emit_instruction(
            "MMA",
            result_type,
            *(name for matrix in matrices for name in split_vector(matrix)),
            source_type=left_type,
        )

    def on_bar(self, opcode, *operands):
        check_modifiers(opcode, "warp")
        if len(operands) > 1:  # A barrier for a subset of the block is unsupported.
            raise NotImplementedError
        self.emit_instruction("WARP_BARRIER" if opcode.modifiers else "BARRIER", "pred")

    on_barrier = on_bar

    def on_bra(self, opcode, label):
        self.branch_labels[len(self.instructions)] = label
        self.emit_instruction("BRA", "pred")

    def on_ret(self, opcode):
        self.emit_instruction("RET", "pred")

    on_exit = on_ret

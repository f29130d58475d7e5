"""Decode a PTX opcode, such as `ld.global.v4.b32`, into the fields of an instruction.

`ENUMS` maps the name of each enum member in machine/machine.h to its value.
"""

import re
from functools import cache
from typing import NamedTuple

from tests.emulator.machine import ENUMS

TYPE_PATTERN = re.compile(r"pred|(?:[bus](?:8|16|32|64)|b?f16|f32|f64)(?:x2)?")
LESS, EQUAL, GREATER = ENUMS["LESS"], ENUMS["EQUAL"], ENUMS["GREATER"]
UNORDERED = ENUMS["UNORDERED"]
# Maps each comparison of `setp` to the bitmask of the outcomes for which it is true.
ORDERED_COMPARISONS = {
    "eq": EQUAL,
    "ne": LESS | GREATER,
    "lt": LESS,
    "le": LESS | EQUAL,
    "gt": GREATER,
    "ge": GREATER | EQUAL,
}
COMPARISONS = {
    **ORDERED_COMPARISONS,
    # The suffix "u" makes a comparison true if an operand is NaN.
    **{f"{name}u": outcomes | UNORDERED for name, outcomes in ORDERED_COMPARISONS.items()},
    # The comparisons of unsigned integers: lower, lower or same, higher, and higher or same.
    **{"lo": LESS, "ls": LESS | EQUAL, "hi": GREATER, "hs": GREATER | EQUAL},
    **{"num": LESS | EQUAL | GREATER, "nan": UNORDERED},
}
# These two map PTX modifiers to members of the enums `Rounding` and `Flag` in machine.h.
ROUNDING_MODES = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
FLAGS = {"ftz": "FTZ", "sat": "SAT", "relu": "RELU", "NaN": "KEEP_NAN", "trans": "TRANS"}
ADDRESS_SPACES = ("global", "shared", "local")
# The sub-operations of instructions such as `atom`, `shfl` and `vote`.
MODE_PATTERN = re.compile(
    r"add|min|max|and|or|xor|exch|cas|inc|dec|idx|bfly|up|down|ballot|any|all|uni"
)
# Threads run sequentially and there are no caches, so memory orderings and hints are no-ops. The
# pattern also matches modifiers that the operands imply, such as vector widths and matrix shapes,
# and those that only permit a less accurate result.
IGNORED_MODIFIER_PATTERN = re.compile(
    r"relaxed|acquire|release|acq_rel|sc|weak|volatile|cta|gpu|sys|gl|sync|aligned|noftz|approx"
    r"|full|nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+|v[248]|x[124]|m8n8|row|col|satfinite"
)
# The pattern of the opcodes that each key of `Log.instruction_counts` counts.
INSTRUCTION_CLASSES = {
    # Arithmetic on float64 values. Selections, moves and memory accesses are excluded.
    "float64": r"(?!selp|atom|red\.|ld|st|mov).*\.f64",
    "shuffles": r"shfl|redux",
    "votes": r"vote|match",
    "barriers": r"bar",
    "global atomics": r"(atom|red)\.(?!.*shared)",
    "shared atomics": r"(atom|red)\..*shared",
    "global loads": r"(ld|cp)\..*global",
    "matrix products": r"mma",
}


class Opcode(NamedTuple):
    name: str
    types: tuple[str, ...]
    """The destination type first, and the source type last."""
    mode: int
    """The `ENUMS` value of the rounding mode or sub-operation, or a value of `COMPARISONS`."""
    flags: int
    """The bitwise OR of the `ENUMS` values of the opcode's `FLAGS`, and of `TO_INTEGER`."""
    space: int
    """The `ENUMS` value of the address space."""
    modifiers: frozenset[str]
    """The remaining modifiers, whose meaning depends on the instruction."""


@cache
def parse_opcode(text):
    # `shared::cta` is a synonym of `shared`.
    name, *parts = text.replace("::cta", "").split(".")
    types, modifiers, mode, flags, space = [], set(), 0, 0, ENUMS["GENERIC"]
    if name == "setp":
        mode = COMPARISONS[parts.pop(0)]
    for part in parts:
        if TYPE_PATTERN.fullmatch(part):
            types.append(part)
        elif part.removesuffix("i") in ROUNDING_MODES:
            # The suffix "i", as in `rzi`, rounds to an integer.
            mode = ENUMS[ROUNDING_MODES[part[:2]]]
            flags |= ENUMS["TO_INTEGER"] * part.endswith("i")
        elif part in FLAGS:
            flags |= ENUMS[FLAGS[part]]
        elif part in ADDRESS_SPACES:
            space = ENUMS[part.upper()]
        elif name != "setp" and MODE_PATTERN.fullmatch(part):
            mode = ENUMS[part.upper()]
        elif not IGNORED_MODIFIER_PATTERN.fullmatch(part):
            modifiers.add(part)
    return Opcode(name, tuple(types), mode, flags, space, frozenset(modifiers))


@cache
def encode_type(type_name):
    """Return the `Type` enum value of a PTX type. Untyped bits, such as `b32`, are unsigned."""
    return ENUMS[re.sub(r"^b(?=\d)", "u", type_name).upper()]


def get_bit_width(type_name):
    return int(re.search(r"\d+", type_name)[0])


@cache
def classify_opcode(text):
    """Return "all", and each of `INSTRUCTION_CLASSES` that the opcode `text` matches."""
    return (
        "all",
        *(name for name, pattern in INSTRUCTION_CLASSES.items() if re.match(pattern, text)),
    )

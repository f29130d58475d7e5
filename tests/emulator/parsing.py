"""Split the text of a PTX module into its parameters, instructions and labels."""

import re
from typing import NamedTuple

# Captures the optional guard, the opcode and the operands of `@%p add.s32 %r1, %r2, 1`.
STATEMENT_PATTERN = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
# A vector operand in braces, or the text up to the next comma.
OPERAND_PATTERN = re.compile(r"\{[^}]*\}|[^,]+")
# A name followed by one colon. Two colons belong to a modifier, such as `shared::cta`.
LABEL_PATTERN = re.compile(r"([$\w]+):(?!:)")
# Comments, and the directives that end at a newline instead of a semicolon.
IGNORED_TEXT_PATTERN = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*", re.MULTILINE)


class Statement(NamedTuple):
    guard: str | None
    """The predicate after `@`, such as `%p` or `!%p`, on which execution is conditional."""
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{f'@{self.guard} ' if self.guard else ''}{self.opcode} {', '.join(self.operands)}"


class Module(NamedTuple):
    name: str
    parameter_sizes: dict[str, int]
    """The size of each parameter in bytes, in declaration order."""
    statements: list[Statement]
    labels: dict[str, int]
    """The index of the statement that follows each label."""
    local_bytes: int
    """The size of each thread's local memory in bytes."""


def parse_ptx(ptx):
    """Return the `Module` of the first kernel (`.entry`) in the text `ptx`."""
    entry = ptx[ptx.index(".entry") :]
    signature, body = IGNORED_TEXT_PATTERN.sub(
        "", entry[: entry.index("// -- End function")]
    ).split("{", 1)
    # Capture the bit width and the name of each declaration such as `.param .u64 .ptr name`.
    parameter_sizes = {
        name: int(bit_width) // 8
        for bit_width, name in re.findall(r"\.param \.[a-z](\d+)[^,)]*?(\w+)\s*[,)]", signature)
    }
    statements, labels = [], {}
    for text in body.split(";"):
        text = text.lstrip("{} \t\n")  # Braces before a statement only open a scope.
        while label := LABEL_PATTERN.match(text):
            if label[1] in labels:
                raise NotImplementedError(
                    f"The emulator does not support duplicate labels: {label[1]}"
                )
            labels[label[1]] = len(statements)
            text = text[label.end() :].lstrip("{} \t\n")
        if text and not text.startswith("."):
            guard, opcode, operands = STATEMENT_PATTERN.match(text).groups()
            statements.append(
                Statement(guard, opcode, OPERAND_PATTERN.findall("".join(operands.split())))
            )
    # The compiler declares a thread's local memory as one byte array, `__local_depot<n>[size]`.
    local_declaration = re.search(r"__local_depot\d+\[(\d+)\]", body)
    name = re.match(r"\.entry (\w+)", signature)[1]
    return Module(
        name,
        parameter_sizes,
        statements,
        labels,
        int(local_declaration[1]) if local_declaration else 0,
    )

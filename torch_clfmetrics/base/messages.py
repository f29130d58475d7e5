"""Issue warnings, and format names and numbers for tables and plots."""

import math
import re
import sys
import warnings

# The packages whose stack frames `warn` skips to find the user's code.
_LIBRARY_PACKAGES = {"torch_clfmetrics", "numpy", "torch", "torchmetrics"}
_LIBRARY_PACKAGES |= {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
# Characters that would break a table's line, start a terminal escape sequence or invalidate an SVG:
# control codes, line separators, bidirectional overrides, surrogates and two noncharacters.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def warn(message: str) -> None:
    """Issue a `UserWarning` that is attributed to the innermost frame of the user's code."""
    frame, stack_level = sys._getframe(), 1
    while (
        frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES
    ):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, stacklevel=stack_level)


def sanitize_name(name: str, max_length: int = 200) -> str:
    """Escape the control characters in `name`, and limit its length.

    If the escaped name is longer than `max_length`, an ellipsis replaces its middle.
    """
    # `[1:-1]` removes the quotes that `ascii` adds.
    name = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], name)
    return (
        name
        if len(name) <= max_length
        else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    )


def format_score(value: float | None, decimal_count: int = 3) -> str:
    """Format `value` with `decimal_count` decimals, or as "n/a" if it is None or NaN.

    A nonzero magnitude below the last decimal, or of 1e6 or more, uses scientific notation.
    """
    if value is None or math.isnan(value):
        return "n/a"
    if 0 < abs(value) < 10**-decimal_count or abs(value) >= 1e6:
        return f"{value:.1e}"
    return f"{value + 0.0:,.{decimal_count}f}"  # Adding 0.0 turns -0.0 into 0.0.


def format_count(value: float) -> str:
    """Format a row count, which is fractional if the rows have weights."""
    return f"{value:,.0f}" if value % 1 == 0 else format_score(value, decimal_count=2)

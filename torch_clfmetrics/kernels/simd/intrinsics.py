"""Expose functions of `Value`s and `Array`s to ordinary numba code."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from torch_clfmetrics.kernels.simd.memory import Array
from torch_clfmetrics.kernels.simd.values import INT64, Value, codegen_state


def create_intrinsic(function: Callable[..., Value], return_type: Any) -> Any:
    """Wrap `function` as a numba intrinsic, which emits its code at every call site.

    Args:
        function: A code generator. Scalars reach it as `Value`s, and contiguous arrays as `Array`s.
        return_type: The numba type of its result.

    Returns:
        An intrinsic that can be called from compiled code.
    """

    def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
        # numba passes the variadic arguments to `emit_code` as one tuple.
        return return_type(numba.types.StarArgTuple.from_types(argument_types)), emit_code

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codegen_state.context, codegen_state.builder = context, builder
        ir_arguments = cgutils.unpack_tuple(builder, arguments[0])
        return function(*map(_wrap_argument, signature.args[0], ir_arguments)).ir_value

    return intrinsic(infer_signature)


def _wrap_argument(numba_type: Any, ir_value: Any) -> Array | Value:
    """Wrap an intrinsic's argument as an `Array` if it is a numba array, or else as a `Value`."""
    if not isinstance(numba_type, numba.types.Array):
        return Value(ir_value)
    array = codegen_state.context.make_array(numba_type)(
        codegen_state.context, codegen_state.builder, ir_value
    )
    address = codegen_state.builder.ptrtoint(array.data, INT64)
    return Array(str(numba_type.dtype), Value(address), Value(array.nitems))

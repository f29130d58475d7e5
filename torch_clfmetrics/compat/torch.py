"""The private names of torch that this package uses."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from torch._compile import _disable_dynamo
from torch.nn import Module


def _call_function[Result](function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    return function(*args, **kwargs)


# `call_outside_compiler(function, ...)` calls `function` with `torch.compile` disabled. Unlike
# `torch.compiler.disable`, `_disable_dynamo` defers the import of the compiler to the first call.
call_outside_compiler = _disable_dynamo(_call_function)


def construct_outside_compiler[Init: Callable[..., None]](init: Init) -> Init:
    """Exclude `init` from `torch.compile`, which fails on a module that is not fully constructed.

    The wrapper tests whether the compiler is imported, instead of calling `is_compiling`. That
    function returns False in a frame that the compiler has skipped, although the compiler still
    traces the functions that this frame calls.
    """

    @wraps(init)
    def call_init(*args: Any, **kwargs: Any) -> None:
        if "torch._dynamo" in sys.modules:
            call_outside_compiler(init, *args, **kwargs)
        else:
            init(*args, **kwargs)

    return cast("Init", call_init)


def get_submodules(module: Module) -> dict[str, Any]:
    """Return the module's own dict of submodules. `named_children` would omit duplicates."""
    return module._modules


def omit_submodule(attributes: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a copy of a module's `attributes` that lacks the submodule `name`."""
    submodules = {key: module for key, module in attributes["_modules"].items() if key != name}
    return attributes | {"_modules": submodules}

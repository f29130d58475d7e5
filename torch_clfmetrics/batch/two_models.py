"""Bind the optional arguments of a paired test, and reject a call with three models' outputs.

A paired test is a statistical test that compares two models on the same rows. Its `update` takes
`(preds_a, preds_b, target)`, followed by optional arguments such as `sample_weight`.
"""

from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.batch.tensors import convert_argument


def bind_positional_options(
    preds: tuple[Any, Any], target: Any, positional_options: tuple[Any, ...], **options: Any
) -> list[Any]:
    """Merge the optional arguments that were passed by position with those passed by keyword.

    Args:
        preds: The two models' outputs.
        target: The third positional argument.
        positional_options: The positional arguments after `target`, starting with `sample_weight`.
        **options: Every optional parameter in the signature's order, with its keyword argument or
            None.

    Returns:
        One value for each of `options`, in the same order.

    Raises:
        TypeError: If `positional_options` is too long or repeats a keyword argument, or if the call
            could also mean `(preds_a, preds_b, preds_c, target)`.
    """
    keyword_values, positional_count = list(options.values()), len(positional_options)
    repeats_keyword = any(value is not None for value in keyword_values[:positional_count])
    if positional_count > len(keyword_values) or repeats_keyword:
        raise TypeError(
            f"After `target` come only `{'`, `'.join(options)}`, each once, but got "
            f"{positional_count} more positional arguments."
        )
    sample_weight = positional_options[0]
    if sample_weight is not None and _could_be_three_models(preds, target, sample_weight):
        raise TypeError(
            "A test takes the outputs of two models, but these four arguments could be three "
            "models' outputs and the target. Test each pair separately or, if the fourth argument "
            "holds weights, pass it as `sample_weight=`."
        )
    return [*positional_options, *keyword_values[positional_count:]]


def _could_be_three_models(preds: tuple[Any, Any], target: Any, sample_weight: Any) -> bool:
    """Return whether `target` could be a third model's outputs, and `sample_weight` the target.

    That is the case if `sample_weight` holds integers, as labels do, or if `target` matches one of
    `preds` both in its shape and in whether it is floating-point.
    """
    weights = _convert_to_tensor("sample_weight", sample_weight)
    if not weights.is_floating_point() and weights.dtype != torch.bool:
        return True
    descriptions = [_describe_argument("preds", outputs) for outputs in preds]
    return _describe_argument("target", target) in descriptions


def _describe_argument(name: str, value: Any) -> tuple[tuple[int, ...], bool]:
    """Return the shape of an argument, and whether it holds floating-point numbers."""
    if isinstance(value, LazyLogits):
        return tuple(value.shape), True
    tensor = _convert_to_tensor(name, value)
    return tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex()


def _convert_to_tensor(name: str, value: Any) -> Tensor:
    return (
        value if isinstance(value, Tensor) else convert_argument(name, value, torch.device("cpu"))
    )

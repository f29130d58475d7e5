"""Convert `groups` from names to indices."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor


def contains_group_names(groups: Any) -> bool:
    """Return whether the first element of `groups` is a string."""
    while isinstance(groups, list | tuple) and groups:
        groups = groups[0]
    if hasattr(groups, "dtype") and not isinstance(groups, Tensor):  # An array, or a pandas Series.
        groups = next(np.asarray(groups).flat, None)
    return isinstance(groups, str)


def encode_group_names(groups: Any, name_lists: Collection[Sequence[str]]) -> Any:
    """Replace each name in `groups` by its index in the argument `group_names` of `ByGroup`.

    Args:
        groups: An array or nested list of strings.
        name_lists: The distinct `group_names` of the metrics that are being updated.

    Returns:
        An integer array in the shape of `groups`.
    """
    if not name_lists:
        raise TypeError(
            f"`groups` holds names, {groups!r:.60}, but `group_names` is None. List them as "
            "`group_names`, or pass integer ids."
        )
    if len(name_lists) > 1:
        raise ValueError(
            "`groups` holds names, so every ByGroup needs the same `group_names`, but got "
            f"{sorted(map(list, name_lists))!r:.200}."
        )
    (group_names,) = name_lists
    name_array = np.asarray(groups, dtype=object)
    indices = {name: index for index, name in enumerate(group_names)}
    try:
        return np.array([indices[name] for name in name_array.flat]).reshape(name_array.shape)
    except (KeyError, TypeError) as error:  # An unhashable element raises `TypeError`.
        raise ValueError(
            f"`groups` holds {error!s:.100}, which is not among the `group_names` "
            f"{group_names!r:.200}."
        ) from None

"""The names of an Evaluator's metrics, before their stage is prepended.

A *stage* is "train", "val" or "test". A metric's *name* is its key without a stage prefix: "f1" is
the name in the logged key "val/f1".
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.metrics.scalars import get_members_by_key, get_values_by_key

KeySelection = bool | str | Collection[str]
"""One key, several keys, True for the default ones or False for none."""
# Matches one or more leading stages, each followed by "/" or "_", as in "val/f1" or "val_f1".
_STAGE_PREFIXES = re.compile("^((train|val|test)[/_])+")


def get_members(metrics: Any) -> dict[str, Any]:
    """Return a collection's members, or a single metric, by name."""
    return strip_stage_prefixes(get_members_by_key(metrics))


def compute_values(metrics: Any) -> dict[str, Any]:
    """Return the result of `metrics.compute()`, by name."""
    return strip_stage_prefixes(get_values_by_key(metrics))


def validate_selection(
    parameter: str, selection: KeySelection, known_names: Collection[str]
) -> list[str]:
    """Return the names that `selection` lists, each of which must be in `known_names`.

    A bool lists no names. `parameter` is the name of the argument, for the error message.
    """
    keys = [] if isinstance(selection, bool) else map(str, convert_to_name_list(selection))
    names = strip_stage_prefixes(dict.fromkeys(keys))
    return [validate_choice(parameter, name, list(known_names)) for name in names]


def convert_to_name_list(names: str | Collection[str]) -> list[Any]:
    """Convert a collection of names to a list, or wrap a single name in one."""
    return list(names) if isinstance(names, Collection) and not isinstance(names, str) else [names]


def strip_stage_prefixes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove prefixes such as "val/" from the keys, so that no logged key has two stages."""
    stripped = {_STAGE_PREFIXES.sub("", key): value for key, value in values.items()}
    if len(stripped) < len(values):
        raise ValueError(
            f"Some of the keys {list(values)} differ only in their stage. Give each metric once: "
            "the Evaluator keeps a copy for every stage."
        )
    return stripped

"""Tagging schemes: how a sequence of tags such as "B-PER" and "I-PER" encodes entities.

A tag's prefix is its token's position in the entity: B (beginning), I (inside), E or L (end, last),
and S or U (single, unit) for an entity of one token. The tag "O" is outside any entity.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from torch_clfmetrics.base.arguments import validate_choice

Scheme = Literal["IOB2", "IOBES", "BILOU"]

# For each scheme, the prefixes that may be an entity's first tag, and those that may be its last.
# Without a scheme, any tag may be either, as in the CoNLL evaluation script.
_BOUNDARY_PREFIXES = {
    None: ("BIES", "BIES"),
    "IOB2": ("B", "BI"),
    "IOBES": ("BS", "ES"),
    "BILOU": ("BU", "LU"),
}
# A tag extends the entity of the preceding tag if its own prefix is in `_CONTINUING_PREFIXES`,
# the preceding tag's prefix is in `_OPEN_PREFIXES`, and both have the same entity type.
_OPEN_PREFIXES, _CONTINUING_PREFIXES = "BI", "IEL"
_OUTSIDE_TAG = "O"
# The entity type of a tag that is only a prefix, such as "B". The seqeval library uses this name.
_UNNAMED_ENTITY_TYPE = "_"

ENTITY_TYPE, IS_OPEN, CAN_CONTINUE, CAN_START, CAN_END = range(5)
"""The columns of `TagSet.table`."""


@dataclass(frozen=True)
class TagSet:
    """The tag of each class, and the scheme under which sequences of them are decoded."""

    tags: tuple[str, ...]
    scheme: Scheme | None

    @classmethod
    def from_arguments(
        cls, tags: Sequence[str], scheme: Scheme | None, ignore_index: int | None
    ) -> "TagSet":
        """Validate `tags` and `scheme`. The tag at `ignore_index`, such as "[PAD]", becomes "O"."""
        validate_choice("scheme", scheme, list(_BOUNDARY_PREFIXES))
        # Every scheme allows "I", even if an entity can neither start nor end with it.
        prefixes = sorted({*"".join(_BOUNDARY_PREFIXES[scheme]), "I"})
        tags = [_OUTSIDE_TAG if index == ignore_index else tag for index, tag in enumerate(tags)]
        for tag in tags:
            # A tag is a prefix, optionally followed by a hyphen and the entity type.
            if tag != _OUTSIDE_TAG and not re.fullmatch(f"[{''.join(prefixes)}](-.+)?", tag):
                is_bilou_tag = tag[:2] in ("L-", "U-")
                advice = ' The prefixes L and U need scheme="BILOU".' if is_bilou_tag else ""
                raise ValueError(
                    f'With scheme={scheme!r}, each of `tags` must be "O" or have one of the '
                    f'prefixes {", ".join(prefixes)}, as in "B-PER", but got {tag!r}.{advice}'
                )
        if set(tags) == {_OUTSIDE_TAG}:
            raise ValueError(
                f'`tags` must include an entity\'s tag, but all are "O" or at '
                f"`ignore_index={ignore_index}`."
            )
        return cls(tuple(tags), scheme)

    @cached_property
    def entity_types(self) -> list[str]:
        """The names of the entity types, in alphabetical order."""
        return sorted({_get_entity_type(tag) for tag in self.tags if tag != _OUTSIDE_TAG})

    @cached_property
    def table(self) -> Tensor:
        """An int64 tensor of shape (tags + 1, 5), whose last row is for "O".

        Column `ENTITY_TYPE` indexes the tag's type in `entity_types`. The others hold 1 or 0:
        whether the next tag may extend its entity (`IS_OPEN`), whether it may extend the preceding
        tag's entity (`CAN_CONTINUE`), and whether it may be an entity's first or last tag
        (`CAN_START`, `CAN_END`).
        """
        type_indices = {name: index for index, name in enumerate(self.entity_types)}
        prefix_sets = (_OPEN_PREFIXES, _CONTINUING_PREFIXES, *_BOUNDARY_PREFIXES[self.scheme])
        rows = [
            [
                type_indices.get(_get_entity_type(tag), 0),  # "O" has no type and gets 0.
                *(tag[0] in prefixes for prefixes in prefix_sets),
            ]
            for tag in (*self.tags, _OUTSIDE_TAG)
        ]
        return torch.tensor(rows, dtype=torch.int64, device="cpu")


def _get_entity_type(tag: str) -> str:
    """Return the part of `tag` after its prefix and hyphen, such as "PER" for "B-PER"."""
    return tag[2:] or _UNNAMED_ENTITY_TYPE

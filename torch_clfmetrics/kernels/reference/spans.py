"""The reference implementation of matching predicted entities with true entities.

This module never synchronizes the host with the device.

A *tag*, such as "B-PER", gives a token's entity type and its position in the entity (see
`base/tags.py`). TP, FP and FN are true positives, false positives and false negatives.

A *run* is a maximal sequence of tags in which each continues the previous one. It is an entity if
the tagging scheme allows an entity to start with its first tag and to end with its last tag.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.tags import CAN_CONTINUE, CAN_END, CAN_START, ENTITY_TYPE, IS_OPEN


class _Entities(NamedTuple):
    """(sentences, tokens) tensors that describe the run which includes each token."""

    is_end: Tensor
    """Whether the run is an entity, and this is its last token."""
    start: Tensor
    """The index of the run's first token."""
    entity_type: Tensor


def add_span_counts(
    preds: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None, table: Tensor,
    sums: Tensor,
) -> None:  # fmt: skip
    """Count each entity as a TP, FP or FN in `sums`, in the group of the entity's last token.

    Args:
        preds: (sentences, tokens, width) scores, or predicted tags with a width of 1.
        labels: (sentences, tokens) true tags, with -1 for the tokens to skip in both sequences.
        weights: One float64 weight per sentence, or None.
        groups: (sentences, tokens) group indices, or None. Those of skipped tokens may be invalid.
        table: The `TagSet.table`, with one row per tag and a last row for the outside tag, "O".
        sums: The (groups, 3 * entity types + 1) accumulator, which is updated in place: the TP of
            all types, then their FP, then their FN, and last the number of tokens.
    """
    entity_type_count, outside_tag = sums.shape[1] // 3, len(table) - 1
    predicted_tags = (xp.argmax_rows(preds) if preds.shape[2] > 1 else preds.long())[..., 0]
    # Move the skipped tokens to the end of each sentence, so that they do not interrupt a run.
    token_order = (labels < 0).to(torch.int8).argsort(stable=True)
    is_included = labels.gather(1, token_order) >= 0
    true_entities, predicted_entities = (
        _find_entities(table[tags.gather(1, token_order).where(is_included, outside_tag)])
        for tags in (labels.long(), predicted_tags)
    )
    is_match = true_entities.is_end & predicted_entities.is_end
    is_match &= true_entities.start == predicted_entities.start
    is_match &= true_entities.entity_type == predicted_entities.entity_type
    group_offsets = torch.zeros_like(token_order)
    if groups is not None:
        group_offsets = groups.gather(1, token_order).long().where(is_included, 0) * sums.shape[1]
    for mask, columns in (
        (is_match, true_entities.entity_type),
        (predicted_entities.is_end & ~is_match, predicted_entities.entity_type + entity_type_count),
        (true_entities.is_end & ~is_match, true_entities.entity_type + 2 * entity_type_count),
        (is_included, 3 * entity_type_count),
    ):
        terms = mask.double() if weights is None else mask * weights[:, None]
        sums.view(-1).index_add_(0, (group_offsets + columns).flatten(), terms.flatten())


def _find_entities(tag_properties: Tensor) -> _Entities:
    """Find the entities, given each token's row of `TagSet.table` as (sentences, tokens, 5)."""
    entity_type, flags = tag_properties[..., ENTITY_TYPE], tag_properties.bool()
    # After `pad`, `continues_run[:, i]` is whether token i continues the run of token i - 1.
    continues_run = flags[:, :-1, IS_OPEN] & flags[:, 1:, CAN_CONTINUE]
    continues_run = pad(continues_run & (entity_type[:, :-1] == entity_type[:, 1:]), (1, 1))
    positions = torch.arange(tag_properties.shape[1], device=tag_properties.device)
    start = positions.where(~continues_run[:, :-1], 0).cummax(1).values
    is_end = ~continues_run[:, 1:] & flags[..., CAN_END] & flags[..., CAN_START].gather(1, start)
    return _Entities(is_end, start, entity_type)

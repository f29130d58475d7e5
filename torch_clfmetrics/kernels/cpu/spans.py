"""The CPU implementation of `reference.spans`: one loop over the tokens that are not skipped."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from torch_clfmetrics.base.tags import CAN_CONTINUE, CAN_END, CAN_START, ENTITY_TYPE, IS_OPEN
from torch_clfmetrics.kernels.cpu.calling import call_compiled

# Indices are unsigned, because numba checks every signed index for wraparound.
_ONE = np.uint64(1)


def add_span_counts(
    preds: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None, tag_table: Tensor,
    sums: Tensor,
) -> None:  # fmt: skip
    """Count each entity as a TP, FP or FN in `sums`. See `reference.spans.add_span_counts`."""
    # Cast predicted tags (a width of 1) to int64, and 16-bit scores, which numba does not support,
    # to float32.
    if preds.shape[2] == 1 or preds.itemsize < 4:
        preds = preds.long() if preds.shape[2] == 1 else preds.float()
    label_array = labels.numpy()
    group_array = np.zeros((len(label_array), 1), np.int64)
    if groups is not None:
        groups = groups.long() if groups.is_floating_point() else groups
        # With a stride of 0, all tokens of a sentence are in one group, so copy only one column.
        group_array = np.ascontiguousarray(
            groups.numpy()[:, : None if groups.stride(1) else 1], np.int64
        )
    call_compiled(
        add_sentences,
        np.ascontiguousarray(preds.numpy()),
        label_array,
        np.ones(len(label_array)) if weights is None else weights.numpy(),
        group_array,
        tag_table.numpy(),
        sums.numpy(),
    )


def add_sentences(
    preds: Any, labels: Any, weights: Any, groups: Any, tag_table: Any, sums: Any
) -> None:
    """Add the entities of all sentences to `sums`.

    Args:
        preds: (sentences, tokens, width) scores, or predicted tags with a width of 1.
        labels: (sentences, tokens) true tags, with -1 for the tokens to skip.
        weights: One weight per sentence.
        groups: (sentences, tokens) or (sentences, 1) group indices.
        tag_table: The `TagSet.table`, whose last row is for "O", the tag outside any entity.
        sums: (groups, 3 * entity types + 1): the TP of all types, then their FP, then their FN, and
            last the number of tokens.
    """
    entity_type_count, outside_tag = sums.shape[1] // 3, len(tag_table) - 1
    # The positions and tags of one sentence's included tokens. The tags end with an extra "O".
    positions = np.empty(labels.shape[1] + 1, np.uint64)
    true_tags, predicted_tags = np.empty_like(positions), np.empty_like(positions)
    last_group_column = np.uint64(groups.shape[1] - 1)
    for sentence in range(np.uint64(len(labels))):
        token_count, weight = np.uint64(0), weights[sentence]
        # Branchless: write every position, and advance only past the included ones.
        for position in range(np.uint64(labels.shape[1])):
            positions[token_count] = position
            token_count += np.uint64(labels[sentence, position] >= 0)
        for token in range(token_count):
            true_tags[token] = labels[sentence, positions[token]]
            predicted_tags[token] = _predict_tag(preds, sentence, positions[token])
        true_tags[token_count] = predicted_tags[token_count] = outside_tag
        true_run_start = predicted_run_start = np.uint64(0)
        for token in range(token_count):
            true_type, next_true_run_start = _decode_token(
                tag_table, true_tags, true_run_start, token
            )
            predicted_type, next_predicted_run_start = _decode_token(
                tag_table, predicted_tags, predicted_run_start, token
            )
            # If `groups` has one column, every token reads column 0.
            group = np.uint64(groups[sentence, min(positions[token], last_group_column)])
            sums[group, 3 * entity_type_count] += weight
            if (
                true_type >= 0
                and true_type == predicted_type
                and true_run_start == predicted_run_start
            ):
                sums[group, true_type] += weight
            else:
                if predicted_type >= 0:
                    sums[group, entity_type_count + predicted_type] += weight
                if true_type >= 0:
                    sums[group, 2 * entity_type_count + true_type] += weight
            true_run_start, predicted_run_start = next_true_run_start, next_predicted_run_start


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _predict_tag(preds: Any, sentence: int, position: int) -> int:
    """Return the tag with the highest score or, if `preds` has a width of 1, the tag it holds."""
    best_score, best_tag = preds[sentence, position, 0], 0
    for tag in range(1, preds.shape[2]):
        score = preds[sentence, position, np.uint64(tag)]
        best_tag = tag if score > best_score else best_tag
        best_score = score if score > best_score else best_score
    return best_tag if preds.shape[2] > 1 else int(best_score)


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _decode_token(tag_table: Any, tags: Any, run_start: int, token: int) -> tuple[Any, Any]:
    """Decode one token of a sentence.

    A *run* is a maximal sequence of tags in which each continues the previous one.

    Args:
        tag_table: The `TagSet.table`. `base/tags.py` defines its columns, such as `IS_OPEN`.
        tags: The sentence's tags, followed by "O".
        run_start: The index of the first token of the run that includes `token`.
        token: The index of the token in `tags`.

    Returns:
        The type of the entity that ends at `token`, or -1 if none does, and the `run_start` of the
        next token.
    """
    tag, next_tag = tags[token], tags[token + _ONE]
    has_same_type = tag_table[tag, ENTITY_TYPE] == tag_table[next_tag, ENTITY_TYPE]
    run_continues = tag_table[tag, IS_OPEN] & tag_table[next_tag, CAN_CONTINUE] & has_same_type
    ends_entity = (
        tag_table[tags[run_start], CAN_START] & tag_table[tag, CAN_END] & (1 - run_continues)
    )
    entity_type = tag_table[tag, ENTITY_TYPE] if ends_entity else -1
    return entity_type, run_start if run_continues else token + _ONE


# If numba cannot compile, fail at import, so that the reference replaces this module.
_NO_TAGS = torch.from_numpy(np.zeros((0, 1), np.int8))
add_span_counts(_NO_TAGS[..., None], _NO_TAGS, None, None, _NO_TAGS.long(), _NO_TAGS.double())

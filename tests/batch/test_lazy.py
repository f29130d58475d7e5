"""`LazyLogits` behaves like the logits tensor that its linear layer would output."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import torch_clfmetrics as cm
from tests.support.tokens import TokenBatch

# 5 sequences of 9 tokens, with hidden states of width 6 and 11 classes.
TOKEN_BATCH = TokenBatch(seed=0)
LAZY_LOGITS = cm.LazyLogits(TOKEN_BATCH.hidden, TOKEN_BATCH.weight, TOKEN_BATCH.bias)
INDICES = [
    slice(2),
    [0, 2],
    1,
    TOKEN_BATCH.target >= 0,  # Selects the tokens that are not padding.
    (slice(None), slice(-1)),
    (slice(None), -1),
    (..., slice(10)),
    (..., torch.tensor([3, 1])),
    (0, ...),
    (slice(2), slice(1, None), slice(4)),
]


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_indexing_matches_materialized_logits(index):
    assert LAZY_LOGITS[index].shape == TOKEN_BATCH.logits[index].shape
    torch.testing.assert_close(LAZY_LOGITS[index].materialize(), TOKEN_BATCH.logits[index])


def test_materialize_handles_vocabulary_of_several_tiles():
    """On the CPU, `materialize` computes the logits of one tile of 512 classes at a time."""
    batch = TokenBatch(seed=0, class_count=5000)
    lazy_logits = cm.LazyLogits(batch.hidden, batch.weight, batch.bias)
    torch.testing.assert_close(lazy_logits.materialize(), batch.logits)


def test_autocast_state_is_captured_at_construction():
    hidden, weight = TOKEN_BATCH.hidden.bfloat16(), TOKEN_BATCH.weight.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        lazy_logits, expected = cm.LazyLogits(hidden, weight), F.linear(hidden, weight)
    torch.testing.assert_close(lazy_logits.materialize(), expected)
    built_without_autocast = cm.LazyLogits(hidden.float(), weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert built_without_autocast.materialize().dtype == torch.float32
    assert not lazy_logits.materialize().requires_grad


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(TypeError, match=r"`weight` must be a floating-point tensor.*head\.weight"):
        cm.LazyLogits(TOKEN_BATCH.hidden, torch.nn.Linear(6, 11))
    with pytest.raises(ValueError, match=r"\(classes, width\).*`weight` \(6, 11\)"):
        cm.LazyLogits(TOKEN_BATCH.hidden, TOKEN_BATCH.weight.T)
    with pytest.raises(ValueError, match=r"`bias` \(10,\)"):
        cm.LazyLogits(TOKEN_BATCH.hidden, TOKEN_BATCH.weight, TOKEN_BATCH.bias[1:])
    with pytest.raises(ValueError, match="`softcap` must be a number"):
        cm.LazyLogits(TOKEN_BATCH.hidden, TOKEN_BATCH.weight, softcap=0)
    # An integer index would remove the class axis.
    with pytest.raises(IndexError, match="take a slice"):
        LAZY_LOGITS[..., 0]

"""The summaries of class shards merge into the summary of the whole row.

A *shard* is a contiguous range of the classes. A *summary* is a fixed number of values per row,
such as the true class's score and the highest score among the *other* classes.
"""

import math

import pytest
import torch

from tests.conformance.case import assert_values_close
from torch_clfmetrics.kernels.reference.summaries import (
    LogitSummary,
    RequiredFields,
    merge_summaries,
    summarize_logits,
)


@pytest.mark.parametrize("from_logits", [True, False])
def test_shards_of_any_size_merge_on_cuda(cuda, from_logits):
    generator = torch.Generator().manual_seed(0)
    # With only four distinct scores for seven classes, every row has ties.
    scores = torch.randint(4, (20, 7), generator=generator).double() / 4
    labels = torch.randint(7, (20, 1), generator=generator)
    true_score = scores.gather(1, labels)
    required_fields = RequiredFields(ranks=True, sums=True, from_logits=from_logits)
    shard_summaries = []
    for start, stop in [(0, 3), (3, 4), (4, 4), (4, 7)]:
        summary = summarize_logits(
            *(tensor.to(cuda) for tensor in (scores[:, start:stop], labels - start, true_score)),
            required_fields,
        )
        shard_summaries.append(summary._replace(max_other_class=summary.max_other_class + start))
    merged_summary = merge_summaries(
        LogitSummary._make(map(torch.stack, zip(*shard_summaries, strict=True))), required_fields
    )

    other_scores = scores.scatter(1, labels, -math.inf)
    sorted_scores, sorted_classes = other_scores.sort(descending=True, stable=True)
    # Exclude the highest other score, and the true class, whose -inf is last.
    remainder = sorted_scores[:, 1:-1]
    remainder = (remainder - sorted_scores[:, :1]).exp() if from_logits else remainder
    precedes_true_class = torch.arange(7) < labels
    rank_masks = [
        other_scores > true_score,
        other_scores == true_score,
        (other_scores == true_score) & precedes_true_class,
    ]
    sums = [terms.sum(1, keepdim=True) for terms in (*rank_masks, remainder, remainder**2)]
    # The fields of `LogitSummary` in order, except the last one, `min_probability`.
    assert_values_close(
        merged_summary[:-1],
        [true_score, *sums[:3], sorted_scores[:, :1], sorted_classes[:, :1], *sums[3:]],
    )

"""Synthetic sentences with named entities, and seqeval as the peer: the library to compare with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from benchmarks.libraries import import_peer
from benchmarks.peers import BatchList, Peer, predict_labels
from benchmarks.trials import Batch, MetricAdapter
from benchmarks.workloads import IGNORE_INDEX, Workload

seqeval = import_peer("seqeval.metrics")

ENTITY_TYPES = ("PER", "ORG", "LOC", "MISC")
# BIO tags: O is outside any entity, B begins an entity, and I continues it. Each B tag has an odd
# index, and the I tag of its type follows it.
TAGS = ["O", *(f"{prefix}-{name}" for name in ENTITY_TYPES for prefix in "BI")]
MAX_SENTENCE_LENGTH = 48
MAX_SENTENCES_PER_BATCH = 1000


@dataclass(frozen=True)
class SentenceWorkload(Workload):
    """Padded sentences of about 20 words. As in CoNLL-2003, entities cover a sixth of the words."""

    @classmethod
    def from_workload(cls, workload: Workload) -> "SentenceWorkload":
        """Return a workload with one sentence per sample of `workload`, up to a limit per batch.

        Its `dtype`, `batch_count` and `form` are those of `workload`.
        """
        shape = (min(workload.shape[0], MAX_SENTENCES_PER_BATCH), len(TAGS), MAX_SENTENCE_LENGTH)
        return cls(
            "multiclass",
            shape,
            workload.dtype,
            workload.batch_count,
            form=workload.form,
            layout="class-last",
        )

    def _generate_batch(self, **factory_options: Any) -> Batch:
        """Return (preds, target), where `target` has shape (sentences, `MAX_SENTENCE_LENGTH`).

        The target is `IGNORE_INDEX` for padding, and for every subword token but a word's first.
        `factory_options` are the `generator` and `device` of torch's random functions.
        """
        shape = (self.shape[0], MAX_SENTENCE_LENGTH)
        # 12% of the tokens begin an entity, and half of those entities include the next token.
        begin_tags = 1 + 2 * torch.randint(len(ENTITY_TYPES), shape, **factory_options)
        target = begin_tags * (torch.rand(shape, **factory_options) < 0.12)
        previous_tags = pad(target, (1, -1))
        continues_entity = (previous_tags > 0) & (torch.rand(shape, **factory_options) < 0.5)
        target = (previous_tags + 1).where(continues_entity, target)
        preds = self._generate_preds(target, factory_options)
        lengths = torch.randint(4, MAX_SENTENCE_LENGTH, (shape[0], 1), **factory_options)
        is_padding = torch.arange(MAX_SENTENCE_LENGTH, device=target.device) >= lengths
        is_later_subword = torch.rand(shape, **factory_options) < 0.2
        return preds, target.masked_fill(is_padding | is_later_subword, IGNORE_INDEX)


@dataclass(frozen=True)
class SeqevalPeer(Peer):
    """A peer that takes whole sentences, so its batches are not flattened."""

    def build_adapter(self, workload: Workload, device: torch.device) -> MetricAdapter:
        return self.build(workload, device)


def describe_seqeval_peer(function_name: str) -> Peer:
    """Describe a peer that stores tag ids, and calls seqeval's `function_name` on the tags."""

    def build_metric(workload: Workload, device: torch.device) -> MetricAdapter:
        batches = BatchList()

        def update(preds: torch.Tensor, target: torch.Tensor) -> None:
            batches.append((predict_labels(preds, -1) if preds.ndim == 3 else preds, target))

        def compute() -> float:
            predicted, target = (
                torch.cat(column).tolist() for column in zip(*batches, strict=True)
            )
            true_tags, predicted_tags = (
                _decode_tags(target, target),
                _decode_tags(predicted, target),
            )
            return getattr(seqeval, function_name)(true_tags, predicted_tags, zero_division=0)

        return MetricAdapter(update, compute, [batches])

    return SeqevalPeer("seqeval", build_metric, "labels")


def _decode_tags(tag_ids: list[list[int]], target: list[list[int]]) -> list[list[str]]:
    """Convert each sentence's `tag_ids` to strings, omitting the tokens whose target is ignored."""
    return [
        [TAGS[tag] for tag, label in zip(tags, labels, strict=True) if label != IGNORE_INDEX]
        for tags, labels in zip(tag_ids, target, strict=True)
    ]

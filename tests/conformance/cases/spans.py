"""Cases for the entity-level scores, with seqeval as their oracle."""

import zlib
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st
from seqeval import scheme as schemes
from seqeval.metrics import classification_report

import torch_clfmetrics as cm
from tests.conformance.case import Case

ENTITY_TYPES = ["LOC", "WORK-OF-ART"]
# Maps each `scheme` to its tags' prefixes. None selects seqeval's default, non-strict mode.
TAG_PREFIXES_BY_SCHEME = {None: "BIES", "IOB2": "BI", "IOBES": "BIES", "BILOU": "BILU"}
TOKENS_PER_SENTENCE = 9
IGNORE_INDEX = -100


def get_tags(scheme):
    """Return the tags of `scheme`, with reversed entity types, to test that results are sorted."""
    return [
        *(
            f"{prefix}-{entity_type}"
            for entity_type in ENTITY_TYPES[::-1]
            for prefix in TAG_PREFIXES_BY_SCHEME[scheme]
        ),
        "O",
    ]


def generate_sentence(rng, tag_count):
    """Return one sentence's scores, of shape (tokens, `tag_count`), and its target tag indices.

    The entity type changes at about 20% of the tokens, and the prefixes, such as B and I, are
    random. About 20% of the tags are "O", and about 25% of the targets are ignored. The scores
    favor the true tag, and are rounded to integers, so some are tied.
    """
    # There is one tag per prefix for each of the two entity types, and the last tag is "O".
    prefix_count = tag_count // 2
    type_indices = (rng.integers(2) + (rng.random(TOKENS_PER_SENTENCE) < 0.2).cumsum()) % 2
    target = type_indices * prefix_count + rng.integers(prefix_count, size=TOKENS_PER_SENTENCE)
    target[rng.random(TOKENS_PER_SENTENCE) < 0.2] = tag_count - 1
    scores = rng.normal(size=(TOKENS_PER_SENTENCE, tag_count)) + 3 * np.eye(tag_count)[target]
    return scores.round(), np.where(rng.random(TOKENS_PER_SENTENCE) < 0.25, IGNORE_INDEX, target)


def generate_sentences(data, tag_count):
    """Return one sentence per row of `data`.

    Each sentence is seeded by its row's scores, so splitting or reordering rows does not change it.
    """
    scores = np.empty((len(data), TOKENS_PER_SENTENCE, tag_count), data.preds.dtype)
    target = np.empty((len(data), TOKENS_PER_SENTENCE), int)
    for index, row in enumerate(data.preds):
        rng = np.random.default_rng(zlib.crc32(row.tobytes()))
        scores[index], target[index] = generate_sentence(rng, tag_count)
    return scores, target


def compute_seqeval_report(predicted, target, tags, scheme=None, zero_division=0):
    """Return seqeval's report as a dict, without the tokens whose target is `IGNORE_INDEX`.

    `predicted` and `target` hold indices into `tags`, and have the shape (sentences, tokens).
    """
    true_tags, predicted_tags = (
        [
            [tags[tag_index] for tag_index in tag_indices[sentence_target != IGNORE_INDEX]]
            for tag_indices, sentence_target in zip(sentences, target, strict=True)
        ]
        for sentences in (target, predicted)
    )
    strict_mode_options = {"mode": "strict", "scheme": getattr(schemes, scheme)} if scheme else {}
    return classification_report(
        true_tags,
        predicted_tags,
        output_dict=True,
        zero_division=zero_division,
        **strict_mode_options,
    )


def compute_with_seqeval(report_key, scheme, data, average):
    tags = get_tags(scheme)
    scores, target = generate_sentences(data, len(tags))
    # seqeval has no weights, so a sentence with weight w is repeated w times.
    repeat_counts = 1 if data.weights is None else data.weights.astype(int)
    predicted_and_target = (array.repeat(repeat_counts, 0) for array in (scores.argmax(2), target))
    report = compute_seqeval_report(*predicted_and_target, tags, scheme)
    if average is None:
        return np.array(
            [report.get(entity_type, {report_key: 0})[report_key] for entity_type in ENTITY_TYPES]
        )
    return report[f"{average} avg"][report_key]


class SpanCase(Case):
    """A case whose rows are sentences. Its `variant` names the scheme."""

    @property
    def scheme(self):
        return self.variant[1:] or None  # Strip the leading "-".

    def build(self, data, options):
        settings = {"scheme": self.scheme, "ignore_index": IGNORE_INDEX, "class_dim": -1}
        return self.metric_class(get_tags(self.scheme), **settings | options).to(data.device)

    def get_arguments(self, data):
        sentences = generate_sentences(data, len(get_tags(self.scheme)))
        tensors = (torch.from_numpy(array).to(data.device) for array in sentences)
        return (*tensors, data.get_tensor("weights"))


CASES = [
    SpanCase(
        metric,
        partial(compute_with_seqeval, report_key, scheme),
        lambda data: st.fixed_dictionaries(
            {"average": st.sampled_from(["micro", None, "macro", "weighted"])}
        ),
        tasks=("multiclass",),
        data_strategies={"weight_type": st.sampled_from([None, "integer", "mask"])},
        # "tags" is a placeholder. Without "target" in `update_argument_names`, `iterate_metrics`
        # skips the case, which is required because that function's callers pass rows and not
        # sentences.
        update_argument_names=("preds", "tags"),
        construct=metric,
        variant=f"-{scheme}" if scheme else "",
    )
    for metric, report_key, scheme in [
        (cm.SpanF1Score, "f1-score", None),
        (cm.SpanPrecision, "precision", "IOB2"),
        (cm.SpanRecall, "recall", "BILOU"),
    ]
]

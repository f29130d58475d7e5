"""Entity-level scores against seqeval, and their arguments, groups and intervals."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from seqeval import scheme as seqeval_schemes
from seqeval.metrics.sequence_labeling import get_entities

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from tests.conformance.cases.spans import (
    ENTITY_TYPES,
    TAG_PREFIXES_BY_SCHEME,
    compute_seqeval_report,
    generate_sentences,
    get_tags,
)
from tests.conformance.data import make_data
from torch_clfmetrics import functional
from torch_clfmetrics.base.tags import TagSet
from torch_clfmetrics.kernels.cpu import spans as cpu_spans
from torch_clfmetrics.kernels.reference import spans as reference_spans

pytestmark = pytest.mark.usefixtures("reference")
TAGS = get_tags("IOB2")


def make_sentences(sentence_count=60, seed=0):
    """Return scores of shape (sentences, tokens, tags), and tag ids with -100 at ignored tokens."""
    data = make_data("multiclass", seed, sentence_count)
    return tuple(map(torch.from_numpy, generate_sentences(data, len(TAGS))))


def compute_f1(scores, target):
    report = compute_seqeval_report(scores.argmax(2).numpy(), target.numpy(), TAGS)
    return report["micro avg"]["f1-score"]


def decode_entities(tags, scheme):
    """Return the set of (entity type, start, end) tuples that seqeval finds in `tags`."""
    if scheme is None:
        return set(get_entities(tags))
    return {
        entity.to_tuple()[1:]
        for entity in seqeval_schemes.Tokens(tags, getattr(seqeval_schemes, scheme)).entities
    }


@pytest.mark.parametrize("backend", [reference_spans, cpu_spans], ids=["reference", "numba"])
@pytest.mark.parametrize("scheme", TAG_PREFIXES_BY_SCHEME)
def test_every_sequence_of_three_tags_matches_seqeval(scheme, backend):
    """Each sentence is its own group, so that errors in different sentences cannot cancel.

    The prediction is the target with one tag replaced at random.
    """
    tags, rng = get_tags(scheme), np.random.default_rng(0)
    target = np.array(list(product(range(len(tags)), repeat=3)))
    predicted, sentence_indices = target.copy(), np.arange(len(target))
    predicted[sentence_indices, rng.integers(3, size=len(target))] = rng.integers(
        len(tags), size=len(target)
    )
    # The TP, FP and FN of each sentence, for each of the two entity types.
    expected = np.zeros((len(target), 3, 2))
    for sentence_index in sentence_indices:
        true_entities, predicted_entities = (
            decode_entities([tags[tag_id] for tag_id in tag_ids[sentence_index]], scheme)
            for tag_ids in (target, predicted)
        )
        for outcome_index, entities in enumerate(
            [
                true_entities & predicted_entities,
                predicted_entities - true_entities,
                true_entities - predicted_entities,
            ]
        ):
            for entity_type, *_ in entities:
                expected[sentence_index, outcome_index, ENTITY_TYPES.index(entity_type)] += 1
    # Insert a token at index 1 that must be skipped: its label is -1, and its prediction invalid.
    labels = torch.tensor(np.insert(target, 1, -1, 1), dtype=torch.int8)
    preds = torch.tensor(np.insert(predicted, 1, 99, 1))[..., None]
    groups = torch.tensor(sentence_indices)[:, None].expand_as(labels)
    # Each sentence has the six counts of `expected`, and a token count.
    sums = torch.zeros(len(target), 7, dtype=torch.float64)
    backend.add_span_counts(preds, labels, None, groups, TagSet(tuple(tags), scheme).table, sums)
    assert_values_close(sums[:, :6], expected.reshape(-1, 6))


@pytest.mark.parametrize(
    "transform",
    [
        lambda scores: scores.argmax(2),
        lambda scores: scores.argmax(2).tolist(),
        lambda scores: scores.bfloat16(),
        lambda scores: scores.mT.contiguous(),
        lambda scores: cm.LazyLogits(scores, torch.eye(5, dtype=scores.dtype)),
    ],
    ids=["ids", "list", "bfloat16", "classes first", "lazy"],
)
def test_function_accepts_tag_ids_and_scores(transform):
    scores, target = make_sentences()
    actual = functional.span_f1_score(transform(scores), target, TAGS, ignore_index=-100)
    assert_values_close(actual, compute_f1(scores, target))


def test_attention_mask_skips_tokens_as_ignore_index_does():
    scores, target = make_sentences()
    actual = cm.SpanF1Score(dict(enumerate(TAGS)))(scores, target.clamp(min=0), target >= 0)
    assert_values_close(actual, compute_f1(scores, target))


def test_entity_does_not_span_sentences():
    assert cm.SpanRecall(["O", "B", "I"])([[0, 1], [2, 0]], [[0, 1], [1, 0]]) == 1


def test_predicted_tag_equal_to_ignore_index_counts_as_outside_tag():
    metric = cm.SpanPrecision(["[PAD]", "O", "B-PER"], ignore_index=0)
    assert metric([[2, 0, 2]], [[2, 1, 0]]) == 1


def test_score_is_nan_without_tokens_and_equals_zero_division_without_entities():
    metric = cm.SpanF1Score(["O", "B"], ignore_index=-100, zero_division=1)
    assert math.isnan(metric([[0, 1]], [[-100, -100]]))
    assert metric([[0, 0]], [[0, 0]]) == 1


def test_logged_keys_name_entity_types():
    scores, target = make_sentences()
    metrics = cm.MetricCollection({"f1": cm.SpanF1Score(TAGS, ignore_index=-100, average=None)})
    metrics.update(scores, target)
    assert list(cm.as_numbers(metrics)) == [f"f1/{name}" for name in ENTITY_TYPES]


@pytest.mark.parametrize("num_groups", [2, None])
def test_by_group_matches_seqeval_on_each_group(num_groups):
    (scores, target), groups = make_sentences(), torch.arange(60) % 2
    values = cm.ByGroup(cm.SpanF1Score(TAGS, ignore_index=-100), num_groups)(scores, target, groups)
    expected = [compute_f1(scores[group::2], target[group::2]) for group in (0, 1)]
    assert_values_close(values if num_groups else values.values, np.array(expected))


def test_compare_gives_difference_of_seqeval_scores():
    scores, target = make_sentences()
    result = cm.Compare(cm.SpanF1Score(TAGS, ignore_index=-100))(scores, scores.flip(2), target)
    assert_values_close(
        result.difference, compute_f1(scores, target) - compute_f1(scores.flip(2), target)
    )
    assert result.p_value < 0.001


def test_interval_matches_bootstrap_over_sentences():
    """A sentence's entities are all correct or all missed, so they are not independent.

    An interval that treated them as independent would be half as wide.
    """
    _, target = make_sentences(400)
    # Every third sentence is predicted as all "O", which is the last tag. The others are correct.
    predicted = target.clamp(min=0).where(torch.arange(400)[:, None] % 3 > 0, len(TAGS) - 1)
    metric = cm.SpanRecall(TAGS, ignore_index=-100)
    metric.update(predicted, target)
    entity_counts = np.array(
        [
            len(get_entities([TAGS[tag_id] for tag_id in row if tag_id >= 0]))
            for row in target.tolist()
        ]
    )
    expected = bootstrap(
        (entity_counts * (np.arange(400) % 3 > 0), entity_counts),
        lambda true_positives, supports, axis: true_positives.sum(axis) / supports.sum(axis),
        paired=True,
        n_resamples=2000,
        rng=0,
    ).confidence_interval
    low, high = metric.interval()
    assert low < metric.compute() < high
    assert (high - low).item() == pytest.approx(expected.high - expected.low, rel=0.3)


@pytest.mark.slow
def test_update_does_not_synchronize_with_device(emulated):
    scores, target = make_sentences()
    metric = cm.SpanF1Score(TAGS, ignore_index=-100).to("cuda:0")
    batch = scores.to("cuda:0"), target.to("cuda:0")
    metric.update(*batch)
    emulated.log.clear()
    metric.update(*batch)
    assert not emulated.log.synchronizations
    assert_values_close(metric.compute(), compute_f1(scores, target))


@pytest.mark.parametrize(
    ("tags", "options", "message"),
    [
        (["O", "PER"], {}, "each of `tags` must be .* but got 'PER'"),
        (["O", "U-PER"], {}, 'need scheme="BILOU"'),
        (["O", "S-PER"], {"scheme": "IOB2"}, "prefixes B, I, .* but got 'S-PER'"),
        (["O", "B-PER", "B-PER"], {}, "`tags` must be 2 or more distinct"),
        (["O"], {}, "`tags` must be 2 or more distinct"),
        (["O", "B"], {"ignore_index": 1}, "`tags` must include an entity's tag"),
        ("multiclass", {}, "`tags` must be a list"),
        (TAGS, {"scheme": "BIO"}, "`scheme` must be one of"),
        (TAGS, {"average": "samples"}, "`average` must be one of"),
    ],
)
def test_invalid_argument_raises(tags, options, message):
    with pytest.raises(ValueError, match=message):
        cm.SpanF1Score(tags, **options)


def test_flattened_batch_and_unknown_tag_id_raise():
    with pytest.raises(ValueError, match=r"\(sentences, tokens\), but has shape \(3,\)"):
        cm.SpanF1Score(TAGS).update([0, 1, 4], [0, 1, 4])
    with pytest.raises(ValueError, match="`preds`"):
        functional.span_f1_score([[0, 7]], [[0, 1]], TAGS)

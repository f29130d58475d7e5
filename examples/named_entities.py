"""Evaluate named-entity recognition in Hugging Face's Trainer, with a confidence interval.

pip install ".[huggingface]"
python examples/named_entities.py
"""

import re
import tempfile

from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
)

import torch_clfmetrics as cm
from torch_clfmetrics.huggingface import attach

MODEL = "dslim/bert-base-NER"
IGNORE_INDEX = -100
# These sentences were written for this example and labeled by a model, so they are not a benchmark.
# "[TYPE words]" marks an entity: a person, organization, location or miscellaneous name.
SENTENCES = """\
[PER Werner von Siemens] founded [ORG Siemens] in [LOC Berlin] .
The [MISC Brazilian] striker signed for [ORG Olympique Lyonnais] on Tuesday .
[PER Charles Lindbergh] flew from [LOC New York] to [LOC Paris] .
Shares fell after the [ORG Bank of England] raised rates .
[PER Washington] never governed from [LOC Washington] .
[ORG Liverpool] beat [ORG Porto] in the [MISC Champions League] .
Heavy rain closed the road between [LOC Ouagadougou] and [LOC Bobo-Dioulasso] .
[PER Eliot] edited [MISC English] poetry for [ORG Faber and Faber] .
we read [PER dickens] at the station in [LOC leeds] .
The committee will publish its findings next month .
[PER Garin] won the first [MISC Tour de France] , which ended in [LOC Paris] .
[ORG Amazon] took its name from the [LOC Amazon] .
[ORG Van Oord] and [ORG Boskalis] are [MISC Dutch] dredging companies .
Dr. [PER Christiaan Barnard] taught at the [ORG University of Cape Town] .
[PER Byron] spent a summer near [LOC Lake Geneva] with [PER Mary Shelley] .
The [ORG Red Cross] sent [MISC Swiss] engineers to [LOC Sulawesi] ."""


def parse_sentence(sentence):
    """Return the words of an annotated sentence, and their IOB2 tags.

    An entity's first word is tagged "B-TYPE" and its other words "I-TYPE". All other words are "O".
    """
    words, tags = [], []
    # Each match is either a bracketed entity or one word outside the entities.
    for entity_type, entity_text, outside_word in re.findall(r"\[(\w+) (.+?)\]|(\S+)", sentence):
        for index, word in enumerate((entity_text or outside_word).split()):
            words.append(word)
            tags.append(f"{'I' if index else 'B'}-{entity_type}" if entity_text else "O")
    return words, tags


def encode_sentence(tokenizer, label2id, sentence):
    """Tokenize a sentence. Each word's first subword gets its tag, and the rest `IGNORE_INDEX`."""
    words, tags = parse_sentence(sentence)
    encoding = tokenizer(words, is_split_into_words=True)
    word_ids = encoding.word_ids()  # Each token's word index, or None for a special token.
    labels = [
        IGNORE_INDEX if word_id in (None, previous_word_id) else label2id[tags[word_id]]
        for previous_word_id, word_id in zip([None, *word_ids], word_ids, strict=False)
    ]
    return {**encoding, "labels": labels}


def build_trainer(output_directory):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForTokenClassification.from_pretrained(MODEL)
    label2id = model.config.label2id
    return Trainer(
        model,
        TrainingArguments(output_directory, report_to=[], disable_tqdm=True),
        data_collator=DataCollatorForTokenClassification(tokenizer),
        eval_dataset=[encode_sentence(tokenizer, label2id, line) for line in SENTENCES.split("\n")],
    )


def evaluate_entities(trainer):
    """Return the Trainer's results with the entity scores, and the interval of F1."""
    options = {"tags": trainer.model.config.id2label, "ignore_index": IGNORE_INDEX}
    metrics = {
        "precision": cm.SpanPrecision(**options),
        "recall": cm.SpanRecall(**options),
        "f1": cm.SpanF1Score(**options),
        # With `scheme`, only the tag sequences that are valid in that scheme are entities.
        "strict_f1": cm.SpanF1Score(**options, scheme="IOB2"),
        "type_f1": cm.SpanF1Score(**options, average=None),
    }
    attachment = attach(trainer, metrics)
    results = trainer.evaluate()
    return results, attachment.metrics()["f1"].interval()


def main():
    with tempfile.TemporaryDirectory() as output_directory:
        results, (low, high) = evaluate_entities(build_trainer(output_directory))
    for key, value in results.items():
        if re.search("precision|recall|f1", key):
            print(f"{key}: {value:.4f}")
    print(f"95% interval of eval_f1, by sentence: {low:.4f} to {high:.4f}")


if __name__ == "__main__":
    main()

"""Measure the effect of 8-bit quantization on a language model, with intervals by document.

pip install transformers
python examples/language_model.py
"""

import copy
import importlib
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_clfmetrics as cm

MODEL = "distilbert/distilgpt2"
IGNORE_INDEX = -100
MAX_TOKENS = 24  # Each paragraph is truncated to this many tokens.
# The text comes from the docstrings of these standard library modules. Each module is a document.
MODULES = """abc argparse ast base64 bisect calendar cmd codecs collections configparser copy csv
    decimal difflib filecmp fileinput fnmatch functools getopt gettext gzip heapq json logging
    operator pickle pprint random sched shutil statistics string tempfile timeit tokenize weakref"""


def load_passages():
    """Yield (document index, text) for the first two docstring paragraphs of each of `MODULES`."""
    for document_index, module_name in enumerate(MODULES.split()):
        docstring = inspect.getdoc(importlib.import_module(module_name))
        for paragraph in docstring.split("\n\n")[:2]:
            yield document_index, " ".join(paragraph.split())


def quantize_model(model, bit_count=8):
    """Return a copy of `model` with symmetric, per-tensor quantization of each weight matrix."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.ndim == 2:
            scale = weight.abs().max() / (2 ** (bit_count - 1) - 1)
            weight.copy_((weight / scale).round() * scale)
    return model


def build_lazy_logits(model, batch):
    """Return the logits that predict every token but the first.

    The metrics compute them one chunk at a time, so they are never all in memory.
    """
    hidden_states = model.base_model(**batch).last_hidden_state
    return cm.LazyLogits(hidden_states[:, :-1], model.get_output_embeddings().weight)


@torch.inference_mode()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    original_model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    models = (quantize_model(original_model), original_model)

    task_arguments = {
        "task": "multiclass",
        "num_classes": original_model.config.vocab_size,
        "from_logits": True,
    }
    task_arguments["clustered"] = True  # Tokens of one document are not independent.
    similarity_metrics = cm.MetricCollection(
        {
            "KL divergence": cm.KLDivergence(**task_arguments),
            "agreement": cm.Agreement(**task_arguments),
        }
    )
    perplexity = cm.Perplexity(**task_arguments, ignore_index=IGNORE_INDEX)
    perplexity_change = cm.Compare(perplexity)

    loader = torch.utils.data.DataLoader(list(load_passages()), batch_size=8)
    for document_indices, texts in loader:
        batch = tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        is_not_padding = batch.attention_mask[:, 1:].bool()
        target = batch.input_ids[:, 1:].masked_fill(~is_not_padding, IGNORE_INDEX)
        quantized_logits, original_logits = (build_lazy_logits(model, batch) for model in models)
        perplexity.update(original_logits, target, clusters=document_indices)
        perplexity_change.update(
            quantized_logits, original_logits, target, clusters=document_indices
        )
        similarity_metrics.update(
            quantized_logits,
            original_logits,
            sample_weight=is_not_padding,
            clusters=document_indices,
        )

    comparison, intervals = perplexity_change.compute(), similarity_metrics.interval()
    results = {
        "perplexity of the original": (perplexity.compute(), *perplexity.interval()),
        "change after 8-bit quantization": (comparison.difference, comparison.low, comparison.high),
        **{name: (value, *intervals[name]) for name, value in similarity_metrics.compute().items()},
    }
    for name, (value, low, high) in results.items():
        print(f"{name}: {value:.6g} (95% interval {low:.6g} to {high:.6g})")


if __name__ == "__main__":
    main()

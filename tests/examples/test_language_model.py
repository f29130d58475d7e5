"""Run the language model example, and check it against full logits and SciPy's bootstrap.

The full logits are a materialized tensor of shape (tokens, vocabulary size).
"""

import re
import runpy

import pytest
import torch
from scipy.stats import bootstrap
from torch.nn.functional import cross_entropy, kl_div

from tests.intervals.test_clusters import BUCKET_TABLE
from tests.support.checkout import ROOT

SCRIPT = ROOT / "examples" / "language_model.py"


@torch.inference_mode()
def compute_document_sums(example):
    """Compare the original and the quantized model on each document, from their full logits.

    Returns:
        A tensor of shape (5, document count). Its rows are the token count, and the sums over the
        tokens of the quantized model's loss, the original's loss, their KL divergence and their
        argmax agreement.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer  # Slow to import.

    tokenizer = AutoTokenizer.from_pretrained(example["MODEL"])
    original = AutoModelForCausalLM.from_pretrained(example["MODEL"]).eval()
    models = (example["quantize_model"](original), original)
    sums = torch.zeros(5, len(example["MODULES"].split()), dtype=torch.float64)
    for document_index, text in example["load_passages"]():
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, : example["MAX_TOKENS"]]
        log_probabilities = [
            model(tokens).logits[0, :-1].double().log_softmax(1) for model in models
        ]
        losses = [
            cross_entropy(model_log_probabilities, tokens[0, 1:], reduction="sum")
            for model_log_probabilities in log_probabilities
        ]
        divergence = kl_div(*log_probabilities, reduction="sum", log_target=True)
        agreement = (log_probabilities[0].argmax(1) == log_probabilities[1].argmax(1)).sum()
        sums[:, document_index] += torch.tensor(
            [len(log_probabilities[0]), *losses, divergence, agreement]
        )
    return sums


@pytest.mark.slow
def test_values_match_full_logits_and_intervals_match_bootstrap(capsys):
    example = runpy.run_path(str(SCRIPT), run_name="__main__")
    printed_rows = re.findall(r": (\S+) \(95% interval (\S+) to (\S+)\)", capsys.readouterr().out)
    values, lower_bounds, upper_bounds = torch.tensor(
        [list(map(float, row)) for row in printed_rows]
    ).T
    document_sums = compute_document_sums(example)
    # With `clustered=True`, the metrics hash documents into buckets, and resample the buckets.
    bucket_ids = torch.tensor(BUCKET_TABLE[: document_sums.shape[1]])
    bucket_sums = torch.stack(
        [document_sums[:, bucket_ids == bucket].sum(1) for bucket in bucket_ids.unique()], 1
    )

    def compute_metrics(bucket_indices):
        """Return the perplexity, its increase by quantization, KL divergence and agreement."""
        token_count, *totals = bucket_sums[:, bucket_indices].sum(1)
        quantized_loss, original_loss, divergence, agreement = (
            total / token_count for total in totals
        )
        return torch.stack(
            [original_loss.exp(), quantized_loss.exp() - original_loss.exp(), divergence, agreement]
        ).numpy()

    all_bucket_indices = range(bucket_sums.shape[1])
    # The model's float32 logits depend slightly on the shape of the batch.
    assert values.tolist() == pytest.approx(compute_metrics(all_bucket_indices), rel=1e-3)
    expected_lower, expected_upper = bootstrap(
        [all_bucket_indices], compute_metrics, n_resamples=2000, rng=0
    ).confidence_interval
    # With at most 64 buckets, the example's jackknife only approximates this bootstrap.
    assert (upper_bounds - lower_bounds).tolist() == pytest.approx(
        expected_upper - expected_lower, rel=0.35
    )
    assert ((lower_bounds < values) & (values < upper_bounds)).all()

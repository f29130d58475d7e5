"""Language models: lazy logits, two models' logits, and Hugging Face's Trainer."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_clfmetrics as cm
from benchmarks.libraries import MISSING_PEERS
from benchmarks.measure import Trial, compare_trials, measure_peak_bytes
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import build_read_trials
from benchmarks.workloads import IGNORE_INDEX

PRETRAINED_MODEL_NAME = "distilbert/distilgpt2"
# The target for the peak memory of an update with `LazyLogits` on the CPU.
MAX_LAZY_LOGITS_BYTES = 32 * 2**20
# The maximum memory ratio for four times the evaluation set. It allows for noise.
MAX_MEMORY_GROWTH = 1.25


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    token_count, hidden_size, vocabulary_size = (
        (64, 8, 300) if settings.tiny else (4096, 576, 49_152)
    )
    for ignored_fraction, min_speedup in ((0.0, 1.8), (0.7, 5)):
        description = (
            f"{token_count:,} x {hidden_size} onto {vocabulary_size:,} classes, "
            f"{ignored_fraction:.0%} ignored"
        )
        measure = partial(
            _measure_lazy_logits,
            (token_count, hidden_size, vocabulary_size),
            ignored_fraction,
            settings,
        )
        if "linear_cross_entropy" not in MISSING_PEERS:
            yield f"LazyLogits: {description}", partial(measure, _compute_chunked_loss, min_speedup)
        yield (
            f"LazyLogits against full logits: {description}",
            partial(measure, _compute_loss_from_full_logits, min_speedup=None),
        )
    row_count = token_count // 16
    yield (
        f"two models: {row_count} x {vocabulary_size:,}",
        partial(_measure_two_models, row_count, vocabulary_size, settings),
    )
    for sequence_count in (2,) if settings.tiny else (8, 32):
        yield (
            f"attach: {sequence_count} sequences of 64 tokens",
            partial(_measure_trainer, sequence_count, settings),
        )


def _get_task_arguments(vocabulary_size: int) -> dict[str, Any]:
    return {"task": "multiclass", "num_classes": vocabulary_size, "from_logits": True}


def _compute_chunked_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(hidden, weight, target, options=options)


def _compute_loss_from_full_logits(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Return the mean cross-entropy, materializing the (tokens, vocabulary size) logits at once."""
    return functional.cross_entropy(hidden @ weight.T, target)


def _measure_lazy_logits(
    shape: tuple[int, int, int],
    ignored_fraction: float,
    settings: Settings,
    compute_peer_loss: Callable[..., Tensor],
    min_speedup: float | None,
) -> Result:
    """Measure the loss and accuracy of `LazyLogits` against a torch function for only the loss.

    Args:
        shape: (token count, hidden size, vocabulary size).
        ignored_fraction: The fraction of targets that are `IGNORE_INDEX`.
        settings: The command-line settings.
        compute_peer_loss: Maps (hidden states, output weight, target) to the mean cross-entropy.
        min_speedup: The required speedup over torch's chunked `linear_cross_entropy`. It is None
            for the comparison with fully materialized logits, which has no requirement.
    """
    token_count, hidden_size, vocabulary_size = shape
    generator = torch.Generator().manual_seed(settings.seed)
    hidden, weight = (
        torch.randn(row_count, hidden_size, generator=generator)
        for row_count in (token_count, vocabulary_size)
    )
    target = torch.randint(vocabulary_size, (token_count,), generator=generator)
    target[torch.rand(token_count, generator=generator) < ignored_fraction] = IGNORE_INDEX
    # 20 is about the square root of the hidden size, so the logits have a variance near 1.
    hidden, weight, target = (
        tensor.to(settings.device) for tensor in (hidden, weight / 20, target)
    )
    task = _get_task_arguments(vocabulary_size) | {"ignore_index": IGNORE_INDEX}
    metrics = cm.MetricCollection([cm.CrossEntropy(**task), cm.Accuracy(**task)])
    metrics.to(settings.device)

    def run_package() -> Tensor:
        metrics.update(cm.LazyLogits(hidden, weight), target)
        return metrics.compute()["CrossEntropy"]

    peer_name = "linear_cross_entropy" if min_speedup else "cross_entropy"
    peers = {peer_name: Trial(partial(compute_peer_loss, hidden, weight, target))}
    condition = (
        f"{MAX_LAZY_LOGITS_BYTES // 2**20} MiB" if min_speedup and not settings.is_cuda else ""
    )
    result = compare_trials(
        Trial(run_package, prepare=metrics.reset),
        peers,
        Target(min_speedup, condition=condition),
        settings,
    )
    return replace(result, is_condition_met=result.cost.fits_in(MAX_LAZY_LOGITS_BYTES))


def _measure_two_models(row_count: int, vocabulary_size: int, settings: Settings) -> Result:
    """Measure the KL divergence and agreement of a model's logits and a noisy copy of them."""
    generator = torch.Generator().manual_seed(settings.seed)
    original_logits, noise = torch.randn(2, row_count, vocabulary_size, generator=generator).to(
        settings.device
    )
    batch = (original_logits + noise / 4, original_logits)
    metrics = cm.MetricCollection(
        [
            cm.KLDivergence(**_get_task_arguments(vocabulary_size)),
            cm.Agreement(**_get_task_arguments(vocabulary_size)),
        ]
    )
    metrics.to(settings.device)

    def run_in_torch() -> list[Tensor]:
        log_probabilities = (tensor.log_softmax(1) for tensor in batch)
        agreement = torch.eq(*(tensor.max(1).indices for tensor in batch)).float().mean()
        return [
            functional.kl_div(*log_probabilities, reduction="batchmean", log_target=True),
            agreement,
        ]

    package_trial = Trial(lambda: list(metrics(*batch).values()))
    return compare_trials(
        package_trial,
        {"kl_div": Trial(run_in_torch)},
        Target(speedup=2),
        settings,
        build_read_trials([batch]),
        tolerance=1e-3,
    )


def _measure_trainer(sequence_count: int, settings: Settings) -> Result:
    """Measure `Trainer.evaluate` with `attach`, against the Trainer's own `compute_metrics` hook.

    The hook reads the gathered logits without copying them. The memory of `attach` is also measured
    on four times `sequence_count` sequences, to check that it does not grow with their number.
    """
    import transformers

    from torch_clfmetrics.huggingface import attach

    if settings.tiny:
        model_options = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 300}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**model_options))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED_MODEL_NAME)
    vocabulary_size = model.config.vocab_size
    generator = torch.Generator().manual_seed(settings.seed)
    token_ids = torch.randint(vocabulary_size, (4 * sequence_count, 64), generator=generator)
    samples = [{"input_ids": sequence, "labels": sequence} for sequence in token_ids]

    def compute_metrics(gathered_outputs: Any) -> dict[str, float]:
        pairs = zip(*map(torch.from_numpy, gathered_outputs), strict=True)
        # The logits at each position predict the label at the next position.
        losses = [functional.cross_entropy(logits[:-1], labels[1:]) for logits, labels in pairs]
        return {"perplexity": torch.stack(losses).mean().exp().item()}

    def build_trial(trainer: Any, sample_count: int) -> Trial:
        return Trial(lambda: trainer.evaluate(samples[:sample_count])["eval_perplexity"])

    with tempfile.TemporaryDirectory() as output_directory:
        options = {"report_to": [], "disable_tqdm": True, "use_cpu": not settings.is_cuda}
        arguments = transformers.TrainingArguments(
            output_directory, per_device_eval_batch_size=2, **options
        )
        package_trainer = transformers.Trainer(model, arguments)
        peer_trainer = transformers.Trainer(model, arguments, compute_metrics=compute_metrics)
        for trainer in (package_trainer, peer_trainer):
            trainer.remove_callback(transformers.PrinterCallback)
        attach(
            package_trainer,
            {
                "perplexity": cm.Perplexity(
                    **_get_task_arguments(vocabulary_size), ignore_index=IGNORE_INDEX
                )
            },
        )
        target = Target(condition=f"four times the sequences in {MAX_MEMORY_GROWTH}x the memory")
        peers = {"compute_metrics": build_trial(peer_trainer, sequence_count)}
        result = compare_trials(
            build_trial(package_trainer, sequence_count), peers, target, settings
        )
        large_set_bytes = measure_peak_bytes(build_trial(package_trainer, len(samples)), settings)
    if large_set_bytes is None:
        return result
    is_condition_met = large_set_bytes <= MAX_MEMORY_GROWTH * result.cost.peak_bytes
    return replace(
        result,
        note=f"four times the sequences: {large_set_bytes / 2**20:,.0f} MiB",
        is_condition_met=is_condition_met,
    )

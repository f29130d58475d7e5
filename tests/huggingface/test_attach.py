"""`attach` in a real Trainer, with tiny randomly initialized models and pretrained ones."""

import difflib
import inspect
import json
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from sklearn import metrics as sk
from torch.utils.data import IterableDataset

import torch_clfmetrics as cm
from tests.support.hugging_face import IdentityModel, build_trainer
from tests.support.samples import (
    TASK_SETTINGS,
    compute_expected_values,
    make_batch,
    to_logged_values,
)

pytestmark = pytest.mark.slow
# 41 is prime, so the last batch is incomplete, and is padded on several ranks.
LOGITS_AND_TARGET = make_batch(41)
SAMPLES = [
    {"inputs": logits, "labels": int(label)}
    for logits, label in zip(*LOGITS_AND_TARGET, strict=True)
]
VOCABULARY_SIZE, SEQUENCE_LENGTH = 11, 7
TOKEN_TASK = {"task": "multiclass", "num_classes": VOCABULARY_SIZE, "from_logits": True}


@pytest.fixture(autouse=True)
def _require_libraries():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")


def attach(*arguments, **options):
    """Call `huggingface.attach`, which is imported lazily because transformers is optional."""
    from torch_clfmetrics import huggingface

    return huggingface.attach(*arguments, **options)


def build_metrics():
    recall = cm.Recall(**TASK_SETTINGS, average=None)
    return {"f1": cm.F1Score(**TASK_SETTINGS), "recall": recall, "auroc": cm.AUROC(**TASK_SETTINGS)}


def assert_reported_values_match(reported, sample_count=41, prefix="eval_"):
    """Assert that `reported` has scikit-learn's values for the first `sample_count` samples."""
    expected = to_logged_values(
        compute_expected_values(*(tensor[:sample_count] for tensor in LOGITS_AND_TARGET)), prefix
    )
    del expected[f"{prefix}loss"]  # `build_metrics` has no loss.
    assert {key: reported[key] for key in expected} == pytest.approx(expected, rel=1e-12)
    assert {type(reported[key]) for key in expected} == {float}


def build_small_model(class_name, **config_overrides):
    """Return a randomly initialized model of the transformers class `class_name`."""
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    architecture = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vocabulary = {
        "vocab_size": VOCABULARY_SIZE,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    # With the default of 0.02, the predictions would be nearly uniform, so the loss would barely
    # depend on the labels.
    architecture["initializer_range"] = 0.5
    return model_class(
        model_class.config_class(**architecture | vocabulary | config_overrides)
    ).eval()


def make_sequences(class_count=VOCABULARY_SIZE, sequence_length=SEQUENCE_LENGTH):
    """Generate four random sequences, some of whose labels are ignored (-100).

    Returns:
        The token ids and the labels, each of shape (4, sequence_length), and a data set that has
        one dict of both per sequence.
    """
    generator = torch.Generator().manual_seed(0)
    # Ids below 3 are the special tokens of `build_small_model`.
    token_ids = torch.randint(3, VOCABULARY_SIZE, (4, sequence_length), generator=generator)
    labels = torch.randint(class_count, token_ids.shape, generator=generator)
    labels[1, 2:], labels[2, 0] = -100, -100
    samples = [
        {"input_ids": row_ids, "labels": row_labels}
        for row_ids, row_labels in zip(token_ids, labels, strict=True)
    ]
    return token_ids, labels, samples


BART_CONFIG = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 8,
    "init_std": 0.5,
}
T5_CONFIG = {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
CONFIGS_BY_MODEL = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": {"intermediate_size": 8},
    "BartForCausalLM": BART_CONFIG,  # Unlike GPT-2 and Llama, it does not shift the labels.
    "T5ForConditionalGeneration": T5_CONFIG,
    "BertForMaskedLM": {"intermediate_size": 8},
}


@pytest.mark.parametrize("class_name", CONFIGS_BY_MODEL)
@pytest.mark.parametrize("ignore_index", [-100, None])
def test_label_shift_matches_model_loss(class_name, ignore_index, tmp_path):
    model = build_small_model(class_name, **CONFIGS_BY_MODEL[class_name])
    token_ids, labels, samples = make_sequences()
    with build_trainer(model, tmp_path, eval_dataset=samples) as trainer:
        attach(trainer, cm.CrossEntropy(**TOKEN_TASK, ignore_index=ignore_index))
        reported = trainer.evaluate()["eval_CrossEntropy"]
    assert reported == pytest.approx(model(token_ids, labels=labels).loss.item(), rel=1e-6)


def test_label_smoothing_generation_and_preshifted_labels_match_loss(tmp_path):
    token_ids, labels, samples = make_sequences()
    metrics = {"cross_entropy": cm.CrossEntropy(**TOKEN_TASK)}
    gpt = build_small_model("GPT2LMHeadModel")
    t5 = build_small_model("T5ForConditionalGeneration", **T5_CONFIG)
    unshifted_loss = F.cross_entropy(gpt(token_ids).logits.mT, labels).item()
    with build_trainer(gpt, tmp_path, training_options={"label_smoothing_factor": 0.3}) as trainer:
        attach(trainer, metrics)
        expected = gpt(token_ids, labels=labels).loss.item()
        assert trainer.evaluate(samples)["eval_cross_entropy"] == pytest.approx(expected, rel=1e-6)
        attach(trainer, metrics, shift_labels=False)  # This replaces the earlier `attach`.
        assert trainer.evaluate(samples)["eval_cross_entropy"] == pytest.approx(
            unshifted_loss, rel=1e-6
        )
    with build_trainer(gpt, tmp_path, training_options={"remove_unused_columns": False}) as trainer:
        attach(trainer, metrics)
        reported = trainer.evaluate(
            [sample | {"shift_labels": sample["labels"]} for sample in samples]
        )
        assert reported["eval_cross_entropy"] == pytest.approx(unshifted_loss, rel=1e-6)
    with build_trainer(
        t5, tmp_path, training_options={"predict_with_generate": True}, seq2seq=True
    ) as trainer:
        attach(trainer, metrics)
        output = trainer.predict(samples, max_length=3)
    assert output.predictions.dtype.kind == "i"  # Generated token ids, not logits.
    assert output.metrics["test_cross_entropy"] == pytest.approx(
        t5(token_ids, labels=labels).loss.item(), rel=1e-6
    )


def test_keys_use_label_names_when_sequence_length_equals_class_count(tmp_path):
    """The shape (4, 3, 3) of the logits does not show which axis holds the classes."""
    label_names = dict(enumerate(["O", "B-PER", "I-PER"]))
    model = build_small_model("BertForTokenClassification", id2label=label_names)
    token_ids, labels, samples = make_sequences(class_count=3, sequence_length=3)
    with build_trainer(model, tmp_path, eval_dataset=samples) as trainer:
        attach(trainer, {"recall": cm.Recall(**TASK_SETTINGS, average=None)})
        reported = trainer.evaluate()
    is_labeled = labels != -100
    expected = sk.recall_score(
        labels[is_labeled], model(token_ids).logits.argmax(2)[is_labeled], average=None
    )
    assert [reported[f"eval_recall/{name}"] for name in label_names.values()] == pytest.approx(
        expected
    )


def test_values_are_reported_per_dataset_by_predict_and_with_compute_metrics(tmp_path):
    def count_rows(gathered):
        return {"row_count": len(gathered.predictions)}

    datasets = {"all": SAMPLES, "subset": SAMPLES[:30]}
    with build_trainer(
        IdentityModel(), tmp_path, eval_dataset=datasets, compute_metrics=count_rows
    ) as trainer:
        attached = attach(trainer, build_metrics())
        # The second evaluation must not include the rows of the first.
        for _ in range(2):
            reported = trainer.evaluate()
            assert_reported_values_match(reported, 41, "eval_all_")
            assert_reported_values_match(reported, 30, "eval_subset_")
        assert (reported["eval_all_row_count"], reported["eval_subset_row_count"]) == (41, 30)
        output = trainer.predict(SAMPLES)
        assert_reported_values_match(output.metrics, prefix="test_")
        assert torch.equal(torch.as_tensor(output.predictions), LOGITS_AND_TARGET[0])
        low, high = attached.metrics("eval_subset")["f1"].interval()
        assert low < reported["eval_subset_f1"] < high
        with pytest.raises(ValueError, match=r"prefixes are \['eval_all', 'eval_subset', 'test'\]"):
            attached.metrics()
        # This name collides with the key that `count_rows` returns.
        attach(trainer, {"row_count": cm.Accuracy(**TASK_SETTINGS)})
        with pytest.raises(ValueError, match=r"also gives \['eval_all_row_count'\]"):
            trainer.evaluate()


class DeviceMappedModel(IdentityModel):
    """As under a `device_map`, its logits are on a different device than its labels."""

    def forward(self, inputs, labels, sample_weight, clusters):
        loss, logits = super().forward(inputs, labels).values()
        return loss, logits.to("cuda:0")


@pytest.mark.usefixtures("reference")
def test_gpu_logits_in_tuple_use_weights_and_clusters(cuda, tmp_path):
    weights, clusters = torch.arange(41) % 3, torch.arange(41) // 2
    samples = [
        sample | {"sample_weight": weights[index], "clusters": clusters[index]}
        for index, sample in enumerate(SAMPLES)
    ]
    standalone_metric = cm.F1Score(**TASK_SETTINGS, clustered=True)
    with build_trainer(DeviceMappedModel(), tmp_path) as trainer:
        attached = attach(trainer, standalone_metric)
        reported = trainer.evaluate(samples)["eval_F1Score"]
    assert reported == pytest.approx(compute_expected_values(*LOGITS_AND_TARGET, weights)["f1"])
    standalone_metric.update(*LOGITS_AND_TARGET, weights, clusters)
    assert attached.metrics().device.type == "cuda"
    assert torch.equal(
        attached.metrics()._accumulator.totals.cpu(), standalone_metric._accumulator.totals
    )


@pytest.mark.usefixtures("reference")
def test_returned_metrics_keep_their_rows_after_another_evaluation(tmp_path):
    with build_trainer(IdentityModel(), tmp_path) as trainer:
        attached = attach(trainer, cm.F1Score(**TASK_SETTINGS))
        trainer.evaluate(SAMPLES)
        first_metric = attached.metrics()
        trainer.evaluate(SAMPLES[:9])
    assert first_metric.compute() == pytest.approx(
        compute_expected_values(*LOGITS_AND_TARGET)["f1"]
    )


@pytest.mark.usefixtures("reference")
def test_column_removed_by_trainer_and_two_model_metric_raise(tmp_path):
    samples = [
        sample | {"clusters": index // 4, "groups": 0} for index, sample in enumerate(SAMPLES)
    ]
    with build_trainer(IdentityModel(), tmp_path, eval_dataset={"subset": samples}) as trainer:
        attach(trainer, cm.F1Score(**TASK_SETTINGS, clustered=True))
        for run in (trainer.evaluate, lambda: trainer.predict(samples)):
            with pytest.raises(ValueError, match=r"has \['clusters'\], but the batches do not"):
                run()
        with pytest.raises(TypeError, match="has one model"):
            attach(trainer, cm.Compare(cm.F1Score(**TASK_SETTINGS)))


def test_reserved_name_swapped_arguments_and_missing_labels_raise(tmp_path):
    unlabeled_samples = [{"input_ids": sample["input_ids"]} for sample in make_sequences()[2]]
    with build_trainer(build_small_model("GPT2LMHeadModel"), tmp_path) as trainer:
        with pytest.raises(ValueError, match='reports a "loss" of its own'):
            attach(trainer, {"loss": cm.CrossEntropy(**TOKEN_TASK)})
        with pytest.raises(TypeError, match=r"takes a `transformers\.Trainer`"):
            attach(build_metrics(), trainer)
        attach(trainer, cm.Perplexity(**TOKEN_TASK))
        assert "test_Perplexity" not in trainer.predict(unlabeled_samples).metrics
        with pytest.raises(ValueError, match=r"the batches hold no \['labels'\]"):
            trainer.evaluate(unlabeled_samples)


def ignore_first_label(labels):
    """Set the first label to -100.

    No logit predicts the first label, but for GPT-2 the Trainer would count it in the denominator
    of the loss.
    """
    return F.pad(labels[1:], (1, 0), value=-100)


def test_training_keeps_the_model_with_the_lowest_perplexity(tmp_path):
    samples = [
        sample | {"labels": ignore_first_label(sample["labels"])} for sample in make_sequences()[2]
    ]
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "learning_rate": 1e-2}
    arguments |= {"metric_for_best_model": "perplexity", "load_best_model_at_end": True}
    datasets = {"train_dataset": samples, "eval_dataset": samples}
    with build_trainer(
        build_small_model("GPT2LMHeadModel"), tmp_path, training_options=arguments, **datasets
    ) as trainer:
        attach(trainer, {"perplexity": cm.Perplexity(**TOKEN_TASK)})
        trainer.train()
    # Training takes three epochs of one step each, so this is the last checkpoint.
    trainer_state = json.loads((tmp_path / "checkpoint-3" / "trainer_state.json").read_text())
    evaluation_logs = [entry for entry in trainer_state["log_history"] if "eval_loss" in entry]
    perplexities = [entry["eval_perplexity"] for entry in evaluation_logs]
    assert perplexities == pytest.approx(
        [math.exp(entry["eval_loss"]) for entry in evaluation_logs], rel=1e-5
    )
    assert trainer.state.best_metric == min(perplexities) < max(perplexities)


class UnsizedIterableDataset(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class SizedIterableDataset(UnsizedIterableDataset):
    def __len__(self):
        return len(self.samples)


def evaluate_each_dataset_type(rank, output_directory):
    """Return a (sample count, reported values) pair for each data set type and sample count."""
    results = []
    for dataset_class, dispatches_batches in (
        (list, None),
        (UnsizedIterableDataset, True),
        (SizedIterableDataset, False),
    ):
        arguments = {"accelerator_config": {"dispatch_batches": dispatches_batches}}
        with build_trainer(IdentityModel(), output_directory, rank, arguments) as trainer:
            attach(trainer, build_metrics())
            with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather_spy:
                results += [
                    (sample_count, trainer.evaluate(dataset_class(SAMPLES[:sample_count])))
                    for sample_count in (41, 39, 36, 24)
                ]
            gathered_tensors = [call.args[1] for call in all_gather_spy.call_args_list]
            # A float32 tensor with three columns would be the logits.
            assert not any(
                tensor.dtype == torch.float32 and tensor.shape[1:] == (3,)
                for tensor in gathered_tensors
            )
    return results


@pytest.mark.parametrize("pool_fixture", ["two_ranks", "three_ranks"])
def test_padded_rows_count_once_and_no_logits_are_gathered(pool_fixture, request, tmp_path):
    for rank_results in request.getfixturevalue(pool_fixture).run(
        evaluate_each_dataset_type, tmp_path
    ):
        for sample_count, reported in rank_results:
            assert_reported_values_match(reported, sample_count)


def evaluate_distilgpt2(rank, output_directory):
    """Return the reported perplexity of seven 24-token sequences, and torch's float64 value."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model_name = "distilbert/distilgpt2"
    # A docstring of the standard library serves as English text.
    token_ids = AutoTokenizer.from_pretrained(model_name)(
        inspect.getdoc(difflib.SequenceMatcher)
    ).input_ids
    token_ids = torch.tensor(token_ids[: 7 * 24]).view(7, 24)
    samples = [
        {"input_ids": sequence, "labels": ignore_first_label(sequence)} for sequence in token_ids
    ]
    model = AutoModelForCausalLM.from_pretrained(model_name)
    with build_trainer(model, output_directory, rank, {"per_device_eval_batch_size": 1}) as trainer:
        task = {"num_classes": model.config.vocab_size, "from_logits": True}
        attach(trainer, {"perplexity": cm.Perplexity("multiclass", **task)})
        reported = trainer.evaluate(samples)
    # The Trainer's own loss is float32, whose rounding error exceeds the tolerance.
    with torch.inference_mode():
        logits = model(token_ids).logits[:, :-1].double()
    loss = F.cross_entropy(logits.flatten(0, 1), token_ids[:, 1:].flatten())
    return reported["eval_perplexity"], math.exp(loss)


def test_pretrained_model_perplexity_matches_float64_cross_entropy(two_ranks, tmp_path):
    single_process_result = evaluate_distilgpt2(0, tmp_path)
    for actual, expected in [single_process_result, *two_ranks.run(evaluate_distilgpt2, tmp_path)]:
        assert actual == pytest.approx(expected, rel=1e-5)
        assert actual == pytest.approx(single_process_result[1], rel=1e-5)


def test_keys_use_label_names_of_pretrained_classifier(tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model_name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSequenceClassification.from_pretrained(model_name)
    texts, labels = ["Wonderful.", "A dull, long film.", "I loved it.", "Awful."], [1, 0, 0, 0]
    samples = [
        dict(tokenizer(text), labels=label) for text, label in zip(texts, labels, strict=True)
    ]
    with build_trainer(model, tmp_path, processing_class=tokenizer) as trainer:
        recall = cm.Recall("multiclass", num_classes=2, average=None)
        attach(trainer, {"recall": recall, "f1": cm.F1Score("binary", from_logits=True)})
        output = trainer.predict(samples)
    predicted = output.predictions.argmax(1)
    reported = [output.metrics[f"test_recall/{name}"] for name in ("NEGATIVE", "POSITIVE")]
    assert reported == pytest.approx(sk.recall_score(labels, predicted, average=None))
    assert output.metrics["test_f1"] == pytest.approx(sk.f1_score(labels, predicted))

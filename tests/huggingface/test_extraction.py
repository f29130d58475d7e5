"""`attach` identifies the logits, the label shift and sampler padding, or raises if ambiguous."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.support.hugging_face import IdentityModel, build_trainer
from tests.support.samples import TASK_SETTINGS, make_batch

pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reference")]
LOGITS, TARGET = make_batch(41)
SAMPLES = [{"inputs": row, "labels": int(label)} for row, label in zip(LOGITS, TARGET, strict=True)]
# Nine sequences of 2 to 8 tokens, in which each token is the previous one plus 1, modulo 3.
TOKEN_SEQUENCES = [(start + torch.arange(2 + start % 7)) % 3 for start in range(9)]


def attach(*arguments, **options):
    """Call `huggingface.attach`, which is imported lazily because transformers is optional."""
    from torch_clfmetrics import huggingface

    return huggingface.attach(*arguments, **options)


class NextTokenModel(torch.nn.Module):
    """A causal model that predicts `(token + 1) % 3`.

    Args:
        margin: The logit of the predicted token. The other logits are 0.
        z_loss_weight: The weight of an extra loss term, the squared log-sum-exp of the logits.
        virtual_token_count: The number of unlabeled positions that are prepended to the logits,
            like the virtual tokens of prompt tuning.
    """

    def __init__(self, margin=3.0, z_loss_weight=0.0, virtual_token_count=0):
        super().__init__()
        self.margin = torch.nn.Parameter(torch.tensor(margin))
        self.z_loss_weight, self.virtual_token_count = z_loss_weight, virtual_token_count

    def forward(self, input_ids, labels, **_):
        logits = self.margin * F.one_hot((input_ids + 1) % 3, 3)
        loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        loss = loss + self.z_loss_weight * logits.logsumexp(2).square().mean()
        return {"loss": loss, "logits": F.pad(logits, (0, 0, self.virtual_token_count, 0))}


def evaluate_causal_model(rank, output_directory, model_options, attach_options):
    """Return the reported accuracy, or the error message if the evaluation raises.

    The model predicts each next token, so the accuracy is 1 if the labels are shifted by one.
    """
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.arange(45).view(9, 5) % 3]
    with build_trainer(NextTokenModel(**model_options), output_directory, rank) as trainer:
        attach(trainer, cm.Accuracy(**TASK_SETTINGS), **attach_options)
        try:
            return trainer.evaluate(samples)["eval_Accuracy"]
        except ValueError as error:
            return str(error)


@pytest.mark.parametrize("margin", [3.0, 8.0])
def test_label_shift_is_inferred_from_loss_on_two_ranks(two_ranks, tmp_path, margin):
    assert two_ranks.run(evaluate_causal_model, tmp_path, {"margin": margin}, {}) == [1, 1]


def test_additional_loss_term_requires_shift_labels(two_ranks, tmp_path):
    rank_0_error, rank_1_error = two_ranks.run(
        evaluate_causal_model, tmp_path, {"z_loss_weight": 0.1}, {}
    )
    assert rank_0_error == rank_1_error
    assert "`shift_labels=True`" in rank_0_error
    assert evaluate_causal_model(0, tmp_path, {"z_loss_weight": 0.1}, {"shift_labels": True}) == 1


def test_virtual_tokens_require_extract(tmp_path):
    def extract_arguments(outputs, batch):
        return {"preds": outputs["logits"][:, 3:-1], "target": batch["labels"][:, 1:]}

    assert "extract=" in evaluate_causal_model(0, tmp_path, {"virtual_token_count": 3}, {})
    assert (
        evaluate_causal_model(
            0, tmp_path, {"virtual_token_count": 3}, {"extract": extract_arguments}
        )
        == 1
    )


def evaluate_packed_batches(rank, output_directory):
    """Return the confusion matrix of batches whose sequences are concatenated into one."""
    from transformers import DataCollatorWithFlattening

    options = {"data_collator": DataCollatorWithFlattening()}
    with build_trainer(NextTokenModel(), output_directory, rank, **options) as trainer:
        attached = attach(trainer, {"matrix": cm.ConfusionMatrix(**TASK_SETTINGS)})
        trainer.evaluate([{"input_ids": ids.tolist()} for ids in TOKEN_SEQUENCES])
        return attached.metrics()["matrix"].compute().tolist()


def test_packed_batches_count_each_token_once(two_ranks, tmp_path):
    # No logit predicts the first token of a sequence. All other tokens are predicted correctly.
    target = torch.cat([ids[1:] for ids in TOKEN_SEQUENCES])
    expected = sk.confusion_matrix(target, target).tolist()
    assert two_ranks.run(evaluate_packed_batches, tmp_path) == [expected] * 2


def predict_samples(rank, output_directory, sample_count):
    """Return the logits and the accuracy of `Trainer.predict` on `sample_count` samples."""
    with build_trainer(IdentityModel(), output_directory, rank) as trainer:
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))
        output = trainer.predict(SAMPLES[:sample_count])
    return output.predictions.tolist(), output.metrics["test_Accuracy"]


@pytest.mark.parametrize("sample_count", [3, 41, 39])
def test_predictions_preserve_dataset_order(two_ranks, tmp_path, sample_count):
    logits, target = LOGITS[:sample_count], TARGET[:sample_count]
    expected = (logits.tolist(), sk.accuracy_score(target, logits.argmax(1)))
    assert two_ranks.run(predict_samples, tmp_path, sample_count) == [expected] * 2


@pytest.mark.parametrize("returns_logits", [True, False])
def test_preprocess_logits_for_metrics_applies_only_if_it_returns_logits(tmp_path, returns_logits):
    bias = torch.tensor([3.0, 0.0, 0.0])

    def preprocess_logits(logits, labels):
        return logits + bias if returns_logits else logits.argmax(1)

    with build_trainer(
        IdentityModel(), tmp_path, preprocess_logits_for_metrics=preprocess_logits
    ) as trainer:
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))
        actual = trainer.evaluate(SAMPLES)["eval_Accuracy"]
    assert actual == sk.accuracy_score(TARGET, (LOGITS + bias * returns_logits).argmax(1))


@pytest.mark.parametrize("returns_logits", [True, False])
def test_preprocessed_logits_within_unit_interval_are_distinguished_from_probabilities(
    tmp_path, returns_logits
):
    logits, bias = torch.tensor([[0.1, 0.2, 0.0]]), torch.tensor([0.5, 0.0, 0.0])

    def preprocess_logits(logits, labels):
        return logits + bias if returns_logits else logits.softmax(1)

    with build_trainer(
        IdentityModel(), tmp_path, preprocess_logits_for_metrics=preprocess_logits
    ) as trainer:
        attach(trainer, cm.CrossEntropy(**TASK_SETTINGS))
        actual = trainer.evaluate([{"inputs": logits[0], "labels": 0}])["eval_CrossEntropy"]
    expected = torch.nn.functional.cross_entropy(logits + bias * returns_logits, torch.tensor([0]))
    assert actual == pytest.approx(expected.item())


def upsample_logits(logits, labels):
    return torch.nn.functional.interpolate(logits, labels.shape[-2:], mode="bilinear")


def test_segformer_logits_are_upsampled_by_preprocess_logits_for_metrics(tmp_path):
    import transformers  # Imported lazily, because it takes seconds.

    torch.manual_seed(0)
    config = transformers.SegformerConfig(num_labels=3, depths=[1] * 4, decoder_hidden_size=8)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    images, labels = torch.randn(4, 3, 32, 32), torch.randint(3, (4, 32, 32))
    samples = [
        {"pixel_values": image, "labels": label_map}
        for image, label_map in zip(images, labels, strict=True)
    ]
    with build_trainer(model, tmp_path, preprocess_logits_for_metrics=upsample_logits) as trainer:
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))
        actual = trainer.evaluate(samples)["eval_Accuracy"]
    predicted = upsample_logits(model(images).logits, labels).argmax(1)
    assert actual == pytest.approx(sk.accuracy_score(labels.flatten(), predicted.flatten()))


def test_several_processes_without_process_group_raise(tmp_path):
    with (
        build_trainer(IdentityModel(), tmp_path) as trainer,
        mock.patch.object(type(trainer.args), "world_size", 2),
        pytest.raises(ValueError, match=r"has 2 processes, but `torch.distributed`"),
    ):
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))


class TwoLogitTensorsModel(IdentityModel):
    """Returns a tuple in which two tensors have the shape of the logits."""

    def forward(self, inputs, labels):
        loss, logits = super().forward(inputs, labels).values()
        return loss, -logits, logits


def test_tuple_with_two_tensors_requires_extract(tmp_path):
    with build_trainer(TwoLogitTensorsModel(), tmp_path) as trainer:
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))
        with pytest.raises(ValueError, match=r"2 tensors after the loss.*extract="):
            trainer.evaluate(SAMPLES)


@pytest.mark.parametrize("calls_compute_loss", [True, False])
def test_custom_prediction_step_takes_one_forward_pass(tmp_path, calls_compute_loss):
    def prediction_step(model, inputs, *_, **__):
        with torch.no_grad():
            loss = (
                trainer.compute_loss(model, inputs)
                if calls_compute_loss
                else model(**inputs)["loss"]
            )
        return loss, None, None

    model, forward_calls = IdentityModel(), []
    model.register_forward_pre_hook(lambda *_: forward_calls.append(None))
    with build_trainer(model, tmp_path) as trainer:
        trainer.prediction_step = prediction_step
        attach(trainer, cm.Accuracy(**TASK_SETTINGS))
        actual = trainer.evaluate(SAMPLES)["eval_Accuracy"]
    # 41 samples make 11 batches of at most 4.
    assert (actual, len(forward_calls)) == (sk.accuracy_score(TARGET, LOGITS.argmax(1)), 11)


def test_context_parallelism_rejects_per_sample_metric(tmp_path):
    with (
        build_trainer(IdentityModel(), tmp_path) as trainer,
        mock.patch.object(
            type(trainer.accelerator), "parallelism_config", SimpleNamespace(cp_size=2)
        ),
        pytest.raises(ValueError, match="splits each sequence over 2 ranks"),
    ):
        attach(trainer, cm.Accuracy(**TASK_SETTINGS, multidim_average="mean"))

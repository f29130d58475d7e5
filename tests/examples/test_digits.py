"""Run the digits example as a script, and check its output against scikit-learn."""

import csv
import runpy

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from tests.conformance.case import FLOAT32_TOLERANCE, assert_values_close
from tests.support.checkout import ROOT, run_python
from tests.support.loopback import start_rendezvous

SCRIPT = ROOT / "examples" / "digits.py"


def predict_validation_set(checkpoint):
    """Return the class probabilities of the model in `checkpoint`, and the target."""
    example = runpy.run_path(str(SCRIPT))
    model = example["DigitClassifier"].load_from_checkpoint(checkpoint, map_location="cpu")
    _, validation_set = example["load_datasets"]()
    images, target = validation_set.tensors
    return model.network(images).detach().double().softmax(1).numpy(), target.numpy()


def compute_expected_metrics(probabilities, target):
    predicted, loss = probabilities.argmax(1), sk.log_loss(target, probabilities)
    true_negatives, false_positives = sk.multilabel_confusion_matrix(target, predicted)[:, 0].T
    return {
        "accuracy": sk.accuracy_score(target, predicted),
        "accuracy_top_3": sk.top_k_accuracy_score(target, probabilities, k=3),
        "accuracy_baseline": np.bincount(target).max() / len(target),
        "precision": sk.precision_score(target, predicted, average="macro"),
        "recall": sk.recall_score(target, predicted, average="macro"),
        "false_positive_rate": np.mean(false_positives / (false_positives + true_negatives)),
        "f1": sk.f1_score(target, predicted, average="macro"),
        "f2": sk.fbeta_score(target, predicted, beta=2, average="macro"),
        "cross_entropy": loss,
        "log_likelihood": -loss * len(target),
        "likelihood_per_sample": np.exp(-loss),
        "brier_score": sk.brier_score_loss(target, probabilities, scale_by_half=False),
        "auroc": sk.roc_auc_score(target, probabilities, multi_class="ovr"),
    }


@pytest.mark.smoke
def test_example_metrics_on_gpu_match_cpu(cuda):
    example = runpy.run_path(str(SCRIPT))
    (training_images, training_target), (images, target) = (
        dataset.tensors for dataset in example["load_datasets"]()
    )
    # A nearest-centroid classifier provides logits without any training loop.
    centroids = torch.stack(
        [training_images[training_target == digit].mean(0) for digit in range(10)]
    )
    logits = -torch.cdist(images, centroids).square()

    def compute_values(device):
        metrics = cm.MetricCollection(example["build_metrics"]()).to(device)
        batches = zip(logits.to(device).split(64), target.to(device).split(64), strict=True)
        return [*(metrics(*batch) for batch in batches), metrics.compute()]

    gpu_values = compute_values(cuda)
    assert_values_close(gpu_values, compute_values("cpu"), **FLOAT32_TOLERANCE)
    assert gpu_values[-1]["f1"].is_cuda
    assert 0.8 < gpu_values[-1]["f1"] < 1


@pytest.mark.parametrize("device_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_logged_and_printed_values_match_scikit_learn(device_count, tmp_path):
    with start_rendezvous() as environment:
        environment["CUDA_VISIBLE_DEVICES"] = ""
        output = run_python(
            SCRIPT, "--devices", str(device_count), directory=tmp_path, **environment
        ).stdout
    (checkpoint,), (log_path,) = tmp_path.rglob("*.ckpt"), tmp_path.rglob("metrics.csv")
    # The last row holds the validation of the best checkpoint.
    *epoch_rows, best_row = csv.DictReader(log_path.read_text().splitlines())
    f1_scores = [float(row["val/f1"]) for row in epoch_rows]
    assert len(f1_scores) == 10  # The example's default for `--epochs`.
    assert torch.load(checkpoint)["epoch"] == np.argmax(f1_scores)
    assert float(best_row["val/f1"]) == max(f1_scores) > 0.95

    probabilities, target = predict_validation_set(checkpoint)
    assert len(target) % 2, "the row count must be odd, so that two devices need sampler padding"
    words_by_line = [line.split() for line in output.partition("Best checkpoint")[2].splitlines()]
    for name, value in compute_expected_metrics(probabilities, target).items():
        assert float(best_row[f"val/{name}"]) == pytest.approx(value, rel=1e-6)
        assert [f"val/{name}", f"{float(best_row[f'val/{name}']):.4f}"] in words_by_line
    # Each printed row of the matrix starts with its class and "|", and shows 0 as ".".
    matrix = [
        [int(cell.replace(".", "0")) for cell in words[2:]]
        for words in words_by_line
        if "|" in words
    ]
    assert matrix == sk.confusion_matrix(target, probabilities.argmax(1)).tolist()

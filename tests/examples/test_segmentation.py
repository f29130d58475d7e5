"""Run the segmentation example as a script, and check it against MONAI and scikit-learn."""

import csv
import re
import runpy

import numpy as np
import pytest
import torch
from monai.metrics import DiceMetric
from sklearn import metrics as sk

from tests.support.checkout import ROOT, run_python
from tests.support.loopback import start_rendezvous

SCRIPT = ROOT / "examples" / "segmentation.py"


@pytest.mark.slow
def test_distributed_run_matches_monai_dice_and_scikit_learn_scores(tmp_path):
    with start_rendezvous() as environment:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        output = run_python(SCRIPT, "--devices", "2", directory=tmp_path, **environment).stdout
    (checkpoint,), (log_path,) = tmp_path.rglob("*.ckpt"), tmp_path.rglob("metrics.csv")
    # The last row is not that of a training epoch.
    *epoch_rows, _ = csv.DictReader(log_path.read_text().splitlines())
    best_epoch = np.argmax([float(row["val/dice"]) for row in epoch_rows])
    # Early stopping ends training three epochs after the best one.
    assert torch.load(checkpoint)["epoch"] == best_epoch == len(epoch_rows) - 4
    assert f"Stopped after {len(epoch_rows)} epochs" in output

    example = runpy.run_path(str(SCRIPT))
    _, _, test_set = example["load_datasets"]()
    images, masks = test_set.tensors
    assert len(masks) % 2, "the image count must be odd, so that two devices need sampler padding"
    model = example["Segmenter"].load_from_checkpoint(checkpoint, map_location="cpu")
    logits, is_labeled = model.network(images).detach(), masks != example["IGNORE_INDEX"]
    # Unlabeled pixels become background (class 0) in both masks, which the Dice score excludes.
    predicted_and_true_masks = (
        labels.where(is_labeled, 0)[:, None] for labels in (logits.argmax(1), masks)
    )
    image_dice_scores = (
        DiceMetric(include_background=False, num_classes=3)(*predicted_and_true_masks)
        .nanmean(1)
        .double()
        .numpy()
    )
    dice, *bounds = map(float, re.search(r"test image: (\S+) \((\S+) to (\S+)\)", output).groups())
    # The half-width of the 95% normal interval of the mean.
    margin = 1.96 * image_dice_scores.std() / len(image_dice_scores) ** 0.5
    # The Dice score is printed with four decimals.
    assert dice == pytest.approx(image_dice_scores.mean(), abs=6e-5)
    assert bounds[0] < dice < bounds[1]
    assert bounds[1] - bounds[0] == pytest.approx(2 * margin, rel=0.02)

    probabilities = logits.double().softmax(1).movedim(1, -1)[is_labeled].numpy()
    target, predicted = masks[is_labeled].numpy(), probabilities.argmax(1)
    expected = {
        "Accuracy": sk.accuracy_score(target, predicted),
        "F1": sk.f1_score(target, predicted, average="macro"),
        "mean_iou": sk.jaccard_score(target, predicted, average="macro"),
        "Cross-entropy": sk.log_loss(target, probabilities),
        "AUROC": sk.roc_auc_score(target, probabilities, multi_class="ovr"),
    }
    printed = {name: float(re.search(rf"\n  {name} +(\S+)", output)[1]) for name in expected}
    # The tolerance covers the rounding to three decimals, and the error of the binned AUROC.
    assert printed == pytest.approx(expected, abs=6e-4)
    assert output.count(f"3 classes, {len(target):,} rows") == 1

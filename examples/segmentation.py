"""Train a segmentation model with early stopping on per-image Dice, and report its interval.

python examples/segmentation.py [--devices 2]
"""

import argparse
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_clfmetrics as cm
from torch_clfmetrics.lightning import Evaluator

CLASS_NAMES = ["background", "even digit", "odd digit"]
IGNORE_INDEX = 255


class Segmenter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.Conv2d(16, len(CLASS_NAMES), 7, padding=3)
        )

    def training_step(self, batch):
        images, masks = batch
        return nn.functional.cross_entropy(
            self.network(images), masks.long(), ignore_index=IGNORE_INDEX
        )

    def validation_step(self, batch):
        images, masks = batch
        return {"preds": self.network(images), "target": masks}  # (B, C, H, W) and (B, H, W)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def load_datasets():
    """Return training, validation and test sets of handwritten digits, 8 x 8 pixels each.

    Dark pixels are labeled by the digit's parity, and blank pixels as background. Faint pixels at
    the edges of strokes get `IGNORE_INDEX`.
    """
    digits = load_digits()
    # Pixel values range from 0, which is blank, to 16. A pixel is dark from 8 upward.
    images = torch.tensor(digits.images, dtype=torch.float32)
    parity_class = 1 + torch.tensor(digits.target)[:, None, None] % 2
    background_or_ignored = torch.where(images == 0, 0, IGNORE_INDEX)
    masks = torch.where(images >= 8, parity_class, background_or_ignored).to(torch.uint8)
    split_sizes = [1200, 298, 299]
    splits = (tensor.split(split_sizes) for tensor in (images[:, None] / 16, masks))
    return [TensorDataset(*split) for split in zip(*splits, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1, help="number of processes")
    parser.add_argument(
        "--output-directory", default="lightning_logs", help="directory for logs and the checkpoint"
    )
    arguments = parser.parse_args()

    # These warnings do not apply: data in memory needs no workers, the Evaluator excludes the
    # samples that the distributed sampler duplicates, and `LeafSpec` is a deprecated torch class
    # that Lightning uses.
    warnings.filterwarnings("ignore", ".*(many workers|Using `DistributedSampler`|LeafSpec)")
    pl.seed_everything(0, verbose=False)
    task_arguments = {
        "task": "multiclass",
        "num_classes": 3,
        "from_logits": True,
        "ignore_index": IGNORE_INDEX,
    }
    # `classes` excludes the background from the Dice score.
    dice_evaluator = Evaluator(
        {"dice": cm.DiceScore(**task_arguments, classes=[1, 2])}, prog_bar="dice"
    )
    # With `thresholds`, the ranking metrics keep a histogram instead of every pixel's scores.
    report = cm.ClassificationReport(**task_arguments, class_names=CLASS_NAMES, thresholds=1000)
    report.add_metrics({"mean_iou": cm.JaccardIndex(**task_arguments)})
    pixel_evaluator = Evaluator(report, stages="test")
    early_stopping = EarlyStopping("val/dice", mode="max", patience=3)
    trainer = pl.Trainer(
        callbacks=[
            dice_evaluator,
            pixel_evaluator,
            early_stopping,
            ModelCheckpoint(monitor="val/dice", mode="max"),
        ],
        logger=CSVLogger(arguments.output_directory, name="segmentation"),
        log_every_n_steps=1,
        max_epochs=100,
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
    )
    training_set, validation_set, test_set = load_datasets()
    model = Segmenter()
    trainer.fit(
        model,
        DataLoader(training_set, batch_size=32, shuffle=True),
        DataLoader(validation_set, batch_size=64),
    )
    epoch_count = trainer.current_epoch
    trainer.test(model, DataLoader(test_set, batch_size=64), ckpt_path="best", verbose=False)

    # `interval` is a collective operation, so every rank must call it.
    low, high = dice_evaluator.metrics("test")["dice"].interval()
    if trainer.is_global_zero:
        print("\nAll labeled pixels of the test images, pooled\n")
        print(f"{pixel_evaluator.metrics('test')}\n")
        print(f"Stopped after {epoch_count} epochs.")
        dice = dice_evaluator.results["test/dice"]
        print(f"Dice per test image: {dice:.4f} ({low:.4f} to {high:.4f})")


if __name__ == "__main__":
    main()

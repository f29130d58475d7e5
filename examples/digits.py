"""Train a small network on handwritten digits, and keep the epoch with the best macro F1.

python examples/digits.py [--devices 2]
"""

import argparse
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_clfmetrics as cm
from torch_clfmetrics.lightning import Evaluator


class DigitClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        images, target = batch
        return nn.functional.cross_entropy(self.network(images), target)

    def validation_step(self, batch):
        images, target = batch
        return {"preds": self.network(images), "target": target}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def load_datasets():
    """Return 1,198 training images and 599 validation images, of 8 x 8 pixels each."""
    images, target = load_digits(return_X_y=True)
    # Pixel values range from 0 to 16.
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(target))
    split_indices = train_test_split(
        range(len(target)), test_size=1 / 3, stratify=target, random_state=0
    )
    return [TensorDataset(*digits[indices]) for indices in split_indices]


def build_metrics():
    task_arguments = {"task": "multiclass", "num_classes": 10, "from_logits": True}
    return {
        "accuracy": cm.Accuracy(**task_arguments),
        "accuracy_top_3": cm.Accuracy(**task_arguments, top_k=3),
        "accuracy_baseline": cm.BaselineAccuracy(**task_arguments),
        "precision": cm.Precision(**task_arguments),
        "recall": cm.Recall(**task_arguments),
        "false_positive_rate": cm.FalsePositiveRate(**task_arguments),
        "f1": cm.F1Score(**task_arguments),
        "f2": cm.FBetaScore(**task_arguments, beta=2),
        "cross_entropy": cm.CrossEntropy(**task_arguments),
        "log_likelihood": cm.LogLikelihood(**task_arguments),
        "likelihood_per_sample": cm.Likelihood(**task_arguments, per_sample=True),
        "brier_score": cm.BrierScore(**task_arguments),
        "auroc": cm.AUROC(**task_arguments),
        "confusion": cm.ConfusionMatrix(**task_arguments),
    }


def print_results(results):
    """Print the scalar metrics, and then the confusion matrix with "." for a count of 0."""
    for key, value in results.items():
        if value.ndim == 0:
            print(f"  {key:<28}{value:9.4f}")
    print("\nConfusion matrix (rows: true digit, columns: predicted digit)")
    print("     " + "".join(f"{digit:>4}" for digit in range(10)))
    for digit, counts in enumerate(results["val/confusion"].tolist()):
        print(f"{digit:>3} |" + "".join(f"{count or '.':>4}" for count in counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1, help="processes per node")
    parser.add_argument(
        "--nodes", type=int, default=1, help="number of nodes, when started by torchrun"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--output-directory", default="lightning_logs", help="directory for logs and the checkpoint"
    )
    arguments = parser.parse_args()

    # These warnings do not apply: data in memory needs no workers, the Evaluator excludes the
    # samples that the distributed sampler duplicates, and `LeafSpec` is a deprecated torch class
    # that Lightning uses.
    warnings.filterwarnings("ignore", ".*(many workers|Using `DistributedSampler`|LeafSpec)")
    pl.seed_everything(0, verbose=False)
    training_set, validation_set = load_datasets()
    validation_loader = DataLoader(validation_set, batch_size=64)
    evaluator = Evaluator(build_metrics(), prog_bar=["accuracy", "f1"])
    checkpoint_callback = ModelCheckpoint(monitor="val/f1", mode="max")
    trainer = pl.Trainer(
        callbacks=[evaluator, checkpoint_callback],
        logger=CSVLogger(arguments.output_directory, name="digits"),
        log_every_n_steps=1,
        max_epochs=arguments.epochs,
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
        num_nodes=arguments.nodes,
    )
    model = DigitClassifier()
    trainer.fit(model, DataLoader(training_set, batch_size=64, shuffle=True), validation_loader)
    trainer.validate(model, validation_loader, ckpt_path="best", verbose=False)
    if trainer.is_global_zero:
        print(f"\nBest checkpoint: {checkpoint_callback.best_model_path}\n")
        print_results(evaluator.results)


if __name__ == "__main__":
    main()

"""Send an epoch's scalar values and figures to the Lightning trainer and its loggers."""

import io
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from torch_clfmetrics.compat.lightning import loops

ImageSender = Callable[[Any, str, Any, int], None]
"""Takes a logger, a key, a PIL image and the global step."""


def is_logged_by_module(trainer: Any, keys: Iterable[str]) -> bool:
    """Return whether the `LightningModule` has passed one of `keys` to `self.log`.

    `log_with_module` can replace such a value, but `write_to_trainer_dicts` cannot.
    """
    return not loops.get_logged_names(trainer).isdisjoint(keys)


def raise_if_overwritten(trainer: Any, keys: Iterable[str]) -> None:
    """Raise if the module has logged one of `keys` after the Evaluator did.

    Callbacks such as `ModelCheckpoint` would then monitor the module's value.
    """
    if duplicates := sorted(loops.get_logged_names(trainer).intersection(keys)):
        raise ValueError(
            f"The Evaluator logs {duplicates!s:.200}, and then `self.log` was called with the same "
            "name at the end of the epoch. Give one of the two another name."
        )


def log_with_module(trainer: Any, numbers: dict[str, Tensor], progress_bar_keys: list[str]) -> None:
    """Log `numbers` with `LightningModule.log`.

    Args:
        trainer: The running `Trainer`.
        numbers: The epoch's scalar values by key. They are already equal on all ranks.
        progress_bar_keys: The keys of `numbers` to also show in the progress bar.
    """
    for key, number in numbers.items():
        # With both flags, Lightning runs no collective and does not warn about `sync_dist`.
        flags = {"sync_dist": True, "rank_zero_only": True}
        # An explicit `batch_size` keeps Lightning from inferring one from the batch.
        trainer.lightning_module.log(
            key, number, prog_bar=key in progress_bar_keys, batch_size=1, **flags
        )


def write_to_trainer_dicts(
    trainer: Any, loader_index: int, numbers: dict[str, Tensor], progress_bar_keys: list[str]
) -> None:
    """Write `numbers` to the trainer's dicts, as `log` does in the steps of loader `loader_index`.

    If `log` were called at the end of the epoch, the Trainer's table of results would show the last
    loader's value in every loader's column. For an epoch with few rows, `log` also takes longer
    per value than computing the value does. `log_with_module` describes the other arguments.
    """
    numbers = {key: number.clone() for key, number in numbers.items()}
    trainer.callback_metrics.update(numbers)
    trainer.logged_metrics.update(numbers)
    trainer.progress_bar_metrics.update({key: numbers[key].item() for key in progress_bar_keys})
    columns = loops.get_printed_columns(trainer)
    # A loader without batches has no column, so `loader_index` can exceed the last column's index.
    columns[min(loader_index, len(columns) - 1)].update(numbers)


def _send_to_tensorboard(logger: Any, key: str, image: Any, step: int) -> None:
    logger.experiment.add_image(key, np.array(image), step, dataformats="HWC")


def _send_to_mlflow(logger: Any, key: str, image: Any, step: int) -> None:
    # The key becomes an artifact path. Percent-encode its special characters, and replace its dots
    # so that no path component is "." or "..".
    directory = quote(key, safe="/ ").replace(".", "_")
    logger.experiment.log_image(logger.run_id, image, f"{directory}/step_{step}.png")


def _send_to_wandb(logger: Any, key: str, image: Any, step: int) -> None:
    logger.log_image(key, [image], step)


# Keyed by class name, because `lightning` and `pytorch_lightning` each have their own classes.
_SENDERS: dict[str, ImageSender] = {
    "TensorBoardLogger": _send_to_tensorboard,
    "MLFlowLogger": _send_to_mlflow,
    "WandbLogger": _send_to_wandb,
}


def find_image_loggers(trainer: Any) -> dict[Any, ImageSender]:
    """Map each logger that accepts images to its sender. Without matplotlib, the dict is empty."""
    senders = {
        logger: _SENDERS[logger_class.__name__]
        for logger in trainer.loggers
        for logger_class in type(logger).__mro__
        if logger_class.__name__ in _SENDERS
    }
    return senders if senders and find_spec("matplotlib") else {}


def send_figure(trainer: Any, key: str, metric: Metric, value: Any) -> None:
    """Plot the `value` of `metric` and send the image, if any logger accepts images."""
    if senders := find_image_loggers(trainer):
        image = _render_figure(metric.plot(value)[0])
        for logger, send in senders.items():
            send(logger, key, image, trainer.global_step)


def _render_figure(figure: Any) -> Any:
    """Render a matplotlib figure to a PIL image, and close it."""
    from matplotlib import pyplot
    from PIL import Image  # Pillow is a dependency of matplotlib.

    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    pyplot.close(figure)  # Other libraries' metrics draw with pyplot, which retains figures.
    return Image.open(stream).convert("RGB")

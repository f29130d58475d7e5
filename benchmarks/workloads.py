"""Synthetic batches from a classifier whose accuracy is above chance and well below 1."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.settings import Settings
from benchmarks.trials import Batch

# Other libraries' metrics that allocate a confusion matrix are not run on more classes than this.
MAX_CONFUSION_MATRIX_CLASSES = 4096
IGNORE_INDEX = -100
# The number of distinct values in the "groups" tensor of a batch.
GROUP_COUNT = 4
# The factor that the score pattern "confident" applies to the logits.
_CONFIDENT_SCALE = 3
# With the score pattern "tied", about this many samples share the same random noise.
_SAMPLES_PER_TIE = 16
# The offset added to the logit of a multiclass row's true class.
_TRUE_CLASS_MARGIN = 3.0
# With `one_dominant_class`, the fraction of targets that keep their random class.
_NON_DOMINANT_FRACTION = 0.05
# With `mostly_ignored`, the fraction of targets that are `IGNORE_INDEX`.
_IGNORED_FRACTION = 0.9


@dataclass(frozen=True)
class Workload:
    """The task, shape, dtype and memory layout of a benchmark's input."""

    task: str
    """Either "binary", "multiclass" or "multilabel"."""
    shape: tuple[int, ...]
    """The shape of one batch of scores before `layout` is applied.

    Classes or labels are on axis 1. A binary workload has no such axis.
    """
    dtype: torch.dtype = torch.float32
    batch_count: int = 4
    positive_fraction: float = 0.5
    """The fraction of binary or multilabel targets that are 1."""
    form: Literal["logits", "probabilities", "labels"] = "logits"
    """What `preds` holds."""
    layout: Literal["plain", "class-last", "channels-last", "sliced"] = "plain"
    """The axis order and strides of the scores.

    "plain" is contiguous, with the classes on axis 1. "channels-last" has that shape, but the
    classes are innermost in memory. "class-last" is contiguous, with the classes on the last axis.
    "sliced" is a non-contiguous view of "class-last" scores, like a language model's
    `logits[:, :-1]`.
    """
    mostly_ignored: bool = False
    """Whether 90% of the targets are `IGNORE_INDEX`."""
    one_dominant_class: bool = False
    """Whether 95% of the targets are set to 0."""
    score_pattern: Literal["random", "sorted", "tied", "confident"] = "random"
    """How the scores are distributed.

    "sorted" orders the samples by their first score, "tied" repeats scores across samples, and
    "confident" scales the logits up.
    """
    soft_targets: bool = False
    """Whether a multiclass target is a second model's softmax. `shape` must have two axes."""
    arguments: tuple[str, ...] = ("preds", "target")
    """The positional arguments of `update`.

    "reference" is a second model's scores, passed as `target`. Each name that starts with "preds"
    is one model's predictions. The other names are "target", "sample_weight" and "groups".
    """

    def __str__(self) -> str:
        is_active_by_modifier = {
            str(self.dtype).removeprefix("torch."): self.dtype != torch.float32,
            self.form: self.form != "logits",
            self.layout: self.layout != "plain",
            f"{self.positive_fraction:.0%} positive": self.positive_fraction != 0.5,
            "mostly ignored": self.mostly_ignored,
            "one dominant class": self.one_dominant_class,
            f"{self.score_pattern} scores": self.score_pattern != "random",
            "soft targets": self.soft_targets,
            "weights": self.weighted,
        }
        modifiers = [modifier for modifier, is_active in is_active_by_modifier.items() if is_active]
        shape = " x ".join(f"{length:,}" for length in self.shape)
        return ", ".join([f"{self.task} {shape}", *modifiers])

    @property
    def width(self) -> int:
        """The number of classes or labels, or 1 for the binary task."""
        return 1 if self.task == "binary" else self.shape[1]

    @property
    def row_count(self) -> int:
        """The total number of rows in all batches."""
        return self.batch_count * math.prod(self.shape) // self.width

    @property
    def class_dim(self) -> int:
        """The class axis of the scores after `layout` is applied."""
        return -1 if self.layout in ("class-last", "sliced") else 1

    @property
    def weighted(self) -> bool:
        return "sample_weight" in self.arguments

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The parameter names that `update` uses for `arguments`."""
        return tuple("target" if name == "reference" else name for name in self.arguments)

    @property
    def fits_confusion_matrix(self) -> bool:
        """Whether there are few enough classes to allocate a (classes, classes) matrix."""
        return self.task != "multiclass" or self.width <= MAX_CONFUSION_MATRIX_CLASSES

    @property
    def class_count_argument(self) -> dict[str, int]:
        """The constructor argument `num_classes` or `num_labels`, or none for the binary task."""
        name = "num_classes" if self.task == "multiclass" else "num_labels"
        return {} if self.task == "binary" else {name: self.width}

    @property
    def task_arguments(self) -> dict[str, Any]:
        """The constructor arguments that this package shares with torchmetrics."""
        return {"task": self.task, **self.class_count_argument}

    @property
    def package_arguments(self) -> dict[str, Any]:
        """The constructor arguments with which this package's metrics read this workload."""
        return self.task_arguments | {
            "from_logits": self.form == "logits",
            "ignore_index": IGNORE_INDEX if self.mostly_ignored else None,
            "class_dim": self.class_dim if len(self.shape) > 2 else None,
        }

    def generate_batches(self, settings: Settings) -> list[Batch]:
        """Generate `batch_count` random batches on `settings.device`."""
        generator = torch.Generator(settings.device).manual_seed(settings.seed)
        return [
            self._generate_batch(generator=generator, device=settings.device)
            for _ in range(self.batch_count)
        ]

    def _generate_batch(self, **factory_options: Any) -> Batch:
        """Generate one tensor per name in `arguments`.

        `factory_options` are the `generator` and `device` for torch's random functions.
        """
        if self.task == "multiclass":
            target = torch.randint(self.width, (self.shape[0], *self.shape[2:]), **factory_options)
        else:
            target = (torch.rand(self.shape, **factory_options) < self.positive_fraction).long()
        if self.one_dominant_class:
            target *= torch.rand(target.shape, **factory_options) < _NON_DOMINANT_FRACTION
        score_names = [name for name in self.arguments if name.startswith(("preds", "reference"))]
        tensors = {name: self._generate_preds(target, factory_options) for name in score_names}
        if self.soft_targets:
            teacher_logits = self._generate_logits(target, factory_options)
            target = teacher_logits.softmax(1, torch.promote_types(self.dtype, torch.float32))
        if self.score_pattern == "sorted":
            order = tensors[score_names[0]].reshape(len(target), -1)[:, 0].argsort(descending=True)
            for tensor in (target, *tensors.values()):
                tensor.copy_(tensor[order])  # In place, to keep the layout.
        if self.mostly_ignored:
            is_ignored = torch.rand(target.shape, **factory_options) < _IGNORED_FRACTION
            is_ignored.view(-1)[0] = False  # Other libraries fail if all targets are ignored.
            target[is_ignored] = IGNORE_INDEX
        if self.weighted:
            weight_shape = self.shape[:1] if self.task == "multilabel" else target.shape
            tensors["sample_weight"] = torch.randint(1, 4, weight_shape, **factory_options).float()
        if "groups" in self.arguments:
            tensors["groups"] = torch.randint(GROUP_COUNT, target.shape, **factory_options)
        return tuple((tensors | {"target": target})[name] for name in self.arguments)

    def _generate_logits(self, target: Tensor, factory_options: dict[str, Any]) -> Tensor:
        """Return Gaussian noise of shape `shape`, shifted to favor the labels in `target`."""
        scores = torch.randn(self.shape, **factory_options)
        if self.score_pattern == "tied":
            distinct_count = max(1, len(scores) // _SAMPLES_PER_TIE)
            scores = scores[torch.randint(distinct_count, self.shape[:1], **factory_options)]
        if self.task == "multiclass":
            margins = torch.full_like(scores[:, :1], _TRUE_CLASS_MARGIN)
            scores.scatter_add_(1, target[:, None], margins)
        else:
            scores += 2 * target - 1  # +1 for positives and -1 for negatives.
        return scores * _CONFIDENT_SCALE if self.score_pattern == "confident" else scores

    def _generate_preds(self, target: Tensor, factory_options: dict[str, Any]) -> Tensor:
        """Return predictions for `target`, in this workload's `form`, `dtype` and `layout`."""
        scores = self._generate_logits(target, factory_options)
        is_multiclass = self.task == "multiclass"
        if self.form == "labels":
            return scores.argmax(1) if is_multiclass else (scores >= 0).long()
        if self.form == "probabilities":
            scores = scores.softmax(1) if is_multiclass else scores.sigmoid()
        scores = scores.to(self.dtype)
        if self.layout == "plain":
            return scores
        scores = scores.movedim(1, -1).contiguous()
        if self.layout == "sliced":
            # Pad axis 1 and slice the padding off, which changes only the strides.
            return torch.cat([scores, scores[:, :1]], 1)[:, :-1]
        return scores.movedim(-1, 1) if self.layout == "channels-last" else scores

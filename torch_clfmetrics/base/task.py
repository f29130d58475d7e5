"""The settings that determine how a batch is interpreted."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from torch_clfmetrics.base.arguments import validate_choice, validate_integer

TaskName = Literal["binary", "multiclass", "multilabel"]
# Kernels index classes with signed 32-bit integers. The limit is below 2**31, so that a loop index
# that is incremented past the last class does not overflow.
MAX_CLASSES = 2**30
UNKNOWN_CLASS_COUNT = MAX_CLASSES
"""The `Task.width` that represents `num_classes=None` for a multiclass metric.

Such a metric only compares predicted labels with their targets, and has no per-class counts.
"""
# The maximum deviation from 1 of the sum of a row's probabilities. It covers bfloat16's rounding.
SUM_TOLERANCE = 0.01
# The number of buckets that clusters (correlated rows, such as one patient's) are hashed into.
BUCKET_COUNT = 64
# The modulus of the cluster hash, a prime. Ids with equal remainders share a bucket.
CLUSTER_HASH_PERIOD = 65_521
_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Task:
    """How a batch is interpreted. Metrics with equal tasks share one pass over the batch."""

    kind: TaskName
    width: int
    """Scores per row: the number of classes or labels, and 1 for the binary task."""
    from_logits: bool = False
    """Whether the scores in `preds` are logits instead of probabilities."""
    ignore_index: int | None = None
    """The value of `target` that marks a row or label as excluded."""
    class_dim: int | None = None
    """The class axis of `preds`, 1 or -1, or None to infer it from the shapes."""
    num_groups: int | None = None
    """If set, every accumulator tensor is kept once per group of rows."""
    clustered: bool = False
    """Whether every accumulator tensor is kept once per cluster bucket, within each group."""
    per_model: bool = False
    """Whether the group axis indexes two models, each with its own `preds` for all rows."""
    skips_rows_for_both_models: bool = False
    """Whether a row that is invalid for one of the two models is skipped for both."""
    has_target_scores: bool = False
    """Multiclass: whether `target` holds another model's scores, whose top class is the label."""
    has_group_ids: bool = False
    """Whether groups have arbitrary integer ids instead of indices below `num_groups`.

    Kernels do not read such ids, so each statistic separates the groups itself.
    """
    infers_logits: bool = False
    """Whether all scores are treated as logits if any score since the last reset is outside [0, 1].

    Such a task follows torchmetrics' conventions, so a score equal to a threshold is predicted
    negative.
    """

    @classmethod
    def from_arguments(
        cls,
        task: TaskName,
        num_classes: int | None,
        num_labels: int | None,
        from_logits: bool,
        ignore_index: int | None,
        class_dim: int | None,
        clustered: bool = False,
    ) -> "Task":
        """Validate the arguments of a metric's constructor, and build their task."""
        # `task` may be a member of a string enum, such as torchmetrics' ClassificationTask.
        task = validate_choice("task", getattr(task, "value", task), get_args(TaskName))
        if num_labels is not None and task != "multilabel":
            raise ValueError(
                f'`num_labels={num_labels!r}` applies to the "multilabel" task, not to "{task}".'
            )
        if (
            num_classes is not None
            and task != "multiclass"
            and (task, num_classes) != ("binary", 2)
        ):
            raise ValueError(
                f'`num_classes={num_classes}` applies to the "multiclass" task, not to "{task}". '
                'The "multilabel" task takes `num_labels`, and the "binary" task takes '
                "neither parameter."
            )
        if task != "binary" and num_classes is None and num_labels is None:
            parameter_name = "num_classes" if task == "multiclass" else "num_labels"
            raise ValueError(
                f'`{parameter_name}` must be an integer for the "{task}" task, but got None.'
            )
        width = 1
        if task == "multiclass":
            width = validate_integer("num_classes", num_classes, 2, MAX_CLASSES)
        elif task == "multilabel":
            width = validate_integer("num_labels", num_labels, 1, MAX_CLASSES)
        if ignore_index is not None:
            ignore_index = validate_integer("ignore_index", ignore_index, _INT64_MIN, _INT64_MAX)
        from_logits = bool(validate_choice("from_logits", from_logits, (False, True)))
        class_dim = validate_choice("class_dim", class_dim, (None, 1, -1))
        clustered = bool(validate_choice("clustered", clustered, (False, True)))
        return cls(task, width, from_logits, ignore_index, class_dim, clustered=clustered)

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `from_arguments` that correspond to this task."""
        return {
            "task": self.kind,
            "num_classes": self.width if self.is_multiclass else None,
            "num_labels": self.width if self.kind == "multilabel" else None,
            "from_logits": self.from_logits,
            "ignore_index": self.ignore_index,
            "class_dim": self.class_dim,
            "clustered": self.clustered,
        }

    @property
    def bucket_count(self) -> int:
        """The number of cluster buckets per group."""
        return BUCKET_COUNT if self.clustered else 1

    def to_kernel_task(self) -> "Task":
        """Return the task that kernels run, with one group per (group, cluster bucket) pair."""
        if not self.clustered:
            return self
        group_count = (self.num_groups or 1) * BUCKET_COUNT
        return replace(
            self,
            num_groups=group_count,
            clustered=False,
            per_model=False,
            skips_rows_for_both_models=False,
        )

    @property
    def is_multiclass(self) -> bool:
        """Whether a row has one true class. Otherwise each score is a binary task of its own."""
        return self.kind == "multiclass"

    @property
    def has_class_probabilities(self) -> bool:
        """Whether a row's scores are declared as probabilities of classes, and not as logits."""
        return self.is_multiclass and not self.from_logits

    @property
    def targets_per_row(self) -> int:
        """The number of targets per row."""
        return 1 if self.is_multiclass else self.width

    def with_target_scores(self, metric_name: str) -> "Task":
        """Return the task of a metric whose `target` holds another model's scores."""
        self.require_kind(metric_name, "multiclass")
        if self.ignore_index is not None:
            raise ValueError(
                f"{metric_name} has no labels, so `ignore_index` must be None, but got "
                f"{self.ignore_index}. Exclude padding with `sample_weight`, such as "
                "`labels != -100` or the attention mask."
            )
        return replace(self, has_target_scores=True)

    def require_kind(self, feature: str, *kinds: TaskName) -> None:
        """Raise unless `self.kind` is in `kinds`. `feature` is the metric or argument to report."""
        if self.kind not in kinds:
            expected = " and ".join(f'"{kind}"' for kind in kinds)
            raise ValueError(f'{feature} applies to {expected} tasks only, not to "{self.kind}".')

    def to_score_units(self, probability: float) -> float:
        """Convert a probability to the units of `preds`, which may be logits."""
        if not self.from_logits:
            return probability
        if probability in (0, 1):
            return math.inf if probability else -math.inf
        return math.log(probability / (1 - probability))

"""Entity-level scores of sequence tagging, such as named-entity recognition."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import convert_to_names, validate_choice
from torch_clfmetrics.base.tags import Scheme, TagSet
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas.averaging import CLASS_AVERAGES, Averaging, ClassAverage, Ratio
from torch_clfmetrics.intervals.estimates import Estimate, TableScore, UnsupportedReason
from torch_clfmetrics.metrics.base import ClassificationMetric, SyncOptions
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts
from torch_clfmetrics.statistics.spans import SpanCounts


class SpanOptions(SyncOptions, total=False):
    """The keyword arguments of `ClassificationMetric` that the tags do not determine."""

    from_logits: bool
    ignore_index: int | None
    class_dim: Literal[1, -1] | None
    on_invalid: Literal["raise", "skip"]
    validate_args: bool
    compute_on_cpu: bool


class SpanMetric(ClassificationMetric):
    """A ratio of entity counts. An entity is correct if its type, start and end all match.

    `target` holds tag ids of shape (sentences, tokens), and `preds` holds tag ids or their scores.
    Tokens whose target is `ignore_index` are removed from both before the entities are decoded.

    Args:
        tags: The tag of each class, such as "O" or "B-PER", as a list or as a model's `id2label`.
        scheme: None decodes as seqeval's default mode and the CoNLL script do, where an "I-" tag
            may start an entity. "IOB2", "IOBES" or "BILOU" is seqeval's strict mode, in which only
            well-formed entities count.
        average: "micro" pools the entities of all types. "macro" is the mean over the types that
            occur in target or prediction, and "weighted" weights each type by its number of true
            entities. None gives one value per type, in the alphabetical order of `entity_types`.
        zero_division: The value of 0/0: 0, 1 or NaN. A type whose value is NaN is excluded from
            the average.
        clustered: Treat each sentence, or each id in `clusters`, as a cluster of correlated
            entities. `interval` requires this.

    Attributes:
        entity_types: The names of the entity types.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _stackable = True
    _averaging: Averaging
    formula: Callable[[Counts], Ratio]

    def __init__(
        self,
        tags: Sequence[str] | Mapping[Any, Any],
        *,
        scheme: Scheme | None = None,
        average: ClassAverage | None = "micro",
        zero_division: float = 0.0,
        clustered: bool = True,
        **options: Unpack[SpanOptions],
    ) -> None:
        if unknown_names := sorted(options.keys() - SpanOptions.__optional_keys__):
            raise TypeError(
                f"{type(self).__name__} takes no argument `{'`, `'.join(unknown_names)}`."
            )
        tag_names = convert_to_names("tags", tags)
        if not 2 <= len(set(tag_names)) == len(tag_names):
            raise ValueError(f"`tags` must be 2 or more distinct tags, but got {tags!r:.200}.")
        super().__init__("multiclass", num_classes=len(tag_names), clustered=clustered, **options)
        tag_set = TagSet.from_arguments(tag_names, scheme, self.task.ignore_index)
        self.entity_types = tag_set.entity_types
        validate_choice("average", average, CLASS_AVERAGES)
        # The averaging treats each entity type as a class.
        entity_type_task = Task("multiclass", len(self.entity_types))
        self._averaging = Averaging.from_arguments(entity_type_task, average, None, zero_division)
        self._output = self._averaging.output
        self._span_counts = SpanCounts(self.task, tag_set)
        self.track(self._span_counts)

    def evaluate(self, view: StateView) -> Array:
        return self._compute_score(view[self._span_counts])

    def estimate(self, view: StateView) -> Estimate:
        # A sentence's entities are correlated, so an interval requires resampling the clusters.
        if not view.accumulator.planner.task.clustered:
            return UnsupportedReason.UNKNOWN
        counts = view[self._span_counts]
        class_sizes = self.formula(counts).denominator
        value_range = (0, 1)
        return TableScore.from_averaging(
            self._compute_score, counts, value_range, self._averaging, class_sizes
        )

    def _compute_score(self, counts: Counts) -> Array:
        return self._averaging.compute_ratio(self.formula, counts)

    def _get_entry_names(self) -> Sequence[int | str]:
        return self.entity_types


class SpanPrecision(SpanMetric):
    """The fraction of the predicted entities that are true entities.

    >>> SpanPrecision(["O", "B-PER", "I-PER"])([[1, 2, 0, 1]], [[1, 2, 0, 0]])
    tensor(0.5000, dtype=torch.float64)
    """

    formula = staticmethod(formulas.compute_precision)


class SpanRecall(SpanMetric):
    """The fraction of the true entities that are predicted.

    >>> SpanRecall(["O", "B-PER", "I-PER"])([[1, 2, 0, 1]], [[1, 2, 0, 0]])
    tensor(1., dtype=torch.float64)
    """

    formula = staticmethod(formulas.compute_recall)


class SpanF1Score(SpanMetric):
    """The harmonic mean of `SpanPrecision` and `SpanRecall`: the F1 score of CoNLL and seqeval.

    >>> SpanF1Score(["O", "B-PER", "I-PER"], ignore_index=-100)([[1, 0, 2, 1]], [[1, -100, 2, 0]])
    tensor(0.6667, dtype=torch.float64)
    """

    formula = staticmethod(partial(formulas.compute_f_beta, beta=1))

"""Per-row losses of the raw scores, without a sigmoid or a softmax.

In the losses that rank the labels of a multilabel row, a tie counts as an error. A label that is
ignored or has weight 0 is removed from its row, and the row's weight is the mean weight of the
remaining labels.
"""

from typing import Literal, Unpack, get_args

from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas.averaging import Averaging
from torch_clfmetrics.metrics.loss_family import LossOptions, MeanLoss
from torch_clfmetrics.statistics.losses import Moments
from torch_clfmetrics.statistics.row_losses import Coverage, Hinges, LabelRanks

MulticlassMode = Literal["crammer-singer", "one-vs-all"]
# The columns of the `LabelRanks` statistic: each row's fraction of misordered or tied label pairs,
# and 1 minus each row's average precision.
_RANKING_LOSS_COLUMN = 0
_AVERAGE_PRECISION_LOSS_COLUMN = 1


class HingeLoss(MeanLoss):
    """The mean of max(0, 1 - margin), on decision values such as a support vector machine's.

    A binary margin is the score of a positive row and minus the score of a negative one.
    `from_logits` has no effect.

    Args:
        squared: Square each row's loss.
        multiclass_mode: With "crammer-singer", the margin is the true class's score minus the
            highest score of any other class. "one-vs-all" gives one value per class, as if each
            were a binary task.

    >>> HingeLoss("binary")([2.0, 0.5, 0.25], [1, 1, 0])
    tensor(0.5833, dtype=torch.float64)
    """

    _min_error_loss = 1  # A misclassified row has a margin of at most 0.

    def __init__(
        self,
        task: TaskName,
        *,
        squared: bool = False,
        multiclass_mode: MulticlassMode = "crammer-singer",
        **options: Unpack[LossOptions],
    ) -> None:
        self.squared = bool(validate_choice("squared", squared, (False, True)))
        self.multiclass_mode = validate_choice(
            "multiclass_mode", multiclass_mode, get_args(MulticlassMode)
        )
        super().__init__(task, **options)

    def statistic(self) -> Hinges:
        if self.multiclass_mode == "one-vs-all":
            self.task.require_kind("`multiclass_mode`", "multiclass")
            self._averaging = Averaging(self.task, "none")
        is_crammer_singer = self.task.is_multiclass and self.multiclass_mode == "crammer-singer"
        return Hinges(self.task, self.squared, is_crammer_singer)


class CoverageError(MeanLoss):
    """The mean number of top-scored labels that are needed to include all true labels of a row.

    Its minimum is the mean number of true labels per row.

    >>> CoverageError("multilabel", num_labels=3)([[0.9, 0.6, 0.2]], [[1, 0, 1]])
    tensor(3., dtype=torch.float64)
    """

    def statistic(self) -> Coverage:
        _require_multilabel_macro(self)
        self._max_row_loss = self.task.width
        return Coverage(self.task)


class RankingLoss(MeanLoss):
    """The mean fraction of a row's (true, false) label pairs that are misordered or tied.

    A row with no such pair counts as 0.

    >>> RankingLoss("multilabel", num_labels=3)([[0.9, 0.6, 0.2]], [[1, 0, 1]])
    tensor(0.5000, dtype=torch.float64)
    """

    _max_row_loss = 1

    def statistic(self) -> LabelRanks:
        _require_multilabel_macro(self)
        return LabelRanks(self.task)

    def _get_moments(self, sums: Moments) -> Moments:
        return sums.select_column(_RANKING_LOSS_COLUMN)


class RankingAveragePrecision(MeanLoss):
    """The mean over the rows of the average precision of each row's ranking of its labels.

    It is also called label ranking average precision. A row with no true label counts as 1.

    >>> RankingAveragePrecision("multilabel", num_labels=3)([[0.9, 0.6, 0.2]], [[1, 0, 1]])
    tensor(0.8333, dtype=torch.float64)
    """

    higher_is_better = True
    _max_row_loss = 1

    def statistic(self) -> LabelRanks:
        _require_multilabel_macro(self)
        return LabelRanks(self.task)

    def _get_moments(self, sums: Moments) -> Moments:
        return sums.select_column(_AVERAGE_PRECISION_LOSS_COLUMN)

    def _transform_mean(self, mean: Array) -> Array:
        return 1 - mean


def _require_multilabel_macro(metric: MeanLoss) -> None:
    """Raise a `ValueError` unless `metric` has a multilabel task and `average="macro"`."""
    name = type(metric).__name__
    metric.task.require_kind(name, "multilabel")
    if metric._averaging:  # `MeanLoss` sets this only for per-class values.
        raise ValueError(
            f'`average` must be "macro" for {name}, which ranks all labels of a row together, but '
            "got None."
        )

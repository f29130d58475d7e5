"""Metrics that compare a model with a reference model, such as a quantized copy with its original.

`preds` are the scores of the evaluated model, and `target` those of the reference, with the same
shape and units. A `sample_weight` of 0 excludes a row, so an attention mask excludes padding.
"""

from collections.abc import Sequence
from typing import Unpack

from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.formulas.averaging import Average
from torch_clfmetrics.metrics.base import Options
from torch_clfmetrics.metrics.count_family import RatioMetric
from torch_clfmetrics.metrics.loss_family import MeanLoss
from torch_clfmetrics.metrics.samplewise import MultidimAverage
from torch_clfmetrics.statistics.row_losses import Divergences


class KLDivergence(MeanLoss):
    """The mean of KL(target || preds) = sum_c q_c log(q_c / p_c) over the rows, in nats.

    q is the distribution of the reference model, which `target` gives, and p is that of `preds`.
    The value is infinite if some class has p_c = 0 and q_c > 0.

    >>> KLDivergence("multiclass", num_classes=2)([[0.25, 0.75]], [[0.5, 0.5]])
    tensor(0.1438, dtype=torch.float64)
    """

    _has_target_scores = True

    def statistic(self) -> Divergences:
        return Divergences(self.task)


class Agreement(RatioMetric):
    """The fraction of rows in which two models have the same top class.

    It is the accuracy of `preds`, with the top class of the scores in `target` as the label.

    Args:
        top_k: A row agrees if the reference's top class is among the `top_k` highest-scoring
            classes of `preds`.

    >>> preds, reference = [[2.0, 1.0], [0.0, 3.0]], [[4.0, -1.0], [1.0, 0.5]]
    >>> Agreement("multiclass", num_classes=2, from_logits=True)(preds, reference)
    tensor(0.5000, dtype=torch.float64)
    """

    _has_target_scores = True
    _has_disjoint_denominators = True
    _counted_outcome = "correct"
    # The "micro" average of the recall is the accuracy.
    formula = staticmethod(formulas.compute_recall)

    def __init__(
        self,
        task: TaskName,
        *,
        top_k: int = 1,
        average: Average | None = "micro",
        classes: Sequence[int] | None = None,
        multidim_average: MultidimAverage = "global",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            task,
            top_k=top_k,
            average=average,
            classes=classes,
            multidim_average=multidim_average,
            **options,
        )

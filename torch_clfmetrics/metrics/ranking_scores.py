"""Scores of how well a model ranks positives above negatives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Unpack, cast

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import (
    convert_to_list,
    validate_choice,
    validate_float,
    validate_integer,
)
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.formulas import placements
from torch_clfmetrics.formulas import ranking as formulas
from torch_clfmetrics.intervals.estimates import Estimate, ROCArea
from torch_clfmetrics.metrics.ranking_family import RankingOptions, RankingScore
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.exact import ExactRanking
from torch_clfmetrics.statistics.steps import RankingSteps


class AUROC(RankingScore):
    """The area under the ROC curve: the probability that a positive outscores a negative.

    Ties count half. For independent rows, `interval()` is DeLong's, on the logit scale.

    Args:
        max_fpr: Take the area up to this false-positive rate, scaled so that a random ranking gives
            1/2.
        multi_class: "ovr" ranks each class against the rest. "ovo" is Hand and Till's mean over
            pairs of classes, which does not depend on the class frequencies.

    >>> AUROC("binary")([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.7500, dtype=torch.float64)
    """

    _supported_averages = (*RankingScore._supported_averages, "samples")

    def __init__(
        self,
        task: TaskName,
        *,
        max_fpr: float | None = None,
        multi_class: Literal["ovr", "ovo"] = "ovr",
        **options: Unpack[RankingOptions],
    ) -> None:
        super().__init__(task, **options)
        self.max_fpr = 1.0 if max_fpr is None else validate_float("max_fpr", max_fpr, 0, 1)
        if not self.max_fpr:
            raise ValueError(f"`max_fpr` must be in (0, 1], but got {max_fpr!r}.")
        self.multi_class = validate_choice("multi_class", multi_class, ("ovr", "ovo"))
        if multi_class == "ovo":
            self._stackable = False
            self.task.require_kind('`multi_class="ovo"`', "multiclass")
            self._ranked_classes.require_exact_ranking('`multi_class="ovo"`')
            # `require_exact_ranking` has replaced the statistic that the base class tracks.
            self._replace_statistics(self._ranked_classes.scores)
            if self._ranked_classes.is_pooled or self.max_fpr < 1:
                raise ValueError(
                    f'`multi_class="ovo"` supports neither `max_fpr` nor `average="micro"`, '
                    f"but got max_fpr={max_fpr!r} and average={self._averaging.average!r}."
                )

    def formula(self, steps: RankingSteps) -> Array:
        if self.max_fpr < 1:
            return formulas.compute_partial_auroc(steps, self.max_fpr)
        return formulas.compute_auroc(steps)

    def evaluate(self, view: StateView) -> Array:
        ranking = self._ranked_classes.get_ranking(view)
        if self.multi_class == "ovo" and isinstance(ranking, ExactRanking):
            is_weighted = self._averaging.average == "weighted"
            auroc_sums, pair_weights = placements.compute_one_vs_one_sums(
                ranking, self._ranked_classes.selected_classes, is_weighted
            )
            return self._averaging.average_classes(auroc_sums / pair_weights, pair_weights)
        return super().evaluate(view)

    @xp.ignore_floating_point_errors
    def error_bound(self) -> Tensor:
        """Return an upper bound on the error that binning by `thresholds` causes in the AUROC."""
        view = self._get_validated_view(self._handle)
        ranking = self._ranked_classes.get_ranking(view)
        if isinstance(ranking, ExactRanking):
            # Exact ranking has no binning error. The product keeps the value's shape and NaNs.
            bound = self.evaluate(view) * 0
        else:
            bounds = ranking.map_classes(
                partial(formulas.compute_auroc_error_bound, max_fpr=self.max_fpr)
            )
            bound = self._ranked_classes.average_classes(ranking, bounds)
        return cast(Tensor, self._convert_to_result(bound))

    def estimate(self, view: StateView) -> Estimate:
        estimate = self._ranked_classes.estimate(view, needs_negatives=True)
        if self.multi_class == "ovo":
            return replace(estimate, needs_rows=True)
        # `ROCArea` selects DeLong's interval, which is used only for the whole area.
        is_per_class_or_macro = self.task.width == 1 or self._averaging.average in ("macro", "none")
        if self.max_fpr < 1 or not is_per_class_or_macro:
            return estimate
        return ROCArea(
            estimate.ranking,
            self._averaging,
            needs_negatives=True,
            compute_value=partial(self.evaluate, view),
        )


class AveragePrecision(RankingScore):
    """The mean over the positives of the precision at their score, with no interpolation.

    >>> AveragePrecision("binary")([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.8333, dtype=torch.float64)
    """

    _supported_averages = AUROC._supported_averages
    _needs_negatives = False
    formula = staticmethod(formulas.compute_average_precision)


class EER(RankingScore):
    """The equal error rate: the rate at which false-positive and false-negative rates are equal.

    >>> EER("binary")([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = False
    _point_selection = "condition"
    formula = staticmethod(formulas.compute_equal_error_rate)


class FPRAtTPR(RankingScore):
    """The lowest false-positive rate at a true-positive rate of `min_tpr` or more.

    It is 1 minus the value of `SpecificityAtSensitivity`, which also gives the threshold.

    Args:
        min_tpr: The lowest true-positive rate that a threshold may have.

    >>> FPRAtTPR("binary", min_tpr=0.95)([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    higher_is_better = False
    _point_selection = "condition"

    def __init__(
        self, task: TaskName, *, min_tpr: float = 0.95, **options: Unpack[RankingOptions]
    ) -> None:
        super().__init__(task, **options)
        self.min_tpr = validate_float("min_tpr", min_tpr, 0, 1)

    def formula(self, steps: RankingSteps) -> Array:
        return formulas.compute_fpr_at_tpr(steps, self.min_tpr)


class KolmogorovSmirnov(RankingScore):
    """The two-sample statistic of the positives' and negatives' scores, max |TPR - FPR|.

    >>> KolmogorovSmirnov("binary")([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    _point_selection = "optimum"
    formula = staticmethod(formulas.compute_kolmogorov_smirnov)


class LogAUC(RankingScore):
    """The area under the ROC curve over log(FPR), as a fraction of its maximum.

    Args:
        fpr_range: The lowest and the highest false-positive rate.

    >>> LogAUC("binary", fpr_range=(0.25, 1))([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.7500, dtype=torch.float64)
    """

    def __init__(
        self,
        task: TaskName,
        *,
        fpr_range: Sequence[float] = (0.001, 0.1),
        **options: Unpack[RankingOptions],
    ) -> None:
        super().__init__(task, **options)
        self.fpr_range = bounds = [
            validate_float("fpr_range", bound, 0, 1)
            for bound in convert_to_list("fpr_range", fpr_range)
        ]
        if len(bounds) != 2 or not 0 < bounds[0] < bounds[1]:
            raise ValueError(
                f"`fpr_range` must be (low, high), 0 < low < high, but got {fpr_range}."
            )

    def formula(self, steps: RankingSteps) -> Array:
        return formulas.compute_log_auc(steps, *self.fpr_range)


class PrecisionAtK(RankingScore):
    """The fraction of positives among the `k` highest-scoring rows.

    All rows since the last reset are ranked together, and all count if there are fewer than `k`.
    Rows that tie at rank `k` count fractionally, and a row of weight w occupies w ranks. With
    `average="samples"`, the value is the mean precision of each multilabel row's `k`
    highest-scoring labels instead, in constant memory.

    Args:
        k: The number of highest-scoring rows or, with `average="samples"`, labels.

    >>> PrecisionAtK("binary", k=3)([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.6667, dtype=torch.float64)
    """

    _needs_negatives = False
    _point_selection = "condition"
    _supported_averages = AUROC._supported_averages
    _top_label_score = "precision"

    def __init__(self, task: TaskName, *, k: int, **options: Unpack[RankingOptions]) -> None:
        self.k = validate_integer("k", k, 1)
        super().__init__(task, **options)

    def formula(self, steps: RankingSteps) -> Array:
        true_positives, row_count = formulas.count_hits_at_k(steps, self.k)
        return xp.where(steps.positives > 0, true_positives / row_count, math.nan)


class RecallAtK(RankingScore):
    """The fraction of all positives among the `k` highest-scoring rows, as in `PrecisionAtK`.

    With `average="samples"`, it is the mean recall of each multilabel row's `k` highest-scoring
    labels instead. Rows without positives are excluded from that mean.

    Args:
        k: The number of highest-scoring rows or, with `average="samples"`, labels.

    >>> RecallAtK("binary", k=2)([0.9, 0.6, 0.4, 0.1], [1, 0, 1, 0])
    tensor(0.5000, dtype=torch.float64)
    """

    _needs_negatives = False
    _point_selection = "condition"
    _supported_averages = AUROC._supported_averages
    _top_label_score = "recall"

    def __init__(self, task: TaskName, *, k: int, **options: Unpack[RankingOptions]) -> None:
        self.k = validate_integer("k", k, 1)
        super().__init__(task, **options)

    def formula(self, steps: RankingSteps) -> Array:
        true_positives, _ = formulas.count_hits_at_k(steps, self.k)
        return true_positives / steps.positives

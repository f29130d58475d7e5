"""Paired significance tests of two models on the same independent rows."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Unpack

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.arguments import validate_choice, validate_confidence_level
from torch_clfmetrics.base.results import Comparison, OutputType
from torch_clfmetrics.base.task import TaskName
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.batch.two_models import bind_positional_options
from torch_clfmetrics.formulas.placements import compute_joint_delong_variance
from torch_clfmetrics.formulas.ranking import compute_auroc
from torch_clfmetrics.intervals import policy
from torch_clfmetrics.intervals.estimates import Difference, Estimate
from torch_clfmetrics.intervals.normal import compare_aurocs
from torch_clfmetrics.intervals.proportions import compute_bonett_price_interval, run_mcnemar_test
from torch_clfmetrics.metrics.base import ClassificationMetric, Options, Values
from torch_clfmetrics.metrics.count_family import Thresholds, create_class_counts
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.estimators import get_sampling_design
from torch_clfmetrics.metrics.overrides import delegate_forward
from torch_clfmetrics.metrics.ranking_family import RankedClasses
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.predictions import DiscordantPairs
from torch_clfmetrics.statistics.scores import Scores


class PairedTest(ClassificationMetric):
    """A test of two models. A row that is invalid for either is excluded for both.

    Args:
        level: The confidence level of the result's interval, (low, high).
        independent: Declare that the rows of one sample, such as pixels, are independent, and
            that weights are frequency weights: a row of weight w counts as w rows.
    """

    _field_names = Comparison._fields

    def __init__(
        self, task: TaskName, *, level: float, independent: bool, **options: Unpack[Options]
    ) -> None:
        super().__init__(task, **options)
        if self.task.clustered:
            raise ValueError(
                f"`clustered` must be False for {type(self).__name__}, which assumes independent "
                "rows, but got True. For clusters or sampling weights, use "
                "`Compare(Accuracy(...))` or `Compare(AUROC(...))`."
            )
        self.level = validate_confidence_level(level)
        self.independent = validate_choice("independent", independent, (False, True))

    @abstractmethod
    def _compare_models(self, view: StateView, level: float) -> Comparison:
        """Run the test on the rows of `view`, with an interval at `level`."""

    def update(  # type: ignore[override]
        self,
        preds_a: Values,
        preds_b: Values,
        target: Values,
        *optional_args: Values | None,
        sample_weight: Values | None = None,
    ) -> None:
        """Add two models' outputs for the same rows. If this raises, the state is unchanged.

        `optional_args` may hold only `sample_weight`, if that is passed by position.
        """
        if optional_args:
            (sample_weight,) = bind_positional_options(
                (preds_a, preds_b), target, optional_args, sample_weight=sample_weight
            )
        dispatch_batch(
            self, [BatchInputs(preds, target, sample_weight) for preds in (preds_a, preds_b)]
        )

    def forward(  # type: ignore[override]
        self,
        preds_a: Values,
        preds_b: Values,
        target: Values,
        *optional_args: Values | None,
        sample_weight: Values | None = None,
    ) -> Any:
        """Add a batch as `update` does, and return the test's result on that batch alone."""
        if optional_args:
            (sample_weight,) = bind_positional_options(
                (preds_a, preds_b), target, optional_args, sample_weight=sample_weight
            )
        if self._forward_calls_overrides:
            return delegate_forward(self, preds_a, preds_b, target, sample_weight=sample_weight)
        model_inputs = [BatchInputs(preds, target, sample_weight) for preds in (preds_a, preds_b)]
        return dispatch_batch(self, model_inputs, evaluate=True)

    def evaluate(self, view: StateView) -> Comparison:
        return self._compare_models(view, self.level)

    def estimate(self, view: StateView) -> Estimate:
        return Difference(partial(self._compare_models, view))

    def _can_share_state(self) -> bool:
        return False

    def _check_value(self, view: StateView, value: Any) -> None:
        """Raise a `ValueError` if the rows are correlated, which would invalidate the test.

        The check is in this hook because it synchronizes with a GPU, which `forward` must not do.
        """
        policy.require_independent_rows(get_sampling_design(self, view, self.independent))


class McNemarTest(PairedTest):
    """A paired test of accuracy(a) - accuracy(b): (difference, statistic, p_value, low, high).

    With A rows that are correct only for model a and B only for model b, the statistic is
    (A - B)^2 / (A + B). The p-value is two-sided, and the interval is Bonett and Price's.
    A multilabel task gives one test per label.

    Args:
        exact: Take the p-value from the binomial distribution, and not from chi-squared.
        threshold: As for `Accuracy`.
        score_threshold: As for `Accuracy`.
        top_k: As for `Accuracy`.
        soft_targets: As for `Accuracy`, but only "top".

    >>> McNemarTest("binary")([1, 1, 1, 0, 0], [0, 0, 0, 1, 0], [1, 1, 1, 0, 0]).p_value
    tensor(0.1250, dtype=torch.float64)
    """

    def __init__(
        self,
        task: TaskName,
        *,
        level: float = 0.95,
        exact: bool = True,
        independent: bool = False,
        threshold: Thresholds = 0.5,
        score_threshold: Thresholds | None = None,
        top_k: int = 1,
        soft_targets: Literal["top"] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, level=level, independent=independent, **options)
        self.exact = validate_choice("exact", exact, (False, True))
        self._output = OutputType.TABLE if self.task.kind == "multilabel" else OutputType.VECTOR
        counts = create_class_counts(self.task, threshold, score_threshold, top_k, soft_targets)
        counts.require_integer_counts("McNemarTest")
        self._discordant_pairs = DiscordantPairs(self.task, counts)
        self.track(self._discordant_pairs)

    def _compare_models(self, view: StateView, level: float) -> Comparison:
        pair_counts = view[self._discordant_pairs]
        return Comparison(
            *run_mcnemar_test(*pair_counts, self.exact),
            *compute_bonett_price_interval(*pair_counts, level),
        )


class DeLongTest(PairedTest):
    """DeLong's paired test of AUROC(a) - AUROC(b): (difference, statistic, p_value, low, high).

    The statistic is the difference divided by its standard error, and the p-value is two-sided.

    Args:
        average: "macro" tests the mean over classes, and None tests each class.
        classes: The classes or labels to include in the result.
        thresholds: It must be None, since the test needs each row's scores.

    >>> test = DeLongTest("binary")
    >>> test([0.9, 0.8, 0.4, 0.1], [0.9, 0.3, 0.4, 0.1], [1, 1, 0, 0]).p_value
    tensor(0.4795, dtype=torch.float64)
    """

    def __init__(
        self,
        task: TaskName,
        *,
        level: float = 0.95,
        average: Literal["macro", "none"] | None = "macro",
        classes: Sequence[int] | None = None,
        independent: bool = False,
        thresholds: None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(task, level=level, independent=independent, **options)
        self._ranked_classes = RankedClasses(
            self.task,
            thresholds,
            score_thresholds=None,
            average=average,
            classes=classes,
            averages=("macro", "none", None),
        )
        self._ranked_classes.require_exact_ranking("DeLongTest")
        self._ranked_classes.scores = self._scores = Scores(self.task, model_count=2)
        self._averaging = self._ranked_classes.averaging
        self._output = OutputType.TABLE if self._averaging.average == "none" else OutputType.VECTOR
        self.track(self._scores)

    def _compare_models(self, view: StateView, level: float) -> Comparison:
        ranking_a, ranking_b = rankings = view[self._scores]
        difference = self._ranked_classes.average_classes(
            ranking_a, ranking_a.map_classes(compute_auroc) - ranking_b.map_classes(compute_auroc)
        )
        variance = compute_joint_delong_variance(rankings, self._ranked_classes.averaging)
        return compare_aurocs(difference, xp.convert_like(variance, difference), level)

    def _check_value(self, view: StateView, value: Any) -> None:
        super()._check_value(view, value)
        self._ranked_classes.warn_if_undefined(type(self).__name__, view, needs_negatives=True)

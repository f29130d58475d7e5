"""Rates and fairness ratios of a binary classifier, for each group of rows."""

import importlib
from dataclasses import replace
from typing import Any, Literal, Unpack, get_args

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice, validate_integer
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.classification.base import DropInMetric, DropInOptions
from torch_clfmetrics.formulas import counts as formulas
from torch_clfmetrics.metrics.base import Values
from torch_clfmetrics.metrics.count_family import create_class_counts
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.groups import MAX_GROUPS
from torch_clfmetrics.metrics.overrides import delegate_forward
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.counts import Counts

FairnessTask = Literal["demographic_parity", "equal_opportunity", "all"]


class DropInGroups(DropInMetric):
    """A binary count metric that is kept for each group, and whose value is a dict."""

    _output = OutputType.TABLE
    _logging_advice = "`ByGroup`, whose keys do not depend on the data"
    """The alternative that a warning suggests if Lightning cannot log the value."""
    _reads_target = True
    """Whether the value depends on `target`. If not, `target` is replaced with zeros."""

    def __init__(self, num_groups: int, threshold: float, **options: Any) -> None:
        super().__init__("binary", **options)
        group_count = validate_integer("num_groups", num_groups, 1, MAX_GROUPS)
        grouped_task = replace(self.task, num_groups=group_count)
        self.track(
            create_class_counts(
                grouped_task, threshold, score_threshold=None, top_k=1, soft_targets=None
            )
        )

    def update(self, preds: Values, target: Values, groups: Values) -> None:  # type: ignore[override]
        """Add a batch, with one group index per sample. If this raises, the state is unchanged."""
        dispatch_batch(self, (self._create_inputs(preds, target, groups),))

    def forward(self, preds: Values, target: Values, groups: Values) -> Any:  # type: ignore[override]
        """Add a batch, and return the value on that batch alone."""
        if self._forward_calls_overrides:
            return delegate_forward(self, preds, target, groups)
        return dispatch_batch(self, (self._create_inputs(preds, target, groups),), evaluate=True)

    def plot(self, val: Any = None, ax: Any = None) -> Any:  # type: ignore[override]
        """Plot `val`, by default the value of `compute`, and return the figure and the axes."""
        plot_module = importlib.import_module("torchmetrics.utilities.plot")
        value = self.compute() if val is None else val
        return plot_module.plot_single_or_multi_val(
            value, ax, lower_bound=0, upper_bound=1, name=type(self).__name__
        )

    def _create_inputs(self, preds: Any, target: Any, groups: Any) -> BatchInputs:
        if not self._reads_target:
            target = torch.zeros_like(torch.as_tensor(preds), dtype=torch.uint8)
        return BatchInputs(preds, target, groups=groups)

    def _get_group_counts(self, view: StateView) -> Counts:
        """Return the counts, each of shape (groups, 1)."""
        statistic: Any = self._statistics[0]
        # The statistic's slice of the buffer holds one accumulator per group, consecutively.
        sums = view.buffer[view.spans[statistic.key]].reshape(-1, *statistic.spec.shape)
        counts: Counts = statistic.read(sums)
        return counts

    def _has_interval(self, view: StateView) -> bool:
        return False


class BinaryGroupStatRates(DropInGroups):
    """The fractions [tp, fp, tn, fn] of each group's rows, under the keys `group_<index>`."""

    def __init__(
        self,
        num_groups: int,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        super().__init__(
            num_groups, threshold, ignore_index=ignore_index, validate_args=validate_args, **kwargs
        )

    def evaluate(self, view: StateView) -> Array:
        counts = self._get_group_counts(view)
        # The stacked shape is (groups, 5, 1). Omit the fifth count, which is the support.
        return counts.stack_counts()[:, :4, 0] / counts.total

    def _format_result(self, value: Tensor) -> dict[str, Tensor]:
        return {f"group_{index}": rates for index, rates in enumerate(value.float())}


class BinaryFairness(DropInGroups):
    """The lowest rate of any group divided by the highest rate of any group.

    Demographic parity compares the fractions of positive predictions, under the key
    `DP_<lowest>_<highest>`. Equal opportunity compares the true positive rates, under
    `EO_<lowest>_<highest>`. `<lowest>` and `<highest>` are the indices of those two groups.
    """

    def __init__(
        self,
        num_groups: int,
        task: FairnessTask = "all",
        threshold: float = 0.5,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Unpack[DropInOptions],
    ) -> None:
        validate_choice("task", task, get_args(FairnessTask))
        # The prefixes of the result's keys, one per criterion. The task "all" has both.
        self._key_prefixes = {"demographic_parity": ["DP"], "equal_opportunity": ["EO"]}.get(
            task, ["DP", "EO"]
        )
        self._reads_target = "EO" in self._key_prefixes
        super().__init__(
            num_groups, threshold, ignore_index=ignore_index, validate_args=validate_args, **kwargs
        )

    def evaluate(self, view: StateView) -> Array:
        """Return the (criteria, groups) rates, with one criterion per key prefix, "DP" or "EO"."""
        counts = self._get_group_counts(view)
        ratios = {
            "DP": formulas.compute_selection_rate(counts),
            "EO": formulas.compute_recall(counts),
        }
        rates = [
            ratios[prefix].numerator / ratios[prefix].denominator for prefix in self._key_prefixes
        ]
        # Drop the class axis, of length 1. A rate of 0/0 becomes 0.
        return xp.fill_nan(xp.stack(rates)[..., 0], 0)

    def _format_result(self, value: Tensor) -> dict[str, Tensor]:
        results = {}
        for prefix, rates in zip(self._key_prefixes, value.float(), strict=True):
            lowest_group, highest_group = int(rates.argmin()), int(rates.argmax())
            ratio = rates[lowest_group] / rates[highest_group]
            key = f"{prefix}_{lowest_group}_{highest_group}"
            results[key] = ratio.where(rates[highest_group] != 0, 0)
        return results

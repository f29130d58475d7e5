"""`ByGroup`: any metric, computed for each group of rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, get_args

import torchmetrics
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.arguments import validate_choice, validate_integer, validate_names
from torch_clfmetrics.base.description import Description
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import Interval, OutputType, map_tensors, stack_values
from torch_clfmetrics.batch import BatchInputs
from torch_clfmetrics.formulas.groups import (
    Disparity,
    average_groups,
    compute_disparity,
    compute_effective_moments,
)
from torch_clfmetrics.intervals import policy
from torch_clfmetrics.intervals.estimates import Estimate, Mean, UnsupportedReason
from torch_clfmetrics.metrics.base import ClassificationMetric, Values
from torch_clfmetrics.metrics.dispatch import dispatch_batch
from torch_clfmetrics.metrics.estimators import create_estimator, get_sampling_design
from torch_clfmetrics.metrics.grouped_collection import GroupedCollection
from torch_clfmetrics.metrics.overrides import delegate_forward
from torch_clfmetrics.metrics.samplewise import estimate_mean
from torch_clfmetrics.metrics.template import create_template, get_base_arguments
from torch_clfmetrics.state.groups import GroupViews
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import ReadScope
from torch_clfmetrics.statistics.groups import MAX_SEQUENTIAL_GROUPS, create_grouped_statistics

Reduce = Literal["mean", "weighted", "worst", "gap", "ratio"]
# The upper limit of `num_groups`. Evaluating this many groups sequentially takes about a minute.
MAX_GROUPS = 2**22
_MEAN_REDUCTIONS = ("mean", "weighted")


class GroupValues(NamedTuple):
    """The ids that had rows, in ascending order, and the value of each."""

    groups: Tensor
    values: Any


class ByGroup(ClassificationMetric):
    """A metric for each group of rows, such as each hospital or each user.

    Values are stacked on a new first axis, field by field for a named tuple. Curves are returned as
    a list. An empty group has the value of an empty state. In a collection `ByGroup` shares the
    state, and takes the `groups` of the collection's `update`.

    Args:
        metric: The metric to evaluate per group. It is copied without its state. A collection or
            a report gives a collection, with a `ByGroup` of each member.
        num_groups: The number of groups. The `groups` argument of `update` then holds one group
            index per sample or per row. Without `num_groups` or `group_names`, it holds arbitrary
            integer ids, and the result is (groups, values).
        reduce: Return the "mean" of the group values, or their mean "weighted" by rows; or the
            "worst" value, the "gap" or the "ratio", as in `disparity`. Groups whose value is NaN
            are excluded.
        group_names: Shown in keys and plots instead of the group indices. `groups` may hold
            these names.

    >>> from torch_clfmetrics import AUROC, Recall
    >>> recall = ByGroup(Recall("binary"), group_names=["young", "old"])
    >>> recall([1, 1, 1, 0], [1, 1, 1, 1], groups=["young", "young", "old", "old"])
    tensor([1.0000, 0.5000], dtype=torch.float64)
    >>> recall.disparity().worst_group
    tensor(1)
    >>> per_user = ByGroup(AUROC("binary"), reduce="mean")
    >>> per_user([0.9, 0.1, 0.5, 0.5], [1, 0, 1, 0], groups=[8071, 8071, -5, -5])
    tensor(0.7500, dtype=torch.float64)
    """

    metric: ClassificationMetric
    _traceable = True

    def __new__(cls, metric: Any = None, *args: Any, **options: Any) -> Any:
        """Return a `GroupedCollection` instead of a `ByGroup` if `metric` is a collection."""
        if not isinstance(metric, torchmetrics.MetricCollection):
            return super().__new__(cls)
        reduces_groups = options.get("reduce") is not None
        return GroupedCollection._wrap_members(
            metric, lambda member: cls(member, *args, **options), reduces_groups
        )

    def __init__(
        self,
        metric: ClassificationMetric | torchmetrics.MetricCollection,
        num_groups: int | None = None,
        *,
        reduce: Reduce | None = None,
        group_names: Sequence[str] | None = None,
    ) -> None:
        # The error for an unsupported `metric` ends with this advice.
        advice = "For a test of two models, pass a group's mask as `sample_weight`."
        super().__init__(**get_base_arguments(metric, "ByGroup", advice))
        assert isinstance(metric, ClassificationMetric)
        self.reduce = validate_choice("reduce", reduce, (None, *get_args(Reduce)))
        self.num_groups, self.group_names = _validate_groups(num_groups, group_names)
        # Bypass `__setattr__`, which would register this private copy of `metric` as a submodule.
        self.__dict__["metric"] = create_template(metric)
        # `evaluate` can be traced only if it evaluates the groups sequentially.
        self._traceable &= (
            metric._traceable
            and reduce not in _MEAN_REDUCTIONS
            and 0 < (self.num_groups or 0) <= MAX_SEQUENTIAL_GROUPS
        )
        self._logging_advice = metric._logging_advice
        self._output = metric._output
        if reduce:
            # Evaluate an empty state, to check the type of the value before any update.
            empty_value = xp.ignore_floating_point_errors(self.metric._evaluate_view)(
                StateView(self.metric._accumulator, ReadScope())
            )
            if reduce not in _MEAN_REDUCTIONS or metric._output is OutputType.CURVE:
                self._require_comparable_value(empty_value)
        elif metric._output is not OutputType.CURVE:
            # Only scalars of a fixed number of groups form a vector. A value per id cannot be
            # logged, because its length depends on the rows.
            has_indexed_scalars = self.num_groups and metric._output is OutputType.SCALAR
            self._output = OutputType.VECTOR if has_indexed_scalars else OutputType.TABLE
            if not self.num_groups and (
                metric._output is OutputType.SCALAR or any(metric._iterate_logged_entries())
            ):
                self._logging_advice = '`reduce="mean"`, or `num_groups`'
        self.track(
            *create_grouped_statistics(
                self.metric._statistics, self.num_groups, reduce == "weighted"
            )
        )
        self.to(metric.device)
        self._argument_names = metric._argument_names

    @property
    def higher_is_better(self) -> bool | None:  # type: ignore[override]
        return {"gap": False, "ratio": True}.get(str(self.reduce), self.metric.higher_is_better)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "class_names":
            self.metric.class_names = value

    def update(  # type: ignore[override]
        self,
        preds: Values,
        target: Values,
        groups: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> None:
        """Add a batch. If this raises, the state is unchanged."""
        dispatch_batch(self, (BatchInputs(preds, target, sample_weight, groups, clusters),))

    def forward(  # type: ignore[override]
        self,
        preds: Values,
        target: Values,
        groups: Values,
        sample_weight: Values | None = None,
        clusters: Values | None = None,
    ) -> Any:
        """Add a batch, and return the value on that batch alone."""
        if self._forward_calls_overrides:
            return delegate_forward(
                self, preds, target, groups, sample_weight=sample_weight, clusters=clusters
            )
        inputs = BatchInputs(preds, target, sample_weight, groups, clusters)
        return dispatch_batch(self, (inputs,), evaluate=True)

    @xp.ignore_floating_point_errors
    def disparity(self) -> Disparity:
        """Return (worst_group, worst, gap, ratio) on all rows since the reset, over all ranks.

        The worst value is the lowest, unless lower is better. `gap` is the highest value minus the
        lowest, and `ratio` is the lowest divided by the highest. Groups whose value is NaN are
        excluded.
        """
        groups, values = self._evaluate_groups(self._get_validated_view(self._handle))
        worst_group, *other_fields = self._convert_to_result(
            compute_disparity(self._require_comparable_value(values), self._lower_is_better)
        )
        if groups.ids is not None and len(groups.ids):
            # Convert the index to the group's id. An index of -1 means that every value is NaN.
            worst_group = groups.ids.to(worst_group.device)[worst_group].where(worst_group >= 0, -1)
        return Disparity(worst_group, *other_fields)

    def plot(self, val: Any = None, ax: Any = None, **options: Any) -> tuple[Any, Any]:
        """Plot `val`, by default the result of `compute`, and return (figure, axes)."""
        if self._output in (OutputType.SCALAR, OutputType.VECTOR):
            return super().plot(val, ax, **options)
        if options.get("band") is True:
            raise ValueError(
                "`band` must not be True for a plot of groups. `interval()` gives each group's "
                "bounds."
            )
        value = self.compute() if val is None else val
        if self.reduce:
            return self.metric.plot(value, ax, **options)
        group_labels = self._group_labels
        if not self.num_groups:
            group_labels, value = list(map(str, value.groups.tolist())), value.values
        if not isinstance(value, list):
            value = [map_tensors(itemgetter(index), value) for index in range(len(group_labels))]
        return self.metric.plot(dict(zip(group_labels, value, strict=True)) or None, ax, **options)

    def evaluate(self, view: StateView) -> Any:
        groups, values = self._evaluate_groups(view)
        if self.reduce in _MEAN_REDUCTIONS:
            return map_tensors(
                partial(average_groups, weights=self._get_group_weights(groups)), values
            )
        if self.reduce:
            return getattr(compute_disparity(values, self._lower_is_better), self.reduce)
        if groups.ids is None:
            return values
        if not len(groups.ids):
            # If no id occurred, one empty placeholder group was evaluated. Remove its value.
            values = [] if isinstance(values, list) else map_tensors(itemgetter(slice(0)), values)
        return GroupValues(groups.ids, values)

    def _check_value(self, view: StateView, value: Any) -> None:
        if type(self.metric)._check_value is ClassificationMetric._check_value:
            return  # The metric has no check, so the groups need not be evaluated one by one.
        groups, values = self._evaluate_groups(view)
        if groups.has_few_groups:
            for index, group_view in enumerate(groups.iterate_groups()):
                group_value = (
                    values[index]
                    if isinstance(values, list)
                    else map_tensors(itemgetter(index), values)
                )
                self.metric._check_value(group_view, group_value)
        elif (
            self.reduce not in _MEAN_REDUCTIONS
            and not isinstance(values, list)
            and any(view.counters)
        ):
            # With many groups or arbitrary ids, warn once about all groups whose value is NaN.
            first_field = values[0] if isinstance(values, tuple) else values
            if nan_group_count := int(
                (first_field != first_field).reshape(groups.group_count, -1).any(1).sum()
            ):
                warn(
                    f"{type(self.metric).__name__} has a NaN for {nan_group_count:,} of "
                    f"{groups.group_count:,} groups, which lack the rows that it needs."
                )

    def estimate(self, view: StateView) -> Estimate:
        if self.reduce not in _MEAN_REDUCTIONS:
            return UnsupportedReason.EXTREME_GROUPS
        groups, values = self._evaluate_groups(view)
        weights = self._get_group_weights(groups)
        # Fields can have different ranges, so their mean is treated as unbounded.
        if isinstance(values, tuple) or values.ndim > 2:
            stacked_values = xp.stack(values, -1) if isinstance(values, tuple) else values
            moments = compute_effective_moments(stacked_values, weights)
            estimate: Estimate = Mean(moments)
        else:
            moments = compute_effective_moments(values.reshape(groups.group_count, -1), weights)
            estimate = estimate_mean(self.metric, moments, is_per_class=values.ndim > 1)
        return estimate

    def _has_interval(self, view: StateView) -> bool:
        if self.reduce or not self.num_groups:
            return self.reduce in _MEAN_REDUCTIONS
        return self.metric._has_interval(view.select_group(0, self._statistics))

    def _compute_interval(self, view: StateView, level: float, independent: bool) -> Interval:
        if self.reduce:
            if self.reduce in _MEAN_REDUCTIONS:
                policy.require_independent_groups(
                    get_sampling_design(self.metric, view, independent)
                )
            # Each group is one independent unit. The counters are zeroed so that the policy ignores
            # the rows' correlations and weights.
            design = policy.SamplingDesign(
                type(self.metric).__name__, counters=[0.0] * len(view.counters), independent=True
            )
            bounds = policy.compute_independent_interval(
                self.estimate(view), create_estimator(self, view), design, level
            )
            _, values = self._evaluate_groups(view)
            if hasattr(values, "_fields"):  # `estimate` stacked the fields on the last axis.
                field_indices = range(len(values))
                return Interval(
                    *(
                        type(values)(*(bound[..., index] for index in field_indices))
                        for bound in bounds
                    )
                )
            return bounds
        if not self.num_groups:
            raise ValueError(
                '`interval` needs `reduce="mean"` for the mean over the groups, or `num_groups` '
                "for one interval per group, but both are None."
            )
        group_views = (
            view.select_group(index, self._statistics) for index in range(self.num_groups)
        )
        return Interval(
            *stack_values(
                [
                    self.metric._compute_interval(group_view, level, independent)
                    for group_view in group_views
                ]
            )
        )

    def _describe_value(self) -> Description:
        title = f"{type(self.metric).__name__} by group"
        return replace(
            super()._describe_value(), title=f"{title}, {self.reduce}" if self.reduce else title
        )

    def _get_init_arguments(self) -> dict[str, Any]:
        return super()._get_init_arguments() | {
            "metric": self.metric,
            "group_names": self.group_names or None,
        }

    def _get_entry_names(self) -> Sequence[int | str]:
        return self.metric._get_entry_names() if self.reduce else self._group_labels

    def _iterate_logged_entries(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        if self._output is not OutputType.TABLE:
            yield from super()._iterate_logged_entries()
        elif self.reduce:
            yield from self.metric._iterate_logged_entries()
        elif any(self.metric._iterate_logged_entries()):
            # A named tuple is indexed by field first, and then by group.
            group_axis = int(bool(self.metric._field_names) and self.metric._is_named_tuple)
            for group_index, group_label in enumerate(self._group_labels):
                for entry_label, indices in self.metric._iterate_logged_entries():
                    yield (
                        f"{group_label}/{entry_label}",
                        (*indices[:group_axis], group_index, *indices[group_axis:]),
                    )

    def _get_group_name_lists(self) -> Collection[Sequence[str]]:
        return {self.group_names} - {()}

    @property
    def _group_labels(self) -> Sequence[str]:
        return self.group_names or list(map(str, range(self.num_groups or 0)))

    @property
    def _lower_is_better(self) -> bool:
        return self.metric.higher_is_better is False

    def _evaluate_groups(self, view: StateView) -> tuple[GroupViews, Any]:
        """Return the groups and their values, which are cached per view."""
        metric = self.metric
        if metric._handle not in view.values:
            groups = GroupViews(view, self._statistics)
            if metric._stackable and groups.stackable:
                values = metric.evaluate(groups.stack_groups())
            else:
                # A compiled trace can read accumulators only if they are views of the buffer.
                group_values = list(
                    map(
                        metric._evaluate_view if groups.has_buffer_views else metric.evaluate,
                        groups.iterate_groups(),
                    )
                )
                values = (
                    group_values
                    if metric._output is OutputType.CURVE
                    else stack_values(group_values)
                )
            view.values[metric._handle] = groups, values
        result: tuple[GroupViews, Any] = view.values[metric._handle]
        return result

    def _get_group_weights(self, groups: GroupViews) -> Array | None:
        return groups.get_weights() if self.reduce == "weighted" else None

    def _require_comparable_value(self, value: Any) -> Array:
        """Return `value` if it is a single array, as ordering the groups requires, or raise."""
        if isinstance(value, list | tuple):
            raise ValueError(
                f"{type(self.metric).__name__} returns a curve or a tuple of fields, so groups "
                f"have no {'mean, ' * (self.metric._output is OutputType.CURVE)}worst, gap or "
                "ratio. Compare a single field of `compute()` instead."
            )
        return value


def _validate_groups(num_groups: int | None, names: Any) -> tuple[int | None, tuple[str, ...]]:
    """Validate `num_groups` and `group_names`. If both are None, groups are arbitrary ids."""
    if num_groups is None and names is None:
        return None, ()
    validated_names = () if names is None else validate_names("group_names", names)
    num_groups = validate_integer(
        "num_groups", len(validated_names) if num_groups is None else num_groups, 1, MAX_GROUPS
    )
    if names is not None and len(validated_names) != num_groups:
        raise ValueError(
            f"`group_names` must hold {num_groups} names, but got {validated_names!r:.200}."
        )
    return num_groups, validated_names

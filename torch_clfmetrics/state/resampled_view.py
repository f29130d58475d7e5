"""A resample of the rows, as a view that any formula can read."""

from typing import Any, cast

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.base.task import BUCKET_COUNT
from torch_clfmetrics.state.view import StateView
from torch_clfmetrics.statistics.base import Statistic
from torch_clfmetrics.statistics.ranking_resampler import RankingResampler
from torch_clfmetrics.statistics.resamples import BucketAccumulators, Resample

type _ResamplingUnits = BucketAccumulators | list[RankingResampler]
"""A statistic's data, split into the units that a resample reweights: its sums or its rankings."""


def resample_view(view: StateView, resample: Resample | None) -> StateView:
    """Return a view of the rows of `view` under `resample`, or `view` itself for None."""
    return view if resample is None else _ResampledView(view, resample)


def count_differing_buckets(
    first_view: StateView, second_view: StateView, statistic: Statistic[Any]
) -> int:
    """Count the buckets in which two models' views differ in the data of a ranking `statistic`."""
    bucket_data = []
    for view in (first_view, second_view):
        units = _get_resampling_units(view, statistic.key)
        if isinstance(units, BucketAccumulators):
            bucket_data.append(units.accumulators)
        else:
            bucket_data.append(units[0].compute_bucket_checksums())
    return int((bucket_data[0] != bucket_data[1]).reshape(BUCKET_COUNT, -1).any(1).sum())


class _ResampledView(StateView):
    """A view of `source` under `resample`.

    Its sums are NumPy arrays on every device, because they are small and read many times.
    """

    weighted = True  # A resample reweights the rows, so its counts may be fractional.

    def __init__(self, source: StateView, resample: Resample) -> None:
        vars(self).update(vars(source), values={}, _data={})
        self._source, self._resample = source, resample

    def __getitem__[Data](self, statistic: Statistic[Data]) -> Data:
        key = statistic.key
        if key not in self._data:
            tracked_statistic: Any = self.accumulator.planner.statistics[key]
            units = _get_resampling_units(self._source, key)
            if isinstance(units, BucketAccumulators):
                self._data[key] = tracked_statistic.read(self._resample.apply(units))
            else:
                self._data[key] = [resampler.resample(self._resample) for resampler in units]
        return cast("Data", self._data[key])


def _get_resampling_units(view: StateView, key: str) -> _ResamplingUnits:
    """Return `_split_into_units` of the statistic `key`, which is cached in `view`."""
    if key not in view.resampling_units:
        statistic = view.accumulator.planner.statistics[key]
        view.resampling_units[key] = _split_into_units(view, statistic)
    return cast("_ResamplingUnits", view.resampling_units[key])


def _split_into_units(view: StateView, statistic: Statistic[Any]) -> _ResamplingUnits:
    """Split a statistic into the units that a resample reweights, such as cluster buckets."""
    accumulator, task = view.accumulator, statistic.task
    if statistic.key in accumulator.stores:
        return [RankingResampler(ranking, task.clustered) for ranking in view[statistic]]
    sums = accumulator.buffer[accumulator.planner.spans[statistic.key]]
    sums_by_group = sums.reshape(-1, task.bucket_count, *statistic.spec.shape)
    group = view.scope.group or 0
    # With `per_model`, groups 0 and 1 are the two models, so `1 - group` is the other model.
    other_model_sums = xp.to_numpy(sums_by_group[1 - group]) if task.per_model else None
    return BucketAccumulators(xp.to_numpy(sums_by_group[group]), paired=other_model_sums)

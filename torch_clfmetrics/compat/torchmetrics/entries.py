"""Expose each number of a vector or a table as a metric of its own, which Lightning can log."""

import sys
from typing import Any, Self

from torch.nn import ModuleList
from torchmetrics import Metric

from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.compat.lightning.log_calls import validate_log_call
from torch_clfmetrics.compat.lightning.log_keys import (
    get_entry,
    get_logged_entries,
    is_library_metric,
)
from torch_clfmetrics.compat.torch import get_submodules
from torch_clfmetrics.compat.torchmetrics.composition import get_result_keys, iterate_leaves
from torch_clfmetrics.state.handle import MetricHandle


def add_entries(metric: Any) -> None:
    """Give a metric whose value has several loggable numbers an `Entry` submodule for each."""
    if "_entries" in get_submodules(metric):
        return
    # `get_result_keys` is empty unless `metric` is one of torchmetrics' wrappers.
    entries: list[Entry] = [WrapperEntry(metric, (key,)) for key in get_result_keys(metric)]
    if is_library_metric(metric) and metric._output is not OutputType.SCALAR:
        entries = [Entry(metric, path) for _, path in get_logged_entries(metric) or ()]
    if entries:
        metric._entries = ModuleList(entries)


def get_wrapper_entries(metric: Metric) -> dict[str, Metric]:
    """Return the `WrapperEntry` for each key of the dict that a derived `metric` computes."""
    return {entry._path[0]: entry for entry in get_submodules(metric).get("_entries", ())}


class Entry(Metric):
    """A stateless metric whose value is one number in the value of `parent_metric`.

    Args:
        parent_metric: The metric whose value has several numbers.
        path: The indices or keys that select the number, as in `value[path[0]][path[1]]`.
    """

    full_state_update = False
    parent_metric: Any

    def __init__(self, parent_metric: Any, path: tuple[Any, ...]) -> None:
        super().__init__()
        # Registering the parent as a submodule would create a cycle in the module tree.
        vars(self)["parent_metric"] = parent_metric
        self._path = path
        self._handle = MetricHandle(type(parent_metric).__name__)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.parent_metric.update(*args, **kwargs)

    def compute(self) -> Any:
        parent = self.parent_metric
        if is_library_metric(parent) and "compute" not in parent._overridden_methods:
            # Select the entry first, so that only one number is converted to the result type.
            value = parent._compute_value(self._handle)
            return parent._convert_to_result(get_entry(value, self._path))
        return get_entry(parent.compute(), self._path)

    def reset(self) -> None:
        self.parent_metric.reset()

    @property
    def device(self) -> Any:
        return self.parent_metric.device

    @property
    def _forward_cache(self) -> Any:
        """This entry of the last batch's value, which Lightning reads on every `self.log`."""
        validate_log_call(self, self.parent_metric._log_history, sys._getframe(1))
        value = self.parent_metric._handle.batch_value
        return None if value is None else get_entry(value, self._path)

    @_forward_cache.setter
    def _forward_cache(self, value: Any) -> None:
        """Ignore the None that `Metric.__init__` assigns."""

    def _apply(self, *_: Any, **__: Any) -> Self:
        """Ignore moves and casts, because only `parent_metric` has state."""
        return self

    def _wrap_compute(self, compute: Any) -> Any:
        """Omit torchmetrics' syncing and caching, which are left to `parent_metric`."""
        return compute


class WrapperEntry(Entry):
    """One number in the dict that a wrapper from torchmetrics computes."""

    @property
    def _forward_cache(self) -> Any:
        """This entry of the last batch's value, which Lightning reads on every `self.log`."""
        for _, leaf in iterate_leaves("", self.parent_metric):
            if is_library_metric(leaf):
                validate_log_call(self, vars(leaf)["_log_history"], sys._getframe(1))
        values = self.parent_metric._forward_cache
        return None if values is None else get_entry(values, self._path)

    @_forward_cache.setter
    def _forward_cache(self, value: Any) -> None:
        """Ignore the None that `Metric.__init__` assigns."""

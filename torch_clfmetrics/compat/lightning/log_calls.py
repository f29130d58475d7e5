"""Validate the calls of `self.log` that take a metric, and speed up those of `self.log_dict`."""

import re
from collections.abc import Iterator
from operator import itemgetter
from types import FrameType
from typing import Any

from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.compat.lightning.call_stack import RESULT_UPDATE, require_private_names
from torch_clfmetrics.compat.lightning.idle_ranks import require_process_group
from torch_clfmetrics.compat.lightning.log_keys import get_output_type
from torch_clfmetrics.compat.lightning.loops import get_trainer_in_step

# Matches the hooks that run once per batch, such as "training_step" and "on_test_batch_end".
_PER_BATCH_HOOK = re.compile("(on_)?(?P<stage>train|validation|test)(ing)?_(step|batch)")
# Reads the arguments of `log_dict` that Lightning compares from call to call.
_get_log_arguments = itemgetter(
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "reduce_fx",
    "enable_graph",
    "sync_dist",
    "sync_dist_group",
    "add_dataloader_idx",
    "rank_zero_only",
)


class LogHistory:
    """How Lightning has logged the metrics of one state since the last reset.

    Attributes:
        on_epoch_by_loop: Maps a description of each loop that logged the metrics, such as "the
            train loop", to whether any of its calls had `on_epoch=True`.
        log_dict_calls: The distinct `log_dict` calls. Each is a tuple of the `id` of Lightning's
            result collection, the hook's name, the data loader's index and the arguments.
        first_logged_name: The alphabetically first name that the metrics were logged under, or "".
            The ranks compare it when they sync, to check that they compute the same metrics.
    """

    def __init__(self) -> None:
        self.on_epoch_by_loop: dict[str, bool] = {}
        self.log_dict_calls: list[tuple[Any, ...]] = []
        self.first_logged_name = ""

    def clear(self) -> None:
        self.on_epoch_by_loop, self.log_dict_calls, self.first_logged_name = {}, [], ""


def validate_log_call(metric: Any, history: LogHistory, caller: FrameType) -> None:
    """Raise if Lightning logs several numbers as one, or one state for two loaders or stages.

    Lightning does not notify a metric when it is logged. It only reads the last batch's value,
    from a method of a result object whose `meta` describes the call.

    Args:
        metric: The metric whose batch value is being read.
        history: The earlier calls for its state. This call is added.
        caller: The frame that reads the value. Nothing is checked unless it is Lightning's.
    """
    meta = None
    if caller.f_code.co_name == RESULT_UPDATE.name:
        meta = getattr(caller.f_locals.get("self"), "meta", None)
    if meta is None:
        require_private_names()
        return
    output_type = get_output_type(metric) or OutputType.SCALAR
    if output_type is not OutputType.SCALAR and (
        output_type is not OutputType.VECTOR or len(metric._get_entry_names()) > 1
    ):
        raise TorchMetricsUserError(
            f"`self.log` takes one number, but the {type(metric).__name__} logged as {meta.name!r} "
            "has several. In a MetricCollection, `self.log_dict` logs each entry of a vector. "
            "Read matrices and curves from `compute()`."
        )
    history.first_logged_name = min(history.first_logged_name or meta.name, meta.name)
    # `meta.fx` is the name of the hook that called `self.log`.
    if not (hook_match := _PER_BATCH_HOOK.match(meta.fx)):
        return
    stage, loader_index = hook_match["stage"], meta.dataloader_idx
    on_epoch_by_loop = history.on_epoch_by_loop
    loop = f"the {stage} loop" if loader_index is None else f"{stage} data loader {loader_index}"
    if loop not in on_epoch_by_loop:
        require_process_group(get_trainer_in_step(), metric)
    on_epoch_by_loop[loop] = meta.on_epoch or on_epoch_by_loop.get(loop, False)
    if len(on_epoch_by_loop) > 1 and any(on_epoch_by_loop.values()):
        loop_descriptions = " and for ".join(on_epoch_by_loop)
        raise TorchMetricsUserError(
            f"One metric object is logged as {meta.name!r} for {loop_descriptions}. "
            "Lightning does not reset it in between, so one epoch value would hold the rows of "
            "both. Give each its own `clone()`, or use `torch_clfmetrics.lightning.Evaluator`."
        )


def is_log_dict_frame(caller: FrameType) -> bool:
    """Return whether `caller` is Lightning's `log_dict` in a running loop.

    It is False if the module overrides `log`, which must then receive every call.
    """
    if caller.f_code.co_name != "log_dict":
        return False
    module: Any = caller.f_locals.get("self")
    is_running = getattr(getattr(module, "_trainer", None), "_results", None) is not None
    is_lightning_method = caller.f_globals["__name__"].endswith("core.module")
    # Unless it is overridden, `log` is defined in the same Python module as `log_dict`.
    return (
        is_running
        and is_lightning_method
        and getattr(module.log, "__globals__", None) is caller.f_globals
    )


def filter_logged_metrics(
    caller: FrameType, metrics: list[tuple[str, Any]], history: LogHistory
) -> Iterator[tuple[str, Any]]:
    """Yield the metrics that must go through `self.log`, and log the others directly.

    For each metric, `self.log` validates its arguments and copies its metadata, which costs as much
    as thirty small updates. A repeated call changes only the last batch's value, so only that is
    recorded. If Lightning lacks a private name that this function uses, every metric is yielded.

    Args:
        caller: The frame of `log_dict`.
        metrics: The (name, metric) pairs to log.
        history: The earlier calls for these metrics. This call is added.
    """
    variables = caller.f_locals
    try:
        module = variables["self"]
        trainer = module.trainer
        results, hook_name = trainer._results, module._current_fx_name
        update_result, loader_index = results.update_metrics, results.dataloader_idx
        call = (id(results), hook_name, loader_index, _get_log_arguments(variables))
        # In a loop's first step, and outside its steps, `self.log` also resets earlier results.
        is_later_step = trainer._logger_connector._first_loop_iter is False
    except (AttributeError, KeyError):
        yield from metrics
        return
    is_repeated = is_later_step and call in history.log_dict_calls
    has_suffix = variables["add_dataloader_idx"] and loader_index is not None
    suffix = f".{loader_index}" if has_suffix else ""
    for name, metric in metrics:
        key = f"{hook_name}.{name}{suffix}"
        if is_repeated and getattr(results.get(key), "value", None) is metric:
            try:
                update_result(key, metric, 1)  # The batch size, 1, is unused for a metric object.
                continue
            except TypeError:  # The private method's signature has changed.
                is_repeated = False
        yield name, metric
    if call not in history.log_dict_calls:
        history.log_dict_calls.append(call)

"""The callback that updates, computes, logs and resets metrics."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from pytorch_lightning import Callback

from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.batch.lazy import snapshot_training_weights
from torch_clfmetrics.compat.lightning import loops
from torch_clfmetrics.compat.lightning.idle_ranks import (
    reject_skippable_loaders,
    require_process_group,
)
from torch_clfmetrics.compat.lightning.log_keys import (
    collect_unique_keys,
    explain_unlogged_metric,
    get_output_type,
    iterate_scalars,
)
from torch_clfmetrics.compat.torchmetrics.collection import MetricOrCollection
from torch_clfmetrics.distributed.padding_filter import PaddingFilter
from torch_clfmetrics.lightning import keys
from torch_clfmetrics.lightning.checkpoint import gather_checkpoint, restore_checkpoint
from torch_clfmetrics.lightning.intervals import IntervalLogger
from torch_clfmetrics.lightning.loggers import (
    find_image_loggers,
    is_logged_by_module,
    log_with_module,
    raise_if_overwritten,
    send_figure,
    write_to_trainer_dicts,
)
from torch_clfmetrics.metrics.cloning import clone_empty
from torch_clfmetrics.metrics.overrides import get_update_parameters
from torch_clfmetrics.metrics.padding import submit_padding_flags

# `UnifiedCallback` is the `Callback` of `lightning`, the unified package, if that is installed.
if TYPE_CHECKING:
    UnifiedCallback = object
else:
    try:  # A Trainer accepts only subclasses of its own package's `Callback`.
        from lightning.pytorch import Callback as UnifiedCallback
    except ImportError:
        UnifiedCallback = object

Stage = Literal["train", "val", "test"]
_STEP_METHODS = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class Evaluator(Callback, UnifiedCallback):
    """Updates metrics with what the steps return, and logs them at the end of each epoch.

    Steps return a dict with "preds" and "target" and, optionally, "sample_weight", "groups" and,
    for metrics with `clustered=True`, "clusters". Each stage and data loader gets its own copy of
    the metrics, and the padding of a `DistributedSampler` is excluded. Keys are `val/f1`,
    `val/recall/<class>` for a vector, and `val/f1/dataloader_idx_1` for one of several loaders.

    Args:
        metrics: A metric, a collection, or a list or dict of them. They are copied, not changed.
        stages: Which of "train", "val" and "test" to evaluate.
        extract: `extract(outputs, batch)` returns the dict, if the steps return something else. It
            may return None to skip a batch.
        prog_bar: The metric names to show in the progress bar, such as "f1", or True for all.
        figures: The names whose plots go to TensorBoard, MLflow and Weights & Biases, or True for
            all matrices and curves.
        intervals: The names whose confidence intervals to log, as `val/f1_low` and `val/f1_high`,
            or True for all that have one.
        level: The confidence level of those intervals.
        independent: Passed to each metric's `interval`. It asserts that the rows of one sample,
            such as pixels, are independent, and that a weight of k stands for k separate rows.
        separator: The character after the stage in a key, and before a data loader's index. "_"
            gives `val_f1`, which can be part of a checkpoint's file name.

    Attributes:
        results: The latest value of every metric, matrices and curves included, by key, such as
            `val/recall`. A vector is one entry. Each evaluation replaces it with a new dict.

    >>> from pytorch_lightning import Trainer
    >>> from torch_clfmetrics import F1Score
    >>> evaluator = Evaluator({"f1": F1Score("binary")}, prog_bar="f1")
    >>> trainer = Trainer(callbacks=[evaluator], logger=False)
    """

    def __init__(
        self,
        metrics: MetricOrCollection
        | Sequence[MetricOrCollection]
        | Mapping[str, MetricOrCollection],
        *,
        stages: Stage | Collection[Stage] = ("val", "test"),
        extract: Callable[[Any, Any], Mapping[str, Any] | None] | None = None,
        prog_bar: keys.KeySelection = False,
        figures: keys.KeySelection = True,
        intervals: keys.KeySelection = False,
        level: float = 0.95,
        independent: bool = False,
        separator: Literal["/", "_"] = "/",
    ) -> None:
        self._separator = validate_choice("separator", separator, ("/", "_"))
        self._template = clone_empty(metrics)
        self.stages = [
            validate_choice("stages", stage, get_args(Stage))
            for stage in keys.convert_to_name_list(stages)
        ]
        if extract is not None and not callable(extract):
            raise ValueError(
                f"`extract` must be a function of (outputs, batch), but got {extract!r}."
            )
        self.extract = extract
        members = keys.get_members(self._template)
        matrix_and_curve_names = [
            name
            for name, metric in members.items()
            if get_output_type(metric) in (OutputType.TABLE, OutputType.CURVE)
        ]
        self._progress_bar_names = (
            None if prog_bar is True else keys.validate_selection("prog_bar", prog_bar, members)
        )
        """The names of the metrics in the progress bar, or None for all."""
        self._plotted_names = (
            matrix_and_curve_names
            if figures is True
            else keys.validate_selection("figures", figures, members)
        )
        self._intervals = IntervalLogger(members, intervals, level, independent)
        update_parameters = get_update_parameters(self._template)
        self._parameter_names = [parameter.name for parameter in update_parameters]
        # A step may use the key "clusters" for something else, so it is normally not passed to a
        # metric without `clustered=True`. It is passed if intervals are logged without
        # `independent`, so that `update` raises: intervals that ignore clusters are too narrow.
        if not self._template._accepts_clusters and (independent or not intervals):
            self._parameter_names = [name for name in self._parameter_names if name != "clusters"]
        self._required_parameters = [
            parameter.name
            for parameter in update_parameters
            if parameter.default is parameter.empty
        ]
        self._state_key = loops.generate_state_key(self, stages=self.stages, metrics=list(members))
        self.results: dict[str, Any] = {}
        self._names_checked_for_warning: set[str] = set()
        """The names of the metrics that have already been checked for a "not logged" warning."""
        self._directly_written_keys: list[str] = []
        """The keys that this evaluation has passed to `write_to_trainer_dicts`, not to `log`."""
        self._metric_copies: dict[tuple[str, int], Any] = {}
        """The copy of the metrics for each (stage, data loader index)."""
        self._padding_filters: dict[tuple[str, int], PaddingFilter] = {}
        self._returned_copy_keys: set[tuple[str, int]] = set()
        """The keys of the copies that `self.metrics()` has returned, which must not be reset."""
        self._trainer_in_epoch: Any = None
        """The trainer, while it is in the middle of a training epoch."""
        self._loaded_checkpoint: dict[str, Any] | None = None

    def metrics(self, stage: Stage, dataloader_idx: int = 0) -> Any:
        """Return the copy that holds a stage's latest epoch, for `interval`, `plot` or a report.

        Later epochs do not change the returned object.

        Args:
            stage: "train", "val" or "test".
            dataloader_idx: The index of the stage's data loader.
        """
        if (stage, dataloader_idx) not in self._metric_copies:
            raise ValueError(
                f"Data loader {dataloader_idx} of stage {stage!r} has not been evaluated in this "
                "process. The evaluated (stage, dataloader_idx) pairs are "
                f"{list(self._metric_copies)}."
            )
        self._returned_copy_keys.add((stage, dataloader_idx))
        return self._metric_copies[stage, dataloader_idx]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded_checkpoint, self._directly_written_keys = None, []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint, self._loaded_checkpoint = self._loaded_checkpoint, None
        # Keep the accumulated rows only if the same trainer continues its unfinished epoch.
        if self._trainer_in_epoch is not trainer or checkpoint is not None:
            self._trainer_in_epoch = None
            self._start_epoch("train", trainer, loader_count=1)
        if checkpoint is None or "train" not in self.stages:
            return
        try:
            self._metric_copies["train", 0] = restore_checkpoint(
                self._template, checkpoint, trainer
            )
        except (ValueError, RuntimeError) as error:
            warn(f"This epoch's training metrics start empty. {error}")
        else:
            self._trainer_in_epoch = trainer

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # `on_train_batch_end` receives the step's outputs only after the optimizer has changed the
        # weights, but `LazyLogits` must be computed with the weights of the forward pass.
        if "train" in self.stages:
            snapshot_training_weights()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "train" not in self.stages:
            return
        # `on_train_epoch_start` is unreliable: a resumed run can start an epoch without it.
        if batch_idx == 0:
            self._start_epoch("train", trainer, loader_count=1)
        self._trainer_in_epoch = trainer
        # Under automatic optimization, a step without outputs has skipped its batch.
        if outputs or not pl_module.automatic_optimization:
            self._update_metrics("train", trainer, outputs, batch, batch_idx, 0)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._trainer_in_epoch is not None:
            # A progress bar may have made rank 0 alone start to sync the module's logged metrics.
            # Reading this property makes the other ranks join that collective first.
            _ = trainer.callback_metrics
            self._finish_epoch("train", trainer, loader_count=1)
        # This hook also runs if `max_steps` stops an epoch early. A later run continues that epoch.
        if trainer.is_last_batch:
            self._trainer_in_epoch = None

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(_get_stage(trainer), trainer, loops.count_sequential_loaders(trainer))

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._update_metrics(
            _get_stage(trainer), trainer, outputs, batch, batch_idx, dataloader_idx
        )

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_epoch(_get_stage(trainer), trainer, loops.count_sequential_loaders(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        written_keys, self._directly_written_keys = self._directly_written_keys, []
        raise_if_overwritten(trainer, written_keys)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        """Return all ranks' rows of an unfinished training epoch. Every rank must call it."""
        trainer = self._trainer_in_epoch
        return (
            {} if trainer is None else gather_checkpoint(self._metric_copies["train", 0], trainer)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_checkpoint = state_dict

    def _start_epoch(self, stage: Stage, trainer: Any, loader_count: int) -> None:
        """Provide an empty copy of the metrics and a new padding filter for each data loader."""
        if stage not in self.stages:
            return
        require_process_group(trainer, self._template)
        if stage != "train":
            reject_skippable_loaders(trainer)
        for loader_index in range(loader_count):
            copy_key = (stage, loader_index)
            if copy_key not in self._metric_copies:
                self._metric_copies[copy_key] = self._template.clone()
            elif copy_key in self._returned_copy_keys:
                self._metric_copies[copy_key] = self._metric_copies[copy_key].clone()
            self._returned_copy_keys.discard(copy_key)
            self._metric_copies[copy_key].to(trainer.strategy.root_device).reset()
            self._padding_filters[copy_key] = PaddingFilter()

    def _update_metrics(
        self,
        stage: Stage,
        trainer: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        loader_index: int,
    ) -> None:
        if stage not in self.stages:
            return
        if self.extract is not None and (outputs := self.extract(outputs, batch)) is None:
            return
        step_outputs = outputs if isinstance(outputs, Mapping) else {}
        arguments = {
            name: step_outputs[name]
            for name in self._parameter_names
            if step_outputs.get(name) is not None
        }
        if not all(name in arguments for name in self._required_parameters):
            raise ValueError(self._describe_expected_outputs(stage, outputs))
        loader_batches = (
            loops.split_batch(trainer, batch, batch_idx) if trainer.world_size > 1 else ()
        )
        update = self._metric_copies[stage, loader_index].update
        self._padding_filters[stage, loader_index].update_without_padding(
            update, arguments, loader_batches
        )

    def _describe_expected_outputs(self, stage: Stage, outputs: Any) -> str:
        """Return the error message for step `outputs` that lack a required key."""
        function_name = _STEP_METHODS[stage] if self.extract is None else "extract"
        required_keys = ["loss"] * (function_name == "training_step") + self._required_parameters
        expected = ", ".join(f'"{name}": ...' for name in required_keys)
        received = "None" if outputs is None else type(outputs).__name__
        if isinstance(outputs, Mapping):
            received = f"keys {[key for key, value in outputs.items() if value is not None]}"
        message = (
            f"The Evaluator needs `{function_name}` to return {{{expected}}}, but got {received}."
        )
        if self.extract is not None:
            return message
        return (
            f"{message} Return that dict, or build it in "
            "`Evaluator(..., extract=lambda outputs, batch: ...)`."
        )

    def _finish_epoch(self, stage: Stage, trainer: Any, loader_count: int) -> None:
        """Compute and log the metrics of `stage`. A sanity check computes them without logging."""
        if stage not in self.stages:
            return
        # If one rank could not exclude its sampler's padding, make all ranks raise together.
        for loader_index in range(loader_count if trainer.world_size > 1 else 0):
            copy_key = (stage, loader_index)
            submit_padding_flags(
                self._padding_filters[copy_key],
                self._metric_copies[copy_key],
                trainer.strategy.root_device,
            )
        if trainer.sanity_checking:
            with warnings.catch_warnings():
                # The few batches of a sanity check may lack some classes, so suppress all warnings
                # except those about `from_logits`, which indicate a wrong argument.
                warnings.filterwarnings("ignore", "(?!.*from_logits)", UserWarning)
                for loader_index in range(loader_count):
                    # Discard the copy, because torchmetrics' `MinMaxMetric` would keep its minimum
                    # and maximum after a reset.
                    keys.compute_values(metrics := self._metric_copies.pop((stage, loader_index)))
                    # An unsupported interval should raise now, and not after the first epoch.
                    self._intervals.compute_bounds(metrics)
            self._start_epoch(stage, trainer, loader_count)
            return
        self.results = {
            key: value for key, value in self.results.items() if not key.startswith(stage)
        }
        for loader_index in range(loader_count):
            self._log_results(stage, trainer, loader_index, has_multiple_loaders=loader_count > 1)

    def _log_results(
        self, stage: Stage, trainer: Any, loader_index: int, has_multiple_loaders: bool
    ) -> None:
        metrics = self._metric_copies[stage, loader_index]
        members = keys.get_members(metrics)
        prefix = f"{stage}{self._separator}"
        suffix = f"{self._separator}dataloader_idx_{loader_index}" if has_multiple_loaders else ""
        scalar_items: list[tuple[str, Any]] = []
        progress_bar_keys: list[str] = []
        # The elements are (logged name, member name, value). The two names differ only for the
        # bounds of an interval.
        values = [(name, name, value) for name, value in keys.compute_values(metrics).items()]
        for logged_name, name, value in values + self._intervals.compute_bounds(metrics):
            self.results[f"{prefix}{logged_name}{suffix}"] = value
            scalars = iterate_scalars(f"{prefix}{logged_name}", members.get(name), value)
            metric_items = [(f"{key}{suffix}", scalar) for key, scalar in scalars]
            scalar_items += metric_items
            if (
                not metric_items
                and name not in self._names_checked_for_warning
                and trainer.is_global_zero
            ):
                self._names_checked_for_warning.add(name)
                is_plotted = name in self._plotted_names and bool(find_image_loggers(trainer))
                if reason := explain_unlogged_metric(name, members.get(name), value, is_plotted):
                    warn(reason)
            if self._progress_bar_names is None or name in self._progress_bar_names:
                progress_bar_keys += [key for key, _ in metric_items]
        scalars_by_key = collect_unique_keys(scalar_items)
        # With one loader, `write_to_trainer_dicts` is only an optimization. Use `log` if Lightning
        # lacks the private attribute that `write_to_trainer_dicts` needs, or if the module logs one
        # of the same keys.
        needs_log = not has_multiple_loaders and (
            not loops.supports_printed_columns(trainer)
            or is_logged_by_module(trainer, scalars_by_key)
        )
        if stage == "train" or needs_log:
            log_with_module(trainer, scalars_by_key, progress_bar_keys)
        else:
            write_to_trainer_dicts(trainer, loader_index, scalars_by_key, progress_bar_keys)
            self._directly_written_keys += scalars_by_key
        for name in self._plotted_names if trainer.is_global_zero else ():
            key = f"{prefix}{name}{suffix}"
            send_figure(trainer, key, members[name], self.results[key])


def _get_stage(trainer: Any) -> Stage:
    return "test" if trainer.testing else "val"

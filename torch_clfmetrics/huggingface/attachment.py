"""Update metrics inside the Trainer's evaluation loop, from each rank's own batches."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer

from torch_clfmetrics.base.arguments import validate_choice
from torch_clfmetrics.compat.torchmetrics.collection import MetricOrCollection
from torch_clfmetrics.distributed.collectives import require_metric_sync
from torch_clfmetrics.distributed.loader_batches import LoaderBatch
from torch_clfmetrics.distributed.padding_filter import PaddingFilter
from torch_clfmetrics.huggingface import outputs as model_outputs
from torch_clfmetrics.huggingface.label_shift import infer_label_shift
from torch_clfmetrics.huggingface.loaders import remove_loader_padding
from torch_clfmetrics.huggingface.outputs import IGNORE_INDEX
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.cloning import clone_empty
from torch_clfmetrics.metrics.groups import ByGroup
from torch_clfmetrics.metrics.padding import submit_padding_flags
from torch_clfmetrics.metrics.scalars import as_numbers, get_members_by_key

# The Trainer's public methods that an attachment replaces with its own `_<name>`.
_REPLACED_METHODS = (
    "get_eval_dataloader",
    "get_test_dataloader",
    "evaluation_loop",
    "prediction_step",
    "compute_loss",
)

type Extract = Callable[[Any, Any], Mapping[str, Any] | None]
"""The type of the argument `extract` of `attach`, a function of (outputs, batch)."""


def attach(
    trainer: Trainer,
    metrics: MetricOrCollection | Sequence[MetricOrCollection] | Mapping[str, MetricOrCollection],
    *,
    shift_labels: bool | None = None,
    extract: Extract | None = None,
) -> "Attachment":
    """Make `evaluate`, `predict` and evaluation during `train` report metrics, as floats.

    Keys are `eval_f1`, `eval_recall/<class>` for a vector, and `eval_<set>_f1` for one of several
    evaluation sets. Logits are neither gathered nor kept. A second call with the same `trainer`
    replaces the metrics of the first call.

    Args:
        trainer: The Trainer, whose evaluation methods are replaced in place.
        metrics: A metric, a collection, or a list or dict of them. They are copied, not changed.
        shift_labels: Whether each position predicts the next label. By default, the model's
            architecture or its loss determines that, and a `ValueError` is raised if neither does.
        extract: `extract(outputs, batch)` returns a dict with "preds" and "target" and, optionally,
            "sample_weight", "groups" and "clusters". It may return None to skip a batch.

    Returns:
        The attachment, which gives access to the metrics of each evaluation set.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"`attach` takes a `transformers.Trainer` as `trainer`, but got {trainer!r:.100}. For "
            "Lightning, use `torch_clfmetrics.lightning.Evaluator`."
        )
    attachment = Attachment(trainer, metrics, shift_labels, extract)
    for name in _REPLACED_METHODS:
        setattr(trainer, name, getattr(attachment, f"_{name}"))
    return attachment


@dataclass
class _EvaluationLoop:
    """The progress of one pass over an evaluation set."""

    metrics: Any
    loader: Any
    padding_filter: PaddingFilter
    batch_index: int = -1
    """The index of the current batch, or -1 before the first batch."""
    last_updated_index: int = -1
    """The index of the latest batch that was passed to `_update_metrics`, or -1."""


class Attachment:
    """The result of `attach`. It keeps a copy of the metrics for each evaluation set."""

    def __init__(
        self, trainer: Any, metrics: Any, shift_labels: bool | None, extract: Extract | None
    ) -> None:
        self._trainer, self._template = trainer, clone_empty(metrics)
        self._shift_labels = validate_choice("shift_labels", shift_labels, (None, False, True))
        if extract is not None and not callable(extract):
            raise ValueError(
                f"`extract` must be a function of (outputs, batch), but got {extract!r}."
            )
        if extract is not None and shift_labels is not None:
            raise ValueError(
                f"`extract` gives the final target, so `shift_labels` must be None, but got "
                f"{shift_labels!r}. Shift the labels in `extract`."
            )
        self._extract = extract
        # After an earlier `attach`, the Trainer's methods are bound methods of that attachment.
        previous_attachment = getattr(trainer.evaluation_loop, "__self__", None)
        self._original_methods: dict[str, Callable[..., Any]] = (
            previous_attachment._original_methods
            if isinstance(previous_attachment, Attachment)
            else {name: getattr(trainer, name) for name in _REPLACED_METHODS}
        )
        members = get_members_by_key(self._template)
        if getattr(self._template, "_compares_two_models", False):
            raise TypeError(
                "A Trainer has one model, so `metrics` must evaluate one, but got the two-model "
                f"metric {type(metrics).__name__}. Call `trainer.predict` for each model, and pass "
                "both logits to its `update`."
            )
        if "loss" in members:
            raise ValueError(
                'The Trainer reports a "loss" of its own, so `metrics` must not have that key. '
                "Rename that metric."
            )
        native_metrics = [
            metric for metric in members.values() if isinstance(metric, ClassificationMetric)
        ]
        # If any metric's `ignore_index` differs from `IGNORE_INDEX`, labels equal to `IGNORE_INDEX`
        # get a weight of 0. That requires all members to be native, that is, from this library,
        # because other metrics take no weights.
        self._masks_ignored_labels = len(native_metrics) == len(members) and any(
            metric.task.ignore_index != IGNORE_INDEX for metric in native_metrics
        )
        update_parameters = inspect.signature(self._template.update).parameters
        self._optional_parameters = [
            key for key in ("sample_weight", "groups", "clusters") if key in update_parameters
        ]
        self._is_column_used = {
            "sample_weight": bool(native_metrics),
            "groups": any(isinstance(metric, ByGroup) for metric in native_metrics),
            "clusters": any(metric._accepts_clusters for metric in native_metrics),
        }
        self._dataset_columns: Collection[str] = ()
        """The columns of the latest data set, before the Trainer has removed any."""
        self._metrics_by_prefix: dict[str, Any] = {}
        """The metrics of each evaluation set's latest evaluation, by `metric_key_prefix`."""
        self._loop: _EvaluationLoop | None = None
        """The running evaluation, or None outside `evaluation_loop`."""
        _validate_sequence_parallelism(trainer, native_metrics)
        require_metric_sync(trainer.args.world_size, native_metrics, ValueError)
        _set_class_names(native_metrics, getattr(trainer.model, "config", None))
        _set_greater_is_better(trainer.args, members)

    def metrics(self, prefix: str = "eval") -> Any:
        """Return the copy of the metrics that holds the latest evaluation of one evaluation set.

        Use it for `interval`, `plot` or a report. Later evaluations do not change it.

        Args:
            prefix: The prefix of the set's keys: `eval`, `eval_<set>`, or `test` after `predict`.
        """
        if prefix not in self._metrics_by_prefix:
            raise ValueError(
                f"`prefix` must name an evaluated set, but {prefix!r} has not been evaluated. "
                f"The evaluated prefixes are {list(self._metrics_by_prefix)}."
            )
        return self._metrics_by_prefix[prefix]

    def _get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self._original_methods["get_eval_dataloader"](eval_dataset)
        default_dataset = self._trainer.eval_dataset
        dataset = default_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._dataset_columns = _get_column_names(default_dataset if dataset is None else dataset)
        return loader

    def _get_test_dataloader(self, test_dataset: Any) -> Any:
        self._dataset_columns = _get_column_names(test_dataset)
        return self._original_methods["get_test_dataloader"](test_dataset)

    def _evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Run the Trainer's loop with a new copy of the metrics, and report their values."""
        metrics = self._template.clone().to(self._trainer.args.device)
        self._metrics_by_prefix[metric_key_prefix] = metrics
        metrics.reset()
        try:
            with remove_loader_padding(self._trainer, dataloader) as loader:
                loop = self._loop = _EvaluationLoop(metrics, loader, PaddingFilter())
                output = self._original_methods["evaluation_loop"](
                    loader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
        finally:
            self._loop = None
        if loop.last_updated_index < 0 <= loop.batch_index:
            # There were batches, but none had labels. Only `Trainer.predict`, which passes this
            # `description`, allows that.
            if description == "Prediction":
                return output
            raise ValueError(
                f"Metrics need labels, but the batches hold no {self._trainer.label_names}. Add "
                "them, or list the label columns in `TrainingArguments(label_names=...)`."
            )
        submit_padding_flags(loop.padding_filter, metrics, self._trainer.args.device)
        metric_values = {
            f"{metric_key_prefix}_{key}": value for key, value in as_numbers(metrics).items()
        }
        if duplicate_keys := sorted(metric_values.keys() & output.metrics.keys()):
            raise ValueError(
                f"The Trainer or `compute_metrics` also gives {duplicate_keys}. Rename those keys "
                "in `metrics` or in `compute_metrics`."
            )
        output.metrics.update(metric_values)
        return output

    def _prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the Trainer's step, and update the metrics if `_compute_loss` has not done so."""
        loop, original_method = self._loop, self._original_methods["prediction_step"]
        if loop is None:
            return original_method(model, inputs, *args, **kwargs)
        loop.batch_index += 1
        original_inputs = dict(inputs)  # A step may remove the labels from `inputs`.
        labelled_outputs: list[Any] = []

        def record_outputs(_module: Any, _args: Any, model_inputs: Any, outputs: Any) -> None:
            if (
                loop.last_updated_index < loop.batch_index
                and self._get_labels(model_inputs) is not None
            ):
                labelled_outputs.append(outputs)

        with model.register_forward_hook(record_outputs, with_kwargs=True):
            result = original_method(model, inputs, *args, **kwargs)
        if loop.last_updated_index == loop.batch_index or self._get_labels(original_inputs) is None:
            return result
        # The step has not called `compute_loss`. It may have called the model directly, in which
        # case the hook has recorded the outputs, or it may have called `generate`.
        if len(labelled_outputs) == 1:
            self._update_metrics(loop, original_inputs, labelled_outputs[0], None)
        else:
            # `Trainer.prediction_step` calls `_compute_loss`, which updates the metrics.
            Trainer.prediction_step(
                self._trainer, model, original_inputs, prediction_loss_only=True
            )
        return result

    def _compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        """Compute the Trainer's loss and, once per evaluation batch, update the metrics."""
        loop, original_method = self._loop, self._original_methods["compute_loss"]
        needs_update = loop is not None and loop.last_updated_index < loop.batch_index
        if loop is None or not needs_update or self._get_labels(inputs) is None:
            return original_method(model, inputs, return_outputs, *args, **kwargs)
        # Remove `skip_logits`, with which a fused loss would return no logits.
        inputs = {name: value for name, value in inputs.items() if name != "skip_logits"}
        # True is `return_outputs`. `inputs` is copied, because the call may remove its labels.
        loss, outputs = original_method(model, dict(inputs), True, *args, **kwargs)
        self._update_metrics(loop, inputs, outputs, kwargs.get("num_items_in_batch"))
        return (loss, outputs) if return_outputs else loss

    def _get_labels(self, inputs: Mapping[str, Any]) -> Any:
        """Return the tensor of labels in the batch `inputs`, or None if it has none."""
        label_names = self._trainer.label_names
        if "labels" not in label_names and len(label_names) > 1:
            raise ValueError(
                f"Metrics take one tensor of labels, but the model has {label_names} as its "
                "`label_names`."
            )
        return inputs.get(
            "labels" if "labels" in label_names or not label_names else label_names[0]
        )

    def _update_metrics(
        self, loop: _EvaluationLoop, inputs: Mapping[str, Any], outputs: Any, token_count: Any
    ) -> None:
        """Update the metrics of `loop` with one batch, without its sampler padding.

        Args:
            loop: The running evaluation.
            inputs: The batch, including its labels.
            outputs: The model's outputs for `inputs`.
            token_count: The Trainer's `num_items_in_batch`, which divides the summed loss, or None.
        """
        is_first_batch, loop.last_updated_index = loop.last_updated_index < 0, loop.batch_index
        if self._extract is None:
            extracted = {**inputs, **self._extract_logits_and_target(inputs, outputs, token_count)}
        elif (result := self._extract(outputs, inputs)) is None:
            return
        elif isinstance(result, Mapping) and result.keys() >= {"preds", "target"}:
            extracted = {**inputs, **result}
        else:
            raise ValueError(
                f'`extract` must return {{"preds": ..., "target": ...}}, but got {result!r:.100}.'
            )
        logits, device = extracted["preds"], extracted["preds"].device
        target = extracted["target"].to(device)
        arguments = {
            name: extracted[name].to(device)
            for name in self._optional_parameters
            if extracted.get(name) is not None
        }
        if is_first_batch:
            self._require_columns(arguments)
        if self._masks_ignored_labels and not target.is_floating_point():
            arguments["sample_weight"] = _mask_ignored_labels(
                arguments.get("sample_weight"), target
            )
        if model_outputs.has_token_axis(logits, target) and logits.shape[1] == logits.shape[2]:
            # With as many tokens as classes, axis 1 or axis 2 could be the class axis. After an
            # axis of size 1 is inserted, only the last axis can be.
            logits = logits[:, None]
        loop.padding_filter.update_without_padding(
            loop.metrics.to(device).update,
            {"preds": logits, "target": target, **arguments},
            [LoaderBatch(loop.loader, inputs, loop.batch_index)],
        )

    def _require_columns(self, arguments: Collection[str]) -> None:
        """Raise if `arguments` lacks a column that the data set has and the metrics would use."""
        expected_columns = (
            name
            for name, is_used in self._is_column_used.items()
            if is_used and name in self._dataset_columns
        )
        if missing_columns := [name for name in expected_columns if name not in arguments]:
            raise ValueError(
                f"The data set has {missing_columns}, but the batches do not, so the metrics would "
                "ignore them. The Trainer removes columns that the model's `forward` does not "
                "name, and a collator may drop them too. Set `remove_unused_columns=False`, or "
                "remove them from the data set."
            )

    def _extract_logits_and_target(
        self, inputs: Mapping[str, Any], outputs: Any, token_count: Any
    ) -> dict[str, Tensor]:
        """Return "preds" and "target" if the user has passed no `extract` function."""
        model_logits = model_outputs.extract_logits(outputs)
        labels = self._get_labels(inputs).to(model_logits.device)
        logits = model_outputs.preprocess_logits(self._trainer, outputs, model_logits, labels)
        # Unlike the flag of `attach`, a batch's "shift_labels" is a tensor of shifted labels.
        if inputs.get("shift_labels") is not None:
            return {"preds": logits, "target": inputs["shift_labels"]}
        if model_outputs.has_token_axis(logits, labels):
            if self._shift_labels is None:
                self._shift_labels = infer_label_shift(
                    self._trainer, outputs, model_logits, labels, token_count
                )
            labels = model_outputs.shift_to_next_token(labels) if self._shift_labels else labels
        elif logits.ndim == labels.ndim + 1 > 2 and labels.shape[1:] not in (
            logits.shape[1:-1],
            logits.shape[2:],
        ):
            # The shapes match neither if the class axis is last, nor if it is at index 1.
            raise ValueError(
                f"The logits have shape {tuple(logits.shape)}, but the labels have shape "
                f"{tuple(labels.shape)}. Align them with `attach(..., extract=lambda outputs, "
                "batch: ...)`."
            )
        return {"preds": logits, "target": labels}


def _validate_sequence_parallelism(trainer: Any, metrics: Sequence[ClassificationMetric]) -> None:
    """Raise if the Trainer splits sequences over ranks, and a metric needs whole samples."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    # `cp_size` and `sp_size` are the degrees of context parallelism and sequence parallelism.
    shard_count = getattr(config, "cp_size", 1) * getattr(config, "sp_size", 1)
    for metric in metrics if shard_count > 1 else ():
        if metric._accumulator.planner.needs_whole_samples:
            raise ValueError(
                f"The Trainer splits each sequence over {shard_count} ranks, but "
                f"{type(metric).__name__} or another of `metrics` needs whole samples. Remove the "
                "per-sample metrics, or evaluate without context and sequence parallelism."
            )


def _get_column_names(dataset: Any) -> Collection[str]:
    """Return the column names of `dataset`, without consuming an iterable data set."""
    if names := getattr(dataset, "column_names", None):
        return list(names)
    is_indexable = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset | Mapping)
    first_sample = dataset[0] if is_indexable and len(dataset) else None
    return list(first_sample) if isinstance(first_sample, Mapping) else ()


def _mask_ignored_labels(weights: Tensor | None, target: Tensor) -> Tensor:
    """Return `weights`, or ones, with 0 wherever the model's loss ignores the label."""
    is_counted = target != IGNORE_INDEX
    if weights is None:
        return is_counted
    # Append axes of size 1, so that a weight per sample broadcasts over its positions.
    return is_counted * weights.reshape(*weights.shape, *[1] * (is_counted.ndim - weights.ndim))


def _set_class_names(metrics: Sequence[ClassificationMetric], config: Any) -> None:
    """Take class names from `config.id2label`, unless it holds only the default placeholders."""
    names = getattr(config, "id2label", None) or {}
    if all(name == f"LABEL_{index}" for index, name in names.items()):
        return
    for metric in metrics:
        class_count = 2 if metric.task.kind == "binary" else metric.task.width
        if metric.class_names is None and sorted(names) == list(range(class_count)):
            metric.class_names = [names[index] for index in range(class_count)]


def _set_greater_is_better(training_args: Any, members: Mapping[str, Any]) -> None:
    """Set `greater_is_better` from the metric that `metric_for_best_model` names.

    The Trainer assumes that higher is better unless the name ends in "loss", even for perplexity.
    """
    monitored_key = training_args.metric_for_best_model
    if monitored_key is None or training_args.greater_is_better == monitored_key.endswith("loss"):
        return  # No metric is monitored, or the user has overridden the Trainer's default.
    # `monitored_key` matches as `[<prefix>_]<key>` or `[<prefix>_]<key>/<class>`. The longest
    # matching key is applied last, and so takes precedence.
    for key in sorted(members, key=len):
        if f"_{monitored_key}".endswith(f"_{key}") or f"_{key}/" in f"_{monitored_key}":
            higher_is_better = members[key].higher_is_better
            if higher_is_better is not None:
                training_args.greater_is_better = higher_is_better

"""Report the invalid values that the kernels have counted and excluded."""

from collections.abc import Sequence
from typing import Any

from torch_clfmetrics.base.messages import warn
from torch_clfmetrics.base.task import SUM_TOLERANCE, Task
from torch_clfmetrics.kernels.spec import ValidationCounter
from torch_clfmetrics.state.handle import HasFormula
from torch_clfmetrics.statistics.base import Statistic

# With fewer rows than this, all logits may lie in [0, 1] by chance.
_MIN_ROWS_FOR_LOGIT_WARNING = 8


def get_error_counters(statistics: Sequence[Statistic[Any]]) -> list[ValidationCounter]:
    """Return the validation counters of the rows that a metric over `statistics` must exclude."""
    error_counters = [
        ValidationCounter.INVALID_WEIGHT,
        ValidationCounter.INVALID_GROUP,
        ValidationCounter.INVALID_TARGET,
        ValidationCounter.INVALID_PREDICTION,
    ]
    specs = [statistic.spec for statistic in statistics]
    if any(spec.requires_probabilities and not spec.allows_unnormalized for spec in specs):
        error_counters.append(ValidationCounter.NOT_PROBABILITY)
    elif any(spec.requires_probabilities for spec in specs):
        error_counters.append(ValidationCounter.OUT_OF_RANGE)
    if not all(spec.accepts_soft_targets for spec in specs):
        error_counters.append(ValidationCounter.SOFT_TARGET)
    return error_counters


def raise_on_invalid_inputs(metric: HasFormula, counters: list[float]) -> None:
    """Raise a `ValueError` if `counters` show invalid rows, or warn under `on_invalid="skip"`."""
    metric_name, task = metric._handle.name, metric._statistics[0].task
    # The counters before `USABLE` count invalid values. If all are 0, the only remaining check is
    # the warning below, about `from_logits=True` without any score outside [0, 1].
    is_valid = not any(counters[: ValidationCounter.USABLE])
    if is_valid and (counters[ValidationCounter.OUT_OF_RANGE] or not task.from_logits):
        return
    error_counters = get_error_counters(metric._statistics)
    causes = " ".join(
        _describe_error(counter, task).format(_format_row_count(int(counters[counter]), task))
        for counter in error_counters
        if counters[counter]
    )
    if causes and metric.on_invalid != "skip":
        raise ValueError(
            f"{metric_name} got invalid values. {causes} The other rows are intact: to compute on "
            'those alone, use `on_invalid="skip"`.'
        )
    if causes:
        warn(f"{metric_name} skipped invalid values. {causes}")
    if (
        task.from_logits
        and ValidationCounter.NOT_PROBABILITY in error_counters
        and counters[ValidationCounter.USABLE] >= _MIN_ROWS_FOR_LOGIT_WARNING
        and not counters[ValidationCounter.OUT_OF_RANGE]
    ):
        warn(
            f"{metric_name} has `from_logits=True`, but `preds` looked like probabilities in every "
            "row. If the model ends in a sigmoid or a softmax, use `from_logits=False`."
        )


def warn_about_invalid_batch(metric: HasFormula, counters: list[float]) -> None:
    """Warn that the result of `forward` is NaN because its batch has invalid values.

    An integer result, such as a confusion matrix, is -1 instead of NaN. The message has no metric
    name or row count, so that Python's warning filter shows it once.
    """
    task = metric._statistics[0].task
    error_counters = [] if metric.on_invalid == "skip" else get_error_counters(metric._statistics)
    if causes := [
        _describe_error(counter, task).format("some rows")
        for counter in error_counters
        if counters[counter]
    ]:
        warn(
            f"This batch has invalid values, so its result is NaN (counts: -1). {' '.join(causes)}"
        )


def _format_row_count(count: int, task: Task) -> str:
    """Return `count` with its unit. A multilabel task counts entries, one per label of each row."""
    singular, plural = ("entry", "entries") if task.kind == "multilabel" else ("row", "rows")
    return f"{count:,} {singular if count == 1 else plural}"


def _describe_error(counter: ValidationCounter, task: Task) -> str:
    """Return a sentence about one error counter, with a `{}` placeholder for the row count."""
    valid_labels = f"a class from 0 to {task.width - 1}" if task.is_multiclass else "0 or 1"
    invalid_score = "NaN or all -inf" if task.is_multiclass else "NaN"
    if task.is_multiclass and task.infers_logits:
        invalid_score = "NaN, +inf or all -inf"
    if task.kind == "binary" and not task.from_logits:
        invalid_score += ", two columns that do not sum to 1 (for logits, use `from_logits=True`)"
    invalid_probability = "is outside [0, 1]"
    if task.is_multiclass:
        invalid_probability += f" or does not sum to 1 within {SUM_TOLERANCE}"
    if task.has_target_scores and counter is ValidationCounter.INVALID_TARGET:
        if task.from_logits:
            return "`target`, the other model's logits, is NaN, +inf or all -inf in {}."
        return (
            "`target`, the other model's scores, are not probabilities in {}: for logits, use "
            "`from_logits=True`."
        )
    return {
        ValidationCounter.INVALID_WEIGHT: "`sample_weight` is negative, infinite or NaN in {}.",
        ValidationCounter.INVALID_GROUP: (
            f"`groups` is not from 0 to {(task.num_groups or 1) - 1} in {{}}."
        ),
        ValidationCounter.INVALID_TARGET: (
            f"`target` is not {valid_labels} in {{}}: if it marks padding, pass that value as "
            f"`ignore_index` (now {task.ignore_index})."
        ),
        ValidationCounter.INVALID_PREDICTION: (
            f"`preds` is {invalid_score}, or a predicted label that is not {valid_labels}, in "
            "{}: check the model's output."
            + ' For one score per row, use the "binary" task.'
            * (task.width == 2 and task.is_multiclass)
            + " Boolean or 0/1 integer `preds` with a class axis must have one true entry per row."
            * task.is_multiclass
        ),
        ValidationCounter.NOT_PROBABILITY: (
            "`preds` has a logit of +inf in {}: check the model's output for overflow."
            if task.from_logits
            else f"`preds` {invalid_probability} in {{}}: for logits, use `from_logits=True`."
        ),
        ValidationCounter.OUT_OF_RANGE: (
            "`preds` is outside [0, 1] in {}: for logits, use `from_logits=True`."
        ),
        ValidationCounter.SOFT_TARGET: (
            "`target` lies between 0 and 1 in {}. Probability losses take soft targets, and count "
            'metrics do with `soft_targets="top"` (the most probable class, for label smoothing) '
            'or `soft_targets="share"` (a fraction per class, for mixup).'
        ),
    }[counter]

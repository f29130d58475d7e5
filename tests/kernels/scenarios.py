"""Seeded buffer specs and edge-case batches, and a check of a fused kernel against the reference.

A scenario fixes the kernel's specialization. Its batches vary everything else.
"""

import math
import random
from dataclasses import dataclass, replace

import torch

from torch_clfmetrics import kernels
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import BatchLayout, arrange_batch
from torch_clfmetrics.kernels import reference
from torch_clfmetrics.kernels.reference.rows import Rows
from torch_clfmetrics.kernels.spec import (
    AccumulatorSpec,
    BufferSpec,
    StatisticType,
    ValidationCounter,
    get_label_dtype,
)

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
INTEGER_DTYPES = [torch.int64, torch.uint8, torch.int32, torch.int8, torch.int16, torch.bool]
# Memory layouts of the scores:
# - "rows" has the shape (rows, classes), and "tokens" has (samples, positions, classes).
# - "planes" has the shape (samples, classes, positions), like the output of a segmentation model.
# - "strided" and "channels_last" have the shape of "planes". The first skips elements along every
#   axis, and the second keeps the classes of a row adjacent in memory.
SCORE_LAYOUTS = ["rows", "planes", "tokens", "strided", "channels_last"]
# Memory layouts of the target, the weights and the groups. "same" is the layout of the scores,
# "packed" is contiguous, and "reversed" is column-major. A repeated entry is drawn more often.
MEMORY_ORDERS = ["same", "same", "packed", "strided", "reversed"]
# Labels that are out of range. Some equal a class or -100 after an unchecked cast to a narrower
# dtype.
SPECIAL_LABELS = [
    -1,
    -100,
    156,
    255,
    257,
    2**16 + 1,
    2**31,
    2**32 + 1,
    -(2**32),
    2**63 - 1,
    -(2**63),
]
NONFINITE_AND_ZERO_VALUES = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]
# 1e-40 is subnormal in float32, and 5e-324 in float64.
SPECIAL_SCORES = [*NONFINITE_AND_ZERO_VALUES, 1.0, 1e-40, 5e-324, -0.5, 1.5]
VOCABULARY_SIZE = 50_257  # GPT-2's number of tokens.
# The guards of `run_with_guards`: their lengths in elements, and the value of the labels' guards.
BUFFER_GUARD_LENGTH, LABEL_GUARD_LENGTH = 8, 16
LABEL_GUARD_VALUE = -7
# The allowance for a kernel's absolute rounding error in a log-odds.
LOG_ODDS_TOLERANCE = 4e-6


@dataclass(frozen=True)
class Scenario:
    """The settings that a kernel is compiled for.

    A `*_dtype` is None for an absent tensor. `layout` is one of `SCORE_LAYOUTS`, and each `*_order`
    is one of `MEMORY_ORDERS`.
    """

    seed: int
    task: str
    layout: str
    accumulator_set: str
    """The set of accumulators that `create_specs` returns.

    "counts" has those that accept predicted labels, and "suite" those of `create_suite_spec`.
    "rows" has exact matches and `create_row_loss_specs`. "all" has "suite", the confusion matrix,
    the per-class losses, the bins and the top-k counts.
    """
    from_logits: bool
    preds_dtype: torch.dtype
    target_dtype: torch.dtype
    weights_dtype: torch.dtype | None
    groups_dtype: torch.dtype | None
    has_dense_target: bool = False
    """Whether a multiclass target has one element per class, as one-hot and soft targets do."""
    target_order: str = "same"
    weights_order: str = "same"
    groups_order: str = "same"

    def __str__(self):
        return "-".join(map(str, vars(self).values())).replace("torch.", "")


def generate_scenarios(count):
    """Yield `count` scenarios.

    Each setting is drawn without replacement, so that a few scenarios cover all of its values.
    """

    def iterate_shuffled_values(seed, values):
        shuffler = random.Random(seed)
        while True:
            yield from shuffler.sample(values, len(values))

    # A repeated value is drawn more often.
    values_by_setting = {
        "layout": SCORE_LAYOUTS,
        "accumulator_set": ["all", "all", "suite", "counts", "rows"],
        "from_logits": [True, True, False],
        "preds_dtype": [*FLOAT_DTYPES, torch.float32, torch.float32, None],
        "target_dtype": [*INTEGER_DTYPES, *FLOAT_DTYPES],
        "weights_dtype": [*INTEGER_DTYPES, *FLOAT_DTYPES, *[None] * 6],
        "groups_dtype": [torch.int64, torch.uint8, torch.float32, *[None] * 7],
        "has_dense_target": [False, False, True],
        **dict.fromkeys(["target_order", "weights_order", "groups_order"], MEMORY_ORDERS),
    }
    # An arbitrary string seeds the order of each setting's values. By default it is the name.
    seeds = {name: name.removesuffix("_dtype") for name in values_by_setting}
    seeds |= {"accumulator_set": "tables", "has_dense_target": "dense"}
    tasks = ["multiclass", "binary", "multiclass", "multilabel"]
    value_iterators = {
        task: {
            name: iterate_shuffled_values(task + seeds[name], values)
            for name, values in values_by_setting.items()
        }
        for task in tasks
    }
    label_dtypes = iterate_shuffled_values("labels", INTEGER_DTYPES)
    for seed in range(count):
        task = tasks[seed % len(tasks)]
        drawn_settings = {name: next(iterator) for name, iterator in value_iterators[task].items()}
        if drawn_settings["preds_dtype"] is None:
            # `preds` holds predicted labels instead of scores.
            drawn_settings |= {"preds_dtype": next(label_dtypes), "accumulator_set": "counts"}
        drawn_settings["has_dense_target"] &= (
            task == "multiclass" and drawn_settings["preds_dtype"].is_floating_point
        )
        yield Scenario(seed, task, **drawn_settings)


def create_specs(scenario, task, rng):
    """Return the specs of `scenario.accumulator_set`. `StatisticType` explains their shapes."""
    width, targets_per_row = task.width, task.targets_per_row
    has_scores = scenario.preds_dtype.is_floating_point

    def convert_to_thresholds(*probabilities):
        return tuple(task.to_score_units(probability) for probability in probabilities)

    def create_counts_spec():
        if task.is_multiclass:
            return AccumulatorSpec(StatisticType.COUNTS, (3, width))
        label_thresholds = convert_to_thresholds(*rng.choices([0, 0.25, 0.5, 0.5, 0.7, 1], k=width))
        return AccumulatorSpec(
            StatisticType.COUNTS,
            (4, width),
            requires_probabilities=has_scores,
            thresholds=label_thresholds,
        )

    match_type = (
        StatisticType.ROW_MATCHES if task.kind == "multilabel" else StatisticType.SAMPLE_MATCHES
    )
    if scenario.accumulator_set == "rows":
        top_k = rng.choice([1, 2]) if task.is_multiclass else 1
        return [
            replace(create_counts_spec(), statistic_type=match_type, shape=(2,), top_k=top_k),
            *create_row_loss_specs(task, rng),
        ]
    specs = [create_counts_spec()]
    if task.is_multiclass:
        specs.append(AccumulatorSpec(StatisticType.HITS, (2,)))
    if scenario.accumulator_set != "counts":
        specs.append(
            AccumulatorSpec(
                StatisticType.LOSSES,
                (5, targets_per_row),
                requires_probabilities=True,
                accepts_soft_targets=True,
            )
        )
    if scenario.accumulator_set == "suite":
        return specs
    allows_unnormalized = task.has_class_probabilities and has_scores
    specs += [
        AccumulatorSpec(StatisticType.NONE, (3,)),
        AccumulatorSpec(
            StatisticType.LABELS,
            requires_probabilities=task.is_multiclass and has_scores,
            allows_unnormalized=allows_unnormalized,
        ),
    ]
    if task.is_multiclass:
        # The confusion matrix has `width` squared elements, so it is omitted for many classes.
        specs.append(
            AccumulatorSpec(StatisticType.CONFUSION, (width, width))
            if width <= 300
            else AccumulatorSpec(StatisticType.NONE)
        )
    else:
        specs.append(create_counts_spec())
    if scenario.accumulator_set == "counts":
        return [*specs, replace(create_counts_spec(), statistic_type=match_type, shape=(2,))]
    irregular_thresholds = convert_to_thresholds(0.1, 0.25, 0.5, 0.7, 0.999)
    thresholds_at_eighths = convert_to_thresholds(*(step / 8 for step in range(9)))
    uniform_binning = {
        "thresholds": convert_to_thresholds(*(step / 10 for step in range(1, 10))),
        "uniform_bins": True,
    }
    binning = {"thresholds": irregular_thresholds} if scenario.seed % 3 else uniform_binning
    specs += [
        AccumulatorSpec(
            StatisticType.PRIORS, (2, width), requires_probabilities=True, accepts_soft_targets=True
        ),
        AccumulatorSpec(
            StatisticType.CLASS_LOSSES,
            (2, width),
            requires_probabilities=True,
            accepts_soft_targets=True,
        ),
        AccumulatorSpec(
            StatisticType.BINS,
            (width, len(binning["thresholds"]) + 1, 4),
            requires_probabilities=True,
            **binning,
        ),
        AccumulatorSpec(
            StatisticType.BINS,
            (width, len(thresholds_at_eighths) + 1, 2),
            requires_probabilities=task.is_multiclass and task.from_logits,
            thresholds=thresholds_at_eighths,
        ),
    ]
    if task.is_multiclass:
        specs += [
            AccumulatorSpec(StatisticType.HITS, (2,), top_k=2),
            AccumulatorSpec(StatisticType.COUNTS, (3, width), top_k=min(3, width)),
            AccumulatorSpec(
                StatisticType.TOP_BINS,
                (1, len(binning["thresholds"]) + 1, 4),
                requires_probabilities=True,
                **binning,
            ),
        ]
    return specs


def create_row_loss_specs(task, rng):
    """Return the task's specs of hinge losses, ties, cumulative errors and label ranks."""
    specs = [
        AccumulatorSpec(StatisticType.HINGES, (3, task.targets_per_row), squared=rng.random() < 0.5)
    ]
    if task.is_multiclass:
        specs += [
            AccumulatorSpec(StatisticType.TIED_HITS, (2,), top_k=rng.choice([1, 2])),
            AccumulatorSpec(StatisticType.TIED_COUNTS, (3, task.width), top_k=rng.choice([1, 2])),
            AccumulatorSpec(
                StatisticType.CLASS_HINGES, (3, task.width), squared=rng.random() < 0.5
            ),
            AccumulatorSpec(
                StatisticType.CUMULATIVE_ERRORS,
                (3, 1),
                requires_probabilities=True,
                accepts_soft_targets=True,
            ),
        ]
    elif task.kind == "multilabel":
        specs += [
            AccumulatorSpec(StatisticType.COVERAGE, (3, 1)),
            AccumulatorSpec(StatisticType.LABEL_RANKS, (3, 2)),
        ]
    return specs


def create_suite_spec(task):
    """Return the buffer spec of accuracy, F1, cross-entropy and Brier score together."""
    losses = AccumulatorSpec(
        StatisticType.LOSSES,
        (5, task.targets_per_row),
        requires_probabilities=True,
        accepts_soft_targets=True,
    )
    if task.is_multiclass:
        return BufferSpec(
            task,
            [
                AccumulatorSpec(StatisticType.HITS, (2,)),
                AccumulatorSpec(StatisticType.COUNTS, (3, task.width)),
                losses,
            ],
        )
    thresholds = (task.to_score_units(0.5),) * task.width
    return BufferSpec(
        task,
        [AccumulatorSpec(StatisticType.COUNTS, (4, task.width), thresholds=thresholds), losses],
    )


class BatchGenerator:
    """Generates one buffer spec and one batch.

    `batch_index` and `scenario.seed` seed the random choices. `max_scores` is the approximate limit
    on the number of elements of `preds`. Classes are on the last axis until `apply_layout`.
    """

    def __init__(self, scenario, batch_index, max_scores):
        self.scenario = scenario
        self.rng = rng = random.Random(f"{scenario.seed} {batch_index}")
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        # The fraction of elements that `inject_special_values` replaces. It is often 0, because one
        # infinite loss makes the sum infinite, which would hide a wrong loss in another row.
        self.special_value_rate = rng.choice([0, 0, 0.03, 0.3])
        widths_by_task = {
            "binary": [1],
            "multilabel": [1, 2, 3, 14, 80, 257, 1100],
            "multiclass": [2, 3, 10, 19, 64, 129, 300, 1000, 4100, VOCABULARY_SIZE],
        }
        # `max_scores` must allow 3 rows, or 30 for multilabel "planes". On a GPU, each label of
        # that layout takes its own Triton program, so many labels are slow to emulate.
        max_width = max_scores // (
            30 if (scenario.task, scenario.layout) == ("multilabel", "planes") else 3
        )
        width = rng.choice([width for width in widths_by_task[scenario.task] if width <= max_width])
        self.task = Task(
            scenario.task,
            width,
            scenario.from_logits,
            ignore_index=rng.choice([None, -100, -100, 255, 0, -1, 2**32 + 1]),
            class_dim=-1 if scenario.layout in ("rows", "tokens") else 1,
            num_groups=scenario.groups_dtype and rng.choice([1, 3]),
        )
        self.buffer_spec = BufferSpec(self.task, create_specs(scenario, self.task, rng))
        row_count = max(2, min(rng.choice([2, 7, 64, 333, 5000, 10**6]), max_scores // width))
        sample_count = rng.choice([1, 2, 3, row_count // 5 + 1])
        self.row_shape = (
            (row_count,)
            if scenario.layout == "rows"
            else (sample_count, max(1, row_count // sample_count))
        )
        if rng.random() < 0.08:  # Some batches are empty: they have no positions or no samples.
            self.row_shape = rng.choice([(*self.row_shape[:-1], 0), (0, *self.row_shape[1:])])

    def generate_batch(self, device):
        scenario, task = self.scenario, self.task
        target_shape = (
            (*self.row_shape, task.width) if task.kind == "multilabel" else self.row_shape
        )
        class_count = task.width if task.is_multiclass else 2
        target = self.generate_labels(target_shape, class_count, scenario.target_dtype)
        if not task.is_multiclass and target.is_floating_point() and self.rng.random() < 0.5:
            # Make some of the targets soft.
            target = self.replace_at_random(target, self.draw_uniform(target_shape), 0.3)
        if scenario.preds_dtype.is_floating_point:
            preds = self.generate_scores(target)
        else:
            preds = self.replace_at_random(
                self.generate_labels(target_shape, class_count, scenario.preds_dtype),
                target.long(),
                0.5,
            )
        if task.ignore_index is not None:
            target = self.replace_at_random(target, torch.tensor(task.ignore_index), 0.1)
        if scenario.has_dense_target:
            target = self.generate_dense_targets(target, preds)
        weights = groups = None
        if scenario.weights_dtype:
            weights = self.generate_weights(
                self.rng.choice([target_shape, target_shape, self.row_shape[:1]])
            )
        if scenario.groups_dtype:
            shape = self.rng.choice([self.row_shape, self.row_shape[:1]])
            groups = self.generate_labels(shape, task.num_groups, scenario.groups_dtype)
        orders = ("same", scenario.target_order, scenario.weights_order, scenario.groups_order)
        tensors = [
            None if tensor is None else self.apply_layout(tensor.to(device), order)
            for tensor, order in zip((preds, target, weights, groups), orders, strict=True)
        ]
        return arrange_batch(task, task.class_dim, *tensors)[0]

    def generate_dense_targets(self, labels, preds):
        """Convert `labels` to targets with one element per class.

        Most rows are one-hot, and a tenth repeat the label in every element. For a floating-point
        dtype, some rows are then label-smoothed, and some are set close to `preds`.
        """
        dtype, width = labels.dtype, self.task.width
        dense_targets = (labels[..., None].double() == torch.arange(width)).to(dtype)
        dense_targets = dense_targets.where(
            self.draw_uniform((*self.row_shape, 1)) > 0.1, labels[..., None]
        )
        if dtype.is_floating_point:
            probabilities = preds.double().softmax(-1) if self.task.from_logits else preds.double()
            for soft_rows in (
                0.9 * dense_targets.double() + 0.1 / width,
                0.999 * probabilities + 0.001 * dense_targets.double(),
            ):
                fraction = self.rng.choice([0, 0.3, 1])
                dense_targets = dense_targets.where(
                    self.draw_uniform((*self.row_shape, 1)) >= fraction, soft_rows.to(dtype)
                )
        return self.inject_special_values(dense_targets, [-1, 1, 2], torch.int64, 1 / width)

    def draw_uniform(self, shape):
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def replace_at_random(self, values, replacements, fraction):
        """Return `values` with a random `fraction` of its elements taken from `replacements`."""
        return values.where(
            self.draw_uniform(values.shape) >= fraction, replacements.to(values.dtype)
        )

    def inject_special_values(self, values, special_values, dtype, rate_multiplier=1.0):
        """Replace random elements of `values` by `special_values`, which are created in `dtype`.

        Each element is replaced with probability `rate_multiplier * self.special_value_rate`.
        """
        indices = (self.draw_uniform(values.shape) * len(special_values)).long()
        return self.replace_at_random(
            values,
            torch.tensor(special_values, dtype=dtype)[indices],
            self.special_value_rate * rate_multiplier,
        )

    def generate_labels(self, shape, class_count, dtype):
        labels = (self.draw_uniform(shape) * class_count).long().to(dtype)
        if dtype.is_floating_point:
            labels = self.inject_special_values(
                labels, [0.5, class_count - 0.5, *NONFINITE_AND_ZERO_VALUES], dtype, 0.5
            )
        return self.inject_special_values(labels, [class_count, *SPECIAL_LABELS], torch.int64, 0.5)

    def generate_weights(self, shape):
        """Generate multiples of 2^-28, whose sums are exact in float64 but not in float32."""
        dtype = self.scenario.weights_dtype
        weights = self.replace_at_random(
            (self.draw_uniform(shape) * 2**30).floor() / 2**28, torch.zeros(()), 0.1
        )
        weights = self.replace_at_random(weights, weights.ceil(), self.rng.choice([0, 0.5, 1])).to(
            dtype
        )
        special_values = [-1.0, *NONFINITE_AND_ZERO_VALUES] if dtype.is_floating_point else [-1]
        return self.inject_special_values(
            weights, special_values, dtype if dtype.is_floating_point else torch.int64
        )

    def generate_scores(self, target):
        """Generate logits or probabilities for `target`, from a randomly chosen distribution."""
        task, dtype = self.task, self.scenario.preds_dtype
        shape = (*self.row_shape, task.width) if task.is_multiclass else target.shape
        logits = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        one_hot_target = (
            target[..., None].double() == torch.arange(task.width) if task.is_multiclass else target
        )
        distribution = self.rng.choice(
            ["normal", "normal", "tied", "confident", "large_magnitude", "masked"]
        )
        if distribution == "tied":
            logits = logits.round()
        elif distribution == "confident":
            # The logits favor the target by 14, which gives losses near exp(-14), or 1e-6.
            true_class_offset = 14 + math.log(task.width) if task.is_multiclass else 28
            logits = logits + torch.where(one_hot_target == 1, true_class_offset, 0) - 14
        elif distribution == "large_magnitude":
            logits = logits * self.rng.choice([1, 30, 1000]) + self.rng.choice([-9e3, 0, 200])
        elif distribution == "masked":
            logits = logits.where(
                (one_hot_target == 1) | (self.draw_uniform(shape) < 0.3), -math.inf
            )
        else:
            logits = 3 * logits
        scores = logits
        if not task.from_logits:
            scores = logits.softmax(-1) if task.is_multiclass else logits.sigmoid()
        if not task.is_multiclass:
            # "tied" also sets some scores to 0.7, which is one of the thresholds of `create_specs`.
            threshold = torch.tensor([task.to_score_units(0.7)], dtype=torch.float64)
            scores = self.replace_at_random(scores, threshold, 0.2 * (distribution == "tied"))
            return self.inject_special_values(scores, SPECIAL_SCORES, torch.float64).to(dtype)
        scores = self.inject_special_values(scores, SPECIAL_SCORES, torch.float64, 1 / task.width)
        # Fill some whole rows with one value.
        for fill_value in (-math.inf, 0.0, math.nan):
            scores[self.draw_uniform(self.row_shape) < self.special_value_rate / 6] = fill_value
        return (
            self.invalidate_near_thresholds(scores.to(dtype))
            if task.from_logits
            else scores.to(dtype)
        )

    def invalidate_near_thresholds(self, logits):
        """Set rows to NaN if a log-odds is within a kernel's rounding error of a threshold.

        A correct kernel could put such a row in a different bin than the reference does.
        """
        rows = logits.view(-1, 1, self.task.width)
        logit_task = Task("multiclass", self.task.width, from_logits=True, class_dim=-1)
        batch, _ = arrange_batch(logit_task, -1, rows, torch.zeros(rows.shape[:2]), None, None)
        log_odds = Rows(logit_task, batch).log_odds
        for spec in self.buffer_spec.specs:
            for threshold in spec.get_thresholds(logits.dtype, logits.device).double():
                # Rows with a log-odds of exactly 0 are kept, to test `>=` at a threshold of 0.
                is_near = ((log_odds - threshold).abs() < LOG_ODDS_TOLERANCE) & (
                    (log_odds != threshold) | (threshold != 0)
                )
                rows[is_near.any(1)] = math.nan
        return logits

    def apply_layout(self, tensor, order):
        """Return `tensor` in the memory layout `order`, which is one of `MEMORY_ORDERS`.

        The result is often a view of a larger tensor, whose other elements a kernel must not read.
        """
        layout = self.scenario.layout if order == "same" else order
        if tensor.dim() > len(self.row_shape) and self.task.class_dim == 1:
            tensor = tensor.movedim(-1, 1)
        if layout == "packed":
            return tensor.contiguous()
        if layout == "reversed":
            axes = list(range(tensor.dim()))[::-1]
            return tensor.permute(axes).contiguous().permute(axes)
        if layout == "channels_last":
            return tensor
        shape, steps = list(tensor.shape), [1] * tensor.dim()
        if layout == "strided":
            steps = [self.rng.choice([2, 3]) for _ in shape]
        paddings = [0] * len(shape)
        if layout != "planes" or self.rng.random() < 0.3:
            paddings = [self.rng.choice([0, 0, 1, 3]) for _ in shape]
        padded_shape = [
            length * step + padding
            for length, step, padding in zip(shape, steps, paddings, strict=True)
        ]
        offset = self.rng.choice([0, 0, 1, 3])
        fill_value = math.nan if tensor.is_floating_point() else 1
        storage = tensor.new_full((offset + math.prod(padded_shape),), fill_value)[offset:].view(
            padded_shape
        )
        view = storage[
            tuple(slice(padding, None, step) for padding, step in zip(paddings, steps, strict=True))
        ]
        return view.copy_(tensor)


def get_tolerances(spec, preds_dtype):
    """Return relative and absolute tolerances that broadcast over an accumulator.

    Each factor of `tolerance` belongs to one field of the accumulator, in the order that
    `StatisticType` lists. It is 0 for counts and weights, which must be exact, 1 for a sum of
    terms, and 2 for a sum of squares, because squaring doubles a relative error.
    """
    tolerance, underflow_tolerance = (
        (1e-12, 1e-290) if preds_dtype == torch.float64 else (1e-6, 1e-30)
    )
    if spec.statistic_type is StatisticType.LOSSES:
        relative_tolerance = torch.tensor([0, 1, 2, 1, 2], dtype=torch.float64)[:, None] * tolerance
        return relative_tolerance, relative_tolerance.sign() * underflow_tolerance
    if spec.statistic_type is StatisticType.CLASS_LOSSES:
        return tolerance, underflow_tolerance
    if spec.statistic_type in (StatisticType.BINS, StatisticType.TOP_BINS):
        relative_tolerance = (
            torch.tensor([0, 0, 1, 2], dtype=torch.float64)[: spec.shape[2]] * tolerance
        )
        return relative_tolerance, relative_tolerance * 1e-3
    if spec.statistic_type in (
        StatisticType.HINGES,
        StatisticType.CLASS_HINGES,
        StatisticType.CUMULATIVE_ERRORS,
    ):
        relative_tolerance = torch.tensor([0, 1, 2], dtype=torch.float64)[:, None] * tolerance
        return relative_tolerance, relative_tolerance.sign() * underflow_tolerance
    # The first field of `LABEL_RANKS` sums mean weights, which have rounding error.
    if spec.statistic_type is StatisticType.LABEL_RANKS:
        return torch.tensor([1e-12, tolerance, 2 * tolerance], dtype=torch.float64)[:, None], 0
    # These types have rounding error, because they add fractions of a target or of a tied row, or
    # the mean weight of a row or a sample.
    inexact_types = (
        StatisticType.PRIORS,
        StatisticType.ROW_MATCHES,
        StatisticType.SAMPLE_MATCHES,
        StatisticType.COVERAGE,
    )
    inexact_types += (StatisticType.TIED_HITS, StatisticType.TIED_COUNTS)
    return (1e-12 if spec.statistic_type in inexact_types else 0), 0


def run_with_guards(add_batch, buffer_spec, batch):
    """Call `add_batch(buffer, validated_labels)`, and return both outputs with their guards.

    The guards are extra elements before and after an output, which reveal out-of-bounds writes.
    Those of the buffer are 0, and those of the labels are `LABEL_GUARD_VALUE`.
    """
    device = batch.preds.device
    target_count = math.prod(batch.preds.shape[:2]) * buffer_spec.task.targets_per_row
    buffer = torch.zeros(
        buffer_spec.element_count + 2 * BUFFER_GUARD_LENGTH, dtype=torch.float64, device=device
    )
    validated_labels = torch.full(
        (target_count + 2 * LABEL_GUARD_LENGTH,),
        LABEL_GUARD_VALUE,
        dtype=get_label_dtype(buffer_spec.task),
        device=device,
    )
    writes_labels = any(spec.statistic_type is StatisticType.LABELS for spec in buffer_spec.specs)
    add_batch(
        buffer[BUFFER_GUARD_LENGTH:-BUFFER_GUARD_LENGTH],
        validated_labels[LABEL_GUARD_LENGTH:-LABEL_GUARD_LENGTH].view(
            -1, buffer_spec.task.targets_per_row
        )
        if writes_labels
        else None,
    )
    return buffer.cpu(), validated_labels.cpu()


def assert_matches_reference(buffer_spec, batch):
    """Compare the fused kernel for this batch with the reference on the CPU."""
    layout = BatchLayout.from_batch(batch)
    kernel = kernels.build_fused_kernel(buffer_spec, layout)
    assert kernel is not None
    cpu_batch = batch._make(None if view is None else view.cpu() for view in batch)
    actual, validated_labels = run_with_guards(
        lambda *outputs: kernel.bind(*batch, *outputs)(), buffer_spec, batch
    )
    expected, expected_labels = run_with_guards(
        lambda *outputs: reference.add_batch(buffer_spec, cpu_batch, *outputs),
        buffer_spec,
        cpu_batch,
    )
    assert not actual[:BUFFER_GUARD_LENGTH].any()
    assert not actual[-BUFFER_GUARD_LENGTH:].any()
    without_guards = slice(BUFFER_GUARD_LENGTH, -BUFFER_GUARD_LENGTH)
    counters, *accumulators = actual[without_guards].split(buffer_spec.section_sizes)
    expected_counters, *expected_accumulators = expected[without_guards].split(
        buffer_spec.section_sizes
    )
    assert dict(zip(ValidationCounter, counters.tolist(), strict=True)) == dict(
        zip(ValidationCounter, expected_counters.tolist(), strict=True)
    )
    assert torch.equal(validated_labels, expected_labels)
    # The fused kernel must leave the accumulators that it does not support at 0.
    for index in kernels.find_unfused_accumulators(buffer_spec, layout):
        expected_accumulators[index].zero_()
    for spec, *actual_and_expected in zip(
        buffer_spec.specs, accumulators, expected_accumulators, strict=True
    ):
        actual_sums, expected_sums = (
            accumulator.view(buffer_spec.task.num_groups or 1, *spec.shape)
            for accumulator in actual_and_expected
        )
        relative_tolerance, absolute_tolerance = get_tolerances(spec, batch.preds.dtype)
        max_error = relative_tolerance * expected_sums.abs() + absolute_tolerance
        is_close = (actual_sums - expected_sums).abs() <= max_error
        is_mismatch = ~torch.where(expected_sums.isfinite(), is_close, actual_sums == expected_sums)
        assert not is_mismatch.any(), (
            f"{spec.statistic_type} {spec.shape} at {is_mismatch.nonzero()[:4].tolist()}: "
            f"{actual_sums[is_mismatch][:4].tolist()} != {expected_sums[is_mismatch][:4].tolist()}"
        )


def check_scenario(scenario, batch_count, max_scores, device="cpu"):
    """Assert that the fused kernel matches the reference on `batch_count` batches of `scenario`."""
    for batch_index in range(batch_count):
        generator = BatchGenerator(scenario, batch_index, max_scores)
        batch = generator.generate_batch(device)
        # pytest shows this on failure.
        print(f"batch {batch_index}: {generator.task}, {BatchLayout.from_batch(batch)}")
        assert_matches_reference(generator.buffer_spec, batch)

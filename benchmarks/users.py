"""Per-user and per-image metrics: an epoch of mean AUROC over users, and one update of Dice.

No other library computes AUROC per user, so it is compared with plain torch code that sorts once.
Dice is compared with MONAI.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torch_clfmetrics as cm
from benchmarks.libraries import build_installed_peers, import_peer
from benchmarks.measure import compare_trials
from benchmarks.peers import BatchList, predict_labels
from benchmarks.report import Result, Target
from benchmarks.settings import Settings
from benchmarks.trials import (
    Batch,
    MetricAdapter,
    build_epoch_trial,
    build_read_trials,
    build_update_trial,
)
from benchmarks.workloads import Workload

monai_metrics = import_peer("monai.metrics")

ROWS_PER_USER, BATCH_SIZE = 10, 10_000
MAX_BYTES_PER_ROW = 100
"""The maximum peak memory of the per-user AUROC, divided by the number of rows."""
# Multiplying by this odd constant spreads ids over all 64 bits, as a hash of a user name would.
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15
_POSITIVE_FRACTION = 0.3


def generate_cases(settings: Settings) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name of each case, and the function that measures it."""
    user_count = 100 if settings.tiny else 100_000
    for case_user_count in (user_count, 10 * user_count):
        name = f"mean AUROC: {case_user_count:,} users of {ROWS_PER_USER} rows"
        yield name, partial(_measure_per_user, case_user_count, ROWS_PER_USER, settings)
    name = f"mean AUROC, 64-bit ids: {user_count:,} users of {ROWS_PER_USER} rows"
    yield name, partial(_measure_per_user, user_count, ROWS_PER_USER, settings, hash_ids=True)
    name = f"mean AUROC, `num_groups`: {user_count // 10:,} groups of {10 * ROWS_PER_USER} rows"
    yield (
        name,
        partial(
            _measure_per_user, user_count // 10, 10 * ROWS_PER_USER, settings, use_num_groups=True
        ),
    )
    # One 3D image with 14 classes, as in organ segmentation.
    volume_workload = Workload(
        "multiclass", (1, 14, *((4, 6, 6) if settings.tiny else (64, 96, 96)))
    )
    for workload in (volume_workload, replace(volume_workload, form="labels")):
        yield f"DiceScore: {workload}", partial(_measure_dice, workload, settings)


def _measure_per_user(
    user_count: int,
    rows_per_user: int,
    settings: Settings,
    hash_ids: bool = False,
    use_num_groups: bool = False,
) -> Result:
    """Measure an epoch of the mean AUROC over users, whose rows arrive in random order.

    Args:
        user_count: The number of users.
        rows_per_user: The number of rows of each user.
        settings: The command-line settings.
        hash_ids: Whether the user ids are spread over 64 bits, instead of being consecutive.
        use_num_groups: Whether `ByGroup` gets `num_groups`, and so reads the ids as indices.
    """
    row_count, generator = user_count * rows_per_user, torch.Generator().manual_seed(settings.seed)
    target = (torch.rand(row_count, generator=generator) < _POSITIVE_FRACTION).long()
    user_ids = torch.randperm(row_count, generator=generator) // rows_per_user
    scores = torch.randn(row_count, generator=generator) + target
    columns = (scores, target, user_ids * _HASH_MULTIPLIER if hash_ids else user_ids)
    batches = list(
        zip(*(column.to(settings.device).split(BATCH_SIZE) for column in columns), strict=True)
    )
    package_metric = cm.ByGroup(
        cm.AUROC("binary"), user_count if use_num_groups else None, reduce="mean"
    )
    stored_batches = BatchList()
    plain_torch_adapter = MetricAdapter(
        lambda *batch: stored_batches.append(batch),
        partial(_compute_mean_auroc, stored_batches, hash_ids),
        [stored_batches],
    )
    performance_target = Target(speedup=3, condition=f"{MAX_BYTES_PER_ROW * row_count / 1e6:,g} MB")
    trials = (
        build_epoch_trial(package_metric.to(settings.device), batches),
        {"plain torch": build_epoch_trial(plain_torch_adapter, batches)},
    )
    # Both implementations compute in float64, so the tolerance is below the default.
    result = compare_trials(*trials, performance_target, settings, tolerance=1e-9)
    return replace(result, is_condition_met=result.cost.fits_in(MAX_BYTES_PER_ROW * row_count))


def _compute_mean_auroc(batches: list[Batch], has_64_bit_ids: bool) -> Tensor:
    """Compute mean AUROC from Mann-Whitney rank sums, sorting 64-bit (user, score) keys once.

    Args:
        batches: The (float32 scores, target, user ids) of each batch, each of shape (rows,).
        has_64_bit_ids: Whether the ids may exceed 32 bits.

    Returns:
        The mean over the users that have both positives and negatives.
    """
    scores, target, user_ids = map(torch.cat, zip(*batches, strict=True))
    if has_64_bit_ids:  # Consecutive indices fit into the upper 32 bits of a key.
        user_ids = user_ids.unique(return_inverse=True)[1]
    score_bits = scores.view(torch.int32)
    # The XOR flips all but the sign bit of negative floats, so that the integers sort like the
    # scores. Adding 2^31 makes them non-negative, so that they fill the lower 32 bits of a key.
    sortable_scores = score_bits ^ (score_bits >> 31 & 2**31 - 1)
    keys, order = ((user_ids << 32) + sortable_scores + 2**31).sort()
    _, tie_indices, tie_counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    # Ranks start at 1 and run over all users. Tied keys get the mean of their ranks.
    ranks = (tie_counts.cumsum(0) - (tie_counts.double() - 1) / 2)[tie_indices]
    sorted_user_ids, target = keys >> 32, target[order].double()
    row_counts, positive_counts = sorted_user_ids.bincount(), sorted_user_ids.bincount(target)
    # Subtract the rows of all earlier users from each rank, to get the ranks within one user.
    rank_offsets = row_counts.cumsum(0) - row_counts
    rank_sums = sorted_user_ids.bincount(ranks * target) - positive_counts * rank_offsets
    pair_counts = positive_counts * (row_counts - positive_counts)
    return ((rank_sums - positive_counts * (positive_counts + 1) / 2) / pair_counts).nanmean()


def _build_monai_dice(workload: Workload) -> MetricAdapter:
    """Adapt MONAI's `DiceMetric`.

    The metric receives class indices, because it is slower on one-hot tensors.
    """
    metric = monai_metrics.DiceMetric(num_classes=workload.width)

    def update(preds: Tensor, target: Tensor) -> None:
        labels = predict_labels(preds, 1) if preds.is_floating_point() else preds
        metric(labels[:, None], target[:, None])

    return MetricAdapter(update, metric.aggregate, [metric])


def _measure_dice(workload: Workload, settings: Settings) -> Result:
    batches = workload.generate_batches(settings)
    package_metric = cm.DiceScore(**workload.package_arguments).to(settings.device)
    peers = build_installed_peers(
        {"MONAI": lambda: build_update_trial(_build_monai_dice(workload), batches)}
    )
    return compare_trials(
        build_update_trial(package_metric, batches),
        peers,
        Target(speedup=20),
        settings,
        build_read_trials(batches),
    )

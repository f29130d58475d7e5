"""The format of saved state, its validation, and migrations of older versions.

Saved state has three parts: a *signature* that encodes the metric's settings, the buffer as
`totals`, and the stored tensors as `rows`.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.base.task import BUCKET_COUNT
from torch_clfmetrics.kernels.spec import CHECKSUM_COUNTERS, NUM_COUNTERS, ValidationCounter
from torch_clfmetrics.statistics.base import Statistic
from torch_clfmetrics.statistics.losses import ClassLosses, Losses, Priors

FORMAT_VERSION = 3
"""Version 2 added sparse rows for values per sample, and version 3 the checksum counters."""


def encode_signature(statistics: Sequence[Statistic[Any]]) -> Tensor:
    """Encode the settings that saved state depends on as JSON, in a uint8 tensor."""
    task = statistics[0].task
    settings = {
        "kind": task.kind,
        "size": task.width,
        "from_logits": task.from_logits,
        "ignore_index": task.ignore_index,
        "num_groups": task.num_groups,
        "statistics": [statistic.key for statistic in statistics],
    }
    flags = {
        "clustered": task.clustered,
        "per_model": task.per_model,
        "target_scores": task.has_target_scores,
        "by_id": task.has_group_ids,
        "infers_logits": task.infers_logits,
    }
    settings |= {name: True for name, is_set in flags.items() if is_set}
    text = json.dumps({"format": FORMAT_VERSION, **settings})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def validate_format_version(version: int) -> None:
    """Raise a `ValueError` for state that a later version of the package saved."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {version}, but this torch_clfmetrics reads versions "
            f"up to {FORMAT_VERSION}. Upgrade the package."
        )


def validate_signature(signature: Tensor, loaded_signature: Tensor) -> None:
    """Raise a `ValueError` if `loaded_signature` has a later format or different settings.

    `signature` is that of the metric that loads the state.
    """
    expected, actual = map(_decode_signature, (signature, loaded_signature))
    validate_format_version(actual["format"])
    # `migrate_totals` appends these statistics to older state, so they may be absent here.
    if _lacks_class_losses(actual):
        actual["statistics"].append(ClassLosses.key)
    if _lacks_discordant_pairs(actual, expected):
        actual["statistics"].append(expected["statistics"][-1])
    del expected["format"], actual["format"]
    differences = [
        f"{name} is {actual.get(name)!s:.200} in the loaded state and "
        f"{expected.get(name)!s:.200} in this metric"
        for name in expected | actual
        if actual.get(name) != expected.get(name)
    ]
    if differences:
        raise ValueError(
            f"This state comes from a metric with other settings: {'; '.join(differences)}. "
            "Build both metrics with the same arguments."
        )


def migrate_totals(totals: Any, signature: Tensor | None, current_signature: Tensor) -> Any:
    """Convert `totals`, which were saved with `signature`, to the current format.

    Version 1 counted multiclass rows outside [0, 1] together with rows that do not sum to 1, and
    excluded both from rankings. That count is copied to `OUT_OF_RANGE`, so that the rows are still
    reported as invalid. Version 1 also saved no `ClassLosses` for skill scores, which compare a
    loss with that of a constant prediction. They are filled with NaN, which affects only
    `interval`.

    Versions 1 and 2 had no checksum. Their rows are counted under `WITHOUT_CHECKSUM`, so that a
    rank which holds any is never treated as a replica. Their `Compare` of accuracies had no
    `DiscordantPairs`, which are filled with NaN, so that McNemar's test is skipped.
    """
    can_migrate = signature is not None and isinstance(totals, Tensor) and totals.ndim == 1
    saved = _decode_signature(signature) if can_migrate else {}
    if saved.get("format") == 1 and saved["kind"] == "multiclass" and not saved["from_logits"]:
        totals = totals.clone()
        totals[ValidationCounter.OUT_OF_RANGE] = totals[ValidationCounter.NOT_PROBABILITY]
    if _lacks_class_losses(saved):
        # `ClassLosses` has the shape (2, task.width) for each group. "size" is `task.width`.
        element_count = 2 * saved["size"] * (saved["num_groups"] or 1)
        totals = torch.cat([totals, totals.new_full((element_count,), math.nan)])
    if saved and _lacks_discordant_pairs(saved, _decode_signature(current_signature)):
        # `DiscordantPairs` has 3 elements for each bucket of each of the 2 models.
        totals = torch.cat([totals, totals.new_full((3 * BUCKET_COUNT * 2,), math.nan)])
    if saved.get("format") in (1, 2) and len(totals) >= CHECKSUM_COUNTERS.start:
        counters = totals.new_zeros(NUM_COUNTERS)
        counters[: CHECKSUM_COUNTERS.start] = totals[: CHECKSUM_COUNTERS.start]
        counters[ValidationCounter.WITHOUT_CHECKSUM] = totals[ValidationCounter.USABLE]
        totals = torch.cat([counters, totals[CHECKSUM_COUNTERS.start :]])
    return totals


def _lacks_class_losses(saved: dict[str, Any]) -> bool:
    """Return whether the decoded signature `saved` is that of a skill score in version 1."""
    return saved.get("format") == 1 and saved["statistics"] == [Losses.key, Priors.key]


def _lacks_discordant_pairs(saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether `saved` is a `Compare` that lacks the `DiscordantPairs` of `current`.

    Both are decoded signatures. The key of the statistic `DiscordantPairs` starts with "Duels(".
    """
    is_old_comparison = saved["format"] < 3 and "per_model" in saved
    return bool(is_old_comparison and current["statistics"][-1].startswith("Duels("))


def _decode_signature(signature: Any) -> Any:
    return json.loads(bytes(signature.long().tolist()))


def validate_totals(totals: Any, expected_length: int) -> None:
    """Raise a `ValueError` unless `totals` is a float64 tensor of shape (expected_length,)."""
    if not isinstance(totals, Tensor) or totals.shape != (expected_length,):
        received = tuple(totals.shape) if isinstance(totals, Tensor) else type(totals).__name__
        raise ValueError(
            f"This state's `totals` must have shape {(expected_length,)}, but got {received}."
        )
    if totals.dtype != torch.float64:
        raise ValueError(
            f"This state's `totals` were cast to {totals.dtype}, which has rounded the counts. "
            "Load it as it was saved, in float64."
        )


def validate_rows(rows: Any) -> None:
    if not isinstance(rows, list | tuple) or not all(isinstance(tensor, Tensor) for tensor in rows):
        raise ValueError(f"This state's `rows` must be a list of tensors, but got {rows!r:.100}.")

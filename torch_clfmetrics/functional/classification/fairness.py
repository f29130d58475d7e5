"""Group fairness metrics, as stateless functions.

The names, parameters and defaults are those of `torchmetrics.functional.classification`. Each
function evaluates a class of `torch_clfmetrics.classification.fairness`.
`evaluate_batch` receives the function's arguments by name, as `locals()`, and returns `Any`.
"""
# mypy: disable-error-code="no-any-return"

from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics import classification
from torch_clfmetrics.classification.fairness import FairnessTask
from torch_clfmetrics.functional.factory import evaluate_batch
from torch_clfmetrics.metrics.base import Values


def binary_groups_stat_rates(
    preds: Values,
    target: Values,
    groups: Values,
    num_groups: int,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> dict[str, Tensor]:
    """Return the value of `BinaryGroupStatRates` on one batch."""
    return evaluate_batch(classification.BinaryGroupStatRates, locals())


def binary_fairness(
    preds: Values,
    target: Any,
    groups: Values,
    task: FairnessTask = "all",
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> dict[str, Tensor]:
    """Return the value of `BinaryFairness` on one batch.

    The keys of the result identify each group by its index among the sorted distinct `groups`.
    `target` may be None if `task` is "demographic_parity".
    """
    arguments = locals()
    distinct_groups, group_indices = torch.as_tensor(groups).unique(return_inverse=True)
    arguments |= {"groups": group_indices, "num_groups": len(distinct_groups)}
    return evaluate_batch(classification.BinaryFairness, arguments)


def demographic_parity(
    preds: Values,
    groups: Values,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> dict[str, Tensor]:
    """Return the lowest fraction of positive predictions of any group, divided by the highest."""
    return binary_fairness(
        preds, None, groups, "demographic_parity", threshold, ignore_index, validate_args
    )


def equal_opportunity(
    preds: Values,
    target: Values,
    groups: Values,
    threshold: float = 0.5,
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> dict[str, Tensor]:
    """Return the lowest true positive rate of any group, divided by the highest."""
    return binary_fairness(
        preds, target, groups, "equal_opportunity", threshold, ignore_index, validate_args
    )

"""Convert a batch with `DTensor` logits to this rank's rows. Ranks exchange only row summaries.

If the class axis is sharded, each rank has only some of a row's scores. It reduces them to a
*summary* (`LogitSummary`) of a few numbers, such as the highest score outside the true class.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics.base.ranks import Ranks, get_global_rank
from torch_clfmetrics.batch import BatchInputs, arrange_batch
from torch_clfmetrics.batch.summarized import SummarizedLogits, create_placeholder
from torch_clfmetrics.distributed.collectives import ProcessGroupRanks
from torch_clfmetrics.distributed.protocols import TaskPlanner
from torch_clfmetrics.distributed.sharding import Sharding, is_dtensor
from torch_clfmetrics.kernels.reference.summaries import (
    LogitSummary,
    RequiredFields,
    gather_true_scores,
    merge_summaries,
    summarize_logits,
)


def extract_local_rows(
    planners: Sequence[TaskPlanner], model_inputs: Sequence[BatchInputs], ranks: Ranks | None
) -> tuple[list[BatchInputs], bool]:
    """Extract this rank's part of each model's batch. All ranks of the mesh must call it together.

    Args:
        planners: One for each task that reads the batch.
        model_inputs: The batch of each model, with `DTensor` `preds`.
        ranks: The ranks that `compute` syncs with, or None if it does not sync.

    Returns:
        The local inputs, and whether this rank counts them. If several of `ranks` hold the same
        rows, the lowest one does.
    """
    first_planner, target = planners[0], model_inputs[0].target
    target_ndim = (target if is_dtensor(target) else first_planner.to_tensor("target", target)).ndim
    local_inputs: list[BatchInputs] = []
    row_owners: list[int] = []  # The global ranks that hold this rank's rows, or parts of them.
    for inputs in model_inputs:
        if not is_dtensor(inputs.preds):
            raise TypeError(
                "One model's `preds` are a DTensor, so the other's must be one too, but got a "
                f"{type(inputs.preds).__name__}."
            )
        sharding = Sharding(inputs.preds, first_planner.task, first_planner.class_dim, target_ndim)
        if row_owners and row_owners != sharding.get_row_owners():
            raise ValueError(
                "The two models' `preds` must shard their rows in the same way, but got the "
                f"placements {model_inputs[0].preds.placements} and {inputs.preds.placements}."
            )
        row_owners = sharding.get_row_owners()
        for planner in planners:
            _validate_sharding(planner, sharding, has_cluster_ids=inputs.clusters is not None)
        local_batch = BatchInputs(*map(sharding.get_local_part, inputs))
        if sharding.class_mesh_dims:
            summaries = _summarize_class_shards(
                planners, sharding, local_batch.preds, local_batch.target
            )
            local_batch = local_batch._replace(preds=summaries)
        local_inputs.append(local_batch)
    if ranks is None:
        return local_inputs, True
    return local_inputs, min(set(row_owners) & set(ranks.get_global_ranks())) == get_global_rank()


def _validate_sharding(planner: TaskPlanner, sharding: Sharding, has_cluster_ids: bool) -> None:
    """Raise a `TypeError` if a statistic of `planner` needs data that is split across ranks."""
    if sharding.class_mesh_dims and (statistic_keys := planner.keys_needing_all_scores):
        raise TypeError(
            "`preds` are sharded by class, and ranks exchange only a summary of each multiclass "
            f"row. {', '.join(statistic_keys):.200} needs all of a row's scores. Pass `preds` with "
            "an unsharded class axis, as from `preds.redistribute(placements=[Shard(0)])`."
        )
    # Without cluster ids, a clustered task treats each sample as one cluster.
    samples_are_clusters = planner.task.clustered and not has_cluster_ids
    if (planner.needs_whole_samples or samples_are_clusters) and sharding.splits_samples:
        alternative = "" if planner.needs_whole_samples else ", or pass `clusters`"
        raise TypeError(
            f"`preds` are sharded within a sample, by {sharding.preds.placements}, but this metric "
            f"needs whole samples. Shard `preds` by batch or by class{alternative}."
        )


def _summarize_class_shards(
    planners: Sequence[TaskPlanner], sharding: Sharding, scores: Tensor, target: Any
) -> SummarizedLogits:
    """Summarize this rank's classes of each row, and merge the summaries of all class shards.

    Args:
        planners: One for each task that reads the batch.
        sharding: The distribution of `preds`, whose class axis is sharded.
        scores: This rank's part of `preds`.
        target: One label per local row, as an index among all classes.

    Returns:
        The summary of each local row over all classes.
    """
    planner, class_axis = planners[0], sharding.class_axis
    assert class_axis is not None
    task, device = planner.task, planner.buffer_device
    local_classes = sharding.local_ranges[class_axis]
    scores = planner.to_tensor("preds", scores).movedim(class_axis, -1)
    row_shape, target = scores.shape[:-1], planner.to_tensor("target", target)
    if target.numel() != row_shape.numel():
        if target.ndim == scores.ndim:
            raise TypeError(
                "`preds` are sharded by class, so `target` must hold one class per row, but has "
                f"shape {tuple(target.shape)}. For any other target, pass `preds` with an "
                "unsharded class axis, as from `redistribute(placements=[Shard(0)])`."
            )
        # `arrange_batch` raises the same error for mismatched shapes as it does without sharding.
        placeholder = create_placeholder((*row_shape, task.width), device)
        arrange_batch(
            task, class_dim=-1, preds=placeholder, target=target, weights=None, groups=None
        )
    scores = scores.reshape(row_shape.numel(), len(local_classes))
    # A label is outside the range of the local class indices if another shard holds its class.
    local_labels = target.reshape(-1, 1).long() - local_classes.start
    required_fields = RequiredFields.from_specs(
        [spec for planner in planners for spec in planner.source_specs]
    )
    # The last dimension of the mesh divides the classes most finely, so it is merged first.
    process_groups = [
        ProcessGroupRanks(device, sharding.mesh.get_group(mesh_dim))
        for mesh_dim in reversed(sharding.class_mesh_dims)
    ]
    true_scores = gather_true_scores(scores, local_labels).double()
    for group in process_groups:
        # Only the shard that holds a row's true class contributes a nonzero score.
        true_scores = group.all_reduce(true_scores)
    summary = summarize_logits(scores, local_labels, true_scores.to(scores.dtype), required_fields)
    # Convert the highest-scoring class other than the true one to an index among all classes.
    summary = summary._replace(max_other_class=summary.max_other_class + local_classes.start)
    for group in process_groups:
        summary = merge_summaries(
            LogitSummary.unpack(group.all_gather(torch.cat(summary, 1))), required_fields
        )
    packed = summary.pack(task)
    return SummarizedLogits(packed.view(*row_shape, packed.shape[1]), class_axis, task.width)

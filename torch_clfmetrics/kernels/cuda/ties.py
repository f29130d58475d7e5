# mypy: ignore-errors
"""Multiclass top-k accuracy in expectation over random orders of tied classes."""

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import INFINITY, get_loop_bound, reduce_any
from torch_clfmetrics.kernels.cuda.dense_targets import CLASSES_PER_THREAD, get_class_block
from torch_clfmetrics.kernels.cuda.load import PREDS, load_classes


@triton.jit
def compute_top_k_probability(config, accumulator, scores, label, row_mask):
    """Return the probability that the true class is in the top k. It loads the rows again.

    Args:
        config: The `KernelConfig`.
        accumulator: The `AccumulatorConfig`, whose `top_k` is k.
        scores: The `multiclass.Scores` of `preds`, or its `validation.PredictedLabels`.
        label: The true class of each row.
        row_mask: The rows whose result is needed.
    """
    if config.inputs[PREDS].dtype.is_floating():
        true_score = load_classes(scores.rows, label, row_mask)
        class_count = get_loop_bound(reduce_any(row_mask), config.task.width)
        higher_count = tl.full((1, config.tiling.rows, config.tiling.lanes), 0, tl.int32)
        tied_count = higher_count
        for first_class in range(0, class_count, CLASSES_PER_THREAD * config.tiling.lanes):
            classes = get_class_block(config, first_class)
            mask = row_mask & (classes < config.task.width)
            score = load_classes(scores.rows, classes, mask)
            higher_count += tl.sum((mask & (score > true_score)).to(tl.int32), 0, keep_dims=True)
            tied_count += tl.sum((mask & (score == true_score)).to(tl.int32), 0, keep_dims=True)
        # The tied classes include the true class, and share the top-k ranks that remain.
        remaining_rank_count = (accumulator.top_k - tl.sum(higher_count, 2, keep_dims=True)).to(
            tl.float64
        )
        probability = remaining_rank_count / tl.sum(tied_count, 2, keep_dims=True).to(tl.float64)
        # A true class with a score of -inf is never in the top k.
        return tl.where(true_score > -INFINITY, tl.minimum(tl.maximum(probability, 0), 1), 0)
    else:  # `preds` holds labels, which cannot tie.
        return (scores.argmax == label).to(tl.float64)

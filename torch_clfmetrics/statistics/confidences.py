"""Store each row's confidence and whether its prediction is wrong, for selective classification."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics import kernels
from torch_clfmetrics.kernels.execution_plan import BatchContext
from torch_clfmetrics.kernels.reference import softmax
from torch_clfmetrics.kernels.spec import AccumulatorSpec
from torch_clfmetrics.statistics.base import ConcatenatedStatistic, ReadScope
from torch_clfmetrics.statistics.groups import GroupScores
from torch_clfmetrics.statistics.scores import Scores
from torch_clfmetrics.statistics.store import Store


class Confidences(ConcatenatedStatistic[Any]):
    """The rows of a derived binary task, which is stored and read like any `Scores`.

    Its positives are the misclassified rows. Its score is the probability of the predicted class
    or, for logits, the log-odds of that class, which do not saturate.
    """

    key = "Confidences()"

    @cached_property
    def spec(self) -> AccumulatorSpec:
        return replace(Scores(self.task).spec, requires_probabilities=True)

    @cached_property
    def _binary_scores(self) -> Scores:
        task = replace(self.task, kind="binary", width=1, ignore_index=None)
        return GroupScores(task) if task.num_groups or task.has_group_ids else Scores(task)

    def extract_tensors(self, batches: Sequence[BatchContext], store: Store) -> list[Tensor]:
        context = batches[0]
        if not context.execution_plan.layout.sample_count:
            return []
        labels = context.get_validated_labels(self.spec)
        preds, _, weights, groups = context.batch
        if weights is not None or groups is not None:
            _, _, weights, groups = context.get_validated_targets(self.spec)
        store.check_memory(
            9 * labels.numel(),  # A float64 confidence and an int8 label per row.
            "Each row's confidence is stored. Pass `compute_on_cpu=True` to store them on the CPU.",
        )
        if context.group_ids is not None:
            groups = context.group_ids.expand(preds.shape[:2]).clone()
        confidences, predictions = self._predict_classes(preds.flatten(0, 1))
        true_classes, predicted_classes = map(xp.to_backend_array, (labels, predictions))
        # 1 marks an error. An excluded row keeps its label of -1, which the bitwise OR preserves.
        error_labels = xp.minimum(true_classes, 0) | (predicted_classes != true_classes)
        # Boolean weights only exclude rows, which the labels already record.
        return self._binary_scores.create_record(
            store,
            xp.as_tensor(error_labels).to(torch.int8),
            None if weights is None or weights.dtype == torch.bool else weights.reshape(-1, 1),
            None if groups is None else groups.reshape(-1, 1),
            confidences,
        )

    def read(self, store: Store, scope: ReadScope) -> Any:
        return self._binary_scores.read(store, scope)

    def iterate_checksum_inputs(self, store: Store) -> Iterator[tuple[Tensor, Tensor | float]]:
        return self._binary_scores.iterate_checksum_inputs(store)

    def _predict_classes(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (rows, 1) confidences and predicted classes of (rows, classes) `scores`."""
        task = self.task
        if not task.is_multiclass:
            # In float32, 1 - p would round distinct small probabilities to the same confidence.
            confidences = scores.abs() if task.from_logits else scores.maximum(1 - scores.double())
            return confidences, scores >= task.to_score_units(0.5)
        if task.from_logits:
            backend = kernels.get_cpu_module("softmax", scores.device) or softmax
            log_odds, predicted = backend.find_top_log_odds(scores)
            return log_odds, predicted
        predicted = xp.argmax_rows(scores)
        return scores.gather(1, predicted), predicted

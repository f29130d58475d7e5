"""The rows of one call of `forward`, for a metric whose `update` or `compute` is overridden."""

from collections.abc import Sequence

from torch_clfmetrics.state.accumulator import Accumulator
from torch_clfmetrics.state.transaction import Transaction


class RecordedBatch:
    """The sum of the zero or more updates that a state receives during one call of `forward`."""

    def __init__(self) -> None:
        self._accumulators: list[Accumulator] = []

    def get_accumulators(self, templates: Sequence[Accumulator]) -> list[Accumulator]:
        """Return one accumulator per task.

        The first call creates empty ones, with the same statistics and device as `templates`.
        """
        if not self._accumulators:
            create_accumulator = Accumulator.create_outside_inference_mode
            self._accumulators = [create_accumulator(template.planner) for template in templates]
        return self._accumulators

    def stage_merge(
        self, transaction: Transaction, scratch_accumulators: Sequence[Accumulator]
    ) -> None:
        """Stage adding `scratch_accumulators`, which hold one update's batch for each task."""
        for accumulator, batch_accumulator in zip(
            self.get_accumulators(scratch_accumulators), scratch_accumulators, strict=True
        ):
            accumulator.stage_merge(transaction, batch_accumulator)

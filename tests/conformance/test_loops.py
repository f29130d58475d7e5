"""Every metric matches its oracle under Lightning, multiple ranks and multiple threads.

An `AllMetrics` holds one instance of every metric that supports the task of its data.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import torch_clfmetrics as cm
from tests.conformance.catalogue import (
    AllMetrics,
    assert_matches_oracle,
    get_update_arguments,
    iterate_metrics,
)
from tests.conformance.data import TASKS, make_data
from tests.kernels.selection import use_kernel
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.formulas.points import OperatingPoint
from torch_clfmetrics.lightning import Evaluator

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("reference"),
]
# The keys under which `Evaluator` receives the tensors of `get_update_arguments`.
STEP_OUTPUT_KEYS = ("preds", "second_preds", "target", "sample_weight", "groups")
parametrize_tasks = pytest.mark.parametrize("task", TASKS)


def make_odd_length_data(task):
    """Make 61 rows, so that a `DistributedSampler` for two ranks adds padding."""
    return make_data(task, row_count=61, weight_type="integer")


def assert_all_match_oracles(values, data, row_indices=slice(None)):
    """Check every metric. `row_indices` lists the rows in update order, rank by rank."""
    for name, _, _ in iterate_metrics(data):
        assert_matches_oracle(name, values[name], data[row_indices])


class ReversedBatchSampler(BatchSampler):
    """Reverses each batch, so that the sampler's padding is not at the end of its batch."""

    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


class UpdatingModule(PassthroughModule):
    """Updates every metric of an `AllMetrics` in each step."""

    def __init__(self, data):
        super().__init__()
        self.all_metrics = AllMetrics(data)
        # The assignment registers the collection as a submodule.
        self.collection = self.all_metrics.collection

    def step(self, stage, batch, batch_idx):
        self.all_metrics.update(*batch)


def run_padded_epoch(rank, task, batch_sampler_class):
    """Return the metrics' values, and this rank's row indices in update order, without padding."""
    data = make_odd_length_data(task)
    samples = list(zip(*get_update_arguments(data), strict=True))
    batch_sampler = batch_sampler_class(
        DistributedSampler(samples, shuffle=False), batch_size=16, drop_last=False
    )
    with use_kernel("reference"):
        model = UpdatingModule(data)
        trainer = create_trainer(use_distributed_sampler=False)
        trainer.validate(model, DataLoader(samples, batch_sampler=batch_sampler), verbose=False)
        # Rank 0 has the even indices and rank 1 the odd ones. The padding is index 0 on rank 1.
        unpadded_indices = [
            index for batch in batch_sampler for index in batch if index % 2 == rank
        ]
        return model.all_metrics.compute(), unpadded_indices


@pytest.mark.quick_sample(3)
@parametrize_tasks
@pytest.mark.parametrize("batch_sampler_class", [BatchSampler, ReversedBatchSampler])
@pytest.mark.slow
def test_sampler_padding_is_excluded(two_ranks, task, batch_sampler_class):
    (values, rank_0_indices), (_, rank_1_indices) = two_ranks.run(
        run_padded_epoch, task, batch_sampler_class
    )
    assert sorted(rank_0_indices + rank_1_indices) == list(range(61))
    assert_all_match_oracles(values, make_odd_length_data(task), rank_0_indices + rank_1_indices)


def update_ranks_sequentially(rank, task):
    """Update only rank 0 and compute, then update only rank 1 and compute again."""
    data = make_odd_length_data(task)
    with use_kernel("reference"):
        all_metrics = AllMetrics(data)
        for updating_rank, shard in enumerate([data[:30], data[30:]]):
            if rank == updating_rank:
                all_metrics.update(*get_update_arguments(shard))
            values = all_metrics.compute()
    return values


@pytest.mark.quick_sample(3)
@parametrize_tasks
@pytest.mark.slow
def test_compute_is_not_stale_after_update_on_other_rank(two_ranks, task):
    for values in two_ranks.run(update_ranks_sequentially, task):
        assert_all_match_oracles(values, make_odd_length_data(task))


def assert_compute_raises_outside_process_group(rank):
    """Assert that `compute` raises on rank 1, for a process group that contains only rank 0."""
    data, group = make_odd_length_data("binary"), dist.new_group([0])
    for _, _, metric in iterate_metrics(data) if rank == 1 else ():
        metric.process_group = group
        with pytest.raises(ValueError, match="Rank 1 is not in this metric's `process_group`"):
            metric.compute()


def test_compute_raises_on_rank_outside_process_group(two_ranks):
    two_ranks.run(assert_compute_raises_outside_process_group)


@pytest.mark.quick_sample(3)
@parametrize_tasks
@pytest.mark.slow
def test_concurrent_updates_count_every_row(task):
    data = make_odd_length_data(task)
    all_metrics = AllMetrics(data)
    update_count = 8
    with ThreadPoolExecutor(max_workers=4) as pool:
        list(
            pool.map(lambda _: all_metrics.update(*get_update_arguments(data)), range(update_count))
        )
    assert_all_match_oracles(
        all_metrics.compute(), data, np.tile(np.arange(len(data)), update_count)
    )


@pytest.mark.quick_sample(3)
@parametrize_tasks
def test_load_state_dict_rejects_downcast_totals_and_preserves_state(task):
    data = make_odd_length_data(task)
    for name, case, metric in iterate_metrics(data):
        metric.update(*case.get_arguments(data))
        metric.persistent(True)
        state = metric.state_dict()
        with pytest.raises(ValueError, match=r"cast to torch\.bfloat16"):
            metric.load_state_dict(state | {"totals": state["totals"].bfloat16()})
        assert_matches_oracle(name, metric.compute(), data)


class LoggingModule(UpdatingModule):
    """Also logs the collection with `log_dict`, and returns the batch for the `Evaluator`."""

    def step(self, stage, batch, batch_idx):
        super().step(stage, batch, batch_idx)
        self.log_dict(self.collection)
        return dict(zip(STEP_OUTPUT_KEYS, batch, strict=True))


@pytest.mark.quick_sample(3)
@parametrize_tasks
def test_log_dict_and_evaluator_log_every_scalar_and_vector_metric(task):
    data = make_odd_length_data(task)
    model = LoggingModule(data)
    values = AllMetrics(data).update(*get_update_arguments(data)).compute()
    trainer = create_trainer(Evaluator(model.collection))
    (logged_values,) = trainer.validate(
        model, create_loader(*get_update_arguments(data), batch_size=32), verbose=False
    )
    for name, case, metric in iterate_metrics(data):
        is_curve_or_matrix = metric._output is OutputType.CURVE or isinstance(
            metric, cm.ConfusionMatrix
        )
        # Curves, matrices and per-sample values are not checked here. The two-model tests are not
        # members of the logged collection.
        if not (
            is_curve_or_matrix or case.is_per_sample or "second_preds" in case.update_argument_names
        ):
            assert_matches_oracle(name, values[name], data)
            fields = values[name] if isinstance(values[name], tuple) else [values[name]]
            if isinstance(values[name], OperatingPoint):
                fields = [*fields, values[name].probability]
            # Each element is logged under its own key, so the values are compared in sorted order.
            expected = torch.cat([field.flatten() for field in fields]).sort().values
            # `log_dict` logs the keys without a prefix, and the `Evaluator` logs them with "val/".
            for prefix in (f"{name}/", f"val/{name}/"):
                actual = [
                    value
                    for logged_key, value in logged_values.items()
                    if f"{logged_key}/".startswith(prefix)
                ]
                np.testing.assert_allclose(np.sort(actual), expected, rtol=1e-6, err_msg=prefix)

"""Hugging Face's Trainer and Accelerate, with a sample count not divisible by the world size."""

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import torch_clfmetrics as cm
from tests.support.hugging_face import IdentityModel, build_trainer, patch_launcher_environment
from tests.support.samples import (
    TASK_SETTINGS,
    assert_close,
    build_collection,
    compute_expected_values,
    make_batch,
)

pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow
parametrize_world_sizes = pytest.mark.parametrize(
    "pool_fixture", ["two_ranks", "three_ranks", "four_ranks"]
)
LOGITS_AND_TARGET = make_batch(41)


def evaluate_with_trainer(rank, output_directory):
    metrics, actual = build_collection(), {}

    def compute_metrics(gathered):
        metrics.update(gathered.predictions, gathered.label_ids)
        actual.update(metrics.compute())
        return {}

    dataset = [
        {"inputs": logits, "labels": int(label)}
        for logits, label in zip(*LOGITS_AND_TARGET, strict=True)
    ]
    options = {"eval_dataset": dataset, "compute_metrics": compute_metrics}
    with build_trainer(IdentityModel(), output_directory, rank, **options) as trainer:
        trainer.evaluate()
    return actual


@parametrize_world_sizes
def test_compute_metrics_counts_gathered_rows_once(pool_fixture, request, tmp_path):
    pytest.importorskip("transformers")
    for values in request.getfixturevalue(pool_fixture).run(evaluate_with_trainer, str(tmp_path)):
        assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


def evaluate_with_accelerate(rank):
    """Return the values from batches gathered over the ranks, and from each rank's own batches."""
    from accelerate import Accelerator

    gathered_metrics, local_metrics = build_collection(), build_collection()
    with patch_launcher_environment(rank):
        accelerator = Accelerator(cpu=True)
        assert accelerator.num_processes == dist.get_world_size()
        loader = accelerator.prepare(DataLoader(TensorDataset(*LOGITS_AND_TARGET), 4))
        for batch in loader:
            gathered_metrics.update(*accelerator.gather_for_metrics(batch))
        for batch in cm.each_row_once(loader):
            local_metrics.update(*batch)
    return gathered_metrics.compute(), local_metrics.compute()


@parametrize_world_sizes
def test_accelerate_counts_each_row_once_with_and_without_gathering(pool_fixture, request):
    for results in request.getfixturevalue(pool_fixture).run(evaluate_with_accelerate):
        for values in results:
            assert_close(values, compute_expected_values(*LOGITS_AND_TARGET))


def run_accelerate_loader(rank, loader_name, uses_drop_sampler_padding):
    """Evaluate the first 32 of 97 rows with a data loader that Accelerate has prepared.

    The loader is wrapped in `drop_sampler_padding` if `uses_drop_sampler_padding` is true, and
    otherwise in `each_row_once`.

    Returns:
        The confusion matrix, and whether the wrapper yielded as many batches as the loader has.
    """
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    dataset, metric = TensorDataset(*make_batch(97)), cm.ConfusionMatrix(**TASK_SETTINGS)
    loaders = {
        "subset": DataLoader(dataset, 8, sampler=SubsetRandomSampler(range(32))),
        # 32 rows do not divide into batches of 5, so Accelerate pads the last batches.
        "padded subset": DataLoader(dataset, 5, sampler=SubsetRandomSampler(range(32))),
        "list of batches": DataLoader(dataset, batch_sampler=[[0], [1, 2, 3], list(range(4, 32))]),
    }
    # Accelerate's state is a process-wide singleton, so clear what an earlier test set.
    AcceleratorState._reset_state(True)
    with patch_launcher_environment(rank):
        loader = Accelerator(cpu=True).prepare(loaders[loader_name])
        wrap_loader = cm.drop_sampler_padding if uses_drop_sampler_padding else cm.each_row_once
        update_results = [metric.update(*batch) for batch in wrap_loader(loader)]
    return metric.compute(), len(update_results) == len(loader)


@pytest.mark.parametrize("uses_drop_sampler_padding", [False, True])
@pytest.mark.parametrize("loader_name", ["subset", "padded subset", "list of batches"])
def test_accelerate_loader_counts_each_sampled_row_once(
    two_ranks, loader_name, uses_drop_sampler_padding
):
    expected = compute_expected_values(*(tensor[:32] for tensor in make_batch(97)))["matrix"]
    for matrix, has_expected_batch_count in two_ranks.run(
        run_accelerate_loader, loader_name, uses_drop_sampler_padding
    ):
        assert_close(matrix, expected)
        assert has_expected_batch_count

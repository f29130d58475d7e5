"""Evaluation loops without Lightning count each row once or raise.

This holds for any loader, `collate_fn` and step. A step is the function that transforms a batch
before `update`. Most tests use 19 samples, so that a `DistributedSampler` pads one of two ranks.
"""

import sys
from itertools import chain, pairwise
from multiprocessing import current_process
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric
from sklearn import metrics as sk
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)
from tqdm import tqdm

import torch_clfmetrics as cm
from tests.kernels.selection import use_kernel
from tests.lightning.harness import RankPoolEnvironment
from tests.support.samples import CLASSES, TASK_SETTINGS, make_batch

TOKEN_COUNT = 3
# The call that an error message must recommend.
REMEDY = "torch_clfmetrics.drop_sampler_padding(loader)"


def make_tokens(sample_count, seed=0):
    """Return logits of shape (samples, tokens, classes), and their labels."""
    logits, target = make_batch(sample_count * TOKEN_COUNT, seed)
    return logits.view(sample_count, TOKEN_COUNT, 3), target.view(sample_count, TOKEN_COUNT)


def compute_expected_matrix(logits, target):
    if not target.numel():
        return [[0] * 3] * 3
    return sk.confusion_matrix(
        target.flatten(), logits.argmax(-1).flatten(), labels=CLASSES
    ).tolist()


def build_matrix_metric():
    return cm.ConfusionMatrix(**TASK_SETTINGS, class_dim=-1)


def compute_matrix_or_error_message(metric):
    try:
        return metric.compute().tolist()
    except ValueError as error:
        return str(error)


def collate_with_stack(samples):
    return [torch.stack(tensors) for tensors in zip(*samples, strict=True)]


def collate_sorted(samples):
    return default_collate(sorted(samples, key=lambda sample: float(sample[0].sum())))


def collate_sorted_with_inverse_permutation(samples):
    """Sort the samples, and also return the indices that restore their order."""
    logits, target = default_collate(samples)
    order = logits.sum((1, 2)).argsort()
    return logits[order], target[order], order.argsort()


def collate_with_batch_indices(samples):
    """Keep the order of the samples, and also return each one's index in the batch."""
    return *default_collate(samples), torch.arange(len(samples))


def collate_time_major(samples):
    """Stack the samples along axis 1, so that the token axis comes first."""
    return [torch.stack(tensors, 1) for tensors in zip(*samples, strict=True)]


def collate_reversed(samples):
    return default_collate(samples[::-1])


class SortingCollator:
    """Sorts the samples, but has a `data_collator`, like transformers' `RemoveColumnsCollator`.

    That class preserves the order, so the attribute alone must not imply an unchanged order.
    """

    data_collator = staticmethod(default_collate)

    def __call__(self, samples):
        return collate_sorted(samples)


def collate_ragged(samples):
    """Concatenate one to three tokens of each sample, as for the nodes of graphs."""
    # The label of a sample's first token determines how many tokens are kept.
    trimmed = [[tensor[: 1 + int(sample[1][0])] for tensor in sample] for sample in samples]
    return [torch.cat(tensors)[:, None] for tensors in zip(*trimmed, strict=True)]


def collate_filtered(samples):
    """Drop some samples, depending on their logits."""
    logits, target = default_collate(samples)
    is_kept = logits[:, 0, 0] > -1
    return logits[is_kept], target[is_kept]


def gather_rows(*tensors):
    """Return each of `tensors` concatenated over all ranks."""
    tensors_by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(tensors_by_rank, tensors)
    return [torch.cat(rank_tensors) for rank_tensors in zip(*tensors_by_rank, strict=True)]


COLLATE_FUNCTIONS = {
    "default": default_collate,
    "custom": collate_with_stack,
    "sorted": collate_sorted,
    "sorted by a wrapper": SortingCollator(),
    "sorted with inverse permutation": collate_sorted_with_inverse_permutation,
    "custom with batch indices": collate_with_batch_indices,
    "reversed": collate_reversed,
    "ragged": collate_ragged,
    "filtered": collate_filtered,
}
# Each step maps a batch's (logits, target) to the arguments of `update`.
STEPS = {
    "identity": lambda logits, target: (logits, target),
    "copy": lambda logits, target: (2 * logits, target.clone()),
    "clamp labels": lambda logits, target: (logits, target.clamp(max=1)),
    "flatten": lambda logits, target: (logits.flatten(0, 1), target.flatten()),
    "shift": lambda logits, target: (logits[:, :-1].flatten(0, 1), target[:, 1:].flatten()),
    "mask": lambda logits, target: (logits[target > 0], target[target > 0]),
    "sort": lambda *batch: [tensor[batch[0].sum((1, 2)).argsort()] for tensor in batch],
    "sort and clamp labels": lambda logits, target: STEPS["sort"](2 * logits, target.clamp(max=1)),
    "filter": lambda *batch: [tensor[batch[0][:, 0, 1] > 0] for tensor in batch],
    "transpose": lambda *batch: [tensor.transpose(0, 1) for tensor in batch],
    "repeat": lambda *batch: [tensor.repeat_interleave(2, 0) for tensor in batch],
    "concatenate": lambda *batch: [torch.cat([tensor, tensor]) for tensor in batch],
    "gather": gather_rows,
}
# The steps after which `each_row_once` must still exclude the samples that the sampler repeats as
# padding, instead of raising, according to docs/lightning.md.
SUPPORTED_STEPS = ("identity", "copy", "clamp labels", "flatten", "shift", "mask")
SUPPORTED_COLLATE_FUNCTIONS = ("default", "custom", "custom with batch indices")
# This step reorders the rows, which `each_row_once` can detect only from the labels. It also
# changes the labels, so for some batches the reordering goes undetected.
PARTLY_DETECTABLE_STEP = "sort and clamp labels"


def run_loop(rank, sample_count, batch_size, collate_name, step_name, seed, drops_padding):
    """Return the confusion matrix or the error message, and the number of batches.

    `drops_padding` selects `drop_sampler_padding` instead of `each_row_once`. `seed` seeds the
    samples, and an odd `seed` also makes the sampler shuffle them.
    """
    dataset = TensorDataset(*make_tokens(sample_count, seed))
    metric, batch_count = build_matrix_metric(), 0
    sampler = DistributedSampler(dataset, shuffle=seed % 2 == 1)
    loader = DataLoader(
        dataset, batch_size, sampler=sampler, collate_fn=COLLATE_FUNCTIONS[collate_name]
    )
    with use_kernel("reference"):
        for batch in cm.drop_sampler_padding(loader) if drops_padding else cm.each_row_once(loader):
            metric.update(*STEPS[step_name](*batch[:2]))
            batch_count += 1
        return compute_matrix_or_error_message(metric), batch_count


def check_loop(ranks, sample_count, batch_size, collate_name, step_name, seed=0):
    """Check `each_row_once` and `drop_sampler_padding`, and return `each_row_once`'s result.

    Both must give the exact matrix. `each_row_once` may instead give an error that names `REMEDY`,
    unless `collate_name` is in `SUPPORTED_COLLATE_FUNCTIONS` and `step_name` in `SUPPORTED_STEPS`.
    The step "gather", which gives every rank the rows of all ranks, runs only with `each_row_once`.
    """
    samples = list(TensorDataset(*make_tokens(sample_count, seed)))
    batch = COLLATE_FUNCTIONS[collate_name](samples)[:2]
    expected = compute_expected_matrix(
        *(batch if step_name == "gather" else STEPS[step_name](*batch))
    )
    arguments = (sample_count, batch_size, collate_name, step_name, seed)
    (actual, batch_count), *other_rank_results = ranks.run(run_loop, *arguments, False)
    assert other_rank_results == [(actual, batch_count)] * (ranks.world_size - 1)
    is_supported = collate_name in SUPPORTED_COLLATE_FUNCTIONS and step_name in SUPPORTED_STEPS
    assert actual == expected or (not is_supported and REMEDY in actual)
    if step_name != "gather":
        assert ranks.run(run_loop, *arguments, True) == [(expected, batch_count)] * ranks.world_size
    return actual


@pytest.mark.parametrize(
    "pool_fixture",
    [
        "two_ranks",
        pytest.param("three_ranks", marks=pytest.mark.slow),
        pytest.param("four_ranks", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_any_loop_counts_each_row_once_or_raises(pool_fixture, request):
    ranks = request.getfixturevalue(pool_fixture)

    @settings(max_examples=max(60, settings().max_examples))
    @given(
        sample_count=st.integers(1, 40),
        batch_size=st.integers(1, 9),
        # "default" is listed twice, so that it is drawn more often.
        collate_name=st.sampled_from(["default", *COLLATE_FUNCTIONS]),
        step_name=st.sampled_from([name for name in STEPS if name != PARTLY_DETECTABLE_STEP]),
        seed=st.integers(0, 99),
    )
    def check_example(sample_count, batch_size, collate_name, step_name, seed):
        check_loop(ranks, sample_count, batch_size, collate_name, step_name, seed)

    check_example()


@pytest.mark.parametrize(
    ("sample_count", "collate_name", "step_name", "cause"),
    [
        (19, "sorted", "identity", "`collate_fn`"),
        (19, "sorted by a wrapper", "identity", "`collate_fn`"),
        (19, "reversed", "identity", "`collate_fn`"),
        (19, "sorted with inverse permutation", "identity", "`collate_fn`"),
        (19, "default", "sort and clamp labels", "rows of `target`"),
        (3, "ragged", "identity", "`collate_fn`"),
        (23, "default", "concatenate", "rows of `target`"),
        (19, "default", "filter", "rows of `target`"),
        (19, "default", "sort", "rows of `target`"),
        (199, "default", "gather", "rows of `target`"),
    ],
)
def test_error_names_the_cause(two_ranks, sample_count, collate_name, step_name, cause):
    assert cause in check_loop(two_ranks, sample_count, 4, collate_name, step_name)


def test_batch_indices_are_not_misdetected_as_sorting_permutation(two_ranks):
    matrix = check_loop(two_ranks, 19, 4, "custom with batch indices", "clamp labels")
    assert sum(map(sum, matrix)) == 19 * TOKEN_COUNT


def run_time_major_batches(rank):
    dataset, metric = TensorDataset(*make_tokens(11)), build_matrix_metric()
    # Each batch has as many samples as tokens, so its shape does not show which axis is which.
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, TOKEN_COUNT, sampler=sampler, collate_fn=collate_time_major)
    with use_kernel("reference"):
        for batch in cm.each_row_once(loader):
            metric.update(*batch)
    return compute_matrix_or_error_message(metric)


def run_micro_batches(rank):
    dataset, metric = TensorDataset(*make_tokens(19)), build_matrix_metric()
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))
    with use_kernel("reference"):
        for logits, target in cm.each_row_once(loader):
            for micro_batch in zip(logits.split(2), target.split(2), strict=True):
                metric.update(*micro_batch)
    return compute_matrix_or_error_message(metric)


@pytest.mark.parametrize("run_batches", [run_time_major_batches, run_micro_batches])
def test_rows_that_cannot_be_matched_to_samples_raise_on_every_rank(run_batches, two_ranks):
    rank_0_result, rank_1_result = two_ranks.run(run_batches)
    assert rank_0_result == rank_1_result
    assert REMEDY in rank_0_result


def prefetch_batches(batches):
    """Yield each batch only after fetching the next one, so the loader is one batch ahead."""
    return (batch for batch, _ in pairwise(chain(batches, [None])))


WRAPPERS = {
    "tqdm": lambda loader: tqdm(loader, disable=True),
    "enumerate": lambda loader: (batch for _, batch in enumerate(loader)),
    "prefetcher": prefetch_batches,
}


def run_wrapped_loader(rank, wrapper_name, drops_padding, uses_each_row_once):
    dataset, metric = TensorDataset(*make_tokens(19)), build_matrix_metric()
    loader = DataLoader(dataset, 1, sampler=DistributedSampler(dataset))
    batches = WRAPPERS[wrapper_name](cm.drop_sampler_padding(loader) if drops_padding else loader)
    try:
        with use_kernel("reference"):
            for batch in cm.each_row_once(batches) if uses_each_row_once else batches:
                metric.update(*batch)
    except TypeError as error:
        return str(error)
    return compute_matrix_or_error_message(metric)


@pytest.mark.parametrize(
    ("wrapper_name", "drops_padding", "uses_each_row_once", "expects_error"),
    [
        ("tqdm", False, True, False),
        ("enumerate", False, True, True),
        ("prefetcher", False, True, True),
        ("tqdm", True, False, False),
        ("enumerate", True, False, False),
        ("prefetcher", True, False, True),
        ("prefetcher", True, True, False),
    ],
)
def test_wrapped_loader_counts_each_row_once_or_raises(
    two_ranks, wrapper_name, drops_padding, uses_each_row_once, expects_error
):
    rank_0_result, rank_1_result = two_ranks.run(
        run_wrapped_loader, wrapper_name, drops_padding, uses_each_row_once
    )
    assert rank_0_result == rank_1_result
    if expects_error:
        assert REMEDY in rank_0_result
    else:
        assert rank_0_result == compute_expected_matrix(*make_tokens(19))


class ShuffledBatchSampler(BatchSampler):
    def __iter__(self):
        batches = list(super().__iter__())
        return (batches[index] for index in torch.randperm(len(batches)))


def prepare_with_fabric(loader):
    world_size = dist.get_world_size()
    fabric = Fabric(
        accelerator="cpu", strategy="ddp", devices=world_size, plugins=RankPoolEnvironment()
    )
    fabric.launch()
    return fabric.setup_dataloaders(loader)


LOADERS = {
    "unsharded": lambda dataset: DataLoader(dataset, 3),
    "shuffled differently": lambda dataset: DataLoader(
        dataset, 3, shuffle=True, generator=torch.Generator().manual_seed(dist.get_rank())
    ),
    "unbatched": lambda dataset: DataLoader(dataset, None),
    "list of batches": lambda dataset: DataLoader(
        dataset, batch_sampler=[[0], list(range(1, 8)), list(range(8, 19))]
    ),
    "random batches": lambda dataset: DataLoader(
        dataset, batch_sampler=ShuffledBatchSampler(range(19), 4, drop_last=False)
    ),
    "random sharded batches": lambda dataset: DataLoader(
        dataset, batch_sampler=ShuffledBatchSampler(DistributedSampler(dataset), 3, drop_last=False)
    ),
    "workers": lambda dataset: DataLoader(
        dataset, 1, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "fabric": lambda dataset: prepare_with_fabric(DataLoader(dataset, 1)),
    "fabric with a sampler": lambda dataset: prepare_with_fabric(
        DataLoader(dataset, 3, sampler=SubsetRandomSampler(range(19), torch.Generator()))
    ),
}


def run_two_epochs(rank, loader_name):
    """Return each epoch's confusion matrix, its number of batches, and `len(loader)`."""
    torch.manual_seed(rank)
    loader = cm.drop_sampler_padding(LOADERS[loader_name](TensorDataset(*make_tokens(19))))
    metric, results = build_matrix_metric(), []
    # The pool's processes are daemons, which may not start a data loader's workers.
    with use_kernel("reference"), mock.patch.dict(current_process()._config, daemon=False):
        for _ in range(2):
            metric.reset()
            # Unlike `each_row_once`, `drop_sampler_padding` supports the step "concatenate".
            updates = [metric.update(*STEPS["concatenate"](*batch)) for batch in loader]
            results.append((metric.compute().tolist(), len(updates), len(loader)))
    return results


@pytest.mark.parametrize("loader_name", LOADERS)
def test_drop_sampler_padding_counts_each_row_once_with_equal_batch_counts(two_ranks, loader_name):
    expected = compute_expected_matrix(*STEPS["concatenate"](*make_tokens(19)))
    rank_0_result, rank_1_result = two_ranks.run(run_two_epochs, loader_name)
    batch_count = rank_0_result[0][1]
    assert rank_0_result == rank_1_result == [(expected, batch_count, batch_count)] * 2


def list_batch_indices(rank, sample_count, batch_size):
    loader = cm.drop_sampler_padding(DataLoader(range(sample_count), batch_size))
    return [batch.tolist() for batch in loader]


def test_rank_with_fewer_batches_splits_one_to_equalize_batch_counts(two_ranks):
    assert two_ranks.run(list_batch_indices, 5, 2) == [[[0, 2], [4]], [[1], [3]]]


class IterableRange(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    "loader", [DataLoader(IterableRange()), [[0, 1]]], ids=["iterable dataset", "list"]
)
def test_drop_sampler_padding_rejects_loader_without_indices(loader):
    with pytest.raises(TypeError, match="`loader` must be a DataLoader that samples"):
        cm.drop_sampler_padding(loader)


def compute_samplewise_accuracy(rank, drops_padding):
    dataset = TensorDataset(*make_tokens(19))
    loader = DataLoader(dataset, 3, sampler=DistributedSampler(dataset, shuffle=False))
    metric = cm.Accuracy(**TASK_SETTINGS, class_dim=-1, multidim_average="samplewise")
    with use_kernel("reference"):
        for batch in cm.drop_sampler_padding(loader) if drops_padding else cm.each_row_once(loader):
            metric.update(*batch)
    return metric.compute().tolist()


@pytest.mark.parametrize("drops_padding", [False, True])
def test_samplewise_values_are_in_dataset_order(two_ranks, drops_padding):
    logits, target = make_tokens(19)
    expected = list(map(sk.accuracy_score, target, logits.argmax(2)))
    assert two_ranks.run(compute_samplewise_accuracy, drops_padding) == [expected] * 2


def count_python_calls_in_update(rank):
    """Return the number of Python calls in one `update`, with and without a process group."""
    batch, call_counts = make_batch(8), []
    for is_initialized in (True, False):
        metric, events = cm.Accuracy(**TASK_SETTINGS), []
        # These updates cache whether there is a process group, so the profiled one needs no mock.
        with mock.patch.object(dist, "is_initialized", return_value=is_initialized):
            for _ in range(20):
                metric.update(*batch)
        sys.setprofile(lambda _, event, __, events=events: events.append(event))
        metric.update(*batch)
        sys.setprofile(None)
        call_counts.append(events.count("call"))
    return call_counts


def test_process_group_adds_one_python_call_to_update(two_ranks):
    for distributed_call_count, single_process_call_count in two_ranks.run(
        count_python_calls_in_update
    ):
        assert distributed_call_count == single_process_call_count + 1

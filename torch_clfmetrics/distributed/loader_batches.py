"""Track the data loader and the current batch of the running training or evaluation loop.

A *step* is the loop's code for one batch, and a *hook* is a method that a Trainer calls with a
step's outputs. *Padding* is the duplicate samples that a sampler adds so that all ranks get the
same number of samples.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch_clfmetrics.distributed.collectives import get_world_size


class LoaderBatch(NamedTuple):
    """A batch, with the data loader that produced it and its index in that loader."""

    loader: Any
    batch: Any
    batch_idx: int | None
    """None if the step fetches its batches itself."""
    may_be_prefetched: bool = False
    """Whether the loop may have fetched `batch` in advance, and still be on an earlier batch."""
    step_outputs: Any = None
    """A list of the step's outputs if the caller is a hook of a Trainer, and otherwise None.

    A hook often updates metrics with other data. The outputs help to recognize the batch's rows.
    """


CURRENT_BATCHES: ContextVar[Sequence[LoaderBatch] | None] = ContextVar("batches", default=None)
"""The batches of the running loop, or None if no loop of this package has set them."""


def each_row_once[Item](loader: Iterable[Item]) -> Iterator[Item]:
    """Iterate over a data loader, while metrics exclude the samples that pad its shards.

    It is for plain `torchrun`, Fabric and Accelerate loops whose steps keep the batch's order.
    Under a Lightning `Trainer`, metrics exclude sampler padding without it.

    Args:
        loader: The data loader, which may have a `DistributedSampler` and a `tqdm` around it, or
            any iterable that yields one item per batch of a `drop_sampler_padding` loader.

    Yields:
        The batches of `loader`, unchanged.

    Raises:
        TypeError: If there are several ranks, and `loader` hides its sampler.

    >>> from torch.utils.data import DataLoader
    >>> from torch_clfmetrics import Accuracy
    >>> accuracy = Accuracy("binary")
    >>> for preds, target in each_row_once(DataLoader([(1, 1), (0, 1)])):
    ...     accuracy.update(preds, target)
    """
    inner_loader: Any = loader
    # A `tqdm` progress bar holds the loader in its attribute `iterable`.
    while not hasattr(inner_loader, "sampler") and hasattr(inner_loader, "iterable"):
        inner_loader = inner_loader.iterable
    outer_batches = CURRENT_BATCHES.get()
    try:
        for batch_idx, batch in enumerate(loader):
            if batch_idx == 0 and not hasattr(inner_loader, "sampler"):
                inner_loader = _find_inner_loader(inner_loader, outer_batches)
            CURRENT_BATCHES.set([LoaderBatch(inner_loader, batch, batch_idx)])
            yield batch
    finally:
        CURRENT_BATCHES.set(outer_batches)


def publish_batches[Item](loader: Any, batches: Iterable[Item]) -> Iterator[Item]:
    """Yield `batches` of `loader`, and keep each in `CURRENT_BATCHES` until the next is fetched."""
    outer_batches, published_batches = CURRENT_BATCHES.get(), None
    try:
        for batch_idx, batch in enumerate(batches):
            published_batches = [LoaderBatch(loader, batch, batch_idx, may_be_prefetched=True)]
            CURRENT_BATCHES.set(published_batches)
            yield batch
    finally:
        # An unfinished iterator may be closed after another loop has set `CURRENT_BATCHES`.
        if CURRENT_BATCHES.get() is published_batches:
            CURRENT_BATCHES.set(outer_batches)


def _find_inner_loader(wrapper: Any, outer_batches: Sequence[LoaderBatch] | None) -> Any:
    """Return the loader that set `CURRENT_BATCHES` while `wrapper` produced its first item.

    `outer_batches` is the earlier value of `CURRENT_BATCHES`. If no loader has replaced it, return
    `wrapper` if the world size is 1, and otherwise raise a `TypeError`.
    """
    inner_batches = CURRENT_BATCHES.get()
    if inner_batches and inner_batches is not outer_batches:
        return inner_batches[0].loader
    if get_world_size() > 1:
        raise TypeError(
            f"`each_row_once` needs a data loader as `loader`, but got a {type(wrapper).__name__}, "
            "which hides the sampler and its padding. Wrap the data loader itself in "
            "`torch_clfmetrics.drop_sampler_padding(loader)`."
        )
    return wrapper

# mypy: ignore-errors
"""Run an accumulator's reductions, each by the method that the module `accumulators` chose.

A *reduction* is one sum, which an `accumulators.Reduction` describes. In every function, `config`
is the `KernelConfig`, and `accumulator` is one of its `AccumulatorConfig`s. The methods are:

- "registers": each thread keeps every element in a register until the program's last tile.
- "histogram": the program keeps the elements in a `tl.histogram`, which supports only counts.
- "atomics": one atomic per contribution. If `warp_shape` is set, each warp first aggregates the
  contributions to one frequent element.
"""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.fixed_point import atomic_add_fixed_point

# An accumulator's address, followed by fields of `offsets.AccumulatorLocation`. `element_count` is
# also the stride between the fixed-point digits of an element.
AccumulatorPointer = namedtuple(
    "AccumulatorPointer",
    "address element_count group_stride column_stride thresholds_address threshold_count",
)
# A tile's input to an accumulator. `terms` is a named tuple of the module `terms`, and `mask` is
# true for the contributions that the accumulator includes. `column` is the class or label index.
Contributions = namedtuple("Contributions", "terms mask weight group column")


@triton.jit
def init_partial_sums(config, accumulator_index):
    """Return a tuple of zero tensors for each reduction of the accumulator."""
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    partial_sums = ()
    for reduction_index in tl.static_range(len(accumulator.reductions)):
        partial_sums += (_init_reduction(accumulator, reduction_index),)
    return partial_sums


@triton.jit
def reduce_tile(config, accumulator_index, partial_sums, contributions, pointer):
    """Add `contributions` to `partial_sums`, or atomically to the accumulator at `pointer`.

    Returns:
        The updated partial sums.
    """
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    updated_sums = ()
    for reduction_index in tl.static_range(len(accumulator.reductions)):
        updated_sums += (
            _add_contributions(
                accumulator, reduction_index, partial_sums[reduction_index], contributions, pointer
            ),
        )
    return updated_sums


@triton.jit
def flush_partial_sums(config, accumulator_index, partial_sums, pointer, column):
    """Add the program's partial sums to the accumulator in global memory."""
    accumulator: tl.constexpr = config.accumulators[accumulator_index]
    for reduction_index in tl.static_range(len(accumulator.reductions)):
        _flush_reduction(
            accumulator, reduction_index, partial_sums[reduction_index], pointer, column
        )


@triton.jit
def _init_reduction(accumulator, reduction_index):
    """Return the zeroed partial sums of one reduction, as a tuple of blocks."""
    reduction: tl.constexpr = accumulator.reductions[reduction_index]
    if reduction.method == "registers":
        dtype: tl.constexpr = (
            tl.int32 if reduction.is_count else tl.int64 if reduction.is_integer else tl.float64
        )
        partial_sum_count: tl.constexpr = reduction.partial_sum_count
        sums = ()
        for _ in tl.static_range(partial_sum_count):
            sums += (tl.full((1, accumulator.register_shape[1], accumulator.shape[2]), 0, dtype),)
    elif reduction.method == "histogram":
        sums = (tl.full((reduction.histogram_size,), 0, tl.int32),)
    else:  # Triton cannot return an empty tuple.
        sums = (tl.full((), 0, tl.int32),)
    return sums


@triton.jit
def _add_contributions(accumulator, reduction_index, sums, contributions, pointer):
    """Add `contributions` to one reduction, and return its updated partial `sums`."""
    reduction: tl.constexpr = accumulator.reductions[reduction_index]
    terms, group = contributions.terms, contributions.group
    mask, index = tl.broadcast(contributions.mask, tl.full(accumulator.shape, 0, tl.int32))
    if reduction.condition is not None:
        mask &= terms[accumulator.get_term_index(reduction.condition)] == reduction.condition_value
    if reduction.index is not None:
        index += terms[accumulator.get_term_index(reduction.index)]
    # An excluded value may be NaN, so it is replaced instead of multiplied by 0.
    if reduction.term is None:
        value = mask.to(tl.int32)
    elif reduction.is_integer:
        value = tl.where(mask, terms[accumulator.get_term_index(reduction.term)], 0)
    else:
        value = tl.where(mask, terms[accumulator.get_term_index(reduction.term)], 0).to(tl.float64)
    if reduction.squared:
        value *= value
    if reduction.weighted:
        value *= tl.where(mask, contributions.weight, 0)

    if reduction.method == "registers":
        partial_sum_index, updated_sums = group * reduction.index_count + index, ()
        for register_index in tl.static_range(len(sums)):
            addend = (
                value if len(sums) == 1 else tl.where(partial_sum_index == register_index, value, 0)
            )
            addend = addend.reshape(accumulator.register_shape)
            updated_sums += (sums[register_index] + tl.sum(addend, 0, keep_dims=True),)
        sums = updated_sums
    elif reduction.method == "histogram":
        # `tl.ravel` may reorder each tensor differently, so the mask is derived afterwards.
        partial_sum_index = tl.ravel(tl.where(mask, group * reduction.index_count + index, -1))
        sums = (
            sums[0]
            + tl.histogram(partial_sum_index, reduction.histogram_size, partial_sum_index >= 0),
        )
    else:
        element_index = _get_element_index(
            accumulator, reduction, pointer, group, contributions.column, index
        )
        element_index = tl.where(mask, element_index, -1)
        if accumulator.warp_shape is not None:
            value = _aggregate_in_warps(accumulator, element_index, value)
        element_index = element_index.reshape(element_index.numel)
        value = value.reshape(value.numel)
        _atomic_add(accumulator, pointer, element_index + reduction.offset, value)
    return sums


@triton.jit
def _aggregate_in_warps(accumulator, element_index, value):
    """Within each warp and column, move all values of one frequent element to a single thread.

    Each thread's candidate is its largest `element_index`, and the thread counts how many of its
    own rows have that index. The thread with the highest count is the leader, and receives the sum
    for its candidate. This needs no comparison between all threads, and seldom selects a rare
    element.

    Args:
        accumulator: The `AccumulatorConfig`.
        element_index: Each contribution's index in the accumulator, or -1 if it is excluded.
        value: The weighted term that each contribution adds.

    Returns:
        Values with the same sum per element and more zeros. Their shape is `warp_shape`, which is
        (rows per thread, warps, rows per warp, columns).
    """
    shape: tl.constexpr = accumulator.warp_shape
    element_index, value = element_index.reshape(shape), value.reshape(shape)
    candidate = tl.max(element_index, 0, keep_dims=True)
    frequency = tl.sum(
        ((element_index == candidate) & (element_index >= 0)).to(tl.int32), 0, keep_dims=True
    )
    # The index of the thread breaks ties, so that there is exactly one leader.
    priority = frequency * shape[2] + tl.arange(0, shape[2])[None, None, :, None]
    is_leader = priority == tl.max(priority, 2, keep_dims=True)
    is_aggregated = element_index == tl.max(tl.where(is_leader, candidate, -1), 2, keep_dims=True)
    thread_total = tl.sum(tl.where(is_aggregated, value, 0), 0, keep_dims=True)
    register_index = tl.arange(0, shape[0])[:, None, None, None]
    last_register_index = tl.max(
        tl.where(element_index == candidate, register_index, 0), 0, keep_dims=True
    )
    holds_total = is_leader & (register_index == last_register_index)
    warp_total = tl.sum(thread_total, 2, keep_dims=True)
    return tl.where(holds_total, warp_total, tl.where(is_aggregated, 0, value))


@triton.jit
def _flush_reduction(accumulator, reduction_index, sums, pointer, column):
    """Atomically add one reduction's partial `sums`. The method "atomics" has none."""
    reduction: tl.constexpr = accumulator.reductions[reduction_index]
    if reduction.method == "registers":
        for partial_sum_index in tl.static_range(len(sums)):
            total = tl.sum(sums[partial_sum_index], 1, keep_dims=True)
            if not accumulator.is_per_column:
                total = tl.sum(total, 2, keep_dims=True)
            group, index = (
                partial_sum_index // reduction.index_count,
                partial_sum_index % reduction.index_count,
            )
            element_index = _get_element_index(
                accumulator, reduction, pointer, group, column, index
            )
            _atomic_add(accumulator, pointer, element_index + reduction.offset, total)
    elif reduction.method == "histogram":
        partial_sum_indices = tl.arange(0, reduction.histogram_size)[:, None, None]
        groups = partial_sum_indices // reduction.index_count
        indices = partial_sum_indices % reduction.index_count
        element_indices = _get_element_index(
            accumulator, reduction, pointer, groups, column, indices
        )
        _atomic_add(
            accumulator, pointer, element_indices + reduction.offset, sums[0][:, None, None]
        )


@triton.jit
def _get_element_index(accumulator, reduction, pointer, group, column, index):
    """Return the flat index in the accumulator, without the reduction's offset.

    `index` is the value of the term that `reduction.index` names, or 0 if there is no such term.
    """
    element_index = group * pointer.group_stride.to(tl.int32) + index * reduction.index_stride
    if accumulator.is_per_column:
        element_index += column * pointer.column_stride.to(tl.int32)
    return element_index


@triton.jit
def _atomic_add(accumulator, pointer, element_index, value):
    """Atomically add each nonzero `value` at `element_index`.

    Where `value` is 0, `element_index` may be out of bounds.
    """
    element_index, value = tl.broadcast(element_index, value)
    if accumulator.is_fixed_point:
        words_ptr = pointer.address.to(tl.pointer_type(tl.int64)) + element_index
        atomic_add_fixed_point(accumulator, words_ptr, pointer.element_count, value.to(tl.float64))
    else:
        pointers = pointer.address.to(tl.pointer_type(tl.float64)) + element_index
        tl.atomic_add(pointers, value.to(tl.float64), value != 0, sem="relaxed")

# mypy: ignore-errors
"""An online softmax over each row's classes, excluding one class, usually the true class.

A *scan* is that single pass over a row's scores. A *lane* is one of the threads that share the row,
and a *vector* is the consecutive scores that a lane loads with one instruction. In every function,
`config` is the `KernelConfig`, `rows` are the `ClassRows` of `preds`, and `excluded` is an
`ExcludedClass`.
"""

from collections import namedtuple

import triton
import triton.language as tl

from torch_clfmetrics.kernels.cuda.arithmetic import (
    INFINITY,
    fast_exp,
    get_loop_bound,
    maximum_with_nan,
)
from torch_clfmetrics.kernels.cuda.load import load_classes, load_unmasked, upcast

# A scan with more loop iterations than this sums in float64, to limit the rounding error.
_MAX_FLOAT32_ITERATIONS = tl.constexpr(32)

# The state of a scan, per lane or per row:
# - `maximum` is NaN if any score is.
# - `argmax` is the first class of the vector with the maximum, until `_resolve_argmax` runs.
# - `score_sum` sums the probabilities, or exp(logit - maximum). `square_sum` sums their squares.
# - `minimum` is the smallest probability if that is negative, and otherwise 0.
# - `outranking_count` counts the classes that rank above the excluded one.
ScanState = namedtuple("ScanState", "maximum argmax score_sum square_sum minimum outranking_count")
# The class that a scan excludes from each row, and its score.
ExcludedClass = namedtuple("ExcludedClass", "index score")
# The `size` programs that process the same rows. If they split the classes, each stores its
# `ScanState` at `partial_scans_ptr` and then increments the counter at `finished_count_ptr`.
ProgramGroup = namedtuple("ProgramGroup", "program_index size finished_count_ptr partial_scans_ptr")


@triton.jit
def scan_rows(config, rows, excluded, class_count):
    """Return the `ScanState` of each row. A `class_count` of 0 skips the scan."""
    state = _merge_lanes(config, _scan_lanes(config, rows, excluded, 0, class_count))
    return _resolve_argmax(config, state, rows, excluded)


@triton.jit
def scan_split_rows(config, rows, excluded, program_group):
    """Scan the rows with all programs of `program_group`.

    Returns:
        The `ScanState`, and whether this program is the last of `program_group` to finish its
        range. The state covers all classes only in that program.
    """
    classes_per_iteration: tl.constexpr = config.tiling.classes_per_iteration
    classes_per_program = (
        tl.cdiv(config.task.width, classes_per_iteration * program_group.size)
        * classes_per_iteration
    )
    start = program_group.program_index * classes_per_program
    state = _scan_lanes(config, rows, excluded, start, start + classes_per_program)
    is_last = program_group.size == 1
    if program_group.size > 1:
        is_last = _store_partial_scan(config, _merge_lanes(config, state), program_group)
    state = _merge_lanes(config, _load_partial_scans(config, state, program_group, is_last))
    return _resolve_argmax(config, state, rows, excluded), is_last


@triton.jit
def _init_state(config):
    tiling: tl.constexpr = config.tiling
    shape: tl.constexpr = (1, tiling.rows, tiling.lanes)
    zero, integer_zero = tl.full(shape, 0, config.compute_dtype), tl.full(shape, 0, tl.int32)
    max_float32_classes: tl.constexpr = _MAX_FLOAT32_ITERATIONS * tiling.classes_per_iteration
    score_sum = zero.to(tl.float64) if config.task.width > max_float32_classes else zero
    return ScanState(zero - INFINITY, integer_zero, score_sum, score_sum, zero, integer_zero)


@triton.jit
def _scan_lanes(config, rows, excluded, start, stop):
    """Return each lane's `ScanState` for the classes from `start` to `stop`."""
    if config.tiling.vector_size > 1:
        return _scan_vectors(config, rows, excluded, start, stop)
    else:
        class_count: tl.constexpr = config.task.width
        classes_per_iteration: tl.constexpr = config.tiling.classes_per_iteration
        tail_start: tl.constexpr = class_count - class_count % classes_per_iteration
        state = _init_state(config)
        for first_class in range(start, tl.minimum(stop, tail_start), classes_per_iteration):
            blocks = _load_scalars(config, rows, excluded, first_class, classes_per_iteration)
            state = _update_state(config, state, blocks, excluded, True)
        if class_count > tail_start:
            for first_class in range(
                tl.maximum(start, tail_start), tl.minimum(stop, class_count), classes_per_iteration
            ):
                blocks = _load_scalars(
                    config, rows, excluded, first_class, class_count - tail_start
                )
                state = _update_state(config, state, blocks, excluded, True)
        return state


@triton.jit
def _load_scalars(config, rows, excluded, first_class, class_count):
    """Load `class_count` classes from `first_class` on, as blocks for `_update_state`.

    Masked rows point to valid memory, so they are loaded without a predicate.
    """
    lane_count: tl.constexpr = config.tiling.lanes
    classes = first_class + tl.arange(0, lane_count)[None, None, :]
    pointers = rows.base_ptr + rows.offsets + classes.to(tl.int64) * rows.class_stride
    blocks = ()
    for offset in tl.static_range(0, class_count, lane_count):
        mask = excluded.index - classes != offset
        if offset + lane_count <= class_count:
            scores = load_unmasked(pointers)
        else:
            mask &= classes + offset < config.task.width
            scores = load_classes(rows, classes + offset, mask)
        blocks += ((tl.where(mask, scores, -INFINITY), classes + offset, mask),)
        pointers += lane_count * rows.class_stride
    return blocks


@triton.jit
def _scan_vectors(config, rows, excluded, start, stop):
    """Scan contiguous rows with 16-byte loads.

    A row is an unaligned head, a body of aligned vectors, and a tail. The loop skips the vector
    with the excluded class, so that it needs no mask per score. That vector, the head and the tail
    are loaded as scalars, by the program that starts at class 0.
    """
    tiling: tl.constexpr = config.tiling
    vector_size: tl.constexpr = tiling.vector_size
    load_count: tl.constexpr = tiling.load_count
    # The number of scores before the row's first aligned address.
    head_size = (-rows.offsets & (vector_size - 1)).to(tl.int32)
    vector_count = tl.where(rows.mask, config.task.width - head_size, 0) // vector_size
    # The index in the body of the vector with the excluded class, or -1 if that is in the head.
    excluded_vector = (excluded.index - head_size + vector_size) // vector_size - 1
    remainder = _load_remainder(config, rows, excluded, head_size, excluded_vector, start, stop)

    # `// vector_size * vector_size` does not change the offset, but proves its alignment to Triton.
    body_ptr = rows.base_ptr + (rows.offsets + head_size) // vector_size * vector_size
    lane_indices = tl.arange(0, tiling.lanes)[None, None, :]
    stop = tl.minimum(stop, config.task.width)
    if tiling.rows == 1:
        stop = tl.minimum(stop, tl.max(vector_count) * vector_size)
    state = _init_state(config)
    for iteration_start in range(
        start // vector_size, tl.cdiv(stop, vector_size), load_count * tiling.lanes
    ):
        blocks = ()
        for load_index in tl.static_range(load_count):
            first_vector = iteration_start + load_index * tiling.lanes
            offsets = (
                first_vector * vector_size + tl.arange(0, tiling.lanes * vector_size)[None, None, :]
            )
            load_mask = (offsets < vector_count * vector_size) & (
                offsets // vector_size != excluded_vector
            )
            scores = upcast(tl.load(body_ptr + offsets, load_mask, -INFINITY))
            scores = scores.reshape(tiling.rows, tiling.lanes, vector_size).permute(2, 0, 1)
            vectors = first_vector + lane_indices
            mask = (vectors < vector_count) & (vectors != excluded_vector)
            blocks += ((scores, head_size + vectors * vector_size, mask),)
        state = _update_state(config, state, blocks, excluded, True)
    return _update_state(config, state, remainder, excluded, False)


@triton.jit
def _load_remainder(config, rows, excluded, head_size, excluded_vector, start, stop):
    """Load the head, the tail and the excluded class's vector, as blocks for `_update_state`."""
    vector_size: tl.constexpr = config.tiling.vector_size
    lane_count: tl.constexpr = config.tiling.lanes
    class_count: tl.constexpr = config.task.width
    tail_start = head_size + (class_count - head_size) // vector_size * vector_size
    vector_start = head_size + excluded_vector * vector_size
    blocks = ()
    for first_index in tl.static_range(0, 3 * vector_size, lane_count):
        index = first_index + tl.arange(0, lane_count)[None, None, :]
        # Segment 0 is the head, 1 is the tail, and 2 is the excluded class's vector.
        segment = index // vector_size
        segment_start = tl.where(segment == 0, 0, tl.where(segment == 1, tail_start, vector_start))
        # A stop of `-vector_size` masks out every class.
        vector_stop = tl.where((segment == 2) & (excluded_vector >= 0), tail_start, -vector_size)
        segment_stop = tl.where(
            segment == 0, head_size, tl.where(segment == 1, class_count, vector_stop)
        )
        classes = segment_start + index % vector_size
        mask = rows.mask & (start == 0) & (stop > 0)
        mask &= (classes < segment_stop) & (classes != excluded.index)
        blocks += ((tl.where(mask, load_classes(rows, classes, mask), -INFINITY), classes, mask),)
    return blocks


@triton.jit
def _update_state(config, state, blocks, excluded, is_ascending):
    """Add some classes to each lane's `ScanState`.

    Args:
        blocks: Tuples of the scores, with shape (vector size, rows, lanes), the first class of
            each vector, and the mask of the vectors. Masked scores are -inf.
        is_ascending: Whether each lane loads its classes in ascending order, so that a tie cannot
            change the argmax.
    """
    maximum, argmax = state.maximum, state.argmax
    for index in tl.static_range(len(blocks)):
        scores, first_class, _ = blocks[index]
        if scores.shape[0] > 1:
            scores = tl.reduce(scores, 0, maximum_with_nan, keep_dims=True)
        maximum, argmax = _update_argmax(maximum, argmax, scores, first_class, is_ascending)

    shift, minimum, outranking_count = _get_shift(maximum), state.minimum, state.outranking_count
    for index in tl.static_range(len(blocks)):
        scores, first_class, mask = blocks[index]
        values = fast_exp(scores - shift) if config.task.from_logits else tl.where(mask, scores, 0)
        if index == 0:
            score_sum, square_sum = _sum_vector(values), _sum_vector(values * values)
        else:
            score_sum = score_sum + _sum_vector(values)
            square_sum = square_sum + _sum_vector(values * values)
        if not config.task.from_logits:
            minimum = tl.minimum(minimum, tl.min(values, 0, keep_dims=True))
        if config.has_top_k:
            classes = first_class + tl.arange(0, scores.shape[0])[:, None, None]
            wins_tie = (scores == excluded.score) & (classes < excluded.index)
            outranking_count += _sum_vector(((scores > excluded.score) | wins_tie).to(tl.int32))

    previous_score_sum, previous_square_sum = _rescale_sums(config, state, maximum)
    score_sum, square_sum = previous_score_sum + score_sum, previous_square_sum + square_sum
    return ScanState(maximum, argmax, score_sum, square_sum, minimum, outranking_count)


@triton.jit
def _sum_vector(values):
    """Sum over axis 0. Omitting a reduction of length 1 shortens the compilation."""
    return tl.sum(values, 0, keep_dims=True) if values.shape[0] > 1 else values


@triton.jit
def _merge_states(config, left, right):
    """Return the `ScanState` of the union of two disjoint sets of classes."""
    maximum, argmax = _update_argmax(left.maximum, left.argmax, right.maximum, right.argmax, False)
    left_score_sum, left_square_sum = _rescale_sums(config, left, maximum)
    right_score_sum, right_square_sum = _rescale_sums(config, right, maximum)
    return ScanState(
        maximum,
        argmax,
        left_score_sum + right_score_sum,
        left_square_sum + right_square_sum,
        tl.minimum(left.minimum, right.minimum),
        left.outranking_count + right.outranking_count,
    )


@triton.jit
def _merge_lanes(config, state):
    """Reduce the lanes' states to one per row."""
    if config.tiling.lanes == 1:
        return state
    else:
        maximum = tl.reduce(state.maximum, 2, maximum_with_nan, keep_dims=True)
        score_sum, square_sum = _rescale_sums(config, state, maximum)
        # The `tl.where` calls keep the rescaling from being fused into the first addition of the
        # reduction, which would round differently in each lane.
        has_scores = state.maximum > -INFINITY
        score_sum = tl.where(has_scores, score_sum, 0)
        square_sum = tl.where(has_scores, square_sum, 0)
        candidates = tl.where(state.maximum == maximum, state.argmax, config.task.width)
        return ScanState(
            maximum,
            tl.min(candidates, 2, keep_dims=True),
            tl.sum(score_sum, 2, keep_dims=True),
            tl.sum(square_sum, 2, keep_dims=True),
            tl.min(state.minimum, 2, keep_dims=True),
            tl.sum(state.outranking_count, 2, keep_dims=True),
        )


@triton.jit
def _resolve_argmax(config, state, rows, excluded):
    """Replace `state.argmax`, the first class of a vector, by the class that has the maximum.

    It loads that vector again, which is cheaper than an argmax of every vector.
    """
    argmax = state.argmax
    if config.tiling.vector_size > 1:
        class_count: tl.constexpr = config.task.width
        classes = argmax + tl.arange(0, config.tiling.vector_size)[:, None, None]
        mask = rows.mask & (classes < class_count) & (classes != excluded.index)
        is_maximum = mask & (load_classes(rows, classes, mask) == state.maximum)
        argmax = tl.min(tl.where(is_maximum, classes, class_count), 0, keep_dims=True)
    return ScanState(
        state.maximum,
        argmax,
        state.score_sum,
        state.square_sum,
        state.minimum,
        state.outranking_count,
    )


@triton.jit
def _store_partial_scan(config, state, program_group):
    """Store this program's state in the workspace, and return whether it is the last to do so.

    One thread increments the counter at `program_group.finished_count_ptr`. The barriers extend
    the release and acquire ordering of that atomic to the program's other threads.
    """
    for field_index in tl.static_range(len(state)):
        if config.used_scan_fields[field_index]:
            pointers = _locate_partial_scan(
                config, program_group, program_group.program_index, field_index
            )
            tl.store(pointers, state[field_index].to(tl.float64))
    tl.debug_barrier()
    is_last = (
        tl.atomic_add(program_group.finished_count_ptr, 1, sem="acq_rel", scope="gpu")
        == program_group.size - 1
    )
    tl.debug_barrier()
    tl.store(program_group.finished_count_ptr, 0, is_last)  # Reset it for the next launch.
    return is_last


@triton.jit
def _load_partial_scans(config, local_state, program_group, is_last):
    """Merge the stored states of `program_group` in a fixed order, for reproducible rounding.

    Returns:
        Each lane's `ScanState`. It is `local_state` if the group has only one program. Otherwise it
        covers no classes unless `is_last` is true.
    """
    initial_state, is_only_program, fields = _init_state(config), program_group.size == 1, ()
    for field_index in tl.static_range(len(initial_state)):
        fields += (tl.where(is_only_program, local_state[field_index], initial_state[field_index]),)
    state = ScanState(*fields)
    program_count = get_loop_bound(is_last & ~is_only_program, program_group.size)
    for first_program in range(0, program_count, config.tiling.lanes):
        program_indices = first_program + tl.arange(0, config.tiling.lanes)[None, None, :]
        mask, loaded_fields = program_indices < program_count, ()
        for field_index in tl.static_range(len(initial_state)):
            value = initial_state[field_index]
            if config.used_scan_fields[field_index]:
                pointers = _locate_partial_scan(config, program_group, program_indices, field_index)
                # ".cg" bypasses the L1 cache, which is not coherent between multiprocessors.
                stored = tl.load(pointers, mask, cache_modifier=".cg")
                value = tl.where(mask, stored.to(value.dtype), value)
            loaded_fields += (value,)
        state = _merge_states(config, state, ScanState(*loaded_fields))
    return state


@triton.jit
def _locate_partial_scan(config, program_group, program_index, field_index):
    """Return the pointers to one field of a program's stored `ScanState`, one per row."""
    row_count: tl.constexpr = config.tiling.rows
    offset = (program_index * len(config.used_scan_fields) + field_index) * row_count
    return program_group.partial_scans_ptr + offset + tl.arange(0, row_count)[None, :, None]


@triton.jit
def _update_argmax(maximum, argmax, candidate, candidate_index, is_ascending):
    """Return the new maximum and its index. The lower index wins a tie."""
    is_new_argmax = candidate > maximum
    if not is_ascending:
        is_new_argmax |= (candidate == maximum) & (candidate_index < argmax)
    return maximum_with_nan(maximum, candidate), tl.where(is_new_argmax, candidate_index, argmax)


@triton.jit
def _get_shift(maximum):
    """Return the value to subtract from logits. It is finite even if all of them are -inf."""
    return tl.where(maximum == -INFINITY, 0, maximum)


@triton.jit
def _rescale_sums(config, state, maximum):
    """Return the state's `score_sum` and `square_sum` relative to a new `maximum`."""
    score_sum, square_sum = state.score_sum, state.square_sum
    if config.task.from_logits:
        scale = fast_exp(state.maximum - _get_shift(maximum)).to(score_sum.dtype)
        score_sum, square_sum = score_sum * scale, square_sum * scale * scale
    return score_sum, square_sum

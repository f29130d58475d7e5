/* The scheduler. Blocks run sequentially, and each warp runs alone until its next barrier, so
 * that a missing barrier changes the result. */
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#define MAX_WARPS 32
/* Fills uninitialized memory, so that reading it changes the result. */
#define POISON_BYTE 0xa5
/* A block that exceeds this limit is aborted, such as one that busy-waits for a later block. */
#define MAX_BRANCHES_PER_BLOCK (1 << 26)
/* Results of `run_warp` and `run_converged` other than the index of a barrier. */
#define RETURNED (-1)
#define RUNNING (-2)
#define DIVERGENT_WARP_MESSAGE "divergence: only some threads of a warp arrive"

static jmp_buf fault_jump_buffer;
static int64_t branch_count;

void raise_fault(Warp *warp, const Instruction *instruction, const char *format, ...) {
    Launch *launch = warp->launch;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch->fault, sizeof launch->fault, format, arguments);
    va_end(arguments);
    launch->fault_index = instruction - launch->code;
    longjmp(fault_jump_buffer, 1);
}

static void set_pc(Warp *warp, uint32_t lanes, int target_pc) {
    FOR_EACH_LANE
        if (test_bit(lanes, lane)) warp->pc[lane] = target_pc;
}

/* The range covers the collectives and both barriers, by the order of `Operation`. */
static bool needs_all_lanes(Operation operation) {
    return operation >= SHFL && operation <= BARRIER;
}

/* Runs the `active` lanes from `pc` until they diverge, block, or reach `stop_pc`, the position
 * of other lanes. Returns the index of a barrier that the whole warp has reached, or `RUNNING`. */
static int run_converged(Warp *warp, uint32_t active, int pc, int stop_pc) {
    const Launch *launch = warp->launch;
    while (pc < stop_pc) {
        const Instruction *instruction = &launch->code[pc];
        Operation operation = instruction->operation;
        uint32_t mask = active;
        if (instruction->guard) mask &= pack_predicate(warp->registers[instruction->guard]);
        if (mask && mask != ALL_LANES && needs_all_lanes(operation)) {
            if (active == ALL_LANES) raise_fault(warp, instruction, DIVERGENT_WARP_MESSAGE);
            warp->waiting_lanes |= active;
            break;
        }
        launch->execution_counts[pc++] += __builtin_popcount(mask);
        if (!mask || operation == WARP_BARRIER) continue;
        /* `Operation` lists the arithmetic, memory and collective operations in that order. */
        if (operation < LD) execute_arithmetic(warp, instruction, mask);
        else if (operation < SHFL) execute_memory(warp, instruction, mask);
        else if (operation < WARP_BARRIER) execute_collective(warp, instruction);
        else if (operation == BARRIER) {
            set_pc(warp, active, pc);
            return pc - 1;
        } else if (operation == RET) {
            warp->live_lanes &= ~mask;
            break;
        } else if (++branch_count > MAX_BRANCHES_PER_BLOCK) {
            raise_fault(warp, instruction, "the block does not terminate");
        } else if (mask == active) { /* A branch, whose target is in `mode`. */
            pc = instruction->mode;
        } else {
            set_pc(warp, mask, instruction->mode);
            active &= ~mask;
            break;
        }
    }
    set_pc(warp, active, pc);
    return RUNNING;
}

static int find_min_pc(const Warp *warp, uint32_t lanes) {
    int pc = INT_MAX;
    FOR_EACH_LANE
        if (test_bit(lanes, lane) && warp->pc[lane] < pc) pc = warp->pc[lane];
    return pc;
}

/* Returns the index of the barrier at which the warp stops, or `RETURNED`. Diverged lanes with
 * the lowest program counter run first, which reconverges them. */
static int run_warp(Warp *warp) {
    while (warp->live_lanes) {
        uint32_t ready = warp->live_lanes & ~warp->waiting_lanes, active = 0;
        int pc = find_min_pc(warp, ready ? ready : warp->waiting_lanes);
        FOR_EACH_LANE
            active |= (uint32_t)(test_bit(warp->live_lanes, lane) && warp->pc[lane] == pc) << lane;
        if (!ready && active != ALL_LANES)
            raise_fault(warp, &warp->launch->code[pc], DIVERGENT_WARP_MESSAGE);
        warp->waiting_lanes &= ~active;
        int barrier_pc = run_converged(warp, active, pc, find_min_pc(warp, ready & ~active));
        if (barrier_pc != RUNNING) return barrier_pc;
    }
    return RETURNED;
}

static void reset_warp(Warp *warp, int index, const uint64_t *coordinates) {
    warp->live_lanes = ALL_LANES;
    warp->waiting_lanes = 0;
    set_pc(warp, ALL_LANES, 0);
    FOR_EACH_LANE {
        warp->registers[TID][lane] = index * WARP_SIZE + lane;
        warp->registers[LANEID][lane] = lane;
        warp->registers[WARPID][lane] = index;
        for (int axis = 0; axis < 3; axis++)
            warp->registers[CTAID_X + axis][lane] = coordinates[axis];
    }
}

static void run_block(Launch *launch, Warp *warps, const uint64_t *coordinates) {
    int warp_count = launch->warp_count, previous_barrier_pc = RETURNED;
    branch_count = 0;
    memset(warps->shared, POISON_BYTE, launch->shared_bytes);
    for (int index = 0; index < warp_count; index++)
        reset_warp(&warps[index], index, coordinates);
    do {
        for (int step = 0; step < warp_count; step++) {
            Warp *warp = &warps[launch->reverse_order ? warp_count - 1 - step : step];
            int barrier_pc = run_warp(warp);
            if (step > 0 && barrier_pc != previous_barrier_pc)
                raise_fault(warp,
                            &launch->code[barrier_pc == RETURNED ? previous_barrier_pc
                                                                 : barrier_pc],
                            "divergence: only some warps of a block arrive");
            previous_barrier_pc = barrier_pc;
        }
    } while (previous_barrier_pc != RETURNED);
}

/* Returns a buffer of at least `bytes` bytes for the constants, registers, and local and shared
 * memory. It is reused between launches, since page faults cost more than most launches. */
static char *reserve_workspace(size_t bytes) {
    static char *memory;
    static size_t capacity;
    if (bytes > capacity) {
        free(memory);
        capacity = (bytes + 63) / 64 * 64;
        memory = memset(aligned_alloc(64, capacity), POISON_BYTE, capacity);
    }
    return memory;
}

/* Runs all blocks. If a check fails, writes a message to `launch->fault`. */
void run_launch(Launch *launch) {
    /* The constants are stored like registers, before the registers of all warps. */
    size_t total_register_count =
        launch->constant_count + launch->warp_count * launch->register_count;
    size_t warp_local_bytes = WARP_SIZE * launch->local_bytes;
    Lanes *constants =
        (Lanes *)reserve_workspace(total_register_count * sizeof(Lanes) +
                                   launch->warp_count * warp_local_bytes + launch->shared_bytes);
    char *local_memory = (char *)(constants + total_register_count);
    for (int index = 0; index < launch->constant_count; index++)
        FOR_EACH_LANE
            constants[index][lane] = launch->constants[index];
    Warp warps[MAX_WARPS];
    for (int index = 0; index < launch->warp_count; index++)
        warps[index] = (Warp){
            .launch = launch,
            .constants = constants,
            .registers = constants + launch->constant_count + index * launch->register_count,
            .local = local_memory + index * warp_local_bytes,
            .shared = local_memory + launch->warp_count * warp_local_bytes,
        };
    if (setjmp(fault_jump_buffer)) return;
    for (int64_t step = 0; step < launch->block_count; step++) {
        run_block(launch, warps, &launch->block_coordinates[3 * step]);
        launch->reverse_order ^= 1;
    }
}

/* Loads, stores and atomics, each checked for alignment and bounds. */
#include <stdlib.h>

#include "numbers.h"

static bool is_within(uint64_t address, int bytes, uint64_t start, uint64_t stop) {
    return address >= start && address < stop && stop - address >= (uint64_t)bytes;
}

char *translate_address(Warp *warp, const Instruction *instruction, Space space, uint64_t address,
                        int bytes, int lane) {
    const Launch *launch = warp->launch;
    if (space == GENERIC) {
        uint64_t window = address & ~(uint64_t)UINT32_MAX;
        space = window == SHARED_WINDOW ? SHARED : window == LOCAL_WINDOW ? LOCAL : GLOBAL;
    }
    if (space != GLOBAL) address &= UINT32_MAX;
    bool is_aligned = (address & (bytes - 1)) == 0;
    if (is_aligned && space == SHARED && is_within(address, bytes, 0, launch->shared_bytes))
        return warp->shared + address;
    if (is_aligned && space == LOCAL && is_within(address, bytes, 0, launch->local_bytes))
        return warp->local + lane * launch->local_bytes + address;
    for (int span = 0; is_aligned && space == GLOBAL && span < launch->span_count; span++)
        if (is_within(address, bytes, launch->spans[2 * span], launch->spans[2 * span + 1]))
            return (char *)address;
    raise_fault(warp, instruction, "%s: %d bytes at %#lx, by thread %lu",
                is_aligned ? "out of bounds" : "misaligned", bytes, address,
                warp->registers[TID][lane]);
}

/* Returns the sum of the base at operand `position` and the offset that follows it. */
static uint64_t compute_address(Warp *warp, const Instruction *instruction, int position,
                                int lane) {
    return get_operand(warp, instruction, position)[lane] +
           get_operand(warp, instruction, position + 1)[lane];
}

static uint64_t load_bytes(const char *pointer, int bytes) {
    if (bytes == 8) return *(uint64_t *)pointer;
    if (bytes == 4) return *(uint32_t *)pointer;
    return bytes == 2 ? *(uint16_t *)pointer : *(uint8_t *)pointer;
}

static void store_bytes(char *pointer, int bytes, uint64_t value) {
    if (bytes == 8) *(uint64_t *)pointer = value;
    else if (bytes == 4) *(uint32_t *)pointer = value;
    else if (bytes == 2) *(uint16_t *)pointer = value;
    else *pointer = value;
}

static void log_atomic(Launch *launch, uint64_t address) {
    static uint64_t *addresses;
    static int64_t capacity;
    if (launch->atomic_count == capacity) {
        capacity = 2 * capacity + 1024;
        addresses = realloc(addresses, capacity * sizeof *addresses);
    }
    addresses[launch->atomic_count++] = address;
    launch->atomic_addresses = addresses;
}

/* Operands: the shared address, the global address, and the source size. The destination's bytes
 * beyond the source size are set to zero. */
static void copy_to_shared(Warp *warp, const Instruction *instruction, int lane) {
    int bytes = instruction->count;
    uint32_t source_bytes = get_operand(warp, instruction, 4)[lane];
    uint64_t destination = compute_address(warp, instruction, 0, lane);
    uint64_t source = compute_address(warp, instruction, 2, lane);
    char *pointer =
        memset(translate_address(warp, instruction, SHARED, destination, bytes, lane), 0, bytes);
    if (source_bytes > (uint32_t)bytes)
        raise_fault(warp, instruction, "the source size %u exceeds the copy size %d",
                    source_bytes, bytes);
    if (source_bytes)
        memcpy(pointer, translate_address(warp, instruction, GLOBAL, source, bytes, lane),
               source_bytes);
}

/* Operands: the vector's registers, the address and, for an atomic, its source values. */
static void access_vector(Warp *warp, const Instruction *instruction, int lane) {
    Type type = instruction->type;
    int count = instruction->count, bytes = BIT_WIDTHS[type] / 8;
    uint64_t address = compute_address(warp, instruction, count, lane);
    char *pointer =
        translate_address(warp, instruction, instruction->space, address, count * bytes, lane);
    /* Only a global address is its own host address. */
    bool is_global = (uint64_t)pointer == address;
    for (int element = 0; element < count; element++, pointer += bytes) {
        uint64_t *lane_register = &get_operand(warp, instruction, element)[lane];
        if (instruction->operation == ST) {
            store_bytes(pointer, bytes, *lane_register);
            continue;
        }
        uint64_t old_value = extend_integer(load_bytes(pointer, bytes), get_width(type));
        if (instruction->operation == ATOM) {
            uint64_t value = get_operand(warp, instruction, count + 2 + element)[lane];
            uint64_t swap_value = get_operand(warp, instruction, count + 3)[lane];
            store_bytes(pointer, bytes,
                        apply_update(instruction->mode, type, old_value, value, swap_value));
            if (is_global) log_atomic(warp->launch, (uint64_t)pointer);
        }
        *lane_register = old_value;
    }
}

void execute_memory(Warp *warp, const Instruction *instruction, uint32_t mask) {
    for (int step = 0; step < WARP_SIZE; step++) {
        int lane = warp->launch->reverse_order ? WARP_SIZE - 1 - step : step;
        if (!test_bit(mask, lane)) continue;
        (instruction->operation == CP ? copy_to_shared : access_vector)(warp, instruction, lane);
    }
}

/* Instructions in which the lanes of a warp read each other's registers. */
#include "numbers.h"

/* Operands: the result, whether the source lane was in range, the value, a lane or lane offset,
 * and the clamp value, which packs the last lane and the segment mask. */
static void execute_shuffle(Warp *warp, const Instruction *instruction) {
    const uint64_t *values = get_operand(warp, instruction, 2);
    const uint64_t *lane_operands = get_operand(warp, instruction, 3),
                   *clamps = get_operand(warp, instruction, 4);
    Shuffle mode = instruction->mode;
    Lanes result, in_range;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        int offset = lane_operands[lane] & 31, segment_mask = clamps[lane] >> 8 & 31;
        int first_lane = lane & segment_mask;
        int limit = first_lane | (clamps[lane] & 31 & ~segment_mask);
        int source_lane = mode == BFLY  ? lane ^ offset
                          : mode == IDX ? first_lane | (offset & ~segment_mask)
                          : mode == UP  ? lane - offset
                                        : lane + offset;
        in_range[lane] = mode == UP ? source_lane >= limit : source_lane <= limit;
        result[lane] = values[in_range[lane] ? source_lane : lane];
    }
    assign_masked(get_operand(warp, instruction, 0), result, ALL_LANES);
    assign_masked(get_operand(warp, instruction, 1), in_range, ALL_LANES);
}

/* VOTE, MATCH and REDUX take four operands: the result, a predicate result that only MATCH
 * writes, the value, and the mask of the participating lanes. */
static void execute_vote(Warp *warp, const Instruction *instruction) {
    uint32_t ballot = pack_predicate(get_operand(warp, instruction, 2));
    const uint64_t *member_masks = get_operand(warp, instruction, 3);
    uint64_t *result = get_operand(warp, instruction, 0);
    Vote mode = instruction->mode;
    FOR_EACH_LANE {
        uint32_t true_mask = ballot & member_masks[lane];
        bool any = true_mask, all = true_mask == (uint32_t)member_masks[lane];
        result[lane] = mode == BALLOT ? true_mask
                       : mode == ANY  ? any
                       : mode == ALL  ? all
                                      : all || !any;
    }
}

static void execute_match(Warp *warp, const Instruction *instruction) {
    const uint64_t *values = get_operand(warp, instruction, 2);
    const uint64_t *member_masks = get_operand(warp, instruction, 3);
    uint64_t bits = get_width(instruction->type).bits;
    Lanes result, all_match;
    FOR_EACH_LANE {
        uint32_t match_mask = 0;
        for (int other_lane = 0; other_lane < WARP_SIZE; other_lane++)
            match_mask |=
                (uint32_t)(((values[other_lane] ^ values[lane]) & bits) == 0) << other_lane;
        match_mask &= member_masks[lane];
        all_match[lane] = match_mask == (uint32_t)member_masks[lane];
        result[lane] = instruction->mode == ANY || all_match[lane] ? match_mask : 0;
    }
    assign_masked(get_operand(warp, instruction, 0), result, ALL_LANES);
    assign_masked(get_operand(warp, instruction, 1), all_match, ALL_LANES);
}

static void execute_reduction(Warp *warp, const Instruction *instruction) {
    const uint64_t *values = get_operand(warp, instruction, 2);
    const uint64_t *member_masks = get_operand(warp, instruction, 3);
    Lanes result;
    FOR_EACH_LANE {
        /* Lanes with the same participants have the same result. */
        if (lane > 0 && member_masks[lane] == member_masks[lane - 1]) {
            result[lane] = result[lane - 1];
            continue;
        }
        uint64_t total = values[lane];
        for (uint64_t other_lane = 0; other_lane < WARP_SIZE; other_lane++)
            if (other_lane != lane && test_bit(member_masks[lane], other_lane))
                total = apply_update(instruction->mode, instruction->type, total,
                                     values[other_lane], 0);
        result[lane] = total;
    }
    assign_masked(get_operand(warp, instruction, 0), result, ALL_LANES);
}

/* Operands: a register for each 8 x 8 matrix of 16-bit elements, and the address. Eight lanes
 * supply the row addresses of a matrix, and each lane holds two adjacent elements of one row. */
static void move_matrices(Warp *warp, const Instruction *instruction) {
    int matrix_count = instruction->count;
    uint16_t *rows[WARP_SIZE];
    for (int lane = 0; lane < 8 * matrix_count; lane++) {
        uint64_t address = get_operand(warp, instruction, matrix_count)[lane] +
                           get_operand(warp, instruction, matrix_count + 1)[lane];
        rows[lane] =
            (uint16_t *)translate_address(warp, instruction, instruction->space, address, 16, lane);
    }
    for (int matrix = 0; matrix < matrix_count; matrix++)
        FOR_EACH_LANE {
            uint16_t *fragment = (uint16_t *)&get_operand(warp, instruction, matrix)[lane];
            for (int half = 0; half < 2; half++) {
                int row = lane / 4, column = lane % 4 * 2 + half;
                uint16_t *element = instruction->flags & TRANS ? &rows[8 * matrix + column][row]
                                                               : &rows[8 * matrix + row][column];
                if (instruction->operation == LDMATRIX) fragment[half] = *element;
                else *element = fragment[half];
            }
        }
}

static double decode_number(uint64_t bits, Type type) {
    return is_float(type) ? to_double(bits, type) : (int64_t)extend_integer(bits, get_width(type));
}

/* D = A B + C, for a 16 x 8 result. Operands: four registers of D, four of A, two of B, four of
 * C. Four adjacent lanes hold a row of A or a column of B, in two registers each. */
static void multiply_matrices(Warp *warp, const Instruction *instruction) {
    Type type = instruction->type, source_type = instruction->source_type;
    Lanes results[4];
    for (int index = 0; index < 4; index++)
        FOR_EACH_LANE {
            int row = lane / 4, column = lane % 4 * 2 + index % 2;
            double sum = decode_number(get_operand(warp, instruction, 10 + index)[lane], type);
            for (int half = 0; half < 2; half++) {
                const uint64_t *a =
                    &get_operand(warp, instruction, 4 + 2 * half + index / 2)[4 * row];
                const uint64_t *b = &get_operand(warp, instruction, 8 + half)[4 * column];
                for (int source_lane = 0; source_lane < 4; source_lane++)
                    for (int bit = 0; bit < 32; bit += BIT_WIDTHS[source_type])
                        sum += decode_number(a[source_lane] >> bit, source_type) *
                               decode_number(b[source_lane] >> bit, source_type);
            }
            results[index][lane] =
                is_float(type) ? from_double(sum, type) : (uint64_t)(int64_t)sum;
        }
    for (int index = 0; index < 4; index++)
        assign_masked(get_operand(warp, instruction, index), results[index], ALL_LANES);
}

void execute_collective(Warp *warp, const Instruction *instruction) {
    switch (instruction->operation) {
    case SHFL: execute_shuffle(warp, instruction); break;
    case VOTE: execute_vote(warp, instruction); break;
    case MATCH: execute_match(warp, instruction); break;
    case REDUX: execute_reduction(warp, instruction); break;
    case MMA: multiply_matrices(warp, instruction); break;
    default: move_matrices(warp, instruction);
    }
}

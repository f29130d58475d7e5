/* Instructions in which each lane reads only its own registers.
 *
 * Floats of every width are computed as doubles and then rounded, which gives the same result as
 * computing in that width. Instructions that a GPU approximates are computed exactly. */
#include <fenv.h>

#include "numbers.h"

static uint64_t multiply_high(uint64_t a, uint64_t b, Type type) {
    if (is_signed(type)) return (__int128)(int64_t)a * (int64_t)b >> BIT_WIDTHS[type];
    return (unsigned __int128)a * b >> BIT_WIDTHS[type];
}

static uint64_t divide_integers(uint64_t a, uint64_t b, Type type) {
    if (b == 0) return -1; /* A GPU does not trap on division by zero. */
    if (!is_signed(type)) return a / b;
    /* INT64_MIN / -1 would trap on the host. */
    return b == -1ull ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

static inline uint64_t shift_right(uint64_t value, uint64_t shift, Width width) {
    uint64_t fill = width.sign && value >> 63 ? ~0ull : 0;
    return shift < 64 ? ((value ^ fill) >> shift) ^ fill : fill;
}

static uint64_t extract_field(uint64_t value, uint8_t start, uint8_t length, Width width) {
    if (length == 0) return 0;
    Width field = {make_low_mask(length), width.sign && length < 64 ? 1ull << (length - 1) : 0};
    return extend_integer(shift_right(value, start, width), field);
}

static uint64_t insert_field(uint64_t field, uint64_t base, uint8_t start, uint8_t length) {
    if (start >= 64) return base;
    uint64_t field_mask = make_low_mask(length) << start;
    return (base & ~field_mask) | (field << start & field_mask);
}

/* Each nibble of `selectors` selects a byte. If the nibble's top bit is set, the result
 * byte is filled with the selected byte's sign bit. */
static inline uint64_t permute_bytes(uint64_t bytes, uint64_t selectors) {
    uint64_t result = 0;
    for (int index = 0; index < 4; index++, selectors >>= 4) {
        uint64_t byte = bytes >> 8 * (selectors & 7) & 255;
        result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * index;
    }
    return result;
}

/* Applies a bitwise function of three inputs. Bit 4a + 2b + c of `table` is its output. */
static uint64_t apply_truth_table(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; row++)
        if (test_bit(table, row))
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

static int64_t find_highest_bit(uint64_t value) { return value ? 63 - __builtin_clzll(value) : -1; }

static uint64_t reverse_bits(uint64_t value, int bits) {
    uint64_t result = 0;
    for (int bit = 0; bit < bits; bit++) result = result << 1 | test_bit(value, bit);
    return result;
}

/* Evaluates `expression` in each lane, and ends the `case`. `a` and `b` are the first two source
 * operands, extended to 64 bits. `c` and `d` are the raw bits of the third and fourth. */
#define MAP_INTEGERS(expression)                                                                   \
    FOR_EACH_LANE {                                                                                \
        uint64_t a = extend_integer(first[lane], width);                                           \
        uint64_t b = extend_integer(second[lane], width);                                          \
        uint64_t c = third[lane], d = fourth[lane];                                                \
        result[lane] = (expression);                                                               \
    }                                                                                              \
    break

static void execute_integer(Warp *warp, const Instruction *instruction, uint64_t *restrict result) {
    const uint64_t *first = get_operand(warp, instruction, 1),
                   *second = get_operand(warp, instruction, 2);
    const uint64_t *third = get_operand(warp, instruction, 3),
                   *fourth = get_operand(warp, instruction, 4);
    Type type = instruction->source_type;
    Width width = get_width(type);
    uint64_t mode = instruction->mode;
    switch (instruction->operation) {
    case MOV: MAP_INTEGERS(a);
    case SELP: MAP_INTEGERS(c & 1 ? a : b);
    case SETP: MAP_INTEGERS((mode & (a == b ? EQUAL : is_less(a, b, width) ? LESS : GREATER)) != 0);
    case ADD: MAP_INTEGERS(a + b);
    case SUB: MAP_INTEGERS(a - b);
    case MUL: MAP_INTEGERS(a * b);
    case MAD: MAP_INTEGERS(a * b + c);
    case MUL_HIGH: MAP_INTEGERS(multiply_high(a, b, type));
    case DIV: MAP_INTEGERS(divide_integers(a, b, type));
    case REM: MAP_INTEGERS(a - b * divide_integers(a, b, type));
    case NEG: MAP_INTEGERS(-a);
    case ABS: MAP_INTEGERS(a >> 63 ? -a : a);
    case MIN: MAP_INTEGERS(is_less(a, b, width) ? a : b);
    case MAX: MAP_INTEGERS(is_less(a, b, width) ? b : a);
    case AND: MAP_INTEGERS(a & b);
    case OR: MAP_INTEGERS(a | b);
    case XOR: MAP_INTEGERS(a ^ b);
    case NOT: MAP_INTEGERS(~a);
    case LOP3: MAP_INTEGERS(apply_truth_table(a, b, c, d));
    case SHL: MAP_INTEGERS((second[lane] & UINT32_MAX) < 64 ? a << (b & 63) : 0);
    case SHR: MAP_INTEGERS(shift_right(a, second[lane] & UINT32_MAX, width));
    case SHF_LEFT: MAP_INTEGERS((b << 32 | a) << (c & 63) >> 32);
    case SHF_RIGHT: MAP_INTEGERS((b << 32 | a) >> (c & 63));
    case BFE: MAP_INTEGERS(extract_field(a, b, c, width));
    case BFI: MAP_INTEGERS(insert_field(a, b, c, d));
    case PRMT: MAP_INTEGERS(permute_bytes(b << 32 | a, c));
    case POPC: MAP_INTEGERS(__builtin_popcountll(a));
    case CLZ: MAP_INTEGERS(BIT_WIDTHS[type] - 1 - find_highest_bit(a));
    case BFIND: MAP_INTEGERS(find_highest_bit(width.sign && a >> 63 ? ~a : a));
    case BREV: MAP_INTEGERS(reverse_bits(a, BIT_WIDTHS[type]));
    default: raise_fault(warp, instruction, "unsupported integer operation");
    }
    if (instruction->flags & RELU)
        FOR_EACH_LANE
            result[lane] = result[lane] >> 63 ? 0 : result[lane];
}

static void read_floats(Warp *warp, const Instruction *instruction, int position,
                        double *restrict values) {
    const uint64_t *bits = get_operand(warp, instruction, position);
    Type type = instruction->source_type;
    if (type == F32)
        FOR_EACH_LANE
            values[lane] = to_double(bits[lane], F32);
    else if (type == F64)
        FOR_EACH_LANE
            values[lane] = to_double(bits[lane], F64);
    else
        FOR_EACH_LANE
            values[lane] = to_double(bits[lane], type);
    if (instruction->flags & FTZ && type == F32)
        FOR_EACH_LANE
            values[lane] = flush_subnormal(values[lane]);
}

static void write_floats(const Instruction *instruction, double *restrict values,
                         uint64_t *restrict result) {
    Type type = instruction->type;
    int flags = instruction->flags;
    if (flags & FTZ && type == F32)
        FOR_EACH_LANE
            values[lane] = flush_subnormal(values[lane]);
    if (flags & SAT)
        FOR_EACH_LANE
            values[lane] = values[lane] > 0 ? fmin(values[lane], 1) : 0;
    if (flags & RELU)
        FOR_EACH_LANE
            values[lane] = values[lane] < 0 ? 0 : values[lane];
    if (type == F32)
        FOR_EACH_LANE
            result[lane] = from_double(values[lane], F32);
    else if (type == F64)
        FOR_EACH_LANE
            result[lane] = from_double(values[lane], F64);
    else
        FOR_EACH_LANE
            result[lane] = from_double(values[lane], type);
}

/* -0 is less than 0. If one operand is NaN, the result is the other, unless `keep_nan` is set. */
static inline double compute_minimum(double a, double b, bool keep_nan) {
    if (a != a || b != b) return keep_nan ? NAN : a != a ? b : a;
    return a < b || (a == b && signbit(a)) ? a : b;
}

static inline uint64_t compare_floats(double a, double b) {
    return a < b ? LESS : a > b ? GREATER : a == b ? EQUAL : UNORDERED;
}

/* Like `MAP_INTEGERS`, with the first two source operands as the doubles `a` and `b`. */
#define MAP_FLOATS(expression)                                                                     \
    FOR_EACH_LANE {                                                                                \
        double a = first[lane], b = second[lane];                                                  \
        values[lane] = (expression);                                                               \
    }                                                                                              \
    break

static void execute_float(Warp *warp, const Instruction *instruction, uint64_t *restrict result) {
    double first[WARP_SIZE], second[WARP_SIZE], third[WARP_SIZE], values[WARP_SIZE];
    read_floats(warp, instruction, 1, first);
    read_floats(warp, instruction, 2, second);
    bool keep_nan = instruction->flags & KEEP_NAN;
    switch (instruction->operation) {
    case SETP:
        FOR_EACH_LANE
            result[lane] = (instruction->mode & compare_floats(first[lane], second[lane])) != 0;
        return;
    case FMA:
        read_floats(warp, instruction, 3, third);
        /* For FMA, rounding to double and then to float can differ from rounding once. */
        if (instruction->type == F32) {
            MAP_FLOATS(fmaf(a, b, third[lane]));
        }
        MAP_FLOATS(fma(a, b, third[lane]));
    case ADD: MAP_FLOATS(a + b);
    case SUB: MAP_FLOATS(a - b);
    case MUL: MAP_FLOATS(a * b);
    case DIV: MAP_FLOATS(a / b);
    case NEG: MAP_FLOATS(-a);
    case ABS: MAP_FLOATS(fabs(a));
    case MIN: MAP_FLOATS(compute_minimum(a, b, keep_nan));
    case MAX: MAP_FLOATS(-compute_minimum(-a, -b, keep_nan));
    case RCP: MAP_FLOATS(1 / a);
    case SQRT: MAP_FLOATS(sqrt(a));
    case RSQRT: MAP_FLOATS(1 / sqrt(a));
    case EX2: MAP_FLOATS(exp2(a));
    case LG2: MAP_FLOATS(log2(a));
    case TANH: MAP_FLOATS(tanh(a));
    case COPYSIGN: MAP_FLOATS(copysign(b, a));
    default: raise_fault(warp, instruction, "unsupported floating-point operation");
    }
    write_floats(instruction, values, result);
}

/* Clamps an integral `value` to the range of `type`. */
static uint64_t clamp_to_type(long double value, Type type) {
    Width width = get_width(type);
    if (value <= -(long double)width.sign) return -width.sign;
    if (value >= width.bits - width.sign) return width.bits - width.sign;
    return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
}

/* A long double represents every 64-bit integer exactly. */
static inline long double to_long_double(uint64_t bits, Width width) {
    uint64_t value = extend_integer(bits, width);
    return width.sign ? (long double)(int64_t)value : (long double)value;
}

static void convert_integers(Warp *warp, const Instruction *instruction,
                             uint64_t *restrict result) {
    const uint64_t *source = get_operand(warp, instruction, 1);
    Type type = instruction->type;
    Width source_width = get_width(instruction->source_type), result_width = get_width(type);
    if (is_float(type)) {
        double values[WARP_SIZE];
        if (BIT_WIDTHS[instruction->source_type] < 64)
            FOR_EACH_LANE
                values[lane] = (int64_t)extend_integer(source[lane], source_width);
        else if (type == F32)
            FOR_EACH_LANE
                values[lane] = (float)to_long_double(source[lane], source_width);
        else
            FOR_EACH_LANE
                values[lane] = to_long_double(source[lane], source_width);
        write_floats(instruction, values, result);
    } else if (instruction->flags & SAT) {
        FOR_EACH_LANE
            result[lane] = clamp_to_type(to_long_double(source[lane], source_width), type);
    } else {
        FOR_EACH_LANE
            result[lane] = extend_integer(extend_integer(source[lane], source_width), result_width);
    }
}

static void convert_floats(Warp *warp, const Instruction *instruction, uint64_t *restrict result) {
    Type type = instruction->type;
    double values[WARP_SIZE];
    read_floats(warp, instruction, 1, values);
    if (instruction->flags & TO_INTEGER)
        FOR_EACH_LANE
            values[lane] = nearbyint(values[lane]);
    if (is_float(type)) {
        write_floats(instruction, values, result);
        return;
    }
    /* PTX converts NaN to 0, or to the top bit alone if the source or result has 64 bits. */
    bool has_64_bits = instruction->source_type == F64 || BIT_WIDTHS[type] == 64;
    uint64_t nan_result = has_64_bits ? 1ull << (BIT_WIDTHS[type] - 1) : 0;
    FOR_EACH_LANE
        result[lane] = isnan(values[lane]) ? nan_result : clamp_to_type(values[lane], type);
}

void execute_arithmetic(Warp *warp, const Instruction *instruction, uint32_t mask) {
    static const int HOST_ROUNDING_MODES[] = {
        [TO_ZERO] = FE_TOWARDZERO, [DOWNWARD] = FE_DOWNWARD, [UPWARD] = FE_UPWARD};
    bool is_directed_rounding = instruction->operation != SETP && instruction->mode != NEAREST;
    bool has_float_source = is_float(instruction->source_type);
    Lanes result;
    if (is_directed_rounding) fesetround(HOST_ROUNDING_MODES[instruction->mode]);
    if (instruction->operation == CVT)
        (has_float_source ? convert_floats : convert_integers)(warp, instruction, result);
    else (has_float_source ? execute_float : execute_integer)(warp, instruction, result);
    assign_masked(get_operand(warp, instruction, 0), result, mask);
    if (is_directed_rounding) fesetround(FE_TONEAREST);
}

uint64_t apply_update(int mode, Type type, uint64_t old, uint64_t value, uint64_t swap_value) {
    Width width = get_width(type);
    uint64_t a = extend_integer(old, width), b = extend_integer(value, width);
    switch (mode) {
    case ADD:
        return is_float(type) ? from_double(to_double(a, type) + to_double(b, type), type) : a + b;
    case MIN: return is_less(a, b, width) ? a : b;
    case MAX: return is_less(a, b, width) ? b : a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case INC: return a >= b ? 0 : a + 1;
    case DEC: return a == 0 || a > b ? b : a - 1;
    case CAS: return a == b ? swap_value : a;
    default: return b; /* EXCH */
    }
}

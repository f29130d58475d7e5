/* Conversions between register bits and the 64-bit integers and doubles used for arithmetic. */
#pragma once

#include <math.h>
#include <string.h>

#include "machine.h"

static const int BIT_WIDTHS[] = {
    [PRED] = 1, [U8] = 8,   [U16] = 16, [U32] = 32,  [U64] = 64, [S8] = 8,   [S16] = 16,
    [S32] = 32, [S64] = 64, [F16] = 16, [BF16] = 16, [F32] = 32, [F64] = 64,
};

static inline bool is_float(Type type) { return type >= F16; }
static inline bool is_signed(Type type) { return type >= S8 && type <= S64; }
static inline uint64_t make_low_mask(int bit_count) {
    return bit_count >= 64 ? ~0ull : (1ull << bit_count) - 1;
}

/* An integer type, as the mask of its bits and the mask of its sign bit, which is 0 if unsigned. */
typedef struct {
    uint64_t bits, sign;
} Width;

static inline Width get_width(Type type) {
    int bit_count = BIT_WIDTHS[type];
    return (Width){make_low_mask(bit_count), (uint64_t)is_signed(type) << (bit_count - 1)};
}

/* Zero-extends or sign-extends `value`, without branching. */
static inline uint64_t extend_integer(uint64_t value, Width width) {
    return ((value & width.bits) ^ width.sign) - width.sign;
}

/* Compares two extended integers, as signed if `width` has a sign bit. */
static inline bool is_less(uint64_t a, uint64_t b, Width width) {
    uint64_t sign_flip = width.sign ? 1ull << 63 : 0;
    return (a ^ sign_flip) < (b ^ sign_flip);
}

typedef union {
    uint32_t bits;
    float value;
} Float32;
typedef union {
    uint64_t bits;
    double value;
} Float64;

static inline double decode_float16(uint32_t bits) {
    /* Shift into float32 position, then correct for the exponent biases, 127 - 15. */
    float magnitude = (Float32){(bits & 0x7fff) << 13}.value * 0x1p112f;
    /* Only the all-ones exponent, which encodes infinity and NaN, gives 2^16 or more. */
    if (magnitude >= 0x1p16f) magnitude = bits & 0x3ff ? NAN : INFINITY;
    return bits & 0x8000 ? -magnitude : magnitude;
}

static inline double to_double(uint64_t bits, Type type) {
    if (type == F64) return (Float64){bits}.value;
    if (type == F16) return decode_float16(bits);
    return (Float32){type == BF16 ? bits << 16 : bits}.value;
}

/* Rounds to a 16-bit format with `fraction_bits` mantissa bits, in the current rounding mode. */
static inline uint64_t round_to_16_bits(double value, int fraction_bits) {
    int bias = (1 << (14 - fraction_bits)) - 1;
    uint64_t sign = signbit(value) ? 0x8000 : 0, infinity = 0x7fff & ~make_low_mask(fraction_bits);
    if (isnan(value)) return 0x7fff;
    if (isinf(value)) return sign | infinity;
    int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    /* The significand's implicit leading one carries into the exponent field. */
    uint64_t significand = fabs(nearbyint(ldexp(value, fraction_bits - exponent)));
    uint64_t bits = ((uint64_t)(exponent + bias - 1) << fraction_bits) + significand;
    return sign | (bits < infinity ? bits : infinity);
}

/* Returns the bits of `value` in `type`. A NaN of 16 or 32 bits becomes PTX's canonical NaN. */
static inline uint64_t from_double(double value, Type type) {
    if (type == F64) return (Float64){.value = value}.bits;
    if (type == F32) return value != value ? 0x7fffffff : (Float32){.value = value}.bits;
    return round_to_16_bits(value, type == F16 ? 10 : 7);
}

/* Flushes a subnormal float32 to zero, as `.ftz` does. */
static inline double flush_subnormal(double value) {
    return fabs(value) < 0x1p-126 ? copysign(0, value) : value;
}

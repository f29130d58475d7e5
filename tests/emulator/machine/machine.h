/* A virtual machine that runs decoded PTX, one warp of 32 threads at a time.
 *
 * A lane is one thread of a warp. __init__.py parses the enums in this file and mirrors `Launch`,
 * and ../assembler.py writes the layout of `Instruction`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define WARP_SIZE 32
#define ALL_LANES 0xffffffffu
#define FOR_EACH_LANE for (uint64_t lane = 0; lane < WARP_SIZE; lane++)

/* Most operations are named after their PTX instruction. They are grouped by implementing file. */
typedef enum {
    /* arithmetic.c */
    MOV, SELP, SETP, ADD, SUB, MUL, MAD, MUL_HIGH, DIV, REM, NEG, ABS, MIN, MAX,
    AND, OR, XOR, NOT, LOP3, SHL, SHR, SHF_LEFT, SHF_RIGHT, BFE, BFI, PRMT, POPC, CLZ, BFIND, BREV,
    FMA, RCP, SQRT, RSQRT, EX2, LG2, TANH, COPYSIGN, CVT,
    /* memory.c */
    LD, ST, ATOM, CP,
    /* collectives.c: all lanes of a warp must execute these together */
    SHFL, VOTE, MATCH, REDUX, LDMATRIX, STMATRIX, MMA,
    /* schedule.c */
    WARP_BARRIER, BARRIER, BRA, RET,
} Operation;

typedef enum { PRED, U8, U16, U32, U64, S8, S16, S32, S64, F16, BF16, F32, F64 } Type;
typedef enum { GENERIC, GLOBAL, SHARED, LOCAL } Space;

/* Values of `Instruction.mode`. A comparison's mode is the set of outcomes that make it true. */
typedef enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 } Outcome;
typedef enum { NEAREST, TO_ZERO, DOWNWARD, UPWARD } Rounding;
typedef enum { IDX, BFLY, UP, DOWN } Shuffle;
typedef enum { BALLOT, ANY, ALL, UNI } Vote;
/* The mode of an atomic or a reduction is one of these, or the `Operation` that it applies. */
typedef enum { EXCH = 100, CAS, INC, DEC } AtomicUpdate;

/* Bits of `Instruction.flags`, for the PTX modifiers `.ftz` (flush subnormals to zero), `.sat`
 * (saturate), `.relu`, `.NaN`, the "i" of a rounding such as `.rzi`, and `.trans` (transpose). */
typedef enum { FTZ = 1, SAT = 2, RELU = 4, KEEP_NAN = 8, TO_INTEGER = 16, TRANS = 32 } Flag;

/* The special registers have the lowest indices. `FIRST_FREE` is the first ordinary register. */
typedef enum { TID, LANEID, WARPID, CTAID_X, CTAID_Y, CTAID_Z, FIRST_FREE } SpecialRegister;

/* The generic addresses of shared and local memory. They are outside any host address space. */
typedef enum { SHARED_WINDOW = 0x7000000000000000, LOCAL_WINDOW = 0x7100000000000000 } Window;

typedef struct {
    int32_t operation, type, source_type, mode, flags, space;
    int32_t count; /* vector elements, bytes to copy, or matrices */
    int32_t guard; /* the predicate register, or 0 for none */
    /* Destinations come first. A value n >= 0 is register n, and n < 0 is constant ~n. An
     * address takes two operands: a base and an offset. */
    int32_t operands[14];
} Instruction;

/* One register for all lanes of a warp. Bits above the type's width are undefined. */
typedef uint64_t Lanes[WARP_SIZE];

typedef struct {
    const Instruction *code;
    const uint64_t *constants;
    const uint64_t *spans;             /* start and stop address of each accessible global range */
    const uint64_t *block_coordinates; /* x, y and z of each block, in execution order */
    uint64_t *execution_counts;        /* thread-level execution count of each instruction */
    int64_t constant_count, span_count, block_count;
    int64_t register_count, warp_count, shared_bytes, local_bytes;
    int64_t reverse_order; /* run warps and lanes last to first; alternates per block */
    uint64_t *atomic_addresses; /* address of each global atomic; valid until the next launch */
    int64_t atomic_count;
    int64_t fault_index; /* index in `code` of the instruction that caused `fault` */
    char fault[160];     /* the error message, which is empty if the launch succeeds */
} Launch;

typedef struct {
    Launch *launch;
    Lanes *registers, *constants;
    char *shared, *local;   /* the block's shared memory, and the local memory of all lanes */
    int pc[WARP_SIZE];      /* per-lane program counter */
    uint32_t live_lanes;    /* mask of the lanes that have not returned */
    uint32_t waiting_lanes; /* mask of the lanes blocked at an instruction that needs all lanes */
} Warp;

static inline uint64_t *get_operand(const Warp *warp, const Instruction *instruction,
                                    int position) {
    int index = instruction->operands[position];
    return index < 0 ? warp->constants[~index] : warp->registers[index];
}

static inline bool test_bit(uint64_t mask, uint64_t lane) { return mask >> lane & 1; }

static inline void assign_masked(uint64_t *restrict destination, const uint64_t *restrict source,
                                 uint32_t mask) {
    if (mask == ALL_LANES) FOR_EACH_LANE destination[lane] = source[lane];
    else FOR_EACH_LANE destination[lane] = test_bit(mask, lane) ? source[lane] : destination[lane];
}

/* Returns the mask of the lanes in which the register `predicate` is true. */
static inline uint32_t pack_predicate(const uint64_t *predicate) {
    uint64_t mask = 0;
    FOR_EACH_LANE mask |= (predicate[lane] & 1) << lane;
    return mask;
}

/* Each function executes one instruction, on the lanes in `mask` or on the whole warp. */
void execute_arithmetic(Warp *warp, const Instruction *instruction, uint32_t mask);
void execute_memory(Warp *warp, const Instruction *instruction, uint32_t mask);
void execute_collective(Warp *warp, const Instruction *instruction);

/* Applies the atomic or reduction `mode` to `old` and `value`. Only `CAS` reads `swap_value`. */
uint64_t apply_update(int mode, Type type, uint64_t old, uint64_t value, uint64_t swap_value);
/* Checks alignment and bounds, and returns the host address of the accessed bytes. */
char *translate_address(Warp *warp, const Instruction *instruction, Space space, uint64_t address,
                        int bytes, int lane);
/* Aborts the launch with a formatted fault message. */
_Noreturn void raise_fault(Warp *warp, const Instruction *instruction, const char *format, ...);

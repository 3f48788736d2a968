/* A reduction kernel for each op and element type, written as plain loops that the compiler vectorises. */
#include "reduce.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE_WHERE_POSSIBLE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_WHERE_POSSIBLE
#endif

enum { BLOCK = 1024 };

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Unlike ?:, a mask lets the compiler vectorise around floating-point arithmetic. */
static inline uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return choose((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float from_float16(uint16_t half) {
    uint32_t size = half & 0x7fff;
    uint32_t normal = (size << 13) + choose(size >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    return float_of((uint32_t)(half & 0x8000) << 16 | choose(size < 0x400, subnormal, normal));
}

static inline uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7fffffff;
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Adding one half leaves the value, rounded to multiples of 2^-24, in the low bits. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t special = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return (bits >> 16 & 0x8000) | choose(size >= 143u << 23, special, choose(size < 113u << 23, subnormal, normal));
}

/* LARGER and SMALLER give NaN if either operand is NaN, as torch does. */
#define SAME(x) (x)
#define ADD(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))
#define LARGER(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define SMALLER(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))

#define KERNEL(name, Stored, Total, load, store, combine)                                       \
    WIDE_WHERE_POSSIBLE static void name(char *result, const char *const *parts, int count, size_t bytes) { \
        size_t length = bytes / sizeof(Stored);                                                 \
        for (size_t start = 0; start < length; start += BLOCK) {                                \
            size_t n = length - start < BLOCK ? length - start : BLOCK;                         \
            const Stored *restrict first = (const Stored *)parts[0] + start;                    \
            const Stored *restrict last = (const Stored *)parts[count - 1] + start;             \
            Stored *restrict out = (Stored *)result + start;                                    \
            if (count == 2) {                                                                   \
                for (size_t i = 0; i < n; i++) out[i] = store(combine(load(first[i]), load(last[i]))); \
                continue;                                                                       \
            }                                                                                   \
            Total total[BLOCK];                                                                 \
            for (size_t i = 0; i < n; i++) total[i] = load(first[i]);                           \
            for (int member = 1; member < count - 1; member++) {                                \
                const Stored *restrict part = (const Stored *)parts[member] + start;            \
                for (size_t i = 0; i < n; i++) total[i] = combine(total[i], load(part[i]));     \
            }                                                                                   \
            for (size_t i = 0; i < n; i++) out[i] = store(combine(total[i], load(last[i])));    \
        }                                                                                       \
    }

#define FLOAT_KERNELS(name, Stored, Total, load, store)      \
    KERNEL(sum_##name, Stored, Total, load, store, ADD)      \
    KERNEL(max_##name, Stored, Total, load, store, LARGER)   \
    KERNEL(min_##name, Stored, Total, load, store, SMALLER)

/* Sums are unsigned, which wraps as torch does. */
#define INTEGER_KERNELS(name, Stored, Unsigned)              \
    KERNEL(sum_##name, Unsigned, Unsigned, SAME, SAME, ADD)  \
    KERNEL(max_##name, Stored, Stored, SAME, SAME, LARGER)   \
    KERNEL(min_##name, Stored, Stored, SAME, SAME, SMALLER)

FLOAT_KERNELS(float32, float, float, SAME, SAME)
FLOAT_KERNELS(float64, double, double, SAME, SAME)
FLOAT_KERNELS(float16, uint16_t, float, from_float16, to_float16)
FLOAT_KERNELS(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
INTEGER_KERNELS(uint8, uint8_t, uint8_t)
INTEGER_KERNELS(int8, int8_t, uint8_t)
INTEGER_KERNELS(int16, int16_t, uint16_t)
INTEGER_KERNELS(int32, int32_t, uint32_t)
INTEGER_KERNELS(int64, int64_t, uint64_t)
KERNEL(any_bool, uint8_t, uint8_t, SAME, SAME, EITHER)

#define BY_OP(name) {[SUM] = sum_##name, [MAX] = max_##name, [MIN] = min_##name}

static void (*const kernels[][4])(char *, const char *const *, int, size_t) = {
    [FLOAT32] = BY_OP(float32),
    [FLOAT64] = BY_OP(float64),
    [FLOAT16] = BY_OP(float16),
    [BFLOAT16] = BY_OP(bfloat16),
    [BOOL] = {[SUM] = any_bool, [MAX] = any_bool, [MIN] = min_uint8},
    [UINT8] = BY_OP(uint8),
    [INT8] = BY_OP(int8),
    [INT16] = BY_OP(int16),
    [INT32] = BY_OP(int32),
    [INT64] = BY_OP(int64),
};

void reduce(enum Op op, enum Element element, char *result, const char *const *parts, int count, size_t bytes) {
    kernels[element][op](result, parts, count, bytes);
}

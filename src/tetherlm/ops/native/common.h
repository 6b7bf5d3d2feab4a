/* What the CPU kernels share. They are compiled for one element type, and always compute in float32. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED _Alignas(64)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* A running maximum starts here rather than at -inf, so that no difference of two is NaN. */
#define LOWEST -1e30f

typedef int64_t size;
typedef union { float value; uint32_t bits; } word;

#ifdef BFLOAT16
typedef uint16_t element;
INLINE float widen(element stored) { return (word){.bits = (uint32_t)stored << 16}.value; }
/* The nearest number that an element can hold. */
INLINE float rounded(float value) {
    uint32_t bits = (word){.value = value}.bits;
    return (word){.bits = value != value ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000}.value;
}
INLINE element narrow(float value) { return (word){.value = rounded(value)}.bits >> 16; }
#else
typedef float element;
INLINE float widen(element stored) { return stored; }
INLINE float rounded(float value) { return value; }
INLINE element narrow(float value) { return value; }
#endif

/* Within 3e-7 of expf, 0 below -87, and in a form that compilers vectorize. A NaN stays one. */
INLINE float exponential(float x) {
    float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    word shifted = {.value = bounded * 1.44269504f + 12582912.0f}; /* Rounds x / ln 2 into the low bits. */
    float twos = shifted.value - 12582912.0f;
    float rest = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;
    float series = 1 + rest * (1 + rest * (1 / 2.0f + rest * (1 / 6.0f + rest * (1 / 24.0f + rest * (1 / 120.0f + rest * (1 / 720.0f + rest / 5040.0f))))));
    return x < -87.0f ? 0.0f : series * (word){.bits = (shifted.bits + 127) << 23}.value;
}

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
/* Twelve sums and their three operands fill the sixteen vector registers of AVX2. */
enum { TILE_ROWS = 6, PANEL = 2 * LANES };
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE vector widen_vector(const element *stored) {
#if defined(BFLOAT16) && defined(__AVX512F__) /* GCC would convert it in two halves. */
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)stored)), 16);
#elif defined(BFLOAT16)
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    return (vector)(__builtin_convertvector(*(const halves *)stored, words) << 16);
#else
    return *(const vector *)stored;
#endif
}

/* tile[i][j] = the sum over k of rows[i][k * step] * panel[k][j].
   The rows are read where they lie. With `next`, as much memory as they hold is fetched from there meanwhile. */
INLINE void multiply_tile(const element *const *rows, size step, const float *panel, size depth, const element *next,
                          float tile[][PANEL]) {
    vector sums[TILE_ROWS][2] = {0};
#pragma GCC unroll 4
    for (size k = 0; k < depth; k++) {
        vector low = *(const vector *)(panel + k * PANEL), high = *(const vector *)(panel + k * PANEL + LANES);
#ifdef __AVX__
        __asm__("" : "+v"(low), "+v"(high)); /* Or GCC would load each of them again for every row. */
#endif
        if (next) __builtin_prefetch(next + k * TILE_ROWS, 0, 2);
#pragma GCC unroll 6
        for (int i = 0; i < TILE_ROWS; i++) {
            float factor = widen(rows[i][k * step]);
            sums[i][0] += factor * low;
            sums[i][1] += factor * high;
        }
    }
    for (int i = 0; i < TILE_ROWS; i++) memcpy(tile[i], sums[i], sizeof tile[i]);
}

size panel_width(void) { return PANEL; }

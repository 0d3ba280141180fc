/* A vector of LANES doubles, as wide as the instruction set being compiled for,
 * and the few operations on it that C's arithmetic operators do not give. */
#ifndef COHERCAST_LANES_H
#define COHERCAST_LANES_H

#include <stddef.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HELPER static inline __attribute__((always_inline))

#if defined(COHERCAST_ONE_LANE)
#define LANES 1
#define EACH_LANE(f) f(0)
#elif defined(__AVX512F__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif defined(__AVX2__)
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#else
#define LANES 2
#define EACH_LANE(f) f(0), f(1)
#endif

#if LANES == 1
typedef double vec;
HELPER double lane(vec v, int i) { return v; }
HELPER vec where_above(vec a, vec b, vec yes, vec no) { return a > b ? yes : no; }
#define EVEN_LANES(a, b) (a)
#define ODD_LANES(a, b) (b)
#define NEXT_LANES(a, b) (b)
#else
typedef double vec __attribute__((vector_size(8 * LANES), aligned(8)));
typedef long long vec_bits __attribute__((vector_size(8 * LANES)));
HELPER double lane(vec v, int i) { return v[i]; }

/* a > b ? yes : no, lane by lane; a NaN on either side gives no. */
HELPER vec where_above(vec a, vec b, vec yes, vec no) {
#if LANES == 8
    return _mm512_mask_blend_pd(_mm512_cmp_pd_mask(a, b, _CMP_GT_OQ), no, yes);
#else
    vec_bits above = (vec_bits)(a > b);
    return (vec)((above & (vec_bits)yes) | (~above & (vec_bits)no));
#endif
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vec_bits){__VA_ARGS__})
#endif
/* Runs of `run` lanes taken from a and b in turn: the even runs, or the odd ones. */
#define RUN_SOURCE(i, run, odd) (((i) & ~(run)) + (odd) * (run) + ((i) & (run) ? LANES : 0))
#define EVEN_1(i) RUN_SOURCE(i, 1, 0)
#define ODD_1(i) RUN_SOURCE(i, 1, 1)
#define EVEN_2(i) RUN_SOURCE(i, 2, 0)
#define ODD_2(i) RUN_SOURCE(i, 2, 1)
#define EVEN_4(i) RUN_SOURCE(i, 4, 0)
#define ODD_4(i) RUN_SOURCE(i, 4, 1)
#define EVEN_LANES(a, b) SHUFFLE(a, b, EACH_LANE(EVEN_1))
#define ODD_LANES(a, b) SHUFFLE(a, b, EACH_LANE(ODD_1))
#define NEXT(i) i + 1
#define NEXT_LANES(a, b) SHUFFLE(a, b, EACH_LANE(NEXT))
#endif

/* (a, b) -> (even_lanes, odd_lanes) pairs real with imaginary parts, and is its own inverse. */
HELPER vec even_lanes(vec a, vec b) { return EVEN_LANES(a, b); }
HELPER vec odd_lanes(vec a, vec b) { return ODD_LANES(a, b); }

/* a moved down by one lane, with the first lane of b as its last. */
HELPER vec next_lanes(vec a, vec b) { return NEXT_LANES(a, b); }

HELPER vec splat(double value) {
#define ITEM(i) value
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}

HELPER vec with_lane(vec v, ptrdiff_t position, double value) {
#define ITEM(i) i
    vec distance = (vec){EACH_LANE(ITEM)} - (double)position;
#undef ITEM
    return where_above(distance * distance, splat(0), v, splat(value));
}

HELPER vec gather_doubles(const char *const *rows, ptrdiff_t offset) {
#define ITEM(i) *(const double *)(rows[i] + offset)
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}

HELPER vec gather_floats(const char *const *rows, ptrdiff_t offset) {
#define ITEM(i) *(const float *)(rows[i] + offset)
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}

#if LANES == 8
HELPER vec larger(vec a, vec b) { return _mm512_max_pd(a, b); }
HELPER vec smaller(vec a, vec b) { return _mm512_min_pd(a, b); }
HELPER vec root(vec v) { return _mm512_sqrt_pd(v); }
HELPER vec load_floats(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
HELPER vec load_first(const double *p, ptrdiff_t n) { return _mm512_maskz_loadu_pd((1 << n) - 1, p); }
HELPER void store_first(double *p, vec v, ptrdiff_t n) { _mm512_mask_storeu_pd(p, (1 << n) - 1, v); }
HELPER vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_pd(a, b, c); }
HELPER vec less_product(vec a, vec b, vec c) { return _mm512_fnmadd_pd(a, b, c); }
HELPER unsigned lanes_above(vec a, vec b) { return _mm512_cmp_pd_mask(a, b, _CMP_GT_OQ); }
HELPER double lane_sum(vec v) {
    __m256d half = _mm512_castpd512_pd256(v) + _mm512_extractf64x4_pd(v, 1);
    __m128d quarter = _mm256_castpd256_pd128(half) + _mm256_extractf128_pd(half, 1);
    return quarter[0] + quarter[1];
}
#elif LANES == 4
#define FIRST(n) _mm256_cmpgt_epi64(_mm256_set1_epi64x(n), _mm256_setr_epi64x(0, 1, 2, 3))
HELPER vec larger(vec a, vec b) { return _mm256_max_pd(a, b); }
HELPER vec smaller(vec a, vec b) { return _mm256_min_pd(a, b); }
HELPER vec root(vec v) { return _mm256_sqrt_pd(v); }
HELPER vec load_floats(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
HELPER vec load_first(const double *p, ptrdiff_t n) { return _mm256_maskload_pd(p, FIRST(n)); }
HELPER void store_first(double *p, vec v, ptrdiff_t n) { _mm256_maskstore_pd(p, FIRST(n), v); }
HELPER vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_pd(a, b, c); }
HELPER vec less_product(vec a, vec b, vec c) { return _mm256_fnmadd_pd(a, b, c); }
HELPER unsigned lanes_above(vec a, vec b) { return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_GT_OQ)); }
HELPER double lane_sum(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
#else
HELPER vec larger(vec a, vec b) { return where_above(a, b, a, b); }
HELPER vec smaller(vec a, vec b) { return where_above(b, a, a, b); }
HELPER vec root(vec v) {
#define ITEM(i) __builtin_sqrt(lane(v, i))
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}
HELPER vec load_floats(const float *p) {
#define ITEM(i) p[i]
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}
HELPER vec load_first(const double *p, ptrdiff_t n) {
#define ITEM(i) i < n ? p[i] : 0.0
    return (vec){EACH_LANE(ITEM)};
#undef ITEM
}
HELPER void store_first(double *p, vec v, ptrdiff_t n) {
    for (int i = 0; i < LANES; i++)
        if (i < n) p[i] = lane(v, i);
}
#if defined(__aarch64__) && LANES == 2
HELPER vec multiply_add(vec a, vec b, vec c) { return vfmaq_f64(c, a, b); }
HELPER vec less_product(vec a, vec b, vec c) { return vfmsq_f64(c, a, b); }
#else
HELPER vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
HELPER vec less_product(vec a, vec b, vec c) { return c - a * b; }
#endif
HELPER unsigned lanes_above(vec a, vec b) {
    return (lane(a, 0) > lane(b, 0)) | (lane(a, LANES - 1) > lane(b, LANES - 1)) << (LANES - 1);
}
HELPER double lane_sum(vec v) { return LANES == 1 ? lane(v, 0) : lane(v, 0) + lane(v, LANES - 1); }
#endif

HELPER int any_above(vec a, vec b) { return lanes_above(a, b) != 0; }

/* yes in the lanes whose bits are set, as lanes_above sets them. */
HELPER vec pick_lanes(unsigned bits, vec yes, vec no) {
#if LANES == 8
    return _mm512_mask_blend_pd(bits, no, yes);
#elif LANES == 1
    return bits & 1 ? yes : no;
#else
#define ITEM(i) -(long long)(bits >> i & 1)
    vec_bits chosen = {EACH_LANE(ITEM)};
#undef ITEM
    return (vec)((chosen & (vec_bits)yes) | (~chosen & (vec_bits)no));
#endif
}

typedef unsigned long long vec_exponents __attribute__((vector_size(8 * LANES)));
typedef union { vec value; vec_exponents bits; } vec_view;

/* A power of two near the square root of a positive v, and its exact inverse. */
HELPER vec rough_root(vec v, int inverse) {
    vec_view result = {v};
    vec_exponents half = (result.bits >> 53 & 1023) + 512;
    result.bits = (inverse ? 2046 - half : half) << 52;
    return result.value;
}

/* log2 and its inverse, drawn as straight lines between powers of two: within 6%, and the same on every processor. */
HELPER vec rough_log2(vec positive) {
    vec_view exponent = {positive}, mantissa = {positive};
    exponent.bits = exponent.bits >> 52 | 0x4330000000000000; /* 2^52 plus the biased exponent */
    mantissa.bits = (mantissa.bits & 0xfffffffffffff) | 0x3ff0000000000000;
    return (exponent.value - (0x1p52 + 1024)) + mantissa.value;
}
HELPER vec rough_exp2(vec v) {
    vec_view power = {(v - 0.5) + 0x1.8p52}; /* rounding leaves the floor in the low bits */
    vec fraction = v - (power.value - 0x1.8p52);
    power.bits = (power.bits + 1023) << 52;
    return power.value + power.value * fraction;
}

/* Transpose LANES vectors in place, as a square matrix. */
HELPER void transpose(vec *v) {
#define EXCHANGE(run, even, odd)                          \
    _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++) \
        if (!(i & run)) {                                 \
            vec a = v[i], b = v[i + run];                 \
            v[i] = SHUFFLE(a, b, EACH_LANE(even));        \
            v[i + run] = SHUFFLE(a, b, EACH_LANE(odd));   \
        }
#if LANES >= 2
    EXCHANGE(1, EVEN_1, ODD_1)
#endif
#if LANES >= 4
    EXCHANGE(2, EVEN_2, ODD_2)
#endif
#if LANES >= 8
    EXCHANGE(4, EVEN_4, ODD_4)
#endif
}

/* Into the second-level cache: the work under way already fills the first. */
HELPER void prefetch(const void *p) {
    __builtin_prefetch(p, 0, 2);
    __asm__ volatile(""); /* or GCC deletes a loop that only prefetches */
}

/* Idle state decays into subnormal numbers, which many processors handle slowly: treat them as zero. */
#if defined(__x86_64__)
HELPER unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
HELPER void restore_subnormals(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
HELPER void restore_subnormals(unsigned mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"((unsigned long long)mode) : "memory");
}
HELPER unsigned flush_subnormals(void) {
    unsigned long long mode; /* the upper half of the register is reserved, and 0 */
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    restore_subnormals(mode | 1 << 24); /* FPCR.FZ, for inputs and results alike */
    return mode;
}
#else
HELPER unsigned flush_subnormals(void) { return 0; }
HELPER void restore_subnormals(unsigned mode) {}
#endif

#endif

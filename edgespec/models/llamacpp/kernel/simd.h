// SIMD primitives for AVX2, AVX-512 and NEON. Only this file and target.h depend on the instruction set. The others use
// these primitives and GCC's vector operators.
#pragma once

#include "target.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__AVX512F__)
#include <immintrin.h>
#define X86(name) _mm512_##name
typedef __m512i native;
#else
#include <immintrin.h>
#define X86(name) _mm256_##name
typedef __m256i native;
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint8_t byte_table __attribute__((vector_size(16), aligned(1), may_alias));

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats vec_abs(floats x) { return (floats)((words)x & 0x7fffffff); }
INLINE void prefetch(const void *x) { __builtin_prefetch(x, 0, 2); }  // Into L2.

// The primitives whose names do not say it all:
// - `dot` multiplies four weights of up to DOT_BITS bits by four signed bytes in each lane, and adds the results to an
//   accumulator. `dot_finish` turns the accumulator into 32-bit sums.
// - `vec_max` and `vec_min` return their second argument where the first is NaN.
// - `not_equal_mask` compares 16 halves with `value`, and sets bit i if x[i] differs.
// - `evens` and `odds` split the lanes of two vectors, so that adding the two results sums each pair of lanes. Applied
//   at levels 1 to log2(LANES), they reduce LANES vectors to one, whose lane i comes from vector i.
// - `widen_bytes`, `load_bytes` and `store_bytes` move one signed byte for each lane.
// - `look_up` replaces each byte, which must be below 16, with that entry of a table.

#ifdef __aarch64__

INLINE floats splat(float x) { return (floats)vdupq_n_f32(x); }
INLINE ints splat_int(int32_t x) { return (ints)vdupq_n_s32(x); }
INLINE floats fmadd(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE floats vec_max(floats a, floats b) { return (floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats vec_min(floats a, floats b) { return (floats)vminnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE words vec_max_u16(words a, words b) { return (words)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b); }
INLINE ints round_to_int(floats x) { return (ints)vcvtnq_s32_f32((float32x4_t)x); }
INLINE float reduce_max(floats x) { return vmaxnmvq_f32((float32x4_t)x); }
INLINE int32_t reduce_sum(ints x) { return vaddvq_s32((int32x4_t)x); }
INLINE floats evens(floats a, floats b, int level) { return (floats)vuzp1q_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats odds(floats a, floats b, int level) { return (floats)vuzp2q_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats load_halves(const half *x) { return (floats)vcvt_f32_f16((float16x4_t)vld1_u16(x)); }
INLINE float half_to_float(half x) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(x))[0]; }

INLINE words look_up(byte_table table, words x) { return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)x); }

INLINE ints widen_bytes(const void *x) {
    int32_t four;
    memcpy(&four, x, 4);
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four))));
}

INLINE void store_bytes(int8_t *to, ints x) {
    int16x4_t shorts = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, 4);
}

INLINE uint16_t not_equal_mask(const half *x, half value) {
    uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128}, values = vdupq_n_u16(value);
    return ~vaddvq_u16((vceqq_u16(vld1q_u16(x), values) & bits) | (vceqq_u16(vld1q_u16(x + 8), values) & bits << 8));
}

#define DOT_BITS 8
INLINE ints dot(ints acc, words weights, ints x) {
    return (ints)vdotq_s32((int32x4_t)acc, (int8x16_t)weights, (int8x16_t)x);
}
INLINE ints dot_finish(ints acc) { return acc; }

#else

INLINE floats splat(float x) { return X86(set1_ps)(x); }
INLINE ints splat_int(int32_t x) { return (ints)X86(set1_epi32)(x); }
INLINE floats fmadd(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE floats vec_max(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats vec_min(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE words vec_max_u16(words a, words b) { return (words)X86(max_epu16)((native)a, (native)b); }
INLINE ints round_to_int(floats x) { return (ints)X86(cvtps_epi32)(x); }
INLINE float half_to_float(half x) { return _cvtsh_ss(x); }

INLINE uint16_t not_equal_mask(const half *x, half value) {
    __m256i same = _mm256_cmpeq_epi16(_mm256_loadu_si256((const __m256i *)x), _mm256_set1_epi16(value));
    return ~_mm_movemask_epi8(_mm_packs_epi16(_mm256_castsi256_si128(same), _mm256_extracti128_si256(same, 1)));
}

#ifdef __AVX512VNNI__
#define DOT_BITS 8
INLINE ints dot(ints acc, words weights, ints x) {
    return (ints)_mm512_dpbusd_epi32((native)acc, (native)weights, (native)x);
}
INLINE ints dot_finish(ints acc) { return acc; }
#else
// Without VNNI, each lane of the accumulator holds two 16-bit sums, each over half of a sub-block. They may wrap along
// the way, but their final values fit: 16 * 16 * 127 for zero-centred weights of up to 5 bits, and 8 * 32 * 127 for
// Q6_K's shorter sub-blocks, are both under 2^15.
#define DOT_BITS 6
INLINE ints dot(ints acc, words weights, ints x) {
    acc = (ints)X86(add_epi16)((native)acc, X86(maddubs_epi16)((native)weights, (native)x));
    __asm__("" : "+v"(acc));  // Stops the compiler from deferring the additions and spilling their operands.
    return acc;
}
INLINE ints dot_finish(ints acc) { return (ints)X86(madd_epi16)((native)acc, X86(set1_epi16)(1)); }
#endif

#if LANES == 16
INLINE floats load_halves(const half *x) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)x)); }
INLINE words look_up(byte_table table, words x) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (native)x);
}
INLINE ints widen_bytes(const void *x) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(x)); }
INLINE void store_bytes(int8_t *to, ints x) { _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((native)x)); }
INLINE float reduce_max(floats x) { return _mm512_reduce_max_ps(x); }
INLINE int32_t reduce_sum(ints x) { return _mm512_reduce_add_epi32((native)x); }
INLINE floats evens(floats a, floats b, int level) {
    return level < 3 ? _mm512_shuffle_ps(a, b, 0x88) : _mm512_shuffle_f32x4(a, b, 0x88);
}
INLINE floats odds(floats a, floats b, int level) {
    return level < 3 ? _mm512_shuffle_ps(a, b, 0xdd) : _mm512_shuffle_f32x4(a, b, 0xdd);
}
#else
INLINE floats load_halves(const half *x) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)x)); }
INLINE words look_up(byte_table table, words x) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (native)x);
}
INLINE ints widen_bytes(const void *x) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(x)); }
INLINE void store_bytes(int8_t *to, ints x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((native)x), _mm256_extracti128_si256((native)x, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(shorts, shorts));
}
INLINE float reduce_max(floats x) {
    x = vec_max(x, _mm256_permute2f128_ps(x, x, 1));
    x = vec_max(x, _mm256_permute_ps(x, 0x4e));
    return vec_max(x, _mm256_permute_ps(x, 0xb1))[0];
}
INLINE int32_t reduce_sum(ints x) {
    x += (ints)_mm256_permute2x128_si256((native)x, (native)x, 1);
    x += (ints)_mm256_shuffle_epi32((native)x, 0x4e);
    return x[0] + x[1];
}
// A shuffle across the two 128-bit halves is slow, so only the last level uses one.
INLINE floats evens(floats a, floats b, int level) {
    return level < 3 ? _mm256_shuffle_ps(a, b, 0x88) : _mm256_permute2f128_ps(a, b, 0x20);
}
INLINE floats odds(floats a, floats b, int level) {
    return level < 3 ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_permute2f128_ps(a, b, 0x31);
}
#endif

#endif

INLINE floats load_bytes(const void *x) { return to_floats(widen_bytes(x)); }

// The constants of each instruction set. They are apart from simd.h, because the intrinsics' header takes longer to
// compile than most of the kernel's files do.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define EACH_BYTE(x) ((x) * 0x01010101u)

typedef uint16_t half;

// LANES is the number of 32-bit lanes in a vector. A matmul tile keeps TILE_ROWS x TILE_VECTORS accumulators in
// registers, once as integers and once as floats. An 8-bit weight is stored plus BYTE_ZERO, because x86 multiplies
// unsigned bytes by signed ones.
#if defined(__aarch64__)
#define LANES 4
#define TILE_VECTORS 2
#define TILE_ROWS 4
#define BYTE_ZERO 0
#elif defined(__AVX512F__)
#define LANES 16
#define TILE_VECTORS 2
#define TILE_ROWS 6
#define BYTE_ZERO 128
#else
#define LANES 8
#define TILE_VECTORS 2
#define TILE_ROWS 4
#define BYTE_ZERO 128
#endif

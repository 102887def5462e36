// How packed weights lie in memory.
//
// A matrix is cut into panels of PANEL output columns, the last padded with zeros. A panel is a run of the file's
// blocks, and a block is a head and some parts. A part's weights are  scale * factor * value - floor * floor factor.
// Each field is interleaved across the columns, so that a vector lane follows one column and no sum crosses lanes.
//
//   head   half   scales[PANEL]
//          half   floors[PANEL]                 if `floored`
//          int8   factors[parts][PANEL]         if there are several parts
//          int8   floor_factors[parts][PANEL]   if `floored`
//   part   uint32 values[words][PANEL]
//
// One core reads several streams of memory faster than one. So each part is cut into 3 to 5 pieces. One array has
// the first piece of every part of the matrix, the next has the second, and the last has the heads.
//
// A quad is four neighbouring values, one in each byte of a word. Under 8 bits, the first words of a part hold two
// quads' low nibbles each, and one more word holds every quad's remaining bits.
#pragma once

#include <ggml.h>

#include "simd.h"

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define CACHE_LINE 64

#define PANEL (TILE_VECTORS * LANES)
#define MAX_PARTS 16
#define MAX_QUADS 8

struct format {
    enum ggml_type type;
    int bits, parts, quads;  // Bits in a value, parts in a block, quads in a part.
    int zero;                // What is stored for a value of 0.
    bool floored;
};

#define EACH_FORMAT(DO)                 \
    DO(Q4_0, 4, 1, 8, 8, false)         \
    DO(Q5_0, 5, 1, 8, 16, false)        \
    DO(Q8_0, 8, 1, 8, BYTE_ZERO, false) \
    DO(Q4_K, 4, 8, 8, 0, true)          \
    DO(Q5_K, 5, 8, 8, 0, true)          \
    DO(Q6_K, 6, 16, 4, 32, false)

// Of a type that is not covered, `bits` is 0.
INLINE struct format format_of(enum ggml_type type) {
#define DESCRIBE(name, ...) if (type == GGML_TYPE_##name) return (struct format){type, __VA_ARGS__};
    EACH_FORMAT(DESCRIBE)
    return (struct format){type};
}

INLINE int part_inputs(struct format f) { return 4 * f.quads; }
INLINE int block_inputs(struct format f) { return f.parts * part_inputs(f); }
INLINE int part_words(struct format f) { return f.quads * f.bits / 8; }

// Where each field of a head starts, in bytes.
INLINE size_t floors_at(struct format f) { return PANEL * sizeof(half); }
INLINE size_t factors_at(struct format f) { return floors_at(f) + (f.floored ? PANEL * sizeof(half) : 0); }
INLINE size_t floor_factors_at(struct format f) { return factors_at(f) + (f.parts > 1 ? f.parts * PANEL : 0); }
INLINE size_t head_bytes(struct format f) { return floor_factors_at(f) + (f.floored ? f.parts * PANEL : 0); }

INLINE int piece_words(struct format f) { return f.bits == 8 ? 2 : 1; }
INLINE int streams(struct format f) { return part_words(f) / piece_words(f); }
INLINE size_t piece_bytes(struct format f) { return piece_words(f) * PANEL * sizeof(uint32_t); }

// Blocks and parts are numbered through the whole matrix, panel after panel.
struct layout {
    char *start;
    size_t stream_bytes, panel_blocks, bytes;
};

INLINE struct layout layout_of(struct format f, const struct ggml_tensor *weights) {
    size_t panel_blocks = weights->ne[0] / block_inputs(f);
    size_t blocks = CEIL_DIV(weights->ne[1] * weights->ne[2], PANEL) * panel_blocks;
    // The spare lines stagger the streams, which would otherwise all compete for the same cache sets.
    size_t stream_bytes = blocks * f.parts * piece_bytes(f) + 17 * CACHE_LINE;
    return (struct layout){weights->data, stream_bytes, panel_blocks, streams(f) * stream_bytes + blocks * head_bytes(f)};
}

INLINE char *packed_head(struct format f, struct layout layout, size_t block) {
    return layout.start + streams(f) * layout.stream_bytes + block * head_bytes(f);
}

INLINE uint32_t *packed_word(struct format f, struct layout layout, size_t part, int word) {
    char *piece = layout.start + word / piece_words(f) * layout.stream_bytes + part * piece_bytes(f);
    return (uint32_t *)piece + word % piece_words(f) * PANEL;
}

// Copy one block of one column, from the file's form into `weights`, and back.
void pack(const struct ggml_tensor *weights, int64_t column, int64_t block, const void *from);
void unpack(const struct ggml_tensor *weights, int64_t column, int64_t block, void *to);

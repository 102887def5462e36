// The memory layout of packed weights.
//
// A matrix is split into panels of PANEL output columns, and the last panel is padded with zeros. Along the input
// dimension, a panel is a sequence of the GGUF type's blocks. Each block has a header and one or more sub-blocks: a
// block of 32 weights has one, and a super-block of 256 has 8 or 16. A weight dequantises to
//
//   scale * sub_scale * (value - zero) - min * sub_min
//
// where `scale` and `min` are ggml's `d` and `dmin`. In a block of one sub-block, `sub_scale` is 1 and `sub_min` is -1.
// In a type with a codebook, the stored value is an index, and the codebook's entry takes the place of `value - zero`.
//
// Every field is interleaved across the panel's columns, so each vector lane follows one column and no sum has to cross
// lanes. The values are stored in bundles. A bundle is the fewest sub-blocks that fill whole 32-bit words, which is two
// for Q3_K and otherwise one.
//
//   header   half   scales[PANEL]                  or uint8, if `has_exponent_scale`
//            half   mins[PANEL]                    if `has_min`
//            int8   sub_scales[subblocks][PANEL]   if there are several sub-blocks
//            int8   sub_mins[subblocks][PANEL]     if there are several sub-blocks, and `has_min`
//   bundle   uint32 values[words][PANEL]
//
// One core reads several sequential streams of memory faster than a single one. So each bundle is split into 3 to 5
// pieces, which go to separate arrays. The first array holds the first piece of every bundle of the matrix, the next
// holds the second, and so on. One last array holds the headers.
//
// A quad is four consecutive values, one in each byte of a word. In types of under 8 bits, the first words of a bundle
// each hold the low nibbles of two quads, or for Q3_K the low two bits of four. One more word holds the high bits of
// all quads, if there are any.
#pragma once

#include <ggml.h>

#include "target.h"

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define CACHE_LINE 64

#define PANEL (TILE_VECTORS * LANES)
#define MAX_SUBBLOCKS 16
#define MAX_QUADS 8

// The numbers that the 4-bit indices of a non-linear type stand for.
struct codebook {
    int bits;  // The width of an entry, once the format's `zero` is added to it.
    int8_t entries[16];
};

static const struct codebook IQ4_CODEBOOK = {
    8, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
// The 4-bit floats, doubled to make them integers. MXFP4's scale is halved to match.
static const struct codebook FP4_CODEBOOK = {5, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};

struct format {
    enum ggml_type type;
    int bits, subblocks, quads;  // Bits per value, sub-blocks per block, quads per sub-block.
    int zero;  // The value that means 0.
    bool has_min;
    bool has_exponent_scale;  // The scale is one byte, e, and means 2^(e - 128).
    const struct codebook *codebook;
};

#define EACH_FORMAT(DO)                                       \
    DO(Q4_0, 4, 1, 8, 8)                                      \
    DO(Q4_1, 4, 1, 8, 0, .has_min = true)                     \
    DO(Q5_0, 5, 1, 8, 16)                                     \
    DO(Q5_1, 5, 1, 8, 0, .has_min = true)                     \
    DO(Q8_0, 8, 1, 8, BYTE_ZERO)                              \
    DO(Q3_K, 3, 16, 4, 4)                                     \
    DO(Q4_K, 4, 8, 8, 0, .has_min = true)                     \
    DO(Q5_K, 5, 8, 8, 0, .has_min = true)                     \
    DO(Q6_K, 6, 16, 4, 32)                                    \
    DO(IQ4_NL, 4, 1, 8, BYTE_ZERO, .codebook = &IQ4_CODEBOOK) \
    DO(IQ4_XS, 4, 8, 8, BYTE_ZERO, .codebook = &IQ4_CODEBOOK) \
    DO(MXFP4, 4, 1, 8, 16, .has_exponent_scale = true, .codebook = &FP4_CODEBOOK)

// Returns a format whose `bits` is 0 if the type is not supported.
INLINE struct format format_of(enum ggml_type type) {
#define DESCRIBE(name, ...) if (type == GGML_TYPE_##name) return (struct format){type, __VA_ARGS__};
    EACH_FORMAT(DESCRIBE)
    return (struct format){type};
}

// The number of weights in one column of a sub-block, and of a block.
INLINE int subblock_size(struct format f) { return 4 * f.quads; }
INLINE int block_size(struct format f) { return f.subblocks * subblock_size(f); }

INLINE int bundle_subblocks(struct format f) { return f.quads * f.bits % 8 ? 2 : 1; }
INLINE int bundle_quads(struct format f) { return bundle_subblocks(f) * f.quads; }
INLINE int bundle_words(struct format f) { return bundle_quads(f) * f.bits / 8; }
INLINE int block_bundles(struct format f) { return f.subblocks / bundle_subblocks(f); }

INLINE size_t scale_bytes(struct format f) { return f.has_exponent_scale ? 1 : sizeof(half); }
INLINE bool has_sub_mins(struct format f) { return f.has_min && f.subblocks > 1; }

// The byte offset of each field in a header.
INLINE size_t mins_at(struct format f) { return PANEL * scale_bytes(f); }
INLINE size_t sub_scales_at(struct format f) { return mins_at(f) + (f.has_min ? PANEL * sizeof(half) : 0); }
INLINE size_t sub_mins_at(struct format f) { return sub_scales_at(f) + (f.subblocks > 1 ? f.subblocks * PANEL : 0); }
INLINE size_t header_bytes(struct format f) { return sub_mins_at(f) + (has_sub_mins(f) ? f.subblocks * PANEL : 0); }

INLINE int piece_words(struct format f) { return f.bits == 8 ? 2 : 1; }
INLINE int streams(struct format f) { return bundle_words(f) / piece_words(f); }
INLINE size_t piece_bytes(struct format f) { return piece_words(f) * PANEL * sizeof(uint32_t); }

// Locates the arrays of one packed matrix. Blocks and bundles are numbered across the whole matrix, panel by panel.
struct layout {
    char *start;
    size_t stream_bytes, panel_blocks, bytes;
};

INLINE struct layout layout_of(struct format f, const struct ggml_tensor *weights) {
    size_t panel_blocks = weights->ne[0] / block_size(f);
    size_t blocks = CEIL_DIV(weights->ne[1] * weights->ne[2], PANEL) * panel_blocks;
    // The padding staggers the streams, which would otherwise all compete for the same sets of the CPU's cache.
    size_t stream_bytes = blocks * block_bundles(f) * piece_bytes(f) + 17 * CACHE_LINE;
    return (struct layout){weights->data, stream_bytes, panel_blocks,
                           streams(f) * stream_bytes + blocks * header_bytes(f)};
}

INLINE char *packed_header(struct format f, struct layout layout, size_t block) {
    return layout.start + streams(f) * layout.stream_bytes + block * header_bytes(f);
}

INLINE uint32_t *packed_word(struct format f, struct layout layout, size_t bundle, int word) {
    char *piece = layout.start + word / piece_words(f) * layout.stream_bytes + bundle * piece_bytes(f);
    return (uint32_t *)piece + word % piece_words(f) * PANEL;
}

// `pack` copies one block of one column from the GGUF layout into `weights`, and `unpack` copies it back.
void pack(const struct ggml_tensor *weights, int64_t column, int64_t block, const void *from);
void unpack(const struct ggml_tensor *weights, int64_t column, int64_t block, void *to);

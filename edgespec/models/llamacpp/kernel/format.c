// Converts blocks between the GGUF layout and the packed layout of format.h.
//
// Each function describes which bits correspond, and a flag chooses the direction. So packing and unpacking cannot
// disagree.

#include "format.h"

// One column of a packed block, before it is interleaved with the rest of its panel.
struct column {
    half scale, min;
    uint8_t sub_scales[MAX_SUBBLOCKS], sub_mins[MAX_SUBBLOCKS];
    uint32_t values[48];
};

INLINE void copy(bool forward, void *a, void *b, size_t bytes) { memcpy(forward ? b : a, forward ? a : b, bytes); }

// ORs the bits `mask << a_shift` of `a` into `b` at `b_shift`, or the reverse. A mask spans one byte or four.
INLINE void move_bits(bool forward, void *a, int a_shift, void *b, int b_shift, uint32_t mask) {
    size_t bytes = mask > 0xff ? 4 : 1;
    uint32_t from = 0, to = 0;
    memcpy(&from, forward ? a : b, bytes);
    memcpy(&to, forward ? b : a, bytes);
    to |= (from >> (forward ? a_shift : b_shift) & mask) << (forward ? b_shift : a_shift);
    memcpy(forward ? b : a, &to, bytes);
}

// The types with one sub-block. A GGUF block holds the scale, any min, any fifth bits, and then values that need no
// reordering.
INLINE void convert_single(struct format f, bool packing, uint8_t *file, struct column *column) {
    uint8_t *min = file + scale_bytes(f), *fifths = min + (f.has_min ? 2 : 0), *values = fifths + (f.bits == 5 ? 4 : 0);
    copy(packing, file, &column->scale, scale_bytes(f));
    if (f.has_min) copy(packing, min, &column->min, 2);
    copy(packing, values, column->values, f.bits == 8 ? 32 : 16);
    if (f.bits == 5)
        UNROLLED for (int i = 0; i < 32; i++)
            move_bits(packing, fifths + i / 8, i % 8, (uint8_t *)(column->values + 4) + i % 4, i / 4, 1);
}

// A GGUF block holds the high bits, the pairs of low bits, 12 bytes of 6-bit sub-scales, and the scale. The bits of one
// byte of values belong to consecutive bundles.
INLINE void convert_q3_k(struct format f, bool packing, uint8_t *file, struct column *column) {
    uint8_t *thirds = file, *pairs = file + 32, *sub_scales = file + 96;
    copy(packing, file + 108, &column->scale, 2);
    UNROLLED for (int i = 0; i < 4; i++) {
        move_bits(packing, sub_scales + i % 2 * 4, i / 2 * 4, column->sub_scales + 4 * i, 0, EACH_BYTE(15));
        move_bits(packing, sub_scales + 8, 2 * i, column->sub_scales + 4 * i, 4, EACH_BYTE(3));
    }
    for (int bundle = 0; bundle < block_bundles(f); bundle++)
        UNROLLED for (int quad = 0; quad < 8; quad++) {
            uint32_t *packed = column->values + bundle * bundle_words(f);
            move_bits(packing, pairs + bundle / 4 * 32 + 4 * quad, bundle % 4 * 2,
                      packed + quad % 2, quad / 2 * 2, EACH_BYTE(3));
            move_bits(packing, thirds + 4 * quad, bundle, packed + 2, quad, EACH_BYTE(1));
        }
}

// A GGUF block holds the scale, the min, 12 bytes of 6-bit sub-scales and sub-mins, Q5_K's fifth bits, and then the low
// nibbles. Each byte of those is shared by two sub-blocks.
INLINE void convert_q4_k_q5_k(struct format f, bool packing, uint8_t *file, struct column *column) {
    uint8_t *sub_scales = file + 4, *fifths = file + 16, *nibbles = fifths + (f.bits == 5 ? 32 : 0);
    copy(packing, file, &column->scale, 2);
    copy(packing, file + 2, &column->min, 2);
    UNROLLED for (int i = 0; i < 2; i++) {
        uint8_t *packed = i ? column->sub_mins : column->sub_scales;
        move_bits(packing, sub_scales + 4 * i, 0, packed, 0, EACH_BYTE(63));
        move_bits(packing, sub_scales + 8, 4 * i, packed + 4, 0, EACH_BYTE(15));
        move_bits(packing, sub_scales + 4 * i, 6, packed + 4, 4, EACH_BYTE(3));
    }
    for (int subblock = 0; subblock < f.subblocks; subblock++)
        UNROLLED for (int quad = 0; quad < 8; quad++) {
            uint32_t *packed = column->values + subblock * bundle_words(f);
            move_bits(packing, nibbles + subblock / 2 * 32 + 4 * quad, subblock % 2 * 4,
                      packed + quad % 4, quad / 4 * 4, EACH_BYTE(15));
            if (f.bits == 5) move_bits(packing, fifths + 4 * quad, subblock, packed + 4, quad, EACH_BYTE(1));
        }
}

// A GGUF block holds the low nibbles, the pairs of high bits, the sub-scales and the scale. Within each half of a
// block, the two nibbles of a byte are four sub-blocks apart, and its consecutive bit pairs are two apart.
INLINE void convert_q6_k(struct format f, bool packing, uint8_t *file, struct column *column) {
    copy(packing, file + 192, column->sub_scales, 16);
    copy(packing, file + 208, &column->scale, 2);
    for (int subblock = 0; subblock < f.subblocks; subblock++)
        UNROLLED for (int quad = 0; quad < 4; quad++) {
            uint8_t *nibbles = file + subblock / 8 * 64 + subblock % 4 * 16,
                    *pairs = file + 128 + subblock / 8 * 32 + subblock % 2 * 16;
            uint32_t *packed = column->values + subblock * bundle_words(f);
            move_bits(packing, nibbles + 4 * quad, subblock % 8 / 4 * 4,
                      packed + quad % 2, quad / 2 * 4, EACH_BYTE(15));
            move_bits(packing, pairs + 4 * quad, subblock % 8 / 2 * 2, packed + 2, 2 * quad, EACH_BYTE(3));
        }
}

// A GGUF block holds the scale, the sub-scales' pairs of high bits, their low nibbles, and then indices that need no
// reordering.
INLINE void convert_iq4_xs(struct format f, bool packing, uint8_t *file, struct column *column) {
    copy(packing, file, &column->scale, 2);
    UNROLLED for (int i = 0; i < f.subblocks; i++) {
        move_bits(packing, file + 2 + i / 4, i % 4 * 2, column->sub_scales + i, 4, 3);
        move_bits(packing, file + 4 + i / 2, i % 2 * 4, column->sub_scales + i, 0, 15);
    }
    copy(packing, file + 8, column->values, 128);
}

// Copies a byte that `column` holds plus `offset`.
INLINE void copy_offset(bool packing, uint8_t *in_column, char *packed, int offset) {
    if (packing) *packed = *in_column - offset;
    else *in_column = *packed + offset;
}

// Copies `column` into its lane of a packed block, or back.
INLINE void interleave(struct format f, bool packing, struct column *column, struct layout layout, size_t block,
                       int lane) {
    char *header = packed_header(f, layout, block);
    uint32_t signs = f.bits == 8 ? EACH_BYTE(f.zero) : 0;  // Only Q8_0 stores signed values in GGUF.
    int sub_scale_zero = f.type == GGML_TYPE_Q3_K || f.type == GGML_TYPE_IQ4_XS ? 32 : 0;
    copy(packing, &column->scale, header + lane * scale_bytes(f), scale_bytes(f));
    if (f.has_min) copy(packing, &column->min, (half *)(header + mins_at(f)) + lane, 2);
    for (int subblock = 0; subblock < f.subblocks; subblock++) {
        char *in_lane = header + subblock * PANEL + lane;
        if (f.subblocks > 1)
            copy_offset(packing, column->sub_scales + subblock, in_lane + sub_scales_at(f), sub_scale_zero);
        if (has_sub_mins(f)) copy(packing, column->sub_mins + subblock, in_lane + sub_mins_at(f), 1);
    }
    for (int bundle = 0; bundle < block_bundles(f); bundle++)
        UNROLLED for (int i = 0; i < bundle_words(f); i++) {
            uint32_t *packed = packed_word(f, layout, block * block_bundles(f) + bundle, i) + lane;
            uint32_t *value = column->values + bundle * bundle_words(f) + i;
            if (packing) *packed = *value ^ signs;
            else *value = *packed ^ signs;
        }
}

INLINE void convert(struct format f, bool packing, const struct ggml_tensor *weights, size_t index, size_t block,
                    uint8_t *file) {
    struct layout layout = layout_of(f, weights);
    struct column column;
    block += index / PANEL * layout.panel_blocks;
    // `move_bits` ORs into its destination, which must start as zeros.
    if (packing) {
        memset(&column, 0, offsetof(struct column, values) + block_bundles(f) * bundle_words(f) * sizeof(uint32_t));
    } else {
        memset(file, 0, weights->nb[0]);
        interleave(f, false, &column, layout, block, index % PANEL);
    }
    if (f.subblocks == 1) convert_single(f, packing, file, &column);
    else if (f.type == GGML_TYPE_Q3_K) convert_q3_k(f, packing, file, &column);
    else if (f.type == GGML_TYPE_Q6_K) convert_q6_k(f, packing, file, &column);
    else if (f.type == GGML_TYPE_IQ4_XS) convert_iq4_xs(f, packing, file, &column);
    else convert_q4_k_q5_k(f, packing, file, &column);
    if (packing) interleave(f, true, &column, layout, block, index % PANEL);
}

void pack(const struct ggml_tensor *weights, int64_t column, int64_t block, const void *from) {
#define PACK(name, ...) \
    if (weights->type == GGML_TYPE_##name) \
        convert(format_of(GGML_TYPE_##name), true, weights, column, block, (void *)from);
    EACH_FORMAT(PACK)
}

void unpack(const struct ggml_tensor *weights, int64_t column, int64_t block, void *to) {
#define UNPACK(name, ...) \
    if (weights->type == GGML_TYPE_##name) \
        convert(format_of(GGML_TYPE_##name), false, weights, column, block, to);
    EACH_FORMAT(UNPACK)
}

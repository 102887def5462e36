// Where each bit of a file's block goes when it is packed. One description serves both directions.

#include "format.h"

// One column's share of a packed block.
struct column {
    half scale, floor;
    uint8_t factors[MAX_PARTS], floor_factors[MAX_PARTS];
    uint32_t values[48];
};

INLINE void copy(bool forward, void *a, void *b, size_t bytes) { memcpy(forward ? b : a, forward ? a : b, bytes); }

// Adds the bits `mask << a_shift` of a to b, at `b_shift`, or the reverse. A mask spans one byte or four.
INLINE void move(bool forward, void *a, int a_shift, void *b, int b_shift, uint32_t mask) {
    size_t bytes = mask > 0xff ? 4 : 1;
    uint32_t from = 0, to = 0;
    memcpy(&from, forward ? a : b, bytes);
    memcpy(&to, forward ? b : a, bytes);
    to |= (from >> (forward ? a_shift : b_shift) & mask) << (forward ? b_shift : a_shift);
    memcpy(forward ? b : a, &to, bytes);
}

// A file's block: the scale, any fifth bits in order, and the values as we store them.
INLINE void convert_plain(struct format f, bool packing, uint8_t *file, struct column *column) {
    copy(packing, file, &column->scale, 2);
    copy(packing, file + (f.bits == 5 ? 6 : 2), column->values, f.bits == 8 ? 32 : 16);
    if (f.bits == 5)
        UNROLLED for (int i = 0; i < 32; i++)
            move(packing, file + 2 + i / 8, i % 8, (uint8_t *)(column->values + 4) + i % 4, i / 4, 1);
}

// Q4_K and Q5_K: scale, floor, 12 bytes of 6-bit factors, any fifth bits, and nibbles, two parts to a byte.
INLINE void convert_floored(struct format f, bool packing, uint8_t *file, struct column *column) {
    uint8_t *factors = file + 4, *fifths = file + 16, *nibbles = fifths + (f.bits == 5 ? 32 : 0);
    copy(packing, file, &column->scale, 2);
    copy(packing, file + 2, &column->floor, 2);
    UNROLLED for (int i = 0; i < 2; i++) {
        uint8_t *ours = i ? column->floor_factors : column->factors;
        move(packing, factors + 4 * i, 0, ours, 0, EACH_BYTE(63));
        move(packing, factors + 8, 4 * i, ours + 4, 0, EACH_BYTE(15));
        move(packing, factors + 4 * i, 6, ours + 4, 4, EACH_BYTE(3));
    }
    for (int part = 0; part < f.parts; part++)
        UNROLLED for (int quad = 0; quad < 8; quad++) {
            uint32_t *ours = column->values + part * part_words(f);
            move(packing, nibbles + part / 2 * 32 + 4 * quad, part % 2 * 4, ours + quad % 4, quad / 4 * 4, EACH_BYTE(15));
            if (f.bits == 5) move(packing, fifths + 4 * quad, part, ours + 4, quad, EACH_BYTE(1));
        }
}

// Q6_K: nibbles, pairs of high bits, factors, scale. In each half of a block, four parts lie between a byte's two
// nibbles, and two between its pairs.
INLINE void convert_six(struct format f, bool packing, uint8_t *file, struct column *column) {
    copy(packing, file + 192, column->factors, 16);
    copy(packing, file + 208, &column->scale, 2);
    for (int part = 0; part < f.parts; part++)
        UNROLLED for (int quad = 0; quad < 4; quad++) {
            uint8_t *nibbles = file + part / 8 * 64 + part % 4 * 16, *pairs = file + 128 + part / 8 * 32 + part % 2 * 16;
            uint32_t *ours = column->values + part * part_words(f);
            move(packing, nibbles + 4 * quad, part % 8 / 4 * 4, ours + quad % 2, quad / 2 * 4, EACH_BYTE(15));
            move(packing, pairs + 4 * quad, part % 8 / 2 * 2, ours + 2, 2 * quad, EACH_BYTE(3));
        }
}

INLINE void interleave(struct format f, bool packing, struct column *column, struct layout layout, size_t block, int lane) {
    char *head = packed_head(f, layout, block);
    uint32_t signs = f.bits == 8 ? EACH_BYTE(f.zero) : 0;  // Only Q8_0 is signed in the file.
    copy(packing, &column->scale, (half *)head + lane, 2);
    if (f.floored) copy(packing, &column->floor, (half *)(head + floors_at(f)) + lane, 2);
    for (int part = 0; part < f.parts; part++) {
        if (f.parts > 1) copy(packing, column->factors + part, head + factors_at(f) + part * PANEL + lane, 1);
        if (f.floored) copy(packing, column->floor_factors + part, head + floor_factors_at(f) + part * PANEL + lane, 1);
        UNROLLED for (int i = 0; i < part_words(f); i++) {
            uint32_t *packed = packed_word(f, layout, block * f.parts + part, i) + lane;
            uint32_t *value = column->values + part * part_words(f) + i;
            if (packing) *packed = *value ^ signs;
            else *value = *packed ^ signs;
        }
    }
}

INLINE void convert(struct format f, bool packing, const struct ggml_tensor *weights, size_t index, size_t block,
                    uint8_t *file) {
    struct layout layout = layout_of(f, weights);
    struct column column;
    block += index / PANEL * layout.panel_blocks;
    if (packing) memset(&column, 0, offsetof(struct column, values) + f.parts * part_words(f) * sizeof(uint32_t));
    else memset(file, 0, weights->nb[0]), interleave(f, false, &column, layout, block, index % PANEL);
    if (f.parts == 1) convert_plain(f, packing, file, &column);
    else if (f.floored) convert_floored(f, packing, file, &column);
    else convert_six(f, packing, file, &column);
    if (packing) interleave(f, true, &column, layout, block, index % PANEL);
}

void pack(const struct ggml_tensor *weights, int64_t column, int64_t block, const void *from) {
#define PACK(name, ...) \
    if (weights->type == GGML_TYPE_##name) convert(format_of(GGML_TYPE_##name), true, weights, column, block, (void *)from);
    EACH_FORMAT(PACK)
}

void unpack(const struct ggml_tensor *weights, int64_t column, int64_t block, void *to) {
#define UNPACK(name, ...) \
    if (weights->type == GGML_TYPE_##name) convert(format_of(GGML_TYPE_##name), false, weights, column, block, to);
    EACH_FORMAT(UNPACK)
}

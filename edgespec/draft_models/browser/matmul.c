// Matmuls of packed weights in SIMD128, whose only integer dot product takes pairs of 16-bit values.
//
// As in the native kernel, the activations are quantised to 8 bits with one scale for each block, and a tile of rows
// shares each load of the weights. A 4-bit weight is not shifted down to be multiplied. It is only masked, and so comes
// out 16 or 256 times too large. The activations are stored with the factor that makes every product 256 times too
// large, which their scale then divides out.

#include "model.h"

#define VECTORS (PANEL / 4)
#define TILE_ROWS 3
#define NIBBLE_FACTOR 256

// One row's activations for one block. They are ordered by block, and then by row.
struct activations {
    int16_t values[BLOCK];
    float scale;
    // The accumulator's first value, which subtracts the 8 that is added to each 4-bit weight.
    int32_t start;
};

static struct activations *activations;
// V8 builds a constant vector anew at each use, with several instructions. One that it has to load stays in a register.
static volatile v128_t constants[5];

void prepare_matmul(uint32_t max_inputs) {
    activations = allocate(MAX_ROWS * (max_inputs / BLOCK) * sizeof(struct activations));
    constants[0] = wasm_i16x8_splat(0x000f);
    constants[1] = wasm_i16x8_splat(0x00f0);
    constants[2] = wasm_i16x8_splat(0x0f00);
    constants[3] = wasm_i32x4_splat(0x8fffe000);
    constants[4] = wasm_f32x4_splat(0x1p112f);
}

INLINE uint32_t block_bytes(int bits) { return PANEL * (2 + BLOCK * bits / 8); }

// Widens four 16-bit floats. Moving their bits into place leaves them 2^112 times too small.
INLINE floats load_scales(const char *block, int vector) {
    v128_t shifted = wasm_i32x4_shl(wasm_i32x4_load16x4(block + 8 * vector), 13);
    return (floats)wasm_f32x4_mul(wasm_v128_and(shifted, constants[3]), constants[4]);
}

static void quantize_block(const floats *x, int bits, struct activations *to) {
    v128_t largest = wasm_f32x4_splat(1e-30f);
    UNROLLED for (int i = 0; i < BLOCK / 4; i++) largest = wasm_f32x4_pmax(largest, wasm_f32x4_abs((v128_t)x[i]));
    largest = wasm_f32x4_pmax(largest, wasm_i32x4_shuffle(largest, largest, 2, 3, 0, 1));
    largest = wasm_f32x4_pmax(largest, wasm_i32x4_shuffle(largest, largest, 1, 0, 3, 2));
    floats inverse = 127.0f / (floats)largest;

    // Adding this float rounds a small value, and leaves it as an integer in the low 16 bits.
    const float rounding = 12582912.0f;
    v128_t factors = bits == 4 ? wasm_i16x8_make(256, 256, 16, 16, 1, 1, 256, 256) : wasm_i16x8_splat(1);
    v128_t sums = wasm_i16x8_splat(0);
    UNROLLED for (int i = 0; i < BLOCK / 8; i++) {
        v128_t first = (v128_t)(x[2 * i] * inverse + rounding), second = (v128_t)(x[2 * i + 1] * inverse + rounding);
        v128_t values = wasm_i16x8_shuffle(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
        sums = wasm_i16x8_add(sums, values);
        wasm_v128_store(to->values + 8 * i, wasm_i16x8_mul(values, factors));
    }
    sums = wasm_i32x4_extadd_pairwise_i16x8(sums);
    to->start = bits == 4 ? -8 * NIBBLE_FACTOR * (sums[0] + sums[1] + sums[2] + sums[3]) : 0;
    to->scale = ((floats)largest)[0] * (1.0f / 127) / (bits == 4 ? NIBBLE_FACTOR : 1);
}

#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)
#define EACH_ROW UNROLLED for (int row = 0; row < rows; row++)

// Adds the products of one pair of inputs to every accumulator.
INLINE void add_pair(int rows, const v128_t *weights, const struct activations *x, int pair, v128_t dots[][VECTORS]) {
    EACH_ROW {
        v128_t values = wasm_v128_load32_splat(x[row].values + 2 * pair);
        EACH_VECTOR {
            dots[row][v] = wasm_i32x4_add(dots[row][v], wasm_i32x4_dot_i16x8(weights[v], values));
            // This keeps clang from moving all loads to the front, after which the browser would run out of registers.
            __asm__ volatile("" : "+r"(dots[row][v]) : : "memory");
        }
    }
}

// Multiplies one panel by `rows` rows. `bits` and `rows` are constants wherever this is inlined.
INLINE void multiply_tile(int bits, int rows, const char *block, uint32_t blocks, const struct activations *x,
                          int all_rows, float *y, uint32_t outputs) {
    v128_t masks[] = {constants[0], constants[1], constants[2]};
    floats sums[TILE_ROWS][VECTORS] = {0};
    for (; blocks; blocks--, block += block_bytes(bits), x += all_rows) {
        const char *groups = block + 2 * PANEL;
        v128_t dots[TILE_ROWS][VECTORS], weights[VECTORS];
        EACH_ROW EACH_VECTOR dots[row][v] = wasm_v128_load32_splat(&x[row].start);
        _Pragma("clang loop unroll(disable)") for (int group = 0; group < 4; group++) {
            v128_t words[VECTORS];
            if (bits == 4) EACH_VECTOR words[v] = wasm_v128_load(groups + 4 * PANEL * group + 16 * v);
            UNROLLED for (int nibble = 0; nibble < 4; nibble++) {
                int pair = 4 * group + nibble;
                EACH_VECTOR {
                    if (bits == 8) weights[v] = wasm_i16x8_load8x8(groups + 2 * PANEL * pair + 8 * v);
                    else weights[v] = nibble < 3 ? words[v] & masks[nibble] : wasm_u16x8_shr(words[v], 12);
                }
                add_pair(rows, weights, x, pair, dots);
            }
        }
        EACH_VECTOR {
            floats scales = load_scales(block, v);
            EACH_ROW sums[row][v] += (floats)wasm_f32x4_convert_i32x4(dots[row][v]) * (scales * x[row].scale);
        }
    }
    EACH_ROW EACH_VECTOR((floats *)(y + row * outputs))[v] = sums[row][v];
}

typedef void tile_function(const char *, uint32_t, const struct activations *, int, float *, uint32_t);
#define TILE(bits, rows)                                                                                    \
    static void tile_##bits##_##rows(const char *panel, uint32_t blocks, const struct activations *x,       \
                                     int all_rows, float *y, uint32_t outputs) {                            \
        multiply_tile(bits, rows, panel, blocks, x, all_rows, y, outputs);                                  \
    }
TILE(4, 1) TILE(4, 2) TILE(4, 3) TILE(8, 1) TILE(8, 2) TILE(8, 3)
static tile_function *const TILES[][TILE_ROWS] = {{tile_4_1, tile_4_2, tile_4_3}, {tile_8_1, tile_8_2, tile_8_3}};

void matmul(struct tensor matrix, const float *x, int rows, float *y, const uint8_t *active_blocks) {
    uint32_t blocks = matrix.inputs / BLOCK;
    for (int row = 0; row < rows; row++)
        for (uint32_t block = 0; block < blocks; block++)
            quantize_block((const floats *)(x + row * matrix.inputs + block * BLOCK), matrix.bits,
                           &activations[block * rows + row]);

    // Rows are divided evenly among the tiles, because a tile of one row spends much of its time on the weights.
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, firsts[MAX_ROWS + 1];
    for (int tile = 0; tile <= tiles; tile++) firsts[tile] = rows * tile / tiles;
    const char *panel = data_of(matrix);
    for (uint32_t output = 0; output < matrix.outputs; output += PANEL, panel += blocks * block_bytes(matrix.bits)) {
        if (active_blocks && !active_blocks[output / BLOCK]) continue;
        for (int tile = 0; tile < tiles; tile++) {
            int first = firsts[tile];
            TILES[matrix.bits == 8][firsts[tile + 1] - first - 1](panel, blocks, activations + first, rows,
                                                                  y + first * matrix.outputs + output, matrix.outputs);
        }
    }
}

void read_output(struct tensor matrix, uint32_t output, float *to) {
    uint32_t blocks = matrix.inputs / BLOCK, lane = output % PANEL;
    const char *block = (const char *)data_of(matrix) + output / PANEL * blocks * block_bytes(matrix.bits);
    for (; blocks; blocks--, block += block_bytes(matrix.bits)) {
        float scale = load_scales(block, lane / 4)[lane % 4];
        const int8_t *bytes = (const int8_t *)block + 2 * PANEL;
        const uint16_t *halves = (const uint16_t *)bytes;
        for (int input = 0; input < BLOCK; input++) {
            int pair = input / 2, half = input % 2;
            int weight = matrix.bits == 8 ? bytes[2 * (pair * PANEL + lane) + half]
                                          : (halves[2 * (pair / 4 * PANEL + lane) + half] >> pair % 4 * 4 & 15) - 8;
            *to++ = scale * weight;
        }
    }
}

// The packed model, which pack.py writes and the page copies whole into WebAssembly's memory.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <wasm_simd128.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")

// A matrix is cut into panels of PANEL outputs, and a panel into blocks of BLOCK inputs. Each SIMD lane follows one
// output. A block holds PANEL scales as 16-bit floats, and then its weights in groups, each for one output after
// another:
//
//   4 bits   4 groups of two 16-bit halves. Nibble n of half h in group g is input 8g + 2n + h, plus 8.
//   8 bits   16 groups of two signed bytes. Byte h in group g is input 2g + h.
#define PANEL 8
#define BLOCK 32
// The most rows in one forward pass.
#define MAX_ROWS 16

// A tensor that the model lacks is all zeros. One with 32 bits is a vector of floats.
struct tensor {
    uint32_t offset, bits, inputs, outputs;
};

struct layer {
    struct tensor attention_norm, query, key, value, output;
    struct tensor query_bias, key_bias, value_bias, query_norm, key_norm;
    struct tensor ffn_norm, gate, up, down;
};

struct model {
    uint32_t width, layer_count, heads, kv_heads, head_size, ffn_width, vocabulary_size;
    // The most committed tokens that the KV cache is to hold.
    uint32_t window;
    // Whether RoPE rotates neighbouring values of a head together, and not one from each half.
    uint32_t rotates_neighbours;
    float epsilon;
    // `rope` has a cosine and a sine for each position and frequency.
    struct tensor embedding, head, output_norm, rope;
    struct layer layers[];
};

typedef float floats __attribute__((vector_size(16), aligned(4), may_alias));

extern const struct model *model;

INLINE const void *data_of(struct tensor tensor) { return (const char *)model + tensor.offset; }

// Returns zeroed memory that is never freed.
void *allocate(uint32_t bytes);

void prepare_matmul(uint32_t max_inputs);
// Multiplies `rows` rows of `x` by the matrix. With `active_blocks`, it leaves out each BLOCK outputs whose flag is 0.
void matmul(struct tensor matrix, const float *x, int rows, float *y, const uint8_t *active_blocks);
// Returns the weights of one output, which for the embedding is one token's vector.
void read_output(struct tensor matrix, uint32_t output, float *to);

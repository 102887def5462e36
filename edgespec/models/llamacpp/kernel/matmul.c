// MUL_MAT of packed weights and F32 activations. Each weight is read from memory once, however many rows there are.
//
// The activations are first quantised to 8 bits, with one scale for each sub-block. The threads then share out the
// panels. Each multiplies a panel by one tile of rows after another, so every tile but the first finds the panel in the
// CPU's cache.
//
// An output is a sum over sub-blocks, always in the same order, of
//
//   (exact integer dot) * (weight scale * activation scale) - (weight min * sum of the activations)
//
// No term depends on the other rows, the tile or the thread, so the result is batch-invariant.

#include <math.h>

#include "kernel.h"
#include "simd.h"

#define PREFETCH_BYTES 2048  // How far ahead each stream is prefetched.
#define VOCAB_BLOCK 32  // Columns that are pruned together. It must equal BLOCK in vocab_pruning.py.
// A thread takes about this much work at a time, which is a few microseconds' worth.
#define SUBBLOCKS_AT_ONCE 256
#define WEIGHTS_AT_ONCE 32768
#define PRUNED_LOGIT -1e6f
_Static_assert(VOCAB_BLOCK % PANEL == 0, "a panel lies in one block");

// One row's quantised activations for one sub-block. Within a tile they are ordered by sub-block, then by row.
struct activations {
    float scale, sum;
    int32_t start;  // The accumulator's initial value, which in effect subtracts `zero_point` from every weight.
    int8_t values[];
};

struct job {
    const tensor *weights, *input, *output;
    struct format format;
    char *activations;
    const int32_t *row_ids;  // The output row for each of `rows`, or null if they are the same.
    const bool *active_blocks;  // The blocks of VOCAB_BLOCK columns to compute, or null for all.
    int64_t rows, tiles, subblocks, first_panel;
};

INLINE size_t activation_bytes(struct format f) { return sizeof(struct activations) + subblock_size(f); }

INLINE struct activations *activations_at(struct format f, const void *activations, int64_t index) {
    return (struct activations *)((char *)activations + index * activation_bytes(f));
}

// Whether `dot` is too narrow for these weights. It then takes their low nibbles and their high nibbles separately.
INLINE bool in_nibbles(struct format f) { return (f.codebook ? f.codebook->bits : f.bits) > DOT_BITS; }

// What the integer dots subtract from each value. Those of Q5_1 and Q5_K are unsigned, but they must be centred on zero
// to fit a 16-bit accumulator. `add_subblock` makes up for that in the min.
INLINE int zero_point(struct format f) { return f.has_min && f.bits > 4 ? 16 : f.zero; }

// Rows are divided evenly among the tiles, because a tile of one row spends most of its time unpacking weights.
INLINE int64_t first_row(const struct job *job, int64_t tile) { return job->rows * tile / job->tiles; }

INLINE int64_t output_row(const struct job *job, int64_t row) { return job->row_ids ? job->row_ids[row] : row; }

// Returns a row's F32 activations. The input is broadcast, since all of a token's experts may share one input row.
INLINE const float *input_row(const struct job *job, int64_t row) {
    const tensor *input = job->input;
    int64_t index = output_row(job, row);
    int64_t inner = index % job->output->ne[1], outer = index / job->output->ne[1];
    return (const float *)((const char *)input->data + inner % input->ne[1] * input->nb[1] +
                           outer % input->ne[2] * input->nb[2] + outer / input->ne[2] * input->nb[3]);
}

INLINE ints quad_at(const int8_t *values, int quad) {
    int32_t four;
    memcpy(&four, values + 4 * quad, 4);
    return splat_int(four);
}

// Quantises one row of one sub-block to 8 bits, with the scale that maps its largest magnitude to 127.
INLINE void quantize_subblock(struct format f, int quads, words zero_points, const floats *x, struct activations *to) {
    // A maximum can drop a NaN, and rounding would then turn it into a number. So a NaN counts as infinite here, and
    // either makes the scale NaN. That reaches the logits, where the sampler refuses it.
    floats lane_amax = splat(0);
    UNROLLED for (int i = 0; i < 4 * quads / LANES; i++)
        lane_amax = vec_max(lane_amax, vec_min(vec_abs(x[i]), splat(INFINITY)));
    float amax = reduce_max(lane_amax);
    float inverse = amax > 1e-30f ? 127 / amax : 0;
    int8_t negated[4 * MAX_QUADS];
    ints sum = splat_int(0), start = splat_int(0);
    UNROLLED for (int i = 0; i < 4 * quads / LANES; i++) {
        ints values = round_to_int(x[i] * inverse);
        store_bytes(to->values + i * LANES, values);
        store_bytes(negated + i * LANES, -values);
        sum += values;
    }
    UNROLLED for (int quad = 0; quad < quads; quad++) start = dot(start, zero_points, quad_at(negated, quad));
    to->start = start[0];
    to->scale = amax < INFINITY ? amax * (1.0f / 127) : NAN;
    if (f.has_min) to->sum = reduce_sum(sum) * to->scale;
}

// Quantises a range of the sub-blocks, for every row.
static void quantize_activations(const void *argument, int64_t start, int64_t end, int thread) {
    const struct job *job = argument;
    struct format f = job->format;
    words zero_points = (words)splat_int(EACH_BYTE(in_nibbles(f) ? zero_point(f) / 16 : zero_point(f)));
    for (int64_t tile = 0; tile < job->tiles; tile++) {
        int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
        for (int64_t row = 0; row < rows; row++) {
            const float *x = input_row(job, first + row);
            for (int64_t subblock = start; subblock < end; subblock++) {
                const floats *from = (const floats *)(x + subblock * subblock_size(f));
                struct activations *to =
                    activations_at(f, job->activations, first * job->subblocks + subblock * rows + row);
                if (f.quads == MAX_QUADS) quantize_subblock(f, MAX_QUADS, zero_points, from, to);
                else quantize_subblock(f, MAX_QUADS / 2, zero_points, from, to);
            }
        }
    }
}

// Returns the stored values of one quad of a bundle, for vector `v` of a panel.
INLINE words unpack_quad(struct format f, struct layout layout, size_t bundle, int v, int quad) {
#define WORD(index) ((const words *)packed_word(f, layout, bundle, index))[v]
    if (f.bits == 8) return WORD(quad);
    int low_bits = f.bits < 4 ? 2 : 4, high_bits = f.bits - low_bits, low_words = bundle_quads(f) * low_bits / 8;
    words low = WORD(quad % low_words) >> quad / low_words * low_bits & EACH_BYTE((1 << low_bits) - 1);
    if (!high_bits) return low;
    words high = WORD(low_words);
    int shift = quad * high_bits - low_bits;
    return low | ((shift < 0 ? high << -shift : high >> shift) & EACH_BYTE((1 << f.bits) - (1 << low_bits)));
}

// Turns stored values into what `dot` multiplies. When `in_nibbles`, `nibble` selects the low or the high half of each.
INLINE words dot_operand(struct format f, words stored, int nibble) {
    if (f.codebook) {
        byte_table table = *(const byte_table *)f.codebook->entries + (uint8_t)f.zero;
        if (in_nibbles(f)) table = table >> 4 * nibble & 15;
        return look_up(table, stored);
    }
    if (in_nibbles(f)) return stored >> 4 * nibble & EACH_BYTE(15);
    return stored;
}

#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) EACH_VECTOR

// Computes the integer dots of one sub-block of a panel with each row of a tile. `part` is its place in its bundle.
INLINE void dot_subblock(struct format f, int rows, struct layout layout, size_t bundle, int part, int nibble,
                         const void *x, ints dots[][TILE_VECTORS]) {
    bool subtract_zero = zero_point(f) && (nibble || !in_nibbles(f));
    EACH_SUM dots[row][v] = splat_int(subtract_zero ? activations_at(f, x, row)->start : 0);
    UNROLLED for (int i = 0; i < f.quads; i++) {
        int quad = f.bits == 8 ? i : i / 2 + i % 2 * f.quads / 2;  // Visit the two quads of a word together.
        words weights[TILE_VECTORS];
        EACH_VECTOR weights[v] = dot_operand(f, unpack_quad(f, layout, bundle, v, part * f.quads + quad), nibble);
        EACH_SUM dots[row][v] = dot(dots[row][v], weights[v], quad_at(activations_at(f, x, row)->values, quad));
    }
    EACH_SUM dots[row][v] = dot_finish(dots[row][v]);
}

// Returns a block's scales, for vector `v` of a panel. An exponent of 0 gives 0 in place of the subnormal 2^-128.
INLINE floats load_scales(struct format f, const char *header, int v) {
    if (f.has_exponent_scale) return (floats)((widen_bytes(header + v * LANES) & 0xff) << 23) * 0.5f;
    return load_halves((const half *)header + v * LANES);
}

// Scales one sub-block's integer dots, and adds them to the tile's float accumulators.
INLINE void add_subblock(struct format f, int rows, struct layout layout, size_t bundle, int part, const void *x,
                         floats sums[][TILE_VECTORS]) {
    ints dots[TILE_ROWS][TILE_VECTORS], high[TILE_ROWS][TILE_VECTORS];
    dot_subblock(f, rows, layout, bundle, part, 0, x, dots);
    if (in_nibbles(f)) {
        // The second pass must load its operands again. The compiler would keep the first's, and spill them all.
        __asm__ volatile("" ::: "memory");
        dot_subblock(f, rows, layout, bundle, part, 1, x, high);
        EACH_SUM dots[row][v] += high[row][v] * 16;
    }
    floats scales[TILE_VECTORS], mins[TILE_VECTORS];
    EACH_VECTOR {
        const char *header = packed_header(f, layout, bundle / block_bundles(f));
        size_t subblock = bundle % block_bundles(f) * bundle_subblocks(f) + part;
        const char *sub_scales = header + subblock * PANEL + v * LANES;
        scales[v] = load_scales(f, header, v);
        if (f.subblocks > 1) scales[v] *= load_bytes(sub_scales + sub_scales_at(f));
        if (!f.has_min) continue;
        mins[v] = load_halves((const half *)(header + mins_at(f)) + v * LANES);
        if (has_sub_mins(f)) mins[v] *= load_bytes(sub_scales + sub_mins_at(f));
        else mins[v] = -mins[v];
        if (zero_point(f)) mins[v] = fmadd(scales[v], splat(-zero_point(f)), mins[v]);
    }
    EACH_SUM {
        sums[row][v] = fmadd(to_floats(dots[row][v]), scales[v] * activations_at(f, x, row)->scale, sums[row][v]);
        if (f.has_min) sums[row][v] = fmadd(-mins[v], splat(activations_at(f, x, row)->sum), sums[row][v]);
    }
}

INLINE void prefetch_bundle(struct format f, struct layout layout, size_t bundle) {
    size_t header_share = header_bytes(f) / block_bundles(f);
    const char *header = packed_header(f, layout, 0) + bundle * header_share;
    prefetch(header);
    if (header_share >= 2 * CACHE_LINE) prefetch(header + CACHE_LINE);
    UNROLLED for (int word = 0; word < bundle_words(f); word++)
        UNROLLED for (int i = 0; i < PANEL; i += CACHE_LINE / sizeof(uint32_t))
            prefetch(packed_word(f, layout, bundle, word) + i);
}

// Multiplies one panel by one tile. `f` and `rows` are constants wherever this is inlined, so the loops unroll and the
// accumulators stay in registers.
INLINE void matmul_tile(struct format f, int rows, const struct job *job, int64_t panel, int64_t tile, floats *to) {
    struct layout layout = layout_of(f, job->weights);
    const void *x = activations_at(f, job->activations, first_row(job, tile) * job->subblocks);
    int64_t bundles = job->subblocks / bundle_subblocks(f);
    size_t bundle = panel * bundles, end = bundle + bundles;
    size_t next_prefetch = bundle + PREFETCH_BYTES / piece_bytes(f);
    // With several tiles, each prefetches its share of the next panel, so that the memory bus is never idle.
    if (job->tiles > 1) next_prefetch += bundles + bundles * tile / job->tiles;

    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = splat(0);
    for (int64_t countdown = 0; bundle < end; bundle++, countdown--) {
        if (!countdown) {
            prefetch_bundle(f, layout, next_prefetch++);
            countdown = job->tiles;
        }
        // As a loop, this would be unrolled too late, and GCC would spill more of Q8_0's registers on AVX2.
        add_subblock(f, rows, layout, bundle, 0, x, sums);
        if (bundle_subblocks(f) == 2) add_subblock(f, rows, layout, bundle, 1, activations_at(f, x, rows), sums);
        x = activations_at(f, x, bundle_subblocks(f) * rows);
    }
    EACH_SUM to[row * TILE_VECTORS + v] = sums[row][v];
}

// Instantiates one function for each format, with a specialised loop for each tile height.
_Static_assert(TILE_ROWS <= 6, "TILES lists every height");
#define TILE_OF(f, count) \
    if (count <= TILE_ROWS && rows == count) matmul_tile(f, count, job, panel, tile, to);
#define TILES(name, ...)                                                                                     \
    static void matmul_##name(int rows, const struct job *job, int64_t panel, int64_t tile, floats *to) {    \
        const struct format f = {GGML_TYPE_##name, __VA_ARGS__};                                             \
        TILE_OF(f, 1) TILE_OF(f, 2) TILE_OF(f, 3) TILE_OF(f, 4) TILE_OF(f, 5) TILE_OF(f, 6)                  \
    }
EACH_FORMAT(TILES)
#define ENTRY(name, ...) [GGML_TYPE_##name] = matmul_##name,
static void (*const MATMUL_TILE[])(int, const struct job *, int64_t, int64_t, floats *) = {EACH_FORMAT(ENTRY)};

// Multiplies a range of the panels by every tile, and stores the outputs.
static void matmul_panels(const void *argument, int64_t start, int64_t end, int thread) {
    const struct job *job = argument;
    int64_t columns = job->output->ne[0];
    for (int64_t panel = start; panel < end; panel++)
        for (int64_t tile = 0; tile < job->tiles; tile++) {
            int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
            int64_t columns_left = columns - panel * PANEL;
            floats sums[TILE_ROWS][TILE_VECTORS];
            if (job->active_blocks && !job->active_blocks[panel * PANEL / VOCAB_BLOCK])
                EACH_SUM sums[row][v] = splat(PRUNED_LOGIT);
            else MATMUL_TILE[job->format.type](rows, job, job->first_panel + panel, tile, sums[0]);
            for (int64_t row = 0; row < rows; row++) {
                float *output = (float *)job->output->data + output_row(job, first + row) * columns + panel * PANEL;
                if (columns_left >= PANEL) EACH_VECTOR ((floats *)output)[v] = sums[row][v];
                else memcpy(output, sums[row], columns_left * sizeof(float));
            }
        }
}

static _Thread_local struct pruning {
    const bool *active_blocks;
    int64_t columns;
} pruning;

// Until the next call, this thread's matmuls with exactly `columns` outputs compute only the `active_blocks`. That is
// how a draft model's output head skips the pruned vocabulary. Null turns pruning off.
EXPORT void edgespec_prune_vocabulary(const bool *active_blocks, int64_t columns) {
    pruning = (struct pruning){active_blocks, columns};
}

bool has_f32_activations(const tensor *op) {
    return op->src[1]->type == GGML_TYPE_F32 && op->src[1]->nb[0] == sizeof(float) && op->type == GGML_TYPE_F32;
}

bool supports_matmul(const tensor *op) {
    return is_packed(op->src[0]) && ggml_is_matrix(op->src[0]) && has_f32_activations(op);
}

bool matmul(struct workspace *workspace, tensor *op) {
    return matmul_rows(workspace, op, 0, NULL, op->ne[1] * op->ne[2] * op->ne[3]);
}

bool matmul_rows(struct workspace *workspace, tensor *op, int64_t matrix, const int32_t *rows, int64_t count) {
    struct job job = {.weights = op->src[0], .input = op->src[1], .output = op, .format = format_of(op->src[0]->type),
                      .row_ids = rows, .rows = count, .first_panel = matrix * op->ne[0] / PANEL};
    job.active_blocks = op->ne[0] == pruning.columns ? pruning.active_blocks : NULL;
    job.tiles = CEIL_DIV(job.rows, TILE_ROWS);
    job.subblocks = job.weights->ne[0] / subblock_size(job.format);
    if (!reserve_scratch(workspace, job.rows * job.subblocks * activation_bytes(job.format))) return false;
    job.activations = workspace->scratch;
    in_parallel(quantize_activations, &job, job.subblocks, CEIL_DIV(SUBBLOCKS_AT_ONCE, job.rows));
    int64_t panels_at_once = CEIL_DIV(WEIGHTS_AT_ONCE, PANEL * job.weights->ne[0] * job.tiles);
    in_parallel(matmul_panels, &job, CEIL_DIV(op->ne[0], PANEL), panels_at_once);
    return true;
}

// Packed weights times rows of activations, reading each weight from memory once for all rows.
//
// An output is the sum, in the order of the parts, of (exact integer dot) * (weight scale * activation scale), less any
// floor times the activations' sum. Nothing in that depends on the other rows, on the tile or on the thread.

#include "kernel.h"

#define PREFETCH_BYTES 2048  // In each stream.
#define BLOCK 32             // Of columns, as in working.py.
#define UNSCORED -1e6f
_Static_assert(BLOCK % PANEL == 0, "a panel lies in one block");

// One row's activations for one part. Within a tile they are stored by part, then by row.
struct activations {
    float scale, sum;
    int32_t start;  // Of a run of dots, so that it takes `centre` off each weight.
    int8_t values[];
};

struct job {
    const tensor *weights, *input, *output;
    struct format format;
    char *activations;
    const int32_t *listed;  // The output row of each of `rows`, or null for the same row.
    const bool *wanted;     // The blocks to compute, or null for all.
    int64_t rows, tiles, parts, first_panel;
};

INLINE size_t activation_bytes(struct format f) { return sizeof(struct activations) + part_inputs(f); }

INLINE struct activations *nth(struct format f, const void *activations, int64_t index) {
    return (struct activations *)((char *)activations + index * activation_bytes(f));
}

// Where a dot cannot take bytes, it takes their low nibbles and then their high ones.
INLINE bool in_nibbles(struct format f) { return f.bits > DOT_BITS; }

// What the integer dots take off each stored value. Q5_K's values have no sign, but only centred do they fit a run.
INLINE int centre(struct format f) { return f.floored && f.bits > 4 ? 16 : f.zero; }

// Rows are shared evenly between tiles, since a tile of one row wastes most of its time unpacking weights.
INLINE int64_t first_row(const struct job *job, int64_t tile) { return job->rows * tile / job->tiles; }

INLINE int64_t output_row(const struct job *job, int64_t row) { return job->listed ? job->listed[row] : row; }

// A token's experts may share one input.
INLINE const float *input_of(const struct job *job, int64_t row) {
    const tensor *input = job->input;
    int64_t index = output_row(job, row), inner = index % job->output->ne[1], outer = index / job->output->ne[1];
    return (const float *)((const char *)input->data + inner % input->ne[1] * input->nb[1] +
                           outer % input->ne[2] * input->nb[2] + outer / input->ne[2] * input->nb[3]);
}

INLINE ints quad_at(const int8_t *values, int quad) {
    int32_t four;
    memcpy(&four, values + 4 * quad, 4);
    return splat_int(four);
}

INLINE void quantise_part(struct format f, int quads, const floats *x, struct activations *to) {
    floats peaks = splat(0);
    UNROLLED for (int i = 0; i < 4 * quads / LANES; i++) peaks = larger(peaks, magnitude(x[i]));
    float peak = largest(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
    int8_t negated[4 * MAX_QUADS];
    ints sum = splat_int(0), start = splat_int(0);
    UNROLLED for (int i = 0; i < 4 * quads / LANES; i++) {
        ints values = nearest(x[i] * inverse);
        store_bytes(to->values + i * LANES, values);
        store_bytes(negated + i * LANES, -values);
        sum += values;
    }
    words centres = (words)splat_int(EACH_BYTE(in_nibbles(f) ? centre(f) / 16 : centre(f)));
    UNROLLED for (int quad = 0; quad < quads; quad++) start = dot(start, centres, quad_at(negated, quad));
    to->start = start[0];
    to->scale = peak * (1.0f / 127);
    if (f.floored) to->sum = total(sum) * to->scale;
}

static void quantise(const void *argument, int thread, int threads) {
    const struct job *job = argument;
    struct format f = job->format;
    int64_t start = job->parts * thread / threads, end = job->parts * (thread + 1) / threads;
    for (int64_t tile = 0; tile < job->tiles; tile++) {
        int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
        for (int64_t row = 0; row < rows; row++) {
            const float *x = input_of(job, first + row);
            for (int64_t part = start; part < end; part++) {
                const floats *from = (const floats *)(x + part * part_inputs(f));
                struct activations *to = nth(f, job->activations, first * job->parts + part * rows + row);
                if (f.quads == MAX_QUADS) quantise_part(f, MAX_QUADS, from, to);
                else quantise_part(f, MAX_QUADS / 2, from, to);
            }
        }
    }
}

// The stored values of one quad of a part, for vector `v` of a panel. `nibble` picks a half of bytes that are too wide.
INLINE words unpack_quad(struct format f, struct layout layout, size_t part, int v, int quad, int nibble) {
#define WORD(index) ((const words *)packed_word(f, layout, part, index))[v]
    if (in_nibbles(f)) return WORD(quad) >> 4 * nibble & EACH_BYTE(15);
    if (f.bits == 8) return WORD(quad);
    int pairs = f.quads / 2, extra = f.bits - 4, shift = quad * extra - 4;
    words low = WORD(quad % pairs) >> quad / pairs * 4 & EACH_BYTE(15);
    if (!extra) return low;
    words high = WORD(pairs);
    return low | ((shift < 0 ? high << -shift : high >> shift) & EACH_BYTE((1 << f.bits) - 16));
}

#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) EACH_VECTOR

// The integer dots of one part of a panel with each row of a tile.
INLINE void dot_part(struct format f, int rows, struct layout layout, size_t part, int nibble, const void *x,
                     ints dots[][TILE_VECTORS]) {
    bool centred = centre(f) && (nibble || !in_nibbles(f));
    EACH_SUM dots[row][v] = splat_int(centred ? nth(f, x, row)->start : 0);
    UNROLLED for (int i = 0; i < f.quads; i++) {
        int quad = f.bits == 8 ? i : i / 2 + i % 2 * f.quads / 2;  // Two that share a word take turns.
        words weights[TILE_VECTORS];
        EACH_VECTOR weights[v] = unpack_quad(f, layout, part, v, quad, nibble);
        EACH_SUM dots[row][v] = dot(dots[row][v], weights[v], quad_at(nth(f, x, row)->values, quad));
    }
    EACH_SUM dots[row][v] = dot_finish(dots[row][v]);
}

INLINE void add_part(struct format f, int rows, struct layout layout, size_t part, const void *x,
                     floats sums[][TILE_VECTORS]) {
    ints dots[TILE_ROWS][TILE_VECTORS], high[TILE_ROWS][TILE_VECTORS];
    dot_part(f, rows, layout, part, 0, x, dots);
    if (in_nibbles(f)) {
        dot_part(f, rows, layout, part, 1, x, high);
        EACH_SUM dots[row][v] += high[row][v] * 16;
    }
    floats scales[TILE_VECTORS], floors[TILE_VECTORS];
    EACH_VECTOR {
        const char *head = packed_head(f, layout, part / f.parts), *factors = head + part % f.parts * PANEL + v * LANES;
        scales[v] = load_halves((const half *)head + v * LANES);
        if (f.parts > 1) scales[v] *= load_bytes(factors + factors_at(f));
        if (!f.floored) continue;
        floors[v] = load_halves((const half *)(head + floors_at(f)) + v * LANES) * load_bytes(factors + floor_factors_at(f));
        if (centre(f)) floors[v] = fused(scales[v], splat(-centre(f)), floors[v]);
    }
    EACH_SUM {
        sums[row][v] = fused(to_floats(dots[row][v]), scales[v] * nth(f, x, row)->scale, sums[row][v]);
        if (f.floored) sums[row][v] = fused(-floors[v], splat(nth(f, x, row)->sum), sums[row][v]);
    }
}

INLINE void fetch_part(struct format f, struct layout layout, size_t part) {
    prefetch(packed_head(f, layout, 0) + part * (head_bytes(f) / f.parts));
    UNROLLED for (int word = 0; word < part_words(f); word++)
        UNROLLED for (int i = 0; i < PANEL; i += CACHE_LINE / sizeof(uint32_t))
            prefetch(packed_word(f, layout, part, word) + i);
}

// `f` and `rows` are constants wherever this is inlined, so the loops unroll and the sums stay in registers.
INLINE void multiply_tile(struct format f, int rows, const struct job *job, int64_t panel, int64_t tile, floats *to) {
    struct layout layout = layout_of(f, job->weights);
    const void *x = nth(f, job->activations, first_row(job, tile) * job->parts);
    size_t part = panel * job->parts, end = part + job->parts, ahead = part + PREFETCH_BYTES / piece_bytes(f);
    // Several tiles each fetch their share of the next panel, so that memory is busy all the time.
    if (job->tiles > 1) ahead += job->parts + job->parts * tile / job->tiles;

    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = splat(0);
    for (int64_t wait = 0; part < end; part++, x = nth(f, x, rows), wait--) {
        if (!wait) fetch_part(f, layout, ahead++), wait = job->tiles;
        add_part(f, rows, layout, part, x, sums);
    }
    EACH_SUM to[row * TILE_VECTORS + v] = sums[row][v];
}

// One function for each format, with a loop for each height of tile.
_Static_assert(TILE_ROWS <= 6, "TILES lists every height");
#define TILE_OF(f, count) \
    if (count <= TILE_ROWS && rows == count) multiply_tile(f, count, job, panel, tile, to);
#define TILES(name, ...)                                                                                     \
    static void multiply_##name(int rows, const struct job *job, int64_t panel, int64_t tile, floats *to) {  \
        const struct format f = {GGML_TYPE_##name, __VA_ARGS__};                                             \
        TILE_OF(f, 1) TILE_OF(f, 2) TILE_OF(f, 3) TILE_OF(f, 4) TILE_OF(f, 5) TILE_OF(f, 6)                  \
    }
EACH_FORMAT(TILES)
#define ENTRY(name, ...) [GGML_TYPE_##name] = multiply_##name,
static void (*const MULTIPLY[])(int, const struct job *, int64_t, int64_t, floats *) = {EACH_FORMAT(ENTRY)};

static void multiply(const void *argument, int thread, int threads) {
    const struct job *job = argument;
    int64_t columns = job->output->ne[0], panels = CEIL_DIV(columns, PANEL);
    for (int64_t panel = panels * thread / threads; panel < panels * (thread + 1) / threads; panel++)
        for (int64_t tile = 0; tile < job->tiles; tile++) {
            int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first, left = columns - panel * PANEL;
            floats sums[TILE_ROWS][TILE_VECTORS];
            if (job->wanted && !job->wanted[panel * PANEL / BLOCK]) EACH_SUM sums[row][v] = splat(UNSCORED);
            else MULTIPLY[job->format.type](rows, job, job->first_panel + panel, tile, sums[0]);
            for (int64_t row = 0; row < rows; row++) {
                float *output = (float *)job->output->data + output_row(job, first + row) * columns + panel * PANEL;
                if (left >= PANEL) EACH_VECTOR ((floats *)output)[v] = sums[row][v];
                else memcpy(output, sums[row], left * sizeof(float));
            }
        }
}

static _Thread_local struct focus {
    const bool *wanted;
    int64_t columns;
} focus;

// Until the next call, this thread's products of so many columns compute only the `wanted` blocks, unless that is null.
EXPORT void edgespec_focus(const bool *wanted, int64_t columns) { focus = (struct focus){wanted, columns}; }

bool takes_floats(const tensor *op) {
    return op->src[1]->type == GGML_TYPE_F32 && op->src[1]->nb[0] == sizeof(float) && op->type == GGML_TYPE_F32;
}

bool covers_product(const tensor *op) { return is_packed(op->src[0]) && ggml_is_matrix(op->src[0]) && takes_floats(op); }

bool product(struct workspace *workspace, tensor *op) {
    return partial_product(workspace, op, 0, NULL, op->ne[1] * op->ne[2] * op->ne[3]);
}

bool partial_product(struct workspace *workspace, tensor *op, int64_t matrix, const int32_t *rows, int64_t count) {
    struct job job = {.weights = op->src[0], .input = op->src[1], .output = op, .format = format_of(op->src[0]->type),
                      .listed = rows, .rows = count, .first_panel = matrix * op->ne[0] / PANEL};
    job.wanted = op->ne[0] == focus.columns ? focus.wanted : NULL;
    job.tiles = CEIL_DIV(job.rows, TILE_ROWS);
    job.parts = job.weights->ne[0] / part_inputs(job.format);
    if (!reserve(workspace, job.rows * job.parts * activation_bytes(job.format))) return false;
    job.activations = workspace->scratch;
    in_parallel(workspace, quantise, &job);
    in_parallel(workspace, multiply, &job);
    return true;
}

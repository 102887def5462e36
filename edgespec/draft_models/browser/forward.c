// The forward pass of a Llama or Qwen model on the rows of a draft tree, for one thread and with no C library.
//
// The KV cache has numbered slots. The committed tokens are the *trunk*, in which slot i holds position i. A drafted
// token has a slot beyond the window, and is moved into the trunk if the target accepts it. model.js keeps the books.

#include "model.h"

#define EXPORT(name) __attribute__((export_name(#name))) name
#define PAGE_BYTES 65536
// These must equal the constants of the same names in model.js.
#define MAX_DEPTH 16
#define TREE_SLOTS 96
#define CANDIDATES 48

// A row attends to the first `trunk` slots, and to its `depth` own ones. The last of those takes its key and value.
struct row {
    uint32_t token, trunk, depth, slots[MAX_DEPTH];
};

struct candidates {
    uint32_t ids[CANDIDATES];
    float logits[CANDIDATES];
};

extern char __heap_base;
const struct model *model;
static struct row rows[MAX_ROWS];
static struct candidates best;
static uint8_t *active_blocks;
// By layer, KV head and slot.
static float *keys, *values;
static float *residual, *normed, *query, *key, *value, *attended, *gate, *up, *logits, *scores;

void *allocate(uint32_t bytes) {
    static uintptr_t end;
    uintptr_t start = ((end ? end : (uintptr_t)&__heap_base) + 63) & ~(uintptr_t)63;
    end = start + bytes;
    uintptr_t pages = (end + PAGE_BYTES - 1) / PAGE_BYTES, has = __builtin_wasm_memory_size(0);
    if (pages > has && __builtin_wasm_memory_grow(0, pages - has) == (uintptr_t)-1) __builtin_trap();
    return (void *)start;
}

static float *allocate_rows(uint32_t width) { return allocate(MAX_ROWS * width * sizeof(float)); }
INLINE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }
INLINE uint32_t slot_count(void) { return model->window + TREE_SLOTS; }
INLINE float sum_of(floats x) { return x[0] + x[1] + x[2] + x[3]; }

INLINE float *cached(float *cache, uint32_t layer, uint32_t kv_head, uint32_t slot) {
    return cache + ((layer * model->kv_heads + kv_head) * slot_count() + slot) * model->head_size;
}

// e^x as 2^n * 2^f, where n is whole and a polynomial gives 2^f to within 4e-6. It is never subnormal, which is slow.
INLINE floats exponential(floats x) {
    v128_t limited = wasm_f32x4_pmin(wasm_f32x4_pmax((v128_t)x, wasm_f32x4_splat(-60)), wasm_f32x4_splat(60));
    floats power = (floats)limited * 1.44269504f, rounded = power + 12582912.0f;
    floats f = power - (rounded - 12582912.0f);
    floats fraction = 1 + f * (0.69314718f + f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * 0.00133336f))));
    return (floats)wasm_i32x4_add((v128_t)fraction, wasm_i32x4_shl((v128_t)rounded, 23));
}

static void add(float *to, const float *x, uint32_t count) {
    for (uint32_t i = 0; i < count / 4; i++) ((floats *)to)[i] += ((const floats *)x)[i];
}

// Normalises `count` vectors of the weights' size.
static void rms_norm(struct tensor weights, const float *x, uint32_t count, float *to) {
    uint32_t vectors = weights.inputs / 4;
    const floats *from = (const floats *)x, *factors = data_of(weights);
    for (floats *out = (floats *)to; count; count--, from += vectors, out += vectors) {
        floats squares = {0};
        for (uint32_t i = 0; i < vectors; i++) squares += from[i] * from[i];
        float scale = 1 / __builtin_sqrtf(sum_of(squares) / weights.inputs + model->epsilon);
        for (uint32_t i = 0; i < vectors; i++) out[i] = from[i] * scale * factors[i];
    }
}

static void project(struct tensor matrix, struct tensor bias, int count, float *to) {
    matmul(matrix, normed, count, to, 0);
    for (int row = 0; row < count && bias.bits; row++) add(to + row * bias.inputs, data_of(bias), bias.inputs);
}

static void rotate(float *head, uint32_t heads, uint32_t position) {
    uint32_t pairs = model->head_size / 2;
    uint32_t step = model->rotates_neighbours ? 2 : 1, partner = model->rotates_neighbours ? 1 : pairs;
    const float *table = (const float *)data_of(model->rope) + position * model->head_size;
    for (; heads; heads--, head += model->head_size)
        for (uint32_t i = 0; i < pairs; i++) {
            float cosine = table[2 * i], sine = table[2 * i + 1], a = head[step * i], b = head[step * i + partner];
            head[step * i] = a * cosine - b * sine;
            head[step * i + partner] = a * sine + b * cosine;
        }
}

INLINE uint32_t slot_at(const struct row *row, uint32_t position) {
    return position < row->trunk ? position : row->slots[position - row->trunk];
}

// One head's attention. `size` is a constant where this is inlined for the usual size, so the sums stay in registers.
INLINE void attend_with_size(uint32_t size, const struct row *row, const floats *q, const float *head_keys,
                             const float *head_values, floats *to) {
    uint32_t length = row->trunk + row->depth;
    float highest = -1e30f, scale = 1 / __builtin_sqrtf(size);
    for (uint32_t position = 0; position < length; position++) {
        const floats *k = (const floats *)(head_keys + slot_at(row, position) * size);
        floats even = {0}, odd = {0};
        for (uint32_t i = 0; i < size / 4; i += 2) {
            even += q[i] * k[i];
            odd += q[i + 1] * k[i + 1];
        }
        float score = scores[position] = sum_of(even + odd) * scale;
        highest = score > highest ? score : highest;
    }
    for (uint32_t position = length; position % 4; position++) scores[position] = -1e30f;
    floats totals = {0};
    for (floats *x = (floats *)scores; (float *)x < scores + length; x++) totals += *x = exponential(*x - highest);

    // The values are summed a slice at a time.
    const uint32_t slice = size % 32 ? 2 : 8;
    float inverse = 1 / sum_of(totals);
    for (uint32_t first = 0; first < size / 4; first += slice) {
        floats sums[8] = {0};
        for (uint32_t position = 0; position < length; position++) {
            const floats *v = (const floats *)(head_values + slot_at(row, position) * size) + first;
            for (uint32_t i = 0; i < slice; i++) sums[i] += v[i] * scores[position];
        }
        for (uint32_t i = 0; i < slice; i++) to[first + i] = sums[i] * inverse;
    }
}

static void attend(uint32_t layer, int count) {
    uint32_t size = model->head_size, group = model->heads / model->kv_heads;
    for (uint32_t head = 0; head < model->heads; head++) {
        const float *k = cached(keys, layer, head / group, 0), *v = cached(values, layer, head / group, 0);
        for (int row = 0; row < count; row++) {
            uint32_t at = (row * model->heads + head) * size;
            if (size == 64) attend_with_size(64, &rows[row], (floats *)(query + at), k, v, (floats *)(attended + at));
            else attend_with_size(size, &rows[row], (floats *)(query + at), k, v, (floats *)(attended + at));
        }
    }
}

static void run_attention(uint32_t index, int count) {
    const struct layer *layer = &model->layers[index];
    uint32_t size = model->head_size, heads = model->heads, kv_heads = model->kv_heads;
    rms_norm(layer->attention_norm, residual, count, normed);
    project(layer->query, layer->query_bias, count, query);
    project(layer->key, layer->key_bias, count, key);
    project(layer->value, layer->value_bias, count, value);
    if (layer->query_norm.bits) rms_norm(layer->query_norm, query, count * heads, query);
    if (layer->key_norm.bits) rms_norm(layer->key_norm, key, count * kv_heads, key);
    for (int row = 0; row < count; row++) {
        uint32_t position = rows[row].trunk + rows[row].depth - 1, slot = slot_at(&rows[row], position);
        rotate(query + row * heads * size, heads, position);
        rotate(key + row * kv_heads * size, kv_heads, position);
        for (uint32_t head = 0; head < kv_heads; head++) {
            uint32_t at = (row * kv_heads + head) * size;
            __builtin_memcpy(cached(keys, index, head, slot), key + at, size * sizeof(float));
            __builtin_memcpy(cached(values, index, head, slot), value + at, size * sizeof(float));
        }
    }
    attend(index, count);
    matmul(layer->output, attended, count, normed, 0);
    add(residual, normed, count * model->width);
}

static void run_feed_forward(const struct layer *layer, int count) {
    rms_norm(layer->ffn_norm, residual, count, normed);
    matmul(layer->gate, normed, count, gate, 0);
    matmul(layer->up, normed, count, up, 0);
    floats *gates = (floats *)gate, *ups = (floats *)up;
    for (uint32_t i = 0; i < count * model->ffn_width / 4; i++) ups[i] *= gates[i] / (1 + exponential(-gates[i]));
    matmul(layer->down, up, count, normed, 0);
    add(residual, normed, count * model->width);
}

// Returns where to put the packed model. It is the first call.
void *EXPORT(reserve)(uint32_t bytes) {
    void *place = allocate(bytes);
    model = place;
    return place;
}

// Follows once the model is in place. Returns a flag for each BLOCK tokens, which says whether to compute their logits.
uint8_t *EXPORT(start)(void) {
    uint32_t query_width = model->heads * model->head_size, kv_width = model->kv_heads * model->head_size;
    keys = allocate(model->layer_count * slot_count() * kv_width * sizeof(float));
    values = allocate(model->layer_count * slot_count() * kv_width * sizeof(float));
    residual = allocate_rows(model->width);
    normed = allocate_rows(model->width);
    query = allocate_rows(query_width);
    attended = allocate_rows(query_width);
    key = allocate_rows(kv_width);
    value = allocate_rows(kv_width);
    gate = allocate_rows(model->ffn_width);
    up = allocate_rows(model->ffn_width);
    logits = allocate_rows(model->head.outputs);
    scores = allocate((model->window + MAX_DEPTH + 4) * sizeof(float));
    prepare_matmul(larger(model->ffn_width, larger(model->width, query_width)));
    return active_blocks = allocate(model->head.outputs / BLOCK + 1);
}

struct row *EXPORT(input_rows)(void) { return rows; }

// Runs the first `count` input rows, and computes the logits of the last `outputs` of them.
void EXPORT(forward)(int count, int outputs) {
    for (int row = 0; row < count; row++) read_output(model->embedding, rows[row].token, residual + row * model->width);
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        run_attention(layer, count);
        run_feed_forward(&model->layers[layer], count);
    }
    if (!outputs) return;
    rms_norm(model->output_norm, residual + (count - outputs) * model->width, outputs, normed);
    matmul(model->head, normed, outputs, logits, active_blocks);
}

// Returns the active tokens below `limit` with the highest logits in one output, best first.
struct candidates *EXPORT(candidates)(int output, uint32_t limit) {
    const float *row = logits + output * model->head.outputs;
    for (int i = 0; i < CANDIDATES; i++) {
        best.ids[i] = 0;
        best.logits[i] = -1e6f;
    }
    for (uint32_t first = 0; first < limit; first += BLOCK) {
        if (!active_blocks[first / BLOCK]) continue;
        for (uint32_t id = first; id < first + BLOCK && id < limit; id++) {
            if (!(row[id] > best.logits[CANDIDATES - 1])) continue;
            int i = CANDIDATES - 1;
            for (; i && best.logits[i - 1] < row[id]; i--) {
                best.ids[i] = best.ids[i - 1];
                best.logits[i] = best.logits[i - 1];
            }
            best.ids[i] = id;
            best.logits[i] = row[id];
        }
    }
    return &best;
}

void EXPORT(copy_slot)(uint32_t from, uint32_t to) {
    uint32_t bytes = model->head_size * sizeof(float);
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        for (uint32_t head = 0; head < model->kv_heads; head++) {
            __builtin_memcpy(cached(keys, layer, head, to), cached(keys, layer, head, from), bytes);
            __builtin_memcpy(cached(values, layer, head, to), cached(values, layer, head, from), bytes);
        }
}

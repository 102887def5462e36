// FLASH_ATTN_EXT, with a result that depends neither on the batch nor on the order of the KV cache.
//
// An entry is one token's keys and values in the KV cache. Token trees and shared prefixes leave entries out of
// position order, and that would reorder a floating-point sum. So `attend` works in three passes, none of which depends
// on order:
//
//   1. It computes the scores, each in the same way in any lane, and their maximum, which is exact.
//   2. It turns the scores into softmax weights, rounds those to a fixed-point grid, and sums them as integers.
//   3. It rounds each weighted value to a second fixed-point grid, and sums those as integers too.
//
// An attention sink is one more score for each head, which takes its share of the softmax but has no value.
//
// A row visits only the entries that its mask allows, so its cost follows its own context and not the cache's size.
//
// A row that attends to a NaN or an infinity gets NaN as its output. Rows that visit such an entry only because another
// in their group needs it, and which may belong to another user, are not affected.

#include <math.h>

#include "kernel.h"
#include "simd.h"

#define MASKED 0xfc00  // Minus infinity in F16.
#define INFINITE_PEAK 0x7c000000  // The lowest result of `peak_values` for a value that is not finite.
#define SPAN 64  // A head is processed in spans of this many values, or as one span if its size is 80 or 96.
#define MAX_SPAN 96
#define GROUP_ROWS 16  // The most rows that share one read of the KV cache.
#define GROUP_SLACK 64  // The most entries that a row visits only because others in its group need them.
#define GROUP_HEADS 32  // The most KV heads that are read together. They are adjacent in memory.

typedef uint64_t longs __attribute__((vector_size(4 * LANES), aligned(8)));

// A Q8_0 KV cache is an array of these.
struct block_q8_0 {
    half scale;
    int8_t values[32];
};

struct job {
    const tensor *q, *k, *v, *mask, *sinks, *kv_indices, *output;
    float scale, softcap;  // A score is scale * dot, or softcap * tanh(scale * dot / softcap).
    int64_t head_size, gqa_ratio;  // gqa_ratio is the number of query heads for each KV head.
    char *scratch;
    size_t thread_bytes;
    int64_t shares;
};

// `attend` is inlined with a constant `span`, so that the loops over one unroll.
struct head_shape {
    int64_t size, span;
};

// One head of one row.
struct query {
    const float *q;
    float *output;
    const floats *bias;  // The row's mask, by chunk.
    float sink;  // The sink's score, or minus infinity.
    floats max_score, peak;  // For each lane: the highest score, and the bits of the largest |value|.
    ints invalid;  // For each lane: whether the row attends to a score or a value that is not finite.
    longs weight;  // For each pair of lanes: the sum of softmax weights, in units of 2^-30.
    float gain;  // The fixed-point scale: grid steps for a value of 1 at a weight of 1.
};

// Consecutive rows that attend to nearly the same entries, such as a token tree or part of a prefill. Their entries are
// processed in chunks of LANES. `slice` indexes the outermost dimension of q.
struct group {
    int64_t slice, first, rows, chunks;
    uint16_t *visible, *row_visible;  // A bit for each column of the mask.
    int32_t *entries;
    floats *bias;  // [row][chunk]
    floats *scores;  // [chunk][query]
    words *sums;  // [query][head_size / LANES]
    struct query *queries;
    floats *dequantized;  // One head of one chunk, as F32: [span][entry][vector].
};

INLINE const half *mask_row(const struct job *job, int64_t slice, int64_t row) {
    const tensor *mask = job->mask;
    return (const half *)((const char *)mask->data + slice % mask->ne[3] * mask->nb[3] + row * mask->nb[1]);
}

// Adds rows to the group, from `group->first` on, for as long as they attend to nearly the same entries.
static void choose_rows(const struct job *job, struct group *group) {
    int64_t length = job->mask->ne[0] / 16, fewest = INT64_MAX;
    memset(group->visible, 0, length * sizeof *group->visible);
    for (group->rows = 0; group->rows < MIN(GROUP_ROWS, job->q->ne[1] - group->first); group->rows++) {
        const half *mask = mask_row(job, group->slice, group->first + group->rows);
        int64_t row_count = 0, union_count = 0;
        for (int64_t i = 0; i < length; i++) {
            group->row_visible[i] = not_equal_mask(mask + 16 * i, MASKED);
            row_count += __builtin_popcount(group->row_visible[i]);
            union_count += __builtin_popcount(group->row_visible[i] | group->visible[i]);
        }
        fewest = MIN(fewest, row_count);
        if (union_count > fewest + GROUP_SLACK) break;
        for (int64_t i = 0; i < length; i++) group->visible[i] |= group->row_visible[i];
    }
}

// Lists the group's entries, and each row's mask over them. The last chunk is padded with masked copies of the first
// entry.
static void gather_entries(const struct job *job, struct group *group) {
    int32_t *entries = group->entries;
    int64_t count = 0;
    for (int64_t i = 0; i < job->mask->ne[0] / 16; i++)
        for (unsigned bits = group->visible[i]; bits; bits &= bits - 1) entries[count++] = 16 * i + __builtin_ctz(bits);
    group->chunks = CEIL_DIV(count, LANES);
    int64_t padded = group->chunks * LANES;
    for (int64_t row = 0; row < group->rows; row++) {
        const half *mask = mask_row(job, group->slice, group->first + row);
        float *bias = (float *)(group->bias + row * group->chunks);
        for (int64_t i = 0; i < padded; i++) bias[i] = i < count ? half_to_float(mask[entries[i]]) : -INFINITY;
    }
    if (job->kv_indices) {
        const int32_t *ids = (const int32_t *)job->kv_indices->data + group->slice * job->kv_indices->ne[0];
        for (int64_t i = 0; i < count; i++) entries[i] = MAX(ids[entries[i]], 0);  // Padding is negative, and masked.
    }
    // Pad by one extra chunk, because the prefetch runs a chunk ahead.
    for (int64_t i = count; i < padded + LANES; i++) entries[i] = count ? entries[0] : 0;
}

INLINE const void *head_at(const tensor *cache, int32_t entry, int64_t head) {
    return (const char *)cache->data + entry * cache->nb[1] + head * cache->nb[2];
}

// A chunk is consumed head by head, but memory is far quicker to read entry by entry. So the next chunk is prefetched
// in memory order: one head of one entry for each that is consumed.
struct prefetch_cursor {
    const int32_t *entry;
    int64_t head, first, end;
};

INLINE void prefetch_head(const tensor *cache, const struct prefetch_cursor *next, struct head_shape shape) {
    const char *head = head_at(cache, *next->entry, next->head);
    size_t f16_bytes = shape.span * sizeof(half);
    size_t span_bytes = cache->type == GGML_TYPE_F16 ? f16_bytes : shape.span / 32 * sizeof(struct block_q8_0);
    for (int64_t start = 0; start < shape.size; start += shape.span, head += span_bytes)
        UNROLLED for (size_t line = 0; line < f16_bytes; line += CACHE_LINE) prefetch(head + line);
}

INLINE void advance(struct prefetch_cursor *next) {
    if (++next->head == next->end) {
        next->head = next->first;
        next->entry++;
    }
}

INLINE void dequantize(const tensor *cache, const void *head, struct head_shape shape, floats *to) {
    const struct block_q8_0 *blocks = head;
    for (int64_t start = 0; start < shape.size; start += shape.span, blocks += shape.span / 32, to += shape.span)
        if (cache->type == GGML_TYPE_F16)
            UNROLLED for (int d = 0; d < shape.span; d += LANES)
                to[d / LANES] = load_halves((const half *)head + start + d);
        else
            UNROLLED for (int d = 0; d < shape.span; d += LANES)
                to[d / LANES] = load_bytes(blocks[d / 32].values + d % 32) * half_to_float(blocks[d / 32].scale);
}

// Lane i of the result is the sum, or the maximum, of the lanes of x[i]. Every x[i] is reduced in the same order.
INLINE floats fold(floats x[LANES], bool maximum) {
    UNROLLED for (int level = 1; level <= __builtin_ctz(LANES); level++)
        UNROLLED for (int i = 0; i < LANES >> level; i++) {
            floats a = evens(x[2 * i], x[2 * i + 1], level), b = odds(x[2 * i], x[2 * i + 1], level);
            if (maximum) x[i] = vec_max(a, b);
            else x[i] = a + b;
        }
    return x[0];
}

INLINE floats dot_keys(const float *q, const floats *keys, struct head_shape shape) {
    floats dots[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) dots[i] = splat(0);
    for (int64_t start = 0; start < shape.size; start += shape.span, keys += shape.span)
        UNROLLED for (int d = 0; d < shape.span; d += LANES)
            UNROLLED for (int i = 0; i < LANES; i++)
                dots[i] = fmadd(*(const floats *)(q + start + d), keys[(i * shape.span + d) / LANES], dots[i]);
    return fold(dots, false);
}

// Returns each lane's largest |value|, or largest |scale| for Q8_0, as an F16 in the top 16 bits. Non-negative floats
// compare as their bits do, so an integer maximum is enough.
INLINE floats peak_values(const tensor *cache, const void *head, struct head_shape shape) {
    const struct block_q8_0 *blocks = head;
    words peak = {0};
    for (int64_t start = 0; start < shape.size; start += shape.span)
        if (cache->type == GGML_TYPE_F16)
            UNROLLED for (int d = 0; d < shape.span; d += 2 * LANES) {
                // If a span is not a whole number of vectors, its last vector overlaps the one before.
                const half *values = (const half *)head + start + MIN(d, shape.span - 2 * LANES);
                peak = vec_max_u16(peak, *(const words *)values & 0x7fff7fff);
            }
        else
            UNROLLED for (int d = 0; d < shape.span; d += 32)
                peak = vec_max_u16(peak, (words)splat_int(blocks[(start + d) / 32].scale & 0x7fff));
    // The limit keeps the result from being a NaN as an F32, which a later maximum could drop.
    return vec_min((floats)vec_max_u16(peak, peak << 16), (floats)splat_int(INFINITE_PEAK));
}

// Returns e^x for x <= 0, to within 2e-7. Below -32 it returns exactly 0, which both grids would round it to anyway.
INLINE floats vec_exp(floats x) {
    static const float series[] = {1.535336188e-4f, 1.339887440e-3f, 9.618437357e-3f, 5.550332471e-2f,
                                   2.402264791e-1f, 6.931472028e-1f, 1};
    floats power = vec_max(x, splat(-32)) * 1.442695041f, result = splat(series[0]);
    ints whole = round_to_int(power);
    UNROLLED for (int i = 1; i < 7; i++) result = fmadd(result, power - to_floats(whole), splat(series[i]));
    return (floats)(((words)result + ((words)whole << 23)) & (words)(x > -32));
}

INLINE floats apply_softcap(floats x, float softcap) {
    floats decay = vec_exp(vec_abs(x) * (-2 / softcap)), capped = (1 - decay) / (1 + decay) * softcap;
    return (floats)((words)capped | ((words)x & 0x80000000));
}

// A chunk's sum starts at ORIGIN and stays within 2^22 of it. In that range the floats are exactly the integers. So a
// fused multiply-add adds the integer nearest to weight * value, whatever the sum already holds. The one exception is a
// tie, which rounds to even and so depends on the sum. `without_ties` rules that out.
#define ORIGIN 0x1.8p23f

// Sets each weight's lowest bit, so that it spans 24 bits. weight * value then spans at least 24 bits too, and below
// 2^22 such a number is never halfway between two integers. The lower bound of 2^-60 is too small to add anything, and
// avoids subnormals, which are slow.
INLINE floats without_ties(floats weights) { return (floats)((words)vec_max(weights, splat(0x1p-60f)) | 1); }

INLINE void add_values(words *sums, const float *weights, const floats *values, struct head_shape shape) {
    int vectors = shape.span / LANES;
    for (int64_t start = 0; start < shape.size; start += shape.span, sums += vectors, values += shape.span) {
        floats sum[MAX_SPAN / LANES];
        UNROLLED for (int d = 0; d < vectors; d++) sum[d] = splat(ORIGIN);
        UNROLLED for (int i = 0; i < LANES; i++)
            UNROLLED for (int d = 0; d < vectors; d++)
                sum[d] = fmadd(values[i * vectors + d], splat(weights[i]), sum[d]);
        UNROLLED for (int d = 0; d < vectors; d++) sums[d] += (words)sum[d] - (words)splat(ORIGIN);
    }
}

// Even with a weight of almost 0, a value that is not finite would spoil the sums of the rows that mask it.
INLINE void zero_non_finite(floats *values, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++) values[i] = (floats)((ints)values[i] & (vec_abs(values[i]) < INFINITY));
}

// Takes the maximum of the query's scores and its sink, and starts the sum of softmax weights with the sink's.
INLINE void start_softmax(struct query *query) {
    floats sink = splat(query->sink);
    query->invalid |= ~(sink < INFINITY);
    query->max_score = vec_max(sink, splat(reduce_max(query->max_score)));
    query->weight[0] = round_to_int(vec_exp(sink - query->max_score) * 0x1p30f)[0];
}

INLINE float total_weight(const struct query *query) {
    int64_t sum = 0;
    for (int i = 0; i < LANES / 2; i++) sum += query->weight[i];
    return sum * 0x1p-30f;
}

// Chooses the finest grid on which a chunk's sum stays under 2^22, and the whole sum under 2^31.
INLINE float choose_gain(const struct job *job, const struct query *query) {
    float peak = half_to_float(((words)splat(reduce_max(query->peak)))[0] >> 16) *
                 (job->v->type == GGML_TYPE_F16 ? 1 : 128);
    float weight = MAX(total_weight(query), 1);
    return MIN(0x1.fp21f / MIN(weight, LANES), 0x1p30f / weight) / MAX(peak, 0x1p-24f);
}

// Computes the group's attention for `heads` KV heads, starting at `head`.
INLINE void attend(const struct job *job, const struct group *group, int64_t head, int64_t heads,
                   struct head_shape shape) {
    const tensor *q = job->q, *output = job->output;
    int64_t per_head = group->rows * job->gqa_ratio, count = heads * per_head;
    int64_t vectors = shape.size / LANES, span_vectors = shape.span / LANES;
    struct query *queries = group->queries, *next = queries;
    for (int64_t h = head * job->gqa_ratio; h < (head + heads) * job->gqa_ratio; h++)
        for (int64_t row = group->first; row < group->first + group->rows; row++)
            *next++ = (struct query){
                .q = (const float *)((const char *)q->data + group->slice * q->nb[3] + h * q->nb[2] + row * q->nb[1]),
                .output = (float *)((char *)output->data + group->slice * output->nb[3] + row * output->nb[2]) +
                          h * shape.size,
                .bias = group->bias + (row - group->first) * group->chunks,
                .sink = job->sinks ? ((const float *)job->sinks->data)[h] : -INFINITY,
                .max_score = splat(-INFINITY)};

    // Pass 1: the scores, their maximum, and the largest |value|.
    floats *dequantized = group->dequantized;
    ints any_bad_values = splat_int(0);
    const tensor keys = *job->k, values = *job->v;  // Local copies, so that no store can alias them.
    struct prefetch_cursor ahead = {group->entries + LANES, head, head, head + heads};
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t h = 0; h < heads; h++) {
            const int32_t *entries = group->entries + chunk * LANES;
            floats entry_peaks[LANES];
            for (int i = 0; i < LANES; i++, advance(&ahead)) {
                prefetch_head(&keys, &ahead, shape);
                prefetch_head(&values, &ahead, shape);
                dequantize(&keys, head_at(&keys, entries[i], head + h), shape, dequantized + i * span_vectors);
                entry_peaks[i] = peak_values(&values, head_at(&values, entries[i], head + h), shape);
            }
            floats peaks = fold(entry_peaks, true);
            ints bad_values = (ints)peaks >= INFINITE_PEAK;
            any_bad_values |= bad_values;
            for (int64_t i = h * per_head; i < (h + 1) * per_head; i++) {
                struct query *query = queries + i;
                floats bias = query->bias[chunk];
                floats score = dot_keys(query->q, dequantized, shape) * job->scale;
                ints visible = bias > -INFINITY, finite = vec_abs(score) < INFINITY;
                query->invalid |= visible & (bad_values | ~finite);
                score = (floats)((ints)score & finite);
                if (job->softcap) score = apply_softcap(score, job->softcap);
                score += bias;
                group->scores[chunk * count + i] = score;
                query->max_score = vec_max(query->max_score, score);
                query->peak = vec_max(query->peak, (floats)((ints)peaks & visible));
            }
        }

    // Pass 2: the softmax weights and their sum.
    for (int64_t i = 0; i < count; i++) start_softmax(queries + i);
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t i = 0; i < count; i++) {
            floats *score = group->scores + chunk * count + i;
            *score = vec_exp(*score - queries[i].max_score);
            longs pairs = (longs)round_to_int(*score * 0x1p30f);
            queries[i].weight += (pairs >> 32) + (pairs & 0xffffffff);
        }

    // Pass 3: the weighted sum of values.
    for (int64_t i = 0; i < count; i++) queries[i].gain = choose_gain(job, queries + i);
    ahead.entry = group->entries + LANES;
    bool has_bad_values = reduce_sum(any_bad_values);
    memset(group->sums, 0, count * vectors * sizeof(words));
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t h = 0; h < heads; h++) {
            floats *weights = group->scores + chunk * count;
            for (int64_t i = h * per_head; i < (h + 1) * per_head; i++)
                weights[i] = without_ties(weights[i] * queries[i].gain);
            const int32_t *entries = group->entries + chunk * LANES;
            for (int i = 0; i < LANES; i++, advance(&ahead)) {
                prefetch_head(&values, &ahead, shape);
                dequantize(&values, head_at(&values, entries[i], head + h), shape, dequantized + i * span_vectors);
            }
            if (has_bad_values) zero_non_finite(dequantized, LANES * vectors);
            for (int64_t i = h * per_head; i < (h + 1) * per_head; i++)
                add_values(group->sums + i * vectors, (const float *)(weights + i), dequantized, shape);
        }

    for (int64_t i = 0; i < count; i++) {
        float weight = total_weight(queries + i);
        float step = weight ? 1 / (weight * queries[i].gain) : 0;
        if (reduce_sum(queries[i].invalid)) step = NAN;
        for (int64_t d = 0; d < vectors; d++)
            ((floats *)queries[i].output)[d] = to_floats((ints)group->sums[i * vectors + d]) * step;
    }
}

INLINE void *bump_allocate(uintptr_t *address, size_t bytes) {
    void *start = (void *)*address;
    *address += GGML_PAD(bytes, CACHE_LINE);
    return start;
}

// Lays out a group's arrays in scratch memory from `address` on, and returns where they end.
static uintptr_t lay_out(const struct job *job, struct group *group, uintptr_t address) {
    size_t columns = job->mask->ne[0], rows = MIN(GROUP_ROWS, job->q->ne[1]);
    size_t queries = rows * job->gqa_ratio * MIN(GROUP_HEADS, job->k->ne[2]);
    group->visible = bump_allocate(&address, columns / 8);
    group->row_visible = bump_allocate(&address, columns / 8);
    group->entries = bump_allocate(&address, (columns + LANES) * sizeof(int32_t));
    group->queries = bump_allocate(&address, queries * sizeof(struct query));
    group->sums = bump_allocate(&address, queries * job->head_size * sizeof(int32_t));
    group->dequantized = bump_allocate(&address, LANES * job->head_size * sizeof(float));
    group->bias = bump_allocate(&address, rows * columns * sizeof(float));
    group->scores = bump_allocate(&address, queries * columns * sizeof(float));
    return address;
}

// The work has a share for each thread. Every share forms the same groups, and they take turns at each one's KV heads.
static void attend_groups(const void *argument, int64_t first_share, int64_t end_share, int thread) {
    const struct job *job = argument;
    struct group group;
    lay_out(job, &group, (uintptr_t)job->scratch + thread * job->thread_bytes);
    int64_t heads = job->k->ne[2], step = MIN(GROUP_HEADS, CEIL_DIV(heads, job->shares)), turn = 0;
    for (group.slice = 0; group.slice < job->q->ne[3]; group.slice++)
        for (group.first = 0; group.first < job->q->ne[1]; group.first += group.rows) {
            choose_rows(job, &group);
            gather_entries(job, &group);
            for (int64_t head = 0; head < heads; head += step) {
                int64_t share = turn++ % job->shares;
                if (share < first_share || share >= end_share) continue;
                int64_t count = MIN(step, heads - head);
                switch (job->head_size) {
                case SPAN: attend(job, &group, head, count, (struct head_shape){SPAN, SPAN}); break;
                case 80: attend(job, &group, head, count, (struct head_shape){80, 80}); break;
                case 96: attend(job, &group, head, count, (struct head_shape){96, 96}); break;
                default: attend(job, &group, head, count, (struct head_shape){job->head_size, SPAN});
                }
            }
        }
}

enum { SCALE, ALIBI, SOFTCAP };

static float parameter(const tensor *op, int index) {
    float value;
    memcpy(&value, op->op_params + index, sizeof value);
    return value;
}

static bool supports_head_size(int64_t size) { return size % SPAN == 0 || size == 80 || size == 96; }

static bool supports_cache(const tensor *cache) {
    return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) &&
           cache->nb[0] == ggml_type_size(cache->type) &&
           supports_head_size(cache->ne[0]) && cache->ne[3] == 1;
}

bool supports_attention(const tensor *op) {
    const tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3];
    return q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) &&
           supports_cache(k) && supports_cache(v) && ggml_are_same_shape(k, v) &&
           mask && mask->type == GGML_TYPE_F16 && mask->ne[0] % 16 == 0 && mask->ne[2] == 1 &&
           parameter(op, ALIBI) == 0;
}

bool attention(struct workspace *workspace, tensor *op) {
    struct job job = {.q = op->src[0], .k = op->src[1], .v = op->src[2], .mask = op->src[3], .sinks = op->src[4],
                      .kv_indices = op->src[5], .output = op,
                      .scale = parameter(op, SCALE), .softcap = parameter(op, SOFTCAP)};
    job.head_size = job.k->ne[0];
    job.gqa_ratio = job.q->ne[2] / job.k->ne[2];
    job.thread_bytes = lay_out(&job, &(struct group){0}, 0);
    job.shares = team_size();
    if (!reserve_scratch(workspace, team_size() * job.thread_bytes)) return false;
    job.scratch = workspace->scratch;
    in_parallel(attend_groups, &job, job.shares, 1);
    return true;
}

// Attention over a row's own cells, with a result that does not depend on where they lie in the cache.
//
// A score is computed the same way in any lane. A maximum is exact. The two sums over cells, of weights and of
// weighted values, round each term to a fixed grid and add integers, so their order does not matter either.

#include <math.h>

#include "kernel.h"

#define MASKED 0xfc00    // Minus infinity, as a half.
#define SPAN 64          // Head sizes are multiples of this.
#define GROUP_ROWS 16    // Rows that read the cache together.
#define GROUP_SLACK 64   // The most cells that a row visits only for the sake of the others in its group.
#define GROUP_HEADS 32   // Cache heads read together: they are neighbours in memory.

typedef uint64_t longs __attribute__((vector_size(4 * LANES), aligned(8)));

// A Q8_0 cache is a run of these.
struct byte_block {
    half scale;
    int8_t values[32];
};

struct job {
    const tensor *q, *k, *v, *mask, *cell_ids, *output;
    float scale, cap;  // A score is scale * dot, or with a soft cap, cap * tanh(scale * dot / cap).
    int64_t size, sharing;  // Floats in a head; query heads for each cache head.
    char *scratch;
    size_t thread_bytes;
};

// One head of one row.
struct query {
    const float *q;
    float *output;
    const floats *bias;  // The row's mask, by chunk.
    floats top, peak;    // By lane: the highest score, and the bits of the largest |value|.
    longs weight;        // By pair of lanes: the sum of weights, in units of 2^-30.
    float gain;          // Grid steps for a value of 1 at a weight of 1.
};

// Neighbouring rows that see nearly the same cells, such as a tree or part of a prompt. A chunk is LANES cells.
struct group {
    int64_t slice, first, rows, chunks;
    uint16_t *seen, *seen_by_row;  // A bit for each column of the mask.
    int32_t *cells;
    floats *bias;    // [row][chunk]
    floats *scores;  // [chunk][query]
    words *sums;     // [query][size / LANES]
    struct query *queries;
    floats *widened;  // One head of one chunk: [span][cell][SPAN / LANES].
};

INLINE const half *mask_row(const struct job *job, int64_t slice, int64_t row) {
    const tensor *mask = job->mask;
    return (const half *)((const char *)mask->data + slice % mask->ne[3] * mask->nb[3] + row * mask->nb[1]);
}

// Takes rows from `group->first` on while they see nearly the same cells.
static void choose_rows(const struct job *job, struct group *group) {
    int64_t length = job->mask->ne[0] / 16, fewest = INT64_MAX;
    memset(group->seen, 0, length * sizeof *group->seen);
    for (group->rows = 0; group->rows < MIN(GROUP_ROWS, job->q->ne[1] - group->first); group->rows++) {
        const half *mask = mask_row(job, group->slice, group->first + group->rows);
        int64_t own = 0, together = 0;
        for (int64_t i = 0; i < length; i++) {
            group->seen_by_row[i] = differing(mask + 16 * i, MASKED);
            own += __builtin_popcount(group->seen_by_row[i]);
            together += __builtin_popcount(group->seen_by_row[i] | group->seen[i]);
        }
        fewest = MIN(fewest, own);
        if (together > fewest + GROUP_SLACK) break;
        for (int64_t i = 0; i < length; i++) group->seen[i] |= group->seen_by_row[i];
    }
}

// Lists the group's cells and each row's mask over them. Masked copies of the first cell fill the last chunk.
static void gather_cells(const struct job *job, struct group *group) {
    int32_t *cells = group->cells;
    int64_t count = 0;
    for (int64_t i = 0; i < job->mask->ne[0] / 16; i++)
        for (unsigned bits = group->seen[i]; bits; bits &= bits - 1) cells[count++] = 16 * i + __builtin_ctz(bits);
    group->chunks = CEIL_DIV(count, LANES);
    int64_t padded = group->chunks * LANES;
    for (int64_t row = 0; row < group->rows; row++) {
        const half *mask = mask_row(job, group->slice, group->first + row);
        float *bias = (float *)(group->bias + row * group->chunks);
        for (int64_t i = 0; i < padded; i++) bias[i] = i < count ? half_to_float(mask[cells[i]]) : -INFINITY;
    }
    if (job->cell_ids) {
        const int32_t *ids = (const int32_t *)job->cell_ids->data + group->slice * job->cell_ids->ne[0];
        for (int64_t i = 0; i < count; i++) cells[i] = MAX(ids[cells[i]], 0);  // Padding is negative, and masked.
    }
    // One chunk more, for the prefetch.
    for (int64_t i = count; i < padded + LANES; i++) cells[i] = count ? cells[0] : 0;
}

INLINE const void *head_at(const tensor *cache, int32_t cell, int64_t head) {
    return (const char *)cache->data + cell * cache->nb[1] + head * cache->nb[2];
}

// A chunk is used head by head, but memory is far quicker cell by cell. So the next chunk is fetched in that order,
// one head of one cell for each that is used.
struct fetch {
    const int32_t *cell;
    int64_t head, first, end;
};

INLINE void fetch_head(const tensor *cache, const struct fetch *next, int64_t size) {
    const char *head = head_at(cache, *next->cell, next->head);
    size_t span_bytes = cache->type == GGML_TYPE_F16 ? SPAN * sizeof(half) : SPAN / 32 * sizeof(struct byte_block);
    for (int64_t span = 0; span < size; span += SPAN, head += span_bytes) prefetch(head), prefetch(head + CACHE_LINE);
}

INLINE void advance(struct fetch *next) {
    if (++next->head == next->end) next->head = next->first, next->cell++;
}

INLINE void widen(const tensor *cache, const void *head, int64_t size, floats *to) {
    const struct byte_block *blocks = head;
    for (int64_t span = 0; span < size; span += SPAN, blocks += SPAN / 32, to += SPAN)
        if (cache->type == GGML_TYPE_F16)
            UNROLLED for (int d = 0; d < SPAN; d += LANES) to[d / LANES] = load_halves((const half *)head + span + d);
        else
            UNROLLED for (int d = 0; d < SPAN; d += LANES)
                to[d / LANES] = load_bytes(blocks[d / 32].values + d % 32) * half_to_float(blocks[d / 32].scale);
}

// Lane i of the result is the sum, or the maximum, of the lanes of x[i]. Every lane is paired up in the same order.
INLINE floats fold(floats x[LANES], bool maximum) {
    UNROLLED for (int level = 1; level <= __builtin_ctz(LANES); level++)
        UNROLLED for (int i = 0; i < LANES >> level; i++) {
            floats a = evens(x[2 * i], x[2 * i + 1], level), b = odds(x[2 * i], x[2 * i + 1], level);
            if (maximum) x[i] = larger(a, b);
            else x[i] = a + b;
        }
    return x[0];
}

INLINE floats dot_keys(const float *q, const floats *keys, int64_t size) {
    floats dots[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) dots[i] = splat(0);
    for (int64_t span = 0; span < size; span += SPAN, keys += SPAN)
        UNROLLED for (int d = 0; d < SPAN; d += LANES)
            UNROLLED for (int i = 0; i < LANES; i++)
                dots[i] = fused(*(const floats *)(q + span + d), keys[(i * SPAN + d) / LANES], dots[i]);
    return fold(dots, false);
}

// The lanes' largest |value|, or |scale| in Q8_0, as a half in the top 16 bits. Positive numbers order as their bits do.
INLINE floats peak_values(const tensor *cache, const void *head, int64_t size) {
    const struct byte_block *blocks = head;
    words peak = {0};
    for (int64_t span = 0; span < size; span += SPAN)
        if (cache->type == GGML_TYPE_F16)
            UNROLLED for (int d = 0; d < SPAN; d += 2 * LANES)
                peak = larger_halves(peak, *(const words *)((const half *)head + span + d) & 0x7fff7fff);
        else
            UNROLLED for (int d = 0; d < SPAN; d += 32)
                peak = larger_halves(peak, (words)splat_int(blocks[(span + d) / 32].scale & 0x7fff));
    return (floats)larger_halves(peak, peak << 16);
}

// e^x for x <= 0, within 2e-7 of it. Exactly 0 below -32, which is under both grids.
INLINE floats exponential(floats x) {
    static const float series[] = {1.535336188e-4f, 1.339887440e-3f, 9.618437357e-3f, 5.550332471e-2f,
                                   2.402264791e-1f, 6.931472028e-1f, 1};
    floats power = larger(x, splat(-32)) * 1.442695041f, result = splat(series[0]);
    ints whole = nearest(power);
    UNROLLED for (int i = 1; i < 7; i++) result = fused(result, power - to_floats(whole), splat(series[i]));
    return (floats)(((words)result + ((words)whole << 23)) & (words)(x > -32));
}

INLINE floats soft_cap(floats x, float cap) {
    floats decay = exponential(magnitude(x) * (-2 / cap)), capped = (1 - decay) / (1 + decay) * cap;
    return (floats)((words)capped | ((words)x & 0x80000000));
}

// A chunk's sum starts at ORIGIN and stays within 2^22 of it, where floats are the integers. So a fused multiply-add
// adds the integer nearest to its product, whatever the sum holds, unless that product lies halfway between two.
#define ORIGIN 0x1.8p23f

// With its last bit set, a weight spans 24 bits. So does its product with any value, which under 2^22 is then never
// halfway. The least weight adds nothing, and is not subnormal, which would be slow.
INLINE floats without_ties(floats weights) { return (floats)((words)larger(weights, splat(0x1p-60f)) | 1); }

INLINE void add_values(words *sums, const float *weights, const floats *values, int64_t size) {
    for (int64_t span = 0; span < size; span += SPAN, sums += SPAN / LANES, values += SPAN) {
        floats sum[SPAN / LANES];
        UNROLLED for (int d = 0; d < SPAN / LANES; d++) sum[d] = splat(ORIGIN);
        UNROLLED for (int i = 0; i < LANES; i++)
            UNROLLED for (int d = 0; d < SPAN / LANES; d++)
                sum[d] = fused(values[i * SPAN / LANES + d], splat(weights[i]), sum[d]);
        UNROLLED for (int d = 0; d < SPAN / LANES; d++) sums[d] += (words)sum[d] - (words)splat(ORIGIN);
    }
}

INLINE float total_weight(const struct query *query) {
    int64_t sum = 0;
    for (int i = 0; i < LANES / 2; i++) sum += query->weight[i];
    return sum * 0x1p-30f;
}

// The finest grid on which a chunk's sum stays under 2^22, and the whole sum under 2^31.
INLINE float choose_gain(const struct job *job, const struct query *query) {
    float peak = half_to_float(((words)splat(largest(query->peak)))[0] >> 16) * (job->v->type == GGML_TYPE_F16 ? 1 : 128);
    float weight = MAX(total_weight(query), 1);
    return MIN(0x1.fp21f / MIN(weight, LANES), 0x1p30f / weight) / MAX(peak, 0x1p-24f);
}

// Attends with the group's rows to cache heads `head` up to `head + heads`.
INLINE void attend(const struct job *job, const struct group *group, int64_t head, int64_t heads, int64_t size) {
    const tensor *q = job->q, *output = job->output;
    int64_t each = group->rows * job->sharing, count = heads * each, vectors = size / LANES;
    struct query *queries = group->queries, *next = queries;
    for (int64_t h = head * job->sharing; h < (head + heads) * job->sharing; h++)
        for (int64_t row = group->first; row < group->first + group->rows; row++)
            *next++ = (struct query){
                .q = (const float *)((const char *)q->data + group->slice * q->nb[3] + h * q->nb[2] + row * q->nb[1]),
                .output = (float *)((char *)output->data + group->slice * output->nb[3] + row * output->nb[2]) + h * size,
                .bias = group->bias + (row - group->first) * group->chunks,
                .top = splat(-INFINITY)};

    floats *widened = group->widened;
    const tensor keys = *job->k, values = *job->v;  // Copies, which no store can alias.
    struct fetch ahead = {group->cells + LANES, head, head, head + heads};
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t h = 0; h < heads; h++) {
            const int32_t *cells = group->cells + chunk * LANES;
            floats peaks_by_cell[LANES];
            for (int i = 0; i < LANES; i++, advance(&ahead)) {
                fetch_head(&keys, &ahead, size);
                fetch_head(&values, &ahead, size);
                widen(&keys, head_at(&keys, cells[i], head + h), size, widened + i * SPAN / LANES);
                peaks_by_cell[i] = peak_values(&values, head_at(&values, cells[i], head + h), size);
            }
            floats peaks = fold(peaks_by_cell, true);
            for (int64_t i = h * each; i < (h + 1) * each; i++) {
                struct query *query = queries + i;
                floats bias = query->bias[chunk], score = dot_keys(query->q, widened, size) * job->scale;
                if (job->cap) score = soft_cap(score, job->cap);
                group->scores[chunk * count + i] = score += bias;
                query->top = larger(query->top, score);
                query->peak = larger(query->peak, (floats)((ints)peaks & (bias > -INFINITY)));
            }
        }

    for (int64_t i = 0; i < count; i++) queries[i].top = splat(largest(queries[i].top));
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t i = 0; i < count; i++) {
            floats *score = group->scores + chunk * count + i;
            *score = exponential(*score - queries[i].top);
            longs pairs = (longs)nearest(*score * 0x1p30f);
            queries[i].weight += (pairs >> 32) + (pairs & 0xffffffff);
        }

    for (int64_t i = 0; i < count; i++) queries[i].gain = choose_gain(job, queries + i);
    ahead.cell = group->cells + LANES;
    memset(group->sums, 0, count * vectors * sizeof(words));
    for (int64_t chunk = 0; chunk < group->chunks; chunk++)
        for (int64_t h = 0; h < heads; h++) {
            floats *weights = group->scores + chunk * count;
            for (int64_t i = h * each; i < (h + 1) * each; i++) weights[i] = without_ties(weights[i] * queries[i].gain);
            const int32_t *cells = group->cells + chunk * LANES;
            for (int i = 0; i < LANES; i++, advance(&ahead)) {
                fetch_head(&values, &ahead, size);
                widen(&values, head_at(&values, cells[i], head + h), size, widened + i * SPAN / LANES);
            }
            for (int64_t i = h * each; i < (h + 1) * each; i++)
                add_values(group->sums + i * vectors, (const float *)(weights + i), widened, size);
        }

    for (int64_t i = 0; i < count; i++) {
        float weight = total_weight(queries + i), step = weight ? 1 / (weight * queries[i].gain) : 0;
        for (int64_t d = 0; d < vectors; d++)
            ((floats *)queries[i].output)[d] = to_floats((ints)group->sums[i * vectors + d]) * step;
    }
}

INLINE void *take(uintptr_t *address, size_t bytes) {
    void *taken = (void *)*address;
    *address += GGML_PAD(bytes, CACHE_LINE);
    return taken;
}

// Lays a group's arrays out from `address` on, and returns where they end.
static uintptr_t lay_out(const struct job *job, struct group *group, uintptr_t address) {
    size_t columns = job->mask->ne[0], rows = MIN(GROUP_ROWS, job->q->ne[1]);
    size_t queries = rows * job->sharing * MIN(GROUP_HEADS, job->k->ne[2]);
    group->seen = take(&address, columns / 8);
    group->seen_by_row = take(&address, columns / 8);
    group->cells = take(&address, (columns + LANES) * sizeof(int32_t));
    group->queries = take(&address, queries * sizeof(struct query));
    group->sums = take(&address, queries * job->size * sizeof(int32_t));
    group->widened = take(&address, LANES * job->size * sizeof(float));
    group->bias = take(&address, rows * columns * sizeof(float));
    group->scores = take(&address, queries * columns * sizeof(float));
    return address;
}

// Every thread finds the same groups, and takes its turn of their heads.
static void work(const void *argument, int thread, int threads) {
    const struct job *job = argument;
    struct group group;
    lay_out(job, &group, (uintptr_t)job->scratch + thread * job->thread_bytes);
    int64_t heads = job->k->ne[2], step = MIN(GROUP_HEADS, CEIL_DIV(heads, threads)), turn = 0;
    for (group.slice = 0; group.slice < job->q->ne[3]; group.slice++)
        for (group.first = 0; group.first < job->q->ne[1]; group.first += group.rows) {
            choose_rows(job, &group);
            gather_cells(job, &group);
            for (int64_t head = 0; head < heads; head += step) {
                if (turn++ % threads != thread) continue;
                if (job->size == SPAN) attend(job, &group, head, MIN(step, heads - head), SPAN);
                else attend(job, &group, head, MIN(step, heads - head), job->size);
            }
        }
}

enum { SCALE, ALIBI, CAP };

static float parameter(const tensor *op, int index) {
    float value;
    memcpy(&value, op->op_params + index, sizeof value);
    return value;
}

static bool covers_cache(const tensor *cache) {
    return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) && cache->nb[0] == ggml_type_size(cache->type) &&
           cache->ne[0] % SPAN == 0 && cache->ne[3] == 1;
}

bool covers_attention(const tensor *op) {
    const tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *sinks = op->src[4];
    return q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) &&
           covers_cache(k) && covers_cache(v) && ggml_are_same_shape(k, v) &&
           mask && mask->type == GGML_TYPE_F16 && mask->ne[0] % 16 == 0 && mask->ne[2] == 1 &&
           !sinks && parameter(op, ALIBI) == 0;
}

bool attention(struct workspace *workspace, tensor *op) {
    struct job job = {.q = op->src[0], .k = op->src[1], .v = op->src[2], .mask = op->src[3], .cell_ids = op->src[5],
                      .output = op, .scale = parameter(op, SCALE), .cap = parameter(op, CAP)};
    job.size = job.k->ne[0];
    job.sharing = job.q->ne[2] / job.k->ne[2];
    job.thread_bytes = lay_out(&job, &(struct group){0}, 0);
    if (!reserve(workspace, workspace->threads * job.thread_bytes)) return false;
    job.scratch = workspace->scratch;
    in_parallel(workspace, work, &job);
    return true;
}

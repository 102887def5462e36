// The products of a mixture-of-experts layer: its router's, and those of the experts that each row picked.

#include <stdlib.h>

#include "kernel.h"

#define MAX_EXPERTS 512
#define CHAINS 4  // Sums that do not wait for each other.

// A router is small and stays in floats, in stock's buffer. Stock would sum it differently in different batches.
bool covers_router(const tensor *op) {
    const tensor *weights = op->src[0];
    return weights->type == GGML_TYPE_F32 && weights->op == GGML_OP_NONE && ggml_is_matrix(weights) &&
           weights->ne[0] % (CHAINS * LANES) == 0 && weights->ne[1] <= MAX_EXPERTS && takes_floats(op) &&
           ggml_is_contiguous(op->src[1]);
}

static void score_experts(const void *argument, int thread, int threads) {
    const tensor *op = argument;
    int64_t vectors = op->src[0]->ne[0] / LANES, experts = op->ne[0], rows = ggml_nrows(op);
    for (int64_t expert = experts * thread / threads; expert < experts * (thread + 1) / threads; expert++)
        for (int64_t row = 0; row < rows; row++) {
            const floats *weights = (const floats *)op->src[0]->data + expert * vectors;
            const floats *x = (const floats *)op->src[1]->data + row * vectors;
            floats sums[CHAINS] = {0};
            for (int64_t i = 0; i < vectors; i += CHAINS)
                UNROLLED for (int j = 0; j < CHAINS; j++) sums[j] = fused(weights[i + j], x[i + j], sums[j]);
            UNROLLED for (int j = 1; j < CHAINS; j++) sums[0] += sums[j];
            float score = 0;
            UNROLLED for (int lane = 0; lane < LANES; lane++) score += sums[0][lane];
            ((float *)op->data)[row * experts + expert] = score;
        }
}

void router(const struct workspace *workspace, tensor *op) { in_parallel(workspace, score_experts, op); }

bool covers_experts(const tensor *op) { return is_packed(op->src[0]) && takes_floats(op); }

// The output has a row for each pick of each token. An expert's weights are read once, for all that picked it.
bool experts(struct workspace *workspace, tensor *op) {
    const tensor *picks = op->src[2];
    int32_t *rows = malloc(picks->ne[0] * picks->ne[1] * sizeof *rows);
    bool done = rows;
    memset(op->data, 0, ggml_nbytes(op));  // A pick of -1 gives zeros.
    for (int64_t expert = 0; done && expert < op->src[0]->ne[2]; expert++) {
        int64_t count = 0;
        for (int64_t token = 0; token < picks->ne[1]; token++)
            for (int64_t i = 0; i < picks->ne[0]; i++)
                if (*(const int32_t *)((const char *)picks->data + token * picks->nb[1] + i * picks->nb[0]) == expert)
                    rows[count++] = token * picks->ne[0] + i;
        done = !count || partial_product(workspace, op, expert, rows, count);
    }
    free(rows);
    return done;
}

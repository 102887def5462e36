// The matmuls of a mixture-of-experts layer: the router's MUL_MAT, and the MUL_MAT_ID of the selected experts.

#include <stdlib.h>

#include "kernel.h"
#include "simd.h"

#define MAX_EXPERTS 512
#define EXPERTS_AT_ONCE 8
#define ACCUMULATORS 4  // Independent accumulators hide the latency of a multiply-add.

// A router's weights are small, and stay as F32 in the CPU backend's buffer. The kernel runs it only because stock's
// order of summation depends on the batch.
bool supports_router(const tensor *op) {
    const tensor *weights = op->src[0];
    return weights->type == GGML_TYPE_F32 && weights->op == GGML_OP_NONE && ggml_is_matrix(weights) &&
           weights->ne[0] % (ACCUMULATORS * LANES) == 0 && weights->ne[1] <= MAX_EXPERTS && has_f32_activations(op) &&
           ggml_is_contiguous(op->src[1]);
}

static void score_experts(const void *argument, int64_t first, int64_t end, int thread) {
    const tensor *op = argument;
    int64_t vectors = op->src[0]->ne[0] / LANES, experts = op->ne[0], rows = ggml_nrows(op);
    for (int64_t expert = first; expert < end; expert++)
        for (int64_t row = 0; row < rows; row++) {
            const floats *weights = (const floats *)op->src[0]->data + expert * vectors;
            const floats *x = (const floats *)op->src[1]->data + row * vectors;
            floats sums[ACCUMULATORS] = {0};
            for (int64_t i = 0; i < vectors; i += ACCUMULATORS)
                UNROLLED for (int j = 0; j < ACCUMULATORS; j++) sums[j] = fmadd(weights[i + j], x[i + j], sums[j]);
            UNROLLED for (int j = 1; j < ACCUMULATORS; j++) sums[0] += sums[j];
            float score = 0;
            UNROLLED for (int lane = 0; lane < LANES; lane++) score += sums[0][lane];
            ((float *)op->data)[row * experts + expert] = score;
        }
}

void router_matmul(tensor *op) { in_parallel(score_experts, op, op->ne[0], EXPERTS_AT_ONCE); }

bool supports_experts(const tensor *op) { return is_packed(op->src[0]) && has_f32_activations(op); }

// The output has one row for each expert that each token selected. The rows are gathered by expert, so that an expert's
// weights are read once.
bool expert_matmul(struct workspace *workspace, tensor *op) {
    const tensor *ids = op->src[2];
    int32_t *rows = malloc(ids->ne[0] * ids->ne[1] * sizeof *rows);
    bool ok = rows;
    memset(op->data, 0, ggml_nbytes(op));  // An expert id of -1 gives zeros.
    for (int64_t expert = 0; ok && expert < op->src[0]->ne[2]; expert++) {
        int64_t count = 0;
        for (int64_t token = 0; token < ids->ne[1]; token++)
            for (int64_t i = 0; i < ids->ne[0]; i++)
                if (*(const int32_t *)((const char *)ids->data + token * ids->nb[1] + i * ids->nb[0]) == expert)
                    rows[count++] = token * ids->ne[0] + i;
        ok = !count || matmul_rows(workspace, op, expert, rows, count);
    }
    free(rows);
    return ok;
}

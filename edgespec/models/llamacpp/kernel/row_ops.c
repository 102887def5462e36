// The small ops between the matmuls: norms, sums, RoPE, activations and writes to the KV cache.
//
// Stock's own functions compute them, so the results are stock's to the bit. The kernel only calls those functions from
// its team. That saves a hand-over to the CPU backend, which would start its threads and wait for all of them each time.

#include "ggml_private.h"
#include "kernel.h"

// An op is split into parts of about this many values. A smaller part would take less time than handing it over.
#define PART_VALUES 16384
#define MAX_PARTS_PER_THREAD 4
// Stock gives each part a row of scratch memory, followed by at most this much padding.
#define SCRATCH_PADDING_BYTES 256

// These are weak, since a build of llama.cpp may load its CPU backend late. Such ops then stay with stock.
typedef void forward_function(const struct ggml_compute_params *, tensor *);
__attribute__((weak)) forward_function ggml_compute_forward_add, ggml_compute_forward_add_id,
    ggml_compute_forward_mul, ggml_compute_forward_rms_norm, ggml_compute_forward_rope, ggml_compute_forward_glu,
    ggml_compute_forward_scale, ggml_compute_forward_set_rows;

// Each of these splits its rows by `ith` and `nth`, and has no barrier.
static forward_function *forward_of(const tensor *op) {
    switch (op->op) {
    case GGML_OP_ADD: return ggml_compute_forward_add;
    case GGML_OP_ADD_ID: return ggml_compute_forward_add_id;
    case GGML_OP_MUL: return ggml_compute_forward_mul;
    case GGML_OP_SCALE: return ggml_compute_forward_scale;
    case GGML_OP_RMS_NORM: return ggml_compute_forward_rms_norm;
    case GGML_OP_ROPE: return ggml_compute_forward_rope;
    case GGML_OP_GLU: return ggml_compute_forward_glu;
    case GGML_OP_SET_ROWS: return ggml_compute_forward_set_rows;
    default: return NULL;
    }
}

bool supports_row_op(const tensor *op) {
    if (!forward_of(op) || op->src[0]->type != GGML_TYPE_F32) return false;
    if (op->op == GGML_OP_SET_ROWS) return op->type == GGML_TYPE_F16 || op->type == GGML_TYPE_Q8_0;
    return op->type == GGML_TYPE_F32 && !(op->src[1] && ggml_is_quantized(op->src[1]->type));
}

struct job {
    tensor *op;
    struct ggml_compute_params params;
};

static void compute_parts(const void *argument, int64_t first, int64_t end, int thread) {
    const struct job *job = argument;
    struct ggml_compute_params params = job->params;
    for (params.ith = first; params.ith < end; params.ith++) forward_of(job->op)(&params, job->op);
}

bool row_op(struct workspace *workspace, tensor *op) {
    int most_parts = team_size() == 1 ? 1 : MAX_PARTS_PER_THREAD * team_size();
    int parts = MIN(CEIL_DIV(ggml_nelements(op->src[0]), PART_VALUES), most_parts);
    size_t scratch_bytes = parts * (op->src[0]->ne[0] * sizeof(float) + SCRATCH_PADDING_BYTES);
    if (!reserve_scratch(workspace, scratch_bytes)) return false;
    struct job job = {op, {.nth = parts, .wsize = scratch_bytes, .wdata = workspace->scratch}};
    in_parallel(compute_parts, &job, parts, 1);
    return true;
}

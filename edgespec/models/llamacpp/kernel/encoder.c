// The ops of a vision encoder. It has a thousand rows, its weights are not packed at load, and its attention has no mask.

#include "ggml_private.h"
#include "kernel.h"

// The quantised activations of this many rows stay in the CPU's cache while every panel is multiplied by them.
#define ROWS_AT_ONCE 96
#define MAX_PATCHES 16384

// Returns a copy of an attention op in which every row attends to every patch. `mask` receives that op's mask.
static tensor with_open_mask(const tensor *op, tensor *mask) {
    static const half zeros[MAX_PATCHES];
    *mask = (tensor){.type = GGML_TYPE_F16, .ne = {op->src[1]->ne[1], 1, 1, 1}, .data = (void *)zeros};
    tensor masked = *op;
    masked.src[3] = mask;
    return masked;
}

bool supports_encoder_attention(const tensor *op) {
    tensor mask, masked = with_open_mask(op, &mask);
    return !op->src[3] && mask.ne[0] <= MAX_PATCHES && supports_attention(&masked);
}

bool encoder_attention(struct workspace *workspace, tensor *op) {
    tensor mask, masked = with_open_mask(op, &mask);
    return attention(workspace, &masked);
}

bool supports_encoder_matmul(const tensor *op) {
    const tensor *weights = op->src[0];
    return weights->buffer && weights->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && can_pack(weights) &&
           ggml_is_matrix(weights) && has_f32_activations(op);
}

bool encoder_matmul(struct workspace *workspace, tensor *op) {
    tensor *weights = op->src[0];
    if (!weights->extra) {
        tensor *copy = weights->extra = new_packed_copy(weights);
        if (!copy) return false;
        copy->extra = workspace->copies;
        workspace->copies = copy;
    }
    tensor on_copy = *op;
    on_copy.src[0] = weights->extra;
    for (int64_t first = 0, all_rows = ggml_nrows(op); first < all_rows; first += ROWS_AT_ONCE) {
        int32_t rows[ROWS_AT_ONCE];
        for (int i = 0; i < ROWS_AT_ONCE; i++) rows[i] = first + i;
        if (!matmul_rows(workspace, &on_copy, 0, rows, MIN(ROWS_AT_ONCE, all_rows - first))) return false;
    }
    return true;
}

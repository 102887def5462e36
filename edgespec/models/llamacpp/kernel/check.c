// The self-check at load. It runs each supported op on the kernel and on stock, with the same small random inputs, to
// catch a miscompiled kernel before any model uses it.

#include <math.h>

#include "ggml_private.h"
#include "kernel.h"

enum { WIDTH = 512, COLUMNS = PANEL + 3, ROWS = TILE_ROWS + 3, KV_LENGTH = 48, SLICES = 2, EXPERTS = 3 };

static uint32_t next_random(uint32_t *state) { return (*state = *state * 1664525 + 1013904223) >> 8; }

static tensor *randomised(tensor *x, uint32_t *state) {
    float row[WIDTH];
    for (int64_t i = 0; i < ggml_nrows(x); i++) {
        for (int64_t j = 0; j < x->ne[0]; j++) row[j] = next_random(state) * 0x1p-23f - 1;
        ggml_quantize_chunk(x->type, row, (char *)x->data + i * x->nb[1], 0, 1, x->ne[0], NULL);
    }
    return x;
}

static tensor *random_indices(tensor *x, int limit, uint32_t *state) {
    for (int64_t i = 0; i < ggml_nelements(x); i++) ((int32_t *)x->data)[i] = next_random(state) % limit;
    return x;
}

static bool run(struct ggml_context *context, ggml_backend_t backend, tensor *op) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 16, false);
    ggml_build_forward_expand(graph, op);
    return ggml_backend_supports_op(backend, op) && ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS;
}

// Stock quantises a K-quant's activations with one scale for every 256, and accumulates attention in F16. So the two
// results may differ by up to 0.6%.
static bool agree(struct ggml_context *context, ggml_backend_t kernel, ggml_backend_t stock, tensor *kernel_op,
                  tensor *stock_op) {
    if (!run(context, kernel, kernel_op) || !run(context, stock, stock_op)) return false;
    const float *a = kernel_op->data, *b = stock_op->data;
    double error = 0, size = 0;
    for (int64_t i = 0; i < ggml_nelements(kernel_op); i++) {
        error += (a[i] - b[i]) * (a[i] - b[i]);
        size += b[i] * b[i];
    }
    return error < 2e-4 * size;
}

static bool check_weights(struct ggml_context *context, ggml_backend_t kernel, ggml_backend_t stock,
                          enum ggml_type type) {
    uint32_t state = type;
    tensor *plain = randomised(ggml_new_tensor_2d(context, type, WIDTH, COLUMNS), &state);
    tensor *x = randomised(ggml_new_tensor_2d(context, GGML_TYPE_F32, WIDTH, ROWS), &state);
    tensor *tokens = random_indices(ggml_new_tensor_1d(context, GGML_TYPE_I32, ROWS), COLUMNS, &state);
    tensor *packed = new_packed_copy(plain), *copy = ggml_dup_tensor(context, plain);
    if (!packed) return false;
    ggml_backend_tensor_get(packed, copy->data, 0, ggml_nbytes(plain));
    bool ok = !memcmp(copy->data, plain->data, ggml_nbytes(plain)) &&
              agree(context, kernel, stock, ggml_mul_mat(context, packed, x), ggml_mul_mat(context, plain, x)) &&
              agree(context, kernel, stock, ggml_get_rows(context, packed, tokens),
                    ggml_get_rows(context, plain, tokens));
    free_packed_copy(packed);
    return ok;
}

static bool check_experts(struct ggml_context *context, ggml_backend_t kernel, ggml_backend_t stock) {
    uint32_t state = 0;
    tensor *gate = randomised(ggml_new_tensor_2d(context, GGML_TYPE_F32, WIDTH, EXPERTS), &state);
    tensor *plain = randomised(ggml_new_tensor_3d(context, GGML_TYPE_Q8_0, WIDTH, PANEL, EXPERTS), &state);
    tensor *x = randomised(ggml_new_tensor_3d(context, GGML_TYPE_F32, WIDTH, 1, ROWS), &state);
    tensor *ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, 2, ROWS), *packed = new_packed_copy(plain);
    if (!packed) return false;
    for (int i = 0; i < 2 * ROWS; i++) ((int32_t *)ids->data)[i] = i % (EXPERTS + 1) - 1;
    bool ok = agree(context, kernel, stock, ggml_mul_mat(context, gate, x), ggml_mul_mat(context, gate, x)) &&
              agree(context, kernel, stock, ggml_mul_mat_id(context, packed, x, ids),
                    ggml_mul_mat_id(context, plain, x, ids));
    free_packed_copy(packed);
    return ok;
}

static bool check_attention(struct ggml_context *context, ggml_backend_t kernel, ggml_backend_t stock, int size,
                            enum ggml_type cache, float softcap, bool has_sinks) {
    uint32_t state = size;
    tensor *q = randomised(ggml_new_tensor_4d(context, GGML_TYPE_F32, size, ROWS, 4, SLICES), &state);
    tensor *k = randomised(ggml_new_tensor_3d(context, cache, size, 2 * KV_LENGTH, 2), &state);
    tensor *v = randomised(ggml_dup_tensor(context, k), &state);
    tensor *kv_indices =
        random_indices(ggml_new_tensor_2d(context, GGML_TYPE_I32, KV_LENGTH, SLICES), 2 * KV_LENGTH, &state);
    tensor *mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, KV_LENGTH, ROWS, 1, SLICES), *ops[2];
    tensor *sinks = has_sinks ? randomised(ggml_new_tensor_1d(context, GGML_TYPE_F32, 4), &state) : NULL;
    for (int64_t i = 0; i < ggml_nelements(mask); i++)
        ((half *)mask->data)[i] = ggml_fp32_to_fp16(next_random(&state) % 3 ? 0 : -INFINITY);
    for (int i = 0; i < 2; i++) {
        ops[i] = ggml_flash_attn_ext_rows(context, q, k, v, mask, kv_indices, 0.5f, 0, softcap);
        ggml_flash_attn_ext_add_sinks(ops[i], sinks);
    }
    return agree(context, kernel, stock, ops[0], ops[1]);
}

EXPORT bool edgespec_check(void) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = 4 << 20});
    ggml_backend_t kernel = ggml_backend_dev_init(&loading_device, NULL);
    ggml_backend_t stock = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (stock) {
        ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(stock));
        ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))(stock, 1);
    }
#define CHECK(name, ...) && check_weights(context, kernel, stock, GGML_TYPE_##name)
    bool ok = kernel && stock EACH_FORMAT(CHECK) && check_experts(context, kernel, stock) &&
              check_attention(context, kernel, stock, 64, GGML_TYPE_F16, 0, false) &&
              check_attention(context, kernel, stock, 80, GGML_TYPE_F16, 2, true) &&
              check_attention(context, kernel, stock, 96, GGML_TYPE_Q8_0, 2, true) &&
              check_attention(context, kernel, stock, 128, GGML_TYPE_Q8_0, 2, false);
    ggml_backend_free(stock);
    ggml_backend_free(kernel);
    ggml_free(context);
    return ok;
}
